"""Lists that rolled loops change, and tables that they subscript.

A list is a real one until a rolled loop is seen to append to it, or to assign an item at a traced position. The trace
then starts again, and the line that makes the list makes a stand-in, so every name for it sees the change. Any use that
the stand-in lacks starts the trace again with a real list, and the loop is unrolled.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.core import regions
from tracejit.frontend.core.extents import as_extent, as_size
from tracejit.frontend.core.hot_loops import Capacity
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.poison import ListStandIn, contents_of
from tracejit.frontend.core.trace import active_trace, current_trace, run_operation
from tracejit.frontend.core.tracer import Storage, Tracer, traced_integer
from tracejit.frontend.operands import python_type
from tracejit.frontend.rolling.aliases import ItemMemory
from tracejit.frontend.rolling.branches import peel_or_unroll
from tracejit.frontend.rolling.capacities import Demand
from tracejit.frontend.rolling.columns import Columns, common_pattern
from tracejit.frontend.rolling.loops import this_loop
from tracejit.frontend.rolling.patterns import LARGEST_CARRIED, Irregular, Pattern
from tracejit.frontend.rolling.places import Place, note
from tracejit.frontend.rolling.stacking import called_with_array, takes_as_array
from tracejit.frontend.rolling.walks import Bound, Walk, as_integer
from tracejit.frontend.scalars.choices import Choice, as_subscript
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Value, current_builder
from tracejit.ir.ranges import IntegerRange

# The first guess at a capacity. A list that each iteration makes anew has its buffer cleared as often.
_FIRST_BYTES, _FIRST_BYTES_IN_LOOP = 1 << 16, 1 << 8


def traced_index(key: Any) -> Value | None:
    """Return a list's subscript as a value of the graph, if it is an integer that only the call can tell."""
    key = as_subscript(key) if type(key) is Choice else key
    if type(key) is not Tracer or key.selection is not None or key.known or key.shape:
        return None
    is_index = key.python_type is bool or (key.dtype.kind in "iu" and key.dtype != np.uint64)
    return ops.cast(key.read(), INT64) if is_index else None


def _require(holds: Value, message: str) -> None:
    """Test that there is no `IndexError`. A region may be sure that there is, and yet be one that never runs."""
    trace = current_trace()
    if trace.region is not None and holds.known and not trace.array(holds):
        trace.region.holds = holds
    else:
        wrong = ops.apply("invert", holds)
        trace.check(wrong, wrong, IndexError, message)


def _position(index: Value, length: Bound, message: str) -> Value:
    """Return an index as it counts from the start, and test that there is an item there."""
    ranges, count = current_trace().ranges, as_integer(length)
    indices, fewest = ranges.of(index), ranges.of(count).low
    if indices.lies_in(0, fewest - 1):
        return index
    if indices.lies_in(-fewest, -1):
        return index + count
    _require((position := ops.apply("position", index, count)) >= 0, message)
    return position


def _table_item(items: list | tuple, key: Any) -> Any:
    """Return `items[key]`. If they are numbers or tuples of them, the key may vary from one iteration to the next."""
    try:
        pattern = None if (index := traced_index(key)) is None else common_pattern(items)
    except Irregular:
        pattern = None
    if index is None or pattern is None or Columns(pattern, [], None).has_arrays:
        if index is not None and type(items) is list and (site := current_trace().loops.sites.get(id(items))):
            current_trace().loops.buffer(site)  # a stand-in can hold arrays too
        return items[key]
    position = _position(index, len(items), f"{type(items).__name__} index out of range")
    return Columns(pattern, items, None).read(position)


class ListItems:
    """A real list, tuple or dict that is about to be subscripted in a rolled loop."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        is_table = type(self._items) is not dict and type(key) in (Tracer, Choice)
        return run_operation("index", _table_item, self._items, key) if is_table else self._items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        items, loops = self._items, current_trace().loops
        if type(items) is dict and type(key) in (int, str):
            note(Place(items, key, True, f"the item {key!r}"))
        elif type(items) is list and type(key) is int and -len(items) <= key < len(items):
            note(Place(items, key % len(items), True, f"the item {key}"))
        elif type(items) is list and id(items) in loops.sites and traced_index(key):
            loops.buffer(loops.sites[id(items)])
        items[key] = value


class ListBuffer:
    """The contents of a list's stand-in. They are the items themselves until a region changes them, and then columns.

    If every append is unconditional and in counted loops, the length follows from the loops' counters, and the columns
    are just long enough. Otherwise the list has a `Capacity`, and its length is carried.
    """

    def __init__(self, site: Hashable, items: Iterable[Any], region: Any) -> None:
        self._trace, self._site, self.region = current_trace(), site, region
        self._head = [*items]  # the items from before there were columns
        self._pattern: Pattern | None = None
        self._columns: Columns | None = None
        self._memory = ItemMemory()
        self._walkers: set[Source] = set()  # the loops that have gone over it
        self._fillers: dict[Source, bool] = {}  # those that append to it, and whether each is known to be a formula
        self._is_read_back = False  # other than from its end by a loop
        # Without a capacity, its length is `base + added`.
        self.base: Value | None = None
        self.added = len(self._head)
        self._count: Storage | None = None
        self._reserved = 0  # rows of the columns, besides those of the capacity
        self._admit(self._head)
        self._trace.loops.buffers[id(self)] = self

    def give_up(self, cause: str) -> NoReturn:
        """Start again with a real list."""
        self._trace.loops.keep_plain(self._site, f"it changes a list {cause}")

    def _admit(self, items: Sequence[Any]) -> None:
        try:
            self._pattern = common_pattern(items, self._pattern)
        except Irregular as error:
            self.give_up(f"in which an item {error}")
        if self._columns and self._pattern:
            self._columns.widen(self._pattern)

    def _blocks(self) -> list[Any]:
        """Return the bodies and branches that have begun since the list was made, and are still open."""
        trace, found = self._trace, list[Any]()
        blocks = {block.region: block for block in trace.loops.scopes}
        for region in trace.open_regions():
            if region is self.region:
                return found
            found.append(blocks.get(region) or self.give_up(f"that is used inside `{region.name}`"))
        if self.region is not None or current_builder() is not trace.builder:
            self.give_up("that is kept for later")
        return found

    @property
    def _demand(self) -> Demand:
        return self._trace.loops.demands[self._site]

    @property
    def length(self) -> Bound:
        if self._count is not None:
            self._trace.ranges.known.setdefault(self._count.value, IntegerRange(0, LARGEST_CARRIED))
            return self._count.value
        return self.added if self.base is None else self.base + as_integer(self.added)

    def traced_length(self) -> Any:
        """Return `len(items)`."""
        self._blocks()
        return traced_integer(length) if type(length := self.length) is Value else number_of(length)

    def _size(self) -> int:
        """Return the length as an extent, which is a symbol at once if it comes from the data."""
        if type(length := self.length) is not Value:
            return as_extent(length)
        if length.known:
            return int(self._trace.array(length))
        self._trace.lengths.history.varying.add(self._trace.builder.source)
        return self._trace.lengths.size_of(length, is_count=True)

    def _stored(self) -> Columns:
        """Return the columns, and put the items in them if they are not there yet."""
        if self._columns is None:
            assert self._pattern is not None
            self._memory.hold_first(self._head)
            self.adopt(Columns(self._pattern, self._head, self.region))
        assert self._columns is not None
        return self._columns

    def adopt(self, columns: Columns) -> None:
        """Take these columns, which are full, as the contents."""
        loops, count = self._trace.loops, columns.capacity
        self._columns, self._pattern, self.added = columns, columns.pattern, count
        if (capacity := loops.choices.buffered.get(self._site)) is None:
            return columns.resize(count, max(count, 1))
        if len([*self._trace.open_regions()]) != len(loops.scopes):
            self.give_up("of a length that comes from the data, inside a transform")
        if self._site not in loops.demands:
            room = _FIRST_BYTES if self.region is None else _FIRST_BYTES_IN_LOOP
            loops.demands[self._site] = Demand(capacity, room // max(columns.row_bytes, 1))
        self._count, self._reserved = Storage(as_integer(count), (), self._trace, self.region), count
        columns.resize(count, count + self._demand.size)

    def reserve(self, more: int) -> None:
        """Make the columns long enough for so many more items. Call it in the list's own region."""
        self._stored().resize(self.added, as_extent(self.added + more))

    def count_later(self) -> NoReturn:
        """Start again with a capacity, since the sizes do not decide the length."""
        self._trace.loops.choices.buffered[self._site] = Capacity()
        self._trace.loops.start_again()

    def _changing(self) -> list[Any]:
        if not self._walkers.isdisjoint(self._trace.loops.open):
            self.give_up("while it goes over it")
        return self._blocks()

    def append(self, item: Any, /) -> None:
        blocks = self._changing()
        self._admit([item])
        if self._columns is None and not blocks:
            self._head.append(item)
            self.added += 1
            return
        columns = self._stored()
        self._memory.hold(item)
        self._fillers |= dict.fromkeys(self._trace.loops.open, False)
        if self._count is not None:
            columns.write(self.length, item)
            regions.rebind(self._count, self.length + 1)
            self._demand.note(self.length - as_integer(self._reserved))
            return self._trace.loops.test_capacities()
        if any(block.is_branch for block in blocks):
            self.count_later()
        if not blocks:
            self.reserve(1)
        columns.write(as_integer(self.length), item)
        self.added += 1

    def note_loop(self, loop: Source, is_formula: Callable[[], bool]) -> None:
        """Note that a loop has been traced."""
        if loop in self._fillers and self._stored().has_arrays:
            self._fillers[loop] = is_formula()
            self._prefer_formula()

    def _prefer_formula(self) -> None:
        """Start again with a real list if it only holds the terms of a formula, which then need no memory."""
        if self._is_read_back and self._fillers and all(self._fillers.values()):
            self._trace.loops.choices.has_formulas = True
            self.give_up("of the terms of a formula over large arrays, which is faster as one kernel")

    def extend(self, items: Any, /) -> None:
        if type(items) not in (list, tuple):
            self.give_up(f"by extending it with a {python_type(items).__name__}")
        for item in items:
            self.append(item)

    def pop(self, *position: Any) -> Any:
        if not self._changing() and self._columns is None and not any(traced_index(x) for x in position):
            item, self.added = self._head.pop(*position), len(self._head)
            return item
        if position or self._stored().has_arrays:
            self.give_up("with `pop`")
        if self._count is None:
            self.count_later()
        item = self._stored().read(last := self._located(-1, "pop from empty list", may_be_last=False))
        regions.rebind(self._count, last)
        return item

    def _located(self, key: Any, message: str, may_be_last: bool = True) -> Value:
        """Return the row of an item. If the buffer has overflowed, only the last item is there, and a loop stops."""
        index = traced_index(key) or as_integer(as_size(key))
        if self._pattern is None:
            if not self._blocks():
                raise IndexError(message)
            peel_or_unroll("it reads a list that has had no items")
        self._stored()
        if self._count and self._trace.region and not (may_be_last and type(key) is int and key == -1):
            self._trace.expect(self._demand.is_met)
        return _position(index, self.length, message)

    def item(self, key: Any) -> Any:
        is_outside = not self._blocks()
        if type(key) is slice:
            return self._sliced(key)
        if is_outside and self._columns is None and traced_index(key) is None:
            return self._head[key]
        self._is_read_back |= is_outside or type(key) is not int
        return self._read(self._located(key, "list index out of range"))

    def has_at_least(self, count: int) -> bool:
        """Return whether it is sure to have so many items."""
        return self._trace.ranges.of(as_integer(self.length)).lies_in(count, 2 * LARGEST_CARRIED)

    def _read(self, position: Value) -> Any:
        self._prefer_formula()
        item = self._stored().read(position)
        is_later = self._trace.ranges.of(position).lies_in(len(self._head), LARGEST_CARRIED * 2)
        self._memory.show(item, may_be_first=not is_later)
        return item

    def _sliced(self, key: slice) -> Any:
        if self._columns is None and not self._blocks():
            return self._head[key]
        if self._pattern is None or (self._count and self._trace.region):
            self.give_up("that is sliced")
        part = ListBuffer(self._site, (), self._trace.region)
        part._memory, part._fillers = self._memory.shared(), self._fillers
        part.adopt(self._stored().sliced(self._size(), key))
        return BufferedList(part)

    def store(self, key: Any, item: Any) -> None:
        if not self._blocks() and self._columns is None and type(key) is int:
            self._admit([item])
            self._head[key] = item
            return
        self._admit([item])
        if type(key) is slice or self._stored().has_arrays:
            self.give_up("by assigning a slice, or an array as an item")
        self._stored().write(self._located(key, "list assignment index out of range"), item)

    def walk(self) -> Walk | None:
        """Return the walk of the loop that is about to go over the list, or None if Python can."""
        if self._columns is None and not self._blocks():
            return None
        self._walkers.add(this_loop())
        return Walk(0, self.length, 1, self._walked)

    def _walked(self, position: Value) -> Any:
        self._is_read_back = True
        return self._read(self._located(traced_integer(position), "") if self._trace.region else position)

    def items(self) -> Iterator[Any]:
        """Yield the items one by one, as long as the sizes say how many there are."""
        position = 0
        while type(length := self.length) is not Value and position < length:
            yield run_operation("index", self.item, position)
            position += 1
        if type(length) is Value:
            self.give_up("that Python has to go over")

    def passed_to(self, function: Any, args: tuple, kwargs: dict, call: Callable[..., Any]) -> Any:
        """Return `call(*args, **kwargs)`, which calls a NumPy function, with the list's stand-in among `args`."""
        place = next(n for n, x in enumerate(args) if type(x) is BufferedList and contents_of(x) is self)
        if not takes_as_array(function, place):
            self.give_up(f"that is passed to `{getattr(function, '__name__', 'a function')}`")
        if self._columns is None and not self._blocks():
            return call(*args[:place], [*self._head], *args[place + 1 :], **kwargs)
        if self._pattern is None or (self._count and self._trace.region):
            self.give_up("that is made an array inside a loop")
        if (size := self._size()) == 0:
            return call(*args[:place], [], *args[place + 1 :], **kwargs)
        try:
            args = (*args[:place], self._stored().stacked(size), *args[place + 1 :])
            return called_with_array(function, args, kwargs, call, self._stored().are_dense)
        except Irregular as error:
            self.give_up(f"in which an item {error}")

    def recipe(self) -> tuple[Callable[..., list[Any]], list[Any]]:
        """Return a function that makes the real list, and what it is called with."""
        self._blocks()
        if (columns := self._columns) is None:
            return list, [self._head]
        if self._trace.environment.has_device_arrays or not (columns.are_dense and self._memory.is_private):
            self.give_up("that is kept, with arrays that have other names or lie on a GPU")
        unpack, arrays = columns.unpacking()
        return partial(_rebuilt, unpack), [self._head * columns.has_arrays, self.traced_length(), *arrays]

    def holds_any(self, storages: Iterable[object]) -> bool:
        """Return whether one of these stands for the memory of its items."""
        return self._memory.is_among(storages)


def _rebuilt(unpack: Callable[..., list[Any]], head: list[Any], count: int, *columns: np.ndarray) -> list[Any]:
    items = unpack(count, *columns)
    items[: len(head)] = head
    return items


class BufferedList(ListStandIn):
    """The stand-in for a list that a rolled loop changes."""

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        buffer = contents_of(self)
        if name not in ("append", "extend", "pop"):
            buffer.give_up("that is used in a way that only a real one can be")
        return partial(run_operation, name, getattr(buffer, name))

    def __getitem__(self, key: Any) -> Any:
        return run_operation("index", contents_of(self).item, key)

    def __setitem__(self, key: Any, item: Any) -> None:
        run_operation("assign", contents_of(self).store, key, item)

    def __iadd__(self, items: Any) -> BufferedList:
        self.extend(items)
        return self

    def __iter__(self) -> Iterator[Any]:
        return contents_of(self).items()

    def __bool__(self) -> bool:
        return bool(contents_of(self).traced_length() > 0)

    def __len__(self) -> int:
        return operator.index(contents_of(self).traced_length())


def made_list(site: Source, items: list[Any]) -> Any:
    """Return a list that traced code has just made, or its stand-in if a rolled loop is going to change it."""
    trace = current_trace()
    if site in trace.loops.choices.buffered:
        return BufferedList(ListBuffer(site, items, trace.region))
    trace.loops.sites[id(items)] = site
    return items


def repeated_list(site: Source, items: list[Any], count: Any) -> Any:
    """Return `items * count`, as `made_list` would. A stand-in does not need to know the count."""
    is_simple = len(items) == 1 and issubclass(python_type(count), int | np.integer)
    if not (is_simple and site in current_trace().loops.choices.buffered) or (size := as_size(count)) < 2:
        return made_list(site, product) if type(product := items * count) is list else product
    buffer, pattern = contents_of(made := made_list(site, items)), common_pattern(items)
    assert pattern is not None
    if (columns := Columns(pattern, items, buffer.region)).has_arrays:
        buffer.give_up("that repeats one array")
    columns.repeat(size)
    buffer.adopt(columns)
    return made


def note_captured(label: str, items: list[Any]) -> list[Any]:
    """Return the copy of a list of the caller's, and watch whether a rolled loop appends to it."""
    if (trace := active_trace.get()) is not None:
        trace.loops.captured_lists[label] = items
        for block in trace.loops.scopes:
            block.lists.append((label, items, len(items)))
    return items
