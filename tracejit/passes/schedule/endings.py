"""Moves the elementwise work that ends a graph, such as an optimiser's, to where its operands are made.

As traced, every gradient waits for the end of the backward pass, and an argument's new contents wait for the store that
follows all the tests. Fusion brings those together within a segment. This does so for a graph that is cut into many.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.graph import Node, Value
from tracejit.ir.plan import Boundary
from tracejit.passes.graph.formulas import connected
from tracejit.passes.graph.repeats import is_view

_LEAST_ENDINGS = 12


def with_early_endings(boundary: Boundary) -> tuple[Boundary, set[Node]] | None:
    """Return the graph with each *ending* as early as it can be, and the nodes of those that are to stay out of loops.

    An ending is a connected part of the nodes after the last product that leads only to results, such as the update of
    one parameter and its moments. Outside any loop it is one segment, and so one pass over its arrays.
    Return None if there are too few to matter.
    """
    nodes = boundary.graph.nodes
    start = max((n for n, node in enumerate(nodes) if isinstance(node.op, ops.Bilinear)), default=len(nodes))
    tail = _tail(nodes[start:])
    own, core = set(tail), dict[Node | None, None]()
    for node in tail:
        if any(x.node in core or (x.shape and x.node not in own and _is_computed(x)) for x in node.inputs):
            core[node] = None
    endings = [group for group in connected([node for node in tail if node in core]) if not all(map(is_view, group))]
    if len(endings) < _LEAST_ENDINGS:
        return None
    ready, places = _readiness(boundary, tail), defaultdict(list)
    for ending in endings:
        place = max(ready[node] for node in ending)
        if place < start or any(type(node.op) is ops.Store for node in ending):
            places[place].append(ending)
    if not places:
        return None
    order: dict[Node, None] = {}
    apart = set[Node]()
    for position, node in enumerate(nodes):
        if node not in own:
            order[node] = None
        for ending in places.get(position, ()):
            added = _with_feeders(ending, order, ready)
            apart.update(added)
            order |= dict.fromkeys(added)
    return replace(boundary, graph=replace(boundary.graph, nodes=tuple(order | dict.fromkeys(tail)))), apart


def _is_computed(value: Value) -> bool:
    while value.node is not None and is_view(value.node):
        if isinstance(value.op, ops.Broadcast):
            return False
        (value,) = value.operands
    return bool(value.operands)


def _tail(nodes: Sequence[Node]) -> list[Node]:
    """Return the elementwise nodes and whole stores that no other kind of node waits for."""
    needed, found = set[Value](), []
    for node in reversed(nodes):
        op = node.op
        is_plain = isinstance(op, ops.Map | ops.Cast | ops.Full) or is_view(node) or op == ops.Store(())
        if is_plain and node.outputs[0] not in needed:
            found.append(node)
        else:
            needed.update(node.inputs)
    return found[::-1]


def _readiness(boundary: Boundary, tail: Sequence[Node]) -> dict[Node, int]:
    """Return the position of the last other node that each node of the tail has to follow.

    That includes the readers of an argument which it overwrites, and every library step, since one may end the call.
    """
    graph, own = boundary.graph, set(tail)
    shown = {graph.inputs[position]: graph.inputs[position] for position in boundary.written}  # by views too
    last_read: dict[Value, int] = {}
    positions: dict[Node | None, int] = {None: 0}
    floor = 0
    for position, node in enumerate(graph.nodes):
        if is_view(node) and node.inputs[0] in shown:
            shown[node.outputs[0]] = shown[node.inputs[0]]
        if node not in own:
            positions[node] = position
            floor = position if node.op.is_library or node.op.has_effects else floor
            last_read |= {shown[value]: position for value in node.inputs if value in shown}
    finals = zip(graph.outputs[len(boundary.result_strides) :], boundary.written)
    waits = {value: last_read.get(graph.inputs[position], 0) for value, position in finals}
    for node in tail:
        positions[node] = max(floor, waits.get(node.outputs[0], 0), *[positions[value.node] for value in node.inputs])
    return {node: positions[node] for node in tail}


def _with_feeders(ending: Sequence[Node], placed: dict[Node, None], tail: dict[Node, int]) -> list[Node]:
    """Return an ending's nodes, each after those of the tail that it needs, and with its last stores side by side."""
    used = {value for node in ending for value in node.inputs}
    stores = [node for node in ending if type(node.op) is ops.Store and node.outputs[0] not in used]
    feeding = [value.node for node in stores for value in node.inputs]
    pending = [*[node for node in ending if node not in stores], *feeding, *stores][::-1]
    found: dict[Node, None] = {}

    def is_missing(node: Node | None) -> bool:
        return node in tail and node not in placed and node not in found

    while pending:
        if (node := pending[-1]) is None or not is_missing(node):
            pending.pop()
        elif missing := [value.node for value in node.inputs if is_missing(value.node)]:
            pending += reversed(missing)
        else:
            found[node] = None
    return [*found]
