"""MCMC for one of our own models: start the chains at the modes, run them and name their draws.

The chains begin again with a larger basis if they reach length scales at which the basis is
inaccurate. `sampler/__init__.py` describes the moves.
"""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.chains import Chains
from bayes_kfam.inference.diagnostics import SamplerOutput
from bayes_kfam.inference.growing_basis import GrowingBasis
from bayes_kfam.inference.nuts import sample_nuts
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.point import PointEstimate, solve_point
from bayes_kfam.inference.sampler.choice import choose_sampler, first_states
from bayes_kfam.inference.sampler.heavy_tails import with_any_heavy_tails
from bayes_kfam.inference.sampler.problem_space import ProblemSpace
from bayes_kfam.inference.sampler.record import Record
from bayes_kfam.inference.sampling_plan import SamplingPlan
from bayes_kfam.inference.time_estimate import TimeEstimate

#: The most numbers in the stored draws of θ at all sites, and in those at the rows whose
#: convergence is checked. Storing them takes memory, and saves a factorisation for each draw later.
_KEPT_VALUES, _CHECKED_VALUES = 20_000_000, 8_000_000


def sample_posterior(
    plan: SamplingPlan, options: RunOptions, timer: TimeEstimate
) -> tuple[PointEstimate, SamplerOutput]:
    """Sample the weights and the hyperparameters.

    Parameters
    ----------
    plan : SamplingPlan
        The basis, and the modes at which the chains start.
    options : RunOptions
    timer : TimeEstimate

    Returns
    -------
    PointEstimate
        The MAP, in the basis that the chains used in the end.
    SamplerOutput
    """
    if options.sampler == "nuts":
        estimate = _estimates(plan)[0]
        return estimate, _by_nuts(estimate, options)
    basis, rng = GrowingBasis(plan), np.random.default_rng(options.seed)
    while True:
        estimates = _estimates(basis.plan)
        space = ProblemSpace(estimates[0].problem)
        starts = [space.draw(each.values, each.mode.weights) for each in estimates]
        space.align_contrasts(starts[0])
        sampler = with_any_heavy_tails(choose_sampler(space, starts, plan.mixture))
        # New streams each time: how far the old ones have advanced here depends on where they ran.
        chains = Chains(sampler, first_states(sampler, rng.spawn(options.chains)), options, timer)
        if any(map(basis.grows_for, chains.warm_up())):
            continue
        samples = chains.sample(partial(_named, space), partial(_watched, space.problem))
        if not basis.grows_after(samples.posterior, estimates[0]):
            return estimates[0], samples


def _estimates(plan: SamplingPlan) -> list[PointEstimate]:
    """The MAP at each mode of the hyperparameters, for the problem that the chains sample."""
    problem = plan.with_basis
    return [
        replace(solve_point(problem, problem.constrain(at), dense=True, near=near), objective=None)
        for at, near in itertools.zip_longest(plan.mixture.centres, plan.near)
    ]


def _by_nuts(estimate: PointEstimate, options: RunOptions) -> SamplerOutput:
    values, weights, statistics = sample_nuts(estimate, options)
    space = ProblemSpace(estimate.problem)

    def fields(values: Array, weights: Array) -> tuple[Array, ...]:
        return *space.draw(values, weights), values, weights, np.empty(0)  # of the statistics

    chains = [Record.of_chain(map(fields, *each)) for each in zip(values, weights, strict=True)]
    posterior = _named(space, Record.side_by_side(chains))
    return SamplerOutput(posterior, statistics, partial(_watched, estimate.problem))


def _named(space: ProblemSpace, kept: Record) -> xr.Dataset:
    """The draws of the free variables and, if memory allows, of the latents.

    Each term's `sites_name` holds its θ at all sites. "theta" holds all terms' at the rows, and is
    only for the checks of convergence.
    """
    problem, leading = space.problem, ("chain", "draw")
    named = problem.named_values(kept.values) | problem.named_weights(kept.weights)
    posterior, u = problem.variables(named, leading), kept.u

    def latent(term: int, sites: int) -> Array:
        """θ = mean + A u at the first few sites, with shape (chain, draw, site, function)."""
        *shape, size = (own := problem.split(u)[term]).shape
        theta = (space.linear.designs[term] @ own.reshape(math.prod(shape), size).T)[:sites]
        theta = np.moveaxis(theta.reshape(-1, *shape), 0, 2)
        theta = theta + np.atleast_2d(space.priors[term].mean)[:sites]
        if term in space.with_level:
            theta += kept.levels[..., space.with_level.index(term), None, None]
        return theta

    rows, size = len(problem.data.x), sum(problem.widths) * u.shape[0] * u.shape[1]
    whole: list[Array] = []
    if size * len(problem.sites) <= _KEPT_VALUES:
        whole = [latent(i, len(problem.sites)) for i in range(len(problem.terms))]
        for name, theta in zip((term.sites_name for term in problem.terms), whole, strict=True):
            posterior[name] = (*leading, f"{name} row", f"{name} column"), theta
    varying = [i for i, term in enumerate(problem.terms) if term.size]
    if varying and size * rows <= _CHECKED_VALUES:
        parts = [whole[i][:, :, :rows] if whole else latent(i, rows) for i in varying]
        posterior["theta"] = (*leading, "theta row", "theta column"), np.concatenate(parts, axis=-1)
    return posterior


def _watched(problem: Problem, posterior: xr.Dataset) -> xr.Dataset:
    """The variables on which convergence is judged. The latents count once, as "theta"."""
    return posterior.drop_vars([term.sites_name for term in problem.terms], errors="ignore")
