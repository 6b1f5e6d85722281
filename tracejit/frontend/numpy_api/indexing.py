"""Subscripts. The basic part of one is a view; integer arrays then gather from it or scatter into it."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.frontend import strides
from tracejit.frontend.dispatch import implements
from tracejit.frontend.numbers import Number
from tracejit.frontend.numpy_api.shapes import along, flatten, transpose
from tracejit.frontend.operands import (
    as_array,
    as_result,
    as_value,
    assignable,
    python_type,
    require_storable,
    specimen,
)
from tracejit.frontend.trace import current_trace, refuse
from tracejit.frontend.tracer import Tracer
from tracejit.frontend.views import Part
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, INT64, Shape, Value

_INVALID = "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices"


class _Selection(NamedTuple):
    view: Any  # with the axes that `indices` apply to first
    indices: list[Value]
    place: int  # how many of the other axes come before the indices' in the result
    is_element: bool  # NumPy gives a scalar rather than a view
    index_strides: Shape = ()  # of the index arrays, broadcast together

    def strides(self) -> Shape:
        """Of a gather. NumPy puts the indices' axes outermost, and keeps the order of the others."""
        shape = self.view.shape[len(self.indices) :]
        inner = strides.compact(shape, self.view.element_strides[len(self.indices) :])
        return (*[stride * math.prod(shape) for stride in self.index_strides], *inner)

    def order(self) -> tuple[int, ...]:
        """From a gather's axes to the result's."""
        rank, others = len(self.indices[0].shape), self.view.ndim - len(self.indices)
        return (*range(rank, rank + self.place), *range(rank), *range(rank + self.place, rank + others))


def _is_integer(item: Any) -> bool:
    return python_type(item) is not bool and issubclass(python_type(item), int | np.integer)


def _index_array(item: Any) -> Any:
    array = as_array(item)
    return array if array.size or isinstance(item, np.ndarray) else as_array(array, INT64)


def _parsed(item: Any) -> Any:
    """None, Ellipsis, a slice, an integer (which may be traced) or a tracer of an array."""
    if item is None or item is ... or type(item) is slice or _is_integer(item):
        return item
    if not isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        raise IndexError(_INVALID)
    array = _index_array(item)
    if array.dtype.kind not in "iub":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if array.dtype == BOOL and array.ndim == 0:
        refuse("a single boolean as an index cannot be compiled. Use np.where.")
    return array


def _is_mask(item: Any) -> bool:
    return type(item) is Tracer and item.dtype == BOOL


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _expanded(a: Tracer, key: Any) -> list[Any]:
    """The items, with the ellipsis kept as a separator and its slices written out after it."""
    items = [_parsed(item) for item in (key if type(key) is tuple else (key,))]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    used = sum(map(_axes_used, items))
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > a.ndim:
        raise IndexError(f"too many indices for array: array is {a.ndim}-dimensional, but {used} were indexed")
    place = ellipses[0] + 1 if ellipses else len(items)
    items[place:place] = [slice(None)] * (a.ndim - used)
    axis = 0
    for item in items:
        if _is_mask(item) and item.shape != a.shape[axis : axis + item.ndim]:
            raise IndexError(
                f"boolean index of shape {item.shape} did not match array of shape {a.shape} at axis {axis}"
            )
        axis += _axes_used(item)
    return items


def _position(item: Any, extent: int, axis: int) -> int | Value:
    """A checked, non-negative index."""
    message = f"index {{}} is out of bounds for axis {axis} with size {extent}"
    if type(item) is not Tracer:
        if not -extent <= item < extent:
            raise IndexError(message.format(item))
        item = (item if python_type(item) is int else operator.index(item)) % extent
        return as_value(item, INT64) if type(item) is Number else item
    index = ops.cast(item.read(), INT64)
    if extent == 0 and item.size:
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")
    checked = item.storage.positions
    if (index, extent) not in checked:
        current_trace().check((index < -extent) | (index >= extent), index, IndexError, message)
        checked[index, extent] = ops.where(index < 0, index + extent, index)
    return checked[index, extent]


def _select(a: Tracer, items: list[Any]) -> _Selection:
    purpose = "selecting with a boolean mask, whose result has no fixed shape,"
    items = [
        part
        for item in items
        for part in (map(as_array, np.nonzero(item.concrete(purpose))) if _is_mask(item) else [item])
    ]
    advanced = not all(item is None or item is ... or type(item) is slice or _is_integer(item) for item in items)
    basic: list[Any] = []
    chosen: dict[int, Value] = {}  # by axis of the view
    axis = 0
    for item in items:
        if item is None or type(item) is slice:
            basic.append(item)
        elif item is not ...:
            position = _position(item, a.shape[axis], axis)
            if advanced:
                chosen[len(basic)] = as_value(position, INT64) if isinstance(position, int) else position
            basic.append(slice(None) if advanced else position)
        axis += _axes_used(item)
    found = a.part.indexed(basic, a.element_strides)
    assert found is not None
    view = a.viewed(found[0], found[0].shape, found[1])
    if not advanced:
        return _Selection(view, [], 0, all(map(_is_integer, items)))
    view = transpose(view, [*chosen, *[axis for axis in range(view.ndim) if axis not in chosen]])
    try:
        common = np.broadcast_shapes(*[index.shape for index in chosen.values()])
    except ValueError:
        listed = " ".join(str(index.shape) for index in chosen.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        ) from None
    turns = [turn for turn, item in enumerate(items) if type(item) is Tracer or _is_integer(item)]
    place = min(chosen) if turns[-1] - turns[0] == len(turns) - 1 else 0
    arrays = [(item.shape, item.element_strides) for item in items if type(item) is Tracer]
    # The result follows the index arrays' own order of axes only where they pick single elements.
    layout = strides.elementwise(common, arrays if math.prod(view.shape[len(chosen) :]) == 1 else [])
    is_element = not common and len(turns) == len(items)
    return _Selection(view, [ops.broadcast(index, common) for index in chosen.values()], place, is_element, layout)


def getitem(a: Tracer, key: Any) -> Any:
    if found := a.part.indexed(key if type(key) is tuple else (key,), a.element_strides):
        part, layout = found
        return a.viewed(part, part.shape, layout) if part.shape else as_result(a.read_part(part))
    view, indices, _, is_element, _ = selection = _select(a, _expanded(a, key))
    if not indices:
        return as_result(view.read()) if is_element else view
    gathered = ops.Gather()(view.read(), *indices)
    if is_element:
        return as_result(gathered)
    return transpose(Tracer.holding(gathered, selection.strides()), selection.order())


def setitem(a: Tracer, key: Any, new: Any) -> None:
    if a.python_type is not np.ndarray:
        raise TypeError(f"'{a.python_type.__name__}' object does not support item assignment")
    if _assign_plainly(a, key, new):
        return
    items = _expanded(a, key)
    if _assign_where(a, items, new):
        return
    view, indices, _, is_element, _ = selection = _select(a, items)
    if is_element and np.ndim(sample := specimen(new)):
        np.empty(1, a.dtype)[0] = sample  # whether one element takes a sequence depends on NumPy's version
    if indices:
        view.scatter(_scattered(selection, new), indices, accumulate=False)
    elif not _is_already_there(new, view, view.part):
        require_storable(new, a.dtype)
        view.write(assignable(new, a.dtype, view.shape))


def _is_already_there(new: Any, a: Tracer, part: Part) -> bool:
    """As in the store that ends `a[key] += b`, after the view has been updated."""
    if type(new) is not Tracer or new.storage is not a.storage or not a.writable:
        return False
    return new.views == a.viewed(part, part.shape, new.element_strides).views


def _assign_plainly(a: Tracer, key: Any, new: Any) -> bool:
    """The store that long loops are made of: constant basic indices, and nothing to cast or to check."""
    kind = type(new)
    if not (new.dtype == a.dtype if kind is Tracer else kind in (float, int) and a.dtype.kind == "f"):
        return False
    if not (found := a.part.indexed(key if type(key) is tuple else (key,), a.element_strides)):
        return False
    part = found[0]
    if kind is not Tracer:
        a.write_part(part, as_value(new, a.dtype, part.shape))
    elif new.shape != part.shape:
        return False
    elif not _is_already_there(new, a, part):
        a.write_part(part, new.read())
    return True


def _scattered(selection: _Selection, new: Any) -> Value:
    view, indices, order = selection.view, selection.indices, selection.order()
    shape = ops.permute(indices[0].shape + view.shape[len(indices) :], order)
    return ops.Transpose(ops.inverse(order))(assignable(new, view.dtype, shape))


def _assign_where(a: Tracer, items: list[Any], new: Any) -> bool:
    """`a[mask] = scalar` has a fixed shape whatever the mask holds."""
    masks = [item for item in items if _is_mask(item)]
    if (
        len(masks) != 1
        or np.ndim(specimen(new))
        or not all(i is masks[0] or i is ... or type(i) is slice for i in items)
    ):
        return False
    (mask,), keys = masks, [item for item in items if item is not ...]
    first = next(axis for axis, item in enumerate(keys) if item is mask)
    view = getitem(a, (*keys[:first], *[slice(None)] * mask.ndim, *keys[first + 1 :]))
    condition = ops.reshape(mask.read(), mask.shape + (1,) * (view.ndim - first - mask.ndim))
    view.write(ops.where(ops.broadcast(condition, view.shape), assignable(new, a.dtype, view.shape), view.read()))
    return True


def add_at(a: Any, key: Any, addend: Any) -> None:
    """np.add.at, in which repeated indices accumulate."""
    if type(a) is not Tracer or np.result_type(a, addend if np.isscalar(addend) else as_array(addend)) != a.dtype:
        refuse("`np.add.at` compiles only into a traced array whose dtype holds what is added.")
    view, indices, *_ = selection = _select(a, _expanded(a, key))
    if indices:
        view.scatter(_scattered(selection, addend), indices, accumulate=True)
    else:
        view += addend


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = flatten(a) if axis is None else as_array(a)
    indices = _index_array(indices)
    taken = along(
        a, normalize_axis_index(axis or 0, a.ndim), as_array(indices, INT64) if _is_mask(indices) else indices
    )
    return Tracer.holding(taken.read()) if taken.ndim else taken


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    a, indices = flatten(arr) if axis is None else as_array(arr), as_array(indices)
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if _is_mask(indices):
        raise IndexError("`indices` must be an integer array")
    key: list[Any] = list(np.indices(a.shape, sparse=True))
    key[normalize_axis_index(axis or 0, a.ndim)] = indices
    return a[tuple(key)]
