"""How one column moves between two windows, under its model of normal behaviour.

On the model's scale the column is regressed, by generalised least squares, on its calendar and on

- a step at the start of the later window;
- if it has a trend, a bend there: a new slope;
- if it has seasons, a new size for them and, if the windows' times are known, a new phase.

Each estimate is a weighted sum of the rows. So its variance under every process of the posterior is
known, and its p-value is the average over them: a posterior predictive p-value (Meng 1994). Each
process takes the more precise of two estimates: the likeliest process's, and a slow process's,
which compares the rows next to the split.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.text import figure
from bayes_kfam.change.behaviour.calendar import FLOOR, Calendar, estimators
from bayes_kfam.change.behaviour.model import ColumnBehaviour, present_bounds, slope_text
from bayes_kfam.change.behaviour.noise import NoiseModel, clipped, without_lines
from bayes_kfam.change.behaviour.processes import SLOW, Processes
from bayes_kfam.change.behaviour.time_grid import TimeGrid
from bayes_kfam.change.two_windows.windows import Windows
from bayes_kfam.change.wording import INTERVAL

# The shares of `alpha`, relative to each other. More for one kind takes power from the rest.
_SHARES = {"step": 1.0, "bend": 0.7, "size": 0.3, "phase": 0.15}
# The p-value from which a kind other than the step is reported, and a bend ends the common slope.
_CLEAR = 0.01
# The last rows before the split, at whose level a step is put in the data's units.
_LOCAL_ROWS = 10
# The long-run variance factor from which a column's step is read at the split.
_WANDERS = 10.0
#: The least p-value, which keeps its z-score finite.
LEAST_P = 1e-300


def tail_probability(weights: Array, squares: Array, freedom: int = 1) -> float:
    """The average χ² tail beyond the `squares` that each process of a posterior makes of a sum."""
    return float(np.clip(weights @ special.chdtrc(freedom, squares), LEAST_P, 1))


def shrinkage(posterior: Processes, ratios: Array, square: float, freedom: int = 1) -> float:
    """The factor, up to 1, that makes a difference as rare in independent rows as it is here.

    `square` is its χ² statistic, and `ratios` the factors on its variance under the `posterior`.
    """
    square = max(square, 1e-6)
    equivalent = special.chdtri(
        freedom, tail_probability(posterior.weights, square / ratios, freedom)
    )
    return float(np.sqrt(min(equivalent / square, 1)))


def mean_difference(later: Array) -> Array:
    """The weights that give the later rows' mean less the earlier rows'."""
    return np.where(later, 1 / later.sum(), -1 / (~later).sum())


def spaced(contrasts: Array, later: Array, gap: int) -> Array:
    """Weights on the rows, with zeros for the `gap` rows between the windows."""
    return np.insert(contrasts, np.full(gap, later.argmax()), 0, axis=0)


def difference_ratios(posterior: Processes, later: Array, gap: int) -> Array:
    """By process, the factor on the variance of the difference between the windows' means."""
    contrast = spaced(mean_difference(later), later, gap)
    return posterior.variance_ratios(contrast, int(max(later.sum(), (~later).sum())))


@dataclass(frozen=True, eq=False)
class ColumnContrasts:
    """The regression of one column's `x`, on the model's scale and with no gaps.

    `times` and `later` are those of its rows. `gap` is the number of rows between the windows, and
    `grid` that of all the rows' times.
    """

    calendar: Calendar
    noise: Processes
    x: Array
    times: Array
    later: Array
    gap: int
    grid: TimeGrid
    #: Whether the size of a wandering column's change is its step at the split.
    at_split: bool = True

    @classmethod
    def of(cls, windows: Windows, j: int, column: ColumnBehaviour) -> "ColumnContrasts | None":
        """For the column at position j, or None if its model has no filter and no calendar."""
        if not (column.calendar and column.noise):
            return None
        if not column.calendar.varies and column.noise.whitening().is_identity:
            return None
        present = ~np.isnan(windows.values[:, j])
        times, later = windows.grid.times[present], windows.later[present]
        x, cut = column.calendar.scaled(windows.values[present, j]), later.argmax()
        gap = max(windows.gap, int(min(times[cut] - times[cut - 1] - 1, 3 * len(x))))
        found = cls(column.calendar, column.noise, x, times, later, gap, windows.grid)
        if not column.calendar.periods:
            return found
        # A season that changed must not pass for noise.
        kinds = [kind for kind in found._changes if kind in ("size", "phase")]
        sizes = found._cleaned @ found._estimators(*found._changes)[:, -len(kinds) :]
        rest = (
            x
            - column.calendar.seasons(times)
            - np.column_stack([found._changes[k] for k in kinds]) @ sizes
        )
        cost = np.inf if column.calendar.slope is None else -50.0
        noise = NoiseModel(rest, times, present_bounds(present, windows.bounds), FLOOR, cost)
        return replace(found, noise=noise.posterior())

    @property
    def innovations(self) -> Array:
        """What the calendar and the past leave of each row. Any change stays in."""
        column = ColumnBehaviour(calendar=self.calendar, noise=self.noise)
        return column.innovations(self.calendar.unscaled(self.x), self.times, self._bounds)

    @property
    def z_score(self) -> float:
        """The normal deviate that is as rare as the clearest change, with the step's sign.

        The kinds share the level by Šidák's rule.
        """
        shares = np.array([_SHARES[kind] for kind in self._p_values])
        each = np.minimum(list(self._p_values.values()), 1 - 1e-12)
        p_value = -np.expm1(np.max(np.log1p(-each) * shares.sum() / shares))
        return float(np.copysign(special.ndtri(p_value / 2), self._cleaned @ self._step))

    @property
    def adjusts(self) -> bool:
        """Whether the `adjusted` values differ from the raw ones."""
        return self.calendar.varies or self._jumps

    @cached_property
    def adjusted(self) -> Array:
        """The values in the data's units, less their seasons, and as if all were at the split.

        After a clear bend it is the earlier window's slope that is taken out. In a column that
        wanders, the windows' means are put as far apart as the step at the split.
        """
        rest = self.x - self._background @ (self._cleaned @ self._removed)
        if self._jumps:
            rest -= self.later * (mean_difference(self.later) @ rest - self._cleaned @ self._step)
        return self.calendar.unscaled(rest)

    @cached_property
    def adjusted_ratios(self) -> Array:
        """By process, the factor on the variance of the difference of the `adjusted` means."""
        plain = mean_difference(self.later)
        weights = self._step if self._jumps else plain - self._removed @ (plain @ self._background)
        contrast = spaced(weights, self.later, self.gap)
        ratios = self.noise.variance_ratios(contrast, int(np.diff(self._bounds).max()))
        return ratios * (contrast @ contrast) / (plain @ plain)

    def describe(self) -> str:
        """The step, and any other clear change, in the data's units with 90% intervals."""
        kinds = [kind for kind, p in self._p_values.items() if kind == "step" or p < _CLEAR]
        weights = self._estimators(*kinds)
        background = self._cleaned @ weights[:, 1 : -len(kinds)]
        level = np.mean((self._cleaned - self._background @ background)[~self.later][-_LOCAL_ROWS:])
        reach, phrases = special.ndtri((1 + INTERVAL) / 2) * np.array([0, -1, 1]), []
        for kind, own in zip(kinds, weights[:, -len(kinds) :].T, strict=True):
            sizes = self._cleaned @ own + reach * np.sqrt(self.noise.weights @ self._variances(own))
            phrases.append(self._words(kind, sizes, level, background[-1:].sum()))
        noise = without_lines(self.innovations, self.times, self._bounds)
        before, after = (x.std() + FLOOR for x in np.split(noise, self._bounds[1:2]))
        if 2 * np.log(after / before) ** 2 > 10 * np.sum(mean_difference(self.later) ** 2):
            phrases.append(f"the noise's sd changed by a factor of {figure(after / before, 2)}")
        return "; ".join(phrases)

    def _words(self, kind: str, sizes: Array, level: float, slope: float) -> str:
        """For a change whose `sizes` are an estimate and its ends, from this level and slope."""
        calendar, interval, share = self.calendar, f"{INTERVAL:.0%} interval", self.later.mean()
        if kind == "step":
            steps = calendar.unscaled(level + sizes) - calendar.unscaled(np.array(level))
            step, low, high = (figure(each, 3, "+") for each in steps)
            return f"the level stepped by {step} ({interval} {low} to {high})"
        if kind == "bend":
            texts = [
                slope_text(calendar, s, self.grid.unit, level) for s in slope + np.r_[0, sizes]
            ]
            before, _, low, high = (text.split()[0] for text in texts)
            return f"the slope went from {before} to {texts[1]} ({interval} {low} to {high})"
        if kind == "size":
            ratio = (1 + sizes[0] * (1 - share)) / max(1 - sizes[0] * share, 1e-3)
            return f"the seasons' size changed by a factor of {figure(ratio, 2)}"
        return f"the seasons came {'earlier' if sizes[0] > 0 else 'later'}"

    @cached_property
    def _step(self) -> Array:
        return self._estimators("step")[:, -1]

    @cached_property
    def _jumps(self) -> bool:
        """Whether the column wanders, so that the jump between adjacent windows says most."""
        bends = self._p_values.get("bend", 1) < _CLEAR
        return (
            self.at_split
            and not (self.gap or bends)
            and self.noise.inflation(len(self.x)) > _WANDERS
        )

    @cached_property
    def _bounds(self) -> Array:
        return np.array([0, self.later.argmax(), len(self.later)])

    @cached_property
    def _cleaned(self) -> Array:
        usual = self.calendar.mean(self.times)
        return usual + clipped(self.x - usual, self._bounds)

    @cached_property
    def _since_split(self) -> Array:
        return self.times - self.times[self._bounds[1] - 1 :][:2].mean()

    @cached_property
    def _background(self) -> Array:
        """The calendar's columns, with the time counted from the split."""
        trend = [self._since_split] * (self.calendar.slope is not None)
        return np.column_stack([self.calendar.terms.design(self.times), *trend])

    @cached_property
    def _changes(self) -> dict[str, Array]:
        """The column of the design for each kind of change."""
        found, seasons = {"step": 1.0 * self.later}, self.calendar.seasons
        if self.calendar.slope is not None:
            found["bend"] = self._since_split * self.later
        if self.calendar.periods:
            found["size"] = seasons(self.times) * (self.later - self.later.mean())
        if self.calendar.periods and self.grid.scale:
            found["phase"] = (seasons(self.times + 0.5) - seasons(self.times - 0.5)) * self.later
        return found

    def _estimators(self, *kinds: str) -> Array:
        """For the level, the `_background` and these changes, as (rows, coefficients)."""
        # Where the later rows follow on at once, the jump between the windows is evidence too.
        bounds = self._bounds if self.gap else self._bounds[::2]
        return estimators(self._design(*kinds), self.noise.whitening(), bounds)

    def _design(self, *kinds: str) -> Array:
        changes = (self._changes[kind] for kind in kinds)
        return np.column_stack([np.ones(len(self.x)), self._background, *changes])

    @cached_property
    def _removed(self) -> Array:
        """The estimators of the background's weights."""
        kinds = ["step", "bend"][: 1 + (self._p_values.get("bend", 1) < _CLEAR)]
        return self._estimators(*kinds)[:, 1 : -len(kinds)]

    def _variances(self, weights: Array) -> Array:
        contrast = spaced(weights[:, None], self.later, self.gap)
        return self.noise.contrast_variances(contrast)[:, 0] + 1e-300

    @cached_property
    def _p_values(self) -> dict[str, float]:
        """For the step given the calendar, and for each other kind given the step too."""
        found, slow = {}, self.noise.where(self.noise.ar > SLOW)
        for kind in self._changes:
            kinds = dict.fromkeys(["step", kind])
            rivals = [self._estimators(*kinds)[:, -1]]
            if slow.weights.size:
                design = self._design(*kinds)
                rivals.append(estimators(design, slow.whitening(), self._bounds[::2])[:, -1])
            variances = np.array([self._variances(each) * self._noisier(each) for each in rivals])
            estimates = (np.array(rivals) @ self._cleaned)[variances.argmin(axis=0)]
            found[kind] = tail_probability(self.noise.weights, estimates**2 / variances.min(axis=0))
        return found

    def _noisier(self, weights: Array) -> float:
        """The factor on a weighted sum's variance that comes from the seasons' spread."""
        squares = self.calendar.spread(self.times) ** 2
        return float(np.average(squares, weights=weights**2 + 1e-300) / squares.mean())
