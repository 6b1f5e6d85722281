"""What a real object holds, found without running any of the user's code.

This is the one description of the edges between the user's objects. A fallback follows it to swap tensors for NumPy
views, and `benchmark` to save state and to compare results. Capture itself builds copies, and has rules of its own.
"""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tracejit import foreign, tree
from tracejit.errors import is_library
from tracejit.frontend.capture.classes import slot_names
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.core.bytecode import names_in
from tracejit.frontend.core.wrapper import Wrapper

Entries = list[tuple[Any, Any]]  # keys and items. An unset variable or slot has the item UNREAD

_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    Wrapper: ("function",),
    tree.FrozenDict: ("_items",),
}


class Holding:
    """Some of the references that an object holds. These ones cannot be changed."""

    def __init__(self, owner: Any, entries: Iterable[tuple[Any, Any]] = ()) -> None:
        self.owner, self._entries = owner, list(entries)

    def entries(self) -> Entries:
        return self._entries

    def store(self, key: Any, item: Any) -> None:
        """Make an entry refer to `item`, if it can be changed."""

    def restore(self, saved: Entries) -> None:
        """Go back to what `entries` returned earlier."""
        for (key, item), (_, current) in zip(saved, self.entries()):
            if item is not current:
                self.store(key, item)


class _Collection(Holding):
    """The items of a list, deque, set or bytearray, by position."""

    def __init__(self, owner: Any, base: Any) -> None:
        self.owner, self._base = owner, base

    def entries(self) -> Entries:
        return list(enumerate(self._base.__iter__(self.owner)))

    def store(self, key: Any, item: Any) -> None:
        if self._base is not set:
            self._base.__setitem__(self.owner, key, item)

    def restore(self, saved: Entries) -> None:
        self.owner.clear()
        (self.owner.update if self._base is set else self.owner.extend)([item for _, item in saved])


class _Dict(Holding):
    def entries(self) -> Entries:
        return list(dict.items(self.owner))

    def store(self, key: Any, item: Any) -> None:
        dict.__setitem__(self.owner, key, item)

    def restore(self, saved: Entries) -> None:
        self.owner.clear()
        for key, item in saved:
            self.owner[key] = item


class _Named(Holding):
    def __init__(self, owner: Any, names: Iterable[str]) -> None:
        self.owner, self._names = owner, list(dict.fromkeys(names))


class _Variables(_Named):
    """The globals that some code names."""

    def entries(self) -> Entries:
        return [(name, self.owner.get(name, UNREAD)) for name in self._names]

    def store(self, key: Any, item: Any) -> None:
        if item is UNREAD:
            del self.owner[key]
        else:
            self.owner[key] = item


class _Slots(_Named):
    def entries(self) -> Entries:
        return [(name, read_slot(self.owner, name)) for name in self._names]

    def store(self, key: Any, item: Any) -> None:
        if item is UNREAD:
            object.__delattr__(self.owner, key)
        else:
            object.__setattr__(self.owner, key, item)


class _ClassMembers(Holding):
    def entries(self) -> Entries:
        return list(vars(self.owner).items())

    def store(self, key: Any, item: Any) -> None:
        type.__setattr__(self.owner, key, item)

    def restore(self, saved: Entries) -> None:
        for key in vars(self.owner).keys() - dict(saved).keys():
            type.__delattr__(self.owner, key)
        for key, member in saved:
            if vars(self.owner).get(key, UNREAD) is not member:
                self.store(key, member)


class _PartialArguments(Holding):
    def entries(self) -> Entries:
        return [("args", self.owner.args)]

    def store(self, key: Any, item: Any) -> None:
        self.owner.__setstate__((self.owner.func, item, self.owner.keywords, vars(self.owner)))


def is_users(module_name: Any) -> bool:
    """Return whether a module is the user's. It is the usual choice of what `holdings` follows."""
    return not is_library(module_name)


def holdings(item: Any, follows: Callable[[Any], bool] = is_users) -> Iterator[Holding]:
    """Yield what `item` holds. Functions, classes and instances are opened only if `follows` their module's name."""
    kind = type(item)
    if kind is types.FunctionType:
        yield from _function_holdings(item, follows)
    elif kind is types.CellType:
        yield _Slots(item, ["cell_contents"])
    elif issubclass(kind, type):
        yield from (_ClassMembers(base) for base in item.__mro__ if follows(base.__module__))
    elif not issubclass(kind, types.ModuleType):
        yield from _contents(item)
        if _has_own_attributes(item, follows):
            yield Holding(item, [("__class__", kind), ("__dict__", read_slot(item, "__dict__"))])
            yield _Slots(item, slot_names(kind))


def _contents(item: Any) -> Iterator[Holding]:
    """Yield what an object holds as a container or as a wrapper of a function."""
    kind = type(item)
    if issubclass(kind, dict):
        yield _Dict(item)
    elif issubclass(kind, tuple):
        yield Holding(item, enumerate(tuple.__iter__(item)))
    elif issubclass(kind, functools.partial):
        yield Holding(item, [("func", item.func), ("keywords", item.keywords)])
        yield _PartialArguments(item)
    yield from (_Collection(item, base) for base in (list, deque, set, bytearray) if issubclass(kind, base))
    for base, parts in _FIXED_PARTS.items():
        if issubclass(kind, base):
            yield Holding(item, [(part, getattr(item, part)) for part in parts])


def _has_own_attributes(item: Any, follows: Callable[[Any], bool]) -> bool:
    kind = type(item)
    if kind is types.SimpleNamespace or (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
        return True
    if not follows(kind.__module__):
        return str(kind.__module__).startswith("scipy.sparse") and tree.is_sparse(item)
    is_ours_alone = all(follows(base.__module__) or is_library(base.__module__) for base in kind.__mro__)
    return is_ours_alone and not foreign.is_dlpack_type(kind)


def _function_holdings(function: types.FunctionType, follows: Callable[[Any], bool]) -> Iterator[Holding]:
    module, cells = function.__globals__.get("__name__"), function.__closure__ or ()
    if not follows(module):
        held = [*cells, function.__defaults__, function.__kwdefaults__] if is_library(module) else []
        yield Holding(function, enumerate([vars(function).get("__wrapped__"), *held]))
        return
    yield Holding(function, enumerate(cells))
    yield _Slots(function, ["__defaults__", "__kwdefaults__", "__dict__"])
    names, spaces = names_in(function.__code__), [function.__globals__]
    enclosed = [read_slot(cell, "cell_contents") for cell in cells]
    for space in spaces:  # which grows by the modules that are named
        yield _Variables(space, names)
        for item in [*enclosed, *map(space.get, names)]:
            if issubclass(type(item), types.ModuleType):
                variables = read_slot(item, "__dict__")  # `vars` would run a stand-in's or a lazy module's code
                if follows(variables.get("__name__")) and all(variables is not other for other in spaces):
                    spaces.append(variables)
