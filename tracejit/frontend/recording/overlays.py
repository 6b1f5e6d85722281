"""Expresses a small write to a large array as a selection, which its readers can compute without copying the array."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import BOOL, INT64, ArrayType, Node, Value
from tracejit.ir.sizes import value_of

_WORTH_AVOIDING = 16  # times the size of the part


def overlay(node: Node, contents: Callable[[Value], np.ndarray]) -> Value | None:
    """Return the result of an update or scatter as where(is written, new, old), or None if that is no gain.

    Each index of a scatter has to be one position or a constant run. `contents` computes a constant.
    """
    if not isinstance(op := node.op, ops.Update | ops.Scatter):
        return None
    base, part, *indices = node.inputs
    if not 0 < value_of(part.type.size) * _WORTH_AVOIDING <= value_of(base.type.size):  # either way is right
        return None
    section = op.section if isinstance(op, ops.Update) else ops.Section.box([0] * len(base.shape), base.shape)
    starts, steps, counts = map(list, section)
    positions, last_run = {}, -1
    for axis, index in enumerate(indices):
        while isinstance(index.op, ops.Broadcast | ops.Reshape) and index.operands[0].type.size == 1:
            index = index.operands[0]
        if index.type.size == 1:
            positions[axis], counts[axis] = index, 1
        elif index.known and (run := _run(contents(index), last_run)) is not None:
            last_run, starts[axis], steps[axis], counts[axis] = run
        else:
            return None
    section = ops.Section(tuple(starts), tuple(steps), tuple(counts))
    shape = tuple(1 if axis in positions else extent for axis, extent in enumerate(base.shape))
    if math.prod(counts) != part.type.size or not section.fits(shape):
        return None
    is_written = ops.broadcast(ops.Pad(section, shape)(ops.full(True, ArrayType(section.counts, BOOL))), base.shape)
    for axis, position in positions.items():
        line = tuple(extent if other == axis else 1 for other, extent in enumerate(base.shape))
        position = ops.broadcast(ops.reshape(position, ()), base.shape)
        is_written &= ops.apply("equal", ops.broadcast(ops.Iota(ArrayType(line, INT64))(), base.shape), position)
    new = ops.broadcast(ops.Pad(section, shape)(ops.reshape(part, section.counts)), base.shape)
    if isinstance(op, ops.Scatter) and op.accumulate:
        new = ops.apply(op.combine, base, new)
    return ops.where(is_written, new, base)


def _run(index: np.ndarray, after: int) -> tuple[int, int, int, int] | None:
    """Return (axis, start, step, count) if `index` moves evenly along one axis beyond `after`, and along no other."""
    moving = [axis for axis in range(index.ndim) if np.diff(index, axis=axis).any()]
    if not moving:
        return after, int(index.flat[0]), 1, 1
    line = np.moveaxis(index, moving[0], -1)[(0,) * (index.ndim - 1)]
    if len(moving) > 1 or moving[0] <= after or len(set(np.diff(line))) > 1:
        return None
    return moving[0], int(line[0]), int(line[1] - line[0]), len(line)
