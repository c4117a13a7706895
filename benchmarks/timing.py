"""Measurement of a call's wall-clock time and peak memory."""

import ctypes
import functools
import operator
import platform
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil

type Row = dict[str, Any]
"""One row of a table, by column name."""

_MAX_WARM_CALLS = 50
_MATMUL_SIZE = 2000
_MEMORY_SAMPLE_SECONDS = 0.002


class Timing(NamedTuple):
    """The seconds of the first call and of the fastest later call, and the first call's result."""

    cold: float
    warm: float
    result: Any


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds until the result of `call()` is ready, and that result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start_time, result


def time_repeated_calls(call: Callable[[], Any], budget_seconds: float = 1.0) -> Timing:
    """Time a first call, then warm calls until they have taken `budget_seconds`, but at least two."""
    time.sleep(0.15)  # OpenBLAS's threads busy-wait after a baseline, and would slow the next call.
    cold_seconds, result = time_call(call)
    warm_seconds = [time_call(call)[0], time_call(call)[0]]
    while sum(warm_seconds) < budget_seconds and len(warm_seconds) < _MAX_WARM_CALLS:
        warm_seconds.append(time_call(call)[0])
    return Timing(cold_seconds, min(warm_seconds), result)


def measure_matmul_flops(dtype: Any = np.float64) -> float:
    """Return the higher of JAX's and NumPy's flops per second in products of large square matrices."""
    matrices = [xp.ones((_MATMUL_SIZE, _MATMUL_SIZE), dtype) for xp in (jnp, np)]
    seconds = min(time_repeated_calls(functools.partial(operator.matmul, x, x)).warm for x in matrices)
    return 2 * _MATMUL_SIZE**3 / seconds


def measure_peak_megabytes(call: Callable[[], Any]) -> float:
    """Return the peak rise in memory use during `call()`: the device's if reported, else the process's."""
    device = jax.local_devices()[0]
    process = psutil.Process()
    finished = threading.Event()

    def get_bytes_in_use() -> int:
        return (device.memory_stats() or {}).get("bytes_in_use") or process.memory_info().rss

    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call would reuse freed memory without raising RSS.
    samples = [get_bytes_in_use()]

    def sample_memory() -> None:
        while not finished.wait(_MEMORY_SAMPLE_SECONDS):
            samples.append(get_bytes_in_use())

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        jax.block_until_ready(call())
    finally:
        finished.set()
        sampler.join()
    return (max(samples) - samples[0]) / 1e6
