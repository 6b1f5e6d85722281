"""Python's own uses of a traced scalar: as a truth value, as an integer, in `max` and `min`, and in `math`."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.opaque import Opaque, opaque_call
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, operation, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import are_scalars, call_library
from tracejit.frontend.numpy_api.padded import full_of, is_padded
from tracejit.frontend.operands import as_value, python_type, specimen
from tracejit.frontend.scalars.choices import Choice, as_dtype, give_up, select
from tracejit.frontend.scalars.integers import to_integer
from tracejit.ir import ops
from tracejit.ir.dtypes import FLOAT64, is_float
from tracejit.ir.graph import BOOL, INT64, Value

implements = Registry()


def _truth(x: Tracer) -> bool:
    if x.size != 1:
        return bool(specimen(x))  # which raises
    return bool(current_trace().guard(as_value(x, BOOL)))


def _rounded(convert: Callable[[Any], int], rounding: str, x: Any, lazily: bool = True) -> Any:
    if type(x) is Choice:
        x = Tracer.holding(as_dtype(x, _exact_float(x)), (), float)
    convert(specimen(x))  # for its errors
    return to_integer(x.real if x.dtype.kind == "c" else x, convert, rounding, lazily)


def _exact_float(x: Choice) -> np.dtype:
    """Return x as float64, once it is known to hold the integer part of `x` exactly."""
    if not current_trace().is_usual(as_dtype(abs(x) < 2.0**53, BOOL)):
        give_up(x)
    return FLOAT64


def _round(x: Any, digits: Any = None) -> Any:
    if digits is None:
        return _rounded(round, "rint", x)
    round(specimen(x), specimen(digits))
    return np.round(x, digits) if issubclass(x.python_type, np.generic) else call_library("round", round, x, digits)


SPECIAL_METHODS = {
    "bool": operation("branch", _truth),
    "int": operation("int", partial(_rounded, int, "trunc", lazily=False)),
    "round": operation("round", _round),
}


def _is_traced(x: Any) -> bool:
    return type(x) is Choice or (type(x) is Tracer and not x.known)


def _extreme_of_vector(x: Any, is_largest: bool) -> Tracer:
    """Return Python's `min` or `max` of a vector.

    The first of equals wins, and a NaN only if it comes first.
    """
    keys = np.where(x != x, -math.inf if is_largest else math.inf, x) if is_float(x.dtype) else x
    position = np.where(x[0] != x[0], 0, keys.argmax() if is_largest else keys.argmin())
    return Tracer.holding(ops.Gather()(full_of(x).read(), as_value(position, INT64)), (), x.dtype.type)


def _extreme_of(items: list[Any], beats: Callable[[Any, Any], Any]) -> Any:
    best = items[0]
    for item in items[1:]:
        wins, chosen = beats(item, best), None
        if _is_traced(wins) and python_type(wins) is not np.ndarray:
            chosen = select(as_dtype(wins, BOOL), item, best)
        best = chosen if chosen is not None else item if wins else best
    return best


def _extreme(builtin: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        if not args or not options.keys() <= ({"default"} if len(args) == 1 else set()):
            return builtin(*args, **options)
        x = args[0]
        is_vector = len(args) == 1 and type(x) is Tracer and x.ndim == 1 and x.dtype.kind in "iuf" and not x.known
        if is_vector and ((is_padded(x) and not options) or x.size):
            return run_operation(builtin.__name__, _extreme_of_vector, x, builtin is max)
        items = list(args if len(args) > 1 else x)
        if any(map(_is_traced, items)):
            return run_operation(builtin.__name__, _extreme_of, items, beats)
        kinds = set(map(type, items))
        if len(items) > 1 and Number in kinds and are_scalars(items) and kinds.isdisjoint((bool, np.bool_)):
            return compute(builtin, *items)
        return builtin(items, **options)

    extreme.__name__ = extreme.__qualname__ = builtin.__name__
    return extreme


def _is_finite(x: Value) -> Value:
    return ops.apply("absolute", x) < math.inf


def _is_number(x: Value) -> Value:
    return ops.apply("equal", x, x)


def _as_float(x: Any) -> Value:
    if type(x) is not Choice:
        math.fabs(specimen(x))  # for its errors
    return as_dtype(x, FLOAT64) if type(x) is Choice else ops.reshape(as_value(x, FLOAT64), ())


def _through(ufunc: Any, *values: Value) -> Value:
    if not isinstance(ufunc, np.ufunc):
        return ufunc(*values)
    result = ufunc(*[Tracer.holding(value, (), np.float64) for value in values])
    return as_value(result, result.dtype)


def _float_function(ufunc: Any, *args: Any, errors: str = "") -> Any:
    """Return the traced form of a function of `math`.

    `errors` has "nan" if a NaN out of numbers is one, and "pole" or "overflow" if an infinity out of finite is.
    """
    values, check = [*map(_as_float, args)], current_trace().check
    result = _through(ufunc, *values)
    if "nan" in errors:
        wrong = ops.apply("not_equal", result, result) & _is_number(values[0]) & _is_number(values[-1])
        check(wrong, result, ValueError, "math domain error")
    if "pole" in errors or "overflow" in errors:
        wrong = ops.apply("equal", ops.apply("absolute", result), math.inf) & _is_finite(values[0])
        wrong = wrong & _is_finite(values[1]) if values[1:] else wrong
        if "pole" in errors:
            at_zero = wrong & ops.apply("equal", values[0], 0) if "overflow" in errors else wrong
            check(at_zero, result, ValueError, "math domain error")
        if "overflow" in errors:
            check(wrong, result, OverflowError, "math range error")
    return Tracer.holding(result, (), bool if result.dtype == BOOL else float)


def _power(base: Value, exponent: Value) -> Value:
    """Trace `math.pow`.

    NumPy takes a half for a square root, which minus infinity does not have.
    """
    is_root = ops.apply("equal", exponent, 0.5) & ops.apply("equal", base, -math.inf)
    return ops.apply("power", ops.where(is_root, math.inf, base), exponent)


def _logarithm(x: Any, *base: Any) -> Any:
    natural = partial(_float_function, np.log, errors="nan pole")
    return natural(x) / natural(*base) if base else natural(x)


def _hypotenuse(first: Any, *others: Any) -> Any:
    length = _float_function(np.fabs, first)
    for other in others:
        length = _float_function(np.hypot, length, other)
    return length


# By the errors that they raise: NumPy's name for each function, or its own and NumPy's.
_FLOAT_FUNCTIONS = {
    "": "fabs tanh cbrt copysign degrees radians isnan isinf isfinite atan=arctan asinh=arcsinh atan2=arctan2",
    "nan": "sqrt sin cos tan fmod asin=arcsin acos=arccos acosh=arccosh",
    "nan pole": "log2 log10 log1p atanh=arctanh",
    "overflow": "exp exp2 expm1 sinh cosh",
}
_MATH: dict[str, Callable[..., Any]] = {
    **{
        entry.split("=")[0]: partial(_float_function, getattr(np, entry.split("=")[-1]), errors=errors)
        for errors, entries in _FLOAT_FUNCTIONS.items()
        for entry in entries.split()
    },
    **{name: partial(_rounded, getattr(math, name), name) for name in ("floor", "ceil", "trunc")},
    "pow": partial(_float_function, _power, errors="nan pole overflow"),
    "erf": partial(_float_function, ops.Map("erf")),
    "log": _logarithm,
    "hypot": _hypotenuse,
}


def _math_function(name: str, *args: Any) -> Any:
    real = getattr(math, name)
    if not any(map(_is_traced, args)):
        return call_library(name, real, *args)
    with contextlib.suppress(ValueError, ZeroDivisionError):
        real(*[1] * len(args))  # for the error if there are too many or too few
    return _MATH[name](*args)


for _name in _MATH:
    implements(getattr(math, _name), creates=True)(partial(_math_function, _name))


def to_int(*args: Any, **kwargs: Any) -> Any:
    """Return `int(...)`, which stays traced if its one argument is."""
    if len(args) == 1 and not kwargs and _is_traced(args[0]):
        return run_operation("int", _rounded, int, "trunc", *args)
    return compute(int, *args) if args and type(args[0]) is Number else int(*args, **kwargs)


def to_float(x: Any = 0.0) -> Any:
    """Return `float(x)`, which stays traced if `x` is."""
    if type(x) is Opaque:
        return opaque_call("float", float, x)
    if type(x) is Choice:
        return Tracer.holding(_as_float(x), (), float)
    if type(x) is not Tracer or x.known:
        return compute(float, x)
    float(specimen(x))  # which arrays convert depends on NumPy's version
    return Tracer.holding(ops.reshape(as_value(x, np.dtype(float)), ()), (), float)


traced_max, traced_min = _extreme(max, operator.gt), _extreme(min, operator.lt)
