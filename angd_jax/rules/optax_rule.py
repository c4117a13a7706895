"""An adapter that makes any Optax optimiser a learning rule."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import optax
from jax import Array
from jaxtyping import Float

from .. import checks
from ..checks import Condition, Numbers
from ..numerics.linalg import matmul
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from .base import AbstractRule
from .state import State, Update
from .traits import StepTraits


class OptaxRule(AbstractRule):
    """A rule that updates the student's weights J with an Optax transformation.

        J ← J + (η/N) u

    Here u is the transformation's update for the gradient of ½e², summed over the batch, and e is the output
    error. `OptaxRule(optax.sgd(1.0), eta)` therefore equals `SGD(eta)`. The rule has no N → ∞ theory: use it
    with `simulate` or `train`.

    Args:
        transformation: The optimiser, such as `optax.adam(1.0)`. Each new transformation object is compiled
            again, so create it once and vary `eta`.
        eta: The learning rate η: a number, a `Schedule` or a function of α.

    Examples:
        >>> rule = aj.OptaxRule(optax.adam(1.0), eta=0.1)
        >>> curve = aj.simulate(aj.Committee.from_angle(1.0), rule, [0, 5], n=50, key=0, runs=1)
        >>> bool(curve.eps_g[0, -1] < curve.eps_g[0, 0])
        True
    """

    transformation: optax.GradientTransformation

    task_type: ClassVar[type[AbstractTask]] = Committee

    def __init__(self, transformation: optax.GradientTransformation, eta: Numbers = 1.0) -> None:
        self.transformation = transformation
        self.eta = eta

    def conditions(self) -> Iterator[Condition]:
        """Require an Optax `transformation`, and yield a (truth value, message) pair for `eta` ≥ 0."""
        checks.require_type(
            "transformation", self.transformation, optax.GradientTransformation, "optax.adam(1.0)"
        )
        yield from super().conditions()

    def prepare(self, state: State) -> State:
        """Initialise the Optax state in `state.memory`, unless that already has the right structure."""
        initial_memory = self.transformation.init(state.weights)
        if jax.tree.structure(state.memory) == jax.tree.structure(initial_memory):
            return state
        return state.replace_memory(jax.tree.map(jax.numpy.asarray, initial_memory))

    def step(
        self, state: State, inputs: Float[Array, "batch N"], targets: Float[Array, " batch"], eta: Array
    ) -> Update:
        """Return the change (η/N) u of the weights for one batch, with the next Optax state."""

        def compute_loss(weights: Array) -> Array:
            return ((state.network.compute_output(matmul(inputs, weights.T)) - targets) ** 2).sum() / 2

        errors, slopes = state.network.backpropagate(matmul(inputs, state.weights.T), targets)
        gradient = matmul((errors * slopes).T, inputs)
        # Line searches and the Polyak step size require these arguments.
        extra_arguments = {"value": (errors**2).sum() / 2, "grad": gradient, "value_fn": compute_loss}
        transformation = optax.with_extra_args_support(self.transformation)
        update: Any
        update, memory = transformation.update(gradient, state.memory, state.weights, **extra_arguments)
        return Update(eta / inputs.shape[1] * update, memory=memory)

    def step_traits(self, k: int, n: int, batch: int) -> StepTraits:
        """Return the default traits, with the Optax state estimated at eight numbers per weight."""
        return super().step_traits(k, n, batch)._replace(memory=8 * k * n)
