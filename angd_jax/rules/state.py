"""A student at finite N, and the changes that a rule makes to it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PyTree, UInt32

from .. import checks
from ..checks import AbstractValidated, Condition, Numbers
from ..models.activations.base import AbstractActivation
from ..models.activations.erf import Erf
from ..models.base import CommitteeModel, broadcast_to_params
from ..numerics.linalg import library_matmul, symmetrise
from ..numerics.sampling import derive_indexed_keys, derive_stream_keys
from ..numerics.special import add_compensated


class Update(NamedTuple):
    """The result of `step` or `learn`. It holds changes, so that they can be added without loss in float32.

    Attributes:
        weights: ΔJ, of shape (K, N).
        head: The change of the model's `params`, which for a committee are its head (K,).
        memory: The rule's new memory, or None to keep the old one.

    Examples:
        >>> aj.State([[1.0, 2.0]]).apply_update(aj.Update(jnp.ones((1, 2))), 1).weights.tolist()
        [[2.0, 3.0]]
    """

    weights: Float[Array, "K N"]
    head: PyTree = 0.0
    memory: Any = None


class Student(eqx.Module):
    """What `respond` and `check_start` are told of the student. None of it depends on N.

    Attributes:
        network: The student's model.
        Q: JJᵀ.
        key: A random key that is unique to this run and this update, or None in `check_start`.

    Examples:
        >>> task = aj.Committee.from_angle(1.0)
        >>> aj.Student(task.student, task.Q)._replace(head=jnp.array([2.0, 0.0])).head.tolist()
        [2.0, 0.0]
    """

    network: CommitteeModel
    Q: Float[Array, "K K"]
    key: Array | None = None

    @property
    def activation(self) -> AbstractActivation:
        return self.network.activation

    @property
    def head(self) -> Float[Array, " K"]:
        return self.network.head

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with other values of its own fields or of its model's, as a named tuple would."""
        model_changes = {name: changes.pop(name) for name in vars(self.network) if name in changes}
        network = checks.replace_without_validation(self.network, model_changes)
        return checks.replace_without_validation(self, {"network": network} | changes)


class InitialInverseFisher(NamedTuple):
    """The matrix that a user gave to `State`, until a rule's `prepare` adopts it."""

    inverse_fisher: Float[Array, "KN KN"]

    @classmethod
    def from_argument(cls, matrix: Numbers, size: int, dtype: Any) -> Self:
        """Convert `matrix`, and require that it is symmetric and positive definite."""
        matrix = checks.as_array("inverse_fisher", matrix, dtype)
        checks.require_shape("inverse_fisher", matrix, size, size)
        for check in (checks.check_finite, checks.check_symmetric, checks.check_positive_definite):
            checks.require(check("inverse_fisher", checks.to_numpy_if_concrete(matrix)))
        return cls(symmetrise(matrix))


class State(AbstractValidated):
    """A network Σ_i head_i g(weights_i·ξ) in training, with its rule's memory.

    Args:
        weights: J, of shape (K, N). It sets the dtype: float32 stays, and anything else becomes float64.
        activation: g.
        head: The output weights (K,). The default is ones.
        inverse_fisher: ANGD's initial estimate (KN, KN). The default is the identity.
        key: A JAX random key or an integer seed, for a rule that draws random numbers.

    Examples:
        >>> aj.State([[1.0, 2.0]], activation=aj.Linear(), head=[3.0]).predict([[1, 1]]).tolist()
        [9.0]
    """

    weights: Float[Array, "K N"]
    network: CommitteeModel
    """The model, which maps the fields to the output."""
    steps: Int[Array, ""]
    """The number of updates so far, so that α = steps/N."""
    memory: Any
    """What the rule carries from one update to the next."""
    residual: Update
    """The rounding errors of the weights and the `params`, for compensated summation."""
    seed: UInt32[Array, " 2"]
    """The words of the key from which each update's key is derived."""
    column_names: tuple[str, ...] | None = eqx.field(static=True, default=None)
    """Those of the data frame that it was first trained on. Later frames are matched to them by name."""

    def __init__(
        self,
        weights: Numbers,
        *,
        activation: AbstractActivation = Erf(),
        head: Numbers = None,
        inverse_fisher: Numbers = None,
        key: Array | int = 0,
    ) -> None:
        dtype = _select_dtype(weights)
        self.weights = checks.as_array("weights", weights, dtype)
        checks.require_shape("weights", self.weights, "K", "N")
        k, n = self.weights.shape
        head = checks.as_array("head", np.ones(k) if head is None else head, dtype)
        self.network = CommitteeModel(activation, head)
        self.steps = jnp.zeros((), int)
        self.residual = Update(jnp.zeros_like(self.weights), jnp.zeros(k, self.weights.dtype))
        self.seed = jax.random.key_data(checks.as_key(key))
        is_given = inverse_fisher is not None
        self.memory = InitialInverseFisher.from_argument(inverse_fisher, k * n, dtype) if is_given else None

    def _convert_fields(self) -> dict[str, Any]:
        """Return `weights` and `network`, with the weights and the head as arrays of one float dtype."""
        dtype = _select_dtype(self.weights)
        head = checks.as_array("head", self.head, dtype)
        is_unchanged = head is self.head
        network = (
            self.network if is_unchanged else checks.replace_without_validation(self.network, {"head": head})
        )
        return {"weights": checks.as_array("weights", self.weights, dtype), "network": network}

    def conditions(self) -> Iterator[Condition]:
        """Yield (truth value, error message) pairs for finite weights and head. Wrong shapes raise."""
        checks.require_type("activation", self.activation, AbstractActivation, "Erf()")
        checks.require_shape("weights", self.weights, *self.residual.weights.shape[-2:])
        checks.require_shape("head", self.head, len(self.weights))
        yield checks.check_finite("weights", self.weights)
        yield checks.check_finite("head", checks.to_numpy_if_concrete(self.head))

    @property
    def activation(self) -> AbstractActivation:
        """g."""
        return self.network.activation

    @property
    def head(self) -> Float[Array, "*runs K"]:
        """The output weights."""
        return self.network.head

    @property
    def key(self) -> Array:
        """A random key that is unique to this run and this update."""
        run_key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        return derive_stream_keys(derive_indexed_keys(run_key, self.steps[None]), 0)[0]

    @property
    def inverse_fisher(self) -> Array | None:
        """ANGD's estimate (KN, KN), ordered unit by unit, or None for a rule without one."""
        return getattr(self.memory, "inverse_fisher", None)

    def predict(self, inputs: Numbers) -> Array:
        """Return the network's outputs.

        Args:
            inputs: An array or a data frame (examples, N), or one example (N,).

        Returns:
            One output for each example, after a leading axis of runs if the state has one.
        """
        inputs = checks.as_array("inputs", self.reorder_columns(inputs), self.weights.dtype)
        checks.require_shape("inputs", inputs, *inputs.shape[:-1][:1], self.weights.shape[-1])

        def compute_outputs(network: CommitteeModel, weights: Array) -> Array:
            # The weights, the model or both may have leading axes of runs.
            in_axes = eqx.if_array(0) if network.head.ndim > 1 else None, 0 if weights.ndim > 2 else None
            if in_axes != (None, None):
                return eqx.filter_vmap(compute_outputs, in_axes=in_axes)(network, weights)
            return network.compute_output(library_matmul(weights, jnp.atleast_2d(inputs).T).T)

        outputs = compute_outputs(self.network, self.weights)
        return outputs if inputs.ndim == 2 else outputs[..., 0]

    def adopt_column_names(self, inputs: Numbers) -> Self:
        """Return the state with the column names of the data frame `inputs`, unless it already has some."""
        names = _get_column_names(inputs)
        if self.column_names or not names:
            return self
        return checks.replace_without_validation(self, {"column_names": names})

    def reorder_columns(self, inputs: Numbers) -> Numbers:
        """Return a data frame with its columns in the order of `column_names`. Arrays are unchanged."""
        names = _get_column_names(inputs)
        if not names or not self.column_names or names == self.column_names:
            return inputs
        if sorted(names) != sorted(set(self.column_names)) or len(names) != len(self.column_names):
            if _are_default_names(names) or _are_default_names(self.column_names):
                return inputs
            raise ValueError(
                f"inputs must have the columns {list(self.column_names)}, but they have {list(names)}"
            )
        return np.asarray(inputs)[..., [names.index(name) for name in self.column_names]]

    def replace_memory(self, memory: Any) -> Self:
        """Return the state with another `memory`."""
        return checks.replace_without_validation(self, {"memory": memory})

    def replace_model(self, network: CommitteeModel) -> Self:
        """Return the state with another model, whose `params` may have another structure."""
        residual = self.residual._replace(head=jax.tree.map(jnp.zeros_like, network.params))
        return checks.replace_without_validation(self, {"network": network, "residual": residual})

    def apply_update(self, update: Update, step_count: Array | int) -> Self:
        """Return the state after an `update` that stands for `step_count` steps, by compensated summation."""
        params = self.network.params
        values, structure = jax.tree.flatten((self.weights, params))
        residuals = jax.tree.leaves(self.residual[:2])
        changes = jax.tree.leaves((update.weights, broadcast_to_params(update.head, params)))
        sums = zip(*map(add_compensated, values, residuals, changes, strict=True), strict=True)
        (weights, params), residual = (jax.tree.unflatten(structure, leaves) for leaves in sums)
        return self._replace_values(weights, params, Update(*residual), update.memory, step_count)

    def preview_update(self, update: Update, step_count: Array | int = 0) -> Self:
        """Like `apply_update`, without the compensation: for a state within a block, which is not kept."""
        params = self.network.params
        params = jax.tree.map(jnp.add, params, broadcast_to_params(update.head, params))
        return self._replace_values(
            self.weights + update.weights, params, self.residual, update.memory, step_count
        )

    def _replace_values(
        self, weights: Array, params: PyTree, residual: Update, memory: Any, step_count: Array | int
    ) -> Self:
        """Return a copy with these values, `step_count` updates later. `memory=None` keeps the old one."""
        fields = {
            "weights": weights,
            "network": self.network.replace_params(params),
            "residual": residual,
            "memory": self.memory if memory is None else memory,
            "steps": self.steps + step_count,
        }
        return checks.replace_without_validation(self, fields)


def _select_dtype(weights: Numbers) -> Any:
    """Return float32 if `weights` have that dtype, and otherwise the default float type."""
    return np.float32 if getattr(weights, "dtype", None) == np.float32 else float


def _get_column_names(inputs: Numbers) -> tuple[str, ...] | None:
    """Return the column names of a data frame, or of one of its rows, as text."""
    names = getattr(inputs, "columns", getattr(inputs, "index", None))
    return tuple(map(str, names)) if isinstance(names, Iterable) else None


def _are_default_names(names: tuple[str, ...]) -> bool:
    """Return True for 0, 1, 2, …, which a data frame has if its columns were not named."""
    return names == tuple(map(str, range(len(names))))
