"""A fit's additive terms, and their coefficients."""

from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.copies import independent_rows
from bayes_kfam.data.observations import Data
from bayes_kfam.data.tables import TableLike, row_labels
from bayes_kfam.families.base import Family, encoded
from bayes_kfam.families.point_process import PointProcess
from bayes_kfam.kernels.base import Kernel, summands_of
from bayes_kfam.kernels.names import columns_of, summand_names
from bayes_kfam.plots.terms import plot_terms
from bayes_kfam.results.coefficients import coefficients
from bayes_kfam.results.fit.state import FitState
from bayes_kfam.results.grids import PLOTTED_DRAWS
from bayes_kfam.results.solution import blanked
from bayes_kfam.results.terms import additive_terms, explained_latents

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

_PLOTTED_ROWS = 1500  # more would draw a long series more finely, and take longer


class TermMethods[F: Family](FitState[F]):
    """The methods of a `Fit` that read its kernel's terms one by one."""

    def coefficients(self) -> pd.DataFrame:
        """The slopes and contrasts of the `Linear` terms, and the sds between groups.

        They are on the scale of the link: log odds, log rates, log ratios of times or the units of
        y. Beside a nonlinear term in the same column, a slope is only that linear term's share, and
        `effect` gives the whole.

        Returns
        -------
        pandas.DataFrame
            With "mean", "sd" and a 90% interval "low" to "high". A row "age" is the change for one
            unit of that column, "sex[male]" the contrast with the first level, "sd(school)" that of
            the groups' intercepts at the columns' means, and "sd(school: age)" that of their
            slopes. Only MCMC gives those sds an interval. Several classes are each set against the
            first.

        Examples
        --------
        >>> X = {"arm": ["a", "b"] * 200}
        >>> model = bk.KernelModel("poisson", kernel=bk.kernels.Linear())
        >>> fit = model.fit(X, [10, 30] * 200, method="laplace", random_seed=0)
        >>> round(float(np.exp(fit.coefficients().at["arm[b]", "mean"])), 1)  # the rate ratio
        3.0
        """
        return coefficients(self._solution)

    def terms(self, X: TableLike) -> xr.Dataset:
        """Each additive term of the kernel at these rows, and the intercept, on the link's scale.

        In every draw they sum to the link, without any offset: to `predict` for the normal family,
        and to the log odds or the log rate for others. Only their sum is pinned down by the data,
        so two terms may be uncertain of a level that one could take from the other.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns, which may lie beyond the data.

        Returns
        -------
        xarray.Dataset
            A variable for each term, named as "RBF(year) * Periodic(year)", and "intercept". Each
            is on (chain, draw, obs), and one more dimension for classes or a hurdle's two parts.

        Examples
        --------
        >>> from bayes_kfam.kernels import Linear, Periodic
        >>> X = pd.DataFrame({"month": np.arange(60.0)})
        >>> y = X["month"] / 10 + np.sin(X["month"] * np.pi / 6) + np.cos(X["month"] ** 2) / 10
        >>> model = bk.KernelModel("normal", kernel=Linear() + Periodic(12))
        >>> list(model.fit(X, y, method="map").terms(X))
        ['Linear(month)', 'Periodic(month)', 'intercept']
        """
        data = encoded(self._family, X)
        return additive_terms(self._solution, data, row_labels(X)).map(blanked, data=data)

    def plot_terms(
        self, X: TableLike | None = None, *, axes: "Sequence[Axes] | None" = None
    ) -> Array:
        """Plot each of the `terms` along its own columns, with 90% bands.

        Each is drawn about its own mean over the rows, so that its band shows its shape.

        Parameters
        ----------
        X : table or array, optional
            By default, the training rows or a sample of them.
        axes : sequence of matplotlib.axes.Axes, optional
            One for each term. By default, those of a new figure.

        Returns
        -------
        numpy.ndarray of matplotlib.axes.Axes
        """
        problem, family = self._problem, self._family
        if X is None:
            data = Data(problem.data.x[np.unique(independent_rows(problem, _PLOTTED_ROWS))])
        else:
            data = encoded(family, X)
            data = data if data.incomplete is None else data.take(~data.incomplete)
        few, frame = self._solution.thinned(PLOTTED_DRAWS), family.schema.columns.to_frame(data.x)
        if isinstance(family, PointProcess):
            frame = frame.join(family.covariates_at(data.x))
        columns = {}
        for term in (problem.terms[i] for i in explained_latents(few)):
            kernel, names = cast(Kernel, term.kernel), term.input_names
            for name, summand in zip(
                summand_names(kernel, names), summands_of(kernel), strict=True
            ):
                columns[name] = [names[j] for j in columns_of(summand, len(names))]
        unit = family.schema.response_name if family.latent_is_mean else family.link_name
        return plot_terms(additive_terms(few, data, {}), frame, columns, unit, axes)
