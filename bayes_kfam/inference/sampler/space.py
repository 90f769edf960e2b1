"""The latents as fixed matrices times values u, whose prior alone depends on the hyperparameters.

u holds a latent's values at its pivots, or its scaled weights if its kernel is fixed, and then its
intercept. It is laid out as the weights are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.roots import Root


@dataclass(slots=True)
class LatentPrior:
    """The prior of u at one value of the unconstrained hyperparameters."""

    point: Array
    values: Array
    log_density: float  # of the hyperparameters
    roots: list[Root]
    means: list[Array | float]
    levels: Array  # the part of each mean that depends on the hyperparameters


class Visit(NamedTuple):
    """A state of a chain, without its large matrices."""

    point: Array
    u: Array
    means: list[Array | float]
    levels: Array

    @classmethod
    def of(cls, prior: LatentPrior, u: Array) -> Self:
        return cls(prior.point, u, prior.means, prior.levels)


@dataclass(frozen=True, eq=False)
class Anchor:
    """A quadratic in u. The first of `vectors` is its centre, and the rest are its space's own."""

    vectors: Array
    gram: Array


class Space[Slopes](ABC):
    """What the sampler needs of a model."""

    #: Each term's part of u, and that part's shape.
    places: list[tuple[slice, tuple[int, int]]]
    #: The weights' prior precision: 1, or 0 where `likelihood` holds any prior.
    precision: Array
    is_lengthscale: Array
    #: Stands in for a flat prior, so that any stand-in gives a proper Gaussian.
    flat_precision = 1e-8

    @abstractmethod
    def prior(self, point: Array) -> LatentPrior: ...

    @abstractmethod
    def likelihood(self, prior: LatentPrior, u: Array) -> tuple[float, Slopes]:
        """Its log, and whatever `gradient` needs."""

    @abstractmethod
    def gradient(self, slopes: Slopes) -> Array: ...

    @abstractmethod
    def anchor(self, visits: Sequence[Visit], *, fisher: bool = False) -> Anchor:
        """The mean of the expansions at these draws, which suits a skewed posterior."""

    @abstractmethod
    def expansion(self, anchor: Anchor, prior: LatentPrior) -> tuple[Array, Array]:
        """The slope at the anchor's centre, and the curvature, for these hyperparameters."""

    def each(self, functions: Sequence[Callable[[Array], Array]], vector: Array) -> Array:
        """Each term's function, on its block of the vector."""
        if len(self.places) == 1:
            return functions[0](vector.reshape(self.places[0][1])).ravel()
        parts = zip(functions, self.places, strict=True)
        return np.concatenate([f(vector[at].reshape(shape)) for f, (at, shape) in parts], None)

    def weights(self, prior: LatentPrior, u: Array) -> Array:
        return self.each([root.whiten for root in prior.roots], u)

    def values(self, prior: LatentPrior, weights: Array) -> Array:
        return self.each([root.colour for root in prior.roots], weights)

    def precisions(self, prior: LatentPrior) -> list[Array]:
        """The lower triangle of each term's prior precision, for one of its functions."""
        matrices = [root.precision() for root in prior.roots]
        for matrix, (place, _) in zip(matrices, self.places, strict=True):
            flat = np.flatnonzero(self.precision[place][: len(matrix)] == 0)
            matrix[flat, flat] = self.flat_precision
        return matrices

    def log_volume(self, prior: LatentPrior) -> float:
        """Of the map from u to the weights."""
        pairs = zip(prior.roots, self.places, strict=True)
        return -sum(shape[0] * np.log(root.diagonal).sum() for root, (_, shape) in pairs)
