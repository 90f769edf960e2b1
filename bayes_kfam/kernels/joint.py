"""The joint kernel k((x, y), (x′, y′)) of a model."""

from abc import ABC, abstractmethod

from bayes_kfam._util.arrays import Array
from bayes_kfam.data.schema import RowValues
from bayes_kfam.data.tables import TableLike


class JointKernel(ABC):
    """Σⱼ kⱼ(x, x′) Tⱼ(y) Tⱼ(y′), over the sufficient statistics Tⱼ, on data in its own units.

    Get one from `KernelModel.joint_kernel` or from a fit's `joint_kernel`.
    """

    def __call__(
        self, X: TableLike, y: RowValues = None, X2: RowValues = None, y2: RowValues = None
    ) -> Array:
        """The matrix of k between the pairs (X, y) and (X2, y2), which default to (X, y)."""
        return self._matrix((X, y), (X, y) if X2 is None else (X2, y2), scaled=False)

    def covariance(
        self, X: TableLike, y: RowValues = None, X2: RowValues = None, y2: RowValues = None
    ) -> Array:
        """The prior covariance of θ(x, y): σ² k, plus the variance of any intercept."""
        return self._matrix((X, y), (X, y) if X2 is None else (X2, y2), scaled=True)

    @abstractmethod
    def _matrix(self, *pairs: tuple[TableLike, RowValues], scaled: bool) -> Array: ...
