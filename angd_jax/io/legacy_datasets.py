"""Verification of the task of a legacy Dataset, which has no variable `settings`.

Such a Dataset describes its task only in its attributes, and `xarray.concat` keeps the first member's
attributes. The decoded task may therefore belong to another curve.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
lazy import xarray

from ..data.inputs import Correlated, Gaussian, Spectrum
from ..order_parameters import Overlaps
from ..rules.base import AbstractRule
from ..schedules import evaluation
from ..tasks.base import AbstractTask, Observables
from ..tasks.committee import Committee
from ..tasks.perceptron import Perceptron
from . import datasets
from .stored_types import RULES
lazy from ..curve import compute_errors_from_overlaps
lazy from ..theory.solve import solve

_SWEPT_TYPES = (Committee, Perceptron, Gaussian, Spectrum, Correlated)


def is_decoded_task_reliable(
    task: AbstractTask,
    dataset: xarray.Dataset,
    settings: Mapping[str, Any],
    observables: Observables,
    T: np.ndarray,
) -> bool:
    """Return False if `task` may belong to another curve than the one in `dataset`.

    A legacy Dataset stores its task only in attributes, and `xarray.concat` keeps those of the first curve.

    Args:
        task: The task that was decoded from `settings`.
        dataset: A Dataset that contains one curve. With the variable `settings`, its task is always reliable.
        settings: The settings read from `dataset`.
        observables: The observables read from `dataset`.
        T: The teacher's overlaps read from `dataset`, or NaN.
    """
    if datasets.read_settings_texts(dataset):
        return True
    alpha = np.atleast_1d(dataset["alpha"].values)
    if _contradicts_stored_values(task, T, alpha, observables):
        return False
    return not _is_concatenated(dataset, settings) or _reproduces_curve(
        task, settings, alpha, observables.eps_g
    )


def _is_concatenated(dataset: xarray.Dataset, settings: Mapping[str, Any]) -> bool:
    """Return True if the curve in `dataset` was evidently selected from a result of `xarray.concat`.

    That is detected by a label (a scalar coordinate) that no sweep can have given it.
    """
    labels = set(datasets.read_labels(dataset))
    if "T" in dataset.data_vars:  # Only a single curve stores T.
        return bool(labels)
    if settings.get("rule") not in RULES:  # Any label may be a field of a user's rule.
        return False
    fields = (field.name for cls in (*_SWEPT_TYPES, *RULES.values()) for field in dataclasses.fields(cls))
    return not labels <= {"task", "rule", "n", "run", *fields}


def _contradicts_stored_values(
    task: AbstractTask, T: np.ndarray, alpha: np.ndarray, observables: Observables
) -> bool:
    """Return True if the stored `T` or the first stored ε_g is inconsistent with `task`."""
    if np.isfinite(T).all() and not np.allclose(task.T, T, rtol=1e-6, atol=1e-6 * T.max()):
        return True
    if not isinstance(task, Committee) or not task.has_closed_forms:
        return False
    if evaluation.find_schedules(task) and alpha[0] > 0:
        return False  # A run records the nearest update, at which a schedule may have another value.
    task = evaluation.evaluate_schedules(task, 0.0)
    first = jax.tree.map(lambda x: x[(0,) * observables.eps_g.ndim], observables)
    expected = compute_errors_from_overlaps(task, Overlaps(first.Q, first.R, first.head))
    float32_rounding = 1e8 * task.floor
    return bool(abs(expected - first.eps_g) > 1e-3 * first.eps_g + float32_rounding)


def _reproduces_curve(task: AbstractTask, settings: Mapping[str, Any], alpha: Any, eps_g: Any) -> bool:
    """Return True if `solve` of `task`, with the rule in `settings`, gives the stored `eps_g`."""
    if "n" in settings:  # The theory cannot reproduce a finite-N simulation.
        return False
    try:
        expected = solve(task, _decode_rule(settings), alpha, throw=False, progress=False)
    except KeyError, ValueError:
        return False
    return bool(np.allclose(expected.eps_g, eps_g, rtol=1e-5, atol=10 * expected.floor, equal_nan=True))


def _decode_rule(settings: Mapping[str, Any]) -> AbstractRule:
    """Return the built-in rule that a stored curve's `settings` describe, or raise KeyError.

    A swept value, such as "eta", takes precedence over the attribute, such as "rule_eta".
    """
    cls = RULES[settings["rule"]]
    fields = {}
    for field in dataclasses.fields(cls):
        name = field.name if field.name in settings else f"rule_{field.name}"
        if field.metadata.get("static"):
            fields[field.name] = {"True": True, "False": False}.get(settings[name], settings[name])
        else:
            fields[field.name] = datasets.decode_parameter(settings, name, ())
    return cls(**fields)
