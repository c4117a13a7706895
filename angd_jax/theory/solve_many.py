"""Many solves of one structure, over all devices and cores."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..executor.members import MemberBatch, shard_leading_axis
from ..executor.parallel import Executor
from ..executor.placement import clear_user_mesh, is_small_job, use_device
from ..memory import get_available_bytes
from ..numerics.device_profile import get_device_profile
from ..tasks.base import Observables
from .equations import Equations
from .integrate import BatchedSolve, integrate

_MAX_GROUP_SIZE = 2**24  # In array entries, so larger systems run fewer at a time.


def solve_many(problems: Sequence[Equations], report_finished: Callable[[int], Any]) -> Observables:
    """Solve `problems`, which have one pytree structure, in parallel over all devices and cores.

    Return ε_g and the overlaps as NumPy arrays with the leading axes (problems, times). `report_finished` is
    called with the number of solves that have just finished.
    """
    first = problems[0]
    k, m = first.task.unit_counts
    solve_size = first.traits.size + first.band_count * (k * (k + m)) ** 2
    with use_device(is_small=is_small_job(solve_size, len(problems))), clear_user_mesh():
        max_per_device = min(max(1, _MAX_GROUP_SIZE // solve_size), get_device_profile().max_solves_per_group)
        max_concurrent = max(1, get_available_bytes() // first.peak_bytes)
        executor = Executor.from_limits(len(problems), max_per_device, max_concurrent)
        mesh = executor.mesh
        batch = MemberBatch.from_pytrees(problems, mesh)

        def solve_group(members: np.ndarray) -> Observables:
            """Solve the problems with the indices `members`, and return their stacked curves on the host."""
            solution, _ = integrate(
                BatchedSolve(batch.select(members, mesh), shard_leading_axis(members, mesh), mesh)
            )
            report_finished(len(set(members)))
            return jax.device_get(solution.curve)

        with executor.start_threads() as parallel_map:
            return executor.gather_results(
                parallel_map(solve_group, executor.split_into_groups(executor.local_members))
            )
