"""SGD's ODEs for an erf committee on inputs with a spectrum, on vectorised NumPy, integrated by SciPy."""

import numpy as np
from scipy.integrate import solve_ivp

from .scipy_theory import ScipyEquations


class ScipyBandEquations:
    """The state holds the rows [Q, R] of each band. The spectrum is not compressed."""

    def __init__(
        self,
        T: np.ndarray,
        k: int,
        eta: float,
        variances: np.ndarray,
        fractions: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        self.white_equations = ScipyEquations("SGD", T, k, eta)
        self.k = k
        self.eta = eta
        self.variances = variances[:, None, None]
        self.shares = shares[:, None, None]
        self.diffusion_weights = fractions[:, None, None] * self.variances**2
        self.band_overlaps = np.zeros((len(shares), k + len(T), k + len(T)))
        self.band_overlaps[:, k:, k:] = self.shares * T

    def __call__(self, alpha: float, y: np.ndarray) -> np.ndarray:
        band_overlaps = self.band_overlaps
        k = self.k
        band_overlaps[:, :k] = rows = y.reshape(len(band_overlaps), k, -1)
        band_overlaps[:, k:, :k] = rows[..., k:].mT
        c, _, _, diffusion = self.white_equations.compute_averages(
            self.white_equations.unpack_covariance(rows.sum(0).ravel())
        )
        drift = -self.eta * self.variances * (c @ band_overlaps)
        drift[..., :k] += drift[..., :k].mT + self.diffusion_weights * (self.eta**2 * diffusion)
        return drift.ravel()

    def solve(
        self, Q: np.ndarray, R: np.ndarray, alphas: np.ndarray, method: str, tolerance: float
    ) -> np.ndarray:
        """Return ε_g at `alphas`."""
        start = (self.shares * np.hstack([Q, R])[None]).ravel()
        time_span = (0, alphas[-1])
        with np.errstate(invalid="ignore"):  # Rejected trial steps can leave the domain of arcsin.
            y = solve_ivp(
                self,
                time_span,
                start,
                method,
                alphas,
                rtol=tolerance,
                atol=tolerance / len(self.band_overlaps),
            ).y
        return np.array(
            [
                self.white_equations.compute_error(rows)
                for rows in y.T.reshape(len(alphas), len(self.band_overlaps), -1).sum(1)
            ]
        )
