"""The methods of `Curve`, and its round trip through netCDF."""

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray

import angd_jax as aj
from tests.support import ROOT

TASK = aj.Committee.from_angle(1.0)
RULE = aj.SGD(1.0, head_eta=0.1)
ALPHAS = np.linspace(0, 40, 5)


@pytest.fixture(scope="module")
def theory():
    return aj.solve(TASK, RULE, ALPHAS)


@pytest.fixture(scope="module")
def runs():
    return aj.simulate(TASK, RULE, ALPHAS, n=50, key=0, runs=3)


def test_curve_shapes_cosine_and_repr(theory, runs):
    assert (theory.ok.shape, theory.Q.shape, runs.ok.shape, runs.R.shape) == (
        (),
        (5, 2, 2),
        (3,),
        (3, 5, 2, 2),
    )
    np.testing.assert_allclose(runs.cosine[1, 2, 0], runs.R[1, 2, 0] / np.sqrt(runs.Q[1, 2, 0, 0]))
    assert "theory" in repr(theory) and "N = 50" in repr(runs)


def test_time_to_interpolates_log_error(theory, runs):
    geometric_mean = np.sqrt(theory.eps_g[1] * theory.eps_g[2])
    np.testing.assert_allclose(theory.time_to([10, geometric_mean, 1e-30]), [0, 15, np.nan])
    assert runs.time_to(0.1).shape == (3,)


def test_time_to_is_nan_if_recorded_times_do_not_resolve_the_level():
    def compute_learning_times(*alphas):
        return aj.solve(TASK, aj.SGD(1.5), alphas).time_to([1e-5, 1e-15])

    assert np.isfinite(compute_learning_times(0, 100, 200, 250, 300)).tolist() == [True, False]
    assert (
        np.isnan(compute_learning_times(0, 50, 5000, 6000, 7000)).all()
        and np.isnan(compute_learning_times(400, 401, 402, 403, 404)).all()
    )


def test_task_at_continues_the_curve(theory, runs):
    np.testing.assert_allclose(
        aj.solve(theory.task_at(2), RULE, ALPHAS / 2).eps_g[-1], theory.eps_g[-1], 1e-6
    )
    np.testing.assert_array_equal(runs.task_at(-1, run=2).R, runs.R[2, -1])
    curve = aj.solve(aj.Perceptron(), aj.Hebb(), [1, 2])
    np.testing.assert_allclose(aj.solve(curve.task_at(0), aj.Hebb(), [0, 1]).eps_g, curve.eps_g)
    with pytest.raises(IndexError):
        theory.task_at(5)


def test_curve_with_schedule_function_is_valid_jit_output():
    curve = jax.jit(lambda x: aj.solve(TASK, aj.SGD(lambda alpha: x / (1 + alpha)), ALPHAS))(1.0)
    assert curve.ok and curve.to_xarray().attrs["rule_eta"] == "function <lambda>"


def test_dataset_records_settings_and_saves_to_netcdf(theory, runs, tmp_path):
    for curve in (theory, runs):
        curve.to_xarray().to_netcdf(tmp_path / "my curve.nc")
        data = xarray.load_dataset(tmp_path / "my curve.nc")
        np.testing.assert_array_equal(data.R, curve.R)
        assert (data.attrs["rule"], data.attrs["rule_head_eta"]) == ("SGD", 0.1)
    assert data.eps_g.dims == ("run", "alpha") and (data.attrs["n"], data.attrs["method"]) == (50, "reduced")


def test_curve_round_trips_through_netcdf(theory, runs, tmp_path):
    for curve in (theory, runs):
        curve.to_xarray().to_netcdf(tmp_path / "curve.nc")
        loaded = aj.Curve.from_xarray(xarray.load_dataset(tmp_path / "curve.nc"))
        np.testing.assert_array_equal(loaded.time_to(0.1), curve.time_to(0.1))
        assert eqx.tree_equal(loaded.task_at(2), curve.task_at(2)) and repr(loaded) == repr(curve)
        xarray.testing.assert_identical(loaded.to_xarray(), curve.to_xarray())
        assert aj.plot(loaded, show="cosine").lines
        plt.close("all")


@pytest.mark.parametrize("name", ["theory", "covariance", "perceptron"])
def test_version_1_datasets_load(name):
    data = xarray.load_dataset(ROOT / "tests" / "reference" / f"curve-v1-{name}.nc")
    curve = aj.Curve.from_xarray(data)
    index = 0 if name == "covariance" else 1
    task = curve.task_at(index)
    np.testing.assert_array_equal(curve.eps_g, data.eps_g)
    np.testing.assert_allclose(task.R, data.R.values[..., index, :, :].reshape(-1, *task.R.shape)[0], 1e-6)
    expected = {
        "theory": (aj.Gaussian(), aj.ReLU()),
        "covariance": (aj.Gaussian(np.eye(5) + 0.25), aj.Erf()),
        "perceptron": (aj.Correlated(3, 0.5, binary=True), aj.Perceptron().activation),
    }
    assert eqx.tree_equal((task.inputs, task.activation), expected[name])


def test_loaded_curve_requires_user_activation():
    class UserErf(aj.Erf):
        pass

    data = aj.solve(aj.Committee.from_angle(1.0, activation=UserErf()), RULE, ALPHAS).to_xarray()
    with pytest.raises(ValueError, match="activation="):
        aj.Curve.from_xarray(data).task_at(0)
    assert aj.Curve.from_xarray(data, activation=aj.Linear()).task_at(0).activation == aj.Linear()


@pytest.mark.slow
def test_vmapped_curves_support_time_to():
    curves = jax.vmap(lambda eta: aj.solve(TASK, aj.SGD(eta, head_eta=0.1), ALPHAS))(np.array([0.5, 1.0]))
    np.testing.assert_allclose(curves.time_to(0.1)[1], aj.solve(TASK, RULE, ALPHAS).time_to(0.1), 1e-6)
    assert curves.floor == 1e-13
