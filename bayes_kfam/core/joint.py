"""The joint kernel of a family with its terms (Canu and Smola 2006):

    k((x, y), (x′, y′)) = Σⱼ kⱼ(x, x′) Tⱼ(y) · Tⱼ(y′),

over the terms j, with T the family's sufficient statistic. Scaled, each kⱼ is multiplied by σⱼ² and
gains its intercept's variance, which gives the prior covariance of θ.
"""

from dataclasses import dataclass

import numpy as np

from bayes_kfam._util.arrays import Array
from bayes_kfam.core.terms import BoundTerm
from bayes_kfam.data.observations import SequenceData
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike
from bayes_kfam.families.base import Family, encoded
from bayes_kfam.families.protocols import Separable
from bayes_kfam.kernels.base import kernel_matrix
from bayes_kfam.kernels.joint import JointKernel


@dataclass(frozen=True, eq=False, repr=False)
class ModelKernel(JointKernel):
    """The `JointKernel` of a trained family, with its terms at given hyperparameters."""

    _family: Family
    _terms: list[BoundTerm]

    def _matrix(self, *pairs: tuple[TableLike, RowValues], scaled: bool) -> Array:
        family, terms = self._family, self._terms
        for _, y in pairs:
            family.schema.check_response(y)
        left, right = (encoded(family, *pair) for pair in pairs)
        if scaled and any(bound.term.flat_intercept for bound in terms):
            raise ValueError(
                "θ is a Gaussian process with a covariance only if all of its prior is normal. "
                "This model has a flat or a conjugate part."
            )
        if isinstance(left, SequenceData) and isinstance(right, SequenceData):
            return self._over_sequences(left, right, scaled)
        if not isinstance(family, Separable):
            raise ValueError(
                f"The {family.name} family is not in natural form: it has no joint kernel."
            )
        (x, first), (z, second) = family.joint_features(left), family.joint_features(right)
        parts = zip(terms, first, second, strict=True)
        return np.sum([_gram(term, x, z, scaled) * np.inner(a, b) for term, a, b in parts], axis=0)

    def _over_sequences(self, left: SequenceData, right: SequenceData, scaled: bool) -> Array:
        """Σₛ Σₜ k(xₛ, x′ₜ) δ(yₛ, y′ₜ), plus the number of pairs of transitions that match."""
        nodes, *links = self._terms
        sites = _gram(nodes, left.x, right.x, scaled) * (left.y[:, None] == right.y)
        sites = np.add.reduceat(sites, left.layout.starts)
        classes = len(self._family.schema.classes)
        pairs = np.inner(left.pair_counts(classes), right.pair_counts(classes))
        variance = sum(bound.term.intercept_unit**2 if scaled else 1.0 for bound in links)
        return np.add.reduceat(sites, right.layout.starts, axis=1) + variance * pairs

    def __repr__(self) -> str:
        kernels = ", ".join(repr(bound.kernel) for bound in self._terms if bound.term.kernel)
        return f"JointKernel({self._family.name}: {kernels})"


def _gram(bound: BoundTerm, x: Array, z: Array, scaled: bool) -> Array:
    """One term's kⱼ(x, z)."""
    term = bound.term
    if term.latent.shared:
        return np.full((len(x), len(z)), term.intercept_unit**2 if scaled else 1.0)
    gram = kernel_matrix(bound.kernel, x, z) if term.kernel else np.zeros((len(x), len(z)))
    return bound.sigma**2 * gram + term.intercept * term.intercept_unit**2 if scaled else gram
