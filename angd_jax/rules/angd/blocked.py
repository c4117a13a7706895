"""ANGD on a block of examples: its rank-one updates, rearranged into matrix products.

Let v_t be the output's gradient at update t, γ_t = Π_{s<t} 1/(1 − ρ_s/N) and u_t = P_t v_t/γ_t. Woodbury's
formula gives the inverse Fisher estimate as P_t = γ_t (P₀ − Σ_{s<t} β_s u_s u_sᵀ), with scalar weights β_s.
The inputs are known in advance, so the sequential part (recursion.py) needs only each u_t's overlaps with
them, and P is read and written once per block.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ...numerics.device_profile import get_device_profile
from ...numerics.linalg import matmul
from ...numerics.tiled import TiledSymmetric
from ..base import Block, UpdateAfter
from ..state import State, Update
from .estimate import FisherEstimate
from .recursion import UpdateParameters, run_recursion
from .windup_protection import ExponentialForgetting


def choose_block_size(k: int, n: int) -> int:
    """Return how many ANGD updates to apply together as one block, for `k` units in `n` dimensions.

    Larger blocks read the inverse Fisher estimate P less often. But their sequential part costs more, and the
    factor by which forgetting inflates P within a block must stay near 1.
    """
    preferred_size = (
        128 if k * n >= 2000 or get_device_profile().min_block_size >= 128 else 64 if k * n >= 600 else 32
    )
    return min(preferred_size, _compute_windup_check_interval(n))


def _compute_windup_check_interval(n: int) -> int:
    """Return the number of updates between checks of the inverse Fisher estimate, in `n` dimensions.

    The checks detect wind-up: its growth in directions that the data do not excite. Every block size divides
    the interval, so they fall on the same updates on any device.
    """
    return next((size for size in (128, 64, 32) if size <= n // 3), max(1, n // 3))


def learn_block(state: State, block: Block, rho: Array) -> tuple[Update, UpdateAfter]:
    """Apply ANGD to all the examples in `block`.

    The rank-one updates of the inverse Fisher estimate P are rearranged into matrix products.

    Args:
        state: The student, whose `memory` is a `FisherEstimate`.
        block: The examples. If it has `spare_inputs`, those update P, and `inputs` update only J.
        rho: The estimate's rate, as a scalar or with one entry per update.

    Returns:
        The update for the whole block, which holds the new estimate, and a function that returns the change
        in the weights after the first `count` updates.
    """
    k, n = state.weights.shape
    input_streams = [block.inputs] if block.spare_inputs is None else [block.inputs, block.spare_inputs]
    inputs = jnp.concatenate(input_streams, axis=1).reshape(-1, n)
    inverse = state.memory.inverse
    guard = state.memory.guard
    fisher_rates = jnp.broadcast_to(rho / n, block.active.shape).astype(inputs.dtype)
    forgetting = ExponentialForgetting.from_rates(jnp.where(block.active, fisher_rates, 0))
    is_clipping_enabled = jnp.broadcast_to(guard.is_clipping_enabled, block.active.shape)
    if not block.stationary:
        guard, is_clipping_enabled = guard.detect_input_outliers(input_streams[-1][:, 0] ** 2, forgetting)

    images = _compute_input_images(inverse, inputs)
    fields = matmul(inputs, state.weights.T).T
    step_sizes = jnp.where(block.active, block.etas / n, 0)
    parameters = UpdateParameters(
        block.targets, step_sizes, fisher_rates, forgetting.partial_growths, is_clipping_enabled
    )
    result = run_recursion(state.network, parameters, _compute_image_overlaps(images, inputs), fields)
    # The columns are the P₀v_t, on which `result` holds coefficients. There is one array per row of tiles.
    gradient_images = [
        jnp.asarray(
            sum(image * result.slopes[None, :, unit] for unit, image in enumerate(_split_by_unit(tile_row)))
        )
        for tile_row in images
    ]

    def compute_update_after(count: Int[Array, ""]) -> Update:
        parts = [matmul(rows, result.weight_changes[count - 1, :, None]) for rows in gradient_images]
        return Update(jnp.concatenate(parts).reshape(k, n))

    update_count = block.active.sum()
    factor_coefficients = jnp.where(block.active[:, None], result.factors, 0)
    factors = [matmul(rows, factor_coefficients.T) for rows in gradient_images]
    gradient_powers = (inputs**2).mean(1) * (result.slopes**2).mean(1)
    gradient_powers = gradient_powers.reshape(-1, len(input_streams))[:, -1]
    is_check_allowed = (state.steps + update_count) % _compute_windup_check_interval(n) == 0
    memory = FisherEstimate(inverse, guard).apply_downdate(
        factors, gradient_powers, forgetting, is_check_allowed
    )
    block_update = compute_update_after(jnp.array(len(result.weight_changes)))
    return block_update._replace(memory=memory), compute_update_after


def _compute_input_images(inverse: TiledSymmetric, inputs: Float[Array, "inputs N"]) -> list[list[Array]]:
    """Return P₀ (e_a ⊗ ξ) for every unit a and every input ξ, where e_a is a standard basis vector.

    P₀ = `inverse` is the inverse Fisher estimate at the start of a block of updates, stored in tiles.

    Entry [i][j] comes from tile (i, j) of P₀, and has the shape (rows of the tile, units of tile j, inputs).
    """
    n = inputs.shape[1]
    tile_sizes = inverse.tile_sizes

    def compute_tile_image(i: int, j: int) -> Float[Array, "rows units inputs"]:
        """Return tile (i, j) of P₀ times each input, separately for the columns of each unit."""
        if i <= j:
            product = _multiply_without_merging(inverse.get_tile(i, j).reshape(-1, n), inputs.T)
            return product.reshape(tile_sizes[i], -1, len(inputs))
        unit_rows = jnp.split(inverse.get_tile(j, i), tile_sizes[j] // n)
        products = [_multiply_without_merging(inputs, rows) for rows in unit_rows]
        # Without the barrier, XLA would fold the transpose into the product, whose kernel is half as fast.
        return jnp.stack([product.T for product in lax.optimization_barrier(products)], 1)

    tile_indices = range(len(tile_sizes))
    return [[compute_tile_image(i, j) for j in tile_indices] for i in tile_indices]


def _multiply_without_merging(
    left: Float[Array, "rows inner"], right: Float[Array, "inner columns"]
) -> Float[Array, "rows columns"]:
    """Return `left @ right`, as a product that XLA cannot merge with another.

    On an accelerator, XLA merges products that share an operand, which copies their other operands.
    """
    return matmul(
        *(lax.optimization_barrier((left, right)) if get_device_profile().merges_products else (left, right))
    )


def _split_by_unit(tile_row: list[Array]) -> list[Array]:
    """Split arrays of shape (rows, units, inputs) into one flat list with a (rows, inputs) array per unit."""
    return [image[:, unit] for image in tile_row for unit in range(image.shape[1])]


def _compute_image_overlaps(
    images: list[list[Array]], inputs: Float[Array, "inputs N"]
) -> Float[Array, "K inputs K inputs"]:
    """Return the symmetric array (e_a ⊗ ξ_s)ᵀ P₀ (e_b ⊗ ξ_t), indexed by [a, s, b, t].

    ξ_s is input s, and e_a is the standard basis vector of unit a. `images` holds the products of the inverse
    Fisher estimate P₀ with each e_b ⊗ ξ_t, from `_compute_input_images`.
    """
    input_count, n = inputs.shape

    def compute_tile(image: Array) -> Array:
        """Contract a tile's `image` with every input, giving (row units·inputs, column units·inputs)."""
        unit_images = image.reshape(-1, n, image.shape[1] * input_count)
        return jnp.concatenate([_multiply_without_merging(inputs, rows) for rows in unit_images])

    upper_tiles = tuple(tuple(map(compute_tile, tile_row[i:])) for i, tile_row in enumerate(images))
    matrix = TiledSymmetric(upper_tiles).to_dense()
    return matrix.reshape(-1, input_count, len(matrix) // input_count, input_count)
