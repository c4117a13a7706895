"""Rescaling a task, with the rates to match, rescales its results."""

import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj

ALPHAS = [0, 5, 40, 150]
BASE = aj.Committee.from_angle(1.2)


def create_scaled_task(factor, noise=0.0, **options):
    heads = {"student_head": [factor] * 2, "teacher_head": [factor] * 2}
    return aj.Committee(BASE.Q, BASE.R, BASE.T, noise=noise * factor**2, **heads, **options)


def create_linear_unit(**options):
    return aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear(), **options)


def draw_factors(count):
    return [1e-5, 1e4, *10 ** np.random.default_rng(0).uniform(-5, 5, count)]


@pytest.mark.parametrize(
    "create_rule",
    [lambda c: aj.SGD(1.5 / c**2, head_eta=0.1), lambda c: aj.NGD(0.1)],
    ids=["SGD", "NGD"],
)
@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_scaling_the_heads_scales_the_error(create_rule, noise):
    expected = aj.solve(create_scaled_task(1.0, noise), create_rule(1.0), ALPHAS)
    for factor in draw_factors(4):
        curve = aj.solve(create_scaled_task(factor, noise), create_rule(factor), ALPHAS)
        np.testing.assert_allclose(curve.eps_g / factor**2, expected.eps_g, 1e-5, 1e-14)
        np.testing.assert_allclose(curve.floor / factor**2, expected.floor)


@pytest.mark.validation
def test_scaling_the_weights_scales_the_error_of_relu_units():
    def compute_results(factor):
        task = aj.Committee(factor * BASE.Q, factor * BASE.R, factor * BASE.T, activation=aj.ReLU())
        return [*aj.solve(task, aj.SGD(0.5), ALPHAS).eps_g / factor, aj.critical_rate(task, aj.SGD(1.0))]

    for factor in (1e-16, 1e-30, 1e20):
        np.testing.assert_allclose(compute_results(factor), compute_results(1.0), 1e-4)


def test_scaling_the_heads_scales_the_error_of_runs():
    def compute_rescaled_errors(factor):
        task = create_scaled_task(factor, 0.01)
        return aj.simulate(task, aj.SGD(1 / factor**2), [0, 10, 40], n=20, key=0, runs=2).eps_g / factor**2

    for factor in draw_factors(2):
        np.testing.assert_allclose(compute_rescaled_errors(factor), compute_rescaled_errors(1.0), 1e-8)


@pytest.mark.slow
def test_scaling_the_heads_scales_the_error_of_angd():
    """ANGD's estimate starts as the identity, which is rescaled by the inputs' variance."""

    def compute_rescaled_errors(factor):
        task = create_scaled_task(factor, inputs=aj.Spectrum([factor**-2]))
        return aj.solve(task, aj.ANGD(0.05, 0.2), [0, 20, 100, 200]).eps_g / factor**2

    for factor in draw_factors(1):
        np.testing.assert_allclose(compute_rescaled_errors(factor), compute_rescaled_errors(1.0), 1e-3)


@pytest.mark.parametrize("factor", [1e-8, 1e-3, 1e6])
def test_linear_unit_matches_exact_solution_at_any_scale(factor):
    expected = factor**2 * np.exp(-0.75 * np.array([15, 25]))
    scaled_head_task = create_linear_unit(student_head=[factor], teacher_head=[factor])
    scaled_weight_task = aj.Committee([[factor**2]], [[0.0]], [[factor**2]], activation=aj.Linear())
    for task, eta in ((scaled_head_task, 0.5 / factor**2), (scaled_weight_task, 0.5)):
        curve = aj.solve(task, aj.SGD(eta), [15, 25])
        np.testing.assert_allclose(curve.eps_g, expected, 1e-4)
        np.testing.assert_allclose(aj.critical_rate(task, aj.SGD(1.0)), 4 * eta, 1e-6)


@pytest.mark.validation
def test_scaling_the_activation_scales_the_error():
    def compute_rescaled_errors(factor):
        gain = jnp.array(factor)
        task = aj.Committee([[0.5]], [[0.1]], [[1.0]], activation=aj.Activation(lambda x: gain * jnp.tanh(x)))
        curve = aj.solve(task, aj.SGD(1 / factor**2), [5, 20, 35])
        return np.append(curve.eps_g, curve.floor) / factor**2

    for factor in (1e-3, 1e3):
        np.testing.assert_allclose(compute_rescaled_errors(factor), compute_rescaled_errors(1.0), 1e-3)


@pytest.mark.validation
def test_plateaus_and_tuned_rates_scale_with_heads():
    expected = aj.fixed_point(create_scaled_task(1.0), aj.SGD(1.0))
    best_eta = aj.tune(create_scaled_task(1.0), aj.SGD(1.0), 150, over={"eta": (0.1, 3)}).rule.eta
    for factor in (1e-5, 1e4):
        plateau = aj.fixed_point(create_scaled_task(factor), aj.SGD(1 / factor**2))
        np.testing.assert_allclose(plateau.eps_g / factor**2, expected.eps_g, 1e-6)
        np.testing.assert_allclose(plateau.escape_time, expected.escape_time, 1e-6)
        bounds = 0.1 / factor**2, 3 / factor**2
        tuned = aj.tune(create_scaled_task(factor), aj.SGD(1 / factor**2), 150, over={"eta": bounds})
        np.testing.assert_allclose(tuned.rule.eta * factor**2, best_eta, 1e-2)


@pytest.mark.parametrize(
    "head",
    [
        aj.Schedule([0, 30], [[200.0], [1.0]], interpolation="step"),
        pytest.param(
            lambda alpha: jnp.where((alpha > 1) & (alpha < 30), 200.0, 1.0)[None], marks=pytest.mark.slow
        ),
    ],
    ids=["Schedule", "function"],
)
def test_large_earlier_teacher_head_is_not_reported_as_divergence(head):
    task = create_linear_unit(teacher_head=head)
    expected = 199**2 / 2 * np.exp(-0.75 * 10)
    curve = aj.solve(task, aj.SGD(0.5), [40])
    np.testing.assert_allclose(curve.eps_g, expected, 1e-3)
    np.testing.assert_allclose(curve.floor, 1e-13 * 200**2)
    np.testing.assert_allclose(
        aj.simulate(task, aj.SGD(0.5), [31, 40], n=5000, key=0).eps_g[0, 1], expected, 0.3
    )


@pytest.mark.slow
def test_large_optimal_weights_are_not_reported_as_divergence():
    small_gain = aj.Activation(lambda x: 1e-3 * x)
    task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=small_gain, teacher_activation=aj.Linear())
    np.testing.assert_allclose(aj.solve(task, aj.SGD(0.5e6), [20]).R[0, 0, 0], 1e3, 1e-3)
    raw_inputs = create_linear_unit(inputs=aj.Spectrum([1e6, 2e6]))
    assert aj.simulate(raw_inputs, aj.SGD(1e-7), [0, 1], n=100, key=0, start="random").ok.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation", [aj.ReLU(), aj.Activation(lambda x: jnp.maximum(x, 0.1 * x))], ids=["ReLU", "leaky"]
)
def test_parallel_homogeneous_units_act_as_one(activation):
    """With heads in the ratio of their lengths, they are one unit of head √Σh²."""
    direction = np.array([0.1, 0.05, 1.0])
    for heads in ([1, 2], [1, 3], [0.7, 1.9]):
        norm = np.linalg.norm(heads)
        pair, single = (
            aj.Committee.from_weights(
                np.outer(h, direction), np.eye(3)[:2], activation=activation, student_head=h
            )
            for h in (heads, [norm])
        )
        errors = [aj.solve(task, aj.SGD(0.05), [10, 2000]).eps_g for task in (pair, single)]
        np.testing.assert_allclose(*errors, 1e-3)
