"""Order parameters: the few numbers that determine a student's error, and its dynamics as N → ∞."""

import math
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from .checks import get_namespace


class Coordinates(Protocol):
    """What the solver needs of a task's order parameters, in whichever form the task integrates them.

    Their table has a row for each number, and a column for each band (a set of input dimensions with equal
    variance).
    """

    def to_table(self) -> Float[Array, "coordinates bands"]:
        """Return the numbers with one column for each band."""
        ...

    def replace_from_table(self, table: Float[Array, "coordinates bands"]) -> Self:
        """Invert `to_table`. Only the structure of `self` matters, and the number of bands may differ."""
        ...

    def sum_bands(self) -> Self:
        """Return the coordinates with all bands added into one."""
        ...


class Overlaps(NamedTuple):
    """The order parameters as a rule sees them, summed over any bands, or their rates of change.

    Attributes:
        Q: JΣJᵀ, of shape (K, K).
        R: JΣBᵀ, of shape (K, M).
        head: The student's `params`, which for a committee are its head (K,).

    Examples:
        >>> aj.Overlaps(np.eye(2), np.zeros((2, 1)), np.ones(2)).R.shape
        (2, 1)
    """

    Q: Float[Array, "K K"]
    R: Float[Array, "K M"]
    head: PyTree


class OrderParameters(NamedTuple):
    """The Gram matrices of the weight vectors within each band of the inputs, and the model's `params`.

    A band is a set of input dimensions with equal variance.

    White inputs are one band. The sum over the bands gives Q = JΣJᵀ and R = JΣBᵀ.
    """

    Q: Float[Array, "K K bands"]
    R: Float[Array, "K M bands"]
    params: PyTree

    @classmethod
    def from_overlaps(cls, Q: Array, R: Array, params: PyTree) -> Self:
        """Return the order parameters for `Q` and `R`, which are one band if they have no band axis."""
        return cls(Q.reshape(*Q.shape[:2], -1), R.reshape(*R.shape[:2], -1), params)

    @property
    def overlaps(self) -> Overlaps:
        """The sums over the bands."""
        return Overlaps(self.Q.sum(-1), self.R.sum(-1), self.params)

    def sum_bands(self) -> Self:
        """Return the order parameters with all bands added into one."""
        return type(self)(self.Q.sum(-1, keepdims=True), self.R.sum(-1, keepdims=True), self.params)

    def to_table(self) -> Float[Array, "coordinates bands"]:
        """Return the entries of Q, R and `params` as rows, with one column for each band.

        `params` belong to no band, so they are in the first column, and zero in the others.
        """
        band_count = self.Q.shape[-1]
        xp = get_namespace(*jax.tree.leaves(self))
        params = [
            xp.pad(x.reshape(-1, 1), ((0, 0), (0, band_count - 1))) for x in jax.tree.leaves(self.params)
        ]
        return xp.concatenate([self.Q.reshape(-1, band_count), self.R.reshape(-1, band_count), *params])

    def replace_from_table(self, table: Float[Array, "coordinates bands"]) -> Self:
        """Return the order parameters in `table`, whose rows are the entries of Q, R and `params`.

        It inverts `to_table`. Only the structure of `self` matters, and the number of bands may differ.
        """
        leaves, structure = jax.tree.flatten(self.params)
        shapes = [self.Q.shape[:2], self.R.shape[:2], *(leaf.shape for leaf in leaves)]
        parts = get_namespace(table).split(table, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
        Q, R, *params = (part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True))
        return type(self)(Q, R, jax.tree.unflatten(structure, [x.sum(-1) for x in params]))


def assemble_gram_matrix(Q: Array, R: Array, T: Array) -> Array:
    """Return C = [[Q, R], [Rᵀ, T]] along the first two axes. Any later axis, as of bands, is kept."""
    return jnp.concatenate([jnp.concatenate([Q, R], 1), jnp.concatenate([R.swapaxes(0, 1), T], 1)])
