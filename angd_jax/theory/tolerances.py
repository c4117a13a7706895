"""The solver's tolerances, and its regularisation, for each kind of task."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import checks
from ..order_parameters import OrderParameters
from ..tasks.base import AbstractTask
from ..tasks.committee import FLOOR, Committee
from ..tasks.perceptron import Perceptron, PerceptronCoordinates

# All are relative, and apply to one step.
_OVERLAP_TOLERANCE = 1e-8
_ERROR_TOLERANCE = 1e-7
_PERCEPTRON_TOLERANCE = 2e-8


@functools.singledispatch
def compute_error_norm(
    task: AbstractTask, coordinates: Any, error: Any, rounding: float
) -> tuple[Array, Array]:
    """Return a step's error in units of the tolerance, and ε_g, which needs the same averages.

    Args:
        task: The task at the end of the step.
        coordinates: The order parameters there.
        error: The step's error estimate, in the type of `coordinates`.
        rounding: The relative rounding error of the method, below which no tolerance can be met.
    """
    raise NotImplementedError(f"the solver has no tolerances for a {type(task).__name__}; use simulate")


@compute_error_norm.register(Committee)
def _compute_committee_norm(
    task: Committee, coordinates: OrderParameters, error: OrderParameters, rounding: float
) -> tuple[Array, Array]:
    """Return an ODE step's error in units of the tolerance, and ε_g, for a committee machine.

    `error` estimates the error in the order parameters `coordinates`. The larger of two ratios is returned:
    that for Q, R and the head, and that for ε_g. `rounding` is the method's relative rounding error.
    """
    averages = task.compute_averages(coordinates.sum_bands())
    magnitudes = jax.tree.map(jnp.abs, error).overlaps
    Q_error, R_error, head_error = error.overlaps

    # ε_g is a small difference of overlaps, so it needs a relative tolerance of its own.
    gradient = averages.gradient()
    eps_g_error = (gradient[:, : averages.k] * Q_error).sum() / 2 + (
        gradient[:, averages.k :] * R_error
    ).sum()
    eps_g_error += (averages.head_gradient() * head_error).sum()
    eps_g_rounding = rounding * len(averages.C) * jnp.maximum(*task.compute_output_powers(coordinates))
    eps_g_norm = jnp.abs(eps_g_error) / (
        _ERROR_TOLERANCE * jnp.abs(averages.error()) + eps_g_rounding + 1e-300
    )

    overlap_scale = jnp.abs(averages.C).max()
    head_scale = jnp.abs(averages.student.head).max() + jnp.abs(averages.signed_heads).max()
    relative_error = jnp.maximum(
        jnp.maximum(magnitudes.Q.max(), magnitudes.R.max()) / (overlap_scale + 1e-300),
        magnitudes.head.max() / (head_scale + 1e-300),
    )
    tolerance = _OVERLAP_TOLERANCE
    if not task.inputs.is_white:
        # A spectrum can saturate the units, whose averages are then small differences with large rounding.
        tolerance += jnp.minimum(1e-3 * rounding * (overlap_scale / jnp.maximum(task.T.max(), 1)) ** 2, 1e-4)
    return jnp.maximum(eps_g_norm, relative_error / tolerance), jnp.maximum(averages.error(), 0)


@compute_error_norm.register(Perceptron)
def _compute_perceptron_norm(
    task: Perceptron, coordinates: PerceptronCoordinates, error: PerceptronCoordinates, rounding: float
) -> tuple[Array, Array]:
    """Return an ODE step's error in units of the tolerance, and ε_g = angle/π, for a perceptron.

    `error` estimates the error in `coordinates`: the student's component along the teacher, which is compared
    with the student's length, and its squared orthogonal component, which is compared with itself.
    """
    length, angle, *_ = task.compute_averages(coordinates)
    orthogonal_scale = jnp.abs(coordinates.orthogonal_square) + (1e-16 * length) ** 2
    relative_error = jnp.maximum(
        jnp.abs(error.parallel_component) / length, jnp.abs(error.orthogonal_square) / orthogonal_scale
    )
    return relative_error / _PERCEPTRON_TOLERANCE, angle / jnp.pi


def add_boundary_regularization(task: AbstractTask, coordinates: Any, factor: int) -> AbstractTask:
    """Return a committee with `factor` times the label noise that keeps its rounded overlaps possible.

    A perfect student lies on the boundary of the possible overlaps. Where that is unstable, rounding would be
    as likely to grow outwards, to a negative ε_g, as inwards. Label noise below the floor pushes inwards
    under any rule, and keeps every symmetry.

    `coordinates` are the current order parameters, which set the scale of the noise. The floor is the
    smallest ε_g that rounding does not hide. Any other kind of task is returned unchanged.
    """
    if not isinstance(task, Committee):
        return task
    student_power, teacher_power = task.compute_output_powers(coordinates)
    noise = task.noise + factor * FLOOR / 10 * jnp.maximum(teacher_power, student_power / 10)
    return checks.replace_without_validation(task, {"noise": noise})
