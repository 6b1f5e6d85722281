"""Reverse-mode differentiation: linearise, then transpose. Both yield ordinary graphs, so they nest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Builder, Graph, Node, Value, building, current_builder


class Linearization(NamedTuple):
    """The derivative of a graph at a point: linear `nodes` from input tangents to output tangents.

    Their other operands are residuals, values of the graph under construction.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value | None]


def linearize(graph: Graph) -> Linearization:
    """`graph` is a part of the current builder's, and may use its other values as constants."""
    tangents = {value: Value(value.type) for value in graph.inputs}
    inputs = list(tangents.values())
    with building() as builder:
        for node in graph.nodes:
            given = [tangents.get(value) for value in node.inputs]
            if any(given) and any(is_inexact(value.dtype) for value in node.outputs):
                operation = node.source.operation.removeprefix("grad ")
                builder.source = node.source._replace(operation=f"grad {operation}")
                results = zip(node.outputs, node.op.jvp(node, given), strict=True)
                tangents.update((value, tangent) for value, tangent in results if tangent is not None)
    linear, nodes = set(inputs), []
    for node in builder.nodes:
        if linear.isdisjoint(node.inputs):
            current_builder().nodes.append(node)
        else:
            linear.update(node.outputs)
            nodes.append(node)
    outputs = [tangents.get(value) for value in graph.outputs]
    return Linearization(inputs, nodes, [tangent if tangent in linear else None for tangent in outputs])


def transpose(derivative: Linearization, seeds: Sequence[Value]) -> list[Value]:
    """Add to the current builder the cotangents of the inputs, given those of the outputs."""
    builder = current_builder()
    outer_source = builder.source
    linear = {*derivative.inputs, *(value for node in derivative.nodes for value in node.outputs)}
    cotangents: dict[Value, Value] = {}

    def accumulate(value: Value, part: Value) -> None:
        cotangents[value] = _add(cotangents[value], part) if value in cotangents else part

    for output, seed in zip(derivative.outputs, seeds, strict=True):
        if output is not None:
            accumulate(output, seed)
    for node in reversed(derivative.nodes):
        (result,) = node.outputs
        if (cotangent := cotangents.pop(result, None)) is not None:
            builder.source = node.source
            for position, operand in enumerate(node.inputs):
                if operand in linear:
                    accumulate(operand, node.op.adjoint(node, cotangent, position))
    builder.source = outer_source
    return [ops.or_zeros(cotangents.get(value), value) for value in derivative.inputs]


def _add(total: Value, part: Value) -> Value:
    """Sparse parts are added where they lie. Padding each to full size would make loops quadratic."""
    if isinstance(part.op, ops.Pad) and part.op.fill == 0:
        section = part.op.section
        if 4 * part.operands[0].type.size <= part.type.size:
            return ops.Update(section)(total, ops.Slice(section)(total) + part.operands[0])
    if part.op == ops.Scatter(accumulate=True):
        base, *rest = part.operands
        if isinstance(base.op, ops.Full) and base.op.number == 0:
            return part.op(total, *rest)
    return total + part


def pullback_graph(derivative: Linearization, seeds: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The transpose as a closed graph from (*residuals, *seeds), and the residuals that it needs."""
    with building(Builder(current_builder().source)) as builder:
        graph = builder.finish(seeds, transpose(derivative, seeds))
    own = {*seeds, *(value for node in graph.nodes for value in node.outputs)}
    residuals = list(dict.fromkeys(value for node in graph.nodes for value in node.inputs if value not in own))
    return Graph((*residuals, *seeds), graph.nodes, graph.outputs), residuals
