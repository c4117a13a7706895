"""A large symmetric matrix of which only the upper triangle of tiles is stored and updated."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .linalg import matmul, symmetrise


class TiledSymmetric(NamedTuple):
    """A symmetric matrix P whose rows and columns are both partitioned into segments of `tile_sizes`.

    Each pair of segments defines a block, or tile. Only the tiles on and above the diagonal are stored.
    """

    tiles: tuple[tuple[Array, ...], ...]
    """`tiles[i][j]` is the block in segment i of the rows and segment i + j of the columns."""

    @classmethod
    def create_identity(cls, tile_sizes: Sequence[int], dtype: Any) -> Self:
        """Return the identity matrix of size sum(`tile_sizes`)."""

        def create_tile(i: int, j: int) -> Array:
            if i == j:
                return jnp.eye(tile_sizes[i], dtype=dtype)
            return jnp.zeros((tile_sizes[i], tile_sizes[j]), dtype)

        count = len(tile_sizes)
        return cls(tuple(tuple(create_tile(i, j) for j in range(i, count)) for i in range(count)))

    @classmethod
    def from_dense(cls, matrix: Any, tile_sizes: Sequence[int]) -> Self:
        """Return the upper tiles of a JAX or NumPy `matrix` of shape (..., size, size)."""
        slices = [slice(*bounds) for bounds in itertools.pairwise(np.cumsum([0, *tile_sizes]))]
        return cls(
            tuple(
                tuple(matrix[..., rows, columns] for columns in slices[i:]) for i, rows in enumerate(slices)
            )
        )

    @property
    def tile_sizes(self) -> list[int]:
        """The sizes of the diagonal tiles."""
        return [row[0].shape[-1] for row in self.tiles]

    def get_tile(self, i: int, j: int) -> Array:
        """Return the block in row segment `i` and column segment `j`, on either side of the diagonal."""
        return self.tiles[i][j - i] if i <= j else self.tiles[j][i - j].mT

    def to_dense(self) -> Any:
        """Return the full matrix (..., size, size), as a NumPy array if the tiles are NumPy arrays."""
        indices = range(len(self.tiles))
        xp = np if isinstance(self.tiles[0][0], np.ndarray) else jnp
        return xp.block([[self.get_tile(i, j) for j in indices] for i in indices])

    def diagonal(self) -> Float[Array, " size"]:
        """Return the diagonal of P, as `Array.diagonal` does."""
        return jnp.concatenate([row[0].diagonal() for row in self.tiles])

    def split(self, array: Array, axis: int = 0) -> list[Array]:
        """Split `array` along `axis` into segments of `tile_sizes`."""
        return jnp.split(array, np.cumsum(self.tile_sizes[:-1], dtype=int), axis)

    def multiply_transposed(self, rows: Float[Array, "rows size"]) -> Float[Array, "size rows"]:
        """Return P `rows`ᵀ."""
        # Without the barriers XLA would fuse a transpose into a product, whose kernel is then half as fast.
        segments = lax.optimization_barrier(self.split(rows, 1))

        def multiply_tile_row(i: int) -> Array:
            """Return segment `i` of the rows of P `rows`ᵀ, using the stored tiles and their transposes."""
            pairs = zip(self.tiles[i], segments[i:], strict=True)
            upper_sum = sum(matmul(tile, segment.T) for tile, segment in pairs)
            lower_terms = [matmul(segments[j], self.get_tile(j, i)) for j in range(i)]
            return jnp.asarray(upper_sum + sum(x.T for x in lax.optimization_barrier(lower_terms)))

        return jnp.concatenate([multiply_tile_row(i) for i in range(len(segments))])

    def symmetrize_diagonal_tiles(self) -> Self:
        """Return (P + Pᵀ)/2. Rounding can make only the diagonal tiles asymmetric."""
        return type(self)(tuple((symmetrise(diagonal), *others) for diagonal, *others in self.tiles))

    def scale_and_shift(self, factors: Float[Array, " size"], shift: Float[Array, " size"]) -> Self:
        """Return diag(`factors`) P diag(`factors`) + diag(`shift`)."""
        segments = self.split(factors)

        def update_tile_row(i: int) -> tuple[Array, ...]:
            pairs = zip(self.tiles[i], segments[i:], strict=True)
            diagonal, *others = (tile * jnp.outer(segments[i], right) for tile, right in pairs)
            return diagonal + jnp.diag(self.split(shift)[i]), *others

        return type(self)(tuple(map(update_tile_row, range(len(segments)))))

    def downdate(self, factors: Sequence[Float[Array, "_ rank"]], scale: Array | float) -> Self:
        """Return `scale`·(P − F Fᵀ), where `factors` are the rows of F in segments of `tile_sizes`."""

        def update_tile_row(i: int) -> tuple[Array, ...]:
            pairs = zip(self.tiles[i], factors[i:], strict=True)
            return tuple(scale * (tile - matmul(factors[i], right.T)) for tile, right in pairs)

        return type(self)(tuple(update_tile_row(i) for i in range(len(self.tiles))))
