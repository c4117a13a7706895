"""Elementary functions that stay finite, with their derivatives, at the boundary of their domain."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float


def safe_sqrt(x: ArrayLike, threshold: float = 0.0) -> Array:
    """Return √x, with a value and a derivative of zero where `x` ≤ `threshold`."""
    is_in_domain = jnp.greater(x, threshold)
    return jnp.where(is_in_domain, jnp.sqrt(jnp.where(is_in_domain, x, 1)), 0)


def evaluate_polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Return Σ coefficients[n] xⁿ by Estrin's scheme, whose dependency chains are shorter than Horner's."""
    if len(coefficients) == 1:
        return jnp.asarray(coefficients[0])
    pairs = itertools.zip_longest(coefficients[::2], coefficients[1::2])
    return evaluate_polynomial([even if odd is None else even + odd * x for even, odd in pairs], x * x)


@functools.cache
def _compute_arcsin_coefficients() -> list[float]:
    """Return the coefficients of P such that arcsin x = x + x³ P(x²), to rounding error, for |x| ≤ ½.

    P is the Taylor series, shortened by Chebyshev economisation.
    """
    taylor = np.polynomial.Polynomial([math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(1, 30)])
    economized = taylor.convert(domain=[0, 0.25], kind=np.polynomial.Chebyshev).truncate(13)
    return economized.convert(kind=np.polynomial.Polynomial).coef.tolist()


@jax.custom_jvp
@jax.jit
def arcsin(x: Array) -> Array:
    """Return the arcsine of `x` clipped to [−1, 1], with a zero derivative where |x| ≥ 1.

    XLA's own arcsine is not vectorised on CPUs, and is ten times slower.
    """
    magnitude = jnp.abs(x)
    # Larger arguments use arcsin |x| = π/2 − 2 arcsin √((1 − |x|)/2).
    is_small = magnitude <= 0.5
    square = jnp.where(is_small, x * x, jnp.maximum(1 - magnitude, 0) / 2)
    root = jnp.where(is_small, magnitude, jnp.sqrt(square))
    angle = root + root * square * evaluate_polynomial(_compute_arcsin_coefficients(), square)
    angle = jnp.where(is_small, angle, math.pi / 2 - 2 * angle)
    return jnp.where(x < 0, -angle, angle)


@arcsin.defjvp
def _arcsin_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Return arcsin x and its tangent dx/√(1 − x²), which is set to zero where |x| ≥ 1."""
    (x,) = primals
    (dx,) = tangents
    is_in_domain = jnp.abs(x) < 1
    return arcsin(x), dx * jnp.where(is_in_domain, 1 / jnp.sqrt(jnp.where(is_in_domain, 1 - x * x, 1)), 0)


def build_legendre_rule(node_count: int) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Return the Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


def add_compensated(total: Array, residual: Array, increment: Array) -> tuple[Array, Array]:
    """Return `total` + `increment` and its rounding error, by Kahan summation.

    `residual` is the rounding error that the previous call returned.
    """
    increment = increment + residual
    new_total = total + increment
    return new_total, increment - (new_total - total)


def compute_infinite_slope(argument: Array, is_singular: Array) -> Array:
    """Return zero, with the derivative 1e30 in `argument` where `is_singular`, as a square root has at 0.

    Infinity itself would turn the derivatives in all other directions into NaN.
    """
    return (argument - lax.stop_gradient(argument)) * jnp.where(is_singular, 1e30, 0).astype(argument.dtype)
