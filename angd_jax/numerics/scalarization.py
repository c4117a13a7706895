"""Scalarization of a loop over tiny arrays: each array operation is replaced by operations on scalars.

Under `vmap` all the operations of a step then have one shape, and XLA fuses them into one kernel. Slices and
broadcasts would otherwise split the step into several kernels, each of which costs an accelerator launch.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jaxtyping import Float

from .device_profile import get_device_profile

type ScanStep = Callable[[Array, Any], Array]

# More scalar operations than this in one unrolled iteration would be slow to compile.
_MAX_OPERATIONS = 2500
_MAX_UNROLL = 4

_ELEMENTWISE_PRIMITIVES = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "min", "max", "square", "integer_pow"),
    *("pow", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
    *("sin", "cos", "asin", "atan", "atan2", "convert_element_type", "stop_gradient"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
}
# These only move scalars, so NumPy applies them while tracing.
# Each takes the operands, the result's shape, and the primitive's parameters.
_LAYOUT_PRIMITIVES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "broadcast_in_dim": lambda x, shape, p: np.broadcast_to(
        np.expand_dims(x[0], [i for i in range(len(shape)) if i not in p["broadcast_dimensions"]]), shape
    ),
    "concatenate": lambda x, _, p: np.concatenate(x, p["dimension"]),
    "iota": lambda _, shape, p: _split_into_scalars(np.indices(shape, p["dtype"])[p["dimension"]]),
    "reshape": lambda x, shape, p: x[0].transpose(p["dimensions"] or range(x[0].ndim)).reshape(shape),
    "reshard": lambda x, *_: x[0],
    "slice": lambda x, shape, p: x[0][
        *map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * len(shape), strict=True),
        ...,
    ],
    "split": lambda x, _, p: np.split(x[0], np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda x, shape, _: x[0].reshape(shape),
    "stack": lambda x, _, p: np.stack(x, p["axis"]),
    "transpose": lambda x, _, p: x[0].transpose(p["permutation"]),
    "unstack": lambda x, shape, p: [
        part.reshape(shape) for part in np.split(x[0], x[0].shape[p["axis"]], p["axis"])
    ],
}
# The parameter that holds each primitive's inner jaxpr.
_CALL_PRIMITIVES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def scan_scalarized(
    step: ScanStep, state: Float[Array, " *state"], examples: Any
) -> Float[Array, " steps *state"]:
    """Return the state after each `step(state, example)`, for the `examples` along their leading axis.

    The step is scalarized: its array operations become operations on scalars, which XLA fuses into one
    kernel. A plain `lax.scan` is used on a CPU, or if the step is too long or has an unsupported primitive.
    """

    def apply_step(state: Array, example: Any) -> tuple[Array, Array]:
        state = step(state, example)
        return state, state

    if not get_device_profile().unrolls_updates:
        return lax.scan(apply_step, state, examples)[1]
    program = jax.make_jaxpr(step)(state, jax.tree.map(lambda x: x[0], examples))
    unroll = int(min(_MAX_UNROLL, _MAX_OPERATIONS // max(1, _count_scalar_operations(program.jaxpr))))
    if not unroll:
        return lax.scan(apply_step, state, examples)[1]

    def apply_scalarized_step(scalars: list[Array], example: Any) -> tuple[list[Array], Array]:
        """Apply `step` to a state held as a list of scalars, and return the new list and its stack."""
        arguments = [
            _create_object_array(scalars, state.shape),
            *map(_split_into_scalars, jax.tree.leaves(example)),
        ]
        # XLA would otherwise recompute the whole step for each element of the stack.
        scalars = lax.optimization_barrier(list(_evaluate_jaxpr(program, arguments)[0].flat))
        return scalars, jnp.stack(scalars)

    flat_states = lax.scan(
        apply_scalarized_step, list(_split_into_scalars(state).flat), examples, unroll=unroll
    )[1]
    return flat_states.reshape(-1, *state.shape)


def _count_scalar_operations(program: Jaxpr) -> float:
    """Return the operation count of `program` when rewritten on scalars, or infinity if it cannot be."""

    def count_in_equation(equation: JaxprEqn) -> float:
        """Return one equation's scalar operation count: 0 if it only moves data, inf if unsupported."""
        name = equation.primitive.name
        variables = [*equation.invars, *equation.outvars]
        if name in _CALL_PRIMITIVES:
            return _count_scalar_operations(equation.params[_CALL_PRIMITIVES[name]].jaxpr)
        sizes = [math.prod(getattr(x.aval, "shape", ())) for x in variables]
        if name in _LAYOUT_PRIMITIVES and max(sizes) <= _MAX_OPERATIONS:
            return 0
        return (
            max(sizes)
            if name in _ELEMENTWISE_PRIMITIVES or (name == "reduce_sum" and all(sizes))
            else math.inf
        )

    return sum(map(count_in_equation, program.eqns))


def _evaluate_jaxpr(closed_jaxpr: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Evaluate `closed_jaxpr` on NumPy object arrays whose elements are traced scalars."""
    program = closed_jaxpr.jaxpr
    values = dict(zip(program.constvars, map(_split_into_scalars, closed_jaxpr.consts), strict=True))
    values.update(zip(program.invars, arguments, strict=True))

    def read_atoms(atoms: Iterable[Any]) -> list[np.ndarray]:
        return [_split_into_scalars(x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in program.eqns:
        results = _evaluate_equation(equation, read_atoms(equation.invars))
        values.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=True))
    return read_atoms(program.outvars)


def _evaluate_equation(equation: JaxprEqn, operands: list[np.ndarray]) -> Any:
    """Apply one primitive to object arrays. Return an object array, or a list of them for several results.

    The arrays are NumPy arrays of traced scalars, so only scalar operations are traced.
    """
    name = equation.primitive.name
    parameters = equation.params
    if name in _CALL_PRIMITIVES:
        return _evaluate_jaxpr(parameters[_CALL_PRIMITIVES[name]], operands)
    shape = getattr(equation.outvars[0].aval, "shape", ())
    if name in _LAYOUT_PRIMITIVES:
        return _LAYOUT_PRIMITIVES[name](operands, shape, parameters)
    if name == "reduce_sum":
        axes = parameters["axes"]
        terms = np.moveaxis(operands[0], axes, range(len(axes))).reshape(-1, math.prod(shape))
        return _create_object_array((functools.reduce(lax.add, column) for column in terms.T), shape)
    scalar_operands = zip(*(np.broadcast_to(x, shape).flat for x in operands), strict=True)
    return _create_object_array((equation.primitive.bind(*x, **parameters) for x in scalar_operands), shape)


def _split_into_scalars(array: Any) -> np.ndarray:
    """Return an object array of the same shape, whose elements are the scalars of `array`."""
    shape = np.shape(array)
    return _create_object_array((array[index] for index in np.ndindex(shape)) if shape else [array], shape)


def _create_object_array(scalars: Iterable[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Return a NumPy array of `shape` that holds `scalars` as Python objects, so they may be tracers."""
    return np.fromiter(scalars, object).reshape(shape)
