"""Ops that hold regions, and the marker that differentiation starts from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracejit.ir.graph import ArrayType, Graph, Node, Op, Value, inline
from tracejit.ir.interpret import interpret
from tracejit.ir.ops.constants import or_zeros
from tracejit.ir.ops.movement import Linear


@dataclass(frozen=True)
class Call(Op):
    """A function with its own derivative. It is inlined once differentiation is over.

    `tangent` maps (*operands, *results, *operand tangents) to the results' tangents.
    """

    name: str
    body: Graph = field(repr=False)
    tangent: Graph = field(repr=False)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.body, self.tangent

    def infer(self, *operands: ArrayType) -> list[ArrayType]:
        assert operands == tuple(value.type for value in self.body.inputs)
        return [value.type for value in self.body.outputs]

    def evaluate(self, *operands: np.ndarray) -> list[np.ndarray]:
        return interpret(self.body, operands)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        filled = [or_zeros(tangent, x) for tangent, x in zip(tangents, node.inputs)]
        return inline(self.tangent, [*node.inputs, *node.outputs, *filled], keep_sources=False)


@dataclass(frozen=True)
class Length(Call):
    """A norm or deviation, and its square. The square has no kink at zero, so powers are differentiated through it."""


@dataclass(frozen=True)
class CustomRule(Call):
    """Returns its first operands as they are, with tangents that also follow those of the next `arguments`.

    With `per_example`, the rule runs for each example of a `vmap` even if they share its operands.
    """

    arguments: int
    per_example: bool = False

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> Sequence[Value | None]:
        count = len(node.outputs)
        return super().jvp(node, tangents) if any(tangents[count : count + self.arguments]) else tangents[:count]


@dataclass(frozen=True)
class LinearCall(Call):
    """It is linear in all but its first `coefficients` operands.

    `transposed` maps (*coefficients, *cotangents of the results) to the cotangents of the other operands. It is the
    user's rule, and unless it `is_additive`, one call on a sum of cotangents cannot stand for a call on each.
    It does each position of the first `stacked` axes apart.
    """

    transposed: Graph = field(repr=False)
    coefficients: int
    is_additive: bool = False
    stacked: int = 0

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.body, self.tangent, self.transposed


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
