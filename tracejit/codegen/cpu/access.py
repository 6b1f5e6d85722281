"""Vector loads and stores. None touches an address that no active lane owns or lies between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.vectors import (
    BOOL,
    INT32,
    Slot,
    Vector,
    call,
    constant,
    lane_numbers,
    llvm_type,
    select,
    type_suffix,
)

_WIDEST_SHUFFLED_STRIDE = 3


@dataclass(frozen=True)
class Pointer:
    builder: ir.IRBuilder
    value: ir.Value  # to bytes
    dtype: np.dtype

    @property
    def stored(self) -> np.dtype:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __add__(self, elements: Vector | int) -> Pointer:
        step = elements if isinstance(elements, Vector) else constant(self.builder, elements, np.int64)
        moved = self.builder.gep(self._typed(1), [step.value])
        return Pointer(self.builder, self.builder.bitcast(moved, self.value.type), self.dtype)

    def _typed(self, lanes: int) -> ir.Value:
        return self.builder.bitcast(self.value, llvm_type(self.stored, lanes).as_pointer())

    def load(self, lanes: int = 1) -> Vector:
        value = self.builder.load(self._typed(lanes), align=1)
        return Vector(self.builder, value, self.stored, lanes).convert(self.dtype)

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.convert(self.stored).value, self._typed(vector.lanes), align=1)

    def lane_addresses(self, offsets: Vector) -> ir.Value:
        base = Vector(self.builder, self.builder.ptrtoint(self.value, ir.IntType(64)), np.dtype(np.int64))
        addresses = offsets.convert(np.int64) * self.dtype.itemsize + base
        return self.builder.inttoptr(addresses.value, ir.VectorType(self.value.type, offsets.lanes))


@dataclass(frozen=True)
class Place:
    """Lane i is at pointer + i * stride, or at pointer + offsets[i] when there is no one stride.

    Only the first `active` of the `lanes` count, and of those only the ones that `mask` lets through.
    """

    pointer: Pointer
    stride: int | Vector
    lanes: int
    active: int
    mask: Vector | None = None

    def load(self) -> Vector:
        if self.mask is None or self.mask.lanes == 1:
            return self._guarded(self.mask, self._load_all)
        if isinstance(self.stride, int) and self.stride == 0:
            return select(self.mask, self._guarded(self._enabled(self.mask).any(), self.pointer.load), 0)
        return self._load_masked(self.mask)

    def store(self, vector: Vector) -> None:
        vector = vector.splat(self.lanes)
        if self.mask is None:
            self._store_all(vector)
        elif self.mask.lanes == 1:
            with vector.builder.if_then(self.mask.value):
                self._store_all(vector)
        else:
            self._store_masked(vector, self.mask)

    def _guarded(self, condition: Vector | None, load: Callable[[], Vector]) -> Vector:
        if condition is None:
            return load()
        lanes = 1 if isinstance(self.stride, int) and self.stride == 0 else self.lanes
        result = Slot(constant(condition.builder, 0, self.pointer.dtype, lanes))
        with condition.builder.if_then(condition.value):
            result.set(load())
        return result.get()

    def _load_all(self) -> Vector:
        stride, builder = self.stride, self.pointer.builder
        if isinstance(stride, Vector):
            return self._load_masked(None)
        if stride == 0 or self.lanes == 1:
            return self.pointer.load()
        # Spare lanes repeat the last one: harmless data, which cannot send arithmetic down a slow path.
        owners = [min(lane, self.active - 1) for lane in range(self.lanes)]
        if abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            first = min(0, stride * (self.active - 1))
            span = (self.pointer + first).load(abs(stride) * (self.active - 1) + 1)
            return span.shuffle([owner * stride - first for owner in owners])
        gathered = constant(builder, 0, self.pointer.dtype, self.lanes)
        for lane in range(self.active):
            element = (self.pointer + lane * stride).load()
            gathered = gathered.like(builder.insert_element(gathered.value, element.value, INT32(lane)))
        return gathered.shuffle(owners)

    def _store_all(self, vector: Vector) -> None:
        if isinstance(self.stride, Vector):
            self._store_masked(vector, None)
        elif self.stride == 1:
            self.pointer.store(vector.shuffle(range(self.active)))
        elif self.stride == -1:
            (self.pointer + (1 - self.active)).store(vector.shuffle(range(self.active)[::-1]))
        else:
            for lane in range(self.active):
                (self.pointer + lane * self.stride).store(vector.shuffle([lane]))

    def _enabled(self, mask: Vector | None) -> Vector:
        builder = self.pointer.builder
        active = [lane < self.active for lane in range(self.lanes)]
        enabled = Vector(builder, ir.Constant(llvm_type(BOOL, self.lanes), active), BOOL, self.lanes)
        return enabled if mask is None else enabled & mask

    def _masked_form(self, contiguous: str, scattered: str) -> tuple[str, ir.Value]:
        kind = type_suffix(llvm_type(self.pointer.stored, self.lanes))
        if isinstance(self.stride, int) and self.stride == 1:
            return f"llvm.masked.{contiguous}.{kind}.p0", self.pointer.value
        offsets = self.stride
        if isinstance(offsets, int):
            offsets = lane_numbers(self.pointer.builder, np.int64, self.lanes) * offsets
        return f"llvm.masked.{scattered}.{kind}.v{self.lanes}p0", self.pointer.lane_addresses(offsets)

    def _load_masked(self, mask: Vector | None) -> Vector:
        name, where = self._masked_form("load", "gather")
        zero = constant(self.pointer.builder, 0, self.pointer.stored, self.lanes)
        loaded = call(
            zero.builder, name, zero.value.type, [where, INT32(1), self._enabled(mask).value, zero.value]
        )
        return zero.like(loaded).convert(self.pointer.dtype)

    def _store_masked(self, vector: Vector, mask: Vector | None) -> None:
        name, where = self._masked_form("store", "scatter")
        stored = vector.convert(self.pointer.stored).value
        call(vector.builder, name, ir.VoidType(), [stored, where, INT32(1), self._enabled(mask).value])


def stack_array(builder: ir.IRBuilder, dtype: np.dtype, count: int) -> Pointer:
    block = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    memory = builder.alloca(ir.IntType(8), count * dtype.itemsize)
    memory.align = 64
    builder.position_at_end(block)
    return Pointer(builder, memory, dtype)


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose a square block in registers: each round swaps one bit of the row and lane numbers."""
    count, rows = len(rows), list(rows)
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        low = [count + lane - bit if lane & bit else lane for lane in range(count)]
        high = [count + lane if lane & bit else lane + bit for lane in range(count)]
        for row in (row for row in range(count) if not row & bit):
            first, second = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = first.shuffle(low, second), first.shuffle(high, second)
    return rows
