"""One call for each verb, rule and method, whose results a refactoring must not change.

`python -m tests.pinned_cases` records them again. They are the package's own output, so they show only that
nothing has changed. The other tests compare with independent references.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import angd_jax as aj

from .user_rules import ClippedSGD, StudentInputs

RESULTS_PATH = Path(__file__).parent / "reference" / "pinned_results.json"
ALPHAS = [0.0, 1.0, 8.0]
N = 40


def create_committee(k=2, m=2, **options):
    rng = np.random.default_rng(0)
    student = rng.normal(size=(k, N)) / N**0.5
    teacher = rng.normal(size=(m, N)) / N**0.5
    return aj.Committee.from_weights(student, teacher, **options)


TASKS = {
    "erf": lambda: create_committee(noise=0.01),
    "relu": lambda: create_committee(3, 2, activation=aj.ReLU(), student_head=[1, 0.5, -0.5]),
    "linear": lambda: create_committee(1, 2, activation=aj.Linear()),
    "tanh": lambda: create_committee(activation=aj.Activation(jnp.tanh)),
    "hard_tanh": lambda: create_committee(1, 1, activation=aj.Activation(jax.nn.hard_tanh)),
    "spectrum": lambda: aj.Committee.from_angle(1.0, inputs=aj.Spectrum([1.7, 0.3])),
    "covariance": lambda: create_committee(inputs=aj.Gaussian(np.geomspace(0.2, 2, N))),
    "correlated": lambda: create_committee(inputs=aj.Correlated(3, 0.6)),
    "binary": lambda: create_committee(inputs=aj.Correlated(3, 0.6, binary=True)),
    "changing": lambda: create_committee(
        drift=0.01, teacher_head=aj.Schedule([0, 4], [[1, 0.0], [0.5, 1]], interpolation="step")
    ),
    "user_inputs": lambda: create_committee(inputs=StudentInputs()),
    "perceptron": lambda: aj.Perceptron(1.0, 0.1),
    "perceptron_batch": lambda: aj.Perceptron(1.0, 0.1, inputs=aj.Correlated(3, 0.6)),
}
RULES = {
    "sgd": lambda: aj.SGD(0.5),
    "sgd_head": lambda: aj.SGD(0.5, weight_decay=0.01, head_eta=0.2),
    "sgd_schedule": lambda: aj.SGD(aj.Schedule([0, 8], [1.0, 0.1])),
    "sgd_function": lambda: aj.SGD(lambda alpha: 1 / (1 + alpha)),
    "ngd": lambda: aj.NGD(0.05),
    "angd": lambda: aj.ANGD(0.05, 0.1),
    "angd_paper": lambda: aj.ANGD(0.05, 0.1, closure="paper"),
    "angd_unshared": lambda: aj.ANGD(0.05, 0.1, shared_inputs=False),
    "hebb": lambda: aj.Hebb(),
    "perceptron": lambda: aj.PerceptronRule(),
    "adatron": lambda: aj.AdaTron(),
    "adam": lambda: aj.OptaxRule(optax.adam(1.0), 0.1),
    "user_rule": lambda: ClippedSGD(0.5),
}
# The rules of each task, for `solve`, the reduced method and the explicit method.
COMBINATIONS = {
    "solve": {
        "erf": "sgd sgd_head sgd_schedule sgd_function ngd angd angd_paper angd_unshared",
        "relu": "sgd ngd angd",
        "linear": "sgd ngd",
        "tanh": "sgd ngd",
        "hard_tanh": "sgd",
        "spectrum": "sgd ngd angd",
        "covariance": "sgd",
        "correlated": "sgd ngd",
        "changing": "sgd",
        "perceptron": "hebb perceptron adatron",
        "perceptron_batch": "perceptron",
    },
    "reduced": {
        "erf": "sgd sgd_head sgd_schedule ngd user_rule",
        "relu": "sgd",
        "tanh": "sgd",
        "spectrum": "sgd ngd",
        "correlated": "sgd",
        "changing": "sgd",
        "perceptron": "hebb perceptron adatron",
    },
    "explicit": {
        "erf": "sgd sgd_head ngd angd angd_unshared adam",
        "relu": "angd",
        "spectrum": "angd",
        "covariance": "sgd ngd",
        "binary": "sgd",
        "changing": "sgd",
        "user_inputs": "sgd",
        "perceptron": "adatron",
    },
}


def compute_curve(method, task_name, rule_name, **options):
    task = TASKS[task_name]()
    rule = RULES[rule_name]()
    if method == "solve":
        curve = aj.solve(task, rule, ALPHAS)
    else:
        curve = aj.simulate(task, rule, ALPHAS, n=N, key=0, runs=2, method=method, **options)
    return curve.eps_g, curve.Q[..., -1, :, :], curve.R[..., -1, :, :], curve.head[..., -1, :]


def compute_gradient(create_rule):
    def compute_final_error(parameters):
        return aj.solve(create_committee(noise=parameters[0]), create_rule(parameters[1]), ALPHAS).eps_g[-1]

    return jax.grad(compute_final_error)(jnp.array([0.01, 0.05]))


def draw_examples():
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(300, 8))
    return rng.normal(size=(2, 8)) / 3, inputs, np.tanh(inputs[:, 0]) - np.tanh(inputs[:, 1] / 2)


def compute_trained_weights(rule_name):
    weights, inputs, targets = draw_examples()
    return aj.train(
        RULES[rule_name](), weights[: 1 if rule_name == "adatron" else 2], inputs, targets
    ).weights


def compute_optimised_weights(loss):
    weights, inputs, targets = draw_examples()
    optimiser = aj.adaptive_natural_gradient(0.1, 0.1, loss=loss)

    def take_step(carry, batch):
        weights, state = carry
        x, y = batch

        def compute_outputs(weights):
            return 3 * jnp.tanh(x @ weights.T)

        def compute_loss(weights):
            outputs = compute_outputs(weights)
            if loss == "softmax":
                return optax.softmax_cross_entropy_with_integer_labels(outputs, 1 * (y > 0)).mean()
            if loss == "sigmoid":
                return optax.sigmoid_binary_cross_entropy(outputs, 1.0 * (y[:, None] > 0)).mean()
            return optax.l2_loss(outputs - y[:, None]).mean()

        grads = jax.grad(compute_loss)(weights)
        updates, state = optimiser.update(grads, state, weights, output_fn=compute_outputs)
        return (weights + updates, state), None

    batches = inputs.reshape(30, 10, -1), targets.reshape(30, 10)
    return jax.lax.scan(take_step, (weights, optimiser.init(weights)), batches)[0][0]


def compute_tuned_result(**options):
    tuned = aj.tune(TASKS["erf"](), RULES["sgd"](), 8.0, over={"eta": (0.05, 3.0)}, **options)
    return tuned.eps_g


def compute_sweep(**options):
    return aj.sweep(TASKS["erf"](), RULES["sgd"](), ALPHAS, over={"eta": [0.2, 1.0]}, **options).eps_g.values


def compute_plateau():
    task = aj.solve(aj.Committee.from_angle(np.pi / 2), aj.SGD(0.5), [60.0]).task_at(0)
    point = aj.fixed_point(task, aj.SGD(0.5))
    return point.eps_g, point.escape_time


CASES = {
    **{
        f"{method}-{task_name}-{rule_name}": functools.partial(compute_curve, method, task_name, rule_name)
        for method, rule_names_by_task in COMBINATIONS.items()
        for task_name, rule_names in rule_names_by_task.items()
        for rule_name in rule_names.split()
    },
    "random_start-reduced": lambda: compute_curve("reduced", "erf", "sgd", start="random"),
    "random_start-explicit": lambda: compute_curve("explicit", "erf", "sgd", start="random"),
    "float32-reduced": lambda: compute_curve("reduced", "erf", "sgd", dtype=jnp.float32),
    "float32-explicit": lambda: compute_curve("explicit", "erf", "angd", dtype=jnp.float32),
    "gradient-sgd": lambda: compute_gradient(aj.SGD),
    "gradient-angd": lambda: compute_gradient(lambda eta: aj.ANGD(eta, 0.1)),
    **{
        f"train-{name}": functools.partial(compute_trained_weights, name)
        for name in ("sgd", "ngd", "angd", "adatron", "adam")
    },
    **{
        f"optimiser-{loss}": functools.partial(compute_optimised_weights, loss)
        for loss in ("squared", "sigmoid", "softmax")
    },
    "tune-theory": compute_tuned_result,
    "tune-schedule": lambda: compute_tuned_result(knots=3),
    "tune-runs": lambda: compute_tuned_result(n=N, key=0),
    "sweep-theory": compute_sweep,
    "sweep-runs": lambda: compute_sweep(n=N, key=0),
    "fixed_point": compute_plateau,
    "critical_rate": lambda: aj.critical_rate(aj.Committee.from_angle(np.pi / 2), aj.SGD(0.5)),
}


def compute_result(name):
    """Return the numbers of the case `name` as one vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(CASES[name]())]).astype(float)


def record_results():
    lines = []
    for name in CASES:
        values = [float(f"{value:.12g}") for value in compute_result(name)]
        lines.append(f"{json.dumps(name)}: {json.dumps(values, allow_nan=False)}")
        jax.clear_caches()
    RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_results()
