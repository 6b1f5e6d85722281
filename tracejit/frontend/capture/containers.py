"""Copies of tuples, lists, deques and dicts, and the stores that replay what traced code did to them."""

from __future__ import annotations

import marshal
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracejit.frontend.capture.holders import UNREAD, Change, Holder, listed, moved_keys
from tracejit.frontend.capture.immutables import PLAIN
from tracejit.frontend.core.numbers import Number

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_LONG_LIST = 64  # of numbers, beyond which it is compared as a whole instead of traced one by one


def snapshot_of(items: list[Any]) -> bytes | None:
    """Return the contents of a long list of numbers. Version 2 gives equal lists equal bytes, and tells 1 from 1.0."""
    is_long = len(items) > _LONG_LIST and {int, float, bool, str}.issuperset(map(type, items))
    return marshal.dumps(items, 2) if is_long else None


def _common_start(first: Iterable[Any], second: Iterable[Any]) -> int:
    return [*map(operator.is_, first, second), False].index(False)


@dataclass(eq=False)
class _SequenceHolder(Holder):
    before: list[Any]
    base: Any  # the guard function's name for list or deque, whose methods reach the items without the user's overrides

    def _items(self) -> list[Any]:
        return list.copy(self.copy) if isinstance(self.copy, list) else list(self.copy)

    def _stores(self, items: list[Any]) -> list[Change]:
        return [
            Change(f"{self.base}.__setitem__({self.name}, {place}, {{}})", [new])
            for place, (old, new) in enumerate(zip(self.before, items))
            if new is not old
        ]

    def _extension(self, added: list[Any]) -> list[Change]:
        return [Change(f"{self.base}.extend({self.name}, {listed(added)})", added)] if added else []

    def dropped(self) -> Iterable[Any]:
        kept = set(map(id, self._items()))
        return [item for item in self.before if id(item) not in kept]


class ListHolder(_SequenceHolder):
    def changes(self) -> list[Change]:
        items, before = self._items(), self.before
        start = _common_start(before, items)
        end = _common_start(reversed(before[start:]), reversed(items[start:]))
        if len(items) == len(before) or (len(items) > len(before) and not end):
            return self._stores(items) + self._extension(items[len(before) :])
        middle, place = items[start : len(items) - end], f"slice({start}, {len(before) - end})"
        return [Change(f"list.__setitem__({self.name}, {place}, {listed(middle)})", middle)]


class DequeHolder(_SequenceHolder):
    def changes(self) -> list[Change]:
        """Return the fewer of the stores that move a window along, and of those that leave the items where they are."""
        items, before = self._items(), self.before
        in_place = self._stores(items) + [Change(f"{self.name}.pop()")] * (len(before) - len(items))
        in_place += self._extension(items[len(before) :])
        gone = next((place for place, item in enumerate(before) if items and item is items[0]), len(before))
        if _common_start(before[gone:], items) < len(before) - gone or gone + 1 >= len(in_place):
            return in_place
        return [Change(f"{self.name}.popleft()")] * gone + self._extension(items[len(before) - gone :])


@dataclass(eq=False)
class DictHolder(Holder):
    before: dict[Any, Any]
    base: Any  # dict or OrderedDict, whose methods reach the items without the user's overrides

    def changes(self) -> list[Change]:
        base, items = self.base, list(self.base.items(self.copy))
        before, present = {id(key): item for key, item in self.before.items()}, {id(key) for key, _ in items}
        moved = set(map(id, moved_keys(self.before, [key for key, _ in items])))
        removed = [key for key in self.before if id(key) in moved or id(key) not in present]
        return [Change(f"{{}}.pop({self.name}, {{}}, None)", [base, key]) for key in removed] + [
            Change(f"{{}}.__setitem__({self.name}, {{}}, {{}})", [base, key, item])
            for key, item in items
            if id(key) in moved or item is not before.get(id(key), UNREAD)
        ]

    def dropped(self) -> Iterable[Any]:
        kept = set(map(id, self.base.values(self.copy)))
        return [item for item in self.before.values() if id(item) not in kept]


def _capture_items(environment: Environment, items: list[Any], expression: str, label: str) -> list[Any]:
    guard_function = environment.guard_function
    if (snapshot := snapshot_of(items)) is not None:
        guard_function.require(
            f"{guard_function.constant(marshal.dumps)}([*{expression}], 2) == {guard_function.constant(snapshot)}"
        )
        return items
    parts = zip(items, guard_function.unpack(expression, len(items)))
    return [environment.capture(item, part, f"{label}[{number}]") for number, (item, part) in enumerate(parts)]


def _unbound(environment: Environment, real: Any, base: type, method: str, name: str) -> str:
    """Return the guard function's call of a method of `base`, which a subclass of the user's may have overridden."""
    if getattr(type(real), method) is not getattr(base, method):
        return f"{environment.guard_function.constant(base)}.{method}({name})"
    return name if method == "__iter__" else f"{name}.{method}()"


def capture_tuple(environment: Environment, real: tuple, kind: Any, name: str, label: str) -> Any:
    """Capture a tuple as an instance of `kind`, which may be the clone of a subclass. So it is for lists and dicts."""
    items = _capture_items(
        environment, list(tuple.__iter__(real)), _unbound(environment, real, tuple, "__iter__", name), label
    )
    copy = tuple.__new__(kind, items)
    if environment.views and any(
        id(item) in environment.views or id(item) in environment.tuples_with_views for item in items
    ):
        environment.tuples_with_views.add(id(copy))
    environment.note_origin(real, name, copy)
    return copy


def capture_list(environment: Environment, real: list, kind: Any, name: str, label: str) -> Any:
    copy = environment.remember(real, name, list.__new__(kind), mutable=True)
    items = _capture_items(environment, list.copy(real), _unbound(environment, real, list, "__iter__", name), label)
    list.extend(copy, items)
    environment.holders.append(ListHolder(name, copy, list.copy(copy), "list"))
    return copy


def capture_deque(environment: Environment, real: deque, name: str, label: str) -> Any:
    environment.guard_function.require(f"{name}.maxlen == {real.maxlen}")
    copy = environment.remember(real, name, deque(maxlen=real.maxlen), mutable=True)
    copy.extend(_capture_items(environment, list(real), name, label))
    environment.holders.append(DequeHolder(name, copy, list(copy), environment.guard_function.constant(deque)))
    return copy


def capture_dict(environment: Environment, real: dict, kind: Any, name: str, label: str) -> Any:
    guard_function = environment.guard_function
    base: Any = next(base for base in (OrderedDict, defaultdict, dict) if isinstance(real, base))
    copy = environment.remember(real, name, base.__new__(kind), mutable=True)
    if base is defaultdict:
        environment.capture_slots(real, name, copy, ["default_factory"], label)
    pairs = list(base.items(real))
    keys, listing = [key for key, _ in pairs], _unbound(environment, real, base, "__iter__", name)
    if all(type(key) is str for key in keys):
        guard_function.require(f"[*{listing}] == {keys!r}")
    else:
        keys = [
            capture_key(environment, key, part, label)
            for key, part in zip(keys, guard_function.unpack(listing, len(keys)))
        ]
    parts = guard_function.unpack(_unbound(environment, real, base, "values", name), len(keys))
    for key, (_, item), part in zip(keys, pairs, parts):
        base.__setitem__(copy, key, environment.capture(item, part, f"{label}[{key if type(key) in PLAIN else ''}]"))
    environment.holders.append(DictHolder(name, copy, dict(base.items(copy)), base))
    return copy


def capture_key(environment: Environment, key: Any, name: str, label: str) -> Any:
    """Capture a dict's key or a set's item."""
    copy = environment.capture(key, name, f"{label} key {key if type(key) in PLAIN else ''}")
    return copy.pin() if type(copy) is Number else copy
