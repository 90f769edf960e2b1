"""Successes out of a number of trials."""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.checks import Check
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Counts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.base import FittedMode, row_data
from bayes_kfam.families.beta_binomial import BetaBinomial
from bayes_kfam.families.curvature import Curvature, Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.mixing import NaturalForm
from bayes_kfam.families.overdispersion import overdispersion_check
from bayes_kfam.families.parametric import ParametricFamily
from bayes_kfam.families.trials import checked_trials, half_log_odds, trials_of
from bayes_kfam.storage.registry import with_attributes


class Binomial(ParametricFamily, NaturalForm):
    """y ~ Binomial(trials, p), where the log odds of p are 2θ(x).

    It is the bernoulli family with a row's trials taken together. Pass `trials` to `fit` and to the
    predictions. Where it is left out it is 1, so that `predict` gives p.

    Examples
    --------
    >>> model = bk.KernelModel("binomial", kernel=bk.kernels.Linear(), sigma=1.0)
    >>> fit = model.fit([0, 1], [200, 700], trials=1000, method="map")
    >>> fit.predict([0, 1], trials=1).to_numpy().round(2)
    array([0.2, 0.7])
    """

    name, link_name = "binomial", "log odds"
    reader = Reader(Counts, ("weights", "trials", "offset"))
    distribution = stats.binom
    link_scale = 2.0

    def prepare(self, data: Data) -> Data:
        return checked_trials(data)

    def latents(self, data: Data) -> list[LatentFunction]:
        return [half_log_odds()]

    def with_row_noise(self, data: Data) -> BetaBinomial | None:
        """Beta-distributed noise in p, which single trials could not show."""
        several = (trials_of(data) > 1).any()
        return with_attributes(BetaBinomial(), schema=self.schema) if several else None

    def checks(self, fitted: FittedMode) -> list[Check]:
        if not self.with_row_noise(fitted.data):
            return []
        remedy = "leave the kernel out, or add to it a Group kernel on a column of row numbers"
        variance = self.noise_sd(fitted.theta, fitted.data) ** 2
        return [overdispersion_check(self, fitted, variance, remedy)]

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        odds, failures = 2 * self.mixed(theta, xp)[..., 0], trials_of(data) - data.y
        log_choose = -np.log1p(trials_of(data)) - special.betaln(data.y + 1, failures + 1)
        return log_choose - data.y * xp.logaddexp(0, -odds) - failures * xp.logaddexp(0, odds)

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        slope = 2 * (data.y - self.expectation(theta, data))
        value = data.total(self.pointwise(theta, data))
        return self.in_latents(value, data.weighted(slope)[:, None], theta, data)

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        variance = self.expectation(theta, data) * special.expit(-2 * self.mixed(theta)[:, 0])
        return self.curvature_in_latents(data.weighted(4 * variance)[:, None, None], theta, data)

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, Array]:
        return trials_of(data).astype("int64"), special.expit(2 * self.mixed(theta)[..., 0])

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.multiply(*self.parameters(theta, data))

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return rng.binomial(*self.parameters(theta, data))

    def joint_features(self, data: Data) -> tuple[Array, list[Array]]:
        return data.x, self.split_statistic((2 * data.y - trials_of(data))[:, None], data)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        trials = 1 if data.trials is None else row_data("trials", data.trials.astype("int64"))
        odds, y = 2 * self.mixed(theta, pm.math)[:, 0], self.observed_data(data)
        return pm.Binomial("y", trials, logit_p=odds, observed=y, dims="obs")
