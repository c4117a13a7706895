"""Short deterministic runs whose results identify user-defined code after an upgrade has changed its digest.

Checkpoints store the results, so the values that these functions compute must never change.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ... import checks
from ...models.activations.base import AbstractActivation
from ...numerics.sampling import derive_indexed_keys
from ...rules.angd.rule import ANGD
from ...schedules.evaluation import evaluate_at_times, evaluate_schedules
from ...schedules.function import Function
from ..experiment import Experiment
from ..explicit import ExplicitMethod, ExplicitRun
from ..method import AbstractMethod, PackedSnapshot
from ..updates import UpdateRange

_TRIAL_BLOCK_SIZE = 4
_TRIAL_BLOCK_COUNT = 4
_MIN_PROBE_COUNT = 64
_MAX_PROBE_COUNT = 4096
_MAX_PROBED_ELEMENTS = 2**25  # Large networks get fewer probes.
# The distances of the probes' students from the teacher, relative to the teacher's norm.
_PROBE_DISTANCES = (0.03, 1.0, 3.0)


def run_trials(experiment: Experiment, method: AbstractMethod, update_count: int) -> dict[str, Array]:
    """Return the entries "trial" and "probes" for a job whose runs have `update_count` updates.

    "trial" contains the observables after the first 16 updates. `_probe_updates` describes "probes".
    """
    method = dataclasses.replace(method, block_size=_TRIAL_BLOCK_SIZE)
    keys = jax.random.split(checks.as_key(0), (_TRIAL_BLOCK_COUNT + 1, 3, _TRIAL_BLOCK_SIZE))
    initial_run = method.start_run(experiment, keys[-1, 0, 0])

    def advance_trial(run: Any, index: Array) -> tuple[Any, list[Array]]:
        run = _advance_block(experiment, method, run, index, keys[index])
        return run, _get_scalars(run)

    run, scalar_history = lax.scan(advance_trial, initial_run, jnp.arange(_TRIAL_BLOCK_COUNT))
    task = evaluate_schedules(experiment.task, 0.0)
    observables = task.measure_snapshot(experiment.teacher, method.take_snapshot(experiment, run))
    trial = jnp.concatenate([x.ravel() for x in jax.tree.leaves(observables)])
    probes = _probe_updates(experiment, method, run, scalar_history, keys[-1, 0, 0], update_count)
    return {"trial": trial.astype(experiment.student.dtype), "probes": probes}


class _SeriesActivation(AbstractActivation):
    """An activation averaged by series expansion alone, as in checkpoints that have no entry "probes"."""

    activation: AbstractActivation

    uses_panels: ClassVar[bool] = False

    def __call__(self, x: Array) -> Array:
        return self.activation(x)

    def slope(self, x: Array) -> Array:
        return self.activation.slope(x)


def disable_panels(experiment: Experiment) -> Experiment | None:
    """Return `experiment` with panel quadrature disabled, or None if its averages have closed forms."""
    task = experiment.task
    if task.has_closed_forms:
        return None
    activations = {
        name: _SeriesActivation(value)
        for name in ("activation", "teacher_activation")
        if (value := getattr(task, name)) is not None
    }
    return dataclasses.replace(experiment, task=checks.replace_without_validation(task, activations))


def average_function(function: Function, end: float) -> np.ndarray:
    """Return the means of `function` over 4096 groups of 64 log-spaced times up to `end`."""
    times = end * np.geomspace(2.0**-24, 1, 2**18, endpoint=False)
    values = evaluate_at_times(function, times.astype(function.dtype))
    return np.asarray(values, float).reshape(4096, -1).mean(1)


def are_results_equal(stored: Mapping[str, np.ndarray], current: Mapping[str, np.ndarray]) -> bool:
    """Return True if the results differ only by rounding. Older files store only the entry "trial"."""
    eps = float(np.finfo(current["trial"].dtype).eps)
    scale = np.abs(np.nan_to_num(current["trial"])).max()

    def count_differences(name: str, rtol: float, atol: Any) -> float:
        if name not in stored or name not in current or stored[name].shape != current[name].shape:
            return np.inf
        return int(np.sum(~np.isclose(stored[name], current[name], rtol, atol, equal_nan=True)))

    if count_differences("trial", 4 * eps, eps**0.5 / 10 * scale):
        return False
    if "function_means" in stored and count_differences("function_means", eps**0.5, 0):
        return False
    # In float32, rounding can move a few of the many probed examples across a threshold in the rule.
    allowed_count = 2 if eps > 1e-10 else 0
    return "probes" not in stored or count_differences("probes", eps**0.5, 64 * eps) <= allowed_count


def _advance_block(
    experiment: Experiment, method: AbstractMethod, run: Any, index: Array, keys: Array
) -> Any:
    """Return `run` after the block of updates with this `index`, whose examples are drawn from `keys`."""
    size = _TRIAL_BLOCK_SIZE
    start = index * size
    dtype = experiment.student.dtype
    updates = UpdateRange.from_bounds(experiment.rule, start, start + size, size, size, method.n, dtype)
    return method.advance_run(experiment, run, keys, updates)[0]


def _probe_updates(
    experiment: Experiment,
    method: AbstractMethod,
    run: Any,
    scalar_history: list[Array],
    key: Array,
    update_count: int,
) -> Float[Array, " probes"]:
    """Return the student's relative change in single blocks of updates, spaced evenly over a full run.

    A full run would cost as much as the job, and could amplify rounding errors. Each probe therefore starts
    from fixed weights and from the rule's memory in `run`, and only the counters in that memory advance.

    Args:
        experiment: The task, the rule and the initial weights.
        method: The simulation method.
        run: The state at the end of the trial.
        scalar_history: The values of each of `_get_scalars` after each block of the trial. They show which
            scalars are counters, and their increments per block.
        key: The random key for the probes.
        update_count: The number of updates in a full run.
    """
    block_count = max(1, -(-update_count // _TRIAL_BLOCK_SIZE))
    weight_count = len(experiment.student) * (method.n if isinstance(method, ExplicitMethod) else 1)
    state_size = weight_count**2 if isinstance(experiment.rule, ANGD) else weight_count
    probe_count = int(np.clip(_MAX_PROBED_ELEMENTS // state_size, _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
    stride = -(-block_count // probe_count)
    students = _create_students(experiment, method, key)
    increments = [(values[-1] - values[0]) / (len(values) - 1) for values in scalar_history]

    def run_probe(counters: list[Array], index: Array) -> tuple[list[Array], Array]:
        student = jax.tree.map(lambda x: x[index % len(_PROBE_DISTANCES)], students)
        before = _replace_scalars(eqx.tree_at(_get_student, run, student), counters)
        key_indices = index * 3 * _TRIAL_BLOCK_SIZE + jnp.arange(3 * _TRIAL_BLOCK_SIZE)
        keys = derive_indexed_keys(key, key_indices).reshape(3, -1)
        after = _advance_block(experiment, method, before, index * stride, keys)
        old, new = (
            PackedSnapshot.from_snapshot(method.take_snapshot(experiment, x)).table for x in (before, after)
        )
        # Advance the counters over the blocks that lie between this probe and the next.
        counters = [
            jnp.where(_is_counter(values), value + (increment * (stride - 1)).astype(value.dtype), counter)
            for values, value, increment, counter in zip(
                scalar_history, _get_scalars(after), increments, counters, strict=True
            )
        ]
        return counters, jnp.abs(new - old).sum() / jnp.abs(old).sum()

    # Counters restart from their values before the first block. Other scalars keep their last values.
    initial_counters = [
        jnp.where(_is_counter(values), values[0] - increment.astype(values.dtype), values[-1])
        for values, increment in zip(scalar_history, increments, strict=True)
    ]
    return lax.scan(run_probe, initial_counters, jnp.arange(-(-block_count // stride)))[1]


def _create_students(experiment: Experiment, method: AbstractMethod, key: Array) -> Any:
    """Return `_get_student` of a run at each of the `_PROBE_DISTANCES`, stacked."""
    method = dataclasses.replace(method, random_start=False)
    unit_count, column_count = experiment.student.shape
    teacher = experiment.teacher[:unit_count]
    padding = (0, unit_count - len(teacher)), (0, column_count - teacher.shape[1])
    directions = np.cos(np.arange(1, experiment.student.size + 1) ** 2).reshape(unit_count, column_count)
    offsets = directions.astype(teacher.dtype) * jnp.abs(teacher).max() / column_count**0.5

    def create_student(distance: Array) -> Any:
        weights = jnp.pad(teacher, padding) + distance * offsets
        probe_experiment = eqx.tree_at(lambda x: x.student, experiment, weights)
        return _get_student(method.start_run(probe_experiment, key))

    return lax.map(create_student, jnp.array(_PROBE_DISTANCES, teacher.dtype))


def _get_student(run: Any) -> Any:
    """Return the student's weights for the explicit method, and its snapshot for the reduced method."""
    return run.student.weights if isinstance(run, ExplicitRun) else run.student


def _get_scalars(run: Any) -> list[Array]:
    """Return the step count and the scalars in the rule's memory, any of which may be a counter."""
    return [x for x in jax.tree.leaves(_get_steps_and_memory(run)) if _is_scalar(x)]


def _replace_scalars(run: Any, scalars: list[Array]) -> Any:
    """Return `run` with `scalars` substituted for the values of `_get_scalars`, in order."""
    if not scalars:
        return run
    remaining = iter(scalars)
    steps, memory = jax.tree.map(
        lambda x: next(remaining) if _is_scalar(x) else x, _get_steps_and_memory(run)
    )
    return run._replace(
        student=eqx.tree_at(lambda state: state.steps, run.student.replace_memory(memory), steps)
    )


def _get_steps_and_memory(run: Any) -> Any:
    return (run.student.steps, run.student.memory) if isinstance(run, ExplicitRun) else ()


def _is_scalar(array: Array) -> bool:
    return array.size == 1 and array.dtype.kind in "iuf"


def _is_counter(values: Array) -> Array | bool:
    """Return True for an integer, or for a float whose `values` have a constant non-zero increment."""
    if values.dtype.kind != "f":
        return True
    increments = jnp.diff(values, axis=0)
    return (jnp.abs(increments - increments[:1]) < 1e-4 * jnp.abs(increments[:1])).all()
