"""Criteria that score a fit on rows that it did not see, for where the evidence cannot serve.

Each is the held-out log likelihood, or minus the held-out loss, plus the hyperparameters' log
prior. The fits are solved only loosely, so neither criterion has a usable gradient.

The rows are split in a fixed way, since a MAP takes no seed.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr
from tqdm import tqdm

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.budget import CROSS_VALIDATION, HELD_OUT, Budget
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.dual import solve_margins
from bayes_kfam.inference.mode import rough_mode
from bayes_kfam.inference.search.optimiser import SearchCriterion

#: The folds, and the most rows, of a cross-validation. More of either steady the score, and take
#: longer.
_FOLDS, _MOST_ROWS = 5, 1000
#: Sites of a single split, which bound a fit's cost. A larger share held out steadies the score,
#: and leaves a training set that is less like the whole.
_MOST_SITES, _HELD_SHARE = 6000, 0.25


class CrossValidation(SearchCriterion[None]):
    """Five-fold cross-validation, for a margin loss, which has no evidence.

    It is maximised on a lattice with a step of 0.7 prior sds. Finer differences are noise from the
    choice of folds, and would predict no better.
    """

    is_rough = True

    def __init__(self, problem: Problem, bar: tqdm) -> None:
        self.problem, self.bar, self.warm_start = sorted_subsample(problem), bar, None
        levels = ndtr(0.7 * np.arange(-5, 6))
        self.lattice = np.array([problem.unconstrain(problem.prior_quantile(q)) for q in levels])

    def value(self, point: Array, *, nearby: bool = False) -> float:
        self.bar.update()
        problem, theta = self.problem, held_out_theta(self.problem, self.problem.constrain(point))
        return problem.family.pointwise([theta], problem.data).sum() + problem.log_prior(point)


class HeldOut(SearchCriterion[Latents | None]):
    """One split of the rows, for a likelihood with so many weights that the evidence is too slow.

    Its fits form no Hessian, so the basis can be far larger than the evidence would allow.
    """

    is_rough = True

    def __init__(self, problem: Problem, budget: Budget, bar: tqdm) -> None:
        rows = problem.shuffled_rows()
        rows = rows[: max(len(rows) * _MOST_SITES // len(problem.sites), 20)]
        self.held, kept = map(problem.data.take, np.split(rows, [round(_HELD_SHARE * len(rows))]))
        # One set of pivots throughout, so that the score does not jump.
        middle, rank = problem.prior_quantile(0.5), budget.rank(HELD_OUT)
        self.problem = replace(problem, data=kept).with_pivots(middle, 1e-10, rank)
        self.bar, self.warm_start, self._best = bar, None, -np.inf

    def value(self, point: Array, *, nearby: bool = False) -> float:
        self.bar.update()
        family, values = self.problem.family, self.problem.constrain(point)
        objective = Objective.at(self.problem, values)
        guess = None if self.warm_start is None else objective.weights_near(self.warm_start)
        weights = rough_mode(objective, guess)
        theta = self.problem.theta_at(family.sites(self.held), values, weights)
        theta = family.with_offset(theta, self.held)
        score = self.held.total(family.pointwise(theta, self.held)) + self.problem.log_prior(point)
        if score > self._best:
            self._best, self.warm_start = score, objective.theta(weights)
        return score


def sorted_subsample(problem: Problem) -> Problem:
    """At most 1,000 rows in order of class, so that dealing them in turn stratifies the folds."""
    shuffled = problem.shuffled_rows()
    rows = shuffled[np.argsort(pd.factorize(problem.data.y[shuffled])[0], kind="stable")]
    return replace(problem, data=problem.data.take(rows[spread_indices(len(rows), _MOST_ROWS)]))


def held_out_theta(problem: Problem, values: Array) -> Array:
    """θ (rows, functions) at each row, from a margin loss's MAP on the other folds.

    `values` are the hyperparameters. Row i is in fold i mod 5, so pass a `sorted_subsample`.
    """
    objective = Objective.at(problem.with_pivots(values, 1e-5, CROSS_VALIDATION.rank), values)
    design, data = objective.dense_designs[0], problem.data
    theta = np.empty((len(data), problem.terms[0].latent.width))
    fold = np.arange(len(data)) % _FOLDS
    for held in np.unique(fold):
        training = replace(objective.problem, data=data.take(fold != held))
        mode, _ = solve_margins(Objective(training, [design[fold != held]], [0.0]), tolerance=1e-3)
        theta[fold == held] = design[fold == held] @ training.split(mode.weights)[0].T
    return theta
