"""Plans each kind of segment once, and launches it wherever it recurs.

A constant that differs between the segments of one form becomes an operand. Extents and strides that differ become
symbols, which each launch gives a value.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, count, islice

import numpy as np

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType, Builder, Node, Shape, Value, building, has_sizes
from tracejit.ir.plan import Boundary, Launch, Plan, PlanStep, Refusal, View
from tracejit.ir.sizes import Size, holds, parse, same, symbol, value_of
from tracejit.ir.updates import STORING
from tracejit.passes.schedule import views
from tracejit.passes.schedule.regions import Planner
from tracejit.passes.schedule.segments import Cut, Segment
from tracejit.passes.schedule.sites import takes_any_strides

_MOST_SHAPES = 2  # that are compiled one by one
_MOST_LAYOUTS = 6
_WORTH_PACKING = 1 << 12  # elements


def expand(cut: Cut, planner: Planner) -> Plan:
    families: dict[Hashable, list[Segment]] = defaultdict(list)
    for step in cut.steps:
        if type(step) is Segment:
            families[step.form].append(step)
    plans: dict[int, _SharedPlan] = {}
    setup: list[Launch] = []
    refusals: list[Refusal] = []
    for family in families.values():
        for members in _sharing_code(family):
            while members:
                shared = _SharedPlan(members, planner)
                plans |= {id(segment): shared for segment in members if shared.serves(segment)}
                members = [segment for segment in members if id(segment) not in plans]
                setup += shared.plan.setup
                refusals += shared.plan.refusals
    launches: list[PlanStep] = []
    for step in cut.steps:
        launches += plans[id(step)].launches(step) if isinstance(step, Segment) else [step]
    return Plan(tuple(cut.inputs), tuple(cut.outputs), tuple(setup), tuple(launches), tuple(refusals))


def _sharing_code(family: list[Segment]) -> Iterator[list[Segment]]:
    """Group segments of one form by the plan that they may share.

    Planning segments apart is worth it for a few layouts or shapes, and to pack each one's constant weights.
    """
    nodes = family[0].nodes
    layouts = _grouped(family, _strides)
    if len(layouts) > _MOST_LAYOUTS and all(takes_any_strides(node) for node in nodes):
        layouts = [family]
    multiplies = any(isinstance(node.op, ops.Bilinear) for node in nodes)
    for members in layouts:
        if len(shapes := _grouped(members, lambda segment: segment.shapes)) > _MOST_SHAPES:
            yield from _grouped(members, _short_axes)
            continue
        for alike in shapes:
            yield from _grouped(alike, _weights) if multiplies else [alike]


def _short_axes(segment: Segment) -> Hashable:
    """Return which extents are 0 or 1, since no symbol stands for those."""
    return tuple([extent if extent < 2 else None for extent in chain(*segment.shapes)])


def _grouped(segments: list[Segment], key: Callable[[Segment], Hashable]) -> list[list[Segment]]:
    groups = defaultdict(list)
    for segment in segments:
        groups[key(segment)].append(segment)
    return list(groups.values())


def _weights(segment: Segment) -> Hashable:
    constants = [view for view in segment.operands if view.buffer.role is Role.CONSTANT]
    return tuple([view for view in constants if _WORTH_PACKING <= view.buffer.type.size == math.prod(view.shape)])


def _sources(segment: Segment) -> list[Source]:
    return [node.source for node in segment.nodes] or [segment.source]


def _strides(segment: Segment) -> tuple[Shape, ...]:
    return tuple([view.strides for view in segment.operands + segment.results])


def _numbers(segment: Segment) -> tuple[int, ...]:
    """Return a segment's extents, and then its strides."""
    return tuple(chain(*segment.shapes, *_strides(segment)))


class _SharedPlan:
    """The plan of the largest of some segments, with a symbol for each extent and stride in which they differ."""

    def __init__(self, members: list[Segment], planner: Planner) -> None:
        first, values = members[0], present_values()
        self._sources = _sources(first)
        rows = [*dict.fromkeys(map(_numbers, members))]
        largest = max(rows, key=lambda row: math.prod([abs(value_of(number)) + 1 for number in row]))
        fresh = (size for size in map(symbol, count()) if size.text not in values)
        symbols: dict[tuple[int, ...], Size] = {}  # numbers that are equal in every member are one symbol
        self._places: dict[str, int] = {}  # of each symbol's value among `_numbers`
        planned: list[int] = []
        for place, column in enumerate(zip(*rows)):
            if all(same(number, column[0]) for number in column):
                planned.append(column[0])
                continue
            if (magnitudes := tuple(map(abs, column))) not in symbols:
                symbols[magnitudes] = size = next(fresh)
                self._places[size.text], values[size.text] = place, abs(value_of(largest[place]))
            planned.append(symbols[magnitudes] if column[0] > 0 else -symbols[magnitudes])
        numbers = iter(planned)
        shapes, strides = ([(*islice(numbers, len(old)),) for old in each] for each in (first.shapes, _strides(first)))

        with assuming(values) as assumptions:
            # An operand is built in if it is always the same constant.
            self._passed = [
                number
                for number, view in enumerate(first.operands)
                if view.buffer.role is not Role.CONSTANT
                or has_sizes(views.unbroadcast(View(view.buffer, view.offset, shapes[number], strides[number]))[1:])
                or any(segment.operands[number][:2] != view[:2] for segment in members)
            ]
            self.plan = plan = planner(_boundary(first, shapes, strides, self._passed))
        self._guards = assumptions.hard_guards
        planned_for = {name: abs(largest[place]) for name, place in self._places.items()}
        is_suited = holds(assumptions.guards, planned_for)  # which hands on those on the program's own symbols
        assert is_suited

        self._launches = launches = [launch for launch in plan.launches if isinstance(launch, Launch)]
        used = dict.fromkeys(buffer for launch in launches for buffer, _ in launch.arguments)
        self._temporaries = [buffer for buffer in used if buffer.role is Role.TEMPORARY]
        self._constants = [buffer for buffer in used if buffer.role is Role.CONSTANT]
        slots = {b: slot for slot, b in enumerate([*plan.inputs, *plan.outputs, *self._temporaries, *self._constants])}
        self._slots = [[slots[buffer] for buffer, _ in launch.arguments] for launch in launches]
        # What a segment's launches need: the layouts of their temporaries, and their offsets.
        self._layout = (
            [(buffer.type.shape, buffer.strides) for buffer in self._temporaries],
            [[offset for _, offset in launch.arguments] for launch in launches],
        )
        self._formula = repr(self._layout)

    def _sizes(self, segment: Segment) -> dict[str, int]:
        numbers = _numbers(segment) if self._places else ()
        return {name: abs(numbers[place]) for name, place in self._places.items()}

    def serves(self, segment: Segment) -> bool:
        return not (self._places and self._guards) or holds(self._guards, self._sizes(segment))

    def launches(self, segment: Segment) -> list[Launch]:
        sizes = self._sizes(segment)
        layouts, offsets = parse(self._formula, sizes) if sizes else self._layout
        places: list[tuple] = [segment.operands[number] for number in self._passed]
        places += segment.results[: len(self.plan.outputs)]
        for buffer, (shape, strides) in zip(self._temporaries, layouts):
            places.append((Buffer(buffer.type.with_shape(shape), strides=strides), 0))
        places += [(buffer, 0) for buffer in self._constants]
        renamed = None if (sources := _sources(segment)) == self._sources else dict(zip(self._sources, sources))
        return [
            Launch(
                launch.kernel,
                launch.parameters,
                tuple([(places[slot][0], places[slot][1] + offset) for slot, offset in zip(slots, own_offsets)]),
                renamed,
                sizes=tuple([(name, sizes.get(name, size)) for name, size in launch.sizes]),
            )
            for launch, slots, own_offsets in zip(self._launches, self._slots, offsets)
        ]


def _boundary(segment: Segment, shapes: Sequence[Shape], strides: Sequence[Shape], passed: list[int]) -> Boundary:
    types = [ArrayType(shape, view.buffer.type.dtype) for shape, view in zip(shapes, segment.operands)]
    inputs = {number: Value(types[number]) for number in passed}
    own_shapes = iter(shapes[len(types) :])
    with building(Builder(segment.nodes[0].source if segment.nodes else segment.source)) as builder:
        values = [inputs.get(n) or _built_in(view, types[n].shape) for n, view in enumerate(segment.operands)]
        copies = dict(zip(segment.inputs, values))
        for node in segment.nodes:
            builder.source, operands = node.source, [copies[value] for value in node.inputs]
            copies[node.outputs[0]] = _resized(node, operands, own_shapes.__next__)
        outputs = [copies[value] for value in segment.outputs] if segment.nodes else [ops.Reshape(shapes[0])(*values)]
        written = tuple(map(passed.index, segment.overwritten))
        for place, number in enumerate(segment.overwritten, len(outputs) - len(written)):
            outputs[place] = ops.reshape(outputs[place], types[number].shape)
        if len(written) == 1 and not isinstance(outputs[-1].op, STORING):
            # An update needs no temporary.
            whole = ops.Section.box([0] * len(outputs[-1].shape), outputs[-1].shape)
            outputs[-1] = ops.Update(whole)(inputs[segment.overwritten[0]], outputs[-1])
        graph = builder.finish(list(inputs.values()), outputs)
    result_strides = tuple(strides[len(types) :][: len(outputs) - len(written)])
    return Boundary(graph, tuple(strides[number] for number in passed), result_strides, written)


def _built_in(view: View, shape: Shape) -> Value:
    data, distinct = view.buffer.data, views.unbroadcast(view)
    assert data is not None
    strides = [stride * data.itemsize for stride in view.strides]
    array = np.ndarray(distinct.shape, data.dtype, data, view.offset * data.itemsize, strides)
    if array.size == 1:
        return ops.Full(array.tobytes(), ArrayType(shape, data.dtype))()
    return ops.broadcast(ops.Const(array)(), shape)


def _resized(node: Node, operands: list[Value], next_shape: Callable[[], Shape]) -> Value:
    op = node.op
    if isinstance(op, ops.Broadcast | ops.Reshape):
        return type(op)(next_shape())(*operands)
    if isinstance(op, ops.Iota):
        return ops.Iota(op.type.with_shape(next_shape()))()
    return op(*operands)
