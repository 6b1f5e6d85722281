"""What traced code is given in place of something that cannot be traced."""

from __future__ import annotations

import types
from typing import Any

from tracejit.frontend.core.trace import refuse

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_SYSTEM_MODULES = frozenset(
    "gc importlib inspect io os pathlib posix shutil socket subprocess sys tempfile time".split()
)
_SYSTEM_NAMES = {
    "builtins": "__import__ breakpoint compile eval exec input open".split(),
    "numpy": "fromfile genfromtxt load loadtxt memmap save savetxt savez savez_compressed".split(),
}


class Poison:
    """Stands for something that cannot be traced. Holding it is harmless; using it is a refusal."""

    def __init__(self, real: Any, message: str, *, is_opaque: bool = True) -> None:
        object.__setattr__(self, "state", (real if issubclass(type(real), type) else None, message, is_opaque))

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        _, message, is_opaque = object.__getattribute__(self, "state")
        refuse(message, is_opaque=is_opaque)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, object.__getattribute__(self, "state")[0] or trip(self))


class Descriptor(Poison):
    """A poison value in a class, where the original would have had a say in assignments to instances."""

    def __init__(self, poison: Poison) -> None:
        object.__setattr__(self, "state", object.__getattribute__(poison, "state"))

    def __set__(self, *_: Any) -> None:
        trip(self)

    __get__ = __delete__ = __set__


class ListStandIn(Poison):
    """The stand-in for a list that a rolled loop changes. See `rolling/lists.py`, which supplies its contents."""

    def __init__(self, contents: Any) -> None:
        object.__setattr__(self, "contents", contents)


def is_list_stand_in(x: Any) -> bool:
    return issubclass(type(x), ListStandIn)


def contents_of(items: Poison) -> Any:
    return object.__getattribute__(items, "contents")


def is_poison(x: Any) -> bool:
    """Return whether x is a poison value.

    `isinstance` would ask it for its class, and trip it.
    """
    return issubclass(type(x), Poison)


def is_opaque_poison(x: Any) -> bool:
    """Return whether x is the plain poison value of something that could be used for real."""
    return type(x) is Poison and object.__getattribute__(x, "state")[2]


def trip(self: Poison, *_: Any, **__: Any) -> Any:
    """Refuse the use of a poison value.

    Some stand-ins answer to a few names, such as `__class__`, but none to this one.
    """
    self.tripped  # noqa: B018


def refuse_if_poison(x: Any) -> None:
    """Refuse a poison value, in code that would otherwise pass over it or blame its type."""
    if is_poison(x):
        trip(x)


OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
for _name in (
    *OPERATORS,
    *[f"r{name}" for name in OPERATORS],
    *"lt le gt ge eq ne neg pos abs invert bool int float complex index hash str repr format len iter next".split(),
    *"call getitem setitem delitem contains setattr delattr enter exit array array_ufunc array_function".split(),
    *"divmod rdivmod round trunc floor ceil bytes fspath reversed dir sizeof subclasscheck await aiter anext".split(),
):
    setattr(Poison, f"__{_name}__", trip)


def untraceable(real: Any, what: str) -> Poison:
    """Return the poison value for a library's function, class or object."""
    advice = "Do that outside the function, and pass in plain arrays."
    message = f"{what} cannot be compiled, since a trace cannot follow its state or effects. {advice}"
    return Poison(real, message, is_opaque=not _is_outside_world(real))


def _is_outside_world(real: Any) -> bool:
    """Return whether it is one of Python's or NumPy's own ways to files, the system or the interpreter."""
    named = real if issubclass(type(real), _NAMED) else type(real)
    module = str(getattr(getattr(named, "__objclass__", named), "__module__", None))
    package = module.partition(".")[0].lstrip("_")
    return package in _SYSTEM_MODULES or named.__name__ in _SYSTEM_NAMES.get(package, ())
