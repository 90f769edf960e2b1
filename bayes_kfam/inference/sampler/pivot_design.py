"""The first term's design A, in a form that saves products with its rows at the pivots.

u holds θ's values at the pivots, so those rows of A are the identity's, beside any intercept's
column of ones. In a table of a few hundred rows most sites are pivots.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.terms import Term


class PivotDesign(NamedTuple):
    """The site of each pivot, the other sites, and A at the others."""

    pivots: Array
    others: Array
    rest: Array

    @classmethod
    def of(cls, term: Term, sites: Array, design: Array) -> Self:
        """A fixed kernel's design holds features, so all of its sites count as others."""
        places = {site.tobytes(): i for i, site in enumerate(sites)}
        own = [] if term.reference is None else [places[each.tobytes()] for each in term.pivots]
        others = np.setdiff1d(np.arange(len(sites)), pivots := np.array(own, dtype=int))
        return cls(pivots, others, design[others])

    @property
    def order(self) -> Array:
        """The sites, with the pivots first."""
        return np.append(self.pivots, self.others)

    def gram(self, precisions: Array) -> Array:
        """The lower triangle of Aᵀ diag(precisions) A."""
        rank, size, own = len(self.pivots), self.rest.shape[1], precisions[self.pivots]
        if len(self.others):
            gram = blas.dsyrk(1.0, self.rest.T * np.sqrt(precisions[self.others]), lower=1)
        else:
            gram = np.zeros((size, size), order="F")
        gram.T.reshape(-1)[: rank * (size + 1) : size + 1] += own
        if size > rank:
            gram[rank, :rank] += own
            gram[rank, rank] += own.sum()
        return gram

    def variances(self, lower: Array) -> Array:
        """The diagonal of A H Aᵀ, from the lower triangle of H."""
        rank, each = len(self.pivots), np.empty(len(self.pivots) + len(self.others))
        each[self.pivots] = lower.diagonal()[:rank]
        if len(lower) > rank:
            each[self.pivots] += 2 * lower[rank, :rank] + lower[rank, rank]
        if len(self.others):
            each[self.others] = np.vecdot(blas.dsymm(1.0, lower, self.rest.T, lower=1).T, self.rest)
        return each
