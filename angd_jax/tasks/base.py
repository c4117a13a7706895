"""The interface through which every function sees a task."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from .. import checks
from ..checks import Numbers
from ..data.bands import Bands, get_white_band
from ..data.inputs import AbstractInputs
from ..models.activations.base import AbstractActivation
from ..models.base import CommitteeModel
from ..schedules.evaluation import AbstractVarying, compute_largest_value, replace_nested_fields


class Observables(NamedTuple):
    """What a `Curve` records at one time."""

    eps_g: Float[Array, ""]
    Q: Float[Array, "K K"]
    R: Float[Array, "K M"]
    head: PyTree
    """The student's `params`."""
    band_overlaps: Float[Array, "L L bands"] | None = None
    """Each band's part of [[Q, R], [Rᵀ, T]], for inputs that are not white."""


class Snapshot(NamedTuple):
    """A finite student in the teacher's frame. Unlike Q and R, this resolves a small error in float32."""

    parallel_components: Float[Array, "K m"]
    """The components of J in an orthonormal basis of the teacher's span."""
    orthogonal_gram: Float[Array, "K K"]
    """The Gram matrix of the rest of J."""
    params: PyTree


class AbstractTask(AbstractVarying):
    """A student, its teacher, their overlaps at α = 0, and the distribution of the inputs.

    The simulator needs the two models, `measure_snapshot` and `has_diverged`. The theory needs the methods
    on coordinates, which are the task's order parameters in the form that is best integrated.

    A band is a set of input dimensions with equal variance. A rule's flow is d/dα of the coordinates.

    Examples:
        >>> isinstance(aj.Perceptron(), aj.AbstractTask), aj.Committee.from_angle(1.0).unit_counts
        (True, (2, 2))
    """

    Q: eqx.AbstractVar[Array]
    R: eqx.AbstractVar[Array]
    T: eqx.AbstractVar[Array]
    noise: eqx.AbstractVar[Array]
    drift: eqx.AbstractVar[Array]
    inputs: eqx.AbstractVar[AbstractInputs]
    activation: eqx.AbstractVar[AbstractActivation]
    student_head: eqx.AbstractVar[Array]
    teacher_head: eqx.AbstractVar[Array]
    band_overlaps: eqx.AbstractVar[Array | None]
    unit_counts: eqx.AbstractVar[tuple[int, int]]
    """K and M."""
    coordinate_count: eqx.AbstractVar[int]
    """The number of rows in the table of its coordinates."""
    floor: eqx.AbstractVar[Any]
    """The smallest ε_g that rounding does not hide."""

    is_stiff: ClassVar[bool] = False
    """Whether the flow always needs an implicit solver."""
    supports_bands: ClassVar[bool] = False
    """Whether the coordinates have a band axis, so that inputs that are not white have a theory."""
    is_length_free: ClassVar[bool] = False
    """Whether the output is independent of the length of the weights, which may then grow without limit."""

    @property
    def student(self) -> CommitteeModel:
        """The student's model at α = 0."""
        return CommitteeModel(self.activation, self.student_head)

    @property
    def teacher(self) -> CommitteeModel:
        """The teacher's model."""
        return CommitteeModel(self.activation, self.teacher_head)

    @property
    def bands(self) -> Bands:
        """The bands of the coordinates. There is one, until the theory has replaced `inputs` by `Bands`."""
        return self.inputs if isinstance(self.inputs, Bands) else get_white_band()

    @property
    def observable_count(self) -> int:
        """The size of its `Observables` at one time, without `band_overlaps`."""
        k, m = self.unit_counts
        return 1 + k * (k + m) + sum(map(np.size, jax.tree.leaves(self.student.params)))

    @property
    def has_closed_forms(self) -> bool:
        """Whether its averages need no quadrature."""
        return True

    def compute_largest_floor(self, end: Numbers) -> Any:
        """Return the largest `floor`, the ε_g that rounding hides, up to α = `end`.

        It depends on the teacher's head, which may be a schedule.
        """
        head: Any = self.teacher_head
        task = (
            replace_nested_fields(self, {"teacher_head": compute_largest_value(head, end)})
            if callable(head)
            else self
        )
        return checks.to_numpy_if_concrete(task.floor) * np.ones(())

    @abc.abstractmethod
    def replace_student(self, observables: Observables) -> Self:
        """Return the same task, starting from the student with these `observables`."""

    @abc.abstractmethod
    def has_diverged(self, squared_lengths: Float[Array, " K"], params: PyTree) -> Bool[Array, ""]:
        """Return True if a student with these Q_ii and `params` has diverged or is NaN."""

    # Finite N

    @staticmethod
    def encode_labels(targets: Array) -> Array:
        """Return a user's `targets` as this kind of teacher would give them."""
        return targets

    @abc.abstractmethod
    def measure_snapshot(self, teacher_components: Float[Array, "M m"], snapshot: Snapshot) -> Observables:
        """Return ε_g and the overlaps of the finite-N student in `snapshot`.

        `teacher_components` are the teacher's weights in the same orthonormal basis of its span.
        """

    @abc.abstractmethod
    def compute_example_errors(self, outputs: Array, targets: Array) -> Array:
        """Return each example's contribution to ε_g, from the student's outputs and the clean targets."""

    # N → ∞

    @abc.abstractmethod
    def create_coordinates(self) -> Any:
        """Return the `Coordinates` at α = 0."""

    @abc.abstractmethod
    def compute_observables(self, coordinates: Any) -> Observables:
        """Return the error and the overlaps at `coordinates`, with `band_overlaps` if it `supports_bands`."""

    @abc.abstractmethod
    def compute_averages(self, coordinates: Any, alpha: Array | None = None) -> Any:
        """Return the averages over inputs from which rules build their flow. They report the time `alpha`."""

    @abc.abstractmethod
    def complete_velocity(self, coordinates: Any, velocity: Any) -> Any:
        """Return a rule's `velocity` in the type of `coordinates`, with the teacher's drift added."""

    def compute_curvature(self, coordinates: Any) -> Any:
        """Return the scale of the loss's Hessian in the weights. Gradient descent's rate is η times this."""
        return 1.0

    @property
    def may_have_proportional_units(self) -> bool:
        """Whether `compute_symmetry_units` may give entries of one array different scales.

        False saves the solver some work.
        """
        return False

    def compute_symmetry_units(self) -> tuple[Array, Array] | None:
        """Return the scales in which the solver compares coordinates, to keep symmetric ones exactly equal.

        The result is one scale for each row of the coordinates' table, and the task's constants divided by
        their own scales. None means that the task has no symmetries.
        """
        return None
