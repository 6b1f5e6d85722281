"""Pooling and transposed convolution, with the options that `nn` leaves out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit import nn
from tracejit.frontend.dispatch import dispatch
from tracejit.interop.operators.arithmetic import per_channel
from tracejit.interop.operators.indexing import lowest, pad
from tracejit.interop.operators.values import array, counting, full, in_float32
from tracejit.ir.sizes import minimum
from tracejit.transforms.gradients import vjp

Pairs = Sequence[tuple[int, int]]


class Windowing(NamedTuple):
    """How windows lie over the last axes of an array. With `ceil_mode` a last one may overhang."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pairs: Pairs
    ceil_mode: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        """Those of a window's cells, in the result of `windows`."""
        return tuple(range(-len(self.sizes), 0))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]

    def options(self, x: Any) -> dict[str, Any] | None:
        """Return the options with which `nn` pools in this way, if it can."""
        is_usual = x.ndim == 2 + len(self.sizes) <= 5 and all(gap == 1 for gap in self.dilations)
        if not is_usual or any(side >= size for pair, size in zip(self.pairs, self.sizes) for side in pair):
            return None
        return {"size": self.sizes, "stride": self.strides, "padding": self.pairs, "ceil_mode": self.ceil_mode}

    def windows(self, x: Any, fill: Any, overhang: Any = None) -> Any:
        """Return x as (..., *places, *cells). Padding holds `fill`, and so does any overhang unless it has its own."""
        leading = [(0, 0)] * (x.ndim - len(self.sizes))
        x = pad(x, [*leading, *self.pairs], value=fill)
        if self.ceil_mode:
            axes = zip(self.pairs, self.strides, self.spans)
            extra = [(0, max(minimum(step - 1, span - 1 - after), 0)) for (_, after), step, span in axes]
            x = pad(x, [*leading, *extra], value=fill if overhang is None else overhang)
        view = dispatch(np.lib.stride_tricks.sliding_window_view, x, tuple(self.spans), self.axes)
        return view[(..., *[slice(None, None, step) for step in (*self.strides, *self.dilations)])]

    def cell_numbers(self, x: Any) -> Any:
        """Return the windows of each cell's row-major position in its map. Padding has one that is too large."""
        extents = x.shape[-len(self.sizes) :]
        return self.windows(counting(math.prod(extents)).reshape(extents), np.iinfo(np.int64).max)


def max_pool(x: Any, windowing: Windowing) -> Any:
    if options := windowing.options(x):
        return nn.max_pool(x, **options)
    return windowing.windows(x, lowest(x.dtype)).max(windowing.axes)


def max_pool_indices(x: Any, maxima: Any, windowing: Windowing) -> Any:
    """Return the position in its map of each window's first maximum."""
    cells = windowing.windows(x, lowest(x.dtype))
    is_chosen = (cells == np.expand_dims(maxima, windowing.axes)) | (cells != cells)
    return np.where(is_chosen, windowing.cell_numbers(x), np.iinfo(np.int64).max).min(windowing.axes)


@in_float32
def average_pool(x: Any, windowing: Windowing, count_padding: bool) -> Any:
    if options := windowing.options(x):
        return nn.avg_pool(x, count_padding=count_padding, **options)
    ones = full(x.shape[-len(windowing.sizes) :], 1, x.dtype)
    counts = windowing.windows(ones, int(count_padding), overhang=0).sum(windowing.axes)
    return windowing.windows(x, 0).sum(windowing.axes) / counts


def adjoint(linear: Any, x: Any, cotangent: Any) -> Any:
    """Return the transpose of a linear function of arrays like x, applied to `cotangent`."""
    return vjp(linear, full(x.shape, 0, x.dtype))[1](array(cotangent))[0]


def conv_transpose(x: Any, w: Any, b: Any, windowing: Windowing, extra: Sequence[int], groups: int) -> Any:
    """Return a transposed convolution with `extra` cells at each far edge. Its padding may be negative."""
    options: dict[str, Any] = {"stride": windowing.strides, "dilation": windowing.dilations, "groups": groups}
    axes = [*zip(x.shape[2:], windowing.strides, windowing.spans, windowing.pairs, extra, strict=True)]
    if all(min(pair) >= 0 and 0 <= more < step for _, step, _, pair, more in axes):
        sides = [(n - 1) * step + span - sum(pair) + more for n, step, span, pair, more in axes]
        return nn.conv_transpose(x, w, b, padding=windowing.pairs, output_size=sides, **options)
    margins = [(-before, more - after) for _, _, _, (before, after), more in axes]
    y = pad(nn.conv_transpose(x, w, **options), [(0, 0), (0, 0), *margins])
    return y if b is None else y + per_channel(b, y)
