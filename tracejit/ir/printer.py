"""Graphs as text."""

from collections.abc import Iterable

from tracejit.ir.graph import Graph, Value
from tracejit.ir.ops import Map


def format_graph(graph: Graph, indent: str = "") -> str:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(value, f'%{len(names)}')}: {value.type}" for value in values)

    def use(values: Iterable[Value]) -> str:
        return ", ".join(names[value] for value in values)

    lines = [f"{indent}graph({define(graph.inputs)}):"]
    for node in graph.nodes:
        name = node.op.name if isinstance(node.op, Map) else repr(node.op)
        text = f"{indent}  {define(node.outputs)} = {name} {use(node.inputs)}"
        lines.append(f"{text.rstrip()}  # {node.source} {node.source.operation}")
        lines += [format_graph(region, indent + "    ") for region in node.op.regions]
    return "\n".join([*lines, f"{indent}  return {use(graph.outputs)}"])
