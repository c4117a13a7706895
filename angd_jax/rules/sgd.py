"""Stochastic gradient descent."""

from collections.abc import Iterator
from typing import ClassVar

import jax
from jax import Array
from jaxtyping import Float

from .. import checks
from ..checks import Condition, Numbers, Real
from ..expectations.base import AbstractAverages, Motion
from ..schedules.evaluation import to_array_or_function
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from .field_rule import AbstractFieldRule, Response
from .state import Student


class SGD(AbstractFieldRule):
    """Gradient descent: J_i ← J_i − (η/N) e h_i g′(x_i) ξ − (γ/N) J_i, and h_i ← h_i − (η_h/N) e g(x_i).

    Here e is the student's output minus the label. Each argument may be a schedule.

    Args:
        eta: The learning rate η.
        weight_decay: γ. It acts once per update, whatever the batch.
        head_eta: The learning rate η_h of the student's head.

    Examples:
        >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [0, 10])
        >>> bool(curve.eps_g[1] < curve.eps_g[0] / 10)
        True
    """

    weight_decay: Real
    head_eta: Real

    task_type: ClassVar[type[AbstractTask]] = Committee
    has_smooth_flow = checks.declare_capability("flow", "motion")

    def __init__(self, eta: Numbers, *, weight_decay: Numbers = 0.0, head_eta: Numbers = 0.0) -> None:
        self.eta = eta
        self.weight_decay = to_array_or_function("weight_decay", weight_decay)
        self.head_eta = to_array_or_function("head_eta", head_eta)

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs for non-negative `eta`, `weight_decay` and `head_eta`."""
        yield from super().conditions()
        yield checks.check_range("weight_decay", self.weight_decay, 0)
        yield checks.check_range("head_eta", self.head_eta, 0)

    def respond(
        self, student: Student, fields: Float[Array, "batch K"], targets: Float[Array, " batch"], eta: Array
    ) -> Response:
        """Return N times the update for one batch with `fields` x = Jξ, as coefficients of ξ and of J."""
        gradients = student.network.compute_gradients(fields, targets)
        params_change = jax.tree.map(lambda x: -self.head_eta * x, gradients.params)
        return Response(-eta * gradients.fields, -self.weight_decay, params_change)

    def motion(self, averages: AbstractAverages, eta: Array) -> Motion:
        """Return the update's mean and second moment per unit of α, which give the N → ∞ equations."""
        params_rate = jax.tree.map(
            lambda x: -self.head_eta * averages.inputs.batch * x, averages.head_gradient()
        )
        return averages.motion(eta, averages.gradient())._replace(decay=self.weight_decay, head=params_rate)
