"""The learning rules on N-dimensional inputs, one example at a time, in a jitted `lax.scan`."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_CHUNK_SIZE = 32  # Inputs are drawn in bulk, which is quicker than one at a time.


def _compute_output(fields: Array) -> Array:
    return lax.erf(fields * math.sqrt(0.5)).sum(-1)


def _compute_dense_fisher(J: Array) -> Array:
    def compute_block(u: Array, v: Array) -> Array:
        pair = jnp.stack([u, v])
        gram = jnp.eye(2) + pair @ pair.T
        conditional_covariance = jnp.eye(len(u)) - pair.T @ jnp.linalg.solve(gram, pair)
        return 2 / math.pi * conditional_covariance / jnp.sqrt(jnp.linalg.det(gram))

    return jax.vmap(jax.vmap(compute_block, (None, 0), 1), (0, None))(J, J).reshape(J.size, J.size)


def create_state(rule: str, J: Array) -> tuple[Array, Array | None]:
    return J, jnp.eye(J.size, dtype=J.dtype) if rule == "ANGD" else None


def apply_rule(rule: str, eta: float, rho: float, state: tuple, inputs: Array, targets: Array) -> tuple:
    """Return (J, P) after SGD, NGD with a dense Fisher matrix, or ANGD by rank-one updates."""

    def take_step(state: tuple, example: tuple) -> tuple[tuple, None]:
        J, P = state
        xi, target = example
        r = rho / inputs.shape[1]
        fields = (J * xi[None]).sum(1)
        direction = v = jnp.outer(math.sqrt(2 / math.pi) * jnp.exp(-(fields**2) / 2), xi).ravel()
        if rule == "NGD":
            direction = jax.scipy.linalg.solve(_compute_dense_fisher(J), v, assume_a="pos")
        if rule == "ANGD":
            direction = P @ v
            u = direction * jnp.sqrt(r / (1 - r + r * v @ direction))
            P = (P - jnp.outer(u, u)) * (1 / (1 - r))
        return (J - eta / len(xi) * (_compute_output(fields) - target) * direction.reshape(J.shape), P), None

    # A CPU always has full precision, and requesting "highest" there would slow the scan.
    with jax.default_matmul_precision("default" if jax.default_backend() == "cpu" else "highest"):
        return lax.scan(take_step, state, (inputs, targets))[0]


@functools.partial(jax.jit, static_argnames=("rule", "k", "n", "step_count", "run_count", "dtype"))
def simulate_weights(
    rule: str, eta: float, rho: float, k: int, n: int, step_count: int, run_count: int, dtype: type
) -> Array:
    """Return the final weights of `run_count` vmapped runs, without recording intermediate values."""
    chunk_size = math.gcd(step_count, _CHUNK_SIZE if run_count * n < 10**5 else 1)

    def simulate_run(key: Array) -> Array:
        J, B = jax.random.normal(key, (2, k, n), dtype) / math.sqrt(n)

        def process_chunk(state: tuple, key: Array) -> tuple[tuple, None]:
            inputs = jax.random.normal(key, (chunk_size, n), dtype)
            return apply_rule(rule, eta, rho, state, inputs, _compute_output(inputs @ B.T)), None

        return lax.scan(
            process_chunk, create_state(rule, J), jax.random.split(key, step_count // chunk_size)
        )[0][0]

    return (
        simulate_run(jax.random.key(0))
        if run_count == 1
        else jax.vmap(simulate_run)(jax.random.split(jax.random.key(0), run_count))
    )
