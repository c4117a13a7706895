"""`simulate` against the fastest baselines: the main jobs, then a range of sizes and options."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

import angd_jax as aj
from tests.oracles import plain_scan

from .baselines import numpy_loops
from .per_example import (
    RULES,
    check_baselines,
    create_committee,
    create_simulation_call,
    measure_blas,
    measure_microseconds,
    measure_scan,
    measure_simulate,
)
from .timing import Row, measure_matmul_flops, measure_peak_megabytes, time_call, time_repeated_calls


def create_comparison_row(
    job: str, baseline: str, baseline_microseconds: float, our_microseconds: float
) -> Row:
    return {
        "job": job,
        "baseline": baseline,
        "baseline µs": baseline_microseconds,
        "our µs": our_microseconds,
        "speed-up": baseline_microseconds / our_microseconds,
    }


def benchmark_angd(short: bool) -> Iterator[Row]:
    """Time one run of ANGD against rank-one updates by BLAS and by a scan."""
    for k, n in [(2, 500)] if short else [(2, 500), (2, 1000), (3, 900), (4, 1000)]:
        blas_microseconds = measure_blas(k, n)
        scan_microseconds = measure_scan("ANGD", k, n)
        our_microseconds = measure_simulate("ANGD", k, n)
        call = functools.partial(create_simulation_call(create_committee(k), RULES["ANGD"], n), 2048)
        our_flops = 4 * (k * n) ** 2 / (our_microseconds * 1e-6)
        estimate_megabytes = 8e-6 * (k * n) ** 2
        yield {
            "K": k,
            "N": n,
            "BLAS µs": blas_microseconds,
            "scan µs": scan_microseconds,
            "our µs": our_microseconds,
            "speed-up": min(blas_microseconds, scan_microseconds) / our_microseconds,
            "% of matmul rate": 100 * our_flops / measure_matmul_flops(),
            "peak memory, in estimates": measure_peak_megabytes(call) / estimate_megabytes,
        }


def benchmark_many_angd_runs(short: bool) -> Iterator[Row]:
    """Time 64 runs of ANGD against a vmapped scan, in each precision."""
    for dtype in (np.float64, np.float32):
        yield create_comparison_row(
            f"ANGD, N = 500, 64 runs, {dtype.__name__}",
            "vmapped scan",
            measure_scan("ANGD", 2, 500, 64, dtype),
            measure_simulate("ANGD", 2, 500, 64, dtype=dtype),
        )


def benchmark_reduced_method(short: bool) -> Iterator[Row]:
    """Time the reduced method against a scan, and check that its cost is independent of N."""
    for runs in (1, 256):
        yield create_comparison_row(
            f"SGD, N = 500, {runs} run(s)",
            "scan",
            measure_scan("SGD", 2, 500, runs),
            measure_simulate("SGD", 2, 500, runs),
        )
    for rule_name in ("SGD", "NGD"):
        yield create_comparison_row(
            f"{rule_name}, N = 10⁶",
            "ours at N = 500",
            measure_simulate(rule_name, 2, 500),
            measure_simulate(rule_name, 2, 10**6),
        )


def benchmark_batches(short: bool) -> Iterator[Row]:
    """Time AdaTron on correlated batches against NumPy, with each way of drawing the inputs."""
    baselines = {"bits": "NumPy, 16 raw bits a flip", "floats": "NumPy, a float a flip", "Gaussian": "NumPy"}
    for source, baseline in baselines.items():
        is_binary = source != "Gaussian"
        for batch_size in (10, 100):
            task = aj.Perceptron(inputs=aj.Correlated(batch_size, 0.6, binary=is_binary))
            numpy_call = functools.partial(numpy_loops.simulate_adatron, 1000, batch_size, 0.6, source)
            our_call = create_simulation_call(task, aj.AdaTron(), 1000)
            np.testing.assert_allclose(numpy_call(4000), our_call(4000).eps_g[0, 0], rtol=0.2)
            job = f"AdaTron, N = 1000, {'binary' if is_binary else 'Gaussian'} batches of {batch_size}"
            yield create_comparison_row(
                job, baseline, measure_microseconds(numpy_call), measure_microseconds(our_call)
            )


class _SizeCase(NamedTuple):
    """One row of `benchmark_sizes`."""

    rule_name: str
    k: int
    n: int
    runs: int
    time_count: int
    dtype: type = np.float64
    is_log_spaced: bool = False


_SIZE_CASES = [
    _SizeCase("SGD", 1, 50, 1, 10),
    _SizeCase("ANGD", 2, 50, 1, 10),
    _SizeCase("SGD", 2, 500, 1024, 100, np.float32),
    _SizeCase("SGD", 2, 50, 1, 10_000, is_log_spaced=True),
    _SizeCase("SGD", 2, 50, 64, 10_000),
    _SizeCase("SGD", 4, 50, 1, 100),
    _SizeCase("SGD", 6, 50, 1, 100),
    _SizeCase("SGD", 8, 100, 16, 100),
    _SizeCase("SGD", 16, 50, 1, 10),
    _SizeCase("SGD", 16, 10_000, 1, 10),
    _SizeCase("SGD", 4, 10**6, 1, 100, np.float32),
    _SizeCase("NGD", 1, 50, 1, 10),
    _SizeCase("NGD", 4, 100, 16, 100, is_log_spaced=True),
    _SizeCase("NGD", 16, 50, 1, 10),
    _SizeCase("ANGD", 1, 50, 1, 10),
    _SizeCase("ANGD", 1, 50, 1024, 10),
    _SizeCase("ANGD", 2, 200, 16, 100, is_log_spaced=True),
    _SizeCase("ANGD", 2, 500, 1, 10_000),
    _SizeCase("ANGD", 2, 500, 1, 100, np.float32),
    _SizeCase("ANGD", 16, 50, 1, 10),
]


def benchmark_sizes(short: bool) -> Iterator[Row]:
    """Time `simulate` against a scan over a range of K, N, runs, recorded times and precisions."""
    for rule_name, k, n, runs, time_count, dtype, is_log_spaced in _SIZE_CASES[: 3 if short else None]:
        fractions = np.geomspace(1e-4, 1, time_count) if is_log_spaced else np.linspace(0, 1, time_count)
        call = create_simulation_call(
            create_committee(k), RULES[rule_name], n, fractions, runs=runs, dtype=dtype
        )
        jax.clear_caches()
        cold_seconds, _ = time_call(functools.partial(call, 1))
        our_microseconds = measure_microseconds(call, runs, max(256, time_count))
        scan_microseconds = measure_scan(rule_name, k, n, runs, dtype)
        yield {
            "rule": rule_name,
            "K": k,
            "N": n,
            "runs": runs,
            "times": f"{time_count} log" if is_log_spaced else str(time_count),
            "dtype": dtype.__name__,
            "cold s": cold_seconds,
            "our µs": our_microseconds,
            "scan µs": scan_microseconds,
            "speed-up": scan_microseconds / our_microseconds,
            "peak MB": measure_peak_megabytes(functools.partial(call, 1024)),
        }


# The rule's name, K, N and the number of runs.
_ACCELERATOR_CASES = [
    ("SGD", 2, 500, 4096),
    ("NGD", 2, 50, 4096),
    ("ANGD", 2, 500, 1),
    ("ANGD", 2, 50, 1024),
    ("ANGD", 4, 1000, 1),
    ("NGD", 4, 50, 1024),
]


def benchmark_accelerator(short: bool) -> Iterator[Row]:
    """Time jobs on a GPU or TPU, against the scan on that device and against `simulate` on the CPU."""
    if jax.default_backend() == "cpu":
        return
    for rule_name, k, n, runs in _ACCELERATOR_CASES[: 3 if short else None]:
        call = create_simulation_call(create_committee(k), RULES[rule_name], n, runs=runs)
        cold_seconds, _ = time_call(functools.partial(call, 1))
        our_microseconds = measure_simulate(rule_name, k, n, runs)
        scan_microseconds = measure_scan(rule_name, k, n, runs)
        with jax.default_device("cpu"):
            cpu_microseconds = measure_simulate(rule_name, k, n, runs)
        yield {
            "rule": rule_name,
            "K": k,
            "N": n,
            "runs": runs,
            "cold s": cold_seconds,
            "our µs": our_microseconds,
            "scan µs": scan_microseconds,
            "speed-up": scan_microseconds / our_microseconds,
            "our µs on the CPU": cpu_microseconds,
        }


def benchmark_options(short: bool) -> Iterator[Row]:
    """Time one run at K = 3 and N = 400, with one option changed at a time."""
    n = 400
    sgd = RULES["SGD"]
    ngd = RULES["NGD"]
    samples = np.random.default_rng(0).normal(size=(2 * n, n))
    tanh = aj.Activation(jax.numpy.tanh)
    decay_schedule = aj.Schedule([0, 100], [1, 0.1])
    jobs = {
        "SGD": (sgd, {}),
        "SGD, explicit": (sgd, {}),
        "SGD, schedules of η and noise": (aj.SGD(decay_schedule), {"noise": decay_schedule}),
        "SGD, tanh": (sgd, {"activation": tanh}),
        "SGD, drift": (sgd, {"drift": 0.01}),
        "SGD, drift, explicit": (sgd, {"drift": 0.01}),
        "SGD, a diagonal covariance": (sgd, {"inputs": aj.Gaussian(np.geomspace(0.01, 3, n))}),
        "SGD, a dense covariance": (sgd, {"inputs": aj.Gaussian(np.cov(samples.T))}),
        "Adam": (aj.OptaxRule(optax.adam(1.0), 0.1), {}),
        "NGD": (ngd, {}),
        "NGD, tanh": (ngd, {"activation": tanh}),
    }
    for job, (rule, task_options) in list(jobs.items())[: 2 if short else None]:
        task = create_committee(3, **task_options)
        method = "explicit" if "explicit" in job else "auto"
        call = create_simulation_call(task, rule, n, np.linspace(0, 1, 10), method=method)
        jax.clear_caches()
        cold_seconds, _ = time_call(functools.partial(call, 1))
        yield {"job": job, "cold s": cold_seconds, "µs": measure_microseconds(call, min_steps=256)}


def benchmark_training(short: bool) -> Iterator[Row]:
    """Time `train` on given examples against a scan, and time its gradient."""
    check_baselines()
    cases = [("SGD", 500, 20_000), ("ANGD", 50, 20_000), ("ANGD", 500, 5_000)]
    for rule_name, n, example_count in cases[: 1 if short else None]:
        rng = np.random.default_rng(0)
        rule = RULES[rule_name]
        J = jax.device_put(rng.normal(size=(2, n)) / n**0.5)
        inputs = jax.device_put(rng.normal(size=(example_count, n)))
        targets = jax.device_put(rng.normal(size=example_count))
        run_scan = jax.jit(functools.partial(plain_scan.apply_rule, rule_name, float(rule.eta), 0.1))
        scan_state = plain_scan.create_state(rule_name, J)
        scan_seconds = time_repeated_calls(functools.partial(run_scan, scan_state, inputs, targets)).warm
        our_seconds = time_repeated_calls(functools.partial(aj.train, rule, J, inputs, targets)).warm
        compute_gradient = jax.jit(jax.grad(lambda *arguments: aj.train(*arguments).weights.sum()))
        gradient_timing = time_repeated_calls(functools.partial(compute_gradient, rule, J, inputs, targets))
        row = create_comparison_row(
            f"{rule_name}, N = {n}",
            "scan",
            1e6 * scan_seconds / example_count,
            1e6 * our_seconds / example_count,
        )
        yield row | {"gradient, in calls": gradient_timing.warm / our_seconds}
