"""Serialisation of runs to checkpoint entries.

The entry names are fixed here, so that attributes can be renamed without changing the file format.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ...numerics.tiled import TiledSymmetric
from ...rules.angd.estimate import FisherEstimate
from ...rules.state import State
from ...tasks.base import Snapshot
from ..engine import RunResult, RunState
from ..explicit import ExplicitRun
from ..method import PackedSnapshot
from ..reduced import ReducedRun

type Entries = Mapping[str, np.ndarray]

# For each type, {entry name: attribute path}. User-defined pytrees are stored by their key paths.
_ATTRIBUTES_BY_ENTRY_NAME: dict[type, dict[str, str]] = {
    RunResult: {
        "eps_g": "observables.eps_g",
        "Q": "observables.Q",
        "R": "observables.R",
        "head": "observables.head",
        "band_overlaps": "observables.band_overlaps",
        "student": "student",
        "teacher": "teacher",
    },
    RunState: {"run": "run", "recorded": "recorded", "details": "details"},
    ExplicitRun: {"student": "student", "teacher": "teacher.weights", "basis": "teacher.basis"},
    ReducedRun: {"student": "student", "residual": "residual"},
    Snapshot: {"along": "parallel_components", "across": "orthogonal_gram", "head": "params"},
    State: {
        "weights": "weights",
        "head": "network.params",
        "activation": "network.activation",
        "steps": "steps",
        "seed": "seed",
        "memory": "memory",
        "weights_residual": "residual.weights",
        "head_residual": "residual.head",
    },
    FisherEstimate: {
        "inverse": "inverse",
        "power": "guard.mean_eigenvalue",
        "scale": "guard.eigenvalue_scale",
        "growth": "guard.growth_since_check",
        "guarded": "guard.windup_detected",
        "input_power": "guard.input_power",
        "surprised": "guard.outlier_detected",
    },
}
# Entries that older files lack. They keep the value that they have at the start of the run.
_OPTIONAL_STATE_SUFFIXES = ("run/teacher", "/input_power", "/surprised", "/seed")
# Measurements that older files lack. They are loaded as NaN.
_OPTIONAL_MEASUREMENT_SUFFIXES = ("/band_overlaps", "/details/eps_g")


class Progress(NamedTuple):
    """The results of the `finished` runs, and the state of the `running` ones after `step` updates."""

    finished: RunResult | None = None
    running: RunState | None = None
    step: int = 0


def serialize_progress(progress: Progress) -> dict[str, np.ndarray]:
    """Return the arrays of `progress`, by entry name."""
    entries = {"step": np.asarray(progress.step)}
    _map_named_arrays(entries.setdefault, "finished", progress.finished)
    _map_named_arrays(entries.setdefault, "running", progress.running)
    return entries


def get_progress_counts(entries: Entries) -> tuple[int, int, int]:
    """Return (finished runs, updates of the running runs, running runs), which orders saves by progress."""
    finished_count = len(entries.get("finished/eps_g", ()))
    running_count = len(entries.get("running/recorded/along", ()))
    return finished_count, int(entries["step"]), running_count


def deserialize_progress(entries: Entries, create_template: Callable[[int, int], Progress]) -> Progress:
    """Invert `serialize_progress`.

    Args:
        entries: The arrays of a checkpoint, by entry name.
        create_template: Given the numbers of finished and running runs, returns a `Progress` with their
            values before any update. It supplies the pytree structure and the expected shapes.

    Raises:
        KeyError: If an entry is missing, or its shape differs from that in the template.
    """

    def read_entry(name: str, initial: np.ndarray) -> np.ndarray:
        if name not in entries and name.endswith(_OPTIONAL_MEASUREMENT_SUFFIXES):
            return np.full_like(initial, np.nan)
        value = entries.get(name, initial if name.endswith(_OPTIONAL_STATE_SUFFIXES) else None)
        if value is None or value.shape != initial.shape:
            raise KeyError(name)
        return value

    finished_count, step, running_count = get_progress_counts(entries)
    if not finished_count and not running_count:
        return Progress()
    template = create_template(finished_count, running_count)
    finished = _map_named_arrays(read_entry, "finished", template.finished)
    running = _map_named_arrays(read_entry, "running", template.running)
    return Progress(finished, running, step)


def _map_named_arrays(function: Callable[[str, np.ndarray], np.ndarray], name: str, tree: Any) -> Any:
    """Return `tree` with each array replaced by `function(entry name, array)`, under the prefix `name`."""
    if eqx.is_array(tree):
        return function(name, tree)
    # Packing and tiling are performance optimisations, and not part of the file format.
    if isinstance(tree, PackedSnapshot):
        return PackedSnapshot.from_snapshot(_map_named_arrays(function, name, tree.unpack()))
    if isinstance(tree, TiledSymmetric):
        return TiledSymmetric.from_dense(function(name, tree.to_dense()), tree.tile_sizes)
    if type(tree) in _ATTRIBUTES_BY_ENTRY_NAME:
        for entry_name, attribute in _ATTRIBUTES_BY_ENTRY_NAME[type(tree)].items():
            get_subtree = attrgetter(attribute)
            if jax.tree.leaves(subtree := get_subtree(tree)):
                subtree = _map_named_arrays(function, f"{name}/{entry_name}", subtree)
                tree = eqx.tree_at(get_subtree, tree, subtree)
        return tree

    def map_subtree(path: Any, subtree: Any) -> Any:
        entry_name = jax.tree_util.keystr(path, simple=True, separator="/")
        return _map_named_arrays(function, f"{name}/{entry_name}", subtree)

    return jax.tree.map_with_path(map_subtree, tree, is_leaf=lambda x: type(x) in _ATTRIBUTES_BY_ENTRY_NAME)
