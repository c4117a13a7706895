"""What a rule declares to the simulator and to the solver, beyond its equations."""

from collections.abc import Callable
from typing import Any, NamedTuple


class StepTraits(NamedTuple):
    """How to simulate a rule at finite N. `AbstractRule.step_traits` returns it.

    Attributes:
        block: How many updates `learn` is given at once. It changes results only by rounding.
        memory: The peak number of array entries that the rule's memory needs in one run.
        reducible: Whether `respond` is the whole update, so that the reduced method applies.
        spare_inputs: Whether each update needs a second, independent input.
        whitens_inputs: Whether the rule is told the inputs' covariance, so that `step` sees white inputs.
        transformed: For a rule that is invariant under linear changes of coordinates, the function that
            transforms its memory. The rule then runs in white coordinates, where neither its rounding nor
            its cost depends on the covariance.
        any_block: Whether larger blocks than `block` are allowed, where the device has memory for them.

    Examples:
        >>> aj.SGD(1.0).step_traits(k=2, n=100, batch=1).reducible
        True
    """

    block: int
    memory: int = 0
    reducible: bool = False
    spare_inputs: bool = False
    whitens_inputs: bool = False
    transformed: Callable[..., Any] | None = None
    any_block: bool = False


class Margin(NamedTuple):
    """A stability margin for `tune`: a setting must keep a low error when some rates are increased.

    Attributes:
        judge: The rule whose theory is solved at the increased rates.
        rates: The names of that rule's fields to increase.

    Examples:
        >>> aj.ANGD(0.1, 0.2).flow_traits(k=2, m=2).margin.rates
        ('eta', 'rho')
    """

    judge: Any
    rates: tuple[str, ...]


class FlowTraits(NamedTuple):
    """How to solve and tune a rule's N → ∞ equations. `AbstractRule.flow_traits` returns it.

    Attributes:
        size: The number of array entries in one evaluation of the flow, to within a small factor.
        advice: The likely cause to report when a solve fails.
        holds: Maps the memory to False once it has left the region where the equations are valid.
        settled: Maps the memory to False while it may still change enough to destabilise a perfect student.
        margin: The `Margin` for `tune`, if finite runs can diverge at rates where the theory does not.
        is_scale_invariant: Whether it learns at the rate η for any scale of the outputs, as NGD does.
        uses_nodes: Whether it averages by quadrature even for an activation with closed forms.
        needs_resolved_noise: Whether its memory is regularised at the floor, which would bias the derivative
            in a noise of zero.

    Examples:
        >>> aj.NGD(0.1).flow_traits(k=2, m=2).is_scale_invariant
        True
    """

    size: int = 0
    advice: str = "eta is probably too large"
    holds: Callable[[Any], Any] = lambda memory: True
    settled: Callable[[Any], Any] = lambda memory: True
    margin: Margin | None = None
    is_scale_invariant: bool = False
    uses_nodes: bool = False
    needs_resolved_noise: bool = False
