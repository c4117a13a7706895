"""The optimiser's running inverse of the Fisher matrix, for batches and for parameters of any scale."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ..numerics import cholesky
from ..numerics.device_profile import get_device_profile
from ..numerics.linalg import matmul
from ..numerics.tiled import TiledSymmetric
from ..rules.angd.estimate import compute_prior_weight
from ..rules.angd.windup_protection import WINDUP_THRESHOLDS

# The lower bound on `Estimate.limit`. Real data need this range on P's diagonal, however noisy they are.
_MIN_DIAGONAL_LIMIT = 1e4
# The ridge reduces an entry of P's diagonal to this factor below its bound.
_RIDGE_FACTOR = 10.0
# In a nonlinear model, the least scale of a parameter, relative to the mean. It bounds P for saturated units.
_MIN_SCALE_FRACTION = 1e-8
# For an active parameter, the bound on P's diagonal must be at least this multiple of 1/power.
_MIN_HEADROOM = 10.0
_BATCH_ROWS_PER_RIDGE_ROW = 8
# Beyond this mean leverage of a batch's rows, the estimate holds too few examples, so it forgets more slowly.
_MAX_MEAN_LEVERAGE = 0.1


class BatchProducts(NamedTuple):
    """Products of the inverse Fisher estimate P with a batch's gradient g and its Fisher matrix F."""

    old_direction: Float[Array, " size"]
    """P g, for the P from before the batch."""
    new_direction: Float[Array, " size"]
    """P g, for the P that includes the batch."""
    total_leverage: Float[Array, ""]
    """tr(P F)."""
    residual_gains: Float[Array, " size"]
    """The diagonal of P F P: how strongly the batch's residuals can move each parameter."""


class Estimate(NamedTuple):
    """P = Ĝ⁻¹, where Ĝ is an exponential average of the batches' Fisher matrices.

    The field names are stored data.
    """

    inverse: TiledSymmetric
    """P."""
    power: Float[Array, " size"]
    """The diagonal of the part of Ĝ that comes from the data."""
    scale: Float[Array, " size"]
    """The peak of each entry of `power`. If it decreased with `power`, saturating units would diverge."""
    limit: Float[Array, ""]
    """The bound on P's diagonal, in units of 1/scale. The dtype's precision sets its maximum.

    It decreases while batches have rows with a leverage above 1. Those excite rare directions, along which a
    step would fit its own batch and increase the error on the others."""

    @classmethod
    def create_initial(cls, size: int, dtype: Any) -> Self:
        """Return the estimate P = I for `size` parameters."""
        # Storing only the upper tiles saves nearly half of the arithmetic, and these tiles fit the cache.
        tile_count = max(1, min(8, size // 250))
        tile_sizes = [len(indices) for indices in np.array_split(range(size), tile_count)]
        scale = jnp.full(size, float(jnp.finfo(dtype).tiny) ** 0.4, dtype)  # Its square does not underflow.
        limit = jnp.full((), WINDUP_THRESHOLDS[scale.dtype.name], dtype)
        return cls(TiledSymmetric.create_identity(tile_sizes, dtype), jnp.zeros(size, dtype), scale, limit)

    def add_batch(
        self,
        rows: Float[Array, "outputs size"],
        fisher_rate: Float[Array, ""],
        cautious: Bool[Array, ""],
        min_curvature: Float[Array, " size"],
        gradient: Float[Array, " size"],
        is_active: Bool[Array, " size"],
        is_linear: bool,
    ) -> tuple[Self, BatchProducts]:
        """Apply Ĝ ← (1 − fisher_rate) Ĝ + fisher_rate·F, with the safeguards of docs/optimiser.md.

        Args:
            rows: The factor of the batch's Fisher matrix F = rowsᵀ·rows.
            fisher_rate: The fraction of the estimate that the batch replaces.
            cautious: Whether rows with a high leverage reduce `limit` and slow the forgetting.
            min_curvature: P's diagonal is also kept near or below 1/`min_curvature`.
            gradient: The vector to multiply by P, in the same pass over its tiles.
            is_active: The parameters whose `scale` may decrease.
            is_linear: Whether the outputs are linear in the parameters.

        Returns:
            The new estimate, and the products that the update has computed.
        """
        output_count = len(rows)
        batch_power = (rows**2).sum(0)
        power = self.power + fisher_rate / (1 - fisher_rate) * batch_power
        # A linear model has no unit that can saturate, so a small power only means a small input column.
        min_scale = power + _MIN_SCALE_FRACTION * power.mean() * ((power == 0) if is_linear else 1)
        scale = jnp.maximum(self.scale, min_scale)
        if output_count > 2 * len(gradient):
            # Fewer rows give the same F.
            rows = cholesky.compute_upper_factor(matmul(rows.T, rows))

        inverse_bound = scale / self.limit + min_curvature
        bound_ratio = self.inverse.diagonal() * inverse_bound
        # After a period of zero input the scale jumps, and Woodbury's formula would lose P in rounding. So P
        # is first multiplied on both sides by `shrinkage`. That also zeroes any row of P whose diagonal entry
        # has become non-positive by rounding.
        shrinkage = jnp.where(bound_ratio > 0, jnp.sqrt(compute_clipping_factor(bound_ratio, 2)), 0)
        ridge_rows = _create_ridge_rows(
            bound_ratio,
            _RIDGE_FACTOR * inverse_bound * (1 - fisher_rate) / fisher_rate,
            -(-len(rows) // _BATCH_ROWS_PER_RIDGE_ROW),
        )
        data_count = len(rows)
        rows = jnp.concatenate([rows, ridge_rows]) * shrinkage[None]
        inverse, old_direction, new_direction, squared_norms, gains = _apply_woodbury_update(
            self.inverse, rows, data_count, fisher_rate, shrinkage * gradient
        )

        leverages = fisher_rate * squared_norms[:data_count]
        limit = self.limit * (1 + fisher_rate)
        limit *= jnp.where(cautious, compute_clipping_factor(leverages.max(), 1), 1)
        limit = jnp.clip(limit, _MIN_DIAGONAL_LIMIT, WINDUP_THRESHOLDS[limit.dtype.name])
        retention = 1 - fisher_rate * jnp.where(
            cautious, compute_clipping_factor(leverages.sum() / output_count, _MAX_MEAN_LEVERAGE), 1
        )
        # Forgetting inflates any asymmetry of P, which nothing else would damp. Zeroed rows restart from
        # a diagonal entry of 1/scale.
        inverse = inverse.symmetrize_diagonal_tiles().scale_and_shift(
            shrinkage / jnp.sqrt(retention), jnp.where(bound_ratio > 0, 0, 1 / scale)
        )
        # Neither an outlier nor earlier, larger inputs may limit P permanently.
        is_stale = is_active & (_MIN_HEADROOM * self.scale > self.limit * power)
        stored_scale = jnp.maximum(jnp.where(is_stale, 1 - fisher_rate, 1) * self.scale, min_scale)
        products = BatchProducts(
            old_direction=shrinkage * old_direction,
            new_direction=shrinkage * new_direction / retention,
            total_leverage=leverages.sum() / fisher_rate,
            residual_gains=shrinkage**2 * gains,
        )
        return type(self)(inverse, power * retention, stored_scale, limit), products


def compute_clipping_factor(value: Array, limit: Array | float) -> Array:
    """Return min(1, limit/value): the factor that reduces `value` to at most `limit`."""
    return limit / jnp.maximum(value, limit)


def _create_ridge_rows(
    bound_ratio: Float[Array, " size"], ridge: Float[Array, " size"], row_count: int
) -> Float[Array, "rows size"]:
    """Return `row_count` rows, each of whose outer products adds `ridge` to at most one diagonal entry.

    The parameters are divided into `row_count` interleaved groups. Each row selects the parameter of its
    group with the largest `bound_ratio`, P's diagonal entry over its bound, if that exceeds 1. A few such
    rows in each update limit the wind-up of P without a dense solve.
    """
    size = len(bound_ratio)
    groups = jnp.pad(bound_ratio, (0, -size % row_count)).reshape(-1, row_count)
    is_selected = jnp.arange(size)[None] == (groups.argmax(0) * row_count + jnp.arange(row_count))[:, None]
    return is_selected * jnp.where(bound_ratio > 1, jnp.sqrt(ridge), 0)[None]


def _apply_woodbury_update(
    inverse: TiledSymmetric,
    rows: Float[Array, "rows size"],
    data_count: int,
    fisher_rate: Float[Array, ""],
    vector: Float[Array, " size"],
) -> tuple[TiledSymmetric, Array, Array, Float[Array, " padded_rows"], Float[Array, " size"]]:
    """Apply P⁻¹ ← P⁻¹ + r/(1 − r)·rowsᵀ·rows to P = `inverse`, for r = `fisher_rate`.

    Returns:
        The new P; P·`vector` before and after the update; vᵀP v for each row v, followed by zeros for any
        padding; and the sum of (P v)² over the first `data_count` rows. The rows are added in groups, and P v
        uses the P before the row's group.
    """

    def add_rows(
        inverse: TiledSymmetric, group: tuple[Array, Any]
    ) -> tuple[TiledSymmetric, tuple[Array, ...]]:
        rows, is_data = group
        products = inverse.multiply_transposed(jnp.concatenate([rows, vector[None]]))
        row_images = products[:, :-1]
        old_product = products[:, -1]
        overlaps = matmul(rows, row_images)
        prior_weight = compute_prior_weight(overlaps.diagonal(), fisher_rate, is_bounded=True)
        factors = matmul(row_images, cholesky.compute_inverse_factor(overlaps, prior_weight).T)
        new_product = old_product - matmul(factors, matmul(vector[None], factors).T)[:, 0]
        gains = jnp.where(is_data[None], row_images**2, 0).sum(1)
        outputs = old_product, new_product, overlaps.diagonal(), gains
        return inverse.downdate(inverse.split(factors), 1), outputs

    # A bounded group size keeps the cost linear in the number of rows.
    group_count = -(-len(rows) // get_device_profile().max_woodbury_rows[len(vector) >= 1000])
    groups = jnp.pad(rows, ((0, -len(rows) % group_count), (0, 0))).reshape(group_count, -1, len(vector))
    is_data = np.arange(group_count * groups.shape[1]).reshape(group_count, -1) < data_count
    if group_count == 1:
        inverse, (old_product, new_product, squared_norms, gains) = add_rows(inverse, (rows, is_data[0]))
        return inverse, old_product, new_product, squared_norms, gains
    inverse, (old_products, new_products, squared_norms, gains) = lax.scan(
        add_rows, inverse, (groups, is_data)
    )
    return inverse, old_products[0], new_products[-1], squared_norms.ravel(), gains.sum(0)
