"""The mapping between the tuned fields of a task and a rule, and a vector of coordinates of order one.

A field whose lower bound is positive has the coordinate log(value). Any other field has a linear coordinate,
which runs from 0 to `_LINEAR_COORDINATE_RANGE` between its bounds.
"""

import itertools
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ... import checks
from ...memory import check_available_memory
from ...rules.base import AbstractRule
from ...schedules import evaluation
from ...schedules.schedule import AbstractSchedule, Schedule
from ...tasks.base import AbstractTask

SearchPoint = Float[np.ndarray, " coordinates"]

BOUND_TOLERANCE = 1e-6
"""A coordinate within this distance of a bound counts as on the bound."""

_LINEAR_COORDINATE_RANGE = 3.0
_ETA_LOG_DECAYS = (0.0, 2.0, 4.0)  # Decrease of log η from the first knot to the last, on the initial grid.
_WORKSPACE_MATRIX_COUNT = 12  # SLSQP's workspace, in square matrices over the coordinates.


class TuningProblem(eqx.Module):
    """A task and a rule in one pytree, so that a path such as "rule.eta" addresses a field of either."""

    task: AbstractTask
    rule: AbstractRule

    def replace_fields(self, values_by_path: dict[str, Any]) -> Self:
        """Return a validated copy with the given values."""
        updated = evaluation.replace_nested_fields(self, values_by_path)
        return type(self)(updated.task.validate(), updated.rule.validate())


class TunedField(NamedTuple):
    """One parameter that `tune` optimises between `low` and `high`, as a constant or as a `Schedule`.

    The optimiser sees one coordinate for each of its entries at each of its knots: log(value) if `low` > 0,
    and otherwise the value mapped linearly from the bounds to [0, `_LINEAR_COORDINATE_RANGE`].
    """

    path: str
    """The attribute path in a `TuningProblem`, such as "rule.eta"."""
    low: float
    high: float
    shape: tuple[int, ...]
    """The shape of the field's value at one time."""
    knots: Float[np.ndarray, " knots"] | None
    """The times of the knots, or None if the field is constant."""
    is_step_schedule: bool

    @property
    def coordinate_count(self) -> int:
        return int(np.prod(self.shape)) * (1 if self.knots is None else len(self.knots))

    def encode_values(self, values: Any) -> Float[np.ndarray, " size"]:
        """Return the flattened coordinates of `values`, after clipping them to the bounds."""
        values = np.clip(np.ravel(values), self.low, self.high)
        if self.low > 0:
            return np.log(values)
        return _LINEAR_COORDINATE_RANGE * (values - self.low) / (self.high - self.low or 1)

    def decode_value(self, x: Float[Array | np.ndarray, " coordinates"], offset: int) -> Any:
        """Return the field's array or `Schedule`, from the coordinates that begin at `x[offset]`."""
        shape = self.shape if self.knots is None else (len(self.knots), *self.shape)
        values = _decode_coordinates(x, offset, shape, self.low, self.high)
        if self.knots is None:
            return values
        interpolation = "step" if self.is_step_schedule else "log" if self.low > 0 else "linear"
        return Schedule(self.knots, values, interpolation=interpolation)


@jax.jit(static_argnums=(1, 2))
def _decode_coordinates(
    x: Float[Array, " coordinates"], offset: int, shape: tuple[int, ...], low: float, high: float
) -> Float[Array, "*shape"]:
    """Convert the entries of the optimiser's vector `x` from `offset` on to parameter values of that `shape`.

    An entry is log(value) if `low` > 0. Otherwise it maps linearly from [0, `_LINEAR_COORDINATE_RANGE`] to
    the bounds. The values are clipped to [`low`, `high`].
    """
    x = x[offset : offset + math.prod(shape)].reshape(shape)
    values = jnp.where(low > 0, jnp.exp(x), low + x * ((high - low) / _LINEAR_COORDINATE_RANGE))
    # Rounding can put a value just outside its bounds, where a plain clip has a zero derivative.
    # So clip the value, and keep the derivative of the unclipped one.
    detached = jax.lax.stop_gradient(values)
    return jnp.clip(detached, low, high) + (values - detached)


class SearchSpace(NamedTuple):
    """The parameters that `tune` optimises, and their mapping to and from the optimiser's vector.

    That vector, a point `x`, concatenates the coordinates of the `fields` in order. A coordinate is
    log(value) if its field's lower bound is positive, and otherwise is linear in the value. A problem is a
    task and a rule.
    """

    fields: tuple[TunedField, ...]

    @classmethod
    def from_arguments(cls, problem: TuningProblem, horizon: float, over: Any, knots: Any) -> Self:
        """Validate `tune`'s arguments `over` and `knots`, and return the space that they describe."""
        if not isinstance(over, Mapping) or not over:
            raise ValueError(f'over must map fields to bounds, such as {{"eta": (0.01, 1)}}; got {over!r}')
        if not isinstance(knots, Mapping):
            knots = {} if knots is None else {"eta": knots}
        for name in knots.keys() - over.keys():
            raise ValueError(f'knots makes {name} a Schedule, so over needs bounds for "{name}"')
        space = cls(
            tuple(_create_tuned_field(problem, name, over[name], knots.get(name), horizon) for name in over)
        )
        _check_workspace_memory(sum(space._coordinate_counts))
        for corner in space.bounds:
            try:
                space.decode_point(problem, corner)
            except ValueError as error:
                raise ValueError(f"over has a bound outside its field's valid range: {error}") from error
        return space

    @property
    def bounds(self) -> Float[np.ndarray, "2 coordinates"]:
        """The lower bounds (row 0) and the upper bounds (row 1) of the coordinates."""
        field_bounds = [field.encode_values([field.low, field.high]) for field in self.fields]
        return np.repeat(field_bounds, self._coordinate_counts, 0).T

    @property
    def _coordinate_counts(self) -> list[int]:
        return [field.coordinate_count for field in self.fields]

    def format_bounds(self) -> str:
        """Return the fields' bounds in the form of `tune`'s argument `over`, for error messages."""
        return str({field.path.rpartition(".")[2]: (field.low, field.high) for field in self.fields})

    def compute_local_scales(self, x: SearchPoint) -> SearchPoint:
        """Return, for each linear coordinate, the step from `x` that doubles its value, capped at 1.

        A logarithmic coordinate always has the scale 1.
        """
        zero_coordinates = [
            -_LINEAR_COORDINATE_RANGE * field.low / (field.high - field.low or 1)
            if field.low <= 0
            else np.inf
            for field in self.fields
        ]
        return np.minimum(np.abs(x - np.repeat(zero_coordinates, self._coordinate_counts)), 1)

    def decode_point(
        self, problem: TuningProblem, x: Float[Array | np.ndarray, " coordinates"]
    ) -> TuningProblem:
        """Return `problem` with its tuned fields set from `x`. This is differentiable in `x`."""
        offsets = itertools.accumulate(self._coordinate_counts, initial=0)
        fields_and_offsets = zip(self.fields, offsets, strict=False)
        return problem.replace_fields(
            {field.path: field.decode_value(x, offset) for field, offset in fields_and_offsets}
        )

    def encode_problem(self, problem: TuningProblem) -> SearchPoint:
        """Return the point with `problem`'s values at the knots (or at α = 0), clipped to the bounds."""
        coordinates = []
        for field in self.fields:
            times = np.zeros(1) if field.knots is None else field.knots
            coordinates.append(
                field.encode_values(evaluation.evaluate_at_times(attrgetter(field.path)(problem), times))
            )
        return np.concatenate(coordinates)

    def has_schedule_within_bounds(self, problem: TuningProblem, horizon: float) -> bool:
        """Return True if a tuned field of `problem` is a schedule, and all tuned fields are within bounds."""
        field_values = [attrgetter(field.path)(problem) for field in self.fields]
        sampled_values = [
            np.asarray(
                evaluation.evaluate_at_times(value, value.get_sample_times(horizon))
                if isinstance(value, AbstractSchedule)
                else value
            )
            for value in field_values
        ]
        return any(map(callable, field_values)) and all(
            np.allclose(values, values.clip(field.low, field.high), rtol=1e-12, atol=0)
            for field, values in zip(self.fields, sampled_values, strict=True)
        )

    def create_grid(self, point_count: int) -> Float[np.ndarray, "*grid_shape coordinates"]:
        """Return a regular grid within the bounds, with one axis for each field and one for the decay of η.

        The field axes hold about `point_count` points in all, and all coordinates of a field are equal on
        them. The decay axis lowers log η linearly over its knots. It has length 1 unless η is a schedule.
        """
        field_count = len(self.fields)
        counts = self._coordinate_counts
        is_eta_schedule = [field.path == "rule.eta" and field.knots is not None for field in self.fields]
        decays = _ETA_LOG_DECAYS if any(is_eta_schedule) else (0.0,)
        min_axis_length = 3 if field_count < 6 else 2
        max_axis_length = 1.6 * point_count**0.5
        axis_length = max(min_axis_length, round(min(point_count ** (1 / field_count), max_axis_length)))
        axes = [
            np.linspace(field.encode_values(field.low)[0], field.encode_values(field.high)[0], axis_length)
            for field in self.fields
        ]
        ramp = np.concatenate(
            [np.linspace(0, float(flag), count) for flag, count in zip(is_eta_schedule, counts, strict=True)]
        )
        points = [np.repeat(x, counts) - decay * ramp for *x, decay in itertools.product(*axes, decays)]
        return np.clip(points, *self.bounds).reshape(*[axis_length] * field_count, len(decays), -1)


def _check_workspace_memory(coordinate_count: int) -> None:
    """Raise an error if the optimiser SLSQP lacks the memory to tune `coordinate_count` numbers."""
    byte_count = _WORKSPACE_MATRIX_COUNT * 8.0 * coordinate_count**2
    check_available_memory(byte_count, f"tuning {coordinate_count:,} numbers", "use fewer knots")


def _create_tuned_field(
    problem: TuningProblem, name: str, bounds: Any, knots: Any, horizon: float
) -> TunedField:
    """Validate one entry of `tune`'s argument `over`, and return the description of that tuned parameter.

    Args:
        name: A field of the rule, the task or its inputs, in that order of precedence.
        bounds: The user's (low, high).
        knots: A number of knots between 0 and `horizon`, or their times. With None, a `Schedule` keeps its
            knots and any other value is tuned as a constant.
    """
    owners = {path: attrgetter(path)(problem) for path in ("task.inputs", "task", "rule")}
    owner_paths = {
        field_name: path
        for path, owner in owners.items()
        for field_name in (*checks.list_numeric_fields(owner), *evaluation.find_schedules(owner))
        if "." not in field_name
    }
    if name not in owner_paths:
        raise ValueError(
            f"over names {name!r}, but the tunable fields of this task and "
            f"{type(problem.rule).__name__} are {list(owner_paths)}"
        )
    bound_array = np.asarray(checks.as_array(f"over[{name!r}]", bounds))
    if bound_array.shape != (2,) or not -np.inf < bound_array[0] <= bound_array[1] < np.inf:
        raise ValueError(f"over[{name!r}] must be finite bounds with low ≤ high, got {bounds!r}")
    owner = owners[owner_paths[name]]
    value = getattr(owner, name)
    if knots is not None and name not in owner.varying_fields:
        raise ValueError(f"knots names {name!r}, which cannot be a Schedule; remove it from knots")
    if knots is None and isinstance(value, Schedule):
        knots = value.alphas
    return TunedField(
        path=f"{owner_paths[name]}.{name}",
        low=float(bound_array[0]),
        high=float(bound_array[1]),
        knots=None if knots is None else _create_knot_times(knots, horizon),
        shape=evaluation.evaluate_at_times(value, np.zeros(1)).shape[1:],
        is_step_schedule=getattr(value, "interpolation", None) == "step",
    )


def _create_knot_times(knots: Any, horizon: float) -> Float[np.ndarray, " knots"]:
    """Return validated knot times. A scalar `knots` is a count of evenly spaced times in [0, `horizon`]."""
    is_count = np.ndim(knots) == 0
    knot_count = checks.as_count("knots", knots) if is_count else len(knots)
    _check_workspace_memory(knot_count)
    times = np.asarray(checks.as_times("knots", np.linspace(0, horizon, knot_count) if is_count else knots))
    checks.require(((np.diff(times) > 0).all(), "knots must not repeat"))
    return times
