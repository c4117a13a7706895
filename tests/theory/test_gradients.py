"""Derivatives of `solve` against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from tests.support import validate_except


def assert_gradient_matches_differences(function, point, step=1e-4):
    point = np.array(point, float)
    steps = step * np.diag(np.maximum(abs(point), 0.01))
    differences = [(function(point + h) - function(point - h)) / (2 * h.sum()) for h in steps]
    np.testing.assert_allclose(jax.grad(function)(point), differences, rtol=1e-4, atol=1e-6)


def compute_log_error(task, rule, alpha):
    return jnp.log(aj.solve(task, rule, [alpha]).eps_g[0])


RULES = {
    "sgd": lambda x: aj.SGD(10 * x[0], weight_decay=x[1] / 20, head_eta=x[1]),
    "ngd": lambda x: aj.NGD(aj.Schedule([5, 30], x[:2])),
    "corrected": lambda x: aj.ANGD(x[0], x[1]),
    "paper": lambda x: aj.ANGD(x[0], x[1], closure="paper"),
    "function": lambda x: aj.SGD(lambda alpha: 10 * x[0] / (1 + x[1] * alpha)),
}


@pytest.mark.parametrize("name", ["sgd", *validate_except([*RULES][1:], "ngd", "corrected")])
def test_gradient_in_rates_noise_angle_and_overlaps(name):
    def compute_objective(x):
        start = aj.Committee.from_angle(x[3])
        task = aj.Committee(start.Q.at[0, 0].set(x[4]), start.R.at[0, 1].add(x[5]), start.T, noise=x[2])
        return compute_log_error(task, RULES[name](x), 60)

    assert_gradient_matches_differences(compute_objective, [0.05, 0.2, 0.01, 1.2, 1.0, 0.0])


@pytest.mark.validation
def test_angd_forward_mode_reverse_mode_and_hessian():
    task = aj.Committee.from_angle(np.pi / 2)

    def compute_objective(x, alpha):
        return compute_log_error(task, aj.ANGD(x[0], x[1]), alpha)

    compute_forward_gradient = jax.jit(jax.jacfwd(compute_objective))
    point = np.array([0.2, 0.2])
    assert_gradient_matches_differences(lambda x: compute_objective(x, 600.0), [0.01, 0.1])
    np.testing.assert_allclose(
        compute_forward_gradient(point, 40.0), jax.grad(compute_objective)(point, 40.0), 1e-6
    )
    differences = [
        (compute_forward_gradient(point + h, 40.0) - compute_forward_gradient(point - h, 40.0)) / 2e-5
        for h in 1e-5 * np.eye(2)
    ]
    np.testing.assert_allclose(jax.hessian(compute_objective)(point, 40.0), differences, 1e-3)


@pytest.mark.validation
def test_angd_gradient_with_symmetric_relu_units():
    """The gradient must include the jump of ReLU's slope and perturbations that break the symmetry."""

    def compute_objective(x):
        R = jnp.full((3, 2), 0.1).at[0, 0].add(x[1]).at[2, 1].set(0.3)
        task = aj.Committee(np.eye(3), R, np.diag([1, 1.5]), activation=aj.ReLU())
        return compute_log_error(task, aj.ANGD(x[0], 0.2), 10)

    point = np.array([0.1, 0.0])
    differences = [
        (compute_objective(point + h) - compute_objective(point - h)) / 2e-3 for h in 1e-3 * np.eye(2)
    ]
    np.testing.assert_allclose(jax.grad(compute_objective)(point), differences, 0.01)


@pytest.mark.slow
def test_gradient_in_jump_time_is_correct_or_rejected():
    task = aj.Committee([[0.5]], [[0]], [[1]], noise=0.01)

    def compute_objective(x):
        return compute_log_error(task, aj.SGD(lambda alpha: jnp.where(alpha < x[0], x[1], 0.2)), x[2])

    with pytest.raises(ValueError, match="Schedule"):
        jax.grad(lambda time: compute_objective([time, 1.5, 20.0]))(15.0)
    assert_gradient_matches_differences(lambda x: compute_objective([15.0, x[0], x[1]]), [1.5, 20], 1e-3)
    assert_gradient_matches_differences(
        lambda x: compute_log_error(task, aj.SGD(aj.Schedule([x[0], x[0] + 0.01], [1.5, 0.2])), 20), [15]
    )


@pytest.mark.slow
def test_gradient_through_schedule_function_compiles_once(compilations):
    task = aj.Committee([[0.5]], [[0]], [[1]], noise=0.01)
    gradient = jax.grad(lambda eta: compute_log_error(task, aj.SGD(lambda alpha: eta / (1 + alpha)), 20))
    first = gradient(1.0)
    compilations.clear()
    assert gradient(0.7).item() != first.item() and not compilations


@pytest.mark.slow
def test_gradient_in_kink_time_is_not_rejected():
    def compute_objective(time):
        rule = aj.SGD(lambda alpha: jnp.where(alpha < time, 1, time / (alpha + 1e-9)))
        return compute_log_error(aj.Committee([[0.5]], [[0]], [[1]], noise=0.01), rule, 20)

    times = jnp.array([7, 7.01, 6.99])
    assert jax.grad(compute_objective)(times[0]).item() == pytest.approx(
        (compute_objective(times[1]) - compute_objective(times[2])).item() / 0.02, rel=0.01
    )


@pytest.mark.slow
def test_gradient_of_time_to():
    task = aj.Committee.from_angle(1.0)
    alphas = np.linspace(0, 400, 41)
    assert_gradient_matches_differences(lambda x: aj.solve(task, aj.SGD(x[0]), alphas).time_to(1e-4), [1.0])


@pytest.mark.validation
def test_relu_gradient_near_convergence():
    def compute_objective(x):
        return compute_log_error(aj.Committee.from_angle(x[1], activation=aj.ReLU()), aj.SGD(x[0]), 100)

    assert compute_objective([0.5, 1.4]) < np.log(1e-5)
    assert_gradient_matches_differences(compute_objective, [0.5, 1.4], 1e-3)


@pytest.mark.parametrize("rule", [aj.Hebb, aj.PerceptronRule, aj.AdaTron])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_perceptron_gradient_matches_finite_differences(rule):
    def compute_objective(x):
        return compute_log_error(aj.Perceptron(x[2], x[3], inputs=aj.Correlated(100, x[1])), rule(x[0]), 50)

    assert_gradient_matches_differences(compute_objective, [0.7, 0.6, 1.1, 0.2], 1e-3)
    for a in (0.0, 1.0):
        assert np.isfinite(jax.grad(compute_objective)(np.array([0.7, a, 1.1, 0.2]))).all()
