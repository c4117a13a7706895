"""The `angd-jax reproduce` command."""

import csv

import numpy as np
import pandas as pd
import pytest

from angd_jax.cli import main
from angd_jax.figures import FIGURES
from tests.support import load_reference_cases

# These are the slowest. In CI, `map` covers tuning within a figure, and a notebook covers spectra.
VALIDATION_FIGURES = ("conditioning", "optimisers", "anisotropic")


def split_curves(table):
    """Return the non-NaN ε_g of each curve in `table`. A curve starts wherever α does not increase."""
    starts = np.flatnonzero(np.diff(table.alpha) <= 0) + 1
    return [errors[~np.isnan(errors)] for errors in np.split(table.eps_g.to_numpy(), starts)]


@pytest.mark.examples
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.validation] * (x in VALIDATION_FIGURES)) for x in FIGURES]
)
def test_reproduce_writes_an_image_and_decreasing_errors(name, tmp_path):
    output_directory = tmp_path / "my figures"
    assert main(["reproduce", name, "--quick", "--out", str(output_directory)]) == 0
    (image_path,) = output_directory.glob("*.png")
    assert image_path.read_bytes().startswith(b"\x89PNG") and list(output_directory.glob("*.csv"))
    for path in output_directory.glob("*.csv"):
        table = pd.read_csv(path)
        assert 0 <= table.eps_g.min() < 0.8 * table.eps_g.max(), path.name
        if name == "map":
            # The table has only the final time. The initial error is about 0.6.
            assert table.eps_g.min() < 0.1, path.name
            continue
        for errors in split_curves(table):
            # In the "blow-up" panel the error decreases before it diverges.
            later_error = errors.min() if "blow-up" in path.name else errors[-1]
            assert later_error < 0.8 * errors[0], path.name


@pytest.mark.slow
def test_fig2_matches_reference_curves(tmp_path):
    main(["reproduce", "fig2", "--out", str(tmp_path)])
    with (tmp_path / "fig2-b.csv").open(encoding="utf-8") as file:
        errors = {(row["task"], float(row["alpha"])): float(row["eps_g"]) for row in csv.DictReader(file)}
    for case in load_reference_cases("committee_theory"):
        if case["rule"] == "angd-paper":
            label = "κ = " + case["kappa"].replace("pi", "π")
            np.testing.assert_allclose([errors[label, alpha] for alpha in case["alpha"]], case["eps_g"], 1e-4)


def test_unwritable_output_directory_is_rejected_before_computing(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit):
        main(["reproduce", "--out", str(tmp_path / "file")])
    assert "--out must be a writable directory" in capsys.readouterr().err
