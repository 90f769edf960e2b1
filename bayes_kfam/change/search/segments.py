"""One column as a run of independent segments, each of an unknown shape, law and scale."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal, stats

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.search import recursions
from bayes_kfam.change.search.shapes import (
    FLUCTUATES,
    LAWS,
    SHARE,
    SLOPE,
    WANDERS,
    WEIGHT,
    StateSpace,
)
from bayes_kfam.change.steps import MIN_SEGMENT, without_spikes

MIN_END_SEGMENT = 3
_MOST_STARTS = 10
_FLOOR, _FLOOR_ROWS = 0.1, 300


class Pass(NamedTuple):
    """What `recursions.sum_over_segmentations` returns."""

    unbroken: Array
    broken: float
    parent: Array
    posterior: Array
    state: Array


def allowed_cuts(times: Array, start: int, stop: int) -> Array:
    """For each row of a stretch, whether a segment may begin there."""
    allowed = np.diff(times[start:stop], prepend=times[start]) > 0
    allowed[: MIN_SEGMENT if start else MIN_END_SEGMENT] = False
    allowed[1 - (MIN_SEGMENT if stop < len(times) else MIN_END_SEGMENT) :] = False
    return allowed


@dataclass(frozen=True, eq=False)
class SegmentModel:
    """`y` is the column less `centre`, in units of its usual noise, with lone spikes clipped."""

    y: Array
    times: Array
    centre: float
    unit: float
    spread: float
    floor: float
    gap: Array
    space: StateSpace
    prior: Array

    @classmethod
    def of(
        cls, column: Array, times: Array, resolution: float, *, dependent: bool, floored: bool
    ) -> "SegmentModel":
        """No prediction is sharper than `resolution`, nor if `floored` than `_visible`."""
        column = without_spikes(column)
        centre, moves = column.mean(), np.diff(column)
        floor = max(resolution, _visible(column, times) if floored else 0.0)
        usual = stats.median_abs_deviation(moves, scale="normal") / np.sqrt(2)
        unit = max(usual or moves.std(), floor, 1e-5 * column.std()) or 1.0
        spread = max(column.std() / unit, 1.0)
        gaps, gap = np.unique(np.diff(times, prepend=times[0] - 1).round(2), return_inverse=True)
        prior = np.outer(LAWS[:, 0], WEIGHT)
        if not dependent:
            prior *= np.outer(LAWS[:, 2] == 0, SHARE == 0)
        space = StateSpace.of(gaps, times[-1] - times[0], spread)
        y, floor = (column - centre) / unit, max(floor / unit, 0.01)
        return cls(y, times, centre, unit, spread, floor, gap, space, prior / prior.sum())

    def run(self, y: Array, gap: Array, log_rate: Array | None = None) -> Pass:
        """With no `log_rate`, y is one segment."""
        space, starts = self.space, 1 if log_rate is None else _MOST_STARTS
        return Pass(
            *recursions.sum_over_segmentations(
                np.ascontiguousarray(y),
                np.ascontiguousarray(gap),
                *(space.transition, space.disturbance, space.initial, space.noise),
                *(self.prior, LAWS, self.floor),
                np.full(len(y), -np.inf) if log_rate is None else log_rate,
                MIN_SEGMENT,
                starts,
            )
        )

    def search(self, y: Array) -> Pass:
        """Over all segmentations of y, which has the first of this column's times."""
        allowed = allowed_cuts(self.times[: len(y)], 0, len(y))
        return self.run(y, self.gap[: len(y)], np.where(allowed, -np.log(len(y)), -np.inf))

    @cached_property
    def _searched(self) -> Pass:
        return self.search(self.y)

    @property
    def log_bayes_factor(self) -> float:
        """For any change against none."""
        return self._searched.broken - self._searched.unbroken[-1]

    @property
    def log_evidence(self) -> float:
        """Of the column in its own units, with or without changes."""
        both = np.logaddexp(self._searched.broken, self._searched.unbroken[-1])
        return float(both - len(self.y) * np.log(self.unit))

    def likeliest_cuts(self) -> list[int]:
        """Given that there is a change."""
        cuts = [len(self.y)]
        while cuts[-1]:
            cuts.append(int(self._searched.parent[cuts[-1]]))
        return cuts[-2:0:-1]

    def split(self, start: int, stop: int) -> tuple[float, Array]:
        """The log odds of one change in a stretch, and the log Bayes factor for it at each row.

        The second lets the two sides meet, as they do at a bend, and so places a change better.
        """
        y, gap = self.y[start:stop], self.gap[start:stop]
        ahead, back = self.run(y, gap), self.run(y[::-1], np.roll(gap[::-1], 1))
        whole = (ahead.unbroken[-1] + back.unbroken[-1]) / 2
        free = np.append(-np.inf, ahead.unbroken[:-1] + back.unbroken[-2::-1] - whole)
        free[~allowed_cuts(self.times, start, stop)] = -np.inf
        left, right = ahead.state[:-1].T, back.state[-2::-1].T
        variance = left[1] + right[1] + 1e-9
        # The Savage–Dickey ratio for a jump of zero.
        meet = (np.log(4.5 * self.spread**2 / variance) - (left[0] - right[0]) ** 2 / variance) / 2
        odds = float(np.logaddexp.reduce(free) - np.log(len(self.y)))
        return odds, free + np.append(0, np.logaddexp(0, meet) - np.log(2))

    def fit(self, cuts: list[int]) -> list["Segment"]:
        return [
            Segment(self, start, stop, self.run(self.y[start:stop], self.gap[start:stop]).posterior)
            for start, stop in pairwise([0, *cuts, len(self.y)])
        ]


def _visible(column: Array, times: Array) -> float:
    """A tenth of the sd about a line, over a few hundred rows and with abrupt jumps taken out.

    Without such a floor, a smooth series would change at every wrinkle.
    """
    moves = np.diff(column)
    usual = ndimage.median_filter(moves, 5, mode="mirror")
    limit = 8 * np.quantile(np.abs(moves - usual), 0.9)
    jumps = np.append(0, np.where(np.abs(moves - usual) > limit, moves - usual, 0).cumsum())
    parts = np.array_split(np.arange(len(column)), -(-len(column) // _FLOOR_ROWS))
    rests = [less_line((column - jumps)[rows], times[rows]).std() for rows in parts]
    return _FLOOR * float(np.median(rests))


def less_line(column: Array, times: Array) -> Array:
    column, times = column - column.mean(), times - times.mean()
    return column - times * (times @ column) / (times @ times or 1.0)


@dataclass(frozen=True, eq=False)
class Segment:
    """A stretch with its posterior over laws and shapes, described by the likeliest shape."""

    model: SegmentModel
    start: int
    stop: int
    posterior: Array

    @property
    def y(self) -> Array:
        return self.model.y[self.start : self.stop]

    @cached_property
    def shape(self) -> int:
        return int(self.posterior.sum(axis=0).argmax())

    @cached_property
    def _filter(self) -> "Filter":
        return Filter.of(
            self.model.gap[self.start : self.stop], *self.model.space.single(self.shape)
        )

    def whiten(self, columns: Array) -> Array:
        return self._filter.whiten(columns)

    @cached_property
    def innovations(self) -> Array:
        return self.whiten(self.y[:, None])[:, 0]

    @cached_property
    def scale(self) -> float:
        return float(
            np.sqrt((self.innovations @ self.innovations + 0.01) / max(len(self.y) - 1, 1))
        )

    @property
    def fluctuation(self) -> Array:
        """The values less any line or curve. A random walk stays in."""
        if WANDERS[self.shape] and SLOPE[self.shape]:
            return less_line(self.y, self.model.times[self.start : self.stop])
        return self.y - self.states[0][:, 0] if SLOPE[self.shape] else self.y

    @cached_property
    def states(self) -> tuple[Array, Array]:
        """The posterior means and variances of the trend and of its slope, as columns."""
        readout = np.array(
            [[1.0, 0, -FLUCTUATES[self.shape].item()], [0, SLOPE[self.shape] > 0, 0]]
        )
        means, covariances = self._filter.smooth(self.innovations)
        variances = np.einsum("ai,tij,aj->ta", readout, covariances, readout)
        return means @ readout.T, np.maximum(variances, 0) * self.scale**2


@dataclass(frozen=True, eq=False)
class Filter:
    """The Kalman filter of one shape, on given rows."""

    gap: Array
    move: Array
    predicted: Array
    variance: Array
    gain: Array

    @classmethod
    def of(cls, gap: Array, move: Array, push: Array, initial: Array, noise: float) -> "Filter":
        predicted = recursions.covariances(gap, move, push, initial, noise)
        variance = predicted[:, :1, 0] + noise
        return cls(gap, move, predicted, variance, predicted[:, 0] / variance)

    def whiten(self, columns: Array) -> Array:
        columns = np.ascontiguousarray(columns)
        errors = recursions.run_filter(columns, self.gap, self.move, self.gain, False)
        return errors / np.sqrt(self.variance)

    def colour(self, innovations: Array) -> Array:
        errors = innovations[:, None] * np.sqrt(self.variance)
        return recursions.run_filter(errors, self.gap, self.move, self.gain, True)[:, 0]

    def smooth(self, innovations: Array) -> tuple[Array, Array]:
        """The states' means and covariances given all the rows (Durbin and Koopman, section 4.4)."""
        n, sd = len(self.gap), np.sqrt(self.variance[:, 0])
        onward = self.move[np.roll(self.gap, -1)]
        carried = onward.copy()
        carried[:, :, 0] -= np.einsum("tij,tj->ti", onward, self.gain)
        means, pull, curvature = np.zeros((n + 1, 3)), np.zeros((n + 1, 3)), np.zeros((n + 1, 3, 3))
        updates = self.gain * (innovations * sd)[:, None]
        pull[:n, 0], curvature[:n, 0, 0] = innovations / sd, sd**-2
        for t, back in enumerate(range(n - 1, -1, -1)):
            means[t + 1] = onward[t] @ (means[t] + updates[t])
            pull[back] += pull[back + 1] @ carried[back]
            curvature[back] += carried[back].T @ curvature[back + 1] @ carried[back]
        prior = self.predicted
        return means[:n] + np.einsum("tij,tj->ti", prior, pull[:n]), prior - prior @ curvature[
            :n
        ] @ prior


class NoChange:
    """Series with no change, and with the noise that was fitted to these segments."""

    def __init__(self, segments: list[Segment], rows: int) -> None:
        self._segments, self._model, self._rows = segments, segments[0].model, rows
        self._lengths = np.array([len(segment.y) for segment in segments])
        self._filters: dict[int, Filter] = {}

    def log_bayes_factor(self, rng: np.random.Generator) -> float:
        found = self._model.search(self._draw(rng))
        return found.broken - found.unbroken[-1]

    def _draw(self, rng: np.random.Generator) -> Array:
        """One segment's noise, from its own innovations under a shape drawn from its posterior."""
        segment = self._segments[
            rng.choice(len(self._lengths), p=self._lengths / self._lengths.sum())
        ]
        drawn = rng.choice(segment.posterior.size, p=segment.posterior.ravel())
        law, shape = divmod(int(drawn), segment.posterior.shape[1])
        z, (arch, persistence) = segment.innovations[1:] / segment.scale, LAWS[law, 2:]
        z = z / np.sqrt(1 + signal.lfilter([0, arch], [1, -persistence], z**2 - 1))
        z = (z - z.mean()) / (z.std() or 1.0)
        z = recursions.cluster_volatility(rng.choice(z, self._rows), arch, persistence)
        y = self._filter(shape).colour(segment.scale * z)
        return y - y.mean()

    def _filter(self, shape: int) -> Filter:
        if shape not in self._filters:
            move, push, initial, noise = self._model.space.single(shape)
            self._filters[shape] = Filter.of(
                self._model.gap[: self._rows], move, push, initial, noise
            )
        return self._filters[shape]
