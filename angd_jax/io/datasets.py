"""Conversion of results to and from xarray Datasets. Files from every release must remain readable."""

import contextlib
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import xarray
lazy from xarray.indexes import PandasIndex

from ..data.inputs import AbstractInputs, Correlated, Gaussian, Spectrum
from ..models.activations.base import AbstractActivation
from ..schedules.schedule import Schedule
from ..tasks.base import AbstractTask, Observables
from ..tasks.committee import FLOOR, Committee
from ..tasks.perceptron import Perceptron
from .settings import decode_settings
from .stored_types import ACTIVATIONS

DIMENSIONS = {
    "eps_g": (),
    "Q": ("student", "other_student"),
    "R": ("student", "teacher"),
    "head": ("student",),
}
"""The names of each observable's axes, after `alpha`."""
_BAND_DIMENSIONS = ("unit", "other_unit", "band")
_COVARIANCE_SETTING = "task_inputs_covariance"


def create_dataset(
    alpha: Any,
    observables: Observables,
    ok: Any,
    settings: dict[str, Any],
    leading_dimensions: tuple[str, ...],
    floor: Any,
) -> xarray.Dataset:
    """Return a Dataset of the `observables`. The caller adds the variable `settings`.

    Args:
        alpha: The recorded times.
        observables: Arrays with the axes (*leading_dimensions, alpha, ...).
        ok: Whether each curve is free of failures, with the axes `leading_dimensions`.
        settings: The values to store as attributes.
        leading_dimensions: The names of the axes of swept parameters and of runs.
        floor: The smallest ε_g that is resolved above rounding error.
    """
    variables = {
        name: ((*leading_dimensions, "alpha", *axes), np.array(getattr(observables, name)))
        for name, axes in DIMENSIONS.items()
    }
    coordinates = {"alpha": np.array(alpha)}
    if observables.band_overlaps is not None:
        dimensions = (*leading_dimensions, "alpha", *_BAND_DIMENSIONS)
        variables["band_overlaps"] = dimensions, np.array(observables.band_overlaps)
        # With an index, `xarray.concat` pads curves that have fewer bands than others.
        coordinates["band"] = np.arange(observables.band_overlaps.shape[-1])
    attributes = {name: _to_netcdf_attribute(value) for name, value in settings.items()}
    # Attributes are flattened, so a covariance matrix needs its row count, unless that is the stored `n`.
    if np.ndim(settings.get(_COVARIANCE_SETTING, 0)) == 2 and "n" not in settings:
        attributes[f"{_COVARIANCE_SETTING}_rows"] = len(settings[_COVARIANCE_SETTING])
    dataset = xarray.Dataset(variables | {"ok": (leading_dimensions, np.array(ok))}, coordinates, attributes)
    dataset["eps_g"].attrs |= {"floor": float(floor), "ancillary_variables": "settings"}
    return dataset


def _to_netcdf_attribute(value: Any) -> Any:
    """Convert `value` to a type that netCDF can store: a string, a number or a flat array."""
    if isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**31):
        return value
    return np.array(value, float).ravel() if np.ndim(value) else float(value)


def assign_labels(dataset: xarray.Dataset, labels: Mapping[str, Any]) -> xarray.Dataset:
    """Return `dataset` with `labels[name]` as the coordinate of each dimension `name`.

    netCDF stores only numbers and strings. Other labels, such as tuples, are converted to strings, with an
    index that lets `.sel` accept the original objects.
    """
    for name, values in labels.items():
        if all(isinstance(x, str) for x in values):
            dataset = dataset.assign_coords({name: values})
        elif _are_labels_numeric(values):
            # netCDF-3 has no 64-bit integers.
            fits_int32 = all(-(2**31) <= int(x) < 2**31 for x in values if isinstance(x, numbers.Integral))
            dataset = dataset.assign_coords({name: values if fits_int32 else np.array(values, float)})
        else:
            dataset = dataset.assign_coords({name: list(map(str, values))})
            dataset = dataset.drop_indexes(name).set_xindex(name, _get_string_index_class())
    return dataset


def _are_labels_numeric(labels: Any) -> bool:
    """Return True if all the `labels` are booleans, or all are numbers that float64 represents exactly."""
    if any(isinstance(x, bool | np.bool_) for x in labels):
        return all(isinstance(x, bool | np.bool_) for x in labels)
    return all(isinstance(x, numbers.Real) for x in labels) and all(
        abs(int(x)) <= 2**53 for x in labels if isinstance(x, numbers.Integral)
    )


@functools.cache
def _get_string_index_class() -> Any:
    """Return an xarray index class that converts labels to strings before it selects them.

    The class is defined on first use, so that xarray is imported lazily.
    """

    def convert_label(label: Any) -> Any:
        """Convert a label, or each label in a list, to a string. Slices and arrays are unchanged."""
        if isinstance(label, list):
            return list(map(str, label))
        is_selection = isinstance(label, slice | np.ndarray | xarray.DataArray | xarray.Variable)
        return label if is_selection else str(label)

    class TextIndex(PandasIndex):
        """An index of strings that also accepts the objects, such as tuples, that they were made from."""

        def sel(self, labels: Any, method: Any = None, tolerance: Any = None) -> Any:
            """Select as `PandasIndex` does, after converting the labels to strings."""
            converted = {name: convert_label(label) for name, label in labels.items()}
            return super().sel(converted, method, tolerance)

        def __reduce__(self) -> Any:  # A local class cannot be pickled.
            return PandasIndex, (self.index, self.dim, self.coord_dtype)

    return TextIndex


def read_observables(dataset: xarray.Dataset) -> Observables:
    """Return the observables of a Dataset that contains one curve, with or without an axis of runs."""
    if not isinstance(dataset, xarray.Dataset):
        raise TypeError(
            f"dataset must be an xarray Dataset, such as xarray.load_dataset(path); got {dataset!r}"
        )
    if missing := [name for name in (*DIMENSIONS, "ok", "alpha") if name not in dataset.variables]:
        raise ValueError(f"dataset is not a saved curve: it lacks {', '.join(missing)}")
    if extra := [str(name) for name in dataset["eps_g"].dims if name not in ("run", "alpha")]:
        raise ValueError(f"dataset contains several curves; select one value of {', '.join(extra)} with .sel")
    dataset = dataset if "alpha" in dataset.dims else dataset.expand_dims("alpha")
    arrays: list[Any] = [
        dataset[name].transpose(..., "alpha", *axes).values for name, axes in DIMENSIONS.items()
    ]
    if "band_overlaps" in dataset:
        band_overlaps = dataset["band_overlaps"].dropna("band", how="all")
        if band_overlaps.size:
            arrays.append(band_overlaps.transpose(..., "alpha", *_BAND_DIMENSIONS).values)
    return Observables(*arrays)


def read_settings_texts(dataset: xarray.Dataset) -> list[str]:
    """Return the distinct JSON texts in the variable `settings`, which legacy Datasets lack."""
    values = dataset["settings"].values.ravel().tolist() if "settings" in dataset else []
    return [text for text in dict.fromkeys(values) if isinstance(text, str) and text]


def read_settings(dataset: xarray.Dataset) -> tuple[dict[str, Any], float]:
    """Return one curve's flat settings, such as "rule_eta", and the smallest ε_g that it resolves."""
    if texts := read_settings_texts(dataset):
        return decode_settings(texts, dataset.attrs)
    return _read_attribute_settings(dataset), float(dataset["eps_g"].attrs.get("floor", FLOOR))


def _read_attribute_settings(dataset: xarray.Dataset) -> dict[str, Any]:
    """Return the settings of a Dataset without the variable `settings`, from its attributes and labels.

    A label is a scalar coordinate, left by selecting one curve from several. It need not be the value of its
    field, but its presence shows that the field was swept.
    """
    settings = {str(name): x.item() if isinstance(x, np.integer) else x for name, x in dataset.attrs.items()}
    if row_count := settings.pop(f"{_COVARIANCE_SETTING}_rows", settings.get("n")):
        covariance = settings.get(_COVARIANCE_SETTING, ())
        if np.size(covariance) == row_count**2 > 1:
            settings[_COVARIANCE_SETTING] = np.reshape(covariance, (int(row_count), -1))
    labels = read_labels(dataset)
    # `xarray.concat` keeps the first member's attributes. They may describe another curve if that member had
    # the variable `settings`, or if a label contradicts them.
    has_conflicting_label = any(
        not np.array_equal(settings.get(f"task_{name}", label), label) for name, label in labels.items()
    )
    if has_conflicting_label or dataset["eps_g"].attrs.get("ancillary_variables") == "settings":
        settings["task"] = "unknown"
    return settings | labels


def read_labels(dataset: xarray.Dataset) -> dict[str, Any]:
    """Return the scalar coordinates, which are the labels selected from a sweep or a concatenation."""
    names = [name for name in dataset.coords if dataset[name].ndim == 0 and name != "alpha"]
    return {str(name): dataset[name].item() for name in names}


def read_teacher_overlaps(dataset: xarray.Dataset, settings: Mapping[str, Any], m: int) -> np.ndarray:
    """Return the (m, m) matrix T, or NaN if it is not stored or differs between runs.

    A sweep's coordinate named T is ignored, because it contains only labels.
    """
    if "T" in dataset.data_vars and "other_teacher" in dataset["T"].dims:
        padded = dataset["T"].transpose(..., "teacher", "other_teacher").values
        copies = padded[..., :m, :m].reshape(-1, m, m)
        return np.where((copies == copies[0]).all(), copies[0], np.nan)
    stored = settings.get("task_T", "unknown")
    return np.full((m, m), np.nan) if isinstance(stored, str) else np.reshape(stored, (m, m))


def remove_padding(observables: Observables, settings: Mapping[str, Any]) -> Observables:
    """Return `observables` without the NaN units that pad a small network in a sweep."""
    if settings.get("task") == "Perceptron":
        k = m = 1
    elif np.ndim(settings.get("task_R", 0)) == 2:
        k, m = settings["task_R"].shape
    else:
        return observables
    return observables._replace(
        Q=observables.Q[..., :k, :k], R=observables.R[..., :k, :m], head=observables.head[..., :k]
    )


def decode_task(
    settings: Mapping[str, Any],
    k: int,
    m: int,
    activation: AbstractActivation | None,
    teacher_activation: AbstractActivation | None,
) -> AbstractTask | None:
    """Return the task that `settings` describe, or None if they are incomplete or name user-defined code.

    Args:
        settings: A stored curve's flat settings, such as "task_Q", from `read_settings`.
        k: The number of student units.
        m: The number of teacher units.
        activation: The student's activation, used only if the stored one is not built in.
        teacher_activation: The same for the teacher.
    """
    # Each decoder raises KeyError for a setting that is missing, unknown or not built in.
    with contextlib.suppress(KeyError):
        inputs = _decode_inputs(settings)
        if settings["task"] == "Perceptron":
            length = _get_numeric_setting(settings, "task_length")
            cosine = _get_numeric_setting(settings, "task_cosine")
            return Perceptron(length, cosine, inputs=inputs)
        shapes = {
            "Q": (k, k),
            "R": (k, m),
            "T": (m, m),
            "noise": (),
            "student_head": (k,),
            "teacher_head": (m,),
        }
        shapes |= {"drift": ()} if "task_drift" in settings or "drift" in settings else {}
        fields = {name: decode_parameter(settings, f"task_{name}", shape) for name, shape in shapes.items()}
        fields["activation"] = _decode_activation(settings, "task_activation", activation)
        if "teacher_activation" in settings or "task_teacher_activation" in settings:
            fields["teacher_activation"] = _decode_activation(
                settings, "task_teacher_activation", teacher_activation
            )
        if "task_band_overlaps" in settings:
            band_overlaps = _get_numeric_setting(settings, "task_band_overlaps")
            fields["band_overlaps"] = np.reshape(band_overlaps, (k + m, k + m, -1))
        if settings["task"] == "Committee":
            return Committee(**fields, inputs=inputs)
    return None


def decode_parameter(settings: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Any:
    """Return the setting `name` as an array of that `shape`, or as a `Schedule` of such arrays.

    Raises:
        KeyError: If the setting is missing, unknown, or a function of α.
    """
    if not isinstance(settings[name], str):
        return np.reshape(settings[name], shape)
    alphas = _get_numeric_setting(settings, f"{name}_alphas")
    values = _get_numeric_setting(settings, f"{name}_values")
    interpolation = settings[f"{name}_interpolation"]
    return Schedule(np.ravel(alphas), np.reshape(values, (-1, *shape)), interpolation=interpolation)


def _get_numeric_setting(settings: Mapping[str, Any], name: str) -> Any:
    """Return `settings[name]`. Raise KeyError if it is missing, or is a string such as "unknown"."""
    if isinstance(settings[name], str):
        raise KeyError(name)
    return settings[name]


def _decode_activation(
    settings: Mapping[str, Any], name: str, fallback: AbstractActivation | None
) -> AbstractActivation:
    """Return the built-in activation that `settings[name]` names, else `fallback`, or raise KeyError."""
    class_name = settings.get(name, "unknown")
    if fallback is not None and class_name not in ACTIVATIONS:
        return fallback
    return ACTIVATIONS[class_name]()


def _decode_inputs(settings: Mapping[str, Any]) -> AbstractInputs:
    """Return the input distribution that `settings` describe, or raise KeyError."""
    if settings["task_inputs"] == "Correlated":
        binary = settings["task_inputs_binary"] == "True"
        batch = _get_numeric_setting(settings, "task_inputs_batch")
        return Correlated(batch, decode_parameter(settings, "task_inputs_a", ()), binary=binary)
    if settings["task_inputs"] == "Spectrum":
        variances = _get_numeric_setting(settings, "task_inputs_variances")
        fractions = _get_numeric_setting(settings, "task_inputs_fractions")
        alignment = _get_numeric_setting(settings, "task_inputs_alignment")
        return Spectrum(variances, fractions, alignment=alignment)
    # After a sweep over `covariance`, the absence of its setting does not imply white inputs.
    if "covariance" in settings:
        raise KeyError(_COVARIANCE_SETTING)
    if settings["task_inputs"] != "Gaussian":
        raise KeyError(settings["task_inputs"])
    if _COVARIANCE_SETTING not in settings:
        return Gaussian(None)
    return Gaussian(np.atleast_1d(_get_numeric_setting(settings, _COVARIANCE_SETTING)))
