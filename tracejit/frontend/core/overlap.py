"""The check that an array which a program writes shares no memory with any other that it is given."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tracejit.errors import Source, TraceError
from tracejit.frontend.core.mapped_files import as_laid_out_in_files
from tracejit.ir.graph import Shape
from tracejit.ir.index import reach

# An ndarray's data pointer follows its header, as NumPy's C interface promises. `ctypes.data` takes ten times as long.
_DATA, _word_at = object.__basicsize__, ctypes.c_size_t.from_address
_MOST_WORK = 10_000  # for NumPy's exact test, which is exponential at worst


def strides_of(array: Any) -> Shape:
    """Return an array's strides in elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


class Overlap(TraceError):
    """The outcome of a call whose arrays overlap.

    Another trace may do, which takes the arrays with these `labels` as views of their bases.
    """

    def __init__(self, source: Source, labels: frozenset[str], tried: frozenset[str]) -> None:
        super().__init__(
            "this writes to an array that overlaps another of the function's. Pass a copy of one of them, "
            "or pass their common base and slice it inside the function.",
            source,
        )
        self.labels, self.is_final = labels, labels == tried


def offset_in(array: np.ndarray, whole: np.ndarray) -> int:
    return _word_at(id(array) + _DATA).value - _word_at(id(whole) + _DATA).value


def lies_in(array: np.ndarray, whole: np.ndarray) -> bool:
    """Return whether `whole` is contiguous and has all of its memory."""
    offset, (low, high) = offset_in(array, whole), _byte_span(array)
    return whole.flags.forc and offset + low >= 0 and offset + high <= whole.nbytes


def view_like(array: np.ndarray, real: np.ndarray, base: Any) -> Any:
    """Return what `array` is to `real`, which it lies in, made of `base` by slices and reshapes.

    None if it cannot be.
    """
    offset, size = offset_in(array, real), array.itemsize
    if not array.size or any(step % size for step in (offset, *array.strides)):
        return None
    axes = [axis for axis in range(array.ndim) if array.shape[axis] > 1]
    axes.sort(key=lambda axis: -abs(array.strides[axis]))
    offset, view = (offset + _byte_span(array)[0]) // size, (base if real.flags.c_contiguous else base.T).reshape(-1)
    for axis in axes:
        count, step, length = array.shape[axis], abs(array.strides[axis]) // size, view.shape[-1]
        if not step or offset + (count - 1) * step >= length:
            return None
        if axis == axes[-1]:
            view = view[..., offset : offset + (count - 1) * step + 1 : step]
        elif (start := min(offset, length - count * step)) < 0:
            return None
        else:
            view, offset = view[..., start : start + count * step], offset - start
            view = view.reshape(*view.shape[:-1], count, step)
    view = view.transpose(np.argsort(axes).tolist()) if axes else view[offset : offset + 1]
    directions = [slice(None, None, -1 if stride < 0 else 1) for stride in array.strides]
    return view.reshape(array.shape)[(*directions, ...)]


class Separation:
    """The check that arrays do not overlap, for one trace.

    `written` is by position. Unless the trace `has_sizes`, its guards have fixed each array's shape and strides.
    """

    def __init__(
        self, written: Mapping[int, Source], labels: Sequence[str], joined: frozenset[str], has_sizes: bool
    ) -> None:
        self._written, self._labels, self._joined, self._has_sizes = written, labels, joined, has_sizes
        self._spans: list[tuple[int, int, bool]] = []  # from each array's first element, and whether it is written
        self._passed: tuple = ()  # the addresses and layouts in the last call that did

    def __call__(self, *arrays: Any) -> None:
        for in_file in as_laid_out_in_files(arrays):
            if found := overlapping(in_file, self._written):  # no array of the user's is a base of both
                raise Overlap(self._written[min(found & self._written.keys())], self._joined, self._joined)
        addresses = [_word_at(id(x) + _DATA).value if isinstance(x, np.ndarray) else x.address for x in arrays]
        layouts = [(x.shape, x.strides) for x in arrays] if self._has_sizes else None
        if (addresses, layouts) == self._passed:
            return
        if layouts or not (known := self._spans):
            known = self._spans = [(*_byte_span(x), number in self._written) for number, x in enumerate(arrays)]
        spans = [(address + low, address + high, flag) for address, (low, high, flag) in zip(addresses, known)]
        end = written_end = 0
        for start, stop, is_written in sorted(spans):
            if start < (end if is_written else written_end):
                if found := overlapping(dict(enumerate(arrays)), self._written):
                    labels = frozenset(self._labels[number] for number in found)
                    raise Overlap(self._written[min(found & self._written.keys())], labels | self._joined, self._joined)
                break
            end = stop if stop > end else end
            written_end = stop if is_written else written_end
        self._passed = addresses, layouts


def _byte_span(array: Any) -> tuple[int, int]:
    """Return where its memory starts and stops, from its first element."""
    if type(array) is np.ndarray and array.flags.forc:
        return 0, array.nbytes
    low, high = reach(array.shape, array.strides)
    return low, high + array.itemsize


def overlapping(arrays: Mapping[int, Any], written: Container[int]) -> set[int]:
    """Find the arrays that overlap a written one, exactly, even where they interleave."""
    arrays = {number: x.address_map() if hasattr(x, "address_map") else x for number, x in arrays.items()}
    spans = sorted((*byte_bounds(array), number) for number, array in arrays.items() if array.size)
    open_spans: list[tuple[int, int]] = []
    found = set()
    for start, stop, number in spans:
        open_spans = [span for span in open_spans if span[0] > start]
        for _, other in open_spans:
            if (number in written or other in written) and may_overlap(arrays[number], arrays[other]):
                found |= {number, other}
        open_spans.append((stop, number))
    return found


def may_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays have a byte in common. It errs towards True only if that is too hard to tell."""
    try:
        return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
