"""Averages over two Gaussian fields by nested panel quadrature, where Mehler's series converges too slowly.

The outer integral is over the first field u, and the inner one over the second field v given u.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ...numerics.panels import build_panel_rule, compute_density, compute_smoothed_scores
from .breakpoints import PADDING_LOCATION, evaluate_with_derivative, find_breakpoints
lazy from .base import AbstractActivation

_ORDER = 6
_CHECK_ORDER = 11
# Relative errors beyond these give NaN. The first is looser, as a unit that is active only in its field's far
# tail has an error of up to 0.6% in ⟨g²⟩.
_SQUARE_TOLERANCE = 7e-3
_SLOPE_TOLERANCE = 2e-3
_NEGLIGIBLE_ERROR = 1e-6  # As a fraction of the largest unit's average.


class PairAverages(NamedTuple):
    """Averages over two fields u and v with the activations g and h, named as in `AbstractActivation`."""

    product: Float[Array, " *batch"]  # ⟨g(u) h(v)⟩
    slope_product: Float[Array, " *batch"]  # ⟨g′(u) h′(v)⟩
    # ⟨g″(u) h(v)⟩. Until `integrate_all_pairs` applies Stein's lemma, it is ⟨u g′(u) h(v)⟩.
    curvature_product: Float[Array, " *batch"]


class Units(NamedTuple):
    """The data that panel quadrature needs for each hidden unit along the first axis, or for one unit.

    Panel quadrature averages over a unit's Gaussian field, with a Gauss rule on each interval between the
    breakpoints (kinks, jumps and steep regions) of its activation.
    """

    activation_index: Int[Array, " *units"]
    variance: Float[Array, " *units"]
    # These are the fields of the activation's `Breakpoints`, padded to a common length.
    locations: Float[Array, "*units breakpoints"]
    jumps: Float[Array, "*units breakpoints"]
    max_deviation: Float[Array, " *units"]

    @classmethod
    def from_activations(
        cls,
        activations: Sequence[AbstractActivation],
        counts: Sequence[int],
        variances: Float[Array, "units ..."],
    ) -> Self:
        """Return units with `variances`, of which `counts[i]` consecutive ones have `activations[i]`."""
        breakpoints = [find_breakpoints(activation) for activation in activations]
        length = max(len(x.locations) for x in breakpoints)
        indices = np.repeat(np.arange(len(counts)), counts)

        def stack_padded(rows: list[Array], fill: float) -> Array:
            padded = [jnp.append(row, np.full(length - len(row), fill)) for row in rows]
            return jnp.stack(padded).astype(variances.dtype)[indices]

        locations = stack_padded([x.locations for x in breakpoints], PADDING_LOCATION)
        jumps = stack_padded([x.jumps for x in breakpoints], 0)
        max_deviation = jnp.stack([x.max_deviation for x in breakpoints]).astype(variances.dtype)[indices]
        return cls(jnp.asarray(indices), variances, locations, jumps, max_deviation)

    def select(self, index: np.ndarray) -> Self:
        """Return the units at `index`."""
        return jax.tree.map(lambda x: x[index], self)


def integrate_all_pairs(
    activations: Sequence[AbstractActivation], units: Units, C: Float[Array, "L L"]
) -> PairAverages:
    """Return ⟨g h⟩, ⟨g′ h′⟩ and ⟨g″ h⟩, each (L, L), for all pairs of units' activations g and h.

    The Gaussian fields of `units` have the covariance `C`. The quadrature is piecewise, between each
    activation's breakpoints. The row and column of a unit that it does not resolve are NaN.
    """
    size = len(C)
    diagonal, errors = lax.map(functools.partial(integrate_single_unit, activations), units)
    is_resolved = _are_units_resolved(diagonal, errors)
    averages = PairAverages(*map(jnp.diag, diagonal))
    if size > 1:
        rows, columns = np.nonzero(1 - np.eye(size))
        off_diagonal, mean_square = lax.map(
            jax.checkpoint(lambda arguments: integrate_pair(activations, *arguments)),
            (units.select(rows), units.select(columns), C[rows, columns]),
        )
        # ε_g is ⟨g(u)²⟩/2 + ⟨h(v)²⟩/2 − ⟨g(u) h(v)⟩. This gives all three the same quadrature error.
        exact_mean_square = (diagonal.product[rows] + diagonal.product[columns]) / 2
        is_positive = mean_square > 0
        ratio = jnp.where(is_positive, exact_mean_square / jnp.where(is_positive, mean_square, 1), 1)
        off_diagonal = off_diagonal._replace(product=off_diagonal.product * ratio)
        averages = jax.tree.map(lambda x, entries: x.at[rows, columns].set(entries), averages, off_diagonal)

    # Terms cancel near the teacher only if it does not matter which field is the outer one. A jump's
    # contribution to the slope is included only where its field is the inner one.
    has_jump = (units.jumps != 0).any(1)
    product, slopes, stein_moment = averages
    slopes = jnp.where(
        has_jump[:, None], slopes.T, jnp.where(has_jump[None], slopes, (slopes + slopes.T) / 2)
    )
    # Stein's lemma: ⟨u g′(u) h(v)⟩ = var_u ⟨g″(u) h(v)⟩ + cov ⟨g′(u) h′(v)⟩.
    curvature = (stein_moment - C * averages.slope_product) / units.variance[:, None]
    slopes = jnp.where(has_jump[:, None] & has_jump[None], jnp.nan, slopes)
    is_valid = is_resolved[:, None] & is_resolved[None]
    return PairAverages(
        *(jnp.where(is_valid, x, jnp.nan) for x in ((product + product.T) / 2, slopes, curvature))
    )


def integrate_fisher_terms(
    activation: AbstractActivation, units: Units, Q: Float[Array, "K K"]
) -> tuple[Float[Array, "K K"], Float[Array, "K K"], Float[Array, "K K"]]:
    """Return `Fisher.bulk`, `variance_terms` and `covariance_terms` by quadrature, for a head of ones.

    `bulk` is ⟨g′(u) g′(v)⟩ for each pair of the student's fields, whose covariance is `Q`. By Price's theorem
    the others are its derivatives in the variance of u (doubled off the diagonal) and in the covariance. The
    diagonal of `bulk` is NaN for a unit that is unresolved or has a jump.
    """

    def differentiate_diagonal(unit: Units) -> tuple[PairAverages, PairAverages, Array]:
        """Return one unit's averages, their derivatives in its variance, and their error estimates."""

        def integrate_at_variance(variance: Array) -> tuple[PairAverages, Array]:
            return integrate_single_unit([activation], unit._replace(variance=variance))

        return jax.jvp(integrate_at_variance, (unit.variance,), (jnp.ones((), Q.dtype),), has_aux=True)

    def differentiate_pair(arguments: tuple[Units, Units, Array]) -> Array:
        """Return ⟨g′(u) g′(v)⟩ and its derivatives in var_u, var_v and cov, as one vector of length 4."""
        outer, inner, cov = arguments

        def integrate_slope_product(moments: Array) -> Array:
            pair = outer._replace(variance=moments[0]), inner._replace(variance=moments[1])
            return integrate_pair([activation], *pair, moments[2])[0].slope_product

        value, gradient = jax.value_and_grad(integrate_slope_product)(
            jnp.stack([outer.variance, inner.variance, cov])
        )
        return jnp.append(value, gradient)

    diagonal, derivatives, errors = lax.map(differentiate_diagonal, units)
    is_valid = _are_units_resolved(diagonal, errors) & (units.jumps == 0).all(1)
    bulk = jnp.diag(jnp.where(is_valid, diagonal.slope_product, jnp.nan))
    d_variance = jnp.diag(derivatives.slope_product)
    if len(Q) == 1:
        return bulk, d_variance, jnp.zeros_like(Q)
    rows, columns = np.nonzero(1 - np.eye(len(Q)))
    arguments = units.select(rows), units.select(columns), Q[rows, columns]
    entries = lax.map(jax.checkpoint(differentiate_pair), arguments)
    value, d_outer, d_inner, d_cov = jnp.zeros((4, *Q.shape), Q.dtype).at[:, rows, columns].set(entries.T)
    return bulk + (value + value.T) / 2, d_variance + d_outer + d_inner.T, (d_cov + d_cov.T) / 2


def integrate_single_unit(
    activations: Sequence[AbstractActivation], unit: Units
) -> tuple[PairAverages, Float[Array, " 2"]]:
    """Return ⟨g²⟩, ⟨g′²⟩ and ⟨u g′ g⟩ for one `unit`, and estimates of the absolute errors of the first two.

    u is the unit's Gaussian field, and g its activation. The errors are infinite if the quadrature misses a
    step in g, or if u reaches an unresolved spike (a narrow, isolated feature of g).
    """
    deviation = jnp.sqrt(unit.variance)
    breakpoint_scores = unit.locations / deviation
    # One evaluation serves both orders, which saves compilation.
    rules = [build_panel_rule(breakpoint_scores, order) for order in (_ORDER, _CHECK_ORDER)]
    scores = jnp.concatenate([scores for scores, _ in rules])
    weights = jax.scipy.linalg.block_diag(*(weights[None] / weights.sum() for _, weights in rules))
    values, slopes = _evaluate_unit(activations, unit, deviation * scores)
    terms = [values**2, slopes**2, deviation * scores * slopes * values, slopes, scores * values / deviation]
    coarse, fine = (weights[:, None] * jnp.stack(terms)[None]).sum(-1)

    # By Stein's lemma the last two terms agree, unless the panels miss a step in g.
    jump_slope = (unit.jumps * compute_density(breakpoint_scores)).sum() / deviation
    stein_defect = jnp.abs(coarse[3] + jump_slope - coarse[4])
    rounding = 1e2 * jnp.finfo(values.dtype).eps * jnp.abs(values).max() / deviation
    offset_error = 1e-5 * jnp.abs(weights[0] @ values) / deviation
    allowed_defect = _SLOPE_TOLERANCE * (jnp.sqrt(fine[1]) + jnp.abs(jump_slope)) + rounding + offset_error
    # The integrand at the two outermost nodes estimates the truncated tails.
    ends = np.array([0, -1])
    truncation = jnp.stack(terms[:2])[:, ends] @ compute_density(scores[ends])
    errors = jnp.abs(coarse - fine)[:2] + truncation / 4
    is_resolved = (stein_defect <= allowed_defect) & (deviation <= unit.max_deviation)
    return PairAverages(*coarse[:3]), jnp.where(is_resolved, errors, jnp.inf)


def _are_units_resolved(diagonal: PairAverages, errors: Float[Array, "units 2"]) -> Bool[Array, " units"]:
    """Return whether quadrature has found each unit's ⟨g²⟩ and ⟨g′²⟩ to within the tolerances.

    `diagonal` and `errors` are the averages and their estimated errors, from `integrate_single_unit`.
    """
    averages = jnp.stack([diagonal.product, diagonal.slope_product], 1)
    tolerances = np.array([[_SQUARE_TOLERANCE, _SLOPE_TOLERANCE]], errors.dtype)
    return (errors <= tolerances * averages + _NEGLIGIBLE_ERROR * averages.max(0, keepdims=True)).all(1)


def integrate_pair(
    activations: Sequence[AbstractActivation], outer: Units, inner: Units, cov: Float[Array, ""]
) -> tuple[PairAverages, Float[Array, ""]]:
    """Return ⟨g h⟩, ⟨g′ h′⟩ and ⟨u g′ h⟩, and ⟨g² + h²⟩/2 on the same nodes.

    The averages are over two Gaussian fields, by piecewise quadrature over u and, given u, over v.

    Args:
        activations: The activations that `Units.activation_index` refers to.
        outer: The unit with the field u and the activation g.
        inner: The unit with the field v and the activation h. Its jumps contribute to ⟨g′ h′⟩.
        cov: The covariance of u and v.
    """
    outer_deviation = jnp.sqrt(outer.variance)
    # v = loading·z + deviation·w, where z is the score of u and w is an independent standard normal.
    loading = cov / outer_deviation
    residual = inner.variance - loading**2
    # Parallel units get a tiny residual variance that keeps its derivative.
    min_residual = jnp.finfo(cov.dtype).eps * inner.variance
    deviation = jnp.sqrt(
        residual - lax.stop_gradient(residual) + lax.stop_gradient(jnp.maximum(residual, min_residual))
    )

    smoothed_scores = compute_smoothed_scores(inner.locations, loading, deviation)
    edges = jnp.sort(jnp.concatenate([outer.locations / outer_deviation, smoothed_scores]))
    scores, weights = build_panel_rule(edges, _ORDER)
    weights /= weights.sum()
    values, slopes = _evaluate_unit(activations, outer, outer_deviation * scores)

    means = loading * scores
    breakpoint_scores = (inner.locations[:, None] - means[None]) / deviation
    inner_scores, inner_weights = build_panel_rule(breakpoint_scores, _ORDER)
    inner_values, inner_slopes = _evaluate_unit(activations, inner, means[None] + deviation * inner_scores)
    total, *sums = ((inner_weights * x).sum(0) for x in (1, inner_values, inner_slopes, inner_values**2))
    mean_value, mean_slope, mean_square = (x / total for x in sums)
    mean_slope += (inner.jumps[:, None] * compute_density(breakpoint_scores)).sum(0) / deviation

    terms = [
        values * mean_value,
        slopes * mean_slope,
        outer_deviation * scores * slopes * mean_value,
        (values**2 + mean_square) / 2,
    ]
    *averages, mean_square = (jnp.stack(terms) * weights[None]).sum(1)
    return PairAverages(*averages), mean_square


def _evaluate_unit(
    activations: Sequence[AbstractActivation], unit: Units, fields: Float[Array, " *batch"]
) -> tuple[Float[Array, " *batch"], Float[Array, " *batch"]]:
    """Return g(`fields`) and g′(`fields`) for the activation of `unit`."""
    branches = [functools.partial(evaluate_with_derivative, activation) for activation in activations]
    return lax.switch(unit.activation_index, branches, fields)
