"""Capabilities: what a class declares about its methods, and a subclass loses by overriding them.

A fast path or a theory is valid only for the methods that it was written for. So `Gaussian` declares

    has_gaussian_fields = declare_capability("draw")

which is True for it, and False for any subclass with another `draw`, wherever that subclass is defined.
"""

import inspect
from typing import Any


class _Capability:
    """A descriptor that is True while the class has the same `method_names` as the declaring class."""

    def __init__(self, method_names: tuple[str, ...]) -> None:
        self.method_names = method_names

    def __set_name__(self, declaring_class: type, name: str) -> None:
        self.declaring_class = declaring_class

    def __get__(self, instance: Any, cls: type) -> bool:
        return all(getattr(cls, name) is getattr(self.declaring_class, name) for name in self.method_names)


def declare_capability(*method_names: str) -> Any:
    """Return a class attribute that is True unless a subclass overrides one of `method_names`.

    It marks a fast path or a theory as valid only for the declaring class's versions of those methods.
    """
    return _Capability(method_names)


def find_defining_class(cls: type, *names: str) -> type:
    """Return the most derived class, among `cls` and its bases, whose body defines any of `names`."""
    return next(base for base in cls.__mro__ if not vars(base).keys().isdisjoint(names))


def list_overridden_methods(cls: type, base: type, *names: str) -> list[str]:
    """Return those of `names` that `cls` defines differently from `base`, or none if `base` is abstract."""
    if inspect.isabstract(base):
        return []
    inherited = (name for name in names if hasattr(base, name))
    return [
        name for name in inherited if find_defining_class(cls, name) is not find_defining_class(base, name)
    ]


def reset_derived_methods(cls: type, generic_class: type, sources: dict[str, tuple[str, ...]]) -> None:
    """Give `cls` the generic version of each inherited method whose source method it overrides.

    Args:
        cls: A new subclass.
        generic_class: The base whose methods are valid for any subclass.
        sources: Maps each method that may be specialised to the methods that it must agree with.
    """
    for name, source_names in sources.items():
        if list_overridden_methods(cls, find_defining_class(cls, name), *source_names):
            setattr(cls, name, vars(generic_class)[name])
