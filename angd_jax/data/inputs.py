"""Input distributions."""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from .. import checks
from ..checks import Condition, Numbers, Real
from ..numerics.covariance import (
    NEGATIVE_EIGENVALUE_TOLERANCE,
    compute_eigendecomposition,
    is_positive_definite,
)
from ..numerics.sampling import draw_normal, mix_bits
from ..numerics.threefry import bits
from ..schedules.evaluation import AbstractVarying, to_array_or_function


class AbstractInputs(AbstractVarying):
    """The distribution of one update's inputs: white draws, to which a covariance may then be applied.

    Besides `draw`, a class declares what the theory and the reduced method may assume of its distribution.

    A band is a set of dimensions with equal variance. The reduced method simulates overlaps in place of
    weights.

    Examples:
        >>> class Uniform(aj.Gaussian):
        ...     def draw(self, key, n, dtype):
        ...         return jax.random.uniform(key, (1, n), dtype, -(3**0.5), 3**0.5)
        >>> aj.Gaussian().has_gaussian_fields, Uniform().has_gaussian_fields
        (True, False)
    """

    batch: eqx.AbstractVar[int]
    """The number of inputs in each update."""

    has_gaussian_fields: ClassVar[bool] = False
    """Whether the fields are Gaussian as N → ∞, with the overlaps as their covariance. If not, there is no
    theory, and ε_g is estimated by sampling."""

    @abc.abstractmethod
    def draw(self, key: Array, n: int, dtype: Any) -> Float[Array, "batch N"]:
        """Return one update's inputs in `n` dimensions, before any covariance is applied."""

    @property
    @abc.abstractmethod
    def overlap(self) -> Array | float:
        """The correlation between two inputs of one batch."""

    @property
    def is_white(self) -> bool:
        """Whether the covariance is the identity by construction, whatever the values of the fields."""
        return True

    @property
    def band_count(self) -> int:
        """The number of bands of equal variance."""
        return 1

    @property
    def fixed_dimension(self) -> int | None:
        """N, if the distribution is defined for only one N, and otherwise None."""
        return None

    def to_spectrum(self) -> Spectrum:
        """Return the eigenvalues of the covariance."""
        return Spectrum(1.0)

    def find_reduction_obstacle(self) -> str | None:
        """Return why the reduced method does not apply, or None if each band is isotropic and Gaussian."""
        return None if self.has_gaussian_fields else "inputs that override `draw`"


class AbstractGaussian(AbstractInputs):
    """One Gaussian input per update, with some covariance."""

    has_gaussian_fields = checks.declare_capability("draw")

    @property
    def varying_fields(self) -> list[str]:
        """Empty: no field may be a schedule."""
        return []

    @property
    def batch(self) -> int:
        return 1

    @property
    def overlap(self) -> float:
        """The correlation between two inputs of one batch: 0, as a batch has one input."""
        return 0.0

    @property
    def is_white(self) -> bool:
        """False: the covariance is not the identity by construction."""
        return False

    def draw(self, key: Array, n: int, dtype: Any) -> Float[Array, "1 N"]:
        """Return one standard normal input, before the covariance is applied."""
        return draw_normal(key, (1, n), dtype)


class Gaussian(AbstractGaussian):
    """One input ξ ~ N(0, Σ) per update.

    With a covariance, overlaps mean JΣJᵀ, JΣBᵀ and BΣBᵀ, and the theory uses the `Spectrum` of Σ.

    Args:
        covariance: Σ, as a positive semidefinite (N, N) matrix or its diagonal (N,). None is the identity.

    Examples:
        >>> aj.Gaussian([2.0, 0.5, 0.5]).fixed_dimension
        3
    """

    covariance: Real | None

    def __init__(self, covariance: Numbers = None) -> None:
        self.covariance = None if covariance is None else checks.as_array("covariance", covariance)

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs for a finite, nonzero, positive semidefinite Σ."""
        covariance = self.covariance
        if covariance is None:
            return
        if covariance.ndim == 1:
            yield from _check_variances("the variances in covariance", covariance)
            return
        size = len(covariance) if covariance.ndim and covariance.size else "N"
        checks.require_shape("covariance", covariance, size, size)
        yield checks.check_finite("covariance", covariance)
        yield checks.check_symmetric("covariance", covariance)
        yield covariance.any(), "covariance must not be all zero"
        if isinstance(covariance, np.ndarray):
            yield (
                is_positive_definite(covariance, NEGATIVE_EIGENVALUE_TOLERANCE * np.linalg.norm(covariance)),
                "covariance must be positive definite or semidefinite, but an eigenvalue is < 0",
            )

    @property
    def is_white(self) -> bool:
        return self.covariance is None

    @property
    def band_count(self) -> int:
        """The number of eigenvalues of Σ that are stored: N, or 1 for the identity."""
        return self.fixed_dimension or 1

    @property
    def fixed_dimension(self) -> int | None:
        """N, which a `covariance` fixes, or None for the identity."""
        return None if self.covariance is None else len(self.covariance)

    def to_spectrum(self) -> Spectrum:
        """Return the eigenvalues of Σ, each with an equal fraction of the dimensions."""
        if self.covariance is None:
            return super().to_spectrum()
        return Spectrum(self.covariance if self.covariance.ndim == 1 else diagonalise_covariance(self)[0])

    def find_reduction_obstacle(self) -> str | None:
        """Return why `simulate` cannot use method="reduced", or None. Any `covariance` prevents it."""
        return super().find_reduction_obstacle() if self.is_white else "a covariance that is not a Spectrum"


@checks.cache_on_instance
def diagonalise_covariance(inputs: Gaussian) -> tuple[Any, Any]:
    """Return the eigenvalues and eigenvectors of the covariance matrix."""
    return compute_eigendecomposition(inputs.covariance)


class Spectrum(AbstractGaussian):
    """One Gaussian input per update, whose dimensions form bands of equal variance, for any N.

    Overlaps mean JΣJᵀ, JΣBᵀ and BΣBᵀ. At α = 0, band p holds a share of each that is proportional to
    f_p σ_p^γ.

    Args:
        variances: The variance σ_p of each band.
        fractions: The fraction f_p of the dimensions in each band. They are normalised, and equal by default.
        alignment: γ. With 0 every dimension matters equally to the teacher, as for `Gaussian(covariance)`.
            With 1 the teacher's weights are isotropic.

    Examples:
        >>> aj.Spectrum([4.0, 1.0], [1, 3]).count_dimensions(100).tolist()
        [25, 75]
    """

    variances: Real
    fractions: Real
    alignment: Real

    def __init__(self, variances: Numbers, fractions: Numbers = None, *, alignment: Numbers = 0.0) -> None:
        variances = checks.as_array("variances", variances)
        self.variances = variances if variances.ndim else variances[None]
        weights = checks.as_array("fractions", np.ones(variances.size) if fractions is None else fractions)
        xp = checks.get_namespace(weights)
        weights = xp.atleast_1d(xp.asarray(weights))
        total = weights.sum()
        total = xp.where((total > 0) & (total < np.inf), total, 1)
        self.fractions = checks.as_array("fractions", weights / total)
        self.alignment = checks.as_array("alignment", alignment)

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs that validate `variances`, `fractions` and `alignment`."""
        fractions = self.fractions
        yield from _check_variances("variances", self.variances)
        checks.require_shape("fractions (one for each of the variances)", fractions, len(self.variances))
        yield checks.check_finite("fractions", fractions)
        yield (fractions >= 0).all(), f"fractions must not be negative, got {fractions}"
        yield (
            (fractions * self.variances > 0).any(),
            "fractions must not be zero for all the positive variances",
        )
        checks.require_shape("alignment", self.alignment)
        yield checks.check_finite("alignment", self.alignment)

    @property
    def band_count(self) -> int:
        return len(self.variances)

    def to_spectrum(self) -> Spectrum:
        return self

    def count_dimensions(self, n: int) -> Int[np.ndarray, " bands"]:
        """Return how many of `n` dimensions each band has in `simulate`. The bands take them in order."""
        fractions = np.asarray(self.fractions, float)
        ends = np.floor(n * np.cumsum(fractions) / fractions.sum() + 0.5)
        sizes = np.diff(ends, prepend=0).astype(int)
        if (sizes[fractions > 0] == 0).any():
            min_n = np.ceil(fractions.sum() / fractions[fractions > 0].min() - 1e-6)
            raise ValueError(
                f"n = {n} is too small for this Spectrum's {len(sizes)} bands, as one gets no dimension; "
                f"use n ≥ {min_n:.0f}"
            )
        return sizes


def _check_variances(name: str, variances: Any) -> Iterator[Condition]:
    """Yield (truth value, error message) pairs for a finite, non-negative, nonzero vector `variances`."""
    checks.require_shape(name, variances, "bands")
    yield checks.check_finite(name, variances)
    # A zero eigenvalue that was computed in float32 may be this far below zero.
    yield variances.min() >= -1e-6 * variances.max(), f"{name} must not be negative, got {variances.min()}"
    yield variances.max() > 0, f"{name} must not all be zero"


class Correlated(AbstractInputs):
    """Batches of inputs with pairwise overlap a², all derived from one fresh parent vector.

    A Gaussian input is a·parent + √(1 − a²)·noise. The updates for a batch's inputs are summed.

    Args:
        batch: The number of inputs in each update.
        a: The correlation with the parent, in [0, 1]. It may be a schedule.
        binary: Use ±1 components, each equal to the parent's with probability (1 + a)/2.

    Examples:
        >>> aj.Correlated(10, 0.5).draw(jax.random.key(0), 100, float).shape
        (10, 100)
    """

    batch: int = eqx.field(static=True)
    a: Real
    binary: bool = eqx.field(static=True)

    has_gaussian_fields = checks.declare_capability("draw")

    def __init__(self, batch: int, a: Numbers, *, binary: bool = False) -> None:
        self.batch = checks.as_count("batch", batch)
        self.a = to_array_or_function("a", a)
        self.binary = binary

    def conditions(self) -> Iterator[Condition]:
        """Validate `batch` and `binary`, and yield the (truth value, error message) pair for 0 ≤ a ≤ 1."""
        checks.as_count("batch", self.batch)
        checks.require_choice("binary", self.binary, True, False)
        yield checks.check_range("a", self.a, 0, 1)

    @property
    def overlap(self) -> Array:
        """a², the correlation between two inputs of one batch."""
        return self.a**2

    def find_reduction_obstacle(self) -> str | None:
        """Return why `simulate` cannot use method="reduced", or None. Binary inputs prevent it."""
        return "binary inputs" if self.binary else super().find_reduction_obstacle()

    def draw(self, key: Array, n: int, dtype: Any) -> Float[Array, "batch N"]:
        """Return one batch of inputs in `n` dimensions, from a new parent vector."""
        if self.binary:
            return self._draw_binary(key, n, dtype)
        normals = draw_normal(key, (1 + self.batch, n), dtype)
        return self.a * normals[:1] + jnp.sqrt(1 - self.a**2) * normals[1:]

    def _draw_binary(self, key: Array, n: int, dtype: Any) -> Float[Array, "batch N"]:
        """Return one batch of ±1 inputs, each a copy of one parent with random sign flips.

        It uses only n + batch random words: one for each component, and one for each input.

        A hash of the sum of the two words decides each flip. The flips of any one input, and of any one
        component, are then exactly independent, and the hash removes visible structure from the rest.
        """
        words = bits(key, (n + self.batch,), jnp.uint32)
        component_words = words[None, :n]
        input_words = words[n:, None]
        is_flipped = mix_bits(component_words + input_words) < ((1 - self.a) * 2.0**31).astype(jnp.uint32)
        one = jnp.ones((), dtype)
        return jnp.where(is_flipped ^ (component_words >> 31 == 1), one, -one)
