"""Stationary kernels, which depend only on Δ = x − x′ and have k(x, x) = 1.

The formulas are those of Rasmussen and Williams (2006, section 4.2). In the radial kernels, r =
√(Σⱼ Δⱼ² / ℓⱼ²) is the Euclidean distance in length scales ℓ.
"""

import math
import operator
from abc import abstractmethod
from collections.abc import Iterator
from datetime import timedelta
from functools import reduce
from itertools import starmap

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from bayes_kfam._util.arguments import check_flag, quoted
from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.kernels.base import Kernel, active_columns
from bayes_kfam.kernels.inputs import ColumnChoice, Inputs, column_positions
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper, is_prior

#: The most periods that a scan tries. More would resolve more cycles, and each needs a fit.
_MOST_PERIODS = 2000

# Columns from which distances come from a matrix product, which is then many times as quick.
_MANY_COLUMNS = 128


def _squared_distances(x: Array, z: Array) -> Array:
    """By differences or, for many columns, as |x|² + |z|² − 2x·z where that loses few digits.

    For near rows its rounding would swamp the basis's jitter.
    """
    if x.shape[1] < _MANY_COLUMNS:
        return cdist(x, z, "sqeuclidean")
    norms = np.vecdot(x, x)[:, None] + np.vecdot(z, z)
    squares = norms - 2 * x @ z.T
    if np.count_nonzero(near := squares < norms / 100) > 4 * max(squares.shape):
        return cdist(x, z, "sqeuclidean")
    rows, columns = np.nonzero(near)
    squares[rows, columns] = np.sum((x[rows] - z[columns]) ** 2, axis=1)
    return squares


class Stationary(Kernel):
    """A kernel of x − x′, with one length scale or with one for each column."""

    same_units = False

    def __init__(
        self,
        lengthscale: Hyper = None,
        *,
        columns: ColumnChoice = None,
        per_column: bool = False,
        same_units: bool = False,
    ) -> None:
        check_hyper(lengthscale, "lengthscale", many=True)
        self.lengthscale: Tensor = lengthscale
        self.columns = columns
        self.per_column = check_flag(per_column, "per_column")
        self.same_units = check_flag(same_units, "same_units")

    def _resolve(self, inputs: Inputs) -> Kernel:
        if self.same_units:
            inputs = inputs.in_same_units(column_positions(self.columns, inputs.names))
        return super()._resolve(inputs)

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
        """r² between each row of `x` and each row of `z`, with shape (n, m)."""
        many = getattr(self.lengthscale, "ndim", 0)
        if self._mixed is not None:
            if xp is np:
                return self._mixed.squared_distance(x, z, self.lengthscale)
            if not many:
                return (
                    self._mixed.squared_distance(x, z, 1.0) * xp.as_tensor(self.lengthscale) ** -2.0
                )
            differences = [
                self._mixed.squared_differences(x, z, column) for column in range(x.shape[1])
            ]
            return xp.dot(np.stack(differences, axis=-1), self.lengthscale**-2.0)
        if xp is np and x.shape[1] == 1:
            differences = (x - z.T) / self.lengthscale
            return np.multiply(differences, differences, out=differences)
        if xp is np:
            return _squared_distances(x / self.lengthscale, z / self.lengthscale)
        if not many:
            return cdist(x, z, "sqeuclidean") * xp.as_tensor(self.lengthscale) ** -2.0
        return xp.dot((x[:, None] - z[None]) ** 2, self.lengthscale**-2.0)

    def _differences(self, x: Array, z: Array) -> Iterator[tuple[int, Array]]:
        """Each column's position and its differences (n, m), for a product over the columns.

        The numbers come first. Then each column with levels or missing values comes again, with a
        difference of 1 where the levels are unequal or just one of the values is missing.
        """
        mixed = self._mixed
        numbers = (mixed.numbers(x), mixed.numbers(z)) if mixed else (x, z)
        for column, (a, b) in enumerate(zip(*(each.T for each in numbers), strict=True)):
            yield column, a[:, None] - b
        if mixed is not None:
            at, _, left, right = mixed.labels(x, z)
            for column, a, b in zip(at, left.T, right.T, strict=True):
                yield column, 1.0 * (a[:, None] != b)

    def _column_lengthscale(self, column: int) -> Tensor:
        """The length scale that applies to one column."""
        many = getattr(self.lengthscale, "ndim", 0)
        return self.lengthscale[column] if many else self.lengthscale


class Radial(Stationary):
    """A function of r, the Euclidean distance in length scales."""

    @abstractmethod
    def profile(self, squared: Tensor, xp: Namespace) -> Tensor:
        """k as a function of r². It may overwrite its argument."""

    @abstractmethod
    def decay(self, squared: Array) -> Array | float:
        """−d log k / d(r²), from which the gradient in the length scales follows."""

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        return self.profile(self._squared_distance(x, z, xp), xp)

    def squared_differences(self, x: Array) -> Iterator[Array]:
        """Each column's part (n, n) of r² between these rows, at a length scale of 1."""
        x, mixed = active_columns(self, x), self._mixed
        for column, numbers in enumerate(x.T):
            yield (
                mixed.squared_differences(x, x, column)
                if mixed
                else (numbers[:, None] - numbers) ** 2
            )

    def shared_among_columns(self, amounts: Array, x: Array, z: Array) -> Array:
        """Σ amounts · Δⱼ² / (ℓⱼ² r²) over the pairs of rows (n, m), for each column j.

        If `amounts` are the changes of k when all the length scales grow by one small factor, this
        is the part of the total that is due to each.
        """
        squared = self._squared_distance(x, z, np)
        rates = np.divide(amounts, squared, out=np.zeros_like(squared), where=squared > 1e-12)
        totals = np.zeros(x.shape[1])
        if self._mixed is not None:
            at, sizes, left, right = self._mixed.labels(x, z)
            differing = [
                (rates * (a[:, None] != b)).sum() for a, b in zip(left.T, right.T, strict=True)
            ]
            totals[at] = sizes * differing
            x, z = self._mixed.numbers(x), self._mixed.numbers(z)
        x, z = x - z.mean(axis=0), z - z.mean(axis=0)
        totals += rates.sum(axis=1) @ x**2 + rates.sum(axis=0) @ z**2
        return (totals - 2 * np.einsum("ij,ij->j", x, rates @ z)) / self.lengthscale**2


def _root(squared: Tensor, xp: Namespace) -> Tensor:
    """The square root. For PyTensor it is offset, so that its gradient is finite at zero."""
    return np.sqrt(squared) if xp is np else xp.sqrt(squared + 1e-40)  # a finite gradient at 0


class RBF(Radial):
    """The Gaussian or squared-exponential kernel, exp(−r² / 2), whose functions are very smooth.

    r is the Euclidean distance in length scales.

    Parameters
    ----------
    lengthscale : float, one float for each column, PreliZ distribution or None
        In standard deviations of the columns, unless the model has `standardize=False`. Left out,
        it has a log-normal prior about the median distance between rows.
    columns : names or positions, optional
        The columns that the kernel uses. By default it uses all.
    per_column : bool
        Infer a separate length scale for each column (automatic relevance determination).
    same_units : bool
        Whether the columns are coordinates in one unit, as on a map. They then share one scale, the
        geometric mean of their standard deviations, so that distances keep their proportions.

    Examples
    --------
    >>> RBF(lengthscale=2.0)([0.0], [0.0, 2.0, 4.0]).round(3)
    array([[1.   , 0.607, 0.135]])
    """

    def profile(self, squared: Tensor, xp: Namespace) -> Tensor:
        if xp is not np:
            return xp.exp(-0.5 * squared)
        squared *= -0.5  # in place: this is the inner loop of most fits
        return np.exp(squared, out=squared)

    def decay(self, squared: Array) -> Array | float:
        return 0.5


class Laplacian(Radial):
    """exp(−r), also called Matérn 1/2, whose functions are continuous and nowhere smooth.

    r is the Euclidean distance in length scales. scikit-learn's `laplacian_kernel` uses the L¹
    distance instead, and PyMC's `Exponential` is exp(−r / 2).

    Parameters
    ----------
    lengthscale, columns, per_column, same_units
        As for `RBF`.

    Examples
    --------
    >>> Laplacian(lengthscale=2.0)([0.0], [0.0, 2.0, 4.0]).round(3)
    array([[1.   , 0.368, 0.135]])
    """

    def profile(self, squared: Tensor, xp: Namespace) -> Tensor:
        return xp.exp(-_root(squared, xp))

    def decay(self, squared: Array) -> Array | float:
        return 0.5 / np.sqrt(squared + 1e-40)


class Matern32(Radial):
    """The Matérn 3/2 kernel, (1 + s) exp(−s), whose functions have one derivative.

    s is √3 times the Euclidean distance in length scales.

    Parameters
    ----------
    lengthscale, columns, per_column, same_units
        As for `RBF`.

    Examples
    --------
    >>> Matern32(lengthscale=2.0)([0.0], [0.0, 2.0, 4.0]).round(3)
    array([[1.   , 0.483, 0.14 ]])
    """

    def profile(self, squared: Tensor, xp: Namespace) -> Tensor:
        s = _root(3 * squared, xp)
        return (1 + s) * xp.exp(-s)

    def decay(self, squared: Array) -> Array | float:
        return 1.5 / (1 + np.sqrt(3 * squared))


class Matern52(Radial):
    """The Matérn 5/2 kernel, (1 + s + s² / 3) exp(−s), whose functions have two derivatives.

    s is √5 times the Euclidean distance in length scales.

    Parameters
    ----------
    lengthscale, columns, per_column, same_units
        As for `RBF`.

    Examples
    --------
    >>> Matern52(lengthscale=2.0)([0.0], [0.0, 2.0, 4.0]).round(3)
    array([[1.   , 0.524, 0.139]])
    """

    def profile(self, squared: Tensor, xp: Namespace) -> Tensor:
        s = _root(5 * squared, xp)
        if xp is not np:
            return (1 + s + s**2 / 3) * xp.exp(-s)
        values = s + 3  # in place: this is the inner loop of most fits to tables
        values *= s
        values += 3
        values *= np.exp(np.subtract(-math.log(3), s, out=s), out=s)
        return values

    def decay(self, squared: Array) -> Array | float:
        return 1 / (1.2 + 2 * squared / (1 + np.sqrt(5 * squared)))


class B3Spline(Stationary):
    """The product over the columns of B₃(Δ / ℓ) / B₃(0), which is zero beyond two length scales.

    B₃ is the cubic B-spline, Δ the difference in one column and ℓ the length scale. It is a product
    because the radial form is not positive definite in general.

    Parameters
    ----------
    lengthscale, columns, per_column, same_units
        As for `RBF`.

    Examples
    --------
    >>> B3Spline(lengthscale=2.0)([0.0], [0.0, 2.0, 4.0])
    array([[1.  , 0.25, 0.  ]])
    """

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        def factor(column: int, differences: Array) -> Tensor:
            u = np.abs(differences) / self._column_lengthscale(column)
            return xp.maximum(2 - u, 0) ** 3 / 4 - xp.maximum(1 - u, 0) ** 3

        return reduce(operator.mul, starmap(factor, self._differences(x, z)))


class Periodic(Stationary):
    """exp(−2 Σ sin²(π Δ / period) / ℓ²), summed over the columns' differences Δ.

    Its functions repeat exactly. Multiply it by `RBF` for a cycle whose shape drifts.

    Parameters
    ----------
    period : float, Timedelta or PreliZ distribution
        In the data's own units (a number is seconds for times), even where the model standardises.
    lengthscale : float, one float for each column, PreliZ distribution or None
        ℓ, which has no units. A shorter one allows more detail within a cycle. Left out, it has a
        log-normal prior with median 1.
    columns : names or positions, optional
        The columns that the kernel uses. By default it uses all.
    per_column : bool
        Infer a separate length scale for each column.

    Examples
    --------
    >>> Periodic(period=12, lengthscale=1.0)([0.0], [0.0, 6.0, 12.0]).round(3)
    array([[1.   , 0.135, 1.   ]])
    """

    _units: Array | None = None
    _timed = False

    def __init__(
        self,
        period: Hyper | timedelta | np.timedelta64,
        lengthscale: Hyper = None,
        *,
        columns: ColumnChoice = None,
        per_column: bool = False,
    ) -> None:
        if period is None:
            raise ValueError("A periodic kernel needs a period: a number or a prior.")
        if isinstance(period, timedelta | np.timedelta64):
            period, self._timed = pd.Timedelta(period).total_seconds(), True
        check_hyper(period, "period")
        self.period: Tensor = period
        super().__init__(lengthscale, columns=columns, per_column=per_column)

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        units, total = np.ones(x.shape[1]) if self._units is None else self._units, 0.0
        for number, (column, differences) in enumerate(self._differences(x, z)):
            if number < len(units):  # the rest are levels and missing values, which have no phase
                differences = xp.sin(np.pi * units[column] * differences / self.period)
            total = total + (differences / self._column_lengthscale(column)) ** 2
        return xp.exp(-2 * total)

    def periods_to_try(self, x: Array, shortest: float, longest: float) -> Array:
        """A grid of periods between two bounds, evenly spaced in frequency as for a periodogram.

        Over the span of the rows `x`, neighbours in the grid drift apart by an eighth of a cycle.
        """
        span = (np.ptp(np.nan_to_num(active_columns(self, x)), axis=0) * self._units).max()
        count = np.clip(8 * span * (1 / shortest - 1 / longest), 5, _MOST_PERIODS)
        return 1 / np.linspace(1 / longest, 1 / shortest, round(count))

    def _defaults(self, inputs: Inputs) -> dict[str, Hyper]:
        own = active_columns(self, np.arange(len(inputs.names))[None])[0]
        if self._timed and (others := [inputs.names[i] for i in own if i not in inputs.times]):
            raise ValueError(
                f"The period is a length of time, but column(s) {quoted(others)} hold no times. "
                "Choose the time column with `columns`, or give the period as a number."
            )
        units = active_columns(self, np.nan_to_num(inputs.scale, posinf=0.0)[None])[0]
        if self.lengthscale is None:
            return {"_units": units, "lengthscale": LogNormal(0.0, 1.0)}
        return {"_units": units} | super()._defaults(inputs)
