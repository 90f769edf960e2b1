"""The MAP of a smooth objective, by damped Newton steps that stay inside the family's domain."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import NotConcave
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood, cholesky, solve

#: With more weights than this, steps come from conjugate gradients and no Hessian is formed.
DENSE_LIMIT = 4000
MAX_STEPS = 200


@dataclass(frozen=True, eq=False)
class Mode:
    """A solver's result. `gradient` is the log likelihood's at the sites, so that α = σ² gradient.

    `factor` is the Cholesky factor of the information, where the solver formed it.
    """

    weights: Array
    theta: Latents
    gradient: Latents
    value: float
    check: Check
    factor: Array | None = None

    @property
    def laplace(self) -> Gaussian:
        assert self.factor is not None
        return Gaussian(self.weights, self.factor)

    @property
    def log_evidence(self) -> float:
        return self.value + self.laplace.log_volume


@np.errstate(all="ignore")
def find_mode(
    objective: Objective, near: PseudoLikelihood | None = None, *, dense: bool = False
) -> Mode:
    """`near` is the expansion at a similar problem's mode; `dense` insists on the Hessian."""
    family, data = objective.problem.family, objective.problem.data
    dense = dense or len(objective.problem.precision) <= DENSE_LIMIT
    guess = near.posterior(objective).mean if near is not None and dense else None
    weights, factor, decrement, steps = _climb(objective, guess, dense, 1e-14 if dense else 1e-10)
    theta = objective.theta(weights)
    value, gradient = family.value_and_gradient(theta, data)
    value -= 0.5 * (objective.problem.precision * weights) @ weights
    if dense and isinstance(family, NotConcave):
        factor = cholesky(objective.information(family.curvature(theta, data)))
    check = Check(
        "optimiser", decrement < 1e-6, f"Newton decrement {decrement:.1g} after {steps} steps"
    )
    return Mode(weights, theta, gradient, value, check, factor)


@np.errstate(all="ignore")
def rough_mode(objective: Objective, guess: Array | None) -> Array:
    """Weights within about one posterior sd of the mode, found with no Hessian."""
    return _climb(objective, guess, False, 1.0)[0]


def _climb(
    objective: Objective, guess: Array | None, dense: bool, tolerance: float
) -> tuple[Array, Array | None, float, int]:
    """The weights, the last Cholesky factor and Newton decrement, and the number of steps."""
    weights = np.zeros(len(objective.problem.precision))
    value, gradient, theta = objective.evaluate(weights)
    if guess is not None and (trial := objective.evaluate(guess))[0] > value:
        weights, (value, gradient, theta) = guess, trial
    if not np.isfinite(value):
        raise np.linalg.LinAlgError("The log likelihood is not finite at the prior mean.")

    previous, factor = np.inf, None
    for steps in range(MAX_STEPS + 1):
        if dense:
            step, factor = _dense_step(objective, theta, gradient)
        else:
            step = _conjugate_gradient_step(objective, theta, gradient)
        # Twice the gain that is left, and the squared distance to go in posterior sds.
        decrement = float(step @ gradient)
        at_rounding = previous / 2 < decrement < 1e-6
        if decrement < tolerance or at_rounding or steps == MAX_STEPS:
            # The step is already paid for, and so near the mode it doubles the correct digits.
            weights = weights + step if decrement < 1e-10 else weights
            break
        previous = decrement
        for length in 0.5 ** np.arange(60):
            trial = objective.evaluate(weights + length * step)
            # Very near the mode the gain is below the value's rounding, and the step is safe.
            if trial[0] - value > (1e-4 * length * decrement if decrement > 1e-4 else -1.0):
                weights, (value, gradient, theta) = weights + length * step, trial
                break
        else:
            break
    return weights, factor, decrement, steps


def _dense_step(objective: Objective, theta: Latents, gradient: Array) -> tuple[Array, Array]:
    family, data = objective.problem.family, objective.problem.data
    if isinstance(family, NotConcave):
        with suppress(np.linalg.LinAlgError):  # where it is indefinite, use Fisher scoring
            factor = cholesky(objective.information(family.hessian(theta, data)))
            return solve(factor, gradient), factor
    factor = cholesky(objective.information(family.curvature(theta, data)))
    return solve(factor, gradient), factor


def _conjugate_gradient_step(objective: Objective, theta: Latents, gradient: Array) -> Array:
    problem = objective.problem
    curvature = problem.family.curvature(theta, problem.data)

    def product(vector: Array) -> Array:
        return problem.precision * vector + objective.pull(curvature.apply(objective.push(vector)))

    operator = LinearOperator((len(gradient), len(gradient)), product, dtype=float)
    accuracy = min(0.1, np.sqrt(np.linalg.norm(gradient)))  # tightens as the mode nears
    return cg(operator, gradient, rtol=accuracy, maxiter=250)[0]
