"""Exactly rounded arithmetic that NumPy lacks."""

from typing import NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic


class Format(NamedTuple):
    precision: int
    largest_exponent: int


FORMATS = {
    "f16": Format(11, 15),
    "bf16": Format(8, 127),
    "tf32": Format(11, 127),
    "f32": Format(24, 127),
    "f64": Format(53, 1023),
}
TO_INTEGER = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda value: np.trunc(value + np.copysign(0.5, value)),
}


@intrinsic
def llvm_fma(typing_context, a, b, c):
    return a(a, b, c), lambda context, builder, signature, values: builder.fma(*values)


@numba.vectorize(["float32(float32, float32, float32)", "float64(float64, float64, float64)"], cache=True)
def fused(a, b, c):
    return llvm_fma(a, b, c)


fused_multiply_add = fused.ufunc


def round_to(value, kind, mode):
    """The number of format `kind` that `value` rounds to, still in the wider type of `value`."""
    precision, largest_exponent = FORMATS[kind]
    # Subnormal numbers all have the spacing of the smallest normal one.
    spacing = np.maximum(np.frexp(value)[1], 2 - largest_exponent) - precision
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(value, -spacing)), spacing)
    largest = (2 - 2.0 ** (1 - precision)) * 2.0**largest_exponent
    highest = largest if mode in ("rz", "rm") else np.inf
    lowest = -largest if mode in ("rz", "rp") else -np.inf
    rounded = np.where(rounded > largest, highest, np.where(rounded < -largest, lowest, rounded))
    return np.where(np.isfinite(value), rounded, value)


def directed_sum(a, b, mode):
    """The sum of two float64 arrays, rounded once to float32."""
    total = -(-a - b) if mode == "rm" else a + b  # an exact cancellation rounds down to -0
    part = total - a
    error = (a - (total - part)) + (b - part)
    # Making the last bit of an inexact sum odd keeps it on the right side of every float32.
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    total = np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)
    return round_to(total, "f32", mode).astype(np.float32)


def flush(value):
    """Subnormal numbers become zeros of the same sign."""
    return np.where(np.abs(value) < np.finfo(value.dtype).tiny, value * 0, value)


def saturate(value):
    """Clamps to [0, 1], with NaN becoming 0."""
    return np.where(value > 0, np.minimum(value, 1), 0)
