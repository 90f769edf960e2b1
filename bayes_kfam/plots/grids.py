"""The rows at which a fit is drawn, in the data's own units."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_kfam.arrays import Array, spread_indices
from bayes_kfam.kernels.base import column_positions
from bayes_kfam.plots.style import plain

PLOTTED_DRAWS = 400
_PLOTTED_ROWS = 4000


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
        shown = column_positions(column, columns.names) or [int(np.argmin(columns.constant))]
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
        ax.set_xlabel(plain(self.names[0]) + held)
        ax.set_ylabel(plain(self.names[1] if self.is_plane else vertical))


def _plottable(column: pd.Series) -> Array:
    zoned = isinstance(column.dtype, pd.DatetimeTZDtype)
    return (column.dt.tz_localize(None) if zoned else column).to_numpy()
