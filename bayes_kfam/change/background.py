"""Trends, seasons and wandering, which a search would otherwise report as rows of changes.

Each is taken out of a column only where it explains the column better than steps do.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_kfam.arrays import Array
from bayes_kfam.change.dependence import estimate_filter
from bayes_kfam.change.steps import Steps, centre_segments, fit_steps, without_spikes
from bayes_kfam.checks import Check

_LEAST_CYCLES = 3
_MOST_HARMONICS = 12


def remove_background(
    x: Array, names: tuple[str, ...], *, wander: bool
) -> tuple[Array, list[Check]]:
    """Scaled columns less their background, with a failed check for each part that was found."""
    columns, checks = [], []
    for name, column in zip(names, x.T, strict=True):
        rest, notes = _without_patterns(column)
        if wander and estimate_filter(rest[:, None])[1][0] == 1:
            moves = np.diff(column)
            rest, _ = _without_patterns(np.append(moves[0], moves))
            notes = {
                "trend": "wanders or follows a trend, so the search was for changes in its "
                "row-to-row movements (their slope or spread), and a lone jump does not count"
            }
        columns.append(rest)
        checks += [Check(kind, False, f"{name!r} {note}", False) for kind, note in notes.items()]
    return np.column_stack(columns), checks


@dataclass(frozen=True, eq=False)
class _Pattern:
    """A regression on `design`, fitted together with steps. `price` is its share of the cost."""

    design: Array
    price: float
    coefficients: Array
    steps: Steps

    @property
    def cost(self) -> float:
        return self.steps.cost + self.price

    @property
    def values(self) -> Array:
        return self.design @ self.coefficients

    def extended(self, column: Array, more: Array, price: float) -> "_Pattern":
        design = np.column_stack([self.design, more])
        bounds = np.array([0, len(column)])
        for _ in range(3):
            coefficients = _regress(centre_segments(design, bounds), column)
            steps = fit_steps(column - design @ coefficients)
            if np.array_equal(bounds, bounds := steps.bounds()):
                break
        return _Pattern(design, self.price + price, coefficients, steps)


def _without_patterns(column: Array) -> tuple[Array, dict[str, str]]:
    n = len(column)
    tamed = without_spikes(column)
    plain = _Pattern(np.empty((n, 0)), 0.0, np.empty(0), fit_steps(tamed))
    # A trend is priced above one step, which a faint trend is therefore reported as.
    sloped = plain.extended(tamed, np.linspace(-1, 1, n), 2 * np.log(n) + 8)
    options: list[tuple[_Pattern, bool, float]] = [(plain, False, 0), (sloped, True, 0)]
    for base, trend, _ in options[:2]:
        rest = tamed - base.values
        # Steps can hide a season from the spectrum, and fitted steps can swallow one.
        views = [rest, centre_segments(rest, base.steps.bounds())][: 1 + bool(base.steps.count)]
        for period, waves in filter(None, map(_season, views)):
            seasonal = base.extended(tamed, waves, (waves.shape[1] + 3) * np.log(n))
            options.append((seasonal, trend, period))
    best, trend, period = min(options, key=lambda option: option[0].cost)
    notes = {}
    if trend:
        direction = "upward" if best.coefficients[0] > 0 else "downward"
        notes["trend"] = f"has a steady {direction} trend, which was taken out before the search"
    if period:
        notes["season"] = f"repeats every {period:.3g} rows, which was taken out before the search"
    return np.round(column - best.values, 9), notes


def _season(column: Array) -> tuple[float, Array] | None:
    """The period of a clear peak in the spectrum, and the harmonics that are worth fitting."""
    n, padding = len(column), 8
    column = column - column.mean()
    power = np.abs(np.fft.rfft(column, padding * n)) ** 2
    peak = _LEAST_CYCLES * padding + power[_LEAST_CYCLES * padding :].argmax()
    around = power[max(peak - 10 * padding, 0) : peak + 10 * padding]
    if power[peak] <= 2 * np.log(n) * np.median(around):
        return None

    def misfit(design: Array) -> float:
        residual = column - design @ _regress(design, column)
        return n * np.log(residual @ residual + 1e-18 * n) + design.shape[1] * np.log(n)

    # The highest peak may be the second or third harmonic.
    shapes = [
        (cycles, count)
        for cycles in peak / padding / np.arange(1, 4)
        for count in (1, 2, 3, 6, _MOST_HARMONICS)
        if cycles >= _LEAST_CYCLES and 8 * count <= n
    ]
    rough, count = min(shapes, key=lambda shape: misfit(_waves(n, *shape)))
    reach = (rough - 1 / padding, rough + 1 / padding)
    cycles = minimize_scalar(lambda c: misfit(_waves(n, c, count)), bounds=reach).x
    wave = _waves(n, cycles, 1)
    if n / cycles > 30 and misfit(np.sign(wave @ _regress(wave, column))[:, None]) < misfit(wave):
        return None  # a slow square wave is a row of real steps
    return n / cycles, _waves(n, cycles, count)


def _waves(n: int, cycles: float, count: int) -> Array:
    harmonics = np.arange(1, np.clip(round(n / cycles) // 2, 1, count) + 1)
    angles = 2 * np.pi * cycles / n * np.outer(np.arange(n), harmonics)
    return np.hstack([np.cos(angles), np.sin(angles)])


def _regress(design: Array, column: Array) -> Array:
    return np.linalg.lstsq(design.T @ design, design.T @ column)[0]
