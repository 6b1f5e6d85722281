"""Forward-mode differentiation: the linear half of a graph, run as it stands instead of being transposed."""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.graph import Builder, Graph, Node, Value, building, current_builder
from tracejit.ir.ops.library import UnknownTangent
from tracejit.passes.differentiate import Linearization


def pushforward_graph(derivative: Linearization, outputs: list[Value]) -> Graph:
    """From the tangents of the inputs to those of `outputs`. It uses values of the current builder as they are."""
    unplaced = set(derivative.coefficients)
    with building(Builder(current_builder().source)) as builder:
        pending: list[Node] = derivative.nodes[::-1]
        while pending:
            if missing := [value.node for value in pending[-1].inputs if value.node and value.node in unplaced]:
                pending += missing
            elif (node := pending.pop()) in unplaced or node not in derivative.coefficients:
                unplaced.discard(node)
                builder.nodes.append(node)
        return builder.finish(derivative.inputs, [*map(ops.or_zeros, derivative.outputs, outputs)])


def require_known_tangents(graph: Graph) -> None:
    """Transposing does this by itself."""
    pending = [graph]
    while pending:
        for node in pending.pop().nodes:
            if isinstance(node.op, UnknownTangent):
                raise node.op.error()
            pending += [node.op.body] if isinstance(node.op, ops.Call) else node.op.regions
