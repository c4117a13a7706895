"""A simulation's options, and the choice of its method and its device."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from .. import checks
from ..data.band_overlaps import GRID_SIZE, can_record_bands
from ..executor.placement import clear_user_mesh, is_small_job, use_device
from ..io.settings import describe_settings
from ..memory import get_available_bytes
from ..numerics.device_profile import get_device_profile
from ..rules.base import AbstractRule
from ..tasks.base import AbstractTask
from .driver import Driver
from .experiment import Experiment
from .explicit import ExplicitMethod
from .method import AbstractMethod
from .reduced import ReducedMethod, compute_min_band_size


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `simulate` other than the task and the rule.

    The explicit method stores weights in `n` dimensions. The reduced method stores only their overlaps, so
    its cost does not depend on `n`. A band is a set of input dimensions with equal variance.
    """

    alphas: np.ndarray
    n: int
    key: Array
    runs: int
    start: str
    method: str
    dtype: np.dtype
    keep_state: bool
    records_bands: bool = False

    @classmethod
    def from_arguments(
        cls, alphas: Any, n: Any, key: Any, runs: Any, start: str, method: str, dtype: Any, keep_state: bool
    ) -> Self:
        """Convert and validate a user's arguments."""
        checks.require_choice("start", start, "overlaps", "random")
        checks.require_choice("method", method, "auto", "explicit", "reduced")
        checks.require_choice("keep_state", keep_state, True, False)
        if not any(np.dtype(allowed) == dtype for allowed in (np.float32, np.float64)):
            raise ValueError(f"dtype must be float32 or float64, got {dtype!r}")
        if np.dtype(dtype) == np.float64:
            checks.require_x64("simulate with dtype=float64")
        checks.as_times("alphas", alphas)
        alphas = np.atleast_1d(np.asarray(alphas, float))
        n = checks.as_count("n", n, minimum=2)
        max_updates = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max - 2**12
        message = f"alphas ask for {alphas[-1] * n:.3g} updates; the limit is {max_updates}"
        checks.require((alphas[-1] * n < max_updates, message))
        key = checks.as_key(key)
        return cls(alphas, n, key, checks.as_count("runs", runs), start, method, np.dtype(dtype), keep_state)

    def record_bands_if_small(self, task: AbstractTask) -> Self:
        """Return options that record the overlaps in each band, unless the curve would be too large."""
        if not (isinstance(task, AbstractTask) and task.supports_bands) or task.inputs.is_white:
            return self
        band_count = min(task.inputs.band_count, GRID_SIZE)
        is_small = can_record_bands(self.runs * len(self.alphas), sum(task.unit_counts), band_count)
        return dataclasses.replace(self, records_bands=is_small)

    def create_experiment(
        self, task: AbstractTask, rule: AbstractRule, previous: Experiment | None = None
    ) -> Experiment:
        """Return the validated experiment, which shares an equal covariance with `previous`."""
        return Experiment.from_arguments(
            task,
            rule,
            self.alphas,
            self.n,
            self.dtype,
            random_start=self.start == "random",
            records_bands=self.records_bands,
            previous=previous,
        )

    def create_driver(self, experiments: Sequence[Experiment]) -> Driver:
        """Return the `Driver` that runs `experiments`, on the device that suits their size.

        They must have one pytree structure.
        """
        first = experiments[0]
        run_count = len(experiments) * self.runs
        with use_device(is_small=True):
            is_small = is_small_job(self.select_method(first).estimate_run_size(first), run_count)
        with use_device(is_small=is_small), clear_user_mesh():
            method = self.select_method(first, run_count)
            return Driver(experiments, method, self.key, self.runs, self.alphas, self.keep_state)

    def describe_options(self) -> dict[str, Any]:
        """Return the entries of a curve's `settings` for these options."""
        key = " ".join(map(str, jax.random.key_data(self.key).tolist()))
        return describe_settings(
            n=self.n, runs=self.runs, start=self.start, method=self.method, dtype=self.dtype, key=key
        )

    def find_reduction_obstacle(self, experiment: Experiment) -> str | None:
        """Return what prevents the reduced method, or None if it applies."""
        if not experiment.traits.reducible:
            name = type(experiment.rule).__name__
            return f"the rule {name}, which is not an AbstractFieldRule or overrides step, learn or prepare"
        return experiment.task.inputs.find_reduction_obstacle() or (
            "keep_state=True" if self.keep_state else None
        )

    def select_method(self, experiment: Experiment, run_count: int = 1) -> AbstractMethod:
        """Return the method for `run_count` runs on the current device. "auto" selects the cheaper one."""
        obstacle = self.find_reduction_obstacle(experiment)
        if self.method == "reduced" and obstacle:
            raise ValueError(f'method="reduced" does not apply to {obstacle}; use "auto" or "explicit"')
        k, m = experiment.task.unit_counts
        batch = experiment.task.inputs.batch
        random_start = self.start == "random"
        sizes = np.asarray(experiment.factor.sizes)
        # A reduced update costs O(K³) for each band, which can exceed an explicit one in few dimensions.
        is_cheaper = (k <= 2 and len(sizes) == 1) or self.n * batch >= 40 * k * len(sizes)
        is_requested = self.method == "reduced" or (self.method == "auto" and is_cheaper)
        has_wide_bands = sizes[sizes > 0].min() >= compute_min_band_size(k, m, experiment.has_drift)
        shared = random_start, experiment.has_drift, self.records_bands
        if is_requested and has_wide_bands and not obstacle:
            block_size = max(1, min(256, 2**15 // (batch * (k + m) * len(sizes))))
            has_duplicates = not random_start and experiment.has_duplicate_units
            method = ReducedMethod(self.n, block_size, *shared, has_duplicate_units=has_duplicates)
        else:
            method = ExplicitMethod(self.n, experiment.traits.block, *shared)
            if not experiment.traits.any_block:
                return method
        return self._enlarge_blocks(method, experiment, run_count)

    def _enlarge_blocks(
        self, method: AbstractMethod, experiment: Experiment, run_count: int
    ) -> AbstractMethod:
        """Return `method` with more updates per block, so that an accelerator waits for the host less often.

        The block size doubles up to the device's `min_block_size`, as far as its memory allows.
        """
        while method.block_size < get_device_profile().min_block_size:
            larger = dataclasses.replace(method, block_size=2 * method.block_size)
            if (
                4 * run_count * self.dtype.itemsize * larger.estimate_run_size(experiment)
                > get_available_bytes()
            ):
                break
            method = larger
        return method
