"""One fit from start to end: size it, solve or sample, check it and gather the results."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayes_kfam._util.memory import require_memory
from bayes_kfam.checks import Check
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.integrated import IntegratedFamily
from bayes_kfam.families.protocols import ConjugatePrior, Likelihood
from bayes_kfam.families.quadrature import normaliser_check
from bayes_kfam.inference.diagnostics import convergence_checks
from bayes_kfam.inference.laplace import laplace_draws
from bayes_kfam.inference.mcmc import Sampling, prepare, sample_posterior
from bayes_kfam.inference.point import (
    PointEstimate,
    choose_hyperparameters,
    solve_point,
)
from bayes_kfam.inference.support_vectors import solve_in_support_vectors
from bayes_kfam.inference.transport import Start
from bayes_kfam.results.tree import build_tree

_TRUSTED_BASIS_ERROR = 1e-3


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
    if method == "laplace" and not isinstance(family, Likelihood):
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
    has_evidence = mode.factor is not None and not isinstance(family, ConjugatePrior)
    error = 0.0 if estimate.exact else problem.basis_error(shortest)
    checks += [] if estimate.exact else _basis_checks(problem, error, tolerance, max_rank)
    if isinstance(family, IntegratedFamily):
        theta_at = partial(problem.theta_at, values=values, weights=mode.weights)
        checks.append(normaliser_check(family.normaliser_error(theta_at, problem.data)))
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
