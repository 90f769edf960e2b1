"""Negative binomial regression with a log link, for counts that vary more than Poisson counts.

With the size r = 1 / dispersion and p = μ / (μ + r), a row's likelihood is Γ(y + r) / (Γ(r) y!) ·
pʸ (1 − p)ʳ.
"""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Counts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.base import row_data
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import Dispersed, constant, log_gamma, trigamma
from bayes_kfam.families.rates import LARGEST_LOG_RATE, log_rate
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper


class NegativeBinomial(Dispersed):
    """Counts with mean μ = exposure · exp θ(x) and variance μ + dispersion · μ².

    Parameters
    ----------
    dispersion : float, PreliZ distribution or None
        The inverse of PyMC's `alpha`. Near zero, the family is the Poisson. Left out, it has a
        log-normal prior with median 0.2 and a log sd of 2.

    Examples
    --------
    >>> family = NegativeBinomial(dispersion=0.01)
    >>> model = bk.KernelModel(family, kernel=bk.kernels.Linear(), sigma=10.0)
    >>> model.fit([0, 1, 2], [10, 20, 40], method="map").predict([3]).to_numpy().round()
    array([80.])
    """

    name, link_name = "negative_binomial", "log rate"
    has_log_link = True
    reader = Reader(Counts, ("weights", "exposure", "offset"))
    distribution = stats.nbinom

    def __init__(self, *, dispersion: Hyper = None) -> None:
        check_hyper(dispersion, "dispersion")
        self.dispersion = dispersion

    def latents(self, data: Data) -> list[LatentFunction]:
        default = LogNormal(np.log(0.2), 2.0, lower=1e-6)
        return [
            log_rate(data),
            constant("dispersion", default if self.dispersion is None else self.dispersion),
        ]

    def _log_mean(self, theta: Tensor, data: Data) -> Tensor:
        return theta if data.exposure is None else theta + np.log(data.exposure)

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        y, log_size = data.y, -theta[1][..., 0] / 2
        size, odds = xp.exp(log_size), self._log_mean(theta[0][..., 0], data) - log_size
        log_choose = log_gamma(y + size, xp) - log_gamma(size, xp) - special.gammaln(y + 1)
        return log_choose - y * xp.logaddexp(0, -odds) - size * xp.logaddexp(0, odds)

    def _parts(self, theta: list[Array], data: Data) -> tuple[Array, Array, Array, Array]:
        """The size r, the log odds of p, p itself, and the log likelihood's derivative in θ."""
        size, odds = np.exp(-theta[1] / 2), self._log_mean(theta[0], data) + theta[1] / 2
        p = special.expit(odds)
        return size, odds, p, data.y * special.expit(-odds) - size * p

    def _by_size(self, size: Array, odds: Array, y: Array) -> Array:
        """The log likelihood's derivative in log r, at a fixed p."""
        return size * (special.digamma(y + size) - special.digamma(size) - np.logaddexp(0, odds))

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        size, odds, _, slope = self._parts(theta, data)
        return [slope, (slope - self._by_size(size, odds, data.y)) / 2]

    def information(self, theta: list[Array], data: Data) -> Array:
        size, odds, p, _ = self._parts(theta, data)
        return (data.y + size) * p * special.expit(-odds)

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        (size, odds, p, _), own = self._parts(theta, data), -self.information(theta, data)
        counts, which = np.unique(data.y, return_inverse=True)
        by_size = size**2 * (trigamma(counts + size)[which] - trigamma(size))
        by_size += self._by_size(size, odds, data.y)
        return [[own], [(own + size * p) / 2, (own + 2 * size * p + by_size) / 4]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.exp(self._log_mean(theta[0][..., 0], data))

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, Array]:
        size = np.exp(-theta[1][..., 0] / 2)
        return size, (size / (size + self.expectation(theta, data))).clip(1e-100, 1 - 1e-16)

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        size = np.exp(-theta[1][..., 0] / 2)
        rate = rng.gamma(size, 1 / size) * self.expectation(theta, data)
        return rng.poisson(np.fmin(rate, np.exp(LARGEST_LOG_RATE)))

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        mean = pm.math.exp(theta[0][:, 0])
        if data.exposure is not None:
            mean *= row_data("exposure", data.exposure)
        size, counts = pm.math.exp(-theta[1][:, 0] / 2), self.observed_data(data)
        return pm.NegativeBinomial("y", mu=mean, alpha=size, observed=counts, dims="obs")
