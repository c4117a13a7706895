"""The error function activation of the soft committee machine."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ... import checks
from ...numerics.special import arcsin
from .base import VERIFIED_METHODS, AbstractActivation, Covariance


class Erf(AbstractActivation):
    """The activation g(x) = erf(x/√2). All its Gaussian averages have closed forms.

    The averages are over zero-mean fields u and v with the variances `var_u` and `var_v` and the covariance
    `cov`.

    Examples:
        >>> round(float(aj.Erf()(jnp.array(1.0))), 4)
        0.6827
        >>> round(float(aj.Erf().product(*jnp.ones(3))), 4)
        0.3333
    """

    averages_at_once: ClassVar[int] = 2**17
    is_verified = checks.declare_capability(*VERIFIED_METHODS)
    has_unit_gain = checks.declare_capability("__call__")
    is_bounded = checks.declare_capability("__call__")

    def __call__(self, x: Array) -> Array:
        """Return g(x) = erf(x/√2)."""
        return lax.erf(x * math.sqrt(0.5))

    def slope(self, x: Array) -> Array:
        """Return g′(x) = √(2/π) exp(−x²/2)."""
        return math.sqrt(2 / math.pi) * jnp.exp(-0.5 * x * x)

    def product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g(u) g(v)⟩ = (2/π) arcsin(cov/√((1 + var_u)(1 + var_v)))."""
        # XLA would turn a division by the square root into an rsqrt, which is slower on CPUs.
        return 2 / math.pi * arcsin(cov * jnp.sqrt(1 / ((1 + var_u) * (1 + var_v))))

    def slope_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g′(u) g′(v)⟩ = (2/π)/√((1 + var_u)(1 + var_v) − cov²)."""
        return 2 / math.pi / jnp.sqrt((1 + var_u) * (1 + var_v) - cov * cov)

    def curvature_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g″(u) g(v)⟩ = −⟨g′(u) g′(v)⟩ cov/(1 + var_u)."""
        return -self.slope_product(var_u, var_v, cov) * cov / (1 + var_u)

    def four_point(self, cov: Covariance) -> Array:
        """Return ⟨g′(z₀) g′(z₁) g(z₂) g(z₃)⟩ for fields with the covariances C = `cov`.

        The two slopes are Gaussian factors. The average is therefore ⟨g′(z₀) g′(z₁)⟩ times ⟨g(z₂) g(z₃)⟩
        under the conditional covariance C_km − C_ks M⁻¹ C_sm, where s = (0, 1) and M = I + C_ss.
        """
        m00 = 1 + cov[0][0]
        m11 = 1 + cov[1][1]
        m01 = cov[0][1]
        inverse_determinant = 1 / (m00 * m11 - m01 * m01)

        def condition_covariance(k: int, m: int) -> Array:
            """Return C_km − C_ks M⁻¹ C_sm: the covariance of z_k and z_m under the weight g′(z₀) g′(z₁)."""
            first = m11 * cov[0][m] - m01 * cov[1][m]
            second = m00 * cov[1][m] - m01 * cov[0][m]
            return cov[k][m] - inverse_determinant * (cov[0][k] * first + cov[1][k] * second)

        slope_average = self.slope_product(cov[0][0], cov[1][1], m01)
        return slope_average * self.product(
            condition_covariance(2, 2), condition_covariance(3, 3), condition_covariance(2, 3)
        )

    def compute_error_moments(
        self, C: Float[Array, "L L"], signed_heads: Float[Array, " L"], i: Any, j: Any
    ) -> Float[Array, " pairs"] | None:
        """Return Σ_km h_k h_m ⟨g′(z_i) g′(z_j) g(z_k) g(z_m)⟩ for each pair (i, j).

        This equals a sum of `four_point`, but conditions each field on z_i and z_j only once, so the
        arcsines dominate the cost.

        Args:
            C: The covariance of all student and teacher fields z.
            signed_heads: h, the coefficient of each g(z_k) in the output error.
            i: The index of the first slope in each pair.
            j: The index of the second slope in each pair.
        """
        variances = C.diagonal()[:, None]
        k, m = np.triu_indices(len(C))
        # The Cholesky factor of M = I + C_ss, for s = (i, j), is [[1/inverse_l00, 0], [l10, 1/inverse_l11]].
        inverse_l00 = 1 / jnp.sqrt(1 + variances[i].T)
        l10 = C[i, j][None] * inverse_l00
        inverse_l11 = 1 / jnp.sqrt(1 + variances[j].T - l10**2)
        first_loading = C[:, i] * inverse_l00
        # The stack and the barrier make XLA store these arrays instead of recomputing them for each use.
        loadings = jnp.stack([first_loading, (C[:, j] - first_loading * l10) * inverse_l11], 1)
        scales = jnp.sqrt(1 / (1 + variances - loadings[:, 0] ** 2 - loadings[:, 1] ** 2))
        factors = lax.optimization_barrier(jnp.concatenate([scales[:, None], loadings], 1))
        # Gather each factor separately: XLA does not vectorise slices of one gather on multiple threads.
        pair_scales, first_correction, second_correction = (x[k] * x[m] for x in jnp.unstack(factors, axis=1))
        angles = arcsin((C[k, m][:, None] - first_correction - second_correction) * pair_scales)
        weights = np.where(k == m, 1, 2) * signed_heads[k] * signed_heads[m]
        return 4 / math.pi**2 * (inverse_l00 * inverse_l11)[0] * (weights @ angles)
