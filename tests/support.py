"""Assertions, markers and subprocess helpers that the tests share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from angd_jax.numerics import device_profile

ROOT = Path(__file__).parent.parent


def load_reference_cases(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())["cases"]


def mark_slow_except(names, *quick_names):
    return [pytest.param(name, marks=[] if name in quick_names else pytest.mark.slow) for name in names]


def validate_except(names, *ci_names):
    """Return the parameters `names`, which only `make validate` runs, except for the slow `ci_names`."""
    return [
        pytest.param(name, marks=pytest.mark.slow if name in ci_names else pytest.mark.validation)
        for name in names
    ]


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, cwd=ROOT, **pipes)


def read_output(process):
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout


def assert_mean(samples, expected, bias=0.0, sigmas=4.5, scale=None):
    """Assert that the mean over the first axis is `expected`, within `sigmas` standard errors and `bias`.

    `bias` is relative to `expected`. The assertion also fails if `sigmas` standard errors exceed `scale`,
    because so noisy a mean would match almost any value. By default `scale` is the largest magnitude in each
    `expected[i]`: ε_g at one time, or the largest overlap at one time. Pass it where `expected` can be zero.
    """
    samples = np.asarray(samples, float)
    expected = np.asarray(expected)
    if scale is None:
        scale = abs(expected).max(tuple(range(1, expected.ndim)), keepdims=True)
    tolerance = sigmas * samples.std(0, ddof=1) / np.sqrt(len(samples))
    np.testing.assert_array_less(
        tolerance,
        np.broadcast_to(scale + 1e-7, tolerance.shape),
        err_msg=f"{sigmas} standard errors exceed the scale of the expected values",
    )
    np.testing.assert_array_less(abs(samples.mean(0) - expected), tolerance + bias * abs(expected) + 1e-7)


def assert_same_mean(first, second, sigmas=4.5):
    first = np.asarray(first, float)
    second = np.asarray(second, float)
    standard_error = np.sqrt(first.var(0, ddof=1) / len(first) + second.var(0, ddof=1) / len(second))
    np.testing.assert_array_less(abs(first.mean(0) - second.mean(0)), sigmas * standard_error + 1e-7)


def limit_groups_to_one_run(monkeypatch):
    """Make each thread of a simulation advance one run at a time."""
    monkeypatch.setattr(device_profile, "_CPU", device_profile._CPU._replace(max_group_bytes=1))
