"""Elementwise functions. NumPy itself chooses the dtypes; casts and broadcasts become explicit."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.numpy_api.special import SPECIAL_UFUNCS
from tracejit.frontend.operands import (
    WEAK_TYPES,
    as_array,
    as_mask,
    as_operand,
    as_result,
    as_value,
    converted,
    is_weak,
    python_type,
    specimen,
    supported,
)
from tracejit.ir import ops
from tracejit.ir.assumptions import memoized
from tracejit.ir.dtypes import FLOAT64, is_complex, is_float, is_half, is_inexact
from tracejit.ir.graph import BOOL, Shape, Value
from tracejit.ir.ops.complex import conjugate, join, parts
from tracejit.ir.ops.scalar import TAKE_COMPLEX

implements = Registry()

_BEYOND_EXPONENTS = 4096
_MOST_FACTORS, _MOST_COMPLEX_FACTORS = 4, 99  # of a constant power that is computed as a product


def _is_nan(x: Value) -> Value:
    return ops.apply("not_equal", x, x)


def _truth(name: str) -> Callable[..., Value]:
    return lambda *operands: ops.apply(name, *[ops.cast(operand, BOOL) for operand in operands])


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: ops.apply(name, x) if is_float(x.dtype) else x


def _reciprocal(x: Value) -> Value:
    """Trace `np.reciprocal`.

    NumPy divides integers as floats, and casts back.
    """
    return ops.apply("reciprocal", x) if is_inexact(x.dtype) else ops.cast(1 / ops.cast(x, FLOAT64), x.dtype)


def _magnitude(x: Value) -> Value:
    return ops.apply("absolute", x if is_float(x.dtype) else ops.cast(x, FLOAT64))


def _is_infinite(x: Value) -> Value:
    return ops.apply("equal", _magnitude(x), math.inf)


def _is_finite(x: Value) -> Value:
    return _magnitude(x) < math.inf


def _modulus(z: Value) -> Value:
    return ops.apply("modulus" if z.shape else "hypot", *parts(z))  # NumPy's scalars and arrays round differently


def _direction(z: Value) -> Value:
    """Return z / |z|. An infinite length gives a unit along one axis, unless both parts are infinite."""
    (x, y), length = parts(z), ops.apply("hypot", *parts(z))
    far_x = ops.where(_is_infinite(x), ops.where(_is_infinite(y), math.nan, ops.apply("sign", x)), 0)
    far_y = ops.where(_is_infinite(x), ops.apply("absolute", far_x * 0), ops.apply("sign", y))
    near = [ops.where(ops.apply("equal", length, 0), 0, part / length) for part in (x, y)]
    return join(*[ops.where(_is_infinite(length), *choices) for choices in zip((far_x, far_y), near)])


def _modf(x: Value) -> tuple[Value, Value]:
    whole = ops.apply("trunc", x)
    # Both forms keep the sign of x when they are zero, and have the derivative 1 there.
    fraction = ops.where(ops.apply("signbit", x), -(whole - x), x - whole)
    return ops.where(_is_infinite(x), ops.apply("copysign", 0, x), fraction), whole


def _ldexp(x: Value, exponent: Value) -> Value:
    bounded = ops.apply("maximum", ops.apply("minimum", exponent, _BEYOND_EXPONENTS), -_BEYOND_EXPONENTS)
    wide = ops.widen(x)
    return ops.cast(ops.apply("ldexp", wide, ops.cast(bounded, wide.dtype)), x.dtype)


def _frexp(x: Value) -> tuple[Value, Value]:
    wide = ops.widen(x)
    exponent = ops.apply("exponent", wide)
    return ops.cast(ops.apply("ldexp", wide, -exponent), x.dtype), ops.cast(exponent, np.dtype(np.intc))


def _nextafter(x: Value, target: Value) -> Value:
    if is_half(x.dtype):
        refuse("the neighbours of 16-bit floats cannot be compiled. Use float32.")
    return ops.apply("nextafter", x, target)


def _spacing(x: Value) -> Value:
    x = ops.apply("stop_gradient", x)
    return _nextafter(x, ops.where(x < 0, -math.inf, ops.full(math.inf, x.type))) - x


def _logaddexp2(a: Value, b: Value) -> Value:
    dtype, a, b = a.dtype, ops.widen(a), ops.widen(b)
    larger, smaller = ops.where(a > b, a, b), ops.where(a > b, b, a)
    gap = ops.where(ops.apply("equal", a, b) & _is_infinite(a), 0, smaller - larger)
    return ops.cast(larger + ops.apply("log1p", ops.apply("exp2", gap)) * math.log2(math.e), dtype)


def _bitwise_count(x: Value) -> Value:
    """Sums of neighbouring bits, pairs and nibbles, and then a product that adds up the bytes."""
    width = 8 * x.dtype.itemsize
    bits, ones = ops.cast(ops.apply("absolute", x), np.dtype(f"u{x.dtype.itemsize}")), (1 << width) - 1
    for step, mask in ((1, ones // 3), (2, ones // 5), (4, ones // 17)):
        bits = (bits & mask) + (ops.apply("right_shift", bits, step) & mask)
    return ops.cast(ops.apply("right_shift", bits * (ones // 255), width - 8), np.dtype(np.uint8))


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "i" and not (isinstance(exponent.op, ops.Full) and exponent.op.number >= 0):
        message = "Integers to negative integer powers are not allowed, and one is {}."
        current_trace().check(exponent < 0, exponent, ValueError, message)
    return ops.apply("power", base, exponent)


def _power_of_one_exponent(base: Value, exponent: Value) -> Value:
    """Return a power whose exponent is one number.

    NumPy takes a square root if it is 0.5, and the two differ at -0.0 and -inf.
    """
    if isinstance(exponent.op, ops.Full):
        return ops.apply("sqrt", base) if exponent.op.number == 0.5 else _power(base, exponent)
    differs = ops.apply("equal", base, 0) | ops.apply("equal", base, -math.inf)
    return ops.where(differs & ops.apply("equal", exponent, 0.5), ops.apply("sqrt", base), _power(base, exponent))


def settled_exponent(base: Any, exponent: Any) -> Any:
    """Pin an exponent that was a constant in the first trace, if as a constant it would not be left to `pow`.

    Products and square roots round otherwise, so the result would depend on earlier calls.
    """
    if type(exponent) is not Number or not exponent.varies or np.iscomplexobj(exponent.current):
        return exponent
    kinds = base.dtype.kind if type(base) is Tracer else "f", np.asarray(exponent.current).dtype.kind
    if kinds[0] in "iu" and kinds[1] != "f":
        return exponent
    low, high = (-_MOST_COMPLEX_FACTORS, _MOST_COMPLEX_FACTORS) if kinds[0] == "c" else (-1, _MOST_FACTORS)
    is_special = low <= exponent <= high and (exponent % 1 == 0 or exponent == 0.5)
    return exponent.pin() if is_special else exponent


def _is_one_float(x: Any) -> bool:
    if type(x) is Tracer:
        return is_float(x.dtype) and all(n == 1 or not stride for n, stride in zip(x.shape, x.element_strides))
    return issubclass(python_type(x), float | np.floating)


def as_scalar_power(base: Tracer, exponent: Any) -> Any:
    """Return the base for `**` between scalars, which is C's pow and has no special case for a square root."""
    varies = type(exponent) in (Tracer, Number)
    if not is_float(base.dtype) or (
        np.asarray(specimen(exponent)).dtype.kind != "f" if varies else np.any(exponent != 0.5)
    ):
        return base
    value = base.read()
    unsigned = ops.where(ops.apply("equal", value, -math.inf), math.inf, value + 0.0)
    if varies:
        unsigned = ops.where(ops.apply("equal", as_array(exponent).read(), 0.5), unsigned, value)
    return Tracer.holding(unsigned, (), base.python_type)


def _ignoring_nan(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.where(_is_nan(b), a, ops.where(_is_nan(a), b, ops.apply(name, a, b)))


def _times(factor: float) -> Callable[[Value], Value]:
    """Multiply by a constant factor.

    The factor keeps the digits that a 16-bit float would round away.
    """
    return lambda x: ops.cast(ops.widen(x) * factor, x.dtype)


# By ufunc name, so that SciPy's can be added without importing it. One that is missing runs as a library step.
UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(ops.apply, name) for name in ops.FUNCTIONS},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "positive": lambda x: x,
    "conjugate": conjugate,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "fabs": partial(ops.apply, "absolute"),
    "power": _power,
    "float_power": partial(ops.apply, "power"),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "logical_and": _truth("bitwise_and"),
    "logical_or": _truth("bitwise_or"),
    "logical_xor": _truth("bitwise_xor"),
    "logical_not": _truth("invert"),
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    "divmod": lambda a, b: (ops.apply("floor_divide", a, b), ops.apply("remainder", a, b)),
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "spacing": _spacing,
    "logaddexp2": _logaddexp2,
    "bitwise_count": _bitwise_count,
    **dict.fromkeys(("deg2rad", "radians"), _times(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _times(180 / math.pi)),
    "heaviside": lambda x, middle: ops.where(ops.apply("equal", x, 0), middle, (ops.apply("sign", x) + 1) * 0.5),
    "expit": ops.sigmoid,
    **SPECIAL_UFUNCS,
}
_ALSO_COMPLEX = (
    "greater greater_equal positive conjugate square float_power fmax fmin isnan "
    "logical_and logical_or logical_xor logical_not"
)
_COMPLEX_UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: UFUNCS[name] for name in (*TAKE_COMPLEX, *_ALSO_COMPLEX.split())},
    "absolute": _modulus,
    "sign": _direction,
    "isinf": lambda z: operator.or_(*map(_is_infinite, parts(z))),
    "isfinite": lambda z: operator.and_(*map(_is_finite, parts(z))),
}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def _layout(operands: Sequence[Any]) -> tuple[Shape, Shape]:
    return _broadcast_layout(*[(x.shape, x.element_strides) for x in operands if type(x) is Tracer and x.shape])


@memoized
def _broadcast_layout(*arrays: tuple[Shape, Shape]) -> tuple[Shape, Shape]:
    """Return the result's shape and strides, given those of the operands that have axes."""
    shape = ops.broadcast_shapes(*[shape for shape, _ in arrays])
    return shape, strides.elementwise(shape, arrays) if len(shape) > 1 else (1,) * len(shape)


@cache
def _operand_dtypes(ufunc: np.ufunc, dtype: Any, casting: Any, *given: Any) -> tuple[np.dtype, ...]:
    """Return the dtypes in which a ufunc computes.

    `given` has a dtype or a weak type for each operand, and a dtype or None for each result.
    """
    signature = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    return tuple(map(supported, ufunc.resolve_dtypes(given, signature=signature, casting=casting)))[: ufunc.nin]


def _fits(x: Any, dtype: np.dtype) -> bool:
    return python_type(x) is not int or (limits := np.iinfo(dtype)).min <= x <= limits.max


def _compare_integers(name: str, operands: Sequence[Any], dtypes: Sequence[np.dtype], shape: Shape) -> Value:
    """Compare integers of any two dtypes.

    NumPy compares integers by their true values, even where no dtype holds both.
    """
    if not all(map(_fits, operands, dtypes)):
        outcome = compute(
            getattr(np, name), *[x if is_weak(x) else dtype.type(0) for x, dtype in zip(operands, dtypes)]
        )
        return as_value(bool(outcome), BOOL, shape)
    values = [as_value(x, dtype, shape) for x, dtype in zip(operands, dtypes)]
    if dtypes[0] == dtypes[1]:
        return UFUNCS[name](*values)
    signed = [dtype.kind == "i" for dtype in dtypes]
    if_negative = getattr(np, name)(*[-1 if is_signed else 0 for is_signed in signed])
    unsigned = UFUNCS[name](*[ops.cast(value, np.dtype(np.uint64)) for value in values])
    return ops.where(values[signed.index(True)] < 0, bool(if_negative), unsigned)


def call_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    **rest: Any,
) -> Any:
    name = ufunc.__name__
    if name not in UFUNCS or rest:
        refuse(
            f"`{name}`{' with ' + ', '.join(rest) if rest else ''} cannot be compiled. Call it outside the function."
        )
    outs = out or (None,) * ufunc.nout
    if out and not all(x is None or type(x) is Tracer for x in outs):
        refuse("this writes into an array that NumPy made by itself. Make it with np.zeros, np.empty or np.array.")
    if ufunc is np.power or ufunc is np.float_power:
        inputs = inputs[0], settled_exponent(*inputs)
    # Long loops spend their tracing time here, so one walk gathers the keys of both caches.
    given: list[Any] = []
    operands, arrays = [], []
    for x in inputs:
        kind = x.python_type if type(x) is Tracer else python_type(x)
        if kind in WEAK_TYPES:
            given.append(kind)
        else:
            x = x if type(x) is Tracer or issubclass(kind, np.number) else as_array(x)
            given.append(x.dtype)
            if x.shape:
                arrays.append((x.shape, x.element_strides))
        operands.append(x)
    given += [None if x is None else x.dtype for x in outs] if out else outs
    dtypes = _operand_dtypes(ufunc, None if dtype is None else np.dtype(dtype), casting, *given)
    function = _COMPLEX_UFUNCS.get(name) if dtypes[0].kind == "c" else UFUNCS[name]
    if function is None:
        refuse(f"`{name}` of complex numbers cannot be compiled. Call it outside the function.")
    if function is _power and dtypes[0].kind != "c" and _is_one_float(operands[1]):
        function = _power_of_one_exponent
    mask = None if where is True else as_mask(where)
    if out or mask is not None:
        arrays += [(x.shape, x.element_strides) for x in (mask, *outs) if x is not None]
    shape, element_strides = _broadcast_layout(*arrays)
    if name in _COMPARISONS and dtypes[0].kind in "iu":
        result = _compare_integers(name, operands, dtypes, shape)
    else:
        result = function(*map(as_value, operands, dtypes, repeat(shape)))
    if type(result) is tuple:
        return tuple(_deliver(value, element_strides, target, mask) for value, target in zip(result, outs))
    return _deliver(result, element_strides, outs[0], mask)


def _deliver(result: Value, element_strides: Shape, out: Any, mask: Any) -> Any:
    if out is None:
        return as_result(result, element_strides)  # where a mask leaves NumPy's result undefined, any will do
    if (shape := result.shape) != out.shape:
        raise ValueError(f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {shape}")
    result = converted(result, out.dtype)
    out.write(result, None if mask is None else as_value(mask, BOOL, shape))
    return out


def _wrapped_by_where(number: Any, dtype: np.dtype) -> Any:
    """Return a Python integer that does not fit `dtype` as an array that will wrap. NumPy 2.5 raises instead."""
    np.where(True, dtype.type(0), specimen(number))
    return as_array(number)


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Any:
    condition, x, y = as_array(condition), as_operand(x), as_operand(y)
    dtype = supported(np.result_type(specimen(x), specimen(y)))
    shape, element_strides = _layout([condition, x, y])
    if dtype.kind in "iu":
        x, y = (v if _fits(v, dtype) else _wrapped_by_where(v, dtype) for v in (x, y))
    chosen = ops.where(as_value(condition, BOOL, shape), as_value(x, dtype, shape), as_value(y, dtype, shape))
    return Tracer.holding(chosen, element_strides)


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, casting: Any = "same_kind"
) -> Any:
    """Trace `np.clip`.

    The derivative is 1 between the bounds and at them.
    """
    a, low, high = as_array(a), min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype.kind in "iu":
        low = None if python_type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if python_type(high) is int and high >= np.iinfo(a.dtype).max else high
    bounds = [
        (as_operand(bound), beyond) for bound, beyond in ((low, operator.gt), (high, operator.lt)) if bound is not None
    ]
    dtype = supported(np.result_type(a.dtype, *[specimen(bound) for bound, _ in bounds]))
    if not all(is_weak(x) or np.can_cast(x.dtype, dtype, casting) for x in (a, *[bound for bound, _ in bounds])):
        refuse(f"`clip` of these dtypes cannot be compiled with casting={casting!r}.")
    if len(bounds) == 2:
        dtype = np.clip(*np.zeros((3, 1), dtype)).dtype  # bfloat16 has no loop of its own, and becomes float32
    shape, element_strides = _layout([a, *[bound for bound, _ in bounds]])
    result = as_value(a, dtype, shape)
    for bound, beyond in bounds:
        limit = as_value(bound, dtype, shape)
        is_missing = _is_nan(limit)
        if is_complex(dtype):  # of two NaNs NumPy keeps the first, and their other parts tell them apart
            is_missing = ops.where(_is_nan(result), ops.full(False, is_missing.type), is_missing)
        result = ops.where(beyond(limit, result) | is_missing, limit, result)
    return as_result(result, element_strides)


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0) -> Any:
    a, decimals = as_array(a), operator.index(decimals)
    if is_complex(a.dtype):
        rounded = [as_array(round_(part, decimals)).read() for part in (a.real, a.imag)]
        return as_result(join(*rounded), strides.compact(a.shape, a.element_strides))
    if not is_float(a.dtype):
        return np.positive(a) if decimals >= 0 and a.dtype != BOOL else refuse("this rounding cannot be compiled.")
    factor = 10.0 ** abs(decimals)
    return np.rint(a * factor) / factor if decimals >= 0 else np.rint(a / factor) * factor


def _sinc(angle: Any) -> list[Any]:
    safe = np.where(angle == 0, 1, angle)
    return [np.where(angle == 0, 1, np.sin(safe) / safe)]


def _sinc_tangent(angle: Any, y: Any, change: Any) -> list[Any]:
    """Return the tangent of sinc.

    Near zero the quotient's derivatives cancel to noise, and the series takes over.
    """
    series, square = 0, angle * angle
    for n in range(16, 0, -1):
        series = series * square + (-1) ** n * 2 * n / math.factorial(2 * n + 1)
    return [change * np.where(abs(angle) < 2, series * angle, (np.cos(angle) - y) / angle)]


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = as_array(np.pi * as_array(x))
    (result,) = call_with_tangent(_sinc, _sinc_tangent, angle)
    return as_result(result, angle.element_strides)
