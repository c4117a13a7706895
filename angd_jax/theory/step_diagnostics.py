"""The error of a trial step, and the checks for failure and convergence at its end."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..expectations.permutation_symmetry import has_unresolved_separation
from ..schedules import evaluation
from ..tasks.base import AbstractTask
from .equations import Equations
from .solution import Status
from .tolerances import compute_error_norm

_MEMORY_TOLERANCE = 1e-6
# As ε_g nears its floor, rounding errors dominate the rule's memory, whose precision stops affecting ε_g.
_MEMORY_TOLERANCE_AT_FLOOR = 1e-2
_MAX_STATIONARY_CHANGE = 1e-11  # Relative to the largest entry of Q.


class StepDiagnostics(NamedTuple):
    """What the step-size controller needs to know about a trial step."""

    error_ratio: Float[Array, ""]
    """The error over its tolerance. The step is accurate if this is at most 1."""
    eps_g: Float[Array, ""]
    floor: Float[Array, ""]
    """The smallest ε_g that rounding errors do not hide."""
    failure_status: Int[Array, ""]
    """The `Status` of a step that ends at an invalid point, and otherwise 0."""
    is_at_floor: Bool[Array, ""]
    """True if ε_g is below `floor`, and neither noise, drift nor the rule's memory will raise it."""
    is_stationary: Bool[Array, ""]
    """True if the step changed no coordinate by more than rounding errors."""


def evaluate_step(
    equations: Equations,
    peak_task: AbstractTask,
    alpha: Float[Array, ""],
    old_point: Float[Array, " size"],
    new_point: Float[Array, " size"],
    error: Float[Array, " size"],
    rounding_error: float,
) -> StepDiagnostics:
    """Return a trial ODE step's error over its tolerance, ε_g at its end, and failure and convergence flags.

    A point is the flat vector of order parameters and rule memory.

    Args:
        equations: The equations being solved.
        peak_task: The task with each schedule at its largest value, which sets the divergence limit.
        alpha: The time at the end of the step.
        old_point: The point at the start of the step.
        new_point: The point at the end of the step.
        error: The method's estimate of the error in `new_point`.
        rounding_error: The method's relative rounding error, below which no accuracy is required.
    """
    task = evaluation.evaluate_schedules(equations.task, alpha)
    coordinate_count = equations.coordinate_count
    coordinates, memory = equations.unravel_point(new_point)
    coordinate_ratio, eps_g = compute_error_norm(
        task, coordinates, equations.unravel_point(error)[0], rounding_error
    )
    observables = task.compute_observables(coordinates)._replace(eps_g=eps_g)
    floor = jnp.asarray(task.floor)

    memory_tolerance = _MEMORY_TOLERANCE + _MEMORY_TOLERANCE_AT_FLOOR * floor / (eps_g + floor)
    memory_error = jnp.abs(error[coordinate_count:]).max(initial=0)
    memory_scale = 1 + jnp.abs(new_point[coordinate_count:]).max(initial=0)
    error_ratio = jnp.maximum(coordinate_ratio, memory_error / (memory_tolerance * memory_scale))

    # On a wide spectrum a student can grow by this factor and still converge (docs/spectra.md).
    allowed_growth = task.bands.divergence_factor if equations.has_per_band_rates else 1
    failures = {
        Status.DIVERGED: peak_task.has_diverged(observables.Q.diagonal() / allowed_growth, observables.head),
        Status.INVALID_MEMORY: jnp.logical_not(equations.traits.holds(memory)),
    }
    if len(observables.Q) > 2 and (equations.traits.uses_nodes or not task.has_closed_forms):
        initial_task = evaluation.evaluate_schedules(equations.task, 0.0)
        failures[Status.UNRESOLVED] = has_unresolved_separation(
            initial_task, observables.Q, observables.R, observables.head
        )

    error_ratio = jnp.where(jnp.isfinite(new_point.sum() + error.sum()), error_ratio, jnp.inf)
    failure_status = jnp.select(list(failures.values()), list(map(int, failures)), 0)
    is_at_floor = (eps_g < floor) & (task.noise + task.drift == 0) & equations.traits.settled(memory)
    max_change = jnp.abs(new_point - old_point)[:coordinate_count].max()
    is_stationary = max_change < _MAX_STATIONARY_CHANGE * observables.Q.max()
    return StepDiagnostics(error_ratio, eps_g, floor, failure_status, is_at_floor, is_stationary)
