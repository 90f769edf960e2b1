"""One fit from start to end: size it, solve or sample, check it and gather the results."""

from typing import Any

import numpy as np
import xarray as xr

from bayes_kfam._util.memory import require_memory
from bayes_kfam.checks import Check
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.inference.laplace import laplace_draws
from bayes_kfam.inference.mcmc import Sampling, prepare, sample_posterior
from bayes_kfam.inference.newton import DENSE_LIMIT
from bayes_kfam.inference.point import (
    PointEstimate,
    choose_hyperparameters,
    search_rank,
    solve_point,
)
from bayes_kfam.inference.support_vectors import solve_in_support_vectors
from bayes_kfam.inference.transport import Start
from bayes_kfam.results.tree import build_tree

METHODS = ("map", "laplace", "mcmc")

_MAX_RANK = 2000
_MAX_DESIGN = 40_000_000  # numbers in the design matrices, unless that leaves under 200 features
_TRUSTED_BASIS_ERROR = 1e-3


def basis_limits(
    problem: Problem, method: str, tolerance: float | None, max_rank: int | None
) -> tuple[float, int]:
    """The basis's tolerance and cap, if the user set none. Refuses a fit too large for memory."""
    sites = len(problem.sites)
    widths = [term.latent.width for term in problem.terms if term.kernel is not None]
    if tolerance is None:
        tolerance = 1e-8 if sites <= 5000 and method != "mcmc" else 1e-6
    if max_rank is None:
        max_rank = int(np.clip(_MAX_DESIGN // (sites * max(len(widths), 1)), 200, _MAX_RANK))
        max_rank = int(min(max_rank, problem.family.largest_rank))
        if method == "mcmc" and problem.hyperparameters:
            max_rank = min(max_rank, search_rank(problem))
        elif method != "map" or not problem.family.normalised:
            max_rank = min(max_rank, max(DENSE_LIMIT // max(sum(widths), 1) - 1, 50))
    rank = min(max_rank, sites)
    size = rank * sum(widths)
    dense = method != "map" or size <= DENSE_LIMIT or not problem.family.normalised
    require_memory(
        sites * (3 * rank * len(widths) + 3 * sum(widths) ** 2)
        + 3 * (size if dense else rank) ** 2,
        f"Fitting {len(problem.data):,} rows with up to {rank:,} features",
        "Lower the model's `max_rank`, or fit a subsample.",
    )
    return tolerance, max_rank


def infer(
    problem: Problem,
    method: str,
    tolerance: float,
    max_rank: int,
    sampling: Sampling,
    *,
    any_rank: bool = False,
) -> dict[str, Any]:
    """The fields of a `Fit`. With `any_rank`, an exact MAP may exceed `max_rank`."""
    family = problem.family
    if method == "laplace" and not family.normalised:
        raise ValueError(
            f"The {family.name} loss is not a likelihood and has no curvature, so it has no "
            "Laplace approximation. Use method='map', or 'mcmc' for its generalised posterior."
        )
    if method != "map":
        size = min(max_rank, len(problem.sites)) * sum(term.latent.width for term in problem.terms)
        count = sampling.chains * sampling.draws
        require_memory(3 * count * size, f"Keeping {count:,} draws", "Lower `draws` or `chains`.")

    values, checks = choose_hyperparameters(problem, tolerance, max_rank, sampling.progressbar)
    shortest = values
    if method == "mcmc":
        # The search's check is dropped: the chains are right wherever it left their start.
        estimate, start = prepare(problem, values, tolerance, max_rank, sampling)
        idata, checks = _sample_until_converged(estimate, start, sampling)
        count = sampling.chains * sampling.draws
        sampled = problem.flat_values(idata["posterior"].to_dataset(), count)
        shortest = np.where(problem.is_lengthscale, np.quantile(sampled, 0.05, axis=0), values)
    else:
        exact = solve_in_support_vectors(problem, values, tolerance) if any_rank else None
        estimate = exact or solve_point(
            problem.with_pivots(values, tolerance, max_rank), values, dense=method == "laplace"
        )
        checks.append(estimate.mode.check)
        posterior = None
        if method == "laplace":
            posterior, domain_checks = laplace_draws(estimate, sampling)
            checks += domain_checks
        idata = build_tree(estimate, posterior, None, sampling.seed)

    problem, mode = estimate.problem, estimate.mode
    has_evidence = mode.factor is not None and family.has_evidence
    error = 0.0 if estimate.exact else problem.basis_error(shortest)
    checks += [] if estimate.exact else _basis_checks(problem, error, tolerance, max_rank)
    checks += problem.family.checks(
        lambda x: problem.theta_at(x, values, mode.weights), problem.data
    )
    return {
        "method": method,
        "idata": idata,
        "checks": tuple(checks),
        "log_evidence": float(mode.log_evidence) if has_evidence else None,
        "basis_error": error,
        "random_seed": sampling.seed,
        "_problem": problem,
    }


def _sample_until_converged(
    estimate: PointEstimate, start: Start, sampling: Sampling
) -> tuple[xr.DataTree, list[Check]]:
    for posterior, statistics in sample_posterior(estimate, start, sampling):
        idata = build_tree(estimate, posterior, statistics, sampling.seed)
        checks = convergence_checks(idata["posterior"].to_dataset(), statistics)
        if all(check.passed for check in checks if check.name != "divergences"):
            break
    return idata, checks


def _basis_checks(problem: Problem, error: float, tolerance: float, max_rank: int) -> list[Check]:
    rank = max(term.rank for term in problem.terms)
    if rank == 0:
        return []
    passed = error <= max(_TRUSTED_BASIS_ERROR, tolerance)
    detail = f"rank {rank} leaves out {error:.1g} of the prior variance"
    if not passed:
        detail += "; raise `max_rank`" if rank >= max_rank else "; lower `tolerance`"
        detail += " to follow finer detail"
    return [Check("basis", passed, detail, convergence=False)]
