"""The compiled part of a solve: its initial state, the loop over steps, and the resulting curve."""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..schedules.evaluation import (
    compute_largest_values,
    evaluate_at_times,
    evaluate_schedules,
    map_over_times,
    replace_nested_fields,
)
from ..tasks.base import AbstractTask, Observables
from ..tasks.committee import FLOOR
from .discontinuities import TimeSampler
from .equations import Equations
from .solution import Solution, Status, Tape
from .step_control import SensitivityControl, control_step
from .step_diagnostics import StepDiagnostics, evaluate_step
from .step_methods import (
    EXPLICIT_ORDER,
    IMPLICIT_ORDER,
    Step,
    clamp_flow_time,
    compute_flow_jacobian,
    take_explicit_step,
    take_implicit_step,
)
from .symmetry import Flow, Symmetry

_INITIAL_STEP_SIZE = 1e-2
_MAX_JACOBIAN_SIZE = 2000
_MIN_STIFF_DURATION = 5000  # In units of the fastest band's time scale.
_INTERPOLATION_TOLERANCE_FACTOR = 30  # An interpolation error does not propagate, so it may be larger.
_EXPLICIT_ROUNDING_ERROR = 1e-15
_IMPLICIT_ROUNDING_ERROR = 1e-13  # Extrapolation amplifies rounding errors.


def initialize_solution(equations: Equations, _: None = None) -> Solution:
    """Return the solver's state at α = 0, whose status selects explicit or implicit steps.

    The unused second argument, the previous state, makes this a `SolverStage`.
    """
    point = Symmetry.from_task(evaluate_schedules(equations.task, 0.0)).tie_initial_point(
        equations.create_initial_point()
    )
    zero = jnp.zeros(())
    status = jnp.where(_is_stiff_from_start(equations), Status.IMPLICIT, Status.EXPLICIT)
    status = jnp.where(equations.alphas[-1] > 0, status, Status.FINISHED)
    status = jnp.where(equations.are_arguments_valid(), status, Status.INVALID_INPUT).astype(int)
    return Solution(
        status=status,
        alpha=zero,
        final_alpha=equations.alphas[-1],
        point=point,
        eps_g=zero + jnp.finfo(float).max ** 0.5,  # A large placeholder, until the first step computes it.
        step_size=zero + _INITIAL_STEP_SIZE,
        slope=jnp.zeros_like(point),
        attempt_count=jnp.zeros((), int),
        window_start_alpha=zero,
        max_relative_error_change=zero,
        recorded=jnp.zeros((len(equations.alphas), len(equations.select_recorded(point)))),
        recorded_count=jnp.zeros((), int),
        sensitivity_control=SensitivityControl.create_initial() if equations.is_differentiated else None,
    )


def _can_use_implicit_steps(equations: Equations, point: Float[Array, " size"]) -> bool:
    """Return True if the matrix that an implicit step inverts is small enough."""
    unknowns = equations.sum_over_bands(point) if equations.has_per_band_rates else point
    return len(unknowns) <= _MAX_JACOBIAN_SIZE


def _is_stiff_from_start(equations: Equations) -> Array | bool:
    """Return whether the solve should start with implicit steps.

    It should if the task is stiff, or if the input directions with the largest variance would force many
    explicit steps while those with the smallest are still learning.
    """
    bands = equations.task.bands
    final_alpha = equations.alphas[-1]
    if not (equations.is_multiscale and _can_use_implicit_steps(equations, equations.create_initial_point())):
        return equations.task.is_stiff
    mean_eta = evaluate_at_times(equations.rule.eta, final_alpha * jnp.linspace(0, 1, 33)).mean()
    curvature = equations.task.compute_curvature(equations.task.create_coordinates())
    min_variance = jnp.where(bands.shares > 0, bands.variances, jnp.inf).min()
    # The duration lasts until `final_alpha`, or until the slowest band has converged.
    duration = bands.variances.max() * jnp.minimum(mean_eta * curvature * final_alpha, 300 / min_variance)
    return duration > _MIN_STIFF_DURATION


def advance_solution(
    equations: Equations,
    solution: Solution,
    method: Status,
    max_attempts: Int[Array, ""],
    may_switch: Bool[Array, ""],
) -> Solution:
    """Attempt ODE steps for as long as the status is `method`. Return the new state, with the curve so far.

    Args:
        equations: The equations being solved.
        solution: The state to continue from.
        method: `Status.EXPLICIT` or `Status.IMPLICIT`. Each is compiled separately.
        max_attempts: The largest number of steps, accepted or rejected, in this call.
        may_switch: Whether an explicit solve that is found to be stiff changes its status to `IMPLICIT`.
    """
    context = _StepContext.from_equations(equations, solution.point, method, may_switch)
    initial_attempt_count = solution.attempt_count

    def should_continue(solution: Solution) -> Bool[Array, ""]:
        return (solution.status == method) & (solution.attempt_count - initial_attempt_count < max_attempts)

    solution = lax.while_loop(should_continue, functools.partial(_attempt_step, context), solution)
    curve = compute_curve(equations, *collect_trajectory(equations, solution))
    # A solve that ends at α = 0 takes no step, so no step can have detected a NaN.
    has_nan = (solution.status == Status.FINISHED) & jnp.isnan(curve.eps_g).any()
    status = jnp.where(has_nan, Status.NOT_FINITE, solution.status)
    return solution._replace(status=status, curve=curve, ok=status == Status.FINISHED)


class _StepContext(NamedTuple):
    """The values that are the same for all ODE steps in one call of `advance_solution`."""

    equations: Equations
    detached_equations: Equations
    """`equations` without derivatives, for everything that only controls the steps."""
    peak_task: AbstractTask
    """The task with each schedule at its largest value."""
    symmetry: Symmetry
    sampler: TimeSampler
    stop_times: Float[Array, " stops"]
    """The sorted times at which a step must end."""
    error_scale: Array | float
    """The scale of ε_g, which is 1 for outputs of order one."""
    last_change_alpha: Float[Array, ""]
    is_floor_stable: Bool[Array, ""]
    """True if reaching the floor of ε_g proves convergence, since no schedule can destabilize the student."""
    is_implicit: bool
    may_switch: Bool[Array, ""]

    @classmethod
    def from_equations(
        cls, equations: Equations, point: Float[Array, " size"], method: Status, may_switch: Bool[Array, ""]
    ) -> Self:
        """Precompute the context for steps of `method`, which is `Status.EXPLICIT` or `Status.IMPLICIT`.

        `may_switch` allows explicit steps to change to implicit ones, unless the state vector `point` is too
        large for those.
        """
        equations = equations.separate_jump_times()
        symmetry = Symmetry.from_task(evaluate_schedules(equations.task, 0.0))
        is_implicit = method == Status.IMPLICIT
        last_change_alpha = equations.compute_last_change_time()
        stop_times = jnp.sort(equations.compute_stop_times())
        detached = equations.stop_gradient()
        peak_task = replace_nested_fields(
            detached.task, compute_largest_values(detached.task, detached.alphas[-1])
        )
        sampler = TimeSampler.from_equations(detached)
        error_scale = peak_task.floor / FLOOR
        is_floor_stable = last_change_alpha == 0
        if equations.is_differentiated:
            # Derivatives have converged along with ε_g only if ε_g has fallen by many decades.
            task = evaluate_schedules(detached.task, 0.0)
            is_floor_stable &= task.compute_observables(task.create_coordinates()).eps_g > 1e8 * task.floor
        return cls(
            equations=equations,
            detached_equations=detached,
            peak_task=peak_task,
            symmetry=symmetry,
            sampler=sampler,
            stop_times=stop_times,
            error_scale=error_scale,
            last_change_alpha=last_change_alpha,
            is_floor_stable=is_floor_stable,
            is_implicit=is_implicit,
            may_switch=may_switch & (not is_implicit and _can_use_implicit_steps(equations, point)),
        )

    @property
    def order(self) -> int:
        """The order of accuracy of the step method."""
        return IMPLICIT_ORDER if self.is_implicit else EXPLICIT_ORDER

    @property
    def rounding_error(self) -> float:
        """The relative rounding error of one step, below which no accuracy is required."""
        return _IMPLICIT_ROUNDING_ERROR if self.is_implicit else _EXPLICIT_ROUNDING_ERROR


class _StepInterval(NamedTuple):
    """An ODE step's times, with the state vector `point` and the `rate` at its start, without derivatives.

    `rate` is the effective learning rate, whose inverse is the time scale of the equations.
    """

    begin: Float[Array, ""]
    end: Float[Array, ""]
    length: Float[Array, ""]
    point: Float[Array, " size"]
    rate: Float[Array, ""]

    @classmethod
    def from_solution(cls, context: _StepContext, solution: Solution, end: Float[Array, ""]) -> Self:
        """Return the interval of a step from the solver's current state `solution` to the time `end`."""
        begin, end, point = lax.stop_gradient((solution.alpha, end, solution.point))
        length = end - begin
        return cls(begin, end, length, point, context.detached_equations.compute_effective_rate(begin, point))


def _attempt_step(context: _StepContext, solution: Solution) -> Solution:
    """Take a trial step, accept or reject it, and return the new state."""
    end = _choose_step_end(context, solution)
    interval = _StepInterval.from_solution(context, solution, end)
    symmetry = context.symmetry.limit_tolerance(solution.eps_g / context.error_scale)
    flow = symmetry.tie_flow(clamp_flow_time(end, context.equations.flow), solution.point, interval.rate)
    take_trial_step = _take_implicit_trial_step if context.is_implicit else _take_explicit_trial_step
    step, min_error_ratio = take_trial_step(context, solution, end, flow, symmetry)
    point = symmetry.tie_after_step(solution.point, step.point)

    diagnostics = evaluate_step(
        context.detached_equations,
        context.peak_task,
        *lax.stop_gradient((end, solution.point, point, step.error)),
        context.rounding_error,
    )
    diagnostics, is_resolved, is_abrupt = _tighten_diagnostics(
        context, solution, interval, diagnostics, min_error_ratio
    )
    is_accepted, updated = control_step(
        context.equations, solution, end, diagnostics, context.order, context.may_switch, interval.rate
    )

    if (control := solution.sensitivity_control) and not context.is_implicit:
        scaled_length = interval.length * interval.rate
        new_control = control.record_step(context.detached_equations, step, scaled_length, is_abrupt)
        control = jax.tree.map(functools.partial(jnp.where, is_accepted & is_resolved), new_control, control)
        updated = updated._replace(sensitivity_control=control)
    recorded, recorded_count = _record_requested_times(context.equations, solution, step, end, is_accepted)
    updated = updated._replace(
        point=jnp.where(is_accepted, point, solution.point),
        slope=jnp.where(is_accepted, step.last_slope, solution.slope),
        recorded=recorded,
        recorded_count=recorded_count,
    )
    if solution.tape:
        tape = _append_to_tape(solution, end, context.is_implicit, is_accepted)
        status = jnp.where(updated.alpha >= tape.stop_alpha, Status.FINISHED, updated.status)
        updated = updated._replace(tape=tape, status=status)
    return updated


def _choose_step_end(context: _StepContext, solution: Solution) -> Float[Array, ""]:
    """Return the time one step size ahead, or the next schedule knot or the final α if that is earlier."""
    stop_time = context.stop_times[jnp.searchsorted(context.stop_times, solution.alpha, side="right")]
    is_before_stop = solution.alpha + solution.step_size < stop_time
    return jnp.where(is_before_stop, solution.alpha + solution.step_size, stop_time)


def _take_explicit_trial_step(
    context: _StepContext, solution: Solution, end: Float[Array, ""], flow: Flow, _: Symmetry
) -> tuple[Step, float]:
    """Return a Runge–Kutta step from `solution` to the time `end`, and 0.

    The 0 is a lower bound on the step's error over its tolerance, which only implicit steps need.
    """
    # The previous step's last slope is this one's first, unless a schedule may have jumped in between.
    has_first_slope = (solution.alpha > 0) & (context.stop_times != solution.alpha).all()
    return take_explicit_step(flow, solution.alpha, end, solution.point, solution.slope, has_first_slope), 0.0


def _take_implicit_trial_step(
    context: _StepContext, solution: Solution, end: Float[Array, ""], flow: Flow, symmetry: Symmetry
) -> tuple[Step, Float[Array, ""]]:
    """Return an implicit step from `solution` to `end`, and a lower bound on its error over the tolerance.

    The bound accounts for the error of the interpolant, and for any unstable mode that the step would damp.
    """
    equations = context.equations
    alpha, point, length = lax.stop_gradient((solution.alpha, solution.point, end - solution.alpha))
    jacobian = compute_flow_jacobian(equations.stop_gradient(), flow, alpha, point)
    step = Step(*take_implicit_step(flow, jacobian, solution.alpha, end, solution.point), solution.slope)
    midpoint_ratio = evaluate_step(
        equations,
        context.peak_task,
        *lax.stop_gradient((end, point, step.point, step.interpolant.midpoint_error)),
        _IMPLICIT_ROUNDING_ERROR,
    ).error_ratio
    if equations.task.is_stiff:  # Such a task has no plateaus.
        return step, midpoint_ratio / _INTERPOLATION_TOLERANCE_FACTOR
    # A long implicit step damps even an unstable mode, and would miss the end of a plateau.
    mode_matrix = jacobian.compute_mode_matrix(2 * length)
    projector = symmetry.compute_projector(point, equations.has_per_band_rates)
    eigenvalues = jnp.linalg.eigvals(mode_matrix @ projector)
    growth = 2 * length * (eigenvalues.real.max() - 1e-10 * jnp.abs(eigenvalues).max())
    # The mode matrix of several bands is exact only at `growth` = 1, so a smaller one must not limit steps.
    growth = jnp.where(growth > (1 if equations.is_multiscale else 0), growth, 0)
    return step, jnp.maximum(midpoint_ratio / _INTERPOLATION_TOLERANCE_FACTOR, growth**IMPLICIT_ORDER)


def _tighten_diagnostics(
    context: _StepContext,
    solution: Solution,
    interval: _StepInterval,
    diagnostics: StepDiagnostics,
    min_error_ratio: Float[Array, ""] | float,
) -> tuple[StepDiagnostics, Bool[Array, ""], Bool[Array, ""]]:
    """Apply the checks that a trial ODE step's own error estimate does not cover.

    The error ratio (error over tolerance) is raised to `min_error_ratio`, for features of functions of α that
    the stages missed, and for a step too long for the derivatives. `is_at_floor` stays set only if ε_g will
    remain at its floor, the smallest value that rounding does not hide.

    Returns:
        The new diagnostics, whether ε_g is well above its floor, and whether a function of α changes
        abruptly within the step.
    """
    error_ratio = lax.stop_gradient(jnp.maximum(diagnostics.error_ratio, min_error_ratio))
    error_ratio, is_abrupt = context.sampler.check_step(
        interval.begin, interval.end, interval.point, error_ratio
    )
    is_resolved = diagnostics.eps_g > 1e4 * diagnostics.floor
    if control := solution.sensitivity_control:
        step_ratio = control.compute_step_ratio(
            context.detached_equations,
            interval.begin,
            interval.end,
            interval.point,
            is_resolved,
            context.is_implicit,
        )
        error_ratio = jnp.maximum(error_ratio, step_ratio**context.order)
    # If a schedule has made the perfect student unstable, the rounding noise needs this long to grow.
    has_waited = (solution.alpha - context.last_change_alpha) * interval.rate**2 > 1e3
    is_at_floor = diagnostics.is_at_floor & (context.is_floor_stable | has_waited)
    diagnostics = lax.stop_gradient(diagnostics._replace(error_ratio=error_ratio, is_at_floor=is_at_floor))
    return diagnostics, is_resolved, is_abrupt


def _record_requested_times(
    equations: Equations, solution: Solution, step: Step, end: Float[Array, ""], is_accepted: Bool[Array, ""]
) -> tuple[Float[Array, "times recorded"], Int[Array, ""]]:
    """Store the order parameters, by interpolation, at each of `equations.alphas` in an accepted `step`.

    Return the updated `solution.recorded`, with one row for each time, and the number of rows written.
    """
    alphas = equations.alphas

    def is_next_time_in_step(carry: tuple[Array, Array]) -> Bool[Array, ""]:
        _, index = carry
        return is_accepted & (index < len(alphas)) & (alphas[index] <= end)

    def record_next_time(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Write the interpolated order parameters at `alphas[index]` to that row, and increment `index`."""
        recorded, index = carry
        coordinates = equations.select_recorded(step.interpolant.evaluate(alphas[index]))
        return recorded.at[index].set(coordinates), index + 1

    initial_carry = (solution.recorded, solution.recorded_count)
    return lax.while_loop(is_next_time_in_step, record_next_time, initial_carry)


def _append_to_tape(
    solution: Solution, end: Float[Array, ""], is_implicit: bool, is_accepted: Bool[Array, ""]
) -> Tape:
    """Return the tape (the record of steps for reverse mode) with the step from `solution` to `end`.

    The next attempt overwrites a rejected step.
    """
    tape = solution.tape
    row = jnp.concatenate([jnp.stack([solution.alpha, end, float(is_implicit)]), solution.point])
    rows = lax.dynamic_update_index_in_dim(tape.rows, row, tape.step_count % len(tape.rows), 0)
    return tape._replace(rows=rows, step_count=tape.step_count + is_accepted)


def collect_trajectory(
    equations: Equations, solution: Solution
) -> tuple[Float[Array, "times recorded"], Bool[Array, " times"]]:
    """Return the flat order parameters at each of `equations.alphas`, and whether each row is valid.

    A row is invalid if the solve failed before its time, or has not reached it yet.
    """
    alphas = equations.alphas
    status = solution.status
    is_recorded = jnp.arange(len(alphas)) < solution.recorded_count
    # A solve that converged early keeps its final point at all later times.
    trajectory = jnp.where(
        is_recorded[:, None], solution.recorded, equations.select_recorded(solution.point)[None]
    )
    is_valid = (status == Status.FINISHED) | ((alphas <= solution.alpha) & (status != Status.INVALID_INPUT))
    return trajectory, is_valid


def compute_curve(
    equations: Equations, trajectory: Float[Array, "times recorded"], is_valid: Bool[Array, " times"]
) -> Observables:
    """Return ε_g and the overlaps at each time, with NaN where `is_valid` is False.

    `trajectory` has one row of flat order parameters for each of `equations.alphas`.
    """

    def compute_at_time(task: AbstractTask, coordinates: Array, is_valid: Array) -> Observables:
        observables = equations._replace(task=task).compute_observables(coordinates)
        return jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), observables)

    batch_size = None if equations.task.has_closed_forms else 1
    return map_over_times(
        equations.task, equations.alphas, compute_at_time, trajectory, is_valid, chunk_size=batch_size
    )
