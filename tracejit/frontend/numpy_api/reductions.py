"""Sums, extremes and statistics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend import strides
from tracejit.frontend.dispatch import implements
from tracejit.frontend.operands import as_array, as_result, supported
from tracejit.frontend.trace import refuse
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Shape, Value

COMBINES = {
    np.add: "add",
    np.multiply: "multiply",
    np.maximum: "maximum",
    np.minimum: "minimum",
    np.logical_or: "maximum",
    np.logical_and: "minimum",
}


def _axes(a: Tracer, axis: Any) -> Shape:
    if axis is None or (a.ndim == 0 and axis in (0, -1)):
        return tuple(range(a.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _count(a: Tracer, axis: Any) -> int:
    return math.prod(a.shape[reduced] for reduced in _axes(a, axis))


def _reduced(value: Value, a: Tracer, axes: Shape, keepdims: bool) -> Any:
    kept = [axis for axis in range(a.ndim) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else a.shape[axis] for axis in kept)
    layout = strides.elementwise(shape, [(shape, tuple(a.element_strides[axis] for axis in kept))])
    return as_result(ops.reshape(value, shape), layout)


def reduce(ufunc: Any, a: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False, **rest: Any) -> Any:
    if ufunc not in COMBINES or rest:
        refuse(f"this `{ufunc.__name__}.reduce` cannot be compiled. Call it outside the function.")
    a = as_array(a)
    axes = _axes(a, axis)
    # One element, or none, is enough for NumPy to give the dtype or reject an empty reduction.
    sample = ufunc.reduce(np.zeros([min(extent, 1) for extent in a.shape], a.dtype), axes, dtype)
    value = ops.Reduce(COMBINES[ufunc], axes)(ops.cast(a.read(), supported(sample.dtype)))
    return _reduced(value, a, axes, keepdims)


def _with_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False: reduce(ufunc, a, axis, dtype, keepdims)


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: reduce(ufunc, a, axis, None, keepdims)


implements(np.sum)(_with_dtype(np.add))
implements(np.prod)(_with_dtype(np.multiply))
implements(np.max, np.amax)(_without_dtype(np.maximum))
implements(np.min, np.amin)(_without_dtype(np.minimum))
implements(np.any)(_without_dtype(np.logical_or))
implements(np.all)(_without_dtype(np.logical_and))


def _averaging_dtype(a: Tracer, dtype: Any) -> np.dtype:
    dtype = np.dtype((a.dtype if a.dtype.kind == "f" else float) if dtype is None else dtype)
    return dtype if dtype.kind == "f" else refuse("an average in integers cannot be compiled. Use a float dtype.")


def _divided(total: Any, count: Any) -> Any:
    """A count beyond 2**24 is not exact in float32, but its error is below the sum's own."""
    with np.errstate(all="ignore"):
        return total / count


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    return _divided(reduce(np.add, a, axis, _averaging_dtype(a, dtype), keepdims), _count(a, axis))


@implements(np.var)
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    """Two passes. E[x^2] - E[x]^2 would cancel to noise when the mean is large."""
    a = as_array(a)
    centred = a - mean(a, axis, dtype, keepdims=True)
    total = reduce(np.add, centred * centred, axis, _averaging_dtype(a, dtype), keepdims)
    return _divided(total, float(max(_count(a, axis) - ddof, 0)))


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _position_of(combine: str) -> Callable[..., Any]:
    def position(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        a = as_array(a)
        axes = _axes(a, axis if axis is None or a.ndim == 0 else normalize_axis_index(axis, a.ndim))
        if _count(a, axes) == 0:
            raise ValueError(f"attempt to get arg{combine[:3]} of an empty sequence")
        extreme = ops.Reduce(combine, axes)
        found = ops.cast(extreme.first_position(a.read(), extreme(a.read())), INT64)
        shape = [1 if axis in axes else extent for axis, extent in enumerate(a.shape)] if keepdims else found.shape
        return as_result(ops.reshape(found, shape))

    return position


implements(np.argmax)(_position_of("maximum"))
implements(np.argmin)(_position_of("minimum"))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce(np.add, as_array(a, bool), axis, None, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    x, rank = as_array(x, _averaging_dtype(x, None)), len(_axes(x, axis))
    if (ord is None and (axis is None or rank <= 2)) or (rank, ord) in ((1, 2), (2, "fro")):
        return np.sqrt(reduce(np.add, x * x, axis, None, keepdims))
    if rank != 1 or ord not in (1, math.inf):
        refuse(f"the norm of order {ord!r} over {rank} axes cannot be compiled. Write it out with sums.")
    return reduce(np.add if ord == 1 else np.maximum, abs(x), axis, None, keepdims)
