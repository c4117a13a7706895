"""Inputs that are not white: `solve` against SciPy, and the reduced method against a scan."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

import angd_jax as aj
from angd_jax.data.bands import compress_spectrum
from tests.oracles.scipy_bands import ScipyBandEquations

from .per_example import RULES, create_committee, create_simulation_call, measure_microseconds, measure_scan
from .simulation import create_comparison_row
from .timing import Row, time_call, time_repeated_calls

_POWER_LAW = np.arange(1.0, 10_001) ** -1.5
_MAX_SCIPY_SECONDS = 10


def _solve_spectrum(
    variances: np.ndarray, alignment: float, k: int, rule: aj.AbstractRule, alphas: np.ndarray
) -> aj.Curve:
    """Create a spectrum and solve on it, so that a timing includes the spectrum's compression."""
    inputs = aj.Spectrum(variances, alignment=alignment)
    task = aj.Committee.from_angle(np.pi / 2, inputs=inputs) if k == 2 else create_committee(k, inputs=inputs)
    return aj.solve(task, rule, alphas)


class _Trial(NamedTuple):
    """The time of one SciPy solve, and its largest relative error in ε_g."""

    seconds: float
    error: float


def _find_shortest_time(trials: list[_Trial], max_error: float, default: float = np.nan) -> float:
    return min((trial.seconds for trial in trials if trial.error <= max_error), default=default)


def _run_scipy_trials(solve_with_scipy: Callable, exact: np.ndarray, max_error: float) -> list[_Trial]:
    """Tighten each stiff method's tolerance until it is slower than the best trial within `max_error`."""
    trials = []
    for method in ("BDF", "LSODA", "Radau"):
        for tolerance in 10.0 ** np.arange(-5, -10.1, -0.5):
            seconds, eps_g = time_call(functools.partial(solve_with_scipy, method, tolerance))
            trials.append(_Trial(seconds, np.abs(eps_g / exact - 1).max()))
            if seconds >= _find_shortest_time(trials, max_error, _MAX_SCIPY_SECONDS):
                break
    return trials


def benchmark_power_law(short: bool) -> Iterator[Row]:
    """Time `solve` against SciPy on the same 48 bands, with SciPy's fastest method at each accuracy."""
    alphas = np.geomspace(0.1, 1e7, 101)
    for alignment in (1,) if short else (1, 0):
        jax.clear_caches()
        timing = time_repeated_calls(
            functools.partial(_solve_spectrum, _POWER_LAW, alignment, 2, aj.SGD(1.0), alphas)
        )
        task = timing.result.task
        bands = compress_spectrum(task.inputs)
        equations = ScipyBandEquations(
            np.array(task.T),
            2,
            1.0,
            np.array(bands.variances),
            np.array(bands.fractions),
            np.array(bands.shares),
        )
        solve_with_scipy = functools.partial(equations.solve, np.array(task.Q), np.array(task.R), alphas)
        exact = solve_with_scipy("LSODA", 1e-11)
        error = float(np.abs(timing.result.eps_g / exact - 1).max())
        assert error < 1e-5, f"solve and SciPy differ by {error:.3g} at alignment={alignment}"
        trials = _run_scipy_trials(solve_with_scipy, exact, error)
        scipy_seconds = _find_shortest_time(trials, error)
        yield {
            "alignment": alignment,
            "error": error,
            "cold s": timing.cold,
            "our ms": 1e3 * timing.warm,
            "SciPy ms": 1e3 * scipy_seconds,
            "speed-up": scipy_seconds / timing.warm,
            "SciPy to 1e-3, ms": 1e3 * _find_shortest_time(trials, 1e-3),
        }


def benchmark_band_solves(short: bool) -> Iterator[Row]:
    """Time solves on other spectra, rules and sizes, without a baseline."""
    three_bands = np.array([3, 1, 0.1])
    wide_power_law = np.arange(1.0, 1e6) ** -1.5
    linear_alphas = np.linspace(0, 1000, 101)
    log_alphas = np.geomspace(0.1, 1e7, 101)
    jobs = {
        "SGD, three bands": (three_bands, 0, 2, RULES["SGD"], linear_alphas),
        "ANGD, three bands": (three_bands, 0, 2, RULES["ANGD"], linear_alphas),
        "ANGD, the power law": (_POWER_LAW, 1, 2, RULES["ANGD"], linear_alphas),
        "SGD, the power law, 10⁴ times": (_POWER_LAW, 1, 2, RULES["SGD"], np.geomspace(0.1, 1e7, 10_000)),
        "SGD, 10⁶ eigenvalues over nine decades": (wide_power_law, 1, 2, RULES["SGD"], 1e3 * log_alphas),
        "SGD, the power law, K = 4": (_POWER_LAW, 1, 4, RULES["SGD"], log_alphas),
        "SGD, the power law, K = 8": (_POWER_LAW, 1, 8, RULES["SGD"], log_alphas),
    }
    for job, arguments in list(jobs.items())[: 2 if short else None]:
        jax.clear_caches()
        timing = time_repeated_calls(functools.partial(_solve_spectrum, *arguments))
        yield {"job": job, "cold s": timing.cold, "warm ms": 1e3 * timing.warm}


def benchmark_band_runs(short: bool) -> Iterator[Row]:
    """Time the reduced method on three bands. The scan draws white inputs, which is no slower."""
    task = aj.Committee.from_angle(np.pi / 2, inputs=aj.Spectrum([3, 1, 0.1]))
    our_microseconds = {
        n: measure_microseconds(create_simulation_call(task, RULES["SGD"], n)) for n in (500, 2000, 10**6)
    }
    for n, baseline, baseline_microseconds in (
        (2000, "scan", measure_scan("SGD", 2, 2000)),
        (10**6, "ours at N = 500", our_microseconds[500]),
    ):
        job = f"SGD, three bands, N = {n:,}"
        yield create_comparison_row(job, baseline, baseline_microseconds, our_microseconds[n])
