"""Where to start the optimiser, so that it finds each mode of the evidence that has mass.

A smooth fit with much noise and a wiggly one with little are often both optima. The search begins
with long length scales. It starts again from shorter ones wherever the residuals have structure,
since the evidence is flat until a length scale is short enough to see that. Four kinds of kernel
need more starts: a sum has an optimum for each order of its length scales, a free period has one
every few cycles, a linear term may have one at very steep slopes or at none, and a kernel with a
length scale for each column may have one wherever that is short.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, permutations
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.weights import distinct_rows
from bayes_kfam.inference.search.evidence import Evidence, EvidencePoint, Solution
from bayes_kfam.inference.search.optimiser import CONTENDING_GAP, bfgs, distinct, maximise
from bayes_kfam.inference.search.residuals import Structure, missed_contrast
from bayes_kfam.kernels.base import (
    Constant,
    Kernel,
    active_numbers,
    leaves_of,
    mixed_columns,
    positions_of,
    summands_of,
)
from bayes_kfam.kernels.dot_product import Linear
from bayes_kfam.kernels.hyperparameters import Hyperparameter
from bayes_kfam.kernels.stationary import Periodic

#: The gain in log evidence at which a search stops, and at which the rough optimisation of a start
#: does. Less takes more fits.
_LEAST_GAIN, _ROUGH_GAIN = 1e-3, 0.3
#: The log evidence that idle columns must cost a linear term for a start without it. Less would
#: spend more searches that find nothing.
_COSTLY_SLOPES = 3.0
#: The first length scales, as multiples of their prior medians: the longest, and in a sum the
#: shortest.
_LONGEST, _SHORTEST = 2.0, 1 / 16
#: The most length scales whose orders are all tried, and the starts among those that are pursued.
_MOST_ORDERED, _PURSUED = 3, 3
#: The most steps in the rough optimisation of a start.
_ROUGH_STEPS = 6
#: The most distinct sites and columns for a start in each column. With more sites the residuals
#: show where to start, and with more columns the starts would take most of the search's time.
_FEW_SITES, _FEW_COLUMNS = 500, 16
#: The prior quantile of such a start's length scale, and how far below the best it may lie after
#: its rough optimisation. An idle column lies about 6 below, by its prior alone.
_SHORT, _PROMISING = 1e-3, 3.0


@dataclass(frozen=True, eq=False)
class Slot:
    """A kernel's free hyperparameter: its term, summand and kernel, and its place in η."""

    term: int
    summand: int
    leaf: Kernel
    attribute: str
    free: Hyperparameter
    place: slice
    columns: tuple[int, ...]


def slots_of(problem: Problem) -> list[Slot]:
    """Every free hyperparameter of the problem's kernels."""
    slots = []
    for number, term in enumerate(problem.terms):
        for at, name, free in term.kernel_slots:
            leaf = leaves_of(cast(Kernel, term.kernel))[at]
            columns = tuple(positions_of(leaf, len(term.input_names)))
            summand, place = term.summand_of_leaf[at], problem.value_places[free.name]
            slots.append(Slot(number, summand, leaf, name, free, place, columns))
    return slots


def within_priors(problem: Problem, values: Array) -> Array:
    """The hyperparameters, each moved inside its prior's support, where a search can start."""
    return values.clip(*map(problem.prior_quantile, (1e-9, 1 - 1e-12)))


@dataclass
class Search:
    """The `optima` found so far, highest first, of the `evidence` on some rows of a `problem`."""

    problem: Problem
    evidence: Evidence
    optima: list[EvidencePoint] = field(default_factory=list)
    #: The value that the model which it is to replace has on the same rows, once that is known.
    baseline: float | None = None

    @property
    def values(self) -> Array:
        """The best hyperparameters."""
        return self.problem.constrain(self.optima[0].point)

    @property
    def lengthscales(self) -> list[Slot]:
        """The free length scales."""
        return [slot for slot in slots_of(self.problem) if slot.attribute == "lengthscale"]

    def solution(self) -> Solution | None:
        """The fit to the evidence's rows at the best hyperparameters, solved anew."""
        return self.evidence.solution_at(self.optima[0])

    def start_at(self, values: Array, held: Array | None = None) -> EvidencePoint | None:
        """A start at these values, after a few steps in which the `held` entries stay fixed."""
        problem = self.evidence.problem
        # A first guess at the posterior's covariance. Every row helps to pin down a noise level.
        count = problem.data.total(np.ones(len(problem.data)))
        covariance = np.diag(np.where(_is_level(problem), 0.5 / max(count, 2), 0.15))
        point = problem.unconstrain(within_priors(problem, values))
        start = self.evidence.evaluate(point, covariance)
        if start and held is not None and held.any():
            return bfgs(self.evidence, start, _ROUGH_GAIN, steps=_ROUGH_STEPS, held=held)
        return start

    def pursue(self, starts: Iterable[EvidencePoint | None]) -> None:
        """Add the optima that these starts lead to, unless they are far behind the best."""
        size = len(self.problem.is_lengthscale)
        least_gain = min(_LEAST_GAIN * max(size / 3, 1) ** 2, 0.03)  # flat directions multiply
        least_gain = max(least_gain, 0.1 * self.problem.is_sparse)
        for start in starts:
            found = maximise(self.evidence, [start], least_gain, known=self.optima)
            best = self.optima[0].value if self.optima else -np.inf
            found = [each for each in found if each.value > best - 2 * CONTENDING_GAP]
            self.optima = distinct(filter(self.evidence.is_trusted, [*self.optima, *found]))

    def from_the_prior(self) -> None:
        """Search from the prior medians. It raises LinAlgError if θ has no mode there."""
        problem = self.problem
        middle = values = problem.prior_quantile(0.5)
        self.evidence.warm_start, known = None, self.optima
        for slot in slots_of(problem):
            if slot.free.size == 1 and slot.attribute not in ("lengthscale", "variance", "offset"):
                self.pursue(self._scan(values, slot))
                values = self.values if self.optima is not known and self.optima else values
        held = problem.is_lengthscale
        starts = list(filter(None, (self.start_at(each, held) for each in self._orders(values))))
        self.pursue(sorted(starts, key=lambda each: -each.value - each.gain_left)[:_PURSUED])
        if not self.optima:
            self.evidence.warm_start = None
            if not (start := self.start_at(middle)):
                raise self.evidence.failure or np.linalg.LinAlgError(
                    "θ has no mode at the hyperparameters' prior medians. Fix them, or change "
                    "their priors."
                )
            self.pursue([start])
            self.optima = self.optima or [start]  # which has much left to gain, and fails its check
        self._from_steeper_slopes()
        self._from_flat_slopes()

    def _orders(self, values: Array) -> Iterator[Array]:
        """Long length scales, but those on the same columns in each order from long to short."""
        problem, rivals = self.problem, defaultdict(list)
        middle, high = problem.prior_quantile(0.5), problem.prior_quantile(0.97)
        values = np.where(problem.is_lengthscale, np.minimum(_LONGEST * middle, high), values)
        for slot in self.lengthscales:
            if not isinstance(slot.leaf, Periodic):
                rivals[slot.term, slot.columns].append(slot)
        slots = max(rivals.values(), key=len, default=[])[:_MOST_ORDERED]
        if len(slots) < 2:
            yield values
            return
        low = problem.prior_quantile(0.001)
        sizes = [slot for slot in slots_of(problem) if slot.attribute == "variance"]
        for order in permutations(np.geomspace(_LONGEST, _SHORTEST, len(slots))):
            ordered = values.copy()
            for slot, factor in zip(slots, order, strict=True):
                ordered[slot.place] = (factor * middle).clip(low, high)[slot.place]
                for size in sizes:  # finer detail is smaller, as a rule
                    if (size.term, size.summand) == (slot.term, slot.summand):
                        ordered[size.place] *= (factor / _LONGEST) ** 2
            yield ordered

    def _scan(self, values: Array, slot: Slot) -> Iterator[EvidencePoint | None]:
        """The four best local maxima on a grid of one hyperparameter, with the rest as given."""
        evidence, grid = self.evidence, slot.free.prior.ppf(np.linspace(0.005, 0.995, 21))
        if isinstance(slot.leaf, Periodic):
            grid = slot.leaf.periods_to_try(evidence.problem.sites, grid[0], grid[-1])
        points, at = np.tile(self.problem.unconstrain(values), (len(grid), 1)), slot.place.start
        points[:, at] = slot.free.unconstrain(grid)
        heights = np.array([-np.inf, *map(evidence.value, points), -np.inf])
        maxima = np.flatnonzero((heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:]))
        for i in maxima[np.argsort(-heights[1:-1][maxima])[:4]]:
            if start := self.start_at(self.problem.constrain(points[i])):
                # So that the first step stays between the grid's neighbours.
                narrow = (np.gradient(points[:, at])[i] / 10) ** 2
                start.covariance[at, at] = min(narrow, start.covariance[at, at])
                yield start

    def _from_steeper_slopes(self) -> None:
        """Search from a linear term that is steep enough for any contrast that the fit has missed.

        Where y depends on a small difference between columns, the evidence is flat until the slopes
        may be large enough to follow it.
        """
        for leaf, at, power in _linear_amplitudes(self.problem):
            x, best = active_numbers(leaf, self.evidence.problem.sites), self.optima[0]
            if sd := missed_contrast(x, best.warm_start.gradient[0]):
                values = self.problem.prior_quantile(0.5)
                values[at] /= sd**power
                self.evidence.warm_start = best.warm_start
                self.pursue([self.start_at(values, held=~_is_level(self.problem))])

    def _from_flat_slopes(self) -> None:
        """Search from a linear term that is all but absent, if most of its slopes are next to zero.

        The slopes share a variance, so each idle column costs evidence. Another term that has a
        length scale for each column can follow the few trends that there are at less cost.
        """
        for leaf, at, power in _linear_amplitudes(self.problem):
            x, best = active_numbers(leaf, self.evidence.problem.sites), self.optima[0]
            if power == 2 and _cost_of_idle_slopes(x, best.warm_start.theta[0]) > _COSTLY_SLOPES:
                values, self.evidence.warm_start = self.values, best.warm_start
                values[at] = self.problem.prior_quantile(1e-5)[at]
                self.pursue([self.start_at(values, held=np.arange(len(values)) == at)])

    def shortened(self, slot: Slot, structure: Structure) -> Array | None:
        """The best values, with this length scale short enough to follow the structure, if it can.

        A lone kernel's other hyperparameters go back to their prior medians.
        """
        problem, values, x = self.problem, self.values, self.evidence.problem.basis_sites.copy()
        if mixed := mixed_columns(slot.leaf):
            own = x[:, slot.columns]
            x[:, slot.columns] = np.where(mixed.categories > 0, own, mixed.numbers(own))
        widths = {j: width for j, width in structure.widths(x).items() if j in slot.columns}
        if not widths:
            return None
        lengths = values[slot.place].copy()
        if isinstance(slot.leaf, Periodic):
            lengths /= 3
        elif len(lengths) == 1:
            lengths = np.minimum(lengths / 2, np.mean([*widths.values()]))
        else:
            at = [slot.columns.index(j) for j in widths]
            lengths[at] = np.minimum(lengths[at] / 2, [*widths.values()])
        if sum(each.term == slot.term for each in self.lengthscales) == 1:
            own = np.arange(len(values))[problem.own_values[slot.term]]
            others = [s.place.start for s in slots_of(problem) if s.attribute == "period"]
            own = np.setdiff1d(own[~_is_level(problem)[own]], others)
            values[own] = problem.prior_quantile(0.5)[own]
        values[slot.place] = lengths
        return values

    def from_shorter(self, slot: Slot, values: Array) -> None:
        """Search from the result of `shortened`."""
        held, problem = np.ones(len(values), bool), self.problem
        held[problem.own_values[slot.term]] = False
        # The noise level falls first, or else the noise's σ would grow to take up the slack.
        held &= ~_is_level(problem)
        held[slot.place] = True
        self.evidence.warm_start = self.optima[0].warm_start
        self.pursue([self.start_at(values, held)])

    def from_each_column_short(self) -> None:
        """Search from a short length scale in each column in turn, if the table is small.

        A numeric column may stand for groups, as a firm's number does. With a few rows in each, the
        residuals show their effects too faintly to suggest this start. Classes, whose prior rules
        out so rough a θ, do not get it.
        """
        problem, family = self.problem, self.problem.family
        if problem.is_sparse or family.schema.has_classes or not family.has_independent_sites:
            return
        slots = [s for s in self.lengthscales if not s.term and 1 < s.free.size <= _FEW_COLUMNS]
        if not slots or len(distinct_rows(self.evidence.problem.basis_sites)[0]) > _FEW_SITES:
            return
        short, entries = problem.prior_quantile(_SHORT), np.arange(len(self.values))
        for at in chain.from_iterable(entries[slot.place] for slot in slots):
            best, held = self.optima[0], entries == at
            self.evidence.warm_start = best.warm_start
            start = self.start_at(np.where(held, np.minimum(short, self.values), self.values))
            if start and start.value > best.value - CONTENDING_GAP:
                start = bfgs(self.evidence, start, _ROUGH_GAIN, steps=_ROUGH_STEPS, held=held)
                self.pursue([start] if start.value > best.value - _PROMISING else [])


def _linear_amplitudes(problem: Problem) -> Iterator[tuple[Linear, int, int]]:
    """Each linear summand of the first latent, its scale's entry in η, and that entry's power.

    A variance goes with the square of the slopes, and σ with the slopes themselves.
    """
    term, slots = problem.terms[0], [slot for slot in slots_of(problem) if not slot.term]
    if not (term.kernel and problem.family.has_independent_sites):
        return
    for number, summand in enumerate(summands_of(term.kernel)):
        match [leaf for leaf in leaves_of(summand) if not isinstance(leaf, Constant)]:
            case [Linear() as leaf]:
                if variances := [slot.place.start for slot in slots if slot.summand == number]:
                    yield leaf, variances[0], 2
                elif sigma := problem.value_places.get(f"sigma{term.suffix}"):
                    yield leaf, sigma.start, 1


def _cost_of_idle_slopes(x: Array, theta: Array) -> float:
    """Σⱼ log(s / |bⱼ|), less its mean for normal slopes. s is the root mean square of θ's slopes b.

    It is about the log evidence that the slopes lose by sharing one variance.
    """
    x = x[:, np.ptp(x, axis=0) > 0]
    slopes = np.linalg.lstsq(x - x.mean(axis=0), theta - theta.mean(axis=0))[0]
    if not (squares := np.vecdot(slopes, slopes)).any():
        return 0.0
    shares = (squares / squares.mean()).clip(1e-8)
    return float(-np.sum(np.log(shares) + np.euler_gamma + np.log(2)) / 2)


def _is_level(problem: Problem) -> Array:
    """For each entry of η, whether it is a noise level, a dispersion or the like."""
    levels = [term.latent.level[0] for term in problem.terms if term.latent.level]
    return np.concatenate([[f.name in levels] * f.size for f, _ in problem.hyperparameters])
