"""Kernels that depend only on x − x′. All have k(x, x) = 1."""

import operator
from functools import reduce

import numpy as np
from scipy.spatial.distance import cdist

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.kernels.base import Kernel, active_columns
from bayes_kfam.kernels.inputs import ColumnChoice, Inputs
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper, is_prior

_MOST_PERIODS = 2000


class Stationary(Kernel):
    def __init__(
        self, lengthscale: Hyper = None, *, columns: ColumnChoice = None, per_column: bool = False
    ) -> None:
        """
        Parameters
        ----------
        lengthscale : float, one float for each column, PreliZ distribution or None
            In standard deviations of the columns, unless the model has `standardize=False`. Left
            out, it has a prior scaled to the median distance between rows.
        columns : names or positions, optional
            The columns that the kernel sees.
        per_column : bool
            Infer a separate length scale for each column.
        """
        check_hyper(lengthscale, "lengthscale", many=True)
        self.lengthscale: Tensor = lengthscale
        self.columns = columns
        self.per_column = per_column

    def _diagonal(self, x: Array) -> Array:
        return np.ones(len(x))

    def _defaults(self, inputs: Inputs) -> dict[str, Hyper]:
        if self.lengthscale is None:
            return super()._defaults(inputs)
        prior = is_prior(self.lengthscale)
        value = np.asarray(self.lengthscale.ppf(0.5) if prior else self.lengthscale, dtype=float)
        width = active_columns(self, inputs.x).shape[1]
        if value.ndim and len(value) != width:
            raise ValueError(f"{self!r} has {len(value)} length scales for {width} column(s).")
        return {} if prior else {"lengthscale": value if value.ndim else float(value)}

    def _squared_distance(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        # Differences, not |x|² + |z|² − 2x·z, whose rounding would swamp the basis's jitter.
        if xp is np and x.shape[1] == 1:
            gaps = (x - z.T) / self.lengthscale
            return np.multiply(gaps, gaps, out=gaps)
        if xp is np:
            return cdist(x / self.lengthscale, z / self.lengthscale, "sqeuclidean")
        if getattr(self.lengthscale, "ndim", 0) == 0:
            return cdist(x, z, "sqeuclidean") * xp.as_tensor(self.lengthscale) ** -2.0
        return xp.dot((x[:, None] - z[None]) ** 2, self.lengthscale**-2.0)

    def _distance(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        squared = self._squared_distance(x, z, xp)
        return np.sqrt(squared) if xp is np else xp.sqrt(squared + 1e-40)  # a finite gradient at 0

    def _column_lengthscale(self, column: int) -> Tensor:
        many = getattr(self.lengthscale, "ndim", 0)
        return self.lengthscale[column] if many else self.lengthscale


class Radial(Stationary):
    """A function of the Euclidean distance in length scales."""

    def shared_among_columns(self, amounts: Array, x: Array, z: Array) -> Array:
        """Each column's total, if each pair's amount is split as its squared distance is."""
        squared = self._squared_distance(x, z, np)
        rates = np.divide(amounts, squared, out=np.zeros_like(squared), where=squared > 1e-12)
        x, z = ((each - z.mean(axis=0)) / self.lengthscale for each in (x, z))
        crossed = np.einsum("ij,ij->j", x, rates @ z)
        return rates.sum(axis=1) @ x**2 + rates.sum(axis=0) @ z**2 - 2 * crossed


class RBF(Radial):
    """The Gaussian kernel exp(−r² / 2), where r is the Euclidean distance in length scales."""

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        exponent = self._squared_distance(x, z, xp)
        if xp is not np:
            return xp.exp(-0.5 * exponent)
        exponent *= -0.5  # in place: this is the inner loop of most fits
        return np.exp(exponent, out=exponent)


class Laplacian(Radial):
    """exp(−r), where r is the Euclidean distance in length scales. Also called Matérn 1/2."""

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return xp.exp(-self._distance(x, z, xp))


class Matern32(Radial):
    """(1 + s) exp(−s), where s is √3 times the Euclidean distance in length scales."""

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        s = np.sqrt(3) * self._distance(x, z, xp)
        return (1 + s) * xp.exp(-s)


class Matern52(Radial):
    """(1 + s + s² / 3) exp(−s), where s is √5 times the Euclidean distance in length scales."""

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        s = np.sqrt(5) * self._distance(x, z, xp)
        return (1 + s + s**2 / 3) * xp.exp(-s)


class B3Spline(Stationary):
    """The product over columns of B₃(Δ / ℓ) / B₃(0), zero beyond two length scales.

    B₃ is the cubic B-spline. Its radial form is not positive definite in general.
    """

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        def factor(column: int) -> Tensor:
            u = np.abs(x[:, column, None] - z[:, column]) / self._column_lengthscale(column)
            return xp.maximum(2 - u, 0) ** 3 / 4 - xp.maximum(1 - u, 0) ** 3

        return reduce(operator.mul, map(factor, range(x.shape[1])))


class Periodic(Stationary):
    """exp(−2 Σ sin²(π Δ / period) / ℓ²), summed over the columns.

    Parameters
    ----------
    period : float or PreliZ distribution
        In the data's own units (seconds for times), even where the model standardises.
    lengthscale : float, one float for each column, PreliZ distribution or None
        Has no units. Left out, it has a log-normal prior with median 1.
    columns, per_column
        As for `RBF`.
    """

    _units: Array | None = None

    def __init__(
        self,
        period: Hyper,
        lengthscale: Hyper = None,
        *,
        columns: ColumnChoice = None,
        per_column: bool = False,
    ) -> None:
        if period is None:
            raise ValueError("A periodic kernel needs a period: a number or a prior.")
        check_hyper(period, "period")
        self.period: Tensor = period
        super().__init__(lengthscale, columns=columns, per_column=per_column)

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        if self._units is not None:
            x, z = x * self._units, z * self._units

        def exponent(column: int) -> Tensor:
            angle = np.pi * (x[:, column, None] - z[:, column]) / self.period
            return (xp.sin(angle) / self._column_lengthscale(column)) ** 2

        return xp.exp(-2 * sum(map(exponent, range(x.shape[1]))))

    def periods_to_try(self, x: Array, shortest: float, longest: float) -> Array:
        """Close enough that neighbours drift apart by an eighth of a cycle over the rows `x`."""
        span = (np.ptp(active_columns(self, x), axis=0) * self._units).max()
        count = np.clip(8 * span * (1 / shortest - 1 / longest), 5, _MOST_PERIODS)
        return 1 / np.linspace(1 / longest, 1 / shortest, round(count))

    def _defaults(self, inputs: Inputs) -> dict[str, Hyper]:
        units = active_columns(self, np.nan_to_num(inputs.scale, posinf=0.0)[None])[0]
        if self.lengthscale is None:
            return {"_units": units, "lengthscale": LogNormal(0.0, 1.0)}
        return {"_units": units} | super()._defaults(inputs)
