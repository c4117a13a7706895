"""The soft committee machine."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, PyTree

from .. import checks
from ..checks import Condition, Numbers, Real
from ..data.band_overlaps import apply_covariance, check_band_overlaps, compute_band_overlaps
from ..data.inputs import AbstractInputs, Gaussian, Spectrum
from ..expectations.committee import AbstractCommitteeAverages, ClosedFormAverages
from ..expectations.numerical import NumericalAverages
from ..models.activations.base import AbstractActivation
from ..models.activations.erf import Erf
from ..models.base import CommitteeModel
from ..models.scales import Gain, estimate_gain, get_largest_magnitude, is_homogeneous
from ..numerics.linalg import library_matmul, matmul, symmetrise
from ..numerics.sampling import use_partitionable_threefry
from ..order_parameters import OrderParameters, assemble_gram_matrix
from ..schedules import evaluation
from ..schedules.schedule import Schedule
from .base import AbstractTask, Observables, Snapshot

OVERLAP_ROUNDING = 5e-7
"""Eigenvalues of the overlaps below this fraction of the largest may be float32's rounding."""

FLOOR = 1e-13
"""The floor of a task whose teacher is of order one."""

_DIVERGENCE_THRESHOLD = 1e4  # On Q_ii, relative to the initial overlaps.


class Committee(AbstractTask):
    """A student Σ_i h_i g(J_i·ξ) with K units learns from a teacher Σ_n h*_n g(B_n·ξ) with M units.

    The error is ε_g = ½⟨(student − teacher)²⟩. `noise`, `drift` and `teacher_head` may be schedules.

    Its coordinates, which the theory integrates, are the head and the parts of Q and R in each band (a set of
    input dimensions with equal variance).

    Args:
        Q: JJᵀ at α = 0, of shape (K, K).
        R: JBᵀ at α = 0, of shape (K, M).
        T: BBᵀ, of shape (M, M).
        noise: The variance of the Gaussian label noise.
        inputs: The input distribution.
        activation: g.
        student_head: h at α = 0. The default is ones.
        teacher_head: h*. The default is ones.
        teacher_activation: The teacher's g, if it differs from the student's.
        drift: The teacher rotates at random, keeping T, so that overlaps with it decay at this rate.
        band_overlaps: For inputs that are not white, each band's part (K + M, K + M, bands) of
            [[Q, R], [Rᵀ, T]], in place of the inputs' `alignment`. `from_weights` and `Curve.task_at` set it.

    Raises:
        ValueError: If a shape is wrong, or no vectors have these overlaps.

    Examples:
        >>> aj.Committee(np.eye(3), np.zeros((3, 2)), np.eye(2), noise=0.01).unit_counts
        (3, 2)
    """

    Q: Float[Array, "K K"]
    R: Float[Array, "K M"]
    T: Float[Array, "M M"]
    noise: Real
    inputs: AbstractInputs
    activation: AbstractActivation
    student_head: Float[Array, " K"]
    teacher_head: Real
    teacher_activation: AbstractActivation | None = None
    drift: Real = eqx.field(default=0.0)
    band_overlaps: Float[Array, "L L bands"] | None = None

    supports_bands: ClassVar[bool] = True

    def __init__(
        self,
        Q: Numbers,
        R: Numbers,
        T: Numbers,
        *,
        noise: Numbers = 0.0,
        inputs: AbstractInputs = Gaussian(),
        activation: AbstractActivation = Erf(),
        student_head: Numbers = None,
        teacher_head: Numbers = None,
        teacher_activation: AbstractActivation | None = None,
        drift: Numbers = 0.0,
        band_overlaps: Numbers = None,
    ) -> None:
        self.Q = checks.as_array("Q", Q)
        self.R = checks.as_array("R", R)
        self.T = checks.as_array("T", T)
        checks.require_shape("Q", self.Q, "K", "K")
        checks.require_shape("T", self.T, "M", "M")
        self.noise = evaluation.to_array_or_function("noise", noise)
        self.drift = evaluation.to_array_or_function("drift", drift)
        self.inputs = inputs
        self.activation = activation
        self.teacher_activation = teacher_activation
        student_head = [1.0] * len(self.Q) if student_head is None else student_head
        teacher_head = [1.0] * len(self.T) if teacher_head is None else teacher_head
        self.student_head = checks.as_array("student_head", student_head)
        self.teacher_head = evaluation.to_array_or_function("teacher_head", teacher_head)
        self.band_overlaps = (
            None if band_overlaps is None else checks.as_array("band_overlaps", band_overlaps)
        )

    @classmethod
    def from_angle(cls, kappa: Numbers, n: int = 500, **options: Any) -> Self:
        """Return the task of Inoue, Park and Okada: K = M = 2, with teacher units of length 1.

        Args:
            kappa: The angle between the teacher's units.
            n: The student's overlaps are 1/√n, as is typical of a random start in n dimensions.
            **options: Keyword arguments of `Committee`.

        Examples:
            >>> aj.Committee.from_angle(np.pi / 3).T.round(2).tolist()
            [[1.0, 0.5], [0.5, 1.0]]
        """
        kappa = checks.as_array("kappa", kappa)
        checks.require_shape("kappa", kappa)
        checks.require(checks.check_finite("kappa", checks.to_numpy_if_concrete(kappa)))
        s = 1 / math.sqrt(checks.as_count("n", n))
        xp = checks.get_namespace(kappa)
        kappa = xp.asarray(kappa)
        cosine = xp.cos(kappa)
        cross = s - 2 * s * abs(xp.sin(kappa / 2))
        return cls([[1, s], [s, 1]], [[s, cross], [cross, s]], [[1, cosine], [cosine, 1]], **options)

    @classmethod
    def from_weights(cls, student: Numbers, teacher: Numbers, **options: Any) -> Self:
        """Return the task with the overlaps of these weights, in each band of the inputs.

        Args:
            student: J, of shape (K, N).
            teacher: B, of shape (M, N).
            **options: Keyword arguments of `Committee`.

        Examples:
            >>> aj.Committee.from_weights([[1, 2]], [[0, 1]]).R.tolist()
            [[2.0]]
        """
        student = checks.as_array("student", student)
        teacher = checks.as_array("teacher", teacher)
        checks.require_shape("student", student, "K", "N")
        checks.require_shape("teacher", teacher, "M", student.shape[1])
        for name, array in (("student", student), ("teacher", teacher)):
            checks.require(checks.check_finite(name, checks.to_numpy_if_concrete(array)))
        weights = jnp.vstack([student, teacher])
        transformed = weights
        inputs = options.get("inputs")
        if isinstance(inputs, Gaussian | Spectrum) and not inputs.is_white:
            options["band_overlaps"] = compute_band_overlaps(weights, inputs)
            transformed = apply_covariance(weights, inputs)
        C = symmetrise(library_matmul(transformed, weights.T))
        k = len(student)
        return cls(C[:k, :k], C[:k, k:], C[k:, k:], **options)

    @classmethod
    def random(cls, key: Array, k: int, m: int, n: int = 500, **options: Any) -> Self:
        """Return a task with an orthonormal teacher, and a student drawn from N(0, I/n).

        Args:
            key: A JAX random key, or an integer seed.
            k: The number of student units.
            m: The number of teacher units.
            n: The dimension in which the student is drawn.
            **options: Keyword arguments of `Committee`.

        Examples:
            >>> aj.Committee.random(0, 3, 2).R.shape
            (3, 2)
        """
        k = checks.as_count("k", k)
        m = checks.as_count("m", m)
        n = checks.as_count("n", n, minimum=m)
        with use_partitionable_threefry():
            student = jax.random.normal(checks.as_key(key), (k, n), mode="low") / math.sqrt(n)
        return cls(library_matmul(student, student.T), student[:, :m], jnp.eye(m), **options)

    @property
    def varying_fields(self) -> list[str]:
        """The names of the fields that may be schedules."""
        return ["noise", "drift", "teacher_head"]

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs that validate the fields. Wrong types or shapes raise.

        In particular, [[Q, R], [Rᵀ, T]] must be positive semidefinite.
        """
        checks.require_type("inputs", self.inputs, AbstractInputs, "Gaussian()")
        checks.require_type(
            "activation", self.activation, AbstractActivation, "Erf() or Activation(jnp.tanh)"
        )
        checks.require_type("teacher_activation", self.teacher.activation, AbstractActivation, "Erf()")
        k = self.Q.shape[0] if self.Q.ndim else "K"
        m = self.T.shape[0] if self.T.ndim else "M"
        shapes = {"Q": (k, k), "T": (m, m), "R": (k, m), "student_head": (k,), "teacher_head": (m,)}
        for name, shape in shapes.items():
            checks.require_shape(name, getattr(self, name), *shape)
            yield checks.check_finite(name, getattr(self, name))
        yield checks.check_range("noise", self.noise, 0)
        yield checks.check_range("drift", self.drift, 0)
        yield checks.check_symmetric("Q", self.Q)
        yield checks.check_symmetric("T", self.T)
        xp = checks.get_namespace(self.Q, self.R, self.T)
        eigenvalues = xp.linalg.eigvalsh(xp.block([[self.Q, self.R], [self.R.T, self.T]]))
        yield (
            eigenvalues[0] >= -OVERLAP_ROUNDING * eigenvalues[-1],
            "no vectors can have the overlaps Q, R and T: [[Q, R], [Rᵀ, T]] must be positive semidefinite, "
            f"but it has the eigenvalue {eigenvalues[0]}",
        )
        if self.band_overlaps is not None and not self.inputs.is_white:
            yield from check_band_overlaps(self.band_overlaps, len(eigenvalues), self.inputs)
        if self.activation.requires_nonzero_length:
            name = type(self.activation).__name__
            yield (
                (self.Q.diagonal() > 0).all(),
                f"Q has a zero-length student unit, where {name} has no slope",
            )

    @property
    def unit_counts(self) -> tuple[int, int]:
        """K and M."""
        return len(self.Q), len(self.T)

    @property
    def teacher(self) -> CommitteeModel:
        """The teacher's model, with the student's activation unless `teacher_activation` is given."""
        activation = self.activation if self.teacher_activation is None else self.teacher_activation
        return CommitteeModel(activation, self.teacher_head)

    @property
    def has_closed_forms(self) -> bool:
        """Whether the averages need no quadrature: both networks share one activation with closed forms."""
        student = self.activation
        teacher = self.teacher_activation
        is_shared = teacher is None or (type(student) is type(teacher) and not dataclasses.fields(student))
        return is_shared and student.has_closed_forms

    def replace_student(self, observables: Observables) -> Self:
        """Return the same task, starting from the overlaps and the head in `observables`."""
        _, Q, R, head, band_overlaps = observables
        return checks.replace(self, Q=Q, R=R, student_head=head, band_overlaps=band_overlaps)

    # Scales

    @property
    def floor(self) -> Any:
        """The smallest ε_g that rounding does not hide: `FLOOR` times a unit's typical squared output."""
        # ε_g is a difference of numbers the size of the teacher's squared output. Student units that start
        # far longer may end by cancelling each other, so a fraction of their size counts too.
        head: Any = self.teacher_head
        if callable(head):
            head = head.values if isinstance(head, Schedule) else jnp.asarray(head(0.0))
        arrays = self.Q, self.T, self.student_head, head, self._estimate_gains()
        Q, T, student_head, teacher_head, gains = jax.tree.map(checks.to_numpy_if_concrete, arrays)
        student_power = (student_head**2 * gains[0].compute_power(Q.diagonal())).max()
        teacher_head_squares = (teacher_head**2).reshape(-1, len(T)).max(0)
        teacher_power = (teacher_head_squares * gains[1].compute_power(T.diagonal())).max()
        xp = checks.get_namespace(student_power, teacher_power)
        power = xp.maximum(teacher_power, student_power / 100)
        return FLOOR * xp.where(power > 0, power, 1)[()]

    def _estimate_gains(self) -> tuple[Gain, Gain]:
        """Return the student's and the teacher's `Gain`, which estimates ⟨g²⟩ from a field's variance."""
        Q, T = map(checks.to_numpy_if_concrete, (self.Q, self.T))
        variance = checks.get_namespace(Q, T).maximum(Q.max(), T.max())
        return estimate_gain(self.activation, variance), estimate_gain(self.teacher.activation, T.max())

    def compute_output_powers(self, coordinates: OrderParameters) -> tuple[Array, Array]:
        """Return the largest squared output of a student unit and of a teacher unit, to within a factor."""
        Q, _, params = coordinates.overlaps
        student_gain, teacher_gain = self._estimate_gains()
        student = self.student.replace_params(params).head ** 2 * student_gain.compute_power(Q.diagonal())
        teacher = self.teacher_head**2 * teacher_gain.compute_power(self.T.diagonal())
        return lax.stop_gradient((student.max(), teacher.max()))

    def compute_curvature(self, coordinates: OrderParameters) -> Float[Array, ""]:
        """Return the scale of the loss's Hessian in J, max h_i² times that of g′². It has no derivative."""
        head = self.student.replace_params(coordinates.params).head
        return lax.stop_gradient((head**2).max() * self._estimate_gains()[0].slope_square)

    def has_diverged(self, squared_lengths: Float[Array, " K"], params: PyTree) -> Bool[Array, ""]:
        """Return True if a student with Q_ii = `squared_lengths` and these `params` has diverged or is NaN.

        The limit on Q_ii is `_DIVERGENCE_THRESHOLD` times the initial scale, and higher for a small output.
        """
        # Saturated units stop moving, so a diverging student ends large and finite, not infinite.
        head = self.student.replace_params(params).head
        scale = jnp.maximum(jnp.maximum(self.Q.max(), self.T.max()), 1)
        student_gain, teacher_gain = (gain.compute_power(scale) for gain in self._estimate_gains())
        # A unit with a small output needs long weights, to match the other units or to follow the noise.
        powers = self.student_head**2 * student_gain, self.teacher_head**2 * teacher_gain, self.noise[None]
        largest_power = jnp.concatenate(powers).max() + jnp.finfo(head.dtype).tiny
        relative_powers = jnp.minimum(head**2 * student_gain / largest_power, 1)
        return ~(
            (relative_powers * squared_lengths <= _DIVERGENCE_THRESHOLD * scale) & jnp.isfinite(head)
        ).all()

    # Finite N

    def measure_snapshot(self, teacher_components: Float[Array, "M m"], snapshot: Snapshot) -> Observables:
        """Return ε_g, Q, R and the head of the finite-N student in `snapshot`.

        `teacher_components` is B in the snapshot's orthonormal basis of the teacher's span.
        """
        parallel = snapshot.parallel_components
        Q = symmetrise(matmul(parallel, parallel.T) + snapshot.orthogonal_gram)
        R = matmul(parallel, teacher_components.T)
        # T must round as the teacher did, or ε_g would have a floor at the run's precision.
        task = eqx.tree_at(lambda task: task.T, self, matmul(teacher_components, teacher_components.T))
        observables = task.compute_observables(OrderParameters.from_overlaps(Q, R, snapshot.params))
        return observables._replace(band_overlaps=None)

    def compute_example_errors(self, outputs: Array, targets: Array) -> Array:
        """Return each example's contribution to ε_g, ½(output − target)²."""
        return self.student.compute_loss(outputs, targets)

    # N → ∞

    @property
    def coordinate_count(self) -> int:
        """The number of entries in Q, R and the student's `params`."""
        return self.Q.size + self.R.size + sum(leaf.size for leaf in jax.tree.leaves(self.student.params))

    def create_coordinates(self) -> OrderParameters:
        """Return the coordinates at α = 0, with Q and R split among the bands."""
        k = len(self.Q)
        Q = self.bands.split_overlaps(symmetrise(self.Q), np.s_[:k, :k])
        return OrderParameters(Q, self.bands.split_overlaps(self.R, np.s_[:k, k:]), self.student.params)

    def compute_observables(self, coordinates: OrderParameters) -> Observables:
        """Return ε_g, Q, R, the head and each band's overlaps at `coordinates`."""
        averages = self.compute_averages(coordinates)
        return Observables(jnp.maximum(averages.error(), 0), *coordinates.overlaps, averages.band_overlaps)

    def compute_averages(
        self, coordinates: OrderParameters, alpha: Array | None = None
    ) -> AbstractCommitteeAverages:
        """Return the Gaussian averages over inputs at `coordinates`, from which a rule builds its equations.

        They are in closed form if `has_closed_forms`, and otherwise by quadrature.
        """
        Q, R, params = coordinates.overlaps
        T = symmetrise(self.T)
        C = assemble_gram_matrix(Q, R, T)
        if coordinates.Q.shape[-1] == 1:  # One band, or the sum of several.
            band_overlaps = C[..., None]
        else:
            teacher_parts = self.bands.split_overlaps(T, np.s_[len(Q) :, len(Q) :])
            band_overlaps = assemble_gram_matrix(coordinates.Q, coordinates.R, teacher_parts)
        create = ClosedFormAverages if self.has_closed_forms else NumericalAverages.from_networks
        student = self.student.replace_params(params)
        return create(C, student, self.teacher, self.noise, self.inputs, band_overlaps, self.drift, alpha)

    def complete_velocity(self, coordinates: OrderParameters, velocity: Any) -> OrderParameters:
        """Return a rule's `velocity`, d/dα of (Q, R, head), with a band axis and −drift·R added."""
        velocity = OrderParameters.from_overlaps(*velocity)
        return velocity._replace(R=velocity.R - self.drift * coordinates.R)

    @property
    def may_have_proportional_units(self) -> bool:
        """Whether an activation is unbounded, so that parallel units of unequal length may be equivalent."""
        return not (self.activation.is_bounded and self.teacher.activation.is_bounded)

    def compute_symmetry_units(self) -> tuple[Array, Array]:
        """Return the scales in which the solver compares coordinates, to keep symmetric ones exactly equal.

        The result is one scale for each entry of Q, R and the head, and a vector of the normalised entries of
        T and of the teacher's head.
        """
        arrays = self.Q, self.T, self.student_head, self.teacher_head
        Q, T, student_head, teacher_head = lax.stop_gradient(arrays)
        common_length = jnp.sqrt(get_largest_magnitude(jnp.append(Q, T)))

        def get_lengths(activation: AbstractActivation, gram: Array) -> Array:
            """Return each unit's length for a homogeneous `activation`, and otherwise a common length.

            A homogeneous unit's length only scales its output, so parallel units can be equivalent.
            """
            is_scalable = self.may_have_proportional_units and is_homogeneous(activation)
            return jnp.where(is_scalable & (gram.diagonal() > 0), jnp.sqrt(gram.diagonal()), common_length)

        student = get_lengths(self.activation, Q)
        teacher = get_lengths(self.teacher.activation, T)
        # Gradient descent keeps student units parallel if their heads are in the ratio of their lengths.
        head = student * get_largest_magnitude(student_head / student)
        units = OrderParameters.from_overlaps(jnp.outer(student, student), jnp.outer(student, teacher), head)
        outputs = teacher_head * teacher
        outputs /= get_largest_magnitude(outputs)
        return units.to_table()[:, 0], jnp.append(T / jnp.outer(teacher, teacher), outputs)
