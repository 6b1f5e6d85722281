"""Moves the stores of a `cond` out of its branches, so that they can be masked like any others."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.frontend.core.views import Edit
from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Value, building
from tracejit.ir.ops import Cond, Control


class BranchWrite(NamedTuple):
    """What the two branches of a `cond` write to one array. It stands beside `Write` in a list of writes."""

    before: Value
    after: Value
    sides: tuple[list[tuple[ops.Store, tuple[Value, ...]]], ...]  # each store with its part and indices, in the branch
    is_whole: bool

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def size(self) -> int:
        return sum(operands[0].type.size for side in self.sides for _, operands in side)

    def region(self) -> None:
        return None

    def edits(self) -> list[Edit]:
        """Makes each branch return what it would store, and returns the stores, masked by the choice."""
        node, found = self.after.node, []
        assert node is not None
        for side, stores in enumerate(self.sides):
            is_taken = ops.apply("equal", node.inputs[0], bool(side))
            found += [Edit(store, _also_returned(node, side, operands), is_taken) for store, operands in stores]
        return found


def branch_write(before: Value, after: Value) -> BranchWrite | None:
    """Return None unless a `cond` made `after`, with no loop or branch inside it that writes.

    Each update and scatter in it must be one that the user's code made as such, without a mask.
    """
    if (node := after.node) is None or not isinstance(node.op, Cond):
        return None
    sides, wholes = [], []
    for branch in node.op.branches:
        value = final = branch.outputs[node.outputs.index(after)]
        stores: list[tuple[ops.Store, tuple[Value, ...]]] = []
        while isinstance(op := value.op, ops.Update | ops.Scatter):
            store = ops.Store((), op) if isinstance(op, ops.Scatter) else ops.Store((ops.Slice(op.section),))
            stores.insert(0, (store, value.operands[1:]))
            value = value.operands[0]
        if isinstance(value.op, Control):
            return None
        wholes.append(dict(zip(branch.inputs, node.inputs[1:])).get(value) is not before)
        if wholes[-1]:
            stores = [(ops.Store(), (final,))]
        sides.append(stores)
    return BranchWrite(before, after, tuple(sides), all(wholes))


def _also_returned(node: Node, side: int, values: tuple[Value, ...]) -> tuple[Value, ...]:
    """Add these values of one branch to the results of a `cond`. The other branch gives zeros."""
    branches = []
    for number, branch in enumerate(node.op.regions):
        with building() as builder:
            builder.source = node.source
            added = values if number == side else tuple(ops.full(0, value.type) for value in values)
        branches.append(Graph(branch.inputs, (*branch.nodes, *builder.nodes), branch.outputs + added))
    results = tuple(Value(value.type, node) for value in values)
    node.op, node.outputs = Cond((branches[0], branches[1])), node.outputs + results
    return results
