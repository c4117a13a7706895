"""ANGD's theory: its speed, its accuracy against simulations, and the stability of its tuned rates."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import angd_jax as aj
from tests.oracles.angd_scores import (
    Case,
    create_task_and_rule,
    create_tuning_tasks,
    score_predictions,
    simulate_without_warnings,
    tune_and_simulate,
)
from tests.oracles.scipy_closure import ScipyClosure

from .per_example import RULES, create_committee
from .theory import find_loosest_tolerance
from .timing import Row, measure_peak_megabytes, time_call, time_repeated_calls

_REFERENCE_DIRECTORY = Path(__file__).parent.parent / "tests" / "reference"


def benchmark_angd_solves(short: bool) -> Iterator[Row]:
    """Time ANGD's theory at the paper's rates, against SciPy for K ≤ 2."""
    tasks = {f"K = 2, κ = π/{d}": aj.Committee.from_angle(np.pi / d) for d in ((8,) if short else (2, 8))}
    tasks |= {f"K = {k}": create_committee(k) for k in (() if short else (1, 4, 8, 16))}
    alphas = np.linspace(0, 800, 101)
    for job, task in tasks.items():
        k = len(task.Q)
        call = functools.partial(aj.solve, task, RULES["ANGD"], alphas)
        jax.clear_caches()
        row: Row = {"job": job, "cold s": "", "our ms": "", "SciPy ms": "", "times as fast": ""}
        if k > 8:  # One call is enough, and compilation is a small part of it.
            peak = measure_peak_megabytes(
                lambda row=row, call=call: row.update({"cold s": time_call(call)[0]})
            )
            yield row | {"peak MB": peak}
            continue
        timing = time_repeated_calls(call)
        row |= {"cold s": timing.cold, "our ms": 1e3 * timing.warm, "peak MB": measure_peak_megabytes(call)}
        if k <= 2:
            scipy_seconds = _time_scipy_closure(task, alphas, float(timing.result.eps_g[-1]))
            row |= {"SciPy ms": 1e3 * scipy_seconds, "times as fast": scipy_seconds / timing.warm}
        yield row


def _time_scipy_closure(task: aj.Committee, alphas: np.ndarray, expected_final_error: float) -> float:
    """Return SciPy's seconds with about as many nodes as `solve`, at a relative error of 1e-6 in ε_g."""
    k = len(task.Q)
    rule = RULES["ANGD"]
    equations = ScipyClosure(np.array(task.T), k, float(rule.eta), float(rule.rho), 16 if k == 1 else 9)
    solve_with_scipy = functools.partial(equations.solve, np.array(task.Q), np.array(task.R), alphas)
    exact = solve_with_scipy(1e-11)
    assert abs(np.log(expected_final_error) / np.log(exact[-1]) - 1) < 0.03, (
        f"the final eps_g is {expected_final_error:.3g} from solve, but {exact[-1]:.3g} from SciPy"
    )
    tolerance = find_loosest_tolerance(solve_with_scipy, exact, 1e-6, 1e-10)
    return time_repeated_calls(functools.partial(solve_with_scipy, tolerance)).warm


def _draw_case(seed: int) -> Case:
    """Return a random setting. Some have heads, long or nearly parallel teacher units, or K ≠ M."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low: float, high: float, size: int | None = None) -> Any:
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    k, m = [(1, 1), (2, 2), (2, 2), (3, 3), (3, 2), (4, 4)][seed % 6]
    activation = rng.choice(["Erf", "Erf", "ReLU"])
    cosine = rng.choice([0, 0, 0.5, 0.85])
    T = draw_log_uniform(0.7, 10 if activation == "Erf" else 1.4) * ((1 - cosine) * np.eye(m) + cosine)
    J = rng.normal(size=(k, 30)) / 7
    eta = draw_log_uniform(0.04, 0.4)
    rho = draw_log_uniform(0.1, 1.2) / k
    return {
        "Q": J @ J.T,
        "R": J[:, :m] @ np.linalg.cholesky(T).T,
        "T": T,
        "activation": activation,
        "head": draw_log_uniform(0.5, 2, k) if k == m and rng.random() < 0.4 else None,
        "noise": draw_log_uniform(0.003, 0.04) * (rng.random() < 0.25),
        "eta": eta,
        "rho": rho,
        "shared_inputs": rng.random() < 0.8,
        "horizon": min(260, 10 / eta + 6 / rho),
    }


def _simulate_case(seed: int) -> Case:
    """Return a random setting with a summary of six runs, in the format of `score_predictions`.

    Its kind is "fails" if no run learns, "steady" if the runs decrease together, and otherwise "erratic".
    """
    case = _draw_case(seed)
    alphas = np.linspace(0, case["horizon"], 241)
    runs = simulate_without_warnings(
        *create_task_and_rule(case), alphas, n=720 // len(case["Q"]), key=seed, runs=6
    )
    late_errors = np.nan_to_num(runs.eps_g[:, -40:].mean(1), nan=np.inf)
    levels = np.array([level for level in (0.03, 1e-3, 1e-5) if level > 10 * case["noise"] * case["eta"]])
    times = np.asarray(runs.time_to(levels))
    is_consistent = np.ptp(times, axis=0) < 0.25 * np.median(times, 0)
    is_consistent &= times.min(0) > 0
    has_error_increased = not (runs.eps_g < 3 * np.minimum.accumulate(runs.eps_g, 1) + 1e-11).all()
    if late_errors.min() > 0.3:
        return case | {"kind": "fails"}
    if has_error_increased or not is_consistent.any():
        return case | {"kind": "erratic", "best_late_eps_g": late_errors.min()}
    case |= {"kind": "steady", "levels": levels[is_consistent], "alpha": np.median(times, 0)[is_consistent]}
    return case | ({"late_eps_g": late_errors.mean()} if case["noise"] else {})


def benchmark_angd_accuracy(short: bool) -> Iterator[Row]:
    """Score each closure against stored simulations and, unless `short`, against 48 random settings."""
    file_names = {"stored": "angd_runs.json", "with three bands": "angd_spectrum_runs.json"}
    case_sets = {
        name: json.loads((_REFERENCE_DIRECTORY / file_name).read_text())["cases"]
        for name, file_name in file_names.items()
    }
    if not short:
        case_sets["drawn"] = [_simulate_case(seed) for seed in range(48)]
    for name, cases in case_sets.items():
        for closure in ("corrected",) if "variances" in cases[0] else ("corrected", "paper"):
            yield {"settings": f"{len(cases)} {name}", "closure": closure} | score_predictions(cases, closure)


def benchmark_angd_tuning(short: bool) -> Iterator[Row]:
    """Tune η and ρ on the theory, and check them in 32 simulated runs."""
    for name, (task, horizon) in list(create_tuning_tasks().items())[: 1 if short else None]:
        yield {"task": name} | tune_and_simulate(task, horizon, 32)
