"""Small learning problems, and a loop that runs any Optax optimiser on them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import angd_jax as aj

LOSSES = {
    "squared": lambda outputs, targets: ((outputs - targets) ** 2).mean() / 2,
    "sigmoid": lambda outputs, targets: optax.sigmoid_binary_cross_entropy(outputs, targets).mean(),
    "softmax": lambda outputs, targets: optax.softmax_cross_entropy(outputs, targets).mean(),
}
DATASET_LOSSES = {"diabetes": "squared", "wine": "softmax", "breast_cancer": "sigmoid", "digits": "softmax"}
ANGD_BY_LOSS = {loss: functools.partial(aj.adaptive_natural_gradient, loss=loss) for loss in LOSSES}
# By batch size, with None for all the examples: (learning_rate, fisher_rate), and the number of steps.
DOCUMENTED_RATES = {1: (0.01, 0.01), 32: (0.1, 0.1), None: (0.1, 0.1)}
STEP_COUNTS = {1: 3000, 32: 400, None: 100}


def load_dataset(name: str, loss: str, standardised: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return a scikit-learn dataset. Targets are one-hot for the softmax loss, and one column otherwise."""
    options = {"scaled": False} if name == "diabetes" else {}
    inputs, targets = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
    targets = np.eye(targets.max() + 1)[targets] if loss == "softmax" else targets[:, None].astype(float)

    def standardise_columns(columns: np.ndarray) -> np.ndarray:
        return (columns - columns.mean(0)) / np.where(columns.std(0) > 0, columns.std(0), 1)

    if not standardised:
        return inputs, targets
    return standardise_columns(inputs), standardise_columns(targets) if loss == "squared" else targets


def compute_constant_loss(loss: str, targets: np.ndarray) -> float:
    """Return the loss of the best constant predictor."""
    mean = np.broadcast_to(targets.mean(0), targets.shape)
    best_outputs = (
        mean if loss == "squared" else np.log(mean) if loss == "softmax" else np.log(mean / (1 - mean))
    )
    return float(LOSSES[loss](best_outputs, targets))


def create_mackey_glass_data() -> tuple[np.ndarray, np.ndarray]:
    """Return 1,000 examples: x(t + 6) from x(t), x(t − 6), x(t − 12) and x(t − 18), at the delay 17."""
    series = [1.2] * 18
    for _ in range(1300):
        series.append(0.9 * series[-1] + 0.2 * series[-18] / (1 + series[-18] ** 10))
    windows = np.array(series)[np.arange(200, 1200)[:, None] + [6, 0, -6, -12, -18]]
    return windows[:, 1:], windows[:, :1]


def initialise_layers(seed: int, sizes: tuple[int, ...], dtype: Any = float) -> list[dict[str, np.ndarray]]:
    """Return a network's initial parameters, from the default distribution of Equinox and PyTorch."""
    rng = np.random.default_rng(seed)

    def draw_uniform(*shape: int, fan_in: int) -> np.ndarray:
        return (rng.uniform(-1, 1, shape) / fan_in**0.5).astype(dtype)

    return [
        {"weights": draw_uniform(m, n, fan_in=m), "bias": draw_uniform(1, n, fan_in=m)}
        for m, n in zip(sizes, sizes[1:], strict=False)
    ]


def apply_network(params: Any, inputs: Any, activation: Callable = jnp.tanh) -> jax.Array:
    for layer in params[:-1]:
        inputs = activation(inputs @ layer["weights"] + layer["bias"])
    return inputs @ params[-1]["weights"] + params[-1]["bias"]


apply_relu_network = functools.partial(apply_network, activation=jax.nn.relu)


def take_step(optimiser: Any, model: Callable, loss: str, carry: tuple, inputs: Any, targets: Any) -> tuple:
    """Return the parameters and the optimiser's state after one step."""
    params, state = carry
    outputs = functools.partial(model, inputs=inputs)
    gradients = jax.grad(lambda params: LOSSES[loss](outputs(params), targets))(params)
    updates, state = optax.with_extra_args_support(optimiser).update(
        gradients, state, params, output_fn=outputs, all_params=params
    )
    return optax.apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="loss")
def fit_model(
    create_optimiser: Callable,
    model: Callable,
    rates: tuple,
    params: Any,
    data: tuple,
    batches: Any,
    loss: str = "squared",
) -> Any:
    """Return the parameters after one step of `create_optimiser(*rates)` per row of `batches`.

    `rates` are traced, so new values do not recompile.
    """
    optimiser = create_optimiser(*rates)
    inputs, targets = data

    def scan_batch(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
        return take_step(optimiser, model, loss, carry, inputs[rows], targets[rows]), None

    return jax.lax.scan(scan_batch, (params, optimiser.init(params)), batches)[0][0]


def draw_batches(batch_size: int | None, step_count: int, example_count: int, seed: int = 0) -> np.ndarray:
    """Return row indices for each step, drawn with replacement, or all rows if `batch_size` is None."""
    if batch_size is None:
        return np.broadcast_to(np.arange(example_count), (step_count, example_count))
    return np.random.default_rng(seed).integers(example_count, size=(step_count, batch_size))


class PoissonProblem:
    """u″ = −π² sin πx on [0, 1], with u = 0 at both ends, for a 1-16-1 network of 49 parameters."""

    points = np.linspace(0, 1, 40)[:, None]
    data = points, np.vstack([-(np.pi**2) * np.sin(np.pi * points), [[0], [0]]])

    @staticmethod
    def initialise_params(seed: int) -> Any:
        return jax.tree.map(lambda x: 2 * x, initialise_layers(seed, (1, 16, 1)))

    @staticmethod
    def compute_residuals(params: Any, inputs: Any) -> jax.Array:
        """Return the residuals of the equation and the boundary conditions. `inputs` is unused."""
        curvature = jax.vmap(jax.grad(jax.grad(lambda x: apply_network(params, x[None, None])[0, 0])))
        interior_values = curvature(PoissonProblem.points[:, 0])[:, None]
        return (
            jnp.vstack([interior_values, apply_network(params, np.array([[0.0], [1.0]]))])
            - PoissonProblem.data[1]
        )

    @staticmethod
    def compute_error(params: Any) -> float:
        points = np.linspace(0, 1, 201)[:, None]
        exact = np.sin(np.pi * points)
        return float(np.linalg.norm(apply_network(params, points) - exact) / np.linalg.norm(exact))

    @classmethod
    def solve(cls, create_optimiser: Callable, rates: tuple, seed: int, step_count: int = 1000) -> float:
        dummy_data = np.zeros((1, 1)), np.zeros((1, 1))
        return cls.compute_error(
            fit_model(
                create_optimiser,
                cls.compute_residuals,
                rates,
                cls.initialise_params(seed),
                dummy_data,
                draw_batches(None, step_count, 1),
            )
        )


class NoisyStream:
    """A 20-4-1 tanh teacher with noise of standard deviation 0.1, on inputs with condition number 10⁴.

    The teacher depends equally on every whitened direction, including those of low variance.
    """

    def __init__(self, seed: int, example_count: int) -> None:
        rng = np.random.default_rng(seed)
        mixing = np.geomspace(1, 0.01, 20)[:, None] * np.linalg.qr(rng.normal(size=(20, 20)))[0]
        teacher = np.linalg.qr(rng.normal(size=(20, 4)))[0]
        white = rng.normal(size=(example_count + 10_000, 20))
        inputs = white @ mixing
        clean_targets = np.tanh(white @ teacher).sum(1, keepdims=True) / 2
        self.data = (
            inputs[:example_count],
            clean_targets[:example_count] + 0.1 * rng.normal(size=(example_count, 1)),
        )
        self.test_data = inputs[example_count:], clean_targets[example_count:]
        self.initial_params = initialise_layers(seed, (20, 4, 1))

    def compute_excess_error(self, params: Any) -> float:
        return float(LOSSES["squared"](apply_network(params, self.test_data[0]), self.test_data[1]))


def compute_relative_losses(
    name: str,
    loss: str,
    standardised: bool,
    model: Any,
    batch_size: int | None,
    dtype: Any,
    seed_count: int,
    method: str,
) -> np.ndarray:
    """Return ANGD's or Adam's final loss for each seed, divided by that of the best constant predictor."""
    data = inputs, targets = tuple(x.astype(dtype) for x in load_dataset(name, loss, standardised))
    create_optimiser, rates = (
        (ANGD_BY_LOSS[loss], DOCUMENTED_RATES[batch_size]) if method == "ANGD" else (optax.adam, (0.01,))
    )

    def compute_final_loss(seed: int) -> float:
        start = initialise_layers(seed, (inputs.shape[1], 8, targets.shape[1]), dtype)
        batches = draw_batches(batch_size, STEP_COUNTS[batch_size], len(inputs), seed)
        params = fit_model(create_optimiser, model, rates, start, data, batches, loss=loss)
        return float(LOSSES[loss](model(params, inputs), targets))

    final_losses = np.array([compute_final_loss(seed) for seed in range(seed_count)])
    return final_losses / compute_constant_loss(loss, targets)


@functools.cache
def add_cosine_decay(create_optimiser: Callable, step_count: int) -> Callable:
    return lambda rate, *rest: create_optimiser(optax.cosine_decay_schedule(rate, step_count), *rest)


def compute_digits_loss(
    create_optimiser: Callable, rates: tuple, batch_size: int, step_count: int, width: int, seed: int = 0
) -> float:
    inputs, targets = load_dataset("digits", "softmax", standardised=False)
    data = (np.float32(inputs / 16), np.float32(targets))
    start = initialise_layers(seed, (64, width, 10), "f4")
    batches = draw_batches(batch_size, step_count, len(inputs), seed)
    params = fit_model(create_optimiser, apply_network, rates, start, data, batches, loss="softmax")
    return float(LOSSES["softmax"](apply_network(params, data[0]), targets))
