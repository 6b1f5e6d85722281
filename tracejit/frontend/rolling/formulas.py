"""Tells which loops only spell out a formula over large arrays.

Rolled, such a loop would keep an array for each iteration if it fills a list or is differentiated. Unrolled, it is one
kernel whose values stay in the cache.
"""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node

_LARGE = 1 << 15  # elements
_MOST_CODE = 12_000  # additions, in all iterations together, since each is compiled
_LONGEST_FUNCTION = 20  # additions. A dearer one is a call
_ELEMENTWISE = (ops.Map, ops.Cast, ops.Broadcast, ops.Reshape, ops.Checkpoint)


def is_formula(body: Graph, count: int, with_rows: bool) -> bool:
    """Return whether so many iterations are elementwise work on large arrays, and not too much to compile.

    `with_rows`, they may also take and store whole rows, as the items of a list are.
    """

    def fuses(node: Node) -> bool:
        if not node.inputs or isinstance(node.op, _ELEMENTWISE):
            return True
        if isinstance(node.op, ops.Gather | ops.Scatter):
            picks_one = not node.inputs[-1].shape
            return picks_one and (with_rows or (type(node.op) is ops.Gather and not node.outputs[0].shape))
        return False

    maps = [(op, node.outputs[0]) for node in body.nodes if type(op := node.op) is ops.Map and node.outputs[0].shape]
    code = sum(min(ops.FUNCTIONS[op.name].cost, _LONGEST_FUNCTION) for op, _ in maps)
    if not maps or count * code > _MOST_CODE or not all(map(fuses, body.nodes)):
        return False
    return any(value.type.size >= _LARGE for _, value in maps)
