"""The derivatives of absolute values, moduli and norms, which have a kink at zero, and of their smooth powers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from tracejit.ir import ops
from tracejit.ir.graph import Node, Value

_LENGTHS = frozenset(map(ops.Map, ("absolute", "hypot", "modulus")))
_MULTIPLY, _POWER = ops.Map("multiply"), ops.Map("power")


def with_kinks(node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
    """The tangents of a node's operands, marked if its result is their length."""
    if node.op not in _LENGTHS:
        return tangents
    at = ops.apply("equal", node.outputs[0], 0)
    return [tangent and ops.Kink()(tangent, x, at) for tangent, x in zip(tangents, node.inputs)]


def tangent_of_power(node: Node, tangents: Mapping[Value, Value]) -> Value | None:
    """If `node` is the square of a length or a higher power, its tangent by way of the sum of squares."""
    if node.op is _MULTIPLY and node.inputs[0] is node.inputs[1]:
        exponent = 2.0
    elif node.op is _POWER and isinstance(given := node.inputs[1].op, ops.Full) and given.number.real >= 2:
        exponent = float(given.number.real)
    else:
        return None
    if (change := _tangent_of_square(node.inputs[0], tangents)) is None or exponent == 2:
        return change
    return change * (ops.apply("power", node.inputs[0], exponent - 2) * (exponent / 2))


def _tangent_of_square(length: Value, tangents: Mapping[Value, Value]) -> Value | None:
    op = length.op
    if length not in tangents or length.node is None or length.dtype.kind == "c":
        return None
    if isinstance(op, ops.Movement | ops.Cast):
        change = _tangent_of_square(length.operands[0], tangents)
        return change and op(change)
    if isinstance(op, ops.Length) and length is length.node.outputs[0]:
        return tangents.get(length.node.outputs[1])
    if op in _LENGTHS:
        return reduce(ops.Map("add"), [(tangents[x] * x) * 2 for x in length.operands if x in tangents])
    return None
