"""Tuning on simulated runs at finite N, by the derivative-free optimiser COBYQA."""

import contextlib
import copy
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array
lazy from scipy.optimize import minimize

from ... import checks
from ...curve import Curve
from ...numerics.threefry import split
from ...simulation.options import Options
from ...simulation.simulate import simulate
from ...tasks.base import Observables
from ...theory.solve import SolveError
from .search import AbstractSearch, SearchResult
from .search_space import SearchPoint, TuningProblem
from .theory_search import TheorySearch

_DIVERGENCE_PENALTY = 1e6  # The ε_g assigned to a diverged run, for outputs of order one.
_LOSS_NOISE_TOLERANCE = 0.2  # Sampling noise determines the order of losses that are this close.
_MAX_RUN_TO_THEORY_ERROR_RATIO = 30  # Above this, the theory's minimum is not trusted as the only start.
_GRID_POINT_COUNT = 25
_MAX_CANDIDATES = 4
_MIN_CANDIDATE_DISTANCE = 0.05
_MAX_COBYQA_ATTEMPTS = 4


class RunSearch(AbstractSearch):
    """The search of `tune` that minimises the objective (by default log ε_g) averaged over simulated runs.

    A point `x` is the vector of tuned values, scaled as in `SearchSpace`, and its loss is its rescaled
    objective value at the final time `horizon`. A problem is a task and a rule.

    Every point is evaluated with the same random key, so that most sampling noise cancels between points. The
    lowest value is still biased by selection. So independent validation runs choose among the best points,
    and independent test runs measure the error of the chosen one.

    It takes the arguments of `AbstractSearch`, and `n`, `key` and `runs` as in `simulate`.
    """

    def __init__(self, *arguments: Any, n: int, key: Any, runs: int) -> None:
        """Validate the simulation options, and split `key` for the search, validation and test runs."""
        super().__init__(*arguments)
        # Reject invalid options, and bounds or sizes that cannot be simulated, before the search starts.
        options = Options.from_arguments(self.times, n, key, runs, "overlaps", "auto", np.float64, False)
        upper_problem = self.space.decode_point(self.problem, self.space.bounds[1])
        options.create_driver([options.create_experiment(upper_problem.task, upper_problem.rule)])
        self.n = options.n
        self.run_count = options.runs
        self.search_key, self.validation_key, self.test_key = split(options.key, 3)
        self.evaluations: list[SearchResult] = []
        """Each point that COBYQA evaluated at the full horizon."""

    def find_minimum(self) -> SearchResult:
        """Minimise from the best starting point, then choose among the best points on validation runs."""
        starts = self._find_starts()
        start = min(reversed(starts), key=lambda x: self.compute_loss(x, self.horizon))
        if self.compute_loss(start, self.horizon) == np.inf:
            raise SolveError(
                f"tune failed at every setting tried in over={self.space.format_bounds()}: "
                "all runs diverged. Reduce the bounds."
            )
        result = self.minimise_from_starts([start])
        best_point = min(
            self._select_candidates(result.x, starts),
            key=lambda x: self.evaluate_on_validation_runs(self.space.decode_point(self.problem, x)),
        )
        is_minimum = (
            self.compute_loss(best_point, self.horizon)
            <= max(self.compute_loss(result.x, self.horizon), self.loss_floor) + _LOSS_NOISE_TOLERANCE
        )
        return result._replace(x=best_point, converged=bool(result.converged and is_minimum))

    def evaluate_objective(self, x: tuple[float, ...], horizon: float) -> float:
        """Return the mean objective value of runs at the point `x`, or infinity if all of them diverge."""
        problem = self.space.decode_point(self.problem, np.array(x))
        return self._compute_mean_objective(self._simulate_runs(problem, horizon, self.search_key))

    def evaluate_on_validation_runs(self, problem: TuningProblem) -> float:
        """Return the mean objective value over runs that are independent of those used by the optimiser."""
        return self._compute_mean_objective(self._simulate_runs(problem, self.horizon, self.validation_key))

    def is_better(self, candidate: TuningProblem, incumbent: TuningProblem) -> bool:
        """Return True if `candidate` has a lower mean objective value than `incumbent` on validation runs."""
        return self.evaluate_on_validation_runs(candidate) < self.evaluate_on_validation_runs(incumbent)

    def compute_final_error(self, problem: TuningProblem) -> float:
        """Return the median final ε_g of the test runs. It is infinite if at least half of them diverge."""
        errors = np.asarray(self._simulate_runs(problem, self.horizon, self.test_key).eps_g)[:, -1]
        return float(np.median(np.where(np.isnan(errors), np.inf, errors)))

    def minimise_locally(
        self, x: SearchPoint, horizon: float, incumbent_loss: float = np.inf
    ) -> SearchResult:
        """Return a local minimum near `x`, from the derivative-free optimiser COBYQA.

        It is repeated with shorter steps while a value is too near zero for them to resolve. That happens in
        a field that is searched on a linear scale, if its bounds are far wider than its best value.
        `incumbent_loss` is not used.
        """
        scales = np.ones_like(x)
        attempt_count = 0
        while True:
            attempt_count += 1
            result = self._run_cobyqa(x, scales, horizon)
            x = result.x
            local_scales = self.space.compute_local_scales(x)
            is_zero = local_scales < 1e-9  # A value of zero has no scale, so its step shrinks each attempt.
            is_resolved = local_scales > scales / 3
            if result.loss <= self.loss_floor or is_resolved.all():
                return result
            if attempt_count == _MAX_COBYQA_ATTEMPTS:
                return result._replace(converged=result.converged and bool((is_zero | is_resolved).all()))
            scales = np.where(is_zero, scales / 30, local_scales)

    def _find_starts(self) -> list[SearchPoint]:
        """Return the starts: the caller's values, then the theory's minimum, the best grid point, or both.

        The grid is searched unless the theory predicts the runs' error at its minimum.
        """
        theory_result = None
        # The rule may have no theory, the theory may fail, or the objective may work only on runs.
        with contextlib.suppress(ValueError, TypeError, NotImplementedError, SolveError):
            objective = copy.copy(self.objective)  # A search sets its objective's `reference_value`.
            theory_search = TheorySearch(self.problem, self.space, self.times, objective, self.bar)
            theory_result = theory_search.find_minimum()
        starts = [self.space.encode_problem(self.problem)]
        if theory_result is not None:
            starts.append(theory_result.x)
        if (
            theory_result is None
            or self.objective.custom_function
            or self.compute_loss(theory_result.x, self.horizon)
            > max(theory_result.loss, self.loss_floor) + np.log(_MAX_RUN_TO_THEORY_ERROR_RATIO)
        ):
            starts += self.find_grid_minima(_GRID_POINT_COUNT, 1)
        return starts

    def _select_candidates(self, minimum: SearchPoint, starts: list[SearchPoint]) -> list[SearchPoint]:
        """Return the points to compare on the validation runs.

        These are `minimum`, the theory's minimum (or without one, the best grid point), and the other
        evaluated points with the lowest losses that are not close to an earlier candidate.
        """
        ranked_points = [result.x for result in sorted(self.evaluations, key=lambda result: result.loss)]
        candidates = [minimum, *starts[1:2]]
        for x in [*ranked_points, *starts]:
            is_distinct = all(np.abs(x - other).max() > _MIN_CANDIDATE_DISTANCE for other in candidates)
            if is_distinct and len(candidates) < _MAX_CANDIDATES:
                candidates.append(x)
        return candidates

    def _run_cobyqa(self, start: SearchPoint, scales: SearchPoint, horizon: float) -> SearchResult:
        """Run COBYQA once from `start`, with steps in each coordinate in proportion to `scales`."""
        # COBYQA fits a quadratic model to the losses, so they are capped at a finite value.
        max_loss = self.compute_loss(start, horizon) + 20

        def compute_point(offset: SearchPoint) -> SearchPoint:
            return np.clip(start + scales * offset, *self.space.bounds)

        def compute_capped_loss(offset: SearchPoint) -> float:
            """Return the loss at `start + scales * offset`, capped at `max_loss`.

            At the full horizon, the point and its loss are also appended to `evaluations`.
            """
            x = compute_point(offset)
            loss = self.compute_loss(x, horizon)
            if horizon == self.horizon:
                self.evaluations.append(SearchResult(x, loss, converged=False))
            return min(loss, max_loss)

        options = {
            "initial_tr_radius": 0.3,
            "final_tr_radius": 0.03,
            "maxfev": 15 + 15 * len(start),
            "f_target": self.loss_floor,
        }
        bounds = ((self.space.bounds - start) / scales).T
        result = minimize(compute_capped_loss, 0 * start, method="COBYQA", bounds=bounds, options=options)
        # COBYQA shifts a start that is near a bound, so its result can be worse than `start`.
        best_point = min(compute_point(result.x), start, key=lambda x: self.compute_loss(x, horizon))
        return SearchResult(best_point, self.compute_loss(best_point, horizon), bool(result.success))

    def _simulate_runs(self, problem: TuningProblem, horizon: float, key: Array) -> Curve:
        """Simulate `problem` without warnings about divergence, which is expected during a search."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* runs diverged")
            return simulate(
                problem.task,
                problem.rule,
                self.scale_times(horizon),
                n=self.n,
                key=key,
                runs=self.run_count,
                progress=False,
            )

    def _compute_mean_objective(self, runs: Curve) -> float:
        """Return the mean objective value, with a penalty for each diverged run, or infinity if all did."""
        if self.objective.custom_function is None:
            values = np.asarray(self.objective.compute_log_error(runs))
            penalty = np.log(_DIVERGENCE_PENALTY * self.objective.error_scale)
        else:
            values = np.array(
                [
                    self.objective(_select_run(runs, index)) if ok else np.nan
                    for index, ok in enumerate(np.asarray(runs.ok))
                ]
            )
            penalty = _DIVERGENCE_PENALTY * np.abs(values[np.isfinite(values)]).max(initial=1)
        is_finite = np.isfinite(values)
        return np.where(is_finite, values, penalty).mean() if is_finite.any() else np.inf


def _select_run(runs: Curve, index: int) -> Curve:
    """Return the curve of one run, without the leading run axis."""
    arrays = {name: getattr(runs, name) for name in (*Observables._fields, "ok")}
    return checks.replace_without_validation(runs, jax.tree.map(lambda array: array[index], arrays))
