"""The Optax interface: validation of the arguments, and conversion between pytrees and vectors."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float

from .. import checks
from ..executor.placement import use_standard_promotion
from ..memory import check_available_memory
from ..rules.angd.estimate import PEAK_MATRIX_COPIES
from . import model, parallel
from .estimate import Estimate
from .likelihoods import LIKELIHOODS
from .rebound import Rebound
from .step import AdaptiveNaturalGradientState, backtrack_step, propose_step

# The number of arrays of the Jacobian's size that one update holds in memory.
_PEAK_JACOBIAN_COPIES = 3


def adaptive_natural_gradient(
    learning_rate: optax.ScalarOrSchedule,
    fisher_rate: checks.Numbers,
    *,
    loss: str = "squared",
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Create an Optax optimiser that applies adaptive natural gradient descent (ANGD) to any model.

    It keeps a dense estimate P of the inverse Fisher matrix, which starts as the identity. For a batch whose
    Fisher matrix is F:

        Δθ  = −learning_rate·P·grads
        P⁻¹ ← (1 − fisher_rate) P⁻¹ + fisher_rate·F

    Once a step would overshoot, safeguards shorten it and later steps as needed (docs/optimiser.md). Memory
    grows as the square of the number of parameters.

    Args:
        learning_rate: A number ≥ 0 or an Optax schedule. It corresponds to η/N in the `ANGD` rule.
        fisher_rate: The fraction of the estimate that each batch replaces, strictly between 0 and 1. It
            corresponds to ρ/N.
        loss: The loss that `grads` comes from: "squared" for the mean of ½e² over all outputs, "sigmoid" for
            the mean binary cross-entropy of all logits, or "softmax" for the mean cross-entropy over
            examples, with classes on the last axis.
        axis_name: One or more axes of a `pmap`, `shard_map` or `vmap`, along which to pool the batches and
            average `grads`. Along the other axes of a `pmap` or `shard_map`, devices pool their batches if
            their `params` and `grads` are equal. `()` declares the devices independent, so that they never
            communicate.

    Returns:
        A transformation that is called as `update(grads, state, params, output_fn=f)`, where `f(params)`
        returns the batch's outputs. Under `optax.masked` or `optax.partition`, or with a filtered Equinox
        model, also pass the whole pytree as `all_params`.

    Raises:
        ValueError: If a rate is out of range, or `loss` is not one of those three.
        TypeError: If `fisher_rate` is a schedule, or `axis_name` is not hashable.

    Examples:
        Fit a linear model whose Hessian has the condition number 100:

        >>> inputs = jnp.array([[1.0, 0.0], [0.0, 0.1]])
        >>> targets = inputs @ jnp.array([2.0, -3.0])
        >>> optimiser = aj.adaptive_natural_gradient(learning_rate=0.3, fisher_rate=0.1)
        >>> @jax.jit
        ... def take_step(weights, state):
        ...     grads = jax.grad(lambda w: ((inputs @ w - targets) ** 2).mean() / 2)(weights)
        ...     updates, state = optimiser.update(grads, state, weights, output_fn=lambda w: inputs @ w)
        ...     return optax.apply_updates(weights, updates), state
        >>> weights = jnp.zeros(2)
        >>> state = optimiser.init(weights)
        >>> for _ in range(100):
        ...     weights, state = take_step(weights, state)
        >>> [round(float(weight), 2) for weight in weights]
        [2.0, -3.0]
    """
    _validate_hyperparameters(learning_rate, fisher_rate, loss, axis_name)

    # The parameters may mix dtypes, and the estimate may have another, so strict promotion is disabled.
    @use_standard_promotion()
    def init(params: Any) -> Any:
        """Return the state with P = I, or an empty state if every leaf of `params` is masked."""
        model.require_real_leaves("params", params)
        if not (leaves := jax.tree.leaves(params)):
            if jax.tree.leaves(params, model.is_masked):
                return optax.EmptyState()
            raise TypeError("params must be a pytree of floating-point arrays, but it has none")
        size = sum(map(jnp.size, leaves))
        # Half precision is too coarse for a matrix inverse.
        dtype = jnp.promote_types(jnp.result_type(*leaves), jnp.float32)
        check_available_memory(
            PEAK_MATRIX_COPIES * size**2 * dtype.itemsize,
            f"the dense inverse Fisher matrix of {size:,} params",
            "use a smaller model, or give each layer a separate estimate with optax.partition",
        )
        estimate = Estimate.create_initial(size, dtype)
        rebound = Rebound.create_initial(size, dtype)
        return AdaptiveNaturalGradientState(jnp.zeros((), jnp.int32), jnp.array(False), estimate, rebound)

    @use_standard_promotion()
    def update(
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        output_fn: Callable[[Any], Any] | None = None,
        all_params: Any = None,
        **extra_args: Any,
    ) -> tuple[Any, Any]:
        """Return the change in `params` for the gradients `updates`, and the next state."""
        if params is None or not callable(output_fn):
            raise TypeError(
                "update requires params and a callable output_fn: call update(grads, state, params, "
                "output_fn=f), where f(params) returns the batch's outputs"
            )
        if isinstance(state, optax.EmptyState):
            return updates, state
        model.require_real_leaves("params", params)
        flat_params, unravel = parallel.ravel_replicated(params)
        gradient = parallel.ravel_replicated(updates)[0]
        dtype = state.estimate.scale.dtype
        size = len(state.estimate.scale)
        if not size == len(flat_params) == len(gradient):
            raise ValueError(
                "grads, params and state must be for the same parameters, but their sizes are "
                f"{len(gradient)}, {len(flat_params)} and {size}"
            )
        compute_output_tree = model.bind_missing_params(output_fn, all_params)

        def compute_outputs(flat_params: Float[Array, " size"]) -> Float[Array, " outputs"]:
            return parallel.ravel_replicated(compute_output_tree(unravel(flat_params)))[0]

        output_tree = compute_output_tree(unravel(flat_params))
        model.require_real_leaves("output_fn(params)", output_tree)
        outputs = parallel.ravel_replicated(output_tree)[0]
        if not len(outputs):
            raise ValueError("output_fn(params) must return at least one output, but the batch is empty")
        output_shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(output_tree)]
        class_count = LIKELIHOODS[loss].count_classes(output_shapes)
        if not model.depends_on_argument(compute_outputs, flat_params):
            _require_dependence_on_other_params(output_fn, params, all_params)
        is_linear = model.is_linear(compute_outputs, flat_params)

        current_rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        declared_axes = parallel.get_bound_axes(axis_name, outputs)
        if axis_name is None:
            parallel.refuse_unnamed_replicas(*lax.stop_gradient((gradient, outputs)))
        if declared_axes:
            gradient = lax.pmean(gradient, declared_axes)
        # A derivative in parameters that are typed as invariant would be summed over the devices.
        flat_params = parallel.cast_to_varying(flat_params, outputs)

        def advance_state(replica_axes: parallel.AxisNames) -> AdaptiveNaturalGradientState:
            """Return the next state, for the union of the batches along `replica_axes`."""

            def compute_outputs_after(step: Float[Array, " size"]) -> Float[Array, " outputs"]:
                new_params = flat_params + step.astype(flat_params.dtype)
                return parallel.gather_batch(compute_outputs(new_params), replica_axes)

            all_outputs = parallel.gather_batch(outputs, replica_axes)
            check_available_memory(
                _PEAK_JACOBIAN_COPIES * len(all_outputs) * size * dtype.itemsize,
                f"the Jacobian of {len(all_outputs):,} outputs in {size:,} params",
                "use a smaller batch",
            )
            local_jacobian = model.compute_jacobian(compute_outputs, flat_params, bool(replica_axes))
            jacobian = parallel.gather_batch(local_jacobian, replica_axes)
            first_replica_params = parallel.gather_batch(flat_params[None], replica_axes)[0]
            term_outputs = all_outputs.reshape(-1, class_count)
            arrays = (first_replica_params, gradient, term_outputs, jacobian, current_rate, fisher_rate)
            arguments = (state, *(jnp.asarray(array, dtype) for array in arrays))
            # The carry of a loop must have the same varying axes as its other inputs.
            arguments = parallel.cast_to_varying(arguments, arguments)
            linear_change, next_state = propose_step(loss, is_linear, *arguments)
            return backtrack_step(next_state, compute_outputs_after, all_outputs, linear_change)

        if axis_name == ():
            state = advance_state(())
        else:
            state = parallel.call_with_replica_axes(
                advance_state, declared_axes, flat_params, gradient, outputs
            )
        return unravel(state.rebound.step.astype(flat_params.dtype)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _validate_hyperparameters(learning_rate: Any, fisher_rate: Any, loss: Any, axis_name: Any) -> None:
    """Raise TypeError or ValueError for an invalid argument of `adaptive_natural_gradient`."""
    checks.require_choice("loss", loss, *LIKELIHOODS)
    if not isinstance(axis_name, Hashable):
        raise TypeError(f"axis_name must be None, an axis name or a tuple of them, got {axis_name!r}")
    if not callable(learning_rate):
        learning_rate = checks.to_numpy_if_concrete(checks.as_array("learning_rate", learning_rate))
        checks.require(checks.check_range("learning_rate", learning_rate, 0))
    if callable(fisher_rate):
        raise TypeError("fisher_rate must be a number; for a schedule, use optax.inject_hyperparams")
    fisher_rate = checks.to_numpy_if_concrete(checks.as_array("fisher_rate", fisher_rate))
    checks.require_shape("fisher_rate", fisher_rate)
    is_in_range = (fisher_rate > 0) & (fisher_rate < 1)
    checks.require((is_in_range, f"fisher_rate must lie strictly between 0 and 1, got {fisher_rate}"))


def _require_dependence_on_other_params(
    output_fn: Callable[[Any], Any], params: Any, all_params: Any
) -> None:
    """Raise ValueError unless `params`, which the outputs do not depend on, is a masked part of a model.

    The outputs must then depend on some other leaf of `all_params`.
    """
    is_subset = all_params is not None and any(map(model.is_masked, jax.tree.leaves(params, model.is_masked)))
    if not is_subset or not model.depends_on_argument(
        lambda tree: parallel.ravel_replicated(output_fn(tree))[0],
        jax.tree.map(lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float) else leaf, all_params),
    ):
        raise ValueError(
            "output_fn ignores its argument, so the Fisher matrix would be zero. Compute the outputs from "
            "the argument, as in output_fn=lambda p: model(p, inputs), and not from the enclosing params."
        )
