"""The log posterior of the weights at given hyperparameters, which the solvers maximise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.sparsity import Design, SparseDesign, dense
from bayes_kfam.families.curvature import Curvature, Latents


@dataclass(frozen=True, eq=False)
class Objective:
    """log p(y | θ) − |w|² / 2, where θ = prior mean + D wᵀ for each term's design D.

    `designs` and `prior_means` have an entry for each term. A flat intercept has no part in |w|².
    """

    problem: Problem
    designs: list[Design]
    prior_means: Sequence[Array | float]

    @classmethod
    def at(cls, problem: Problem, values: Array) -> Self:
        """The objective of a problem that has its pivots, at these hyperparameters."""
        bound = problem.bind(values)
        pairs = zip(bound, problem.interpolators, strict=True)
        designs: list[Design] = [term.design(problem.sites, link) for term, link in pairs]
        for i, term in enumerate(bound):
            if term.term.sparse:
                designs[i] = SparseDesign(problem.sparsity.loadings[i], dense(designs[i]), term)
        means = [term.prior_mean for term in bound]
        return cls(problem, designs, problem.family.with_offset(means, problem.data))

    @property
    def dense_designs(self) -> list[Array]:
        """The designs, without the columns of any knots."""
        return list(map(dense, self.designs))

    def push(self, weights: Array) -> Latents:
        """D w: from the flat weights to each term's (sites, width), without the prior mean."""
        blocks = self.problem.split(weights)
        return [design @ block.T for design, block in zip(self.designs, blocks, strict=True)]

    def pull(self, vector: Latents) -> Array:
        """Dᵀ v: from a gradient in θ to one in the flat weights."""
        parts = [
            (part.T @ design).ravel() for design, part in zip(self.designs, vector, strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def theta(self, weights: Array) -> Latents:
        """θ at the sites for these weights."""
        return [
            mean + part for mean, part in zip(self.prior_means, self.push(weights), strict=True)
        ]

    def weights_near(self, theta: Latents, penalties: Sequence[float] = ()) -> Array:
        """Flat weights that give about this θ, by ridge regression on each term's dense design.

        `penalties` has one for each term. The default is 1, or 0 for a term with a single site.
        """
        blocks = []
        for i, (design, mean) in enumerate(zip(self.dense_designs, self.prior_means, strict=True)):
            ridge = (penalties[i] if penalties else len(design) > 1) * np.eye(design.shape[1])
            blocks.append(np.linalg.solve(design.T @ design + ridge, design.T @ (theta[i] - mean)))
        return np.concatenate([block.T.ravel() for block in blocks])

    def likelihood(self, theta: Latents) -> tuple[float, Latents]:
        """The log likelihood, and its gradient in θ."""
        return self.problem.family.value_and_gradient(theta, self.problem.data)

    def curvature(self, theta: Latents) -> Curvature:
        """W: the Fisher information about θ, which is never indefinite."""
        return self.problem.family.curvature(theta, self.problem.data)

    def hessian(self, theta: Latents) -> Curvature:
        """Minus the log likelihood's second derivative, which may be indefinite."""
        return self.problem.family.hessian(theta, self.problem.data)

    def evaluate(self, weights: Array) -> tuple[float, Array, Latents]:
        """The value (−∞ outside the family's domain), its gradient, and θ."""
        theta = self.theta(weights)
        value, gradient = self.likelihood(theta)
        shrinkage = self.problem.precision * weights
        value -= 0.5 * (shrinkage @ weights)
        return value if value < np.inf else -np.inf, self.pull(gradient) - shrinkage, theta

    def information(self, curvature: Curvature) -> Array:
        """The prior precision plus Dᵀ W D, for a problem with no sparse part."""
        matrix = curvature.gram(self.dense_designs, self.problem.widths)
        matrix.reshape(-1)[:: len(matrix) + 1] += self.problem.precision
        return matrix
