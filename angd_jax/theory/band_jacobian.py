"""The Jacobian of a flow over spectral bands, for linear solves at a cost linear in the number of bands.

Each band's overlaps change linearly under the rule's `Motion`, which depends only on their sum over the bands
(docs/spectra.md). So the Jacobian has two terms. The first holds the motion constant: it is block diagonal,
and is inverted entry by entry in the basis of student units that diagonalizes `Motion.drift`. The second is
the change of the motion: it has low rank, and Woodbury's identity adds it with a matrix the size of one band.
"""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data.bands import Bands, scale_by_band
from ..expectations.base import Motion
from ..expectations.committee import AbstractCommitteeAverages
from ..models.base import broadcast_to_params
from ..numerics import linalg
from ..numerics.linalg import matmul, symmetrise
from ..order_parameters import OrderParameters
from ..schedules import evaluation
from .equations import Equations


class _BlockDiagonalInverse(NamedTuple):
    """The linear map (I − length·J₀)⁻¹ on changes of the overlaps, for an implicit ODE step of that length.

    J₀ is the flow's Jacobian with the rule's `Motion` (the mean and second moment of its update) held
    constant. It does not couple the bands (sets of input dimensions with equal variance).
    """

    Q_factors: Float[Array, "K K bands"]
    """The factor on each entry of Q."""
    R_factors: Float[Array, "K bands"]
    """The factor on each row of R."""
    R_to_Q: Float[Array, "K M bands"]
    """The coefficients by which a change of R changes Q."""

    def __call__(self, vector: OrderParameters) -> OrderParameters:
        """Return (I − length·J₀)⁻¹ `vector`. Both are in the eigenbasis of `BandJacobian`."""
        R = self.R_factors[:, None] * vector.R
        from_R = (R[:, None] * self.R_to_Q[None]).sum(2)
        return vector._replace(Q=self.Q_factors * (vector.Q + from_R + from_R.swapaxes(0, 1)), R=R)


class _WoodburyFactors(NamedTuple):
    """The factorization of I − length·J for an implicit step: a block-diagonal and a low-rank part."""

    block_inverse: _BlockDiagonalInverse
    motion_response: Motion
    """The motion's change in the step, for each band-summed coordinate of the result of `block_inverse`."""


class BandJacobian(NamedTuple):
    """The Jacobian J of the flow over spectral bands, for implicit steps at a cost linear in the band count.

    A band is a set of input dimensions with equal variance. The bands interact only through the rule's motion
    (the mean and second moment of its update), which depends on the coordinates (Q, R and the head) summed
    over the bands. So J is block diagonal plus a low-rank term, and Woodbury's identity inverts I − length·J,
    where length is a step in α. It requires `has_per_band_rates`, and is exact for SGD.
    """

    bands: Bands
    averages: AbstractCommitteeAverages
    """The averages at the point. Its per-band covariances, and all later fields, are in the eigenbasis."""
    eigenvectors: Float[Array, "K K"]
    """The columns diagonalize the symmetric part of the student block of `Motion.drift`."""
    eigenvalues: Float[Array, " K"]
    teacher_coupling: Float[Array, "K M"]
    """The teacher block of `Motion.drift`."""
    decay: Array
    motion_jacobian: Motion
    """The motion's derivatives in the band-summed coordinates, along a leading axis."""

    @classmethod
    def from_point(cls, equations: Equations, alpha: Float[Array, ""], point: Float[Array, " size"]) -> Self:
        """Return the Jacobian of `equations.flow` at `alpha` and the solver's flat state vector `point`."""
        task = evaluation.evaluate_schedules(equations.task, alpha)
        rule = evaluation.evaluate_schedules(equations.rule, alpha)
        coordinates, _ = equations.unravel_point(point)
        averages = task.compute_averages(coordinates)
        band_sums = coordinates.sum_bands()
        k = averages.k

        def compute_motion(band_sums: OrderParameters) -> Motion:
            """Return the mean and second moment of the rule's update, with arrays for `decay` and `head`."""
            motion = rule.motion(task.compute_averages(band_sums, alpha), jnp.asarray(rule.eta))
            params_rate = broadcast_to_params(motion.head, band_sums.params)
            return motion._replace(decay=jnp.asarray(motion.decay), head=params_rate)

        motion, motion_jvp = jax.linearize(compute_motion, band_sums)
        # For SGD this block is symmetric. For other rules the approximation costs steps, not accuracy.
        eigenvalues, eigenvectors = jnp.linalg.eigh(symmetrise(motion.drift[:, :k]))
        # This rotates the student's fields, and leaves the teacher's unchanged.
        field_rotation = jnp.eye(len(averages.C)).at[:k, :k].set(eigenvectors)

        def differentiate_motion(direction: Float[Array, " coordinates"]) -> Motion:
            """Return the derivative of the update's mean and second moment along `direction`.

            `direction` is a change of the band-summed order parameters. It and the result are in the basis of
            student units that diagonalizes the drift.
            """
            change = motion_jvp(
                _rotate_student(eigenvectors, band_sums.replace_from_table(direction[:, None]))
            )
            return change._replace(
                drift=_multiply_both_sides(eigenvectors.T, change.drift, field_rotation.T),
                diffusion=_multiply_both_sides(eigenvectors.T, change.diffusion, eigenvectors.T),
            )

        rotated_overlaps = _multiply_both_sides(field_rotation.T, averages.band_overlaps, field_rotation.T)
        rotated_averages = eqx.tree_at(lambda averages: averages.band_overlaps, averages, rotated_overlaps)
        teacher_coupling = matmul(eigenvectors.T, motion.drift[:, k:])
        motion_jacobian = jax.vmap(differentiate_motion)(jnp.eye(task.coordinate_count))
        decay = jnp.asarray(motion.decay)
        return cls(
            task.bands, rotated_averages, eigenvectors, eigenvalues, teacher_coupling, decay, motion_jacobian
        )

    def factorize(self, length: Float[Array, ""]) -> _WoodburyFactors:
        """Return a factorization of I − length·J."""
        damping = length * (self.decay - scale_by_band(self.eigenvalues, self.bands.variances))
        R_to_Q = scale_by_band(length * self.teacher_coupling, self.bands.variances)
        block_inverse = _BlockDiagonalInverse(
            Q_factors=1 / (1 + damping[:, None] + damping[None]),
            R_factors=1 / (1 + damping + length * self.averages.teacher_drift),
            R_to_Q=R_to_Q,
        )
        gain = length * linalg.invert(self._compute_capacitance_matrix(block_inverse, length))
        motion_response = jax.tree.map(lambda x: _multiply_leading_axis(gain.T, x), self.motion_jacobian)
        return _WoodburyFactors(block_inverse, motion_response)

    def solve(self, factors: _WoodburyFactors, vector: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return (I − length·J)⁻¹ `vector`, given the `factors` from `factorize`."""
        right_side = _rotate_student(
            self.eigenvectors.T, self._unravel_table(vector.reshape(-1, self.bands.band_count))
        )
        band_sums = factors.block_inverse(right_side).to_table().sum(1)
        motion_change = jax.tree.map(
            lambda x: _multiply_leading_axis(band_sums[None], x)[0], factors.motion_response
        )
        right_side = jax.tree.map(jnp.add, right_side, self.averages.velocity_of(motion_change))
        return _rotate_student(self.eigenvectors, factors.block_inverse(right_side)).to_table().ravel()

    def compute_mode_matrix(self, length: Float[Array, ""]) -> Float[Array, "coordinates coordinates"]:
        """Return the Jacobian of a single band whose implicit step of `length` equals the sum of the bands'.

        Its eigenvalues reveal unstable modes. A perturbation of the sum is divided among the bands in
        proportion to their shares.
        """
        identity = jnp.eye(len(self.motion_jacobian.drift))
        block_inverse = self.factorize(length).block_inverse

        def compute_response(perturbation: Float[Array, " coordinates"]) -> Float[Array, " coordinates"]:
            vector = self._unravel_table(scale_by_band(perturbation, self.bands.shares))
            return block_inverse(vector).to_table().sum(1)

        def rotate_back(direction: Float[Array, " coordinates"]) -> Float[Array, " coordinates"]:
            return (
                _rotate_student(self.eigenvectors, self._unravel_table(direction[:, None])).to_table().ravel()
            )

        response = jax.vmap(compute_response, out_axes=1)(identity)
        capacitance = self._compute_capacitance_matrix(block_inverse, length)
        scaled_jacobian = identity - linalg.solve(response, capacitance)
        basis_change = jax.vmap(rotate_back, out_axes=1)(identity)
        return _multiply_both_sides(basis_change, scaled_jacobian, basis_change) / length

    def _compute_capacitance_matrix(
        self, block_inverse: _BlockDiagonalInverse, length: Float[Array, ""]
    ) -> Float[Array, "coordinates coordinates"]:
        """Return the matrix that Woodbury's identity inverts, I − length·F.

        F maps a change of the band-summed coordinates to the resulting change of the motion, then to that
        of each band's velocity, through `block_inverse`, and back to the sum over the bands.
        """
        Q_factors, R_factors, R_to_Q = block_inverse
        k = len(self.eigenvalues)
        jacobian = self.motion_jacobian
        # Summing over the bands first gives the effect of each entry (i, l) of `Motion.drift` on the sums.
        weighted_covariances = self.averages.band_overlaps * self.bands.variances[None, None]
        R_effect = R_factors[:, None, None] * weighted_covariances[None, :, k:]  # (K, L, M, bands)
        Q_effect = (  # (K, L, K, bands)
            weighted_covariances[None, :, :k] + (R_effect[:, :, None] * R_to_Q[None, None]).sum(3)
        )
        R = (jacobian.drift[..., None] * R_effect.sum(3)[None]).sum(2)
        half_Q = (jacobian.drift[..., None] * (Q_factors[:, None] * Q_effect).sum(3)[None]).sum(2)
        Q = (
            half_Q
            + half_Q.mT
            + jacobian.diffusion * (Q_factors * self.bands.diffusion_weights[None, None]).sum(2)[None]
        )
        feedback = jnp.hstack([jnp.reshape(x, (len(Q), -1)) for x in jax.tree.leaves((Q, R, jacobian.head))])
        return jnp.eye(len(feedback)) - length * feedback.T

    def _unravel_table(self, table: Float[Array, "coordinates bands"]) -> OrderParameters:
        """Return Q, R and `params` from `table`, with a row for each entry and a column for each band."""
        return OrderParameters(*self.averages.overlaps).replace_from_table(table)


def _multiply_leading_axis(
    matrix: Float[Array, "rows columns"], array: Float[Array, " columns *trailing"]
) -> Float[Array, " rows *trailing"]:
    """Return `matrix` times `array`, contracted over the first axis of `array`."""
    return matmul(matrix, array.reshape(len(array), -1)).reshape(len(matrix), *array.shape[1:])


def _multiply_both_sides(
    left: Float[Array, "a b"], middle: Float[Array, "b c *trailing"], right: Float[Array, "d c"]
) -> Float[Array, "a d *trailing"]:
    """Return `left` · `middle` · `right`ᵀ, contracted over the first two axes of `middle`."""
    return _multiply_leading_axis(right, _multiply_leading_axis(left, middle).swapaxes(0, 1)).swapaxes(0, 1)


def _rotate_student(rotation: Float[Array, "K K"], overlaps: OrderParameters) -> OrderParameters:
    """Return Q and R for the student weights `rotation` · J. The `params` are unchanged."""
    return overlaps._replace(
        Q=_multiply_both_sides(rotation, overlaps.Q, rotation), R=_multiply_leading_axis(rotation, overlaps.R)
    )
