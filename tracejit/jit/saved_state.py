"""Whatever a call could change in memory, saved so that it can be put back.

Tracing would find this more exactly, but `benchmark` and a rehearsal run the real function, which may not compile.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tracejit import foreign
from tracejit.frontend.capture.holders import read_slot
from tracejit.frontend.capture.reach import Entries, Holding, holdings, is_users
from tracejit.frontend.effects.draws import GENERATORS
from tracejit.frontend.library.generators import set_state, shared_generators, state_of
from tracejit.runtime.copies import overwrite
from tracejit.runtime.devices import device_view

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))


class SavedLocation(NamedTuple):
    owner: Any
    has_changed: Callable[[], bool]
    restore: Callable[[], None]


class SavedState:
    """A copy of all that `roots` lead to, through containers, attributes, closures and the globals that code names."""

    def __init__(self, *roots: Any, follows: Callable[[Any], bool] = is_users) -> None:
        self._follows = follows
        self._places: list[SavedLocation] = []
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
        elif found := [*holdings(item, self._follows)]:
            return [held for holding in found for entry in self._references(holding) for held in entry]
        elif not issubclass(type(item), type | ModuleType):  # a library's object may hold the user's callbacks
            attributes = read_slot(item, "__dict__")
            return filter(callable, attributes.values()) if type(attributes) is dict else ()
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

    def _references(self, holding: Holding) -> Entries:
        saved = holding.entries()

        def has_changed() -> bool:
            now = holding.entries()
            return len(now) != len(saved) or any(
                item is not old or (key is not old_key and key != old_key)
                for (key, item), (old_key, old) in zip(now, saved)
            )

        self._places.append(SavedLocation(holding.owner, has_changed, partial(holding.restore, saved)))
        return saved
