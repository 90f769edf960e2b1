"""Free hyperparameters: their maps to the whole real line, and their log prior density there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import integrate, special

from bayes_kfam._util.arrays import Array, Tensor
from bayes_kfam.kernels.priors import (
    KNOTS,
    LogNormal,
    PenalisedLogNormal,
    Prior,
    by_density,
    interpolated,
)
from bayes_kfam.storage.registry import is_preliz

#: The priors that PreliZ converts to PyMC correctly. For others its conversion fails, or gives PyMC
#: parameters that it reads differently, so their density is tabulated.
_SAME_IN_PYMC = [
    "Beta",
    "ChiSquared",
    "Exponential",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "InverseGamma",
    "LogNormal",
    "Pareto",
    "Triangular",
    "Uniform",
    "Wald",
    "Weibull",
]


@dataclass(frozen=True, eq=False)
class Hyperparameter:
    """A free hyperparameter: a scalar, or a vector with one entry for each of `labels`.

    Its unconstrained scale is the log of the distance above the prior's lower bound, or the logit
    of the position between two bounds, as in PyMC.
    """

    name: str
    prior: Prior
    labels: tuple[str, ...] | None = None

    @property
    def size(self) -> int:
        """The number of entries."""
        return 1 if self.labels is None else len(self.labels)

    @property
    def dims(self) -> tuple[str, ...]:
        """Its dimensions in PyMC and ArviZ."""
        return () if self.labels is None else (f"{self.name}_column",)

    @cached_property
    def bounds(self) -> tuple[Array, float]:
        """The lower and the upper end of the prior's support."""
        lower, upper = self.prior.support
        # PreliZ writes an open bound at zero as the machine epsilon.
        return np.where(lower <= np.finfo(float).eps, 0.0, lower), upper

    @cached_property
    def _bounded(self) -> bool:
        return bool(np.isfinite(self.bounds[1]).all())

    def quantile(self, q: float) -> Array:
        """The prior's quantile for each entry, with shape (size,)."""
        return np.broadcast_to(self.prior.ppf(q), self.size).astype(float)

    def constrain(self, free: Array) -> Array:
        """The value at a point of the unconstrained scale."""
        lower, upper = self.bounds
        return lower + ((upper - lower) * special.expit(free) if self._bounded else np.exp(free))

    def unconstrain(self, value: Array) -> Array:
        """The point of the unconstrained scale that has this value."""
        lower, upper = self.bounds
        return np.log(value - lower) - (np.log(upper - value) if self._bounded else 0.0)

    def log_density(self, free: Array) -> Array:
        """Each entry's log prior density on the unconstrained scale, with the Jacobian."""
        jacobian = free
        if self._bounded:
            width = self.bounds[1] - self.bounds[0]
            jacobian = np.log(width) + special.log_expit(free) + special.log_expit(-free)
        return self.prior.logpdf(self.constrain(free)) + jacobian

    def to_pymc(self) -> Tensor:
        """A variable of the current PyMC model, with this prior and this unconstrained scale."""
        from pymc.distributions import transforms

        lower, upper = self.bounds
        transform = transforms.log
        if self._bounded or lower.any():
            transform = transforms.Interval(lower, upper if self._bounded else None)
        shape = {"dims": self.dims, "shape": (self.size,)} if self.dims else {}
        if is_preliz(self.prior) and type(self.prior).__name__ not in _SAME_IN_PYMC:
            return self._tabulated(default_transform=transform, **shape)
        return self.prior.to_pymc(self.name, default_transform=transform, **shape)

    def _tabulated(self, **options: object) -> Tensor:
        """A PyMC variable for any prior, by a fine table of its unconstrained log density."""
        import pytensor.tensor as pt

        lower, upper = self.bounds
        with np.errstate(all="ignore"):
            first, last = (
                self.unconstrain(self.quantile(q)).clip(-30, 30) for q in (1e-9, 1 - 1e-9)
            )
            knots, step = np.linspace(first, last, KNOTS, retstep=True)
            table = self.log_density(knots).clip(-1e3)

        def logp(value: Tensor) -> Tensor:
            above, below = pt.log(value - lower), pt.log(upper - value) if self._bounded else 0.0
            place = pt.atleast_1d((above - below - first) / step)
            jacobian = above + below - (np.log(upper - lower) if self._bounded else 0.0)
            return (interpolated(table, place) - jacobian).reshape(value.shape)

        def ppf(q: Array) -> Array:  # PreliZ's own may solve an equation for each q
            below = integrate.cumulative_trapezoid(np.exp(table), axis=0, initial=0)
            columns = zip((below / below[-1]).T, knots.T, strict=True)
            return self.constrain(np.column_stack([np.interp(q, *each) for each in columns]))

        middle = self.quantile(0.5) if self.dims else self.quantile(0.5)[0]
        return by_density(self.name, ppf, middle, logp, options)


@dataclass(frozen=True, eq=False)
class JointLogNormal:
    """The priors of several hyperparameters as one, which is quick enough for a sampler's loop.

    The settings of `prior` are vectors, as are the `lower` bounds.
    """

    prior: PenalisedLogNormal
    lower: Array
    log_normaliser: float

    @classmethod
    def of(cls, hyperparameters: Sequence[Hyperparameter]) -> Self | None:
        """None unless each prior is a log-normal, with or without penalties."""
        rows, log_normaliser = [np.empty((5, 0))], 0.0
        for free in hyperparameters:
            if not isinstance(prior := free.prior, LogNormal | PenalisedLogNormal):
                return None
            tails = (0.0, np.inf) if isinstance(prior, LogNormal) else (prior.penalty, prior.limit)
            settings = prior.support[0], prior.mu, prior.sigma, *tails
            rows.append(np.array([np.broadcast_to(each, free.size) for each in settings]))
            log_normaliser += np.broadcast_to(prior.log_normaliser, free.size).sum()
        lower, *vectors = np.hstack(rows)
        return cls(PenalisedLogNormal(*vectors), lower, log_normaliser)

    def constrained_with_density(self, point: Array) -> tuple[Array, float]:
        """The values at a point of the unconstrained scale, and the log density there."""
        logs = np.log(values := np.exp(point) + self.lower)
        return values, (point - logs + self.prior.log_kernel(logs)).sum() - self.log_normaliser

    def slopes(self, point: Array) -> tuple[Array, Array]:
        """The derivatives of both, entry by entry."""
        values = (stretch := np.exp(point)) + self.lower
        return stretch, 1 + stretch / values * (self.prior.log_kernel_slope(values) - 1)
