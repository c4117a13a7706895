"""Hermite series of functions of a standard normal variable z, computed from their values on a grid.

With the orthonormal polynomials h_n, f(z) = Σ a_n h_n(z) and a_n = ⟨f(z) h_n(z)⟩.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .linalg import library_matmul

# Mehler's series has two terms fewer, because a second derivative shifts the coefficients by two orders.
COEFFICIENT_COUNT = 66
_SERIES_LENGTH = COEFFICIENT_COUNT - 2
_GRID_SPACING = 0.08
_GRID_SIZE = 256
GRID_POINTS = _GRID_SPACING * (np.arange(_GRID_SIZE) - (_GRID_SIZE - 1) / 2)
GRID_WEIGHTS = _GRID_SPACING * np.exp(-(GRID_POINTS**2) / 2) / math.sqrt(2 * math.pi)


def evaluate_polynomials(points: Float[np.ndarray, " *batch"]) -> Float[np.ndarray, "*batch orders"]:
    """Return the orthonormal Hermite polynomials h_n(`points`) for n < `COEFFICIENT_COUNT`."""
    rows = [np.ones_like(points), points]
    for n in range(1, COEFFICIENT_COUNT - 1):
        rows.append((points * rows[n] - math.sqrt(n) * rows[n - 1]) / math.sqrt(n + 1))
    return np.stack(rows, -1)


@functools.cache
def _build_projection_matrix() -> Float[np.ndarray, "grid orders"]:
    """Return the matrix that maps f(`GRID_POINTS`) to the Hermite coefficients ⟨f(z) h_n(z)⟩."""
    return GRID_WEIGHTS[:, None] * evaluate_polynomials(GRID_POINTS)


def compute_coefficients(values: Float[Array, "*batch grid"]) -> Float[Array, "*batch orders"]:
    """Return the Hermite coefficients of the functions that have these `values` at `GRID_POINTS`."""
    return library_matmul(values, _build_projection_matrix().astype(values.dtype))


def compute_powers(x: Float[Array, " *batch"]) -> Float[Array, "*batch terms"]:
    """Return x⁰, x¹, … along a new last axis, one for each term of Mehler's series in a correlation x.

    xⁿ is computed as exp(⌊n/4⌋ log x⁴) times x and x² as needed, which is also valid for negative x.
    """
    x = x[..., None]
    n = np.arange(_SERIES_LENGTH)
    result = jnp.exp(jnp.log(x**4 + jnp.finfo(x.dtype).tiny ** 0.25) * align_to_last_axis(n // 4, x))
    result = result * jnp.where(align_to_last_axis(n & 1, x) > 0, x, 1)
    return result * jnp.where(align_to_last_axis(n & 2, x) > 0, x * x, 1)


def compute_mehler_terms(
    first: Float[Array, "*#batch orders"],
    second: Float[Array, "*#batch orders"],
    derivative_orders: tuple[int, int],
) -> Float[Array, "*batch terms"]:
    """Return c_n in Mehler's series ⟨f⁽ⁱ⁾(u) g⁽ʲ⁾(v)⟩ = Σ c_n ρⁿ, for standard normals with correlation ρ.

    Args:
        first: The Hermite coefficients of f.
        second: The Hermite coefficients of g.
        derivative_orders: (i, j), each at most 2.
    """
    n = np.arange(_SERIES_LENGTH)
    # h_n′ = √n h_(n−1), so each derivative shifts the coefficients by one order and scales them.
    factors = (n + j + 1 for order in derivative_orders for j in range(order))
    scale = np.sqrt(math.prod(factors, start=np.ones(len(n))))
    u, v = (x[..., j : j + len(n)] for x, j in zip((first, second), derivative_orders, strict=True))
    return u * v * align_to_last_axis(scale, u)


def align_to_last_axis(vector: np.ndarray, reference: Array) -> Array:
    """Return `vector` with the dtype and rank of `reference`, so that it broadcasts along the last axis."""
    return lax.broadcast_to_rank(vector.astype(reference.dtype), reference.ndim)
