"""Activations with kinks, jumps or steep regions, whose averages need panel quadrature."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit, ndtr
from scipy.stats import norm, qmc

import angd_jax as aj
from tests.support import assert_mean

# The function in JAX, the function and its slope in NumPy, and the variance of the teacher's fields.
CASES = {
    "hard_tanh": (jax.nn.hard_tanh, lambda x: np.clip(x, -1, 1), lambda x: 1.0 * (abs(x) < 1), 9),
    "shifted_sigmoid": (
        lambda x: jax.nn.sigmoid(5 * x - 3),
        lambda x: expit(5 * x - 3),
        lambda x: 5 * expit(5 * x - 3) * expit(3 - 5 * x),
        9,
    ),
    "soft_sign": (jax.nn.soft_sign, lambda x: x / (1 + abs(x)), lambda x: (1 + abs(x)) ** -2.0, 100),
    "relu6": (jax.nn.relu6, lambda x: np.clip(x, 0, 6), lambda x: 1.0 * (abs(x - 3) < 3), 25),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(0, x), expit, 1e4),
}
AVERAGE_NAMES = ("eps_g", "delta_field", "slope_product", "diffusion")


def create_task(C, **options):
    k = len(C) // 2
    return aj.Committee(C[:k, :k], C[:k, k:], C[k:, k:], **options)


def create_covariances(k, variance):
    """Return C for students that are random, on the plateau, specialised, and within 0.3% of the teacher."""
    rng = np.random.default_rng(k)
    teacher = np.eye(k, 12) + 0.15 * rng.normal(size=(k, 12))
    teacher /= np.linalg.norm(teacher, axis=1, keepdims=True)
    noise = rng.normal(size=(k, 12)) / 12**0.5
    students = noise, 0.8 * teacher.mean(0)[None] + 0.1 * noise, teacher + 0.2 * noise, teacher + 3e-3 * noise
    return [variance * np.vstack([J, teacher]) @ np.vstack([J, teacher]).T for J in students]


@eqx.filter_jit
def compute_error(task):
    return task.compute_averages(task.create_coordinates()).error()


@eqx.filter_jit
def compute_averages(task):
    averages = task.compute_averages(task.create_coordinates())
    slope_product = averages.average_pairs("slope_product", averages.k)[:, : averages.k]
    return averages.error(), averages.gradient() @ averages.C, slope_product, averages.diffusion()


def sample_normals(size, log2_count):
    return norm.ppf(qmc.Sobol(size, rng=5).random(2**log2_count).T.clip(1e-9, 1 - 1e-9))


def sample_averages(function, slope, C, normals):
    """Return the results of `compute_averages`, estimated by quasi-Monte Carlo."""
    k = len(C) // 2
    fields = np.linalg.cholesky(C) @ normals
    errors = function(fields[:k]).sum(0) - function(fields[k:]).sum(0)
    slopes = slope(fields[:k])
    deltas = errors * slopes
    sums = errors @ errors / 2, deltas @ fields.T, slopes @ slopes.T, deltas @ deltas.T
    return [x / len(errors) for x in sums]


@pytest.mark.parametrize(
    "name",
    [
        "hard_tanh",
        pytest.param("shifted_sigmoid", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.validation) for name in ("soft_sign", "relu6", "softplus")),
    ],
)
def test_error_near_the_teacher_matches_dense_quadrature(name):
    function, reference, _, variance = CASES[name]
    activation = aj.Activation(function)
    parallel = np.linspace(-7, 7, 20_000)[:, None]
    orthogonal = np.linspace(-6, 6, 200)[None]
    weights = norm.pdf(parallel) * norm.pdf(orthogonal)
    for angle in (1.0, 0.1, 1e-2, 1e-5):
        student_fields = variance**0.5 * (np.cos(angle) * parallel + np.sin(angle) * orthogonal)
        differences = reference(student_fields) - reference(variance**0.5 * parallel)
        expected = (weights * differences**2).sum() / weights.sum() / 2
        C = variance * np.array([[1, np.cos(angle)], [np.cos(angle), 1]])
        assert compute_error(create_task(C, activation=activation)) == pytest.approx(
            expected, rel=2e-3, abs=0
        )


@pytest.mark.parametrize(
    ("name", "k"),
    [
        pytest.param(
            name, k, marks=pytest.mark.slow if (name, k) == ("hard_tanh", 3) else pytest.mark.validation
        )
        for name in CASES
        for k in (1, 2, 3)
    ],
)
def test_averages_match_monte_carlo(name, k):
    function, reference, slope, variance = CASES[name]
    activation = aj.Activation(function)
    normals = sample_normals(2 * k, 21)
    for C in create_covariances(k, variance):
        actual = compute_averages(create_task(C, activation=activation))
        expected = sample_averages(reference, slope, C, normals)
        # ⟨δ z⟩ may nearly cancel, so its scale is its Cauchy–Schwarz bound.
        scales = [abs(x).max() for x in expected]
        scales[1] = (scales[3] * C.max()) ** 0.5
        for label, x, y, scale in zip(AVERAGE_NAMES, actual, expected, scales, strict=True):
            tolerance = 1e-2 if label == "diffusion" else 2e-3
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=label)


def test_averages_rescale_with_the_activation():
    def compute_scaled(height, gain):
        height = jnp.asarray(height)
        gain = jnp.asarray(gain)
        activation = aj.Activation(lambda x: height * (jax.nn.hard_tanh(gain * x - 0.3) + jnp.tanh(gain * x)))
        C = np.array([[4, 5.99], [5.99, 9]]) / float(gain) ** 2
        return compute_error(create_task(C, activation=activation)) / height**2

    expected = compute_scaled(1.0, 1.0)
    for height, gain in [(1e-3, 1e-3), (1e-3, 1e3), (1e3, 1e-3), (1e3, 1e3)]:
        assert compute_scaled(height, gain) == pytest.approx(float(expected), rel=1e-4)


SPIKES = {
    "hat": lambda x: jax.nn.relu(x) + jax.nn.relu(1 - abs(x - 2) / 0.004),
    "narrow": lambda x: x + 0.3 * jnp.exp(-(((x + 0.7) / 0.002) ** 2)),
    "low": lambda x: jax.lax.erf(x) + 0.02 * jnp.exp(-(((x - 0.4) / 0.02) ** 2)),
    "distant": lambda x: jnp.tanh(x) + jax.nn.relu(1 - abs(x - 9) / 0.1),
}


@pytest.mark.slow
@pytest.mark.validate_later_cases
@pytest.mark.parametrize("name", SPIKES)
def test_narrow_spike_is_resolved(name):
    function = SPIKES[name]
    activation = aj.Activation(function)
    scores = np.linspace(-8, 8, 2_000_001)
    density = np.exp(-(scores**2) / 2)
    ratio = 1.0002
    for variance in (0.2, 1.0, 7.0, 100.0):
        fields = variance**0.5 * scores
        expected = (function(fields) - function(ratio * fields)) ** 2 @ density / density.sum() / 2
        task = create_task(variance * np.outer([ratio, 1], [ratio, 1]), activation=activation)
        np.testing.assert_allclose(compute_error(task), expected, rtol=0.002)


@pytest.mark.validation
def test_more_spikes_than_the_breakpoints_cover_give_nan():
    def add_spikes(x):
        return jnp.tanh(x) + sum(2 * jnp.exp(-(((x - centre) / 0.004) ** 2)) for centre in (0.5, 1.1, 1.7))

    assert np.isnan(
        compute_error(create_task(np.full((2, 2), 9.0), teacher_activation=aj.Activation(add_spikes)))
    )


@pytest.mark.slow
def test_unresolved_activation_gives_nan():
    activation = aj.Activation(jnp.sin)
    for variance, is_resolved in [(50, True), (1e4, False)]:
        error = compute_error(create_task(variance * np.array([[1, 0.99], [0.99, 1]]), activation=activation))
        expected = (1 - np.exp(-0.01 * variance)) / 2 if is_resolved else np.nan
        np.testing.assert_allclose(error, expected, 0.01)


@pytest.mark.validation
def test_unit_active_only_in_far_tail_is_resolved():
    activation = aj.Activation(lambda x: jax.nn.relu(x - 1))

    def compute_moments(variance):
        score = variance**-0.5
        mean = variance**0.5 * norm.pdf(score) - norm.sf(score)
        return mean, variance * norm.sf(score) - mean

    for Q, T in [(1e-4, 1), (0.02, 1), (0.03, 1), (0.07, 1), (0.07, 0.07), (0.04, 0.04)]:
        student_mean, student_square = compute_moments(Q)
        teacher_mean, teacher_square = compute_moments(T)
        expected = (student_square + teacher_square) / 2 - student_mean * teacher_mean
        error = compute_error(create_task(np.diag([Q, T]), activation=activation))
        assert error == pytest.approx(expected, rel=0.01, abs=0)


@pytest.mark.parametrize("function_name", ["solve", "simulate", "train"])
def test_discontinuous_student_is_rejected(function_name):
    activation = aj.Activation(jnp.sign)
    task = aj.Committee.from_angle(1.0, activation=activation, teacher_activation=aj.Erf())
    with pytest.raises(ValueError, match="student's activation sign has a jump at x = 0.* infinite"):
        if function_name == "solve":
            aj.solve(task, aj.SGD(1.0), [1])
        elif function_name == "simulate":
            aj.simulate(task, aj.SGD(1.0), [1], n=10, key=0)
        else:
            aj.train(aj.SGD(1.0), aj.State(np.eye(2, 3), activation=activation), np.eye(3), np.ones(3))


@pytest.mark.slow
def test_sign_teacher_is_limit_of_large_norm_erf_teacher():
    start = aj.Committee.random(1, 2, 2, n=10)
    task = aj.Committee(start.Q, start.R, start.T, teacher_activation=aj.Activation(jnp.sign))
    limit = aj.Committee(start.Q, 1e4 * start.R, 1e8 * start.T)
    alphas = [0, 2, 10]
    expected = aj.solve(limit, aj.SGD(0.5), alphas).eps_g
    np.testing.assert_allclose(aj.solve(task, aj.SGD(0.5), alphas).eps_g, expected, 2e-3)
    assert_mean(aj.simulate(task, aj.SGD(0.5), alphas, n=2000, key=0, runs=8).eps_g, expected, bias=2e-3)


@pytest.mark.slow
def test_derivatives_follow_moving_kinks_and_jumps():
    """⟨g′(u) h′(v)⟩ has a closed form for g = relu(x − a) and h = step(x − b)."""
    C = np.array([[2, 0.9], [0.9, 1.5]])

    def compute_slope_product(thresholds):
        task = create_task(
            C,
            activation=aj.Activation(lambda x: jax.nn.relu(x - thresholds[0])),
            teacher_activation=aj.Activation(lambda x: 1.0 * (x > thresholds[1])),
        )
        return task.compute_averages(task.create_coordinates()).average_pairs("slope_product")[0, 1]

    def compute_expected(a, b):
        deviation = (C[0, 0] - C[0, 1] ** 2 / C[1, 1]) ** 0.5
        return norm.pdf(b, scale=C[1, 1] ** 0.5) * ndtr((b * C[0, 1] / C[1, 1] - a) / deviation)

    thresholds = np.array([0.7, -0.4])
    value, gradient = jax.jit(jax.value_and_grad(compute_slope_product))(thresholds)
    steps = 1e-5 * np.eye(2)
    differences = [compute_expected(*thresholds + x) - compute_expected(*thresholds - x) for x in steps]
    assert value == pytest.approx(compute_expected(*thresholds), rel=1e-3)
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-5, 2e-3)


@pytest.mark.validation
def test_solved_error_is_differentiable_in_kink_position():
    @jax.jit
    def compute_final_error(limit):
        activation = aj.Activation(lambda x: jnp.clip(x, -1, limit))
        return aj.solve(aj.Committee([[3]], [[1]], [[4]], activation=activation), aj.NGD(0.3), [3]).eps_g[0]

    expected = float(compute_final_error(0.701) - compute_final_error(0.699)) / 2e-3
    assert jax.grad(compute_final_error)(0.7) == pytest.approx(expected, rel=1e-3)


def solve_one_unit(name, rule_name, eta, start, alphas):
    """Return ε_g for K = M = 1 by dense quadrature, in components parallel and orthogonal to the teacher."""
    _, function, slope, variance = CASES[name]
    # The grid is over the student's field. Its spacing divides the distances between the kinks.
    fields = (np.arange(-4000, 4000)[:, None] + 0.5) * variance**0.5 / 600
    scores = np.linspace(-5.5, 5.5, 41)[None]

    def compute_flow(_, state):
        parallel = state[0]
        orthogonal = np.exp(state[1] / 2)
        Q = parallel**2 + orthogonal**2
        weights = norm.pdf(fields / Q**0.5) * norm.pdf(scores)
        weights /= weights.sum()
        teacher_input = parallel * fields / Q + orthogonal * scores / Q**0.5
        orthogonal_input = orthogonal * fields / Q - parallel * scores / Q**0.5
        errors = function(fields) - function(variance**0.5 * teacher_input)
        deltas = errors * slope(fields)
        drift = np.array([(weights * deltas * x).sum() for x in (teacher_input, orthogonal_input)])
        diffusion = (weights * deltas**2).sum()
        if rule_name == "NGD":
            bulk, radial = ((weights * slope(fields) ** 2 * x).sum() for x in (1, fields**2 / Q))
            projector = np.outer([parallel, orthogonal], [parallel, orthogonal]) / Q
            drift = drift / bulk + (1 / radial - 1 / bulk) * projector @ drift
            diffusion /= bulk**2
        velocity = [-eta * drift[0], -2 * eta * drift[1] / orthogonal + eta**2 * diffusion / orthogonal**2]
        return velocity, (weights * errors**2).sum() / 2

    state = [start[0], 2 * np.log(start[1])]
    solution = solve_ivp(lambda *x: compute_flow(*x)[0], (0, alphas[-1]), state, t_eval=alphas, rtol=1e-6)
    return np.array([compute_flow(0, state)[1] for state in solution.y.T])


@pytest.mark.parametrize(
    ("name", "rule_name", "eta", "end"),
    [
        pytest.param("hard_tanh", "NGD", 0.2, 50, marks=pytest.mark.slow),
        pytest.param("hard_tanh", "SGD", 1.0, 600, marks=pytest.mark.validation),
        pytest.param("shifted_sigmoid", "NGD", 0.1, 115, marks=pytest.mark.validation),
        pytest.param("soft_sign", "NGD", 0.05, 190, marks=pytest.mark.validation),
    ],
)
def test_single_unit_curve_matches_dense_quadrature(name, rule_name, eta, end):
    function, *_, variance = CASES[name]
    parallel, orthogonal = variance**0.5 * np.array([0.9, 0.3])
    task = aj.Committee(
        [[parallel**2 + orthogonal**2]],
        [[parallel * variance**0.5]],
        [[variance]],
        activation=aj.Activation(function),
    )
    alphas = np.linspace(0, end, 6)
    expected = solve_one_unit(name, rule_name, eta, (parallel, orthogonal), alphas)
    assert expected[-1] < 1e-6
    np.testing.assert_allclose(aj.solve(task, getattr(aj, rule_name)(eta), alphas).eps_g, expected, 0.01)


@pytest.mark.validation
@pytest.mark.parametrize(
    ("name", "k", "rule", "end", "n"),
    [
        ("hard_tanh", 2, aj.NGD(0.2), 20, 150),
        ("hard_tanh", 3, aj.SGD(0.7), 100, 20_000),
        ("shifted_sigmoid", 2, aj.SGD(3.0), 100, 20_000),
        ("hard_tanh", 2, aj.ANGD(0.1, 0.1), 40, 200),
    ],
)
def test_theory_matches_simulation(name, k, rule, end, n):
    function, *_, variance = CASES[name]
    task = create_task(create_covariances(k, variance)[2], activation=aj.Activation(function))
    alphas = end * np.array([0.1, 0.5, 1])
    runs = aj.simulate(task, rule, alphas, n=n, key=0, runs=8)
    assert_mean(runs.eps_g / aj.solve(task, rule, alphas).eps_g[None], 1, bias=0.01)


@pytest.mark.validation
def test_correlated_batches_match_monte_carlo():
    function, reference, slope, variance = CASES["hard_tanh"]
    activation = aj.Activation(function)
    overlap = 0.5
    first_normals, independent_normals = np.split(sample_normals(8, 21), 2)
    compute_moment = eqx.filter_jit(
        lambda task: task.compute_averages(task.create_coordinates()).compute_error_moment(overlap)
    )
    for C in create_covariances(2, variance):
        fields = np.linalg.cholesky(C) @ np.stack(
            [first_normals, overlap * first_normals + (1 - overlap**2) ** 0.5 * independent_normals]
        )
        errors = reference(fields[:, :2]).sum(1) - reference(fields[:, 2:]).sum(1)
        first, second = errors[:, None] * slope(fields[:, :2])
        expected = first @ second.T / first_normals.shape[1]
        actual = compute_moment(create_task(C, activation=activation))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.03 * abs(expected).max())


@pytest.mark.validation
def test_small_spikes_beyond_a_dominant_one_give_nan():
    def add_spikes(x):
        spikes = [(0.5, 0.002, 8), (1.0, 0.01, 0.4), (1.5, 0.02, 0.4), (2.0, 0.02, 0.4)]
        return jnp.tanh(x) + sum(
            height * jnp.exp(-(((x - at) / width) ** 2) / 2) for at, width, height in spikes
        )

    task = create_task(np.array([[1, 0.5], [0.5, 1]]), activation=aj.Activation(add_spikes))
    assert np.isnan(compute_error(task))
