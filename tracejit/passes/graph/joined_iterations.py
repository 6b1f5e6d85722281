"""Joins several iterations of an elementwise loop over large arrays, so that they take one pass over memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.assumptions import choice
from tracejit.ir.graph import Graph, Node, Value, current_builder, inline
from tracejit.ir.ops import Scan
from tracejit.ir.regions import dependents, graph_of, rewritten, types_of
from tracejit.ir.sizes import Size

_WORTH_JOINING = 1 << 13  # elements, which no longer fit the nearest cache
_MOST_WORK = 40  # of the iterations that are joined, in additions for each element
_MOST_JOINED = 16
_INLINED = (ops.Map, ops.Cast, ops.Movement, ops.Gather, ops.Full, ops.Const, ops.Iota, ops.SizeValue)


def join_iterations(graph: Graph) -> Graph:
    """Return the graph with those loops replaced. No result changes, since no sum is regrouped."""
    factors = {node: factor for node in graph.nodes if type(node.op) is Scan and (factor := _factor(node.op)) > 1}

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node not in factors:
            return None
        op = node.op
        assert isinstance(op, Scan) and op.length is not None
        rounds, rest = divmod(op.length, factors[node])
        for length, copies in (rounds, factors[node]), (rest, 1) if type(rest) is Size else (1, rest):
            if type(length) is Size or length * copies:
                operands[: op.carried] = replace(op, body=_repeated(op, copies), length=length).results(*operands)
        return operands[: op.carried]

    return rewritten(graph, rewrite) if factors else graph


@choice
def _factor(op: Scan) -> int:
    """Return how many iterations to join."""
    body = op.body
    if op.length is None or len(body.inputs) > op.carried + op.shared or len(body.outputs) > op.carried:
        return 1
    arrays = [value for value in body.inputs[: op.carried] if value.shape]
    changing = dependents(body, arrays)
    is_elementwise = all(isinstance(value.op, ops.Map | ops.Cast | None) for value in changing)
    if not (arrays and is_elementwise and all(isinstance(node.op, _INLINED) for node in body.nodes)):
        return 1
    if min(value.type.size for value in arrays) < _WORTH_JOINING:
        return 1
    maps = [node.op for node in body.nodes if isinstance(node.op, ops.Map) and node.outputs[0].shape]
    return min(_MOST_JOINED, _MOST_WORK // max(1, sum(ops.FUNCTIONS[each.name].cost for each in maps)))


def _repeated(op: Scan, copies: int) -> Graph:
    def iterations(*inputs: Value) -> Sequence[Value]:
        carried: Sequence[Value] = inputs[: op.carried]
        for _ in range(copies):
            carried = inline(op.body, [*carried, *inputs[op.carried :]])
        return carried

    return graph_of(iterations, types_of(op.body.inputs), current_builder().source)
