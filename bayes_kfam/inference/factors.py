"""The factorised information H = I + Dᵀ W D of the weights, which is dense or mostly sparse.

D is the design, and W the likelihood's curvature. The solvers use either kind through `Factor`.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import cast

import numpy as np
from scipy.linalg import blas

from bayes_kfam._util.arrays import Array
from bayes_kfam._util.linalg import cholesky, inverse, solve
from bayes_kfam.core.objective import Objective
from bayes_kfam.core.sparsity import SparseDesign
from bayes_kfam.families.curvature import Curvature, RowCurvature, site_covariances
from bayes_kfam.inference.bordered import BorderedCholesky, BorderedGram


class Factor(ABC):
    """A square root R of the information, H = R Rᵀ."""

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """That of R."""

    def solve(self, vector: Array) -> Array:
        """H⁻¹ vector."""
        return self.deviations(self.pull(vector[None]))[0]

    @abstractmethod
    def pull(self, rows: Array) -> Array:
        """R⁻¹ b for each row b."""

    @abstractmethod
    def deviations(self, normals: Array) -> Array:
        """R⁻ᵀ z for each row z. From standard normals, these have the covariance H⁻¹."""

    @abstractmethod
    def site_covariances(self, designs: list[Array], widths: list[int]) -> Array:
        """θ's covariance (sites, functions, functions) at each site, given the dense designs."""

    @abstractmethod
    def dense_information(self) -> Array:
        """The diagonal of the dense weights' precision, with any others integrated out."""

    @abstractmethod
    def effective_parameters(self) -> float:
        """The degrees of freedom tr(I − H⁻¹)."""


def factorised(objective: Objective, curvature: Curvature) -> Factor:
    """The factor of an objective's information. It raises LinAlgError if there is none."""
    if objective.problem.is_sparse:
        return SparseFactor(objective, cast(RowCurvature, curvature))
    return DenseFactor(cholesky(objective.information(curvature)))


class DenseFactor(Factor):
    """The `lower` Cholesky factor."""

    def __init__(self, lower: Array) -> None:
        self.lower = lower

    @cached_property
    def covariance(self) -> Array:
        """H⁻¹."""
        return inverse(self.lower)

    @property
    def log_determinant(self) -> float:
        return float(np.log(np.diagonal(self.lower)).sum())

    def solve(self, vector: Array) -> Array:
        return solve(self.lower, vector)

    def pull(self, rows: Array) -> Array:
        return blas.dtrsm(1.0, self.lower, rows.T, lower=1).T

    def deviations(self, normals: Array) -> Array:
        return blas.dtrsm(1.0, self.lower, normals.T, lower=1, trans_a=1).T

    def site_covariances(self, designs: list[Array], widths: list[int]) -> Array:
        return site_covariances(designs, widths, self.covariance)

    def dense_information(self) -> Array:
        return (self.lower**2).sum(axis=1)

    def effective_parameters(self) -> float:
        return float((1 - np.diagonal(self.covariance)).sum())


class SparseFactor(Factor):
    """By way of the values at the knots, u = U⁻¹ w, in which the information is sparse."""

    def __init__(self, objective: Objective, curvature: RowCurvature) -> None:
        self._problem = problem = objective.problem
        self._curvature = curvature
        self.terms = [d.bound if isinstance(d, SparseDesign) else None for d in objective.designs]
        prior = np.diag(problem.precision[problem.knots_and_dense()[1]])
        gram = BorderedGram(problem, objective.dense_designs, curvature)
        self.bordered = BorderedCholesky(gram, self.terms, prior)

    def to_weights(self, rows: Array, **how: bool) -> Array:
        """U applied to the knots' entries of each row, in place. `how` may invert or transpose."""
        for bound, block in zip(self.terms, self._problem.split(rows), strict=True):
            if bound:
                for function in np.moveaxis(block[..., : bound.term.knots], 1, 0):
                    function[:] = bound.sparse_root(function.T, **how).T
        return rows

    @property
    def log_determinant(self) -> float:
        prior = sum(
            bound.term.latent.width * np.log(each.sds).sum()
            for bound in filter(None, self.terms)
            for each in bound.sparse_priors
        )
        return float(np.log(self.bordered.diagonal).sum() + prior)

    def pull(self, rows: Array) -> Array:
        return self.bordered.pull(self.to_weights(rows.copy(), transposed=True))

    def deviations(self, normals: Array) -> Array:
        return self.to_weights(self.bordered.whiten(normals))

    def site_covariances(self, designs: list[Array], widths: list[int]) -> Array:
        return self.bordered.site_covariances

    def dense_information(self) -> Array:
        return (self.bordered.dense**2).sum(axis=1)

    def effective_parameters(self) -> float:
        return float(np.vdot(self._curvature.blocks, self.bordered.site_covariances))
