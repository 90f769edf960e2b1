"""Distances and inner products between rows that hold categories and missing numbers.

A category counts as its one-hot encoding, so two levels are at a squared distance of 2. A missing
number counts as the column's mean and an indicator, which adds 1 to its squared distance from any
number. These encodings are never built, so a column has one length scale and a constant cost,
however many levels it has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.axes import Axis
from bayes_kfam.storage.registry import stored


@stored("mixed_columns")
@dataclass(frozen=True, eq=False)
class MixedColumns:
    """What each column holds. In rows (n, d), a level is its code and a missing number is NaN.

    Attributes
    ----------
    categories : (d,)
        The number of levels, or zero for a column of numbers.
    means : (d,)
        The values that fill in for missing numbers.
    axes
        The transform of each column of numbers.
    stretch : (d,) or None
        A factor on each column of numbers.
    """

    categories: Array
    means: Array
    axes: tuple[Axis, ...]
    stretch: Array | None = None

    def select(self, columns: Sequence[int]) -> Self:
        """The same for some of the columns."""
        at = list(columns)
        axes, stretch = tuple(self.axes[i] for i in at), self.stretch
        return type(self)(
            self.categories[at], self.means[at], axes, None if stretch is None else stretch[at]
        )

    def numbers(self, x: Array) -> Array:
        """The numeric part of the rows (n, d), filled in and transformed. Categories are zero."""
        x = np.where(np.isnan(x), self.means, x) * (self.categories == 0)
        for i, axis in enumerate(self.axes):
            if axis.width is not None:
                x[:, i] = axis.warp(x[:, i])
        return x if self.stretch is None else x * self.stretch

    def labels(self, x: Array, z: Array) -> tuple[Array, Array, Array, Array]:
        """The discrete part of two sets of rows: their levels, and their missing-value indicators.

        The result is the positions of the c columns that have either, the squared distance between
        unequal values in each of them, and the values (n, c) of `x` and (m, c) of `z`.
        """
        at = np.flatnonzero(self.categories | np.isnan(x).any(axis=0) | np.isnan(z).any(axis=0))
        coded = self.categories[at] > 0
        left, right = (np.where(coded, rows[:, at], np.isnan(rows[:, at])) for rows in (x, z))
        return at, 1.0 + coded, left, right

    def squared_distance(self, x: Array, z: Array, lengthscale: Array | float) -> Array:
        """The squared Euclidean distances (n, m) in length scales: one, or one for each column."""
        total = cdist(self.numbers(x) / lengthscale, self.numbers(z) / lengthscale, "sqeuclidean")
        at, sizes, left, right = self.labels(x, z)
        if len(at):
            weights = sizes / np.broadcast_to(lengthscale, x.shape[1])[at] ** 2
            total += weights.sum() * cdist(left, right, "hamming", w=weights)
        return total

    def squared_differences(self, x: Array, z: Array, column: int) -> Array:
        """One column's part of the squared distances (n, m), at a length scale of 1."""
        return self.select([column]).squared_distance(x[:, [column]], z[:, [column]], 1.0)

    def inner(self, x: Array, z: Array) -> Array:
        """The inner products (n, m) of the encoded rows."""
        total = self.numbers(x) @ self.numbers(z).T
        _, sizes, left, right = self.labels(x, z)
        for size, a, b in zip(sizes, left.T, right.T, strict=True):
            total += a[:, None] == b if size == 2 else np.outer(a, b)
        return total

    def squared_norms(self, x: Array) -> Array:
        """The inner product of each encoded row with itself."""
        flags = np.isnan(x).sum(axis=1) + np.count_nonzero(self.categories)
        return (self.numbers(x) ** 2).sum(axis=1) + flags

    def one_hot(self, x: Array) -> Array:
        """The encoding itself, for a user's kernel. New levels share one more column."""
        plain = self.categories == 0
        parts = [self.numbers(x)[:, plain], np.isnan(x[:, plain])]
        for i in np.flatnonzero(self.categories):
            parts.append(np.floor(x[:, i, None]).clip(-1) == np.arange(-1, self.categories[i]))
        return np.hstack(parts)
