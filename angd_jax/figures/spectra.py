"""Figures that compare learning rules on white and anisotropic inputs."""

import jax
import numpy as np
import optax
import xarray
from jaxtyping import Float

from ..curve import Curve
from ..data.inputs import Gaussian, Spectrum
from ..rules.angd.rule import ANGD
from ..rules.base import AbstractRule
from ..rules.ngd import NGD
from ..rules.optax_rule import OptaxRule
from ..rules.sgd import SGD
from ..simulation.simulate import simulate
from ..studies.tuning.tune import tune
from ..tasks.committee import Committee
from ..theory.solve import solve
from .figure_output import FigureOutput

_TARGET_ERROR = 1e-4  # The learning time is the α at which ε_g reaches this.
_MAX_UPDATE_COUNT = 5e6  # A simulation with more updates takes minutes.


def plot_anisotropic_inputs(quick: bool) -> FigureOutput:
    """Plot anisotropic inputs: ANGD learns like NGD without being given the covariance; SGD slows down."""
    output = FigureOutput(1, 2)
    n = 50 if quick else 200
    alphas = np.linspace(0, 400, 81)
    panels = {"white": Gaussian(), "anisotropic": Gaussian(_create_log_spaced_variances(100, n))}
    for panel_index, (panel_name, inputs) in enumerate(panels.items()):
        task = Committee.from_angle(np.pi / 2, n=50, inputs=inputs)
        for color_index, rule in enumerate((NGD(0.03), ANGD(0.03, 0.1), SGD(1.0))):
            rule_name = type(rule).__name__
            color = f"C{color_index}"
            runs = simulate(task, rule, alphas, n=n, key=jax.random.key(0), runs=4, method="explicit")
            theory = solve(task, rule, alphas)
            output.add_curves(panel_index, f"{panel_name}-{rule_name}-theory", theory, rule_name, color=color)
            output.add_curves(panel_index, f"{panel_name}-{rule_name}", runs, color=color)
    output.axes[0].set_title("White inputs")
    output.axes[1].set_title("Variances over two decades")
    output.figure.suptitle(f"Lines: N → ∞.  Circles: N = {n}.")
    return output


def plot_conditioning(quick: bool) -> FigureOutput:
    """Plot the learning time against the inputs' condition number, with each rule tuned at each point."""
    output = FigureOutput(panel_width=6.4)
    n = 80 if quick else 240
    condition_numbers = np.logspace(0, 1, 2) if quick else np.logspace(0, 4, 5)
    rules_and_bounds = [
        (NGD(0.1), {"eta": (0.02, 0.5)}),
        (ANGD(0.1, 0.2), {"eta": (0.02, 0.5), "rho": (0.05, 1)}),
        (SGD(1.0), {"eta": (0.2, 4)}),
    ]
    (ax,) = output.axes
    for color_index, (rule, bounds) in enumerate(rules_and_bounds):
        curves: list[xarray.Dataset] = []
        learning_time = 40.0  # An initial estimate. Each condition number starts from the previous result.
        for condition_number in condition_numbers:
            inputs = Spectrum(_create_log_spaced_variances(condition_number, 8))
            task = Committee.from_angle(np.pi / 2, n=50, inputs=inputs)
            # The horizon to tune for is the learning time, which depends on the tuned rates, so iterate.
            for _ in range(1 if quick else 2):
                horizon = _solve_around_time(task, rule, learning_time).time_to(_TARGET_ERROR)
                rule = tune(task, rule, horizon, over=bounds).rule
            theory = _solve_around_time(task, rule, learning_time)
            learning_time = float(theory.time_to(_TARGET_ERROR))
            coordinates = {
                "time": learning_time,
                "simulated_time": _simulate_learning_time(task, rule, learning_time, n),
                "condition": condition_number,
            }
            curves.append(theory.to_xarray()[["eps_g"]].assign_coords(coordinates))
        rule_name = type(rule).__name__
        color = f"C{color_index}"
        table = xarray.concat(curves, "alpha", coords="all")
        output.tables[rule_name] = table
        ax.plot(table["condition"], table["time"], color=color, label=rule_name)
        ax.plot(table["condition"], table["simulated_time"], "o", color=color, fillstyle="none")
    ax.set(
        xscale="log",
        yscale="log",
        xlabel="condition number",
        ylabel=rf"$\alpha$ at $\epsilon_g$ = {_TARGET_ERROR:g}",
    )
    ax.set_title(f"Tuned rates.  Lines: N → ∞.  Circles: N = {n}.")
    ax.legend(frameon=False)
    return output


def plot_optimisers(quick: bool) -> FigureOutput:
    """Plot SGD, momentum, Adam, NGD and ANGD, tuned for the final error, on white and anisotropic inputs."""
    output = FigureOutput(1, 2)
    n = 20 if quick else 200
    alphas = np.linspace(0, 100, 26)
    rules_and_bounds = {
        "SGD": (SGD(1.0), {"eta": (0.1, 4)}),
        "momentum 0.9": (OptaxRule(optax.sgd(1.0, momentum=0.9), 0.1), {"eta": (0.01, 0.4)}),
        "Adam": (OptaxRule(optax.adam(1.0), 0.1), {"eta": (0.003, 1)}),
        "NGD": (NGD(0.1), {"eta": (0.01, 0.5)}),
        "ANGD": (ANGD(0.1, 0.2), {"eta": (0.01, 0.5), "rho": (0.05, 0.5)}),
    }
    rule_names = ["momentum 0.9", "Adam"] if quick else list(rules_and_bounds)
    panels = {"white": np.ones(n), "anisotropic": _create_log_spaced_variances(100, n)}
    for panel_index, (panel_name, variances) in enumerate(panels.items()):
        task = Committee.from_angle(np.pi / 2, n=50, noise=1e-4, inputs=Gaussian(variances))
        for rule_name in rule_names:
            rule, bounds = rules_and_bounds[rule_name]
            tune_on_runs = isinstance(rule, OptaxRule)  # An OptaxRule has no theory.
            tuned = tune(
                task,
                rule,
                alphas[-1],
                over=bounds,
                n=n if tune_on_runs else None,
                key=jax.random.key(1) if tune_on_runs else None,
            )
            runs = simulate(task, tuned.rule, alphas, n=n, key=jax.random.key(0), runs=8)
            table_name = f"{panel_name}-{rule_name.split()[0]}"
            label = f"{rule_name}, η = {tuned.rule.eta:.2g}"
            output.add_curves(panel_index, table_name, runs, label, band="error")
    output.axes[0].set_title("White inputs")
    output.axes[1].set_title("Variances over two decades")
    output.figure.suptitle(f"Tuned constant rates.  Noise 10⁻⁴, N = {n}, mean ± standard error of 8 runs.")
    return output


def _create_log_spaced_variances(condition_number: float, count: int) -> Float[np.ndarray, " count"]:
    """Return `count` log-spaced variances with mean 1, whose largest is `condition_number` × the smallest."""
    variances = np.geomspace(1, condition_number, count)
    return variances / variances.mean()


def _solve_around_time(task: Committee, rule: AbstractRule, estimated_time: float) -> Curve:
    """Return the theory from 0.1 to 30 times `estimated_time`, a range that contains the learning time.

    The learning time is the α at which ε_g reaches `_TARGET_ERROR`.
    """
    return solve(task, rule, estimated_time * np.geomspace(0.1, 30, 201))


def _simulate_learning_time(task: Committee, rule: AbstractRule, theory_time: float, n: int) -> float:
    """Return the median α at which three runs reach ε_g = `_TARGET_ERROR`, or NaN if they are too long.

    The runs have N = `n`, and last 1.5 times `theory_time`, the theory's prediction of that α.
    """
    if theory_time * n > _MAX_UPDATE_COUNT:
        return np.nan
    runs = simulate(task, rule, np.linspace(0, 1.5 * theory_time, 61), n=n, key=jax.random.key(0), runs=3)
    return float(np.median(runs.time_to(_TARGET_ERROR)))
