"""A point estimate as a family's own checks see it. They are in the family's `checks` method."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.additions import with_family
from bayes_kfam.core.budget import Budget
from bayes_kfam.data.observations import Data
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.search.choice import choose_hyperparameters
from bayes_kfam.inference.time_estimate import TimeEstimate


@dataclass(frozen=True, eq=False)
class ModeForChecks:
    """A point estimate, behind the `FittedMode` protocol of `families/base.py`."""

    estimate: PointEstimate
    budget: Budget

    @property
    def data(self) -> Data:
        """The training data."""
        return self.estimate.problem.data

    @property
    def theta(self) -> Latents:
        """The latents at the training sites."""
        return self.estimate.mode.theta

    def theta_at(self, sites: Array) -> Latents:
        """The latents at any other sites."""
        estimate = self.estimate
        return estimate.problem.theta_at(sites, estimate.values, estimate.mode.weights)

    def effective_parameters(self) -> float:
        """The effective degrees of freedom, tr(I − the weights' posterior covariance), or 0."""
        factor = self.estimate.mode.factor
        return 0.0 if factor is None else factor.effective_parameters()

    def evidence_gain(self, rival: Family) -> float:
        """The log Bayes factor of another family over this one, each at its best hyperparameters.

        It includes their log priors, and is −∞ if none is free or the search has tried the `rival`
        already. That takes this fit's first kernel, and its other latents are constants.
        """
        problem, values, mode = self.estimate.problem, self.estimate.values, self.estimate.mode
        if not problem.hyperparameters or (self.budget.adapts and problem.terms[0].is_default):
            return -np.inf
        other, budget = with_family(problem, rival), replace(self.budget, adapts=False)
        best = choose_hyperparameters(other, budget, TimeEstimate("map", False)).optima[0]
        return best.value - mode.log_evidence - problem.log_prior(problem.unconstrain(values))
