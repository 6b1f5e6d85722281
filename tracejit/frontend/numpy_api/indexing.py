"""Subscripts. The basic part of one is a view; integer arrays then gather from it or scatter into it."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.extents import as_size
from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.overlaps import as_assigned
from tracejit.frontend.numpy_api.shapes import transpose
from tracejit.frontend.numpy_api.shortcuts import is_already_there
from tracejit.frontend.operands import (
    as_array,
    as_operand,
    as_result,
    as_value,
    assignable,
    is_weak,
    python_type,
    require_storable,
    specimen,
)
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, INT64, ArrayType, Shape, Value
from tracejit.ir.ops.masks import counted
from tracejit.ir.sizes import same

_INVALID = "only integers, slices (`:`), ellipsis (`...`), None and integer or boolean arrays are valid indices"


class Picked(NamedTuple):
    view: Any  # with the axes that `indices` apply to first
    indices: list[Value]
    place: int  # how many of the other axes come before the indices' in the result
    is_element: bool  # NumPy gives a scalar rather than a view
    index_strides: Shape = ()  # of the index arrays, broadcast together

    def strides(self) -> Shape:
        """Return the strides of a gather. NumPy puts the indices' axes outermost, and keeps the order of the others."""
        shape = self.view.shape[len(self.indices) :]
        inner = strides.compact(shape, self.view.element_strides[len(self.indices) :])
        return (*[stride * math.prod(shape) for stride in self.index_strides], *inner)

    def shape(self) -> Shape:
        return ops.permute(self.indices[0].shape + self.view.shape[len(self.indices) :], self.order())

    def order(self) -> tuple[int, ...]:
        """Return the permutation from a gather's axes to the result's."""
        rank, others = len(self.indices[0].shape), self.view.ndim - len(self.indices)
        return (*range(rank, rank + self.place), *range(rank), *range(rank + self.place, rank + others))


def is_integer(item: Any) -> bool:
    return python_type(item) is not bool and issubclass(python_type(item), int | np.integer)


def is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) is slice or is_integer(item)


def index_array(item: Any) -> Any:
    array = as_array(item)
    return array if isinstance(item, np.ndarray) or array.size else as_array(array, INT64)


def _parsed(item: Any) -> Any:
    """Return an item of a subscript as None, Ellipsis, a slice, an integer (which may be traced) or a tracer of an
    array.
    """
    if is_basic(item):
        return item
    if not isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
        raise IndexError(_INVALID)
    array = index_array(item)
    if array.dtype.kind not in "iub":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if array.dtype == BOOL and array.ndim == 0:
        refuse("a single boolean among other indices cannot be compiled. Use np.where.")
    return array


def is_mask(item: Any) -> bool:
    return type(item) is Tracer and item.dtype == BOOL


def axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if is_mask(item) else 1


def expanded(a: Tracer, key: Any) -> list[Any]:
    """Return the items, with the ellipsis kept as a separator and its slices written out after it."""
    items = [_parsed(item) for item in (key if type(key) is tuple else (key,))]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    used = sum(map(axes_used, items))
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > a.ndim:
        raise IndexError(f"too many indices for array: array is {a.ndim}-dimensional, but {used} were indexed")
    place = ellipses[0] + 1 if ellipses else len(items)
    items[place:place] = [slice(None)] * (a.ndim - used)
    axis = 0
    for position, item in enumerate(items):
        if is_mask(item) and item.shape != (shape := a.shape[axis : axis + item.ndim]):
            if not all(own in (extent, 0) for own, extent in zip(item.shape, shape)):  # NumPy checks no empty axis
                message = f"boolean index of shape {item.shape} did not match array of shape {a.shape} at axis {axis}"
                raise IndexError(message)
            items[position] = Tracer.holding(ops.full(False, ArrayType(shape, BOOL)))
        axis += axes_used(item)
    return items


def checked_position(item: Any, extent: int, axis: int) -> int | Value:
    """Return a checked, non-negative index."""
    message = f"index {{}} is out of bounds for axis {axis} with size {extent}"
    if type(item) is not Tracer:
        if not -extent <= item < extent:
            raise IndexError(message.format(item))
        if type(item) is Number and item.formula is None:
            return as_value(compute(operator.index, item) % extent, INT64)
        position = as_size(item)
        return position + extent if position < 0 else position
    index = ops.cast(item.read(), INT64)
    if extent == 0 and item.size:
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")
    checked, key = item.storage.positions, (index, extent, current_trace().region)
    if key not in checked:
        if (line := counted(index)) is not None and line.type.size <= extent:
            return index
        if current_trace().loops.open and not index.shape:
            checked[key] = _position_in_loop(index, extent, message)
            return checked[key]
        current_trace().check((index < -extent) | (index >= extent), index, IndexError, message)
        may_wrap = not index.known or (current_trace().array(index) < 0).any()
        checked[key] = ops.where(index < 0, index + extent, index) if may_wrap else index
    return checked[key]


def _position_in_loop(index: Value, extent: int, message: str) -> Value:
    """Return the position for a scalar index. If the loops' bounds keep it in range, only the sizes are tested."""
    trace = current_trace()
    if trace.ranges.of(index).lies_in(0, extent - 1):
        return index
    if trace.ranges.of(index).lies_in(-extent, -1):
        return index + as_value(extent, INT64)
    position = ops.apply("position", index, as_value(extent, INT64))
    trace.check(position < 0, index, IndexError, message)
    return position


def without_masks(items: list[Any]) -> list[Any]:
    return [part for item in items for part in (np.nonzero(item) if is_mask(item) else [item])]


def select(a: Tracer, items: list[Any]) -> Picked:
    items = without_masks(items)
    advanced = not all(map(is_basic, items))
    basic: list[Any] = []
    chosen: dict[int, Value] = {}  # by axis of the view
    axis = 0
    for item in items:
        if item is None or type(item) is slice:
            basic.append(item)
        elif item is not ...:
            position = checked_position(item, a.shape[axis], axis)
            if advanced:
                chosen[len(basic)] = as_value(position, INT64) if isinstance(position, int) else position
            basic.append(slice(None) if advanced else position)
        axis += axes_used(item)
    found = a.part.indexed(basic, a.element_strides)
    assert found is not None
    view = a.viewed(found[0], found[0].shape, found[1])
    if not advanced:
        return Picked(view, [], 0, all(map(is_integer, items)))
    view = transpose(view, [*chosen, *[axis for axis in range(view.ndim) if axis not in chosen]])
    try:
        common = ops.broadcast_shapes(*[index.shape for index in chosen.values()])
    except ValueError:
        listed = " ".join(str(index.shape) for index in chosen.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {listed}"
        ) from None
    iterations = [iteration for iteration, item in enumerate(items) if type(item) is Tracer or is_integer(item)]
    place = min(chosen) if iterations[-1] - iterations[0] == len(iterations) - 1 else 0
    arrays = [(item.shape, item.element_strides) for item in items if type(item) is Tracer]
    # The result follows the index arrays' own order of axes only where they pick single elements.
    layout = strides.elementwise(common, arrays if math.prod(view.shape[len(chosen) :]) == 1 else [])
    is_element = not common and len(iterations) == len(items)
    return Picked(view, [ops.broadcast(index, common) for index in chosen.values()], place, is_element, layout)


def gathered(picked: Picked) -> Any:
    value = ops.Gather()(picked.view.read(), *picked.indices)
    return as_result(value) if picked.is_element else transpose(Tracer.holding(value, picked.strides()), picked.order())


def getitem(a: Tracer, items: list[Any]) -> Any:
    view, indices, _, is_element, _ = picked = select(a, items)
    if indices:
        return gathered(picked)
    return as_result(view.read()) if is_element else view


def setitem(a: Tracer, items: list[Any], new: Any) -> None:
    view, indices, _, is_element, _ = picked = select(a, items)
    if is_element and np.ndim(sample := specimen(new)):
        np.empty(1, a.dtype)[0] = sample  # whether one element takes a sequence depends on NumPy's version
    if indices:
        part, *indices = _in_numpy_order(picked, items, new)
        view.scatter(part, indices, None)
    elif not is_already_there(new, view, view.part):
        require_storable(new, a.dtype)
        view.write(assignable(as_assigned(view, new), a.dtype, view.shape))


def _in_numpy_order(picked: Picked, items: list[Any], new: Any) -> list[Value]:
    """Return the part and the indices of a scatter, such that of the stores to one element NumPy's last is last.

    NumPy goes in row-major order, except that it walks several indices, or one with several axes, in their order in
    memory if they pick single elements and the values agree with them.
    """
    part, shape, rank = _scattered(picked, new), picked.indices[0].shape, len(picked.shape())
    arrays = [(item.shape, item.element_strides) for item in items if type(item) is Tracer and item.ndim]
    is_single = same(part.type.size, math.prod(shape)) and not any(map(is_mask, items))
    if type(new) is not Tracer or new.size <= 1 or not is_single or len(arrays) == len(shape) == 1:
        return [part, *picked.indices]
    own = slice(picked.place, picked.place + len(shape))
    arrays.append((((1,) * rank + new.shape)[-rank:][own], ((0,) * rank + new.element_strides)[-rank:][own]))
    operands, layout, steps = [ops.reshape(part, shape), *picked.indices], strides.elementwise(shape, arrays), []
    for axis in range(-len(shape), 0):
        moves = [each[axis] for extents, each in arrays if len(extents) >= -axis and extents[axis] > 1 and each[axis]]
        steps.append(-1 if moves and max(moves) < 0 else 1)
    if -1 in steps:
        starts = tuple(extent - 1 if step < 0 else 0 for extent, step in zip(shape, steps))
        operands = [*map(ops.Slice(ops.Section(starts, tuple(steps), shape)), operands)]
    if not strides.is_contiguous(shape, layout):
        operands = [*map(ops.Transpose(tuple(sorted(range(len(shape)), key=lambda axis: -layout[axis]))), operands)]
    return [ops.reshape(operands[0], operands[0].shape + part.shape[len(shape) :]), *operands[1:]]


def _scattered(picked: Picked, new: Any) -> Value:
    return ops.Transpose(ops.inverse(picked.order()))(assignable(new, picked.view.dtype, picked.shape()))


def _acts_as_weak(number: Any, dtype: np.dtype) -> bool:
    """Return whether a Python number gives the same in `ufunc.at` as in a call.

    Unlike a call, `ufunc.at` computes with a Python number in its own dtype, and casts each result back.
    """
    if dtype.kind in "iu":
        return dtype != np.uint64 and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    with np.errstate(all="ignore"):
        return bool(np.array(number, dtype).item() == number)


def combining(ufunc: np.ufunc, a: Any, operand: Any) -> tuple[str, Any]:
    """Return the scatter that does `ufunc.at(a, ..., operand)`, and its operand."""
    operand = as_operand(operand)
    is_real = as_array(a).dtype.kind != "c"
    if ufunc not in (np.add, np.subtract, *[np.multiply, np.maximum, np.minimum] * is_real):
        refuse(f"`{ufunc.__name__}.at` cannot be compiled. Call it outside the function.")
    sample = specimen(operand) if is_weak(operand) else operand.dtype
    holds = type(a) is Tracer and np.result_type(a.dtype, sample) == a.dtype
    if not holds or (is_weak(operand) and not compute(_acts_as_weak, operand, a.dtype)):
        refuse(f"`{ufunc.__name__}.at` compiles only into a traced array whose dtype holds the operand.")
    if ufunc is np.subtract:
        return "add", np.negative(np.astype(as_array(operand), a.dtype))
    return ufunc.__name__, operand


def combine_at(combine: str, a: Tracer, items: list[Any], operand: Any) -> None:
    view, indices, *_ = picked = select(a, items)
    if indices:
        view.scatter(_scattered(picked, operand), indices, combine)
    else:
        view.write(ops.apply(combine, view.read(), assignable(operand, a.dtype, view.shape)))
