"""The ops by which a backward pass computes values again, instead of keeping them from the forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracejit.ir.graph import ArrayType, Node, Op, Shape, Value
from tracejit.ir.index import Coordinates
from tracejit.ir.ops.compound import Batched, Batcher, Compound
from tracejit.ir.ops.movement import StridedMovement


@dataclass(frozen=True)
class Checkpoint(Compound):
    """A marker op, (result, *kept) -> result, on a result of a function that the user has checkpointed.

    A backward pass computes again whatever lies between the `kept` values and the result. The results of one call have
    the same `scope`. Simplification drops the marker.
    """

    scope: int

    def infer(self, result: ArrayType, *kept: ArrayType) -> ArrayType:
        return result

    def evaluate(self, result: np.ndarray, *kept: np.ndarray) -> np.ndarray:
        return result

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        return tangents[:1]

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        return self.results(*operands), is_batched[:1]


@dataclass(frozen=True)
class Recall(StridedMovement):
    """The op that shows a kept value to a later part of the program, as if it were another value.

    It is a view, and so costs nothing. What is computed from it is not merged with the same computation on the operand,
    or on a `Recall` of another `scope`, and does not join their kernels.
    """

    scope: int

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x

    def source_index(self, index: Coordinates, operand_shape: Shape) -> Coordinates:
        return index

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        return cotangent

    def batch(self, x: Value) -> Value:
        return self(x)


def is_repeatable(op: Op) -> bool:
    """Return whether an op may be run a second time.

    A library step may draw or communicate, and a while loop's derivative fills its tape in the forward pass.
    """
    if op.is_library or op.has_effects or getattr(op, "is_while", False):
        return False
    return all(is_repeatable(node.op) for region in op.regions for node in region.nodes)
