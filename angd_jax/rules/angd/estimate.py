"""ANGD's running estimate of the inverse of a committee's Fisher matrix."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ...numerics.tiled import TiledSymmetric
from .windup_protection import ExponentialForgetting, WindupGuard

PEAK_MATRIX_COPIES = 4
"""The largest number of matrices of the estimate's size that one update holds in memory."""


class FisherEstimate(eqx.Module):
    """P = Ĝ⁻¹, where Ĝ is an exponential average of the outer products v vᵀ of the output's gradients.

    P is ANGD's estimate of the inverse Fisher matrix. Wind-up is its exponential growth in directions that
    the data do not excite.

    Attributes:
        inverse: P, of shape (KN, KN), in tiles that each cover whole units.
        guard: The statistics that protect P from wind-up.
    """

    inverse: TiledSymmetric
    guard: WindupGuard

    @classmethod
    def create_initial(
        cls, k: int, n: int, dtype: Any, inverse: Float[Array, "size size"] | None = None
    ) -> Self:
        """Return the estimate for `k` units in `n` dimensions, with P = `inverse`, or else the identity."""
        tile_sizes = _choose_tile_sizes(k, n)
        if inverse is None:
            tiled_inverse = TiledSymmetric.create_identity(tile_sizes, dtype)
        else:
            tiled_inverse = TiledSymmetric.from_dense(inverse, tile_sizes)
        return cls(tiled_inverse, WindupGuard.create_initial(n, dtype))

    @property
    def inverse_fisher(self) -> Float[Array, "*batch size size"]:
        """P as a dense, exactly symmetric matrix."""
        return self.inverse.symmetrize_diagonal_tiles().to_dense()

    def change_coordinates(
        self, transform: Callable[[Array], Array], added_diagonal: Array | float = 0.0
    ) -> Self:
        """Return the estimate after a linear change of input basis, with the guard's eigenvalue scale reset.

        Args:
            transform: The linear map that takes rows of weights (…, N) to the new coordinates.
            added_diagonal: N values that are first added to the diagonal of each unit's block of P. They
                restart the estimate in dimensions that the old coordinates had projected out.
        """
        matrix = self.inverse_fisher
        n = len(self.guard.input_power)
        matrix += jnp.diag(jnp.resize(jnp.asarray(added_diagonal, matrix.dtype), matrix.shape[:1]))
        for _ in range(2):  # Once for each side of P.
            matrix = transform(matrix.reshape(-1, n)).reshape(matrix.shape).T
        initial_guard = WindupGuard.create_initial(n, matrix.dtype)
        guard = self.guard._replace(
            mean_eigenvalue=initial_guard.mean_eigenvalue, eigenvalue_scale=initial_guard.eigenvalue_scale
        )
        return type(self)(
            TiledSymmetric.from_dense(matrix, self.inverse.tile_sizes).symmetrize_diagonal_tiles(), guard
        )

    def apply_downdate(
        self,
        factors: Sequence[Array],
        gradient_powers: Float[Array, " updates"],
        forgetting: ExponentialForgetting,
        is_check_allowed: Bool[Array, ""] | bool,
    ) -> Self:
        """Return the estimate after a block of updates: P ← (P − F Fᵀ)·`forgetting.total_growth`.

        Args:
            factors: The rows of F (KN, updates), split like the rows of P's tiles.
            gradient_powers: The mean square of the components of each update's gradient v.
            forgetting: The block's forgetting rates.
            is_check_allowed: Whether the block ends on an update at which P may be checked for wind-up.
        """
        inverse = self.inverse.downdate(factors, forgetting.total_growth)
        guard = self.guard.record_gradients(gradient_powers, forgetting)
        guard, inverse = guard.check_windup(inverse, is_check_allowed)
        return type(self)(inverse, guard)


def compute_prior_weight(squared_norms: Array, fisher_rate: Array, is_bounded: Array | bool) -> Array:
    """Return (1 − r)/r, which Woodbury's formula adds to a new gradient's squared norm vᵀP v.

    The sum is the denominator of the rank-one update of the inverse Fisher estimate P.

    Args:
        squared_norms: vᵀP v for each new gradient.
        fisher_rate: r, the fraction of the estimate that the update replaces.
        is_bounded: If True, the result is at least ε^¼·vᵀP v, for the machine precision ε. This gives less
            weight to a gradient that would otherwise reduce P along v to rounding error.
    """
    min_weight = jnp.where(is_bounded, squared_norms * float(jnp.finfo(squared_norms.dtype).eps) ** 0.25, 0)
    return jnp.maximum((1 - fisher_rate) / fisher_rate, min_weight)


def compute_step_clipping_factor(error_fraction: Array, is_clipping_enabled: Array) -> Array:
    """Return the factor, at most 1, that stops a step from overshooting, or 1 if clipping is disabled.

    To first order, the unclipped step would remove `error_fraction` times the example's error.
    """
    return 1 / jnp.where(is_clipping_enabled & (error_fraction > 1), error_fraction, 1)


def _choose_tile_sizes(k: int, n: int) -> list[int]:
    """Return the sizes of the blocks (tiles) that split the (`k`·`n`)² inverse Fisher estimate on each axis.

    Each is a multiple of `n`. Storing only the upper tiles saves up to a fifth of the arithmetic, once the
    tiles are large enough.
    """
    tile_count = max(1, min(k, 4, k * n // 400))
    return [n * len(units) for units in np.array_split(range(k), tile_count)]
