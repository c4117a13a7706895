"""Adaptive step control: acceptance, the next step size, the switch to implicit steps, and termination."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from .discontinuities import has_jump
from .equations import Equations
from .solution import Solution, Status
from .step_diagnostics import StepDiagnostics
from .step_methods import Step, sort_stages

NO_JUMP = np.finfo(float).max

_SAFETY_FACTOR = 0.8
_MIN_STEP_FACTOR = 0.2
_MAX_STEP_FACTOR = 8.0
_WINDOW_LENGTH = 256  # The number of attempted steps between two progress checks.
_MAX_REMAINING_STEPS = 2_000_000
_EMPTY_BAND_THRESHOLD = 1e-12  # On a band's share of the overlaps, and on its fraction of the dimensions.


def control_step(
    equations: Equations,
    solution: Solution,
    end: Float[Array, ""],
    diagnostics: StepDiagnostics,
    order: int,
    may_switch: Bool[Array, ""],
    rate: Float[Array, ""],
) -> tuple[Bool[Array, ""], Solution]:
    """Return whether to accept a trial step, and `solution` with its new status, time and step size.

    The next step size is this one times 0.8 · error_ratio^(−1/order), within limits. The caller updates the
    state vector `solution.point`.

    Args:
        equations: The equations being solved.
        solution: The state before the step.
        end: The time at the end of the step.
        diagnostics: The step's error over its tolerance (`error_ratio`), and its failure and convergence
            flags.
        order: The order of the step method.
        may_switch: Whether the status may change to `IMPLICIT`.
        rate: The effective learning rate, whose inverse is the time scale of the flow.
    """
    length = lax.stop_gradient(end - solution.alpha)
    is_accurate = diagnostics.error_ratio <= 1
    # An accurate step to an invalid point is halved, which finds the time of the failure by bisection.
    has_failed = is_accurate & (diagnostics.failure_status > 0)
    is_accepted = is_accurate & ~has_failed
    step_factor = _compute_step_factor(diagnostics.error_ratio, order, has_failed)
    new_alpha = jnp.where(is_accepted, end, solution.alpha)
    alpha, final_alpha = lax.stop_gradient((new_alpha, solution.final_alpha))

    progress = _check_progress(
        equations, solution, diagnostics, is_accepted, alpha, final_alpha, may_switch, rate
    )
    has_underflowed = ~is_accepted & (length <= 1e-13 * alpha + 1e-60)
    is_steady = is_accepted & diagnostics.is_stationary & (length > 1e-4 * alpha)
    has_converged = diagnostics.is_at_floor & (is_steady | progress.is_window_end | has_underflowed)

    status = solution.status
    # Later entries take precedence.
    for condition, new_status in (
        (progress.is_stalled | has_underflowed, Status.STALLED),
        (has_underflowed & ~jnp.isfinite(diagnostics.error_ratio), Status.NOT_FINITE),
        (progress.is_stiff, Status.IMPLICIT),
        (has_failed & (length <= 1e-6 * alpha + 1e-12), diagnostics.failure_status),
        (has_converged | (alpha >= final_alpha), Status.FINISHED),
    ):
        status = jnp.where(condition, new_status, status)
    # A tiny step between two adjacent stop times gives no information about the possible step size.
    is_truncated = is_accepted & (length < 1e-9 * alpha) & (length < solution.step_size / 2)
    return is_accepted, solution._replace(
        status=status,
        alpha=new_alpha,
        eps_g=jnp.where(is_accepted, diagnostics.eps_g, solution.eps_g),
        step_size=jnp.where(is_truncated, solution.step_size, length * step_factor),
        attempt_count=solution.attempt_count + 1,
        window_start_alpha=jnp.where(progress.is_window_end, alpha, solution.window_start_alpha),
        max_relative_error_change=jnp.where(progress.is_window_end, 0, progress.max_relative_error_change),
    )


def _compute_step_factor(
    error_ratio: Float[Array, ""], order: int, has_failed: Bool[Array, ""]
) -> Float[Array, ""]:
    """Return the ratio of the next step size to the length of this step.

    `error_ratio` is this step's error over its tolerance, and `order` is that of the method. `has_failed`
    means that the step ended at an invalid state, such as a diverged one, and halves the step.
    """
    factor = jnp.clip(_SAFETY_FACTOR * error_ratio ** (-1 / order), _MIN_STEP_FACTOR, _MAX_STEP_FACTOR)
    return jnp.where(has_failed, 0.5, jnp.where(jnp.isnan(factor), _MIN_STEP_FACTOR, factor))


class _ProgressCheck(NamedTuple):
    """The result of `_check_progress`. `is_stiff` and `is_stalled` are False unless `is_window_end`."""

    is_window_end: Bool[Array, ""]
    max_relative_error_change: Float[Array, ""]
    is_stiff: Bool[Array, ""]
    is_stalled: Bool[Array, ""]


def _check_progress(
    equations: Equations,
    solution: Solution,
    diagnostics: StepDiagnostics,
    is_accepted: Bool[Array, ""],
    alpha: Float[Array, ""],
    final_alpha: Float[Array, ""],
    may_switch: Bool[Array, ""],
    rate: Float[Array, ""],
) -> _ProgressCheck:
    """Detect stiffness and stalls from how far α has advanced in a window of `_WINDOW_LENGTH` attempts.

    `alpha` is the time after the current attempt. `may_switch` allows a change to implicit steps, and
    1/`rate` is the time scale of the equations.
    """
    is_window_end = solution.attempt_count % _WINDOW_LENGTH == _WINDOW_LENGTH - 1
    progress = alpha - solution.window_start_alpha
    remaining_steps = _WINDOW_LENGTH * (final_alpha - alpha) / progress
    # Steps limited by stability are about as long as the flow's time scale, unlike those near a singularity.
    has_long_steps = (progress > 0.02 * alpha) | (progress * rate > 0.25)
    # Steps limited by accuracy change ε_g, and implicit steps would be no longer.
    error_change = is_accepted * jnp.abs(diagnostics.eps_g - solution.eps_g)
    relative_change = error_change / (diagnostics.eps_g + 100 * diagnostics.floor)
    max_relative_change = jnp.fmax(solution.max_relative_error_change, relative_change)
    jacobian_size = len(solution.point) // (equations.band_count if equations.has_per_band_rates else 1)
    is_stiff = may_switch & is_window_end & has_long_steps & (max_relative_change < 0.01)
    # Switch only if enough explicit steps remain to outweigh the cost of the implicit method.
    is_stiff &= remaining_steps > 2e4 + 200 * jacobian_size

    exceeds_step_budget = (progress < 1e-3 * alpha) & (remaining_steps > _MAX_REMAINING_STEPS)
    exceeds_step_budget &= ~has_long_steps | (solution.attempt_count > _MAX_REMAINING_STEPS / 8)
    # Implicit steps should grow in proportion to α.
    has_short_implicit_steps = (
        (solution.status == Status.IMPLICIT)
        & (progress < 0.05 * alpha)
        & (solution.attempt_count > 16 * _WINDOW_LENGTH)
    )
    exceeds_step_budget |= has_short_implicit_steps & (remaining_steps > _MAX_REMAINING_STEPS)
    is_stalled = is_window_end & exceeds_step_budget
    return _ProgressCheck(is_window_end, max_relative_change, is_stiff, is_stalled)


class SensitivityControl(NamedTuple):
    """The state of the additional step limit in a differentiated solve. It has no derivatives itself.

    The error estimate depends only on values. Where those are constant, as when ε_g is at its rounding floor
    or a band of the input spectrum is empty, the step could grow until the derivatives, which still change,
    become unstable.
    """

    resolved_step: Float[Array, ""]
    """The step size times the effective rate, when ε_g was last large enough to limit the step size."""
    jump_alpha: Float[Array, ""]
    """The first time at which a user's flow jumped as a function of the overlaps, or `NO_JUMP`."""

    @classmethod
    def create_initial(cls) -> Self:
        """Return the state before the first step: no step size recorded, and no jump found."""
        return cls(jnp.zeros(()), jnp.array(NO_JUMP))

    def compute_step_ratio(
        self,
        equations: Equations,
        begin: Float[Array, ""],
        end: Float[Array, ""],
        point: Float[Array, " size"],
        is_resolved: Bool[Array, ""],
        is_implicit: bool,
    ) -> Float[Array, ""]:
        """Return the step's length over the longest that the derivatives allow, or 0 if there is no limit.

        The step goes from the state vector `point` at `begin` to `end`. `is_resolved` means that ε_g is well
        above its floor.
        """
        rate = jnp.maximum(
            equations.compute_effective_rate(begin, point), equations.compute_effective_rate(end, point)
        )
        stable_step = 1 / (equations.task.unit_counts[0] * equations.task.inputs.batch)
        needs_limit = ~is_resolved
        max_step = self.resolved_step
        if equations.has_per_band_rates:
            bands = equations.task.bands
            stable_step *= jnp.sqrt(bands.diffusion_weights.sum()) / bands.variances.max()
            is_empty = (bands.shares < _EMPTY_BAND_THRESHOLD) & (bands.fractions < _EMPTY_BAND_THRESHOLD)
            is_fastest_band_empty = is_empty[bands.variances.argmax()]
            needs_limit |= is_fastest_band_empty
            max_step = jnp.where(is_fastest_band_empty, 0, max_step)
        # Implicit steps are stable at any length, and need only follow slow changes.
        max_step = jnp.maximum(max_step, stable_step) + 0.1 * is_implicit * begin * rate
        return jnp.where(needs_limit, (end - begin) * rate / max_step, 0)

    def record_step(
        self, equations: Equations, step: Step, scaled_length: Float[Array, ""], is_abrupt: Bool[Array, ""]
    ) -> Self:
        """Return the state after an accepted explicit `step`, at an ε_g well above the floor.

        It stores the step's size, and the time of the first jump of a user's flow as a function of the
        overlaps. `scaled_length` is the step size in units of the flow's time scale. `is_abrupt` means that a
        function of α changes abruptly within the step.
        """
        jump_alpha = self.jump_alpha
        if not equations.rule.has_smooth_flow:
            # A jump as a function of time sets `is_abrupt`. `Equations` checks those before the solve.
            is_jump = has_jump(lax.stop_gradient(sort_stages(step))) & ~is_abrupt
            begin = lax.stop_gradient(step.interpolant.t0)
            jump_alpha = jnp.minimum(jump_alpha, jnp.where(is_jump, begin, NO_JUMP))
        return type(self)(_SAFETY_FACTOR * scaled_length, jump_alpha)
