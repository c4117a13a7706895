"""A member of a Dataset is the curve that was saved, after `concat`, `sel` and netCDF."""

import equinox as eqx
import numpy as np
import pytest
import xarray

import angd_jax as aj
from tests.support import ROOT

TASK = aj.Committee.from_angle(1.0)
RULE = aj.SGD(1.0)
ALPHAS = [0, 5, 40]


def save_and_load(data, directory):
    data.to_netcdf(directory / "data.nc")
    return xarray.load_dataset(directory / "data.nc")


def assert_same_curve(actual, expected):
    for name in ("alpha", "eps_g", "Q", "R", "T", "head", "ok", "cosine", "floor"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), 1e-9, 1e-20, strict=False)
    np.testing.assert_allclose(
        actual.time_to(expected.eps_g[..., 1].max()), expected.time_to(expected.eps_g[..., 1].max()), 1e-9
    )
    assert eqx.tree_equal(actual.task_at(1), expected.task_at(1), rtol=1e-9, atol=1e-14)
    np.testing.assert_array_equal(actual.settings["rule_eta"], expected.settings["rule_eta"])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "tasks",
    [
        [TASK, aj.Committee.from_angle(0.3), aj.Committee.from_angle(1.0, noise=0.1, teacher_head=[3, 1])],
        pytest.param(
            [
                aj.Committee.from_angle(1.0, inputs=aj.Gaussian(x))
                for x in (None, np.eye(20) + 0.01, np.eye(20) + 0.02, [1, 2])
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["fields", "inputs"],
)
def test_concatenated_members_preserve_their_tasks(tasks, tmp_path):
    curves = [aj.solve(task, aj.SGD(1 / (1 + index)), ALPHAS) for index, task in enumerate(tasks)]
    labels = [f"κ, {index}" for index in range(len(tasks))]
    data = xarray.concat([curve.to_xarray() for curve in curves], xarray.DataArray(labels, dims="case"))
    for source in (data, save_and_load(data, tmp_path)):
        for label, expected in zip(labels, curves, strict=True):
            loaded = aj.Curve.from_xarray(source.sel(case=label))
            assert_same_curve(loaded, expected)
            np.testing.assert_allclose(loaded.error_for([1, 0]), expected.error_for([1, 0]))


def test_runs_with_different_keys_concatenate_into_one_curve(tmp_path):
    curves = [aj.simulate(TASK, RULE, ALPHAS, n=20, key=key, runs=2) for key in range(2)]
    data = xarray.concat([curve.to_xarray() for curve in curves], "run", data_vars="all")
    loaded = aj.Curve.from_xarray(save_and_load(data, tmp_path))
    assert eqx.tree_equal(loaded.task_at(1, run=3), curves[1].task_at(1, run=1))
    assert loaded.settings["key"] == "unknown" and loaded.T.shape == (2, 2)


def test_concatenated_runs_of_different_tasks_have_no_task():
    curves = [
        aj.simulate(aj.Committee.from_angle(1.0, noise=x), RULE, ALPHAS, n=20, key=0, runs=2)
        for x in (0, 0.1)
    ]
    data = xarray.concat([curve.to_xarray() for curve in curves], "run", data_vars="all")
    with pytest.raises(ValueError, match="loaded without its task"):
        aj.Curve.from_xarray(data).task_at(1, run=3)


@pytest.mark.parametrize(
    ("name", "values", "task", "rule"),
    [
        ("noise", {1: 0.0, 2: 0.1}, aj.Committee.from_angle(1.0, noise=0.1), RULE),
        ("T", [np.eye(2), 4 * np.eye(2)], aj.Committee(TASK.Q, TASK.R, 4 * np.eye(2)), RULE),
        ("eta", {"slow": 0.1, 0.5: 0.5}, TASK, aj.SGD(0.5)),
        ("eta", {None: 0.1, (1, "x"): 0.5}, TASK, aj.SGD(0.5)),
        pytest.param(
            "task",
            {"two": TASK, "one": (x := aj.Committee([[1]], [[0]], [[1]]))},
            x,
            RULE,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["noise", "T", "mixed labels", "tuple labels", "fewer units"],
)
def test_sweep_member_equals_curve_of_its_grid_point(name, values, task, rule, tmp_path):
    data = aj.sweep(TASK, RULE, ALPHAS, over={name: values})
    label = list(values)[1] if isinstance(values, dict) else 1
    for member in (data.sel({name: label}), save_and_load(data, tmp_path).isel({name: 1})):
        assert_same_curve(aj.Curve.from_xarray(member), aj.solve(task, rule, ALPHAS))


@pytest.mark.parametrize(
    "labels", [(True, 2), (b"a", b"b"), (1j, 2j), (2**53, 2**53 + 1), np.array([1, 2], "datetime64[D]")]
)
def test_any_label_selects_its_member(labels):
    data = aj.sweep(TASK, RULE, ALPHAS, over={"eta": dict(zip(labels, [1.0, 0.5], strict=True))})
    for index, label in enumerate(labels):
        np.testing.assert_array_equal(data.sel(eta=label).eps_g, data.eps_g[index])


def test_member_has_no_task_if_attributes_are_ambiguous():
    def load_second_member(first, second, dimension="member"):
        return aj.Curve.from_xarray(xarray.concat([first, second], dimension).isel({dimension: 1}))

    first, second = (
        aj.solve(aj.Committee.from_angle(1.0, noise=x), RULE, ALPHAS).to_xarray() for x in (0.01, 0.3)
    )
    assert load_second_member(first.drop_vars("settings"), second.drop_vars("settings")).task is None
    legacy = xarray.load_dataset(ROOT / "tests" / "reference" / "curve-v3-concatenated.nc").isel(kappa=0)
    legacy = legacy.drop_vars("kappa", errors="ignore")
    assert load_second_member(first, legacy).task is None
    assert (
        load_second_member(legacy.assign_coords(noise=0.0), legacy.assign_coords(noise=0.3), "noise").task
        is None
    )


def test_legacy_member_has_no_task_if_error_contradicts_attributes():
    def save_without_settings(**fields):
        task = aj.Committee(TASK.Q, TASK.R, TASK.T, **fields)
        data = aj.solve(task, RULE, [0.0]).to_xarray().drop_vars("settings")
        del data["eps_g"].attrs["ancillary_variables"]
        return data

    members = [save_without_settings(teacher_head=[1, head]) for head in (1.0, 1.0, 1.1)]
    data = xarray.concat(members, "member")
    has_task = [aj.Curve.from_xarray(data.isel(member=index)).task is not None for index in range(3)]
    assert has_task == [True, True, False]


@pytest.mark.parametrize("field", ["noise", "drift"])
def test_legacy_member_has_no_task_if_theory_contradicts_curve(field):
    def save_without_settings(value):
        task = aj.Committee.from_angle(1.0, **{field: value})
        data = aj.solve(task, RULE, ALPHAS).to_xarray().drop_vars("settings")
        del data["eps_g"].attrs["ancillary_variables"]
        return data

    members = [save_without_settings(value) for value in (0.01, 0.01, 0.02)]
    data = xarray.concat(members, xarray.DataArray(["a", "b", "c"], dims="case"))
    has_task = [aj.Curve.from_xarray(data.sel(case=label)).task is not None for label in "abc"]
    assert has_task == [True, True, False]


def test_activation_argument_does_not_replace_built_in_activation():
    curve = aj.solve(TASK, RULE, ALPHAS)
    assert_same_curve(aj.Curve.from_xarray(curve.to_xarray(), activation=aj.ReLU()), curve)


def test_labels_with_equal_strings_are_rejected():
    with pytest.raises(ValueError, match="equal as text"):
        aj.sweep(TASK, RULE, ALPHAS, over={"eta": {1: 1.0, "1": 0.5}})


def test_sweep_with_large_n_can_be_saved(tmp_path):
    data = save_and_load(aj.sweep(TASK, RULE, [1e-8], over={"n": [10**10]}, key=0), tmp_path)
    assert aj.Curve.from_xarray(data.sel(n=10**10)).settings["n"] == 10**10


def test_curve_without_task_preserves_error_floor():
    class UserErf(aj.Erf):
        pass

    task = aj.Committee(TASK.Q, TASK.R, TASK.T, activation=UserErf(), teacher_head=[100, 1])
    curve = aj.solve(task, RULE, [0.0])
    assert aj.Curve.from_xarray(curve.to_xarray()).floor == curve.floor > 1e-10


def test_datasets_without_settings_variable_load():
    def load_dataset(name):
        return xarray.load_dataset(ROOT / "tests" / "reference" / f"curve-v3-{name}.nc")

    concatenated = load_dataset("concatenated")
    first, second = (aj.Curve.from_xarray(concatenated.isel(kappa=index)) for index in range(2))
    assert_same_curve(first, aj.solve(TASK, RULE, ALPHAS))
    assert second.task is None and second.T[0, 1] == np.cos(0.3)
    member = aj.Curve.from_xarray(load_dataset("sweep").isel(T=1))
    assert member.task is None and np.isnan(member.T).all() and member.T.shape == (2, 2)
    bands = aj.Curve.from_xarray(load_dataset("bands"))
    assert eqx.tree_equal(bands.task_at(0).inputs, aj.Spectrum([2, 0.3]))
    with pytest.raises(ValueError, match="band_overlaps"):
        bands.task_at(1)


def test_concatenated_legacy_sweeps_keep_only_a_task_that_gives_their_curve():
    def sweep_without_settings(noise):
        task = aj.Committee.from_angle(1.0, noise=noise)
        data = aj.sweep(task, RULE, ALPHAS, over={"eta": [1.0, 0.5]}).drop_vars("settings")
        del data["eps_g"].attrs["ancillary_variables"]
        return data

    labels = xarray.DataArray(["clean", "noisy"], dims="case")
    data = xarray.concat([sweep_without_settings(0.0), sweep_without_settings(0.2)], labels)
    assert aj.Curve.from_xarray(data.sel(case="clean", eta=0.5)).task.noise == 0
    assert aj.Curve.from_xarray(data.sel(case="noisy", eta=0.5)).task is None
