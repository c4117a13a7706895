"""Figures of NGD and ANGD on white inputs.

"The paper" is Inoue, Park and Okada, "Evaluation of adaptive natural gradient descent in on-line learning".
"""

import warnings

import jax
import numpy as np

from ..rules.angd.rule import ANGD
from ..rules.ngd import NGD
from ..simulation.simulate import simulate
from ..studies.sweep import sweep
from ..studies.tuning.tune import tune
from ..tasks.committee import Committee
from ..theory.solve import solve
from .figure_output import FigureOutput

_PAPER_ETA = 0.01
_PAPER_RHO = 0.1


def _create_tasks_by_angle(quick: bool) -> dict[str, Committee]:
    """Return the paper's tasks, labelled by the angle κ between the two teacher vectors."""
    divisors = (2, 32) if quick else (2, 4, 8, 16, 32)
    return {f"κ = π/{divisor}": Committee.from_angle(np.pi / divisor) for divisor in divisors}


def plot_demo(quick: bool) -> FigureOutput:
    """Plot NGD and ANGD at the paper's settings: the theory, and runs at N = 500."""
    output = FigureOutput(panel_width=6.4)
    n = 100 if quick else 500
    task = Committee.from_angle(np.pi / 8)
    alphas = np.linspace(0, 600, 121)
    for color, rule in (("C0", NGD(_PAPER_ETA)), ("C1", ANGD(_PAPER_ETA, _PAPER_RHO))):
        name = type(rule).__name__
        runs = simulate(task, rule, alphas, n=n, key=jax.random.key(0), runs=2)
        output.add_curves(0, f"{name}-theory", solve(task, rule, alphas), f"{name}, N → ∞", color=color)
        output.add_curves(0, f"{name}-simulation", runs, f"{name}, N = {n}", color=color)
    output.axes[0].set_title(f"Teachers at κ = π/8, η = {_PAPER_ETA}, ρ = {_PAPER_RHO}")
    return output


def plot_fig2(quick: bool) -> FigureOutput:
    """Plot the paper's Fig. 2: the theory of NGD and ANGD at each teacher angle."""
    output = FigureOutput(1, 2)
    tasks = _create_tasks_by_angle(quick)
    alphas = np.linspace(0, 1000, 201)
    panels = {
        "a": ("NGD", NGD(_PAPER_ETA)),
        "b": ("ANGD, the paper's closure", ANGD(_PAPER_ETA, _PAPER_RHO, closure="paper")),
    }
    for panel_index, (letter, (title, rule)) in enumerate(panels.items()):
        output.add_curves(panel_index, letter, sweep(tasks["κ = π/2"], rule, alphas, over={"task": tasks}))
        output.axes[panel_index].set_title(f"({letter}) {title}")
    return output


def plot_fig3(quick: bool) -> FigureOutput:
    """Plot the paper's Fig. 3: runs at N = 500 from random weights."""
    output = FigureOutput(1, 3)
    tasks = _create_tasks_by_angle(quick)
    alphas = np.linspace(0, 1000, 201)
    n = 50 if quick else 500
    panels = {
        "a": ("NGD", NGD(_PAPER_ETA)),
        "b": ("ANGD, independent inputs", ANGD(_PAPER_ETA, _PAPER_RHO, shared_inputs=False)),
        "c": ("ANGD", ANGD(_PAPER_ETA, _PAPER_RHO)),
    }
    for panel_index, (letter, (title, rule)) in enumerate(panels.items()):
        key = jax.random.key(0)
        runs = sweep(tasks["κ = π/2"], rule, alphas, over={"task": tasks}, n=n, key=key, start="random")
        output.add_curves(panel_index, letter, runs)
        output.axes[panel_index].set_title(f"({letter}) {title}, N = {n}")
    return output


def plot_plateau(quick: bool) -> FigureOutput:
    """Plot ANGD's theory as η/ρ increases, which makes the plateau reappear."""
    output = FigureOutput(panel_width=6.4)
    task = Committee.from_angle(np.pi / 8)
    ratios = (0.1, 10) if quick else (0.1, 1, 3, 10)
    rho_values = {f"η/ρ = {ratio:g}": _PAPER_ETA / ratio for ratio in ratios}
    curves = sweep(task, ANGD(_PAPER_ETA, _PAPER_RHO), np.linspace(0, 6000, 601), over={"rho": rho_values})
    output.add_curves(0, "theory", curves)
    output.axes[0].set(title=f"ANGD theory at κ = π/8, η = {_PAPER_ETA}", ylim=(1e-8, 2))
    return output


def plot_closures(quick: bool) -> FigureOutput:
    """Plot both ANGD closures against simulation: with a short memory, a noise floor and a blow-up."""
    output = FigureOutput(1, 3)
    n = 100 if quick else 500
    panels = {
        "memory": ("A short memory, κ = π/2", Committee.from_angle(np.pi / 2), _PAPER_ETA, 1, 200),
        "noise": ("Noise 0.01, κ = π/2", Committee.from_angle(np.pi / 2, noise=0.01), 0.05, 0.5, 150),
        "blow-up": ("A blow-up, κ = π/8", Committee.from_angle(np.pi / 8), 0.2, 0.3, 60),
    }
    for panel_index, (name, (title, task, eta, rho, horizon)) in enumerate(panels.items()):
        alphas = np.linspace(0, horizon, 121)
        for closure in ("paper", "corrected"):
            curve = solve(task, ANGD(eta, rho, closure=closure), alphas, throw=False)
            output.add_curves(panel_index, f"{name}-{closure}", curve, f"{closure} closure")
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            runs = simulate(task, ANGD(eta, rho), alphas, n=n, key=jax.random.key(0), runs=5)
        output.add_curves(panel_index, f"{name}-simulation", runs, f"N = {n}", color="k")
        output.axes[panel_index].set(title=f"{title}, η = {eta}, ρ = {rho}", ylim=(1e-6, 2))
    return output


def plot_rate_map(quick: bool) -> FigureOutput:
    """Plot ε_g over the (η, ρ) plane in theory and simulation, with the tuned point."""
    output = FigureOutput(1, 2, panel_width=5.2)
    horizon = 40
    n = 50 if quick else 200
    points_per_axis = 6 if quick else 16
    run_count = 1 if quick else 5
    task = Committee.from_angle(np.pi / 2, n=200)
    rule = ANGD(_PAPER_ETA, _PAPER_RHO)
    bounds = {"eta": (0.02, 1.0), "rho": (0.02, 1.5)}
    grid = {name: np.geomspace(low, high, points_per_axis) for name, (low, high) in bounds.items()}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The largest rates diverge.
        output.add_curves(0, "theory", sweep(task, rule, [horizon], over=grid))
        runs = sweep(task, rule, [horizon], over=grid, n=n, key=jax.random.key(0), runs=run_count)
        output.add_curves(1, "simulation", runs)

    tuned_rule = tune(task, rule, horizon, over=bounds).rule
    assert isinstance(tuned_rule, ANGD)
    for ax, title in zip(output.axes, ("Theory (grey: diverged)", f"Simulation, N = {n}"), strict=True):
        ax.collections[0].set_clim(1e-8, 1)
        ax.plot(tuned_rule.eta, tuned_rule.rho, "r*", markersize=12, label="tuned on the theory")
        ax.set_title(title)
    output.axes[0].legend(loc="lower left", facecolor="0.6")
    return output
