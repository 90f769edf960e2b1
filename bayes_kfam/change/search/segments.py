"""One column as a run of independent segments, each of an unknown shape, law and scale."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal, special, stats

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.search import recursions
from bayes_kfam.change.search.shapes import (
    FLUCTUATES,
    LAWS,
    SHARE,
    SLOPE,
    WANDERS,
    PRIOR,
    StateSpace,
)
from bayes_kfam.change.steps import MIN_SEGMENT, outline, without_spikes

MIN_END_SEGMENT = 3
_MOST_STARTS = 10
_JUMP = 3.2  # sds: a larger innovation is a spike, which is clipped, or else a change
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


def _brief(rows: int) -> float:
    """Segments shorter than this have less prior weight, since they fit any odd few rows."""
    return min(rows / 10, 30.0)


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
        cls, column: Array, times: Array, floor: float
    ) -> "SegmentModel":
        """No segment's scale is below `floor`, which is in the column's units."""
        column = _outlined(column)
        centre, moves = column.mean(), np.diff(column)
        usual = stats.median_abs_deviation(moves, scale="normal") / np.sqrt(2)
        unit = max(usual or moves.std(), floor, 1e-5 * column.std()) or 1.0
        spread = max(column.std() / unit, 1.0)
        gaps, gap = np.unique(np.diff(times, prepend=times[0] - 1).round(2), return_inverse=True)
        space = StateSpace.of(gaps, times[-1] - times[0], spread)
        y, floor = (column - centre) / unit, max(floor / unit, 0.01)
        return cls(y, times, centre, unit, spread, floor, gap, space, PRIOR)

    def only(self, allowed: Array) -> "SegmentModel":
        """With no prior weight on the other laws and shapes."""
        return replace(self, prior=self.prior * allowed / np.sum(self.prior * allowed))

    def independent(self) -> "SegmentModel":
        return self.only(np.outer(LAWS[:, 2] == 0, SHARE == 0))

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
                _brief(len(y)),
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

        To place the change more closely, the second gives each side the shapes that it has at the
        likeliest cut, and lets the two meet, as they do at a bend.
        """
        free, _ = self._two_sides(start, stop, self, self)
        if free.max() == -np.inf:
            return -np.inf, free
        cut = start + int(free.argmax())
        left, right = (replace(self, prior=self._segment(*ends).posterior + 1e-3 * self.prior) for ends in [(start, cut), (cut, stop)])
        scores = np.add(*self._two_sides(start, stop, left, right))
        odds = float(np.logaddexp.reduce(free) - np.log(len(self.y)))
        return odds, scores - scores.max() + free.max()

    def _two_sides(
        self, start: int, stop: int, left: "SegmentModel", right: "SegmentModel"
    ) -> tuple[Array, Array]:
        """The log Bayes factor for each cut, and what it gains if the two sides may meet."""
        y, gap = self.y[start:stop], self.gap[start:stop]
        ahead, back = left.run(y, gap), right.run(y[::-1], np.roll(gap[::-1], 1))
        rows, brief = np.arange(1, len(y)), _brief(len(self.y))
        free = ahead.unbroken[:-1] + back.unbroken[-2::-1] - (ahead.unbroken[-1] + back.unbroken[-1]) / 2
        free += np.log1p(brief / len(y)) - np.log1p(brief / rows) - np.log1p(brief / rows[::-1])
        free = np.where(allowed_cuts(self.times, start, stop), np.append(0, free), -np.inf)
        (before, after), variances = np.array([ahead.state[:-1], back.state[-2::-1]]).transpose(2, 0, 1)
        variance = variances.sum(axis=0) + 1e-9
        # The Savage–Dickey ratio for a jump of zero, which has even odds.
        meet = (np.log(4.5 * self.spread**2 / variance) - (after - before) ** 2 / variance) / 2
        return free, np.append(0, np.logaddexp(0, meet))

    def _segment(self, start: int, stop: int) -> "Segment":
        posterior = self.run(self.y[start:stop], self.gap[start:stop]).posterior
        return Segment(self, start, stop, posterior)

    def fit(self, cuts: list[int]) -> list["Segment"]:
        return [self._segment(*ends) for ends in pairwise([0, *cuts, len(self.y)])]


def _outlined(column: Array) -> Array:
    """With quick ramps made steps, and lone values pulled in to about 3 sds from their neighbours."""
    column = outline(column)
    local = ndimage.median_filter(column, 2 * MIN_SEGMENT - 1, mode="mirror")
    sizes = np.array([2.2 * np.abs(column - local), 1.6 * np.abs(np.diff(column, prepend=column[1]))])
    limit = np.quantile(sizes, 0.8, axis=1).max()
    if limit == 0:
        return column
    nearby = [ndimage.percentile_filter(each, 70, 41, mode="mirror") for each in sizes]
    limit = np.maximum(limit, np.max(nearby, axis=0))
    return np.clip(column, local - limit, local + limit)


def visible_scale(column: Array, times: Array) -> float:
    """A tenth of the sd about a line, over a few hundred rows and with abrupt jumps taken out.

    Without such a floor, a smooth series would change at every wrinkle.
    """
    column = without_spikes(column)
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
    """Series with no change, and with the noise of a column's likeliest segments.

    Cuts can hide dependence and heavy tails. So the noise is that of the unbroken column instead,
    a third as often as the posterior says that there is no change.
    """

    def __init__(self, model: SegmentModel, rows: int) -> None:
        self._model, self._fits = model, [model.fit([]), model.fit(model.likeliest_cuts())]
        self._filter = cache(lambda shape: Filter.of(model.gap[:rows], *model.space.single(shape)))
        self._pool = cache(self._standardised)
        self._segments = [(each, fit) for fit in (0, 1) for each in self._fits[fit]]
        unbroken = special.expit(-model.log_bayes_factor) / 3
        chances = unbroken, 1 - unbroken
        odds = np.array([chances[fit] * len(s.y) * s.posterior for s, fit in self._segments])
        self._below, self._size = np.cumsum(odds) / odds.sum(), odds.shape

    def log_bayes_factor(self, rng: np.random.Generator) -> float:
        """From resampled innovations, under a law and a shape drawn from a segment's posterior."""
        drawn = np.searchsorted(self._below[:-1], rng.random())
        number, law, shape = map(int, np.unravel_index(drawn, self._size))
        (segment, fit), noise = self._segments[number], self._filter(shape)
        z = rng.choice(self._pool(fit, law), len(noise.gap))
        z = segment.scale * recursions.cluster_volatility(z, *LAWS[law, 2:])
        z += rng.normal(0, np.sqrt(max(self._model.floor**2 - segment.scale**2, 0)), len(z))
        y = noise.colour(z)
        found = self._model.search(y - y.mean())
        return found.broken - found.unbroken[-1]

    def _standardised(self, fit: int, law: int) -> Array:
        parts, (arch, persistence) = [], LAWS[law, 2:]
        for segment in self._fits[fit]:
            z = segment.innovations / segment.scale
            z /= np.sqrt(1 + signal.lfilter([0, arch], [1, -persistence], z**2 - 1))
            # The rows beside a cut may be part of a change that took a few rows.
            parts.append(z[1 + (segment.start > 0) : len(z) - (segment.stop < len(self._model.y))])
        z = np.concatenate(parts)
        z = np.clip(z, -_JUMP * z.std(), _JUMP * z.std())
        return (z - z.mean()) / (z.std() or 1.0)
