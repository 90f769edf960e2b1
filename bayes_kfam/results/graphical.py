"""The fit of a Gaussian graphical model: its matrices, partial correlations and deviance."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import check_count, check_fraction, read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.observations import Prepared
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.graphical import GaussianGraphical
from bayes_kfam.plots.structure import plot_graph
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.page import Page
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@stored("graphical_fit")
class GraphicalFit(Fit[GaussianGraphical]):
    """A `Fit` of a Gaussian graphical model. `predict` gives the density, for each draw.

    Matrices are in the data's units, on ("row", "column"), with one for each draw. The variables
    in `idata` are the natural parameters of the standardised columns.
    """

    @property
    def precision(self) -> xr.DataArray:
        """K: positive definite, and exactly zero off the edges."""
        scale = self._family.schema.columns.scale
        precision = self._family.precision(self._parameters()) / np.outer(scale, scale)
        return self._matrix("precision", precision)

    @property
    def covariance(self) -> xr.DataArray:
        """The inverse of K."""
        scale = self._family.schema.columns.scale
        _, covariance = self._family.mean_and_covariance(self._parameters())
        return self._matrix("covariance", covariance * np.outer(scale, scale))

    @property
    def mean(self) -> xr.DataArray:
        """The mean of each column."""
        columns = self._family.schema.columns
        mean = columns.decode(self._family.mean_and_covariance(self._parameters())[0])
        return self._solution.with_draw_dims(mean, {"column": list(columns.names)}, rows=()).rename(
            "mean"
        )

    @property
    def partial_correlation(self) -> xr.DataArray:
        """The correlation of each pair of columns given all the others."""
        return self._matrix("partial_correlation", self._partial_correlation(self._parameters()))

    @property
    def deviance(self) -> float:
        """Twice the log likelihood that the MAP gives up against an unconstrained normal.

        With prior="flat" it is the likelihood-ratio statistic of the graph against the full graph.
        """
        data: Prepared = self._problem.data
        if data.singular:
            raise ValueError("The sample covariance is singular, so the deviance is infinite.")
        rows = len(data) if data.weights is None else data.weights.sum()
        sample = np.atleast_2d(np.cov(data.x.T, aweights=data.weights, bias=True))
        best = -rows / 2 * (np.linalg.slogdet(2 * np.pi * sample)[1] + len(sample))
        best += rows * self._family.log_jacobian
        terms = self._family.pointwise(self._parameters(point=True), data)
        return float(2 * (best - data.total(terms)))

    @property
    def degrees_of_freedom(self) -> int:
        """Those of the deviance: the number of pairs of columns with no edge."""
        size = len(self._family.schema.columns.names)
        return size * (size - 1) // 2 - len(self._family.edges)

    def edges(self, *, prob: float = 0.9) -> pd.DataFrame:
        """The partial correlation of each edge.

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
        names, (i, j) = np.array(self._family.schema.columns.names), self._family.edges.T
        table = {"map": self._partial_correlation(self._parameters(point=True))[0, i, j]}
        if self.method != "map":
            draws = self._partial_correlation(self._parameters())[:, i, j]
            lower, upper = (np.quantile(draws, q, axis=0) for q in (tail, 1 - tail))
            table |= {"mean": draws.mean(axis=0), "lower": lower, "upper": upper}
        return pd.DataFrame(
            table, pd.MultiIndex.from_arrays([names[i], names[j]], names=["a", "b"])
        )

    def sample(self, size: int = 1, *, random_seed: Seed = None) -> xr.DataArray:  # type: ignore[override]
        """Draw new rows from the model, for each draw of its parameters.

        Parameters
        ----------
        size : int
            How many for each draw.
        random_seed : int or Generator, optional

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs, column), in the data's units. Times are seconds since 1970.
        """
        size, rng = check_count(size, "size"), np.random.default_rng(read_seed(random_seed))
        rows = self._family.draw(self._parameters(), size, rng)
        return self._solution.with_draw_dims(
            rows, {"column": list(self._family.schema.columns.names)}
        ).rename("x")

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":  # type: ignore[override]
        """Plot the graph, with each edge's partial correlation.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_graph(self._family.schema.columns.names, self.edges(prob=BAND), ax)

    def _repr_page_(self) -> Page:
        page, edges = super()._repr_page_(), self.edges()
        heading = "Partial correlations" + ("" if self.method == "map" else ", with 90% intervals")
        table = heading, edges.set_axis(self._family.edge_coords()["edge"])
        *estimates, (title, model) = page.tables
        # The core sees the conjugate prior's latents as flat, with the prior in the likelihood.
        model = model.replace("flat", self._family.prior)
        tables = [*[table][: len(edges)], *estimates, (title, model)]
        # What the general page says first, where the density peaks, tells nothing about a graph.
        paragraphs = [self._graph_in_words(edges)] * self.converged + [self._finding()]
        return replace(page, finding="\n\n".join(paragraphs), tables=tables)

    def _graph_in_words(self, edges: pd.DataFrame) -> str:
        if edges.empty:
            return "The graph has no edges, so the columns are taken to be independent."
        a, b = edges["map"].abs().idxmax()
        text = (
            f"Of the graph's {len(edges)} edge(s), the strongest joins {a} and {b}, with a partial "
            f"correlation of {edges.loc[(a, b), 'map']:.2f}."
        )
        if self.method == "map":
            return text
        clear = (edges["lower"] * edges["upper"] > 0).sum()
        return f"{text} The 90% interval leaves out zero for {clear} of them."

    def _parameters(self, *, point: bool = False) -> Latents:
        draws = (self._solution.at_point() if point else self._solution).draws()
        return draws.theta(self._problem.sites[:1], self._family)

    def _partial_correlation(self, theta: Latents) -> Array:
        precision = self._family.precision(theta)
        unit = np.sqrt(np.diagonal(precision, axis1=-2, axis2=-1))
        scaled = precision / (unit[..., :, None] * unit[..., None, :])
        return np.where(np.eye(len(unit.T), dtype=bool), 1.0, 0.0 - scaled)

    def _matrix(self, name: str, values: Array) -> xr.DataArray:
        names = list(self._family.schema.columns.names)
        return self._solution.with_draw_dims(
            values, {"row": names, "column": names}, rows=()
        ).rename(name)
