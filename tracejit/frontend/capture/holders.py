"""The mutable places of the user's program (dicts, lists, attributes, globals, closure cells) as traced code sees them.

Traced code works on a private copy of each. Afterwards the holder compares the copy with what it first held,
and writes the difference into the call's script, so side effects happen on every call and never while tracing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CellType, ModuleType
from typing import Any

from tracejit.frontend.capture.flow import is_being_called
from tracejit.frontend.capture.libraries import CALLED_BUILTINS, called_form
from tracejit.frontend.capture.tripwire import Tripwire
from tracejit.frontend.numpy_api.protocols import length
from tracejit.frontend.trace import refuse
from tracejit.frontend.wrapper import Wrapper

UNREAD = object()

# spell(object) is the script's expression for something that traced code holds.
Spell = Callable[[Any], str]


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


@dataclass(eq=False)
class Holder:
    name: str  # of the real one, in the script
    copy: Any

    def changes(self, spell: Spell) -> list[str]:
        raise NotImplementedError


@dataclass(eq=False)
class ListHolder(Holder):
    before: list[Any]

    def changes(self, spell: Spell) -> list[str]:
        items = list.copy(self.copy)
        return [] if _same(items, self.before) else [f"list.__setitem__({self.name}, slice(None), {spell(items)})"]


@dataclass(eq=False)
class DequeHolder(Holder):
    before: list[Any]

    def changes(self, spell: Spell) -> list[str]:
        items = list(self.copy)
        return [] if _same(items, self.before) else [f"{self.name}.clear()", f"{self.name}.extend({spell(items)})"]


class Added(list):
    """What a call has appended to a log."""


def _has_text(items: Any) -> bool:
    return any(type(x) is str or (type(x) in (list, tuple) and _has_text(x)) for x in items)


class LogHolder(Holder):
    """A list or deque that is presumed to grow at its end. Only the items that are asked for need a guard."""

    def __init__(self, name: str, label: str, real: Any, lift: Callable[[Any, str, str], Any]) -> None:
        super().__init__(name, _Log(self, "this list was taken for a log."))
        self.label, self.was_read = label, False
        self.added = Added()
        self._real, self._lift = real, lift

    def length(self) -> Any:
        if type(self._real) is not list:  # a deque may have dropped some
            self.copy.maxlen  # noqa: B018 (any attribute counts as a read)
        return self._lift(len(self._real), f"len({self.name})", f"length of {self.label}") + len(self.added)

    def item(self, key: Any) -> Any:
        if type(key) is slice and type(key.start) is int and key.start < 0 and key.stop is key.step is None:
            count = self.length() if self.length() < -key.start else -key.start
            return [self.item(place) for place in range(-count, 0)]
        if type(key) is int and type(self._real) is list and not _has_text(self.added):  # it may be a marker
            if key < 0 and (key := key + len(self.added)) >= 0:
                return self.added[key]
            if -len(self._real) <= key < len(self._real):
                return self._lift(self._real[key], f"{self.name}[{key}]", f"{self.label}[{key}]")
        return self.copy.index  # any attribute counts as a read

    def changes(self, spell: Spell) -> list[str]:
        return [f"{self.name}.extend({spell(list(self.added))})"] if self.added else []


def _holder_of(log: _Log) -> LogHolder:
    return object.__getattribute__(log, "state")[0]


class _Log(Tripwire):
    def __init__(self, holder: LogHolder, message: str) -> None:
        object.__setattr__(self, "state", (holder, message))

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        holder, message = object.__getattribute__(self, "state")
        if name in ("append", "extend"):
            return getattr(holder.added, name)
        holder.was_read = True
        refuse(message)

    def __bool__(self) -> bool:
        return _holder_of(self).length() > 0

    def __getitem__(self, key: Any) -> Any:
        return _holder_of(self).item(key)


CALLED_BUILTINS["len"] = lambda x, /: _holder_of(x).length() if type(x) is _Log else length(x)
Sequence.register(_Log)  # or `match` would pass over it without a look


@dataclass(eq=False)
class DictHolder(Holder):
    before: dict[Any, Any]
    base: type  # whose methods reach the items without running the user's overrides

    def changes(self, spell: Spell) -> list[str]:
        items, base = dict(self.base.items(self.copy)), spell(self.base)  # type: ignore[attr-defined]
        reordered = not _same(items, self.before)
        return [f"{base}.clear({self.name})"] * reordered + [
            f"{base}.__setitem__({self.name}, {spell(key)}, {spell(item)})"
            for key, item in items.items()
            if reordered or item is not self.before[key]
        ]


@dataclass(eq=False)
class NamespaceHolder(Holder):
    """Globals or an object's attributes. An entry is lifted, and so guarded, only when it is first read."""

    real: dict[str, Any]
    lift: Callable[[Any, str, str], Any]  # of the object, the script's expression for it, and its name
    require: Callable[[str], None]
    before: dict[str, Any] = field(default_factory=dict)
    _absent: set[str] = field(default_factory=set)

    def load(self, key: str) -> None:
        if type(self.real) is Globals:  # a rehearsal's, which has called something compiled
            self.real.holder.load(key)
        if dict.get(self.copy, key, UNREAD) is not UNREAD or self.before.get(key, UNREAD) is not UNREAD:
            return
        if key in self.real and (key in self.copy or key not in self.before):
            self.before[key] = self.copy[key] = self.lift(self.real[key], f"{self.name}[{key!r}]", key)
        elif key not in self.real and key not in self._absent:
            self._absent.add(key)
            self.require(f"{key!r} not in {self.name}")

    def load_all(self) -> None:
        self.require(f"list({self.name}) == {list(self.real)!r}")
        for key in self.real:
            self.load(key)

    def changes(self, spell: Spell) -> list[str]:
        return [f"del {self.name}[{key!r}]" for key in self.before if key not in self.copy] + [
            f"{self.name}[{key!r}] = {spell(item)}"
            for key, item in list(self.copy.items())
            if item is not self.before.get(key, UNREAD) and key != "__warningregistry__"
        ]


@dataclass(eq=False)
class SlotsHolder(Holder):
    before: dict[str, Any]

    def changes(self, spell: Spell) -> list[str]:
        now = {key: read_slot(self.copy, key) for key in self.before}
        return [
            f"object.__delattr__({self.name}, {key!r})"
            if item is UNREAD
            else f"object.__setattr__({self.name}, {key!r}, {spell(item)})"
            for key, item in now.items()
            if item is not self.before[key]
        ]


def read_slot(owner: Any, key: str) -> Any:
    try:
        return object.__getattribute__(owner, key)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return UNREAD


def cell_holder(name: str, cell: CellType) -> Holder:
    return SlotsHolder(name, cell, {"cell_contents": read_slot(cell, "cell_contents")})


@dataclass(eq=False)
class ClassHolder(Holder):
    before: dict[str, Any]

    def changes(self, spell: Spell) -> list[str]:
        return [f"type.__delattr__({self.name}, {key!r})" for key in self.before if key not in vars(self.copy)] + [
            f"type.__setattr__({self.name}, {key!r}, {spell(member)})"
            for key, member in vars(self.copy).items()
            if member is not self.before.get(key, UNREAD) and not key.startswith(("__", "_abc_"))
        ]


@dataclass(eq=False)
class FixedHolder(Holder):
    """Something that traced code may read but not change."""

    before: Any

    def changes(self, spell: Spell) -> list[str]:
        if self.copy != self.before:
            refuse(f"changing a {type(self.before).__name__} cannot be compiled. Do that outside the function.")
        return []


class Globals(dict):
    """Python looks a global up through `__missing__` when a function's globals are a subclass of dict."""

    holder: NamespaceHolder
    replaces_types: bool
    types: dict[str, type]  # such as np.float32, kept out of the dict so that every use of one comes here

    def __missing__(self, key: str) -> Any:
        if key not in self.types:
            self.holder.load(key)
        if key in self:
            if not (self.replaces_types and called_form(self[key])):
                return self[key]
            self.types[key] = self.pop(key)
            del self.holder.before[key]
        if key in self.types:
            return called_form(self.types[key]) if is_being_called(sys._getframe(1)) else self.types[key]
        if self.replaces_types and key in CALLED_BUILTINS and is_being_called(sys._getframe(1)):
            return CALLED_BUILTINS[key]
        raise KeyError(key)


class SealedWrapper(Wrapper):
    """The copy of a compiled or cached function. It can be called, but its attributes are out of reach."""

    def __init__(self, real: Any) -> None:
        vars(self).update({key: getattr(real, key) for key in ("__name__", "__qualname__") if hasattr(real, key)})
        vars(self)["precision"] = getattr(real, "precision", "default")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse(f"`.{name}` of a compiled or cached function cannot be compiled. Use it outside the function.")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value if name == "function" else self.__getattr__(name)


class UserModule(ModuleType):
    def __init__(self, name: str, variables: Globals) -> None:
        super().__init__(name)
        vars(self)["_variables"] = variables

    def __getattr__(self, name: str) -> Any:
        self._variables.holder.load(name)
        if name in self._variables:
            return self._variables[name]
        if "__getattr__" in self._variables.holder.real:
            return self._variables["__getattr__"](name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        self._variables[name] = value
