"""Spells the loop IR's scalar functions, casts and literals as Python expressions that numba compiles.

It shares no code with the vector emitters, which is what makes it a check on them. numba widens small integers, so
every integer result is cast back. It has no 16-bit floats, so those are held as their bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit.ir.dtypes import FLOAT16, FLOAT32, is_half

# In these templates a, b and c are the operands, T is the result's type and N its number of bits.
_ANY_DTYPE = {
    "where": "{b} if {a} else {c}",
    "less": "{a} < {b}",
    "less_equal": "{a} <= {b}",
    "equal": "{a} == {b}",
    "not_equal": "{a} != {b}",
    "stop_gradient": "{a}",
}
_BOOLEAN = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "{a} | {b}"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "{a} & {b}"),
    **dict.fromkeys(("bitwise_xor", "bits_differ"), "{a} != {b}"),
    "invert": "not {a}",
    "absolute": "{a}",
}
_UNSIGNED = {
    "add": "{T}({a} + {b})",
    "subtract": "{T}({a} - {b})",
    "multiply": "{T}({a} * {b})",
    "negative": "{T}({T}(0) - {a})",
    "absolute": "{a}",
    "sign": "{T}({a} > 0)",
    "maximum": "max({a}, {b})",
    "minimum": "min({a}, {b})",
    "bitwise_and": "{T}({a} & {b})",
    "bitwise_or": "{T}({a} | {b})",
    "bitwise_xor": "{T}({a} ^ {b})",
    "invert": "{T}(~{a})",
    "bits_differ": "{a} != {b}",
    "floor_divide": "{T}({a} // {b}) if {b} else {T}(0)",
    **dict.fromkeys(("remainder", "fmod"), "{T}({a} % {b}) if {b} else {T}(0)"),
    "power": "{T}(integer_power(np.uint64({a}), np.uint64({b})))",
    "left_shift": "{T}({a} << {b}) if 0 <= {b} < {N} else {T}(0)",
    "right_shift": "{T}({a} >> {b}) if {b} < {N} else {T}(0)",
    "scramble": "scramble({a}, {b}, {c})",
}
_SIGNED = _UNSIGNED | {
    "absolute": "{T}(abs({a}))",
    "sign": "{T}(1 if {a} > 0 else -1 if {a} < 0 else 0)",
    "floor_divide": "{T}(0 if {b} == 0 else -{a} if {b} == -1 else {a} // {b})",
    "remainder": "{T}(0 if {b} == 0 or {b} == -1 else {a} % {b})",
    "position": "{T}({a} if 0 <= {a} < {b} else {a} + {b} if -{b} <= {a} < 0 else -1)",
    "fmod": "{T}(signed_fmod({a}, {b}))",
    "right_shift": "{T}({a} >> ({b} if 0 <= {b} < {N} else {N} - 1))",
}
_FLOAT = {
    "add": "{a} + {b}",
    "subtract": "{a} - {b}",
    "multiply": "{a} * {b}",
    "divide": "{a} / {b}",
    "negative": "-{a}",
    "absolute": "abs({a})",
    "reciprocal": "{T}(1) / {a}",
    "sign": "{a} if {a} != {a} else {T}(1 if {a} > 0 else -1 if {a} < 0 else 0)",
    "signbit": "math.copysign(1.0, {a}) < 0",
    "scale": "{T}(0) if {a} == 0 else {a} * {b}",
    "maximum": "{a} if {a} != {a} or {a} > {b} else {b}",
    "minimum": "{a} if {a} != {a} or {a} < {b} else {b}",
    "bits_differ": "{T}({a}).view(np.uint{N}) != {T}({b}).view(np.uint{N})",
    "floor_divide": "{T}(float_floor_divide({a}, {b}))",
    "remainder": "{T}(float_remainder({a}, {b}))",
    "logaddexp": "{T}(logaddexp({a}, {b}))",
    "ldexp": "math.ldexp({a}, np.int32({b}))",
    "exponent": "{T}(math.frexp({a})[1]) if math.isfinite({a}) else {T}(0)",
}
# Any other function of floats is the math library's, under these names where they differ from NumPy's.
_C_NAMES = {"power": "pow", "modulus": "hypot", "multiply_add": "fma"}
_CPU_NAMES = {"modulus": "np.hypot", "multiply_add": "fma", "erf": "math.erf", "erfc": "math.erfc"}


def storage_type(dtype: np.dtype) -> str:
    """Return the NumPy type in which the source holds a value of this dtype."""
    return "np.uint16" if is_half(dtype) else "np.bool_" if dtype.kind == "b" else f"np.{dtype.name}"


def _half_format(dtype: np.dtype) -> str:
    """Return the bits of fraction and the exponent's bias, as the last arguments of the two helpers."""
    return "10, 15" if dtype == FLOAT16 else "7, 127"


def literal(number: Any, dtype: np.dtype) -> str:
    """Return the expression for a constant."""
    if dtype.kind == "b":
        return str(bool(number))
    if is_half(dtype):
        return f"np.uint16({int(np.array(number, dtype).view(np.uint16)):#06x})"
    text = repr(number.item())
    if dtype.kind == "f" and not math.isfinite(number):
        text = text.replace("inf", "math.inf").replace("nan", "math.nan")
    elif dtype.kind == "f" and dtype.type(float(shortest := np.format_float_scientific(number))) == number:
        text = repr(float(shortest))
    return f"{storage_type(dtype)}({text})"


def cast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    """Return the expression that converts `x` from one dtype to another."""
    if source == dtype:
        return x
    if is_half(source):
        return cast(f"decode_half({x}, {_half_format(source)})", FLOAT32, dtype)
    if is_half(dtype):
        return f"encode_half(np.float64({x}), {_half_format(dtype)})"
    if dtype.kind == "b":
        return f"{x} != 0"
    if source.kind != "f" or dtype.kind == "f":
        return f"{storage_type(dtype)}({x})"
    if dtype == np.uint64:
        return f"np.uint64({x}) if {x} >= 2.0**63 else np.uint64(truncate({x}, 64))"
    return f"{storage_type(dtype)}(truncate({x}, {64 if dtype in (np.uint32, np.int64) else 32}))"


def library_function(name: str, dtype: np.dtype, on_gpu: bool) -> str:
    """Return the name of the math library's function on a device."""
    if not on_gpu:
        return _CPU_NAMES.get(name, f"np.{name}")
    suffix = "f" if dtype == FLOAT32 else ""
    return f"libdevice.{_C_NAMES.get(name, name.replace('arc', 'a'))}{suffix}"


def apply(name: str, operands: list[str], dtype: np.dtype, result: np.dtype, on_gpu: bool) -> str:
    """Return the expression for a scalar function whose last operand has `dtype`. Each operand is a name or a call."""
    if is_half(dtype) and name == "bits_differ":
        dtype = np.dtype(np.uint16)
    elif is_half(dtype) and name != "where":
        wide = apply(name, [cast(x, dtype, FLOAT32) for x in operands], FLOAT32, result, on_gpu)
        return cast(wide, FLOAT32, result) if is_half(result) else wide
    table = {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED}.get(dtype.kind, _FLOAT)
    if (template := _ANY_DTYPE.get(name) or table.get(name)) is None:
        return f"{library_function(name, dtype, on_gpu)}({', '.join(operands)})"
    return template.format(**dict(zip("abc", operands)), T=storage_type(dtype), N=8 * dtype.itemsize)
