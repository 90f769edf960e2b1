"""Beta regression with a logit link, for proportions (Ferrari and Cribari-Neto 2004).

With the mean μ and the precision φ = 1 / dispersion, y ~ Beta(a, b) for a = φ μ and b = φ (1 − μ).
"""

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor, spread
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Proportions
from bayes_kfam.data.schema import Reader
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import Dispersed, constant, log_gamma, trigamma
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper


class Beta(Dispersed):
    """y strictly between 0 and 1, whose mean μ has the log odds θ(x).

    Its variance is μ (1 − μ) · dispersion / (1 + dispersion).

    Parameters
    ----------
    dispersion : float, PreliZ distribution or None
        The inverse of the precision φ. Left out, it has a log-normal prior that is scaled to the
        spread of y.

    Examples
    --------
    >>> model = bk.KernelModel(Beta(dispersion=1e-4), kernel=bk.kernels.Linear(), sigma=10.0)
    >>> model.fit([0, 1, 2], [0.2, 0.5, 0.8], method="map").predict([3]).to_numpy().round(2)
    array([0.94])
    """

    name, link_name = "beta", "log odds"
    reader = Reader(Proportions, ("weights", "offset"))
    distribution = stats.beta

    def __init__(self, *, dispersion: Hyper = None) -> None:
        check_hyper(dispersion, "dispersion")
        self.dispersion = dispersion

    def latents(self, data: Data) -> list[LatentFunction]:
        y = np.full(len(data), 0.5) if data.y is None else data.y
        mean = np.average(y, weights=data.weights)
        sd = float(spread(special.logit(y), data.weights).clip(1e-3, 3))
        scatter = max(spread(y, data.weights) ** 2 / (mean * (1 - mean)) / 4, 1e-7)
        default = LogNormal(np.log(scatter), 2.0, lower=1e-5 * scatter)
        return [
            LatentFunction(
                centre=special.logit(mean), sigma=LogNormal(np.log(sd), 1.0), intercept_sd=2 * sd
            ),
            constant("dispersion", default if self.dispersion is None else self.dispersion),
        ]

    def _shapes(self, odds: Tensor, level: Tensor, xp: Namespace = np) -> tuple[Tensor, ...]:
        """a and b, from the log odds and twice the log of the dispersion."""
        return tuple(xp.exp(-level / 2 - xp.logaddexp(0, sign * odds)) for sign in (-1, 1))

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        a, b = self._shapes(theta[0][..., 0], theta[1][..., 0], xp)
        normaliser = log_gamma(a, xp) + log_gamma(b, xp) - log_gamma(a + b, xp)
        return (a - 1) * np.log(data.y) + (b - 1) * np.log1p(-data.y) - normaliser

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        a, b = self._shapes(*theta)
        both = special.digamma(a + b)
        by_a = np.log(data.y) - special.digamma(a) + both
        by_b = np.log1p(-data.y) - special.digamma(b) + both
        return [a * b / (a + b) * (by_a - by_b), -(a * by_a + b * by_b) / 2]

    def information(self, theta: list[Array], data: Data) -> Array:
        a, b = self._shapes(*theta)
        return (a * b / (a + b)) ** 2 * (trigamma(a) + trigamma(b))

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        (a, b), (first, second) = self._shapes(*theta), self.slopes(theta, data)
        by_a, by_b, total = a * trigamma(a), b * trigamma(b), a + b
        own = first * (b - a) / total - self.information(theta, data)
        last = (total**2 * trigamma(total) - a * by_a - b * by_b) / 4 - second / 2
        return [[own], [(a * b / total * (by_a - by_b) - first) / 2, last]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return special.expit(theta[0][..., 0])

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, ...]:
        return tuple(each.clip(1e-100) for each in self._shapes(theta[0][..., 0], theta[1][..., 0]))

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        return rng.beta(*self.parameters(theta, data)).clip(np.finfo(float).tiny, 1 - 2.0**-53)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        shapes = self._shapes(theta[0][:, 0], theta[1][:, 0], pt)
        return pm.Beta("y", *shapes, observed=self.observed_data(data), dims="obs")
