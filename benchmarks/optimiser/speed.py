"""The cost of one jitted step of the optimiser, the model's gradient included."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tests.oracles import optimiser_problems as problems

from ..timing import Row, measure_matmul_flops, time_call

# The layer sizes, the batch size and the dtype.
_CASES = [
    ((48, 40, 1), 32, np.float64),
    ((48, 40, 1), 32, np.float32),
    ((48, 40, 1), 256, np.float64),
    ((4, 10, 1), 1, np.float64),
    ((4, 10, 1), 32, np.float64),
    ((10, 16, 1), 32, np.float64),
    ((10, 16, 1), 1000, np.float64),
    ((10, 16, 1), 20_000, np.float64),
]
_MEASUREMENT_SECONDS = 1.5


def _measure_step(layer_sizes: tuple[int, ...], batch_size: int, dtype: Any) -> Row:
    """Time a step on an idle machine, and again beside a process that keeps one core busy."""
    optimiser = problems.ANGD_BY_LOSS["squared"](0.1, 0.1)
    params = problems.initialise_layers(0, layer_sizes, dtype)
    inputs = np.random.default_rng(0).normal(size=(batch_size, layer_sizes[0])).astype(dtype)
    carry = jax.device_put((params, optimiser.init(params)))
    data = jax.device_put((inputs, np.sin(inputs[:, :1])))
    take_step = jax.jit(functools.partial(problems.take_step, optimiser, problems.apply_network, "squared"))
    cold_seconds, compiled_step = time_call(lambda: take_step.lower(carry, *data).compile())

    def measure_mean_seconds() -> float:
        """Return the mean time of consecutive steps, without the first third, which is a warm-up."""
        nonlocal carry
        step_seconds: list[float] = []
        while sum(step_seconds) < _MEASUREMENT_SECONDS:
            seconds, carry = time_call(functools.partial(compiled_step, carry, *data))
            step_seconds.append(seconds)
        return float(np.mean(step_seconds[len(step_seconds) // 3 :]))

    idle_seconds = measure_mean_seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            contended_seconds = measure_mean_seconds()
        finally:
            busy_process.kill()
    parameter_count = sum(x.size for x in jax.tree.leaves(params))
    our_flops = 4 * parameter_count**2 * batch_size / idle_seconds
    return {
        "parameters": parameter_count,
        "batch": batch_size,
        "dtype": dtype.__name__,
        "cold s": cold_seconds,
        "ms": 1e3 * idle_seconds,
        "% of matmul rate": 100 * our_flops / measure_matmul_flops(dtype),
        "working MB": compiled_step.memory_analysis().temp_size_in_bytes / 1e6,
        "slowdown beside a busy process": contended_seconds / idle_seconds,
    }


def benchmark_optimiser_steps(short: bool) -> Iterator[Row]:
    for case in _CASES[::4] if short else _CASES:
        yield _measure_step(*case)
