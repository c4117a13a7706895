"""Resuming from checkpoints, and rejecting those that are corrupt or belong to another job."""

import os
import shutil
import signal
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import angd_jax as aj
from angd_jax import checks
from angd_jax.executor import chunks, parallel
from angd_jax.simulation import driver
from angd_jax.simulation.checkpoints import file as checkpoint
from angd_jax.simulation.checkpoints import identity
from tests.support import ROOT, limit_groups_to_one_run, start_python, validate_except
from tests.user_rules import ClippedSGD, StudentInputs, create_clocked_rule, create_optax_rule

TASK = aj.Committee.from_angle(1.0)
SIMULATION_ARGUMENTS = {
    "reduced": {"rule": aj.SGD(1.0), "alphas": [0, 10, 40], "n": 20, "runs": 2},
    "angd": {"rule": aj.ANGD(0.05, 0.2), "alphas": [0, 1, 4], "n": 6, "runs": 2, "keep_state": True},
}


BINARY = aj.Perceptron(inputs=aj.Correlated(3, 0.6, binary=True))
SIMULATION_ARGUMENTS |= {
    "float32": {
        "rule": aj.SGD(1.0, head_eta=0.1),
        "alphas": [0, 10, 40],
        "n": 20,
        "runs": 2,
        "dtype": np.float32,
    },
    "covariance": SIMULATION_ARGUMENTS["angd"]
    | {"task": aj.Committee.from_angle(1.0, inputs=aj.Gaussian(np.eye(6) + 0.5))},
    "bands": SIMULATION_ARGUMENTS["reduced"]
    | {"task": aj.Committee.from_angle(1.0, inputs=aj.Spectrum([2, 0.3])), "method": "reduced"},
    "binary": {"task": BINARY, "rule": aj.AdaTron(), "alphas": [0, 10, 40], "n": 20, "runs": 2},
}
SIMULATION_ARGUMENTS |= {
    "optax": SIMULATION_ARGUMENTS["reduced"] | {"rule": create_optax_rule(100, 0.5)},
    "subclass": SIMULATION_ARGUMENTS["reduced"] | {"rule": ClippedSGD(lambda alpha: 1 / (1 + alpha / 10))},
    "tanh": SIMULATION_ARGUMENTS["reduced"]
    | {"task": aj.Committee.from_angle(1.0, activation=aj.Activation(jnp.tanh))},
    "hard-tanh": SIMULATION_ARGUMENTS["reduced"]
    | {"task": aj.Committee([[4]], [[5]], [[9]], activation=aj.Activation(jax.nn.hard_tanh))},
    "draw": SIMULATION_ARGUMENTS["reduced"] | {"task": aj.Committee.from_angle(1.0, inputs=StudentInputs())},
}
SIMULATION_ARGUMENTS["ngd-hard-tanh"] = SIMULATION_ARGUMENTS["hard-tanh"] | {"rule": aj.NGD(0.1)}


def run_simulation(name, path=None, **overrides):
    return aj.simulate(checkpoint=path, **({"task": TASK, "key": 0} | SIMULATION_ARGUMENTS[name] | overrides))


def copy_reference_checkpoint(name, directory):
    return shutil.copy(ROOT / "tests" / "reference" / f"checkpoint-{name}.npz", directory)


def write_partial_checkpoint(name, path, monkeypatch, cores=1, **overrides):
    """Leave a checkpoint with one run finished on each core, and the next in progress."""
    save = checkpoint.Checkpoint.save

    def save_and_interrupt(self, runs):
        save(self, runs)
        if runs.finished is not None and runs.running is not None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        limit_groups_to_one_run(patch)
        patch.setattr(parallel, "count_cores", lambda: cores)
        patch.setattr(chunks, "_CHUNK_SECONDS", 0)
        patch.setattr(checkpoint.Checkpoint, "is_save_due", True)
        patch.setattr(checkpoint.Checkpoint, "save", save_and_interrupt)
        run_simulation(name, path, **overrides)


@pytest.mark.slow
@pytest.mark.parametrize(("initial_core_count", "resumed_core_count"), [(3, 2), (1, 3)])
@pytest.mark.validate_later_cases
def test_resume_with_different_core_count(initial_core_count, resumed_core_count, tmp_path, monkeypatch):
    path = tmp_path / "runs.npz"
    expected = run_simulation("reduced", runs=7)
    write_partial_checkpoint("reduced", path, monkeypatch, initial_core_count, runs=7)
    monkeypatch.setattr(parallel, "count_cores", lambda: resumed_core_count)
    np.testing.assert_allclose(run_simulation("reduced", path, runs=7).R, expected.R, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reduced", "angd"])
def test_resume_with_different_groups_then_load_without_simulating(name, tmp_path, monkeypatch):
    path = tmp_path / "new directory" / "my run"
    expected = run_simulation(name)
    write_partial_checkpoint(name, path, monkeypatch)
    np.testing.assert_allclose(run_simulation(name, path).R, expected.R, atol=1e-12)
    monkeypatch.setattr(driver.engine, "advance_runs", None)
    loaded = run_simulation(name, str(path))
    np.testing.assert_allclose(loaded.eps_g, expected.eps_g, atol=1e-12)
    if name == "angd":
        np.testing.assert_allclose(loaded.state.inverse_fisher, expected.state.inverse_fisher, 1e-10)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:the checkpoint's runs began with a less accurate")
@pytest.mark.parametrize(
    "name",
    [f"v1-{name}" for name in ("reduced", "angd", "float32", "covariance", "binary")]
    + ["v2-reduced", "v2-angd", "v3-bands", "v3-covariance", "v4-reduced"]
    + validate_except(
        ["v3-optax", "v3-subclass", "v3-tanh", "v3-hard-tanh", "v3-draw"], "v3-subclass", "v3-tanh"
    ),
)
def test_stored_checkpoints_resume(name, tmp_path):
    """Each file has one finished run and one in progress, so this also pins the random streams."""
    path = copy_reference_checkpoint(name, tmp_path)
    expected = run_simulation(name[3:])
    for _ in range(2):  # The second call loads the file that the first saved in the current format.
        np.testing.assert_allclose(
            run_simulation(name[3:], path).R, expected.R, atol=1e-5 if "32" in name else 1e-10
        )


@pytest.mark.validation
def test_checkpoint_before_panel_quadrature_requires_same_activation(tmp_path):
    path = copy_reference_checkpoint("v3-ngd-hard-tanh", tmp_path)
    with np.load(path) as stored:
        expected = stored["finished/R"]
    with pytest.warns(RuntimeWarning, match="less accurate quadrature"):
        np.testing.assert_array_equal(run_simulation("ngd-hard-tanh", path).R, expected)
    other = aj.Committee([[4]], [[5]], [[9]], activation=aj.Activation(lambda x: jnp.clip(x, -1, 1.01)))
    with pytest.raises(ValueError, match="other settings"):
        run_simulation("ngd-hard-tanh", path, task=other)


@pytest.mark.slow
def test_checkpoint_without_band_overlaps_resumes_without_them(tmp_path):
    plain = SIMULATION_ARGUMENTS["bands"]["task"]
    oriented = aj.solve(plain, aj.SGD(1.0), [0]).task_at(0)
    oriented = checks.replace(plain, band_overlaps=oriented.band_overlaps[..., ::-1])
    path = copy_reference_checkpoint("v3-bands", tmp_path)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="began without the task's band_overlaps"):
            np.testing.assert_allclose(
                run_simulation("bands", path, task=oriented).R, run_simulation("bands").R, atol=1e-10
            )
    run_simulation("bands", tmp_path / "new")
    with pytest.raises(ValueError, match="task_band_overlaps"):
        run_simulation("bands", tmp_path / "new", task=oriented)


def test_version_1_tiles_migrate_to_one_matrix():
    P = np.cov(np.random.default_rng(0).normal(size=(5, 9)))[None]
    tiles = {"0/0": P[:, :3, :3], "0/1": P[:, :3, 3:], "1/0": P[:, 3:, 3:]}
    entries = checkpoint.MIGRATIONS[1](
        {f"finished/state/memory/inverse/tiles/{index}": x for index, x in tiles.items()}
    )
    np.testing.assert_array_equal(entries["finished/student/memory/inverse"], P)


@pytest.mark.slow
def test_auto_method_resumes_with_stored_method(tmp_path):
    explicit = run_simulation("reduced", tmp_path / "run", method="explicit")
    np.testing.assert_array_equal(run_simulation("reduced", tmp_path / "run").R, explicit.R)


def test_new_field_with_default_needs_no_format_change(tmp_path):
    class SGD(aj.SGD):
        momentum: float = 0.0

    rule = SGD(1.0)
    np.testing.assert_allclose(
        run_simulation("reduced", copy_reference_checkpoint("v1-reduced", tmp_path), rule=rule).R,
        run_simulation("reduced").R,
    )
    with pytest.raises(ValueError, match="rule_momentum"):
        run_simulation(
            "reduced",
            copy_reference_checkpoint("v1-reduced", tmp_path),
            rule=checks.replace(rule, momentum=0.5),
        )


def create_clipped_rule(name, limit):
    def respond(self, student, fields, targets, eta):
        return aj.SGD.respond(self, student, fields, jnp.clip(targets, -limit, limit), eta)

    return type(name, (aj.SGD,), {"respond": respond, "__module__": __name__})(1.0)


@pytest.mark.slow
def test_user_code_is_identified_by_computation_not_name(tmp_path, monkeypatch):
    path = tmp_path / "run"
    first = run_simulation("reduced", path, rule=create_clipped_rule("UserSGD", 5.0))
    with pytest.raises(
        ValueError, match="code"
    ):  # This change of `limit` does not affect the results of a short run.
        run_simulation("reduced", path, rule=create_clipped_rule("UserSGD", 6.0))
    np.testing.assert_array_equal(
        run_simulation("reduced", path, rule=create_clipped_rule("Renamed", 5.0)).R, first.R
    )
    monkeypatch.setattr(identity, "_software", lambda: "a later release")
    np.testing.assert_array_equal(
        run_simulation("reduced", path, rule=create_clipped_rule("UserSGD", 5.0)).R, first.R
    )
    with pytest.raises(ValueError, match="code"):
        run_simulation("reduced", path, rule=create_clipped_rule("UserSGD", 0.5))


@pytest.mark.slow
def test_checkpoint_does_not_store_results_of_stale_compiled_code(tmp_path):
    gain = [1.0]

    class ScaledSGD(aj.SGD):
        def respond(self, student, fields, targets, eta):
            return super().respond(student, fields, targets, gain[0] * eta)

    run_simulation("reduced", rule=ScaledSGD(1.0))
    gain[0] = 0.5
    np.testing.assert_allclose(
        run_simulation("reduced", tmp_path / "run", rule=ScaledSGD(1.0)).R,
        run_simulation("reduced", rule=aj.SGD(0.5)).R,
    )


@pytest.mark.parametrize("key", [0, 1])
def test_concurrent_writer_does_not_overwrite_checkpoint(key, tmp_path, monkeypatch):
    """The other writer finishes between this call's check for the file and its claim."""
    path = tmp_path / "run"
    claim = checkpoint.Checkpoint.claim
    saved = []

    def claim_after_other_writer(self, identity):
        monkeypatch.undo()
        run_simulation("reduced", path)
        saved.append(path.read_bytes())
        claim(self, identity)

    monkeypatch.setattr(checkpoint.Checkpoint, "claim", claim_after_other_writer)
    if key:
        with pytest.raises(ValueError, match="key"):
            run_simulation("reduced", path, key=key)
    else:
        np.testing.assert_array_equal(run_simulation("reduced", path).R, run_simulation("reduced").R)
    assert [path.read_bytes()] == saved


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_resume_after_signal(signal_number, tmp_path):
    path = tmp_path / "run.npz"
    child = start_python(
        """
        import signal, sys, angd_jax as aj
        signal.signal(signal.SIGINT, signal.default_int_handler)
        task = aj.Committee.from_angle(1.0, noise=0.1)
        aj.simulate(task, aj.SGD(1.0), [1, 10_000], n=500, key=0, checkpoint=sys.argv[1])
        """,
        path,
    )
    while child.poll() is None and not (path.exists() and np.load(path)["step"] > 1000):
        time.sleep(0.05)
    child.send_signal(signal_number)
    child.communicate(timeout=60)
    assert child.returncode != 0 and 0 < np.load(path)["step"] < 5_000_000
    task = aj.Committee.from_angle(1.0, noise=0.1)
    resumed, uninterrupted = (
        aj.simulate(task, aj.SGD(1.0), [1, 10_000], n=500, key=0, checkpoint=p) for p in (path, None)
    )
    np.testing.assert_array_equal(resumed.Q, uninterrupted.Q)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"key": 1}, "key"),
        ({"rule": aj.SGD(1.001)}, "rule_eta"),
        ({"alphas": [0, 10, 41]}, "alphas"),
        ({"runs": 3}, "runs"),
    ],
)
def test_different_settings_are_rejected(overrides, name, tmp_path):
    path = tmp_path / "run.npz"
    run_simulation("reduced", path)
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=f"checkpoint .* other settings .*{name}"):
        run_simulation("reduced", path, **overrides)
    assert path.read_bytes() == original_bytes


@pytest.mark.slow
def test_schedule_function_is_identified_by_its_values(tmp_path):
    for _ in range(2):
        run_simulation("reduced", tmp_path / "run", rule=aj.SGD(lambda alpha: 1 / (1 + alpha)))
    with pytest.raises(ValueError, match="rule_eta"):
        run_simulation("reduced", tmp_path / "run", rule=aj.SGD(lambda alpha: 1 / (2 + alpha)))


def test_corrupt_checkpoint_is_rejected_or_gives_same_result(tmp_path):
    path = tmp_path / "run.npz"
    expected = run_simulation("reduced", path)
    original_bytes = path.read_bytes()
    bit_flips = [
        original_bytes[:i] + bytes([original_bytes[i] ^ 0x10]) + original_bytes[i + 1 :]
        for i in range(0, len(original_bytes), 29)
    ]
    for corrupt_bytes in (b"", b"my notes", original_bytes[: len(original_bytes) // 2], *bit_flips):
        path.write_bytes(corrupt_bytes)
        try:
            np.testing.assert_array_equal(run_simulation("reduced", path).Q, expected.Q)
        except ValueError as error:
            assert "checkpoint" in str(error) and path.read_bytes() == corrupt_bytes


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"version": 99}, "later angd-jax"),
        ({"format": "other"}, "not an angd-jax"),
        ({"x": np.array([{}])}, "damaged"),
    ],
)
def test_foreign_archives_and_pickles_are_rejected(entries, message, tmp_path):
    np.savez(tmp_path / "run.npz", **({"format": "angd-jax checkpoint", "version": 1} | entries))
    with pytest.raises(ValueError, match=message):
        run_simulation("reduced", tmp_path / "run.npz")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_rule", "options"),
    [
        (lambda step: create_optax_rule(step, 0.5), {}),
        (lambda step: create_optax_rule(100 * step, 0.5), {"alphas": [4000], "dtype": np.float32}),
        (lambda step: create_clocked_rule("steps", step), {}),
        (lambda step: create_clocked_rule("memory", step), {}),
        (
            lambda step: aj.SGD(lambda alpha: jnp.where(abs(alpha - step / 20 - 0.052) < 0.003, 2, 1)),
            {"alphas": [0, 400]},
        ),
    ],
    ids=["optax", "long float32", "state.steps", "float counter", "brief pulse"],
)
@pytest.mark.validate_later_cases
def test_late_code_difference_is_detected_after_upgrade(create_rule, options, tmp_path, monkeypatch):
    path = tmp_path / "run"
    expected = run_simulation("reduced", path, rule=create_rule(700), **options)
    monkeypatch.setattr(identity, "_software", lambda: "a later release")
    np.testing.assert_array_equal(
        run_simulation("reduced", path, rule=create_rule(700), **options).R, expected.R
    )
    with pytest.raises(ValueError, match="code"):
        run_simulation("reduced", path, rule=create_rule(720), **options)


@pytest.mark.slow
def test_large_constants_and_keys_are_part_of_code_fingerprint(tmp_path):
    def create_rule(last_value, seed):
        table = np.append(np.ones(999), last_value)
        key = jax.random.key(seed)

        class TabulatedSGD(aj.SGD):
            def step(self, state, inputs, targets, eta):
                return super().step(state, inputs, targets, eta * jnp.asarray(table)[state.steps])

        return TabulatedSGD(
            lambda alpha: 1 + jax.random.uniform(jax.random.fold_in(key, alpha.astype(int))) / 10
        )

    path = tmp_path / "run"
    expected = run_simulation("reduced", path, rule=create_rule(1.0, 0))
    np.testing.assert_array_equal(run_simulation("reduced", path, rule=create_rule(1.0, 0)).R, expected.R)
    with pytest.raises(ValueError, match="code"):
        run_simulation("reduced", path, rule=create_rule(2.0, 0))


@pytest.mark.parametrize("url", ["gs://bucket/run.npz", Path("s3://bucket/run.npz")])
def test_url_is_rejected(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="checkpoint must be a local path"):
        run_simulation("reduced", url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure_count", [2, 100])
def test_save_retries_while_file_is_locked(failure_count, tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    replace = os.replace
    failures = iter(range(failure_count))

    def replace_unless_locked(source, destination):
        if Path(destination) == path and next(failures, None) is not None:
            raise PermissionError(13, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr(checkpoint, "_REPLACE_RETRY_SECONDS", (0, 0, 0))
    if failure_count > 3:
        with pytest.raises(OSError, match="cannot be written.*denied"):
            run_simulation("reduced", path)
    else:
        expected = run_simulation("reduced", path)
        np.testing.assert_array_equal(np.load(path)["finished/R"], expected.R)
