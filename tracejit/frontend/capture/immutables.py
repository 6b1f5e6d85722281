"""Numbers, strings and tuples, and the guards that make `is` give Python's answer about them.

Equal ones are often one object by chance, so each is captured on its own, whatever else it is identical to. That is
right until traced code compares identities. Then those that were one object get one stand-in, and all are guarded.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
import typing
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.mentions import ANY
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.wrapper import Immutable
from tracejit.frontend.library import known

PLAIN = (type(None), bool, int, str, bytes, types.EllipsisType, np.bool_, range)
_BY_IDENTITY = (
    *(Immutable, np.errstate, typing.TypeVar, typing.ParamSpec, types.NotImplementedType),
    type(getattr(functools, "Placeholder", NotImplemented)),  # new in Python 3.14
    *map(type, (np.s_, sys.float_info, sys.version_info, typing.Any, typing.Optional)),
)
_REASON = "which of its numbers or tuples are one object changes"


def is_constant(x: Any) -> bool:
    """Return whether it is a value that nothing can change, and that its text describes."""
    if type(x) in (tuple, frozenset):
        return all(map(is_constant, x))
    return type(x) in PLAIN or type(x) in (float, complex) or (type(x).__module__ == "numpy" and np.isscalar(x))


def is_fixed(x: Any) -> bool:
    """Return whether it never changes and leads to nothing of the user's, so that it can stand for itself."""
    kind = type(x)
    if kind is object or issubclass(kind, _BY_IDENTITY):
        return True
    if known.is_users_class(kind):
        return False
    if issubclass(kind, enum.Enum):
        return True
    if kind in (types.GenericAlias, types.UnionType) or (kind.__module__ == "typing" and hasattr(x, "__origin__")):
        parts = [getattr(x, "__origin__", None), *getattr(x, "__args__", ())]
        return all(is_constant(part) or known.home_of(part) or is_fixed(part) for part in parts)
    # Such as `dataclasses.MISSING`, of which nothing matters but its identity.
    return kind.__module__ == "dataclasses" and kind.__name__.endswith(("_TYPE", "_BASE", "_CLASS"))


class _Captured(NamedTuple):
    real: Any
    name: str
    copy: Any


class Identities:
    """The stand-ins of numbers and tuples, for code that compares them with `is`.

    `shared` has, by id, the objects that an earlier attempt found to need one stand-in, and whether it is itself.
    """

    def __init__(self, guard_function: GuardFunction, shared: dict[int, tuple[Any, bool]]) -> None:
        self._guard_function, self._shared = guard_function, shared
        self._captured: dict[int, list[_Captured]] = defaultdict(list)
        self._labels = {ANY}

    def stand_in(self, real: Any, name: str) -> list[Any]:
        """Return the stand-in that `real` has to share, if any."""
        if id(real) not in self._shared:
            return []
        if self._shared[id(real)][1]:
            self._guard_function.require(f"{name} is {self._guard_function.constant(real)}", _REASON)
            return [real]
        return [captured.copy for captured in self._captured[id(real)][:1]]

    def note(self, real: Any, name: str, label: str, copy: Any) -> Any:
        self._captured[id(real)].append(_Captured(real, name, copy))
        self._labels.add(label.rpartition(".")[2])
        return copy

    def matter(self, compared: set[str]) -> bool:
        return not compared.isdisjoint(self._labels)

    def unshared(self) -> dict[int, tuple[Any, bool]]:
        """Return the objects that were given several stand-ins, and that another attempt would treat otherwise."""
        found = {
            key: (group[0].real, any(captured.copy is captured.real for captured in group))
            for key, group in self._captured.items()
            if len({id(captured.copy) for captured in group}) > 1
        }
        return {
            key: entry for key, entry in found.items() if key not in self._shared or entry[1] > self._shared[key][1]
        }

    def require_same_pattern(self) -> None:
        firsts: dict[type, list[_Captured]] = defaultdict(list)
        for first, *others in filter(None, self._captured.values()):
            firsts[type(first.real)].append(first)
            for other in others:
                if other.copy is not first.copy:
                    refuse("`is` cannot be compiled beside a tuple that holds itself. Use a list.")
                self._guard_function.require(f"{other.name} is {first.name}", _REASON)
        for group in firsts.values():
            if any(captured.copy is not captured.real for captured in group):
                self._guard_function.require_distinct([captured.name for captured in group], _REASON)
