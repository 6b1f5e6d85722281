"""The ops for arrays of which only a prefix counts along some axes, as with a slice whose length varies.

Such an array has a fixed shape that bounds it, and the rest is padding. Kernels compute all of it, from these ops'
expansions. A routine goes by the ops themselves, and loops over the prefixes alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tracejit.ir.graph import BOOL, INT64, ArrayType, Op, Shape, Value
from tracejit.ir.ops.constants import Iota
from tracejit.ir.ops.movement import broadcast, reshape
from tracejit.ir.ops.scalar import Map, apply, where


def _steps(count: int, like: Value) -> Value:
    return broadcast(Iota(ArrayType((count,), INT64))(), (*like.shape, count))


def _repeated(x: Value, count: int) -> Value:
    return broadcast(reshape(x, (*x.shape, 1)), (*x.shape, count))


@dataclass(frozen=True)
class Prefix(Op):
    """The op that gives `count` booleans, of which the first `length` are true."""

    count: int

    def infer(self, length: ArrayType) -> ArrayType:
        assert length == ((), INT64)
        return ArrayType((self.count,), BOOL)

    def evaluate(self, length: np.ndarray) -> np.ndarray:
        return np.arange(self.count) < length

    def expanded(self, length: Value) -> Value:
        """Return the result in simpler ops, for each element of the operand."""
        return _steps(self.count, length) < _repeated(length, self.count)

    def batch(self, length: Value) -> Value:
        return self.expanded(length)


@dataclass(frozen=True)
class Run(Op):
    """The op that gives the `count` positions start, start + step, ... on an axis of `extent` elements.

    The start is clamped so that the first `length` of them lie on the axis, or without that operand all of them. The
    others go on round the axis, so no two are the same.
    """

    count: int
    step: int
    extent: int

    def infer(self, *operands: ArrayType) -> ArrayType:
        assert len(operands) in (1, 2) and all(each == ((), INT64) for each in operands)
        return ArrayType((self.count,), INT64)

    def evaluate(self, start: np.ndarray, length: np.ndarray | None = None) -> np.ndarray:
        reach = self.step * ((self.count if length is None else int(np.clip(length, 1, self.count))) - 1)
        first = np.clip(start, max(-reach, 0), self.extent - 1 - max(reach, 0))
        return (first + self.step * np.arange(self.count)) % self.extent

    def expanded(self, start: Value, length: Value | None = None) -> Value:
        """Return the result in simpler ops, for each element of the operands."""
        last = self.count - 1 if length is None else apply("minimum", apply("maximum", length, 1), self.count) - 1
        reach = last * abs(self.step)
        low, high = (0, self.extent - 1 - reach) if self.step > 0 else (reach, self.extent - 1)
        first = apply("minimum", apply("maximum", start, low), high)
        line = _repeated(first, self.count) + _steps(self.count, start) * self.step
        if length is None:
            return line
        if self.step > 0:
            return where(line < self.extent, line, line - self.extent)
        return where(line < 0, line + self.extent, line)

    def batch(self, *operands: Value) -> Value:
        return self.expanded(*operands)


def along(line: Value, axis: int, shape: Shape) -> Value:
    """Return a vector laid along one axis of a shape, and repeated along the others."""
    return broadcast(reshape(line, (*line.shape, *[1] * (len(shape) - 1 - axis))), shape)


def within(lengths: Mapping[int, Value], shape: Shape) -> Value:
    """Return the mask of the elements that lie within these lengths, which are given for some axes of a shape."""
    masks = [along(Prefix(shape[axis])(lengths[axis]), axis, shape) for axis in sorted(lengths)]
    return reduce(Map("bitwise_and"), masks)
