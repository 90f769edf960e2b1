"""One column as a run of independent segments, each of an unknown shape, law and scale."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import signal, stats

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.search import recursions
from bayes_kfam.change.search.cleaning import less_line, outlined
from bayes_kfam.change.search.kalman import ODDS, Filter, Pushes
from bayes_kfam.change.search.shapes import (
    FLUCTUATES,
    LAWS,
    SHARE,
    SLOPE,
    WANDERS,
    StateSpace,
    prior_weights,
)
from bayes_kfam.change.steps import MIN_SEGMENT

MIN_END_SEGMENT = 3
_MOST_STARTS = 10
_MOST_PUSHED = 5000  # rows: in more, two unrelated segments lose little


class Pass(NamedTuple):
    """What `recursions.sum_over_segmentations` returns."""

    unbroken: Array
    broken: float
    parent: Array
    posterior: Array
    normal: Array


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
    _pushes: dict[bytes, Pushes] = field(default_factory=dict)

    @classmethod
    def of(cls, column: Array, times: Array, floor: float) -> "SegmentModel":
        """No segment's scale is below `floor`, which is in the column's units."""
        column = outlined(column)
        centre, moves = column.mean(), np.diff(column)
        usual = stats.median_abs_deviation(moves, scale="normal") / np.sqrt(2)
        unit = max(usual or moves.std(), floor, 1e-5 * column.std()) or 1.0
        spread = max(column.std() / unit, 1.0)
        gaps, gap = np.unique(np.diff(times, prepend=times[0] - 1).round(2), return_inverse=True)
        space = StateSpace.of(gaps, times[-1] - times[0], spread)
        y, floor = (column - centre) / unit, max(floor / unit, 0.01)
        return cls(
            y, times, centre, unit, spread, floor, gap, space, prior_weights(times[-1] - times[0])
        )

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
    def looks_broken(self) -> bool:
        return bool(self._searched.broken > self._searched.unbroken[-1])

    @cached_property
    def log_bayes_factor(self) -> float:
        return self.log_odds(self.y, self._searched)

    def log_odds(self, y: Array, searched: Pass | None = None) -> float:
        """For any change in y against none."""
        found = searched or self.search(y)
        pushed = self._pushed(y, 0, found) + self._log_prior(self.times[: len(y)], 0, len(y))
        top = max(pushed.max(), found.broken - found.unbroken[-1])
        total = np.exp(pushed - top).mean() + np.exp(found.broken - found.unbroken[-1] - top)
        return float(top + np.log(total))

    def _pushed(self, y: Array, start: int, found: Pass) -> Array:
        """The log Bayes factor for a step or a bend at each row, times their prior odds."""
        if len(y) > _MOST_PUSHED:
            return np.full(len(y), -np.inf)
        gap = self.gap[start : start + len(y)]
        if (key := gap.tobytes()) not in self._pushes:
            self._pushes.clear()  # simulations ask for the same rows again and again
            self._pushes[key] = Pushes.of(self.space, gap)
        both = self._pushes[key].log_bayes_factors(y, found.normal, self.floor) + np.log(ODDS)
        return np.logaddexp(*both.T)

    @staticmethod
    def _log_prior(times: Array, start: int, stop: int) -> Array:
        """Of a cut at each row of a stretch, up to a factor."""
        rows, brief = np.arange(1, stop - start), _brief(len(times))
        odds = (1 + brief / (stop - start)) / (1 + brief / rows) / (1 + brief / rows[::-1])
        return np.where(allowed_cuts(times, start, stop), np.log(np.append(1, odds)), -np.inf)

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
        """The log odds of one change in a stretch, and the log Bayes factor for it at each row."""
        prior = self._log_prior(self.times, start, stop)
        if prior.max() == -np.inf:
            return -np.inf, prior
        free, ahead = self._two_sides(start, stop, self, self)
        free += prior
        # To place the change more closely, each side keeps the shapes it has at the likeliest cut.
        cut = start + int(free.argmax())
        left, right = (
            replace(self, prior=self._segment(*ends).posterior + 1e-3 * self.prior)
            for ends in [(start, cut), (cut, stop)]
        )
        placed = self._two_sides(start, stop, left, right)[0] + prior
        placed += np.logaddexp.reduce(free) - np.logaddexp.reduce(placed)
        pushed = self._pushed(self.y[start:stop], start, ahead) + prior
        scores = np.logaddexp(placed, pushed)
        return float(np.logaddexp.reduce(scores) - np.log(len(self.y))), scores

    def _two_sides(
        self, start: int, stop: int, left: "SegmentModel", right: "SegmentModel"
    ) -> tuple[Array, Pass]:
        """The log Bayes factor for two unrelated segments at each row, and the forward pass."""
        y, gap = self.y[start:stop], self.gap[start:stop]
        ahead, back = left.run(y, gap), right.run(y[::-1], np.roll(gap[::-1], 1)).unbroken
        whole = (ahead.unbroken[-1] + back[-1]) / 2
        return np.append(0, ahead.unbroken[:-1] + back[-2::-1] - whole), ahead

    def _segment(self, start: int, stop: int) -> "Segment":
        posterior = self.run(self.y[start:stop], self.gap[start:stop]).posterior
        return Segment(self, start, stop, posterior)

    def fit(self, cuts: list[int]) -> list["Segment"]:
        return [self._segment(*ends) for ends in pairwise([0, *cuts, len(self.y)])]


def steadied(z: Array, law: int) -> Array:
    """Standardised innovations, divided by their running volatility under a law."""
    arch, persistence = LAWS[law, 2:]
    return z / np.sqrt(1 + signal.lfilter([0, arch], [1, -persistence], z**2 - 1))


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
        return Filter.of(self.model.space, self.shape, self.model.gap[self.start : self.stop])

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
