"""How one array shows another's memory.

Any chain of slices, integer indices, unit axes and transposes is one `BasicView`. So it reads with one slice or gather
and writes with one update or scatter, and touches no element that it does not show.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.extents import slice_run
from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, ArrayType, Op, Shape, Value, current_builder, same_shape
from tracejit.ir.ops.complex import Component
from tracejit.ir.ops.prefixes import along, within
from tracejit.ir.sizes import Size, same

Movements = tuple[Op, ...]  # the movements that make a view, and perhaps the choice of a complex component
NEW = -1  # an axis that the base does not have


class Span(NamedTuple):
    """What a slice with computed bounds picks: `count` positions, of which only the first `length` if that is given."""

    start: Value
    step: int
    count: int  # type: ignore[assignment]
    length: Value | None = None
    is_nominal: bool = False  # the length is the count, unless the slice runs over an end


class BasicView(NamedTuple):
    """A section of the base with its axes rearranged. Those left out have one element."""

    section: ops.Section
    axes: Shape  # for each of its own, the base's or NEW
    shape: Shape
    computed: tuple[tuple[int, Value], ...] = ()  # axes of the base, each with an offset that only the call can tell
    lengths: tuple[tuple[int, Value], ...] = ()  # some of those, each with how much of the section is ever written

    def transposed(self, order: Shape) -> BasicView:
        return self._replace(axes=ops.permute(self.axes, order), shape=ops.permute(self.shape, order))

    def with_unit_axes(self, shape: Shape) -> BasicView | None:
        """Return the reshape to `shape`, if that only adds and drops unit axes."""
        if not same_shape(*[tuple(n for n in each if n != 1) for each in (shape, self.shape)]):
            return None
        kept = (axis for axis, extent in zip(self.axes, self.shape) if extent != 1)
        return self._replace(axes=tuple(NEW if extent == 1 else next(kept) for extent in shape), shape=shape)

    def is_same_as(self, other: BasicView) -> bool:
        """Return whether two views show the same elements, whatever the sizes and the data are."""
        mine, theirs = ((*sorted(dict(x.computed).items()), *sorted(dict(x.lengths).items())) for x in (self, other))
        if not same_shape(self[:3], other[:3]) or [*map(len, self[3:])] != [*map(len, other[3:])]:
            return False
        return all(axis == same_axis and are_same(a, b) for (axis, a), (same_axis, b) in zip(mine, theirs))

    def indexed(self, items: Sequence[Any], strides: Shape) -> tuple[BasicView, Shape] | None:
        """Return the part that a basic subscript picks, and its strides.

        None if the subscript is wrong, or of another kind.

        An item may be a Value, which must be within its axis and not negative, or a `Span`. Only those and a whole
        slice may index an axis that has a length.
        """
        section, own_axes, extents, computed, lengths = self
        starts, steps, counts = [*section.starts], [*section.steps], [*section.counts]
        axes, shape, new_strides = [], [], []
        own, rank = 0, len(extents)
        for item in items:
            kind = type(item)
            if item is None:
                axes.append(NEW)
                shape.append(1)
                new_strides.append(0)
                continue
            if own == rank:
                return None
            axis, extent = own_axes[own], extents[own]
            if kind is slice:
                start, step, count = slice_run(item, extent)
                step = step if count > 1 else 1
                axes.append(axis)
                shape.append(count)
                new_strides.append(strides[own] * step)
                if axis != NEW:
                    starts[axis] += steps[axis] * start if count else 0
                    steps[axis] = steps[axis] * step if count > 1 else 1
                    counts[axis] = count
            elif kind is int or kind is Size or issubclass(kind, np.integer):
                item = item if kind is Size else int(item)
                if not -extent <= item < extent:
                    return None
                if axis != NEW:
                    starts[axis] += steps[axis] * (item + extent if item < 0 else item)
                    steps[axis] = counts[axis] = 1
            elif kind is not Value and kind is not Span:
                return None
            else:
                span = item if kind is Span else Span(item, 1, 1)
                step = span.step if span.count > 1 else 1
                if kind is Span:
                    axes.append(axis)
                    shape.append(span.count)
                    new_strides.append(strides[own] * step)
                if axis != NEW:
                    offset, earlier = _placed(span.start, starts[axis], steps[axis]), dict(computed).get(axis)
                    computed = _with(computed, axis, offset if earlier is None else earlier + offset)
                    lengths = _with(lengths, axis, span.length)
                    starts[axis], steps[axis], counts[axis] = 0, steps[axis] * step if span.count > 1 else 1, span.count
            own += 1
        section = ops.Section(tuple(starts), tuple(steps), tuple(counts))
        part = BasicView(section, (*axes, *own_axes[own:]), (*shape, *extents[own:]), computed, lengths)
        return part, (*new_strides, *strides[own:])

    def _order(self) -> Shape | None:
        """Return the transpose of the section that leaves only unit axes to add or drop. None if it needs none."""
        if len(self.axes) < 2:
            return None
        moved = [axis for axis, extent in zip(self.axes, self.shape) if extent != 1]
        if moved == sorted(moved):
            return None
        shown = [axis for axis in self.axes if axis != NEW]
        return (*shown, *[axis for axis in range(len(self.section.counts)) if axis not in shown])

    def at(self, positions: Sequence[int]) -> BasicView:
        """Return the part that it is when its computed offsets are these."""
        starts = list(self.section.starts)
        for (axis, _), position in zip(self.computed, positions, strict=True):
            starts[axis] += position
        return BasicView(self.section._replace(starts=tuple(starts)), self.axes, self.shape)

    def evaluate(self, base: np.ndarray) -> np.ndarray:
        assert not self.computed
        if 0 in self.shape:
            return np.empty(self.shape, base.dtype)
        return base[self.section.slices].transpose(self._order() or range(base.ndim)).reshape(self.shape)

    def path(self) -> Movements:
        """Return the movements that show it. It must not be computed."""
        order = self._order()
        return ops.Slice(self.section), *([ops.Transpose(order)] if order else []), ops.Reshape(self.shape)

    def look(self, base: Value) -> Value:
        if 0 in self.shape:
            return ops.full(0, base.type.with_shape(self.shape))
        if self.computed:
            seen = ops.reshape(ops.Gather()(base, *self._indices(base.shape)), self.section.counts)
        else:
            seen = base if self.section.covers(base.shape) else _sliced(base, self.section)
        order = self._order()
        return ops.reshape(ops.Transpose(order)(seen) if order else seen, self.shape)

    def put(self, base: Value, seen: Value) -> Value:
        """Return `base`, changed so that this part shows `seen`."""
        if 0 in self.shape:
            return base
        counts = self.section.counts
        if order := self._order():
            seen = ops.Transpose(ops.inverse(order))(ops.reshape(seen, ops.permute(counts, order)))
        if self.computed:
            indices = self._indices(base.shape)
            seen = ops.reshape(seen, indices[0].shape + counts[len(indices) :])
            runs = [axis for axis in range(len(indices)) if counts[axis] != 1]
            seen = self._within_lengths(base, seen, indices, dict(zip(runs, range(len(runs)))))
            return ops.Scatter(accumulate=False, distinct=True)(base, seen, *indices)
        seen = ops.reshape(seen, counts)
        if self.section.covers(base.shape):
            return seen
        return current_builder().add(ops.Update(self.section), (base, seen), base.type)[0]

    def _within_lengths(self, base: Value, part: Value, indices: Sequence[Value], places: dict[int, int]) -> Value:
        """Return the part of a scatter, with what the base has there beyond the lengths. `places` maps their axes."""
        if not self.lengths:
            return part
        chosen = within({places[axis]: length for axis, length in self.lengths}, part.shape)
        return ops.where(chosen, part, ops.Gather()(base, *indices))

    def _indices(self, base: Shape) -> list[Value]:
        """Return every element's position along the leading axes of the base. The axes after them are taken whole."""
        computed = dict(self.computed)
        runs = self.section.counts[: self._leading(base, computed)]
        grid = tuple(count for count in runs if count != 1)
        places = [sum(count != 1 for count in runs[:axis]) for axis in range(len(runs))]
        return [self._run(base, axis, grid, place) for axis, place in enumerate(places)]

    def _leading(self, base: Shape, chosen: dict[int, Value]) -> int:
        starts, _, counts = self.section
        return 1 + max(a for a, n in enumerate(base) if a in chosen or not (same(starts[a], 0) and same(counts[a], n)))

    def _run(self, base: Shape, axis: int, grid: Shape, place: int) -> Value:
        """Return the section's positions along `axis`, laid along the axis `place` of `grid`."""
        start, step, count = (field[axis] for field in self.section)
        if (offset := dict(self.computed).get(axis)) is not None:
            first, length = _placed(offset, start, 1), [value for own, value in self.lengths if own == axis]
            if count == 1:
                return ops.broadcast(first, grid)
            return along(ops.Run(count, step, base[axis])(first, *length), place, grid)
        if count == 1:
            return ops.full(start, ArrayType(grid, INT64))
        line = ops.Iota(ArrayType(tuple(count if other == place else 1 for other in range(len(grid))), INT64))()
        return ops.broadcast(_placed(line, start, step), grid)

    def scatter(self, base: Value, part: Value, indices: Sequence[Value], combine: str | None) -> Value:
        """Return `base` after a scatter into this part, whose leading axes `indices` apply to."""
        if 0 in self.shape:
            return base
        if not base.shape:
            single = whole((1,))._replace(axes=self.axes, shape=self.shape)
            return ops.reshape(single.scatter(ops.reshape(base, (1,)), part, indices, combine), ())
        starts, steps, counts = self.section
        common, offsets, chosen = indices[0].shape, dict(self.computed), {}
        for axis, index in zip(self.axes, indices):
            if axis != NEW:
                position = _placed(index, starts[axis], steps[axis])
                chosen[axis] = position + ops.broadcast(offsets[axis], common) if axis in offsets else position
        # With an index for its first axis at least, even a scatter along new axes alone has one.
        leading = self._leading(base.shape, {0: indices[0], **offsets, **chosen})
        runs = [axis for axis in range(leading) if axis not in chosen and counts[axis] != 1]
        grid = (*common, *[counts[axis] for axis in runs])
        others = self.axes[len(indices) :]
        order = sorted(range(len(others)), key=others.__getitem__)
        if order != sorted(order):
            part = ops.Transpose((*range(len(common)), *[len(common) + axis for axis in order]))(part)
        positions = [
            ops.broadcast(ops.reshape(chosen[axis], chosen[axis].shape + (1,) * len(runs)), grid)
            if axis in chosen
            else self._run(base.shape, axis, grid, len(common) + sum(other < axis for other in runs))
            for axis in range(leading)
        ]
        scatter = ops.Scatter(accumulate=combine is not None, combine=combine or "add")
        places = {axis: place for place, axis in enumerate(runs, len(common))}
        part = self._within_lengths(base, ops.reshape(part, grid + counts[leading:]), positions, places)
        return scatter(base, part, *positions)


def _with(pairs: tuple[tuple[int, Value], ...], axis: int, value: Value | None) -> tuple[tuple[int, Value], ...]:
    """Return the pairs with this value for an axis, or with none."""
    return (*[pair for pair in pairs if pair[0] != axis], *([] if value is None else [(axis, value)]))


def _sliced(base: Value, section: ops.Section) -> Value:
    """Return a part fits its base by construction, and checking that again would be much of what a subscript costs."""
    return current_builder().add(ops.Slice(section), (base,), ArrayType(section.counts, base.dtype))[0]


def _placed(position: Value, start: int, step: int) -> Value:
    position = position if step == 1 else position * step
    return position if same(start, 0) else position + start


@lru_cache(maxsize=1024)
def whole(shape: Shape) -> BasicView:
    return BasicView(ops.Section.box((0,) * len(shape), shape), tuple(range(len(shape))), shape)


@dataclass(frozen=True)
class Diagonal:
    """The first two axes, which are of one length, as one."""

    def evaluate(self, base: np.ndarray) -> np.ndarray:
        return np.einsum("ii...->i...", base)

    def look(self, base: Value) -> Value:
        positions = ops.Iota(ArrayType(base.shape[:1], INT64))()
        return ops.Gather()(base, positions, positions)

    def put(self, base: Value, seen: Value) -> Value:
        positions = ops.Iota(ArrayType(base.shape[:1], INT64))()
        return ops.Scatter(accumulate=False, distinct=True)(base, seen, positions, positions)


ViewStep = BasicView | Diagonal | Component | ops.Reshape | ops.Broadcast | ops.Window


def look(view: ViewStep, base: Value) -> Value:
    return view.look(base) if isinstance(view, (BasicView, Diagonal)) else view(base)


def put(view: ViewStep, base: Value, seen: Value) -> Value:
    if isinstance(view, Component):
        return view.replaced(base, seen)
    return view.put(base, seen) if isinstance(view, (BasicView, Diagonal)) else ops.reshape(seen, base.shape)


def is_computed(view: ViewStep) -> bool:
    """Return whether its place in the base depends on a value of the graph."""
    return isinstance(view, BasicView) and bool(view.computed)


class Edit(NamedTuple):
    """A store that has yet to be given its base, and to have the call's tests added to its mask."""

    store: ops.Store
    operands: Sequence[Value]  # the part, and then the indices
    mask: Value | None


class Write(NamedTuple):
    """One write to an array, which changed its contents from `before` to `after`.

    It changed what `views` show from `old` to `new`, by an update, by a scatter or by replacing all of it.
    """

    before: Value
    after: Value
    views: tuple[ViewStep, ...]
    old: Value
    new: Value
    part: Value  # the elements that it stored
    mask: Value | None  # has the shape of `part`, and is true where the user's code wrote

    @property
    def size(self) -> int:
        return self.part.type.size

    @property
    def is_whole(self) -> bool:
        """Whether it wrote every element of the array."""
        shows_all = same(self.old.type.size, self.before.type.size) and self.old.dtype == self.before.dtype
        return shows_all and self.mask is None and self.part is self.new

    @property
    def is_plain(self) -> bool:
        """Whether it is one update or scatter that the back ends can run in the array's own memory."""
        return not self.views and self.mask is None and not is_complex(self.old.dtype)

    def _path(self) -> Movements | None:
        path: list[Op] = []
        for view in self.views:
            if isinstance(view, Diagonal) or is_computed(view):
                return None
            path += view.path() if isinstance(view, BasicView) else [view]
        return tuple(path)

    def region(self) -> Movements | None:
        """Return the path to the elements that it wrote, or None if no slice shows exactly those."""
        path, op = self._path(), None if self.part is self.new else self.new.op
        if path is None or self.mask is not None or isinstance(op, ops.Scatter):
            return None
        return (*path, ops.Slice(op.section)) if isinstance(op, ops.Update) else path

    def edits(self) -> list[Edit]:
        return [Edit(*self._as_store(), self.mask)]

    def _as_store(self) -> tuple[ops.Store, list[Value]]:
        """Returns the store that does the same, and its part followed by its indices."""
        path, op = self._path(), None if self.part is self.new else self.new.op
        if path is not None and isinstance(op, ops.Scatter):
            return ops.Store(path, op), list(self.new.operands[1:])
        if path is not None:
            return ops.Store((*path, ops.Slice(op.section)) if isinstance(op, ops.Update) else path), [self.part]
        # The same views of the elements' numbers say where each one goes.
        numbers = ops.Iota(ArrayType(self.before.shape, INT64))()
        for view in self.views:
            numbers = numbers if isinstance(view, Component) else look(view, numbers)
        scatter = ops.Scatter(accumulate=False, distinct=True)
        if isinstance(op, ops.Scatter):
            numbers, scatter = ops.Gather()(numbers, *self.new.operands[2:]), op
        elif isinstance(op, ops.Update):
            numbers = ops.Slice(op.section)(numbers)
        components = [view for view in self.views if isinstance(view, Component)]
        return ops.Store((*components, ops.Reshape((self.before.type.size,))), scatter), [self.part, numbers]


def stored_part(old: Value, new: Value) -> Value:
    """Return the part of the update or scatter that made `new` from `old`, or else all of `new`."""
    is_partial = isinstance(new.op, ops.Update | ops.Scatter) and new.operands[0] is old
    return new.operands[1] if is_partial else new
