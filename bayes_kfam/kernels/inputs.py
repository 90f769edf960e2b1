"""The training inputs as a kernel needs them, to find its columns and scale its default priors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np
from scipy.spatial.distance import pdist

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array
from bayes_kfam.data.axes import Axis
from bayes_kfam.data.columns import Columns
from bayes_kfam.data.weights import representative_rows
from bayes_kfam.kernels.mixed import MixedColumns
from bayes_kfam.kernels.priors import Hyper, LogNormal

type ColumnChoice = str | int | Sequence[str | int] | None


def median_distance(x: Array, mixed: MixedColumns | None = None) -> float:
    """The median distance between distinct rows, of at most 1,000; 1 if all rows are equal."""

    def between(rows: Array) -> Array:
        rows = rows[representative_rows(1000, None, rows)]
        return np.sqrt(mixed.squared_distance(rows, rows, 1.0)) if mixed else pdist(rows)

    distances = between(x)
    if not distances.any():  # the subsample may have missed the few rows that differ
        distances = between(np.unique(x, axis=0))
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def default_lengthscale(distance: float, log_sd: float = 1.0) -> Hyper:
    """A log-normal prior whose median is the median distance between rows: the median heuristic."""
    return LogNormal(np.log(distance), log_sd)


@dataclass(frozen=True)
class Inputs:
    """The training rows `x` (n, d) in model units, with their columns' names.

    `scale` is the size of one model unit in each column's own units. `lengthscale` maps the median
    distance between rows to the default for a length scale. `mixed` is None if all the columns hold
    numbers and none may be missing.
    """

    x: Array
    names: tuple[str, ...]
    scale: Array
    lengthscale: Callable[[float], Hyper] = default_lengthscale
    mixed: MixedColumns | None = None
    #: The positions of the columns that hold times.
    times: tuple[int, ...] = ()
    #: The scales on which `x` holds the columns, if a family has warped any.
    axes: tuple[Axis, ...] = ()

    @classmethod
    def of(cls, x: Array, columns: Columns, gaps: bool) -> Self:
        """The inputs for rows with these columns, in which values may be missing if `gaps` is true.

        `x` may have one further column, for the response, which is a plain number.
        """
        categories = np.zeros(x.shape[1], dtype=int)
        categories[: len(columns.names)] = columns.categories
        mixed = None
        if gaps or categories.any():
            mixed = MixedColumns(categories, np.nanmean(x, axis=0), (Axis(),) * x.shape[1])
        times = tuple(i for i, kind in enumerate(columns.kinds) if "time" in kind)
        return cls(x, columns.names, columns.scale, mixed=mixed, times=times)

    def in_same_units(self, columns: list[int] | None) -> Self:
        """With these columns, or all, stretched so that a model unit is worth the same in each."""
        width = len(self.names)
        own = np.zeros(width, bool)
        own[columns or slice(None)] = True
        mixed = self.mixed or MixedColumns(np.zeros(width, int), np.zeros(width), (Axis(),) * width)
        warped = [axis.width is not None for axis in self.axes] or [False] * width
        if (odd := own & ((mixed.categories > 0) | warped)).any():
            raise ValueError(
                f"same_units is for numbers, but {quoted(np.array(self.names)[odd].tolist())} "
                "holds levels, or is on a curved scale. Choose the coordinates with `columns`."
            )
        own &= np.isfinite(self.scale)  # a constant column has no scale
        stretch = np.ones(width)
        stretch[own] = self.scale[own] / np.exp(np.log(self.scale[own]).sum() / max(own.sum(), 1))
        return replace(self, mixed=replace(mixed, stretch=stretch))


def column_positions(columns: ColumnChoice, names: tuple[str, ...]) -> list[int] | None:
    """A kernel's `columns` as positions among `names`. None, for all of them, stays None."""
    if columns is None:
        return None
    chosen = np.array(columns, dtype=object, ndmin=1).tolist()
    unknown = [
        column
        for column in chosen
        if column not in (range(-len(names), len(names)) if isinstance(column, Integral) else names)
    ]
    if unknown or not chosen:
        raise ValueError(
            f"The kernel asks for column(s) {quoted(unknown) or '[]'}, but the columns are "
            f"{quoted(names)}."
        )
    return [int(c) % len(names) if isinstance(c, Integral) else names.index(c) for c in chosen]
