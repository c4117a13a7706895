"""Linear algebra, quadrature and special functions, against NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from angd_jax.numerics import cholesky, linalg, symmetric
from angd_jax.numerics.quadrature import build_normal_nodes
from angd_jax.numerics.special import arcsin


def test_arcsin_is_accurate_to_rounding():
    x = np.linspace(-1, 1, 20001)
    np.testing.assert_allclose(arcsin(x), np.arcsin(x), rtol=1e-15, atol=1e-18)


@pytest.mark.parametrize("size", [1, 2, 3, 9, 17])
def test_small_solve_and_gram_factor_match_numpy(size):
    matrix, rhs = np.random.default_rng(size).normal(size=(2, size, size))
    matrix[0, 0] *= size == 1
    np.testing.assert_allclose(linalg.solve(jnp.array(matrix), rhs), np.linalg.solve(matrix, rhs), atol=1e-10)
    singular = rhs[:, 1:] @ rhs[:, 1:].T
    factor = linalg.factor_gram(jnp.array(singular))
    np.testing.assert_allclose(factor @ factor.T, singular, atol=1e-10)


@pytest.mark.parametrize("size", [3, 130])
def test_positive_definite_solve_matches_numpy(size):
    matrix = np.cov(np.random.default_rng(0).normal(size=(size, 2 * size)))
    rhs = np.ones((size, 2))
    np.testing.assert_allclose(linalg.solve_positive(matrix, rhs), np.linalg.solve(matrix, rhs), 1e-9)
    assert np.isnan(linalg.solve_positive(matrix - np.eye(size), rhs)).all()


@pytest.mark.parametrize("on_cpu", [True, False])
def test_cholesky_factors_match_numpy(on_cpu, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu" if on_cpu else "gpu")
    rows = np.random.default_rng(0).normal(size=(20, 50)) * (np.arange(50) % 7 > 0)
    factor = cholesky.compute_inverse_factor(jnp.asarray(rows @ rows.T), jnp.ones(20))
    np.testing.assert_allclose(
        factor, np.linalg.inv(np.linalg.cholesky(rows @ rows.T + np.eye(20))), atol=1e-12
    )
    actual = cholesky.compute_upper_factor(jnp.asarray(rows.T @ rows))
    np.testing.assert_allclose(actual.T @ actual, rows.T @ rows, atol=1e-9)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_packed_contraction_matches_dense_tensor(size):
    rng = np.random.default_rng(size)
    packed = rng.normal(size=symmetric.count_entries(size, 4))
    matrix = np.cov(rng.normal(size=(size, 9))).reshape(size, size)
    dense = packed[symmetric.get_packed_indices(size, 4)]
    assert (dense == dense.transpose(1, 2, 3, 0)).all() and (dense == dense.swapaxes(0, 1)).all()
    contracted = symmetric.unpack_matrices(
        symmetric.build_contraction_matrix(jnp.array(matrix)) @ packed, size
    )
    np.testing.assert_allclose(contracted, np.tensordot(dense, matrix), atol=1e-12)


@pytest.mark.parametrize("angle", [0.01, 1.0, 3.0])
def test_radial_quadrature_gives_orthant_probabilities_and_moments(angle):
    factor = jnp.array([[1, 0], [np.cos(angle), np.sin(angle)]])
    points, weights, _ = build_normal_nodes(factor, is_even=False)
    assert weights @ (factor @ points > 0).all(0) == pytest.approx((np.pi - angle) / (2 * np.pi), rel=1e-12)
    np.testing.assert_allclose(points @ (weights[:, None] * points.T), np.eye(2), atol=1e-7)
