"""Conversion of users' arguments to arrays, counts, times and random keys."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .conditions import check_times, require, to_numpy_if_concrete

type Numbers = Any
"""A number, a nested list of numbers, a NumPy or JAX array, or a data frame."""


def as_array(name: str, value: Numbers, dtype: Any = float) -> Array:
    """Return `value` as a JAX array of `dtype`. A concrete value stays concrete, also inside `jit`.

    `name` is the argument's name in error messages.
    """
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, Array) and value.dtype == dtype and not value.weak_type:
        return value
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value, dtype)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers, but its rows differ") from error
    if np.ma.isMaskedArray(value) and value.mask.any():
        raise ValueError(f"{name} must have no missing values, but some are masked")
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        # A data frame with columns of several types converts to an array of Python objects.
        entry_types = set(map(type, array.flat))
        invalid_types = {cls for cls in entry_types if not issubclass(cls, numbers.Real | np.bool_)}
        if invalid_types:
            example = next(entry for entry in array.flat if type(entry) in invalid_types)
            raise TypeError(f"{name} must hold real numbers with none missing, but it holds {example!r}")
    with jax.ensure_compile_time_eval():
        return jax.device_put(array.astype(dtype))


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`. Integral floats such as 1e6 are accepted."""
    number = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and float(number).is_integer() and float(number) >= minimum):
        expected = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return int(number) if isinstance(number, numbers.Integral) else int(float(number))


def as_times(name: str, value: Numbers) -> Float[Array, " times"]:
    """Return one time, or an increasing sequence of non-negative times, as a vector."""
    times = as_array(name, value)
    times = times if times.ndim else times[None]
    require(*check_times(name, to_numpy_if_concrete(times)))
    return times


def as_key(key: Any) -> Array:
    """Return a Threefry key for any JAX key or integer seed, whatever JAX's default generator is."""
    dtype = getattr(key, "dtype", type(key))
    shape = getattr(key, "shape", ())
    is_numeric = isinstance(key, int | np.generic | np.ndarray | Array)
    if isinstance(key, Array) and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        if jax.random.key_impl(key) == "threefry2x32":
            return key
        words = jax.random.bits(key, (2,), jnp.uint32)
    elif is_numeric and jnp.issubdtype(dtype, jnp.integer) and shape == ():
        seed = to_numpy_if_concrete(key)
        words = (seed >> 16 >> 16, seed) if isinstance(seed, Array) else divmod(int(seed) % 2**64, 2**32)
    elif dtype == np.uint32 and shape == (2,):
        words = key
    else:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), or a seed; got {key!r}")
    return jax.random.wrap_key_data(jnp.asarray(words, jnp.uint32), impl="threefry2x32")
