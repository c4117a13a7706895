"""Data parallelism: replicas of one model pool their batches, and independent models do not."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from jaxtyping import Float, Shaped

type AxisNames = tuple[Hashable, ...]


def get_bound_axes(axis_name: Hashable | AxisNames, outputs: Float[Array, " outputs"]) -> AxisNames:
    """Return the names in `axis_name` that `pmap`, `shard_map` or `vmap` has bound.

    The other names must be mesh axes that `jit` partitions, along which `outputs` is already the whole batch.

    Raises:
        ValueError: If a name is neither bound nor an axis of the mesh.
    """
    names = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names + jax.typeof(outputs).sharding.mesh.axis_names
    bound_axes = []
    for name in names:
        try:
            lax.axis_size(name)
        except NameError:
            if name not in mesh_axes:
                raise ValueError(
                    f"axis_name={axis_name!r} requires update to be called under a pmap, shard_map or vmap "
                    f"with the axis {name!r}. Without one, use axis_name=None."
                ) from None
        else:
            bound_axes.append(name)
    return tuple(bound_axes)


def call_with_replica_axes[Result](
    function: Callable[[AxisNames], Result],
    declared_axes: AxisNames,
    params: Float[Array, " size"],
    gradient: Float[Array, " size"],
    outputs: Float[Array, " outputs"],
) -> Result:
    """Return `function(axes)`, for the axes along which replicas of one model have different batches.

    Beyond `declared_axes`, those are the mapped device axes along which `params` and `gradient` are equal.
    If the arrays' types do not decide that, `function` is traced for every case, and the values select one.

    Args:
        function: Returns the same pytree structure and shapes for any tuple of axis names.
        declared_axes: The axes that the user has named as replica axes.
        params: This device's flattened parameters.
        gradient: This device's flattened gradient.
        outputs: This device's outputs. An axis along which their type is invariant has only one batch.
    """
    mesh = jax.sharding.get_abstract_mesh()
    replica_axes = list(declared_axes)
    undecided_axes = []
    for name in mesh.manual_axes:
        if name in declared_axes or _is_invariant(outputs, name):
            continue
        if _is_invariant(gradient, name):
            replica_axes.append(name)
        elif mesh.shape[name] > 1:
            undecided_axes.append(name)
    if not undecided_axes:
        return function(tuple(replica_axes))

    # Without varying-axis types, only the values distinguish replicas from an ensemble.
    values = lax.stop_gradient(jnp.concatenate([params, gradient]))
    is_equal = jnp.stack([(lax.pmax(values, name) == values).all() for name in undecided_axes])
    # All devices must take the same branch, because the branches contain collectives.
    bits = lax.pmin(is_equal.astype(jnp.int32), mesh.manual_axes)
    index = functools.reduce(lambda index, bit: 2 * index + bit, bits)
    branches = [
        functools.partial(function, (*replica_axes, *itertools.compress(undecided_axes, selection)))
        for selection in itertools.product((False, True), repeat=len(undecided_axes))
    ]
    return lax.switch(index, branches)


@jax.custom_batching.custom_vmap
def refuse_unnamed_replicas(gradient: Array, outputs: Array) -> tuple[()]:
    """Raise ValueError under a `vmap` that maps over `outputs`, but not over `gradient`.

    Its batch elements are then replicas of one model with different data, which cannot be pooled without the
    name of the `vmap`'s axis. Otherwise this does nothing.
    """
    return ()


@refuse_unnamed_replicas.def_vmap
def _check_batching(axis_size: int, is_batched: list[bool], gradient: Array, outputs: Array) -> Any:
    """Implement `refuse_unnamed_replicas` under `vmap`: raise ValueError if only `outputs` is mapped."""
    if axis_size > 1 and is_batched[1] and not is_batched[0]:
        raise ValueError(
            "the members of this vmap share grads, but output_fn gives each its own batch. Pass the vmap's "
            "axis_name to adaptive_natural_gradient to pool the batches, or axis_name=() to keep them apart."
        )
    return refuse_unnamed_replicas(gradient, outputs), ()


def gather_batch(array: Shaped[Array, " local *shape"], axes: AxisNames) -> Shaped[Array, " total *shape"]:
    """Concatenate the arrays of the replicas along `axes` on their first axis, and return that on each.

    Replicas are copies of one model with different data, along the mapped axes that `axes` names.
    """
    for name in reversed(axes):
        if not _is_invariant(array, name):
            array = lax.all_gather(
                array, name, tiled=True, to="invarying" if _has_varying_types(name) else "varying"
            )
    return array


def cast_to_varying[Tree](tree: Tree, like: Any) -> Tree:
    """Make every leaf vary along each `shard_map` axis along which a leaf of `like` varies."""
    axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves(like)))

    def cast_leaf(leaf: Array) -> Array:
        missing_axes = tuple(sorted(axes - _get_varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing_axes, to="varying") if missing_axes else leaf

    return jax.tree.map(cast_leaf, tree)


def ravel_replicated(tree: Any) -> tuple[Shaped[Array, " size"], Callable[[Array], Any]]:
    """Flatten `tree` like `ravel_pytree`, even if its leaves are sharded along Explicit mesh axes.

    Returns:
        The vector, replicated on all devices, and a function that restores the structure and the shardings.
    """
    leaves, structure = jax.tree.flatten(tree)
    shardings = [_get_explicit_sharding(leaf) for leaf in leaves]
    vector, unravel = ravel_pytree(
        [
            leaf if sharding is None else jax.reshard(leaf, sharding.update(spec=PartitionSpec()))
            for leaf, sharding in zip(leaves, shardings, strict=True)
        ]
    )

    def unravel_sharded(vector: Array) -> Any:
        """Rebuild the pytree from `vector`, and give each leaf its original sharding."""
        pairs = zip(unravel(vector), shardings, strict=True)
        return structure.unflatten(
            leaf if sharding is None else jax.reshard(leaf, sharding) for leaf, sharding in pairs
        )

    return vector, unravel_sharded


def _get_explicit_sharding(leaf: Any) -> Any:
    """Return the sharding of `leaf` if it is partitioned along an Explicit mesh axis, and otherwise None."""
    sharding = jax.typeof(leaf).sharding
    return sharding if any(axis is not None for axis in sharding.spec) else None


def _get_varying_axes(array: Any) -> frozenset[Hashable]:
    """Return the `shard_map` axes along which the type of `array` allows it to differ between devices."""
    return jax.typeof(array).manual_axis_type.varying


def _has_varying_types(name: Hashable) -> bool:
    """Return True if `name` is an axis of a `shard_map` with `check_vma=True`."""
    return name in _get_varying_axes(lax.axis_index(name))


def _is_invariant(array: Array, name: Hashable) -> bool:
    """Return True if the type of `array` shows that it is equal on all devices along the axis `name`."""
    return _has_varying_types(name) and name not in _get_varying_axes(array)
