"""The scale of an activation's output. Floors and tolerances follow it, so that units do not matter."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ..numerics.quadrature import build_hermite_rule
from .activations.base import AbstractActivation


class Gain(NamedTuple):
    """The output scale of an activation g, which makes tolerances independent of the units of g.

    For a zero-mean Gaussian input, ⟨g²⟩ ≤ `slope_square`·variance + `mean_square`, to within a small factor.
    """

    slope_square: Any
    mean_square: Any

    def compute_power(self, variance: Any) -> Any:
        """Return the scale of g² for a field with that `variance`."""
        return self.slope_square * variance + self.mean_square


def estimate_gain(activation: AbstractActivation, variance: Any) -> Gain:
    """Return the typical squared slope and squared mean of `activation`, which set its output scale.

    They apply to zero-mean Gaussian inputs with up to about that `variance`.
    """
    return Gain(1.0, 0.0) if activation.has_unit_gain else _sample_gain(activation, variance)


@eqx.filter_jit
def _sample_gain(activation: AbstractActivation, variance: Array) -> Gain:
    """Return the squared slope Var g(x)/Var x and the squared mean of g, by quadrature over a normal x.

    The slope is the larger of those at `variance` and at `variance`/100. The result has no derivatives.
    """
    points, weights = build_hermite_rule(32)
    # The smaller variance measures the steep centre of an activation that saturates.
    variances = jnp.where(variance > 0, variance, 1) * np.array([1, 0.01])
    values = activation(jnp.sqrt(variances)[:, None] * points[None])
    means = (values * weights[None]).sum(1)
    slope_squares = ((values - means[:, None]) ** 2 * weights[None]).sum(1) / variances
    return lax.stop_gradient(Gain(slope_squares.max(), means[0] ** 2))


def is_homogeneous(activation: AbstractActivation) -> Bool[Array, ""]:
    """Return True if g(c·x) = c·g(x) for c > 0, as for ReLU."""
    values = lax.stop_gradient(activation(jnp.asarray(np.outer(np.geomspace(1e-9, 1e9, 7), [-1, 1]))))
    return (jnp.abs(values[1:] - 1e3 * values[:-1]) <= 1e-12 * jnp.abs(values[1:])).all()


def get_largest_magnitude(values: Array) -> Float[Array, ""]:
    """Return the largest absolute value, or 1 if all `values` are zero, so that it can serve as a unit."""
    largest = jnp.abs(values).max()
    return jnp.where(largest > 0, largest, 1)
