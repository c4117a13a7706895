"""Preservation of the initial point's symmetries, which the equations preserve but rounding errors break.

Identical student units, or teacher units that the student does not distinguish, make some overlaps equal at
all times. On a plateau, a difference of one rounding error would grow, and end the plateau at an arbitrary
time. So such coordinates are tied: each takes the magnitude of the first coordinate that it equals.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..tasks.base import AbstractTask

type Flow = Callable[[Array, Array], Array]
"""Maps α and a point to d(point)/dα."""

_EQUALITY_TOLERANCE = 1e-15  # Relative to the largest magnitude.
_MAX_TIE_TOLERANCE = 1e-11  # The rounding error of one step, relative to the largest magnitude.
_MAX_TIE_TOLERANCE_PER_ERROR = 1e-7  # Relative to ε_g.


class Symmetry(NamedTuple):
    """Keeps order parameters that are equal by symmetry exactly equal, so that rounding cannot end a plateau.

    A point is the solver's flat vector: the coordinates (entries of Q, R and the head, each with one value
    for each band of the input spectrum), then the rule's memory. Coordinates of one array that start with
    equal magnitudes form a class, and are tied: each copies the magnitude of the first, until a step
    separates them beyond `tolerance`. Magnitudes are divided by `scales`, so that parallel ReLU units of
    different lengths count as equal. Ties change values, and never derivatives.
    """

    class_indices: Int[Array, " coordinates"]
    """For each coordinate, the index of the first one with the same initial magnitude."""
    scales: Float[Array, " coordinates"]
    tolerance: Float[Array, ""]
    """The largest difference that counts as a rounding error, relative to the largest magnitude."""
    can_have_ties: bool
    """False if each array has only one coordinate."""
    has_scale_ratios: bool
    """False if tied coordinates always have equal `scales`."""
    band_count: int
    """Each coordinate has one entry for each band. These are tied to another's either all or not at all."""

    @classmethod
    def from_task(cls, task: AbstractTask) -> Self:
        """Return the symmetries of the task's initial coordinates."""
        band_count = task.bands.band_count
        coordinates = lax.stop_gradient(task.create_coordinates())
        leaves = jax.tree.leaves(coordinates.sum_bands())
        leaf_indices = np.repeat(np.arange(len(leaves)), [x.size for x in leaves])
        scales, constants = task.compute_symmetry_units() or (jnp.ones(len(leaf_indices)), jnp.ones(1))
        magnitudes = jnp.abs(coordinates.to_table()) / scales[:, None]
        # A nearly symmetric start must not be tied, so `tolerance` is well below its smallest difference.
        sorted_values = jnp.sort(jnp.append(magnitudes.sum(1), jnp.abs(constants)))
        gaps = jnp.diff(sorted_values) / sorted_values[-1]
        tolerance = jnp.where(gaps > _EQUALITY_TOLERANCE, gaps / 1000, 1).min(initial=_MAX_TIE_TOLERANCE)
        is_same_leaf = _find_equal_pairs(jnp.asarray(leaf_indices))
        is_close = _find_close_pairs(magnitudes, _EQUALITY_TOLERANCE * sorted_values[-1])
        return cls(
            class_indices=_find_first_match(is_same_leaf & is_close),
            scales=scales,
            tolerance=tolerance,
            can_have_ties=len(leaf_indices) > len(leaves),
            has_scale_ratios=task.may_have_proportional_units,
            band_count=band_count,
        )

    def limit_tolerance(self, relative_eps_g: Float[Array, ""]) -> Self:
        """Return the symmetry with a tolerance so small that ties do not noticeably change this ε_g.

        `relative_eps_g` is ε_g divided by the scale of the squared outputs.
        """
        max_tolerance = _MAX_TIE_TOLERANCE_PER_ERROR * relative_eps_g
        return self._replace(tolerance=jnp.minimum(self.tolerance, max_tolerance))

    def tie_initial_point(self, point: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return `point` with exactly equal magnitudes within each class."""
        return self._copy_magnitudes(point, self.class_indices)

    def tie_after_step(
        self, old_point: Float[Array, " size"], new_point: Float[Array, " size"]
    ) -> Float[Array, " size"]:
        """Return `new_point` with those ties of `old_point` restored that still hold within `tolerance`."""
        if not self.can_have_ties:
            return new_point
        magnitudes = self._compute_magnitudes(new_point)
        was_tied = self._find_tied_pairs(old_point)
        is_close = _find_close_pairs(magnitudes, self.tolerance * magnitudes.sum(1).max())
        return self._copy_magnitudes(new_point, _find_first_match(was_tied & is_close))

    def tie_flow(self, flow: Flow, point: Float[Array, " size"], rate: Float[Array, ""]) -> Flow:
        """Return the ODE's right-hand side `flow` with the ties of `point` applied, for a step from there.

        A long step would otherwise amplify the rounding errors of its own stages. The effective learning
        `rate` converts the tolerance on points into one on velocities.
        """
        source_indices, ratios = self._find_sources(point)
        entry_count = len(self.scales) * self.band_count
        scales = jnp.ones_like(point).at[:entry_count].set(jnp.repeat(self.scales, self.band_count))
        point_tolerance = self.tolerance * self._compute_magnitudes(point).sum(1).max() * scales

        def tie_vector(vector: Array, tolerance: Array) -> Array:
            """Replace each entry by its tied value if within `tolerance`. Derivatives are unchanged."""
            detached = lax.stop_gradient(vector)
            tied = ratios * detached[source_indices]
            return jnp.where(jnp.abs(tied - detached) <= tolerance, tied, detached) + (vector - detached)

        def evaluate_tied_flow(alpha: Array, point: Array) -> Array:
            """Return d(point)/dα, with the entries that are equal by symmetry made exactly equal."""
            # Stages round proportional coordinates differently, and ReLU's averages amplify that error to
            # its square root.
            point = tie_vector(point, point_tolerance) if self.has_scale_ratios else point
            return tie_vector(flow(alpha, point), rate * point_tolerance)

        return evaluate_tied_flow if self.can_have_ties else flow

    def compute_projector(self, point: Float[Array, " size"], sums_bands: bool) -> Float[Array, "rows rows"]:
        """Return the matrix that projects a change of `point` onto the changes that preserve its ties.

        If `sums_bands`, it acts on the coordinates summed over the bands.
        """
        if sums_bands:
            source_indices = _find_first_match(self._find_tied_pairs(point))
            band_sums = point.reshape(-1, self.band_count).sum(1)
            signs = jnp.where(band_sums * band_sums[source_indices] < 0, -1.0, 1.0)
            ratios = signs * self.scales / self.scales[source_indices]
        else:
            source_indices, ratios = self._find_sources(point)
        return ratios[:, None] * jnp.eye(len(source_indices))[source_indices]

    def _find_sources(
        self, point: Float[Array, " size"]
    ) -> tuple[Int[Array, " size"], Float[Array, " size"]]:
        """Return the index of the entry to which each entry is tied, and the signed ratio of the two."""
        indices, ratios = self._expand_to_bands(_find_first_match(self._find_tied_pairs(point)))
        source_indices = jnp.arange(len(point)).at[: len(indices)].set(indices)
        ratios = jnp.ones(len(point)).at[: len(indices)].set(ratios)
        return source_indices, jnp.where(jnp.sign(point) == jnp.sign(point[source_indices]), ratios, -ratios)

    def _find_tied_pairs(self, point: Float[Array, " size"]) -> Bool[Array, "coordinates coordinates"]:
        """Return whether each pair of coordinates is in one class, and still has equal magnitudes."""
        magnitudes = self._compute_magnitudes(point)
        tolerance = 0
        if self.has_scale_ratios:  # Division by different scales adds a rounding error.
            has_equal_scales = _find_equal_pairs(self.scales)
            tolerance = jnp.where(has_equal_scales, 0, _EQUALITY_TOLERANCE * magnitudes.max(1)[None])
        return _find_equal_pairs(self.class_indices) & _find_close_pairs(magnitudes, tolerance)

    def _compute_magnitudes(self, point: Float[Array, " size"]) -> Float[Array, "coordinates bands"]:
        """Return the absolute values of the coordinates over their `scales`, without derivatives."""
        entries = lax.stop_gradient(point[: len(self.class_indices) * self.band_count])
        return jnp.abs(entries.reshape(-1, self.band_count)) / self.scales[:, None]

    def _expand_to_bands(
        self, source_indices: Int[Array, " coordinates"]
    ) -> tuple[Int[Array, " entries"], Float[Array, " entries"]]:
        """Return the source index of each coordinate's entry in each band, and the ratio of their scales."""
        indices = (source_indices[:, None] * self.band_count + np.arange(self.band_count)[None]).ravel()
        if self.has_scale_ratios:
            ratios = self.scales / self.scales[source_indices]
        else:
            ratios = jnp.ones(len(source_indices))
        return indices, jnp.repeat(ratios, self.band_count)

    def _copy_magnitudes(
        self, point: Float[Array, " size"], source_indices: Int[Array, " coordinates"]
    ) -> Float[Array, " size"]:
        """Give each coordinate the magnitude of its source. Derivatives stay: they need not be symmetric."""
        indices, ratios = self._expand_to_bands(source_indices)
        detached = lax.stop_gradient(point)
        tied = jnp.copysign(ratios * detached[indices], detached[: len(indices)])
        return detached.at[: len(indices)].set(tied) + (point - detached)


def _find_equal_pairs(values: Array) -> Bool[Array, "coordinates coordinates"]:
    return values[:, None] == values[None, :]


def _find_close_pairs(
    magnitudes: Float[Array, "coordinates bands"], tolerance: Array | float
) -> Bool[Array, "coordinates coordinates"]:
    """Return whether each pair of rows of `magnitudes` agrees within `tolerance`."""
    return jnp.abs(magnitudes[:, None] - magnitudes[None, :]).max(2) <= tolerance


def _find_first_match(is_match: Bool[Array, "coordinates coordinates"]) -> Int[Array, " coordinates"]:
    """Return each row's first True column before the diagonal, or its own index if there is none."""
    # This is faster than `argmax` on a CPU.
    indices = jnp.arange(len(is_match), dtype=np.int32)
    return jnp.where(is_match, indices[None, :], indices[:, None]).min(1)
