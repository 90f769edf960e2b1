"""Weights and repeated rows that cannot be counts of independent observations.

Under a continuous distribution, two observations are never equal. If most rows' x has one y, then
counting a row twice claims that there is no noise: the likelihood grows without bound as the noise
falls, and a kernel with a free length scale obliges by passing through every row. Such weights, and
such copies, say only how much the rows matter beside each other. They are scaled so that they sum
to the number of distinct rows.
"""

from dataclasses import replace

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import warn
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.responses import Amounts, AmountsWithZeros, Measurements, Proportions
from bayes_kfam.data.weights import (
    are_whole,
    distinct_rows,
    representative_rows,
    sorted_rows,
    systematic_sample,
)
from bayes_kfam.kernels.priors import is_prior
from bayes_kfam.storage.registry import with_attributes

#: Copies, as a share of the distinct rows, that are left as they are: so few seldom sway the noise.
_FEW_COPIES = 0.1
#: Rounded values tie by chance, but not this many times as often as they differ at one x.
_CHANCE_TIES = 3
#: Fractional weights with a larger mean are taken for a survey's, which count a population.
_LARGEST_MEAN = 10


def with_plausible_weights(problem: Problem) -> Problem:
    """The problem with copies counted as the module describes. Survey weights are refused."""
    data = problem.data
    weights = data.weighted(np.ones(len(data)))
    if (scale := _scale_of_copies(problem, weights.sum())) < 1:
        cause = "repeated rows" if data.weights is None else "weights"
        warn(
            f"The {cause} count each value of y {1 / scale:.3g} times on average, which for a "
            "continuous y would mean that there is no noise. They are taken as relative weights, "
            "and scaled to sum to the number of distinct rows."
        )
        data = with_attributes(data, weights=scale * weights)
        return replace(problem, data=data, weight_scale=scale)
    if weights.mean() > _LARGEST_MEAN and not are_whole(weights):
        raise ValueError(
            f"weights count observations, so these claim {weights.sum():,.0f} from {len(data):,} "
            "rows, yet they are not whole numbers. For survey or other relative weights, pass "
            "weights / weights.mean(). If they are counts, round them."
        )
    return problem


def left_out_weights(problem: Problem) -> Array:
    """For each row, the weight that goes when one observation is left out.

    That is 1, or the row's own weight if it is less. Copies that are not observations go together.
    """
    data = problem.data
    if problem.weight_scale == 1:
        return np.minimum(data.weighted(np.ones(len(data))), 1)
    which = distinct_rows(data.x, data.y)[1]
    return np.bincount(which, data.weights)[which]


def independent_rows(problem: Problem, most: int) -> Array:
    """The positions of at most `most` rows that can be taken for unweighted observations.

    Counts give repeats. Other weights give a sample of their effective size (Kish 1965).
    """
    data = problem.data
    if data.weights is None or (problem.weight_scale == 1 and are_whole(data.weights)):
        return representative_rows(most, data.weights, *data.row_values)
    together = data.weights if problem.weight_scale == 1 else left_out_weights(problem)
    size = round(data.weights.sum() ** 2 / (data.weights @ together))
    return systematic_sample(sorted_rows(*data.row_values), data.weights, min(size, most))


def _scale_of_copies(problem: Problem, total: float) -> float:
    data, levels = problem.data, [term.latent.level for term in problem.terms]
    continuous = isinstance(
        problem.family.schema.response, Measurements | Amounts | AmountsWithZeros | Proportions
    )
    free_noise = "weights" in problem.family.schema.row_arguments and all(
        is_prior(level[1]) for level in levels if level and level[0] != "degrees_of_freedom"
    )
    if not (continuous and free_noise and problem.is_lengthscale.any()):
        return 1.0
    # Sorting is quicker than finding the distinct rows, and most tables have too few ties to go on.
    changes = np.count_nonzero(np.diff(data.y[sorted_rows(data.x, data.y)]))
    if total <= (1 + _FEW_COPIES) * (1 + changes):
        return 1.0
    rows, places = len(distinct_rows(data.x, data.y)[0]), len(distinct_rows(data.x)[0])
    copies, replicates = total - rows, rows - places
    if replicates < places and copies > max(_FEW_COPIES * rows, _CHANCE_TIES * replicates):
        return rows / total
    return 1.0
