"""Student's errors as a scale mixture of normals, and an approximation to the mixing variables.

A t error is normal with the precision λ / s², for a mixing variable λ that is Gamma(ν / 2, ν / 2)
(West 1984). Given every row's λ the posterior of θ is exactly normal. With the row's weight w, and
q its squared error over s², λ given θ is

    Gamma(w (ν + 1) / 2, w (ν + q) / 2).

Laplace's approximation takes each row for either signal or an outlier, and can miss most of the
evidence where many may be either. Expectation propagation (Minka 2001) averages over both. It
stands a normal error with a precision p in for each row's. The other rows then predict that row
with an error e and a variance v, and with P = w λ / s², its λ has the posterior

    Gamma(w (ν + 1) / 2, w ν / 2) × exp(−e² P k / 2) √k,    k = 1 / (1 + v P).

The next p is E[P k] / E[k], which gives θ the right mean at the row. The variance is not matched,
since that would make an outlier's p negative (Jylänki, Vanhatalo and Vehtari 2011).
"""

from typing import NamedTuple, Self, TypeGuard, cast

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, softmax
from bayes_kfam.inference.sampler.blocks import Block
from bayes_kfam.inference.sampler.noise import NoiseScaling, PseudoObservations, can_follow_noise
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import TriangularRoot
from bayes_kfam.inference.sampler.space import LatentPrior, Space
from bayes_kfam.inference.sampler.sparse import SparsePseudoObservations
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening

#: The bins of λ's prior quantile, evenly spaced in its normal score. The lowest are for outliers.
_SCORES = np.linspace(-9, 5, 95)
_EDGES = np.array([0, *special.ndtr(_SCORES[1:-1]), 1])
_MIDDLES = special.ndtr((_SCORES[1:] + _SCORES[:-1]) / 2)
#: The prior's share in each row's histogram, so that no bin is empty.
_PRIOR_SHARE = 1e-3
#: The most sweeps of expectation propagation, and the change in every log p at which they end.
_SWEEPS, _SETTLED = 30, 0.02
#: The share of that change which a sweep makes. With all of it, neighbours could take turns.
_DAMPING = 0.7


def is_scale_mixture(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether the errors are Student's, and G is cheap to form for each λ.

    A scale that varies must have no sparse parts beside it.
    """
    return (
        can_follow_noise(space)
        and space.problem.family.has_student_errors
        and not (space.problem.terms[1].rank and space.problem.is_sparse)
    )


def can_propagate(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether it is a scale mixture with a constant scale and no sparse parts."""
    return is_scale_mixture(space) and not (space.problem.terms[1].rank or space.problem.is_sparse)


class Gamma(NamedTuple):
    """A gamma distribution for each row."""

    shape: Array
    rate: Array

    def log_density(self, x: Array) -> Array:
        """That of each entry of x (..., rows)."""
        terms = self.shape * np.log(self.rate * x) - self.rate * x - special.gammaln(self.shape)
        return terms - np.log(x)

    def scores_of(self, x: Array) -> Array:
        """The normal score of each x's quantile. Far out in a tail, rounding makes it infinite."""
        return special.ndtri(special.gammainc(self.shape, self.rate * x))

    def at_scores(self, scores: Array | float) -> Array:
        """The inverse of `scores_of`."""
        return special.gammaincinv(self.shape, special.ndtr(scores)) / self.rate


class Errors(NamedTuple):
    """Student's errors at one η: ν, s², and each row's weight and y less its prior mean."""

    space: ProblemSpace
    freedom: Array
    variance: Array
    #: The share of s² that is the exponential of its latent. The rest is the family's floor.
    share: Array
    weights: Array
    targets: Array

    @classmethod
    def at(cls, space: ProblemSpace, prior: LatentPrior, noise: Array | None = None) -> Self:
        """At the prior's η and, if the scale varies, its latent's part of u."""
        data, (mean, latent, log_freedom) = space.problem.data, map(np.ravel, prior.means)
        if noise is not None and noise.size:
            latent = latent + space.linear.dense_designs[1] @ noise
        weights = data.weighted(np.ones(len(data)))
        variance = np.exp(latent) + space.problem.family.noise_floor
        share = np.exp(latent) / variance
        return cls(space, np.exp(log_freedom / 2), variance, share, weights, data.y - mean)

    @property
    def mixing_prior(self) -> Gamma:
        """The prior of λ. A weight under 1 widens it, as it does the posterior."""
        shape = np.minimum(self.weights, 1) * self.freedom / 2
        return Gamma(shape, shape)

    def residuals(self, u: Array) -> Array:
        """Each row's y less its θ."""
        return self.targets - self.space.linear.designs[0] @ u[self.space.places[0][0]]

    def mixing_posterior(self, residuals: Array | float) -> Gamma:
        """The distribution of λ given θ."""
        squares = residuals**2 / self.variance
        return Gamma(*(self.weights * (self.freedom + extra) / 2 for extra in (1, squares)))

    def log_joint(self, residuals: Array, mixing: Array) -> Array:
        """The log density of each row's y and its λ's prior quantile, less terms free of ν."""
        half, squares = self.freedom / 2, residuals**2 / self.variance
        student = special.gammaln(half + 0.5) - special.gammaln(half) - np.log(half) / 2
        student = student - (half + 0.5) * np.log1p(squares / self.freedom)
        given_theta = self.mixing_posterior(residuals).log_density(mixing)
        return self.weights * student + given_theta - self.mixing_prior.log_density(mixing)

    def given(self, mixing: Array) -> PseudoObservations:
        """The normal errors with these λ."""
        space, scaling = self.space, NoiseScaling.over_variance()
        kind = SparsePseudoObservations if space.problem.is_sparse else PseudoObservations
        precisions = self.weights * mixing * self.share
        return kind(space, Block.of(space, [0]), self.targets, 0 * mixing, precisions, scaling)


class QuantileHistograms(NamedTuple):
    """For each row, a distribution of its λ's prior quantile. It is uniform within each bin."""

    #: The distribution function at the bins' edges, with shape (edges, rows).
    cumulative: Array

    @classmethod
    def of(cls, probabilities: Array) -> Self:
        """From those of the bins, with shape (bins, rows)."""
        shares = (1 - _PRIOR_SHARE) * probabilities + _PRIOR_SHARE * np.diff(_EDGES)[:, None]
        return cls(np.vstack([np.zeros(shares.shape[1]), shares.cumsum(axis=0)]))

    def cdf(self, quantiles: Array) -> tuple[Array, Array]:
        """Each row's distribution function at its quantile, and its log density there."""
        bins = _EDGES[1:-1].searchsorted(quantiles)
        start, density = self._in(bins)
        return start + density * (quantiles - _EDGES[bins]), np.log(density)

    def ppf(self, probabilities: Array) -> tuple[Array, Array]:
        """The inverse of `cdf`, and the log densities there."""
        bins = np.sum(self.cumulative[1:-1] < probabilities, axis=0)
        start, density = self._in(bins)
        return _EDGES[bins] + (probabilities - start) / density, np.log(density)

    def _in(self, bins: Array) -> tuple[Array, Array]:
        """The distribution function at the start of each row's bin, and the density within it."""
        start, end = np.take_along_axis(self.cumulative, np.array([bins, bins + 1]), axis=0)
        return start, (end - start) / np.diff(_EDGES)[bins]


class Propagation(NamedTuple):
    """The state of expectation propagation at one η, for a model that `can_propagate`."""

    #: Each row's p, as the λ that gives it: those that were used, and those for the next sweep.
    mixing: Array
    next_mixing: Array
    #: The posterior mean, and each row's e.
    u: Array
    left_out_errors: Array
    #: Of each bin of λ's prior quantile, with shape (bins, rows).
    probabilities: Array
    #: The log evidence plus the log prior of η, up to a constant.
    log_density: float

    @classmethod
    def settled(cls, space: ProblemSpace, prior: LatentPrior, mixing: Array | None = None) -> Self:
        """After sweeps from these λ, or from normal errors. It may raise LinAlgError."""
        mixing = np.ones(len(space.problem.data)) if mixing is None else mixing
        for _ in range(_SWEEPS):
            state = cls.swept(space, prior, mixing)
            if not abs(change := np.log(state.next_mixing / mixing)).max() > _SETTLED:
                break
            mixing = mixing * np.exp(_DAMPING * change)
        return state

    @classmethod
    @np.errstate(all="ignore")
    def swept(cls, space: ProblemSpace, prior: LatentPrior, mixing: Array) -> Self:
        """One sweep over all the rows at once."""
        errors = Errors.at(space, prior)
        centre = Whitening(GaussianApproximation(space, errors.given(mixing)), prior).centre()
        unit, root = errors.weights / errors.variance, centre.whitening.main.root
        spread = (cast(TriangularRoot, root).pull(space.linear.dense_designs[0]) ** 2).sum(axis=1)
        kept = (1 - unit * mixing * spread).clip(1e-12)  # one less the leverage
        residuals = errors.residuals(centre.u)
        e, v = residuals / kept, spread / kept

        own, at_zero = errors.mixing_prior, errors.mixing_posterior(0.0)
        shapes, which = np.unique(own.shape, return_inverse=True)
        grid = (special.gammaincinv(shapes, _MIDDLES[:, None]) / shapes)[:, which]
        ratios = at_zero.log_density(grid) - own.log_density(grid)
        k = 1 / (1 + v * unit * grid)
        logs = ratios + np.log(np.diff(_EDGES))[:, None]
        tilted = logs + (np.log(k) - e**2 * unit * grid * k) / 2
        probabilities = softmax(tilted.T).T

        # The density at the mean, with each row's own likelihood there replaced by its average.
        at_mean = -at_zero.shape * np.log1p(residuals**2 / errors.variance / errors.freedom)
        averages = special.logsumexp(tilted, axis=0) - special.logsumexp(logs, axis=0)
        averages += (unit * mixing * residuals * (e - residuals) - np.log(kept)) / 2
        log_density = centre.log_density + float(np.sum(averages - at_mean))
        weights = probabilities * k
        following = (weights * grid).sum(axis=0) / weights.sum(axis=0)
        return cls(mixing, following, centre.u, e, probabilities, log_density)
