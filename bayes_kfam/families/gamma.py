"""Gamma regression with a log link, for positive amounts whose spread grows with their size.

With the shape a = 1 / dispersion and d = log y − θ, a row's log likelihood is a (d − exp d) + a log
a − log Γ(a) − log y. A censored row has log Q(a, a exp d) instead, where Q is the regularised upper
incomplete gamma function. Its derivatives in a are central differences.
"""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor, spread
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Amounts
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.censoring import observe_censored
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import Dispersed, constant, log_gamma, trigamma
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper

#: The step of the differences, in twice the log of the dispersion.
_STEP = 1e-3


class Gamma(Dispersed):
    """Positive y with mean μ = exp θ(x) and variance dispersion · μ².

    Parameters
    ----------
    dispersion : float, PreliZ distribution or None
        The inverse of the shape, or the squared coefficient of variation. Left out, it has a
        log-normal prior that is scaled to the spread of log y.

    Examples
    --------
    >>> model = bk.KernelModel(Gamma(dispersion=0.01), kernel=bk.kernels.Linear(), sigma=10.0)
    >>> model.fit([0, 1, 2], [2.0, 4.0, 8.0], method="map").predict([3]).to_numpy().round()
    array([16.])
    """

    name, link_name = "gamma", "log mean"
    has_log_link = True
    reader = Reader(Amounts, ("weights", "offset", "censored"))
    distribution = stats.gamma

    def __init__(self, *, dispersion: Hyper = None) -> None:
        check_hyper(dispersion, "dispersion")
        self.dispersion = dispersion

    def latents(self, data: Data) -> list[LatentFunction]:
        y = np.ones(len(data)) if data.y is None else data.y
        sd = max(float(spread(np.log(y), data.weights)), 1e-3)
        mean = LatentFunction(
            centre=np.log(np.average(y, weights=data.weights)),
            sigma=LogNormal(np.log(sd), 1.0),
            intercept_sd=2 * sd,
        )
        default = LogNormal(2 * np.log(min(sd, 2) / 2), 2.0, lower=1e-6 * min(sd, 1))
        return [
            mean,
            constant("dispersion", default if self.dispersion is None else self.dispersion),
        ]

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        log_shape, log_ratio = -theta[1][..., 0] / 2, np.log(data.y) - theta[0][..., 0]
        shape = xp.exp(log_shape)
        scale = shape * (log_shape - 1) - log_gamma(shape, xp)
        exact = shape * (log_ratio - xp.expm1(log_ratio)) + scale - np.log(data.y)
        if data.censored is None:
            return exact
        return xp.where(data.censored, _log_tail(shape, shape * xp.exp(log_ratio), xp), exact)

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        shape, log_ratio = np.exp(-theta[1] / 2), np.log(data.y) - theta[0]
        by_shape = log_ratio - np.expm1(log_ratio) + (np.log(shape) - special.digamma(shape))
        slopes = [shape * np.expm1(log_ratio), -shape * by_shape / 2]
        if (rows := data.censored) is not None:
            below, (_, slopes[0][rows], _), above = _censored_terms(log_ratio[rows], theta[1])
            slopes[1][rows] = (above[0] - below[0]) / (2 * _STEP)
        return slopes

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        shape, (first, second) = np.exp(-theta[1] / 2), self.slopes(theta, data)
        own, cross = -shape * data.y * np.exp(-theta[0]), -first / 2
        last = (shape - shape**2 * trigamma(shape)) / 4 - second / 2
        if (rows := data.censored) is not None:
            below, middle, above = _censored_terms((np.log(data.y) - theta[0])[rows], theta[1])
            own[rows], cross[rows] = middle[2], (above[1] - below[1]) / (2 * _STEP)
            last[rows] = (above[0] - 2 * middle[0] + below[0]) / _STEP**2
        return [[own], [cross, last]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return np.exp(theta[0][..., 0])

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, float, Array]:
        shape = np.exp(-theta[1][..., 0] / 2)
        return shape, 0.0, self.expectation(theta, data) / shape

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        shape, _, scale = self.parameters(theta, data)
        return np.maximum(rng.gamma(shape, scale), np.finfo(float).tiny)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        shape = pm.math.exp(-theta[1][:, 0] / 2)
        rate = shape * pm.math.exp(-theta[0][:, 0])
        return observe_censored(self, data, pm.Gamma, shape, rate)


def _log_tail(shape: Tensor, x: Tensor, xp: Namespace = np) -> Tensor:
    """log Q(shape, x). Where Q underflows, it is the first term of its asymptotic series."""
    if xp is not np:
        return xp.log(xp.gammaincc(shape, x))
    tail = special.gammaincc(shape, x)
    far = shape * np.log(x) - x - special.gammaln(shape) - np.log(np.maximum(x + 1 - shape, 1))
    return np.where(tail > 1e-290, np.log(tail.clip(1e-290)), far)


def _censored_terms(log_ratio: Array, level: Array) -> list[tuple[Array, Array, Array]]:
    """log Q and its first two derivatives in θ: a step below the level, at it, and a step above."""
    terms = []
    for shape in np.exp(-(level + np.array([-_STEP, 0, _STEP])) / 2):
        value = _log_tail(shape, x := shape * np.exp(log_ratio))
        hazard = np.exp(shape * np.log(x) - x - special.gammaln(shape) - value)
        terms.append((value, hazard, np.minimum(hazard * (x - shape - hazard), 0)))
    return terms
