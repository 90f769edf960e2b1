"""Draws from the prior, made in NumPy since compiling the PyMC model would take far longer."""

from dataclasses import replace

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_count, read_seed
from bayes_kfam._util.arrays import Array, Seed, labelled
from bayes_kfam._util.memory import require_memory
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam.core.budget import Budget
from bayes_kfam.core.copies import independent_rows
from bayes_kfam.core.problem import Problem
from bayes_kfam.results.draws import Draws, affordable_rows
from bayes_kfam.results.predictive import (
    FEWEST_DRAWS,
    MOST_ROWS,
    MOST_SITES,
    PredictiveCheck,
    as_likelihood,
)

_BATCH = 50  # draws at a time; more would take more memory
#: Below this share of draws inside the family's domain, rejecting the others would take too long.
_LEAST_VALID_SHARE = 0.01


def check_prior(
    problem: Problem, tolerance: float | None, max_rank: int | None, draws: int, random_seed: Seed
) -> PredictiveCheck:
    """See `KernelModel.check_prior`."""
    as_likelihood(problem.family)
    count, seed = check_count(draws, "draws", FEWEST_DRAWS), read_seed(random_seed)
    if any(term.flat_intercept and not term.latent.law for term in problem.terms):
        raise ValueError(
            f"The prior of this {problem.family.name} model is flat, or is not normal in θ, so it "
            "cannot be drawn from. Use the fit's `prior_sensitivity` to see what it changes."
        )
    size = affordable_rows(problem.family, problem.data, MOST_ROWS, MOST_SITES)
    rng, rows = np.random.default_rng(seed), independent_rows(problem, size)
    problem = replace(problem, data=problem.data.take(rows))
    family, data = problem.family, problem.data
    require_memory(8 * count * data.x.size, f"Keeping {count:,} data sets", "Lower `draws`.")
    low, middle = problem.prior_quantile(0.025), problem.prior_quantile(0.5)
    budget = Budget.of(problem, "mcmc", tolerance or 1e-3, max_rank)
    short = np.where(problem.is_lengthscale, low, middle)
    problem = problem.with_pivots(short, budget.tolerance, budget.max_rank)

    batches: list[list[Array]] = []
    with blas_threads(1), progress(None, "Drawing from the prior", total=count) as bar:
        while (kept := sum(len(batch[0]) for batch in batches)) < count:
            if len(batches) >= 10 and kept < _LEAST_VALID_SHARE * _BATCH * len(batches):
                raise ValueError(
                    f"Under {_LEAST_VALID_SHARE:.0%} of the prior's draws lie in the {family.name} "
                    "family's domain at every row. Narrow the prior."
                )
            batches.append(_valid_draws(problem, rng))
            bar.update(len(batches[-1][0]))
    values, weights, theta, expectation, replicates = (
        np.concatenate(parts)[None, :count] for parts in zip(*batches, strict=True)
    )

    lead, (name, observed, extra) = ("chain", "draw"), family.schema.observed(data)
    coords = problem.coords | extra | family.schema.class_coords | {"obs": rows}
    prior = problem.variables(problem.named_values(values) | problem.named_weights(weights), lead)
    sites = (*lead, data.site_dim)
    unread = [term.weights_name for term in problem.terms]
    prior = prior.drop_vars(unread, errors="ignore").assign(
        theta=labelled(theta, (*sites, *family.theta_coords(data)), coords),
        prediction=labelled(expectation, (*sites, *family.schema.class_coords), coords),
    )
    groups = {
        "prior": prior,
        "prior_predictive": xr.Dataset(
            {name: labelled(replicates, (*lead, "obs", *extra), coords)}
        ),
        "observed_data": xr.Dataset({name: labelled(observed, ("obs", *extra), coords)}),
    }
    return PredictiveCheck.of(xr.DataTree.from_dict(groups), family, seed)


def _valid_draws(problem: Problem, rng: np.random.Generator) -> list[Array]:
    """One batch, less the draws outside the domain: the sampler's prior is truncated likewise."""
    family, data = as_likelihood(problem.family), problem.data
    values = np.empty((_BATCH, len(problem.is_lengthscale)))
    for free, place in problem.hyperparameters:
        values[:, place] = free.prior.ppf(rng.random((_BATCH, free.size)))
    weights = rng.standard_normal((_BATCH, len(problem.precision)))
    for term, block in zip(problem.terms, problem.split(weights), strict=True):
        if (conjugate := term.latent.law) is not None:
            block[..., -1] = conjugate.draw(_BATCH, rng) - conjugate.mode
    draws = Draws(problem, values, weights, seed=int(rng.integers(2**31)))
    theta = family.with_offset(draws.theta(problem.sites, family), data)
    outside = family.outside_domain(theta)
    valid = np.ones(_BATCH, bool) if outside is None else ~outside.reshape(_BATCH, -1).any(axis=1)
    theta = [part[valid] for part in theta]
    with np.errstate(over="ignore"):  # a wide prior's extremes are what the check is to show
        return [
            values[valid],
            weights[valid],
            family.theta_at_rows(theta, data),
            family.expectation(theta, data),
            family.replicate(theta, data, rng),
        ]
