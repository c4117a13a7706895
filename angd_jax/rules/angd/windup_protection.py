"""Protection of ANGD's estimate P against wind-up and input outliers (docs/own-data.md).

Wind-up is the exponential growth of P in directions that the data do not excite. It makes P lose precision,
and causes a very large step when an input does excite such a direction.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ...numerics.batching import apply_if_any, apply_in_place_if_any
from ...numerics.device_profile import get_device_profile
from ...numerics.linalg import matmul, symmetrise
from ...numerics.tiled import TiledSymmetric

# Rounding errors and wind-up both grow with forgetting, so P is checked once that has inflated it this much.
_MAX_UNCHECKED_GROWTH = 4.0
# The diagonal entry of P, in units of 1/eigenvalue_scale, beyond which it counts as wound up. On real data,
# float32 loses positive definiteness at about ten times its threshold.
WINDUP_THRESHOLDS = {"float32": 1e4, "float64": 1e8}
# From then on, each check adds a ridge that reduces P's eigenvalues below this, in the same units.
_MAX_REGULARISED_EIGENVALUE = 1e3
_MIN_EIGENVALUE_SCALE = 1e-15
# On an accelerator, the batch elements of a vmap are regularised in parallel if P has at most this many rows.
_MAX_PARALLEL_RIDGE_SIZE = 256
# An input is an outlier if the mean over its components of input² / input_power exceeds this.
_OUTLIER_THRESHOLD = 20.0


class ExponentialForgetting(NamedTuple):
    """The weights of the exponential average x ← (1 − r_t) x + r_t·value_t over a block of updates."""

    rates: Float[Array, " updates"]
    """r_t = ρ_t/N, or zero for padding."""
    partial_growths: Float[Array, " updates"]
    """γ_t = Π_{s<t} 1/(1 − r_s): the factor by which forgetting alone has inflated P before update t."""
    total_growth: Float[Array, ""]
    """The same factor after the last update."""

    @classmethod
    def from_rates(cls, rates: Float[Array, " updates"]) -> Self:
        """Compute the growth factors Π_{s<t} 1/(1 − r_s) from the `rates` r_t."""
        log_growths = -jnp.log1p(-rates)
        is_earlier = np.tri(len(log_growths) + 1, len(log_growths), -1, dtype=bool)
        growths = jnp.exp(jnp.where(is_earlier, log_growths[None], 0).sum(1))
        return cls(rates, growths[:-1], growths[-1])

    def compute_average(
        self,
        initial: Float[Array, " size"],
        values: Float[Array, "updates size"],
        count: Int[Array, ""] | None = None,
    ) -> Float[Array, " size"]:
        """Return the average that starts at `initial`, after all the rows of `values` or the first `count`.

        `count` must be less than the number of updates.
        """
        weights = self.rates * self.partial_growths / (1 - self.rates)
        if count is None:
            return (initial + matmul(weights[None], values)[0]) / self.total_growth
        weights = weights * (jnp.arange(len(weights)) < count)
        return (initial + matmul(weights[None], values)[0]) / self.partial_growths[count]


class WindupGuard(NamedTuple):
    """The statistics that detect input outliers, and wind-up of ANGD's inverse Fisher estimate P.

    Wind-up is the exponential growth of P in directions that the data do not excite. An outlier is an input
    far larger than the running `input_power`. Either enables the clipping of steps. The statistics depend
    only on the sequence of examples, and not on how it was divided into blocks.
    """

    mean_eigenvalue: Float[Array, ""]
    """The mean eigenvalue of the part of P⁻¹ that comes from the data."""
    eigenvalue_scale: Float[Array, ""]
    """The maximum of `mean_eigenvalue` over the updates at which a check was allowed.

    If it could decrease, the weights of saturating units would diverge."""
    growth_since_check: Float[Array, ""]
    """The factor by which forgetting has inflated P since the last check."""
    windup_detected: Bool[Array, ""]
    """True once a check has found P beyond `WINDUP_THRESHOLDS`. Each check then adds a ridge to P⁻¹."""
    input_power: Float[Array, " N"]
    """The exponential average of the square of each input component."""
    outlier_detected: Bool[Array, ""]
    """True once the mean of input² / `input_power` has exceeded `_OUTLIER_THRESHOLD`."""

    @classmethod
    def create_initial(cls, n: int, dtype: Any) -> Self:
        """Return the guard before any example, for inputs with `n` components."""
        return cls(
            mean_eigenvalue=jnp.full((), 0, dtype),
            eigenvalue_scale=jnp.full((), _MIN_EIGENVALUE_SCALE, dtype),
            growth_since_check=jnp.full((), 1, dtype),
            windup_detected=jnp.array(False),
            input_power=jnp.ones(n, dtype),
            outlier_detected=jnp.array(False),
        )

    @property
    def is_clipping_enabled(self) -> Bool[Array, "*batch"]:
        """Whether a step that would overshoot the example's error is shortened."""
        return self.windup_detected | self.outlier_detected

    def detect_input_outliers(
        self, squared_inputs: Float[Array, "updates N"], forgetting: ExponentialForgetting
    ) -> tuple[Self, Bool[Array, " updates"]]:
        """Return the guard after a block of inputs, and the value of `is_clipping_enabled` at each update."""
        squared_inputs, forgetting, initial_power = lax.stop_gradient(
            (squared_inputs, forgetting, self.input_power)
        )
        is_active = forgetting.rates > 0
        tiny = jnp.finfo(squared_inputs.dtype).tiny
        update_indices = jnp.arange(len(squared_inputs))

        def find_outliers(input_power: Float[Array, "#updates N"]) -> Bool[Array, " updates"]:
            return is_active & ((squared_inputs / (input_power + tiny)).mean(1) > _OUTLIER_THRESHOLD)

        def run_exact_test(_: Array) -> Bool[Array, " updates"]:
            """Return True from the first outlier on, using the exact `input_power` before each update."""
            input_powers = jax.vmap(
                lambda count: forgetting.compute_average(initial_power, squared_inputs, count)
            )(update_indices)
            return jnp.cumsum(find_outliers(input_powers)) > 0

        # A cheap test against a lower bound on `input_power` lets most blocks skip the exact test.
        min_power = initial_power[None] / forgetting.total_growth
        needs_exact_test = find_outliers(min_power).any() & ~self.outlier_detected
        outlier_detected = self.outlier_detected | apply_if_any(
            needs_exact_test, run_exact_test, jnp.zeros_like(is_active)
        )
        input_power = forgetting.compute_average(initial_power, squared_inputs)
        guard = self._replace(input_power=input_power, outlier_detected=outlier_detected[-1])
        return guard, self.windup_detected | outlier_detected

    def record_gradients(
        self, gradient_powers: Float[Array, " updates"], forgetting: ExponentialForgetting
    ) -> Self:
        """Return the guard after updates whose gradients have these mean squared components."""
        mean_eigenvalue = forgetting.compute_average(self.mean_eigenvalue[None], gradient_powers[:, None])[0]
        return self._replace(
            mean_eigenvalue=mean_eigenvalue,
            growth_since_check=self.growth_since_check * forgetting.total_growth,
        )

    def check_windup(
        self, inverse: TiledSymmetric, is_allowed: Bool[Array, ""] | bool
    ) -> tuple[Self, TiledSymmetric]:
        """Return the guard and P = `inverse` after a check, which runs only if it `is_allowed` and is due.

        A check restores P's symmetry. If P has ever wound up, it also adds a ridge to P⁻¹.
        """
        scale = jnp.maximum(self.eigenvalue_scale, is_allowed * self.mean_eigenvalue)
        # Without the barrier, XLA would compute the diagonal from the previous P, and so could not update P
        # in place.
        inverse = lax.optimization_barrier(inverse)
        exceeds_threshold = inverse.diagonal().max() * scale > WINDUP_THRESHOLDS[scale.dtype.name]
        # After a period of zero input, the threshold is crossed because `scale` jumps. P must then be reset
        # at once, by a ridge of the size of `scale`.
        needs_reset = self.outlier_detected & exceeds_threshold
        is_due = is_allowed & ((self.growth_since_check > _MAX_UNCHECKED_GROWTH) | needs_reset)
        guard = self._replace(
            eigenvalue_scale=scale,
            growth_since_check=jnp.where(is_due, 1, self.growth_since_check),
            windup_detected=self.windup_detected | (is_due & exceeds_threshold),
        )
        ridge = jnp.where(
            is_due & guard.windup_detected,
            jnp.where(needs_reset, scale, scale / _MAX_REGULARISED_EIGENVALUE),
            0,
        )
        return guard, apply_in_place_if_any(_regularise_inverse, False, is_due, inverse, ridge)


def _regularise_inverse(inverse: TiledSymmetric, ridge: Float[Array, ""]) -> TiledSymmetric:
    """Return (P⁻¹ + ridge·I)⁻¹ for P = `inverse`, exactly symmetric. A `ridge` of zero skips the solve."""

    def add_ridge_if_positive(inverse: TiledSymmetric, ridge: Float[Array, ""]) -> TiledSymmetric:
        return apply_if_any(ridge > 0, lambda inverse: _add_ridge(inverse, ridge), inverse)

    # Processing a vmap's batch elements in sequence saves memory. But the host then waits for an accelerator
    # after each one, which would take longer than the updates of a small P.
    is_sequential = (
        not get_device_profile().vmaps_control_flow or sum(inverse.tile_sizes) > _MAX_PARALLEL_RIDGE_SIZE
    )
    return apply_in_place_if_any(
        add_ridge_if_positive, is_sequential, ridge > 0, inverse, ridge
    ).symmetrize_diagonal_tiles()


def _add_ridge(inverse: TiledSymmetric, ridge: Float[Array, ""]) -> TiledSymmetric:
    """Return (P⁻¹ + ridge·I)⁻¹ = (I + ridge·P)⁻¹ P, for P = `inverse`."""
    dense = inverse.to_dense()
    factor = jax.scipy.linalg.cho_factor(jnp.eye(len(dense), dtype=dense.dtype) + ridge * dense)
    return TiledSymmetric.from_dense(
        symmetrise(jax.scipy.linalg.cho_solve(factor, dense)), inverse.tile_sizes
    )
