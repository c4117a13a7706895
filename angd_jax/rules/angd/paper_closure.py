"""ANGD's N → ∞ equations as given by Inoue, Park and Okada (docs/angd-theory.md)."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ...expectations.base import Motion
from ...expectations.committee import AbstractCommitteeAverages
from ...numerics import linalg
from ...numerics.linalg import matmul, symmetrise
from ...tasks.base import AbstractTask
from ..ngd import build_span_matrix


class PaperClosure(NamedTuple):
    """The order parameters of ANGD's inverse Fisher estimate P as N → ∞, or their derivatives in α.

    They follow eqs. 47 and 50 of Inoue, Park and Okada, which assume that P_ij = ω_ij I + Jᵀ Ω_ij J for the
    student's weights J, with no fluctuations. Ω̃_ij = ω_ij I + Ω_ij Q is P within the span of J.
    """

    omega: Float[Array, "K K"]
    """ω, which is P outside the span of J."""
    omega_in_span: Float[Array, "K*K K*K"]
    """The blocks Ω̃_ij = ω_ij I + Ω_ij Q, which are P within the span of J."""

    @classmethod
    def from_task(cls, task: AbstractTask) -> Self:
        """Return the order parameters at α = 0, where P is the identity."""
        k = len(task.Q)
        return cls(jnp.eye(k), jnp.eye(k * k))

    def has_positive_eigenvalues(self) -> Bool[Array, ""]:
        """Return True if every eigenvalue of Ω̃ has a positive real part, as the equations require."""
        return jnp.linalg.eigvals(lax.stop_gradient(self.omega_in_span)).real.min() > 0

    def flow(
        self,
        averages: AbstractCommitteeAverages,
        eta: Float[Array, ""],
        rho: Float[Array, ""],
        shared_inputs: bool,
    ) -> tuple[Motion, Self]:
        """Return the drift and diffusion of J, and d/dα of ω and Ω̃. `shared_inputs` has no effect.

        λ and Λ̃ are the Fisher matrix outside and within the span of J, and S′ holds the overlaps of J's mean
        velocity with J:

            ω′    = ρ (ω − ω λ ω)
            Ω̃′_ij = ρ [Ω̃ − Ω̃ Λ̃ Ω̃]_ij + Ω_ij (Q′ − S′) − Q⁻¹ S′ᵀ Ω_ij Q
        """
        Q = averages.overlaps.Q
        k = averages.k
        omega = self.omega
        fisher = averages.fisher()
        gradient = averages.gradient()
        Q_inverse = linalg.invert(Q)
        blocks = self.omega_in_span.reshape(k, k, k, k).swapaxes(1, 2)
        spike_times_Q = blocks - omega[:, :, None, None] * jnp.eye(k)[None, None]
        spike = matmul(spike_times_Q, Q_inverse)  # Ω

        spike_direction = (spike * matmul(gradient, averages.C[:, :k])[None, :, None, :]).sum((1, 3))
        direction = matmul(omega, gradient).at[:, :k].add(spike_direction)
        motion = averages.motion(eta, direction, omega)
        # The terms of Ω̃′ that come from the motion of J.
        overlap_rate = matmul(motion.drift, averages.C[:, :k]).T
        transport = matmul(spike, overlap_rate + motion.diffusion)
        transport -= matmul(matmul(Q_inverse, overlap_rate), spike_times_Q)

        def compute_relaxation_rate(estimate: Array, fisher_block: Array) -> Array:
            """Return ρ (X − X G X), which moves X = `estimate` towards the inverse of G = `fisher_block`."""
            return rho * (estimate - matmul(matmul(estimate, fisher_block), estimate))

        in_span_rate = compute_relaxation_rate(self.omega_in_span, build_span_matrix(fisher, Q))
        in_span_rate += transport.swapaxes(1, 2).reshape(k * k, k * k)
        return motion, type(self)(symmetrise(compute_relaxation_rate(omega, fisher.bulk)), in_span_rate)
