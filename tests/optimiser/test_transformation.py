"""`adaptive_natural_gradient` against dense references, and on small learning problems."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, softmax

import angd_jax as aj
from tests.oracles import numpy_rules
from tests.oracles import optimiser_problems as problems
from tests.oracles.optimiser_problems import (
    PoissonProblem,
    apply_network,
    apply_relu_network,
    draw_batches,
    fit_model,
    initialise_layers,
)

ANGD = aj.adaptive_natural_gradient
slow_param = functools.partial(pytest.param, marks=pytest.mark.slow)
validation_param = functools.partial(pytest.param, marks=pytest.mark.validation)


def apply_linear_model(params, inputs):
    return inputs @ params.T


def test_batch_size_one_matches_train():
    J, inputs, targets = numpy_rules.draw_examples(0, 2, 10, 300)

    def apply_committee(weights, inputs):
        return aj.Erf()(inputs @ weights.T).sum(1)

    weights = fit_model(
        ANGD, apply_committee, (0.05 / 10, 0.2 / 10), J, (inputs, targets), np.arange(300)[:, None]
    )
    np.testing.assert_allclose(weights, aj.train(aj.ANGD(0.05, 0.2), J, inputs, targets).weights, atol=1e-9)


# The batch sizes select reverse mode, forward mode with a Gram matrix, and several row groups and tiles.
@pytest.mark.parametrize(
    "loss, batch, n",
    [
        ("squared", 2, 3),
        ("softmax", 30, 3),
        ("sigmoid", 2, 3),
        slow_param("squared", 99, 30),
        slow_param("softmax", 50, 170),
    ],
)
def test_updates_match_dense_fisher_solve(loss, batch, n):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(5 * batch, n)) / 2
    W = rng.normal(size=(3, n)) / n**0.5
    targets = np.eye(3)[rng.integers(3, size=5 * batch)]
    rows = np.arange(5 * batch).reshape(5, batch)

    def create_optimiser():
        return optax.chain(ANGD(lambda step: 0.1 / (1 + step), 0.3, loss=loss), optax.scale(2))

    actual = fit_model(create_optimiser, apply_linear_model, (), W, (inputs, targets), rows, loss=loss)
    fisher = np.eye(3 * n)
    for step, batch_rows in enumerate(rows):
        x = inputs[batch_rows]
        term_count = batch if loss == "softmax" else 3 * batch
        means = {"squared": x @ W.T, "sigmoid": expit(x @ W.T), "softmax": softmax(x @ W.T, 1)}[loss]
        gradient = (means - targets[batch_rows]).T @ x / term_count
        W = W - 0.2 / (1 + step) * np.linalg.solve(fisher, gradient.ravel()).reshape(3, n)
        fisher *= 0.7
        for p, row in zip(means, x, strict=True):
            hessians = {
                "squared": np.eye(3),
                "sigmoid": np.diag(p - p**2),
                "softmax": np.diag(p) - np.outer(p, p),
            }
            fisher += 0.3 * np.kron(hessians[loss], np.outer(row, row)) / term_count
    np.testing.assert_allclose(actual, W, atol=1e-10)


def test_linear_model_step_never_increases_batch_loss():
    rng = np.random.default_rng(0)

    @jax.jit
    def take_step(rates, carry, inputs, targets):
        return problems.take_step(ANGD(*rates), apply_linear_model, "squared", carry, inputs, targets)

    for _ in range(20):
        rates = (10 ** rng.uniform(-3, 1), rng.uniform(0.01, 0.5))
        scales = 10 ** rng.uniform(-3, 4, (1, 6))
        carry = np.ones((1, 6)), ANGD(*rates).init(np.ones((1, 6)))
        for _ in range(50):
            inputs = scales * rng.normal(size=(4, 6))
            targets = rng.normal(size=(4, 1))
            previous_weights = carry[0]
            carry = take_step(rates, carry, inputs, targets)
            errors = [((inputs @ np.asarray(W).T - targets) ** 2).sum() for W in (previous_weights, carry[0])]
            assert errors[1] <= errors[0]


@pytest.mark.parametrize(
    "name, standardised, batch, dtype",
    [
        ("diabetes", False, 32, "f4"),
        validation_param("diabetes", True, 1, "f8"),
        validation_param("diabetes", False, None, "f4"),
        validation_param("diabetes", False, None, "f8"),
        slow_param("wine", False, 1, "f8"),
        validation_param("wine", False, 32, "f4"),
        validation_param("breast_cancer", False, 32, "f8"),
        validation_param("breast_cancer", True, 1, "f4"),
        validation_param("digits", False, 1, "f4"),
    ],
)
def test_datasets_are_learned_at_documented_rates(name, standardised, batch, dtype):
    case = name, problems.DATASET_LOSSES[name], standardised, apply_relu_network, batch, dtype
    assert (problems.compute_relative_losses(*case, 2, "ANGD") < 0.6).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zero_duplicated_and_initially_zero_columns_are_learned(dtype):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(20_000, 6))
    inputs[:, 0] = 0
    inputs[:, 1] = inputs[:, 2]
    inputs[:15_000, 3] = 0
    data = inputs.astype(dtype), (inputs[:, 2:4].sum(1, keepdims=True) + 0.01 * inputs[:, 5:]).astype(dtype)
    data = data[0][:, :5], data[1]
    W = fit_model(
        ANGD, apply_linear_model, (0.02, 0.1), np.zeros((1, 5), dtype), data, np.arange(20_000).reshape(-1, 2)
    )[0]
    np.testing.assert_allclose([W[0], W[1] + W[2], W[3], W[4]], [0, 1, 1, 0], atol=0.01)
    assert abs(W).max() < 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("loss, classes", [("softmax", 2), ("sigmoid", 1)])
@pytest.mark.validate_later_cases
def test_weights_stay_bounded_on_separable_classes(loss, classes, dtype):
    inputs = np.random.default_rng(0).normal(size=(200, 3)).astype(dtype)
    inputs[:, 0] += np.sign(inputs[:, 0]) / 2
    targets = np.stack([inputs[:, 0] > 0, inputs[:, 0] < 0], 1)[:, :classes].astype(dtype)
    start = np.zeros((classes, 3), dtype)
    batches = draw_batches(8, 20_000, 200)
    W = fit_model(
        problems.ANGD_BY_LOSS[loss],
        apply_linear_model,
        (0.1, 0.1),
        start,
        (inputs, targets),
        batches,
        loss=loss,
    )
    assert problems.LOSSES[loss](inputs @ W.T, targets) < 1e-5 and abs(W).max() < 100


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weight_decay_outside_output_fn_reaches_ridge_solution(dtype):
    inputs, targets = problems.load_dataset("diabetes", "squared")
    inputs = np.hstack([inputs, inputs[:, :1], 0 * targets])

    def create_optimiser(decay):
        return optax.chain(optax.add_decayed_weights(decay), ANGD(0.1, 0.1))

    for decay in (1e-4, 1e-2, 1.0):
        data = (inputs.astype(dtype), targets.astype(dtype))
        start = np.ones((1, 12), dtype)
        actual = fit_model(
            create_optimiser, apply_linear_model, (decay,), start, data, draw_batches(None, 2000, 442)
        )
        expected = np.linalg.solve(inputs.T @ inputs / 442 + decay * np.eye(12), inputs.T @ targets / 442)
        np.testing.assert_allclose(actual, expected.T, atol=0.01)


@pytest.mark.slow
def test_large_targets_do_not_destabilise_deep_network():
    inputs, targets = (np.float32(x) for x in problems.load_dataset("diabetes", "squared"))
    data = (inputs, 2e5 + 4e4 * targets)
    start = initialise_layers(0, (10, 8, 8, 8, 8, 1), "f4")
    params = fit_model(ANGD, apply_relu_network, (0.1, 0.1), start, data, draw_batches(32, 600, 442))
    assert ((apply_relu_network(params, inputs) - data[1]) ** 2).mean() < 0.7 * data[1].var()


@pytest.mark.slow
def test_rare_input_directions_cause_no_loss_spikes():
    data = problems.load_dataset("breast_cancer", "sigmoid", False)
    optimiser = ANGD(0.1, 0.1, loss="sigmoid")

    @jax.jit
    def compute_losses(params, data, batches):
        def take_step(carry, rows):
            carry = problems.take_step(
                optimiser, apply_relu_network, "sigmoid", carry, *(x[rows] for x in data)
            )
            return carry, problems.LOSSES["sigmoid"](apply_relu_network(carry[0], data[0]), data[1])

        return jax.lax.scan(take_step, (params, optimiser.init(params)), batches)[1]

    for seed in range(15, 24):
        assert (
            compute_losses(initialise_layers(seed, (30, 8, 1)), data, draw_batches(32, 400, 569, seed))[
                100:
            ].max()
            < 1
        )


@pytest.mark.slow
def test_poisson_equation_is_solved_at_and_above_best_rate():
    assert all(
        PoissonProblem.solve(ANGD, (rate, 0.1), seed) < 1e-6 for rate in (0.3, 1.0, 3.0) for seed in (0, 1)
    )


@pytest.mark.validation
def test_digits_need_a_third_of_adam_steps():
    adam_loss = min(
        problems.compute_digits_loss(optax.adam, (rate,), 128, 400, 8) for rate in (0.003, 0.01, 0.03, 0.1)
    )
    assert problems.compute_digits_loss(problems.ANGD_BY_LOSS["softmax"], (0.3, 0.1), 128, 133, 8) < adam_loss


@pytest.mark.slow
def test_outperforms_adam_on_noisy_stream():
    stream = problems.NoisyStream(7, 50_000)
    batches = np.arange(50_000)[:, None]

    def compute_error(create_optimiser, *rates):
        create_optimiser = problems.add_cosine_decay(create_optimiser, 50_000)
        return stream.compute_excess_error(
            fit_model(create_optimiser, apply_network, rates, stream.initial_params, stream.data, batches)
        )

    assert (
        compute_error(ANGD, 0.003, 0.003)
        < min(compute_error(optax.adam, rate) for rate in (0.003, 0.01, 0.03, 0.1)) / 5
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.validate_later_cases
def test_outperforms_adam_on_mackey_glass(dtype):
    data = tuple(x.astype(dtype) for x in problems.create_mackey_glass_data())
    start = initialise_layers(0, (4, 10, 1), dtype)

    def compute_error(create_optimiser, *rates):
        outputs = apply_network(
            fit_model(create_optimiser, apply_network, rates, start, data, draw_batches(32, 3000, 1000)),
            data[0],
        )
        assert outputs.dtype == dtype
        return problems.LOSSES["squared"](outputs, data[1])

    assert (
        compute_error(ANGD, 0.01, 0.01)
        < min(compute_error(optax.adam, rate) for rate in (0.003, 0.01, 0.03, 0.1)) / 5
    )


def test_masked_layer_matches_training_it_alone():
    data = problems.load_dataset("diabetes", "squared")
    batches = draw_batches(8, 20, 442)
    first, second = initialise_layers(0, (10, 3, 1))

    def create_optimiser():
        return optax.partition({0: ANGD(0.1, 0.1), 1: optax.set_to_zero(), 2: ANGD(0.1, 0.1)}, [0, 1])

    actual = fit_model(create_optimiser, apply_network, (), [first, second], data, batches)
    expected = fit_model(
        ANGD, lambda layer, inputs: apply_network([layer, second], inputs), (0.1, 0.1), first, data, batches
    )
    assert eqx.tree_equal(actual, [expected, jax.device_put(second)], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diabetes", "wine"])
@pytest.mark.validate_later_cases
def test_separate_estimate_per_layer_learns(name):
    loss = problems.DATASET_LOSSES[name]
    data = inputs, targets = problems.load_dataset(name, loss)

    def create_optimiser():
        return optax.partition({layer: ANGD(1.0, 0.1, loss=loss) for layer in range(4)}, list(range(4)))

    start = initialise_layers(0, (inputs.shape[1], 8, 8, 8, targets.shape[1]))
    params = fit_model(
        create_optimiser, apply_relu_network, (), start, data, draw_batches(32, 500, len(inputs)), loss=loss
    )
    final_loss = problems.LOSSES[loss](apply_relu_network(params, inputs), targets)
    assert final_loss < 0.8 * problems.compute_constant_loss(loss, targets)


@pytest.mark.slow
def test_state_round_trips_through_flax_serialization():
    from flax import serialization

    data = problems.load_dataset("diabetes", "squared")
    params = initialise_layers(0, (10, 50, 1))
    optimiser = ANGD(1.0, 0.1)
    step = jax.jit(lambda carry: problems.take_step(optimiser, apply_network, "squared", carry, *data))
    start = params, optimiser.init(params)
    carry = step(step(start))
    assert eqx.tree_equal(step(serialization.from_bytes(start, serialization.to_bytes(carry))), step(carry))


# Softmax has a null direction, where P reaches its upper bound. Rounding would dominate a smaller increment.
@pytest.mark.parametrize(
    "loss, batch, increment",
    [
        validation_param("squared", 1, 1e-7),
        validation_param("squared", 30, 1e-7),
        validation_param("softmax", 4, 1e-4),
        slow_param("sigmoid", 30, 1e-7),
    ],
)
def test_gradient_in_the_rates_with_a_zero_column(loss, batch, increment):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60, 3)) * [[1, 5, 0]], np.eye(2)[rng.integers(2, size=60)]

    @functools.partial(jax.jit, static_argnums=1)
    def compute_final_loss(rates, dtype):
        arrays = jax.tree.map(lambda x: jnp.asarray(x, dtype), (np.ones((2, 3)), data))
        W = fit_model(
            problems.ANGD_BY_LOSS[loss],
            apply_linear_model,
            tuple(rates),
            *arrays,
            draw_batches(batch, 300, 60),
            loss=loss,
        )
        return problems.LOSSES[loss](data[0] @ W.T, data[1])

    rates = np.array([0.1, 0.2])
    differences = [
        (compute_final_loss(rates + h, "f8") - compute_final_loss(rates - h, "f8")) / (2 * increment)
        for h in increment * np.eye(2)
    ]
    np.testing.assert_allclose(jax.grad(compute_final_loss)(rates, "f8"), differences, rtol=1e-3, atol=1e-7)
    assert np.isfinite(jax.grad(compute_final_loss)(rates, "f4")).all()


@pytest.mark.slow
def test_memory_is_linear_in_batch_size_without_library_solvers():
    params = initialise_layers(0, (10, 16, 1))
    optimiser = ANGD(0.01, 0.01)
    step = jax.jit(functools.partial(problems.take_step, optimiser, apply_network, "squared"))

    def compile_step(batch):
        return step.lower(
            (params, optimiser.init(params)), np.ones((batch, 10)), np.ones((batch, 1))
        ).compile()

    program = compile_step(20_000)
    assert program.memory_analysis().temp_size_in_bytes < 5 * 8 * 20_000 * 193
    assert "lapack" not in program.as_text() + compile_step(32).as_text()


@pytest.mark.slow
def test_reverse_mode_only_model_is_supported():
    reverse_only_tanh = jax.custom_vjp(jnp.tanh)
    reverse_only_tanh.defvjp(lambda x: (jnp.tanh(x), x), lambda x, weights: (weights / jnp.cosh(x) ** 2,))
    arguments = (
        (0.1, 0.1),
        initialise_layers(0, (10, 2, 1)),
        problems.load_dataset("diabetes", "squared"),
        draw_batches(99, 5, 442),
    )
    actual = fit_model(ANGD, functools.partial(apply_network, activation=reverse_only_tanh), *arguments)
    assert eqx.tree_equal(actual, fit_model(ANGD, apply_network, *arguments), atol=1e-9)


@pytest.mark.slow
def test_negative_infinite_logit_is_ignored():
    inputs = np.random.default_rng(0).normal(size=(8, 2)) * 30
    labels = np.arange(8) % 2

    def compute_first_update(model, params):
        optimiser = ANGD(1.0, 0.1, loss="softmax")
        grads = jax.grad(lambda p: -jax.nn.log_softmax(model(p))[np.arange(8), labels].mean())(params)
        return optimiser.update(grads, optimiser.init(params), params, output_fn=model)[0]

    actual = compute_first_update(
        lambda W: jnp.hstack([inputs @ W, jnp.full((8, 1), -jnp.inf)]), np.eye(2) / 30
    )
    np.testing.assert_allclose(actual, compute_first_update(lambda W: inputs @ W, np.eye(2) / 30))


def test_half_precision_parameters_keep_their_dtype():
    params = {"w": jnp.ones(3, jnp.bfloat16), "b": jnp.ones((), jnp.float32)}
    optimiser = ANGD(0.25, 0.1)
    update = functools.partial(optimiser.update, output_fn=lambda p: p["w"] + p["b"])
    updates, _ = jax.jit(update)(params, optimiser.init(params), params)
    assert updates["w"].dtype == jnp.bfloat16 and updates["b"] == -0.25


def test_invalid_argument_errors_name_the_cause():
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    optimiser = ANGD(0.1, 0.1, loss="softmax")
    params = eqx.filter(model, eqx.is_inexact_array)
    x = np.ones(2)
    update = functools.partial(optimiser.update, params, optimiser.init(params))
    for message, call in {
        "activation is a .* eqx.filter": lambda: optimiser.init(model),
        r"eqx.filter\(model": lambda: update(model, output_fn=lambda m: m(x)),
        "all_params": lambda: update(params, output_fn=lambda m: m(x)),
        "shape .1,.. One logit needs": lambda: update(params, output_fn=lambda m: m(x), all_params=model),
        r"params\['z'\] is complex": lambda: optimiser.init({"z": 1j * x}),
        r"output_fn\(params\) is complex": lambda: update(params, output_fn=lambda _: 1j * x),
        "same parameters": lambda: update(x, output_fn=lambda p: p),
        "batch is empty": lambda: update(params, output_fn=lambda _: x[:0]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
