"""Eigenvalues and factors of a covariance matrix that may be singular and have rounded entries."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float
lazy from scipy.linalg import solve_triangular

from .. import checks

_MIN_RELATIVE_VARIANCE = 1e-12
"""A variance below this fraction of the largest is treated as zero."""
NEGATIVE_EIGENVALUE_TOLERANCE = 1e-5
"""An eigenvalue may be negative by this fraction of the largest, as when entries were saved to six digits."""


def is_positive_definite(matrix: np.ndarray, shift: Any) -> bool:
    """Return True if `matrix` is positive definite after adding `shift`, a scalar or vector, to its diagonal.

    The test is a Cholesky factorisation, which is faster than computing the eigenvalues.
    """
    return checks.check_positive_definite("", matrix + shift * np.eye(len(matrix)))[0]


def compute_eigendecomposition(matrix: Any, has_all_derivatives: bool = False) -> tuple[Any, Any]:
    """Return the ascending eigenvalues (N,) and the eigenvectors (N, N), as columns, of a covariance.

    Eigenvalues within rounding error of zero are set to exactly zero.

    Args:
        matrix: Shape (N, N). The results are NumPy arrays unless it is traced.
        has_all_derivatives: If False, the zeroed eigenvalues and all eigenvectors have zero derivatives. If
            True they keep their derivatives, and those of the eigenvectors are NaN at repeated eigenvalues.
    """
    xp = checks.get_namespace(matrix)
    matrix = np.asarray(matrix, float) if xp is np else matrix
    values, vectors = xp.linalg.eigh((matrix + matrix.T) / 2)
    vectors = vectors if xp is np or has_all_derivatives else jax.lax.stop_gradient(vectors)
    threshold = xp.maximum(
        _estimate_float32_error(matrix) @ vectors**2, compute_zero_threshold(values, values[-1])
    )
    zeros = values - jax.lax.stop_gradient(values) if has_all_derivatives and xp is not np else 0
    return xp.where(values > threshold, values, zeros), vectors


def compute_zero_threshold(eigenvalues: Any, max_eigenvalue: Any) -> Any:
    """Return the value up to which the `eigenvalues` of a covariance matrix are treated as zero.

    Rounding perturbs zero eigenvalues in both directions, so the most negative one measures the error.
    """
    xp = checks.get_namespace(eigenvalues)
    return xp.maximum(_MIN_RELATIVE_VARIANCE * max_eigenvalue, -3 * eigenvalues.min())


def factorize_covariance(
    matrix: Float[np.ndarray, "N N"],
) -> tuple[Float[np.ndarray, "N N"], Float[np.ndarray, "N N"], Float[np.ndarray, " N"]]:
    """Return F, F⁻¹ and a mask of ones and zeros such that `matrix` = F diag(mask) Fᵀ.

    F is the Cholesky factor if `matrix` has full rank. Otherwise its columns are scaled eigenvectors, and the
    mask is zero for those in the null space.
    """
    shift = -_estimate_float32_error(matrix) - _MIN_RELATIVE_VARIANCE * matrix.trace()
    if not is_positive_definite(matrix, shift):
        values, vectors = compute_eigendecomposition(matrix)
        if not values.all():
            roots = np.sqrt(np.where(values > 0, values, 1))
            return vectors * roots, (vectors / roots).T, 1.0 * (values > 0)

    factor = np.linalg.cholesky(matrix)
    identity = np.eye(len(matrix))
    return factor, solve_triangular(factor, identity, lower=True), identity.diagonal()


def _estimate_float32_error(matrix: Any) -> Any:
    """Return the rounding error of each variance if all entries are float32 values, and zeros otherwise."""
    return 1e-6 * (matrix.astype(np.float32) == matrix).all() * matrix.diagonal()
