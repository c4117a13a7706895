"""The interface of schedules, and `Schedule`, which interpolates between values at knots."""

import abc
from collections.abc import Iterator
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import checks
from ..checks import AbstractValidated, Condition, Numbers, Real

_MAX_KNOTS_FOR_LINEAR_SEARCH = 32


class AbstractSchedule(AbstractValidated):
    """A function of the time α whose parameters are pytree leaves, so that they can be differentiated."""

    has_known_features: ClassVar[bool] = False
    """Whether its stop times and sample times describe `__call__`. If not, it is traced like any function."""

    @abc.abstractmethod
    def __call__(self, alpha: Array) -> Array:
        """Return the value at the time `alpha`."""

    @abc.abstractmethod
    def get_stop_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return the times at which an ODE solver must end a step when it integrates up to α = `end`."""

    @abc.abstractmethod
    def get_sample_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return times at which the values cover the schedule's range up to α = `end`."""

    @abc.abstractmethod
    def scale_values(self, factor: Numbers) -> Self:
        """Return the schedule α ↦ `factor` · self(α)."""

    @abc.abstractmethod
    def shift_time_origin(self, alpha: Numbers) -> Self:
        """Return the schedule t ↦ self(`alpha` + t), for t ≥ 0."""


class Schedule(AbstractSchedule):
    """A function of α that interpolates between values at knots, and is constant outside the knots.

    Between the knots αᵢ and αᵢ₊₁, with s = (α − αᵢ)/(αᵢ₊₁ − αᵢ), the value is

        "log":     vᵢ (vᵢ₊₁/vᵢ)^s
        "linear":  vᵢ + s (vᵢ₊₁ − vᵢ)
        "step":    vᵢ

    Args:
        alphas: The times of the knots, strictly increasing.
        values: The value vᵢ at each knot: shape (knots,), or (knots, size) for a vector.
        interpolation: "log", which requires positive `values`, "linear" or "step".

    Raises:
        ValueError: If `alphas` or `values` violate these conditions, or are not finite.

    Examples:
        >>> eta = aj.Schedule([0, 100], [1.0, 0.01])
        >>> round(float(eta(50)), 3)
        0.1
    """

    alphas: Real
    values: Real
    interpolation: str = eqx.field(static=True, default="log")

    has_known_features = checks.declare_capability("__call__")

    def __init__(self, alphas: Numbers, values: Numbers, *, interpolation: str = "log") -> None:
        self.alphas = checks.as_array("alphas", alphas)
        self.values = checks.as_array("values", values)
        self.interpolation = interpolation

    def conditions(self) -> Iterator[Condition]:
        """Yield (is_satisfied, error message) for the knots and values. A wrong shape or option raises."""
        checks.require_choice("interpolation", self.interpolation, "log", "linear", "step")
        yield from checks.check_times("a Schedule's alphas", self.alphas)
        yield (self.alphas[1:] > self.alphas[:-1]).all(), "a Schedule's alphas must not repeat"
        checks.require_shape("a Schedule's values", self.values, len(self.alphas), *self.values.shape[1:2])
        yield checks.check_finite("a Schedule's values", self.values)
        if self.interpolation == "log":
            yield (
                (self.values > 0).all(),
                'a Schedule\'s values must be positive with interpolation="log"; otherwise use '
                'interpolation="linear" or "step"',
            )

    def __call__(self, alpha: Numbers) -> Array:
        """Return the value at each time in `alpha`. Vector values add a last axis.

        Examples:
            >>> aj.Schedule([0, 10], [1.0, 0.0], interpolation="linear")([5, 20]).tolist()
            [0.5, 0.0]
        """
        return _interpolate_knots(self, jnp.asarray(alpha, self.values.dtype))

    def get_stop_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return the knots, where the value or its slope may be discontinuous."""
        return self.alphas

    def get_sample_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return the knots, because the schedule is monotonic between them."""
        return self.alphas

    def scale_values(self, factor: Numbers) -> Self:
        """Return the schedule α ↦ `factor` · self(α)."""
        return checks.replace(self, values=factor * self.values)

    def shift_time_origin(self, alpha: Numbers) -> Self:
        """Return the schedule t ↦ self(`alpha` + t), without the knots before `alpha`."""
        times = jnp.append(alpha, self.alphas[self.alphas > alpha])
        return checks.replace(self, alphas=times - alpha, values=self(times))


@jax.jit
def _interpolate_knots(schedule: Schedule, alpha: Array) -> Array:
    """Return the value of `schedule` at each time in `alpha`."""
    knots = schedule.alphas
    values = schedule.values
    method = "compare_all" if len(knots) <= _MAX_KNOTS_FOR_LINEAR_SEARCH else "scan_unrolled"
    next_index = jnp.searchsorted(knots, alpha, side="right", method=method)
    left = jnp.maximum(next_index - 1, 0)
    right = jnp.minimum(next_index, len(knots) - 1)
    if schedule.interpolation == "step":
        return values[left]
    is_between_knots = right > left
    elapsed = jnp.where(is_between_knots, alpha - knots[left], 0)
    fraction = elapsed / jnp.where(is_between_knots, knots[right] - knots[left], 1)
    fraction = fraction if values.ndim == 1 else fraction[..., None]
    if schedule.interpolation == "linear":
        return values[left] + fraction * (values[right] - values[left])
    return values[left] * jnp.exp(fraction * (jnp.log(values[right]) - jnp.log(values[left])))
