"""A Gaussian posterior for the weights: Laplace's, with a variational correction of its mean.

Laplace's approximation is N(ŵ, Σ), with ŵ the mode and Σ the inverse of the information there. The
mode lies far from the mean where a class is rare, classes separate or events are sparse. So the
mean is moved to the m that maximises

    E log p(y | m + ε) − |m|² / 2,    ε ~ N(0, Σ),

which is variational inference at Laplace's covariance (Opper and Archambeau 2009).
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.sparsity import dense
from bayes_kfam.families.curvature import (
    Curvature,
    Latents,
    RowCurvature,
    SoftmaxCurvature,
    split_like,
)
from bayes_kfam.inference.gaussian import Gaussian
from bayes_kfam.inference.mode import Mode, nearby_maximum
from bayes_kfam.inference.options import RunOptions
from bayes_kfam.inference.point import PointEstimate
from bayes_kfam.inference.varying_noise import has_varying_noise

#: The most batches drawn to replace draws outside the family's domain. More take longer, and leave
#: fewer gaps to be filled by repeating draws.
_MAX_ROUNDS = 50
#: The share of rejected draws above which the check fails. A lower one warns of milder truncation.
_DISCARDED_MASS = 0.05
#: Numbers in one average over ε. More allow finer quadrature, and slow each Newton step.
_AVERAGED_VALUES = 10_000_000


@dataclass(frozen=True, eq=False)
class _Averaged(Objective):
    """The objective with log p(y | θ) replaced by Σₖ sharesₖ log p(y | θ + offsetsₖ)."""

    shares: Array
    offsets: Callable[[], Iterator[Latents]]

    def _around(self, theta: Latents) -> Iterator[Latents]:
        return ([a + b for a, b in zip(theta, offset, strict=True)] for offset in self.offsets())

    def likelihood(self, theta: Latents) -> tuple[float, Latents]:
        total, gradient = 0.0, [np.zeros_like(part) for part in theta]
        for share, moved in zip(self.shares, self._around(theta), strict=True):
            value, slopes = super().likelihood(moved)
            total += share * value
            for part, slope in zip(gradient, slopes, strict=True):
                part += share * slope
        return total, gradient

    def curvature(self, theta: Latents) -> Curvature:
        return self._mean(super().curvature, theta)

    def hessian(self, theta: Latents) -> Curvature:
        return self._mean(super().hessian, theta)

    def _mean(self, function: Callable[[Latents], Curvature], theta: Latents) -> Curvature:
        return function(theta).averaged(map(function, self._around(theta)), self.shares)


def laplace_gaussian(objective: Objective, mode: Mode) -> Gaussian:
    """Laplace's approximation to the weights' posterior, with its mean corrected.

    Parameters
    ----------
    objective : Objective
    mode : Mode
        The objective's mode, with its Cholesky factor.

    Returns
    -------
    Gaussian
        Centred on the mode after all if it reaches outside the family's domain.
    """
    gaussian, family = mode.laplace, objective.problem.family
    if family.is_normal(objective.problem.data) and not has_varying_noise(objective.problem):
        return gaussian  # which is exact
    if family.outside_domain(mode.theta) is not None and _leaves_domain(objective, mode):
        return gaussian
    try:
        return Gaussian(nearby_maximum(_averaged(objective, mode), gaussian), gaussian.factor)
    except np.linalg.LinAlgError:  # the average reaches outside the family's domain
        return gaussian


def _leaves_domain(objective: Objective, mode: Mode) -> bool:
    """Whether any of 20 draws gives a θ for which the family has no distribution."""
    draws = mode.laplace.draw(20, np.random.default_rng(0))
    return any(np.any(objective.problem.family.outside_domain(objective.theta(w))) for w in draws)


def _averaged(objective: Objective, mode: Mode) -> Objective:
    """The objective with its log likelihood averaged over ε.

    The average has a closed form for sums of exp θ, and Jensen's bound replaces it for the log of
    such a sum. For independent rows it is by Gauss–Hermite quadrature in one or two latent
    functions, and otherwise by antithetic draws.
    """
    problem, designs, gaussian = objective.problem, objective.designs, mode.laplace
    curvature, rng = objective.curvature(mode.theta), np.random.default_rng(0)
    if isinstance(curvature, SoftmaxCurvature):
        designs = [curvature.centred(objective.dense_designs[0])]
    elif not isinstance(curvature, RowCurvature):
        half = gaussian.draw(16, rng) - gaussian.mean
        joint = [objective.push(weights) for weights in (*half, *-half)]
        shares = np.full(len(joint), 1 / len(joint))
        return _Averaged(problem, designs, objective.prior_means, shares, lambda: iter(joint))
    variances = gaussian.factor.site_covariances(list(map(dense, designs)), problem.widths)
    if problem.family.sums_exponentials and len(designs) == 1:
        # E exp θ is exp(mean + variance / 2).
        raised = np.zeros_like(mode.theta[0])
        raised[-len(variances) :] = np.minimum(variances[..., 0] / 2, 50)
        return replace(objective, prior_means=[objective.prior_means[0] + raised])
    rows, identity = len(variances), np.eye(variances.shape[1])
    roots = np.linalg.cholesky(variances * (1 + 1e-9 * identity) + 1e-300 * identity)
    roots = roots[..., variances.any(axis=(0, 1))]  # a constant has no spread
    functions = roots.shape[-1]
    affordable = _AVERAGED_VALUES // (rows * functions**2)
    if functions <= 2:
        count = int(
            np.clip(affordable, 8, 48) if functions == 1 else np.clip(affordable**0.5, 3, 8)
        )
        axis, weights = np.polynomial.hermite_e.hermegauss(count)
        nodes = np.array(list(itertools.product(axis, repeat=functions)))[:, None]
        shares = np.prod(list(itertools.product(weights, repeat=functions)), axis=1)
    else:  # each row has draws of its own, so that their errors average out
        half = rng.standard_normal((int(np.clip(affordable // 2, 4, 64)), rows, functions))
        nodes, shares = np.concatenate([half, -half]), np.ones(2 * len(half))

    def offsets() -> Iterator[Latents]:
        return (split_like(np.einsum("ijk,ik->ij", roots, node), mode.theta) for node in nodes)

    return _Averaged(problem, designs, objective.prior_means, shares / shares.sum(), offsets)


def laplace_draws(estimate: PointEstimate, sampling: RunOptions) -> tuple[xr.Dataset, list[Check]]:
    """Draw the weights and intercepts from the corrected Laplace approximation.

    The draws come in antithetic pairs, so that their mean has no Monte Carlo error. Those outside
    the family's domain are rejected and replaced.

    Parameters
    ----------
    estimate : PointEstimate
        Whose mode has its Cholesky factor.
    sampling : RunOptions
        The numbers of chains and draws, and the seed.

    Returns
    -------
    xarray.Dataset
        On the dimensions (chain, draw, ...).
    list of Check
        Of the share rejected, if the family has a restricted domain.
    """
    problem, mode = estimate.problem, estimate.mode
    count, rng = sampling.chains * sampling.draws, np.random.default_rng(sampling.seed)

    objective = estimate.objective or Objective.at(problem, estimate.values)
    gaussian = laplace_gaussian(objective, mode)

    def mirrored() -> Array:
        draws, half = np.empty((count, len(gaussian.mean))), (count + 1) // 2
        draws[:half] = gaussian.draw(half, rng)
        np.subtract(2 * gaussian.mean, draws[: count - half], out=draws[half:])
        return draws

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
