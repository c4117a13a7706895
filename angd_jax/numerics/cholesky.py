"""Cholesky factorisation in XLA operations, for matrices that rounding may have made indefinite.

LAPACK returns NaN for such a matrix, and its threads contend with XLA's on a CPU.
"""

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jaxtyping import Float

from .device_profile import get_device_profile
from .linalg import library_matmul, matmul

_MAX_BLOCK_SIZE = 32


def compute_inverse_factor(
    gram: Float[Array, "size size"], ridge: Float[Array, " size"]
) -> Float[Array, "size size"]:
    """Return L⁻¹, where L is lower triangular and L Lᵀ = `gram` + diag(`ridge`)."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    if len(gram) <= get_device_profile().max_looped_cholesky:
        return _factor_and_solve(gram, ridge, identity)
    factor = jnp.linalg.cholesky(gram + jnp.diag(ridge))
    return jnp.nan_to_num(jax.scipy.linalg.solve_triangular(factor, identity, lower=True))


def compute_upper_factor(gram: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Return U with Uᵀ U = `gram`, by blocked Cholesky factorisation. `gram` may be singular.

    U is upper triangular up to rounding and the small ridge that is added to the pivots.
    """
    size = len(gram)
    block_count = -(-size // _MAX_BLOCK_SIZE)
    block_size = -(-size // block_count)
    # With a unit diagonal, the ridge does not depend on the scale of each column.
    norms = lax.stop_gradient(jnp.sqrt(jnp.where(gram.diagonal() > 0, gram.diagonal(), 1)))
    gram = jnp.pad(gram / norms[:, None] / norms[None], (0, block_count * block_size - size))
    ridge = jnp.full(len(gram), max(size * float(jnp.finfo(gram.dtype).eps), 1e-12), gram.dtype)

    def eliminate_block(schur_complement: Array, start: Array) -> tuple[Array, Array]:
        """Return the next Schur complement, and the `block_size` rows of the factor from row `start`."""
        block_rows = lax.dynamic_slice_in_dim(schur_complement, start, block_size)
        diagonal_block = lax.dynamic_slice_in_dim(block_rows, start, block_size, -1)
        block_ridge = lax.dynamic_slice_in_dim(ridge, start, block_size, -1)
        factor_rows = _factor_and_solve(diagonal_block, block_ridge, block_rows)
        return schur_complement - matmul(factor_rows.T, factor_rows), factor_rows

    blocks = lax.scan(eliminate_block, gram, block_size * jnp.arange(block_count))[1]
    return blocks.reshape(len(gram), -1)[:size, :size] * norms[None]


def _factor_and_solve(
    gram: Float[Array, "size size"], ridge: Float[Array, " size"], rhs: Float[Array, "size columns"]
) -> Float[Array, "size columns"]:
    """Return L⁻¹ `rhs`, where L Lᵀ = `gram` + diag(`ridge`), by eliminating on [`gram` | `rhs`].

    A row whose pivot is not positive is set to zero, because it would amplify rounding errors.
    """
    size = len(gram)
    augmented = jnp.hstack([gram, rhs])

    def compute_row(index: Array, reduced: Array) -> Array:
        """Fill row `index` of `reduced` = [Lᵀ | L⁻¹ `rhs`], given its earlier rows."""

        def get_slice(array: Array, axis: int = 0) -> Array:
            return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)

        row = get_slice(augmented) - library_matmul(get_slice(reduced, 1), reduced)
        row *= jnp.where(get_slice(row) > 0, lax.rsqrt(jnp.abs(get_slice(row)) + get_slice(ridge)), 0)
        return lax.dynamic_update_index_in_dim(reduced, row, index, 0, allow_negative_indices=False)

    return lax.fori_loop(0, size, compute_row, jnp.zeros_like(augmented))[:, size:]
