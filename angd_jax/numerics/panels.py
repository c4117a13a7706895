"""Composite quadrature for normal variables, with panel edges at the integrand's breakpoints.

A panel is an interval with its own Gauss rule, and a score is a field in units of its standard deviation.
A node never crosses a breakpoint as the covariance changes, so the sums and their derivatives stay accurate
for integrands with kinks and jumps. Panels and nodes run along the first axis.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .quadrature import Nodes, generate_sobol_uniforms
from .special import build_legendre_rule

MAX_SCORE = 7.31
# Derivatives are wrong where a moving edge coincides with a fixed one, so none is zero or a round number.
_FIXED_SCORES = (-3.7137, -1.2341, 1.2341, 3.7137)
_INTERPOLATION_ORDER = 8
SMOOTHED_HALF_WIDTH = 4.3137  # In standard deviations of the noise that smooths a breakpoint.
_SMOOTHED_CENTRE = 0.1371  # This keeps the middle edge from coinciding with another field's breakpoint.


def compute_density(scores: Array) -> Array:
    """Return the standard normal density at `scores`."""
    return jnp.exp(-0.5 * scores * scores) / math.sqrt(2 * math.pi)


def build_panel_rule(
    breakpoint_scores: Float[Array, " breakpoints *batch"], order: int
) -> tuple[Float[Array, " nodes *batch"], Float[Array, " nodes *batch"]]:
    """Return quadrature nodes and weights for averaging a piecewise smooth function of a standard normal.

    The range ±`MAX_SCORE` is split into panels (intervals) at some fixed edges and at `breakpoint_scores`,
    the function's kinks and jumps, which must ascend along the first axis. Each panel has `order`
    Gauss–Legendre nodes.
    """
    edges = _merge_edges(breakpoint_scores)
    shape = (1, order) + (1,) * (edges.ndim - 1)
    fractions, unit_weights = (x.astype(edges.dtype).reshape(shape) for x in build_legendre_rule(order))
    widths = (edges[1:] - edges[:-1])[:, None]
    scores = edges[:-1, None] + widths * fractions
    weights = widths * unit_weights * compute_density(scores)
    return scores.reshape(-1, *edges.shape[1:]), weights.reshape(-1, *edges.shape[1:])


def interpolate_on_panels(
    function: Callable[[Array], Array],
    breakpoint_scores: Float[Array, " breakpoints"],
    scores: Float[Array, " nodes"],
) -> Float[Array, "outputs nodes"]:
    """Approximate an expensive `function` at many `scores`, by piecewise-polynomial interpolation.

    A score is a value of a standard normal variable. `function` maps scores (points,) to values (outputs,
    points), and is smooth between the ascending `breakpoint_scores`.
    """
    edges = _merge_edges(breakpoint_scores)
    centres = (edges[1:] + edges[:-1]) / 2
    radii = (edges[1:] - edges[:-1]) / 2
    # Chebyshev extrema make the result continuous. They lie just inside the edges, on one side of any jump.
    knots = (1 - 1e-4) * np.cos(np.linspace(0, math.pi, _INTERPOLATION_ORDER))
    table = function((centres[:, None] + radii[:, None] * knots[None]).ravel())
    table = table.reshape(len(table), len(centres), len(knots))
    coefficients = jnp.einsum("dk,opk->dop", np.linalg.inv(np.vander(knots)), table)

    scores = jnp.clip(scores, -MAX_SCORE, MAX_SCORE)
    index = jnp.searchsorted(edges[1:-1], scores, method="scan_unrolled")
    x = (scores - centres[index]) / jnp.where(radii > 0, radii, 1)[index]
    return functools.reduce(
        lambda total, term: total * x[None] + term, (row[:, index] for row in coefficients)
    )


def compute_smoothed_scores(
    breakpoints: Array, loading: Array, deviation: Array
) -> Float[Array, "edges ..."]:
    """Return unsorted edges in z for the piecewise quadrature of ⟨g(`loading`·z + `deviation`·w)⟩_w.

    The average over the standard normal w smooths each of g's `breakpoints` (kinks and jumps) over an
    interval, which gets an edge at each end and one near its centre. The arguments broadcast against each
    other, with the breakpoints along the first axis.
    """
    offsets = (
        -SMOOTHED_HALF_WIDTH,
        _SMOOTHED_CENTRE * jnp.tanh(breakpoints / deviation),
        SMOOTHED_HALF_WIDTH,
    )
    fields = jnp.concatenate([breakpoints + offset * deviation for offset in offsets])
    min_loading = 1e-4 * deviation
    return fields / jnp.where(jnp.abs(loading) > min_loading, loading, min_loading)


def build_stratified_nodes(
    factor: Float[Array, "K K"], edges: Float[Array, " edges"], node_count: int
) -> Nodes:
    """Return weighted Sobol nodes for a standard normal u, to average functions of the fields `factor` u.

    Each field is drawn given the earlier ones, as in Genz's method, and is stratified into panels: the
    intervals between the ascending `edges`. Every nonempty panel has a fixed fraction of the nodes, so narrow
    panels are sampled too, and the sums are smooth in the triangular `factor`.
    """
    size = len(factor)
    is_nonempty = edges[1:] > edges[:-1]
    rank = jnp.cumsum(is_nonempty)
    # The two unbounded panels often hold most of the probability.
    node_fractions = is_nonempty * (1.0 + ((rank == 1) | (rank == rank[-1])))
    node_fractions /= node_fractions.sum()
    cumulative_fractions = jnp.cumsum(node_fractions)

    def draw_field(means: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        """Draw one component of u at every node, given the fields' conditional `means` (K, nodes).

        `row` holds the component's index and its Sobol uniforms. Return the updated means, and the draws with
        their unnormalised importance weights.
        """
        index, uniforms = row
        panel = jnp.searchsorted(cumulative_fractions, uniforms, method="scan_unrolled")
        scores = (jnp.stack([edges[panel], edges[panel + 1]]) - means[index][None]) / factor[index, index]
        lower, upper = lax.erf(jnp.clip(scores, -MAX_SCORE, MAX_SCORE) * 0.5**0.5)
        ratios = (upper - lower) / node_fractions[panel]
        points = 2**0.5 * lax.erf_inv(upper - ratios * (cumulative_fractions[panel] - uniforms))
        return means + factor[:, index, None] * points[None], (points, ratios)

    rows = jnp.arange(size), jnp.asarray(generate_sobol_uniforms(size, node_count))
    _, (points, ratios) = lax.scan(draw_field, jnp.zeros((size, node_count), factor.dtype), rows)
    weights = math.prod(ratios[1:], start=ratios[0])
    return Nodes(points, weights / weights.sum(), False)


def _merge_edges(breakpoint_scores: Float[Array, " breakpoints *batch"]) -> Float[Array, " edges *batch"]:
    """Return the sorted union of the ascending `breakpoint_scores`, `_FIXED_SCORES` and ±`MAX_SCORE`.

    The merge uses only elementwise minima and maxima, because XLA's `sort` is far slower on CPUs.
    """
    count = len(_FIXED_SCORES)
    other_axes = [(0, 0, 0)] * (breakpoint_scores.ndim - 1)
    padded = jnp.clip(breakpoint_scores, -MAX_SCORE, MAX_SCORE)
    for bound, widths in ((-MAX_SCORE, (count + 1, 0, 0)), (MAX_SCORE, (0, count + 1, 0))):
        padded = lax.pad(padded, padded.dtype.type(bound), [widths, *other_axes])
    # Entry k of the union is the minimum of max(breakpoint_scores[k − j], _FIXED_SCORES[j − 1]) over j.
    merged = padded[count:]
    for shift, value in enumerate(_FIXED_SCORES, 1):
        merged = lax.min(merged, lax.max(padded[count - shift : -shift], padded.dtype.type(value)))
    # Without the barrier XLA would repeat the merge for every node.
    return lax.optimization_barrier(merged)
