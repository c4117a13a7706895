"""Tasks and curves store the overlaps of each spectral band."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from tests.support import assert_mean, validate_except

ALPHAS = np.array([0, 1, 5, 20.0])


def draw_weights(n, k=1, m=1, seed=0):
    weights = np.random.default_rng(seed).normal(size=(k + m, n)) / n**0.5
    weights[:k, n // 2 :] *= 3  # The student and the teacher differ in their orientation.
    weights[k:, : n // 3] *= 2
    return weights[:k] / 2, weights[k:] / 1.5


def compute_linear_error(differences, variances, eta, alphas):
    """Return the exact N → ∞ error of a linear unit whose J − B is `differences` in the eigenbasis."""
    rates = -2 * eta * np.diag(variances) + eta**2 * np.outer(variances**2, np.ones_like(variances)) / len(
        variances
    )
    values, vectors = np.linalg.eig(rates)
    amplitudes = vectors.sum(0) * np.linalg.solve(vectors, variances * differences**2 / 2)
    return (np.exp(np.outer(alphas, values)) @ amplitudes).real


def create_inputs(kind, n):
    """Return the inputs, the variance along each eigenvector, and the eigenvectors."""
    variances = np.repeat([2.0, 0.5, 0.05], n // 3) if kind == "bands" else np.geomspace(3, 1e-3, n)
    if kind == "matrix":
        vectors = np.linalg.qr(np.random.default_rng(1).normal(size=(n, n))).Q
        return aj.Gaussian(vectors * variances @ vectors.T), variances, vectors
    return aj.Spectrum([2.0, 0.5, 0.05]) if kind == "bands" else aj.Gaussian(variances), variances, np.eye(n)


@pytest.mark.parametrize(
    ("kind", "n"),
    [
        ("bands", 300),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("diagonal", 300), ("matrix", 300)]),
    ],
)
def test_from_weights_preserves_orientation(kind, n):
    inputs, variances, vectors = create_inputs(kind, n)
    student, teacher = (x @ vectors.T for x in draw_weights(n))
    task = aj.Committee.from_weights(student, teacher, inputs=inputs, activation=aj.Linear())
    expected = compute_linear_error((student - teacher)[0] @ vectors, variances, 0.3, ALPHAS)
    np.testing.assert_allclose(aj.solve(task, aj.SGD(0.3), ALPHAS).eps_g, expected, 1e-5)
    runs = aj.simulate(task, aj.SGD(0.3), ALPHAS, n=n, key=0, runs=16)
    assert_mean(runs.eps_g, expected, bias=0.02)
    np.testing.assert_allclose(runs.band_overlaps.sum(-1)[..., :1, 1:], runs.R, atol=1e-12)
    continued = aj.solve(runs.task_at(2, run=3), aj.SGD(0.3), ALPHAS).eps_g
    np.testing.assert_allclose(continued[0], runs.eps_g[3, 2])
    np.testing.assert_allclose(
        continued[-1], compute_linear_error((student - teacher)[0] @ vectors, variances, 0.3, [25]), 0.15
    )


@pytest.mark.slow
def test_teacher_along_one_eigenvector_matches_exact_solution():
    inputs, variances, _ = create_inputs("diagonal", 300)
    teacher = np.eye(300)[[70]]
    task = aj.Committee.from_weights(0 * teacher, teacher, inputs=inputs, activation=aj.Linear())
    expected = compute_linear_error(teacher[0], variances, 0.3, ALPHAS)
    np.testing.assert_allclose(aj.solve(task, aj.SGD(0.3), ALPHAS).eps_g, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (aj.SGD(0.7), {"n": 3000, "method": "reduced"}),
        (aj.SGD(0.7), {"n": 600, "method": "explicit"}),
        (aj.NGD(0.1), {"n": 3000}),
        (aj.ANGD(0.1, 0.3), {"n": 240}),
    ],
    ids=["reduced", "explicit", "NGD", "ANGD"],
)
def test_band_overlaps_match_simulation(rule, options):
    task = aj.Committee.from_weights(
        *draw_weights(30, 2, 2), inputs=create_inputs("bands", 30)[0], drift=0.01
    )
    theory = aj.solve(task, rule, [0, 3, 10])
    runs = aj.simulate(task, rule, [0, 3, 10], key=0, runs=8, **options)
    np.testing.assert_allclose(runs.band_overlaps[0, 0], task.band_overlaps, atol=1e-10)
    assert_mean(runs.eps_g, theory.eps_g, bias=0.03)
    np.testing.assert_allclose(runs.band_overlaps.mean(0), theory.band_overlaps, atol=0.03)


@pytest.mark.parametrize(
    "inputs",
    [
        aj.Spectrum([3, 1, 0.1], [1, 2, 2], alignment=0.5),
        pytest.param(aj.Spectrum(np.arange(1, 2001) ** -1.0 * 20, alignment=1), marks=pytest.mark.slow),
    ],
    ids=["three bands", "power law"],
)
def test_task_at_continues_the_curve(inputs):
    curve = aj.solve(aj.Committee.from_angle(1.0, inputs=inputs), aj.SGD(1.0), [10, 30])
    continued = aj.solve(curve.task_at(0), aj.SGD(1.0), [0, 20])
    np.testing.assert_allclose(continued.eps_g, curve.eps_g, 1e-6)
    np.testing.assert_allclose(continued.band_overlaps, curve.band_overlaps, atol=1e-6)


@pytest.mark.validation
def test_simulation_continues_a_compressed_theory_curve():
    inputs = aj.Gaussian(np.geomspace(3, 1e-3, 1000))
    curve = aj.solve(aj.Committee.from_angle(1.0, inputs=inputs), aj.SGD(1.0), [10, 30])
    runs = aj.simulate(curve.task_at(0), aj.SGD(1.0), [0, 20], n=1000, key=0, runs=4)
    assert_mean(runs.eps_g, curve.eps_g, bias=0.02)


@pytest.mark.slow
def test_task_at_preserves_orientation_of_random_start():
    task = aj.Committee([[1.0]], [[0.0]], [[1.0]], inputs=aj.Spectrum([1.9, 0.1]), activation=aj.Linear())
    start = aj.simulate(task, aj.NGD(0.1), [0], n=20_000, key=0, start="random").task_at(0)
    variances = np.array([1.9, 0.1])
    expected = compute_linear_error(np.sqrt((1 + 1 / variances) / 2), variances, 0.3, ALPHAS)
    np.testing.assert_allclose(aj.solve(start, aj.SGD(0.3), ALPHAS).eps_g, expected, 0.05)


@pytest.mark.slow
def test_units_that_differ_only_in_band_overlaps_separate():
    student = np.eye(6)[[0, 3]] / np.sqrt([[2.0], [0.2]])
    teacher = (np.eye(6)[[1, 2]] + np.eye(6)[[4, 5]]) / np.sqrt(2.2)
    task = aj.Committee.from_weights(student, teacher, inputs=aj.Spectrum([2.0, 0.2]))
    runs = aj.simulate(task, aj.SGD(0.7), [0, 3, 10], n=20_000, key=0, runs=4)
    np.testing.assert_allclose(runs.Q.mean(0), aj.solve(task, aj.SGD(0.7), [0, 3, 10]).Q, atol=0.01)


@pytest.mark.slow
def test_gradient_in_weights_matches_exact_solution():
    inputs, variances, _ = create_inputs("bands", 6)
    student, teacher = draw_weights(6)

    def compute_error(student):
        task = aj.Committee.from_weights(student, teacher, inputs=inputs, activation=aj.Linear())
        return aj.solve(task, aj.SGD(0.3), [5]).eps_g[0]

    differences = (student - teacher)[0]
    expected = [
        2 * x * compute_linear_error(unit, variances, 0.3, [5])[0]
        for x, unit in zip(differences, np.eye(6), strict=True)
    ]
    np.testing.assert_allclose(jax.grad(compute_error)(student)[0], expected, 1e-5)


@pytest.mark.parametrize("case", validate_except(["diagonal", "many bands", "matrix"], "diagonal"))
def test_gradient_at_zero_variance_matches_exact_solution(case):
    """A direction of infinitesimal variance is not learned, so it contributes its initial error."""
    n = 150 if case == "many bands" else 6
    _, variances, vectors = create_inputs("matrix" if case == "matrix" else "diagonal", n)
    student, teacher = draw_weights(n)

    def compute_error(variance):
        diagonal = jnp.asarray(variances).at[-1].set(variance)
        inputs = aj.Gaussian(vectors * diagonal[None] @ vectors.T if case == "matrix" else diagonal)
        task = aj.Committee.from_weights(student, teacher, inputs=inputs, activation=aj.Linear())
        return aj.solve(task, aj.SGD(0.3), [5]).eps_g[0]

    differences = (student - teacher)[0] @ vectors
    low, high = (compute_linear_error(differences, np.append(variances[:-1], x), 0.3, [5]) for x in (0, 1e-7))
    np.testing.assert_allclose(jax.grad(compute_error)(0.0), (high - low) / 1e-7, 1e-3)


def test_band_overlaps_with_wrong_band_count_are_rejected():
    task = aj.Committee.from_weights(*draw_weights(30), inputs=aj.Spectrum([2.0, 0.5, 0.05]))
    with pytest.raises(ValueError, match="band_overlaps.* 3 bands, but the inputs have 2"):
        aj.Committee(task.Q, task.R, task.T, inputs=aj.Spectrum([1, 2]), band_overlaps=task.band_overlaps)
