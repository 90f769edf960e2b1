"""Square roots L of a term's prior covariance K = L Lᵀ, which map its weights to its values.

A root can `colour` (w to u), `whiten` (u to w), `pull` a gradient in w back to one in u, and give
the `precision` K⁻¹. Here w are standard normal weights and u = L w the values at the pivots, both
of shape (width, rank + intercept). Its `slopes` carry a gradient in K on to the hyperparameters.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import cast

import numpy as np
from scipy.linalg import blas, lapack

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky
from bayes_kfam.core.terms import BoundTerm, Term
from bayes_kfam.kernels.basis import JITTER
from bayes_kfam.kernels.gram import Pullback, packed, prepared_gram

#: From the lower triangle of a symmetric S, the gradient of ½ tr(S K) in the hyperparameters.
type Slopes = Callable[[Array], Array]
#: Some rows and columns of a matrix.
type Part = tuple[slice, slice]


def _no_slopes(matrix: Array) -> Array:
    return np.empty(0)


class DiagonalRoot:
    """For a fixed kernel, whose features are part of the design, so that L only holds σ."""

    def __init__(self, root: Array, slopes: Slopes = _no_slopes) -> None:
        self.root, self.diagonal, self.slopes = root, root, slopes

    @property
    def mean_variance(self) -> float:
        """That of the values, without the intercept."""
        return self.root[0] ** 2

    def colour(self, weights: Array) -> Array:
        """u = L w."""
        return weights * self.root

    def whiten(self, u: Array) -> Array:
        """w = L⁻¹ u."""
        return u / self.root

    pull = whiten

    def whiten_both_sides(self, matrix: Array) -> Array:
        """L⁻¹ M L⁻ᵀ."""
        return matrix / self.root / self.root[:, None]

    pull_both_sides = whiten_both_sides

    def precision(self) -> Array:
        """K⁻¹."""
        return np.diag(self.root**-2.0)


class TriangularRoot:
    """A lower triangular root. What `root` holds above its diagonal is never read."""

    def __init__(self, root: Array) -> None:
        self.root = root

    @property
    def diagonal(self) -> Array:
        """That of L."""
        return self.root.diagonal()

    @staticmethod
    def of_precision(lower: Array) -> "TriangularRoot":
        """The lower triangular T with Tᵀ T equal to the matrix that has this lower triangle.

        That is Cholesky's factorisation in reversed order. It raises LinAlgError if there is none.
        """
        factor = cholesky(np.ascontiguousarray(lower[::-1, ::-1]), clean=False)
        return TriangularRoot(np.asfortranarray(factor[::-1, ::-1].T))

    def whiten_both_sides(self, lower: Array) -> Array:
        """L⁻¹ M L⁻ᵀ, for a symmetric M. Both are lower triangles, and M may be overwritten."""
        return lapack.dsygst(lower, self.root, lower=1, overwrite_a=1)[0]

    def pull_both_sides(self, lower: Array) -> Array:
        """L⁻ᵀ M L⁻¹, likewise."""
        return lapack.dsygst(lower, self._inverse, itype=2, lower=1, overwrite_a=1)[0]

    @cached_property
    def _inverse(self) -> Array:
        return _inverse(self.root)

    def colour(self, weights: Array, transposed: int = 0) -> Array:
        """u = L w, or Lᵀ w if `transposed`."""
        if len(weights) == 1:
            return blas.dtrmv(self.root, weights[0], lower=1, trans=transposed)[None]
        return blas.dtrmm(1.0, self.root, weights.T, lower=1, trans_a=transposed).T

    def transposed_times(self, gradient: Array) -> Array:
        """A gradient in u as one in w."""
        return self.colour(gradient, 1)

    def whiten(self, u: Array, transposed: int = 0) -> Array:
        """w = L⁻¹ u, or L⁻ᵀ u if `transposed`."""
        if len(u) == 1:
            return blas.dtrsv(self.root, u[0], lower=1, trans=transposed)[None]
        if 2 * len(u) > len(self.root):  # a product is three times as fast as a solve
            return blas.dtrmm(1.0, self._inverse, u.T, lower=1, trans_a=transposed).T
        return blas.dtrsm(1.0, self.root, u.T, lower=1, trans_a=transposed).T

    def pull(self, gradient: Array) -> Array:
        """A gradient in w as one in u."""
        return self.whiten(gradient, 1)

    def precision(self) -> Array:
        """The lower triangle of K⁻¹."""
        return lapack.dlauum(self._inverse, lower=1)[0]


class GroupedRoots:
    """A triangular root for each of the `parts` of a matrix of values, which has this `shape`."""

    def __init__(
        self, roots: Sequence[TriangularRoot], parts: Sequence[Part], shape: tuple[int, int]
    ) -> None:
        self.roots, self._parts, self._shape = roots, parts, shape

    def _each(self, function: Callable[[TriangularRoot, Part], Array]) -> Array:
        whole = np.empty(self._shape)
        for root, at in zip(self.roots, self._parts, strict=True):
            whole[at] = function(root, at)
        return whole

    @property
    def diagonal(self) -> Array:
        """That of each row's L."""
        return self._each(lambda root, at: root.diagonal)

    def colour(self, weights: Array) -> Array:
        """u = L w."""
        return self._each(lambda root, at: root.colour(weights[at]))

    def whiten(self, u: Array) -> Array:
        """w = L⁻¹ u."""
        return self._each(lambda root, at: root.whiten(u[at]))

    def pull(self, gradient: Array) -> Array:
        """A gradient in w as one in u."""
        return self._each(lambda root, at: root.pull(gradient[at]))


class KernelRoot(TriangularRoot):
    """The Cholesky factor of a kernel's packed `triangle`, and of any intercept's variance.

    It is computed on first use, which raises LinAlgError if the kernel is not positive definite.
    """

    def __init__(self, term: Term, triangle: Array, slopes: Slopes) -> None:
        self._term, self._triangle, self.slopes = term, triangle, slopes

    @property
    def mean_variance(self) -> float:
        """That of the values, without the intercept."""
        return self._triangle[_packed_diagonal(self._term.rank)].mean()

    @cached_property
    def _precision(self) -> Array:
        return super().precision()

    def precision(self) -> Array:
        """The lower triangle of K⁻¹. It is kept, for moves that change only a noise latent."""
        return self._precision

    def covariance(self) -> Array:
        """The lower triangle of K, without the intercept."""
        return lapack.dtpttr(self._term.rank, self._triangle, uplo="L")[0]

    def factorise(self) -> Array:
        """L, which is computed only once."""
        return self.root

    @cached_property
    def root(self) -> Array:  # type: ignore[override]
        rank, size = self._term.rank, self._term.rank + self._term.intercept
        root = cholesky(self.covariance().T, clean=False)
        if size > rank:
            root, own = np.zeros((size, size), order="F"), root
            root[:rank, :rank], root[rank, rank] = own, self._term.intercept_unit
        return root


@cache
def _packed_diagonal(rank: int) -> Array:
    return np.cumsum([0, *range(rank, 1, -1)])


def _inverse(lower: Array) -> Array:
    """A triangular inverse by halves, which is twice as fast as LAPACK's for a few hundred rows."""
    if (half := len(lower) // 2) < 40:
        return lapack.dtrtri(lower, lower=1)[0]
    inverse = np.zeros(lower.shape, order="F")
    inverse[:half, :half] = first = _inverse(lower[:half, :half])
    inverse[half:, half:] = last = _inverse(lower[half:, half:])
    corner = blas.dtrmm(-1.0, first, lower[half:, :half], side=1, lower=1)
    inverse[half:, :half] = blas.dtrmm(1.0, last, corner, lower=1, overwrite_b=1)
    return inverse


class SparseRoot:
    """U⁻¹ for the values at the knots, which come first, and a `dense` root for the rest."""

    def __init__(self, bound: BoundTerm, dense: DiagonalRoot | KernelRoot) -> None:
        self.bound, self.dense, self.slopes = bound, dense, _no_slopes

    @property
    def diagonal(self) -> Array:
        """That of L."""
        return np.concatenate([*(p.sds for p in self.bound.sparse_priors), self.dense.diagonal])

    def _apply(self, rows: Array, dense: Callable[[Array], Array], **how: bool) -> Array:
        own, rest = np.split(rows, [self.bound.term.knots], axis=1)
        return np.hstack([self.bound.sparse_root(own.T, **how).T, dense(rest)])

    def colour(self, weights: Array) -> Array:
        """u = L w."""
        return self._apply(weights, self.dense.colour, inverse=True)

    def whiten(self, u: Array) -> Array:
        """w = L⁻¹ u."""
        return self._apply(u, self.dense.whiten)

    def pull(self, gradient: Array) -> Array:
        """A gradient in w as one in u."""
        return self._apply(gradient, self.dense.pull, transposed=True)

    def precision(self) -> Array:
        """The lower triangle of K⁻¹ for the dense values alone."""
        return self.dense.precision()


type Root = DiagonalRoot | KernelRoot | SparseRoot


class TermPrior:
    """A term's root and prior mean, as functions of its hyperparameters laid end to end.

    There are `count` of those. `sigma_at` and `level_at` index σ and the level, or are None.
    """

    def __init__(self, term: Term) -> None:
        self.term, places, self.count = term, {}, 0
        for free in term.hyperparameters:
            places[free.name] = (
                slice(self.count, self.count + free.size) if free.labels else self.count
            )
            self.count += free.size
        self.sigma_at = places.get(f"sigma{term.suffix}")
        self.level_at = places.get(term.latent.level[0]) if term.latent.level else None
        self._fixed = term.at(np.ones(self.count))
        #: The prior mean, but for a free level.
        self.mean = self._fixed.prior_mean
        self._varies = np.arange(term.rank + term.intercept) < term.rank
        if term.kernel is not None and term.reference is not None:
            slots = term.kernel_slots
            by_leaf = (
                {name: places[free.name] for number, name, free in slots if number == leaf}
                for leaf in term.low_rank_leaves
            )
            self._gram = prepared_gram(term.low_rank(term.kernel), term.pivots, by_leaf)
            self._diagonal = _packed_diagonal(term.rank)

    def root(self, values: Array) -> Root:
        """L at these values."""
        dense = self._dense_root(values)
        return SparseRoot(self.term.at(values), dense) if self.term.sparse else dense

    def _dense_root(self, values: Array) -> DiagonalRoot | KernelRoot:
        term, rank = self.term, self.term.rank
        sigma = self._fixed.sigma if self.sigma_at is None else cast(float, values[self.sigma_at])
        if term.reference is None:
            root = np.where(self._varies, sigma, term.intercept_unit)
            return DiagonalRoot(root, partial(self._scale_slopes, sigma))
        triangle, pullback = self._gram(values)
        covariance = np.multiply(triangle, sigma**2, out=np.empty(rank * (rank + 1) // 2))
        covariance[self._diagonal] = covariance[self._diagonal] * (1 + JITTER * rank) + 1e-300
        return KernelRoot(term, covariance, partial(self._slopes, sigma, covariance, pullback))

    def _scale_slopes(self, sigma: float, matrix: Array) -> Array:
        gradient = np.zeros(self.count)
        if self.sigma_at is not None:
            gradient[self.sigma_at] = sigma * matrix.diagonal()[: self.term.rank].sum()
        return gradient

    def _slopes(
        self, sigma: float, covariance: Array, pullback: Pullback | None, matrix: Array
    ) -> Array:
        rank, gradient = self.term.rank, np.zeros(self.count)
        weights = packed(matrix[:rank, :rank])
        weights[self._diagonal] /= 2
        if self.sigma_at is not None:
            gradient[self.sigma_at] = 2 * (weights @ covariance) / sigma
        weights[self._diagonal] *= 1 + JITTER * rank
        if pullback:
            pullback(sigma**2 * weights, gradient)
        return gradient
