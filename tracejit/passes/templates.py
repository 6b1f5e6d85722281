"""Plans each kind of stretch once, and launches it wherever it recurs.

A constant that differs between the stretches of one form becomes an operand. So does an extent: the kernels are
planned for a bound on it, and their loops stop at a number that they read.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Builder, Node, Shape, Value, building
from tracejit.ir.index import Index, Lookup, round_up, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Buffer, Kernel, Load, Role
from tracejit.ir.plan import Boundary, Launch, LibraryCall, Plan, Refusal, View
from tracejit.passes import views
from tracejit.passes.stretches import Cut, Numbers, Stretch

# plan(boundary, adjust), which passes each kernel through `adjust` before its loops are merged or split.
Planner = Callable[[Boundary, Callable[[Kernel], Kernel]], Plan]

_MOST_SHAPES = 2  # that are compiled one by one
_SHORTEST_BOUND = 16  # lowering unrolls short loops, which then could not stop
_WORTH_PACKING = 1 << 12  # elements
_WORTH_SHARING = 1 << 17  # additions, among threads


def expand(cut: Cut, planner: Planner) -> Plan:
    families: dict[Hashable, list[Stretch]] = defaultdict(list)
    for step in cut.steps:
        if type(step) is Stretch:
            families[step.form].append(step)
    templates: dict[int, _Template] = {}
    setup: list[Launch] = []
    refusals: list[Refusal] = []
    for family in families.values():
        for members in _sharing_code(family):
            template = _Template(members, planner, cut.numbers)
            templates |= dict.fromkeys(map(id, members), template)
            setup += template.plan.setup
            refusals += template.plan.refusals
    launches: list[Launch | LibraryCall] = []
    for step in cut.steps:
        launches += templates[id(step)].launches(step) if isinstance(step, Stretch) else [step]
    cut.numbers.publish()
    return Plan(tuple(cut.inputs), tuple(cut.outputs), tuple(setup), tuple(launches), tuple(refusals))


def _limited(kernel: Kernel, limits: Mapping[int, Index]) -> Kernel:
    """No two bounds are equal, nor a bound and a fixed extent, so a loop's extent tells which limit it has."""
    found = {variable: limits[variable.extent] for variable in kernel.axes + kernel.inner if variable.extent in limits}
    return replace(kernel, limits={**kernel.limits, **found}) if found else kernel


def _sharing_code(family: list[Stretch]) -> list[list[Stretch]]:
    """Planning stretches apart is worth it for a few shapes, and to pack each one's constant weights."""
    few = len({stretch.shapes for stretch in family}) <= _MOST_SHAPES
    multiplies = few and any(isinstance(node.op, ops.Bilinear) for node in family[0].nodes)
    groups = defaultdict(list)
    for stretch in family:
        weights = [view for view in stretch.operands if _is_weight(view)] if multiplies else []
        groups[few and stretch.shapes, *weights].append(stretch)
    return list(groups.values())


def _is_weight(view: View) -> bool:
    return view.buffer.role is Role.CONSTANT and _WORTH_PACKING <= view.buffer.type.size == math.prod(view.shape)


def _extents(stretch: Stretch) -> list[int]:
    return [extent for shape in stretch.shapes for extent in shape]


class _Template:
    def __init__(self, members: list[Stretch], planner: Planner, numbers: Numbers) -> None:
        first, self._numbers = members[0], numbers
        shapes, places = _bounded_shapes(members, planner)
        self._varying = list(places.values())
        lengths = Buffer(ArrayType((len(places),), INT64), Role.INPUT, (1,))
        limits = {b: Index.of(Lookup(Load(lengths, (Index(n),)), b + 1)) for n, b in enumerate(places)}
        # An operand is built in if it is always the same constant.
        self._passed = [
            number
            for number, view in enumerate(first.operands)
            if view.buffer.role is not Role.CONSTANT
            or views.unbroadcast(view._replace(shape=shapes[number])).shape != views.unbroadcast(view).shape
            or any(stretch.operands[number][:2] != view[:2] for stretch in members)
        ]
        self.plan = plan = planner(
            _boundary(first, shapes, self._passed, set(places)), partial(_limited, limits=limits)
        )

        used = dict.fromkeys(buffer for launch in plan.launches for buffer, _ in launch.arguments)
        self._temporaries = [buffer for buffer in used if buffer.role is Role.TEMPORARY]
        self._constants = [(buffer, 0) for buffer in used if buffer.role is Role.CONSTANT]
        order = [*plan.inputs, *plan.outputs, *self._temporaries, *[buffer for buffer, _ in self._constants], lengths]
        slots = {buffer: slot for slot, buffer in enumerate(order)}
        self._rows = [
            (launch, [(slots[buffer], offset) for buffer, offset in launch.arguments], *_work(launch, lengths, places))
            for launch in plan.launches
            if isinstance(launch, Launch)
        ]

    def launches(self, stretch: Stretch) -> list[Launch]:
        results = stretch.results[: len(self.plan.outputs)]
        places: list[tuple] = [stretch.operands[number] for number in self._passed]
        places += results
        places += [(Buffer(buffer.type, strides=buffer.strides), 0) for buffer in self._temporaries]
        places += self._constants
        lengths: list[int] = []
        if self._varying:
            extents = _extents(stretch)
            lengths = [extents[place] for place in self._varying]
            places.append(self._numbers.place(np.array(lengths, INT64).tobytes(), INT64))
        return [
            Launch(
                launch.kernel,
                launch.parameters,
                tuple([(places[slot][0], places[slot][1] + offset) for slot, offset in arguments]),
                bool(factors) and work * math.prod([lengths[factor] for factor in factors]) < _WORTH_SHARING,
            )
            for launch, arguments, work, factors in self._rows
        ]


def _work(launch: Launch, lengths: Buffer, places: Mapping[int, int]) -> tuple[float, list[int]]:
    """A launch's cost is this number times these of the lengths."""
    kernel, bounds = launch.kernel, list(places)
    if not any(buffer is lengths for buffer, _ in launch.arguments):
        return 0, []
    limited = [atom.extent - 1 for limit in kernel.limits.values() for atom in limit.terms if isinstance(atom, Lookup)]
    work = volume(kernel.axes + kernel.inner) * point_cost(kernel) / math.prod(limited)
    return work, [bounds.index(bound) for bound in limited]


def _loop_extents(stretch: Stretch, planner: Planner) -> set[int]:
    """Those of its shapes, and those that lowering derives from them."""
    found = {*_extents(stretch), *[extent for node in stretch.nodes for extent in node.outputs[0].shape]}
    found |= {count for node in stretch.nodes if isinstance(node.op, ops.Fold) for count in node.op.overlaps}

    def note(kernel: Kernel) -> Kernel:
        found.update(variable.extent for variable in kernel.axes + kernel.inner)
        return kernel

    if any(isinstance(node.op, ops.Bilinear) for node in stretch.nodes):
        for passed in (range(len(stretch.operands)), _not_constant(stretch)):  # constants get packing kernels
            planner(_boundary(stretch, stretch.shapes, list(passed), set()), note)
    return found


def _not_constant(stretch: Stretch) -> list[int]:
    return [number for number, view in enumerate(stretch.operands) if view.buffer.role is not Role.CONSTANT]


def _bounded_shapes(members: list[Stretch], planner: Planner) -> tuple[list[Shape], dict[int, int]]:
    """Shapes that hold every member's; and for each bound in them, a place among `_extents` that it stands for."""
    first = members[0]
    distinct = {stretch.shapes: stretch for stretch in members}
    if len(distinct) == 1:
        return list(first.shapes), {}
    columns, taken = list(zip(*map(_extents, distinct.values()))), _loop_extents(first, planner)
    chosen: dict[tuple[int, ...], int] = {}
    places: dict[int, int] = {}
    for place, column in enumerate(columns):
        if column not in chosen:
            chosen[column] = bound = max(column)
            if bound != min(column):
                # Round bounds let loops of similar sizes share kernels.
                bound = round_up(bound, _SHORTEST_BOUND)
                while bound in taken:
                    bound += _SHORTEST_BOUND
                chosen[column], places[bound] = bound, place
                taken.add(bound)
    extents = iter([chosen[column] for column in columns])
    return [tuple(next(extents) for _ in shape) for shape in first.shapes], places


def _boundary(stretch: Stretch, shapes: Sequence[Shape], passed: list[int], bounds: set[int]) -> Boundary:
    types = [ArrayType(shape, view.buffer.type.dtype) for shape, view in zip(shapes, stretch.operands)]
    inputs = {number: Value(types[number]) for number in passed}
    own_shapes = iter(shapes[len(types) :])
    with building(Builder(stretch.nodes[0].source if stretch.nodes else stretch.source)) as builder:
        values = [inputs.get(n) or _built_in(view, types[n].shape) for n, view in enumerate(stretch.operands)]
        copies = dict(zip(stretch.inputs, values))
        for node in stretch.nodes:
            builder.source, operands = node.source, [copies[value] for value in node.inputs]
            copies[node.outputs[0]] = _resized(node, operands, own_shapes.__next__, bounds)
        outputs = [copies[value] for value in stretch.outputs] if stretch.nodes else [ops.Reshape(shapes[0])(*values)]
        written = tuple(map(passed.index, stretch.overwritten))
        for place, number in enumerate(stretch.overwritten, len(outputs) - len(written)):
            outputs[place] = ops.reshape(outputs[place], types[number].shape)
        graph = builder.finish(list(inputs.values()), outputs)
    result_strides = tuple(view.strides for view in stretch.results[: len(outputs) - len(written)])
    return Boundary(graph, tuple(stretch.operands[number].strides for number in passed), result_strides, written)


def _built_in(view: View, shape: Shape) -> Value:
    data, distinct = view.buffer.data, views.unbroadcast(view)
    assert data is not None
    strides = [stride * data.itemsize for stride in view.strides]
    array = np.ndarray(distinct.shape, data.dtype, data, view.offset * data.itemsize, strides)
    if array.size == 1:
        return ops.Full(array.tobytes(), ArrayType(shape, data.dtype))()
    return ops.broadcast(ops.Const(array)(), shape)


def _resized(node: Node, operands: list[Value], next_shape: Callable[[], Shape], bounds: set[int]) -> Value:
    op = node.op
    if isinstance(op, ops.Broadcast | ops.Reshape):
        return type(op)(next_shape())(*operands)
    if isinstance(op, ops.Iota):
        return ops.Iota(op.type.with_shape(next_shape()))()
    if isinstance(op, ops.Contract) and not bounds.isdisjoint(operands[0].shape + operands[1].shape):
        return _plain_sum(op, *operands)
    return op(*operands)


def _plain_sum(op: ops.Contract, left: Value, right: Value) -> Value:
    """A product's tiles cannot stop early, but a reduction's loops can."""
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
