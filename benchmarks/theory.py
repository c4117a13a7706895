"""`solve` against SciPy at equal accuracy, and the cost of its gradients."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import angd_jax as aj
from tests.oracles.scipy_theory import ScipyEquations

from .per_example import RULES, create_committee
from .timing import Row, measure_peak_megabytes, time_repeated_calls


def _compute_relative_error(eps_g: np.ndarray, exact: np.ndarray) -> float:
    return float(np.max(np.abs(eps_g - exact) / (exact + 1e-8)))


def find_loosest_tolerance(
    solve_with_scipy: Callable, exact: np.ndarray, max_error: float, min_tolerance: float = 1e-12
) -> float:
    """Return the largest tolerance at which SciPy is within `max_error` of `exact`, else `min_tolerance`."""
    for tolerance in 10.0 ** np.arange(-6, np.log10(min_tolerance), -0.5):
        if _compute_relative_error(solve_with_scipy(tolerance), exact) <= max_error:
            return tolerance
    return min_tolerance


def benchmark_solves_against_scipy(short: bool) -> Iterator[Row]:
    """Time SGD's and NGD's theory. SciPy gets the loosest tolerance at which it is as accurate as `solve`."""
    for k in (2,) if short else (1, 2, 4, 8, 16):
        task = aj.Committee.from_angle(np.pi / 8) if k == 2 else create_committee(k)
        for name, rule in {"SGD": aj.SGD(min(0.5, 2 / k)), "NGD": RULES["NGD"]}.items():
            # `solve` stops at convergence and SciPy does not, so later times would bias the comparison.
            convergence_alpha = aj.solve(task, rule, np.linspace(0, 1000, 101)).time_to(1e-8)
            alphas = np.linspace(0, np.nan_to_num(convergence_alpha, nan=1000), 101)
            equations = ScipyEquations(name, np.array(task.T), k, float(rule.eta))
            solve_with_scipy = functools.partial(equations.solve, np.array(task.Q), np.array(task.R), alphas)
            call = functools.partial(aj.solve, task, rule, alphas)
            jax.clear_caches()
            timing = time_repeated_calls(call)
            # Without `max_step`, SciPy's steps on a flat curve are too long for its interpolant.
            exact = solve_with_scipy(1e-13, max_step=alphas[-1] / 300)
            error = _compute_relative_error(timing.result.eps_g, exact)
            assert error < 1e-4, f"solve and SciPy differ by {error:.3g} for {name} at K = {k}"
            tolerance = find_loosest_tolerance(solve_with_scipy, exact, error)
            scipy_seconds = time_repeated_calls(functools.partial(solve_with_scipy, tolerance)).warm
            yield {
                "rule": name,
                "K": k,
                "error": error,
                "cold s": timing.cold,
                "our ms": 1e3 * timing.warm,
                "SciPy ms": 1e3 * scipy_seconds,
                "speed-up": scipy_seconds / timing.warm,
                "peak MB": measure_peak_megabytes(call),
            }


def benchmark_other_solves(short: bool) -> Iterator[Row]:
    """Time solves that have no baseline: ReLU, long plateaus, many recorded times and stiff perceptrons."""
    erf_task = aj.Committee.from_angle(1.0)
    relu_task = aj.Committee.from_angle(1.0, activation=aj.ReLU())
    small_angle_task = aj.Committee.from_angle(np.pi / 32)
    large_batch_task = aj.Perceptron(inputs=aj.Correlated(10**5, 0.999))
    log_alphas = np.geomspace(0.01, 1e6, 100)
    jobs = {
        "ReLU, SGD, K = 2": (relu_task, RULES["SGD"], np.linspace(0, 400, 101)),
        "ReLU, ANGD, K = 2": (relu_task, RULES["ANGD"], np.linspace(0, 800, 101)),
        "ANGD at κ = π/32, to α = 3000": (small_angle_task, RULES["ANGD"], np.linspace(0, 3000, 10)),
        "ANGD, 10⁴ times": (erf_task, RULES["ANGD"], np.linspace(0, 900, 10_000)),
        "ANGD, 10⁴ log-spaced times": (erf_task, RULES["ANGD"], np.geomspace(0.01, 900, 10_000)),
        "PerceptronRule, batch 10⁵, to α = 10⁶": (large_batch_task, aj.PerceptronRule(), log_alphas),
        "AdaTron, batch 10⁵, to α = 10⁶": (large_batch_task, aj.AdaTron(), log_alphas),
    }
    for job, arguments in list(jobs.items())[: 2 if short else None]:
        jax.clear_caches()
        timing = time_repeated_calls(functools.partial(aj.solve, *arguments))
        yield {"job": job, "cold s": timing.cold, "warm ms": 1e3 * timing.warm}


def benchmark_gradients(short: bool) -> Iterator[Row]:
    """Time the gradient of log ε_g in ANGD's (η, ρ), by `jax.grad` with no `jit` around it."""
    for k in (2,) if short else (1, 2, 4):
        task = create_committee(k)

        def compute_log_error(rates: jax.Array, task: aj.Committee = task) -> jax.Array:
            return jnp.log(aj.solve(task, aj.ANGD(rates[0], rates[1]), [600]).eps_g[0])

        rates = jnp.array([0.01, 0.1])
        value_timing = time_repeated_calls(functools.partial(compute_log_error, rates))
        gradient_timing = time_repeated_calls(functools.partial(jax.grad(compute_log_error), rates))
        yield {
            "K": k,
            "cold s": gradient_timing.cold,
            "warm ms": 1e3 * gradient_timing.warm,
            "in solves": gradient_timing.warm / value_timing.warm,
        }
