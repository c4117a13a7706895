"""Averages over two Gaussian fields for any activations, by Mehler's series (docs/activations.md).

The series converges slowly for a kink at zero or a steep sigmoid. So a multiple of ReLU and a multiple of erf
are subtracted, and the ReLU–ReLU and erf–erf averages use closed forms. The series estimates its truncation
error, and where that is not negligible, the result is blended with that of `pair_quadrature`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...numerics import hermite
from ...numerics.blending import blend, compute_blend_weight
from ...numerics.hermite import COEFFICIENT_COUNT, GRID_POINTS, GRID_WEIGHTS, align_to_last_axis
from .base import AbstractActivation
from .erf import Erf
from .pair_quadrature import PairAverages, Units, integrate_all_pairs
from .profile import get_profile, is_known_exact, is_known_zero
from .relu import ReLU

_DERIVATIVE_ORDERS = {"product": (0, 0), "slope_product": (1, 1), "curvature_product": (2, 0)}
# Over each of these ranges, the weight of panel quadrature rises from 0 to 1.
# The fraction of ⟨g′²⟩ that the series omits.
_TRUNCATION_ERROR_RANGE = (3e-4, 5e-4)
# The field's deviation divided by the activation's `feature_width`. The grid could skip a narrower feature.
_DEVIATION_RANGE = (20.0, 30.0)
# The fraction of ⟨g′²⟩ from `_FIRST_HIGH_ORDER` on, which fixed nodes over the student's fields miss.
_HIGH_ORDER_RANGE = (0.045, 0.055)
_FIRST_HIGH_ORDER = 13


class _ClosedFormComponent(NamedTuple):
    """A term height·f(steepness·x) of an activation, where f is ReLU or erf, and its Hermite coefficients."""

    height: Float[Array, " *batch"]
    steepness: Float[Array, " *batch"]
    coefficients: Float[Array, "*batch orders"]


class Expansion(NamedTuple):
    """The Hermite series of g(√variance·z) in a standard normal z, for each unit along the leading axes.

    Mehler's formula turns two such series into an average over two correlated Gaussian fields. Where that is
    inaccurate, the result is blended with panel quadrature, which integrates between the kinks of g.
    """

    variance: Float[Array, " *batch"]
    coefficients: Float[Array, "*batch orders"]
    """Those of the whole activation, including the next two components."""
    relu_component: _ClosedFormComponent | None
    erf_component: _ClosedFormComponent | None
    pair_blend_weight: Float[Array, " *batch"] | None
    """The weight of panel quadrature in two-field averages, from 0 to 1. None if it is always 0."""
    node_blend_weight: Float[Array, " *batch"] | None
    """The weight of panel quadrature in averages that otherwise use fixed nodes, such as ⟨δδᵀ⟩."""

    @classmethod
    def from_activations(cls, *groups: tuple[AbstractActivation, Array]) -> Self:
        """Expand each of `groups`, an activation and its units' variances, and concatenate along axis 0.

        The series' estimated errors set the blend weights, which select panel quadrature.
        """
        # Averages of derivatives are divided by powers of the deviation, which amplifies rounding errors.
        min_variance = float(jnp.finfo(groups[0][1].dtype).eps) ** 0.625
        activations = [activation for activation, _ in groups]
        profiles = [get_profile(activation) for activation in activations]
        variances = [
            jnp.maximum(variance, (min_variance * profile.input_scale**2).astype(variance.dtype))
            for (_, variance), profile in zip(groups, profiles, strict=True)
        ]

        def broadcast_to_units(group_values: Sequence[Any]) -> Array:
            """Repeat each group's value for all its units, and concatenate the groups."""
            pairs = zip(group_values, variances, strict=True)
            return jnp.concatenate([jnp.broadcast_to(x, v.shape).astype(v.dtype) for x, v in pairs])

        variance = broadcast_to_units(variances)
        values = jnp.concatenate(
            [g(_compute_grid_fields(v)).astype(v.dtype) for g, v in zip(activations, variances, strict=True)]
        )
        # g is split into terms with exact coefficients, and a remainder that is projected on the grid.
        # The first term is a constant, whose rounding error would otherwise enter every slope.
        offset = values[..., len(GRID_POINTS) // 2, None]
        remainder = values - offset
        exact_coefficients = offset * align_to_last_axis(np.eye(COEFFICIENT_COUNT)[0], offset)
        relu = None
        if not all(is_known_zero(x.kink) for x in profiles):
            relu = _expand_relu(broadcast_to_units([x.kink for x in profiles]), variance)
            remainder -= relu.height[..., None] * jax.nn.relu(_compute_grid_fields(variance))
            exact_coefficients += relu.coefficients
        erf = None
        if not all(is_known_zero(x.step_height) for x in profiles):
            height = broadcast_to_units([x.step_height for x in profiles])
            steepness = broadcast_to_units([x.step_steepness for x in profiles])
            scaled_variance = steepness**2 * variance
            unit_coefficients = _compute_erf_coefficients(scaled_variance)
            erf = _ClosedFormComponent(height, steepness, height[..., None] * unit_coefficients)
            remainder -= height[..., None] * Erf()(_compute_grid_fields(scaled_variance))
            exact_coefficients += erf.coefficients
        remainder_coefficients = hermite.compute_coefficients(remainder)
        # The grid's endpoints get extra weight, to account for the tails beyond them.
        tail_weights = GRID_WEIGHTS * np.pad(np.ones(len(GRID_POINTS) - 2), 1, constant_values=10)
        remainder_power = remainder**2 @ tail_weights.astype(remainder.dtype)
        coefficients = remainder_coefficients + exact_coefficients

        # Order n contributes n a_n² to variance·⟨g′²⟩.
        orders = align_to_last_axis(np.arange(COEFFICIENT_COUNT), values)
        finfo = jnp.finfo(remainder.dtype)
        slope_power = (orders * coefficients**2).sum(-1) + 1e10 * (finfo.eps * offset[..., 0]) ** 2
        slope_power += finfo.tiny**0.25 * (slope_power == 0)
        # Parseval's identity gives Σ a_n² over the omitted orders. A kink's mean n is 3 times the count.
        omitted_power = (1 - 16 * finfo.eps) * remainder_power - (remainder_coefficients**2).sum(-1)
        truncation_error = 3 * COEFFICIENT_COUNT * omitted_power / slope_power
        widths = [jnp.minimum(x.feature_width, x.spike_deviation / _DEVIATION_RANGE[1]) for x in profiles]
        relative_deviation = jnp.sqrt(variance) / broadcast_to_units(widths)
        pair_weight = jnp.maximum(
            compute_blend_weight(truncation_error, *_TRUNCATION_ERROR_RANGE),
            compute_blend_weight(relative_deviation, *_DEVIATION_RANGE),
        )
        smooth_coefficients = coefficients if relu is None else coefficients - relu.coefficients
        high_order_fraction = (orders * smooth_coefficients**2)[..., _FIRST_HIGH_ORDER:].sum(-1) / slope_power
        node_weight = jnp.maximum(pair_weight, compute_blend_weight(high_order_fraction, *_HIGH_ORDER_RANGE))
        if not all(activation.uses_panels for activation in activations):
            return cls(variance, coefficients, relu, erf, None, None)
        if all(map(is_known_exact, profiles)):
            return cls(variance, coefficients, relu, erf, None, None if erf is None else node_weight)
        return cls(variance, coefficients, relu, erf, pair_weight, node_weight)

    def average_all_pairs(
        self, activations: Sequence[AbstractActivation], counts: Sequence[int], C: Float[Array, "L L"]
    ) -> PairAverages:
        """Return ⟨g h⟩, ⟨g′ h′⟩ and ⟨g″ h⟩, each (L, L), for all pairs of units' activations g and h.

        The units' fields have the covariance `C`, and `counts[i]` consecutive units have `activations[i]`.
        """
        first = jax.tree.map(lambda x: x[:, None], self)
        second = jax.tree.map(lambda x: x[None], self)
        series = PairAverages(*(first.sum_mehler_series(name, second, C) for name in PairAverages._fields))

        def integrate_on_panels() -> PairAverages:
            units = Units.from_activations(activations, counts, self.variance)
            return integrate_all_pairs(activations, units, C)

        # All pairs switch method together, because their errors must cancel near the teacher.
        return blend(self.pair_blend_weight, series, integrate_on_panels)

    def sum_mehler_series(self, name: str, other: Self, cov: Array) -> Array:
        """Return an average over two fields by the series alone, broadcasting the leading axes.

        Args:
            name: "product", "slope_product" or "curvature_product", as in `AbstractActivation`.
            other: The expansion for the second field.
            cov: The covariance of the two fields.
        """
        orders = _DERIVATIVE_ORDERS[name]
        deviation = jnp.sqrt(self.variance)
        other_deviation = jnp.sqrt(other.variance)
        terms = hermite.compute_mehler_terms(self.coefficients, other.coefficients, orders)
        closed_form = 0
        for g, u, v in (
            (ReLU(), self.relu_component, other.relu_component),
            (Erf(), self.erf_component, other.erf_component),
        ):
            if u is not None and v is not None:
                moments = (
                    u.steepness**2 * self.variance,
                    v.steepness**2 * other.variance,
                    u.steepness * v.steepness * cov,
                )
                scale = u.height * v.height * u.steepness ** orders[0] * v.steepness ** orders[1]
                closed_form += scale * getattr(g, name)(*moments)
                terms -= hermite.compute_mehler_terms(u.coefficients, v.coefficients, orders)
        series = (terms * hermite.compute_powers(cov / (deviation * other_deviation))).sum(-1)
        return closed_form + series / (deviation ** orders[0] * other_deviation ** orders[1])


def compute_pair_average(
    name: str, activation: AbstractActivation, var_u: Array, var_v: Array, cov: Array
) -> Array:
    """Return an average over Gaussian fields u and v numerically, elementwise in their three moments.

    `name` is "product" for ⟨g(u) g(v)⟩, "slope_product" for ⟨g′(u) g′(v)⟩, or "curvature_product" for ⟨g″(u)
    g(v)⟩, where g is `activation`.
    """
    var_u, var_v, cov = jnp.broadcast_arrays(
        *(jnp.asarray(x, jnp.result_type(cov, 1.0)) for x in (var_u, var_v, cov))
    )
    expansion = Expansion.from_activations((activation, jnp.stack([var_u, var_v])))
    first, second = (jax.tree.map(lambda x, i=i: x[i], expansion) for i in range(2))

    def integrate_on_panels() -> Array:
        """Return the average `name` by piecewise quadrature, for one element of `cov` at a time."""
        units = Units.from_activations([activation], [2], expansion.variance)

        def integrate_element(moments: Array) -> Array:
            pair = units._replace(variance=moments[:2])
            C = moments[np.array([[0, 2], [2, 1]])]
            return getattr(integrate_all_pairs([activation], pair, C), name)[0, 1]

        moments = jnp.stack([first.variance, second.variance, cov], -1).reshape(-1, 3)
        return jax.lax.map(integrate_element, moments).reshape(cov.shape)

    return blend(expansion.pair_blend_weight, first.sum_mehler_series(name, second, cov), integrate_on_panels)


def _compute_grid_fields(variance: Float[Array, " *batch"]) -> Float[Array, "*batch grid"]:
    """Return the values that fields with this `variance` have at the standard scores `GRID_POINTS`."""
    return jnp.sqrt(variance)[..., None] * align_to_last_axis(GRID_POINTS, variance[..., None])


def _expand_relu(height: Float[Array, " *batch"], variance: Float[Array, " *batch"]) -> _ClosedFormComponent:
    """Return the term `height`·ReLU(x) with its Hermite coefficients, for a normal x with this `variance`."""
    scale = (height * jnp.sqrt(variance))[..., None]
    coefficients = scale * align_to_last_axis(_compute_relu_and_sign_coefficients()[0], scale)
    return _ClosedFormComponent(height, jnp.ones_like(height), coefficients)


def _compute_erf_coefficients(variance: Float[Array, " *batch"]) -> Float[Array, "*batch orders"]:
    """Return the Hermite coefficients of erf(x/√2): those of sign x, times (1 + 1/`variance`)^(−n/2)."""
    log_ratio = -jnp.log1p(1 / variance)[..., None]
    damping = jnp.exp(log_ratio * align_to_last_axis(np.arange(COEFFICIENT_COUNT) / 2, log_ratio))
    return damping * align_to_last_axis(_compute_relu_and_sign_coefficients()[1], log_ratio)


@functools.cache
def _compute_relu_and_sign_coefficients() -> tuple[
    Float[np.ndarray, " orders"], Float[np.ndarray, " orders"]
]:
    """Return the Hermite coefficients of ReLU(z) and of sign z.

    Integration maps a_n to a_(n+1) = a_n/√(n + 1). It takes Dirac's delta to the unit step, and that to ReLU.
    """
    roots = np.sqrt(np.arange(1, COEFFICIENT_COUNT))
    step = np.append(0.5, hermite.evaluate_polynomials(np.zeros(()))[:-1] / np.sqrt(2 * np.pi) / roots)
    return np.append(1 / np.sqrt(2 * np.pi), step[:-1] / roots), np.append(0, 2 * step[1:])
