"""The package's equations and error norm, integrated by `diffrax.diffeqsolve` in place of its own loop."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

import angd_jax as aj
from angd_jax.schedules.evaluation import evaluate_schedules
from angd_jax.tasks.base import Observables
from angd_jax.theory.equations import Equations
from angd_jax.theory.step_diagnostics import StepDiagnostics, evaluate_step
from angd_jax.theory.step_methods import (
    IMPLICIT_ORDER,
    ImplicitInterpolant,
    compute_flow_jacobian,
    take_implicit_step,
)
from angd_jax.theory.stepping import compute_curve
from angd_jax.theory.symmetry import Symmetry

# These equal the package's constants for explicit steps, so that both loops take nearly the same steps.
_INITIAL_STEP_SIZE = 1e-2
_SAFETY_FACTOR = 0.8
_MIN_STEP_FACTOR = 0.2
_MAX_STEP_FACTOR = 8.0
_ROUNDING_ERROR = 1e-15
_IMPLICIT_ROUNDING_ERROR = 1e-13


class ExtrapolatedEuler(diffrax.AbstractAdaptiveSolver):
    """The package's implicit step as a Diffrax solver, without its limits for interpolation and plateaus."""

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = staticmethod(lambda t0, t1, **values: ImplicitInterpolant(t0, t1, **values))

    def order(self, terms):
        return IMPLICIT_ORDER

    def init(self, terms, t0, t1, y0, args):
        return None

    def func(self, terms, t0, y0, args):
        return terms.vf(t0, y0, args)

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        def evaluate_flow(alpha: Array, point: Array) -> Array:
            return terms.vf(alpha, point, args)

        jacobian = compute_flow_jacobian(args, evaluate_flow, t0, y0)
        point, error, interpolant = take_implicit_step(evaluate_flow, jacobian, t0, t1, y0)
        return point, error, {"point": y0, "changes": interpolant.changes}, None, diffrax.RESULTS.successful


class SolverOptions(NamedTuple):
    """The settings of one `diffeqsolve`. The defaults are the fastest for a solve without reverse mode."""

    solver: diffrax.AbstractSolver = diffrax.Dopri8()
    adjoint: diffrax.AbstractAdjoint = diffrax.ForwardMode()
    """`ForwardMode` uses plain `lax.while_loop`s, which compile and run faster than checkpointed loops."""
    max_steps: int = 4096
    root_tolerance: Any = 1e-8
    """The relative and absolute tolerance of an implicit solver's root finder. An array is traced."""
    preserves_symmetry: bool = False
    """Whether the flow is wrapped in the package's `Symmetry.tie_flow`."""


class BaselineResult(NamedTuple):
    """The curve, which is NaN after a failure, and how the solve ended."""

    observables: Observables
    final_alpha: Array
    step_count: Array
    """The number of steps, accepted or rejected."""
    result: diffrax.RESULTS


def _diagnose_step(
    equations: Equations, alpha: Any, point: Array, error: Any, rounding_error: float = _ROUNDING_ERROR
) -> StepDiagnostics:
    """Return the package's diagnostics of a step that ends at `point`. XLA removes the unused fields."""
    equations = equations.stop_gradient()
    alpha, point, error = lax.stop_gradient((alpha, point, error))
    return evaluate_step(equations, equations.task, alpha, point, point, error, rounding_error)


def _compute_rms_norm(vector: Array) -> Array:
    return jnp.sqrt(sum(jnp.mean(leaf**2) for leaf in jax.tree.leaves(vector)))


class _ErrorNormController(diffrax.AbstractAdaptiveStepSizeController):
    """An integral controller on the package's error norm. Only root finders read rtol, atol and norm."""

    rtol: float
    atol: float
    rounding_error: float
    norm: Callable = _compute_rms_norm

    def wrap(self, direction):
        return self

    def init(self, terms, t0, t1, y0, dt0, args, func, error_order):
        return t0 + dt0, None

    def adapt_step_size(self, t0, t1, y0, y1_candidate, args, y_error, error_order, controller_state):
        error_ratio = _diagnose_step(args, t1, y1_candidate, y_error, self.rounding_error).error_ratio
        is_accepted = error_ratio <= 1
        factor = _SAFETY_FACTOR * error_ratio ** (-1 / error_order)
        factor = jnp.clip(jnp.where(jnp.isnan(factor), 0, factor), _MIN_STEP_FACTOR, _MAX_STEP_FACTOR)
        next_t0 = jnp.where(is_accepted, t1, t0)
        next_t1 = next_t0 + lax.stop_gradient((t1 - t0) * factor)
        return is_accepted, next_t0, next_t1, False, None, diffrax.RESULTS.successful


def _should_terminate(t: Any, y: Array, args: Equations, **_: Any) -> Array:
    """Return True if the student has diverged, or ε_g is at its floor. Diffrax passes these keywords."""
    diagnostics = _diagnose_step(args, t, y, jnp.zeros_like(y))
    return (diagnostics.failure_status > 0) | diagnostics.is_at_floor


def _create_term_and_start(equations: Equations, preserves_symmetry: bool) -> tuple[diffrax.ODETerm, Array]:
    """Return the right-hand side, whose `args` are the equations, and the point at α = 0."""
    point = equations.create_initial_point()
    if not preserves_symmetry:
        return diffrax.ODETerm(lambda alpha, point, equations: equations.flow(alpha, point)), point
    symmetry = Symmetry.from_task(evaluate_schedules(equations.task, 0.0))

    def evaluate_tied_flow(alpha: Any, point: Array, equations: Equations) -> Array:
        rate = equations.compute_effective_rate(alpha, point)
        return symmetry.tie_flow(equations.flow, point, rate)(alpha, point)

    return diffrax.ODETerm(evaluate_tied_flow), symmetry.tie_initial_point(point)


@eqx.filter_jit
def solve_with_diffrax(
    task: aj.AbstractTask, rule: aj.AbstractRule, alphas: Any, options: SolverOptions
) -> BaselineResult:
    """Return the observables of `aj.solve` at `alphas`, from one compiled program.

    It does less work than `aj.solve`: it validates no values, detects neither stiffness nor stalls, and stops
    as soon as ε_g reaches its floor. Only the rule may have schedules, and they must be continuous.
    """
    equations = Equations.from_task_and_rule(task, rule, alphas)
    term, initial_point = _create_term_and_start(equations, options.preserves_symmetry)
    is_extrapolated = isinstance(options.solver, ExtrapolatedEuler)
    rounding_error = _IMPLICIT_ROUNDING_ERROR if is_extrapolated else _ROUNDING_ERROR
    controller = _ErrorNormController(options.root_tolerance, options.root_tolerance, rounding_error)
    if equations.list_schedules():
        # A step across a knot would lose its order, and be rejected many times.
        controller = diffrax.ClipStepSizeController(controller, step_ts=equations.compute_stop_times())

    def select_recorded(alpha: Any, point: Array, equations: Equations) -> Array:
        return equations.select_recorded(point)

    solution = diffrax.diffeqsolve(
        term,
        options.solver,
        t0=0.0,
        t1=alphas[-1],
        dt0=_INITIAL_STEP_SIZE,
        y0=initial_point,
        args=equations,
        saveat=diffrax.SaveAt(
            subs=[diffrax.SubSaveAt(ts=alphas, fn=select_recorded), diffrax.SubSaveAt(t1=True)]
        ),
        stepsize_controller=controller,
        adjoint=options.adjoint,
        event=diffrax.Event(_should_terminate),
        max_steps=options.max_steps,
        throw=False,
    )
    assert solution.ts is not None and solution.ys is not None
    _, (final_alpha,) = solution.ts
    recorded, (final_point,) = solution.ys
    # A solve that converged early keeps its final point at all later times.
    is_reached = alphas <= final_alpha
    has_converged = _diagnose_step(equations, final_alpha, final_point, 0 * final_point).is_at_floor
    trajectory = jnp.where(is_reached[:, None], recorded, equations.select_recorded(final_point)[None])
    observables = compute_curve(equations, trajectory, is_reached | has_converged)
    return BaselineResult(observables, final_alpha, solution.stats["num_steps"], solution.result)
