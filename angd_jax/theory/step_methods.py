"""One explicit or linearly implicit step, as functions that can be differentiated in any mode."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int
lazy import diffrax

from ..numerics import linalg
from ..numerics.linalg import matmul
from .band_jacobian import BandJacobian
from .equations import Equations
from .symmetry import Flow

EXPLICIT_ORDER = 8
IMPLICIT_ORDER = 6


class Step(NamedTuple):
    """The result of a trial ODE step. `point` is the flat state vector at its end."""

    point: Float[Array, " size"]
    error: Float[Array, " size"]
    """An estimate of the error in `point`."""
    interpolant: Any
    """Its `evaluate(alpha)` returns the point at any time within the step."""
    last_slope: Float[Array, " size"]
    """The flow at `point`, if the step was explicit."""


def clamp_flow_time(end: Float[Array, ""], flow: Flow) -> Flow:
    """Return `flow` with α clamped to just below `end`, so that a step never reads past a jump at its end.

    The clamp leaves the derivative in α unchanged.
    """
    max_alpha = lax.stop_gradient(end) * (1 - 2.0**-52)
    return lambda alpha, point: flow(alpha - lax.stop_gradient(jnp.maximum(alpha - max_alpha, 0)), point)


def take_explicit_step(
    flow: Flow,
    begin: Float[Array, ""],
    end: Float[Array, ""],
    point: Float[Array, " size"],
    first_slope: Float[Array, " size"],
    has_first_slope: Bool[Array, ""] | bool,
) -> Step:
    """Take one eighth-order Dormand–Prince step of d(point)/dα = flow(α, point), from `begin` to `end`.

    If `has_first_slope`, `first_slope` is the flow at `point`, which saves one evaluation. The coefficients
    are those of Diffrax's `Dopri8`, whose own loop over the stages supports only one differentiation mode.
    """
    tableau = diffrax.Dopri8.tableau
    length = end - begin
    stage_times = jnp.asarray(np.append(0, tableau.c))
    stage_count = len(tableau.b_sol)
    stage_weights = jnp.asarray(
        np.array([np.pad(row, (0, stage_count - len(row))) for row in ([], *tableau.a_lower)])
    )

    def combine_slopes(weights: Any, slopes: Float[Array, "stages size"]) -> Float[Array, " size"]:
        return matmul(jnp.asarray(weights)[None], slopes)[0]

    def evaluate_stage(
        index: Int[Array, ""], slopes: Float[Array, "stages size"]
    ) -> Float[Array, "stages size"]:
        """Evaluate Runge–Kutta stage `index` from the earlier rows of `slopes`, and store it in that row."""
        stage_point = point + length * combine_slopes(stage_weights[index], slopes)
        slope = flow(begin + stage_times[index] * length, stage_point)
        return lax.dynamic_update_index_in_dim(slopes, slope, index, 0)

    first_stage = has_first_slope * 1
    slopes = jnp.zeros((stage_count, len(point))).at[0].set(jnp.where(has_first_slope, first_slope, 0))
    slopes = lax.fori_loop(first_stage, stage_count, evaluate_stage, slopes)
    change = length * combine_slopes(tableau.b_sol, slopes)
    error = length * combine_slopes(tableau.b_error, slopes)
    interpolant = diffrax.Dopri8.interpolation_cls(
        t0=begin, t1=end, y0=point, y1=point + change, k=length * slopes
    )
    return Step(point + change, error, interpolant, slopes[-1])


def sort_stages(step: Step) -> Float[Array, "stages size"]:
    """Return the slopes at an explicit step's Runge–Kutta stages, times the step size, in order of time."""
    return step.interpolant.k[np.argsort(np.append(0, diffrax.Dopri8.tableau.c), kind="stable")]


class Jacobian(Protocol):
    """The Jacobian J of an ODE's right-hand side, or an approximation, for an implicit step's linear systems.

    `length` is the size of a step in α.
    """

    def factorize(self, length: Float[Array, ""]) -> Any:
        """Return a factorization of I − length·J, as a pytree."""
        ...

    def solve(self, factors: Any, vector: Float[Array, " size"]) -> Float[Array, " size"]:
        """Return (I − length·J)⁻¹ `vector`, given the `factors` from `factorize`."""
        ...

    def compute_mode_matrix(self, length: Float[Array, ""]) -> Float[Array, "modes modes"]:
        """Return J, or a smaller matrix that shares those modes of J that grow markedly in time `length`."""
        ...


class DenseJacobian(NamedTuple):
    """The Jacobian J of an ODE's right-hand side as one matrix, for implicit steps of size `length` in α."""

    matrix: Float[Array, "size size"]

    def factorize(self, length: Float[Array, ""]) -> Float[Array, "size size"]:
        """Return the explicit inverse (I − length·J)⁻¹."""
        return linalg.invert(jnp.eye(len(self.matrix)) - length * self.matrix)

    def solve(
        self, factors: Float[Array, "size size"], vector: Float[Array, " size"]
    ) -> Float[Array, " size"]:
        """Return (I − length·J)⁻¹ `vector`, where `factors` is that inverse, from `factorize`."""
        return (factors * vector[None, :]).sum(1)

    def compute_mode_matrix(self, length: Float[Array, ""]) -> Float[Array, "size size"]:
        """Return J itself for any `length`. The solver finds unstable modes from its eigenvalues."""
        return self.matrix


def compute_flow_jacobian(
    equations: Equations, flow: Flow, alpha: Float[Array, ""], point: Float[Array, " size"]
) -> Jacobian:
    """Return the Jacobian J of the ODE's right-hand side at the state vector `point`, for an implicit step.

    `equations`, `alpha` and `point` must have no derivatives. A step's derivatives do not need those of J.
    """
    if equations.has_per_band_rates:
        return BandJacobian.from_point(equations, alpha, point)
    return DenseJacobian(lax.stop_gradient(jax.jacfwd(flow, 1)(alpha, point)))


class ImplicitInterpolant(NamedTuple):
    """The polynomial in α that interpolates the ODE's state vector (a point) within an implicit step.

    The step starts from `point` at `begin`, and is extrapolated from sequences of 1, …, 6 Euler substeps.
    """

    begin: Float[Array, ""]
    end: Float[Array, ""]
    point: Float[Array, " size"]
    changes: Float[Array, "substeps size"]
    """The total change of `point` after each substep of each sequence."""

    def evaluate(self, alpha: Float[Array, ""]) -> Float[Array, " size"]:
        """Return the point at a time within the step."""
        fraction = (alpha - self.begin) / (self.end - self.begin)
        powers = jnp.stack([fraction**p for p in range(1, IMPLICIT_ORDER + 1)])
        return self.point + (powers @ _compute_interpolation_weights(IMPLICIT_ORDER)) @ self.changes

    @property
    def midpoint_error(self) -> Float[Array, " size"]:
        """The difference from the interpolant of one order lower, at the middle of the step."""
        weights = _compute_interpolation_weights(IMPLICIT_ORDER)
        lower_order_weights = _compute_interpolation_weights(IMPLICIT_ORDER - 1)
        powers = 0.5 ** np.arange(1, IMPLICIT_ORDER + 1)
        return jnp.dot(powers @ (weights - lower_order_weights), self.changes)


def take_implicit_step(
    flow: Flow,
    jacobian: Jacobian,
    begin: Float[Array, ""],
    end: Float[Array, ""],
    point: Float[Array, " size"],
) -> tuple[Float[Array, " size"], Float[Array, " size"], ImplicitInterpolant]:
    """Take one extrapolated linearly implicit Euler step. Return the new point, its error and an interpolant.

    The step is covered by sequences of n = 1, …, 6 substeps of length h = (end − begin)/n,

        y ← y + h (I − hJ)⁻¹ (f(α, y) + h ∂f/∂α),

    whose results are extrapolated to h = 0. The order does not depend on `jacobian` being exact, and there is
    no iteration. Diffrax's implicit solvers iterate on each stage's derivative, and stall once that is a
    small difference of large terms.
    """
    substep_counts = np.arange(1, IMPLICIT_ORDER + 1)
    substep_lengths = (end - begin) / substep_counts
    first_slope, delayed_slope = lax.map(
        lambda alpha: flow(alpha, point), jnp.array([begin, begin + substep_lengths[-1]])
    )

    def run_sequence(sequence: tuple[Array, Array, Any]) -> Float[Array, "order size"]:
        """Cover the step with equal implicit Euler substeps, given (count, length, Jacobian factors).

        Return the total change of the state `point` after each substep, one in each row, padded with zeros.
        """
        substep_count, length, factors = sequence
        # h ∂f/∂α. Without it, stiff components would lag one substep behind a schedule, except at the start.
        time_term = (delayed_slope - first_slope) * IMPLICIT_ORDER / substep_count

        def take_substep(index: Array, changes: Array) -> Array:
            """Set row `index` of `changes` to the previous row plus one linearly implicit Euler substep."""
            slope = flow(begin + index * length, point + changes[index - 1])
            return changes.at[index].set(
                changes[index - 1] + length * jacobian.solve(factors, slope + time_term)
            )

        def take_substep_if_needed(index: Array, changes: Array) -> Array:
            return lax.cond(index < substep_count, take_substep, lambda _, changes: changes, index, changes)

        changes = jnp.zeros((IMPLICIT_ORDER, len(point)))
        changes = changes.at[0].set(length * jacobian.solve(factors, first_slope + time_term))
        # Reverse mode needs a loop of fixed length.
        return lax.fori_loop(1, IMPLICIT_ORDER, take_substep_if_needed, changes)

    factors = jax.vmap(jacobian.factorize)(lax.stop_gradient(substep_lengths))
    changes = lax.map(run_sequence, (substep_counts, substep_lengths, factors))
    final_changes = changes[substep_counts - 1, substep_counts - 1]
    substep_changes = changes[*np.tril_indices(IMPLICIT_ORDER)]
    weights = _compute_extrapolation_weights(1)
    lower_order_weights = _compute_extrapolation_weights(2)
    new_point = point + weights @ final_changes
    error = (weights - lower_order_weights) @ final_changes
    return new_point, error, ImplicitInterpolant(begin, end, point, substep_changes)


def _compute_extrapolation_weights(min_substep_count: int) -> np.ndarray:
    """Return the weights that extrapolate the results of 1, …, 6 Euler substeps to the substep size h = 0.

    Sequences of fewer than `min_substep_count` substeps get the weight 0.
    """
    counts = range(min_substep_count, IMPLICIT_ORDER + 1)
    weights = [math.prod(n / (n - m) for m in counts if m != n) for n in counts]
    return np.array([0] * (min_substep_count - 1) + weights)


def _compute_interpolation_weights(order: int) -> np.ndarray:
    """Return the matrix that maps an implicit step's substeps to the coefficients of its interpolant.

    The step is covered by sequences of n = 1, …, 6 substeps. The change after substep i of n is a polynomial
    in i/n and 1/n, which the first `order` sequences determine. Row p is for the power p + 1 of the elapsed
    fraction of the step. The interpolant is that polynomial at 1/n = 0.
    """
    n, i = np.add(np.tril_indices(order), 1)
    terms = [(i / n) ** p / n**q for q in range(order) for p in range(1, order - q + 1)]
    weights = np.linalg.inv(np.transpose(terms))[:order]
    return np.pad(weights, [(0, IMPLICIT_ORDER - order), (0, math.comb(IMPLICIT_ORDER + 1, 2) - len(n))])
