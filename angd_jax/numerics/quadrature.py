"""Quadrature rules: for averages over a student's K Gaussian fields, and for discrete measures."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
lazy from scipy.stats import qmc

from .special import build_legendre_rule, safe_sqrt

_DEFAULT_SOBOL_NODE_COUNT = 1024
_BIN_COUNT = 512
# Both are relative to the width of the measure's support.
_LANCZOS_BREAKDOWN_TOLERANCE = 1e-6
_MIN_BIN_DEVIATION = 1e-9

type StaticRule = tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]
"""The nodes and weights of a one-dimensional rule that does not depend on traced values."""


class Nodes(NamedTuple):
    """A quadrature rule for a standard normal vector u: ⟨f(u)⟩ ≈ Σ_i weights[i] f(points[:, i])."""

    points: Float[Array, "K nodes"]
    weights: Float[Array, " nodes"]
    preserves_signs: bool
    """True if no field changes sign at a node as the covariance varies, so a step at zero is harmless."""


def build_normal_nodes(
    factor: Float[Array, "K K"], is_even: bool, ray_count: int = 8, radius_count: int = 5
) -> Nodes:
    """Return standard normal nodes u, for averaging functions of the fields `factor` u.

    K ≤ 2 uses a Gauss rule along rays from the origin, and K > 2 uses Sobol points.

    Args:
        factor: The lower-triangular factor of the fields' covariance.
        is_even: Whether the integrand is even in u. If so, K ≤ 2 needs only half of the rays.
        ray_count: The number of rays in each angular sector, for K = 2.
        radius_count: The number of nodes on each ray, for K = 2.
    """
    size = len(factor)
    if size > 2:
        points = jnp.asarray(generate_sobol_normals(size))
        return Nodes(points, jnp.full(points.shape[1], 1 / points.shape[1]), False)
    if size == 1:
        directions = jnp.ones((1, 1))
        angular_weights = jnp.ones(1)
    else:
        directions, angular_weights = _build_angular_rule(jnp.arctan2(*factor[1, ::-1]), ray_count)
    radii, radial_weights = _build_radial_rule(size, 16 if size == 1 else radius_count)
    if not is_even:
        radii = np.append(radii, -radii)
        radial_weights = np.tile(radial_weights / 2, 2)
    points = directions[:, None, :] * radii[None, :, None]
    return Nodes(points.reshape(size, -1), jnp.outer(radial_weights, angular_weights).ravel(), True)


def build_hermite_rule(node_count: int) -> StaticRule:
    """Return the Gauss–Hermite nodes and weights for one standard normal."""
    points, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return points, weights / weights.sum()


def _build_angular_rule(
    angle: Float[Array, ""], ray_count: int
) -> tuple[Float[Array, "2 rays"], Float[Array, " rays"]]:
    """Return the angular part of a polar quadrature rule: unit vectors over half the plane, and weights.

    `angle` is that between two units' weight vectors. The sector where their fields have equal signs and the
    sector where they differ get `ray_count` rays each, however thin the latter is, because only it
    distinguishes nearly parallel units.
    """
    nodes, weights = build_legendre_rule(ray_count)
    ray_angles = angle * np.append(nodes, 1 - nodes) + np.append(0 * nodes, math.pi * nodes)
    ray_weights = angle / math.pi * np.append(weights, -weights) + np.append(0 * weights, weights)
    return jnp.stack([-jnp.sin(ray_angles), jnp.cos(ray_angles)]), ray_weights


@functools.cache
def _build_radial_rule(dimension: int, node_count: int) -> StaticRule:
    """Return nodes and weights for the norm r of a standard normal vector, scaled to make ⟨r²⟩ exact.

    It is the Gauss rule in arctan(r/2), which concentrates nodes at the small r where a bounded activation
    has a nonzero slope.
    """
    fine_nodes, fine_weights = build_legendre_rule(200)
    norms = 12 * fine_nodes
    density = fine_weights * norms ** (dimension - 1) * np.exp(-(norms**2) / 2)
    variable = np.arctan(norms / 2)
    vandermonde = np.polynomial.legendre.legvander(2 * variable / variable.max() - 1, node_count - 1)
    orthonormal = np.linalg.qr(np.sqrt(density)[:, None] * vandermonde).Q
    roots, vectors = np.linalg.eigh(orthonormal.T @ (variable[:, None] * orthonormal))
    radii = np.tan(roots)
    weights = vectors[0] ** 2
    return radii * np.sqrt(dimension / (weights @ radii**2)), weights


@functools.cache
def generate_sobol_normals(
    dimension: int, node_count: int = _DEFAULT_SOBOL_NODE_COUNT
) -> Float[np.ndarray, "dimension nodes"]:
    """Return scrambled Sobol normals, whitened to a mean of exactly 0 and a covariance of exactly I."""
    sampler = qmc.MultivariateNormalQMC(np.zeros(dimension), rng=0)
    points = sampler.random(node_count)
    left, _, right = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return (left @ right).T * math.sqrt(len(points))


@functools.cache
def generate_sobol_uniforms(dimension: int, node_count: int) -> Float[np.ndarray, "dimension nodes"]:
    """Return scrambled Sobol points in the unit cube."""
    return qmc.Sobol(dimension, rng=0).random(node_count).T


def compress_measure(
    points: Float[Array, " atoms"], masses: Float[Array, " atoms"], node_count: int
) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
    """Return the Gauss nodes and weights of the discrete measure with these `masses` at these `points`.

    The rule matches the first 2·`node_count` moments of the measure, after binning, and is differentiable in
    both arrays (the Golub–Welsch algorithm). If fewer nodes are enough, the others have zero weight.
    """
    fixed_points = lax.stop_gradient(points)
    lower = jnp.where(masses > 0, fixed_points, jnp.inf).min()
    upper = jnp.where(masses > 0, fixed_points, -jnp.inf).max()
    width = jnp.maximum(upper - lower, 1e-3)
    total_mass = masses.sum()
    points, masses = _bin_atoms((points - lower) / width, masses / total_mass)
    diagonal, off_diagonal = _compute_jacobi_matrix(points, safe_sqrt(masses), node_count)
    # Unused nodes get distinct values below −1, because the derivative of `eigh` needs distinct eigenvalues.
    diagonal = jnp.where(jnp.append(1, off_diagonal) > 0, diagonal, -2.0 - jnp.arange(node_count))
    jacobi_matrix = jnp.diag(diagonal) + jnp.diag(off_diagonal, 1) + jnp.diag(off_diagonal, -1)
    nodes, vectors = jnp.linalg.eigh(jacobi_matrix)
    return (
        lower + width * jnp.where(nodes < -1, 0, nodes),
        jnp.where(nodes < -1, 0, total_mass * vectors[0] ** 2),
    )


def _bin_atoms(
    points: Float[Array, " atoms"], masses: Float[Array, " atoms"]
) -> tuple[Float[Array, " binned"], Float[Array, " binned"]]:
    """Compress a discrete measure, which has `masses` at `points` in [0, 1], and return its new arrays.

    The atoms in each of `_BIN_COUNT` bins become two with the same mass, mean and variance. This bounds the
    cost of the Lanczos iteration.
    """
    bin_indices = jnp.clip(points * _BIN_COUNT, 0, _BIN_COUNT - 1).astype(int)
    bin_masses = jax.ops.segment_sum(masses, bin_indices, _BIN_COUNT)

    def average_in_bins(values: Array) -> Array:
        sums = jax.ops.segment_sum(masses * values, bin_indices, _BIN_COUNT)
        return sums / jnp.where(bin_masses > 0, bin_masses, 1)

    means = average_in_bins(points)
    deviations = safe_sqrt(average_in_bins((points - means[bin_indices]) ** 2), _MIN_BIN_DEVIATION**2)
    return jnp.append(means - deviations, means + deviations), jnp.tile(bin_masses / 2, 2)


def _compute_jacobi_matrix(
    points: Float[Array, " atoms"], root_masses: Float[Array, " atoms"], size: int
) -> tuple[Float[Array, " size"], Float[Array, " size-1"]]:
    """Return the diagonal and off-diagonal of a measure's Jacobi matrix, by the Lanczos iteration.

    The matrix is tridiagonal, and its eigenvalues are the Gauss nodes of the measure with the masses
    `root_masses`², which sum to 1, at `points`. The entries after a breakdown of the iteration are zero.
    """

    def add_basis_vector(
        carry: tuple[Array, Array], index: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Run Lanczos step `index` on (basis, next vector), and output its two Jacobi matrix entries."""
        basis, vector = carry
        basis = basis.at[index].set(vector)
        residual = points * vector
        diagonal_entry = (vector * residual).sum()
        for _ in range(2):  # The second orthogonalisation removes the rounding error of the first.
            residual -= (basis @ residual) @ basis
        norm = safe_sqrt((residual**2).sum(), _LANCZOS_BREAKDOWN_TOLERANCE**2)
        next_vector = jnp.where(norm > 0, residual / jnp.where(norm > 0, norm, 1), 0)
        return (basis, next_vector), (diagonal_entry, norm)

    initial = (jnp.zeros((size, len(points))), root_masses)
    diagonal, off_diagonal = lax.scan(add_basis_vector, initial, jnp.arange(size))[1]
    return diagonal, off_diagonal[:-1]
