"""ANGD's corrected closure: N → ∞ equations for the past examples that make up its Fisher estimate.

The equations, and the symbols A, Y, F, N, G, H, U, V, Ψ, θ, ν and ω, are those of docs/angd-theory.md.
"Packed" arrays hold only the distinct entries of symmetric indices (numerics/symmetric.py).
"""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ...expectations.base import Motion
from ...expectations.committee import AbstractCommitteeAverages
from ...expectations.permutation_symmetry import average_over_permutations, create_permutation_averager
from ...models.scales import estimate_gain
from ...numerics import linalg, symmetric
from ...numerics.linalg import matmul, symmetrise
from ...tasks.base import AbstractTask
from .basis import Basis
from .bulk import BandedBulk, StepMoments, WhiteBulk
from .conditional_moments import ConditionalMoments, average_over_example

# A relative ridge on the orthogonal Gram matrix. The sums treat a student that is closer to the teacher as if
# it were at this distance, so learning continues at its asymptotic rate.
_GRAM_RIDGE = 1e-14
# A relative ridge on A. Like the wind-up guard at finite N, it bounds ω where units become linearly dependent
# or their slopes vanish.
_WINDUP_RIDGE = 1e-6
# Units count as linearly dependent once some ω_ii (ω⁻¹)_ii reaches this.
_DEPENDENCE_THRESHOLD = 3e3
# Below this relative size, the closed form of ⟨δ δᵀ⟩ is too inaccurate for the sums, because of rounding.
_MIN_RESOLVED_DIFFUSION = 1e-10


class CorrectedClosure(NamedTuple):
    """The order parameters that describe ANGD's inverse Fisher estimate P as N → ∞, or their d/dα.

    `second_sums` and `fourth_sums` run over past examples, each with its slopes s, its weight κ, and its
    input's components u in a `Basis`. Their rows are packed. Column 0 is the plain sum (A or F), and the
    other columns have the packed factor u uᵀ − I (Y or N).

    Packed means that symmetric indices keep only their distinct entries. W stacks the student's weights J and
    the teacher's B, and ω (K, K) is the bulk: P outside the span of W. docs/angd-theory.md has the equations.
    """

    inverse_age: Float[Array, ""]
    """1/(1 + ∫ρ dα). Unlike `initial_weight`, it stays accurate as long as a low-variance band needs it."""
    second_sums: Float[Array, "pairs columns"]
    """Σ κ s_a s_b."""
    fourth_sums: Float[Array, "quadruples columns"]
    """Σ κ² s_a s_b s_c s_d."""
    orthogonal_gram: Float[Array, "*bands K K"]
    """Q − R T⁻¹ Rᵀ, by band if there are any. Computed as that difference, it would be lost in rounding."""
    unit_averaging: Float[Array, "K K"]
    """The constant matrix that averages over student units which are interchangeable at α = 0."""
    min_input_variance: Float[Array, ""]
    """A constant: the smallest positive variance of the inputs, or 1 if that is smaller."""

    @classmethod
    def from_task(cls, task: AbstractTask) -> Self:
        """Return the order parameters at α = 0, where P is the identity and the sums are zero."""
        k, m = task.R.shape
        column_count = 1 + symmetric.count_entries(k + m, 2)
        second_sums = jnp.zeros((symmetric.count_entries(k, 2), column_count))
        fourth_sums = jnp.zeros((symmetric.count_entries(k, 4), column_count))

        # Only the teacher's part of this basis is used, which does not depend on the first argument.
        basis = Basis.from_overlaps(task.Q, task.R, task.T)
        parallel_components = basis.student[:, k:]
        orthogonal_gram = symmetrise(task.Q - matmul(parallel_components, parallel_components.T))
        # Overlaps that were rounded to float32 can make this matrix slightly indefinite.
        min_eigenvalue = jnp.linalg.eigvalsh(lax.stop_gradient(orthogonal_gram))[0]
        orthogonal_gram -= jnp.minimum(min_eigenvalue - 100 * _GRAM_RIDGE * task.Q.max(), 0) * jnp.eye(k)

        min_input_variance = jnp.ones(())
        unit_features = task.R  # What distinguishes the student's units, besides Q and the head.
        if not task.inputs.is_white:
            bands = task.bands
            band_grams = bands.shares[:, None, None] * orthogonal_gram[None]
            if bands.overlaps is not None:
                projection = jnp.hstack([jnp.eye(k), -basis.teacher_coefficients])
                given_grams = matmul(matmul(projection, jnp.moveaxis(bands.overlaps, -1, 0)), projection.T)
                band_grams += symmetrise(given_grams - bands.shares[:, None, None] * given_grams.sum(0)[None])
                unit_features = jnp.hstack(
                    [unit_features, bands.overlaps.diagonal().T[:k], bands.overlaps[:k, k:].reshape(k, -1)]
                )
            orthogonal_gram = band_grams
            min_input_variance = jnp.where(bands.variances > 0, bands.variances, 1).min(initial=1)
        return cls(
            inverse_age=jnp.ones(()),
            second_sums=second_sums,
            fourth_sums=fourth_sums,
            orthogonal_gram=orthogonal_gram,
            unit_averaging=create_permutation_averager(task.Q, unit_features, task.student_head),
            min_input_variance=min_input_variance,
        )

    @staticmethod
    def estimate_workspace_size(k: int, m: int) -> int:
        """Return how many numbers one evaluation of `flow` holds in memory, to within a small factor.

        `k` and `m` are the numbers of student and teacher units.
        """
        return symmetric.count_entries(k, 4) * (k + m) ** 2

    @property
    def initial_weight(self) -> Float[Array, ""]:
        """exp(−∫ρ dα): the weight that the initial estimate still has in P⁻¹."""
        return jnp.exp(1 - 1 / jnp.maximum(self.inverse_age, 1e-3))

    def is_initial_estimate_negligible(self) -> Bool[Array, ""]:
        """Return True once the initial estimate has decayed to a negligible part of P⁻¹, in every band.

        Until then ω grows, and may still make a student with zero error unstable.
        """
        return self.initial_weight < 1e-4 * self.min_input_variance * self.second_sums[:, 0].max()

    def flow(
        self,
        averages: AbstractCommitteeAverages,
        eta: Float[Array, ""],
        rho: Float[Array, ""],
        shared_inputs: bool,
    ) -> tuple[Motion, Self]:
        """Return the drift and diffusion of the student's weights, and d/dα of these order parameters.

        Args:
            averages: The Gaussian averages at the current overlaps.
            eta: The learning rate.
            rho: The estimate's rate.
            shared_inputs: Whether the input that updates J also updates P.
        """
        C = averages.C
        k = averages.k
        A = symmetric.unpack_matrices(self.second_sums[:, 0], k)
        A += jnp.eye(k) * _WINDUP_RIDGE * (A + _WINDUP_RIDGE * jnp.trace(A))
        bulk_type = WhiteBulk if averages.inputs.is_white else BandedBulk
        bulk = bulk_type.from_moment(A, self.initial_weight, averages)
        omega = bulk.omega
        ridge = _GRAM_RIDGE * C.diagonal().max() * jnp.trace(bulk.omega_inverse) / k * omega
        total_gram = self.orthogonal_gram.reshape(-1, k, k).sum(0) + ridge
        basis = Basis.from_overlaps(total_gram, C[:k, k:], C[k:, k:])

        self_coupling = eta * matmul(basis.orthogonal_factor_inverse, omega) if shared_inputs else None
        sources = average_over_example(
            averages, basis, lambda moments: _SourceTerms.from_moments(moments, omega, rho, self_coupling)
        )

        # One linear system gives n for the student, n for the sums, and G.
        error_diffusions = _blend_diffusions(averages, sources, bulk.omega_inverse * omega)
        right_sides = jnp.stack([*(eta**2 * x for x in error_diffusions), sources.second_sums[:, 0]])
        solutions, raw_solutions = self._solve_self_consistency(
            bulk.compute_inverse_congruence(), right_sides
        )
        diffusion, diffusion_for_sums, G = solutions
        raw_diffusion, *_ = raw_solutions

        gradient_step = -eta * basis.compute_components(averages.gradient())
        mean_step, raw_mean_step = self._apply_preconditioner(
            bulk.compute_inverse_in_span(basis, self.orthogonal_gram, ridge), gradient_step
        )
        second_transport, fourth_transport = self._compute_transport_terms(
            mean_step, diffusion_for_sums, omega, sources.psi, basis, averages.teacher_drift
        )
        feedback = matmul(symmetric.build_contraction_matrix(G), self.fourth_sums)  # F[G] and N[G]
        theta = 2 * (rho - (sources.psi * G).sum())

        step = StepMoments(mean_step, raw_mean_step, diffusion, raw_diffusion)
        remove_bias = functools.partial(average_over_permutations, self.unit_averaging)
        motion, gram_rate = bulk.compute_motion(basis, self.orthogonal_gram, step, remove_bias)
        rates = type(self)(
            inverse_age=-rho * self.inverse_age * jnp.abs(self.inverse_age),
            second_sums=sources.second_sums - rho * self.second_sums + feedback + second_transport,
            fourth_sums=sources.fourth_sums - theta * self.fourth_sums + fourth_transport,
            orthogonal_gram=gram_rate + 2 * averages.teacher_drift * bulk.compute_teacher_drift_term(basis),
            unit_averaging=jnp.zeros((k, k)),
            min_input_variance=jnp.zeros(()),
        )
        return motion, rates

    def _apply_preconditioner(
        self, bulk_inverse: Float[Array, "K K L L"], vectors: Float[Array, "K L"]
    ) -> tuple[Float[Array, "K L"], Float[Array, "K L"]]:
        """Return d = P·`vectors`, which solves (`bulk_inverse` + Y) d = `vectors`, and `bulk_inverse`·d.

        `vectors` holds the components of one vector in the span of W for each student unit.
        """
        k, size = vectors.shape
        Y = symmetric.unpack_matrices(self.second_sums[:, 1:], size)[symmetric.get_packed_indices(k, 2)]
        matrix = (bulk_inverse + Y).swapaxes(1, 2).reshape(k * size, k * size)
        solution = linalg.solve_positive(matrix, vectors.reshape(-1, 1)).reshape(k, size)
        return solution, vectors - (Y * solution[None, :, None, :]).sum((1, 3))

    def _solve_self_consistency(
        self, inverse_congruence: Float[Array, "pairs pairs"], sources: Float[Array, "sources pairs"]
    ) -> tuple[Float[Array, "sources K K"], Float[Array, "sources K K"]]:
        """Solve X = ω (S + F[X]) ω for each packed matrix S in `sources`, and return X and S + F[X].

        The term F[X]_ab = Σ_cd F_abcd X_cd is the amplification of ω S ω by the fluctuations of P.
        `inverse_congruence` is the inverse of the map X → ω X ω.
        """
        k = len(self.unit_averaging)
        F = self.fourth_sums[symmetric.get_pair_product_indices(k), 0]
        weighted_solutions = linalg.solve_positive(inverse_congruence - F, sources.T).T
        X = weighted_solutions / symmetric.get_multiplicities(k)[None]
        return symmetric.unpack_matrices(X, k), symmetric.unpack_matrices(
            sources + matmul(weighted_solutions, F), k
        )

    def _compute_transport_terms(
        self,
        mean_step: Float[Array, "K L"],
        n: Float[Array, "K K"],
        omega: Float[Array, "K K"],
        psi: Float[Array, "K K"],
        basis: Basis,
        teacher_drift: Float[Array, ""] | float,
    ) -> tuple[Float[Array, "pairs columns"], Float[Array, "quadruples columns"]]:
        """Return the rates at which the motion of J and B changes `second_sums` and `fourth_sums`.

        These are the terms sym(D Y − V) and sym(D N − U), expressed in the moving `basis`.

        Args:
            mean_step: The components of J's mean velocity.
            n: The Gram matrix of J's steps.
            omega: The bulk of P.
            psi: Ψ, the mean of κ s sᵀ over past examples.
            basis: The basis of the components.
            teacher_drift: The rate δ at which the teacher rotates.
        """
        k, size = mean_step.shape
        factor_inverse = basis.orthogonal_factor_inverse
        Y = symmetric.unpack_matrices(self.second_sums[:, 1:], size)
        N = symmetric.unpack_matrices(self.fourth_sums[:, 1:], size)
        F = self.fourth_sums[:, 0]
        nu = (psi * n).sum()

        def pad_teacher_columns(array: Array) -> Array:
            return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - k)])

        # The first K basis vectors follow the student, so that its Cholesky factor stays triangular.
        relative_step = matmul(factor_inverse, mean_step[:, :k])
        diffusion_components = matmul(n, factor_inverse.T)
        relative_parallel = matmul(factor_inverse, basis.student[:, k:])
        relative_gram_rate = (
            relative_step
            + relative_step.T
            + matmul(factor_inverse, diffusion_components)
            + 2 * teacher_drift * matmul(relative_parallel, relative_parallel.T)
        )
        basis_velocity = jnp.hstack(
            [
                relative_step - relative_gram_rate * (np.tri(k) - np.eye(k) / 2),
                2 * teacher_drift * relative_parallel,
            ]
        )

        H = F[:, None, None] * (mean_step + pad_teacher_columns(diffusion_components))[None]
        H += matmul(mean_step, N)
        relative_omega = matmul(factor_inverse, omega)
        # Entry [(a, b), c, d] is the packed index of (a, b, c, d).
        fourth_indices = symmetric.get_packed_indices(k, 4)[*symmetric.get_tensor_indices(k, 2)]
        V = matmul(
            relative_omega,
            H[fourth_indices, np.arange(k)].sum(2)
            - nu / 2 * matmul(F[fourth_indices], pad_teacher_columns(relative_omega.T)),
        )
        U = matmul(
            matmul(relative_omega, psi),
            H - nu / 2 * F[:, None, None] * pad_teacher_columns(relative_omega.T)[None],
        )

        def compute_packed_rate(
            sums: Float[Array, "rows L L"], correction: Float[Array, "rows K L"]
        ) -> Array:
            """Return d/dα of `sums` (Y or N) in the moving basis, packed after a zero column for A or F.

            `correction` (V or U) is the part of the fields' drift that P suppresses.
            """
            half_rate = jnp.concatenate(
                [matmul(basis_velocity, sums) - correction, -teacher_drift * sums[:, k:]], 1
            )
            return jnp.pad(
                symmetric.pack_matrices(half_rate) + symmetric.pack_matrices(half_rate.mT), ((0, 0), (1, 0))
            )

        return compute_packed_rate(Y, V), compute_packed_rate(N, U)


class _SourceTerms(NamedTuple):
    """The averages over a new example that drive the equations of `CorrectedClosure`.

    The example has the slopes s, and enters ANGD's Fisher estimate with the weight κ = ρ/(1 + ρ sᵀω s), where
    ω is the estimate's inverse outside the span of the weights.
    """

    second_sums: Float[Array, "pairs columns"]
    """What the example adds to `CorrectedClosure.second_sums`."""
    fourth_sums: Float[Array, "quadruples columns"]
    """What it adds to `CorrectedClosure.fourth_sums`."""
    psi: Float[Array, "K K"]
    """Ψ: the mean of κ s sᵀ, which replaces one such factor in the sums that contain κ³."""
    diffusion: Float[Array, " pairs"]
    """⟨δ δᵀ⟩ by quadrature. It is less accurate than the closed form, but has no rounding floor."""

    @classmethod
    def from_moments(
        cls,
        moments: ConditionalMoments,
        omega: Float[Array, "K K"],
        rho: Float[Array, ""],
        self_coupling: Float[Array, "K K"] | None,
    ) -> Self:
        """Sum the source terms over the quadrature nodes of `moments`.

        An example that also updates J, with the error e, changes its own first K components by
        −e·`self_coupling`·s. With independent inputs, `self_coupling` is None.
        """
        s = moments.slopes
        input_mean = moments.input_mean
        k = len(omega)
        size = len(input_mean)

        # ⟨u uᵀ − I⟩ at each node, after the example's own update.
        i, j = symmetric.get_tensor_indices(size, 2)
        input_moments = (
            input_mean[i] * input_mean[j] - symmetric.pack_matrices(moments.student_projector)[:, None]
        )
        if self_coupling is not None:
            shift = matmul(jnp.pad(self_coupling, ((0, size - k), (0, 0))), s)
            midpoint = moments.error_times_input - moments.squared_error[None] * shift / 2
            input_moments -= midpoint[i] * shift[j] + midpoint[j] * shift[i]
        columns = moments.weights[None] * jnp.pad(input_moments, ((1, 0), (0, 0)), constant_values=1)

        leverage = rho * (s * matmul(omega, s)).sum(0)
        a, b = symmetric.get_tensor_indices(k, 2)
        pair_count = len(a)
        slope_products = s[a] * s[b]
        weighted_products = (rho / (1 + leverage))[None] * slope_products
        index_pairs = symmetric.get_tensor_indices(k, 4).reshape(2, 2, -1).swapaxes(0, 1)
        first_pair, second_pair = symmetric.get_packed_indices(k, 2)[*index_pairs]

        m2, m3_over_q = _compute_stationary_moments(leverage)
        integrands = jnp.vstack(
            [
                slope_products * moments.squared_error[None],
                slope_products * (rho * m3_over_q)[None],
                m2[None],
            ]
        )
        diffusion, psi_numerator, mean_m2 = jnp.split(
            integrands @ moments.weights, [pair_count, 2 * pair_count]
        )

        rows = jnp.vstack([weighted_products, weighted_products[first_pair] * weighted_products[second_pair]])
        # XLA makes no library call for a product whose left operand is transposed, so it can then compile a
        # whole solve with a small K as one unit.
        sums = matmul(lax.optimization_barrier(rows.T).T if k <= 2 else rows, columns.T)
        return cls(
            second_sums=sums[:pair_count],
            fourth_sums=sums[pair_count:],
            psi=symmetric.unpack_matrices(psi_numerator / (mean_m2 + 1e-100), k),
            diffusion=diffusion,
        )


def _blend_diffusions(
    averages: AbstractCommitteeAverages, sources: _SourceTerms, dependence: Float[Array, "K K"]
) -> tuple[Float[Array, " pairs"], Float[Array, " pairs"]]:
    """Return two estimates of ⟨δ δᵀ⟩ as upper triangles, where δ is the loss's gradient in the fields.

    The first is for the student's steps, and the second for the change in the closure's sums over past
    examples. Each is the closed form, blended into the quadrature `sources.diffusion` where the closed form's
    rounding error would matter. ω² multiplies that error as units become linearly dependent, and the sums
    also divide it by ε_g. `dependence` is the elementwise product of ω and ω⁻¹, where ω is the inverse Fisher
    estimate outside the span of the weights.
    """
    closed_form = averages.diffusion()
    magnitude = jnp.maximum(jnp.trace(closed_form), 0)
    closed_form = (magnitude > 0) * symmetric.pack_matrices(closed_form)
    student_weight = 1 / (1 + (dependence.diagonal().max() / _DEPENDENCE_THRESHOLD) ** 4)
    variance = averages.C.diagonal().max()
    curvature = (averages.signed_heads**2).max() * estimate_gain(
        averages.student.activation, variance
    ).slope_square
    rounding_floor = _MIN_RESOLVED_DIFFUSION * variance * curvature**2
    sums_weight = student_weight * magnitude**2 / (magnitude**2 + rounding_floor**2)

    def blend_estimates(weight: Array) -> Array:
        return weight * closed_form + (1 - weight) * sources.diffusion

    return blend_estimates(student_weight), blend_estimates(sums_weight)


def _compute_stationary_moments(
    q: Float[Array, " nodes"],
) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
    """Return m₂ and m₃/q, the weights in the mean contribution Ψ of a past example to the Fisher estimate.

    `q` is a new example's leverage ρ sᵀω s at each quadrature node. With y = q/(1 + q), m_n = Σ_{p≥n}
    yᵖ/p = ln(1 + q) − Σ_{p<n} yᵖ/p. For a small y that difference is lost in rounding, so the series is used.
    """
    y = q / (1 + q)
    is_small = y < 1e-3
    series = y * y * (1 / 3 + y * (1 / 4 + y / 5))
    m3_over_y = jnp.where(is_small, series, (jnp.log1p(q) - y - y * y / 2) / jnp.where(is_small, 1, y))
    return y * (m3_over_y + y / 2), m3_over_y / (1 + q)
