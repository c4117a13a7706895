"""Branches that stay branches under `vmap`, where a plain `lax.cond` would run both sides."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Bool


@custom_vmap
def compute_batch_max(values: Array) -> Array:
    """Return the maximum of integer or boolean `values`, also over the axes of any enclosing `vmap`.

    The result is not batched, so a `lax.cond` on it runs only one branch.
    """
    return jnp.max(values)


@compute_batch_max.def_vmap
def _reduce_over_batch(axis_size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
    """Implement `compute_batch_max` under `vmap`: reduce the mapped axis too, and mark it as absent."""
    return compute_batch_max(values), False


def apply_if_any[Value](
    is_needed: Bool[Array, "..."], function: Callable[[Value], Value], value: Value
) -> Value:
    """Return `function(value)` if any entry of `is_needed` is true, and otherwise `value`.

    Under `vmap`, one true entry in the batch applies `function` to every batch element. Unlike a plain
    `lax.cond`, this skips the computation if no element needs it.
    """
    return lax.cond(compute_batch_max(is_needed), function, lambda value: value, value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def apply_in_place_if_any(
    function: Callable[..., Any], is_sequential: bool, is_needed: Any, value: Any, *arguments: Any
) -> Any:
    """Return `function(value, *arguments)` if any entry of `is_needed` is true, and otherwise `value`.

    Under `vmap`, all batch elements take the same branch. It is a loop of zero or one iterations, because
    `lax.cond` would copy a large `value` even in its empty branch. If `is_sequential`, the batch elements run
    one after another, so that only one's temporary arrays exist at a time.
    """

    # XLA would give the carry the layout that suits `function`, and transpose it on every call.
    def force_row_major(tree: Any) -> Any:
        return jax.tree.map(lambda x: lax.optimization_barrier(x.ravel()).reshape(x.shape), tree)

    def apply_row_major(tree: Any, *arguments: Any) -> Any:
        return force_row_major(function(force_row_major(tree), *arguments))

    def apply_and_stop(carry: tuple) -> tuple:
        return np.False_, (sequential_vmap(apply_row_major) if is_sequential else apply_row_major)(
            carry[1], *arguments
        )

    return lax.while_loop(lambda carry: carry[0], apply_and_stop, (compute_batch_max(is_needed), value))[1]


@apply_in_place_if_any.defjvp
def _differentiate_as_branch(
    function: Callable[..., Any], is_sequential: bool, primals: tuple, tangents: tuple
) -> tuple[Any, Any]:
    """Return the JVP of `apply_in_place_if_any` via `lax.cond`, as a while loop has no reverse mode."""

    def apply_as_branch(value: Any, *arguments: Any) -> Any:
        return apply_if_any(primals[0], lambda value: function(value, *arguments), value)

    return jax.jvp(apply_as_branch, primals[1:], tangents[1:])
