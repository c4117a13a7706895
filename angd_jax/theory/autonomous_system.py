"""The solver's equations for a constant rule without memory, restricted to their independent coordinates."""

import dataclasses
import functools
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .. import checks
from ..data.bands import Bands, scale_by_band
from ..memory import check_available_memory
from ..order_parameters import OrderParameters, Overlaps
from ..rules.base import AbstractRule
from ..schedules import evaluation
from ..tasks.base import AbstractTask, Observables
from ..tasks.committee import Committee
from .equations import Equations

_JACOBIAN_COPIES = 10  # SciPy's trust-region method holds the factors of its SVD.


@dataclasses.dataclass(frozen=True)
class AutonomousSystem:
    """The time-independent N → ∞ equations of a constant rule, for finding fixed points and their stability.

    A point of this system is the flat vector of independent order parameters: Q's upper triangle, then R,
    then the student's `params` (its head) if the rule trains them. Those are a selection from a point of the
    `equations`. Any bands (sets of input dimensions with equal variance) are merged into one, which has the
    same fixed points, until `resolve_bands`.

    The selection is done in NumPy, so that systems with and without `params` share their compiled programs.
    """

    equations: Equations
    bands: Bands | None
    """The bands before merging, or None for white inputs."""
    trains_params: bool

    @classmethod
    def from_task_and_rule(cls, function_name: str, task: AbstractTask, rule: AbstractRule) -> Self:
        """Return the system, or raise an error that names the calling function if it is not autonomous."""
        checks.require_x64(function_name)
        equations = Equations.from_task_and_rule(task, rule, jnp.zeros(1))._replace(rounding_noise_factor=0)
        task, rule = equations[:2]
        if names := [
            *evaluation.find_schedules(rule),
            *evaluation.find_schedules(task),
            *["flow"] * equations.flow_reads_time,
        ]:
            raise ValueError(f"{function_name} needs a constant {names[0]}, not a schedule")
        if not isinstance(task, Committee) or rule.flow_memory(task) is not None:
            raise ValueError(
                f"{function_name} is for SGD and NGD on a Committee, "
                f"not {type(rule).__name__} on a {type(task).__name__}"
            )
        bands = None if task.inputs.is_white else task.bands.drop_empty_bands()
        system = cls(equations, bands, trains_params=True)
        system = system.replace_task(inputs=bands.merge_by_mean_variance()) if bands else system
        k, m = task.unit_counts
        description = f"{function_name}'s Jacobian for K = {k} and M = {m}"
        check_available_memory(
            _JACOBIAN_COPIES * 8 * len(system._indices[0]) ** 2, description, "lower those"
        )

        # Any imperfect student shows whether the rule moves the `params`.
        lengths = np.linspace(1, 2, k)
        params = jax.tree.map(lambda x: np.resize(lengths, x.shape), task.student.params)
        arrays: Any = np.diag(lengths), np.zeros((k, m)), params
        velocity = system.replace_eta(1.0)(system.select_point(OrderParameters.from_overlaps(*arrays)))
        return dataclasses.replace(system, trains_params=bool(velocity[system._is_param].any()))

    @property
    def task(self) -> Committee:
        assert isinstance(self.equations.task, Committee)
        return self.equations.task

    def replace_task(self, **changes: Any) -> Self:
        """Return the system with `changes` to the fields of its task."""
        return dataclasses.replace(
            self, equations=self.equations._replace(task=checks.replace(self.task, **changes))
        )

    def replace_eta(self, eta: float) -> Self:
        """Return the system with another learning rate."""
        rule = checks.replace_without_validation(self.equations.rule, {"eta": checks.as_array("eta", eta)})
        return dataclasses.replace(self, equations=self.equations._replace(rule=rule))

    def resolve_bands(self) -> Self:
        """Return the system with its original bands."""
        return self.replace_task(inputs=self.bands) if self.bands else self

    def split_into_bands(self, overlaps: Overlaps) -> OrderParameters:
        """Return `overlaps` distributed over the bands as at a fixed point.

        There the student is a combination of the teacher's units, plus the noise of its steps.
        """
        Q, R, params = overlaps
        bands = self.task.bands
        k = len(Q)
        if bands.band_count == 1:
            return OrderParameters.from_overlaps(Q, R, params)
        coefficients = R @ jnp.linalg.pinv(self.task.T, 1e-12)
        R_parts = jnp.einsum("km,mnp->knp", coefficients, bands.split_overlaps(self.task.T, np.s_[k:, k:]))
        Q_parts = jnp.einsum("knp,ln->klp", R_parts, coefficients)
        noise_shares = bands.fractions * bands.variances
        Q_parts += scale_by_band(Q - Q_parts.sum(-1), noise_shares / noise_shares.sum())
        return OrderParameters(Q_parts, R_parts, params)

    def select_point(self, coordinates: OrderParameters) -> Float[np.ndarray, " size"]:
        """Return the point that consists of the independent entries of the order parameters `coordinates`."""
        return np.asarray(coordinates.to_table()).ravel()[self._indices[0]]

    def select_initial_point(self) -> Float[np.ndarray, " size"]:
        """Return the point of the task's own student."""
        return self._start[0][self._indices[0]]

    def compute_observables(self, point: Float[np.ndarray, " size"]) -> Observables:
        """Return ε_g and the overlaps at `point`, before `resolve_bands`."""
        return _compute_observables(self.equations, self._expand(point, self._start[0]))

    def __call__(self, point: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        """Return d(point)/dα divided by `rate_scale`, so that it is of order one."""
        velocity = _evaluate_flow(self.equations, self._expand(point, self._start[0]))
        return np.asarray(velocity)[self._indices[0]] / self.rate_scale

    @functools.cached_property
    def rate_scale(self) -> float:
        """The inverse time scale of learning: η, times the inputs' mean variance and the `curvature`."""
        mean_variance = self.bands.merge_by_mean_variance().variances[0] if self.bands else 1
        return float(np.asarray(self.equations.rule.eta)) * float(mean_variance) * self.curvature

    @property
    def curvature(self) -> float:
        """The scale of the loss's Hessian at the start, which multiplies η, or 1 for a rule such as NGD."""
        return 1.0 if self.equations.traits.is_scale_invariant else float(self._start[1]) or 1.0

    def compute_point_scales(self) -> Float[np.ndarray, " size"]:
        """Return the typical magnitude of each entry of a point."""
        task = self.task
        overlap_scale = max(float(np.max(task.Q)), float(np.max(task.T))) or 1.0
        head_scale = float(np.abs(np.append(task.student_head, task.teacher_head)).max()) or 1.0
        return np.where(self._is_param, head_scale, overlap_scale)

    def compute_jacobian(
        self, point: Float[np.ndarray, " size"], column_count: int | None = None
    ) -> Float[np.ndarray, "size columns"]:
        """Return the Jacobian of `self(point)`, or only its first `column_count` columns.

        The columns are computed in chunks, which bounds the memory.
        """
        full_point = self._expand(point, self._start[0])
        directions = self._expand(np.eye(column_count or len(point), len(point)), 0 * full_point)
        chunk_size = max(1, min(len(directions), 2**22 // self.task.R.size**2 // 16))
        chunks = np.resize(directions, (-(-len(directions) // chunk_size), chunk_size, len(full_point)))
        columns = np.concatenate([_differentiate_flow(self.equations, full_point, x) for x in chunks])
        return columns[: len(directions), self._indices[0]].T / self.rate_scale

    @functools.cached_property
    def _start(self) -> tuple[np.ndarray, np.ndarray]:
        """The initial point of the `equations`, and the scale of the loss's Hessian there."""
        return jax.device_get(_compute_start(self.equations))

    @functools.cached_property
    def _layout(self) -> OrderParameters:
        """The order parameters of one band, with each entry replaced by its row in their table."""
        template = OrderParameters(self.task.Q, self.task.R, self.task.student.params)
        rows: Any = np.arange(self.task.coordinate_count)[:, None]
        return template.replace_from_table(rows)

    @functools.cached_property
    def _indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Two arrays with the index of each independent entry in a point of the `equations`.

        For an entry Q_ij, the first has the index of Q_ij and the second that of Q_ji. Otherwise they agree.
        """
        band_count = self.equations.band_count
        Q, R = (x * band_count + np.arange(band_count) for x in self._layout[:2])
        params = [x * band_count for x in jax.tree.leaves(self._layout.params) if self.trains_params]
        rows, columns = np.triu_indices(len(Q))
        return (
            np.concatenate([Q[rows, columns], R, *params], None),
            np.concatenate([Q[columns, rows], R, *params], None),
        )

    @property
    def _is_param(self) -> Bool[np.ndarray, " size"]:
        """Whether each entry of a point is one of the `params`."""
        rows = self._indices[0] // self.equations.band_count
        return np.isin(rows, np.concatenate(jax.tree.leaves(self._layout.params), None))

    def _expand(self, points: Float[np.ndarray, "*batch size"], default: np.ndarray) -> np.ndarray:
        """Return `points` as points of the `equations`, whose other entries are taken from `default`."""
        expanded = np.tile(default, (*points.shape[:-1], 1))
        for indices in self._indices:
            expanded[..., indices] = points
        return expanded


@eqx.filter_jit
def _compute_start(equations: Equations) -> tuple[Array, Array]:
    """Return the initial point of `equations`, and the scale of the loss's Hessian in the weights there."""
    task = equations.task
    return equations.create_initial_point(), task.compute_curvature(task.create_coordinates())


@eqx.filter_jit
def _compute_observables(equations: Equations, point: Any) -> Observables:
    return equations.compute_observables(point)


@eqx.filter_jit
def _evaluate_flow(equations: Equations, point: Any) -> Array:
    return equations.flow(jnp.zeros(()), point)


@eqx.filter_jit
def _differentiate_flow(equations: Equations, point: Any, directions: Any) -> Array:
    """Return the derivative of the flow at `point` along each row of `directions`, one in each row."""
    flow = functools.partial(_evaluate_flow, equations)
    return jax.vmap(lambda direction: jax.jvp(flow, (point,), (direction,))[1])(directions)
