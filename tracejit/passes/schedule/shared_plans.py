"""Plans each kind of segment once, and launches it wherever it recurs.

A constant that differs between the segments of one form becomes an operand. So do extents and strides.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, islice

import numpy as np

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Builder, Node, Shape, Value, building
from tracejit.ir.index import Lookup, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Buffer, Kernel, Role
from tracejit.ir.plan import Boundary, Launch, LibraryCall, Loop, Plan, Refusal, View
from tracejit.passes.schedule import views
from tracejit.passes.schedule.constant_pool import Numbers
from tracejit.passes.schedule.segments import Cut, Segment
from tracejit.passes.schedule.sites import takes_any_strides
from tracejit.passes.schedule.symbolic_sizes import SymbolicSizes

SegmentPlanner = Callable[[Boundary, SymbolicSizes], Plan]

_MOST_SHAPES = 2  # that are compiled one by one
_MOST_LAYOUTS = 6
_MOST_WASTE = 16
_WORTH_PACKING = 1 << 12  # elements
_WORTH_SHARING = 1 << 17  # additions, among threads


def expand(cut: Cut, planner: SegmentPlanner) -> Plan:
    families: dict[Hashable, list[Segment]] = defaultdict(list)
    for step in cut.steps:
        if type(step) is Segment:
            families[step.form].append(step)
    templates: dict[int, _SharedPlan] = {}
    setup: list[Launch] = []
    refusals: list[Refusal] = []
    for family in families.values():
        for members in _sharing_code(family):
            template = _SharedPlan(members, planner, cut.numbers)
            templates |= dict.fromkeys(map(id, members), template)
            setup += template.plan.setup
            refusals += template.plan.refusals
    launches: list[Launch | LibraryCall | Loop] = []
    for step in cut.steps:
        launches += templates[id(step)].launches(step) if isinstance(step, Segment) else [step]
    cut.numbers.publish()
    return Plan(tuple(cut.inputs), tuple(cut.outputs), tuple(setup), tuple(launches), tuple(refusals))


def _sharing_code(family: list[Segment]) -> list[list[Segment]]:
    """Group segments of one form by the plan that they will share.

    Planning segments apart is worth it for a few layouts or shapes, and to pack each one's constant weights.
    """
    nodes = family[0].nodes
    layouts = _grouped(family, _strides)
    if len(layouts) > _MOST_LAYOUTS and all(takes_any_strides(node) for node in nodes):
        layouts = [family]
    groups = []
    while layouts:
        members = layouts.pop()
        shapes = _grouped(members, lambda segment: segment.shapes)
        if len(shapes) <= _MOST_SHAPES:
            multiplies = any(isinstance(node.op, ops.Bilinear) for node in nodes)
            groups += [part for same in shapes for part in (_grouped(same, _weights) if multiplies else [same])]
        elif _are_alike([same[0].shapes for same in shapes]):
            groups.append(members)
        else:
            middle = sorted(same[0].shapes for same in shapes)[len(shapes) // 2]
            layouts += _grouped(members, lambda segment, middle=middle: segment.shapes < middle)  # type: ignore[misc]
    return groups


def _grouped(segments: list[Segment], key: Callable[[Segment], Hashable]) -> list[list[Segment]]:
    groups = defaultdict(list)
    for segment in segments:
        groups[key(segment)].append(segment)
    return list(groups.values())


def _are_alike(shapes: list[tuple[Shape, ...]]) -> bool:
    """Return whether segments of these shapes can share one plan.

    Temporaries get the largest extent of every axis, which a tall array and a wide one would make enormous.
    """
    return all(
        math.prod(map(max, zip(*alternatives))) <= _MOST_WASTE * max(map(math.prod, alternatives))
        for alternatives in zip(*shapes)
    )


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
    def __init__(self, members: list[Segment], planner: SegmentPlanner, numbers: Numbers) -> None:
        first, self._numbers = members[0], numbers
        self._sources = _sources(first)
        columns = list(zip(*set(map(_numbers, members))))
        extents = sum(map(len, first.shapes))
        grows = any(min(column) != max(column) for column in columns[:extents])
        symbolic_sizes = SymbolicSizes(_loop_extents(first, planner) if grows else frozenset())
        # Numbers that are equal in every member are one unknown.
        chosen: dict[tuple, int] = {}
        self._varying: list[int] = []  # places among `_numbers`
        for place, column in sorted(enumerate(columns), key=lambda entry: abs(max(entry[1]))):
            if (key := (place < extents, column)) not in chosen:
                chosen[key] = most = max(column)
                if most != min(column):
                    chosen[key] = (
                        symbolic_sizes.extent(most) if place < extents else symbolic_sizes.stride(1 if most > 0 else -1)
                    )
                    self._varying.append(place)
        planned = iter([chosen[place < extents, column] for place, column in enumerate(columns)])
        shapes, strides = (
            [(*islice(planned, len(old)),) for old in given] for given in (first.shapes, _strides(first))
        )
        # An operand is built in if it is always the same constant.
        self._passed = [
            number
            for number, view in enumerate(first.operands)
            if view.buffer.role is not Role.CONSTANT
            or views.unbroadcast(View(view.buffer, view.offset, shapes[number], strides[number]))
            != views.unbroadcast(view)
            or any(segment.operands[number][:2] != view[:2] for segment in members)
        ]
        self.plan = plan = planner(_boundary(first, shapes, strides, self._passed, symbolic_sizes), symbolic_sizes)

        used = dict.fromkeys(buffer for launch in plan.launches for buffer, _ in launch.arguments)
        self._temporaries = [buffer for buffer in used if buffer.role is Role.TEMPORARY]
        constants = [buffer for buffer in used if buffer.role is Role.CONSTANT]
        self._constants = [(buffer, 0) for buffer in constants]
        order = [*plan.inputs, *plan.outputs, *self._temporaries, *constants, symbolic_sizes.buffer]
        slots = {buffer: slot for slot, buffer in enumerate(order)}
        self._rows = [
            (
                launch,
                [(slots[buffer], offset) for buffer, offset in launch.arguments],
                *_work(launch.kernel, symbolic_sizes),
            )
            for launch in plan.launches
            if isinstance(launch, Launch)
        ]

    def launches(self, segment: Segment) -> list[Launch]:
        places: list[tuple] = [segment.operands[number] for number in self._passed]
        places += segment.results[: len(self.plan.outputs)]
        places += [(Buffer(buffer.type, strides=buffer.strides), 0) for buffer in self._temporaries]
        places += self._constants
        known: list[int] = []
        if self._varying:
            numbers = _numbers(segment)
            known = [abs(numbers[place]) for place in self._varying]
            places.append(self._numbers.place(np.array(known, INT64).tobytes(), INT64))
        renamed = None if (sources := _sources(segment)) == self._sources else dict(zip(self._sources, sources))
        return [
            Launch(
                launch.kernel,
                launch.parameters,
                tuple([(places[slot][0], places[slot][1] + offset) for slot, offset in arguments]),
                bool(factors) and work * math.prod([known[factor] for factor in factors]) < _WORTH_SHARING,
                renamed,
            )
            for launch, arguments, work, factors in self._rows
        ]


def _work(kernel: Kernel, symbolic_sizes: SymbolicSizes) -> tuple[float, list[int]]:
    """Return a number, and the symbolic sizes by which to multiply it to get a launch's cost."""
    lengths = [atom for limit in kernel.dynamic_bounds.values() for atom in limit.terms if isinstance(atom, Lookup)]
    bounds = [length.extent - 1 for length in lengths]
    work = volume(kernel.axes + kernel.inner) * point_cost(kernel) / math.prod(bounds)
    return work, [symbolic_sizes.bounds[bound] for bound in bounds]


def _loop_extents(segment: Segment, planner: SegmentPlanner) -> frozenset[int]:
    """Return the extents of a segment's shapes, and those that lowering derives from them."""
    found = {*chain(*segment.shapes, *[node.outputs[0].shape for node in segment.nodes])}
    found |= {count for node in segment.nodes if isinstance(node.op, ops.Fold) for count in node.op.overlaps}
    if any(isinstance(node.op, ops.Bilinear) or not takes_any_strides(node) for node in segment.nodes):
        trial, everything = SymbolicSizes(), list(range(len(segment.operands)))
        changing = [number for number in everything if segment.operands[number].buffer.role is not Role.CONSTANT]
        for passed in (everything, changing):  # constants get packing kernels
            planner(_boundary(segment, segment.shapes, _strides(segment), passed, trial), trial)
        found |= trial.extents_met
    return frozenset(found)


def _boundary(
    segment: Segment,
    shapes: Sequence[Shape],
    strides: Sequence[Shape],
    passed: list[int],
    symbolic_sizes: SymbolicSizes,
) -> Boundary:
    types = [ArrayType(shape, view.buffer.type.dtype) for shape, view in zip(shapes, segment.operands)]
    inputs = {number: Value(types[number]) for number in passed}
    own_shapes = iter(shapes[len(types) :])
    with building(Builder(segment.nodes[0].source if segment.nodes else segment.source)) as builder:
        values = [inputs.get(n) or _built_in(view, types[n].shape) for n, view in enumerate(segment.operands)]
        copies = dict(zip(segment.inputs, values))
        for node in segment.nodes:
            builder.source, operands = node.source, [copies[value] for value in node.inputs]
            copies[node.outputs[0]] = _resized(node, operands, own_shapes.__next__, symbolic_sizes)
        outputs = [copies[value] for value in segment.outputs] if segment.nodes else [ops.Reshape(shapes[0])(*values)]
        written = tuple(map(passed.index, segment.overwritten))
        for place, number in enumerate(segment.overwritten, len(outputs) - len(written)):
            outputs[place] = ops.reshape(outputs[place], types[number].shape)
        if len(written) == 1 and not isinstance(outputs[-1].op, ops.Scatter | ops.Store):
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


def _resized(
    node: Node, operands: list[Value], next_shape: Callable[[], Shape], symbolic_sizes: SymbolicSizes
) -> Value:
    op = node.op
    if isinstance(op, ops.Broadcast | ops.Reshape):
        return type(op)(next_shape())(*operands)
    if isinstance(op, ops.Iota):
        return ops.Iota(op.type.with_shape(next_shape()))()
    if isinstance(op, ops.Contract) and symbolic_sizes.affects(operands[0].shape + operands[1].shape):
        return _plain_sum(op, *operands)
    return op(*operands)


def _plain_sum(op: ops.Contract, left: Value, right: Value) -> Value:
    """Return a product as a multiplication and a sum.

    A product's tiles cannot stop early, but a reduction's loops can.
    """
    extents = op.extents(left.shape, right.shape)
    labels = [*op.result, *[label for label in op.left if label not in op.result]]

    def spread(x: Value, own: Shape) -> Value:
        x = ops.Transpose(tuple(own.index(label) for label in labels if label in own))(ops.widen(x))
        x = ops.reshape(x, [extents[label] if label in own else 1 for label in labels])
        return ops.broadcast(x, tuple(extents[label] for label in labels))

    total = ops.Reduce("add", tuple(range(len(op.result), len(labels))))(
        spread(left, op.left) * spread(right, op.right)
    )
    return ops.cast(total, left.dtype)
