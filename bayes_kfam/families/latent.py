"""A latent function, as a family declares it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from bayes_kfam._util.arrays import Array, Coords, Namespace, Tensor
from bayes_kfam.kernels.priors import Hyper, LogNormal, PenalisedLogNormal
from bayes_kfam.storage.registry import stored

#: The σ of the log variance beyond which its prior falls steeply. Where some rows fit exactly, the
#: likelihood sets σ no upper bound, and a large one gives new rows a noise of any size at all.
_MOST_VARIATION = 2.0
#: The least noise level, as a share of y's spread. Where most rows tie or fit exactly, the
#: likelihood grows without bound as the level falls.
LEAST_NOISE_LEVEL = 1e-3


class InterceptPrior(Protocol):
    """A log-concave prior on an intercept, whose values have shape (..., width).

    `slope` is the gradient of its log density, and `information` is minus the Hessian.
    """

    @property
    def mode(self) -> Array: ...
    def log_density(self, theta: Tensor, xp: Namespace = np) -> Tensor: ...
    def slope(self, theta: Array) -> Array: ...
    def information(self, theta: Array) -> Array: ...
    def draw(self, size: int, rng: np.random.Generator) -> Array: ...


@stored("latent")
@dataclass(frozen=True, eq=False)
class LatentFunction:
    """θ(x) = centre + 2 log(level) + intercept + σ φ(x) · w, once for each label in `coords`.

    φ are the features of the kernel's basis, and the weights w are standard normal.

    Attributes
    ----------
    name
        The name of its variable in PyMC and ArviZ.
    coords
        At most one dimension, such as the classes. Its functions share a kernel and σ.
    centre
        A fixed offset.
    sigma
        The default for σ, for a kernel with k(x, x) = 1. None if the latent has no kernel.
    intercept_mean, intercept_sd
        The intercept's normal prior. The sd is zero for no intercept, and infinite for a flat
        prior.
    level
        The name and the value or prior of a positive hyperparameter, such as the sd of the noise.
        It enters as twice its log, so that the latent is then a log variance.
    shared
        Whether it is a plain vector of parameters with a single site, such as a chain's
        transitions. It is its intercept, which is kept even if the model has `intercept=False`.
    start
        Where PyMC's samplers begin the intercept, if a jitter about its mean could leave the
        family's domain.
    smooth
        Whether its length scales get a narrower default prior, so that it follows no single row.
    simple_level
        A value of the level at which the likelihood is as good as concave, for a first fit.
    law
        A prior on the intercept that the family adds to its own objective. The solvers take the
        intercept's prior to be flat.
    """

    name: str = "theta"
    coords: Coords = field(default_factory=dict)
    centre: float = 0.0
    sigma: Hyper = field(default_factory=lambda: LogNormal(0.0, 1.0))
    intercept_mean: Array | float = 0.0
    intercept_sd: float = 2.0
    level: tuple[str, Hyper] | None = None
    shared: bool = False
    start: Array | None = None
    smooth: bool = False
    law: InterceptPrior | None = None
    simple_level: float | None = None

    @cached_property
    def width(self) -> int:
        """The number of functions."""
        return int(np.prod([len(labels) for labels in self.coords.values()]))


def noise_variation() -> Hyper:
    """The default prior of σ for the log variance of a noise."""
    return PenalisedLogNormal(0.0, 0.75, limit=_MOST_VARIATION)
