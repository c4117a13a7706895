"""The interface of an activation, and the validation of users' own."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ... import checks
from ...checks import AbstractValidated, capabilities
from . import breakpoints, profile
lazy from . import expansion  # It imports two subclasses.

type Covariance = Sequence[Sequence[Array]]
"""`cov[a][b]` is the covariance of fields a and b. The entries broadcast against each other."""

VERIFIED_METHODS = ("__call__", "slope", "product", "four_point")
"""The methods on which `is_verified` depends."""

_TEST_POINTS = np.linspace(-8, 8, 200) + 0.01 * np.pi  # No point lies where a user would put a kink.


class AbstractActivation(AbstractValidated):
    """A unit's output g(x), with its averages over zero-mean Gaussian fields.

    A subclass defines `__call__`, and its averages are then found numerically. Closed forms are faster:
    `product` suffices for simulation, the theory also needs `four_point`, and the other averages follow by
    differentiation (Price's theorem). All methods act elementwise.

    Examples:
        >>> class Sine(aj.AbstractActivation):
        ...     def __call__(self, x):
        ...         return jnp.sin(x)
        >>> float(Sine().slope(jnp.array(0.0)))
        1.0
    """

    averages_at_once: ClassVar[int] = 2**14
    """The number of cases that `four_point` is given in one call, which bounds its memory."""
    uses_panels: ClassVar[bool] = True
    """False only to reproduce the trials of older checkpoints: the series alone, at an input scale of 1."""

    # Capabilities, which built-in activations declare with `checks.declare_capability`.
    is_verified: ClassVar[bool] = False
    """Whether g, its slope and its averages are known to agree, so that `check_activation` can skip them."""
    has_unit_gain: ClassVar[bool] = False
    """Whether g(0) = 0 and its largest slope is about 1."""
    is_bounded: ClassVar[bool] = False
    """Whether g is known to be bounded, so that it is certainly not homogeneous."""
    requires_nonzero_length: ClassVar[bool] = False
    """Whether the closed forms are undefined for a unit of length zero."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Replace each inherited specialised method by the generic one, if the subclass makes it invalid.

        For example, a subclass of `Erf` that overrides `__call__` must not inherit the `slope` of `Erf`.
        """
        super().__init_subclass__(**options)
        sources = {
            "slope": ("__call__",),
            "slope_product": ("product",),
            "curvature_product": ("product",),
            "compute_error_moments": ("__call__", "product", "slope_product", "four_point"),
        }
        capabilities.reset_derived_methods(cls, AbstractActivation, sources)

    @abc.abstractmethod
    def __call__(self, x: Array) -> Array:
        """Return g(x)."""

    @property
    def has_closed_forms(self) -> bool:
        """Whether the class defines `product`."""
        return type(self).product is not AbstractActivation.product

    @property
    def has_closed_slope_product(self) -> bool:
        """Whether the class defines `slope_product`, or `product`, from which that follows."""
        return self.has_closed_forms or type(self).slope_product is not AbstractActivation.slope_product

    def _get_name(self) -> str:
        """Return the activation's name for error messages."""
        return type(self).__name__

    def slope(self, x: Array) -> Array:
        """Return g′(x)."""
        return jax.jvp(self.__call__, (x,), (jnp.ones_like(x),))[1]

    def product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g(u) g(v)⟩ for fields with the variances `var_u` and `var_v` and the covariance `cov`."""
        return expansion.compute_pair_average("product", self, var_u, var_v, cov)

    def slope_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g′(u) g′(v)⟩, which is the derivative of `product` in `cov`."""
        if not self.has_closed_forms:
            return expansion.compute_pair_average("slope_product", self, var_u, var_v, cov)
        return jax.jvp(lambda c: self.product(var_u, var_v, c), (cov,), (jnp.ones_like(cov),))[1]

    def curvature_product(self, var_u: Array, var_v: Array, cov: Array) -> Array:
        """Return ⟨g″(u) g(v)⟩, which is twice the derivative of `product` in `var_u`."""
        return 2 * jax.jvp(lambda a: self.product(a, var_v, cov), (var_u,), (jnp.ones_like(var_u),))[1]

    def four_point(self, cov: Covariance) -> Array:
        """Return ⟨g′(z₀) g′(z₁) g(z₂) g(z₃)⟩, where `cov[a][b]` is the covariance of z_a and z_b."""
        raise NotImplementedError(
            f"the theory needs {type(self).__name__}.four_point, which is not defined. Without `product`, "
            "both are found numerically"
        )

    def compute_error_moments(
        self, C: Float[Array, "L L"], signed_heads: Float[Array, " L"], i: Any, j: Any
    ) -> Array | None:
        """Return Σ_km h_k h_m ⟨g′_i g′_j g_k g_m⟩ for the index arrays `i` and `j`, if there is a fast path.

        g_k is g at field k, `C` is the covariance of all student and teacher fields, and h = `signed_heads`
        holds their weights in the output error. The result has one entry for each pair of indices.

        None means that the caller must sum `four_point` itself.
        """
        return None


def check_activation(activation: AbstractActivation, *average_names: str, is_teacher: bool = False) -> None:
    """Raise a ValueError if an activation is not finite, or is inconsistent with its own averages.

    Args:
        activation: The activation to check.
        *average_names: The averages that the caller will use, such as "product".
        is_teacher: Allows jumps, because no rule uses the teacher's slope.
    """
    if not is_teacher and not activation.has_closed_forms:
        breakpoints.require_continuous(activation, activation._get_name())
    if activation.is_verified:
        return
    name = type(activation).__name__
    with jax.ensure_compile_time_eval():
        values, slopes, derivatives = map(checks.to_numpy_if_concrete, _evaluate_at_test_points(activation))
        if isinstance(values, np.ndarray) and not (is_finite := np.isfinite(values + slopes)).all():
            point = _TEST_POINTS[~is_finite][0]
            raise ValueError(f"the activation {name}, or its derivative, is not finite at {point:.3g}")
        if average_names and not activation.has_closed_forms:
            profile.require_finite_averages(activation, name)
        for average_name in average_names:
            _require_matching_average(activation, average_name, values)
    if "four_point" in average_names and isinstance(values, np.ndarray):
        message = f"the theory needs the activation {name}'s `slope` to be its derivative; use simulate"
        checks.require((np.allclose(slopes, derivatives, 1e-5, 1e-7), message))


def _require_matching_average(activation: AbstractActivation, average_name: str, values: Any) -> None:
    """Raise a ValueError if the activation inherits the method `average_name` from a different function g.

    `values` are the activation's outputs at `_TEST_POINTS`, which are compared with the base class's.
    """
    cls = type(activation)
    base = capabilities.find_defining_class(cls, average_name)
    if capabilities.list_overridden_methods(cls, base, "__call__"):
        base_values = checks.to_numpy_if_concrete(_evaluate_at_test_points(activation, base)[0])
        if not (isinstance(values, np.ndarray) and np.allclose(values, base_values, 1e-6, 1e-7)):
            raise ValueError(
                f"the activation {cls.__name__} overrides `__call__`, but inherits `{average_name}` from "
                f"{base.__name__}, which is another function; define `{average_name}` too"
            )


@eqx.filter_jit
def _evaluate_at_test_points(activation: AbstractActivation, base: Any = None) -> tuple[Array, Array, Array]:
    """Return g, the activation's `slope`, and the autodiff derivative of g, at `_TEST_POINTS`.

    With a `base` class, g is that class's `__call__`.
    """
    x = jnp.asarray(_TEST_POINTS)
    cls = base or type(activation)
    values, derivatives = jax.jvp(lambda x: cls.__call__(activation, x), (x,), (jnp.ones_like(x),))
    return values, activation.slope(x), derivatives
