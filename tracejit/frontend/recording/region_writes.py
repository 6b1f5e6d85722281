"""Lets a loop or branch that writes to an argument run in the argument's own memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex
from tracejit.ir.graph import Graph, Node, Value, current_builder
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.regions import graph_of, types_of
from tracejit.ir.sizes import lowest, value_of
from tracejit.ir.updates import STORING, updated_operand, versions

_COST_OF_A_COPY = 4  # operations for each element, to copy an array and store what has changed


class RegionWrite(NamedTuple):
    """What a `Scan` or `Cond` writes to one array. It stands beside `Write` in a list of writes."""

    before: Value
    after: Value
    is_plain: bool  # it only updates and scatters, just where the user's code wrote
    is_whole: bool

    @property
    def size(self) -> int:
        return 0

    def region(self) -> None:
        return None

    @property
    def is_worth_repeating(self) -> bool:
        """Whether a run for its tests alone is sure to cost less than a copy of the array. Either way is right."""
        assert self.after.node is not None
        return _most_work(self.after.node) <= _COST_OF_A_COPY * value_of(self.after.type.size)


def region_write(before: Value, after: Value, has_plain_writes: bool) -> RegionWrite | None:
    """Return None unless a loop or branch made `after`.

    One with a library step works on a copy. Python drives it, so an interruption could leave it half done.
    """
    if (node := after.node) is None or not isinstance(node.op, Scan | Cond):
        return None
    position = updated_operand(after)
    is_update = position is not None and node.inputs[position] is before
    is_exact = has_plain_writes and not (is_complex(after.dtype) or _calls(node))
    return RegionWrite(before, after, is_exact and is_update, is_exact and _replaces(node, after))


def _replaces(node: Node, result: Value) -> bool:
    """Return whether a node is a loop that is sure to write every element of an array."""
    if not isinstance(op := node.op, Scan) or op.length is None or lowest(op.length) < 1:
        return False
    position = node.outputs.index(result)
    first = versions(op.body.outputs[position])[0]
    return first is not op.body.inputs[position] and not isinstance(first.op, Scan | Cond)


def _calls(node: Node) -> bool:
    return node.op.is_library or any(_calls(inner) for region in node.op.regions for inner in region.nodes)


def _most_work(node: Node) -> float:
    """Return a bound on the elements that a node visits, at the sizes of the traced call."""
    op = node.op
    if isinstance(op, Scan | Cond):
        count = 1 if isinstance(op, Cond) else math.inf if op.length is None else value_of(op.length)
        return count and count * (1 + sum(_most_work(inner) for region in op.regions for inner in region.nodes))
    if isinstance(op, ops.Movement) or not node.inputs:
        return 0
    if isinstance(op, ops.Bilinear):
        return math.prod(value_of(value.type.size) for value in node.inputs)
    visited = node.inputs[1:] if isinstance(op, (*STORING, ops.Gather)) else node.inputs
    return max(value_of(value.type.size) for value in (*visited, *(() if isinstance(op, STORING) else node.outputs)))


def make_conditional(node: Node, gate: Value) -> None:
    """Change a loop or branch into one that leaves its arrays as they are unless `gate` is true."""
    op, types = node.op, types_of(node.inputs)
    assert isinstance(op, Scan | Cond)

    def skipped(*operands: Value) -> list[Value]:
        positions = range(op.carried) if isinstance(op, Scan) else map(updated_operand, node.outputs)
        kept = {value: operands[n] for value, n in zip(node.outputs, positions) if n is not None}
        return [kept.get(value) or ops.full(0, value.type) for value in node.outputs]

    source = current_builder().source
    branches: tuple[Graph, Graph] = graph_of(skipped, types, source), graph_of(op.results, types, source)
    node.op, node.inputs = Cond(branches), (gate, *node.inputs)
