"""Panel quadrature over the student's fields, and the teacher's moments conditional on those fields."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ..models.activations.base import AbstractActivation
from ..models.activations.breakpoints import PADDING_LOCATION, Breakpoints, find_breakpoints
from ..numerics.linalg import matmul
from ..numerics.panels import (
    SMOOTHED_HALF_WIDTH,
    build_panel_rule,
    build_stratified_nodes,
    compute_smoothed_scores,
    interpolate_on_panels,
)
from ..numerics.quadrature import Nodes
from .node_regression import HermiteRegression

_REGRESSION_PANEL_ORDER = 6
_HIGH_ORDER_PANEL_ORDER = 9
_HIGH_ORDERS = np.arange(4.0, 40.0)  # Hermite orders that `HermiteRegression` omits.
_MAX_TEACHER_BREAKPOINTS = 2


class Resolution(NamedTuple):
    """The number of nodes in the quadrature rule over the student's K fields."""

    one_unit_order: int  # Gauss nodes in each panel, for K = 1.
    two_unit_order: int  # The same along each axis, for K = 2.
    stratified_node_count: int  # Sobol nodes in total, for K ≥ 3.


FULL_RESOLUTION = Resolution(8, 5, 32768)
LOW_RESOLUTION = Resolution(8, 3, 2048)


class ConditionalTeacher(NamedTuple):
    """The Gaussian distribution of the teacher's fields, given standard normals u that fix the student's.

    Averages over it use panel quadrature: a Gauss rule on each interval between the breakpoints of the
    teacher's activation g. A node is one value of u.
    """

    activation: AbstractActivation
    breakpoints: Breakpoints  # Stored, because the search is costly if the parameters of g are traced.
    loadings: Float[Array, "K M"]  # The fields' conditional means are `loadings`ᵀ u.
    deviation: Float[Array, " M"]  # Their conditional standard deviations.

    def compute_regression(self, nodes: Nodes) -> HermiteRegression:
        """Return the conditional moments (M, nodes) of each teacher unit's output at `nodes`."""

        def compute_moments(deviation: Array, mean: Array) -> Array:
            """Return the five fields of `HermiteRegression`, stacked, for one unit at each `mean`.

            The first row is ⟨g⟩ − g(`mean`), in place of ⟨g⟩.
            """
            scores, weights, values = self._evaluate_on_panels(deviation, mean, _REGRESSION_PANEL_ORDER)
            factors = [1, scores**2, values, values**2, *(values * scores**n for n in (1, 2, 3))]
            total, *sums = ((weights * x).sum(0) for x in factors)
            score_variance, mean_offset, square, linear, quadratic, cubic = (x / total for x in sums)
            linear /= score_variance
            nonlinear_variance = square - mean_offset**2 - linear**2 * score_variance
            second = (quadratic - mean_offset * score_variance) / 2**0.5
            return jnp.stack(
                [mean_offset, linear / deviation, nonlinear_variance, second, (cubic - 3 * linear) / 6**0.5]
            )

        means = matmul(self.loadings.T, nodes.points)
        mean_offset, *others = self._interpolate_over_means(
            compute_moments, means, SMOOTHED_HALF_WIDTH * np.arange(-1, 2)
        )
        return HermiteRegression(self.activation(means) + mean_offset, *others)

    def compute_high_order_covariance(
        self, nodes: Nodes, head: Float[Array, " M"], correlation: Float[Array, "M M"]
    ) -> Float[Array, " nodes"]:
        """Return the variance that Hermite orders n > 3 add to the teacher's output through pairs of units.

        It is Σ_n Σ_ij head_i head_j a_in a_jn correlation_ijⁿ, where a_in is a Hermite coefficient of unit i.
        `correlation` is that of the fields given u, with a zero diagonal.
        """

        def compute_coefficients(deviation: Array, mean: Array) -> Array:
            """Return the Hermite coefficients (`_HIGH_ORDERS`, means) of g(`mean` + `deviation`·z)."""
            scores, weights, values = self._evaluate_on_panels(deviation, mean, _HIGH_ORDER_PANEL_ORDER)
            # The rule does not make the high orders exactly orthogonal to the large low ones.
            values -= (weights * values).sum(0)[None] + scores * (weights * values * scores).sum(0)[None]

            def raise_order(terms: tuple[Array, Array], order: Array) -> tuple[tuple[Array, Array], Array]:
                previous, current = terms
                following = (scores * current - jnp.sqrt(order - 1) * previous) / jnp.sqrt(order)
                return (current, following), following.sum(0)

            second = weights * values * (scores**2 - 1) / 2**0.5
            third = weights * values * (scores**3 - 3 * scores) / 6**0.5
            return lax.scan(raise_order, (second, third), jnp.asarray(_HIGH_ORDERS))[1]

        means = matmul(self.loadings.T, nodes.points)
        terms = head[None, :, None] * self._interpolate_over_means(
            compute_coefficients, means, 2.0 * np.arange(-3, 4)
        )
        powers = correlation[None] ** 3 * lax.cumprod(jnp.stack([correlation] * len(_HIGH_ORDERS)))
        return (terms * matmul(powers, terms)).sum((0, 1))

    def _evaluate_on_panels(
        self, deviation: Float[Array, ""], mean: Float[Array, " means"], order: int
    ) -> tuple[Float[Array, "nodes means"], Float[Array, "nodes means"], Float[Array, "nodes means"]]:
        """Return standard normal nodes z and weights for each `mean`, and g(mean + deviation·z) − g(mean)."""
        locations = self.breakpoints.locations
        scores, weights = build_panel_rule((locations[:, None] - mean[None]) / deviation, order)
        # The subtraction keeps the relative accuracy of the variance as the deviation vanishes.
        return scores, weights, self.activation(mean[None] + deviation * scores) - self.activation(mean)[None]

    def _interpolate_over_means(
        self, function: Callable[[Array, Array], Array], means: Float[Array, "M nodes"], offsets: np.ndarray
    ) -> Float[Array, "outputs M nodes"]:
        """Return `function(deviation, mean)` for each unit, by piecewise-polynomial interpolation in `means`.

        The pieces have edges at `offsets` conditional deviations from each breakpoint.
        """
        locations = self.breakpoints.locations

        def interpolate_unit(arguments: tuple[Array, Array, Array]) -> Array:
            """Return `function` (outputs, nodes) for one teacher unit, interpolated at its means.

            `arguments` holds those means, and its field's conditional and unconditional deviations.
            """
            mean, deviation, total_deviation = arguments
            edges = jnp.sort((locations[None] + deviation * offsets[:, None]).ravel()) / total_deviation
            tabulate = functools.partial(function, deviation)
            return interpolate_on_panels(
                lambda scores: tabulate(total_deviation * scores), edges, mean / total_deviation
            )

        total_deviations = jnp.sqrt((self.loadings**2).sum(0) + self.deviation**2)
        return lax.map(jax.checkpoint(interpolate_unit), (means, self.deviation, total_deviations)).swapaxes(
            0, 1
        )


def build_panel_nodes(
    student: AbstractActivation,
    factor: Float[Array, "K K"],
    teacher: ConditionalTeacher,
    resolution: Resolution = FULL_RESOLUTION,
) -> Nodes:
    """Return quadrature nodes for a standard normal u, in intervals between the activations' breakpoints.

    These intervals, or panels, resolve kinks and steep regions in the student's slopes and in the error.
    K ≤ 2 uses nested Gauss rules, and K > 2 uses stratified Sobol points.

    Args:
        student: The student's activation, whose breakpoints become panel edges.
        factor: Lower triangular. The student's fields are `factor` u.
        teacher: For K ≤ 2, its breakpoints add further edges.
        resolution: The size of the rule.
    """
    size = len(factor)
    is_shared = teacher.activation is student
    breakpoints = teacher.breakpoints if is_shared else find_breakpoints(student)
    if size > 2:
        edges = _select_strata(student, breakpoints)
        return build_stratified_nodes(factor, edges, resolution.stratified_node_count)
    locations = jnp.asarray(breakpoints.locations)

    def build_outer_rule(edges: list[Array], order: int) -> tuple[Array, Array]:
        """Return nodes and weights for u[0], split at the first unit's breakpoints and at `edges`."""
        edges = [locations / factor[0, 0], *(x.ravel() for x in edges)]
        scores, weights = build_panel_rule(jnp.sort(jnp.concatenate(edges)), order)
        return scores, weights / weights.sum()

    loadings = teacher.loadings[:, None]
    deviation = teacher.deviation[None]
    if size == 1:
        teacher_locations = jnp.asarray(teacher.breakpoints.locations)
        edges = compute_smoothed_scores(teacher_locations[:, None], loadings[0], deviation)
        scores, weights = build_outer_rule([edges], resolution.one_unit_order)
        return Nodes(scores[None], weights, True)

    teacher_locations = _select_teacher_breakpoints(teacher.activation, teacher.breakpoints, is_shared)[
        :, None
    ]
    outer_edges = [
        compute_smoothed_scores(locations, factor[1, 0], factor[1, 1]),
        compute_smoothed_scores(teacher_locations, loadings[0], jnp.sqrt(deviation**2 + loadings[1] ** 2)),
    ]
    first, weights = build_outer_rule(outer_edges, resolution.two_unit_order)
    inner_edges = (locations[:, None] - factor[1, 0] * first[None]) / factor[1, 1]
    if len(teacher_locations):
        distances = teacher_locations[..., None] - loadings[0, ..., None] * first[None, None]
        smoothed = compute_smoothed_scores(distances, loadings[1, ..., None], deviation[..., None])
        inner_edges = jnp.sort(jnp.concatenate([inner_edges, smoothed.reshape(-1, len(first))]), 0)
    second, inner_weights = build_panel_rule(inner_edges, resolution.two_unit_order)
    points = jnp.stack([jnp.broadcast_to(first[None], second.shape).ravel(), second.ravel()])
    return Nodes(points, (inner_weights * (weights / inner_weights.sum(0))[None]).ravel(), True)


def _select_strata(student: AbstractActivation, breakpoints: Breakpoints) -> Float[Array, " edges"]:
    """Return the edges for stratified sampling: the student's breakpoints, between ±`PADDING_LOCATION`.

    Breakpoints in the tails where g′ is constant would waste nodes, so they are replaced by padding.
    """
    locations, _, kinks, _ = map(jnp.asarray, breakpoints)
    outermost = jnp.where(jnp.abs(locations) < PADDING_LOCATION, locations, 0)
    slopes = student.slope(jnp.clip(locations, outermost.min(), outermost.max()))
    is_flat = jnp.abs(slopes - jnp.where(locations < 0, slopes[0], slopes[-1])) < 0.02 * jnp.abs(slopes).max()
    # A breakpoint stays if the next one towards zero, or any beyond it, is not flat or is a kink.
    is_needed = ~(is_flat & jnp.where(locations < 0, jnp.roll(is_flat, -1), jnp.roll(is_flat, 1)))
    is_needed |= (kinks != 0) | (locations == 0)
    edges = jnp.where(jnp.cumsum(is_needed) > 0, locations, -PADDING_LOCATION)
    edges = jnp.where(jnp.cumsum(is_needed[::-1])[::-1] > 0, edges, PADDING_LOCATION)
    return jnp.concatenate([np.array([-PADDING_LOCATION]), edges, np.array([PADDING_LOCATION])])


def _select_teacher_breakpoints(
    teacher: AbstractActivation, breakpoints: Breakpoints, is_shared: bool
) -> Float[Array, " selected"]:
    """Return the few breakpoints of the `teacher` activation at which quadrature for K = 2 splits its range.

    Using all would cost too much, so these are its largest jumps, then its largest kinks, then its steepest
    points. The last are omitted if the activation `is_shared` with the student, whose edges resolve them.
    """
    locations, jumps, kinks, _ = breakpoints
    count = _MAX_TEACHER_BREAKPOINTS
    if isinstance(locations, np.ndarray):
        count = min(count, max(np.count_nonzero(abs(jumps) + abs(kinks)), 0 if is_shared else 1))
    is_used = jnp.abs(locations) < PADDING_LOCATION
    slopes = jnp.where(is_used, jnp.abs(teacher.slope(jnp.where(is_used, locations, 0))), -1)
    ranking = jnp.lexsort((-slopes, -jnp.abs(kinks), -jnp.abs(jumps)))
    return jnp.asarray(locations)[ranking[:count]]
