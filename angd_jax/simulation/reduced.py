"""The reduced method: runs whose cost does not depend on N, with exactly the distribution of explicit ones.

Within a band, Gaussian inputs have no preferred direction. So an update needs only their K + M components in
the span of the weights, and the Gram matrix of what it adds outside that span, which is Wishart distributed.
The bands share only their fields. White inputs are one band.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data.covariance_factor import BandFactor, scale_matrices
from ..models.base import broadcast_to_params
from ..numerics import scalarization
from ..numerics.linalg import factor_and_invert, factor_gram, find_duplicate_vectors, matmul, symmetrise
from ..numerics.sampling import build_bartlett_factor, derive_stream_keys, draw_chi_squared, draw_normal
from ..numerics.special import add_compensated
from ..numerics.threefry import split
from ..rules.field_rule import AbstractFieldRule, Response
from ..rules.state import Student
from ..schedules import evaluation
from ..tasks.base import Snapshot
from .experiment import Experiment
from .method import AbstractMethod, PackedSnapshot
from .updates import UpdateRange


def compute_min_band_size(k: int, m: int, has_drift: bool) -> int:
    """Return the fewest dimensions that the reduced method needs in each band of equal input variance.

    In fewer, the weights of `k` student and `m` teacher units and one update span the whole band.
    """
    return k + m + max(k, m * has_drift) + 1


class ReducedRun(NamedTuple):
    """A run of the reduced method: the student in each band of equal input variance, along a first axis.

    It is in the coordinates in which the rule runs.

    Every band holds a copy of the `params`.
    """

    student: Snapshot
    residual: Snapshot
    """The rounding errors of `student`, for compensated summation."""

    @classmethod
    def from_student(cls, student: Snapshot) -> Self:
        """Return the run with this `student` and a zero `residual`."""
        return cls(student, jax.tree.map(jnp.zeros_like, student))


class _ReducedExample(NamedTuple):
    """What one update needs of its batch."""

    inputs: Float[Array, "bands batch L"]
    """The components within the span of the weights."""
    targets: Float[Array, " batch"]
    wishart_factor: Float[Array, "bands rank rank"]
    """A factor of the Gram matrix of independent inputs outside that span."""


class ReducedMethod(AbstractMethod):
    """Simulates a rule that is given by `respond`, on inputs that are isotropic and Gaussian in each band.

    A band is a set of input dimensions with equal variance. In place of weights, a run stores a `Snapshot`
    for each band: the student's components in the teacher's span, and the Gram matrix of the remainder. The
    cost therefore does not depend on N.
    """

    name: ClassVar[str] = "reduced"
    has_duplicate_units: bool = eqx.field(static=True, default=False)
    """Whether some units start equal or opposite. Rounding must then not separate them."""

    def start_run(self, experiment: Experiment, key: Array) -> ReducedRun:
        """Return the initial student in each band: drawn from N(0, I/n), or with the task's overlaps."""
        factor = experiment.factor
        if self.random_start:
            components = factor.draw_in_bands(functools.partial(self._draw_student, experiment), key)
            scales = factor.deviations if experiment.uses_white_coordinates else factor.sizes > 0
        else:
            components = factor.apply_shares(experiment.student[None])
            deviations = _get_input_deviations(experiment)
            scales = 1 / jnp.where(deviations > 0, deviations, 1)
        components = scale_matrices(scales.astype(components.dtype), components)
        parallel, orthogonal = jnp.split(components, [len(experiment.teacher)], -1)
        params = jax.tree.map(lambda x: jnp.stack([x] * len(components)), experiment.task.student.params)
        return ReducedRun.from_student(Snapshot(parallel, matmul(orthogonal, orthogonal.mT), params))

    def take_snapshot(self, experiment: Experiment, run: ReducedRun) -> Snapshot:
        """Combine the bands into one `Snapshot`, in the coordinates in which the inputs are white."""
        band_parallel, band_grams, params = _convert_to_white(experiment, run.student)
        parallel = experiment.factor.apply_shares(band_parallel, is_transposed=True).sum(0)
        # A band's parallel component, beyond its share, is orthogonal to the whole teacher.
        excess = band_parallel - experiment.factor.apply_shares(parallel[None])
        return Snapshot(parallel, (band_grams + matmul(excess, excess.mT)).sum(0), _get_first_band(params))

    def measure_details(self, experiment: Experiment, run: ReducedRun, alpha: Array) -> dict[str, Array]:
        """Return "band_overlaps", each band's part (L, L, bands) of [[Q, R], [Rᵀ, T]], if it is recorded."""
        factor = experiment.factor
        if not (self.records_bands and isinstance(factor, BandFactor)):
            return {}
        k = len(experiment.student)
        parallel, grams, _ = _convert_to_white(experiment, run.student)
        parallel = jnp.concatenate([parallel, factor.apply_shares(experiment.teacher[None])], 1)
        overlaps = matmul(parallel, parallel.mT).at[:, :k, :k].add(grams)
        return {"band_overlaps": factor.reduce_band_count(jnp.moveaxis(overlaps, 0, -1))}

    def advance_run(
        self, experiment: Experiment, run: ReducedRun, keys: Array, updates: UpdateRange
    ) -> tuple[ReducedRun, Callable[[Array], ReducedRun]]:
        """Apply one block of `updates`, drawn from `keys` (3, updates), in a scan with compensated summation.

        Returns the run after the block, and a function from a count to the run after that many updates.
        """
        # The loop carries one array: the packed student, stacked on its residual.
        packed = PackedSnapshot.from_snapshot(run.student)

        def unpack(table: Array) -> Snapshot:
            return packed.replace_table(table).unpack()

        def add_change(carry: Array, change: Snapshot) -> Array:
            """Add `change` to `carry`, the packed student and its rounding errors, with compensation."""
            table = PackedSnapshot.from_snapshot(change).table.astype(carry.dtype)
            if self.has_duplicate_units:
                table = jax.vmap(_tie_duplicate_units)(
                    unpack(carry[0]).orthogonal_gram, packed.replace_table(table)
                )
            return jnp.stack(add_compensated(carry[0], carry[1], table))

        def apply_update(carry: Array, update: tuple[Any, ...]) -> Array:
            """Return the packed student `carry` after one learning step and any drift of the teacher."""
            example, eta, key, schedule_values, drift = update
            current = evaluation.replace_nested_fields(experiment, schedule_values)
            carry = add_change(
                carry, self._compute_learning_change(current, unpack(carry[0]), example, eta, key)
            )
            if drift is None:
                return carry
            return add_change(
                carry, jax.vmap(self._compute_drift_change, (0, 0, None))(unpack(carry[0]), *drift)
            )

        schedule_values = {f"rule.{name}": x for name, x in updates.schedule_values.items()}
        for name, schedule in evaluation.find_schedules(experiment.task.inputs).items():
            schedule_values[f"task.inputs.{name}"] = evaluation.evaluate_at_times(schedule, updates.alphas)
        drift = None
        if self.has_drift:
            draw_rotations = functools.partial(_draw_rotations, experiment)
            rotations = experiment.factor.draw_in_bands(draw_rotations, derive_stream_keys(keys[1], 0))
            drift = rotations, experiment.data_source.compute_renewal_fractions(updates.alphas)
        examples = _draw_examples(experiment, updates.alphas, keys)
        history = scalarization.scan_scalarized(
            apply_update,
            jnp.stack([packed.table, PackedSnapshot.from_snapshot(run.residual).table]),
            (examples, updates.etas, derive_stream_keys(keys[1], 1), schedule_values, drift),
        )
        final_run = ReducedRun(*map(unpack, history[updates.active_count - 1]))
        return final_run, lambda count: ReducedRun.from_student(unpack(history[count - 1, 0]))

    def estimate_run_size(self, experiment: Experiment) -> int:
        """Return the approximate peak array entries of one run: a block's draws and history in each band."""
        k, basis_size = experiment.student.shape
        batch = experiment.task.inputs.batch
        band_size = 4 * self.block_size * (batch + k) * (basis_size + 1)
        return len(experiment.factor.sizes) * (band_size + experiment.rule.step_traits(k, 1, batch).memory)

    def _draw_student(self, experiment: Experiment, key: Array, band_size: Any) -> Float[Array, "K L"]:
        """Return the components of a student from N(0, I/n), within a band of `band_size` dimensions."""
        k, m = experiment.task.unit_counts
        dtype = experiment.student.dtype
        normal_key, chi_key = split(key)
        normals = draw_normal(normal_key, (k, m + k), dtype)
        chi_squares = draw_chi_squared(chi_key[None], _count_degrees(band_size - m, k, dtype))[0]
        return jnp.hstack([normals[:, :m], build_bartlett_factor(normals[:, m:], chi_squares)]) / self.n**0.5

    def _compute_learning_change(
        self, experiment: Experiment, student: Snapshot, example: _ReducedExample, eta: Array, key: Array
    ) -> Snapshot:
        """Return the change of `student` in every band, from the rule's response to one `example`."""
        rule = experiment.rule
        assert isinstance(rule, AbstractFieldRule)
        orthogonal = jax.vmap(self._factor_gram)(student.orthogonal_gram)
        weights = jnp.concatenate([student.parallel_components, orthogonal], -1)
        Q = matmul(weights, weights.mT).sum(0)
        fields = matmul(example.inputs, weights.mT).sum(0)
        model = experiment.task.student.replace_params(_get_first_band(student.params))
        response = rule.respond(Student(model, Q, key), fields, example.targets, eta)
        compute_band_change = functools.partial(self._compute_band_change, experiment, response)
        return jax.vmap(compute_band_change)(weights, example.inputs, example.wishart_factor, student.params)

    def _compute_band_change(
        self,
        experiment: Experiment,
        response: Response,
        weights: Float[Array, "K L"],
        inputs: Float[Array, "batch L"],
        wishart_factor: Float[Array, "rank rank"],
        params: Any,
    ) -> Snapshot:
        """Return the change of one band's snapshot. `weights` and `inputs` are components in the span."""
        m = len(experiment.teacher)
        n = float(self.n)
        change = response.compute_change(inputs, weights) / n
        # Outside the span, the update is a combination of independent inputs with these coefficients.
        coefficients = response.inputs.T
        if len(inputs) > 1:
            overlap = experiment.task.inputs.overlap
            total = coefficients.sum(1)
            gram = (1 - overlap) * matmul(coefficients, coefficients.T) + overlap * jnp.outer(total, total)
            coefficients = self._factor_gram(gram)
        outside_change = matmul(coefficients, wishart_factor) / n
        # The Gram matrix's change is formed directly, so that float32 keeps even its second-order part.
        gram_change = matmul(
            jnp.hstack([2 * weights[:, m:] + change[:, m:], outside_change]),
            jnp.hstack([change[:, m:], outside_change]).T,
        )
        params_change = broadcast_to_params(response.compute_params_change(n), params)
        return Snapshot(change[:, :m], symmetrise(gram_change), params_change)

    def _compute_drift_change(
        self, student: Snapshot, rotation: Float[Array, "K m"], renewal: Array
    ) -> Snapshot:
        """Return one band's change as the teacher redraws the fraction `renewal` of its squared length."""
        parallel = student.parallel_components
        gain = jnp.sqrt(renewal) * matmul(self._factor_gram(student.orthogonal_gram), rotation)
        change = gain - renewal / (1 + jnp.sqrt(1 - renewal)) * parallel
        gram_change = -symmetrise(matmul(2 * parallel + change, change.T))
        return Snapshot(change, gram_change, jax.tree.map(jnp.zeros_like, student.params))

    def _factor_gram(self, gram: Float[Array, "K K"]) -> Float[Array, "K K"]:
        """Return `factor_gram`, with exactly equal or opposite rows for duplicate units."""
        if not self.has_duplicate_units:
            return factor_gram(gram)
        first_indices, signs = find_duplicate_vectors(gram)
        return signs[:, None] * factor_gram(gram)[first_indices]


def _draw_examples(experiment: Experiment, alphas: Array, keys: Array) -> _ReducedExample:
    """Draw the reduced method's examples for the updates at the times `alphas`, along a leading axis.

    Each has only the inputs' components in the span of the weights, and a random Gram factor for the rest.
    """
    source = experiment.data_source
    k, basis_size = experiment.student.shape
    m = len(experiment.teacher)
    batch = experiment.task.inputs.batch
    dtype = experiment.student.dtype
    rank = 1 if batch == 1 else k

    def draw_band(keys: Array, band_size: Any) -> tuple[Array, Array, Array]:
        """Return each update's inputs, label noise and Wishart factor in a band of `band_size` dimensions."""
        input_keys, normal_keys, chi_keys = keys
        inputs = source.draw_white_inputs(alphas, input_keys, basis_size)
        normal_count = batch + (rank**2 if rank > 1 else 0)
        normals = jax.vmap(lambda key: draw_normal(key, (normal_count,), dtype))(normal_keys)
        chi_squares = draw_chi_squared(chi_keys, _count_degrees(band_size - basis_size, rank, dtype))
        wishart_factors = jax.vmap(build_bartlett_factor)(
            normals[:, -(rank**2) :].reshape(-1, rank, rank), chi_squares
        )
        return inputs, normals[:, :batch], wishart_factors

    inputs, noise, wishart_factors = experiment.factor.draw_in_bands(draw_band, keys)
    teacher_inputs = experiment.factor.apply_shares(inputs[..., :m], is_transposed=True).sum(1)
    fields = matmul(teacher_inputs.reshape(-1, m), experiment.teacher.T).reshape(len(alphas), -1, m)
    targets = source.compute_labels(alphas, fields, noise[:, 0])
    deviations = _get_input_deviations(experiment)
    return _ReducedExample(
        scale_matrices(deviations, inputs), targets, scale_matrices(deviations, wishart_factors)
    )


def _draw_rotations(experiment: Experiment, keys: Array, band_size: Any) -> Float[Array, "updates K m"]:
    """Return the overlaps of the student's orthogonal basis with the teacher's new directions.

    A drifting teacher mixes in m random directions at each update. They are drawn here for one band of
    `band_size` input dimensions, with one of `keys` for each update.
    """
    k, m = experiment.task.unit_counts
    dtype = experiment.student.dtype
    normals = jax.vmap(lambda key: draw_normal(key, (m, k + m), dtype))(keys)
    chi_squares = draw_chi_squared(derive_stream_keys(keys, 0), _count_degrees(band_size - k - m, m, dtype))

    def compute_rotation(normals: Array, chi_squares: Array) -> Array:
        vectors = jnp.hstack([normals[:, :k], build_bartlett_factor(normals[:, k:], chi_squares)])
        return matmul(factor_and_invert(matmul(vectors, vectors.T))[1], vectors[:, :k]).T

    return jax.vmap(compute_rotation)(normals, chi_squares)


def _get_input_deviations(experiment: Experiment) -> Float[Array, " bands"]:
    """Return the standard deviation of the rule's inputs in each band. It is 1 or 0 if they are whitened."""
    deviations = experiment.factor.deviations
    return (
        (deviations > 0).astype(experiment.student.dtype) if experiment.uses_white_coordinates else deviations
    )


def _convert_to_white(experiment: Experiment, student: Snapshot) -> Snapshot:
    """Rescale the `student` in each band of equal variance to coordinates in which that variance is 1."""
    deviations = _get_input_deviations(experiment)
    parallel = scale_matrices(deviations, student.parallel_components)
    return Snapshot(parallel, scale_matrices(deviations**2, student.orthogonal_gram), student.params)


def _get_first_band(params: Any) -> Any:
    """Return one copy of `params`, whose leaves repeat along a leading axis of bands."""
    return jax.tree.map(lambda x: x[0], params)


def _tie_duplicate_units(orthogonal_gram: Float[Array, "K K"], change: PackedSnapshot) -> Array:
    """Return the table of `change`, with equal rows for duplicate units that differ only by rounding.

    Compiled code may round equal rows differently, as when only some of them fill a vector register.

    Duplicate units have equal or opposite weights, which `orthogonal_gram` identifies.
    """
    first_indices, signs = find_duplicate_vectors(orthogonal_gram)
    snapshot = change.unpack()
    snapshot = snapshot._replace(orthogonal_gram=snapshot.orthogonal_gram[:, first_indices] * signs[None])
    copied = signs[:, None] * PackedSnapshot.from_snapshot(snapshot).table[first_indices]
    table = change.table
    return jnp.where(abs(copied - table) <= 64 * jnp.finfo(table.dtype).eps * abs(table).max(), copied, table)


def _count_degrees(dimension: Any, row_count: int, dtype: Any) -> Float[Array, " rows"]:
    """Return the degrees of freedom of each row of a Wishart matrix's triangular factor."""
    # A Python integer may not fit in 32 bits.
    first = jnp.asarray(float(dimension) if isinstance(dimension, int) else dimension, dtype)
    return first - jnp.arange(row_count, dtype=dtype)
