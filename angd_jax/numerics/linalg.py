"""Linear algebra for matrices so small that a BLAS or LAPACK call costs more than the arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from ..checks import get_namespace
from .device_profile import get_device_profile

_MAX_FUSED_PRODUCT_SIZE = 2048
_MAX_FUSED_TERM_COUNT = 32
_MAX_LOOPED_POSITIVE_SOLVE = 128


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` for matrices or stacks of them, at full precision (no TF32).

    A small product is written as a broadcast and a sum, which XLA fuses with the operations around it.
    """
    size = max(a.size * b.shape[-1], b.size * a.shape[-2])
    term_count = a.shape[-1]
    if term_count > 1 and (size > _MAX_FUSED_PRODUCT_SIZE or term_count > _MAX_FUSED_TERM_COUNT):
        return library_matmul(a, b)
    rank = max(a.ndim, b.ndim)
    a = lax.broadcast_to_rank(a, rank)
    b = lax.broadcast_to_rank(b, rank)
    if _is_unrolled(term_count):
        return jnp.asarray(sum(a[..., i : i + 1] * b[..., i : i + 1, :] for i in range(term_count)))
    return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)


def library_matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """Return `a @ b` at full precision, as one XLA product whatever its size."""
    return jnp.matmul(a, b, precision=get_device_profile().matmul_precision)


def sum_along_axis(array: Array, axis: int) -> Array:
    """Return `array.sum(axis)`. On an accelerator a short sum is unrolled, so that it fuses."""
    if _is_unrolled(array.shape[axis]):
        return functools.reduce(jnp.add, jnp.unstack(array, axis=axis))
    return array.sum(axis)


def _is_unrolled(term_count: int) -> bool:
    """Return True if this device computes a sum of `term_count` terms faster as explicit additions."""
    return 0 < term_count <= get_device_profile().max_unrolled_sum


def symmetrise(matrix: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """Return (A + Aᵀ)/2 in the last two axes."""
    return (matrix + matrix.mT) / 2


def solve(matrix: Float[Array, "size size"], right: Float[Array, "size m"]) -> Float[Array, "size m"]:
    """Return `matrix`⁻¹ `right`. Small systems use Gauss–Jordan elimination with partial pivoting."""
    size = len(matrix)
    profile = get_device_profile()
    if size == 1:
        return right / matrix
    if size == 2:
        (a, b), (c, d) = matrix
        return jnp.stack([d * right[0] - b * right[1], a * right[1] - c * right[0]]) / (a * d - b * c)
    if size <= profile.max_unrolled_solve:
        return _solve_unrolled(matrix, right)
    if size <= profile.max_looped_solve:
        return _solve_with_pivoting(matrix, right)
    return jnp.linalg.solve(matrix, right)


def invert(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Return the inverse of `matrix`, by `solve`."""
    return solve(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


def solve_positive(
    matrix: Float[Array, "size size"], right: Float[Array, "size m"]
) -> Float[Array, "size m"]:
    """Return `matrix`⁻¹ `right`, or NaN if `matrix` is not positive definite."""
    if len(matrix) > _MAX_LOOPED_POSITIVE_SOLVE:
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), right)
    return _eliminate(matrix, right, None)


def _eliminate(matrix: Array, right: Array, select_pivot: Callable[[Array, Array], Array] | None) -> Array:
    """Return `matrix`⁻¹ `right` by Gauss–Jordan elimination, in a loop over the columns.

    `select_pivot(column, entries)` returns the pivot's row. With None the pivots are the diagonal, and must
    be positive.
    """
    size = len(matrix)
    rows = jnp.arange(size)[:, None]

    def eliminate_column(column: Array, table: Array) -> Array:
        """Reduce `column` of the augmented matrix `table` to a unit vector, by row operations."""
        entries = lax.dynamic_index_in_dim(table, column, 1)
        pivot_index = select_pivot(column, entries) if select_pivot else column
        pivot = lax.dynamic_index_in_dim(entries, pivot_index)
        pivot = pivot if select_pivot else jnp.where(pivot > 0, pivot, jnp.nan)
        pivot_row = lax.dynamic_index_in_dim(table, pivot_index) / pivot
        table -= entries * pivot_row
        if select_pivot:
            table = jnp.where(rows == pivot_index, lax.dynamic_index_in_dim(table, column), table)
        return jnp.where(rows == column, pivot_row, table)

    return lax.fori_loop(0, size, eliminate_column, jnp.hstack([matrix, right]))[:, size:]


@jax.custom_jvp
def _solve_with_pivoting(matrix: Array, right: Array) -> Array:
    """Return `matrix`⁻¹ `right` by Gauss–Jordan elimination with partial pivoting, in a compiled loop."""

    def select_largest(column: Array, entries: Array) -> Array:
        return jnp.argmax(jnp.where(jnp.arange(len(matrix))[:, None] >= column, jnp.abs(entries), -1))

    return _eliminate(matrix, right, select_largest)


@_solve_with_pivoting.defjvp
def _differentiate_solve(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return x = A⁻¹b and its tangent dx = A⁻¹(db − dA x), with one elimination for all tangents."""
    matrix, right = primals
    d_matrix, d_right = tangents
    augmented = jnp.hstack([jnp.eye(len(matrix), dtype=matrix.dtype), right])
    inverse, solution = jnp.split(_solve_with_pivoting(matrix, augmented), [len(matrix)], 1)
    return solution, matmul(inverse, d_right - matmul(d_matrix, solution))


def _solve_unrolled(matrix: Array, right: Array) -> Array:
    """Return `matrix`⁻¹ `right` by elimination with no loop or dynamic index, which would prevent fusion."""
    size = len(matrix)
    rows = list(jnp.hstack([matrix, right]))
    for i in range(size):
        for j in range(i + 1, size):
            must_swap = jnp.abs(rows[j][i]) > jnp.abs(rows[i][i])
            larger = jnp.where(must_swap, rows[j], rows[i])
            rows[j] = jnp.where(must_swap, rows[i], rows[j])
            rows[i] = larger
        pivot_row = rows[i] / rows[i][i]
        rows = [pivot_row if j == i else row - row[i] * pivot_row for j, row in enumerate(rows)]
    return jnp.stack(rows)[:, size:]


def factor_gram(gram: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Return the lower-triangular F with F Fᵀ = `gram`. Unlike LAPACK's Cholesky, `gram` may be singular."""
    size = len(gram)
    rounding = size * jnp.finfo(gram.dtype).eps
    rows = jnp.arange(size)

    def extract_column(remainder: Array, index: Array | int) -> tuple[Array, Array]:
        """Return the next Schur complement and Cholesky column `index`, which is 0 for a tiny pivot."""
        pivot = remainder[index, index]
        is_negligible = pivot <= rounding * gram[index, index]
        root = jnp.sqrt(jnp.where(is_negligible, 1, pivot))
        column = jnp.where(is_negligible | (rows < index), 0, remainder[index] / root)
        return remainder - jnp.outer(column, column), column

    if size > get_device_profile().max_unrolled_factor:
        return lax.scan(extract_column, gram, rows)[1].T
    remainder = gram
    columns = []
    for index in range(size):
        remainder, column = extract_column(remainder, index)
        columns.append(column)
    return jnp.stack(columns, 1)


def factor_and_invert(
    gram: Float[Array, "size size"],
) -> tuple[Float[Array, "size size"], Float[Array, "size size"]]:
    """Return the lower-triangular F with F Fᵀ = `gram`, and F⁻¹.

    A zero pivot is raised to a tiny value, so both are finite even for a singular `gram`.
    """
    factor = factor_gram(gram)
    is_diagonal = jnp.eye(len(gram), dtype=bool)
    min_pivot = jnp.sqrt(1e-15 * jnp.abs(gram) + 1e-60)
    # XLA may round a pivot differently in each use, and so leave one at the threshold tiny but not zero.
    factor = jnp.where(is_diagonal & (factor < min_pivot), min_pivot, factor)
    return factor, invert(factor)


def orthonormalise(
    vectors: Float[Array, "rows N"], groups: Int[Array, " N"] | None = None, group_count: int = 1
) -> Float[Array, "rows N"]:
    """Return the rows made orthonormal, by Gram–Schmidt. LAPACK's spinning threads would slow what follows.

    With `groups`, the sorted group index of each column, the rows are orthonormalised within each group.
    The result is meaningless in a group with fewer columns than there are rows.
    """

    def compute_inner_products(rows: Array, vector: Array) -> Array:
        if groups is None:
            return matmul(rows, vector.T)
        return jax.ops.segment_sum((rows * vector).T, groups, group_count, indices_are_sorted=True)[groups].T

    def add_row(basis: Array, indexed_vector: tuple[Array, Array]) -> tuple[Array, None]:
        """Orthonormalise a vector against the rows of `basis`, and store it at its row index."""
        index, vector = indexed_vector
        for _ in range(2):  # The second pass removes the rounding error of the first.
            vector -= (compute_inner_products(basis, vector) * basis).sum(0, keepdims=True)
        return basis.at[index].set((vector / jnp.sqrt(compute_inner_products(vector, vector)))[0]), None

    return lax.scan(add_row, jnp.zeros_like(vectors), (jnp.arange(len(vectors)), vectors[:, None]))[0]


def find_duplicate_vectors(gram: Any, tolerance: float = 0.0) -> tuple[Any, Any]:
    """For each vector, return the index of the first that is equal or opposite to it, and their sign.

    Two vectors match if the magnitude of their inner product in `gram` reaches the larger squared length,
    within the relative `tolerance`. That must cover the rounding errors of `gram`, if it has any.
    """
    xp = get_namespace(gram)
    squared_lengths = gram.diagonal()
    is_match = abs(gram) >= (1 - tolerance) * xp.maximum(squared_lengths[:, None], squared_lengths[None])
    first_indices = xp.argmax(is_match, 1)
    return first_indices, xp.where(gram[xp.arange(len(gram)), first_indices] < 0, -1, 1).astype(gram.dtype)
