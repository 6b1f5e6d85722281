"""Tells whether two values of a graph are computed alike, before any pass has merged them."""

from __future__ import annotations

from tracejit.ir.graph import Value
from tracejit.ir.ops.compound import Parameter

_MOST_COMPARED = 256  # nodes


def are_same(first: Value, second: Value) -> bool:
    """Return whether they are computed alike, as the two masks of `x[x > 0] = x[x > 0] * 2` are."""
    pending = [(first, second)]
    seen: set[tuple[Value, Value]] = set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        if a.node is None or b.node is None or len(seen) > _MOST_COMPARED:
            return False
        if type(a.op) is Parameter:  # its operand is only a sample
            return False
        if (a.op, a.type, a.node.outputs.index(a)) != (b.op, b.type, b.node.outputs.index(b)):
            return False
        if len(a.operands) != len(b.operands):
            return False
        seen.add(pair)
        pending += zip(a.operands, b.operands)
    return True
