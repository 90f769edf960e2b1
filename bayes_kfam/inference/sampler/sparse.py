"""The Gaussian approximation for a model with sparse parts.

G = Aᵀ W A is never formed. The approximation keeps W, the curvature at each site, and factorises
K⁻¹ + G as a sparse matrix with a dense border (`bordered.py`). A joint move of the hyperparameters
and such a latent is the block update of Knorr-Held and Rue (2002).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

import numpy as np
from scipy.linalg import block_diag

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.families.curvature import Latents, RowCurvature
from bayes_kfam.inference.bordered import BorderedCholesky, BorderedGram
from bayes_kfam.inference.sampler.blocks import Block
from bayes_kfam.inference.sampler.expansions import MOST_AVERAGED
from bayes_kfam.inference.sampler.noise import PseudoObservations
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import SparseRoot
from bayes_kfam.inference.sampler.space import Draw, LatentPrior


def _factor(space: ProblemSpace, prior: LatentPrior, gram: BorderedGram) -> BorderedCholesky:
    """That of K⁻¹ + G, for the terms that G covers."""
    problem, terms, dense = space.problem, gram.terms, []
    for root, width in zip(prior.roots[:terms], problem.widths, strict=False):
        lower = np.tril(root.precision())
        dense += [lower + np.tril(lower, -1).T] * width
    precision = block_diag(*dense)
    flat = np.flatnonzero(space.precision[problem.knots_and_dense(terms)[1]] == 0)
    precision[flat, flat] = space.flat_precision
    bound = [root.bound if isinstance(root, SparseRoot) else None for root in prior.roots]
    return BorderedCholesky(gram, bound, precision)


@dataclass(frozen=True, eq=False)
class SiteExpansion:
    """The log likelihood as cᵀ θ − θᵀ W θ / 2, with c and W averaged over draws of θ."""

    space: ProblemSpace
    block: Block
    linear: Latents
    curvature: RowCurvature

    @classmethod
    def fitted(cls, space: ProblemSpace, draws: Sequence[Draw]) -> Self:
        """For all of u. With one draw, a mode, it is Laplace's expansion."""
        objective = space.linear
        thetas = [space.theta_of(draws[i]) for i in spread_indices(len(draws), MOST_AVERAGED)]
        each = map(objective.hessian if len(draws) > 1 else objective.curvature, thetas)
        blocks = sum(cast(RowCurvature, curvature).blocks for curvature in each)
        curvature = RowCurvature(np.divide(blocks, len(thetas))).semidefinite(space.with_weights)
        slopes = [objective.likelihood(theta)[1] for theta in thetas]
        slope, centre = (
            [np.mean(own, axis=0) for own in zip(*parts, strict=True)] for parts in (slopes, thetas)
        )
        linear = list(map(np.add, slope, curvature.apply(centre)))
        return cls(space, Block.of(space, range(len(space.places))), linear, curvature)

    @cached_property
    def _gram(self) -> BorderedGram:
        return BorderedGram(self.space.problem, self.space.linear.dense_designs, self.curvature)

    def factorised(self, prior: LatentPrior, noise: Array) -> tuple[BorderedCholesky, Array]:
        """The factor of K⁻¹ + G, and b, at the prior's hyperparameters."""
        means = [mean + 0 * part for mean, part in zip(prior.means, self.linear, strict=True)]
        linear = self.space.linear.pull(
            list(map(np.subtract, self.linear, self.curvature.apply(means)))
        )
        return _factor(self.space, prior, self._gram), linear[None]


class SparsePseudoObservations(PseudoObservations):
    """Pseudo-observations of a first term that has sparse parts."""

    def _factor(self, prior: LatentPrior, precisions: Array) -> BorderedCholesky:
        space, curvature = self.space, RowCurvature(precisions[:, None, None])
        gram = BorderedGram(space.problem, space.linear.dense_designs[:1], curvature)
        return _factor(space, prior, gram)

    def factorised(self, prior: LatentPrior, noise: Array) -> tuple[BorderedCholesky, Array]:
        """The factor of K⁻¹ + G, and b, given the noise latent's part of u."""
        precisions = self.scaled(prior, noise)[0]
        factor, targets = self._factor(prior, precisions), self.targets + self.shifts_at(precisions)
        return factor, (precisions * targets)[None] @ self.space.linear.designs[0]

    def leverages(self, prior: LatentPrior) -> Array:
        return self.precisions * self._factor(prior, self.precisions).site_covariances[:, 0, 0]
