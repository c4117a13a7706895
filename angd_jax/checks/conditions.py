"""Conditions on values that may be concrete or traced.

A `check_…` function returns conditions. `require` raises for a concrete one that is false. Traced ones cannot
raise, so `combine_conditions` turns them into a flag with which the caller makes its result NaN.
"""

import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jaxtyping import Bool

type Condition = tuple[Any, str]
"""A truth value, which may be traced, and the error message for when it is false."""

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


def is_traced(tree: Any) -> bool:
    """Return True if any leaf of `tree` is a JAX tracer."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def is_inside_jit() -> bool:
    """Return True during `jax.jit` tracing, detected by whether a new constant is a tracer."""
    return is_traced(jnp.zeros(()))


def to_numpy_if_concrete(value: Any) -> Any:
    """Return a JAX array as NumPy if its value is available, as under plain `grad`. Never differentiable."""
    if isinstance(value, Tracer):
        value = jax.lax.stop_gradient(value)
    return np.asarray(value) if isinstance(value, Array) and not isinstance(value, Tracer) else value


def get_namespace(*arrays: Any) -> Any:
    """Return `jax.numpy` if any of `arrays` is traced, and otherwise NumPy, which has less overhead."""
    return jnp if any(isinstance(array, Tracer) for array in arrays) else np


def require(*conditions: Condition) -> None:
    """Raise a ValueError for the first (truth value, message) pair whose value is concrete and false."""
    for is_satisfied, message in conditions:
        if not isinstance(is_satisfied, Tracer) and not is_satisfied:
            raise ValueError(message)


def combine_conditions(conditions: Iterable[Condition]) -> Bool[Array, ""]:
    """Return whether all (truth value, message) pairs are true. It tests traced ones too."""
    return functools.reduce(jnp.logical_and, [value for value, _ in conditions], jnp.array(True))


def warn_caller(message: str) -> None:
    """Issue a RuntimeWarning at the user's line, since Python shows each warning once for each line."""
    warnings.warn(message, RuntimeWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def require_choice(name: str, value: Any, *choices: Any) -> None:
    """Raise a ValueError unless the string or boolean `value` is one of `choices`."""
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def require_type(name: str, value: Any, expected_type: type, example: str) -> None:
    """Raise a TypeError, which suggests `example`, unless `value` is an instance of `expected_type`."""
    if not isinstance(value, expected_type):
        raise TypeError(f"{name} must be an instance such as {example}, got {value!r}")


def require_shape(name: str, array: Any, *shape: int | str) -> None:
    """Raise a ValueError unless `array` has `shape`, in which a string matches any positive size."""
    is_match = array.ndim == len(shape) and all(
        actual > 0 if isinstance(size, str) else actual == size
        for actual, size in zip(array.shape, shape, strict=True)
    )
    if not is_match:
        expected = f"have shape {shape}".replace("'", "") if shape else "be a single number"
        raise ValueError(f"{name} must {expected}, but its shape is {array.shape}")


def require_x64(function_name: str) -> None:
    """Raise a RuntimeError if JAX's x64 mode is off."""
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise RuntimeError(
            f"{function_name} needs float64, because ε_g is a small difference of numbers near 1, but JAX's "
            "x64 mode is off. Unset JAX_ENABLE_X64, or set it to 1."
        )


def check_finite(name: str, array: Any) -> Condition:
    """Return whether `array` has no NaN or infinity, and the error message for when it has."""
    # A finite sum proves it in one fast pass, but a sum of finite numbers can overflow.
    with np.errstate(all="ignore"):
        has_finite_sum = isinstance(array, np.ndarray) and np.isfinite(np.einsum("i->", array.ravel()))
    is_finite = has_finite_sum or get_namespace(array).isfinite(array).all()
    return is_finite, f"{name} must be finite, but it holds NaN or infinity"


def check_range(
    name: str, value: Any, low: float, high: float = np.inf, *, strict: bool = False
) -> Condition:
    """Return whether the scalar `value` is finite and in [low, high], and the error message if it is not.

    With `strict`, the range is (low, high].
    """
    require_shape(name, value)
    is_in_range = (value > low if strict else value >= low) & (value <= high) & (value < np.inf)
    expected = f"in [{low}, {high}]" if high < np.inf else "positive" if strict else "non-negative"
    return is_in_range, f"{name} must be finite and {expected}, got {value}"


def check_symmetric(name: str, matrix: Any) -> Condition:
    """Return whether `matrix` is symmetric in its first two axes, within 1e-6, and an error message."""
    return abs(matrix - matrix.swapaxes(0, 1)).max() <= 1e-6 * abs(matrix).max(), f"{name} must be symmetric"


def check_positive_definite(name: str, matrix: Any) -> Condition:
    """Return whether a NumPy `matrix` is positive definite, and an error message. A traced one passes."""
    message = f"{name} must be positive definite"
    try:
        if isinstance(matrix, np.ndarray):
            np.linalg.cholesky(matrix.astype(float))
    except np.linalg.LinAlgError:
        return False, message
    return True, message


def check_times(name: str, times: Any) -> Iterator[Condition]:
    """Yield (truth value, error message) pairs for a finite, non-negative and sorted vector `times`."""
    require_shape(name, times, "times")
    yield check_finite(name, times)
    yield (times >= 0).all(), f"{name} must not be negative: learning starts at α = 0"
    yield (times[1:] >= times[:-1]).all(), f"{name} must be sorted in increasing order"
