"""Detection of curvature that the Fisher matrix omits, such as a penalty's (docs/optimiser.md).

Steps that are too long for such curvature make the gradient reverse at every step. Noise reverses it too, and
alternating targets do so at every step. So a reversal counts only with a property that noise lacks: it grows,
it is collinear with the last step, an L2 or L1 penalty on the parameters predicts it, or residuals cannot
explain its gradient. The resulting estimate is then tested: the first step that it shortens must end the
reversals.

Directions that a batch does not excite need no such test, since their gradient is the penalty's alone.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

# The evidence at which the curvature is measured. Growth alone must exceed a factor of exp(6), about 400.
_EVIDENCE_THRESHOLD = 6.0
# A step is reversed if the slope at its end is opposite to that at its start, and at least this ratio of it.
_MIN_REVERSAL_RATIO = 0.5
# Explained fractions of the gradient: where evidence of a penalty starts, and where a penalty is certain.
_SUSPECT_FRACTION = 0.1
_CERTAIN_FRACTION = 0.004
# Collinearity counts from this growth per step, as targets that alternate on a fixed batch also give it.
_MIN_COLLINEAR_RATIO = 1.3
# The limit on 1 − cos², and the log-probability beyond which noise is an unlikely cause of collinearity.
_MIN_SQUARED_SINE = 1e-3
_CHANCE_LOG_PROBABILITY = -4.0
# The relative difference from weight decay's gradient at which evidence starts, and the weight of its log.
_MAX_DECAY_MISMATCH = 0.7
_DECAY_EVIDENCE_WEIGHT = 3.0
# A reversal is attributed to an L1 penalty if its ratio is within this tolerance of the predicted one.
_L1_RATIO_TOLERANCE = 0.25
_MIN_L1_STEP_FRACTION = 0.05  # Of the parameters' L1 norm.
# While the estimate accounts for this fraction of a step's descent, fewer growing reversals renew it.
_MIN_ACTIVE_FRACTION = 0.1
_RENEWAL_REVERSAL_COUNT = 4
# The estimate's decay rate, in units of fisher_rate, unless a step has shown that it is too large.
_SLOW_DECAY = 1 / 32
# The step that tests an estimate confirms it if its ratio is below this.
_MAX_CONFIRMING_RATIO = 0.1
# Noise can refute a true estimate. This much evidence remains, so continued growth soon restores it.
_EVIDENCE_AFTER_REFUTATION = 4.5


class GradientStatistics(NamedTuple):
    """Properties of the loss's gradient g in the metric P, the optimiser's inverse Fisher estimate."""

    descent: Float[Array, ""]
    """learning_rate·gᵀP g, for the P of the last step."""
    explained_fraction: Float[Array, ""]
    """How much of gᵀP g the batch's residuals can have produced."""
    noise_dimension: Float[Array, ""]
    """The effective number of directions over which residuals spread g."""


class Rebound(NamedTuple):
    """The state of a detector for curvature that the Fisher matrix omits, such as that of a penalty.

    Such curvature makes steps overshoot, so that the slope along each step reverses. Evidence is a heuristic
    score that reversals are an instability and not noise, and `balance` accumulates it. `curvature` is an
    isotropic estimate, which is untested until a step that it shortens ends the reversals. P is the inverse
    Fisher estimate. The field names are stored data.
    """

    step: Float[Array, " size"]
    """The last change in the parameters."""
    descent: Float[Array, ""]
    """−gradient·step, for the gradient at the start of `step`."""
    balance: Float[Array, ""]
    """The cumulative evidence of an instability. At `_EVIDENCE_THRESHOLD`, `curvature` is still untested."""
    curvature: Float[Array, ""]
    """The estimate of the omitted curvature, or zero if none has been detected."""

    @classmethod
    def create_initial(cls, size: int, dtype: Any) -> Self:
        """Return the state before the first step, for `size` parameters."""
        return cls(jnp.zeros(size, dtype), *(jnp.zeros((), dtype) for _ in range(3)))

    def get_tested_curvature(self) -> Float[Array, "*batch"]:
        """Return `curvature`, or zero while it is still untested."""
        return jnp.where(self.balance < _EVIDENCE_THRESHOLD, self.curvature, 0)

    def update_curvature(
        self,
        params: Float[Array, " size"],
        gradient: Float[Array, " size"],
        statistics: GradientStatistics,
        fisher_rate: Float[Array, ""],
        step_count: Int[Array, ""],
    ) -> Self:
        """Return the state with `balance` and `curvature` updated from the result of `step`.

        Each reversal adds evidence to `balance`. At `_EVIDENCE_THRESHOLD`, `curvature` rises to the secant
        curvature along `step`, and the next call confirms or refutes it. Otherwise `curvature` decays.

        Args:
            params: The parameters at the end of `step`.
            gradient: The gradient there.
            statistics: The properties of `gradient` in the metric P.
            fisher_rate: The optimiser's rate, which sets how fast `curvature` decays.
            step_count: The number of updates so far.
        """
        min_divisor = get_min_divisor(gradient)
        squared_length = (self.step**2).sum()
        has_step = (self.descent > min_divisor) & (squared_length > min_divisor)
        # On a quadratic loss, `ratio` is an oscillation's growth per step, and `secant` is the curvature.
        ratio = (gradient * self.step).sum() / jnp.where(has_step, self.descent, jnp.inf)
        secant = (1 + ratio) * self.descent / jnp.where(has_step, squared_length, jnp.inf)

        is_active = self.curvature * squared_length > _MIN_ACTIVE_FRACTION * self.descent
        squared_cosine = ratio**2 * self.descent / jnp.maximum(statistics.descent, min_divisor)
        evidence = _compute_evidence(*lax.stop_gradient((ratio, squared_cosine, statistics)), is_active)
        decay_descent = secant * ((self.step - params) * self.step).sum()
        decay_fraction = decay_descent / jnp.where(has_step, self.descent, jnp.inf)
        evidence += _compute_decay_evidence(*lax.stop_gradient((ratio, decay_fraction)), step_count)
        is_l1, l1_evidence = self._compute_l1_evidence(params, ratio, step_count)
        evidence = jnp.where(is_l1, jnp.maximum(evidence, l1_evidence), evidence)
        # Shorter steps never end that oscillation, so damping it without limit would stop all learning.
        is_negligible = is_l1 & (jnp.abs(self.step).sum() < _MIN_L1_STEP_FRACTION * jnp.abs(params).sum())
        evidence = jnp.where(is_negligible, -_EVIDENCE_THRESHOLD, evidence)

        is_untested = self.balance >= _EVIDENCE_THRESHOLD
        is_reversed = is_untested & (ratio > _MAX_CONFIRMING_RATIO)
        is_refuted = is_reversed & ~is_l1 & (statistics.explained_fraction > _CERTAIN_FRACTION)
        balance = jnp.clip(jnp.where(is_untested, 0, self.balance + evidence), 0, _EVIDENCE_THRESHOLD)
        # A step that has crossed zero again decides nothing, so a shorter one repeats the test.
        balance = jnp.where(is_reversed & is_l1, _EVIDENCE_THRESHOLD, balance)
        balance = jnp.where(is_refuted, _EVIDENCE_AFTER_REFUTATION, balance)

        decay = jnp.where(secant < self.curvature, fisher_rate, _SLOW_DECAY * fisher_rate)
        curvature = jnp.where(is_refuted, 0, self.curvature * (1 - decay))
        curvature = jnp.maximum(curvature, jnp.where(balance >= _EVIDENCE_THRESHOLD, secant, 0))
        return self._replace(balance=balance, curvature=curvature)

    def _compute_l1_evidence(
        self, params: Float[Array, " size"], ratio: Float[Array, ""], step_count: Int[Array, ""]
    ) -> tuple[Bool[Array, ""], Float[Array, ""]]:
        """Return whether an L1 penalty explains the reversal of `step`, and the evidence if it does.

        An L1 penalty makes the parameters oscillate about zero without growth, so the signs that `step`
        flipped predict `ratio`: the slope at the end of `step`, divided by minus the slope at its start.
        """
        descent = -(jnp.sign(params - self.step) * self.step).sum()
        ascent = (jnp.sign(params) * self.step).sum()
        is_l1 = (ratio > 0) & (jnp.abs(ascent - ratio * descent) < _L1_RATIO_TOLERANCE * descent)
        # Alternating targets can also flip all the signs. That case is tested less and less often.
        is_ambiguous = (ascent > 0.9 * descent) & (self.curvature == 0)
        ambiguous_evidence = jnp.minimum(0.5, 10 / (step_count.astype(ratio.dtype) + 1))
        return is_l1, jnp.where(is_ambiguous, ambiguous_evidence, 1)


def find_penalty_offsets(
    params: Float[Array, " size"],
    last_step: Float[Array, " size"],
    direction: Float[Array, " size"],
    residual_bounds: Float[Array, " size"],
) -> Float[Array, " size"]:
    """Return `last_step`/2 where that step was large and only a penalty now moves the parameter, or else 0.

    If the penalty reverses that step, this estimates the parameter's offset from the penalty's minimum.
    `direction` is the preconditioned gradient. `residual_bounds` estimates the largest square of each of its
    entries that the batch's residuals could produce.
    """
    is_large = jnp.abs(last_step) > _MIN_L1_STEP_FRACTION * jnp.abs(params).mean()
    return jnp.where(is_large & (residual_bounds < _SUSPECT_FRACTION * direction**2), last_step / 2, 0)


def estimate_penalty_curvature(
    params: Float[Array, " size"],
    gradient: Float[Array, " size"],
    offsets: Float[Array, " size"],
    last_step: Float[Array, " size"],
    step_sizes: Float[Array, " size"],
) -> Float[Array, " size"]:
    """Return each parameter's penalty curvature, measured where `offsets` has the sign of `gradient`.

    `offsets` are the parameters' displacements from the penalty's minimum, or zero where `gradient` is not
    the penalty's alone. gradient/offsets is the curvature at which a Newton step ends at that minimum: λ for
    L2, and λ/|offsets| for L1. Its least-squares fit is a lower bound for every parameter, because the others
    can have null directions too, such as a common shift of all the logits.
    `step_sizes` is the diagonal of learning_rate·P.
    """
    is_measured = gradient * offsets > 0
    min_divisor = get_min_divisor(gradient)
    slope = jnp.where(is_measured, jnp.abs(gradient), 0)
    # λ/|offsets| is unbounded near zero, where it would prevent a parameter from ever growing again. So a
    # negligible step is not limited, and any other is limited by at most the L1 secant over `last_step`.
    negligible_step = _MIN_L1_STEP_FRACTION * jnp.abs(params).mean()
    min_distance = jnp.where(step_sizes * slope > negligible_step, jnp.abs(last_step) / 2, negligible_step)
    distance = jnp.maximum(jnp.abs(offsets), jnp.minimum(min_distance, negligible_step) + min_divisor)
    squared_distance = jnp.where(is_measured, distance**2, 0).sum()
    return jnp.maximum(slope / distance, (slope * distance).sum() / (squared_distance + min_divisor))


def _compute_evidence(
    ratio: Float[Array, ""],
    squared_cosine: Float[Array, ""],
    statistics: GradientStatistics,
    is_active: Bool[Array, ""],
) -> Float[Array, ""]:
    """Return a score for whether the last step overshot through an instability, and not through noise.

    It is added to `Rebound.balance`, and rises if the reversal of the slope grows, is collinear, or cannot
    come from the residuals. A `ratio` that is not positive resets the balance. P is the inverse Fisher
    estimate.

    Args:
        ratio: The slope at the end of the last step, divided by minus the slope at its start.
        squared_cosine: Of the angle between the gradients at the step's two ends, in the metric P.
        statistics: The properties of the current gradient.
        is_active: Whether the current estimate of the curvature shortened the step significantly.
    """
    growth = jnp.log(jnp.maximum(ratio, get_min_divisor(ratio)))
    # This is concave, so fluctuations of the gradient's size have a negative sum, and no outlier is decisive.
    evidence = jnp.where(growth > 0, jnp.log1p(jnp.abs(growth)), 2 * growth)
    weight = _EVIDENCE_THRESHOLD / _RENEWAL_REVERSAL_COUNT
    renewal = jnp.where(growth > 0, jnp.maximum(evidence, weight), evidence - 2 * weight)
    evidence = jnp.where(is_active, renewal, evidence)

    # Two reversals suffice if the penalty is certain.
    fraction = jnp.clip(statistics.explained_fraction, _CERTAIN_FRACTION, _SUSPECT_FRACTION)
    is_unexplained = (ratio > _MIN_REVERSAL_RATIO) & (fraction < _SUSPECT_FRACTION)
    evidence = jnp.where(
        is_unexplained, jnp.maximum(evidence, 0) + jnp.log(_SUSPECT_FRACTION / fraction), evidence
    )

    # Isotropic noise in d dimensions lies within an angle θ of a line with probability about sin(θ)^(d − 1).
    log_sine = jnp.log(jnp.maximum(1 - squared_cosine, _MIN_SQUARED_SINE)) / 2
    log_probability = jnp.maximum(statistics.noise_dimension - 1, 0) * log_sine
    collinearity = jnp.maximum(_CHANCE_LOG_PROBABILITY - log_probability, 0) / 2
    # An active estimate changes the steps' directions, so collinearity alone must not raise it further.
    is_relevant = (ratio > _MIN_COLLINEAR_RATIO) & (~is_active | (fraction < _SUSPECT_FRACTION))
    return evidence + jnp.where(is_relevant, collinearity, 0)


def _compute_decay_evidence(
    ratio: Float[Array, ""], decay_fraction: Float[Array, ""], step_count: Int[Array, ""]
) -> Float[Array, ""]:
    """Return a score, added to `Rebound.balance`, for whether weight decay made the last step overshoot.

    Args:
        ratio: The slope at the end of the last step, divided by minus the slope at its start.
        decay_fraction: The fraction of the step's descent that weight decay would give, if its rate were the
            curvature measured along the step. Noise gives a value near 1 only by chance.
        step_count: The number of updates so far. After the first, detection takes two reversals.
    """
    mismatch = jnp.clip(jnp.abs(decay_fraction - 1), get_min_divisor(ratio), _MAX_DECAY_MISMATCH)
    evidence = _DECAY_EVIDENCE_WEIGHT * jnp.log(_MAX_DECAY_MISMATCH / mismatch)
    evidence = jnp.where(step_count > 1, jnp.minimum(evidence, _EVIDENCE_THRESHOLD / 2), evidence)
    return jnp.where(ratio > _MIN_COLLINEAR_RATIO, evidence, 0)


def get_min_divisor(like: Array) -> float:
    """Return the least divisor whose square, which a derivative divides by, does not underflow."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.5
