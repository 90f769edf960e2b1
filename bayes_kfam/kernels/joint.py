"""The joint kernel k((x, y), (x′, y′)) of a model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_kfam._util.arrays import Array

if TYPE_CHECKING:
    from bayes_kfam.core.terms import BoundTerm
    from bayes_kfam.families.base import Family


@dataclass(frozen=True, eq=False, repr=False)
class JointKernel:
    """Σⱼ kⱼ(x, x′) Tⱼ(y) Tⱼ(y′), over the sufficient statistics Tⱼ, on data in its own units.

    Get one from `KernelModel.joint_kernel` or from a fit's `joint_kernel`.
    """

    _family: "Family"
    _terms: "list[BoundTerm]"

    def __call__(self, X: Any, y: Any = None, X2: Any = None, y2: Any = None) -> Array:
        """The matrix of k between the pairs (X, y) and (X2, y2), which default to (X, y)."""
        return np.sum([gram * overlap for _, gram, overlap in self._parts(X, y, X2, y2)], axis=0)

    def covariance(self, X: Any, y: Any = None, X2: Any = None, y2: Any = None) -> Array:
        """The prior covariance of θ(x, y): σ² k, plus the variance of any intercept."""
        if any(bound.term.flat_intercept for bound in self._terms):
            raise ValueError("The intercept has a flat prior, so θ has no prior covariance.")
        parts = [
            (bound.sigma**2 * gram + bound.term.intercept * bound.term.intercept_unit**2) * overlap
            for bound, gram, overlap in self._parts(X, y, X2, y2)
        ]
        return np.sum(parts, axis=0)

    def _parts(self, X: Any, y: Any, X2: Any, y2: Any) -> list[Any]:
        (x, left), (z, right) = (
            self._features(X, y),
            self._features(*(X, y) if X2 is None else (X2, y2)),
        )
        return [
            (bound, bound.basis.kernel._gram(x, z), np.inner(a, b))
            for bound, a, b in zip(self._terms, left, right, strict=True)
        ]

    def _features(self, X: Any, y: Any) -> tuple[Array, list[Array]]:
        self._family.check_response(y)
        return self._family.joint_features(self._family.encode(X, y))

    def __repr__(self) -> str:
        kernels = ", ".join(repr(bound.basis.kernel) for bound in self._terms if bound.basis)
        return f"JointKernel({self._family.name}: {kernels})"
