"""Overlaps that are given band by band, as by weights or by a point of a curve (docs/spectra.md).

Their last axis runs over one of three sets of bands, which its length identifies: the inputs' own bands, the
theory's compressed ones, or a grid of `GRID_SIZE` variances, which are zero and then log-spaced.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
lazy from scipy.special import softmax

from .. import checks
from ..checks import Condition
from ..numerics import covariance
from ..numerics.linalg import library_matmul
from .bands import MAX_BAND_COUNT, Bands, compress_spectrum
from .inputs import AbstractInputs, Gaussian, Spectrum

GRID_SIZE = 128
_MAX_RECORDED_NUMBERS = 2**22


def can_record_bands(point_count: int, unit_count: int, band_count: int) -> bool:
    """Return True if a curve is small enough to store the overlaps of each band of equal input variance.

    `point_count` is its number of times multiplied by its number of runs, and `unit_count` is K + M.
    """
    return point_count * unit_count**2 * band_count <= _MAX_RECORDED_NUMBERS


def check_band_overlaps(overlaps: Any, unit_count: int, inputs: AbstractInputs) -> Iterator[Condition]:
    """Yield the conditions that `overlaps` is symmetric, and has a number of bands that fits `inputs`.

    `overlaps` (L, L, bands) is the part of [[Q, R], [Rᵀ, T]] in each band of equal input variance, and L is
    `unit_count`. A condition is a pair of a truth value and an error message.
    """
    checks.require_shape("band_overlaps", overlaps, unit_count, unit_count, "bands")
    band_count = inputs.band_count
    yield (
        overlaps.shape[-1] in {band_count, min(band_count, MAX_BAND_COUNT), min(band_count, GRID_SIZE)},
        f"band_overlaps, which from_weights and task_at set, has {overlaps.shape[-1]} bands, but the "
        f"inputs have {band_count}; build the task again for these inputs",
    )
    yield checks.check_finite("band_overlaps", overlaps)
    yield checks.check_symmetric("band_overlaps", overlaps)


def apply_covariance(weights: Float[Array, "L N"], inputs: Gaussian | Spectrum) -> Float[Array, "L N"]:
    """Return WΣ for the `weights` W and the covariance Σ of `inputs`, which must not be white."""
    if isinstance(inputs, Spectrum):
        return weights * jnp.repeat(inputs.variances, inputs.count_dimensions(weights.shape[1]))[None]
    assert inputs.covariance is not None
    return weights * inputs.covariance[None] if inputs.covariance.ndim == 1 else weights @ inputs.covariance


def compute_band_overlaps(
    weights: Float[Array, "L N"], inputs: Gaussian | Spectrum
) -> Float[Array, "L L bands"]:
    """Return σ_p W_p W_pᵀ for each band p, which is a set of input dimensions with the variance σ_p.

    W_p is the part of `weights` in that band. The sum over the bands is WΣWᵀ.
    """
    n = weights.shape[1]
    if isinstance(inputs, Spectrum):
        variances = inputs.variances
        band_indices = np.repeat(np.arange(len(variances)), inputs.count_dimensions(n))
    else:
        assert inputs.covariance is not None
        variances = inputs.covariance
        band_indices = np.arange(n)
        checks.require_shape("covariance", variances, *[n] * variances.ndim)
        if variances.ndim == 2:
            variances, vectors = covariance.compute_eigendecomposition(variances, has_all_derivatives=True)
            weights = library_matmul(weights, vectors)
    return sum_outer_products(weights, band_indices, len(variances)) * variances[None, None]


@jax.jit(static_argnums=2)
def sum_outer_products(
    weights: Float[Array, "L N"], band_indices: Int[Array, " N"], band_count: int
) -> Float[Array, "L L bands"]:
    """Return W_p W_pᵀ for each band p, where W_p is the columns of `weights` whose `band_indices` are p."""
    products = weights.T[:, :, None] * weights.T[:, None, :]
    return jnp.moveaxis(
        jax.ops.segment_sum(products, band_indices, band_count, indices_are_sorted=True), 0, -1
    )


def create_bands(inputs: AbstractInputs, overlaps: Array | None) -> Bands:
    """Return the bands of equal variance that the theory integrates for `inputs`, compressed if too many.

    They hold `overlaps` (L, L, bands), each band's part of [[Q, R], [Rᵀ, T]], if that is given.
    """
    if overlaps is None:
        return compress_spectrum(inputs)
    if overlaps.shape[-1] == min(inputs.band_count, MAX_BAND_COUNT):
        bands = compress_spectrum(inputs)
    else:
        bands = Bands.from_spectrum(inputs.to_spectrum())
    return _attach_overlaps(bands, overlaps)


@jax.jit
def _attach_overlaps(bands: Bands, overlaps: Float[Array, "L L _"]) -> Bands:
    """Return `bands` with `overlaps`, each band's part of [[Q, R], [Rᵀ, T]], and the matching `shares`.

    More than `GRID_SIZE` bands are first interpolated onto a grid of log-spaced variances.
    """
    variances = bands.variances
    fractions = bands.fractions
    if overlaps.shape[-1] == len(variances):
        # A band without variance holds no overlaps, but their derivatives in that variance are not zero.
        overlaps -= jax.lax.stop_gradient(overlaps) * (variances == 0)[None, None]
    if len(variances) > GRID_SIZE:
        overlaps = (
            overlaps if overlaps.shape[-1] == GRID_SIZE else interpolate_onto_grid(variances, overlaps, 6)
        )
        fractions = interpolate_onto_grid(variances, fractions, 6)
        variances = jnp.append(0, jnp.exp(_create_grid(variances)))
    fields = {"variances": variances, "fractions": fractions, "shares": compute_shares(overlaps, variances)}
    return checks.replace_without_validation(bands, fields | {"overlaps": overlaps})


def compute_shares(overlaps: Any, variances: Any) -> Any:
    """Return each band's fraction (bands,) of the trace of `overlaps` (L, L, bands).

    If the trace is zero, the bands with positive `variances` have equal fractions.
    """
    traces = overlaps.trace().clip(0) + 1e-100 * (variances > 0)
    return traces / traces.sum()


def interpolate_onto_grid(
    variances: Float[Array, " bands"], values: Float[Array, "*batch bands"], node_count: int
) -> Float[Array, "*batch grid"]:
    """Redistribute `values`, one for each of the `variances` σ, onto a grid of `GRID_SIZE` variances.

    The grid is zero and then log-spaced. Each value is split by Lagrange's weights for the nearest
    `node_count` nodes.

    A band's equations are linear in its overlaps and smooth in log σ, so the sum over the grid evolves as
    that over the bands does. With 2 nodes no weight is negative.
    """
    grid = _create_grid(variances)
    logs = jnp.where(variances > 0, jnp.log(jnp.where(variances > 0, variances, 1)), grid[0])
    positions = (logs - grid[0]) * ((len(grid) - 1) / (grid[-1] - grid[0]))
    first = jnp.clip(jnp.floor(positions).astype(int) - node_count // 2 + 1, 0, len(grid) - node_count)
    rows = values.reshape(-1, len(variances)).T
    total = jnp.zeros((len(grid), rows.shape[1]), rows.dtype)
    for node in range(node_count):
        factors = (
            (positions - first - other) / (node - other) for other in range(node_count) if other != node
        )
        weights = math.prod(factors, start=jnp.sign(variances)).astype(rows.dtype)
        total = total.at[first + node].add(weights[:, None] * rows)
    at_zero = (rows * (variances == 0)[:, None]).sum(0, keepdims=True)
    return jnp.concatenate([at_zero, total]).T.reshape(*values.shape[:-1], GRID_SIZE)


def _create_grid(variances: Array) -> Array:
    """Return `GRID_SIZE` − 1 evenly spaced values of log σ that span the positive `variances` σ.

    They have no derivative, since a sum interpolated onto the grid does not depend on its ends.
    """
    variances = jax.lax.stop_gradient(variances)
    high = jnp.log(variances.max())
    low = jnp.log(jnp.where(variances > 0, variances, jnp.inf).min())
    return jnp.linspace(jnp.minimum(low, high - 1e-3), high, GRID_SIZE - 1)


def expand_to_input_bands(inputs: AbstractInputs, overlaps: Array, gram: np.ndarray) -> np.ndarray:
    """Split `gram` = [[Q, R], [Rᵀ, T]] into parts (L, L, bands), one for each variance of `inputs`.

    The parts follow `overlaps`, which may be given on fewer, compressed bands, and they sum to `gram`.
    """
    own_bands = Bands.from_spectrum(inputs.to_spectrum())
    variances = np.asarray(own_bands.variances)
    parts = np.asarray(overlaps, float)
    if parts.shape[-1] != len(variances):
        nodes = np.asarray(create_bands(inputs, overlaps).variances)
        logs = np.log(nodes[nodes > 0])
        distances = np.abs(logs[:, None] - logs[None]) + np.diag(np.full(len(logs), 1e3))
        with np.errstate(divide="ignore"):
            offsets = (np.log(variances)[None] - logs[:, None]) / distances.min(1)[:, None]
            # Each node's part is spread over the dimensions whose variances are nearest to its own.
            parts = parts[..., nodes > 0] @ softmax(
                np.log(np.asarray(own_bands.fractions))[None] - 2 * offsets**2, 1
            )
    parts = parts * (variances > 0)
    return parts + (gram - parts.sum(-1))[..., None] * compute_shares(parts, variances)
