"""Activations whose averages are computed by quadrature."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from tests.support import assert_mean

FUNCTIONS = {
    "tanh": jnp.tanh,
    "GELU": jax.nn.gelu,
    "He2": lambda x: (x**2 - 1) / 2**0.5,
    "sigmoid": jax.nn.sigmoid,
    "leaky": jax.nn.leaky_relu,
    "hard tanh": jax.nn.hard_tanh,
}
CLOSED_FORM_FUNCTIONS = {"Erf": lambda x: jax.lax.erf(x / 2**0.5), "ReLU": jax.nn.relu}


def create_task(k=2, **options):
    start = aj.Committee.random(1, k, 2, n=10)
    return aj.Committee(start.Q, start.R, [[1, 0.1], [0.1, 1.2]], **options)


@pytest.mark.parametrize("name", CLOSED_FORM_FUNCTIONS)
def test_pair_averages_match_closed_forms_at_any_variance(name):
    numerical = aj.Activation(CLOSED_FORM_FUNCTIONS[name])
    closed_form = getattr(aj, name)()
    var_u, var_v = 10 ** np.random.default_rng(0).uniform(-3, 4, (2, 50))
    moments = var_u, var_v, np.linspace(-0.9999, 0.9999, 50) * np.sqrt(var_u * var_v)
    for average in ("product", "slope_product"):
        np.testing.assert_allclose(
            eqx.filter_jit(getattr(numerical, average))(*moments),
            getattr(closed_form, average)(*moments),
            1e-6,
            1e-9,
        )


@pytest.mark.validation
@pytest.mark.parametrize(
    "case", [f"{g} {x}" for g in CLOSED_FORM_FUNCTIONS for x in ("SGD", "NGD", "ANGD", "K=3")]
)
def test_learning_times_match_closed_forms(case):
    name, rule = case.split()
    options = {"teacher_head": [1, 1], "k": 3, "student_head": [1, 0.5, 0.5]} if rule == "K=3" else {}
    rule = {"NGD": aj.NGD(0.1), "ANGD": aj.ANGD(0.1, 0.1)}.get(rule, aj.SGD(0.8))
    activations = (aj.Activation(CLOSED_FORM_FUNCTIONS[name]), getattr(aj, name)())
    alphas = np.linspace(0, 400, 801)
    actual, expected = (aj.solve(create_task(activation=g, **options), rule, alphas) for g in activations)
    levels = [1e-2, 1e-3] if options else [1e-2, 1e-4, 1e-7]
    assert np.isfinite(expected.time_to(levels)).all()
    np.testing.assert_allclose(actual.time_to(levels), expected.time_to(levels), 0.005)


@pytest.mark.validation
@pytest.mark.parametrize("name", FUNCTIONS)
def test_theory_matches_large_n_simulation(name):
    task = create_task(activation=aj.Activation(FUNCTIONS[name]), noise=0.01)
    alphas = [0.5, 4, 16]
    rule = aj.SGD({"He2": 0.05, "sigmoid": 5}.get(name, 0.7))
    runs = aj.simulate(task, rule, alphas, n=20_000, key=0, runs=8)
    theory = aj.solve(task, rule, alphas)
    for field in ("eps_g", "Q", "R"):
        assert_mean(getattr(runs, field), getattr(theory, field))


@pytest.mark.validation
@pytest.mark.parametrize("k", [1, 2])
def test_large_norm_teachers_match_closed_form(k):
    start = aj.Committee.random(1, k, k, n=10)
    alphas = [5, 20, 40]
    tasks = [
        aj.Committee(25 * start.Q, 50 * start.R, 100 * start.T, activation=g)
        for g in (aj.Activation(CLOSED_FORM_FUNCTIONS["Erf"]), aj.Erf())
    ]
    np.testing.assert_allclose(*(aj.solve(task, aj.SGD(5 / k), alphas).eps_g for task in tasks), 0.005)


@pytest.mark.validation
def test_rarely_active_unit_matches_simulation():
    task = aj.Committee([[0.1]], [[0.095]], [[1]], activation=aj.Activation(lambda x: jax.nn.relu(x - 1)))
    runs = aj.simulate(task, aj.SGD(1.0), [0, 5, 20], n=10_000, key=1, runs=8)
    assert runs.ok.all()
    assert_mean(runs.eps_g, aj.solve(task, aj.SGD(1.0), [0, 5, 20]).eps_g, bias=0.02)


@pytest.mark.slow
def test_angd_theory_of_one_unit_matches_closed_form():
    actual, expected = (
        aj.solve(aj.Committee([[0.5]], [[0.1]], [[1.0]], activation=activation), aj.ANGD(0.1, 0.1), [2, 10])
        for activation in (aj.Activation(CLOSED_FORM_FUNCTIONS["Erf"]), aj.Erf())
    )
    np.testing.assert_allclose(actual.eps_g, expected.eps_g, 0.005)


@pytest.mark.slow
def test_diffusion_of_correlated_batches_matches_closed_form():
    @eqx.filter_jit
    def compute_diffusion(task):
        return task.compute_averages(task.create_coordinates()).diffusion()

    actual, expected = (
        compute_diffusion(create_task(activation=activation, inputs=aj.Correlated(8, 0.5)))
        for activation in (aj.Activation(CLOSED_FORM_FUNCTIONS["Erf"]), aj.Erf())
    )
    np.testing.assert_allclose(actual, expected, 0.01)


@pytest.mark.validation
def test_correlated_batches_and_critical_rate_match_closed_forms():
    tasks = [
        create_task(activation=g, inputs=aj.Correlated(8, 0.5))
        for g in (aj.Activation(CLOSED_FORM_FUNCTIONS["Erf"]), aj.Erf())
    ]
    np.testing.assert_allclose(*(aj.solve(task, aj.SGD(0.5), [1, 5, 10]).eps_g for task in tasks), 0.02)
    rates = [
        aj.critical_rate(aj.Committee.from_angle(1.0, activation=x.activation), aj.SGD(1)) for x in tasks
    ]
    assert rates[0] == pytest.approx(rates[1], rel=0.003)


@pytest.mark.validation
def test_error_is_differentiable_in_captured_parameter():
    def compute_error(gain):
        return aj.solve(
            create_task(activation=aj.Activation(lambda x: jnp.tanh(gain * x))), aj.SGD(0.5), [9]
        ).eps_g[0]

    assert jax.grad(compute_error)(1.5) == pytest.approx(
        float(compute_error(1.5001) - compute_error(1.4999)) / 2e-4, rel=1e-3
    )


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("elementwise", jax.nn.softmax),
        ("elementwise", jnp.sum),
        ("elementwise", lambda x: x - x.mean()),
        ("infinite", lambda x: jnp.exp(x**2)),
        ("infinite", lambda x: 1 / x),
        ("infinite", lambda x: jnp.sqrt(jnp.abs(x))),
        ("not finite", jnp.log),
    ],
)
def test_invalid_activation_function_is_rejected(message, function):
    with pytest.raises(ValueError, match=f"activation .* {message}"):
        aj.Activation(function)


@pytest.mark.parametrize(("activation", "k", "m"), [("Erf", 2, 2), ("Erf", 3, 2), ("Linear", 1, 1)])
@pytest.mark.validation
def test_noise_floors_match_goldt_et_al(activation, k, m):
    eta = 0.02
    noise = 0.01
    Q = np.diag(1.0 * (np.arange(k) < m) + 1e-4)
    g = aj.Activation(CLOSED_FORM_FUNCTIONS.get(activation, lambda x: x))
    floor = aj.solve(
        aj.Committee(Q, np.eye(k, m), np.eye(m), noise=noise, activation=g), aj.SGD(eta), [2e4]
    ).eps_g[0]
    expected = k / (4 - 2 * eta * k) if activation == "Linear" else (k - m + m / 3**0.5) / (2 * np.pi)
    assert floor == pytest.approx(noise * eta * expected, rel=0.02)


@pytest.mark.validation
def test_relu_plateau_matches_straat_and_biehl():
    start = aj.Committee(
        [[0.7, 0.4], [0.4, 0.7]], np.full((2, 2), 0.5), np.eye(2), activation=aj.Activation(jax.nn.relu)
    )
    plateau = aj.fixed_point(start, aj.SGD(1e-3))
    actual = plateau.R[0, 0], *plateau.Q[0], 1e3 / plateau.escape_time
    np.testing.assert_allclose(actual, [0.52, 0.72, 0.38, 0.24], atol=0.006)


@pytest.mark.parametrize(("k", "best_eta"), [(2, 1.66), (3, 0.97)])
@pytest.mark.validation
def test_fastest_escape_rate_matches_saad_and_rattray(k, best_eta):
    task = aj.Committee(np.full((k, k), 0.2) + 0.1 * np.eye(k), np.full((k, k), 0.2), np.eye(k))
    etas = best_eta + np.array([-0.03, 0, 0.03])
    times = [
        aj.fixed_point(aj.solve(task, aj.SGD(eta), [2000]).task_at(0), aj.SGD(eta)).escape_time
        for eta in etas
    ]
    assert np.argmin(times) == 1


def test_activation_supports_deepcopy_and_rejects_pickle():
    activation = aj.Activation(jnp.tanh)
    np.testing.assert_allclose(copy.deepcopy(activation)(0.5), np.tanh(0.5))
    with pytest.raises(TypeError, match=r"tanh.*to_xarray"):
        pickle.dumps(activation)
