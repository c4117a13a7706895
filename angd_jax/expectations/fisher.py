"""A committee's Fisher matrix, in the compact form that its Gaussian fields allow."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..models.activations.base import AbstractActivation
from ..models.activations.expansion import Expansion
from ..models.activations.pair_quadrature import Units, integrate_fisher_terms
from ..models.base import CommitteeModel
from ..numerics.blending import blend


class Fisher(NamedTuple):
    """The Fisher matrix, whose (N, N) block for units i and j is G_ij = λ_ij I + Jᵀ Λ_ij J.

    J (K, N) holds the student's weights, and s_i is the output's derivative in field i. λ is called the bulk,
    and the low-rank term Λ the spike.

    Attributes:
        bulk: λ_ij = ⟨s_i s_j⟩, of shape (K, K).
        variance_terms: The entry of Λ_ij at (i, i), which is also that of Λ_ji.
        covariance_terms: The entries of Λ_ij at (i, j) and (j, i).

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear())
        >>> task.compute_averages(task.create_coordinates()).fisher().bulk.tolist()
        [[1.0]]
    """

    bulk: Float[Array, "K K"]
    variance_terms: Float[Array, "K K"]
    covariance_terms: Float[Array, "K K"]

    @property
    def spike(self) -> Float[Array, "K K K K"]:
        """Λ as a dense array, whose entry [i, j] is the (K, K) matrix Λ_ij."""
        eye = jnp.eye(len(self.bulk), dtype=self.bulk.dtype)
        unit_i = eye[:, None, :, None]
        unit_j = eye[None, :, :, None]
        half = unit_i * (
            self.variance_terms[:, :, None, None] * unit_i.mT
            + self.covariance_terms[:, :, None, None] * unit_j.mT
        )
        return half + half.swapaxes(0, 1)

    def apply_spike(self, overlaps: Float[Array, "K K"]) -> Float[Array, "K K"]:
        """Return the rows Σ_j Λ_ij overlaps_j, in O(K²) operations.

        If `overlaps` is V Jᵀ for vectors V (K, N), the result times J is the spike's part of G V.
        """
        diagonal = get_diagonal(overlaps)
        row_sums = (self.variance_terms * overlaps.T + self.covariance_terms * diagonal[None]).sum(
            1, keepdims=True
        )
        eye = jnp.eye(len(overlaps), dtype=overlaps.dtype)
        return row_sums * eye + (self.variance_terms * diagonal[:, None] + self.covariance_terms * overlaps).T


def compute_fisher(student: CommitteeModel, Q: Float[Array, "K K"]) -> Fisher:
    """Return the Fisher matrix of a `student` whose fields have the covariance `Q`."""
    activation = student.activation
    if activation.has_closed_slope_product:
        var_i, var_j, cov = get_pair_moments(Q)
        fisher = _differentiate_slope_products(
            lambda di, dj, dcov: activation.slope_product(var_i + di, var_j + dj, cov + dcov), Q
        )
    else:
        fisher = _compute_numerical_fisher(activation, Q)
    heads = jnp.outer(student.head, student.head)
    return Fisher(*(heads * x for x in fisher))


def compute_fisher_bulk(student: CommitteeModel, Q: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """Return λ_ij = h_i h_j ⟨g′_i g′_j⟩ for the head h: the Fisher matrix outside the weights' span."""
    return compute_fisher(student, Q).bulk


def get_pair_moments(covariance: Float[Array, "L L"], row_count: int | None = None) -> tuple[Array, ...]:
    """Return (var_i, var_j, cov_ij) for all j and the first `row_count` i, each of shape (rows, L)."""
    variances = get_diagonal(covariance)
    cov = covariance[:row_count]
    return (
        jnp.broadcast_to(variances[:row_count, None], cov.shape),
        jnp.broadcast_to(variances, cov.shape),
        cov,
    )


def get_diagonal(matrix: Float[Array, "size size"]) -> Float[Array, " size"]:
    """Return the diagonal as a strided slice, which XLA fuses, unlike the gather of `matrix.diagonal()`."""
    return lax.slice_in_dim(matrix.ravel(), 0, matrix.size, len(matrix) + 1)


def _differentiate_slope_products(slope_products: Callable[[Array, Array, Array], Array], Q: Array) -> Fisher:
    """Return the Fisher matrix for a head of ones, by Price's theorem.

    `slope_products` returns ⟨g′_i g′_j⟩ after small changes to each pair's two variances and its covariance.
    """
    eye = jnp.eye(len(Q), dtype=Q.dtype)
    bulk, derivative = jax.linearize(slope_products, *[0 * eye] * 3)
    # On the diagonal all three moments are one number, and must change together.
    return Fisher(bulk, derivative(2 - eye, eye, eye), derivative(0 * eye, 0 * eye, 1 - eye))


def _compute_numerical_fisher(activation: AbstractActivation, Q: Array) -> Fisher:
    """Return the Fisher matrix for a head of ones, by Mehler's series or, where that fails, by quadrature."""
    # Expansions are expensive, so each unit's is computed once and linearised in its variance.
    variances = get_diagonal(Q)
    expansions = jax.jvp(
        lambda v: Expansion.from_activations((activation, v)), (variances,), (jnp.ones_like(variances),)
    )

    def perturb_expansions(variance_change: Array, axis: int) -> Expansion:
        """Return the units' Hermite series after a (K, K) `variance_change`, to first order.

        The units run along the rows if `axis` is 1, and along the columns if it is 0.
        """

        def perturb_leaf(value: Array, slope: Array) -> Array:
            change = jnp.expand_dims(variance_change, range(2, value.ndim + 1))
            return jnp.expand_dims(value, axis) + change * jnp.expand_dims(slope, axis)

        return jax.tree.map(perturb_leaf, *expansions)

    def sum_series(di: Array, dj: Array, dcov: Array) -> Array:
        """Return ⟨g′_i g′_j⟩ after small changes to each pair's two variances and its covariance."""
        return perturb_expansions(di, 1).sum_mehler_series(
            "slope_product", perturb_expansions(dj, 0), Q + dcov
        )

    def integrate() -> Fisher:
        units = Units.from_activations([activation], [len(Q)], expansions[0].variance)
        return Fisher(*integrate_fisher_terms(activation, units, Q))

    return blend(expansions[0].pair_blend_weight, _differentiate_slope_products(sum_series, Q), integrate)
