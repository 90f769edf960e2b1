"""Counts: kernel Poisson regression."""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.checks import Check
from bayes_kfam.data.observations import Data, Prepared
from bayes_kfam.data.responses import Counts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.base import FittedMode, row_data
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.exponential import ExponentialFamily
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.negative_binomial import NegativeBinomial
from bayes_kfam.families.overdispersion import overdispersion_check
from bayes_kfam.families.parametric import ParametricFamily
from bayes_kfam.families.rates import LARGEST_LOG_RATE, log_rate
from bayes_kfam.storage.registry import with_attributes


class Poisson(ExponentialFamily, ParametricFamily):
    """y ~ Poisson(exposure · exp θ(x)), with the joint kernel k(x, x′) y y′.

    Pass `exposure` to `fit` and to the predictions. Where it is left out it is 1. If the counts are
    overdispersed, the default kernel gains noise in each row, and a fit with your own warns.

    Examples
    --------
    >>> model = bk.KernelModel("poisson", kernel=bk.kernels.Linear(), sigma=10.0)
    >>> fit = model.fit([0, 1, 2], [100, 200, 400], exposure=10, method="map")
    >>> fit.predict([3], exposure=1).to_numpy().round()
    array([80.])
    """

    name, link_name = "poisson", "log rate"
    has_log_link = True
    reader = Reader(Counts, ("weights", "exposure", "offset"))
    distribution = stats.poisson
    sums_exponentials = True

    def latents(self, data: Data) -> list[LatentFunction]:
        return [log_rate(data)]

    def natural_parameter(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        per_unit = self.mixed(theta, xp)
        return per_unit if data.exposure is None else per_unit + np.log(data.exposure)[:, None]

    def statistic(self, y: Array) -> Array:
        return y[:, None]

    def log_base(self, y: Array) -> Array:
        return -special.gammaln(y + 1)

    def log_partition(self, theta: Tensor, xp: Namespace) -> Tensor:
        return xp.exp(theta[..., 0])

    def moments(self, theta: Array) -> tuple[Array, Array]:
        rate = np.exp(theta)
        return rate, rate[..., None]

    def pointwise(self, theta: list[Tensor], data: Prepared, xp: Namespace = np) -> Tensor:
        # Taken relative to the rate y, since y θ − exp θ loses every decimal for counts near 1e9.
        reference = np.maximum(data.y, 1)
        log_ratio = self.natural_parameter(theta, data, xp)[..., 0] - np.log(reference)
        at_reference = data.y * np.log(reference) - reference + data.log_base
        return (data.y * log_ratio - reference * xp.expm1(log_ratio)) + at_reference

    def parameters(self, theta: Latents, data: Data) -> tuple[Array]:
        return (self.expectation(theta, data),)

    def sample(self, theta: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(np.exp(np.minimum(theta[..., 0], LARGEST_LOG_RATE)))

    def outside_domain(self, theta: Latents) -> None:
        return None

    def with_row_noise(self, data: Data) -> NegativeBinomial:
        """Gamma-distributed noise in the rate gives the negative binomial."""
        return with_attributes(NegativeBinomial(), schema=self.schema)

    def checks(self, fitted: FittedMode) -> list[Check]:
        mean = self.expectation(fitted.theta, fitted.data)
        return [overdispersion_check(self, fitted, mean, "use the negative_binomial family")]

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        rate = pm.math.exp(self.mixed(theta, pm.math)[:, 0])
        if data.exposure is not None:
            rate *= row_data("exposure", data.exposure)
        return pm.Poisson("y", rate, observed=self.observed_data(data), dims="obs")
