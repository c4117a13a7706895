"""The settings of a result: a flat mapping that describes its task, rule and options, and its JSON form.

Curves expose the mapping and checkpoints compare it. Datasets store the JSON text in the variable `settings`,
because `xarray.concat` keeps each member's value of a variable, but only the first member's attributes.
"""

import base64
import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..schedules.function import Function

_MAX_JSON_LIST_SIZE = 256  # Larger arrays are stored in base64, or by their hash.


def iterate_nested_fields(name: str, value: Any, default: Any = None) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, value, declared default) for `value` and, recursively, for each of its fields.

    Nested names are joined by underscores, as in "task_inputs_batch".
    """
    yield name, value, default
    if isinstance(value, eqx.Module) and not isinstance(value, Function):
        for field in dataclasses.fields(value):
            default = None if field.default is dataclasses.MISSING else field.default
            yield from iterate_nested_fields(f"{name}_{field.name}", getattr(value, field.name), default)


def describe_settings(**values: Any) -> dict[str, Any]:
    """Flatten modules and plain values to strings and numbers, omitting None.

    For example, `rule=SGD(1.0)` gives {"rule": "SGD", "rule_eta": Array(1.), ...}.
    """
    fields = (field for name, value in values.items() for field in iterate_nested_fields(name, value))
    return {name: _describe_value(value) for name, value, _ in fields if value is not None}


def contains_callable(value: Any) -> bool:
    """Return True for a callable, or a pytree with callable leaves such as an Optax transformation."""
    return callable(value) or any(map(callable, jax.tree.leaves(value)))


def _describe_value(value: Any) -> Any:
    """Return numbers and arrays unchanged, code by its name, and anything else as a string."""
    if isinstance(value, Function):
        return f"function {value.program.name}"
    if isinstance(value, eqx.Module):
        return type(value).__name__
    if eqx.is_array(value) or type(value) in (int, float):
        return value
    if contains_callable(value) and not callable(value):
        return type(value).__name__
    return f"function {getattr(value, '__name__', type(value).__name__)}" if callable(value) else str(value)


def encode_values(settings: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Convert `settings` to JSON types.

    A large array that is also among the Dataset's `attributes` is encoded only by its shape and hash.
    """
    return {
        name: _encode_value(value, (attributes or {}).get(name) is value) for name, value in settings.items()
    }


def format_settings(encoded: dict[str, Any], floor: Any) -> str:
    """Return a curve's settings as JSON: the result of `encode_values`, and the rounding `floor` of ε_g."""
    return json.dumps(encoded | {"floor": float(floor)})


def decode_settings(texts: list[str], attributes: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """Merge the JSON `texts` of one or more curves. Return their settings, and their largest floor of ε_g.

    A setting on which the texts differ is "unknown". It is not omitted, because that would mean its default.
    The Dataset's `attributes` supply the arrays that were encoded by their hash.
    """
    members = [json.loads(text) for text in texts]
    first, *others = members
    floor = max(member.pop("floor") for member in members)
    names = dict.fromkeys(name for member in members for name in member)
    settings = {
        name: _decode_value(first[name], attributes.get(name))
        if name in first and all(other.get(name) == first[name] for other in others)
        else "unknown"
        for name in names
    }
    return settings, floor


def _encode_value(value: Any, is_attribute: bool) -> Any:
    """Convert one setting to a JSON type. Strings and Python numbers are unchanged, and arrays become dicts.

    A small array is stored as a list, and a large one in base64. If `is_attribute`, the Dataset's attributes
    already hold the array, so a large one is stored only by its shape and hash.
    """
    if isinstance(value, str | int | float):
        return value
    array = np.asarray(value)
    if array.size <= _MAX_JSON_LIST_SIZE:
        return {"values": array.tolist()}
    if is_attribute:
        return {"shape": array.shape, "sha256": _compute_array_digest(array)}
    return {"shape": array.shape, "base64": base64.b64encode(array.astype("<f8").tobytes()).decode()}


def _decode_value(value: Any, attribute: Any) -> Any:
    """Return a setting from its JSON form, in which an array is a dict with a list, base64 data or a hash.

    An array stored by its hash is read from the Dataset's `attribute`, and is "unknown" if the hashes differ.
    """
    if not isinstance(value, dict):
        return value
    if "values" in value:
        return np.array(value["values"])
    if "base64" in value:
        return np.frombuffer(base64.b64decode(value["base64"]), "<f8").reshape(value["shape"])
    has_same_hash = isinstance(attribute, np.ndarray) and _compute_array_digest(attribute) == value["sha256"]
    return attribute.reshape(value["shape"]) if has_same_hash else "unknown"


def _compute_array_digest(array: np.ndarray) -> str:
    return hashlib.sha256(array.astype("<f8").tobytes()).hexdigest()
