"""The scalar functions on vectors, each with NumPy's answer at its edge cases."""

from __future__ import annotations

import math
import operator
import platform
from collections.abc import Callable
from functools import partial

import numpy as np

from tracejit.codegen.vectors import StackSlot, Vector, fma, intrinsic, known, libm, loop, select, unify
from tracejit.ir.ops.scalar import scramble


def _is_nan(x: Vector) -> Vector:
    return x.not_equal(x)


def _sign(x: Vector) -> Vector:
    zero = x.constant(0)
    sign = select(x > 0, 1, zero if x.dtype.kind == "u" else select(x < 0, -1, zero))
    return select(_is_nan(x), x, sign) if x.dtype.kind == "f" else sign


def _float_divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Return Python's quotient and remainder: the remainder is exact, and the quotient is made to agree with it."""
    remainder = libm("fmod", a, b)
    quotient = (a - remainder) / b
    opposed = remainder.not_equal(0) & ((b < 0) ^ (remainder < 0))
    quotient = select(opposed, quotient - 1, quotient)
    remainder = select(opposed, remainder + b, select(remainder.equal(0), intrinsic("copysign", 0, b), remainder))
    whole = intrinsic("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    whole = select(quotient.equal(0), intrinsic("copysign", 0, a / b), whole)
    return select(b.equal(0), a / b, whole), remainder


def _truncated_divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Return the quotient and remainder of integers, rounded towards zero.

    The processor traps on a zero divisor and on the least integer over -1; NumPy gives 0 and wraps.
    """
    a, b = unify(a, b)
    signed, zero = a.dtype.kind == "i", b.equal(0)
    safe = select(zero | b.equal(-1) if signed else zero, 1, b)
    quotient = a.like((a.builder.sdiv if signed else a.builder.udiv)(a.value, safe.value))
    remainder = a - quotient * safe
    return select(zero, 0, select(b.equal(-1), -a, quotient) if signed else quotient), remainder


def _integer_divmod(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    if (divisor := known(b)) and divisor > 0 and divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1, a & divisor - 1
    quotient, remainder = _truncated_divmod(a, b)
    opposed = remainder.not_equal(0) & ((remainder < 0) ^ (b < 0))
    return select(opposed, quotient - 1, quotient), select(opposed, remainder + b, remainder)


def _integer_power(base: Vector, exponent: Vector) -> Vector:
    base, exponent = unify(base, exponent)
    result, square = StackSlot(base.constant(1)), StackSlot(base)
    with loop(base.builder, 0, 8 * base.dtype.itemsize) as bit:
        wanted = ((exponent >> bit.convert(base.dtype)) & 1).not_equal(0)
        result.set(select(wanted, result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return result.get()


def _shift(x: Vector, count: Vector, left: bool) -> Vector:
    """Shift integers by any count.

    LLVM leaves a shift by the whole width undefined; in NumPy every bit falls off.
    """
    width = 8 * x.dtype.itemsize
    fits = (count >= 0) & (count < width)
    count = select(fits, count, width - 1)
    shifted = x << count if left else x >> count
    return shifted if x.dtype.kind == "i" and not left else select(fits, shifted, 0)


def _position(index: Vector, extent: Vector) -> Vector:
    position, extent = unify(select(index < 0, index + extent, index), extent)
    return select(position.view(np.uint64) < extent.view(np.uint64), position, -1)


def _logaddexp(elementary: FunctionTable, a: Vector, b: Vector) -> Vector:
    apart = select(a > b, a, b) + elementary["log1p"](elementary["exp"](-abs(a - b)))
    return select(a.equal(b), a + math.log(2), apart)


def _modulus(a: Vector, b: Vector) -> Vector:
    a, b = abs(a), abs(b)
    larger, smaller = select(a > b, a, b), select(a > b, b, a)
    ratio = select(larger.equal(0) & smaller.equal(0), 0, smaller / larger)
    return select(a.equal(math.inf) | b.equal(math.inf), math.inf, intrinsic("sqrt", fma(ratio, ratio, 1)) * larger)


def _bits(x: Vector) -> Vector:
    return x.view(f"i{x.dtype.itemsize}")


def _nextafter(x: Vector, target: Vector) -> Vector:
    """Return the next float after x, towards `target`.

    Floats of one sign are ordered as their bits are.
    """
    x, target = unify(x, target)
    moved = select((x < target) ^ (x < 0), _bits(x) + 1, _bits(x) - 1).view(x.dtype)
    moved = select(x.equal(0), intrinsic("copysign", np.finfo(x.dtype).smallest_subnormal, target), moved)
    return select(_is_nan(x) | _is_nan(target), x + target, select(x.equal(target), target, moved))


def _exponent(x: Vector) -> Vector:
    """Return the exponent of x as frexp gives it, which is zero for zero, infinity and NaN."""
    limits, size = np.finfo(x.dtype), abs(x)
    subnormal = size < limits.tiny
    field = (_bits(select(subnormal, size * 2.0**64, size)) >> limits.nmant).convert(np.int32).convert(x.dtype)
    return select((size > 0) & (size < math.inf), select(subnormal, field - 64, field) + limits.minexp, 0)


def _ldexp(x: Vector, exponent: Vector) -> Vector:
    """Return x * 2**exponent.

    Three factors span the range. A step down leaves room for every digit, so only the last can round.
    """
    x, exponent = unify(x, exponent)
    limits, count = np.finfo(x.dtype), exponent.convert(np.int32)
    high, low = limits.maxexp - 1, limits.minexp
    down = low + limits.nmant + 1
    for _ in range(2):
        x = select(count > high, x * 2.0**high, select(count < low, x * 2.0**down, x))
        count = select(count > high, count - high, select(count < low, count - down, count))
    field = select(count > high, high, select(count < low, low, count)) + high
    return x * (field.convert(_bits(x).dtype) << limits.nmant).view(x.dtype)


FunctionTable = dict[str, Callable[..., Vector]]

_ANY_DTYPE: FunctionTable = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": operator.abs,
    "sign": _sign,
    "where": select,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Vector.equal,
    "not_equal": Vector.not_equal,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_BOOLEAN: FunctionTable = {
    "add": operator.or_,
    "maximum": operator.or_,
    "multiply": operator.and_,
    "minimum": operator.and_,
    "absolute": lambda x: x,
}
_INTEGER: FunctionTable = {
    "maximum": lambda a, b: select(a > b, a, b),
    "minimum": lambda a, b: select(a < b, a, b),
    "floor_divide": lambda a, b: _integer_divmod(a, b)[0],
    "remainder": lambda a, b: _integer_divmod(a, b)[1],
    "fmod": lambda a, b: _truncated_divmod(a, b)[1],
    "power": _integer_power,
    "scramble": scramble,
    "position": _position,
    "left_shift": partial(_shift, left=True),
    "right_shift": partial(_shift, left=False),
}
_FLOAT: FunctionTable = {
    "divide": operator.truediv,
    "scale": lambda tangent, factor: select(tangent.equal(0), 0, tangent * factor),
    "maximum": lambda a, b: select(_is_nan(a), a, select(a > b, a, b)),
    "minimum": lambda a, b: select(_is_nan(a), a, select(a < b, a, b)),
    "floor_divide": lambda a, b: _float_divmod(a, b)[0],
    "remainder": lambda a, b: _float_divmod(a, b)[1],
    "signbit": lambda x: _bits(x) < 0,
    "reciprocal": lambda x: 1 / x,
    "multiply_add": fma,
    "modulus": _modulus,
    "nextafter": _nextafter,
    "exponent": _exponent,
    "ldexp": _ldexp,
    **{name: partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: partial(libm, name) for name in ("cbrt", "tan", "sinh", "cosh", "hypot", "fmod", "erfc")},
    **{f"arc{name}": partial(libm, f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
# Each back end brings its own versions of these.
ELEMENTARY = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos", "power")


def apply(name: str, *operands: Vector, elementary: FunctionTable | None = None) -> Vector:
    kind = operands[-1].dtype.kind
    if kind == "f" and elementary and name in (*ELEMENTARY, "logaddexp"):
        return _logaddexp(elementary, *operands) if name == "logaddexp" else elementary[name](*operands)
    return ({"b": _BOOLEAN, "f": _FLOAT}.get(kind, _INTEGER).get(name) or _ANY_DTYPE[name])(*operands)


def cast(x: Vector, dtype: np.dtype) -> Vector:
    """Convert x to `dtype`.

    C leaves a float outside an integer's range undefined, so NumPy gives what the host's processor does.
    """
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.convert(dtype)
    if platform.machine().lower() not in ("x86_64", "amd64"):
        wide = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
        limits = np.iinfo(wide)
        held = select(x >= float(limits.max + 1), int(limits.max), x.convert(wide))
        return select(_is_nan(x), 0, select(x <= float(limits.min), int(limits.min), held)).convert(dtype)
    if dtype == np.uint64:
        upper = cast(x - 2.0**63, np.dtype(np.int64)) ^ -(2**63)
        return select(x >= 2.0**63, upper, cast(x, np.dtype(np.int64))).convert(dtype)
    bits = 64 if dtype in (np.uint32, np.int64) else 32
    return select(abs(x) < 2.0 ** (bits - 1), x.convert(f"i{bits // 8}"), -(2 ** (bits - 1))).convert(dtype)
