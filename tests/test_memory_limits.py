"""Jobs that exceed the available memory are rejected, and the others stay within it."""

import gc
import sys

import jax
import numpy as np
import pytest

import angd_jax as aj
from angd_jax import memory
from tests.support import read_output, start_python

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux cgroups and rlimits")


@requires_linux
@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 3e9, "job/memory.current": 2.9e9, "job/step/memory.max": "max"}),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": 3e9, "memory/memory.usage_in_bytes": 2.9e9}),
    ],
)
def test_cgroup_memory_limit_is_enforced(line, files, tmp_path, monkeypatch):
    for name, value in (files | {"cgroup": f"1:cpu:/\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(value if isinstance(value, str) else f"{value:.0f}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    with jax.default_device("cpu"), pytest.raises(ValueError, match="0.5 GB of memory, but 0.1 GB is free"):
        aj.simulate(aj.Committee.from_angle(1.0), aj.ANGD(0.01, 0.1), [1], n=2000, key=0)


@requires_linux
@pytest.mark.validation
def test_large_solve_fits_and_large_simulation_is_rejected_under_rlimit():
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        import angd_jax as aj, pytest
        print(aj.solve(aj.Committee.random(0, 24, 24, activation=aj.ReLU()), aj.SGD(0.01), [0.01]).ok)
        with pytest.raises(ValueError, match="would need"):
            aj.simulate(aj.Committee.from_angle(1.0), aj.ANGD(0.01, 0.1), [0.01], n=9000, key=0)
    """
    assert read_output(start_python(code, JAX_PLATFORMS="cpu")).split() == ["True"]


def test_chunked_averages_match_unchunked(monkeypatch):
    task = aj.Committee.random(0, 4, 3, n=9, inputs=aj.Correlated(2, 0.5))

    def compute_diffusion():
        return jax.jit(lambda task: task.compute_averages(task.create_coordinates()).diffusion())(task)

    expected = compute_diffusion()
    monkeypatch.setattr(aj.Erf, "averages_at_once", 100)
    np.testing.assert_allclose(compute_diffusion(), expected, 1e-12)


def test_repeated_calls_do_not_leak_arrays():
    rng = np.random.default_rng(0)
    state = rng.normal(size=(2, 9)) / 3
    inputs = rng.normal(size=(4, 9))
    targets = rng.normal(size=4)
    live_bytes = []
    for scale in range(1, 6):
        state = aj.train(aj.ANGD(0.01, 0.1), state, inputs, targets)
        aj.solve(aj.Committee.from_angle(1.0, inputs=aj.Gaussian(scale * np.eye(9))), aj.SGD(0.1), [0.1])
        gc.collect()
        live_bytes.append(sum(array.nbytes for array in jax.live_arrays()))
    assert live_bytes[-1] <= live_bytes[1]


@requires_linux
def test_cgroup_page_cache_counts_as_available_memory(tmp_path, monkeypatch):
    files = {
        "cgroup": "0::/",
        "memory.max": "1000000000",
        "memory.current": "990000000",
        "memory.stat": "anon 500000000\nactive_file 400000000\ninactive_file 90000000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    with jax.default_device("cpu"):
        assert memory.get_available_bytes() == 500_000_000


@pytest.mark.parametrize(
    "call",
    [
        lambda: aj.solve(aj.Committee.random(0, 400, 400), aj.SGD(0.1), [1]),
        lambda: aj.fixed_point(aj.Committee.random(0, 70, 70), aj.SGD(0.1)),
        lambda: aj.critical_rate(aj.Committee.random(0, 70, 70), aj.SGD(0.1)),
        lambda: aj.tune(aj.Committee.from_angle(1.0), aj.SGD(0.1), 1, over={"eta": (0.1, 1)}, knots=10**10),
    ],
    ids=["solve", "fixed_point", "critical_rate", "tune"],
)
def test_theory_exceeding_available_memory_is_rejected(call, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 3 * 10**9)
    with pytest.raises(ValueError, match="would need .* GB"):
        call()
