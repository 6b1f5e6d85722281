"""Recognises a mask that compares positions, as a causal one does, to tell whether it is true everywhere."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.graph import INT64, Shape, Value, same_shape
from tracejit.ir.ops.constants import Full, Iota, SizeValue
from tracejit.ir.ops.movement import Broadcast, Reshape, Slice, Transpose, permute
from tracejit.ir.ops.reduction import Reduce
from tracejit.ir.ops.scalar import Cast, Map
from tracejit.ir.sizes import assume_at_most

_DEEPEST = 32  # operations


class _Plane(NamedTuple):
    """The integers constant + sum(slope * position). With `sides`, the first where those are >= 0, else the second."""

    constant: int
    slopes: Shape
    sides: Any = None

    def plus(self, other: _Plane, sign: int) -> _Plane:
        slopes = tuple(mine + sign * theirs for mine, theirs in zip(self.slopes, other.slopes))
        return _Plane(self.constant + sign * other.constant, slopes)

    def extreme(self, shape: Shape, axes: Shape, sign: int) -> int:
        """Return the greatest sum, or with a negative `sign` the least, over some axes and at 0 along the others."""
        return self.constant + sum(self.slopes[a] * (shape[a] - 1) for a in axes if self.slopes[a] * sign > 0)

    def as_condition(self) -> _Plane | None:
        """Return the plane that is >= 0 where these two booleans are true."""
        if self.sides is None or bool(self.sides[0]) == bool(self.sides[1]):
            return None
        true = self if self.sides[0] else _Plane(-1, (0,) * len(self.slopes)).plus(self, -1)
        return true._replace(sides=np.array([True, False]))


def holds_everywhere(mask: Value) -> bool:
    """Return whether a mask is known to be true everywhere. The sizes are guarded if it is."""
    plane = (found := _plane(mask, _DEEPEST)) and found.as_condition()
    return plane is not None and assume_at_most(0, plane.extreme(mask.shape, tuple(range(len(mask.shape))), -1))


def _plane(x: Value, depth: int) -> _Plane | None:
    op, flat = x.op, (0,) * len(x.shape)
    if isinstance(op, Full | SizeValue | Iota) and x.dtype != INT64:
        return None
    if isinstance(op, Full | SizeValue):
        return _Plane(int(op.number) if isinstance(op, Full) else op.size, flat)
    if isinstance(op, Iota):
        return _Plane(0, slopes) if sum(slopes := tuple(int(n != 1) for n in x.shape)) <= 1 else None
    if not depth or not isinstance(op, Map | Cast | Reduce | Broadcast | Reshape | Slice | Transpose):
        return None
    if isinstance(op, Map | Cast):
        return _mapped(x, depth - 1)
    if (plane := _plane(x.operands[0], depth - 1)) is None or 0 in (shape := x.operands[0].shape):
        return None
    if isinstance(op, Reduce):
        if op.combine != "maximum" or x.dtype != bool or (plane := plane.as_condition()) is None:
            return None
        kept = tuple(slope for axis, slope in enumerate(plane.slopes) if axis not in op.axes)
        return _Plane(plane.extreme(shape, op.axes, 1), kept, plane.sides)
    if isinstance(op, Transpose):
        return plane._replace(slopes=permute(plane.slopes, op.order))
    if isinstance(op, Slice):
        constant = plane.constant + sum(slope * start for slope, start in zip(plane.slopes, op.section.starts))
        return _Plane(constant, tuple(a * b for a, b in zip(plane.slopes, op.section.steps)), plane.sides)
    if isinstance(op, Broadcast):
        return plane._replace(slopes=tuple(slope * (n != 1) for slope, n in zip(plane.slopes, shape)))
    if any(plane.slopes) and not same_shape(*[tuple(n for n in each if n != 1) for each in (shape, x.shape)]):
        return None
    remaining = (slope for slope, n in zip(plane.slopes, shape) if n != 1)
    return plane._replace(slopes=tuple(0 if n == 1 else next(remaining, 0) for n in x.shape))


def _mapped(x: Value, depth: int) -> _Plane | None:
    planes: list[Any] = []
    for operand in x.operands:
        planes.append(plane := _plane(operand, depth))
        if plane is None and not isinstance(operand.op, Full):
            return None
    two_valued = [plane for plane in planes if plane is not None and plane.sides is not None]
    others = [operand for operand in x.operands if not isinstance(operand.op, Full)]
    if len(two_valued) == len(others) == 1:
        sides = [np.full(2, y.op.number) if isinstance(y.op, Full) else two_valued[0].sides for y in x.operands]
        with np.errstate(all="ignore"):
            return two_valued[0]._replace(sides=x.op.evaluate(*sides))  # type: ignore[union-attr]
    name = getattr(x.op, "name", "")
    if two_valued or any(plane is None for plane in planes):
        return None
    if name in ("add", "subtract"):
        return planes[0].plus(planes[1], 1 if name == "add" else -1)
    if name in ("less", "less_equal"):
        margin = planes[1].plus(planes[0], -1)
        return _Plane(margin.constant - (name == "less"), margin.slopes, np.array([True, False]))
    return None
