"""Migration of checkpoint entries from each format version to the next."""

import re

import numpy as np

from ...numerics.tiled import TiledSymmetric


def _migrate_from_version_1(entries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert version 1 entries to version 2.

    Version 1 names entries by their pytree paths, packs several arrays as the columns of one, and stores
    ANGD's inverse Fisher estimate in tiles.
    """
    migrated = {}
    tiles_by_name = {}
    for name, value in entries.items():
        name = re.sub("^finished/observables/", "finished/", re.sub("^in_flight/", "running/", name))
        name = re.sub("^(finished|running/run)/state/", r"\1/student/", name)
        if match := re.fullmatch(r"(.*/inverse)/tiles/(\d+)/(\d+)", name):
            tiles_by_name.setdefault(match[1], {})[int(match[2]), int(match[3])] = value
        elif name in ("finished/student/residual", "running/run/student/residual"):
            prefix = name.removesuffix("/residual")
            migrated[f"{prefix}/weights_residual"] = value[..., :-1]
            migrated[f"{prefix}/head_residual"] = value[..., -1]
        elif name == "running/snapshots":
            migrated |= _split_snapshot_columns("running/recorded", value)
        elif name == "running/run":
            migrated |= _split_snapshot_columns("running/run/student", value[:, 0])
            migrated |= _split_snapshot_columns("running/run/residual", value[:, 1])
        else:
            migrated[name] = value
    for name, tiles in tiles_by_name.items():
        row_count = max(tiles)[0] + 1
        rows = tuple(tuple(tiles[i, j] for j in range(row_count - i)) for i in range(row_count))
        migrated[name] = TiledSymmetric(rows).to_dense()
    return migrated


def _split_snapshot_columns(prefix: str, packed: np.ndarray) -> dict[str, np.ndarray]:
    """Return the entries of a snapshot whose K rows are packed as [along | across (K) | head (1)]."""
    parallel, orthogonal, head = np.split(packed, [-packed.shape[-2] - 1, -1], -1)
    return {f"{prefix}/along": parallel, f"{prefix}/across": orthogonal, f"{prefix}/head": head[..., 0]}


def _migrate_from_version_2(entries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert version 2 entries to version 3.

    With an input covariance, version 2 stores a running ANGD state in the original input coordinates, and
    version 3 in whitened coordinates.
    """
    covariance = entries.get("settings/task_inputs_covariance")
    prefix = "running/run/student"
    if covariance is None or str(entries["settings/rule"]) != "ANGD" or f"{prefix}/weights" not in entries:
        return entries
    factor = np.linalg.cholesky(np.diag(covariance) if covariance.ndim == 1 else covariance)
    block_factor = np.kron(np.eye(entries[f"{prefix}/head"].shape[1]), factor)
    mean_variance = (factor**2).sum(1).mean()
    migrated = dict(entries)
    for name in (f"{prefix}/weights", f"{prefix}/weights_residual"):
        migrated[name] = entries[name] @ factor
    migrated[f"{prefix}/memory/inverse"] = block_factor.T @ entries[f"{prefix}/memory/inverse"] @ block_factor
    for name in (f"{prefix}/memory/power", f"{prefix}/memory/scale"):
        migrated[name] = entries[name] / mean_variance
    return migrated


def _migrate_from_version_3(entries: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert version 3 entries to version 4, in which reduced runs on white inputs have a band axis."""
    parallel = entries.get("running/run/student/along")
    if parallel is None or parallel.ndim == 4:
        return entries
    return entries | {name: x[:, None] for name, x in entries.items() if name.startswith("running/run/")}


MIGRATIONS = {1: _migrate_from_version_1, 2: _migrate_from_version_2, 3: _migrate_from_version_3}
"""For each old format version, the function that converts its entries to the next version."""
