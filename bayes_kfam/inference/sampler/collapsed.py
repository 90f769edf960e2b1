"""Coordinates for Student's errors in which the latent function θ is integrated out exactly.

Given the mixing variables λ of `mixing.py` the errors are normal, and so is θ's posterior. Holding
all the λ fixed would pin ν down. So each is held as its normal score Φ⁻¹(F(λ)), where F is its
prior, or a stand-in for that under weights. This is a non-centred parametrisation
(Papaspiliopoulos, Roberts and Sköld 2007). The scores join any noise block's z, so that the moves
of a `normal` model with varying noise serve here too, and the main z is exactly standard normal.

The gradient follows from Fisher's identity: that of the log marginal density is the mean, over θ's
posterior, of that of the log joint density. The latter is linear in each row's squared error, whose
mean is the squared residual plus θ's variance there.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self, TypeGuard, cast

import numpy as np

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.sampler.marginal import (
    MarginalPosition,
    MarginalWhitening,
    suits_marginal,
)
from bayes_kfam.inference.sampler.mixing import Errors, is_scale_mixture
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import Draw, LatentPrior, Space
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Position, Whitening

#: The step in log ν of a forward difference. F has no closed derivative in its shape.
_STEP = 1e-5
#: The range of a score that is guessed from u. Within it, the quantile is distinct from 0 and 1.
_GUESSES = -37.0, 8.0
#: The most draws from which the scores' moments are estimated. Each costs a kernel matrix.
_MOST_DRAWS = 60
#: The least weight of a row. The λ of a lighter one may round to zero, which has no score, and
#: chains that hold the scores would favour values of ν at which that happens less.
_LEAST_WEIGHT = 0.05


def can_collapse(space: Space) -> TypeGuard[ProblemSpace]:
    """Whether a chain can keep the scores of Student's errors from one move to the next."""
    if not is_scale_mixture(space):
        return False
    data = space.problem.data
    return bool(data.weighted(np.ones(len(data))).min() >= _LEAST_WEIGHT)


class GivenMixing(GaussianApproximation):
    """An approximation of which only the noise block is used, since the rest is exact given λ."""

    @property
    def is_exact(self) -> bool:
        return True

    @property
    def score_count(self) -> int:
        return len(cast(ProblemSpace, self.space).problem.data)


class CollapsedWhitening(Whitening):
    """The map from z to u at one η and λ. `noise_z` holds the `scores`, then any noise block's z.

    u does not determine λ. Scores that are taken from a u are only a guess, which a chain must
    replace by a draw, as in `scale_mixture.py`, before any other move.
    """

    def __init__(
        self,
        approximation: GaussianApproximation,
        prior: LatentPrior,
        noise_z: Array | None = None,
        u: Array | None = None,
    ) -> None:
        space = cast(ProblemSpace, approximation.space)
        rows = len(space.problem.data)
        super().__init__(approximation, prior, None if noise_z is None else noise_z[rows:], u)
        self.errors = errors = Errors.at(space, prior, self.noise_u)
        if noise_z is None:
            guess = np.zeros(rows) if u is None else _scores_given(errors, u, 0.0)
            noise_z = np.append(guess, self.noise_z)
        self.noise_z, self.scores = noise_z, noise_z[:rows]

    @cached_property
    def mixing(self) -> Array:
        """λ."""
        return self.errors.mixing_prior.at_scores(self.scores)

    @cached_property
    def normal(self) -> Whitening:
        """The map for normal errors with these λ. Its z is the first part of this one's."""
        exact = self.errors.given(self.mixing)
        kind = MarginalWhitening if suits_marginal(exact, self.prior, self.noise_u) else Whitening
        approximation = GaussianApproximation(self.space, exact, self.approximation.noise)
        return kind(approximation, self.prior, self.noise_z[len(self.scores) :])

    @cached_property
    def mean(self) -> Position:
        """The posterior mean of u, as a position of the `normal` map."""
        return self.normal.centre()

    @cached_property
    def log_marginal(self) -> float:
        """The log density of η and `noise_z`.

        The main z is independent of them, so this is the joint density at z = 0: that of η and θ,
        times that of the scores given θ.
        """
        errors, mixing = self.errors, self.mixing
        given_theta = errors.mixing_posterior(errors.residuals(self.mean.u)).log_density(mixing)
        value = self.mean.log_density - self.scores @ self.scores / 2
        value += np.sum(given_theta - errors.mixing_prior.log_density(mixing))
        return value if value < np.inf else -np.inf

    @property
    def size(self) -> int:
        return len(self.scores) + self.approximation.main.block.shape[1]

    def colour(self, z: Array) -> Array:
        return self.normal.colour(z[: self.normal.size])

    def position(self, z: Array) -> MarginalPosition:
        return MarginalPosition(self, z)

    def located(self, u: Array) -> MarginalPosition:
        z = self.normal.located(u).z
        return self.position(np.pad(z, (0, self.size - len(z))))

    def with_same_noise(
        self, approximation: GaussianApproximation, prior: LatentPrior, u: Array
    ) -> Self:
        noise_z = Whitening(approximation, prior, u=u).noise_z
        return type(self)(approximation, prior, np.append(self.scores, noise_z))

    def slopes(self, leverages: Array) -> tuple[Latents, Array]:
        """The gradients of `log_marginal` in the latents for the scale and ν, and in the scores.

        A row's leverage is θ's posterior variance there times its error's precision. The list
        begins with zeros for the first latent, which is integrated out.
        """
        errors, mixing, scores = self.errors, self.mixing, self.scores
        variances = leverages * errors.variance / (errors.weights * mixing)
        rms_errors = np.sqrt(errors.residuals(self.mean.u) ** 2 + variances)
        by_log_variance = errors.weights * (mixing * rms_errors**2 / errors.variance - 1) / 2

        other = errors._replace(freedom=errors.freedom * math.exp(_STEP))
        by_log_freedom = other.log_joint(rms_errors, other.mixing_prior.at_scores(scores))
        by_log_freedom = (by_log_freedom - errors.log_joint(rms_errors, mixing)) / _STEP

        own, given_theta = errors.mixing_prior, errors.mixing_posterior(rms_errors)
        by_mixing = (given_theta.shape - own.shape) / mixing - (given_theta.rate - own.rate)
        stretch = np.exp(-(scores**2) / 2 - own.log_density(mixing)) / math.sqrt(2 * math.pi)
        by_theta = (
            0 * mixing,
            errors.share * by_log_variance,
            by_log_freedom / 2,
        )  # the last latent is log ν²
        return [each[:, None] for each in by_theta], by_mixing * stretch - scores


def score_moments(space: ProblemSpace, draws: Sequence[Draw]) -> tuple[Array, Array]:
    """Roughly each score's posterior mean and sd, by the law of total variance over draws of θ."""
    sides = []
    for draw in (draws[i] for i in spread_indices(len(draws), _MOST_DRAWS)):
        errors = Errors.at(space, space.prior(draw.point), draw.u[space.places[1][0]])
        sides.append([_scores_given(errors, draw.u, side) for side in (-1, 1)])
    middles, widths = np.mean(sides, axis=1), np.ptp(sides, axis=1) / 2
    return middles.mean(axis=0), np.sqrt(middles.var(axis=0) + np.mean(widths**2, axis=0) + 1e-4)


def _scores_given(errors: Errors, u: Array, own_score: float) -> Array:
    """The scores of the λ that have this normal score in their distribution given u."""
    mixing = errors.mixing_posterior(errors.residuals(u)).at_scores(own_score)
    return errors.mixing_prior.scores_of(mixing).clip(*_GUESSES)
