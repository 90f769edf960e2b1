"""The posterior mode of the weights at fixed hyperparameters, for a smooth likelihood.

The latents are θ = mean + D w, for a design D and weights w ~ N(0, I). With g the log
likelihood's gradient in θ and W minus its Hessian, a Newton step solves

    (I + Dᵀ W D) step = Dᵀ g − w.

The matrix on the left, of shape (weights, weights), is called the information. A small or a sparse
one is factorised. For a large one the step comes from conjugate gradients (Nocedal and Wright 2006,
section 7.1), which only multiply by D and W. Where the likelihood is not concave, the matrix can
be indefinite. A factorised step then takes |W| or the Fisher information for W, and conjugate
gradients stop early.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.newton import NewtonResult, newton
from bayes_kfam.checks import Check
from bayes_kfam.core.budget import DENSE_LIMIT
from bayes_kfam.core.objective import Objective
from bayes_kfam.families.curvature import BorderedCurvature, Curvature, Latents, RowCurvature
from bayes_kfam.inference.factors import Factor, factorised
from bayes_kfam.inference.gaussian import Gaussian, PseudoLikelihood
from bayes_kfam.inference.varying_noise import has_varying_noise, restricted_mode

#: The number of weights from which a step first tries conjugate gradients, preconditioned by the
#: last Cholesky factor. With fewer, a new factorisation is quicker.
_REUSE_LIMIT = 300
#: Their most iterations beside a sparse factor. More would refactorise less often, and later.
_SPARSE_ITERATIONS = 20
#: The decrement at which a sparse problem is solved. Rounding in its many terms allows little less.
_SPARSE_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Mode:
    """The most probable weights at given hyperparameters, as any solver returns them."""

    weights: Array
    #: The latents at the sites, and the log likelihood's gradient in them. The coefficients of θ's
    #: expansion in kernels at the sites are α = σ² gradient.
    theta: Latents
    gradient: Latents
    #: The log likelihood minus |w|² / 2.
    value: float
    #: Whether the solver converged.
    check: Check
    #: The factor of I + Dᵀ W D with the Fisher information W, if it was formed.
    factor: Factor | None = None

    @property
    def laplace(self) -> Gaussian:
        """Laplace's approximation to the posterior of the weights. It needs the `factor`."""
        assert self.factor is not None
        return Gaussian(self.weights, self.factor)

    @property
    def log_evidence(self) -> float:
        """Laplace's approximation to the log marginal likelihood: value − ½ log det information."""
        return self.value - self.laplace.factor.log_determinant


@np.errstate(all="ignore")
def find_mode(
    objective: Objective,
    near: PseudoLikelihood | None = None,
    *,
    dense: bool = False,
    tolerance: float = 1e-14,
) -> Mode:
    """Find the posterior mode of the weights by Newton's method.

    A noise that varies has the mean integrated out, as `varying_noise.py` describes.

    Parameters
    ----------
    objective : Objective
    near : PseudoLikelihood or None
        A start: the expansion of a similar likelihood.
    dense : bool
        Whether to factorise the information, however many weights there are.
    tolerance : float
        The squared Newton decrement at which to stop, which is twice the gain that is left.

    Returns
    -------
    Mode
        Its `check` fails if the steps did not converge.
    """
    problem, factors = objective.problem, _Factors(objective)
    dense = dense or len(problem.precision) <= DENSE_LIMIT or problem.is_sparse
    tolerance = max(tolerance, _SPARSE_TOLERANCE if problem.is_sparse else 0.0 if dense else 1e-10)
    if dense and has_varying_noise(problem):
        found, result = restricted_mode(objective, near, max(tolerance, 1e-12), _weights_at_mode)
        return Mode(*found[:4], _optimiser_check(result, tolerance), found.factor)
    guess = factor = None
    if dense and near:
        near = _at_present_constants(objective, near)
        guess = near.posterior(objective, factor := factors.of(near.curvature)).mean
    result, factor = _newton_steps(factors, guess, factor, dense, tolerance)
    theta = objective.theta(weights := result.point)
    value, gradient = objective.likelihood(theta)
    value -= 0.5 * (problem.precision * weights) @ weights
    if dense and (factor is None or not problem.family.is_concave):
        factor = factors.of(objective.curvature(theta))
    return Mode(weights, theta, gradient, value, _optimiser_check(result, tolerance), factor)


def _weights_at_mode(objective: Objective, theta: Latents | None) -> Array:
    near = PseudoLikelihood.at(objective.problem, theta) if theta else None
    return find_mode(objective, near, dense=True, tolerance=1e-9).weights


def _optimiser_check(result: NewtonResult, tolerance: float) -> Check:
    detail = f"Newton decrement {result.decrement:.1g} after {result.steps} steps"
    return Check("optimiser", result.decrement < max(1e-6, tolerance), detail)


@np.errstate(all="ignore")
def nearby_maximum(objective: Objective, start: Gaussian) -> Array:
    """The weights that maximise an objective, to a few hundredths of an sd of this Gaussian."""
    return _newton_steps(_Factors(objective), start.mean, start.factor, True, 1e-3)[0].point


@np.errstate(all="ignore")
def rough_mode(objective: Objective, guess: Array | None) -> Array:
    """Weights within about one posterior sd of the mode, found without forming the information."""
    return _newton_steps(_Factors(objective), guess, None, False, 1.0)[0].point


def _at_present_constants(objective: Objective, near: PseudoLikelihood) -> PseudoLikelihood:
    """The expansion, made again at this objective's constants, such as its noise level."""
    varies = [term.shape[1] > 0 for term in objective.problem.terms]
    if all(varies):
        return near
    parts = zip(near.theta, objective.prior_means, varies, strict=True)
    theta = [old if own else np.zeros_like(old) + mean for old, mean, own in parts]
    return PseudoLikelihood.at(objective.problem, theta)


class _Factors:
    """Factorises an objective's information, unless the curvature is the same as the last."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        terms = objective.problem.terms
        self._used = np.repeat([term.shape[1] > 0 for term in terms], objective.problem.widths)
        self._last: tuple[Array, Factor] | None = None

    def of(self, curvature: Curvature) -> Factor:
        if not isinstance(curvature, RowCurvature):
            return factorised(self.objective, curvature)
        blocks = curvature.blocks[:, self._used][..., self._used]
        if self._last is None or not np.array_equal(blocks, self._last[0]):
            self._last = None  # to free its memory first
            self._last = blocks, factorised(self.objective, curvature)
        return self._last[1]

    def for_a_step(self, hessian: Curvature, theta: Latents) -> Factor:
        """Of the Hessian or, if that is indefinite, of a positive stand-in.

        With one latent function, that is each row's absolute curvature. With more it is the Fisher
        information, which gives an outlier as much weight as any row, and so takes shorter steps. A
        sparse factorisation is too slow to risk on the Hessian, and always has the stand-in.
        """
        problem = self.objective.problem
        if problem.family.is_concave:
            return self.of(hessian)
        if not problem.is_sparse:
            with suppress(np.linalg.LinAlgError):
                return self.of(hessian)
        if isinstance(hessian, RowCurvature) and self._used.sum() == 1:
            return self.of(RowCurvature(np.abs(hessian.blocks)))
        return self.of(self.objective.curvature(theta))


def _newton_steps(
    factors: _Factors, guess: Array | None, factor: Factor | None, dense: bool, tolerance: float
) -> tuple[NewtonResult, Factor | None]:
    """The result and, if the last step formed one, its factor. An older factor preconditions."""
    objective, problem = factors.objective, factors.objective.problem
    size, is_new, decrement = len(problem.precision), False, np.inf
    # To need fewer of a costly Hessian, solve each step accurately, and reuse it near the mode.
    sparing, hessian = problem.family.has_costly_hessian and not dense, None

    def evaluate(weights: Array) -> tuple[float, tuple[Array, Latents]]:
        value, gradient, theta = objective.evaluate(weights)
        return value, (gradient, theta)

    def direction(state: tuple[Array, Latents]) -> tuple[Array, float]:
        nonlocal factor, is_new, decrement, hessian
        (gradient, theta), solved = state, False
        if hessian is None or not sparing or decrement > size / 100:
            hessian = objective.hessian(theta)
        if not dense or (factor is not None and (size >= _REUSE_LIMIT or problem.is_sparse)):
            accuracy = min(0.003 if sparing else 0.1, np.sqrt(np.linalg.norm(gradient)))
            most = _SPARSE_ITERATIONS if problem.is_sparse else size // 50 + 4 if dense else 250
            step, solved = conjugate_gradients(objective, hessian, gradient, factor, accuracy, most)
        if is_new := dense and not solved:
            step = (factor := factors.for_a_step(hessian, theta)).solve(gradient)
        return step, (decrement := float(step @ gradient))

    starts = [np.zeros(size)] + ([] if guess is None else [guess])
    return newton(evaluate, direction, starts, tolerance), factor if is_new else None


def conjugate_gradients(
    objective: Objective,
    curvature: Curvature,
    vector: Array,
    factor: Factor | None,
    accuracy: float,
    most: int,
) -> tuple[Array, bool]:
    """Solve (I + Dᵀ W D) x = vector by preconditioned conjugate gradients.

    Unlike SciPy's, it stops on meeting negative curvature, and x is then still an ascent direction.

    Parameters
    ----------
    objective : Objective
        Gives the design D, and the prior precision for which I stands.
    curvature : Curvature
        W.
    vector : array
        Of shape (weights,).
    factor : Factor or None
        That of a similar matrix, as the preconditioner.
    accuracy : float
        The relative norm of the preconditioned residual at which to stop.
    most : int
        The most iterations.

    Returns
    -------
    array (weights,)
        x.
    bool
        Whether the accuracy was reached.
    """
    solution, residual, direction = np.zeros(len(vector)), vector, np.zeros(len(vector))
    first = last = np.inf
    precondition = factor.solve if factor else _preconditioner(objective, curvature)
    for iteration in range(most):
        scaled = precondition(residual)
        size = residual @ scaled
        first = first if iteration else size
        if size <= accuracy**2 * first:
            return solution, True
        direction, last = scaled + size / last * direction, size
        product = objective.problem.precision * direction
        product += objective.pull(curvature.apply(objective.push(direction)))
        along = direction @ product
        if not along > 0:
            return (solution if iteration else direction), False
        solution, residual = solution + size / along * direction, residual - size / along * product
    return solution, False


def _preconditioner(objective: Objective, curvature: Curvature) -> Callable[[Array], Array]:
    """A block-diagonal approximation to the inverse information, or the identity.

    It is for a `BorderedCurvature`, and takes each latent's W as its mean diagonal entry, by
    Hutchinson's estimator, times I.
    """
    if not isinstance(curvature, BorderedCurvature):
        return lambda vector: vector
    problem, rng, inverses = objective.problem, np.random.default_rng(0), []
    for i, design in enumerate(objective.dense_designs):
        probe = objective.push(0 * problem.precision)
        probe[i] = rng.choice([-1.0, 1.0], probe[i].shape)
        gram = np.mean(probe[i] * curvature.apply(probe)[i]) * design.T @ design
        inverses.append(np.linalg.inv(gram + np.eye(len(gram))))
    return lambda vector: np.concatenate(
        [(w @ inverse).ravel() for w, inverse in zip(problem.split(vector), inverses, strict=True)]
    )
