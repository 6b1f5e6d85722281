"""Works out what a slice picks when its bounds differ between the iterations of a loop or the examples of a `vmap`."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from tracejit.frontend.core.extents import as_size, run_length
from tracejit.frontend.core.host_values import size_of_value
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import Span
from tracejit.frontend.operands import as_value
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, Value
from tracejit.ir.ranges import IntegerRange

Polynomial = dict[tuple[Value, ...], int]  # the coefficient of each product of values

_DEEPEST = 6  # operations in a bound
_MOST_EXTREMES = 3  # calls of `min` and `max` in the two bounds
_FAR = 2**62  # beyond the end of any axis


def varies(value: Value) -> bool:
    """Return whether a value depends on a parameter of an open region."""
    return any(region.varies(value) for region in current_trace().open_regions())


def moves(item: Any) -> bool:
    """Return whether an item of a subscript is a slice with a bound that varies."""
    return type(item) is slice and any(_is_traced(x) and varies(x.read()) for x in (item.start, item.stop))


def _is_traced(bound: Any) -> bool:
    return type(bound) is Tracer and bound.ndim == 0 and bound.dtype.kind in "iu"


def _as_value(bound: Any) -> Value | None:
    if bound is None:
        return None
    if not _is_traced(bound):
        return as_value(max(-_FAR, min(as_size(bound), _FAR)), INT64)
    value = bound.read()
    return ops.cast(ops.apply("minimum", value, _FAR) if value.dtype == np.uint64 else value, INT64)


def span_of(item: slice, extent: int, length: Value | None) -> Span | None:
    """Return what a slice picks from an axis, of whose `extent` elements only `length` may count.

    None if the axis has no room for two.
    """
    trace, (*_, step) = current_trace(), slice(None, None, item.step).indices(0)
    start, stop = _as_value(item.start), _as_value(item.stop)
    room = run_length(0, extent, abs(step))
    most = nominal = None
    is_exact = False
    if start is not None and stop is not None:
        near, far = (start, stop) if step > 0 else (stop, start)
        terms = _combined(_expanded(far), _expanded(near), -1)
        if (distance := _value_of(terms)) is not None and 0 < distance <= extent:
            most = nominal = run_length(0, distance, abs(step))
            is_exact = not (_may_wrap(start) or _may_wrap(stop))
            low, high = (0, extent - distance) if step > 0 else (distance, extent - 1)
            if is_exact and length is None and trace.ranges.of(start).lies_in(low, high):
                return Span(start, step, nominal)
        elif distance is None and (distance := _upper_bound(terms)) is not None and 0 < distance <= extent:
            most = run_length(0, distance, abs(step))
    first, picked = _clamped(start, stop, step, extent, length)
    if nominal == 1:  # an axis of one element has rules of its own
        trace.expect(ops.apply("equal", picked, 1))
        return Span(first, step, 1)
    if room < 2:
        return None
    if most is not None and not is_exact:
        trace.expect(picked <= most)
    elif most is None:  # slices that span much of one axis had better share a shape
        most = high if 2 * (high := trace.ranges.of(picked).high) <= room else room
    count = most if most >= 2 else 2
    return Span(first, step, count, picked, is_nominal=nominal is not None)


def _clamped(
    start: Value | None, stop: Value | None, step: int, extent: int, length: Value | None
) -> tuple[Value, Value]:
    """Return the first position and the length of a slice, by Python's rules."""
    ranges, size = current_trace().ranges, length or as_value(extent, INT64)
    least = 0 if step > 0 else -1
    low, high = as_value(least, INT64), size if step > 0 else size - 1

    def position(bound: Value | None, default: Value) -> Value:
        if bound is None:
            return default
        given = ranges.of(bound)
        if length is None and given.lies_in(0, extent + least):
            return bound
        found = ops.apply("minimum", bound, high)
        if not given.is_natural:
            found = ops.where(bound < 0, ops.apply("maximum", bound + size, low), found)
            ranges.known[found] = IntegerRange(least, extent + least)
        return found

    first, last = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    distance = first - last if step < 0 else last if start is None else last - first
    distance = distance if ranges.of(distance).is_natural else ops.apply("maximum", distance, 0)
    return first, distance if abs(step) == 1 else ops.apply("floor_divide", distance + (abs(step) - 1), abs(step))


def _value_of(terms: Polynomial) -> int | None:
    """Return a polynomial as a size, or None if it may vary."""
    if any(varies(factor) for factors in terms for factor in factors):
        return None
    trace = current_trace()
    return sum(math.prod(size_of_value(trace, x) for x in factors) * count for factors, count in terms.items())


def _upper_bound(terms: Polynomial, depth: int = _MOST_EXTREMES) -> int | None:
    """Return a size that a polynomial cannot exceed, such as `w` for `i - max(0, i - w)`, or None."""
    if (found := _value_of(terms)) is not None or not depth:
        return found
    for factors, count in terms.items():
        if len(factors) == 1 and factors[0].op == ops.Map("minimum" if count > 0 else "maximum"):
            rest = _combined(terms, {factors: count}, -1)
            bounds = [_upper_bound(_combined(rest, _expanded(x), count), depth - 1) for x in factors[0].operands]
            if known := [bound for bound in bounds if bound is not None]:
                return min(known)
    return None


def _is_arithmetic(x: Value) -> bool:
    if isinstance(x.op, ops.Cast | ops.Reshape):
        return x.operands[0].dtype.kind in "iu"
    return isinstance(x.op, ops.Map) and x.op.name in ("add", "subtract", "multiply")


def _may_wrap(x: Value, depth: int = _DEEPEST) -> bool:
    """Return whether a bound may differ from its polynomial, because it is computed in a narrower type."""
    if not (depth and _is_arithmetic(x)):
        return False
    return x.dtype != INT64 or any(_may_wrap(operand, depth - 1) for operand in x.operands)


def _expanded(x: Value, depth: int = _DEEPEST) -> Polynomial:
    if isinstance(x.op, ops.Full):
        return {(): int(x.op.number)}
    if not (depth and _is_arithmetic(x)):
        return {(x,): 1}
    if not isinstance(x.op, ops.Map):
        return _expanded(x.operands[0], depth - 1)
    left, right = (_expanded(operand, depth - 1) for operand in x.operands)
    if x.op.name != "multiply":
        return _combined(left, right, 1 if x.op.name == "add" else -1)
    product: Counter[tuple[Value, ...]] = Counter()
    for first, a in left.items():
        for second, b in right.items():
            product[tuple(sorted(first + second, key=id))] += a * b
    return product


def _combined(left: Polynomial, right: Polynomial, factor: int) -> Polynomial:
    """Return left + factor * right. Values that are computed alike, such as two reads of `starts[r]`, count as one."""
    totals = dict(left)
    for factors, count in right.items():
        alike = (key for key in totals if len(key) == len(factors) and all(map(are_same, key, factors)))
        key = next(alike, factors)
        totals[key] = totals.get(key, 0) + factor * count
    return {key: total for key, total in totals.items() if total}
