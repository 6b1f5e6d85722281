"""Interval analysis: the least and greatest number that an integer value of a graph can hold.

The bounds are sizes, so `x[i - 1]` in a loop over `range(1, len(x))` is in range at every length. They hold wherever
the value is computed, whichever branch it is in. Any guard that they need is left with the current assumptions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.ops.constants import SizeValue
from tracejit.ir.sizes import Size, assume_at_most, maximum, minimum, same

_DEEPEST = 24  # operations, beyond which a value counts as unknown


class IntegerRange(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    def lies_in(self, low: int, high: int) -> bool:
        """Return whether it may be relied on to lie between these bounds. Only True leaves a guard."""
        return assume_at_most(low, self.low) and assume_at_most(self.high, high)

    @property
    def is_natural(self) -> bool:
        return assume_at_most(0, self.low)


def range_of_dtype(dtype: np.dtype) -> IntegerRange:
    if dtype.kind == "b":
        return IntegerRange(0, 1)
    limits = np.iinfo(dtype)
    return IntegerRange(int(limits.min), int(limits.max))


def _product(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    if a.is_natural and b.is_natural:
        return IntegerRange(a.low * b.low, a.high * b.high)
    corners = [x * y for x in a for y in b]
    return IntegerRange(minimum(*corners), maximum(*corners))


def _quotient(a: IntegerRange, b: IntegerRange) -> IntegerRange | None:
    if not assume_at_most(1, b.low):
        return None
    if same(b.low, b.high):
        return IntegerRange(a.low // b.low, a.high // b.low)
    return IntegerRange(0 if a.is_natural else minimum(a.low, 0), maximum(a.high, 0))


def _masked(a: IntegerRange, b: IntegerRange) -> IntegerRange | None:
    highs = [each.high for each in (a, b) if each.is_natural]
    return IntegerRange(0, minimum(*highs)) if highs else None


def _mixed_bits(a: IntegerRange, b: IntegerRange) -> IntegerRange | None:
    """Return the bounds of `|` or `^`, which set no bit above those of their operands."""
    if Size in map(type, (*a, *b)):
        return None
    top = 1 << max(max(high, ~low, 0).bit_length() for low, high in (a, b))
    return IntegerRange(0 if a.low >= 0 and b.low >= 0 else -top, top - 1)


def _shifted(shift: Callable[[IntegerRange, IntegerRange], IntegerRange | None]) -> Callable[..., IntegerRange | None]:
    def rule(a: IntegerRange, b: IntegerRange) -> IntegerRange | None:
        is_small = Size not in map(type, b) and b.low >= 0 and b.high < 64
        return shift(a, IntegerRange(1 << b.low, 1 << b.high)) if is_small else None

    return rule


# Each gives the bounds of the exact result, which may not fit the dtype.
RULES: dict[str, Callable[..., IntegerRange | None]] = {
    "add": lambda a, b: IntegerRange(a.low + b.low, a.high + b.high),
    "subtract": lambda a, b: IntegerRange(a.low - b.high, a.high - b.low),
    "negative": lambda a: IntegerRange(-a.high, -a.low),
    "multiply": _product,
    "floor_divide": _quotient,
    "remainder": lambda a, b: IntegerRange(0, b.high - 1) if assume_at_most(1, b.low) else None,
    "absolute": lambda a: IntegerRange(0, maximum(-a.low, a.high)),
    "maximum": lambda a, b: IntegerRange(maximum(a.low, b.low), maximum(a.high, b.high)),
    "minimum": lambda a, b: IntegerRange(minimum(a.low, b.low), minimum(a.high, b.high)),
    "where": lambda _, a, b: IntegerRange(minimum(a.low, b.low), maximum(a.high, b.high)),
    "bitwise_and": _masked,
    "bitwise_or": _mixed_bits,
    "bitwise_xor": _mixed_bits,
    "left_shift": _shifted(_product),
    "right_shift": _shifted(_quotient),
    "position": lambda _, extent: IntegerRange(-1, maximum(extent.high, 0) - 1),
}


class Ranges:
    """The intervals of a graph's integers and booleans. `known` may be given those of counters and other inputs."""

    def __init__(self) -> None:
        self.known: dict[Value, IntegerRange] = {}

    def of(self, value: Value, depth: int = _DEEPEST) -> IntegerRange:
        """Return an interval that holds every element of the value. At worst it is all of its dtype."""
        if (found := self.known.get(value)) is None:
            whole = range_of_dtype(value.dtype)
            found = self._exact(value, depth - 1) if depth and value.dtype.kind != "b" else None
            found = self.known[value] = found if found and found.lies_in(*whole) else whole
        return found

    def _exact(self, value: Value, depth: int) -> IntegerRange | None:
        op, operands = value.op, value.operands
        if isinstance(op, ops.Full):
            return IntegerRange(int(op.number), int(op.number))
        if isinstance(op, SizeValue):
            return IntegerRange(op.size, op.size)
        if isinstance(op, ops.Const):
            return IntegerRange(int(op.array.min()), int(op.array.max()))
        if isinstance(op, ops.Iota):
            return IntegerRange(0, value.type.size - 1)
        if isinstance(op, ops.Run):
            return IntegerRange(0, op.extent - 1)
        if isinstance(op, ops.Movement | ops.Gather | ops.Cast) and operands[0].dtype.kind in "biu":
            return self.of(operands[0], depth)
        if isinstance(op, ops.Map) and op.name in RULES:
            return RULES[op.name](*[self.of(operand, depth) for operand in operands])
        return None
