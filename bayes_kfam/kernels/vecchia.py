"""Vecchia's (1988) approximation, in which each point depends on a few earlier neighbours alone:

    uᵢ = Σⱼ bᵢⱼ uⱼ + √dᵢ wᵢ,    wᵢ ~ N(0, 1).

b and d are those of the exact conditional distribution given these neighbours. So w = U u for the
sparse, lower triangular U = diag(d)^(−1/2) (I − B), and u has the sparse precision Uᵀ U (Datta and
others 2016). With C the covariance of a point's neighbours and, last, of itself, and e the last
unit vector, its row of U is C⁻¹ e / √(eᵀ C⁻¹ e).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.compiled import compiled
from bayes_kfam._util.sparse import Pattern, by_rows, substitute
from bayes_kfam.kernels.stationary import Radial

#: White noise added to the kernel, as a share of its variance. Less would let rounding spoil the
#: conditionals of a smooth kernel, and more would show in precise data.
NUGGET = 1e-7


class Neighbourhoods:
    """Points (k, d), and the `members` (n, m + 1) of some neighbourhoods: each own point is last.

    The kernel is needed only at the pairs of points in `pattern`.
    """

    def __init__(self, points: Array, members: Array) -> None:
        self.members, self.pattern = members, Pattern.of_cliques(members, len(points))
        self.entries = self.pattern.clique_entries(members)
        self._squares = (points[self.pattern.rows] - points[self.pattern.columns]) ** 2
        self.own_entries = self.pattern.starts[1:][np.diff(self.pattern.starts) > 0] - 1

    def covariances(self, variance: float, kernel: Radial | None) -> Array:
        """The covariance of each pair. With no kernel, every point is its only neighbour."""
        if kernel is None:
            return np.full(len(self.pattern), float(variance))
        rates = np.broadcast_to(kernel.lengthscale, self._squares.shape[1]) ** -2.0
        values = kernel.profile(np.dot(self._squares, rates), np)
        values[self.own_entries] += NUGGET
        return variance * values


@dataclass(frozen=True, eq=False)
class Conditionals:
    """The rows of U for these neighbourhoods, given the `covariances` of their pairs."""

    neighbourhoods: Neighbourhoods
    covariances: Array

    @cached_property
    def rows(self) -> Array:
        """U's entries (n, m + 1) at the members. It raises LinAlgError if they are not finite."""
        solved = np.zeros(self.neighbourhoods.members.shape)
        solved[:, -1] = 1
        _solve_each(self.covariances, self.neighbourhoods.entries, solved)
        if not np.all((solved[:, -1] > 0) & (solved[:, -1] < np.inf)):
            raise np.linalg.LinAlgError("A neighbourhood's covariance is not positive definite.")
        return solved / np.sqrt(solved[:, -1:])

    @cached_property
    def sds(self) -> Array:
        """√d: each point's sd given its neighbours."""
        return 1 / self.rows[:, -1]

    @cached_property
    def regression(self) -> sparse.csr_array:
        """B, of shape (n, k), which gives each point's mean given its neighbours."""
        slopes, near = -self.rows[:, :-1] / self.rows[:, -1:], self.neighbourhoods
        return by_rows(near.members[:, :-1], slopes, near.pattern.size)

    def simulate(self, normals: Array) -> Array:
        """The last n points from standard normals (n, c), given zeros at all the earlier ones."""
        slopes, size = self.regression, self.neighbourhoods.pattern.size
        slopes = slopes if size == len(normals) else slopes[:, size - len(normals) :]
        x = np.multiply(normals, self.sds[:, None], order="C")
        substitute(slopes.indptr, slopes.indices, -slopes.data, x, True, True)
        return x

    # The rest is for a process of its own, in which every point has a neighbourhood, in order.

    def apply(self, x: Array, *, inverse: bool = False, transposed: bool = False) -> Array:
        """U x for x of shape (n, c), or the same with U's inverse, its transpose or both."""
        slopes, sds = self.regression, self.sds[:, None]
        if not inverse:
            return x / sds - self._transposed @ (x / sds) if transposed else (x - slopes @ x) / sds
        if not transposed:
            return self.simulate(x)
        x = np.array(x, order="C")
        substitute(slopes.indptr, slopes.indices, -slopes.data, x, False, False)
        return x * sds

    @cached_property
    def _transposed(self) -> sparse.csc_array:
        return self.regression.T

    def precision(self) -> Array:
        """Uᵀ U, at the pairs of the pattern."""
        return self._outer_products(self.rows, self.rows)

    def dense_precision(self) -> Array:
        """The lower triangle of Uᵀ U, as a dense matrix."""
        return self.neighbourhoods.pattern.matrix(self.precision()).T.toarray()

    def evidence_gradient(self, second_moments: Array) -> Array:
        """The gradient in U's entries of log det U − tr(Uᵀ U S) / 2, given S at the pairs."""
        gradient = -_multiply_each(second_moments, self.neighbourhoods.entries, self.rows)
        gradient[:, -1] += self.sds
        return gradient

    def pullback(self, by_entries: Array) -> Array:
        """A gradient in U's entries, as one in the covariances of the pairs.

        A row r changes by dr = −C⁻¹ dC r + r (rᵀ dC r) / 2.
        """
        solved = np.array(by_entries, order="C")
        _solve_each(self.covariances, self.neighbourhoods.entries, solved)
        left = np.vecdot(by_entries, self.rows)[:, None] / 2 * self.rows - solved
        gradient = 2 * self._outer_products(left, self.rows)
        gradient[self.neighbourhoods.own_entries] /= 2
        return gradient

    def _outer_products(self, left: Array, right: Array) -> Array:
        total = np.zeros(len(self.covariances))
        _add_each(total, self.neighbourhoods.entries, left, right)
        return total


# In these loops, row i of `entries` says where in `values` the packed lower triangle of the i-th
# small matrix lies. An absent member has the entries −1, and counts as independent of the rest.


@compiled
def _solve_each(values: Array, entries: Array, x: Array) -> None:
    """Overwrite each row of x with the solution of its own system, by Cholesky's method."""
    size = x.shape[1]
    lower, scale = np.empty((size, size)), np.empty(size)
    for i in range(len(x)):
        own, solution, place = entries[i], x[i], 0
        for a in range(size):
            for b in range(a + 1):
                total = values[own[place]] if own[place] >= 0 else 1.0 * (a == b)
                for c in range(b):
                    total -= lower[a, c] * lower[b, c]
                if a == b:
                    scale[a] = 1 / np.sqrt(total)
                else:
                    lower[a, b] = total * scale[b]
                    solution[a] -= lower[a, b] * solution[b]
                place += 1
            solution[a] *= scale[a]
        for a in range(size - 1, -1, -1):
            solution[a] *= scale[a]
            for b in range(a):
                solution[b] -= lower[a, b] * solution[a]


@compiled
def _multiply_each(values: Array, entries: Array, x: Array) -> Array:
    """Each row of x times its own matrix."""
    products = np.zeros(x.shape)
    for i in range(len(x)):
        place = 0
        for a in range(x.shape[1]):
            for b in range(a + 1):
                if entries[i, place] >= 0:
                    products[i, a] += values[entries[i, place]] * x[i, b]
                    products[i, b] += values[entries[i, place]] * x[i, a] * (a != b)
                place += 1
    return products


@compiled
def _add_each(values: Array, entries: Array, left: Array, right: Array) -> None:
    """Add to each matrix the symmetric part of the outer product of its rows."""
    for i in range(len(left)):
        place = 0
        for a in range(left.shape[1]):
            for b in range(a + 1):
                if entries[i, place] >= 0:
                    both = left[i, a] * right[i, b] + left[i, b] * right[i, a]
                    values[entries[i, place]] += both / 2
                place += 1
