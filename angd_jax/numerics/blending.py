"""Smooth switching from a cheap approximation to an expensive one, driven by an error estimate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .batching import apply_if_any


def compute_blend_weight(error: Array, lower: float, upper: float) -> Array:
    """Return the weight of the expensive approximation, elementwise in the estimated `error`.

    The weight is 0 for `error` ≤ `lower`, and 1 for `error` ≥ `upper` or NaN. In between it is the quintic
    smoothstep 10x³ − 15x⁴ + 6x⁵, so it is twice differentiable.
    """
    x = jnp.clip((jnp.where(jnp.isnan(error), upper, error) - lower) / (upper - lower), 0, 1)
    return x**3 * (10 + x * (6 * x - 15))


def blend(weights: Array | None, cheap: Any, compute_expensive: Callable[[], Any]) -> Any:
    """Return (1 − w) `cheap` + w `compute_expensive()`, where w is the maximum of `weights`.

    This switches smoothly between two approximations of one quantity, as the cheap one loses accuracy.

    Args:
        weights: Results of `compute_blend_weight`. If None, `compute_expensive` is not even compiled.
        cheap: A pytree of arrays.
        compute_expensive: Returns a pytree of the same structure. It does not run if w = 0.
    """
    if weights is None:
        return cheap
    weight = weights.max()

    def blend_leaf(cheap: Array, expensive: Array) -> Array:
        """Interpolate from `cheap` to `expensive` by `weight`, keeping non-finite entries separate."""
        # The weight's derivative would propagate a NaN in one entry to all the others.
        is_mixed = (weight < 1) & jnp.isfinite(expensive)
        mixed = cheap + weight * jnp.where(is_mixed, expensive - cheap, 0)
        return jnp.where(weight > 0, jnp.where(is_mixed, mixed, expensive), cheap).astype(cheap.dtype)

    # Without the checkpoint, reverse mode would allocate the expensive branch's residuals on every call.
    return apply_if_any(
        weight > 0, jax.checkpoint(lambda cheap: jax.tree.map(blend_leaf, cheap, compute_expensive())), cheap
    )
