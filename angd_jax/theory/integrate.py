"""The Python loop that runs compiled chunks of steps, for one solve, its derivatives, or a batch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Int

from .. import checks
from ..executor.chunks import ChunkSizeController, run_in_chunks
from ..executor.members import MemberBatch, map_members
from ..numerics.batching import compute_batch_max
from ..numerics.device_profile import get_device_profile
from .equations import Equations
from .solution import TAPE_POINT_COLUMN, Solution, Status, Tape
from .stepping import advance_solution, initialize_solution

type SolverStage = Callable[[Equations, Any], Solution]
"""Maps the equations and the previous state (None at first) to the next state."""
type PercentCallback = Callable[[int], Any]
"""Called with the percentage completed after each chunk."""

LONG_SOLVE_ALPHA = 1e5
"""Under `jit`, only a solve that is known to go beyond this α is compiled with both step methods."""

_MAX_TAPE_STEPS = 2048
_MAX_TAPE_ENTRIES = 2**22


class SolveGroup(Protocol):
    """A pytree of one or more ODE solves that advance together.

    A stage is a function that initializes the state of one solve, or advances it by a chunk of steps.
    """

    @property
    def is_always_implicit(self) -> bool:
        """True if the task needs implicit steps throughout."""
        ...

    def apply_stage(self, stage: SolverStage, solution: Any, tangents: Any) -> tuple[Solution, Any]:
        """Return the state after `stage`, and its derivatives if there are any. Both start as None."""
        ...


class SingleSolve(NamedTuple):
    """A `SolveGroup` of one ODE solve, without forward-mode derivatives."""

    equations: Equations
    tape_stop_alpha: Any = None
    """If not None, the solve records a `Tape`, and terminates once it has reached this time."""

    @property
    def is_always_implicit(self) -> bool:
        """True if the task is stiff, and so needs implicit steps throughout."""
        return self.equations.task.is_stiff

    def apply_stage(self, stage: SolverStage, solution: Any, tangents: None) -> tuple[Solution, None]:
        """Initialize or advance `solution` by the function `stage`. Return it, and None for its tangents.

        If `tape_stop_alpha` is set, a new solution gets an empty `Tape`, which records steps for reverse
        mode.
        """
        solution = stage(self.equations, solution)
        if self.tape_stop_alpha is not None and solution.tape is None:
            column_count = TAPE_POINT_COLUMN + len(solution.point)
            row_count = max(8, min(_MAX_TAPE_STEPS, _MAX_TAPE_ENTRIES // column_count))
            rows = jnp.zeros((row_count, column_count))
            tape = Tape(rows, jnp.zeros((), int), jnp.asarray(self.tape_stop_alpha))
            solution = solution._replace(tape=tape)
        return solution, None


class LinearizedSolve(NamedTuple):
    """One ODE solve with its forward-mode derivatives, which have a leading axis over the `directions`."""

    active: Equations
    """The leaves of the equations that are differentiated, as from `eqx.partition`."""
    inactive: Equations
    """The other leaves."""
    directions: Equations
    """Tangents of `active`, stacked along a leading axis."""

    @property
    def is_always_implicit(self) -> bool:
        """True if the task is stiff, and so needs implicit steps throughout."""
        return self.inactive.task.is_stiff

    def apply_stage(self, stage: SolverStage, solution: Any, tangents: Any) -> tuple[Solution, Any]:
        """Initialize or advance `solution` by the function `stage`, under `jax.jvp` in each direction.

        Return the new state, and the tangents of its floating-point leaves.
        """
        floats, non_floats = eqx.partition(solution, eqx.is_inexact_array)

        def run_stage(active: Equations, floats: Any) -> tuple[Any, Any]:
            solution = stage(eqx.combine(active, self.inactive), eqx.combine(floats, non_floats))
            return eqx.partition(solution, eqx.is_inexact_array)

        def compute_jvp(direction: Equations, tangent: Any) -> Any:
            return jax.jvp(run_stage, (self.active, floats), (direction, tangent), has_aux=True)

        compute_jvps = jax.vmap(compute_jvp, out_axes=(None, 0, None))
        new_floats, tangents, new_non_floats = compute_jvps(self.directions, tangents)
        return eqx.combine(new_floats, new_non_floats), tangents


class BatchedSolve(NamedTuple):
    """ODE solves of equations with the same pytree structure, sharded over `mesh`.

    `batch` holds their stacked `Equations`, and `member_indices` their indices among all problems.
    """

    batch: MemberBatch
    member_indices: Int[Array, " batch"]
    mesh: Mesh

    @property
    def is_always_implicit(self) -> bool:
        """True if the tasks are stiff, and so need implicit steps throughout."""
        return self.batch.shared.task.is_stiff

    def apply_stage(self, stage: SolverStage, solution: Any, tangents: None) -> tuple[Solution, None]:
        """Initialize or advance each solve by the function `stage`.

        Return their states, stacked along a leading axis, and None for the tangents.
        """

        def run_stage(equations: Equations, _: Array, solution: Any) -> Solution:
            return stage(equations, solution)

        # On a CPU, sequential solves are faster than a vmap, in which each takes as long as the slowest.
        use_vmap = get_device_profile().vmaps_control_flow
        solution = map_members(
            run_stage, self.mesh, self.batch, self.member_indices, solution, use_vmap=use_vmap
        )
        return solution, None


def integrate(
    solves: SolveGroup, report_progress: PercentCallback = lambda _: None, is_long: bool = True
) -> tuple[Solution, Any]:
    """Run `solves` until they terminate. Return the final state, and its derivatives if there are any.

    The steps run in short chunks, which allows a progress bar and Ctrl-C. Under `jit` there is instead one
    loop for each method, and explicit steps switch to implicit ones only if `is_long`.
    """
    solution, tangents, summary = _run_stage(solves, None, None, None, None, None)
    methods = [Status.IMPLICIT] if solves.is_always_implicit else [Status.EXPLICIT, Status.IMPLICIT]
    summary = checks.to_numpy_if_concrete(summary)
    if checks.is_traced(summary):
        for method in methods[: 1 + is_long]:
            solution, tangents, _ = _run_stage(
                solves, solution, tangents, method, np.array(sys.maxsize), np.array(is_long)
            )
        return solution, tangents
    state = solution, tangents, summary
    for method in methods:
        state = _run_method_in_chunks(solves, state, method, report_progress)
    return state[:2]


def _run_method_in_chunks(
    solves: SolveGroup, state: tuple[Solution, Any, Any], method: Status, report_progress: PercentCallback
) -> tuple[Solution, Any, Any]:
    """Take steps of `method` (explicit or implicit) in short chunks, until no solve is running with it.

    `state` and the result are (solution, tangents, summary), as `_run_compiled_stage` returns them.
    """

    def run_chunk(state: tuple[Solution, Any, Any], max_attempts: int) -> tuple[Solution, Any, Any]:
        """Attempt up to `max_attempts` steps, and return the new (solution, tangents, summary)."""
        solution, tangents, summary = _run_stage(
            solves, *state[:2], method, np.array(max_attempts), np.array(True)
        )
        return solution, tangents, checks.to_numpy_if_concrete(summary)

    def bound_remaining_steps(state: tuple[Solution, Any, Any]) -> int:
        """Return `sys.maxsize` if another chunk is needed, since the step count is unknown, or else 0."""
        solution, _, summary = state
        # A solve that terminates at α = 0 still needs one chunk, to compute its curve.
        is_running = summary[method] or (solution.curve is None and not summary[Status.IMPLICIT])
        return sys.maxsize if is_running else 0

    # The cost of a step is not known yet, but it grows with the size of the system.
    controller = ChunkSizeController(max(1, 50_000 // state[0].point.shape[-1] ** (2 + method)))
    return run_in_chunks(
        state,
        run_chunk,
        bound_remaining_steps,
        controller,
        lambda state: report_progress(100 - int(state[2][-1])),
    )


def _run_stage(
    solves: SolveGroup, solution: Any, tangents: Any, method: Any, max_attempts: Any, may_switch: Any
) -> tuple[Solution, Any, Int[Array, " 3"]]:
    """Initialize the solves if `method` is None, or else attempt up to `max_attempts` steps of `method`.

    Return (solution, tangents, summary) from `_run_compiled_stage`. The curve is removed from its input, so
    that the first and later chunks share one compiled program.
    """
    solution, tangents = (x if x is None else x._replace(curve=None, ok=None) for x in (solution, tangents))
    return _run_compiled_stage(solves, solution, tangents, method, max_attempts, may_switch)


@eqx.filter_jit
def _run_compiled_stage(
    solves: SolveGroup, solution: Any, tangents: Any, method: Any, max_attempts: Any, may_switch: Any
) -> tuple[Solution, Any, Int[Array, " 3"]]:
    """Initialize the solves if `method` is None, and otherwise advance them by `advance_solution`.

    Returns:
        The state, its derivatives, and a summary of three integers: whether any solve is running with
        explicit steps, whether any is with implicit steps, and the largest percentage of α that remains.
    """
    if method is None:
        stage = initialize_solution
    else:
        stage = functools.partial(
            advance_solution, method=method, max_attempts=max_attempts, may_switch=may_switch
        )
    solution, tangents = solves.apply_stage(stage, solution, tangents)
    is_explicit = solution.status == Status.EXPLICIT
    is_implicit = solution.status == Status.IMPLICIT
    is_running = solution.status < Status.FINISHED
    remaining_percent = jnp.where(is_running, 100 - 100 * solution.alpha / solution.final_alpha, 0)
    summary = [compute_batch_max(x.astype(int)) for x in (is_explicit, is_implicit, remaining_percent)]
    return solution, tangents, jnp.stack(summary)
