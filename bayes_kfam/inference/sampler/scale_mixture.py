"""The moves for Student's errors that draw the mixing variables λ of `mixing.py` given θ.

Where θ can follow a lone row, that row is either signal or an outlier, and no one Gaussian fits
its posterior. But one does given λ. So a move draws λ, takes Metropolis steps with θ integrated out
as in `collapsed.py`, and then draws θ afresh.

Another mode of η may have other outliers. A step to it keeps each λ's quantile in its approximate
posterior, which is a histogram for each row and mode, in place of that in its prior.

Where θ can follow either of two rows but not both, as `rival_rows.py` finds, a further step
exchanges their scores. That makes the other row the outlier.
"""

from contextlib import suppress
from typing import cast

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.chain import Chain
from bayes_kfam.inference.sampler.collapsed import CollapsedWhitening
from bayes_kfam.inference.sampler.mixing import Errors
from bayes_kfam.inference.sampler.mixture import Proposal
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.whitening import Position

#: The steps in η for each draw of λ. Each costs a factorisation, and the move two more.
_STEPS = 3
#: The range of their Crank–Nicolson angles, from a short step to an independent draw.
_ANGLES = 0.3, np.pi / 2
#: The most pairs of rival rows that are tried for each draw of λ, at a factorisation each.
_EXCHANGES = 2
#: The proposals of another mode, where there are several. Those that stay in this one are free.
_SWAPS = 6


def redraw_mixing(chain: Chain) -> None:
    """The move for chains in collapsed coordinates, which have other moves for η."""
    with suppress(np.linalg.LinAlgError):
        chain.position = _drawn_given_mixing(chain, steps=0)


def move_given_mixing(chain: Chain) -> None:
    """The move for any other chains, with a few steps in η."""
    with suppress(np.linalg.LinAlgError):
        drawn = _drawn_given_mixing(chain, _STEPS)
        chain.position = chain.sampler.whitening(drawn.whitening.prior, u=drawn.u).located(drawn.u)


def _drawn_given_mixing(chain: Chain, steps: int) -> Position:
    """Draw λ given θ, try steps in it and in η with θ integrated out, and draw θ."""
    sampler, rng, old = chain.sampler, chain.rng, chain.position.whitening
    errors = Errors.at(cast(ProblemSpace, sampler.space), old.prior, old.noise_u)
    shape, rate = errors.mixing_posterior(errors.residuals(chain.position.u))
    if not np.isfinite(scores := errors.mixing_prior.scores_of(rng.gamma(shape) / rate)).all():
        return chain.position
    noise_z = np.append(scores, old.noise_z[old.approximation.score_count :])
    state = _Metropolis(chain, CollapsedWhitening(old.approximation, old.prior, noise_z))
    for pair in rng.permutation(np.array(sampler.rival_rows))[:_EXCHANGES]:
        state.exchange(pair)
    for angle in rng.uniform(*_ANGLES, steps if state.point.size else 0):
        state.step(sampler.mixture.step(state.point, angle, rng))
    for _ in range(_SWAPS if len(sampler.approximations) > 1 else 0):
        proposal = sampler.mixture.swap(state.point, rng)
        if sampler.mode_of(proposal.point) != sampler.mode_of(state.point):
            state.step(proposal)
    return state.whitening.position(rng.standard_normal(state.whitening.size))


class _Metropolis:
    """Steps in a chain's η and the scores of its λ, with θ integrated out."""

    def __init__(self, chain: Chain, whitening: CollapsedWhitening) -> None:
        self.sampler, self.rng, self.whitening = chain.sampler, chain.rng, whitening
        self.value = whitening.log_marginal

    @property
    def point(self) -> Array:
        return self.whitening.prior.point

    def exchange(self, pair: Array) -> None:
        """Try to exchange the scores of two rows."""
        old, noise_z = self.whitening, self.whitening.noise_z.copy()
        noise_z[pair] = old.noise_z[pair[::-1]]
        self._try(CollapsedWhitening(old.approximation, old.prior, noise_z), 0.0)

    def step(self, proposal: Proposal) -> None:
        """Try another η. If that is in another mode, the scores follow any histograms."""
        sampler, noise_z, log_ratio = self.sampler, self.whitening.noise_z, proposal.log_ratio
        here, there = sampler.mode_of(self.point), sampler.mode_of(proposal.point)
        if here != there and sampler.histograms:
            probabilities, old = sampler.histograms[here].cdf(special.ndtr(scores := noise_z))
            quantiles, new = sampler.histograms[there].ppf(probabilities)
            noise_z = special.ndtri(quantiles)
            log_ratio += np.sum(new - old) + (scores @ scores - noise_z @ noise_z) / 2
        with suppress(np.linalg.LinAlgError):
            prior = sampler.space.prior(proposal.point)
            self._try(CollapsedWhitening(sampler.approximations[there], prior, noise_z), log_ratio)

    def _try(self, whitening: CollapsedWhitening, log_proposal_ratio: float) -> None:
        with suppress(np.linalg.LinAlgError):
            if whitening.log_marginal - self.value - log_proposal_ratio > -self.rng.exponential():
                self.whitening, self.value = whitening, whitening.log_marginal
