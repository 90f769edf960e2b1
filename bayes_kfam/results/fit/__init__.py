"""The result of fitting a model. Its fields and most of its methods are in this folder's files."""

from typing import TYPE_CHECKING

import numpy as np

from bayes_kfam._util.arguments import quoted
from bayes_kfam.data.responses import Numbers
from bayes_kfam.families.base import Family
from bayes_kfam.families.conjugate import Conjugate
from bayes_kfam.kernels.base import summands_of
from bayes_kfam.plots.effects import plot_fitted
from bayes_kfam.plots.fits import plot_expectation
from bayes_kfam.results.coefficients import has_own_coefficients
from bayes_kfam.results.effects import has_effects
from bayes_kfam.results.extension import Extend, extended_model
from bayes_kfam.results.fit.diagnostics import DiagnosticMethods
from bayes_kfam.results.fit.effects import EffectMethods
from bayes_kfam.results.fit.predictions import PredictionMethods
from bayes_kfam.results.fit.terms import TermMethods
from bayes_kfam.results.grids import PLOTTED_DRAWS, fitted_rows, grid_through, is_numeric_plane
from bayes_kfam.results.page import Figures, Page, Reportable
from bayes_kfam.results.solution import Solution
from bayes_kfam.results.summary import (
    finding,
    main_result,
    model_table,
    with_diagnostics,
)
from bayes_kfam.results.terms import has_terms
from bayes_kfam.storage.archive import save
from bayes_kfam.storage.atomic import FilePath
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.axes import Axes


@stored("fit")
class Fit[F: Family](
    DiagnosticMethods[F], EffectMethods[F], TermMethods[F], PredictionMethods[F], Reportable
):
    """A fitted model. Predictions have dimensions (chain, draw, obs, ...); a MAP has only the rest.

    Attributes
    ----------
    model : KernelModel
    method : {"map", "laplace", "mcmc"}
    idata : xarray.DataTree
        For ArviZ. Its `point_estimate` group holds the MAP, whatever the method. After `extend`
        it holds the hyperparameters' medians and the mean of θ.
    checks : tuple of Check
        Each has `name`, `passed` and `detail`.
    log_evidence : float or None
        The Laplace approximation to log p(y | X), at the MAP's hyperparameters.
    basis_error : float
        The share of the prior variance that the basis leaves out at the training rows. It is zero
        for a MAP whose basis is its own support vectors.
    random_seed : int
        Reproduces the fit, even if none was given.
    seconds : float
        How long the fit took.
    """

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the data and the fit along one column, with the others held at typical values.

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
        grid = grid_through(self._solution, column)
        mean = self._thinned(PLOTTED_DRAWS).predict(
            grid.frame, **self._unit_sizes(), average=False, joint=False
        )
        return plot_expectation(grid, mean, ax)

    def build(self, *, extend: Extend | None = None) -> "pm.Model":
        """The PyMC model in this fit's own basis, to which the draws in `idata` belong.

        Parameters
        ----------
        extend : function, optional
            What the fit was extended with. A file holds no code, so a loaded fit needs it again.

        Returns
        -------
        pymc.Model
        """
        from bayes_kfam.core.pymc_model import build_model

        if self._extension and not (extend := extend or self._extension.function):
            added = quoted(self._extension.names)
            raise ValueError(f"This fit was extended with {added}. Pass that function as `extend`.")
        if extend:
            return extended_model(self._problem, extend)[0]
        return build_model(self._problem, name="")

    def save(self, path: FilePath) -> None:
        """Write one netCDF file, training data included, for `bayes_kfam.load`.

        Parameters
        ----------
        path : str or path
            An earlier file there is replaced only once the new one is whole.
        """
        save(self, path)

    def __repr__(self) -> str:
        return "\n".join([self._finding(), *(f"  {check}" for check in self.checks)])

    def _repr_page_(self) -> Page:
        """What is quick to say. `expand` adds what a whole report has time for."""
        solution = self._solution
        paragraphs = [main_result(solution)] if self.converged else []
        settings = model_table(solution, self.model.standardize)
        if isinstance(self.model.intercept, Conjugate):
            settings.loc["intercept"] = repr(self.model.intercept)
        if self._extension:
            settings.loc["extended with"] = ", ".join(self._extension.names)
        tables = [("Estimates", self.summary()), ("The model and its priors", settings)]
        if has_own_coefficients(solution):
            family = self._family
            unit = (
                f"units of {family.schema.response_name}"
                if family.latent_is_mean
                else family.link_name
            )
            tables.insert(0, (f"Coefficients, in {unit}, with 90% intervals", self.coefficients()))
        return Page(
            title=f"Kernel model: {self._family.schema.family}",
            finding="\n\n".join([*paragraphs, self._finding()]),
            tables=tables,
            figures=self._figures(),
            checks=self.checks,
            random_seed=self.random_seed,
            expand=lambda page: with_diagnostics(solution, self._with_effects(page)),
        )

    def _figures(self) -> Figures:
        """The fit beside its data, and its terms if it has several.

        With several columns, a slice through them would lie beside rows that it is not about.
        """
        family, term = self._family, self._problem.terms[0]
        figures: Figures = [("The data and the fit.", lambda: self.plot().figure)]
        if has_effects(family) and np.sum(~family.schema.columns.constant) > 1:
            if isinstance(family.schema.response, Numbers):
                caption = "The training rows against their fitted means. New rows scatter more."
                figures = [
                    (
                        caption,
                        lambda: (
                            plot_fitted(
                                *fitted_rows(self._solution), family.schema.response_name, None
                            ).figure
                        ),
                    )
                ]
            elif self.converged and not (
                family.schema.has_classes and is_numeric_plane(family.schema.columns)
            ):
                figures = []  # the columns' importance and effects come first
        if (
            has_terms(family)
            and term.kernel
            and not term.tabular
            and len(summands_of(term.kernel)) > 1
        ):
            figures.append(
                (
                    "The additive terms, each about its own mean.",
                    lambda: self.plot_terms()[0].figure,
                )
            )
        return figures

    def _finding(self) -> str:
        return finding(self._problem, self.method, self.seconds, self.checks)


def solution_of(fit: Fit) -> Solution:
    """What a fit computes its results from, for the layers above. Users never need it."""
    return fit._solution
