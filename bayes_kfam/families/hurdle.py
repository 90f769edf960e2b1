"""Hurdle models (Cragg 1971; Mullahy 1986): is y zero, and if not, how large is it?

The latents are the log mean of a family of amounts, the log odds that y is not zero, and that
family's dispersion. If the family can give a zero too, with the probability p₀, it is truncated: a
positive row's log likelihood gains −log(1 − p₀).
"""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor
from bayes_kfam.data.observations import Data
from bayes_kfam.families.curvature import Curvature, Latents, RowCurvature
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.parametric import Dispersed, ParametricFamily, compact
from bayes_kfam.kernels.priors import Hyper, LogNormal, check_hyper
from bayes_kfam.storage.registry import with_attributes

#: Rounds in which drawn zeros are drawn again. Those that are left come by the slower inverse.
_REDRAWS = 20


class Hurdle(ParametricFamily):
    """A zero, or else a positive value from the family `amounts`."""

    is_concave, has_independent_sites, has_log_link = False, True, True
    scores_any_value = has_separate_latents = True
    link_name = "log mean, or log odds"

    def __init__(self, *, dispersion: Hyper = None) -> None:
        check_hyper(dispersion, "dispersion")
        self.dispersion = dispersion

    @abstractmethod
    def untrained_amounts(self) -> Dispersed:
        """The family of the amounts, with this one's dispersion."""

    @abstractmethod
    def symbolic_amounts(self, mean: Tensor, shape: Tensor) -> Tensor:
        """That family in PyMC, given its mean and the inverse of its dispersion."""

    @cached_property
    def amounts(self) -> Dispersed:
        """That family."""
        return with_attributes(self.untrained_amounts(), schema=self.schema)

    def latents(self, data: Data) -> list[LatentFunction]:
        some = data.y is not None and data.y.any()
        amount, dispersion = self.amounts.latents(data.take(data.y > 0) if some else Data(data.x))
        nonzero = LatentFunction("nonzero", sigma=LogNormal(np.log(2), 1.0), intercept_sd=2.5)
        return [replace(amount, name="amount"), nonzero, dispersion]

    def _log_zero(self, theta: list[Tensor], xp: Namespace = np) -> Tensor:
        """log p₀, which for the negative binomial of size r and mean μ is −r log(1 + μ / r)."""
        log_size = -theta[2][..., 0] / 2
        return -xp.exp(log_size) * xp.logaddexp(0, theta[0][..., 0] - log_size)

    def _with_hurdle(
        self, amounts: Tensor, y: Tensor, theta: list[Tensor], xp: Namespace
    ) -> Tensor:
        """The log likelihood, given the amounts' at the positive rows."""
        if self.is_count:
            amounts = amounts - xp.log(-xp.expm1(self._log_zero(theta, xp)))
        odds = theta[1][..., 0]
        return xp.where(y > 0, amounts + odds, 0) - xp.logaddexp(0, odds)

    def pointwise(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        amounts = self.amounts.pointwise(theta[::2], _positive(data), xp)
        return self._with_hurdle(amounts, data.y, theta, xp)

    def symbolic_pointwise(self, theta: list[Tensor], value: Tensor, data: Data) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        amounts = self.symbolic_amounts(pt.exp(theta[0][..., 0]), pt.exp(-theta[2][..., 0] / 2))
        logs = pm.logp(amounts, pt.where(value > 0, value, 1), warn_rvs=False)
        return self._with_hurdle(logs, value, theta, pt)

    def _truncation(self, theta: Latents, data: Data) -> tuple[Array, Array, Data]:
        """p₀ / (1 − p₀), the slopes (2, rows) of log p₀, and the rows with y = 0."""
        zeros = Data(data.x, np.zeros(len(data)))
        slopes = np.array(self.amounts.slopes(compact(theta[::2]), zeros))
        return 1 / np.expm1(-self._log_zero(theta)), slopes, zeros

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        slopes, positive = (
            np.array(self.amounts.slopes(compact(theta[::2]), _positive(data))),
            data.y > 0,
        )
        if self.is_count:
            odds, of_zero, _ = self._truncation(theta, data)
            slopes += odds * of_zero
        first, last = np.where(positive, slopes, 0)
        each = first, positive - special.expit(theta[1][:, 0]), last
        return data.total(self.pointwise(theta, data)), [data.weighted(s)[:, None] for s in each]

    def hessian(self, theta: Latents, data: Data) -> Curvature:
        own = self.amounts.hessian(theta[::2], _positive(data)).blocks
        if self.is_count:
            odds, slopes, zeros = self._truncation(theta, data)
            outer = (1 + odds) * slopes[:, None] * slopes
            own += odds[:, None, None] * (self.amounts.hessian(theta[::2], zeros).blocks - outer.T)
        return self._curvature(own, theta, data)

    def curvature(self, theta: Latents, data: Data) -> Curvature:
        own = self.amounts.curvature(theta[::2], _positive(data)).blocks
        if self.is_count:  # the score is (y − μ) / (1 + dispersion · μ)
            mean, square = self._positive_moments(theta, data)
            damping = 1 + np.exp(theta[0][:, 0] + theta[2][:, 0] / 2)
            own[:, 0, 0] = (square - mean**2).clip(0) / damping**2
        return self._curvature(own, theta, data)

    def _curvature(self, of_amounts: Array, theta: Latents, data: Data) -> Curvature:
        blocks, odds = np.zeros((len(data), 3, 3)), theta[1][:, 0]
        blocks[data.y > 0, ::2, ::2] = of_amounts[data.y > 0]
        blocks[:, 1, 1] = special.expit(odds) * special.expit(-odds)
        return RowCurvature(data.weighted(blocks))

    def _positive_moments(self, theta: Latents, data: Data) -> tuple[Array, Array]:
        """E[y] and E[y²], given that y is positive."""
        mean, dispersion = np.exp(theta[0][..., 0]), np.exp(theta[2][..., 0] / 2)
        first = mean / -np.expm1(self._log_zero(theta)) if self.is_count else mean
        return first, first * (self.is_count + mean * (1 + dispersion))

    def expectation(self, theta: Latents, data: Data) -> Array:
        return special.expit(theta[1][..., 0]) * self._positive_moments(theta, data)[0]

    def noise_sd(self, theta: Latents, data: Data) -> Array:
        (mean, square), p = self._positive_moments(theta, data), special.expit(theta[1][..., 0])
        return np.sqrt((p * square - (p * mean) ** 2).clip(0))

    def parameters(self, theta: Latents, data: Data) -> tuple[Array | float, ...]:
        """The amounts' parameters, and last the ratio of P(y > 0) to the amounts' own."""
        own = self.amounts.parameters(theta[::2], data)
        return *own, special.expit(theta[1][..., 0]) / self.distribution.sf(0, *own)

    def cdf(self, y: Array, *parameters: Array) -> Array:
        return (y >= 0) * (1 - parameters[-1] * self.distribution.sf(y, *parameters[:-1]))

    def lowest(self, *parameters: Array) -> Array | float:
        return 0.0

    def replicate(self, theta: Latents, data: Data, rng: np.random.Generator) -> Array:
        positive = rng.random(theta[1].shape[:-1]) < special.expit(theta[1][..., 0])
        y, rows = np.zeros(positive.shape, int if self.is_count else float), Data(data.x[:0])
        for _ in range(_REDRAWS):
            wanted = positive & (y == 0)
            y[wanted] = self.amounts.replicate([part[wanted] for part in theta[::2]], rows, rng)
        wanted = positive & (y == 0)
        own = self.amounts.parameters([part[wanted] for part in theta[::2]], rows)
        tails = (1 - rng.random(wanted.sum())) * self.distribution.sf(0, *own)
        y[wanted] = np.fmax(self.distribution.isf(tails, *own), 1)
        return y

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return xp.concatenate(theta[:2], axis=-1)

    def theta_coords(self, data: Data) -> Coords:
        return {"latent": ["amount", "nonzero"]}


def _positive(data: Data) -> Data:
    """The rows unweighted, and with 1 for each zero, so that the amounts' terms are finite."""
    return Data(data.x, np.where(data.y > 0, data.y, 1.0))
