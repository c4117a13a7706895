"""Detection of spikes: narrow, isolated features of an activation that could lie between quadrature nodes.

They are found from the energy ∫g′² of a dense piecewise-linear interpolant, which never exceeds that of g.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

_CELL_COUNT = 2**15
_DISTANCES = 1.0137 * np.geomspace(1e-4, 1e4, _CELL_COUNT + 1)  # In units of the activation's input scale.
_LOG_SPACING = np.log(_DISTANCES[1] / _DISTANCES[0])
_STRIDES = 2 ** np.arange(2, 11)
_MIN_ENERGY_FRACTION = 1e-3
# An isolated feature has this many times the unresolved energy of the intervals beside it.
_MIN_ISOLATION = 30


class EnergyTable(NamedTuple):
    """An activation g on a geometric grid along one half-line, for finding features that quadrature may miss.

    The energy of an interval is ∫g′² over it, for the piecewise-linear interpolant of the values. A spike is
    a narrow, isolated feature of g, which concentrates energy.
    """

    distances: Float[Array, " points"]  # From zero.
    values: Float[Array, " points"]
    cumulative_energy: Float[Array, " points"]  # From the first point to each point.

    @classmethod
    def from_function(
        cls, function: Callable[[Array], Array], scale: Float[Array, ""], direction: Float[Array, ""]
    ) -> Self:
        """Tabulate `function`, whose input scale is `scale`, on the half-line with `direction` = ±1."""
        distances = scale * _DISTANCES
        values = function(direction * distances).astype(distances.dtype)
        energies = jnp.nan_to_num(jnp.diff(values) ** 2 / jnp.diff(distances), posinf=0)
        return cls(distances, values, jnp.cumsum(jnp.pad(energies, (1, 0))))

    def compute_energy_between(
        self, start: Float[Array, ""], ends: Float[Array, " ends"]
    ) -> Float[Array, " ends"]:
        """Return a lower bound on ∫g′² between the distance `start` and each of the distances `ends`."""
        indices = jnp.floor(jnp.log(jnp.append(start, ends) / self.distances[0]) / _LOG_SPACING)
        # The margins exclude any cell that contains a jump at either end.
        indices += np.append(2, np.full(len(ends), -1))
        energy = self.cumulative_energy[jnp.clip(indices, 0, _CELL_COUNT).astype(int)]
        return energy[1:] * (1 - 1e-12) - energy[0]

    def drop_before(self, distance: Float[Array, ""]) -> Self:
        """Return the table with g replaced by a constant up to just beyond `distance`."""
        first = jnp.minimum((self.distances <= distance).sum() + 1, _CELL_COUNT)
        is_dropped = np.arange(_CELL_COUNT + 1) < first
        values, energy = (jnp.where(is_dropped, x[first], x) for x in (self.values, self.cumulative_energy))
        return self._replace(values=values, cumulative_energy=energy)

    def find_max_deviation(self) -> Float[Array, ""]:
        """Return the input's standard deviation up to which the Hermite series' grid resolves all spikes."""
        distances, widths = self.find_spikes()
        # The grid's spacing is 1/13 of the deviation, and nothing beyond 8 deviations matters.
        return jnp.maximum(4 * widths, distances / 8).min()

    def find_spikes(self) -> tuple[Float[Array, " intervals"], Float[Array, " intervals"]]:
        """Return the distance and width of each test interval. The distance is infinite if it has no spike.

        An interval has a spike if its energy exceeds that of its chord far more than in nearby intervals.
        """
        # Each row has five adjacent intervals of one stride, and the middle one is tested.
        edges = np.vstack(
            [np.arange(0, _CELL_COUNT - 5 * k, k // 2)[:, None] + k * np.arange(6) for k in _STRIDES]
        ).T.astype(np.int32)
        widths = jnp.diff(self.distances[edges], axis=0)
        slopes = jnp.diff(self.values[edges], axis=0) / widths
        energy = self.cumulative_energy[edges]
        unresolved = jnp.diff(energy, axis=0) - slopes**2 * widths
        rounding = (1e-9 * self.values[edges[2]]) ** 2 / widths[2]
        # An earlier, sharper spike must not hide one that still matters to ⟨g²⟩.
        smooth_energy = (self.values[edges] ** 2).max(0) / self.distances[edges[2]]
        reference_energy = jnp.clip(smooth_energy, _MIN_ENERGY_FRACTION * energy[2], energy[2])
        is_spike = (
            (unresolved[2] > _MIN_ENERGY_FRACTION * reference_energy + rounding)
            & (unresolved[2] > _MIN_ISOLATION * (jnp.abs(unresolved[0]) + jnp.abs(unresolved[4])))
            # A kink leaves at most half of this unresolved, and no grid can miss it.
            & (unresolved[2] > (slopes[4] - slopes[0]) ** 2 * widths[2] / 2)
        )
        return jnp.where(is_spike, self.distances[edges[2]], jnp.inf), widths[2]
