"""Priors on positive hyperparameters.

The default priors are defined here because PreliZ takes seconds to import. They have the part of
PreliZ's interface that the package uses, so the rest of the code treats both kinds alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol, TypeGuard, cast

import numpy as np
from scipy import special

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.storage.registry import is_preliz, stored

#: The points at which a density is tabulated. More would interpolate it better, and take longer.
KNOTS = 8001


class Prior(Protocol):
    """What the package needs of a PreliZ distribution."""

    @property
    def support(self) -> tuple[float, float]: ...
    def logpdf(self, x: Array) -> Array: ...
    def ppf(self, q: Array | float) -> Array: ...
    def to_pymc(self, name: str, **options: object) -> Tensor: ...


#: A number or numbers (fixed), a prior, or None (a default scaled to the data).
type Hyper = float | Sequence[float] | Array | Prior | None


@stored("log_normal")
@dataclass(frozen=True)
class LogNormal:
    """log x ~ N(mu, sigma²), cut off below `lower`."""

    mu: float
    sigma: float
    lower: float = 0.0

    @property
    def support(self) -> tuple[float, float]:
        return self.lower, np.inf

    @cached_property
    def _mass(self) -> float:
        return special.ndtr((self.mu - np.log(self.lower)) / self.sigma) if self.lower else 1.0

    @cached_property
    def log_normaliser(self) -> float:
        """The log of the normalising constant, which includes the mass above `lower`."""
        return np.log(self.sigma * np.sqrt(2 * np.pi) * self._mass)

    def logpdf(self, x: Array) -> Array:
        log_x = np.log(x)
        return -0.5 * ((log_x - self.mu) / self.sigma) ** 2 - log_x - self.log_normaliser

    def ppf(self, q: Array | float) -> Array:
        return np.exp(self.mu - self.sigma * special.ndtri((1 - q) * self._mass))

    def to_pymc(self, name: str, **options: object) -> Tensor:
        import pymc as pm

        if not self.lower:
            return pm.LogNormal(name, self.mu, self.sigma, **options)
        whole = pm.LogNormal.dist(self.mu, self.sigma)
        return pm.Truncated(name, whole, lower=self.lower, **options)

    def __str__(self) -> str:
        median = ", ".join(f"{value:.3g}" for value in np.exp(np.ravel(self.mu)))
        floor = f", above {self.lower:.3g}" if self.lower else ""
        return f"LogNormal(median {median}, log sd {self.sigma:g}{floor})"


@stored("penalised_log_normal")
@dataclass(frozen=True)
class PenalisedLogNormal:
    """A log-normal density times exp(−penalty / x − (x / limit)⁴), which has lighter tails.

    The first term is the left tail of an inverse gamma, and all but rules out very small values.
    The second is the right tail of a Weibull, and does so for values over twice the `limit`. The
    normaliser and quantiles come by quadrature.
    """

    mu: float
    sigma: float
    penalty: float = 0.0
    limit: float = np.inf

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, np.inf

    def log_kernel(self, log_x: Tensor, xp: Namespace = np) -> Tensor:
        """The unnormalised log density of log x."""
        x = xp.exp(log_x)
        tails = self.penalty / x + (x / self.limit) ** 4
        return -0.5 * ((log_x - self.mu) / self.sigma) ** 2 - tails

    def log_kernel_slope(self, x: Array) -> Array:
        """The derivative of `log_kernel` in log x."""
        return self.penalty / x - 4 * (x / self.limit) ** 4 - (np.log(x) - self.mu) / self.sigma**2

    @cached_property
    def _cumulative(self) -> tuple[Array, Array]:
        """Values of log x, and the unnormalised mass below each."""
        knots, step = np.linspace(-8, 8, KNOTS, retstep=True)
        knots = self.mu + self.sigma * knots
        density = np.exp(self.log_kernel(knots))
        return knots, (density.cumsum() - density / 2) * step * self.sigma

    @cached_property
    def log_normaliser(self) -> float:
        return np.log(self._cumulative[1][-1])

    def logpdf(self, x: Tensor, xp: Namespace = np) -> Tensor:
        return self.log_kernel(xp.log(x), xp) - xp.log(x) - self.log_normaliser

    def ppf(self, q: Array | float) -> Array:
        knots, below = self._cumulative
        return np.exp(np.interp(q, below / below[-1], knots))

    def to_pymc(self, name: str, **options: object) -> Tensor:
        import pytensor.tensor as pt

        return by_density(name, self.ppf, self.ppf(0.5), partial(self.logpdf, xp=pt), options)

    def __str__(self) -> str:
        small = f" × exp(−{self.penalty:.3g} / value)" if self.penalty else ""
        large = f" × exp(−(value / {self.limit:.3g})⁴)" if self.limit < np.inf else ""
        return f"{LogNormal(self.mu, self.sigma)}{small}{large}"


def by_density(
    name: str,
    ppf: Callable[[Array], Array],
    middle: Array,
    logp: Callable[[Tensor], Tensor],
    options: dict[str, object],
) -> Tensor:
    """A PyMC variable with the log density `logp`, which starts at `middle`.

    Its draws come from a table of the quantile function `ppf`, at evenly spaced normal scores. That
    has a column for each entry, or one for all.
    """
    import pymc as pm

    scores, step = np.linspace(-6, 6, KNOTS, retstep=True)
    quantiles = ppf(special.ndtr(scores)).reshape(KNOTS, -1)

    def dist(_: Tensor, size: Tensor) -> Tensor:
        drawn = pm.math.clip(pm.Normal.dist(size=size), scores[0], scores[-1])
        return interpolated(quantiles, (drawn - scores[0]) / step)

    return pm.CustomDist(
        name,
        middle,
        dist=dist,
        logp=lambda value, _: logp(value),
        support_point=lambda variable, *_: variable.zeros_like() + middle,
        **options,
    )


def interpolated(table: Array, place: Tensor) -> Tensor:
    """Linear interpolation at fractional rows (..., entries) of a table (rows, entries)."""
    import pytensor.tensor as pt

    cell = pt.clip(pt.floor(place), 0, len(table) - 2).astype("int64")
    entries = np.arange(table.shape[1]) if table.shape[1] > 1 else 0
    left, right = (pt.as_tensor(table)[cell + shift, entries] for shift in (0, 1))
    return left + (place - cell) * (right - left)


@stored("log_uniform")
@dataclass(frozen=True)
class LogUniform:
    """log x is uniform between the logs of the bounds."""

    lower: float
    upper: float

    @property
    def support(self) -> tuple[float, float]:
        return self.lower, self.upper

    def logpdf(self, x: Array) -> Array:
        return -np.log(x * np.log(self.upper / self.lower))

    def ppf(self, q: Array | float) -> Array:
        return self.lower * (self.upper / self.lower) ** np.asarray(q)

    def to_pymc(self, name: str, **options: object) -> Tensor:
        import pymc as pm

        def dist(low: Tensor, high: Tensor, size: Tensor) -> Tensor:
            return pm.math.exp(pm.Uniform.dist(low, high, size=size))

        options["support_point"] = lambda variable, *_: variable.zeros_like() + self.ppf(0.5)
        return pm.CustomDist(name, *np.log(self.support), dist=dist, **options)

    def __str__(self) -> str:
        return f"LogUniform({self.lower:.3g}, {self.upper:.3g})"


@dataclass(frozen=True)
class FromPyMC(LogNormal):
    """A hyperparameter that is a variable of the user's own PyMC model.

    A basis must be chosen before sampling, so a log-normal is matched to the median and the lower
    2.5% point of the variable's prior draws, and serves for that alone.
    """

    variable: Tensor = None

    @classmethod
    def of(cls, value: Tensor, name: str) -> Hyper:
        """A PyMC variable wrapped in this class. Any other value is returned as it is."""
        if not is_symbolic(value):
            return value
        import pymc as pm

        try:
            draws = pm.draw(value, 400, random_seed=0, mode="FAST_COMPILE")
        except NotImplementedError:
            raise ValueError(
                f"The prior on {name} cannot be drawn from, so no basis can be chosen for it. "
                "Give it a proper prior."
            ) from None
        if draws.ndim > 2 or np.any(draws < 0) or not np.all(np.median(draws, axis=0) > 0):
            raise ValueError(f"{name} must be positive, and a number or a vector, unlike {value}.")
        low, middle = np.log(np.quantile(draws, [0.025, 0.5], axis=0).clip(1e-300))
        return cls(middle, float(np.clip((middle - low).max() / 1.96, 1e-6, 3)), variable=value)

    def to_pymc(self, name: str, **options: object) -> Tensor:
        import pytensor.tensor as pt

        shape = cast(tuple[int, ...], options.get("shape", ()))
        return pt.broadcast_to(self.variable.astype("float64"), shape)

    def __str__(self) -> str:
        return f"the PyMC variable {self.variable}"


def is_symbolic(value: object) -> bool:
    """Whether a value is a PyTensor variable. This does not import PyTensor, which is slow."""
    return any(cls.__module__ == "pytensor.graph.basic" for cls in type(value).__mro__)


def is_prior(value: object) -> TypeGuard[Prior]:
    """Whether a value is a distribution, from PreliZ or from this module."""
    return isinstance(value, LogNormal | PenalisedLogNormal | LogUniform) or is_preliz(value)


def describe(value: Tensor) -> str:
    """A prior or a fixed value, in words."""
    if is_preliz(value):  # its own text holds terminal escape codes
        settings = ", ".join(f"{key}={item}" for key, item in value.params_dict.items())
        return f"{type(value).__name__}({settings})"
    if is_prior(value):
        return str(value)
    return "fixed at " + ", ".join(f"{item:.4g}" for item in np.ravel(value))


def describe_settings(settings: Mapping[str, object]) -> list[str]:
    """ "name=value" for each public setting that is not None, as in a call."""
    return [
        f"{name}={describe(value) if is_prior(value) else repr(value)}"
        for name, value in settings.items()
        if value is not None and not name.startswith("_")
    ]


def check_hyper(value: Tensor, name: str, *, many: bool = False, zero: bool = False) -> None:
    """Refuse anything but None, a positive number, or a continuous prior on positive numbers.

    `many` allows a vector, and `zero` allows zero.
    """
    if value is None or is_symbolic(value):
        return
    if is_prior(value):
        if not getattr(value, "is_frozen", True) or getattr(value, "kind", "") == "discrete":
            raise ValueError(
                f"The prior on {name} must be continuous and have its parameters set. PreliZ wants "
                "both bounds of a truncation, and an open one is np.inf."
            )
        if np.min(value.support[0]) < 0:
            raise ValueError(f"The prior on {name} allows negative values, but {name} is positive.")
        value = value.ppf(0.5)
    numbers = np.asarray(value)
    if (
        numbers.dtype.kind not in "iuf"
        or numbers.ndim > many
        or not np.all(np.isfinite(numbers) & ((numbers >= 0) if zero else (numbers > 0)))
    ):
        raise ValueError(
            f"{name} must be a positive number{' (or one for each column)' if many else ''}, a "
            f"PreliZ distribution or None, not {value!r}."
        )


def rescaled(default: Hyper, factor: float) -> Hyper:
    """A default prior or a fixed value, converted for a quantity `factor` times as large."""
    if isinstance(default, LogNormal):
        return LogNormal(default.mu + np.log(factor), default.sigma, default.lower * factor)
    if isinstance(default, PenalisedLogNormal):
        mu, penalty, limit = default.mu, default.penalty * factor, default.limit * factor
        return PenalisedLogNormal(mu + np.log(factor), default.sigma, penalty, limit)
    if isinstance(default, LogUniform):
        return LogUniform(default.lower * factor, default.upper * factor)
    return np.multiply(cast(float, default), factor)
