"""The objective of `tune`, and the search strategy that tuning on the theory and on runs share.

An *objective value* is log ε_g, or the result of the user's function. The *loss* is that value rescaled so
that a difference of `LOSS_TOLERANCE` is negligible. The local optimisers work on the loss.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
lazy from scipy.ndimage import minimum_filter

from ... import checks
from ...curve import Curve
from ...tasks.committee import FLOOR
from .search_space import SearchPoint, SearchSpace, TuningProblem

LOSS_TOLERANCE = 1e-3
"""A decrease of the loss by less than this does not count as an improvement."""

_HORIZON_REDUCTION_FACTOR = 0.6
_MAX_HORIZON_REDUCTIONS = 12


class SearchResult(NamedTuple):
    """A vector `x` of scaled tuned values with its loss, and how the optimiser that found it terminated."""

    x: SearchPoint
    loss: float
    converged: bool
    is_constrained: bool = False
    """Whether the stability margin prevented a lower loss."""


class Objective:
    """The scalar that `tune` minimises.

    An objective value is log ε_g at the last time, or the result of the user's function. The loss is that
    value rescaled for the optimisers, so that a difference of `LOSS_TOLERANCE` is negligible.

    Args:
        custom_function: The user's function of a `Curve`, or None for the logarithm of its last ε_g.
        error_floor: The smallest ε_g that can be resolved for the task.
    """

    def __init__(self, custom_function: Callable[[Curve], Any] | None, error_floor: float) -> None:
        if custom_function is not None and not callable(custom_function):
            raise TypeError(f"objective must be a function of a Curve, got {custom_function!r}")
        self.custom_function = custom_function
        self.min_error = error_floor / 2
        """ε_g is clipped to this from below, so that its logarithm is finite."""
        self.error_scale = error_floor / FLOOR
        """The order of magnitude of the teacher's squared output."""
        self.loss_floor = np.log(error_floor) if custom_function is None else -np.inf
        """Losses below this differ only by rounding."""
        self.reference_value: float | None = None
        """The objective value at the best starting point. It sets the loss scale of a custom function."""

    def __call__(self, curve: Curve) -> Float[Array, ""]:
        """Return the objective value of one curve."""
        if self.custom_function is None:
            return self.compute_log_error(curve)
        value = checks.as_array("objective(curve)", self.custom_function(curve))
        checks.require_shape("objective(curve)", value.squeeze())
        return value.squeeze()

    def compute_log_error(self, curve: Curve) -> Float[Array, "*runs"]:
        """Return log ε_g at the last time, for each run if `curve` has several."""
        return _compute_final_log_error(curve.eps_g, self.min_error)

    def convert_to_loss(self, value: Any) -> Any:
        """Return the loss of an objective value, which may be traced.

        A custom function with a positive `reference_value` is treated as an error, and gets a logarithmic
        scale (by arcsinh, which also accepts zero and negative values). With a negative one it is treated
        as a logarithm, and is only scaled up to a magnitude of at least 1.
        """
        if self.custom_function is None or not self.reference_value:
            return value
        if self.reference_value < 0:
            return value / min(-self.reference_value, 1)
        return (jnp if checks.is_traced(value) else np).arcsinh(value / (1e-12 * self.reference_value))

    def convert_to_history_entry(self, value: float) -> float:
        """Return an objective value as `Tuned.history` reports it: ε_g, or the custom function's value."""
        return np.exp(value) if self.custom_function is None else value


@jax.jit
def _compute_final_log_error(eps_g: Float[Array, "*runs times"], min_error: float) -> Float[Array, "*runs"]:
    return jnp.log(jnp.maximum(eps_g[..., -1], min_error))


class AbstractSearch(abc.ABC):
    """The search of `tune`: a grid search followed by local minimisation from several starting points.

    A point `x` is the vector of tuned values, scaled as in `SearchSpace`. Its loss is its rescaled objective
    value (by default log ε_g) at the final time `horizon`. A problem is a task and a rule. The error floor is
    the smallest ε_g that rounding does not hide.

    A subclass supplies the evaluation of a point and the local optimiser. Methods take a `horizon` because
    ties at the error floor are broken at shorter horizons than the user's.

    Args:
        problem: The task and the rule, which supply the fields that are not tuned.
        space: The tuned fields and their bounds.
        times: The times at which curves are recorded. The last is the user's horizon.
        objective: The scalar to minimise.
        bar: A progress bar, which advances once for each evaluation.
    """

    def __init__(
        self,
        problem: TuningProblem,
        space: SearchSpace,
        times: Float[np.ndarray, " times"],
        objective: Objective,
        bar: Any,
    ) -> None:
        self.problem = problem
        self.space = space
        self.times = times
        self.objective = objective
        self.bar = bar
        self.horizon = float(times[-1])
        self.loss_floor = objective.loss_floor
        self.history: list[float] = []
        """ε_g or the custom objective, for each point with a successful evaluation at the full horizon."""
        self._evaluate_and_record = functools.cache(self._evaluate_and_record)

    @abc.abstractmethod
    def find_minimum(self) -> SearchResult:
        """Run the whole search and return its best point. Raise `SolveError` if none is feasible."""

    @abc.abstractmethod
    def compute_final_error(self, problem: TuningProblem) -> float:
        """Return the ε_g at the horizon that `Tuned.eps_g` reports."""

    @abc.abstractmethod
    def is_better(self, candidate: TuningProblem, incumbent: TuningProblem) -> bool:
        """Return True if `candidate` should replace `incumbent`. Neither need be a point of the space."""

    @abc.abstractmethod
    def evaluate_objective(self, x: tuple[float, ...], horizon: float) -> float:
        """Return the objective value at the point `x`, or infinity if the evaluation fails."""

    @abc.abstractmethod
    def minimise_locally(
        self, x: SearchPoint, horizon: float, incumbent_loss: float = np.inf
    ) -> SearchResult:
        """Return a local minimum near `x`. It may stop early if the loss stays above `incumbent_loss`."""

    def is_feasible(self, x: SearchPoint, horizon: float) -> bool:
        """Return True if `x` is acceptable as a result. By default, that requires a finite loss."""
        return self.compute_loss(x, horizon) < np.inf

    def compute_loss(self, x: SearchPoint, horizon: float) -> float:
        """Return the loss at `x`. Evaluations are cached, so repeated calls are cheap."""
        return self.objective.convert_to_loss(self._evaluate_and_record(tuple(x), horizon))

    def scale_times(self, horizon: float) -> Float[np.ndarray, " times"]:
        """Return the recording times, scaled so that the last is `horizon`."""
        return self.times * (horizon / self.horizon)

    def _evaluate_and_record(self, x: tuple[float, ...], horizon: float) -> float:
        """Return the objective value at `x`, and update the history and the progress bar."""
        value = self.evaluate_objective(x, horizon)
        if horizon == self.horizon and value < np.inf:
            self.history.append(self.objective.convert_to_history_entry(value))
            self.bar.set_postfix_str(f"lowest {min(self.history):.3g}", refresh=False)
        self.bar.update()
        return value

    def find_grid_minima(self, point_count: int, max_count: int) -> list[SearchPoint]:
        """Return the lowest `max_count` local minima among the feasible points of a grid, best first.

        `point_count` is the approximate size of the grid.
        """
        grid = self.space.create_grid(point_count)
        losses = np.apply_along_axis(self.compute_loss, -1, grid, self.horizon)
        # A feasibility check costs as much as an evaluation, so only the selected minima are checked.
        while True:
            is_minimum = (losses == minimum_filter(losses, 3, mode="nearest")) & (losses < np.inf)
            order = np.argsort(losses[is_minimum], kind="stable")
            indices = [tuple(index) for index in np.argwhere(is_minimum)[order]][:max_count]
            infeasible_index = next((i for i in indices if not self.is_feasible(grid[i], self.horizon)), None)
            if infeasible_index is None:
                return [grid[index] for index in indices]
            losses[infeasible_index] = np.inf

    def minimise_from_starts(self, starts: Sequence[SearchPoint]) -> SearchResult:
        """Minimise locally from each of the feasible points `starts`, and return the best result."""
        minima: list[SearchResult] = []
        self.objective.reference_value = min(
            self._evaluate_and_record(tuple(x), self.horizon) for x in starts
        )
        for x in sorted(starts, key=lambda x: self.compute_loss(x, self.horizon)):
            incumbent_loss = min((minimum.loss - LOSS_TOLERANCE for minimum in minima), default=np.inf)
            result = self.minimise_locally(x, self.horizon, incumbent_loss)
            if result.loss <= max(incumbent_loss, self.loss_floor):
                minima.append(result)
        ties = [minimum for minimum in minima if minimum.loss <= self.loss_floor]
        return self._break_tie_at_floor(ties) if ties else minima[-1]

    def _break_tie_at_floor(self, ties: list[SearchResult]) -> SearchResult:
        """Return a point that reaches the error floor early, starting from `ties` that all reach it.

        The horizon is reduced repeatedly, until the minimum error can be resolved. A point is accepted only
        if it is still feasible and at the floor at the full horizon.
        """
        best = ties[0]
        horizon = self.horizon
        for _ in range(_MAX_HORIZON_REDUCTIONS):
            horizon *= _HORIZON_REDUCTION_FACTOR
            starts = [tie.x for tie in (best, *ties) if self.is_feasible(tie.x, horizon)]
            if not starts:
                break
            result = self.minimise_locally(min(starts, key=lambda x: self.compute_loss(x, horizon)), horizon)
            is_above_floor = self.compute_loss(result.x, self.horizon) > self.loss_floor
            if is_above_floor or not self.is_feasible(result.x, self.horizon):
                break
            best = best._replace(x=result.x, is_constrained=result.is_constrained)
            if result.loss > self.loss_floor:
                break
        return best
