"""A model that the package does not define is simulated by both methods."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf

import angd_jax as aj
from angd_jax.tasks.base import Observables
from tests.support import assert_same_mean

START = {"bias": np.array([0.8, -0.3]), "offset": np.array(0.5)}


class BiasedModel(aj.AbstractModel):
    """offset + Σ_i tanh(x_i + bias_i)."""

    values: dict

    @property
    def params(self):
        return self.values

    def replace_params(self, params):
        return BiasedModel(params)

    def compute_output(self, fields):
        return self.values["offset"] + jnp.tanh(fields + self.values["bias"][None]).sum(-1)


class BiasedCommittee(aj.Committee):
    @property
    def student(self):
        return BiasedModel({name: jnp.asarray(value) for name, value in START.items()})

    def measure_snapshot(self, teacher_components, snapshot):
        """The test compares the order parameters, so ε_g is only the squared offset."""
        parallel, gram, params = snapshot
        Q = parallel @ parallel.T + gram
        return Observables(params["offset"] ** 2, Q, parallel @ teacher_components.T, params)

    def has_diverged(self, squared_lengths, params):
        return ~(squared_lengths < 1e4).all()


def simulate_with_numpy(task, n, run_count, step_count):
    rng = np.random.default_rng(0)
    weights = np.linalg.cholesky(np.block([[task.Q, task.R], [task.R.T, task.T]])) @ np.eye(4, n)
    student = np.tile(weights[:2], (run_count, 1, 1))
    bias = np.tile(START["bias"], (run_count, 1))
    offset = np.full(run_count, START["offset"])
    for inputs in rng.normal(size=(step_count, run_count, n)):
        outputs = np.tanh(np.einsum("rkn,rn->rk", student, inputs) + bias)
        errors = offset + outputs.sum(1) - erf(inputs @ weights[2:].T / 2**0.5).sum(1)
        deltas = errors[:, None] * (1 - outputs**2)
        student -= deltas[:, :, None] * inputs[:, None] / n
        bias -= 0.5 * deltas / n
        offset -= 0.5 * errors / n
    return student @ weights[2:].T, bias, offset


@pytest.mark.slow
@pytest.mark.validate_later_cases
@pytest.mark.parametrize("method", ["reduced", "explicit"])
def test_model_with_biases_matches_numpy_loop(method):
    task = BiasedCommittee.from_angle(1.0)
    runs = aj.simulate(task, aj.SGD(1.0, head_eta=0.5), [3], n=40, key=0, runs=200, method=method)
    actual = runs.R, runs.head["bias"], runs.head["offset"]
    for values, expected in zip(actual, simulate_with_numpy(task, 40, 200, 120), strict=True):
        assert_same_mean(values[:, 0], expected)
