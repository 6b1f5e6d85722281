"""A place in the code of one GPU thread. Its lanes are neighbouring elements, moved by one wide access."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self, cast

import numpy as np

from tracejit.codegen import scalars
from tracejit.codegen.cuda.instructions import DeviceConversions
from tracejit.codegen.cuda.sizes import TileCounter, by_reciprocal, is_multiple
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scope, Scratch
from tracejit.codegen.vectors import StackSlot, Vector, constant, joined, libm, select
from tracejit.ir.dtypes import is_half
from tracejit.ir.expressions import TRUE, Buffer, Read, is_masked
from tracejit.ir.index import ZERO, Index, Variable
from tracejit.ir.loops import Statement
from tracejit.ir.plan import ACCESS_BYTES
from tracejit.ir.sizes import Size


def widest_lanes(dtype: np.dtype) -> int:
    return min(8 if is_half(dtype) else 4, ACCESS_BYTES // dtype.itemsize)


def lane_choices(dtype: np.dtype) -> list[int]:
    """Return the widths of access worth trying, widest first. Fewer rows are a multiple of 8 long than of 4 or 2."""
    return [8, 4, 2] if is_half(dtype) else [widest_lanes(dtype)]


def is_wide(read: Read, axis: Variable, lanes: int, aligned: frozenset[Buffer], phase: Index = ZERO) -> bool:
    """Return whether `lanes` elements along `axis` can move as one, from where it plus `phase` is their multiple."""
    offset, (low, high) = read.offset - phase, read.buffer.span or (0, lanes)
    others = [factor for atom, factor in offset.terms.items() if atom is not axis]
    return (
        read.buffer in aligned
        and offset.is_contiguous(axis)
        and axis not in read.mask.variables
        and all(is_multiple(number, lanes) for number in (offset.constant, low, *others))
        and high - low + 1 >= lanes
    )


@dataclass(frozen=True)
class CudaAddress:
    """An address on the GPU, which takes one wide access or one for each lane.

    A masked one is redirected to `safe`, so loads need no branch. None is safe in memory that other blocks may write.
    """

    base: Pointer
    pieces: list[tuple[Vector, Vector | None]]  # the offset and the mask of each access
    width: int
    lanes: int
    safe: int | None

    def address(self, offset: Vector, mask: Vector | None) -> Pointer:
        return self.base + (offset if mask is None else select(mask, offset, 0 if self.safe is None else self.safe))

    def load(self) -> Vector:
        parts = []
        for offset, mask in self.pieces:
            if mask is not None and self.safe is None:
                slot = StackSlot(constant(mask.builder, 0, self.base.dtype, self.width))
                with mask.builder.if_then(mask.value):
                    slot.set((self.base + offset).load(self.width, aligned=True))
                parts.append(slot.get())
            else:
                part = self.address(offset, mask).load(self.width, aligned=True)
                parts.append(part if mask is None else select(mask, part, 0))
        return parts[0] if len(parts) == 1 else joined(parts + parts[-1:] * (self.lanes - len(parts)))

    def store(self, vector: Vector, chosen: Vector | None = None) -> None:
        """Store a vector.

        With `chosen`, the memory of the other lanes is not touched.
        """
        vector = vector.splat(self.lanes)
        if chosen is not None and chosen.lanes > 1 and self.width > 1:
            ((start, mask),) = self.pieces
            replace(self, pieces=[(start + lane, mask) for lane in range(self.width)], width=1).store(vector, chosen)
            return
        for lane, (offset, mask) in enumerate(self.pieces):
            part = vector if self.width > 1 else vector.shuffle([lane])
            mask = both(mask, chosen.shuffle([lane]) if chosen is not None and chosen.lanes > 1 else chosen)
            if mask is None:
                (self.base + offset).store(part, aligned=True)
            else:
                with vector.builder.if_then(mask.value):
                    (self.base + offset).store(part, aligned=True)


@dataclass(frozen=True, kw_only=True)
class CudaScope(Scope):
    elementary: ClassVar[scalars.FunctionTable] = {
        name: partial(libm, "pow" if name == "power" else name) for name in scalars.ELEMENTARY
    }

    block: Vector
    thread: Vector
    shared: Scratch
    scratch: Scratch  # in global memory, for the whole grid
    aligned: frozenset[Buffer]  # the parameters that start at a multiple of ACCESS_BYTES
    capability: tuple[int, int]
    phase: Index = ZERO  # the first lane's counter plus this is a multiple of `lanes`
    written: frozenset[Buffer] = frozenset()  # where a read that is not needed could race with another block's store
    live: Vector | None = None  # whether this thread may touch those at all

    @property
    def conversions(self) -> DeviceConversions:
        return DeviceConversions(self.capability)

    def enter(self, variables: Sequence[Variable], number: Vector, units: Mapping[Variable, int] | None = None) -> Self:
        exact: dict[Variable, Variable] = {v: Variable(v.count) for v in variables if isinstance(v, TileCounter)}
        scope = super().enter([exact.get(variable, variable) for variable in variables], number, units)
        return replace(scope, counters=scope.counters | {tile: scope.counters[own] for tile, own in exact.items()})

    def quotient(self, numerator: Vector, divisor: int) -> Vector:
        if type(divisor) is not Size or self.index_dtype.itemsize == 8:
            return super().quotient(numerator, divisor)
        return by_reciprocal(numerator, divisor)

    def place(self, read: Read) -> CudaAddress:
        axis, pointer = self.axis, self.pointers[read.buffer]
        safe = None if read.buffer in self.written else (read.buffer.span or (0, 0))[0]
        mask = both(None if read.mask is TRUE else self.evaluate(read.mask), self.live if safe is None else None)
        if axis is None or axis not in read.variables:
            return CudaAddress(pointer, [(self.first(read.offset), mask)], 1, self.lanes, safe)
        if self.active == self.lanes and is_wide(read, axis, self.lanes, self.aligned, self.phase):
            return CudaAddress(pointer, [(self.first(read.offset), mask)], self.lanes, self.lanes, safe)
        offsets = self.across(read.offset, self.index_dtype)
        pieces = [(offsets.shuffle([n]), None if mask is None else mask.shuffle([n])) for n in range(self.active)]
        return CudaAddress(pointer, pieces, 1, self.lanes, safe)

    def store_if(self, condition: Vector | None, stores: list[tuple[Statement, Vector]]) -> None:
        """Store each statement's value, which has been computed, at its target."""
        places = [
            (self.place(cast(Read, target)), value, self.evaluate(term.operands[0]) if is_masked(term) else None)
            for (target, term, _), value in stores
        ]
        if condition is None:
            for place, value, chosen in places:
                place.store(value, chosen)
        elif places:
            with self.builder.if_then(condition.value):
                for place, value, chosen in places:
                    place.store(value, chosen)


def both(first: Vector | None, second: Vector | None) -> Vector | None:
    """Return the conjunction of two conditions.

    None is a condition that always holds.
    """
    return second if first is None else first if second is None else first & second
