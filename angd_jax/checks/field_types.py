"""The kind of value that each field of a module is declared to hold, from its type annotation."""

import ast
import contextlib
import enum
import functools
import operator
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from collections.abc import Callable, Iterable
from typing import Any, NewType, TypeAliasType, TypeVar, get_args, get_origin

import jaxtyping
import numpy as np


class FieldType(enum.Flag):
    """What a field may hold. A union, an alias or a container has the flags of all its members."""

    REAL = enum.auto()
    INTEGER = enum.auto()
    BOOLEAN = enum.auto()
    ARRAY = enum.auto()
    SEQUENCE = enum.auto()
    ANY = enum.auto()


# Types are identified by name, because one that is imported only under TYPE_CHECKING has nothing else.
_FLAGS_BY_NAME = {
    **dict.fromkeys(
        ("float", "floating", "float32", "float64", "real", "arraylike", "supportsfloat"), FieldType.REAL
    ),
    **dict.fromkeys(("int", "integer", "int32", "int64"), FieldType.INTEGER),
    **dict.fromkeys(("array", "ndarray"), FieldType.ARRAY),
    **dict.fromkeys(("list", "tuple", "sequence"), FieldType.SEQUENCE),
    **dict.fromkeys(("any", "object"), FieldType.ANY),
    "bool": FieldType.BOOLEAN,
}


@functools.cache
def get_field_types(cls: type) -> dict[str, FieldType]:
    """Return, for each field of the module class `cls`, the kinds of value that its annotation allows.

    They decide whether a user's integer or list is converted to floats, and whether a function is a schedule.
    """
    return {
        name: _classify_annotation(annotation, base)
        for base in reversed(cls.__mro__)
        for name, annotation in get_annotations(base, format=Format.FORWARDREF).items()
    }


def _classify_annotation(annotation: Any, owner: type, aliases: tuple[Any, ...] = ()) -> FieldType:
    """Return the flags of an `annotation` in the class `owner`, within the type `aliases` being expanded."""
    if isinstance(annotation, str | ForwardRef):
        return _classify_source(
            annotation if isinstance(annotation, str) else annotation.__forward_arg__, owner
        )
    origin = get_origin(annotation) or annotation
    if origin is Callable or any(origin is alias for alias in aliases):
        return FieldType(0)
    members = [x for x in get_args(annotation) if not isinstance(x, str)]
    if origin is np.ndarray:
        members = members[1:]  # The first is the shape, a tuple.
    elif isinstance(origin, TypeAliasType):
        members.append(call_evaluate_function(origin.evaluate_value, Format.FORWARDREF))
    elif isinstance(origin, NewType):
        members.append(origin.__supertype__)
    elif isinstance(origin, TypeVar):
        members += [origin.__bound__, *origin.__constraints__]
    elif isinstance(origin, type) and issubclass(origin, jaxtyping.AbstractArray):
        members += [origin.dtype, origin.array_type]
    elif isinstance(origin, type) and issubclass(origin, jaxtyping.PyTree):
        members.append(getattr(origin, "leaftype", None))
    own_flags = _classify_name(getattr(origin, "__name__", ""))
    return _combine([own_flags, *(_classify_annotation(x, owner, (*aliases, origin)) for x in members)])


def _classify_source(source: str, owner: type) -> FieldType:
    """Return the flags of a string annotation: of its value if it can be evaluated, or else of its names."""
    with contextlib.suppress(Exception):  # An annotation may be any text, and name what is not imported.
        return _classify_annotation(ForwardRef(source, owner=owner).evaluate(), owner)
    with contextlib.suppress(SyntaxError):
        return _classify_syntax(ast.parse(source, mode="eval"))
    return _combine(map(_classify_name, source.split()))


def _classify_syntax(node: ast.AST) -> FieldType:
    """Return the flags of the names under `node`, except those in a function's signature."""
    if isinstance(node, ast.Name | ast.Attribute):
        return _classify_name(node.id if isinstance(node, ast.Name) else node.attr)
    if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("Callable"):
        return FieldType(0)
    return _combine(map(_classify_syntax, ast.iter_child_nodes(node)))


def _classify_name(name: str) -> FieldType:
    return _FLAGS_BY_NAME.get(name.lower(), FieldType(0))


def _combine(flags: Iterable[FieldType]) -> FieldType:
    return functools.reduce(operator.or_, flags, FieldType(0))
