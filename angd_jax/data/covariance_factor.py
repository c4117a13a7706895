"""A factor A of the inputs' covariance at finite N, so that an input is ξ = A z for a white draw z.

A scales each band of dimensions, and then mixes them if the covariance is a full matrix. Weights J in the
inputs' coordinates correspond to JA in *white coordinates*, where they give the same fields from z.
"""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import checks
from ..numerics import covariance
from ..numerics.linalg import matmul, orthonormalise
from ..numerics.threefry import fold_in, split
from .band_overlaps import GRID_SIZE, compute_shares, interpolate_onto_grid, sum_outer_products
from .bands import Bands, compute_divergence_factor
from .inputs import AbstractInputs, Gaussian, diagonalise_covariance

_MAX_NEGATIVE_SHARE = 0.02


class AbstractFactor(eqx.Module):
    """A factor A of the inputs' covariance, so that an input is A z for a white draw z.

    Weights J are JA in white coordinates. A band is a set of dimensions with equal variance, and its share is
    its fraction of the initial overlaps.
    """

    sizes: eqx.AbstractVar[Any]
    """The number of dimensions in each band. The bands take the dimensions in order."""
    deviations: eqx.AbstractVar[Any]
    """The square root of each band's variance."""
    divergence_factor: eqx.AbstractVar[Any]
    rank: eqx.AbstractVar[int]
    """The number of dimensions that the teacher can use."""

    @abc.abstractmethod
    def transform_draws(self, draws: Float[Array, "rows N"], to_white: bool) -> Float[Array, "rows N"]:
        """Return the inputs A z. If `to_white`, return z, with zeros where the inputs have no variance."""

    @abc.abstractmethod
    def whiten_weights(self, weights: Float[Array, "rows N"]) -> Float[Array, "rows N"]:
        """Return JA, the `weights` in white coordinates."""

    @abc.abstractmethod
    def unwhiten_weights(self, weights: Float[Array, "rows N"]) -> Float[Array, "rows N"]:
        """Invert `whiten_weights`."""

    @abc.abstractmethod
    def distribute_over_bands(
        self, vectors: Float[Array, "rows N"], earlier: Array | None = None
    ) -> Float[Array, "rows N"]:
        """Rescale standard normal `vectors`, so that each band holds its share of their Gram matrix.

        That is exact in a band with at least as many dimensions as there are vectors, and otherwise true on
        average. Within each band they are also made orthogonal to any `earlier` vectors.
        """

    @abc.abstractmethod
    def apply_shares(self, components: Array, is_transposed: bool = False) -> Array:
        """Map `components` (…, bands, rows, columns) from the whole basis to each band's own, or back.

        The whole basis is an orthonormal one of the span of the weights. The map back, with `is_transposed`,
        gives each band's term of a sum.
        """

    @abc.abstractmethod
    def draw_in_bands(self, draw: Callable[[Array, Any], Any], keys: Array) -> Any:
        """Return `draw(band's keys, band's size)` for each band, stacked after the axes of one key's row.

        `keys` is one key, or an array of keys whose last axis runs over the updates.
        """


class IdentityFactor(AbstractFactor):
    """The covariance factor A = I of white inputs, which are one band of `n` dimensions with variance 1.

    Every transformation returns its argument. `n` is static, as it may exceed 32 bits.
    """

    n: int = eqx.field(static=True)

    def __init__(self, n: int) -> None:
        self.n = n

    @property
    def sizes(self) -> Int[np.ndarray, " 1"]:
        """The number of dimensions in the single band."""
        return np.array([self.n])

    @property
    def deviations(self) -> Float[np.ndarray, " 1"]:
        """The standard deviation of the single band."""
        return np.ones(1, np.float32)

    @property
    def divergence_factor(self) -> int:
        """1: white inputs do not raise the Q_ii at which a student counts as diverged."""
        return 1

    @property
    def rank(self) -> int:
        """The number of dimensions that the teacher can use, which is all of them."""
        return self.n

    def transform_draws(self, draws: Array, to_white: bool) -> Array:
        return draws

    def whiten_weights(self, weights: Array) -> Array:
        return weights

    def unwhiten_weights(self, weights: Array) -> Array:
        return weights

    def distribute_over_bands(self, vectors: Array, earlier: Array | None = None) -> Array:
        """Return `vectors` unchanged, since the single band holds all of their Gram matrix."""
        return vectors

    def apply_shares(self, components: Array, is_transposed: bool = False) -> Array:
        """Return `components` unchanged, since the single band holds all of the overlaps."""
        return components

    def draw_in_bands(self, draw: Callable[[Array, Any], Any], keys: Array) -> Any:
        """Return `draw(keys, n)` with a band axis of length 1: first for one key, and otherwise second."""
        return jax.tree.map(lambda x: jnp.expand_dims(x, min(keys.ndim, 1)), draw(keys, self.n))


class BandFactor(AbstractFactor):
    """A factor A of a `Spectrum` or a covariance, so that an input is A z for a white draw z.

    A scales each band (a set of dimensions with equal variance) by its entry of `deviations`, and then
    applies `mixing` if the covariance is a full matrix. Weights J are JA in white coordinates. A band's share
    is its fraction of the initial overlaps. The arrays grow with N only if the covariance does.
    """

    sizes: Int[Array, " bands"]
    deviations: Float[Array, " bands"]
    shares: Float[Array, " bands"]
    """Each band's share of the initial overlaps."""
    mixing: Float[Array, "N N"] | None
    unmixing: Float[Array, "N N"] | None
    """The inverse of `mixing`."""
    divergence_factor: Float[Array, ""]
    variances: Float[Array, " bands"] | None = None
    """The covariance's eigenvalues. This and `rotation` are set only where overlaps are kept by band."""
    rotation: Float[Array, "N N"] | None = None
    """With `mixing`: from white coordinates to those along the covariance's eigenvectors."""
    share_factors: Float[Array, "bands rows rows"] | None = None
    """Replaces `shares` for a task with `band_overlaps`: a lower-triangular factor of each band's part of the
    Gram matrix of the orthonormal basis in which an `Experiment` writes its weights."""

    @classmethod
    def from_inputs(cls, inputs: AbstractInputs, n: int, dtype: Any) -> Self:
        """Return the factor of inputs that are not white, in `n` dimensions."""
        matrix = inputs.covariance if isinstance(inputs, Gaussian) else None
        if matrix is not None:
            checks.require_shape(f"covariance (for n = {n})", matrix, *[n] * matrix.ndim)
        if matrix is not None and matrix.ndim == 2:
            mixing, unmixing, mask = _factor_covariance(inputs)
            variance_ratio = np.linalg.norm(matrix) * (unmixing[mask > 0] ** 2).sum() / mask.sum()
            sizes = np.ones(n, int)
            fields = mask, mask / mask.sum(), mixing, unmixing, compute_divergence_factor(variance_ratio)
        else:
            spectrum = inputs.to_spectrum()
            bands = Bands.from_spectrum(spectrum)
            sizes = spectrum.count_dimensions(n)
            fields = np.sqrt(bands.variances), bands.shares, None, None, bands.divergence_factor
        arrays: Any = (x if x is None else checks.as_array("covariance", x, dtype) for x in fields)
        return cls(checks.as_array("n", sizes, int), *arrays)

    def add_band_variances(self, inputs: AbstractInputs) -> Self:
        """Return the factor with its `variances`, and with a `rotation` if it mixes.

        They are needed to measure or set the overlaps in each band.
        """
        dtype = self.deviations.dtype
        variances = checks.as_array("variances", Bands.from_spectrum(inputs.to_spectrum()).variances, dtype)
        has_mixing = self.mixing is not None
        rotation = checks.as_array("covariance", _compute_rotation(inputs), dtype) if has_mixing else None
        return checks.replace_without_validation(self, {"variances": variances, "rotation": rotation})

    def add_share_factors(
        self, components: Float[np.ndarray, "L rows"], band_overlaps: Float[np.ndarray, "L L bands"]
    ) -> Self:
        """Return the factor with `share_factors`, so that initial weights have these `band_overlaps`.

        `components` are the weights in an orthonormal basis of their span. Raise a ValueError if no weights
        have such overlaps.
        """
        inverse = np.linalg.pinv(components, rcond=1e-6)
        shares = compute_shares(band_overlaps, np.asarray(self.variances))
        null_projector = np.eye(components.shape[1]) - inverse @ components
        grams = (
            inverse @ np.moveaxis(band_overlaps, -1, 0) @ inverse.T + shares[:, None, None] * null_projector
        )
        values, vectors = np.linalg.eigh(grams)
        if values.clip(max=0).sum() < -_MAX_NEGATIVE_SHARE:
            raise ValueError(
                "simulate found no weights with this task's band_overlaps, as some bands' parts are not "
                "positive semidefinite. That can follow a change of Q, R or T, or task_at on a solve of many "
                "eigenvalues: use solve, or take the task from a simulated curve or from_weights."
            )
        factors = np.linalg.qr((vectors * np.sqrt(values.clip(0))[:, None]).mT).R.mT
        factors = np.linalg.solve(np.linalg.cholesky((factors @ factors.mT).sum(0)), factors)
        factors = checks.as_array("band_overlaps", factors, self.deviations.dtype)
        return checks.replace_without_validation(self, {"share_factors": factors})

    @property
    def mean_variance(self) -> float:
        """tr Σ / N."""
        sizes = np.asarray(self.sizes)
        gains = 1 if self.mixing is None else (np.asarray(self.mixing) ** 2).sum(0)
        return float((sizes * np.asarray(self.deviations) ** 2 * gains).sum() / sizes.sum())

    @property
    def rank(self) -> int:
        """The number of dimensions that the teacher can use: those of the bands with a nonzero share."""
        return int(np.asarray(self.sizes)[np.asarray(self.shares) > 1e-24].sum())

    def transform_draws(self, draws: Array, to_white: bool) -> Array:
        """Return A z for each row z of `draws`. If `to_white`, return z, zeroed where the variance is 0."""
        if to_white:
            return draws * self.expand_to_dimensions(self.deviations > 0, draws.shape[1])
        inputs = draws * self.expand_to_dimensions(self.deviations, draws.shape[1])
        return inputs if self.mixing is None else matmul(inputs, self.mixing.T)

    def whiten_weights(self, weights: Array) -> Array:
        """Return JA, the `weights` J (rows, N) in white coordinates."""
        weights = weights if self.mixing is None else matmul(weights, self.mixing)
        return weights * self.expand_to_dimensions(self.deviations, weights.shape[1])

    def unwhiten_weights(self, weights: Array) -> Array:
        """Return the weights J (rows, N) for `weights` = JA. Dimensions without variance are not rescaled."""
        deviations = jnp.where(self.deviations > 0, self.deviations, 1)
        weights = weights / self.expand_to_dimensions(deviations, weights.shape[1])
        return weights if self.unmixing is None else matmul(weights, self.unmixing)

    def distribute_over_bands(self, vectors: Array, earlier: Array | None = None) -> Array:
        """Rescale standard normal `vectors`, so that each band holds its share of their Gram matrix.

        Without `share_factors`, they are also made orthogonal to `earlier` in each band that is wide enough.
        """
        if self.share_factors is not None:
            return self._distribute_by_share_factors(self.share_factors, vectors)
        count, n = vectors.shape
        vectors = vectors if earlier is None else jnp.vstack([earlier, vectors])
        is_wide = (self.sizes >= len(vectors)) & (self.shares > 0)
        orthonormal = orthonormalise(vectors, self._find_band_indices(n), len(self.sizes))
        vectors = jnp.where(self.expand_to_dimensions(is_wide, n), orthonormal, vectors)
        scales = jnp.sqrt(self.shares / jnp.where(is_wide, 1, jnp.maximum(self.sizes, 1)))
        return (vectors * self.expand_to_dimensions(scales, n))[-count:]

    def _distribute_by_share_factors(self, share_factors: Array, vectors: Array) -> Array:
        """Transform standard normal `vectors` (rows, N), so that their Gram matrix in band p is F_p F_pᵀ.

        F is `share_factors`. In a band with fewer dimensions than rows, that is exact if F_p has rank 1.
        """
        count, n = vectors.shape
        band_indices = self._find_band_indices(n)
        sizes = self.sizes[band_indices][None]
        orthonormal = orthonormalise(vectors, band_indices, len(self.sizes))
        signs = jnp.sign(vectors) / jnp.sqrt(sizes.astype(vectors.dtype))
        vectors = jnp.where(sizes >= count, orthonormal, signs)
        vectors = (share_factors[band_indices, :count, :count] * vectors.T[:, None]).sum(2).T
        return vectors if self.rotation is None else matmul(vectors, self.rotation.T)

    def apply_shares(self, components: Array, is_transposed: bool = False) -> Array:
        """Map `components` (…, bands, rows, columns) from the basis of the weights' span to each band's own.

        This multiplies by √share, or by `share_factors`. `is_transposed` gives the map back.
        """
        if self.share_factors is None:
            return scale_matrices(jnp.sqrt(self.shares), components)
        factors = self.share_factors[:, : components.shape[-1], : components.shape[-1]]
        factors = factors.mT if is_transposed else factors
        return matmul(components, jax.lax.broadcast_to_rank(factors, components.ndim))

    def draw_in_bands(self, draw: Callable[[Array, Any], Any], keys: Array) -> Any:
        """Return `draw(band's keys, band's size)` for each band, with independent keys derived from `keys`.

        The band axis is first for one key. For an array of keys it is second, after the updates.
        """
        # A band with no dimensions is drawn like any other, and then scaled by zero.
        sizes = jnp.where(self.sizes > 0, self.sizes, self.sizes.max())
        if keys.ndim == 0:
            return jax.vmap(draw)(split(keys, len(sizes)), sizes)
        draw_band = jax.vmap(lambda index, size: draw(fold_in(keys, index), size), out_axes=1)
        return draw_band(jnp.arange(len(sizes)), sizes)

    def measure_band_overlaps(self, weights: Float[Array, "L N"]) -> Float[Array, "L L _"]:
        """Return each band's part of the Gram matrix of `weights` (white coordinates), for a curve."""
        weights = weights if self.rotation is None else matmul(weights, self.rotation)
        band_indices = self._find_band_indices(weights.shape[1])
        return self.reduce_band_count(sum_outer_products(weights, band_indices, len(self.sizes)))

    def reduce_band_count(self, overlaps: Float[Array, "L L bands"]) -> Float[Array, "L L _"]:
        """Return `overlaps`, interpolated onto `GRID_SIZE` variances if there are more bands than that."""
        assert self.variances is not None
        return (
            overlaps
            if len(self.variances) <= GRID_SIZE
            else interpolate_onto_grid(self.variances, overlaps, 2)
        )

    def expand_to_dimensions(self, values: Array, n: int) -> Array:
        """Return a row (1, n) with each dimension's entry of `values` (bands,)."""
        return (values if self.mixing is not None else values[self._find_band_indices(n)])[None]

    def _find_band_indices(self, n: int) -> Int[Array, " N"]:
        """Return the index of the band of each of the `n` dimensions."""
        return jnp.searchsorted(jnp.cumsum(self.sizes), jnp.arange(n), side="right", method="scan_unrolled")


def scale_matrices(scales: Float[Array, " bands"], matrices: Array) -> Array:
    """Return `matrices` (…, bands, rows, columns), each times its band's scale."""
    return jax.lax.broadcast_to_rank(scales[:, None, None], matrices.ndim) * matrices


@checks.cache_on_instance
def _factor_covariance(inputs: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return F, F⁻¹ and a mask of ones and zeros such that `inputs.covariance` = F diag(mask) Fᵀ."""
    return covariance.factorize_covariance(np.asarray(inputs.covariance, float))


@checks.cache_on_instance
def _compute_rotation(inputs: Any) -> np.ndarray:
    """Return the rotation (N, N) from white coordinates to those along the eigenvectors of the covariance."""
    mixing, _, mask = _factor_covariance(inputs)
    if not mask.all():  # The factor of a singular matrix is already built from its eigenvectors.
        return np.eye(len(mask))
    values, vectors = diagonalise_covariance(inputs)
    return mixing.T @ vectors / np.sqrt(values)
