"""The first paper's claim that ANGD reduces NGD's O((NK)³) to O((NK)²), and the total time to learn."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from matplotlib.axes import Axes

import angd_jax as aj

from .per_example import measure_blas, measure_scan, measure_simulate
from .timing import Row, time_repeated_calls

_METHODS = {
    "dense NGD": lambda n: measure_scan("NGD", 2, n),
    "ANGD, scan": lambda n: measure_scan("ANGD", 2, n),
    "ANGD, BLAS": lambda n: measure_blas(2, n),
    "our ANGD": lambda n: measure_simulate("ANGD", 2, n),
    "our NGD, explicit": lambda n: measure_simulate("NGD", 2, n, method="explicit"),
}


def benchmark_cost_scaling(short: bool) -> Iterator[Row]:
    """Measure microseconds per example at K = 2, and fit an exponent to the three largest sizes."""
    sizes = np.array([100, 200] if short else [125, 250, 500, 1000, 2000])
    for name, measure_method in _METHODS.items():
        microseconds = [measure_method(int(n)) for n in sizes]
        exponent = np.polyfit(np.log(sizes[-3:]), np.log(microseconds[-3:]), 1)[0]
        columns = dict(zip(map(str, 2 * sizes), microseconds, strict=True))
        yield {"µs at NK =": name} | columns | {"exponent": exponent}


def plot_cost_scaling(ax: Axes, rows: list[Row]) -> None:
    """Plot the `rows` of `benchmark_cost_scaling` on logarithmic axes."""
    for row in rows:
        name, *microseconds, exponent = row.values()
        sizes = [int(size) for size in list(row)[1:-1]]
        ax.loglog(sizes, microseconds, "o-", label=f"{name}: exponent {exponent:.1f}")
    ax.set(xlabel="NK", ylabel="µs per example")
    ax.legend()


def benchmark_time_to_learn(short: bool) -> Iterator[Row]:
    """Time one run to the median α at which four runs reach ε_g = 1e-5, from the paper's start at κ = π/8."""
    task = aj.Committee.from_angle(np.pi / 8)
    n = 100 if short else 500
    for rule, max_alpha in ((aj.SGD(1.0), 3000), (aj.NGD(0.05), 300), (aj.ANGD(0.05, 0.2), 200)):
        simulate_to = functools.partial(aj.simulate, task, rule, n=n, key=jax.random.key(0), progress=False)
        alpha = float(np.median(simulate_to(np.linspace(0, max_alpha, 201), runs=4).time_to(1e-5)))
        seconds = time_repeated_calls(functools.partial(simulate_to, [alpha])).warm
        eta = float(np.asarray(rule.eta))
        yield {"rule": type(rule).__name__, "η": eta, "α": alpha, "seconds for one run": seconds}
