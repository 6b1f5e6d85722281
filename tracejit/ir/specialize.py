"""Replaces the symbolic sizes in ops, types and graphs with their present values."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from tracejit.ir.graph import Graph, Node, Op, Value
from tracejit.ir.sizes import Size, value_of

Anything = TypeVar("Anything")


def specialized(x: Anything, number: Callable[[Size], int] = value_of) -> Anything:
    """Return `x` with number(size) for each size in it, or `x` itself if it has none.

    It looks into tuples, lists, dicts, slices, dataclasses and graphs. By default it leaves no guard, so the result is
    for this call alone.
    """
    return _Specializer(number).visit(x)


def sizes_in(x: Any) -> list[Size]:
    """Return the symbolic sizes that `specialized` would replace, each once."""
    found: dict[str, Size] = {}
    specialized(x, lambda size: found.setdefault(size.text, size))
    return list(found.values())


class _Specializer:
    def __init__(self, number: Callable[[Size], int]) -> None:
        self._number = number
        self._copies: dict[int, Any] = {}  # of graphs, by id, since several ops may hold one

    def visit(self, x: Any) -> Any:
        kind = type(x)
        if kind is Size:
            return self._number(x)
        if kind is int:
            return x
        if kind is Graph:
            if id(x) not in self._copies:
                self._copies[id(x)] = self._graph(x)
            return self._copies[id(x)]
        if issubclass(kind, tuple) or kind is list:
            items = self._changed(x)
            return x if items is None else items if kind is list else tuple.__new__(kind, items)
        if kind is dict:
            return x if (items := self._changed([*x.values()])) is None else dict(zip(x, items))
        if kind is slice:
            return x if (items := self._changed([x.start, x.stop, x.step])) is None else slice(*items)
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(x)]
            if (items := self._changed([getattr(x, name) for name in names])) is not None:
                x = copy.copy(x)
                vars(x).clear()  # of cached properties
                vars(x).update(zip(names, items))
        return x

    def _changed(self, items: Any) -> list[Any] | None:
        new = [*map(self.visit, items)]
        return None if all(a is b for a, b in zip(items, new)) else new

    def _graph(self, graph: Graph) -> Graph:
        copies = {x: Value(new) for x in graph.inputs if (new := self.visit(x.type)) is not x.type}
        nodes = []
        for node in graph.nodes:
            op: Op = self.visit(node.op)
            if op is not node.op or not copies.keys().isdisjoint(node.inputs):
                old, node = node, Node(op, tuple(map(copies.get, node.inputs, node.inputs)), node.source)
                copies.update(zip(old.outputs, node.outputs))
            nodes.append(node)
        if not copies:
            return graph
        inputs, outputs = (tuple(map(copies.get, values, values)) for values in (graph.inputs, graph.outputs))
        return Graph(inputs, tuple(nodes), outputs)
