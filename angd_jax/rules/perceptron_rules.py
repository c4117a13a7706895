"""Hebb, perceptron and AdaTron learning: J ← J + (η/N) Σ f ξ, summed over the batch.

The student has the normalised field u = J·ξ/|J| and the angle θ to the teacher, whose field is v = B·ξ.
docs/correlated-batches.md gives the equations of motion and the averages.
"""

import abc
import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from .. import checks
from ..data.inputs import AbstractInputs
from ..models.activations.elementary import Sign
from ..models.base import CommitteeModel
from ..numerics.special import (
    arcsin,
    build_legendre_rule,
    compute_infinite_slope,
    evaluate_polynomial,
    safe_sqrt,
)
from ..tasks.base import AbstractTask
from ..tasks.perceptron import Geometry, Perceptron, PerceptronCoordinates
from .field_rule import AbstractFieldRule, Response
from .state import State, Student

_ADATRON_NODE_COUNT = 48


class AmplitudeMoments(NamedTuple):
    """Averages of the amplitude f in a perceptron's update ΔJ = (η/N) f ξ.

    The student's normalised field is u = v cos θ + w sin θ, where v is the teacher's and w is independent of
    v.
    """

    f_v: Array | float  # ⟨f v⟩
    f_w: Array | float  # ⟨f w⟩
    square: Array | float  # ⟨f²⟩


class AbstractPerceptronRule(AbstractFieldRule):
    """A rule defined by its amplitude f(u, sgn v), where u = J·ξ/|J| and v = B·ξ.

    Its update is J ← J + (η/N) Σ f ξ, summed over the batch. With θ the angle between J and B, u = v cos θ +
    w sin θ for a field w that is independent of v.
    """

    task_type: ClassVar[type[AbstractTask]] = Perceptron
    is_reducible = checks.declare_capability("step", "learn", "prepare")
    has_smooth_flow = checks.declare_capability("flow")

    def __init__(self, eta: checks.Numbers = 1.0) -> None:
        self.eta = eta

    @abc.abstractmethod
    def amplitude(self, u: Array, label: Array) -> Array:
        """Return f for the student's normalised field `u` and the teacher's `label` sgn v."""

    @abc.abstractmethod
    def moments(self, geometry: Geometry) -> AmplitudeMoments:
        """Return ⟨f v⟩, ⟨f w⟩ and ⟨f²⟩, averaged over one input."""

    @abc.abstractmethod
    def cross_moment(self, geometry: Geometry, overlap: Array) -> Array:
        """Return ⟨f f′⟩ for two inputs whose fields have the correlation c = `overlap`."""

    def check_start(self, student: Student, inputs: AbstractInputs, n: int | None) -> None:
        """Raise ValueError unless the student has exactly one unit, with non-zero weights."""
        name = type(self).__name__
        Q = student.Q
        checks.require((len(Q) == 1, f"the rule {name} learns one unit, but the weights have {len(Q)} rows"))
        checks.require(
            (checks.to_numpy_if_concrete(Q)[0, 0] > 0, f"{name} cannot start from zero-length weights")
        )

    def prepare(self, state: State) -> State:
        """Return `state` with the activation sgn, so that its `predict` gives the perceptron's labels."""
        return state.replace_model(CommitteeModel(Sign(), state.head))

    def respond(
        self, student: Student, fields: Float[Array, "batch K"], targets: Float[Array, " batch"], eta: Array
    ) -> Response:
        """Return the coefficient η f of each input in N ΔJ."""
        return Response(eta * self.amplitude(fields / jnp.sqrt(student.Q), jnp.sign(targets)[:, None]))

    def flow(self, averages: Geometry, memory: None, eta: Array) -> tuple[PerceptronCoordinates, None]:
        """Return the derivatives in α of p = |J| cos θ and q = |J|² sin²θ.

        For batches of b inputs with the overlap c,

            p′ = b η ⟨f v⟩
            q′ = b η (2 √q ⟨f w⟩ + η (⟨f²⟩ + c (b − 1) ⟨f f′⟩))
        """
        batch = averages.inputs.batch
        moments = self.moments(averages)
        second_moment = moments.square
        if batch > 1:
            overlap = jnp.asarray(averages.inputs.overlap)
            # ⟨f f′⟩ approaches its value at c = 1 like √(1 − c), so its derivative there is infinite.
            cross_moment = self.cross_moment(averages, overlap) + compute_infinite_slope(
                overlap, overlap == 1
            )
            second_moment += overlap * (batch - 1) * cross_moment
        orthogonal_rate = 2 * averages.length * averages.sine * moments.f_w + eta * second_moment
        return PerceptronCoordinates(batch * eta * moments.f_v, batch * eta * orthogonal_rate), None


class Hebb(AbstractPerceptronRule):
    """Hebbian learning for a `Perceptron`: every example ξ is added to J with the sign of its label.

        J ← J + (η/N) Σ f ξ,    f = sgn v

    The sum is over the batch, and v = B·ξ is the teacher's field.

    Args:
        eta: The learning rate η: a number, a `Schedule` or a function of α.

    Examples:
        >>> aj.Hebb().amplitude(u=jnp.array([0.5, -0.5]), label=jnp.ones(2)).tolist()
        [1.0, 1.0]
    """

    def __init__(self, eta: checks.Numbers = 1.0) -> None:
        self.eta = eta

    def amplitude(self, u: Array, label: Array) -> Array:
        """Return f = `label`."""
        return label

    def moments(self, geometry: Geometry) -> AmplitudeMoments:
        """Return ⟨f v⟩ = √(2/π), ⟨f w⟩ = 0 and ⟨f²⟩ = 1."""
        return AmplitudeMoments(math.sqrt(2 / math.pi), 0.0, 1.0)

    def cross_moment(self, geometry: Geometry, overlap: Array) -> Array:
        """Return ⟨f f′⟩ = (2/π) arcsin c, where c = `overlap`."""
        return 2 / math.pi * arcsin(overlap)


class PerceptronRule(AbstractPerceptronRule):
    """The perceptron algorithm for a `Perceptron`: a Hebbian update for misclassified examples only.

        J ← J + (η/N) Σ f ξ,    f = Θ(−uv) sgn v

    The sum is over the batch, u = J·ξ/|J| is the student's normalised field, and v = B·ξ is the teacher's.

    Args:
        eta: The learning rate η: a number, a `Schedule` or a function of α.

    Examples:
        >>> aj.PerceptronRule().amplitude(u=jnp.array([0.5, -0.5]), label=jnp.ones(2)).tolist()
        [0.0, 1.0]
    """

    def __init__(self, eta: checks.Numbers = 1.0) -> None:
        self.eta = eta

    def amplitude(self, u: Array, label: Array) -> Array:
        """Return f = `label` where `u` has the opposite sign, and 0 elsewhere."""
        return jnp.where(u * label < 0, label, 0)

    def moments(self, geometry: Geometry) -> AmplitudeMoments:
        """Return ⟨f v⟩ = (1 − cos θ)/√(2π), ⟨f w⟩ = −sin θ/√(2π) and ⟨f²⟩ = θ/π."""
        scale = 1 / math.sqrt(2 * math.pi)
        return AmplitudeMoments(
            scale * _compute_versine(geometry.angle), -scale * geometry.sine, geometry.angle / math.pi
        )

    def cross_moment(self, geometry: Geometry, overlap: Array) -> Array:
        """Return ⟨f f′⟩ = (A − B)/π, where sin A = c, sin B = c cos θ and c = `overlap`."""
        # A − B is computed as one arctangent, which avoids cancellation at small θ.
        cos_a = safe_sqrt((1 - overlap) * (1 + overlap))
        cos_b = safe_sqrt(cos_a**2 + (overlap * geometry.sine) ** 2)
        cos_difference = (overlap * geometry.sine) ** 2 / jnp.where(cos_b > 0, cos_b + cos_a, 1)
        sine = overlap * (cos_difference + cos_a * _compute_versine(geometry.angle))
        cosine = cos_b * cos_a + overlap**2 * geometry.cosine
        return jnp.arctan2(sine, cosine) / math.pi


class AdaTron(AbstractPerceptronRule):
    """AdaTron learning for a `Perceptron`: misclassified examples give an update proportional to u.

        J ← J + (η/N) Σ f ξ,    f = −u Θ(−uv)

    The sum is over the batch, u = J·ξ/|J| is the student's normalised field, and v = B·ξ is the teacher's.

    Args:
        eta: The learning rate η: a number, a `Schedule` or a function of α.

    Examples:
        >>> aj.AdaTron().amplitude(u=jnp.array([0.5, -0.5]), label=jnp.ones(2)).tolist()
        [0.0, 0.5]
    """

    def __init__(self, eta: checks.Numbers = 1.0) -> None:
        self.eta = eta

    def amplitude(self, u: Array, label: Array) -> Array:
        """Return f = −`u` where `u` and `label` have opposite signs, and 0 elsewhere."""
        return jnp.where(u * label < 0, -u, 0)

    def moments(self, geometry: Geometry) -> AmplitudeMoments:
        """Return ⟨f v⟩ = (sin θ − θ cos θ)/π, ⟨f w⟩ = −θ sin θ/π and ⟨f²⟩ = −⟨f u⟩."""
        f_v = _compute_sin_minus_x_cos(geometry.angle) / math.pi
        f_w = -geometry.angle * geometry.sine / math.pi
        return AmplitudeMoments(f_v, f_w, -geometry.cosine * f_v - geometry.sine * f_w)

    def cross_moment(self, geometry: Geometry, overlap: Array) -> Array:
        """Return ⟨f f′⟩ by Gauss–Legendre quadrature. With c = `overlap`,

        ⟨f f′⟩ = ((1 − c²)²/2π²) ∫₀^θ [(θ − t) cos t − cos θ sin(θ − t)] k(c cos t) dt,
        k(x) = [2 (1 + 2x²) arcsin x + 6x √(1 − x²)] / (1 − x²)^(5/2).
        """
        # The integrand has a peak of this width at t = 0, which the substitution t = width·sinh s resolves.
        # Beyond s = 10 the integrand is below rounding error. The lower bound gives the limit c = 1.
        width = jnp.sqrt(jnp.maximum((1 - overlap) * (1 + overlap), 1e-40))
        nodes, weights = build_legendre_rule(_ADATRON_NODE_COUNT)
        max_s = jnp.minimum(jnp.arcsinh(geometry.angle / width), 10.0)
        expm1_s = jnp.expm1(max_s * nodes)
        sinh_s = expm1_s * (1 + 1 / (1 + expm1_s)) / 2
        t = width * sinh_s
        dt = width * (1 + expm1_s - sinh_s) * max_s * weights
        remaining_angle = geometry.angle - t
        window = (
            geometry.sine * remaining_angle * jnp.sin(remaining_angle)
            - geometry.cosine * _compute_sin_minus_x_cos(remaining_angle)
        ) / 2
        x = overlap * jnp.cos(t)
        root = jnp.sqrt(width**2 + (overlap * jnp.sin(t)) ** 2)  # √(1 − x²)
        kernel = (2 * (1 + 2 * x * x) * lax.atan2(x, root) + 6 * x * root) * (width / root) ** 4 / root
        return (window * kernel * dt).sum() / math.pi**2


def _compute_versine(x: Array) -> Array:
    """Return 1 − cos x, without cancellation at small x."""
    return 2 * jnp.sin(x / 2) ** 2


def _compute_sin_minus_x_cos(x: Array) -> Array:
    """Return sin x − x cos x for |x| ≤ π by its Taylor series, which avoids cancellation at small x."""
    coefficients = [(-1) ** n * (2 * n + 2) / math.factorial(2 * n + 3) for n in range(14)]
    return x**3 * evaluate_polynomial(coefficients, x * x)
