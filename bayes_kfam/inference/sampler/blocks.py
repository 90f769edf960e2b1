"""A block of the latents' values u, and a Gaussian approximation to the likelihood in it.

Within a block the log likelihood is taken to be bᵀ u − uᵀ G u / 2. A block is held as a matrix.
Most have one row, and one G for all their functions together. With many classes each row is a
contrast between the classes, and each group of rows has a G that is only as wide as one function.
Functions that the likelihood does not tie together, as in a hurdle, are factorised apart.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol, Self

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.inference.sampler.roots import GroupedRoots, Part, TriangularRoot
from bayes_kfam.inference.sampler.space import LatentPrior, Space


class PosteriorRoot(Protocol):
    """The factor T of a block's precision. It has the methods of a root in `roots.py`."""

    @property
    def diagonal(self) -> Array: ...
    def colour(self, rows: Array, /) -> Array: ...
    def whiten(self, rows: Array, /) -> Array: ...
    def pull(self, rows: Array, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Block:
    """The part `span` of u, as a matrix of this `shape`."""

    span: slice
    shape: tuple[int, int]
    #: For each function in a row, its term and its columns.
    functions: list[tuple[int, slice]]
    #: Orthonormal rows that combine the classes, or None for a single row.
    contrasts: Array | None
    #: The rows and columns of each part that has a factor of its own.
    parts: Sequence[Part]

    @classmethod
    def of(cls, space: Space, terms: Sequence[int], entries: int | None = None) -> Self:
        """The block of these consecutive terms, with all or so many `entries` of each function."""
        span = slice(space.places[terms[0]][0].start, space.places[terms[-1]][0].stop)
        functions, size = [], 0
        for term in terms:
            width, length = space.places[term][1]
            for _ in range(bool(length) * (width if space.contrasts is None else 1)):
                functions.append((term, slice(size, size := size + (entries or length))))
        rows = 1 if space.contrasts is None else len(space.contrasts)
        columns = [own for _, own in functions] if space.has_separate_latents else [slice(0, size)]
        parts = list(itertools.product(space.groups, columns))
        return cls(span, (rows, size), functions, space.contrasts, parts)

    def rows(self, vector: Array) -> Array:
        """The block's matrix, from a vector that is laid out as u is."""
        if self.contrasts is None:
            return vector[None, self.span]
        return self.contrasts @ vector[self.span].reshape(-1, self.shape[1])

    def flat(self, rows: Array) -> Array:
        """The block's part of u, from its matrix. What the contrasts leave out is zero."""
        return rows[0] if self.contrasts is None else (self.contrasts.T @ rows).ravel()

    def times(self, rows: Array, gram: Array) -> Array:
        """The product of each row with its own G."""
        if self.contrasts is None:
            return rows @ gram
        return np.concatenate([rows[at] @ own for at, own in zip(self.parts, gram, strict=True)])

    def factorised(self, space: Space, prior: LatentPrior, gram: Array) -> PosteriorRoot:
        """T, where Tᵀ T = K⁻¹ + G, from the lower triangle of G."""
        each = {term: space.prior_precision(prior, term) for term in dict(self.functions)}
        return self.posterior_root(each, gram)

    def posterior_root(
        self, precisions: dict[int, Array], gram: Array
    ) -> TriangularRoot | GroupedRoots:
        """Likewise, given the lower triangle of each term's K⁻¹."""
        whole = precisions[self.functions[0][0]]
        if len(self.functions) > 1:
            whole = np.zeros((self.shape[1],) * 2, order="F")
            for term, columns in self.functions:
                whole[columns, columns] = precisions[term]
        if self.contrasts is not None:
            sums = [whole + own for own in gram]
        elif len(self.parts) == 1:
            return TriangularRoot.of_precision(whole + gram)
        else:
            sums = [whole[own, own] + gram[own, own] for _, own in self.parts]
        return GroupedRoots(list(map(TriangularRoot.of_precision, sums)), self.parts, self.shape)

    def of_term(self, rows: Array, term: int) -> Array:
        """From a stack of the block's matrices, a row for each of this term's functions in each."""
        own = [rows[..., columns] for each, columns in self.functions if each == term]
        return np.reshape(own, (-1, own[0].shape[-1]))

    def summed_for_term(self, matrices: Sequence[Array], term: int) -> Array:
        """From a square matrix for each part, the sum of the blocks of this term's functions."""
        if self.contrasts is not None:
            return reduce(np.add, matrices)
        if len(self.parts) < len(self.functions):
            matrices = [matrices[0][own, own] for _, own in self.functions]
        pairs = zip(self.functions, matrices, strict=True)
        return reduce(np.add, [matrix for (each, _), matrix in pairs if each == term])

    def total_curvature(self, gram: Array) -> Array:
        """The sum of each function's own block of G over all the rows, for a block of one term."""
        if self.contrasts is None:
            return reduce(np.add, [gram[own, own] for _, own in self.functions])
        return np.tensordot([rows.stop - rows.start for rows, _ in self.parts], gram, 1)


class QuadraticSlopes(NamedTuple):
    """The part of a gradient that passes through G and b, by what those depend on."""

    by_levels: Array | float = 0.0
    #: In the noise latent, at the sites.
    by_noise: Array | None = None
    #: In the first term's `mean_variance`.
    by_variance: float = 0.0


class Quadratic(NamedTuple):
    """G and b at one value of the hyperparameters. Only G's lower triangle is read.

    With contrasts there is a stack of G, one for each group of rows. `pullback` carries on the
    gradients in each part's G, given as the H of `gradient.py`, and in b. Where the best step in z
    changes with η, it is in inverse proportion to the `stiffness`.
    """

    gram: Array
    linear: Array
    pullback: Callable[[Sequence[Array], Array], QuadraticSlopes]
    stiffness: float = 1.0


class BlockApproximation(Protocol):
    """G and b for one block, as they follow the hyperparameters and the noise."""

    @property
    def space(self) -> Space: ...
    @property
    def block(self) -> Block: ...

    def at(self, prior: LatentPrior, noise: Array) -> Quadratic:
        """At the prior's hyperparameters, given the noise latent's part of u if it is a block."""
        ...
