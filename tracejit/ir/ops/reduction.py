"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.ir.dtypes import is_float, is_inexact, working_dtype
from tracejit.ir.graph import INT64, ArrayType, Node, Op, Shape, Value
from tracejit.ir.ops.constants import Iota, full, or_zeros
from tracejit.ir.ops.indexing import Gather
from tracejit.ir.ops.movement import Pad, Section, Slice, Transpose, broadcast, reshape
from tracejit.ir.ops.scalar import apply, cast, where, widen


def identity(combine: str, dtype: np.dtype) -> Any:
    """Return the identity element of `combine`, such as 0 for a sum."""
    if combine in ("add", "multiply"):
        return dtype.type(combine == "multiply")
    if dtype.kind == "b":
        return dtype.type(combine == "minimum")
    if dtype.kind == "c":
        return dtype.type(complex(np.inf, np.inf) if combine == "minimum" else complex(-np.inf, -np.inf))
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(high if combine == "minimum" else low)


def neutral(combine: str, dtype: np.dtype) -> Any:
    """Return the identity of `combine`, chosen so that it leaves the sign of a zero unchanged too."""
    return -dtype.type(0) if combine == "add" and dtype.kind not in "biu" else identity(combine, dtype)


@dataclass(frozen=True)
class Reduce(Op):
    """Drop `axes`, combining with add, multiply, maximum or minimum in an unspecified, fixed order."""

    combine: str
    axes: Shape

    def infer(self, x: ArrayType) -> ArrayType:
        assert list(self.axes) == sorted(set(self.axes) & set(range(len(x.shape))))
        return x.with_shape([extent for axis, extent in enumerate(x.shape) if axis not in self.axes])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        wide = x.astype(working_dtype(x.dtype), copy=False)
        result = getattr(np, self.combine).reduce(
            wide, self.axes, wide.dtype, initial=identity(self.combine, wide.dtype)
        )
        return result.astype(x.dtype, copy=False)

    def extents(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def spread(self, result: Value, shape: Shape) -> Value:
        """Broadcast a result back over the operand's shape."""
        return broadcast(reshape(result, [1 if a in self.axes else n for a, n in enumerate(shape)]), shape)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        (x,), total = node.inputs, Reduce("add", self.axes)
        tangent = or_zeros(tangents[0], x)
        if self.combine == "add":
            return [total(tangent)]
        if self.combine == "multiply":
            wide = self._product_tangent(widen(x), widen(tangent), node.outputs[0].shape)
            return [wide and cast(wide, x.dtype)]
        chosen = _attains(x, self.spread(node.outputs[0], x.shape))
        return [cast(total(widen(where(chosen, tangent, 0))) / total(cast(chosen, working_dtype(x.dtype))), x.dtype)]

    def _product_tangent(self, x: Value, tangent: Value, kept: Shape) -> Value | None:
        """Multiply halves together by the product rule. Dividing by x would fail at zeros."""
        count = math.prod(self.extents(x.shape))
        if count == 0:
            return None
        move = Transpose((*self.axes, *[axis for axis in range(len(x.shape)) if axis not in self.axes]))
        x, tangent = reshape(move(x), (count, *kept)), reshape(move(tangent), (count, *kept))
        while count > 1:
            count = (count + 1) // 2
            present, shape = Section.along(x.shape, 0, 0, x.shape[0]), (2 * count, *kept)
            x, tangent = Pad(present, shape, 1)(x), Pad(present, shape)(tangent)
            first, second = (Slice(Section.along(shape, 0, start, count)) for start in (0, count))
            tangent = first(tangent) * second(x) + second(tangent) * first(x)
            x = first(x) * second(x)
        return reshape(tangent, kept)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        assert self.combine == "add"
        return self.spread(cotangent, node.inputs[0].shape)

    def positions(self, shape: Shape, dtype: np.dtype = INT64) -> Value:
        """Return each element's row-major position among those reduced with it."""
        reduced = tuple(extent if axis in self.axes else 1 for axis, extent in enumerate(shape))
        return broadcast(Iota(ArrayType(reduced, dtype))(), shape)

    def first_position(self, x: Value, result: Value) -> Value:
        """Return where the maximum or minimum `result` first occurs in `x`, as a narrow integer."""
        count = math.prod(self.extents(x.shape))
        positions = self.positions(x.shape, np.dtype(np.int32) if count < 2**31 else INT64)
        chosen = _attains(x, self.spread(result, x.shape))
        return Reduce("minimum", self.axes)(where(chosen, positions, full(count, positions.type)))

    def batch(self, x: Value) -> Value:
        return Reduce(self.combine, tuple(axis + 1 for axis in self.axes))(x)


@dataclass(frozen=True)
class Cumulative(Op):
    """The op that gives each element combined with all before it along `axis`. The operand is no 16-bit float."""

    combine: str
    axis: int

    def infer(self, x: ArrayType) -> ArrayType:
        assert 0 <= self.axis < len(x.shape) and working_dtype(x.dtype) == x.dtype
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return getattr(np, self.combine).accumulate(x, self.axis, x.dtype)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        (x,), (result,) = node.inputs, node.outputs
        tangent = or_zeros(tangents[0], x)
        if self.combine == "add":
            return [self(tangent)]
        if self.combine == "multiply":
            return [self._product_tangent(x, tangent)]
        places = [Reduce(self.combine, (axis,)).positions(x.shape) for axis in range(len(x.shape))]
        places[self.axis] = Cumulative("maximum", self.axis)(where(_attains(x, result), places[self.axis], 0))
        return [Gather()(tangent, *places)]

    def _product_tangent(self, x: Value, tangent: Value) -> Value:
        """Double the length of each element's run by the product rule. Dividing by x would fail at zeros."""
        shape, distance = x.shape, 1
        while distance < shape[self.axis]:
            early, late = (Section.along(shape, self.axis, at, shape[self.axis] - distance) for at in (0, distance))
            before, moved = Pad(late, shape, 1)(Slice(early)(x)), Pad(late, shape)(Slice(early)(tangent))
            x, tangent, distance = x * before, tangent * before + moved * x, 2 * distance
        return tangent

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        assert self.combine == "add"
        shape = cotangent.shape
        starts = tuple(max(extent - 1, 0) * (axis == self.axis) for axis, extent in enumerate(shape))
        flip = Slice(Section(starts, tuple(-1 if axis == self.axis else 1 for axis in range(len(shape))), shape))
        return flip(self(flip(cotangent)))

    def batch(self, x: Value) -> Value:
        return Cumulative(self.combine, self.axis + 1)(x)


def _attains(x: Value, extreme: Value) -> Value:
    """Return where `x` equals the extreme. A NaN wins every comparison, so any NaN counts."""
    equal = apply("equal", x, extreme)
    return equal | apply("not_equal", x, x) if is_inexact(x.dtype) else equal
