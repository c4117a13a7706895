"""Data parallelism equals one device with the whole batch, and ensembles stay independent."""

import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "group, case_count",
    [
        pytest.param("ci", 10, marks=pytest.mark.slow),
        pytest.param("validation", 8, marks=pytest.mark.validation),
    ],
)
def test_multiple_devices_match_single_device(group, case_count):
    result = subprocess.run(
        [sys.executable, "-m", "tests.optimiser.parallel_checks", group],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed: ") == case_count
