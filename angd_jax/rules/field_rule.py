"""Rules that see the inputs only through their fields, and so can be simulated by the reduced method."""

import abc
from typing import NamedTuple

import jax
from jax import Array
from jaxtyping import Float, PyTree

from .. import checks
from ..numerics.linalg import matmul
from .base import AbstractRule
from .state import State, Student, Update
from .traits import StepTraits


class Response(NamedTuple):
    """N times one update, as coefficients: N ΔJ = `inputs`ᵀ ξ + `weights` J, and N Δhead = `head`.

    Attributes:
        inputs: The coefficient (batch, K) of each input in each unit's change.
        weights: A matrix (K, K), or a number for that multiple of the identity.
        head: N times the change of the model's `params`, which for a committee are its head (K,).

    Examples:
        >>> response = aj.Response(jnp.array([[2.0]]), jnp.array(-1.0))
        >>> response.compute_change(inputs=jnp.ones((1, 2)), weights=jnp.array([[1.0, 0.0]])).tolist()
        [[1.0, 2.0]]
    """

    inputs: Float[Array, "batch K"]
    weights: Array | None = None
    head: PyTree = 0.0

    def compute_change(
        self, inputs: Float[Array, "batch N"], weights: Float[Array, "K N"]
    ) -> Float[Array, "K N"]:
        """Return N ΔJ, in whichever orthonormal basis the `inputs` and the `weights` are written."""
        change = matmul(self.inputs.T, inputs)
        if self.weights is None:
            return change
        return change + (matmul(self.weights, weights) if self.weights.ndim else self.weights * weights)

    def compute_params_change(self, n: float) -> PyTree:
        """Return the change of the `params` in `n` dimensions."""
        return jax.tree.map(lambda x: x / n, self.head)


class AbstractFieldRule(AbstractRule):
    """A rule whose update depends on the inputs only through the fields x = Jξ, and is given by `respond`.

    Both simulation methods are derived from `respond`.

    Examples:
        >>> class SignSGD(aj.AbstractFieldRule):
        ...     def respond(self, student, fields, targets, eta):
        ...         errors, slopes = student.network.backpropagate(fields, targets)
        ...         return aj.Response(-eta * jnp.sign(errors) * slopes)
        >>> aj.train(SignSGD(1.0), aj.State([[0.0]], activation=aj.Linear()), [[1]], [5]).weights.tolist()
        [[1.0]]
    """

    is_reducible = checks.declare_capability("step", "learn", "prepare")
    """The default of `StepTraits.reducible`. The reduced method calls `respond` alone, and bypasses these."""

    @abc.abstractmethod
    def respond(
        self, student: Student, fields: Float[Array, "batch K"], targets: Float[Array, " batch"], eta: Array
    ) -> Response:
        """Return N times the update for a batch's `fields` and `targets`, at the current rate `eta`."""

    def step(
        self, state: State, inputs: Float[Array, "batch N"], targets: Float[Array, " batch"], eta: Array
    ) -> Update:
        """Return the change to `state` from one batch, which is `respond` at its fields, divided by N."""
        weights = state.weights
        n = inputs.shape[1]
        student = Student(state.network, matmul(weights, weights.T), state.key)
        # XLA copies the transposed operand, so the smaller one is transposed.
        fields = matmul(inputs, weights.T) if len(inputs) >= len(weights) else matmul(weights, inputs.T).T
        response = self.respond(student, fields, targets, eta)
        return Update(response.compute_change(inputs, weights) / n, response.compute_params_change(n))

    def step_traits(self, k: int, n: int, batch: int) -> StepTraits:
        """Return the default traits, allowing the reduced method (overlaps only) if `is_reducible`."""
        return super().step_traits(k, n, batch)._replace(reducible=self.is_reducible)
