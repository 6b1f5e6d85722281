"""Cuts a graph into stages, at the ops that define sizes from its data.

A stage computes what its definitions need, and what would be fused with that if the sizes were constants, since fusion
decides the order of a sum. It leaves all else to a later one. The stores to arguments are all in the last stage, after
every test.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.ops.library import Library
from tracejit.ir.plan import Boundary
from tracejit.ir.sizes import Size, symbols_of
from tracejit.ir.specialize import sizes_in
from tracejit.ir.stages import DefineSizes, Definition, SetAside, Stage


def cut_into_stages(boundary: Boundary) -> list[Stage]:
    """Return as few stages as the sizes allow, with the definitions in the order of the trace."""
    graph = _without_repeats(boundary.graph)
    cutter = _StageCutter(replace(boundary, graph=graph))
    stages = [cutter.stage_for(group) for group in _groups(graph)]
    return [*stages, cutter.last_stage()]


def _without_repeats(graph: Graph) -> Graph:
    """Return the graph with common subexpressions merged, which simplification cannot do across stages."""
    nodes: dict[object, Node] = {}
    merged: dict[Value, Value] = {}
    for node in graph.nodes:
        operands = tuple(map(merged.get, node.inputs, node.inputs))
        if (key := node if node.op.is_library else (node.op, operands)) not in nodes:
            nodes[key] = node if operands == node.inputs else _copied(node, operands)
        merged.update(zip(node.outputs, nodes[key].outputs))
    return Graph(graph.inputs, tuple(nodes.values()), tuple(map(merged.get, graph.outputs, graph.outputs)))


def _symbols_in(x: Any) -> set[str]:
    return {symbol.text for symbol in symbols_of(sizes_in(x))}


def _step_of(definition: Node) -> Node | None:
    """Return the library step whose results have the sizes that a node defines, unless it is given an integer."""
    return definition.inputs[0].node if definition.inputs[0].dtype.kind == "b" else None


def _is_rounded_sum(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce) and node.op.combine == "add" and is_inexact(node.outputs[0].dtype)


def _groups(graph: Graph) -> list[list[Node]]:
    """Return the definitions, in runs of which none needs another to have been tested.

    A run spans several segments only if they have no sums, which would fuse with more than at constant sizes.
    """
    # A transform may have copied one along with a gate. Only the first counts.
    definitions = {node.op: node for node in reversed(graph.nodes) if type(node.op) is DefineSizes}
    steps = set(map(_step_of, definitions.values()))
    groups: list[list[Node]] = [[]]
    names: set[str] = set()  # that the latest run defines
    gates: set[Value] = set()  # what is computed from the outcomes of its tests
    late: set[Value] = set()  # what has to wait for them
    segments, summing = _segment_numbers(graph), -1  # the latest segment with a sum that need not wait
    for node in graph.nodes:
        op = node.op
        if _is_rounded_sum(node) and late.isdisjoint(node.inputs):
            summing = segments[node]
        if isinstance(op, DefineSizes) and definitions[op] is node:
            first = segments[groups[-1][0] if groups[-1] else node]
            if not late.isdisjoint(node.inputs) or (first < segments[node] and first <= summing):
                groups.append([])
                names, gates, late = set(), set(), set()
            groups[-1].append(node)
            names.update(length.name for length in op.lengths)
            gates.update(node.outputs)
            late.update(step.outputs if (step := _step_of(node)) else ())
        elif names:
            is_gated = not gates.isdisjoint(node.inputs)
            must_wait = is_gated and (op.is_library or op.regions)  # it may never end, if its operands are nonsense
            if must_wait or not late.isdisjoint(node.inputs) or (node not in steps and names & _symbols_in(op)):
                late.update(node.outputs)
            elif is_gated:
                gates.update(node.outputs)
    return groups


def _segment_numbers(graph: Graph) -> dict[Node, int]:
    """Return the number of each node's segment at constant sizes. A step that ends a segment counts with the next."""
    numbers, number, unstored = {}, 0, set[Value]()
    for node in graph.nodes:
        op, is_computed = node.op, bool(node.inputs) and not node.outputs[0].known
        is_step = op.is_library and type(op) is not DefineSizes
        if is_computed and (isinstance(op, ops.Control) or (is_step and not unstored.isdisjoint(node.inputs))):
            number, unstored = number + 1, set()
        elif is_computed and not is_step:
            unstored.update(node.outputs)
        numbers[node] = number
    return numbers


def _dense_strides(value: Value) -> tuple[int, ...]:
    """Return row-major strides. They compare no size, since symbols have no values here."""
    shape = value.shape
    return tuple(
        math.prod(n if type(n) is Size else max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))
    )


class _StageCutter:
    def __init__(self, boundary: Boundary) -> None:
        self._boundary, graph = boundary, boundary.graph
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._users: dict[Value, list[Node]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                self._users.setdefault(value, []).append(node)
        self._slots = {value: slot for slot, value in enumerate(graph.inputs)}
        self._strides = dict(zip(graph.inputs, boundary.input_strides))
        self._symbols = dict(boundary.symbols)  # so far
        self._done: set[Node] = set()
        self._segments, self._results = _segment_numbers(graph), set(graph.outputs)
        self._stores = {value.node for values in boundary.stores().values() for value in values}
        self._repeated: set[Node] = set()  # the constants and views, which each stage makes for itself
        for node in graph.nodes:
            if self._is_free(node):
                self._repeated.add(node)

    def _is_free(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, ops.Slice):  # a part of what is computed is less to store than the whole
            return node.inputs[0].node is None or node.inputs[0].node in self._repeated
        if not node.inputs or isinstance(op, ops.Movement | DefineSizes):
            return True
        return node.outputs[0].known

    def _needed(self, values: Iterable[Value]) -> list[Node]:
        """Return the nodes that compute these values from what earlier stages have left, in order."""
        found, pending = set[Node](), list(values)
        while pending:
            node = (value := pending.pop()).node
            if node is not None and value not in self._slots and node not in found:
                found.add(node)
                pending += () if type(node.op) is DefineSizes else node.inputs
        return sorted(found, key=self._order.__getitem__)

    def _companions(self, needed: Sequence[Node], steps: Iterable[Node]) -> list[Value]:
        """Return what else a stage computes, so that its kernels are those of constant sizes.

        That is what the segments before its last one store, and the reductions and results of the last that share an
        array with it.
        """
        last = max((self._segments[node] for node in needed if node not in self._repeated), default=0)
        own = [node for node in needed if self._segments[node] == last and not node.op.is_library]
        shared = {value for node in own for value in (*node.inputs, *node.outputs) if value.shape and not value.known}
        ready = {value for node in {*needed} - {*steps} if type(node.op) is not DefineSizes for value in node.outputs}
        found = []
        for node in self._boundary.graph.nodes:
            if (segment := self._segments[node]) > last:
                break
            if node in self._done and node not in self._repeated:
                continue
            if not all(value in ready or value in self._slots for value in node.inputs) or not self._may_run(node):
                continue
            ready.add(value := node.outputs[0])
            if is_shared := not shared.isdisjoint(node.inputs):
                shared.add(value)
            if (segment < last or is_shared) and self._is_stored(node):
                found.append(value)
        return found

    def _may_run(self, node: Node) -> bool:
        """Return whether a node whose operands are ready may run before the tests that precede it."""
        op = node.op
        if op.is_library or isinstance(op, ops.Control) or op.has_effects or len(node.outputs) > 1:
            return False
        return node not in self._stores and _symbols_in(op) <= self._symbols.keys()

    def _is_stored(self, node: Node) -> bool:
        """Return whether a node's value is sure to have a kernel's statement to itself at constant sizes."""
        (value,), segment = node.outputs, self._segments[node]
        is_read_later = any(self._segments[user] > segment for user in self._users.get(value, ()))
        return is_read_later or value in self._results or isinstance(node.op, ops.Reduce)

    def _slot(self, value: Value) -> int:
        return self._slots.setdefault(value, len(self._slots))

    def stage_for(self, group: Sequence[Node]) -> Stage:
        """Return the stage that ends with these definitions."""
        wanted = [value for node in group for value in node.inputs]
        nodes, steps = self._needed(wanted), {}
        for node in group:
            if (step := _step_of(node)) is not None and isinstance(step.op, Library):
                steps[step] = SetAside(step.op.routine, step.outputs.index(node.inputs[0]))
        nodes = self._needed([*wanted, *self._companions(nodes, steps)])
        self._done.update([*nodes, *group])
        for node in nodes:
            if node not in self._repeated and node not in steps:
                wanted += [y for y in node.outputs if y in self._results or self._is_used_later(y)]
        outputs = [value for value in dict.fromkeys(wanted) if value not in self._slots]
        strides = tuple(_dense_strides(value) for value in outputs)
        boundary, inputs = self._closed(nodes, outputs, strides, (), steps)
        slots, definitions = tuple(map(self._slot, outputs)), []
        for node in group:
            op, step = node.op, _step_of(node)
            assert isinstance(op, DefineSizes)
            kept = () if step is None else tuple(map(self._slot, step.outputs))
            definitions.append(Definition(op, tuple(map(self._slot, node.inputs)), steps[step] if step else None, kept))
            self._symbols.update((length.name, length.traced) for length in op.lengths)
        return Stage(boundary, inputs, slots, tuple(definitions))

    def _is_used_later(self, value: Value) -> bool:
        """Return whether a later stage may read it, if only to make a view again."""
        pending = [value]
        while pending:
            for user in self._users.get(pending.pop(), ()):
                if user not in self._done:
                    return True
                if user in self._repeated and type(user.op) is not DefineSizes:
                    if user.outputs[0] in self._results:
                        return True
                    pending += user.outputs
        return False

    def last_stage(self) -> Stage:
        whole = self._boundary
        effects = [node.outputs[0] for node in whole.graph.nodes if node.op.has_effects and node not in self._done]
        nodes = self._needed([*whole.graph.outputs, *effects])
        written = [whole.graph.inputs[position] for position in whole.written]
        return Stage(*self._closed(nodes, whole.graph.outputs, whole.result_strides, written, {}), (), ())

    def _closed(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        result_strides: tuple[tuple[int, ...], ...],
        written: Sequence[Value],
        steps: dict[Node, SetAside],
    ) -> tuple[Boundary, tuple[int, ...]]:
        """Return these nodes as a program of their own, and the slots of its inputs."""
        read = [value for node in nodes if type(node.op) is not DefineSizes for value in node.inputs]
        inputs = sorted({x for x in (*read, *outputs, *written) if x in self._slots}, key=self._slots.__getitem__)
        copies = {value: Value(value.type) for value in inputs if value.node is not None}
        kept = []
        for node in nodes:
            op, old, operands = node.op, node.outputs, tuple(map(copies.get, node.inputs, node.inputs))
            if type(op) is DefineSizes:
                node = _true(node)
            elif node in steps and isinstance(op, Library):
                old = (node.outputs[steps[node].flag],)
                node = Node(replace(op, routine=steps[node], types=(old[0].type,)), operands, node.source)
            elif operands != node.inputs:
                node = _copied(node, operands)
            copies.update(zip(old, node.outputs))
            kept.append(node)
        graph = Graph(tuple(map(copies.get, inputs, inputs)), tuple(kept), tuple(map(copies.get, outputs, outputs)))
        strides = tuple(self._strides[x] if x in self._strides else _dense_strides(x) for x in inputs)
        names = _symbols_in([[x.type for x in inputs], [node.op for node in kept], strides, result_strides])
        symbols = {name: value for name, value in self._symbols.items() if name in names}
        assert len(symbols) == len(names), "a stage uses a size that is not yet defined"
        boundary = Boundary(graph, strides, result_strides, tuple(map(inputs.index, written)), symbols)
        return boundary, tuple(map(self._slots.__getitem__, inputs))


def _true(node: Node) -> Node:
    return Node(ops.Full(b"\x01", node.outputs[0].type), (), node.source)


def _copied(node: Node, operands: tuple[Value, ...]) -> Node:
    """Return a node with other operands of the same types. Its type rule is not run, since that compares sizes."""
    copy = Node(node.op, operands, node.source, node.outputs[0].type)
    copy.outputs = tuple(Value(y.type, copy, y.known) for y in node.outputs)
    return copy
