"""What is simulated: a validated task and rule, with weights that have the task's overlaps."""

from typing import Any, Self

import equinox as eqx
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import checks
from ..data.band_overlaps import expand_to_input_bands
from ..data.covariance_factor import AbstractFactor, BandFactor, IdentityFactor
from ..memory import check_available_memory
from ..models.activations.base import check_activation
from ..numerics.linalg import find_duplicate_vectors
from ..order_parameters import assemble_gram_matrix
from ..rules.base import AbstractRule, check_start_at_extremes, validate_task_and_rule
from ..rules.state import Student
from ..rules.traits import StepTraits
from ..schedules import evaluation
from ..tasks.base import AbstractTask, Snapshot
from ..tasks.committee import OVERLAP_ROUNDING
from .data_source import DataSource

_DUPLICATE_TOLERANCE = 5e-16


class Experiment(eqx.Module):
    """All that a run in `n` dimensions needs besides its key, in the run's dtype.

    `teacher` and `student` are components in an orthonormal basis of min(K + M, rank) vectors, of which the
    first m = min(M, rank) span the teacher. The rank is N, less any dimensions without variance.

    `factor` is A, which turns a white draw z into the input A z.
    """

    task: AbstractTask
    rule: AbstractRule
    teacher: Float[Array, "M m"]
    student: Float[Array, "K rows"]
    factor: AbstractFactor
    largest_values: dict[str, Array]
    """The largest values of the task's schedules, and of its initial Q. They set the divergence limit."""
    n: int = eqx.field(static=True)

    @classmethod
    def from_arguments(
        cls,
        task: Any,
        rule: Any,
        alphas: np.ndarray,
        n: int,
        dtype: Any,
        *,
        random_start: bool,
        records_bands: bool,
        previous: Self | None,
    ) -> Self:
        """Validate a user's `task` and `rule` for runs up to the last of `alphas`.

        If the inputs are those of the `previous` experiment, their factor is shared and not stored again.
        """
        task, rule = validate_task_and_rule(task, rule, alphas, dtype)
        check_activation(task.activation, "product")
        check_activation(task.teacher.activation, "product", is_teacher=True)
        k, m = task.unit_counts
        # Any random start has independent units, so the identity stands for its Q in the rule's check.
        initial_Q = checks.as_array("Q", np.eye(k)) if random_start else task.Q
        check_start_at_extremes(rule, Student(task.student, initial_Q), task.inputs, n, alphas)
        check_rule_memory(rule, k, n, dtype)

        Q, R, T = (np.asarray(x, float) for x in (task.Q, task.R, task.T))
        scale = 0 if random_start else 1
        factor = _create_factor(task, n, dtype, previous)
        components = _compute_components(np.block([[T, scale * R.T], [scale * R, scale * Q]]), n, factor.rank)
        _check_drift(task, n, factor.rank, alphas)
        largest_values = evaluation.compute_largest_values(task, alphas[-1])
        if isinstance(factor, BandFactor) and task.supports_bands:
            if random_start:
                largest_values["Q"] = checks.as_array("Q", factor.mean_variance * np.eye(k))
            factor = _add_band_overlaps(
                factor, task, components[: m if random_start else k + m], records_bands
            )
        teacher = checks.as_array("T", components[:m, :m], dtype)
        student = checks.as_array("Q", components[m:], dtype)
        task, rule, largest_values = checks.cast_floats((task, rule, largest_values), dtype)
        return cls(task, rule, teacher, student, factor, largest_values, n)

    @property
    def data_source(self) -> DataSource:
        """The generator of this experiment's training examples."""
        return DataSource(self.task, self.teacher, self.factor, self.n)

    @property
    def traits(self) -> StepTraits:
        """The rule's requirements for simulation at this size, such as its block size and its memory."""
        return self.rule.step_traits(len(self.student), self.n, self.task.inputs.batch)

    @property
    def has_drift(self) -> bool:
        """Whether the teacher may rotate during the run: `task.drift` is positive or a schedule."""
        return callable(self.task.drift) or bool(np.asarray(self.task.drift) > 0)

    @property
    def uses_white_coordinates(self) -> bool:
        """Whether the rule runs in the coordinates in which the inputs are white."""
        return self.task.inputs.is_white or self.traits.whitens_inputs or self.traits.transformed is not None

    @property
    def has_duplicate_units(self) -> bool:
        """Whether two student units start equal or opposite."""
        components = np.asarray(self.student, float)
        first_indices, _ = find_duplicate_vectors(components @ components.T, _DUPLICATE_TOLERANCE)
        return bool((first_indices != np.arange(len(components))).any())

    def has_diverged(self, snapshot: Snapshot) -> Bool[Array, ""]:
        """Return True if the student in `snapshot` has diverged or is NaN."""
        squared_lengths = (snapshot.parallel_components**2).sum(1) + snapshot.orthogonal_gram.diagonal()
        if not self.uses_white_coordinates:
            squared_lengths /= self.factor.divergence_factor
        return evaluation.replace_nested_fields(self.task, self.largest_values).has_diverged(
            squared_lengths, snapshot.params
        )


def check_rule_memory(rule: AbstractRule, k: int, n: int, dtype: Any) -> None:
    """Raise a ValueError if the memory of `rule` does not fit on the device for one run."""
    check_available_memory(
        rule.step_traits(k, n, 1).memory * np.dtype(dtype).itemsize,
        f"{type(rule).__name__}'s estimate for K = {k} and N = {n}",
        "lower those, or use float32",
    )


def _create_factor(task: AbstractTask, n: int, dtype: Any, previous: Experiment | None) -> AbstractFactor:
    """Return the factor of the inputs' covariance, reusing the `previous` one if it has the same arrays."""
    if task.inputs.is_white:
        return IdentityFactor(n)
    if previous is not None and isinstance(previous.factor, BandFactor) and task.inputs.fixed_dimension:
        fields = vars(previous.task.inputs)
        if all(fields.get(name) is value for name, value in vars(task.inputs).items()):
            return checks.replace_without_validation(previous.factor, {"share_factors": None})
    return BandFactor.from_inputs(task.inputs, n, dtype)


def _add_band_overlaps(
    factor: BandFactor, task: AbstractTask, components: np.ndarray, records_bands: bool
) -> BandFactor:
    """Return `factor`, prepared to record overlaps by band, and to start from the task's `band_overlaps`.

    `components` are those of the teacher, followed by those of the student unless its start is random.

    A band is a set of input dimensions with equal variance.
    """
    if factor.variances is None and (records_bands or task.band_overlaps is not None):
        factor = factor.add_band_variances(task.inputs)
    if task.band_overlaps is None:
        return factor
    gram = np.asarray(assemble_gram_matrix(task.Q, task.R, task.T))
    overlaps = expand_to_input_bands(task.inputs, task.band_overlaps, (gram + gram.T) / 2)
    overlaps = np.roll(overlaps, len(task.T), (0, 1))
    return factor.add_share_factors(components, overlaps[: len(components), : len(components)])


def _check_drift(task: AbstractTask, n: int, rank: int, alphas: np.ndarray) -> None:
    """Raise a ValueError if the teacher's random rotation, `task.drift`, is impossible at this size.

    Its largest rate up to `alphas` must be at most `n`/2. It also needs 2M usable dimensions, of which there
    are `rank`.
    """
    drift = max(
        float(x.drift)
        for _, x in evaluation.iterate_extremes(task, evaluation.collect_sample_times(task, alphas))
    )
    checks.require(
        (drift <= n / 2, f"drift must be at most N/2 = {n / 2:g}, which renews the teacher in each update"),
        (drift == 0 or rank >= 2 * len(task.T), f"n = {n} is too small for drift, which needs 2M dimensions"),
    )


def _compute_components(gram: Float[np.ndarray, "L L"], n: int, rank: int) -> Float[np.ndarray, "L rows"]:
    """Return vectors with the Gram matrix `gram`, as the rows of a lower-triangular matrix.

    Raise a ValueError if they need more than the `rank` usable dimensions of the `n`.
    """
    values, vectors = np.linalg.eigh((gram + gram.T) / 2)
    required_rank = np.sum(values > OVERLAP_ROUNDING * values[-1])
    if required_rank > rank:
        size = f"n = {n}" if rank == n else f"n = {n}, with a variance in only {rank} dimensions,"
        raise ValueError(
            f"{size} is too small for these overlaps, which need at least {required_rank} dimensions"
        )
    rows = np.linalg.qr((vectors * np.sqrt(values.clip(0)))[:, -rank:].T).R.T
    rows *= np.where(rows.diagonal() < 0, -1, 1)
    # The root of a rounding error would set equal or opposite units 1e-8 apart, and they would separate.
    first_indices, signs = find_duplicate_vectors(gram, _DUPLICATE_TOLERANCE)
    return (gram.diagonal() > 0)[:, None] * signs[:, None] * rows[first_indices]
