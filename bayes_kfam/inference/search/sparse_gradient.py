"""What sparse parts change in the evidence's gradient. `evidence_gradient.py` has the symbols.

At the knots the prior is u ~ N(0, (Uᵀ U)⁻¹). With Σ the posterior covariance of u, and v the
mode's `shift` in u, the evidence's gradient in U is that of

    log det U − tr(Uᵀ U S) / 2,    S = Σ + u uᵀ + u vᵀ + v uᵀ,

at a fixed S, which is needed only at the pairs of knots that share a neighbourhood.
"""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.sparse import products_of_rows
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import RowCurvature
from bayes_kfam.inference.factors import SparseFactor


def sparse_pulls(
    objective: Objective, curvature: RowCurvature, factor: SparseFactor
) -> tuple[list[Array], Array]:
    """Each term's pull W D H⁻¹ on its dense design, and θ's covariance at each site."""
    bordered, widths = factor.bordered, objective.problem.widths
    weighted = (curvature.blocks @ bordered.site_roots()).swapaxes(0, 1)
    pulls = [np.zeros_like(design) for design in objective.dense_designs]
    for function, term in enumerate(np.repeat(np.arange(len(widths)), widths)):
        pulls[term] += weighted[function] @ bordered.low_rank[1][bordered.places[function]].T
    return pulls, bordered.site_covariances


def by_sparse_priors(
    problem: Problem, factor: SparseFactor, values: Array, weights: Array, shift: Array
) -> Array:
    """The part of the gradient in the hyperparameters' `values` that passes through U."""
    bordered, sparsity = factor.bordered, problem.sparsity
    u, v = factor.to_weights(np.array([weights, shift]), inverse=True)[:, bordered.at_knots]
    left, right = (np.column_stack([bordered.low_rank[0], *each]) for each in ((u + v, u), (u, v)))
    gradient = np.zeros(len(values))
    for i, bound in enumerate(factor.terms):
        if not bound:
            continue
        by_entries = [np.zeros_like(prior.rows) for prior in bound.sparse_priors]
        for block, entries in zip(sparsity.blocks, sparsity.prior_entries, strict=True):
            if block.term == i:
                prior = bound.sparse_priors[block.part]
                pairs = prior.neighbourhoods.pattern.rows, prior.neighbourhoods.pattern.columns
                moments = products_of_rows(left[block.place], right[block.place], *pairs)
                moments += bordered.selected_inverse[entries]
                by_entries[block.part] += prior.evidence_gradient(moments)
        own = problem.own_values[i]
        gradient[own] = bound.sparse_gradient(values[own], by_entries)
    return gradient
