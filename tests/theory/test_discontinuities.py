"""Short pulses in functions of α, jumps in a user's flow, and derivatives at parameter bounds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from tests.support import validate_except


def create_linear_unit(R=0.0, **options):
    return aj.Committee([[1.0]], [[R]], [[1.0]], activation=aj.Linear(), **options)


def create_pulse(start, width, height, base):
    start, width, height, base = map(jnp.array, (start, width, height, base))
    return lambda alpha: jnp.where((alpha > start) & (alpha < start + width), height, base)


class TheoryOnlyRule(aj.AbstractRule):
    def step(self, state, inputs, targets, eta):
        raise NotImplementedError


class TimedSGD(TheoryOnlyRule):
    start: float
    end: float

    def motion(self, averages, eta):
        is_active = (averages.alpha > self.start) & (averages.alpha < self.end)
        return averages.motion(jnp.where(is_active, eta, 1e-4), averages.gradient())


class ThresholdSGD(TheoryOnlyRule):
    threshold: float

    def motion(self, averages, eta):
        return averages.motion(
            jnp.where(averages.error() > self.threshold, eta, eta / 5), averages.gradient()
        )


def test_pulse_is_detected_for_any_final_time():
    rng = np.random.default_rng(0)
    for start in 10 ** rng.uniform(0, 3.5, 6):
        width = rng.uniform(0.5, 3)
        rule = aj.SGD(create_pulse(start, width, 0.5, 1e-4))
        expected = np.exp(-0.75 * width - (2e-4 - 1e-8) * (start + 5 - width))
        for final_time in (start + 6, 1e4, 1e5):
            np.testing.assert_allclose(
                aj.solve(create_linear_unit(), rule, [start + 5, final_time]).eps_g[0], expected, 1e-5
            )


def test_shortest_documented_pulse_is_detected():
    for start in 10 ** np.random.default_rng(0).uniform(0, 5, 12):
        width = start / 16_000
        eta = min(0.5, 1 / width)
        rule = aj.SGD(create_pulse(start, width, eta, 0.0))
        for final_time in (2 * start, 1e7):
            error = aj.solve(create_linear_unit(), rule, [1.5 * start, final_time]).eps_g[0]
            np.testing.assert_allclose(np.log(error), -(2 * eta - eta**2) * width, 1e-4)


@pytest.mark.slow
def test_small_pulse_is_detected_before_large_later_value():
    pulse = create_pulse(500.0, 1.0, 1e-9, 0.0)
    task = create_linear_unit(noise=lambda alpha: pulse(alpha) + (1 + jnp.tanh(alpha - 1000)) / 2)
    expected = 0.5e-9 / 3 * (1 - np.exp(-0.75)) * np.exp(-0.75)
    np.testing.assert_allclose(aj.solve(task, aj.SGD(0.5), [502, 1001]).eps_g[0], expected, 1e-3)


@pytest.mark.slow
def test_derivative_in_recorded_time_at_zero():
    def compute_error(alpha, time_offset):
        return aj.solve(create_linear_unit(), aj.SGD(0.5), jnp.stack([alpha, alpha + time_offset])).eps_g[0]

    for time_offset in (1.0, 1e-3):
        np.testing.assert_allclose(jax.grad(compute_error)(0.0, time_offset), -0.75, 1e-5)
    derivative = jax.grad(lambda alpha: aj.solve(create_linear_unit(), aj.SGD(0.5), alpha[None]).eps_g[0])
    np.testing.assert_allclose(derivative(jnp.zeros(())), -0.75, 1e-5)


@pytest.mark.slow
def test_smooth_pulse_noise_pulse_and_flow_pulse_are_detected():
    bump = aj.SGD(lambda alpha: 0.5 * jnp.exp(-((alpha - 700) ** 2)))
    expected = np.exp(-np.sqrt(np.pi) + 0.25 * np.sqrt(np.pi / 2))
    np.testing.assert_allclose(aj.solve(create_linear_unit(), bump, [710, 1e5]).eps_g[0], expected, 1e-5)
    burst = create_linear_unit(noise=create_pulse(300.0, 1.0, 1.0, 0.0))
    expected = 0.5 / 3 * (1 - np.exp(-0.75)) * np.exp(-0.75)
    np.testing.assert_allclose(aj.solve(burst, aj.SGD(0.5), [302, 1e5]).eps_g[0], expected, 1e-5)
    expected = np.exp(-0.75 * 2 - 108 * (2e-4 - 1e-8))
    np.testing.assert_allclose(
        aj.solve(create_linear_unit(), TimedSGD(0.5, 100.0, 102.0), [110, 1e4]).eps_g[0], expected, 1e-5
    )


@pytest.mark.slow
def test_implicit_steps_detect_pulse():
    """Hebb's rule moves the student along the teacher by √(2/π) times the integral of η."""
    curve = aj.solve(aj.Perceptron(), aj.Hebb(create_pulse(100.0, 2.0, 1.0, 0.0)), [110, 1e4])
    np.testing.assert_allclose(curve.R[0, 0, 0], 2 * np.sqrt(2 / np.pi), 5e-3)


@pytest.mark.slow
def test_schedule_function_may_be_singular_at_time_zero():
    error = aj.solve(create_linear_unit(), aj.SGD(jnp.sqrt), [2]).eps_g[0]
    np.testing.assert_allclose(error, np.exp(2 - 4 / 3 * 2**1.5), 1e-6)
    error = aj.solve(create_linear_unit(), aj.SGD(create_pulse(0.0, 5.0, 0.5, 0.0)), [2]).eps_g[0]
    np.testing.assert_allclose(error, np.exp(-1.5), 1e-6)


def test_briefly_invalid_schedule_value_is_rejected():
    with pytest.raises(ValueError, match="eta must be"):
        aj.solve(create_linear_unit(), aj.SGD(create_pulse(100.0, 1.0, -1.0, 0.1)), [1e5])


def test_jitted_functions_with_different_large_constants_are_distinguished():
    knots = np.linspace(0, 2, 200)

    def create_rule(eta):
        table = np.full(len(knots), eta)
        return aj.SGD(jax.jit(lambda alpha: jnp.interp(alpha, knots, table)))

    for eta in (0.1, 1.0):
        error = aj.solve(create_linear_unit(), create_rule(eta), [2.0]).eps_g[0]
        np.testing.assert_allclose(error, np.exp(-2 * (2 * eta - eta**2)), 1e-6)


def test_activations_that_differ_only_in_derivative_are_distinguished():
    def create_state(wrap):
        return aj.State([[0.5, 0.0]], activation=aj.Activation(lambda x: x + wrap(jnp.tanh(x) - x)))

    for wrap, slope in ((lambda x: x, 1 - np.tanh(0.5) ** 2), (jax.lax.stop_gradient, 1)):
        state = aj.train(aj.SGD(1.0), create_state(wrap), [[1.0, 0.0]], [0.0])
        np.testing.assert_allclose(state.weights[0, 0], 0.5 - np.tanh(0.5) * slope / 2)


@pytest.mark.slow
def test_derivative_in_time_of_flow_jump_is_rejected():
    def compute_log_error(eta, end):
        return jnp.log(aj.solve(create_linear_unit(), TimedSGD(eta, -1.0, end), [10]).eps_g[0])

    with pytest.raises(ValueError, match="TimedSGD's flow jumps"):
        jax.grad(compute_log_error, 1)(0.5, 3.0)
    np.testing.assert_allclose(jax.grad(compute_log_error)(0.5, 3.0), -3 * (2 - 2 * 0.5), 1e-5)


@pytest.mark.slow
def test_derivative_through_state_triggered_jump_is_rejected():
    def compute_log_error(eta, threshold):
        return jnp.log(aj.solve(create_linear_unit(), ThresholdSGD(eta, threshold), [10]).eps_g[0])

    with pytest.raises(ValueError, match="ThresholdSGD's flow jumps at α = 3.0"):
        jax.grad(compute_log_error)(0.5, 0.1)
    np.testing.assert_allclose(jax.grad(compute_log_error)(0.5, 1e-9), -10 * (2 - 2 * 0.5), 1e-5)


DECAYING_ETA = aj.Schedule([0, 50, 200], [1, 1, 0.1])


@pytest.mark.slow
@pytest.mark.parametrize("knot_count", [0, 3, 10], ids=["constant", "forward mode", "reverse mode"])
def test_derivative_at_zero_noise_depends_on_final_rate(knot_count):
    def compute_error(values):
        knots = np.linspace(0, 300, knot_count)
        noise = aj.Schedule(knots, values, interpolation="linear") if knot_count else values
        return aj.solve(create_linear_unit(noise=noise), aj.SGD(DECAYING_ETA), [400]).eps_g[0]

    gradient = jax.grad(compute_error)(np.zeros(knot_count or ()))
    np.testing.assert_allclose(gradient.sum(), 0.1 / (2 * (2 - 0.1)), 1e-4)


@pytest.mark.slow
def test_derivative_in_initial_overlap_decays_from_zero_error():
    gradient = jax.grad(lambda R: aj.solve(create_linear_unit(R), aj.SGD(0.5), [8]).eps_g[0])(1.0)
    np.testing.assert_allclose(gradient, -np.exp(-0.75 * 8), 1e-3)


def compute_one_sided_difference(function, value, step):
    """Return a second-order finite difference that evaluates only on the side of `step`."""
    return (4 * function(value + step) - function(value + 2 * step) - 3 * function(value)) / (2 * step)


def solve_committee(rule=aj.SGD(1.0), alpha=20, kappa=1.0, **options):
    curve = aj.solve(aj.Committee.from_angle(kappa, **options), rule, [alpha])
    return jnp.stack([curve.eps_g[0], curve.R[0, 0, 0]])


def solve_perceptron(rule, cosine=0.0, a=0.5):
    curve = aj.solve(aj.Perceptron(cosine=cosine, inputs=aj.Correlated(3, a)), rule, [2])
    return jnp.stack([curve.eps_g[0], curve.R[0, 0, 0]])


LATE_DECAYING_ETA = aj.Schedule([0, 1200, 1300], [1.5, 1.5, 0.3])
BOUNDARY_CASES = {
    "noise": (lambda x: solve_committee(aj.SGD(LATE_DECAYING_ETA), 2000, noise=x), 0.0, 1e-5),
    "drift": (lambda x: solve_committee(aj.SGD(LATE_DECAYING_ETA), 2000, drift=x), 0.0, 1e-6),
    "weight_decay": (lambda x: solve_committee(aj.SGD(LATE_DECAYING_ETA, weight_decay=x), 2000), 0.0, 1e-6),
    "noise under NGD": (
        lambda x: solve_committee(aj.NGD(aj.Schedule([0, 300, 400], [0.2, 0.2, 0.02])), 900, noise=x),
        0.0,
        1e-5,
    ),
    "noise under ANGD": (
        lambda x: solve_committee(aj.ANGD(aj.Schedule([0, 400, 500], [0.1, 0.1, 0.02]), 0.1), 900, noise=x),
        0.0,
        1e-5,
    ),
    "eta": (lambda x: solve_committee(aj.SGD(x)), 0.0, 1e-5),
    "head_eta": (lambda x: solve_committee(aj.SGD(1.0, head_eta=x)), 0.0, 1e-4),
    "kappa": (lambda x: solve_committee(kappa=x), 0.0, 1e-4),
    "a = 0": (lambda x: solve_committee(inputs=aj.Correlated(2, x)), 0.0, 1e-4),
    "a = 1": (lambda x: solve_committee(inputs=aj.Correlated(2, x)), 1.0, -1e-4),
    "a = 1 with tanh": (
        lambda x: solve_committee(
            aj.SGD(0.3), inputs=aj.Correlated(2, x), activation=aj.Activation(jnp.tanh)
        ),
        1.0,
        -1e-3,
    ),
    "a = 1 with ReLU": (
        lambda x: solve_committee(aj.SGD(0.3), 5, inputs=aj.Correlated(2, x), activation=aj.ReLU()),
        1.0,
        -1e-8,
    ),
    "fractions": (lambda x: solve_committee(inputs=aj.Spectrum([1, 0.2], jnp.stack([1.0, x]))), 0.0, 1e-4),
    "fractions of the largest variance": (
        lambda x: solve_committee(inputs=aj.Spectrum([1, 2], jnp.stack([1.0, x]))),
        0.0,
        1e-4,
    ),
    "variances": (lambda x: solve_committee(inputs=aj.Spectrum(jnp.stack([1.0, x]), alignment=1)), 0.0, 1e-4),
    "student_head": (lambda x: solve_committee(student_head=jnp.stack([1.0, x])), 0.0, 1e-4),
    "AdaTron's a = 0": (lambda x: solve_perceptron(aj.AdaTron(), a=x), 0.0, 1e-4),
    "Hebb's cosine = 1": (lambda x: solve_perceptron(aj.Hebb(), cosine=x), 1.0, -1e-5),
    "Hebb's cosine = −1": (lambda x: solve_perceptron(aj.Hebb(), cosine=x), -1.0, 1e-5),
    "AdaTron's cosine = −1": (lambda x: solve_perceptron(aj.AdaTron(), cosine=x), -1.0, 1e-5),
}


@pytest.mark.parametrize(
    "name", validate_except(BOUNDARY_CASES, "weight_decay", "fractions of the largest variance", "variances")
)
def test_derivative_at_parameter_bound_matches_one_sided_difference(name):
    function, value, step = BOUNDARY_CASES[name]
    expected = compute_one_sided_difference(function, value, step)
    np.testing.assert_allclose(
        jax.jacfwd(function)(value), expected, 1e-2, 1e-3 * np.abs(expected).max() + 1e-7
    )


SINGULAR_BOUNDARY_CASES = {
    "AdaTron's a = 1": (lambda x: solve_perceptron(aj.AdaTron(), a=x), 1.0, -1e-6),
    "Hebb's a = 1": (lambda x: solve_perceptron(aj.Hebb(), a=x), 1.0, -1e-6),
    "PerceptronRule's a = 1": (lambda x: solve_perceptron(aj.PerceptronRule(), a=x), 1.0, -1e-6),
    "AdaTron's cosine = 1": (lambda x: solve_perceptron(aj.AdaTron(), cosine=x), 1.0, -1e-5),
    "variances at alignment 0": (
        lambda x: solve_committee(inputs=aj.Spectrum(jnp.stack([1.0, x]))),
        0.0,
        1e-6,
    ),
    "NGD's variances at alignment 1": (
        lambda x: (
            aj.solve(
                aj.Committee.from_angle(1.0, inputs=aj.Spectrum(jnp.stack([1.0, x]), alignment=1)),
                aj.NGD(0.1),
                [5.0],
            ).eps_g
        ),
        0.0,
        1e-6,
    ),
}


@pytest.mark.parametrize("name", validate_except(SINGULAR_BOUNDARY_CASES, "Hebb's a = 1"))
def test_infinite_derivative_is_not_reported_as_moderate_value(name):
    function, value, step = SINGULAR_BOUNDARY_CASES[name]
    coarse, fine = (compute_one_sided_difference(function, value, x)[0] for x in (step, step / 100))
    assert fine / coarse > 5
    assert jax.jacfwd(function)(value)[0] / fine > 1e15


@pytest.mark.slow
@pytest.mark.validate_later_cases
@pytest.mark.parametrize("source", ["schedule", "flow"])
def test_gradient_in_the_height_of_a_pulse_at_height_zero(source):
    """For a linear unit, ε_g′ = −(2η − η²) ε_g."""
    task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear())

    class PulsedSGD(aj.SGD):
        def motion(self, averages, eta):
            rate = eta + self.weight_decay * (abs(averages.alpha - 30) < 0.3)
            return averages.motion(rate, averages.gradient())

    def compute_error(height, rate):
        if source == "flow":
            rule = PulsedSGD(rate, weight_decay=height)
        else:
            rule = aj.SGD(lambda alpha: rate + height * (abs(alpha - 30) < 0.3))
        return aj.solve(task, rule, [100]).eps_g[0]

    for rate in (0.0, 0.01):
        expected = -2 * (1 - rate) * 0.6 * np.exp(-100 * (2 * rate - rate**2))
        # A float32 height must work too.
        gradient = jax.grad(compute_error)(jnp.zeros((), jnp.float32), jnp.array(rate))
        np.testing.assert_allclose(gradient, expected, rtol=1e-4)


@pytest.mark.slow
def test_solve_to_time_zero_fails_if_error_is_nan():
    class NanErf(aj.Erf):
        def product(self, var_u, var_v, cov):
            return super().product(var_u, var_v, cov) + 0 * jnp.sqrt(50 - var_u)

    task = aj.Committee([[100.0]], [[0.0]], [[1.0]], activation=NanErf())
    with pytest.raises(aj.SolveError, match="NaN"):
        aj.solve(task, aj.SGD(0.1), [0.0])


@pytest.mark.validation
@pytest.mark.parametrize("alignment", [1, 2])
def test_angd_derivative_at_zero_variance_matches_finite_difference(alignment):
    def compute_error(variance):
        inputs = aj.Spectrum(jnp.stack([2.0, 0.5, variance]), [1, 1, 2], alignment=alignment)
        return aj.solve(
            aj.Committee.from_angle(1.0, noise=0.1, inputs=inputs), aj.ANGD(0.05, 0.1), [20]
        ).eps_g

    expected = compute_one_sided_difference(compute_error, 0.0, 1e-5)
    np.testing.assert_allclose(jax.jacfwd(compute_error)(0.0), expected, rtol=2e-3)


@pytest.mark.validation
def test_jitted_gradient_with_a_function_of_alpha_and_a_flow_that_reads_it():
    """For a linear unit, ε_g′ = −(2η − η²) ε_g."""

    class TimedSGD(aj.SGD):
        def motion(self, averages, eta):
            return averages.motion(eta + 0 * averages.alpha, averages.gradient())

    def compute_error(eta):
        task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear())
        return aj.solve(task, TimedSGD(lambda alpha: eta + 0 * alpha), [1.0]).eps_g[0]

    np.testing.assert_allclose(jax.jit(jax.grad(compute_error))(0.5), -np.exp(-0.75), rtol=1e-5)


@pytest.mark.validation
def test_gradient_in_the_time_of_a_brief_pulse_matches_finite_difference():
    task = aj.Committee([[0.5]], [[0.1]], [[1.0]], activation=aj.Linear(), noise=0.01)

    def compute_error(parameters):
        height, time = parameters
        rule = aj.SGD(lambda alpha: 0.2 + height * jnp.exp(-(((alpha - time) / 0.001) ** 2) / 2))
        return aj.solve(task, rule, [10.0]).eps_g[0]

    later, earlier = (compute_error(jnp.array([50.0, time])) for time in (7.35, 7.25))
    gradient = jax.grad(compute_error)(jnp.array([50.0, 7.3]))
    np.testing.assert_allclose(gradient[1], (later - earlier) / 0.1, rtol=0.01)
