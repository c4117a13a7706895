"""`fixed_point` and `critical_rate` against published values and solved curves."""

import numpy as np
import pytest

import angd_jax as aj


def create_symmetric_task(Q, R, k=2):
    return aj.Committee(np.broadcast_to(Q, (k, k)), np.full((k, k), R), np.eye(k))


def test_plateaus_match_biehl_riegler_woehler():
    first = aj.fixed_point(create_symmetric_task([[0.6, 0.3], [0.3, 0.6]], 0.45), aj.SGD(1.5))
    np.testing.assert_allclose([*first.Q[0], first.R[0, 0]], [0.605, 0.270, 0.454], atol=5e-4)
    assert (round(float(first.eps_g), 4), round(float(first.escape_time), 2)) == (0.0346, 13.10)
    second = aj.fixed_point(create_symmetric_task(0.4, 0.42), aj.SGD(1.5))
    np.testing.assert_allclose([*second.Q[0], second.R[0, 0]], [0.396, 0.396, 0.427], atol=5e-4)
    assert (round(float(second.eps_g), 4), round(float(second.escape_time), 2)) == (0.0411, 7.16)


@pytest.mark.parametrize("k", [2, 3, 8])
def test_plateau_matches_saad_solla(k):
    eta = 1e-6
    Q = 1 / (2 * k - 1)
    R = 1 / np.sqrt(k * (2 * k - 1))
    point = aj.fixed_point(create_symmetric_task(1.1 * Q, R, k), aj.SGD(eta))
    np.testing.assert_allclose(
        [point.Q.min(), point.Q.max(), point.R.min(), point.R.max()], [Q, Q, R, R], 1e-4
    )
    assert point.eps_g == pytest.approx(k / np.pi * (np.pi / 6 - k * np.arcsin(1 / (2 * k))), rel=1e-4)
    assert point.escape_time == pytest.approx(
        np.pi / (2 * k) * (2 * k - 1) ** 0.5 * (2 * k + 1) ** 1.5 / eta, rel=1e-4
    )
    assert point.rates.shape == (k * (k + 1) // 2 + k * k,)


def test_random_start_converges_to_stationary_point():
    task = aj.Committee.random(0, 3, 3)
    rule = aj.SGD(0.1)
    point = aj.fixed_point(task, rule)
    continued = aj.solve(aj.Committee(point.Q, point.R, task.T), rule, [10])
    np.testing.assert_allclose(continued.R[0], point.R, atol=1e-8)


@pytest.mark.parametrize("rule", [aj.NGD(0.1), aj.SGD(0.5, head_eta=0.5)])
@pytest.mark.slow
def test_asymptotic_fixed_point_with_noise_is_stable(rule):
    task = aj.Committee(np.eye(2), 0.9 * np.eye(2), np.eye(2), noise=0.01)
    point = aj.fixed_point(task, rule)
    assert np.isinf(point.escape_time)
    np.testing.assert_allclose(point.eps_g, aj.solve(task, rule, [3000]).eps_g[0], 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_start_on_plateau_returns_that_plateau(seed):
    rng = np.random.default_rng(seed)
    task = aj.Committee(np.diag(rng.uniform(0.1, 0.5, 3)), rng.uniform(0, 1e-6, (3, 3)), np.eye(3))
    rule = aj.SGD(0.01 * 3**seed)
    curve = aj.solve(task, rule, np.array([3, 10, 30, 100, 200, 300]) / rule.eta)
    assert aj.fixed_point(curve.task_at(4), rule).eps_g == pytest.approx(curve.eps_g[4].item(), rel=0.05)


@pytest.mark.slow
def test_nearly_identical_teachers_match_critical_rate_of_doubled_head():
    for kappa in (1e-3, 1e-6, 0):
        assert aj.critical_rate(aj.Committee.from_angle(kappa), aj.SGD(1)) == pytest.approx(
            np.pi * (5 / 3) ** 0.5 / 2
        )
    with pytest.raises(ValueError, match="cannot be resolved"):
        aj.critical_rate(aj.Committee.from_angle(1e-4), aj.NGD(1))


@pytest.mark.slow
def test_critical_rates_match_closed_forms():
    def compute_critical_rate(rule, **options):
        return aj.critical_rate(aj.Committee([[0.5]], [[0]], [[1]], **options), rule)

    assert compute_critical_rate(aj.SGD(1)) == pytest.approx(np.pi * np.sqrt(5 / 3))
    assert compute_critical_rate(aj.SGD(1), activation=aj.ReLU()) == pytest.approx(2, rel=1e-4)
    assert compute_critical_rate(
        aj.NGD(1), activation=aj.Linear(), inputs=aj.Correlated(3, 1)
    ) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("k", "rule", "activation"), [(8, aj.SGD, aj.Erf()), (3, aj.NGD, aj.Erf()), (2, aj.SGD, aj.ReLU())]
)
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_critical_rate_separates_decay_from_growth(k, rule, activation):
    task = aj.Committee((1 + 1e-7) * np.eye(k), np.eye(k), np.eye(k), activation=activation)
    critical = aj.critical_rate(task, rule(1))
    below, above = (aj.solve(task, rule(f * critical), [100, 150]).eps_g for f in (0.99, 1.01))
    assert below[1] < below[0] and above[1] > above[0]
