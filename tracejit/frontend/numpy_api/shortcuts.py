"""The arithmetic and subscripts that long loops are made of, recorded without asking NumPy what it would do.

There is nothing to promote, cast or check in them, so the graph is the one that the general code would have made.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import BasicView, ViewStep
from tracejit.frontend.operands import as_result, as_value
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Value, same_shape

MAPS: dict[Any, ops.Map] = {ufunc: ops.Map(ufunc.__name__) for ufunc in (np.add, np.subtract, np.multiply, np.divide)}
_PRODUCTS = {
    (1, 1): ops.Contract((1,), (1,), ()),
    (2, 1): ops.Contract((0, 1), (1,), (0,)),
    (1, 2): ops.Contract((1,), (1, 2), (2,)),
}
_FLOATS = (np.float64, np.float32)


def leader(left: Any, right: Any) -> Tracer | None:
    """Return the operand whose shape and dtype the result has, if the other has them too or is a scalar that adapts."""
    if (type(left) is Tracer and left.selection) or (type(right) is Tracer and right.selection):
        return None
    if type(left) is not Tracer or left.python_type is float or (type(right) is Tracer and right.shape):
        left, right = right, left
    if type(left) is not Tracer or left.python_type is float or (scalar := left.dtype.type) not in _FLOATS:
        return None
    kind = type(right)
    if kind is Tracer:
        fits = (right.dtype.type is scalar or right.python_type is float) and (
            not right.shape or same_shape(right.shape, left.shape)
        )
    else:
        fits = (type(right.current) if kind is Number else kind) in (float, int, scalar)
    return left if fits else None


def _operand(x: Any, wanted: ArrayType) -> Value:
    if type(x) is Tracer:
        value = x.read()
        is_ready = value.dtype is wanted.dtype and len(value.shape) == len(wanted.shape)
        return value if is_ready else ops.broadcast(ops.cast(value, wanted.dtype), wanted.shape)
    return as_value(x, wanted.dtype, wanted.shape) if type(x) is Number else ops.full(x, wanted)


def _value(ufunc: np.ufunc, like: Tracer, left: Any, right: Any) -> Value:
    wanted = ArrayType(like.shape, like.dtype)
    return MAPS[ufunc](_operand(left, wanted), _operand(right, wanted))


def arithmetic(ufunc: np.ufunc, like: Tracer, left: Any, right: Any) -> Any:
    value = _value(ufunc, like, left, right)
    if len(like.shape) < 2:
        return as_result(value, (1,))
    arrays = [(x.shape, x.element_strides) for x in (left, right) if type(x) is Tracer]
    return as_result(value, strides.elementwise(like.shape, arrays))


def in_place(ufunc: np.ufunc, target: Tracer, other: Any) -> Tracer:
    target.write(_value(ufunc, target, target, other))
    return target


def getitem(a: Tracer, key: Any) -> Any:
    """Return a[key], or None unless the subscript is basic and constant."""
    if not (found := a.part.indexed(key if type(key) is tuple else (key,), a.element_strides)):
        return None
    part, layout = found
    return a.viewed(part, part.shape, layout) if part.shape else as_result(a.read_part(part))


def setitem(a: Tracer, key: Any, new: Any) -> bool:
    """Return whether the store was plain enough to be made."""
    kind = type(new)
    if kind is Tracer:
        if new.dtype != a.dtype or new.selection:
            return False
    elif kind not in (float, int) or a.dtype.kind != "f":
        return False
    if not (found := a.part.indexed(key if type(key) is tuple else (key,), a.element_strides)):
        return False
    part = found[0]
    if kind is not Tracer:
        a.write_part(part, as_value(new, a.dtype, part.shape))
    elif not same_shape(new.shape, part.shape):
        return False
    elif new.storage is a.storage and len(part.shape) == 1 and found[1] != new.element_strides:
        return False  # see `overlaps`
    elif not is_already_there(new, a, part):
        a.write_part(part, new.read())
    return True


def is_already_there(new: Any, a: Tracer, part: BasicView) -> bool:
    """Return whether a store changes nothing, as when `a[key] += b` ends after the view has been updated."""
    if type(new) is not Tracer or new.storage is not a.storage or not a.writable:
        return False
    views = a.viewed(part, part.shape, new.element_strides).views
    return len(new.views) == len(views) and all(map(_are_alike, new.views, views))


def _are_alike(first: ViewStep, second: ViewStep) -> bool:
    if type(first) is BasicView and type(second) is BasicView and first.computed:
        return first.is_same_as(second)
    return hash(first) == hash(second) and first == second  # sizes hash by their form, so this has no guard


def plain_product(a: Any, b: Any) -> Any:
    """Return `a @ b`, or None unless one is a vector, the other at most a matrix, and they agree."""
    if type(a) is not Tracer or type(b) is not Tracer or a.selection or b.selection:
        return None
    op = _PRODUCTS.get((len(a.shape), len(b.shape)))
    if op is None or a.shape[-1] != b.shape[0] or a.dtype != b.dtype or a.dtype.type not in _FLOATS:
        return None
    return as_result(op(a.read(), b.read()))
