"""Interval arithmetic on scalar expressions: what a value can be, given what its leaves can be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import Apply, Dot, Expression, Literal, Position, walk
from tracejit.ir.ops import FUNCTIONS
from tracejit.ir.sizes import lowest

_ROUNDING = 1 / 64  # more than the relative error of any sum or elementary function here
_MONOTONIC = frozenset("add subtract negative multiply maximum minimum exp tanh less less_equal".split())
_LOGICAL = frozenset("bitwise_and bitwise_or bitwise_xor invert".split())


class Interval(NamedTuple):
    """The numbers from `low` to `high`, which may be infinite. Where a value could be NaN, it has no interval: None."""

    low: float
    high: float


Intervals = Mapping[Expression, Interval | None]
ZEROS, EITHER = Interval(0, 0), Interval(0, 1)


def intervals(roots: Iterable[Expression], given: Intervals) -> Intervals:
    """Return the interval of every expression under `roots`. Memory that is not `given` may hold anything."""
    found = dict(given)
    with np.errstate(all="ignore"):
        for expression in walk(roots, given):
            interval = _interval(expression, [found[operand] for operand in expression.operands])
            found[expression] = EITHER if interval is None and expression.dtype.kind == "b" else interval
    return found


def _hull(numbers: Iterable[float]) -> Interval | None:
    ends = [float(number) for number in numbers]
    return None if any(map(math.isnan, ends)) else Interval(min(ends), max(ends))


def _interval(x: Expression, operands: list[Interval | None]) -> Interval | None:
    if isinstance(x, Literal):
        return _hull([x.number])
    if isinstance(x, Position):
        return Interval(max(lowest(x.index.low), -(2.0**63)), min(-lowest(-x.index.high), 2.0**63))
    if isinstance(x, Apply) and x.name == "where":
        condition, chosen, otherwise = operands
        if condition != EITHER:
            return otherwise if condition == ZEROS else chosen
        return chosen and otherwise and _hull([*chosen, *otherwise])
    known = [operand for operand in operands if operand]
    if len(known) < len(operands) or not isinstance(x, Apply | Dot):
        return None
    if isinstance(x, Dot):
        most = math.prod(max(-low, high) for low, high in known) * int(x.depth.extent) * (1 + _ROUNDING)
        return Interval(-most, most) if most < np.finfo(x.dtype).max else None
    return _applied(x, known)


def _applied(x: Apply, operands: list[Interval]) -> Interval | None:
    """Apply a function at the corners of its operands' ranges, in their own dtype, where its extremes must lie."""
    dtype, first, last = x.operands[0].dtype, operands[0], operands[-1]
    if x.name in ("equal", "not_equal"):
        is_equal = x.operands[0] is x.operands[1] or first.low == first.high == last.low == last.high
        if is_equal or first.high < last.low or last.high < first.low:
            return _hull([is_equal == (x.name == "equal")])
        return None
    if x.name == "cast":
        if x.dtype.kind == "b":
            return ZEROS if first == ZEROS else EITHER if first.low <= 0 <= first.high else Interval(1, 1)
        return _hull(np.array(first).astype(x.dtype)) if is_float(x.dtype) else None
    if x.name == "divide":
        is_bounded = last.low > 0 or last.high < 0
    else:
        is_bounded = x.name in _MONOTONIC if is_float(dtype) else dtype.kind == "b" and x.name in _LOGICAL
    if not is_bounded:
        return None
    # Zero counts as a corner, since it makes NaN of an infinity.
    corners = [{low, high, min(max(low, 0), high)} for low, high in operands]
    columns = np.array([*itertools.product(*corners)]).T.astype(dtype)
    result = _hull(FUNCTIONS[x.name].evaluate(*columns))
    if result is None or x.name not in ("exp", "tanh"):
        return result
    slack = min(max(-result.low, result.high), float(np.finfo(float).max)) * _ROUNDING
    return Interval(result.low - slack, result.high + slack)
