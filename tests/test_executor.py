"""Threads, devices, hosts, accelerator code paths and interruption."""

import json
import re
import signal
import socket
import threading
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

import angd_jax as aj
from angd_jax.executor import parallel, placement
from angd_jax.numerics import scalarization
from angd_jax.numerics.device_profile import get_device_profile
from angd_jax.simulation import engine
from angd_jax.simulation.options import Options
from tests.oracles import plain_scan
from tests.support import read_output, start_python

TASK = aj.Committee.from_angle(1.0)
BINARY = aj.Perceptron(inputs=aj.Correlated(100, 0.6, binary=True))
STUDY_SCRIPT = """
import json, sys, jax
if len(sys.argv) > 1:
    jax.distributed.initialize(sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
import angd_jax as aj
from angd_jax.executor import members
original_function = members.shard_leading_axis
device_counts = set()
def record_device_counts(tree, mesh):
    tree = original_function(tree, mesh)
    device_counts.update(len(x.devices()) for x in jax.tree.leaves(tree))
    return tree
members.shard_leading_axis = record_device_counts
task = aj.Committee.from_angle(1.0)
etas = {"eta": [0.1, 0.2, 0.3, 0.4, 0.5]}
results = [
    aj.sweep(task, aj.SGD(1.0), [5], over=etas).eps_g.values,
    aj.sweep(task, aj.SGD(1.0), [5], over=etas, n=20, key=0, runs=3).eps_g.values,
    aj.simulate(task, aj.ANGD(0.05, 0.2), [10], n=20, key=0, runs=7, keep_state=True).state.weights,
]
assert min(device_counts) >= min(jax.local_device_count(), 5), "every job must be sharded across the devices"
print(json.dumps([x for result in results for x in result.ravel().tolist()]))
"""


def start_study(device_count, *arguments):
    return start_python(STUDY_SCRIPT, *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(device_count))


def read_results(process):
    return json.loads(read_output(process).splitlines()[-1])


@pytest.fixture(scope="module")
def single_device_results():
    return read_results(start_study(1))


@pytest.mark.parametrize("device_count", [3, 8])
@pytest.mark.slow
@pytest.mark.validate_later_cases
def test_multiple_devices_match_single_device(device_count, single_device_results):
    np.testing.assert_allclose(read_results(start_study(device_count)), single_device_results, atol=1e-11)


@pytest.mark.slow
def test_two_hosts_match_single_device(single_device_results):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    for host in [start_study(2, address, process_id) for process_id in range(2)]:
        np.testing.assert_allclose(read_results(host), single_device_results, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"n": 20, "key": 0, "runs": 3}], ids=["theory", "runs"])
def test_threads_share_one_compiled_program(options, monkeypatch, compilations):
    def run_sweep(cores):
        monkeypatch.setattr(parallel, "count_cores", lambda: cores)
        compilations.clear()
        dataset = aj.sweep(TASK, aj.SGD(1.0), [5], over={"eta": [0.1, 0.2, 0.3, 0.4, 0.5]}, **options)
        return dataset.eps_g.values, len(compilations)

    run_sweep(5)  # Compile the programs that do not depend on the group size, so that they are not counted.
    serial_errors, serial_compilation_count = run_sweep(1)
    parallel_errors, parallel_compilation_count = run_sweep(2)
    np.testing.assert_allclose(parallel_errors, serial_errors, 1e-9)
    assert parallel_compilation_count == serial_compilation_count


def test_threads_inherit_jax_configuration():
    executor = parallel.Executor.from_limits(2, 1)._replace(thread_count=2)

    def get_thread_settings(_):
        return threading.get_ident(), jax.numpy.zeros(1).dtype, jax.config.jax_default_matmul_precision

    with (
        jax.enable_x64(False),
        jax.default_matmul_precision("highest"),
        executor.start_threads() as map_in_threads,
    ):
        for thread, *settings in map_in_threads(get_thread_settings, range(2)):
            assert thread != threading.get_ident() and settings == [np.float32, "highest"]
    with (
        jax.numpy_rank_promotion("warn"),
        executor.start_threads() as map_in_threads,
        pytest.warns(UserWarning, match="rank"),
    ):
        map_in_threads(lambda size: jax.numpy.ones((1, size)) + jax.numpy.ones(size), [3])
    with jax.disable_jit(), executor.start_threads() as map_in_threads:
        assert map_in_threads(get_thread_settings, [0])[0][0] == threading.get_ident()


def test_groups_cover_all_members_within_size_limits(monkeypatch):
    for cores, member_count, max_group_size, max_concurrent_members in (
        np.random.default_rng(0).integers(1, 40, (200, 4)).tolist()
    ):
        monkeypatch.setattr(parallel, "count_cores", lambda cores=cores: cores)
        groups = parallel.Executor.from_limits(member_count, max_group_size, max_concurrent_members)
        parts = groups.split_into_groups(groups.local_members)
        assert groups.gather_results(parts).tolist() == list(range(member_count))
        assert {len(part) for part in parts} == {groups.group_size} and groups.group_size <= max_group_size
        assert (
            groups.thread_count <= cores
            and groups.group_size * min(groups.thread_count, len(parts)) < 2 * member_count
        )
        assert (
            max_concurrent_members >= member_count
            or groups.group_size * groups.thread_count <= max_concurrent_members
        )


@pytest.fixture
def mock_accelerator(monkeypatch):
    """Yield a function that makes jobs of every size take the accelerator code paths, on the CPU."""

    def mock_backend(platform="gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(placement, "_get_small_job_device", lambda: None)
        jax.clear_caches()
        assert not get_device_profile().is_host

    yield mock_backend
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, rule, options",
    [
        (TASK, aj.ANGD(0.1, 2.0), {"n": 200}),
        pytest.param(TASK, aj.ANGD(0.1, 2.0, shared_inputs=False), {"n": 80}, marks=pytest.mark.validation),
        (TASK, aj.NGD(0.1), {"n": 200}),
        (TASK, aj.SGD(1.0), {"n": 200, "dtype": np.float32}),
        pytest.param(
            aj.Committee.random(jax.random.key(0), 4, 3),
            aj.NGD(0.01),
            {"n": 200},
            marks=pytest.mark.validation,
        ),
        pytest.param(
            aj.Committee.random(0, 4, 3, activation=aj.ReLU(), drift=0.1),
            aj.SGD(0.1),
            {"n": 200},
            marks=pytest.mark.validation,
        ),
        (aj.Committee.random(0, 2, 2, inputs=aj.Spectrum([2, 0.1], [0.5, 0.5])), aj.SGD(0.5), {"n": 400}),
        (aj.Perceptron(inputs=aj.Correlated(10, 0.6)), aj.AdaTron(), {"n": 200}),
        pytest.param(BINARY, aj.AdaTron(), {"n": 1000}, marks=pytest.mark.validation),
        (TASK, aj.NGD(0.1), {}),
    ],
)
def test_accelerator_code_paths_match_cpu(task, rule, options, mock_accelerator):
    def run_sweep():
        over = {"eta": rule.eta * np.array([0.5, 1])}
        key = 0 if options else None
        return aj.sweep(task, rule, [0.3, 2], over=over, key=key, **options).eps_g.values

    expected = run_sweep()
    mock_accelerator()
    np.testing.assert_allclose(run_sweep(), expected, 1e-4 if "dtype" in options else 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("k, n, example_count", [(1, 200, 150), (3, 100, 23), (2, 5, 9)])
@pytest.mark.validate_later_cases
def test_panel_angd_matches_rank_one_updates_and_their_gradient(k, n, example_count, mock_accelerator):
    rng = np.random.default_rng(0)
    J = rng.normal(size=(k, n)) / n**0.5
    inputs = rng.normal(size=(example_count, n))
    targets = rng.normal(size=example_count)

    def train_reference(eta, rho):
        return plain_scan.apply_rule("ANGD", eta, rho, plain_scan.create_state("ANGD", J), inputs, targets)[0]

    def train_blocked(eta, rho):
        return aj.train(aj.ANGD(eta, rho), J, inputs, targets).weights

    def compute_value_and_gradient(function):
        weights, pullback = jax.vjp(function, 0.1, 0.5)
        return np.append(weights, pullback(weights))

    mock_accelerator()
    np.testing.assert_allclose(
        compute_value_and_gradient(train_blocked), compute_value_and_gradient(train_reference), atol=1e-11
    )


def apply_rearranging_step(x, example):
    first, second = jnp.split(jnp.concatenate([x.T, jnp.eye(2)])[1:], [1])
    rows = jnp.stack(jnp.unstack(second[::2], axis=1), 1).reshape(1, 4)[0, :3]
    return jnp.where(x > 0, jnp.tanh(x * first.T), jax.nn.relu(x - example)) + (x.sum(0) * rows)[None] / 4


@pytest.mark.parametrize(
    "step, is_scalarized",
    [(apply_rearranging_step, True), (lambda x, example: jnp.sort(x + example), False)],
    ids=["ordinary", "unknown"],
)
def test_scalarized_loop_matches_scan(step, is_scalarized, mock_accelerator):
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(5, 2, 3))
    examples = rng.normal(size=(11, 2, 3))
    loop = jax.vmap(lambda start: scalarization.scan_scalarized(step, start, examples))
    expected = jax.vmap(lambda x: jax.lax.scan(lambda *x: (step(*x),) * 2, x, examples)[1])(starts)
    mock_accelerator()
    assert ("optimization_barrier" in str(jax.make_jaxpr(loop)(starts))) == is_scalarized
    np.testing.assert_allclose(loop(starts), expected, 1e-12)


@pytest.mark.slow
def test_jobs_are_assigned_to_expected_devices():
    """The first CPU device acts as the accelerator, and the second as the host."""
    code = """
        import jax, numpy as np, angd_jax as aj
        from angd_jax.executor import placement
        from angd_jax.simulation import engine
        accelerator, host, other = jax.devices()
        jax.default_backend = lambda: "gpu"
        placement.get_host_device = lambda: host
        placement.count_cores = lambda: 2
        original_function = engine.advance_runs
        used_devices = []
        def record_devices(*arguments):
            running, diverged = original_function(*arguments)
            used_devices.append(diverged.devices())
            return running, diverged
        engine.advance_runs = record_devices
        def find_devices(rule, runs):
            aj.simulate(task, rule, [0.1], n=50, key=0, runs=runs)
            return used_devices[-1]

        task = aj.Committee.from_angle(1.0)
        rule = aj.SGD(1.0)
        assert aj.solve(task, rule, [1]).eps_g.devices() == find_devices(rule, 2) == {host}
        assert accelerator in find_devices(rule, 1000)
        placement.count_cores = lambda: 64
        assert find_devices(rule, 1000) == {host}
        data = np.ones((2, 50)), np.ones((3, 50)), np.ones(3)
        assert aj.train(rule, *data).weights.devices() == {host}
        assert aj.train(rule, *jax.device_put(data)).weights.devices() == {accelerator}
        assert aj.train(rule, np.ones((2, 9000)), np.ones((1, 9000)), [1]).weights.devices() == {accelerator}
        jitted_errors = jax.jit(lambda eta: aj.solve(task, aj.SGD(eta), [1]).eps_g)(1.0)
        assert jitted_errors.devices() == {accelerator}
        np.testing.assert_allclose(jitted_errors, aj.solve(task, rule, [1]).eps_g, 1e-9)
        with jax.default_device(other):
            assert aj.solve(task, rule, [1]).eps_g.devices() == find_devices(rule, 1000) == {other}
        committed = aj.SGD(jax.device_put(np.array(1.0), other))
        assert aj.solve(task, committed, [1]).eps_g.devices() == find_devices(committed, 2) == {other}
        assert aj.sweep(task, committed, [1], over={"noise": [0, 1]}).ok.all()
    """
    read_output(start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3"))


def create_advance_function(task, rule, dtype, run_count):
    """Return a function that advances a group of runs, the group's arrays, and its static part."""
    options = Options.from_arguments([1.0], 500, 0, run_count, "overlaps", "auto", dtype, False)
    arrays, static = eqx.partition(
        options.create_driver([options.create_experiment(task, rule)]).create_group(np.arange(run_count)),
        eqx.is_array,
    )

    def advance_group(arrays, update_range):
        group = eqx.combine(arrays, static)
        return jax.tree.leaves(engine.advance_runs((group, update_range), engine.start_runs(group)))

    return advance_group, arrays, static


def list_equations(jaxpr):
    """Return the equations of `jaxpr` and of all the jaxprs nested in it."""
    nested = [equation for inner in subjaxprs(jaxpr) for equation in list_equations(inner)]
    return [*jaxpr.eqns, *nested]


def has_scalar_update_loop(rule):
    """Return True if a scan evaluates erf, with one number per run in every product."""
    run_count = 3
    advance_group, arrays, _ = create_advance_function(TASK, rule, np.float64, run_count)
    program = jax.make_jaxpr(advance_group)(arrays, np.array([0, 500]))
    for loop in list_equations(program.jaxpr):
        if loop.primitive.name != "scan":
            continue
        body = list_equations(loop.params["jaxpr"])
        shapes = {x.outvars[0].aval.shape for x in body if x.primitive.name in ("mul", "dot_general")}
        if any(x.primitive.name == "erf" for x in body) and shapes <= {(), (run_count,)}:
            return True
    return False


@pytest.mark.parametrize("rule", [aj.SGD(1.0), aj.NGD(0.1)], ids=["SGD", "NGD"])
def test_reduced_step_is_scalarized_on_accelerators_and_matches_cpu(rule, mock_accelerator):
    def simulate_overlaps():
        return aj.simulate(TASK, rule, [1], n=50, key=0, method="reduced").R

    assert not has_scalar_update_loop(rule)
    expected = simulate_overlaps()
    mock_accelerator()
    assert has_scalar_update_loop(rule)
    np.testing.assert_allclose(simulate_overlaps(), expected, 1e-9)


class DefaultPrecisionRule(aj.AbstractRule):
    def step(self, state, inputs, targets, eta):
        return aj.Update(-eta * (inputs @ state.weights.T).T @ inputs / 500)


@pytest.mark.slow
def test_without_x64_float32_runs_and_float64_is_rejected():
    code = """
        import sys, numpy as np, pytest, angd_jax as aj
        assert sys.modules.keys().isdisjoint({"diffrax", "matplotlib", "scipy", "xarray"})
        task = aj.Committee.from_angle(np.pi / 2)
        for rule in (aj.SGD(1.0), aj.ANGD(0.1, 0.2)):
            print(aj.simulate(task, rule, [400], n=50, key=0, dtype=np.float32).eps_g.item())
        with pytest.raises(RuntimeError, match="x64"):
            aj.solve(task, rule, [1])
        with pytest.raises(RuntimeError, match="x64"):
            aj.simulate(task, rule, [1], n=50, key=0)
    """
    errors = [float(x) for x in read_output(start_python(code, JAX_ENABLE_X64="0")).split()]
    assert len(errors) == 2 and max(errors) < 1e-9


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("task", "rule"),
    [
        (TASK, aj.ANGD(0.01, 0.1)),
        (TASK, aj.NGD(aj.Schedule([0, 1], [0.1, 0.01]))),
        (TASK, DefaultPrecisionRule(0.1)),
        (BINARY, aj.AdaTron()),
    ],
)
def test_float32_lowers_for_accelerators_at_full_precision(task, rule, platform, mock_accelerator):
    mock_accelerator(platform)
    advance_group, arrays, static = create_advance_function(task, rule, np.float32, run_count=2)
    module_text = jax.export.export(jax.jit(advance_group), platforms=[platform])(
        arrays, np.array([0, 500])
    ).mlir_module()
    assert "xf64>" not in module_text and not re.search(r"stablehlo.(?!constant|convert).*<f64>", module_text)
    assert static.method.block_size >= 128
    assert all("HIGHEST" in line for line in module_text.splitlines() if "stablehlo.dot_general" in line)


@pytest.mark.slow
def test_long_running_functions_stop_on_sigint():
    """Each job would take many minutes. The first call, with a small `size`, compiles it."""
    child = start_python("""
        import signal, jax, numpy as np, angd_jax as aj
        signal.signal(signal.SIGINT, signal.default_int_handler)
        task = aj.Committee.random(0, 4, 4, noise=0.01)
        def create_rule(eta=0.5):
            return aj.SGD(lambda alpha: eta * (1.1 + jax.numpy.sin(alpha)))
        class SlowRule(aj.AbstractRule):
            def step(self, state, inputs, targets, eta):
                body = lambda _, x: jax.numpy.cos(x)
                return aj.Update(1e-9 * jax.lax.fori_loop(0, (eta * 1e-2).astype(int), body, state.weights))
        decays = np.linspace(0, 1e-3, 40)
        jobs = [
            lambda size: aj.solve(task, create_rule(), [size]),
            lambda size: jax.grad(lambda eta: aj.solve(task, create_rule(eta), [size]).eps_g[0])(0.5),
            lambda size: aj.sweep(task, create_rule(), [size], over={"weight_decay": decays}),
            lambda size: aj.tune(task, create_rule(), size, over={"weight_decay": (1e-4, 1e-3)}),
            lambda size: aj.train(SlowRule(size), [[1.0]], np.ones((10**7, 1)), np.ones(10**7)),
        ]
        for job in jobs:
            job(1.0)
            try:
                print("started", flush=True)
                job(2e5)
            except KeyboardInterrupt:
                print("stopped", flush=True)
    """)
    for _ in range(5):
        assert child.stdout.readline() == "started\n", child.stderr.read()
        time.sleep(1.5)
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "stopped\n"
    read_output(child)
