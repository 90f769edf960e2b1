"""The log density's gradient in the hyperparameters η and the noise block's z, at a fixed main z.

It passes through the factor T of P = K⁻¹ + G by reverse-mode differentiation (Murray 2016). A name
such as `by_z` is the log density's gradient in z. For one row of a block, with m = T⁻ᵀ b,

    E = the symmetric matrix that has the upper triangle of I + (m + z) by_zᵀ + by_z mᵀ,
    H = T⁻¹ E T⁻ᵀ,

the gradient in P, and so in G, is −H / 2, and that in b is T⁻¹ by_z. With K = L Lᵀ and the
weights w, twice the gradient in K is L⁻ᵀ (w wᵀ − I + L⁻¹ H L⁻ᵀ) L⁻¹. All of it is linear in the
outer products, so an average over several z costs little more than one.
"""

from collections.abc import Sequence
from functools import reduce
from typing import cast

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.sampler.blocks import Block, PosteriorRoot, QuadraticSlopes
from bayes_kfam.inference.sampler.collapsed import CollapsedWhitening
from bayes_kfam.inference.sampler.leading import LeadingRoot
from bayes_kfam.inference.sampler.marginal import MarginalWhitening
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import DiagonalRoot, GroupedRoots, TriangularRoot
from bayes_kfam.inference.sampler.space import LatentPrior
from bayes_kfam.inference.sampler.whitening import Factor, Position, Whitening

type DenseRoot = DiagonalRoot | TriangularRoot
#: The lower triangle of twice the gradient in each term's K, what passes through G and b, and the
#: log likelihood's gradient in θ.
type _MainSlopes = tuple[dict[int, Array], QuadraticSlopes, Latents]


def slow_gradient(whitening: Whitening, positions: Sequence[Position]) -> Array:
    """The gradient in η and then in the whitening's `noise_z`, for a `ProblemSpace`.

    It is averaged over positions of this whitening. If the approximation is exact it is the same at
    every z, and there must be none.
    """
    if isinstance(whitening, CollapsedWhitening):
        return _given_mixing(whitening)
    if isinstance(whitening, MarginalWhitening):
        return _carried_back(whitening, *whitening.slopes())
    return _carried_back(whitening, *_through_factor(whitening, positions))


def _given_mixing(whitening: CollapsedWhitening) -> Array:
    """The `slow_gradient` under Student's errors. Its part in the kernel is that of normal ones."""
    normal, mean = whitening.normal, whitening.mean
    if isinstance(normal, MarginalWhitening):
        twice, leverages = normal.kernel_slopes()
    else:
        weights = normal.main.block.rows(mean.weights)[None]
        each, slopes = _pullback(normal.main, normal.prior, [mean.z], [0 * mean.z], weights)
        twice, leverages = each[0], 2 * cast(Array, slopes.by_noise)
    by_theta, by_scores = whitening.slopes(leverages)
    gradient = _carried_back(normal, {0: twice}, QuadraticSlopes(), by_theta)
    return np.insert(gradient, len(normal.prior.point), by_scores)


def _carried_back(
    whitening: Whitening, twice: dict[int, Array], main: QuadraticSlopes, by_theta: Latents
) -> Array:
    """The gradient in η and the noise block's z, from the parts of `_MainSlopes`."""
    space, prior = cast(ProblemSpace, whitening.space), whitening.prior
    rank = space.problem.terms[0].rank
    if main.by_variance:  # which all the functions share, so that one of them may carry it
        twice[0][np.diag_indices(rank)] += 2 * main.by_variance / rank
    by_values = np.zeros(len(prior.values))
    for term, matrix in twice.items():
        by_values[space.own_values[term]] += prior.roots[term].slopes(matrix)
    if main.by_noise is not None:
        by_theta[1] = by_theta[1] + main.by_noise[:, None]
    by_levels = np.add([by_theta[term].sum() for term in space.with_level], main.by_levels)
    by_z = whitening.noise_z
    if noise := whitening.noise:
        root = prior.roots[1]
        alpha = root.pull(weights := root.whiten(whitening.noise_u[None]))
        by_z = noise.root.pull(by_theta[1].T @ space.linear.dense_designs[1] - alpha)[0]
        twice, slopes = _pullback(noise, prior, [whitening.noise_z], [by_z], weights[None])
        by_values[space.own_values[1]] += root.slopes(twice[1])
        by_levels += slopes.by_levels
    by_values[space.level_places] += 2 * by_levels / prior.values[space.level_places]
    stretch, by_prior = space.problem.unconstrained_slopes(prior.point)
    return np.concatenate([by_values * stretch + by_prior, by_z])


def _through_factor(whitening: Whitening, positions: Sequence[Position]) -> _MainSlopes:
    factor, positions = whitening.main, positions or [whitening.centre()]
    for position in positions:
        position.force()
    zs, by_zs = [each.z for each in positions], [each.by_z for each in positions]
    weights = np.array([factor.block.rows(each.weights) for each in positions])
    by_term = zip(*(cast(Latents, each.slopes) for each in positions), strict=True)
    by_theta = [reduce(np.add, each) / len(positions) for each in by_term]
    return *_pullback(factor, whitening.prior, zs, by_zs, weights), by_theta


def _pullback(
    factor: Factor, prior: LatentPrior, zs: Sequence[Array], by_zs: Sequence[Array], weights: Array
) -> tuple[dict[int, Array], QuadraticSlopes]:
    """The lower triangle of twice the gradient in each term's K, and what passes through G and b.

    `weights` has the block's matrix at each z.
    """
    block, count, root, mean = factor.block, len(zs), factor.root, factor.mean
    z, by_z = (np.reshape(each, (count, *block.shape)) for each in (zs, by_zs))
    by_linear = root.whiten(by_mean := by_z.sum(axis=0) / count)
    left, right = np.vstack([(z + mean) / count, by_mean[None]]), np.vstack([by_z, mean[None]])
    if isinstance(root, LeadingRoot):  # whose G has only the leading values
        at = root.block.columns
        by_grams = _by_precisions(root.block.inner, root.posterior, left[..., at], right[..., at])
        slopes = factor.quadratic.pullback(by_grams, by_linear)  # before `by_grams` is overwritten
        whitened = {0: _beside_later_pivots(root, by_grams, weights / count, by_linear, right)}
    else:
        by_grams = _by_precisions(block, root, left, right)
        slopes = factor.quadratic.pullback(by_grams, by_linear)
        whitened = {
            term: _whitened(block, term, cast(DenseRoot, prior.roots[term]), by_grams)
            for term in dict(block.functions)
        }
    twice = {}
    for term, matrix in whitened.items():
        matrix = blas.dsyrk(1 / count, block.of_term(weights, term).T, 1.0, matrix, lower=1)
        twice[term] = cast(DenseRoot, prior.roots[term]).pull_both_sides(matrix)
    return twice, slopes


def _by_precisions(block: Block, root: PosteriorRoot, left: Array, right: Array) -> list[Array]:
    """The lower triangle of H for each part, summed over its rows.

    `left` and `right` are stacks of the block's matrix: the two sides of the outer products in E.
    """
    roots = root.roots if isinstance(root, GroupedRoots) else [cast(TriangularRoot, root)]
    each = []
    for own, at in zip(roots, block.parts, strict=True):
        core = np.concatenate(left[:, *at]).T @ np.concatenate(right[:, *at])
        core.reshape(-1)[:: len(core) + 1] += len(left[0][at])
        each.append(own.whiten_both_sides(core.T))
    return each


def _whitened(block: Block, term: int, root: DenseRoot, by_grams: Sequence[Array]) -> Array:
    """The lower triangle of L⁻¹ H L⁻ᵀ − I, summed over a term's functions."""
    matrix = root.whiten_both_sides(block.summed_for_term(by_grams, term))
    in_a_row = sum(each == term for each, _ in block.functions)
    matrix[np.diag_indices(len(matrix))] -= block.shape[0] * in_a_row
    return matrix


def _beside_later_pivots(
    root: LeadingRoot, by_grams: Sequence[Array], weights: Array, by_linear: Array, right: Array
) -> Array:
    """As `_whitened`, given H in the leading values alone.

    L⁻¹ H L⁻ᵀ = S⁻¹ E S⁻ᵀ. So outside its leading block it is E, with S⁻¹ on each left-hand vector.
    """
    block, size = root.block, len(root.prior.root)
    left = np.vstack([weights.reshape(-1, size), root.prior.whiten(by_linear.reshape(-1, size))])
    matrix, first = (left.T @ right.reshape(-1, size)).T, slice(block.count)
    matrix[first, first] = _whitened(block.inner, 0, root.leading, by_grams)[first, first]
    return matrix
