"""Makes the derivative of a checkpointed function use copies of its values, which the backward pass computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from tracejit.ir import ops
from tracejit.ir.derived import derived
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.ops.recomputing import is_repeatable

_Copy = tuple[Value, int]  # a value, as the backward pass of a scope sees it


class Recomputation:
    """The checkpointed calls of a graph, each of which is a *scope*, and the copies of their values.

    A scope's copies start from a `Recall` of each value that it keeps. If another scope encloses it, those values are
    themselves that one's copies.
    """

    def __init__(self, graph: Graph) -> None:
        self._members: dict[int, set[Node]] = defaultdict(set)
        self._innermost: dict[Node, int] = {}
        self._enclosing: dict[int, int | None] = {}
        self._copies: dict[_Copy, Value] = {}
        markers = [node for node in graph.nodes if type(node.op) is ops.Checkpoint]
        own = set(graph.nodes) if markers else set()
        for marker in reversed(markers):  # an enclosing scope's come after those that it encloses
            self._add_members(marker, own)
        self._once: set[Node] = set()
        for node in filter(self._innermost.__contains__, graph.nodes if markers else ()):
            if not is_repeatable(node.op) or self._narrows_kept_value(node):
                self._once.add(node)

    def _add_members(self, marker: Node, own: set[Node]) -> None:
        assert isinstance(marker.op, ops.Checkpoint)
        scope, (result, *kept) = marker.op.scope, marker.inputs
        self._enclosing.setdefault(scope, self._innermost.get(marker))
        pending, ends, members = [result], set(kept), self._members[scope]
        while pending:
            value = pending.pop()
            if (node := value.node) and node in own and not (value in ends or value.known or node in members):
                members.add(node)
                self._innermost[node] = scope
                pending += node.inputs

    def _narrows_kept_value(self, node: Node) -> bool:
        """Return whether a node's result is the better one to keep, as the mask in `rng.random(shape) < rate` is."""
        if not isinstance(node.op, ops.Map | ops.Cast):
            return False
        arrays = [x for x in node.inputs if not isinstance(x.op, ops.Full | ops.Broadcast)]
        itemsize = node.outputs[0].dtype.itemsize
        return bool(arrays) and all(x.node in self._once and x.dtype.itemsize > itemsize for x in arrays)

    def covers(self, node: Node) -> bool:
        """Return whether the derivative of a node is to use copies."""
        return node in self._innermost and node not in self._once

    def redirect(self, node: Node, derivative: Sequence[Node], tangents: Container[Value]) -> list[Node]:
        """Make the new nodes of a node's derivative use copies, and return the nodes of those that are new too."""
        scope, own, made = self._innermost[node], set(derivative), list[Node]()
        for each in derivative:
            each.inputs = tuple(
                [x if x in tangents or x.node in own else self._copy(x, scope, node, made) for x in each.inputs]
            )
        return made

    def _copy(self, value: Value, scope: int, user: Node, made: list[Node]) -> Value:
        pending, copies = [(value, scope)], self._copies
        while pending:
            wanted = pending[-1]
            if wanted in copies:
                pending.pop()
            elif missing := [each for each in self._needs(*wanted) if each not in copies]:
                pending += reversed(missing)
            else:
                self._make(*pending.pop(), user, made)
        return copies[value, scope]

    def _is_computed(self, value: Value, scope: int) -> bool:
        return value.node in self._members[scope] and value.node not in self._once

    def _needs(self, value: Value, scope: int) -> list[_Copy]:
        if self._is_computed(value, scope):
            return [(x, scope) for x in value.operands[: 1 if type(value.op) is ops.Checkpoint else None]]
        enclosing = self._enclosing[scope]
        return [] if enclosing is None or value.known else [(value, enclosing)]

    def _make(self, value: Value, scope: int, user: Node, made: list[Node]) -> None:
        operands, node = tuple([self._copies[each] for each in self._needs(value, scope)]), value.node
        if value.known:
            self._copies[value, scope] = value
        elif node is None or not self._is_computed(value, scope):
            made.append(Node(ops.Recall(scope), operands or (value,), derived(user.source)))
            self._copies[value, scope] = made[-1].outputs[0]
        elif type(node.op) is ops.Checkpoint:
            self._copies[value, scope] = operands[0]
        else:
            made.append(Node(node.op, operands, node.source))
            self._copies.update(((old, scope), new) for old, new in zip(node.outputs, made[-1].outputs))
