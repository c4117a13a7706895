"""The explicit method: runs with weights and inputs in N dimensions."""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..data.covariance_factor import BandFactor
from ..numerics.linalg import matmul, orthonormalise
from ..numerics.sampling import derive_stream_keys, draw_normal, unwrap_keys, wrap_keys
from ..numerics.threefry import split
from ..rules.base import learn_block, prepare_state
from ..rules.state import State
from ..tasks.base import Snapshot
from .data_source import Teacher
from .experiment import Experiment
from .method import AbstractMethod
from .updates import UpdateRange


class ExplicitRun(NamedTuple):
    """A run's two networks. The student is in the coordinates in which the rule runs."""

    student: State
    teacher: Teacher


class ExplicitMethod(AbstractMethod):
    """Simulates any rule on any inputs, at a cost per update that grows with N.

    It stores the weights in N dimensions. White coordinates are those in which the inputs have covariance I.
    """

    name: ClassVar[str] = "explicit"

    def start_run(self, experiment: Experiment, key: Array) -> ExplicitRun:
        """Draw a teacher in a random orientation, and a student that is random or has the task's overlaps."""
        k, basis_size = experiment.student.shape
        dtype = experiment.student.dtype
        factor = experiment.factor
        basis_key, student_key = split(key)
        basis = orthonormalise(
            factor.distribute_over_bands(draw_normal(basis_key, (self.n, basis_size), dtype).T)
        )
        if self.random_start:
            weights = draw_normal(student_key, (k, self.n), dtype) / math.sqrt(self.n)
            weights = factor.whiten_weights(weights) if experiment.uses_white_coordinates else weights
        else:
            weights = matmul(experiment.student, basis)
            weights = weights if experiment.uses_white_coordinates else factor.unwhiten_weights(weights)
        student = State(weights, key=derive_stream_keys(key[None], 0)[0]).replace_model(
            experiment.task.student
        )
        student = prepare_state(experiment.rule, student)
        if isinstance(factor, BandFactor) and (transform_memory := experiment.traits.transformed):
            student = student.replace_memory(transform_memory(student.memory, factor.whiten_weights))
        basis = basis[: experiment.teacher.shape[1]]
        return ExplicitRun(unwrap_keys(student), Teacher(matmul(experiment.teacher, basis), basis))

    def take_snapshot(self, experiment: Experiment, run: ExplicitRun) -> Snapshot:
        """Return the student's components in the teacher's span, and the Gram matrix of the remainder."""
        weights = self._get_white_weights(experiment, run)
        parallel = matmul(weights, run.teacher.basis.T)
        orthogonal = weights - matmul(parallel, run.teacher.basis)
        return Snapshot(parallel, matmul(orthogonal, orthogonal.T), run.student.network.params)

    def measure_details(self, experiment: Experiment, run: ExplicitRun, alpha: Array) -> dict[str, Array]:
        """Return the observables that Q and R do not determine, by name.

        They are a sampled "eps_g" for non-Gaussian fields, and "band_overlaps" if `records_bands`.
        """
        weights = jnp.vstack([self._get_white_weights(experiment, run), run.teacher.weights])
        details = {}
        if not experiment.task.inputs.has_gaussian_fields:
            details["eps_g"] = experiment.data_source.estimate_error(alpha, weights, run.student.network)
        if self.records_bands and isinstance(experiment.factor, BandFactor):
            details["band_overlaps"] = experiment.factor.measure_band_overlaps(weights)
        return details

    def _get_white_weights(self, experiment: Experiment, run: ExplicitRun) -> Float[Array, "K N"]:
        """Return the student's weights in white coordinates."""
        weights = run.student.weights
        return weights if experiment.uses_white_coordinates else experiment.factor.whiten_weights(weights)

    def advance_run(
        self, experiment: Experiment, run: ExplicitRun, keys: Array, updates: UpdateRange
    ) -> tuple[ExplicitRun, Callable[[Array], ExplicitRun]]:
        """Draw the examples of one block of `updates` from `keys` (3, updates), and apply the rule to them.

        Returns the run after the block, and a function from a count to the run after that many updates.
        """
        student = wrap_keys(run.student)
        inputs, targets, spare_inputs, teachers = experiment.data_source.draw_examples(
            run.teacher,
            keys,
            updates,
            to_white=experiment.uses_white_coordinates,
            drifts=self.has_drift,
            spares=experiment.traits.spare_inputs,
        )
        block = updates.create_block(inputs, targets, spare_inputs=spare_inputs, stationary=True)
        update, get_partial_update = learn_block(experiment.rule, student, block)

        def get_teacher_after(count: Array) -> Teacher:
            return Teacher(teachers.weights[count], teachers.basis[count]) if teachers else run.teacher

        def get_run_after(count: Array) -> ExplicitRun:
            return ExplicitRun(student.preview_update(get_partial_update(count)), get_teacher_after(count))

        count = updates.active_count
        return ExplicitRun(
            unwrap_keys(student.apply_update(update, count)), get_teacher_after(count)
        ), get_run_after

    def estimate_run_size(self, experiment: Experiment) -> int:
        """Return the approximate peak array entries of one run: rule memory, examples and weights."""
        k, basis_size = experiment.student.shape
        example_size = 4 * self.block_size * max(k, experiment.task.inputs.batch) * self.n
        vector_size = (7 + 3 * self.block_size * self.has_drift) * basis_size * self.n
        return experiment.traits.memory + example_size + vector_size

    def extract_networks(self, experiment: Experiment, run: ExplicitRun) -> tuple[State, Float[Array, "M N"]]:
        """Return the student and the teacher's weights, in the coordinates of the actual inputs."""
        student = run.student
        factor = experiment.factor
        if isinstance(factor, BandFactor) and experiment.uses_white_coordinates:
            weights = factor.unwhiten_weights(student.weights)
            student = eqx.tree_at(
                lambda state: (state.weights, state.residual.weights),
                student,
                (weights, jnp.zeros_like(weights)),
            )
            if transform_memory := experiment.traits.transformed:
                is_unused = factor.expand_to_dimensions(factor.deviations == 0, self.n)
                student = student.replace_memory(
                    transform_memory(student.memory, factor.unwhiten_weights, is_unused)
                )
        return student, factor.unwhiten_weights(run.teacher.weights)
