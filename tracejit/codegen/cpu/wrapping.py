"""Accesses whose lanes count through a row and start it again at its end."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracejit.codegen.cpu.access import CpuAddress, stack_array
from tracejit.codegen.vectors import StackSlot, Vector, constant, select


@dataclass(frozen=True, kw_only=True)
class WrappingAddress(CpuAddress):
    """An address whose lanes may run on into the next row.

    Lane 0 is at `position` in a row of `length`, which is no shorter than the active lanes.
    """

    position: Vector
    length: int

    def load(self) -> Vector:
        builder, count = self.base.builder, self.active
        plain = CpuAddress(self.base, self.offsets, 1, self.lanes, count)
        result = StackSlot(constant(builder, 0, self.base.dtype, self.lanes))
        with builder.if_else((self.position <= self.length - count).value, likely=True) as (straight, wrapping):
            with straight:
                result.set(plain.load())
            with wrapping:  # the row's end and its start, side by side
                row = self.base + (self.offsets - self.position)
                joined = stack_array(builder, self.base.dtype, 2 * count)
                joined.store((row + (self.length - count)).load(count))
                (joined + count).store(row.load(count))
                result.set(replace(plain, base=joined, offsets=self.position - (self.length - count)).load())
        return result.get()

    def store(self, vector: Vector) -> None:
        vector, row = vector.splat(self.lanes), self.base + (self.offsets - self.position)
        for lane in range(self.active):
            place = self.position + lane
            (row + select(place < self.length, place, place - self.length)).store(vector.shuffle([lane]))
