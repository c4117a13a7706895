"""Distribution of a job's independent members, which are runs or solves, over cores, devices and hosts."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jaxtyping import Int

from ..numerics.device_profile import get_device_profile
from .chunks import cancellation_event
from .members import MEMBER_AXIS, concatenate_rows, count_rows, pad_rows
from .placement import count_cores, list_local_devices

type ParallelMap = Callable[..., list[Any]]
"""Like the built-in `map`, but eager and on several threads."""

# JAX keeps these settings for each thread.
_THREAD_LOCAL_SETTINGS = (
    "enable_x64",
    "default_device",
    "default_matmul_precision",
    "threefry_partitionable",
    "numpy_rank_promotion",
    "numpy_dtype_promotion",
    "debug_nans",
    "debug_infs",
)


class Executor(NamedTuple):
    """Runs this host's share of a job in groups of equal size, so that one compiled program serves them all.

    Each group is sharded over the `mesh`. A compiled loop of small operations uses one core but releases the
    GIL, so on a CPU several threads each run a group.

    A member is one independent run or solve of the job.
    """

    member_count: int
    """The number of members on all hosts."""
    local_members: Int[np.ndarray, " members"]
    """The indices of this host's members."""
    mesh: Mesh
    group_size: int
    thread_count: int

    @classmethod
    def from_limits(cls, member_count: int, max_per_device: int, max_concurrent: int | None = None) -> Self:
        """Choose the groups that share the members evenly among devices or cores, with least padding.

        Args:
            member_count: The number of members on all hosts.
            max_per_device: The most members of one group on one device.
            max_concurrent: The most members that fit in this host's memory at once, if they share it.
        """
        host_count = jax.process_count()
        # All hosts' shares have one length, so the last member may repeat.
        shares = pad_rows(np.arange(member_count), -(-member_count // host_count) * host_count)
        members = shares.reshape(host_count, -1)[jax.process_index()]
        concurrent = min(len(members), max_concurrent or member_count)
        mesh = Mesh(np.array(list_local_devices()[:concurrent]), (MEMBER_AXIS,))
        uses_threads = get_device_profile().is_host and mesh.size == 1
        thread_count = min(count_cores(), concurrent) if uses_threads else 1
        worker_count = thread_count * mesh.size
        is_memory_limited = concurrent < len(members)
        per_worker = min(max_per_device, concurrent // worker_count if is_memory_limited else concurrent)
        round_count = -(-len(members) // (per_worker * worker_count))
        group_size = -(-len(members) // (round_count * worker_count)) * mesh.size
        return cls(member_count, members, mesh, group_size, thread_count)

    def split_into_groups(self, rows: Any) -> list[Any]:
        """Split a pytree with one row for each member into groups. The last group is padded."""
        size = self.group_size
        return [
            jax.tree.map(lambda x, first=first: pad_rows(x[first : first + size], size), rows)
            for first in range(0, count_rows(rows), size)
        ]

    def gather_results(self, group_results: Sequence[Any]) -> Any:
        """Return the results of all hosts' members as NumPy arrays, from those of this host's groups."""
        local_results = concatenate_rows(group_results, len(self.local_members))
        if jax.process_count() == 1:
            return local_results
        all_results = multihost_utils.process_allgather(local_results, tiled=True)
        return concatenate_rows([all_results], self.member_count)

    @contextlib.contextmanager
    def start_threads(self) -> Iterator[ParallelMap]:
        """Yield a `ParallelMap` whose workers have the caller's JAX settings, and stop when the caller does.

        The mapped function must wait for its own work on the device.
        """
        config = jax.config.values
        settings = {name: config[f"jax_{name}"] for name in _THREAD_LOCAL_SETTINGS}
        # Without jit the work holds the GIL, and only the caller's thread can be interrupted or debugged.
        is_serial = self.thread_count == 1 or config["jax_disable_jit"]
        is_cancelled = threading.Event()

        def map_in_parallel(function: Callable[..., Any], *iterables: Any) -> list[Any]:
            """Return `list(map(function, *iterables))`, computed on the thread pool unless `is_serial`."""

            def call_in_worker(*arguments: Any) -> Any:
                """Call `function` with the calling thread's JAX settings and the cancellation event."""
                cancellation_event.set(is_cancelled)
                with contextlib.ExitStack() as stack:
                    for name, value in settings.items():
                        stack.enter_context(getattr(jax, name)(value))
                    return function(*arguments)

            if is_serial:
                return list(map(function, *iterables, strict=True))
            return list(pool.map(call_in_worker, *iterables))

        with ThreadPoolExecutor(self.thread_count) as pool:
            try:
                yield map_in_parallel
            finally:
                is_cancelled.set()
