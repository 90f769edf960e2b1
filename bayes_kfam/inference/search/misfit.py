"""Signs that a fit lacks something, such as a shorter scale or noise in each row.

A sign only prompts another search. The evidence then decides.
"""

from dataclasses import replace
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents, RowCurvature, side_by_side
from bayes_kfam.inference.mode import Mode
from bayes_kfam.inference.search.residuals import (
    MOST_SITES,
    Structure,
    is_exact_fit,
    residual_structure,
)
from bayes_kfam.inference.search.starts import Search
from bayes_kfam.kernels.base import Kernel, leaves_of, name_of
from bayes_kfam.kernels.stationary import Matern32, Matern52, Radial

#: The p-value of structure at which an addition is tried. It is generous, as a false finding costs
#: only one more search.
_WORTH_AN_ADDITION = 0.01
#: The same for a noise that varies. Student's t bounds each error's score, so the test is weaker.
_WORTH_VARYING_NOISE = 0.2
#: The rows for each effective parameter under which θ is wiggly: it may have absorbed what the
#: residuals would otherwise show.
_ROWS_PER_PARAMETER = 10
#: The knots from which a noise that varies must show a need. It makes a fit ten times as slow.
_MANY_KNOTS = 5000
#: The share of the squared error that the noise's sd must explain. Less changes fits for no gain.
_EXPLAINED = 0.25
#: The most that the rows with large errors may each set their own noise. Beyond it the sd only
#: repeats those errors, and a mean that followed it would have intervals that are too narrow.
_NOISE_LEVERAGE = 0.25

#: For some columns, by number, the distance over which θ varies.
type Widths = dict[int, float]


def structure_in_all_rows(search: Search, mode: Mode) -> Structure | None:
    """Any clear structure along the columns that a local term can take.

    A subsample hides the shortest distances, so the fit is carried to more rows. Its own errors are
    correlated there, by about its degrees of freedom over its rows, and do not count.
    """
    fitted, gradient, floor = search.evidence.problem, mode.gradient, 0.0
    problem = fitted
    if len(fitted.data) < len(search.problem.data) and not fitted.is_sparse:
        problem = search.problem.subsample(MOST_SITES)
        theta: Latents = fitted.theta_at(problem.sites, search.values, mode.weights)
        gradient = problem.family.value_and_gradient(
            problem.family.with_offset(theta, problem.data), problem.data
        )[1]
        floor = 2 * mode.laplace.factor.effective_parameters() / len(fitted.data)
    found = residual_structure(problem, gradient, usable_columns(search.problem))
    clear = found and found.p_value < _WORTH_AN_ADDITION and found.correlation > floor
    return found if clear else None


def missed_scales(
    search: Search, found: Structure | None, is_coarse: bool
) -> tuple[Widths, type[Radial]]:
    """Any scales that the residuals show or the basis cannot hold, and a kernel to try on them."""
    problem, x = search.problem, search.evidence.problem.basis_sites
    usable, first = usable_columns(problem), next(iter(search.lengthscales), None)
    is_wide = len(usable) > 3 and not problem.terms[0].tabular and problem.family.schema.conditional
    if found and is_wide and found.alone:
        each = (replace(found, columns=(j,), cells=n).widths(x) for j, n in found.alone.items())
        return {j: w for own in each for j, w in own.items()}, Matern52
    if found and len(found.columns) <= 3:
        return found.widths(x), Matern32
    if not (is_coarse and first) or local_term_count(problem):
        return {}, Matern32
    lengths = np.broadcast_to(search.values[first.place], len(first.columns))
    short = (lengths < first.free.quantile(0.05)) | search.evidence.stops_at_cap
    widths = {j: w for j, w, s in zip(first.columns, lengths, short, strict=True) if s}
    return widths if len(widths) <= 3 and set(widths) <= set(usable) else {}, Matern32


def scales_of_wiggly_fit(search: Search) -> Widths:
    """The length scales of a lone kernel on one or two columns, if it has few rows a parameter."""
    problem, first = search.problem, next(iter(search.lengthscales), None)
    term = problem.terms[0]
    lone = first and isinstance(term.kernel, Radial) and problem.family.schema.conditional
    if not (first and lone and len(term.input_names) == len(usable_columns(problem)) <= 2):
        return {}
    if not (solution := search.solution()):
        return {}
    fitted, mode = solution.objective.problem, solution.mode
    if is_exact_fit(fitted, mode.theta):
        return {}
    data, used = fitted.data, mode.laplace.factor.effective_parameters()
    if _ROWS_PER_PARAMETER * used < data.total(np.ones(len(data))):
        return {}
    lengths = np.broadcast_to(search.values[first.place], len(first.columns))
    return dict(zip(first.columns, lengths, strict=True))


def is_overdispersed(problem: Problem, mode: Mode) -> bool:
    """Whether Pearson's χ² is high, or θ is so wiggly that it may have absorbed the excess."""
    data, used = problem.data, mode.laplace.factor.effective_parameters()
    curvature = cast(RowCurvature, problem.family.curvature(mode.theta, data))
    rows = data.total(np.ones(len(data)))
    pearson = np.sum(mode.gradient[0][:, 0] ** 2 / curvature.blocks[:, 0, 0].clip(1e-300))
    return bool(used > rows / _ROWS_PER_PARAMETER or pearson > rows - used + 2 * np.sqrt(2 * rows))


def noise_stays_constant(problem: Problem, simple: Search) -> bool:
    """Whether a default noise latent would add little but its cost.

    That is so if there is no noise. Beside a large local term it is so too if the mean fits most of
    each residual, or if their sizes show no structure.
    """
    noise, fitted = problem.terms[1], simple.evidence.problem
    if not (noise.latent.smooth and noise.is_default):
        return False
    if is_exact_fit(fitted, simple.optima[0].warm_start.theta):
        return True
    large = fitted.has_local_term and fitted.terms[0].knots > _MANY_KNOTS
    if not (large and (solution := simple.solution())):
        return False
    leverages = row_leverages(solution.objective, solution.mode)[1][:, 0]
    sizes = [solution.mode.gradient[1] + (fitted.data.copies * leverages)[:, None] / 2]
    found = residual_structure(fitted, sizes, range(fitted.sites.shape[1]))
    return leverages.mean() > 0.5 or not found or found.p_value > _WORTH_AN_ADDITION


def has_uneven_errors(search: Search) -> bool:
    """Whether, under a constant noise, neighbouring rows' errors are alike in size."""
    fitted, best = search.evidence.problem, search.optima[0].warm_start
    if is_exact_fit(fitted, best.theta):
        return False
    found = residual_structure(fitted, best.gradient, range(fitted.sites.shape[1]), term=1)
    return bool(found and found.p_value < _WORTH_VARYING_NOISE)


def takes_mean_for_noise(fitted: Objective, mode: Mode) -> bool:
    """Whether a fit's errors follow the sd of its noise, as when it misses a large mean.

    A row's error and sd are those of a fit to the other rows, by one Newton step from the mode.
    """
    data, (variances, leverages) = fitted.problem.data, row_leverages(fitted, mode)
    steps = variances * side_by_side(mode.gradient) / (1 - leverages).clip(1e-9)
    means, log_variances = (side_by_side(mode.theta) - steps).T[:2]
    errors, sds = data.y - means, np.exp(np.minimum(log_variances, mode.theta[1].max()) / 2)
    squared = data.total(errors**2)
    return bool(
        data.total(errors * sds) ** 2 / data.total(sds**2) > _EXPLAINED * squared
        and data.total(leverages[:, 1] * errors**2) < _NOISE_LEVERAGE * squared
    )


def row_leverages(fitted: Objective, mode: Mode) -> tuple[Array, Array]:
    """For each row and latent, θ's variance over the row's copies, and one copy's leverage."""
    covariances = mode.laplace.factor.site_covariances(fitted.dense_designs, fitted.problem.widths)
    blocks = cast(RowCurvature, fitted.curvature(mode.theta)).blocks
    variances = covariances.diagonal(0, 1, 2) / fitted.problem.data.copies[:, None]
    return variances, variances * blocks.diagonal(0, 1, 2)


def usable_columns(problem: Problem) -> list[int]:
    """Those that a local term can take: numbers with no gap."""
    x, categories = problem.basis_sites, problem.family.schema.columns.categories
    categories = categories[: x.shape[1]]
    return [j for j, count in enumerate(categories) if not count and not np.isnan(x[:, j]).any()]


def local_term_count(problem: Problem) -> int:
    """The number of terms that the search has added to the first latent's kernel."""
    leaves = leaves_of(cast(Kernel, problem.terms[0].kernel))
    return sum(isinstance(leaf, Radial) and bool(name_of(leaf)) for leaf in leaves)
