"""Scalar functions of complex numbers, written over their real and imaginary parts.

Arithmetic follows NumPy's formulas step by step, so that it rounds alike. A function that is missing here, or that
returns None, is left to NumPy itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.ops import apply, where
from tracejit.ir.ops.complex import numpy_fuses_products

_MOST_MULTIPLIED = 99  # the largest exponent that NumPy turns into products


class Pair(NamedTuple):
    """A complex value as its real and imaginary parts."""

    real: Value
    imaginary: Value


def _equal(a: Value, b: Value | float) -> Value:
    return apply("equal", a, b)


def _size(x: Value) -> Value:
    return apply("absolute", x)


def _constant(real: float, imaginary: float, like: Pair) -> Pair:
    return Pair(ops.full(real, like.real.type), ops.full(imaginary, like.real.type))


def _choose(condition: Value, chosen: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, chosen.real, otherwise.real), where(condition, chosen.imaginary, otherwise.imaginary))


def _plain_product(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return Pair(a * c - b * d, a * d + b * c)


def _multiply(z: Pair, w: Pair) -> Pair:
    """Return a complex product. NumPy's scalars never fuse, even where its arrays do."""
    (a, b), (c, d) = z, w
    if not (a.shape and numpy_fuses_products()):
        return _plain_product(z, w)
    return Pair(apply("multiply_add", a, c, -(b * d)), apply("multiply_add", a, d, b * c))


def _scale(tangent: Pair, factor: Pair) -> Pair:
    (a, b), (c, d) = tangent, factor
    return Pair(ops.scale(a, c) - ops.scale(b, d), ops.scale(a, d) + ops.scale(b, c))


def _divide(z: Pair, w: Pair) -> Pair:
    """Return a complex quotient by Smith's method, in which no square of the divisor can overflow."""
    (a, b), (c, d) = z, w
    wide = _size(c) >= _size(d)
    larger, smaller = where(wide, c, d), where(wide, d, c)
    is_zero = wide & _equal(c, 0)
    ratio = smaller / larger
    factor = where(is_zero, math.inf, 1 / (larger + smaller * ratio))
    real, imaginary = _choose(wide, Pair(a + b * ratio, b - a * ratio), Pair(a * ratio + b, b * ratio - a))
    return Pair(where(is_zero, a, real) * factor, where(is_zero, b, imaginary) * factor)


def _reciprocal(z: Pair) -> Pair:
    wide = _size(z.real) >= _size(z.imaginary)
    larger, smaller = where(wide, *z), where(wide, z.imaginary, z.real)
    ratio = smaller / larger
    divisor = larger + smaller * ratio
    return Pair(where(wide, 1, ratio) / divisor, -where(wide, ratio, 1) / divisor)


def _power(z: Pair, exponent: Pair) -> Pair | None:
    if not (isinstance(exponent.real.op, ops.Full) and isinstance(exponent.imaginary.op, ops.Full)):
        return None
    number = exponent.real.op.number
    if exponent.imaginary.op.number != 0 or not abs(number) <= _MOST_MULTIPLIED or number != int(number):
        return None
    count, one = int(number), _constant(1, 0, z)
    if count == 0:
        return one
    if 1 <= count <= 3:
        result = z
        for _ in range(count - 1):
            result = _plain_product(z, result)
    else:
        result, square = one, z
        for bit in reversed(f"{abs(count):b}"):
            result = _plain_product(result, square) if bit == "1" else result
            square = _plain_product(square, square)
        result = result if count > 0 else _divide(one, result)
    at_zero = 0 if count > 0 else math.nan
    return _choose(_equal(z.real, 0) & _equal(z.imaginary, 0), _constant(at_zero, at_zero, z), result)


def _halved_if_huge(x: Value) -> tuple[Value, Value]:
    """Return whether exp(x) would overflow, and x, halved if so. Its product with a sine may still be finite.

    It is then applied as two factors.
    """
    huge = x > math.floor(math.log(np.finfo(x.dtype).max))
    return huge, where(huge, x * 0.5, x)


def _exp(z: Pair) -> Pair:
    x, y = z
    huge, exponent = _halved_if_huge(x)
    length = apply("exp", exponent)
    rest = where(huge, length, 1)
    # Where the length is exactly zero or infinite, it decides the real part even if the angle is undefined.
    angle = where(_equal(_size(x), math.inf) & apply("invert", _size(y) < math.inf), 0, y)
    imaginary = length * apply("sin", where(x > 0, y, angle)) * rest
    imaginary = where(_equal(x, -math.inf) & _equal(angle, 0), apply("copysign", 0, y), imaginary)
    return Pair(length * apply("cos", angle) * rest, where(_equal(y, 0), y, imaginary))


def _hyperbolic(z: Pair, is_sine: bool) -> Pair:
    x, y = z
    huge, exponent = _halved_if_huge(_size(x))
    sinh, cosh = apply("sinh", apply("copysign", exponent, x)), apply("cosh", exponent)
    rest = where(huge, 2 * cosh, 1)
    first, second = (sinh, cosh) if is_sine else (cosh, sinh)
    real, imaginary = first * apply("cos", y) * rest, second * apply("sin", y) * rest
    # A zero or infinite factor decides its part even beside one that is undefined. C leaves the signs open there, and
    # these are the GNU library's.
    undefined = apply("invert", _size(y) < math.inf)
    real = where(undefined & _equal(first, 0), first, where(undefined & _equal(_size(x), math.inf), math.inf, real))
    imaginary = where(undefined & _equal(second, 0), 0, imaginary)
    return Pair(real, where(_equal(y, 0), where(apply("signbit", second) & _equal(x, x), -y, y), imaginary))


def _sin(z: Pair) -> Pair:
    real, imaginary = _hyperbolic(Pair(-z.imaginary, z.real), is_sine=True)
    return Pair(imaginary, where(_equal(imaginary, imaginary) | _equal(real, 0), -real, _size(real)))


def _rescaled(z: Pair) -> tuple[Pair, Callable[[float, float, float], Value]]:
    """Return z times 1/4, 1 or 2**64, so that its modulus is normal, and a function that picks by that case."""
    limits = np.finfo(z.real.dtype)
    larger = apply("maximum", *map(_size, z))
    huge, tiny = larger > float(limits.max) / 4, larger < float(limits.tiny) * 2

    def pick(if_huge: float, usually: float, if_tiny: float) -> Value:
        return where(huge, if_huge, where(tiny, if_tiny, ops.full(usually, larger.type)))

    factor = pick(0.25, 1, 2.0**64)
    return Pair(z.real * factor, z.imaginary * factor), pick


def _log(z: Pair) -> Pair:
    scaled, pick = _rescaled(z)
    modulus = apply("hypot", *scaled)
    far = apply("log", modulus) + pick(math.log(4), 0, -64 * math.log(2))
    # Near the unit circle the modulus has rounded away the answer, so x^2 + y^2 - 1 is summed with its errors.
    larger, smaller = (apply(name, *map(_size, z)) for name in ("maximum", "minimum"))
    high, low = larger * larger, smaller * smaller
    excess = high - 1
    errors = apply("multiply_add", larger, larger, -high) + apply("multiply_add", smaller, smaller, -low)
    near = apply("log1p", (excess + low) + (errors + (high - (excess + 1)))) * 0.5
    return Pair(where((larger > 0.5) & (larger < 2), near, far), apply("arctan2", z.imaginary, z.real))


def _sqrt(z: Pair) -> Pair:
    """Return the principal square root.

    The larger part of the root is a sum of positive terms, and the smaller follows from it.
    """
    (x, y), (scaled, pick) = z, _rescaled(z)
    larger = apply("sqrt", (apply("hypot", *scaled) + _size(scaled.real)) * 0.5) * pick(2, 1, 2.0**-32)
    smaller = where(_equal(x, 0) | _equal(_size(y), math.inf), larger, _size(y) / (larger * 2))
    root = _choose(x < 0, Pair(smaller, larger), Pair(larger, smaller))
    root = _choose(_equal(_size(y), math.inf), _constant(math.inf, math.inf, z), root)
    return Pair(root.real, apply("copysign", root.imaginary, y))


def _ordered(name: str) -> Callable[[Pair, Pair], Value]:
    """Return a comparison of complex numbers.

    NumPy orders by the real parts and then by the imaginary ones. A NaN in either compares false.
    """

    def compare(z: Pair, w: Pair) -> Value:
        (a, b), (c, d) = z, w
        return ((a < c) & _equal(b, b) & _equal(d, d)) | (_equal(a, c) & apply(name, b, d))

    return compare


def _not_equal(z: Pair, w: Pair) -> Value:
    return apply("not_equal", z.real, w.real) | apply("not_equal", z.imaginary, w.imaginary)


def _each_part(name: str) -> Callable[..., Pair]:
    return lambda *operands: Pair(*[apply(name, *parts) for parts in zip(*operands)])


FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _each_part(name) for name in ("add", "subtract", "negative", "rint", "stop_gradient")},
    "multiply": _multiply,
    "scale": _scale,
    "divide": _divide,
    "reciprocal": _reciprocal,
    "power": _power,
    "where": _choose,
    "equal": lambda z, w: _equal(z.real, w.real) & _equal(z.imaginary, w.imaginary),
    "not_equal": _not_equal,
    "less": _ordered("less"),
    "less_equal": _ordered("less_equal"),
    "maximum": lambda z, w: _choose(_not_equal(z, z) | _ordered("less_equal")(w, z), z, w),
    "minimum": lambda z, w: _choose(_not_equal(z, z) | _ordered("less_equal")(z, w), z, w),
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "sinh": lambda z: _hyperbolic(z, is_sine=True),
    "cosh": lambda z: _hyperbolic(z, is_sine=False),
    "sin": _sin,
    "cos": lambda z: _hyperbolic(Pair(-z.imaginary, z.real), is_sine=False),
}
