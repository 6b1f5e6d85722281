"""Sorting and searching, in NumPy's order: NaN comes last, and the two zeros are equal.

A trace holds these as library steps. They become ops only for a GPU, once derivatives have been taken.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tracejit.ir.dtypes import working_dtype
from tracejit.ir.graph import INT64, ArrayType, Op, Value
from tracejit.ir.ops.movement import Section, reshape


def _comparable(x: np.ndarray) -> np.ndarray:
    """Return an array that NumPy orders rightly, as it does not bfloat16's NaN."""
    return x.astype(working_dtype(x.dtype), copy=False)


@dataclass(frozen=True)
class Sort(Op):
    """The op that sorts stably along `axis`, and gives `count` elements from rank `start` on, or their positions."""

    axis: int
    start: int
    count: int
    gives_positions: bool

    def infer(self, x: ArrayType) -> ArrayType:
        assert 0 <= self.start <= self.start + self.count <= x.shape[self.axis]
        shape = (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])
        return ArrayType(shape, INT64 if self.gives_positions else x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        kept = Section.along(x.shape, self.axis, self.start, self.count)
        positions = np.argsort(_comparable(x), self.axis, kind="stable")[kept.slices]
        return positions if self.gives_positions else np.take_along_axis(x, positions, self.axis)

    def batch(self, x: Value) -> Value:
        return replace(self, axis=self.axis + 1)(x)


@dataclass(frozen=True)
class SearchSorted(Op):
    """The op that finds where each value would go in a sorted row: (..., length), (..., count) -> (..., count)."""

    side: Literal["left", "right"]

    def infer(self, rows: ArrayType, values: ArrayType) -> ArrayType:
        assert rows.dtype == values.dtype and rows.shape[:-1] == values.shape[:-1] and rows.shape[-1]
        return ArrayType(values.shape, INT64)

    def evaluate(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        found = np.empty(values.shape, INT64)
        for row in np.ndindex(rows.shape[:-1]):
            found[row] = np.searchsorted(_comparable(rows[row]), _comparable(values[row]), self.side)
        return found

    def batch(self, rows: Value, values: Value) -> Value:
        return self(rows, values)

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value | None:
        rows, values = operands
        if is_batched[0] or len(rows.shape) > 1:
            return None
        return reshape(self(rows, reshape(values, (math.prod(values.shape),))), values.shape)
