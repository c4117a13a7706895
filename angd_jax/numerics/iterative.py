"""A matrix-free solver, for linear systems whose operator is cheaper to apply than to materialise."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import bicgstab
from jaxtyping import Float

from .batching import apply_if_any

type LinearOperator = Callable[[Array], Array]


def solve_iteratively(
    operator: LinearOperator, rhs: Float[Array, " *shape"], preconditioner: LinearOperator
) -> Float[Array, " *shape"]:
    """Return x with `operator(x)` = `rhs`, to rounding error.

    The solution and its derivatives use BiCGSTAB, and fall back to a dense solve if that does not converge.
    `preconditioner` approximates the inverse of `operator`.
    """
    tolerance = 10 * float(jnp.finfo(rhs.dtype).eps)

    def solve_with_fallback(operator: LinearOperator, rhs: Array) -> Array:
        """Solve `operator(x)` = `rhs` by BiCGSTAB, or densely if that leaves a large residual."""

        def solve_dense(_: Array) -> Array:
            matrix = jax.jacfwd(operator)(rhs).reshape(rhs.size, rhs.size)
            return jnp.linalg.solve(matrix, rhs.ravel()).reshape(rhs.shape)

        solution = bicgstab(operator, rhs, tol=tolerance, maxiter=100, M=preconditioner)[0]
        has_converged = jnp.abs(operator(solution) - rhs).max() <= 1000 * tolerance * jnp.abs(rhs).max()
        return apply_if_any(~has_converged, solve_dense, solution)

    return lax.custom_linear_solve(operator, rhs, solve_with_fallback, solve_with_fallback)
