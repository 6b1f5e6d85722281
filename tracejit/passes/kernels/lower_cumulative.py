"""Running sums, products and extremes as kernels whose inner loop is ordered."""

from __future__ import annotations

from tracejit.ir import ops
from tracejit.ir.collectives import Running
from tracejit.ir.expressions import FALSE, Apply, Buffer, ElementAt, Load, literal
from tracejit.ir.index import fresh_axes
from tracejit.ir.loops import Kernel, Statement, Step, single


def lower_cumulative(op: ops.Cumulative, element: ElementAt, result: Buffer, has_collectives: bool) -> list[Kernel]:
    """Return the kernels of a running result. Without collectives, each row's is carried in a buffer."""
    (shape, dtype), axis = result.type, op.axis
    rows = (*shape[:axis], 1, *shape[axis + 1 :])
    (axes, row), (inner, (step,)) = fresh_axes(rows), fresh_axes((shape[axis],))
    index = (*row[:axis], step, *row[axis + 1 :])
    target, term = Load(result, index), element(index)
    if not inner:
        return [single(target, term, axes)]
    if has_collectives:
        return [single(target, Running(op.combine, term, FALSE, step), axes, inner=inner, ordered=True)]
    carry, (first_axes, first_row) = Buffer(result.type.with_shape(rows)), fresh_axes(rows)
    start = single(Load(carry, first_row), literal(ops.neutral(op.combine, dtype), dtype), first_axes)
    value = Apply(op.combine, dtype, (Load(carry, row), term))
    statements = Statement(target, value), Statement(Load(carry, row), value)
    return [start, Kernel(axes, inner, (Step(True, statements),), ordered=True)]
