"""Detection of pulses and jumps within a step, which its stages would miss or differentiate wrongly."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ..rules.base import AbstractRule
from ..schedules.evaluation import compute_largest_value
from ..schedules.function import SAMPLE_RESOLUTION, Function, compute_random_directional_derivative
from .equations import Equations

_CHEBYSHEV_NODES = -np.cos(np.linspace(0, np.pi, 7))
_NODES_TO_COEFFICIENTS = np.linalg.inv(np.vander(_CHEBYSHEV_NODES))
_SAMPLES_PER_CHUNK = 512
_DEVIATION_TOLERANCE = 1e-4  # Relative to the function's largest value in the step.
# The derivative in a pulse's time is a small difference between its two flanks.
_DERIVATIVE_DEVIATION_TOLERANCE = 1e-6
_INTEGRAL_TOLERANCE = 1e-10  # On a deviation times the step's length. It ends the search for a jump.
_ROUNDING_ERROR = 1e-14  # Relative to the function's largest value in the solve, as in 1 − tanh α at large α.
_TIME_OFFSET = 1e-2  # Samples are log-spaced in α plus this, so a step from α = 0 has finitely many.
_MIN_SAMPLED_LENGTH = 1e-10  # No polynomial fits a function such as √α in a step from α = 0, however short.
_MIN_TIME_JUMP = 1e-6  # Relative to the function's values.
_MIN_FLOW_JUMP = 1e-4  # Relative to the flow.


class TimeSampler(NamedTuple):
    """Detects brief pulses and jumps in the user's functions of α, which all an ODE step's stages can miss.

    It compares samples of each function with a polynomial over the step. Their spacing in log α is at most
    `SAMPLE_RESOLUTION`, whatever the length of the step or of the solve. No field has derivatives.
    """

    equations: Equations
    functions: list[Function]
    magnitudes: list[Array]
    """The largest value of each function in the whole solve."""

    @classmethod
    def from_equations(cls, equations: Equations) -> Self:
        """Collect the equations' functions of α, and in a differentiated solve also their derivatives."""
        functions = [schedule for schedule in equations.list_schedules() if isinstance(schedule, Function)]
        if equations.is_differentiated:  # A pulse of height zero appears only in the derivative.
            functions += [function.create_sensitivity() for function in functions if function.constants]
        final_alpha = equations.alphas[-1]
        magnitudes = [compute_largest_value(function, final_alpha).max() for function in functions]
        return cls(equations, functions, magnitudes)

    def check_step(
        self,
        begin: Float[Array, ""],
        end: Float[Array, ""],
        point: Float[Array, " size"],
        error_ratio: Float[Array, ""],
    ) -> tuple[Float[Array, ""], Bool[Array, ""]]:
        """Return `error_ratio` including the samples' deviations, and whether they show an abrupt change.

        `error_ratio` is the step's error over its tolerance. The step goes from the state vector `point` at
        `begin` to `end`. A user's flow that reads α is sampled at `point`.
        """
        length = end - begin
        deviations = [_compute_deviation(function, begin, end) for function in self.functions]
        absolute_tolerances = [_ROUNDING_ERROR * magnitude for magnitude in self.magnitudes]
        if self.equations.flow_reads_time:

            def evaluate_flow(alpha: Array, rule: AbstractRule = self.equations.rule) -> Array:
                return self.equations._replace(rule=rule).evaluate_flow_of_time(begin, point, alpha)

            def evaluate_sensitivity(alpha: Array) -> Array:
                return compute_random_directional_derivative(
                    functools.partial(evaluate_flow, alpha), self.equations.rule
                )

            for function in [evaluate_flow, evaluate_sensitivity][: 1 + self.equations.is_differentiated]:
                deviations.append(_compute_deviation(function, begin, end))
                absolute_tolerances.append(_INTEGRAL_TOLERANCE * jnp.abs(point).max() / length)
        if not deviations:
            return error_ratio, jnp.array(False)
        deviation, magnitude = jnp.array(deviations).T
        is_differentiated = self.equations.is_differentiated
        relative_tolerance = _DERIVATIVE_DEVIATION_TOLERANCE if is_differentiated else _DEVIATION_TOLERANCE
        relative_tolerance += _INTEGRAL_TOLERANCE * end / length
        tolerance = relative_tolerance * magnitude + jnp.array(absolute_tolerances) + 1e-100
        is_abrupt = (deviation > _MIN_TIME_JUMP * magnitude).any()
        # At the floor of ε_g, a step across a jump would underflow before it met the tolerance.
        is_on_jump = is_abrupt & (length < 1e-12 * end) & jnp.isfinite(error_ratio)
        error_ratio = jnp.where(is_on_jump, jnp.minimum(error_ratio, 1e-3), error_ratio)
        sampling_ratio = jnp.where(length > _MIN_SAMPLED_LENGTH, (deviation / tolerance).max(), 0)
        return jnp.maximum(error_ratio, sampling_ratio), is_abrupt


def has_jump(slopes: Float[Array, "stages size"]) -> Bool[Array, ""]:
    """Return True if an ODE's right-hand side jumps within a step.

    `slopes` has its values at the Runge–Kutta stages, in order of time. A jump is a change between two
    consecutive stages that is over 90% of the total, and is not negligible beside the slopes.
    """
    changes = jnp.abs(jnp.diff(slopes, axis=0)).max(1)
    return (changes.max() > 0.9 * changes.sum()) & (changes.max() > _MIN_FLOW_JUMP * jnp.abs(slopes).max())


def _compute_deviation(
    function: Callable[[Array], Array], begin: Float[Array, ""], end: Float[Array, ""]
) -> tuple[Float[Array, ""], Array]:
    """Compare `function` on [`begin`, `end`] with the polynomial through its values at the Chebyshev nodes.

    Return their largest sampled difference, and the largest magnitude of `function` at the nodes.
    """

    def evaluate_function(positions: Float[Array, " samples"]) -> Array:
        """Evaluate at `positions` in [−1, 1], where 1 is just before any jump at `end`."""
        times = jnp.minimum(begin + (end - begin) * (positions + 1) / 2, end * (1 - 2.0**-52))
        return jax.vmap(lambda alpha: function(alpha).ravel(), out_axes=1)(times)

    node_values = evaluate_function(jnp.asarray(_CHEBYSHEV_NODES))
    coefficients = (node_values[None] * _NODES_TO_COEFFICIENTS[:, None]).sum(2)
    log_length = jnp.log1p((end - begin) / (begin + _TIME_OFFSET))
    chunk_count = jnp.ceil(log_length / (SAMPLE_RESOLUTION * _SAMPLES_PER_CHUNK))

    def add_chunk(index: Array, deviations: Array) -> Array:
        """Return the elementwise maximum of `deviations` and |function − polynomial| on chunk `index`.

        The samples are log-spaced in α, and each chunk has `_SAMPLES_PER_CHUNK` of them.
        """
        offsets = (jnp.arange(_SAMPLES_PER_CHUNK) + 0.5) / _SAMPLES_PER_CHUNK
        positions = 2 * jnp.expm1(log_length * (index + offsets) / chunk_count) / jnp.expm1(log_length) - 1
        polynomial = jnp.zeros_like(deviations)
        for coefficient in coefficients:
            polynomial = polynomial * positions[None] + coefficient[:, None]
        return jnp.maximum(deviations, jnp.abs(evaluate_function(positions) - polynomial))

    initial_deviations = jnp.zeros((len(node_values), _SAMPLES_PER_CHUNK))
    deviation = lax.fori_loop(0, chunk_count.astype(int), add_chunk, initial_deviations).max()
    return deviation, jnp.abs(node_values).max()
