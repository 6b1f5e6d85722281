"""Variables in which a function keeps count from call to call, and on which it acts."""

from __future__ import annotations

import dis
from collections import Counter
from types import FunctionType
from typing import Any

from tracejit.frontend.capture.holders import read_slot

_ACCESSES = frozenset(["LOAD_DEREF", "STORE_DEREF", "LOAD_GLOBAL", "STORE_GLOBAL"])


class Counters:
    """A snapshot, equal to another if no variable has been rebound between them."""

    def __init__(self, *functions: Any) -> None:
        self._values = _values(functions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Counters) and [*map(id, self._values)] == [*map(id, other._values)]


def _values(functions: tuple) -> list[Any]:
    """What their `nonlocal` and `global` variables now hold, of those that they read in more places than they set.

    Such a variable may first make a difference after many turns, which tracing a few would not show. One that is only
    counted up, as in `calls += 1`, is left out.
    """
    found = []
    for function in functions:
        if type(function) is FunctionType:
            code, cells = function.__code__, dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
            uses = Counter(
                (step.opname, step.argval) for step in dis.get_instructions(code) if step.opname in _ACCESSES
            )
            for (kind, name), stores in uses.items():
                if kind == "STORE_DEREF" and name in cells and uses["LOAD_DEREF", name] > stores:
                    found.append(read_slot(cells[name], "cell_contents"))
                elif kind == "STORE_GLOBAL" and uses["LOAD_GLOBAL", name] > stores:
                    found.append(dict.get(function.__globals__, name))
    return found
