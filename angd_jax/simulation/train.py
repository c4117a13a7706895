"""Learning from a user's own examples."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .. import checks
from ..data.inputs import Gaussian
from ..executor.chunks import ChunkSizeController, create_progress_bar, run_in_chunks
from ..executor.placement import is_small_job, use_device
from ..models.activations.base import check_activation
from ..numerics.linalg import matmul
from ..numerics.loops import run_checkpointed_loop
from ..rules.base import AbstractRule, check_start_at_extremes, learn_block, prepare_state, validate_rule
from ..rules.state import State, Student
from ..schedules import evaluation
from .example_checks import check_white_inputs, warn_if_diverged
from .experiment import check_rule_memory
from .updates import UpdateRange

_FIRST_CHUNK_SIZE = 2**22  # Before any timing, a chunk touches about this many array entries.


def train(
    rule: AbstractRule,
    start: checks.Numbers,
    inputs: checks.Numbers,
    targets: checks.Numbers,
    *,
    progress: bool | None = None,
) -> State:
    """Apply `rule` to the examples, one at a time and in order. It works under `jit`, `vmap` and `grad`.

    Args:
        rule: The learning rule. Its schedules are evaluated at α = (updates so far)/N.
        start: The weights (K, N), or a `State`. It sets the dtype.
        inputs: An array or a data frame (examples, N).
        targets: The labels (examples,).
        progress: Whether to show a progress bar. By default, only in a terminal or a notebook.

    Returns:
        The `State` after the last example, from which another call can continue.

    Examples:
        >>> start = aj.State([[0.0]], activation=aj.Linear())
        >>> aj.train(aj.SGD(0.5), start, [[1.0], [1.0]], [1.0, 1.0]).weights.tolist()
        [[0.75]]
    """
    rule = validate_rule(rule)
    state = start.validate() if isinstance(start, State) else State(start)
    k, n = state.weights.shape
    # Examples that are already on an accelerator stay there.
    is_small = not isinstance(inputs, Array) and is_small_job(rule.step_traits(k, n, 1).memory + 128 * k * n)
    with use_device(rule, state, inputs, targets, is_small=is_small):
        state = state.adopt_column_names(inputs)
        inputs, targets = _convert_examples(state.reorder_columns(inputs), targets, n, state.weights.dtype)
        labels = _check_rule_on_examples(rule, inputs, rule.task_type.encode_labels(targets), k)
        trained = _run_training(*_prepare_training(rule, state, len(inputs)), inputs, labels, progress)
        warn_if_diverged(state, trained, inputs, targets, is_length_free=rule.task_type.is_length_free)
    return trained


def _convert_examples(
    inputs: Any, targets: Any, n: int, dtype: Any
) -> tuple[Float[Array, "examples N"], Float[Array, " examples"]]:
    """Return a user's examples as arrays of `dtype`. Raise if a shape is wrong or a value is not finite."""
    inputs = checks.as_array("inputs", inputs, dtype)
    targets = checks.as_array("targets", targets, dtype)
    checks.require_shape("inputs", inputs, "examples" if inputs.size else 0, n)
    targets = targets[:, 0] if targets.shape == (len(inputs), 1) else targets
    checks.require_shape("targets", targets, len(inputs))
    for name, array in (("inputs", inputs), ("targets", targets)):
        checks.require(checks.check_finite(name, checks.to_numpy_if_concrete(array)))
    return inputs, targets


def _check_rule_on_examples(rule: AbstractRule, inputs: Array, labels: Array, k: int) -> Array:
    """Return `labels`, or raise if `rule` needs spare inputs, or white ones and `inputs` are not white.

    Traced `inputs` that are not white cannot raise, and make the `labels` NaN instead.
    """
    traits = rule.step_traits(k, inputs.shape[1], 1)
    if traits.spare_inputs:
        raise ValueError("train has no second, independent input to give a rule with shared_inputs=False")
    is_valid = not traits.whitens_inputs or check_white_inputs(type(rule).__name__, inputs)
    return jnp.where(is_valid, labels, jnp.nan) if checks.is_traced(is_valid) else labels


def _prepare_training(rule: AbstractRule, state: State, example_count: int) -> tuple[AbstractRule, State]:
    """Validate the start, and return the rule in the state's dtype and the state with the rule's memory."""
    k, n = state.weights.shape
    dtype = state.weights.dtype
    check_rule_memory(rule, k, n, dtype)
    check_activation(state.activation)
    alphas = None
    if evaluation.find_schedules(rule):
        alphas = (checks.to_numpy_if_concrete(state.steps) + np.arange(example_count or 1)) / n
    rule = evaluation.trace_functions(rule, alphas, dtype)
    check_start_at_extremes(rule, Student(state.network, _compute_gram(state.weights)), Gaussian(), n, alphas)
    return _cast_and_prepare(rule, state)


@jax.jit
def _compute_gram(weights: Float[Array, "K N"]) -> Float[Array, "K K"]:
    return matmul(weights, weights.T)


@eqx.filter_jit
def _cast_and_prepare(rule: AbstractRule, state: State) -> tuple[AbstractRule, State]:
    """Return `rule` and `state` in the dtype of the weights, with the rule's initial memory in `state`."""
    rule, state = checks.cast_floats((rule, state), state.weights.dtype)
    return rule, prepare_state(rule, state)


def _run_training(
    rule: AbstractRule, state: State, inputs: Array, targets: Array, progress: bool | None
) -> State:
    """Learn all the examples: in one differentiable loop if anything is traced, and otherwise in chunks."""
    if not len(inputs):
        return state
    if checks.is_traced((rule, state, inputs, targets)):
        return _learn_blocks(rule, state, inputs, targets, state.steps, None)
    k, n = state.weights.shape
    traits = rule.step_traits(k, n, 1)
    first_step = np.asarray(state.steps)

    # The carry is the state and the number of examples that it has learned.
    def learn_chunk(carry: tuple[State, int], block_count: int) -> tuple[State, int]:
        state = _learn_blocks(rule, carry[0], inputs, targets, first_step, np.array(block_count))
        return state, int(np.asarray(state.steps) - first_step)

    def count_remaining_blocks(carry: tuple[State, int]) -> int:
        return _count_blocks(len(inputs) - carry[1], traits.block)

    controller = ChunkSizeController(
        max(1, _FIRST_CHUNK_SIZE // (traits.block * (k * n + traits.memory + 256)))
    )
    with create_progress_bar(progress, len(inputs), " examples") as bar:
        return run_in_chunks(
            (state, 0),
            learn_chunk,
            count_remaining_blocks,
            controller,
            lambda carry: bar.update(carry[1] - bar.n),
        )[0]


def _count_blocks(update_count: int, block_size: int) -> int:
    """Return the most blocks that `update_count` updates can span, wherever in a block they begin."""
    return update_count and (update_count + block_size - 2) // block_size + 1


@eqx.filter_jit
def _learn_blocks(
    rule: AbstractRule, state: State, inputs: Array, targets: Array, first_step: Any, block_count: Any
) -> State:
    """Learn the next `block_count` blocks of the examples, the first of which was update `first_step`.

    With `block_count=None`, learn all of them in a loop that supports reverse mode.
    """
    k, n = state.weights.shape
    block_size = rule.step_traits(k, n, 1).block
    last_step = first_step + len(inputs)

    def learn_next_block(state: State) -> State:
        length = min(block_size, len(inputs))
        updates = UpdateRange.from_bounds(rule, state.steps, last_step, block_size, length, n, inputs.dtype)
        # The padding repeats the last example, so that it can cause no NaN that the real ones do not.
        rows = jnp.minimum(updates.indices, state.steps + updates.active_count - 1) - first_step
        examples = (jnp.take(x, rows, axis=0, mode="clip")[:, None] for x in (inputs, targets))
        update, _ = learn_block(rule, state, updates.create_block(*examples))
        return state.apply_update(update, updates.active_count)

    if block_count is None:
        return run_checkpointed_loop(learn_next_block, state, _count_blocks(len(inputs), block_size))
    end = jnp.minimum(last_step, (state.steps // block_size + block_count) * block_size)
    return lax.while_loop(lambda state: state.steps < end, learn_next_block, state)
