"""The check that an array which a program writes shares no memory with any other that it is given."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tracejit.errors import Source, TraceError
from tracejit.ir.graph import Shape

_MOST_PAIRS = 100  # up to here, comparing each pair is quicker than asking each array for its address
_MOST_WORK = 10_000  # for NumPy's exact test, which is exponential at worst


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """It may answer True for a strange layout that does not."""
    reach = 0
    for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(strides, shape) if extent > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (extent - 1)
    return False


def require_apart(arrays: Sequence[np.ndarray], written: Mapping[int, Source]) -> None:
    if all(array.base is None for array in arrays):
        return  # they are distinct objects, and each owns its memory
    if len(arrays) * len(written) <= _MOST_PAIRS and all(type(array) is np.ndarray for array in arrays):
        pairs = [(arrays[number], other) for number in written for other in arrays if other is not arrays[number]]
        if not any(itertools.starmap(np.may_share_memory, pairs)):
            return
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
