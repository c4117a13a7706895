"""The corrected closure, against simulation and against independent integrations of its equations."""

import jax
import numpy as np
import pytest

import angd_jax as aj
from tests.oracles.angd_scores import create_task_and_rule, score_predictions
from tests.oracles.scipy_closure import ScipyClosure
from tests.support import assert_mean, load_reference_cases, mark_slow_except

TASK = aj.Committee.from_angle(np.pi / 2)


class LeakyReLU(aj.ReLU):
    """g = leak·x + ReLU(x) is neither odd nor smooth, and has a traced field. Only its slope is tested."""

    leak: float

    def __call__(self, x):
        return self.leak * x + jax.nn.relu(x)


CASES = load_reference_cases("angd_closure")


@pytest.mark.parametrize("case", mark_slow_except(CASES, *CASES[:2]))
def test_learning_times_match_reference(case):
    curve = aj.solve(
        *create_task_and_rule(case), np.linspace(0, case.get("horizon", 1.2 * case["alpha"][-1]), 241)
    )
    np.testing.assert_allclose(curve.time_to(case["levels"]), case["alpha"], 0.03)
    if "horizon" in case:
        assert curve.eps_g[-1] == pytest.approx(case["eps_g_at_horizon"], rel=0.03)


@pytest.mark.parametrize("shared", [True, False])
def test_corrected_closure_matches_scipy(shared):
    task = aj.Committee([[0.5, 0.1], [0.1, 0.9]], [[0.2, 0], [-0.1, 0.1]], [[1, 0.3], [0.3, 0.7]])
    alphas = np.linspace(0, 30, 241)
    expected = ScipyClosure(np.array(task.T), 2, 0.15, 0.3, 24, shared).solve(task.Q, task.R, alphas, 1e-7)
    times = aj.solve(task, aj.ANGD(0.15, 0.3, shared_inputs=shared), alphas).time_to(expected[40:-1:40])
    np.testing.assert_allclose(times, alphas[40:-1:40], 0.01)


@pytest.mark.validation
def test_theory_predicts_stored_runs():
    scores = score_predictions(load_reference_cases("angd_runs"))
    assert scores["steady"] == 39 and scores["time, median"] <= 2 and scores["90th percentile"] <= 6
    assert scores["noise floor, median"] <= 3 and scores["false convergences"] == 0


def test_theory_predicts_simulated_learning_times():
    errors = []
    for case in load_reference_cases("angd_simulated"):
        task = aj.Committee(case["Q"], case["R"], case["T"])
        rule = aj.ANGD(case["eta"], case["rho"])
        curve = aj.solve(task, rule, np.linspace(0, 1.5 * case["alpha"][-1], 241))
        errors.append(curve.time_to(case["levels"]) / np.array(case["alpha"]) - 1)
    assert np.abs(errors).mean() < 0.05


@pytest.mark.slow
def test_theory_predicts_divergence_and_its_time():
    task = aj.Committee.from_angle(np.pi / 8)
    rule = aj.ANGD(0.195, 0.307)
    alphas = np.linspace(0, 45, 241)

    def find_divergence_time(eps_g):
        return alphas[np.argmax(eps_g > 100 * np.minimum.accumulate(eps_g, -1), -1)]

    runs = aj.simulate(task, rule, alphas, n=200, key=0, runs=5).eps_g
    assert (
        25
        < find_divergence_time(aj.solve(task, rule, alphas).eps_g)
        == pytest.approx(np.median(find_divergence_time(runs)), rel=0.1)
    )
    with pytest.raises(aj.SolveError, match="α = 2.*diverged"):
        aj.solve(TASK, aj.ANGD(0.5, 0.5), alphas * 2)


@pytest.mark.slow
def test_solve_continues_at_zero_error_while_the_estimate_grows():
    task = aj.Committee([[1.21]], [[1.0]], [[1]])
    rule = aj.ANGD(2.5, 0.005)
    alphas = np.linspace(0, 600, 241)
    theory = aj.solve(task, rule, alphas).eps_g
    runs = aj.simulate(task, rule, alphas, n=100, key=0, runs=3).eps_g
    assert theory.min() < 1e-13 and theory[-1] == pytest.approx(np.mean(runs[:, -1]).item(), rel=0.2)


@pytest.mark.parametrize(
    "options",
    [{"student_head": [1.5, -0.6], "teacher_head": [1.5, -0.6], "noise": 0.02}, {"student_head": [1, 0]}],
)
@pytest.mark.slow
def test_theory_with_nonuniform_heads_matches_simulation(options):
    task = aj.Committee.from_angle(1.2, n=20, **options)
    rule = aj.ANGD(0.1, 0.25)
    alphas = np.linspace(0, 40, 241)
    runs = aj.simulate(task, rule, alphas[60::60], n=200, key=0, runs=6)
    assert_mean(runs.eps_g, aj.solve(task, rule, alphas).eps_g[60::60], bias=0.03)


@pytest.mark.validation
def test_user_activation_with_kink_and_traced_field_matches_relu():
    """At leak = 0 the function is ReLU, but `leak` is traced, so the general code path is compiled."""
    rule = aj.ANGD(0.1, 0.2)
    alphas = np.linspace(0, 60, 241)
    leaky, plain = (aj.Committee.from_angle(1.0, activation=g) for g in (LeakyReLU(0.0), aj.ReLU()))
    np.testing.assert_allclose(aj.solve(leaky, rule, alphas).eps_g, aj.solve(plain, rule, alphas).eps_g, 1e-5)


def test_angd_equals_sgd_as_rho_tends_to_zero():
    alphas = np.linspace(0, 100, 241)
    np.testing.assert_allclose(
        *(aj.solve(TASK, r, alphas).eps_g for r in (aj.ANGD(1, 1e-13), aj.SGD(1))), 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [2, 3])
def test_quadrature_preserves_permutation_symmetry(k):
    rule = aj.ANGD(0.05, 0.1)
    alphas = np.linspace(0, 40, 241)
    zero = np.zeros((k, k))
    for Q in (np.eye(k), np.diag(np.linspace(0.5, 1, k))):
        R = aj.solve(aj.Committee(Q, zero, np.eye(k)), rule, alphas).R[-1]
        assert np.ptp(R, axis=1).max() < 1e-9 < 0.1 < R.min()
    T = np.diag(np.linspace(1, 2, k))
    assert np.ptp(aj.solve(aj.Committee(np.eye(k), zero, T), rule, alphas).R[-1], axis=0).max() < 1e-9
    if k == 3:
        R = aj.solve(aj.Committee(np.diag([1, 0.5, 1]), zero, T), rule, alphas).R[-1]
        assert abs(R[0] - R[2]).max() < 1e-9 < 1e-3 < abs(R[0] - R[1]).max()


@pytest.mark.parametrize("task", [aj.Committee.from_angle(0.0), aj.Committee.random(0, 4, 2, n=50)])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_theory_converges_when_fisher_matrix_becomes_singular(task):
    rule = aj.ANGD(0.05, 0.1)
    alphas = np.linspace(0, 480, 241)
    theory = aj.solve(task, rule, alphas)
    runs = aj.simulate(task, rule, alphas[:120], n=100, key=0, runs=3)
    assert theory.eps_g[-1] < 1e-13
    assert theory.time_to(1e-7) == pytest.approx(np.median(runs.time_to(1e-7)), rel=0.1)


def test_initial_overlaps_may_be_indefinite_by_rounding():
    rule = aj.ANGD(0.1, 0.2)
    alphas = np.linspace(0, 100, 241)
    eye = np.eye(2)
    assert aj.solve(aj.Committee((1 - 3e-7) * eye, eye, eye), rule, alphas).eps_g.max() < 1e-13
    rounded, exact = (aj.Committee(q * eye, eye, eye, noise=0.01) for q in (1 - 3e-7, 1))
    np.testing.assert_allclose(*(aj.solve(task, rule, alphas).eps_g[10:] for task in (rounded, exact)), 0.01)


@pytest.mark.slow
def test_symmetry_breaking_below_quadrature_error_is_rejected():
    """Each decade of the initial difference delays the separation by the same time."""

    def compute_learning_time(difference, teacher_differences):
        R = difference * np.eye(3) + 0.01 + teacher_differences * np.arange(3)[None]
        task = aj.Committee(np.eye(3) / 2, R, np.eye(3))
        return aj.solve(task, aj.ANGD(0.05, 0.1), np.linspace(0, 300, 151)).time_to(1e-5)

    delay = compute_learning_time(1e-3, 0.05) - compute_learning_time(1e-2, 0.05)
    np.testing.assert_allclose(
        compute_learning_time(1e-8, 0) - compute_learning_time(1e-6, 0), 2 * delay, 0.05
    )
    with pytest.raises(aj.SolveError, match="two student units separated"):
        compute_learning_time(1e-6, 0.05)
