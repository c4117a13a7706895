"""Validation and differentiation of a user's model, as a function from parameters to outputs."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from ..numerics.device_profile import get_device_profile
from .parallel import cast_to_varying


def require_real_leaves(name: str, tree: Any) -> None:
    """Raise TypeError unless every leaf of `tree` is real and floating-point. The message calls it `name`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        leaf_name = name + jax.tree_util.keystr(path)
        if not eqx.is_inexact_array(leaf) and not isinstance(leaf, float | complex):
            leaf_type = f"an array of {leaf.dtype}" if eqx.is_array(leaf) else f"a {type(leaf).__name__}"
            message = f"{name} must contain only floating-point arrays, but {leaf_name} is {leaf_type}."
            if name == "params":
                message += " For an Equinox model, pass eqx.filter(model, eqx.is_inexact_array)."
            raise TypeError(message)
        if jnp.iscomplexobj(leaf):
            raise TypeError(f"{leaf_name} is complex; split it into its real and imaginary parts")


def is_masked(node: Any) -> bool:
    """Return True for the placeholder that `optax.masked` and `optax.partition` put in a pytree."""
    return isinstance(node, optax.MaskedNode)


def bind_missing_params(output_fn: Callable[[Any], Any], all_params: Any) -> Callable[[Any], Any]:
    """Return `output_fn` as a function of a pytree from which a mask or a filter has removed leaves.

    The missing leaves are taken from `all_params`. If that is None, the pytree is passed on unchanged.
    """

    def is_missing(node: Any) -> bool:
        return node is None or is_masked(node)

    def fill_leaf(leaf: Any, fallback: Any) -> Any:
        return fallback if is_missing(leaf) else leaf

    def compute_outputs(params: Any) -> Any:
        """Call `output_fn` with the missing leaves filled in, or name them as the cause if it fails."""
        if all_params is not None:
            return output_fn(jax.tree.map(fill_leaf, params, all_params, is_leaf=is_missing))
        try:
            return output_fn(params)
        except (TypeError, ValueError, AttributeError) as error:
            if not any(map(is_missing, jax.tree.leaves(params, is_missing))):
                raise
            raise TypeError(
                f"output_fn failed on params, some of whose leaves are masked or filtered out: {error}\n"
                "If it needs those leaves, pass the whole tree or model to update as all_params."
            ) from error

    return compute_outputs


def depends_on_argument(function: Callable[[Any], Array], argument: Any) -> bool:
    """Return False if the derivative of `function` is zero by construction.

    JAX calls a custom JVP rule only for a value that depends on `argument`. Under `jit`, this test adds no
    operation to the compiled program.
    """
    is_dependent = False

    @jax.custom_jvp
    def identity(outputs: Array) -> Array:
        return outputs

    @identity.defjvp
    def record_dependence(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        nonlocal is_dependent
        is_dependent = True
        return primals[0], tangents[0]

    eqx.filter_vjp(lambda argument: identity(function(argument)), argument)
    return is_dependent


def is_linear(function: Callable[[Array], Array], point: Float[Array, " size"]) -> bool:
    """Return True if `function` is affine by construction: its traced derivative does not use `point`."""
    jaxpr = jax.make_jaxpr(lambda point: jax.tree.leaves(jax.vjp(function, point)[1]))(point).jaxpr
    dependent_ids = set(map(id, jaxpr.invars))
    for equation in jaxpr.eqns:
        if not dependent_ids.isdisjoint(map(id, equation.invars)):
            dependent_ids.update(map(id, equation.outvars))
    return dependent_ids.isdisjoint(map(id, jaxpr.outvars))


def compute_jacobian(
    function: Callable[[Array], Array], point: Float[Array, " size"], is_replica: bool = False
) -> Float[Array, "outputs size"]:
    """Return the Jacobian of `function` at `point`.

    Each forward or backward pass covers the whole batch, so the mode that needs fewer passes is used.

    Args:
        function: Maps the vector of parameters to the vector of outputs.
        point: The parameters.
        is_replica: Whether this is one of several replicas, between which `function` may communicate.

    Raises:
        TypeError: If `function` communicates between replicas, and has no forward mode.
    """
    outputs, pullback = jax.vjp(function, point)
    elements_per_pass = len(outputs) + sum(map(jnp.size, jax.tree.leaves(pullback)))
    max_group_size = max(16, get_device_profile().max_jacobian_chunk // elements_per_pass)

    def map_basis_vectors(linear_map: Callable[[Array], Array], template: Array) -> Array:
        """Return the rows `linear_map(e_i)`, for the standard basis vectors e_i typed like `template`."""
        size = len(template)

        def map_basis_vector(index: Int[Array, ""]) -> Array:
            """Return `linear_map` of standard basis vector `index`."""
            return linear_map(cast_to_varying((jnp.arange(size) == index).astype(template.dtype), template))

        # The groups have equal sizes, so that `linear_map` is compiled once. A single group needs no loop.
        group_count = -(-size // max_group_size)
        indices = jnp.arange(group_count * -(-size // group_count)).reshape(group_count, -1)
        map_group = jax.vmap(map_basis_vector)
        rows = map_group(indices[0]) if group_count == 1 else lax.map(map_group, indices)
        return rows.reshape(indices.size, -1)[:size]

    # If replicas communicate, as in batch normalisation, reverse mode would sum their rows.
    has_collectives = is_replica and bool(jax.make_jaxpr(pullback)(outputs).effects)
    if has_collectives or len(outputs) > len(point):
        try:
            return map_basis_vectors(lambda tangent: jax.jvp(function, (point,), (tangent,))[1], point).T
        except (TypeError, NotImplementedError) as error:  # A model with a custom_vjp has no forward mode.
            if has_collectives:
                raise TypeError(
                    "an output_fn that communicates between replicas must support forward-mode "
                    "differentiation. Replace its custom_vjp with a custom_jvp."
                ) from error
    return map_basis_vectors(lambda cotangent: pullback(cotangent)[0], outputs)
