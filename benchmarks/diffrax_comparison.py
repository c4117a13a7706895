"""`solve` against `diffrax.diffeqsolve` on the same equations, with the same error norm.

Our times go through the public API with no `jit` around it, so they include validation and other Python
overhead. The baseline is one compiled program. Each ratio is `diffeqsolve`'s time over ours.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import angd_jax as aj

from .baselines.diffrax_solve import BaselineResult, ExtrapolatedEuler, SolverOptions, solve_with_diffrax
from .timing import Row, Timing, time_call, time_repeated_calls

_KNOT_COUNT = 20
_WARM_BUDGET_SECONDS = 0.3
_ERROR_OFFSET = 1e-8  # Differences are relative to ε_g plus this, since the two solves stop at different α.
_MAX_CORRECT_DIFFERENCE = 1e-3

# One checkpoint for each step avoids recomputation. With 20 knots, this is several times faster than
# `ForwardMode`, and twice as fast as `Dopri8(scan_kind="bounded")`.
_REVERSE_MODE_OPTIONS = SolverOptions(adjoint=diffrax.RecursiveCheckpointAdjoint(512), max_steps=512)
# Like `solve`, this adjoint alone supports `grad`, `jacfwd` and `hessian`.
_ALL_MODE_OPTIONS = SolverOptions(adjoint=diffrax.DirectAdjoint(), max_steps=512)


class _RuleCase(NamedTuple):
    """A rule as a function of η, its constant η, and the last α of its solves."""

    create_rule: Callable[[Any], aj.AbstractRule]
    eta: float
    final_alpha: float


_RULE_CASES = {
    "SGD": _RuleCase(aj.SGD, 1.0, 300),
    "ANGD": _RuleCase(lambda eta: aj.ANGD(eta, 0.1), 0.01, 800),
}


def benchmark_against_diffrax(short: bool) -> Iterator[Row]:
    """Yield a table of ordinary solves and gradients, then one of stiff and symmetric solves."""
    for name, case in list(_RULE_CASES.items())[: 1 if short else None]:
        yield _compare_values(name, case)
        yield _compare_gradients(name, case, uses_knots=False)
        if not short:
            yield _compare_gradients(name, case, uses_knots=True)
    if not short:
        yield _compare_gradients("SGD", _RULE_CASES["SGD"], uses_knots=True, supports_all_modes=True)
    for name, case in list(_create_regression_cases().items())[: 1 if short else None]:
        yield from _compare_regression_case(name, case)


def _time_from_cold(call: Callable[[], Any]) -> Timing:
    """Time `call` with empty caches, so that the first call includes tracing and compilation."""
    jax.clear_caches()
    return time_repeated_calls(call, _WARM_BUDGET_SECONDS)


def _compute_error_difference(eps_g: Array, expected: Array) -> float:
    """Return the largest relative difference between two curves, or NaN if either is incomplete."""
    return float(np.max(np.abs(np.asarray(eps_g) - expected) / (np.asarray(expected) + _ERROR_OFFSET)))


def _create_timing_row(job: str, ours: Timing, baseline: Timing, difference: float) -> Row:
    assert difference < _MAX_CORRECT_DIFFERENCE, f"{job}: the results differ by {difference:.3g}"
    return {
        "job": job,
        "our cold s": ours.cold,
        "diffeqsolve cold s": baseline.cold,
        "cold ratio": baseline.cold / ours.cold,
        "our ms": 1e3 * ours.warm,
        "diffeqsolve ms": 1e3 * baseline.warm,
        "warm ratio": baseline.warm / ours.warm,
        "relative difference": difference,
    }


def _compare_values(name: str, case: _RuleCase) -> Row:
    """Time a curve of 101 points at K = M = 2."""
    task = aj.Committee.from_angle(np.pi / 2)
    rule = case.create_rule(case.eta)
    alphas = np.linspace(0, case.final_alpha, 101)
    ours = _time_from_cold(functools.partial(aj.solve, task, rule, alphas))
    baseline = _time_from_cold(functools.partial(solve_with_diffrax, task, rule, alphas, SolverOptions()))
    difference = _compute_error_difference(baseline.result.observables.eps_g, ours.result.eps_g)
    return _create_timing_row(f"{name}, value", ours, baseline, difference)


def _compare_gradients(name: str, case: _RuleCase, uses_knots: bool, supports_all_modes: bool = False) -> Row:
    """Time the gradient of the final log ε_g on a noisy task, in a constant η or in a schedule's values."""
    task = aj.Committee.from_angle(np.pi / 2, noise=0.01)
    alphas = np.array([case.final_alpha], float)
    knots = np.linspace(0, case.final_alpha, _KNOT_COUNT)
    if uses_knots:
        mode = "DirectAdjoint" if supports_all_modes else "reverse mode"
        job = f"{name}, gradient in {_KNOT_COUNT} knots ({mode})"
        parameters = case.eta * jnp.linspace(1.5, 0.3, _KNOT_COUNT)
        options = _ALL_MODE_OPTIONS if supports_all_modes else _REVERSE_MODE_OPTIONS
        differentiate = jax.grad
    else:
        job = f"{name}, gradient in η (forward mode)"
        parameters = jnp.asarray(case.eta)
        options = SolverOptions()
        differentiate = jax.jacfwd

    def create_rule(parameters: Array) -> aj.AbstractRule:
        return case.create_rule(aj.Schedule(knots, parameters) if uses_knots else parameters)

    def compute_our_log_error(parameters: Array) -> Array:
        return jnp.log(aj.solve(task, create_rule(parameters), alphas).eps_g[0])

    def compute_baseline_log_error(parameters: Array) -> Array:
        result = solve_with_diffrax(task, create_rule(parameters), alphas, options)
        return jnp.log(result.observables.eps_g[0])

    ours = _time_from_cold(functools.partial(jax.grad(compute_our_log_error), parameters))
    compute_baseline_gradient = jax.jit(differentiate(compute_baseline_log_error))
    baseline = _time_from_cold(functools.partial(compute_baseline_gradient, parameters))
    difference = float(np.linalg.norm(baseline.result - ours.result) / np.linalg.norm(ours.result))
    return _create_timing_row(job, ours, baseline, difference)


class _RegressionCase(NamedTuple):
    """A solve that motivates the package's own loop, and the baselines to try on it."""

    task: aj.AbstractTask
    rule: aj.AbstractRule
    alphas: np.ndarray
    baselines: dict[str, list[SolverOptions]]
    """For each label, variants that share one compiled program. The table shows the best of them."""


def _create_implicit_variants(max_steps: int, *root_tolerances: float) -> list[SolverOptions]:
    """Return options for Kvaerno5, whose step count depends strongly on its root finder's tolerance."""
    return [
        SolverOptions(diffrax.Kvaerno5(), max_steps=max_steps, root_tolerance=np.array(tolerance))
        for tolerance in root_tolerances
    ]


def _create_regression_cases() -> dict[str, _RegressionCase]:
    log_alphas = np.geomspace(0.1, 1e6, 101)
    power_law = aj.Spectrum(np.arange(1.0, 10_001) ** -1.5, alignment=1)
    our_implicit_step = {"our implicit step": [SolverOptions(ExtrapolatedEuler())]}
    return {
        "SGD, symmetric start, to α = 3000": _RegressionCase(
            aj.Committee(np.diag([1, 0.5]), np.zeros((2, 2)), np.eye(2)),
            aj.SGD(1.0),
            np.linspace(0, 3000, 31),
            {"Dopri8": [SolverOptions()], "Dopri8, our tied flow": [SolverOptions(preserves_symmetry=True)]},
        ),
        "AdaTron, batch 1000, to α = 10⁶": _RegressionCase(
            aj.Perceptron(inputs=aj.Correlated(1000, 0.6)),
            aj.AdaTron(),
            log_alphas,
            {
                "Kvaerno5": _create_implicit_variants(10_000, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6),
                **our_implicit_step,
            },
        ),
        "SGD, the power law, to α = 10⁶": _RegressionCase(
            aj.Committee.from_angle(np.pi / 2, inputs=power_law),
            aj.SGD(1.0),
            log_alphas,
            {
                "Dopri8": [SolverOptions(max_steps=10_000)],
                "Kvaerno5": _create_implicit_variants(400, 1e-3, 1e-6),
                **our_implicit_step,
            },
        ),
        "SGD, K = M = 5 with noise, to α = 10⁷": _RegressionCase(
            aj.Committee.random(0, 5, 5, noise=0.01),
            aj.SGD(0.5),
            10 * log_alphas,
            {"Dopri8": [SolverOptions(max_steps=10_000)], **our_implicit_step},
        ),
    }


class _Trial(NamedTuple):
    """One warm call of the baseline. `difference` is NaN if it did not reach the last α."""

    options: SolverOptions
    seconds: float
    result: BaselineResult
    difference: float

    @property
    def is_correct(self) -> bool:
        return self.difference < _MAX_CORRECT_DIFFERENCE

    @property
    def rank(self) -> tuple[float, ...]:
        """A sort key: the fastest correct trial comes first, and otherwise the one with the largest α."""
        return (0, self.seconds) if self.is_correct else (1, -float(self.result.final_alpha), self.seconds)

    def describe_outcome(self) -> str:
        if self.is_correct:
            return "correct"
        if not np.isnan(self.difference):
            return f"wrong: final ε_g = {self.result.observables.eps_g[-1]:.2g}"
        reason = "step limit" if self.result.result == diffrax.RESULTS.max_steps_reached else "failure"
        return f"{reason} at α = {self.result.final_alpha:.3g}"


def _compare_regression_case(job: str, case: _RegressionCase) -> Iterator[Row]:
    """Yield a row for each of the case's baselines. A baseline is correct if it agrees with `solve`."""
    arguments = (case.task, case.rule, case.alphas)
    ours = _time_from_cold(functools.partial(aj.solve, *arguments))

    def run_trial(options: SolverOptions) -> _Trial:
        seconds, result = time_call(functools.partial(solve_with_diffrax, *arguments, options))
        difference = _compute_error_difference(result.observables.eps_g, ours.result.eps_g)
        return _Trial(options, seconds, result, difference)

    for label, variants in case.baselines.items():
        jax.clear_caches()
        cold_seconds = run_trial(variants[0]).seconds
        best = min(map(run_trial, variants), key=lambda trial: trial.rank)
        warm_seconds = best.seconds
        if warm_seconds < _WARM_BUDGET_SECONDS:
            call = functools.partial(solve_with_diffrax, *arguments, best.options)
            warm_seconds = time_repeated_calls(call, _WARM_BUDGET_SECONDS).warm
        yield {
            "job": job,
            "solver": label
            if len(variants) == 1
            else f"{label}, root tolerance {best.options.root_tolerance:g}",
            "outcome": best.describe_outcome(),
            "steps": int(best.result.step_count),
            "our cold s": ours.cold,
            "diffeqsolve cold s": cold_seconds,
            "our ms": 1e3 * ours.warm,
            "diffeqsolve ms": 1e3 * warm_seconds,
            "warm ratio": warm_seconds / ours.warm if best.is_correct else "",
            "relative difference": "" if np.isnan(best.difference) else best.difference,
        }
