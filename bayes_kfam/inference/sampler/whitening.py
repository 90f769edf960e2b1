"""The Gaussian approximation to the likelihood, and the posterior in the coordinates that it gives.

With K the prior covariance of a block of u, and bᵀ u − uᵀ G u / 2 its approximate log likelihood,
let K⁻¹ + G = Tᵀ T for a lower triangular T. Then

    u = T⁻¹ (T⁻ᵀ b + z)

has the approximate posterior if z is standard normal. T is lower triangular so that the first
pivots, which carry a latent's broad shape, depend on the first entries of z alone. The same z then
gives much the same θ at other hyperparameters η. With the weights w = L⁻¹ u, where L Lᵀ = K, the
true log density of (η, z) is

    log p(η) − |w|² / 2 + log p(y | u, η) − log det T − log det L.

Mostly all of u is one block. Where the approximation follows a noise latent, that is a block of its
own, which is mapped first. A change in its z, like one in η, then costs a factorisation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.blocks import BlockApproximation, PosteriorRoot
from bayes_kfam.inference.sampler.expansions import Expansions
from bayes_kfam.inference.sampler.noise import PseudoObservations, can_follow_noise, noise_expansion
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.separation import ScaledExpansions, may_separate
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space
from bayes_kfam.inference.sampler.sparse import SiteExpansion, SparsePseudoObservations

_NOTHING = np.empty(0)


@dataclass(frozen=True, eq=False)
class GaussianApproximation:
    """The approximation in the `main` block and, if that follows a noise latent, in that too."""

    space: Space
    main: Expansions | ScaledExpansions | PseudoObservations | SiteExpansion
    noise: Expansions | None = None
    #: Whether any `Expansions` change with η. They then have no gradient in it.
    in_cells: bool = True

    @classmethod
    def fitted(cls, space: Space, draws: Sequence[Draw], in_cells: bool = True) -> Self:
        """Averaged over draws, or at a single one that is a mode."""
        if may_separate(space):
            return cls(space, ScaledExpansions.fitted(space, draws, in_cells), in_cells=in_cells)
        if can_follow_noise(space):
            kind = SparsePseudoObservations if space.problem.is_sparse else PseudoObservations
            return cls(space, main := kind.fitted(space, draws), noise_expansion(main, draws))
        if isinstance(space, ProblemSpace) and space.problem.is_sparse:
            return cls(space, SiteExpansion.fitted(space, draws))
        return cls(space, Expansions.fitted(space, draws, in_cells), in_cells=in_cells)

    def refitted(self, draws: Sequence[Draw]) -> Self:
        """One of the same form, averaged over these draws."""
        return self.fitted(self.space, draws, self.in_cells)

    @property
    def is_exact(self) -> bool:
        """Whether the main block's z is exactly standard normal, and independent of the rest."""
        return isinstance(self.main, PseudoObservations) and self.main.is_exact

    @property
    def score_count(self) -> int:
        """The number of mixing variables among the coordinates, as in `collapsed.py`."""
        return 0


class Factor:
    """One block's map from z, a flat vector, to its part of u. `root` is T, and `mean` is T⁻ᵀ b."""

    def __init__(
        self,
        approximation: BlockApproximation | SiteExpansion,
        prior: LatentPrior,
        noise: Array = _NOTHING,
    ) -> None:
        self.block, self.stiffness = (block := approximation.block), 1.0
        self.root: PosteriorRoot
        if isinstance(approximation, SiteExpansion | SparsePseudoObservations):
            self.root, linear = approximation.factorised(prior, noise)
        else:
            self.quadratic = approximation.at(prior, noise)
            self.root = block.factorised(approximation.space, prior, self.quadratic.gram)
            linear, self.stiffness = self.quadratic.linear, self.quadratic.stiffness
        self.mean = self.root.pull(linear)

    def colour(self, z: Array) -> Array:
        """The block's part of u."""
        return self.block.flat(self.root.whiten(self.mean + z.reshape(self.block.shape)))

    def whiten(self, u: Array) -> Array:
        """z, from the whole of u."""
        return (self.root.colour(self.block.rows(u)) - self.mean).ravel()

    def pull(self, gradient: Array) -> Array:
        """A gradient in u, as one in z."""
        return self.root.pull(self.block.rows(gradient)).ravel()

    def log_volume(self, prior: LatentPrior) -> float:
        """The log Jacobian determinant of the map from z to the weights."""
        own = np.concatenate([prior.roots[term].diagonal for term, _ in self.block.functions])
        return -np.log(own * self.root.diagonal).sum()


class Whitening:
    """The map between z and u at one η, and at one value of any noise block.

    That block is given by its own `noise_z`, or else taken from a whole `u`. With neither, its z is
    zero. Making it, or the first use of a position, raises LinAlgError if a matrix cannot be
    factorised.
    """

    def __init__(
        self,
        approximation: GaussianApproximation,
        prior: LatentPrior,
        noise_z: Array | None = None,
        u: Array | None = None,
    ) -> None:
        self.approximation, self.space, self.prior = approximation, approximation.space, prior
        self.noise, self.noise_z, self.noise_u = None, _NOTHING, _NOTHING
        if approximation.noise:
            self.noise = noise = Factor(approximation.noise, prior)
            if noise_z is None:
                noise_z = 0 * noise.mean[0] if u is None else noise.whiten(u)
            self.noise_z, self.noise_u = noise_z, noise.colour(noise_z)

    @cached_property
    def main(self) -> Factor:
        """The main block's map, which is the costly part."""
        return Factor(self.approximation.main, self.prior, self.noise_u)

    @cached_property
    def log_volume(self) -> float:
        """The log Jacobian determinant of the map from all the z to the weights."""
        return sum(factor.log_volume(self.prior) for factor in (self.main, self.noise) if factor)

    @property
    def size(self) -> int:
        """The length of the main block's z."""
        return self.main.mean.size

    def colour(self, z: Array) -> Array:
        """The whole of u, with this z in the main block."""
        u = self.main.colour(z)
        return np.concatenate([u, self.noise_u]) if self.noise else u

    def position(self, z: Array) -> "Position":
        """The position with this z in the main block."""
        return Position(self, z)

    def centre(self) -> "Position":
        """The position at the main block's approximate posterior mean."""
        return Position(self, np.zeros(self.size))

    def located(self, u: Array) -> "Position":
        """The position with the main block of this u."""
        return self.position(self.main.whiten(u))

    def with_same_noise(
        self, approximation: GaussianApproximation, prior: LatentPrior, u: Array
    ) -> Self:
        """The map for another approximation or η that keeps the noise of this position's u."""
        return type(self)(approximation, prior, u=u)


def log_posterior(
    space: Space, prior: LatentPrior, u: Array, weights: Array
) -> tuple[float, object]:
    """The log density of (η, w), which is the PyMC model's, and the likelihood's slopes."""
    value, slopes = space.likelihood(prior, u)
    value += prior.log_density - 0.5 * (space.precision * weights) @ weights
    return value if value < np.inf else -np.inf, slopes


class Position:
    """A point (η, z), whose u, weights and density are found on first use.

    Once `force` has been called, it also has the log density's gradient `by_z`.
    """

    def __init__(self, whitening: Whitening, z: Array) -> None:
        self.whitening, self.z = whitening, z
        self._force: Array | None = None

    @cached_property
    def u(self) -> Array:
        """The latents' values at the pivots."""
        return self.whitening.colour(self.z)

    @cached_property
    def weights(self) -> Array:
        """w = L⁻¹ u."""
        return self.whitening.space.weights(self.whitening.prior, self.u)

    @cached_property
    def _evaluated(self) -> tuple[float, object]:
        return log_posterior(self.whitening.space, self.whitening.prior, self.u, self.weights)

    @property
    def log_posterior(self) -> float:
        """The log density of (η, w)."""
        return self._evaluated[0]

    @property
    def slopes(self) -> object:
        """The log likelihood's slopes, in the space's own form."""
        return self._evaluated[1]

    @property
    def log_density(self) -> float:
        """The log density of (η, z)."""
        return self.log_posterior + self.whitening.log_volume

    def force(self) -> Array:
        """The gradient in z of the log density's departure from a standard normal."""
        if self._force is None:
            whitening, space = self.whitening, self.whitening.space
            pulls = [root.pull for root in whitening.prior.roots]
            shrinkage = space.each(pulls, space.precision * self.weights)
            self.by_z = whitening.main.pull(space.gradient(self.slopes) - shrinkage)
            self._force = self.by_z + self.z
        return self._force
