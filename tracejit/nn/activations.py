"""Activations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import as_array, as_result
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float
from tracejit.nn.arguments import constant, like, operator_function, widened


def _inexact(x: Any) -> Any:
    x = as_array(x)
    return x if is_float(x.dtype) else x.astype(float)


def _scalar_if_0d(y: Any) -> Any:
    return y if y.ndim else y[()]


def _relu(x: Any) -> list[Any]:
    return [np.where(x <= 0, 0, x)]


@operator_function
def relu(x: Any) -> Any:
    """Return max(x, 0), whose derivative at 0 is 0."""
    x = as_array(x)
    if not is_float(x.dtype):
        return _scalar_if_0d(*_relu(x))
    # The result says where the slope is zero as well as x does, and the next layer keeps it anyway.
    (y,) = call_with_tangent(_relu, lambda x, y, change: [np.where(y <= 0, 0, change)], x)
    return as_result(y, like(x))


@operator_function
def leaky_relu(x: Any, slope: Any = 0.01) -> Any:
    """Return x if x > 0, else slope * x."""
    x = _inexact(x)
    return _scalar_if_0d(np.where(x > 0, x, x * as_array(slope, x.dtype)))


@operator_function
def sigmoid(x: Any) -> Any:
    """Return 1 / (1 + exp(-x)), without overflow."""
    x = _inexact(x)
    return as_result(ops.sigmoid(x.read()), like(x))


@operator_function
def silu(x: Any) -> Any:
    """Return x * sigmoid(x)."""
    x = _inexact(x)
    wide = widened(x)
    return (wide * sigmoid(wide)).astype(x.dtype, copy=False)


@operator_function
def gelu(x: Any, approximate: bool = False) -> Any:
    """Return x times the normal distribution function of x, or with `approximate` times GPT-2's tanh form of that."""
    if isinstance(approximate, str):  # PyTorch's "none" would count as true
        raise TypeError(f"approximate must be True or False, not {approximate!r}.")
    x = _inexact(x)
    wide = widened(x)
    if approximate:
        odd = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        odd = as_result(ops.apply("erf", as_array(wide / math.sqrt(2)).read()), like(x))
    return (0.5 * wide * (1 + odd)).astype(x.dtype, copy=False)


@operator_function
def rectified_sigmoid(x: Any) -> Any:
    """Return 2 * sigmoid(x) - 1, which runs from -1 to 1."""
    return np.tanh(_inexact(x) / 2)


@operator_function
def power_law(x: Any, power: Any, *, scale: Any = 1, shift: Any = 0) -> Any:
    """Return (shift + scale * x) ** power. If `power` or `scale` is 0 it is a constant, whatever x holds."""
    x = _inexact(x)
    base = np.zeros_like(x) if power == 0 or scale == 0 else as_array(scale, x.dtype) * x
    return (as_array(shift, x.dtype) + base) ** as_array(power, x.dtype)


def _shifted(x: Any, axis: Any) -> Any:
    """Return x less its maximum along the axis.

    The shift cancels, so it has no part in the derivative.
    """
    return x - constant(x.max(axis, keepdims=True))


@operator_function
def softmax(x: Any, axis: Any = -1) -> Any:
    """Return exp(x) / sum(exp(x)) along `axis`."""

    def softmax(x: Any) -> list[Any]:
        powers = np.exp(_shifted(x, axis))
        return [powers * (1 / powers.sum(axis, keepdims=True))]

    def tangent(x: Any, y: Any, dx: Any) -> list[Any]:
        return [y * (dx - (y * dx).sum(axis, keepdims=True))]

    x = _inexact(x)
    (y,) = call_with_tangent(softmax, tangent, widened(x))
    return as_result(ops.cast(y, x.dtype), like(x))


@operator_function
def log_softmax(x: Any, axis: Any = -1) -> Any:
    """Return log(softmax(x)), which stays finite where the softmax underflows."""
    x = _inexact(x)
    shifted = _shifted(widened(x), axis)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))).astype(x.dtype, copy=False)
