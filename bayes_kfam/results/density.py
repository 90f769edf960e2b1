"""Fits whose g is an integral: densities and point processes."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_count, read_seed
from bayes_kfam._util.arrays import Array, Seed
from bayes_kfam.data.tables import read_table
from bayes_kfam.families.base import Data
from bayes_kfam.families.point_process import read_window
from bayes_kfam.results.fit import Fit
from bayes_kfam.results.regression import RegressionFit
from bayes_kfam.storage.registry import stored

_DRAWS_AT_ONCE = 250  # each holds θ at every node


class IntegratedFit(Fit):
    @property
    def normaliser_error(self) -> float:
        """How far the MAP's g moves when it is computed on four times as many nodes."""
        problem = self._problem
        weights = problem.flat_weights(self.idata["point_estimate"].to_dataset(), 1)[0]
        return self._family.normaliser_error(
            lambda sites: problem.theta_at(sites, self._point_values, weights), problem.data
        )


@stored("density_fit")
class DensityFit(IntegratedFit):
    """A `Fit` of the density family. `predict` gives the density, for each draw."""

    def sample(self, size: int = 1, *, random_seed: Seed = None) -> xr.DataArray:  # type: ignore[override]
        """`size` new points for each draw of θ, on (obs, column). Times are seconds since 1970."""
        size, rng = check_count(size, "size"), np.random.default_rng(read_seed(random_seed))
        family = self._family.refined(int(rng.integers(1, 2**31)))
        draws, data = self._draws(), self._problem.data.take(slice(1))
        points = []
        for start in range(0, len(draws), _DRAWS_AT_ONCE):
            part = slice(start, start + _DRAWS_AT_ONCE)
            some = replace(draws, values=draws.values[part], weights=draws.weights[part])
            points.append(
                some.over_rows(lambda t, rows: family.draw(t, rows, size, rng), data, family)
            )
        coords = {"column": list(family._columns.names)}
        return self._with_draw_dims(np.concatenate(points), coords).rename("x")

    def plot(self, column: str | int | None = None, *, ax: Any = None) -> Any:
        """The density with its band in one dimension, its contours in two, or one marginal."""
        from bayes_kfam.plots.densities import plot_density

        return plot_density(self, column, ax)


@stored("point_process_fit")
class PointProcessFit(DensityFit):
    """A `Fit` of a point process. `predict` gives the intensity, for each draw.

    `log_density`, `sample` and LOO concern where an event falls, given that one happens.
    """

    def expected_count(self, window: Any = None) -> xr.DataArray:
        """The intensity's integral over a `window`, by default the whole one, for each draw."""
        family = self._family
        cells = family.quadrature
        if window is not None:
            corners = (
                read_window(window, family._columns) - family._columns.centre
            ) / family._columns.scale
            if family.outside(corners).any():
                raise ValueError(
                    "That window reaches outside the one that the model was fitted on."
                )
            cells = family.cells(corners, len(cells.nodes))
        total = np.zeros(len(self._draws()))
        for theta, rows in self._draws().chunks(Data(cells.nodes), family):
            total += family.expectation(theta, rows).sum(axis=1) * np.exp(cells.log_weights[0])
        return self._with_draw_dims(total, {}, rows=()).rename("expected_count")

    def plot(self, column: str | int | None = None, *, ax: Any = None) -> Any:
        """The events and the intensity: a curve with its band, or a map."""
        from bayes_kfam.plots.densities import plot_intensity

        return plot_intensity(self, ax)


@stored("conditional_density_fit")
class ConditionalDensityFit(IntegratedFit, RegressionFit):
    """A `RegressionFit` of a conditional density. `theta` has a dimension "y" for the nodes."""

    def density(self, X: Any, y: Any, *, average: bool = False) -> xr.DataArray:
        """p(y | x) at every pair of a row of `X` and a value in `y`, on (obs, y), for each draw."""
        family, grid = self._family, read_table(y, "y").values[:, 0]
        family = family.with_extra_levels(family.encode_response(y, len(grid)))

        def density(theta: list[Array], rows: Data) -> Array:
            values = family.density_at_extra_levels(theta, rows)
            return values.mean(axis=0) if average else values

        evaluate = self._per_row if average else self._per_draw
        return evaluate("density", density, X, family.encode(X), {"y": grid}, family)

    def plot(self, column: str | int | None = None, *, ax: Any = None) -> Any:
        """The data over the conditional density, along one `column`."""
        from bayes_kfam.plots.densities import plot_conditional_density

        return plot_conditional_density(self, column, ax)
