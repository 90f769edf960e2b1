"""Coordinates in which Hamiltonian dynamics moves the hyperparameters and the weights together.

Where many classes separate, no Gaussian stands in well, and η can hardly move at fixed z. Here one
frame serves all η, so a step needs no factorisation of the posterior's precision.
"""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.frames import Frame, Guide, log_posterior
from bayes_kfam.inference.sampler.stand_in import Visit

_DIFFERENCE = 1e-4
_FAR = 30.0  # standard deviations of η


class JointFrame:
    """z = (a, b), where η = centre + root a, and w is linear in a and b."""

    def __init__(self, guide: Guide) -> None:
        self.space = space = guide.space
        self.centre, covariance = guide.mixture.moments(0)
        self.root = np.linalg.cholesky(covariance)
        self.middle = Frame(guide, space.prior(self.centre))

        def whitened_mean(point: Array) -> Array:
            prior = space.prior(point)
            mean = guide.stand_ins[0].posterior(space, prior)[0]
            return self._whitened(space.weights(prior, mean))

        ends = [(self.centre + axis, self.centre - axis) for axis in self.root.T]
        self.shear = np.array([whitened_mean(a) - whitened_mean(b) for a, b in ends]) / 2

    def _whitened(self, weights: Array) -> Array:
        u = self.space.values(self.middle.prior, weights)
        return self.middle.factor.whiten(u - self.middle.mean)

    def state(self, z: Array) -> "JointState":
        return JointState(self, z)

    def located(self, visit: Visit) -> "JointState":
        weights = self.space.weights(self.space.prior(visit.point), visit.u)
        a = np.linalg.solve(self.root, visit.point - self.centre)
        return self.state(np.concatenate([a, self._whitened(weights) - a @ self.shear]))


class JointState:
    def __init__(self, frame: JointFrame, z: Array) -> None:
        self.frame, self.z, space, middle = frame, z, frame.space, frame.middle
        a, b = np.split(z, [len(frame.centre)])
        at_middle = middle.mean + middle.factor.colour(b + a @ frame.shear)
        self.weights = space.weights(middle.prior, at_middle)
        # Only a path that has already blown up reaches the bound, and is rejected.
        self.prior = space.prior(frame.centre + frame.root @ np.nan_to_num(a).clip(-_FAR, _FAR))
        self.u = space.values(self.prior, self.weights)
        self.log_posterior, self._slopes = log_posterior(space, self.prior, self.u, self.weights)
        self.log_density = self.log_posterior if np.abs(a).max() < _FAR else -np.inf

    def force(self) -> Array:
        """Differences serve for η, since any force field leaves the move exact."""
        frame, space, prior = self.frame, self.frame.space, self.prior
        by_u = space.linear.pull(self._slopes)
        by_weights = space.each([root.push for root in prior.roots], by_u)
        by_weights -= space.problem.precision * self.weights
        middle = frame.middle
        by_b = middle.factor.pull(space.each([r.pull for r in middle.prior.roots], by_weights))
        by_levels = np.array([self._slopes[i].sum() for i in space.with_level])
        changes = [
            by_u @ (space.values(moved, self.weights) - self.u)
            + by_levels @ (moved.levels - prior.levels)
            + (moved.log_density - prior.log_density)
            for moved in map(space.prior, prior.point + _DIFFERENCE * frame.root.T)
        ]
        by_a = np.array(changes) / _DIFFERENCE + frame.shear @ by_b
        return np.concatenate([by_a, by_b]) + self.z
