"""What a fit has left in its residuals: are they correlated with those of neighbouring sites?

A site's residual r is the log likelihood's gradient in θ at the mode, which is proportional to its
leave-one-out error. The sites are split into cells of neighbours by a k-d tree on one column, on
two or on all, at every depth. For one such partition,

    T = Σ rᵢ rⱼ  over the pairs i ≠ j within a cell

is the score statistic for a random effect of the cells (Lin 1997). Given the residuals' sizes, its
variance is 2 Σ rᵢ² rⱼ², so unequal noise and outliers do not mislead it. 1 + T / Σ r² is then about
χ² over its degrees of freedom (Satterthwaite 1946).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import special
from scipy.spatial import KDTree

from bayes_kfam._util.arguments import quoted
from bayes_kfam._util.arrays import Array
from bayes_kfam._util.text import figure
from bayes_kfam.checks import Check
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.responses import Numbers
from bayes_kfam.data.weights import distinct_rows, shuffled_rows
from bayes_kfam.families.curvature import Latents

#: Sites × pairs of columns up to which every pair is tried, at a microsecond each. Beyond, only
#: pairs among the columns that show most alone.
_PAIR_WORK, _LEADING_COLUMNS = 2e6, 4
#: The most sites that are looked at. More would show finer structure, and take longer.
MOST_SITES = 100_000
#: Structure fails the check at this p-value, if it has this correlation. A model is never exactly
#: right, so a lower correlation would fail most fits of many rows.
_SURPRISING, _NOTABLE = 1e-3, 0.02
#: The errors, as a share of the response's sd, under which a fit counts as exact.
_NEGLIGIBLE = 1e-3
#: The score at which residuals follow a principal component, and the largest sd of one that a
#: search can miss, as a share of the first's. Looser limits cost searches that find nothing.
_CLEAR_SCORE, _NARROW = 3.0, 0.2


@dataclass(frozen=True)
class Structure:
    """The partition of the sites in which the residuals agree most."""

    columns: tuple[int, ...]
    cells: int
    #: T as a normal deviate, and its p-value after Bonferroni's correction for all the partitions.
    score: float
    p_value: float
    #: The correlation of two residuals in one cell.
    correlation: float
    #: Every column that is significant at 1% on its own, with its best number of cells.
    alone: dict[int, int]

    def widths(self, x: Array) -> dict[int, float]:
        """A cell's typical width in each of the columns, on the scale of these sites."""
        spans = np.ptp(np.nanquantile(x[:, self.columns], [0.05, 0.95], axis=0), axis=0) / 0.9
        cuts = self.cells ** (1 / len(self.columns))
        return {j: span / cuts for j, span in zip(self.columns, spans, strict=True) if span > 0}


def residual_structure(
    problem: Problem, gradient: Latents, columns: Sequence[int], term: int = 0
) -> Structure | None:
    """The strongest structure in one latent's residuals, or None if there is too little to test.

    Parameters
    ----------
    problem : Problem
    gradient : Latents
        The log likelihood's, at the problem's sites.
    columns : sequence of int
        Those along which to look.
    term : int
        The number of the latent.

    Returns
    -------
    Structure or None
    """
    x, residuals = problem.basis_sites, gradient[term]
    if len(x) < len(residuals):  # each event counts at its nearest node, against what is expected
        events, residuals = np.split(residuals.copy(), [len(residuals) - len(x)])
        nodes = KDTree(np.nan_to_num(x)).query(np.nan_to_num(problem.sites[: len(events)]))[1]
        np.add.at(residuals, nodes, events)
    first, which = distinct_rows(x)  # so that a row's copies are not its neighbours
    x, residuals = x[first], np.column_stack([np.bincount(which, r) for r in residuals.T])
    categories = problem.family.schema.columns.categories[: x.shape[1]]
    categories = np.pad(categories, (0, x.shape[1] - len(categories)))  # a family may add columns
    order = shuffled_rows(0, categories, x)[:MOST_SITES]
    x = x[order]
    for j in np.flatnonzero(categories):  # the levels' names must not matter
        x[:, j] = pd.factorize(x[:, j])[0]
    return strongest_structure(x, residuals[order], columns)


def missed_contrast(x: Array, residuals: Array) -> float | None:
    """The sd of the narrowest principal component of x that the residuals follow, if any does.

    Each has a score test: its correlation with the residuals (sites, functions), times √sites.
    """
    components, sds, _ = np.linalg.svd((x - x.mean(axis=0)) / len(x) ** 0.5, full_matrices=False)
    scores = np.abs(components.T @ residuals).max(axis=1) / (residuals.std() + 1e-300)
    missed = sds[(scores > _CLEAR_SCORE) & (sds > 1e-7 * sds[0]) & (sds < _NARROW * sds[0])]
    return float(missed[-1]) if len(missed) else None


def is_exact_fit(problem: Problem, theta: Latents) -> bool:
    """Whether the response has no noise, so that its residuals are the fit's own ripples."""
    family, data = problem.family, problem.data
    if not (family.schema.conditional and family.has_independent_sites):
        return False
    if not np.ptp(data.y):
        return True
    if not isinstance(family.schema.response, Numbers):
        return False
    observed = family.schema.observed(data)[1]
    errors = family.expectation(theta, data) - observed
    return bool(np.abs(errors).mean() < _NEGLIGIBLE * observed.std())


def residual_checks(problem: Problem, theta: Latents, gradient: Latents) -> list[Check]:
    """The check that a fit with independent sites has left no structure that matters."""
    schema, term = problem.family.schema, problem.terms[0]
    if not problem.family.has_independent_sites or term.kernel is None:
        return []
    columns = [j for j, kind in enumerate(schema.columns.kinds) if kind != "identifier"]
    if not (found := residual_structure(problem, gradient, columns)):
        return []
    if found.p_value > _SURPRISING or found.correlation < _NOTABLE or is_exact_fit(problem, theta):
        return [Check("residuals", True, "neighbouring rows' are not alike", convergence=False)]
    names = [term.input_names[j] for j in found.columns]
    levels = schema.columns.categories[list(found.columns)].all()
    kernel = (
        f"{'Group' if levels else 'Matern32'}(columns={names[0] if len(names) == 1 else names!r})"
    )
    detail = (
        f"those of rows that are near in {quoted(names)} have a correlation of "
        f"{figure(found.correlation, 2)}, so the fit misses structure there; "
        f"add a term such as {kernel} to the kernel" + ", or leave it out" * (not term.is_default)
    )
    return [Check("residuals", False, detail, convergence=False)]


def strongest_structure(x: Array, residuals: Array, columns: Sequence[int]) -> Structure | None:
    """As `residual_structure`, for residuals (sites, functions) at distinct, shuffled sites."""
    size = len(x)
    columns = [j for j in columns if len(pd.unique(x[:, j])) > 1]
    if size < 8 or not columns or not residuals.any():
        return None
    test = _CellTest(residuals)
    orders = {j: np.argsort(x[:, j], kind="stable") for j in columns}
    found: dict[tuple[int, ...], tuple[Array, Array]] = {
        (j,): test(order) for j, order in orders.items()
    }
    ranks = {j: np.argsort(order) for j, order in orders.items()}
    paired = columns
    if size * len(columns) ** 2 / 2 > _PAIR_WORK:
        paired = sorted(sorted(columns, key=lambda j: -found[j,][0].max())[:_LEADING_COLUMNS])
    for chosen in [*combinations(paired, 2), *[tuple(columns)] * (len(columns) > 2)]:
        tree = KDTree(np.column_stack([ranks[j] for j in chosen]), leafsize=2)
        found[chosen] = test(tree.indices)

    def p_value(score: float) -> float:
        return min(float(special.ndtr(-score)) * len(found) * len(test.cells), 1.0)

    best = max(found, key=lambda chosen: found[chosen][0].max())
    scores, correlations = found[best]
    alone = {
        j: int(test.cells[found[j,][0].argmax()])
        for j in columns
        if p_value(found[j,][0].max()) < 0.01
    }
    depth, score = scores.argmax(), float(scores.max())
    return Structure(
        best, int(test.cells[depth]), score, p_value(score), correlations[depth], alone
    )


class _CellTest:
    """Scores an order of the sites, which it cuts into 2, 4, 8, ... equal `cells`."""

    def __init__(self, residuals: Array) -> None:
        size, width = residuals.shape
        residuals = residuals / np.abs(residuals).max()
        self._powers = np.hstack([residuals, residuals**2])
        self._squares, self._fourth = (residuals**2).sum(), (residuals**4).sum()
        # The residuals of classes sum to zero, so one of them says nothing new.
        self._dependence = width / max(width - 1, 1)
        self.cells = 2 ** np.arange(1, size.bit_length() - 1)
        edges = [np.arange(count + 1) * size // count for count in self.cells]
        self._starts, self._ends = (
            np.concatenate([each[part] for each in edges]) for part in (np.s_[:-1], np.s_[1:])
        )
        self._depths, self._size = np.cumsum(self.cells) - self.cells, size

    def __call__(self, order: Array) -> tuple[Array, Array]:
        """At each depth: the normal deviate (Wilson and Hilferty 1931), and the correlation."""
        running = np.zeros((self._size + 1, self._powers.shape[1]))
        np.cumsum(self._powers[order], axis=0, out=running[1:])
        totals = np.add.reduceat((running[self._ends] - running[self._starts]) ** 2, self._depths)
        sums, squares = totals.reshape(len(totals), 2, -1).sum(axis=2).T
        variance = 2 * self._dependence * (squares - self._fourth).clip(1e-9) / self._squares**2
        ratio = sums / self._squares
        scores = (np.cbrt(ratio) - 1 + variance / 9) / np.sqrt(variance / 9)
        return scores, (ratio - 1) / (self._size / self.cells - 1)
