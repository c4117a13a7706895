"""Removal of the quadrature's bias between student units that can be exchanged with no effect.

Nodes are not symmetric under permutations of the units, and a plateau amplifies any asymmetry.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ..models.scales import get_largest_magnitude
from ..numerics.linalg import find_duplicate_vectors, matmul

# Sobol nodes distinguish student units by about 1e-4 of the difference between the teacher's units.
_MIN_RESOLVED_RATIO = 1e-3
_ROUNDING = 1e-14
_MIN_SEPARATION = 1e-2


def _compute_swap_differences(
    Q: Float[Array, "K K"], R: Float[Array, "K _"], head: Float[Array, " K"]
) -> Float[Array, "K K"]:
    """Return, at [i, j], the largest relative change in `Q`, `R` and `head` from swapping units i and j."""
    eye = jnp.eye(len(Q))
    scale = get_largest_magnitude(Q)
    features = jnp.column_stack([R / scale, Q.diagonal() / scale, head / get_largest_magnitude(head)])
    cross_differences = jnp.abs(Q[:, None] - Q[None]) / scale * (1 - eye[:, None]) * (1 - eye[None])
    return jnp.maximum(jnp.abs(features[:, None] - features[None]).max(2), cross_differences.max(2))


def create_permutation_averager(
    Q: Float[Array, "K K"], R: Float[Array, "K _"], head: Float[Array, " K"]
) -> Float[Array, "K K"]:
    """Return the matrix that replaces each unit by the mean of the units that are exchangeable with it.

    Two student units are exchangeable if swapping them leaves `Q`, `R` and `head` unchanged, up to rounding.
    """
    is_exchangeable = _compute_swap_differences(Q, R, head) <= _ROUNDING
    return is_exchangeable / is_exchangeable.sum(1, keepdims=True)


def average_over_permutations(
    averager: Float[Array, "K K"], matrix: Float[Array, "K columns"]
) -> Float[Array, "K columns"]:
    """Return `matrix` averaged over exchangeable units. Columns after the first K belong to the teacher.

    This removes the asymmetry that quadrature introduces between units whose swap has no effect. `averager`
    is a result of `create_permutation_averager`.

    Derivatives are unchanged, because a change to one unit does distinguish it from the others.
    """
    k = len(averager)
    eye = jnp.eye(k)
    # Entry (i, j) becomes the mean over equivalent pairs of units, and entry (i, i) over equivalent units.
    is_same_kind = eye[:, :, None, None] == eye[None, None]
    weights = averager[:, None, :, None] * averager[None, :, None, :] * is_same_kind
    student_block = (weights * matrix[None, None, :, :k]).sum((2, 3)) / weights.sum((2, 3))
    return matrix + lax.stop_gradient(jnp.hstack([student_block, matmul(averager, matrix[:, k:])]) - matrix)


def copy_among_parallel_units(
    moment: Float[Array, "K K"], Q: Float[Array, "K K"], is_homogeneous: Bool[Array, ""]
) -> Float[Array, "K K"]:
    """Return a `moment` of the slopes with equal entries for units whose slopes are always equal.

    Those are identical units, or parallel ones if the activation `is_homogeneous`. Derivatives are unchanged.
    """
    lengths = jnp.where(is_homogeneous & (Q.diagonal() > 0), jnp.sqrt(Q.diagonal()), 1)
    first_indices, _ = find_duplicate_vectors(jnp.maximum(Q, 0) / jnp.outer(lengths, lengths), _ROUNDING)
    return moment + lax.stop_gradient(moment[first_indices][:, first_indices] - moment)


def has_unresolved_separation(initial_task: Any, Q: Array, R: Array, head: Array) -> Bool[Array, ""]:
    """Return True if quadrature error has set the time at which two nearly identical units separated.

    That is so if they differed in `initial_task` by less than the quadrature's bias between units, but not by
    zero, and are clearly distinct in the current `Q`, `R` and `head`.
    """
    task = initial_task
    initial = _compute_swap_differences(task.Q, task.R, task.student_head)
    resolution = _MIN_RESOLVED_RATIO * _compute_swap_differences(task.T, task.R.T, task.teacher_head).max()
    is_unresolved = (initial > _ROUNDING) & (initial < jnp.minimum(resolution, _MIN_RESOLVED_RATIO))
    return (is_unresolved & (_compute_swap_differences(Q, R, head) > _MIN_SEPARATION)).any()
