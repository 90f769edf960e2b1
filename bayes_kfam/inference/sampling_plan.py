"""What MCMC needs before it starts: one basis for all plausible hyperparameters η, and their modes.

A chain cannot change its basis, or its target would change too. So the pivots are chosen for a
weighted average of the kernel over several values of η, which the basis is said to *serve*: each
mode of the evidence, with shorter and longer length scales about it. Each draw of η factorises a
matrix as wide as the basis, so its rank has a lower cap, unless the data needs more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.budget import SAMPLED, SAMPLED_BESIDE_LOCAL, SAMPLED_CLASSES, Budget
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.point import solve_point
from bayes_kfam.inference.sampler.mixture import StudentMixture
from bayes_kfam.inference.sampler.problem_space import has_many_classes
from bayes_kfam.inference.search.choice import Choice
from bayes_kfam.inference.search.evidence import affordable_tolerance
from bayes_kfam.kernels.basis import TRUSTED_ERROR

#: The most prior variance that a basis may leave out, however weak the data. More saves features.
_LOOSEST_TOLERANCE = 2e-4
#: Sites up to which the tolerance is not loosened: they say little of the length scale, and even
#: their whole basis is cheap.
_FEW_SITES = 60
#: The log evidence that the cap may cost before it is raised. Less follows finer detail, at a time
#: that grows as the cube of the rank.
_WORTH_A_LARGER_BASIS = 10.0


@dataclass(frozen=True, eq=False)
class SamplingPlan:
    """The chains' basis, and the first proposal for η."""

    problem: Problem
    mixture: StudentMixture
    #: The rows of hyperparameters that the basis is chosen for, the best first, and their weights.
    served: Array
    shares: Array
    #: The share of its prior variance that each term's basis may leave out.
    tolerance: Array
    max_rank: int
    #: The likelihood's quadratic expansion at each mode of η, if known, to start Newton's method.
    near: Sequence[PseudoLikelihood] = ()

    @cached_property
    def with_basis(self) -> Problem:
        """The problem, with the pivots that the chains are to use."""
        return self.problem.with_pivots(self.served, self.tolerance, self.max_rank, self.shares)

    def widened(self, points: Array) -> Self | None:
        """A plan that also serves these draws (n, η), or None if a new basis would gain little.

        A term needs a new one if it leaves out far more than its tolerance at the draws' 3%
        quantiles of the length scales, and has room to grow. A local term makes up for a basis.
        """
        problem = self.with_basis
        if problem.has_local_term or not any(term.reference for term in problem.terms):
            return None
        low, middle, high = np.quantile(points, [0.03, 0.5, 0.97], axis=0)
        short = problem.is_lengthscale
        edges = [np.where(short, low, middle), *(np.where(short, middle, e) for e in (low, high))]
        rows = np.array([problem.constrain(edge) for edge in edges[: 1 + 2 * _has_shape(problem)]])
        errors = np.max([problem.basis_errors(row) for row in rows], axis=0)
        has_room = np.array(
            [term.rank < min(self.max_rank, len(problem.basis_sites)) for term in problem.terms]
        )
        allowed = np.minimum(100 * self.tolerance, TRUSTED_ERROR).clip(5 * self.tolerance)
        if not (has_room & (errors > allowed)).any():
            return None
        shorter = problem.constrain(np.where(short, low - 0.2 * (middle - low), middle))
        served = np.vstack([self.served, shorter, rows[1:]])
        return replace(self, served=served, shares=np.append(self.shares, [0.25] * len(rows)))


def _has_shape(problem: Problem) -> bool:
    """Whether a kernel has a free hyperparameter that is no length scale."""
    return any(
        name != "lengthscale" for term in problem.terms for _, name, _ in term.low_rank_slots
    )


def plan_sampling(choice: Choice, budget: Budget) -> SamplingPlan:
    """Choose the chains' basis, and their first proposal for the hyperparameters.

    Unless the user set them, the tolerance lets the basis move the log likelihood by about 0.05,
    and the rank is capped so that a factorisation for each draw is affordable.

    Parameters
    ----------
    choice : Choice
        The result of the search for the hyperparameters.
    budget : Budget

    Returns
    -------
    SamplingPlan
    """
    problem, values, mixture = choice.problem, choice.values, _first_mixture(choice)
    served, any_rank = _served(problem, mixture), not budget.rank_is_set
    cap = max_rank = budget.max_rank
    if any_rank and len(values):
        cap = budget.rank(SAMPLED_CLASSES if has_many_classes(problem) else SAMPLED)
        cap = min(cap, budget.rank(SAMPLED_BESIDE_LOCAL)) if problem.has_local_term else cap
    allowed = np.full(len(problem.terms), budget.tolerance)
    if not problem.family.is_smooth:
        return SamplingPlan(problem, mixture, *served, allowed, cap)
    expansions, near = [each.warm_start for each in choice.optima], choice.near
    best = solve_point(problem.with_pivots(values, allowed, cap), values, dense=True, near=near)
    if not budget.tolerance_is_set and problem.has_local_term:
        allowed = np.full_like(allowed, _LOOSEST_TOLERANCE)
    elif not budget.tolerance_is_set and len(problem.sites) > _FEW_SITES:
        allowed = np.minimum(5 * affordable_tolerance(best.problem, best.mode), _LOOSEST_TOLERANCE)
    if cap < max_rank and best.problem.basis_error(values) > TRUSTED_ERROR:

        def evidence(rank: int) -> float:
            larger = problem.with_pivots(values, allowed, rank)
            return solve_point(larger, values, dense=True, near=near).mode.log_evidence

        enough, reached = evidence(max_rank) - _WORTH_A_LARGER_BASIS, best.mode.log_evidence
        while reached < enough and cap < max_rank:
            reached = evidence(cap := min(int(1.3 * cap), max_rank))
    return SamplingPlan(problem, mixture, *served, allowed, cap, expansions)


def _first_mixture(choice: Choice) -> StudentMixture:
    """A component at each optimum of the evidence, or else one narrower than the prior."""
    if choice.optima:
        return StudentMixture.at_optima(choice.optima)
    problem = choice.problem
    low, high = (problem.unconstrain(problem.prior_quantile(q)) for q in (0.16, 0.84))
    # A smooth likelihood lacks optima only if it was too large for the evidence, and so much data
    # makes the posterior far narrower than the prior.
    sd = (high - low) / (10 if problem.family.is_smooth else 2)
    point = problem.unconstrain(choice.values)
    return StudentMixture.at_modes(np.ones(1), point[None], np.diag(sd**2)[None])


def _served(problem: Problem, mixture: StudentMixture) -> tuple[Array, Array]:
    """The rows of hyperparameters that the basis is to serve, and their shares.

    They are each mode, and offsets from it in posterior sds: most towards shorter length scales.
    """
    short = problem.is_lengthscale
    offsets = [(0 * short, 0.5), (-1.4 * short, 0.2), (-2.7 * short, 0.05), (1.5 + 0 * short, 0.25)]
    if _has_shape(problem):
        offsets += [(z * ~short, 0.1) for z in (-2.7, -1.3, 1.0, 2.7)]
    rows, shares = [], []
    for weight, centre, covariance in zip(
        mixture.weights, mixture.centres, mixture.covariances, strict=True
    ):
        for offset, share in offsets:
            rows.append(problem.constrain(centre + offset * np.sqrt(np.diagonal(covariance))))
            shares.append(share * np.sqrt(weight))
    return np.array(rows), np.array(shares)
