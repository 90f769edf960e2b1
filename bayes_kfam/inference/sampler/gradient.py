"""The log density's gradient in the hyperparameters η and the noise block's z, at a fixed main z.

It passes through the factor T of P = K⁻¹ + G by reverse-mode differentiation (Murray 2016). A name
such as `by_z` is the log density's gradient in z. For one row of a block, with m = T⁻ᵀ b,

    E = the upper triangle of I + (m + z) by_zᵀ + by_z mᵀ, with its diagonal halved,
    the gradient in P is −T⁻¹ (E + Eᵀ) T⁻ᵀ / 2,    and that in b is T⁻¹ by_z.

With α = K⁻¹ u and S = T⁻ᵀ K⁻¹, twice the gradient in K is then α αᵀ − K⁻¹ + Sᵀ (E + Eᵀ) S. All of
it is linear in the outer products, so an average over several z costs little more than one.
"""

from collections.abc import Sequence
from functools import reduce
from typing import cast

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, solve
from bayes_kfam.families.curvature import Latents
from bayes_kfam.inference.sampler.blocks import GramSlope, QuadraticSlopes
from bayes_kfam.inference.sampler.noise import PseudoObservations
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.roots import GroupedRoots, KernelRoot, Part, TriangularRoot
from bayes_kfam.inference.sampler.whitening import Factor, Position, Whitening

#: The most sites for each pivot at which the marginal likelihood is quicker among the sites.
_SITES_PER_PIVOT = 1.5

#: The lower triangle of twice the gradient in K, what passes through G and b, and the log
#: likelihood's gradient in θ.
type _MainSlopes = tuple[Array, QuadraticSlopes, Latents]


def slow_gradient(whitening: Whitening, positions: Sequence[Position]) -> Array:
    """The gradient in η and then in the noise block's z, for a `ProblemSpace`.

    It is averaged over positions of this whitening. If the approximation is exact it is the same at
    every z, and there must be none.
    """
    space, prior = cast(ProblemSpace, whitening.space), whitening.prior
    sites, rank = len(space.problem.sites), space.problem.terms[0].rank
    if (
        not positions
        and isinstance(prior.roots[0], KernelRoot)
        and sites <= _SITES_PER_PIVOT * rank
    ):
        twice, main, by_theta = _among_sites(whitening)
    else:
        twice, main, by_theta = _through_factor(whitening, positions)
    if main.by_variance:  # which all the functions share, so that one of them may carry it
        twice[np.diag_indices(rank)] += 2 * main.by_variance / rank
    by_values = np.zeros(len(prior.values))
    for term, columns in whitening.approximation.main.block.functions:
        by_values[space.own_values[term]] += prior.roots[term].slopes(twice[columns, columns])
    if main.by_noise is not None:
        by_theta[1] = by_theta[1] + main.by_noise[:, None]
    by_levels = np.add([by_theta[term].sum() for term in space.with_level], main.by_levels)
    by_z = whitening.noise_z
    if noise := whitening.noise:
        root = prior.roots[1]
        alpha = root.pull(root.whiten(whitening.noise_u[None]))
        by_z = noise.root.pull(by_theta[1].T @ space.linear.dense_designs[1] - alpha)[0]
        twice, slopes = _pullback(noise, [whitening.noise_z], [by_z], alpha, exact=False)
        by_values[space.own_values[1]] += root.slopes(twice)
        by_levels += slopes.by_levels
    by_values[space.level_places] += 2 * by_levels / prior.values[space.level_places]
    stretch, by_prior = space.problem.unconstrained_slopes(prior.point)
    return np.concatenate([by_values * stretch + by_prior, by_z])


def _through_factor(whitening: Whitening, positions: Sequence[Position]) -> _MainSlopes:
    exact, factor, positions = not positions, whitening.main, positions or [whitening.centre()]
    for position in positions:
        position.force()
    zs, by_zs = [each.z for each in positions], [each.by_z for each in positions]
    alpha = np.concatenate([factor.block.rows(each.shrinkage) for each in positions])
    by_term = zip(*(cast(Latents, each.slopes) for each in positions), strict=True)
    by_theta = [reduce(np.add, each) / len(positions) for each in by_term]
    return *_pullback(factor, zs, by_zs, alpha, exact), by_theta


def _among_sites(whitening: Whitening) -> _MainSlopes:
    """For exact pseudo-observations t ~ N(0, C), where C = A K Aᵀ + diag(1 / p).

    Twice the gradient in C is C⁻¹ t tᵀ C⁻¹ − C⁻¹ (Rasmussen and Williams 2006, equation 5.9). A is
    the identity at the pivots, so with few other sites this takes a fifth of the operations.
    """
    data, prior = cast(PseudoObservations, whitening.approximation.main), whitening.prior
    space, design = data.space, data.space.pivot_design
    order, others = design.order, design.rest[:, : len(design.pivots)]
    term, (precisions, by_log_scale) = space.problem.terms[0], data.scaled(prior, whitening.noise_u)
    rank, covariance = term.rank, cast(KernelRoot, prior.roots[0]).covariance()
    if len(others):
        covariance, own = np.zeros((len(order),) * 2, order="F"), covariance
        covariance[rank:, :rank] = across = blas.dsymm(1.0, own, others.T, lower=1).T
        covariance[:rank, :rank], covariance[rank:, rank:] = own, across @ others.T
    covariance += term.intercept * term.intercept_unit**2
    covariance.T.reshape(-1)[:: len(order) + 1] += 1 / precisions[order]
    factor = cholesky(covariance.T)
    alpha, inverse = solve(factor, data.targets[order]), TriangularRoot(factor).precision()

    mean, leverages = np.empty((2, len(order)))
    mean[order] = data.targets[order] - alpha / precisions[order]
    leverages[order] = 1 - inverse.diagonal() / precisions[order]
    theta = space.theta(np.append(np.zeros(term.shape[1]), whitening.noise_u), prior.means)
    by_theta = space.linear.likelihood([theta[0] + mean[:, None], *theta[1:]])[1]

    whole = blas.dsyrk(1.0, alpha[:, None], -1.0, inverse, lower=1, overwrite_c=1)
    twice = whole[:rank, :rank]
    if len(others):
        half = blas.dsymm(0.5, whole[rank:, rank:], others, 1.0, whole[rank:, :rank], lower=1)
        twice = blas.dsyr2k(1.0, others, half, 1.0, twice, trans=1, lower=1)
    return twice, QuadraticSlopes(by_noise=-leverages / 2 * by_log_scale), by_theta


def _pullback(
    factor: Factor, zs: Sequence[Array], by_zs: Sequence[Array], alpha: Array, exact: bool
) -> tuple[Array, QuadraticSlopes]:
    """The lower triangle of twice the gradient in K, and what passes through G and b.

    `alpha` has a row for each row of each z. If `exact`, z and `by_z` are zero, so that E = I / 2.
    """
    (rows, size), count, root = (block := factor.block).shape, len(zs), factor.root
    by_z = np.reshape(by_zs, (count, rows, size))
    by_mean, lower = by_z.sum(axis=0) / count, factor.prior_precision
    inverse = np.add(lower, lower.T, order="F")
    inverse.T.reshape(-1)[:: size + 1] /= 2

    def core(at: Part) -> Array:
        """A matrix whose upper triangle is the sum of E over this part's rows."""
        mean = factor.mean[at]
        shifted = np.concatenate(np.reshape(zs, by_z.shape)[:, *at] + mean) / count
        right = np.concatenate([*by_z[:, *at], mean])
        matrix = (right.T @ np.concatenate([shifted, by_mean[at]])).T
        diagonal = matrix.T.reshape(-1)[:: len(matrix) + 1]
        diagonal[:] = (diagonal + len(mean)) / 2
        return matrix

    roots = root.roots if isinstance(root, GroupedRoots) else [cast(TriangularRoot, root)]
    cores = (np.empty((0, 0)) if exact else core(at) for at in block.parts)
    slopes = list(map(GramSlope, roots, cores))
    # Each case adds Sᵀ (E + Eᵀ) S in the way that takes it the fewest operations.
    twice = blas.dsyrk(1 / count, alpha.T, -rows, inverse, lower=1)
    lower_sum = {"beta": 1.0, "trans": 1, "lower": 1, "overwrite_c": 1}
    if block.contrasts is not None:
        mixed = inverse @ reduce(np.add, (slope.half for slope in slopes))
        twice = blas.dsyr2k(1.0, inverse, mixed.T, c=twice, **lower_sum)
    elif exact:
        twice = blas.dsyrk(1.0, root.pull(inverse.T).T, c=twice, **lower_sum)
    else:
        for slope, (_, own) in zip(slopes, block.parts, strict=True):
            solved = slope.root.pull(inverse[own, own].T).T
            mixed = blas.dtrmm(1.0, slope.core, solved)
            twice[own, own] = blas.dsyr2k(1.0, solved, mixed, c=twice[own, own], **lower_sum)
    return twice, factor.quadratic.pullback(slopes, root.whiten(by_mean))
