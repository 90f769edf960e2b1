"""What a kernel may learn from the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
from scipy.spatial.distance import pdist

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.data.axes import Axis
from bayes_kfam.data.columns import Columns
from bayes_kfam.kernels.mixed import MixedColumns
from bayes_kfam.kernels.priors import Hyper, LogNormal

type ColumnChoice = str | int | Sequence[str | int] | None


def median_distance(x: Array, mixed: MixedColumns | None = None) -> float:
    """The median distance between distinct rows, of at most 1,000; 1 if all rows are equal."""

    def between(rows: Array) -> Array:
        rows = rows[spread_indices(len(rows), 1000)]
        return np.sqrt(mixed.squared_distance(rows, rows, 1.0)) if mixed else pdist(rows)

    distances = between(x)
    if not distances.any():  # the subsample may have missed the few rows that differ
        distances = between(np.unique(x, axis=0))
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def default_lengthscale(distance: float, log_sd: float = 1.0) -> Hyper:
    return LogNormal(np.log(distance), log_sd)


@dataclass(frozen=True)
class Inputs:
    """What a kernel may learn from the data: the scaled rows, their names and their units.

    `lengthscale` gives the default for a length scale from the median distance between rows.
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
        """`x` may have a further column, for the response, which is a plain number."""
        categories = np.zeros(x.shape[1], dtype=int)
        categories[: len(columns.names)] = columns.categories
        mixed = None
        if gaps or categories.any():
            mixed = MixedColumns(categories, np.nanmean(x, axis=0), (Axis(),) * x.shape[1])
        times = tuple(i for i, kind in enumerate(columns.kinds) if "time" in kind)
        return cls(x, columns.names, columns.scale, mixed=mixed, times=times)


def column_positions(columns: ColumnChoice, names: tuple[str, ...]) -> list[int] | None:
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
