"""Decides which values of a region its derivative computes again, and which are saved for it: its *residuals*.

A value is *steady* if it is the same in every iteration of the loops around it, so that keeping it costs nothing. Any
other is saved once for each iteration. So of a large array that changes, only the elements that were read are saved.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.ops.calls import Call
from tracejit.ir.ops.compound import Control, RegionDerivative
from tracejit.ir.ops.constants import Full
from tracejit.ir.ops.contraction import Contract
from tracejit.ir.ops.fewest_bytes import stops_gradient, worth_recomputing
from tracejit.ir.ops.indexing import Gather
from tracejit.ir.ops.movement import Broadcast, Concat, Movement, Pad, Slice
from tracejit.ir.ops.region_rules import tangent_graph
from tracejit.ir.ops.scalar import FUNCTIONS, Cast, Map
from tracejit.ir.regions import dependents, free_values

_CHEAP = 8  # the most that a scalar function may cost, in additions, to be computed again rather than saved
_EXPANSION, _LARGE = 4, 1 << 16  # a result with this factor more elements, and this many, is worth dearer work


def linear_region(
    region: Graph,
    derivative: RegionDerivative,
    moving: Sequence[bool],
    states: Sequence[Value],
    rows: Sequence[Value] = (),
    bulky: Sequence[Value] = (),
) -> tuple[Graph, list[Value]]:
    """Return the graph from the tangents of a region's inputs to those of its `moving` outputs, and its free values.

    Of the region's inputs, `states` change and have to be saved, while `rows` change but are at hand. The rest are at
    hand too, but a read from one that is `bulky` is saved, so that the loops further out need not save the whole.
    """
    states = [*states, *[value for tape in derivative.tapes for value in tape.before]]
    nodes = _recomputed(Graph(region.inputs, tuple(derivative.primal), ()), states, rows, bulky, derivative.repeated)
    graph = tangent_graph(derivative.inputs, [*nodes, *derivative.linear], region.outputs, derivative, moving)
    if more := _saving_bytes(free_values(graph), {*region.inputs}.difference(states), nodes):
        nodes = [node for node in derivative.primal if node in more]
        graph = tangent_graph(derivative.inputs, [*nodes, *derivative.linear], region.outputs, derivative, moving)
    return graph, free_values(graph)


def _recomputed(
    graph: Graph, states: Sequence[Value], rows: Sequence[Value], bulky: Sequence[Value], repeated: Container[Node]
) -> list[Node]:
    """Return the nodes that do not change, and those that are cheap and need no more saved than their results."""
    changing, unsteady, carried = {*states, *rows}, dependents(graph, bulky), set(states)
    # For each value, what has to be saved in order to compute it again.
    needs: dict[Value, frozenset[Value]] = {value: frozenset() for value in graph.inputs if value not in carried}
    found = []
    for node in graph.nodes:
        if node in repeated:  # only other such nodes and linear ones use its results
            found.append(node)
            continue
        saved = frozenset().union(*[needs.get(value, {value}) for value in node.inputs])
        if _reads_part(node, unsteady):
            changing.update(node.outputs)
            continue
        if not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            room = node.outputs[0].type.size
            if not (_is_cheap(node) or _expands(node, saved)) or any(value.type.size > room for value in saved):
                continue
            # The states are nearly always saved anyway, so they are left out of the sum.
            if sum(value.type.size for value in saved - carried) > room:
                continue
        needs |= dict.fromkeys(node.outputs, saved)
        found.append(node)
    return found


def _saving_bytes(saved: Sequence[Value], at_hand: set[Value], recomputed: Sequence[Node]) -> set[Node]:
    """Return more nodes to compute again than `recomputed`, if fewer large arrays would then be saved.

    A derivative of an activation may need its operand and several values within it, which all follow from the first.
    """
    saved = [value for value in saved if value not in at_hand]
    values = worth_recomputing(saved, at_hand.__contains__)
    large = {value for value in values.intersection(saved) if value.shape and value.type.size >= _LARGE}
    found, pending = set[Node](), [*large]
    while pending:
        value = pending.pop()
        if value.node and value.node not in found and (value in values or isinstance(value.op, Broadcast | Full)):
            found.add(value.node)
            pending += value.operands
    return found and found.union(recomputed)


def _reads_part(node: Node, arrays: set[Value]) -> bool:
    """Return whether a node may read just a few elements of one of these arrays."""
    read = node.inputs if isinstance(node.op, Control) else node.inputs[: isinstance(node.op, Gather | Slice)]
    return any(value in arrays and value.shape for value in read)


def _expands(node: Node, saved: frozenset[Value]) -> bool:
    """Return whether a result is far larger than what it is made from, as the scores of attention are."""
    sources = node.inputs if isinstance(node.op, Contract) else saved
    is_local = isinstance(node.op, Call | Contract | Map) and node.outputs[0].type.size >= _LARGE
    return is_local and _EXPANSION * sum(value.type.size for value in sources) <= node.outputs[0].type.size


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, Map):
        return FUNCTIONS[node.op.name].cost <= _CHEAP and not stops_gradient(node.op)
    return isinstance(node.op, Cast | Movement | Pad | Gather | Concat)
