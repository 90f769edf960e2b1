"""Weigh a loss so that its posterior is as wide as its estimate's sampling distribution.

The weight matches the loss's curvature to the variance of its slope (Lyddon, Holmes and Walker
2019). Both depend on θ, which comes from a pilot fit.
"""

from dataclasses import replace

from bayes_kfam.core.problem import Problem
from bayes_kfam.families.protocols import Tempered
from bayes_kfam.inference.pace import Pace
from bayes_kfam.inference.point import choose_hyperparameters, solve_point

_PILOT_ROWS, _PILOT_RANK, _PILOT_TOLERANCE = 2000, 200, 1e-4


def with_learning_rate(problem: Problem, max_rank: int, pace: Pace) -> Problem:
    """The problem as it is, unless its loss still lacks a learning rate."""
    family = problem.family
    if not isinstance(family, Tempered) or family.learning_rate is not None:
        return problem
    pilot, guide = problem.subsample(_PILOT_ROWS), family.guide()
    pilot = replace(pilot, family=guide, data=guide.prepare(pilot.data))
    limits = _PILOT_TOLERANCE, min(_PILOT_RANK, max_rank)
    values = choose_hyperparameters(pilot, *limits, pace).values
    mode = solve_point(pilot.with_pivots(values, *limits), values).mode
    return replace(problem, family=family.calibrated(mode.theta, pilot.data))
