"""Robust regression with Student t errors, in which an outlier has a bounded influence.

With ν degrees of freedom and the scale s, the Fisher information about θ is (ν + 1) / ((ν + 3) s²).
The observed information is negative at an outlier, so it is used only where the Hessian is meant.

The second latent v is log s². Where the search has given v a kernel, s² = exp(v) + a floor, and the
information about log s² is ν / (2 (ν + 3)) (Lange, Little and Taylor 1989).
"""

import math
from dataclasses import replace
from typing import Self, cast

import numpy as np
from scipy import special, stats

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.data.responses import RobustMeasurements
from bayes_kfam.data.schema import Reader
from bayes_kfam.data.weights import expanded
from bayes_kfam.families.base import Family
from bayes_kfam.families.curvature import Latents, RowCurvature
from bayes_kfam.families.latent import LEAST_NOISE_LEVEL, LatentFunction, noise_variation
from bayes_kfam.families.parametric import Dispersed, compact, constant, log_gamma, trigamma
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper, is_prior
from bayes_kfam.storage.registry import with_attributes

#: The floor on a scale that varies, as a share of the constant one. A lower floor gives precise
#: rows narrower intervals, and lets a few rows that fit exactly make their neighbours look certain.
_LEAST_SCALE = 0.25


class StudentT(Dispersed):
    """y = θ(x) + noise · t, where t has Student's distribution.

    It is not convex, so its MAP is a local optimum.

    Parameters
    ----------
    noise : float, PreliZ distribution or None
        The scale of the errors, in the units of y. Left out, it has a log-normal prior that is
        scaled to the quartiles of y, and with the default kernel it may vary with x.
    degrees_of_freedom : float, PreliZ distribution or None
        More than 2, so that y has a variance. The fewer, the heavier the tails. Left out, it has a
        log-normal prior about 6, cut off below 2.1.

    Examples
    --------
    The outlier of 50 hardly moves the line.

    >>> family = StudentT(noise=0.5, degrees_of_freedom=3)
    >>> model = bk.KernelModel(family, kernel=bk.kernels.Linear(), sigma=10.0)
    >>> fit = model.fit([1, 2, 3, 4, 5, 6], [1, 2, 50, 4, 5, 6], method="map")
    >>> fit.predict([3]).to_numpy().round(1)
    array([3.])
    """

    name = "student_t"
    latent_is_mean = True
    has_student_errors = True
    reader = Reader(RobustMeasurements, ("weights", "offset"))
    distribution = stats.t
    functions = 2
    _in_search = False
    #: Added to s² where that varies.
    _floor = 0.0

    def __init__(self, *, noise: Hyper = None, degrees_of_freedom: Hyper = None) -> None:
        check_hyper(noise, "noise")
        check_hyper(freedom := degrees_of_freedom, "degrees_of_freedom")
        if freedom is not None and np.any(
            np.less_equal(freedom.ppf(1e-9) if is_prior(freedom) else cast(float, freedom), 2)
        ):
            raise ValueError("degrees_of_freedom must stay above 2, or y would have no variance.")
        self.noise = noise
        self.degrees_of_freedom = degrees_of_freedom

    def surrogate_for_search(self) -> Self:
        """The same, with the information of the normal density that is as high as t at its peak.

        With Fisher's, Laplace's integral over a row that θ fits freely comes to over 1, and to 1.14
        at ν = 2.2. On a small table that adds up, and favours heavy tails with next to no noise.
        """
        return with_attributes(self, _in_search=True)

    def after_search(self, surrogate: Family) -> Family:
        return with_attributes(surrogate, _in_search=False)

    def with_varying_noise(self, theta: Latents) -> Self | None:
        """The family with a floor on its scale, which would otherwise vanish where rows tie."""
        usual = math.exp(theta[1].mean() / 2)
        floor = max(_LEAST_SCALE * usual, LEAST_NOISE_LEVEL * self.response.spread) ** 2
        return with_attributes(self, _floor=floor) if self.noise is None else None

    @property
    def noise_floor(self) -> float:
        return self._floor

    def _log_variance(self, theta: list[Tensor], xp: Namespace) -> Tensor:
        latent = theta[1][..., 0]
        return xp.logaddexp(latent, np.log(self._floor)) if self._floor else latent

    def scale(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """The scale s of the errors at each row, in the units of θ."""
        return xp.exp(self._log_variance(theta, xp) / 2)

    def latents(self, data: Data) -> list[LatentFunction]:
        spread, unit = self.response.spread, self.response.unit
        size = (
            spread
            if data.y is None
            else max(
                spread, abs(np.median(expanded(data.y - np.ravel(self.offset(data)), data.weights)))
            )
        )
        noise = LogNormal(np.log(unit * spread / 2), 1.5, lower=LEAST_NOISE_LEVEL * unit * spread)
        freedom = self.degrees_of_freedom or LogNormal(np.log(6), 1.0, 2.1)
        scale = constant("noise", noise if self.noise is None else self.noise, -2 * np.log(unit))
        return [
            LatentFunction(sigma=LogNormal(np.log(spread), 1.0), intercept_sd=size),
            replace(scale, sigma=noise_variation(), smooth=True) if self._floor else scale,
            replace(constant("degrees_of_freedom", freedom), simple_level=1e6),
        ]

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        mean, nu = theta[0][..., 0], xp.exp(theta[2][..., 0] / 2)
        log_variance = self._log_variance(theta, xp)
        scale = log_gamma((nu + 1) / 2, xp) - log_gamma(nu / 2, xp) - xp.log(nu * np.pi) / 2
        tail = xp.log1p((data.y - mean) ** 2 * xp.exp(-log_variance) / nu)
        return scale - log_variance / 2 - np.log(self.response.unit) - (nu + 1) / 2 * tail

    def _precision(self, theta: list[Array]) -> tuple[Array, Array]:
        """1 / s², and the share of s² that is not the floor, which is d log s² / d latent."""
        precision = 1 / (np.exp(theta[1]) + self._floor)
        return precision, 1 - self._floor * precision

    def _parts(self, theta: list[Array], data: Data) -> tuple[Array, Array, Array, Array]:
        """ν, e / s², q = e² / s² and the weight (ν + 1) / (ν + q), for each row's error e."""
        nu, error = np.exp(theta[2] / 2), data.y - theta[0]
        scaled = error * self._precision(theta)[0]
        return nu, scaled, scaled * error, (nu + 1) / (nu + scaled * error)

    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        (nu, scaled, q, w), share = self._parts(theta, data), self._precision(theta)[1]
        by_scale = special.digamma((nu + 1) / 2) - special.digamma(nu / 2)
        by_nu = (nu * (by_scale - np.log1p(q / nu)) + w * q - 1) / 4
        return [w * scaled, share * (w * q - 1) / 2, by_nu]

    def information(self, theta: list[Array], data: Data) -> Array:
        nu, precision = np.exp(theta[2] / 2), self._precision(theta)[0]
        if self._in_search:  # 2π t(0)², since t(0) = 1 / (√ν B(ν / 2, 1 / 2))
            return 2 * np.pi / nu * np.exp(-2 * special.betaln(nu / 2, 0.5)) * precision
        return (nu + 1) / (nu + 3) * precision

    def curvature(self, theta: Latents, data: Data) -> RowCurvature:
        """With the information about the second latent too, since that may have a kernel."""
        curvature, own = super().curvature(theta, data), compact(theta, self.functions)
        nu, share = np.exp(own[2] / 2), self._precision(own)[1]
        curvature.blocks[:, 1, 1] = data.weighted(share**2 * nu / (nu + 3) / 2)
        return curvature

    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        (nu, scaled, q, w), (precision, share) = self._parts(theta, data), self._precision(theta)
        damped, by_nu = w * nu / (nu + q), nu / 2 * (q - 1) / (nu + q) ** 2
        scale = nu**2 / 4 * (trigamma((nu + 1) / 2) - trigamma(nu / 2))
        slopes = self.slopes(theta, data)
        last = (scale + nu * q / (nu + q) / 2 + q * by_nu - (w * q - 1) / 2) / 4
        return [
            [(w - 2 * damped) * precision],
            [-share * scaled * damped, (1 - share) * slopes[1] - share**2 * q * damped / 2],
            [scaled * by_nu, share * q * by_nu / 2, last + slopes[2] / 2],
        ]

    def expectation(self, theta: Latents, data: Data) -> Array:
        return self.response.decode(theta[0][..., 0])

    def parameters(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> tuple[Tensor, ...]:
        scale = self.response.unit * self.scale(theta, xp)
        return xp.exp(theta[2][..., 0] / 2), self.expectation(theta, data), scale

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        nu, mean, scale = self.parameters(theta, data)
        return mean + scale * rng.standard_t(nu)

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        (nu, mean, scale), y = self.parameters(theta, data, pt), self.observed_data(data)
        return pm.StudentT("y", nu=nu, mu=mean, sigma=scale, observed=y, dims="obs")
