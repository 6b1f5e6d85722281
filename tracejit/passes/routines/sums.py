"""Reductions as plain loops.

Floats are added much as NumPy adds them: in eight interleaved sums over blocks of 128 terms, and then the last few in
order. The blocks' total is compensated. The order depends on the number of terms alone, be that constant or symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracejit.ir.dtypes import working_dtype
from tracejit.ir.expressions import Apply, ElementAt, Expression, cast, literal, select, widened
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape
from tracejit.ir.index import ZERO, Index, Lookup, ceil_divide, unravel
from tracejit.ir.ops import identity
from tracejit.ir.routines import Register
from tracejit.ir.sizes import Size, same
from tracejit.passes.routines.builder import RoutineBuilder, Stop, Stops, applied, number

_LANES, _ROWS = 8, 16  # of a block


def combined(name: str, left: Expression, right: Expression) -> Expression:
    return Apply(name, left.dtype, (left, right))


def reduced(
    builder: RoutineBuilder, combine: str, term: ElementAt, shape: Shape, dtype: np.dtype, stops: Stops
) -> Expression:
    """Write the loops that combine `term` over a shape, up to the stops, and return the result."""
    wide = working_dtype(dtype)
    total = builder.copy(literal(identity(combine, wide), wide))
    if combine == "add" and wide.kind == "f" and stops:
        with builder.loops(shape[:-1], {axis: stops[axis] for axis in stops if axis < len(shape) - 1}) as row:
            part = builder.copy(literal(0, wide))
            _add_floats(builder, part, lambda last: widened(term((*row, last))), shape[-1], stops.get(len(shape) - 1))
            builder.assign(total, combined("add", total, part))
    elif combine == "add" and wide.kind == "f":
        _add_floats(builder, total, lambda position: widened(term(unravel(position, shape))), math.prod(shape))
    else:
        with builder.loops(shape, stops) as index:
            builder.assign(total, combined(combine, total, widened(term(index))))
    return cast(total, dtype)


def _add_floats(
    builder: RoutineBuilder, total: Register, term: Callable[[Index], Expression], count: int, stop: Stop | None = None
) -> None:
    """Add `count` terms to a total that is zero, or those up to the stop."""
    rows, zero = count // _LANES, literal(0, total.dtype)

    def at(position: Expression | Index) -> Expression:
        if stop is not None:
            position = Index.of(Lookup(number(position) if isinstance(position, Index) else position, count))
            builder.note_stops((position,), {0: stop})
        assert isinstance(position, Index)
        return term(position)

    def block(first: Index, extent: int, iterations: Expression | None = None) -> Expression:
        sums = builder.scratch(ArrayType((_LANES,), total.dtype)).element
        with builder.loop(_LANES) as lane:
            builder.assign(sums((lane,)), zero)
        with builder.loop(extent, iterations) as row, builder.loop(_LANES) as lane:
            builder.assign(sums((lane,)), combined("add", sums((lane,)), at((first + row) * _LANES + lane)))
        parts = [sums((Index(lane),)) for lane in range(_LANES)]
        while half := len(parts) // 2:
            parts = [combined("add", a, b) for a, b in zip(parts[:half], parts[half:])]
        return builder.copy(parts[0])

    filled = stop and builder.copy(_quotient(stop.iterations, _LANES))  # rows
    if type(rows) is Size or rows > _ROWS:
        error, blocks = builder.copy(zero), filled and _quotient(combined("add", filled, number(_ROWS - 1)), _ROWS)
        with builder.loop(ceil_divide(rows, _ROWS), blocks) as position:
            left = applied("add", INT64, [number(position * -_ROWS), filled or number(rows)])
            left = Apply("minimum", INT64, (left, number(_ROWS)))
            _add_compensated(builder, total, error, block(position * _ROWS, _ROWS, left))
        is_finite = Apply("equal", BOOL, (error, error))  # an infinite total has no error
        builder.assign(total, combined("add", total, select(is_finite, error, zero)))
    elif rows:
        builder.assign(total, block(ZERO, rows, filled))
    if stop and filled:
        done = builder.copy(combined("multiply", filled, number(_LANES)))
        with builder.loop(_LANES, combined("subtract", stop.iterations, done)) as lane:
            builder.assign(total, combined("add", total, at(combined("add", done, number(lane)))))
    elif not same(rest := count - rows * _LANES, 0):
        with builder.loop(_LANES, number(rest)) if type(rest) is Size else builder.loop(rest) as lane:
            builder.assign(total, combined("add", total, term(lane + rows * _LANES)))


def _quotient(natural: Expression, power_of_two: int) -> Expression:
    return combined("right_shift", natural, number(power_of_two.bit_length() - 1))


def _add_compensated(builder: RoutineBuilder, total: Register, error: Register, term: Expression) -> None:
    """Add a term to the total, and what that addition rounds away to the error."""
    new = builder.copy(combined("add", total, term))
    taken = combined("subtract", new, total)
    lost = combined("subtract", total, combined("subtract", new, taken)), combined("subtract", term, taken)
    builder.assign(error, combined("add", error, combined("add", *lost)))
    builder.assign(total, new)
