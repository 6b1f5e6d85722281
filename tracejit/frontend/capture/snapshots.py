"""Snapshots of the Python state that a function can reach, which show whether calling it has changed any.

The body of a loop or a branch is traced once and run any number of times, so it must not change Python's own objects.
The environment's holders report changes to what was captured. Objects that traced code has made are walked here.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.capture.immutables import PLAIN
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import Poison, is_list_stand_in
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.library.known import is_users_class

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_LEAVES = frozenset((*PLAIN, float, complex, np.float32, np.float64, np.int64, np.ufunc, Tracer, Number))


def _parts(x: Any) -> list[Any]:
    """Return the objects that `x` holds, as far as traced code could change them."""
    kind = type(x)
    if issubclass(kind, type):
        return [*vars(x).keys(), *vars(x).values(), *x.__bases__] if is_users_class(x) else []
    if kind is types.FunctionType:
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
    if issubclass(kind, Wrapper):
        return [x.function]
    if issubclass(kind, types.ModuleType) or kind.__module__.startswith("tracejit."):
        return []
    attributes = read_slot(x, "__dict__")  # asking for it changes what the collector lists
    keys = [*(dict.keys(x) if issubclass(kind, dict) else ())]
    return gc.get_referents(x) + keys + [attributes] * (attributes is not UNREAD)


def _is_opaque_iterator(kind: type) -> bool:
    """Return whether a type is an iterator that we cannot look into.

    Its position cannot be seen, so it is taken to have moved.
    """
    return hasattr(kind, "__next__") and not (is_users_class(kind) or issubclass(kind, Poison))


class StateSnapshot:
    def __init__(self, environment: Environment, roots: Sequence[Any]) -> None:
        # A list's stand-in is carried like an array, so what is added to it is no change.
        changes = [
            x
            for x in environment.changes()
            if not (x.template.endswith(".extend({})") and is_list_stand_in(x.objects[0]))
        ]
        self._held = [item for change in changes for item in change.objects]  # which keeps their ids in use
        self._state: list[Any] = [(change.template, [*map(id, change.objects)]) for change in changes]
        self._has_iterator = False
        self.lists: list[list[Any]] = []
        pending, seen = [*roots, *self._held], set(environment.origins)
        self._seen, self._origins = seen, environment.origins
        self._held += roots
        while pending:
            if type(item := pending.pop()) in _LEAVES or id(item) in seen:
                continue
            seen.add(id(item))
            self.lists += [item] * (type(item) is list)
            self._has_iterator |= _is_opaque_iterator(type(item))
            self._held += (parts := _parts(item))
            self._state.append([*map(id, parts)])
            if issubclass(type(item), np.ndarray | bytearray):
                self._state.append(np.asarray(item).tobytes())
            pending += parts if not _LEAVES.issuperset(map(type, parts)) else ()

    def reaches(self, x: Any) -> bool:
        return id(x) in self._seen or id(x) in self._origins

    def is_same_as(self, other: StateSnapshot) -> bool:
        return self._state == other._state and not self._has_iterator
