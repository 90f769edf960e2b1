"""The search that looks at its own residuals, and goes on while they show something.

1. The simple, concave model is fitted first, and the flexible one is started from it.
2. Where the residuals have structure, the search starts again from shorter length scales.
3. If that is not enough, the kernel's local summands get a sparse precision, and a default kernel
   is offered a local term. Counts that vary too much are offered noise in each row.
4. Where a default kernel's columns share a length scale or a variance, it is offered separate ones.
5. Student's errors are offered a scale that varies, if their sizes suggest one. Where a noise that
   varies has taken in part of the mean, that is offered a multiple of its sd.
6. Under a log link, a default kernel is offered the log of a linear mean that predicts far better.
7. A default RBF that follows the rows closely leaves residuals that show nothing. So it is offered
   a local term all the same, which frees it to follow the trend.

The evidence decides on each of these. A user's own kernel stays the same function throughout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from bayes_kfam._util.arrays import Array
from bayes_kfam.core import additions
from bayes_kfam.core.budget import FIRST_SEARCH, Budget
from bayes_kfam.core.problem import FEW_GROUPS, GROUP_ROWS, Problem
from bayes_kfam.inference.search import misfit
from bayes_kfam.inference.search.evidence import COSTLY_CAP, Evidence
from bayes_kfam.inference.search.linear_mean import better_linear_mean, may_have_linear_mean
from bayes_kfam.inference.search.optimiser import bfgs, maximise
from bayes_kfam.inference.search.residuals import Structure, residual_structure
from bayes_kfam.inference.search.starts import Search
from bayes_kfam.inference.varying_noise import has_varying_noise
from bayes_kfam.kernels.stationary import RBF, Laplacian, Matern32, Matern52, Radial

#: Rows for the first search, unless there are under twice as many; and the same with sparse parts.
#: More would show finer structure, and cost time in proportion.
FIRST_ROWS, _FIRST_SPARSE_ROWS = 3000, 6000
#: Rounds of shorter length scales, and of additions. Each costs a search, and can find one more
#: pattern.
_ROUNDS = 3
#: The p-value of structure at which shorter length scales are tried, where there are many. It is
#: generous, as a false finding costs only one more start.
_WORTH_A_START = 0.2
#: The log evidence that a rival must gain, if it has more hyperparameters and if it has not. Less
#: would replace the right model more often.
_DECISIVE, _NOTABLE = 4.0, 0.5
#: The kernels that a local term may take in place of Matérn 3/2, and the factor on its length scale
#: that leaves neighbours about as alike.
_OTHER_ROUGHNESS: dict[type[Radial], float] = {Laplacian: 3.0, Matern52: 0.7}
#: Hyperparameters that are few enough for a search to be quick.
_FEW = 6
#: The most columns of a term that a wide table gains.
_MOST_COLUMNS = 20


@dataclass(frozen=True, eq=False)
class Explorer:
    """Finds the optima of a problem's evidence, and of any better form of that problem."""

    budget: Budget
    bar: tqdm

    def explored(self, problem: Problem) -> Search:
        """The search that ends with the highest evidence."""
        search = self._from_simple_to_flexible(problem)
        search.from_each_column_short()
        search = self._winner(search, self._with_added_effects(search)) or search
        # This comes last, since under a constant noise a local term could pose as one that varies.
        if self._may_add(search.problem) and (widths := misfit.scales_of_wiggly_fit(search)):
            better = self._winner(search, self._with_local_term(search, widths, Matern32))
            return self._improved(better, again=True) if better else search
        return search

    def _from_simple_to_flexible(self, problem: Problem) -> Search:
        simple = additions.simplified(problem)
        if simple is None or not simple.hyperparameters:
            return self._improved(self._from_the_prior(problem))
        try:
            first = self._improved(self._from_the_prior(simple))
        except np.linalg.LinAlgError:  # an outlier can be too wild for normal noise
            return self._improved(self._from_the_prior(problem))
        theta, terms = (
            first.optima[0].warm_start.theta,
            (first.problem.terms[0], *problem.terms[1:]),
        )
        if misfit.noise_stays_constant(problem, first):
            words = "constant noise, since the rows say little of how it varies"
            return replace(
                first, problem=replace(first.problem, additions=(*first.problem.additions, words))
            )
        family = problem.family.given_constant_noise(theta, problem.data)
        grown = replace(first.problem, family=family, terms=terms)
        if grown.is_sparse:
            grown = additions.with_simple_noise(grown)
        search = self._new(grown)
        # The noise begins nearly constant.
        defaults = np.where(grown.is_lengthscale, *map(grown.prior_quantile, (0.5, 0.2)))
        for optimum in first.optima[:2]:
            values = first.problem.constrain(optimum.point)
            search.evidence.warm_start = optimum.warm_start
            search.pursue(
                [search.start_at(additions.carried_values(first.problem, values, grown, defaults))]
            )
        # Outliers can ruin the simple fit. Otherwise another start is made only where it is cheap.
        robust = any(term.latent.simple_level for term in grown.terms)
        if not search.optima or robust or (len(defaults) <= _FEW and not grown.is_sparse):
            search.from_the_prior()
        search = self._improved(search, again=True)
        search = self._winner(search, self._with_varying_noise(search)) or search
        return self._winner(search, self._with_noise_in_mean(search)) or search

    def _new(self, problem: Problem) -> Search:
        rows = _FIRST_SPARSE_ROWS if problem.is_sparse else FIRST_ROWS
        rows = rows if len(problem.data) > 2 * rows else len(problem.data)
        if problem.group_count > FEW_GROUPS and not problem.is_sparse:
            rows = FEW_GROUPS * min(len(problem.data) // problem.group_count + 1, GROUP_ROWS)
        # A tolerance that a user loosened stands. Otherwise the data's information sets it.
        tolerance = self.budget.tolerance if self.budget.tolerance > 1e-6 else 1e-11
        rank = self.budget.beside_sparse_parts(problem).rank(FIRST_SEARCH)
        evidence = Evidence(problem.subsample(rows), tolerance, rank, self.bar)
        few_columns = (
            0 < len(problem.terms[0].input_names) == len(misfit.usable_columns(problem)) <= 2
        )
        evidence.stops_at_cap = few_columns and self._may_add(problem) and not problem.is_sparse
        return Search(problem, evidence)

    def _from_the_prior(self, problem: Problem) -> Search:
        search = self._new(problem)
        search.from_the_prior()
        return search

    def _from(self, problem: Problem, values: Array, held: Array | None = None) -> Search:
        search = self._new(problem)
        search.pursue([search.start_at(values, held)])
        return search

    def _improved(self, search: Search, again: bool = False) -> Search:
        """After shorter length scales, and any additions that pay.

        `again` says that a simpler model has had this already, so that only clear signs count.
        """
        for _ in range(_ROUNDS):
            self._shorten(search, again)
            if not (self.budget.adapts and search.problem.family.has_independent_sites):
                break
            if not (better := self._winner(search, self._rivals(search))):
                break
            search, again = better, True
        if search.evidence.stops_at_cap and search.evidence.capped:
            unfinished, search.evidence.stops_at_cap = search.optima, False
            search.optima = maximise(search.evidence, unfinished, 0.01)
        return search

    def _winner(self, search: Search, rivals: Iterator[Search]) -> Search | None:
        """The rival whose gain in log evidence most exceeds what it must gain, if any does."""
        winner, lead = None, 0.0
        for rival in [each for each in rivals if each.optima]:
            needed = _DECISIVE if len(rival.values) > len(search.values) else _NOTABLE
            if (excess := self._gain(search, rival) - needed) > lead:
                winner, lead = rival, excess
        return winner

    def _shorten(self, search: Search, again: bool) -> None:
        """Start again from shorter length scales, for as long as that gains."""
        evidence = search.evidence
        for term in sorted({slot.term for slot in search.lengthscales}):
            slots = [slot for slot in search.lengthscales if slot.term == term]
            columns = sorted({j for slot in slots for j in slot.columns})
            # With few length scales a start is cheap, and may find a mode that has little mass.
            always = not (again or term) and sum(slot.free.size for slot in slots) <= 2
            for _ in range(0 if search.problem.terms[term].most_rank else _ROUNDS):
                best = search.optima[0]
                found = residual_structure(
                    evidence.problem, best.warm_start.gradient, columns, term
                )
                if not found or not (always or found.p_value < _WORTH_A_START):
                    break
                many = len(evidence.problem.basis_sites) > additions.LOCAL_FROM[0]
                if many and 3 * found.cells > evidence.max_rank and evidence.stops_at_cap:
                    break  # a local term will follow it better
                starts = [(slot, search.shortened(slot, found)) for slot in slots]
                for slot, values in starts:
                    if values is not None:
                        search.from_shorter(slot, values)
                if search.optima[0].value < best.value + 1 or not evidence.is_worth_pursuing():
                    break
                always = False

    def _may_add(self, problem: Problem) -> bool:
        free = self.budget.adapts and not self.budget.rank_is_set
        return free and problem.terms[0].is_default and problem.family.has_independent_sites

    def _rivals(self, search: Search) -> Iterator[Search]:
        """A search for each other form of the problem that the residuals suggest."""
        problem, evidence, best = search.problem, search.evidence, search.optima[0]
        if not (solution := search.solution()):
            return
        mode, is_coarse = solution.mode, evidence.cost_of_cap(solution, best) > COSTLY_CAP
        is_coarse |= evidence.stops_at_cap and evidence.capped
        found = misfit.structure_in_all_rows(search, mode)
        if self._may_add(problem):
            yield from self._with_local_term(
                search, *misfit.missed_scales(search, found, is_coarse)
            )
            if not additions.simplified(problem):  # the flexible model inherits its kernel
                yield from self._with_less_shared(search, is_coarse)
        elif not self.budget.rank_is_set:
            yield from self._with_sparse_parts(search, found, is_coarse)
        noisy = problem.family.with_row_noise(problem.data) if len(problem.terms) == 1 else None
        if (
            noisy
            and problem.terms[0].is_default
            and misfit.is_overdispersed(evidence.problem, mode)
        ):
            rival = additions.with_family(problem, noisy)
            rival = replace(rival, additions=(*problem.additions, "noise in each row"))
            if misfit.local_term_count(problem):
                yield self._from(rival, _carried(search, rival))
            else:  # a θ that has chased the scatter is no start
                self._shorten(fresh := self._from_the_prior(rival), again=False)
                yield fresh

    def _with_less_shared(self, search: Search, is_coarse: bool) -> Iterator[Search]:
        """The default kernel with a scale or a variance apart, where its columns had shared one."""
        problem = search.problem
        rivals = [additions.with_variance_for_levels(problem, search.values)]
        if not is_coarse:
            rivals += [additions.with_own_scales(problem, kind) for kind in (RBF, Matern52)]
        for rival in filter(None, rivals):
            fresh = self._from(rival, _carried(search, rival))
            fresh.pursue([fresh.start_at(rival.prior_quantile(0.5), rival.is_lengthscale)])
            yield fresh

    def _with_varying_noise(self, search: Search) -> Iterator[Search]:
        """The problem with a kernel for its constant noise, if the errors' sizes suggest one."""
        problem, near = search.problem, search.optima[0].warm_start
        family = problem.family.with_varying_noise(near.theta)
        may_gain = self._may_add(problem) and not problem.is_sparse
        if family and may_gain and misfit.has_uneven_errors(search):
            rival = self._new(additions.with_varying_noise(problem, family))
            rival.evidence.warm_start = near
            rival.pursue([rival.start_at(_carried(search, rival.problem))])
            yield rival

    def _with_noise_in_mean(self, search: Search) -> Iterator[Search]:
        """The default kernel plus a multiple of the noise's sd, if its errors follow that."""
        problem, evidence = search.problem, search.evidence
        varies = has_varying_noise(evidence.problem) and problem.terms[1].is_default
        if not (varies and self._may_add(problem) and (solution := search.solution())):
            return
        fitted, mode, _ = solution
        if misfit.takes_mean_for_noise(fitted, mode):
            rival = additions.with_noise_in_mean(problem, fitted, search.values, mode.weights)
            yield self._from(rival, _carried(search, rival), rival.is_lengthscale)

    def _with_added_effects(self, search: Search) -> Iterator[Search]:
        """The default kernel plus the log of a linear mean, if that beats a log link's fit."""
        problem = search.problem
        if not (self._may_add(problem) and may_have_linear_mean(problem)):
            return
        solution = search.solution()
        if solution and (linear := better_linear_mean(solution.objective, solution.mode)):
            rival = additions.with_added_effects(problem, linear)
            yield self._from(rival, rival.prior_quantile(0.5), rival.is_lengthscale)

    def _with_sparse_parts(
        self, search: Search, found: Structure | None, is_coarse: bool
    ) -> Iterator[Search]:
        """The same kernel, with neighbours in place of a basis that is or would be too coarse."""
        starts: list[Array | None] = [search.values] * is_coarse
        if found:
            starts += [
                search.shortened(slot, found) for slot in search.lengthscales if not slot.term
            ]
        for values in starts:
            if values is not None:
                sparse = additions.with_sparse_parts(search.problem, values)
                if sparse is not search.problem:
                    yield self._from(sparse, values, sparse.is_lengthscale)
                    return

    def _with_local_term(
        self, search: Search, widths: misfit.Widths, first_kind: type[Radial]
    ) -> Iterator[Search]:
        """The default kernel plus a term on any columns with `widths`, of the best roughness."""
        problem = search.problem
        if not (columns := sorted(widths)[:_MOST_COLUMNS]):
            return
        count = misfit.local_term_count(problem)
        name = "local" + (str(count + 1) if count else "")

        def with_kind(kind: type[Radial]) -> Problem:
            return additions.with_sparse_parts(
                additions.with_local_term(problem, kind, columns, name)
            )

        rival = with_kind(first_kind)
        values = _start_with_local_term(search, rival, name, np.array([widths[j] for j in columns]))
        yield (middle := self._from(rival, values, rival.is_lengthscale))
        if (
            first_kind is not Matern32
            or not middle.optima
            or self._gain(search, middle) < -_DECISIVE
        ):
            return
        for kind, stretch in _OTHER_ROUGHNESS.items():
            other, values = self._new(with_kind(kind)), middle.values
            values[_place_of(rival, f"lengthscale_{name}")] *= stretch
            start = other.start_at(values)
            if start:
                start = bfgs(
                    other.evidence,
                    replace(start, covariance=middle.optima[0].covariance),
                    1.0,
                    steps=4,
                )
            if start and start.value + 2 * start.gain_left > middle.optima[0].value:
                other.pursue([start])
                if other.optima and other.optima[0].value > middle.optima[0].value:
                    other.baseline = middle.baseline
                    yield other
                    return

    def _gain(self, old: Search, new: Search) -> float:
        """The log evidence that a new search gains, on its own rows."""
        rows, best = new.evidence.problem.data, old.optima[0]
        if len(rows) == len(old.evidence.problem.data) == len(old.problem.data):
            return new.optima[0].value - best.value
        if new.baseline is None:
            problem = replace(old.problem, data=rows)
            evidence = Evidence(problem, old.evidence.tolerance, old.evidence.max_rank, self.bar)
            start = evidence.evaluate(best.point, best.covariance)
            new.baseline = bfgs(evidence, start, 1.0, steps=3).value if start else -np.inf
        return new.optima[0].value - new.baseline


def _carried(search: Search, rival: Problem) -> Array:
    """The search's best hyperparameters as a rival's, with prior medians for those it lacks."""
    return additions.carried_values(search.problem, search.values, rival, rival.prior_quantile(0.5))


def _place_of(problem: Problem, name: str) -> slice:
    """Where a hyperparameter of the first latent lies in η."""
    return problem.value_places[name + problem.terms[0].suffix]


def _start_with_local_term(search: Search, rival: Problem, name: str, lengths: Array) -> Array:
    """The new term takes the short scales, with a variance like that of the smooth part."""
    values, middle = _carried(search, rival), rival.prior_quantile(0.5)
    if not misfit.local_term_count(search.problem):
        values = np.where(rival.is_lengthscale, np.maximum(values, middle / 2), values)
    at = _place_of(rival, f"lengthscale_{name}")
    values[at] = np.maximum(2 * lengths, 2 * rival.prior_quantile(1e-9)[at])
    return values
