"""The linear and sign activations."""

import math

import jax.numpy as jnp
from jax import Array

from ... import checks
from ...numerics.special import arcsin
from .base import VERIFIED_METHODS, AbstractActivation, Covariance


class Linear(AbstractActivation):
    """The identity activation, g(x) = x.

    Examples:
        >>> float(aj.Linear()(jnp.array(-2.0)))
        -2.0
    """

    is_verified = checks.declare_capability(*VERIFIED_METHODS)
    has_unit_gain = checks.declare_capability("__call__")

    def __call__(self, x: Array) -> Array:
        """Return g(x) = x."""
        return x

    def product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g(u) g(v)⟩ = `cov`."""
        return jnp.asarray(cov)

    def four_point(self, cov: Covariance) -> Array:
        """Return ⟨g′(z₀) g′(z₁) g(z₂) g(z₃)⟩ = `cov[2][3]`."""
        return cov[2][3]


class Sign(AbstractActivation):
    """The activation of the simple perceptron, g(x) = sgn x."""

    is_verified = checks.declare_capability(*VERIFIED_METHODS)

    def __call__(self, x: Array) -> Array:
        """Return g(x) = sgn x, which is 0 at x = 0."""
        return jnp.sign(x)

    def product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g(u) g(v)⟩ = (2/π) arcsin(cov/√(var_u var_v))."""
        return 2 / math.pi * arcsin(cov / jnp.sqrt(var_u * var_v))
