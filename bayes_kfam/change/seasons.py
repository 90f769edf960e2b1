"""Find a pattern that repeats, from a peak in the spectrum."""

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_kfam.arrays import Array

_LEAST_CYCLES = 3
_HARMONICS = (1, 2, 3, 6, 12)
_PADDING = 8


def find_season(whitened: Array, column: Array) -> tuple[float, Array] | None:
    """The period of a clear peak, and the harmonics that are worth fitting, as columns.

    `whitened` is the column with the broad shape of its spectrum divided out.
    """
    n = len(column)
    power = np.abs(np.fft.rfft(whitened, _PADDING * n)) ** 2
    peak = _LEAST_CYCLES * _PADDING + power[_LEAST_CYCLES * _PADDING :].argmax()
    if power[peak] <= max((np.log(n) + 1) * power.mean(), 1e-12 * n):
        return None

    def misfit(design: Array, target: Array = whitened) -> float:
        residual = target - design @ _regress(design, target)
        return n * np.log(residual @ residual + 1e-18 * n) + design.shape[1] * np.log(n)

    def refined(rough: float, count: int, reach: float) -> float:
        # Relative to `rough`, since the optimiser's tolerance grows with its argument.
        found = minimize_scalar(
            lambda c: misfit(_waves(n, rough + c, count)), bounds=(-reach, reach)
        )
        return rough + found.x

    # The highest peak may be a later harmonic.
    shapes = [
        (cycles, count)
        for cycles in refined(peak / _PADDING, 1, 1 / _PADDING) / np.arange(1, 7)
        for count in _HARMONICS
        if cycles >= _LEAST_CYCLES - 0.2 and 8 * count <= n and count <= max(n / cycles, 2)
    ]
    rough, count = min(shapes, key=lambda shape: misfit(_waves(n, *shape)))
    cycles = refined(rough, count, 0.5 / _PADDING)
    wave, column = _waves(n, cycles, 1), column - column.mean()
    square = np.sign(wave @ _regress(wave, column))[:, None]
    if n / cycles > 30 and misfit(square, column) < misfit(wave, column):
        return None  # a slow square wave is a row of real steps
    return n / cycles, _waves(n, cycles, count)


def _waves(n: int, cycles: float, count: int) -> Array:
    turn = np.exp(2j * np.pi * cycles / n * np.arange(n))
    harmonics = int(np.clip(round(n / cycles) // 2, 1, count))
    return np.cumprod(np.tile(turn[:, None], harmonics), axis=1).view(float)


def _regress(design: Array, column: Array) -> Array:
    return np.linalg.lstsq(design.T @ design, design.T @ column)[0]
