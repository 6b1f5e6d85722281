"""Attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.numpy_api.matrices import tri
from tracejit.frontend.operands import as_array
from tracejit.ir.dtypes import is_half
from tracejit.nn.activations import softmax
from tracejit.nn.arguments import floating, operator_function, widened


def _check_shapes(q: Any, k: Any, v: Any) -> None:
    shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}."
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ValueError(f"attention needs arrays of shape (..., heads, length, width), but {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"k must have the width of q and the length of v, but {shapes}")
    if q.ndim > 2 and any(x.ndim > 2 and q.shape[-3] % max(x.shape[-3], 1) for x in (k, v)):
        raise ValueError(f"the heads of k and of v must divide those of q, but {shapes}")


def _for_each_head(x: Any, q: Any) -> Any:
    """Return keys or values with each head repeated for the neighbouring heads of q that share it."""
    is_grouped = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return widened(np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) if is_grouped else x)


def _rounded(x: Any, dtype: np.dtype) -> Any:
    return as_array(as_array(x, dtype), x.dtype)


def _average(scores: Any, v: Any, dtype: np.dtype) -> Any:
    """Return softmax(scores) @ v, with weights of the precision of `dtype`.

    The tangent of the softmax's sum is applied to the result, so the backward pass needs no sweep of the scores for it.
    """

    def attention(scores: Any, v: Any) -> list[Any]:
        return [_rounded(softmax(scores), dtype) @ v]

    def tangent(scores: Any, v: Any, y: Any, change: Any, dv: Any) -> list[Any]:
        moved = (weights := softmax(scores)) * change
        return [moved @ v - y * moved.sum(-1, keepdims=True) + _rounded(weights, dtype) @ dv]

    (result,) = call_with_tangent(attention, tangent, scores, v)
    return Tracer.holding(result)


@operator_function
def attention(q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False, scale: Any = None) -> Any:
    """Return softmax(scale * q @ k.mT) @ v, for arrays of shape (..., heads, length, width).

    k and v may have fewer heads than q. `scale` is 1 / sqrt(width) by default. A boolean `mask` is true where a query
    may see a key, and any other is added to the scores. With `causal`, query i sees keys 0 to i. A query that sees no
    key gives NaN. For 16-bit floats the scores are float32, and the weights and the scores' derivatives are rounded.
    """
    q, k, v = floating("q", q), floating("k", k), floating("v", v)
    _check_shapes(q, k, v)
    dtype = np.result_type(q.dtype, k.dtype, v.dtype)
    scores = widened(q) @ _for_each_head(k, q).mT
    if is_half(dtype):
        (rounded,) = call_with_tangent(lambda x: [x], lambda x, y, dx: [_rounded(dx, dtype)], scores)
        scores = Tracer.holding(rounded)
    scores = scores * as_array(number_of(max(q.shape[-1], 1)) ** -0.5 if scale is None else scale, scores.dtype)
    if mask is not None:
        mask = as_array(mask)
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + as_array(mask, scores.dtype)
    if causal:
        scores = np.where(tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -np.inf)
    return as_array(_average(scores, _for_each_head(v, q), dtype), dtype)
