"""Exchanges some of the objects that a function can reach for others, in the containers and objects that hold them."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.errors import is_library, package_of
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.capture.reach import holdings

_LEAVES = frozenset((type(None), bool, int, float, complex, str, bytes, np.ufunc, np.float32, np.float64, np.int64))


@functools.lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    return is_library(package) or "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")


class ReachableObjects:
    """Visits what a function's code can reach, without running any of it, and stores what `exchange` returns.

    It stays out of installed packages other than the function's own, which need their arrays as they are.
    """

    def __init__(self, function: Any, exchange: Callable[[Any], Any], rebuild: Callable[[Any, list], Any]) -> None:
        self._exchange, self._rebuild = exchange, rebuild
        self._home = package_of(getattr(function, "__module__", None))
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._waiting: list[Any] = []

    def through(self, *roots: Any) -> list[Any]:
        results = [*map(self._visit, roots)]
        while self._waiting:
            self._open(self._waiting.pop())
        return results

    def finish(self) -> list[Any]:
        """Let go of what was visited, and return it. An object with a `__del__` is left out, so that it can die."""
        visited = [item for item, _ in self._seen.values() if not hasattr(type(item), "__del__")]
        self._seen.clear()
        return visited

    def _visit(self, item: Any) -> Any:
        if type(item) in _LEAVES:
            return item
        if id(item) not in self._seen:
            if type(result := self._exchange(item)) is not np.ndarray:
                self._waiting.append(result)
            if issubclass(type(result), tuple):
                before = list(tuple.__iter__(result))
                if any(map(operator.is_not, after := [*map(self._visit, before)], before)):
                    result = self._rebuild(result, after)
            self._seen[id(item)] = item, result
        return self._seen[id(item)][1]

    def is_followed(self, module_name: Any) -> bool:
        package = package_of(module_name)
        return not _is_installed(package) or (package == self._home and not is_library(package))

    def _open(self, item: Any) -> None:
        if type(item) is list and _LEAVES.issuperset(map(type, item)):
            return
        for holding in holdings(item, self.is_followed):
            for key, held in holding.entries():
                if (result := self._visit(held)) is not held:
                    holding.store(key, result)


def tuple_like(original: tuple, items: list[Any]) -> tuple:
    rebuilt = tuple.__new__(type(original), items)
    if (attributes := read_slot(original, "__dict__")) is not UNREAD:
        rebuilt.__dict__ = attributes
    return rebuilt
