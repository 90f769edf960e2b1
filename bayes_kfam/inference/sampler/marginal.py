"""Normal errors, with the mean integrated out among the sites.

Less their prior mean, the responses are t ~ N(0, C), where C = A K Aᵀ + diag(1 / p) for precisions
p. So one factorisation of C gives the density of the hyperparameters η and any noise latent. A is
the identity at the pivots, and with few other sites that takes a quarter of the work of the factor
in `whitening.py`.

The weights are drawn by Matheron's rule (Wilson and others 2020), which corrects a draw from the
prior. Here z has two standard normal parts, z₁ for the weights and z₂ for the sites:

    w = z₁ + Lᵀ Aᵀ C⁻¹ (t − A L z₁ − z₂ / √p).
"""

from functools import cached_property
from typing import cast

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, solve
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.sampler.blocks import QuadraticSlopes
from bayes_kfam.inference.sampler.noise import PseudoObservations
from bayes_kfam.inference.sampler.roots import KernelRoot, TriangularRoot
from bayes_kfam.inference.sampler.space import LatentPrior
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Position, Whitening

#: The most sites for each pivot at which this is the quicker way.
_SITES_PER_PIVOT = 1.5
#: The largest ratio of θ's prior variance to a site's error variance. Rounding in C begins to show
#: in the draws at some ten thousand times this, which leaves room for the posterior's tails.
_MOST_PRECISE = 1e8


def suits_marginal(data: PseudoObservations, prior: LatentPrior, noise: Array) -> bool:
    """Whether a `MarginalWhitening` is quicker, and accurate about this η and noise block's u.

    The pseudo-observations must be exactly normal, with no shifts.
    """
    problem, root = data.space.problem, prior.roots[0]
    if problem.is_sparse or not isinstance(root, KernelRoot):
        return False
    term = problem.terms[0]
    variance = root.mean_variance + term.intercept * term.intercept_unit**2
    is_accurate = variance * data.scaled(prior, noise)[0].max() <= _MOST_PRECISE
    return bool(is_accurate) and len(problem.sites) <= _SITES_PER_PIVOT * term.rank


class MarginalWhitening(Whitening):
    """The map from z = (z₁, z₂) to u. Its factor of C has the sites at the pivots first."""

    def __init__(
        self,
        approximation: GaussianApproximation,
        prior: LatentPrior,
        noise_z: Array | None = None,
        u: Array | None = None,
    ) -> None:
        super().__init__(approximation, prior, noise_z, u)
        self._data = data = cast(PseudoObservations, approximation.main)
        self._root = cast(KernelRoot, prior.roots[0])
        self._order, self._others, self._design = data.space.pivots_first
        self._precisions, self._by_log_scale = data.scaled(prior, self.noise_u)
        self._factor = cholesky(self._covariance().T, clean=False)

    def _covariance(self) -> Array:
        """The lower triangle of C."""
        term, covariance = self._data.space.problem.terms[0], self._root.covariance()
        order, others, rank = self._order, self._others, term.rank
        if len(others):
            covariance, own = np.zeros((len(order),) * 2, order="F"), covariance
            covariance[rank:, :rank] = across = blas.dsymm(1.0, own, others.T, lower=1).T
            covariance[:rank, :rank], covariance[rank:, rank:] = own, across @ others.T
        covariance += term.intercept * term.intercept_unit**2
        covariance.T.reshape(-1)[:: len(order) + 1] += 1 / self._precisions[order]
        return covariance

    def _solved(self, vector: Array) -> Array:
        """C⁻¹ times a vector, with the sites in their own order."""
        result = np.empty(len(vector))
        result[self._order] = solve(self._factor, vector[self._order])
        return result

    def _latents(self, first: Array) -> Latents:
        """θ, given the first latent at the sites less its prior mean."""
        design, (mean, level) = self._data.space.linear.dense_designs[1], self.prior.means
        return [mean + first[:, None], level + design @ self.noise_u[:, None]]

    @property
    def size(self) -> int:
        return sum(self._design.shape)

    @cached_property
    def log_volume(self) -> float:
        """As for a `Whitening`. The main block's part is −½ log(det C ∏ p)."""
        main = -np.log(self._factor.diagonal()).sum() - np.log(self._precisions).sum() / 2
        return main + (self.noise.log_volume(self.prior) if self.noise else 0.0)

    @cached_property
    def log_marginal(self) -> float:
        """The log density of η and any noise block's z, for the `normal` family.

        The log likelihood is its value at θ = t less Σ p (θ − t)² / 2, whose exponential has the
        prior mean exp(−tᵀ C⁻¹ t / 2) / √(det C ∏ p).
        """
        targets, prior = self._data.targets, self.prior
        whitened = blas.dtrsv(self._factor, targets[self._order], lower=1)
        value = prior.log_density + self._data.space.linear.likelihood(self._latents(targets))[0]
        value += self.log_volume - whitened @ whitened / 2
        if self.noise:
            weights = prior.roots[1].whiten(self.noise_u[None])[0]
            value -= weights @ weights / 2
        return value if value < np.inf else -np.inf

    def colour(self, z: Array) -> Array:
        """The whole of u, by Matheron's rule."""
        root, design = self._root, self._design
        from_prior = root.colour(z[None, : design.shape[1]])[0]
        drawn = design @ from_prior + z[len(from_prior) :] / np.sqrt(self._precisions)
        weights = root.transposed_times(self._solved(self._data.targets - drawn)[None] @ design)
        return np.append(from_prior + root.colour(weights), self.noise_u)

    def position(self, z: Array) -> "MarginalPosition":
        self._root.factorise()  # so that a failure rejects the move, though its test needs no L
        return MarginalPosition(self, z)

    def located(self, u: Array) -> "MarginalPosition":
        """One of the many positions with this u. Its z is no draw, and must be renewed first."""
        own = u[: self._design.shape[1]]
        errors = (self._data.targets - self._design @ own) * np.sqrt(self._precisions)
        return self.position(np.append(self._root.whiten(own[None]), errors))

    def kernel_slopes(self) -> tuple[Array, Array]:
        """The lower triangle of twice the gradient in K, and each site's leverage.

        Twice the gradient in C is C⁻¹ t tᵀ C⁻¹ − C⁻¹ (Rasmussen and Williams 2006, equation 5.9).
        """
        order, others, inverse = self._order, self._others, TriangularRoot(self._factor).precision()
        leverages, rank = np.empty(len(order)), others.shape[1]
        leverages[order] = 1 - inverse.diagonal() / self._precisions[order]

        whole = blas.dsyrk(1.0, self._alpha[order, None], -1.0, inverse, lower=1, overwrite_c=1)
        twice = whole[:rank, :rank]
        if len(others):
            half = blas.dsymm(0.5, whole[rank:, rank:], others, 1.0, whole[rank:, :rank], lower=1)
            twice = blas.dsyr2k(1.0, others, half, 1.0, twice, trans=1, lower=1)
        return twice, leverages

    def slopes(self) -> tuple[dict[int, Array], QuadraticSlopes, Latents]:
        """The main block's part of the gradient, in the form that `gradient.py` carries on."""
        data, (twice, leverages) = self._data, self.kernel_slopes()
        theta = self._latents(data.targets - self._alpha / self._precisions)
        through_precisions = QuadraticSlopes(by_noise=-leverages / 2 * self._by_log_scale)
        return {0: twice}, through_precisions, data.space.linear.likelihood(theta)[1]

    @cached_property
    def _alpha(self) -> Array:
        """C⁻¹ t."""
        return self._solved(self._data.targets)


class MarginalPosition(Position):
    """A position whose z is standard normal and independent of all else, given a `log_marginal`."""

    @property
    def log_density(self) -> float:
        return cast(MarginalWhitening, self.whitening).log_marginal - float(self.z @ self.z) / 2
