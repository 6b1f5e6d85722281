"""Python integers that are computed from arrays. They are int64 in the graph, for as long as they fit."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_value, python_type
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT64, is_float
from tracejit.ir.graph import INT64, Value
from tracejit.ir.ranges import RULES

_LARGEST = 2**63 - 1
_LIMIT = 2.0**62  # of a result's size as estimated in floats, which is well short of wrapping
_MOST_FACTORS = 8  # of a power that is written out, with a test of each product's size
_EXACT = 2**63 - 2**60  # a result within this needs no check. The rest is room for a loop's counters to drift
_FUNCTIONS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "floordiv": "floor_divide", "mod": "remainder"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift"},
    **{"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"},
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _held(value: Value) -> Any:
    """Return a traced Python integer.

    It becomes a guard only where Python needs the number itself, as it does for a size.
    """
    trace = current_trace()
    return Tracer.holding(value, (), int) if trace.may_defer() else trace.guard(value).item()


def _is_small(value: Value) -> Value:
    return ops.apply("absolute", ops.cast(value, FLOAT64)) < _LIMIT


def to_integer(x: Tracer, convert: Callable[[Any], int], rounding: str, lazily: bool = True) -> Any:
    """Return convert(x), where `rounding` names the ufunc that it amounts to."""
    if x.known:
        return convert(x.concrete("`int`"))
    trace, value = current_trace(), ops.reshape(x.read(), ())
    if is_float(x.dtype):  # the cast to an integer truncates by itself
        value = ops.cast(value, FLOAT64) if rounding == "trunc" else ops.apply(rounding, ops.cast(value, FLOAT64))
    if (x.dtype != np.uint64 and not is_float(x.dtype)) or trace.is_usual(_is_small(value)):
        return _held(ops.cast(value, INT64)) if lazily else trace.guard(ops.cast(value, INT64)).item()
    if not is_float(x.dtype):
        return trace.guard(value).item()
    if trace.guard(ops.apply("absolute", value) < math.inf):
        refuse("an integer of this size cannot be compiled. Keep the number as a float.")
    return convert(math.nan if trace.guard(ops.apply("not_equal", value, value)) else math.inf)


def _itself(x: Any) -> Any:
    return x.concrete("arithmetic") if type(x) is Tracer else x.pin() if type(x) is Number else x


def operate(name: str, ufunc: np.ufunc, operands: tuple) -> Any:
    """Trace an operator other than `/` on Python's integers and booleans, at least one of them traced."""
    function, trace = getattr(operator, f"__{name}__"), current_trace()
    if name == "pow" and type(operands[1]) is int and 0 < operands[1] <= _MOST_FACTORS:
        product = 1
        for _ in range(operands[1]):
            product = operate("mul", np.multiply, (product, operands[0]))
        return product
    if not all(type(x) is Tracer or abs(x) < _LARGEST for x in operands):
        if name in _COMPARISONS:
            return function(*[0 if type(x) is Tracer else x for x in operands])
    elif name == "pow" and trace.loops.open and (power := _power(*operands)) is not None:
        return power
    elif name in _FUNCTIONS or name in _COMPARISONS:
        values = [as_value(x, INT64) for x in operands]
        if name in ("floordiv", "mod") and not trace.ranges.of(values[1]).lies_in(1, _LARGEST):
            trace.check(ops.apply("equal", values[1], 0), values[1], ZeroDivisionError, "integer division by zero")
        if name in ("lshift", "rshift") and not trace.ranges.of(values[1]).is_natural:
            trace.check(values[1] < 0, values[1], ValueError, "negative shift count")
        result = as_value(ufunc(*[Tracer.holding(value, (), np.int64) for value in values]), INT64)
        if type(function(*[python_type(x)(1) for x in operands])) is bool:
            return Tracer.holding(ops.cast(result, np.dtype(bool)), (), bool)
        if (is_exact := _is_exact(_FUNCTIONS[name], result, *values)) is None or trace.is_usual(is_exact):
            return _held(result)
    return function(*map(_itself, operands))


def _power(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`, or None if that is a float or too large."""
    trace, values = current_trace(), [as_value(x, INT64) for x in (base, exponent)]
    if not (trace.ranges.of(values[1]).is_natural or trace.is_usual(values[1] >= 0)):
        return None
    if type(base) is int and base == 2:
        return operate("lshift", np.left_shift, (1, exponent))
    if type(base) is int and base == -1:
        return _held(1 - (values[1] & 1) * 2)
    if not trace.is_usual(_is_small(ops.apply("power", *[ops.cast(value, FLOAT64) for value in values]))):
        return None
    return _held(ops.apply("power", values[0], ops.apply("maximum", values[1], 0)))


def _is_exact(name: str, result: Value, a: Value, b: Value | None = None) -> Value | None:
    """Return whether the result of an operation on int64 has not wrapped, or None if it cannot have."""
    if name not in ("add", "subtract", "multiply", "left_shift", "floor_divide", "negative", "absolute"):
        return None
    ranges = current_trace().ranges
    if (exact := RULES[name](*map(ranges.of, filter(None, (a, b))))) and exact.lies_in(-_EXACT, _EXACT):
        return None
    if b is None or name == "floor_divide":
        return a > -_LARGEST
    if name == "multiply":
        return _is_small(ops.cast(a, FLOAT64) * ops.cast(b, FLOAT64))
    if name == "left_shift":
        return ops.apply("equal", ops.apply("right_shift", result, b), a) & (b < 64)
    differs = ops.Map("bitwise_xor")  # in the sign bit
    return (differs(a, result) & (differs(b, result) if name == "add" else differs(a, b))) >= 0
