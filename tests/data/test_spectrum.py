"""Anisotropic inputs: the theory against SciPy and simulation, and the two simulation methods."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import angd_jax as aj
from angd_jax import checks
from angd_jax.data import bands
from angd_jax.theory.band_jacobian import BandJacobian
from angd_jax.theory.equations import Equations
from angd_jax.theory.integrate import SingleSolve, integrate
from tests.oracles import numpy_rules
from tests.oracles.angd_scores import score_predictions
from tests.oracles.scipy_bands import ScipyBandEquations
from tests.support import assert_mean, assert_same_mean, load_reference_cases, mark_slow_except

VARIANCES = np.array([3.0, 0.5, 0.05])
FRACTIONS = np.array([0.2, 0.3, 0.5])
ALPHAS = np.array([0, 1, 5, 20, 60.0])
POWER_LAW = np.arange(1.0, 10_001) ** -1.5


def create_task(inputs, **options):
    return aj.Committee(
        [[0.5, 0.1], [0.1, 0.9]], [[0.3, 0], [-0.1, 0.2]], [[1, 0.3], [0.3, 0.7]], inputs=inputs, **options
    )


def create_three_band_task(alignment=0.0, variances=VARIANCES, **options):
    return create_task(aj.Spectrum(variances, FRACTIONS, alignment=alignment), **options)


def solve_with_scipy(task, eta, variances, fractions, alignment, alphas, method="DOP853", tolerance=1e-11):
    shares = fractions * variances**alignment
    equations = ScipyBandEquations(
        np.array(task.T), len(task.Q), eta, variances, fractions, shares / shares.sum()
    )
    return equations.solve(task.Q, task.R, alphas, method, tolerance)


def create_low_rank_covariance(n, rank, seed=0):
    root = np.random.default_rng(seed).normal(size=(n, rank)) * np.geomspace(1, 0.2, rank)
    return root @ root.T / rank


# The theory


@pytest.mark.parametrize("alignment", [0, 1])
def test_sgd_matches_scipy(alignment):
    task = create_three_band_task(alignment)
    expected = solve_with_scipy(task, 1.2, VARIANCES, FRACTIONS, alignment, ALPHAS * 5)
    np.testing.assert_allclose(aj.solve(task, aj.SGD(1.2), ALPHAS * 5).eps_g, expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "NGD", "ANGD"])
@pytest.mark.validate_later_cases
def test_unit_variance_bands_match_white_inputs(name):
    rule = {
        "SGD": aj.SGD(1.0, weight_decay=0.01, head_eta=0.2),
        "NGD": aj.NGD(0.1),
        "ANGD": aj.ANGD(0.1, 0.2),
    }[name]
    white = aj.solve(create_task(aj.Gaussian(), noise=0.01), rule, ALPHAS)
    for inputs in (aj.Spectrum(1), aj.Spectrum([1, 1, 1], [1, 2, 3], alignment=1)):
        curve = aj.solve(create_task(inputs, noise=0.01), rule, ALPHAS)
        np.testing.assert_allclose(curve.eps_g, white.eps_g, 1e-6)
        np.testing.assert_allclose(curve.head, white.head, 1e-6)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.slow
def test_input_scale_is_equivalent_to_rescaling_eta(scale):
    alphas = ALPHAS * 100
    scaled, plain = (
        aj.solve(create_three_band_task(0, x * VARIANCES), aj.SGD(1.2 / x), alphas) for x in (scale, 1)
    )
    np.testing.assert_allclose(scaled.eps_g, plain.eps_g, 1e-6, 1e-13)


@pytest.mark.validation
def test_angd_predicts_stored_runs():
    scores = score_predictions(load_reference_cases("angd_spectrum_runs"))
    assert scores["steady"] == 6 and scores["time, median"] <= 3 and scores["false convergences"] == 0


@pytest.mark.parametrize("alignment", [1, 0])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_compression_preserves_power_law_curve(alignment, monkeypatch):
    """The uncompressed equations are too stiff and too large for SciPy, except at early times."""
    alphas = np.geomspace(1, 1e8, 33)
    curve = aj.solve(create_task(aj.Spectrum(POWER_LAW, alignment=alignment)), aj.SGD(1.0), alphas)
    early_errors = solve_with_scipy(
        curve.task, 1.0, POWER_LAW, np.full(10_000, 1e-4), alignment, alphas[:10], tolerance=1e-8
    )
    np.testing.assert_allclose(curve.eps_g[:10], early_errors, 1e-4)
    monkeypatch.setattr(bands, "MAX_BAND_COUNT", len(POWER_LAW))
    uncompressed = aj.solve(create_task(aj.Spectrum(POWER_LAW, alignment=alignment)), aj.SGD(1.0), alphas)
    np.testing.assert_allclose(curve.eps_g, uncompressed.eps_g, 1e-4, 1e-13)
    assert curve.eps_g[-1] < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_compression_preserves_sums_of_exponentials(seed):
    rng = np.random.default_rng(seed)
    decades = 2 * seed + 1
    alignment = seed % 3
    variances = np.repeat(10 ** (-decades * rng.uniform(size=[5, 500][seed % 2]) ** 2), [100, 1][seed % 2])
    compressed = bands.compress_spectrum(aj.Spectrum(variances, alignment=alignment))
    shares = variances**alignment
    times = np.geomspace(0.1, 10 / variances.min(), 50)[:, None]
    actual = np.exp(-times * np.asarray(compressed.variances)) @ compressed.shares
    np.testing.assert_allclose(actual, np.exp(-times * variances) @ shares / shares.sum(), 1e-3, 1e-13)


@pytest.mark.slow
def test_stiff_solve_matches_scipy():
    variances = np.array([1, 1e-3, 1e-6])
    alphas = np.geomspace(1, 1e8, 5)
    # The median of `solve_with_scipy` with LSODA at η = 1 + 1e-15·(0, …, 30).
    # Rounding changes its last value by 3e-11.
    expected = [0.173097009503, 0.0264228730829, 0.00175233892362, 0.000368696207417, 1.17281118169e-8]
    np.testing.assert_allclose(
        aj.solve(create_three_band_task(0.5, variances), aj.SGD(1.0), alphas).eps_g, expected, 1e-5, 1e-11
    )


@pytest.mark.slow
def test_band_jacobian_is_exact_for_sgd():
    rule = aj.SGD(1.5, weight_decay=0.01, head_eta=0.1)
    alpha = jnp.ones(())
    equations = Equations.from_task_and_rule(create_three_band_task(0.5, noise=0.01), rule, alpha[None])

    @jax.jit
    def compute_residual_terms(point):
        point += 0.3 * equations.flow(alpha, point)
        slope = equations.flow(alpha, point)
        dense = jax.jacfwd(equations.flow, 1)(alpha, point)
        jacobian = BandJacobian.from_point(equations, alpha, point)
        solution = jacobian.solve(jacobian.factorize(30.0), slope)
        return solution - 30 * dense @ solution, slope

    np.testing.assert_allclose(*compute_residual_terms(equations.create_initial_point()), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0, 1e-10])
def test_implicit_steps_preserve_plateau_duration(gap):
    variances = np.array([1, 1e-2, 1e-4])
    alphas = np.geomspace(1e3, 1e8, 5)
    task = aj.Committee(
        np.diag([0.5, 0.7]), gap * np.eye(2), np.eye(2), inputs=aj.Spectrum(variances, FRACTIONS, alignment=1)
    )
    curve = aj.solve(task, aj.SGD(1.0), alphas)
    if gap:
        np.testing.assert_allclose(
            curve.eps_g[:2], solve_with_scipy(task, 1.0, variances, FRACTIONS, 1, alphas[:2]), 0.02
        )
    assert (curve.eps_g[-1] < 1e-12) == (gap > 0)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.97, 1.03, 2])
def test_step_size_grows_after_convergence_near_critical_rate(factor):
    task = aj.Committee.from_angle(1.0, inputs=aj.Spectrum([3, 0.5, 1e-3], FRACTIONS))
    rule = aj.SGD(factor * aj.critical_rate(task, aj.SGD(1.0)))
    solution = integrate(SingleSolve(Equations.from_task_and_rule(task, rule, jnp.geomspace(1e3, 1e7, 5))))[0]
    assert solution.ok and solution.attempt_count < 2000


@pytest.mark.slow
def test_temporary_saturation_is_not_reported_as_divergence():
    task = aj.Committee.from_angle(np.pi / 2, inputs=aj.Spectrum(POWER_LAW))
    curve = aj.solve(task, aj.SGD(1000.0), np.geomspace(1e3, 1e6, 33))
    assert curve.Q.max() > 1e4 and curve.eps_g[-1] < 1e-12


@pytest.mark.parametrize("band_count", [3, 300])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_gradient_in_spectrum_matches_finite_differences(band_count):
    variances = np.geomspace(2, 2e-4, band_count)
    direction = np.random.default_rng(0).normal(size=band_count + 1)

    def compute_log_error(x):
        inputs = aj.Spectrum(variances * jnp.exp(x[1:]), alignment=0.5 + x[0])
        return jnp.log(aj.solve(create_task(inputs), aj.SGD(1.0), [20.0 * band_count]).eps_g[0])

    difference = (compute_log_error(1e-4 * direction) - compute_log_error(-1e-4 * direction)) / 2e-4
    assert jax.grad(compute_log_error)(0 * direction) @ direction == pytest.approx(
        float(difference), rel=1e-4
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_covariance_matches_spectrum_of_its_eigenvalues(dtype):
    covariance = create_low_rank_covariance(3, 2)
    spectrum = aj.Spectrum(np.linalg.eigvalsh(covariance))
    curves = [
        aj.solve(create_task(x), aj.SGD(1.0), ALPHAS * 9)
        for x in (aj.Gaussian(covariance.astype(dtype)), spectrum)
    ]
    np.testing.assert_allclose(curves[0].eps_g, curves[1].eps_g, 1e-4)
    rounded = aj.Spectrum(np.linalg.eigvalsh(create_low_rank_covariance(60, 9).astype(dtype)))
    assert np.count_nonzero(bands.compress_spectrum(rounded).shares) == 9
    assert (
        np.count_nonzero(
            bands.compress_spectrum(aj.Gaussian(create_low_rank_covariance(60, 9).astype(dtype))).shares
        )
        == 9
    )


def test_user_motion_is_supported_and_user_flow_is_rejected():
    class HalvedSGD(aj.SGD):
        def motion(self, averages, eta):
            return averages.motion(eta, averages.gradient() / 2, jnp.eye(2) / 2)

    class WhiteInputSGD(aj.SGD):
        def flow(self, averages, memory, eta):
            return averages.velocity(eta, averages.gradient()), memory

    np.testing.assert_allclose(
        *(aj.solve(create_three_band_task(), r, ALPHAS).eps_g for r in (HalvedSGD(2), aj.SGD(1))), 1e-9
    )
    with pytest.raises(ValueError, match="WhiteInputSGD.flow is for white inputs"):
        aj.solve(create_three_band_task(), WhiteInputSGD(1.0), ALPHAS)


# Simulation


@pytest.mark.slow
@pytest.mark.parametrize(("method", "n", "runs"), [("reduced", 20000, 8), ("explicit", 400, 24)])
@pytest.mark.parametrize("alignment", [0, 1])
@pytest.mark.validate_later_cases
def test_sgd_simulation_matches_theory(method, n, runs, alignment):
    task = create_three_band_task(alignment, noise=0.05, student_head=[0.8, 1.1], teacher_head=[1, 0.7])
    rule = aj.SGD(aj.Schedule([0, 10], [1.5, 0.5]), weight_decay=0.02, head_eta=0.2)
    alphas = ALPHAS / 4
    curve = aj.simulate(task, rule, alphas, n=n, key=0, runs=runs, method=method)
    theory = aj.solve(task, rule, alphas)
    assert curve.settings["method"] == method
    for name in ("eps_g", "Q", "R", "head"):
        assert_mean(getattr(curve, name), getattr(theory, name), bias=3 / n)


class NormalisedSGD(aj.AbstractFieldRule):
    """SGD divided by `student.Q`, which includes the weights' components in bands of zero variance."""

    def respond(self, student, fields, targets, eta):
        errors, slopes = student.network.backpropagate(fields, targets)
        return aj.Response(-eta * errors * slopes / student.Q.diagonal()[None])


@pytest.mark.parametrize("case", ["SGD", "NGD", "random"])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_methods_agree_in_distribution_at_small_n(case):
    rule = {"SGD": aj.SGD(1.5, weight_decay=0.05), "NGD": aj.NGD(0.05), "random": NormalisedSGD(0.5)}[case]
    task = create_task(aj.Spectrum([3, 0.2, 0, 1], [7, 8, 9, 0], alignment=0.5), noise=0.1)
    options = {"n": 24, "runs": 3000, "start": "random" if case == "random" else "overlaps"}
    reduced, explicit = (
        aj.simulate(task, rule, [0, 1, 4], key=i, method=x, **options)
        for i, x in enumerate(["reduced", "explicit"])
    )
    assert reduced.settings["method"] == "reduced"
    for name in ("eps_g", "Q", "R"):
        for power in (1, 2):
            assert_same_mean(getattr(reduced, name) ** power, getattr(explicit, name) ** power)


def test_initial_band_overlaps_are_proportional_to_shares():
    task = create_three_band_task(1)
    curve = aj.simulate(task, aj.SGD(1.0), [0], n=50, key=0, keep_state=True)
    J = curve.state.weights[0]
    B = curve.teacher[0]
    shares = VARIANCES * FRACTIONS / (VARIANCES @ FRACTIONS)
    for band, variance, share in zip(np.split(np.arange(50), [10, 25]), VARIANCES, shares, strict=True):
        np.testing.assert_allclose(variance * J[:, band] @ B[:, band].T, share * task.R, atol=1e-12)
    np.testing.assert_allclose(aj.Committee.from_weights(J, B, inputs=task.inputs).R, task.R, atol=1e-12)


@pytest.mark.parametrize("name", ["SGD", "NGD", "ANGD"])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_simulation_with_singular_covariance_matches_theory(name):
    """The runs last long after ANGD's estimate would wind up in the covariance's null space."""
    rule = {"SGD": aj.SGD(1.0), "NGD": aj.NGD(0.1), "ANGD": aj.ANGD(0.03, 0.4)}[name]
    task = create_task(
        aj.Gaussian(create_low_rank_covariance(160, 120) * np.outer(*[np.geomspace(1, 1e-3, 160)] * 2)),
        noise=0.01,
    )
    curve = aj.simulate(task, rule, ALPHAS * 2, n=160, key=0, runs=12)
    assert_mean(curve.eps_g, aj.solve(task, rule, ALPHAS * 2).eps_g, bias=0.05)


class DeterministicInputs(aj.Gaussian):
    def draw(self, key, n, dtype):
        return jnp.sin(jnp.arange(1, n + 1, dtype=dtype))[None]


@pytest.mark.parametrize("dense", mark_slow_except([False, True], True))
def test_angd_in_whitened_coordinates_matches_numpy_reference(dense):
    covariance = create_low_rank_covariance(6, 6) + 0.1 * np.eye(6) if dense else np.geomspace(0.1, 5, 6)
    task = create_task(DeterministicInputs(covariance))
    rule = aj.ANGD(0.3, 0.5)
    start, end = (aj.simulate(task, rule, [x], n=6, key=0, keep_state=True) for x in (0, 1))
    inputs = np.tile(
        np.linalg.cholesky(covariance if dense else np.diag(covariance)) @ np.sin(np.arange(1, 7)), (6, 1)
    )
    targets = numpy_rules.ACTIVATIONS["Erf"][0](inputs @ np.array(start.teacher[0]).T).sum(1)
    J, _, P = numpy_rules.apply_rule("ANGD", np.array(start.state.weights[0]), inputs, targets, 0.3, 0.5)
    np.testing.assert_allclose(end.state.weights[0], J, atol=1e-11)
    np.testing.assert_allclose(end.state.inverse_fisher[0], P, atol=1e-11)


# Studies, plateau analysis and Datasets


@pytest.mark.validation
def test_sweep_over_spectra_matches_individual_calls():
    over = {"fractions": [FRACTIONS, [1, 1, 48]], "alignment": [0, 1]}
    options = {"n": 300, "key": 0}
    last_task = create_task(aj.Spectrum(VARIANCES, [1, 1, 48], alignment=1))
    for function, extra in ((aj.solve, {}), (aj.simulate, options)):
        swept = aj.sweep(create_three_band_task(), aj.SGD(1.0), ALPHAS, over=over, **extra).eps_g
        np.testing.assert_allclose(swept[1, 1], function(last_task, aj.SGD(1.0), ALPHAS, **extra).eps_g, 1e-9)
        np.testing.assert_allclose(
            swept[0, 0], function(create_three_band_task(), aj.SGD(1.0), ALPHAS, **extra).eps_g, 1e-9
        )


@pytest.mark.validation
def test_tune_matches_minimum_of_fine_grid():
    task = create_task(aj.Gaussian(create_low_rank_covariance(80, 70)), noise=0.01)
    etas = np.geomspace(0.1, 30, 200)
    grid = aj.sweep(task, aj.SGD(1.0), [500], over={"eta": etas}).eps_g
    tuned = aj.tune(task, aj.SGD(1.0), 500, over={"eta": (0.1, 30)})
    assert tuned.converged and 0.999 * grid.min() < tuned.eps_g <= grid.min()


@pytest.mark.slow
def test_fixed_point_and_escape_time_match_curve():
    inputs = aj.Spectrum([2, 1, 0], FRACTIONS)
    rule = aj.SGD(1.0)
    task = aj.Committee(np.diag([0.5, 0.7]), 1e-12 * np.eye(2), np.eye(2), inputs=inputs)
    curve = aj.solve(task, rule, [0, 100, 200, 240, 250])
    plateau = aj.fixed_point(checks.replace(task, Q=curve.Q[3], R=curve.R[3]), rule)
    growth = np.diff(np.log(curve.R[3:, 0, 0] - curve.R[3:, 0, 1]))[0] / 10
    assert plateau.eps_g == pytest.approx(float(curve.eps_g[3]), rel=1e-3)
    assert plateau.escape_time == pytest.approx(1 / float(growth), rel=0.02)


@pytest.mark.parametrize("rule", [aj.SGD, pytest.param(aj.NGD, marks=pytest.mark.slow)])
def test_critical_rate_separates_convergence_from_divergence(rule):
    task = aj.Committee(1.001 * np.eye(2), np.eye(2), np.eye(2), inputs=aj.Spectrum([4, 1, 0], FRACTIONS))
    rate = aj.critical_rate(task, rule(1.0))
    below, above = (aj.solve(task, rule(x * rate), ALPHAS * 5).eps_g for x in (0.97, 1.03))
    assert below[-1] < below[0] < above[-1]


@pytest.mark.parametrize(
    "inputs",
    [create_three_band_task(1).inputs, aj.Gaussian(create_low_rank_covariance(3, 2)), aj.Gaussian([1, 2, 3])],
)
def test_saved_curve_preserves_inputs_and_band_overlaps(inputs, tmp_path):
    aj.solve(create_task(inputs), aj.SGD(1.0), ALPHAS).to_xarray().to_netcdf(tmp_path / "curve.nc")
    curve = aj.Curve.from_xarray(xarray.load_dataset(tmp_path / "curve.nc"))
    assert eqx.tree_equal(curve.task_at(0).inputs, inputs)
    continued = aj.solve(curve.task_at(1), aj.SGD(1.0), ALPHAS[1:] - ALPHAS[1])
    np.testing.assert_allclose(continued.eps_g, curve.eps_g[1:], 1e-5, 1e-12)
    with pytest.raises(ValueError, match="task_at .* Spectrum"):
        aj.Curve.from_xarray(curve.to_xarray().drop_vars("band_overlaps")).task_at(1)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("variances must not be negative", lambda: aj.Spectrum([1, -0.1])),
        ("variances must be finite", lambda: aj.Spectrum([1, np.nan])),
        ("variances must not all be zero", lambda: aj.Spectrum([0, 0])),
        ("variances must have shape", lambda: aj.Spectrum(np.eye(2))),
        ("variances must have shape", lambda: aj.Spectrum([])),
        ("fractions .* shape", lambda: aj.Spectrum([1, 2], [1, 1, 1])),
        ("fractions must not be negative", lambda: aj.Spectrum([1, 2], [-1, -1])),
        ("fractions must not be zero", lambda: aj.Spectrum([1, 0], [0, 1])),
        ("alignment must be a single number", lambda: aj.Spectrum([1, 2], alignment=[0, 1])),
        (
            "n = 2 is too small .* n ≥ 5",
            lambda: aj.simulate(create_three_band_task(), aj.SGD(1), [1], n=2, key=0),
        ),
        (
            "n = 9, .* only 3",
            lambda: aj.simulate(create_task(aj.Spectrum([1, 0, 0])), aj.SGD(1), [1], n=9, key=0),
        ),
        ("Perceptron with a Spectrum", lambda: aj.solve(aj.Perceptron(inputs=aj.Spectrum(2)), aj.Hebb(), 1)),
        (
            "paper closure is for white",
            lambda: aj.solve(create_three_band_task(), aj.ANGD(1, 1, closure="paper"), 1),
        ),
        ("weight_decay", lambda: aj.fixed_point(create_three_band_task(), aj.SGD(1, weight_decay=0.1))),
    ],
)
def test_invalid_spectrum_use_is_rejected(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.validation
def test_negative_traced_variances_give_nan():
    def compute_errors(variances):
        return aj.solve(create_three_band_task(0, variances), aj.SGD(1.0), ALPHAS, throw=False).eps_g

    valid, invalid = jax.jit(jax.vmap(compute_errors))(np.array([VARIANCES, [1, -1, 1]]))
    np.testing.assert_allclose(valid, compute_errors(VARIANCES), 1e-9)
    assert np.isnan(invalid).all()
