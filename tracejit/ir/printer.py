"""Graphs as text."""

from collections.abc import Iterable, Iterator
from itertools import islice

from tracejit.ir.graph import Graph, Value
from tracejit.ir.ops import Map

_LONGEST_LINE = 400  # of a text that is cut short anyway


def format_graph(graph: Graph, most: int | None = None) -> str:
    """Return a graph as text, in at most `most` lines if that is given."""
    lines = _lines(graph, "")
    if most is None:
        return "\n".join(lines)
    shown = [line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in islice(lines, most)]
    return "\n".join(shown + ["  ..."] * (next(lines, None) is not None))


def _lines(graph: Graph, indent: str) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(value, f'%{len(names)}')}: {value.type}" for value in values)

    def use(values: Iterable[Value]) -> str:
        return ", ".join(names[value] for value in values)

    yield f"{indent}graph({define(graph.inputs)}):"
    for node in graph.nodes:
        name = node.op.name if isinstance(node.op, Map) else repr(node.op)
        text = f"{indent}  {define(node.outputs)} = {name} {use(node.inputs)}"
        yield f"{text.rstrip()}  # {node.source} {node.source.operation}"
        for region in node.op.regions:
            yield from _lines(region, indent + "    ")
    yield f"{indent}  return {use(graph.outputs)}"
