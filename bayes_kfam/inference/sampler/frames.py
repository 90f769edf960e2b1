"""The posterior in the coordinates (η, z)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.mixture import Mixture
from bayes_kfam.inference.sampler.space import LatentPrior, Space, Visit
from bayes_kfam.inference.sampler.stand_in import StandIn

_FEWEST_REFITTED = 30


@dataclass(frozen=True, eq=False)
class Guide:
    """What the chains share and the warm-up refits: the proposal, and a stand-in for each mode."""

    space: Space
    mixture: Mixture
    stand_ins: list[StandIn]

    def refitted(self, visits: Sequence[Visit], correlation: float) -> "Guide":
        points = np.array([visit.point for visit in visits])
        modes = np.array([self.mixture.locate(point).mode for point in points])
        stand_ins = list(self.stand_ins)
        for mode in np.flatnonzero(np.bincount(modes) >= _FEWEST_REFITTED):
            own = list(itertools.compress(visits, modes == mode))
            stand_ins[mode] = StandIn.fitted(self.space, own)
        worth = (1 - correlation) / (1 + correlation)
        mixture = self.mixture.refitted(points, modes, worth) if points.size else self.mixture
        return Guide(self.space, mixture, stand_ins)


class Frame:
    """Everything that depends on the unconstrained hyperparameters η alone."""

    def __init__(self, guide: Guide, prior: LatentPrior) -> None:
        self.space, self.prior = guide.space, prior
        self.location = guide.mixture.locate(prior.point)
        self.mean, self.factor = guide.stand_ins[self.location.mode].posterior(self.space, prior)
        self.log_volume = self.factor.log_volume + self.space.log_volume(prior)

    def state(self, z: Array) -> "State":
        return State(self, z, self.mean + self.factor.colour(z))

    def located(self, u: Array) -> "State":
        return State(self, self.factor.whiten(u - self.mean), u)


def log_posterior(
    space: Space, prior: LatentPrior, u: Array, weights: Array
) -> tuple[float, object]:
    """The log density of (η, w), which is the PyMC model's, and the likelihood's slopes."""
    value, slopes = space.likelihood(prior, u)
    value += prior.log_density - 0.5 * (space.precision * weights) @ weights
    return value if value < np.inf else -np.inf, slopes


class State:
    def __init__(self, frame: Frame, z: Array, u: Array) -> None:
        self.frame, self.z, self.u = frame, z, u
        self.weights = frame.space.weights(frame.prior, u)
        self.log_posterior, self._slopes = log_posterior(frame.space, frame.prior, u, self.weights)
        self.log_density = self.log_posterior + frame.log_volume
        self._force: Array | None = None

    def force(self) -> Array:
        """The gradient in z of the log density's departure from a standard normal."""
        if self._force is None:
            frame, space = self.frame, self.frame.space
            pulls = [root.pull for root in frame.prior.roots]
            shrinkage = space.each(pulls, space.precision * self.weights)
            self._force = frame.factor.pull(space.gradient(self._slopes) - shrinkage) + self.z
        return self._force
