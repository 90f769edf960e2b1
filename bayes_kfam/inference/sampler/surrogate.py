"""A quick estimate of how the posterior of the hyperparameters η departs from their proposal.

A mixture q that is fitted to a few hundred correlated draws misses curved ridges and tails, in
which a chain then sticks. But each proposal, accepted or not, measures a difference in the log
posterior. Gaussian process regression on those differences estimates

    r(η) = log posterior(η) − log q(η),

up to a constant. Rasmussen (2003) guides a sampler likewise. It only steers the proposals, so an
error in it costs speed and never accuracy. Too low an estimate costs far more than too high a one,
since that is what makes a chain stick, so it is raised by its own posterior sd.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.inference.sampler.mixture import StudentMixture, pick

#: The latest trials that are fitted. More average out their noise, and date from a worse sampler.
_MOST_TRIALS = 1500
#: The regression's inducing points. More follow finer detail, and make each use slower.
_CENTRES = 150
#: r's prior sd, and its squared length scale for each entry of η, in the proposals' sds.
_AMPLITUDE, _SQUARED_LENGTH = 8.0, 2.0
#: A trial's error has a variance of 1, and an sd of this share of its gain as well. So hopeless
#: proposals count for little.
_RELATIVE_ERROR = 0.25
#: The range of r about its mean. A wider one corrects more, and lets an error trap a chain.
_RANGE = -2.0, 4.0
#: The candidates in a pool. More follow the surrogate further into the mixture's tails.
_CANDIDATES = 200
#: The jumps that one pool serves. More share the cost of its weights, and repeat more proposals.
_USES = 10


class Trial(NamedTuple):
    """A proposal of η, with the `gain` in the log density at the same whitened latents."""

    old: Array
    new: Array
    gain: float


class Surrogate:
    """r, for this mixture and these trials."""

    def __init__(self, mixture: StudentMixture, trials: Sequence[Trial]) -> None:
        self.trials = trials[-_MOST_TRIALS:]
        old, new, gains = map(np.array, zip(*self.trials, strict=True))
        size = new.shape[1]
        spread = np.cov(new.T) + 1e-9 * np.eye(size)
        self._scaling = np.linalg.inv(np.linalg.cholesky(_SQUARED_LENGTH * size * spread)).T
        centres = new[spread_indices(len(new), _CENTRES)]
        self._centres = centres @ self._scaling

        design = self._features(new) - (at_old := self._features(old))
        weighted = design.T / (1 + (_RELATIVE_ERROR * gains) ** 2)
        prior = (self._features(centres) + 1e-6 * np.eye(len(centres))) / _AMPLITUDE**2
        targets = gains - mixture.log_densities(new) + mixture.log_densities(old)
        self._root = np.linalg.inv(np.linalg.cholesky(weighted @ design + prior)).T
        self._weights = self._root @ (self._root.T @ (weighted @ targets))
        self._usual = at_old.mean(axis=0)

    def _features(self, points: Array) -> Array:
        return np.exp(-cdist(points @ self._scaling, self._centres, "sqeuclidean") / 2)

    def __call__(self, points: Array) -> Array:
        """r at each of the points (n, η), less its mean over the chains, plus its sd."""
        features = self._features(points) - self._usual
        sds = np.linalg.norm(features @ self._root, axis=1)
        return np.clip(features @ self._weights + sds, *_RANGE)


class Proposal(NamedTuple):
    """A candidate `point`, with the log of its proposal density over that of the `old` one."""

    point: Array
    log_ratio: float
    #: The candidate's index in its pool.
    place: int
    old: Array
    old_weight: float


class Pool:
    """Independent draws from the mixture q, with weights w = exp(r), for a few jumps in η.

    This is multiple-try Metropolis with independent candidates (Liu, Liang and Wong 2000). One is
    proposed with a probability in proportion to its w. With W the sum of the others' w, the
    proposal density is in effect q w / (W + w), both at the new point and at the old. If the two
    change places on acceptance, the pool is again a sample from q, and so can serve the next jump.
    With no surrogate the weights are equal, and this is the plain independence proposal.
    """

    def __init__(
        self, mixture: StudentMixture, surrogate: Surrogate | None, rng: np.random.Generator
    ) -> None:
        self._mixture, self._surrogate, self.uses_left = mixture, surrogate, _USES
        self.points = mixture.draw(_CANDIDATES, rng)
        self._weights = self._weights_of(self.points)

    def _weights_of(self, points: Array) -> Array:
        return np.exp(self._surrogate(points)) if self._surrogate else np.ones(len(points))

    def propose(self, old: Array, rng: np.random.Generator) -> Proposal:
        """One of the `points`, for a chain that is at `old`."""
        self.uses_left -= 1
        chosen = pick(self._weights, rng)
        points = np.array([self.points[chosen], old])
        weights = np.append(self._weights[chosen], self._weights_of(old[None]))
        logs = self._mixture.log_densities(points)
        logs -= np.log1p((self._weights.sum() - weights[0]) / weights)
        return Proposal(points[0], logs[0] - logs[1], chosen, old, weights[1])

    def exchange(self, accepted: Proposal) -> None:
        """Put the old point in the place of a candidate that was accepted."""
        self.points[accepted.place] = accepted.old
        self._weights[accepted.place] = accepted.old_weight
