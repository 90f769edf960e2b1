"""Choose hyperparameters by Laplace evidence times their prior, on the unconstrained scale.

Maximising over the weights and the hyperparameters together would degenerate.
"""

from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr
from tqdm import tqdm

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.newton import Mode, find_mode

MAX_ITERATIONS = 100
_PILOT_ROWS = 3000  # larger data starts from the optimum for a subsample of this size
_DIFFERENCE = 1e-4


def affordable_tolerance(problem: Problem, mode: Mode) -> float:
    """The share of the prior variance whose loss moves the log likelihood by at most about 0.01.

    Leaving out a share ε costs ε tr(Dᵀ W D) / 2, so precise data needs a finer basis.
    """
    information = (np.tril(mode.laplace.factor) ** 2).sum(axis=1) - problem.precision
    blocks = zip(problem.terms, problem.split(information), strict=True)
    trace = sum(block[:, : term.rank].sum() for term, block in blocks)
    return max(0.02 / max(float(trace), 1.0), 1e-11)


@dataclass
class Surface:
    """log evidence + log prior, with each solve starting from the last."""

    problem: Problem
    bar: tqdm
    near: PseudoLikelihood | None = None
    mode: Mode | None = field(default=None, init=False)
    pivoted_at: Array | float = field(default=np.inf, init=False)
    failure: Exception | None = field(default=None, init=False)

    def __call__(self, point: Array, *, remember: bool = True) -> float:
        self.bar.update()
        try:
            with np.errstate(all="ignore"):
                objective = Objective.at(self.problem, self.problem.constrain(point))
            mode = find_mode(objective, self.near, dense=True)
        except np.linalg.LinAlgError as error:
            self.failure = error
            return -np.inf
        if not mode.check.passed:
            return -np.inf
        if remember:
            self.mode, self.near = mode, PseudoLikelihood.at(self.problem, mode.theta)
        return mode.log_evidence + self.problem.log_prior(point)

    def move_to(self, point: Array, tolerance: float, max_rank: int) -> float:
        """The value in a basis chosen for this point."""
        if np.abs(point).max() > 200:  # a wild trial step, which would overflow
            return -np.inf
        # A capped basis changes the value with its pivots, so near one point they stay as they are.
        capped = any(term.rank >= max_rank for term in self.problem.terms)
        if not (capped and np.abs(point - self.pivoted_at).max() < 0.4):
            values, self.pivoted_at = self.problem.constrain(point), point.copy()
            self.problem = self.problem.with_pivots(values, tolerance, max_rank)
        return self(point)


def maximise_evidence(
    problem: Problem, tolerance: float, max_rank: int, bar: tqdm
) -> tuple[Array, Check]:
    """The best values, and whether the search converged."""
    surface = Surface(problem, bar)
    if len(problem.data) > 2 * _PILOT_ROWS:
        # A fixed shuffle, since evenly spaced rows could fall in step with a pattern in the data.
        rows = np.random.default_rng(0).permutation(len(problem.data))[:_PILOT_ROWS]
        pilot = replace(problem, data=problem.data.take(rows))
        start = problem.unconstrain(maximise_evidence(pilot, tolerance, max_rank, bar)[0])
    else:
        start = _best_start(surface, tolerance, max_rank)
    if np.isfinite(surface.move_to(start, tolerance, max_rank)) and surface.mode is not None:
        tolerance = min(tolerance, 10 * affordable_tolerance(surface.problem, surface.mode))
    best, best_point, best_gradient = -np.inf, start, np.full(len(start), np.inf)

    def loss(point: Array) -> tuple[float, Array]:
        nonlocal best, best_point, best_gradient
        value = surface.move_to(point, tolerance, max_rank)
        gradient = np.full(len(point), np.nan)
        if np.isfinite(value):
            # Differences share the basis, whose change of pivots would swamp them.
            steps = _DIFFERENCE * np.eye(len(point))
            gradient = np.array([surface(point + s, remember=False) - value for s in steps])
        if not np.isfinite(gradient).all():
            return -best + 100 if np.isfinite(best) else 1e100, np.zeros(len(point))
        gradient /= _DIFFERENCE
        if value > best:
            best, best_point, best_gradient = value, point.copy(), gradient
        return -value, -gradient

    last = -np.inf

    def stop_when_flat(intermediate_result: object) -> None:
        nonlocal last
        if best - last < 1e-4 and np.abs(best_gradient).max() < 1:
            raise StopIteration
        last = best

    options = {"maxiter": MAX_ITERATIONS, "gtol": 0.02, "ftol": 1e-12, "maxls": 8}
    minimize(loss, start, jac=True, method="L-BFGS-B", callback=stop_when_flat, options=options)
    gain = _gain_left(surface, best_point, best_gradient, tolerance, max_rank)
    detail = f"a further step would add {gain:.2g} to the log evidence"
    return problem.constrain(best_point), Check("hyperparameter search", gain < 0.25, detail)


def shorten_lengthscales(
    problem: Problem, values: Array, tolerance: float, max_rank: int, bar: tqdm
) -> Array:
    """Shorten all length scales together while the evidence rises, in a larger basis.

    A search in a capped basis stops at length scales that are too long, since it cannot follow
    shorter ones. A full search in the larger basis would cost ten times as much as this.
    """
    surface, point = Surface(problem, bar), problem.unconstrain(values)
    height = surface.move_to(point, tolerance, max_rank)
    while True:
        trial = point - 0.7 * problem.is_lengthscale
        gain = surface.move_to(trial, tolerance, max_rank) - height
        if gain > 0:
            point, height = trial, height + gain
        if not gain > 5:
            return problem.constrain(point)


def _gain_left(
    surface: Surface, point: Array, gradient: Array, tolerance: float, max_rank: int
) -> float:
    """What a step uphill gains. A steep slope alone says little, as an optimum can be sharp."""
    slope = float(np.linalg.norm(gradient))
    if slope < 0.5:  # the default priors alone have a curvature of about 1
        return slope**2 / 2
    if not np.isfinite(slope):
        return np.inf
    here = surface.move_to(point, tolerance, max_rank)
    steps = np.geomspace(min(0.5 / slope, 0.25), 1.0, 4)[:, None] * gradient / slope
    return max(0.0, *(float(surface(point + step, remember=False) - here) for step in steps))


def _best_start(surface: Surface, tolerance: float, max_rank: int) -> Array:
    """The evidence often has several optima in the length scale, so try a few before climbing."""
    problem = surface.problem
    middle = problem.prior_quantile(0.5)
    starts = [
        problem.unconstrain(
            np.where(problem.is_lengthscale, problem.prior_quantile(ndtr(z)), middle)
        )
        for z in ((0.8, 0.0, -0.8, -1.6) if problem.is_lengthscale.any() else (0.0,))
    ]
    values = [surface.move_to(start, tolerance, max_rank) for start in starts]
    if np.isinf(max(values)) and surface.failure:
        raise surface.failure
    surface.near = None
    return starts[int(np.argmax(values))]


def evidence_covariance(surface: Surface, point: Array) -> Array:
    """The inverse curvature of the surface at its peak, kept positive and no wider than a prior."""
    step, size = 0.05, len(point)
    peak, axes = surface(point), step * np.eye(size)

    def drop(offset: Array) -> float:
        return peak - surface(point + offset, remember=False)

    forward = np.array([drop(axis) for axis in axes])
    precision = np.diag(forward + [drop(-axis) for axis in axes])
    for i, j in combinations(range(size), 2):
        precision[i, j] = precision[j, i] = drop(axes[i] + axes[j]) - forward[i] - forward[j]
    if not np.isfinite(precision).all():
        return 0.1 * np.eye(size)
    values, vectors = np.linalg.eigh(precision / step**2)
    return (vectors / np.maximum(np.abs(values), 0.3)) @ vectors.T
