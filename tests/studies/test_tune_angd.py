"""Rates that are tuned for ANGD must be stable in finite-N runs."""

import numpy as np
import pytest

import angd_jax as aj
from tests.oracles.angd_scores import create_tuning_tasks, tune_and_simulate

pytestmark = pytest.mark.slow

TASK = aj.Committee.from_angle(np.pi / 2, n=200)
RULE = aj.ANGD(0.01, 0.1)
BOUNDS = {"eta": (1e-3, 1), "rho": (1e-2, 2)}
MAX_MEDIAN_ERRORS = {"κ = π/8": 5e-5, "κ = π/2": 1e-5}


@pytest.mark.validation
@pytest.mark.parametrize("name", create_tuning_tasks())
def test_tuned_rates_are_stable_in_simulation(name):
    result = tune_and_simulate(*create_tuning_tasks()[name], runs=8)
    assert result["stable runs"] >= 6 and result["median run"] < MAX_MEDIAN_ERRORS.get(name, 0.01)


@pytest.mark.validation
def test_paper_closure_rates_are_stable_in_simulation():
    result = tune_and_simulate(*create_tuning_tasks()["κ = π/8"], runs=8, closure="paper")
    assert result["stable runs"] >= 6 and result["median run"] < 1e-3


@pytest.mark.parametrize(
    "over", [{"eta": (0.01, 0.3), "rho": (0.02, 0.4)}, {"eta": (1e-3, 10), "rho": (1e-3, 10)}]
)
@pytest.mark.validation
def test_margin_determines_result_regardless_of_bounds_and_initial_rule(over):
    near_unstable_rule = aj.ANGD(0.18, 0.38)
    tuned = aj.tune(TASK, near_unstable_rule, 40, over=over)
    assert (
        tuned.restricted
        and tuned.converged
        and tuned.eps_g > aj.solve(TASK, near_unstable_rule, [40]).eps_g[0]
    )
    scaled_rate_error = aj.solve(TASK, aj.ANGD(1.3 * tuned.rule.eta, 1.3 * tuned.rule.rho), [40]).eps_g[0]
    assert 2.9 < scaled_rate_error / tuned.eps_g <= 3
    assert np.median(aj.simulate(TASK, tuned.rule, [40], n=200, key=0, runs=9).eps_g) < 3e-5


@pytest.mark.validation
def test_margin_does_not_change_interior_optimum():
    task = aj.Committee.from_angle(np.pi / 2, noise=0.01)
    tuned = aj.tune(task, RULE, 60, over=BOUNDS)
    rates = np.array([tuned.rule.eta, tuned.rule.rho])
    steps = 0.02 * np.vstack([np.eye(2), -np.eye(2)])
    assert tuned.converged and not tuned.restricted
    assert all(aj.solve(task, aj.ANGD(*rates * (1 + step)), [60]).eps_g[0] > tuned.eps_g for step in steps)


def test_active_margin_is_reported_as_restricted():
    tuned = aj.tune(TASK, aj.ANGD(0.18, 0.38), 40, over={"eta": (0.01, 0.3), "rho": (0.02, 0.4)})
    scaled_rate_error = aj.solve(TASK, aj.ANGD(1.3 * tuned.rule.eta, 1.3 * tuned.rule.rho), [40]).eps_g[0]
    assert tuned.restricted and scaled_rate_error <= 3 * tuned.eps_g


def test_paper_closure_margin_is_evaluated_with_corrected_closure():
    """The paper's closure is stable at these ρ, even with both rates times 1.3. The corrected one is not."""
    rules = [aj.ANGD(0.01 * factor, 7 * factor, closure="paper") for factor in (1, 1.3)]
    error, scaled_rate_error = (aj.solve(TASK, rule, [10]).eps_g[0] for rule in rules)
    assert scaled_rate_error < 3 * error
    with pytest.raises(aj.SolveError, match="margin"):
        aj.tune(TASK, rules[0], 10, over={"rho": (5, 10)})


def test_bounds_without_feasible_point_are_rejected():
    with pytest.raises(aj.SolveError, match="every setting"):
        aj.tune(TASK, RULE, 10, over={"rho": (5, 10)})
    with pytest.raises(aj.SolveError, match="margin"):
        aj.tune(TASK, RULE, 40, over={"eta": (0.2, 0.22), "rho": (0.38, 0.4)})


@pytest.mark.validation
def test_tuned_schedule_outperforms_constant_rates_and_is_stable():
    task = aj.Committee.from_angle(np.pi / 8)
    tuned = aj.tune(task, RULE, 60, over=BOUNDS, knots=6)
    assert (
        tuned.restricted and tuned.converged and tuned.eps_g < aj.tune(task, RULE, 60, over=BOUNDS).eps_g / 10
    )
    assert np.sum(aj.simulate(task, tuned.rule, [60], n=300, key=0, runs=8).eps_g < 30 * tuned.eps_g) >= 6


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.validation
def test_rates_tuned_on_small_runs_generalise_to_new_runs():
    task = aj.Committee.from_angle(np.pi / 8)
    tuned = [
        aj.tune(task, RULE, 60, over=BOUNDS, **options) for options in ({}, {"n": 30, "key": 0, "runs": 16})
    ]
    errors = [aj.simulate(task, t.rule, [60], n=30, key=1, runs=64).eps_g for t in tuned]
    theory_tuned_log_error, run_tuned_log_error = np.log(np.nan_to_num(errors, nan=1e6)).mean((1, 2))
    assert run_tuned_log_error < theory_tuned_log_error + 1 < np.log(1e-3)
    assert 0.1 < tuned[1].eps_g / np.nanmedian(errors[1]) < 10
