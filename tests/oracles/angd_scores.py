"""Scores of ANGD's theory, and of the rates that are tuned on it, against finite-N runs."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import angd_jax as aj

Case = dict[str, Any]
"""A setting and a summary of its runs, as in tests/reference/angd_runs.json."""


def create_task_and_rule(case: Case, closure: str = "corrected") -> tuple[aj.Committee, aj.ANGD]:
    options = {"noise": case["noise"], "activation": getattr(aj, case.get("activation", "Erf"))()}
    options |= {"student_head": case.get("head"), "teacher_head": case.get("head")}
    options |= {"inputs": aj.Spectrum(case["variances"])} if "variances" in case else {}
    rule = aj.ANGD(case["eta"], case["rho"], closure=closure, shared_inputs=case["shared_inputs"])
    return aj.Committee(case["Q"], case["R"], case["T"], **options), rule


def score_predictions(cases: Iterable[Case], closure: str = "corrected") -> dict[str, Any]:
    """Return the theory's relative errors in %. The error is 100% if a curve never reaches a level.

    A false convergence is a predicted final ε_g below 1e-3 where all runs fail, or 30 times below that of
    the best run.
    """
    time_errors = []
    floor_errors = []
    false_convergence_count = 0
    for case in cases:
        curve = aj.solve(
            *create_task_and_rule(case, closure), np.linspace(0, case["horizon"], 241), throw=False
        )
        late_error = float(curve.eps_g[-40:].mean())
        if case["kind"] == "steady":
            time_errors.append(np.abs(curve.time_to(case["levels"]) / np.array(case["alpha"]) - 1).max())
            floor_errors += [abs(late_error / case["late_eps_g"] - 1)] if "late_eps_g" in case else []
        elif case["kind"] == "fails":
            false_convergence_count += late_error < 1e-3
        else:
            is_below_best_run = case["best_late_eps_g"] > max(30 * late_error, 1e-6)
            false_convergence_count += is_below_best_run and not np.isnan(late_error)
    time_errors, floor_errors = (100 * np.nan_to_num(errors, nan=1) for errors in (time_errors, floor_errors))
    return {
        "steady": len(time_errors),
        "time, median": np.median(time_errors),
        "90th percentile": np.percentile(time_errors, 90),
        "noise floor, median": np.median(floor_errors) if len(floor_errors) else "",
        "false convergences": false_convergence_count,
    }


def simulate_without_warnings(*arguments: Any, **options: Any) -> aj.Curve:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return aj.simulate(*arguments, **options, progress=False)


def create_tuning_tasks() -> dict[str, tuple[aj.Committee, int]]:
    """Return a task and a tuning horizon for each label."""
    from_angle = aj.Committee.from_angle
    orthogonal_task = from_angle(np.pi / 2)
    return {
        "κ = π/8": (from_angle(np.pi / 8), 60),
        "κ = π/8, longer": (from_angle(np.pi / 8), 100),
        "κ = π/4": (from_angle(np.pi / 4), 60),
        "κ = π/2": (from_angle(np.pi / 2, n=200), 40),
        "κ = π/2, ReLU": (from_angle(np.pi / 2, activation=aj.ReLU()), 60),
        "κ = π/2, noise 0.01": (from_angle(np.pi / 2, noise=0.01), 60),
        "κ = π/2, T = 25 I": (aj.Committee(orthogonal_task.Q, orthogonal_task.R, 25 * np.eye(2)), 60),
        "K = 3": (aj.Committee.random(0, 3, 3, n=100), 100),
    }


def tune_and_simulate(
    task: aj.Committee, horizon: int, runs: int, closure: str = "corrected"
) -> dict[str, Any]:
    """Tune η and ρ on the theory, simulate them at N = 300, and return a summary.

    A run counts as stable if its final ε_g is at most 30 × max(tuned ε_g, 1e-10).
    """
    tuned = aj.tune(
        task, aj.ANGD(0.01, 0.1, closure=closure), horizon, over={"eta": (1e-3, 1), "rho": (1e-2, 2)}
    )
    errors = np.nan_to_num(
        simulate_without_warnings(task, tuned.rule, [horizon], n=300, key=0, runs=runs).eps_g[:, 0],
        nan=np.inf,
    )
    return {
        "horizon": horizon, "η": float(tuned.rule.eta), "ρ": float(tuned.rule.rho),
        "theory": float(tuned.eps_g), "median run": np.median(errors),
        "stable runs": int(np.sum(errors <= 30 * max(tuned.eps_g, 1e-10))),
    }  # fmt: skip
