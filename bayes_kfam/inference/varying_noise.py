"""The mode of a noise latent with the mean integrated out: restricted maximum likelihood (REML).

In the joint mode of both, the noise ignores the share h of each residual that the mean has fitted.
It comes out too small where h is large, the mean then follows those rows closer still, and the
two can spiral to no noise at all. So the noise's weights ψ maximise the evidence, as
hyperparameters do. Given ψ, the mean's posterior is exactly normal under normal errors. Under
Student's it takes Newton's method and Laplace's approximation, and their own derivatives replace
those below.

With the log variance v = Φ ψ and residuals r, the gradient in vᵢ is (rᵢ² exp(−vᵢ) − 1 + hᵢ) / 2.
Steps take the average information (Gilmour, Thompson and Cullis 1995) for the Hessian:

    I + (Φᵀ diag(r² exp(−v)) Φ − Bᵀ H⁻¹ B) / 2,    B = Dᵀ diag(r exp(−v)) Φ,

where D is the mean's design and H its information. That is far off where the noise nears its floor,
so BFGS updates from the latest steps correct it.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, solve
from bayes_kfam._util.newton import NewtonResult, newton
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.curvature import Latents, RowCurvature, weighted_gram
from bayes_kfam.inference.factors import Factor, factorised
from bayes_kfam.inference.gaussian import PseudoLikelihood

#: The most that one step changes a site's log variance. Longer ones overshoot, and each trial of
#: the line search costs a factorisation.
_LONGEST_STEP = 3.0
#: The latest points that correct the information, while no step between them is longer than the
#: second number. Those further off would tell of another curvature.
_REMEMBERED, _SHORT_STEP = 10, 0.5

#: Finds the weights at an objective's mode, starting near a θ if one is given.
type MeanSolver = Callable[[Objective, Latents | None], Array]


class GivenNoise(NamedTuple):
    """The mean's mode at one ψ. `value` is the objective's, and `factor` the information's."""

    weights: Array
    theta: Latents
    gradient: Latents
    value: float
    factor: Factor


def has_varying_noise(problem: Problem) -> bool:
    """Whether the first latent is the mean of y, and the second a log variance with a kernel."""
    varies = any(term.latent.smooth and term.rank for term in problem.terms[1:2])
    return varies and problem.family.latent_is_mean and problem.data.censored is None


def restricted_mode(
    objective: Objective, near: PseudoLikelihood | None, tolerance: float, solve_mean: MeanSolver
) -> tuple[GivenNoise, NewtonResult]:
    """The mode, whose `gradient` in the noise is that of the evidence, and how the steps ended."""
    problem, noise = objective.problem, objective.dense_designs[1]
    (mean_at, _), (noise_at, _), *_ = problem.weight_places
    identity, latest = np.eye(noise.shape[1]), cast(list[GivenNoise], [])
    path: deque[tuple[Array, Array]] = deque(maxlen=_REMEMBERED)
    last_theta = near.theta if near else None

    def evaluate(psi: Array) -> tuple[float, GivenNoise | None]:
        latest.clear()  # to free its factor
        weights = np.append(np.zeros(mean_at.stop), psi)
        at_prior = PseudoLikelihood.at(problem, objective.theta(weights))
        try:
            factor = factorised(objective, at_prior.curvature)
            if problem.family.is_normal(problem.data):
                weights[mean_at] = factor.solve(objective.pull(at_prior.gradient))[mean_at]
            else:
                weights[mean_at] = solve_mean(_given_noise(objective, at_prior.theta), last_theta)
        except np.linalg.LinAlgError:
            return -np.inf, None
        theta = objective.theta(weights)
        value, gradient = objective.likelihood(theta)
        value -= weights @ weights / 2
        found = GivenNoise(weights, theta, gradient, value, factor)
        return value - factor.log_determinant if value < np.inf else -np.inf, found

    def direction(state: GivenNoise | None) -> tuple[Array, float]:
        nonlocal last_theta
        if state is None:
            raise np.linalg.LinAlgError("The mean has no mode at this noise.")
        latest[:], theta, last_theta = [state], state.theta, state.theta
        variances = state.factor.site_covariances(objective.dense_designs, problem.widths)
        below, above = (
            _blocks(objective, [theta[0], theta[1] + step, *theta[2:]]) for step in (-1e-4, 1e-4)
        )
        state.gradient[1] += np.einsum("ijk,ijk->i", below - above, variances)[:, None] / 4e-4
        slope = state.gradient[1][:, 0] @ noise - state.weights[noise_at]

        hessian = cast(RowCurvature, objective.hessian(theta)).blocks
        own = np.maximum(hessian[:, 1, 1], hessian[:, 0, 1] ** 2 / above[:, 0, 0] / 2)
        shared = np.zeros((noise.shape[1], len(state.weights)))
        shared[:, mean_at] = (noise.T * hessian[:, 0, 1]) @ objective.designs[0]
        shared = state.factor.pull(shared)
        information = identity + weighted_gram(noise, own, noise) - shared @ shared.T / 2
        if path and np.abs(noise @ (state.weights[noise_at] - path[-1][0])).max() > _SHORT_STEP:
            path.clear()
        path.append((state.weights[noise_at], slope))
        step = solve(cholesky(_corrected(information, path)), slope)
        step *= min(1, _LONGEST_STEP / np.abs(noise @ step).max(initial=1e-300))
        return step, float(step @ slope)

    start = np.zeros(noise.shape[1])
    if near:
        curvature = cast(RowCurvature, near.curvature).blocks[:, 1, 1]
        pulled = (
            near.gradient[1][:, 0] + curvature * (near.theta[1] - objective.prior_means[1])[:, 0]
        )
        start = solve(cholesky(identity + weighted_gram(noise, curvature, noise)), pulled @ noise)
    result = newton(evaluate, direction, [start], tolerance)
    if not latest:  # the line search failed
        direction(evaluate(result.point)[1])
    return latest[0], result


def _given_noise(objective: Objective, theta: Latents) -> Objective:
    """The objective in the mean's weights alone, with the noise latent held at this θ's."""
    mean, noise, *rest = objective.problem.terms
    held = replace(noise, kernel=None, sigma=None, pivots=noise.pivots[:0])
    designs = [objective.designs[0], *(each[:, :0] for each in objective.dense_designs[1:])]
    return Objective(replace(objective.problem, terms=(mean, held, *rest)), designs, theta)


def _corrected(information: Array, path: Iterable[tuple[Array, Array]]) -> Array:
    """The information after a BFGS update for each step along a path of points and gradients."""
    for (start, before), (end, after) in pairwise(path):
        step, change = end - start, before - after
        expected = information @ step
        if (seen := step @ change) > 0.02 * (foreseen := step @ expected) > 0:
            information = information + np.outer(change, change / seen)
            information -= np.outer(expected, expected / foreseen)
    return information


def _blocks(objective: Objective, theta: Latents) -> Array:
    return cast(RowCurvature, objective.curvature(theta)).blocks
