"""The one optimiser of hyperparameters: a local search from each of several starts.

It maximises any `SearchCriterion` over a vector η: the evidence of one of our models
(`evidence.py`) or of a PyMC model (`sampler/model_modes.py`), a held-out likelihood or a
cross-validated loss (`validation.py`).

A smooth criterion is maximised by BFGS (Nocedal and Wright 2006, chapter 6). With gradient g and C
an estimate of the inverse of minus the Hessian, the step is C g, and about gᵀ C g / 2 is left to
gain. SciPy's line searches would give up at the small jumps that a change of basis makes in the
evidence. A criterion that is too rough for a gradient goes to SciPy's COBYQA (Ragonneau 2022),
which fits quadratics to values within a shrinking radius, or else moves to the best neighbour on
its own lattice until none is better.

Where the criterion is a log posterior density, an optimum's mass is about exp(value) √det C.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from bayes_kfam._util.arrays import Array, softmax

#: Steps from one start. A few dozen suffice, so more only prolong a search that fails.
MAX_ITERATIONS = 100
#: How far below the best a value may lie and still be pursued. A wider gap would find a low, broad
#: optimum with mass, at the cost of a search for each that has none.
CONTENDING_GAP = 12.0
#: The most that a step changes one entry of η. Longer ones land where θ is slow to solve for.
_LONGEST_STEP = 1.5
#: The share of the mass under which an optimum is dropped. Each that is kept enlarges MCMC's basis.
_LEAST_SHARE = 0.003


@dataclass(frozen=True, eq=False)
class Candidate[S]:
    """A point η (n,), with the criterion's value and gradient (n,) there."""

    point: Array
    value: float
    #: For a rough criterion it is NaN, or 0 at a point to which a search has converged.
    gradient: Array
    #: An estimate (n, n) of the inverse of minus the Hessian.
    covariance: Array
    #: The criterion's `warm_start` as this point left it.
    warm_start: S

    @property
    def gain_left(self) -> float:
        """What a step to the optimum would add, were the criterion quadratic."""
        return float(self.gradient @ self.covariance @ self.gradient / 2)

    @property
    def log_mass(self) -> float:
        """The log of the posterior mass about an optimum, up to a constant."""
        return self.value + np.linalg.slogdet(self.covariance)[1] / 2

    def is_within(self, sds: float, point: Array) -> bool:
        """Whether the point is no further than this by the Mahalanobis distance."""
        gap = point - self.point
        return bool(gap @ np.linalg.solve(self.covariance, gap) <= sds**2)


class SearchCriterion[S](ABC):
    """A function of η to maximise, each of whose values takes a fit of θ."""

    #: What the next fit of θ begins from. The optimiser restores it when it returns to a point.
    warm_start: S
    #: The step of the forward differences. A longer one has more bias, and a shorter more rounding.
    difference = 1e-4
    #: Whether its values are too noisy or kinked for a gradient.
    is_rough = False
    #: The values (levels, n) to which a rough criterion confines each entry of η, if any.
    lattice: Array | None = None

    @abstractmethod
    def value(self, point: Array, *, nearby: bool = False) -> float:
        """The criterion, or −∞ where it is not defined.

        `nearby` says that it is for a finite difference with the point before, so that the two must
        share any approximation, such as the pivots.
        """

    def is_worth_pursuing(self) -> bool:
        """Whether a search should go on from the last point."""
        return True

    def evaluate(
        self, point: Array, covariance: Array, *, nearby: bool = False
    ) -> Candidate[S] | None:
        """The candidate at this point, or None if its value or gradient is not finite."""
        value = self.value(point, nearby=nearby)
        return self.candidate(point, value, None, covariance) if np.isfinite(value) else None

    def candidate(
        self, point: Array, value: float, gradient: Array | None, covariance: Array
    ) -> Candidate[S] | None:
        """The rest of `evaluate`, given the value. With no `gradient`, it takes differences."""
        warm_start = self.warm_start
        if self.is_rough:
            return Candidate(point, value, np.full(len(point), np.nan), covariance, warm_start)
        if gradient is None:
            moved = point + self.difference * np.eye(len(point))
            gradient = np.array([self.value(each, nearby=True) - value for each in moved])
            gradient /= self.difference
        finite = np.isfinite(gradient).all()
        return Candidate(point, value, gradient, covariance, warm_start) if finite else None


def maximise[S](
    criterion: SearchCriterion[S],
    starts: Iterable[Candidate[S] | None],
    least_gain: float = 0.0,
    *,
    reach: float = np.inf,
    known: Sequence[Candidate[S]] = (),
) -> list[Candidate[S]]:
    """The distinct local optima that these starts lead to, highest first.

    Parameters
    ----------
    criterion : SearchCriterion
    starts : iterable of Candidate or None
        From `criterion.evaluate`. Any None is skipped.
    least_gain : float
        BFGS stops once less than this is left to gain.
    reach : float
        How far BFGS may move each entry of η from its start.
    known : sequence of Candidate
        Optima that were found before. A search that nears one ends there.
    """
    return distinct(
        _without_gradient(criterion, start)
        if criterion.is_rough
        else bfgs(criterion, start, least_gain, reach=reach, known=known)
        for start in starts
        if start
    )


def bfgs[S](
    criterion: SearchCriterion[S],
    start: Candidate[S],
    least_gain: float,
    *,
    reach: float = np.inf,
    steps: int | None = None,
    held: Array | None = None,
    known: Sequence[Candidate[S]] = (),
) -> Candidate[S]:
    """One local search by BFGS, with a backtracking line search.

    Parameters
    ----------
    criterion : SearchCriterion[S]
    start : Candidate[S]
    least_gain : float
        It stops once less than this is left to gain.
    reach : float
        How far it may move each entry of η.
    steps : int or None
        The most steps, for a rough answer.
    held : array or None
        A mask of the entries of η that stay fixed.
    known : sequence of Candidate[S]
        As for `maximise`.

    Returns
    -------
    Candidate[S]
        The point at which it stopped.
    """
    free = np.ones(len(start.point)) if held is None else 1.0 * ~held
    best, criterion.warm_start, last_gain = start, start.warm_start, np.inf
    for taken in range(steps or MAX_ITERATIONS):
        if taken > 1 and not criterion.is_worth_pursuing():
            break
        for optimum in known:
            if 0 <= optimum.value - best.value < 2 and optimum.is_within(1.5, best.point):
                return optimum
        step, moved = free * (best.covariance @ (free * best.gradient)), best.point - start.point
        if step @ best.gradient < 2 * least_gain and (steps or last_gain < 10 * least_gain):
            break
        step *= min(1, _LONGEST_STEP / np.abs(step).max(initial=1e-300))
        step = np.clip(step, -reach - moved, reach - moved)
        for attempt in range(6):
            trial = criterion.evaluate(best.point + step, best.covariance)
            slope, shrink = step @ best.gradient, 0.25
            if trial is not None:
                best = replace(best, covariance=_updated_covariance(best, trial))
                last_gain = trial.value - best.value
                # A small fall, on a slope that still rises, is a jump from a change of basis.
                if last_gain > 0 or (step @ trial.gradient > 0 and last_gain > -0.02):
                    best = replace(trial, covariance=best.covariance)
                    break
                shrink = np.clip(slope / (2 * (slope - last_gain) + 1e-300), 0.1, 0.5)  # a parabola
            criterion.warm_start, step = best.warm_start, shrink * step
            if shrink * slope < least_gain or attempt == 5:
                # If even a short step uphill loses, the gradient that is left is only error.
                return best if trial is None else replace(best, gradient=(1 - free) * best.gradient)
    return best


def _updated_covariance(old: Candidate, new: Candidate) -> Array:
    """The BFGS update, with Powell's damping to keep it positive where the criterion is convex."""
    step, change = new.point - old.point, old.gradient - new.gradient
    expected = np.linalg.solve(old.covariance, step)
    seen, foreseen = step @ change, step @ expected
    if not foreseen > 0:
        return old.covariance
    if seen < 0.2 * foreseen:
        share = 0.8 * foreseen / (foreseen - seen)
        change = share * change + (1 - share) * expected
    away = np.eye(len(step)) - np.outer(step, change) / (step @ change)
    return away @ old.covariance @ away.T + np.outer(step, step) / (step @ change)


def _without_gradient[S](criterion: SearchCriterion[S], start: Candidate[S]) -> Candidate[S]:
    """One local search of `maximise` for a rough criterion."""
    size, known = len(start.point), {tuple(start.point): start.value}

    def value(point: Array) -> float:
        if tuple(point) not in known:
            known[tuple(point)] = criterion.value(point)
        return known[tuple(point)]

    if (lattice := criterion.lattice) is None:
        options = {"initial_tr_radius": 1.0, "final_tr_radius": 0.1, "maxfev": 20 + 15 * size}
        result = minimize(lambda at: -value(at), start.point, method="COBYQA", options=options)
        point, converged = result.x, result.success
    else:
        # The diagonal follows the ridge on which a longer length scale needs a larger σ.
        steps, entries = np.vstack([np.eye(size, dtype=int), [1] * size]), np.arange(size)
        cell, converged = np.abs(lattice - start.point).argmin(axis=0), False
        while not converged:
            cells = np.clip(cell + np.vstack([[0] * size, steps, -steps]), 0, len(lattice) - 1)
            best = np.argmax([value(lattice[each, entries]) for each in cells])
            cell, converged = cells[best], best == 0
        point = lattice[cell, entries]
    gradient = np.zeros(size) if converged else start.gradient
    return Candidate(point, value(point), gradient, start.covariance, criterion.warm_start)


def distinct[S](optima: Iterable[Candidate[S]]) -> list[Candidate[S]]:
    """The optima from the highest down, less those within half an sd of a higher one."""
    kept: list[Candidate[S]] = []
    for optimum in sorted(optima, key=lambda each: -each.value):
        if not any(higher.is_within(0.5, optimum.point) for higher in kept):
            kept.append(optimum)
    return kept


def with_curvature[S](criterion: SearchCriterion[S], optimum: Candidate[S]) -> Candidate[S]:
    """The optimum, with its covariance from finite differences of the gradient.

    The Hessian's eigenvalues are taken in absolute value and raised to at least 0.3. So no sd
    exceeds 1.8, which is wider than a usual prior on the log scale.
    """
    criterion.warm_start, point, guess = optimum.warm_start, optimum.point, optimum.covariance
    steps = np.clip(np.sqrt(np.diagonal(guess)) / 10, 1e-7, 0.05)
    found = [criterion.evaluate(point, guess)]
    found += [criterion.evaluate(point + step, guess, nearby=True) for step in np.diag(steps)]
    slopes = np.array([each.gradient for each in found if each is not None])
    if len(slopes) < len(found):
        precision = np.linalg.pinv(guess)
    else:
        precision = (slopes[0] - slopes[1:]) / steps[:, None]
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    return replace(optimum, covariance=(vectors / np.maximum(np.abs(values), 0.3)) @ vectors.T)


def mass_shares(optima: Sequence[Candidate]) -> Array:
    """Each optimum's share of their posterior mass."""
    return softmax(np.array([optimum.log_mass for optimum in optima]))


def by_mass[S](optima: Iterable[Candidate[S]]) -> list[Candidate[S]]:
    """The optima whose mass is not negligible, heaviest first."""
    ranked = sorted(optima, key=lambda optimum: -optimum.log_mass)
    return ranked[: np.count_nonzero(mass_shares(ranked) > _LEAST_SHARE)]
