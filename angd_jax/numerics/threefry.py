"""JAX's Threefry-2x32 generator with its rounds unrolled, giving identical bits.

On a CPU, JAX lowers each call to a loop over arrays, which is slower to compile and to run. The public
functions have the names of those in `jax.random` that they replace.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Key, UInt32

from .device_profile import get_device_profile

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_SCHEDULE_PARITY = np.uint32(0x1BD11BDA)


def bits(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return `jax.random.bits(key, shape, dtype)`, for uint32 or uint64, but faster on a CPU."""
    if jax.random.key_impl(key) != "threefry2x32" or key.shape:  # A user may pass any key to `draw`.
        return jax.random.bits(key, shape, dtype)
    x, y = _encrypt_counters(jax.random.key_data(key), lax.iota(np.uint32, math.prod(shape)).reshape(shape))
    return _materialize_on_cpu(x ^ y if dtype == np.uint32 else x.astype(dtype) << 32 | y.astype(dtype))


def fold_in(keys: Array, data: ArrayLike) -> Key[Array, " ..."]:
    """Return `jax.random.fold_in` of Threefry `keys` and integer `data`, broadcast against each other.

    The rounds are unrolled, which is faster on a CPU than JAX's loop.
    """
    words = _encrypt_counters(jax.random.key_data(keys), jnp.asarray(data).astype(np.uint32))
    return jax.random.wrap_key_data(_materialize_on_cpu(jnp.stack(words, -1)), impl="threefry2x32")


def split(key: Array, count: int = 2) -> Key[Array, " count"]:
    """Return `jax.random.split(key, count)` for one Threefry key, but faster on a CPU."""
    return fold_in(key, np.arange(count))


@jax.jit
def _encrypt_counters(
    key_data: UInt32[Array, "... 2"], counters: UInt32[Array, " ..."]
) -> tuple[UInt32[Array, " ..."], UInt32[Array, " ..."]]:
    """Return the two words of the Threefry encryption of each block (0, counter): 5 groups of 4 rounds."""
    rank = max(key_data.ndim - 1, counters.ndim)
    first, second = (lax.broadcast_to_rank(key_data[..., i], rank) for i in (0, 1))
    key_schedule = (first, second, first ^ second ^ _KEY_SCHEDULE_PARITY)
    x = first
    y = lax.broadcast_to_rank(counters, first.ndim) + second
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x = x + key_schedule[group % 3]
        y = y + (key_schedule[(group + 1) % 3] + group)
    return x, y


def _materialize_on_cpu(words: Array) -> Array:
    """Return `words` behind a barrier, without which XLA's CPU kernels recompute them for each use."""
    return lax.optimization_barrier(words) if get_device_profile().recomputes_fused_values else words
