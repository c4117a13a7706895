"""The erf committee's ODEs on vectorised NumPy, integrated by SciPy's DOP853."""

import numpy as np
from scipy.integrate import solve_ivp


class ScipyEquations:
    """The right-hand side for SGD or NGD, with precomputed indices of the student pairs i ≤ j."""

    def __init__(self, rule: str, T: np.ndarray, k: int, eta: float) -> None:
        self.rule = rule
        self.k = k
        self.m = len(T)
        self.eta = eta
        size = k + self.m
        self.signed_heads = np.r_[np.ones(k), -np.ones(self.m)]
        self.i, self.j = np.triu_indices(k)
        self.average_pairs = np.stack([self.i, self.j], 1)
        self.C = np.zeros((size, size))
        self.C[k:, k:] = T
        self.eye = np.eye(size)
        self.selector = self.eye[self.average_pairs]
        self.memory = np.zeros(0)

    def unpack_covariance(self, y: np.ndarray) -> np.ndarray:
        C = self.C
        k = self.k
        C[:k] = y[: k * len(C)].reshape(k, -1)
        C[k:, :k] = C[:k, k:].T
        return C

    def compute_error(self, y: np.ndarray) -> float:
        C = self.unpack_covariance(y)
        scale = (1 + C.diagonal()) ** -0.5
        return self.signed_heads @ np.arcsin(C * scale * scale[:, None]) @ self.signed_heads / np.pi

    def expand_symmetric(self, upper: np.ndarray) -> np.ndarray:
        full = np.empty((self.k, self.k, *upper.shape[1:]))
        full[self.i, self.j] = full[self.j, self.i] = upper
        return full

    def solve_in_span(
        self, bulk: np.ndarray, spike: np.ndarray, gram: np.ndarray, rhs: np.ndarray
    ) -> np.ndarray:
        blocks = spike @ gram + bulk[:, :, None, None] * np.eye(len(gram))
        return np.linalg.solve(blocks.swapaxes(1, 2).reshape(rhs.size, -1), rhs.ravel()).reshape(rhs.shape)

    def compute_averages(self, C: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return c, λ, the inverse of I + C for each pair of student units, and ⟨δδᵀ⟩."""
        k = self.k
        signs = self.signed_heads
        shifted = 1 + C.diagonal()
        slopes = 2 / np.pi / np.sqrt(shifted[:k, None] * shifted - C[:k] ** 2)
        c = slopes * signs
        c -= self.eye[:k] * ((c * C[:k]).sum(1) / shifted[:k])[:, None]
        bulk = slopes[:, :k]
        rows = C[self.average_pairs]
        inverse = np.linalg.inv(rows @ self.selector.mT + np.eye(2))
        S = C - rows.mT @ inverse @ rows
        scale = (1 + S.diagonal(0, 1, 2)) ** -0.5
        S *= scale[:, None] * scale[:, :, None]
        return c, bulk, inverse, 2 / np.pi * bulk * self.expand_symmetric(np.arcsin(S, out=S) @ signs @ signs)

    def __call__(self, alpha: float, y: np.ndarray) -> np.ndarray:
        C = self.unpack_covariance(y)
        k = self.k
        eta = self.eta
        c, bulk, inverse, diffusion = self.compute_averages(C)
        if self.rule == "SGD":
            d = c
            step_covariance = eta**2 * diffusion
        else:
            units = self.selector[..., :k]
            spike = -bulk[:, :, None, None] * self.expand_symmetric(units.mT @ inverse @ units)
            omega = np.linalg.inv(bulk)
            d = omega @ c
            rhs = c[:, :k] - np.einsum("ijab,jb->ia", spike, d[:, k:] @ C[k:, :k])
            d[:, :k] = self.solve_in_span(bulk, spike, C[:k, :k], rhs)
            step_covariance = eta**2 * omega @ diffusion @ omega
        drift = -eta * d @ C
        drift[:, :k] += drift[:, :k].T + step_covariance
        return drift.ravel()

    def solve(
        self, Q: np.ndarray, R: np.ndarray, alphas: np.ndarray, tolerance: float, max_step: float = np.inf
    ) -> np.ndarray:
        """Return ε_g at `alphas`."""
        start = np.append(np.hstack([Q, R]), self.memory)
        time_span = (0, alphas[-1])
        solution = solve_ivp(
            self, time_span, start, "DOP853", alphas, rtol=tolerance, atol=tolerance, max_step=max_step
        )
        return np.array([self.compute_error(y) for y in solution.y.T])
