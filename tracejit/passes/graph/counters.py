"""Follows the axes of a value through views, and recognises indices that only count along one."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.ir import ops
from tracejit.ir.graph import Node, Value, same_shape
from tracejit.ir.sizes import same

# For each axis of a value, the axis of some other value that it runs along, or None if it repeats the same elements.
Axes = tuple[int | None, ...]

_MOST_VIEWS = 8


def own_axes(value: Value) -> Axes:
    return tuple(None if same(extent, 1) else axis for axis, extent in enumerate(value.shape))


def axes_after(view: Node, axes: Axes) -> Axes | None:
    """Return the axes of a view's result, given its operand's. That is None unless the view keeps every axis whole."""
    if isinstance(view.op, ops.Transpose):
        return tuple(axes[axis] for axis in view.op.order)
    if not isinstance(view.op, ops.Reshape):
        return axes if isinstance(view.op, ops.Broadcast) else None
    before, after = ([a for a in own_axes(x) if a is not None] for x in (*view.inputs, *view.outputs))
    if not same_shape(tuple(view.inputs[0].shape[a] for a in before), tuple(view.op.shape[a] for a in after)):
        return None
    moved = {new: axes[old] for old, new in zip(before, after)}
    return tuple(map(moved.get, range(len(view.op.shape))))


def counted_axis(index: Value) -> int | None:
    """Return the axis along which an integer counts up from zero, if it is the same along every other."""
    views: list[Node] = []
    while index.node and isinstance(index.op, ops.Movement) and len(views) < _MOST_VIEWS:
        views.append(index.node)
        (index,) = index.operands
    axes: Axes | None = own_axes(index) if isinstance(index.op, ops.Iota) else None
    for view in reversed(views):
        axes = axes and axes_after(view, axes)
    counting = [place for place, axis in enumerate(axes or ()) if axis is not None]
    return counting[0] if len(counting) == 1 else None


def picked_axis(shape: Sequence[int], indices: Sequence[Value]) -> int | None:
    """Return the axis along which some indices pick one element from every line of an array, in the lines' order."""
    counted = [counted_axis(index) for index in indices]
    counted = [None if along in counted[:axis] else along for axis, along in enumerate(counted)]  # as on a diagonal
    free = [axis for axis, along in enumerate(counted) if along is None and not same(shape[axis], 1)]
    if len(indices) != len(shape) or len(free) != 1:
        return None
    if [along for along in counted if along is not None] != [a for a in own_axes(indices[0]) if a is not None]:
        return None
    covers = all(along is None or indices[0].shape[along] == n for along, n in zip(counted, shape))
    return free[0] if covers else None
