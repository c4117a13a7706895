"""The optimiser's safeguards act on a penalty, and not on noise, outliers or the data's units."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import minimize
from sklearn.preprocessing import scale

import angd_jax as aj
from tests.oracles.optimiser_problems import draw_batches
from tests.support import ROOT

REFERENCE_DIRECTORY = ROOT / "tests" / "reference"
STEP_COUNT = 6000
NOISE_KINDS = ["gaussian", "heavy tails", "alternating", "noisy alternating", "beats", "cyclic", "sparse"]


def fit_linear_model(carry, inputs, targets, rate, weight_decay=0.0, lasso=0.0):
    """Return the last weights and state, and the weights and the `Rebound` after every step."""
    return _fit_linear_model(carry, inputs, targets, rate, weight_decay, lasso)


@jax.jit
def _fit_linear_model(carry, inputs, targets, rate, weight_decay, lasso):
    optimiser = aj.adaptive_natural_gradient(rate, rate)

    def take_step(carry, batch):
        weights, state = carry
        x, y = batch
        grads = (x @ weights - y) @ x / len(x) + weight_decay * weights + lasso * jnp.sign(weights)
        updates, state = optimiser.update(grads, state, weights, output_fn=lambda weights: x @ weights)
        return (weights + updates, state), (weights + updates, state.rebound)

    return jax.lax.scan(take_step, carry, (inputs, targets))


def create_carry(size, dtype="f8"):
    weights = jnp.zeros(size, dtype)
    return weights, aj.adaptive_natural_gradient(0.1, 0.1).init(weights)


def fit_with_numpy(inputs, targets, rate):
    """Return the last weights of ANGD without any safeguard."""
    weights = np.zeros(inputs.shape[-1])
    fisher = np.eye(len(weights))
    for x, y in zip(inputs, targets, strict=True):
        weights = weights - rate * np.linalg.solve(fisher, (x @ weights - y) @ x / len(x))
        fisher = (1 - rate) * fisher + rate * x.T @ x / len(x)
    return weights


def draw_stream(kind, seed, size=2, batch_size=1):
    """Return inputs and targets whose true weights change from 1 to 2 after two thirds of the steps."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(STEP_COUNT, batch_size, size))
    noise = 0.1 * rng.normal(size=(STEP_COUNT, batch_size))
    steps = np.arange(STEP_COUNT)
    match kind:
        case "heavy tails":
            inputs = rng.standard_t(3, size=inputs.shape)
            noise = 0.1 * rng.standard_t(2, size=noise.shape)
        case "alternating" | "noisy alternating":
            inputs = inputs[0 * steps]
            noise = (-1.0) ** steps[:, None] + 3 * noise * (kind == "noisy alternating")
        case "beats":
            inputs = inputs[0 * steps]
            noise = np.sin(rng.uniform(2.5, np.pi) * steps[:, None])
        case "cyclic":
            inputs = inputs[steps % (2 + seed % 6)]
            noise = noise[steps % (2 + seed % 6)]
        case "sparse":
            inputs *= rng.random(inputs.shape) < 0.2
    return inputs, inputs.sum(-1) * np.where(3 * steps < 2 * STEP_COUNT, 1, 2)[:, None] + noise


def test_noisy_least_squares_equals_the_unguarded_rule():
    for seed in range(12, 17):
        inputs, targets = draw_stream("gaussian", seed)
        (weights, _), _ = fit_linear_model(create_carry(2), inputs, targets, 0.01)
        np.testing.assert_allclose(weights, fit_with_numpy(inputs, targets, 0.01), atol=1e-9)


@pytest.mark.parametrize(
    "size, batch_size, dtype, seed_count",
    [
        (2, 1, "f8", 6),
        *(
            pytest.param(size, batch_size, dtype, seed_count, marks=pytest.mark.validation)
            for (size, batch_size, seed_count), dtype in itertools.product(
                [(1, 1, 100), (2, 1, 100), (2, 2, 100), (5, 4, 20), (1, 32, 10), (50, 1, 3), (50, 32, 1)],
                ["f4", "f8"],
            )
        ),
    ],
)
def test_noise_is_not_mistaken_for_curvature(size, batch_size, dtype, seed_count):
    for kind, seed in itertools.product(NOISE_KINDS, range(seed_count)):
        inputs, targets = (array.astype(dtype) for array in draw_stream(kind, seed, size, batch_size))
        rate = 0.1 if batch_size >= 32 else 0.01
        _, (weights, rebounds) = fit_linear_model(create_carry(size, dtype), inputs, targets, rate)
        if kind == "beats" and min(size, batch_size) > 2:
            # The growing envelope of a beat looks like an instability, so check only that learning continues.
            np.testing.assert_allclose(inputs[-1] @ (np.mean(weights[-100:], 0) - 2), 0, atol=0.25)
            continue
        # A curvature estimate that fails its test reduces the step size only during that test.
        assert not rebounds.get_tested_curvature().any(), (kind, seed)
        assert (rebounds.curvature > 0).mean() < 0.01, (kind, seed)


def test_alternating_targets_on_a_nearly_singular_batch_are_not_mistaken_for_a_penalty():
    inputs, targets = draw_stream("alternating", 37, batch_size=2)
    assert np.linalg.cond(inputs[0]) > 300
    _, (_, rebounds) = fit_linear_model(create_carry(2), inputs, targets, 0.01)
    assert not rebounds.get_tested_curvature().any()


@pytest.mark.parametrize("column_scales", [[1, 0], [1, 1e-3], [1e-3, 1e-3]])
def test_noisy_ridge_regression_reaches_its_minimum(column_scales):
    inputs, targets = draw_stream("gaussian", 0)
    inputs = inputs * column_scales
    _, (weights, rebounds) = fit_linear_model(
        (jnp.ones(2), create_carry(2)[1]), inputs, targets, 0.01, weight_decay=1.0
    )
    x = inputs[4000:, 0]
    expected = np.linalg.solve(x.T @ x / len(x) + np.eye(2), x.T @ targets[4000:, 0] / len(x))
    np.testing.assert_allclose(np.mean(weights[4500:], 0), expected, atol=0.05)
    assert np.abs(weights).max() < 100
    # The first estimate is the penalty's curvature, plus the data's, which is at most about 1.
    np.testing.assert_allclose(rebounds.curvature[np.argmax(rebounds.curvature > 0)], 1.5, atol=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("weight_decay", [0.1, 1.0])
def test_penalty_on_small_columns_causes_no_loss_spike(weight_decay):
    rng = np.random.default_rng(0)
    for column_scales in (np.geomspace(0.01, 1, 40), np.full(40, 0.03)):
        inputs = rng.normal(size=(400, 40)) * column_scales
        targets = inputs.sum(1) / 6 + 0.3 * rng.normal(size=400)
        rows = draw_batches(32, 1000, 400)
        start = rng.normal(size=40) / 6
        _, (weights, _) = fit_linear_model(
            (start, create_carry(40)[1]), inputs[rows], targets[rows], 0.1, weight_decay
        )
        weights = np.vstack([start, weights])
        losses = ((weights @ inputs.T - targets) ** 2).mean(1) + weight_decay * (weights**2).sum(1)
        assert losses.max() < 2 * losses[0]


def test_weight_decay_on_two_parameters_is_detected_immediately():
    inputs, targets = draw_stream("gaussian", 0)
    start = np.array([0.7, -0.4])
    for column_scales, weight_decay in itertools.product([[1, 1], [1, 0.01], [0.03, 0.03]], [0.1, 1, 1000]):
        carry = jnp.asarray(start), create_carry(2)[1]
        x = inputs * column_scales
        _, (weights, _) = fit_linear_model(carry, x, targets, 0.01, weight_decay=weight_decay)
        weights = np.vstack([start, weights[:4000]])
        errors = weights @ x[:500, 0].T - targets[:500].T
        losses = (errors**2).mean(1) + weight_decay * (weights**2).sum(1)
        # The first step precedes any curvature estimate, and multiplies the weights by 1 − rate·decay.
        first_step_growth = max(1, (1 - 0.01 * weight_decay) ** 2)
        assert losses.max() < 5 * first_step_growth * losses[0], (column_scales, weight_decay)


def test_lasso_on_correlated_columns_reaches_its_minimum():
    inputs, targets = draw_stream("gaussian", 0)
    inputs = inputs[..., :1] + 0.03 * inputs
    x = inputs[4000:, 0]
    y = targets[4000:, 0]

    def compute_loss(weights):
        return ((x @ weights - y) ** 2).mean() / 2 + 0.5 * np.abs(weights).sum()

    minimum = minimize(compute_loss, np.ones(2), method="Nelder-Mead").fun
    _, (weights, _) = fit_linear_model(create_carry(2), inputs, targets, 0.01, lasso=0.5)
    assert np.mean([compute_loss(row) for row in np.asarray(weights[-500:])]) < 1.05 * minimum


@pytest.mark.parametrize("lasso", [0.0, 0.01])
def test_learning_starts_after_the_true_weights_were_zero(lasso):
    """Weights that fluctuate about zero can resemble the oscillation under a penalty."""
    for seed in range(20):
        inputs, targets = draw_stream("gaussian", seed)
        targets[:4000] -= inputs[:4000].sum(-1)
        _, (weights, _) = fit_linear_model(create_carry(2), inputs, targets, 0.01, lasso=lasso)
        np.testing.assert_allclose(np.mean(weights[-500:], 0), 2 - lasso, atol=0.02, err_msg=f"{seed=}")


@pytest.mark.slow
def test_logistic_regression_with_rare_features_stays_near_its_minimum():
    optimiser = aj.adaptive_natural_gradient(0.1, 0.1, loss="sigmoid")

    def compute_loss(weights, x, y):
        return optax.sigmoid_binary_cross_entropy(x @ weights, y).mean()

    @jax.jit
    def compute_losses(inputs, labels):
        def take_step(carry, rows):
            weights, state = carry
            grads = jax.grad(compute_loss)(weights, inputs[rows], labels[rows])
            updates, state = optimiser.update(grads, state, weights, output_fn=lambda w: inputs[rows] @ w)
            return (weights + updates, state), compute_loss(weights, inputs, labels)

        return jax.lax.scan(take_step, create_carry(10), draw_batches(32, 1500, 512))[1]

    for seed in range(6):
        rng = np.random.default_rng(seed)
        inputs = np.hstack([rng.random((512, 5)) < 0.01, rng.normal(size=(512, 5))])
        labels = 1.0 * (rng.logistic(size=512) < inputs @ rng.normal(size=10) / 2)
        minimum = minimize(jax.jit(compute_loss), np.zeros(10), (inputs, labels)).fun
        assert compute_losses(inputs, labels)[500:].mean() < minimum + 0.05, seed


@pytest.mark.parametrize(
    "weight_decay, lasso, is_standardised",
    [(1e-4, 0.0, False), (0.0, 1e-3, False), (1e-2, 0.0, True), (0.0, 1e-2, True)],
)
def test_penalty_on_rare_features_causes_no_spike(weight_decay, lasso, is_standardised):
    """Most batches omit a rare feature, so their outputs do not show the penalty's step in its weight."""
    for seed in range(3):
        rng = np.random.default_rng(seed)
        inputs = np.hstack([rng.normal(size=(1000, 5)), rng.random((1000, 15)) < 0.005])
        inputs[:, 0] = 1 if is_standardised else inputs[:, 0]  # Centred features need an intercept.
        targets = inputs @ rng.normal(size=20) + 0.5 * rng.normal(size=1000)
        if is_standardised:
            inputs[:, -1] = np.arange(1000) == 0  # The rarest feature has the longest gaps.
            inputs[:, 1:] = scale(inputs[:, 1:])
        rows = draw_batches(32, 2000, 1000)
        _, (weights, _) = fit_linear_model(
            create_carry(20), inputs[rows], targets[rows], 0.1, weight_decay, lasso
        )
        weights = np.asarray(weights[200:])
        penalties = (weight_decay / 2 * weights**2 + lasso * np.abs(weights)).sum(1)
        losses = ((weights @ inputs.T - targets) ** 2).mean(1) / 2 + penalties
        assert losses.max() < 1.25 * losses.min(), seed


def test_linear_model_learns_columns_of_any_scale_in_float32():
    inputs, targets = draw_stream("gaussian", 0, batch_size=8)
    expected = fit_with_numpy(inputs, targets, 0.05)
    for column_scale, outlier_factor in (1e-7, 1), (1e-14, 1), (1e-3, 1e5):
        scales = np.array([1, column_scale])
        x = inputs * scales
        x[100, 0, 1] *= outlier_factor
        (weights, _), _ = fit_linear_model(create_carry(2, "f4"), x.astype("f4"), targets.astype("f4"), 0.05)
        np.testing.assert_allclose(weights * scales, expected, atol=0.002)


@pytest.mark.validation
@pytest.mark.parametrize("batch_size", [1, 32, None])
def test_lasso_with_a_zero_column_stays_bounded(batch_size):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(200, 10)) * (np.arange(10) > 0)
    targets = inputs.sum(1) + 0.3 * rng.normal(size=200)
    rows = draw_batches(batch_size, 3000, 200)
    rate = 0.01 if batch_size == 1 else 0.1
    _, (weights, _) = fit_linear_model(
        (jnp.ones(10), create_carry(10)[1]), inputs[rows], targets[rows], rate, lasso=0.01
    )
    np.testing.assert_allclose(np.median(weights[1500:], 0), np.arange(10) > 0, atol=0.1)
    assert np.abs(weights).max() < 100


@pytest.mark.parametrize("dtype", ["f8", pytest.param("f4", marks=pytest.mark.slow)])
def test_learning_resumes_after_large_inputs(dtype):
    """One outlier in one column, a burst in all columns, and a lasting decrease of the inputs' scale."""
    for first, last, factors in (100, 101, [1, 1e7]), (100, 103, [1e7, 1e7]), (0, 100, [1e7, 1e7]):
        inputs, _ = draw_stream("gaussian", 0)
        inputs[first:last] *= factors
        targets = inputs.sum(-1) * np.repeat([1, 2], [5000, 1000])[:, None]
        data = inputs.astype(dtype), targets.astype(dtype)
        (weights, _), _ = fit_linear_model(create_carry(2, dtype), *data, 0.05)
        np.testing.assert_allclose(weights, 2, rtol=1e-4)


@pytest.mark.parametrize("input_unit, target_unit", [(1e-20, 1), (1e15, 1), (1, 1e-20), (1, 1e15)])
def test_rescaling_the_data_rescales_the_weights(input_unit, target_unit):
    inputs, targets = draw_stream("gaussian", 0)
    (weights, _), _ = fit_linear_model(create_carry(2), input_unit * inputs, target_unit * targets, 0.03)
    expected = fit_with_numpy(inputs, targets, 0.03)
    np.testing.assert_allclose(weights * input_unit / target_unit, expected, atol=0.005)


@pytest.mark.parametrize("suffix", ["eqx", pytest.param("msgpack", marks=pytest.mark.slow)])
def test_stored_state_with_false_curvature_loads_and_learns(suffix):
    """The files hold the weights and the state of a run that an earlier safeguard had stopped."""
    path = REFERENCE_DIRECTORY / f"optimiser-v1.{suffix}"
    if suffix == "eqx":
        carry = eqx.tree_deserialise_leaves(path, create_carry(2))
    else:
        from flax import serialization

        carry = serialization.from_bytes(create_carry(2), path.read_bytes())
    assert carry[1].steps == 4000
    assert carry[1].rebound.curvature > 1e6
    inputs, targets = draw_stream("gaussian", 0)
    (weights, _), _ = fit_linear_model(carry, inputs, targets, 0.01)
    np.testing.assert_allclose(weights, fit_with_numpy(inputs, targets, 0.01), atol=0.01)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_output_fn_that_ignores_its_argument_is_rejected(transform):
    weights, state = create_carry(2)
    optimiser = aj.adaptive_natural_gradient(0.1, 0.1)

    def update(weights):
        return optimiser.update(weights, state, weights, output_fn=lambda _: 2 * weights)

    with pytest.raises(ValueError, match="output_fn ignores its argument"):
        transform(update)(weights)


def test_masked_part_may_be_unused_by_the_outputs():
    params = {"used": jnp.ones(2), "unused": jnp.ones(3)}
    optimiser = optax.masked(aj.adaptive_natural_gradient(0.1, 0.1), {"used": False, "unused": True})
    update = functools.partial(optimiser.update, params, optimiser.init(params), params, all_params=params)
    updates, _ = jax.eval_shape(lambda: update(output_fn=lambda params: params["used"]))
    assert updates["unused"].shape == (3,)
    with pytest.raises(ValueError, match="output_fn ignores its argument"):
        update(output_fn=lambda _: params["used"])


def test_replicas_under_a_vmap_need_axis_name():
    weights, state = create_carry(2)
    inputs = np.random.default_rng(0).normal(size=(2, 3, 2))

    def update(average, x):
        grads = average((x @ weights - 1) @ x)
        optimiser = aj.adaptive_natural_gradient(0.1, 0.1)
        return optimiser.update(grads, state, weights, output_fn=lambda weights: x @ weights)[0]

    replicas = jax.jit(functools.partial(update, lambda grads: jax.lax.pmean(grads, "data")))
    with pytest.raises(ValueError, match="share grads"):
        jax.vmap(replicas, axis_name="data")(inputs)
    ensemble = functools.partial(update, lambda grads: grads)
    np.testing.assert_allclose(jax.vmap(ensemble)(inputs)[1], ensemble(inputs[1]))


def test_invalid_axis_name_is_rejected():
    weights, state = create_carry(2)
    with pytest.raises(TypeError, match="axis_name must be"):
        aj.adaptive_natural_gradient(0.1, 0.1, axis_name=["data"])
    with pytest.raises(ValueError, match="axis_name='data' requires"):
        aj.adaptive_natural_gradient(0.1, 0.1, axis_name="data").update(
            weights, state, weights, output_fn=abs
        )


@pytest.mark.parametrize(
    "loss",
    ["squared", *(pytest.param(loss, marks=pytest.mark.validation) for loss in ("sigmoid", "softmax"))],
)
def test_strict_promotion_debug_nans_and_no_x64(loss):
    optimiser = aj.adaptive_natural_gradient(0.25, 0.1, loss=loss)
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        params = {"bias": jnp.ones((), jnp.bfloat16), "weights": jnp.ones(2)}
        updates, state = optimiser.update(
            params,
            optimiser.init(params),
            params,
            output_fn=lambda params: params["weights"] + params["bias"].astype("f4"),
        )
    assert state.estimate.scale.dtype == np.float32
    assert updates["bias"].dtype == jnp.bfloat16
    np.testing.assert_allclose(updates["weights"], -0.25)


@pytest.mark.slow
def test_penalty_on_the_common_shift_of_softmax_logits_causes_no_spike():
    rng = np.random.default_rng(3)
    inputs = jnp.asarray(rng.normal(size=(500, 12)))
    labels = jnp.asarray((inputs @ rng.normal(size=(12, 4)) + rng.gumbel(size=(500, 4))).argmax(1))
    optimiser = aj.adaptive_natural_gradient(0.1, 0.1, loss="softmax")

    def compute_loss(weights, rows):
        losses = optax.softmax_cross_entropy_with_integer_labels(inputs[rows] @ weights, labels[rows])
        return losses.mean() + 0.01 * jnp.abs(weights).sum()

    def apply_step(carry, rows):
        weights, state = carry
        gradient = jax.grad(compute_loss)(weights, rows)
        step, state = optimiser.update(gradient, state, weights, output_fn=lambda x: inputs[rows] @ x)
        return (weights + step, state), compute_loss(weights + step, jnp.arange(500))

    start = jnp.zeros((12, 4))
    losses = jax.lax.scan(apply_step, (start, optimiser.init(start)), rng.integers(500, size=(2000, 32)))[1]
    assert losses[100:].max() < 1.25 * losses.min()
