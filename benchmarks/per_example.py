"""Microseconds per example and run, for `simulate` and for each baseline."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import angd_jax as aj
from tests.oracles import plain_scan

from .baselines import numpy_loops
from .timing import time_call, time_repeated_calls

RULES = {"SGD": aj.SGD(0.5), "NGD": aj.NGD(0.01), "ANGD": aj.ANGD(0.01, 0.1)}
_TARGET_SECONDS = 0.8


@functools.cache
def check_baselines() -> None:
    """Assert that every baseline gives the same weights as `train` on the same examples."""
    rng = np.random.default_rng(0)
    J = rng.normal(size=(2, 30)) / 5
    inputs = rng.normal(size=(200, 30))
    targets = rng.normal(size=200)
    scan_weights = {}
    for name, rule in RULES.items():
        state = plain_scan.create_state(name, jnp.asarray(J))
        scan_weights[name], _ = plain_scan.apply_rule(
            name, float(rule.eta), 0.1, state, jnp.asarray(inputs), jnp.asarray(targets)
        )
        np.testing.assert_allclose(scan_weights[name], aj.train(rule, J, inputs, targets).weights, atol=1e-9)
    blas_weights = numpy_loops.train_angd(J, zip(inputs, targets, strict=True), 0.01, 0.1)
    np.testing.assert_allclose(blas_weights, scan_weights["ANGD"], atol=1e-9)


def _choose_step_count(call: Callable[[int], Any], min_steps: int) -> int:
    """Return a step count for which `call(step_count)` takes long enough that its set-up is negligible."""
    step_count = min_steps
    while True:
        call(step_count)
        seconds, _ = time_call(functools.partial(call, step_count))
        if seconds > _TARGET_SECONDS / 2:
            return step_count
        step_count *= 2 ** int(np.clip(np.log2(_TARGET_SECONDS / seconds), 1, 8))


def measure_microseconds(call: Callable[[int], Any], runs: int = 1, min_steps: int = 4) -> float:
    """Return the warm microseconds per step and run of `call`, whose argument is the step count."""
    step_count = _choose_step_count(call, min_steps)
    return 1e6 * time_repeated_calls(functools.partial(call, step_count)).warm / (step_count * runs)


def create_simulation_call(
    task: Any, rule: Any, n: int, time_fractions: Any = (1.0,), **options: Any
) -> Callable[[int], aj.Curve]:
    """Return `simulate` as a function of the step count. It records at `time_fractions` of that count."""

    def simulate_steps(step_count: int) -> aj.Curve:
        alphas = np.array(time_fractions) * step_count / n
        return aj.simulate(task, rule, alphas, n=n, key=jax.random.key(0), progress=False, **options)

    return simulate_steps


def create_committee(k: int, **options: Any) -> aj.Committee:
    """Return a task with K = M = `k` and a fixed random start."""
    return aj.Committee.random(jax.random.key(0), k, k, **options)


def measure_simulate(rule_name: str, k: int, n: int, runs: int = 1, **options: Any) -> float:
    """Return the microseconds per example and run of `aj.simulate`."""
    # ANGD gets at least eight blocks, as any real run has.
    min_steps = 1024 if rule_name == "ANGD" else 4
    call = create_simulation_call(create_committee(k), RULES[rule_name], n, runs=runs, **options)
    return measure_microseconds(call, runs, min_steps)


def measure_scan(rule_name: str, k: int, n: int, runs: int = 1, dtype: type = np.float64) -> float:
    """Return the microseconds per example and run of a plain `lax.scan`."""
    check_baselines()
    eta = float(RULES[rule_name].eta)
    return measure_microseconds(
        lambda step_count: plain_scan.simulate_weights(rule_name, eta, 0.1, k, n, step_count, runs, dtype),
        runs,
    )


def measure_blas(k: int, n: int) -> float:
    """Return the microseconds per example of ANGD by in-place BLAS calls."""
    check_baselines()
    return measure_microseconds(
        lambda step_count: numpy_loops.simulate_angd(k, n, step_count, 0.01, 0.1), min_steps=256
    )
