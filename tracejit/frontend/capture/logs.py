"""Lists, deques and dicts that keep changing, and that a call uses only an item at a time.

A history of losses or a table of results would cost a trace for each new state if it were copied whole. Its stand-in
guards only the items that are asked for, and replays only the stores that are made. Any other use counts as reading
the whole, and has the call traced again with an ordinary copy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from tracejit.frontend.capture.containers import snapshot_of
from tracejit.frontend.capture.holders import Change, Holder, listed
from tracejit.frontend.capture.immutables import is_constant
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import Poison, contents_of
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.effects.output import Appended
from tracejit.frontend.numpy_api.methods import length
from tracejit.frontend.rolling.lists import BufferedList, ListBuffer

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

_NEED_REAL_LISTS = ("heapify", "heappop", "heappush", "heappushpop", "heapreplace")
_MOST_STORES = 64  # that a read is compared with


def outline_of(real: Any) -> int:
    """Return a number that changes when an ordinary copy of the container would need another trace."""
    items = list(real.values() if type(real) is dict else real)
    return hash((type(real) is list and snapshot_of(items)) or tuple(map(type, items)))


def _has_text(items: Any) -> bool:
    return any(type(x) is str or (type(x) in (list, tuple) and _has_text(x)) for x in items)


class LogHolder(Holder):
    def __init__(self, environment: Environment, real: Any, name: str, label: str, kind: Any = None) -> None:
        super().__init__(name, (kind or (_DictLog if type(real) is dict else _ListLog))(self))
        self.label, self.was_read = label, False
        self.added: Any = Appended()
        self._stores: list[tuple[Any, Any]] = []
        self.environment, self.real = environment, real
        environment.trace.mentions.when(_NEED_REAL_LISTS, self.give_up)

    def give_up(self) -> None:
        self.was_read = True

    def read_whole(self) -> NoReturn:
        self.was_read = True
        refuse("this container was taken for a log.")

    def length(self) -> Any:
        if type(self.real) is not list and (self.added or self._stores):  # a deque may have dropped some
            self.read_whole()
        before = self.environment.capture(len(self.real), f"len({self.name})", f"length of {self.label}")
        return before + length(self.added)

    def _spelled(self, key: Any) -> str:
        return key.name if type(key) is Number else self.environment.guard_function.literal(key)

    def _found(self, key: Any) -> list[Any]:
        """Return the item that the container has at `key` by now, if any."""
        if len(self._stores) > _MOST_STORES:
            self.read_whole()
        for stored, item in reversed(self._stores):
            if stored is key or stored == key:
                return [item]
        real, spelled = key.current if type(key) is Number else key, self._spelled(key)
        is_dict = type(self.real) is dict
        if not (real in self.real if is_dict else -len(self.real) <= real < len(self.real)):
            if not is_dict:
                self.read_whole()
            self.environment.guard_function.require(f"{spelled} not in {self.name}")
            return []
        label = f"{self.label}[{'' if type(key) is Number else key}]"
        return [self.environment.capture(self.real[real], f"{self.name}[{spelled}]", label)]

    def entry(self, key: Any) -> list[Any]:
        """Return the item of a dict, if it has one."""
        return self._found(self._checked_key(key))

    def store_entry(self, key: Any, item: Any) -> None:
        self._stores.append((self._checked_key(key), item))

    def _checked_key(self, key: Any) -> Any:
        return key if type(key) is Number or is_constant(key) else self.read_whole()

    def _require_position(self, key: Any) -> None:
        if key.__class__ is not int or type(key) not in (int, Number) or type(self.real) is not list:
            self.read_whole()

    def item(self, key: Any) -> Any:
        if type(key) is slice and type(key.start) is int and key.start < 0 and key.stop is key.step is None:
            count = self.length() if self.length() < -key.start else -key.start
            return [self.item(place) for place in range(-count, 0)]
        self._require_position(key)
        if _has_text(self.added):  # it may be a marker
            self.read_whole()
        if key < 0 and (key := key + len(self.added)) >= 0:
            return self.added[key]
        return self.read_whole() if key < 0 and self._stores else self._found(key)[0]

    def store_item(self, key: Any, item: Any) -> None:
        self._require_position(key)
        if not 0 <= key < self.length() - len(self.added):
            self.read_whole()
        self._stores.append((key, item))

    def changes(self) -> list[Change]:
        stores = [Change(f"{self.name}[{{}}] = {{}}", store) for store in self._stores]
        return stores + [Change(f"{self.name}.extend({listed(self.added)})", [*self.added])] * bool(self.added)


class GrowingLogHolder(LogHolder):
    """The holder of a list that a rolled loop appends to. Of its items, only those that the call has added are read."""

    def __init__(self, environment: Environment, real: Any, name: str, label: str) -> None:
        super().__init__(environment, real, name, label)
        self.added = BufferedList(ListBuffer(label, (), None))

    def item(self, key: Any) -> Any:
        is_added = type(key) is int and key < 0 and contents_of(self.added).has_at_least(-key)
        return self.added[key] if is_added else self.read_whole()

    def store_item(self, key: Any, item: Any) -> None:
        self.read_whole()

    def changes(self) -> list[Change]:
        return [Change(f"{self.name}.extend({{}})", [self.added])]


class Log(Poison):
    """The stand-in for a container that keeps changing, of which single items are guarded.

    `methods` gives those that need not read the whole, by name.
    """

    def __init__(self, holder: LogHolder) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        return type(self).methods(holder := holder_of(self)).get(name) or holder.read_whole()

    @staticmethod
    def methods(holder: LogHolder) -> dict[str, Callable[..., Any]]:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return bool(holder_of(self).length() > 0)


def holder_of(log: Log) -> LogHolder:
    return object.__getattribute__(log, "holder")


@Sequence.register  # or `match` would pass over it without a look
class _ListLog(Log):
    @staticmethod
    def methods(holder: LogHolder) -> dict[str, Callable[..., Any]]:
        return {"append": holder.added.append, "extend": holder.added.extend}

    def __getitem__(self, key: Any) -> Any:
        return holder_of(self).item(key)

    def __setitem__(self, key: Any, item: Any) -> None:
        holder_of(self).store_item(key, item)


@Mapping.register
class _DictLog(Log):
    @staticmethod
    def methods(holder: LogHolder) -> dict[str, Callable[..., Any]]:
        return {"get": lambda key, default=None, /: [*holder.entry(key), default][0]}

    def __getitem__(self, key: Any) -> Any:
        if not (found := holder_of(self).entry(key)):
            raise KeyError(key)
        return found[0]

    def __setitem__(self, key: Any, item: Any) -> None:
        holder_of(self).store_entry(key, item)

    def __contains__(self, key: Any) -> bool:
        return bool(holder_of(self).entry(key))
