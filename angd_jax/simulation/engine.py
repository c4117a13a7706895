"""The compiled part of a simulation: starting, advancing and measuring a group of runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Bool, Int

from .. import checks
from ..executor.members import MemberBatch, map_members, replicate_on_mesh
from ..executor.placement import get_host_device
from ..numerics.device_profile import get_device_profile
from ..numerics.sampling import derive_indexed_keys
from ..numerics.threefry import fold_in, split
from ..rules.state import State
from ..schedules import evaluation
from ..tasks.base import AbstractTask, Observables, Snapshot
from .experiment import Experiment
from .explicit import ExplicitMethod
from .method import AbstractMethod, PackedSnapshot
from .updates import UpdateRange


class RunState(NamedTuple):
    """A run in progress."""

    run: Any
    """The method's representation of it."""
    recorded: PackedSnapshot
    """One snapshot for each recorded time. Until that time is reached, it has the value of a diverged run."""
    details: dict[str, Array]
    """The method's `measure_details` at those times."""


class RunResult(NamedTuple):
    """What is kept of a finished run. The networks are None without `keep_state`."""

    observables: Observables
    student: State | None
    teacher: Array | None


class RunGroup(NamedTuple):
    """Runs that advance together, sharded over the `mesh`."""

    method: AbstractMethod
    mesh: Mesh
    experiments: MemberBatch
    run_indices: Array
    """The index of each run among those of its experiment."""
    key: Array
    recorded_steps: Int[Array, " times"]
    """The number of updates at each recorded time."""

    def map_runs(self, function: Callable[..., Any], *per_run: Any) -> Any:
        """Return `function(experiment, keys, *rows)` for each run, stacked along a leading axis.

        `rows` are the run's entries of `per_run`. Of its four `keys`, 0 starts it and 1–3 draw its examples.
        """

        def call_for_run(experiment: Experiment, run_index: Array, *rows: Any) -> Any:
            return function(experiment, split(fold_in(self.key, run_index), 4), *rows)

        return map_members(
            call_for_run, self.mesh, self.experiments, self.run_indices, *per_run, use_vmap=True
        )


@eqx.filter_jit
def start_runs(group: RunGroup) -> RunState:
    """Return the runs before their first update, with any times at α = 0 recorded."""

    def start_run(experiment: Experiment, keys: Array) -> RunState:
        """Return one run's initial state, with a preallocated row for each recorded time."""
        run = group.method.start_run(experiment, keys[0])
        first = PackedSnapshot.from_snapshot(group.method.take_snapshot(experiment, run))
        dtype = first.table.dtype
        # NaN as the filler would stop a program that runs under `jax.debug_nans`.
        table = jnp.where(group.recorded_steps[:, None, None] == 0, first.table[None], jnp.finfo(dtype).max)
        details = group.method.measure_details(experiment, run, jnp.zeros((), dtype))
        details = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(table), *x.shape)), details)
        return RunState(run, first.replace_table(table), details)

    return group.map_runs(start_run)


@eqx.filter_jit(donate="warn-except-first")
def advance_runs(arguments: tuple[RunGroup, Any], states: RunState) -> tuple[RunState, Bool[Array, " runs"]]:
    """Apply a range of updates, and also return which runs have diverged.

    `arguments` is the group and the range (first, end). As one argument, neither is donated.
    """
    group, (begin, end) = arguments
    method = group.method
    dtype = states.recorded.table.dtype
    recorded_steps = jnp.append(group.recorded_steps, jnp.iinfo(group.recorded_steps.dtype).max)

    def advance_run(experiment: Experiment, keys: Array, state: RunState) -> tuple[RunState, Array]:
        """Apply the updates from `begin` to `end` to one run. Return its state, and whether it diverged."""

        def advance_block(carry: tuple[Array, Array, RunState]) -> tuple[Array, Array, RunState]:
            """Apply one block of updates, and record the times that fall within it.

            `carry` is the index of the next update, the number of times recorded, and the run's state.
            """
            first, recorded_count, state = carry
            size = method.block_size
            updates = UpdateRange.from_bounds(experiment.rule, first, end, size, size, method.n, dtype)
            # Keys depend on the update's index alone, and so never on the block size.
            update_keys = jax.vmap(derive_indexed_keys, (0, None))(keys[1:], updates.indices)
            block_end = first + updates.active_count
            run, get_run_after = method.advance_run(experiment, state.run, update_keys, updates)

            def record_next_time(carry: tuple[Array, Any]) -> tuple[Array, Any]:
                """Measure the run at one recorded time. `carry` is that time's index and the tables."""
                index, tables = carry
                run = get_run_after(recorded_steps[index] - first)
                alpha = recorded_steps[index].astype(dtype) / float(method.n)
                snapshot = PackedSnapshot.from_snapshot(method.take_snapshot(experiment, run))
                rows = snapshot, method.measure_details(experiment, run, alpha)
                return index + 1, jax.tree.map(
                    lambda table, row: lax.dynamic_update_index_in_dim(table, row, index, 0), tables, rows
                )

            recorded_count, tables = lax.while_loop(
                lambda carry: recorded_steps[carry[0]] <= block_end,
                record_next_time,
                (recorded_count, (state.recorded, state.details)),
            )
            return block_end, recorded_count, RunState(run, *tables)

        initial = begin, (recorded_steps <= begin).sum(), state
        state = lax.while_loop(lambda carry: carry[0] < end, advance_block, initial)[2]
        return state, experiment.has_diverged(method.take_snapshot(experiment, state.run))

    return group.map_runs(advance_run, states)


def finish_runs(group: RunGroup, states: RunState, alphas: np.ndarray, keep_state: bool) -> RunResult:
    """Return the runs' curves at the times `alphas`, and their final networks if `keep_state`."""
    # ε_g is a small difference, so it is computed in float64 whatever the runs used. An accelerator that has
    # been given float32 may have no float64, so the host then computes it.
    arguments: tuple[RunGroup, PackedSnapshot, Any] = group, states.recorded, states.details
    dtype = states.recorded.table.dtype
    device = get_host_device() if dtype == np.float32 and not get_device_profile().is_host else None
    if device:
        mesh = Mesh(np.array([device]), group.mesh.axis_names)
        arguments = replicate_on_mesh((group._replace(mesh=mesh), states.recorded, states.details), mesh)
    with jax.enable_x64(True), jax.default_device(device or jax.default_device.value):
        # The times are rounded to the runs' dtype, as the schedules' knots were.
        observables = _measure_runs(alphas.astype(dtype), *arguments)
    if not keep_state:
        return RunResult(observables, None, None)
    return RunResult(observables, *_extract_networks(group, states.run, np.asarray(observables.eps_g)))


@eqx.filter_jit
def _measure_runs(alphas: Any, group: RunGroup, recorded: PackedSnapshot, details: Any) -> Observables:
    """Convert the `recorded` snapshots to ε_g and the overlaps, with the leading axes (runs, times).

    They are NaN from a run's first divergence on. `details` are observables that were measured directly.
    """

    def measure_run(experiment: Experiment, _: Array, recorded: PackedSnapshot, details: Any) -> Observables:
        """Return one run's `Observables` at all recorded times, computed in float64."""
        task, teacher, snapshots = checks.cast_floats(
            (experiment.task, experiment.teacher, recorded.unpack()), float
        )
        has_diverged = jax.vmap(experiment.has_diverged)(recorded.unpack())
        indices = jnp.arange(len(alphas))
        has_failed = indices >= jnp.where(has_diverged, indices, len(alphas)).min()

        def measure_time(
            task: AbstractTask, snapshot: Snapshot, details: Any, has_failed: Array
        ) -> Observables:
            """Return the `Observables` at one time, or NaN if `has_failed`. `details` take precedence."""
            observables = task.measure_snapshot(teacher, snapshot)
            if "eps_g" in details:  # It is NaN at times that come from a checkpoint without it.
                sampled = details["eps_g"]
                details = details | {"eps_g": jnp.where(jnp.isnan(sampled), observables.eps_g, sampled)}
            return jax.tree.map(lambda x: jnp.where(has_failed, jnp.nan, x), observables._replace(**details))

        chunk_size = None if task.has_closed_forms else 1
        observables = evaluation.map_over_times(
            task, alphas, measure_time, snapshots, details, has_failed, chunk_size=chunk_size
        )
        return checks.cast_floats(observables, recorded.table.dtype)

    return group.map_runs(measure_run, recorded, details)


@eqx.filter_jit
def _extract_networks(group: RunGroup, runs: Any, eps_g: Any) -> tuple[State, Array]:
    """Return the final students, with NaN weights for runs that failed, and the teachers' weights."""

    def extract_run_networks(experiment: Experiment, _: Array, run: Any, eps_g: Array) -> tuple[State, Array]:
        assert isinstance(group.method, ExplicitMethod)
        student, teacher = group.method.extract_networks(experiment, run)
        weights = jnp.where(jnp.isnan(eps_g[-1]), jnp.nan, student.weights)
        return eqx.tree_at(lambda state: state.weights, student, weights), teacher

    return group.map_runs(extract_run_networks, runs, eps_g)
