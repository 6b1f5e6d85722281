"""What `np.roll` becomes once differentiation is over, so that a periodic stencil is one pass over memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tracejit.ir.graph import ArrayType, Node, Shape, Value
from tracejit.ir.index import Coordinates
from tracejit.ir.ops.movement import Movement, Section


@dataclass(frozen=True)
class Rotate(Movement):
    """The op that rolls an array along `axis`, so that the element at `first` comes first."""

    axis: int
    first: int

    def infer(self, x: ArrayType) -> ArrayType:
        assert 0 < self.first < x.shape[self.axis]
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.roll(x, -self.first, self.axis)

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        turned = (index[self.axis] + self.first) % operand_shape[self.axis]
        return (*index[: self.axis], turned, *index[self.axis + 1 :])

    def pieces(self, shape: Shape) -> list[tuple[Section, Section]]:
        """Return where each of the two runs lies in the operand, and in the result."""
        rest = shape[self.axis] - self.first
        spans = ((self.first, 0, rest), (0, rest, self.first))
        return [(Section.along(shape, self.axis, a, n), Section.along(shape, self.axis, b, n)) for a, b, n in spans]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return Rotate(self.axis, cotangent.shape[self.axis] - self.first)(cotangent)

    def batch(self, x: Value) -> Value:
        return Rotate(self.axis + 1, self.first)(x)
