"""Masks for the ragged end of a loop whose length only the running kernel knows, and the accesses under them.

LLVM's masked intrinsics serve only these and the lanes of a routine. They are slow on some processors, and LLVM 22
both miscompiles and aborts on masks that are partly constant.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from tracejit.codegen.lines import define, typed
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, Vector, call, constant, lane_numbers, llvm_type, type_suffix


@dataclass(frozen=True)
class LiveLanes:
    """The first `count` lanes of a vector, which are at least one. `parts` is their mask, a register at a time."""

    count: Vector
    parts: tuple[Vector, ...]
    filler: int  # what a load of floats leaves in the others

    @staticmethod
    def first(count: Vector, lanes: int, register: int, filler: int) -> LiveLanes:
        """Compute the mask here. It is frozen, or LLVM would compute it again in each loop that uses it."""
        parts = [first_lanes(count - start, min(register, lanes)) for start in range(0, lanes, register)]
        frozen = [part.like(define(part.builder, part.value.type, f"freeze {typed(part.value)}")) for part in parts]
        return LiveLanes(count, tuple(frozen), filler)

    @property
    def mask(self) -> Vector:
        parts = self.parts
        while len(parts) > 1:
            parts = tuple(low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2]))
        return parts[0]


def first_lanes(count: Vector, lanes: int) -> Vector:
    """Return the mask of the first `count` lanes."""
    return lane_numbers(count.builder, np.int32, lanes) < count.convert(np.int32)


def last_lanes(count: Vector, lanes: int) -> Vector:
    return ~first_lanes(lanes - count, lanes)


def load_masked(start: Pointer, mask: Vector, otherwise: Vector) -> Vector:
    """Load the lanes of a mask, and touch no other's memory."""
    spare = otherwise.convert(start.stored).splat(mask.lanes)
    name = f"llvm.masked.load.{type_suffix(spare.value.type)}.p0"
    loaded = call(start.builder, name, spare.value.type, [start.value, INT32(1), mask.value, spare.value])
    return spare.like(loaded).convert(start.dtype)


def store_masked(start: Pointer, vector: Vector, mask: Vector) -> None:
    value = vector.convert(start.stored).value
    name = f"llvm.masked.store.{type_suffix(value.type)}.p0"
    call(start.builder, name, ir.VoidType(), [value, start.value, INT32(1), mask.value])


def gather(base: Pointer, offsets: Vector, mask: Vector) -> Vector:
    """Load base[offsets] in the lanes of a mask. The others are zero."""
    spare, places = constant(base.builder, 0, base.stored, mask.lanes), _addresses(base, offsets)
    name = f"llvm.masked.gather.{type_suffix(spare.value.type)}.v{mask.lanes}p0"
    loaded = call(base.builder, name, spare.value.type, [places, INT32(1), mask.value, spare.value])
    return spare.like(loaded).convert(base.dtype)


def scatter(base: Pointer, offsets: Vector, vector: Vector, mask: Vector) -> None:
    value = vector.convert(base.stored).value
    name = f"llvm.masked.scatter.{type_suffix(value.type)}.v{mask.lanes}p0"
    call(base.builder, name, ir.VoidType(), [value, _addresses(base, offsets), INT32(1), mask.value])


def _addresses(base: Pointer, offsets: Vector) -> ir.Value:
    text = f"getelementptr {llvm_type(base.stored)}, {typed(base.value)}, {typed(offsets.value)}"
    return define(base.builder, ir.VectorType(base.value.type, offsets.lanes), text)
