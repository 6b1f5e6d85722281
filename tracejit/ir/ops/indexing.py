"""Reads and writes at computed positions.

The index operands are int64 arrays of one shape, one for each leading axis. Indices are clamped into
range, which makes these ops safe on any data; the front end is what raises IndexError.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tracejit.errors import TraceError
from tracejit.ir.graph import INT64, ArrayType, Node, Value
from tracejit.ir.ops.constants import Iota, full, or_zeros
from tracejit.ir.ops.movement import Linear, broadcast, reshape
from tracejit.ir.ops.scalar import apply, cast, where, widen


def _clamped(indices: Sequence[np.ndarray], shape: Sequence[int]) -> tuple[np.ndarray, ...]:
    return tuple(np.clip(index, 0, extent - 1) for index, extent in zip(indices, shape))


def _example_numbers(index: Value) -> Value:
    """Return an index for the axis of examples, to go before a batched `index`."""
    return broadcast(Iota(index.type.with_shape(index.shape[:1] + (1,) * (len(index.shape) - 1)))(), index.shape)


@dataclass(frozen=True)
class Gather(Linear):
    """The op that reads an array at computed indices along its leading axes."""

    def infer(self, x: ArrayType, *indices: ArrayType) -> ArrayType:
        assert all(index == (indices[0].shape, INT64) for index in indices) and len(indices) <= len(x.shape)
        return x.with_shape(indices[0].shape + x.shape[len(indices) :])

    def evaluate(self, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        return x[_clamped(indices, x.shape)]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        x, *indices = node.inputs
        part = widen(cotangent) if indices[0].type.size > 1 else cotangent  # repeated indices make it a sum
        return cast(Scatter(accumulate=True)(full(0, part.type.with_shape(x.shape)), part, *indices), x.dtype)

    def batch(self, x: Value, *indices: Value) -> Value:
        return self(x, _example_numbers(indices[0]), *indices)

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value | None:
        if is_batched[0]:
            return None
        shape = operands[is_batched.index(True)].shape
        return self(operands[0], *[broadcast(index, shape) for index in operands[1:]])


@dataclass(frozen=True)
class Scatter(Linear):
    """Store or add `part` into `base`, index by index in row-major order, so the last store wins."""

    accumulate: bool
    distinct: bool = False  # no two indices are the same
    combine: str = "add"  # how it accumulates; only a sum is linear

    def infer(self, base: ArrayType, part: ArrayType, *indices: ArrayType) -> ArrayType:
        assert Gather().infer(base, *indices) == part
        return base

    def evaluate(self, base: np.ndarray, part: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        return self.overwrite(base.copy(), part, *indices)

    def overwrite(self, base: np.ndarray, part: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        where = tuple(np.ravel(index) for index in _clamped(indices, base.shape))
        part = part.reshape(where[0].shape + base.shape[len(indices) :])
        if self.accumulate:
            getattr(np, self.combine).at(base, where, part)
        else:
            base[where] = part.copy()  # NumPy would walk a reversed view backwards
        return base

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        """Return the result's tangent. Tied extremes share the derivative."""
        if self.combine == "add":
            return super().jvp(node, tangents)
        if self.combine == "multiply":
            raise TraceError("`multiply.at` has no derivative. Add logarithms with `np.add.at`.", node.source)
        (base, part, *indices), (result,), add = node.inputs, node.outputs, Scatter(accumulate=True)
        wins = [apply("equal", base, result), apply("equal", part, Gather()(result, *indices))]
        shares = [where(won, widen(or_zeros(t, x)), 0) for won, t, x in zip(wins, tangents, node.inputs)]
        ties = add(*[cast(won, shares[0].dtype) for won in wins], *indices)
        return [cast(add(*shares, *indices) / apply("maximum", ties, 1), base.dtype)]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        base, part, *indices = node.inputs
        if position == 0:
            return cotangent if self.accumulate else self(cotangent, full(0, part.type), *indices)
        gathered = Gather()(cotangent, *indices)
        if self.accumulate or self.distinct or indices[0].type.size == 1:
            return gathered
        # Of the stores to one place, only the last reaches the result.
        iteration = Iota(indices[0].type)()
        survives = apply("equal", _last_iterations(iteration, indices, base.shape[: len(indices)]), iteration)
        survives = reshape(survives, iteration.shape + (1,) * (len(base.shape) - len(indices)))
        return where(broadcast(survives, part.shape), gathered, 0)

    def batch(self, base: Value, part: Value, *indices: Value) -> Value:
        distinct = self.distinct or math.prod(indices[0].shape[1:]) == 1
        return replace(self, distinct=distinct)(base, part, _example_numbers(indices[0]), *indices)


def _last_iterations(iteration: Value, indices: Sequence[Value], extents: tuple[int, ...]) -> Value:
    """Return, for each store, the last store to the same element.

    A few are compared in pairs, rather than fill a whole table.
    """
    from tracejit.ir.ops.reduction import Reduce  # whose derivatives gather

    count = iteration.type.size
    if count * count >= math.prod(extents):
        table = Scatter(accumulate=False)(full(0, iteration.type.with_shape(extents)), iteration, *indices)
        return Gather()(table, *indices)

    def spread(value: Value, shape: tuple[int, int]) -> Value:
        return broadcast(reshape(value, shape), (count, count))

    places = [apply("minimum", apply("maximum", index, 0), extent - 1) for index, extent in zip(indices, extents)]
    matches = [apply("equal", spread(place, (count, 1)), spread(place, (1, count))) for place in places]
    iterations = where(reduce(operator.and_, matches), spread(iteration, (1, count)), 0)
    return reshape(Reduce("maximum", (1,))(iterations), iteration.shape)
