"""The rectified linear activation."""

import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ... import checks
from ...numerics.special import arcsin, build_legendre_rule, safe_sqrt
from .base import VERIFIED_METHODS, AbstractActivation, Covariance

_FOUR_POINT_NODE_COUNT = 24
_MIN_FLOAT32_VARIANCE = 1e-30
_MIN_FLOAT64_VARIANCE = 1e-100
_MIN_PAIR_DETERMINANT = 1e-30
# The indices of each pair of the four fields, followed by the indices of the other two.
_FIELD_PAIRS = [(m, n, *sorted({0, 1, 2, 3} - {m, n})) for m, n in itertools.combinations(range(4), 2)]


class ReLU(AbstractActivation):
    """The activation g(x) = max(x, 0).

    The averages are over zero-mean Gaussian fields u and v with the variances `var_u` and `var_v` and the
    covariance `cov`. Their angle θ is given by cos θ = cov/√(var_u var_v).

    Examples:
        >>> aj.ReLU()(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """

    averages_at_once: ClassVar[int] = 1024  # With their quadrature nodes, this many fit in a CPU's cache.
    is_verified = checks.declare_capability(*VERIFIED_METHODS)
    has_unit_gain = checks.declare_capability("__call__")
    requires_nonzero_length: ClassVar[bool] = True

    def __call__(self, x: Array) -> Array:
        """Return g(x) = max(x, 0)."""
        return jax.nn.relu(x)

    def product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g(u) g(v)⟩ = (√(var_u var_v) sin θ + cov (π − θ))/2π."""
        scale, sine, supplement = _compute_pair_geometry(var_u, var_v, cov)
        return (scale * sine + cov * supplement) / (2 * math.pi)

    def slope_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g′(u) g′(v)⟩ = (π − θ)/2π."""
        return _compute_pair_geometry(var_u, var_v, cov)[2] / (2 * math.pi)

    def curvature_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g″(u) g(v)⟩ = √(var_v/var_u) sin θ/2π."""
        scale, sine, _ = _compute_pair_geometry(var_u, var_v, cov)
        return scale * sine / (2 * math.pi * _clip_variance(var_u))

    def four_point(self, cov: Covariance) -> Array:
        """Return ⟨g′(z₀) g′(z₁) g(z₂) g(z₃)⟩ for fields with the covariances `cov`, by quadrature.

        The result is smooth in `cov`, even where fields coincide.
        """
        entries = jnp.broadcast_arrays(*[entry for row in cov for entry in row])
        covariance = jnp.stack(entries).reshape(4, 4, -1)
        deviation = jnp.sqrt(_clip_variance(covariance.diagonal().T))
        correlation = covariance / (deviation[:, None] * deviation[None, :])
        average = deviation[2] * deviation[3] * _integrate_normalized_four_point(correlation)
        return average.reshape(entries[0].shape)


def _clip_variance(variance: Array) -> Array:
    """Bound a variance, or a product of two, from below, so that derivatives do not overflow in its dtype."""
    is_float64 = jnp.result_type(variance) == np.float64
    return jnp.maximum(variance, _MIN_FLOAT64_VARIANCE if is_float64 else _MIN_FLOAT32_VARIANCE)


def _compute_pair_geometry(var_u: Array, var_v: Array, cov: Array) -> tuple[Array, Array, Array]:
    """Return √(var_u var_v), sin θ and π − θ, where θ is the angle between the fields.

    If θ is within rounding error of 0 or π, it is set to exactly that value, with a derivative of zero.
    """
    scale = jnp.sqrt(_clip_variance(var_u * var_v))
    cosine = cov / scale
    sine = safe_sqrt((1 - cosine) * (1 + cosine), 8 * float(jnp.finfo(cosine.dtype).eps))
    return scale, sine, math.pi / 2 + arcsin(jnp.where(sine > 0, cosine, jnp.sign(cosine)))


def _integrate_normalized_four_point(correlation: Float[Array, "4 4 batch"]) -> Float[Array, " batch"]:
    """Return ⟨g′(z₀) g′(z₁) g(z₂) g(z₃)⟩ for g = ReLU and standard normals z with this `correlation`.

    All correlations are scaled by t. The average is 1/8π at t = 0, and Price's theorem gives its derivative
    in t, which is integrated from 0 to 1 (docs/model.md). No node is at t = 1, where coinciding fields make
    the integrand singular.
    """
    nodes, weights = build_legendre_rule(_FOUR_POINT_NODE_COUNT)
    # The substitution t = 1 − s² removes that inverse square root singularity.
    t = (1 - nodes**2)[None, :]
    weights = 2 * nodes * weights
    m, n, p, q = np.transpose(_FIELD_PAIRS)

    def scale_correlation(first: np.ndarray, second: np.ndarray) -> Float[Array, "pairs batch nodes"]:
        return correlation[first, second][..., None] * t[None]

    r = scale_correlation(m, n)
    determinant = jnp.maximum(1 - r * r, _MIN_PAIR_DETERMINANT)

    def condition_covariance(a: np.ndarray, b: np.ndarray, unconditional: Array | float) -> Array:
        """Return the covariance of the fields a and b, given that the fields m and n are zero."""
        ma = scale_correlation(m, a)
        na = scale_correlation(n, a)
        mb = scale_correlation(m, b)
        nb = scale_correlation(n, b)
        return unconditional - ma * mb - (na - r * ma) * (nb - r * mb) / determinant

    # For each pair (m, n): its density at zero over 2π, and the conditional angle between the other two.
    density = 1 / (4 * math.pi**2 * jnp.sqrt(determinant))
    cov = condition_covariance(p, q, scale_correlation(p, q))
    scale, sine, supplement = _compute_pair_geometry(
        condition_covariance(p, p, 1.0), condition_covariance(q, q, 1.0), cov
    )
    # ⟨δ(z_m) δ(z_n) Θ(z_p) Θ(z_q)⟩, by (m, n).
    orthant_terms = dict(zip(zip(m.tolist(), n.tolist(), strict=True), density * supplement, strict=True))

    def get_correlation(a: int, b: int) -> Array:
        return correlation[a, b][:, None]

    # The term of the two slopes.
    integrand = get_correlation(0, 1) * (density * (scale * sine + cov * supplement))[0]
    # The term of the two outputs is a four-dimensional orthant probability. It is integrated by parts, which
    # also gives correlation[2, 3]/16 in the result.
    integrand += (
        get_correlation(2, 3)
        * (1 - t)
        * sum(get_correlation(*pair) * term for pair, term in orthant_terms.items())
    )
    # The four terms of one slope and one output.
    for slope, (output, other_output) in itertools.product((0, 1), ((2, 3), (3, 2))):
        for field in sorted({0, 1, 2, 3} - {slope}):
            unconditional = 1.0 if field == other_output else t * get_correlation(other_output, field)
            explained = t * t * get_correlation(other_output, slope) * get_correlation(slope, field)
            conditional = unconditional - explained
            pair = min(slope, field), max(slope, field)
            integrand += get_correlation(slope, output) * conditional * orthant_terms[pair]
    return 1 / (8 * math.pi) + correlation[2, 3] / 16 + integrand @ weights
