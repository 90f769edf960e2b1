"""The point estimate: hyperparameters first, then the MAP of θ given them."""

from dataclasses import dataclass, replace

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.parallel import progress
from bayes_kfam.checks import Check
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.margin import MarginFamily
from bayes_kfam.inference.cross_validation import cross_validate
from bayes_kfam.inference.dual import solve_margins
from bayes_kfam.inference.evidence import maximise_evidence, shorten_lengthscales
from bayes_kfam.inference.holdout import evidence_is_too_costly, maximise_held_out
from bayes_kfam.inference.newton import Mode, find_mode

# The search factorises many times, and the optimum barely depends on the basis's last features.
_SEARCH_RANK = 500
_SEARCH_WEIGHTS = 1500
_SEARCH_TOLERANCE = 1e-6
_SEARCH_ERROR = 1e-3  # the basis error above which the cap has held the search back


@dataclass(frozen=True, eq=False)
class PointEstimate:
    """`problem` has the pivots in which the mode's weights are expressed.

    It is `exact` if those pivots span the MAP of the whole kernel.
    """

    problem: Problem
    values: Array
    mode: Mode
    exact: bool = False


def search_rank(problem: Problem) -> int:
    functions = sum(term.latent.width for term in problem.terms if term.kernel is not None)
    return min(_SEARCH_RANK, max(_SEARCH_WEIGHTS // max(functions, 1), 50))


def choose_hyperparameters(
    problem: Problem, tolerance: float, max_rank: int, progressbar: bool
) -> tuple[Array, list[Check]]:
    if not problem.hyperparameters:
        return problem.prior_quantile(0.5), []
    with progress(None, "Choosing hyperparameters", progressbar, unit=" fits") as bar:
        if isinstance(problem.family, MarginFamily):
            return cross_validate(problem, bar), []
        limits = max(tolerance, _SEARCH_TOLERANCE), min(max_rank, search_rank(problem))
        if evidence_is_too_costly(problem, limits[1]):
            values, check = maximise_held_out(problem, max_rank, bar)
        else:
            values, check = maximise_evidence(problem, *limits, bar)
            larger = min(max_rank, 4 * limits[1], len(problem.basis_sites))
            if problem.is_lengthscale.any() and larger > 1.5 * limits[1]:
                error = problem.with_pivots(values, *limits).basis_error(values)
                if error > _SEARCH_ERROR:
                    values = shorten_lengthscales(problem, values, 1e-4, larger, bar)
    return values, [check]


def solve_point(problem: Problem, values: Array, *, dense: bool = False) -> PointEstimate:
    objective = Objective.at(problem, values)
    if isinstance(problem.family, MarginFamily):
        mode, family = solve_margins(objective)
        return PointEstimate(replace(problem, family=family), values, mode)
    return PointEstimate(problem, values, find_mode(objective, dense=dense))
