"""The kernel of a mean that rises with the sd of the noise, as that of skewed amounts does.

A stationary kernel has one amplitude. If y is small and precise in most rows, and large and noisy
in a few, the evidence fits that amplitude to the former and takes the mean of the latter for noise.
The noise's sd then has the shape that the mean lacks. So the mean gains a multiple of it, as in the
ARCH-in-mean model of Engle, Lilien and Robins (1987).
"""

import numpy as np

from bayes_kfam._util.arrays import Array, Namespace, Tensor
from bayes_kfam.kernels.base import Kernel, active_columns, kernel_matrix
from bayes_kfam.storage.registry import with_attributes


class NoiseScale(Kernel):
    """k(x, x′) = s(x) s(x′) exp c(x, x′), the covariance of β S(x) for β ~ N(0, 1).

    S is the noise's sd in a first fit: a log-normal process with the mean s, whose log has the
    covariance c. s is relative to its largest value at that fit's rows, and never exceeds 1.

    Parameters
    ----------
    kernel, pivots, coefficients
        The log variance of the noise is kernel(x, pivots) · coefficients, plus a constant.
    root : (pivots, pivots)
        R, where R Rᵀ is the covariance of the coefficients.
    sites
        The rows of the first fit.
    """

    def __init__(
        self, kernel: Kernel, pivots: Array, coefficients: Array, root: Array, sites: Array
    ) -> None:
        self.columns = kernel.columns
        self._kernel = with_attributes(kernel, columns=None)
        self._pivots = active_columns(kernel, pivots)
        self._coefficients, self._root = coefficients, root
        self._highest = float((kernel_matrix(kernel, sites, pivots) @ coefficients).max())

    def _log_scale(self, x: Array) -> tuple[Array, Array]:
        """log s at each row, and features whose inner products are c."""
        cross = kernel_matrix(self._kernel, x, self._pivots)
        return np.minimum(cross @ self._coefficients - self._highest, 0) / 2, cross @ self._root / 2

    def matrix(self, x: Array, z: Array, xp: Namespace) -> Tensor:
        (left, left_features), (right, right_features) = map(self._log_scale, (x, z))
        return np.exp(left[:, None] + right + left_features @ right_features.T)

    def _diagonal(self, x: Array) -> Array:
        logs, features = self._log_scale(active_columns(self, x))
        return np.exp(2 * logs + np.vecdot(features, features))
