"""L-BFGS and Levenberg–Marquardt on a whole data set."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree


def create_lbfgs(loss: Callable, params: Any) -> tuple[tuple, Callable]:
    """Return the initial carry (params, state) of L-BFGS on `loss(params)`, and its step function."""
    optimiser = optax.lbfgs()
    compute_value_and_grad = optax.value_and_grad_from_state(loss)

    def take_step(carry: tuple) -> tuple:
        params, state = carry
        value, grads = compute_value_and_grad(params, state=state)
        updates, state = optimiser.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    return (params, optimiser.init(params)), take_step


def create_levenberg_marquardt(
    model: Callable, loss: Callable, params: Any, data: tuple
) -> tuple[tuple, Callable]:
    """Return the initial carry (params, damping) of damped Gauss–Newton, and its step function.

    It accepts any `loss(outputs, targets)`, and computes each example's Jacobian separately.
    """
    _, unravel = ravel_pytree(params)
    inputs, targets = data

    def compute_loss(point: jax.Array) -> jax.Array:
        return loss(model(unravel(point), inputs), targets)

    def take_step(carry: tuple) -> tuple:
        params, damping = carry
        point, _ = ravel_pytree(params)

        def compute_factors(example: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Return J and HJ, for the outputs' Jacobian J and the loss's Hessian H in the outputs."""

            def compute_outputs(point: jax.Array) -> jax.Array:
                return model(unravel(point), example[None])[0]

            jacobian = jax.jacrev(compute_outputs)(point)
            return jacobian, jax.hessian(loss)(compute_outputs(point), target) @ jacobian

        left, right = (x.reshape(-1, len(point)) for x in jax.vmap(compute_factors)(inputs, targets))
        value, gradient = jax.value_and_grad(compute_loss)(point)
        matrix = left.T @ right / len(inputs) + damping * jnp.eye(len(point))
        trial_point = point - jax.scipy.linalg.solve(matrix, gradient, assume_a="pos")
        is_accepted = compute_loss(trial_point) < value
        new_damping = jnp.clip(damping * jnp.where(is_accepted, 0.3, 3), 1e-14, 1e9)
        return unravel(jnp.where(is_accepted, trial_point, point)), new_damping

    return (params, jnp.array(0.01)), take_step
