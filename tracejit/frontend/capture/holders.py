"""The mutable places of the user's program, as traced code sees them.

Traced code works on a private copy of each. Afterwards the holder compares the copy with what it first held, and gives
the stores that make the same difference to the original. They go into the call's guard function, so effects happen on
every call and never while tracing. A store touches only the key or slot that changed, since other threads may own the
rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

from tracejit.frontend.core.effect import Spell
from tracejit.frontend.core.trace import refuse

UNREAD = object()


class Change(NamedTuple):
    """A line of the guard function, with a {} for each of some objects that traced code holds."""

    template: str
    objects: Sequence[Any] = ()

    def spelled(self, spell: Spell) -> str:
        return self.template.format(*map(spell, self.objects))


def listed(items: Sequence[Any]) -> str:
    """Return the format string for a list of these."""
    return f"[{'{}, ' * len(items)}]"


def read_slot(owner: Any, key: str) -> Any:
    try:
        return object.__getattribute__(owner, key)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return UNREAD


def moved_keys(before: Iterable[Any], now: Iterable[Any]) -> list[Any]:
    """Return the keys of a dict that were inserted, or removed and inserted again, to get from one order to the
    other.
    """
    remaining, now = map(id, before), list(now)
    kept = next((place for place, key in enumerate(now) if id(key) not in remaining), len(now))
    return now[kept:]


@dataclass(eq=False)
class Holder:
    name: str  # of the real one, in the guard function
    copy: Any

    def changes(self) -> list[Change]:
        raise NotImplementedError

    def dropped(self) -> Iterable[Any]:
        """Return what it held at first and holds no more: the copy, or the original if that was never read."""
        return ()


@dataclass(eq=False)
class NamespaceHolder(Holder):
    """The holder of globals or an object's attributes.

    An entry is captured, and so guarded, only when it is first read.
    """

    real: dict[str, Any]
    capture: Callable[[Any, str, str], Any]  # of the object, the guard function's expression for it, and its name
    require: Callable[[str], None]
    before: dict[str, Any] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)

    def load(self, key: str) -> None:
        if dict.get(self.copy, key, UNREAD) is not UNREAD or self.before.get(key, UNREAD) is not UNREAD:
            return
        if key in self.real and (dict.__contains__(self.copy, key) or key not in self.before):
            self.before[key] = self.copy[key] = self.capture(self.real[key], f"{self.name}[{key!r}]", key)
        elif key not in self.real and key not in self.absent:
            self.absent.add(key)
            self.require(f"{key!r} not in {self.name}")

    def require_keys(self) -> None:
        """Guard the set of keys, for code that deletes.

        Whether a key was there before cannot be told from what is there afterwards.
        """
        keys = list(self.real)
        if not all(type(key) is str for key in keys):
            refuse("attributes whose names are no strings cannot be compiled. Keep them in a dict of their own.")
        self.require(f"[*{self.name}] == {keys!r}")

    def load_all(self) -> None:
        self.require_keys()
        for key in list(self.real):
            self.load(key)

    def changes(self) -> list[Change]:
        now = dict(dict.items(self.copy))
        now.pop("__warningregistry__", None)
        removed = [key for key in self.before if key not in now and key != "__warningregistry__"]
        for key in removed:
            self.require(f"{key!r} in {self.name}")
        removed += self._reinserted(now)
        return [Change(f"{self.name}.pop({{}}, None)", [key]) for key in removed] + [
            Change(f"{self.name}[{{}}] = {{}}", [key, item])
            for key, item in now.items()
            if item is not self.before.get(key, UNREAD) or key in removed
        ]

    def _reinserted(self, now: dict[str, Any]) -> list[str]:
        return [key for key in moved_keys(self.before, now) if key in self.before and now[key] is not UNREAD]

    def dropped(self) -> Iterable[Any]:
        for key, item in list(self.real.items()):
            if dict.get(self.copy, key, UNREAD) is not self.before.get(key, UNREAD):
                yield item


@dataclass(eq=False)
class SlotsHolder(Holder):
    before: dict[str, Any]

    def changes(self) -> list[Change]:
        now = {key: read_slot(self.copy, key) for key in self.before}
        return [
            Change(f"object.__delattr__({self.name}, {key!r})")
            if item is UNREAD
            else Change(f"object.__setattr__({self.name}, {key!r}, {{}})", [item])
            for key, item in now.items()
            if item is not self.before[key]
        ]

    def dropped(self) -> Iterable[Any]:
        return [item for key, item in self.before.items() if read_slot(self.copy, key) is not item]


def slots_holder(name: str, copy: Any, keys: Iterable[str]) -> SlotsHolder:
    return SlotsHolder(name, copy, {key: read_slot(copy, key) for key in keys})


def cell_holder(name: str, cell: CellType) -> Holder:
    return slots_holder(name, cell, ["cell_contents"])


@dataclass(eq=False)
class FixedHolder(Holder):
    """The holder of something that traced code may read but not change."""

    before: Any

    def changes(self) -> list[Change]:
        if self.copy != self.before:
            refuse(f"changing a {type(self.before).__name__} cannot be compiled. Do that outside the function.")
        return []
