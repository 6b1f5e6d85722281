"""Numbers values so that those which are computed alike, from the same inputs, get the same number."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from tracejit.ir.graph import Graph, Node, Op, Value
from tracejit.ir.ops import Const


class Numbering:
    """Numbers values by how they are computed, so that equal computations can be recognised.

    Ops that hold Python functions, which are made anew each time, are told apart by their types alone.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[Value, int] = {}

    def of(self, parameters: Sequence[Value], nodes: Iterable[Node], outputs: Iterable[Value]) -> tuple[int, ...]:
        """Return the number of each output.

        Parameters are known by their positions. A value that none of the nodes so far has made is just itself.
        """
        own = {value: self._number((position, value.type)) for position, value in enumerate(parameters)}
        self._values |= own
        for node in nodes:
            if node.outputs[0] not in own:
                key = self._form(node.op), *map(self._value, node.inputs)
                self._values |= {y: self._number((key, position, y.type)) for position, y in enumerate(node.outputs)}
        return tuple(map(self._value, outputs))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _value(self, value: Value) -> int:
        return self._values[value] if value in self._values else self._number(value)

    def _graph(self, graph: Graph) -> tuple[int, ...]:
        return self.of(graph.inputs, graph.nodes, graph.outputs)

    def _form(self, op: Op) -> Hashable:
        if op.regions:
            return type(op), *map(self._graph, op.regions)
        if isinstance(op, Const):
            return hash(op.array.tobytes())
        return op if op.foldable and not op.is_library else type(op).__name__
