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
from bayes_kfam.inference.sampler.mixture import StudentMixture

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
