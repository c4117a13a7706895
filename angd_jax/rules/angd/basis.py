"""An orthonormal basis of the span of student and teacher, which stays well defined as J approaches B."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ...numerics import linalg
from ...numerics.linalg import matmul


class Basis(NamedTuple):
    """L = K + M orthonormal vectors: K orthogonal to the teacher's span, then M within it.

    A vector in the span of W = [J; B] is described by its *components* in this basis, or by its
    *coefficients* on the rows of W. The last M basis vectors do not depend on the student, so the solver's
    errors cannot break a symmetry between the teacher's units.
    """

    student: Float[Array, "K L"]
    """The components of J."""
    teacher: Float[Array, "M L"]
    """The components of B."""
    orthogonal_factor_inverse: Float[Array, "K K"]
    """The inverse of the first K columns of `student`."""
    teacher_factor_inverse: Float[Array, "M M"]
    """The inverse of the last M columns of `teacher`."""

    @classmethod
    def from_overlaps(
        cls, orthogonal_gram: Float[Array, "K K"], R: Float[Array, "K M"], T: Float[Array, "M M"]
    ) -> Self:
        """Build the basis from the Cholesky factors of `orthogonal_gram` and `T`.

        `orthogonal_gram` = Q − R T⁻¹ Rᵀ is the Gram matrix of the part of J outside the teacher's span.
        """
        teacher_factor, teacher_factor_inverse = linalg.factor_and_invert(T)
        # If a trial step makes `orthogonal_gram` indefinite, this factor has no finite inverse, so the
        # solver rejects the step.
        orthogonal_factor = linalg.factor_gram(orthogonal_gram)
        student = jnp.hstack([orthogonal_factor, matmul(R, teacher_factor_inverse.T)])
        teacher = jnp.pad(teacher_factor, ((0, 0), (len(R), 0)))
        return cls(student, teacher, linalg.invert(orthogonal_factor), teacher_factor_inverse)

    @property
    def teacher_coefficients(self) -> Float[Array, "K M"]:
        """R T⁻¹: the projection of J on the teacher's span, as coefficients on the teacher's units."""
        return matmul(self.student[:, len(self.student) :], self.teacher_factor_inverse)

    def compute_components(self, coefficients: Float[Array, "vectors L"]) -> Float[Array, "vectors L"]:
        """Return the components of the vectors `coefficients`·W."""
        return matmul(coefficients, jnp.vstack([self.student, self.teacher]))

    def compute_coefficients(self, components: Float[Array, "vectors L"]) -> Float[Array, "vectors L"]:
        """Return the coefficients on W of the vectors with these `components`, by block substitution."""
        k = len(self.student)
        student_coefficients = matmul(components[:, :k], self.orthogonal_factor_inverse)
        remainder = components[:, k:] - matmul(student_coefficients, self.student[:, k:])
        return jnp.hstack([student_coefficients, matmul(remainder, self.teacher_factor_inverse)])
