"""The optimiser against tuned Adam, L-BFGS and Levenberg–Marquardt, on data sets and on a stream."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import angd_jax as aj
from tests.oracles import optimiser_problems as problems
from tests.oracles.optimiser_problems import LOSSES, NoisyStream, apply_network

from ..baselines import full_batch
from ..timing import Row, time_call

_BATCH_SIZE = 32
_EPOCH_COUNT = 30
_STREAM_LENGTH = 50_000
_ADAM_RATES = [(0.003,), (0.01,), (0.03,), (0.1,)]
_ANGD_RATES = [(0.03, 0.03), (0.1, 0.1), (0.3, 0.1), (0.3, 0.3)]


class _Method(NamedTuple):
    """An optimiser, the rates to try, and its number of steps in `_EPOCH_COUNT` epochs."""

    initialise: Callable[[tuple, Any], tuple[tuple, Callable]]
    """Maps rates and parameters to the initial carry, and a step function of the carry and row indices."""
    rate_grid: list[tuple]
    step_count: int


def _create_methods(loss: str, data: tuple) -> dict[str, _Method]:
    """Return the optimisers by name. ANGD is first, because its time is the others' time budget."""
    inputs, targets = data

    def initialise_minibatch(create_optimiser: Callable, rates: tuple, params: Any) -> tuple[tuple, Callable]:
        optimiser = create_optimiser(*rates)
        take_step = functools.partial(problems.take_step, optimiser, apply_network, loss)
        carry = (params, optimiser.init(params))
        return carry, lambda carry, indices: take_step(carry, inputs[indices], targets[indices])

    def initialise_full_batch(create_method: Callable, _: tuple, params: Any) -> tuple[tuple, Callable]:
        carry, take_step = create_method(params)
        return carry, lambda carry, _: take_step(carry)

    def compute_loss(params: Any) -> jax.Array:
        return LOSSES[loss](apply_network(params, inputs), targets)

    create_lbfgs = functools.partial(full_batch.create_lbfgs, compute_loss)
    create_marquardt = functools.partial(
        full_batch.create_levenberg_marquardt, apply_network, LOSSES[loss], data=data
    )
    create_angd = problems.ANGD_BY_LOSS[loss]
    step_count = _EPOCH_COUNT * len(inputs) // _BATCH_SIZE
    return {
        "ANGD": _Method(functools.partial(initialise_minibatch, create_angd), _ANGD_RATES, step_count),
        "Adam": _Method(functools.partial(initialise_minibatch, optax.adam), _ADAM_RATES, step_count),
        "L-BFGS": _Method(functools.partial(initialise_full_batch, create_lbfgs), [()], _EPOCH_COUNT),
        "Levenberg–Marquardt": _Method(
            functools.partial(initialise_full_batch, create_marquardt), [()], _EPOCH_COUNT
        ),
    }


def _compare_methods(loss: str, data: tuple, width: int, seed_count: int) -> Iterator[Row]:
    """Yield each method's losses after `_EPOCH_COUNT` epochs, and after the time that ANGD needs for them."""
    inputs, targets = data
    permutation = np.random.default_rng(0).permutation(len(inputs))
    held_out_data, training_data = (
        (jnp.asarray(inputs[indices]), jnp.asarray(targets[indices]))
        for indices in np.split(permutation, [len(permutation) // 4])
    )
    batches = jnp.asarray(problems.draw_batches(_BATCH_SIZE, 50_000, len(training_data[0])))
    layer_sizes = (inputs.shape[1], width, targets.shape[1])
    initial_params = [problems.initialise_layers(seed, layer_sizes) for seed in range(seed_count)]

    @jax.jit
    def compute_losses(params: Any) -> list[jax.Array]:
        return [LOSSES[loss](apply_network(params, x), y) for x, y in (training_data, held_out_data)]

    budget_seconds = None
    for name, method in _create_methods(loss, training_data).items():

        @jax.jit
        def run_steps(rates: tuple, carry: tuple, start: int, stop: int, method: _Method = method) -> tuple:
            _, take_step = method.initialise(rates, carry[0])
            return jax.lax.fori_loop(
                start, stop, lambda step, carry: take_step(carry, batches[step % len(batches)]), carry
            )

        carry, _ = method.initialise(method.rate_grid[0], initial_params[0])
        run_from_start = functools.partial(run_steps, method.rate_grid[0], carry, 0)
        run_from_start(1)  # Compiles it.
        seconds, _ = time_call(functools.partial(run_from_start, method.step_count))
        budget_seconds = budget_seconds or seconds
        step_budgets = [method.step_count, max(1, round(method.step_count * budget_seconds / seconds))]
        evaluation_steps = np.unique([0, *step_budgets, *np.geomspace(1, max(step_budgets), 40).astype(int)])

        # The last axis holds the training loss and the held-out loss.
        losses = np.empty((len(method.rate_grid), seed_count, len(evaluation_steps) - 1, 2))
        for rate_index, rates in enumerate(method.rate_grid):
            for seed, params in enumerate(initial_params):
                carry, _ = method.initialise(rates, params)
                for index, (start, stop) in enumerate(itertools.pairwise(evaluation_steps.tolist())):
                    carry = run_steps(rates, carry, start, stop)
                    losses[rate_index, seed, index] = compute_losses(carry[0])
        equal_epoch_losses, equal_time_losses = (
            np.median(np.nanmin(losses[:, :, evaluation_steps[1:] <= budget], 2), 1).min(0)
            for budget in step_budgets
        )
        yield {
            "optimiser": name,
            "ms for 30 epochs": 1e3 * seconds,
            "30 epochs: training": equal_epoch_losses[0],
            "held-out": equal_epoch_losses[1],
            "ANGD's time: training": equal_time_losses[0],
            "held-out ": equal_time_losses[1],
        }


def benchmark_datasets(short: bool) -> Iterator[Row]:
    """Report the lowest losses within each budget, as medians over seeds at the best rates."""
    tasks = {
        "Mackey–Glass": ("squared", problems.create_mackey_glass_data(), 10),
        "diabetes": ("squared", problems.load_dataset("diabetes", "squared"), 8),
        "breast cancer": ("sigmoid", problems.load_dataset("breast_cancer", "sigmoid"), 8),
        "digits": ("softmax", problems.load_dataset("digits", "softmax"), 8),
    }
    for name, task in list(tasks.items())[: 1 if short else None]:
        seed_count = 1 if short or name == "digits" else 3
        yield from ({"task": name} | row for row in _compare_methods(*task, seed_count))


def benchmark_stream(short: bool) -> Iterator[Row]:
    """Compare ANGD with Adam on examples that are each used once, with a cosine decay of the rate."""
    streams = [NoisyStream(seed, _STREAM_LENGTH) for seed in range(1 if short else 5)]
    methods = [
        ("ANGD", aj.adaptive_natural_gradient, [(rate, rate) for rate in (0.001, 0.003, 0.01, 0.03)]),
        ("Adam", optax.adam, [(0.003,), (0.01,), (0.03,), (0.1,), (0.3,)]),
    ]
    for batch_size, (name, create_optimiser, rate_grid) in itertools.product((1, 10), methods):
        batches = np.arange(_STREAM_LENGTH).reshape(-1, batch_size)
        fit_network = functools.partial(
            problems.fit_model, problems.add_cosine_decay(create_optimiser, len(batches)), apply_network
        )
        errors = {
            rates: [
                stream.compute_excess_error(fit_network(rates, stream.initial_params, stream.data, batches))
                for stream in streams
            ]
            for rates in rate_grid
        }
        best_rates = min(errors, key=lambda rates: np.median(errors[rates]))
        seconds, _ = time_call(
            functools.partial(fit_network, best_rates, streams[0].initial_params, streams[0].data, batches)
        )
        yield {
            "batch": batch_size,
            "optimiser": name,
            "best rates": best_rates,
            "median excess error": np.median(errors[best_rates]),
            "worst": max(errors[best_rates]),
            "seconds": seconds,
        }


def benchmark_digits(short: bool) -> Iterator[Row]:
    """Report the training loss of Adam after 400 steps, and of ANGD after 133, at their best rates."""
    create_angd = problems.ANGD_BY_LOSS["softmax"]
    for batch_size, width in [(64, 8)] if short else [(32, 16), (64, 16), (128, 8), (512, 8)]:
        yield {
            "batch": batch_size,
            "hidden units": width,
            "Adam, 400 steps": min(
                problems.compute_digits_loss(optax.adam, rates, batch_size, 400, width)
                for rates in _ADAM_RATES
            ),
            "ANGD, 133 steps": min(
                problems.compute_digits_loss(create_angd, rates, batch_size, 133, width)
                for rates in ((0.2, 0.2), (0.3, 0.1))
            ),
        }
