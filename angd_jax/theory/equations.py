"""A rule's flow on a task, as an initial-value problem in one flat vector."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .. import checks
from ..data.band_overlaps import can_record_bands, create_bands
from ..data.bands import Bands
from ..memory import check_available_memory
from ..order_parameters import Coordinates
from ..rules.base import AbstractRule, check_start_at_extremes, validate_task_and_rule
from ..rules.state import Student
from ..rules.traits import FlowTraits
from ..schedules import evaluation
from ..schedules.function import Function, create_sample_times
from ..schedules.jumps import reject_jump_time_derivatives
from ..tasks.base import AbstractTask, Observables
from .applicability import require_theory
from .tolerances import add_boundary_regularization

_EVALUATION_COPIES = 30  # The solver's working memory, in units of that of one evaluation of the flow.
_JUMP_SEPARATION = 2.0**-48  # The relative offset between the jumps of different step schedules.


class Equations(NamedTuple):
    """The ODE d(point)/dα = flow(α, point) of a rule on a task as N → ∞, and the times to record.

    A point is one flat vector: the task's coordinates (order parameters such as Q, R and the head), then the
    rule's memory (such as ANGD's Fisher estimate). It is not a pytree because XLA's loops have an overhead
    for each array that they carry.

    A band is a set of input dimensions with equal variance, and white inputs are one band. Each coordinate
    has one consecutive entry for each band. The floor is the smallest ε_g that rounding errors do not hide.
    """

    task: AbstractTask
    rule: AbstractRule
    alphas: Float[Array, " times"]
    has_traced_arguments: bool
    """True if some arguments were traced, so that their values could not be validated before the solve."""
    records_bands: bool = False
    """True if the curve stores each band's overlaps, and not only their sum."""
    is_differentiated: bool = False
    """True if the steps must also resolve derivatives, which keep changing once ε_g is at its floor."""
    rounding_noise_factor: int = 1
    """Scales the task's rounding noise. Raised for a derivative in the noise, if `needs_resolved_noise`."""

    @classmethod
    def from_task_and_rule(
        cls,
        task: AbstractTask,
        rule: AbstractRule,
        alphas: Float[Array, " times"],
        records_bands: bool = False,
    ) -> Self:
        """Validate the arguments and return their equations, with non-white inputs converted to `Bands`.

        Raise an error if there is no theory for `rule` on `task`, or if its solve would not fit in memory.
        `records_bands` is ignored if there are no bands, or too many to record.
        """
        task, rule = validate_task_and_rule(task, rule, alphas)
        require_theory(task, rule)
        check_start_at_extremes(rule, Student(task.student, task.Q), task.inputs, None, alphas)
        k, m = task.unit_counts
        if task.inputs.is_white or isinstance(task.inputs, Bands):
            records_bands = False
        else:
            bands = create_bands(task.inputs, task.band_overlaps)
            records_bands &= can_record_bands(len(alphas), k + m, bands.band_count)
            whitens_inputs = rule.step_traits(k, k + m, 1).whitens_inputs
            is_compressed = bands.band_count < task.inputs.band_count
            if whitens_inputs or (is_compressed and not rule.has_flow_from_motion):
                bands = bands.add_singular_derivative(task.inputs)
            bands = bands.whiten(merge=not records_bands) if whitens_inputs else bands
            task = checks.replace_without_validation(task, {"inputs": bands, "band_overlaps": None})
        has_traced_arguments = checks.is_traced((task, rule, alphas)) or checks.is_inside_jit()
        equations = cls(task, rule, alphas, has_traced_arguments, records_bands)
        subject = f"{type(rule).__name__}'s theory for K = {k} and M = {m}, at {len(alphas)} times,"
        check_available_memory(
            equations.peak_bytes, subject, "reduce K, M or the number of alphas, or use simulate"
        )
        equations = equations._replace(
            task=_make_functions_differentiable(task, alphas),
            rule=_make_functions_differentiable(rule, alphas),
        )
        return equations._refuse_moving_jumps_in_flow()

    def _refuse_moving_jumps_in_flow(self) -> Self:
        """Return equations that raise if differentiated in the time at which a user's flow jumps.

        Autodiff would silently omit that derivative.
        """
        if not (self.has_traced_arguments and self.flow_reads_time):
            return self
        # The flow does not read `alphas`. Without them, its compiled check is independent of their number.
        arrays, static = eqx.partition(self._replace(alphas=self.alphas[:0]), eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        static_leaves, static_structure = jax.tree.flatten(static)
        program = _FlowOfTime(structure, tuple(static_leaves), static_structure)
        times = create_sample_times(checks.to_numpy_if_concrete(self.alphas)[-1])
        leaves = reject_jump_time_derivatives(f"{type(self.rule).__name__}'s flow", program, leaves, times)
        return eqx.combine(jax.tree.unflatten(structure, leaves), static)._replace(alphas=self.alphas)

    @property
    def peak_bytes(self) -> int:
        """An estimate of the solve's peak memory."""
        recorded_count = self.task.observable_count
        evaluation_size = _EVALUATION_COPIES * (self.traits.size + recorded_count * self.band_count)
        # `Symmetry` needs about 8 bytes for each pair of coordinates, and one more for each band.
        symmetry_bytes = (8 + self.band_count) * recorded_count**2
        return 8 * (evaluation_size + 6 * len(self.alphas) * recorded_count) + symmetry_bytes

    @property
    def traits(self) -> FlowTraits:
        """What the rule declares about its flow, for the task's numbers of student and teacher units."""
        return self.rule.flow_traits(*self.task.unit_counts)

    @property
    def coordinate_count(self) -> int:
        """The number of leading entries of a point that are the task's coordinates, over all bands."""
        return self.band_count * self.task.coordinate_count

    @property
    def band_count(self) -> int:
        return self.task.bands.band_count

    @property
    def has_per_band_rates(self) -> bool:
        """True if there are bands, and each learns at a rate proportional to its variance."""
        return not self.task.inputs.is_white and self.rule.has_flow_from_motion

    @property
    def is_multiscale(self) -> bool:
        """True if several bands learn on different time scales, which can make the equations stiff."""
        k, m = self.task.unit_counts
        return (
            self.has_per_band_rates
            and self.band_count > 1
            and not self.rule.step_traits(k, k + m, 1).whitens_inputs
        )

    @property
    def flow_reads_time(self) -> bool:
        """True if a user's flow reads α, detected by whether it raises when α is None."""
        if self.rule.has_smooth_flow:
            return False
        try:
            eqx.filter_eval_shape(
                lambda: self._compute_velocities(jnp.zeros(()), self.create_initial_point(), None)
            )
        except Exception:
            return True
        return False

    def create_initial_point(self) -> Float[Array, " size"]:
        """Return the point at α = 0."""
        return _ravel_state(*self._create_initial_state())

    def _create_initial_state(self) -> tuple[Any, Any]:
        """Return the task's coordinates and the rule's memory at α = 0, as pytrees."""
        task = evaluation.evaluate_schedules(self.task, 0.0)
        rule = evaluation.evaluate_schedules(self.rule, 0.0)
        return task.create_coordinates(), rule.flow_memory(task)

    def unravel_point(self, point: Float[Array, " size"]) -> tuple[Any, Any]:
        """Return the task's coordinates and the rule's memory in `point`, as pytrees."""
        coordinates, memory = _create_template(self._create_initial_state)
        _, unravel_memory = ravel_pytree(memory)
        table, memory = jnp.split(point, [self.coordinate_count])
        return coordinates.replace_from_table(table.reshape(-1, self.band_count)), unravel_memory(memory)

    def sum_over_bands(self, point: Float[Array, " size"]) -> Float[Array, " coordinates"]:
        """Return the coordinates in `point`, summed over any bands."""
        return point[: self.coordinate_count].reshape(-1, self.band_count).sum(1)

    def select_recorded(self, point: Float[Array, " size"]) -> Float[Array, " recorded"]:
        """Return the coordinates that a curve stores, which `compute_observables` takes."""
        return point[: self.coordinate_count] if self.records_bands else self.sum_over_bands(point)

    def compute_observables(self, recorded: Float[Array, " recorded"]) -> Observables:
        """Return ε_g and the overlaps from a result of `select_recorded`."""
        table = recorded.reshape(-1, self.band_count if self.records_bands else 1)
        observables = self.task.compute_observables(self.task.create_coordinates().replace_from_table(table))
        return observables if self.records_bands else observables._replace(band_overlaps=None)

    def flow(self, alpha: Float[Array, ""], point: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return d(point)/dα."""
        # A step calls this several times. With the inner `jit` it is traced only once.
        return eqx.filter_jit(Equations._evaluate_flow)(self, alpha, point)

    def _evaluate_flow(self, alpha: Float[Array, ""], point: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return d(point)/dα. This is the body of `flow`, which wraps it in `jit`."""
        return self.evaluate_flow_of_time(alpha, point, alpha)

    def evaluate_flow_of_time(
        self, alpha: Float[Array, ""], point: Float[Array, " size"], reported_alpha: Float[Array, ""]
    ) -> Float[Array, " size"]:
        """Return the flow with the schedules at `alpha`, for a rule that reads the time `reported_alpha`.

        Two separate times let a caller isolate a user's flow's own dependence on α from that of the
        schedules.
        """
        return _ravel_state(*self._compute_velocities(alpha, point, reported_alpha))

    def _compute_velocities(
        self, alpha: Float[Array, ""], point: Float[Array, " size"], reported_alpha: Float[Array, ""] | None
    ) -> tuple[Any, Any]:
        """Return the derivatives in α of the task's coordinates and of the rule's memory, as pytrees."""
        coordinates, memory = self.unravel_point(point)
        task = evaluation.evaluate_schedules(self.task, alpha)
        rule = evaluation.evaluate_schedules(self.rule, alpha)
        task = add_boundary_regularization(task, coordinates, self.rounding_noise_factor)
        averages = task.compute_averages(coordinates, reported_alpha)
        velocity, memory_velocity = rule.flow(averages, memory, jnp.asarray(rule.eta))
        return task.complete_velocity(coordinates, velocity), memory_velocity

    def compute_effective_rate(
        self, alpha: Float[Array, ""], point: Float[Array, " size"]
    ) -> Float[Array, ""]:
        """Return the η that would give updates of the same size on white inputs, with outputs of order one.

        Its inverse is the time scale of the flow. The result has no derivatives.
        """
        rate = evaluation.evaluate_at_time(self.rule.eta, alpha)
        if not self.traits.is_scale_invariant:
            rate *= self.task.compute_curvature(self.unravel_point(point)[0])
        if self.has_per_band_rates:
            rate *= jnp.sqrt(self.task.bands.diffusion_weights.sum())
        return lax.stop_gradient(rate)

    def stop_gradient(self) -> Self:
        """Return the equations with `lax.stop_gradient` applied to every array."""
        arrays, static = eqx.partition(self, eqx.is_array)
        return eqx.combine(lax.stop_gradient(arrays), static)

    def are_arguments_valid(self) -> Array | bool:
        """Return whether the traced arguments are valid. Concrete ones were validated on construction."""
        if not self.has_traced_arguments:
            return True
        task, rule, alphas, *_ = self.stop_gradient()
        conditions = [*checks.check_times("alphas", alphas)]
        for module in (task, rule):
            conditions += evaluation.iterate_conditions_until(module, alphas)
        for module in (task.activation, *self.stop_gradient().list_schedules()):
            conditions += module.conditions()
        return checks.combine_conditions(conditions)

    def list_schedules(self) -> list[Any]:
        """Return the fields of the task and of the rule that depend on α."""
        return [x for module in (self.task, self.rule) for x in evaluation.find_schedules(module).values()]

    def compute_stop_times(self) -> Float[Array, " stops"]:
        """Return the unsorted times at which a step must end: the last of `alphas`, and schedules' knots."""
        stop_times = [schedule.get_stop_times(self.alphas[-1]) for schedule in self.list_schedules()]
        return jnp.concatenate([self.alphas[-1:], *stop_times])

    def separate_jump_times(self) -> Self:
        """Return the equations with the knots of each step schedule shifted by a few rounding errors.

        Jumps of different schedules then never coincide, so each jump time has its own derivative.
        """
        schedule_numbers = itertools.count(1)

        def shift_knots(module: Any) -> Any:
            """Return the task or rule `module` with each step schedule's jumps earlier by a tiny factor.

            The factor differs for each schedule, so that no two jumps coincide.
            """
            step_schedules = {
                name: schedule
                for name, schedule in evaluation.find_schedules(module).items()
                if getattr(schedule, "interpolation", "") == "step"
            }
            shifted_schedules = {}
            for name, schedule in step_schedules.items():
                knots = schedule.alphas * (1 - _JUMP_SEPARATION * next(schedule_numbers))
                shifted_schedules[name] = checks.replace_without_validation(schedule, {"alphas": knots})
            return evaluation.replace_nested_fields(module, shifted_schedules)

        return self._replace(task=shift_knots(self.task), rule=shift_knots(self.rule))

    def compute_last_change_time(self) -> Float[Array, ""]:
        """Return the time after which no schedule changes, except that η may decrease.

        A perfect student (one equal to the teacher) that is stable after this time stays stable. In a
        differentiated solve every knot counts, since derivatives respond to a decreasing η, and can change
        where a value does not.
        """
        final_alpha = lax.stop_gradient(self.alphas[-1])
        last_change = final_alpha * self.flow_reads_time
        for schedule in self.list_schedules():
            times = schedule.get_sample_times(final_alpha)
            changes = jnp.diff(evaluation.evaluate_at_times(schedule, times).reshape(len(times), -1), axis=0)
            can_destabilize = changes > 0 if schedule is self.rule.eta else changes != 0
            is_relevant = can_destabilize.any(1) | self.is_differentiated
            change_times = jnp.where(is_relevant & (times[:-1] < final_alpha), times[1:], 0)
            last_change = jnp.maximum(last_change, change_times.max(initial=0))
        return lax.stop_gradient(last_change)


@dataclasses.dataclass(frozen=True)
class _FlowOfTime:
    """An ODE's right-hand side at its initial point, as a hashable function of its arrays and of α.

    The fields are the static parts of an `Equations`. It is used to search a user's flow for jumps in α.
    """

    structure: Any
    static_leaves: tuple[Any, ...]
    static_structure: Any

    def __call__(self, leaves: list[Array], alpha: Float[Array, ""]) -> Float[Array, " size"]:
        """Rebuild the equations from `leaves`, and return their flow at `alpha`, with schedules at α = 0."""
        static = jax.tree.unflatten(self.static_structure, self.static_leaves)
        equations = eqx.combine(jax.tree.unflatten(self.structure, leaves), static)
        return equations.evaluate_flow_of_time(jnp.zeros(()), equations.create_initial_point(), alpha)


def _ravel_state(coordinates: Coordinates, memory: Any) -> Float[Array, " size"]:
    """Return the solver's flat vector: the order parameters `coordinates`, then the rule's `memory`.

    It flattens their derivatives in α in the same way.
    """
    return ravel_pytree((coordinates.to_table(), memory))[0]


def _create_template(create: Callable[[], Any]) -> Any:
    """Return NumPy zeros with the structure and shapes of `create()`, which is not evaluated."""
    # Without the lambda, a bound method would have to be hashable.
    return jax.tree.map(lambda x: np.zeros(x.shape), jax.eval_shape(lambda: create()))


def _make_functions_differentiable(module: Any, alphas: Float[Array, " times"]) -> Any:
    """Return the task or rule `module` with a check on the derivatives of its functions of α.

    Each then raises if differentiated in the time of a jump before `alphas[-1]`, which autodiff would omit.
    """
    functions = {name: x for name, x in evaluation.find_schedules(module).items() if isinstance(x, Function)}
    final_alpha = checks.to_numpy_if_concrete(alphas)[-1] if functions else 0
    return evaluation.replace_nested_fields(
        module,
        {name: function.guard_jump_derivatives(name, final_alpha) for name, function in functions.items()},
    )
