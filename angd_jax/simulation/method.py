"""The interface of a simulation method, which is a representation of a run."""

import abc
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..tasks.base import Snapshot
from .experiment import Experiment
from .updates import UpdateRange


class PackedSnapshot(eqx.Module):
    """A `Snapshot` as one table (…, K, columns), because XLA's loops pay for each array that they carry.

    The columns are the parallel components, the orthogonal Gram matrix, and then each leaf of the `params`,
    padded to K rows. A vector with an entry for each unit is thus one column.
    """

    table: Any
    params_structure: Any = eqx.field(static=True)
    params_shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Pack `snapshot`, whose arrays may share leading axes, and may be NumPy's."""
        parallel, gram, params = snapshot
        xp = np if isinstance(parallel, np.ndarray) else jnp
        *leading, k, _ = parallel.shape
        leaves, structure = jax.tree.flatten(params)

        def pack_leaf(leaf: Any) -> Any:
            flat = leaf.reshape(*leading, -1)
            if padding := -flat.shape[-1] % k:
                flat = xp.pad(flat, [(0, 0)] * len(leading) + [(0, padding)])
            return flat.reshape(*leading, k, -1)

        table = xp.concatenate([parallel, gram, *map(pack_leaf, leaves)], -1)
        return cls(table, structure, tuple(leaf.shape[len(leading) :] for leaf in leaves))

    def replace_table(self, table: Any) -> Self:
        """Return a snapshot of the same structure, whose `table` may have other leading axes."""
        return type(self)(table, self.params_structure, self.params_shapes)

    def unpack(self) -> Snapshot:
        """Return the `Snapshot` that `table` stores, with the same leading axes."""
        *leading, k, end = self.table.shape
        leaves = []
        for shape in reversed(self.params_shapes):
            size = math.prod(shape)
            start = end + (-size // k)
            leaves.insert(
                0, self.table[..., start:end].reshape(*leading, -1)[..., :size].reshape(*leading, *shape)
            )
            end = start
        params = jax.tree.unflatten(self.params_structure, leaves)
        return Snapshot(self.table[..., : end - k], self.table[..., end - k : end], params)


class AbstractMethod(eqx.Module):
    """How a run in `n` dimensions is started, measured, and advanced `block_size` updates at a time."""

    name: eqx.AbstractClassVar[str]
    n: int = eqx.field(static=True)
    block_size: int = eqx.field(static=True)
    random_start: bool = eqx.field(static=True)
    has_drift: bool = eqx.field(static=True, default=False)
    records_bands: bool = eqx.field(static=True, default=False)
    code_digest: str = eqx.field(static=True, default="")
    """The digest of a user's code, if it is known, so that no program compiled from other code is reused."""

    @abc.abstractmethod
    def start_run(self, experiment: Experiment, key: Array) -> Any:
        """Return the run before its first update."""

    @abc.abstractmethod
    def take_snapshot(self, experiment: Experiment, run: Any) -> Snapshot:
        """Return the student's components in the teacher's span, and the Gram matrix of the remainder."""

    @abc.abstractmethod
    def measure_details(self, experiment: Experiment, run: Any, alpha: Array) -> dict[str, Array]:
        """Return those `Observables` at the time `alpha` that a `Snapshot` does not determine, by name."""

    @abc.abstractmethod
    def advance_run(
        self, experiment: Experiment, run: Any, keys: Array, updates: UpdateRange
    ) -> tuple[Any, Callable[[Array], Any]]:
        """Apply one block of `updates`, each with its column of the `keys` (3, updates).

        Returns:
            The run after them, and a function that gives the run after the first so many, for measuring only.
        """

    @abc.abstractmethod
    def estimate_run_size(self, experiment: Experiment) -> int:
        """Return the approximate peak number of array entries that one run needs."""
