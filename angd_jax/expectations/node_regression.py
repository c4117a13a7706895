"""An activation's values, slopes and moments at quadrature nodes, made smooth as a node crosses a kink."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm
from jaxtyping import Float

from ..models.activations.base import AbstractActivation
from ..models.activations.breakpoints import find_breakpoints
from ..models.activations.profile import get_kink_at_zero, get_profile
from ..numerics import hermite, linalg
from ..numerics.linalg import matmul
from ..numerics.quadrature import StaticRule

_SMOOTHING_WIDTH = 0.05  # In standard deviations of the field.


class HermiteRegression(NamedTuple):
    """The expansion of g(mean + deviation·z) in orthonormal Hermite polynomials of the standard normal z.

    It describes each teacher unit, given the student's fields at each node.
    """

    output: Float[Array, "M nodes"]  # ⟨g⟩, the coefficient of order 0.
    slope: Float[Array, "M nodes"]  # ⟨g′⟩, the coefficient of order 1 divided by the deviation.
    nonlinear_variance: Float[Array, "M nodes"]  # The sum of the squared coefficients from order 2 on.
    quadratic: Float[Array, "M nodes"]  # The coefficient of order 2.
    cubic: Float[Array, "M nodes"]  # The coefficient of order 3.

    @classmethod
    def from_hermite_rule(
        cls,
        activation: AbstractActivation,
        mean: Float[Array, "M nodes"],
        deviation: Float[Array, "M 1"],
        rule: StaticRule,
    ) -> Self:
        """Compute the coefficients by quadrature over z, with the Gauss–Hermite nodes and weights `rule`."""
        points, weights = rule
        fields = mean[None] + deviation[None] * points[:, None, None]
        kink = get_kink_at_zero(activation)
        # Nodes that cross a kink would cost the ODE solver many steps, so kink·ReLU is averaged exactly.
        outputs = activation(fields) if kink is None else activation(fields) - kink * jax.nn.relu(fields)
        projection = weights * hermite.evaluate_polynomials(points)[:, :4].T
        output, linear, quadratic, cubic = _compute_weighted_sums(projection, outputs)
        residuals = outputs - output[None] - linear[None] * points[:, None, None]
        (nonlinear_variance,) = _compute_weighted_sums(weights[None], residuals**2)
        if kink is None:
            return cls(output, linear / deviation, nonlinear_variance, quadratic, cubic)

        # Up to a linear function, the kink's part is relu_scale·ReLU(z + score) or its mirror image.
        score = -jnp.abs(mean) / deviation
        relu_scale = kink * deviation
        tail_probability = jax.lax.erfc(-score * 0.5**0.5) / 2
        density = norm.pdf(score)
        relu_mean = score * tail_probability + density
        relu_quadratic = relu_scale * density / 2**0.5
        relu_cubic = -kink * mean * density / 6**0.5
        relu_variance = relu_scale**2 * (
            tail_probability + score * relu_mean - relu_mean**2 - tail_probability**2
        )
        nonlinear_variance += relu_variance + 2 * (quadratic * relu_quadratic + cubic * relu_cubic)
        return cls(
            output + kink * jax.nn.relu(mean) + relu_scale * relu_mean,
            linear / deviation + kink * jnp.where(mean > 0, 1 - tail_probability, tail_probability),
            nonlinear_variance,
            quadratic + relu_quadratic,
            cubic + relu_cubic,
        )


def _compute_weighted_sums(
    weights: Float[np.ndarray, "sums points"], values: Float[Array, "points ..."]
) -> Any:
    """Return Σ_j weights[i, j] values[j] for each i, as an array or a list.

    Short sums are unrolled and long ones use a product: XLA is slow at tiny products and at large reductions.
    """
    if len(values) > 4:
        return jnp.tensordot(weights, values, 1)
    return [sum(weight * value for weight, value in zip(row, values, strict=True)) for row in weights]


def evaluate_node_slopes(
    activation: AbstractActivation,
    fields: Float[Array, "K nodes"],
    variances: Float[Array, " K"],
    preserves_signs: bool,
) -> Float[Array, "K nodes"]:
    """Return g′(`fields`) at quadrature nodes, with any step in g′ at zero smoothed.

    Without smoothing, the ODE's right-hand side would jump whenever a node crossed the step, and gradients
    would omit that. The width follows the fields' `variances`. `preserves_signs` means that no node can cross
    zero, and disables the smoothing.
    """
    width = _SMOOTHING_WIDTH * jnp.sqrt(variances + 1e-30)[:, None]
    kink = get_kink_at_zero(activation)
    if kink is None or preserves_signs:
        return activation.slope(fields)
    return activation.slope(fields) + kink * (jnp.tanh(fields / width) - jnp.sign(fields)) / 2


def evaluate_smoothed(
    activation: AbstractActivation, fields: Float[Array, "units nodes"], variances: Float[Array, " units"]
) -> tuple[Float[Array, "units nodes"], Float[Array, "units nodes"]]:
    """Return g(`fields`) and g′(`fields`) at quadrature nodes, with all their steps smoothed.

    Sums over the nodes are then continuous in the overlaps. The width follows the fields' `variances`.
    """
    locations, jumps, kinks, _ = find_breakpoints(activation)
    width = _SMOOTHING_WIDTH * jnp.minimum(
        jnp.sqrt(variances + 1e-30) / 2, get_profile(activation).feature_width
    )
    distances = (fields[None] - locations[:, None, None]) / width[None, :, None]
    # This correction integrates to zero on each side of a step, so it adds no bias of first order in `width`.
    correction = jnp.tanh(distances) - (jnp.tanh(distances / 2) + jnp.sign(distances)) / 2
    values = activation(fields) + jnp.tensordot(jumps, correction, 1)
    return values, activation.slope(fields) + jnp.tensordot(kinks, correction, 1)


def match_slope_moments(
    slopes: Float[Array, "K nodes"], weights: Float[Array, " nodes"], slope_products: Float[Array, "K K"]
) -> Float[Array, "K nodes"]:
    """Return linear combinations of `slopes` whose second moments under `weights` equal `slope_products`.

    Matching the exact ⟨g′_i g′_j⟩ reduces the error of Sobol nodes.
    """
    _, whitening = linalg.factor_and_invert(matmul(slopes * weights[None], slopes.T))
    return matmul(matmul(linalg.factor_gram(slope_products), whitening), slopes)
