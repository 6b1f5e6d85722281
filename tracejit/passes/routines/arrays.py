"""Lowers the operations of one region that are not loops or branches, and decides what may be overwritten.

A value of one element is evaluated at once, into a register. A larger one is a `LazyArray` until something needs it in
memory. Before a buffer is written, every value that reads it and is still needed is copied away, unless copying the
array that is to be written is less work.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tracejit.ir import ops
from tracejit.ir.expressions import Apply, Buffer, ElementAt, Expression, Literal, Role, cast, literal, select, widened
from tracejit.ir.graph import BOOL, Graph, Node, Shape, Value, same_shape
from tracejit.ir.index import ZERO, Coordinates, Index, Lookup, dense_strides, ravel
from tracejit.ir.ranges import IntegerRange, Ranges
from tracejit.ir.routines import as_index
from tracejit.ir.sizes import assume_at_most, value_of
from tracejit.passes.graph.element_loops import is_single, only_shows
from tracejit.passes.graph.padding import Lengths, Padding, is_run, labels_of
from tracejit.passes.routines.builder import (
    LazyArray,
    RoutineBuilder,
    Stop,
    applied,
    clamped,
    is_same_place,
    number,
    some_element,
)
from tracejit.passes.routines.prefixes import lower_prefix, lower_run
from tracejit.passes.routines.sums import combined, reduced

_DEEPEST = 32  # operations in one formula
_REPEATING = (ops.Broadcast, ops.Window, ops.Contract, ops.Control)  # they may read an element many times


def only_element(array: LazyArray, value: Value) -> Expression:
    return array.element((ZERO,) * len(value.shape))


def _part_named(node: Node) -> tuple:
    """Return the section or the indices of a node that picks or replaces a part of an array."""
    if isinstance(node.op, ops.Slice | ops.Update):
        return node.op.section
    return node.inputs[1:] if isinstance(node.op, ops.Gather) else node.inputs[2:]


class RegionValues:
    """The values of one graph while it is lowered. `ranges` has the bounds of its inputs.

    The updates that are `staying` have to run in their operands' memory, whatever that costs.
    """

    def __init__(
        self,
        builder: RoutineBuilder,
        constants: dict[ops.Const, Buffer],
        graph: Graph,
        ranges: Ranges,
        staying: set[Value],
    ) -> None:
        self._builder, self._constants, self.ranges, self._staying = builder, constants, ranges, staying
        self.arrays: dict[Value, LazyArray] = {}  # those that are still needed
        self._users: dict[Value, Counter[Node | None]] = defaultdict(Counter)  # to come. None is for an output
        self._padding = Padding(graph)
        self._lengths: dict[Value, Expression] = {}  # the integers so far, any of which may be a length
        for node in graph.nodes:
            for value in node.inputs:
                self._users[value][node] += 1
            if isinstance(node.op, ops.Const) and node.outputs[0].dtype.kind in "iu":
                limits = np.iinfo(node.outputs[0].dtype)  # it is an argument, so the code must suit any contents
                ranges.known[node.outputs[0]] = IntegerRange(int(limits.min), int(limits.max))
        for value in graph.outputs:
            self._users[value][None] += 1

    def define(self, value: Value, array: LazyArray) -> None:
        """Give a value its elements. They are computed now if they are few, or would be computed more than once."""
        if not (users := self._users[value]):
            return
        if is_single(value):
            self._lengths[value] = self._builder.evaluated(only_element(array, value))
            array = LazyArray.uniform(self._lengths[value])
        elif array.reads and self._padding.needed(value) and any(n and type(n.op) is ops.Broadcast for n in users):
            array = self._copy(array, value)  # so that an update by an outer product can be made in place
        elif array.depth and not self._padding.only_masks(value):
            array = self._copy(array, value) if self._is_repeated(value) or array.depth > _DEEPEST else array
        self.arrays[value] = array

    def _is_repeated(self, value: Value) -> bool:
        """Return whether an element may be read more than once. What only masks it is never stored in its place."""
        users = self._users[value]
        results = [node.outputs[0] for node in users if node and self._padding.only_masks(node.outputs[0])]
        is_repeated = users.total() > 1 or any(node and isinstance(node.op, _REPEATING) for node in users)
        return is_repeated or any(map(self._is_repeated, results))

    def _stops(self, box: Lengths, shape: Shape | dict[int, int]) -> dict[int, Stop]:
        """Return the stops for a box, leaving out any length that has yet to be computed."""
        known = {axis: length for axis, length in box.items() if length in self._lengths}
        return {
            axis: Stop(n, self._builder.evaluated(clamped(self._lengths[n], self.ranges.of(n), 0, shape[axis])))
            for axis, n in known.items()
        }

    def _copy(self, array: LazyArray, value: Value) -> LazyArray:
        """Return a copy in scratch memory of as much of a value as is needed."""
        stops = self._stops(self._padding.needed(value), value.shape)
        return self._partial(self._builder.stored(array, value.type, stops), value, stops)

    def _partial(self, array: LazyArray, value: Value, stops: dict[int, Stop]) -> LazyArray:
        """Return scratch memory that has been filled up to the stops.

        A formula may read beyond them and discard the result. An integer from there is kept within its range, which is
        relied on if it is an index.
        """
        if (
            not stops
            or value.dtype.kind not in "iu"
            or same_shape(self.ranges.of(value), Ranges().of(Value(value.type)))
        ):
            return array
        least = cast(number(self.ranges.of(value).low), value.dtype)

        def element(index: Coordinates) -> Expression:
            found = array.element(index)
            for axis, stop in stops.items():
                if not self._builder.is_below(index[axis], stop.length):
                    found = select(Apply("less", BOOL, (number(index[axis]), stop.iterations)), found, least)
            return found

        return LazyArray(element, array.reads)

    def operands(self, node: Node) -> list[LazyArray]:
        """Return the operands of the node that is lowered next, and forget those that no later one needs."""
        operands = [self.arrays[value] for value in node.inputs]
        for value in node.inputs:
            if self._users[value].pop(node, None) and not self._users[value]:
                del self.arrays[value]
        return operands

    def claim(self, result: Value, operands: list[LazyArray], position: int, beside: Iterable[int] = ()) -> bool:
        """Return whether a result may overwrite an operand. If so, whatever else needs that memory has been moved away.

        The operands at the positions `beside` count as needed too, and are replaced in the list.
        """
        if not (array := operands[position]).is_writable:
            return False
        later = [v for v, x in self.arrays.items() if x.reads & array.reads and not self._is_only_refilled(v, array)]
        now = [other for other in beside if other != position and operands[other].reads & array.reads]
        needed = dict.fromkeys([*later, *[result.operands[other] for other in now]])
        whole = [v for v in needed if not self._padding.needed(v)]
        if whole and result not in self._staying and value_of(sum(v.type.size for v in whole) - result.type.size) >= 0:
            return False
        sources = {result.operands[other]: operands[other] for other in now} | {v: self.arrays[v] for v in later}
        copies = {value: self._copy(source, value) for value, source in sources.items()}
        self.arrays |= {value: copies[value] for value in later}
        for other in now:
            operands[other] = copies[result.operands[other]]
        return True

    def _is_only_refilled(self, whole: Value, part: LazyArray) -> bool:
        """Return whether all that remains to be done with an array is to replace the very part that is picked from it.

        That is how a write to `a[i][j]` arrives, and the part can then be changed where it lies.
        """
        if self._users[whole].total() != 1 or (user := next(iter(self._users[whole]))) is None:
            return False
        replaces = isinstance(user.op, ops.Update) or (isinstance(user.op, ops.Scatter) and not user.op.accumulate)
        is_base = replaces and user.inputs[0] is whole
        return is_base and any(v is whole and same_shape(name, _part_named(user)) for v, name in part.part_of)

    def lower(self, node: Node, operands: list[LazyArray]) -> LazyArray:
        """Return the result of a node with no regions."""
        op, result = node.op, node.outputs[0]
        if isinstance(op, ops.Const):
            if op not in self._constants:
                data = np.ascontiguousarray(op.array).reshape(-1)
                self._constants[op] = Buffer(result.type, Role.CONSTANT, dense_strides(result.shape), data)
            return LazyArray.of(self._constants[op], is_writable=False)
        if isinstance(op, ops.Gather) and 0 in node.inputs[0].shape:
            return LazyArray.uniform(literal(0, result.dtype))
        if isinstance(op, ops.Prefix):
            return lower_prefix(self._builder, node, operands[0].element(()))
        if isinstance(op, ops.Run):
            return lower_run(self._builder, node, [operand.element(()) for operand in operands], self.ranges)
        if only_shows(node):
            return self._view(node, operands)
        if isinstance(op, ops.Update | ops.Scatter):
            return self._updated(node, operands)
        if isinstance(op, ops.Pad | ops.Concat | ops.Reduce | ops.Contract | ops.Cumulative):
            return self._computed(node, operands)
        reads = frozenset().union(*[operand.reads for operand in operands])
        depth = 1 + max(operand.depth for operand in operands) if operands else 0
        if self._padding.only_masks(result):
            depth = operands[1].depth
        elif isinstance(op, ops.Gather) and any(map(is_run, node.inputs[1:])) and reads == operands[0].reads:
            depth = operands[0].depth  # a slice is no more worth a copy for having a computed start
        return LazyArray(self._formula(node, operands), reads, depth)

    def _formula(self, node: Node, operands: Sequence[LazyArray]) -> ElementAt:
        op, (shape, dtype) = node.op, node.outputs[0].type
        match op:
            case ops.Full():
                return lambda _: Literal(op.bits, dtype)
            case ops.SizeValue():
                return lambda _: cast(number(op.size), dtype)
            case ops.Iota():
                return lambda index: cast(number(ravel(index, shape)), dtype)
            case ops.Cast():
                return lambda index: cast(operands[0].element(index), dtype)
            case ops.Map():
                return lambda index: applied(op.name, dtype, [operand.element(index) for operand in operands])
        assert isinstance(op, ops.Gather)
        picked, rank = self._picker(node.inputs[0], node.inputs[1:], operands[1:]), len(node.inputs[1].shape)
        return lambda index: operands[0].element((*picked(index[:rank]), *index[rank:]))

    def _picker(
        self, base: Value, indices: Sequence[Value], arrays: Sequence[LazyArray]
    ) -> Callable[[Coordinates], Coordinates]:
        """Return the map from a place in the indices to the leading coordinates that they name, clamped as needed."""
        bounds = [self.ranges.of(value) for value in indices]
        clamps = [(not each.is_natural, not assume_at_most(each.high, n - 1)) for each, n in zip(bounds, base.shape)]

        def picked(index: Coordinates) -> Coordinates:
            return tuple(_coordinate(x.element(index), n, *ends) for x, n, ends in zip(arrays, base.shape, clamps))

        return picked

    def _picked_part(
        self, base: Value, array: LazyArray, indices: Sequence[Value], at: Sequence[LazyArray]
    ) -> ElementAt:
        """Return the elements of `base[indices]`, for indices of one element each."""
        rank = len(indices[0].shape)
        leading = self._picker(base, indices, at)((ZERO,) * rank)
        return lambda index: array.element((*leading, *index[rank:]))

    def _view(self, node: Node, operands: Sequence[LazyArray]) -> LazyArray:
        op, base, array = node.op, node.inputs[0], operands[0]
        if isinstance(op, ops.Slice | ops.Gather):
            array = replace(array, part_of=(*array.part_of, (base, _part_named(node))))
        if isinstance(op, ops.Movement):
            is_writable = array.is_writable and not isinstance(op, _REPEATING)
            return replace(
                array, element=lambda i: array.element(op.source_index(i, base.shape)), is_writable=is_writable
            )
        return replace(array, element=self._picked_part(base, array, node.inputs[1:], operands[1:]))

    def _updated(self, node: Node, operands: list[LazyArray]) -> LazyArray:
        op, (base, part, *indices) = node.op, node.inputs
        if 0 in base.shape:
            return operands[0]
        is_one_part = not indices or is_single(indices[0])
        combine = op.combine if isinstance(op, ops.Scatter) and op.accumulate else None

        def part_in(array: LazyArray) -> LazyArray:
            if isinstance(op, ops.Update):
                return replace(array, element=lambda index: array.element(op.section.place(index)))
            return replace(array, element=self._picked_part(base, array, indices, operands[2:]))

        if is_one_part and not combine and operands[0].reads & operands[1].reads:
            index = some_element(part.shape)
            if is_same_place(part_in(operands[0]).element(index), operands[1].element(index)):
                return operands[0]
        is_slice = isinstance(op, ops.Scatter) and op.distinct and not is_one_part and not combine
        if not self.claim(node.outputs[0], operands, 0, () if is_one_part else range(2 * is_slice, len(operands))):
            needed = self._stops(self._padding.needed(node.outputs[0]), base.shape)
            operands[0] = self._builder.stored(operands[0], base.type, needed)
        array, given = operands[:2]
        stops = self._stops(self._padding.stored(node), part.shape) if indices else {}
        if is_one_part:
            target = part_in(array)
            total = LazyArray(
                lambda i: combined(combine or "", target.element(i), given.element(i)), target.reads | given.reads
            )
            self._builder.store(target, total if combine else given, part.type, stops)
            return array
        rank, picked = len(indices[0].shape), self._picker(base, indices, operands[2:])
        target = replace(array, element=lambda index: array.element((*picked(index[:rank]), *index[rank:])))
        if is_slice:
            self._builder.store(target, given, part.type, stops)
            return array
        with self._builder.loops(part.shape, stops) as index:
            place, term = target.element(index), given.element(index)
            self._builder.assign(place, combined(combine, place, term) if combine else term)
        return array

    def _computed(self, node: Node, operands: Sequence[LazyArray]) -> LazyArray:
        """Return the result of an operation that has no formula for one element."""
        op, builder, (shape, dtype) = node.op, self._builder, node.outputs[0].type
        if isinstance(op, ops.Reduce | ops.Contract) and is_single(node.outputs[0]):
            return LazyArray.uniform(self._total(node, operands, (ZERO,) * len(shape)))
        array = builder.scratch(node.outputs[0].type)
        stops = self._stops(self._padding.needed(node.outputs[0]), shape)
        if isinstance(op, ops.Pad):
            builder.store(array, LazyArray.uniform(literal(op.fill, dtype)), node.outputs[0].type)
        if isinstance(op, ops.Pad | ops.Concat):
            for section, part in zip([op.section] if isinstance(op, ops.Pad) else op.sections(shape), operands):
                with builder.loops(section.counts) as index:
                    builder.assign(array.element(section.place(index)), part.element(index))
            return array
        if isinstance(op, ops.Cumulative):
            across = {axis: stop for axis, stop in stops.items() if axis != op.axis}
            with builder.loops((*shape[: op.axis], 1, *shape[op.axis + 1 :]), across) as row:
                total = builder.copy(literal(ops.neutral(op.combine, dtype), dtype))
                with builder.loops([shape[op.axis]], {0: stops[op.axis]} if op.axis in stops else {}) as (step,):
                    index = (*row[: op.axis], step, *row[op.axis + 1 :])
                    builder.assign(total, combined(op.combine, total, operands[0].element(index)))
                    builder.assign(array.element(index), total)
        else:
            with builder.loops(shape, stops) as index:
                builder.assign(array.element(index), self._total(node, operands, index))
        return self._partial(array, node.outputs[0], stops)

    def _total(self, node: Node, operands: Sequence[LazyArray], index: Coordinates) -> Expression:
        """Write the loops for one element of a reduction or a product, and return it."""
        op, shapes = node.op, [value.shape for value in node.inputs]
        (labels, kept), combine = labels_of(node), op.combine if isinstance(op, ops.Reduce) else "add"
        summed = {label: n for own, shape in zip(labels, shapes) for label, n in zip(own, shape) if label not in kept}

        def term(inner: Coordinates) -> Expression:
            places = dict(zip([*kept, *summed], (*index, *inner)))
            factors = [x.element(tuple(places[label] for label in own)) for x, own in zip(operands, labels)]
            return combined("multiply", *map(widened, factors)) if len(factors) > 1 else factors[0]

        stops = {
            [*summed].index(label): stop for label, stop in self._stops(self._padding.summed(node), summed).items()
        }
        return reduced(self._builder, combine, term, tuple(summed.values()), node.outputs[0].dtype, stops)


def _coordinate(value: Expression, extent: int, clamps_low: bool, clamps_high: bool) -> Index:
    """Return an int64 as a coordinate on an axis. It is known to be in range at the ends that are not clamped."""
    index = as_index(value)
    if index is not None and assume_at_most(0, index.low) and assume_at_most(index.high, extent - 1):
        return index
    value = combined("maximum", value, number(0)) if clamps_low else value
    return Index.of(Lookup(combined("minimum", value, number(extent - 1)) if clamps_high else value, extent))
