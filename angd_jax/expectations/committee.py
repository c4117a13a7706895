"""A committee's averages, as sums over pairs and quadruples of its units (docs/model.md)."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ..numerics import symmetric
from .base import AbstractAverages
from .fisher import Fisher, compute_fisher, get_diagonal, get_pair_moments


class AbstractCommitteeAverages(AbstractAverages):
    """Gaussian averages for a committee, whose error is e = Σ_k h_k g(z_k) over all L = K + M units.

    z holds the student's and the teacher's fields, with the covariance `C`, and h the `signed_heads`. δ_i = e
    h_i g′(z_i) is the loss's derivative in field i. Subclasses supply `average_pairs` and
    `compute_error_moment`.
    """

    @abc.abstractmethod
    def average_pairs(self, name: str, row_count: int | None = None) -> Float[Array, "rows L"]:
        """Return the activation's average `name`, for each of the first `row_count` units with every unit.

        `name` is "product" for ⟨g_i g_k⟩, "slope_product" for ⟨g′_i g′_k⟩, or "curvature_product" for ⟨g″_i
        g_k⟩. A `row_count` of None means all units.
        """

    @abc.abstractmethod
    def compute_error_moment(self, overlap: Array | float | None) -> Float[Array, "K K"]:
        """Return ⟨g′_i g′_j e e⟩ without label noise, which gives the covariance of the updates.

        With an `overlap`, g′_j and the second e are of another input, which has that correlation with the
        first.
        """

    @property
    def k(self) -> int:
        """K, the number of student units."""
        return len(self.student.head)

    @property
    def signed_heads(self) -> Float[Array, " L"]:
        """Each unit's weight in the error: the student's head, then minus the teacher's."""
        return jnp.concatenate([self.student.head, -self.teacher.head])

    def with_head(self, head: Float[Array, " K"]) -> Self:
        """Return the averages of the same student with another `head`, as when some units are dropped."""
        return eqx.tree_at(lambda averages: averages.student.head, self, head)

    def error(self) -> Float[Array, ""]:
        """Return the generalisation error ε_g = ½ Σ_kl h_k h_l ⟨g(z_k) g(z_l)⟩."""
        return (jnp.outer(self.signed_heads, self.signed_heads) * self.average_pairs("product")).sum() / 2

    def gradient(self) -> Float[Array, "K L"]:
        """Return the mean gradient as coefficients c: ⟨δ_i ξ⟩ = Σ_k c_ik W_k, for the input ξ.

        W stacks the student's and the teacher's weight vectors.
        """
        # By Stein's lemma, c_ik = ⟨∂δ_i/∂z_k⟩.
        heads = jnp.outer(self.student.head, self.signed_heads)
        diagonal = (heads * self.average_pairs("curvature_product", self.k)).sum(1, keepdims=True)
        return heads * self.average_pairs("slope_product", self.k) + diagonal * jnp.eye(self.k, len(self.C))

    def head_gradient(self) -> Float[Array, " K"]:
        """Return ⟨e g(z_i)⟩, the mean gradient of the loss in each of the student's output weights."""
        return (self.average_pairs("product", self.k) * self.signed_heads[None, :]).sum(1)

    def fisher(self) -> Fisher:
        """Return the Fisher matrix of the student's first layer, from its activation, head and Q."""
        return compute_fisher(self.student, self.overlaps.Q)

    def diffusion(self) -> Float[Array, "K K"]:
        """Return ⟨δ δᵀ⟩ with label noise, summed over one update's batch.

        Each pair of different inputs adds a cross term, weighted by their correlation `inputs.overlap`.
        """
        batch = self.inputs.batch
        heads = jnp.outer(self.student.head, self.student.head)
        slope_products = self.average_pairs("slope_product", self.k)[:, : self.k]
        total = batch * heads * (self.compute_error_moment(None) + self.noise * slope_products)
        if batch > 1:
            overlap = self.inputs.overlap
            total += overlap * float(batch * (batch - 1)) * heads * self.compute_error_moment(overlap)
        return total


class ClosedFormAverages(AbstractCommitteeAverages):
    """A committee's Gaussian averages, from the formulas of an activation g that student and teacher share.

    The activation defines `product` and `four_point`. e is the student's output minus the teacher's, and g_k
    is g at the field of unit k, of L = K + M.
    """

    def average_pairs(self, name: str, row_count: int | None = None) -> Float[Array, "rows L"]:
        """Return the activation's method `name` for each of the first `row_count` units with every unit.

        `name` is "product" (⟨g g⟩), "slope_product" (⟨g′ g′⟩) or "curvature_product" (⟨g″ g⟩).
        """
        return getattr(self.student.activation, name)(*get_pair_moments(self.C, row_count))

    def compute_error_moment(self, overlap: Array | float | None) -> Float[Array, "K K"]:
        """Return ⟨g′_i g′_j e e⟩, as a sum of `four_point` over the pairs of units in the two errors.

        With an `overlap`, g′_j and the second e are of another input, which has that correlation with the
        first.
        """
        activation = self.student.activation
        heads = self.signed_heads
        size = len(self.C)
        # k and m index the units of the two errors. For one input, their sum is symmetric.
        if overlap is None:
            k, m = np.triu_indices(size)
            multiplicity = np.where(k == m, 1.0, 2.0)
            cross = self.C
        else:
            k, m = np.indices((size, size)).reshape(2, -1)
            multiplicity = 1.0
            cross = overlap * self.C
        variances = get_diagonal(self.C)
        c23 = cross.ravel()[k * size + m][None, :]

        def compute_entries(i: Any, j: Any) -> Array:
            """Return ⟨g′_i g′_j e e⟩ for each pair of student units in the index arrays `i` and `j`."""
            if (
                overlap is None
                and (entries := activation.compute_error_moments(self.C, heads, i, j)) is not None
            ):
                return entries
            # Pairs of outputs are more numerous, so they run along the last axis, which XLA vectorises.
            # Every full-sized entry is then a gather of whole rows.
            c01 = cross.ravel()[i * size + j][:, None]
            c02 = self.C[:, k][i]
            c03 = cross[:, m][i]
            c12 = cross[:, k][j]
            c13 = self.C[:, m][j]
            averages = activation.four_point([
                [variances[i][:, None], c01, c02, c03],
                [c01, variances[j][:, None], c12, c13],
                [c02, c12, variances[k][None, :], c23],
                [c03, c13, c23, variances[m][None, :]],
            ])  # fmt: skip
            return jnp.broadcast_to(averages, c02.shape) @ (multiplicity * heads[k] * heads[m])

        slope_pairs = np.triu_indices(self.k)
        pair_count = len(slope_pairs[0])
        # Each of these O(K⁴) averages may need many nodes, so a large committee computes them in chunks.
        chunk_count = min(pair_count, -(-pair_count * len(k) // activation.averages_at_once))
        if chunk_count == 1:
            upper_triangle = compute_entries(*slope_pairs)
        else:
            chunks = [np.resize(x, (chunk_count, -(-pair_count // chunk_count))) for x in slope_pairs]
            upper_triangle = lax.map(lambda chunk: compute_entries(*chunk), chunks).ravel()
        return upper_triangle[symmetric.get_packed_indices(self.k, 2)]
