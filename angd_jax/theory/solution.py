"""The state that the solver carries from one step to the next."""

import enum
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float, Int

# The columns of `Tape.rows`. The point fills all columns from `TAPE_POINT_COLUMN` on.
TAPE_BEGIN_COLUMN = 0
TAPE_END_COLUMN = 1
TAPE_METHOD_COLUMN = 2
TAPE_POINT_COLUMN = 3


class Status(enum.IntEnum):
    """The method of a running solve, or the reason why it terminated. Values below `FINISHED` are running."""

    EXPLICIT = 0
    IMPLICIT = 1
    FINISHED = 2
    STALLED = 3  # The steps are too short to reach the last time.
    NOT_FINITE = 4
    DIVERGED = 5
    INVALID_MEMORY = 6  # The rule's memory has left the region where its flow is valid.
    INVALID_INPUT = 7  # A traced argument failed validation.
    UNRESOLVED = 8  # Two student units separated at a time that depends on the quadrature error.


class Solution(NamedTuple):
    """The complete state of a solve, so that pausing and resuming it does not change the result.

    `point` is the ODE's state at `alpha`: the flat vector of order parameters and rule memory.
    """

    status: Int[Array, ""]
    alpha: Float[Array, ""]
    final_alpha: Float[Array, ""]
    point: Float[Array, " size"]
    eps_g: Float[Array, ""]
    step_size: Float[Array, ""]
    """The length proposed for the next step."""
    slope: Float[Array, " size"]
    """The flow at `point`, if the last step was explicit."""
    attempt_count: Int[Array, ""]
    """The number of steps so far, accepted or rejected."""
    window_start_alpha: Float[Array, ""]
    """α at the last progress check."""
    max_relative_error_change: Float[Array, ""]
    """The largest relative change of ε_g in one step since the last progress check."""
    recorded: Float[Array, "times recorded"]
    """The coordinates at the requested times. The first `recorded_count` rows have been written."""
    recorded_count: Int[Array, ""]
    sensitivity_control: Any = None
    """A `SensitivityControl`, if the solve is differentiated."""
    tape: Any = None
    """A `Tape`, if the solve is to be differentiated in reverse mode."""
    curve: Any = None
    """The `Observables` at each of `alphas`, NaN after a failure. Set by `advance_solution`, as is `ok`."""
    ok: Any = None


class Tape(NamedTuple):
    """A ring buffer of the most recent accepted steps, for reverse-mode differentiation."""

    rows: Float[Array, "capacity columns"]
    """For each step: its start time, its end time, its method as a `Status`, and its initial point."""
    step_count: Int[Array, ""]
    """The number of accepted steps, including those that have been overwritten."""
    stop_alpha: Float[Array, ""]
    """The solve terminates once it has reached this time."""
