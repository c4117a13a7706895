"""`Curve`, the result of `solve` and `simulate`."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
lazy import xarray

from . import checks
from .data.bands import compress_spectrum
from .data.inputs import AbstractInputs
from .io import datasets
from .io.legacy_datasets import is_decoded_task_reliable
from .io.settings import describe_settings, encode_values, format_settings
from .io.stored_types import RULES
from .models.activations.base import AbstractActivation
from .order_parameters import OrderParameters, Overlaps
from .rules.state import State
from .schedules import evaluation
from .tasks.base import AbstractTask, Observables
from .tasks.committee import FLOOR, Committee


class Curve(eqx.Module):
    """A learning curve: the generalisation error and the overlaps at each recorded time.

    `solve`, `simulate` and `from_xarray` create it. From `simulate`, all arrays except `alpha` and `T` have a
    leading axis of runs. After a failure, such as divergence, the values are NaN.

    Attributes:
        alpha: The recorded times α.
        eps_g: The generalisation error ε_g.
        Q: The overlaps between student units.
        R: The overlaps between student and teacher units.
        T: The overlaps between teacher units.
        head: The student's output weights.
        band_overlaps: Each spectral band's contribution to [[Q, R], [Rᵀ, T]], which has the size L = K + M.
            None if it was not recorded, as for white inputs.
        ok: False if the solve or the run failed.
        state: The final `State` of each run with `keep_state=True`, otherwise None.
        teacher: The teacher's weights in each run with `keep_state=True`, otherwise None.
        task: The task. None if the curve was loaded and its task could not be reconstructed.

    Examples:
        >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
        >>> curve.eps_g.shape, curve.Q.shape, bool(curve.ok)
        ((3,), (3, 2, 2), True)
    """

    alpha: Float[Array, "... times"]
    eps_g: Float[Array, "*runs times"]
    Q: Float[Array, "*runs times K K"]
    R: Float[Array, "*runs times K M"]
    T: Float[Array, "... M M"]
    head: Float[Array, "*runs times K"]
    band_overlaps: Float[Array, "*runs times L L bands"] | None
    ok: Bool[Array, "*runs"]
    state: State | None
    teacher: Float[Array, "*runs M N"] | None
    task: AbstractTask | None
    _floor: Any
    # The settings are split into arrays, which are pytree leaves, and all other values, which are static.
    _numbers: dict[str, Array]
    _labels: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        task: AbstractTask | None,
        alpha: Array,
        observables: Observables,
        ok: Array,
        settings: dict[str, Any],
        state: State | None = None,
        teacher: Array | None = None,
        T: Any = None,
        floor: float = FLOOR,
    ) -> None:
        """Store the `observables` (ε_g and the overlaps) at the times `alpha`, and the flat `settings`.

        `T` and `floor`, the smallest resolved ε_g, are used only if `task` is None.
        """
        self.task = task
        self.alpha = alpha
        self.T = T if task is None else task.T
        self.ok = ok
        self.eps_g, self.Q, self.R, self.head, self.band_overlaps = observables
        self._floor = (
            np.float64(floor)
            if task is None
            else task.compute_largest_floor(checks.to_numpy_if_concrete(alpha)[-1])
        )
        self.state = state
        self.teacher = teacher
        self._numbers = {name: value for name, value in settings.items() if eqx.is_array(value)}
        self._labels = tuple((name, value) for name, value in settings.items() if name not in self._numbers)

    @property
    def settings(self) -> dict[str, Any]:
        """The task, rule and options that produced the curve, with flat names such as "rule_eta"."""
        return dict(self._labels) | self._numbers

    @property
    def floor(self) -> Any:
        """The smallest ε_g that is resolved above rounding error."""
        return checks.to_numpy_if_concrete(self._floor).max()

    @property
    def _observables(self) -> Observables:
        return Observables(self.eps_g, self.Q, self.R, self.head, self.band_overlaps)

    @property
    def cosine(self) -> Float[Array, "... times K M"]:
        """The cosine Rᵢₙ/√(Qᵢᵢ Tₙₙ) of student unit i and teacher unit n, or 0 for a zero-length unit."""
        student_norms_squared = jnp.diagonal(self.Q, axis1=-2, axis2=-1)[..., :, None]
        teacher_norms_squared = jnp.diagonal(self.T, axis1=-2, axis2=-1)[..., None, None, :]
        products = student_norms_squared * jax.lax.broadcast_to_rank(
            teacher_norms_squared, student_norms_squared.ndim
        )
        return self.R / jnp.sqrt(jnp.where(products == 0, 1, products))

    def time_to(self, level: checks.Numbers) -> Float[Array, "*shape"]:
        """Return the α at which ε_g first falls to `level`, by linear interpolation of log ε_g.

        Args:
            level: A positive value of ε_g, or an array of them.

        Returns:
            The times, of shape (*runs, *level.shape). They are differentiable. A time is NaN if ε_g never
            reaches `level`, or if the recorded times do not determine it: ε_g is already below `level` at a
            first time after 0, or it drops to the `floor` between two times that are more than 10% apart.

        Raises:
            ValueError: If `level` is not positive.

        Examples:
            >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
            >>> round(float(curve.time_to(0.1)), 1)
            5.5
        """
        level = checks.as_array("level", level, self.eps_g.dtype)
        checks.require(
            ((checks.to_numpy_if_concrete(level) > 0).all(), f"level must be positive, got {level}")
        )
        times = jax.vmap(_find_crossing_time, in_axes=(None, None, None, 0), out_axes=-1)(
            self.alpha, self.eps_g, self.floor, level.ravel()
        )
        return times.reshape(self.eps_g.shape[:-1] + level.shape)

    def task_at(self, index: int, run: int = 0) -> AbstractTask:
        """Return the task whose initial student is the one recorded at `alpha[index]`.

        Use it to continue learning. The task's schedules continue from that time. A rule's schedules and its
        memory, such as ANGD's Fisher estimate, restart.

        Args:
            index: An index into `alpha`. It may be negative.
            run: The index of the run, for a curve from `simulate`.

        Raises:
            IndexError: If `index` or `run` is out of range.
            ValueError: If the curve is NaN at `index`, has no `task`, or lacks required `band_overlaps`.

        Examples:
            >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
            >>> np.allclose(curve.task_at(-1).Q, curve.Q[-1])
            True
        """
        task = self._require_task()
        named_indices = [("run", run)] * (self.eps_g.ndim - 1) + [("index", index)]
        for (name, value), size in zip(named_indices, self.eps_g.shape, strict=True):
            if not -size <= value < size:
                raise IndexError(f"{name} {value} is out of range for an axis of size {size}")
        indices = tuple(value for _, value in named_indices)
        selected = jax.tree.map(lambda x: x[indices], self._observables)
        has_failed = checks.to_numpy_if_concrete(jnp.isnan(selected.eps_g))
        checks.require((~has_failed, f"index {index} is past the point where this curve failed"))
        has_bands = selected.band_overlaps is not None and bool(jnp.isfinite(selected.band_overlaps).all())
        if not (has_bands or task.inputs.is_white):
            selected = selected._replace(band_overlaps=self._infer_band_overlaps(task, index))
        if evaluation.find_schedules(task):
            task = evaluation.shift_time_origin(task, self.alpha[index])
        return task.replace_student(selected)

    def _infer_band_overlaps(self, task: AbstractTask, index: int) -> Array | None:
        """Return the `band_overlaps` at `index` of a curve that did not record them, or raise ValueError.

        None stands for the task's default distribution of the overlaps over the bands.
        """
        initial_band_overlaps = task.band_overlaps
        starts_from_task = self.settings.get("start") != "random"
        if _has_one_band(task.inputs):
            return None
        if starts_from_task and self.alpha[index] == 0:
            return initial_band_overlaps
        # Under NGD, a student that is distributed uniformly over the input dimensions remains so.
        starts_uniform = (
            starts_from_task
            and initial_band_overlaps is None
            and not self.settings.get("task_inputs_alignment")
        )
        if starts_uniform and (rule := RULES.get(self.settings.get("rule", ""))) and rule.whitens_inputs:
            return None
        raise ValueError(
            "task_at needs the overlaps in each band of a Spectrum or a covariance, and this curve has no "
            "band_overlaps. Only solve and simulate record them, for a Committee, and only up to 4 million "
            "numbers: record fewer times or runs."
        )

    def error_for(self, teacher_head: checks.Numbers) -> Float[Array, "... times"]:
        """Return ε_g of the recorded students against the same teacher units with another head.

        With the head of an earlier task, this measures forgetting.

        Args:
            teacher_head: The teacher's output weights, of shape (M,).

        Returns:
            An array with the shape of `eps_g`.

        Raises:
            ValueError: If `task` is not a `Committee` with Gaussian fields, or `teacher_head` is invalid.

        Examples:
            >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
            >>> round(float(curve.error_for([1, 0])[-1]), 2)
            0.17
        """
        task = self._require_task()
        head = checks.as_array("teacher_head", teacher_head)
        if not isinstance(task, Committee):
            raise ValueError("error_for needs a Committee: a Perceptron has no teacher_head")
        if not task.inputs.has_gaussian_fields:
            raise ValueError(
                f"error_for needs Gaussian fields, but the inputs {type(task.inputs).__name__} override "
                "`draw`; simulate with keep_state=True, and use state.predict"
            )
        checks.require_shape("teacher_head", head, len(task.T))
        checks.require(checks.check_finite("teacher_head", checks.to_numpy_if_concrete(head)))
        task = checks.replace_without_validation(task, {"teacher_head": head})
        return compute_errors_from_overlaps(task, Overlaps(self.Q, self.R, self.head))

    def _require_task(self) -> AbstractTask:
        """Return `task`, or raise ValueError if it is None."""
        if self.task is None:
            raise ValueError(
                "this curve was loaded without its task. Either the dataset has no `settings` for this "
                "member, or the task contains user-defined code; if that is an activation, pass it as "
                "Curve.from_xarray(dataset, activation=...)"
            )
        return self.task

    def to_xarray(self) -> xarray.Dataset:
        """Return the curve as a Dataset, which `.to_netcdf(path)` can save.

        Returns:
            A Dataset with the settings both in its attributes and, as JSON, in the variable `settings`. It
            does not contain `state` or `teacher`.

        Examples:
            >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
            >>> curve.to_xarray()["R"].dims
            ('alpha', 'student', 'teacher')
        """
        run_dimensions = ("run",) * (self.eps_g.ndim - 1)
        dataset = datasets.create_dataset(
            self.alpha, self._observables, self.ok, self.settings, run_dimensions, self.floor
        )
        settings = np.array(format_settings(encode_values(self.settings), self.floor), object)
        return dataset.assign(T=(("teacher", "other_teacher"), np.array(self.T)), settings=settings)

    @classmethod
    def from_xarray(
        cls,
        dataset: xarray.Dataset,
        *,
        activation: AbstractActivation | None = None,
        teacher_activation: AbstractActivation | None = None,
    ) -> Self:
        """Reconstruct a curve from a Dataset.

        Args:
            dataset: A result of `to_xarray`, possibly loaded from netCDF, or one member of a sweep or of a
                concatenation.
            activation: The student's activation, if it is user-defined. A Dataset stores no code, and
                `task_at` and `error_for` need the activation.
            teacher_activation: The same for the teacher.

        Returns:
            The curve, without `state`. Its `task` is None if it cannot be reconstructed.

        Raises:
            TypeError: If `dataset` is not a Dataset.
            ValueError: If `dataset` does not contain exactly one curve.

        Examples:
            >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10, 100])
            >>> aj.Curve.from_xarray(curve.to_xarray()).settings["rule"]
            'SGD'
        """
        observables = datasets.read_observables(dataset)
        alpha = np.atleast_1d(dataset["alpha"].values)
        checks.as_times("the dataset's alpha", alpha)
        settings, floor = datasets.read_settings(dataset)
        observables = datasets.remove_padding(observables, settings)
        k, m = observables.R.shape[-2:]
        task = datasets.decode_task(settings, k, m, activation, teacher_activation)
        T = datasets.read_teacher_overlaps(dataset, settings, m)
        if task is not None and not is_decoded_task_reliable(task, dataset, settings, observables, T):
            task = None
        settings |= ({} if task is None else describe_settings(task=task)) | datasets.read_labels(dataset)
        ok = dataset["ok"].astype(bool)
        ok = ok.all("alpha") if "alpha" in ok.dims else ok
        alpha, observables, ok, T = jax.device_put((alpha, observables, ok.values, T))
        return cls(task, alpha, observables, ok, settings, T=T, floor=floor)

    def __repr__(self) -> str:
        """Summarise the rule, the task, the times, the median final ε_g and any failures in one line."""
        labels = dict(self._labels)
        source = f"N = {self.settings['n']}, runs = {self.ok.size}" if "n" in self.settings else "theory"
        rule_name = labels.get("rule", "a rule")
        task_name = labels.get("task", "a task")
        text = f"Curve({rule_name} on {task_name}, {source}, {self.alpha.shape[-1]} times"
        alpha, eps_g, ok = (checks.to_numpy_if_concrete(x) for x in (self.alpha, self.eps_g, self.ok))
        if all(isinstance(x, np.ndarray) for x in (alpha, eps_g, ok)):
            text += f" to α = {alpha.max():g}"
            if ok.any():
                text += f", final ε_g = {np.median(eps_g[..., -1][ok]):.3g}"
            if not ok.all():
                text += f", {np.sum(~ok)} failed" if ok.ndim else ", failed"
        return text + ")"


@eqx.filter_jit
def compute_errors_from_overlaps(task: Committee, overlaps: Overlaps) -> Float[Array, "*shape"]:
    """Return ε_g for `overlaps` with any leading axes, with the task's schedules evaluated at α = 0."""
    leading_shape = overlaps.head.shape[:-1]
    rows = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[len(leading_shape) :]).astype(task.T.dtype), overlaps
    )

    def compute_error(row: Overlaps) -> Array:
        coordinates = OrderParameters.from_overlaps(*row)
        return evaluation.evaluate_schedules(task, 0.0).compute_observables(coordinates).eps_g

    errors = jax.lax.map(compute_error, rows, batch_size=256)
    return errors.reshape(leading_shape)


def _has_one_band(inputs: AbstractInputs) -> bool:
    """Return True if all non-zero variances of the inputs are equal."""
    variances = np.asarray(compress_spectrum(inputs).variances)
    return bool(np.allclose(variances[variances > 0], variances.max(), rtol=1e-9, atol=0))


@jax.jit
def _find_crossing_time(
    alpha: Array, eps_g: Float[Array, "*runs times"], floor: Array, level: Float[Array, ""]
) -> Float[Array, "*runs"]:
    """Return the α at which each run's ε_g first falls to `level`, by linear interpolation of log ε_g.

    It is NaN if ε_g never does, or if the recorded times do not determine it. `floor` is the smallest ε_g
    that is resolved above rounding error.
    """
    is_below = eps_g <= level
    first_below = jnp.argmax(is_below, -1, keepdims=True)
    bracket = jnp.concatenate([jnp.maximum(first_below - 1, 0), first_below], -1)
    bracket_alphas = jnp.take_along_axis(jnp.broadcast_to(alpha, eps_g.shape), bracket, -1)
    alpha_before, alpha_after = jnp.moveaxis(bracket_alphas, -1, 0)
    error_before, error_after = jnp.moveaxis(jnp.take_along_axis(eps_g, bracket, -1), -1, 0)
    log_before, log_after = (
        jnp.log(jnp.maximum(error, jnp.asarray(floor, error.dtype))) for error in (error_before, error_after)
    )
    fraction = (log_before - jnp.log(level)) / jnp.where(log_before > log_after, log_before - log_after, 1)
    # ε_g may have reached the floor anywhere in the bracket. The interpolation then needs a short bracket.
    is_resolved = (level >= floor) & ((error_after > floor) | (alpha_before >= 0.9 * alpha_after))
    is_determined = is_below.any(-1) & jnp.where(first_below[..., 0] == 0, alpha_after == 0, is_resolved)
    return jnp.where(is_determined, alpha_before + fraction * (alpha_after - alpha_before), jnp.nan)
