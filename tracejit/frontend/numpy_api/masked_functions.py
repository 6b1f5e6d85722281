"""Functions that work on what a mask selects without knowing its length. Each wraps the ordinary one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import choosing, creation, masks, products, reductions, shapes, statistics, ufuncs
from tracejit.frontend.numpy_api.masks import is_selected, selected, unselected
from tracejit.frontend.operands import as_array, as_result
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import BOOL, Value

implements = Registry()
_ORDINARY = Registry(
    *[module.implements for module in (choosing, creation, products, reductions, shapes, statistics, ufuncs)]
)

# These make nothing wild of tame operands.
_GENTLE = (np.add, np.subtract, np.multiply, np.negative, np.absolute, np.square, np.maximum, np.minimum)


def call_ufunc(ufunc: np.ufunc, *inputs: Any, **options: Any) -> Any:
    (out,) = options.get("out") or (None,) if ufunc.nout == 1 else (None,)
    operands = [*inputs, out, options.get("where")]
    found = masks.shared(operands) if any(map(is_selected, operands)) else None
    if found is None or ufunc.nout > 1 or not (out is None or is_selected(out)):
        return ufuncs.call_ufunc(ufunc, *inputs, **options)
    # An integer power checks its exponents.
    whole = [x.selection.filled(1) if ufunc is np.power and is_selected(x) else unselected(x) for x in inputs]
    options = {key: (unselected(out),) if key == "out" else unselected(item) for key, item in options.items()}
    full = ufuncs.call_ufunc(ufunc, *whole, **options)
    if out is None:
        return selected(full, found[0], found[1] + full.ndim, tame=ufunc not in _GENTLE)
    if ufunc not in _GENTLE:
        full.write(out.selection.filled(1).read())
    return out


def matmul(a: Any, b: Any, **options: Any) -> Any:
    return products.matmul(a, b, **options) if options else _product(products.matmul, a, b)


def _product(product: Callable[..., Any], a: Any, b: Any) -> Any:
    """Trace a product of vectors and matrices."""
    left, right = (x.selection if is_selected(x) else None for x in (a, b))
    if not (left or right) or not all(1 <= as_array(x).ndim <= 2 for x in (a, b)):
        return product(a, b)
    sums_left, sums_right = left and left.axis == a.ndim - 1, right and right.axis == 0
    if left and right:
        if sums_left and sums_right and are_same(left.mask, right.mask):
            return product(left.filled(0), right.filled(0))
    elif left and not sums_left:
        return selected(product(left.full, b), left.mask, 0, tame=True)
    elif right and not sums_right:
        full = product(a, right.full)
        return selected(full, right.mask, full.ndim - 1, tame=True)
    return product(a, b)


_wraps = partial(implements.wrapping, _ORDINARY, lambda args: any(map(is_selected, args)))
_wraps(np.dot)(_product)


@_wraps(np.clip, np.where)
def _elementwise(ordinary: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (found := masks.shared([*args, *kwargs.values()])) is None:
        return ordinary(*args, **kwargs)
    full = ordinary(*map(unselected, args), **{key: unselected(item) for key, item in kwargs.items()})
    return selected(full, found[0], found[1] + full.ndim)


@_wraps(np.round, np.around, np.astype, np.copy, np.array, np.asarray, np.zeros_like, np.ones_like, np.empty_like)
def _converted(ordinary: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_selected(a) or kwargs.keys() & {"shape", "ndmin", "order"}:
        return ordinary(a, *args, **kwargs)
    full = ordinary(a.selection.full, *args, **kwargs)
    return a if full is a.selection.full else selected(full, a.selection.mask, a.selection.axis)


@_wraps(np.transpose)
def _transposed(ordinary: Callable[..., Any], a: Any, axes: Any = None) -> Any:
    if not is_selected(a):
        return ordinary(a, axes)
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return masks.viewed(a, lambda x: ordinary(x, order), (*order, a.selection.axis).index(a.selection.axis))


def _reduction(over_selection: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a reduction to masked selections.

    over_selection(reduce, selection, axes) gets a function of (array, axis, **options).
    """

    def wrapper(ordinary: Callable[..., Any], a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        if not is_selected(a) or "where" in options:
            return ordinary(a, axis, *args, **options)
        selection, keepdims = a.selection, options.get("keepdims")
        axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
        if selection.axis not in axes:
            place = selection.axis - (0 if keepdims else sum(other < selection.axis for other in axes))
            return selected(ordinary(selection.full, axis, *args, **options), selection.mask, place, tame=True)
        # With the mask's own axes back, a strided array is walked without dividing.
        shape, at, extra = selection.full.shape, selection.axis, len(selection.mask.shape) - 1
        whole = shapes.reshape(selection.full, (*shape[:at], *selection.mask.shape, *shape[at + 1 :]))
        where = Tracer.holding(ops.reshape(selection.mask, selection.mask.shape + (1,) * (len(shape) - 1 - at)))
        spread = (*[other + extra * (other > at) for other in axes], *range(at + 1, at + 1 + extra))
        result = ordinary(whole, spread, *args, where=where, **over_selection(selection, options))
        return (
            shapes.reshape(result, [1 if n in axes else size for n, size in enumerate(shape)]) if keepdims else result
        )

    return wrapper


def _require_some(mask: Value, message: str) -> None:
    some = ops.Reduce("maximum", tuple(range(len(mask.shape))))(mask)
    current_trace().check(ops.apply("invert", some), some, ValueError, message)


def _starting(combine: str, name: str) -> Callable[..., Any]:
    def options(selection: masks.Selection, given: dict) -> dict:
        if given.get("initial") is not None:
            return given
        _require_some(selection.mask, f"zero-size array to reduction operation {name} which has no identity")
        return given | {"initial": ops.identity(combine, selection.full.dtype)}

    return options


_wraps(
    np.sum, np.prod, np.any, np.all, np.mean, np.var, np.std, np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd
)(_reduction(lambda selection, options: options))
_wraps(np.max, np.amax)(_reduction(_starting("maximum", "maximum")))
_wraps(np.min, np.amin)(_reduction(_starting("minimum", "minimum")))


def _position_of(combine: str) -> Callable[..., Any]:
    def wrapper(ordinary: Callable[..., Any], a: Any, axis: Any = None, **options: Any) -> Any:
        if not is_selected(a) or options or (axis is None and a.ndim > 1):
            return ordinary(a, axis, **options)
        selection, axis = a.selection, normalize_axis_index(axis or 0, a.ndim)
        if axis != selection.axis:
            return selected(ordinary(selection.full, axis), selection.mask, selection.axis - (axis < selection.axis))
        _require_some(selection.mask, f"attempt to get arg{combine[:3]} of an empty sequence")
        found = as_array(ordinary(selection.filled(ops.identity(combine, a.dtype)), axis)).read()
        # An element that is not chosen wins only if all are the identity, and then so does the first that is.
        return as_result(ops.apply("maximum", ops.Gather()(masks.ranks(selection.mask), found), 0))

    return wrapper


_wraps(np.argmax)(_position_of("maximum"))
_wraps(np.argmin)(_position_of("minimum"))


def _running(neutral: int) -> Callable[..., Any]:
    def wrapper(ordinary: Callable[..., Any], a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
        if not is_selected(a) or (axis is None and a.ndim > 1):
            return ordinary(a, axis, *args, **options)
        full = ordinary(a.selection.filled(neutral), axis, *args, **options)
        return selected(full, a.selection.mask, a.selection.axis, tame=True)

    return wrapper


_wraps(np.cumsum)(_running(0))
_wraps(np.cumprod)(_running(1))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    mask = as_array(a, BOOL)
    if mask.known or mask.size == 0 or mask.ndim == 0:
        return tuple(map(as_array, np.nonzero(mask.concrete("nonzero") if mask.known else np.zeros(mask.shape))))
    return masks.nonzero(mask.read())


def _where_or_nonzero(where: Callable[..., Any]) -> Callable[..., Any]:
    def implementation(condition: Any, *choices: Any) -> Any:
        if len(choices) not in (0, 2):
            raise ValueError("either both or neither of x and y should be given")
        return where(condition, *choices) if choices else nonzero(condition)

    return implementation


implements(np.where)(_where_or_nonzero(implements[np.where]))
implements(np.flatnonzero)(lambda a: nonzero(shapes.flatten(a))[0])


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    if as_array(a).ndim == 0:
        refuse("`argwhere` of a scalar cannot be compiled.")
    found = nonzero(a)
    full = np.stack([unselected(coordinate) for coordinate in found]).T
    return selected(full, found[0].selection.mask, 0) if is_selected(found[0]) else full


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    a, mask = shapes.flatten(a) if axis is None else as_array(a), as_array(condition, BOOL)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if mask.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    return shapes.along(a, axis, mask if mask.size == a.shape[axis] else nonzero(mask)[0])


implements(np.extract)(lambda condition, arr: compress(shapes.flatten(condition), arr))
