"""Ops without operands."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tracejit.ir.graph import ArrayType, Op, Value, current_builder
from tracejit.ir.sizes import Size

_COMPARED_BYTES = 1 << 16


@dataclass(frozen=True)
class Full(Op):
    """An array with one number everywhere. It is held as bits, because 0.0 == -0.0 and NaN != NaN."""

    bits: bytes
    type: ArrayType

    @property
    def number(self) -> Any:
        return np.frombuffer(self.bits, self.type.dtype)[0]

    def infer(self) -> ArrayType:
        return self.type

    def evaluate(self) -> np.ndarray:
        return np.broadcast_to(self.number, self.type.shape)

    def __repr__(self) -> str:
        return f"Full({self.number})"


class Const(Op):
    """An array that nobody may modify. Small ones compare by content, large ones by identity."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        small = array.nbytes <= _COMPARED_BYTES
        self._key = (array.shape, array.dtype, array.tobytes() if small else id(array))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def infer(self) -> ArrayType:
        return ArrayType(self.array.shape, self.array.dtype)

    def evaluate(self) -> np.ndarray:
        return self.array

    def __repr__(self) -> str:
        return "Const()"


@dataclass(frozen=True)
class Iota(Op):
    """An array of 0, 1, 2, ... in row-major order."""

    type: ArrayType

    def infer(self) -> ArrayType:
        return self.type

    def evaluate(self) -> np.ndarray:
        return np.arange(self.type.size).astype(self.type.dtype).reshape(self.type.shape)


@dataclass(frozen=True)
class SizeValue(Op):
    """A symbolic size as a scalar of the graph."""

    size: int
    dtype: np.dtype

    def infer(self) -> ArrayType:
        return ArrayType((), self.dtype)

    def evaluate(self) -> np.ndarray:
        return np.array(self.size).astype(self.dtype)


def _uniform(number: Any, type: ArrayType) -> Full:
    return Full(np.array(number, type.dtype).tobytes(), type)


_remembered = lru_cache(maxsize=4096, typed=True)(_uniform)


def full(number: Any, type: ArrayType) -> Value:
    """Return an array with one number everywhere, which may be a symbolic size."""
    if isinstance(number, Size):
        from tracejit.ir.ops.movement import broadcast  # whose rules need constants

        return broadcast(SizeValue(number, type.dtype)(), type.shape)
    # As keys, the two zeros of a float would be one.
    is_key = number.__class__ is int or (isinstance(number, float) and number != 0)
    return current_builder().add((_remembered if is_key else _uniform)(number, type), ())[0]


def constant(array: np.ndarray) -> Value:
    type = ArrayType(array.shape, array.dtype)
    if array.size == 0:
        return full(0, type)
    if array.nbytes <= _COMPARED_BYTES and (data := array.tobytes()) == data[: array.itemsize] * array.size:
        return Full(data[: array.itemsize], type)()
    return Const(array)()


def or_zeros(tangent: Value | None, like: Value) -> Value:
    return full(0, like.type) if tangent is None else tangent
