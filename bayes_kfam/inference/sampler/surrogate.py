"""A quick estimate of the log posterior of the hyperparameters η, which guides their proposals.

A mixture q that is fitted to a few hundred correlated draws misses curved ridges and tails, in
which a chain then sticks. But each proposal, accepted or not, measures a difference in the log
posterior. Bayesian linear regression on those differences estimates it, up to a constant, as

    a quadratic + a spline in each entry of η + a Gaussian process in all of them.

The splines learn that the likelihood levels off once a length scale is long or a variance small,
which is what gives the posterior its long tails. Rasmussen (2003) guides a sampler likewise. The
estimate only steers the proposals, so an error in it costs speed and never accuracy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.inference.sampler.mixture import StudentMixture, pick

#: The latest trials that are fitted. More average out their noise, and date from a worse sampler.
_MOST_TRIALS = 2000
#: The Gaussian process's inducing points. More follow finer detail, and make each use slower.
_CENTRES = 150
#: Its squared length scale for each entry of η, in the proposals' sds.
_SQUARED_LENGTH = 2.0
#: The splines' knots, in the proposals' sds.
_KNOTS = np.arange(-2.0, 3.0)
#: The prior sds of the Gaussian process, of each second-order coefficient, and of each slope.
_PROCESS_SD, _CURVATURE_SD, _SLOPE_SD = 5.0, 0.12, 2.0
#: A trial's error has an sd that grows by this share of its value at zero for each unit of gain.
_ERROR_GROWTH = 0.3
#: The range of a candidate's log weight. A wider one corrects more, and lets an error trap a chain.
_RANGE = -3.0, 3.5
#: The candidates in a pool. More follow the surrogate further into the mixture's tails.
_CANDIDATES = 200
#: The jumps that one pool serves. More share the cost of its weights, and repeat more proposals.
_USES = 14


def trial(old: Array, new: Array, gain: float) -> Array:
    """A proposal of η as one vector, with its `gain` in the log density at the same z."""
    return np.concatenate([old, new, [gain]])


class Surrogate:
    """The estimate from these trials. Its mean over the chains is that of the mixture's log q."""

    def __init__(self, mixture: StudentMixture, trials: Sequence[Array]) -> None:
        self.trials = np.array(trials[-_MOST_TRIALS:])
        (old, new), gains = np.split(self.trials[:, :-1], 2, axis=1), self.trials[:, -1]
        size = new.shape[1]
        spread = np.cov(new.T) + 1e-9 * np.eye(size)
        self._mean, self._sds = old.mean(axis=0), np.sqrt(spread.diagonal())
        self._whitening = np.linalg.inv(np.linalg.cholesky(spread)).T
        self._centres = (new[spread_indices(len(new), _CENTRES)] - self._mean) @ self._whitening
        self._pairs = np.triu_indices(size)

        (at_new, normal_new), (at_old, normal_old) = self._features(new), self._features(old)
        prior = block_diag(
            (self._bumps(self._centres) + 1e-6 * np.eye(len(self._centres))) / _PROCESS_SD**2,
            np.eye(len(self._pairs[0])) / _CURVATURE_SD**2,
            np.eye(size * (1 + len(_KNOTS))) / _SLOPE_SD**2,
        )
        self._weights = _robust_fit(at_new - at_old, gains, normal_new - normal_old, prior)
        self._offset = np.mean(mixture.log_densities(old) - normal_old - at_old @ self._weights)

    def _bumps(self, whitened: Array) -> Array:
        squares = cdist(whitened, self._centres, "sqeuclidean")
        return np.exp(-squares / (2 * _SQUARED_LENGTH * whitened.shape[1]))

    def _features(self, points: Array) -> tuple[Array, Array]:
        """The regression's features, and its prior mean, which is a normal's log density."""
        whitened = (centred := points - self._mean) @ self._whitening
        products = whitened[:, self._pairs[0]] * whitened[:, self._pairs[1]]
        hinges = np.logaddexp(0, 2 * ((centred / self._sds)[..., None] - _KNOTS)) / 2
        parts = self._bumps(whitened), products, whitened, hinges.reshape(len(points), -1)
        return np.concatenate(parts, axis=1), -np.vecdot(whitened, whitened) / 2

    def __call__(self, points: Array) -> Array:
        """The estimate at each of the points (n, η)."""
        features, normal = self._features(points)
        return normal + features @ self._weights + self._offset


def _robust_fit(design: Array, gains: Array, expected: Array, precision: Array) -> Array:
    """The coefficients of gains − expected on the design, given their prior `precision`.

    It is two steps of iteratively reweighted least squares, for Student's errors with 4 degrees of
    freedom. Their scale is estimated, since it depends on how good the Gaussian approximation is.
    """

    def fit(variances: Array) -> Array:
        weighted = design.T / variances
        return np.linalg.solve(weighted @ design + precision, weighted @ (gains - expected))

    fitted = expected + design @ fit(0.5 + 0.5 * (_ERROR_GROWTH * gains) ** 2)
    squares, shape = (gains - fitted) ** 2, 1 + (_ERROR_GROWTH * fitted) ** 2
    scale = max(4 * np.median(squares / shape), 0.1)  # residuals understate the errors
    return fit((4 * scale * shape + squares) / 5)


class Candidate(NamedTuple):
    """A point of η, with the mixture's log density there and its weight in a pool."""

    point: Array
    log_density: float
    weight: float


class Pool:
    """Independent draws from the mixture q, with weights w = surrogate / q, for a few jumps in η.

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
        self._points = mixture.draw(_CANDIDATES, rng)
        self._logs, self._weights = self._logs_and_weights(self._points)
        #: Where the chain was last seen, which it often has not left.
        self._here = Candidate(np.empty(0), np.nan, np.nan)

    def _logs_and_weights(self, points: Array) -> tuple[Array, Array]:
        logs = self._mixture.log_densities(points)
        if not self._surrogate:
            return logs, np.ones(len(points))
        return logs, np.exp(np.clip(self._surrogate(points) - logs, *_RANGE))

    def propose(self, old: Array, rng: np.random.Generator) -> tuple[int, Array, float]:
        """A candidate's index and point, and the log of its proposal density over `old`'s."""
        self.uses_left -= 1
        if not np.array_equal(old, self._here.point):
            (log_density,), (weight,) = self._logs_and_weights(old[None])
            self._here = Candidate(old, log_density, weight)
        new = self._candidate(chosen := pick(self._weights, rng))
        others = self._weights.sum() - new.weight
        to, back = (c.log_density - math.log1p(others / c.weight) for c in (new, self._here))
        return chosen, new.point, to - back

    def exchange(self, chosen: int) -> None:
        """Put the old point in the place of the candidate that was just accepted."""
        new = self._candidate(chosen)
        self._points[chosen], self._logs[chosen], self._weights[chosen] = self._here
        self._here = new

    def _candidate(self, index: int) -> Candidate:
        return Candidate(self._points[index].copy(), self._logs[index], self._weights[index])
