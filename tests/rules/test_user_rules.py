"""Optax's optimisers as rules, rules that draw random numbers or read the time, and `verify`."""

import jax
import numpy as np
import optax
import pytest

import angd_jax as aj
from tests.oracles import numpy_rules
from tests.support import assert_mean

TASK = aj.Committee([[0.5, 0.1], [0.1, 0.9]], [[0.3, 0], [-0.1, 0.2]], [[1, 0.3], [0.3, 0.7]])
OPTIONS = {"alphas": [1, 4], "n": 20, "key": 0, "runs": 2}


@pytest.mark.slow
def test_optax_sgd_matches_sgd():
    rules = aj.OptaxRule(optax.sgd(1.0), 0.7), aj.SGD(0.7)
    np.testing.assert_allclose(
        *(aj.simulate(TASK, x, method="explicit", **OPTIONS).R for x in rules), atol=1e-12
    )


def test_optax_adam_matches_numpy_loop():
    J, inputs, targets = numpy_rules.draw_examples(0, 2, 20, 300)
    g, slope = numpy_rules.ACTIVATIONS["Erf"]
    rule = aj.OptaxRule(optax.adam(1.0), 0.3)
    state = aj.train(rule, aj.train(rule, J, inputs[:150], targets[:150]), inputs[150:], targets[150:])
    first_moment = second_moment = 0
    for t, (xi, target) in enumerate(zip(inputs, targets, strict=True), 1):
        gradient = np.outer((g(J @ xi).sum() - target) * slope(J @ xi), xi)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        J = J - 0.3 / 20 * first_moment / (1 - 0.9**t) / (np.sqrt(second_moment / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(state.weights, J, atol=1e-9)


@pytest.mark.slow
def test_checkpoint_identifies_optax_transformation_and_stores_its_keys(tmp_path):
    def run_simulation(decay):
        rule = aj.OptaxRule(
            optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(1)), optax.adam(1.0, decay)), 0.1
        )
        return aj.simulate(TASK, rule, checkpoint=tmp_path / "run", keep_state=True, **OPTIONS)

    first = run_simulation(0.9)
    second = run_simulation(0.9)
    np.testing.assert_array_equal(first.R, second.R)
    assert (first.state.memory[0].rng_key == second.state.memory[0].rng_key).all()
    with pytest.raises(ValueError, match="code"):
        run_simulation(0.8)


@pytest.mark.slow
def test_optax_rule_supports_sweep_and_tune_but_not_solve():
    rule = aj.OptaxRule(optax.sgd(1.0, momentum=0.9))
    options = {"n": 40, "key": 0, "runs": 8}
    swept = aj.sweep(TASK, rule, [30], over={"eta": [0.01, 0.03, 0.1, 0.3]}, **options).eps_g.median("run")
    assert aj.tune(TASK, rule, 30, over={"eta": (0.01, 0.3)}, **options).eps_g < 1.5 * swept.min().item()
    with pytest.raises(NotImplementedError, match="OptaxRule has no"):
        aj.solve(TASK, rule, [1])


class SubsampledSGD(aj.AbstractFieldRule):
    """SGD that takes each example with the probability `p`."""

    p: float

    def respond(self, student, fields, targets, eta):
        errors, slopes = student.network.backpropagate(fields, targets)
        return aj.Response(-eta * jax.random.bernoulli(student.key, self.p) * errors * slopes)

    def motion(self, averages, eta):
        motion = averages.motion(eta, averages.gradient())
        return motion._replace(drift=self.p * motion.drift, diffusion=self.p * motion.diffusion)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reduced", "explicit"])
def test_user_rule_receives_new_keys_and_scheduled_field(method):
    rule = SubsampledSGD(eta=1.5, p=aj.Schedule([0, 2], [0.2, 0.8], interpolation="step"))
    runs = aj.simulate(TASK, rule, [1, 4], n=300, key=0, runs=32, method=method)
    assert_mean(runs.R, aj.solve(TASK, rule, [1, 4]).R, bias=0.01)
    np.testing.assert_allclose(
        aj.simulate(TASK, rule, [0.37, 4], n=300, key=0, runs=32, method=method).R[:, 1],
        runs.R[:, 1],
        atol=1e-12,
    )


@pytest.mark.slow
def test_time_dependent_flow_is_not_terminated_early():
    class LateDecaySGD(aj.SGD):
        def motion(self, averages, eta):
            return super().motion(averages, eta)._replace(decay=0.1 * jax.nn.sigmoid(averages.alpha - 1900))

    rules = LateDecaySGD(1.0), aj.SGD(1.0, weight_decay=0.1)
    np.testing.assert_allclose(
        *(aj.solve(aj.Committee([[1]], [[0]], [[1]]), x, [2000]).eps_g for x in rules), 1e-6
    )


@pytest.mark.validation
def test_verify_accepts_correct_code_and_reports_inconsistencies():
    class InconsistentSGD(SubsampledSGD):
        def motion(self, averages, eta):
            return averages.motion(self.p * eta, averages.gradient())

        def learn(self, state, block):
            return aj.AbstractRule.learn(self, state, block._replace(etas=2 * block.etas))

    class WrongFourPointErf(aj.Erf):
        def four_point(self, cov):
            return 1.1 * super().four_point(cov)

    assert set(aj.verify(TASK, SubsampledSGD(eta=1.5, p=0.5)).findings.values()) == {"passed"}
    assert aj.verify(TASK, aj.ANGD(0.2, 0.2)) and aj.verify(aj.Perceptron(), aj.AdaTron())
    verification = aj.verify(TASK, InconsistentSGD(eta=1.5, p=0.5))
    assert (
        not verification
        and "FAILED" in verification.findings["theory against runs"]
        and "FAILED" in verification.findings["learn against step"]
    )
    assert "FAILED: ⟨δδ⟩" in repr(
        aj.verify(aj.Committee.from_angle(1.0, activation=WrongFourPointErf()), aj.SGD(1.0))
    )
