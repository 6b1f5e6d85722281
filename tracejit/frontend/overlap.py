"""The check that an array which a program writes shares no memory with any other that it is given."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tracejit.errors import Source, TraceError
from tracejit.ir.graph import Shape

# An ndarray's data pointer follows its header, as NumPy's C interface promises. `ctypes.data` takes ten times as long.
_DATA, _word_at = object.__basicsize__, ctypes.c_size_t.from_address
_MOST_WORK = 10_000  # for NumPy's exact test, which is exponential at worst


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """It may answer True for a strange layout that does not."""
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(strides, shape) if extent > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False


class Separation:
    """The check for one trace, whose guards have fixed each array's size and strides. `written` is by position."""

    def __init__(self, written: Mapping[int, Source]) -> None:
        self._written = written
        self._spans: list[tuple[int, int, bool]] = []  # from each array's first element, and whether it is written
        self._passed: list[int] = []  # the addresses in the last call that did

    def __call__(self, *arrays: Any) -> None:
        addresses = [_word_at(id(x) + _DATA).value if isinstance(x, np.ndarray) else x.address for x in arrays]
        if addresses == self._passed:
            return
        if not self._spans:
            self._spans = [(*_reach(x), number in self._written) for number, x in enumerate(arrays)]
        spans = [(address + low, address + high, flag) for address, (low, high, flag) in zip(addresses, self._spans)]
        end = written_end = 0
        for start, stop, is_written in sorted(spans):
            if start < (end if is_written else written_end):
                _require_apart(arrays, self._written)
                break
            end = stop if stop > end else end
            written_end = stop if is_written else written_end
        self._passed = addresses


def _reach(array: Any) -> tuple[int, int]:
    steps = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides) if extent]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + array.itemsize


def _require_apart(arrays: Sequence[Any], written: Mapping[int, Source]) -> None:
    """Exactly, for arrays that may interleave."""
    arrays = [array.address_map() if hasattr(array, "address_map") else array for array in arrays]
    spans = sorted((*byte_bounds(array), number) for number, array in enumerate(arrays) if array.size)
    open_spans: list[tuple[int, int]] = []
    for start, stop, number in spans:
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other in open_spans:
            source = written.get(number) or written.get(other)
            if source and _share(arrays[number], arrays[other]):
                raise TraceError(
                    "this writes to an array that overlaps another of the function's. Pass a copy of one of them, "
                    "or pass their common base and slice it inside the function.",
                    source,
                )
        open_spans.append((stop, number))


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
