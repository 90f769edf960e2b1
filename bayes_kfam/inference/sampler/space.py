"""What the sampler needs of a model: the prior of u given hyperparameters η, and its likelihood.

u is one flat vector, laid out as the weights are. For each latent function it holds the values at
the pivots (or the scaled weights, if the kernel is fixed) and then the intercept. The latents are
fixed matrices times u, so only the prior of u depends on the kernels' hyperparameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.roots import Root


@dataclass(slots=True)
class LatentPrior:
    """The prior of u at one `point` η, whose constrained hyperparameters are `values`.

    `roots` and `means` hold each term's square root of its prior covariance, and prior mean of θ.
    """

    point: Array
    values: Array
    log_density: float  # of the hyperparameters
    roots: list[Root]
    means: list[Array | float]
    levels: Array  # 2 log(level), for each term whose mean has a free level, such as a noise sd


class Draw(NamedTuple):
    """One state of a chain, without the large matrices that follow from it."""

    point: Array
    u: Array
    levels: Array

    @classmethod
    def of(cls, prior: LatentPrior, u: Array) -> Self:
        """The state with this u, at the prior's η."""
        return cls(prior.point, u, prior.levels)


@dataclass(frozen=True, eq=False)
class TaylorExpansion:
    """A second-order expansion of the log likelihood in u.

    `gram` is minus the Hessian, with shape (u, u). With `contrasts` it is a stack: one function's
    for each group of them. `vectors` has shape (k, u). Its first row is the expansion point, and
    the others are whatever the space needs to find the gradient there. Two expansions may be
    averaged entry by entry.
    """

    vectors: Array
    gram: Array


class Space[Slopes](ABC):
    """A model as the sampler sees it. `Slopes` is the type in which it holds a gradient."""

    #: Each term's part of u, and that part's shape.
    places: list[tuple[slice, tuple[int, int]]]
    #: The weights' prior precision: 1, or 0 where `likelihood` holds any prior.
    precision: Array
    is_lengthscale: Array
    #: The precision that stands for a flat prior's in a Gaussian approximation, to keep that
    #: proper.
    flat_precision = 1e-8
    #: About how long a worker takes to load the space for the first time.
    loading_seconds = 0.0
    #: Orthonormal rows: the combinations of many classes that the likelihood sees, if the Gaussian
    #: approximation is to take those as independent. Each of their `groups` shares one curvature.
    contrasts: Array | None = None
    groups: Sequence[slice] = (slice(0, 1),)
    #: As for a `Family`.
    has_separate_latents = False

    @abstractmethod
    def prior(self, point: Array) -> LatentPrior:
        """The prior of u at this η. It, or a use of its roots, may raise LinAlgError."""

    @abstractmethod
    def likelihood(self, prior: LatentPrior, u: Array) -> tuple[float, Slopes]:
        """The log likelihood, and its slopes in the form that `gradient` takes."""

    @abstractmethod
    def gradient(self, slopes: Slopes) -> Array:
        """The log likelihood's gradient in u."""

    @abstractmethod
    def expansion(self, draws: Sequence[Draw], *, fisher: bool = False) -> TaylorExpansion:
        """The mean of the expansions at these draws, which suits a skewed posterior.

        With `fisher`, the curvature is the Fisher information in place of the Hessian.
        """

    @abstractmethod
    def slope_and_curvature(
        self, expansion: TaylorExpansion, prior: LatentPrior
    ) -> tuple[Array, Array]:
        """The gradient at the expansion point, and minus the Hessian, at these hyperparameters."""

    def each(self, functions: Sequence[Callable[[Array], Array]], vector: Array) -> Array:
        """Apply one function to each term's block of a vector that is laid out as u is."""
        if len(self.places) == 1:
            return functions[0](vector.reshape(self.places[0][1])).ravel()
        parts = zip(functions, self.places, strict=True)
        return np.concatenate(
            [f(vector[at].reshape(shape)) for f, (at, shape) in parts if shape[1]], None
        )

    def weights(self, prior: LatentPrior, u: Array) -> Array:
        """w = L⁻¹ u."""
        return self.each([root.whiten for root in prior.roots], u)

    def values(self, prior: LatentPrior, weights: Array) -> Array:
        """u = L w."""
        return self.each([root.colour for root in prior.roots], weights)

    def prior_precision(self, prior: LatentPrior, term: int) -> Array:
        """The lower triangle of a term's K⁻¹, for one of its functions."""
        matrix = prior.roots[term].precision()
        if len(flat := self._flat_entries[term]):
            matrix[flat, flat] = self.flat_precision
        return matrix

    @cached_property
    def _flat_entries(self) -> list[Array]:
        """For each term, the entries that have no normal prior."""
        return [np.flatnonzero(self.precision[at][:size] == 0) for at, (_, size) in self.places]
