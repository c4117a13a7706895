"""A linear map with a custom transpose. JAX's `linear_call` cannot be vmapped, and always compiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type LinearFunction = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
"""A function of constants and vectors that is linear in the vectors. It must close over no traced value."""


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """A linear function `forward`, for which reverse-mode differentiation calls the transpose `backward`."""

    forward: LinearFunction
    backward: LinearFunction
    output_shapes: tuple[tuple[int, ...], ...]  # The outputs are float64.

    def __call__(self, constants: Sequence[Array], vectors: Sequence[Array]) -> Sequence[Array]:
        """Return `forward(constants, vectors)`, which is linear in `vectors`, as one JAX primitive."""
        return _primitive.bind(*constants, *vectors, linear_map=self, constant_count=len(constants))


def _apply_map(*arrays: Array, linear_map: LinearMap, constant_count: int) -> Sequence[Array]:
    """Evaluate the `LinearMap` primitive. `arrays` holds `constant_count` constants, then the vectors."""
    return list(linear_map.forward(arrays[:constant_count], arrays[constant_count:]))


def _infer_output_types(*_: Any, linear_map: LinearMap, constant_count: int) -> list[ShapedArray]:
    """Return the shapes and dtypes of the `LinearMap` primitive's outputs, for abstract evaluation."""
    return [ShapedArray(shape, jnp.float64) for shape in linear_map.output_shapes]


def _transpose_map(cotangents: Any, *arrays: Any, linear_map: LinearMap, constant_count: int) -> list[Any]:
    """Transpose the `LinearMap` primitive, by applying its `backward` function to `cotangents`.

    The result has one entry for each of `arrays`: a cotangent for an undefined primal, and otherwise None.
    """
    vectors = arrays[constant_count:]
    shapes = tuple(x.aval.shape if ad.is_undefined_primal(x) else x.shape for x in vectors)
    transpose = LinearMap(linear_map.backward, linear_map.forward, shapes)
    results = transpose(arrays[:constant_count], list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(vectors, results, strict=True)
    return [None] * constant_count + [result if ad.is_undefined_primal(x) else None for x, result in pairs]


def _batch_map(
    axis_data: Any, arrays: Any, axes: Any, *, linear_map: LinearMap, constant_count: int
) -> tuple[Sequence[Array], list[int | None]]:
    """Implement the `LinearMap` primitive under `vmap`, by vmapping its `forward` and `backward`.

    `axes` holds the mapped axis, or None, of each of `arrays`. Return the outputs and their mapped axes.
    """
    constants = arrays[:constant_count]
    output_count = len(linear_map.output_shapes)
    if all(axis is None for axis in axes):
        return linear_map(constants, arrays[constant_count:]), [None] * output_count
    vectors = [
        jnp.broadcast_to(x, (axis_data.size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays[constant_count:], axes[constant_count:], strict=True)
    ]
    in_axes = tuple(axes[:constant_count]), 0
    shapes = tuple((axis_data.size, *shape) for shape in linear_map.output_shapes)
    batched = LinearMap(jax.vmap(linear_map.forward, in_axes), jax.vmap(linear_map.backward, in_axes), shapes)
    return batched(constants, vectors), [0] * output_count


def _differentiate_map(arrays: Any, tangents: Any, **options: Any) -> Any:
    """Return the `LinearMap` primitive's outputs and their tangents, as second derivatives require.

    `forward` is differentiated only in the `arrays` whose `tangents` are not symbolic zeros.
    """
    indices = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def apply_with_replaced(changed: dict[int, Array]) -> Sequence[Array]:
        return _apply_map(*(changed[i] if i in indices else x for i, x in enumerate(arrays)), **options)

    return jax.jvp(
        apply_with_replaced, ({i: arrays[i] for i in indices},), ({i: tangents[i] for i in indices},)
    )


_primitive = Primitive("linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_apply_map)
_primitive.def_abstract_eval(_infer_output_types)
ad.primitive_transposes[_primitive] = _transpose_map
ad.primitive_jvps[_primitive] = _differentiate_map
batching.fancy_primitive_batchers[_primitive] = _batch_map
mlir.register_lowering(_primitive, mlir.lower_fun(_apply_map, multiple_results=True))
