"""Rules and inputs as a user would write them. Stored checkpoints were made with these."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import angd_jax as aj


def create_optax_rule(change_step, factor):
    return aj.OptaxRule(optax.sgd(optax.piecewise_constant_schedule(1.0, {change_step: factor})))


def create_clocked_rule(clock, change_step):
    """SGD that halves its rate at `change_step`, by `state.steps` or by a float in its memory."""

    class ClockedSGD(aj.SGD):
        def prepare(self, state):
            start = jnp.zeros((), state.weights.dtype)
            return eqx.tree_at(lambda s: s.memory, state, start, is_leaf=lambda x: x is None)

        def step(self, state, inputs, targets, eta):
            time = state.steps if clock == "steps" else 10 * state.memory
            update = super().step(state, inputs, targets, jnp.where(time < change_step - 0.5, eta, eta / 2))
            return update._replace(memory=state.memory + 0.1)

    return ClockedSGD(1.0)


class ClippedSGD(aj.SGD):
    def respond(self, student, fields, targets, eta):
        return super().respond(student, fields, jnp.clip(targets, -1, 1), eta)


class StudentInputs(aj.Gaussian):
    """Each component has Student's distribution with 5 degrees of freedom, and so the variance 5/3."""

    def draw(self, key, n, dtype):
        return jax.random.t(key, 5.0, (1, n), dtype)
