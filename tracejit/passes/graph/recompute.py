"""Computes elementwise values again where they are needed much later, as by a backward pass, if that keeps fewer bytes.

It works on the order of a simplified graph, so it needs to know nothing of derivatives. A network's peak of memory is
where most values wait, and those are the ones to choose among.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Op, Value
from tracejit.ir.ops.fewest_bytes import is_whole_view, worth_recomputing
from tracejit.ir.regions import independent_values, pruned
from tracejit.passes.graph.formulas import connected, is_one_pass

_WORTH_SAVING = 1 << 24  # bytes. Fewer stay in the cache, where loading beats computing
_LONG_WAIT = 2  # products or loops between two uses of a value
_MANY_WAITING = 24  # values, which are worth saving even if they only wait for a reduction
_COSTLY = 20  # additions, as an exponential takes
_LARGEST_GROUP = 64  # values that are computed together, and might all be alive again at once


def recompute(graph: Graph) -> Graph:
    """Return the graph with the nodes after its peak using copies of the values that are not worth keeping."""
    if (peak := _peak(graph)) is None:
        return graph
    waiting, busy = _waiting(graph, peak)
    fixed = independent_values(graph) if waiting else set()
    at_hand = {*graph.inputs, *graph.outputs, *fixed, *busy}
    values = worth_recomputing(waiting, at_hand.__contains__)
    scopes: dict[Value, int] = {}
    # Convolutions are planned together, and their kernels already compute cheap operands as they copy them.
    saved, least_cost = 0, _COSTLY if any(type(node.op) is ops.Conv for node in graph.nodes) else 1
    for number, group in enumerate(connected([node for node in graph.nodes if node.outputs[0] in values]), 1):
        own = {node.outputs[0] for node in group}
        if max(map(_cost, own)) < least_cost:
            continue
        if len(own) <= _LARGEST_GROUP or _is_second_formula(graph, peak, group):
            scopes |= dict.fromkeys(own, -number)
            saved += _bytes(own.intersection(waiting))
    return _with_copies(graph, peak, scopes, fixed) if saved >= _WORTH_SAVING else graph


def _is_second_formula(graph: Graph, peak: int, group: list[Node]) -> bool:
    """Return whether a group's late users could be one formula with a copy of it, but not with the group."""
    own, late = {node.outputs[0] for node in group}, graph.nodes[peak + 1 :]
    users = [node for node in late if not own.isdisjoint(node.inputs)]
    return bool(users) and is_one_pass(late, users) and not is_one_pass(graph.nodes, [*users, *group])


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.type.size * value.dtype.itemsize for value in values)


def _cost(value: Value) -> int:
    return ops.FUNCTIONS[value.op.name].cost if isinstance(value.op, ops.Map) else int(not is_whole_view(value))


def _is_heavy(node: Node) -> bool:
    return isinstance(node.op, ops.Bilinear | ops.Control) or node.op.is_library


def _peak(graph: Graph) -> int | None:
    """Return the position of the product or reduction that most elementwise values outlive, if there is one."""
    if not any(_is_heavy(node) or type(node.op) is ops.Reduce for node in graph.nodes):
        return None
    last_use: dict[Value, int] = {}
    changes = [0] * (len(graph.nodes) + 1)
    for position, node in reversed([*enumerate(graph.nodes)]):
        end = last_use.get(node.outputs[0], position)
        if isinstance(node.op, ops.Map | ops.Cast):
            changes[position], changes[end] = changes[position] + 1, changes[end] - 1
        for value in node.inputs:
            last_use[value] = max(last_use.get(value, 0), end if is_whole_view(node.outputs[0]) else position)
    alive = [*accumulate(changes)]
    places = [position for position, node in enumerate(graph.nodes) if _is_heavy(node) or type(node.op) is ops.Reduce]
    return peak if alive[peak := max(places, key=alive.__getitem__)] > 1 else None


def _waiting(graph: Graph, peak: int) -> tuple[list[Value], list[Value]]:
    """Return the values that are needed after the peak: those that wait long for it, and the others."""
    clock = [*accumulate(map(_is_heavy, graph.nodes))]
    before = {x: time for node, time in zip(graph.nodes[: peak + 1], clock) for x in (*node.inputs, *node.outputs)}
    waits: dict[Value, int] = {}
    for node, time in zip(graph.nodes[peak + 1 :], clock[peak:]):
        for value in filter(before.__contains__, node.inputs):
            waits.setdefault(value, time - before[value])
    long = [value for value, wait in waits.items() if wait >= _LONG_WAIT]
    if not long and sum(isinstance(value.op, ops.Map) for value in waits) >= _MANY_WAITING:
        return [*waits], []
    return long, [value for value, wait in waits.items() if wait < _LONG_WAIT]


def _with_copies(graph: Graph, peak: int, scopes: dict[Value, int], fixed: set[Value]) -> Graph:
    """Return the graph with a copy of each value in `scopes` just before its first use after the peak.

    Elementwise users share one copy, and the others another. Otherwise what both need would be stored between them.
    """
    nodes = [*graph.nodes[: peak + 1]]
    renamed: dict[Value, Value] = {}  # the results of the nodes after the peak
    copies: dict[tuple[Value, int], Value] = {}  # by scope. That of a kept value is a `Recall`

    def added(op: Op, operands: Iterable[Value], source: Source) -> tuple[Value, ...]:
        nodes.append(Node(op, tuple(operands), source))
        return nodes[-1].outputs

    def copy(root: Value, scope: int, user: Node) -> Value:
        pending = [root]
        while pending:
            if (value := pending[-1], scope) in copies:
                pending.pop()
            elif value.node is None or value not in scopes:
                copies[value, scope] = value if value in fixed else added(ops.Recall(scope), [value], user.source)[0]
            elif missing := [x for x in value.operands if (x, scope) not in copies]:
                pending += reversed(missing)
            else:
                (copies[value, scope],) = added(
                    value.node.op, [copies[x, scope] for x in value.operands], value.node.source
                )
        return copies[root, scope]

    for user in graph.nodes[peak + 1 :]:
        kind = isinstance(user.op, ops.Map | ops.Cast)
        operands = [copy(x, 2 * scopes[x] + kind, user) if x in scopes else renamed.get(x, x) for x in user.inputs]
        renamed.update(zip(user.outputs, added(user.op, operands, user.source)))
    return pruned(replace(graph, nodes=tuple(nodes)), [renamed.get(x, x) for x in graph.outputs])
