"""Counts: kernel Poisson regression."""

from typing import Any

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.data.tables import read_column, refuse_rows
from bayes_kfam.families.base import Coords, Data, Latent
from bayes_kfam.families.curvature import Latents
from bayes_kfam.families.exponential import ExponentialFamily
from bayes_kfam.kernels.priors import LogNormal

_LARGEST_LOG_RATE = 43.0  # a draw must fit in 64 bits


class Poisson(ExponentialFamily):
    """y ~ Poisson(exposure · exp θ(x)), with the joint kernel k(x, x′) y y′.

    Pass `exposure` to `fit` and to the predictions. Where it is left out it is 1.
    """

    name = "poisson"
    exponentiates = True
    row_arguments = ("weights", "exposure")

    def encode_response(self, y: Any, rows: int) -> Array:
        counts = read_column(y, "y", rows)
        refuse_rows(
            (counts < 0) | (counts != counts.round()), "y", "negative or fractional count(s)"
        )
        return counts

    def latents(self, data: Data) -> list[Latent]:
        exposure = len(data) if data.exposure is None else data.exposure.sum()
        total = 0.0 if data.y is None else data.y.sum()
        return [
            Latent(
                sigma=LogNormal(np.log(0.7), 1.0), intercept_mean=np.log((total + 0.5) / exposure)
            )
        ]

    def natural_parameter(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return theta[0] if data.exposure is None else theta[0] + np.log(data.exposure)[:, None]

    def statistic(self, y: Array) -> Array:
        return y[:, None]

    def log_base(self, y: Array) -> Array:
        return -special.gammaln(y + 1)

    def log_partition(self, theta: Tensor, xp: Namespace) -> Tensor:
        return xp.exp(theta[..., 0])

    def moments(self, theta: Array) -> tuple[Array, Array]:
        rate = np.exp(theta)
        return rate, rate[..., None]

    def pointwise(self, theta: list[Tensor], data: Any, xp: Namespace = np) -> Tensor:
        # Taken relative to the rate y, since y θ − exp θ loses every decimal for counts near 1e9.
        anchor = np.maximum(data.y, 1)
        gap = self.natural_parameter(theta, data, xp)[..., 0] - np.log(anchor)
        at_anchor = data.y * np.log(anchor) - anchor + data.log_base
        return (data.y * gap - anchor * xp.expm1(gap)) + at_anchor

    def sample(self, theta: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(np.exp(np.minimum(theta[..., 0], _LARGEST_LOG_RATE)))

    def outside_domain(self, theta: Latents) -> None:
        return None

    def observed(self, data: Data) -> tuple[str, Array, Coords]:
        return "y", data.y.astype("int64"), {}

    def observe(self, theta: list[Tensor], data: Data) -> Tensor:
        import pymc as pm

        rate = pm.math.exp(self.natural_parameter(theta, data)[:, 0])
        return pm.Poisson("y", rate, observed=data.y.astype("int64"), dims="obs")
