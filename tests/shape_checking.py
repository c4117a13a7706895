"""Run-time checks of the package's jaxtyping annotations.

jaxtyping's import hook does not work on Python 3.15, and its checkers would reject the NumPy arrays and
Python numbers that the package passes for `Array`. So this module checks the shapes alone.
"""

import functools
import importlib
import inspect
import pkgutil
import types
import typing
from annotationlib import Format, get_annotations

import jax
import jaxtyping
import numpy as np

import angd_jax


def list_modules():
    names = [x.name for x in pkgutil.walk_packages(angd_jax.__path__, "angd_jax.")]
    return [importlib.import_module(name) for name in names if not name.endswith("__main__")]


def enable_shape_checks(monkeypatch):
    """Replace each function and method that has shape annotations by a version that checks them."""
    modules = list_modules()
    classes = [x for module in modules for x in vars(module).values() if is_package_object(x, type)]
    for owner in {*modules, *classes}:
        for name, value in list(vars(owner).items()):
            if is_package_object(value, types.FunctionType) and name != "__annotate_func__":
                monkeypatch.setattr(owner, name, add_shape_checks(value))


def is_package_object(value, expected_type):
    return isinstance(value, expected_type) and (value.__module__ or "").startswith("angd_jax")


@functools.cache
def add_shape_checks(function):
    annotations = get_annotations(function, format=Format.FORWARDREF)
    if not any(map(has_shapes, annotations.values())):
        return function
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @functools.wraps(function)
    def call_and_check(*arguments, **options):
        result = function(*arguments, **options)
        values = signature.bind(*arguments, **options).arguments | {"return": result}
        with jaxtyping.jaxtyped("context"):
            for name, value in values.items():
                if not matches_annotation(value, annotations.get(name)):
                    shapes = jax.tree.map(lambda x: getattr(x, "shape", x), values)
                    raise AssertionError(
                        f"{function.__qualname__}: {name} is not {annotations[name]}: {shapes}"
                    )
        return result

    return call_and_check


def is_array_annotation(annotation):
    return isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray)


def has_shapes(annotation):
    return is_array_annotation(annotation) or any(map(has_shapes, typing.get_args(annotation)))


def matches_annotation(value, annotation):
    """Return False if `value` is an array, or a tuple of them, with a shape that `annotation` excludes."""
    members = typing.get_args(annotation)
    if is_array_annotation(annotation):
        if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
            return False
        shaped = jaxtyping.Shaped[jax.ShapeDtypeStruct, annotation.dim_str]
        return isinstance(jax.ShapeDtypeStruct(np.shape(value), np.float32), shaped)
    if typing.get_origin(annotation) is tuple and Ellipsis not in members:
        return all(map(matches_annotation, value, members, strict=True))
    if typing.get_origin(annotation) is typing.Union and value is not None:
        return any(matches_annotation(value, x) for x in members if x is not type(None))
    return True
