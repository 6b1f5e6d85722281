"""Copies between arrays, each of which may be in main memory or on the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.ir.dtypes import bits_differ, is_complex
from tracejit.ir.ops.complex import as_pairs
from tracejit.runtime.cuda.arrays import DeviceArray, copy_of, copy_span, host_like
from tracejit.runtime.cuda.driver import gpu


def duplicate(array: Any) -> Any:
    """Return a copy of an array on the same device and with the same strides, which a program takes in its place."""
    if type(array) is DeviceArray:
        return copy_of(array)
    copy = host_like(array)
    copy[...] = array
    return copy


def overwrite(target: Any, contents: np.ndarray) -> None:
    """Store `contents` in `target`.

    Only the target's own elements change, since its gaps may hold another array.
    """
    merged = np.asarray(target) if type(target) is DeviceArray else target
    merged[...] = contents
    if merged is not target:
        with gpu().borrowing([target.stream]) as stream:
            copy_span(target, merged, stream)


def store_changes(target: Any, before: Any, after: Any) -> None:
    """Store the elements of `after` that differ from `before`. Other threads may be writing the target's others."""
    if type(target) is not DeviceArray:
        _copy_changes(target, np.asarray(before), np.asarray(after))
        return
    with gpu().borrowing([target.stream]) as stream:  # no other call can come between the two copies
        _copy_changes(merged := np.asarray(target), np.asarray(before), np.asarray(after))
        copy_span(target, merged, stream)


def _copy_changes(target: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    if is_complex(target.dtype):
        target, before, after = map(as_pairs, (target, before, after))
    np.copyto(target, after, where=bits_differ(before, after))
