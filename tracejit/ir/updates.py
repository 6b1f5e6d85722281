"""Follows an array back through the ops that change some of its elements and leave the rest alone."""

from __future__ import annotations

from collections.abc import Iterator

from tracejit.ir.graph import Value
from tracejit.ir.ops import Cond, Scan, Scatter, Store, Update

STORING = (Update, Scatter, Store)  # the ops that can run in the memory of their first operand


def updated_operand(value: Value) -> int | None:
    """Return the position of the operand that a value is an update of, or None if it is a new array.

    A loop or branch counts if every path through it does nothing else to that operand.
    """
    if (node := value.node) is None or not isinstance(op := node.op, Scan | Cond):
        return 0 if isinstance(value.op, STORING) else None
    result = node.outputs.index(value)
    if isinstance(op, Scan):
        return (
            result if result < op.carried and versions(op.body.outputs[result])[0] is op.body.inputs[result] else None
        )
    firsts = [(branch.inputs, versions(branch.outputs[result])[0]) for branch in op.branches]
    positions = {1 + inputs.index(first) if first.node is None else None for inputs, first in firsts}
    return positions.pop() if len(positions) == 1 else None


def versions(value: Value) -> list[Value]:
    """Return the contents that an array has had, from the first to `value`. Each is an update of the one before."""
    found = [value]
    while (position := updated_operand(found[-1])) is not None:
        found.append(found[-1].operands[position])
    return found[::-1]


def nested_updates(value: Value) -> Iterator[Value]:
    """Yield a value that is an update and, if a loop or branch makes it, the updates of the same array inside that."""
    yield value
    assert value.node is not None
    for region in value.node.op.regions:
        for inner in versions(region.outputs[value.node.outputs.index(value)])[1:]:
            yield from nested_updates(inner)
