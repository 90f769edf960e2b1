"""What the families with a real-valued response share."""

from abc import abstractmethod
from typing import cast

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Measurements, Numbers
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.censoring import observe_censored
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.protocols import Likelihood


class RealFamily(Likelihood):
    """A likelihood for a response that is one number, and so has intervals and a spread."""

    reader = Reader(Measurements)

    @property
    def response(self) -> Numbers:
        """The map between y and model units."""
        return cast(Numbers, self.schema.response)

    @abstractmethod
    def noise_sd(self, theta: Latents, data: Data) -> Array:
        """The standard deviation of y given θ, in the data's units."""

    @abstractmethod
    def predictive_quantiles(self, theta: Latents, data: Data, levels: Array) -> Array:
        """Quantiles (rows, levels) of y, mixed over the draws on the first axis of θ."""


class GaussianFamily(RealFamily):
    """A family in which y is normal given θ, so that its predictive is a mixture of normals."""

    @abstractmethod
    def mean_and_sd(self, theta: list[Tensor], xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation (..., rows) of y given θ, in the data's units."""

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

        return observe_censored(self, data, pm.Normal, *self.mean_and_sd(theta, pt))
