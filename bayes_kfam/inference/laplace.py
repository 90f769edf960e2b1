"""Draws from the Laplace approximation, confined to the family's domain."""

from dataclasses import replace

import numpy as np
import xarray as xr
from scipy.linalg import solve_triangular

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.protocols import Exponentiated
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood
from bayes_kfam.inference.mcmc import Sampling
from bayes_kfam.inference.newton import Mode, find_mode
from bayes_kfam.inference.point import PointEstimate

_MAX_ROUNDS = 50
_DISCARDED_MASS = 0.05


def laplace_gaussian(objective: Objective, mode: Mode) -> Gaussian:
    """The Gaussian with the curvature at the mode. Its mean is the mode, with one exception.

    Where the likelihood exponentiates θ, that mean would overstate every rate, by a tenth or more
    for sparse events. It then moves to the best one for this covariance in the variational sense,
    which is the mode with θ raised by half its variance.
    """
    problem = objective.problem
    if not isinstance(problem.family, Exponentiated):
        return mode.laplace
    spread = solve_triangular(mode.laplace.factor, objective.designs[0].T, lower=True).T
    offset = problem.family.convexity_offset(mode.theta, spread, problem.data)
    raised = replace(objective, prior_means=[objective.prior_means[0] + np.minimum(offset, 50)])
    near = PseudoLikelihood.at(problem, mode.theta)
    return Gaussian(find_mode(raised, near, dense=True).weights, mode.laplace.factor)


def laplace_draws(estimate: PointEstimate, sampling: Sampling) -> tuple[xr.Dataset, list[Check]]:
    """Draws come in mirrored pairs, so that their mean has no Monte Carlo error."""
    problem, mode = estimate.problem, estimate.mode
    count, rng = sampling.chains * sampling.draws, np.random.default_rng(sampling.seed)

    objective = Objective.at(problem, estimate.values)
    gaussian = laplace_gaussian(objective, mode)

    def mirrored() -> Array:
        half = gaussian.draw((count + 1) // 2, rng)
        return np.vstack([half, 2 * gaussian.mean - half])[:count]

    weights, checks = mirrored(), []
    if problem.family.outside_domain(mode.theta) is not None:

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
    return problem.variables(named, ("chain", "draw")), checks
