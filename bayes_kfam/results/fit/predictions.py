"""A fit's predictions at new rows."""

from functools import partial

import numpy as np
import xarray as xr

from bayes_kfam._util.arguments import check_fraction, read_seed
from bayes_kfam._util.arrays import Seed
from bayes_kfam.checks import warn
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Numbers
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.data.weights import expanded
from bayes_kfam.families.base import Family, encoded
from bayes_kfam.families.gaussian import RealFamily
from bayes_kfam.families.protocols import Predictive
from bayes_kfam.results.fit.state import FitState
from bayes_kfam.results.predictive import simulated_quantiles


class PredictionMethods[F: Family](FitState[F]):
    """The methods of a `Fit` that take new rows."""

    def theta(self, X: TableLike, *, joint: bool = True) -> xr.DataArray:
        """The latent functions θ at each row, on the scale of the standardised response.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        joint : bool
            Whether each draw is of one function, so that differences and sums over rows have the
            right spread. Without it the draws come sooner and are the same in any batch of rows,
            but suit only results for each row alone.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs), and one more dimension where the family has several latents.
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
        trials: RowValues = None,
        offset: RowValues = None,
        average: bool = False,
        joint: bool = True,
    ) -> xr.DataArray:
        """The expected response E[y | x]; or class probabilities, a density or an intensity.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        exposure, trials, offset : number or (rows,), optional
            For the families that were fitted with them. By default 1, and an offset 0.
        average : bool
            Give the mean over the draws, without holding them all.
        joint : bool
            As in `theta`.

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs), or obs alone for a MAP or an `average`; and "class" for labels.

        Examples
        --------
        >>> fit = bk.KernelModel("poisson").fit([0, 1, 2, 3], [1, 4, 9, 30], method="laplace")
        >>> fit.predict([0.5, 2.5]).dims, fit.predict([0.5, 2.5], average=True).dims
        (('chain', 'draw', 'obs'), ('obs',))
        """
        family = self._family
        data, coords = self._encoded(X, None, exposure, trials, offset), family.schema.class_coords
        if not (average or self.method == "map"):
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
        trials: RowValues = None,
        offset: RowValues = None,
        joint: bool = True,
        random_seed: Seed = None,
    ) -> xr.DataArray:
        """One posterior predictive draw of y at each row, for each draw of θ.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        exposure, trials, offset : number or (rows,), optional
            For the families that were fitted with them. By default 1, and an offset 0.
        joint : bool
            As in `theta`.
        random_seed : int or Generator, optional

        Returns
        -------
        xarray.DataArray
            On (chain, draw, obs), in the units of y.
        """
        family, rng = (
            self._predictive_family().for_sampling(),
            np.random.default_rng(read_seed(random_seed)),
        )
        data = self._encoded(X, None, exposure, trials, offset)
        return self._solution.per_draw(
            "y",
            lambda theta, rows: family.replicate(theta, rows, rng),
            X,
            data,
            {} if family.schema.has_classes else family.schema.class_coords,
            family,
            joint=joint,
        )

    def log_density(
        self,
        X: TableLike,
        y: RowValues = None,
        *,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
        censored: RowValues = None,
    ) -> xr.DataArray:
        """The log predictive density of each row, log p(y | x), with p averaged over the posterior.

        Where few draws come near a numeric y, θ's posterior is taken as normal and integrated out.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        y : (rows,), optional
            The responses to score, for the families that have one.
        exposure, trials, offset : number or (rows,), optional
            For the families that were fitted with them. By default 1, and an offset 0.
        censored : (rows,) of bool, optional
            True where y is only a lower bound. Such a row scores the probability above it.

        Returns
        -------
        xarray.DataArray
            On obs. The density is in the data's units, so it compares across families.
        """
        family = self._predictive_family()
        family.schema.check_response(y)
        data = self._encoded(X, y, exposure, trials, offset, censored)
        return self._solution.per_row("log_density", family.log_predictive, X, data, {})

    def interval(
        self,
        X: TableLike,
        *,
        prob: float = 0.9,
        exposure: RowValues = None,
        trials: RowValues = None,
        offset: RowValues = None,
    ) -> xr.DataArray:
        """The equal-tailed predictive interval for a new y at each row.

        Parameters
        ----------
        X : table or array
            Rows with the training data's columns. A table's are matched by name.
        prob : float
            The probability inside it. For counts the ends are whole, and it holds at least this.
        exposure, trials, offset : number or (rows,), optional
            For the families that were fitted with them. By default 1, and an offset 0.

        Returns
        -------
        xarray.DataArray
            On (obs, ci_bound), whose labels are "lower" and "upper".
        """
        tail, family = (1 - check_fraction(prob, "prob")) / 2, self._family.for_sampling()
        if not isinstance(family.schema.response, Numbers):
            raise ValueError(f"The {family.name} family has no numeric response, so no interval.")
        if isinstance(family, RealFamily):
            quantiles = family.predictive_quantiles
        else:
            quantiles = partial(simulated_quantiles, self._predictive_family(), self.random_seed)
        return self._solution.per_row(
            "interval",
            lambda theta, rows: quantiles(theta, rows, np.array([tail, 1 - tail])),
            X,
            self._encoded(X, None, exposure, trials, offset),
            {"ci_bound": ["lower", "upper"]},
            family,
        )

    def _unit_sizes(self) -> dict[str, RowValues]:
        """An exposure or trials of 1, and a typical offset, if the fit had them."""
        data = self._problem.data
        sizes: dict[str, RowValues] = {
            n: 1.0 for n in ("exposure", "trials") if getattr(data, n) is not None
        }
        if data.offset is not None:
            sizes["offset"] = float(np.median(expanded(data.offset, data.weights)))
        return sizes

    def _encoded(
        self,
        X: TableLike,
        y: RowValues,
        exposure: RowValues,
        trials: RowValues,
        offset: RowValues,
        censored: RowValues = None,
    ) -> Data:
        given = {"exposure": exposure, "trials": trials, "offset": offset, "censored": censored}
        for name, usual in {"exposure": 1, "trials": 1, "offset": 0}.items():
            if given[name] is None and getattr(self._problem.data, name) is not None:
                warn(
                    f"The fit had {name}, but none is given here, so it is {usual}. Pass `{name}`."
                )
        return encoded(self._family, X, y, **given)

    def _predictive_family(self) -> Predictive:
        if not isinstance(self._family, Predictive):
            raise ValueError(
                f"The {self._family.name} loss is unnormalised, and not a distribution to score or "
                "draw from. Use `theta` as a score, or the `density` family."
            )
        return self._family
