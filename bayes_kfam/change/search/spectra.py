"""Steps and regressors in correlated noise, by generalised least squares.

Autoregressive noise, a random walk and a smooth curve all have covariances that the cosine
transform makes (nearly) diagonal. So each fit costs a few FFTs, and all share one deviance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

from bayes_kfam._util.arrays import Array
from bayes_kfam.change.steps import MIN_SEGMENT, MOST_STEPS, centre_segments, step_penalty


def _forward(values: Array) -> Array:
    """Without the mean, which is always free."""
    return fft.dct(values, axis=0, norm="ortho")[1:]


def _back(amplitudes: Array) -> Array:
    return fft.idct(np.insert(amplitudes, 0, 0, axis=0), axis=0, norm="ortho")


def _tail_sums(values: Array) -> Array:
    return np.cumsum(values[::-1], axis=0)[::-1]


@dataclass(frozen=True, eq=False)
class Spectra:
    """Candidate spectra, up to scale: AR(1) noise with each `rho`, plus any drift.

    A drift has the power of white noise at the frequency `corner`. Its `order` is 1 for a random
    walk and 2 for a smooth curve.
    """

    rows: int
    rho: Array
    corner: Array
    order: Array

    @classmethod
    def stationary(cls, rows: int) -> "Spectra":
        rho = np.array([-0.4, -0.2, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97])
        return cls(rows, rho, np.zeros(len(rho)), np.ones(len(rho)))

    @classmethod
    def drifting(cls, rows: int) -> "Spectra":
        corners = np.geomspace(6 / rows, 10, 14)
        grid = np.meshgrid([0, 0.35, 0.6, 0.8], corners, [1, 2])
        return cls(rows, *(axis.ravel() for axis in grid))

    @cached_property
    def roughness(self) -> Array:
        """The power of a row-to-row difference at each frequency."""
        return 4 * np.sin(np.pi / 2 * np.arange(1, self.rows) / self.rows) ** 2

    def parts(self, which: int) -> tuple[Array, Array]:
        """The power of the noise and of the drift."""
        rho, roughness = self.rho[which], self.roughness
        drift = self.corner[which] ** 2 / roughness
        return 1 / ((1 - rho) ** 2 + rho * roughness), drift ** int(self.order[which])

    @cached_property
    def precisions(self) -> Array:
        """Scaled to a determinant of 1, so that sums of squares compare as they are."""
        result = np.empty((len(self.rho), self.rows - 1))
        for which, row in enumerate(result):
            power = np.add(*self.parts(which))
            row[:] = np.exp(np.log(power).mean()) / power
        return result

    def best(self, residual: Array) -> tuple[int, float]:
        """The spectrum that suits a residual, and its deviance."""
        squares = self.precisions @ _forward(residual) ** 2
        # Columns are scaled, and rounding must not count as structure.
        return int(squares.argmin()), self.rows * np.log(squares.min() + 1e-16 * self.rows)

    def step_products(self, which: int) -> Array:
        """c such that steps at rows s and t have the inner product c[|s − t|] − c[s + t]."""
        return fft.irfft(np.pad(self.precisions[which] / self.roughness, 1))


@dataclass(frozen=True, eq=False)
class Regression:
    """A column as a design, steps at `cuts` and noise. `cost` is its penalised deviance."""

    spectra: Spectra
    which: int
    cuts: Array
    coefficients: Array
    residual: Array
    cost: float

    @classmethod
    def fit(cls, column: Array, design: Array, cuts: Array, spectra: Spectra) -> "Regression":
        n, size = design.shape
        centred = centre_segments(np.column_stack([design, column]), np.array([0, *cuts, n]))
        which, _ = spectra.best(centred[:, -1] - centred[:, :-1] @ _solve(centred))
        both = _forward(np.column_stack([design, column]))
        weighted = both * spectra.precisions[which, :, None]
        products, cross = spectra.step_products(which), _tail_sums(_back(weighted))[cuts]
        steps = products[np.abs(cuts[:, None] - cuts)] - products[cuts[:, None] + cuts]
        gram = np.block([[steps, cross], [cross.T, both.T @ weighted]])
        heights, coefficients = np.split(_solve_gram(gram), [len(cuts)])
        residual = column - design @ coefficients - np.bincount(cuts, heights, n).cumsum()
        which, deviance = spectra.best(residual)
        cost = deviance + step_penalty(n, len(cuts)) + size * np.log(n)
        return cls(spectra, which, cuts, coefficients, residual, cost)

    def whitened(self) -> Array:
        return _back(_forward(self.residual) * np.sqrt(self.spectra.precisions[self.which]))

    def drift(self) -> Array:
        """Its posterior mean."""
        noise, drift = self.spectra.parts(self.which)
        return _back(_forward(self.residual) * drift / (noise + drift))

    @property
    def mostly_drift(self) -> bool:
        """Whether the drift outweighs the noise over a dozen rows, or the noise too wanders."""
        noise, drift = (power[len(power) // 6] for power in self.spectra.parts(self.which))
        return bool(drift > noise or self.spectra.rho[self.which] >= 0.8)

    def clearest_jump(self) -> int:
        n = self.spectra.rows
        rows = np.arange(MIN_SEGMENT, n - MIN_SEGMENT + 1)
        pull = _tail_sums(_back(_forward(self.residual) * self.spectra.precisions[self.which]))
        products = self.spectra.step_products(self.which)
        gains = pull[rows] ** 2 / (products[0] - products[2 * rows])
        return int(rows[np.where(np.isin(rows, self.cuts), -1, gains).argmax()])


def fit_jumps(column: Array, spectra: Spectra) -> Regression:
    """Add the clearest step while it pays. A drift hides none but the small ones."""
    design = np.empty((len(column), 0))
    fit = best = Regression.fit(column, design, np.empty(0, int), spectra)
    # A false jump would outlast the drift's removal as a real one, so it pays extra.
    extra = 4.0
    while len(fit.cuts) < min(len(best.cuts) + 2, MOST_STEPS, len(column) // (2 * MIN_SEGMENT)):
        fit = Regression.fit(column, design, np.sort([*fit.cuts, fit.clearest_jump()]), spectra)
        if fit.cost + extra * len(fit.cuts) < best.cost + extra * len(best.cuts):
            best = fit
    return best


def _solve(columns: Array) -> Array:
    """Regress the last column on the others."""
    return _solve_gram(columns.T @ columns)


def _solve_gram(gram: Array) -> Array:
    if len(gram) == 1:
        return np.empty(0)
    return np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0]
