"""The fingerprint of a job, which a checkpoint must match for a call of `simulate` to resume from it."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ... import checks
from ...executor.placement import clear_user_mesh
from ...io.settings import contains_callable, describe_settings, iterate_nested_fields
from ...io.stored_types import is_stored_type
from ...numerics.program_digest import compute_program_digest
from ...numerics.sampling import use_partitionable_threefry
from ...schedules.evaluation import evaluate_at_times
from ...schedules.function import Function
from ..experiment import Experiment
from ..method import AbstractMethod
from . import trials

_FUNCTION_VALUE_COUNT = 4097


class JobFingerprint(NamedTuple):
    """The settings of a simulation, and a description of what its user-defined code computes."""

    settings: dict[str, np.ndarray]
    code: dict[str, np.ndarray]
    """The result of `_describe_code`. It is empty if the job has no user-defined classes or functions."""
    defaults: dict[str, np.ndarray]
    """The values to assume for settings that a file lacks, because they were added after it was written."""
    user_code_names: set[str]
    """The names of the settings whose value is only the name of a user-defined class or function."""
    describe_series_code: Callable[[], dict[str, Any]] | None
    """Returns `code` with panel quadrature disabled. None if the task cannot use panel quadrature."""

    @classmethod
    def from_experiment(
        cls, experiment: Experiment, method: AbstractMethod, alphas: np.ndarray, options: dict[str, Any]
    ) -> Self:
        """Return the fingerprint of a job that records the times `alphas`, with `simulate`'s `options`."""
        fields = [
            *iterate_nested_fields("task", experiment.task),
            *iterate_nested_fields("rule", experiment.rule),
        ]
        end = alphas[-1]
        functions = {name: value for name, value, _ in fields if isinstance(value, Function)}
        settings = describe_settings(task=experiment.task, rule=experiment.rule) | options
        for name, function in functions.items():
            times = np.linspace(0, end, _FUNCTION_VALUE_COUNT, dtype=function.dtype)
            settings[name] = evaluate_at_times(function, times)
        settings |= {"alphas": alphas, "hosts": jax.process_count()}
        user_code_names = {name for name, value, _ in fields if _is_user_code(value)}
        has_user_code = user_code_names or functions
        code = _describe_code(experiment, method, list(functions.values()), end) if has_user_code else {}
        defaults = describe_settings(**{name: default for name, _, default in fields})
        series_experiment = trials.disable_panels(experiment)
        return cls(
            _convert_values_to_numpy(settings),
            _convert_values_to_numpy(code),
            _convert_values_to_numpy(defaults),
            user_code_names,
            series_experiment and functools.partial(_describe_code, series_experiment, method, [], end),
        )

    def to_entries(self) -> dict[str, np.ndarray]:
        """Return the checkpoint's entries "settings/<name>" and "code/<name>"."""
        sections = {"settings": self.settings, "code": self.code}
        return {f"{section}/{name}": x for section, values in sections.items() for name, x in values.items()}

    def find_differences(self, entries: Mapping[str, np.ndarray]) -> list[str]:
        """Return the names of the settings in which a checkpoint's `entries` differ from this job."""
        stored_settings, stored_code = (
            {name.removeprefix(prefix): entries[name] for name in entries if name.startswith(prefix)}
            for prefix in ("settings/", "code/")
        )
        # User-defined code is compared by name only if the file does not describe it, as in version 1.
        names = [
            name
            for name in self.settings | stored_settings
            if not (stored_code and name in self.user_code_names)
        ]
        differences = [
            name
            for name in names
            if not _are_entries_equal(
                stored_settings.get(name, self.defaults.get(name)), self.settings.get(name)
            )
        ]
        if differences or self._matches_code(stored_code, is_version_1=str(entries["version"]) == "1"):
            return differences
        return ["what the code of the rule, its rate, the activation or the inputs computes"]

    def _matches_code(self, stored_code: dict[str, np.ndarray], is_version_1: bool) -> bool:
        """Return True if `stored_code` describes code that computes the same as this job's."""
        if not stored_code or not self.code:
            return is_version_1 or stored_code.keys() == self.code.keys()
        # The digest is exact, but changes with the software versions. Trial results are always comparable.
        if _are_entries_equal(stored_code.get("software"), self.code["software"]):
            return _are_entries_equal(stored_code.get("digest"), self.code["digest"])
        if trials.are_results_equal(stored_code, self.code):
            return True
        # Files without probes were written without panel quadrature, so repeat the trial without it.
        if "probes" in stored_code or not self.describe_series_code:
            return False
        series_code = _convert_values_to_numpy(self.describe_series_code())
        is_equal = trials.are_results_equal(stored_code, series_code)
        if is_equal:
            checks.warn_caller(
                "the checkpoint's runs began with a less accurate quadrature of this activation, and its "
                "stored results retain that error. Pass another checkpoint path to recompute them."
            )
        return is_equal


def _convert_values_to_numpy(values: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in values.items()}


def _is_user_code(value: Any) -> bool:
    """Return True for a module of a user-defined class, and for any other value that contains a callable."""
    if isinstance(value, eqx.Module):
        return not is_stored_type(type(value))
    return contains_callable(value)


def _describe_code(
    experiment: Experiment, method: AbstractMethod, functions: list[Function], end: float
) -> dict[str, Any]:
    """Return the trial results for a run to α = `end`, a digest of their program, and the software's hash."""
    arrays, static = eqx.partition(experiment, eqx.is_array)
    update_count = round(end * method.n)

    def run_trials(arrays: Any) -> dict[str, Array]:
        return trials.run_trials(eqx.combine(arrays, static), method, update_count)

    with use_partitionable_threefry(), clear_user_mesh():
        program = jax.jit(run_trials).trace(arrays)
        results = program.lower().compile()(arrays)
        digest = compute_program_digest(program, jax.tree.leaves(functions))
    if functions:
        results["function_means"] = np.concatenate([trials.average_function(x, end) for x in functions])
    return {"software": _software(), "digest": digest, **results}


@functools.cache
def _software() -> str:
    """Return a hash of all that a program's digest depends on apart from the job.

    That is this package's source, the versions of JAX and Equinox, the backend and the x64 mode.
    """
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    versions = jax.__version__, eqx.__version__, jax.default_backend(), jax.dtypes.canonicalize_dtype(int)
    return hashlib.sha256(source + repr(versions).encode()).hexdigest()


def _are_entries_equal(stored: np.ndarray | None, expected: np.ndarray | None) -> bool:
    """Return True if both entries exist and are equal, up to rounding for floats."""
    if stored is None or expected is None or stored.shape != expected.shape:
        return False
    if stored.dtype.kind == expected.dtype.kind == "f":
        # Another machine may round the same formula differently.
        tolerance = 4 * max(np.finfo(x.dtype).eps for x in (stored, expected))
        return np.allclose(stored, expected, rtol=float(tolerance), atol=0, equal_nan=True)
    return np.array_equal(stored, expected)
