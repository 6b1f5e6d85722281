"""The parts of `np.linalg` and `np.fft` that are better written with other operations than left to the library."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import reductions
from tracejit.frontend.numpy_api.linalg.systems import inverse_of
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.numpy_api.matrices import eye
from tracejit.frontend.operands import as_array
from tracejit.ir.dtypes import FLOAT16, FLOAT32

implements = Registry()


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    ord = ord.pin() if type(ord) is Number else ord
    if is_selected(x) and x.ndim == 1 and type(ord) is not Tracer and ord in (None, 1, 2):
        x = x.selection.filled(0)  # which leaves the norm as it is, however many elements were selected
    x = as_array(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if type(ord) is Tracer or not (x.size or ord is None) or (len(axes) not in (1, 2) and (ord, axis) != (None, None)):
        refuse("this form of `norm` cannot be compiled.")
    if x.dtype == FLOAT16:
        return norm(as_array(x, FLOAT32), ord, axis, keepdims).astype(FLOAT16)
    # NumPy takes bfloat16 for no float here, and converts it as it does an integer.
    x = as_array(x, x.dtype if x.dtype.kind in "fc" else float)
    if ord is None or (len(axes), ord) in ((1, 2), (2, "fro")):
        return reductions.euclidean_norm(x, axis, keepdims)
    if len(axes) == 1:
        return _vector_norm(abs(x), ord, axes, keepdims)
    if ord in (2, -2, "nuc"):
        singular = np.linalg.svd(np.moveaxis(x, axes, (-2, -1)), compute_uv=False)
        result = singular.sum(-1) if ord == "nuc" else singular.max(-1) if ord == 2 else singular.min(-1)
        return np.expand_dims(result, axes) if keepdims else result
    if ord not in (1, -1, math.inf, -math.inf):
        refuse(f"the norm of order {ord!r} of a matrix cannot be compiled.")
    sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


def _vector_norm(sizes: Any, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdims)
    if ord in (0, 1):
        return (sizes if ord else (sizes != 0).astype(sizes.dtype)).sum(axes, keepdims=keepdims)
    total = (sizes ** float(ord)).sum(axes, keepdims=keepdims)
    root = total ** (1 / float(ord))
    if ord < 0 or not current_trace().differentiates:
        return root
    # At the kink the derivative is 0, like that of `abs`, whose own rule also marks it for the next derivative.
    plain = sizes.sum(axes, keepdims=keepdims)
    return np.where(plain == 0, plain, root)[()]


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_array(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    kept = [extent for number, extent in enumerate(x.shape) if number not in axes]
    vectors = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[number] for number in axes), *kept)
    result = norm(vectors, ord, 0)
    return np.reshape(result, [1 if n in axes else extent for n, extent in enumerate(x.shape)]) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    x, p = as_array(x), p.pin() if type(p) is Number else p
    is_spectral = type(p) is not Tracer and p in (None, 2, -2)
    if x.ndim < 2 or not x.size or x.dtype.char in "eEV" or not (is_spectral or x.shape[-1] == x.shape[-2]):
        refuse("this form of `cond` cannot be compiled.")
    if is_spectral:
        singular = np.linalg.svd(x, compute_uv=False)
        ratio = singular[..., -1] / singular[..., 0] if p == -2 else singular[..., 0] / singular[..., -1]
    else:
        x = as_array(x, x.dtype if x.dtype.kind in "fc" else float)
        inverse = inverse_of(as_array(x, np.result_type(x.dtype, float)))
        ratio = (norm(x, p, (-2, -1)) * norm(inverse, p, (-2, -1))).astype(x.real.dtype)
    return np.where(np.isnan(ratio) & ~np.isnan(x).any((-2, -1)), np.inf, ratio)[()]  # for a singular matrix


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any, /) -> Any:
    if (as_array(x1).ndim, as_array(x2).ndim) != (1, 1):
        raise ValueError("Input arrays must be one-dimensional")
    return np.outer(as_array(x1), x2)


@implements(np.linalg.cross)
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    if (as_array(x1).shape[axis], as_array(x2).shape[axis]) != (3, 3):
        raise ValueError("Both input arrays must be (arrays of) 3-dimensional vectors")
    return np.cross(as_array(x1), x2, axis=axis)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    a = as_array(a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not isinstance(n, int | np.integer):
        refuse("this form of `matrix_power` cannot be compiled.")
    if n == 0:
        identity = np.empty_like(a)
        identity[...] = eye(a.shape[-1], dtype=a.dtype)
        return identity
    n, result = operator.index(n), None
    square = a if n > 0 else np.linalg.inv(a)
    for place in range(abs(n).bit_length()):
        square = square @ square if place else square
        if abs(n) >> place & 1:
            result = square if result is None else result @ square
    return result


def _shift(direction: int) -> Any:
    def shifted(x: Any, axes: Any = None) -> Any:
        x = as_array(x)
        axes = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
        return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)

    return shifted


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))
