"""The information matrix W of a likelihood in the latent values, kept in a structured form.

W is the Fisher information or minus the Hessian of the log likelihood. It has a row for each latent
value, so it is never built. Newton's method and the Laplace approximation need only the product W
v, and Dᵀ W D, where the design D maps the basis weights to the latent values.

Latent values are a list with one array (sites, width) for each latent. A latent's design (sites,
rank) maps its weights (width, rank) to its values, and all the weights are laid end to end in that
order.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array

type Latents = list[Array]

#: The rows of a design that are handled at a time. More need fewer calls, and overflow the cache.
_BLOCK_ROWS = 2048


def side_by_side(theta: Latents) -> Array:
    """All the latents in one array (..., sites, total width)."""
    return theta[0] if len(theta) == 1 else np.concatenate(theta, axis=-1)


def split_like(joined: Array, theta: Latents) -> Latents:
    """The inverse of `side_by_side`, with the widths of `theta`."""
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


def latent_functions(designs: list[Array], widths: list[int]) -> tuple[list[Array], list[slice]]:
    """For each of the functions in all the latents, its design and the slice of its weights."""
    each = [design for design, width in zip(designs, widths, strict=True) for _ in range(width)]
    edges = np.cumsum([0, *(design.shape[1] for design in each)])
    return each, [slice(*pair) for pair in itertools.pairwise(edges)]


def site_covariances(designs: list[Array], widths: list[int], covariance: Array) -> Array:
    """The covariance (sites, functions, functions) of θ at each site, from that of the weights."""
    each, places = latent_functions(designs, widths)
    blocks = np.empty((len(each[0]), len(each), len(each)))
    for j, k in combinations_with_replacement(range(len(each)), 2):
        part = np.ascontiguousarray(covariance[places[j], places[k]])
        for start in range(0, len(blocks), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            products = np.einsum("ij,ij->i", each[j][rows] @ part, each[k][rows])
            blocks[rows, j, k] = blocks[rows, k, j] = products
    return blocks


class Curvature(ABC):
    """An information matrix W in the latent values."""

    @abstractmethod
    def apply(self, vector: Latents) -> Latents:
        """The product W v, where v and the result have the shapes of θ."""

    @abstractmethod
    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        """Dᵀ W D, the information in all the weights, given each latent's design and width."""

    def averaged(self, draws: Iterator[Self], shares: Array) -> Self:
        """An approximation to the mean of the matrices `draws`, with the weights `shares`.

        By default it is this matrix, which should then be the one at the mean of θ.
        """
        return self


def _mean(arrays: Iterator[Array], shares: Array) -> Array:
    return reduce(np.add, (share * array for share, array in zip(shares, arrays, strict=True)))


@dataclass(frozen=True)
class RowCurvature(Curvature):
    """Block diagonal, for independent sites. `blocks` is (sites, functions, functions)."""

    blocks: Array

    def averaged(self, draws: Iterator[Self], shares: Array) -> Self:
        return replace(self, blocks=_mean((each.blocks for each in draws), shares))

    def semidefinite(self, among: Array) -> Self:
        """With negative eigenvalues raised to zero, in each block's part for these functions."""
        blocks, part = self.blocks.copy(), (slice(None), *np.ix_(among, among))
        values, axes = np.linalg.eigh(blocks[part])
        blocks[part] = axes * values.clip(0)[:, None] @ axes.mT
        return replace(self, blocks=blocks)

    def apply(self, vector: Latents) -> Latents:
        return split_like(np.einsum("ijk,ik->ij", self.blocks, side_by_side(vector)), vector)

    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        each, places = latent_functions(designs, widths)
        if len(each) == 1:
            return weighted_gram(each[0], self.blocks[:, 0, 0], each[0])
        total = np.zeros((places[-1].stop, places[-1].stop))
        for j, k in combinations_with_replacement(range(len(each)), 2):
            if self.blocks[:, j, k].any():
                block = weighted_gram(each[j], self.blocks[:, j, k], each[k])
                total[places[j], places[k]], total[places[k], places[j]] = block, block.T
        return total


class BorderedCurvature(Curvature):
    """Block diagonal in the first latent, with a dense border for a second that all sites share.

    The second latent may be absent.
    """


@dataclass(frozen=True)
class SoftmaxCurvature(Curvature):
    """One latent whose last sites form groups, each coupled by a normaliser.

    Group i contributes counts[i] (diag(p) − p pᵀ), where p is probabilities[i].
    """

    probabilities: Array
    counts: Array

    def averaged(self, draws: Iterator[Self], shares: Array) -> Self:
        return replace(self, probabilities=_mean((each.probabilities for each in draws), shares))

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

    def centred(self, design: Array) -> Array:
        """The nodes' rows of a design, less their group's mean, which its normaliser cancels."""
        p = self.probabilities
        nodes = design[-p.size :].reshape(*p.shape, -1)
        return (nodes - p[:, None] @ nodes).reshape(p.size, -1)


@dataclass(frozen=True)
class MatrixCurvature(Curvature):
    """Shared latents only, with one dense matrix over all of them."""

    matrix: Array

    def apply(self, vector: Latents) -> Latents:
        return split_like(side_by_side(vector) @ self.matrix, vector)

    def gram(self, designs: list[Array], widths: list[int]) -> Array:
        units = np.repeat([design[0, 0] for design in designs], widths)
        return self.matrix * units * units[:, None]
