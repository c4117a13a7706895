"""The model: everything in a network that follows its first layer."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PyTree

from ..numerics.linalg import sum_along_axis
from .activations.base import AbstractActivation


class Gradients(NamedTuple):
    """The derivatives of a batch's summed loss."""

    fields: Float[Array, "batch K"]
    """δ = ∂ℓ/∂x for each example. The gradient in the first layer's weights J is δᵀξ."""
    params: PyTree


class AbstractModel(eqx.Module):
    """A map from the K fields x = Jξ of an example to an output, with a loss and trainable `params`.

    The simulator and the solver treat `params` as an opaque pytree of floats whose size does not depend on N.
    A subclass defines `params`, `replace_params` and `compute_output`, and gets its derivatives by autodiff.

    Examples:
        >>> model = aj.Committee.from_angle(1.0).student
        >>> model.compute_gradients(jnp.zeros((1, 2)), jnp.ones(1)).fields.round(3).tolist()
        [[-0.798, -0.798]]
    """

    @property
    @abc.abstractmethod
    def params(self) -> PyTree:
        """The trainable parameters."""

    @abc.abstractmethod
    def replace_params(self, params: PyTree) -> Self:
        """Return the same model with other values of its `params`."""

    @abc.abstractmethod
    def compute_output(self, fields: Float[Array, "*batch K"]) -> Float[Array, "*batch"]:
        """Return each example's output, in the dtype of `fields`."""

    def compute_loss(self, outputs: Array, labels: Array) -> Array:
        """Return each example's loss. The default is ½(output − label)²."""
        return (outputs - labels) ** 2 / 2

    def compute_slopes(self, fields: Float[Array, "*batch K"]) -> Float[Array, "*batch K"]:
        """Return s = ∂output/∂x for each example."""
        return jax.grad(lambda fields: self.compute_output(fields).sum())(fields)

    def compute_gradients(self, fields: Float[Array, "batch K"], labels: Float[Array, " batch"]) -> Gradients:
        """Return the derivatives of the batch's summed loss in the `fields` and in the `params`."""
        outputs, pullback = jax.vjp(lambda x: self.replace_params(x).compute_output(fields), self.params)
        errors = jax.jvp(lambda x: self.compute_loss(x, labels), (outputs,), (jnp.ones_like(outputs),))[1]
        return Gradients(
            errors[:, None] * self.compute_slopes(fields), *pullback(errors.astype(outputs.dtype))
        )

    def backpropagate(
        self, fields: Float[Array, "batch K"], targets: Float[Array, " #batch"]
    ) -> tuple[Float[Array, "batch 1"], Float[Array, "batch K"]]:
        """Return each example's error e = output − target, and its slopes s. For squared loss δ = e·s."""
        return (self.compute_output(fields) - targets)[:, None], self.compute_slopes(fields)


class CommitteeModel(AbstractModel):
    """The output Σ_i head_i g(x_i), where g is the `activation`. Its `params` are the `head`."""

    activation: AbstractActivation
    head: Any
    """An array (K,). A teacher's may be a schedule, until the task is evaluated at a time."""

    @property
    def params(self) -> PyTree:
        """The `head`: the output weight of each unit."""
        return self.head

    def replace_params(self, params: PyTree) -> Self:
        """Return a committee with the same activation, and `params` as its head."""
        return type(self)(self.activation, params)

    def compute_output(self, fields: Float[Array, "*batch K"]) -> Float[Array, "*batch"]:
        """Return Σ_i head_i g(x_i) for each example's pre-activations x = `fields`, in their dtype."""
        # A user's activation may close over arrays of a wider dtype.
        return sum_along_axis(self._multiply_by_head(self.activation(fields)), -1).astype(fields.dtype)

    def compute_slopes(self, fields: Float[Array, "*batch K"]) -> Float[Array, "*batch K"]:
        """Return head_i g′(x_i), with the activation's own `slope`, which may be a surrogate."""
        return self._multiply_by_head(self.activation.slope(fields)).astype(fields.dtype)

    def _multiply_by_head(self, values: Array) -> Array:
        """Return `values` (..., K) times each unit's output weight."""
        return lax.broadcast_to_rank(self.head, values.ndim) * values


def broadcast_to_params(change: PyTree, params: PyTree) -> PyTree:
    """Return `change` with the structure and shapes of `params`. One number, such as 0, fills every leaf."""
    return jax.tree.map(lambda x, leaf: jnp.zeros_like(leaf) + x, jax.tree.broadcast(change, params), params)
