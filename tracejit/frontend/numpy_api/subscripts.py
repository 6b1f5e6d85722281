"""Routes a subscript: the plainest to `shortcuts`, those with unknown masks here, and the rest to `indexing`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import indexing, masks, moving_slices, shortcuts
from tracejit.frontend.numpy_api.indexing import is_basic, is_mask
from tracejit.frontend.numpy_api.masks import is_selected, selected
from tracejit.frontend.numpy_api.shapes import reshape
from tracejit.frontend.operands import assignable, python_type, shape_of, specimen
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, ArrayType, Shape, Value

_ALL = slice(None)
_WIDE = 16  # elements for each index, from which looking up the ones that were not chosen costs more than a stage


def getitem(a: Tracer, key: Any) -> Any:
    if current_trace().region is not None:
        a, key = moving_slices.after_slices(a, key)
        if (found := moving_slices.getitem(a, key)) is not None:
            return found
    if is_selected(a):
        if (found := _within_selection(a, key)) is not None:
            return found
    elif (found := shortcuts.getitem(a, key)) is not None:
        return found
    a, key = _with_vector_mask(a, key)
    items = _items(a, key)
    if masked := _masked(a, items):
        view, mask, axis, shape = masked
        others = view.element_strides[:axis] + view.element_strides[axis + len(mask.shape) :]
        full = Tracer.holding(ops.reshape(view.read(), shape), strides.selection(shape, axis, others))
        return selected(full, mask, axis, tame=True)
    if lookups := _selected_indices(a, items):
        mask, items = lookups
        picked = indexing.select(a, _filled(items))
        return selected(indexing.gathered(picked), mask, picked.place, tame=True)
    return indexing.getitem(a, items)


def setitem(a: Tracer, key: Any, new: Any) -> None:
    if a.python_type is not np.ndarray:
        raise TypeError(f"'{a.python_type.__name__}' object does not support item assignment")
    if current_trace().region is not None:
        a, key = moving_slices.after_slices(a, key)
        if moving_slices.setitem(a, key, new):
            return
    if is_selected(a):
        if _store_within_selection(a, key, new):
            return
    elif shortcuts.setitem(a, key, new):
        return
    a, key = _with_vector_mask(a, key)
    if is_mask(key) and key.ndim == a.ndim and type(new) is Tracer and new.ndim > 1:
        raise TypeError(f"boolean index assignment requires a 0 or 1-dimensional input, not {new.ndim} dimensions")
    items = _items(a, key)
    if masked := _masked(a, items, even_if_known=not is_selected(new) and not np.ndim(specimen(new))):
        view, mask, axis, shape = masked
        chosen = ops.broadcast(ops.reshape(mask, mask.shape + (1,) * (len(shape) - 1 - axis)), view.shape)
        view.write(ops.reshape(_spread(new, a.dtype, shape, mask, axis), view.shape), chosen)
    elif lookups := _selected_indices(a, items):
        _scatter_selected(a, *lookups, new, None)
    else:
        indexing.setitem(a, items, new)


def combine_at(ufunc: np.ufunc, a: Any, key: Any, operand: Any) -> None:
    """Trace `ufunc.at`, in which repeated indices count each time."""
    combine, operand = indexing.combining(ufunc, a, operand)
    a, key = moving_slices.after_slices(a, key)
    items = _items(a, key)
    if lookups := _selected_indices(a, items):
        _scatter_selected(a, *lookups, operand, combine)
    else:
        indexing.combine_at(combine, a, items, operand)


def _with_vector_mask(a: Any, key: Any) -> tuple[Any, Any]:
    """Rewrite a subscript so that its mask is a vector.

    A single boolean selects from a new axis of one element.
    """
    if python_type(key) in (bool, np.bool_) or (is_mask(key) and key.ndim == 0):
        return a[None], reshape(key, 1)
    return a, key


def _items(a: Tracer, key: Any) -> list[Any]:
    """Return a subscript's items, expanded, and with the untouched results of np.nonzero turned back into their
    mask.
    """
    items = indexing.expanded(a, key)
    for start, item in enumerate(items):
        if is_selected(item) and item.selection.coordinate == 0:
            mask, axis = item.selection.mask, sum(map(indexing.axes_used, items[:start]))
            group = [other.selection for other in items[start : start + len(mask.shape)] if is_selected(other)]
            pristine = [s.coordinate for s in group if s.mask is mask and s.full.storage.written_at is None]
            if pristine == list(range(len(mask.shape))) and a.shape[axis : axis + len(group)] == mask.shape:
                return [*items[:start], Tracer.holding(mask), *items[start + len(group) :]]
    return items


class _MaskSubscript(NamedTuple):
    view: Any  # of the array, with the mask's axes where the result has its one
    mask: Value
    axis: int
    shape: Shape  # of the result, if everything were chosen


def _masked(a: Tracer, items: list[Any], even_if_known: bool = False) -> _MaskSubscript | None:
    """Return the selection for a subscript whose only array is a mask."""
    arrays = [slot for slot, item in enumerate(items) if not is_basic(item)]
    if len(arrays) != 1 or not is_mask(mask := items[arrays[0]]) or not mask.size or (mask.known and not even_if_known):
        return None
    (slot,), rank = arrays, mask.ndim
    view = indexing.select(a, [*items[:slot], *[_ALL] * rank, *items[slot + 1 :]]).view
    axis = sum(item is None or type(item) is slice for item in items[:slot])
    picks = [other for other, item in enumerate(items) if other == slot or indexing.is_integer(item)]
    if picks[-1] - picks[0] >= len(picks):  # beside an array, integers are arrays too, and apart they all go first
        view, axis = np.moveaxis(view, range(axis, axis + rank), range(rank)), 0
    return _MaskSubscript(view, mask.read(), axis, (*view.shape[:axis], mask.size, *view.shape[axis + rank :]))


def _selected_indices(a: Tracer, items: list[Any]) -> tuple[Value, list[Any]] | None:
    """Return the mask that has selected all of a subscript's arrays, and the items without masks."""
    if not a.size or not any(is_selected(item) or (is_mask(item) and not item.known) for item in items):
        return None
    items = indexing.without_masks(items)
    arrays = [item for item in items if not is_basic(item)]
    found = masks.shared(arrays) if all(array.ndim <= 1 for array in arrays) else None
    return None if found is None or _is_wide(a, items) else (found[0], items)


def _is_wide(a: Tracer, items: list[Any]) -> bool:
    """Return whether each index of a subscript picks so much that the indices should be given their true length."""
    trace, axes = current_trace(), iter(a.shape)
    if trace.region is not None or not trace.lengths.may_define:
        return False
    used = [(item, next(axes)) for item in items if indexing.axes_used(item)]
    return math.prod(extent for item, extent in used if type(item) is slice) >= _WIDE


def _filled(items: list[Any]) -> list[Any]:
    """Return the items with a valid index wherever the mask is false.

    An index that is not chosen may be out of range.
    """
    return [item.selection.filled(0) if is_selected(item) else item for item in items]


def _spread(new: Any, dtype: np.dtype, shape: Shape, mask: Value, axis: int) -> Value:
    """Return what is stored into a selection, at the places of the chosen elements along `axis` of `shape`."""
    back = axis - len(shape)
    if is_selected(new) and new.selection.axis - new.ndim == back and are_same(new.selection.mask, mask):
        return assignable(new.selection.full, dtype, shape)
    given = shape_of(new)
    if len(given) < -back or given[back] == 1:
        return assignable(new, dtype, shape)
    length, count = given[back], masks.count(mask)
    message = f"cannot assign {length} input values to the {{}} output values where the mask is true"
    current_trace().check(ops.apply("not_equal", count, length), count, ValueError, message)
    if length == 0:
        return ops.full(0, ArrayType(shape, dtype))
    order = (axis, *range(axis), *range(axis + 1, len(shape)))
    values = ops.Transpose(order)(assignable(new, dtype, (*shape[:axis], length, *shape[axis + 1 :])))
    return ops.Transpose(ops.inverse(order))(ops.Gather()(values, masks.ranks(mask)))


def _scatter_selected(a: Tracer, mask: Value, items: list[Any], new: Any, combine: str | None) -> None:
    """Scatter at indices that a mask has selected.

    What is not chosen must leave no mark: it combines a neutral number, or repeats the last store that is chosen.
    """
    picked = indexing.select(a, _filled(items))
    view, indices, flat = picked.view, picked.indices, ops.reshape(mask, (mask.type.size,))
    part = ops.Transpose(ops.inverse(picked.order()))(_spread(new, a.dtype, picked.shape(), mask, picked.place))

    def along_first(condition: Value) -> Value:
        return ops.broadcast(ops.reshape(condition, (condition.type.size, *[1] * (len(part.shape) - 1))), part.shape)

    chosen = along_first(flat)
    if combine:
        view.scatter(ops.where(chosen, part, ops.neutral(combine, a.dtype)), indices, combine, chosen)
        return
    order = ops.Iota(ArrayType(flat.shape, INT64))()
    last = ops.Reduce("maximum", (0,))(ops.where(flat, order, -1))
    order = ops.where(flat, order, ops.broadcast(last, flat.shape))
    indices = [ops.Gather()(index, order) for index in indices]
    present = ops.broadcast(ops.Gather()(view.read(), *[ops.Gather()(index, last) for index in indices]), part.shape)
    view.scatter(ops.where(along_first(last < 0), present, ops.Gather()(part, order)), indices, None, chosen)


def _within_selection(a: Any, key: Any) -> Any:
    """Return a view that keeps the selection's axis whole, or a selection from the selection.

    None for anything else.
    """
    selection = a.selection
    if (narrower := _narrower(a, key)) is not None:
        return selected(Tracer.holding(selection.full.read(), selection.full.element_strides), narrower, 0)
    if not all(map(is_basic, key if type(key) is tuple else (key,))):
        return None
    items, used = indexing.expanded(selection.full, key), 0
    for slot, item in enumerate(items):
        if used == selection.axis and indexing.axes_used(item):
            if type(item) is not slice or any(x is not None for x in (item.start, item.stop, item.step)):
                return None
            return masks.viewed(a, lambda x: x[key], sum(i is None or type(i) is slice for i in items[:slot]))
        used += indexing.axes_used(item)
    return None


def _narrower(a: Any, key: Any) -> Value | None:
    """Return the mask of `a[key]`, if `key` is a mask that was selected as `a` was."""
    if not (is_selected(key) and is_mask(key) and key.ndim == 1 and a.selection.axis == 0):
        return None
    mask = a.selection.mask
    return mask & reshape(key.selection.full, mask.shape).read() if are_same(key.selection.mask, mask) else None


def _store_within_selection(a: Any, key: Any, new: Any) -> bool:
    if (target := _within_selection(a, key)) is None:
        return False
    selection = target.selection
    stored = _spread(new, a.dtype, selection.full.shape, selection.mask, selection.axis)
    if a.selection is None:  # `new` shared its memory, and has been given its length
        return False
    full = selection.full if selection.owner is not None else a.selection.full
    full.write(stored, selection.chosen)
    return True
