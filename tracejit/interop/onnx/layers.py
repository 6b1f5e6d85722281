"""ONNX's convolutions, pooling and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit import nn
from tracejit.frontend.core.trace import refuse
from tracejit.interop.onnx.graphs import dtype_of
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators import windows
from tracejit.interop.operators.arithmetic import affine, moments, per_channel
from tracejit.interop.operators.indexing import scattered
from tracejit.interop.operators.values import array, contents, counting, full, in_float32, require, sizes
from tracejit.interop.operators.windows import Windowing
from tracejit.nn.arguments import paddings, widened

implements = OnnxTable()


def windowing_of(
    extents: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windowing:
    rank = len(extents)
    pads, ones = pads or [0] * 2 * rank, [1] * rank
    found = Windowing([*map(int, kernel_shape)], strides or ones, dilations or ones, [*zip(pads, pads[rank:])])
    if len(pads) != 2 * rank or any(len(each) != rank or min(each) < 1 for each in found[:3]):
        raise ValueError(f"its window, strides, dilations or padding do not suit {rank} spatial axes.")
    if auto_pad == "NOTSET":
        return found._replace(ceil_mode=bool(ceil_mode))
    kind = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same"}[auto_pad]
    pairs = paddings(kind, (*extents,), (*found.spans,), (*found.strides,))
    return found._replace(
        pairs=[(after, before) if auto_pad == "SAME_LOWER" else (before, after) for before, after in pairs]
    )


@implements("Conv")
def conv(x: Any, w: Any, b: Any = None, *, group: int = 1, kernel_shape: Any = None, **attributes: Any) -> Any:
    form = windowing_of(x.shape[2:], w.shape[2:], **attributes)
    is_same = attributes.get("auto_pad") == "SAME_UPPER"  # which then serves every size
    padding = "same" if is_same else form.pairs
    return nn.conv(x, w, b, stride=form.strides, padding=padding, dilation=form.dilations, groups=group)


@implements("ConvTranspose")
def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    auto_pad: str = "NOTSET",
    output_padding: Any = None,
    output_shape: Any = None,
    **attributes: Any,
) -> Any:
    extents, extra = x.shape[2:], output_padding or [0] * (x.ndim - 2)
    form = windowing_of(extents, w.shape[2:], **attributes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extents) :] if output_shape else [n * step for n, step in zip(extents, form.strides)]
        axes = zip(extents, form.strides, form.spans, extra, wanted, strict=True)
        totals = [(n - 1) * step + span + more - side for n, step, span, more, side in axes]
        # An output that is larger than the natural one grows at its far edge.
        firsts = [max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0) for total in totals]
        form = form._replace(pairs=[(first, total - first) for first, total in zip(firsts, totals)])
    return windows.conv_transpose(x, w, b, form, extra, group)


@implements("MaxPool")
def max_pool(x: Any, *, storage_order: int = 0, outputs: int, **attributes: Any) -> Any:
    maxima = windows.max_pool(x, form := windowing_of(extents := x.shape[2:], **attributes))
    if outputs == 1:
        return maxima
    places = windows.max_pool_indices(x, maxima, form)
    if storage_order:
        places = counting(math.prod(extents)).reshape(extents[::-1]).T.reshape(-1)[places]
    maps = counting(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(extents))
    return maxima, maps * array(math.prod(extents)) + places


@implements("MaxUnpool")
def max_unpool(x: Any, indices: Any, output_shape: Any = None, **attributes: Any) -> Any:
    form = windowing_of(x.shape[2:], **attributes)
    axes = zip(x.shape[2:], form.strides, form.sizes, form.pairs)
    shape = [*x.shape[:2], *[(n - 1) * step + size - sum(pair) for n, step, size, pair in axes]]
    shape = shape if output_shape is None else sizes(output_shape)
    require(indices < 0, indices, IndexError, "index {} is out of range")
    return scattered(full([math.prod(shape)], 0, x.dtype), indices.reshape(-1), x.reshape(-1)).reshape(shape)


@implements("AveragePool")
def average_pool(x: Any, *, count_include_pad: int = 0, **attributes: Any) -> Any:
    form = windowing_of(x.shape[2:], **attributes)
    if count_include_pad and form.ceil_mode and max(form.dilations) > 1:
        refuse(
            "dilations with ceil_mode and count_include_pad cannot be compiled: runtimes count an overhang differently."
        )
    return windows.average_pool(x, form, bool(count_include_pad))


@implements("LpPool")
@in_float32
def lp_pool(x: Any, *, p: int = 2, **attributes: Any) -> Any:
    form = windowing_of(x.shape[2:], **attributes)
    return form.windows(np.abs(x) ** p, 0).sum(form.axes) ** (1 / p)


def _spatial(x: Any) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


implements("GlobalAveragePool")(lambda x: x.mean(_spatial(x), keepdims=True))
implements("GlobalMaxPool")(lambda x: x.max(_spatial(x), keepdims=True))
implements("GlobalLpPool")(in_float32(lambda x, p=2: (np.abs(x) ** p).sum(_spatial(x), keepdims=True) ** (1 / p)))


@implements("Col2Im")
def col2im(x: Any, image_shape: Any, block_shape: Any, **attributes: Any) -> Any:
    form = windowing_of(extents := sizes(image_shape), block := contents(block_shape), **attributes)
    image = full([x.shape[0], x.shape[1] // math.prod(block), *extents], 0, x.dtype)

    def columns(image: Any) -> Any:
        cells = np.moveaxis(form.windows(image, 0), form.axes, tuple(range(2, 2 + len(block))))
        return cells.reshape(x.shape)

    return windows.adjoint(columns, image, x)


@implements("BatchNormalization")
def batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if not training_mode:
        return nn.batch_norm(x, scale, bias, mean, var, eps=epsilon)
    y, *latest = nn.batch_norm_train(x, scale, bias, eps=epsilon)
    return y, *[array(old * momentum + new * (1 - momentum), old.dtype) for old, new in zip((mean, var), latest)]


@implements("InstanceNormalization")
@in_float32
def instance_norm(x: Any, scale: Any, bias: Any, epsilon: float = 1e-5) -> Any:
    return affine(moments(x, _spatial(x), epsilon)[0], per_channel(scale, x), per_channel(bias, x))


@implements("LayerNormalization")
def layer_norm(x: Any, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    from_axis = range(normalize_axis_index(axis, x.ndim), x.ndim)
    y, *statistics = moments(widened(x), from_axis, epsilon)
    return array(affine(y, scale, bias), x.dtype), *[array(each, dtype_of(stash_type)) for each in statistics]


@implements("LpNormalization")
@in_float32
def lp_normalization(x: Any, axis: int = -1, p: int = 2) -> Any:
    norm = np.linalg.norm(x, p, axis, keepdims=True)
    return np.where(norm == 0, 0, x / norm)


@implements("LRN")
@in_float32
def local_response_norm(x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Any:
    form = Windowing([size], [1], [1], [((size - 1) // 2, size // 2)])
    squares = np.moveaxis(form.windows(np.moveaxis(x * x, 1, -1), 0).sum(-1), -1, 1)
    return x / (bias + alpha / size * squares) ** beta


@implements("Dropout", since=10)
def dropout(x: Any, ratio: Any = None, training_mode: Any = None, seed: int | None = None) -> tuple[Any, Any]:
    if training_mode is not None and contents(training_mode)[0] and (ratio is None or contents(ratio)[0]):
        refuse("dropout in training mode cannot be compiled. Export the model in evaluation mode.")
    return x, full(x.shape, True, bool)


implements("Dropout")(lambda x, ratio=0.5: (x, full(x.shape, 1, x.dtype)))
