import numpy as np
import pytest

import angd_jax as aj
from tests.support import assert_mean, load_reference_cases, mark_slow_except

RULES = {"hebb": aj.Hebb(), "perceptron": aj.PerceptronRule(), "adatron": aj.AdaTron()}
TIMES = np.array([0.5, 1, 2, 1e3, 1e5, 1e6])


def compute_errors(name, batch, a, alphas=TIMES):
    return np.asarray(aj.solve(aj.Perceptron(inputs=aj.Correlated(batch, a)), RULES[name], alphas).eps_g)


CASES = load_reference_cases("perceptron_theory")


@pytest.mark.parametrize(
    "case", mark_slow_except(CASES, *CASES[::4]), ids=lambda c: f"{c['rule']}-{c['batch']}-{c['a']}"
)
def test_curves_match_reference(case):
    np.testing.assert_allclose(
        compute_errors(case["rule"], case["batch"], case["a"], case["alpha"]), case["eps_g"], 1e-5
    )


@pytest.mark.parametrize("a", [0, 0.6, 0.999, 1])
@pytest.mark.parametrize("batch", [1, 100_000])
def test_hebb_matches_closed_form(batch, a):
    orthogonal_square = 1 + TIMES * batch * (1 + a**2 * (batch - 1) * 2 / np.pi * np.arcsin(a**2))
    angle = np.arctan2(np.sqrt(orthogonal_square), TIMES * batch * np.sqrt(2 / np.pi))
    np.testing.assert_allclose(compute_errors("hebb", batch, a), angle / np.pi, 1e-8)


def test_asymptotes_match_published_values():
    assert compute_errors("hebb", 1, 0)[-1] == pytest.approx((2 * np.pi * 1e6) ** -0.5, rel=1e-5)
    assert compute_errors("perceptron", 1, 0)[-1] == pytest.approx((2 / 3e6) ** (1 / 3) / np.pi, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["perceptron", "adatron"])
def test_extreme_batches_reduce_to_single_inputs(name):
    """A batch of uncorrelated inputs rescales α, and a batch of identical inputs rescales η."""
    batch = 100_000
    rule = RULES[name]
    np.testing.assert_allclose(
        compute_errors(name, batch, 0), compute_errors(name, 1, 0, batch * TIMES), 1e-6
    )
    single = aj.solve(aj.Perceptron(inputs=aj.Correlated(1, 0)), type(rule)(batch), TIMES).eps_g
    np.testing.assert_allclose(compute_errors(name, batch, 1), single, 1e-6)
    assert (compute_errors(name, batch, 0.999) < single).all()


@pytest.mark.parametrize("name", ["hebb", "adatron"])
def test_correlation_slows_learning_and_bounds_error(name):
    assert (compute_errors(name, 1000, 0.6) > 5 * compute_errors(name, 1000, 0)).all()
    large = compute_errors(name, 1000, 0.6)
    larger = compute_errors(name, 100_000, 0.6)
    assert (larger < large).all() and (larger > 0.9 * large).all()
    assert np.log10(larger[-1] / larger[-2]) == pytest.approx({"hebb": -0.5, "adatron": -1}[name], abs=0.01)


def test_perceptron_rule_error_is_asymptotically_independent_of_correlation():
    final_error = compute_errors("perceptron", 100, 0.6)[-1]
    assert final_error == pytest.approx(compute_errors("perceptron", 100, 0)[-1], rel=0.01)
    assert compute_errors("perceptron", 100_000, 0.6)[-1] < final_error / 9


def test_perceptron_rule_error_drops_abruptly_near_time_one():
    error_at_half, error_at_one, error_at_two, *_ = compute_errors("perceptron", 100_000, 0.6)
    assert error_at_one == pytest.approx(0.0130, rel=0.02) and error_at_half / error_at_two > 100


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.slow
def test_simulation_agrees_with_theory(name, binary):
    task = aj.Perceptron(0.8, 0.1, inputs=aj.Correlated(10, 0.6, binary=binary))
    alphas = [0, 0.2, 1, 3]
    theory = aj.solve(task, RULES[name], alphas)
    runs = aj.simulate(task, RULES[name], alphas, n=1000, key=0, runs=16)
    for field in ("eps_g", "Q", "R"):
        assert_mean(getattr(runs, field), getattr(theory, field), bias=0.003)


def test_aligned_student_is_stationary_and_antiparallel_student_learns():
    assert (aj.solve(aj.Perceptron(1, 1), aj.PerceptronRule(), [1, 100]).eps_g == 0).all()
    assert aj.solve(aj.Perceptron(1, -1), aj.PerceptronRule(), [1, 100]).eps_g[1] < 0.1
