"""The rows at which a fit is drawn, in the data's own units."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.kernels.base import column_positions
from bayes_kfam.plots.style import plain

PLOTTED_DRAWS = 400
_PLOTTED_ROWS = 4000
_SEARCHED_COLUMNS = 200


@dataclass(frozen=True)
class Grid:
    """A line or a plane through the inputs, and the training rows to show beside it."""

    frame: pd.DataFrame
    names: list[str]
    shape: tuple[int, ...]
    training: pd.DataFrame
    rows: Array

    @classmethod
    def through(
        cls,
        fit: Any,
        column: str | int | None,
        *,
        plane: bool = False,
        margin: float = 0.0,
        span: Any = None,
    ) -> Self:
        """A plane if `plane` is allowed, there are two columns and none was chosen."""
        columns, x = fit._problem.family._columns, fit._problem.data.x
        shown = column_positions(column, columns.names) or [_most_telling(fit)]
        if plane and column is None and len(columns.names) == 2 and not columns.constant.any():
            shown = [0, 1]
        low, high = (x.min(axis=0), x.max(axis=0)) if span is None else span
        pad = margin * (high - low)
        size = 200 if len(shown) == 1 else 70
        mesh = np.meshgrid(*(np.linspace(low[i] - pad[i], high[i] + pad[i], size) for i in shown))
        points = np.tile(np.median(x, axis=0), (mesh[0].size, 1))
        points[:, shown] = np.stack([axis.ravel() for axis in mesh], axis=1)
        rows = spread_indices(len(x), _PLOTTED_ROWS)
        names = [columns.names[i] for i in shown]
        return cls(columns.to_frame(points), names, mesh[0].shape, columns.to_frame(x[rows]), rows)

    @property
    def is_plane(self) -> bool:
        return len(self.names) == 2

    @property
    def mesh(self) -> list[Array]:
        return [_plottable(self.frame[name]).reshape(self.shape) for name in self.names]

    @property
    def points(self) -> list[Array]:
        return [_plottable(self.training[name]) for name in self.names]

    def label(self, ax: Axes, vertical: str = "") -> None:
        held = " (other columns at their medians)" if self.frame.shape[1] > len(self.names) else ""
        ax.set_ylabel(plain(vertical))
        for axis, name, note in zip((ax.xaxis, ax.yaxis), self.names, (held, ""), strict=False):
            kind = self.frame[name].dtype
            zone = " (UTC)" if isinstance(kind, pd.DatetimeTZDtype) else ""
            axis.set_label_text(plain(name) + zone + note)
            if kind.kind == "M":
                locator = AutoDateLocator()
                axis.set_major_locator(locator)
                axis.set_major_formatter(ConciseDateFormatter(locator))


def _most_telling(fit: Any) -> int:
    """The column along which the point estimate's prediction moves most."""
    family, x = fit._problem.family, fit._problem.data.x
    varying = np.flatnonzero(~family._columns.constant)[:_SEARCHED_COLUMNS]
    if len(varying) < 2 or not family.conditional:
        return int(np.argmin(family._columns.constant))
    levels = np.quantile(x[:, varying], np.linspace(0.05, 0.95, 9), axis=0)
    points = np.tile(np.median(x, axis=0), (len(varying), len(levels), 1))
    points[np.arange(len(varying)), :, varying] = levels.T
    frame = family._columns.to_frame(points.reshape(-1, x.shape[1]))
    predictions = replace(fit, method="map").predict(frame).to_numpy()
    return int(varying[predictions.reshape(*points.shape[:2], -1).var(axis=1).sum(axis=1).argmax()])


def _plottable(column: pd.Series) -> Array:
    zoned = isinstance(column.dtype, pd.DatetimeTZDtype)
    return (column.dt.tz_localize(None) if zoned else column).to_numpy()
