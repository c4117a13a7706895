"""Equinox modules that convert and validate their own fields."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from .arguments import as_array
from .conditions import Condition, is_traced, require, to_numpy_if_concrete
from .field_types import FieldType, get_field_types

Real = Float[Array, "..."]
"""The annotation of a field that holds floats, even if it is given integers."""

# Modules are immutable and compare by value, so results about one instance are stored here by its `id`.
_INSTANCE_CACHES: dict[int, dict[str, Any]] = {}


class AbstractValidated(eqx.Module):
    """A module whose fields are validated when it is built, and again after it is changed as a pytree."""

    has_fixed_dtypes: ClassVar[bool] = False
    """Whether `cast_floats` must leave its arrays alone, as for the constants of a traced program."""

    def conditions(self) -> Iterator[Condition]:
        """Yield pairs of a truth value and an error message. Each may assume that the earlier ones hold.

        Types, shapes and options are never traced, so a wrong one may raise directly.
        """
        yield from ()

    def list_conditions(self) -> Iterator[Condition]:
        """Yield the `conditions` that `validate` tests. Schedules add those at other times."""
        return self.conditions()

    def __check_init__(self) -> None:
        self.validate()

    def validate(self) -> Self:
        """Return the module with its numbers as arrays. Raise if a concrete condition is false."""
        if _INSTANCE_CACHES.get(id(self), {}).get("is_valid"):
            return self
        fields = self._convert_fields()
        concrete_fields = {name: to_numpy_if_concrete(value) for name, value in fields.items()}
        for condition in replace_without_validation(self, concrete_fields).list_conditions():
            require(condition)
        is_unchanged = all(value is getattr(self, name) for name, value in fields.items())
        module = self if is_unchanged else replace_without_validation(self, fields)
        mark_as_valid(module)
        return module

    def _convert_fields(self) -> dict[str, Any]:
        """Return the fields that are not static, converted to their declared types."""
        types = get_field_types(type(self))
        names = [field.name for field in dataclasses.fields(self) if not field.metadata.get("static")]
        return {name: _convert_field(name, types[name], getattr(self, name)) for name in names}


def mark_as_valid(module: eqx.Module) -> None:
    """Make `validate` skip this instance. A copy that is rebuilt from its leaves is validated again."""
    _get_instance_cache(module)["is_valid"] = True


def replace[Module: AbstractValidated](module: Module, **changes: Any) -> Module:
    """Return a validated copy with `changes` to its fields. Unlike `dataclasses.replace`, skip `__init__`."""
    return replace_without_validation(module, changes).validate() if changes else module


def replace_without_validation[Module: eqx.Module](module: Module, changes: dict[str, Any]) -> Module:
    """Return a copy of `module` whose fields named in `changes` have the new values."""
    copy = object.__new__(type(module))  # Equinox would keep a reference to a `copy.copy` for ever.
    vars(copy).update(vars(module) | changes)
    return copy


def list_numeric_fields(module: AbstractValidated) -> list[str]:
    """Return the names of the fields that hold a scalar or a vector that may take non-integer values."""
    types = get_field_types(type(module))
    return [
        field.name
        for field in dataclasses.fields(module)
        if eqx.is_array_like(value := getattr(module, field.name))
        and np.ndim(value) <= 1
        and not field.metadata.get("static")
        and (eqx.is_inexact_array(value) or not types[field.name] & (FieldType.INTEGER | FieldType.BOOLEAN))
    ]


def cache_on_instance[Module: eqx.Module, Result](
    function: Callable[[Module], Result],
) -> Callable[[Module], Result]:
    """Decorate a function of one module, so that a concrete result is cached for the module's lifetime."""

    @functools.wraps(function)
    def call_with_cache(module: Module) -> Result:
        """Return `function(module)`, from the module's cache if possible. A traced result is not cached."""
        cache = _get_instance_cache(module)
        result = cache[function.__name__] if function.__name__ in cache else function(module)
        if not is_traced(result):
            cache[function.__name__] = result
        return result

    return call_with_cache


def cast_floats(tree: Any, dtype: Any) -> Any:
    """Return `tree` with its floating-point arrays in `dtype`, except in modules with `has_fixed_dtypes`."""

    def cast_leaf(leaf: Any) -> Any:
        return leaf.astype(dtype) if eqx.is_inexact_array(leaf) and leaf.dtype != dtype else leaf

    return jax.tree.map(
        cast_leaf, tree, is_leaf=lambda node: isinstance(node, AbstractValidated) and node.has_fixed_dtypes
    )


def _get_instance_cache(module: eqx.Module) -> dict[str, Any]:
    """Return the dictionary of cached results for this `module` instance, which is freed together with it."""
    if id(module) not in _INSTANCE_CACHES:
        weakref.finalize(module, _INSTANCE_CACHES.pop, id(module), None)
    return _INSTANCE_CACHES.setdefault(id(module), {})


def _convert_field(name: str, field_type: FieldType, value: Any) -> Any:
    """Return the `value` of the module field `name`, converted as its declared `field_type` requires.

    Floats become arrays, so that a new value never recompiles. Integers stay unless declared real, and nested
    modules are validated.
    """
    if isinstance(value, AbstractValidated):
        return value.validate()
    if isinstance(value, Array) and value.dtype == np.float64:
        return as_array(name, value)
    is_array = FieldType.ARRAY in field_type
    is_real = FieldType.REAL in field_type
    if isinstance(value, list | tuple) and is_array and FieldType.SEQUENCE not in field_type:
        floats = as_array(name, value)
        is_integer = not is_real and all(isinstance(x, int | np.integer) for x in jax.tree.leaves(value))
        value = np.array(value) if is_integer else floats
    if not eqx.is_array_like(value) or not jnp.issubdtype(dtype := jnp.result_type(value), jnp.number):
        return value
    if is_real or not jnp.issubdtype(dtype, jnp.integer):
        return as_array(name, value)
    return (
        int(value) if isinstance(value, int | np.integer) and not is_array else as_array(name, value, dtype)
    )
