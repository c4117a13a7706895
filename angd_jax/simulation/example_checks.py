"""Checks of a user's examples, and of what `train` learned from them."""

from typing import Any

import numpy as np

from .. import checks
from ..models.activations.profile import get_profile
from ..models.scales import estimate_gain, is_homogeneous
from ..rules.state import State

_MAX_CHECKED_ROWS = 1024
_COLUMNS_PER_GROUP = 64  # Columns are checked in groups, so that the cost is linear in N.
_MAX_VARIANCE_RATIO = 3.0
_POWER_ITERATION_COUNT = 8
_RECENT_ROW_COUNT = 256
_MAX_FIELD_GROWTH = 100.0  # In the mean square.
_MAX_RELATIVE_ERROR = 0.05  # Separable classes need large fields, but are then fitted this well.


def check_white_inputs(rule_name: str, inputs: Any) -> Any:
    """Raise if the second moments of `inputs` (examples, N) are clearly far from the identity.

    Traced `inputs` cannot raise, so this also returns whether they are white.
    """
    if not len(inputs):
        return True
    rows = _sample_rows(checks.to_numpy_if_concrete(inputs))
    xp = checks.get_namespace(rows)
    count = len(rows)

    def check_near_one(value: Any, scatter: float) -> Any:
        """Return whether the mean square `value` is near 1, given the relative sampling error `scatter`.

        A concrete `value` that is not raises a ValueError.
        """
        low = max(1 - scatter, 0) ** 2 / _MAX_VARIANCE_RATIO
        high = (1 + scatter) ** 2 * _MAX_VARIANCE_RATIO
        value = xp.maximum(value, 0)
        is_near = (low <= value) & (value <= high)
        if xp is np and not is_near:
            raise ValueError(
                f"{rule_name} in train assumes white inputs, with mean 0 and covariance I, but the mean "
                f"square of these is {value:.3g} in some direction. Centre and whiten them, or use ANGD."
            )
        return is_near

    # Eigenvalues scatter by Marchenko and Pastur's law, plus a margin of 5 standard deviations.
    is_white = True
    group_count = -(-rows.shape[1] // _COLUMNS_PER_GROUP)
    for groups in _group_columns(rows, group_count):
        width = groups.shape[2]
        # Both products have the same nonzero eigenvalues, and few rows set no lower limit.
        eigenvalues = xp.linalg.eigvalsh(groups.mT @ groups if count > width else groups @ groups.mT) / count
        for select in (xp.min, xp.max):
            is_white &= check_near_one(select(eigenvalues), (width**0.5 + 5) / count**0.5)
            is_white &= check_near_one(select(eigenvalues.sum(1)) / width, 5 / (count * width) ** 0.5)
    if group_count > 1:  # Correlations between groups raise the largest eigenvalue.
        largest = xp.maximum(_estimate_largest_eigenvalue(rows), 1)
        is_white &= check_near_one(largest, (rows.shape[1] ** 0.5 + 5) / count**0.5)
    return is_white


def warn_if_diverged(start: State, end: State, inputs: Any, targets: Any, *, is_length_free: bool) -> None:
    """Warn if training from `start` to `end` gave non-finite weights, or very large ones that fit badly.

    The fit is tested on the last examples. A perceptron's |J| does not affect its output (`is_length_free`)
    and grows without limit as it learns, so it need only be finite.
    """
    weights, head = map(checks.to_numpy_if_concrete, (end.weights, end.head))
    if not isinstance(weights, np.ndarray):
        return
    if not (np.isfinite(weights).all() and np.isfinite(head).all()):
        checks.warn_caller("train diverged, and the weights are not finite; lower eta")
        return
    if is_length_free or not len(inputs):
        return
    rows, targets = (
        checks.to_numpy_if_concrete(x)[-_RECENT_ROW_COUNT:].astype(float, copy=False)
        for x in (inputs, targets)
    )
    before, after = (((rows @ checks.to_numpy_if_concrete(x.weights).T) ** 2).mean(0) for x in (start, end))
    slope_square = checks.to_numpy_if_concrete(estimate_gain(end.activation, np.ones(())).slope_square)
    # A unit with a small head needs large fields to reach the targets.
    target_power = np.mean(targets**2)
    needed = target_power / (head.astype(float) ** 2 * slope_square + 1e-100)
    has_grown = after > _MAX_FIELD_GROWTH * np.maximum(needed, before.max())
    if not has_grown.any():
        return
    if (
        np.mean((checks.to_numpy_if_concrete(end.predict(rows)) - targets) ** 2)
        <= _MAX_RELATIVE_ERROR * target_power
    ):
        return
    # Fields may have to grow until the activation is nonlinear, however small the targets are.
    input_scale = 0 if is_homogeneous(end.activation) else get_profile(end.activation).input_scale
    if (after[has_grown] > _MAX_FIELD_GROWTH * input_scale**2).any():
        checks.warn_caller(
            f"train diverged: the mean square of a unit's field grew from {before.max():.3g} to "
            f"{after.max():.3g}. Lower eta, or scale the inputs so that their variance is about 1 throughout."
        )


def _group_columns(rows: Any, group_count: int) -> list[Any]:
    """Split the columns of `rows` (examples, N) into `group_count` groups of nearly equal width.

    Returns one or two arrays (groups, examples, columns), whose numbers of columns differ by one.
    """
    width, wide_count = divmod(rows.shape[1], group_count)
    split = wide_count * (width + 1)
    parts = (rows[:, :split], width + 1), (rows[:, split:], width)
    return [part.reshape(len(rows), -1, size).swapaxes(0, 1) for part, size in parts if part.size]


def _estimate_largest_eigenvalue(rows: Any) -> Any:
    """Return a lower bound on the largest eigenvalue of rowsᵀ·rows / len(rows), by power iteration."""
    xp = checks.get_namespace(rows)
    vector = np.random.default_rng(0).normal(size=len(rows)) @ rows
    for _ in range(_POWER_ITERATION_COUNT):
        norm = xp.linalg.norm(vector)
        vector = (rows @ (vector / xp.where(norm > 0, norm, 1))) @ rows
    return xp.linalg.norm(vector) / len(rows)


def _sample_rows(inputs: Any) -> Any:
    """Return at most `_MAX_CHECKED_ROWS` rows of `inputs`, as floats.

    They are a fixed random sample, since evenly spaced rows could alias with periodic data.
    """
    if len(inputs) > _MAX_CHECKED_ROWS:
        inputs = inputs[np.random.default_rng(0).choice(len(inputs), _MAX_CHECKED_ROWS, replace=False)]
    return inputs.astype(float, copy=False)
