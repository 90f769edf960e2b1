"""How well a Laplace fit serves as an importance sampler for the posterior it stands for."""

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.laplace import laplace_gaussian
from bayes_kfam.inference.mode import find_mode
from bayes_kfam.results.draws import Draws, training_draws
from bayes_kfam.results.solution import Solution

MAX_PARETO_K = 0.7  # beyond it, importance sampling needs more draws than anyone could make
#: The most draws, and draws × rows. More would steady k, and take longer.
_DRAWS, _LIKELIHOOD_TERMS = 2000, 20_000_000
_DRAWN_VALUES = 20_000_000  # at a time; more would take more memory


def laplace_log_weights(fit: Solution, rng: np.random.Generator) -> Array:
    """log posterior − log Gaussian, up to a constant, given the fit's hyperparameters.

    The draws are fresh, since the fit's own come in mirrored pairs.
    """
    problem, values = fit.problem, fit.point_values
    objective = Objective.at(problem, values)
    point = problem.flat_weights(fit.point, 1)[0]
    near = PseudoLikelihood.at(problem, objective.theta(point))
    gaussian = laplace_gaussian(objective, find_mode(objective, near, dense=True))
    count = int(np.clip(_LIKELIHOOD_TERMS // len(problem.sites), 200, _DRAWS))
    logs = []
    for size in np.diff(np.linspace(0, count, count * len(point) // _DRAWN_VALUES + 2, dtype=int)):
        white = rng.standard_normal((size, len(point)))
        weights = gaussian.mean + gaussian.factor.deviations(white)
        draws = Draws(problem, np.tile(values, (size, 1)), weights)
        log_likelihood = np.array([value for value, _ in training_draws(draws)])
        logs.append(
            log_likelihood - 0.5 * (weights**2 @ problem.precision - (white**2).sum(axis=1))
        )
    return np.concatenate(logs)


def pareto_k(log_weights: Array) -> float:
    """The shape of the weights' upper tail (Vehtari et al. 2024): over 0.7 they are unreliable."""
    from arviz_stats.base import array_stats

    valid = log_weights[np.isfinite(log_weights)]  # a draw outside the domain has no weight
    if len(valid) < 100:
        return np.inf
    if np.ptp(valid) < 1e-4:  # the approximation is exact, and a fit to rounding would be noise
        return -np.inf
    weights = np.exp(valid - valid.max())
    return float(array_stats.pareto_khat(weights[None], r_eff=1, tail="right"))


def pareto_check(k: float) -> Check:
    """The check that `compare` lists for a Laplace fit."""
    detail = f"k is {k:.2f} (limit {MAX_PARETO_K}), at fixed hyperparameters"
    if k == -np.inf:
        detail = "the weights are equal: at fixed hyperparameters the Gaussian is exact"
    if k > MAX_PARETO_K:
        detail += "; the Gaussian misses part of the joint posterior, even if each row's is close"
    return Check("Laplace: Pareto k", k <= MAX_PARETO_K, detail, convergence=False)
