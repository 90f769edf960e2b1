"""The rows at which a fit is drawn, in the data's own units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.tables import Levels
from bayes_kfam.plots.style import label_axis, label_levels, plain, plottable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Grid:
    """A line or a plane through the inputs, and the training rows to show beside it."""

    frame: pd.DataFrame
    names: list[str]
    shape: tuple[int, ...]
    training: pd.DataFrame
    rows: Array
    #: The response at those rows, where there is one, and its name.
    response: Array
    response_name: str
    #: If the line runs through a category's levels: those, the grid's places and the rows'.
    levels: tuple[Levels, Array, Array] | None = None

    @property
    def is_plane(self) -> bool:
        return len(self.names) == 2

    @property
    def mesh(self) -> list[Array]:
        if self.levels:
            return [self.levels[1]]
        return [plottable(self.frame[name]).reshape(self.shape) for name in self.names]

    @property
    def points(self) -> list[Array]:
        if self.levels:
            return [self.levels[2]]
        return [plottable(self.training[name]) for name in self.names]

    def label(self, ax: Axes, vertical: str = "") -> None:
        held = " (other columns at typical values)" if self.frame.shape[1] > len(self.names) else ""
        ax.set_ylabel(plain(vertical))
        if self.levels:
            label_levels(ax, self.levels[0])
        for axis, name, note in zip((ax.xaxis, ax.yaxis), self.names, (held, ""), strict=False):
            label_axis(axis, self.frame[name], note)
