"""Convolution and its adjoint."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_value
from tracejit.ir import ops
from tracejit.ir.dtypes import working_dtype
from tracejit.ir.graph import Shape, has_sizes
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
    x, w, groups = floating("x", x), _filters(w), operator.index(groups)
    strides, dilations, spans = _window(x, w, "(F, C / groups, *kernel)", stride, dilation)
    if groups < 1 or w.shape[0] % groups or x.shape[1] != w.shape[1] * groups:
        raise ValueError(
            f"x of shape {x.shape} and w of shape {w.shape} do not agree with groups={groups}: x needs "
            "w.shape[1] * groups channels, and w.shape[0] must be a multiple of groups."
        )
    pairs = paddings(padding, x.shape[2:], spans, strides)
    shape = (x.shape[0], w.shape[0], *window_counts(x.shape[2:], spans, strides, pairs))
    geometry = ops.Geometry(x.shape, w.shape, shape, strides, tuple(before for before, _ in pairs), dilations, groups)
    return _applied(ops.Conv("y", geometry), x, w, b)


@operator_function
def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
) -> Any:
    """Return the adjoint of `conv`, from x (N, C, *spatial) and w (C, F / groups, *kernel), plus b (F,).

    It has x's dtype.

    `output_size` moves the far edge, either way, by less than the stride. "same" padding gives n * stride outputs.
    """
    x, w, groups = floating("x", x), _filters(w), operator.index(groups)
    strides, dilations, spans = _window(x, w, "(C, F / groups, *kernel)", stride, dilation)
    if groups < 1 or w.shape[0] % groups or x.shape[1] != w.shape[0]:
        raise ValueError(
            f"x of shape {x.shape} and w of shape {w.shape} do not agree with groups={groups}: x needs "
            "w.shape[0] channels, and that must be a multiple of groups."
        )
    if 0 in x.shape[2:]:
        raise ValueError(f"x of shape {x.shape} has empty maps, so the size of the output is undefined.")
    enlarged = tuple(map(operator.mul, x.shape[2:], strides))
    sizes = None if output_size is None else per_axis("output_size", output_size, len(strides), may_be_symbolic=True)
    pairs = paddings(padding, sizes or enlarged, spans, strides)
    natural = tuple(n - step + span - sum(pair) for n, step, span, pair in zip(enlarged, strides, spans, pairs))
    sizes = sizes or (enlarged if isinstance(padding, str) and padding == "same" else natural)
    if any(size < 1 for size in sizes):
        raise ValueError(f"x of shape {x.shape} and w of shape {w.shape} give the output size {sizes}. Pad less.")
    if not all(-step < size - usual < step for size, usual, step in zip(sizes, natural, strides)):
        raise ValueError(
            f"output_size {sizes} must differ from the natural size {natural} by less than the stride {strides}, "
            f"for x of shape {x.shape} and w of shape {w.shape}."
        )
    shape = (x.shape[0], w.shape[1] * groups, *sizes)
    geometry = ops.Geometry(shape, w.shape, x.shape, strides, tuple(before for before, _ in pairs), dilations, groups)
    return _applied(ops.Conv("x", geometry), x, w, b)


def _filters(w: Any) -> Any:
    """Return the filters with the extents of their window pinned, since kernels are made for one."""
    w = floating("w", w)
    if not has_sizes(w.shape[2:]):
        return w
    return Tracer.holding(ops.reshape(w.read(), (*w.shape[:2], *map(int, w.shape[2:]))))


def _window(x: Any, w: Any, layout: str, stride: Any, dilation: Any) -> tuple[Shape, Shape, Shape]:
    """Return, per spatial axis: the stride, the dilation, and how far the kernel spans."""
    rank = spatial_rank(x)
    if w.ndim != x.ndim or 0 in w.shape[2:]:
        raise ValueError(f"w must have shape {layout} with {rank} kernel axes, but has shape {w.shape}.")
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    return strides, dilations, tuple(gap * (size - 1) + 1 for gap, size in zip(dilations, w.shape[2:]))


def _applied(op: ops.Conv, x: Any, w: Any, b: Any) -> Any:
    dtype = x.dtype if x.dtype == w.dtype else np.result_type(working_dtype(x.dtype), working_dtype(w.dtype))
    value = op(*[as_value(w if role == "w" else x, dtype) for role in op.roles])
    y = Tracer.holding(value, like(x, value.shape))
    if b is not None:
        y = y + per_channel("b", floating("b", b), y, y.shape[1])
    return y.astype(x.dtype, copy=False)
