"""Running sums, products and extremes as kernels whose inner loop runs in order."""

from __future__ import annotations

from collections.abc import Callable

from tracejit.ir import ops
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import Coordinates, Index, Variable, ceil_divide, fresh_axes
from tracejit.ir.loops import Apply, Buffer, Expression, Kernel, Load, Statement, Step, literal, select, single, within

ElementAt = Callable[[Coordinates], Expression]


def lower_cumulative(op: ops.Cumulative, element: ElementAt, result: Buffer, longest: int | None) -> list[Kernel]:
    """Return the kernels of a running sum, product or extreme.

    An axis over `longest` is cut into runs, each of which starts from the running result of the runs' totals.
    """
    (shape, dtype), axis = result.type, op.axis
    # Partial products could overflow, or meet a zero, where the running product does not.
    length = shape[axis] if longest is None or op.combine == "multiply" else min(longest, shape[axis])
    runs = ArrayType((*shape[:axis], ceil_divide(shape[axis], length), *shape[axis + 1 :]), dtype)
    neutral, carry = literal(ops.neutral(op.combine, dtype), dtype), Buffer(runs)

    def inner_loop() -> tuple[tuple[Variable, ...], Coordinates, tuple[Variable, ...], Coordinates, Expression]:
        (axes, run), (inner, (step,)) = fresh_axes(runs.shape), fresh_axes((length,))
        index = _moved(run, axis, run[axis] * length + step)
        return axes, run, inner, index, select(within(index[axis], shape[axis]), element(index), neutral)

    kernels: list[Kernel] = []
    totals, reached = Buffer(runs), Buffer(runs)
    if length < shape[axis]:
        axes, run, inner, _, term = inner_loop()
        kernels.append(single(Load(totals, run), term, axes, inner=inner, combine=op.combine))
        kernels += lower_cumulative(op, lambda index: Load(totals, index), reached, longest)
    axes, run = fresh_axes(runs.shape)
    before = _moved(run, axis, run[axis] - 1)
    start = select(within(before[axis], runs.shape[axis]), Load(reached, before), neutral)
    kernels.append(single(Load(carry, run), start, axes))
    axes, run, inner, index, term = inner_loop()
    value = Apply(op.combine, dtype, (Load(carry, run), term))
    statements = Statement(Load(result, index), value), Statement(Load(carry, run), value)
    return [*kernels, Kernel(axes, inner, (Step(bool(inner), statements),), ordered=True)]


def _moved(index: Coordinates, axis: int, position: Index) -> Coordinates:
    return (*index[:axis], position, *index[axis + 1 :])
