"""Fits whose response is a real number."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_fraction
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.base import encoded
from bayes_kfam.families.gaussian import RealFamily
from bayes_kfam.families.integrated import for_sampling
from bayes_kfam.plots.fits import plot_regression
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.grids import PLOTTED_DRAWS, grid_through
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@stored("regression_fit")
class RegressionFit[F: RealFamily](Fit[F]):
    """A `Fit` of the normal or natural_normal family."""

    def noise(self, X: TableLike) -> xr.DataArray:
        """The standard deviation of y at each row, for each draw, in the units of y."""
        return self._solution.per_draw(
            "noise", self._family.noise_sd, X, encoded(self._family, X), {}
        )

    def interval(self, X: TableLike, *, prob: float = 0.9) -> xr.DataArray:
        """The equal-tailed predictive interval for a new y, with dimensions (obs, ci_bound)."""
        tail = (1 - check_fraction(prob, "prob")) / 2
        family = for_sampling(self._family)
        quantiles = partial(family.predictive_quantiles, levels=np.array([tail, 1 - tail]))
        coords = {"ci_bound": ["lower", "upper"]}
        return self._solution.per_row("interval", quantiles, X, encoded(family, X), coords, family)

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """The data, the mean with its band, and the predictive interval."""
        grid, few = grid_through(self._solution, column), self._thinned(PLOTTED_DRAWS)
        interval = few.interval(grid.frame, prob=BAND).to_numpy()
        return plot_regression(grid, few.predict(grid.frame), interval, ax)
