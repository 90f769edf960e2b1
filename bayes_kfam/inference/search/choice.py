"""Choose the hyperparameters: pick the criterion that suits the problem, and maximise it.

| Problem                                | Criterion                     |
|----------------------------------------|-------------------------------|
| A smooth likelihood or loss            | Laplace's evidence            |
| The same, with over 1,500 weights      | A held-out likelihood         |
| A margin loss, such as the hinge       | Five-fold cross-validation    |

Each is on the log scale, and has the hyperparameters' log prior added. The second is used only
where there are also enough rows to make the evidence slow. The evidence takes hundreds of
factorisations, so its optima are found with few rows and features, and are then refined with more.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.parallel import blas_threads, progress
from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check
from bayes_kfam.core.additions import with_sparse_parts
from bayes_kfam.core.budget import FIRST_SEARCH, LAST_SEARCH, Budget
from bayes_kfam.core.problem import FEW_GROUPS, Problem
from bayes_kfam.inference.gaussian import PseudoLikelihood
from bayes_kfam.inference.search.evidence import COSTLY_CAP, Evidence, EvidencePoint
from bayes_kfam.inference.search.explore import FIRST_ROWS, Explorer
from bayes_kfam.inference.search.optimiser import (
    CONTENDING_GAP,
    SearchCriterion,
    by_mass,
    distinct,
    mass_shares,
    maximise,
    with_curvature,
)
from bayes_kfam.inference.search.starts import Search
from bayes_kfam.inference.search.validation import CrossValidation, HeldOut
from bayes_kfam.inference.time_estimate import TimeEstimate
from bayes_kfam.kernels.basis import TRUSTED_ERROR

#: Rows for the last refinement, and the same with sparse parts. More would pin the hyperparameters
#: down more closely, and cost time in proportion.
_MOST_ROWS, _MOST_SPARSE_ROWS = 100_000, 25_000
#: Sites × weights² for one Hessian of a refinement: a second or two. More would refine further.
_MOST_WORK = 3e10
#: The gain in log evidence at which a refinement stops. Less takes more of its slow fits.
_REFINED_GAIN = 0.25
#: The share of the mass from which a second mode fails a point estimate's check. Less warns more.
_RIVAL_SHARE = 0.15


@dataclass(frozen=True, eq=False)
class Choice:
    """The best hyperparameters, as the flat vector `values`, and the checks of their search."""

    #: The problem that they belong to, with whatever the search has added to the one it was given.
    problem: Problem
    values: Array
    #: The evidence's optima that have mass, heaviest first. Other criteria give none.
    optima: list[EvidencePoint] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    #: A failed check, if a point estimate would ignore another mode.
    mode_checks: list[Check] = field(default_factory=list)

    @property
    def near(self) -> PseudoLikelihood | None:
        """The likelihood's expansion at the best values, from which a solver may start."""
        return self.optima[0].warm_start if self.optima else None


def choose_hyperparameters(
    problem: Problem, budget: Budget, timer: TimeEstimate, *, curvature: bool = False
) -> Choice:
    """Find the best values of the problem's free hyperparameters.

    Parameters
    ----------
    problem : Problem
    budget : Budget
        The limits on the basis.
    timer : TimeEstimate
    curvature : bool
        Whether even a lone optimum gets its covariance from the Hessian, as MCMC needs. If not, it
        keeps BFGS's estimate.

    Returns
    -------
    Choice
        The prior medians, for a margin loss with no response.
    """
    given, family = problem, problem.family.surrogate_for_search()
    if not problem.hyperparameters and budget.adapts and not budget.rank_is_set:
        return Choice(with_sparse_parts(problem, np.empty(0)), np.empty(0))
    # A margin loss with no response has nothing to validate against.
    if not problem.hyperparameters or not (family.is_smooth or family.schema.conditional):
        return Choice(given, problem.prior_quantile(0.5))
    problem = problem if family is problem.family else replace(problem, family=family)
    with progress(None, "Choosing hyperparameters", timer.progressbar, unit=" fits") as bar:
        if not family.is_smooth:
            return Choice(given, _by_validation(problem, CrossValidation(problem, bar))[0])
        if problem.is_sparse or not evidence_is_too_costly(problem, budget.rank(FIRST_SEARCH)):
            with blas_threads(1):  # its matrices are small, however many the rows
                search = Explorer(budget, bar).explored(problem)
            choice = _by_evidence(search, budget, timer, curvature)
            if problem is given:
                return choice
            fitted = given.family.after_search(choice.problem.family)
            return replace(choice, problem=replace(choice.problem, family=fitted))
        values, converged = _by_validation(problem, held_out := HeldOut(problem, budget, bar))
    detail = f"by the likelihood of {len(held_out.held):,} held-out observations"
    return Choice(given, values, checks=[Check("hyperparameter search", converged, detail)])


def evidence_is_too_costly(problem: Problem, rank: int) -> bool:
    """Whether a Hessian at this `rank` is so slow that a held-out likelihood must serve instead."""
    rows, sites = len(problem.data), len(problem.sites)
    weights = sum(
        term.latent.width * (min(rank, sites) if term.kernel is not None else 1)
        for term in problem.terms
    )
    cost = sites * min(FIRST_ROWS / rows, 1) * weights**2
    too_many = weights > FIRST_SEARCH.weights and cost > 1e10
    return problem.family.schema.conditional and rows >= 20 and too_many


def _by_validation(problem: Problem, criterion: SearchCriterion) -> tuple[Array, bool]:
    """The best values, from the prior medians, and whether the search converged."""
    middle = problem.unconstrain(problem.prior_quantile(0.5))
    if not (start := criterion.evaluate(middle, np.eye(len(middle)))):
        raise np.linalg.LinAlgError("The held-out rows are impossible under the fit to the rest.")
    (best,) = maximise(criterion, [start])
    return problem.constrain(best.point), best.gain_left == 0


def _by_evidence(search: Search, budget: Budget, timer: TimeEstimate, curvature: bool) -> Choice:
    problem, evidence, optima, allowed = search.problem, search.evidence, search.optima[:3], 0.25
    budget = budget.beside_sparse_parts(problem)
    while finer := _refinement(problem, evidence, optima[0], budget):
        starts = _carried_over(evidence, finer, optima, timer)
        optima = maximise(finer, starts, _REFINED_GAIN) or optima
        evidence, allowed = finer, 5 * _REFINED_GAIN
    optima = [each for each in optima if each.value > optima[0].value - CONTENDING_GAP]
    if curvature or len(optima) > 1:
        optima = [with_curvature(evidence, each) for each in optima]
        if max(each.gain_left for each in optima) > allowed / 2:  # more than BFGS had foreseen
            optima = [with_curvature(evidence, e) for e in maximise(evidence, optima, allowed / 10)]
        optima = by_mass(distinct(optima))
    best = optima[0]
    detail = f"a further step would add {figure(best.gain_left, 2)} to the log evidence"
    checks = [Check("hyperparameter search", best.gain_left < allowed, detail)]
    values = problem.constrain(best.point)
    return Choice(problem, values, optima, checks, _rival_checks(problem, optima))


def _refinement(
    problem: Problem, evidence: Evidence, best: EvidencePoint, budget: Budget
) -> Evidence | None:
    """The evidence with more features if their cap matters, or else with more rows.

    It is None once neither can grow much within `_MOST_WORK`.
    """
    values, rank = problem.constrain(best.point), evidence.max_rank
    now = evidence.problem.with_pivots(values, 1e-6, rank)
    rows, room = (
        len(now.data),
        _MOST_WORK / (len(now.sites) * len(now.knots_and_dense()[1]) ** 2 + 1),
    )
    room /= max(len(values) / 5, 1)  # more hyperparameters take more steps
    largest = min(rank * min(np.sqrt(room), 3), budget.rank(LAST_SEARCH))
    if min(largest, len(now.basis_sites)) > 1.2 * rank and (
        (now.basis_error(values) > TRUSTED_ERROR and not now.is_sparse)
        or evidence.cost_of_cap(evidence.solution_at(best), best) > COSTLY_CAP
    ):
        return Evidence(now, evidence.tolerance, int(largest), evidence.bar)
    growth = min(room / 3, 10)
    if (
        problem.group_count > FEW_GROUPS and not problem.is_sparse
    ):  # more groups need more features too
        growth = min(np.cbrt(room / 20), 10)
        needed = 1.2 * growth * max(term.rank for term in now.terms)
        rank = int(min(max(rank, needed), budget.max_rank))
    most = _MOST_SPARSE_ROWS if problem.is_sparse else _MOST_ROWS
    more = int(min(rows * growth, len(problem.data), most))
    if more > 1.9 * rows or more == len(problem.data) > rows:
        return Evidence(problem.subsample(more), evidence.tolerance, rank, evidence.bar)
    return None


def _carried_over(
    old: Evidence, new: Evidence, optima: list[EvidencePoint], timer: TimeEstimate
) -> Iterator[EvidencePoint]:
    """The old evidence's optima that may still win, as starts for the new one."""
    growth = len(new.problem.data) / len(old.problem.data)
    for optimum in optima:
        # A mode that few rows or features put far behind may overtake, if it is the finer one.
        finer = (optimum.point - optima[0].point)[old.problem.is_lengthscale].sum() < 0
        if optimum.value < optima[0].value - CONTENDING_GAP and not finer:
            continue
        new.warm_start, started = optimum.warm_start if growth == 1 else None, time.perf_counter()
        if start := new.evaluate(optimum.point, optimum.covariance / np.sqrt(growth)):
            timer.expect(8 * (time.perf_counter() - started))
            yield start


def _rival_checks(problem: Problem, optima: list[EvidencePoint]) -> list[Check]:
    """A failed check, if a point estimate ignores a mode with much mass and a different θ."""
    best = optima[0].warm_start
    for rival, share in zip(optima[1:], mass_shares(optima)[1:], strict=True):
        gap = [a - b for a, b in zip(rival.warm_start.theta, best.theta, strict=True)]
        distance = sum((a * b).sum() for a, b in zip(gap, best.curvature.apply(gap), strict=True))
        if share > _RIVAL_SHARE and distance > 2:
            values = problem.named_values(problem.constrain(rival.point))
            listed = ", ".join(f"{name} {np.median(value):.3g}" for name, value in values.items())
            detail = (
                f"a rival fit, with {listed}, has {share:.0%} of the posterior's mass; "
                "method='mcmc' averages over both"
            )
            return [Check("single mode", False, detail, convergence=False)]
    return []
