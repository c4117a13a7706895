"""`solve`, which computes the learning curve in the limit N → ∞."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .. import checks
from ..curve import Curve
from ..executor.chunks import create_progress_bar
from ..executor.placement import run_as_small_job
from ..io.settings import describe_settings
from ..rules.base import AbstractRule
from ..schedules.function import Function
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from .derivatives import solve_differentiably
from .equations import Equations
from .integrate import LONG_SOLVE_ALPHA
from .solution import Status

_FAILURE_MESSAGES = {
    Status.STALLED: "the solver's steps became too small to finish (this also happens near a singular Fisher "
    "matrix, with saturated units on a very wide spectrum, and under jit if traced alphas go far beyond "
    f"{LONG_SOLVE_ALPHA:.0e})",
    Status.NOT_FINITE: "the equations gave NaN, although the weights were finite",
    Status.DIVERGED: "the student's weights diverged",
    Status.INVALID_MEMORY: "the rule's memory left the region where its equations are valid",
    Status.UNRESOLVED: "two student units separated at a time that the quadrature nodes cannot determine",
}


class SolveError(RuntimeError):
    """The theory could not be integrated to the last requested time.

    The message gives the α that was reached and the likely cause.

    Examples:
        >>> try:
        ...     aj.solve(aj.Committee.from_angle(1.0), aj.SGD(100.0), [1.0, 1000.0])
        ... except aj.SolveError as error:
        ...     print("diverged" in str(error))
        True
    """


@run_as_small_job
def solve(
    task: AbstractTask,
    rule: AbstractRule,
    alphas: checks.Numbers,
    *,
    throw: bool = True,
    progress: bool | None = None,
) -> Curve:
    """Return the learning curve of `rule` on `task` in the limit N → ∞.

    In that limit the overlaps Q and R follow ordinary differential equations,

        d(Q, R)/dα = F(Q, R, α),

    where F is the mean change per example times N (docs/model.md). They are integrated from α = 0 with
    adaptive steps, together with the head and any memory of the rule. `solve` needs JAX's 64-bit mode, and
    works under `jit`, `vmap`, `grad`, `jacfwd` and `hessian`.

    Args:
        task: The teacher, the inputs and the initial student.
        rule: The learning rule.
        alphas: The times at which to record the curve, sorted and non-negative.
        throw: Whether a failure raises `SolveError`. If False, the curve is NaN from the failure on, and its
            `ok` is False.
        progress: Whether to show a progress bar. By default, only a long solve in a terminal or a notebook
            shows one.

    Returns:
        A `Curve` with ε_g, Q, R and the head at each of `alphas`.

    Raises:
        SolveError: If `throw` is True and the student diverges, the equations give NaN or the solver stalls.
        ValueError: If an argument has an invalid value.

    Examples:
        >>> curve = aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [1.0, 10.0])
        >>> print(np.round(curve.eps_g, 4))
        [0.3923 0.0173]
    """
    checks.require_x64("solve")
    equations = Equations.from_task_and_rule(
        task, rule, checks.as_times("alphas", alphas), records_bands=True
    )
    with create_progress_bar(progress, 100, "%") as bar:
        observables, termination = solve_differentiably(
            equations, lambda percent: bar.update(percent - bar.n)
        )
    status = checks.to_numpy_if_concrete(termination.status)
    reached_alpha = checks.to_numpy_if_concrete(termination.alpha)
    task = task.validate()
    if isinstance(task, Committee) and not task.inputs.is_white:
        # The curve's task has the caller's inputs, not the `Bands` that the equations use.
        task = checks.replace_without_validation(
            equations.task, {"inputs": task.inputs, "band_overlaps": task.band_overlaps}
        )
    else:
        task = equations.task
    settings = describe_settings(task=task, rule=equations.rule)
    curve = Curve(task, equations.alphas, observables, termination.ok, settings)
    if not throw:
        return curve
    is_status_traced = checks.is_traced((status, reached_alpha))
    if not is_status_traced and status == Status.FINISHED:
        return curve
    raise_if_failed = functools.partial(
        _raise_if_failed, equations.traits.advice, _list_nan_sources(equations)
    )
    if not is_status_traced:
        raise_if_failed(status, reached_alpha)
    # A pure callback is dropped unless its result is used, so every array is made to depend on it.
    ok = jax.pure_callback(
        raise_if_failed, termination.ok, status, reached_alpha, vmap_method="broadcast_all"
    )
    return jax.tree.map(lambda x: jnp.where(ok, x, jnp.zeros_like(x)) if eqx.is_array(x) else x, curve)


def _list_nan_sources(equations: Equations) -> list[str]:
    """Return descriptions of the user's code that the equations call, and that could have produced a NaN."""
    activation = type(equations.task.activation)
    rule = type(equations.rule)
    sources = {
        f"the activation {activation.__name__}'s averages or derivatives": not activation.is_verified,
        f"{rule.__name__}.flow": not rule.has_smooth_flow,
        "an activation too irregular to average at these overlaps": not equations.task.has_closed_forms,
        "a function of α": any(isinstance(x, Function) for x in equations.list_schedules()),
    }
    return [description for description, is_present in sources.items() if is_present]


def _raise_if_failed(advice: str, nan_sources: list[str], statuses: Any, reached_alphas: Any) -> np.ndarray:
    """Raise for the first solve that failed, and otherwise return True for each.

    Args:
        advice: The rule's description of the likely cause of a failure.
        nan_sources: Descriptions of the user's code that could have produced a NaN.
        statuses: The final `Status` of each solve. There are several under `vmap`.
        reached_alphas: The time at which each solve terminated.
    """
    statuses = np.asarray(statuses)
    reached_alphas = np.asarray(reached_alphas)
    for status, alpha in zip(statuses.flat, reached_alphas.flat, strict=True):
        if status == Status.INVALID_INPUT:
            raise ValueError(
                "solve was given a traced value that is not allowed: NaN, a negative rate, impossible "
                "overlaps or unsorted alphas. Call solve outside jit and vmap to see which argument it is."
            )
        if status == Status.NOT_FINITE and nan_sources:
            advice = "a NaN from " + ", or from ".join(nan_sources)
        if status == Status.UNRESOLVED:
            advice = "their initial Q, R and head are nearly the same; make them equal, or differ by 1e-3"
        if status in _FAILURE_MESSAGES:
            raise SolveError(
                f"solve failed at α = {alpha:.6g}: {_FAILURE_MESSAGES[status]}. Likely cause: {advice}. "
                "Pass throw=False to get the curve up to that time."
            )
    return np.ones(statuses.shape, bool)
