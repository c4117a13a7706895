"""The custom derivative of a solve, which supports forward mode, reverse mode and their compositions.

Throughout, `active` holds the leaves of the equations that are differentiated, and `inactive` the others.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from .. import checks
from ..executor.placement import use_standard_promotion
from ..numerics.linear_map import LinearMap
from ..tasks.base import Observables
from ..tasks.committee import Committee
from .adjoint import compute_adjoint_gradient
from .equations import Equations
from .integrate import LONG_SOLVE_ALPHA, LinearizedSolve, PercentCallback, SingleSolve, integrate
from .solution import Solution
from .step_control import NO_JUMP

_MAX_FORWARD_SENSITIVITIES = 8
_MIN_FINAL_ALPHA = 1e-30
_RESOLVED_NOISE_FACTOR = 1000


class TerminationStatus(NamedTuple):
    """Whether a solve succeeded, its `Status`, and the time that it reached.

    Within the custom derivative all three are floats, which avoids tangents of integer type.
    """

    ok: Any
    status: Any
    alpha: Any


def solve_differentiably(
    equations: Equations, report_progress: PercentCallback
) -> tuple[Observables, TerminationStatus]:
    """Return the curve and the termination status, as a function that JAX can differentiate.

    A gradient costs a few solves, whatever the number of parameters.
    """
    alphas = checks.to_numpy_if_concrete(equations.alphas)
    is_long = equations.is_multiscale or (
        not checks.is_traced(alphas) and bool(alphas[-1] > LONG_SOLVE_ALPHA)
    )
    if not checks.is_traced(equations):
        solution, _ = integrate(SingleSolve(equations), report_progress, is_long)
        return solution.curve, TerminationStatus(solution.ok, solution.status, solution.alpha)
    floats, non_floats = eqx.partition(equations, eqx.is_inexact_array)

    @jax.custom_jvp
    def run_solve(floats: Equations) -> tuple[Observables, TerminationStatus]:
        solution, _ = integrate(SingleSolve(eqx.combine(floats, non_floats)), report_progress, is_long)
        return _extract_outputs(solution)

    @use_standard_promotion()  # Under `grad` of `jit`, JAX calls this after `solve` has returned.
    def compute_jvp(primals: tuple[Equations], tangents: tuple[Equations]) -> tuple[Any, Any]:
        """The custom JVP of `run_solve`: return (curve, termination status) and their tangents.

        For a few parameters it integrates the derivative in each. For more it uses a transposable linear map.
        """
        active, inactive, tangent = _partition_by_activity(primals[0], non_floats, tangents[0])
        parameter_count = sum(x.size for x in jax.tree.leaves(active))
        if parameter_count <= _MAX_FORWARD_SENSITIVITIES:
            compute_tangent = _compute_tangent_by_sensitivities
        else:
            compute_tangent = _compute_tangent_by_linear_map
        solution, curve_tangent = compute_tangent(active, inactive, tangent, report_progress, is_long)
        if not equations.rule.has_smooth_flow:
            jump_alpha = solution.sensitivity_control.jump_alpha
            curve_tangent = _invalidate_tangent_if_jumped(equations, jump_alpha, curve_tangent)
        return _extract_outputs(solution), (curve_tangent, TerminationStatus._make([jnp.zeros(())] * 3))

    run_solve.defjvp(compute_jvp, symbolic_zeros=True)
    curve, termination = run_solve(floats)
    return curve, termination._replace(ok=termination.ok > 0)


def _partition_by_activity(
    floats: Equations, non_floats: Equations, tangents: Equations
) -> tuple[Equations, Equations, Equations]:
    """Split the equations into differentiated leaves and the others. Return both, and the first's tangent.

    A leaf of `floats` is differentiated unless its entry in `tangents` is a `SymbolicZero`. The second result
    also has the settings of a differentiated solve.
    """
    floats = jax.tree.map(jnp.asarray, floats)  # A Python float would be static, and cause recompilation.
    if not isinstance(tangents.alphas, SymbolicZero):
        # The derivative in a time comes from a step, which a solve to α = 0 would not take.
        floats = floats._replace(alphas=floats.alphas + _MIN_FINAL_ALPHA * (floats.alphas[-1] == 0))
    is_active = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    active, inactive_floats = eqx.partition(floats, is_active)
    inactive = eqx.combine(inactive_floats, non_floats)._replace(is_differentiated=True)
    task = active.task
    is_noise_active = isinstance(task, Committee) and jax.tree.leaves((task.noise, task.drift))
    if is_noise_active and eqx.combine(active, inactive).traits.needs_resolved_noise:
        inactive = inactive._replace(rounding_noise_factor=_RESOLVED_NOISE_FACTOR)
    return active, inactive, eqx.filter(tangents, is_active)


def _invalidate_tangent_if_jumped(
    equations: Equations, jump_alpha: Float[Array, ""], curve_tangent: Observables
) -> Observables:
    """Return `curve_tangent`. If the flow jumped as a function of the overlaps, raise (NaN if traced).

    `jump_alpha` is the time of that jump, which cannot be differentiated, or `NO_JUMP`.
    """
    jump_alpha = checks.to_numpy_if_concrete(jump_alpha)
    message = (
        f"{type(equations.rule).__name__}'s flow jumps at α = {jump_alpha} as a function of the overlaps, "
        "and solve cannot differentiate the time of that jump. Use a smooth switch, such as jax.nn.sigmoid."
    )
    checks.require((jump_alpha == NO_JUMP, message))
    factor = jnp.where(jump_alpha == NO_JUMP, 1, jnp.nan)
    return jax.tree.map(lambda x: x * factor, curve_tangent)


def _extract_outputs(solution: Solution) -> tuple[Any, TerminationStatus]:
    """Return the curve, and the termination status as floats."""
    termination = TerminationStatus(solution.ok.astype(float), solution.status.astype(float), solution.alpha)
    return solution.curve, termination


def _compute_tangent_by_sensitivities(
    active: Equations,
    inactive: Equations,
    tangent: Equations,
    report_progress: PercentCallback,
    is_long: bool,
) -> tuple[Solution, Observables]:
    """Return the final state and the curve's tangent, by integrating the derivative in every parameter.

    `active` holds the differentiated leaves of the equations, with their `tangent`, and `inactive` the
    others. No steps are stored, but the cost grows with the number of parameters.
    """
    solves = LinearizedSolve(active, inactive, _create_basis_directions(active))
    solution, sensitivities = integrate(solves, report_progress, is_long)
    return solution, _contract_sensitivities(sensitivities.curve, tangent)


@jax.jit
def _create_basis_directions(active: Equations) -> Equations:
    """Return one unit tangent for each scalar in `active`, stacked along a leading axis."""
    parameters, unravel = ravel_pytree(active)
    return jax.vmap(unravel)(jnp.eye(len(parameters), dtype=parameters.dtype))


@jax.jit
def _contract_sensitivities(sensitivities: Observables, tangent: Equations) -> Observables:
    """Return Σ_i tangent_i ∂curve/∂parameter_i."""
    return jax.tree.map(lambda x: jnp.tensordot(ravel_pytree(tangent)[0], x, 1), sensitivities)


def _compute_tangent_by_linear_map(
    active: Equations,
    inactive: Equations,
    tangent: Equations,
    report_progress: PercentCallback,
    is_long: bool,
) -> tuple[Solution, Observables]:
    """Return the final state and the curve's tangent, as a `LinearMap` of `tangent`.

    `active` holds the differentiated leaves of the equations, and `inactive` the others. Forward mode
    evaluates the map, by a second solve along that one tangent. Reverse mode transposes it, by
    backpropagation through the recorded steps. Neither cost grows with the number of parameters.
    """
    taped_solve = SingleSolve(eqx.combine(active, inactive), np.array(np.finfo(float).max))
    solution, _ = integrate(taped_solve, report_progress, is_long)
    arrays, static = eqx.partition((active, inactive, solution._replace(curve=None)), eqx.is_array)
    constants, constant_structure = jax.tree.flatten(arrays)
    tangent_structure = jax.tree.structure(active)

    def compute_jvp(constants: Any, tangents: Any) -> list[Array]:
        """Map the parameters' tangents to the curve's, both as lists of leaves, by a linearized solve."""
        active, inactive, _ = eqx.combine(jax.tree.unflatten(constant_structure, constants), static)
        directions = jax.tree.unflatten(tangent_structure, [x[None] for x in tangents])
        _, sensitivities = integrate(LinearizedSolve(active, inactive, directions), is_long=is_long)
        return [x[0] for x in jax.tree.leaves(sensitivities.curve)]

    def compute_vjp(constants: Any, cotangents: Any) -> list[Array]:
        """Map the curve's cotangents to the parameters', both as lists of leaves, by backpropagation."""
        active, inactive, solution = eqx.combine(jax.tree.unflatten(constant_structure, constants), static)
        gradient = compute_adjoint_gradient(active, inactive, solution, Observables(*cotangents), is_long)
        return jax.tree.leaves(gradient)

    linear_map = LinearMap(compute_jvp, compute_vjp, tuple(x.shape for x in jax.tree.leaves(solution.curve)))
    return solution, Observables(*linear_map(constants, jax.tree.leaves(tangent)))
