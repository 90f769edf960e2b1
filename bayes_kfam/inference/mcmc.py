"""Posterior draws: choose a basis that serves every plausible length scale, then run the chains."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, labelled
from bayes_kfam._util.parallel import progress, run_tasks
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.inference.evidence import Surface, affordable_tolerance, evidence_covariance
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.nuts import sample_nuts
from bayes_kfam.inference.point import PointEstimate, solve_point
from bayes_kfam.inference.transport import Start, TransportSampler

_KEPT_VALUES = 20_000_000


@dataclass(frozen=True)
class Sampling:
    sampler: str
    draws: int
    tune: int
    chains: int
    n_jobs: int | None
    seed: int
    progressbar: bool
    #: How often chains that fail their checks may be doubled in length.
    doublings: int = 0
    #: Whether the basis's tolerance is the default, to be set from the data's information.
    default_tolerance: bool = False


def prepare(
    problem: Problem, values: Array, tolerance: float, max_rank: int, sampling: Sampling
) -> tuple[PointEstimate, Start]:
    """The MAP in the basis that the chains will use, and where they begin."""
    point = problem.unconstrain(values)
    problem = problem.with_pivots(values, tolerance, max_rank)
    low, high = (problem.unconstrain(problem.prior_quantile(q)) for q in (0.16, 0.84))
    covariance = np.diag(((high - low) / 2) ** 2)
    if len(point) and isinstance(problem.family, Likelihood):
        with progress(None, "Fitting the proposal", sampling.progressbar, unit=" fits") as bar:
            covariance = evidence_covariance(Surface(problem, bar), point)
    if sampling.default_tolerance and isinstance(problem.family, Likelihood):
        tolerance = affordable_tolerance(problem, solve_point(problem, values, dense=True).mode)
        # It is then met at a rare, short length scale, and far exceeded at the usual ones.
        tolerance = min(tolerance * (10 if problem.is_lengthscale.any() else 1), 1e-4)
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
) -> Iterator[tuple[xr.Dataset, xr.Dataset]]:
    """The free variables' draws and the sampler's statistics.

    Each later item, if the caller asks for one, is from chains twice as long, thinned to as many
    draws as before.
    """
    problem = estimate.problem
    if sampling.sampler == "nuts":
        from joblib import effective_n_jobs

        yield sample_nuts(
            problem,
            estimate.values,
            start.pseudo.posterior(Objective.at(problem, estimate.values)),
            sampling.seed,
            sampling.progressbar,
            draws=sampling.draws,
            tune=sampling.tune,
            chains=sampling.chains,
            cores=effective_n_jobs(sampling.n_jobs),
        )
        return

    rngs = np.random.default_rng(sampling.seed).spawn(sampling.chains)
    chains = [TransportSampler(problem, start, rng, sampling.tune) for rng in rngs]
    posterior, statistics, chains = _advance(chains, sampling.draws, sampling)
    yield posterior, statistics
    for _ in range(sampling.doublings):
        for chain in chains:
            chain.sweeps *= 2
        more, more_statistics, chains = _advance(chains, sampling.draws // 2, sampling)
        # A divergence in a draw that is thinned away is still reported.
        statistics["diverging"] |= statistics["diverging"].shift(draw=-1, fill_value=False)
        posterior, statistics = (
            _joined([old.isel(draw=slice(None, None, 2)), new], "draw")
            for old, new in ((posterior, more), (statistics, more_statistics))
        )
        yield posterior, statistics


def _advance(
    chains: list[TransportSampler], draws: int, sampling: Sampling
) -> tuple[xr.Dataset, xr.Dataset, list[TransportSampler]]:
    # Each draw has its own features, so θ would cost as much again to recompute afterwards.
    size = sum(part.size for part in chains[0].pseudo.theta) * sampling.chains * sampling.draws
    keep_theta = len(chains[0].centre) > 0 and size <= _KEPT_VALUES
    results = run_tasks(
        partial(_sample_chain, draws, keep_theta, sampling.progressbar),
        chains,
        n_jobs=sampling.n_jobs,
        label="Chains",
        progressbar=sampling.progressbar,
    )
    posteriors, statistics, advanced = map(list, zip(*results, strict=True))
    return _joined(posteriors, "chain"), _joined(statistics, "chain"), advanced


def _joined(parts: list[xr.Dataset], dim: str) -> xr.Dataset:
    joined = xr.concat(parts, dim, data_vars="all").drop_attrs()
    return joined.assign_coords({dim: np.arange(joined.sizes[dim])})


def _sample_chain(
    draws: int, keep_theta: bool, progressbar: bool, chain: TransportSampler
) -> tuple[xr.Dataset, xr.Dataset, TransportSampler]:
    """The chain's next draws and their statistics, and the chain as it then stands.

    With `keep_theta`, the draws also hold each latent at its sites, as its term's `sites_name`.
    """
    problem, tune = chain.problem, max(chain.tune - chain.iteration, 0)
    values, weights, thetas, statistics = [], [], [], []
    chain.resume()
    for number in progress(range(tune + draws), "Sampling", progressbar):
        latest = chain.advance()
        if number >= tune:
            statistics.append(latest)
            values.append(problem.constrain(chain.state.frame.point))
            weights.append(chain.state.weights)
            thetas += [chain.state.theta] * keep_theta
    chain.suspend()
    lead = "chain", "draw"
    named = problem.named_values(np.array([values])) | problem.named_weights(np.array([weights]))
    posterior = problem.variables(named, lead)
    for term, parts in zip(problem.terms, zip(*thetas, strict=True), strict=False):
        name = term.sites_name
        posterior[name] = (*lead, f"{name} row", f"{name} column"), np.array([parts])
    table = {k: labelled(np.array([[row[k] for row in statistics]]), lead, {}) for k in latest}
    return posterior, xr.Dataset(table), chain
