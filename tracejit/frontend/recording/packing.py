"""Puts the Python numbers of one dtype in one input, since each input costs every call an array of its own."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tracejit.frontend.core.trace import Trace
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Graph, Node, Shape, Value

Inputs = dict[str, tuple[Value, Shape]]


def pack_scalars(trace: Trace, graph: Graph, inputs: Inputs) -> tuple[Graph, Inputs]:
    """Pack scalar inputs into one array.

    The inputs that are packed become results of nodes, each just before its first use.
    """
    groups: dict[np.dtype, list[str]] = defaultdict(list)
    for expression, (value, _) in inputs.items():
        if expression in trace.scalars:
            groups[value.dtype].append(expression)
    inputs, places, constant = dict(inputs), {}, trace.guard_function.constant
    for dtype, expressions in groups.items():
        if len(expressions) > 1:
            pack, names = Value(ArrayType((len(expressions),), dtype)), map(trace.scalars.__getitem__, expressions)
            places.update({inputs.pop(expression)[0]: (pack, place) for place, expression in enumerate(expressions)})
            inputs[f"{constant(np.array)}(({', '.join(names)}), {constant(dtype)})"] = pack, (1,)
    if not places:
        return graph, inputs
    nodes: list[Node] = []

    def unpack(value: Value, user: Node | None) -> None:
        pack, place = places.pop(value)
        source = (user or trace.builder).source
        nodes.append(Node(ops.Slice(ops.Section.box([place], [1])), (pack,), source))
        nodes.append(Node(ops.Reshape(()), nodes[-1].outputs, source))
        value.node, nodes[-1].outputs = nodes[-1], (value,)

    for node in graph.nodes:
        for operand in node.inputs:
            if operand in places:
                unpack(operand, node)
        nodes.append(node)
    for value in list(places):
        unpack(value, None)
    return Graph(graph.inputs, tuple(nodes), graph.outputs), inputs
