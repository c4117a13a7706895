"""The sequential part of a block of ANGD updates, which depends on the inputs only through their overlaps.

The symbols are those of blocked.py. A vector x of length KN is held in *reduced form*, as a (K + 1, inputs)
array. Entry [a, t] with a < K is the overlap of unit a's part of x with input t, and the last row holds the
coefficients of x on the vectors P₀v_t. For the student, those coefficients describe its change since the
start of the block.

Each update has one or two inputs. The first updates J, and the last updates P. The recursion has the
structure of a Cholesky factorisation, and its three variants are named after that algorithm's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ...models.base import CommitteeModel
from ...numerics.device_profile import get_device_profile
from ...numerics.linalg import library_matmul, matmul, sum_along_axis
from .estimate import compute_prior_weight, compute_step_clipping_factor

# The preferred number of updates in a panel, which is also the number that are unrolled.
_PANEL_SIZE = 16

type _RecursionCarry = tuple[Array, Array]
type _IndexedParameters = tuple[Array, UpdateParameters]


class UpdateParameters(NamedTuple):
    """The target and the rates of each ANGD update in a block. Within a scan, the first axis is absent."""

    targets: Float[Array, "*updates 1"]
    step_sizes: Float[Array, "*updates"]
    """η/N, or zero for padding."""
    fisher_rates: Float[Array, "*updates"]
    """ρ/N."""
    growths: Float[Array, "*updates"]
    """γ_t, the factor by which forgetting has inflated P since the start of the block."""
    is_clipping_enabled: Bool[Array, "*updates"]


class RecursionResult(NamedTuple):
    """The result of a block of ANGD updates. `factors` and `weight_changes` are coefficients on the P₀v_t.

    P₀ is the inverse Fisher estimate at the start of the block, and v_t is the output's gradient for input t.
    """

    slopes: Float[Array, "inputs K"]
    """The output's derivatives in the fields, which give the gradient v_t = slopes_t ⊗ ξ_t."""
    factors: Float[Array, "updates inputs"]
    """√β_t u_t."""
    weight_changes: Float[Array, "updates inputs"]
    """The total change in J after each update."""


def run_recursion(
    network: CommitteeModel,
    parameters: UpdateParameters,
    overlaps: Float[Array, "K inputs K inputs"],
    fields: Float[Array, "K inputs"],
) -> RecursionResult:
    """Run the sequential part of a block of ANGD updates, with the variant that is fastest on the device.

    It needs only the overlaps of the inputs ξ_t under P₀, the inverse Fisher estimate at the start of the
    block. It returns each input's slopes, and the changes in J and P as coefficients on the vectors P₀v_t,
    where v_t is the output's gradient. e_a is the standard basis vector of unit a.

    Args:
        network: The student's activation and head.
        parameters: Each update's target and rates.
        overlaps: (e_a ⊗ ξ_s)ᵀ P₀ (e_b ⊗ ξ_t), indexed by [a, s, b, t].
        fields: The student's fields J ξ_t at the start of the block.
    """
    run_variant = _run_by_panels if get_device_profile().unrolls_updates else _run_left_looking
    return run_variant(network, parameters, overlaps, _append_zero_coefficients(fields))


def _run_left_looking(
    network: CommitteeModel,
    parameters: UpdateParameters,
    overlaps: Float[Array, "K inputs K inputs"],
    student: Float[Array, "K+1 inputs"],
) -> RecursionResult:
    """Implement `run_recursion`, a block of ANGD updates, with the least arithmetic.

    Each preconditioned gradient is corrected for all earlier rank-one updates of the inverse Fisher estimate
    only when it is needed. `student` holds the student's fields on each input, then a row of zeros.
    """
    update_count = len(parameters.step_sizes)
    input_count = student.shape[1]
    inputs_per_update = input_count // update_count

    def scan_update(carry: _RecursionCarry, indexed: _IndexedParameters) -> tuple[_RecursionCarry, tuple]:
        """Apply one update to (rank-one factors so far, student), and output its slopes and J's change."""
        factors, student = carry
        index, parameters = indexed
        input_slice = _InputSlice(index * inputs_per_update, inputs_per_update)
        slopes, factor, student = _apply_update(
            network,
            parameters,
            input_slice,
            student,
            lambda slopes: input_slice.compute_downdated_images(overlaps, slopes, factors),
        )
        return (lax.dynamic_update_index_in_dim(factors, factor, index, 0), student), (slopes, student[-1])

    initial_factors = jnp.zeros((update_count, *student.shape), student.dtype)
    (factors, _), (slopes, weight_changes) = lax.scan(
        scan_update, (initial_factors, student), (jnp.arange(update_count), parameters)
    )
    return RecursionResult(slopes.reshape(input_count, -1), factors[:, -1], weight_changes)


def _run_by_panels(
    network: CommitteeModel,
    parameters: UpdateParameters,
    overlaps: Float[Array, "K inputs K inputs"],
    student: Float[Array, "K+1 inputs"],
) -> RecursionResult:
    """Run a block of ANGD updates in panels of about `_PANEL_SIZE`, with the fewest kernel launches.

    Return each input's slopes, and the changes in J and in the inverse Fisher estimate P, whose earlier
    rank-one updates are read once per panel. `overlaps[a, s, b, t]` is (e_a ⊗ ξ_s)ᵀ P (e_b ⊗ ξ_t) at the
    start of the block, for unit a and input ξ_s. `student` holds the fields J ξ_t, then a row of zeros.
    """
    update_count = len(parameters.step_sizes)
    input_count = student.shape[1]
    divisors = (size for size in range(1, update_count + 1) if update_count % size == 0)
    panel_size = min(divisors, key=lambda size: abs(math.log(size / _PANEL_SIZE)))
    inputs_per_panel = input_count // update_count * panel_size

    def scan_panel(carry: _RecursionCarry, indexed: _IndexedParameters) -> tuple[_RecursionCarry, tuple]:
        """Apply one panel (a group of consecutive updates) to (rank-one factors so far, student).

        The outputs are the panel's slopes, and the total change in J after each of its updates.
        """
        factors, student = carry
        index, parameters = indexed
        input_slice = _InputSlice(index * inputs_per_panel, inputs_per_panel)
        panel_overlaps = input_slice.slice_columns(input_slice.slice_rows(overlaps))
        factor_overlaps = input_slice.get_overlaps(factors).reshape(update_count, -1)
        panel_overlaps -= matmul(factor_overlaps.T, factor_overlaps).reshape(panel_overlaps.shape)
        panel_student = _append_zero_coefficients(input_slice.get_overlaps(student))
        result = _run_right_looking(network, parameters, panel_overlaps, panel_student)

        # Convert the coefficients on the panel's vectors to the block's reduced form.
        images = input_slice.compute_downdated_images(overlaps, result.slopes, factors)
        images = images.reshape(inputs_per_panel, -1)
        vectors = matmul(jnp.vstack([result.factors, result.weight_changes]), images)
        panel_factors, weight_changes = vectors.reshape(2, panel_size, -1, input_count)
        factors = lax.dynamic_update_slice_in_dim(factors, panel_factors, index * panel_size, 0)
        students = student[None] + weight_changes
        return (factors, students[-1]), (result.slopes, students[:, -1])

    initial_factors = jnp.zeros((update_count, *student.shape), student.dtype)
    panels = jax.tree.map(lambda leaf: leaf.reshape(-1, panel_size, *leaf.shape[1:]), parameters)
    (factors, _), (slopes, weight_changes) = lax.scan(
        scan_panel, (initial_factors, student), (jnp.arange(update_count // panel_size), panels)
    )
    return RecursionResult(
        slopes.reshape(input_count, -1), factors[:, -1], weight_changes.reshape(update_count, input_count)
    )


def _run_right_looking(
    network: CommitteeModel,
    parameters: UpdateParameters,
    overlaps: Float[Array, "K inputs K inputs"],
    student: Float[Array, "K+1 inputs"],
) -> RecursionResult:
    """Implement `run_recursion` for a few ANGD updates, by downdating all the `overlaps` after each.

    That is elementwise, so XLA fuses the unrolled updates. `student` holds the student's fields on each
    input, then a row of zeros.
    """
    update_count = len(parameters.step_sizes)
    input_count = student.shape[1]
    inputs_per_update = input_count // update_count

    def scan_update(carry: _RecursionCarry, indexed: _IndexedParameters) -> tuple[_RecursionCarry, tuple]:
        """Apply one update to the student, and subtract its rank-one term from all the overlaps.

        The outputs are its slopes, and the coefficients of its factor and of the total change in J.
        """
        input_images, student = carry
        index, parameters = indexed
        input_slice = _InputSlice(index * inputs_per_update, inputs_per_update)
        slopes, factor, student = _apply_update(
            network,
            parameters,
            input_slice,
            student,
            lambda slopes: input_slice.combine_images(input_slice.slice_rows(input_images), slopes),
        )
        input_images -= factor[:-1, :, None, None] * factor[None, None]
        return (input_images, student), (slopes, factor[-1], student[-1])

    initial_carry = (_append_zero_coefficients(overlaps), student)
    _, (slopes, factors, weight_changes) = lax.scan(
        scan_update, initial_carry, (jnp.arange(update_count), parameters), unroll=_PANEL_SIZE
    )
    return RecursionResult(slopes.reshape(input_count, -1), factors, weight_changes)


class _InputSlice(NamedTuple):
    """The `width` consecutive inputs ξ_t, from the traced index `start`, in a block of ANGD updates.

    P is the inverse Fisher estimate, P₀ its value at the start of the block, and v_t the output's gradient. A
    vector of length KN is in *reduced form* as a (K + 1, inputs) array: each unit's overlaps with the inputs,
    then a row of coefficients on the P₀v_t. An image is a product with P, and e_a is the basis vector of unit
    a.
    """

    start: Int[Array, ""]
    width: int

    def slice_rows(self, matrix: Float[Array, "K inputs rows inputs"]) -> Float[Array, "K width rows inputs"]:
        """Return the entries of `matrix` for these inputs along axis 1."""
        return lax.dynamic_slice_in_dim(matrix, self.start, self.width, 1)

    def slice_columns(self, array: Float[Array, "*batch inputs"]) -> Float[Array, "*batch width"]:
        """Return the entries of `array` for these inputs along the last axis."""
        return lax.dynamic_slice_in_dim(array, self.start, self.width, -1)

    def get_overlaps(self, vectors: Float[Array, "*batch rows inputs"]) -> Float[Array, "*batch K width"]:
        """Return the overlaps of `vectors`, which are in reduced form, with these inputs."""
        return self.slice_columns(vectors)[..., :-1, :]

    def combine_images(
        self, input_images: Float[Array, "K width rows inputs"], slopes: Float[Array, "width K"]
    ) -> Float[Array, "width rows inputs"]:
        """Return P v_t = Σ_a slopes_ta P (e_a ⊗ ξ_t) for each of these inputs, in reduced form.

        `input_images` holds the P (e_a ⊗ ξ_t). Their coefficients omit the terms in P₀, which sum to P₀v_t,
        so the coefficient on that vector is set to 1.
        """
        _, _, row_count, input_count = input_images.shape
        is_own_input = jnp.arange(input_count)[None] == self.start + jnp.arange(self.width)[:, None]
        is_own_coefficient = is_own_input[:, None] & (jnp.arange(row_count) == row_count - 1)[None, :, None]
        return jnp.where(is_own_coefficient, 1, sum(input_images * slopes.T[:, :, None, None]))

    def compute_downdated_images(
        self,
        overlaps: Float[Array, "K inputs K inputs"],
        slopes: Float[Array, "width K"],
        factors: Float[Array, "updates K+1 inputs"],
    ) -> Float[Array, "width K+1 inputs"]:
        """Return (P₀ − Σ_s f_s f_sᵀ) v_t for each of these inputs, in reduced form.

        The f_s are the rows of `factors`, which are zero for the updates that have not run yet.
        """
        images = self.combine_images(_append_zero_coefficients(self.slice_rows(overlaps)), slopes)
        projections = sum_along_axis(self.get_overlaps(factors) * slopes.T[None], 1).T
        correction = library_matmul(projections, factors.reshape(len(factors), -1))
        return images - correction.reshape(images.shape)


def _apply_update(
    network: CommitteeModel,
    parameters: UpdateParameters,
    input_slice: _InputSlice,
    student: Float[Array, "rows inputs"],
    compute_images: Callable[[Array], Array],
) -> tuple[Float[Array, "width K"], Float[Array, "rows inputs"], Float[Array, "rows inputs"]]:
    """Apply one ANGD update, and return its slopes, its factor f = √β u, and the student after it.

    The inverse Fisher estimate P, divided by its growth γ through forgetting, decreases by f fᵀ. v is the
    output's gradient. A vector in reduced form holds each unit's overlaps with the inputs, then a row of
    coefficients on the preconditioned gradients.

    Args:
        network: The student's activation and head.
        parameters: This update's target and rates.
        input_slice: This update's one or two inputs.
        student: J before the update, in reduced form.
        compute_images: Maps the slopes to u = P v/γ for each of the inputs, in reduced form.
    """
    target, step_size, fisher_rate, growth, is_clipping_enabled = parameters
    errors, slopes = network.backpropagate(input_slice.get_overlaps(student).T, target)
    u = compute_images(slopes)
    squared_norms = growth * jnp.stack(  # vᵀP v
        [sum_along_axis(input_slice.get_overlaps(image)[:, i] * slopes[i], 0) for i, image in enumerate(u)]
    )
    factor = u[-1] * jnp.sqrt(
        growth
        / (squared_norms[-1] + compute_prior_weight(squared_norms[-1], fisher_rate, is_clipping_enabled))
    )
    clipping_factor = compute_step_clipping_factor(step_size * squared_norms[0], is_clipping_enabled)
    return slopes, factor, student - step_size * clipping_factor * growth * errors[0, 0] * u[0]


def _append_zero_coefficients(overlaps: Float[Array, "*batch K inputs"]) -> Float[Array, "*batch K+1 inputs"]:
    """Return `overlaps` with a last row of zeros, in which the recursion accumulates coefficients."""
    return jnp.pad(overlaps, [(0, 0)] * (overlaps.ndim - 2) + [(0, 1), (0, 0)])
