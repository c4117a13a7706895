"""The Python side of a simulation: it gives groups of runs to the executor, and saves checkpoints."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .. import memory
from ..executor.chunks import ChunkSizeController, run_in_chunks
from ..executor.members import (
    MemberBatch,
    concatenate_rows,
    count_rows,
    replicate_on_mesh,
    shard_leading_axis,
)
from ..executor.parallel import Executor, ParallelMap
from ..executor.placement import clear_user_mesh
from ..numerics.device_profile import get_device_profile
from ..numerics.sampling import use_partitionable_threefry
from . import engine
from .checkpoints.file import Checkpoint
from .checkpoints.record import Progress
from .engine import RunGroup, RunResult, RunState
from .experiment import Experiment
from .method import AbstractMethod


class _Round(NamedTuple):
    """The groups that run at one time. They share one `step`, so that a checkpoint can hold them."""

    states: Sequence[RunState]
    step: int


class Driver:
    """Simulates `runs` runs of each of the `experiments`, which share one structure, in groups that fit.

    A member is one run of one experiment, with the index experiment·`runs` + run. A group is the members that
    one compiled call advances, and a round is the groups that run concurrently.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        method: AbstractMethod,
        key: Array,
        runs: int,
        alphas: np.ndarray,
        keep_state: bool = False,
    ) -> None:
        self.method = method
        self.runs = runs
        self.alphas = alphas
        self.keep_state = keep_state
        run_count = len(experiments) * runs
        run_bytes = _check_job_memory(experiments[0], method, run_count, len(alphas), keep_state)
        max_fitting = max(1, memory.get_available_bytes() // (2 * run_bytes)) if run_count > 1 else 1
        profile = get_device_profile()
        max_per_device = max(1, int(min(max_fitting, profile.max_group_bytes / run_bytes)))
        # CPU devices share one memory.
        self.executor = Executor.from_limits(
            run_count, max_per_device, max_fitting if profile.is_host else None
        )
        recorded_steps = np.rint(alphas * method.n).astype(int)
        self.end_step = int(recorded_steps[-1])
        self.experiments = MemberBatch.from_pytrees(experiments, self.executor.mesh)
        self.key, self.recorded_steps = replicate_on_mesh((key, recorded_steps), self.executor.mesh)
        self.chunk_controller = ChunkSizeController()
        self.device = jax.default_device.value

    @property
    def update_count(self) -> int:
        """The total number of updates on this host."""
        return len(self.executor.local_members) * self.end_step

    def run(self, bar: Any, checkpoint: Checkpoint | None = None) -> RunResult:
        """Return all the runs as NumPy arrays, experiment by experiment, and report updates to the `bar`."""
        executor = self.executor
        with (
            use_partitionable_threefry(),
            clear_user_mesh(),
            jax.default_device(self.device),
            jax.default_matmul_precision(get_device_profile().matmul_precision),
            executor.start_threads() as parallel_map,
        ):
            progress = checkpoint.load(self._create_template) if checkpoint else Progress()
            finished_count = count_rows(progress.finished)
            results = [] if progress.finished is None else [progress.finished]
            bar.update(finished_count * self.end_step + count_rows(progress.running) * progress.step)
            while finished_count < len(executor.local_members):
                round_size = count_rows(progress.running) or executor.group_size * executor.thread_count
                members = executor.local_members[finished_count : finished_count + round_size]
                results.append(self._run_round(members, progress, parallel_map, bar, checkpoint, results))
                finished_count += len(members)
                progress = Progress()
                if checkpoint and (checkpoint.is_save_due or finished_count == len(executor.local_members)):
                    with checkpoint.measure_save_duration():
                        checkpoint.save(Progress(concatenate_rows(results)))
        return executor.gather_results(results)

    def create_group(self, members: np.ndarray) -> RunGroup:
        """Return the group of the runs with these indices in the whole job."""
        mesh = self.executor.mesh
        run_indices = shard_leading_axis((members % self.runs).astype(np.uint32), mesh)
        experiments = self.experiments.select(members // self.runs, mesh)
        return RunGroup(self.method, mesh, experiments, run_indices, self.key, self.recorded_steps)

    def _run_round(
        self,
        members: np.ndarray,
        progress: Progress,
        parallel_map: ParallelMap,
        bar: Any,
        checkpoint: Checkpoint | None,
        earlier_results: list[RunResult],
    ) -> RunResult:
        """Run `members` to the end, from the start or from any running states in `progress`."""
        block_size = self.method.block_size
        groups = [self.create_group(part) for part in self.executor.split_into_groups(members)]
        if progress.running is None:
            states = parallel_map(lambda group: jax.block_until_ready(engine.start_runs(group)), groups)
        else:
            states = shard_leading_axis(self.executor.split_into_groups(progress.running), self.executor.mesh)

        def count_remaining_blocks(current: _Round) -> int:
            is_finished = current.step >= self.end_step
            return 0 if is_finished else -(-self.end_step // block_size) - current.step // block_size

        def advance_round(current: _Round, block_count: int) -> _Round:
            """Advance every group by `block_count` blocks of updates, and update the progress bar."""
            end = min((current.step // block_size + block_count) * block_size, self.end_step)
            advance_group = functools.partial(_advance_group, np.array([current.step, end]))
            states, have_diverged = zip(*parallel_map(advance_group, groups, current.states), strict=True)
            end = self.end_step if all(have_diverged) else end
            bar.update(len(members) * (end - current.step))
            return _Round(states, end)

        def save_if_due(current: _Round) -> None:
            """Save the finished and the running members, if a checkpoint is due during the round."""
            if checkpoint and checkpoint.is_save_due and current.step < self.end_step:
                with checkpoint.measure_save_duration():
                    finished = concatenate_rows(earlier_results) if earlier_results else None
                    checkpoint.save(
                        Progress(finished, concatenate_rows(current.states, len(members)), current.step)
                    )

        initial = _Round(states, progress.step)
        final = run_in_chunks(
            initial, advance_round, count_remaining_blocks, self.chunk_controller, save_if_due
        )
        return concatenate_rows(parallel_map(self._finish_group, groups, final.states), len(members))

    def _finish_group(self, group: RunGroup, states: RunState) -> RunResult:
        """Return the results of the `group`, from its final `states`, as NumPy arrays."""
        return jax.device_get(engine.finish_runs(group, states, self.alphas, self.keep_state))

    def _create_template(self, finished_count: int, running_count: int) -> Progress:
        """Return a `Progress` with those numbers of runs before any update, for a checkpoint to fill in."""
        members = self.executor.local_members
        members = members[finished_count : finished_count + running_count] if running_count else members[:1]
        groups = [self.create_group(part) for part in self.executor.split_into_groups(members)]
        states = [engine.start_runs(group) for group in groups]
        first = self._finish_group(groups[0], states[0]) if finished_count else None
        finished = jax.tree.map(lambda x: np.broadcast_to(x[0], (finished_count, *x.shape[1:])), first)
        return Progress(finished, concatenate_rows(states, len(members)) if running_count else None)


def _advance_group(step_range: np.ndarray, group: RunGroup, states: RunState) -> tuple[RunState, bool]:
    """Apply the updates in `step_range`, wait for them, and also return whether every run has diverged."""
    states, has_diverged = engine.advance_runs((group, step_range), states)
    return states, bool(np.asarray(has_diverged).all())


def _check_job_memory(
    experiment: Experiment, method: AbstractMethod, run_count: int, time_count: int, keep_state: bool
) -> int:
    """Return the bytes that one run in progress needs. Raise if it, or all the results, would not fit."""
    k, m = experiment.task.unit_counts
    item_bytes = experiment.student.dtype.itemsize
    recorded_size = time_count * experiment.task.observable_count
    run_bytes = item_bytes * (method.estimate_run_size(experiment) + recorded_size)
    description = f"one run at n = {method.n} and batch = {experiment.task.inputs.batch}"
    memory.check_available_memory(run_bytes, description, "lower them")
    result_size = recorded_size + keep_state * (3 * (k + m) * method.n + experiment.traits.memory // 4)
    # The results exist twice while they are concatenated.
    memory.check_available_memory(
        2 * item_bytes * run_count * result_size,
        f"the results of {run_count} runs",
        "lower runs, or keep less of each",
    )
    return run_bytes
