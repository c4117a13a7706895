"""Fixed points of the flow and their stability: plateaus, and the critical learning rate."""

import contextlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Complex, Float
lazy from scipy.optimize import least_squares

from .. import checks
from ..data.inputs import Gaussian
from ..executor.placement import run_as_small_job
from ..memory import check_available_memory
from ..order_parameters import OrderParameters, Overlaps
from ..rules.base import AbstractRule, validate_task_and_rule
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from .autonomous_system import AutonomousSystem
from .solve import SolveError, solve

# The times along the learning curve, in units of 1/η, from which a failed search starts again.
_RESTART_TIMES = np.array([3.0, 10, 30, 100, 300, 1000])
_INITIAL_TRUST_RADIUS = 1e-3
_RATE_TOLERANCE = 1e-3
_MIN_RELATIVE_EIGENVALUE = 1e-10  # Slower modes are lost in rounding.


class FixedPoint(eqx.Module):
    """Overlaps that the flow leaves unchanged, as `fixed_point` returns them.

    Attributes:
        Q: The student's overlaps (K, K).
        R: The overlaps of student and teacher (K, M).
        head: The student's head (K,).
        eps_g: The generalisation error.
        rates: The eigenvalues of the Jacobian over the independent order parameters, largest real part first.
        escape_time: 1 / the largest real part, or infinity if the point is stable.

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.5]], [[1.0]], activation=aj.Linear(), noise=0.1)
        >>> aj.fixed_point(task, aj.SGD(1.0))
        FixedPoint(ε_g = 0.05, stable)
    """

    Q: Float[Array, "K K"]
    R: Float[Array, "K M"]
    head: Float[Array, " K"]
    eps_g: Float[Array, ""]
    rates: Complex[Array, " size"]
    escape_time: Float[Array, ""]

    def __repr__(self) -> str:
        stability = "stable" if self.escape_time == np.inf else f"escape time {self.escape_time:.4g}"
        return f"FixedPoint(ε_g = {self.eps_g:.4g}, {stability})"


@run_as_small_job
def fixed_point(task: AbstractTask, rule: AbstractRule) -> FixedPoint:
    """Solve d(Q, R, head)/dα = 0 near the task's overlaps, by a trust-region search.

    If that finds no point with possible overlaps, it starts again from later points of the learning curve.

    Args:
        task: A `Committee` without schedules.
        rule: SGD, NGD, or another rule without memory, with a constant rate.

    Returns:
        The point and its stability.

    Raises:
        SolveError: If no search finds one.

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.5]], [[1.0]], activation=aj.Linear(), noise=0.1)
        >>> round(float(aj.fixed_point(task, aj.SGD(1.0)).eps_g), 6)  # η·noise / (2(2 − η))
        0.05
    """
    system = AutonomousSystem.from_task_and_rule("fixed_point", task, rule)
    rate_scale = system.rate_scale
    if rate_scale == 0:
        raise ValueError("fixed_point needs eta > 0, or every point is fixed")
    scales = system.compute_point_scales()
    for start in _iterate_starting_points(system, rate_scale):
        point = _find_root(system, start)
        observables = system.compute_observables(point)
        with contextlib.suppress(ValueError):  # `replace_student` raises if no vectors have these overlaps.
            if np.abs(system(point) / scales).max() < 1e-9 and system.task.replace_student(observables):
                break
    else:
        raise SolveError(
            "fixed_point found none with overlaps that vectors can have. There may be none at this eta; "
            "otherwise start nearer to one, for example from curve.task_at(index) on a plateau."
        )
    overlaps = Overlaps(observables.Q, observables.R, observables.head)
    if bands := system.bands:  # The rates depend on all the bands.
        tolerance = 1e-8 * scales.max() * bands.variances.max() / bands.merge_by_mean_variance().variances[0]
        system = system.resolve_bands()
        point = system.select_point(system.split_into_bands(overlaps))
        check_available_memory(
            6 * 8 * point.size**2, "the Jacobian of all the bands", "use fewer bands or units"
        )
        if np.abs(system(point)).max() > tolerance:
            raise ValueError(
                "fixed_point needs weight_decay = drift = 0 on inputs with a Spectrum or a covariance"
            )
    rates = np.linalg.eigvals(system.compute_jacobian(point)).astype(complex) * rate_scale
    rates = rates[np.argsort(-rates.real)]
    is_unstable = rates[0].real > 1e-9 * np.abs(rates).max()
    escape_time = np.float64(1 / rates[0].real if is_unstable else np.inf)
    return FixedPoint(*overlaps, observables.eps_g, *jax.device_put((rates, escape_time)))


def _iterate_starting_points(system: AutonomousSystem, rate_scale: float) -> Iterator[np.ndarray]:
    """Yield starts for the fixed-point search: the task's overlaps, then overlaps along its learning curve.

    The curve is solved only if a second start is requested, at `_RESTART_TIMES` / `rate_scale`.
    """
    yield system.select_initial_point()
    curve = solve(system.task, system.equations.rule, _RESTART_TIMES / rate_scale, throw=False)
    for Q, R, head in zip(curve.Q, curve.R, curve.head, strict=True):
        if jnp.isfinite(Q).all():
            yield system.select_point(OrderParameters.from_overlaps(Q, R, head))


def _find_root(system: AutonomousSystem, start: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
    """Return the vector of order parameters near `start` that minimises their squared derivative in α.

    The caller must check that it is a root. The initial trust radius is small because a plateau's Jacobian is
    nearly singular, so a full Newton step could be arbitrarily large.
    """
    scales = system.compute_point_scales()

    def compute_residual(offset: np.ndarray) -> np.ndarray:
        return system(start + scales * offset) / scales

    options: dict[str, Any] = {
        "jac": lambda offset: system.compute_jacobian(start + scales * offset) * scales / scales[:, None],
        "x_scale": _INITIAL_TRUST_RADIUS * abs(start / scales).max(initial=1),
        "ftol": 1e-14,
        "xtol": 1e-14,
        "gtol": None,
        "max_nfev": 500,
    }
    return start + scales * least_squares(compute_residual, 0 * start, **options).x


@run_as_small_job
def critical_rate(task: AbstractTask, rule: AbstractRule) -> float:
    """Return the largest constant η at which the perfect student, J = B, is stable.

    Args:
        task: A `Committee` with K = M. Its initial Q and R and its label noise have no effect.
        rule: SGD, NGD, or another memoryless rule whose steps are proportional to η. Its η is ignored.

    Raises:
        ValueError: If the task has no perfect student that the rule leaves unchanged.

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.5]], [[1.0]], activation=aj.Linear())
        >>> round(aj.critical_rate(task, aj.SGD(1.0)), 6)
        2.0
    """
    task, rule = validate_task_and_rule(task, rule)
    unit_rule = checks.replace(rule, eta=1.0)
    system = AutonomousSystem.from_task_and_rule("critical_rate", _create_perfect_task(task), unit_rule)
    has_equal_heads = np.allclose(np.sort(task.student_head), np.sort(task.teacher_head), atol=0)
    if not (system.trains_params or has_equal_heads):
        raise ValueError(
            "critical_rate needs a student_head equal to the teacher_head, or one that is trained"
        )
    if system.bands:  # Stability depends only on η times the mean variance.
        mean_variance = float(system.bands.merge_by_mean_variance().variances[0])
        return critical_rate(checks.replace(task, inputs=Gaussian()), rule) / mean_variance

    rate = _compute_critical_rate(system)
    if _depends_on_rounding(system, rate):
        raise ValueError(
            "critical_rate cannot be resolved in float64, because T has nearly identical teacher units"
        )
    velocity = system.replace_eta(rate)(system.select_initial_point())
    if np.abs(velocity / system.compute_point_scales()).max() > 1e-6:
        raise ValueError(
            "critical_rate needs J = B to be a fixed point, which requires drift = weight_decay = 0"
        )
    below, above = (np.linalg.eigvals(_compute_error_jacobian(system, x * rate)).real for x in (0.99, 1.01))
    if below.max() > _RATE_TOLERANCE * -below.min() or above.max() <= 0:
        raise ValueError(
            f"critical_rate needs steps in proportion to eta, and {type(rule).__name__}'s are not"
        )
    return rate


def _create_perfect_task(task: AbstractTask) -> AbstractTask:
    """Return the noiseless task whose student equals its teacher, or raise if there is none."""
    k, m = task.unit_counts
    if k != m:
        raise ValueError(f"critical_rate needs K = M for a perfect student, but K = {k} and M = {m}")
    if not isinstance(task, Committee):
        return task
    if task.teacher_activation is not None and not eqx.tree_equal(task.activation, task.teacher_activation):
        raise ValueError("critical_rate needs a perfect student, so no other teacher_activation")
    if callable(task.teacher_head):
        raise ValueError("critical_rate needs a constant teacher_head, not a schedule")
    return checks.replace(task, Q=task.T, R=task.T, student_head=task.teacher_head, noise=0.0)


def _compute_error_jacobian(system: AutonomousSystem, eta: float) -> Float[np.ndarray, "pairs pairs"]:
    """Return the Jacobian, divided by η, of the flow of the Gram matrix of J − B, at J = B.

    J and B are the student's and the teacher's weights. This is the only mode that can be unstable. Rows and
    columns run over the upper triangle of that K × K matrix.
    """
    system = system.replace_eta(eta)
    k = len(system.task.Q)
    i, j = np.triu_indices(k)
    count = len(i)
    jacobian = system.compute_jacobian(system.select_initial_point(), count)
    return jacobian[:count] - jacobian[count + i * k + j] - jacobian[count + j * k + i]


def _compute_critical_rate(system: AutonomousSystem) -> float:
    """Return the smallest η at which the perfect student (one equal to the teacher) becomes unstable.

    There `_compute_error_jacobian`, which has the form A + ηB, is singular.
    """
    eta = 1 / system.curvature
    at_eta = _compute_error_jacobian(system, eta)
    at_double = _compute_error_jacobian(system, 2 * eta)
    ratio = np.linalg.lstsq(at_double - 2 * at_eta, at_double - at_eta, rcond=_MIN_RELATIVE_EIGENVALUE)[0]
    return float(eta / np.linalg.eigvals(ratio).real.max())


def _depends_on_rounding(system: AutonomousSystem, rate: float) -> bool:
    """Return True if the critical learning `rate` changes by 0.1% or more when T is scaled by 1 ± 1e-9."""
    perturbed = (factor * np.asarray(system.task.T) for factor in (1 + 1e-9, 1 - 1e-9))
    rates = [_compute_critical_rate(system.replace_task(Q=T, R=T, T=T)) for T in perturbed]
    return not np.ptp([rate, *rates]) < _RATE_TOLERANCE * rate
