"""Dense Cholesky factors, straight from LAPACK."""

import numpy as np
from scipy.linalg import blas, lapack

from bayes_kfam._util.arrays import Array


def cholesky(matrix: Array, *, clean: bool = True) -> Array:
    """The lower Cholesky factor of a matrix, of which it reads the upper triangle.

    It may overwrite the matrix, and raises LinAlgError unless that is positive definite. LAPACK is
    called directly, since SciPy's checks cost as much as a small factorisation. Without `clean`,
    the factor's upper triangle is left as it was, which saves a fifth of the time.
    """
    factor, failure = lapack.dpotrf(matrix.T, lower=1, overwrite_a=1, clean=clean)
    if failure or not np.isfinite(factor[-1, -1]):
        raise np.linalg.LinAlgError(
            "The information matrix is not positive definite, since the data pins θ down more "
            "closely than floating point allows. If you set a tiny noise or a vast σ, leave it out."
        )
    return factor


def solve(factor: Array, vector: Array) -> Array:
    """(L Lᵀ)⁻¹ vector, for the lower factor L."""
    return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=1), lower=1, trans=1)


def inverse(factor: Array) -> Array:
    """(L Lᵀ)⁻¹, for the lower factor L."""
    lower = lapack.dpotri(factor, lower=1)[0]
    return lower + np.tril(lower, -1).T
