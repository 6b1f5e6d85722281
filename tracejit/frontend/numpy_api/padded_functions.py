"""Functions that work on arrays whose lengths vary. Each wraps the ordinary one, which it calls on the bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import (
    creation,
    linear_algebra,
    masked_functions,
    moving_slices,
    padded,
    products,
    reductions,
)
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.numpy_api.padded import Limit, computed, filled, full_of, is_padded, limits_of
from tracejit.frontend.operands import as_array, as_result
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Shape, Value

implements = Registry()
_ORDINARY = Registry(
    *[module.implements for module in (creation, linear_algebra, products, reductions, masked_functions)]
)


def _applies(operands: Sequence[Any]) -> bool:
    return any(map(is_padded, operands)) and not any(map(is_selected, operands))


_wraps = partial(implements.wrapping, _ORDINARY, _applies)


def _broadcast(operands: Sequence[Any], out: Any = None) -> tuple[list[Any], dict[int, Limit]]:
    """Return the operands and then `out` with the same bounds, and the limits by axes that count from the end."""
    labels = [*map(padded.trailing, (*operands, out))]
    return padded.aligned([*operands, out], labels, [*[True] * len(operands), False])


def _from_the_end(full: Any, limits: dict[int, Limit]) -> Any:
    return computed(full, {axis + full.ndim: limit for axis, limit in limits.items()})


def call_ufunc(ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
    (out, *others), where = options.get("out") or (None,), options.get("where", True)
    if others or not _applies([*inputs, where, out]):
        return masked_functions.call_ufunc(ufunc, *inputs, **options)
    (*operands, where, target), limits = _broadcast([*inputs, where], out)
    options["where"] = filled(where)
    if out is not None:
        options["out"] = (filled(target) if is_padded(target) else target,)
    full = masked_functions.call_ufunc(ufunc, *map(filled, operands), **options)
    if out is None:
        return tuple(_from_the_end(x, limits) for x in full) if type(full) is tuple else _from_the_end(full, limits)
    if is_padded(target):
        moving_slices.assign(target, padded.limited(full, limits_of(target)))
    return out


@_wraps(np.clip, np.where)
def _elementwise(ordinary: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        return ordinary(*args)
    (*operands, _), limits = _broadcast([*args, *kwargs.values()])
    operands = [*map(filled, operands)]
    return _from_the_end(ordinary(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :]))), limits)


@_wraps(np.round, np.around, np.astype, np.copy, np.array, np.asarray, np.zeros_like, np.ones_like, np.empty_like)
def _converted(ordinary: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    may_ask_for_a_layout = kwargs.get("copy") is not True and (len(args) > 1 or "order" in kwargs)
    if not is_padded(a) or kwargs.keys() & {"shape", "ndmin"} or may_ask_for_a_layout:
        return ordinary(a, *args, **kwargs)
    full = ordinary(full_of(a), *args, **kwargs)
    return a if full is full_of(a) else computed(full, limits_of(a))


@_wraps(np.transpose)
def _transposed(ordinary: Callable[..., Any], a: Any, axes: Any = None) -> Any:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    full = ordinary(full_of(a), order)
    return padded.limited(full, {order.index(axis): limit for axis, limit in limits_of(a).items()})


def _product(ordinary: Callable[..., Any], a: Any, b: Any) -> Any:
    """Trace a product of vectors and matrices."""
    a, b = (x if is_padded(x) else as_array(x) for x in (a, b))
    if not (1 <= a.ndim <= 2 and 1 <= b.ndim <= 2):
        return ordinary(a, b)
    labels = ["ik"[-a.ndim :], "kj"[: b.ndim]]
    (a, b), limits = padded.aligned([a, b], labels, [False, False])
    kept = "".join(labels).replace("k", "")
    full = ordinary(filled(a, 0), filled(b, 0))
    return computed(full, {axis: limits[label] for axis, label in enumerate(kept) if label in limits})


def matmul(a: Any, b: Any, **options: Any) -> Any:
    if options or not _applies([a, b]):
        return masked_functions.matmul(a, b, **options)
    return _product(products.matmul, a, b)


_wraps(np.dot)(_product)


def _of_vectors(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def wrapper(ordinary: Callable[..., Any], a: Any, b: Any) -> Any:
        a, b = (x if is_padded(x) else as_array(x) for x in (a, b))
        return function(a, b) if a.ndim == b.ndim == 1 else ordinary(a, b)

    return wrapper


_wraps(np.outer)(_of_vectors(lambda a, b: a[:, None] * b))
_wraps(np.inner)(_of_vectors(np.dot))
_wraps(np.vdot)(_of_vectors(lambda a, b: np.dot(np.conjugate(a) if a.dtype.kind == "c" else a, b)))


def _axes(a: Any, axis: Any) -> Shape:
    return normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def _reduced(full: Any, a: Any, axes: Shape, keepdims: Any) -> Any:
    """Return the result of a reduction of `a`, given that of its bound."""
    kept = [axis for axis in range(a.ndim) if keepdims or axis not in axes]
    return computed(full, {kept.index(axis): limit for axis, limit in limits_of(a).items() if axis not in axes})


def _lengths(a: Any, axes: Shape) -> list[Value]:
    return [limit.length for axis, limit in limits_of(a).items() if axis in axes]


def _require_some(a: Any, axes: Shape) -> None:
    for length in _lengths(a, axes):
        current_trace().check(length < 1, length, ValueError, "an extreme of an empty array has no value")


def _reduction(combine: str | None = None) -> Callable[..., Any]:
    """Extend a reduction that takes `where`. One that finds an extreme with `combine` needs something to start from."""

    def wrapper(ordinary: Callable[..., Any], a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        if not is_padded(a) or "where" in options:
            return ordinary(a, axis, *args, **options)
        axes = _axes(a, axis)
        if combine and options.get("initial") is None:
            _require_some(a, axes)
            options["initial"] = ops.identity(combine, a.dtype)
        full = ordinary(filled(a), axis, *args, where=Tracer.holding(a.selection.chosen), **options)
        return _reduced(full, a, axes, options.get("keepdims"))

    return wrapper


_wraps(np.sum, np.prod, np.any, np.all, np.var, np.std, np.nansum, np.nanmean, np.nanvar, np.nanstd)(_reduction())
_wraps(np.max, np.amax)(_reduction("maximum"))
_wraps(np.min, np.amin)(_reduction("minimum"))


@_wraps(np.mean)
def _mean(ordinary: Callable[..., Any], a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    """Trace `np.mean`. The usual kinds divide by the lengths, and need not count the elements."""
    if not is_padded(a) or dtype is not None or "where" in options or a.dtype not in (np.float32, np.float64):
        return _reduction()(ordinary, a, axis, dtype, **options)
    shape = a.selection.traced_shape()
    count = math.prod(np.astype(as_array(shape[n]), a.dtype) for n in _axes(a, axis))
    return np.sum(a, axis, **options) / count


@_wraps(np.linalg.norm)
def _norm(ordinary: Callable[..., Any], x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _axes(x, axis)
    if not (ord is None or (len(axes) == 1 and type(ord) is int and ord in (1, 2))):
        return ordinary(x, ord, axis, keepdims)
    return _reduced(ordinary(filled(x, 0), ord, axis, keepdims), x, axes, keepdims)


def _position_of(combine: str) -> Callable[..., Any]:
    def wrapper(ordinary: Callable[..., Any], a: Any, axis: Any = None, **options: Any) -> Any:
        if not is_padded(a) or options or (axis is None and a.ndim > 1):
            return ordinary(a, axis, **options)
        axes = (normalize_axis_index(axis or 0, a.ndim),)
        _require_some(a, axes)
        extreme, value = ops.Reduce(combine, axes), filled(a, ops.identity(combine, a.dtype)).read()
        is_found = ops.apply("equal", value, extreme.spread(extreme(value), value.shape))
        is_found = a.selection.chosen & (is_found | ops.apply("not_equal", value, value))
        first = ops.where(is_found, extreme.positions(value.shape), ops.identity("minimum", INT64))
        found = ops.apply("minimum", ops.Reduce("minimum", axes)(first), value.shape[axes[0]] - 1)
        return _reduced(as_result(found), a, axes, False)

    return wrapper


_wraps(np.argmax)(_position_of("maximum"))
_wraps(np.argmin)(_position_of("minimum"))


@_wraps(np.cumsum, np.cumprod)
def _running(ordinary: Callable[..., Any], a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    if not is_padded(a) or (axis is None and a.ndim > 1):
        return ordinary(a, axis, *args, **options)
    return computed(ordinary(filled(a), axis, *args, **options), limits_of(a))
