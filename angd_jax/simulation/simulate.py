"""Finite-N runs of a rule on a task."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .. import checks
from ..curve import Curve
from ..executor.chunks import create_progress_bar
from ..executor.placement import run_as_small_job
from ..io.settings import describe_settings
from ..numerics.sampling import wrap_keys
from ..rules.base import AbstractRule
from ..schedules import evaluation
from ..tasks.base import AbstractTask
from .checkpoints.file import Checkpoint
from .checkpoints.identity import JobFingerprint
from .options import Options


@run_as_small_job
def simulate(
    task: AbstractTask,
    rule: AbstractRule,
    alphas: checks.Numbers,
    *,
    n: int,
    key: Array,
    runs: int = 1,
    start: str = "overlaps",
    method: str = "auto",
    dtype: DTypeLike = jnp.float64,
    keep_state: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Curve:
    """Simulate independent runs in `n` dimensions, recorded after round(α·n) updates for each α in `alphas`.

    Args:
        task: What is learned, and from which inputs.
        rule: The learning rule.
        alphas: Increasing times ≥ 0.
        n: The dimension N of the inputs.
        key: A JAX random key or a seed. With the method and the dtype it fixes each run, whatever `alphas`,
            `runs` and the devices are.
        runs: The number of runs.
        start: "overlaps" for weights with exactly the task's Q, R and T, or "random" for J ~ N(0, I/n).
        method: "explicit" (weights in n dimensions), "reduced" (cost independent of n) or "auto".
        dtype: float64 or float32.
        keep_state: Add the final `state` and the `teacher` weights to the curve. Implies "explicit".
        checkpoint: A file in which to save progress. The same call resumes from it.
        progress: Whether to show a progress bar. By default, only in a terminal or a notebook.

    Returns:
        A `Curve` with a leading axis of runs. A run that diverges is NaN from then on, has `ok` false, and
        issues a warning.

    Examples:
        >>> runs = aj.simulate(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10], n=100, key=0, runs=4)
        >>> runs.eps_g.shape, bool(runs.ok.all())
        ((4, 2), True)
    """
    if checks.is_traced((task, rule, alphas, key)) or checks.is_inside_jit():
        raise TypeError(
            "simulate cannot run under jit, vmap or grad; use sweep, or train on your own examples"
        )
    options = Options.from_arguments(alphas, n, key, runs, start, method, dtype, keep_state)
    options = options.record_bands_if_small(task)
    file = None if checkpoint is None else Checkpoint(checkpoint)
    if (
        file
        and not file.supports_band_overlaps
        and isinstance(task, AbstractTask)
        and task.band_overlaps is not None
    ):
        checks.warn_caller(
            f"checkpoint {file.path} holds runs that began without the task's band_overlaps, and they "
            "continue without them. Give another path for runs from the weights' own orientation."
        )
        task = checks.replace(task, band_overlaps=None)
    experiment = options.create_experiment(task, rule)
    if file and method == "auto" and not options.find_reduction_obstacle(experiment):
        # The methods draw different examples, so a run must continue with the one that it began with.
        options = dataclasses.replace(options, method=file.method or method)
    driver = options.create_driver([experiment])
    option_settings = options.describe_options() | {"method": driver.method.name}
    if file:
        fingerprint = JobFingerprint.from_experiment(
            experiment, driver.method, options.alphas, option_settings | {"keep_state": keep_state}
        )
        file.claim(fingerprint)
        driver.method = dataclasses.replace(
            driver.method, code_digest=str(fingerprint.code.get("digest", ""))
        )
    with create_progress_bar(progress, driver.update_count, " updates") as bar:
        result = driver.run(bar, file)

    ok = ~np.isnan(np.asarray(result.observables.eps_g)).any(1)
    warn_of_failures(ok, "runs")
    times, ok, (observables, state, teacher) = jax.device_put((options.alphas, ok, result))
    settings = describe_settings(task=experiment.task, rule=experiment.rule) | option_settings
    task = evaluation.trace_functions(task.validate(), options.alphas, jax.dtypes.canonicalize_dtype(float))
    return Curve(task, times, observables, ok, settings, wrap_keys(state), teacher)


def warn_of_failures(ok: np.ndarray | np.bool_, member_name: str) -> None:
    """Warn with the number of false entries in `ok`, which are called `member_name`, such as "runs"."""
    if not ok.all():
        checks.warn_caller(
            f"{np.sum(~ok)} of {ok.size} {member_name} diverged, and are NaN from there on; see `ok`"
        )
