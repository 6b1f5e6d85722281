"""Pooling: a reduction over the windows of a padded array."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import as_array
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Shape, Value, same_shape
from tracejit.ir.index import dense_strides
from tracejit.ir.sizes import minimum, same
from tracejit.nn.arguments import (
    floating,
    like,
    operator_function,
    paddings,
    per_axis,
    spatial_rank,
    widened,
    window_counts,
)


class _Pool:
    def __init__(self, x: Any, size: Any, stride: Any, padding: Any, ceil_mode: bool, cover_all: bool = False) -> None:
        rank, self.extents = spatial_rank(x), x.shape[2:]
        self.sizes = per_axis("size", size, rank, may_be_symbolic=True)
        self.strides = self.sizes if stride is None else per_axis("stride", stride, rank)
        self.pairs = paddings(padding, self.extents, self.sizes, self.strides)
        if any(side >= size for pair, size in zip(self.pairs, self.sizes) for side in pair):
            raise ValueError(f"padding {self.pairs} must be less than size {self.sizes}, or a window would be empty.")
        # Rounding up lets a last window overhang, but never start beyond the input.
        self.overhung = [
            (before, minimum(after + step - 1, size - 1) if ceil_mode else after)
            for (before, after), size, step in zip(self.pairs, self.sizes, self.strides)
        ]
        if cover_all:
            self.overhung = [(before, after + step - 1) for (before, after), step in zip(self.pairs, self.strides)]
        self.counts = window_counts(self.extents, self.sizes, self.strides, self.overhung)
        self.axes = tuple(range(2 + rank, 2 + 2 * rank))

    def windows(self, x: Any, fill: Any) -> Value:
        section = ops.Section.box((0, 0, *[before for before, _ in self.overhung]), x.shape)
        shape = (*x.shape[:2], *[extent + sum(pair) for extent, pair in zip(self.extents, self.overhung)])
        return ops.Window(self.sizes, self.strides)(ops.Pad(section, shape, fill)(x.read()))

    def _starts(self, axis: int) -> Value:
        """Return the position in the input at which each window starts along one spatial axis."""
        line = ops.Iota(ArrayType((self.counts[axis], *[1] * (len(self.counts) - 1 - axis)), INT64))()
        return ops.broadcast(line * self.strides[axis] - self.pairs[axis][0], self.counts)

    def first_cells(self, dtype: np.dtype) -> Value:
        """Return each window's row-major position of its first cell that is not padding."""
        steps = enumerate(dense_strides(self.sizes))
        return _table(reduce(operator.add, [ops.apply("maximum", -self._starts(n), 0) * s for n, s in steps]), dtype)

    def cells(self, count_padding: bool, dtype: np.dtype) -> Value:
        """Return how many cells each window averages. An overhang never counts."""
        if same_shape((*self.pairs,), (*self.overhung,)) and (count_padding or not any(map(any, self.pairs))):
            return ops.full(math.prod(self.sizes), ArrayType(self.counts, dtype))
        lengths = []
        for axis, (extent, size, (before, after)) in enumerate(zip(self.extents, self.sizes, self.pairs)):
            (low, high), starts = (-before, extent + after) if count_padding else (0, extent), self._starts(axis)
            lengths.append(ops.apply("minimum", starts + size, high) - ops.apply("maximum", starts, low))
        return _table(reduce(operator.mul, lengths), dtype)


def _table(numbers: Value, dtype: np.dtype) -> Value:
    """Return numbers in `dtype`, and as a constant unless they depend on symbolic sizes."""
    return ops.constant(current_trace().array(numbers).astype(dtype)) if numbers.known else ops.cast(numbers, dtype)


@operator_function
def max_pool(
    x: Any, size: Any, *, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, cover_all: bool = False
) -> Any:
    """Return the maximum of each window. Padding never wins, and the first maximum takes the whole gradient.

    `cover_all` rounds the count up as `ceil_mode` does, but keeps a last window that starts beyond the input.
    """
    x = as_array(x)
    pool = _Pool(x, size, stride, padding, ceil_mode, cover_all)
    largest, lowest = ops.Reduce("maximum", pool.axes), ops.identity("maximum", x.dtype)

    def max_pool(x: Any) -> list[Any]:
        return [Tracer.holding(largest(pool.windows(x, lowest)))]

    def tangent(x: Any, y: Any, dx: Any) -> list[Any]:
        windows = pool.windows(x, lowest)
        first = largest.first_position(windows, y.read())
        if not all(same(before, 0) for before, _ in pool.pairs):  # a window that is all -inf ties with its padding
            first = ops.apply("maximum", first, ops.broadcast(pool.first_cells(first.dtype), first.shape))
        chosen = ops.apply("equal", largest.positions(windows.shape, first.dtype), largest.spread(first, windows.shape))
        return [Tracer.holding(ops.Reduce("add", pool.axes)(ops.where(chosen, pool.windows(dx, 0), 0)))]

    (y,) = call_with_tangent(max_pool, tangent, x)
    return Tracer.holding(y, like(x, y.shape))


@operator_function
def avg_pool(
    x: Any, size: Any, *, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, count_padding: bool = True
) -> Any:
    """Return the mean of each window. With `count_padding`, padded cells count as zeros."""
    x = floating("x", x)
    pool = _Pool(x, size, stride, padding, ceil_mode)
    total = ops.Reduce("add", pool.axes)(pool.windows(widened(x), 0))
    average = total / ops.broadcast(pool.cells(count_padding, total.dtype), total.shape)
    return Tracer.holding(ops.cast(average, x.dtype), like(x, total.shape))


@operator_function
def global_max_pool(x: Any) -> Any:
    """Return the maximum of each map, with shape (N, C, 1, ...). The first maximum takes the whole gradient."""
    return max_pool(x, _whole_map(x))


@operator_function
def global_avg_pool(x: Any) -> Any:
    """Return the mean of each map, with shape (N, C, 1, ...)."""
    return avg_pool(x, _whole_map(x))


def _whole_map(x: Any) -> Shape:
    x = as_array(x)
    if 0 in x.shape[-spatial_rank(x) :]:
        raise ValueError(f"x of shape {x.shape} has empty maps, which cannot be pooled.")
    return x.shape[2:]
