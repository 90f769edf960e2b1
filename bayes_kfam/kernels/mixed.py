"""Distances and inner products between rows that hold categories and missing numbers.

A category counts as its one-hot encoding, and a missing number as the column's mean plus an
indicator. Neither is spelled out, so a column keeps one length scale however many levels it has.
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
    """For each column: its number of levels (zero for numbers), its mean, and its scale."""

    categories: Array
    means: Array
    axes: tuple[Axis, ...]

    def select(self, columns: Sequence[int]) -> Self:
        at = list(columns)
        return type(self)(self.categories[at], self.means[at], tuple(self.axes[i] for i in at))

    def numbers(self, x: Array) -> Array:
        """With gaps filled, and zeros for the categories."""
        x = np.where(np.isnan(x), self.means, x) * (self.categories == 0)
        for i, axis in enumerate(self.axes):
            if axis.width is not None:
                x[:, i] = axis.warp(x[:, i])
        return x

    def labels(self, x: Array, z: Array) -> tuple[Array, Array, Array, Array]:
        """The columns with levels or gaps, each one's squared distance, and both sides' labels."""
        at = np.flatnonzero(self.categories | np.isnan(x).any(axis=0) | np.isnan(z).any(axis=0))
        coded = self.categories[at] > 0
        left, right = (np.where(coded, rows[:, at], np.isnan(rows[:, at])) for rows in (x, z))
        return at, 1.0 + coded, left, right

    def squared_distance(self, x: Array, z: Array, lengthscale: Array | float) -> Array:
        total = cdist(self.numbers(x) / lengthscale, self.numbers(z) / lengthscale, "sqeuclidean")
        at, sizes, left, right = self.labels(x, z)
        if len(at):
            weights = sizes / np.broadcast_to(lengthscale, x.shape[1])[at] ** 2
            total += weights.sum() * cdist(left, right, "hamming", w=weights)
        return total

    def squared_gaps(self, x: Array, z: Array, column: int) -> Array:
        return self.select([column]).squared_distance(x[:, [column]], z[:, [column]], 1.0)

    def inner(self, x: Array, z: Array) -> Array:
        total = self.numbers(x) @ self.numbers(z).T
        _, sizes, left, right = self.labels(x, z)
        for size, a, b in zip(sizes, left.T, right.T, strict=True):
            total += a[:, None] == b if size == 2 else np.outer(a, b)
        return total

    def squared_norms(self, x: Array) -> Array:
        flags = np.isnan(x).sum(axis=1) + np.count_nonzero(self.categories)
        return (self.numbers(x) ** 2).sum(axis=1) + flags

    def spelled_out(self, x: Array) -> Array:
        """Plain numbers, for a kernel that knows no others. New levels share one more column."""
        plain = self.categories == 0
        parts = [self.numbers(x)[:, plain], np.isnan(x[:, plain])]
        for i in np.flatnonzero(self.categories):
            parts.append(np.floor(x[:, i, None]).clip(-1) == np.arange(-1, self.categories[i]))
        return np.hstack(parts)
