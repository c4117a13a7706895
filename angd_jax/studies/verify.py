"""`verify`, which tests a user's rule or activation against Monte Carlo estimates and against `step`.

Each `_check_…` function takes (task, rule, key). It returns None on success or a description of the
failure, and raises `NotImplementedError` if it does not apply.
"""

import functools
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .. import checks
from ..curve import Curve
from ..data.inputs import Gaussian
from ..executor.placement import run_as_small_job
from ..numerics.linalg import factor_gram
from ..rules.base import AbstractRule, validate_task_and_rule
from ..schedules import evaluation
from ..simulation.simulate import simulate
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from ..theory.applicability import has_equivalent_learn
from ..theory.solve import solve

_SAMPLE_COUNT = 400_000
_BATCH_COUNT = 100
_MAX_STANDARD_ERRORS = 5.0
_MAX_RELATIVE_BIAS = 0.02
_CHECK_TIMES = np.append(0, np.geomspace(0.01, 20, 34))


class Verification(eqx.Module):
    """The result of `verify`. It is truthy if no check failed, and prints as one line for each check.

    Attributes:
        findings: Maps the name of each check to "passed", or to "skipped: …" or "FAILED: …" with the reason.

    Examples:
        >>> verification = aj.Verification({"learn against step": "passed"})
        >>> verification
        learn against step: passed
        >>> bool(verification)
        True
    """

    findings: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether no check failed. A skipped check is not a failure.

        Examples:
            >>> aj.Verification({"theory against runs": "skipped: the rule has no theory"}).ok
            True
        """
        return not any(finding.startswith("FAILED") for finding in self.findings.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {finding}" for name, finding in self.findings.items())


@run_as_small_job
def verify(task: AbstractTask, rule: AbstractRule, *, key: Array | int = 0) -> Verification:
    """Check that the methods of a rule, and of the task's activations, agree with each other.

    The four checks take several seconds. They compare the Gaussian averages with Monte Carlo estimates, the
    theory with simulated runs, `learn` with repeated calls of `step`, and the reduced simulation method with
    the explicit one. A statistical check fails if

        |sample mean − expected| > 5 standard errors + 2% of the quantity's scale.

    The theory is compared from the task's initial overlaps until they have changed by a third, or until
    α = 20. So choose initial overlaps and rates at which every term of the equations is significant.

    Args:
        task: The task, with the activations to check.
        rule: The rule to check.
        key: The random key or integer seed for the samples and the runs.

    Returns:
        A `Verification` with the outcome of each check.

    Examples:
        >>> aj.verify(aj.Perceptron(), aj.Hebb()).ok
        True
    """
    task, rule = validate_task_and_rule(task, rule, _CHECK_TIMES)
    check_functions = {
        "averages against Monte Carlo": _check_averages,
        "theory against runs": _check_theory,
        "learn against step": _check_block_updates,
        "reduced against explicit runs": _check_reduced_method,
    }
    findings = {}
    for name, run_check in check_functions.items():
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                failure = run_check(task, rule, checks.as_key(key))
            findings[name] = f"FAILED: {failure}" if failure else "passed"
        except NotImplementedError as reason:
            findings[name] = f"skipped: {reason}"
        except (ValueError, RuntimeError) as error:
            findings[name] = f"FAILED: {error}"
    return Verification(findings)


def _check_averages(task: AbstractTask, rule: AbstractRule, key: Array) -> str | None:
    """Compare ε_g, ⟨δ z⟩, λ and ⟨δδ⟩ at α = 0 with Monte Carlo estimates, for white inputs and no noise.

    δ is the output error times the student's slopes, λ the second moment of those slopes, and z the fields.
    Return a description of the first mismatch, or None.
    """
    if not isinstance(task, Committee):
        raise NotImplementedError("a Perceptron's averages are part of its rule")
    white_task = checks.replace_without_validation(
        evaluation.evaluate_schedules(task, 0.0), {"inputs": Gaussian(), "noise": jnp.zeros(())}
    )
    samples, expected = _sample_averages(white_task, key)
    if mismatch := _find_mismatch(samples, expected, expected):
        return mismatch
    expected = {
        "⟨δδ⟩": eqx.filter_jit(lambda task: task.compute_averages(task.create_coordinates()).diffusion())(
            white_task
        )
    }
    return _find_mismatch(samples, expected, expected)


@eqx.filter_jit
def _sample_averages(
    task: Committee, key: Array
) -> tuple[dict[str, Float[Array, "batches _ _"]], dict[str, Float[Array, "_ _"]]]:
    """Return the batch means of ε_g, ⟨δ z⟩, λ and ⟨δδ⟩, and the theory's values of the first three.

    Here z is the vector of student and teacher fields, δ is the output error times the student's slopes,
    and λ is the second moment of those slopes.
    """
    averages = task.compute_averages(task.create_coordinates())
    covariance_factor = factor_gram(averages.C)
    k = averages.k

    def compute_batch_means(key: Array) -> dict[str, Float[Array, "_ _"]]:
        """Return the means of ε_g, ⟨δ z⟩, λ and ⟨δδ⟩, as matrices, over one batch of Gaussian fields z."""
        shape = (_SAMPLE_COUNT // _BATCH_COUNT, len(covariance_factor))
        fields = jax.random.normal(key, shape) @ covariance_factor.T
        errors, slopes = task.student.backpropagate(fields[:, :k], task.teacher.compute_output(fields[:, k:]))
        deltas = errors * slopes
        factors = {
            "ε_g": (errors, errors / 2),
            "⟨δ z⟩": (deltas, fields),
            "λ": (slopes, slopes),
            "⟨δδ⟩": (deltas, deltas),
        }
        return {name: left.T @ right / len(fields) for name, (left, right) in factors.items()}

    expected = {
        "ε_g": averages.error()[None, None],
        "⟨δ z⟩": averages.gradient() @ averages.C,
        "λ": averages.fisher().bulk,
    }
    return jax.lax.map(compute_batch_means, jax.random.split(key, _BATCH_COUNT)), expected


def _check_theory(task: AbstractTask, rule: AbstractRule, key: Array) -> str | None:
    """Compare `solve` with 16 runs, at the first time when the overlaps have changed by a third.

    Return a description of the first mismatch, or None.
    """
    theory = solve(task, rule, _CHECK_TIMES, throw=False, progress=False)
    changes = {name: np.asarray(values - values[:1]) for name, values in _select_overlaps(theory, 0).items()}
    max_changes = np.max([abs(change).reshape(len(change), -1).max(1) for change in changes.values()], 0)
    threshold = np.max([task.Q.max(), task.T.max()]) / 3
    # The negated comparison also selects NaN, and the appended True selects the last time by default.
    time_index = max(1, np.argmax(np.append(~(max_changes[:-1] < threshold), True)))
    n = _choose_input_dimension(task, rule)
    runs = simulate(task, rule, _CHECK_TIMES[time_index], n=n, key=key, runs=16, progress=False)
    expected = _select_overlaps(theory, 0, time_index)
    scales = {name: change[time_index] for name, change in changes.items()}
    mismatch = _find_mismatch(_select_overlaps(runs, 1, 0), expected, scales)
    return mismatch and f"at α = {_CHECK_TIMES[time_index]:.3g} and N = {n}, {mismatch}"


def _choose_input_dimension(task: AbstractTask, rule: AbstractRule) -> int:
    """Return the N at which to compare runs with the theory: a large one that is still cheap to simulate."""
    default_n = 1000
    k = task.unit_counts[0]
    traits = evaluation.evaluate_schedules(rule, 0.0).step_traits(k, default_n, 1)
    if task.inputs.fixed_dimension:
        return task.inputs.fixed_dimension
    if traits.reducible and not task.inputs.find_reduction_obstacle():
        return 20_000  # The cost of a reduced update is independent of N.
    has_large_memory = traits.memory > 100 * default_n * k  # Over 100 times the size of the weights.
    return 300 if has_large_memory else default_n


def _check_block_updates(task: AbstractTask, rule: AbstractRule, key: Array) -> str | None:
    """Compare the rule's `learn` with the default one, which calls `step` once for each update.

    Return a description of the mismatch, or None if they give the same weights.
    """
    if has_equivalent_learn(task, rule, AbstractRule):
        return None
    return "learn and step give different weights after eight updates"


def _check_reduced_method(task: AbstractTask, rule: AbstractRule, key: Array) -> str | None:
    """Compare the mean overlaps of 500 reduced and 500 explicit runs, at α = 1 and a small N.

    An explicit run updates N-dimensional weights, and a reduced run only their overlaps. Return a description
    of the first mismatch, or None. Raise `NotImplementedError` if the check does not apply.
    """
    n = 8 * sum(task.unit_counts) * task.inputs.band_count
    simulate_runs = functools.partial(simulate, task, rule, 1.0, n=n, key=key, runs=500, progress=False)
    if task.inputs.fixed_dimension or n > 500:
        raise NotImplementedError("the inputs have a covariance matrix, or the check would need N > 500")
    try:
        reduced = _select_overlaps(simulate_runs(method="reduced"), 1, 0)
    except ValueError as reason:
        # The text after the semicolon is advice for callers of `simulate`.
        raise NotImplementedError(str(reason).partition(";")[0]) from reason
    explicit = _select_overlaps(simulate_runs(method="explicit"), 1, 0)
    differences = {name: values - reduced[name] for name, values in explicit.items()}
    zeros = {name: 0 * values[0] for name, values in differences.items()}
    # The methods have the same distribution at any N, so the only bias allowed is rounding.
    mismatch = _find_mismatch(differences, zeros, {name: 1e-7 * values for name, values in reduced.items()})
    return mismatch and f"the difference in {mismatch}"


def _select_overlaps(curve: Curve, time_axis: int, time_index: Any = slice(None)) -> dict[str, np.ndarray]:
    """Return Q, R and the head weights at `time_index`. `time_axis` is 0 for the theory and 1 for runs."""
    index = (slice(None),) * time_axis + (time_index,)
    return {name: np.asarray(getattr(curve, name))[index] for name in ("Q", "R", "head")}


def _find_mismatch(samples: dict[str, Any], expected: dict[str, Any], scales: dict[str, Any]) -> str | None:
    """Describe the first quantity whose sample mean is not within tolerance of `expected`, or return None.

    Args:
        samples: Independent estimates of each quantity, along the leading axis.
        expected: The expected mean of each quantity to compare.
        scales: For each quantity, an array whose largest magnitude sets the bias that is allowed.
    """
    for name in expected:
        values = np.asarray(samples[name])
        expected_mean = np.asarray(expected[name])
        mean = values.mean(0)
        standard_error = values.std(0, ddof=1) / len(values) ** 0.5
        excess = (
            abs(mean - expected_mean)
            - _MAX_STANDARD_ERRORS * standard_error
            - _MAX_RELATIVE_BIAS * np.abs(scales[name]).max()
            - 1e-9 * np.abs(values).max()
        )
        if not (excess <= 0).all():
            index = np.unravel_index(np.argmax(excess), excess.shape)
            return (
                f"{name}{list(map(int, index))} has the sample mean {mean[index]:.4g} ± "
                f"{standard_error[index]:.1g}, but {expected_mean[index]:.4g} was expected"
            )
    return None
