"""A move for Student's errors that integrates the latent function out, by their scale mixture.

Where θ can follow a lone row, that row is either signal or an outlier, and no one Gaussian fits
its posterior. But one does given the mixing variables λ of `mixing.py`. The move draws λ, steps in
η with θ integrated out, and then draws θ afresh. So many λ would pin ν down. The steps therefore
keep each one's quantile in its prior, which is a non-centred parametrisation (Papaspiliopoulos,
Roberts and Sköld 2007).

Another mode of η may have other outliers. A step to it keeps each λ's quantile in its approximate
posterior instead, which is a histogram for each row and mode.

Where θ can follow either of two rows but not both, as `rival_rows.py` finds, a further step
exchanges their quantiles. That makes the other row the outlier.
"""

from contextlib import suppress
from typing import cast

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.marginal import MarginalWhitening, suits_marginal
from bayes_kfam.inference.sampler.mixing import Errors
from bayes_kfam.inference.sampler.mixture import Proposal
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.space import LatentPrior
from bayes_kfam.inference.sampler.whitening import GaussianApproximation, Whitening

#: The steps in η for each draw of λ. Each costs a factorisation, and the move two more.
_STEPS = 3
#: The range of their Crank–Nicolson angles, from a short step to an independent draw.
_ANGLES = 0.3, np.pi / 2
#: The most pairs of rival rows that are tried for each draw of λ, at a factorisation each.
_EXCHANGES = 2
#: The proposals of another mode, where there are several. Those that stay in this one are free.
_SWAPS = 6


def move_given_mixing(chain: Chain) -> None:
    """Draw λ given θ, try a few steps in it and in η with θ integrated out, and draw θ."""
    sampler, rng, prior = chain.sampler, chain.rng, chain.position.whitening.prior
    errors, mixture = Errors.at(cast(ProblemSpace, sampler.space), prior), sampler.mixture
    shape, rate = errors.mixing_posterior(errors.residuals(chain.position.u))
    own = errors.mixing_prior
    quantiles = special.gammainc(own.shape, own.rate * rng.gamma(shape) / rate)
    if not np.all((quantiles > 0) & (quantiles < 1)):  # rounding has lost a λ far out in a tail
        return
    with suppress(np.linalg.LinAlgError):
        state = _Collapsed(chain, quantiles)
        for pair in rng.permutation(np.array(sampler.rival_rows))[:_EXCHANGES]:
            state.exchange(pair)
        for angle in rng.uniform(*_ANGLES, _STEPS if prior.point.size else 0):
            state.step(mixture.step(state.point, angle, rng))
        for _ in range(_SWAPS if len(sampler.approximations) > 1 else 0):
            proposal = mixture.swap(state.point, rng)
            if sampler.mode_of(proposal.point) != sampler.mode_of(state.point):
                state.step(proposal)
        u = state.whitening.position(rng.standard_normal(state.whitening.size)).u
        chain.position = sampler.whitening(state.whitening.prior, u=u).located(u)


class _Collapsed:
    """A chain's η and the prior `quantiles` of its λ, with θ integrated out."""

    def __init__(self, chain: Chain, quantiles: Array) -> None:
        self.sampler, self.rng, self.quantiles = chain.sampler, chain.rng, quantiles
        self.whitening, self.value = self._integrated(chain.position.whitening.prior, quantiles)

    @property
    def point(self) -> Array:
        return self.whitening.prior.point

    def exchange(self, pair: Array) -> None:
        """Try to exchange the quantiles of two rows."""
        exchanged = self.quantiles.copy()
        exchanged[pair] = self.quantiles[pair[::-1]]
        self._try(self.whitening.prior, exchanged, 0.0)

    def step(self, proposal: Proposal) -> None:
        """Try another η. If that is in another mode, the quantiles follow their histograms."""
        sampler, quantiles, log_ratio = self.sampler, self.quantiles, proposal.log_ratio
        here, there = sampler.mode_of(self.point), sampler.mode_of(proposal.point)
        with suppress(np.linalg.LinAlgError):
            if here != there and sampler.histograms:
                probabilities, old = sampler.histograms[here].cdf(quantiles)
                quantiles, new = sampler.histograms[there].ppf(probabilities)
                log_ratio += np.sum(new - old)
            self._try(sampler.space.prior(proposal.point), quantiles, log_ratio)

    def _try(self, prior: LatentPrior, quantiles: Array, log_proposal_ratio: float) -> None:
        with suppress(np.linalg.LinAlgError):
            whitening, value = self._integrated(prior, quantiles)
            if value - self.value - log_proposal_ratio > -self.rng.exponential():
                self.whitening, self.value, self.quantiles = whitening, value, quantiles

    def _integrated(self, prior: LatentPrior, quantiles: Array) -> tuple[Whitening, float]:
        """The normal posterior of u given λ's `quantiles`, and the log density of those and η.

        Under that posterior z is independent of both, so their density is the joint one at z = 0.
        """
        errors = Errors.at(space := cast(ProblemSpace, self.sampler.space), prior)
        own = errors.mixing_prior
        exact = errors.given(mixing := special.gammaincinv(own.shape, quantiles) / own.rate)
        whitening = MarginalWhitening if suits_marginal(exact, prior, np.empty(0)) else Whitening
        centre = whitening(GaussianApproximation(space, exact), prior).centre()
        given_theta = errors.mixing_posterior(errors.residuals(centre.u)).log_density(mixing)
        return centre.whitening, centre.log_density + np.sum(given_theta - own.log_density(mixing))
