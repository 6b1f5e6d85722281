"""Making and remaking the closed graphs that ops hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tracejit.errors import Source
from tracejit.ir.graph import ArrayType, Builder, Graph, Node, Value, building, current_builder, inline

# Given a node and its new operands, the new results, or None to keep the node. A result that nothing uses may be None.
NodeRewrite = Callable[[Node, list[Value]], Sequence[Value | None] | None]


def types_of(values: Iterable[Value]) -> list[ArrayType]:
    return [value.type for value in values]


def graph_of(function: Callable[..., Sequence[Value]], types: Iterable[ArrayType], source: Source) -> Graph:
    """Return what `function` builds from values of these types. It must use no others."""
    inputs = [Value(type) for type in types]
    with building(Builder(source)) as builder:
        return builder.finish(inputs, function(*inputs))


def remade(graph: Graph) -> Graph:
    """Return a copy that shares no value with the graphs that it was pieced together from."""
    return graph_of(lambda *inputs: inline(graph, inputs), types_of(graph.inputs), Source())


def rewritten(graph: Graph, rewrite: NodeRewrite) -> Graph:
    """Return a copy of a graph in which `rewrite` has had the chance to replace each node."""

    def build(*inputs: Value) -> list[Value]:
        builder, copies = current_builder(), dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            builder.source, operands = node.source, [copies.get(value, value) for value in node.inputs]
            if (results := rewrite(node, operands)) is None:
                results = builder.add(node.op, tuple(operands))
            copies.update((value, result) for value, result in zip(node.outputs, results, strict=True) if result)
        return [copies[value] for value in graph.outputs]

    return graph_of(build, types_of(graph.inputs), graph.nodes[0].source)


def free_values(graph: Graph) -> list[Value]:
    """Return the values that a graph uses but does not define."""
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    used = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
    return list(dict.fromkeys(value for value in used if value not in own))


def closed(graph: Graph) -> tuple[Graph, list[Value]]:
    """Return a copy that takes the free values as further inputs, and those values."""
    free = free_values(graph)
    return remade(Graph((*graph.inputs, *free), graph.nodes, graph.outputs)), free


def pruned(graph: Graph, outputs: Iterable[Value]) -> Graph:
    """Return the graph with these outputs, and only the nodes that they need."""
    return Builder(nodes=list(graph.nodes)).finish(graph.inputs, list(outputs))


def used_inputs(graph: Graph) -> list[bool]:
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    return [value in used for value in graph.inputs]


def dependents(graph: Graph, roots: Iterable[Value]) -> set[Value]:
    """Return `roots`, and all that is computed from them."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def independent_values(graph: Graph) -> set[Value]:
    """Return the values that depend on no input. Unlike `known` ones, they may depend on sizes."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op.foldable and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found
