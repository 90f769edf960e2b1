"""The result of fitting a model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam._util.arviz_notices import quiet_arviz
from bayes_kfam.checks import Check
from bayes_kfam.core.joint import ModelKernel
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.pymc_model import build_model
from bayes_kfam.data.observations import Data
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.base import Family, encoded
from bayes_kfam.families.integrated import for_sampling
from bayes_kfam.families.protocols import Predictive
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.plots.fits import plot_expectation
from bayes_kfam.results.grids import PLOTTED_DRAWS, grid_through
from bayes_kfam.results.page import Page, Reportable
from bayes_kfam.results.predictive import PredictiveCheck, check_predictions
from bayes_kfam.results.sensitivity import prior_sensitivity
from bayes_kfam.results.solution import Solution
from bayes_kfam.results.summary import (
    finding,
    main_result,
    model_table,
    summarise,
    with_diagnostics,
)
from bayes_kfam.results.tree import STORED_VALUES
from bayes_kfam.storage.archive import save
from bayes_kfam.storage.atomic import FilePath
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    import pymc as pm
    from arviz_stats.utils import ELPDData
    from matplotlib.axes import Axes

    from bayes_kfam.model import KernelModel


@stored("fit")
@dataclass(frozen=True, eq=False, repr=False)
class Fit[F: Family](Reportable):
    """A fitted model. Predictions have dimensions (chain, draw, obs, ...); a MAP has only the rest.

    Attributes
    ----------
    model : KernelModel
    method : {"map", "laplace", "mcmc"}
    idata : xarray.DataTree
        For ArviZ. Its `point_estimate` group holds the MAP, whatever the method.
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

    model: "KernelModel"
    method: str
    idata: xr.DataTree
    checks: tuple[Check, ...]
    log_evidence: float | None
    basis_error: float
    random_seed: int
    _problem: Problem
    seconds: float = 0.0

    @property
    def converged(self) -> bool:
        """Whether the optimiser or the sampler passed all its checks."""
        return all(check.passed for check in self.checks if check.convergence)

    @property
    def rank(self) -> int:
        """The number of features in the basis (the largest, if there are several)."""
        return max(term.rank for term in self._problem.terms)

    @property
    def hyperparameters(self) -> dict[str, Array | float]:
        """The free hyperparameters' values at the point estimate. MCMC draws are in `idata`."""
        point = self.idata["point_estimate"]
        values = {
            free.name: point[free.name].to_numpy() for free, _ in self._problem.hyperparameters
        }
        return {name: value if value.ndim else float(value) for name, value in values.items()}

    @property
    def alpha(self) -> xr.DataArray:
        """The MAP's coefficients in θ(x) = constant + Σᵢ αᵢ k(xᵢ, x), for each latent."""
        return self.idata["point_estimate"].to_dataset()["alpha"]

    @property
    def joint_kernel(self) -> JointKernel:
        """k((x, y), (x′, y′)) at the point estimate's hyperparameters."""
        return ModelKernel(self._problem.family, self._problem.bind(self._solution.point_values))

    def theta(self, X: TableLike, *, joint: bool = False) -> xr.DataArray:
        """The latent functions at each row, on the scale of the standardised response.

        Each row's draws follow its own posterior, whatever other rows are asked for. Away from the
        training data, draws are jointly right across rows only with `joint`, which costs rows³.
        """
        data = encoded(self._family, X)
        coords = self._family.theta_coords(data)
        return self._solution.per_draw(
            "theta", self._family.theta_at_rows, X, data, coords, joint=joint
        )

    def predict(
        self,
        X: TableLike,
        *,
        exposure: RowValues = None,
        average: bool = False,
        joint: bool = False,
    ) -> xr.DataArray:
        """E[y | x] for each draw: class probabilities along "class", or a density or intensity.

        `average` gives the mean over the draws without holding them all. `joint` is as in `theta`.
        """
        family = self._family
        data, coords = encoded(family, X, exposure=exposure), family.schema.class_coords
        if not average:
            return self._solution.per_draw(
                "prediction", family.expectation, X, data, coords, joint=joint
            )
        return self._solution.per_row(
            "prediction",
            lambda theta, rows: family.expectation(theta, rows).mean(axis=0),
            X,
            data,
            coords,
        )

    def sample(
        self,
        X: TableLike,
        *,
        exposure: RowValues = None,
        joint: bool = False,
        random_seed: Seed = None,
    ) -> xr.DataArray:
        """One posterior predictive draw of y at each row, for each draw of θ."""
        family, rng = (
            for_sampling(self._predictive_family()),
            np.random.default_rng(read_seed(random_seed)),
        )
        data = encoded(family, X, exposure=exposure)
        return self._solution.per_draw(
            "y",
            lambda theta, rows: family.replicate(theta, rows, rng),
            X,
            data,
            {},
            family,
            joint=joint,
        )

    def log_density(
        self, X: TableLike, y: RowValues = None, *, exposure: RowValues = None
    ) -> xr.DataArray:
        """log p(y | x) for each row, with p averaged over the posterior, in the data's units."""
        family = self._predictive_family()
        family.schema.check_response(y)

        def averaged(theta: list[Array], rows: Data) -> Array:
            terms = family.log_probability(theta, rows)
            return logsumexp(terms, axis=0) - np.log(len(terms))

        return self._solution.per_row(
            "log_density", averaged, X, encoded(family, X, y, exposure=exposure), {}
        )

    def log_likelihood(self) -> xr.DataArray:
        """Each training observation's log likelihood for each draw, stored or computed now."""
        return self._solution.log_likelihood()

    def loo(self, **options: object) -> "ELPDData":
        """`arviz.loo`, with its options. Very large fits use as many draws as fit in 1 GB."""
        from arviz_stats import loo

        fit = self._thinned(max(15 * STORED_VALUES // len(self._problem.data), 400))
        terms = fit.log_likelihood().to_dataset()
        tree = xr.DataTree.from_dict({"posterior": fit.idata["posterior"], "log_likelihood": terms})
        with quiet_arviz():
            return loo(tree, **options)

    def check_predictions(self, *, random_seed: Seed = None) -> PredictiveCheck:
        """Set the data beside data sets simulated from the posterior.

        The result has a `table`, `checks`, and a `plot()` that suits the family: calibration for
        classes, a rootogram for counts, LOO-PIT for real values and ECDFs for densities.
        """
        seed = self.random_seed if random_seed is None else read_seed(random_seed)
        return check_predictions(self._solution, seed)

    def prior_sensitivity(self, **options: object) -> pd.DataFrame:
        """`arviz.psense_summary`, with its options, for the hyperparameters and a few predictions.

        It scales the priors on the hyperparameters and intercepts, and not the whitened weights'.
        """
        return prior_sensitivity(self._solution, options)

    def summary(self, var_names: list[str] | None = None, **options: object) -> pd.DataFrame:
        """The MAP beside `arviz.summary`, with its options; by default of all but θ and weights."""
        return summarise(self._solution, var_names, options)

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """The data and the fit. Many columns are held at their medians, but for one `column`.

        By default that is the one along which the prediction moves most.
        """
        grid = grid_through(self._solution, column)
        mean = self._thinned(PLOTTED_DRAWS).predict(grid.frame)
        return plot_expectation(grid, mean, ax)

    def build(self) -> "pm.Model":
        """The PyMC model in this fit's own basis, to which the draws in `idata` belong."""
        return build_model(self._problem)

    def save(self, path: FilePath) -> None:
        """Write one netCDF file, training data included, for `bayes_kfam.load`."""
        save(self, path)

    def __repr__(self) -> str:
        return "\n".join([self._finding(), *(f"  {check}" for check in self.checks)])

    def _repr_page_(self) -> Page:
        """What is quick to say. `expand` adds what a whole report has time for."""
        solution = self._solution
        paragraphs = [main_result(solution)] if self.converged else []
        settings = model_table(solution, self.model.standardize)
        return Page(
            title=f"Kernel model: {self._family.name}",
            finding="\n\n".join([*paragraphs, self._finding()]),
            tables=[("The model and its priors", settings), ("Estimates", self.summary())],
            figures=[("The data and the fit.", lambda: self.plot().figure)],
            checks=self.checks,
            random_seed=self.random_seed,
            expand=partial(with_diagnostics, solution),
        )

    def _finding(self) -> str:
        return finding(self._problem, self.method, self.seconds, self.checks)

    @cached_property
    def _solution(self) -> Solution:
        return Solution(self._problem, self.idata, self.method, self.random_seed)

    @property
    def _family(self) -> F:
        return cast(F, self._solution.family)

    def _thinned(self, most: int) -> Self:
        solution = self._solution.thinned(most)
        return replace(self, idata=solution.idata, _problem=solution.problem)

    def _predictive_family(self) -> Predictive:
        if not isinstance(self._family, Predictive):
            raise ValueError(
                f"The {self._family.name} loss is unnormalised, and not a distribution to score or "
                "draw from. Use `theta` as a score, or the `density` family."
            )
        return self._family


def solution_of(fit: Fit) -> Solution:
    """For the layers above, since it is no part of a fit's interface."""
    return fit._solution
