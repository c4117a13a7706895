"""The choice of the device on which a job runs."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ..checks import is_inside_jit, is_traced
from ..numerics.device_profile import get_default_device

# A core processes this many numbers in about the time that an accelerator spends launching kernels.
_SMALL_JOB_NUMBERS_PER_CORE = 600_000

# The device that the user selected for the outermost job, or None. It is unset outside any job.
_requested_device: contextvars.ContextVar[Any] = contextvars.ContextVar("requested_device")


@contextlib.contextmanager
def use_device(*arguments: Any, is_small: bool) -> Iterator[None]:
    """Run on the device to which `arguments` are committed, or else the one that `jax.default_device` names.

    Without either, a job that `is_small` runs on the CPU, and any other on JAX's default device. Inside a
    user's `jit`, the device of their program decides. A nested call keeps the outermost call's selection and
    ignores its own `arguments`. The context also enables standard dtype promotion.
    """
    device = _requested_device.get(_find_committed_device(arguments) or get_default_device())
    token = _requested_device.set(device)
    try:
        default = device or (_get_small_job_device() if is_small else None)
        with jax.default_device(default), use_standard_promotion():
            yield
    finally:
        _requested_device.reset(token)


def run_as_small_job[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to run on the CPU, unless the user or the arguments select a device.

    It runs under `use_device(is_small=True)`, so its large parts may select a device again.
    """

    @functools.wraps(function)
    def call_on_device(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with use_device(arguments, options, is_small=True):
            return function(*arguments, **options)

    return call_on_device


def is_small_job(numbers_per_member: int, member_count: int = 1) -> bool:
    """Return True if the CPU is faster than an accelerator for `member_count` runs or solves.

    Each has about `numbers_per_member` array entries.
    """
    return -(-member_count // count_cores()) * numbers_per_member < _SMALL_JOB_NUMBERS_PER_CORE


def use_standard_promotion() -> Any:
    """Return a context, or a decorator, in which integers and booleans may be combined with floats."""
    return jax.numpy_dtype_promotion("standard")


def clear_user_mesh() -> Any:
    """Return a context without the mesh of the user's `jax.set_mesh`, for jobs that build their own."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def list_local_devices() -> list[Any]:
    """Return the devices that the current job may use: the selected one, or else all on this host."""
    device = get_default_device()
    return [device] if device else jax.local_devices()


def get_host_device() -> Any:
    """Return the CPU device, or None if JAX_PLATFORMS excludes it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _get_small_job_device() -> Any:
    """Return the CPU device, for a job too small for an accelerator, or None to keep JAX's default."""
    return None if jax.default_backend() == "cpu" or is_inside_jit() else get_host_device()


def _find_committed_device(tree: Any) -> Any:
    """Return the device of the first array in `tree` that is committed to a single one, or None."""
    # JAX would sort a mapping's keys, and a sweep's labels may be of types that cannot be compared.
    for leaf in jax.tree.leaves(tree, lambda node: isinstance(node, Mapping)):
        if isinstance(leaf, Mapping) and (device := _find_committed_device(list(leaf.values()))):
            return device
        if isinstance(leaf, jax.Array) and not is_traced(leaf) and leaf.committed:
            device, *others = leaf.devices()
            if not others:
                return device
    return None
