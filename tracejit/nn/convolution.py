"""Convolution."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracejit.frontend.operands import as_value
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.nn.arguments import (
    floating,
    like,
    operator_function,
    paddings,
    per_axis,
    per_channel,
    spatial_rank,
    window_counts,
)


@operator_function
def conv(
    x: Any, w: Any, b: Any = None, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Any:
    """Cross-correlate x (N, C, *spatial) with w (F, C / groups, *kernel) and add b (F,). It has x's dtype."""
    x, w, groups = floating("x", x), floating("w", w), operator.index(groups)
    rank = spatial_rank(x)
    if w.ndim != x.ndim or 0 in w.shape[2:]:
        raise ValueError(
            f"w must have shape (F, C / groups, *kernel) with {rank} kernel axes, but has shape {w.shape}."
        )
    if groups < 1 or w.shape[0] % groups or x.shape[1] != w.shape[1] * groups:
        raise ValueError(
            f"x of shape {x.shape} and w of shape {w.shape} do not agree with groups={groups}: x needs "
            "w.shape[1] * groups channels, and w.shape[0] must be a multiple of groups."
        )
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    spans = tuple(gap * (size - 1) + 1 for gap, size in zip(dilations, w.shape[2:]))
    pairs = paddings(padding, x.shape[2:], spans, strides)
    shape = (x.shape[0], w.shape[0], *window_counts(x.shape[2:], spans, strides, pairs))
    geometry = ops.Geometry(x.shape, w.shape, shape, strides, tuple(before for before, _ in pairs), dilations, groups)
    dtype = np.result_type(x.dtype, w.dtype)
    y = Tracer.holding(ops.Conv("y", geometry)(as_value(x, dtype), as_value(w, dtype)), like(x, shape))
    if b is not None:
        y = y + per_channel("b", floating("b", b), y, w.shape[0])
    return y.astype(x.dtype, copy=False)
