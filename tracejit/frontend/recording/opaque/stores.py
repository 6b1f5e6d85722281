"""Finds where an opaque step may have stored a differentiated value, so that no derivative is taken to be zero there.

A store that leaves the old contents cannot be seen, though it has a derivative. That happens whenever a function is
called twice at one point. So the user's own code is taken to have filled every array of floats that it can reach, and
so is a call with an `out`. A library is trusted to have stored only what shows.
"""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.capture.immutables import PLAIN
from tracejit.frontend.recording.opaque.watching import (
    Reachable,
    is_compiled,
    is_same,
    is_users_code,
    owner_of,
    state_of,
)

_HEAP_TYPE = 1 << 9


class PossibleStores(NamedTuple):
    """Where a differentiated value may be after a step. Both tables are by id."""

    has_changed: bool = False  # some object visibly has
    in_objects: bool = False
    arrays: dict[int, Any] = {}  # noqa: RUF012  # the owners of the memory
    items: dict[int, Any] = {}  # noqa: RUF012  # what objects, containers and variables have newly come to hold


class StoreDetector:
    """Compares what a step can reach, other than its `own` arguments, before and after the call."""

    def __init__(self, reachable: Reachable, own: Sequence[Any], has_out: bool) -> None:
        self._holders = [reachable.objects[key] for key in reachable.objects.keys() - map(id, own)]
        self._states, self._hidden = [*map(state_of, self._holders)], _hidden_states(self._holders)
        is_suspect = has_out or any(map(is_users_code, self._holders)) or any(map(is_users_code, own))
        self._suspects = [*filter(can_hold, reachable.arrays)] if is_suspect else []

    def stores(self, is_silent: bool) -> PossibleStores:
        """Return what has been found. A call that `is_silent` returns nothing, so it was made for some effect."""
        arrays, items, has_changed = [*self._suspects], dict[int, Any](), False
        for holder, old in zip(self._holders, self._states):
            if not is_same(old, new := state_of(holder)):
                has_changed = True
                if type(old) is bytes:
                    arrays.append(holder)
                else:
                    known = {*map(id, old)}
                    items |= {id(x): x for x in new if id(x) not in known and type(x) not in PLAIN}
        has_changed |= self._hidden is None or self._hidden != _hidden_states(self._holders)
        is_presumed = (is_silent or bool(self._suspects)) and any(map(can_hold, self._holders))
        return PossibleStores(has_changed, has_changed or is_presumed, {id(x): x for x in map(owner_of, arrays)}, items)


def can_hold(x: Any) -> bool:
    """Return whether it is an array that a value with a derivative could be written to."""
    return issubclass(type(x), np.ndarray) and x.dtype.kind not in "biu" and x.flags.writeable


def _hidden_states(objects: Sequence[Any]) -> list[bytes] | None:
    """Return the states that extensions' types keep in C, or None if one of them does not show its state."""
    try:
        return [pickle.dumps(x) for x in objects if _has_hidden_state(type(x))]
    except Exception:
        return None


def _has_hidden_state(kind: type) -> bool:
    """Return whether a class is written in C, and is none of Python's or NumPy's."""
    bases = [base for base in kind.__mro__ if type(vars(base).get("__new__")) is types.BuiltinFunctionType]
    bases += [base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE]
    packages = {base.__module__.partition(".")[0] for base in bases}
    return not (packages <= {*sys.stdlib_module_names, "numpy"} or is_compiled(kind))
