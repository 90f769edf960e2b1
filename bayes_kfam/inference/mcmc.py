"""Posterior draws: choose a basis that serves every plausible length scale, then run the chains."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from bayes_kfam.arrays import Array
from bayes_kfam.inference.evidence import Surface, evidence_covariance
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.point import PointEstimate, solve_point
from bayes_kfam.inference.transport import Start
from bayes_kfam.parallel import progress, run_tasks
from bayes_kfam.problem import Problem


@dataclass(frozen=True)
class Sampling:
    sampler: str
    draws: int
    tune: int
    chains: int
    n_jobs: int | None
    seed: int
    progressbar: bool


def prepare(
    problem: Problem, values: Array, tolerance: float, max_rank: int, progressbar: bool
) -> tuple[PointEstimate, Start]:
    """The MAP in the basis that the chains will use, and where they begin."""
    point = problem.unconstrain(values)
    problem = problem.with_pivots(values, tolerance, max_rank)
    low, high = (problem.unconstrain(problem.prior_quantile(q)) for q in (0.16, 0.84))
    covariance = np.diag(((high - low) / 2) ** 2)
    if len(point) and problem.family.normalised:
        with progress(None, "Fitting the proposal", progressbar, unit=" fits") as bar:
            covariance = evidence_covariance(Surface(problem, bar), point)
    if problem.is_lengthscale.any():
        shortest = point - 2.5 * np.sqrt(np.diagonal(covariance)) * problem.is_lengthscale
        problem = problem.with_pivots(problem.constrain(shortest), tolerance, max_rank)
    estimate = solve_point(problem, values, dense=True)
    mode, problem = estimate.mode, estimate.problem
    pseudo = PseudoLikelihood(
        mode.theta, mode.gradient, problem.family.curvature(mode.theta, problem.data)
    )
    return estimate, Start(point, covariance, pseudo)


def sample_posterior(
    estimate: PointEstimate, start: Start, sampling: Sampling
) -> tuple[xr.Dataset, xr.Dataset]:
    """The free variables' draws, and the sampler's statistics."""
    problem = estimate.problem
    if sampling.sampler == "nuts":
        from joblib import effective_n_jobs

        from bayes_kfam.inference.nuts import sample_nuts

        return sample_nuts(
            problem,
            estimate.values,
            start.pseudo.posterior(problem.objective(estimate.values)),
            sampling.seed,
            sampling.progressbar,
            draws=sampling.draws,
            tune=sampling.tune,
            chains=sampling.chains,
            cores=effective_n_jobs(sampling.n_jobs),
        )
    from bayes_kfam.inference.step import sample_chain

    chains = run_tasks(
        partial(sample_chain, problem, start, sampling.draws, sampling.tune, sampling.progressbar),
        np.random.SeedSequence(sampling.seed).generate_state(sampling.chains).tolist(),
        n_jobs=sampling.n_jobs,
        label="Chains",
        progressbar=sampling.progressbar,
    )
    posterior, statistics = (
        xr.concat(parts, "chain", data_vars="all")
        .assign_coords(chain=np.arange(len(chains)))
        .drop_attrs()
        for parts in zip(*chains, strict=True)
    )
    return posterior, statistics
