"""The interface through which every function sees a learning rule (docs/extending.md)."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .. import checks
from ..checks import Condition, capabilities
from ..data.inputs import AbstractInputs
from ..expectations.base import AbstractAverages, Motion
from ..models.base import broadcast_to_params
from ..numerics.device_profile import get_device_profile
from ..schedules import evaluation
from ..schedules.evaluation import AbstractVarying, Varying
from ..tasks.base import AbstractTask
from .state import State, Student, Update
from .traits import FlowTraits, StepTraits


class Block(NamedTuple):
    """The examples of consecutive updates, which `learn` is given.

    Attributes:
        inputs: Of shape (updates, batch, N).
        targets: Of shape (updates, batch).
        etas: The rate of each update.
        active: False for the padding after the last update, which must have no effect.
        spare_inputs: Inputs that are independent of `inputs`, if the rule's `StepTraits` ask for them.
        stationary: Whether all inputs are known to come from one distribution.
        values: Each update's value of the rule's other schedules, by field name.

    Examples:
        >>> block = aj.Block(jnp.ones((2, 1, 1)), jnp.ones((2, 1)), jnp.full(2, 0.5), jnp.ones(2, bool))
        >>> aj.SGD(0.5).learn(aj.State([[0.0]], activation=aj.Linear()), block)[0].weights.tolist()
        [[0.75]]
    """

    inputs: Float[Array, "updates batch N"]
    targets: Float[Array, "updates batch"]
    etas: Float[Array, " updates"]
    active: Bool[Array, " updates"]
    spare_inputs: Float[Array, "updates batch N"] | None = None
    stationary: bool = False
    values: dict[str, Array] | None = None


type UpdateAfter = Callable[[Array], Update]
"""Maps a count of at least 1 to the total change after that many of a block's updates."""


class AbstractRule(AbstractVarying):
    """A learning rule: an initial memory (`prepare`) and an update (`step`), with an optional theory.

    A subclass must define `step`. With `motion` or `flow` it also has an N → ∞ theory.

    Its memory is what it carries between updates. Its flow is d/dα of the order parameters as N → ∞.

    Args:
        eta: The learning rate: a number, a `Schedule`, or a function of α.

    Examples:
        >>> class Shrink(aj.AbstractRule):
        ...     def step(self, state, inputs, targets, eta):
        ...         return aj.Update(-eta * state.weights)
        >>> aj.train(Shrink(0.5), [[4.0]], [[0], [0]], [0, 0]).weights.tolist()
        [[1.0]]
    """

    eta: Varying = eqx.field(converter=functools.partial(evaluation.to_array_or_function, "eta"))

    task_type: ClassVar[type[AbstractTask]] = AbstractTask
    """The kind of task that it can learn."""
    whitens_inputs: ClassVar[bool] = False
    """The default of that field of `StepTraits`."""

    # Capabilities. A subclass that overrides a named method loses the capability, unless it redeclares it.
    accepts_scheduled_blocks = checks.declare_capability("learn")
    """Whether `learn` reads `Block.values`. If not, schedules make its blocks one update long."""
    accepts_any_block_size = checks.declare_capability("learn")
    """The default of `StepTraits.any_block`."""
    has_flow_on_bands = checks.declare_capability("flow")
    """Whether `flow` is also valid for inputs that are not white."""
    has_flow_from_motion = checks.declare_capability("flow")
    """Whether `motion` is the whole theory, so that each band moves in proportion to its variance."""
    has_smooth_flow = checks.declare_capability("flow", "motion")
    """Whether the flow is known to have no jumps and not to read α. If not, the solver tests for both."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Restore the generic `learn` if a subclass overrides `step` but inherits a specialised one."""
        super().__init_subclass__(**options)
        capabilities.reset_derived_methods(cls, AbstractRule, {"learn": ("step",)})

    def conditions(self) -> Iterator[Condition]:
        """Yield pairs of a truth value and an error message, which validate the rule's fields."""
        yield checks.check_range("eta", checks.to_numpy_if_concrete(checks.as_array("eta", self.eta)), 0)

    def check_start(self, student: Student, inputs: AbstractInputs, n: int | None) -> None:
        """Raise a ValueError if the rule cannot start from `student`. In the theory `n` is None."""

    # Finite N

    def prepare(self, state: State) -> State:
        """Return `state` with the rule's initial memory, unless it already has that kind of memory."""
        return state

    @abc.abstractmethod
    def step(
        self, state: State, inputs: Float[Array, "batch N"], targets: Float[Array, " batch"], eta: Array
    ) -> Update:
        """Return the change to `state` from one batch of examples, at the current rate `eta`."""

    def learn(self, state: State, block: Block) -> tuple[Update, UpdateAfter]:
        """Apply a whole block of updates. Override it if they are faster together than one by one.

        Returns:
            The total change, and a function that gives the change after the first so many updates.
        """

        def call_step(rule: AbstractRule, state: State, single: Block) -> Update:
            return rule.step(state, single.inputs[0], single.targets[0], single.etas[0])

        return _learn_sequentially(self, state, block, call_step)

    def step_traits(self, k: int, n: int, batch: int) -> StepTraits:
        """Return how to simulate the rule for `k` units in `n` dimensions, with `batch` inputs per update."""
        numbers_per_update = n * max(k, batch)
        block_size = min(128, 2**18 // numbers_per_update) if numbers_per_update <= 2**16 else 1
        return StepTraits(
            block_size, whitens_inputs=self.whitens_inputs, any_block=self.accepts_any_block_size
        )

    # N → ∞

    def motion(self, averages: AbstractAverages, eta: Array) -> Motion:
        """Return the mean and second moment of the update, for a rule without memory, on any inputs."""
        raise NotImplementedError(
            f"{type(self).__name__} has no N → ∞ theory, because it does not define `flow` or `motion`; "
            "use simulate"
        )

    def flow(self, averages: Any, memory: Any, eta: Array) -> tuple[Any, Any]:
        """Return d/dα of the overlaps, and of the rule's own order parameters in `memory`."""
        motion = self.motion(averages, eta)
        return averages.velocity_of(motion), memory

    def flow_memory(self, task: AbstractTask) -> Any:
        """Return the rule's own order parameters at α = 0, as a pytree of floats."""
        return None

    def flow_traits(self, k: int, m: int) -> FlowTraits:
        """Return how to solve and tune the theory for `k` student units and `m` teacher units."""
        return FlowTraits()


def prepare_state(rule: AbstractRule, state: State) -> State:
    """Call `rule.prepare`, with the schedules other than η at their current values, as `step` sees them."""
    alpha = (state.steps / state.weights.shape[1]).astype(state.weights.dtype)
    return evaluation.replace_nested_fields(
        evaluation.evaluate_schedules(rule, alpha), {"eta": rule.eta}
    ).prepare(state)


def learn_block(rule: AbstractRule, state: State, block: Block) -> tuple[Update, UpdateAfter]:
    """Call `rule.learn` at full precision, one update at a time if it cannot handle the block's schedules."""
    with jax.default_matmul_precision(get_device_profile().matmul_precision):
        if block.values and not rule.accepts_scheduled_blocks:
            return _learn_sequentially(rule, state, block, lambda rule, *arguments: rule.learn(*arguments)[0])
        return rule.learn(state, block)


def _learn_sequentially(
    rule: AbstractRule, state: State, block: Block, step: Callable[[AbstractRule, State, Block], Update]
) -> tuple[Update, UpdateAfter]:
    """Scan `step` over blocks of one update, each with the rule's schedules at their values for it.

    Returns the total change, and a function from a count to the change after that many updates.
    """
    params = state.network.params

    def select_if(is_active: Array, new: Array, old: Array) -> Array:
        selected = jnp.where(is_active, new, old)
        return selected if selected.dtype == old.dtype else selected.astype(old.dtype)

    def add_update(total: Update, example: tuple[Any, ...]) -> tuple[Update, Update]:
        """Add one update to `total`, unless it is padding. Return the sum with and without its memory."""
        arrays, values, index = example
        single = Block(*jax.tree.map(lambda x: x[None], arrays), stationary=block.stationary)
        update = step(
            evaluation.replace_nested_fields(rule, values or {}), state.preview_update(total, index), single
        )
        new_total = Update(
            total.weights + update.weights,
            jax.tree.map(jnp.add, total.head, broadcast_to_params(update.head, params)),
            total.memory if update.memory is None else update.memory,
        )
        total = jax.tree.map(functools.partial(select_if, single.active[0]), new_total, total)
        return total, total._replace(memory=None)

    zero = Update(jnp.zeros_like(state.weights), jax.tree.map(jnp.zeros_like, params), state.memory)
    arrays = block.inputs, block.targets, block.etas, block.active, block.spare_inputs
    total, partial_totals = lax.scan(add_update, zero, (arrays, block.values, jnp.arange(len(block.etas))))
    return total, lambda count: jax.tree.map(lambda x: x[count - 1], partial_totals)


def check_start_at_extremes(
    rule: AbstractRule, student: Student, inputs: AbstractInputs, n: int | None, alphas: Any
) -> None:
    """Call `rule.check_start` at the extremes of its schedules other than η, up to `alphas`."""
    rule = evaluation.replace_nested_fields(rule, {"eta": jnp.ones(())}) if callable(rule.eta) else rule
    for _, extreme_rule in evaluation.iterate_extremes(rule, evaluation.collect_sample_times(rule, alphas)):
        extreme_rule.check_start(student, inputs, n)


def validate_rule(rule: AbstractRule) -> AbstractRule:
    """Return a user's `rule` with its fields converted, or raise."""
    checks.require_type("rule", rule, AbstractRule, "SGD(1.0)")
    return rule.validate()


def validate_task_and_rule(
    task: AbstractTask, rule: AbstractRule, alphas: Any = None, dtype: Any = np.float64
) -> tuple[AbstractTask, AbstractRule]:
    """Return a user's `task` and `rule` with their fields converted, or raise if they do not fit together.

    With `alphas`, their functions of α are also traced in `dtype`, and validated up to the last time.
    """
    checks.require_type("task", task, AbstractTask, "Committee.from_angle(1.0)")
    task = task.validate()
    rule = validate_rule(rule)
    if not isinstance(task, rule.task_type):
        raise ValueError(
            f"the rule {type(rule).__name__} does not fit a {type(task).__name__} task: "
            f"it learns a {rule.task_type.__name__}"
        )
    if alphas is None:
        return task, rule
    return evaluation.trace_functions(task, alphas, dtype), evaluation.trace_functions(rule, alphas, dtype)
