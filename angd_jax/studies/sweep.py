"""`sweep`, which computes learning curves over a grid of settings and returns them as a Dataset."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float
lazy import xarray

from .. import checks, memory
from ..executor.chunks import create_progress_bar
from ..executor.members import group_by_structure
from ..executor.placement import run_as_small_job
from ..io import datasets
from ..io.settings import describe_settings, encode_values, format_settings
from ..rules.base import AbstractRule, validate_rule
from ..schedules import evaluation
from ..simulation.options import Options
from ..simulation.simulate import warn_of_failures
from ..tasks.base import AbstractTask, Observables
from ..theory.equations import Equations
from ..theory.solve_many import solve_many

type _GroupResult = tuple[list[int], Observables]
"""The flat indices of grid points that were computed together, and their curves along a leading axis."""


@run_as_small_job
def sweep(
    task: AbstractTask,
    rule: AbstractRule,
    alphas: checks.Numbers,
    *,
    over: Mapping[str, Any],
    n: int | None = None,
    key: Array | None = None,
    runs: int = 1,
    start: str = "overlaps",
    method: str = "auto",
    dtype: DTypeLike = jnp.float64,
    progress: bool | None = None,
) -> xarray.Dataset:
    """Solve the theory at every combination of the values in `over`, or simulate if `key` and `n` are given.

    Each grid point gets the runs that `simulate` would give it with the same `key`. A curve that diverges is
    NaN from then on and has `ok` false, and a `RuntimeWarning` is issued.

    Args:
        task: The task, which supplies the values of its fields that are not swept.
        rule: The rule, likewise.
        alphas: The times α at which to record the curves.
        over: Maps fields of the rule, the task or its inputs to a list of values, or to {label: value}. It
            may also have the keys "task", "rule" and "n".
        n: The input dimension N of the simulations, unless `over` has "n".
        key: The random key of the simulations.
        runs: The number of simulated runs at each grid point.
        start: How the simulated weights are initialised, as in `simulate`.
        method: The simulation method, as in `simulate`.
        dtype: The precision of the simulations.
        progress: Whether to show a progress bar. By default, only in a terminal or a notebook.

    Returns:
        A Dataset with `eps_g`, `Q`, `R`, `head`, `ok` and `settings`. Each entry of `over` is a dimension,
        followed by `run` (in simulations) and `alpha`. Tasks with fewer units than others are padded with
        NaN.

    Raises:
        ValueError: If `over` names an unknown field or has an invalid value, or if simulation arguments are
            given without both `key` and `n`.

    Examples:
        >>> data = aj.sweep(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 5, 10], over={"eta": [0.5, 1]})
        >>> data.eps_g.dims, data.eps_g.shape
        (('eta', 'alpha'), (2, 3))
    """
    grid = _SweepGrid.from_mapping(over)
    has_n = n is not None or "n" in over
    is_simulation = key is not None or has_n
    if is_simulation and (key is None or not has_n):
        raise ValueError(
            "sweep needs both key and n to simulate, or neither to solve the theory; "
            f"{'key' if key is None else 'n'} is missing"
        )
    if not is_simulation:
        if (runs, start, method, dtype) != (1, "overlaps", "auto", np.float64):
            raise ValueError("runs, start, method and dtype apply only to simulations, which need key and n")
        checks.require_x64("sweep")
    times = checks.as_times("alphas", alphas)
    checks.require_type("task", task, AbstractTask, "Committee.from_angle(1.0)")
    task = task.validate()
    rule = validate_rule(rule)
    curve_count = np.prod(grid.shape, dtype=float) * checks.as_count("runs", runs)
    element_count = curve_count * len(times) * task.observable_count
    memory.check_available_memory(
        3 * 8 * element_count, "the results of this sweep", "sweep fewer values, runs or times"
    )
    # If no schedule is swept, all grid points share the same functions of α, so trace those once.
    schedule_paths = (path for module in (task, rule) for path in evaluation.find_schedules(module))
    if not any(path.endswith(tuple(over)) for path in schedule_paths):
        canonical_dtype = jax.dtypes.canonicalize_dtype(dtype)
        task = evaluation.trace_functions(task, times, canonical_dtype)
        rule = evaluation.trace_functions(rule, times, canonical_dtype)

    points = grid.create_points(_GridPoint(task, rule, n))
    attributes = describe_settings(task=task, rule=rule)
    if is_simulation:
        n_values = [checks.as_count("n", point.n, minimum=2) for point in points]
        options_by_n = {
            size: Options.from_arguments(alphas, size, key, runs, start, method, dtype, False)
            for size in set(n_values)
        }
        results = _simulate_points(points, [options_by_n[size] for size in n_values], progress)
        descriptions_by_n = {size: options_by_n[size].describe_options() for size in options_by_n}
        option_descriptions = [descriptions_by_n[size] for size in n_values]
        attributes |= option_descriptions[0]
    else:
        option_descriptions = [{}] * len(points)
        results = _solve_points(points, times, progress)

    curves = Observables(*(_assemble_observable(results, name, grid.shape) for name in datasets.DIMENSIONS))
    ok = ~np.isnan(np.asarray(curves.eps_g)).any(-1)
    warn_of_failures(ok, "members")
    attributes = _remove_swept_attributes(attributes, over)
    leading_dimensions = (*over, "run") if is_simulation else (*over,)
    times = np.atleast_1d(np.asarray(alphas, float))
    encoded_settings, floor = _encode_points(points, option_descriptions, attributes, times)
    data = datasets.create_dataset(times, curves, ok, attributes, leading_dimensions, floor)
    data["settings"] = (tuple(over), np.array(encoded_settings, object).reshape(grid.shape))
    return datasets.assign_labels(data, grid.labels)


class _GridPoint(NamedTuple):
    """One combination of a sweep's settings. The field names are also keys that `sweep`'s `over` accepts."""

    task: AbstractTask
    rule: AbstractRule
    n: Any


class _SweepGrid(NamedTuple):
    """The grid of settings of a `sweep`: the labels and the values along each swept dimension, by name."""

    labels: dict[str, Any]
    values: dict[str, list[Any]]

    @classmethod
    def from_mapping(cls, over: Any) -> Self:
        """Validate `sweep`'s argument `over`, and return its grid."""
        if not isinstance(over, Mapping) or not over:
            raise ValueError(
                f'over must map fields to lists of values, such as {{"eta": [0.1, 1]}}; got {over!r}'
            )
        labels = {}
        values = {}
        for name, entries in over.items():
            labels[name], values[name] = _parse_dimension(name, entries)
        return cls(labels, {name: [_convert_value(name, x) for x in values[name]] for name in values})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.values.values()))

    def create_points(self, base: _GridPoint) -> list[_GridPoint]:
        """Return `base` with each combination of the swept values applied, in row-major order."""
        cache: dict[Any, Any] = {}

        def replace_cached(module: Any, changes: dict[str, Any]) -> Any:
            """Return `module` with `changes`. Most points share a task or a rule, which is validated once."""
            cache_key = (id(module), *map(id, changes.values()))
            if cache_key not in cache:
                cache[cache_key] = checks.replace(module, **changes)
            return cache[cache_key]

        return [
            _apply_changes(base, dict(zip(self.values, combination, strict=True)), replace_cached)
            for combination in itertools.product(*self.values.values())
        ]


def _parse_dimension(name: str, entries: Any) -> tuple[Any, list[Any]]:
    """Return the labels and the values of `over[name]`.

    The labels are the keys of a mapping, the values themselves if they are scalars, or otherwise indices.
    """
    if name in datasets.DIMENSIONS:
        raise ValueError(
            f'over cannot name {name}, which is a variable of the result; use "task": {{label: task}}'
        )
    is_collection = isinstance(entries, Mapping | Sequence) or getattr(entries, "ndim", 0) > 0
    if not is_collection or isinstance(entries, str) or not len(entries):
        raise ValueError(f"over[{name!r}] must be a non-empty list of values, got {entries!r}")
    if isinstance(entries, Mapping):
        labels = list(entries)
        if len(set(map(str, labels))) < len(labels):
            raise ValueError(f"over[{name!r}] has labels that are equal as text: {labels}")
        return labels, list(entries.values())
    values = list(entries if isinstance(entries, Sequence) else np.asarray(entries))
    are_scalars = all(np.isscalar(value) or getattr(value, "shape", None) == () for value in values)
    return (np.array(values) if are_scalars else np.arange(len(entries))), values


def _convert_value(name: str, value: Any) -> Any:
    """Convert a NumPy scalar to a Python one, and `batch` to an int, as static fields require."""
    value = value.item() if isinstance(value, np.generic) else value
    return checks.as_count(name, value) if name == "batch" else value


def _apply_changes(
    base: _GridPoint, changes: dict[str, Any], replace_module: Callable[[Any, dict[str, Any]], Any]
) -> _GridPoint:
    """Return `base` with one combination of swept values.

    Args:
        changes: One value for each key of `over`. It is emptied. A name that several modules have goes to
            the first of the rule, the task and its inputs.
        replace_module: Returns a validated copy of a module with some fields replaced.
    """
    task, rule, n = (changes.pop(name, value) for name, value in base._asdict().items())
    checks.require_type('each of over["task"]', task, AbstractTask, "Committee.from_angle(1.0)")
    checks.require_type('each of over["rule"]', rule, AbstractRule, "SGD(1.0)")
    inputs = changes.get("inputs", task.inputs)
    field_names = [
        [field.name for field in dataclasses.fields(module)] for module in (rule, task, task.inputs)
    ]
    rule_changes, task_changes, input_changes = (
        {name: changes.pop(name) for name in names if name in changes} for names in field_names
    )
    if changes:
        valid_names = ", ".join([*itertools.chain(*field_names), *_GridPoint._fields])
        raise ValueError(f"over names {next(iter(changes))!r}, but the valid names are {valid_names}")
    if input_changes:
        task_changes["inputs"] = replace_module(inputs, input_changes)
    return _GridPoint(replace_module(task, task_changes), replace_module(rule, rule_changes), n)


def _solve_points(
    points: list[_GridPoint], alphas: Float[Array, " times"], progress: bool | None
) -> list[_GroupResult]:
    """Solve the theory at each grid point of a sweep, in groups with the same pytree structure.

    Return, for each group, its indices in `points` and its curves with the leading axes (points, times).
    """
    equations = [Equations.from_task_and_rule(task, rule, alphas) for task, rule, _ in points]
    solves_per_process = -(-len(points) // jax.process_count())
    with create_progress_bar(progress, solves_per_process, " solves") as bar:
        return [
            (group, solve_many([equations[i] for i in group], bar.update))
            for group in group_by_structure(equations)
        ]


def _simulate_points(
    points: list[_GridPoint], options: list[Options], progress: bool | None
) -> list[_GroupResult]:
    """Simulate each grid point of a sweep with its `options`, in groups with the same structure and method.

    Return, for each group, its indices in `points` and its curves with the leading axes (points, runs,
    times).
    """
    experiments = []
    for index, (task, rule, _) in enumerate(points):
        previous_experiment = experiments[-1] if index and options[index] is options[index - 1] else None
        experiments.append(options[index].create_experiment(task, rule, previous_experiment))
    groups = group_by_structure(
        [
            (experiment, options[index].select_method(experiment))
            for index, experiment in enumerate(experiments)
        ]
    )
    drivers = [options[group[0]].create_driver([experiments[i] for i in group]) for group in groups]
    with create_progress_bar(progress, sum(driver.update_count for driver in drivers), " updates") as bar:
        group_curves = [driver.run(bar).observables for driver in drivers]
    # A driver returns the runs of all its points along one axis, which is split into (points, runs).
    return [
        (group, jax.tree.map(lambda array: array.reshape(-1, options[0].runs, *array.shape[1:]), curves))
        for group, curves in zip(groups, group_curves, strict=True)
    ]


def _assemble_observable(results: list[_GroupResult], name: str, grid_shape: tuple[int, ...]) -> Any:
    """Return the observable `name` over the whole grid, padded with NaN for networks with fewer units.

    `results` pairs flat grid indices with their stacked curves. The result's leading axes are `grid_shape`.
    """
    arrays = [getattr(curves, name) for _, curves in results]
    padded_shape = np.array([array.shape[1:] for array in arrays]).max(0)
    combined = np.full((np.prod(grid_shape), *padded_shape), np.nan, arrays[0].dtype)
    for (group, _), array in zip(results, arrays, strict=True):
        combined[(group, *map(slice, array.shape[1:]))] = array
    return combined.reshape(*grid_shape, *padded_shape)


def _remove_swept_attributes(attributes: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Return `attributes` without those that describe a swept field, such as "rule_eta" for "eta"."""
    prefixes = tuple(f"{owner}{name}_" for name in over for owner in ("", "rule_", "task_", "task_inputs_"))
    return {name: value for name, value in attributes.items() if not f"{name}_".startswith(prefixes)}


def _encode_points(
    points: list[_GridPoint],
    option_descriptions: list[dict[str, Any]],
    attributes: dict[str, Any],
    times: Float[np.ndarray, " times"],
) -> tuple[list[str], float]:
    """Return the settings of each grid point as JSON, and the largest rounding floor of ε_g among them.

    A task or a rule that several points share is encoded once.

    Args:
        option_descriptions: Each point's simulation options, which are empty for the theory.
        attributes: The Dataset's attributes, which all points share.
    """
    tasks = {id(point.task): point.task for point in points}
    rules = {id(point.rule): point.rule for point in points}
    floors = {
        task_id: evaluation.trace_functions(task, times).compute_largest_floor(times[-1])
        for task_id, task in tasks.items()
    }
    encoded = {
        task_id: encode_values(describe_settings(task=task), attributes) for task_id, task in tasks.items()
    }
    encoded |= {
        rule_id: encode_values(describe_settings(rule=rule), attributes) for rule_id, rule in rules.items()
    }
    encoded_settings = [
        format_settings(encoded[id(task)] | encoded[id(rule)] | encode_values(description), floors[id(task)])
        for (task, rule, _), description in zip(points, option_descriptions, strict=True)
    ]
    return encoded_settings, max(floors.values())
