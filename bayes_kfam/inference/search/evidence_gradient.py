"""The gradient of the Laplace evidence in the hyperparameters, by reverse-mode differentiation.

The evidence depends on them through each term's prior mean and design D, both directly and by
moving the mode w (Rasmussen and Williams 2006, section 5.5.1). With W the likelihood's curvature
and H = I + Dᵀ W D, its gradient in a term's D, of shape (sites, rank), is

    (g + s − W D v) wᵀ + g vᵀ − W D H⁻¹,    v = H⁻¹ Dᵀ s.

Here g is the log likelihood's gradient in θ, and s (`skew`) is that of −½ log det H, which holds
the third derivatives. W D H⁻¹ (`pull`) is the gradient of ½ log det H in D at fixed W. Only those
two depend on the kind of curvature. v (`shift`) accounts for the mode's move, so in v and W D v,
W is minus the Hessian even where the evidence has the Fisher information.

The bracket is the gradient in the prior mean. From D, the chain rule leads on to σ and the kernel.
A name such as `by_design` is the log evidence's gradient in the design. `sparse_gradient.py` adds
what passes through a sparse prior.
"""

import itertools
from typing import cast

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.families.curvature import (
    BorderedCurvature,
    Latents,
    RowCurvature,
    SoftmaxCurvature,
    latent_functions,
    side_by_side,
    split_like,
)
from bayes_kfam.inference.factors import DenseFactor, SparseFactor
from bayes_kfam.inference.mode import Mode, conjugate_gradients
from bayes_kfam.inference.search.sparse_gradient import by_sparse_priors, sparse_pulls
from bayes_kfam.inference.varying_noise import has_varying_noise
from bayes_kfam.kernels.basis import find_pivots
from bayes_kfam.kernels.derivatives import kernel_change

#: The steps of first differences, and of second differences in posterior sds. Longer ones have more
#: bias, and shorter ones more rounding.
_STEP, _PROBE = 1e-5, 0.01
#: The likelihood gradients that cost about as much as finding a mode. Where s would take more than
#: this for each hyperparameter, finite differences of the evidence are quicker.
_GRADIENTS_IN_A_SOLVE = 50


def evidence_gradient(objective: Objective, mode: Mode, point: Array) -> Array | None:
    """The log evidence's gradient in the unconstrained hyperparameters η, without the prior's.

    Parameters
    ----------
    objective : Objective
        At those hyperparameters.
    mode : Mode
        Its mode, with the Cholesky factor.
    point : array
        η.

    Returns
    -------
    array or None
        None for a curvature whose change with θ is unknown, or costs more than differences in η.
    """
    problem, curvature = objective.problem, objective.curvature(mode.theta)
    if isinstance(curvature, RowCurvature):
        pulls, variances = (
            sparse_pulls(objective, curvature, mode.factor)
            if isinstance(mode.factor, SparseFactor)
            else _pulls_of_rows(objective, curvature, mode)
        )
        skew = _skew_of_rows(objective, curvature, mode, variances)
    elif isinstance(curvature, SoftmaxCurvature):
        pulls, skew = _of_softmax(objective.dense_designs[0], curvature, mode)
    elif isinstance(curvature, BorderedCurvature) and (
        sum(problem.widths) < _GRADIENTS_IN_A_SOLVE * len(point)
    ):
        pulls, skew = _of_bordered(objective, curvature, mode)
    else:
        return None
    hessian, shift = objective.hessian(mode.theta), np.zeros(len(mode.weights))
    if has_varying_noise(problem):  # its mode maximises the evidence, and its gradient has the skew
        skew[:2] = [0 * part for part in skew[:2]]
    else:
        shift = conjugate_gradients(
            objective, hessian, objective.pull(skew), mode.factor, 1e-4, 50
        )[0]
    held_back = hessian.apply(objective.push(shift))

    values = problem.constrain(point)
    steps = problem.constrain(point + _STEP) - values
    gradient, named = np.zeros(len(point)), problem.named_values(values)
    places = problem.value_places
    weights, shifts = problem.split(mode.weights), problem.split(shift)
    for i, term in enumerate(problem.terms):
        if not term.hyperparameters:
            continue
        by_mean = mode.gradient[i] + skew[i] - held_back[i]
        own = slice(term.knots, term.size)
        by_design = by_mean @ weights[i][:, own] + mode.gradient[i] @ shifts[i][:, own]
        by_design -= pulls[i][:, : term.rank]
        design = objective.dense_designs[i][:, : term.rank]
        by_log = {f"sigma{term.suffix}": np.einsum("ij,ij->", design, by_design)}
        by_log |= {term.latent.level[0]: 2 * by_mean.sum()} if term.latent.level else {}
        for name in by_log.keys() & places.keys():
            gradient[places[name]] = by_log[name] * np.log1p(steps / values)[places[name]]
        if slots := term.low_rank_slots:
            bound = term.bind(named)
            parts = _by_kernel(bound, problem.sites, design, by_design)
            for leaf, attribute, free in slots:
                gradient[places[free.name]] = sum(
                    kernel_change(
                        bound.basis.kernel, leaf, attribute, steps[places[free.name]], *part
                    )
                    for part in parts
                )
    if isinstance(mode.factor, SparseFactor):
        gradient += steps * by_sparse_priors(problem, mode.factor, values, mode.weights, shift)
    return gradient / _STEP


def _covariance(mode: Mode) -> Array:
    return cast(DenseFactor, mode.factor).covariance


def _pulls_of_rows(
    objective: Objective, curvature: RowCurvature, mode: Mode
) -> tuple[list[Array], Array]:
    """Each term's pull, and θ's covariance at each site, where W has a small block for each."""
    blocks, widths = curvature.blocks, objective.problem.widths
    covariance = _covariance(mode)
    each, places = latent_functions(objective.dense_designs, widths)
    pulls, variances = (
        [np.zeros_like(design) for design in objective.dense_designs],
        np.zeros_like(blocks),
    )
    for j, term in enumerate(np.repeat(np.arange(len(widths)), widths)):
        for k in np.flatnonzero(blocks[:, j].any(axis=0)):
            product = each[k] @ covariance[places[k], places[j]]
            variances[:, j, k] = np.einsum("ij,ij->i", product, each[j])
            product *= blocks[:, j, k, None]
            pulls[term] += product
    return pulls, variances


def _skew_of_rows(
    objective: Objective, curvature: RowCurvature, mode: Mode, variances: Array
) -> Latents:
    """The skew, from the change of each site's block of W with its own θ."""
    theta, blocks = side_by_side(mode.theta), curvature.blocks
    skew = np.empty_like(theta)
    for j, axis in enumerate(np.eye(theta.shape[1])):
        step = _STEP * np.sqrt(variances[:, j, j, None]).clip(1e-6)
        moved = cast(RowCurvature, objective.curvature(split_like(theta + step * axis, mode.theta)))
        skew[:, j] = np.einsum("ijk,ijk->i", blocks - moved.blocks, variances) / (2 * step[:, 0])
    return split_like(skew, mode.theta)


def _of_bordered(
    objective: Objective, curvature: BorderedCurvature, mode: Mode
) -> tuple[list[Array], Latents]:
    """The pulls and the skew, where a shared latent borders the rows' blocks.

    The skew sums the gradient's second differences along the axes of each site's covariance.
    """
    design, theta, covariance = objective.dense_designs[0], mode.theta, _covariance(mode)
    (sites, rank), width = design.shape, theta[0].shape[1]
    split, unit = width * rank, objective.dense_designs[-1][0, 0]

    def column(latent: int, entry: int) -> Array:
        axis = [np.zeros_like(part) for part in theta]
        axis[latent][:, entry] = 1
        return curvature.apply(axis)[0]

    pull, own = np.zeros_like(design), np.empty((sites, width, width))
    for k in range(width):
        products = (design @ covariance[k * rank : (k + 1) * rank, :split]).reshape(
            sites, width, -1
        )
        own[:, k] = np.vecdot(products, design[:, None])
        pull += (column(0, k)[:, None] @ products)[:, 0]
    for k, row in enumerate(covariance[split:, :split]):
        pull += column(1, k) @ (unit * row.reshape(width, rank))

    # The shared latent's axes come first, and move each site by its regression on them.
    root = np.linalg.cholesky(covariance[split:, split:])
    carried = np.linalg.solve(root, covariance[split:, :split]).reshape(-1, width, rank) @ design.T
    left = own - carried.T @ carried.T.mT + 1e-9 * own * np.eye(width)
    axes = [[moved.T, unit * axis[None]] for moved, axis in zip(carried, root.T, strict=True)]
    axes += [[axis.T, np.zeros((1, len(root)))] for axis in np.linalg.cholesky(left).T]
    skew = [np.zeros_like(part) for part in theta]
    for axis, step in itertools.product(axes, (_PROBE, -_PROBE)):
        slopes = objective.likelihood([a + step * b for a, b in zip(theta, axis, strict=False)])[1]
        for part, slope, centre in zip(skew, slopes, mode.gradient, strict=True):
            part += (slope - centre) / (2 * _PROBE**2)
    return [pull, *map(np.zeros_like, objective.dense_designs[1:])], skew


def _of_softmax(
    design: Array, curvature: SoftmaxCurvature, mode: Mode
) -> tuple[list[Array], Latents]:
    """The pull and the skew, where W is the covariance of a softmax over quadrature nodes."""
    nodes = curvature.centred(design)
    product = nodes @ _covariance(mode)
    pull, variance = np.zeros_like(design), np.zeros((len(design), 1))
    variance[-len(nodes) :, 0] = np.einsum("ij,ij->i", product, nodes)
    expected = curvature.counts[:, None] * curvature.probabilities
    pull[-len(nodes) :] = expected.reshape(-1, 1) * product
    return [pull], curvature.apply([-variance / 2])


def _by_kernel(
    bound: BoundTerm, sites: Array, design: Array, by_design: Array
) -> list[tuple[Array, Array, Array]]:
    """(x, Z, the derivative in k(x, Z)) for the pivots Z and for the other sites.

    Only D Dᵀ = σ² k(x, Z) k(Z, Z)⁻¹ k(Z, x) matters, so the factor need not be differentiated.
    """
    pivots = bound.term.pivots

    def over_factor(matrix: Array) -> Array:
        return blas.dtrsm(1.0, bound.basis.factor, matrix.T, lower=1, trans_a=1).T

    solved = over_factor(by_design)
    by_cross, by_gram = bound.sigma * solved, -0.5 * over_factor(solved.T @ design)
    known, pivot, others = find_pivots(sites, pivots)
    np.add.at(by_gram, pivot, by_cross[known])
    return [(pivots, pivots, by_gram), (sites[others], pivots, by_cross[others])][
        : 1 + bool(len(others))
    ]
