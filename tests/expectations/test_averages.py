"""Each average over inputs, against Monte Carlo or quadrature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from angd_jax.expectations.fisher import compute_fisher
from angd_jax.models.base import CommitteeModel
from angd_jax.rules import ngd
from tests.oracles.numpy_rules import ACTIVATIONS, AMPLITUDES
from tests.support import assert_mean

SAMPLE_COUNT = 400_000


def draw_correlated_pair(rng, dimensions, overlap):
    first, independent = rng.normal(size=(2, SAMPLE_COUNT, dimensions))
    return first, overlap * first + np.sqrt(1 - overlap**2) * independent


@pytest.mark.slow
def test_numerical_fisher_matrix_and_derivative_match_monte_carlo():
    rng = np.random.default_rng(0)
    head = np.array([1.0, -0.6, 0.3])
    J = rng.normal(size=(3, 4)) / 2
    xi = rng.normal(size=(50_000, 4))

    def compute_scaled_fisher(scale):
        fisher = compute_fisher(
            CommitteeModel(aj.Activation(jnp.tanh), jnp.asarray(head)), scale**2 * J @ J.T
        )
        return fisher.bulk[:, :, None, None] * np.eye(4)[None, None] + scale**2 * J.T @ fisher.spike @ J

    def sample_fisher(scale):
        v = (head / np.cosh(scale * xi @ J.T) ** 2)[:, :, None] * xi[:, None]
        return v[:, :, None, :, None] * v[:, None, :, None, :]

    value, slope = jax.jit(lambda scale: jax.jvp(compute_scaled_fisher, (scale,), (1.0,)))(1.0)
    assert_mean(sample_fisher(1), value)
    assert_mean((sample_fisher(1 + 1e-5) - sample_fisher(1 - 1e-5)) / 2e-5, slope)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("seed", [0, 1])
def test_committee_averages_match_monte_carlo(name, seed):
    rng = np.random.default_rng(seed)
    g, slope = ACTIVATIONS[name]
    batch = 3
    a = 0.8
    noise = 0.1
    J = rng.normal(size=(2, 5)) / 2
    B = rng.normal(size=(3, 5)) / 2
    head, teacher_head = np.split(rng.normal(size=5), [2])
    options = {"student_head": head, "teacher_head": teacher_head, "activation": getattr(aj, name)()}
    task = aj.Committee.from_weights(J, B, noise=noise, inputs=aj.Correlated(batch, a), **options)
    averages = task.compute_averages(task.create_coordinates())
    xi, other = draw_correlated_pair(rng, 5, a**2)

    def compute_errors(xi):
        return g(xi @ J.T) @ head - g(xi @ B.T) @ teacher_head

    def sample_deltas(xi):
        return (
            (compute_errors(xi) + np.sqrt(noise) * rng.normal(size=SAMPLE_COUNT))[:, None]
            * head
            * slope(xi @ J.T)
        )

    d = sample_deltas(xi)
    assert_mean(compute_errors(xi) ** 2 / 2, averages.error())
    assert_mean(d[:, :, None] * xi[:, None], averages.gradient() @ np.vstack([J, B]))
    assert_mean(compute_errors(xi)[:, None] * g(xi @ J.T), averages.head_gradient())
    assert_mean(
        batch * d[:, :, None] * (d + a**2 * (batch - 1) * sample_deltas(other))[:, None], averages.diffusion()
    )
    bulk = np.asarray(averages.fisher().bulk)
    spike = np.asarray(averages.fisher().spike)
    v = (head * slope(xi @ J.T))[:, :, None] * xi[:, None]
    fisher = bulk[:, :, None, None] * np.eye(5) + J.T @ spike @ J
    assert_mean(v[:50_000, :, None, :, None] * v[:50_000, None, :, None, :], fisher)


@pytest.mark.parametrize("angle_range", [np.pi, 0.1, 1e-3, 0])
def test_relu_four_point_matches_exact_planar_integrals(angle_range):
    """Four fields in a plane are linearly dependent, which is the quadrature's hardest case."""
    rng = np.random.default_rng(0)
    for _ in range(5):
        angles = angle_range * rng.uniform(-0.5, 0.5, 4)
        low = angles.max() - np.pi / 2
        high = angles.min() + np.pi / 2
        total = angles[2] + angles[3]
        expected = (high - low) * np.cos(angles[2] - angles[3]) + (
            np.sin(2 * high - total) - np.sin(2 * low - total)
        ) / 2
        covariance = jnp.asarray(np.cos(angles[:, None] - angles))
        assert aj.ReLU().four_point(covariance) == pytest.approx(expected / (2 * np.pi), abs=2e-5)


@pytest.mark.parametrize("name", AMPLITUDES)
@pytest.mark.parametrize(("cosine", "a"), [(0.3, 0.6), (-0.7, 0.9), (0.95, 0.999), (0.5, 1.0), (0.5, 0.0)])
def test_perceptron_moments_match_monte_carlo(name, cosine, a):
    rule = getattr(aj, name)()
    task = aj.Perceptron(1.0, cosine)
    averages = task.compute_averages(task.create_coordinates())
    pair = draw_correlated_pair(np.random.default_rng(0), 2, a**2)
    f, other = (AMPLITUDES[name](xi @ [cosine, np.sqrt(1 - cosine**2)], xi[:, 0]) for xi in pair)
    assert_mean(f[:, None] * np.column_stack([pair[0], f]), np.array(rule.moments(averages)), scale=1)
    assert_mean(f * other, rule.cross_moment(averages, jnp.array(a**2)), scale=1)


def test_adatron_cross_moment_equals_second_moment_at_full_overlap():
    for cosine in (-0.99, 0.2, 1 - 1e-14):
        task = aj.Perceptron(1.0, cosine)
        averages = task.compute_averages(task.create_coordinates())
        np.testing.assert_allclose(
            aj.AdaTron().cross_moment(averages, jnp.array(1.0)), aj.AdaTron().moments(averages).square, 1e-8
        )


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("a", [0.0, 0.6, 0.999, 1.0])
def test_correlated_inputs_have_the_specified_moments(binary, a):
    xi = np.asarray(aj.Correlated(4, a, binary=binary).draw(aj.checks.as_key(0), SAMPLE_COUNT, jnp.float64)).T
    assert_mean(xi, 0, scale=1)
    assert_mean(xi[:, :, None] * xi[:, None], a**2 + (1 - a**2) * np.eye(4))
    assert_mean(xi[1:] * xi[:-1], 0, scale=1)
    assert_mean(xi[1::2, :2].prod(1) * xi[::2, :2].prod(1), a**4, scale=1)
    assert not binary or set(np.unique(xi)) == {-1, 1}


@pytest.mark.slow
@pytest.mark.parametrize("n, perturbation", [(30, 1.0), (30, 0.02), (5, 1.0)])
def test_large_committee_natural_gradient_matches_dense_solve(n, perturbation):
    """The later cases are near a plateau, and have more units than input dimensions."""
    rng = np.random.default_rng(0)
    J = (rng.normal(size=(1, n)) + perturbation * rng.normal(size=(12, n))) / n**0.5
    rhs = rng.normal(size=(12, 12))

    def compute_step(scale, solve):
        Q = scale * J @ J.T
        return solve(compute_fisher(CommitteeModel(aj.Erf(), jnp.ones(12)), Q), Q, rhs) @ J

    def solve_dense(fisher, Q, rhs):
        return jnp.linalg.solve(ngd.build_span_matrix(fisher, Q), rhs.ravel()).reshape(12, 12)

    for transform in (lambda f: f, jax.jacrev):
        actual, expected = (
            jax.jit(transform(functools.partial(compute_step, solve=x)))(1.0)
            for x in (ngd._solve_in_span, solve_dense)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6 * abs(expected).max())
