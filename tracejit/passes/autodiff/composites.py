"""Compositions whose derivatives are better than the chain rule makes them.

A length (an absolute value, modulus or norm) has a kink at zero, but its square has none. An exponential overflows,
but the logistic function that is written with it has long been flat by then.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Node, Value

_MOST_MOVES = 6
_LENGTHS = frozenset(map(ops.Map, ("absolute", "copysign", "hypot", "modulus")))
_QUOTIENTS = ops.Map("divide"), ops.Map("reciprocal")
_ADD, _MULTIPLY, _POWER, _EXP = map(ops.Map, ("add", "multiply", "power", "exp"))


def operand_tangents(node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
    """Return the tangents that a node's rule should see.

    They are marked at the kink of a length, and left out of a quotient whose divisor has overflowed.
    """
    if node.op in _LENGTHS:
        at = ops.apply("equal", node.outputs[0], 0)
        return [tangent and ops.Kink()(tangent, x, at) for tangent, x in zip(tangents, node.inputs)]
    if node.op in _QUOTIENTS and tangents[-1] is not None and (exponent := _logistic_exponent(node.inputs[-1])):
        has_overflowed = ops.apply("equal", node.inputs[-1], math.inf) & (exponent < math.inf)
        return [*tangents[:-1], ops.where(has_overflowed, 0, tangents[-1])]
    return tangents


def _logistic_exponent(divisor: Value) -> Value | None:
    """Return the x of constant + exp(x), unless it is chosen by sign, as it is in the forms that cannot overflow."""
    if divisor.op is not _ADD or not any(isinstance(x.op, ops.Full) for x in divisor.operands):
        return None
    exponents = [x.operands[0] for x in divisor.operands if x.op is _EXP and x.dtype.kind != "c"]
    return next((x for x in exponents if x.op is not ops.Map("where")), None)


def tangent_of_power(node: Node, tangents: Mapping[Value, Value]) -> Value | None:
    """Return the tangent of the square, or a higher power, of a length by way of the sum of squares.

    Return None for any other node.
    """
    if node.op is _MULTIPLY and node.inputs[0] is node.inputs[1]:
        exponent = 2.0
    elif node.op is _POWER and isinstance(given := node.inputs[1].op, ops.Full) and given.number.real >= 2:
        exponent = float(given.number.real)
    else:
        return None
    if (change := _tangent_of_square(node.inputs[0], tangents)) is None or exponent == 2:
        return change
    return change * (ops.apply("power", node.inputs[0], exponent - 2) * (exponent / 2))


def _tangent_of_square(length: Value, tangents: Mapping[Value, Value], moves: int = _MOST_MOVES) -> Value | None:
    """Return the tangent of a length's square.

    Return None unless it is a length, or is made of lengths that have only been moved.
    """
    op = length.op
    if length not in tangents or length.node is None or length.dtype.kind == "c":
        return None
    if isinstance(op, ops.Movement | ops.Cast | ops.Concat | ops.Gather) and moves:
        parts = [_tangent_of_square(x, tangents, moves - 1) if is_inexact(x.dtype) else x for x in length.operands]
        return op(*filter(None, parts)) if all(parts) else None
    if isinstance(op, ops.Checkpoint):
        return _tangent_of_square(length.operands[0], tangents, moves)
    if isinstance(op, ops.Length) and length is length.node.outputs[0]:
        return tangents.get(length.node.outputs[1])
    if op in _LENGTHS:
        sides = length.operands[:1] if op is ops.Map("copysign") else length.operands
        return reduce(_ADD, [(tangents[x] * x) * 2 for x in sides if x in tangents])
    return None
