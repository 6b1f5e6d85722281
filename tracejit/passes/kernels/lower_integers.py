"""Products of integers on a CPU, in the narrowest numbers that its dot instructions multiply.

The instruction for bytes takes one unsigned and one signed operand. Any other operand of 256 values, such as bytes less
their zero point, is a byte plus an offset that is the same all along the depth. With a = l + p and b = r + q,

    sum(a * b) = sum(l * r) + p * sum(b) + q * sum(l)

The identity holds in wrapping arithmetic too, so every result is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracejit.ir.arithmetic import left_matrix
from tracejit.ir.expressions import (
    Apply,
    Buffer,
    Expression,
    Literal,
    Load,
    Rewriter,
    Role,
    accesses,
    cast,
    literal,
    walk,
)
from tracejit.ir.graph import INT64, ArrayType
from tracejit.ir.index import Index, Variable, volume
from tracejit.ir.loops import Kernel, Product, single
from tracejit.ir.ranges import RULES, IntegerRange, range_of_dtype
from tracejit.ir.sizes import Size
from tracejit.ir.target import CpuTarget

_UINT8, _INT8, _INT16, _INT32 = map(np.dtype, (np.uint8, np.int8, np.int16, np.int32))
_RULES = RULES | {"cast": lambda span: span}


class _NarrowOperand(NamedTuple):
    """An operand as `narrow` plus an `offset`, which None stands for if it is zero."""

    narrow: Expression
    offset: Expression | None = None


def lower_integers(kernel: Kernel, target: CpuTarget) -> list[Kernel]:
    """Return the kernels that replace one which stores a product of integers."""
    product, (stored,) = kernel.product, kernel.writes
    assert product is not None
    dtype = stored.dtype
    operands = _as_bytes(product, target) or _as_shorts(product, target)
    if operands and (dtype.itemsize <= 4 or _sums_fit(operands, volume(product.depth))):
        sums, (left, right) = _INT32, operands
    else:
        sums = _INT32 if dtype.itemsize <= 4 else INT64
        left, right = _NarrowOperand(cast(product.left, sums)), _NarrowOperand(cast(product.right, sums))
    result = replace(product.result, type=ArrayType(product.result.type.shape, sums))
    narrow = replace(product, left=left.narrow, right=right.narrow, result=result)
    partial = Buffer(stored.buffer.type) if left.offset or right.offset else stored.buffer
    value = cast(Load(result, stored.indices), dtype)
    kernels = [replace(kernel, steps=single(Load(partial, stored.indices), value, ()).steps, product=narrow)]
    if partial is stored.buffer:
        return kernels

    place = Rewriter(dict(zip(kernel.axes, product.coordinates)))(stored)
    total: Expression = Load(partial, place.indices)
    for offset, factor, free in (
        (left.offset and left_matrix(replace(product, left=left.offset)), product.right, [product.column]),
        (right.offset, cast(left_matrix(narrow), dtype), product.rows),
    ):
        if offset:
            kernels.insert(0, _summed(factor, [*product.batch, *free], kernel))
            total = Apply("add", dtype, (total, Apply("multiply", dtype, (offset, kernels[0].writes[0]))))
    return [*kernels, single(place, total, [*product.batch, *product.rows, product.column])]


def _summed(term: Expression, axes: Sequence[Variable], kernel: Kernel) -> Kernel:
    """Return the kernel that sums a term over the depth of a product."""
    assert kernel.product is not None
    sums = Load(Buffer(ArrayType(tuple(v.extent for v in axes), term.dtype)), tuple(map(Index.of, axes)))
    return single(sums, term, axes, inner=kernel.product.depth, combine="add", dynamic_bounds=kernel.dynamic_bounds)


def _as_bytes(product: Product, target: CpuTarget) -> tuple[_NarrowOperand, _NarrowOperand] | None:
    """Return the operands as bytes of opposite kinds. If one must change kind, the other is the cheaper to sum."""
    if not target.has_dot(_INT8):
        return None
    depth = set(product.depth)
    moving = {axis for axis, index in zip(product.left_axes, product.left_index) if index.variables & depth}
    pairs = [
        (left, right)
        for first, second in ((_UINT8, _INT8), (_INT8, _UINT8))
        if (left := _shifted(product.left, first, moving)) and (right := _shifted(product.right, second, depth))
    ]
    rows, columns = volume(product.rows), product.column.extent
    is_constant = all(read.buffer.role is Role.CONSTANT for read in accesses([product.right]))
    sums_rows = not is_constant and Size not in map(type, (rows, columns)) and rows < columns

    def cost(pair: tuple[_NarrowOperand, _NarrowOperand]) -> list[bool]:
        return [operand.offset is not None for operand in (pair if sums_rows else pair[::-1])]

    return min(pairs, key=cost, default=None)


def _as_shorts(product: Product, target: CpuTarget) -> tuple[_NarrowOperand, _NarrowOperand] | None:
    if not target.has_dot(_INT16) or not all(_holds(_INT16, _range(x)) for x in (product.left, product.right)):
        return None
    return _NarrowOperand(cast(product.left, _INT16)), _NarrowOperand(cast(product.right, _INT16))


def _shifted(x: Expression, dtype: np.dtype, depth: set[Variable]) -> _NarrowOperand | None:
    """Return `x` as a number of `dtype` plus an offset that does not vary with the `depth`, if it is one."""
    core, zero_point = (x, None) if _holds(dtype, _range(x)) else _with_zero_point(x, depth)
    span, limits = _range(core), range_of_dtype(dtype)
    if span.high - span.low > limits.high - limits.low:
        return None
    shift = 0 if _holds(dtype, span) else span.low - limits.low
    offset: Expression | None = _wrapped(shift, x.dtype) if shift else None
    if zero_point:
        offset = Apply("subtract", x.dtype, (offset or literal(0, x.dtype), zero_point))
    narrow = cast(core, dtype)
    return _NarrowOperand(Apply("subtract", dtype, (narrow, _wrapped(shift, dtype))) if shift else narrow, offset)


def _with_zero_point(x: Expression, depth: set[Variable]) -> tuple[Expression, Expression | None]:
    """Return two numbers whose difference is `x`. The second does not vary with the `depth`, and may be None."""
    match x:
        case Apply(name="subtract", operands=(core, zero_point)) if zero_point.variables.isdisjoint(depth):
            return core, zero_point
        case Apply(name="where", operands=(condition, chosen, Literal(number=0))):  # padding
            core, found = _with_zero_point(chosen, depth)
            if found:
                return Apply("where", x.dtype, (condition, core, found)), found
    return x, None


def _sums_fit(operands: Sequence[_NarrowOperand], terms: int) -> bool:
    """Return whether int32 holds any sum of so many products."""
    first, second = (max(-span.low, span.high) for span in (_range(operand.narrow) for operand in operands))
    return first * second * terms <= range_of_dtype(_INT32).high


def _wrapped(number: int, dtype: np.dtype) -> Literal:
    return literal(np.array(number % 2**64, np.uint64).astype(dtype), dtype)


def _holds(dtype: np.dtype, span: IntegerRange) -> bool:
    return span.lies_in(*range_of_dtype(dtype))


def _range(x: Expression) -> IntegerRange:
    """Return an interval that holds an integer or a boolean. At worst it is all of its dtype."""
    found: dict[Expression, IntegerRange] = {}
    for part in (part for part in walk([x]) if part.dtype.kind in "biu"):
        span, operands = None, [found.get(operand) for operand in part.operands]
        if isinstance(part, Literal):
            span = IntegerRange(int(part.number), int(part.number))
        elif isinstance(part, Apply) and part.dtype.kind != "b" and None not in operands:
            span = _RULES[part.name](*operands) if part.name in _RULES else None
        found[part] = span if span and _holds(part.dtype, span) else range_of_dtype(part.dtype)
    return found[x]
