"""Turns what traced code gives as an extent, a position or a slice's bound into a size, which may be symbolic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import Number, size_of
from tracejit.frontend.core.special_methods import OperatorMixin
from tracejit.frontend.core.trace import current_trace
from tracejit.ir.assumptions import has_symbols
from tracejit.ir.graph import Shape
from tracejit.ir.sizes import Size

_PLAIN = (int, type(None))


def as_size(x: Any) -> int:
    """Return `operator.index(x)`, as a symbolic size if it differs from call to call."""
    kind = type(x)
    if kind is int or kind is Size:
        return x
    if kind is Number:
        return size_of(x)
    return x._methods.get("as_size", operator.index)(x) if issubclass(kind, OperatorMixin) else operator.index(x)


def as_extent(x: Any) -> int:
    """Return the size of an axis. One of less than 2 is a constant, since such an axis has rules of its own."""
    if type(size := as_size(x)) is Size:
        return size if size >= 2 else size.pin()
    return current_trace().sizes.restored(size) if has_symbols() else size


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_extent, shape)) if np.iterable(shape) else (as_extent(shape),)


def run_length(start: int, stop: int, step: int) -> int:
    """Return `len(range(start, stop, step))`, for a constant step."""
    count = (stop - start + step - (1 if step > 0 else -1)) // step
    return count if count >= 2 else int(count == 1)


def slice_run(item: slice, extent: int) -> tuple[int, int, int]:
    """Return the start, step and count of what a slice picks from an axis. Whether a bound is clamped is guarded."""
    if type(extent) is int and type(item.start) in _PLAIN and type(item.stop) in _PLAIN:
        start, stop, step = item.indices(extent)
        return start, step, len(range(start, stop, step))
    *_, step = slice(None, None, item.step).indices(0)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        if (position := as_size(bound)) < 0:
            return position + extent if position + extent >= low else low
        return position if position <= high else high

    start, stop = clamped(item.start, low if step > 0 else high), clamped(item.stop, high if step > 0 else low)
    return start, step, run_length(start, stop, step)


def are_all_equal(items: Sequence[Any]) -> bool:
    """Return whether sizes or shapes are equal. A set of them would tell them apart by their form."""
    return all(item == items[0] for item in items)
