"""The figures that `angd-jax reproduce` draws: those of the two papers, and further comparisons."""

from collections.abc import Callable

from . import correlated_batches, natural_gradient, spectra
from .figure_output import FigureOutput

FIGURES: dict[str, Callable[[bool], FigureOutput]] = {
    "demo": natural_gradient.plot_demo,
    "fig2": natural_gradient.plot_fig2,
    "fig3": natural_gradient.plot_fig3,
    "plateau": natural_gradient.plot_plateau,
    "closures": natural_gradient.plot_closures,
    "map": natural_gradient.plot_rate_map,
    "anisotropic": spectra.plot_anisotropic_inputs,
    "conditioning": spectra.plot_conditioning,
    "optimisers": spectra.plot_optimisers,
    "batches": correlated_batches.plot_correlated_batches,
}
"""Maps each figure's name on the command line to its function.

Each function takes `quick`, which reduces N and the number of curves. Its docstring is the figure's entry in
`--help`, so it must be a single line.
"""
