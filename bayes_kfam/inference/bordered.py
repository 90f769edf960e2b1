"""The Cholesky factor of a sparse precision that is bordered by a few dense rows and columns.

The unknowns are the values at the knots, and then the dense weights of the bases and intercepts:

    H = [[S, C], [Cᵀ, E]] = R Rᵀ,    R = [[Rₛ, 0], [Yᵀ, Rₑ]],

where S = Rₛ Rₛᵀ is sparse, Y = Rₛ⁻¹ C, and Rₑ Rₑᵀ = E − Yᵀ Y is the Schur complement. With F the
dense columns of R⁻ᵀ, the covariance H⁻¹ is F Fᵀ plus S⁻¹ in the first block.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky
from bayes_kfam.core.problem import Problem
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.families.curvature import RowCurvature, latent_functions

#: The sites that are handled at a time. More need fewer calls, and more memory.
_BLOCK_SITES = 50_000


class BorderedGram:
    """The likelihood's part of H, for a problem's first few terms. No hyperparameter enters it.

    `designs` are those terms' dense designs, and `curvature` is W in their latent functions.
    """

    def __init__(self, problem: Problem, designs: list[Array], curvature: RowCurvature) -> None:
        self.problem, self.curvature, self.terms = problem, curvature, len(designs)
        sparsity, widths = problem.sparsity, problem.widths[: len(designs)]
        #: Each latent function's dense design, and its place among the dense weights.
        self.designs, self.places = each, places = latent_functions(designs, widths)
        coupled = [
            (block, g)
            for block in sparsity.blocks
            for g in np.flatnonzero(curvature.blocks[:, block.function].any(axis=0))
        ]
        reach = max((places[g].stop for _, g in coupled), default=0)
        #: C, only as far as it has columns that are not zero: a noise latent's mostly are.
        self.border = np.zeros((sparsity.size, reach))
        for block, g in coupled:
            weighted = sparsity.matrix(block, curvature.blocks[:, block.function, g])
            self.border[block.place, places[g]] = weighted.T @ each[g]
        #: E, without the prior precision.
        self.corner = curvature.gram(designs, widths)


class BorderedCholesky:
    """R, for a problem's first few terms. Its methods take rows that are laid out as the weights.

    Parameters
    ----------
    gram : BorderedGram
    terms : sequence of BoundTerm or None
        For each of those terms that has sparse parts, their prior.
    dense_precision : array
        The prior precision of the dense weights.
    """

    def __init__(
        self, gram: BorderedGram, terms: Sequence[BoundTerm | None], dense_precision: Array
    ) -> None:
        self.sparsity = sparsity = gram.problem.sparsity
        self.designs, self.places = gram.designs, gram.places
        self.at_knots, self.at_dense = gram.problem.knots_and_dense(gram.terms)
        self.sparse = sparsity.pattern.cholesky(sparsity.precision(terms, gram.curvature.blocks))
        self._border = border = self.sparse.solve(gram.border)
        self._reach = reach = border.shape[1]
        complement = gram.corner + dense_precision
        complement[:reach, :reach] -= border.T @ border
        #: Rₑ, the factor of the dense weights' marginal precision.
        self.dense = cholesky(complement) if complement.size else complement

    @property
    def diagonal(self) -> Array:
        """That of R."""
        return np.append(self.sparse.diagonal, self.dense.diagonal())

    def _joined(self, at_knots: Array, at_dense: Array) -> Array:
        rows = np.empty((at_knots.shape[1], len(at_knots) + len(at_dense)))
        rows[:, self.at_knots], rows[:, self.at_dense] = at_knots.T, at_dense.T
        return rows

    def _solve_dense(self, b: Array, trans: int) -> Array:
        return solve_triangular(self.dense, b, trans, lower=True, check_finite=False)

    def pull(self, rows: Array) -> Array:
        """R⁻¹ b, for each row b."""
        own, rest = self.sparse.solve(rows.T[self.at_knots]), rows.T[self.at_dense]
        rest[: self._reach] -= self._border.T @ own
        return self._joined(own, self._solve_dense(rest, 0))

    def whiten(self, rows: Array) -> Array:
        """R⁻ᵀ z, for each row z. For a standard normal z it has the covariance H⁻¹."""
        rest = self._solve_dense(rows.T[self.at_dense], 1)
        own = rows.T[self.at_knots] - self._border @ rest[: self._reach]
        return self._joined(self.sparse.solve_transposed(own), rest)

    def colour(self, rows: Array) -> Array:
        """Rᵀ v, for each row v: the inverse of `whiten`."""
        rest = rows.T[self.at_dense]
        own = self.sparse.times_transposed(rows.T[self.at_knots])
        return self._joined(own + self._border @ rest[: self._reach], self.dense.T @ rest)

    @cached_property
    def low_rank(self) -> tuple[Array, Array]:
        """F's rows for the knots, and for the dense weights."""
        rest = self._solve_dense(np.eye(len(self.dense)), 1)
        return self.sparse.solve_transposed(self._border) @ -rest[: self._reach], rest

    @cached_property
    def selected_inverse(self) -> Array:
        """S⁻¹ on its own pattern."""
        return self.sparse.selected_inverse()

    def site_roots(self, sites: slice = slice(None)) -> Array:
        """F, carried to θ at some sites, with shape (sites, functions, dense weights)."""
        own, rest = self.low_rank
        pairs = zip(self.designs, self.places, strict=True)
        roots = np.stack([design[sites] @ rest[place] for design, place in pairs], axis=1)
        for block in self.sparsity.blocks:
            loadings = block.loadings[sites, None]
            roots[:, block.function] += loadings * own[block.place][block.knots[sites]]
        return roots

    @cached_property
    def site_covariances(self) -> Array:
        """The covariance (sites, functions, functions) of θ at each site."""
        starts = range(0, len(self.designs[0]), _BLOCK_SITES)
        roots = (self.site_roots(slice(start, start + _BLOCK_SITES)) for start in starts)
        covariances = np.concatenate([np.vecdot(each[:, None], each[:, :, None]) for each in roots])
        for a, b, entries in self.sparsity.site_entries:
            part = a.loadings * b.loadings * self.selected_inverse[entries]
            covariances[:, a.function, b.function] += part
            covariances[:, b.function, a.function] += part if a is not b else 0.0
        return covariances
