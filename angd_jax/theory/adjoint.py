"""Reverse-mode differentiation of a solve, by backpropagation through the steps on its `Tape`.

The tape holds only the most recent steps. Earlier ones are recomputed by solving again from α = 0.
Throughout, `active` holds the leaves of the equations that are differentiated, and `inactive` the others.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from .. import checks
from ..executor.placement import run_as_small_job
from ..tasks.base import Observables
from .equations import Equations
from .integrate import SingleSolve, integrate
from .solution import (
    TAPE_BEGIN_COLUMN,
    TAPE_END_COLUMN,
    TAPE_METHOD_COLUMN,
    TAPE_POINT_COLUMN,
    Solution,
    Status,
    Tape,
)
from .step_methods import clamp_flow_time, compute_flow_jacobian, take_explicit_step, take_implicit_step
from .stepping import collect_trajectory, compute_curve


class _AdjointState(NamedTuple):
    """The cotangents at the earliest time that the backward pass through an ODE solve has reached.

    They are those of the differentiated parameters, of the state vector, and of the recorded order
    parameters.
    """

    active_cotangent: Equations
    point_cotangent: Float[Array, " size"]
    trajectory_cotangent: Float[Array, "times recorded"]
    pending_count: Int[Array, ""]
    """The number of leading rows of `trajectory_cotangent` that have not been backpropagated yet."""


@run_as_small_job
def compute_adjoint_gradient(
    active: Equations, inactive: Equations, solution: Solution, curve_cotangent: Observables, is_long: bool
) -> Equations:
    """Return the gradient in `active` of the sum of the curve times `curve_cotangent`.

    `active` holds the differentiated leaves of the equations, and `inactive` the others. `solution` is the
    final state of a solve with a tape (a record of its latest steps). Earlier steps are recomputed from
    α = 0. `is_long` allows a switch to implicit steps under `jit`, as in `integrate`.
    """
    equations = eqx.combine(active, inactive)
    adjoint = _backpropagate_curve(active, inactive, solution, curve_cotangent)

    def recompute_tape(stop_alpha: Float[Array, ""]) -> Tape:
        return integrate(SingleSolve(equations, stop_alpha), is_long=is_long)[0].tape

    if not checks.is_traced(checks.to_numpy_if_concrete(solution.alpha)):
        # With a concrete tape, only the methods that occur on it need to be compiled.
        tape = solution.tape
        while True:
            step_methods = checks.to_numpy_if_concrete(tape.rows)[: int(tape.step_count), TAPE_METHOD_COLUMN]
            methods = tuple(map(int, sorted(set(step_methods))))
            adjoint = _backpropagate_steps(active, inactive, tape, adjoint, methods)
            earliest_alpha = checks.to_numpy_if_concrete(_get_earliest_alpha(tape))
            if earliest_alpha == 0:
                return _backpropagate_initial_point(active, inactive, adjoint)
            tape = recompute_tape(earliest_alpha)

    if equations.task.is_stiff:
        possible_methods = (Status.IMPLICIT,)
    else:
        possible_methods = (Status.EXPLICIT, Status.IMPLICIT)[: 1 + is_long]

    def backpropagate_tape(carry: tuple[_AdjointState, Tape, Array]) -> tuple[_AdjointState, Tape, Array]:
        """Backpropagate through the steps on one tape, and recompute the tape of the steps before them.

        `carry` is (cotangents, tape, whether steps remain).
        """
        adjoint, tape, _ = carry
        adjoint = _backpropagate_steps(active, inactive, tape, adjoint, possible_methods)
        earliest_alpha = _get_earliest_alpha(tape)
        preceding_tape = lax.cond(earliest_alpha > 0, recompute_tape, lambda _: tape, earliest_alpha)
        return adjoint, preceding_tape, earliest_alpha > 0

    initial_carry = (adjoint, solution.tape, jnp.array(True))
    adjoint, *_ = lax.while_loop(lambda carry: carry[2], backpropagate_tape, initial_carry)
    return _backpropagate_initial_point(active, inactive, adjoint)


def _count_stored_steps(tape: Tape) -> Int[Array, ""]:
    """Return the number of usable steps in the ring buffer. A rejected step may overwrite the oldest row."""
    return jnp.minimum(tape.step_count, len(tape.rows) - 1)


@jax.jit
def _get_earliest_alpha(tape: Tape) -> Float[Array, ""]:
    """Return the start time of the oldest usable ODE step in the ring buffer `tape`."""
    oldest_index = (tape.step_count - _count_stored_steps(tape)) % len(tape.rows)
    return lax.stop_gradient(tape.rows[oldest_index, TAPE_BEGIN_COLUMN])


@eqx.filter_jit
def _backpropagate_curve(
    active: Equations, inactive: Equations, solution: Solution, curve_cotangent: Observables
) -> _AdjointState:
    """Start the backward pass: pull `curve_cotangent` back to the recorded order parameters and `active`.

    `active` holds the differentiated leaves of the equations, and `inactive` the others. The state vector's
    cotangent is zero, or NaN if `curve_cotangent` is nonzero at a time after a failure.
    """
    trajectory, is_valid = collect_trajectory(eqx.combine(active, inactive), solution)
    _, pullback = jax.vjp(
        lambda active, trajectory: compute_curve(eqx.combine(active, inactive), trajectory, is_valid),
        active,
        trajectory,
    )
    active_cotangent, trajectory_cotangent = pullback(curve_cotangent)
    uses_invalid_time = jnp.stack(
        [(x.reshape(len(x), -1) != 0).any(1) & ~is_valid for x in jax.tree.leaves(curve_cotangent)]
    ).any()
    point_cotangent = jnp.where(uses_invalid_time, jnp.nan, jnp.zeros_like(solution.point))
    return _AdjointState(active_cotangent, point_cotangent, trajectory_cotangent, jnp.array(len(trajectory)))


@eqx.filter_jit
def _backpropagate_initial_point(active: Equations, inactive: Equations, adjoint: _AdjointState) -> Equations:
    """End the backward pass: return the gradient in `active`, given the cotangents `adjoint` at α = 0.

    `active` holds the differentiated leaves of the equations, and `inactive` the others.
    """

    def compute_initial_values(active: Equations) -> tuple[Array, Array]:
        equations = eqx.combine(active, inactive)
        return equations.create_initial_point(), equations.select_recorded(equations.create_initial_point())

    # Rows that no step has consumed hold the initial coordinates.
    is_pending = jnp.arange(len(adjoint.trajectory_cotangent))[:, None] < adjoint.pending_count
    _, pullback = jax.vjp(compute_initial_values, active)
    recorded_cotangent = jnp.where(is_pending, adjoint.trajectory_cotangent, 0).sum(0)
    (contribution,) = pullback((adjoint.point_cotangent, recorded_cotangent))
    return jax.tree.map(jnp.add, adjoint.active_cotangent, contribution)


@eqx.filter_jit
def _backpropagate_steps(
    active: Equations, inactive: Equations, tape: Tape, adjoint: _AdjointState, methods: tuple[int, ...]
) -> _AdjointState:
    """Backpropagate the cotangents `adjoint` through the ODE steps on `tape`, from the newest to the oldest.

    `active` holds the differentiated leaves of the equations, and `inactive` the others. `methods` lists the
    step methods to compile, as `Status` values, and must include all those on `tape`.
    """
    detached_equations = eqx.combine(active, inactive).separate_jump_times().stop_gradient()
    branches = [
        functools.partial(_backpropagate_step, active, inactive, detached_equations, method)
        for method in methods
    ]

    def backpropagate_next_step(offset: Array, adjoint: _AdjointState) -> _AdjointState:
        row = tape.rows[(tape.step_count - 1 - offset) % len(tape.rows)]
        return lax.switch(row[TAPE_METHOD_COLUMN].astype(int), branches, row, adjoint)

    if not methods:
        return adjoint
    return lax.fori_loop(0, _count_stored_steps(tape), backpropagate_next_step, adjoint)


def _backpropagate_step(
    active: Equations,
    inactive: Equations,
    detached_equations: Equations,
    method: int,
    row: Float[Array, " columns"],
    adjoint: _AdjointState,
) -> _AdjointState:
    """Repeat one recorded ODE step, and map the cotangents `adjoint` at its end to those at its start.

    `row` holds the step's start time, end time, method and initial state vector. `active` holds the
    differentiated leaves of the equations, and `inactive` the others. The cotangents of the curve at times
    within the step are included.
    """

    def repeat_step(active: Equations, point: Float[Array, " size"]) -> tuple[Array, Any, Array]:
        """Redo the step from the state vector `point`, as a function of the differentiated leaves `active`.

        Return the state at its end, its interpolant, and the times at which the curve is recorded.
        """
        equations = eqx.combine(active, inactive).separate_jump_times()
        begin, end = (
            _attach_stop_time_derivative(equations.compute_stop_times(), alpha)
            for alpha in row[TAPE_BEGIN_COLUMN : TAPE_END_COLUMN + 1]
        )
        flow = jax.checkpoint(clamp_flow_time(end, equations.flow), prevent_cse=False)
        if method == Status.EXPLICIT:
            point, _, interpolant, _ = take_explicit_step(flow, begin, end, point, point, False)
        else:
            jacobian = compute_flow_jacobian(
                detached_equations, detached_equations.flow, *lax.stop_gradient((begin, point))
            )
            point, _, interpolant = take_implicit_step(flow, jacobian, begin, end, point)
        return point, interpolant, equations.alphas

    (_, interpolant, alphas), pullback = jax.vjp(repeat_step, active, row[TAPE_POINT_COLUMN:])

    def is_next_time_in_step(carry: tuple[Any, Array]) -> Array:
        """Return True if the latest recorded time that is not yet backpropagated belongs to this step."""
        _, pending_count = carry
        return (pending_count > 0) & (
            (alphas[pending_count - 1] > row[TAPE_BEGIN_COLUMN]) | (row[TAPE_BEGIN_COLUMN] == 0)
        )

    def backpropagate_next_time(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        """Add the contribution of the latest pending recorded time, and decrement the number pending.

        `carry` is (the cotangents of `interpolant` and `alphas`, the number of pending times).
        """
        cotangents, pending_count = carry
        index = pending_count - 1

        def interpolate_recorded(interpolant: Any, alphas: Array) -> Array:
            # A solve that converged early keeps its final point at all later times.
            alpha = jnp.where(alphas[index] > row[TAPE_END_COLUMN], row[TAPE_END_COLUMN], alphas[index])
            return detached_equations.select_recorded(interpolant.evaluate(alpha))

        _, recorded_pullback = jax.vjp(interpolate_recorded, interpolant, alphas)
        contribution = recorded_pullback(adjoint.trajectory_cotangent[index])
        return jax.tree.map(jnp.add, cotangents, contribution), index

    initial_carry = (jax.tree.map(jnp.zeros_like, (interpolant, alphas)), adjoint.pending_count)
    cotangents, pending_count = lax.while_loop(is_next_time_in_step, backpropagate_next_time, initial_carry)
    contribution, point_cotangent = pullback((adjoint.point_cotangent, *cotangents))
    active_cotangent = jax.tree.map(jnp.add, adjoint.active_cotangent, contribution)
    return _AdjointState(active_cotangent, point_cotangent, adjoint.trajectory_cotangent, pending_count)


def _attach_stop_time_derivative(
    stop_times: Float[Array, " stops"], alpha: Float[Array, ""]
) -> Float[Array, ""]:
    """Return `alpha`, with the derivative of the entry of `stop_times` that equals it, if there is one.

    A step that ends at a schedule's knot or at the final α must move with that time when it is
    differentiated.
    """
    is_equal = (stop_times == alpha) & (alpha > 0)
    return jnp.where(is_equal.any(), stop_times[jnp.argmax(is_equal)], alpha)
