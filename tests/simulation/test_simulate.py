"""`simulate` against the theory, and its reproducibility and numerical stability."""

import jax
import numpy as np
import pytest

import angd_jax as aj
from tests.support import (
    assert_mean,
    assert_same_mean,
    limit_groups_to_one_run,
    load_reference_cases,
    mark_slow_except,
)

TASK = aj.Committee.from_angle(np.pi / 2)
KEY = jax.random.key(0)
HEADS = {"student_head": [0.8, 1.2], "teacher_head": [1.0, 0.7], "noise": 0.01}


def create_asymmetric_task(**options):
    return aj.Committee([[1, 0.1], [0.1, 0.7]], [[0.4, 0], [0.1, 0.3]], [[1, 0.3], [0.3, 1.2]], **options)


COMBINATIONS = {
    "sgd": (create_asymmetric_task(noise=0.05), aj.SGD(1.0)),
    "ngd": (create_asymmetric_task(noise=0.05), aj.NGD(0.1)),
    "sgd-head-decay": (create_asymmetric_task(**HEADS), aj.SGD(0.5, head_eta=0.3, weight_decay=0.02)),
    "ngd-heads": (create_asymmetric_task(**HEADS), aj.NGD(0.1)),
    "sgd-relu": (create_asymmetric_task(activation=aj.ReLU(), **HEADS), aj.SGD(0.5, head_eta=0.2)),
    "ngd-relu": (create_asymmetric_task(activation=aj.ReLU(), **HEADS), aj.NGD(0.2)),
    "sgd-linear": (create_asymmetric_task(activation=aj.Linear(), **HEADS), aj.SGD(0.3, head_eta=0.1)),
    "ngd-linear": (
        aj.Committee([[1]], [[0.1, 0]], np.eye(2), activation=aj.Linear(), student_head=[2]),
        aj.NGD(0.3),
    ),
    "sgd-batch": (
        create_asymmetric_task(inputs=aj.Correlated(5, 0.7), **HEADS),
        aj.SGD(0.3, head_eta=0.1, weight_decay=0.02),
    ),
    "ngd-batch": (create_asymmetric_task(inputs=aj.Correlated(5, 0.7), **HEADS), aj.NGD(0.03)),
    "sgd-binary": (create_asymmetric_task(inputs=aj.Correlated(5, 0.7, binary=True)), aj.SGD(0.3)),
    "ngd-binary": (create_asymmetric_task(inputs=aj.Correlated(5, 0.7, binary=True)), aj.NGD(0.03)),
    "sgd-relu-batch": (
        create_asymmetric_task(inputs=aj.Correlated(5, 0.7), activation=aj.ReLU()),
        aj.SGD(0.1),
    ),
}


@pytest.mark.parametrize("name", mark_slow_except(COMBINATIONS, "sgd", "ngd", "sgd-head-decay", "ngd-heads"))
@pytest.mark.validate_later_cases
def test_simulation_matches_theory(name):
    task, rule = COMBINATIONS[name]
    alphas = [0, 2, 8]
    theory = aj.solve(task, rule, alphas)
    runs = aj.simulate(task, rule, alphas, n=1000, key=KEY, runs=16)
    for field in ("eps_g", "Q", "R", "head"):
        assert_mean(getattr(runs, field), getattr(theory, field), bias=0.005)


@pytest.mark.parametrize(
    "task",
    [
        create_asymmetric_task(**HEADS),
        create_asymmetric_task(activation=aj.ReLU(), **HEADS),
        COMBINATIONS["ngd-linear"][0],
    ],
)
@pytest.mark.validation
def test_angd_agrees_with_theory_for_other_networks(task):
    rule = aj.ANGD(0.03, 0.1)
    alphas = [10, 30, 60]
    runs = aj.simulate(task, rule, alphas, n=200, key=KEY, runs=6)
    assert_mean(runs.eps_g, aj.solve(task, rule, alphas).eps_g, bias=0.05)


@pytest.mark.validation
def test_angd_reproduces_the_reference_times():
    errors = []
    for case in [case for case in load_reference_cases("angd_simulated") if case["alpha"][-1] < 100][::3]:
        task = aj.Committee(case["Q"], case["R"], case["T"])
        alphas = np.linspace(0, 1.3 * case["alpha"][-1], 200)
        runs = aj.simulate(task, aj.ANGD(case["eta"], case["rho"]), alphas, n=case["n"], key=KEY, runs=3)
        errors.append(
            np.median(np.nan_to_num(runs.time_to(case["levels"]), nan=np.inf), 0) / case["alpha"] - 1
        )
    assert np.abs(errors).mean() < 0.05


@pytest.mark.parametrize("rule", [aj.SGD(1.0), aj.NGD(0.1)])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_simulation_converges_to_theory_as_n_grows(rule):
    theory = aj.solve(create_asymmetric_task(), rule, [3]).eps_g[0]
    small_n_errors, large_n_errors = (
        aj.simulate(create_asymmetric_task(), rule, [3], n=n, key=KEY, runs=16).eps_g / theory - 1
        for n in (100, 10_000)
    )
    assert np.abs(large_n_errors).mean() < min(0.02, np.abs(small_n_errors).mean() / 4)


@pytest.mark.parametrize(
    ("rule", "inputs", "start"),
    [
        (aj.SGD(1.5, head_eta=0.3), aj.Gaussian(), "random"),
        (aj.NGD(0.03), aj.Gaussian(), "overlaps"),
        (aj.SGD(0.7), aj.Correlated(3, 0.7), "overlaps"),
    ],
)
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_reduced_and_explicit_agree_in_distribution_at_small_n(rule, inputs, start):
    options = {"n": 7, "key": KEY, "runs": 20_000, "start": start}
    task = create_asymmetric_task(noise=0.05, inputs=inputs)
    reduced, explicit = (
        aj.simulate(task, rule, [0, 0.3, 2], method=m, **options) for m in ("reduced", "explicit")
    )
    for statistic in (lambda c: c.Q, lambda c: c.R, lambda c: c.R**2, lambda c: np.log(c.eps_g) ** 2):
        assert_same_mean(statistic(reduced), statistic(explicit))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "method"), [(aj.SGD(1), "reduced"), (aj.NGD(0.1), "explicit"), (aj.ANGD(0.1, 1), "auto")]
)
def test_run_is_independent_of_recorded_times_run_count_and_block_size(rule, method, monkeypatch):
    dense = aj.simulate(TASK, rule, np.arange(701) / 50, n=50, key=KEY, runs=3, method=method)
    limit_groups_to_one_run(monkeypatch)
    traits = type(rule).step_traits
    monkeypatch.setattr(type(rule), "step_traits", lambda *arguments: traits(*arguments)._replace(block=4))
    sparse = aj.simulate(TASK, rule, [0.139, 0.141, 11.3], n=50, key=KEY, runs=2, method=method)
    np.testing.assert_allclose(sparse.R, dense.R[:2, np.array([7, 7, 565])], atol=1e-10)
    assert dense.eps_g[0, -1] != dense.eps_g[1, -1]


@pytest.mark.slow
def test_rules_receive_the_same_examples():
    """With ρ → 0 the estimate stays the identity, and ANGD is SGD."""
    rules = aj.SGD(0.5), aj.ANGD(0.5, 1e-13), aj.ANGD(0.5, 1e-13, shared_inputs=False)
    sgd, *others = (
        aj.simulate(create_asymmetric_task(noise=0.1), r, [5], n=30, key=KEY, method="explicit").R
        for r in rules
    )
    np.testing.assert_allclose(others, [sgd, sgd], atol=1e-9)


@pytest.mark.parametrize("rule", [aj.SGD(0.5), aj.NGD(0.05), aj.ANGD(0.05, 0.1)])
@pytest.mark.slow
def test_final_state_has_the_recorded_overlaps(rule):
    root = np.random.default_rng(0).normal(size=(20, 40))
    covariance = root @ root.T / 40
    task = create_asymmetric_task(inputs=aj.Gaussian(covariance))
    curve = aj.simulate(task, rule, [0, 3], n=20, key=KEY, runs=2, keep_state=True)
    np.testing.assert_allclose(curve.R[0, 0], task.R, atol=1e-12)
    J = np.asarray(curve.state.weights)
    B = np.asarray(curve.teacher)
    for left, right, recorded in ((J, J, curve.Q[:, -1]), (J, B, curve.R[:, -1]), (B, B, [task.T] * 2)):
        np.testing.assert_allclose(left @ covariance @ right.mT, recorded, atol=1e-10)
    assert curve.state.steps.tolist() == [60, 60]


def test_singular_overlaps_fit_in_few_dimensions():
    rng = np.random.default_rng(0)
    task = aj.Committee.from_weights(rng.normal(size=(3, 2)), rng.normal(size=(3, 2)))
    curve = aj.simulate(task, aj.SGD(0.1), [0, 1], n=2, key=KEY, method="reduced")
    np.testing.assert_allclose(curve.Q[0, 0], task.Q, atol=1e-12)
    assert curve.ok.all()


@pytest.mark.validation
def test_angd_matches_ngd_on_anisotropic_inputs_while_sgd_slows():
    variances = np.geomspace(1, 100, 100)
    alphas = np.linspace(0, 400, 101)

    def compute_learning_times(rule):
        tasks = (create_asymmetric_task(inputs=aj.Gaussian(v / v.mean())) for v in (np.ones(100), variances))
        curves = [aj.simulate(t, rule, alphas, n=100, key=KEY, runs=3) for t in tasks]
        assert all((curve.eps_g[:, -1] < 0.1 * curve.eps_g[:, 0]).all() for curve in curves)
        return [np.median(curve.time_to(1e-4)) for curve in curves]

    ngd = compute_learning_times(aj.NGD(0.03))
    angd = compute_learning_times(aj.ANGD(0.03, 0.1))
    sgd = compute_learning_times(aj.SGD(1.0))
    assert ngd[1] == pytest.approx(ngd[0], rel=1e-6) and angd[1] == pytest.approx(ngd[1], rel=0.2)
    assert np.isfinite(sgd[0]) and not sgd[1] < 2 * sgd[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_inverse_fisher_stays_symmetric_positive_definite(dtype):
    curve = aj.simulate(TASK, aj.ANGD(0.02, 0.5), [600], n=60, key=KEY, dtype=dtype, keep_state=True)
    P = np.asarray(curve.state.inverse_fisher[0])
    assert P.dtype == dtype and (P == P.T).all() and np.linalg.eigvalsh(P.astype(float))[0] > 0
    assert curve.eps_g[0, 0] < 1e-11 and not curve.state.memory.guard.is_clipping_enabled[0]


@pytest.mark.slow
def test_float32_accumulates_small_updates():
    theory = aj.solve(TASK, aj.SGD(0.1), [1, 3])
    runs = aj.simulate(TASK, aj.SGD(0.1), [1, 3], n=10**6, key=KEY, dtype=np.float32)
    np.testing.assert_allclose(runs.eps_g[0], theory.eps_g, 1e-3)
    np.testing.assert_allclose(runs.Q[0], theory.Q, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "rule"),
    [(create_asymmetric_task(activation=aj.Linear()), aj.SGD(5)), (TASK, aj.NGD(50)), (TASK, aj.ANGD(2, 1))],
)
def test_divergence_is_reported_without_finishing_the_run(task, rule):
    with pytest.warns(RuntimeWarning, match="2 of 2 runs diverged"):
        curve = aj.simulate(task, rule, [0, 100, 1e8], n=50, key=KEY, runs=2)
    assert not curve.ok.any() and np.isfinite(curve.eps_g[:, 0]).all() and np.isnan(curve.Q[:, 1:]).all()


@pytest.mark.slow
def test_schedules_and_new_values_do_not_recompile(compilations):
    def run_simulation(x):
        task = aj.Committee.from_angle(x)
        rule = aj.SGD(aj.Schedule([0, 5], [x, x / 10]))
        return aj.simulate(task, rule, [x, 8], n=2000, key=jax.random.key(int(10 * x)), runs=8), task, rule

    run_simulation(1.0)
    compilations.clear()
    runs, task, rule = run_simulation(1.3)
    assert not compilations
    assert_mean(runs.eps_g, aj.solve(task, rule, [1.3, 8]).eps_g)


@pytest.mark.slow
def test_global_random_flags_do_not_change_a_run():
    def simulate_overlaps(key):
        return aj.simulate(aj.Committee.random(key, 2, 2), aj.SGD(1), [1], n=50, key=key).R

    expected = simulate_overlaps(7)
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        for key in (7, np.array(7), jax.numpy.array(7), np.array([0, 7], np.uint32)):
            np.testing.assert_array_equal(simulate_overlaps(key), expected)
    np.testing.assert_array_equal(simulate_overlaps(jax.random.key(-5)), simulate_overlaps(-5))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reduced", "explicit"])
def test_identical_units_stay_identical(method):
    Q = [[0.3, 0.1, -0.3], [0.1, 0.5, -0.1], [-0.3, -0.1, 0.3]]
    R = [[0.1, 0, 0], [0, 0.2, 0], [-0.1, 0, 0]]
    task = aj.Committee(Q, R, np.eye(3), student_head=[1, 1, -1])
    R = aj.simulate(task, aj.SGD(1), [1000], n=200, key=KEY, runs=2, method=method).R[:, 0]
    np.testing.assert_array_equal(R[:, 0], -R[:, 2])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reduced", "explicit"])
@pytest.mark.parametrize("k, runs, dtype", [(2, 1, "f8"), (3, 1, "f4"), (5, 3, "f8"), (9, 1, "f4")])
def test_any_number_of_identical_units_stay_identical(k, runs, dtype, method):
    task = aj.Committee(np.full((k, k), 0.2), np.full((k, 2), 0.1), np.eye(2))
    rule = aj.SGD(1 / k, head_eta=0.1 / k, weight_decay=1e-4)
    curve = aj.simulate(task, rule, [50], n=100, key=KEY, runs=runs, method=method, dtype=np.dtype(dtype))
    np.testing.assert_allclose(curve.R, np.broadcast_to(curve.R[:, :, :1], curve.R.shape), 1e-15)


@pytest.mark.slow
def test_float32_with_functions_that_close_over_float64():
    times = jax.numpy.array([0.0, 1, 2])
    rates = jax.numpy.array([1.0, 0.5, 0.1])
    rule = aj.SGD(lambda alpha: jax.numpy.interp(alpha, times, rates))
    runs = aj.simulate(TASK, rule, [3], n=10**4, key=KEY, dtype=np.float32)
    np.testing.assert_allclose(runs.eps_g[0], aj.solve(TASK, rule, [3]).eps_g, 0.03)


def test_progress_bar_is_shown_only_on_request(capsys):
    aj.simulate(TASK, aj.SGD(1), [1], n=50, key=KEY)
    assert not capsys.readouterr().err
    aj.simulate(TASK, aj.SGD(1), [1], n=50, key=KEY, progress=True)
    assert "100%" in capsys.readouterr().err
