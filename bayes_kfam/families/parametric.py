"""Families whose rows follow a distribution that SciPy knows, and those with a dispersion."""

from abc import abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np
from scipy import special, stats
from scipy.optimize.elementwise import find_root

from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor, spread_indices
from bayes_kfam.data.observations import Data
from bayes_kfam.families.curvature import Latents, RowCurvature
from bayes_kfam.families.gaussian import RealFamily
from bayes_kfam.families.latent import LatentFunction
from bayes_kfam.families.predictive_density import averaged_or_integrated, by_quadrature
from bayes_kfam.families.protocols import Likelihood
from bayes_kfam.kernels.priors import Hyper

#: The most antithetic pairs of draws that a predictive quantile is taken over. More would lessen
#: its Monte Carlo error, and each costs a distribution function at every step of the root finder.
_MIXED_DRAWS = 125


class ParametricFamily(RealFamily):
    """A family in which y follows a SciPy `distribution`, given θ.

    A predictive quantile is the root of the mean distribution function over the draws of θ. It is
    found by SciPy's bracketing solver, or for counts by bisection.
    """

    distribution: ClassVar[stats.rv_continuous | stats.rv_discrete]

    @abstractmethod
    def parameters(self, theta: Latents, data: Data) -> tuple[Array | float, ...]:
        """The arguments of `distribution`, in the data's units."""

    @property
    def is_count(self) -> bool:
        """Whether y is a whole number."""
        return hasattr(self.distribution, "pmf")

    def cdf(self, y: Array, *parameters: Array) -> Array:
        """The distribution function at these `parameters`."""
        return self.distribution.cdf(y, *parameters)

    def lowest(self, *parameters: Array) -> Array | float:
        """The least value that y can take at each row, under any draw."""
        return self.distribution.support(*parameters)[0].min(axis=0)

    def noise_sd(self, theta: Latents, data: Data) -> Array:
        return self.distribution.std(*self.parameters(theta, data))

    def log_predictive(self, theta: Latents, data: Data) -> Array:
        """Where few draws come near y, the first latent is integrated out by quadrature."""

        def integrated(rows: Array) -> Array:
            of_rows = partial(self.log_probability, data=data.take(rows))
            return by_quadrature(of_rows, [part[:, rows] for part in theta])

        return averaged_or_integrated(self.log_probability(theta, data), integrated)

    def predictive_quantiles(self, theta: Latents, data: Data, levels: Array) -> Array:
        half = len(theta[0]) // 2
        if half > _MIXED_DRAWS:
            some = spread_indices(half, _MIXED_DRAWS)
            theta = [part[np.append(some, half + some)] for part in theta]
        parameters = np.broadcast_arrays(*self.parameters(theta, data))
        mean, sd = self.expectation(theta, data), self.noise_sd(theta, data)
        least = self.lowest(*parameters)

        def excess(y: Array, row: Array, level: float) -> Array:
            return self.cdf(y, *(part[:, row] for part in parameters)).mean(axis=0) - level

        quantiles = []
        for level in levels:  # Cantelli's inequality brackets each draw's quantile
            low = np.maximum((mean - 1.01 * sd * np.sqrt(1 / level - 1)).min(axis=0), least)
            high = (mean + 1.01 * sd * np.sqrt(level / (1 - level))).max(axis=0)
            if not self.is_count:
                arguments = np.arange(len(data)), level
                root = find_root(excess, (low, high), args=arguments, tolerances={"fatol": 1e-7}).x
                quantiles.append(np.where(excess(low, *arguments) >= 0, low, root))  # as at an atom
                continue
            low, high = np.floor(low) - 1, np.ceil(high).clip(max=2.0**52)
            while len(rows := np.flatnonzero(high - low > 1)):
                middle = (low[rows] + high[rows]) // 2
                reached = excess(middle, rows, level) >= 0
                high[rows[reached]], low[rows[~reached]] = middle[reached], middle[~reached]
            quantiles.append(high)
        return np.stack(quantiles, axis=-1)


class WithConstants(Likelihood):
    """A family with one latent function θ, and then constants such as a dispersion.

    Each constant c is a hyperparameter, and enters as a latent with the value 2 log c. The methods
    for derivatives take a list of θ (rows,) and then those values, as numbers.
    """

    is_concave, has_independent_sites = False, True
    #: How many latents, from the first, may vary between rows. They are passed as vectors.
    functions: ClassVar[int] = 1

    @abstractmethod
    def slopes(self, theta: list[Array], data: Data) -> list[Array]:
        """Each row's first derivatives of the log likelihood, in each latent."""

    @abstractmethod
    def second_derivatives(self, theta: list[Array], data: Data) -> list[list[Array]]:
        """Each row's second derivatives in the latents, as the rows of a lower triangle."""

    def information(self, theta: list[Array], data: Data) -> Array:
        """Each row's information about θ, which is never negative. By default it is observed."""
        return -self.second_derivatives(theta, data)[0][0]

    def value_and_gradient(self, theta: Latents, data: Data) -> tuple[float, Latents]:
        slopes, varying = self.slopes(compact(theta, self.functions), data), theta[: self.functions]
        constants = [part[:1] for part in theta[self.functions :]]
        value = data.total(self.pointwise([*varying, *constants], data))
        return value, [data.weighted(slope)[:, None] for slope in slopes]

    def curvature(self, theta: Latents, data: Data) -> RowCurvature:
        blocks = np.zeros((len(data), len(theta), len(theta)))
        blocks[:, 0, 0] = self.information(compact(theta, self.functions), data)
        return RowCurvature(data.weighted(blocks))

    def hessian(self, theta: Latents, data: Data) -> RowCurvature:
        blocks = np.empty((len(data), len(theta), len(theta)))
        for j, row in enumerate(self.second_derivatives(compact(theta, self.functions), data)):
            for k, entry in enumerate(row):
                blocks[:, j, k] = blocks[:, k, j] = -entry
        return RowCurvature(data.weighted(blocks))

    def theta_at_rows(self, theta: list[Tensor], data: Data, xp: Namespace = np) -> Tensor:
        return theta[0][..., 0]

    def theta_coords(self, data: Data) -> Coords:
        return {}


class Dispersed(WithConstants, ParametricFamily):
    """A family of numbers with one latent function, and then constants such as a dispersion."""


def compact(theta: Latents, functions: int = 1) -> list[Array]:
    """The latents as vectors for the first `functions` of them, and then as single numbers."""
    return [part[:, 0] if i < functions else part[0, 0] for i, part in enumerate(theta)]


def constant(name: str, value: Hyper, centre: float = 0.0) -> LatentFunction:
    """A latent with no kernel, whose value is centre + 2 log of the hyperparameter `name`."""
    return LatentFunction(
        f"log_{name}", centre=centre, sigma=None, intercept_sd=0.0, level=(name, value)
    )


def log_gamma(x: Tensor, xp: Namespace) -> Tensor:
    """log Γ(x), in NumPy or PyTensor."""
    return special.gammaln(x) if xp is np else xp.gammaln(x)


def trigamma(x: Array) -> Array:
    """The second derivative of log Γ(x)."""
    return special.zeta(2, x)
