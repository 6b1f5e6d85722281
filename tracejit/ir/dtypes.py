"""Which dtypes compile, and which of them are floats.

bfloat16 belongs to ml_dtypes, which is never imported here: whoever holds such an array has loaded it already.
To NumPy it is no float at all. Its kind is "V", `np.finfo` and `np.issubdtype` reject it, and its `str` is that of
any two bytes. So ask `is_float`, and compare dtypes themselves.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
_PARTS: dict[np.dtype, np.dtype] = {np.dtype(np.complex64): FLOAT32, np.dtype(np.complex128): FLOAT64}
_NUMPY_DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIqQefdFD")


def bfloat16_type() -> type | None:
    """Return the bfloat16 scalar type, or None unless the user has loaded ml_dtypes."""
    return getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.kind == "V" and dtype.type is bfloat16_type()


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: np.dtype) -> bool:
    """Return whether a dtype is float or complex, and so has derivatives and NaNs."""
    return dtype.kind in "fc" or is_bfloat16(dtype)


def part_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of the real part. A real dtype is its own."""
    return _PARTS.get(dtype, dtype)


def complex_dtype(part: np.dtype) -> np.dtype:
    return np.promote_types(part, np.complex64)


def is_half(dtype: np.dtype) -> bool:
    """Return whether a dtype is float16 or bfloat16.

    These only hold numbers: each operation works in float32 and rounds its result.
    """
    return dtype.itemsize == 2 and is_float(dtype)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which this one's arithmetic is done and its sums are kept."""
    return FLOAT32 if is_half(dtype) else dtype


def has_exact_reciprocal(number: Any) -> bool:
    """Return whether this NumPy scalar is a power of two whose reciprocal its own dtype holds."""
    size, limit = abs(float(number)), 2.0**15 if number.dtype == FLOAT16 else 2.0**99
    return math.frexp(size)[0] == 0.5 and 1 / limit <= size <= limit


class _Supported:
    def __contains__(self, dtype: np.dtype) -> bool:
        return dtype in _NUMPY_DTYPES or (is_bfloat16(dtype) and dtype.isnative)


DTYPES = _Supported()


def bits_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare real arrays of one dtype bit for bit, so a NaN equals itself and the two zeros differ."""
    unsigned = f"u{first.dtype.itemsize}"
    return first.view(unsigned) != second.view(unsigned)
