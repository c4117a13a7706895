"""The learning rules, one example at a time, in NumPy. Nothing here uses the package."""

import numpy as np
from scipy.special import erf

ACTIVATIONS = {
    "Erf": (lambda x: erf(x / np.sqrt(2)), lambda x: np.sqrt(2 / np.pi) * np.exp(-(x**2) / 2)),
    "ReLU": (lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0)),
    "Linear": (lambda x: x, np.ones_like),
}
NUMERICAL_ACTIVATIONS = {"tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2)}


def compute_erf_fisher(J, head):
    """Return the Fisher matrix of erf units.

    g′(J_i·ξ) g′(J_j·ξ) times the input density is an unnormalised Gaussian, so each block is a scaled
    covariance matrix.
    """

    def compute_block(i, j):
        precision = np.eye(J.shape[1]) + np.outer(J[i], J[i]) + np.outer(J[j], J[j])
        return head[i] * head[j] * 2 / np.pi * np.linalg.inv(precision) / np.sqrt(np.linalg.det(precision))

    return np.block([[compute_block(i, j) for j in range(len(J))] for i in range(len(J))])


def compute_relu_fisher(J, head):
    """Return the Fisher matrix of ReLU units: Gaussian second moments where both units are active."""
    units = J / np.linalg.norm(J, axis=1, keepdims=True)

    def compute_block(i, j):
        if i == j:
            return head[i] ** 2 * np.eye(J.shape[1]) / 2
        u = units[i]
        v = units[j]
        angle = np.arccos(units[i] @ units[j])
        edges = np.outer(u, v) + np.outer(v, u) - np.cos(angle) * (np.outer(u, u) + np.outer(v, v))
        return head[i] * head[j] * ((np.pi - angle) * np.eye(len(u)) + edges / np.sin(angle)) / (2 * np.pi)

    return np.block([[compute_block(i, j) for j in range(len(J))] for i in range(len(J))])


def apply_rule(
    rule,
    J,
    inputs,
    targets,
    eta,
    rho=0,
    activation="Erf",
    head=None,
    decay=0,
    head_eta=0,
    P=None,
    independent_inputs=None,
):
    """Return the weights, the head and the inverse Fisher estimate P after one update per example."""
    g, slope = (ACTIVATIONS | NUMERICAL_ACTIVATIONS)[activation]
    n = J.shape[1]
    head = np.ones(len(J)) if head is None else head
    P = np.eye(J.size) if P is None else P
    for t, (xi, target) in enumerate(zip(inputs, targets, strict=True)):
        r, rate, gamma = (x(t / n) if callable(x) else x for x in (rho, eta, decay))
        r /= n
        error = head @ g(J @ xi) - target
        step = np.outer(head * slope(J @ xi), xi).ravel()
        if rule == "NGD":
            step = np.linalg.solve(
                {"Erf": compute_erf_fisher, "ReLU": compute_relu_fisher}[activation](J, head), step
            )
        if rule == "ANGD":
            v = (
                step
                if independent_inputs is None
                else np.outer(head * slope(J @ independent_inputs[t]), independent_inputs[t]).ravel()
            )
            step = P @ step
            u = P @ v
            P = (P - r * np.outer(u, u) / (1 - r + r * v @ u)) / (1 - r)
        head = head - head_eta / n * error * g(J @ xi)
        J = J - rate / n * error * step.reshape(J.shape) - gamma / n * J
    return J, head, P


def simulate_errors(
    rule, C, k, alphas, n, run_count, eta, rho, heads, noise, drift, student="Erf", teacher="Erf"
):
    """Return ε_g (runs, times) of on-line runs. `heads`, `noise`, `drift` and `rho` are functions of α."""
    rng = np.random.default_rng(0)
    g = (ACTIVATIONS | NUMERICAL_ACTIVATIONS)[student][0]
    h = ACTIVATIONS[teacher][0]
    errors = np.zeros((run_count, len(alphas)))
    test_normals = rng.normal(size=(100_000, len(C)))
    for run in range(run_count):
        W = np.linalg.cholesky(C) @ np.linalg.qr(rng.normal(size=(n, len(C))))[0].T
        J = W[:k]
        B = W[k:]
        P = None
        factor = np.linalg.cholesky(C[k:, k:])
        for t in range(round(alphas[-1] * n)):
            alpha = t / n
            xi = rng.normal(size=n)
            target = heads(alpha) @ h(B @ xi) + noise(alpha) ** 0.5 * rng.normal()
            J, _, P = apply_rule(rule, J, xi[None], [target], eta, rho(alpha), student, P=P)
            renewed_fraction = 2 * drift(alpha) / n
            B = (1 - renewed_fraction) ** 0.5 * B + (renewed_fraction / n) ** 0.5 * factor @ rng.normal(
                size=B.shape
            )
            for index in np.flatnonzero(np.rint(np.array(alphas) * n) == t + 1):
                fields = test_normals @ np.linalg.qr(np.vstack([J, B]).T)[1]
                errors[run, index] = (
                    np.mean((g(fields[:, :k]).sum(1) - h(fields[:, k:]) @ heads(alphas[index])) ** 2) / 2
                )
    return errors


AMPLITUDES = {
    "Hebb": lambda u, v: np.sign(v),
    "PerceptronRule": lambda u, v: (u * v < 0) * np.sign(v),
    "AdaTron": lambda u, v: -u * (u * v < 0),
}


def draw_examples(seed, k, n, example_count):
    """Return initial weights, inputs, and the targets of a teacher with two erf units."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(example_count, n))
    teacher = rng.normal(size=(2, n)) / np.sqrt(n)
    return rng.normal(size=(k, n)) / np.sqrt(n), inputs, erf(inputs @ teacher.T / np.sqrt(2)).sum(1)
