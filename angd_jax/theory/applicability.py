"""Refusal of tasks and rules that their inherited theory does not describe."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from .. import checks
from ..checks import capabilities
from ..models.activations.base import check_activation
from ..rules.base import AbstractRule, Block
from ..rules.state import State
from ..schedules import evaluation
from ..tasks.base import AbstractTask

_THEORY_METHODS = ("flow", "motion", "moments")
_UPDATE_METHODS = ("step", "respond", "amplitude", "prepare", "learn")


def require_theory(task: AbstractTask, rule: AbstractRule) -> None:
    """Raise a ValueError, which names the cause, unless `rule` has valid N → ∞ equations on `task`."""
    rule_name = type(rule).__name__
    if not task.inputs.is_white:
        inputs = "a Spectrum or a covariance"
        if not task.supports_bands:
            raise ValueError(
                f"there is no N → ∞ theory for a {type(task).__name__} with {inputs}; use simulate"
            )
        if not rule.has_flow_on_bands:
            raise ValueError(
                f"{rule_name}.flow is for white inputs. For {inputs}, define `motion` in its place, "
                "or use simulate"
            )
    if not task.inputs.has_gaussian_fields:
        name = type(task.inputs).__name__
        raise ValueError(
            f"there is no N → ∞ theory for the inputs {name}, which override `draw`; use simulate"
        )
    check_activation(task.activation, "product", "four_point")
    check_activation(task.teacher.activation, "product", is_teacher=True)

    theory_class = capabilities.find_defining_class(type(rule), *_THEORY_METHODS)
    overridden = capabilities.list_overridden_methods(type(rule), theory_class, *_UPDATE_METHODS)
    if overridden == ["learn"]:  # That is allowed as a faster way to the same result.
        is_equivalent = checks.to_numpy_if_concrete(has_equivalent_learn(task, rule, theory_class))
        if checks.is_traced(is_equivalent) or is_equivalent:
            return
    if overridden:
        raise ValueError(
            f"the rule {rule_name} overrides `{overridden[0]}`, so {theory_class.__name__}'s theory "
            f"does not describe it; use simulate, or give it a `flow` (if the old one still holds, write "
            f"`flow = {theory_class.__name__}.flow` in the class)"
        )


@eqx.filter_jit
def has_equivalent_learn(task: AbstractTask, rule: AbstractRule, base: Any) -> Bool[Array, ""]:
    """Return True if the rule's `learn` and that of the class `base` agree on a block of eight updates.

    `learn` applies a block of updates to a finite student. The test compares the resulting weights and
    `params`, on fixed random examples at N = 32.
    """
    rule = evaluation.evaluate_schedules(rule, 0.0)
    rng = np.random.default_rng(0)
    n = 32
    shape = 8, task.inputs.batch
    state = rule.prepare(
        State(rng.normal(size=(task.unit_counts[0], n)) / n**0.5).replace_model(task.student)
    )
    inputs = jnp.asarray(rng.normal(size=(*shape, n)))
    targets = jnp.asarray(rng.normal(size=shape))
    block = Block(inputs, targets, jnp.full(len(inputs), 0.1), jnp.ones(len(inputs), bool))
    states = (state.preview_update(cls.learn(rule, state, block)[0]) for cls in (type(rule), base))
    leaves = (jax.tree.leaves((x.weights, x.network.params)) for x in states)
    return jnp.stack([jnp.allclose(x, y, 1e-7) for x, y in zip(*leaves, strict=True)]).all()
