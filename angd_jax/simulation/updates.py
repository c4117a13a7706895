"""The division of a sequence of updates into blocks, in `simulate` and in `train`."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..rules.base import AbstractRule, Block
from ..schedules.evaluation import evaluate_at_times, find_schedules


class UpdateRange(NamedTuple):
    """Consecutive updates, padded to a fixed length. Update t, counted from 0, is at α = t/N."""

    indices: Int[Array, " updates"]
    is_active: Bool[Array, " updates"]
    """False for the padding."""
    alphas: Float[Array, " updates"]
    etas: Float[Array, " updates"]
    schedule_values: dict[str, Array]
    """The values of the rule's other schedules."""

    @classmethod
    def from_bounds(
        cls, rule: AbstractRule, first: Array, end: Array, block_size: int, length: int, n: int, dtype: Any
    ) -> Self:
        """Return the updates from `first` to `end`, or to an earlier multiple of `block_size`.

        Blocks thus have the same boundaries wherever a call began. The arrays are padded to `length`.
        """
        indices = first + jnp.arange(length)
        end = jnp.minimum(end, first - first % block_size + block_size)
        is_active = indices < end
        # XLA would multiply by 1/n, which could round an update to the wrong side of a step in a schedule.
        divisors = lax.optimization_barrier(jnp.full(length, float(n), dtype))
        alphas = jnp.minimum(indices, end - 1).astype(dtype) / divisors
        values = {
            name: evaluate_at_times(x, alphas) for name, x in find_schedules(rule).items() if name != "eta"
        }
        return cls(
            indices, is_active, alphas, jnp.where(is_active, evaluate_at_times(rule.eta, alphas), 0), values
        )

    @property
    def active_count(self) -> Int[Array, ""]:
        """The number of updates, without the padding."""
        return self.is_active.sum()

    def create_block(self, inputs: Array, targets: Array, **options: Any) -> Block:
        """Return the `Block` of these updates, with their examples."""
        return Block(inputs, targets, self.etas, self.is_active, values=self.schedule_values, **options)
