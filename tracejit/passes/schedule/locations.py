"""Tracks where each value of a graph lies in memory, while the graph is cut into segments.

Several values may be views of one buffer. Before an update overwrites a buffer, those that are still needed are copied
away.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import numpy as np

from tracejit.ir import ops
from tracejit.ir.assumptions import memoized
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import ArrayType, Node, Shape, Value
from tracejit.ir.index import dense_strides, overlaps_itself
from tracejit.ir.ops.stores import cover
from tracejit.ir.plan import Boundary, View
from tracejit.passes.schedule import views
from tracejit.passes.schedule.constant_pool import ConstantPool
from tracejit.passes.schedule.regions import Copier

_MOST_SECTIONS = 16  # of an argument, that are copied back one by one
_row_major = memoized(dense_strides)


def allocated(type: ArrayType, strides: Shape) -> View:
    """Return a view of a new temporary, with these strides."""
    return View(Buffer(type.with_shape((type.size,)), strides=(1,)), 0, type.shape, strides)


def dense(type: ArrayType) -> View:
    """Return a row-major view of a new temporary."""
    return allocated(type, _row_major(type.shape))


def _few_sections(stores: list[Value]) -> list[ops.Section] | None:
    """Return the sections that `stores` write, or None unless they are all updates and the sections are few."""
    sections = [value.op.section for value in stores if isinstance(value.op, ops.Update)]
    distinct = list(dict.fromkeys(sections))
    return distinct if len(sections) == len(stores) and len(distinct) <= _MOST_SECTIONS else None


class Locations:
    """The view at which each value lies, as of the node at `position`, which the caller advances."""

    def __init__(self, boundary: Boundary, copy: Copier) -> None:
        graph = boundary.graph
        self.position, self._copy, self._outputs = 0, copy, graph.outputs
        self.last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.inputs}
        self.last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self.views: dict[Value, View] = {}
        self.slices: dict[Value, tuple[View, ops.Section]] = {}  # the larger view and the section that a value is
        self._viewers: dict[Buffer, list[Value]] = defaultdict(list)  # the values in each buffer, dead ones too
        self._numbers = ConstantPool()
        self.inputs = [Buffer(v.type, Role.INPUT, strides) for v, strides in zip(graph.inputs, boundary.input_strides)]
        self.writable = {self.inputs[position] for position in boundary.written}
        for value, buffer, strides in zip(graph.inputs, self.inputs, boundary.input_strides):
            self.place(value, View(buffer, 0, value.shape, strides))
        finals = graph.outputs[len(boundary.result_strides) :]
        self._writes = [(v, self.views[graph.inputs[position]]) for v, position in zip(finals, boundary.written)]
        self.destinations = dict(self._writes)  # the argument whose new contents a value is
        # An argument that is written in part is changed where it lies, unless a few sections can be copied back.
        self._sections: dict[Buffer, list[ops.Section] | None] = {}
        self._own_stores: dict[Value, Buffer] = {}
        for position, stores in boundary.stores().items():
            self._sections[self.inputs[position]] = _few_sections(stores)
            self._own_stores |= dict.fromkeys(stores, self.inputs[position])

    def place(self, value: Value, view: View) -> None:
        self.views[value] = view
        if view.buffer.role is not Role.CONSTANT:
            self._viewers[view.buffer].append(value)

    def uniform(self, bits: bytes, type: ArrayType) -> View:
        """Return a view that shows one constant, given by its bits, at every position."""
        return View(*self._numbers.place(bits, type.dtype), type.shape, (0,) * len(type.shape))

    def place_constant(self, node: Node) -> None:
        op, (value,) = node.op, node.outputs
        if isinstance(op, ops.Full):
            self.views[value] = self.uniform(op.bits, value.type)
            return
        assert isinstance(op, ops.Const)
        view = dense(value.type)
        view.buffer.role, view.buffer.data = Role.CONSTANT, np.ascontiguousarray(op.array).reshape(-1)
        self.views[value] = view

    def move(self, node: Node) -> None:
        """Place the result of a movement as a view of its operand, or of a dense copy if strides cannot express it."""
        op, (operand,), (value,) = node.op, node.inputs, node.outputs
        assert isinstance(op, ops.Movement)
        source = self.views[operand]
        if (view := views.moved(source, op, value.shape)) is None:
            copy = self._copy(source, dense(operand.type))
            view = views.moved(copy, op, value.shape)
            assert view is not None
        elif type(op) is ops.Slice:
            self.slices[value] = source, op.section
        elif operand in self.slices:
            self.slices[value] = self.slices[operand]
        self.place(value, view)

    def is_spent(self, argument: View, readers: list[Value], targets: dict[Value, View]) -> bool:
        """Return whether the segment that is ending can give an argument its final contents."""
        buffer = argument.buffer
        return (
            all(self.last_use.get(value, -1) < self.position for value in self._viewers[buffer])
            and all(target.buffer is not buffer for target in targets.values())
            and len(readers) <= 1
            and all(views.same_elements(self.views[reader], argument) for reader in readers)
        )

    def take_over(self, base: Value, result: Value, also: Iterable[Value] = ()) -> bool:
        """Return whether `result` may overwrite `base`. If so, whatever else needs that memory has been moved away."""
        view, position, last_use = self.views[base], self.position, self.last_use
        buffer = view.buffer
        if last_use[base] > position or not (buffer.role is Role.TEMPORARY or buffer in self.writable):
            return False
        if overlaps_itself(view.shape, view.strides):
            return False
        if buffer in self._sections and result not in self._own_stores:
            return False
        alive = [value for value in self._viewers[buffer] if last_use.get(value, -1) > position]
        others = {v: self.views[v] for v in (*alive, *also) if v is not base and self.views[v].buffer is buffer}
        if others and sum(math.prod(views.unbroadcast(other).shape) for other in others.values()) > base.type.size:
            self._viewers[buffer] = alive
            return False
        self._viewers[buffer] = [base]
        for value in others:
            self.move_away(value)
        return True

    def must_stay(self, result: Value) -> bool:
        """Return whether a value is an update of an argument, and has to be made in the argument's own memory."""
        return result in self._own_stores and self._sections[self._own_stores[result]] is None

    def vacate(self, buffer: Buffer, also: Container[Value] = ()) -> None:
        """Move away every value that lies in `buffer`, and is needed after the present node or is in `also`."""
        for value in dict.fromkeys(self._viewers.pop(buffer, ())):
            is_needed = self.last_use.get(value, -1) > self.position or value in also
            if is_needed and self.views[value].buffer is buffer:
                self.move_away(value)

    def move_away(self, value: Value) -> None:
        """Copy a value to memory of its own. A broadcast stays one."""
        view = self.views[value]
        distinct = views.unbroadcast(view)
        copy = self._copy(distinct, dense(value.type.with_shape(distinct.shape)))
        strides = tuple([new if old else 0 for old, new in zip(view.strides, copy.strides)])
        self.slices.pop(value, None)
        self.place(value, View(copy.buffer, 0, view.shape, strides))

    def clashes(self, values: list[Value], whole: View, section: ops.Section) -> list[Value]:
        """Return the values that may share memory with a section of `whole`."""
        found = []
        for value in values:
            if self.views[value].buffer is whole.buffer:
                part = self.slices.get(value)
                if part is None or part[0] != whole or not views.are_apart(part[1], section):
                    found.append(value)
        return found

    def for_control(self, node: Node, position: int, result: Value) -> View:
        """Return where a loop or branch turns an operand into a result. It holds the operand, and nothing else."""
        value, others = node.inputs[position], node.inputs[:position] + node.inputs[position + 1 :]
        view = self.views[value]
        if self.must_stay(result):
            self.vacate(view.buffer, others)
            return view
        if value not in others and self.take_over(value, result, others):
            return view
        argument = self.destinations.get(result)
        if argument is not None and self.is_spent(argument, [], {}):
            self._viewers[argument.buffer] = [result]
            return self._copy(view, argument)
        return self._copy(view, dense(value.type))

    def finish(self, results: Sequence[View]) -> list[Buffer]:
        """Give each result memory of its own, laid out as in `results`, and the written arguments their new contents.

        Return the output buffers.
        """
        outputs = []
        for value, wanted in zip(self._outputs, results):
            view = self.views[value]
            fits = view.buffer.role is Role.TEMPORARY and view.buffer.type == wanted.buffer.type
            if not (fits and views.same_elements(view, wanted._replace(buffer=view.buffer))):
                view = self._copy(view, allocated(value.type, wanted.strides))
            view.buffer.role, view.buffer.type, view.buffer.strides = Role.OUTPUT, value.type, wanted.strides
            outputs.append(view.buffer)
        pending = []
        for value, argument in self._writes:
            if not views.same_elements(self.views[value], argument):
                if self.views[value].buffer in self.writable:
                    self.move_away(value)
                contents, sections = self.views[value], self._sections.get(argument.buffer)
                if sections is None or cover(sections, argument.shape):
                    pending.append((contents, argument))
                else:
                    pending += [(views.sliced(contents, part), views.sliced(argument, part)) for part in sections]
        for contents, argument in pending:
            self._copy(contents, argument)
        self._numbers.publish()
        return outputs
