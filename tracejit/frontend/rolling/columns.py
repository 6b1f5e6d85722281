"""The items of a list as arrays, with a row for each item. That lets a traced integer say which item is meant."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tracejit.frontend.core import regions
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.rolling.patterns import (
    Arrays,
    Fixed,
    Irregular,
    Leaf,
    Nested,
    Pattern,
    Scalars,
    assembled,
    mutable_parts,
    pattern_of,
    split,
)
from tracejit.frontend.scalars.choices import Choice, casts_of
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, ArrayType, Shape, Value
from tracejit.ir.index import dense_strides
from tracejit.ir.sizes import same, value_of

# A column: the number of a leaf of the items, and one of its dtypes. With None it is the flag for the leaf's type.
_Key: TypeAlias = tuple[int, np.dtype | None]


def _is_constant(kind: type) -> bool:
    return kind in (bool, int, float, complex) or issubclass(kind, np.generic)


def common_pattern(items: Sequence[Any], pattern: Pattern | None = None) -> Pattern | None:
    """Return a pattern that admits these items too. Raise `Irregular` unless all are numbers, arrays or tuples."""
    if all(map(_is_constant, {*map(type, items)})):  # of which there may be millions
        integers = [x for x in items if type(x) is int]
        items = [*{type(x): x for x in items}.values(), *[max(integers, key=abs, default=0)] * bool(integers)]
    for item in items:
        pattern = pattern_of(item) if pattern is None else pattern.admitting(item)
        if any(True for _ in mutable_parts(pattern, item)):
            raise Irregular("is a list or dict")
    return pattern


def _leaves(pattern: Pattern) -> list[Leaf]:
    if isinstance(pattern, Nested):
        return [leaf for part in pattern.parts for leaf in _leaves(part)]
    return [pattern] if isinstance(pattern, Scalars | Arrays) else []


def _keys(number: int, leaf: Leaf) -> list[_Key]:
    has_flag = isinstance(leaf, Scalars) and len(leaf.form.variants) > 1
    return [(number, None if has_flag and not place else each.dtype) for place, each in enumerate(leaf.types)]


def _stacked_values(leaf: Leaf, parts: list[Any]) -> list[Value]:
    if len(leaf.types) == 1 and all(map(_is_constant, {*map(type, parts)})):
        return [ops.constant(np.array(parts, leaf.types[0].dtype))]
    return [ops.concat([ops.reshape(x, (1, *x.shape)) for x in column], 0) for column in zip(*map(leaf.read, parts))]


def _first_rows(column: Value, count: int) -> Value:
    return column if same(column.shape[0], count) else ops.Slice(ops.Section.along(column.shape, 0, 0, count))(column)


class Columns:
    """The arrays that hold some items of one pattern. Loops and branches carry them as they do any that are written.

    `region` is the one that the list was made in.
    """

    def __init__(self, pattern: Pattern, items: Sequence[Any], region: Any) -> None:
        self.pattern, self.capacity, self._region = pattern, len(items), region
        self._arrays: dict[_Key, Storage] = {}
        for number, leaf in enumerate(_leaves(pattern)):
            if not items:
                values = [ops.full(0, each.with_shape((0, *each.shape))) for each in leaf.types]
            elif leaf is pattern:
                values = _stacked_values(leaf, [*items])
            else:
                values = _stacked_values(leaf, [[*split(pattern, item)][number][1] for item in items])
            self._arrays.update(zip(_keys(number, leaf), map(self._storage, values)))

    def _storage(self, contents: Value) -> Storage:
        return Storage(contents, (), current_trace(), self._region)

    @property
    def has_arrays(self) -> bool:
        return Arrays in map(type, _leaves(self.pattern))

    @property
    def row_bytes(self) -> int:
        """The size of one item, on this call."""
        types = [each for leaf in _leaves(self.pattern) for each in leaf.types]
        return sum(value_of(each.size) * each.dtype.itemsize for each in types)

    def _of(self, number: int, leaf: Leaf) -> list[Storage]:
        return [self._arrays[key] for key in _keys(number, leaf)]

    def repeat(self, count: int) -> None:
        """Turn the one item into so many."""
        self.capacity = count
        for storage in self._arrays.values():
            storage.value = ops.broadcast(storage.value, (count, *storage.value.shape[1:]))

    def resize(self, kept: int, capacity: int) -> None:
        """Make room for `capacity` items, and keep the first few. Call it in the list's own region."""
        self.capacity = capacity
        for storage in self._arrays.values():
            shape = (capacity, *storage.value.shape[1:])
            if kept == 0:
                storage.value = ops.full(0, storage.value.type.with_shape(shape))
            elif same(kept, capacity):
                storage.value = _first_rows(storage.value, kept)
            else:
                storage.value = ops.Pad(ops.Section.along(shape, 0, 0, kept), shape)(_first_rows(storage.value, kept))

    def widen(self, pattern: Pattern) -> None:
        """Add the columns for the types of number that the items so far do not have."""
        for number, (old, new) in enumerate(zip(_leaves(self.pattern), _leaves(pattern))):
            if new is not old and isinstance(old, Scalars) and isinstance(new, Scalars):
                is_first = old.form.variants[0] == new.form.variants[0]
                for key in _keys(number, new):
                    if key not in self._arrays:
                        fill, dtype = (is_first, BOOL) if key[1] is None else (0, key[1])
                        self._arrays[key] = self._storage(ops.full(fill, ArrayType((self.capacity,), dtype)))
        self.pattern = pattern

    def write(self, position: Value, item: Any) -> None:
        for number, (leaf, part) in enumerate(split(self.pattern, item)):
            for storage, value in zip(self._of(number, leaf), leaf.read(part)):
                regions.rebind(storage, ops.Scatter(accumulate=False)(storage.value, value, position))

    def read(self, position: Value) -> Any:
        leaves, line = [], current_trace().builder.source._replace(operation="an item of a list")
        for number, leaf in enumerate(_leaves(self.pattern)):
            leaves.append(leaf.build([ops.Gather()(x.value, position) for x in self._of(number, leaf)], line))
            if type(leaves[-1]) is Choice and len(leaf.types) > 2:  # a later column lacks the earlier numbers
                casts_of(leaves[-1]).clear()
        return assembled(self.pattern, iter(leaves), None)

    def sliced(self, count: int, key: slice) -> Columns:
        """Return the columns of `items[key]`, where there are `count` items."""
        part = Columns(self.pattern, [], current_trace().region)
        for name, storage in self._arrays.items():
            part._arrays[name].value = value = Tracer.holding(_first_rows(storage.value, count))[key].read()
            part.capacity = value.shape[0]
        return part

    def stacked(self, count: int) -> Any:
        """Return `np.array(items)` for the first `count` items, of which there is at least one."""
        leaves = (self._stacked_leaf(number, leaf, count) for number, leaf in enumerate(_leaves(self.pattern)))
        return _joined(self.pattern, leaves)

    def _stacked_leaf(self, number: int, leaf: Leaf, count: int) -> Any:
        values = [_first_rows(storage.value, count) for storage in self._of(number, leaf)]
        if len(values) < 3:
            return Tracer.holding(values[-1])
        is_first, *sides = values
        dtype = np.result_type(*[side.dtype for side in sides])
        # The narrower dtype is the array's only if every item has it.
        for side, flag in zip(sides, (True, False)):
            is_everywhere = ops.Reduce("minimum", (0,))(ops.apply("equal", is_first, flag))
            if side.dtype != dtype and current_trace().guard(is_everywhere):
                return Tracer.holding(side)
        return Tracer.holding(ops.where(is_first, *[ops.cast(side, dtype) for side in sides]))

    @property
    def are_dense(self) -> bool:
        """Whether the arrays among the items are as a copy of them would be: row-major and writable."""
        arrays = [leaf for leaf in _leaves(self.pattern) if isinstance(leaf, Arrays)]
        return all(leaf.writable and _is_dense(leaf.type.shape, leaf.strides) for leaf in arrays)

    def unpacking(self) -> tuple[Callable[..., list[Any]], list[Tracer]]:
        """Return a function that makes real items, and the arrays that it takes after their number."""
        arrays = [storage for number, leaf in enumerate(_leaves(self.pattern)) for storage in self._of(number, leaf)]
        return _unpacker(self.pattern, itertools.count()), [Tracer.holding(storage.value) for storage in arrays]


def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense_strides(shape)))


def _joined(pattern: Pattern, leaves: Iterator[Any]) -> Any:
    if isinstance(pattern, Scalars | Arrays):
        return next(leaves)
    parts = [_joined(part, leaves) for part in pattern.parts] if isinstance(pattern, Nested) else []
    if not parts or any(part.shape != parts[0].shape for part in parts):
        raise Irregular("has parts of two shapes")
    return np.stack(parts, axis=1)


def _unpacker(pattern: Pattern, places: Iterator[int]) -> Callable[..., list[Any]]:
    """Return the function of (count, *columns) that lists one part of each item. It holds nothing of the trace."""
    if isinstance(pattern, Nested):
        return partial(_records, pattern.kind, [_unpacker(part, places) for part in pattern.parts])
    if isinstance(pattern, Fixed):
        return partial(_copies, pattern.item)
    if not isinstance(pattern, Scalars):
        return partial(_rows, next(places))
    own, variants = [next(places) for _ in pattern.types], pattern.form.variants
    sides = [partial(_numbers, x.kind, x.is_python, place) for x, place in zip(variants[::-1], (own[-1], *own[1:]))]
    return partial(_mixed, own[0], sides[1], sides[0]) if sides[1:] else sides[0]


def _records(kind: type, parts: list[Callable[..., list[Any]]], count: int, *columns: np.ndarray) -> list[Any]:
    rows = [*zip(*[part(count, *columns) for part in parts])] if parts else [()] * count
    return rows if kind is tuple else [tuple.__new__(kind, row) for row in rows]


def _copies(item: Any, count: int, *_: np.ndarray) -> list[Any]:
    return [item] * count


def _rows(place: int, count: int, *columns: np.ndarray) -> list[Any]:
    return [np.array(row) for row in columns[place][:count]]


def _numbers(kind: type, is_python: bool, place: int, count: int, *columns: np.ndarray) -> list[Any]:
    column = columns[place][:count]
    return column.tolist() if is_python else [*column.view(kind)]


def _mixed(place: int, first: Callable[..., Any], second: Callable[..., Any], count: int, *columns: Any) -> list[Any]:
    rows = zip(columns[place][:count].tolist(), first(count, *columns), second(count, *columns))
    return [a if is_first else b for is_first, a, b in rows]
