"""Steps that a compiled program leaves to NumPy or SciPy, between its kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracejit.errors import Source, TraceError
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import ArrayType, Node, Op, Value, current_builder
from tracejit.ir.ops.complex import as_pairs, from_pairs

Tangents = Sequence[Value | None]

# Each is asked finder(function, is_batched, size) for a function that does many examples of a step in one call, and
# declines with None. That function is given the batched operands with a first axis of examples, and the rest as they
# are. It may itself return None, and the examples are then done one by one.
AT_ONCE: list[Callable[[Any, tuple[bool, ...], int], Callable[..., Any] | None]] = []


@dataclass(frozen=True)
class Library(Op):
    """`function(*operands)`, which returns an array, or a list or tuple of them, of exactly these `types`.

    The function is given read-only arrays with any strides, and must not keep them. It should not raise either, since
    arguments may have been written by then: a failure is better returned as a result. Steps merge if their functions
    are equal. `tangent` and `transposed` are the rules `jvp` and `adjoint`, where there are any.
    A function marked `takes_out` can store its first result itself, in a C-contiguous array given as `out`.
    A linear step does each position of its first `stacked` axes apart.
    """

    name: str
    function: Callable[..., Any] = field(repr=False)
    types: tuple[ArrayType, ...] = field(repr=False)
    tangent: Callable[[Node, Tangents], Tangents] | None = field(default=None, repr=False)
    transposed: Callable[[Node, Value, int], Value] | None = field(default=None, repr=False)
    stacked: int = field(default=0, repr=False)

    is_library = True

    @property
    def is_gated(self) -> bool:
        """Its last operand only says whether the others make sense, and so whether it may be called."""
        return getattr(getattr(self.function, "step", None), "gated", False)

    def results(self, *operands: Value) -> tuple[Value, ...]:
        return current_builder().add(self, operands)

    def infer(self, *operands: ArrayType) -> tuple[ArrayType, ...]:
        return self.types

    def evaluate(self, *operands: np.ndarray) -> list[Any]:
        results = self.function(*operands)
        return results if type(results) is list else [*results] if isinstance(results, tuple) else [results]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        if self.tangent is not None:
            return self.tangent(node, tangents)
        given = [tangent for tangent in tangents if tangent is not None]
        return [
            UnknownTangent(self.name, type, node.source)(*given) if is_inexact(type.dtype) else None
            for type in self.types
        ]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        if self.transposed is None:
            return super().adjoint(node, cotangent, position)
        return self.transposed(node, cotangent, position)


@dataclass(frozen=True)
class OnPairs:
    """Evaluates `op`, taking and giving its complex arrays as pairs of real numbers."""

    op: Op
    paired: tuple[bool, ...]  # of the operands, then the results

    def __call__(self, *operands: np.ndarray) -> list[np.ndarray]:
        results = self.op.evaluate(*[from_pairs(x) if paired else x for x, paired in zip(operands, self.paired)])
        arrays = map(np.asarray, results if isinstance(results, list) else [results])
        return [as_pairs(array) if paired else array for array, paired in zip(arrays, self.paired[len(operands) :])]


@dataclass(frozen=True)
class UnknownTangent(Op):
    """It raises only once it is needed, so a step that feeds only comparisons needs no derivative."""

    name: str
    type: ArrayType
    source: Source = field(repr=False)
    explanation: str = field(default="", repr=False)

    is_library = True

    def error(self) -> TraceError:
        return TraceError(
            self.explanation
            or f"`{self.name}` has no derivative. Write it with operations that have one, "
            "or compute it outside the function that is differentiated.",
            self.source,
        )

    def infer(self, *tangents: ArrayType) -> ArrayType:
        return self.type

    def evaluate(self, *tangents: np.ndarray) -> np.ndarray:
        raise self.error()

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        raise self.error()

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        raise self.error()

    def batch(self, *tangents: Value) -> Value:
        return replace(self, type=self.type.with_shape((tangents[0].shape[0], *self.type.shape)))(*tangents)
