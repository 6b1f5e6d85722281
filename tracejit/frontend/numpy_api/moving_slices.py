"""Subscripts in a region that have a slice with varying bounds, or that involve an array of varying length.

The moving slices are applied first, and give a view. The rest of the subscript is then an ordinary one, on the bound.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.views import Span
from tracejit.frontend.numpy_api import indexing, padded, slice_bounds
from tracejit.frontend.numpy_api.indexing import is_basic, is_integer, is_mask
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.numpy_api.overlaps import as_assigned
from tracejit.frontend.numpy_api.padded import Limit, full_of, is_padded, limits_of
from tracejit.frontend.numpy_api.shortcuts import is_already_there
from tracejit.frontend.operands import as_value, assignable, require_storable
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, Value

_ALL = slice(None)
_OUTSIDE = "index {} is out of bounds"


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def _given(key: Any) -> tuple:
    return key if type(key) is tuple else (key,)


def after_slices(a: Any, key: Any) -> tuple[Any, Any]:
    """Return a view and a subscript of it that pick what `a[key]` does, with the moving slices applied if they can be.

    On an axis of varying length every slice counts as moving, and an integer is applied as a slice of one.
    """
    given = _given(key)
    if not (is_padded(a) or any(map(slice_bounds.moves, given))) or (a.selection is not None and not is_padded(a)):
        return a, key
    if not all(is_basic(item) or isinstance(item, list | np.ndarray) for item in given):
        return a, key
    if is_padded(a) and any(map(is_mask, given)):
        return a, key
    full, limits = full_of(a), limits_of(a)
    items, spans, axis = indexing.expanded(full, key), {}, 0
    for slot, item in enumerate(items):
        length = limits[axis].length if axis in limits else None
        if length is not None and is_integer(item):
            spans[axis], items[slot] = Span(_position(item, length), 1, 1), 0
        elif type(item) is slice and not _is_whole(item) and (length is not None or slice_bounds.moves(item)):
            span = slice_bounds.span_of(item, full.shape[axis], length)
            if span is not None:
                spans[axis], items[slot] = span, _ALL
        axis += indexing.axes_used(item)
    return padded.spanned(a, spans) if spans else a, tuple(items)


def _position(item: Any, length: Value) -> Value:
    index = as_value(item, INT64)
    position = ops.apply("position", index, length)
    current_trace().check(position < 0, index, IndexError, _OUTSIDE)
    return position


def _picked(a: Any, key: Any) -> tuple[indexing.Picked, dict[int, Limit]] | None:
    """Return what a subscript picks from the bound, and the limits of the result.

    None unless it takes the whole of each axis of varying length, and its arrays have one length.
    """
    if any(type(item) is Tracer and (is_mask(item) or item.selection) and not _is_list(item) for item in _given(key)):
        return None
    full, limits = full_of(a), limits_of(a)
    items = indexing.expanded(full, key)
    used = [item for item in items if indexing.axes_used(item)]
    if any(map(is_mask, items)) or not all(_is_whole(used[axis]) for axis in limits):
        return None
    arrays = [slot for slot, item in enumerate(items) if not is_basic(item)]
    matched, found = padded.aligned(
        lists := [items[n] for n in arrays], [*map(padded.trailing, lists)], [True] * len(lists)
    )
    for slot, item in zip(arrays, matched):
        items[slot] = _checked(item, full.shape[sum(map(indexing.axes_used, items[:slot]))])
    picked = indexing.select(full, items)
    rank = len(picked.indices[0].shape) if picked.indices else 0
    kept = [sum(map(indexing.axes_used, items[:n])) if x else None for n, x in enumerate(items) if _keeps_an_axis(x)]
    result = {n + rank * (n >= picked.place): limits[axis] for n, axis in enumerate(kept) if axis in limits}
    return picked, result | {picked.place + rank + label: limit for label, limit in found.items()}


def _keeps_an_axis(item: Any) -> bool:
    return item is None or type(item) is slice


def _is_list(item: Any) -> bool:
    """Return whether an item is an array of indices whose length varies."""
    return is_padded(item) and item.dtype.kind in "iu"


def _checked(item: Any, extent: int) -> Any:
    """Return an array of indices at the shape of its bound. Those that count are checked, and the others ignored."""
    if not is_padded(item):
        return item
    trace, chosen = current_trace(), item.selection.chosen
    index = ops.cast(item.selection.filled(0).read(), INT64)
    trace.check(ops.where(chosen, (index < -extent) | (index >= extent), False), index, IndexError, _OUTSIDE)
    indices = Tracer.holding(index)
    indices.storage.positions[index, extent, trace.region] = ops.where(index < 0, index + extent, index)
    return indices


def getitem(a: Any, key: Any) -> Any:
    """Return `a[key]` if the array or an index has a varying length, and the subscript allows that. Otherwise None."""
    if a.selection is not None and not is_padded(a):
        return None
    if not (is_padded(a) or any(map(is_padded, _given(key)))) or (found := _picked(a, key)) is None:
        return None
    picked, limits = found
    return padded.computed(indexing.gathered(picked), limits) if picked.indices else padded.limited(picked.view, limits)


def setitem(a: Any, key: Any, new: Any) -> bool:
    """Make a store if the array or the values have a varying length, and the subscript allows that. Return whether."""
    if not (is_padded(a) or (is_padded(new) and a.selection is None)) or any(map(is_padded, _given(key))):
        return False
    if is_selected(new) or (found := _picked(a, key)) is None or found[0].is_element:
        return False
    picked, limits = found
    if not picked.indices:
        assign(padded.limited(picked.view, limits), new)
        return True
    if len(picked.indices[0].shape) > 1 or sum(not is_basic(item) for item in _given(key)) > 1:
        return False  # NumPy's order of stores may follow the layout
    target, new = _matched(padded.limited(indexing.gathered(picked), limits), new)
    if full_of(target).shape != picked.shape() or limits_of(target).keys() != limits.keys():
        return False
    part = assignable(padded.filled(new), a.dtype, picked.shape())
    picked.view.scatter(ops.Transpose(ops.inverse(picked.order()))(part), picked.indices, None)
    return True


def _matched(target: Any, new: Any) -> list[Any]:
    if is_padded(new) and min(limits_of(new)) < new.ndim - target.ndim:  # an extra axis, which must have one element
        new.selection.refuse()
    return padded.aligned([target, new], [padded.trailing(target), padded.trailing(new)], [False, True])[0]


def assign(target: Any, new: Any) -> None:
    """Trace `target[...] = new`, where either may have a varying length."""
    if is_padded(new) and is_already_there(full_of(new), full_of(target), full_of(target).part):
        own, other = limits_of(target), limits_of(new)
        if own.keys() == other.keys() and all(are_same(own[axis].length, other[axis].length) for axis in own):
            return
    target, new = _matched(target, new)
    full = full_of(target)
    as_assigned(full, full_of(new))  # which refuses lines that may cross
    require_storable(full_of(new), full.dtype)
    value = assignable(padded.filled(new), full.dtype, full.shape)
    is_new_array = is_padded(target) and not full.part.lengths
    full.write(ops.where(target.selection.chosen, value, 1) if is_new_array else value)
