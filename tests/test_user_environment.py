"""The package leaves the user's global state unchanged, and works under the user's JAX configuration."""

import contextlib
import subprocess
import sys
import warnings

import jax
import numpy as np
import optax
import pytest

import angd_jax as aj
from tests.support import ROOT, read_output, start_python


def call_public_functions():
    """Call the main public functions, and return the sum of each result."""
    task = aj.Committee.from_angle(1.0)
    rule = aj.SGD(aj.Schedule([0, 1], [1, 0.5]))
    theory = aj.solve(task, rule, [0, 1, 2])
    oriented = aj.Committee.from_weights(np.eye(1, 6), np.ones((1, 6)) / 2, inputs=aj.Spectrum([1, 2]))
    state = aj.train(aj.ANGD(0.05, 0.1), np.eye(2, 3), np.ones((4, 3)), np.ones(4))
    results = [
        theory.time_to(0.3),
        theory.cosine,
        theory.error_for([1, 0]),
        rule.eta(0.5),
        aj.Curve.from_xarray(theory.to_xarray()).task_at(1).Q,
        aj.simulate(task, rule, [1], n=20, key=0, runs=2).eps_g,
        aj.simulate(oriented, aj.ANGD(0.05, 0.1), [1], n=6, key=0, dtype=np.float32).task_at(0).Q,
        aj.simulate(task, aj.OptaxRule(ADAM, 0.1), [1], n=6, key=0).eps_g,
        aj.sweep(task, rule, [1], over={"noise": [0, 0.1]}).eps_g,
        aj.sweep(task, rule, [1], over={"noise": [0, 0.1]}, n=20, key=0).eps_g,
        aj.critical_rate(task, aj.SGD(1.0)),
        aj.fixed_point(aj.Committee([[1]], [[0.9]], [[1]], noise=0.1), aj.SGD(1.0)).eps_g,
        jax.grad(lambda eta: aj.solve(task, aj.SGD(eta), [1]).eps_g[0])(1.0),
        state.predict(np.ones(3)),
    ]
    return [np.sum(np.asarray(x)) for x in results]


ADAM = optax.adam(1.0)


@pytest.mark.slow
def test_public_functions_support_strict_promotion_and_nan_checks():
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True), jax.debug_infs(True):
        actual = call_public_functions()
    np.testing.assert_allclose(actual, call_public_functions(), 1e-6)


@pytest.mark.validation
def test_public_functions_support_user_mesh():
    code = """
        import jax, numpy as np
        from tests.test_user_environment import call_public_functions
        expected = call_public_functions()
        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
                np.testing.assert_allclose(call_public_functions(), expected, 1e-5)
    """
    read_output(start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"))


@pytest.mark.slow
def test_simulate_and_sweep_support_user_mesh():
    code = """
        import jax, numpy as np, angd_jax as aj
        task = aj.Committee.from_angle(1.0)
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
            runs = aj.simulate(task, aj.SGD(1.0), [1], n=10_000, key=0)
            theories = aj.sweep(task, aj.SGD(1.0), [1], over={"eta": [0.5, 1]})
        np.testing.assert_allclose(runs.eps_g[0], theories.eps_g.sel(eta=1), 0.05)
    """
    read_output(start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"))


def test_only_simulator_enables_x64_and_other_global_state_is_unchanged():
    code = """
        import multiprocessing, threading, jax, jax.numpy as jnp
        before = dict(jax.config.values)
        import angd_jax as aj
        optimiser = aj.adaptive_natural_gradient(0.1, 0.1)
        params = jnp.ones(2)
        optimiser.update(params, optimiser.init(params), params, output_fn=lambda p: p)
        assert jax.config.values == before

        def compute_error(eta):
            task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
            return aj.solve(task, aj.SGD(eta), [2], progress=True).eps_g[0]

        error, slope = jax.value_and_grad(compute_error)(0.5)
        assert error.dtype == "float64" and abs(slope / error + 2) < 1e-6
        assert jax.config.values == before | {"jax_enable_x64": True}
        assert multiprocessing.get_start_method(allow_none=True) is None and threading.active_count() == 1
    """
    read_output(start_python(code))


@pytest.mark.slow
def test_first_simulator_call_may_be_inside_jit():
    code = """
        import jax, numpy as np, angd_jax as aj
        jax.config.update("jax_num_cpu_devices", 2)  # This raises if the import has created an array.

        @jax.jit
        def compute_error(eta):
            task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
            return aj.solve(task, aj.SGD(eta), [2]).eps_g[0]

        np.testing.assert_allclose(compute_error(0.5), np.exp(-1.5), 1e-6)
    """
    read_output(start_python(code))


@pytest.mark.slow
def test_enabling_float64_inside_jit_warns():
    code = """
        import jax, pytest, angd_jax as aj
        with pytest.warns(RuntimeWarning, match="x64 mode inside jit"):
            jax.jit(lambda: aj.Schedule([0, 1], [1, 2])(0.5))()
    """
    read_output(start_python(code))


@pytest.mark.parametrize("progress", [None, True])
def test_solve_works_without_stderr(progress):
    with contextlib.redirect_stderr(None):
        assert aj.solve(aj.Committee.from_angle(1.0), aj.SGD(1.0), [1.0], progress=progress).ok


def test_divergence_warnings_point_to_caller():
    task = aj.Committee([[1]], [[0]], [[1]], activation=aj.Linear())
    with warnings.catch_warnings(record=True, action="default") as caught:
        aj.simulate(task, aj.SGD(5.0), [20], n=100, key=0)
        aj.simulate(task, aj.SGD(6.0), [20], n=100, key=0)
        aj.sweep(task, aj.SGD(6.0), [20], over={"eta": [6.0]}, n=100, key=0)
    assert [x.filename for x in caught if x.category is RuntimeWarning] == [__file__] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="requires make")
@pytest.mark.parametrize("is_installed", [False, True])
def test_make_replaces_an_environment_whose_installation_failed(is_installed, tmp_path):
    (tmp_path / ".venv").mkdir()
    (tmp_path / "pyproject.toml").touch()
    if is_installed:
        (tmp_path / ".venv" / "installed").touch()
    command = ["make", "--dry-run", "--always-make", "--file", ROOT / "Makefile", ".venv/installed"]
    commands = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ("--clear" in commands) != is_installed
