"""Evaluation and validation of the schedules in the fields of rules, tasks and inputs.

Nested fields are addressed by dotted paths, such as "inputs.a".
"""

import dataclasses
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import checks
from ..checks import AbstractValidated, Condition, Numbers, Real
from ..checks.field_types import FieldType, get_field_types
from ..checks.modules import mark_as_valid
from .function import Function
from .schedule import AbstractSchedule, Schedule

Varying = Real | Callable[[Array], Any]
"""A number or a vector, or a function of α that returns one."""

_NUMERIC_TYPES = FieldType.REAL | FieldType.INTEGER | FieldType.ARRAY


class AbstractVarying(AbstractValidated):
    """A module whose numeric fields may be schedules.

    Its methods are called on the result of `evaluate_schedules`, in which these fields are plain arrays.
    """

    @property
    def varying_fields(self) -> list[str]:
        """The names of the fields that are annotated as numeric.

        A callable in any other field is not treated as a function of α, except a `Schedule` in a field that
        is annotated `Any` or `object`.
        """
        types = get_field_types(type(self))
        return [
            field.name
            for field in dataclasses.fields(self)
            if types[field.name] & _NUMERIC_TYPES
            or (FieldType.ANY in types[field.name] and isinstance(getattr(self, field.name), Schedule))
        ]

    def list_conditions(self, times: Numbers = None) -> Iterator[Condition]:
        """Yield the `conditions` at each minimum and maximum of a schedule, among its knots and `times`.

        A condition is a pair (is_satisfied, error message) that validates the module's fields.
        """
        for alpha, module in iterate_extremes(self, times):
            suffix = "" if alpha is None else f" (with its schedules at α = {alpha})"
            try:
                yield from ((is_satisfied, message + suffix) for is_satisfied, message in module.conditions())
            except ValueError as error:
                hint = f"{suffix}. A Schedule's values have one row for each knot" if suffix else ""
                raise ValueError(f"{error}{hint}") from None


def to_array_or_function(name: str, value: Any) -> Any:
    """Return a callable unchanged, and convert anything else to an array. `name` is for error messages."""
    return value if callable(value) else checks.as_array(name, value)


def find_schedules(module: Any) -> dict[str, Any]:
    """Return the schedules and functions of α in `module` and its submodules, by dotted path."""
    schedules = {}
    for field in dataclasses.fields(module):
        value = getattr(module, field.name)
        if isinstance(value, AbstractVarying):
            schedules |= {f"{field.name}.{path}": x for path, x in find_schedules(value).items()}
        elif callable(value) and field.name in getattr(module, "varying_fields", ()):
            schedules[field.name] = value
    return schedules


def replace_nested_fields[Module: eqx.Module](module: Module, values: dict[str, Any]) -> Module:
    """Return an unvalidated copy of `module` with the new `values`, whose keys are dotted paths."""
    for path, value in values.items():
        name, _, subpath = path.partition(".")
        field_value = replace_nested_fields(getattr(module, name), {subpath: value}) if subpath else value
        module = checks.replace_without_validation(module, {name: field_value})
    return module


def evaluate_at_time(parameter: Varying, alpha: Array) -> Array:
    """Return the value of `parameter`, which is a constant or a function of α, at the time `alpha`."""
    return jnp.asarray(parameter(alpha) if callable(parameter) else parameter)


@jax.jit
def evaluate_at_times(parameter: Varying, alphas: Numbers) -> Array:
    """Return the values of `parameter` at the times `alphas`, stacked along the first axis."""
    return jax.vmap(lambda alpha: evaluate_at_time(parameter, alpha))(alphas)


def evaluate_schedules[Module: eqx.Module](module: Module, alpha: Numbers) -> Module:
    """Return `module` with each schedule replaced by its value at the time `alpha`."""
    values = {path: evaluate_at_time(schedule, alpha) for path, schedule in find_schedules(module).items()}
    return replace_nested_fields(module, values)


def compute_largest_values(module: Any, end: Numbers) -> dict[str, Array]:
    """Return the largest magnitudes of each schedule in `module` up to α = `end`, by dotted field path."""
    return {path: compute_largest_value(schedule, end) for path, schedule in find_schedules(module).items()}


@jax.jit
def compute_largest_value(schedule: AbstractSchedule, end: Numbers) -> Array:
    """Return the largest magnitude of each entry of `schedule`, up to α = `end`."""
    times = jnp.minimum(jnp.append(schedule.get_sample_times(end), end), end)
    return jax.lax.stop_gradient(jnp.abs(evaluate_at_times(schedule, times)).max(0))


def map_over_times[Result](
    module: Any, alphas: Array, function: Callable[..., Result], *arrays: Any, chunk_size: int | None = None
) -> Result:
    """Return `function(evaluate_schedules(module, alpha), *rows)` for each time, stacked.

    Args:
        module: A rule, a task or inputs.
        alphas: The times.
        function: The function to map.
        *arrays: Pytrees of arrays with one row for each time.
        chunk_size: The number of times to vectorise over, which bounds the memory. None means all.
    """

    def apply_at_time(row: tuple[Any, ...]) -> Result:
        alpha, *arguments = row
        return function(evaluate_schedules(module, alpha), *arguments)

    rows = alphas, *arrays
    if chunk_size is None:
        return jax.vmap(apply_at_time)(rows)
    return jax.lax.map(apply_at_time, rows, batch_size=chunk_size)


def iterate_extremes(module: Any, times: Numbers = None) -> Iterator[tuple[Any, Any]]:
    """Yield (α, `module` evaluated at α) for the minimum and the maximum of each schedule.

    These are the values at which to validate a task or rule. The search covers the knots and `times`. A
    module without schedules yields (None, `module`). If it has a function of α and `times` is None, only
    α = 0 is yielded, or nothing if the function raises there.
    """
    schedules = find_schedules(module)
    if not schedules:
        yield None, module
        return
    knots = [checks.to_numpy_if_concrete(x.alphas) for x in schedules.values() if isinstance(x, Schedule)]
    has_function = len(knots) < len(schedules)
    if times is None and has_function:
        try:
            initial_values = {
                path: checks.to_numpy_if_concrete(jnp.asarray(x(0.0), float)) for path, x in schedules.items()
            }
            module = replace_nested_fields(module, initial_values)
        except Exception:  # `trace_functions` reports the error later, with the name of the field.
            return
        yield 0, module
        return
    time_arrays = knots + ([] if times is None else [times])
    times = checks.get_namespace(*time_arrays).concatenate(time_arrays)
    # The values of a single Schedule at its own knots need no evaluation.
    is_single_schedule = len(knots) == len(schedules) == 1
    sampled_values = {
        path: checks.to_numpy_if_concrete(
            x.values if is_single_schedule and len(times) == len(x.values) else evaluate_at_times(x, times)
        )
        for path, x in schedules.items()
    }
    xp = checks.get_namespace(times, *sampled_values.values())
    for values in sampled_values.values():
        for find_extremum in (xp.argmin, xp.argmax):
            index = find_extremum(values) // (values.size // len(values))
            alpha = xp.asarray(times)[index]
            values_at_alpha = {path: xp.asarray(x)[index] for path, x in sampled_values.items()}
            yield alpha, replace_nested_fields(module, values_at_alpha)


def trace_functions[Module: eqx.Module](module: Module, alphas: Numbers, dtype: Any = np.float64) -> Module:
    """Return `module` with each user-defined function of α converted to a `Function` of that `dtype`.

    A `Function` is a traced JAX program whose closed-over arrays are pytree leaves. If there is such a
    function, the module's fields are validated from α = 0 to the last of `alphas`.
    """
    functions = {
        path: Function.from_callable(path.rpartition(".")[2], given, dtype)
        for path, given in find_schedules(module).items()
        if not (isinstance(given, AbstractSchedule) and given.has_known_features)
    }
    if functions:
        module = replace_nested_fields(module, functions)
        for condition in iterate_conditions_until(module, alphas):
            checks.require(condition)
        mark_as_valid(module)
    return module


def collect_sample_times(module: Any, alphas: Numbers) -> Any:
    """Return the times at which to validate `module`: `alphas`, and dense samples up to the last of them.

    Return None if it has no user-defined function of α, since a `Schedule` is validated at its knots.
    """
    function = next((x for x in find_schedules(module).values() if isinstance(x, Function)), None)
    alphas = checks.to_numpy_if_concrete(alphas)
    return function and checks.get_namespace(alphas).append(alphas, function.get_sample_times(alphas[-1]))


def iterate_conditions_until(module: Any, alphas: Numbers) -> Iterator[Condition]:
    """Yield (is_satisfied, error message) for each validity condition of `module` and its direct submodules.

    Schedules are checked at their extremes, and functions of α are sampled from 0 to the last of `alphas`.
    """
    for owner in (module, *(x for x in vars(module).values() if isinstance(x, AbstractVarying))):
        owner = checks.replace_without_validation(
            owner,
            {name: checks.to_numpy_if_concrete(x) for name, x in vars(owner).items() if eqx.is_array(x)},
        )
        yield from owner.list_conditions(collect_sample_times(owner, alphas))


def shift_time_origin[Module: eqx.Module](module: Module, alpha: Numbers) -> Module:
    """Return `module` with each schedule s replaced by t ↦ s(`alpha` + t)."""
    schedules = find_schedules(trace_functions(module, np.array([alpha])))
    return replace_nested_fields(module, {path: x.shift_time_origin(alpha) for path, x in schedules.items()})


def scale_fields[Module: eqx.Module](module: Module, paths: tuple[str, ...], factor: Numbers) -> Module:
    """Return `module` with the constants or schedules at the dotted `paths` multiplied by `factor`."""
    values: dict[str, Any] = {path: attrgetter(path)(module) for path in paths}
    scaled_values = {
        path: value.scale_values(factor) if isinstance(value, AbstractSchedule) else factor * value
        for path, value in values.items()
    }
    return replace_nested_fields(module, scaled_values)
