"""The ops that only derivatives hold. They inform the next derivative, and simplification drops them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

import numpy as np

from tracejit.ir.graph import ArrayType, Node, Op, Value
from tracejit.ir.ops.constants import full, or_zeros
from tracejit.ir.ops.movement import Linear
from tracejit.ir.ops.scalar import Map, apply, scale, where


class Reach(IntEnum):
    """How far a derivative follows the elements that a selection left out. Following them into a product has a cost."""

    NOWHERE = 0
    ELEMENTS = 1  # through everything but products and library steps
    NEAREST_PRODUCT = 2
    PRODUCTS = 3
    CONVOLUTIONS = 4


@dataclass(frozen=True)
class Select(Linear):
    """The op that is `where` on tangents or cotangents."""

    reach: Reach

    def infer(self, *operands: ArrayType) -> ArrayType:
        return Map("where").infer(*operands)

    def evaluate(self, condition: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        return np.where(condition, chosen, otherwise)

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        choices = cotangent, full(0, cotangent.type)
        return self(node.inputs[0], *(choices if position == 1 else choices[::-1]))

    def batch(self, *operands: Value) -> Value:
        return self(*operands)


@dataclass(frozen=True)
class Kink(Op):
    """A marker op, (change, x, at) -> change.

    It is the tangent or cotangent of `x`, whose length has a kink where `at` is true.

    The slope there is 0 by convention, which loses the curvature of a smooth function of that length, such as its
    cosine. So the next derivative is NaN, unless it is taken in a direction that leaves `x` alone.
    """

    is_transposed: bool = False

    def infer(self, change: ArrayType, x: ArrayType, at: ArrayType) -> ArrayType:
        assert change == x and at.shape == x.shape
        return change

    def evaluate(self, change: np.ndarray, x: np.ndarray, at: np.ndarray) -> np.ndarray:
        return change

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        (change, x, at), (own, moved, _) = node.inputs, tangents
        parts = [self(or_zeros(own, change), x, at)]
        if moved is not None and not self.is_transposed:
            parts.append(moved * where(at & apply("not_equal", change, 0), math.nan, full(0, x.type)))
        elif moved is not None and own is not None:  # a constant cotangent has no curvature to lose
            parts.append(scale(moved, where(at, math.nan, full(0, x.type))))
        return [reduce(Map("add"), parts)]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Kink(not self.is_transposed)(cotangent, *node.inputs[1:])

    def batch(self, *operands: Value) -> Value:
        return self(*operands)


@dataclass(frozen=True)
class Reserve(Op):
    """A marker op, (count) -> count, which asks that the symbol named `capacity` be at least the count.

    It stands in a region, where no size can be defined. The greatest count is found once the region has been closed.
    """

    capacity: str

    foldable = False

    def infer(self, count: ArrayType) -> ArrayType:
        return count

    def evaluate(self, count: np.ndarray) -> np.ndarray:
        return count

    def batch(self, count: Value) -> Value:
        return self(count)


@dataclass(frozen=True)
class Independent(Linear):
    """A copy to differentiate with respect to, apart from every other use of the same value.

    It is never `known`: reading its number while tracing would silently drop a derivative.
    """

    foldable = False

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return cotangent

    def batch(self, x: Value) -> Value:
        return self(x)
