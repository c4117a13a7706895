"""The interface between a rule's theory and the averages over inputs (docs/model.md)."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from ..data.bands import Bands, get_white_band, scale_by_band
from ..data.inputs import AbstractInputs
from ..models.base import broadcast_to_params
from ..numerics.linalg import matmul, symmetrise
from ..order_parameters import OrderParameters, Overlaps
from .fisher import Fisher


class Motion(NamedTuple):
    """The mean and the second moment of a rule's update, per unit of α. They determine all velocities.

    With W the stacked weights of student and teacher, and white inputs,

        dQ/dα = D W Jᵀ + (the same)ᵀ + n − 2γQ,    dR/dα = D W Bᵀ − γR.

    Attributes:
        drift: D (K, L), so that J moves by D W on average. On a spectrum it describes steps along the input,
            unless it has a last axis over the bands.
        diffusion: n (K, K), the Gram matrix of the random steps. It has a band axis if `drift` has.
        decay: γ, the rate at which J shrinks whatever the inputs.
        head: The rate of change of the student's `params`, which for a committee are its head.

    Examples:
        >>> aj.Motion(np.zeros((1, 2)), np.zeros((1, 1)))._replace(decay=0.1).decay
        0.1
    """

    drift: Array
    diffusion: Array
    decay: Array | float = 0.0
    head: PyTree = 0.0


class AbstractAverages(eqx.Module):
    """Expectations over one update's inputs at given overlaps, which a rule's `motion` and `flow` receive.

    Subclasses compute the first five methods, in closed form or by quadrature. The others turn those into the
    mean and second moment of an update, and into the velocity of the order parameters. δ_i is the derivative
    of the loss in field i. A band is a group of input dimensions with the same variance.

    Attributes:
        C: The covariance [[Q, R], [Rᵀ, T]] of all L = K + M fields.
        student: The student's model, with its `activation` and `head`.
        teacher: The teacher's model.
        noise: The variance of the label noise.
        inputs: The input distribution.
        band_overlaps: The part of C that lies in each band. White inputs are one band.
        teacher_drift: The rate at which overlaps with the teacher decay.
        alpha: The time, or None where there is none.

    Examples:
        >>> task = aj.Committee([[1.0]], [[0.0]], [[1.0]], activation=aj.Linear())
        >>> averages = task.compute_averages(task.create_coordinates())
        >>> averages.velocity(jnp.array(1.0), averages.gradient()).R.tolist()
        [[1.0]]
    """

    C: Float[Array, "L L"]
    student: Any
    teacher: Any
    noise: Float[Array, ""]
    inputs: AbstractInputs
    band_overlaps: Float[Array, "L L bands"]
    teacher_drift: Array | float
    alpha: Array | None

    @property
    @abc.abstractmethod
    def k(self) -> int:
        """K, the number of student units."""

    @abc.abstractmethod
    def error(self) -> Float[Array, ""]:
        """Return ε_g, which rounding may leave slightly negative."""

    @abc.abstractmethod
    def gradient(self) -> Float[Array, "K L"]:
        """Return c, with ⟨δ_i ξ⟩ = Σ_k c_ik W_k for one input. W stacks student and teacher."""

    @abc.abstractmethod
    def head_gradient(self) -> PyTree:
        """Return the mean gradient of one input's loss in the student's `params`."""

    @abc.abstractmethod
    def diffusion(self) -> Float[Array, "K K"]:
        """Return ⟨δ δᵀ⟩ for one update, with its label noise and the cross terms of its batch."""

    @abc.abstractmethod
    def fisher(self) -> Fisher:
        """Return the Fisher matrix of the first layer."""

    @property
    def overlaps(self) -> Overlaps:
        """Q, R and the student's head."""
        return Overlaps(self.C[: self.k, : self.k], self.C[: self.k, self.k :], self.student.params)

    def motion(
        self,
        eta: Float[Array, ""],
        direction: Float[Array, "K L"],
        preconditioner: Float[Array, "K K"] | None = None,
    ) -> Motion:
        """Return the drift and diffusion of J for a rule whose mean step is −(η/N) d W for each input.

        W stacks the student's weights J and the teacher's B.

        Args:
            eta: η.
            direction: d. For gradient descent it is `gradient()`.
            preconditioner: ω, by which the rule mixes the units' steps outside the span of W.
        """
        diffusion = self.diffusion()
        if preconditioner is not None:
            diffusion = symmetrise(matmul(matmul(preconditioner, diffusion), preconditioner.T))
        return Motion(-eta * self.inputs.batch * direction, eta**2 * diffusion)

    def velocity_of(self, motion: Motion) -> Any:
        """Return d/dα of Q, R and the head, given the mean and second moment of an update in `motion`.

        They are `Overlaps` for white inputs, and otherwise `OrderParameters`, which have a band axis.
        """
        k = self.k
        bands = self.inputs if isinstance(self.inputs, Bands) else get_white_band()
        drift = motion.drift
        diffusion = jnp.asarray(motion.diffusion)
        if drift.ndim == 2:
            drift = scale_by_band(drift, bands.variances)
            diffusion = scale_by_band(diffusion + jnp.zeros((k, k)), bands.diffusion_weights)
        change = (drift[:, :, None] * self.band_overlaps[None]).sum(1)
        decay = jnp.asarray(motion.decay)
        change -= (decay[..., None] if decay.ndim else decay) * self.band_overlaps[:k]
        velocity = OrderParameters(
            change[:, :k] + change[:, :k].swapaxes(0, 1) + diffusion,
            change[:, k:],
            broadcast_to_params(motion.head, self.student.params),
        )
        return velocity.overlaps if self.inputs.is_white else velocity

    def velocity(self, eta: Array, direction: Array, preconditioner: Array | None = None) -> Any:
        """Return d/dα of Q, R and the head, for a rule whose mean step is −(`eta`/N) `direction` W.

        It equals `velocity_of(motion(eta, direction, preconditioner))`. W stacks student and teacher.
        """
        return self.velocity_of(self.motion(eta, direction, preconditioner))
