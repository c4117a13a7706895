"""Pytrees with one row for each member of a job, and functions mapped over those rows on a device mesh."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..numerics.sampling import unwrap_keys, wrap_keys

MEMBER_AXIS = "members"

# Smaller leaves are stacked even if all members share them, so that one program serves any sweep.
_MAX_STACKED_SHARED_SIZE = 4096


class MemberBatch(NamedTuple):
    """Pytrees of one structure, stored as two complementary pytrees with None in the other's leaves.

    There is one pytree for each member of a job, which is one independent run or solve.
    """

    shared: Any
    """The leaves that all members have in common."""
    stacked: Any
    """The other leaves, with a leading axis over the members."""

    @classmethod
    def from_pytrees(cls, trees: Sequence[Any], mesh: Mesh) -> Self:
        """Stack `trees` on the host, and put their shared leaves on `mesh`."""

        def stack_unless_shared(*leaves: Any) -> np.ndarray | None:
            """Stack the members' versions of one leaf, or return None if one copy can serve them all."""
            first = leaves[0]
            if not eqx.is_array(first) or len(leaves) == 1:
                return None
            if first.size > _MAX_STACKED_SHARED_SIZE and all(leaf is first for leaf in leaves):
                return None
            return np.stack([np.asarray(leaf) for leaf in leaves])

        stacked = jax.tree.map(stack_unless_shared, *trees)
        shared = jax.tree.map(lambda leaf, stack: leaf if stack is None else None, trees[0], stacked)
        # If `shared` stayed on another device, every call would transfer it.
        return cls(replicate_on_mesh(shared, mesh), stacked)

    def select(self, indices: np.ndarray, mesh: Mesh) -> Self:
        """Return the batch of the members at `indices`, sharded over `mesh`."""
        return self._replace(
            stacked=shard_leading_axis(jax.tree.map(lambda x: x[indices], self.stacked), mesh)
        )


def map_members(
    function: Callable[..., Any], mesh: Mesh, batch: MemberBatch, *per_member: Any, use_vmap: bool
) -> Any:
    """Return `function(tree, *rows)` for each member's pytree in `batch` and its rows of `per_member`.

    Each device of `mesh` takes its share of the members, under `vmap` if `use_vmap`, or else sequentially.

    A member is one independent run or solve. The results are stacked along a leading axis of members.
    """

    def call_for_member(member: tuple[Any, ...]) -> Any:
        leaves, *rows = member
        return function(eqx.combine(batch.shared, leaves), *rows)

    def map_on_device(members: tuple[Any, ...]) -> Any:
        """Call `function` for each row of `members`, which is one device's share, and stack the results."""
        if count_rows(members) == 1:
            return jax.tree.map(lambda x: x[None], call_for_member(jax.tree.map(lambda x: x[0], members)))
        return jax.vmap(call_for_member)(members) if use_vmap else lax.map(call_for_member, members)

    if mesh.size > 1:
        spec = PartitionSpec(MEMBER_AXIS)
        map_on_device = jax.shard_map(
            map_on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
    return map_on_device((batch.stacked, *per_member))


def group_by_structure(trees: Sequence[Any]) -> list[list[int]]:
    """Return the indices of `trees`, in groups with equal structure, shapes and static values.

    The pytrees of one group can be stacked, and share one compiled program.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, tree in enumerate(trees):
        leaves, structure = jax.tree.flatten(tree)
        signature = tuple(leaf.shape if eqx.is_array(leaf) else leaf for leaf in leaves)
        groups.setdefault((structure, signature), []).append(index)
    return list(groups.values())


def shard_leading_axis(tree: Any, mesh: Mesh) -> Any:
    """Return `tree` with the first axis of each leaf split over the devices of `mesh`."""
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec(MEMBER_AXIS)))


def replicate_on_mesh(tree: Any, mesh: Mesh) -> Any:
    """Return `tree` with its arrays available to every device of `mesh`."""
    arrays, static = eqx.partition(tree, eqx.is_array)
    if mesh.size == 1:
        return eqx.combine(jax.device_put(arrays, NamedSharding(mesh, PartitionSpec())), static)
    # A function under `shard_map` may close over only uncommitted arrays, which each call then copies.
    return eqx.combine(wrap_keys(jax.device_put(jax.device_get(unwrap_keys(arrays)))), static)


def count_rows(tree: Any) -> int:
    """Return the length of the leaves' first axis, or 0 for None."""
    return 0 if tree is None else len(jax.tree.leaves(tree)[0])


def pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return `rows` with the last row repeated until there are `row_count`."""
    return rows[np.minimum(np.arange(row_count), len(rows) - 1)]


def concatenate_rows(trees: Sequence[Any], row_count: int | None = None) -> Any:
    """Concatenate pytrees along their first axis as NumPy arrays, and drop padding beyond `row_count`."""
    joined = trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
    return jax.tree.map(lambda x: np.asarray(x)[:row_count], joined)
