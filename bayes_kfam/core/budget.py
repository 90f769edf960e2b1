"""How large a basis a fit can afford: the one place where the rank is capped.

A larger basis follows finer detail. But with n sites, each term's design takes n × rank numbers,
and with p weights (the rank times the number of latent functions) a Newton step takes about
n p² + p³ operations. So a step that is repeated many times has a lower cap than the final solve,
and no cap exceeds the fit's own.
"""

import sys
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.memory import require_memory
from bayes_kfam.core.problem import Problem

#: Weights up to which the Hessian is formed. Beyond, a MAP is quicker by conjugate gradients.
DENSE_LIMIT = 4000
#: The default cap on the rank, and on the numbers in all the designs (400 MB). The latter never
#: takes the rank under 200. Higher caps follow finer detail, for more time and memory.
_MAX_RANK, _MAX_DESIGN = 2000, 50_000_000
#: Beside a local term, that floor is lower, and the default tolerance higher. A finer basis would
#: take memory that a long series lacks.
_LEAST_BESIDE_SPARSE, _TOLERANCE_BESIDE_SPARSE = 20, 1e-6
#: The default rank of a noise latent. More follows sharper changes in the noise, and at length lets
#: it fit single rows.
NOISE_RANK = 60
#: The rank that `gp.Latent` takes even where its prior needs less. It costs little, and allows for
#: data that favours shorter length scales than the prior does.
CHEAP_RANK = 64


class Cap(NamedTuple):
    """The largest rank for one step of a fit, and the most weights over all latent functions."""

    rank: int
    weights: int = sys.maxsize


#: The evidence search, for its hundreds of first solves and then for the few that refine them.
FIRST_SEARCH, LAST_SEARCH = Cap(300, 1500), Cap(sys.maxsize, DENSE_LIMIT)
#: The search by held-out likelihood, which forms no Hessian, and that which solves five folds.
HELD_OUT, CROSS_VALIDATION = Cap(500), Cap(300)
#: The pilot fit behind a learning rate, which needs θ only roughly.
PILOT = Cap(200)
#: Sampled hyperparameters, which cost a factorisation for each draw; and with many classes.
SAMPLED, SAMPLED_CLASSES = Cap(500, 1500), Cap(300)
#: The same beside a local term, which holds the detail. Each feature then costs a sparse solve.
SAMPLED_BESIDE_LOCAL = Cap(150)


@dataclass(frozen=True)
class Budget:
    """A basis stops growing at `max_rank`, or once it leaves out only `tolerance` of the variance.

    Later steps may adjust either, unless the user set it. `functions` counts the latent functions
    that grow with the basis.
    """

    tolerance: float
    max_rank: int
    tolerance_is_set: bool
    rank_is_set: bool
    functions: int
    #: Whether the fit may look at its residuals, add to a default kernel, and use sparse parts.
    adapts: bool = True

    @classmethod
    def of(
        cls, problem: Problem, method: str, tolerance: float | None, max_rank: int | None
    ) -> Self:
        """The budget for a fit. It raises at once if that fit would not fit in memory.

        Parameters
        ----------
        problem : Problem
        method : str
            "map", "laplace" or "mcmc".
        tolerance, max_rank
            The user's settings, or None for the defaults.

        Returns
        -------
        Self
        """
        sites, terms = len(problem.sites), problem.terms
        widths = [t.latent.width for t in terms if t.kernel is not None and not t.most_rank]
        functions, cap = max(sum(widths), 1), max_rank
        needs_hessian = method != "map" or not problem.family.is_smooth
        if cap is None:
            groups = 0 if problem.is_sparse else sum(g.max() + 1 for g in problem.memberships)
            most = _MAX_RANK + groups // 2
            affordable = np.clip(_MAX_DESIGN // (sites * max(len(widths), 1)), 200, most)
            dense = max(DENSE_LIMIT // functions - 1, 50) if needs_hessian else np.inf
            cap = int(min(affordable, dense, problem.family.largest_rank))
        usual = 1e-8 if sites <= 5000 and method != "mcmc" else 1e-6
        budget = cls(tolerance or usual, cap, bool(tolerance), bool(max_rank), functions)
        budget = budget.beside_sparse_parts(problem)
        rank = min(budget.max_rank, sites)
        size = rank * sum(widths)
        require_memory(
            sites * ((3 if sites < 200_000 else 1.3) * rank * len(widths) + 3 * sum(widths) ** 2)
            + 3 * (size if needs_hessian or size <= DENSE_LIMIT else rank) ** 2,
            f"Fitting {len(problem.data):,} rows with up to {rank:,} features",
            "Lower the model's `max_rank`, or fit a subsample.",
        )
        return budget

    def beside_sparse_parts(self, problem: Problem) -> Self:
        """With a coarser basis if the problem has a local term, which holds the detail."""
        bases = sum(term.latent.width for term in problem.terms if term.low_rank_summands)
        affordable = max(_MAX_DESIGN // (len(problem.sites) * max(bases, 1)), _LEAST_BESIDE_SPARSE)
        if not problem.has_local_term:
            return self
        tolerance = self.tolerance if self.tolerance_is_set else _TOLERANCE_BESIDE_SPARSE
        return replace(self, max_rank=min(self.max_rank, affordable), tolerance=tolerance)

    def rank(self, cap: Cap) -> int:
        """The largest rank under this cap. Its limit on the weights never takes that under 50."""
        return min(self.max_rank, cap.rank, max(cap.weights // self.functions, 50))
