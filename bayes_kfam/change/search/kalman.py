"""The Kalman filter of one shape, and the evidence that its level or slope was pushed."""

from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.search import recursions
from bayes_kfam.change.search.shapes import PUSHED, StateSpace

#: The prior weights of a push on the level and on the slope, against 1 for two unrelated segments.
#: A bend's is small because a gentle curve is easily taken for one.
ODDS = np.array([0.12, 0.001])


@dataclass(frozen=True, eq=False)
class Filter:
    """`predicted` is the states' covariance given the rows before, and `variance` the value's."""

    gap: Array
    move: Array
    predicted: Array
    variance: Array
    gain: Array

    @classmethod
    def of(cls, space: StateSpace, shape: int, gap: Array) -> "Filter":
        parts = space.transition, space.disturbance, space.initial
        move, push, initial = (np.ascontiguousarray(part[..., shape]) for part in parts)
        predicted = recursions.covariances(gap, move, push, initial, space.noise[shape])
        variance = predicted[:, 0, 0] + space.noise[shape]
        return cls(gap, move, predicted, variance, predicted[:, 0] / variance[:, None])

    def whiten(self, columns: Array) -> Array:
        columns = np.ascontiguousarray(columns)
        errors = recursions.run_filter(columns, self.gap, self.move, self.gain, False)
        return errors / np.sqrt(self.variance)[:, None]

    def colour(self, innovations: Array) -> Array:
        errors = (innovations * np.sqrt(self.variance))[:, None]
        return recursions.run_filter(errors, self.gap, self.move, self.gain, True)[:, 0]

    def pull_back(self, innovations: Array) -> tuple[Array, Array]:
        """The log likelihood's gradient and curvature, for a push on the states at each row."""
        both = recursions.pull_back(innovations, self.gap, self.move, self.gain, self.variance)
        return both[:, 3], both[:, :3]

    def smooth(self, innovations: Array) -> tuple[Array, Array]:
        """The states' means and covariances, given all the rows."""
        pull, curvature = self.pull_back(innovations)
        errors, prior = innovations * np.sqrt(self.variance), self.predicted
        ahead = recursions.predicted_means(errors, self.gap, self.move, self.gain)
        return ahead + np.einsum("tij,tj->ti", prior, pull), prior - prior @ curvature @ prior


@dataclass(frozen=True, eq=False)
class Pushes:
    """A step or a bend that leaves the noise as it was (de Jong and Penzer's shocks).

    Two unrelated segments would pay again for the noise, and at a bend for the level too.
    """

    gap: Array
    move: Array
    gain: Array
    variance: Array
    width: Array
    log_occam: Array

    @classmethod
    def of(cls, space: StateSpace, gap: Array) -> "Pushes":
        filters = [Filter.of(space, int(shape), gap) for shape in np.flatnonzero(PUSHED)]
        curvatures = np.array([each.pull_back(np.zeros(len(gap)))[1] for each in filters])
        shrink = 1 + space.pushes * np.maximum(curvatures[:, :, [0, 1], [0, 1]], 0)
        parts = zip(*((each.move, each.gain, each.variance) for each in filters), strict=True)
        move, gain, variance = map(np.array, parts)
        width = np.ascontiguousarray(space.pushes / shrink)
        return cls(gap, move, gain, variance, width, -np.log(shrink) / 2)

    def log_bayes_factors(self, y: Array, posterior: Array, floor: float) -> Array:
        """By row and kind. `posterior` is that of each shape with normal noise, given no change."""
        scores = recursions.shock_scores(
            y, self.gap, self.move, self.gain, self.variance, self.width, floor
        )
        with np.errstate(divide="ignore"):
            scores += self.log_occam + np.log(posterior[PUSHED])[:, None, None]
            top = np.maximum(scores.max(axis=0), -1e300)
            return top + np.log(np.exp(scores - top).sum(axis=0))
