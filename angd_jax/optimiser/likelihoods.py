"""The losses whose Fisher matrices the optimiser can estimate. None of those depends on the targets."""

import abc
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..numerics.linalg import library_matmul

# No example's log-probability may rise beyond this, to first order.
_MAX_LOG_PROBABILITY = 4.0


class AbstractLikelihood(abc.ABC):
    """The distribution of a batch's targets given its `outputs`, which have one row per term of the loss."""

    max_error_fraction = 1.0
    """The largest fraction of the batch's error that a cautious step may remove, to first order."""

    def __init__(self, outputs: Float[Array, "terms classes"]) -> None:
        self.outputs = outputs

    @staticmethod
    def count_classes(shapes: list[tuple[int, ...]]) -> int:
        """Return the number of outputs in one term of the loss, given the `shapes` of the outputs' leaves."""
        return 1

    @abc.abstractmethod
    def whiten_changes(
        self, changes: Float[Array, "terms classes directions"]
    ) -> Float[Array, "terms classes directions"]:
        """Return S·`changes` for each term, where SᵀS is the term's Hessian in its outputs."""

    @abc.abstractmethod
    def compute_trust_region_ratio(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        """Return the size of a `change` in the outputs, relative to the range where that Hessian is valid."""

    def compute_null_change(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        """Return the root mean square of the part of a `change` in the outputs that the loss ignores."""
        return jnp.zeros((), change.dtype)


class SquaredErrorLikelihood(AbstractLikelihood):
    """Gaussian targets, for the loss ½e². The Hessian is 1 everywhere, so the trust region is unbounded."""

    # Without a trust region, the steps of several layers' separate estimates could add up and diverge.
    max_error_fraction = 0.5

    def whiten_changes(
        self, changes: Float[Array, "terms classes directions"]
    ) -> Float[Array, "terms classes directions"]:
        return changes

    def compute_trust_region_ratio(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        return jnp.zeros((), change.dtype)


class SoftmaxLikelihood(AbstractLikelihood):
    """Categorical targets with the probabilities p = softmax(outputs). The Hessian is diag(p) − p pᵀ."""

    @staticmethod
    def count_classes(shapes: list[tuple[int, ...]]) -> int:
        class_counts = {math.prod(shape[-1:]) for shape in shapes}
        if len(class_counts) > 1 or 1 in class_counts:
            raise ValueError(
                "with loss='softmax', output_fn must return logits with two or more classes on the last "
                f"axis, but it returned the shape {' and '.join(map(str, shapes))}. "
                "One logit needs loss='sigmoid'."
            )
        return class_counts.pop()

    def whiten_changes(
        self, changes: Float[Array, "terms classes directions"]
    ) -> Float[Array, "terms classes directions"]:
        root_probabilities = jnp.exp(jax.nn.log_softmax(self.outputs) / 2)
        return root_probabilities[..., None] * self._compute_log_probability_changes(changes)

    def compute_trust_region_ratio(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        return _compute_log_probability_ratio(
            jax.nn.log_softmax(self.outputs), self._compute_log_probability_changes(change[..., None])[..., 0]
        )

    def compute_null_change(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        """Return the root mean square of the shift that each example's logits have in common."""
        return jnp.sqrt((change.mean(1) ** 2).mean() + 1e-12)

    def _compute_log_probability_changes(
        self, changes: Float[Array, "terms classes directions"]
    ) -> Float[Array, "terms classes directions"]:
        """Return the first-order changes in log p that these `changes` in the logits cause."""
        # As a sum over a broadcast, this product would be a hundred times slower on a CPU.
        return changes - library_matmul(jax.nn.softmax(self.outputs)[:, None], changes)


class SigmoidLikelihood(AbstractLikelihood):
    """Binary targets with the probability p = sigmoid(output). The Hessian is p (1 − p)."""

    def whiten_changes(
        self, changes: Float[Array, "terms classes directions"]
    ) -> Float[Array, "terms classes directions"]:
        log_hessian = jax.nn.log_sigmoid(self.outputs) + jax.nn.log_sigmoid(-self.outputs)
        return jnp.exp(log_hessian / 2)[..., None] * changes

    def compute_trust_region_ratio(self, change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        # The less probable class has the larger change in its log-probability.
        signs = jnp.where(self.outputs < 0, -1, 1)
        margins = signs * self.outputs
        return _compute_log_probability_ratio(
            jax.nn.log_sigmoid(-margins), -signs * jax.nn.sigmoid(margins) * change
        )


def _compute_log_probability_ratio(
    log_probabilities: Float[Array, "terms classes"], changes: Float[Array, "terms classes"]
) -> Float[Array, ""]:
    """Return the size of the `changes` in `log_probabilities`, relative to the size that is allowed.

    In the root mean square over the terms, log p may change by 1 + |log p|/2. The second part lets a
    misclassified example recover quickly. Also, no log p may exceed `_MAX_LOG_PROBABILITY`.
    """
    log_probabilities = jnp.maximum(log_probabilities, -1e15)
    squared_ratios = (changes / (1 - log_probabilities / 2)) ** 2
    # The mean alone would let one example with a rare feature oscillate between classes, and diverge.
    overshoot_ratio = (changes / (_MAX_LOG_PROBABILITY - log_probabilities)).max()
    return jnp.maximum(jnp.sqrt(squared_ratios.max(1).mean() + 1e-12), overshoot_ratio)


LIKELIHOODS: dict[str, type[AbstractLikelihood]] = {
    "squared": SquaredErrorLikelihood,
    "softmax": SoftmaxLikelihood,
    "sigmoid": SigmoidLikelihood,
}
