"""Properties of an activation that are found by evaluating it: its scale, its kink at zero and its parity.

Results are NumPy arrays, unless the activation's parameters are traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import eval_context
from jaxtyping import Float

from ... import checks
from .spikes import EnergyTable
lazy from . import breakpoints
lazy from .base import AbstractActivation

# A probe takes longer to compile than to run, so XLA's optimisations are disabled.
_PROBE_JIT_OPTIONS: Any = {"compiler_options": {"xla_backend_optimization_level": 0}}
_PROBE_DISTANCES = 1.0137 * 2.0 ** np.arange(-22, 23)  # The factor avoids kinks at round numbers.


def run_probe(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` as NumPy arrays, also inside `jit`, unless it depends on tracers.

    It is for small functions that inspect an activation, whose results select code paths during tracing.
    """
    if checks.is_traced(arguments):
        return eqx.filter_jit(function)(*arguments)
    # Unlike `ensure_compile_time_eval`, this does not compile each operation on constants separately.
    # Resetting the default device lets `solve`, `simulate` and the others share one program.
    with eval_context(), jax.default_device(None):
        result = eqx.filter_jit(function, **_PROBE_JIT_OPTIONS)(*arguments)
    return result if checks.is_traced(result) else jax.tree.map(np.asarray, result)


def stop_gradients(activation: AbstractActivation) -> AbstractActivation:
    """Return `activation` with `stop_gradient` applied to its array leaves."""
    arrays, static = eqx.partition(activation, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), static)


class Profile(NamedTuple):
    """The features of an activation g that are cheap to find, and that select how its averages are computed.

    None of them assumes a scale for x or for g. Each field is a scalar: a NumPy array, or a tracer if the
    activation's parameters are traced.
    """

    input_scale: Any  # The distance from zero at which g′ departs from a power law, or 1 if it never does.
    feature_width: Any  # A much coarser grid may miss that departure. Infinite if there is none.
    spike_deviation: Any  # A field's deviation beyond which the series may miss a spike. Infinite if none.
    kink: Any  # The step in g′ at zero.
    # height·erf(steepness·x/√2) has g's offset between its asymptotes, and g's excess slope at zero.
    step_height: Any  # Zero if no such erf exists.
    step_steepness: Any
    is_exact: Any  # Whether g is affine apart from that kink and that erf.


def get_profile(activation: AbstractActivation) -> Profile:
    """Return the input scale, the kink at zero and the erf-like step of `activation`, by evaluating it.

    The program that finds them is compiled once.
    """
    return run_probe(_compute_profile, activation)


def is_known_exact(profile: Profile) -> bool:
    """Return True if the activation is known, without tracers, to be affine plus a ReLU and an erf term."""
    return isinstance(profile.is_exact, np.ndarray) and bool(profile.is_exact)


def is_known_zero(value: Any) -> bool:
    """Return True if `value` is a NumPy array of zeros. A tracer gives False."""
    return isinstance(value, np.ndarray) and not value.any()


def get_kink_at_zero(activation: AbstractActivation) -> Any:
    """Return the step in g′ at zero, which is 1 for ReLU, or None if it is concrete and zero."""
    kink = get_profile(activation).kink
    return None if is_known_zero(kink) else kink


def compute_input_scale(activation: AbstractActivation) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the distance from zero at which g′ first departs from a power law, and that feature's width.

    They are `Profile.input_scale` and `Profile.feature_width`, and are 1 and infinity if it never departs. A
    power law satisfies g′(x/2) g′(2x) = g′(x)², which is tested at each octave on both sides of zero.
    """
    values, slopes = jax.lax.stop_gradient(
        breakpoints.evaluate_with_derivative(activation, jnp.asarray(np.outer([-1, 1], _PROBE_DISTANCES)))
    )
    squares = slopes[:, 1:-1] ** 2
    departure = jnp.abs(slopes[:, :-2] * slopes[:, 2:] - squares)
    is_step = (slopes[:, 1:-1] == 0) & (values[:, 1:-1] != values[:, 2:])
    has_departed = ((departure > 0.05 * squares) | is_step).any(0)
    is_abrupt = ((departure > 0.5 * squares) | is_step).any(0)
    index = jnp.argmax(has_departed)
    scale = jnp.where(has_departed.any(), 4 * jnp.asarray(_PROBE_DISTANCES)[1 + index], 1)
    # Smooth curvature is detected long before it ends, but a kink or a jump only at its location.
    return scale, jnp.where(has_departed.any(), jnp.where(is_abrupt[index], scale / 10, scale), jnp.inf)


def is_odd(activation: AbstractActivation) -> bool:
    """Return True if g(−x) = −g(x) on a logarithmic grid. Traced parameters give False."""
    left, right = run_probe(_evaluate_activation, activation, np.outer([-1, 1], np.geomspace(1e-6, 1e6, 201)))
    return isinstance(left, np.ndarray) and np.allclose(left, -right, rtol=1e-12, atol=0)


def require_finite_averages(activation: AbstractActivation, name: str) -> None:
    """Raise a ValueError if g is not finite, or if ⟨g⁴⟩ or ⟨g′²⟩ diverges other than through a jump.

    The averages are over a normal field whose deviation is the activation's input scale. `name` identifies
    the activation in the message. An activation with traced parameters is not checked.
    """
    scores = np.linspace(-10, 10, 2**15 + 1) + 1.37e-9
    points = get_profile(activation).input_scale * scores
    values = run_probe(_evaluate_activation, activation, points)
    if not isinstance(values, np.ndarray):
        return
    if not (is_finite := np.isfinite(values)).all():
        raise ValueError(
            f"the activation {name} is not finite at x = {points[~is_finite][0]:.3g}, so its Gaussian "
            "averages are not finite"
        )
    values = values.astype(float)
    density = np.exp(-(scores**2) / 2)
    with np.errstate(over="ignore"):
        fourth_moment_density = values**4 * density
    if not fourth_moment_density[[0, -1]].max() <= 1e-4 * fourth_moment_density.max() < np.inf:
        raise ValueError(f"the activation {name} grows so fast that its Gaussian averages are infinite")
    if _has_divergent_slope_power(values, density):
        # Jumps and steep regions have the same effect on this grid, but g′ is bounded near them.
        locations, jumps, *_ = breakpoints.find_breakpoints(activation)
        continuous = values - jumps @ (points[None] > locations[:, None])
        index = np.argmax(np.diff(continuous) ** 2 * density[1:])
        zoomed = np.linspace(
            points[max(index - 64, 0)], points[min(index + 64, len(points) - 1)], len(points)
        )
        zoomed_values = run_probe(_evaluate_activation, activation, zoomed) - jumps @ (
            zoomed[None] > locations[:, None]
        )
        if _has_divergent_slope_power(continuous, density) and _has_divergent_slope_power(
            zoomed_values, np.ones_like(zoomed)
        ):
            raise ValueError(
                f"the activation {name} has a cusp, a pole or too many jumps near x = {points[index]:.3g}, "
                "so the average ⟨g′²⟩ is infinite"
            )


def _has_divergent_slope_power(
    values: Float[np.ndarray, " points"], density: Float[np.ndarray, " points"]
) -> bool:
    """Return True if the finite-difference estimate of ⟨g′²⟩ does not converge as the grid is refined.

    `values` holds g on a uniform grid, and `density` holds the weight of each grid point in the average.
    """
    coarse, middle, fine = (((np.diff(values[::k]) ** 2) @ density[k::k]) / k for k in (16, 4, 1))
    rounding = len(values) * (1e-12 * np.abs(values).max()) ** 2
    return not fine - middle <= max((middle - coarse) / 2, fine / 100, rounding)


def _evaluate_activation(activation: AbstractActivation, x: Array) -> Array:
    return activation(x)


def _compute_profile(activation: AbstractActivation) -> Profile:
    """Fit the activation g with a linear term, a kink at zero and an erf, and test whether that is exact.

    The result holds the fitted kink and erf, and the scales in x on which g varies.
    """
    scale, feature_width = (
        compute_input_scale(activation) if activation.uses_panels else jnp.array([1, np.inf])
    )
    left_slope, right_slope, *other_slopes = activation.slope(scale * np.array([-1e-30, 1e-30, -1, 1]))
    max_slope = jnp.abs(jnp.stack([left_slope, right_slope, *other_slopes])).max()
    # Under differentiation a kink of zero height may grow, so its derivative is kept.
    kink = right_slope - left_slope
    kink -= jax.lax.stop_gradient(jnp.where(jnp.abs(kink) <= 1e-9 * max_slope, kink, 0))

    frozen = stop_gradients(activation)
    # Far from zero, the odd part of g approaches height + asymptotic_slope·x.
    far_points = scale * np.array([1e2, 2e2, 4e2])
    right_values, left_values = frozen(jnp.stack([far_points, -far_points]))
    odd_part = jnp.nan_to_num(right_values - left_values, posinf=0, neginf=0) / 2
    heights = 2 * odd_part[:-1] - odd_part[1:]
    min_height = 1e-6 * abs(odd_part[0]) if activation.uses_panels else 1e-4
    has_constant_height = abs(heights[0] - heights[1]) < 0.02 * abs(heights[0]) - min_height
    asymptotic_slope = (odd_part[1] - odd_part[0]) / far_points[0]
    excess_slope = (left_slope + right_slope) / 2 - asymptotic_slope
    steepness = excess_slope / jnp.where(has_constant_height, heights[0], 1) * (np.pi / 2) ** 0.5
    has_erf = has_constant_height & (steepness * scale > 1e-3)
    height = jnp.where(has_erf, heights[0], 0)
    steepness = jnp.where(has_erf, steepness, 1 / scale)

    x = scale * np.append(0, np.outer([-1, 1], np.geomspace(1e-6, 1e6, 2048)))
    model = height * jax.lax.erf(steepness * x * 0.5**0.5) + kink * jnp.abs(x) / 2 + asymptotic_slope * x
    values = frozen(x)
    rounding = 1e-11 * (jnp.abs(values[0]) + jnp.abs(height) + max_slope * jnp.abs(x))
    spike_deviation = jax.vmap(
        lambda direction: EnergyTable.from_function(frozen, scale, direction).find_max_deviation()
    )(jnp.array([-1.0, 1.0])).min()
    is_exact = (jnp.abs(values - values[0] - model) <= rounding).all() & jnp.isinf(spike_deviation)
    feature_width = jnp.where(is_exact, jnp.inf, feature_width)
    return Profile(scale, feature_width, spike_deviation, kink, height, steepness, is_exact)
