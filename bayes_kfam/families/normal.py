"""Heteroscedastic Gaussian-process regression (Goldberg, Williams and Bishop 1998).

The latents are the mean and the log variance. With the variance v, the Fisher information in them
is diag(1 / v, 1 / 2). The Hessian also depends on the residual, and can be indefinite.

A censored row with the standardised residual z has the log likelihood log Φ(−z). Its derivatives
follow from the hazard λ = φ(z) / Φ(−z), whose own derivative is λ (λ − z).
"""

import math
from typing import Self

import numpy as np
from scipy import special

from bayes_kfam._util.arguments import check_flag
from bayes_kfam._util.arrays import Array, Namespace, Tensor, is_constant
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import Measurements
from bayes_kfam.data.schema import Reader, Reading
from bayes_kfam.data.weights import distinct_rows
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature
from bayes_kfam.families.gaussian import GaussianFamily
from bayes_kfam.families.latent import LEAST_NOISE_LEVEL, LatentFunction, noise_variation
from bayes_kfam.families.predictive_density import averaged_or_integrated
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper
from bayes_kfam.storage.registry import with_attributes

#: The floor on the noise, as a share of the sd of y. A lower one would let more precise data show
#: its precision, and make the fit of exact data worse conditioned.
_LEAST_NOISE = 3e-4
#: The floor as a share of the constant noise's sd, if one value of y has this share of the rows, at
#: so many places. A lower floor narrows the intervals at those rows, and bends the mean elsewhere.
_LEAST_BESIDE_TIES, _TIED_SHARE, _TIED_PLACES = 0.25, 0.1, 5
#: How common a nearby value must be, beside the commonest, for the ties to count as rounding.
_ROUNDED_SHARE = 1 / 3


class Normal(GaussianFamily):
    """y ~ N(θ₁(x), exp θ₂(x)): a Gaussian process for the mean, and one for the log variance.

    It is not in natural form and not convex. Its MAP takes the noise with the mean integrated out,
    and is a local optimum.

    Parameters
    ----------
    constant_noise : bool
        Give the log variance no kernel, which leaves plain Gaussian-process regression.
    noise : float, PreliZ distribution or None
        The standard deviation about which the noise varies, in the units of y. Left out, it has a
        log-normal prior whose median is half the sd of y.

    Examples
    --------
    >>> family = Normal(constant_noise=True, noise=0.1)
    >>> model = bk.KernelModel(family, kernel=bk.kernels.Linear(), sigma=10.0)
    >>> model.fit([1, 2, 3], [2.0, 4.0, 6.0], method="map").predict([4]).to_numpy().round(2)
    array([8.])
    """

    name = "normal"
    reader = Reader(Measurements, ("weights", "offset", "censored"))
    is_concave, latent_is_mean, has_independent_sites = False, True, True
    #: Added to the variance, which exact data would otherwise drive to zero.
    _floor = 0.0

    def __init__(self, *, constant_noise: bool = False, noise: Hyper = None) -> None:
        check_hyper(noise, "noise")
        self.constant_noise = check_flag(constant_noise, "constant_noise")
        self.noise = noise

    def learn(self, data: Data, reading: Reading) -> dict[str, object]:
        varies = self.noise is None and not self.constant_noise
        return {"_floor": varies * (_LEAST_NOISE * self.response.spread) ** 2}

    def latents(self, data: Data) -> list[LatentFunction]:
        # The overall noise level is a hyperparameter: as a weight, its joint MAP would be zero.
        sd = self.response.unit * self.response.spread
        noise: Hyper = LogNormal(np.log(sd / 2), 1.5, lower=LEAST_NOISE_LEVEL * sd)
        variation: Hyper = noise_variation()
        if data.y is not None and is_constant(self.response.decode(data.y)):
            noise, variation = sd, 1e-3  # the likelihood would grow without bound as the noise fell
        size = self.response.spread
        if data.y is not None:
            squares = (data.y - np.ravel(self.offset(data))) ** 2
            size = max(size, np.sqrt(np.average(squares, weights=data.weights)))
        return [
            LatentFunction(
                "mean", sigma=LogNormal(np.log(self.response.spread), 1.0), intercept_sd=size
            ),
            LatentFunction(
                "log_variance",
                centre=-2 * np.log(self.response.unit),
                sigma=None if self.constant_noise else variation,
                intercept_sd=0.0,
                smooth=True,
                level=("noise", noise if self.noise is None else self.noise),
            ),
        ]

    def given_constant_noise(self, theta: Latents, data: Data) -> Self:
        """The family with a floor on the noise that suits how y was recorded.

        Without one the noise vanishes where rows share a value. A smooth mean must then pass
        through them all, and whatever else it misses is taken for noise. The floor is the error of
        rounding y to its smallest step. It is a share of the constant noise if that is less, or if
        one value is a point mass: common, at many places, and far commoner than those nearby.
        """
        values, which = np.unique(data.y, return_inverse=True)
        if not self._floor or len(values) < 2:
            return self
        tied, rows = np.bincount(which, data.weights), data.total(np.ones(len(data)))
        nearby = np.argsort(np.abs(values - values[tied.argmax()]))[1:5]
        has_point_mass = (
            tied.max() >= max(_TIED_SHARE * rows, tied[nearby].max() / _ROUNDED_SHARE)
            and len(distinct_rows(data.x[which == tied.argmax()])[0]) >= _TIED_PLACES
        )
        floor = _LEAST_BESIDE_TIES**2 * float(np.exp(theta[1].mean()))
        floor = floor if has_point_mass else min(floor, np.diff(values).min() ** 2 / 12)
        return with_attributes(self, _floor=max(self._floor, floor))

    def is_normal(self, data: Data) -> bool:
        return data.censored is None

    def _variance(self, log_variance: Tensor, xp: Namespace = np) -> tuple[Tensor, Tensor]:
        """The variance in model units, and the share of it that is not the floor."""
        varying = xp.exp(log_variance)
        variance = varying + self._floor
        return variance, varying / variance

    def mean_and_sd(self, theta: list[Tensor], xp: Namespace = np) -> tuple[Tensor, Tensor]:
        sd = xp.sqrt(self._variance(theta[1][..., 0], xp)[0])
        return self.response.decode(theta[0][..., 0]), self.response.unit * sd

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        error, variance = data.y - theta[0][..., 0], self._variance(theta[1][..., 0], xp)[0]
        constant = np.log(2 * np.pi) + 2 * np.log(self.response.unit)
        exact = -0.5 * (error**2 / variance + xp.log(variance) + constant)
        if data.censored is None:
            return exact
        z = error / xp.sqrt(variance)
        tail = special.log_ndtr(-z) if xp is np else xp.log(xp.erfc(z / math.sqrt(2)) / 2)
        return xp.where(data.censored, tail, exact)

    def log_predictive(self, theta: Latents, data: Data) -> Array:
        """Where few draws come near y, the mean's variance is added to the noise's instead."""
        averaged = super().log_predictive

        def integrated(rows: Array) -> Array:
            mean, log_variance = (part[:, rows] for part in theta)
            widened = np.log(np.exp(log_variance) + mean.var(axis=0))
            return averaged([mean.mean(axis=0, keepdims=True), widened], data.take(rows))

        return averaged_or_integrated(self.log_probability(theta, data), integrated)

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        error = data.y[:, None] - theta[0]
        variance, varying = self._variance(theta[1])
        by_mean = error / variance
        squared = by_mean * error
        constant = math.log(2 * math.pi) + 2 * math.log(self.response.unit)
        value, by_noise = (
            -0.5 * data.total((squared + np.log(variance))[:, 0] + constant),
            squared - 1,
        )
        if (rows := data.censored) is not None:
            z, hazard, _ = _hazards(error[rows], variance[rows])
            by_mean[rows], by_noise[rows] = hazard / np.sqrt(variance[rows]), hazard * z
            value = data.total(self.pointwise(theta, data))
        return value, [data.weighted(by_mean), data.weighted(by_noise * varying / 2)]

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        blocks, (variance, varying) = np.zeros((len(data), 2, 2)), self._variance(theta[1][:, 0])
        blocks[:, 0, 0], blocks[:, 1, 1] = 1 / variance, varying**2 / 2
        if (rows := data.censored) is not None:  # a bound says less, by its share of the curvature
            blocks[rows] *= _hazards((data.y - theta[0][:, 0])[rows], variance[rows])[2][
                :, None, None
            ]
        return RowCurvature(data.weighted(blocks))

    def hessian(self, theta: Latents, data: Data) -> Curvature:
        error, (variance, share) = data.y - theta[0][:, 0], self._variance(theta[1][:, 0])
        # In the mean and the log of the whole variance, with the slope in the latter.
        own, cross, second = 1 / variance, error / variance, error**2 / variance / 2
        slope = second - 0.5
        if (rows := data.censored) is not None:
            z, hazard, change = _hazards(error[rows], variance[rows])
            both = (change * z + hazard) / 2
            own[rows], cross[rows] = change / variance[rows], both / np.sqrt(variance[rows])
            second[rows], slope[rows] = both * z / 2, hazard * z / 2
        second = share * (share * second - (1 - share) * slope)
        entries = np.stack([own, share * cross, share * cross, second], axis=1)
        return RowCurvature(data.weighted(entries.reshape(-1, 2, 2)))


def _hazards(error: Array, variance: Array) -> tuple[Array, Array, Array]:
    """z, the standard normal's hazard λ there, and λ's derivative."""
    z = error / np.sqrt(variance)
    hazard = math.sqrt(2 / math.pi) / special.erfcx(z / math.sqrt(2))
    return z, hazard, (hazard * (hazard - z)).clip(0, 1)
