"""Gaussian approximations to the likelihood, and to the posterior of the weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Curvature, Latents
from bayes_kfam.inference.factors import Factor, factorised

#: The numbers that are drawn at a time. More need fewer solves, and more memory.
_DRAWN_VALUES = 8_000_000


@dataclass(frozen=True, eq=False)
class Gaussian:
    """N(mean, H⁻¹), for the precision H that has this `factor`."""

    mean: Array
    factor: Factor

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Independent draws, with shape (count, weights)."""
        draws = rng.standard_normal((count, len(self.mean)))
        for some in np.array_split(draws, draws.size // _DRAWN_VALUES + 1):
            some[:] = self.mean + self.factor.deviations(some)
        return draws


@dataclass(frozen=True, eq=False)
class PseudoLikelihood:
    """The log likelihood expanded to second order about θ₀, with gradient g and curvature W:

        log p(y | θ) ≈ constant + gᵀ (θ − θ₀) − (θ − θ₀)ᵀ W (θ − θ₀) / 2.

    It depends on no hyperparameter or basis, so it can start a solve for any others.
    """

    theta: Latents
    gradient: Latents
    curvature: Curvature

    @classmethod
    def at(cls, problem: Problem, theta: Latents) -> Self:
        """The expansion of this problem's likelihood about θ."""
        family, data = problem.family, problem.data
        return cls(theta, family.value_and_gradient(theta, data)[1], family.curvature(theta, data))

    def posterior(self, objective: Objective, factor: Factor | None = None) -> Gaussian:
        """The weights' exact posterior under this quadratic, with the objective's designs.

        `factor` is that of their information, if the caller has it.
        """
        offsets = [
            part - mean for part, mean in zip(self.theta, objective.prior_means, strict=True)
        ]
        linear = [g + h for g, h in zip(self.gradient, self.curvature.apply(offsets), strict=True)]
        factor = factor or factorised(objective, self.curvature)
        return Gaussian(factor.solve(objective.pull(linear)), factor)
