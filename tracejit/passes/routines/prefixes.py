"""Lowers `Prefix` and `Run`. Within a loop that stops at their length, one is true and the other is a plain sum."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tracejit.ir import ops
from tracejit.ir.expressions import TRUE, Apply, Expression, select
from tracejit.ir.graph import BOOL, INT64, Node
from tracejit.ir.index import Coordinates
from tracejit.ir.ranges import IntegerRange, Ranges
from tracejit.ir.sizes import assume_at_most
from tracejit.passes.routines.builder import LazyArray, RoutineBuilder, applied, clamped, number


def lower_prefix(builder: RoutineBuilder, node: Node, length: Expression) -> LazyArray:
    def element(index: Coordinates) -> Expression:
        is_inside = builder.is_below(index[0], node.inputs[0])
        return TRUE if is_inside else Apply("less", BOOL, (number(index[0]), length))

    return LazyArray(element)


def lower_run(builder: RoutineBuilder, node: Node, scalars: Sequence[Expression], ranges: Ranges) -> LazyArray:
    op = node.op
    assert isinstance(op, ops.Run)
    first = builder.evaluated(_first_position(op, scalars, [*map(ranges.of, node.inputs)]))

    @cache  # two accesses are known to be to one element only if they share an expression
    def element(index: Coordinates) -> Expression:
        position = applied("add", INT64, [first, number(index[0] * op.step)])
        if len(scalars) == 1 or builder.is_below(index[0], node.inputs[1]):
            return position
        is_outside = (position, number(0)) if op.step < 0 else (number(op.extent - 1), position)
        wrapped = applied("add" if op.step < 0 else "subtract", INT64, [position, number(op.extent)])
        return select(Apply("less", BOOL, is_outside), wrapped, position)

    return LazyArray(lambda index: element(tuple(index)))


def _first_position(op: ops.Run, scalars: Sequence[Expression], bounds: Sequence[IntegerRange]) -> Expression:
    last = number(op.count - 1)
    if len(scalars) > 1:
        last = applied("subtract", INT64, [clamped(scalars[1], bounds[1], 1, op.count), number(1)])
    reach, most = applied("multiply", INT64, [last, number(abs(op.step))]), (op.count - 1) * abs(op.step)
    first, end = scalars[0], number(op.extent - 1)
    if not assume_at_most(0 if op.step > 0 else most, bounds[0].low):
        first = Apply("maximum", INT64, (first, number(0) if op.step > 0 else reach))
    if not assume_at_most(bounds[0].high, op.extent - 1 - (most if op.step > 0 else 0)):
        first = Apply("minimum", INT64, (first, applied("subtract", INT64, [end, reach]) if op.step > 0 else end))
    return first
