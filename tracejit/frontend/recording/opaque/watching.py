"""Finds what an opaque step can reach, and whether it has changed that."""

from __future__ import annotations

import copy
import gc
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tracejit import tree
from tracejit.errors import installed_package, is_library
from tracejit.frontend.capture.containers import snapshot_of
from tracejit.frontend.capture.holders import read_slot
from tracejit.frontend.capture.immutables import PLAIN
from tracejit.frontend.capture.reach import holdings
from tracejit.frontend.core.wrapper import Wrapper

_LEAVES = frozenset((*PLAIN, float, complex, np.float64, np.ufunc, weakref.ref))
_LEAVES |= {types.ModuleType, types.FrameType, types.CodeType}
WITH_CONTENTS = (np.ndarray, list, dict, set, deque)


@lru_cache(maxsize=1024)
def _is_followed(module: Any) -> bool:
    """Return whether a module is the user's own, so that the globals which its functions name count as reached."""
    return not (is_library(module) or installed_package(getattr(sys.modules.get(module), "__file__", None) or ""))


def is_compiled(kind: type) -> bool:
    """Return whether it is the type of one of numba's or Cython's functions, which read no variable of the user's."""
    name = kind.__name__
    return "cython_function" in name or (
        name.endswith(("Dispatcher", "UFunc")) and kind.__module__.startswith("numba.")
    )


def is_users_code(x: Any) -> bool:
    """Return whether it is one of the user's functions, which numba may have compiled."""
    x = getattr(x, "py_func", None) if is_compiled(type(x)) else x
    return type(x) is types.FunctionType and _is_followed(x.__globals__.get("__name__"))


def parts_of(x: Any) -> list[Any]:
    """Return the objects that `x` holds."""
    kind = type(x)
    if kind is types.FunctionType or issubclass(kind, type | Wrapper):
        found = holdings(x, _is_followed)
        return [x.function] if issubclass(kind, Wrapper) else [item for each in found for _, item in each.entries()]
    if kind is np.ndarray:
        return x.ravel().tolist() if x.dtype.hasobject else []
    if is_compiled(kind):
        return []
    attributes = read_slot(x, "__dict__")  # asking for it changes what the collector lists
    return [attributes, *gc.get_referents(x), *(dict.keys(x) if issubclass(kind, dict) else ())]


def state_of(x: Any) -> Any:
    """Return an array's bytes, or the parts and attributes of anything else. `is_same` compares two states."""
    if issubclass(type(x), np.ndarray):
        return np.asarray(x).tobytes()
    tables = [read_slot(x, "__dict__"), x.keywords if type(x) is partial else None]
    return [part for each in (x, *[table for table in tables if type(table) is dict]) for part in parts_of(each)]


def is_same(old: Any, new: Any) -> bool:
    return old == new if type(old) is bytes else len(old) == len(new) and all(map(operator.is_, old, new))


class CopyState:
    """The state of an object of which traced code holds a copy, or of an array."""

    def __init__(self, real: Any) -> None:
        self.real, self._state = real, state_of(real)
        self._outline: Any = (
            copy.copy(real) if tree.is_sparse(real) else real.view() if type(real) is np.ndarray else None
        )

    def has_changed(self) -> bool:
        real, old = self.real, self._outline
        if self.is_reshaped():
            return True
        if is_same(self._state, state_of(real)):
            return False
        # SciPy tidies the matrices that it is given. What it writes in place is a change to their arrays.
        return not tree.is_sparse(real) or (old.copy() != real.copy()).nnz > 0

    def is_reshaped(self) -> bool:
        old = self._outline
        return old is not None and (old.shape, old.dtype) != (self.real.shape, self.real.dtype)

    def restore(self) -> None:
        """Put back an array's contents."""
        self.real[...] = np.frombuffer(self._state, self.real.dtype).reshape(self.real.shape)


def owner_of(x: Any) -> Any:
    """Return the array that an array is a view of. Anything else is its own owner."""
    while issubclass(type(x), np.ndarray) and issubclass(type(x.base), np.ndarray):
        x = x.base
    return x


class Reachable:
    """The real objects that some code could get to from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        pending = [*roots]
        while pending:
            if type(x := pending.pop()) not in _LEAVES and id(x) not in self.objects:
                self.objects[id(x)] = x
                if not _LEAVES.issuperset(map(type, parts := parts_of(x))):  # as a long column of strings is
                    pending += parts
        self.arrays = [x for x in self.objects.values() if issubclass(type(x), np.ndarray)]
        self.owners = {*self.objects, *[id(owner_of(x)) for x in self.arrays]}

    def has(self, x: Any, name: str | None = None) -> bool:
        """Return whether they include `x` or its memory. With a `name`, `x` is a module's globals, and that is one."""
        if name is not None:
            functions = [each for each in self.objects.values() if type(each) is types.FunctionType]
            spaces = [space for each in functions for space in holdings(each, _is_followed) if space.owner is x]
            return id(x) in self.objects or any(name == key for space in spaces for key, _ in space.entries())
        if not issubclass(type(x), np.ndarray):
            return id(x) in self.objects
        return id(owner_of(x).base) in self.objects or any(np.may_share_memory(x, other) for other in self.arrays)


def _is_equivalent(old: Any, new: Any) -> bool:
    """Return whether two objects are what one expression may give twice, such as equal numbers or like views."""
    if (kind := type(old)) is not type(new):
        return False
    if issubclass(kind, np.ndarray):
        return old.__array_interface__ == new.__array_interface__
    if issubclass(kind, np.generic):
        return old.tobytes() == new.tobytes()
    return is_same(old, new) if kind is tuple else kind in (*PLAIN, float, complex, types.MethodType) and old == new


@lru_cache(maxsize=4096)
def compiled(source: str, mode: str = "eval") -> types.CodeType:
    return compile(source, "<tracejit opaque step>", mode)


class Watch(NamedTuple):
    """What a trace has read of the user's state, which a step must not change behind its back.

    `expression` gives a tuple of it all, from the guard function's variables.
    """

    expression: str
    labels: tuple[str | None, ...]  # None for what no stand-in could keep traced code from reading
    copied: tuple[int, ...]  # the positions of the arrays and containers whose contents the trace relies on

    def observe(self, namespace: dict, scope: dict, reachable: Reachable) -> tuple[tuple, dict[int, Any]]:
        """Return the objects, and the contents of those that a step might change."""
        items, contents = eval(compiled(self.expression), namespace, scope), dict[int, Any]()
        for position in self.copied:
            if isinstance(item := items[position], np.ndarray):
                contents[position] = item.tobytes() if reachable.has(item) else b""
            elif isinstance(item, WITH_CONTENTS):
                contents[position] = item.copy() if type(item) in (list, dict) else parts_of(item)
        return items, contents

    def changes(self, before: tuple, after: tuple) -> dict[str | None, bool]:
        """Return the label of whatever differs between two observations, and whether it is now another object."""
        found: dict[str | None, bool] = {}

        def compare(label: str | None, old: Any, new: Any) -> None:
            if not _is_equivalent(old, new):
                # Nothing can intercept `is None` or `is True`.
                found[label if {type(old), type(new)}.isdisjoint((type(None), bool)) else None] = True

        for label, old, new in () if is_same(before[0], after[0]) else zip(self.labels, before[0], after[0]):
            if old is not new:
                compare(label, old, new)
        for position, old in before[1].items():
            label, new = self.labels[position], after[1].get(position, old)
            has_items = type(before[0][position]) in (list, dict) and type(new) is type(old) and len(old) == len(new)
            if has_items and (is_same([*old], [*new]) if type(old) is dict else snapshot_of(old) is None):
                for key in old if type(old) is dict else range(len(old)):
                    if old[key] is not new[key]:
                        compare(f"{label}[{key if type(key) in PLAIN else ''}]", old[key], new[key])
            elif type(old) is dict or not is_same(old, new):
                found.setdefault(label, False)
        return found
