"""The bulk of ANGD's estimate: its part outside the span of the weights (docs/spectra.md).

On white inputs, the bulk of P is ω ⊗ I, with a K × K matrix ω. In whitened coordinates, a covariance changes
only the initial estimate. So all spectral bands share the sum A over past examples, and each band has its own
ω only because the initial estimate has a different weight in it.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ...data.bands import Bands
from ...expectations.base import Motion
from ...expectations.committee import AbstractCommitteeAverages
from ...numerics import linalg, symmetric
from ...numerics.linalg import matmul, symmetrise
from .basis import Basis

type BiasCorrection = Callable[[Array], Array]
"""Removes the quadrature's bias between equivalent student units from a mean step or a diffusion."""


class StepMoments(NamedTuple):
    """The mean and the Gram matrix of the steps of the student's weights J under ANGD.

    The `raw_` values omit the last factor, the bulk: the inverse Fisher estimate outside the weights' span.
    """

    mean: Float[Array, "K L"]
    """As components in a `Basis`, like `raw_mean`."""
    raw_mean: Float[Array, "K L"]
    diffusion: Float[Array, "K K"]
    raw_diffusion: Float[Array, "K K"]


class WhiteBulk(NamedTuple):
    """The bulk ω ⊗ I of ANGD's inverse Fisher estimate on white inputs: its part outside the span of W.

    W stacks the student's weights J and the teacher's B. The orthogonal Gram matrix Q − R T⁻¹ Rᵀ is that of
    the part of J outside the teacher's span. A packed symmetric matrix is the vector of its upper triangle.
    """

    omega: Float[Array, "K K"]
    omega_inverse: Float[Array, "K K"]

    @classmethod
    def from_moment(
        cls, A: Float[Array, "K K"], initial_weight: Float[Array, ""], averages: AbstractCommitteeAverages
    ) -> Self:
        """Build ω = (A + `initial_weight`·I)⁻¹. `averages` is unused, and matches `BandedBulk`.

        `A` sums the weighted products of slopes over past examples, and `initial_weight` is the weight that
        the initial estimate still has.
        """
        omega_inverse = A + initial_weight * jnp.eye(len(A))
        return cls(linalg.invert(omega_inverse), omega_inverse)

    def compute_inverse_congruence(self) -> Float[Array, "pairs pairs"]:
        """Return the inverse of the map X → ω X ω, on X's packed entries times their multiplicities."""
        return _compute_congruence_matrix(self.omega_inverse)

    def compute_inverse_in_span(
        self, basis: Basis, orthogonal_gram: Float[Array, "K K"], ridge: Float[Array, "K K"]
    ) -> Float[Array, "K K L L"]:
        """Return ω⁻¹ ⊗ I: the inverse of the bulk within the span of W, on components in `basis`."""
        return self.omega_inverse[:, :, None, None] * jnp.eye(basis.student.shape[1])[None, None]

    def compute_motion(
        self,
        basis: Basis,
        orthogonal_gram: Float[Array, "K K"],
        step: StepMoments,
        remove_bias: BiasCorrection,
    ) -> tuple[Motion, Float[Array, "K K"]]:
        """Return the drift and diffusion of J for this `step`, and the resulting d/dα of `orthogonal_gram`.

        `remove_bias` averages the quadrature's error over interchangeable student units.
        """
        D = remove_bias(basis.compute_coefficients(step.mean))
        n = remove_bias(step.diffusion)
        return Motion(D, n), 2 * symmetrise(matmul(D[:, : len(D)], orthogonal_gram)) + n

    def compute_teacher_drift_term(self, basis: Basis) -> Float[Array, "K K"]:
        """Return R T⁻¹ Rᵀ. A teacher's drift δ adds 2δ times this to d/dα of the orthogonal Gram matrix."""
        parallel_components = basis.student[:, len(self.omega) :]
        return matmul(parallel_components, parallel_components.T)


class BandedBulk(NamedTuple):
    """The bulk of ANGD's inverse Fisher estimate, which is its part outside the span of W, on a spectrum.

    Band p is a group of input dimensions with one variance, and has its own K × K bulk ω_p. W stacks the
    student's weights J and the teacher's B. The orthogonal Gram matrix is that of the part of J outside the
    teacher's span. A packed symmetric matrix is the vector of its upper triangle. The interface is that of
    `WhiteBulk`.
    """

    omega: Float[Array, "K K"]
    """The sum of `band_omegas`, weighted by the bands' fractions of the dimensions."""
    omega_inverse: Float[Array, "K K"]
    band_omegas: Float[Array, "bands K K"]
    bands: Bands
    R: Float[Array, "bands K M"]
    T: Float[Array, "bands M M"]

    @classmethod
    def from_moment(
        cls, A: Float[Array, "K K"], initial_weight: Float[Array, ""], averages: AbstractCommitteeAverages
    ) -> Self:
        """Build ω_p = σ_p (σ_p A + `initial_weight`·I)⁻¹ for each band p, whose variance is σ_p.

        `A` sums the weighted products of slopes over past examples, and `initial_weight` is the weight that
        the initial estimate still has.
        """
        bands = averages.inputs
        band_overlaps = averages.band_overlaps
        k = len(A)
        assert isinstance(bands, Bands)

        def compute_band_omega(variance: Float[Array, ""]) -> Float[Array, "K K"]:
            # For a variance of zero, the matrix must stay invertible after `initial_weight` has underflowed.
            weight = jnp.where(variance > 0, initial_weight, jnp.maximum(initial_weight, 1e-30))
            return variance * linalg.invert(variance * A + weight * jnp.eye(k))

        band_omegas = jax.vmap(compute_band_omega)(bands.variances)
        omega = symmetrise(_scale_by_band(bands.fractions, band_omegas).sum(0))
        band_overlaps = jnp.moveaxis(band_overlaps, -1, 0)
        omega_inverse = linalg.invert(omega)
        return cls(
            omega, omega_inverse, band_omegas, bands, band_overlaps[:, :k, k:], band_overlaps[:, k:, k:]
        )

    def _compute_residual_overlaps(self, basis: Basis) -> Float[Array, "bands K M"]:
        """Return each band's overlaps of the teacher with the part of J outside the teacher's span."""
        return self.R - matmul(basis.teacher_coefficients, self.T)

    def compute_inverse_congruence(self) -> Float[Array, "pairs pairs"]:
        """Return the inverse of X → Σ_p f_p ω_p X ω_p, on X's packed entries times their multiplicities.

        f_p is band p's fraction of the dimensions.
        """
        band_congruences = jax.vmap(_compute_congruence_matrix)(self.band_omegas)
        congruence = _scale_by_band(self.bands.fractions, band_congruences).sum(0)
        multiplicities = symmetric.get_multiplicities(len(self.omega))
        return linalg.solve_positive(congruence, jnp.diag(1 / multiplicities)) / multiplicities[:, None]

    def compute_inverse_in_span(
        self, basis: Basis, orthogonal_gram: Float[Array, "bands K K"], ridge: Float[Array, "K K"]
    ) -> Float[Array, "K K L L"]:
        """Return (Σ_p ω_p ⊗ Γ_p)⁻¹: the inverse of the bulk within the span of W, on components in `basis`.

        Γ_p is the Gram matrix of the basis vectors' parts in band p. `ridge` is the matrix that was added to
        the sum of `orthogonal_gram` to build `basis`.
        """
        k, size = basis.student.shape
        orthogonal_inverse = basis.orthogonal_factor_inverse
        teacher_inverse = basis.teacher_factor_inverse
        shares = self.bands.shares

        regularised_gram = orthogonal_gram + _scale_by_band(shares, ridge[None])
        orthogonal_block = matmul(matmul(orthogonal_inverse, regularised_gram), orthogonal_inverse.T)
        mixed_block = matmul(
            orthogonal_inverse, matmul(self._compute_residual_overlaps(basis), teacher_inverse.T)
        )
        # As a deviation from a split of T in proportion to `shares`, this stays accurate for a singular T.
        teacher_deviation = self.T - _scale_by_band(shares, self.T.sum(0)[None])
        teacher_block = _scale_by_band(shares, jnp.eye(size - k)[None])
        if self.bands.overlaps is not None:
            teacher_block += matmul(matmul(teacher_inverse, teacher_deviation), teacher_inverse.T)
        band_grams = jnp.block([[orthogonal_block, mixed_block], [mixed_block.mT, teacher_block]])

        blocks = matmul(self.band_omegas.reshape(-1, k * k).T, band_grams.reshape(-1, size * size))
        matrix = blocks.reshape(k, k, size, size).swapaxes(1, 2).reshape(k * size, k * size)
        return linalg.solve_positive(matrix, jnp.eye(k * size)).reshape(k, size, k, size).swapaxes(1, 2)

    def compute_motion(
        self,
        basis: Basis,
        orthogonal_gram: Float[Array, "bands K K"],
        step: StepMoments,
        remove_bias: BiasCorrection,
    ) -> tuple[Motion, Float[Array, "bands K K"]]:
        """Return the drift and diffusion of J by band, and the resulting d/dα of `orthogonal_gram`.

        The `Motion` has the bands on its last axis. `remove_bias` averages the quadrature's error over
        interchangeable student units.
        """
        omegas = self.band_omegas
        k = len(self.omega)
        diffusions = _scale_by_band(self.bands.fractions, matmul(matmul(omegas, step.raw_diffusion), omegas))
        mean_steps = matmul(omegas, basis.compute_coefficients(step.raw_mean))
        D, n = map(jax.vmap(remove_bias), (mean_steps, symmetrise(diffusions)))
        # If a band approaches the teacher at a different rate than the average, it also moves orthogonally
        # to the teacher's span.
        relative_steps = matmul(
            matmul(omegas, step.raw_mean[:, k:]) - step.mean[None, :, k:], basis.teacher_factor_inverse
        )
        half_rate = matmul(D[..., :k], orthogonal_gram)
        half_rate += matmul(relative_steps, self._compute_residual_overlaps(basis).mT)
        return Motion(jnp.moveaxis(D, 0, -1), jnp.moveaxis(n, 0, -1)), 2 * symmetrise(half_rate) + n

    def compute_teacher_drift_term(self, basis: Basis) -> Float[Array, "bands K K"]:
        """Return what a teacher's drift δ adds to d/dα of each band's orthogonal Gram matrix, over 2δ."""
        coefficients = basis.teacher_coefficients
        return symmetrise(matmul(coefficients, (self.R + self._compute_residual_overlaps(basis)).mT))


def _scale_by_band(
    weights: Float[Array, " bands"], matrices: Float[Array, "#bands rows columns"]
) -> Float[Array, "bands rows columns"]:
    """Return each spectral band's matrix times its weight. A single matrix is used for all bands."""
    return weights[:, None, None] * matrices


def _compute_congruence_matrix(matrix: Float[Array, "K K"]) -> Float[Array, "pairs pairs"]:
    """Return the matrix of the map X → `matrix`·X·`matrix`, for a symmetric X.

    It maps the upper triangle of X, with its off-diagonal entries doubled, to that of the result.
    """
    a, b = symmetric.get_tensor_indices(len(matrix), 2)
    return (matrix[a[:, None], a] * matrix[b[:, None], b] + matrix[a[:, None], b] * matrix[b[:, None], a]) / 2
