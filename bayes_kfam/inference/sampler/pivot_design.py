"""The first term's design A, in two forms that save products with its rows at the pivots.

u holds θ's values at the pivots, so those rows of A are the identity's, beside any intercept's
column of ones. In a table of a few hundred rows most sites are pivots.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam.kernels.basis import find_pivots


class PivotDesign(NamedTuple):
    """The sites that are `known` to be pivots, which `pivot` each is, and A at the other sites."""

    rank: int
    known: Array
    pivot: Array
    others: Array
    rest: Array

    @classmethod
    def of(cls, pivots: Array, sites: Array, design: Array) -> Self:
        """For a design whose first columns belong to these pivots."""
        known, pivot, others = find_pivots(sites, pivots)
        return cls(len(pivots), known, pivot, others, design[others])

    def gram(self, precisions: Array) -> Array:
        """The lower triangle of Aᵀ diag(precisions) A."""
        rank, size = self.rank, self.rest.shape[1]
        if len(self.others):
            gram = blas.dsyrk(1.0, self.rest.T * np.sqrt(precisions[self.others]), lower=1)
        else:
            gram = np.zeros((size, size), order="F")
        if len(self.known):
            own = np.bincount(self.pivot, precisions[self.known], rank)
            gram[np.diag_indices(rank)] += own
            gram[rank:, :rank] += own
            gram[rank:, rank:] += own.sum()
        return gram

    def variances(self, lower: Array) -> Array:
        """The diagonal of A H Aᵀ, from the lower triangle of H."""
        each, intercept = np.empty(len(self.known) + len(self.others)), lower[self.rank :]
        with_intercept = 2 * intercept[:, self.pivot].sum(axis=0) + intercept[:, -1].sum()
        each[self.known] = lower.diagonal()[self.pivot] + with_intercept
        if len(self.others):
            each[self.others] = np.vecdot(blas.dsymm(1.0, lower, self.rest.T, lower=1).T, self.rest)
        return each


class PivotsFirst(NamedTuple):
    """An `order` of the sites that begins with one for each pivot, and A in two arrangements.

    Unlike a `PivotDesign`, it takes the identity at the pivots however much rounding A has there.
    """

    order: Array
    #: A at the later sites in that order, without any intercept's column.
    others: Array
    #: All of A, with the sites in their own order.
    whole: Array

    @classmethod
    def of(cls, pivots: Array, sites: Array, design: Array) -> Self:
        """For a design whose first columns belong to these pivots."""
        places = {site.tobytes(): i for i, site in enumerate(sites)}
        first, rank = np.array([places[pivot.tobytes()] for pivot in pivots]), len(pivots)
        later, whole = np.setdiff1d(np.arange(len(sites)), first), design.copy()
        whole[first, :rank] = np.eye(rank)
        return cls(np.append(first, later), whole[later, :rank], whole)
