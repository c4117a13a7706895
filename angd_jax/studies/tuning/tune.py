"""`tune`, which optimises rates and schedules on the theory or on simulated runs, and its result."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ... import checks
from ...curve import Curve
from ...executor.chunks import create_progress_bar
from ...executor.placement import run_as_small_job
from ...rules.base import AbstractRule, validate_task_and_rule
from ...tasks.base import AbstractTask
from .run_search import RunSearch
from .search import Objective
from .search_space import BOUND_TOLERANCE, SearchSpace, TuningProblem
from .theory_search import TheorySearch

_DEFAULT_RUN_COUNT = 8


class Tuned(eqx.Module):
    """The result of `tune`: the best rule and task, and how the search terminated.

    Attributes:
        rule: The rule, with the best values in its tuned fields.
        task: The task, with the best values in its tuned fields.
        eps_g: The error at the horizon: the theory's, or the median over runs that the search did not use.
        history: The running minimum of the error (never below `eps_g`), or of a custom objective, over the
            settings evaluated.
        converged: Whether the search ended at a minimum, and not by a failure or an iteration limit.
        on_bound: Whether a tuned value is at one of its bounds, so that wider bounds may give a lower error.
        at_floor: Whether ε_g is too small to resolve. `rule` was then tuned for a shorter horizon, so it
            reaches that floor early.
        restricted: Whether the stability margin limited the result: the theory has a lower error at rates
            nearer to divergence.

    Examples:
        >>> tuned = aj.tune(aj.Committee.from_angle(1.0), aj.SGD(1.0), 5, over={"eta": (0.1, 0.5)})
        >>> tuned.rule.eta.item(), tuned.converged, tuned.on_bound
        (0.5, True, True)
    """

    rule: AbstractRule
    task: AbstractTask
    eps_g: Float[Array, ""]
    history: Float[Array, " evaluations"]
    converged: bool = eqx.field(static=True)
    on_bound: bool = eqx.field(static=True)
    at_floor: bool = eqx.field(static=True)
    restricted: bool = eqx.field(static=True)

    def __repr__(self) -> str:
        """Return the rule's schedules and non-zero scalars, the error and the termination status."""
        rule_arguments = []
        for field in dataclasses.fields(self.rule):
            value = getattr(self.rule, field.name)
            is_schedule = field.name in self.rule.varying_fields and callable(value)
            if is_schedule or (getattr(value, "shape", None) == () and value != 0):
                text = type(value).__name__ if callable(value) else f"{value:.4g}"
                rule_arguments.append(f"{field.name}={text}")
        flags = {
            "converged": self.converged,
            "not converged": not self.converged,
            "on a bound": self.on_bound,
            "ε_g is at its rounding floor": self.at_floor,
            "limited by the stability margin": self.restricted,
        }
        status = "; ".join(description for description, is_set in flags.items() if is_set)
        rule_text = f"{type(self.rule).__name__}({', '.join(rule_arguments)})"
        return f"Tuned({rule_text}, ε_g = {self.eps_g:.3g}; {status})"


@run_as_small_job
def tune(
    task: AbstractTask,
    rule: AbstractRule,
    horizon: checks.Numbers,
    *,
    over: Mapping[str, checks.Numbers],
    knots: checks.Numbers = None,
    objective: Callable[[Curve], Any] | None = None,
    n: int | None = None,
    key: Array | None = None,
    runs: int = _DEFAULT_RUN_COUNT,
    progress: bool | None = None,
) -> Tuned:
    """Minimise log ε_g(α = `horizon`) over the fields in `over`.

    By default, this searches a grid and then runs SLSQP on the gradient of the N → ∞ theory. ANGD is
    constrained by a stability margin: multiplying both η and ρ by 1.3 may increase ε_g at most 3 times.

    Given `n` and `key`, it minimises the mean of log ε_g over simulated runs instead. That uses COBYQA, and
    needs neither a theory nor derivatives.

    Args:
        task: The task, which supplies the values of its fields that are not tuned.
        rule: The rule, likewise. Its values of the tuned fields are one of the starting points.
        horizon: The time α at which to minimise the error, or several times for an `objective` to use.
        over: Maps fields of the rule, the task or its inputs to (low, high) bounds, which a vector's entries
            share. With low ≤ 0 a field is searched and interpolated linearly, and otherwise by its logarithm.
        knots: Maps each field to be tuned as a `Schedule` to a number of evenly spaced knots, or to their
            times. A count or times given without a mapping apply to `eta`.
        objective: A function from a `Curve` to the scalar to minimise instead of log ε_g. On the theory it
            must be written in `jax.numpy`. On simulations it receives one run at a time.
        n: The input dimension N of the simulated runs.
        key: The random key of the simulated runs.
        runs: The number of simulated runs for each setting.
        progress: Whether to show a progress bar. By default, only in a terminal or a notebook.

    Returns:
        A `Tuned` with the best rule and task.

    Raises:
        SolveError: If every setting tried diverges or violates the stability margin.
        ValueError: If `over` or `knots` is invalid, or only one of `n` and `key` is given.

    Examples:
        >>> tuned = aj.tune(aj.Committee.from_angle(1.0), aj.SGD(1.0), 5, over={"eta": (0.1, 3)})
        >>> round(tuned.rule.eta.item(), 1)
        1.1
    """
    checks.require_x64("tune")
    times = np.atleast_1d(checks.as_array("horizon", horizon))
    checks.require_shape("horizon", times, "times")
    final_time = times[-1]
    checks.require(
        checks.check_range("horizon", final_time, 0, strict=True), *checks.check_times("horizon", times)
    )
    if (n is None) != (key is None) or (n is None and runs != _DEFAULT_RUN_COUNT):
        raise ValueError(
            "tune needs both key and n to tune on simulated runs, or none of key, n and runs to tune on the "
            f"theory; got n={n}, runs={runs} and {'no' if key is None else 'a'} key"
        )
    # The search uses a copy whose functions of α are traced once. The result keeps the caller's functions.
    original_problem = TuningProblem(*validate_task_and_rule(task, rule))
    traced_problem = TuningProblem(*validate_task_and_rule(task, rule, times))
    space = SearchSpace.from_arguments(traced_problem, final_time, over, knots)

    error_floor = float(traced_problem.task.compute_largest_floor(final_time))
    with create_progress_bar(progress, None, " settings") as bar:
        arguments = (traced_problem, space, times, Objective(objective, error_floor), bar)
        search = TheorySearch(*arguments) if n is None else RunSearch(*arguments, n=n, key=key, runs=runs)
        minimum = search.find_minimum()
        best_problem = space.decode_point(original_problem, minimum.x)
        # The knots may be unable to represent the caller's schedule, which can then be better than any point.
        if space.has_schedule_within_bounds(traced_problem, final_time) and search.is_better(
            traced_problem, best_problem
        ):
            best_problem = original_problem
            minimum = minimum._replace(x=space.encode_problem(traced_problem))
        eps_g = search.compute_final_error(best_problem)
    history = np.minimum.accumulate(search.history)
    return Tuned(
        best_problem.rule,
        best_problem.task,
        jnp.asarray(eps_g),
        jnp.asarray(history) if objective else jnp.maximum(np.append(history, eps_g), eps_g),
        converged=minimum.converged,
        on_bound=bool((np.abs(minimum.x[None] - space.bounds) < BOUND_TOLERANCE).any()),
        at_floor=bool(eps_g <= error_floor),
        restricted=bool(minimum.is_constrained),
    )
