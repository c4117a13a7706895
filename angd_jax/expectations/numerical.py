"""A committee's Gaussian averages where no closed forms exist (docs/activations.md).

That is the case for a user's `Activation`, and whenever the student's and teacher's activations differ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..models.activations.breakpoints import find_breakpoints
from ..models.activations.expansion import Expansion
from ..models.activations.pair_quadrature import PairAverages
from ..models.activations.profile import is_odd
from ..models.base import CommitteeModel
from ..models.scales import is_homogeneous
from ..numerics.blending import blend, compute_blend_weight
from ..numerics.linalg import factor_and_invert, factor_gram, matmul, symmetrise
from ..numerics.quadrature import Nodes, build_hermite_rule, build_normal_nodes, generate_sobol_normals
from .committee import AbstractCommitteeAverages
from .node_regression import HermiteRegression, evaluate_node_slopes, evaluate_smoothed, match_slope_moments
from .panel_nodes import LOW_RESOLUTION, ConditionalTeacher, build_panel_nodes
from .permutation_symmetry import (
    average_over_permutations,
    copy_among_parallel_units,
    create_permutation_averager,
)

_RAY_COUNT = 8
_RADIUS_COUNT = 7
_TEACHER_NODE_COUNT = 16
_HIGH_ORDER_RANGE = (2e-3, 4e-3)  # The high orders are added from this fraction of ⟨g′² e²⟩ on.
_FINE_SOBOL_NODE_COUNT = 131072
# ⟨δδᵀ⟩ is NaN if its nodes have a larger relative error in ⟨e²⟩ or ⟨g′²⟩.
_GAUSS_TOLERANCE = 0.03
_SOBOL_TOLERANCE = 0.1


class _ConditionalFields(NamedTuple):
    """The student's fields are `factor` u for standard normals u. Given u, the teacher's are Gaussian."""

    factor: Float[Array, "K K"]
    loadings: Float[Array, "K M"]  # The teacher's conditional means are `loadings`ᵀ u.
    covariance: Float[Array, "M M"]
    deviation: Float[Array, "M 1"]
    correlation: Float[Array, "M M"]  # With a zero diagonal.

    @classmethod
    def from_covariance(cls, C: Float[Array, "L L"], k: int) -> Self:
        """Condition on the first `k` of the fields, whose joint covariance is `C`."""
        factor, inverse = factor_and_invert(C[:k, :k])
        loadings = matmul(inverse, C[:k, k:])
        T = C[k:, k:]
        covariance = T - matmul(loadings.T, loadings)
        deviation = jnp.sqrt(jnp.maximum(covariance.diagonal(), 1e-14 * T.diagonal() + 1e-30))[:, None]
        correlation = covariance / (deviation * deviation.T) * (1 - jnp.eye(len(T)))
        return cls(factor, loadings, covariance, deviation, correlation)


class NumericalAverages(AbstractCommitteeAverages):
    """A committee's Gaussian averages by series and quadrature, for activations without closed forms.

    e is the student's output minus the teacher's, g′_i is the slope of student unit i, and δ_i = e h_i g′_i
    for the head h. Panel quadrature, which integrates between the activations' breakpoints, replaces the
    fixed nodes where those are inaccurate.
    """

    pair_averages: PairAverages = eqx.field(kw_only=True)
    """The averages (L, L) over two fields."""
    node_blend_weight: Array | None = eqx.field(kw_only=True)
    """Each unit's weight for panel quadrature in `compute_error_moment`, or None if it is always 0."""

    @classmethod
    def from_networks(
        cls, C: Float[Array, "L L"], student: CommitteeModel, teacher: CommitteeModel, *other_fields: Any
    ) -> Self:
        """Return the averages for fields with the covariance `C`, with those over two fields precomputed.

        `other_fields` are the remaining attributes of `AbstractAverages`, in order from `noise`.
        """
        if teacher.activation is student.activation:
            activations = [student.activation]
            counts = [len(C)]
        else:
            activations = [student.activation, teacher.activation]
            counts = [len(student.head), len(teacher.head)]
        expansion = Expansion.from_activations(
            *zip(activations, jnp.split(C.diagonal(), counts[:-1]), strict=True)
        )
        return cls(
            C,
            student,
            teacher,
            *other_fields,
            pair_averages=expansion.average_all_pairs(activations, counts, C),
            node_blend_weight=expansion.node_blend_weight,
        )

    def average_pairs(self, name: str, row_count: int | None = None) -> Float[Array, "rows L"]:
        """Return the first `row_count` rows, or all, of a precomputed (L, L) average over pairs of units.

        `name` is "product" (⟨g g⟩), "slope_product" (⟨g′ g′⟩) or "curvature_product" (⟨g″ g⟩).
        """
        return getattr(self.pair_averages, name)[:row_count]

    def compute_error_moment(self, overlap: Array | float | None) -> Float[Array, "K K"]:
        """Return ⟨g′_i e g′_j e⟩ for one input, or with g′_j e from a second input at that `overlap`."""
        moment = (
            self._compute_single_input_moment() if overlap is None else self._compute_cross_moment(overlap)
        )
        moment = average_over_permutations(create_permutation_averager(*self.overlaps), symmetrise(moment))
        return copy_among_parallel_units(moment, self.overlaps.Q, is_homogeneous(self.student.activation))

    def _compute_single_input_moment(self) -> Float[Array, "K K"]:
        """Return ⟨g′_i g′_j e²⟩, by quadrature over the student's fields of ⟨e²⟩ given those fields."""
        student = self.student.activation
        teacher = self.teacher.activation
        conditional = _ConditionalFields.from_covariance(self.C, self.k)
        nodes = build_normal_nodes(
            conditional.factor, is_odd(student) and is_odd(teacher), _RAY_COUNT, _RADIUS_COUNT
        )
        fields = matmul(conditional.factor, nodes.points)
        means = matmul(conditional.loadings.T, nodes.points)
        slopes = evaluate_node_slopes(student, fields, self.overlaps.Q.diagonal(), nodes.preserves_signs)
        regression = HermiteRegression.from_hermite_rule(
            teacher, means, conditional.deviation, build_hermite_rule(_TEACHER_NODE_COUNT)
        )
        moment = self._sum_over_nodes(
            nodes, slopes, self._compute_error_square(conditional, fields, regression)
        )
        return blend(self.node_blend_weight, moment, lambda: self._integrate_on_panels(conditional))

    def _integrate_on_panels(self, conditional: _ConditionalFields) -> Float[Array, "K K"]:
        """Return ⟨g′_i g′_j e²⟩ by panel quadrature, or NaN if the panels do not resolve the activations."""
        student = self.student.activation
        head = self.teacher.head
        breakpoints = find_breakpoints(self.teacher.activation)
        teacher = ConditionalTeacher(
            self.teacher.activation, breakpoints, conditional.loadings, conditional.deviation[:, 0]
        )
        nodes = build_panel_nodes(student, conditional.factor, teacher)
        fields = matmul(conditional.factor, nodes.points)
        slopes = student.slope(fields)
        regression = teacher.compute_regression(nodes)
        error_square = self._compute_error_square(conditional, fields, regression)
        low_order_moment = self._sum_over_nodes(nodes, slopes, error_square)
        low_order_mean_square = nodes.weights @ error_square

        def add_high_orders() -> tuple[Array, Array]:
            """Return ⟨g′_i g′_j e²⟩ and ⟨e²⟩, with Hermite orders above 3 in the teacher's covariance."""
            nodes = build_panel_nodes(student, conditional.factor, teacher, LOW_RESOLUTION)
            slopes = student.slope(matmul(conditional.factor, nodes.points))
            covariance = teacher.compute_high_order_covariance(nodes, head, conditional.correlation)
            return (
                low_order_moment + self._sum_over_nodes(nodes, slopes, covariance),
                low_order_mean_square + nodes.weights @ covariance,
            )

        moment = low_order_moment
        mean_square = low_order_mean_square
        if len(head) > 1:
            # By Cauchy–Schwarz, this bounds the orders above 3 in the covariance of the teacher's units.
            bound = (head**2 * (conditional.correlation**4).sum(1)) @ (
                regression.nonlinear_variance - regression.quadratic**2 - regression.cubic**2
            )
            importance = nodes.weights * (slopes**2).sum(0)
            relative_bound = importance @ bound / (importance @ error_square + 1e-100)
            weight = compute_blend_weight(relative_bound, *_HIGH_ORDER_RANGE)
            moment, mean_square = blend(weight, (moment, mean_square), add_high_orders)

        square_ratio, node_error = self._compare_with_pair_averages(mean_square, slopes**2 @ nodes.weights)
        if nodes.preserves_signs:
            return jnp.where(node_error <= _GAUSS_TOLERANCE, moment, jnp.nan)
        # With `match_slope_moments`, this removes most of the Sobol nodes' error.
        return jnp.where(node_error <= _SOBOL_TOLERANCE, moment * square_ratio, jnp.nan)

    def _compute_error_square(
        self, conditional: _ConditionalFields, fields: Float[Array, "K nodes"], regression: HermiteRegression
    ) -> Float[Array, " nodes"]:
        """Return ⟨e²⟩ over the teacher's fields, given the student's `fields` at each quadrature node.

        `regression` holds each teacher unit's Hermite coefficients at the nodes. The covariance between two
        teacher units is Mehler's series, truncated after order 3.
        """
        outputs = (self.student.head[:, None] * self.student.activation(fields)).sum(0)
        heads = self.teacher.head[:, None]
        error_square = (outputs - (heads * regression.output).sum(0)) ** 2 + (
            heads**2 * regression.nonlinear_variance
        ).sum(0)
        for terms, pair_factors in (
            (regression.slope, conditional.covariance),
            (regression.quadratic, conditional.correlation**2),
            (regression.cubic, conditional.correlation**3),
        ):
            error_square += (heads * terms * matmul(pair_factors, heads * terms)).sum(0)
        return error_square

    def _sum_over_nodes(
        self, nodes: Nodes, slopes: Float[Array, "K nodes"], error_square: Float[Array, " nodes"]
    ) -> Float[Array, "K K"]:
        """Return the weighted sum of slopes_i·slopes_j·`error_square` over `nodes`."""
        if not nodes.preserves_signs:
            slopes = match_slope_moments(
                slopes, nodes.weights, self.average_pairs("slope_product", self.k)[:, : self.k]
            )
        return matmul(slopes * (nodes.weights * error_square)[None], slopes.T)

    def _compute_cross_moment(self, overlap: Array | float) -> Float[Array, "K K"]:
        """Return ⟨g′_i e g′_j e⟩ across two inputs with this `overlap`, by Sobol nodes over all 2L fields."""
        k = self.k
        factor = factor_gram(self.C)
        variances = self.C.diagonal()
        student = self.student.activation

        def compute_deltas(normals: Array) -> Array:
            """Return e g′_i (K, nodes) for the fields `factor`·`normals`."""
            fields = matmul(factor, normals)
            errors = self.student.compute_output(fields[:k].T) - self.teacher.compute_output(fields[k:].T)
            return errors[None] * evaluate_node_slopes(student, fields[:k], variances[:k], False)

        def compute_errors_and_slopes(normals: Array) -> tuple[Array, Array]:
            """Return e (nodes,) and g′_i (K, nodes) at the fields `factor`·`normals`, with steps smoothed."""
            fields = matmul(factor, normals)
            outputs, slopes = evaluate_smoothed(student, fields[:k], variances[:k])
            targets, _ = evaluate_smoothed(self.teacher.activation, fields[k:], variances[k:])
            return self.signed_heads @ jnp.vstack([outputs, targets]), slopes

        def integrate_on_fine_nodes() -> Array:
            """Return ⟨g′_i e g′_j e⟩ across two inputs on many more nodes, or NaN if they are too few."""
            # The part of δ that is linear in the input is known from the pair averages.
            linear = matmul(self._compute_unit_gradient(), factor)

            def compute_nonlinear_deltas(normals: Array) -> Array:
                errors, slopes = compute_errors_and_slopes(normals)
                return errors[None] * slopes - matmul(linear, normals)

            normals = jnp.asarray(generate_sobol_normals(2 * len(factor), _FINE_SOBOL_NODE_COUNT))
            moment = overlap * matmul(linear, linear.T) + _compute_cross_correlation(
                compute_nonlinear_deltas, normals, overlap
            )
            errors, slopes = compute_errors_and_slopes(normals[: len(factor)])
            _, node_error = self._compare_with_pair_averages((errors**2).mean(), (slopes**2).mean(1))
            return jnp.where(node_error <= _SOBOL_TOLERANCE, moment, jnp.nan)

        moment = _compute_cross_correlation(
            compute_deltas, jnp.asarray(generate_sobol_normals(2 * len(factor))), overlap
        )
        return blend(self.node_blend_weight, moment, integrate_on_fine_nodes)

    def _compute_unit_gradient(self) -> Float[Array, "K L"]:
        """Return c with ⟨e g′_i ξ⟩ = Σ_k c_ik W_k, which is `gradient` without the factor h_i.

        ξ is the input, and W stacks the student's and the teacher's weight vectors.
        """
        curvature_term = self.average_pairs("curvature_product", self.k) @ self.signed_heads
        slope_term = self.signed_heads[None] * self.average_pairs("slope_product", self.k)
        return slope_term + curvature_term[:, None] * jnp.eye(self.k, len(self.C))

    def _compare_with_pair_averages(
        self, mean_square: Float[Array, ""], slope_power: Float[Array, " K"]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Check a rule's estimates of ⟨e²⟩ (`mean_square`) and ⟨g′²⟩ (`slope_power`) against `pair_averages`.

        Returns:
            The accurate ⟨e²⟩ divided by `mean_square`, and the larger relative error of the two estimates.
        """
        rounding = 1e-9 * self.signed_heads**2 @ self.average_pairs("product").diagonal() + 1e-100
        ratio = (2 * self.error() + rounding) / (mean_square + rounding)
        expected = self.average_pairs("slope_product").diagonal()[: self.k]
        slope_error = jnp.abs(slope_power - expected).max() / (expected.max() + 1e-100)
        return ratio, jnp.maximum(jnp.abs(ratio - 1), slope_error)


def _compute_cross_correlation(
    function: Callable[[Array], Array], normals: Float[Array, "dimension nodes"], overlap: Array | float
) -> Float[Array, "K K"]:
    """Return ⟨f(u) f(u′)ᵀ⟩ for f = `function` and standard normal vectors with the correlation `overlap`.

    u is the first half of the rows of `normals`, and u′ = overlap·u + √(1 − overlap²)·(the second half).
    """
    first, second = jnp.split(normals, 2)
    # Averaging over both signs of `second` makes the result smooth in the square of this scale, so that it
    # keeps its derivative at an overlap of 1.
    independent_scale = jnp.sqrt(1 - overlap**2 + 1e-8)

    def average_over_signs(centre: Array, offset: Array) -> Array:
        return (function(centre + offset) + function(centre - offset)) / 2

    # A large batch amplifies the nodes' spurious correlation, so its value at zero overlap is subtracted.
    independent = average_over_signs(jnp.zeros_like(second), second)
    spurious_part = independent - independent.mean(1, keepdims=True)
    partner_values = (
        average_over_signs(overlap * first, independent_scale * second) - independent_scale**2 * spurious_part
    )
    return matmul(function(first), partner_values.T) / first.shape[1]
