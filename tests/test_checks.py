"""Invalid arguments raise an error that names the cause."""

import math

import equinox as eqx
import jax
import numpy as np
import pytest

import angd_jax as aj

TASK = aj.Committee.from_angle(1.0)
SGD = aj.SGD(1.0)
ANGD = aj.ANGD(0.01, 0.1)
EYE = np.eye(2)
IDENTICAL_UNITS = aj.Committee(np.ones((2, 2)), 0 * EYE, EYE)
BATCHED = aj.Committee.from_angle(1.0, inputs=aj.Correlated(2, 0.5))
ANISOTROPIC = aj.Committee.from_angle(1.0, inputs=aj.Gaussian(np.ones(5)))
LINEAR = aj.Committee.from_angle(1.0, activation=aj.Linear())


def run_simulation(task=TASK, rule=SGD, alphas=(1,), **options):
    return aj.simulate(task, rule, alphas, **({"n": 10, "key": 0} | options))


CASES = [
    ("no vectors can have", lambda: aj.Committee([[1]], [[1.001]], [[1]])),
    ("Q must be symmetric", lambda: aj.Committee([[1, 0.5], [0, 1]], 0 * EYE, EYE)),
    (r"R must have shape \(2, 1\), but its shape is \(2, 2\)", lambda: aj.Committee(EYE, EYE, [[1]])),
    ("Q must be a rectangular", lambda: aj.Committee([[1, 0], [1]], EYE, EYE)),
    ("T must be finite", lambda: aj.Committee(EYE, EYE, np.nan * EYE)),
    ("noise .* non-negative", lambda: aj.Committee.from_angle(1, noise=-1)),
    ("kappa must be finite", lambda: aj.Committee.from_angle(np.nan)),
    ("student_head must have shape", lambda: aj.Committee.from_angle(1, student_head=[1])),
    ("activation must be an instance", lambda: aj.Committee.from_angle(1, activation=aj.ReLU)),
    ("zero-length", lambda: aj.Committee([[0]], [[0]], [[1]], activation=aj.ReLU())),
    ("teacher must have shape", lambda: aj.Committee.from_weights(EYE, np.eye(3))),
    ("covariance must be positive definite", lambda: aj.Gaussian([[1, 2], [2, 1]])),
    (r"a must be .* in \[0, 1\]", lambda: aj.Correlated(2, 1.5)),
    ("batch must be a positive integer", lambda: aj.Correlated(2.5, 0.5)),
    ("batch must be a positive integer", lambda: aj.Correlated(0, 0.5)),
    ("length must be .* positive", lambda: aj.Perceptron(0)),
    ("cosine must be", lambda: aj.Perceptron(1, 2)),
    ("eta .* non-negative", lambda: aj.SGD(-1)),
    ("eta must hold real numbers", lambda: aj.NGD("0.1")),
    ("eta must be a single number", lambda: aj.NGD([0.1, 0.2])),
    ("rho .* positive", lambda: aj.ANGD(0.1, 0)),
    ("closure must be", lambda: aj.ANGD(0.1, 0.1, closure="mine")),
    ("values must be positive", lambda: aj.Schedule([0, 1], [1, 0])),
    ("alphas must be sorted", lambda: aj.solve(TASK, SGD, [2, 1])),
    ("alphas must not be negative", lambda: aj.solve(TASK, SGD, [-1, 1])),
    ("alphas must have shape", lambda: aj.solve(TASK, SGD, [])),
    ("task must be an instance", lambda: aj.solve(SGD, TASK, [1])),
    ("eta .* non-negative", lambda: aj.solve(TASK, eqx.tree_at(lambda r: r.eta, SGD, -1.0), [1])),
    ("no vectors can have", lambda: run_simulation(eqx.tree_at(lambda t: t.R, TASK, [[5, 0], [0, 5]]))),
    ("eta .* at α = 2", lambda: aj.solve(TASK, aj.SGD(lambda a: 1 - a), [0.5, 2])),
    ("eta .* jax.numpy", lambda: aj.solve(TASK, aj.SGD(lambda a: math.exp(-a)), [1])),
    ("singular Fisher", lambda: aj.solve(IDENTICAL_UNITS, aj.NGD(0.1), [1])),
    ("singular Fisher", lambda: run_simulation(IDENTICAL_UNITS, aj.NGD(0.1))),
    ("singular Fisher", lambda: run_simulation(LINEAR, aj.NGD(0.1), start="random")),
    ("singular Fisher", lambda: aj.train(aj.NGD(0.1), 0 * EYE, EYE, [1, 1])),
    ("singular", lambda: aj.solve(IDENTICAL_UNITS, aj.ANGD(0.1, 0.1, closure="paper"), [1])),
    ("identical", lambda: aj.solve(IDENTICAL_UNITS, ANGD, [1])),
    ("several Linear", lambda: aj.solve(LINEAR, ANGD, [1])),
    ("Hebb does not fit a Committee", lambda: aj.solve(TASK, aj.Hebb(), [1])),
    ("SGD does not fit a Perceptron", lambda: run_simulation(aj.Perceptron())),
    ("ANGD .* batch = 2", lambda: run_simulation(BATCHED, ANGD)),
    ("covariance .*n = 10", lambda: run_simulation(ANISOTROPIC)),
    ("rho must be less than N", lambda: run_simulation(rule=aj.ANGD(0.1, 10))),
    ("n = 3 is too small", lambda: run_simulation(n=3)),
    ("estimate .* 128,000.0 GB", lambda: run_simulation(rule=ANGD, n=10**6)),
    ("estimate .* GB", lambda: aj.train(ANGD, np.ones((1, 10**6)), np.ones((1, 10**6)), [1])),
    ("results .* GB", lambda: run_simulation(runs=10**12)),
    ("alphas ask for", lambda: run_simulation(alphas=[1e30])),
    ("runs must be", lambda: run_simulation(runs=0)),
    ("key must be", lambda: run_simulation(key=None)),
    ("dtype must be", lambda: run_simulation(dtype=np.float16)),
    ("start must be", lambda: run_simulation(start="zero")),
    ("reduced.* ANGD", lambda: run_simulation(rule=ANGD, method="reduced")),
    ("cannot run under jit", lambda: jax.jit(lambda eta: run_simulation(rule=aj.SGD(eta)))(1.0)),
    ("inputs must have shape", lambda: aj.train(SGD, EYE, np.eye(3), [1, 1, 1])),
    ("targets must have shape", lambda: aj.train(SGD, EYE, EYE, EYE)),
    ("inputs .* none missing, .* None", lambda: aj.train(SGD, EYE, [[1, None], [0, 1]], [1, 1])),
    ("inputs .* masked", lambda: aj.train(SGD, EYE, np.ma.masked_equal(EYE, 0), [1, 1])),
    ("theory for K = 60 .* GB", lambda: aj.solve(aj.Committee.random(0, 60, 60), ANGD, [1])),
    ("weight_decay = 0", lambda: aj.critical_rate(TASK, aj.SGD(1, weight_decay=0.1))),
    ("dataset must be", lambda: aj.Curve.from_xarray("curve.nc")),
    ("inputs must be finite", lambda: aj.train(SGD, EYE, np.nan * EYE, [1, 1])),
    ("shared_inputs=False", lambda: aj.train(aj.ANGD(0.1, 0.1, shared_inputs=False), EYE, EYE, [1, 1])),
    ("inverse_fisher must be positive", lambda: aj.State(EYE, inverse_fisher=-np.eye(4))),
    ("over names 'rho'", lambda: aj.tune(TASK, SGD, 10, over={"rho": (0.1, 1)})),
    ("low ≤ high", lambda: aj.tune(TASK, SGD, 10, over={"eta": (1, 0.1)})),
    ("horizon must be", lambda: aj.tune(TASK, SGD, 0, over={"eta": (0.1, 1)})),
    ("knots", lambda: aj.tune(TASK, ANGD, 10, over={"rho": (0.1, 1)}, knots=3)),
    ("both key and n", lambda: aj.tune(TASK, SGD, 10, over={"eta": (0.1, 1)}, n=50)),
    ("both key and n", lambda: aj.tune(TASK, SGD, 10, over={"eta": (0.1, 1)}, runs=3)),
    ("runs must be", lambda: aj.tune(TASK, SGD, 10, over={"eta": (0.1, 1)}, n=50, key=0, runs=0)),
    ("rho must be less than N", lambda: aj.tune(TASK, ANGD, 10, over={"rho": (0.1, 99)}, n=50, key=0)),
    ("over names 'kappa'", lambda: aj.sweep(TASK, SGD, [1], over={"kappa": [1]})),
    ("non-empty list", lambda: aj.sweep(TASK, SGD, [1], over={"eta": 1})),
    ("eta .* non-negative", lambda: aj.sweep(TASK, SGD, [1], over={"eta": [1, -1]})),
    ("both key and n", lambda: aj.sweep(TASK, SGD, [1], over={"eta": [1]}, n=10)),
    ("for SGD and NGD", lambda: aj.fixed_point(TASK, ANGD)),
    ("K = M", lambda: aj.critical_rate(aj.Committee.random(0, 3, 2), SGD)),
    ("loss must be 'squared' or", lambda: aj.adaptive_natural_gradient(0.1, 0.1, loss="hinge")),
    ("fisher_rate", lambda: aj.adaptive_natural_gradient(0.1, 1)),
    ("output_fn", lambda: aj.adaptive_natural_gradient(0.1, 0.1).update(EYE, None, EYE)),
    ("1,000,000 params .* GB", lambda: aj.adaptive_natural_gradient(0.1, 0.1).init(np.ones(10**6))),
    ("curves must be", lambda: aj.plot(TASK)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_invalid_argument_error_names_the_cause(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_common_numeric_types_are_accepted():
    weights = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
    C = weights @ weights.T  # Singular, and rounded.
    task = aj.Committee(C[:2, :2], C[:2, 2:].tolist(), jax.numpy.asarray(C[2:, 2:]), noise=0)
    theory = aj.solve(task, aj.SGD(np.float32(1)), range(2))
    runs = aj.simulate(
        task, aj.SGD(1), (0, 1), n=1e3, key=jax.random.PRNGKey(0), runs=np.int64(2), dtype="float32"
    )
    np.testing.assert_allclose(runs.eps_g[0, 0], theory.eps_g[0], 1e-5)
    assert aj.train(SGD, [[1, 0]], [[0, 1]], [1]).weights.dtype == np.float64
