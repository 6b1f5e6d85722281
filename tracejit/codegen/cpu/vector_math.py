"""Elementary functions of float32 and float64 vectors, within 3 ulp of the true value.

Each one reduces its argument to a short interval and evaluates a polynomial there. A lane's result never
depends on its neighbours or on the lane count. Integers are read from the bits of floats, and shifts are
logical, because AVX2 can neither convert nor arithmetically shift 64-bit integers. The rounding of every
step matters: no fast-math flag may be put on this code.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tracejit.codegen.cpu import coefficients
from tracejit.codegen.vectors import Operand, StackSlot, Vector, fma, intrinsic, libm, rarely, select, unify

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")


def _is_single(x: Vector) -> bool:
    return x.dtype.itemsize == 4


def _mantissa_bits(x: Vector) -> int:
    return int(np.finfo(x.dtype).nmant)


def _bias(x: Vector) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def _bits(x: Vector) -> Vector:
    return x.view(f"u{x.dtype.itemsize}")


def _bits_of(number: float, like: Vector) -> int:
    return int(np.array(number, like.dtype).view(f"u{like.dtype.itemsize}"))


def _has_sign_bit(x: Vector) -> Vector:
    """Return whether the sign bit is set.

    As the condition of a select this is free on x86, whose blends read the sign bit.
    """
    return x.view(f"i{x.dtype.itemsize}") < 0


def _parts(number: Fraction, like: Vector, count: int = 2) -> list[float]:
    """Return floats of decreasing size that add up to `number`."""
    parts = []
    for _ in range(count):
        parts.append(float(like.dtype.type(float(number))))
        number -= Fraction(parts[-1])
    return parts


def _at_most(x: Vector, limit: float) -> Vector:
    """Keeps NaN, and is one instruction on x86 and on Arm; `llvm.minimum` is several on x86."""
    return select(x > limit, limit, x)


def _any_exceeds(x: Vector, limit: float) -> Vector:
    """Return whether some lane is NaN or of greater magnitude. Working in integers leaves the multipliers free."""
    spare = _bits_of(limit, x) - abs(x).view(f"i{x.dtype.itemsize}")
    while spare.lanes * x.dtype.itemsize > 32:
        spare = operator.or_(*spare.halves())
    return (spare < 0).any()


def _clamp(x: Vector, low: float, high: float) -> Vector:
    return _at_most(select(x < low, low, x), high)


def _polynomial(x: Vector, table: dict[int, list[float]], leading: Sequence[float] = ()) -> Vector:
    """Evaluate Horner's rule over `leading` followed by the table. Callers hide its latency with wide vectors."""
    *lower, highest = [*leading, *table[x.dtype.itemsize]]
    result = x.constant(highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def _nearest_integer(x: Vector, factor: Fraction | int, offset: int) -> tuple[Vector, Vector]:
    """Return n = round(x * factor) as a float, and an integer whose low bits are those of n + offset.

    The shifter is so large that the last place of the sum is worth 1.
    """
    shifter = 1.5 * 2.0 ** _mantissa_bits(x) + offset
    shifted = x + shifter if factor == 1 else fma(x, float(factor), shifter)
    return shifted - shifter, _bits(shifted)


def _reduce(x: Vector, period: Fraction, parts: int, offset: int) -> tuple[Vector, Vector]:
    """Return x - n * period for the nearest n, and n + offset as `_nearest_integer` gives it.

    The first subtraction is exact, so the remainder is accurate even when nearly all of x cancels.
    """
    multiple, integer = _nearest_integer(x, 1 / period, offset)
    for part in _parts(period, x, parts):
        x = fma(multiple, -part, x)
    return x, integer


def _power_of_two(biased_exponent: Vector) -> Vector:
    dtype = np.dtype(f"f{biased_exponent.dtype.itemsize}")
    return (biased_exponent << int(np.finfo(dtype).nmant)).view(dtype)


# Exponentials


def _clamp_exponent(x: Vector, unit: float) -> Vector:
    """Keep x / unit within what `_scale` accepts. Both ends are past the last finite, nonzero result."""
    return _clamp(x, -(_bias(x) + _mantissa_bits(x) + 1) * unit, (_bias(x) + 1.25) * unit)


def _scale(value: Vector, exponent: Vector, x: Vector) -> Vector:
    """Return value * 2^n, where `exponent` holds n plus twice the bias and n does not differ in sign from x.

    Results span more powers of two than one float can, so 2^n is applied as two factors. The first is
    exactly zero for the lowest n: masked inputs never enter the processor's slow path for subnormals.
    """
    second = select(_has_sign_bit(x), x.constant(2.0 ** -(_mantissa_bits(x) + 1)), 2.0)
    first = ((exponent << _mantissa_bits(x)) - _bits(second)).view(x.dtype)
    return value * first * second


def exp(x: Vector) -> Vector:
    """Return e to the power of x.

    While every result is a normal number, n is simply added to the exponent's bits. Both ways round alike.
    """
    result = StackSlot(x)
    with x.builder.if_else(_any_exceeds(x, (_bias(x) - 3) * float(LN2)).value, likely=False) as (extreme, usual):
        with extreme:
            clamped = _clamp_exponent(x, float(LN2))
            remainder, exponent = _reduce(clamped, LN2, parts=2, offset=2 * _bias(x))
            result.set(_scale(_polynomial(remainder, coefficients.EXP, [1]), exponent, clamped))
        with usual:
            remainder, exponent = _reduce(x, LN2, parts=2, offset=0)
            reduced = _polynomial(remainder, coefficients.EXP, [1])
            result.set((_bits(reduced) + (exponent << _mantissa_bits(x))).view(x.dtype))
    return result.get()


def exp2(x: Vector) -> Vector:
    x = _clamp_exponent(x, 1)
    whole, exponent = _nearest_integer(x, 1, offset=2 * _bias(x))
    return _scale(_polynomial(x - whole, coefficients.EXP2, [1]), exponent, x)


def expm1(x: Vector) -> Vector:
    """Return exp(x) - 1, as 2^n expm1(r) + (2^n - 1).

    It is computed at half size, because 2^n may overflow when the result does not.
    """
    clamped = _clamp(x, -40, (_bias(x) + 1.25) * float(LN2))
    remainder, exponent = _reduce(clamped, LN2, parts=2, offset=_bias(x) - 1)
    reduced = fma(remainder * remainder, _polynomial(remainder, coefficients.EXPM1), remainder)
    half_scale = _power_of_two(exponent)
    # Halving would cost a subnormal its last bit, and the sum would cost zero its sign.
    return select(abs(x) < 2.0**-60, x, fma(half_scale, reduced, half_scale - 0.5) * 2)


def tanh(x: Vector) -> Vector:
    """Return tanh(x), by the addition formula for x = n ln(2) / 2 + r.

    The tanh of the first term is (2^n - 1) / (2^n + 1). One expression serves both signs and all sizes, and its
    numerator never exceeds its denominator.
    """
    limit = 10 if _is_single(x) else 20
    x = _clamp(x, -limit, limit)
    # The error of a one-part period grows with n, but the slope of tanh falls much faster.
    remainder, exponent = _reduce(x, LN2 / 2, parts=1, offset=_bias(x))
    reduced = remainder * _polynomial(remainder * remainder, coefficients.TANH, [1])
    scale = _power_of_two(exponent)
    above, below = scale + 1, -(1 - scale)  # unlike scale - 1, this is -0 for n = 0, so tanh(-0) is -0
    return fma(above, reduced, below) / fma(below, reduced, above)


# Logarithms


def _decompose(x: Vector) -> tuple[Vector, Vector]:
    """Return k and m such that a positive, normal x is 2^k * m, with m between sqrt(1/2) and sqrt(2)."""
    width, lowest = _mantissa_bits(x), _bits_of(math.sqrt(0.5), x)
    carried = _bits(x) + (_bits_of(1, x) - lowest)
    exponent = ((carried >> width) | _bits_of(2.0**width, x)).view(x.dtype) - (2.0**width + _bias(x))
    return exponent, ((carried & (2**width - 1)) + lowest).view(x.dtype)


def _is_positive_normal(x: Vector) -> Vector:
    smallest = 1 << _mantissa_bits(x)
    return _bits(x) - smallest < _bits_of(math.inf, x) - smallest


def _assemble_logarithm(exponent: Vector, fraction: Vector, ln_base: Fraction | int) -> Vector:
    """Return the logarithm of 2^exponent * (1 + fraction).

    With s = f / (2 + f), ln(1 + f) = 2 atanh(s) and 2s = f - s f. So the leading term is f itself,
    which is exact, and the rounding of s only reaches a smaller one.
    """
    ratio = fraction / (fraction + 2)
    square = ratio * ratio
    rest = fma(square, _polynomial(square, coefficients.LOG), -fraction)
    if ln_base == 1:
        result = fma(ratio, rest, fraction)
    else:
        high, low = _parts(1 / Fraction(ln_base), fraction)
        result = fma(fraction, high, fma(ratio * rest, high, fraction * low))
    if ln_base == LN2:
        return exponent + result
    high, low = _parts(LN2 / ln_base, fraction)
    return fma(exponent, high, fma(exponent, low, result))


def _unusual_logarithm(x: Vector, ln_base: Fraction | int) -> Vector:
    """Return the logarithm of anything. It stays in vectors because some data is full of zeros or NaN."""
    width = _mantissa_bits(x)
    small = x < 1
    exponent, mantissa = _decompose(select(small, x * 2.0**width, x))
    result = _assemble_logarithm(select(small, exponent - width, exponent), mantissa - 1, ln_base)
    result = select(x < math.inf, result, x)
    return select(x < 0, math.nan, select(x.equal(0), -math.inf, result))


def _logarithm(x: Vector, ln_base: Fraction | int) -> Vector:
    exponent, mantissa = _decompose(x)
    usual = _assemble_logarithm(exponent, mantissa - 1, ln_base)
    return rarely(~_is_positive_normal(x), lambda: _unusual_logarithm(x, ln_base), usual)


def log(x: Vector) -> Vector:
    return _logarithm(x, 1)


def log2(x: Vector) -> Vector:
    return _logarithm(x, LN2)


def log10(x: Vector) -> Vector:
    return _logarithm(x, LN10)


def log1p(x: Vector) -> Vector:
    """Return log(1 + x).

    The rounded 1 + x only chooses k. The fraction, x 2^-k + (2^-k - 1), comes from x itself.
    """
    total = x + 1
    exponent, mantissa = _decompose(total)
    scale = (_bits(mantissa) - _bits(total) + _bits_of(1, x)).view(x.dtype)
    usual = intrinsic("copysign", _assemble_logarithm(exponent, fma(x, scale, scale - 1), 1), x)
    return rarely(~((x > -1) & (x < 2.0**64)), lambda: _unusual_logarithm(total, 1), usual)


# Sine, cosine and the error function


def _shifted_sine(magnitude: Vector, quarter_turns: int) -> Vector:
    """Return sin(magnitude + quarter_turns * pi / 2)."""
    remainder, quadrant = _reduce(magnitude, HALF_PI, parts=3, offset=quarter_turns)
    square = remainder * remainder
    sine = fma(remainder * square, _polynomial(square, coefficients.SIN), remainder)
    cosine = _polynomial(square, coefficients.COS, [1])
    top = 8 * magnitude.dtype.itemsize - 1
    result = select(_has_sign_bit(quadrant << top), cosine, sine)
    return _flip_sign(result, quadrant << (top - 1))


def _flip_sign(x: Vector, where_top_bit: Vector) -> Vector:
    return (_bits(x) ^ (where_top_bit & _bits_of(-0.0, x))).view(x.dtype)


def _is_huge_angle(magnitude: Vector) -> Vector:
    """Return whether an angle is too large for the usual range reduction.

    Beyond this, the rounding of 2 / pi pushes the remainder out of the interval that was fitted.
    """
    return magnitude > (2.0**18 if _is_single(magnitude) else 2.0**40)


def sin(x: Vector) -> Vector:
    magnitude = abs(x)
    usual = _flip_sign(_shifted_sine(magnitude, 0), _bits(x))
    return rarely(_is_huge_angle(magnitude), lambda: libm("sin", x), usual)


def cos(x: Vector) -> Vector:
    magnitude = abs(x)
    return rarely(_is_huge_angle(magnitude), lambda: libm("cos", x), _shifted_sine(magnitude, 1))


def erf(x: Vector) -> Vector:
    """Return the error function of x.

    Past 1, the eighth root of erfc is gentle enough for a polynomial, which saves an exponential.
    """
    magnitude = _at_most(abs(x), 4 if _is_single(x) else 6)
    near = fma(magnitude, _polynomial(magnitude * magnitude, coefficients.ERF), magnitude)
    excess = magnitude - 1
    root = _polynomial(excess, coefficients.ERFC)
    for _ in range(2):
        root = root * root
    return intrinsic("copysign", select(_has_sign_bit(excess), near, fma(-root, root, 1)), x)


# Powers. The error of ln(x) is multiplied by y ln(x), so it needs some ten bits more than the result has.


def _exact_product(left: Vector, right: Operand) -> tuple[Vector, Vector]:
    """Return the rounded product, and what rounding took from it."""
    product = left * right
    return product, fma(left, right, -product)


def _exact_sum(larger: Operand, smaller: Vector) -> tuple[Vector, Vector]:
    """Return the rounded sum, and what rounding took from it. `larger` may also be zero."""
    total = smaller + larger
    return total, smaller - (total - larger)


def _extended_log(x: Vector) -> tuple[Vector, Vector]:
    """Return ln(x) = k ln(2) + 2s + s^3 (2/3 + s^2 P(s^2)), as the sum of two floats."""
    exponent, mantissa = _decompose(x)
    fraction = mantissa - 1
    ratio = fraction / (fraction + 2)
    # What the rounding of s took from 2 atanh(s), to first order.
    low = fma(-ratio, fraction, fma(ratio, -2, fraction)) / (ratio + 1)

    square, square_low = _exact_product(ratio, ratio)
    cube, cube_low = _exact_product(square, ratio)
    two_thirds, two_thirds_low = _parts(Fraction(2, 3), x)
    series, series_low = _exact_sum(two_thirds, square * _polynomial(square, coefficients.POWER_LOG))
    tail, tail_low = _exact_product(cube, series)
    low = fma(cube, series_low + two_thirds_low, low + tail_low)
    low = fma(fma(square_low, ratio, cube_low), series, low)

    ln2, ln2_low = _parts(LN2, x)
    high, high_low = _exact_product(exponent, ln2)
    low = low + fma(exponent, ln2_low, high_low)
    for term in (ratio * 2, tail):
        high, lost = _exact_sum(high, term)
        low = low + lost
    return high, low


def _extended_exp(high: Vector, low: Vector) -> Vector:
    """Return exp(high + low). Only the last sum rounds by much, so powers such as 10^3 come out exact."""
    x = _clamp_exponent(high, float(LN2))
    low = select(x.equal(high), low, 0)
    whole, exponent = _nearest_integer(x, 1 / LN2, offset=2 * _bias(x))
    ln2, ln2_low = _parts(LN2, x)
    remainder, remainder_low = _exact_sum(fma(whole, -ln2, x), fma(whole, -ln2_low, low))
    linear, lost = _exact_sum(1, remainder)
    lost = fma(remainder_low, linear, lost)
    rest = fma(remainder * remainder, _polynomial(remainder, coefficients.EXPM1), lost)
    return _scale(linear + rest, exponent, x)


def _double_power(x: Vector, y: Vector) -> Vector:
    high, low = _extended_log(x)
    product, product_low = _exact_product(y, high)
    return _extended_exp(product, fma(y, low, product_low))


def _single_power(x: Vector, y: Vector) -> Vector:
    """Return x ** y for float32.

    In float64, whose last conversion takes care of overflow and subnormal results.
    """
    exponent, mantissa = (part.convert(np.float64) for part in _decompose(x))
    ratio = (mantissa - 1) / (mantissa + 1)
    logarithm = fma(ratio, _polynomial(ratio * ratio, coefficients.WIDENED_LOG2), exponent)
    product = _clamp(logarithm * y.convert(np.float64), -200, 200)
    whole, biased = _nearest_integer(product, 1, offset=_bias(product))
    result = _polynomial(product - whole, coefficients.WIDENED_EXP2, [1]) * _power_of_two(biased)
    return result.convert(np.float32)


def _unusual_power(x: Vector, y: Vector, of_magnitude: Vector) -> Vector:
    """Return x ** y where the base or the exponent is a special case.

    Zero and negative bases are ordinary data, so they stay in vectors. The C library has the rest.
    """
    zero = x.equal(0)
    result = select(zero, select(y < 0, x.constant(math.inf), y.equal(0).convert(x.dtype)), of_magnitude)
    whole = intrinsic("floor", y).equal(y)
    odd = whole & intrinsic("floor", y * 0.5).not_equal(y * 0.5)
    result = select(odd, intrinsic("copysign", result, x), result)
    result = select((x < 0) & ~whole, math.nan, result)
    handled = (zero | _is_positive_normal(abs(x))) & (abs(y) < math.inf)
    return rarely(~handled, lambda: libm("pow", x, y), result)


def power(x: Operand, y: Operand) -> Vector:
    base, exponent = unify(x, y)
    usual = (_single_power if _is_single(base) else _double_power)(abs(base), exponent)
    ordinary = _is_positive_normal(base) & (abs(exponent) < math.inf)
    return rarely(~ordinary, lambda: _unusual_power(base, exponent, usual), usual)
