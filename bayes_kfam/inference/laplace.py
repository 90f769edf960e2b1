"""Draws from the Laplace approximation, confined to the family's domain."""

import numpy as np
import xarray as xr

from bayes_kfam.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.inference.mcmc import Sampling
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.results.tree import variables

_MAX_ROUNDS = 50
_DISCARDED_MASS = 0.05


def laplace_draws(estimate: PointEstimate, sampling: Sampling) -> tuple[xr.Dataset, list[Check]]:
    """Draws come in mirrored pairs, so that their mean is the mode with no Monte Carlo error."""
    problem, mode = estimate.problem, estimate.mode
    count, rng = sampling.chains * sampling.draws, np.random.default_rng(sampling.seed)

    def mirrored() -> Array:
        half = mode.laplace.draw((count + 1) // 2, rng)
        return np.vstack([half, 2 * mode.weights - half])[:count]

    weights, checks = mirrored(), []
    if problem.family.outside_domain(mode.theta) is not None:
        objective = problem.objective(estimate.values)

        def inside(draws: Array) -> Array:
            outside = [np.any(problem.family.outside_domain(objective.theta(w))) for w in draws]
            return draws[~np.array(outside)]

        weights, rounds = inside(weights), 1
        while len(weights) < count and rounds < _MAX_ROUNDS:
            weights, rounds = np.vstack([weights, inside(mirrored())]), rounds + 1
        discarded = 1 - len(weights) / (rounds * count)
        detail = f"{discarded:.0%} of the Laplace approximation lies outside the family's domain"
        if len(weights) < count / 10:
            raise ValueError(f"{detail}, so it is of no use here. Use method='mcmc' or 'map'.")
        passed = discarded <= _DISCARDED_MASS
        detail += "" if passed else " and was discarded; method='mcmc' is exact"
        checks.append(Check("domain", passed, detail, convergence=False))
        weights = weights[np.arange(count) % len(weights)]
    named = problem.named_weights(weights.reshape(sampling.chains, sampling.draws, -1))
    return variables(problem, named, ("chain", "draw")), checks
