"""Fits whose response is a real number."""

from typing import TYPE_CHECKING

import xarray as xr

from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.gaussian import RealFamily
from bayes_kfam.plots.fits import plot_expectation, plot_regression
from bayes_kfam.plots.style import BAND
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.grids import PLOTTED_DRAWS, grid_through
from bayes_kfam.storage.registry import stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@stored("regression_fit")
class RegressionFit[F: RealFamily](Fit[F]):
    """A `Fit` of a family with a numeric response."""

    def noise(
        self,
        X: TableLike,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
    ) -> xr.DataArray:
        """The standard deviation of y about its mean at each row, for each draw.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        exposure, trials, offset : number or (rows,), optional
            For the families that were fitted with them. By default 1, and an offset 0.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs), in the units of y.
        """
        return self._solution.per_draw(
            "noise", self._family.noise_sd, X, self._encoded(X, None, exposure, trials, offset), {}
        )

    def plot(self, column: str | int | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot the data, the mean with its 90% band, and the 90% predictive interval.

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
        grid, few = grid_through(self._solution, column), self._thinned(PLOTTED_DRAWS)
        units = self._unit_sizes()
        mean = few.predict(grid.frame, **units, average=False, joint=False)
        if units:  # the rows' own sizes differ, so no one interval suits them
            return plot_expectation(grid, mean, ax)
        return plot_regression(grid, mean, few.interval(grid.frame, prob=BAND).to_numpy(), ax)
