"""Schedules on any field, teacher switches and drift."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import angd_jax as aj
from angd_jax.theory import integrate
from tests.oracles import numpy_rules
from tests.support import assert_mean, assert_same_mean, validate_except

Q = np.array([[0.5, 0.1], [0.1, 0.9]])
R = np.array([[0.3, 0], [-0.1, 0.2]])
T = np.array([[1, 0.3], [0.3, 0.7]])
ALPHAS = [1, 3, 6]


def create_task(**options):
    return aj.Committee(Q, R, T, **options)


def create_step_schedule(alphas, values):
    return aj.Schedule(alphas, values, interpolation="step")


def create_linear_schedule(alphas, values):
    return aj.Schedule(alphas, values, interpolation="linear")


def create_teacher_switch(switch_time=2.0):
    return create_step_schedule(jnp.array([0, switch_time]), [[1, 0], [0.2, 1]])


def create_time_varying_task(**options):
    return create_task(
        teacher_head=create_teacher_switch(),
        noise=lambda a: 0.3 * jnp.sin(a) ** 2,
        drift=create_linear_schedule([0, 5], [0, 0.2]),
        **options,
    )


def test_schedule_interpolation_modes():
    alphas = np.array([0, 1, 1.5, 2, 3, 9])
    knots = [1, 2, 4]
    values = np.array([1.0, 4, 2])
    np.testing.assert_allclose(
        create_linear_schedule(knots, values - 2)(alphas), np.interp(alphas, knots, values - 2)
    )
    np.testing.assert_allclose(
        aj.Schedule(knots, values)(alphas), np.exp(np.interp(alphas, knots, np.log(values)))
    )
    np.testing.assert_array_equal(
        create_step_schedule(knots, np.outer(values, [1, -1]))(alphas)[:, 1], [-1, -1, -1, -4, -4, -2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "ANGD", "unequal"])
@pytest.mark.validate_later_cases
def test_theory_and_simulation_match_numpy_reference(name):
    """The task combines a teacher switch, drift, and schedules for the noise and ρ."""
    activations = {"student": "tanh", "teacher": "ReLU"} if name == "unequal" else {}
    task = create_time_varying_task(
        **({"activation": aj.Activation(jnp.tanh), "teacher_activation": aj.ReLU()} if activations else {})
    )
    eta, n = (0.3, 80) if name == "ANGD" else (1.0, 150)
    rule = aj.ANGD(eta, create_linear_schedule([0, 4], [0.1, 0.5])) if name == "ANGD" else aj.SGD(eta)
    reference_errors = numpy_rules.simulate_errors(
        "ANGD" if name == "ANGD" else "SGD", np.block([[Q, R], [R.T, T]]), 2, ALPHAS, n, 16, eta,
        rho=lambda a: np.interp(a, [0, 4], [0.1, 0.5]), noise=lambda a: 0.3 * np.sin(a) ** 2,
        heads=lambda a: np.array([1, 0] if a < 2 else [0.2, 1]),
        drift=lambda a: np.interp(a, [0, 5], [0, 0.2]), **activations,
    )  # fmt: skip
    theory = aj.solve(task, rule, ALPHAS).eps_g
    assert_mean(reference_errors, theory, bias=0.02)
    assert_same_mean(
        aj.simulate(task, rule, ALPHAS, n=n, key=0, runs=32, method="explicit").eps_g, reference_errors
    )
    if name != "ANGD":
        assert_mean(aj.simulate(task, rule, ALPHAS, n=20_000, key=0, runs=8).eps_g, theory, bias=1e-3)


@pytest.mark.parametrize("inputs", [aj.Gaussian(), aj.Spectrum([2, 0.3], alignment=1)])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_drift_preserves_T_and_methods_agree_at_small_n(inputs):
    task = create_task(drift=0.5, inputs=inputs)
    options = {"alphas": [2], "n": 16, "runs": 3000}
    reduced = aj.simulate(task, aj.SGD(1.0), key=0, method="reduced", **options)
    explicit = aj.simulate(task, aj.SGD(1.0), key=1, keep_state=True, **options)
    B = explicit.teacher
    scale = np.ones(16) if inputs.is_white else np.repeat([2, 0.3], 8)
    np.testing.assert_allclose((B * scale[None, None] @ B.mT)[:5], [T] * 5, atol=1e-12)
    assert reduced.settings["method"] == "reduced"
    for power in (1, 2):
        assert_same_mean(reduced.R**power, explicit.R**power)
        assert_same_mean(reduced.Q**power, explicit.Q**power)


@pytest.mark.parametrize("inputs", [aj.Gaussian(), aj.Spectrum([2, 0.3])])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_angd_with_drifting_teacher_matches_theory(inputs):
    task = create_task(drift=0.01, inputs=inputs)
    rule = aj.ANGD(0.1, 0.3)
    alphas = [20, 40, 60]
    assert_mean(
        aj.simulate(task, rule, alphas, n=200, key=0, runs=8).eps_g,
        aj.solve(task, rule, alphas).eps_g,
        bias=0.04,
    )


def test_specialisation_is_lost_above_critical_drift():
    """Straat et al. 2018."""

    def compute_specialisation(drift):
        R = aj.solve(aj.Committee(np.eye(2), 0.9 * np.eye(2), np.eye(2), drift=drift), aj.SGD(0.5), [2e4]).R[
            0
        ]
        return R[0, 0] - R[0, 1]

    assert compute_specialisation(0.03) < 1e-6 and compute_specialisation(0.0155) > 0.2


@pytest.mark.slow
def test_scheduled_correlation_matches_theory_in_both_methods():
    task = aj.Perceptron(inputs=aj.Correlated(5, create_step_schedule([0, 2], [0.9, 0.1])))
    for method, n in (("reduced", 5000), ("explicit", 400)):
        runs = aj.simulate(task, aj.Hebb(), ALPHAS, n=n, key=0, runs=16, method=method)
        assert_mean(runs.Q, aj.solve(task, aj.Hebb(), ALPHAS).Q)


@pytest.mark.slow
@pytest.mark.parametrize("switch_time", [1000, 10**7])
def test_teacher_switch_after_convergence_is_not_skipped(switch_time):
    task = aj.Committee(
        [[0.5]], [[0.2, 0.1]], T, teacher_head=create_step_schedule([0, switch_time], np.eye(2))
    )
    curve = aj.solve(task, aj.SGD(1.0), [switch_time - 1, switch_time, switch_time + 5, 2 * switch_time])
    restarted = aj.solve(aj.Committee([[1]], T[:1], T, teacher_head=[0, 1]), aj.SGD(1.0), [0, 5])
    np.testing.assert_allclose(curve.eps_g, [0, *restarted.eps_g, 0], 1e-6, 1e-12)
    first_teacher_errors = curve.error_for([1, 0])
    np.testing.assert_allclose(
        first_teacher_errors[jnp.array([0, 1, 3])], [0, 0, restarted.eps_g[0]], 1e-6, 1e-8
    )


@pytest.mark.parametrize(
    "case", validate_except(["few", "many", "jit", "short tape", "stiff"], "few", "short tape", "stiff")
)
def test_gradients_in_times_and_values_match_finite_differences(case, monkeypatch):
    """The jumps of `teacher_head` and `weight_decay` coincide with each other and with a knot of `noise`."""
    knot_count = 1 if case == "few" else 12
    inputs, end = (
        (aj.Spectrum([3000, 1, 0.1], [1e-4, 1, 1]), 8.0) if case == "stiff" else (aj.Gaussian(), 8.0)
    )
    if case == "short tape":
        monkeypatch.setattr(integrate, "_MAX_TAPE_STEPS", 23)
        jax.clear_caches()

    def compute_loss(x):
        noise = aj.Schedule(np.linspace(0, end, 129), np.full(129, 0.1))
        task = create_task(
            teacher_head=create_teacher_switch(x[0]), noise=noise, drift=lambda a: 0 * a, inputs=inputs
        )
        eta = create_linear_schedule(np.linspace(0, 7, knot_count), x[2:])
        curve = aj.solve(
            task,
            aj.SGD(eta, weight_decay=create_step_schedule(jnp.array([0, x[1]]), [0.2, 0])),
            [0, 1, 4.1, end],
        )
        return curve.eps_g.sum() + curve.R[2, 0, 1] + curve.error_for([1, 0])[-1]

    x = np.array([2, 2, *np.linspace(1.5, 0.5, knot_count)])
    gradient = (jax.jit if case == "jit" else lambda f: f)(jax.grad(compute_loss))(x)
    for direction in [*np.eye(len(x))[:2], np.random.default_rng(0).normal(size=len(x))]:
        difference = float(compute_loss(x + 1e-4 * direction) - compute_loss(x - 1e-4 * direction)) / 2e-4
        assert gradient @ direction == pytest.approx(difference, rel=2e-4)


@pytest.mark.slow
def test_many_knots_support_every_differentiation_mode():
    def compute_error(values):
        return aj.solve(create_task(), aj.SGD(aj.Schedule(np.arange(10.0), values)), [4, 9]).eps_g[-1]

    values = jnp.linspace(1.5, 0.5, 10)
    gradient = jax.grad(compute_error)(values)
    stacked_values = jnp.stack([values, 2 * values])
    np.testing.assert_allclose(jax.jacfwd(compute_error)(values), gradient, 1e-5)
    np.testing.assert_allclose(
        jax.grad(lambda x: jax.vmap(compute_error)(x).sum())(stacked_values)[0], gradient, 1e-7
    )
    difference = (jax.grad(compute_error)(values * 1.0001) - jax.grad(compute_error)(values * 0.9999)) / 2e-4
    np.testing.assert_allclose(jax.hessian(compute_error)(values) @ values, difference, 1e-3, 1e-8)


@pytest.mark.parametrize("rule", ["SGD", "ANGD"])
def test_train_with_schedules_matches_numpy_reference(rule):
    J, inputs, targets = numpy_rules.draw_examples(0, 2, 50, 400)

    def evaluate_schedule(alpha):
        return 0.1 if alpha < 3 else 0.7

    scheduled_rule = (
        aj.ANGD(0.1, create_step_schedule([0, 3], [0.1, 0.7]))
        if rule == "ANGD"
        else aj.SGD(0.1, weight_decay=create_step_schedule([0, 3], [0.1, 0.7]))
    )
    expected, _, P = numpy_rules.apply_rule(
        rule, J, inputs, targets, 0.1, **{"rho" if rule == "ANGD" else "decay": evaluate_schedule}
    )
    state = aj.train(scheduled_rule, J, inputs, targets)
    np.testing.assert_allclose(state.weights, expected, atol=1e-9)
    if rule == "ANGD":
        np.testing.assert_allclose(state.inverse_fisher, P, atol=1e-9)


@pytest.mark.slow
def test_saved_curve_preserves_and_continues_schedules(tmp_path):
    task = create_task(teacher_head=create_teacher_switch(), noise=aj.Schedule([0, 4], [1, 0.1]), drift=0.1)
    aj.solve(task, aj.SGD(1.0), ALPHAS).to_xarray().to_netcdf(tmp_path / "curve.nc")
    curve = aj.Curve.from_xarray(xarray.load_dataset(tmp_path / "curve.nc"))
    assert eqx.tree_equal(curve.task, task)
    np.testing.assert_allclose(aj.solve(curve.task_at(0), aj.SGD(1.0), [0, 2, 5]).eps_g, curve.eps_g, 1e-6)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            "noise .* non-negative, got -0.1 .* α = 5",
            lambda: create_task(noise=create_linear_schedule([0, 5], [1, -0.1])),
        ),
        (
            "teacher_head must have shape",
            lambda: create_task(teacher_head=create_step_schedule([0, 1], [1, 2])),
        ),
        ("teacher_head must have shape", lambda: create_task(teacher_head=lambda a: jnp.ones(3))),
        ("eta must be a single number", lambda: aj.SGD(create_teacher_switch())),
        ("rho .* positive", lambda: aj.ANGD(0.1, create_linear_schedule([0, 1], [1, 0]))),
        (r"a must be .* in \[0, 1\]", lambda: aj.Correlated(2, create_linear_schedule([0, 1], [0, 2]))),
        ("interpolation must be", lambda: aj.Schedule([0], [1], interpolation="cubic")),
        ('positive with interpolation="log"; otherwise use', lambda: aj.Schedule([0, 1], [1, 0])),
        ("drift .* non-negative", lambda: aj.solve(create_task(drift=lambda a: jnp.cos(a)), aj.SGD(1), [6])),
        (
            "rho must be less than N",
            lambda: aj.simulate(create_task(), aj.ANGD(1, lambda a: 1 + a), [20], n=9, key=0),
        ),
        ("drift must be at most", lambda: aj.simulate(create_task(drift=9), aj.SGD(1), [1], n=9, key=0)),
        (
            "constant noise",
            lambda: aj.fixed_point(create_task(noise=create_linear_schedule([0, 1], [0, 1])), aj.SGD(1)),
        ),
    ],
)
def test_invalid_schedule_is_rejected(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_tune_optimises_task_field_for_custom_objective():
    """For one linear unit, the optimal `teacher_head` is the weighted mean of the objective's two heads."""
    task = aj.Committee([[0.1]], [[0, 0]], np.eye(2), activation=aj.Linear())

    def compute_objective(curve):
        return curve.error_for([1, 0])[-1] + 3 * curve.error_for([0, -1])[-1]

    for options, tolerance in (({}, 1e-3), ({"n": 300, "key": 0}, 0.05)):
        tuned = aj.tune(
            task,
            aj.SGD(0.5),
            [10, 40],
            over={"teacher_head": (-1, 1)},
            objective=compute_objective,
            **options,
        )
        np.testing.assert_allclose(tuned.task.teacher_head, [0.25, -0.75], atol=tolerance)


@pytest.mark.validation
def test_tuned_schedules_for_two_fields_outperform_constant_rates():
    task = create_task(noise=0.1)
    over = {"eta": (0.01, 3), "weight_decay": (0, 0.5)}
    constant, joint = (
        aj.tune(task, aj.SGD(1.0), 20, over=over, knots=x) for x in (None, {"eta": 8, "weight_decay": 4})
    )
    assert joint.rule.weight_decay.interpolation == "linear" and len(joint.rule.eta.values) == 8
    assert joint.converged and joint.eps_g < 0.8 * constant.eps_g
    runs = aj.simulate(joint.task, joint.rule, [20], n=5000, key=0, runs=8)
    assert_mean(runs.eps_g[:, 0], joint.eps_g, bias=0.01)
