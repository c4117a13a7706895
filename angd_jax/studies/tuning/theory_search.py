"""Tuning on the N → ∞ theory, by SLSQP on its gradient.

Finite runs of some rules diverge at lower rates than their theory does. Such a rule declares a `Margin`,
which adds the constraint

    ε_g(rates × `_RATE_SAFETY_FACTOR`) ≤ `_MAX_ERROR_RATIO` × ε_g(rates).
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float
lazy from scipy.optimize import minimize, nnls

from ...curve import Curve
from ...schedules import evaluation
from ...theory.solve import SolveError, solve
from .search import LOSS_TOLERANCE, AbstractSearch, SearchResult
from .search_space import BOUND_TOLERANCE, SearchPoint, TuningProblem

_RATE_SAFETY_FACTOR = 1.3
_MAX_ERROR_RATIO = 3.0

_GRID_POINT_COUNT = 120
_MAX_GRID_MINIMA = 3

_MAX_SLSQP_ITERATIONS = 150
_MAX_SLSQP_ATTEMPTS = 4
_CONSTRAINT_OFFSET = 1e-3  # SLSQP approaches a constraint from either side, so it is tightened by this.
_MAX_CONSTRAINT_VIOLATION = 1.0  # Beyond this, the constraint's gradient may not point to the feasible set.
_MIN_STEP_SIZE = 1e-5  # Rounding errors dominate a line search with shorter steps.
_KKT_TOLERANCE = 0.05


class TheorySearch(AbstractSearch):
    """The search of `tune` that minimises the objective (by default log ε_g) on the N → ∞ theory.

    A point `x` is the vector of tuned values, scaled as in `SearchSpace`, and its loss is its rescaled
    objective value at the final time `horizon`. A problem is a task and a rule. A rule may declare a
    stability margin: multiplying its rates by `_RATE_SAFETY_FACTOR` may increase ε_g at most
    `_MAX_ERROR_RATIO` times.

    It takes the arguments of `AbstractSearch`.
    """

    def __init__(self, *arguments: Any) -> None:
        """Read the rule's margin from its traits, and create this search's caches of solves and gradients."""
        super().__init__(*arguments)
        self.traits = self.problem.rule.flow_traits(*self.problem.task.unit_counts)
        self._solve_at_point = functools.lru_cache(1024)(self._solve_at_point)
        self._compute_gradient = functools.cache(self._compute_gradient)

    def find_minimum(self) -> SearchResult:
        """Minimise from the best local minima of a grid, and from the caller's values."""
        initial_point = self.space.encode_problem(self.problem)
        starts = self.find_grid_minima(_GRID_POINT_COUNT, _MAX_GRID_MINIMA)
        if self.is_feasible(initial_point, self.horizon):
            starts.append(initial_point)
        if not starts:
            raise SolveError(
                f"tune failed at every setting tried in over={self.space.format_bounds()}: "
                f"{self._describe_failure()}. Reduce the bounds, or the rates that are not tuned."
            )
        best = self.minimise_from_starts(starts)
        # The margin also limited the result if it excluded a point with a lower loss anywhere else.
        min_value = min(self.history) if self.objective.custom_function else np.log(min(self.history))
        min_loss = max(self.loss_floor, self.objective.convert_to_loss(min_value))
        has_rejected_lower_loss = best.loss > min_loss + LOSS_TOLERANCE and bool(self.traits.margin)
        return best._replace(is_constrained=best.is_constrained or has_rejected_lower_loss)

    def compute_final_error(self, problem: TuningProblem) -> float:
        """Return the theory's ε_g for `problem` at the user's horizon."""
        return float(self._solve_problem(problem, self.horizon).eps_g[-1])

    def evaluate_objective(self, x: tuple[float, ...], horizon: float) -> float:
        """Return the objective value of the theory's curve at `x`, or infinity if the solve fails."""
        return self._evaluate_curve(self._solve_at_point(x, horizon, False))

    def is_better(self, candidate: TuningProblem, incumbent: TuningProblem) -> bool:
        """Return True if `candidate` has the lower objective value, and satisfies the margin."""
        candidate_curve = self._solve_problem(candidate, self.horizon)
        incumbent_curve = self._solve_problem(incumbent, self.horizon)
        candidate_value = max(self._evaluate_curve(candidate_curve), self.loss_floor)
        if candidate_value >= self._evaluate_curve(incumbent_curve):
            return False
        if not self.traits.margin:
            return True
        scaled_curve = self._solve_problem(candidate, self.horizon, scale_rates=True)
        return self._compute_violation_from_curves(candidate_curve, scaled_curve) <= 0

    def is_feasible(self, x: SearchPoint, horizon: float) -> bool:
        """Return True if `x` has a finite loss, and satisfies the margin."""
        return super().is_feasible(x, horizon) and (
            not self.traits.margin or self._compute_margin_violation(x, horizon) <= 0
        )

    def minimise_locally(
        self, x: SearchPoint, horizon: float, incumbent_loss: float = np.inf
    ) -> SearchResult:
        """Return a local minimum near `x` that satisfies the margin, by SLSQP on the theory's gradient.

        It stops early if the loss does not soon fall below `incumbent_loss`, the best from earlier starts.
        """

        def compute_loss_gradient(x: SearchPoint) -> SearchPoint:
            # The default loss is log ε_g, so it shares its cached gradient with the margin.
            return self._compute_gradient(tuple(x), horizon, not self.objective.custom_function, False)

        def compute_violation_gradient(x: SearchPoint) -> SearchPoint:
            scaled_gradient = self._compute_gradient(tuple(x), horizon, True, True)
            return scaled_gradient - self._compute_gradient(tuple(x), horizon, True, False)

        loss = _DifferentiableFunction(lambda x: self.compute_loss(x, horizon), compute_loss_gradient)
        violation = _DifferentiableFunction(
            lambda x: self._compute_margin_violation(x, horizon), compute_violation_gradient
        )
        constraint = violation if self.traits.margin else _INACTIVE_CONSTRAINT
        return _minimise_with_restarts(
            loss, constraint, x, self.space.bounds, self.loss_floor, incumbent_loss
        )

    def _describe_failure(self) -> str:
        """Return the reason why no evaluated point is feasible."""
        if self.history and self.traits.margin:
            return (
                f"none has a stability margin, because multiplying {' and '.join(self.traits.margin.rates)} "
                f"by {_RATE_SAFETY_FACTOR} increases eps_g more than {_MAX_ERROR_RATIO:g} times"
            )
        return self.traits.advice + (", or the objective is NaN" if self.objective.custom_function else "")

    def _solve_problem(self, problem: TuningProblem, horizon: float, scale_rates: bool = False) -> Curve:
        """Return the theory's curve. `scale_rates` solves the margin's rule at increased rates instead."""
        rule = problem.rule
        if scale_rates and (margin := rule.flow_traits(*problem.task.unit_counts).margin):
            rule = evaluation.scale_fields(margin.judge, margin.rates, _RATE_SAFETY_FACTOR)
        return solve(problem.task, rule, self.scale_times(horizon), throw=False, progress=False)

    def _solve_at_point(self, x: tuple[float, ...], horizon: float, scale_rates: bool) -> Curve:
        """Return the theory's curve at `x`, at the margin's increased rates if `scale_rates`."""
        return self._solve_problem(self.space.decode_point(self.problem, np.array(x)), horizon, scale_rates)

    def _evaluate_curve(self, curve: Curve) -> float:
        """Return the objective value of `curve`, or infinity if the solve failed or the value is NaN."""
        value = float(self.objective(curve)) if np.asarray(curve.ok) else np.inf
        return np.inf if np.isnan(value) else value

    def _compute_margin_violation(self, x: SearchPoint, horizon: float) -> float:
        """Return the margin constraint at `x`: positive if it is violated, and infinite on failure."""
        if self.compute_loss(x, horizon) == np.inf:
            return np.inf
        curve = self._solve_at_point(tuple(x), horizon, False)
        scaled_curve = self._solve_at_point(tuple(x), horizon, True)
        return self._compute_violation_from_curves(curve, scaled_curve)

    def _compute_violation_from_curves(self, curve: Curve, scaled_curve: Curve) -> float:
        """Return log(ε_g with scaled rates / ε_g) − log `_MAX_ERROR_RATIO`, or infinity if that is NaN."""
        scaled_log_error = float(self.objective.compute_log_error(scaled_curve))
        log_ratio = scaled_log_error - float(self.objective.compute_log_error(curve))
        return np.inf if np.isnan(log_ratio) else log_ratio - np.log(_MAX_ERROR_RATIO)

    def _compute_gradient(
        self, x: tuple[float, ...], horizon: float, use_log_error: bool, scale_rates: bool
    ) -> SearchPoint:
        """Return the gradient at `x` of log ε_g if `use_log_error`, and otherwise of the loss."""

        def compute_scalar(x: Float[Array, " coordinates"]) -> Float[Array, ""]:
            """Return log ε_g (if `use_log_error`) or the loss, from the theory at the tuned values `x`."""
            curve = self._solve_problem(self.space.decode_point(self.problem, x), horizon, scale_rates)
            if use_log_error:
                return self.objective.compute_log_error(curve)
            return self.objective.convert_to_loss(self.objective(curve))

        try:
            return np.asarray(jax.grad(compute_scalar)(np.array(x)))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "objective must be written in jax.numpy, so that tune can differentiate it"
            ) from error


class _DifferentiableFunction(NamedTuple):
    """A scalar function of the optimiser's vector of tuned values, with its gradient."""

    compute_value: Callable[[SearchPoint], float]
    """Returns infinity on failure. It is called repeatedly at the same point, so it should be cached."""
    compute_gradient: Callable[[SearchPoint], SearchPoint]


_INACTIVE_CONSTRAINT = _DifferentiableFunction(lambda x: -1.0, np.zeros_like)


class _StopOptimisation(Exception):
    """Raised in a callback to end SciPy's `minimize` early."""


def _minimise_with_restarts(
    loss: _DifferentiableFunction,
    constraint: _DifferentiableFunction,
    x: SearchPoint,
    bounds: Float[np.ndarray, "2 coordinates"],
    loss_floor: float,
    incumbent_loss: float,
) -> SearchResult:
    """Return a local minimum of `loss` subject to `constraint` ≤ 0, restarting SLSQP while it improves.

    SLSQP's exit status is ignored: a result has converged only if it is at `loss_floor` or satisfies the
    Karush–Kuhn–Tucker (KKT) conditions.

    Args:
        x: A feasible starting point.
        bounds: The lower and the upper bounds of the coordinates.
        loss_floor: The search ends as soon as the loss is at most this.
        incumbent_loss: The search ends early if the loss does not soon fall below this.
    """
    identity = np.eye(len(x))
    is_constrained = False
    for _ in range(_MAX_SLSQP_ATTEMPTS):
        initial_loss = loss.compute_value(x)
        if initial_loss > loss_floor:
            x = _run_slsqp(loss, constraint, x, bounds, loss_floor, incumbent_loss)
        final_loss = loss.compute_value(x)
        if final_loss > max(incumbent_loss, loss_floor):
            break
        is_constrained = bool(constraint.compute_value(x) > -10 * _CONSTRAINT_OFFSET)
        active_constraint_normals = [
            *-identity[x < bounds[0] + BOUND_TOLERANCE],
            *identity[x > bounds[1] - BOUND_TOLERANCE],
        ]
        if is_constrained:
            active_constraint_normals.append(constraint.compute_gradient(x))
        if final_loss <= loss_floor or _satisfies_kkt_conditions(
            -loss.compute_gradient(x), active_constraint_normals
        ):
            return SearchResult(x, final_loss, converged=True, is_constrained=is_constrained)
        if final_loss > initial_loss - LOSS_TOLERANCE:
            break
    return SearchResult(x, loss.compute_value(x), converged=False, is_constrained=is_constrained)


def _run_slsqp(
    loss: _DifferentiableFunction,
    constraint: _DifferentiableFunction,
    start: SearchPoint,
    bounds: Float[np.ndarray, "2 coordinates"],
    loss_floor: float,
    incumbent_loss: float,
) -> SearchPoint:
    """Minimise `loss` from `start` by one run of SLSQP, within `bounds` and subject to `constraint` ≤ 0.

    Return the feasible point with the lowest loss that it evaluated. It stops early once the loss is at most
    `loss_floor`, or if it does not soon fall below `incumbent_loss`.
    """
    best_point = start
    evaluated_points = [start]
    # SLSQP's first step is the gradient itself, so the loss is divided by `scale` to limit that step to 1/3.
    # With many knots each component of the gradient is small, so a smaller scale is allowed.
    scale = max(min(1.0, 12 / len(start)), 3 * np.abs(loss.compute_gradient(start)).max())

    def compute_scaled_loss(x: SearchPoint) -> float:
        """Return the loss at `x` over `scale`, or a penalty if `x` fails or is far from feasible.

        It updates `best_point`, and raises `_StopOptimisation` if the search reaches `loss_floor`, stalls, or
        stays above `incumbent_loss`.
        """
        nonlocal best_point
        x = x.clip(*bounds)
        is_unpromising = (
            len(evaluated_points) > 10 + len(x) and loss.compute_value(best_point) > incumbent_loss
        )
        is_stalled = 0 < np.abs(x - evaluated_points[-1]).max() < _MIN_STEP_SIZE
        if is_unpromising or is_stalled:
            raise _StopOptimisation
        evaluated_points.append(x)
        value = loss.compute_value(x)
        if value == np.inf or constraint.compute_value(x) > _MAX_CONSTRAINT_VIOLATION:
            # A finite penalty above the best loss makes the line search backtrack.
            return (loss.compute_value(best_point) + 1) / scale
        if value < loss.compute_value(best_point) and constraint.compute_value(x) <= 0:
            best_point = x
            if value <= loss_floor:
                raise _StopOptimisation
        return value / scale

    def compute_scaled_gradient(function: _DifferentiableFunction, x: SearchPoint) -> SearchPoint:
        """Return the gradient of `function` at `x` over `scale`. Stop the optimiser if it is not finite."""
        gradient = function.compute_gradient(x.clip(*bounds))
        if not np.isfinite(gradient).all():
            raise _StopOptimisation
        return gradient / scale

    # SciPy's convention is fun(x) ≥ 0. The cap keeps it finite where the evaluation fails.
    inequality = {
        "type": "ineq",
        "fun": lambda x: -min(constraint.compute_value(x.clip(*bounds)) + _CONSTRAINT_OFFSET, 100) / scale,
        "jac": lambda x: -compute_scaled_gradient(constraint, x),
    }
    with contextlib.suppress(_StopOptimisation):
        minimize(
            compute_scaled_loss,
            start,
            method="SLSQP",
            jac=functools.partial(compute_scaled_gradient, loss),
            bounds=bounds.T,
            constraints=inequality,
            options={"maxiter": _MAX_SLSQP_ITERATIONS, "ftol": 1e-6 / scale},
        )
    return best_point


def _satisfies_kkt_conditions(
    negative_gradient: SearchPoint, active_constraint_normals: list[SearchPoint]
) -> bool:
    """Return True if `negative_gradient` is a non-negative combination of `active_constraint_normals`.

    These are the KKT conditions, up to a tolerance on the residual. The normals point out of the feasible
    set.
    """
    # The zero column keeps the matrix non-empty when no constraint is active.
    normals = np.array([0 * negative_gradient, *active_constraint_normals]).T
    tolerance = _KKT_TOLERANCE * min(1, 12 / len(negative_gradient)) ** 0.5
    return bool(np.isfinite(normals).all() and nnls(normals, negative_gradient)[1] < tolerance)
