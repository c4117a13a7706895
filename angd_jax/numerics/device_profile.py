"""Every choice of algorithm that depends on the kind of device, in one table.

A CPU's cost is arithmetic and cache misses. An accelerator's cost, at these sizes, is the number of kernel
launches, and of the loop iterations and branches for which the host must wait.
"""

import math
from typing import Any, NamedTuple

import jax


class DeviceProfile(NamedTuple):
    """Thresholds and switches for one kind of device. They change results only by rounding."""

    is_host: bool
    """Whether the device uses the host's cores and memory, and certainly supports float64."""
    matmul_precision: str
    """The full precision. A CPU always has it, and requesting it there disables XLA's fast kernels."""
    max_unrolled_sum: int
    """Sums of up to this many terms are unrolled, because a reduction would be a separate kernel."""
    max_unrolled_solve: int
    """The largest linear system that is solved by unrolled elimination."""
    max_looped_solve: int
    """The largest linear system that is solved by a compiled loop, and not by LAPACK or cuSOLVER."""
    max_unrolled_factor: int
    """The largest Gram matrix whose triangular factor is computed without a loop."""
    max_looped_cholesky: float
    """The largest Cholesky factor that a compiled loop computes. LAPACK's threads compete with XLA's."""
    max_dense_committee: float
    """Above this K, NGD solves with the Fisher matrix iteratively, and not densely."""
    has_vectorised_log: bool
    """Whether XLA vectorises the float64 logarithm."""
    recomputes_fused_values: bool
    """Whether XLA recomputes random bits in each consumer, unless a barrier makes it store them."""
    merges_products: bool
    """Whether XLA merges products that share an operand, which copies their other operands."""
    unrolls_updates: bool
    """Whether consecutive updates are unrolled into elementwise code, which fuses into few kernels."""
    vmaps_control_flow: bool
    """Whether independent jobs with data-dependent loops run under `vmap`, and not sequentially."""
    min_block_size: int
    """Blocks of updates grow to this size if memory allows, because the host waits once for each."""
    max_group_bytes: float
    """The memory of the runs that one device advances together. On a CPU they must share its cache."""
    max_solves_per_group: int
    """How many solves of a sweep one device is given in one call."""
    max_jacobian_chunk: int
    """How many numbers the optimiser's vmapped passes through a model may hold at once."""
    max_woodbury_rows: tuple[int, int]
    """The optimiser adds at most this many rows to its estimate at once: below 1000 parameters, and above."""


_CPU = DeviceProfile(
    is_host=True,
    matmul_precision="default",
    max_unrolled_sum=0,
    max_unrolled_solve=0,
    max_looped_solve=16,
    max_unrolled_factor=4,
    max_looped_cholesky=math.inf,
    max_dense_committee=9,
    has_vectorised_log=False,
    recomputes_fused_values=True,
    merges_products=False,
    unrolls_updates=False,
    vmaps_control_flow=False,
    min_block_size=1,
    max_group_bytes=16e6,
    max_solves_per_group=16,
    max_jacobian_chunk=2**21,
    max_woodbury_rows=(63, 127),
)
_ACCELERATOR = DeviceProfile(
    is_host=False,
    matmul_precision="highest",
    max_unrolled_sum=12,
    max_unrolled_solve=4,
    max_looped_solve=0,
    max_unrolled_factor=12,
    max_looped_cholesky=4,
    max_dense_committee=math.inf,
    has_vectorised_log=True,
    recomputes_fused_values=False,
    merges_products=True,
    unrolls_updates=True,
    vmaps_control_flow=True,
    min_block_size=128,
    max_group_bytes=math.inf,
    max_solves_per_group=1024,
    max_jacobian_chunk=2**27,
    max_woodbury_rows=(512, 512),
)


def get_device_profile() -> DeviceProfile:
    """Return the thresholds and switches that select algorithms on JAX's current default device."""
    device = get_default_device()
    return _CPU if (device.platform if device else jax.default_backend()) == "cpu" else _ACCELERATOR


def get_default_device() -> Any:
    """Return the device that `jax.default_device` has selected, or None."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device
