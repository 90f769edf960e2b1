"""A problem with its point estimate and any draws: what every result is computed from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import xarray as xr

from bayes_kfam._util.arrays import Array, Coords, labelled
from bayes_kfam.core.problem import Problem
from bayes_kfam.data.observations import Data
from bayes_kfam.data.schema import Schema
from bayes_kfam.data.tables import TableLike, row_labels
from bayes_kfam.families.base import Family
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.results.draws import Draws, RowFunction
from bayes_kfam.results.imputation import DONORS, unforeseen_gaps


@dataclass(frozen=True, eq=False)
class Solution:
    """A problem with its `idata`, the method that made that, and the seed for further draws."""

    problem: Problem
    idata: xr.DataTree
    method: str
    seed: int
    #: Whether θ at new rows regains the prior variance that the basis leaves out.
    residual: bool = True

    @property
    def family(self) -> Family:
        return self.problem.family

    @property
    def schema(self) -> Schema:
        return self.problem.family.schema

    @property
    def point(self) -> xr.Dataset:
        return self.idata["point_estimate"].to_dataset()

    @property
    def posterior(self) -> xr.Dataset:
        return self.idata["posterior"].to_dataset()

    def with_draws(self) -> Self:
        """Itself, or a ValueError if it is a MAP."""
        if self.method == "map":
            raise ValueError("A MAP fit has no draws. Fit with method='mcmc' or 'laplace'.")
        return self

    @property
    def point_values(self) -> Array:
        """The hyperparameters of the point estimate, as a flat vector."""
        return self.problem.flat_values(self.point, 1)[0]

    def draws(self, *, joint: bool = False, residual: bool = True) -> Draws:
        """Without the `residual`, θ is what the likelihood saw: the part that the basis spans."""
        if self.method == "map":
            return replace(self._draws, as_fitted=not residual)
        return replace(
            self._draws,
            seed=self.seed if residual and self.residual else None,
            joint=joint,
            as_fitted=not residual,
        )

    @cached_property
    def _draws(self) -> Draws:
        return Draws.read(
            self.problem, self.point, None if self.method == "map" else self.posterior
        )

    def at_point(self) -> Self:
        """The same with the point estimate alone."""
        return replace(self, method="map")

    def thinned(self, most: int) -> Self:
        """With at most about `most` draws."""
        if self.method == "map":
            return self
        step = -(-self.posterior.sizes["chain"] * self.posterior.sizes["draw"] // most)
        return replace(self, idata=self.idata.isel(draw=slice(None, None, step)))

    def log_likelihood(self) -> xr.DataArray:
        """See `Fit.log_likelihood`."""
        family, data = self.problem.family, self.problem.data
        if not isinstance(family, Likelihood):
            raise ValueError(
                f"The {family.name} loss is unnormalised, not a likelihood, so LOO and the log "
                "likelihood do not apply. Compare such fits on held-out data."
            )
        draws = self.with_draws().draws(residual=False)
        name = family.schema.observed(data)[0]
        if "log_likelihood" in self.idata.children:
            return self.idata["log_likelihood"].to_dataset()[name]
        values = draws.over_rows(family.pointwise, data, family)
        values *= 1.0 if data.weights is None else data.weights
        return self.with_draw_dims(values, {}).rename(name)

    def with_draw_dims(
        self, values: Array, coords: Coords, rows: tuple[str, ...] = ("obs",)
    ) -> xr.DataArray:
        """Label `values` (draws, rows, ...) with chain and draw, or drop that axis for a MAP."""
        dims = (*rows, *(dim for dim in coords if dim not in rows))
        if self.method == "map":
            return labelled(values[0], dims, coords)
        lead = {dim: self.idata["posterior"][dim].to_numpy() for dim in ("chain", "draw")}
        values = values.reshape(len(lead["chain"]), len(lead["draw"]), *values.shape[1:])
        return labelled(values, (*lead, *dims), lead | coords)

    def per_draw(
        self,
        name: str,
        function: RowFunction,
        X: TableLike,
        data: Data,
        coords: Coords,
        family: Family | None = None,
        *,
        joint: bool = True,
    ) -> xr.DataArray:
        """`function` of θ for each draw at these rows, labelled. `data` is `X` in model units."""
        values = self.draws(joint=joint).over_rows(function, data, family or self.family)
        return blanked(self.with_draw_dims(values, row_labels(X) | coords).rename(name), data)

    def per_row(
        self,
        name: str,
        function: RowFunction,
        X: TableLike,
        data: Data,
        coords: Coords,
        family: Family | None = None,
    ) -> xr.DataArray:
        """For a `function` that has already reduced over the draws."""
        draws = self.draws()
        if len(draws) == 1 and unforeseen_gaps(self.problem, data.x).any():
            draws = draws.take(np.zeros(DONORS, dtype=int))  # one for each imputation
        values = draws.over_rows(function, data, family or self.family, axis=0)
        return blanked(
            labelled(values, ("obs", *coords), row_labels(X) | coords).rename(name), data
        )


def blanked(values: xr.DataArray, data: Data) -> xr.DataArray:
    """With NaN at the rows that have a gap, if the fit dropped such rows."""
    if data.incomplete is None:
        return values
    return values.where(xr.DataArray(~data.incomplete, dims="obs"))
