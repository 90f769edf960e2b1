"""What a fit says of its columns."""

from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from bayes_kfam._util.text import figure
from bayes_kfam.data.responses import Numbers
from bayes_kfam.families.base import Family
from bayes_kfam.kernels.inputs import ColumnChoice
from bayes_kfam.plots.effects import plot_effect, plot_importance
from bayes_kfam.results.coefficients import has_own_coefficients
from bayes_kfam.results.effects import (
    At,
    effect,
    effect_columns,
    importance,
    leading_columns,
    shows_effects,
)
from bayes_kfam.results.fit.state import FitState
from bayes_kfam.results.page import Figures, Page

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EffectMethods[F: Family](FitState[F]):
    """The methods of a `Fit` that say what each column does to the prediction."""

    def effect(
        self,
        column: ColumnChoice,
        *,
        at: At = None,
        exposure: float | None = None,
        trials: float | None = None,
    ) -> xr.DataArray:
        """E[y] with one or two columns set to each value, averaged over the training rows.

        The difference between two values is a contrast, with a posterior. It describes the fit, and
        is no causal claim. With a `Group` kernel, the groups stand for their population.

        Parameters
        ----------
        column : name or position, or a list of two
        at : values, or a dict of them by column; optional
            By default the column's levels, or a grid over all but its outer 2% on each side.
        exposure, trials : number, optional
            For every row, in place of its own. With 1, the effect is a rate or a probability.

        Returns
        -------
        xarray.DataArray
            On (chain, draw), a dimension for each column, and "class" for labels. A large fit
            averages over a stratified sample of its rows, whose error is in the draws, and a large
            MCMC fit uses 400 draws.

        Examples
        --------
        >>> X = {"arm": ["a", "b"] * 30}
        >>> fit = bk.KernelModel("poisson").fit(X, [10, 30] * 30, method="laplace", random_seed=0)
        >>> round(float(fit.effect("arm").diff("arm").mean()))
        20
        """
        return effect(self._solution, column, at, exposure=exposure, trials=trials)

    def importance(self) -> pd.DataFrame:
        """How much each column moves E[y]: its standard deviation as that column alone varies.

        Columns that carry the same information share their importance.

        Returns
        -------
        pandas.DataFrame
            A row for each column, largest first, with "mean" and a 90% interval "low" to "high", in
            the units of y or as a probability.
        """
        return self._importance.copy()

    def plot_effect(
        self,
        column: ColumnChoice,
        *,
        at: At = None,
        exposure: float | None = None,
        trials: float | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Plot the `effect` of a column with its 90% band; of two, as curves by group or a map.

        Parameters
        ----------
        column, at, exposure, trials
            As for `effect`.
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        draws, schema = (
            self.effect(column, at=at, exposure=exposure, trials=trials),
            self._family.schema,
        )
        columns, response = schema.columns, schema.response_name
        kinds = {
            dim: "unordered"
            if columns.categories[j]
            else "ordered"
            if columns.levels_of(j)
            else "number"
            for dim, j in effect_columns(self._solution, column).items()
        }
        if exposure or trials:
            response += f" per {exposure:g} of exposure" if exposure else f" in {trials:g} trial(s)"
        return plot_effect(draws, kinds, response, ax)

    def plot_importance(self, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the columns' `importance`, with its 90% intervals.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        schema = self._family.schema
        unit = "probability" if schema.class_coords else f"units of {schema.response_name}"
        return plot_importance(self._importance, unit, ax)

    @cached_property
    def _importance(self) -> pd.DataFrame:
        return importance(self._solution)

    def _with_effects(self, page: Page) -> Page:
        """The page, led by what the columns do."""
        if not shows_effects(self._family, self.converged):
            return page
        ranked = self._importance
        leading, captions = list(leading_columns(ranked)), {}
        for names in [[name] for name in leading] + [leading[:2]] * self._shows_pairs(leading):
            caption = f"The prediction along {' and '.join(names)}, averaged over the rows."
            captions[f"{caption} It is no causal claim."] = names
        figures: Figures = [
            ("How much each column moves the prediction.", lambda: self.plot_importance().figure),
            *(
                (text, partial(lambda c: self.plot_effect(c).figure, names))
                for text, names in captions.items()
            ),
        ]
        finding, tables = "\n\n".join([*_in_words(ranked), page.finding]), list(page.tables)
        tables.insert(has_own_coefficients(self._solution), ("Importance of the columns", ranked))
        return replace(
            page,
            finding=finding,
            tables=tables,
            figures=[*page.figures[:1], *figures, *page.figures[1:]],
        )

    def _shows_pairs(self, leading: list[str]) -> bool:
        return len(leading) > 1 and isinstance(self._family.schema.response, Numbers)


def _in_words(ranked: pd.DataFrame) -> list[str]:
    """A paragraph on the columns that matter most, if any does."""
    sizes = ranked["mean"][ranked["mean"] > ranked["mean"].max() / 3].head(4)
    if sizes.empty:
        return []
    parts = [f"{name} (by {figure(size, 2)})" for name, size in sizes.items()]
    return [f"The prediction moves most, as a standard deviation, with {', then '.join(parts)}."]
