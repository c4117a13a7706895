"""ANGD's corrected closure for erf units, written as in docs/angd-theory.md, and integrated by SciPy.

Unlike the package it stores dense tensors in the fields' own coordinates, and uses a product Gauss rule.
"""

import itertools

import numpy as np
from scipy.special import erf

from .scipy_theory import ScipyEquations


def _create_hermite_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    return points, weights / weights.sum()


class ScipyClosure(ScipyEquations):
    def __init__(
        self, T: np.ndarray, k: int, eta: float, rho: float, node_count: int, shared_inputs: bool = True
    ) -> None:
        super().__init__("ANGD", T, k, eta)
        self.rho = rho
        self.shared_inputs = shared_inputs
        size = len(self.C)
        self.nodes, weights = (
            np.array(list(itertools.product(x, repeat=k))) for x in _create_hermite_rule(node_count)
        )
        self.weights = weights.prod(1)
        self.teacher_nodes = _create_hermite_rule(4)
        self.shapes = [(k, k), (k, k, size, size), (k,) * 4, (k,) * 4 + (size, size)]
        self.memory = np.zeros(sum(map(np.prod, self.shapes)))
        self.splits = np.cumsum([k * size, *map(np.prod, self.shapes[:-1])])

    def compute_conditional_moments(self, C: np.ndarray, omega: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, at each quadrature node, the slopes s and ⟨z⁺z⁺ᵀ − C⟩."""
        k = self.k
        t, w = self.teacher_nodes
        x = self.nodes @ np.linalg.cholesky(C[:k, :k]).T
        regression = np.linalg.solve(C[:k, :k], C[:k])
        z = x @ regression
        S = C - C[:, :k] @ regression
        deviation = np.sqrt(S.diagonal()[k:])
        g = erf((z[:, k:, None] + deviation[:, None] * t) / np.sqrt(2))
        mean = g @ w
        b = g @ (w * t) / deviation
        e = erf(x / np.sqrt(2)).sum(1) - mean.sum(1)
        cov = -b @ S[k:]
        variance = ((g**2) @ w - mean**2 - (b * deviation) ** 2 - b * cov[:, k:]).sum(1)
        s = np.sqrt(2 / np.pi) * np.exp(-(x**2) / 2)
        field_change = self.shared_inputs * self.eta * s @ omega @ self.eye[:k]
        cross = (e[:, None] * z + cov - (e**2 + variance)[:, None] * field_change / 2)[
            :, :, None
        ] * field_change[:, None]
        return s, z[:, :, None] * z[:, None] + S - C - cross - cross.mT

    def __call__(self, alpha: float, state: np.ndarray) -> np.ndarray:
        C = self.unpack_covariance(state)
        k = self.k
        eta = self.eta
        rho = self.rho
        w = self.weights
        A, Y, F, N = map(np.reshape, np.split(state, self.splits)[1:], self.shapes, strict=True)
        regularised_C = C + 1e-12 * self.eye
        rows = self.eye[:k]
        if not (np.isfinite(state).all() and np.linalg.eigvalsh(regularised_C)[0] > 0):
            return np.full_like(state, np.nan)  # SciPy then rejects the trial step.
        c, _, _, diffusion = self.compute_averages(C)
        bulk = np.exp(-rho * alpha) * np.eye(k) + (A + A.T) / 2
        omega = np.linalg.inv(bulk)
        matrix = (bulk[:, :, None, None] * regularised_C + Y).swapaxes(1, 2).reshape(c.size, c.size)
        D = -eta * np.linalg.solve(matrix, (c @ regularised_C).ravel()).reshape(c.shape)

        s, moments = self.compute_conditional_moments(regularised_C, omega)
        q = rho * (s @ omega * s).sum(1)
        ss = (s[:, :, None] * s[:, None]).reshape(len(q), -1)
        second = (rho / (1 + q))[:, None] * ss
        fourth = (second[:, :, None] * second[:, None]).reshape(len(q), -1)
        moments = w[:, None] * moments.reshape(len(q), -1)
        y = q / (1 + q)
        m2 = np.log1p(q) - y
        m3_over_q = np.where(q < 1e-4, q * q / 3, (m2 - y * y / 2) / np.maximum(q, 1e-4))
        psi = (rho * (w * m3_over_q) @ ss / (w @ m2)).reshape(k, k)
        sources = np.stack([eta**2 * diffusion.ravel(), w @ second], 1)
        n, G = np.linalg.solve(np.kron(bulk, bulk) - F.reshape(k * k, -1), sources).T.reshape(2, k, k)
        n = (n + n.T) / 2
        G = (G + G.T) / 2

        theta = 2 * (rho - np.vdot(psi, G))
        nu = np.vdot(psi, n)
        H = F[..., None, None] * (D @ regularised_C + n @ rows) + D @ N
        V = omega @ np.einsum("abcddl->abcl", H) - nu / 2 * omega @ F @ omega @ rows
        U = omega @ psi @ H - nu / 2 * F[..., None, None] * (omega @ psi @ omega @ rows)
        transport_Y = rows.T @ (D @ Y - V)
        transport_N = rows.T @ (D @ N - U)
        drift = D @ C
        drift[:, :k] += drift[:, :k].T + n
        rates = (
            drift,
            (w @ second).reshape(k, k) + np.tensordot(G, F) - rho * A,
            (second.T @ moments).reshape(Y.shape)
            - rho * Y
            + np.tensordot(G, N)
            + transport_Y
            + transport_Y.mT,
            (w @ fourth).reshape(F.shape) - theta * F,
            (fourth.T @ moments).reshape(N.shape) - theta * N + transport_N + transport_N.mT,
        )
        return np.concatenate([rate.ravel() for rate in rates])
