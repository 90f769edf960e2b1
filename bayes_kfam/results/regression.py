"""Fits whose response is a real number."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_fraction
from bayes_kfam.results.fit import Fit
from bayes_kfam.storage.registry import stored


@stored("regression_fit")
class RegressionFit(Fit):
    """A `Fit` of the normal or natural_normal family."""

    def noise(self, X: Any) -> xr.DataArray:
        """The standard deviation of y at each row, for each draw, in the units of y."""
        return self._per_draw("noise", self._family.noise_sd, X, self._family.encode(X), {})

    def interval(self, X: Any, *, prob: float = 0.9) -> xr.DataArray:
        """The equal-tailed predictive interval for a new y, with dimensions (obs, ci_bound)."""
        tail = (1 - check_fraction(prob, "prob")) / 2
        family = self._sampling_family
        quantiles = partial(family.predictive_quantiles, levels=np.array([tail, 1 - tail]))
        coords = {"ci_bound": ["lower", "upper"]}
        return self._per_row("interval", quantiles, X, family.encode(X), coords, family)

    def plot(self, column: str | int | None = None, *, ax: Any = None) -> Any:
        """The data, the mean with its band, and the predictive interval."""
        from bayes_kfam.plots.fits import plot_regression

        return plot_regression(self, column, ax)
