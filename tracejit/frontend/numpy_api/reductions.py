"""Sums, extremes and statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import compute, number_of
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.numpy_api import convolutions
from tracejit.frontend.numpy_api.complex_numbers import squared_modulus
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import (
    as_array,
    as_mask,
    as_result,
    as_value,
    assignable,
    python_type,
    specimen,
    supported,
)
from tracejit.ir import ops
from tracejit.ir.dtypes import is_half, is_inexact, working_dtype
from tracejit.ir.graph import INT64, Shape, Value
from tracejit.ir.ops.complex import conjugate

implements = Registry()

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
    if len(value.shape) < 2 and not keepdims:
        return as_result(value)
    kept = [axis for axis in range(a.ndim) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else a.shape[axis] for axis in kept)
    layout = strides.elementwise(shape, [(shape, tuple(a.element_strides[axis] for axis in kept))])
    return as_result(ops.reshape(value, shape), layout)


@functools.cache
def _reduced_dtype(ufunc: np.ufunc, dtype: np.dtype) -> np.dtype:
    return supported(ufunc.reduce(np.zeros(1, dtype)).dtype)


def reduce(
    ufunc: Any, a: Any, axis: Any = 0, dtype: Any = None, keepdims: bool = False, *, where: Any = True, **rest: Any
) -> Any:
    if ufunc not in COMBINES or rest.keys() - {"initial", "out"}:
        refuse(f"this `{ufunc.__name__}.reduce` cannot be compiled. Call it outside the function.")
    a, combine, initial = as_array(a), COMBINES[ufunc], rest.get("initial")
    axes = _axes(a, axis)
    if rest or where is not True or dtype is not None or 0 in a.shape:
        # One element, or none, is enough for NumPy to give the dtype or reject a reduction with nothing to start from.
        small = np.zeros([min(extent, 1) for extent in a.shape], a.dtype)
        start = dict.fromkeys(rest.keys() - {"out"}, specimen(initial))
        dtype = supported(ufunc.reduce(small, axes, dtype, where=where is True, **start).dtype)
    else:
        dtype = _reduced_dtype(ufunc, a.dtype)
    value = ops.cast(a.read(), dtype)
    if where is not True:
        value = ops.where(_included(where, a).read(), value, ops.identity(combine, dtype))
    value = (combine == "add" and convolutions.summed_product(value, axes)) or ops.Reduce(combine, axes)(value)
    if initial is not None:
        value = ops.apply(combine, assignable(initial, dtype, value.shape), value)
    return delivered(_reduced(value, a, axes, keepdims), rest.get("out"))


def delivered(result: Any, out: tuple[Any] | None) -> Any:
    """Store a result in the `out` of a ufunc's method, if it has one."""
    if out is None:
        return result
    if type(out[0]) is not Tracer or (out[0].shape, out[0].dtype) != (result.shape, result.dtype):
        refuse("this can only be compiled with an `out` of the result's own shape and dtype.")
    out[0][...] = result
    return out[0]


def _included(where: Any, a: Tracer) -> Any:
    return np.broadcast_to(as_mask(where), a.shape)


def _with_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, **options: reduce(ufunc, a, axis, dtype, **options)


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, **options: reduce(ufunc, a, axis, None, **options)


implements(np.sum)(_with_dtype(np.add))
implements(np.max, np.amax)(_without_dtype(np.maximum))
implements(np.min, np.amin)(_without_dtype(np.minimum))
implements(np.any)(_without_dtype(np.logical_or))
implements(np.all)(_without_dtype(np.logical_and))


def _are_integers(items: Any) -> bool:
    """Return whether it is a sequence of Python's integers, as a shape is. Their product may well be used as a size."""
    return type(items) in (tuple, list) and all(type(x) is not Tracer and python_type(x) is int for x in items)


@implements(np.prod)
def prod(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    if _are_integers(a) and axis is dtype is None and not options and abs(product := math.prod(a)) < 2**63:
        return compute(np.int64, product)
    return reduce(np.multiply, a, axis, dtype, **options)


@implements(math.prod)
def python_product(items: Any, *, start: Any = 1) -> Any:
    return (
        math.prod(items, start=start) if _are_integers(items) else call_library("prod", math.prod, items, start=start)
    )


def _averaging_dtype(a: Tracer, dtype: Any) -> np.dtype:
    dtype = np.dtype((a.dtype if is_inexact(a.dtype) else float) if dtype is None else dtype)
    return dtype if is_inexact(dtype) else refuse("an average in integers cannot be compiled. Use a float dtype.")


def _in_float32(statistic: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a statistic so that it is computed in float32 at least.

    A statistic of 16-bit floats is rounded once, at the end: its sums and counts would overflow float16.
    """

    @functools.wraps(statistic)
    def widened(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        a = as_array(a)
        wanted = _averaging_dtype(a, dtype)
        if not is_half(wanted):
            return statistic(a, axis, dtype, **options)
        return statistic(as_array(as_array(a, wanted), working_dtype(wanted)), axis, **options).astype(wanted)

    return widened


def _divided(total: Any, count: Any) -> Any:
    """Return total / count.

    A count beyond 2**24 is not exact in float32, but its error is below the sum's own.
    """
    with np.errstate(all="ignore"):
        return total / count


def _mean_square(x: Any, count: Any, axis: Any, dtype: Any, keepdims: bool) -> Any:
    total = reduce(np.add, squared_modulus(x), axis, dtype, keepdims)
    return _divided(total, as_array(count, total.dtype) if type(count) is Tracer else count)


def _root_mean_square(x: Any, count: Any, axis: Any, dtype: Any, keepdims: bool) -> Any:
    """Return the root mean square.

    At its kink the derivative is 0, like that of `abs`.
    """
    squares = as_array(_mean_square(x, count, axis, dtype, keepdims))
    if not current_trace().differentiates or squares.dtype.kind == "c":
        return as_result(ops.apply("sqrt", squares.read()), squares.element_strides)
    total = ops.Reduce("add", _axes(x, axis))

    def length(x: Any, count: Any) -> list[Any]:
        squares = _mean_square(x, count, axis, dtype, keepdims)
        return [np.sqrt(squares), squares]

    def tangent(x: Any, count: Any, root: Any, _: Any, dx: Any, __: Any) -> list[Any]:
        def along(direction: Value, change: Value) -> Any:
            terms = Tracer.holding(conjugate(direction) * change).real
            return _divided(reduce(np.add, terms, axis, root.dtype, keepdims), count)

        # Where the squares underflow or overflow, the direction of x is lost, and must not pass for zero.
        inverse = total.spread(as_value(np.where(root == math.inf, math.nan, 1 / root), x.dtype), x.shape)
        marked = ops.Kink()(dx.read(), x.read(), total.spread(as_array(root == 0).read(), x.shape))
        return [along(ops.scale(x.read(), inverse), marked), 2 * along(x.read(), dx.read())]

    root, _ = call_with_tangent(length, tangent, x, as_array(count, squares.dtype), kind=ops.Length)
    return as_result(root, squares.element_strides)


@implements(np.mean)
@_in_float32
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    a = as_array(a)
    dtype = _averaging_dtype(a, dtype)
    count = _count(a, axis) if where is True else reduce(np.add, _included(where, a), axis, dtype, keepdims)
    return _divided(reduce(np.add, a, axis, dtype, keepdims, where=where), count)


@implements(np.var)
@_in_float32
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
) -> Any:
    """Trace `np.var`, in two passes. E[x^2] - E[x]^2 would cancel to noise when the mean is large."""
    return _mean_square(*_deviations(as_array(a), axis, dtype, ddof, keepdims, where), axis, dtype, keepdims)


def _deviations(a: Any, axis: Any, dtype: Any, ddof: Any, keepdims: bool, where: Any) -> tuple[Any, Any]:
    """Return the deviations from the mean, with zeros for what is left out, and the degrees of freedom."""
    centred = as_array(a - mean(a, axis, dtype, keepdims=True, where=where))
    if where is True:
        freedom = compute(max, number_of(_count(a, axis)) - ddof, 0)
        return centred, freedom if python_type(freedom) is int else compute(float, freedom)
    count = reduce(np.add, _included(where, a), axis, centred.real.dtype, keepdims)
    return np.where(_included(where, a), centred, 0), np.maximum(count - float(ddof), 0)


@implements(np.std)
@_in_float32
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
) -> Any:
    return _root_mean_square(*_deviations(as_array(a), axis, dtype, ddof, keepdims, where), axis, dtype, keepdims)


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
    return np.sum(np.astype(as_array(a), bool), axis, keepdims=keepdims)


def euclidean_norm(x: Tracer, axis: Any, keepdims: bool) -> Any:
    return _root_mean_square(x, 1.0, axis, None, keepdims)
