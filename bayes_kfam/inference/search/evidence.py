"""The criterion for a smooth likelihood: the log evidence plus the hyperparameters' log prior.

By Laplace's approximation (Rasmussen and Williams 2006, section 3.4.4), at the mode ŵ given η,

    log p(y | η) ≈ log p(y | ŵ, η) − |ŵ|² / 2 − ½ log det(I + Dᵀ W D),

where θ = mean + D w for weights w ~ N(0, I), W is the Fisher information about θ, and η holds the
unconstrained hyperparameters. To maximise over w and η together would drop the last term, and only
its prior would then keep σ from growing without bound.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.mode import Mode, find_mode
from bayes_kfam.inference.search.evidence_gradient import evidence_gradient
from bayes_kfam.inference.search.optimiser import Candidate, SearchCriterion

#: How far a basis may move the log likelihood. Less makes the evidence smoother and the rank
#: higher.
_AFFORDABLE = 0.01
#: The log likelihood that a capped basis may lose before the search looks for a better one. Less
#: would look more often, for little change.
COSTLY_CAP = 5.0
#: How far θ may rise above the values that its normaliser's quadrature sees, at any point of the
#: search and at an optimum. Higher limits allow sharper peaks, with a worse integral. The first is
#: looser, so that a search may pass through such points.
_REFUSED_HEIGHT, _TRUSTED_HEIGHT = 3.0, 0.1
#: How far η may move before a capped basis, or one beside sparse parts, is chosen anew. Less keeps
#: the pivots better suited, but each choice makes the evidence jump.
_SAME_PIVOTS = 0.7

#: A point of the search, which holds the likelihood's expansion at its mode of θ.
type EvidencePoint = Candidate[PseudoLikelihood]


class Solution(NamedTuple):
    """The objective at one η, in the basis that was chosen for it, and its mode."""

    objective: Objective
    mode: Mode
    #: The log evidence plus the log prior of η.
    value: float


def affordable_tolerance(problem: Problem, mode: Mode) -> Array:
    """For each term, the share of its prior variance whose loss moves the log likelihood by 0.01.

    Leaving out a share ε costs ε tr(Dᵀ W D) / 2, so precise data needs a finer basis.
    """
    information = -problem.precision
    information[problem.knots_and_dense()[1]] += mode.laplace.factor.dense_information()
    blocks = zip(problem.terms, problem.split(information), strict=True)
    traces = np.array([block[:, term.knots : term.size].sum() for term, block in blocks])
    return np.maximum(2 * _AFFORDABLE / np.maximum(traces, 1.0), 1e-11)


def cost_of_basis(problem: Problem, mode: Mode, errors: Array) -> float:
    """Roughly the log likelihood lost by leaving out these shares of the terms' prior variance."""
    odds = errors / np.maximum(1 - errors, 1e-3)
    return float(_AFFORDABLE * (odds / affordable_tolerance(problem, mode)).sum())


@dataclass
class Evidence(SearchCriterion):
    """The evidence of a problem. Each value chooses a basis, and solves from the last mode.

    The basis is as fine as the data needs, but no finer than `tolerance` or larger than `max_rank`.
    """

    problem: Problem
    tolerance: float
    max_rank: int
    bar: tqdm
    warm_start: PseudoLikelihood | None = None
    #: Whether a search stops once the basis is capped, since a local term may then serve better.
    stops_at_cap: bool = False
    #: The last error of a solve, to raise if no point can be solved.
    failure: Exception | None = field(default=None, init=False)
    _pivoted_at: Array | float = field(default=np.inf, init=False)
    _affordable: Array | float = field(default=1e-7, init=False)

    def __post_init__(self) -> None:
        self._affordable = 1e-4 if self.problem.has_local_term else self._affordable

    @property
    def capped(self) -> bool:
        """Whether `max_rank` cut the last basis short."""
        return any(term.rank >= self.max_rank for term in self.problem.terms)

    def is_worth_pursuing(self) -> bool:
        return not (self.stops_at_cap and self.capped)

    def solution_at(self, optimum: EvidencePoint) -> Solution | None:
        """The solution at an optimum, in the basis that `problem` then has."""
        self.warm_start = optimum.warm_start
        return self._solve(optimum.point, nearby=False)

    def cost_of_cap(self, solution: Solution | None, optimum: EvidencePoint) -> float:
        """The `cost_of_basis` of the solution at an optimum, if the rank is capped."""
        if not (solution and self.capped):
            return 0.0
        errors = self.problem.basis_errors(self.problem.constrain(optimum.point))
        return cost_of_basis(self.problem, solution.mode, errors)

    def is_trusted(self, candidate: EvidencePoint) -> bool:
        """False where θ spikes between quadrature nodes, which raises the evidence falsely."""
        height = self.problem.family.unseen_height(candidate.warm_start.theta, self.problem.data)
        return height < _TRUSTED_HEIGHT

    def value(self, point: Array, *, nearby: bool = False) -> float:
        solved = self._solve(point, nearby)
        return -np.inf if solved is None else solved.value

    def evaluate(
        self, point: Array, covariance: Array, *, nearby: bool = False
    ) -> EvidencePoint | None:
        """The candidate at this point, with an analytic gradient where the curvature allows."""
        if (solved := self._solve(point, nearby)) is None:
            return None
        objective, mode, value = solved
        with np.errstate(all="ignore"):
            gradient = evidence_gradient(objective, mode, point)
        if gradient is not None:
            gradient += self.problem.log_prior_gradient(point)
        return self.candidate(point, value, gradient, covariance)

    @np.errstate(all="ignore")
    def _solve(self, point: Array, nearby: bool) -> Solution | None:
        self.bar.update()
        values, prior = self.problem.constrain(point), self.problem.log_prior(point)
        if not np.isfinite(prior):
            return None
        nearby |= (self.capped or self.problem.is_sparse) and np.abs(
            point - self._pivoted_at
        ).max() < _SAME_PIVOTS
        loosest = 1e-3 if self.problem.has_local_term else 1e-5
        try:
            if not nearby:
                tolerance = np.maximum(np.minimum(self._affordable, loosest), self.tolerance)
                self.problem = self.problem.with_pivots(values, tolerance, self.max_rank)
                self._pivoted_at = point
            objective = Objective.at(self.problem, values)
            mode = find_mode(objective, self.warm_start, dense=True, tolerance=1e-9)
        except np.linalg.LinAlgError as error:
            self.failure = error
            return None
        family, data, theta = self.problem.family, self.problem.data, mode.theta
        if not mode.check.passed or family.unseen_height(theta, data) > _REFUSED_HEIGHT:
            return None
        self.warm_start = PseudoLikelihood(theta, mode.gradient, objective.curvature(theta))
        # Neighbours approximate the evidence less closely than a basis, so precision is wasted.
        slack = 30 if self.problem.has_local_term else 1 / 3
        self._affordable = slack * affordable_tolerance(self.problem, mode)
        return Solution(objective, mode, mode.log_evidence + prior)
