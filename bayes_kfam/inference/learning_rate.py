"""Weigh a loss so that its posterior is as wide as its estimate's sampling distribution.

The generalised posterior is the prior times exp(−r Σᵢ lossᵢ), and r is the learning rate. The
derivative of row i's loss in θ is taken to have variance 1, as the exponential loss's has, and its
second derivative to have the mean cᵢ. The data's part of the posterior variance of θ matches the
sandwich variance, on average over the rows (after Lyddon, Holmes and Walker 2019), when

    r = Σᵢ mᵢ cᵢ / Σᵢ mᵢ,    mᵢ = Σⱼ Cᵢⱼ² / Cⱼⱼ,

where C is θ's posterior covariance at that r. The cᵢ depend on θ, which comes from a pilot fit.
"""

from dataclasses import replace

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.budget import PILOT, Budget
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.observations import Data
from bayes_kfam.families.protocols import Tempered
from bayes_kfam.inference.mode import find_mode
from bayes_kfam.inference.search.choice import choose_hyperparameters
from bayes_kfam.inference.time_estimate import TimeEstimate
from bayes_kfam.storage.registry import with_attributes

#: The pilot's size and basis. The rate is an average, so a finer pilot would barely change it.
_PILOT_ROWS, _PILOT_TOLERANCE = 2000, 1e-4
#: Iterations for the rate. Each costs a solve, and the weights m change little with it.
_ROUNDS = 4


def with_learning_rate(problem: Problem, budget: Budget, timer: TimeEstimate) -> Problem:
    """Set the learning rate of a `Tempered` family, unless the user has.

    Parameters
    ----------
    problem : Problem
    budget, timer
        For the pilot fit.

    Returns
    -------
    Problem
        A copy whose family has the rate, or the same problem if none is needed.
    """
    family = problem.family
    if not isinstance(family, Tempered) or family.learning_rate is not None:
        return problem
    pilot, surrogate = problem.subsample(_PILOT_ROWS), family.surrogate()
    budget = replace(budget, adapts=False)
    pilot = replace(pilot, family=surrogate, data=surrogate.prepare(pilot.data))
    budget = replace(budget, tolerance=_PILOT_TOLERANCE, max_rank=budget.rank(PILOT))
    values = choose_hyperparameters(pilot, budget, timer).values
    objective = Objective.at(pilot.with_pivots(values, budget.tolerance, budget.max_rank), values)
    curvature = family.mean_curvature(find_mode(objective).theta)
    rate = _matched_rate(objective.dense_designs[0], curvature, pilot.data)
    return replace(problem, family=with_attributes(family, learning_rate=rate))


def _matched_rate(design: Array, curvature: Array, data: Data) -> float:
    """The rate r, by fixed-point iteration from the mean curvature."""
    information = design.T @ data.weighted(curvature[:, None] * design)
    rate = np.average(curvature, weights=data.weights)
    for _ in range(_ROUNDS):
        gains = np.linalg.solve(np.eye(len(information)) + rate * information, design.T).T
        variances = np.vecdot(gains, design).clip(1e-12)
        reach = design.T @ data.weighted(design / variances[:, None])
        influence = np.vecdot(gains @ reach, gains)
        rate = data.total(influence * curvature) / data.total(influence)
    return float(rate)
