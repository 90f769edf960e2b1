"""Find a pattern that repeats, from a peak in the spectrum."""

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_kfam._util.arrays import Array

_LEAST_CYCLES = 3
_HARMONICS = (1, 2, 3, 6, 12)
_PADDING = 8


def find_season(whitened: Array, column: Array, times: Array) -> tuple[float, Array] | None:
    """The period of a clear peak, and the harmonics that are worth fitting, as columns.

    `whitened` is the column with the broad shape of its spectrum divided out.
    """
    n, span = len(column), times[-1] + 1
    power = np.abs(np.fft.rfft(np.bincount(times, whitened), _PADDING * span)) ** 2
    peak = _LEAST_CYCLES * _PADDING + power[_LEAST_CYCLES * _PADDING :].argmax()
    if power[peak] <= max((np.log(n) + 1) * power.mean(), 1e-12 * n):
        return None

    def misfit(design: Array, target: Array = whitened) -> float:
        residual = target - design @ _regress(design, target)
        return n * np.log(residual @ residual + 1e-18 * n) + design.shape[1] * np.log(n)

    def refined(rough: float, count: int, reach: float) -> float:
        # Relative to `rough`, since the optimiser's tolerance grows with its argument.
        found = minimize_scalar(
            lambda c: misfit(_waves(times, rough + c, count)), bounds=(-reach, reach)
        )
        return rough + found.x

    # The highest peak may be a later harmonic.
    shapes = [
        (cycles, count)
        for cycles in refined(peak / _PADDING, 1, 1 / _PADDING) / np.arange(1, 7)
        for count in _HARMONICS
        if cycles >= _LEAST_CYCLES - 0.2 and 8 * count <= n and count <= max(span / cycles, 2)
    ]
    rough, count = min(shapes, key=lambda shape: misfit(_waves(times, *shape)))
    cycles = refined(rough, count, 0.5 / _PADDING)
    wave, column = _waves(times, cycles, 1), column - column.mean()
    square = np.sign(wave @ _regress(wave, column))[:, None]
    if span / cycles > 30 and misfit(square, column) < misfit(wave, column):
        return None  # a slow square wave is a row of real steps
    return span / cycles, _waves(times, cycles, count)


def _waves(times: Array, cycles: float, count: int) -> Array:
    period = (times[-1] + 1) / cycles
    turn = np.exp(2j * np.pi / period * times)
    harmonics = int(np.clip(round(period) // 2, 1, count))
    return np.cumprod(np.tile(turn[:, None], harmonics), axis=1).view(float)


def _regress(design: Array, column: Array) -> Array:
    return np.linalg.lstsq(design.T @ design, design.T @ column)[0]
