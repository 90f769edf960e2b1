"""What the families with a real-valued response share."""

from abc import abstractmethod
from typing import Any

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor, is_constant, spread
from bayes_kfam.checks import warn
from bayes_kfam.data.tables import Table, read_column
from bayes_kfam.families.base import Coords, Data, Family
from bayes_kfam.families.curvature import Latents


class RealFamily(Family):
    """The response is held as (y − `_shift`) / `_unit`, whose standard deviation is `_spread`."""

    _shift: float
    _unit: float
    _spread: float

    def learn_more(self, table: Table, y: Any, standardize: bool) -> dict[str, Any]:
        values = read_column(y, "y", len(table))
        sd = float(spread(values))
        if is_constant(values):
            warn(f"y is constant at {values[0]:g}: the data says nothing about its spread.")
            sd = 1e-6 * max(abs(values[0]), 1.0)
        if standardize:
            return {"_shift": float(values.mean()), "_unit": sd, "_spread": 1.0}
        return {"_shift": 0.0, "_unit": 1.0, "_spread": sd}

    def encode_response(self, y: Any, rows: int) -> Array:
        return (read_column(y, "y", rows) - self._shift) / self._unit

    def decode_response(self, y: Tensor) -> Tensor:
        return self._shift + self._unit * y

    def observed(self, data: Data) -> tuple[str, Array, Coords]:
        return "y", self.decode_response(data.y), {}

    @abstractmethod
    def noise_sd(self, theta: Latents, data: Data) -> Array:
        """The standard deviation of y given θ, in the data's units."""

    @abstractmethod
    def predictive_quantiles(self, theta: Latents, data: Data, levels: Array) -> Array:
        """Quantiles (rows, levels) of y, mixed over the draws on the first axis of θ."""

    def result_type(self) -> Any:
        from bayes_kfam.results.regression import RegressionFit

        return RegressionFit


class GaussianFamily(RealFamily):
    @abstractmethod
    def mean_and_sd(self, theta: list[Tensor], xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """In the data's units."""

    def expectation(self, theta: Latents, data: Data) -> Array:
        return self.mean_and_sd(theta)[0]

    def noise_sd(self, theta: Latents, data: Data) -> Array:
        return self.mean_and_sd(theta)[1]

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return np.asarray(rng.normal(*self.mean_and_sd(theta)))

    def predictive_quantiles(self, theta: Latents, data: Data, levels: Array) -> Array:
        from scipy.optimize.elementwise import find_root
        from scipy.special import ndtr, ndtri

        mean, sd = self.mean_and_sd(theta)
        centre, unit = np.median(mean, axis=0), np.median(sd, axis=0)
        mean, sd = (mean - centre) / unit, sd / unit

        def excess(y: Array, row: Array, level: float) -> Array:
            return ndtr((y - mean[:, row]) / sd[:, row]).mean(axis=0) - level

        quantiles = []
        for level in levels:
            each = mean + sd * ndtri(level)  # the mixture's quantile lies among its components'
            bracket = each.min(axis=0) - 1, each.max(axis=0) + 1
            rows = np.arange(len(data))
            root = find_root(excess, bracket, args=(rows, level), tolerances={"xatol": 1e-9})
            quantiles.append(centre + unit * root.x)
        return np.stack(quantiles, axis=-1)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        mean, sd = self.mean_and_sd(theta, pt)
        return pm.Normal("y", mean, sd, observed=self.decode_response(data.y), dims="obs")
