"""The cost of numerical activations and of schedules with many knots, and the gain from schedules."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import angd_jax as aj

from .per_example import RULES, create_committee
from .timing import Row, time_call, time_repeated_calls


def benchmark_activations(short: bool) -> Iterator[Row]:
    """Time solves with numerical averages against those with `Erf()`, until ε_g = 1e-8 or α = 1000."""
    functions = {"tanh": jnp.tanh, "GELU": jax.nn.gelu, "hard tanh": jax.nn.hard_tanh}
    jobs = [
        ("tanh", "SGD", 2),
        ("GELU", "SGD", 2),
        ("hard tanh", "SGD", 2),
        ("tanh", "NGD", 2),
        ("tanh", "ANGD", 2),
        ("tanh", "SGD", 4),
    ]
    for activation_name, rule_name, k in jobs[: 1 if short else None]:
        rule = RULES[rule_name]
        erf_task = create_committee(k)
        activation = aj.Activation(functions[activation_name])
        task = aj.Committee(erf_task.Q, erf_task.R, erf_task.T, activation=activation)
        alphas = np.linspace(0, 1000, 101)
        jax.clear_caches()
        cold_seconds, curve = time_call(functools.partial(aj.solve, task, rule, alphas))
        alphas *= float(np.nan_to_num(curve.time_to(1e-8), nan=1000)) / 1000
        warm_seconds = time_repeated_calls(functools.partial(aj.solve, task, rule, alphas)).warm
        erf_seconds = time_repeated_calls(functools.partial(aj.solve, erf_task, rule, alphas)).warm
        yield {
            "activation": activation_name,
            "rule": rule_name,
            "K": k,
            "cold s": cold_seconds,
            "warm ms": 1e3 * warm_seconds,
            "Erf() ms": 1e3 * erf_seconds,
        }


def benchmark_knots(short: bool) -> Iterator[Row]:
    """Time the solve, gradient and tuning of a schedule of SGD's η on a noisy task, to α = 200."""
    task = aj.Committee.from_angle(np.pi / 2, noise=0.01)

    def compute_log_error(values: jax.Array) -> jax.Array:
        schedule = aj.Schedule(np.linspace(0, 200, len(values)), values)
        return jnp.log(aj.solve(task, aj.SGD(schedule), [200]).eps_g[0])

    for knot_count in (200,) if short else (8, 24, 200):
        jax.clear_caches()
        tuning_seconds, tuned = time_call(
            functools.partial(aj.tune, task, aj.SGD(1.0), 200, over={"eta": (1e-3, 3)}, knots=knot_count)
        )
        values = jnp.linspace(1.5, 0.3, knot_count)
        solve_seconds = time_repeated_calls(functools.partial(compute_log_error, values)).warm
        gradient_seconds = time_repeated_calls(functools.partial(jax.grad(compute_log_error), values)).warm
        yield {
            "knots": knot_count,
            "solve ms": 1e3 * solve_seconds,
            "gradient ms": 1e3 * gradient_seconds,
            "in solves": gradient_seconds / solve_seconds,
            "cold tuning s": tuning_seconds,
            "ε_g": float(tuned.eps_g),
        }


def benchmark_joint_schedules(short: bool) -> Iterator[Row]:
    """Tune ANGD's schedules on the theory, and evaluate them by the median of 16 runs at N = 300."""
    tasks = {
        "κ = π/2, noise 0.01": (aj.Committee.from_angle(np.pi / 2, noise=0.01), 100),
        "κ = π/8": (aj.Committee.from_angle(np.pi / 8), 60),
    }
    knot_choices = {"constant": None, "8 knots of η": 8, "8 of η and 4 of ρ": {"eta": 8, "rho": 4}}
    for name, (task, horizon) in list(tasks.items())[: 1 if short else None]:
        median_errors = []
        for label, knots in knot_choices.items():
            tuned = aj.tune(
                task, RULES["ANGD"], horizon, over={"eta": (1e-3, 1), "rho": (1e-2, 2)}, knots=knots
            )
            runs = aj.simulate(task, tuned.rule, [horizon], n=300, key=jax.random.key(0), runs=16)
            errors = np.nan_to_num(runs.eps_g, nan=np.inf)
            median_errors.append(float(np.median(errors)))
            yield {
                "task": name,
                "horizon": horizon,
                "rates": label,
                "theory": float(tuned.eps_g),
                "median run": median_errors[-1],
                "gain": median_errors[0] / median_errors[-1],
                "stable runs": int(np.sum(errors <= 30 * tuned.eps_g)),
            }
