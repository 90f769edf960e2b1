"""A Gaussian approximation whose curvature lies in the leading pivots alone.

The basis has many pivots so that the prior is right. But the later ones only add fine detail to θ,
of which the data may say little. The curvature G is then replaced by Bᵀ G B, which acts on the
values at the first k pivots and the intercept. The fixed matrix B interpolates all of u from those.
This is the Nyström approximation (Williams and Seeger 2001), but it only sets the coordinates z,
and the posterior stays as it is. The likelihood's slope at the centre is kept whole.

With K = L Lᵀ, the precision's factor is then T = S L⁻¹, where S is the identity but for a leading
block T₁ L₁. L₁ is that block of L, and T₁ the factor for the leading values by themselves. So each
η takes one factorisation of full size, in place of about four.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky
from bayes_kfam.inference.sampler.blocks import Block
from bayes_kfam.inference.sampler.roots import GroupedRoots, KernelRoot, TriangularRoot
from bayes_kfam.inference.sampler.space import LatentPrior, Space

#: The least and the most share of the pivots that lead. Fewer would save little more, and serve
#: short length scales worse. More would save too little.
_SHARES = 1 / 3, 0.75


@dataclass(frozen=True, eq=False)
class LeadingBlock(Block):
    """A block of the first term alone, whose G is that of the smaller block `inner`."""

    inner: Block
    #: The leading pivots, and the `columns` of a row that hold their values and any intercepts.
    count: int
    columns: Array
    #: B, for one function.
    interpolator: Array

    @classmethod
    def leaving_out(
        cls, information: float, space: Space, covariance: Array, gram: Array
    ) -> Self | None:
        """The block whose other pivots hold at most so much information, if that saves enough.

        The information on a pivot's weights is its entry on the diagonal of Lᵀ G L. `covariance`
        is a typical K without the intercept, and `gram` is G summed over the functions. Only their
        lower triangles are read.
        """
        rank, size, root = len(covariance), len(gram), cholesky(covariance.T)
        each = lapack.dsygst(gram[:rank, :rank], root, itype=2, lower=1)[0].diagonal()
        count = int(max(np.sum(each[::-1].cumsum() > information), _SHARES[0] * rank))
        if count > _SHARES[1] * rank:
            return None
        entries, whole = np.r_[:count, rank:size], Block.of(space, [0])
        interpolator = np.eye(size)[:, entries]
        interpolator[count:rank, :count] = linalg.solve_triangular(
            root[:count, :count], root[count:, :count].T, lower=True, trans="T"
        ).T
        return cls(
            **vars(whole),
            inner=Block.of(space, [0], len(entries)),
            count=count,
            columns=np.concatenate([own.start + entries for _, own in whole.functions]),
            interpolator=interpolator,
        )

    def reduced(self, matrix: Array) -> Array:
        """M B, for a matrix M or a stack of them, with a B for each function."""
        by_function = matrix.reshape(-1, len(self.interpolator))
        return (by_function @ self.interpolator).reshape(*matrix.shape[:-1], -1)

    def times(self, rows: Array, gram: Array) -> Array:
        product = np.zeros(self.shape)
        product[:, self.columns] = self.inner.times(rows[:, self.columns], gram)
        return product

    def factorised(self, space: Space, prior: LatentPrior, gram: Array) -> "LeadingRoot":
        whole, size = cast(KernelRoot, prior.roots[0]), self.interpolator.shape[1]
        root = np.array(whole.root[:size, :size], order="F")
        # Any intercept comes last, in the place of the next pivot.
        root[self.count :, : self.count], root[-1, -1] = 0, whole.diagonal[self.columns[size - 1]]
        leading = TriangularRoot(root)
        posterior = self.inner.posterior_root({0: leading.precision()}, gram)
        return LeadingRoot(self, whole, leading, posterior)


@dataclass(slots=True)
class LeadingRoot:
    """T, from the `prior` root L, its `leading` block L₁, and the `posterior` root T₁."""

    block: LeadingBlock
    prior: KernelRoot
    leading: TriangularRoot
    posterior: TriangularRoot | GroupedRoots

    @property
    def diagonal(self) -> Array:
        """That of each row's T."""
        diagonal = np.resize(1 / self.prior.diagonal, self.block.shape)
        diagonal[:, self.block.columns] = self.posterior.diagonal
        return diagonal

    def colour(self, rows: Array) -> Array:
        """T times each row."""
        at, result = self.block.columns, self._each(self.prior.whiten, rows)
        result[:, at] = self.posterior.colour(rows[:, at])
        return result

    def whiten(self, rows: Array) -> Array:
        """T⁻¹ = L S⁻¹ times each row."""
        at, weights = self.block.columns, rows.copy()
        weights[:, at] = self._each(self.leading.whiten, self.posterior.whiten(rows[:, at]))
        return self._each(self.prior.colour, weights)

    def pull(self, rows: Array) -> Array:
        """T⁻ᵀ times each row."""
        at, result = self.block.columns, self._each(self.prior.transposed_times, rows)
        result[:, at] = self.posterior.pull(self._each(self.leading.pull, result[:, at]))
        return result

    def _each(self, function: Callable[[Array], Array], rows: Array) -> Array:
        """Apply a map for one function to all that the rows hold."""
        if (count := len(self.block.functions)) == 1:
            return function(rows)
        return function(rows.reshape(count, -1)).reshape(rows.shape)
