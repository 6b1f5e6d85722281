"""What a rolled loop can go over: ranges, the rows of arrays, and `enumerate`, `zip` and `reversed` of those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tracejit.frontend.core.extents import as_size, run_length
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED
from tracejit.frontend.core.poison import contents_of, is_list_stand_in
from tracejit.frontend.core.trace import current_trace, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer, traced_integer
from tracejit.frontend.numpy_api.padded import full_of, is_padded, limits_of
from tracejit.frontend.operands import as_value, python_type
from tracejit.frontend.records import RecordArray
from tracejit.frontend.rolling.patterns import LARGEST_CARRIED
from tracejit.frontend.scalars.choices import Choice, as_subscript
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Value
from tracejit.ir.ranges import IntegerRange
from tracejit.ir.sizes import maximum, minimum

Bound: TypeAlias = Any  # an integer, a symbolic size, or a value of the graph


def as_integer(bound: Bound) -> Value:
    return bound if type(bound) is Value else as_value(bound, INT64)


@dataclass(frozen=True)
class Walk:
    """A counter that runs over `range(start, stop, step)`, and the item for each of its values.

    Without a `stop` it is a `while` loop's.
    """

    start: Bound
    stop: Bound | None
    step: Bound
    item: Callable[[Value], Any]

    @property
    def count(self) -> int | None:
        """The number of iterations, if the sizes decide it."""
        if self.stop is None or Value in (type(self.start), type(self.stop)) or type(self.step) is not int:
            return None
        return run_length(self.start, self.stop, self.step)

    @property
    def is_long(self) -> bool:
        """Whether it has many iterations, or a number that changes."""
        return self.stop is not None and (type(count := self.count) is not int or count >= FEWEST_ROLLED)

    def _direction(self) -> int:
        """Return the sign of the step, or 0 if it may be either."""
        steps = current_trace().ranges.of(as_integer(self.step))
        return 1 if steps.is_natural else -1 if steps.lies_in(-(2**63), 0) else 0

    def goes_on(self, counter: Value) -> Value:
        """Return whether the counter has yet to reach its stop."""
        stop, sign = as_integer(self.stop), self._direction()
        if sign:
            return counter < stop if sign > 0 else stop < counter
        return ops.where(as_integer(self.step) > 0, counter < stop, stop < counter)

    def bounds(self) -> IntegerRange | None:
        """Return the values that the counter may have in any iteration."""
        if self.stop is None:
            return None
        if (count := self.count) is not None:
            return IntegerRange(*(self.start, self.start + (count - 1) * self.step)[:: 1 if self.step > 0 else -1])
        first, last = (current_trace().ranges.of(as_integer(x)) for x in (self.start, self.stop))
        if sign := self._direction():
            return IntegerRange(first.low, last.high - 1) if sign > 0 else IntegerRange(last.low + 1, first.high)
        return IntegerRange(minimum(first.low, last.low), maximum(first.high, last.high))

    def rest(self) -> Walk:
        """Return the walk without its first iteration."""
        is_static = Value not in (type(self.start), type(self.step))
        return replace(self, start=self.start + self.step if is_static else as_integer(self.start) + self.step)

    def as_range(self) -> range | None:
        """Return its items, if they are those of a constant range."""
        bounds: Any = self.start, self.stop, self.step
        return range(*bounds) if self.item is traced_integer and all(type(x) is int for x in bounds) else None

    def length(self) -> Bound:
        """Return the number of iterations, or a negative number if there are none."""
        if (count := self.count) is not None:
            return count
        return -ops.apply("floor_divide", as_integer(self.start) - as_integer(self.stop), as_integer(self.step))

    def at(self, position: Value) -> Any:
        """Return the item of the iteration with that number."""
        counter = position if type(self.step) is int and self.step == 1 else position * as_integer(self.step)
        counter = counter if type(self.start) is int and self.start == 0 else counter + as_integer(self.start)
        if counter is not position and (bounds := self.bounds()) is not None:
            current_trace().ranges.known[counter] = bounds
        return self.item(counter)


ENDLESS = Walk(0, None, 1, lambda _: None)


def _bound(x: Any) -> Bound | None:
    """Return an argument of `range`, or None if it is none that can be traced."""
    x = as_subscript(x) if type(x) is Choice else x
    if type(x) is Tracer and not x.known:
        if x.selection is not None or x.shape or x.dtype.kind not in "iu":
            return None
        value, trace = ops.cast(x.read(), INT64), current_trace()
        if not trace.ranges.of(value).lies_in(-(2**62), 2**62) or x.dtype == np.uint64:
            least = 0 if x.dtype == np.uint64 else -(2**62)
            if not trace.is_usual((value >= least) & (value <= 2**62)):
                refuse("a range this long cannot be compiled.")
        return value
    if not issubclass(python_type(x), int | np.integer) and not (type(x) is Tracer and x.dtype.kind in "iu"):
        return None
    return size if -LARGEST_CARRIED < (size := as_size(x)) < LARGEST_CARRIED else None


def _range(*args: Any) -> Walk | None:
    bounds = [*map(_bound, args)]
    if not 1 <= len(bounds) <= 3 or any(bound is None for bound in bounds):
        return None
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if type(step) is Value:
        current_trace().check(ops.apply("equal", step, 0), step, ValueError, "range() arg 3 must not be zero")
    elif step == 0:
        return None
    return Walk(start, stop, step, traced_integer)


def _enumerate(iterable: Any, start: Any = 0) -> Walk | None:
    if (inner := walk_of(iterable)) is None or (first := _bound(start)) is None:
        return None
    offset = Walk(first, None, 1, traced_integer)
    return Walk(0, inner.length(), 1, lambda position: (offset.at(position), inner.at(position)))


def _zip(*iterables: Any, strict: bool = False) -> Walk | None:
    walks: list[Any] = [*map(walk_of, iterables)]
    if not walks or any(walk is None for walk in walks):
        return None
    lengths = [walk.length() for walk in walks]
    if Value not in map(type, lengths):
        if strict and any(length != lengths[0] for length in lengths):
            return None
        shortest: Bound = min(lengths)
    elif strict:
        return None
    else:
        shortest = reduce(ops.Map("minimum"), map(as_integer, lengths))
    return Walk(0, shortest, 1, lambda position: tuple(walk.at(position) for walk in walks))


def _reversed(sequence: Any, /) -> Walk | None:
    if (inner := walk_of(sequence)) is None or (type(sequence) is Described and sequence.function is not range):
        return None
    return Walk(inner.length() - 1, -1, -1, inner.at)


_WALKS: dict[Any, Callable[..., Walk | None]] = {range: _range, enumerate: _enumerate, zip: _zip, reversed: _reversed}


class Described:
    """A call of `range`, `enumerate`, `zip` or `reversed` at the head of a loop, which has not been made yet."""

    def __init__(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    @staticmethod
    def accepts(function: Any) -> bool:
        return any(function is each for each in _WALKS)


def plain(items: Any) -> Iterable[Any]:
    """Return what Python would iterate over."""
    if type(items) is not Described:
        return items
    return items.function(*map(plain, items.args), **items.kwargs)


def is_inert(items: Any) -> bool:
    """Return whether taking items from it leaves no mark, so that a loop may go on taking them after a `break`."""
    if type(items) is Described:
        return "strict" not in items.kwargs and (items.function is range or all(map(is_inert, items.args)))
    return type(items) in (tuple, list, range, int, Tracer, RecordArray)


def walk_of(items: Any) -> Walk | None:
    """Return the walk over something, or None if only Python can iterate over it."""
    if type(items) is Described:
        try:
            return run_operation("range", _WALKS[items.function], *items.args, **items.kwargs)
        except TypeError:  # which Python raises again, in its own words
            return None
    if is_list_stand_in(items):
        return contents_of(items).walk()
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if type(items) is RecordArray and (rows := walk_of(contents_of(items).outline)) is not None:
        return replace(rows, item=lambda position: items[traced_integer(position)])
    if is_padded(items) or (type(items) is Tracer and items.selection is None and items.shape):
        limit = limits_of(items).get(0)
        length = limit.length if limit else full_of(items).shape[0]
        return Walk(0, length, 1, lambda position: operator.getitem(items, traced_integer(position)))
    return items if type(items) is Walk else None
