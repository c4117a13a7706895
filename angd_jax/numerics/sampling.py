"""Random keys, and the random draws that `jax.random` lacks or computes too slowly for small shapes."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer, Key

from .device_profile import get_device_profile
from .special import evaluate_polynomial
from .threefry import bits, fold_in


class _KeyData(eqx.Module):
    """A typed key array as its uint32 `words` and the PRNG implementation that interprets them."""

    words: Array
    generator: Any = eqx.field(static=True)


def unwrap_keys(tree: Any) -> Any:
    """Return `tree` with each typed key replaced by its raw data, so that NumPy can store every leaf."""

    def unwrap_leaf(x: Any) -> Any:
        is_key = isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return _KeyData(jax.random.key_data(x), jax.random.key_impl(x)) if is_key else x

    return jax.tree.map(unwrap_leaf, tree)


def wrap_keys(tree: Any) -> Any:
    """Return `tree` with its typed PRNG keys rebuilt from the raw data that `unwrap_keys` substituted."""

    def wrap_leaf(x: Any) -> Any:
        return jax.random.wrap_key_data(x.words, impl=x.generator) if isinstance(x, _KeyData) else x

    return jax.tree.map(wrap_leaf, tree, is_leaf=lambda x: isinstance(x, _KeyData))


def use_partitionable_threefry() -> Any:
    """Return a context manager in which Threefry keys give the same bits whatever JAX's global flags are."""
    return jax.threefry_partitionable(True)


def derive_indexed_keys(key: Key[Array, ""], indices: Integer[Array, " keys"]) -> Key[Array, " keys"]:
    """Return one Threefry key for each of `indices`, by adding the index to the data of `key`.

    Threefry is a block cipher, so consecutive keys give independent streams without hashing.
    """
    offsets = jnp.stack([indices >> 30, indices & (2**30 - 1)], -1).astype(jnp.uint32)
    return jax.random.wrap_key_data(jax.random.key_data(key)[None, :] + offsets, impl="threefry2x32")


def derive_stream_keys(keys: Key[Array, " *batch"], stream_index: int) -> Key[Array, " *batch"]:
    """Return keys whose draws are independent of those of `keys` and of any other `stream_index`.

    Streams count down from 2³² − 1, so they do not collide with the counters of `split` and `bits`.
    """
    return fold_in(keys, np.uint32(2**32 - 1 - stream_index))


def mix_bits(words: Array) -> Array:
    """Apply a bijection of uint32 `words` in which each bit affects all the high bits, as in MurmurHash3."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ (words >> shift)) * np.uint32(multiplier)
    return words


def draw_normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, " ..."]:
    """Return standard normals.

    float64 uses the Box–Muller transform, which is twice as fast as `jax.random.normal`. Other dtypes give
    the values of `jax.random.normal(..., mode="low")`.
    """
    if dtype == jnp.float32:
        # JAX's default algorithm: 23 random bits, mapped to (−1, 1).
        uniform = (bits(key, shape, np.uint32) >> 9).astype(dtype) * 2.0**-22 - (1 - 2.0**-24)
        return math.sqrt(2) * lax.erf_inv(uniform)
    if dtype != jnp.float64:
        return jax.random.normal(key, shape, dtype, mode="low")
    count = math.prod(shape)
    # Each word gives two normals. Its high half sets the radius, and its low half the angle.
    words = bits(key, (1, -(-count // 2)), jnp.uint64)
    radius = jnp.sqrt(-2 * _compute_log(((words >> 32).astype(jnp.uint32).astype(dtype) + 0.5) * 2.0**-32))
    # Two angles that differ by π/2, in units of 2π/2³². Integer overflow reduces them modulo 2π.
    phases = words.astype(jnp.uint32) + np.array([[0], [2**30]], np.uint32)
    half_angle = (phases.astype(jnp.int32).astype(dtype) + 0.5) * (math.pi * 2.0**-32)
    sine_coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]
    sine = half_angle * evaluate_polynomial(sine_coefficients, half_angle**2)
    return (radius * (1 - 2 * sine**2)).ravel()[:count].reshape(shape)


def _compute_log(x: Array) -> Array:
    """Return log x for positive float64 `x`. XLA's own logarithm is not vectorised on CPUs."""
    if get_device_profile().has_vectorised_log:
        return jnp.log(x)  # A TPU has no 64-bit bitcasts.
    word = lax.bitcast_convert_type(x, jnp.int64)
    # x = mantissa·2^exponent with the mantissa in [√½, √2), and log(mantissa) = 2 artanh z.
    exponent = (word - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = lax.bitcast_convert_type(word - (exponent << 52), jnp.float64)
    z = (mantissa - 1) / (mantissa + 1)
    series = evaluate_polynomial([2 / (2 * n + 1) for n in range(10)], z * z)
    return exponent.astype(jnp.int32).astype(x.dtype) * math.log(2) + z * series


def draw_chi_squared(keys: Key[Array, " keys"], degrees: Float[Array, " size"]) -> Float[Array, "keys size"]:
    """Return a χ² draw for each of `keys` and each number of `degrees` of freedom (at least 2).

    This is Marsaglia and Tsang's rejection method, with all keys in one vectorised loop. Each draw depends
    only on its own key.
    """
    d = degrees[None, :] / 2 - 1 / 3

    def propose_samples(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Run one round of rejection sampling on (attempt count, samples), keeping accepted samples."""
        attempt, samples = carry  # A negative sample marks an entry with no accepted proposal yet.

        def draw_normal_triples(key: Array) -> Array:
            return draw_normal(fold_in(key, attempt), (3, len(degrees)), degrees.dtype)

        x, first, second = jax.vmap(draw_normal_triples, out_axes=1)(keys)
        y = x / jnp.sqrt(9 * d)
        # first² + second² is exponentially distributed. At y ≤ −1 the logarithm makes the comparison False.
        is_accepted = x**2 + 2 * d * (3 * (jnp.log1p(y) - y) - y**2 * (3 + y)) > -(first**2 + second**2)
        return attempt + 1, jnp.where((samples < 0) & is_accepted, 2 * d * (1 + y) ** 3, samples)

    initial = (jnp.uint32(0), jnp.full((len(keys), len(degrees)), -1, degrees.dtype))
    return lax.while_loop(lambda carry: (carry[1] < 0).any(), propose_samples, initial)[1]


def build_bartlett_factor(
    normals: Float[Array, "size size"], chi_squares: Float[Array, " size"]
) -> Float[Array, "size size"]:
    """Return a lower-triangular A such that A Aᵀ is Wishart with n degrees of freedom and scale matrix I.

    `normals` are standard normal, and `chi_squares` are χ² draws with n, n − 1, … degrees of freedom.
    """
    return jnp.tril(normals, -1) + jnp.diag(jnp.sqrt(chi_squares))
