"""An activation defined by a user's function, with numerical Gaussian averages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ... import checks
from ...schedules.function import Function
from .base import VERIFIED_METHODS, AbstractActivation
from .profile import require_finite_averages, run_probe


class Activation(AbstractActivation):
    """The activation g(x) = `function`(x), whose Gaussian averages are computed numerically.

    The constructor traces `function`, so later changes to the Python values that it closes over have no
    effect. ε_g is differentiable in any JAX array that it closes over. See docs/activations.md for the
    methods and their accuracy.

    Args:
        function: An elementwise function written in `jax.numpy`. A student's activation must be continuous;
            a teacher's may have jumps.

    Raises:
        TypeError: If `function` is not callable, or JAX cannot trace it.
        ValueError: If `function` is not elementwise, or its Gaussian averages are infinite, as for a cusp or
            a pole.

    Examples:
        >>> tanh = aj.Activation(jnp.tanh)
        >>> round(float(tanh(1.0)), 4)
        0.7616
        >>> task = aj.Committee.from_angle(1.0, activation=tanh)
    """

    function: Function
    in_float32: Function
    is_verified = checks.declare_capability(*VERIFIED_METHODS)

    def __init__(self, function: Callable[[Array], Any]) -> None:
        """Trace `function` in the default float dtype and in float32, and validate it."""
        if not callable(function):
            raise TypeError(f"Activation requires a callable such as jnp.tanh, got function={function!r}")
        name = getattr(function, "__name__", type(function).__name__)
        try:
            self.function, self.in_float32 = (
                Function.from_callable("an Activation", function, jax.dtypes.canonicalize_dtype(dtype), "x")
                for dtype in (float, np.float32)
            )
            # An elementwise function gives the same result on an array as on each of its elements.
            points = np.random.default_rng(0).normal(size=(3, 5)) * 2
            array_result, scalar_results = run_probe(lambda g, x: (function(x), g(x)), self, points)
            preserves_shape = np.shape(array_result) == scalar_results.shape == points.shape
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"the activation {name} must act elementwise, and accept a scalar input: {error}"
            ) from error
        if not preserves_shape or (
            isinstance(scalar_results, np.ndarray)
            and not np.allclose(array_result, scalar_results, rtol=1e-4, atol=1e-5, equal_nan=True)
        ):
            raise ValueError(
                f"the activation {name} must act elementwise, but it changes the shape of its input, or "
                "one output element depends on several input elements"
            )
        require_finite_averages(self, name)

    def _get_name(self) -> str:
        """Return the name of the user's function, for error messages."""
        return self.function.program.name

    def __call__(self, x: Array) -> Array:
        """Return g(x), elementwise.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape: float32 if `x` is float32, and otherwise JAX's default float dtype.
        """
        x = jnp.asarray(x)
        values = jax.vmap(self.in_float32 if x.dtype == np.float32 else self.function)(x.ravel())
        return values.reshape(x.shape + values.shape[1:])
