"""The memory that is available to a job, and the refusal of jobs that need more."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from .executor.placement import list_local_devices

_MAX_UNCHECKED_BYTES = 2**24
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")

# By the directory of each cgroup version: the limit, the usage, and the reclaimable caches within the usage.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def get_available_bytes() -> int:
    """Return the free memory of one device. CPU devices share the host's memory, and the limits on it."""
    stats = list_local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    limits = [*_list_process_limits(), *_list_cgroup_limits()] if psutil.LINUX else []
    return max(0, min([psutil.virtual_memory().available, *limits]))


def check_available_memory(required_bytes: float, description: str, advice: str) -> None:
    """Raise a ValueError, with the job's `description` and the `advice`, if it needs more than is free."""
    if required_bytes > _MAX_UNCHECKED_BYTES and required_bytes > (available := get_available_bytes()):
        sizes = f"{required_bytes / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB is free"
        raise ValueError(f"{description} would need {sizes}; {advice}")


def _list_process_limits() -> Iterator[int]:
    """Yield the bytes that remain under each of the process's resource limits."""
    process = psutil.Process()
    for resource, usage_name in ((psutil.RLIMIT_DATA, "data"), (psutil.RLIMIT_AS, "vms")):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - getattr(process.memory_info(), usage_name)


def _list_cgroup_limits() -> Iterator[int]:
    """Yield the bytes that remain in the process's cgroup and its ancestors, as in Docker or Slurm."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_names = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for directory in (_CGROUPS / controller / part for part in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # The group is not visible, or has no limit.
                unused = int((directory / limit_file).read_text()) - int((directory / usage_file).read_text())
                stat = directory / "memory.stat"
                counts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                yield unused + sum(int(counts.get(name, 0)) for name in cache_names)
