"""float16 and bfloat16. A vector of either holds bare bits, and becomes float32 for any arithmetic.

Where the processor has no instruction for a conversion it is spelled out in integers. Left to LLVM it would be a
call into compiler-rt, which a Python process does not have.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from tracejit.codegen import scalars
from tracejit.codegen.vectors import Vector, llvm_type, select
from tracejit.ir.dtypes import FLOAT16, FLOAT32, is_bfloat16, is_half

_REBIAS = (127 - 15) << 23  # between the exponent fields of float16 and float32


class Conversions:
    """Conversions of 16-bit floats to float32, which are exact, and back to the nearest, ties to even.

    These need no special instruction.
    """

    def widen(self, x: Vector) -> Vector:
        bits = x.view(np.uint16).convert(np.uint32)
        if x.dtype != FLOAT16:
            return (bits << 16).view(FLOAT32)
        size = (bits & 0x7FFF).view(np.int32)
        subnormal = (size.convert(FLOAT32) * 2.0**-24).view(np.int32)
        usual = select(size < 0x7C00, (size << 13) + _REBIAS, size << 13 | 0x7F800000)
        return (select(size < 0x400, subnormal, usual).view(np.uint32) | (bits & 0x8000) << 16).view(FLOAT32)

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        bits = x.view(np.uint32)
        if dtype != FLOAT16:
            rounded = select(x.not_equal(x), bits | 0x400000, _rounded(bits, 16)) >> 16
        else:
            # Beside 0.5, a float32 has the spacing of a subnormal float16, so the addition does the rounding.
            subnormal = (abs(x) + 0.5).view(np.uint32) - 0x3F000000
            finite = select(abs(x) < 2.0**-14, subnormal, _rounded((bits & 0x7FFFFFFF) - _REBIAS, 13) >> 13)
            beyond = select(x.not_equal(x), bits.constant(0x7E00), 0x7C00)
            rounded = select(abs(x) < 2.0**16, finite, beyond) | bits >> 16 & 0x8000
        return rounded.convert(np.uint16).view(dtype)


class NativeFloat16(Conversions):
    """The conversions for processors on which LLVM converts float16 in one instruction."""

    def widen(self, x: Vector) -> Vector:
        if x.dtype != FLOAT16:
            return super().widen(x)
        return x.like(x.builder.fpext(x.builder.bitcast(x.value, _half(x.lanes)), llvm_type(FLOAT32, x.lanes)), FLOAT32)

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        if dtype != FLOAT16:
            return super().narrow(x, dtype)
        return x.like(x.builder.fptrunc(x.value, _half(x.lanes))).view(dtype)


def _half(lanes: int) -> ir.Type:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _rounded(bits: Vector, dropped: int) -> Vector:
    """Add what makes cutting off the `dropped` lowest bits round to even."""
    return bits + ((bits >> dropped & 1) + ((1 << dropped - 1) - 1))


def _to_odd_float32(x: Vector) -> Vector:
    """Round to float32 by the rule of rounding to odd.

    An inexact result gets an odd last bit. It is then never a tie, so a second rounding acts as the only one.
    """
    if x.dtype.itemsize < 4 or x.dtype == FLOAT32:
        return x.convert(FLOAT32)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        odd = (x | (x & 0x7FF) + 0x7FF) >> 11 << 11
        x = select(abs(x.convert(np.float64)) < 2.0**53, x, odd)
    exact = x.convert(np.float64)
    nearest = exact.convert(FLOAT32)
    found = nearest.convert(np.float64)
    truncated = nearest.view(np.uint32) - (abs(found) > abs(exact)).convert(np.uint32)
    return (truncated | found.not_equal(exact).convert(np.uint32)).view(FLOAT32)


def cast(x: Vector, dtype: np.dtype, conversions: Conversions) -> Vector:
    """Convert between any two dtypes."""
    wide = conversions.widen(x) if is_half(x.dtype) else x
    if is_half(dtype):
        # An integer that float32 would round is far beyond the range of float16.
        direct = dtype == FLOAT16 and wide.dtype.kind != "f"
        return conversions.narrow(wide.convert(FLOAT32) if direct else _to_odd_float32(wide), dtype)
    if is_bfloat16(x.dtype) and dtype.kind in "iu":
        limits = np.iinfo(dtype)  # ml_dtypes gives zero for whatever lies outside them
        wide = select((wide >= float(limits.min)) & (wide < float(limits.max + 1)), wide, 0)
    return scalars.cast(wide, dtype)


def apply(name: str, *operands: Vector, elementary: scalars.FunctionTable, conversions: Conversions) -> Vector:
    """Apply a scalar function of any dtype."""
    dtype = operands[-1].dtype
    if name == "bits_differ":
        first, second = (x if dtype.kind in "biu" else x.view(f"u{dtype.itemsize}") for x in operands)
        return first.not_equal(second)
    if name == "where" or not is_half(dtype):
        return scalars.apply(name, *operands, elementary=elementary)
    wide = [conversions.widen(operand) for operand in operands]
    if name in ("maximum", "minimum") and dtype == FLOAT16:
        wide.reverse()  # of two zeros, NumPy's float16 loops alone keep the first
    result = scalars.apply(name, *wide, elementary=elementary)
    if name == "sign" and dtype != FLOAT16:
        result = select(wide[0].equal(0), wide[0], result)  # ml_dtypes keeps the sign of a zero
    return conversions.narrow(result, dtype) if result.dtype == FLOAT32 else result
