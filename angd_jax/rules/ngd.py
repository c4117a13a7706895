"""Natural gradient descent with the exact Fisher matrix."""

import functools
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from .. import checks
from ..data.inputs import AbstractInputs
from ..expectations.base import AbstractAverages, Motion
from ..expectations.fisher import Fisher, compute_fisher, compute_fisher_bulk
from ..numerics import linalg
from ..numerics.device_profile import get_device_profile
from ..numerics.iterative import solve_iteratively
from ..numerics.linalg import matmul
from ..tasks.base import AbstractTask
from ..tasks.committee import Committee
from .field_rule import AbstractFieldRule, Response
from .state import Student
from .traits import FlowTraits, StepTraits


class NGD(AbstractFieldRule):
    """Natural gradient descent: J ← J − (η/N) e G⁻¹v, where G = ⟨v vᵀ⟩ at the current J.

    Here e is the student's output minus the label, and v is the output's gradient in J. G is a multiple of
    the identity plus a low-rank part, so the exact step costs O(N), not O(N³).

    Args:
        eta: The learning rate η. It may be a schedule.

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear())
        >>> aj.solve(task, aj.NGD(1.0), [1.0]).eps_g.round(4).tolist()  # exp(−(2η − η²)α)
        [0.3679]
    """

    task_type: ClassVar[type[AbstractTask]] = Committee
    whitens_inputs: ClassVar[bool] = True
    has_smooth_flow = checks.declare_capability("flow", "motion")

    def __init__(self, eta: checks.Numbers) -> None:
        self.eta = eta

    def check_start(self, student: Student, inputs: AbstractInputs, n: int | None) -> None:
        """Raise a ValueError if the Fisher matrix G of the initial `student` is singular."""
        require_regular_fisher("NGD", student)

    def step_traits(self, k: int, n: int, batch: int) -> StepTraits:
        """Return the default simulation traits, with memory for the K² × K² linear solve."""
        return super().step_traits(k, n, batch)._replace(memory=4 * k**4)

    def flow_traits(self, k: int, m: int) -> FlowTraits:
        """Return the solver's traits: K⁴ entries per evaluation, and invariance to the outputs' scale."""
        return FlowTraits(size=k**4, is_scale_invariant=True)

    def respond(
        self, student: Student, fields: Float[Array, "batch K"], targets: Float[Array, " batch"], eta: Array
    ) -> Response:
        """Return N ΔJ = −η e G⁻¹v for one batch with `fields` x = Jξ, as coefficients of ξ and of J."""
        errors, slopes = student.network.backpropagate(fields, targets)
        fisher = compute_fisher(student.network, student.Q)
        # λ⁻¹ gives the step along the inputs, and the spike corrects it within the student's span.
        input_coefficients = linalg.solve(fisher.bulk, (-eta * errors * slopes).T)
        correction = -fisher.apply_spike(matmul(input_coefficients, fields))
        return Response(input_coefficients.T, _solve_in_span(fisher, student.Q, correction))

    def motion(self, averages: AbstractAverages, eta: Array) -> Motion:
        """Return the update's mean and second moment per unit of α, which give the N → ∞ equations."""
        Q, R, _ = averages.overlaps
        fisher = averages.fisher()
        student_gradient, teacher_gradient = jnp.split(averages.gradient(), [averages.k], 1)
        preconditioner = linalg.invert(fisher.bulk)
        # The spike lies in the student's span, so only the student's K² coefficients are coupled.
        teacher_part = matmul(preconditioner, teacher_gradient)
        student_part = _solve_in_span(
            fisher, Q, student_gradient - fisher.apply_spike(matmul(teacher_part, R.T))
        )
        return averages.motion(eta, jnp.hstack([student_part, teacher_part]), preconditioner)


def build_span_matrix(fisher: Fisher, Q: Float[Array, "K K"]) -> Float[Array, "K*K K*K"]:
    """Return the action of the Fisher matrix G on X·J, as a matrix on the flattened coefficients X (K, K).

    G has the blocks λ_ij I + Jᵀ Λ_ij J, so the result has the blocks λ_ij I + Λ_ij Q.
    """
    k = len(Q)
    blocks = matmul(fisher.spike.reshape(-1, k), Q).reshape(k, k, k, k)
    blocks += fisher.bulk[:, :, None, None] * jnp.eye(k, dtype=Q.dtype)[None, None]
    return blocks.swapaxes(1, 2).reshape(k * k, k * k)


def _solve_in_span(
    fisher: Fisher, Q: Float[Array, "K K"], coefficients: Float[Array, "K K"]
) -> Float[Array, "K K"]:
    """Return X such that X·J = G⁻¹(`coefficients`·J), for the Fisher matrix G and `Q` = JJᵀ."""
    if len(Q) <= get_device_profile().max_dense_committee:
        solution = linalg.solve(build_span_matrix(fisher, Q), coefficients.reshape(-1, 1))
        return solution.reshape(coefficients.shape)
    # With the preconditioner λ⁻¹, about 25 iterations of O(K³) replace the dense O(K⁶) solve.
    return solve_iteratively(
        lambda x: matmul(fisher.bulk, x) + fisher.apply_spike(matmul(x, Q)),
        coefficients,
        functools.partial(matmul, lax.stop_gradient(linalg.invert(fisher.bulk))),
    )


_compute_bulk_compiled = eqx.filter_jit(compute_fisher_bulk)


def require_regular_fisher(rule_name: str, student: Student) -> None:
    """Raise a ValueError if the `student` is concrete and its Fisher matrix is singular."""
    bulk = checks.to_numpy_if_concrete(_compute_bulk_compiled(student.network, student.Q))
    if not isinstance(bulk, np.ndarray):
        return
    activation_name = type(student.activation).__name__
    checks.require(
        checks.check_finite(f"the derivative of the activation {activation_name}'s `product`", bulk)
    )
    scales = np.sqrt(np.abs(bulk.diagonal()))
    if (
        not scales.all()
        or np.linalg.eigvalsh(bulk / np.outer(scales, scales))[0] < 10 * np.finfo(bulk.dtype).eps
    ):
        raise ValueError(
            f"{rule_name} cannot start from a singular Fisher matrix. The student has identical or opposite "
            "units (Q = 0 is one case), several Linear units"
            + ("" if np.all(student.head) else ", or a zero in its head")
        )
