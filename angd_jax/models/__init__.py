"""Models: what maps an example's fields to an output and a loss, and the activations of their units."""

from ..float64_mode import enable_float64

enable_float64()
