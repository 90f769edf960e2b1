"""The fit of a Markov field: the labels' probabilities, their best set and their couplings."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import check_fraction
from bayes_kfam._util.arrays import Array
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.data.weights import representative_rows
from bayes_kfam.families.base import encoded
from bayes_kfam.families.markov_field import MarkovField, PseudoField
from bayes_kfam.inference.sandwich import intercept_widening
from bayes_kfam.plots.structure import plot_couplings, plot_labels
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.grids import PLOTTED_DRAWS, grid_through
from bayes_kfam.results.page import Page
from bayes_kfam.results.solution import Solution
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PARTITIONS = {
    "exact": "Its log-partition is exact, by enumeration.",
    "semidefinite": (
        "Its log-partition is the semidefinite relaxation's upper bound, which shrinks the "
        "couplings, often by half: trust their signs, and not their sizes or intervals."
    ),
    "pseudo": "It uses the pseudo-likelihood, which has no log-partition.",
}
_LISTED_EDGES = 30
#: The rows at which the labels' shares are matched, and the sets that are simulated for each step.
#: More match them more closely, and take longer.
_MATCHED_ROWS, _MATCHED_SETS = 500, 3000


def with_matched_shares(solution: Solution) -> Problem:
    """The problem, whose family now predicts each label as often as the training rows have it."""
    problem, family = solution.problem, solution.family
    if not isinstance(family, PseudoField) or len(problem.terms) == 1:
        return problem
    data, rng = problem.data, np.random.default_rng(0)
    some = data.take(representative_rows(_MATCHED_ROWS, data.weights, *data.row_values))
    draws = solution.thinned(_MATCHED_SETS // len(some)).draws(residual=False)
    copies = -(-_MATCHED_SETS // (len(some) * len(draws)))
    theta = [part.repeat(copies, axis=0) for part in draws.theta(family.sites(some), family)]
    shares = np.average(data.y, axis=0, weights=data.weights)
    return replace(problem, family=family.matched_to(theta, some, shares, rng))


@stored("markov_field_fit")
class MarkovFieldFit(Fit[MarkovField]):
    """A `Fit` of the markov_field family. Results for each label lie along "node".

    `sample` draws whole sets of labels, and `log_density` scores them. After a fit with no X, pass
    None or a number of rows in its place, and the labels alone to `log_density`.
    """

    @property
    def partition(self) -> str:
        """How the log-partition was dealt with: "exact", "semidefinite" or "pseudo"."""
        return self._family.partition

    @property
    def labels(self) -> list[str]:
        """Their names, in the order of y's columns."""
        return list(self._family.labels)

    @property
    def couplings(self) -> xr.DataArray:
        """J on (row, column) for each draw: symmetric, and zero off the edges.

        The draws of a pseudo-likelihood are widened, as in `edges`.
        """
        values = self._edge_values(self._widened["posterior"] if self.method != "map" else None)
        matrices = self._family.couplings([np.empty(0), values[:, None]])
        coords = {"row": self.labels, "column": self.labels}
        return self._solution.with_draw_dims(matrices, coords, rows=()).rename("couplings")

    def edges(self, *, prob: float = 0.9) -> pd.DataFrame:
        """The coupling of each edge.

        A pseudo-likelihood counts each edge twice, so the draws in `idata` are too narrow. Here
        and in `summary` they are widened to the sandwich estimate of their spread.

        Parameters
        ----------
        prob : float
            The probability inside each central interval.

        Returns
        -------
        pandas.DataFrame
            A row for each edge, with "map" and, given draws, "mean", "lower" and "upper".
        """
        tail = (1 - check_fraction(prob, "prob")) / 2
        table = {"map": self._edge_values(None)[0]}
        if self.method != "map":
            draws = self._edge_values(self._widened["posterior"])
            lower, upper = (np.quantile(draws, q, axis=0) for q in (tail, 1 - tail))
            table |= {"mean": draws.mean(axis=0), "lower": lower, "upper": upper}
        ends = np.array(self.labels)[self._family.edges.T]
        return pd.DataFrame(table, pd.MultiIndex.from_arrays(list(ends), names=["a", "b"]))

    def predict(
        self,
        X: RowValues = None,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        average: bool = False,
        joint: bool = True,
    ) -> xr.DataArray:
        """Each label's probability of being 1.

        Parameters
        ----------
        X : table, array, number of rows or None
            The last two are for a fit with no X.
        exposure, trials, offset, average, joint
            As in `Fit.predict`.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs, node), or on (obs, node) for a MAP or an `average`.
        """
        rows = self._rows(X)
        return super().predict(
            rows, exposure=exposure, trials=trials, offset=offset, average=average, joint=joint
        )

    def classify(self, X: RowValues = None) -> Array:
        """The most probable set of labels for each row.

        With draws, it is the set whose log probability has the highest posterior mean. Beyond 16
        labels it is the best that simulated annealing finds.

        Parameters
        ----------
        X : table, array, number of rows or None
            The last two are for a fit with no X.

        Returns
        -------
        numpy.ndarray
            Of 0 and 1, with shape (rows, labels).
        """
        family, X = self._family, self._rows(X)
        return self._solution.per_row(
            "y",
            lambda theta, rows: family.most_probable([part.mean(axis=0) for part in theta], rows),
            X,
            encoded(family, X),
            family.schema.class_coords,
        ).to_numpy()

    def summary(self, var_names: list[str] | None = None, **options: object) -> pd.DataFrame:
        """The point estimate beside any draws, which for a pseudo-likelihood are widened.

        Parameters
        ----------
        var_names, **options
            As in `Fit.summary`.

        Returns
        -------
        pandas.DataFrame
        """
        same = self._widened is self.idata
        return Fit.summary(
            self if same else replace(self, idata=self._widened), var_names, **options
        )

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the labels' probabilities along one column, or the couplings if there is no X.

        Parameters
        ----------
        column : name or position, optional
            By default, the one along which the prediction moves most.
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if not self._family.schema.columns.names:
            return self.plot_couplings(ax=ax)
        grid = grid_through(self._solution, column)
        few = self._thinned(PLOTTED_DRAWS // (1 if self._is_quick else 8))
        return plot_labels(grid, few.predict(grid.frame, joint=False), ax)

    def plot_couplings(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the strongest couplings, with their 90% intervals.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_couplings(self._strongest(), len(self._family.edges), ax)

    @staticmethod
    def _rows(X: RowValues) -> TableLike:
        return cast(TableLike, X)  # this family's schema reads None too

    def _finding(self) -> str:
        return f"{super()._finding()} {_PARTITIONS[self.partition]}"

    def _repr_page_(self) -> Page:
        page, edges = super()._repr_page_(), self._strongest()
        figures = list(page.figures) if self._family.schema.columns.names else []
        if edges.empty:
            return replace(page, figures=figures)
        heading = "The strongest couplings" + ", with 90% intervals" * (self.method != "map")
        figures.append((f"{heading}.", lambda: self.plot_couplings().figure))
        text = (
            f"Of the graph's {len(self._family.edges):,} edge(s), the strongest is "
            f"{edges.index[0]}, with a coupling of {edges['map'].iloc[0]:.2f}.\n\n"
        )
        return replace(
            page,
            finding=text * self.converged + page.finding,
            tables=[(heading, edges), *page.tables],
            figures=figures,
        )

    def _with_effects(self, page: Page) -> Page:
        return super()._with_effects(page) if self._is_quick else page

    @property
    def _is_quick(self) -> bool:
        """Whether predictions need no sampling and no solving."""
        return self._family.why_unscored is None

    def _strongest(self) -> pd.DataFrame:
        edges = self.edges(prob=BAND).set_axis(self._family.edge_coords()["edge"])
        return edges.sort_values("map", key=np.abs, ascending=False).head(_LISTED_EDGES)

    def _edge_values(self, posterior: xr.DataTree | xr.DataArray | None) -> Array:
        """(draws, edges), of the point estimate if there is no posterior."""
        count = 1 if posterior is None else posterior.sizes["chain"] * posterior.sizes["draw"]
        if not len(self._family.edges):
            return np.zeros((count, 0))
        source = self._solution.point if posterior is None else posterior
        return source["coupling"].to_numpy().reshape(count, -1)

    @cached_property
    def _widened(self) -> xr.DataTree:
        solution, family, problem = self._solution, self._family, self._problem
        if self.method == "map" or not isinstance(family, PseudoField) or not len(family.edges):
            return self.idata
        objective = Objective.at(problem, solution.point_values)
        theta = objective.theta(problem.flat_weights(solution.point, 1)[0])
        slopes = family.row_gradients(theta, problem.data)
        factors = intercept_widening(objective, objective.curvature(theta), slopes)
        posterior = solution.posterior
        for term, factor in zip(problem.terms, factors, strict=True):
            if term.intercept:
                draws = posterior[term.intercept_name]
                posterior[term.intercept_name] = draws + (draws - draws.mean(["chain", "draw"])) * (
                    factor - 1
                )
        return xr.DataTree.from_dict({"posterior": posterior, "point_estimate": solution.point})
