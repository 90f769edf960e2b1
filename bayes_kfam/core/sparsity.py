"""The design of a term with sparse parts, and the pattern of the posterior precision at its knots.

With u = U⁻¹ w the values at the knots, such a term adds A u to θ. The loadings A have one entry for
each site and part. So in u, the posterior precision Uᵀ U + Aᵀ W A is sparse too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.sparse import Pattern
from bayes_kfam.core.terms import BoundTerm, Term


@dataclass(frozen=True, eq=False)
class SparseDesign:
    """The matrix [A U⁻¹, dense], which is never formed and can only be multiplied.

    With no `bound` term to give U it is [A, dense], for values at the knots in place of weights.
    """

    loadings: sparse.csr_array
    dense: Array
    bound: BoundTerm | None = None

    __array_ufunc__ = None  # so that NumPy leaves `array @ design` to this class

    def __matmul__(self, weights: Array) -> Array:
        own, rest = np.split(weights, [self.loadings.shape[1]])
        own = self.bound.sparse_root(own, inverse=True) if self.bound else own
        return self.loadings @ own + self.dense @ rest

    def __rmatmul__(self, slopes: Array) -> Array:
        own = self.loadings.T @ slopes.T
        own = self.bound.sparse_root(own, inverse=True, transposed=True) if self.bound else own
        return np.hstack([own.T, slopes @ self.dense])


type Design = Array | SparseDesign


def dense(design: Design) -> Array:
    """The columns of a design that belong to the basis and the intercept."""
    return design.dense if isinstance(design, SparseDesign) else design


def whole_design(bound: BoundTerm, sites: Array) -> Design:
    """The matrix D such that θ = prior mean + D wᵀ is the term's mean at any sites."""
    if not bound.term.sparse:
        return bound.design(sites)
    return SparseDesign(bound.kriged(bound.term.krigings(sites))[0], bound.design(sites), bound)


@dataclass(frozen=True, eq=False)
class Block:
    """The values of one sparse `part` of one `term`, in one of all the terms' latent functions."""

    term: int
    part: int
    function: int
    #: Their place among all the values at knots.
    place: slice
    #: Each site's knot, numbered within the block, and its loading on that.
    knots: Array
    loadings: Array


class Sparsity:
    """All the values at knots, in the order of the weights, and which of them are coupled."""

    def __init__(self, terms: Sequence[Term], sites: Array) -> None:
        self.blocks: list[Block] = []
        #: A, by the number of its term.
        self.loadings: dict[int, sparse.csr_array] = {}
        self._priors, self.size, function = [], 0, 0
        for i, term in enumerate(terms):
            found = [
                (p.nearest_knots(p.coordinates(sites)), p.multipliers(sites)) for p in term.sparse
            ]
            for _ in range(term.latent.width):
                for j, part in enumerate(term.sparse):
                    place = slice(self.size, self.size + len(part.knots))
                    self.blocks.append(Block(i, j, function, place, *found[j]))
                    self._priors.append(part.neighbourhoods.pattern)
                    self.size = place.stop
                function += 1
            if term.sparse:
                self.loadings[i] = sparse.hstack(
                    [self.matrix(block) for block in self.blocks[-len(found) :]], "csr"
                )

    @staticmethod
    def matrix(block: Block, weights: Array | float = 1.0) -> sparse.csr_array:
        """A block's columns of A, with each row times its weight."""
        shape = len(block.knots), block.place.stop - block.place.start
        starts = np.arange(shape[0] + 1, dtype=np.int32)
        return sparse.csr_array((block.loadings * weights, block.knots, starts), shape=shape)

    @cached_property
    def pattern(self) -> Pattern:
        """That of the posterior precision."""
        if len(self.blocks) == 1:
            return self._priors[0]
        members = np.column_stack([block.place.start + block.knots for block in self.blocks])
        by_sites = Pattern.of_cliques(members, self.size)
        own, *priors = (each.matrix(np.ones(len(each))) for each in (by_sites, *self._priors))
        return Pattern(own + sparse.block_diag(priors))

    @cached_property
    def prior_entries(self) -> list[Array | slice]:
        """Where each block's prior precision lies in the pattern."""
        if len(self.blocks) == 1:
            return [slice(None)]
        return [
            self.pattern.find(block.place.start + own.rows, block.place.start + own.columns)
            for block, own in zip(self.blocks, self._priors, strict=True)
        ]

    @cached_property
    def site_entries(self) -> list[tuple[Block, Block, Array]]:
        """For each two blocks, the entry of the pattern to which each site adds."""
        return [
            (a, b, self.pattern.find(a.place.start + a.knots, b.place.start + b.knots))
            for a, b in combinations_with_replacement(self.blocks, 2)
        ]

    def precision(self, terms: Sequence[BoundTerm | None], curvatures: Array) -> Array:
        """Uᵀ U + Aᵀ W A on the pattern, given W's blocks (sites, functions, functions)."""
        values, priors = np.zeros(len(self.pattern)), {}
        for block, entries in zip(self.blocks, self.prior_entries, strict=True):
            if (key := (block.term, block.part)) not in priors and (bound := terms[block.term]):
                priors[key] = bound.sparse_priors[block.part].precision()
            values[entries] = priors[key]
        for a, b, entries in self.site_entries:
            weights = a.loadings * b.loadings * curvatures[:, a.function, b.function]
            values += np.bincount(entries, weights, len(values))
        return values
