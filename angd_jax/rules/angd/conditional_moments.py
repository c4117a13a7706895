"""Moments of a new example given the student's fields, on the corrected closure's quadrature nodes."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ...expectations.committee import AbstractCommitteeAverages
from ...expectations.fisher import compute_fisher_bulk
from ...expectations.node_regression import HermiteRegression, evaluate_node_slopes, match_slope_moments
from ...expectations.numerical import NumericalAverages
from ...expectations.panel_nodes import ConditionalTeacher, build_panel_nodes
from ...models.activations.breakpoints import find_breakpoints
from ...models.activations.profile import is_odd
from ...numerics import linalg
from ...numerics.blending import blend
from ...numerics.linalg import matmul
from ...numerics.quadrature import build_hermite_rule, build_normal_nodes
from .basis import Basis

# The number of Gauss–Hermite nodes over each teacher unit's field, given the student's fields.
_TEACHER_NODE_COUNT = 4


class ConditionalMoments(NamedTuple):
    """Moments of the error e and of the input's components u in a `Basis`, given the student's fields x.

    Each node is one value of x. Each teacher unit is averaged separately, because joint nodes over the
    teacher's fields would break the symmetry between its units, and so end plateaus early.
    """

    weights: Float[Array, " nodes"]
    """The quadrature weights."""
    slopes: Float[Array, "K nodes"]
    """s = h g′(x), where h is the student's head."""
    input_mean: Float[Array, "L nodes"]
    """⟨u⟩."""
    student_projector: Float[Array, "L L"]
    """I − Cov u, the projector on the student's span."""
    error_times_input: Float[Array, "L nodes"]
    """⟨e u⟩."""
    squared_error: Float[Array, " nodes"]
    """⟨e²⟩, including label noise."""

    @classmethod
    def from_averages(cls, averages: AbstractCommitteeAverages, basis: Basis, use_panels: bool) -> Self:
        """Evaluate the moments on quadrature nodes over the student's fields.

        Args:
            averages: Supplies the student, the teacher and the label noise.
            basis: Supplies the overlaps, as the components of J and B.
            use_panels: Whether to use panel nodes, which adapt to the activations, instead of fixed nodes.
        """
        student = averages.student
        teacher = averages.teacher
        activation = student.activation
        # Each unit's coefficient in the error e = student's output − teacher's output.
        student_head = student.head[:, None]
        negative_teacher_head = -teacher.head[:, None]

        # Split each teacher unit into its projection on the student's span, and a residual.
        Q = matmul(basis.student, basis.student.T)
        factor, factor_inverse = linalg.factor_and_invert(Q)
        orthonormal_student = matmul(factor_inverse, basis.student)
        student_projector = matmul(orthonormal_student.T, orthonormal_student)
        teacher_residual = basis.teacher - matmul(basis.teacher, student_projector)
        teacher_deviation = jnp.sqrt((teacher_residual**2).sum(1, keepdims=True) + 1e-30)
        loadings = matmul(orthonormal_student, basis.teacher.T)

        if use_panels:
            breakpoints = find_breakpoints(teacher.activation)
            conditional_teacher = ConditionalTeacher(
                teacher.activation, breakpoints, loadings, teacher_deviation[:, 0]
            )
            nodes = build_panel_nodes(activation, factor, conditional_teacher)
            fields = matmul(factor, nodes.points)
            slopes = activation.slope(fields)
            teacher_units = conditional_teacher.compute_regression(nodes)
        else:
            nodes = build_normal_nodes(factor, is_odd(activation) and is_odd(teacher.activation))
            fields = matmul(factor, nodes.points)
            slopes = evaluate_node_slopes(activation, fields, Q.diagonal(), nodes.preserves_signs)
            teacher_means = matmul(loadings.T, nodes.points)
            teacher_units = HermiteRegression.from_hermite_rule(
                teacher.activation, teacher_means, teacher_deviation, build_hermite_rule(_TEACHER_NODE_COUNT)
            )
        if not nodes.preserves_signs:
            # Mix the slopes so that the quadrature gives ⟨s sᵀ⟩ exactly.
            slopes = match_slope_moments(
                slopes, nodes.weights, compute_fisher_bulk(student.replace_params(jnp.ones(len(Q))), Q)
            )

        input_mean = matmul(orthonormal_student.T, nodes.points)
        student_output = (student_head * activation(fields)).sum(0)
        error_mean = student_output + (negative_teacher_head * teacher_units.output).sum(0)
        error_input_covariance = matmul(teacher_residual.T, negative_teacher_head * teacher_units.slope)
        error_variance = (
            (error_input_covariance**2).sum(0)
            + (negative_teacher_head**2 * teacher_units.nonlinear_variance).sum(0)
            + averages.noise
        )
        error_times_input = error_mean[None] * input_mean + error_input_covariance
        return cls(
            weights=nodes.weights,
            slopes=student_head * slopes,
            input_mean=input_mean,
            student_projector=student_projector,
            error_times_input=error_times_input,
            squared_error=error_mean**2 + error_variance,
        )


def average_over_example[Sums](
    averages: AbstractCommitteeAverages, basis: Basis, compute_sums: Callable[[ConditionalMoments], Sums]
) -> Sums:
    """Average over a new example by quadrature, and return the pytree `compute_sums(moments)`.

    `moments` holds the example's moments at each node, which is one value of the student's fields, and
    `compute_sums` sums over the nodes. Where fixed nodes cannot resolve the activations, the result is
    blended with that on panel nodes, which adapt to their breakpoints.
    """

    def compute_on_nodes(use_panels: bool) -> Sums:
        return compute_sums(ConditionalMoments.from_averages(averages, basis, use_panels))

    fixed_node_sums = compute_on_nodes(use_panels=False)
    if not isinstance(averages, NumericalAverages):
        return fixed_node_sums
    return blend(averages.node_blend_weight, fixed_node_sums, lambda: compute_on_nodes(use_panels=True))
