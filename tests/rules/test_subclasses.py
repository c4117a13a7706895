"""A method that a user's subclass overrides is either used, or the call raises an error."""

import numbers
import typing
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

import angd_jax as aj
from tests.user_rules import StudentInputs

TASK = aj.Committee.from_angle(1.0)
ONE_UNIT = ([[0.5]], [[0.1]], [[1]])


def run_simulation(task, rule, **options):
    return aj.simulate(task, rule, [0, 1], n=12, key=0, **options)


@pytest.mark.parametrize(("base", "arguments"), [(aj.SGD, (1.0,)), (aj.ANGD, (1.0, 0.1))])
def test_overridden_step_is_used_and_disables_theory(base, arguments):
    class FrozenRule(base):
        def step(self, state, inputs, targets, eta):
            return aj.Update(0 * state.weights)

    rule = FrozenRule(*arguments)
    np.testing.assert_allclose(run_simulation(TASK, rule).R[0, 1], TASK.R, atol=1e-12)
    with pytest.raises(ValueError, match="reduced.*FrozenRule"):
        run_simulation(TASK, rule, method="reduced")
    with pytest.raises(ValueError, match="FrozenRule overrides `step`"):
        aj.solve(TASK, rule, [1])


@pytest.mark.slow
def test_overridden_learn_has_theory_only_if_equivalent():
    class ScaledSGD(aj.SGD):
        scale: float

        def __init__(self, scale):
            super().__init__(1.0)
            self.scale = scale

        def learn(self, state, block):
            return super().learn(state, block._replace(etas=self.scale * block.etas))

    np.testing.assert_allclose(*(aj.solve(TASK, rule, [1]).eps_g for rule in (ScaledSGD(1), aj.SGD(1))))
    with pytest.raises(ValueError, match="`learn`"):
        aj.solve(TASK, ScaledSGD(0.1), [1])


def test_overridden_prepare_is_used():
    class HalvedNGD(aj.NGD):
        respond = aj.NGD.respond

        def prepare(self, state):
            return eqx.tree_at(lambda s: s.weights, state, state.weights / 2)

    np.testing.assert_allclose(run_simulation(TASK, HalvedNGD(0.1)).Q[0, 0], TASK.Q / 4, atol=1e-12)
    with pytest.raises(ValueError, match="overrides `respond`"):
        aj.solve(TASK, HalvedNGD(0.1), [1])


def test_overridden_amplitude_requires_flow_for_theory():
    class DoubledHebb(aj.Hebb):
        def amplitude(self, u, label):
            return 2 * label

    class DoubledHebbWithFlow(DoubledHebb):
        def flow(self, averages, memory, eta):
            return super().flow(averages, memory, 2 * eta)

    with pytest.raises(ValueError, match="`amplitude`"):
        aj.solve(aj.Perceptron(), DoubledHebb(1.0), [1])
    np.testing.assert_allclose(
        *(aj.solve(aj.Perceptron(), r, [1]).eps_g for r in (DoubledHebbWithFlow(1.0), aj.Hebb(2)))
    )


class DoubledErf(aj.Erf):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_overridden_activation_without_averages_supports_only_train():
    task = aj.Committee(*ONE_UNIT, activation=DoubledErf())
    for call in (lambda: aj.solve(task, aj.SGD(1), [1]), lambda: run_simulation(task, aj.SGD(1))):
        with pytest.raises(ValueError, match="DoubledErf overrides `__call__`"):
            call()
    starts = aj.State([[0.3, 0.2]], activation=DoubledErf()), aj.State([[0.3, 0.2]], head=[2])
    np.testing.assert_allclose(*(aj.train(aj.SGD(1), start, [[1, 2]], [0]).weights for start in starts))


@pytest.mark.slow
def test_overridden_activation_with_averages_has_theory():
    class DoubledErfWithAverages(DoubledErf):
        def product(self, var_u, var_v, cov):
            return 4 * aj.Erf().product(var_u, var_v, cov)

        def four_point(self, cov):
            return 16 * aj.Erf().four_point(cov)

    tasks = (
        aj.Committee(*ONE_UNIT, activation=DoubledErfWithAverages()),
        aj.Committee(*ONE_UNIT, student_head=[2], teacher_head=[2]),
    )
    np.testing.assert_allclose(*(aj.solve(task, aj.SGD(0.2), [5]).eps_g for task in tasks), 1e-6)


def test_nan_from_activation_is_not_reported_as_divergence():
    class NanSlopeReLU(aj.ReLU):
        def __call__(self, x):
            return jnp.where(x > 0, jnp.sqrt(x) ** 2 * jnp.sqrt(x) / jnp.sqrt(x), 0) + 0 * jnp.sqrt(
                jnp.maximum(x, 0)
            )

    class ArccosReLU(aj.ReLU):
        def product(self, var_u, var_v, cov):
            angle = jnp.arccos(cov / jnp.sqrt(var_u * var_v))
            return jnp.sqrt(var_u * var_v) * (jnp.sin(angle) + (np.pi - angle) * jnp.cos(angle)) / (2 * np.pi)

    with pytest.raises(ValueError, match="NanSlopeReLU, or its derivative, is not finite"):
        run_simulation(aj.Committee(*ONE_UNIT, activation=NanSlopeReLU()), aj.SGD(1))
    with pytest.raises(aj.SolveError, match="NaN.*ArccosReLU"):
        aj.solve(aj.Committee(*ONE_UNIT, activation=ArccosReLU()), aj.SGD(1), [1])


def test_overridden_draw_is_used_and_disables_theory():
    class ZeroInputs(aj.Gaussian):
        def draw(self, key, n, dtype):
            return jnp.zeros((1, n), dtype)

    task = aj.Committee.from_angle(1.0, inputs=ZeroInputs(None))
    runs = run_simulation(task, aj.SGD(1))
    assert runs.settings["method"] == "explicit"
    # Zero inputs give zero gradients. Gaussian inputs would change the overlaps.
    np.testing.assert_allclose(runs.Q[0, 1], task.Q, atol=1e-12)
    np.testing.assert_allclose(runs.R[0, 1], task.R, atol=1e-12)
    with pytest.raises(ValueError, match="ZeroInputs"):
        aj.solve(task, aj.SGD(1), [1])


def test_type_aliases_in_field_annotations_are_resolved():
    type Gain = float
    type Maybe[T] = T | None
    type Tree = Unknown | list[Tree]  # noqa: F821

    class AliasedFieldRule(aj.AbstractRule):
        first: Gain | None
        second: Maybe[Gain]
        shaping: Callable[[Gain], Gain]
        other: Tree

        def step(self, state, inputs, targets, eta):
            return aj.Update(jnp.full_like(state.weights, self.shaping(self.first * self.second)))

    rule = AliasedFieldRule(1, lambda alpha: 1 + alpha, 2, jnp.square, 3)
    assert aj.train(rule, [[0]], [[1], [1]], [0, 0]).weights == 2**2 + 4**2
    assert rule.validate().second.dtype == float and type(rule.validate().other) is int


@pytest.mark.parametrize(
    "annotation", [typing.NewType("Gain", float), typing.TypeVar("T", bound=float), typing.SupportsFloat]
)
def test_derived_float_annotations_accept_schedules(annotation):
    class GainRule(aj.AbstractRule):
        gain: annotation

        def step(self, state, inputs, targets, eta):
            return aj.Update(jnp.full_like(state.weights, self.gain))

    assert aj.train(GainRule(1, aj.Schedule([0, 1], [2, 3])), [[0]], [[1], [1]], [0, 0]).weights == 2 + 3


def test_integer_fields_stay_integers():
    type Indices = jax.Array

    class IntegerFieldRule(aj.AbstractRule):
        units: Indices
        repeats: int | None
        gain: float

        def step(self, state, inputs, targets, eta):
            change = sum(self.gain * eta for _ in range(self.repeats))
            return aj.Update(jnp.zeros_like(state.weights).at[self.units].set(change))

    for units, repeats in (([1], 2), (np.array([1]), np.int64(2))):
        rule = IntegerFieldRule(1, units, repeats, 3)
        assert aj.train(rule, [[0], [0]], [[1]], [0]).weights.tolist() == [[0], [6]]
        assert rule.validate().gain.dtype == float and rule.validate().units.dtype == int


@pytest.mark.slow
def test_error_is_measured_on_user_inputs():
    task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear(), inputs=StudentInputs())
    runs = aj.simulate(task, aj.SGD(0.1), [0, 20], n=30, key=0, runs=2)
    squared_distances = runs.Q[..., 0, 0] - 2 * runs.R[..., 0, 0] + 1
    np.testing.assert_allclose(runs.eps_g, 5 / 3 * squared_distances / 2, 0.04)
    with pytest.raises(ValueError, match="error_for needs Gaussian fields"):
        runs.error_for([1])


@pytest.mark.slow
def test_perceptron_error_is_measured_on_user_inputs():
    class HalfZeroInputs(aj.Gaussian):
        def draw(self, key, n, dtype):
            return super().draw(key, n, dtype) * (jnp.arange(n) < n // 2)[None]

    runs = aj.simulate(aj.Perceptron(inputs=HalfZeroInputs()), aj.Hebb(), [5], n=40, key=0, keep_state=True)
    student, teacher = (np.asarray(x)[0, 0, :20] for x in (runs.state.weights, runs.teacher))
    angle = np.arccos(student @ teacher / np.linalg.norm(student) / np.linalg.norm(teacher))
    np.testing.assert_allclose(runs.eps_g[0, 0], angle / np.pi, 0.04)
    np.testing.assert_allclose(runs.task_at(0).R, runs.R[0, 0])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (jnp.float64, 2),
        (np.float32, 2),
        (jaxtyping.PyTree[float], 2),
        ("float | Undefined", 2),
        ("Optional[float]", 2),
        (np.typing.NDArray[np.float64], [1, 2]),
        ("chex.Array", [1.0, 2.0]),
        (jaxtyping.Float[jax.Array, " K"], [1, 2]),
    ],
)
def test_annotated_field_is_converted_to_a_float_array(annotation, value):
    fields = {"__annotations__": {"gain": annotation, "note": "(K,) array"}, "step": lambda *_: None}
    rule = type(aj.AbstractRule)("Annotated", (aj.AbstractRule,), fields)(1.0, value, None).validate()
    assert isinstance(rule.gain, jax.Array) and rule.gain.dtype == float
    assert isinstance(np.float64(1), numbers.Real)


def test_predict_broadcasts_stacked_weights_against_one_head():
    weights = np.arange(12.0).reshape(2, 2, 3) / 10
    state = aj.State(weights[0], activation=aj.Linear(), head=[1, -2])
    state = eqx.tree_at(lambda state: state.weights, state, jnp.asarray(weights))
    np.testing.assert_allclose(state.predict(np.ones(3)), weights.sum(2) @ [1, -2])
