"""The inputs as the theory sees them: bands of dimensions, within each of which they are white.

docs/spectra.md derives the equations.
"""

import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import checks
from ..checks import Condition, Real
from ..numerics import covariance
from ..numerics.quadrature import compress_measure
from ..numerics.special import compute_infinite_slope
from .inputs import AbstractGaussian, AbstractInputs, Spectrum

MAX_BAND_COUNT = 48
"""The theory compresses a spectrum with more bands into this many."""


class Bands(AbstractGaussian):
    """The input spectrum as the theory sees it: bands, which are sets of dimensions with equal variance.

    Band p has the variance σ_p in a fraction f_p of the dimensions, and a share of the initial overlaps.

    A band without variance has no share, and may be dropped, so the fractions may sum to less than 1.
    """

    variances: Real
    fractions: Real
    shares: Real
    overlaps: Real | None = None
    """A task's `band_overlaps` in these bands. The `shares` are then those of its trace."""

    def conditions(self) -> Iterator[Condition]:
        """Yield the condition, a truth value and an error message, that the arrays are finite."""
        yield checks.check_finite("the spectrum", self.variances + self.fractions + self.shares)

    @classmethod
    def from_spectrum(cls, spectrum: Spectrum) -> Self:
        """Return one band for each of the spectrum's variances, without compression."""
        return cls(*_compute_bands(spectrum.variances, spectrum.fractions, spectrum.alignment, None))

    @property
    def band_count(self) -> int:
        return len(self.variances)

    @property
    def diffusion_weights(self) -> Float[Array, " bands"]:
        """f_p σ_p²: each band's part of the Gram matrix of a step along the input."""
        return self.fractions * self.variances**2

    @property
    def divergence_factor(self) -> Float[Array, ""]:
        """The multiplier of the divergence limit on Q_ii: max(1, r^⅔/100), for r = max σ·Σ_p share_p/σ_p."""
        mean_inverse_variance = (self.shares / jnp.where(self.variances > 0, self.variances, 1)).sum()
        return compute_divergence_factor(self.variances.max() * mean_inverse_variance)

    def split_overlaps(self, matrix: Array, block: tuple[slice, slice]) -> Float[Array, "_ _ bands"]:
        """Return each band's initial part of `matrix`, which is that `block` of [[Q, R], [Rᵀ, T]]."""
        if self.overlaps is None:
            return scale_by_band(matrix, self.shares)
        return self.overlaps[block] + scale_by_band(matrix - self.overlaps[block].sum(-1), self.shares)

    def add_singular_derivative(self, inputs: AbstractInputs) -> Self:
        """Return the bands with an infinite derivative in each variance of `inputs` that is zero.

        Under whitening ε_g jumps as a variance rises from zero. For a rule with memory it changes smoothly,
        but compression has dropped the band that the derivative needs.
        """
        spectrum = inputs.to_spectrum()
        if not checks.is_traced(spectrum.variances):
            return self
        is_zero = (spectrum.variances == 0) & (spectrum.fractions > 0)
        factor = 1 + compute_infinite_slope(spectrum.variances, is_zero).sum()
        return checks.replace_without_validation(self, {"fractions": self.fractions * factor})

    def whiten(self, merge: bool) -> Self:
        """Return the bands as a rule that whitens them sees them: every positive variance becomes 1.

        If `merge`, they become one band, which has the same sum of overlaps.
        """
        if merge:
            return self._create_single_band(jnp.ones(()), (self.fractions * (self.variances > 0)).sum())
        return checks.replace_without_validation(self, {"variances": jnp.sign(self.variances)})

    def merge_by_mean_variance(self) -> Self:
        """Return one band with the same fixed points, which depend on the mean variance alone."""
        return self._create_single_band((self.fractions * self.variances).sum(), jnp.ones(()))

    def _create_single_band(self, variance: Array, fraction: Array) -> Self:
        """Return one band with this `variance` and `fraction`, which holds all of the overlaps."""
        fields = {"variances": variance[None], "fractions": fraction[None], "shares": jnp.ones(1)}
        return checks.replace_without_validation(self, fields | {"overlaps": None})

    def drop_empty_bands(self) -> Self:
        """Return the bands that have both variance and dimensions. The others never change."""
        return jax.tree.map(lambda x: x[..., np.asarray(self.diffusion_weights) != 0], self)


@functools.cache
def get_white_band() -> Bands:
    """Return the single band of white inputs. Its numbers are constants, which XLA folds away."""
    arrays: Any = [np.ones(1)] * 3
    return Bands(*arrays)


def compute_divergence_factor(variance_ratio: Any) -> Any:
    """Return the factor by which the divergence limit on Q_ii rises for a wide spectrum.

    `variance_ratio` is the largest variance over a typical one. Until the low-variance bands are learned, the
    others compensate by saturating the units, whose squared lengths grow as α^⅔ and later return.
    """
    return jnp.maximum(variance_ratio ** (2 / 3) / 100, 1)


def scale_by_band(array: Array, factors: Float[Array, " bands"]) -> Float[Array, "... bands"]:
    """Return `array` times each band's factor, along a new last axis."""
    return array[..., None] * jax.lax.broadcast_to_rank(factors, array.ndim + 1)


@checks.cache_on_instance
def compress_spectrum(inputs: AbstractInputs) -> Bands:
    """Return the covariance spectrum of `inputs` as at most `MAX_BAND_COUNT` bands of equal variance.

    Their number does not depend on any value, so the spectrum may be traced.
    """
    spectrum = inputs.to_spectrum()
    # An empty band is dropped, unless the derivative in its fraction may be needed.
    fractions = spectrum.fractions + 1e-20 if checks.is_traced(spectrum.fractions) else spectrum.fractions
    arrays = _compute_bands(spectrum.variances, fractions, spectrum.alignment, MAX_BAND_COUNT)
    if checks.is_traced(checks.to_numpy_if_concrete(arrays[0])):  # Traced values have not been validated.
        arrays = [jnp.where(checks.combine_conditions(inputs.conditions()), x, jnp.nan) for x in arrays]
    return Bands(*arrays)


@jax.jit(static_argnums=3)
def _compute_bands(variances: Array, fractions: Array, alignment: Array, max_count: int | None) -> Any:
    """Return arrays (bands,) of the variances σ, fractions f of the dimensions, and shares of the overlaps.

    The shares are proportional to f σ^`alignment`. More than `max_count` bands are replaced by a Gauss
    quadrature rule in log σ.
    """
    largest = jnp.where(fractions > 0, variances, 0).max()
    is_present = variances > covariance.compute_zero_threshold(variances, largest)
    fractions /= fractions.sum()
    # A variance that rises from zero takes a share in proportion to its power `alignment`. These terms are
    # zero, and supply that derivative.
    is_zero = variances == 0
    emerging_shares = jnp.where(is_zero & (alignment == 1), variances, 0)
    emerging_shares += compute_infinite_slope(variances, is_zero & (alignment < 1))
    emerging_shares *= fractions / largest
    logs = jnp.log(jnp.where(is_present, variances, largest))
    # A band of variance zero has no effect, but the derivative in that variance needs its fraction.
    zero_fractions = fractions * is_zero
    fractions *= is_present
    if max_count is not None and len(variances) > max_count:
        logs, fractions = compress_measure(logs, fractions, max_count)
        variances = jnp.exp(logs)
        is_present = fractions > 0
        zero_fractions = 0
        is_lowest = jnp.arange(max_count) == jnp.argmin(jnp.where(is_present, logs, jnp.inf))
        emerging_shares = emerging_shares.sum() * is_lowest
    log_powers = jnp.where(fractions > 0, alignment * logs, -jnp.inf)
    shares = fractions * jnp.exp(log_powers - log_powers.max()) + emerging_shares
    fractions += zero_fractions
    return jnp.where(fractions > 0, variances, 0), fractions, shares / shares.sum()
