"""The optimiser's step: ANGD's until one would overshoot, then a safeguarded one (docs/optimiser.md)."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from .. import checks
from ..numerics.linalg import matmul
from .estimate import Estimate, compute_clipping_factor
from .likelihoods import LIKELIHOODS
from .parallel import cast_to_varying
from .rebound import (
    GradientStatistics,
    Rebound,
    estimate_penalty_curvature,
    find_penalty_offsets,
    get_min_divisor,
)

# The allowed difference between the outputs' actual and first-order changes, relative to the latter.
_MAX_PLAIN_LINEARISATION_ERROR = 2.0
_MAX_CAUTIOUS_LINEARISATION_ERROR = 0.5
# The allowed difference stops shrinking at this fraction of the step, since at a kink of the model the
# relative error does not decrease with the step's length.
_MIN_TOLERANCE_STEP_FRACTION = 1 / 16
_MAX_BACKTRACKING_STEPS = 60
_GRADIENT_ROUNDING_ULPS = 32
# Classes are separated once the loss's mean curvature in the outputs is below this.
_MIN_UNSATURATED_CURVATURE = 0.01
# In a nonlinear model, a parameter with less than this fraction of the mean power may be in a saturated unit.
_MIN_ACTIVE_FRACTION = 0.01
# A batch excites a parameter only weakly if its power is below this fraction of its peak.
_MAX_WEAK_FRACTION = 0.1


class AdaptiveNaturalGradientState(NamedTuple):
    """The state of `adaptive_natural_gradient`. The field names are stored data."""

    steps: Int[Array, ""]
    """The number of updates so far."""
    cautious: Bool[Array, ""]
    """True once a step would have overshot, which enables the safeguards permanently."""
    estimate: Estimate
    """The inverse Fisher matrix P."""
    rebound: Rebound
    """The last step, and the estimate of the curvature that the Fisher matrix omits."""


@eqx.filter_jit
def propose_step(
    loss: str,
    is_linear: bool,
    state: AdaptiveNaturalGradientState,
    params: Float[Array, " size"],
    gradient: Float[Array, " size"],
    outputs: Float[Array, "terms classes"],
    jacobian: Float[Array, "outputs size"],
    learning_rate: Float[Array, ""],
    fisher_rate: Float[Array, ""],
) -> tuple[Float[Array, " outputs"], AdaptiveNaturalGradientState]:
    """Update the estimate, and choose a step from the model's linearisation.

    The plain step is −learning_rate·P·gradient, with the P from before this batch. Once such a step would
    overshoot, the step uses the updated P instead, and is clipped.

    Args:
        loss: A key of `LIKELIHOODS`.
        is_linear: Whether the outputs are linear in the parameters.
        state: The state before the update.
        params: The flattened parameters.
        gradient: The loss's gradient, including that of any penalty.
        outputs: The batch's outputs, with one row per term of the loss.
        jacobian: The derivative of the flattened `outputs` in `params`.
        learning_rate: The current learning rate.
        fisher_rate: The fraction of the estimate that the batch replaces.

    Returns:
        The step's first-order change in the flattened outputs, and the next state, whose `rebound.step` is
        the step.
    """
    likelihood = LIKELIHOODS[loss](outputs)
    term_count = len(outputs)
    whitened_jacobian = likelihood.whiten_changes(jacobian.reshape(*outputs.shape, -1))
    rows = whitened_jacobian.reshape(jacobian.shape) / term_count**0.5  # F = rowsᵀ·rows
    is_active = _find_active_parameters(term_count * (rows**2).sum(0), (jacobian**2).sum(0), is_linear)
    inverse_diagonal = state.estimate.inverse.diagonal()

    def estimate_penalty_ridge(penalty_gradient: Array, offsets: Array) -> Float[Array, " size"]:
        """Return learning_rate times a penalty's curvature, or zeros if no step overshoots that penalty."""
        curvature = estimate_penalty_curvature(
            params, penalty_gradient, offsets, state.rebound.step, learning_rate * inverse_diagonal
        )
        # The upper limit keeps P from vanishing when an L1 penalty drives all the parameters to zero.
        ridge = jnp.minimum(learning_rate * curvature, state.estimate.scale.max())
        return jnp.where((ridge * inverse_diagonal > 1).any(), ridge, 0)

    # The residuals contribute nothing to a zero column's gradient, so without a penalty this is exactly zero.
    penalty_ridge = estimate_penalty_ridge(gradient, jnp.where((jacobian == 0).all(0), params, 0))
    min_curvature = jnp.maximum(learning_rate * state.rebound.get_tested_curvature(), penalty_ridge)
    estimate, (old_direction, new_direction, total_leverage, residual_gains) = state.estimate.add_batch(
        rows, fisher_rate, state.cautious, min_curvature, gradient, is_active, is_linear
    )

    def evaluate_direction(
        direction: Float[Array, " size"],
    ) -> tuple[Float[Array, "terms classes"], Float[Array, ""]]:
        """Return the outputs' first-order change along `direction`, and directionᵀ·F·direction."""
        change = matmul(jacobian, direction[:, None]).reshape(outputs.shape)
        return change, (likelihood.whiten_changes(change[..., None]) ** 2).sum() / term_count

    def compute_trust_region_ratio(change: Float[Array, "terms classes"]) -> Float[Array, ""]:
        """Return the size of a `change` in the outputs, relative to the largest that a step may make."""
        ratio = likelihood.compute_trust_region_ratio(change)
        # In a linear model only a penalty drives a change that the loss ignores, and P is largest there.
        return jnp.maximum(ratio, likelihood.compute_null_change(change)) if is_linear else ratio

    def compute_error_fraction(
        step: Float[Array, " size"], fisher_norm: Float[Array, ""]
    ) -> Float[Array, ""]:
        """Return the fraction of the batch's error that `step` removes, to first order."""
        quadratic_term = fisher_norm + rebound.curvature * (step**2).sum()
        descent = jnp.abs((gradient * step).sum())
        return quadratic_term / jnp.where(descent > get_min_divisor(descent), descent, jnp.inf)

    plain_step = -learning_rate * old_direction
    plain_change, plain_norm = evaluate_direction(old_direction)
    gradient_norm = (gradient * old_direction).sum()
    max_rank = min(jacobian.shape)
    explained_fraction = _estimate_explained_fraction(
        gradient_norm, plain_norm, total_leverage / max_rank, outputs, estimate.limit
    )
    # With a zero Jacobian that fraction is 0/0, and the residuals explain none of the gradient.
    explained_fraction = jnp.where((plain_change == 0).all(), 0, explained_fraction)
    # A plain step used P before its last update. This undoes that update in gᵀP g, to first order.
    previous_norm = jnp.where(
        state.cautious, gradient_norm, (1 - fisher_rate) * gradient_norm + fisher_rate * plain_norm
    )
    # This estimates the participation ratio (tr P F)² / tr (P F)², which the parameter count bounds.
    noise_dimension = max_rank / jnp.maximum(explained_fraction, max_rank / len(gradient))
    statistics = GradientStatistics(learning_rate * previous_norm, explained_fraction, noise_dimension)
    rebound = state.rebound.update_curvature(params, gradient, statistics, fisher_rate, state.steps)
    # The batch can also leave a combination of parameters unexcited, as for a rare feature that is centred.
    min_divisor = get_min_divisor(gradient)
    residual_bounds = residual_gains * gradient_norm * max_rank / jnp.maximum(total_leverage, min_divisor)
    offsets = find_penalty_offsets(params, state.rebound.step, old_direction, residual_bounds)
    # Alternating targets on a fixed, nearly singular batch would otherwise pass for a penalty.
    is_weak = (rows**2).sum(0) < _MAX_WEAK_FRACTION * state.estimate.scale
    oscillation_ridge = estimate_penalty_ridge(
        old_direction / jnp.maximum(inverse_diagonal, min_divisor), jnp.where(is_weak, offsets, 0)
    )
    # The part that all parameters share is stored, for later batches in which it cannot be measured.
    shared_ridge = jnp.maximum(penalty_ridge.min(), oscillation_ridge.min())
    shared_curvature = shared_ridge / jnp.where(shared_ridge > 0, learning_rate, jnp.inf)
    rebound = rebound._replace(curvature=jnp.maximum(rebound.curvature, shared_curvature))

    # Scale these from `old_direction` to `plain_step`.
    plain_change *= -learning_rate
    plain_norm *= learning_rate**2
    overshoots = compute_error_fraction(plain_step, plain_norm) > 1
    overshoots |= compute_trust_region_ratio(plain_change) > 1
    cautious = state.cautious | overshoots | penalty_ridge.any() | (rebound.curvature > 0)

    # The estimate that includes this batch shortens the step only in the directions that overshoot.
    step = -learning_rate * new_direction
    change, fisher_norm = evaluate_direction(step)
    overshoot_ratio = jnp.maximum(
        compute_error_fraction(step, fisher_norm) / likelihood.max_error_fraction,
        compute_trust_region_ratio(change),
    )
    clipping_factor = compute_clipping_factor(overshoot_ratio, 1)
    step = jnp.where(cautious, clipping_factor * step, plain_step)
    rebound = rebound._replace(step=step, descent=jnp.abs((gradient * step).sum()))
    state = AdaptiveNaturalGradientState(optax.safe_increment(state.steps), cautious, estimate, rebound)
    return jnp.where(cautious, clipping_factor * change, plain_change).ravel(), state


def _find_active_parameters(
    fisher_power: Float[Array, " size"], output_power: Float[Array, " size"], is_linear: bool
) -> Bool[Array, " size"]:
    """Return a mask of the parameters that this batch excites, and that are certainly not saturated.

    Args:
        fisher_power: Each parameter's sum of squared output gradients, weighted by the loss's curvature.
        output_power: The same sum without those weights.
        is_linear: Whether the outputs are linear in the parameters.
    """
    if is_linear:
        return fisher_power > _MIN_UNSATURATED_CURVATURE * output_power
    is_saturated = fisher_power.sum() < _MIN_UNSATURATED_CURVATURE * output_power.sum()
    return (fisher_power > _MIN_ACTIVE_FRACTION * fisher_power.mean()) & ~is_saturated


def _estimate_explained_fraction(
    gradient_norm: Float[Array, ""],
    fisher_norm: Float[Array, ""],
    mean_eigenvalue: Float[Array, ""],
    outputs: Float[Array, "terms classes"],
    limit: Float[Array, ""],
) -> Float[Array, ""]:
    """Estimate the fraction of gᵀP g that the batch's residuals produce, for the gradient g.

    gᵀP F P g / gᵀP g is a weighted mean of the eigenvalues of P F. Residuals excite each direction in
    proportion to its eigenvalue, and so give about `mean_eigenvalue` or more, while a penalty also excites
    the null space. For one output, the result is the squared cosine between g and the Jacobian, in the metric
    P. It is 1 if g is within rounding error of zero.

    Args:
        gradient_norm: gᵀP g.
        fisher_norm: gᵀP F P g.
        mean_eigenvalue: tr(P F), divided by the largest rank that F can have.
        outputs: The batch's outputs, whose size sets the rounding error of g.
        limit: `Estimate.limit`.
    """
    # At a minimum, g is rounding error in all directions, which P amplifies by up to `limit`.
    rounding = _GRADIENT_ROUNDING_ULPS * float(jnp.finfo(outputs.dtype).eps)
    rounding_norm = rounding**2 * limit * (jnp.where(jnp.isfinite(outputs), outputs, 0) ** 2).mean()
    expected = mean_eigenvalue * gradient_norm
    is_resolved = (gradient_norm > rounding_norm) & (expected > get_min_divisor(expected))
    return jnp.where(is_resolved, fisher_norm / jnp.where(is_resolved, expected, 1), 1)


def backtrack_step(
    state: AdaptiveNaturalGradientState,
    compute_outputs_after: Callable[[Array], Array],
    outputs: Float[Array, " outputs"],
    linear_change: Float[Array, " outputs"],
) -> AdaptiveNaturalGradientState:
    """Halve the step until the outputs change about as the model's linearisation predicts.

    Args:
        state: The state from `propose_step`, whose `rebound.step` is the step.
        compute_outputs_after: Returns the outputs after a given step in the parameters.
        outputs: The outputs before the step.
        linear_change: Their first-order change over the full step.

    Returns:
        `state` with the accepted step. It is `cautious` if the step was halved.
    """
    step = state.rebound.step

    def needs_halving(halving_count: Int[Array, ""]) -> Bool[Array, ""]:
        step_fraction = 0.5 ** halving_count.astype(step.dtype)
        new_outputs = compute_outputs_after(step_fraction * step)
        cautious = state.cautious | (halving_count > 0)
        is_rejected = _exceeds_linearisation_tolerance(
            outputs, new_outputs, linear_change, step_fraction, cautious
        )
        return is_rejected & (halving_count < _MAX_BACKTRACKING_STEPS)

    halving_count = cast_to_varying(jnp.zeros((), jnp.int32), step)
    if checks.is_traced((halving_count, step)):
        halving_count = lax.while_loop(needs_halving, lambda count: count + 1, halving_count)
    else:  # Outside jit, `lax.while_loop` would be compiled again for each batch.
        while needs_halving(halving_count):
            halving_count += 1
    step_fraction = 0.5 ** halving_count.astype(step.dtype)
    rebound = state.rebound._replace(step=step_fraction * step, descent=step_fraction * state.rebound.descent)
    return state._replace(cautious=state.cautious | (halving_count > 0), rebound=rebound)


@jax.jit
def _exceeds_linearisation_tolerance(
    outputs: Float[Array, " outputs"],
    new_outputs: Float[Array, " outputs"],
    linear_change: Float[Array, " outputs"],
    step_fraction: Float[Array, ""],
    cautious: Bool[Array, ""],
) -> Bool[Array, ""]:
    """Return True if `new_outputs` is too far from `outputs` + `step_fraction`·`linear_change`, or is NaN."""
    rounding = 4 * float(jnp.finfo(outputs.dtype).eps)
    is_finite = jnp.isfinite(outputs)  # A logit of −∞ excludes its class.
    start = jnp.where(is_finite, outputs, 0).astype(linear_change.dtype)
    end = jnp.where(is_finite, new_outputs, 0).astype(linear_change.dtype)
    max_error = jnp.where(cautious, _MAX_CAUTIOUS_LINEARISATION_ERROR, _MAX_PLAIN_LINEARISATION_ERROR)
    tolerance = max_error * jnp.maximum(step_fraction, _MIN_TOLERANCE_STEP_FRACTION) * linear_change
    squared_error = ((end - start - step_fraction * linear_change) ** 2).sum()
    squared_tolerance = (tolerance**2 + (rounding * start) ** 2).sum() + get_min_divisor(linear_change)
    return ~(squared_error <= squared_tolerance)
