"""The kernel of a mean whose columns' effects add up, under a link that would multiply them.

A total rises in a straight line with each of its parts. Its log bends sharply where they are all
small, which a stationary kernel follows badly. So θ gains the log of a linear regression, which
amounts to a generalised linear model with the identity link.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.kernels.base import Kernel
from bayes_kfam.storage.registry import stored


@stored("regressors")
@dataclass(frozen=True, eq=False)
class Regressors:
    """Turns rows into centred regressors: each number, and an indicator for each level.

    `levels` has the codes that each column held in the fit's rows, and is empty for a number.
    """

    levels: tuple[Array, ...]
    means: tuple[Array, ...]

    @classmethod
    def of(cls, x: Array, categories: Array) -> Self:
        """From the fit's rows, and each column's number of categories or zero."""
        codes = np.where(categories > 0, x, np.nan).T
        levels = tuple(np.unique(column[~np.isnan(column)]) for column in codes)
        blocks = cls(levels, (np.zeros(1),) * len(levels)).blocks(x)
        return cls(levels, tuple(np.ma.masked_invalid(b).mean(axis=0).filled(0) for b in blocks))

    def blocks(self, x: Array) -> list[Array]:
        """Each column's regressors, which are NaN at a gap or a new level."""
        blocks = []
        for column, levels, means in zip(x.T[..., None], self.levels, self.means, strict=True):
            known = np.isin(column, levels)
            block = np.where(known, column == levels, np.nan) if len(levels) else column
            blocks.append(block - means)
        return blocks

    def design(self, x: Array) -> Array:
        """A constant and all the regressors, with their means at a gap or a new level."""
        return np.nan_to_num(np.column_stack([np.ones(len(x)), *self.blocks(x)]))


class LogOfLinear(Kernel):
    """k(x, x′) = f(x) f(x′) / κ + c(x, x′), where log M has about the mean f and the covariance c.

    M is a linear function with normal coefficients. If it has the mean m and the variance v, then
    given M > 0 its mean is about (m + √(m² + 4 v)) / 2 (Birnbaum 1942). f is the log of that, less
    its average over the rows of the fit, and c comes from the delta method. At a gap or a new
    level, v gains the variance that the column's part of M has over those rows.

    κ is 1 + rank / 2. The evidence is then highest where the kernel's amplitude is 1, so that c
    keeps its size. With κ = 1 it would shrink c, in which the regression has left nothing to fit.

    Parameters
    ----------
    regressors : Regressors
    coefficients : (p,)
        The mean of M's coefficients.
    root : (p, rank)
        R, where R Rᵀ is their covariance.
    sites
        The rows of the fit.
    """

    def __init__(
        self, regressors: Regressors, coefficients: Array, root: Array, sites: Array
    ) -> None:
        self._regressors, self._coefficients, self._root = regressors, coefficients, root
        starts = np.cumsum([1, *map(len, regressors.means)])[:-1]
        parts = np.add.reduceat(regressors.design(sites) * coefficients, starts, axis=1)
        self._column_sds, self._centre = parts.std(axis=0), 0.0
        self._centre = float(self.moments(sites)[0].mean())

    def moments(self, x: Array) -> tuple[Array, Array]:
        """f at each row, and features whose inner products are c."""
        design = self._regressors.design(x)
        unknown = np.column_stack([np.isnan(block[:, 0]) for block in self._regressors.blocks(x)])
        deviations = np.hstack([design @ self._root, unknown * self._column_sds])
        mean, sd = design @ self._coefficients, np.linalg.norm(deviations, axis=1)
        logs = np.log(sd) + np.arcsinh(mean / (2 * sd))
        return logs - self._centre, deviations / np.hypot(mean, 2 * sd)[:, None]

    def _features(self, x: Array) -> Array:
        logs, deviations = self.moments(x)
        return np.column_stack([logs / np.sqrt(1 + self._root.shape[1] / 2), deviations])

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return self._features(x) @ self._features(z).T

    def _diagonal(self, x: Array) -> Array:
        return (self._features(x) ** 2).sum(axis=1)
