"""`sweep` against individual calls of `solve` and `simulate`."""

import numpy as np
import pytest
import xarray

import angd_jax as aj

TASK = aj.Committee.from_angle(1.0)


def test_theory_sweep_over_tasks_and_fields(tmp_path):
    tasks = {"κ = 1": TASK, "three units": aj.Committee.random(0, 3, 2)}
    data = aj.sweep(
        TASK, aj.SGD(1), [1, 5], over={"noise": [0, 0.1], "task": tasks, "eta": np.linspace(0.1, 2, 20)}
    )
    assert data.eps_g.dims == ("noise", "task", "eta", "alpha") and data.ok.all()
    curve = aj.solve(aj.Committee.from_angle(1.0, noise=0.1), aj.SGD(2), [1, 5])
    member = data.sel(noise=0.1, task="κ = 1", eta=2)
    np.testing.assert_allclose(member.eps_g, curve.eps_g, 1e-9)
    np.testing.assert_allclose(member.R[:, :2], curve.R, 1e-9)
    assert np.isnan(member.R[:, 2]).all() and "rule_eta" not in data.attrs and data.attrs["rule"] == "SGD"
    data.to_netcdf(tmp_path / "sweep.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "sweep.nc"), data)


@pytest.mark.slow
def test_tuples_are_valid_labels(tmp_path):
    data = aj.sweep(TASK, aj.SGD(1), [1, 5], over={"student_head": {(1, 1): [1, 1], (1, 2.5): [1, 2]}})
    member = aj.Curve.from_xarray(data.sel(student_head=(1, 2.5)))
    assert member.head[0].tolist() == [1, 2] and len(aj.plot(data).lines) == 2
    data.to_netcdf(tmp_path / "sweep.nc")
    assert xarray.load_dataset(tmp_path / "sweep.nc").student_head.values.tolist() == ["(1, 1)", "(1, 2.5)"]


@pytest.mark.slow
def test_sweep_over_input_and_static_fields():
    data = aj.sweep(
        aj.Perceptron(inputs=aj.Correlated(1, 0)), aj.Hebb(), [2], over={"batch": [1, 10], "a": [0, 0.6]}
    )
    np.testing.assert_allclose(data.eps_g[..., 0], [[0.2630282] * 2, [0.08901387, 0.114757]], 1e-5)


@pytest.mark.slow
def test_simulation_sweep_matches_simulate():
    data = aj.sweep(TASK, aj.SGD(1), [1, 5], over={"eta": [0.5, 1], "n": [20, 40]}, key=0, runs=3)
    assert data.eps_g.dims == ("eta", "n", "run", "alpha")
    runs = aj.simulate(TASK, aj.SGD(0.5), [1, 5], n=40, key=0, runs=3)
    np.testing.assert_allclose(data.eps_g.sel(eta=0.5, n=40), runs.eps_g, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"n": 100, "key": 0}])
def test_divergence_is_isolated_to_one_grid_point(options):
    task = aj.Committee.from_angle(1.0, activation=aj.Linear(), noise=0.1)
    with pytest.warns(RuntimeWarning, match="1 of 3 members diverged"):
        data = aj.sweep(task, aj.SGD(1), [0, 50], over={"eta": [0.2, 30, 0.2]}, **options)
    first, second, third = data.eps_g.values.reshape(3, 2)
    assert data.ok.values.ravel().tolist() == [True, False, True]
    assert np.isnan(second[1]) and first[1] == third[1] < 0.05
