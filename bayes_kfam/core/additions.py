"""Other forms of a problem: with sparse parts, with more in its default model, or a simpler one."""

from dataclasses import replace
from typing import cast

import numpy as np
from scipy.spatial import KDTree

from bayes_kfam._util.arrays import Array, spread_indices
from bayes_kfam.core.assembly import assemble
from bayes_kfam.core.budget import NOISE_RANK
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import FEW_GROUPS, Problem
from bayes_kfam.core.terms import Term
from bayes_kfam.data.weights import distinct_rows
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import RowCurvature, weighted_gram
from bayes_kfam.kernels.base import (
    Constant,
    Kernel,
    Sum,
    kernel_diagonal,
    mixed_columns,
    name_of,
    named,
    resolved,
    summands_of,
)
from bayes_kfam.kernels.basis import TRUSTED_ERROR, Basis, choose_pivots
from bayes_kfam.kernels.inputs import median_distance
from bayes_kfam.kernels.log_of_linear import LogOfLinear
from bayes_kfam.kernels.noise_scale import NoiseScale
from bayes_kfam.kernels.priors import LogNormal
from bayes_kfam.kernels.sparse import SparsePart, radial_factor
from bayes_kfam.kernels.stationary import RBF, Laplacian, Matern32, Radial
from bayes_kfam.kernels.tabular import for_few_columns, with_levels_apart

#: The rank beyond which a kernel in one, two or three columns gets a sparse precision. A basis is
#: exact, and neighbours are not, but they are then far quicker.
LOCAL_FROM = (500, 1000, 1500)


def sparse_parts(term: Term, sites: Array, kernel: Kernel | None = None) -> tuple[SparsePart, ...]:
    """The term's sparse parts, with any more that it should have on these sites.

    Many groups, and a rough or added kernel on many sites, need them at any hyperparameters. A
    smooth kernel is tried only if `kernel` gives the term's kernel at some values.
    """
    if term.kernel is None or term.latent.smooth:
        return term.sparse
    parts = list(term.sparse)
    for number in term.low_rank_summands:
        summand = summands_of(term.kernel)[number]
        if not (own := SparsePart.of(number, summand, sites)):
            continue
        first, radial = own[0], radial_factor(summand)
        groups = len(distinct_rows(sites[:, first.groups])[0]) if first.groups else 0
        limit = LOCAL_FROM[max(len(first.columns), 1) - 1]
        if groups > FEW_GROUPS:
            parts += own
        elif not radial or len(sites) <= limit or first.count_knots(sites) <= limit:
            continue
        elif isinstance(radial, Laplacian | Matern32) or name_of(radial):
            parts += own
        elif kernel is not None:
            at_values = summands_of(kernel)[number]
            pivots = choose_pivots(at_values, sites, tolerance=TRUSTED_ERROR, max_rank=limit)
            if (
                len(pivots) == limit
                and Basis(at_values, sites[pivots]).error(sites) > TRUSTED_ERROR
            ):
                parts += own
    return tuple(parts)


def with_sparse_parts(problem: Problem, values: Array | None = None) -> Problem:
    """The problem with the `sparse_parts` of each term, or itself if that changes nothing.

    `values` are hyperparameters at which to try the smooth kernels. A default kernel's is never
    tried, since it can gain a rough local term, which neighbours serve better.
    """
    if not problem.family.has_independent_sites:
        return problem
    bound = None if values is None else problem.bind(values)
    terms = []
    for i, term in enumerate(problem.terms):
        tried = bound and term.kernel and not term.is_default
        parts = sparse_parts(
            term, problem.basis_sites, bound[i].kernel if bound and tried else None
        )
        terms.append(term if len(parts) == len(term.sparse) else replace(term, sparse=parts))
    if all(new is old for new, old in zip(terms, problem.terms, strict=True)):
        return problem
    unplaced, family = tuple(term.unplaced() for term in terms), problem.family.for_sparse_parts()
    return with_simple_noise(replace(problem, family=family, terms=unplaced))


def with_simple_noise(problem: Problem) -> Problem:
    """With a cap on the rank of any noise latent, as it needs beside a very flexible mean."""
    terms = (replace(t, most_rank=NOISE_RANK) if t.latent.smooth else t for t in problem.terms)
    return replace(problem, terms=tuple(terms))


def with_local_term(problem: Problem, kind: type[Radial], columns: list[int], name: str) -> Problem:
    """The problem with variance × this kernel on some columns added to its first latent's kernel.

    Its length scales lie, a priori, midway between the sites' spacing and their median distance on
    the log scale. They stay above that spacing, below which the term would be noise.
    """
    term, x = problem.terms[0], problem.basis_sites[:, columns]
    assert term.kernel is not None
    x = x[distinct_rows(x)[0]]
    spacing = np.median(KDTree(x).query(x[spread_indices(len(x), 300)], k=2)[0][:, 1])
    lengths = LogNormal(np.log(spacing * median_distance(x)) / 2, 2.0, lower=spacing)
    if len(columns) > len(LOCAL_FROM):  # so many columns leave no site a near neighbour
        lengths = LogNormal(np.log(median_distance(x)), 1.5)
    leaf = kind(lengths, columns=columns, per_column=len(columns) > 1)
    inputs = replace(problem.family.kernel_inputs(problem.data), mixed=None)
    added = named(Constant(LogNormal(0.0, 3.0)), name) * named(resolved(leaf, inputs), name)
    listed = ", ".join(term.input_names[j] for j in columns)
    words = f"a local term in {listed}, with a {kind.__name__} kernel"
    return _with_kernel(problem, Sum.of(term.kernel, added), words)


def with_own_scales(problem: Problem, kind: type[Radial]) -> Problem | None:
    """The problem with this kernel and a scale for each column, for a default RBF on one or two.

    It is None for any other kernel, and where the columns have their own scales already.
    """
    term, family, names = problem.terms[0], problem.family, problem.terms[0].input_names
    if type(term.kernel) is not RBF or len(names) > 2 or not family.schema.conditional:
        return None
    kernel = for_few_columns(family.kernel_inputs(problem.data), kind)
    if (scales := _own_scales(kernel, names)) == _own_scales(term.kernel, names):
        return None
    words = f"the kernel {kind.__name__}, which {' and '.join(scales)}"
    return _with_kernel(problem, kernel, words)


def _own_scales(kernel: Kernel, names: tuple[str, ...]) -> list[str]:
    """In words, how a radial kernel on all the columns treats them apart."""
    mixed = mixed_columns(kernel)
    curved = [names[j] for j, axis in enumerate(mixed.axes if mixed else ()) if axis.width]
    scales = ["has a length scale for each column"] * cast(Radial, kernel).per_column
    return scales + [f"puts {' and '.join(curved)} on an asinh scale"] * bool(curved)


def with_variance_for_levels(problem: Problem, values: Array) -> Problem | None:
    """The problem with the kernel of `with_levels_apart`, if it has one at these values."""
    term, categories = problem.terms[0], problem.family.schema.columns.categories
    if not (term.tabular and term.kernel):
        return None
    fitted = problem.named_values(values)[f"variance{term.suffix}"]
    if not (kernel := with_levels_apart(term.kernel, categories, fitted)):
        return None
    return _with_kernel(problem, kernel, "a variance of its own for the effects of levels")


def with_varying_noise(problem: Problem, family: Family) -> Problem:
    """The problem under a family that differs only in that its second latent has a kernel."""
    mean, _, *constants = problem.terms
    noise = assemble(family, problem.data, None, None, True, standardize=mean.tabular).terms[1]
    additions = *problem.additions, "a noise whose scale varies"
    return replace(problem, family=family, terms=(mean, noise, *constants), additions=additions)


def with_noise_in_mean(
    problem: Problem, fitted: Objective, values: Array, weights: Array
) -> Problem:
    """The problem with a multiple of the noise's sd in its mean, from a fit to some of its rows.

    A priori that multiple is about ±1. The sd's uncertainty is by Laplace's approximation.
    """
    theta, design = fitted.theta(weights), fitted.dense_designs[1]
    information = cast(RowCurvature, fitted.curvature(theta)).blocks[:, 1, 1]
    precision = np.eye(design.shape[1]) + weighted_gram(design, information, design)
    mean, noise, *_ = fitted.problem.bind(values)
    scale = NoiseScale(
        noise.kernel,
        noise.term.pivots,
        coefficients=noise.coefficients(fitted.problem.split(weights)[1])[:, 0],
        root=noise.coefficients(np.linalg.inv(np.linalg.cholesky(precision))),
        sites=fitted.problem.sites,
    )
    variance = Constant(LogNormal(theta[1].max() - 2 * np.log(mean.sigma), 2.0))
    kernel = Sum.of(cast(Kernel, problem.terms[0].kernel), named(variance, "scale") * scale)
    return _with_kernel(problem, kernel, "a mean that follows the sd of the noise")


def with_added_effects(problem: Problem, kernel: LogOfLinear) -> Problem:
    """The problem with a multiple of this kernel added to its first latent's.

    That multiple of the log should be 1, while σ falls as the other terms lose their use.
    """
    spread = kernel_diagonal(kernel, problem.subsample(1000).sites).mean()
    variance = named(Constant(LogNormal(np.log(10 / spread), 3.0)), "sum")
    summed = Sum.of(cast(Kernel, problem.terms[0].kernel), variance * kernel)
    return _with_kernel(problem, summed, "a mean in which the columns' effects add up")


def _with_kernel(problem: Problem, kernel: Kernel, words: str) -> Problem:
    """The problem with this kernel for its first latent, and these words among its `additions`."""
    terms = replace(problem.terms[0], kernel=kernel), *problem.terms[1:]
    return replace(problem, terms=terms, additions=(*problem.additions, words))


def with_family(problem: Problem, family: Family) -> Problem:
    """The problem under another family with the same first latent, and constants for the rest."""
    first, *constants = family.latents(problem.data)
    own = problem.terms[0].unplaced()
    if len(problem.terms) > 1:  # a conjugate intercept gives way to a normal one
        own = replace(own, latent=first, intercept=True)
    terms = [
        Term(c, f"_{c.name}", None, None, False, own.input_names, own.pivots) for c in constants
    ]
    return replace(problem, family=family, terms=(own, *terms))


def simplified(problem: Problem) -> Problem | None:
    """The problem with constant, normal noise, which is concave; None if it is so already.

    A flexible noise can take a peak for a noisy region, or a whole level for outliers.
    """
    terms = []
    for term in problem.terms:
        latent = term.latent
        if latent.smooth and term.kernel is not None:
            term = replace(term, kernel=None, sigma=None)
        elif latent.level and latent.simple_level and latent.level[1] is not latent.simple_level:
            term = replace(
                term, latent=replace(latent, level=(latent.level[0], latent.simple_level))
            )
        terms.append(term)
    if all(new is old for new, old in zip(terms, problem.terms, strict=True)):
        return None
    return replace(problem, terms=tuple(terms))


def carried_values(source: Problem, values: Array, target: Problem, defaults: Array) -> Array:
    """The target's hyperparameters: the source's `values` by name, and else these defaults."""
    known, carried = source.named_values(values), defaults.copy()
    for free, place in target.hyperparameters:
        carried[place] = known.get(free.name, carried[place])
    return carried
