"""Cuts a graph into segments of computation between which values lie in memory.

A loop's iterations become segments that differ only in addresses, sizes and constants, so they can share code.
In a loop, a slice is no part of a segment: it becomes the offset and strides of an operand. Library steps, `Scan` and
`Cond` lie between segments.

Three ops assign into an array, and each ends its segment. `Update` replaces a slice and `Scatter` the elements at
computed indices; both reuse the old array's memory if nothing needs it. `Store` writes to an argument of the
function, and must do so in the argument's own memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.assumptions import memoized
from tracejit.ir.expressions import Buffer, Role
from tracejit.ir.graph import Node, Shape, Value
from tracejit.ir.ops import Control
from tracejit.ir.ops.rotation import Rotate
from tracejit.ir.plan import Boundary, LibraryCall, PlanStep, View
from tracejit.ir.target import Target
from tracejit.passes.graph.repeats import Site, is_view
from tracejit.passes.routines import launches
from tracejit.passes.routines.lower import lower_routine, updated_in_place
from tracejit.passes.schedule import views
from tracejit.passes.schedule.locations import Locations, allocated, dense
from tracejit.passes.schedule.regions import Planner, loops_for, overwritten_operands
from tracejit.passes.schedule.sites import Sites
from tracejit.passes.schedule.spares import Spare, next_memory

_MOST_UNROLLED = 40  # nodes of an elementwise loop that share a segment, and so a pass over memory
_WORTH_UNROLLING = 1 << 13  # elements, which no longer fit the nearest cache
_WORTH_A_BORDER = 1 << 12  # elements that are not copied, at the price of a launch for each side
_WORTH_A_SPARE = 12  # updates of one section, of which only the first two copy a border
_RESHAPING = (ops.Broadcast, ops.Reshape, ops.Iota)  # their results' shapes do not follow from their operands'


class Segment(NamedTuple):
    """A run of nodes that is planned as a unit. It reads its inputs from memory and leaves its outputs there.

    `operands` says where each of `inputs` lies, and `results` where each of `outputs` goes. A segment without nodes
    copies its one operand to its one result.
    """

    form: Hashable  # everything but addresses, extents and strides
    shapes: tuple[Shape, ...]  # of the inputs, and then of the nodes that have one of their own
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    operands: list[View]
    results: list[View]
    overwritten: tuple[int, ...]  # the operands that have the same elements as the last results
    source: Source


class Cut(NamedTuple):
    """A graph as a list of segments, library steps and loops, with the buffers of its inputs and results."""

    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Segment | PlanStep]  # a launch is a routine's


def cut(boundary: Boundary, sites: Sites, plan_body: Planner, target: Target) -> Cut:
    """Cut a graph into segments. `plan_body` plans the body of each loop and branch that is no routine."""
    return _Cutter(boundary, sites, plan_body, target).run()


@memoized
def _stride_classes(strides: Shape) -> Shape:
    """Return each stride as 0 (broadcast), 1 (adjacent) or 2 (further apart), with its sign. Code depends on it."""
    return tuple([max(-2, min(stride, 2)) for stride in strides])


class _StepList:
    """The steps so far, and the user's line to which the next one belongs."""

    def __init__(self) -> None:
        self.steps: list[Segment | PlanStep] = []
        self.source = Source()

    def copy(self, source: View, target: View) -> View:
        """Add the segment that copies one view to another, and return the target."""
        if 0 not in source.shape:
            form = source.buffer.type.dtype, _stride_classes(source.strides), _stride_classes(target.strides)
            self.steps.append(Segment(form, (source.shape,), [], [], [], [source], [target], (), self.source))
        return target


class _Cutter:
    """Walks a graph's nodes in order, and adds each to the open segment or makes it a step of its own."""

    def __init__(self, boundary: Boundary, sites: Sites, plan_body: Planner, target: Target) -> None:
        self._target, self._plan_body = target, plan_body
        self._worth_unrolling = 0 if target.parallelism.teams else _WORTH_UNROLLING
        self._boundary, self._sites, graph = boundary, sites, boundary.graph
        self._output = _StepList()
        self._steps, self._copy = self._output.steps, self._output.copy
        self._memory = Locations(boundary, self._copy)
        self._views, self._last_use = self._memory.views, self._memory.last_use
        self._updates = Counter(node.op.section for node in graph.nodes if type(node.op) is ops.Update)
        self._spares: dict[Value, Spare] = {}
        # The segment in the making. Its values have no views yet.
        self._open: list[tuple[Node, Hashable]] = []
        self._loops = False
        self._visited: set[Site] = set()  # those of the current iteration that are in it
        self._common_shape: Shape | None = None  # while it is all elementwise

    def run(self) -> Cut:
        looping, placed = self._sites.looping, self._views
        for position, node in enumerate(self._boundary.graph.nodes):
            if node.outputs[0] in placed:  # a store that has joined the one before it
                continue
            self._memory.position, self._output.source, op, kind = position, node.source, node.op, type(node.op)
            loops = node in looping
            if kind is ops.Full or kind is ops.Const:
                self._memory.place_constant(node)
            elif op.is_library:
                self._call_library(node)
            elif isinstance(op, Control):
                self._control(node)
            elif loops and (kind is ops.Slice or (is_view(node) and node.inputs[0] in placed)):
                self._require(node.inputs)
                self._memory.move(node)
            elif kind is ops.Update and (loops or all(value in placed for value in node.inputs)):
                self._update(node)
            elif kind in (ops.Update, ops.Scatter) and (loops or node.inputs[0] in placed):
                self._end_with(node, loops)
            elif kind is ops.Store:
                self._store([node] if loops else self._stores_from(position), loops)
            elif kind is ops.Concat and loops:
                self._concatenate(node)
            elif (form := self._sites.form(node)) is not None:
                self._compute(node, form, loops)
            elif is_view(node):
                self._close()
                self._memory.move(node)
            elif kind is Rotate:
                self._rotate(node)
            elif kind is ops.Pad:
                self._pad(node)
            else:
                self._call_library(node)
        self._memory.position = len(self._boundary.graph.nodes)
        return Cut(self._memory.inputs, self._finish(), self._steps)

    def _require(self, values: Iterable[Value]) -> None:
        if not all(map(self._views.__contains__, values)):
            self._close()

    def _compute(self, node: Node, form: Hashable, loops: bool) -> None:
        site, shape = self._sites.looping.get(node), node.outputs[0].shape
        if loops != self._loops:
            self._close()
        if site in self._visited:  # the next iteration begins
            if not self._is_worth_unrolling(shape):
                self._close()
            self._visited = set()
        # Its operand may just have been placed. Inside the segment, an update would not see that the view needs it.
        if loops and is_view(node) and node.inputs[0] in self._views:
            return self._memory.move(node)
        if site is not None:
            self._visited.add(site)
        if not self._open:
            self._common_shape, self._loops = shape, loops
        if shape != self._common_shape or not isinstance(node.op, ops.Map | ops.Cast | Rotate):
            self._common_shape = None
        self._open.append((node, form))

    def _is_worth_unrolling(self, shape: Shape) -> bool:
        """Return whether the next iteration should join the open segment.

        It saves a pass over memory if the last result only feeds the next iteration, and costs more kernels.
        """
        feeds_next = self._last_use[self._open[-1][0].outputs[0]] < self._memory.position + 4 * _MOST_UNROLLED
        has_room = len(self._open) < _MOST_UNROLLED
        return shape == self._common_shape and math.prod(shape) >= self._worth_unrolling and has_room and feeds_next

    def _open_inputs(self) -> list[Value]:
        placed = self._views
        return list({value: None for node, _ in self._open for value in node.inputs if value in placed})

    def _close(self, targets: dict[Value, View] | None = None, overwritten: dict[Value, Value] | None = None) -> None:
        """End the open segment. Its values go to `targets`, or else to memory of their own if they are needed.

        `overwritten` has the input that lies at a value's target, if one does.
        """
        if not self._open:
            return
        targets, inputs, opened = targets or {}, self._open_inputs(), self._open
        self._open, self._visited, overwritten = [], set(), dict(overwritten or {})
        results, moves, moved = {}, [], set()
        for node, _ in reversed(opened):
            value = node.outputs[0]
            if value not in targets and (self._last_use[value] >= self._memory.position or value in moved):
                if is_view(node):
                    moves.append(node)
                    moved.add(node.inputs[0])
                else:
                    results[value] = dense(value.type)
        for value in [value for value in results if value in self._memory.destinations]:
            argument = self._memory.destinations[value]
            readers = [other for other in inputs if self._views[other].buffer is argument.buffer]
            if moved.isdisjoint(readers) and self._memory.is_spent(argument, readers, targets):
                results[value] = argument
                overwritten |= zip([value], readers)
        results = dict(sorted((results | targets).items(), key=lambda result: result[0] in overwritten))

        operands = [self._views[value] for value in inputs]
        numbers = {value: number for number, value in enumerate(inputs)}
        form: list[Hashable] = [(view.buffer.type.dtype, _stride_classes(view.strides)) for view in operands]
        shapes = [value.shape for value in inputs]
        for node, node_form in opened:
            form.append((node_form, *[numbers[value] for value in node.inputs]))
            numbers[node.outputs[0]] = len(numbers)
            if type(node.op) in _RESHAPING:
                shapes.append(node.outputs[0].shape)
        form.append(tuple([(numbers[value], _stride_classes(view.strides)) for value, view in results.items()]))
        form.append(taken := tuple([numbers[overwritten[value]] for value in results if value in overwritten]))
        nodes = [node for node, _ in opened]
        if results:
            stored = list(results.values())
            self._steps.append(
                Segment(
                    tuple(form), tuple(shapes), nodes, inputs, [*results], operands, stored, taken, self._output.source
                )
            )
        for value, view in results.items():
            self._memory.place(value, view)
        for node in reversed(moves):
            self._memory.move(node)

    def _update(self, node: Node) -> None:
        """End the open segment with an assignment to a slice, in place unless the old contents are still needed."""
        op, (base, part), (value,) = node.op, node.inputs, node.outputs
        assert isinstance(op, ops.Update)
        if base not in self._views or part in self._views or not self._loops:
            self._close()
        section, old, overwritten = op.section, self._views[base], {}
        in_place = is_free = self._memory.take_over(base, value)
        target = views.sliced(old, section)
        # Filling fresh memory and copying the border round it beats copying all that has been computed.
        pays = part.type.size >= _WORTH_A_BORDER or (is_free and self._updates[section] >= _WORTH_A_SPARE)
        mostly = pays and part.type.size >= base.type.size // 2 and set(section.steps) == {1}
        if self._memory.must_stay(value):
            if not in_place:
                self._memory.vacate(old.buffer)
            in_place, mostly = True, False
        if in_place and (clashes := self._memory.clashes(self._open_inputs() or [part], old, section)):
            if self._open and len(clashes) == 1 and views.same_elements(self._views[clashes[0]], target):
                overwritten[part] = clashes[0]
            elif mostly:
                in_place = False
            elif self._open:
                self._close()
            else:
                self._memory.move_away(part)
        new, spare = old, self._spares.pop(base, None)
        if not in_place:
            new, stale = next_memory(spare if mostly else None, dense(value.type), section if mostly else None)
            target = views.sliced(new, section)
            for box in stale:
                self._copy(views.sliced(old, box), views.sliced(new, box))
            spare = Spare(old, ()) if is_free and old.buffer.role is Role.TEMPORARY and old.is_dense() else None
        if spare and (spare := spare.after(section)):
            self._spares[value] = spare
        if self._open:
            self._close({part: target}, overwritten)
            self._memory.slices[part] = new, section
        else:
            self._copy(self._views[part], target)
        self._memory.place(value, new)

    def _end_with(self, node: Node, loops: bool) -> None:
        """End the open segment with a scatter or update that is a part of it, into the old array or a copy of it."""
        base, (value,) = node.inputs[0], node.outputs
        if base not in self._views or loops != self._loops or self._has_lasting_views({self._views[base].buffer}):
            self._close()
        self._open.append((node, self._sites.form(node)))
        old = self._views[base]
        if not self._memory.take_over(base, value, self._open_inputs()):
            if self._memory.must_stay(value):
                self._open.pop()
                return self._store([node], self._loops)
            self._views[base] = self._copy(old, dense(value.type))
        self._memory.position += 1  # the node is part of the segment, so it needs none of its values stored
        self._close({value: self._views[base]}, {value: base})
        self._views[base] = old

    def _stores_from(self, position: int) -> list[Node]:
        """Return the run of stores to different arguments that starts there. They can share their kernels."""
        found: list[Node] = []
        for node in islice(self._boundary.graph.nodes, position, None):
            if type(node.op) is not ops.Store or node in self._sites.looping:
                break
            if any(earlier.outputs[0] in node.inputs for earlier in found):
                break
            found.append(node)
        return found

    def _store(self, nodes: list[Node], loops: bool) -> None:
        """End a segment with stores, each of which runs in the argument's own memory."""
        wholes = [self._views[node.inputs[0]] for node in nodes]
        buffers = {whole.buffer for whole in wholes}
        if loops != self._loops or self._has_lasting_views(self._memory.writable):
            self._close()
        stores, section = nodes, None
        if loops and isinstance(op := nodes[0].op, ops.Store) and op.path:
            stores = [self._narrowed(nodes[0], op)]
            section = op.path[0].section if isinstance(op.path[0], ops.Slice) else None
        bases = {store.inputs[0]: self._views[store.inputs[0]] for store in stores}

        def clashes(values: Iterable[Value]) -> list[Value]:
            found = [v for v in values if v in self._views and v not in bases and self._views[v].buffer in buffers]
            return self._memory.clashes(found, wholes[0], section) if section else found

        if clashes(self._open_inputs()):
            self._close()
        for value in clashes({value: None for store in stores for value in store.inputs}):
            self._memory.move_away(value)
        self._memory.position += len(nodes) - 1
        for buffer in buffers:
            self._memory.vacate(buffer)
        self._memory.position += 1  # the nodes are part of the segment, so they need none of its values stored
        moved = {base: self._views[base] for base in bases}
        self._views |= bases
        self._open += [(store, self._sites.form(store)) for store in stores]
        overwritten = {store.outputs[0]: store.inputs[0] for store in stores}
        self._close({value: bases[base] for value, base in overwritten.items()}, overwritten)
        self._views |= moved
        for node, whole in zip(nodes, wholes):
            self._memory.place(node.outputs[0], whole)

    def _has_lasting_views(self, buffers: Container[Buffer]) -> bool:
        """Return whether the open segment has a view of one of `buffers` that is needed after the present node."""
        lasting: set[Value] = set()
        for node, _ in reversed(self._open):
            if is_view(node) and (
                self._last_use[node.outputs[0]] > self._memory.position or node.outputs[0] in lasting
            ):
                lasting.add(node.inputs[0])
        return any(value in self._views and self._views[value].buffer in buffers for value in lasting)

    def _narrowed(self, node: Node, op: ops.Store) -> Node:
        """Return the same store, with as much of its path as possible turned into the address of a new base."""
        base, *operands = node.inputs
        view, path = self._views[base], list(op.path)
        for moved in op.view_types(base.type)[1:]:
            assert isinstance(path[0], ops.Movement)
            if (found := views.moved(view, path[0], moved.shape)) is None:
                break
            view, path = found, path[1:]
        # As in `a[i] += b`, the segment may already read these very elements.
        readers = [value for value in self._open_inputs() if views.same_elements(self._views[value], view)]
        base = next((x for x in readers if x.shape == view.shape), Value(base.type.with_shape(view.shape)))
        self._views.setdefault(base, view)
        return Node(ops.Store(tuple(path), op.scatter), (base, *operands), node.source)

    def _fill(self, whole: View, parts: Iterable[tuple[Value, ops.Section]]) -> None:
        """Put values into sections of fresh memory."""
        places = [(part, views.sliced(whole, section)) for part, section in parts]
        if targets := {part: target for part, target in places if part not in self._views}:
            self._close(targets)
        for part, target in places:
            if targets.get(part) is not target:
                self._copy(self._views[part], target)

    def _concatenate(self, node: Node) -> None:
        assert isinstance(node.op, ops.Concat)
        self._memory.place(value := node.outputs[0], whole := dense(value.type))
        self._fill(whole, zip(node.inputs, node.op.sections(value.shape)))

    def _pad(self, node: Node) -> None:
        assert isinstance(node.op, ops.Pad)
        self._memory.place(value := node.outputs[0], whole := dense(value.type))
        self._copy(self._memory.uniform(np.array(node.op.fill, value.dtype).tobytes(), value.type), whole)
        self._fill(whole, [(node.inputs[0], node.op.section)])

    def _rotate(self, node: Node) -> None:
        assert isinstance(node.op, Rotate)
        self._require(node.inputs)
        self._memory.place(value := node.outputs[0], whole := dense(value.type))
        for source, target in node.op.pieces(value.shape):
            self._copy(views.sliced(self._views[node.inputs[0]], source), views.sliced(whole, target))

    def _call_library(self, node: Node) -> None:
        self._require(node.inputs)
        results = tuple([dense(value.type) for value in node.outputs])
        self._steps.append(LibraryCall(node.op, tuple(self._views[v] for v in node.inputs), results, node.source))
        for value, view in zip(node.outputs, results):
            self._memory.place(value, view)

    def _control(self, node: Node) -> None:
        """Add the steps of a `Scan` or `Cond`, giving each operand that it overwrites memory of its own."""
        self._close()
        staying = [value for value in node.outputs if self._memory.must_stay(value)]
        is_routine = launches.is_routine(node, staying, self._target)
        taken = {n: n for n in updated_in_place(node, staying)} if is_routine else overwritten_operands(node, staying)
        ordered = sorted(taken, key=lambda result: node.outputs[result] not in staying)
        own = {taken[result]: self._memory.for_control(node, taken[result], node.outputs[result]) for result in ordered}
        operands = [own.get(position) or self._views[value] for position, value in enumerate(node.inputs)]
        results = [own[taken[n]] if n in taken else dense(value.type) for n, value in enumerate(node.outputs)]
        if is_routine:
            self._steps += launches.launches_of(lower_routine(node, operands, results, staying), self._target)
        else:
            in_place = tuple(view.buffer for value, view in zip(node.outputs, results) if value in staying)
            loops = loops_for(node, taken, operands, results, self._plan_body, self._copy)
            self._steps += [replace(loop, in_place=in_place) for loop in loops]
        for value, view in zip(node.outputs, results):
            self._memory.place(value, view)

    def _finish(self) -> list[Buffer]:
        """End the last segment, which writes straight into the results. Return the output buffers."""
        outputs, self._output.source = self._boundary.graph.outputs, Source()
        results = [allocated(value.type, strides) for value, strides in zip(outputs, self._boundary.result_strides)]
        self._close({value: view for value, view in zip(outputs, results) if value not in self._views})
        return self._memory.finish(results)
