"""ATen's convolutions, pooling, normalisation and attention, forwards and backwards."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit import nn
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.dispatch import dispatch
from tracejit.interop.aten.table import AtenTable, converted
from tracejit.interop.operators import windows
from tracejit.interop.operators.arithmetic import affine, moments, per_channel
from tracejit.interop.operators.values import array, counting, full
from tracejit.interop.operators.windows import Windowing, adjoint
from tracejit.ir.index import ceil_divide
from tracejit.nn.arguments import widened

implements = AtenTable()


def _windowing(rank: int, sizes: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool = False) -> Windowing:
    def each(option: Any) -> list[int]:
        given = [option] if isinstance(option, int) else [*option]
        return given * rank if len(given) == 1 else given

    return Windowing(each(sizes), each(strides or sizes), each(dilations), [(n, n) for n in each(padding)], ceil_mode)


@implements("convolution")
def convolution(
    x: Any, w: Any, b: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Any:
    # Kernels write channels last. Saying so of x keeps that layout for what the backward pass is given.
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    form = _windowing(rank := x.ndim - 2, w.shape[2:], stride, padding, dilation)
    if transposed:
        return windows.conv_transpose(x, w, b, form, [*extra] * (rank // len(extra)), groups)
    return nn.conv(x, w, b, stride=form.strides, padding=form.pairs, dilation=form.dilations, groups=groups)


@implements("convolution_backward")
def convolution_backward(cotangent: Any, x: Any, w: Any, bias_sizes: Any, *options: Any) -> tuple[Any, Any, Any]:
    *options, (wants_x, wants_w, _) = options  # type: ignore[assignment]
    return (
        adjoint(lambda x: convolution(x, w, None, *options), x, cotangent) if wants_x else None,
        adjoint(lambda w: convolution(x, w, None, *options), w, cotangent) if wants_w else None,
        widened(cotangent).sum((0, *range(2, x.ndim))),
    )


def _max_pool(
    rank: int, x: Any, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> tuple[Any, Any]:
    maxima = windows.max_pool(x, form := _windowing(rank, size, stride, padding, dilation, ceil_mode))
    return maxima, windows.max_pool_indices(x, maxima, form)


def _max_pool_backward(rank: int, cotangent: Any, x: Any, *options: Any) -> Any:
    form = _windowing(rank, *options[:-1])
    is_chosen = form.cell_numbers(x) == np.expand_dims(options[-1], form.axes)
    return adjoint(lambda x: np.where(is_chosen, form.windows(x, 0), 0).sum(form.axes), x, cotangent)


def _average_pool(
    rank: int,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    form = _windowing(rank, size, stride, padding, 1, ceil_mode)
    if divisor:
        return array(form.windows(widened(x), 0).sum(form.axes) / divisor, x.dtype)
    return windows.average_pool(x, form, count_padding)


def _adaptive_pool(x: Any, sides: Sequence[int]) -> Any:
    """Return the means of windows that overlap unless `sides` divide the extents. Each axis is pooled in turn."""
    y = widened(x)
    for axis, count in enumerate(sides, x.ndim - len(sides)):
        if (extent := x.shape[axis]) % count == 0:
            y = y.reshape(*y.shape[:axis], count, extent // count, *y.shape[axis + 1 :]).mean(axis + 1)
            continue
        starts = counting(count)[:, None] * array(extent) // array(count)
        stops = ceil_divide((counting(count)[:, None] + 1) * array(extent), array(count))
        cells, trailing = starts + counting(extent // count + 2), [1] * (x.ndim - 1 - axis)
        is_inside = (cells < stops).reshape(*cells.shape, *trailing)
        taken = np.where(is_inside, np.take(y, np.minimum(cells, stops - 1), axis), 0)
        y = taken.sum(axis + 1) / (stops - starts).astype(y.dtype).reshape(-1, *trailing)
    return array(y, x.dtype)


def _pool_backward(pool: Any, cotangent: Any, x: Any, *options: Any) -> Any:
    return adjoint(lambda x: pool(x, *options), x, cotangent)


def _adaptive_pool_backward(rank: int, cotangent: Any, x: Any) -> Any:
    return _pool_backward(_adaptive_pool, cotangent, x, cotangent.shape[-rank:])


for _rank in 2, 3:
    implements(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    implements(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    implements(f"avg_pool{_rank}d")(_pool := functools.partial(_average_pool, _rank))
    implements(f"avg_pool{_rank}d_backward")(functools.partial(_pool_backward, _pool))
    implements(f"_adaptive_avg_pool{_rank}d")(_adaptive_pool)
    implements(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_pool_backward, _rank))


def _standardized_backward(cotangent: Any, unit: Any, factor: Any, axes: tuple[int, ...]) -> Any:
    """Return the cotangent of x, given that of `unit`, which is x standardised by multiplying with `factor`."""
    return (
        cotangent - cotangent.mean(axes, keepdims=True) - unit * (cotangent * unit).mean(axes, keepdims=True)
    ) * factor


@implements("native_layer_norm")
def layer_norm(x: Any, shape: Sequence[int], scale: Any, bias: Any, eps: float) -> tuple[Any, Any, Any]:
    unit, mean, factor = moments(widened(x), range(x.ndim - len(shape), x.ndim), eps)
    return affine(unit, scale, bias), mean, factor


@implements("native_layer_norm_backward")
def layer_norm_backward(
    cotangent: Any, x: Any, shape: Any, mean: Any, factor: Any, scale: Any, *_: Any
) -> tuple[Any, ...]:
    rows, cotangent, unit = tuple(range(x.ndim - len(shape))), widened(cotangent), (widened(x) - mean) * factor
    through = _standardized_backward(affine(cotangent, scale, None), unit, factor, tuple(range(len(rows), x.ndim)))
    return through, (cotangent * unit).sum(rows), cotangent.sum(rows)


@implements("native_group_norm")
def group_norm(x: Any, scale: Any, bias: Any, images: int, channels: int, cells: int, groups: int, eps: float) -> Any:
    unit, mean, factor = moments(widened(x).reshape(images, groups, channels // groups, cells), (2, 3), eps)
    y = affine(unit.reshape(x.shape), per_channel(scale, x), per_channel(bias, x))
    return y, mean.reshape(images, groups), factor.reshape(images, groups)


@implements("_native_batch_norm_legit_no_training")
def batch_norm(x: Any, scale: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float) -> tuple[Any, ...]:
    scale, bias = (full(mean.shape, n, mean.dtype) if given is None else given for given, n in ((scale, 1), (bias, 0)))
    return nn.batch_norm(x, scale, bias, mean, var, eps=eps), None, None


@implements("_native_batch_norm_legit_functional")
def batch_norm_functional(
    x: Any, scale: Any, bias: Any, old_mean: Any, old_var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    if not training:
        return *batch_norm(x, scale, bias, old_mean, old_var, momentum, eps), old_mean, old_var
    x, count = widened(x), number_of(math.prod([x.shape[0], *x.shape[2:]]))
    scale, bias = (full(x.shape[1:2], n, x.dtype) if given is None else given for given, n in ((scale, 1), (bias, 0)))
    y, mean, var = nn.batch_norm_train(x, scale, bias, eps=eps)
    pairs = [] if old_mean is None else [(old_mean, mean), (old_var, var * (count / (count - 1)))]
    return y, mean, 1 / np.sqrt(var + eps), *[widened(old) * (1 - momentum) + new * momentum for old, new in pairs]


@implements("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(x: Any, scale: Any, bias: Any, *options: Any) -> tuple[Any, ...]:
    return batch_norm_functional(x, scale, bias, None, None, *options)


@implements("native_batch_norm_backward")
def batch_norm_backward(
    cotangent: Any,
    x: Any,
    scale: Any,
    old_mean: Any,
    old_var: Any,
    mean: Any,
    factor: Any,
    training: bool,
    eps: float,
    _: Any,
) -> tuple[Any, Any, Any]:
    if not training:
        mean, factor = old_mean, 1 / np.sqrt(widened(old_var) + eps)
    axes, cotangent, centred = (0, *range(2, x.ndim)), widened(cotangent), widened(x) - per_channel(mean, x)
    total, moment, count = cotangent.sum(axes), (cotangent * centred).sum(axes), number_of(x.size // x.shape[1])
    if training:
        cotangent = (
            cotangent - per_channel(total / count, x) - centred * per_channel(moment * factor * factor / count, x)
        )
    return cotangent * per_channel(affine(factor, scale, None), x), moment * factor, total


@implements("_weight_norm_interface_backward")
def weight_norm_backward(cotangent: Any, v: Any, gain: Any, norm: Any, dim: int) -> tuple[Any, Any]:
    cotangent, unit = widened(cotangent), widened(v) / norm
    along = (cotangent * unit).sum(tuple(axis for axis in range(v.ndim) if axis != dim % v.ndim), keepdims=True)
    return gain / norm * (cotangent - unit * along), along.reshape(gain.shape)


implements("_softmax")(lambda x, dim, _: nn.softmax(widened(x), dim) if x.size else x)
implements("_log_softmax")(lambda x, dim, _: nn.log_softmax(widened(x), dim) if x.size else x)


@implements("_safe_softmax")
def safe_softmax(x: Any, dim: int, _: Any = None, *, dtype: np.dtype) -> Any:
    x = widened(converted(x, dtype))
    return np.where(x.max(dim, keepdims=True) == -math.inf, 0, nn.softmax(x, dim)) if x.size else x


@implements("_softmax_backward_data")
def softmax_backward(cotangent: Any, y: Any, dim: int, _: Any) -> Any:
    cotangent, y = widened(cotangent), widened(y)
    return y * (cotangent - (cotangent * y).sum(dim, keepdims=True))


@implements("_log_softmax_backward_data")
def log_softmax_backward(cotangent: Any, y: Any, dim: int, _: Any) -> Any:
    return widened(cotangent) - np.exp(widened(y)) * widened(cotangent).sum(dim, keepdims=True)


@implements("native_dropout_backward")
def dropout_backward(cotangent: Any, mask: Any, scale: float) -> Any:
    return widened(cotangent) * (mask.astype(widened(cotangent).dtype) * scale)


def _for_each_head(x: Any, q: Any) -> Any:
    return x if x.shape[1] == q.shape[1] else np.repeat(x, q.shape[1] // x.shape[1], 1)


def _scores(q: Any, k: Any, is_causal: bool, mask: Any, scale: Any) -> tuple[Any, Any]:
    """Return attention's scores, and the factor that they have."""
    scale = converted(number_of(q.shape[-1]) ** -0.5 if scale is None else scale, widened(q).dtype)
    scores = widened(q) @ widened(_for_each_head(k, q)).mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -math.inf) if mask.dtype.kind == "b" else scores + converted(mask, scores.dtype)
    if is_causal:
        scores = np.where(dispatch(np.tri, q.shape[-2], k.shape[-2], dtype=bool), scores, -math.inf)
    return scores, scale


@implements("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    q: Any, k: Any, v: Any, ratio: float = 0, is_causal: bool = False, *, attn_mask: Any = None, scale: Any = None
) -> tuple[Any, Any]:
    """Return the result, and the logarithm of each row's normaliser. Both are 0 for a query that sees no key."""
    scores, _ = _scores(q, k, is_causal, attn_mask, scale)
    powers = np.exp(scores - (top := scores.max(-1, keepdims=True)))
    y = powers / (total := powers.sum(-1, keepdims=True)) @ widened(_for_each_head(v, q))
    return np.where(top == -math.inf, 0, y), np.where(top == -math.inf, 0, top + np.log(total))[..., 0]


@implements("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    cotangent: Any,
    q: Any,
    k: Any,
    v: Any,
    y: Any,
    logarithm: Any,
    ratio: float,
    is_causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> tuple[Any, Any, Any]:
    def shared(x: Any) -> Any:
        return x if x.shape[1] == k.shape[1] else x.reshape(x.shape[0], k.shape[1], -1, *x.shape[2:]).sum(2)

    (scores, scale), cotangent = _scores(q, k, is_causal, attn_mask, scale), widened(cotangent)
    weights = np.exp(scores - logarithm[..., None])
    slopes = weights * (cotangent @ widened(_for_each_head(v, q)).mT - (cotangent * y).sum(-1, keepdims=True)) * scale
    return slopes @ widened(_for_each_head(k, q)), shared(slopes.mT @ widened(q)), shared(weights.mT @ cotangent)
