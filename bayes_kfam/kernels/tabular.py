"""The default kernels for a table, where one length scale for all columns would be wrong.

The mean gets a Matérn 5/2 kernel with a length scale for each column, plus a linear kernel that
extrapolates trends. Distances between standardised rows grow as √d in d columns, so the priors of
the length scales do too.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.axes import Axis
from bayes_kfam.kernels.base import (
    Constant,
    Kernel,
    Sum,
    factors_of,
    mixed_columns,
    named,
    positions_of,
    resolved,
    summands_of,
)
from bayes_kfam.kernels.dot_product import Linear
from bayes_kfam.kernels.inputs import Inputs
from bayes_kfam.kernels.mixed import MixedColumns
from bayes_kfam.kernels.priors import LogNormal, PenalisedLogNormal
from bayes_kfam.kernels.stationary import RBF, Matern52, Radial
from bayes_kfam.storage.registry import with_attributes

#: The most columns that get a length scale each. More would let wider tables ignore their idle
#: columns, and make the search for the hyperparameters slower and less reliable.
MOST_COLUMNS = 60


def for_the_mean(inputs: Inputs, columns: list[int], labels: bool, log_link: bool) -> Kernel:
    """Matérn 5/2 + variance × linear, on `columns`. `labels` says that the response is classes.

    A column with long tails reaches the Matérn term on an asinh scale. The linear one takes it as
    it is, except under a `log_link`, where a trend in it would predict absurd values in the tail.
    """
    count, chosen = len(columns), None if len(columns) == len(inputs.names) else columns
    # The penalty keeps θ from posing as white noise. Numbers can overrule a light one, where their
    # detail is real. Classes cannot tell such a θ from a smaller, smooth one, so theirs is heavy.
    distance = np.sqrt(count)
    median, penalty = (distance, distance / 2) if labels else (2 * distance, distance / 10)
    lengths = PenalisedLogNormal(np.log(median), 1.5, penalty)
    nonlinear = Matern52(lengths, columns=chosen, per_column=True)
    linear = Constant(LogNormal(np.log(0.3 / count), 2.0)) * Linear(columns=chosen)
    warped = _warped(inputs)
    return Sum([resolved(nonlinear, warped), resolved(linear, warped if log_link else inputs)])


def with_levels_apart(kernel: Kernel, categories: Array, fitted: Array) -> Kernel | None:
    """A kernel from `for_the_mean`, with its linear term split into numbers and categories.

    It is None unless their `fitted` variance is improbably large a priori. Steep slopes then make
    the levels look as far apart, so that a new level could have any effect at all.
    """
    nonlinear, linear, *added = summands_of(kernel)
    variance, leaf = factors_of(linear)
    columns = positions_of(leaf, len(categories))
    numbers, levels = ([j for j in columns if bool(categories[j]) == kind] for kind in (0, 1))
    if not (numbers and levels) or fitted < cast(Constant, variance).variance.ppf(0.99):
        return None

    def on(chosen: list[int]) -> Kernel:
        mixed = cast(MixedColumns, mixed_columns(leaf)).select([*map(columns.index, chosen)])
        return with_attributes(leaf, columns=chosen, _mixed=mixed)

    return Sum((nonlinear, variance * on(numbers), *added, named(variance, "levels") * on(levels)))


def for_the_noise(inputs: Inputs, columns: list[int]) -> Kernel:
    """An RBF kernel for the log variance. It is nearly linear, since the noise easily overfits."""
    chosen = None if len(columns) == len(inputs.names) else columns
    kernel = RBF(LogNormal(np.log(2 * np.sqrt(len(columns))), 0.3), columns=chosen)
    return resolved(kernel, _warped(inputs))


def for_few_columns(inputs: Inputs, kind: type[Radial]) -> Kernel:
    """This kernel with a length scale for each column, and an asinh scale for any long tail."""
    return resolved(kind(per_column=len(inputs.names) > 1), _warped(inputs))


def _warped(inputs: Inputs) -> Inputs:
    """The inputs with an asinh transform on each column that has long tails."""
    x, width = inputs.x, inputs.x.shape[1]
    mixed = inputs.mixed or MixedColumns(np.zeros(width, dtype=int), np.zeros(width), ())
    axes = tuple(
        Axis() if levels else Axis.against_long_tails(column[~np.isnan(column)])
        for levels, column in zip(mixed.categories, x.T, strict=True)
    )
    if inputs.mixed is None and all(axis.width is None for axis in axes):
        return inputs
    return replace(inputs, mixed=replace(mixed, axes=axes))
