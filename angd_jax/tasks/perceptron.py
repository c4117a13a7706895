"""The simple perceptron."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PyTree

from .. import checks
from ..checks import Condition, Numbers, Real
from ..data.inputs import AbstractInputs, Gaussian
from ..models.activations.elementary import Sign
from ..numerics.special import compute_infinite_slope, safe_sqrt
from .base import AbstractTask, Observables, Snapshot


class PerceptronCoordinates(NamedTuple):
    """A perceptron's order parameters. Unlike the cosine, which rounds to 1, they resolve any small angle.

    They are J·B and the squared length of the part of J that is orthogonal to B.
    """

    parallel_component: Float[Array, ""]
    """J·B."""
    orthogonal_square: Float[Array, ""]
    """The squared length of the rest of J."""

    def to_table(self) -> Float[Array, "2 1"]:
        """Return the two numbers as one column, which is the solver's layout for white inputs."""
        return jnp.stack(self)[:, None]

    def replace_from_table(self, table: Float[Array, "2 1"]) -> Self:
        """Return the coordinates in the single column of `table`. It inverts `to_table`."""
        return type(self)(*table[:, 0])

    def sum_bands(self) -> Self:
        """Return `self`: a perceptron's inputs are one band of equal variance, so there is nothing to sum."""
        return self


class Geometry(NamedTuple):
    """The student's length and its angle θ to the teacher, from which the rules compute their averages."""

    length: Array
    angle: Array
    cosine: Array
    sine: Array
    inputs: AbstractInputs
    alpha: Array | None


class Perceptron(AbstractTask):
    """A student sgn(J·ξ) learns from a teacher sgn(B·ξ) with |B| = 1. The error is ε_g = θ/π.

    Its coordinates, which the theory integrates, are J·B and the squared length of the rest of J.

    Args:
        length: |J| at α = 0.
        cosine: cos θ at α = 0, where θ is the angle between J and B.
        inputs: The input distribution.

    Examples:
        >>> aj.Perceptron(2.0, 0.5).R.tolist()
        [[1.0]]
    """

    length: Real
    cosine: Real
    inputs: AbstractInputs

    activation: ClassVar[Sign] = Sign()
    band_overlaps: ClassVar[None] = None
    unit_counts: ClassVar[tuple[int, int]] = (1, 1)
    coordinate_count: ClassVar[int] = 2
    is_length_free: ClassVar[bool] = True
    floor: ClassVar[float] = 1e-15
    # With batches, the angle relaxes millions of times faster than the length grows.
    is_stiff: ClassVar[bool] = True

    def __init__(
        self, length: Numbers = 1.0, cosine: Numbers = 0.0, *, inputs: AbstractInputs = Gaussian()
    ) -> None:
        self.length = checks.as_array("length", length)
        self.cosine = checks.as_array("cosine", cosine)
        self.inputs = inputs

    @property
    def varying_fields(self) -> list[str]:
        """Empty: no field may be a schedule."""
        return []

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs for `length` > 0 and −1 ≤ `cosine` ≤ 1."""
        checks.require_type("inputs", self.inputs, AbstractInputs, "Gaussian()")
        yield checks.check_range("length", self.length, 0, strict=True)
        yield checks.check_range("cosine", self.cosine, -1, 1)

    @property
    def Q(self) -> Array:
        """|J|² at α = 0, as a (1, 1) matrix."""
        return (self.length**2)[..., None, None]

    @property
    def R(self) -> Array:
        """J·B at α = 0, as a (1, 1) matrix."""
        return (self.length * self.cosine)[..., None, None]

    @property
    def T(self) -> Array:
        """|B|² = 1, as a (1, 1) matrix."""
        return jnp.ones((1, 1), self.length.dtype)

    @property
    def noise(self) -> Array:
        """The variance of the label noise, which is zero."""
        return jnp.zeros((), self.length.dtype)

    @property
    def drift(self) -> Array:
        """The rate of the teacher's random rotation, which is zero."""
        return self.noise

    @property
    def student_head(self) -> Array:
        """The student's output weight, fixed at 1."""
        return jnp.ones(1, self.length.dtype)

    @property
    def teacher_head(self) -> Array:
        """The teacher's output weight, fixed at 1."""
        return self.student_head

    @staticmethod
    def encode_labels(targets: Array) -> Array:
        """Return signed labels. If no target is negative, they are 0/1 or boolean, and 0 becomes −1.

        Other targets of one sign, such as 1 and 2, are ambiguous. They are refused, or NaN if traced.
        """
        values = checks.to_numpy_if_concrete(targets)
        xp = checks.get_namespace(values)
        magnitudes = xp.abs(values)
        largest = magnitudes.max(initial=0)
        is_unsigned = (values >= 0).all()
        are_integers = (values == xp.round(values)).all()
        has_several = ((magnitudes > 0) & (magnitudes < largest)).any()
        # A call with few examples may hold only the class 2 of 1 and 2.
        are_codes = are_integers & (has_several | ((largest > 1) & (values != 0).all()))
        # A few real numbers may all be positive by chance.
        are_scores = is_unsigned & has_several & (len(values) >= 20)
        is_unambiguous = ~(((is_unsigned | (values <= 0).all()) & are_codes) | are_scores)
        if xp is np and not is_unambiguous:
            raise ValueError(
                "a perceptron's targets must be signed, 0/1 or boolean, but all have one sign and they take "
                f"the values {np.unique(values)[:5].tolist()}; pass a comparison such as targets == 2"
            )
        labels = xp.where(is_unambiguous, xp.where((values == 0) & is_unsigned, -1, values), np.nan)
        return checks.as_array("targets", labels, targets.dtype)

    def replace_student(self, observables: Observables) -> Self:
        """Return the same task, starting from the |J| and θ of `observables`."""
        length = jnp.sqrt(observables.Q[0, 0])
        # ε_g resolves a small angle better than R does, but gives the angle only for Gaussian fields.
        if self.inputs.has_gaussian_fields:
            return checks.replace(self, length=length, cosine=jnp.cos(jnp.pi * observables.eps_g))
        return checks.replace(self, length=length, cosine=jnp.clip(observables.R[0, 0] / length, -1, 1))

    def has_diverged(self, squared_lengths: Float[Array, " 1"], params: PyTree) -> Bool[Array, ""]:
        """Return True if |J|² is not finite. It has no other limit, since it does not affect the output."""
        return ~jnp.isfinite(squared_lengths[0])

    def measure_snapshot(self, teacher_components: Float[Array, "1 1"], snapshot: Snapshot) -> Observables:
        """Return ε_g, Q and R of the finite-N student in `snapshot`, in whose basis B is given."""
        parallel = snapshot.parallel_components[0, 0] * teacher_components[0, 0]
        return self.compute_observables(PerceptronCoordinates(parallel, snapshot.orthogonal_gram[0, 0]))

    def compute_example_errors(self, outputs: Array, targets: Array) -> Array:
        """Return 1 for each example whose ±1 output differs from its target, and 0 for the others."""
        return jnp.abs(outputs - targets) / 2

    def create_coordinates(self) -> PerceptronCoordinates:
        """Return the coordinates at α = 0: |J| cos θ and |J|² sin²θ."""
        orthogonal_square = self.length**2 * (1 - self.cosine) * (1 + self.cosine)
        return PerceptronCoordinates(self.length * self.cosine, orthogonal_square)

    def compute_observables(self, coordinates: PerceptronCoordinates) -> Observables:
        """Return ε_g = θ/π, Q = |J|² and R = J·B at `coordinates`."""
        parallel, orthogonal_square = coordinates
        length, angle, *_ = self.compute_averages(coordinates)
        angle += jnp.sign(parallel) * compute_infinite_slope(orthogonal_square, orthogonal_square == 0)
        return Observables(
            angle / jnp.pi, (length**2).reshape(1, 1), parallel.reshape(1, 1), self.student_head
        )

    def compute_averages(self, coordinates: PerceptronCoordinates, alpha: Array | None = None) -> Geometry:
        """Return |J| and θ at `coordinates`, from which a rule computes its averages over the inputs."""
        parallel = coordinates.parallel_component
        orthogonal = safe_sqrt(coordinates.orthogonal_square)
        length = jnp.sqrt(parallel**2 + orthogonal**2)
        angle = jnp.arctan2(orthogonal, parallel)
        return Geometry(length, angle, parallel / length, orthogonal / length, self.inputs, alpha)

    def complete_velocity(self, coordinates: PerceptronCoordinates, velocity: Any) -> PerceptronCoordinates:
        """Return a rule's `velocity`, d/dα of the coordinates, as `PerceptronCoordinates`."""
        return PerceptronCoordinates(*jax.tree.leaves(velocity))
