"""Elementwise functions, reductions and products that NumPy lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracejit.frontend.core.trace import run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import special
from tracejit.interop.operators.values import array, full, require
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float
from tracejit.nn.arguments import like


def erf(x: Any) -> Any:
    return run_operation("erf", lambda: Tracer.holding(ops.apply("erf", x.read()), like(x)))


def softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return np.where(x > 0, x * scale, np.expm1(x * input_scale) * (alpha * scale))


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """Return x within the bounds that are given. If they cross, the upper one wins."""
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def divisor(b: Any) -> Any:
    """Return `b`, once it is checked that no integer in it is zero."""
    if not is_float(b.dtype):
        require(b == 0, b, ZeroDivisionError, "integer division by zero")
    return b


def truncating_divide(a: Any, b: Any) -> Any:
    """Return a / b, rounded towards zero."""
    if is_float(a.dtype):
        return np.trunc(a / b)
    if divisor(b).dtype.kind == "u":
        return a // b
    return (a + np.where((a < 0) & (b > 0), b - 1, np.where((a > 0) & (b < 0), b + 1, 0))) // b


def integer_power(base: Any, exponent: Any) -> Any:
    """Return a power of integers, rounded towards zero where the exponent is negative."""
    inverse = np.where(np.abs(base) == 1, np.where(exponent % 2 == 0, 1, base), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def extreme(x: Any, axes: Sequence[int], keepdims: bool, largest: bool = True) -> Any:
    """Return the maximum or minimum, which of no elements is the end of the dtype's range."""
    if 0 not in x.shape:
        return (np.max if largest else np.min)(x, tuple(axes), keepdims=keepdims)
    shape = array(x.sum(tuple(axes), keepdims=keepdims)).shape
    return full(shape, ops.identity("maximum" if largest else "minimum", x.dtype), x.dtype)


def log_sum_exp(x: Any, axes: Sequence[int], keepdims: bool) -> Any:
    """Return log(sum(exp(x))). It does not overflow, and is accurate where one term is nearly all of the sum."""
    if not axes:
        return x
    if 0 in x.shape:
        return extreme(x, axes, keepdims)
    return run_operation("logsumexp", special.logsumexp, x, tuple(axes), keepdims=keepdims)


def moments(x: Any, axes: Sequence[int], eps: Any) -> tuple[Any, Any, Any]:
    """Return x standardised over some axes, its mean, and the reciprocal of its standard deviation."""
    centred = x - (mean := x.mean(tuple(axes), keepdims=True))
    factor = 1 / np.sqrt(np.square(centred).mean(tuple(axes), keepdims=True) + eps)
    return centred * factor, mean, factor


def affine(x: Any, scale: Any, bias: Any) -> Any:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def per_channel(vector: Any, x: Any) -> Any:
    """Return a vector, or None, shaped to broadcast along axis 1 of x."""
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def product(a: Any, b: Any, c: Any = None, alpha: Any = 1, beta: Any = 1) -> Any:
    """Return alpha * a @ b + beta * c, in the dtype of `a`. If beta is zero, `c` is ignored."""
    result = array(a @ b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else c * beta)
    return array(result, a.dtype)
