"""Breakpoints: the points between which an activation is close to a polynomial (docs/activations.md)."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float

from ... import checks
from ...numerics.special import build_legendre_rule
from .profile import compute_input_scale, run_probe, stop_gradients
from .spikes import EnergyTable
lazy from .base import AbstractActivation

PADDING_LOCATION = 1e12
"""The magnitude of the locations that pad an array of breakpoints."""

_MAX_PER_SIDE = 8
_TOLERANCE = 1e-3  # For the error of a panel's ∫g′, relative to the variation of g.
_FOURTH_POWER_WEIGHT = 3
_ENERGY_MARGIN = 1.02
_ORDER = 4
_CHECK_ORDER = 7
_CANDIDATE_WIDTHS = np.geomspace(1.0137e-4, 1e6, 128)  # In units of the activation's input scale.
_CELL_COUNT = 48
_REFINEMENT_COUNT = 8
_SEARCH_COUNT = 3
_NEGLIGIBLE_SCORE = 6
_SIDE_OFFSET = 1e-9  # The relative distance from a breakpoint at which its one-sided limits are evaluated.


class Breakpoints(NamedTuple):
    """The points between which an activation g is close to a polynomial, where quadrature splits its range.

    They are zero, the kinks and jumps of g, and the points that subdivide its steep regions.
    """

    locations: Float[Array, " breakpoints"]  # Ascending.
    jumps: Float[Array, " breakpoints"]  # The step in g at each location.
    kinks: Float[Array, " breakpoints"]  # The step in g′.
    max_deviation: Float[Array, ""]  # A wider field reaches a spike that lies beyond the last breakpoint.


def find_breakpoints(activation: AbstractActivation) -> Breakpoints:
    """Return the points between which `activation` is close to a polynomial, and its steps at them.

    They include zero and its kinks and jumps, and become the edges of quadrature intervals. The arrays are
    NumPy arrays. If the activation's parameters are traced, they are traced too, and padded with
    ±`PADDING_LOCATION`.
    """
    breakpoints = run_probe(_find_breakpoints, activation)
    if not isinstance(breakpoints.locations, np.ndarray):
        return breakpoints
    is_used = abs(breakpoints.locations) < PADDING_LOCATION
    locations, jumps, kinks, max_deviation = breakpoints
    return Breakpoints(locations[is_used], jumps[is_used], kinks[is_used], max_deviation)


def evaluate_with_derivative(
    activation: Any, x: Float[Array, " *batch"]
) -> tuple[Float[Array, " *batch"], Float[Array, " *batch"]]:
    """Return g(x) and g′(x) in the dtype of `x`, by autodiff, because `slope` may be a surrogate gradient."""
    return jax.jvp(lambda x: activation(x).astype(x.dtype), (x,), (jnp.ones_like(x),))


def require_continuous(activation: AbstractActivation, name: str) -> None:
    """Raise a ValueError if the activation is known to have a jump."""
    locations, jumps, *_ = find_breakpoints(jax.tree.map(checks.to_numpy_if_concrete, activation))
    if isinstance(jumps, np.ndarray) and jumps.any():
        raise ValueError(
            f"the student's activation {name} has a jump at x = {locations[jumps != 0][0]:.3g}, so the "
            "average ⟨g′²⟩ is infinite. Only teacher_activation may be discontinuous"
        )


def _find_breakpoints(activation: AbstractActivation) -> Breakpoints:
    """Search both sides of zero for the points between which `activation` is close to a polynomial.

    The arrays have a fixed length, with ±`PADDING_LOCATION` as the unused locations. The kinks and jumps are
    differentiable in the activation's parameters.
    """
    frozen = stop_gradients(activation)
    scale = compute_input_scale(frozen)[0]
    subdivide = functools.partial(_subdivide_half_line, frozen, scale)
    (left, right), spike_distances = jax.vmap(subdivide)(jnp.array([-1.0, 1.0]))
    locations = jnp.concatenate([left[::-1], np.zeros(1), right])
    is_used = jnp.abs(locations) < PADDING_LOCATION
    points = jnp.where(is_used, locations, 0)
    has_jump, has_kink = (is_used & x for x in _classify_points(frozen, scale, points))
    points = _track_singularities(activation, scale, points, has_jump | has_kink)
    jumps, kinks = _compute_steps(activation, scale, points, _SIDE_OFFSET)
    return Breakpoints(
        locations=jnp.where(is_used, points, locations),
        jumps=jnp.where(has_jump, jumps, 0),
        kinks=jnp.where(has_kink, kinks, 0),
        max_deviation=spike_distances.min() / _NEGLIGIBLE_SCORE,
    )


def _subdivide_half_line(
    activation: AbstractActivation, scale: Float[Array, ""], direction: Float[Array, ""]
) -> tuple[Float[Array, " edges"], Float[Array, ""]]:
    """Split the half-line with `direction` = ±1 into panels: intervals on which g is nearly polynomial.

    Each panel is the widest over which Gauss's rule integrates g′ and g′⁴ to `_TOLERANCE`. `scale` is the
    activation's input scale.

    Returns:
        The edges from zero outwards, padded with ±`PADDING_LOCATION`, and the distance from zero of the first
        spike (a narrow, isolated feature of g) beyond them, which is infinite if there is none.
    """
    fractions, weights = build_legendre_rule(_ORDER)
    check_fractions, check_weights = build_legendre_rule(_CHECK_ORDER)
    all_fractions = np.concatenate([[0, 1], fractions, check_fractions])[:, None]
    weight_differences = np.append(weights, -check_weights)
    table = EnergyTable.from_function(activation, scale, direction)

    def bracket_first_failure(start: Array, ends: Array) -> tuple[Array, Array, Array]:
        """Find the first of `ends` for which Gauss's rule is inaccurate on the interval from `start`.

        Return the preceding end, that end, and whether any interval is inaccurate.
        """
        widths = ends - start
        # The tolerance follows the variation of g over the range of a field that can reach the panel.
        points = jnp.concatenate([start + all_fractions * widths[None], np.array([[2], [-2]]) * ends[None]])
        values, slopes = evaluate_with_derivative(activation, points)
        variation = lax.cummax(values.max(0) - values.min(0))
        max_slope = lax.cummax(jnp.abs(slopes).max(0))
        error = jnp.abs(widths * (weights @ slopes[2 : 2 + _ORDER]) - (values[1] - values[0]))
        # ⟨δδᵀ⟩ contains g′⁴, whose peaks are narrower than those of g′.
        fourth_powers = (slopes[2:-2] / jnp.where(max_slope > 0, max_slope, 1)[None]) ** 4
        error += _FOURTH_POWER_WEIGHT * jnp.abs(widths * max_slope * (weight_differences @ fourth_powers))
        has_failed = error > _TOLERANCE * variation + 1e3 * jnp.finfo(error.dtype).eps * jnp.abs(values[1])
        # A spike between all the nodes adds to ∫g′².
        energy = jnp.abs(widths) * (check_weights @ slopes[2 + _ORDER : -2] ** 2)
        negligible = _TOLERANCE * variation**2 / (jnp.abs(start) + scale)
        min_energy = table.compute_energy_between(jnp.abs(start), jnp.abs(ends))
        has_failed |= min_energy > _ENERGY_MARGIN * energy + negligible
        index = jnp.argmax(has_failed)
        return ends[jnp.maximum(index - 1, 0)], ends[index], has_failed.any()

    def find_next_edge(previous: Array, _unused: None) -> tuple[Array, Array]:
        """Return the panel edge after `previous`, as the scan's carry and output.

        It is the nearest kink or jump, or else the end of the widest interval that Gauss's rule resolves.
        """
        start = previous + direction * _SIDE_OFFSET * (jnp.abs(previous) + scale)
        lower, upper, has_failed = bracket_first_failure(start, start + direction * scale * _CANDIDATE_WIDTHS)
        lower, upper, _ = bracket_first_failure(start, lower + (upper - lower) * np.linspace(0, 1, 17))

        def find_nearer_singularity(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            """Update (edge, search limit): move both to a kink or jump before the limit, if one exists."""
            edge, limit = ends
            singularity = _locate_singularity(activation, start, limit)
            has_jump, has_kink = _classify_points(activation, scale, singularity)
            is_new = direction * (singularity - start) > 0
            before = singularity - 1e3 * direction * _SIDE_OFFSET * (jnp.abs(singularity) + scale)
            is_found = is_new & (has_jump | has_kink)
            return jnp.where(is_found, singularity, edge), jnp.where(is_found, before, limit)

        # Each search finds the strongest singularity, which need not be the first.
        edge = lax.fori_loop(0, _SEARCH_COUNT, find_nearer_singularity, (lower, upper))[0]
        edge = jnp.where(
            has_failed & (jnp.abs(previous) < PADDING_LOCATION), edge, direction * PADDING_LOCATION
        )
        return edge, edge

    last, edges = lax.scan(find_next_edge, 0 * direction, length=_MAX_PER_SIDE)
    return edges, table.drop_before(jnp.abs(last)).find_spikes()[0].min()


def _locate_singularity(
    activation: AbstractActivation, start: Float[Array, ""], end: Float[Array, ""]
) -> Float[Array, ""]:
    """Return the location of the strongest kink or jump between `start` and `end`, by repeated subdivision.

    Without one, the result is some other point, so callers test it with `_classify_points`.
    """
    fractions = np.linspace(0, 1, 2 * _CELL_COUNT + 1)

    def refine_bracket(bracket: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        """Shrink `bracket` to the one of its `_CELL_COUNT` cells in which g is least smooth."""
        lower, upper = bracket
        points = lower + (upper - lower) * fractions
        values, slopes = evaluate_with_derivative(activation, points)
        width = (upper - lower) / _CELL_COUNT
        # The second difference of g′ detects a kink, and the midpoint rule's error detects a jump.
        defect = jnp.abs(width * (slopes[2::2] - 2 * slopes[1::2] + slopes[:-1:2]))
        residual = jnp.abs(values[2::2] - values[:-1:2] - width * slopes[1::2])
        defect += jnp.maximum(residual - 64 * jnp.finfo(points.dtype).eps * jnp.abs(values[1::2]), 0)
        left = lower + width * jnp.argmax(defect)
        # The margins keep a singularity that lies exactly on a grid point inside the bracket.
        right = left + 1.0211 * width
        return (left - 0.0137 * width, jnp.where((right - end) * width > 0, end, right)), None

    (lower, upper), _ = lax.scan(refine_bracket, (start, end), length=_REFINEMENT_COUNT)
    return (lower + upper) / 2


def _compute_steps(
    activation: AbstractActivation, scale: Float[Array, ""], points: Float[Array, " *batch"], offset: Any
) -> Float[Array, " 2 *batch"]:
    """Return the differences of g (row 0) and of g′ (row 1) across each of `points`, to measure steps.

    Both are evaluated at `points` ± `offset`·(|`points`| + `scale`).
    """
    distance = lax.stop_gradient(offset * (jnp.abs(points) + scale))
    sides = jnp.stack(evaluate_with_derivative(activation, jnp.stack([points - distance, points + distance])))
    return sides[:, 1] - sides[:, 0]


def _classify_points(
    activation: AbstractActivation, scale: Float[Array, ""], points: Float[Array, " *batch"]
) -> tuple[Bool[Array, " *batch"], Bool[Array, " *batch"]]:
    """Return whether g has a jump at each of `points`, and whether it has a kink.

    The difference across a discontinuity does not shrink with the distance from it.
    """
    offsets = np.array([1, 100, 1e7]) * _SIDE_OFFSET
    near, middle, far = jax.vmap(functools.partial(_compute_steps, activation, scale, points))(offsets)
    magnitudes = jnp.abs(jnp.stack(evaluate_with_derivative(activation, points)))
    is_step = (jnp.abs(near - middle) < 0.1 * jnp.abs(near)) & (
        jnp.abs(near) > 1e-4 * jnp.abs(far) + 1e-9 * magnitudes
    )
    return is_step[0], is_step[1]


def _track_singularities(
    activation: AbstractActivation,
    scale: Float[Array, ""],
    locations: Float[Array, " breakpoints"],
    is_singular: Bool[Array, " breakpoints"],
) -> Float[Array, " breakpoints"]:
    """Return `locations`, with derivatives in the activation's parameters where `is_singular`.

    There, a location is a kink or a jump of g, which moves as the parameters change. The values are
    unchanged. `scale` is the activation's input scale.
    """
    arrays, static = eqx.partition(activation, eqx.is_inexact_array)
    parameters, unravel = ravel_pytree(arrays)
    if not parameters.size:
        return locations

    def locate_singularities(parameters: Array, scale: Array, locations: Array) -> Array:
        """Return the kink or jump near each of `locations`, for the activation's flattened `parameters`."""
        gaps = jnp.abs(locations[:, None] - locations[None])
        nearest = jnp.where(gaps > 0, gaps, jnp.inf).min(1)
        radius = jnp.minimum(0.0113 * (jnp.abs(locations) + scale), 0.8137 * nearest)
        locate = functools.partial(_locate_singularity, eqx.combine(unravel(parameters), static))
        return jax.vmap(locate)(locations - radius, locations + 1.07 * radius)

    def compute_location_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        """Return the singularities' locations, and their tangents along a change in the parameters."""
        # Autodiff gives no derivative for the location of a jump, so this uses central differences.
        parameters, scale, locations = primals
        steps = lax.stop_gradient(1e-4 * jnp.abs(parameters) + 1e-6 * jnp.minimum(scale, 1))
        shifted = parameters[None] + jnp.concatenate([jnp.diag(steps), -jnp.diag(steps)])
        above, below = jnp.split(jax.vmap(locate_with_jvp, (0, None, None))(shifted, scale, locations), 2)
        return locate_with_jvp(*primals), (tangents[0] / (2 * steps)).astype(above.dtype) @ (above - below)

    locate_with_jvp = jax.custom_jvp(locate_singularities)
    locate_with_jvp.defjvp(compute_location_jvp)
    tracked_locations = locate_with_jvp(parameters, scale, locations)
    return locations + jnp.where(is_singular, tracked_locations - lax.stop_gradient(tracked_locations), 0)
