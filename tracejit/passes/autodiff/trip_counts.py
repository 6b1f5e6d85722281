"""Finds the room that the tapes of while loops need, from copies of the loops that only count."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Protocol

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Builder, Graph, Node, Op, Value, building, current_builder, inline
from tracejit.ir.regions import closed, graph_of, types_of, used_inputs
from tracejit.passes.graph.simplify_regions import trimmed

# The body of a while loop, whose iterations are added up. Or a `Reserve`, of whose operands the greatest is found.
Subject = Graph | ops.Reserve


class TapeAllocator(Protocol):
    """The trace, as a linearisation sees it when it needs a tape."""

    def capacity(self, count: Value) -> tuple[int, Value]:
        """Return a size that is at least `count` on every call, and the count to give `check_room`."""

    def check_room(self, used: Value, count: Value) -> None:
        """Check that no more rows were used than were counted, as they might be if the two loops round differently."""


class Capacities:
    """The rows that the tapes of a linearisation have. A nest is counted when it first turns out to need a tape."""

    def __init__(self, allocator: TapeAllocator | None) -> None:
        self._allocator, self._builder = allocator, current_builder()
        self._nest: Node
        self._counts: dict[Graph, Value] = {}  # the iterations of each while loop in the nest altogether, by its body
        self._sizes: dict[Graph, tuple[int, Value]] = {}

    def enter(self, nest: Node) -> None:
        """Begin with a loop or branch that is in no other."""
        self._nest, self._counts, self._sizes = nest, {}, {}

    def of(self, loop: Graph) -> int:
        """Return the capacity for the while loop with this body."""
        if self._allocator is None or self._nest.op.has_effects:
            raise TraceError("the iterations of this loop cannot be counted, so it has no gradient.", self._nest.source)
        if loop not in self._sizes:
            with building(self._builder):
                if not self._counts:
                    bodies = [subject for subject in _subjects(self._nest.op) if isinstance(subject, Graph)]
                    self._counts = dict(zip(bodies, _measured([self._nest], bodies)))
                self._sizes[loop] = self._allocator.capacity(self._counts[loop])
        return self._sizes[loop][0]

    def check_room(self, loop: Graph, used: Value, saving: Sequence[Node]) -> None:
        """Add to the graph the nodes that fill a loop's tape, and the check that it had room for the rows `used`."""
        assert self._allocator is not None
        self._builder.nodes += saving
        with building(self._builder):
            self._allocator.check_room(used, self._sizes[loop][1])


def greatest_reserved(reserve: ops.Reserve, nodes: Sequence[Node]) -> Value | None:
    """Return the most that `reserve` is given anywhere in these nodes, or None if they do not hold it."""
    return _measured(nodes, [reserve])[0] if any(reserve in _subjects(node.op) for node in nodes) else None


def _subjects(op: Op) -> dict[Subject, None]:
    if isinstance(op, ops.Reserve):
        return {op: None}
    if not isinstance(op, ops.Control):
        return {}
    found = {subject: None for region in op.regions for node in region.nodes for subject in _subjects(node.op)}
    return found | {op.body: None} if isinstance(op, ops.Scan) and op.length is None else found


def _measured(nodes: Sequence[Node], subjects: Sequence[Subject]) -> list[Value]:
    """Add to the current builder what the subjects' totals need of `nodes`, and return those totals."""
    with building(Builder(current_builder().source)) as builder:
        totals: dict[Subject, Value] = dict.fromkeys(subjects, ops.full(0, ArrayType((), INT64)))
        _inline_counting(Graph((), tuple(nodes), ()), [], totals)
    graph, free = closed(builder.finish([], [*totals.values()]))
    used = used_inputs(graph := trimmed(graph))
    return inline(replace(graph, inputs=tuple(compress(graph.inputs, used))), [*compress(free, used)])


def _inline_counting(graph: Graph, arguments: Sequence[Value], totals: dict[Subject, Value]) -> list[Value]:
    """Inline a graph, and bring `totals` up to date with what it does."""
    builder, copies = current_builder(), dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        builder.source, op, operands = node.source, node.op, tuple(map(copies.get, node.inputs, node.inputs))
        own = [subject for subject in _subjects(op) if subject in totals]
        if own and isinstance(op, ops.Reserve) and 0 not in operands[0].shape:
            (count,) = operands
            count = ops.Reduce("maximum", tuple(range(len(count.shape))))(count) if count.shape else count
            totals[op] = ops.apply("maximum", totals[op], count)
        if own and isinstance(op, ops.Scan | ops.Cond):
            copies.update(zip(node.outputs, _count_through(op, operands, own, totals)))
        else:
            copies.update(zip(node.outputs, builder.add(op, operands)))
    return [copies.get(value, value) for value in graph.outputs]


def _count_through(
    op: ops.Scan | ops.Cond, operands: Sequence[Value], subjects: list[Subject], totals: dict[Subject, Value]
) -> list[Value]:
    """Add a loop or branch that also passes on the totals of its `subjects`, and return its own results."""
    start, before = op.carried if isinstance(op, ops.Scan) else 0, [totals[subject] for subject in subjects]
    stop = start + len(subjects)

    def extended(region: Graph) -> Graph:
        def build(*inputs: Value) -> list[Value]:
            inner = dict(zip(subjects, inputs[start:stop]))
            outputs = _inline_counting(region, [*inputs[:start], *inputs[stop:]], inner)
            if isinstance(op, ops.Scan) and region in inner:
                inner[region] += 1
            return [*outputs[:start], *inner.values(), *outputs[start:]]

        inputs = [*region.inputs[:start], *before, *region.inputs[start:]]
        return graph_of(build, types_of(inputs), current_builder().source)

    if isinstance(op, ops.Scan):
        loop = replace(op, body=extended(op.body), carried=stop, halts=False)
        results = loop.results(*operands[:start], *before, *operands[start:])
    else:
        results = ops.Cond((extended(op.branches[0]), extended(op.branches[1]))).results(
            operands[0], *before, *operands[1:]
        )
    totals.update(zip(subjects, results[start:stop]))
    return [*results[:start], *results[stop:]]
