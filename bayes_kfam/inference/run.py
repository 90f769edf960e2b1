"""One fit from start to end: size it, solve or sample, check it and gather the results."""

from typing import Any

import numpy as np
import xarray as xr

from bayes_kfam.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.inference.mcmc import Sampling, prepare, sample_posterior
from bayes_kfam.inference.newton import DENSE_LIMIT
from bayes_kfam.inference.point import (
    PointEstimate,
    choose_hyperparameters,
    search_rank,
    solve_point,
)
from bayes_kfam.memory import require_memory
from bayes_kfam.problem import Problem
from bayes_kfam.results.tree import build_tree, variables

METHODS = ("map", "laplace", "mcmc")

_MAX_RANK = 2000
_MAX_DESIGN = 40_000_000  # numbers in the design matrices, unless that leaves under 200 features
_TRUSTED_BASIS_ERROR = 1e-3


def basis_limits(
    problem: Problem, method: str, tolerance: float | None, max_rank: int | None
) -> tuple[float, int]:
    """The basis's tolerance and cap, where the user set none. Refuses a fit too large for memory."""
    sites = len(problem.sites)
    widths = [term.latent.width for term in problem.terms if term.kernel is not None]
    if tolerance is None:
        tolerance = 1e-8 if sites <= 5000 and method != "mcmc" else 1e-6
    if max_rank is None:
        max_rank = int(np.clip(_MAX_DESIGN // (sites * max(len(widths), 1)), 200, _MAX_RANK))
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
    problem: Problem, method: str, tolerance: float, max_rank: int, sampling: Sampling
) -> dict[str, Any]:
    """The fields of a `Fit`."""
    family = problem.family
    if method == "laplace" and not family.normalised:
        raise ValueError(
            f"The {family.name} loss is not a likelihood and has no curvature, so it has no Laplace "
            "approximation. Use method='map', or method='mcmc' for its generalised posterior."
        )
    if method != "map":
        size = min(max_rank, len(problem.sites)) * sum(term.latent.width for term in problem.terms)
        count = sampling.chains * sampling.draws
        require_memory(3 * count * size, f"Keeping {count:,} draws", "Lower `draws` or `chains`.")

    values, checks = choose_hyperparameters(problem, tolerance, max_rank, sampling.progressbar)
    posterior = statistics = None
    shortest = values
    if method == "mcmc":
        estimate, start = prepare(problem, values, tolerance, max_rank, sampling.progressbar)
        posterior, statistics = sample_posterior(estimate, start, sampling)
        checks = []  # the chains are right wherever the optimiser left their start
        sampled = problem.flat_values(posterior, sampling.chains * sampling.draws)
        shortest = np.where(problem.is_lengthscale, np.quantile(sampled, 0.05, axis=0), values)
    else:
        problem = problem.with_pivots(values, tolerance, max_rank)
        estimate = solve_point(problem, values, dense=method == "laplace")
        checks.append(estimate.mode.check)
        if method == "laplace":
            posterior = _laplace_draws(estimate, sampling)

    problem, mode = estimate.problem, estimate.mode
    idata = build_tree(estimate, posterior, statistics, sampling.seed)
    if method == "mcmc":
        checks += convergence_checks(idata["posterior"].to_dataset(), statistics)
    error = problem.basis_error(shortest)
    checks += _basis_checks(problem, error, tolerance, max_rank)
    checks += problem.family.checks(
        lambda x: problem.theta_at(x, values, mode.weights), problem.data
    )
    return {
        "method": method,
        "idata": idata,
        "checks": tuple(checks),
        "log_evidence": None if mode.factor is None else float(mode.log_evidence),
        "basis_error": error,
        "random_seed": sampling.seed,
        "_problem": problem,
    }


def _laplace_draws(estimate: PointEstimate, sampling: Sampling) -> xr.Dataset:
    """Mirrored about the mode, so that their mean is the mode with no Monte Carlo error."""
    count, mode = sampling.chains * sampling.draws, estimate.mode
    half = mode.laplace.draw((count + 1) // 2, np.random.default_rng(sampling.seed))
    weights: Array = np.vstack([half, 2 * mode.weights - half])[:count]
    named = estimate.problem.named_weights(weights.reshape(sampling.chains, sampling.draws, -1))
    return variables(estimate.problem, named, ("chain", "draw"))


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
