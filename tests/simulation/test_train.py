"""`train` against the NumPy reference, and its handling of real and invalid data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import angd_jax as aj
from angd_jax.rules.angd import blocked
from angd_jax.rules.base import Block
from angd_jax.simulation.example_checks import check_white_inputs
from tests.oracles import numpy_rules

RULES = {"SGD": aj.SGD(0.5), "NGD": aj.NGD(0.01), "ANGD": aj.ANGD(0.05, 0.2)}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("k", "n", "example_count"), [(1, 2, 1), (2, 2, 9), (3, 2, 7), (2, 11, 300), (5, 40, 77)]
)
def test_train_matches_numpy_reference(name, k, n, example_count):
    J, inputs, targets = numpy_rules.draw_examples(n, k, n, example_count)
    eta = float(RULES[name].eta) / (100 if name == "NGD" and k > n else 1)
    rule = aj.ANGD(eta, 0.2) if name == "ANGD" else type(RULES[name])(eta)
    state = aj.train(rule, J, inputs, targets)
    weights, _, P = numpy_rules.apply_rule(name, J, inputs, targets, eta, rho=0.2)
    assert_close(state.weights, weights)
    assert state.steps == example_count
    if name == "ANGD":
        assert_close(state.inverse_fisher, P)


@pytest.mark.slow
def test_tiled_estimate_from_given_matrix_matches_numpy_reference():
    J, inputs, targets = numpy_rules.draw_examples(0, 3, 270, 150)
    noise = np.random.default_rng(0).normal(size=(810, 20))
    P = np.eye(810) + noise @ noise.T / 100
    state = aj.train(aj.ANGD(0.1, 3), aj.State(J, inverse_fisher=P), inputs, targets)
    weights, _, P = numpy_rules.apply_rule("ANGD", J, inputs, targets, 0.1, rho=3, P=P)
    assert_close(state.weights, weights)
    assert_close(state.inverse_fisher, P)


@pytest.mark.parametrize("name", RULES)
def test_heads_relu_and_schedule_continue_across_calls(name):
    def compute_eta(alpha):
        return 0.05 / (1 + alpha)

    J, inputs, targets = numpy_rules.draw_examples(1, 2, 20, 100)
    head = np.array([0.7, -1.3])
    rule = {
        "SGD": aj.SGD(compute_eta, weight_decay=0.1, head_eta=0.3),
        "NGD": aj.NGD(compute_eta),
        "ANGD": aj.ANGD(compute_eta, 0.3),
    }[name]
    state = aj.State(J, activation=aj.ReLU(), head=head)
    for part in (slice(0, 50), slice(50, 50), slice(50, 100)):
        state = aj.train(rule, state, inputs[part], targets[part])
    extras = {"decay": 0.1, "head_eta": 0.3} if name == "SGD" else {"rho": 0.3}
    weights, head, _ = numpy_rules.apply_rule(
        name, J, inputs, targets, compute_eta, activation="ReLU", head=head, **extras
    )
    assert_close(state.weights, weights)
    assert_close(state.predict(inputs), np.maximum(inputs @ weights.T, 0) @ head)


def test_independent_inputs_match_numpy_reference():
    J, inputs, targets = numpy_rules.draw_examples(2, 2, 30, 10)
    independent_inputs = numpy_rules.draw_examples(3, 2, 30, 10)[1]
    rule = aj.ANGD(0.3, 1, shared_inputs=False)
    block = Block(
        inputs[:, None], targets[:, None], jnp.full(10, 0.3), jnp.ones(10, bool), independent_inputs[:, None]
    )
    state = rule.prepare(aj.State(J))
    state = state.apply_update(rule.learn(state, block)[0], 10)
    weights, _, P = numpy_rules.apply_rule(
        "ANGD", J, inputs, targets, 0.3, rho=1, independent_inputs=independent_inputs
    )
    assert_close(state.weights, weights)
    assert_close(state.inverse_fisher, P)


@pytest.mark.parametrize("name", numpy_rules.AMPLITUDES)
def test_perceptron_rules_match_numpy_reference(name):
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 10, 50)
    state = aj.train(getattr(aj, name)(0.7), J, inputs, np.sign(targets))
    for xi, target in zip(inputs, targets, strict=True):
        J = J + 0.07 * numpy_rules.AMPLITUDES[name](J[0] @ xi / np.linalg.norm(J), target) * xi
    assert_close(state.weights, J)
    assert_close(state.predict(inputs), np.sign(inputs @ J[0]))


@pytest.mark.slow
def test_train_supports_jit_vmap_and_grad():
    J, inputs, targets = numpy_rules.draw_examples(0, 2, 12, 700)

    def compute_loss(x):
        return ((aj.train(aj.ANGD(x[0], x[1]), J, inputs, targets).predict(inputs) - targets) ** 2).mean()

    point = np.array([0.02, 0.2])
    steps = 1e-6 * np.eye(2)
    batched = jax.jit(jax.vmap(compute_loss))
    np.testing.assert_allclose(
        jax.grad(compute_loss)(point), (batched(point + steps) - batched(point - steps)) / 2e-6, 1e-5
    )


@pytest.mark.slow
def test_gradient_over_many_examples_has_bounded_memory():
    def compute_loss(rho, inputs, targets):
        return aj.train(aj.ANGD(0.01, rho), np.ones((2, 200)), inputs, targets).weights.sum()

    shapes = jax.ShapeDtypeStruct((100_000, 200), float), jax.ShapeDtypeStruct((100_000,), float)
    compiled = jax.jit(jax.grad(compute_loss)).lower(0.1, *shapes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 8 * 400**2


def test_float32_accumulates_updates_below_precision_across_calls():
    state = aj.State(np.ones((1, 2), np.float32), activation=aj.Linear())
    for _ in range(300):
        state = aj.train(aj.SGD(2e-8), state, [[1, 0]], [0])
    assert state.weights.dtype == np.float32
    assert 1 - state.weights[0, 0] == pytest.approx(3e-6, rel=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_digits_with_zero_and_duplicated_columns_are_learned(dtype):
    digits = load_digits()
    rng = np.random.default_rng(0)
    rho = 0.2
    inputs = np.hstack([digits.data, digits.data[:, 20:30]]) / 16
    targets = digits.target % 2 * 2.0 - 1
    state = aj.State(rng.normal(size=(3, 74)).astype(dtype) / 9)
    losses = []
    for _ in range(10):
        rows = rng.integers(len(inputs), size=round(100 * 74 / rho))
        state = aj.train(aj.ANGD(0.02, rho), state, inputs[rows], targets[rows])
        losses.append(((state.predict(inputs) - targets) ** 2).mean() / 2)
    assert losses[-1] < min(losses[0], 0.05)
    assert np.linalg.eigvalsh(np.asarray(state.inverse_fisher, float))[0] > 0


def test_windup_protection_ignores_ill_conditioned_estimate():
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 8, 2000)
    inputs = inputs * np.geomspace(1, 1e-3, 8)
    weights, _, P = numpy_rules.apply_rule("ANGD", J, inputs, targets, 1e-4, rho=0.1, activation="Linear")
    state = aj.train(aj.ANGD(1e-4, 0.1), aj.State(J, activation=aj.Linear()), inputs, targets)
    assert P.max() > 1e5
    assert_close(state.weights, weights)


def draw_stream(seed, example_count=1500):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(example_count, 12))
    return rng.normal(size=(2, 12)) / 4, inputs, lambda x: np.tanh(x[:, 0]) + np.tanh(x[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_learning_resumes_after_low_variance_inputs(dtype):
    J, normal_inputs, teacher = draw_stream(0, 6000)
    for low_variance_inputs in (0 * normal_inputs, 1e-7 * normal_inputs, normal_inputs * (np.arange(12) > 0)):
        for prefix_length, length in ((0, 300), (0, 1000), (0, 6000), (500, 1000), (500, 5500)):
            inputs = np.concatenate(
                [normal_inputs[:prefix_length], low_variance_inputs[:length], normal_inputs, normal_inputs]
            )[:12_000]
            state = aj.train(aj.ANGD(0.05, 0.1), J.astype(dtype), inputs, teacher(inputs))
            assert np.mean((state.predict(normal_inputs) - teacher(normal_inputs)) ** 2) < 2e-3, (
                prefix_length,
                length,
            )


def test_windup_protection_is_independent_of_blocks_and_calls(monkeypatch):
    J, inputs, teacher = draw_stream(1)
    low_variance_rows = inputs[700:900] / 100
    inputs[:, -1] = 0
    inputs[700:900] = low_variance_rows
    rule = aj.ANGD(0.02, 0.4)
    targets = teacher(inputs)
    expected = aj.train(rule, J, inputs, targets)
    state = J
    assert expected.memory.guard.windup_detected and expected.memory.guard.outlier_detected
    for rows in np.split(np.arange(1500), 20):
        state = aj.train(rule, state, inputs[rows], targets[rows])
    monkeypatch.setattr(blocked, "choose_block_size", lambda k, n: 1)
    unblocked = jax.jit(lambda J: aj.train(rule, J, inputs, targets))(J)
    np.testing.assert_allclose([state.weights, unblocked.weights], [expected.weights] * 2, atol=1e-7)


def test_zero_one_and_boolean_labels_match_signed_labels():
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 10, 50)
    expected = aj.train(aj.Hebb(), J, inputs, np.sign(targets)).weights
    for labels in (targets > 0, (targets > 0).astype(int)):
        assert_close(aj.train(aj.Hebb(), J, inputs, labels).weights, expected)


def test_data_frames_are_accepted():
    frame = pd.DataFrame({"a": [0.1, -0.4, 0.3], "b": [True, False, True]})
    targets = pd.Series([0.1, 0.2, 0.3])
    expected = aj.train(RULES["SGD"], [[1, 1]], frame.to_numpy(float), targets.to_numpy()).weights
    for inputs in (frame, frame.convert_dtypes()):
        assert_close(aj.train(RULES["SGD"], [[1, 1]], inputs, targets.to_frame()).weights, expected)
    with pytest.raises(TypeError, match="missing.*NA"):
        aj.train(RULES["SGD"], [[1, 1]], frame.convert_dtypes().shift(), targets)


def test_divergence_warns():
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 5, 2000)
    with pytest.warns(RuntimeWarning, match="diverged"):
        aj.train(aj.SGD(50), aj.State(J, activation=aj.Linear()), inputs, targets)


def test_finite_divergence_warns():
    rng = np.random.default_rng(1)
    teacher, student = rng.normal(size=(2, 2, 10)) / 10**0.5
    inputs = rng.normal(size=(25_000, 10)) * np.repeat([1, 0.01, 1], [5000, 5000, 15_000])[:, None]
    targets = aj.State(teacher).predict(inputs) + 0.1 * rng.normal(size=25_000)
    with pytest.warns(RuntimeWarning, match="diverged: the mean square"):
        aj.train(aj.ANGD(0.05, 0.1), student, inputs, targets)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_divergence_warning_is_scale_invariant(scale):
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 10, 200)
    with pytest.warns(RuntimeWarning, match="diverged: the mean square"):
        aj.train(aj.SGD(3.0), aj.State(scale * J, activation=aj.Linear()), inputs, scale * targets)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_large_optimal_weights_do_not_warn():
    inputs = np.random.default_rng(0).normal(size=(2000, 5))
    state = aj.train(
        aj.SGD(0.5), aj.State(np.zeros((1, 5)), activation=aj.Linear()), inputs, 1e6 * inputs[:, 0]
    )
    np.testing.assert_allclose(state.weights, 1e6 * np.eye(1, 5), atol=1e-3)


@pytest.mark.parametrize("n", [10, 200])
def test_ngd_rejects_inputs_that_are_far_from_white(n):
    J, inputs, targets = numpy_rules.draw_examples(0, 2, n, 2000)
    duplicated = np.hstack([inputs[:, :1], inputs[:, :-1]])
    for changed in (10 * inputs, inputs / 10, inputs + 1, inputs * np.geomspace(0.1, 1.5, n), duplicated):
        with pytest.raises(ValueError, match="NGD in train assumes white inputs"):
            aj.train(RULES["NGD"], J, changed, targets)


def test_ngd_under_jit_gives_nan_for_inputs_that_are_far_from_white():
    J, inputs, targets = numpy_rules.draw_examples(0, 2, 65, 500)
    train = jax.jit(lambda inputs: aj.train(RULES["NGD"], J, inputs, targets).weights)
    np.testing.assert_allclose(
        train(inputs), numpy_rules.apply_rule("NGD", J, inputs, targets, 0.01)[0], atol=1e-9
    )
    for changed in (10 * inputs, inputs / 10, inputs + 1, np.hstack([inputs[:, :1], inputs[:, :-1]])):
        assert np.isnan(train(changed)).all()


def test_correlations_between_distant_columns_are_rejected():
    inputs = np.tile(np.random.default_rng(0).normal(size=(2000, 64)), 10)
    with pytest.raises(ValueError, match="assumes white inputs"):
        check_white_inputs("NGD", inputs)


def test_white_inputs_of_any_shape_pass():
    rng = np.random.default_rng(0)
    for example_count, n in np.rint(10 ** rng.uniform(0, 2.5, (300, 2))).astype(int):
        for inputs in (rng.normal(size=(example_count, n)), rng.choice([-1.0, 1.0], (example_count, n))):
            assert check_white_inputs("NGD", inputs)


@pytest.mark.parametrize("classes", [(1, 2), (0, 1, 2), (0.2, 0.9), (2,), (-2, -1)])
def test_labels_without_negative_class_are_rejected(classes):
    J, inputs, _ = numpy_rules.draw_examples(0, 1, 10, 50)
    labels = np.resize(classes, 50)
    with pytest.raises(ValueError, match="targets must be signed"):
        aj.train(aj.Hebb(), J, inputs, labels)
    assert np.isnan(jax.jit(lambda labels: aj.train(aj.Hebb(), J, inputs, labels).weights)(labels)).all()


@pytest.mark.parametrize("names", [[2001, 2002, 2003], [0, 1, 2], ["a", 1, (2, 3)]])
def test_column_names_need_not_be_strings(names):
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 3, 20)
    frame = pd.DataFrame(inputs, columns=names)
    state = aj.train(RULES["SGD"], J, frame, targets)
    assert_close(state.predict(frame.iloc[:, ::-1]), state.predict(inputs))
    assert_close(state.predict(pd.DataFrame(inputs)), state.predict(inputs))


def test_columns_are_matched_by_name():
    J, inputs, targets = numpy_rules.draw_examples(0, 1, 3, 20)
    frame = pd.DataFrame(inputs, columns=["a", "b", "c"])
    reordered = frame[["c", "a", "b"]]
    state = aj.train(RULES["SGD"], J, frame, targets)
    assert_close(state.predict(reordered), state.predict(inputs))
    assert_close(state.predict(reordered.iloc[0]), state.predict(inputs[0]))
    assert_close(*(aj.train(RULES["SGD"], state, x, targets).weights for x in (reordered, inputs)))
    with pytest.raises(ValueError, match=r"columns \['a', 'b', 'c'\], but they have \['a', 'b', 'd'\]"):
        state.predict(frame.rename(columns={"c": "d"}))
