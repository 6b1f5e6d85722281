"""ONNX's operators on quantised arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.interop.onnx.graphs import dtype_of
from tracejit.interop.onnx.layers import windowing_of
from tracejit.interop.onnx.table import OnnxTable
from tracejit.interop.operators.arithmetic import extreme, per_channel
from tracejit.interop.operators.indexing import along
from tracejit.interop.operators.values import array
from tracejit.nn.arguments import widened

implements = OnnxTable()


def _spread(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """Return a scale or a zero point of the whole array, of each slice along an axis or of each block, to broadcast."""
    if block_size:
        return np.repeat(parameter, block_size, axis)[along(x, axis, slice(x.shape[axis]))]
    return parameter.reshape(()) if parameter.size == 1 else parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _centred(x: Any, zero: Any, axis: int, block_size: int = 0) -> Any:
    """Return x less its zero point, as int32. A zero point for each matrix of a stack has its own axes."""
    if zero is None:
        return x.astype(np.int32)
    is_spread = zero.ndim > 1 and not block_size
    return x.astype(np.int32) - (zero if is_spread else _spread(zero, x, axis, block_size)).astype(np.int32)


def _saturated(x: Any, zero: Any, dtype: np.dtype) -> Any:
    limits = np.iinfo(dtype)
    return np.clip(np.rint(widened(x)) + array(zero, widened(x).dtype), limits.min, limits.max).astype(dtype)


@implements("QuantizeLinear")
def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype
    quotient = array(x, working) / array(_spread(scale, x, axis, block_size), working)
    return _saturated(quotient, 0 if zero is None else _spread(zero, x, axis, block_size), dtype)


@implements("DequantizeLinear")
def dequantize(x: Any, scale: Any, zero: Any = None, axis: int = 1, block_size: int = 0, output_dtype: int = 0) -> Any:
    y = _centred(x, zero, axis, block_size).astype(np.float32) * _spread(widened(scale), x, axis, block_size)
    return array(y, dtype_of(output_dtype) if output_dtype else scale.dtype)


@implements("DynamicQuantizeLinear")
def dynamic_quantize(x: Any) -> tuple[Any, Any, Any]:
    low, high = (
        np.minimum(extreme(x, range(x.ndim), False, largest=False), 0),
        np.maximum(extreme(x, range(x.ndim), False), 0),
    )
    scale = array(np.where(high == low, 1, (high - low) / 255), x.dtype)
    zero = _saturated(array(-low / scale), 0, np.dtype(np.uint8))
    return _saturated(x / scale, zero, zero.dtype), scale, zero


@implements("MatMulInteger")
def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@implements("QLinearMatMul")
def quantized_matmul(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any
) -> Any:
    total = array(matmul_integer(a, b, a_zero, b_zero))
    a_scale, scale, zero = (x if x.ndim > 1 else _spread(x, total, -2) for x in (a_scale, scale, zero))
    return _saturated(total.astype(np.float32) * widened(a_scale * b_scale / scale), zero, zero.dtype)


@implements("ConvInteger")
def conv_integer(
    x: Any,
    w: Any,
    x_zero: Any = None,
    w_zero: Any = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    **attributes: Any,
) -> Any:
    rank, form = x.ndim - 2, windowing_of(x.shape[2:], w.shape[2:], **attributes)
    cells = form.windows(_centred(x, x_zero, 1).reshape(x.shape[0], group, w.shape[1], *x.shape[2:]), 0)
    filters = _centred(w, w_zero, 0).reshape(group, -1, *w.shape[1:])
    places, taps = "xyz"[:rank], "uvw"[:rank]
    y = np.einsum(f"ngc{places}{taps},gfc{taps}->ngf{places}", cells, filters)
    return y.reshape(x.shape[0], w.shape[0], *y.shape[3:])


@implements("QLinearConv")
def quantized_conv(
    x: Any,
    x_scale: Any,
    x_zero: Any,
    w: Any,
    w_scale: Any,
    w_zero: Any,
    scale: Any,
    zero: Any,
    b: Any = None,
    **attributes: Any,
) -> Any:
    total = conv_integer(x, w, x_zero, w_zero, **attributes)
    total = total if b is None else total + per_channel(b, total)
    return _saturated(total.astype(np.float32) * per_channel(x_scale * w_scale / scale, total), zero, zero.dtype)
