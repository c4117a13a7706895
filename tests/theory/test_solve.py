"""`solve` against reference curves and closed forms, and its handling of plateaus and failure."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import angd_jax as aj
from angd_jax.executor import chunks
from tests.oracles.scipy_theory import ScipyEquations
from tests.support import load_reference_cases

TASK = aj.Committee.from_angle(np.pi / 2)
ONE_UNIT = aj.Committee([[1.21]], [[1.1]], [[1]])


def create_rule(case):
    if case["rule"].startswith("angd"):
        return aj.ANGD(case["eta"], case["rho"], closure=case["rule"].removeprefix("angd-"))
    return {"sgd": aj.SGD, "ngd": aj.NGD}[case["rule"]](case["eta"])


@pytest.mark.parametrize(
    "case", load_reference_cases("committee_theory"), ids=lambda c: f"{c['rule']}-{c.get('kappa')}"
)
def test_curves_match_reference(case):
    task = aj.Committee(case["Q"], case["R"], case["T"], noise=case["noise"])
    np.testing.assert_allclose(
        aj.solve(task, create_rule(case), case["alpha"]).eps_g, case["eps_g"], 1e-4, 1e-12
    )


@pytest.mark.slow
@pytest.mark.parametrize("rule", [aj.NGD(0.01), aj.ANGD(0.01, 0.1), aj.ANGD(0.01, 0.1, closure="paper")])
def test_error_stays_at_floor_long_after_convergence(rule):
    for divisor in (2, 4, 8, 16, 32):
        curve = aj.solve(aj.Committee.from_angle(np.pi / divisor), rule, [0, 1000, 2000, 2500, 3000, 1e9])
        assert (curve.eps_g >= 0).all() and (curve.eps_g[2:] < 1e-13).all()
        np.testing.assert_allclose(curve.Q[-2], curve.T, atol=1e-7)


@pytest.mark.slow
def test_single_unit_critical_rate_and_fastest_decay():
    critical = np.pi * np.sqrt(5 / 3)
    assert aj.solve(ONE_UNIT, aj.SGD(0.98 * critical), [1, 1000]).eps_g[1] < 1e-12
    assert aj.solve(ONE_UNIT, aj.SGD(1.02 * critical), [1, 1000]).eps_g[1] > 1e-3
    # At the best rate two eigenvalues coincide, so ε_g e^{λα} is linear in α.
    alphas = np.array([20, 25, 30])
    increments = np.diff(
        aj.solve(ONE_UNIT, aj.SGD(2 / 3 * critical), alphas).eps_g * np.exp(8 * np.sqrt(5) / 27 * alphas)
    )
    assert increments[1] == pytest.approx(increments[0], rel=0.01)


def test_small_rate_plateau_and_escape_time_match_closed_form():
    eta = 1e-4
    k = 2
    Q = 1 / 3
    R = 1 / np.sqrt(6)
    tau = np.pi / (2 * k) * np.sqrt(2 * k - 1) * (2 * k + 1) ** 1.5 / eta
    task = aj.Committee(np.full((k, k), 1.01 * Q), R + 1e-9 * np.eye(k), np.eye(k))
    curve = aj.solve(task, aj.SGD(eta), [5 * tau, 10 * tau])
    assert curve.eps_g[0] == pytest.approx(k / np.pi * (np.pi / 6 - k * np.arcsin(1 / (2 * k))), rel=2e-3)
    early, late = curve.R[:, 0, 0] - curve.R[:, 0, 1]
    assert np.log(late / early) == pytest.approx(5, rel=2e-3)


@pytest.mark.slow
def test_escape_from_near_symmetric_start_matches_scipy():
    task = aj.Committee(0.5 * np.eye(2), 0.1 + 1e-10 * np.eye(2), np.eye(2))
    alphas = np.linspace(0, 400, 41)
    expected = ScipyEquations("SGD", np.eye(2), 2, 1.5).solve(
        np.array(task.Q), np.array(task.R), alphas, 1e-13
    )
    np.testing.assert_allclose(aj.solve(task, aj.SGD(1.5), alphas).eps_g, expected, 1e-4)


def test_natural_gradient_approaches_cramer_rao():
    task = aj.Committee.from_angle(np.pi / 2, noise=0.01)
    alphas = np.array([1e4, 1e7])
    ratio = aj.solve(task, aj.NGD(lambda a: jnp.minimum(0.1, 1 / a)), alphas).eps_g / (0.01 / alphas)
    assert ratio[1] == pytest.approx(1, abs=0.01) and ratio[0] > ratio[1]


@pytest.mark.slow
def test_recorded_times_do_not_change_the_curve():
    dense = aj.solve(TASK, aj.SGD(1), np.linspace(0, 100, 101)).eps_g
    np.testing.assert_allclose(
        aj.solve(TASK, aj.SGD(1), [30, 30, 70]).eps_g, dense[np.array([30, 30, 70])], 1e-5
    )
    np.testing.assert_allclose(aj.solve(TASK, aj.SGD(1), [0]).eps_g, dense[0])


@pytest.mark.slow
def test_schedule_is_log_linear_and_short_pulse_is_resolved():
    np.testing.assert_allclose(aj.Schedule([10, 20], [1, 0.01])([0, 15, 99]), [1, 0.1, 0.01])
    pulse = aj.Schedule([500, 500.001, 502, 502.001], [1e-12, 1, 1, 1e-12])
    np.testing.assert_allclose(
        aj.solve(TASK, aj.SGD(pulse), [1000]).eps_g, aj.solve(TASK, aj.SGD(1), [2]).eps_g, 1e-3
    )


def test_late_unstable_rate_is_detected_after_convergence():
    for rates in ([2.7, 6], [1, 4.5]):
        assert aj.solve(ONE_UNIT, aj.SGD(aj.Schedule([200, 201], rates)), [200, 2000]).eps_g[1] > 0.01


def test_overlaps_of_identical_units_stay_positive_semidefinite():
    curve = aj.solve(
        aj.Committee(np.zeros((2, 2)), np.zeros((2, 2)), np.eye(2)), aj.SGD(1), np.linspace(0, 3000, 31)
    )
    assert np.linalg.eigvalsh(curve.Q - curve.R @ curve.R.mT).min() > -1e-8
    np.testing.assert_allclose(curve.Q[1], np.full((2, 2), curve.Q[1, 0, 0]), 1e-8)


@pytest.mark.parametrize("head", [[1, 1], [1, -1]])
def test_identical_units_match_single_unit(head):
    T = np.diag([1, 2])
    alphas = np.linspace(0, 3000, 31)
    zero = np.zeros((2, 2))
    pair = aj.solve(aj.Committee(zero, zero, T, student_head=head), aj.SGD(1), alphas)
    single = aj.solve(aj.Committee([[0]], [[0, 0]], T, student_head=[2]), aj.SGD(0.5), alphas)
    np.testing.assert_allclose(pair.eps_g, single.eps_g, 1e-6)


def test_plateau_ends_only_with_nonzero_asymmetry():
    def compute_final_error(difference):
        task = aj.Committee(np.diag([1, 0.5]), np.zeros((2, 2)), np.diag([1, 1 + difference]))
        return aj.solve(task, aj.SGD(1), np.linspace(0, 3000, 31)).eps_g[-1]

    assert compute_final_error(1e-10) < 1e-13 and compute_final_error(0) > 0.02


@pytest.mark.slow
def test_stationary_curve_extends_to_any_time():
    task = aj.Committee([[0.5]], [[0]], [[1]], activation=aj.Linear(), noise=0.01)
    alphas = [1e3, 5e8, 1e12]
    for etas in ([1, 1, 1], [1, 0.1, 0.01]):
        curve = aj.solve(task, aj.SGD(aj.Schedule([1e4, 1e9], etas[::2])), alphas)
        np.testing.assert_allclose(curve.eps_g, [0.01 * eta / (4 - 2 * eta) for eta in etas], 1e-4)


@pytest.mark.slow
def test_implicit_steps_resolve_escape_from_long_plateau():
    task = aj.Committee.from_angle(0.02)
    alphas = np.linspace(0, 3e5, 11)
    explicit = jax.jit(lambda alphas: aj.solve(task, aj.SGD(1), alphas).eps_g)(alphas)
    assert explicit[-1] < explicit[1] / 10
    np.testing.assert_allclose(aj.solve(task, aj.SGD(1), alphas).eps_g, explicit, 1e-3, 1e-12)


@pytest.mark.slow
def test_chunked_solve_matches_unchunked(monkeypatch, capsys):
    task = aj.Committee.random(0, 6, 6)
    alphas = [10, 100]
    expected = aj.solve(task, aj.SGD(0.5), alphas)
    monkeypatch.setattr(chunks, "_CHUNK_SECONDS", 0)
    np.testing.assert_array_equal(aj.solve(task, aj.SGD(0.5), alphas, progress=True).Q, expected.Q)
    assert "100%" in capsys.readouterr().err


def test_large_weights_with_small_head_are_not_reported_as_divergence():
    """A linear unit's head can be absorbed into its weights, and NGD is invariant under that change."""
    small_head_task = aj.Committee(
        [[1]], [[0.1]], [[1]], activation=aj.Linear(), student_head=[1e-5], noise=0.1
    )
    equivalent_task = aj.Committee([[1e-10]], [[1e-6]], [[1]], activation=aj.Linear(), noise=0.1)
    np.testing.assert_allclose(
        *(aj.solve(t, aj.NGD(0.1), [5, 400]).eps_g for t in (small_head_task, equivalent_task)), 1e-5
    )
    unequal_head_task = aj.Committee.from_angle(1.0, student_head=[1, 0.005])
    assert not unequal_head_task.has_diverged(jnp.array([1, 4e4]), unequal_head_task.student_head)
    assert unequal_head_task.has_diverged(jnp.array([4e4, 1]), unequal_head_task.student_head)


@pytest.mark.slow
def test_mutated_closure_variable_is_reread():
    rate = [1.0]
    rule = aj.SGD(lambda alpha: rate[0])
    for rate[0] in (1.0, 0.5):
        expected = aj.solve(TASK, aj.SGD(rate[0]), [20]).eps_g
        np.testing.assert_allclose(aj.solve(TASK, rule, [20]).eps_g, expected, 1e-6)


@pytest.mark.slow
def test_new_values_do_not_recompile(compilations):
    def solve_with_value(x):
        task = aj.Committee.from_angle(x, noise=x / 100)
        for eta in (x / 10, aj.Schedule([0, x], [0.1, x / 10]), optax.linear_schedule(0.1, 0.01, 10)):
            aj.solve(task, eqx.tree_at(lambda r: r.rho, aj.ANGD(eta, 0.1), x), [1, 2 * x])

    solve_with_value(1)
    compilations.clear()
    solve_with_value(0.7)
    assert not compilations


def test_from_angle_accepts_constant_angle_under_jit():
    assert jax.jit(lambda noise: aj.Committee.from_angle(1.0, noise=noise).T)(0.1)[0, 1] == np.cos(1)


def test_failure_raises_or_gives_nan_by_throw():
    rule = aj.ANGD(0.2, 0.2, closure="paper")
    alphas = [0, 10, 26, 27, 40]
    with pytest.raises(aj.SolveError, match=r"α = 26\.5.*corrected"):
        aj.solve(TASK, rule, alphas)
    curve = aj.solve(TASK, rule, alphas, throw=False)
    assert not curve.ok and np.isnan(curve.eps_g).tolist() == [False, False, False, True, True]
    assert np.isnan(curve.Q[-1]).all()


@pytest.mark.slow
def test_failure_is_reported_under_jit_and_vmap():
    task = aj.Committee([[1.0]], [[0.1]], [[1.0]], activation=aj.Linear())
    curves = jax.jit(jax.vmap(lambda eta: aj.solve(task, aj.SGD(eta), [5, 100], throw=False)))(
        jnp.array([1, 5, -1.0])
    )
    assert curves.ok.tolist() == [True, False, False] and np.isnan(curves.eps_g[1:, -1]).all()
    assert curves.eps_g[0, 0] == pytest.approx(0.9 * np.exp(-5), rel=1e-6)
    solve_or_raise = jax.jit(lambda eta: aj.solve(task, aj.SGD(eta), [5, 100]).eps_g)
    assert np.isfinite(solve_or_raise(1.0)).all()
    with pytest.raises(Exception, match="diverged"):
        solve_or_raise(5.0).block_until_ready()
    with pytest.raises(Exception, match="diverged"):
        jax.jit(lambda eta: aj.solve(task, aj.SGD(eta), [5, 100]).alpha)(5.0).block_until_ready()


@pytest.mark.validation
def test_relu_reaches_the_floor_where_fields_coincide():
    task = aj.Committee.from_angle(1.0, activation=aj.ReLU())
    for rule in (aj.SGD(0.5), aj.NGD(0.2), aj.ANGD(0.1, 0.2)):
        assert aj.solve(task, rule, [100, 5000]).eps_g[1] < 1e-12
