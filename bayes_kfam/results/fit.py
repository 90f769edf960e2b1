"""The result of fitting a model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.checks import Check
from bayes_kfam.core.problem import Problem
from bayes_kfam.families.base import Coords, Data, Family
from bayes_kfam.kernels.joint import JointKernel
from bayes_kfam.results.arviz_notices import quiet_arviz
from bayes_kfam.results.draws import Draws, RowFunction
from bayes_kfam.results.page import Page, Reportable
from bayes_kfam.results.tree import STORED_VALUES, labelled
from bayes_kfam.storage.archive import save
from bayes_kfam.storage.atomic import FilePath
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.axes import Axes

    from bayes_kfam.model import KernelModel
    from bayes_kfam.workflow.predictive import PredictiveCheck


@stored("fit")
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Reportable):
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
    def hyperparameters(self) -> dict[str, Any]:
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
        return self._family.joint_kernel_type()(
            self._family, self._problem.bind(self._point_values)
        )

    def theta(self, X: Any, *, joint: bool = False) -> xr.DataArray:
        """The latent functions at each row, on the scale of the standardised response.

        Each row's draws follow its own posterior, whatever other rows are asked for. Away from the
        training data, draws are jointly right across rows only with `joint`, which costs rows³.
        """
        data = self._family.encode(X)
        coords = self._family.theta_coords(data)
        return self._per_draw("theta", self._family.theta_at_rows, X, data, coords, joint=joint)

    def predict(
        self, X: Any, *, exposure: Any = None, average: bool = False, joint: bool = False
    ) -> xr.DataArray:
        """E[y | x] for each draw: class probabilities along "class", or a density or intensity.

        `average` gives the mean over the draws without holding them all. `joint` is as in `theta`.
        """
        family = self._family
        data, coords = family.encode(X, exposure=exposure), family.expectation_coords()
        if not average:
            return self._per_draw("prediction", family.expectation, X, data, coords, joint=joint)
        return self._per_row(
            "prediction",
            lambda theta, rows: family.expectation(theta, rows).mean(axis=0),
            X,
            data,
            coords,
        )

    def sample(
        self, X: Any, *, exposure: Any = None, joint: bool = False, random_seed: Seed = None
    ) -> xr.DataArray:
        """One posterior predictive draw of y at each row, for each draw of θ."""
        family, rng = self._sampling_family, np.random.default_rng(read_seed(random_seed))
        data = family.encode(X, exposure=exposure)
        return self._per_draw(
            "y",
            lambda theta, rows: family.replicate(theta, rows, rng),
            X,
            data,
            {},
            family,
            joint=joint,
        )

    def log_density(self, X: Any, y: Any = None, *, exposure: Any = None) -> xr.DataArray:
        """log p(y | x) for each row, with p averaged over the posterior, in the data's units."""
        family = self._family
        family.check_response(y)

        def averaged(theta: list[Array], rows: Data) -> Array:
            terms = family.log_probability(theta, rows)
            return logsumexp(terms, axis=0) - np.log(len(terms))

        return self._per_row("log_density", averaged, X, family.encode(X, y, exposure=exposure), {})

    def log_likelihood(self) -> xr.DataArray:
        """Each training observation's log likelihood for each draw, stored or computed now."""
        family, data = self._problem.family, self._problem.data
        if not family.normalised:
            raise ValueError(
                f"The {family.name} loss is unnormalised, not a likelihood, so LOO and the log "
                "likelihood do not apply. Compare such fits on held-out data."
            )
        if self.method == "map":
            raise ValueError("A MAP fit has no draws. Fit with method='mcmc' or 'laplace'.")
        name = family.observed(data)[0]
        if "log_likelihood" in self.idata.children:
            return self.idata["log_likelihood"].to_dataset()[name]
        values = replace(self._draws(), seed=None).over_rows(family.pointwise, data, family)
        values *= 1.0 if data.weights is None else data.weights
        return self._with_draw_dims(values, {}).rename(name)

    def loo(self, **options: Any) -> Any:
        """`arviz.loo`, with its options. Very large fits use as many draws as fit in 1 GB."""
        from arviz_stats import loo

        fit = self._thinned(max(15 * STORED_VALUES // len(self._problem.data), 400))
        terms = fit.log_likelihood().to_dataset()
        tree = xr.DataTree.from_dict({"posterior": fit.idata["posterior"], "log_likelihood": terms})
        with quiet_arviz():
            return loo(tree, **options)

    def check_predictions(self, *, random_seed: Seed = None) -> "PredictiveCheck":
        """Set the data beside data sets simulated from the posterior.

        The result has a `table`, `checks`, and a `plot()` that suits the family: calibration for
        classes, a rootogram for counts, LOO-PIT for real values and ECDFs for densities.
        """
        from bayes_kfam.workflow.predictive import check_predictions

        seed = self.random_seed if random_seed is None else read_seed(random_seed)
        return check_predictions(self, seed)

    def prior_sensitivity(self, **options: Any) -> pd.DataFrame:
        """`arviz.psense_summary`, with its options, for the hyperparameters and a few predictions.

        It scales the priors on the hyperparameters and intercepts, and not the whitened weights'.
        """
        from bayes_kfam.workflow.sensitivity import prior_sensitivity

        return prior_sensitivity(self, **options)

    def summary(self, var_names: list[str] | None = None, **options: Any) -> pd.DataFrame:
        """The MAP beside `arviz.summary`, with its options; by default of all but θ and weights."""
        from bayes_kfam.results.summary import summarise

        return summarise(self, var_names, **options)

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """The data and the fit. Many columns are held at their medians, but for one `column`.

        By default that is the one along which the prediction moves most.
        """
        from bayes_kfam.plots.fits import plot_expectation

        return plot_expectation(self, column, ax)

    def build(self) -> "pm.Model":
        """The PyMC model in this fit's own basis, to which the draws in `idata` belong."""
        from bayes_kfam.core.pymc_model import build_model

        return build_model(self._problem)

    def save(self, path: FilePath) -> None:
        """Write one netCDF file, training data included, for `bayes_kfam.load`."""
        save(self, path)

    def __repr__(self) -> str:
        from bayes_kfam.results.summary import finding

        return "\n".join([finding(self), *(f"  {check}" for check in self.checks)])

    def _repr_page_(self) -> Page:
        from bayes_kfam.results.summary import fit_page

        return fit_page(self)

    # For subclasses, plots and reports

    @property
    def _family(self) -> Any:
        return self._problem.family

    @property
    def _sampling_family(self) -> Any:
        """The family with quadrature nodes fine enough to draw from, if it has any."""
        return self._family.refined()

    @property
    def _point_values(self) -> Array:
        return self._problem.flat_values(self.idata["point_estimate"].to_dataset(), 1)[0]

    def _draws(self, joint: bool = False) -> Draws:
        point = self.idata["point_estimate"].to_dataset()
        if self.method == "map":
            return Draws.read(self._problem, point, None)
        draws = Draws.read(self._problem, point, self.idata["posterior"].to_dataset())
        return replace(draws, seed=self.random_seed, joint=joint)

    def _thinned(self, most: int) -> Self:
        """This fit with at most about `most` draws."""
        if self.method == "map":
            return self
        sizes = self.idata["posterior"].sizes
        step = -(-sizes["chain"] * sizes["draw"] // most)
        return replace(self, idata=self.idata.isel(draw=slice(None, None, step)))

    def _with_draw_dims(
        self, values: Array, coords: Coords, rows: tuple[str, ...] = ("obs",)
    ) -> xr.DataArray:
        dims = (*rows, *(dim for dim in coords if dim not in rows))
        if self.method == "map":
            return labelled(values[0], dims, coords)
        lead = {dim: self.idata["posterior"][dim].to_numpy() for dim in ("chain", "draw")}
        values = values.reshape(len(lead["chain"]), len(lead["draw"]), *values.shape[1:])
        return labelled(values, (*lead, *dims), lead | coords)

    def _per_draw(
        self,
        name: str,
        function: RowFunction,
        X: Any,
        data: Data,
        coords: Coords,
        family: Family | None = None,
        *,
        joint: bool = False,
    ) -> xr.DataArray:
        values = self._draws(joint).over_rows(function, data, family or self._family)
        return self._with_draw_dims(values, _row_labels(X) | coords).rename(name)

    def _per_row(
        self,
        name: str,
        function: RowFunction,
        X: Any,
        data: Data,
        coords: Coords,
        family: Family | None = None,
    ) -> xr.DataArray:
        """For a `function` that has already reduced over the draws."""
        values = self._draws().over_rows(function, data, family or self._family, axis=0)
        return labelled(values, ("obs", *coords), _row_labels(X) | coords).rename(name)


def _row_labels(X: Any) -> Coords:
    plain = isinstance(X, pd.DataFrame | pd.Series) and X.index.nlevels == 1
    return {"obs": X.index.rename("obs")} if plain else {}
