"""Weibull regression for survival times, as an accelerated failure time model.

With the shape k and z = k (log y − θ), the log of the survival function is −exp z. A time that was
seen to end adds its log hazard to that, which is log k + z − log y.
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
from bayes_kfam.families.parametric import Dispersed, constant
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper

#: The z beyond which exp z is continued as a parabola, so that Newton's method can start far from
#: the mode. Such a time has a probability under exp(−20,000) either way.
_STEEPEST = 10.0


class Weibull(Dispersed):
    """Positive times with the scale exp θ(x), so that slopes are log ratios of times.

    Pass `censored` to `fit` for the times that had not ended. A slope times minus the shape is a
    log hazard ratio.

    Parameters
    ----------
    shape : float, PreliZ distribution or None
        The hazard rises with time if it is over 1. Left out, it has a log-normal prior that is
        scaled to the spread of log y.

    Examples
    --------
    One of two times ended, in a total of ten:

    >>> model = bk.KernelModel(Weibull(shape=1), kernel=bk.kernels.Linear(), sigma=0.01)
    >>> y, alive = [4, 6] * 500, [False, True] * 500
    >>> fit = model.fit(range(1000), y, censored=alive, method="map")
    >>> fit.predict([500]).to_numpy().round()
    array([10.])
    """

    name, link_name = "weibull", "log time"
    reader = Reader(Amounts, ("weights", "offset", "censored"))
    distribution = stats.weibull_min
    has_log_link = True

    def __init__(self, *, shape: Hyper = None) -> None:
        check_hyper(shape, "shape")
        self.shape = shape

    def latents(self, data: Data) -> list[LatentFunction]:
        y = np.ones(len(data)) if data.y is None else data.y
        sd = max(float(spread(np.log(y), data.weights)), 1e-3)
        centre = np.log(np.average(y, weights=data.weights))
        default = LogNormal(np.log(2 / sd), 1.0)
        return [
            LatentFunction(centre=centre, sigma=LogNormal(np.log(sd), 1.0), intercept_sd=4 * sd),
            constant("shape", default if self.shape is None else self.shape),
        ]

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        log_shape = theta[1][..., 0] / 2
        z = xp.exp(log_shape) * (np.log(data.y) - theta[0][..., 0])
        return data.is_exact * (log_shape + z - np.log(data.y)) - _cumulative_hazard(z, xp)[0]

    def _parts(self, theta: list[Array], data: Data) -> tuple[Array, ...]:
        """k, z, and the cumulative hazard's two derivatives in z."""
        shape = np.exp(theta[1] / 2)
        return shape, (z := shape * (np.log(data.y) - theta[0])), *_cumulative_hazard(z)[1:]

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        (shape, z, first, _), ended = self._parts(theta, data), data.is_exact
        return [shape * (first - ended), (ended * (1 + z) - z * first) / 2]

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        shape, z, first, second = self._parts(theta, data)
        excess = first + z * second - data.is_exact
        return [[-(shape**2) * second], [shape * excess / 2, -z * excess / 4]]

    def expectation(self, theta: Latents, data: Data) -> Array:
        shape, _, scale = self.parameters(theta, data)
        return scale * special.gamma(1 + 1 / shape)

    def parameters(self, theta: Latents, data: Data) -> tuple[Array, float, Array]:
        return np.exp(theta[1][..., 0] / 2), 0.0, np.exp(theta[0][..., 0])

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        shape, _, scale = self.parameters(theta, data)
        return np.maximum(scale * rng.weibull(shape, scale.shape), np.finfo(float).tiny)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        shape, scale = pm.math.exp(theta[1][:, 0] / 2), pm.math.exp(theta[0][:, 0])
        return observe_censored(self, data, pm.Weibull, shape, scale)


def _cumulative_hazard(z: Tensor, xp: Namespace = np) -> tuple[Tensor, Tensor, Tensor]:
    """exp z, and its first two derivatives."""
    height, over = xp.exp(xp.minimum(z, _STEEPEST)), xp.maximum(z - _STEEPEST, 0)
    return height * (1 + over + over**2 / 2), height * (1 + over), height
