"""A fit's summary, and the checks of its model against the training data."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
import xarray as xr

from bayes_kfam._util.arguments import read_seed
from bayes_kfam._util.arrays import Coords, Seed
from bayes_kfam.families.base import Family
from bayes_kfam.results.extension import Extension
from bayes_kfam.results.fit.state import FitState
from bayes_kfam.results.loo import leave_one_out
from bayes_kfam.results.pareto import laplace_log_weights, pareto_k
from bayes_kfam.results.predictive import PredictiveCheck, check_predictions
from bayes_kfam.results.sensitivity import NameFilter, prior_sensitivity
from bayes_kfam.results.summary import (
    summarise,
)

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData


class DiagnosticMethods[F: Family](FitState[F]):
    """The methods of a `Fit` that summarise it or criticise its model."""

    def summary(self, var_names: list[str] | None = None, **options: object) -> pd.DataFrame:
        """The point estimate beside `arviz.summary` of any draws.

        Parameters
        ----------
        var_names : list of str, optional
            Variables of `idata`, to show as they are there. By default, all but θ and the basis
            weights are shown in the data's units, under their columns' and terms' names.
        **options
            For `arviz.summary`.

        Returns
        -------
        pandas.DataFrame
            Intercepts and the sds of terms are on the scale of the link. A Laplace fit holds its
            hyperparameters at one value, so they have no sd. It has "pareto_k" where MCMC has R-hat
            and ESS: above 0.7 its Gaussian misses part of the weights' posterior, and 0 is ideal.
        """
        if self._extension:
            return self._extended_summary(var_names, options)
        table = summarise(self._solution, var_names, options)
        if self.method == "laplace":
            table["pareto_k"] = max(self._pareto_k, 0.0)
        return table

    def log_likelihood(self) -> xr.DataArray:
        """The log likelihood of each training row, times its weight, for each draw.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs).
        """
        return self._solution.log_likelihood()

    def loo(self, **options: object) -> "ELPDData":
        """Estimate the log density of new observations, by leaving out each training one in turn.

        Of a row with a weight of 3, one observation is left out, and its score counts three times.
        A very large fit uses as many draws as fit in 1 GB.

        Parameters
        ----------
        **options
            For `arviz.loo`, such as `pointwise`.

        Returns
        -------
        arviz ELPDData
            With the total `elpd`, its `se`, and a Pareto k that says whether each term is reliable.
        """
        return leave_one_out(self._solution, options)

    def check_predictions(self, *, random_seed: Seed = None) -> PredictiveCheck:
        """Set the training data beside data sets simulated from the posterior.

        Parameters
        ----------
        random_seed : int or Generator, optional
            By default the fit's own, so that the result repeats.

        Returns
        -------
        PredictiveCheck
            With a `table`, `checks`, and a `plot()` that suits the family: calibration for classes,
            a rootogram for counts, LOO-PIT for real values and ECDFs for densities.
        """
        seed = self.random_seed if random_seed is None else read_seed(random_seed)
        return check_predictions(self._solution, seed)

    def prior_sensitivity(
        self,
        var_names: str | list[str] | None = None,
        *,
        filter_vars: NameFilter = None,
        coords: Coords | None = None,
        **options: object,
    ) -> pd.DataFrame:
        """How far the posterior moves when the prior or the likelihood is raised to a power.

        It scales the priors on the hyperparameters and intercepts, and not the whitened weights'.

        Parameters
        ----------
        var_names : str or list of str, optional
            Variables of the posterior, or "prediction" for E[y] at five training rows. By default
            that, the hyperparameters and the intercepts.
        filter_vars, coords, **options
            As for `arviz.psense_summary`.

        Returns
        -------
        pandas.DataFrame
            A row for each entry, with its sensitivity to the "prior" and to the "likelihood", and
            a "diagnosis".
        """
        return prior_sensitivity(
            self._solution, var_names, filter_vars=filter_vars, coords=coords, **options
        )

    def _extended_summary(
        self, var_names: list[str] | None, options: dict[str, object]
    ) -> pd.DataFrame:
        """With any small variables that were added, and no MAP."""
        solution = self._solution
        added = [
            name for name in cast(Extension, self._extension).names if name in solution.posterior
        ]
        means = {name: solution.posterior[name].mean(("chain", "draw")) for name in added}
        idata = self.idata.copy()
        idata["point_estimate"] = solution.point.assign(means)
        solution, small = replace(solution, idata=idata), [n for n in added if means[n].size <= 20]
        tables = [summarise(solution, var_names, options)]
        tables += [summarise(solution, small, options)] if small and not var_names else []
        return pd.concat(tables).drop(columns="map")

    @cached_property
    def _pareto_k(self) -> float:
        return pareto_k(
            laplace_log_weights(self._solution, np.random.default_rng(self.random_seed))
        )
