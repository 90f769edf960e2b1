"""The information matrix W of a likelihood in the latent values, kept in a structured form.

Latent values are a list with one array (sites, width) for each latent. A latent's design matrix D
maps weights (width, columns) to its values, and all weights are laid end to end in that order.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array

type Latents = list[Array]

_BLOCK_ROWS = 2048  # scaled copies of the design stay small, and in cache


def side_by_side(theta: Latents) -> Array:
    return theta[0] if len(theta) == 1 else np.concatenate(theta, axis=-1)


def split_like(joined: Array, theta: Latents) -> Latents:
    parts, start = [], 0
    for part in theta:
        parts.append(joined[..., start : start + part.shape[-1]])
        start += part.shape[-1]
    return parts


def weighted_gram(left: Array, weights: Array, right: Array) -> Array:
    """leftᵀ diag(weights) right, at half the cost where it is a product of a matrix with itself."""
    total = np.zeros((left.shape[1], right.shape[1]))
    sign = 1 if weights.min() >= 0 else -1 if weights.max() <= 0 else 0
    for start in range(0, len(left), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        if sign and left is right:
            root = left[rows] * np.sqrt(np.abs(weights[rows, None]))
            total += root.T @ root if sign > 0 else -(root.T @ root)
        else:
            total += (left[rows] * weights[rows, None]).T @ right[rows]
    return total


class Curvature(ABC):
    @abstractmethod
    def apply(self, vector: Latents) -> Latents:
        """W v."""

    @abstractmethod
    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        """Dᵀ W D, over all the weights."""

    def averaged(self, draws: Iterator[Self]) -> Self:
        """Roughly the mean of `draws`. This one, taken at the mean of θ, serves by default."""
        return self


def _mean(arrays: Iterator[Array]) -> Array:
    total, count = next(arrays).copy(), 1
    for array in arrays:
        total, count = total + array, count + 1
    return total / count


@dataclass(frozen=True)
class RowCurvature(Curvature):
    """Independent sites: one block (latents, latents) for each."""

    blocks: Array

    def averaged(self, draws: Iterator[Self]) -> Self:
        return replace(self, blocks=_mean(each.blocks for each in draws))

    def apply(self, vector: Latents) -> Latents:
        return split_like(np.einsum("ijk,ik->ij", self.blocks, side_by_side(vector)), vector)

    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        each = [design for design, width in zip(designs, widths, strict=True) for _ in range(width)]
        if len(each) == 1:
            return weighted_gram(each[0], self.blocks[:, 0, 0], each[0])
        edges = np.cumsum([0, *(design.shape[1] for design in each)])
        total = np.zeros((edges[-1], edges[-1]))
        for j, k in combinations_with_replacement(range(len(each)), 2):
            if self.blocks[:, j, k].any():
                block = weighted_gram(each[j], self.blocks[:, j, k], each[k])
                total[edges[j] : edges[j + 1], edges[k] : edges[k + 1]] = block
                total[edges[k] : edges[k + 1], edges[j] : edges[j + 1]] = block.T
        return total


@dataclass(frozen=True)
class SoftmaxCurvature(Curvature):
    """One latent whose last sites form groups, each coupled by a normaliser.

    Group i contributes counts[i] (diag(p) − p pᵀ), where p is probabilities[i].
    """

    probabilities: Array
    counts: Array

    def averaged(self, draws: Iterator[Self]) -> Self:
        return replace(self, probabilities=_mean(each.probabilities for each in draws))

    def apply(self, vector: Latents) -> Latents:
        p = self.probabilities
        grouped = vector[0][-p.size :].reshape(p.shape)
        centred = grouped - (p * grouped).sum(axis=1, keepdims=True)
        result = np.zeros_like(vector[0])
        result[-p.size :, 0] = (self.counts[:, None] * p * centred).ravel()
        return [result]

    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        p = self.probabilities
        nodes = designs[0][-p.size :]
        means = (p[:, None] @ nodes.reshape(*p.shape, -1))[:, 0]
        second_moment = weighted_gram(nodes, (self.counts[:, None] * p).ravel(), nodes)
        return second_moment - weighted_gram(means, self.counts, means)


@dataclass(frozen=True)
class MatrixCurvature(Curvature):
    """Shared latents only, with one dense matrix over all of them."""

    matrix: Array

    def apply(self, vector: Latents) -> Latents:
        return split_like(side_by_side(vector) @ self.matrix, vector)

    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        units = np.repeat([design[0, 0] for design in designs], widths)
        return self.matrix * units * units[:, None]
