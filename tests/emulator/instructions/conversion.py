"""The forms of cvt."""

import numpy as np

from ..operands import TYPES
from ..rounding import TO_INTEGER, flush, round_to, saturate
from .registry import instruction

INTEGER = r"([su](?:8|16|32|64))"
FLOAT = r"(bf16|f16|f32|f64)"
STORAGE = {"bf16": "b16", "tf32": "b32", "f16": "f16", "f32": "f32", "f64": "f64"}


def widen(stored, kind, flushing=False):
    """The exact value, as float64."""
    if kind == "bf16":
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return (flush(stored) if flushing and kind == "f32" else stored).astype(np.float64)


def narrow(value, kind, mode):
    """Rounds a wider value once, to the stored form of `kind`."""
    if mode == "rn" and kind in ("f32", "f64"):
        return value.astype(TYPES[kind])
    rounded = round_to(value, kind, mode)
    if kind in TYPES:
        return rounded.astype(TYPES[kind])
    bits = np.where(np.isnan(rounded), np.uint32(0x7FFFE000), rounded.astype(np.float32).view(np.uint32))
    return bits if kind == "tf32" else (bits >> 16).astype(np.uint16)


@instruction(rf"cvt(\.sat)?\.{INTEGER}\.{INTEGER}")
def integer_to_integer(operands, saturating, result, source):
    dtype = TYPES[result]
    if not saturating:
        return operands.compute(lambda value: value.astype(dtype), result, source)
    wanted, given = np.iinfo(dtype), np.iinfo(TYPES[source])
    lowest, highest = max(wanted.min, given.min), min(wanted.max, given.max)
    return operands.compute(lambda value: np.clip(value, lowest, highest).astype(dtype), result, source)


@instruction(rf"cvt\.(r[nzmp])\.{FLOAT}\.{INTEGER}")
def integer_to_float(operands, mode, result, source):
    # float64 would round a 64-bit integer a first time.
    exact = np.longdouble if source.endswith("64") else np.float64
    return operands.compute(lambda value: narrow(value.astype(exact), result, mode), STORAGE[result], source)


@instruction(rf"cvt\.(r[nzmp])i(\.ftz)?(?:\.sat)?\.{INTEGER}\.{FLOAT}")
def float_to_integer(operands, mode, flushing, result, source):
    dtype = TYPES[result]
    limits = np.iinfo(dtype)
    # PTX turns NaN into zero, unless a 64-bit type is involved: then it sets only the top bit.
    for_nan = np.array([1 << limits.bits - 1 if "64" in result + source else 0], np.uint64).astype(dtype)

    def apply(stored):
        value = TO_INTEGER[mode](widen(stored, source, flushing))
        inside = np.maximum(value, float(limits.min)).astype(dtype)
        return np.where(np.isnan(value), for_nan, np.where(value >= float(limits.max), dtype.type(limits.max), inside))

    return operands.compute(apply, result, STORAGE[source])


@instruction(rf"cvt(?:\.(r[nzmp])(i)?)?(\.ftz)?(\.sat)?\.{FLOAT}\.{FLOAT}")
def float_to_float(operands, mode, integral, flushing, saturating, result, source):
    def apply(stored):
        value = widen(stored, source, flushing)
        value = TO_INTEGER[mode](value) if integral else value
        value = narrow(saturate(value) if saturating else value, result, mode or "rn")
        return flush(value) if flushing and result == "f32" else value

    return operands.compute(apply, STORAGE[result], STORAGE[source])


@instruction(r"cvt\.(rna|rn|rz)\.tf32\.f32")
def to_tensor_float(operands, mode):
    return operands.compute(lambda value: narrow(widen(value, "f32"), "tf32", mode), "b32", "f32")


@instruction(r"cvt\.(rn|rz)\.(bf16|f16)x2\.f32")
def to_pair(operands, mode, kind):
    def half(value):
        return narrow(widen(value, "f32"), kind, mode).view(np.uint16).astype(np.uint32)

    return operands.compute(lambda upper, lower: half(upper) << 16 | half(lower), "b32", "f32", "f32")
