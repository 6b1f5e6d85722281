"""Copies of the user's classes and objects.

A class is cloned with its bases, so that its methods, `super()` included, see the traced world. No hook of the
user's (a metaclass's `__new__`, `__init_subclass__`, `__init__`, `__del__`) runs for a copy.
"""

from __future__ import annotations

import abc
import argparse
import enum
import functools
import math
import numbers
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture.holders import UNREAD, ClassHolder, SlotsHolder, read_slot
from tracejit.frontend.capture.libraries import is_library, stand_in
from tracejit.frontend.capture.tripwire import untraceable
from tracejit.frontend.wrapper import Wrapper

if TYPE_CHECKING:
    from tracejit.frontend.capture.world import World

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_PLAIN_BASES = (object, type, tuple, list, dict, *_RECORDS)
_PLAIN_BASE_MODULES = ("abc", "collections", "collections.abc", "typing")
_AT_CREATION = ("__module__", "__qualname__", "__doc__", "__slots__", "__orig_bases__")
_HOOKS = ("__init_subclass__", "__del__")
_NOT_COPIED = (*_AT_CREATION, *_HOOKS, "__dict__", "__weakref__", "__abstractmethods__", "_abc_impl")
_CALLED_UNBOUND = ("__getattribute__", "__getattr__")
_SEES_EVERYTHING = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__", "__dir__")
_ACCESSORS = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
}


def _is_users(kind: type) -> bool:
    return not is_library(kind.__module__) and kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_clonable(kind: type) -> bool:
    return _is_users(kind) and all(
        _is_users(base) or base in _PLAIN_BASES or base.__module__ in _PLAIN_BASE_MODULES for base in kind.__mro__
    )


def _is_constant(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_constant, x))
    is_code = isinstance(x, type) and is_library(x.__module__)
    return is_code or isinstance(x, numbers.Number | str | bytes | enum.Enum | np.dtype | np.ufunc | None)


def is_fixed(kind: Any) -> bool:
    """An enumeration cannot be cloned, so its values and methods must not reach anything that could change."""
    if not all(_is_constant(member.value) for member in kind):
        return False
    for base in filter(_is_users, kind.__mro__):
        for member in vars(base).values():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if isinstance(function, types.FunctionType) and not is_library(function.__module__):
                names = function.__code__.co_names
                used = [function.__globals__[name] for name in names if name in function.__globals__]
                used += [read_slot(cell, "cell_contents") for cell in function.__closure__ or ()]
                if "random" in names or not all(x is base or x is kind or x is np or x is math for x in used):
                    return False
    return True


def lift_class(world: World, real: type, name: str) -> Any:
    world.require_same(name, real)
    if is_library(real.__module__):
        return stand_in(real, real.__module__, real.__name__)
    if issubclass(real, BaseException) or (issubclass(real, enum.Enum) and is_fixed(real)):
        return real
    if not _is_clonable(real):
        return world.remember(real, name, untraceable(real, f"the class {real.__qualname__}"))

    def cloned(kind: type) -> Any:
        return world.lift(kind, world.script.constant(kind), "") if _is_clonable(kind) else kind

    metaclass, bases = cloned(type(real)), tuple(map(cloned, real.__bases__))
    if (clone := world.copy_of(real)) is not None:  # a base's method led here first
        return clone
    members = {key: value for key, value in vars(real).items() if key in _AT_CREATION}
    members["__qualname__"] = real.__qualname__
    if _reads_lazily(real):
        members["__getattribute__"] = _attribute_reader(world)
    if isinstance(real, abc.ABCMeta):  # only the original knows what has been registered with it
        members["__subclasshook__"] = classmethod(
            lambda kind, other: (kind is clone and issubclass(world.original_of(other), real)) or NotImplemented
        )
    create: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    clone = world.remember(real, name, create(metaclass, real.__name__, bases, members))
    table = world.script.constant(vars(real))
    world.script.require(f"len({table}) == {len(vars(real))}")
    for key, member in list(vars(real).items()):
        if key not in _NOT_COPIED and not isinstance(member, types.MemberDescriptorType):
            type.__setattr__(clone, key, _member(world, member, f"{table}[{key!r}]", real.__qualname__, key))
    world.holders.append(ClassHolder(name, clone, dict(vars(clone))))
    return clone


class _Method:
    """A method is lifted when it is first looked up, so those that a call never uses cost it no guards."""

    def __init__(self, lift: Callable[[], Any]) -> None:
        object.__setattr__(self, "lift", lift)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        lifted = object.__getattribute__(self, "lift")()
        return lifted.__get__(instance, owner) if hasattr(type(lifted), "__get__") else lifted

    def __getattribute__(self, name: str) -> Any:
        """For code that takes it straight out of the class's dictionary."""
        return getattr(object.__getattribute__(self, "lift")(), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "lift")()(*args, **kwargs)


def _member(world: World, member: Any, expression: str, owner: str, key: str) -> Any:
    kind, label = type(member), f"{owner}.{key}"
    if kind in _ACCESSORS:
        world.require_same(expression, member)
        parts = [getattr(member, part) for part in _ACCESSORS[kind]]
        copy = kind(*[part and world.lift(part, world.script.constant(part), label) for part in parts])
        if isinstance(copy, functools.cached_property):
            copy.attrname = member.attrname
        return copy
    if isinstance(member, types.FunctionType | Wrapper) and key not in _CALLED_UNBOUND:
        return _Method(functools.cache(functools.partial(world.lift, member, expression, label)))
    if isinstance(member, types.FunctionType | Wrapper | functools.partial):
        return world.lift(member, expression, label)
    is_metadata = key.startswith("__") and key.endswith("__")
    is_field = kind.__module__ in ("collections", "_collections") and hasattr(kind, "__get__")  # of a named tuple
    return member if is_metadata or is_field else world.lift(member, expression, label)


def _reads_lazily(kind: type) -> bool:
    """Not if the class defines `__getattribute__` or calls `object`'s, which would go around ours."""
    members = [item for base in filter(_is_users, kind.__mro__) for item in vars(base).items()]
    return not issubclass(kind, type) and not any(
        "__getattribute__" in (key, *(member.__code__.co_names if type(member) is types.FunctionType else ()))
        for key, member in members
    )


def _attribute_reader(world: World) -> Any:
    """Attributes are lifted as they are read, so those that a method ignores cost no guard and no retrace."""

    def __getattribute__(self: Any, key: str) -> Any:
        if (holder := world.attributes.get(id(self))) is not None:
            if key in _SEES_EVERYTHING:
                holder.load_all()
            elif key != "__class__":
                holder.load(key)
        return object.__getattribute__(self, key)

    return __getattribute__


def slot_names(kind: type) -> list[str]:
    members = [item for base in filter(_is_users, kind.__mro__) for item in vars(base).items()]
    return [key for key, member in members if isinstance(member, types.MemberDescriptorType)]


def lift_instance(world: World, real: Any, name: str, label: str) -> Any:
    """None if the object has state that we cannot see."""
    kind = type(real)
    if kind not in _RECORDS and not _is_clonable(kind):
        return None
    clone = kind if kind in _RECORDS else world.lift(kind, world.script.constant(kind), "")
    if isinstance(real, tuple | list | dict):
        copy = world.container(real, clone, name, label)
    else:
        try:
            create: Any = types.SimpleNamespace if isinstance(real, types.SimpleNamespace) else object
            copy = world.remember(real, name, create.__new__(clone), mutable=True)
        except TypeError:
            return None
    if (attributes := read_slot(real, "__dict__")) is not UNREAD:
        own = object.__getattribute__(copy, "__dict__")
        own.update(dict.fromkeys(attributes, UNREAD))
        holder = world.namespace(attributes, world.script.assign(f"{name}.__dict__"), own, label)
        world.attributes[id(copy)] = holder
        if kind in _RECORDS or not _reads_lazily(kind):
            holder.load_all()
    slots = {key: read_slot(real, key) for key in slot_names(kind)}
    for key, item in slots.items():
        if item is UNREAD:
            world.script.require(f"not hasattr({name}, {key!r})")
        else:
            slots[key] = world.lift(item, f"object.__getattribute__({name}, {key!r})", f"{label}.{key}")
            object.__setattr__(copy, key, slots[key])
    world.holders.append(SlotsHolder(name, copy, slots))
    return copy
