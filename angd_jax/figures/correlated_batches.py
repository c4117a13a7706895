"""The figure from Nakao, Narukawa and Miyoshi's analysis of on-line learning from correlated inputs."""

import itertools

import jax
import numpy as np

from ..data.inputs import Correlated
from ..rules.perceptron_rules import AdaTron, Hebb, PerceptronRule
from ..simulation.simulate import simulate
from ..tasks.perceptron import Perceptron
from ..theory.solve import solve
from .figure_output import FigureOutput


def plot_correlated_batches(quick: bool) -> FigureOutput:
    """Plot the second paper's six panels: three rules at a = 0 and 0.6, for batch sizes from 1 to 1000."""
    output = FigureOutput(2, 3)
    rules = (Hebb(), PerceptronRule(), AdaTron())
    batch_sizes = (1, 100) if quick else (1, 10, 100, 1000)
    # The theory takes N → ∞ at a fixed batch size, so N must be well above the largest batch size.
    n = 1000 if quick else 10_000
    alphas = np.geomspace(0.01, 10 if quick else 100, 97)
    for panel_index, (a, rule) in enumerate(itertools.product((0, 0.6), rules)):
        rule_name = type(rule).__name__
        for color_index, batch_size in enumerate(batch_sizes):
            task = Perceptron(inputs=Correlated(batch_size, a))
            table_prefix = f"{rule_name}-a{a}-batch{batch_size}"
            color = f"C{color_index}"
            runs = simulate(task, rule, alphas[::4], n=n, key=jax.random.key(0))
            theory = solve(task, rule, alphas)
            output.add_curves(
                panel_index, f"{table_prefix}-theory", theory, f"batch {batch_size}", color=color
            )
            output.add_curves(panel_index, f"{table_prefix}-simulation", runs, color=color)
        output.axes[panel_index].set_title(f"{rule_name}, a = {a}")
    output.figure.suptitle(f"Lines: N → ∞.  Circles: N = {n:,}.")
    return output
