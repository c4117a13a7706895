"""The data source: each update's examples, as a function of its keys and its time alone."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .. import checks
from ..data.covariance_factor import AbstractFactor
from ..models.base import AbstractModel
from ..numerics.batching import apply_if_any
from ..numerics.linalg import matmul, orthonormalise
from ..numerics.sampling import derive_indexed_keys, derive_stream_keys, draw_normal
from ..schedules import evaluation
from ..tasks.base import AbstractTask
from .updates import UpdateRange

_TEST_CHUNK_SIZE = 256
_MIN_TEST_COUNT = 2**12
_MAX_TEST_COUNT = 2**17
_RELATIVE_STANDARD_ERROR = 0.01


class Teacher(NamedTuple):
    """The teacher in N dimensions, in white coordinates (those in which the inputs have covariance I)."""

    weights: Float[Array, "M N"]
    basis: Float[Array, "m N"]
    """Orthonormal vectors that span it."""


class Examples(NamedTuple):
    """The examples of a block of updates."""

    inputs: Float[Array, "updates batch N"]
    targets: Float[Array, "updates batch"]
    spare_inputs: Float[Array, "updates batch N"] | None
    teachers: Teacher | None
    """If the teacher drifts: itself before each update and after the last, along a leading axis."""


class DataSource(eqx.Module):
    """Draws a task's examples in `n` dimensions. Each update has three keys: for inputs, noise and spares.

    A field is the product of a unit's weights and an input. A spare is a second, independent input, which
    some rules need. White coordinates are those in which the inputs have covariance I.
    """

    task: AbstractTask
    teacher_components: Float[Array, "M m"]
    """The teacher's weights in the orthonormal basis of its span."""
    factor: AbstractFactor
    n: int = eqx.field(static=True)

    def draw_white_inputs(self, alphas: Array, keys: Array, size: int) -> Float[Array, "updates batch size"]:
        """Return each update's inputs in `size` dimensions, before any covariance is applied."""
        return evaluation.map_over_times(
            self.task.inputs, alphas, lambda inputs, key: inputs.draw(key, size, alphas.dtype), keys
        )

    def compute_labels(
        self, alphas: Array, fields: Float[Array, "updates batch M"], noise: Float[Array, "updates batch"]
    ) -> Float[Array, "updates batch"]:
        """Return the labels for the teacher's `fields`, given standard normal `noise`."""

        def compute_batch_labels(task: AbstractTask, fields: Array, noise: Array) -> Array:
            return task.teacher.compute_output(fields) + jnp.sqrt(task.noise) * noise

        return evaluation.map_over_times(self.task, alphas, compute_batch_labels, fields, noise)

    def compute_renewal_fractions(self, alphas: Float[Array, " updates"]) -> Float[Array, " updates"]:
        """Return the fraction 2·drift/N of the teacher's squared length that each update draws afresh."""
        return evaluation.evaluate_at_times(self.task.drift, alphas) * (2 / self.n)

    def draw_examples(
        self,
        teacher: Teacher,
        keys: Array,
        updates: UpdateRange,
        *,
        to_white: bool,
        drifts: bool,
        spares: bool,
    ) -> Examples:
        """Return the examples of `updates` in all N dimensions.

        Args:
            teacher: The teacher before the first update.
            keys: Three keys for each update, of shape (3, updates).
            updates: The updates' times.
            to_white: Whether the rule runs in white coordinates.
            drifts: Whether the teacher may drift.
            spares: Whether to draw a second, independent input for each update.
        """
        input_keys, noise_keys, spare_keys = keys
        dtype = updates.etas.dtype
        batch = self.task.inputs.batch
        shape = len(updates.etas), batch, self.n

        def draw_rows(keys: Array) -> Array:
            return self.draw_white_inputs(updates.alphas, keys, self.n).reshape(-1, self.n)

        def create_zero_rows(_: Array) -> Array:
            return jnp.zeros((shape[0] * batch, self.n), dtype)

        def draw_noise(_: Array) -> Array:
            return jax.vmap(lambda key: draw_normal(key, (batch,), dtype))(noise_keys)

        # The branch makes XLA store the inputs. It would otherwise draw them again for each use.
        rows = lax.cond(updates.is_active[0], draw_rows, create_zero_rows, input_keys)
        teachers = (
            self._drift_teacher(teacher, derive_stream_keys(noise_keys, 0), updates.alphas)
            if drifts
            else None
        )
        if teachers:
            fields = matmul(rows.reshape(shape), teachers.weights[:-1].mT)
        else:
            fields = matmul(rows, teacher.weights.T).reshape(*shape[:2], -1)
        has_noise = evaluation.evaluate_at_times(self.task.noise, updates.alphas).any()
        noise = apply_if_any(has_noise, draw_noise, jnp.zeros_like(fields[..., 0]))
        spare_inputs = (
            self.factor.transform_draws(draw_rows(spare_keys), to_white).reshape(shape) if spares else None
        )
        targets = self.compute_labels(updates.alphas, fields, noise)
        return Examples(
            self.factor.transform_draws(rows, to_white).reshape(shape), targets, spare_inputs, teachers
        )

    def _drift_teacher(self, teacher: Teacher, keys: Array, alphas: Array) -> Teacher:
        """Return the teacher before each update and after the last. Each rotates it at random."""

        def rotate(basis: Array, update: tuple[Array, Array]) -> tuple[Array, Array]:
            """Mix `basis` with random orthogonal directions. Return the new basis and the old one."""
            key, renewal = update
            random_vectors = self.factor.distribute_over_bands(
                draw_normal(key, basis.shape, basis.dtype), basis
            )
            old, new = jnp.split(orthonormalise(jnp.vstack([basis, random_vectors])), 2)
            return jnp.sqrt(1 - renewal) * old + jnp.sqrt(renewal) * new, basis

        last, earlier = lax.scan(rotate, teacher.basis, (keys, self.compute_renewal_fractions(alphas)))
        bases = jnp.concatenate([earlier, last[None]])
        return Teacher(matmul(self.teacher_components, bases), bases)

    def estimate_error(
        self, alpha: Array, weights: Float[Array, "L N"], student: AbstractModel
    ) -> Float[Array, ""]:
        """Return ε_g as a mean over test inputs, for inputs whose overlaps do not determine it.

        Inputs are drawn until the standard error is 1%, or there are 2¹⁷. They are the same at every time, so
        their noise does not roughen a curve. `weights` stacks student and teacher, in white coordinates.
        """
        task = evaluation.evaluate_schedules(self.task, alpha)
        k = task.unit_counts[0]
        key = derive_stream_keys(checks.as_key(0)[None], 2)[0]
        draw_count = -(-_TEST_CHUNK_SIZE // task.inputs.batch)

        def add_chunk(sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Add one chunk of test inputs to `sums`, which is (draw count, Σ error, Σ error²)."""
            count, total, square_total = sums
            keys = derive_indexed_keys(key, count + jnp.arange(draw_count))
            inputs = jax.vmap(lambda key: task.inputs.draw(key, self.n, weights.dtype))(keys)
            fields = matmul(inputs.reshape(-1, self.n), weights.T)
            errors = task.compute_example_errors(
                student.compute_output(fields[:, :k]), task.teacher.compute_output(fields[:, k:])
            )
            # A batch's inputs may be correlated, so each draw counts as one sample.
            errors = errors.reshape(draw_count, -1).mean(1)
            return count + draw_count, total + errors.sum(), square_total + (errors**2).sum()

        def needs_more_samples(sums: tuple[Array, Array, Array]) -> Any:
            """Return True until the mean error is precise enough, within the limits on the sample count."""
            count, total, square_total = sums
            is_noisy = (
                square_total - total**2 / jnp.maximum(count, 1) > (_RELATIVE_STANDARD_ERROR * total) ** 2
            )
            sample_count = count * task.inputs.batch
            return (sample_count < _MIN_TEST_COUNT) | (
                (is_noisy | (total == 0)) & (sample_count < _MAX_TEST_COUNT)
            )

        zero = jnp.zeros((), weights.dtype)
        count, total, _ = lax.while_loop(needs_more_samples, add_chunk, (jnp.zeros((), int), zero, zero))
        return total / count.astype(total.dtype)
