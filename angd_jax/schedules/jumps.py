"""Rejection of derivatives with respect to the time of a jump in a function of α.

Autodiff gives zero for the derivative of `jnp.where(alpha < t, a, b)` in t, although a learning curve does
depend on t. Such a derivative raises an error instead of being silently wrong.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float

from .. import checks

type Program = Callable[[list[Array], Array], Array]
"""A hashable function of a list of constants and of α."""

_INTERVALS_PER_GROUP = 256
_BISECTION_STEPS = 28
_MIN_RELATIVE_JUMP = 1e-4  # Relative to the values at the ends of the interval that contains the jump.


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def reject_jump_time_derivatives(
    name: str, program: Program, constants: list[Array], times: Float[Array, " times"]
) -> list[Array]:
    """Return `constants`, with a JVP that raises if their tangents would move a jump of `program` in α.

    Args:
        name: The name of the function, for the error message.
        program: The function of `constants` and α.
        constants: The arrays that may be differentiated.
        times: Ascending sample times that cover the range of α, from `create_sample_times`.
    """
    return constants


@functools.partial(reject_jump_time_derivatives.defjvp, symbolic_zeros=True)
def _check_jump_tangents(
    name: str, program: Program, primals: Any, tangents: Any
) -> tuple[list[Array], list[Any]]:
    """Return the constants and their tangents unchanged, or raise if the tangents move a jump.

    This is the JVP of `reject_jump_time_derivatives`. `primals` is (constants, sample times), and `program`
    is a function of the constants and α. Autodiff would omit the derivative in the time of its jump.
    """
    constants = primals[0]
    constant_tangents = tangents[0]
    is_differentiated = tuple(
        jnp.issubdtype(jax.typeof(constant).dtype, jnp.inexact) and not isinstance(tangent, SymbolicZero)
        for constant, tangent in zip(constants, constant_tangents, strict=True)
    )
    has_moving_jump = _detect_moving_jump(program, is_differentiated, *lax.stop_gradient(primals))
    message = (
        f"{name} jumps at a time that is being differentiated, and autodiff would omit that derivative. Give "
        'the jump as a Schedule, such as Schedule([0, t], [before, after], interpolation="step").'
    )
    if not checks.is_traced(has_moving_jump):  # Outside jit, `error_if` would compile on every call.
        checks.require((not has_moving_jump, message))
        return constants, constant_tangents
    # The tangents must depend on the check, or it would be removed as dead code.
    checked_one = eqx.error_if(jnp.ones((), np.float32), has_moving_jump, message)
    return constants, [
        tangent * checked_one.astype(tangent.dtype) if has_tangent else tangent
        for tangent, has_tangent in zip(constant_tangents, is_differentiated, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _detect_moving_jump(
    program: Program,
    is_differentiated: tuple[bool, ...],
    constants: list[Array],
    times: Float[Array, " times"],
) -> Bool[Array, ""]:
    """Return True if the time of a jump of `program` depends on the constants with `is_differentiated`.

    Bisection narrows candidate intervals between `times` to tiny brackets around their steepest points. A
    bracket across which the value still changes contains a jump. The jump moves if a small perturbation of
    the constants takes it out of the bracket.
    """

    def evaluate_projection(constants: list[Array], alpha: Array) -> Float[Array, ""]:
        """Return a weighted sum of the value's entries, which jumps if any entry does."""
        value = program(constants, alpha)
        return value.ravel() @ np.sqrt(np.arange(1, value.size + 1))

    def evaluate_at_points(constants: list[Array], points: Float[Array, "points groups"]) -> Array:
        return jax.vmap(jax.vmap(lambda alpha: evaluate_projection(constants, alpha)))(points)

    def compute_absolute_changes(constants: list[Array], points: Float[Array, "points groups"]) -> Array:
        return jnp.abs(jnp.diff(evaluate_at_points(constants, points), axis=0))

    def bisect_brackets(_: Any, brackets: Float[Array, "2 groups"]) -> Float[Array, "2 groups"]:
        """Halve each (start, end) column of times, keeping the half in which the function changes more."""
        points = jnp.stack([brackets[0], brackets.mean(0), brackets[1]])
        left_change, right_change = compute_absolute_changes(constants, points)
        return jnp.where((left_change >= right_change)[None], points[:2], points[1:])

    # In each group of intervals, the candidate is the one whose change differs most from its neighbours'.
    changes = jnp.diff(lax.map(lambda alpha: evaluate_projection(constants, alpha), times, batch_size=4096))
    irregularity = jnp.abs(jnp.diff(jnp.pad(changes, 1, "edge"), 2)).reshape(-1, _INTERVALS_PER_GROUP)
    indices = irregularity.argmax(1) + _INTERVALS_PER_GROUP * jnp.arange(len(irregularity))
    intervals = jnp.stack([times[indices], times[indices + 1]])
    brackets = lax.fori_loop(0, _BISECTION_STEPS, bisect_brackets, intervals)

    rng = np.random.default_rng(0)
    perturbed_constants = [
        (x + 1e-6 * rng.uniform(0.5, 1.5, x.shape) * (abs(x) + 1e-3)).astype(x.dtype) if has_tangent else x
        for x, has_tangent in zip(constants, is_differentiated, strict=True)
    ]
    change = compute_absolute_changes(constants, brackets)[0]
    perturbed_change = compute_absolute_changes(perturbed_constants, brackets)[0]
    is_jump = change > _MIN_RELATIVE_JUMP * jnp.abs(evaluate_at_points(constants, intervals)).max(0)
    return (is_jump & (perturbed_change < change / 2)).any()
