"""`plot` for curves, schedules, tuning results and sweeps."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import angd_jax as aj

TASK = aj.Committee.from_angle(1.0)
RULE = aj.SGD(1.0, head_eta=0.1)
ALPHAS = np.linspace(0, 40, 5)


@pytest.fixture(scope="module")
def theory():
    return aj.solve(TASK, RULE, ALPHAS)


@pytest.fixture(scope="module")
def runs():
    return aj.simulate(TASK, RULE, ALPHAS, n=50, key=0, runs=3)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_plot_omits_values_at_error_floor():
    plotted_errors = aj.plot(aj.solve(TASK, aj.SGD(1.5), [0, 100, 5000, 6000, 7000])).lines[0].get_ydata()
    assert np.isnan(plotted_errors).tolist() == [False, False, True, True, True]


def test_plot_shows_errors_and_escapes_labels(theory, runs):
    ax = aj.plot({"_costs $5 or $\\oops": theory, 50: runs})
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), theory.eps_g)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), np.median(runs.eps_g, 0))
    assert len(ax.get_legend().texts) == 2 and (ax.get_xscale(), ax.get_yscale()) == ("linear", "log")
    assert aj.plot(aj.solve(TASK, RULE, np.geomspace(0.1, 100, 5))).get_xscale() == "log"


def test_plot_accepts_overlaps_schedules_and_tuning_results(theory, runs):
    assert len(aj.plot([theory, runs], show="R").lines) == 8 and len(aj.plot(theory, show="Q").lines) == 3
    assert aj.plot(aj.Schedule([0, 1], [1, 0.1])).lines[0].get_ydata().tolist() == [1, 0.1]
    tuned = aj.Tuned(RULE, TASK, 0.1, np.array([1, 0.1]), True, False, False, False)
    assert aj.plot(tuned).lines[0].get_ydata().tolist() == [1, 0.1]


def test_plot_accepts_sweeps():
    data = aj.sweep(TASK, RULE, ALPHAS, over={"eta": [1, 0.01, 0.1], "noise": [0, 0.1]})
    ax = aj.plot(data)
    np.testing.assert_array_equal(ax.collections[0].get_array(), data.eps_g.sortby("eta")[..., -1].T)
    assert ax.get_xscale() == "log" and len(aj.plot(data.sel(noise=0)).lines) == 3


def test_plot_supports_standard_error_and_mathtext(runs):
    ax = aj.plot({r"$\eta$": runs}, band="error", mathtext=True)
    eps_g = np.asarray(runs.eps_g)
    vertices = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(ax.lines[0].get_ydata(), eps_g.mean(0))
    upper_bound = vertices[vertices[:, 0] == runs.alpha[-1], 1].max()
    assert upper_bound == pytest.approx(eps_g[:, -1].mean() + eps_g[:, -1].std(ddof=1) / len(eps_g) ** 0.5)
    assert ax.get_legend().get_texts()[0].get_text() == r"$\eta$"
