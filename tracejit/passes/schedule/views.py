"""Movements of data as strides over memory that is already there."""

from __future__ import annotations

import math

from tracejit.ir import ops
from tracejit.ir.assumptions import memoized
from tracejit.ir.graph import Shape
from tracejit.ir.index import Variable, fresh_axes, weighted_sum
from tracejit.ir.plan import View


def sliced(view: View, section: ops.Section) -> View:
    offset, strides = view.offset, []
    for start, step, stride in zip(section.starts, section.steps, view.strides):
        offset += start * stride
        strides.append(step * stride)
    return View(view.buffer, offset, section.counts, tuple(strides))


def moved(view: View, op: ops.Movement, shape: Shape) -> View | None:
    """Return what `op` shows, which has `shape`; or None if no strides can say that."""
    if type(op) is ops.Slice:
        return sliced(view, op.section)
    # The commonest need no index arithmetic, which would be redone for every shape that a loop goes through.
    if type(op) is ops.Recall:
        return view
    if type(op) is ops.Transpose:
        return View(view.buffer, view.offset, shape, ops.permute(view.strides, op.order))
    if type(op) is ops.Broadcast:
        strides = [stride if extent != 1 else 0 for stride, extent in zip(view.strides, view.shape)]
        return View(view.buffer, view.offset, shape, tuple(strides))
    if type(op) is ops.Reshape:
        axes = _axes(view)
        if [extent for _, extent in axes] == [extent for extent in shape if extent != 1]:
            kept = iter(axes)
            return View(view.buffer, view.offset, shape, tuple([next(kept)[0] if n != 1 else 0 for n in shape]))
    found = _affine(op, view.shape, view.strides, shape)
    return found and View(view.buffer, view.offset + found[0], shape, found[1])


@memoized
def _affine(op: ops.Movement, given: Shape, strides: Shape, shape: Shape) -> tuple[int, Shape] | None:
    _, coordinates = fresh_axes(shape)
    offset = weighted_sum(op.source_index(coordinates, given), strides).recombined()
    if not all(isinstance(atom, Variable) for atom in offset.terms):
        return None
    return offset.constant, tuple(offset.terms.get(index.atom, 0) if index.atom else 0 for index in coordinates)


def unbroadcast(view: View) -> View:
    return view._replace(shape=tuple([extent if stride else 1 for extent, stride in zip(view.shape, view.strides)]))


def _axes(view: View) -> list[tuple[int, int]]:
    return [axis for axis in zip(view.strides, view.shape) if axis[1] != 1]


def same_elements(first: View, second: View) -> bool:
    """Return whether two views show the same elements in the same order. Only axes of one element may differ."""
    return first.buffer is second.buffer and first.offset == second.offset and _axes(first) == _axes(second)


def are_apart(first: ops.Section, second: ops.Section) -> bool:
    """Return whether no position is in both. It may err towards False."""
    for start, step, count, other_start, other_step, other_count in zip(*first, *second):
        end, other_end = start + step * (count - 1), other_start + other_step * (other_count - 1)
        if max(start, end) < min(other_start, other_end) or max(other_start, other_end) < min(start, end):
            return True
        if (start - other_start) % math.gcd(step, other_step):
            return True
    return False


def border(section: ops.Section, shape: Shape) -> list[ops.Section]:
    """Return boxes that cover whatever the box `section` leaves of `shape`."""
    boxes = []
    for axis, (start, count, extent) in enumerate(zip(section.starts, section.counts, shape)):
        for first, length in ((0, start), (start + count, extent - start - count)):
            if length:
                starts = (*section.starts[:axis], first, *[0] * (len(shape) - axis - 1))
                boxes.append(ops.Section.box(starts, (*section.counts[:axis], length, *shape[axis + 1 :])))
    return boxes
