"""A schedule defined by a user's function of α, stored as a traced JAX program."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Never, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import eval_jaxpr
from jaxtyping import Float

from .. import checks
from ..checks import Numbers
from ..numerics.program_digest import compute_program_digest, list_primitives
from .jumps import reject_jump_time_derivatives
from .schedule import AbstractSchedule

SAMPLE_RESOLUTION = 2.0**-14
"""The relative spacing Δα/α at which a function is sampled, since its jumps and extrema are unknown."""
_SAMPLE_COUNT = 2**18  # At that resolution, the samples cover seven decades of α.
# These primitives change the derivatives, but do not appear in the lowered code of the values.
_DERIVATIVE_OVERRIDES = {"custom_jvp_call", "custom_vjp_call", "stop_gradient"}


class _Program:
    """A hashable jaxpr. Two are equal if they lower to the same code for the values and the derivatives.

    It is a static field of `Function`, so equal functions share compiled code.
    """

    def __init__(self, jaxpr: Any, name: str) -> None:
        self.jaxpr = jaxpr
        self.name = name
        self.digest = self._compute_digest()

    def __call__(self, constants: list[Array], alpha: Array) -> Array:
        """Evaluate the jaxpr at `alpha`, with `constants` as the arrays that the function closed over."""
        return eval_jaxpr(self.jaxpr, constants, alpha)[0]

    def _compute_digest(self) -> str | None:
        """Return a hash of the lowered code, or None if that code does not identify the function."""
        primitives = list_primitives(self.jaxpr)
        if any("callback" in name for name in primitives):
            return None  # All host callbacks lower to the same text.

        def evaluate_program(constants: list[Array], alpha: Array) -> Any:
            """Return the value to be hashed, and also a VJP if the function overrides its derivatives."""
            if primitives.isdisjoint(_DERIVATIVE_OVERRIDES):
                return self(constants, alpha)
            value, pullback = jax.vjp(self, constants, alpha)
            return value, [x for x in jax.tree.leaves(pullback(value)) if eqx.is_inexact_array(x)]

        variables = self.jaxpr.constvars + self.jaxpr.invars
        *constants, alpha = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in variables)
        try:
            return compute_program_digest(jax.jit(evaluate_program).trace(constants, alpha))
        except ValueError:  # The function has no reverse-mode derivative, for example due to a while loop.
            return None

    def __eq__(self, other: object) -> bool:
        """Compare by the hash of the lowered code. A program without such a hash equals only itself."""
        return self is other or (
            isinstance(other, _Program) and self.digest is not None and self.digest == other.digest
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    def __deepcopy__(self, _: Any) -> Self:
        """Return `self`, which is immutable. The default would call `__reduce__`, which raises."""
        return self

    def __reduce__(self) -> Never:
        """Raise a TypeError, because a jaxpr cannot be pickled."""
        raise TypeError(
            f"the function {self.name} is stored as a traced JAX program, which cannot be pickled; "
            "save a curve with to_xarray, and construct an Activation again from its function"
        )


class Function(AbstractSchedule):
    """A user's function of one scalar (usually the time α), traced into a JAX program.

    The arrays that it closes over are the pytree leaves `constants`. Changes to the closure after tracing
    have no effect on it.
    """

    constants: list[Array]
    program: _Program = eqx.field(static=True)

    has_fixed_dtypes: ClassVar[bool] = True
    has_known_features: ClassVar[bool] = True

    @classmethod
    def from_callable(
        cls, name: str, function: Callable[[Array], Any], dtype: Any, variable_name: str = "α"
    ) -> Self:
        """Trace `function` for a scalar argument.

        Args:
            name: The name of the parameter that was given `function`, for error messages.
            function: A function of one scalar.
            dtype: The dtype of the argument and of the result.
            variable_name: The name of the argument, for error messages.

        Raises:
            TypeError: If JAX cannot trace `function`.
        """
        try:
            # JAX caches traces by function identity. A new lambda forces it to read the closure again.
            jaxpr = jax.make_jaxpr(lambda alpha: jnp.asarray(function(alpha), dtype))(np.zeros((), dtype))
        except TypeError as error:
            raise TypeError(
                f"{name} must be an elementwise function of {variable_name} that JAX can trace: use "
                "jax.numpy instead of math or numpy, and jnp.where instead of `if`"
            ) from error
        function_name = getattr(function, "__name__", type(function).__name__)
        return cls(list(jaxpr.consts), _Program(jaxpr.jaxpr, function_name))

    def __call__(self, alpha: Array) -> Array:
        """Return the value at the scalar `alpha`, which is cast to the `dtype` of the trace."""
        return self.program(self.constants, jnp.asarray(alpha, self.dtype))

    @property
    def dtype(self) -> np.dtype:
        """The dtype for which the function was traced."""
        return self.program.jaxpr.invars[0].aval.dtype

    def get_stop_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return an empty array: no time at which an ODE solver must end a step is known in advance."""
        return jnp.zeros(0)  # The solver detects a function's discontinuities within each step.

    def get_sample_times(self, end: Numbers) -> Float[Array, " times"]:
        """Return 0 and dense log-spaced times up to `end`, since the function's extrema are unknown."""
        return create_sample_times(end).astype(self.dtype, copy=False)

    def scale_values(self, factor: Numbers) -> Self:
        """Return the newly traced function α ↦ `factor` · self(α)."""
        return self.from_callable("a rate", lambda alpha: factor * self(alpha), self.dtype)

    def shift_time_origin(self, alpha: Numbers) -> Self:
        """Return the newly traced function t ↦ self(`alpha` + t)."""
        return self.from_callable("a schedule", lambda elapsed: self(alpha + elapsed), self.dtype)

    def create_sensitivity(self) -> Self:
        """Return the function's derivative along a fixed random direction in its `constants`.

        The result is a function of α. The solver samples it for pulses that appear only in a derivative.
        """
        return self.from_callable(
            "a schedule",
            lambda alpha: compute_random_directional_derivative(lambda function: function(alpha), self),
            self.dtype,
        )

    def guard_jump_derivatives(self, name: str, end: Numbers) -> Self:
        """Return an equal function that raises if differentiated in the time of a jump before α = `end`.

        `name` is the name of the parameter, for the error message.
        """
        if not checks.is_traced(self.constants):
            return self
        times = self.get_sample_times(end)
        constants = reject_jump_time_derivatives(name, self.program, self.constants, times)
        return type(self)(constants, self.program)


def compute_random_directional_derivative[Tree](function: Callable[[Tree], Array], tree: Tree) -> Array:
    """Return the derivative of `function` at `tree` along a fixed random direction in its float leaves.

    Entries that are not finite become 0.
    """
    floats, static = eqx.partition(tree, eqx.is_inexact_array)
    rng = np.random.default_rng(0)
    direction = jax.tree.map(
        lambda x: (rng.uniform(0.5, 1.5, x.shape) * (abs(x) + 1)).astype(x.dtype), floats
    )
    derivative = jax.jvp(lambda floats: function(eqx.combine(floats, static)), (floats,), (direction,))[1]
    return jnp.nan_to_num(derivative, posinf=0, neginf=0)


def create_sample_times(end: Numbers) -> Any:
    """Return 2¹⁸ + 1 times from 0 to `end`. All but the first are log-spaced at `SAMPLE_RESOLUTION`."""
    if checks.is_traced(end):  # Computing the times in the program avoids storing them as a large constant.
        return end * _create_unit_times(jnp)
    return np.asarray(end) * _get_cached_unit_times()


def _create_unit_times(xp: Any) -> Any:
    """Return 0, then `_SAMPLE_COUNT` log-spaced times that end at 1. `xp` is `numpy` or `jax.numpy`."""
    exponents = xp.arange(-_SAMPLE_COUNT, 1)
    return xp.where(exponents > -_SAMPLE_COUNT, xp.exp(SAMPLE_RESOLUTION * exponents), 0)


@functools.cache
def _get_cached_unit_times() -> np.ndarray:
    return _create_unit_times(np)
