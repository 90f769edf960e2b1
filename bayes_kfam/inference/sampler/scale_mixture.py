"""A move for Student's errors that integrates the latent function out, by their scale mixture.

Where θ can follow a lone row, that row is either signal or an outlier, and no one Gaussian fits
its posterior. But a t error is normal with the precision λ / s², for a mixing variable λ that is
Gamma(ν / 2, ν / 2) (West 1984). Given every row's λ the posterior of θ is exactly normal. With the
row's weight w, and q its squared error over s², λ given θ is

    Gamma(w (ν + 1) / 2, w (ν + q) / 2).

The move draws λ, steps in η with θ integrated out, and then draws θ afresh. So many λ would pin ν
down. The steps therefore keep each one's quantile in its prior, which is a non-centred
parametrisation (Papaspiliopoulos, Roberts and Sköld 2007).

Where θ can follow either of two rows but not both, as `rival_rows.py` finds, a further step
exchanges their quantiles. That makes the other row the outlier.
"""

from contextlib import suppress
from typing import NamedTuple, Self, TypeGuard, cast

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.blocks import Block
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.marginal import MarginalWhitening, suits_marginal
from bayes_kfam.inference.sampler.noise import NoiseScaling, PseudoObservations, can_follow_noise
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import LatentPrior, Space
from bayes_kfam.inference.sampler.sparse import SparsePseudoObservations
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Position, Whitening

#: The steps in η for each draw of λ. Each costs a factorisation, and the move two more.
_STEPS = 3
#: The range of their Crank–Nicolson angles, from a short step to an independent draw.
_ANGLES = 0.3, np.pi / 2
#: The most pairs of rival rows that are tried for each draw of λ, at a factorisation each.
_EXCHANGES = 2


class Gamma(NamedTuple):
    """A gamma distribution for each row."""

    shape: Array
    rate: Array

    def log_density(self, x: Array) -> float:
        """That of all the rows together."""
        terms = self.shape * np.log(self.rate * x) - self.rate * x - special.gammaln(self.shape)
        return float(np.sum(terms - np.log(x)))


class Errors(NamedTuple):
    """Student's errors at one η: ν, s², and each row's weight and y less its prior mean."""

    freedom: Array
    variance: Array
    weights: Array
    targets: Array

    @classmethod
    def at(cls, space: ProblemSpace, prior: LatentPrior) -> Self:
        """At the prior's η."""
        data, (mean, log_variance, log_freedom) = space.problem.data, map(np.ravel, prior.means)
        weights = data.weighted(np.ones(len(data)))
        return cls(np.exp(log_freedom / 2), np.exp(log_variance), weights, data.y - mean)

    @property
    def prior_shape(self) -> Array:
        """The shape and rate of λ's prior. A weight under 1 widens it, as it does the posterior."""
        return np.minimum(self.weights, 1) * self.freedom / 2

    def mixing_posterior(self, position: Position) -> Gamma:
        """The distribution of λ given the position's θ."""
        design = cast(ProblemSpace, position.whitening.space).linear.designs[0]
        squares = (self.targets - design @ position.u) ** 2 / self.variance
        return Gamma(*(self.weights * (self.freedom + extra) / 2 for extra in (1, squares)))


def is_scale_mixture(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether the errors are Student's with a constant scale, and the move is cheap enough."""
    return (
        can_follow_noise(space)
        and space.problem.family.has_student_errors
        and not space.problem.terms[1].rank
    )


def move_given_mixing(chain: Chain) -> None:
    """Draw λ given θ, try a few exchanges of its quantiles and steps in η, and draw θ."""
    sampler, rng, prior = chain.sampler, chain.rng, chain.position.whitening.prior
    space, mixture = cast(ProblemSpace, sampler.space), sampler.mixture
    errors = Errors.at(space, prior)
    shape, rate = errors.mixing_posterior(chain.position)
    quantiles = special.gammainc(errors.prior_shape, errors.prior_shape * rng.gamma(shape) / rate)
    if not np.all((quantiles > 0) & (quantiles < 1)):  # rounding has lost a λ far out in a tail
        return
    with suppress(np.linalg.LinAlgError):
        whitening, value = _integrated(space, prior, quantiles)
        for pair in rng.permutation(np.array(sampler.rival_rows))[:_EXCHANGES]:
            exchanged = quantiles.copy()
            exchanged[pair] = quantiles[pair[::-1]]
            with suppress(np.linalg.LinAlgError):
                new, new_value = _integrated(space, prior, exchanged)
                if new_value - value > -rng.exponential():
                    whitening, value, quantiles = new, new_value, exchanged
        for angle in rng.uniform(*_ANGLES, _STEPS if prior.point.size else 0):
            point, log_proposal_ratio = mixture.step(whitening.prior.point, angle, rng)
            with suppress(np.linalg.LinAlgError):
                new, new_value = _integrated(space, space.prior(point), quantiles)
                if new_value - value - log_proposal_ratio > -rng.exponential():
                    whitening, value = new, new_value
        u = whitening.position(rng.standard_normal(whitening.size)).u
        chain.position = sampler.whitening(whitening.prior, u=u).located(u)


def _integrated(
    space: ProblemSpace, prior: LatentPrior, quantiles: Array
) -> tuple[Whitening, float]:
    """The normal posterior of u given λ's `quantiles`, and the log density of those and η.

    Under that posterior z is independent of both, so their density is the joint one at z = 0.
    """
    errors = Errors.at(space, prior)
    shape = errors.prior_shape
    mixing = special.gammaincinv(shape, quantiles) / shape
    kind = SparsePseudoObservations if space.problem.is_sparse else PseudoObservations
    precisions, over_variance = errors.weights * mixing, NoiseScaling.over_variance()
    exact = kind(space, Block.of(space, [0]), errors.targets, 0 * mixing, precisions, over_variance)
    whitening = MarginalWhitening if suits_marginal(exact, prior, np.empty(0)) else Whitening
    centre = whitening(GaussianApproximation(space, exact), prior).centre()
    value = centre.log_density + errors.mixing_posterior(centre).log_density(mixing)
    return centre.whitening, value - Gamma(shape, shape).log_density(mixing)
