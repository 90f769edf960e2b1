"""Sparse symmetric matrices with a fixed pattern: their Cholesky factor, and part of the inverse.

A matrix is a vector of values, one for each entry of its `Pattern`. QDLDL (Stellato and others
2020) factorises it, in an approximate minimum degree order that is found once for the pattern.
"""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.compiled import compiled

# A solver holds its last factor, so threads that share a pattern must take turns.
_SOLVING = threading.Lock()


def by_rows(columns: Array, values: Array, width: int) -> sparse.csr_array:
    """The matrix (n, width) with `values` (n, m) in these `columns`. A column of −1 is no entry."""
    present = columns >= 0
    starts = np.append(0, np.cumsum(present.sum(axis=1))).astype(np.int32)
    entries = values[present], columns[present].astype(np.int32), starts
    return sparse.csr_array(entries, shape=(len(columns), width))


class Pattern:
    """The entries of the upper triangle that may differ from zero, column by column."""

    def __init__(self, matrix: sparse.sparray) -> None:
        upper = sparse.triu(matrix, format="csc")
        upper.sort_indices()
        self.starts, self.rows = upper.indptr.astype(np.int32), upper.indices.astype(np.int32)
        self.size = matrix.shape[0]

    @classmethod
    def of_cliques(cls, members: Array, size: int) -> Self:
        """With an entry for any two indices in one row of `members`, where −1 is none."""
        incidence = by_rows(members, np.ones(members.shape, bool), size)
        return cls(incidence.T @ incidence)

    def __len__(self) -> int:
        return len(self.rows)

    def __getstate__(self) -> dict[str, object]:
        return {"starts": self.starts, "rows": self.rows, "size": self.size}

    @cached_property
    def columns(self) -> Array:
        """The column of each entry, as `rows` has its row."""
        return np.arange(self.size, dtype=np.int32).repeat(np.diff(self.starts))

    def find(self, first: Array, second: Array) -> Array:
        """The entry of each pair of indices, in either order. It is −1 if an index is."""
        pairs = (ends(first, second).astype(np.int32) for ends in (np.minimum, np.maximum))
        return _find(self.starts, self.rows, *pairs)

    def clique_entries(self, members: Array) -> Array:
        """The entries of each row's pairs of `members`, as a packed lower triangle."""
        entries = np.empty((len(members), members.shape[1] * (members.shape[1] + 1) // 2), np.int32)
        for place, (a, b) in enumerate(zip(*np.tril_indices(members.shape[1]), strict=True)):
            entries[:, place] = self.find(members[:, a], members[:, b])
        return entries

    def matrix(self, values: Array) -> sparse.csc_matrix:
        """The upper triangle with these values."""
        return sparse.csc_matrix((values, self.rows, self.starts), shape=(self.size, self.size))

    def cholesky(self, values: Array) -> "SparseCholesky":
        """The factor of the matrix with these values. It raises LinAlgError if there is none."""
        import qdldl

        failure = np.linalg.LinAlgError("The sparse precision is not positive definite.")
        if not np.isfinite(values).all():
            raise failure
        with _SOLVING:
            try:
                if "_solver" in vars(self):
                    self._solver.update(self.matrix(values), upper=True)
                else:
                    self._solver: qdldl.Solver = qdldl.Solver(self.matrix(values), upper=True)
            except RuntimeError:
                raise failure from None
            lower, pivots, order = self._solver.factors()
        if not pivots.min() > 0:
            raise failure
        starts, rows = (each.astype(np.int32, copy=False) for each in (lower.indptr, lower.indices))
        return SparseCholesky(self, starts, rows, lower.data, np.sqrt(pivots), order)


@dataclass(frozen=True, eq=False)
class SparseCholesky:
    """R = P L diag(`diagonal`), such that the matrix is R Rᵀ. Its methods take arrays (size, c).

    P is the permutation `order`. L has a unit diagonal, and `starts`, `rows` and `values` hold the
    rest of it in compressed columns.
    """

    pattern: Pattern
    starts: Array
    rows: Array
    values: Array
    diagonal: Array
    order: Array

    def solve(self, b: Array) -> Array:
        """R⁻¹ b."""
        x = np.ascontiguousarray(b[self.order])
        substitute(self.starts, self.rows, self.values, x, False, True)
        x /= self.diagonal[:, None]
        return x

    def solve_transposed(self, b: Array) -> Array:
        """R⁻ᵀ b."""
        x, unordered = np.divide(b, self.diagonal[:, None], order="C"), np.empty(b.shape)
        substitute(self.starts, self.rows, self.values, x, True, False)
        unordered[self.order] = x
        return unordered

    def times_transposed(self, x: Array) -> Array:
        """Rᵀ x."""
        x = x[self.order]
        upper = sparse.csr_array((self.values, self.rows, self.starts), shape=(len(x), len(x)))
        return self.diagonal[:, None] * (x + upper @ x)

    def selected_inverse(self) -> Array:
        """The inverse of the matrix, at the entries of its pattern."""
        diagonal, below = _takahashi(self.starts, self.rows, self.values, self.diagonal**2)
        place = np.argsort(self.order).astype(np.int32)
        first, second = place[self.pattern.rows], place[self.pattern.columns]
        at = _find(self.starts, self.rows, np.maximum(first, second), np.minimum(first, second))
        return np.where(first == second, diagonal[first], np.append(below, 0.0)[at])


@compiled
def substitute(
    starts: Array, indices: Array, values: Array, x: Array, gather: bool, ascending: bool
) -> None:
    """Solve a triangular system with a unit diagonal, overwriting the right-hand sides x (n, c).

    The other entries are compressed by rows if `gather`, and otherwise by columns. The system is
    lower triangular if `ascending`.
    """
    size, count = x.shape
    vector = x.reshape(-1)  # one right-hand side has loops of its own, which are far quicker
    for step in range(size):
        i = step if ascending else size - 1 - step
        places, factors = indices[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]]
        if count == 1 and gather:
            total = 0.0
            for entry in range(len(places)):
                total += factors[entry] * vector[np.uint32(places[entry])]
            vector[i] -= total
        elif count == 1:
            known = vector[i]
            for entry in range(len(places)):
                vector[np.uint32(places[entry])] -= factors[entry] * known
        else:
            for entry in range(len(places)):
                own, other, value = x[i], x[places[entry]], factors[entry]
                target, source = (own, other) if gather else (other, own)
                for c in range(count):
                    target[c] -= value * source[c]


@compiled
def products_of_rows(left: Array, right: Array, first: Array, second: Array) -> Array:
    """left[first[e]] · right[second[e]] for each e: the product left rightᵀ at some entries."""
    products = np.empty(len(first))
    for e in range(len(first)):
        a, b, total = left[first[e]], right[second[e]], 0.0
        for c in range(len(a)):
            total += a[c] * b[c]
        products[e] = total
    return products


@compiled
def _find(starts: Array, indices: Array, rows: Array, columns: Array) -> Array:
    """Where each entry lies in compressed, sorted columns, by bisection; −1 if it is absent."""
    found = np.empty(len(rows), np.int32)
    for e in range(len(rows)):
        found[e] = -1
        if rows[e] >= 0:
            low, high = np.int64(starts[columns[e]]), np.int64(starts[columns[e] + 1])
            end = high
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if indices[middle] < rows[e] else (low, middle)
            if low < end and indices[low] == rows[e]:
                found[e] = low
    return found


@compiled
def _takahashi(starts: Array, rows: Array, values: Array, pivots: Array) -> tuple[Array, Array]:
    """Σ = (L D Lᵀ)⁻¹ on the diagonal and at the entries of L (Takahashi, Fagan and Chen 1973).

    From the last column back, with S the rows of column j's entries,

        Σ[S, j] = −Σ[S, S] L[S, j],    Σ[j, j] = 1 / Dⱼ − L[S, j] · Σ[S, j].

    `block` holds Σ[S, S] in reverse order. Where S is column j + 1's rows and j + 1 itself, as it
    mostly is for long columns, the last step has left it there.
    """
    size, longest = len(pivots), 0
    for j in range(size):
        longest = max(longest, starts[j + 1] - starts[j])
    diagonal, below = np.empty(size), np.empty(len(values))
    block, column = np.empty((longest + 1, longest + 1)), np.empty(longest)
    for j in range(size - 1, -1, -1):
        last, count = starts[j + 1] - 1, starts[j + 1] - starts[j]
        nested = count and rows[starts[j]] == j + 1 and count == starts[j + 2] - starts[j + 1] + 1
        for a in range(count):
            column[a] = values[last - a]
            if not nested:
                own = rows[last - a]
                block[a, a], entry = diagonal[own], starts[own]
                for b in range(a - 1, -1, -1):
                    while rows[entry] < rows[last - b]:
                        entry += 1
                    block[a, b] = block[b, a] = below[entry]
        variance = 1 / pivots[j]
        for a in range(count):
            total, row = 0.0, block[a]
            for b in range(count):
                total -= row[b] * column[b]
            below[last - a] = block[a, count] = block[count, a] = total
            variance -= total * column[a]
        diagonal[j] = block[count, count] = variance
    return diagonal, below
