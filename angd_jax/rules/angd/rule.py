"""The ANGD rule."""

from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ... import checks
from ...checks import Condition, Numbers, Real
from ...data.inputs import AbstractInputs
from ...expectations.committee import AbstractCommitteeAverages
from ...order_parameters import Overlaps
from ...schedules.evaluation import to_array_or_function
from ...tasks.base import AbstractTask
from ...tasks.committee import Committee
from ..base import AbstractRule, Block, UpdateAfter
from ..ngd import require_regular_fisher
from ..state import State, Student, Update
from ..traits import FlowTraits, Margin, StepTraits
from . import blocked
from .corrected_closure import CorrectedClosure
from .estimate import PEAK_MATRIX_COPIES, FisherEstimate
from .paper_closure import PaperClosure

type Closure = CorrectedClosure | PaperClosure
_CLOSURE_TYPES = {"corrected": CorrectedClosure, "paper": PaperClosure}


class ANGD(AbstractRule):
    """Adaptive natural gradient descent, which uses a running estimate P of the inverse Fisher matrix.

    For each example, with the error e and the output's gradient v in the student's weights J:

        J   ← J − (η/N) e P v
        P⁻¹ ← (1 − ρ/N) P⁻¹ + (ρ/N) v vᵀ

    P has the shape (KN, KN). It starts as the identity, or as the `inverse_fisher` of a given `State`. A
    guard limits its growth in directions that the data do not excite (docs/own-data.md).

    Args:
        eta: The learning rate η ≥ 0, as a number or a function of α.
        rho: The estimate's rate, 0 < ρ < N, as a number or a function of α. P averages over about N/ρ
            examples.
        closure: The approximation that `solve` uses for N → ∞ (docs/angd-theory.md): "corrected", or "paper"
            for that of Inoue, Park and Okada. It has no effect on the updates at finite N.
        shared_inputs: If False, P is updated from a second, independent input.

    Raises:
        ValueError: If a rate is out of range, or `closure` is not one of those two.

    Examples:
        >>> task = aj.Committee.from_angle(1.0)
        >>> curve = aj.solve(task, aj.ANGD(eta=0.1, rho=0.2), [10.0])
        >>> print(f"{curve.eps_g[-1]:.2f}")
        0.14
    """

    rho: Real
    closure: str = eqx.field(static=True)
    shared_inputs: bool = eqx.field(static=True)

    task_type: ClassVar[type[AbstractTask]] = Committee
    has_blocked_step = checks.declare_capability("step")
    accepts_scheduled_blocks = checks.declare_capability("learn")
    has_flow_on_bands = checks.declare_capability("flow")
    has_smooth_flow = checks.declare_capability("flow")

    def __init__(
        self, eta: Numbers, rho: Numbers, *, closure: str = "corrected", shared_inputs: bool = True
    ) -> None:
        """Store the rates and the options, which `conditions` validates."""
        self.eta = eta
        self.rho = to_array_or_function("rho", rho)
        self.closure = closure
        self.shared_inputs = shared_inputs

    def conditions(self) -> Iterator[Condition]:
        """Validate the two options, and yield the conditions η ≥ 0 and ρ > 0."""
        yield from super().conditions()
        checks.require_choice("closure", self.closure, *_CLOSURE_TYPES)
        checks.require_choice("shared_inputs", self.shared_inputs, True, False)
        yield checks.check_range("rho", self.rho, 0, strict=True)

    def check_start(self, student: Student, inputs: AbstractInputs, n: int | None) -> None:
        """Check that the rule can start from `student`, in `n` dimensions or, if `n` is None, in the theory.

        Raises:
            ValueError: If the inputs come in batches, if ρ ≥ `n`, or if the closure does not apply to
                `student` and `inputs`.
        """
        if inputs.batch > 1:
            raise ValueError(
                "ANGD requires one input per update, but these Correlated inputs have batch = "
                f"{inputs.batch}; use SGD or NGD"
            )
        if n is not None:
            rho = checks.to_numpy_if_concrete(self.rho)
            reason = "each example replaces the fraction rho/N of the Fisher estimate"
            checks.require((rho < n, f"rho must be less than N = {n}, as {reason}; got {rho}"))
            if not self.shared_inputs and not self.has_blocked_step:
                raise ValueError(
                    f"shared_inputs=False requires a second input, but {type(self).__name__} overrides "
                    "`step`, which receives only one; use shared_inputs=True"
                )
        elif self.closure == "paper":
            message = (
                "ANGD's paper closure is for white inputs; for a Spectrum or a covariance, use "
                'closure="corrected"'
            )
            checks.require((inputs.is_white, message))
            require_regular_fisher("ANGD's paper closure", student)
            Q = checks.to_numpy_if_concrete(student.Q)
            has_full_rank = checks.get_namespace(Q).linalg.matrix_rank(Q) == len(Q)
            message = "ANGD's paper closure cannot start from a singular Q; use linearly independent units"
            checks.require((has_full_rank, message))
        else:
            # At finite N, identical units separate only by rounding, once the estimate has wound up. The
            # theory cannot describe that.
            unit_head = checks.get_namespace(student.Q).ones(len(student.Q))
            require_regular_fisher("ANGD's theory", student._replace(head=unit_head))

    # Finite N

    def prepare(self, state: State) -> State:
        """Return `state` with a `FisherEstimate` as its memory. An existing estimate is kept."""
        if isinstance(state.memory, FisherEstimate):
            return state
        k, n = state.weights.shape
        estimate = FisherEstimate.create_initial(k, n, state.weights.dtype, state.inverse_fisher)
        return state.replace_memory(estimate)

    def step(
        self,
        state: State,
        inputs: Float[Array, "batch N"],
        targets: Float[Array, " batch"],
        eta: Float[Array, ""],
    ) -> Update:
        """Return the change in J, and the new estimate, after one example. `batch` must be 1."""
        block = Block(inputs[None], targets[None], eta[None], jnp.ones(1, bool))
        return blocked.learn_block(state, block, self.rho)[0]

    def learn(self, state: State, block: Block) -> tuple[Update, UpdateAfter]:
        """Apply all of a block's updates, with one pass over P.

        Returns:
            The update for the whole block, and a function that returns the change in J after the first
            `count` updates.
        """
        return blocked.learn_block(state, block, (block.values or {}).get("rho", self.rho))

    def step_traits(self, k: int, n: int, batch: int) -> StepTraits:
        """Return how to simulate `k` units in `n` dimensions: the updates per block and the peak memory."""
        return StepTraits(
            blocked.choose_block_size(k, n),
            PEAK_MATRIX_COPIES * (k * n) ** 2,
            spare_inputs=not self.shared_inputs,
            # A subclass need not be invariant under a change of coordinates.
            transformed=FisherEstimate.change_coordinates if type(self) is ANGD else None,
        )

    # N → ∞

    def flow_memory(self, task: AbstractTask) -> Closure:
        """Return the order parameters that describe P in the N → ∞ theory, at α = 0."""
        return _CLOSURE_TYPES[self.closure].from_task(task)

    def flow(
        self, averages: AbstractCommitteeAverages, memory: Closure, eta: Float[Array, ""]
    ) -> tuple[Overlaps, Closure]:
        """Return d/dα of the overlaps, and of `memory`, the order parameters that describe P as N → ∞."""
        motion, memory_rates = memory.flow(averages, eta, self.rho, self.shared_inputs)
        return averages.velocity_of(motion), memory_rates

    def flow_traits(self, k: int, m: int) -> FlowTraits:
        """Return how to solve and tune the closure, for `k` student units and `m` teacher units.

        That is its memory use, its tests of validity and convergence, and its stability margin for `tune`.
        """
        if self.closure == "corrected":
            return FlowTraits(
                CorrectedClosure.estimate_workspace_size(k, m),
                "eta or rho is probably too large, or the inputs' variances are, so that ANGD diverges",
                settled=CorrectedClosure.is_initial_estimate_negligible,
                margin=Margin(self, ("eta", "rho")),
                uses_nodes=True,
                needs_resolved_noise=True,
                is_scale_invariant=True,
            )
        advice = (
            "the paper's closure breaks down (Ω̃ gets an eigenvalue with real part ≤ 0) at many settings "
            'where ANGD learns; use closure="corrected", or lower eta'
        )
        # The paper's closure cannot predict divergence, so the corrected closure evaluates its margin.
        margin = checks.replace(self, closure="corrected").flow_traits(k, m).margin
        return FlowTraits(
            k**4, advice, holds=PaperClosure.has_positive_eigenvalues, margin=margin, is_scale_invariant=True
        )
