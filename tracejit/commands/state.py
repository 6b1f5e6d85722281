"""Whatever a call could change in memory, saved so that it can be put back.

Tracing would find this more exactly, but a benchmark also runs the real function, which may not even compile.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import pickle
import types
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit import foreign, tree
from tracejit.frontend.capture.classes import slot_names
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.core.bytecode import names_in
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.effects.draws import GENERATORS
from tracejit.frontend.library.generators import set_state, shared_generators, state_of
from tracejit.frontend.library.known import is_library
from tracejit.runtime.copies import overwrite
from tracejit.runtime.devices import device_view

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_HOLDERS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    Wrapper: ("function",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


class SavedLocation(NamedTuple):
    owner: Any
    has_changed: Callable[[], bool]
    restore: Callable[[], None]


class State:
    """All that `roots` lead to, through containers, attributes, closures and the globals that code names."""

    def __init__(self, *roots: Any) -> None:
        self._places: list[SavedLocation] = []
        self._named: set[tuple[int, str]] = set()
        self.has_device_arrays = False
        self._seen: dict[int, Any] = {}
        pending = [*roots, *shared_generators()]
        while pending:
            if type(item := pending.pop()) not in _ATOMS and not self.reaches(item):
                self._seen[id(item)] = item
                pending += self._visit(item)

    def reaches(self, item: Any) -> bool:
        return id(item) in self._seen

    def changed(self) -> list[SavedLocation]:
        return [place for place in self._places if place.has_changed()]

    def restore(self) -> None:
        for place in self.changed():
            place.restore()

    def _visit(self, item: Any) -> Iterable[Any]:
        """Save what it holds itself, and give what that leads to."""
        if isinstance(item, GENERATORS):
            self._generator(item)
        elif isinstance(item, np.ndarray):
            self._array(item, item)
        elif (view := device_view(item)) is not None:
            self.has_device_arrays = True
            self._array(item, view)
        elif foreign.is_dlpack_type(type(item)):
            with contextlib.suppress(BufferError, foreign.NeedsAutograd):  # a call that uses it will say so
                self._array(item, foreign.host_view(item))
        elif isinstance(item, types.FunctionType):
            return self._function(item)
        elif isinstance(item, types.CellType):
            return self._attributes(item, ["cell_contents"])
        elif isinstance(item, type):
            return () if is_library(item.__module__) else self._class(item)
        elif not isinstance(item, types.ModuleType):
            held = [getattr(item, key) for kind, keys in _HOLDERS.items() if isinstance(item, kind) for key in keys]
            return [*held, *self._container(item), *self._instance(item)]
        return ()

    def _generator(self, generator: Any) -> None:
        with contextlib.suppress(NotImplementedError):  # the system's has no state
            saved = state_of(generator)
            restore = partial(set_state, generator, saved)
            self._places.append(
                SavedLocation(generator, lambda: pickle.dumps(state_of(generator)) != pickle.dumps(saved), restore)
            )

    def _array(self, owner: Any, array: Any) -> None:
        if array.flags.writeable:
            saved = array.copy() if isinstance(array, np.ndarray) else np.array(array)
            restore = partial(overwrite, array, saved)
            self._places.append(
                SavedLocation(owner, lambda: np.asanyarray(array).tobytes() != saved.tobytes(), restore)
            )

    def _references(self, owner: Any, read: Callable[[], list], write: Callable[[list], None]) -> list:
        saved = read()
        self._places.append(
            SavedLocation(owner, lambda: [*map(id, read())] != [*map(id, saved)], partial(write, saved))
        )
        return saved

    def _container(self, items: Any) -> Iterable[Any]:
        def refill(saved: list) -> None:
            items.clear()
            if isinstance(items, dict):
                for key, item in _pairs(saved):
                    items[key] = item
            else:
                (items.update if isinstance(items, set) else items.extend)(saved)

        if isinstance(items, dict):
            return self._references(items, lambda: [*dict.keys(items), *dict.values(items)], refill)
        if isinstance(items, list | deque | set | bytearray):
            return self._references(items, lambda: [*items], refill)
        return items if isinstance(items, tuple) else ()

    def _instance(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        is_record = kind in (types.SimpleNamespace, argparse.Namespace) or tree.is_sparse(item)
        if is_library(kind.__module__) and not is_record:
            return ()
        return [kind, read_slot(item, "__dict__"), *self._attributes(item, slot_names(kind))]

    def _attributes(self, owner: Any, keys: list[str]) -> list:
        def write(saved: list) -> None:
            for key, item in zip(keys, saved):
                if item is not UNREAD:
                    object.__setattr__(owner, key, item)
                elif read_slot(owner, key) is not UNREAD:
                    object.__delattr__(owner, key)

        return self._references(owner, lambda: [read_slot(owner, key) for key in keys], write)

    def _class(self, kind: type) -> Iterable[Any]:
        def write(saved: list) -> None:
            members = dict(_pairs(saved))
            for key in vars(kind).keys() - members.keys():
                type.__delattr__(kind, key)
            for key, member in members.items():
                if vars(kind).get(key, UNREAD) is not member:
                    type.__setattr__(kind, key, member)

        return [*kind.__bases__, *self._references(kind, lambda: [*vars(kind), *vars(kind).values()], write)]

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        found: list[Any] = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if is_library(function.__globals__.get("__name__")):
            return found
        names, namespaces = set(names_in(function.__code__)), [function.__globals__]
        modules: set[types.ModuleType] = set()
        reached = [read_slot(cell, "cell_contents") for cell in function.__closure__ or ()]
        while namespaces:
            variables = namespaces.pop()
            reached += [variables.get(name) for name in names]
            found += self._variables(variables, [name for name in names if (id(variables), name) not in self._named])
            new = {x for x in reached if isinstance(x, types.ModuleType) and not is_library(x.__name__)} - modules
            modules |= new
            namespaces += map(vars, new)
        return [*found, vars(function)]

    def _variables(self, variables: dict[str, Any], names: list[str]) -> list:
        def write(saved: list) -> None:
            for name, item in zip(names, saved):
                if item is UNREAD:
                    variables.pop(name, None)
                else:
                    variables[name] = item

        self._named.update((id(variables), name) for name in names)
        return self._references(variables, lambda: [variables.get(name, UNREAD) for name in names], write)


def _pairs(saved: list) -> Iterable[tuple[Any, Any]]:
    """Of keys that are followed by their values."""
    return zip(saved, saved[len(saved) // 2 :])
