"""ANGD by in-place BLAS calls, and AdaTron on whole batches."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.linalg.blas import dsymv, dsyr  # pyright: ignore[reportAttributeAccessIssue]
from scipy.special import erf


def train_angd(J: np.ndarray, examples: Iterable[tuple], eta: float, rho: float) -> np.ndarray:
    """Return the weights after ANGD on `examples`, which are pairs of an input and a target.

    The inverse Fisher estimate is `scale` · P, so a step needs one rank-one update of one triangle of P.
    """
    J = J.copy()
    P = np.eye(J.size, order="F")
    scale = 1.0
    n = J.shape[1]
    r = rho / n
    for xi, target in examples:
        fields = J @ xi
        v = np.outer(np.sqrt(2 / np.pi) * np.exp(-0.5 * fields**2), xi).ravel()
        u = dsymv(scale, P, v)
        J -= eta / n * (erf(fields * 0.5**0.5).sum() - target) * u.reshape(J.shape)
        dsyr(-r / (1 - r + r * (v @ u)) / scale, u, a=P, overwrite_a=True)
        scale /= 1 - r
    return J


def simulate_angd(k: int, n: int, step_count: int, eta: float, rho: float) -> np.ndarray:
    """Return the weights after `step_count` examples from a random teacher, from a random start."""
    rng = np.random.default_rng(0)
    J, B = rng.standard_normal((2, k, n)) / n**0.5
    inputs = rng.standard_normal((step_count, n))
    # A matrix product would start the threads of NumPy's own OpenBLAS, which would compete with SciPy's.
    targets = erf(np.einsum("tn,kn->tk", inputs, B) * 0.5**0.5).sum(1)
    return train_angd(J, zip(inputs, targets, strict=True), eta, rho)


def simulate_adatron(n: int, batch_size: int, a: float, source: str, step_count: int) -> float:
    """Return ε_g after `step_count` updates from a random start, on batches from `_generate_batches`."""
    rng = np.random.default_rng(0)
    W = rng.standard_normal((2, n))  # The student, then the teacher.
    W /= np.linalg.norm(W, axis=1, keepdims=True)
    for inputs in _generate_batches(rng, n, batch_size, a, source, step_count):
        u, v = W @ inputs.T
        W[0] += np.where(u * v < 0, -u, 0) @ inputs / (n * np.sqrt(W[0] @ W[0]))
    return np.arccos(W[0] @ W[1] / np.linalg.norm(W[0])) / np.pi


def _generate_batches(
    rng: np.random.Generator, n: int, batch_size: int, a: float, source: str, batch_count: int
) -> Iterator[np.ndarray]:
    """Yield batches of inputs that each have the correlation `a` with their batch's centre.

    `source` is "Gaussian", or for binary inputs the random numbers that decide each flip: "bits" or "floats".
    """
    for _ in range(batch_count):
        if source == "bits":
            words = rng.bit_generator.random_raw((batch_size + 1) * n // 4).view(np.uint16).reshape(-1, n)
            is_positive = (words[1:] < round((1 - a) * 2**15)) ^ (words[0] < 2**15)
            yield (2 * is_positive.view(np.int8) - 1).astype(float)
        elif source == "floats":
            uniform = rng.random((batch_size + 1, n), np.float32)
            is_positive = (uniform[1:] < (1 - a) / 2) ^ (uniform[0] < 0.5)
            yield (2 * is_positive.view(np.int8) - 1).astype(float)
        else:
            inputs = rng.standard_normal((batch_size + 1, n))
            inputs[1:] *= np.sqrt(1 - a * a)
            inputs[1:] += a * inputs[0]
            yield inputs[1:]
