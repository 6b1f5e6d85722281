"""Arrays put together from blocks, with pieces inserted or deleted, or written as subscripts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.numpy_api import creation, indexing
from tracejit.frontend.numpy_api.joining import concatenate
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.numpy_api.shapes import along, flatten, split
from tracejit.frontend.operands import as_array, as_operand, is_weak, specimen, traced_within

implements = Registry()

implements(np.dstack)(lambda tup: concatenate([np.atleast_3d(as_array(a)) for a in tup], 2))
implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


def _split_along(axis: int, least: int) -> Callable[..., Any]:
    def implementation(ary: Any, indices_or_sections: Any) -> list[Any]:
        a = as_array(ary)
        if a.ndim < least:
            raise ValueError(f"this split only works on arrays of {least} or more dimensions")
        return split(a, indices_or_sections, min(axis, a.ndim - 1))

    return implementation


implements(np.hsplit)(_split_along(1, 1))
implements(np.vsplit)(_split_along(0, 2))
implements(np.dsplit)(_split_along(2, 3))


@implements(np.block)
def block(arrays: Any) -> Any:
    def leaves(x: Any, depth: int) -> list[tuple[int, int]]:
        if type(x) is tuple:
            raise TypeError("only lists can be used to arrange blocks")
        if type(x) is list and not x:
            raise ValueError("a list of blocks cannot be empty")
        return [leaf for item in x for leaf in leaves(item, depth + 1)] if type(x) is list else [(depth, np.ndim(x))]

    def joined(x: Any, axis: int) -> Any:
        return concatenate([joined(item, axis + 1) for item in x], axis) if axis else creation.array(x, ndmin=rank)

    depths, ranks = zip(*leaves(arrays, 0))
    if len(set(depths)) > 1:
        raise ValueError("List depths are mismatched.")
    rank = max(*depths, *ranks)
    return joined(arrays, -depths[0])


def _known(x: Any, purpose: str) -> Any:
    return as_array(x).concrete(purpose)[()] if traced_within(x) else x


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    a = flatten(arr) if axis is None else as_array(arr)
    axis = normalize_axis_index(axis or 0, a.ndim)
    extent = a.shape[axis]
    if type(obj) is Tracer and not obj.known and obj.dtype == bool and obj.shape == (extent,):
        return along(a, axis, ~as_array(obj))
    if not indexing.is_integer(obj):
        positions = _known(obj, "the positions to delete")
        return np.take(a, np.delete(np.arange(extent), positions), axis)
    position = indexing.checked_position(obj, extent, axis)
    if isinstance(position, int):
        return concatenate([along(a, axis, np.s_[:position]), along(a, axis, np.s_[position + 1 :])], axis)
    kept = counting(extent - 1)
    return np.take(a, kept + (kept >= Tracer.holding(position)), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    a = flatten(arr) if axis is None else as_array(arr)
    axis, obj = normalize_axis_index(axis or 0, a.ndim), _known(obj, "the positions to insert at")
    values = as_array(values, a.dtype)
    if indexing.is_integer(obj) and values.ndim <= a.ndim:
        if abs(obj) > a.shape[axis]:
            raise IndexError(f"index {obj} is out of bounds for axis {axis} with size {a.shape[axis]}")
        values = np.moveaxis(creation.array(values, ndmin=a.ndim), 0, axis)
        values = np.broadcast_to(values, (*a.shape[:axis], values.shape[axis], *a.shape[axis + 1 :]))
        return concatenate([along(a, axis, np.s_[:obj]), values, along(a, axis, np.s_[obj:])], axis)
    # NumPy arranges the elements' numbers.
    numbers = np.arange(a.size + values.size)
    sources = np.insert(numbers[: a.size].reshape(a.shape), obj, numbers[a.size :].reshape(values.shape), axis)
    return np.take(concatenate([a, values], None), sources)


def _pinned(item: Any) -> Any:
    if type(item) is slice:
        return slice(*map(_pinned, (item.start, item.stop, item.step)))
    if type(item) is Tracer:
        return item.concrete("the bounds of a grid")
    return item.pin() if type(item) is Number else item


class _Subscripted(Facade):
    """Stands for np.r_ and its like, which are no functions and so are not dispatched."""

    __slots__ = ("_kind", "_make", "_name", "_what")

    def __init__(self, name: str, make: Callable[[Any, Any], Any]) -> None:
        self._name, self._make, self._what, self._kind = name, make, f"`np.{name}`", type(getattr(np, name))

    def __getitem__(self, key: Any) -> Any:
        return run_operation(self._name, self._make, getattr(np, self._name), key)

    def __len__(self) -> int:
        self._refuse()


def _grid(real: Any, key: Any) -> Any:
    key = tuple(map(_pinned, key)) if type(key) is tuple else _pinned(key)
    return call_library("mgrid", operator.getitem, real, key)


def _row(real: Any, key: Any) -> Any:
    items: list[Any] = [*key] if type(key) is tuple else [key]
    if any(type(item) is str for item in items):
        if not all(x.known for x in traced_within(items) if type(x) is Tracer):
            refuse("a string directive in `r_` or `c_` cannot be compiled. Use np.concatenate.")
        return call_library("r_", operator.getitem, real, key)
    items = [np.r_[_pinned(item)] if type(item) is slice else item for item in items]
    items = [as_operand(item) for item in items]
    dtype = np.result_type(*[specimen(item) if is_weak(item) else item.dtype for item in items] or [float])
    parts = [creation.array(item, dtype, ndmin=1) for item in items or [[]]]
    if real is np.r_:
        return concatenate(parts)
    return concatenate([part[:, None] if part.ndim == 1 else part for part in parts], -1)


# By the identity of NumPy's own.
SUBSCRIPTED = {
    id(getattr(np, name)): _Subscripted(name, make)
    for name, make in (("r_", _row), ("c_", _row), ("mgrid", _grid), ("ogrid", _grid))
}
