"""`tune` on the theory and on runs, against known optima."""

import jax
import numpy as np
import optax
import pytest

import angd_jax as aj

ONE_UNIT = aj.Committee([[1.21]], [[1.1]], [[1]])
PLAIN_SGD = optax.sgd(1.0)
NOISY = aj.Committee.from_angle(np.pi / 2, noise=0.01)


def test_tune_finds_published_rate():
    tuned = aj.tune(ONE_UNIT, aj.SGD(1), 30, over={"eta": (0.1, 10)})
    assert tuned.rule.eta == pytest.approx(2.70, abs=0.01)
    assert tuned.converged and not (tuned.on_bound or tuned.at_floor or tuned.restricted)
    assert tuned.eps_g == aj.solve(ONE_UNIT, tuned.rule, [30]).eps_g[0] == tuned.history[-1]
    assert (np.diff(tuned.history) <= 0).all() and "eta=2.69" in repr(tuned)


def test_tune_finds_near_optimal_rate_at_error_floor():
    tuned = aj.tune(ONE_UNIT, aj.SGD(0.5), 1000, over={"eta": (0.1, 10)})
    assert tuned.at_floor and tuned.rule.eta == pytest.approx(2.70, abs=0.05)


def test_tune_reports_active_bound():
    tuned = aj.tune(ONE_UNIT, aj.SGD(2.7), 30, over={"eta": (0.1, 1.7)})
    assert tuned.on_bound and tuned.rule.eta == 1.7


@pytest.mark.slow
def test_tune_recovers_from_divergent_initial_rate():
    """A linear unit's error falls at the rate η(2 − η)."""
    task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
    assert aj.tune(task, aj.SGD(50), 10, over={"eta": (0.01, 100)}).rule.eta == pytest.approx(1, abs=1e-3)
    with pytest.raises(aj.SolveError, match="every setting"):
        aj.tune(task, aj.SGD(50), 10, over={"eta": (10, 100)})


@pytest.mark.slow
def test_failed_line_search_is_not_converged():
    class WrongGradientSGD(aj.SGD):
        def flow(self, averages, memory, eta):
            return super().flow(averages, memory, 2 * jax.lax.stop_gradient(eta) - eta)

    assert not aj.tune(ONE_UNIT, WrongGradientSGD(1), 30, over={"eta": (0.1, 10)}).converged


@pytest.mark.slow
def test_tuned_sgd_schedule_is_never_worse_than_initial():
    tuned = aj.tune(NOISY, aj.SGD(0.4), 300, over={"eta": (1e-3, 3)}, knots=12)
    assert tuned.eps_g < 9e-5 and tuned.rule.eta.values.shape == (12,)
    # Two knots cannot match twelve, so tune returns the initial schedule.
    assert aj.tune(NOISY, tuned.rule, 300, over={"eta": (1e-3, 3)}, knots=2).eps_g <= tuned.eps_g


@pytest.mark.validation
def test_ngd_schedule_tends_to_one_over_alpha():
    knots = np.geomspace(10, 3000, 8)
    schedule = aj.tune(NOISY, aj.NGD(0.05), 3000, over={"eta": (1e-5, 1)}, knots=knots).rule.eta
    np.testing.assert_allclose((schedule.values * knots)[-3:], 1, atol=0.15)


@pytest.mark.slow
def test_tuned_perceptron_rate_matches_grid_minimum():
    task = aj.Perceptron(inputs=aj.Correlated(10, 0.6))
    tuned = aj.tune(task, aj.AdaTron(), 5, over={"eta": (0.01, 100)})
    grid = aj.sweep(task, aj.AdaTron(), [5], over={"eta": np.geomspace(0.01, 100, 60)})
    assert tuned.eps_g <= grid.eps_g.min().item()


@pytest.mark.slow
def test_tune_on_runs_reports_error_of_validation_runs():
    """Each step multiplies the error by 1 − (η/N)(2 − η(N + 2)/N), so at small N the best η is below 1."""
    task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
    over = {"eta": (0.01, 100)}
    tuned = aj.tune(task, aj.SGD(50), 10, over=over, n=4, key=0, runs=256)
    grid = aj.sweep(task, aj.SGD(1), [10], over={"eta": np.linspace(0.5, 1.3, 17)}, n=4, key=1, runs=1024)
    best = np.log(grid.eps_g).mean("run").idxmin("eta").item()
    assert tuned.rule.eta == pytest.approx(best, abs=0.07) and best < 0.9 and tuned.converged
    medians = [
        np.median(aj.simulate(task, tuned.rule, [10], n=4, key=key, runs=256).eps_g) for key in range(8)
    ]
    assert tuned.eps_g not in medians and min(medians) / 1.5 < tuned.eps_g < 1.5 * max(medians)
    assert tuned.eps_g == aj.tune(task, aj.SGD(50), 10, over=over, n=4, key=0, runs=256).eps_g


@pytest.mark.slow
def test_tune_on_runs_needs_no_theory():
    class ScaledRule(aj.AbstractRule):
        gain: float

        def step(self, state, inputs, targets, eta):
            errors = state.predict(inputs) - targets
            return aj.Update(-eta * self.gain / inputs.shape[1] * errors[None] @ inputs)

    task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
    tuned = aj.tune(task, ScaledRule(0.5, 0.01), 10, over={"gain": (1e-3, 1e3)}, n=100, key=0)
    assert tuned.rule.gain == pytest.approx(2, rel=0.15) and tuned.eps_g < 2e-4 and not tuned.restricted
    with pytest.raises(aj.SolveError, match="every setting"):
        aj.tune(task, ScaledRule(0.5, 0.01), 10, over={"gain": (50, 1e3)}, n=100, key=0)


@pytest.mark.slow
@pytest.mark.parametrize("upper_bound", [3, 100, 1e4])
@pytest.mark.validate_later_cases
def test_tune_on_runs_resolves_minimum_far_below_upper_bound(upper_bound):
    """The exact recursion for a linear unit at N = 50 has its minimum of 8.7e-4 at η = 0.261."""
    task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear(), noise=0.01)
    tuned = aj.tune(task, aj.OptaxRule(PLAIN_SGD), 20, over={"eta": (0, upper_bound)}, n=50, key=0)
    assert tuned.converged and 0.2 < tuned.rule.eta < 0.33 and tuned.eps_g < 1.3 * 8.7e-4
