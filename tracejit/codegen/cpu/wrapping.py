"""Accesses whose lanes count through a row and start it again at its end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tracejit.codegen.cpu.access import CpuAddress, stack_array
from tracejit.codegen.cpu.masks import first_lanes, load_masked
from tracejit.codegen.vectors import StackSlot, Vector, constant, lane_numbers, loop, select
from tracejit.ir.sizes import Size


@dataclass(frozen=True, kw_only=True)
class WrappingAddress(CpuAddress):
    """An address whose lanes may run on into the next row.

    Lane 0 is at `position` in a row of `length`, which is no shorter than the lanes that count.
    """

    position: Vector
    length: int

    def load(self) -> Vector:
        builder, count = self.base.builder, self.active
        plain = CpuAddress(self.base, self.offsets, 1, self.lanes, count, live=self.live)
        result = StackSlot(constant(builder, 0, self.base.dtype, self.lanes))
        with builder.if_else((self._count <= self._room).value, likely=True) as (straight, wrapping):
            with straight:
                result.set(plain.load())
            with wrapping:
                result.set(
                    self._load_masked() if self.live is not None or type(self.length) is Size else self._load_joined()
                )
        return result.get()

    @property
    def _count(self) -> Vector:
        return self.position.constant(self.active) if self.live is None else self.live.count

    @property
    def _room(self) -> Vector:
        """How many lanes come before the row's end."""
        return self.position.constant(self.length) - self.position

    def _load_joined(self) -> Vector:
        """Load from a copy of the row's end and its start, side by side."""
        count, row = self.active, self.base + (self.offsets - self.position)
        joined = stack_array(self.base.builder, self.base.dtype, 2 * count)
        joined.store((row + (self.length - count)).load(count))
        (joined + count).store(row.load(count))
        return CpuAddress(joined, self.position - (self.length - count), 1, self.lanes, count).load()

    def _load_masked(self) -> Vector:
        before = first_lanes(self._room, self.lanes)
        beyond = lane_numbers(self.base.builder, np.uint32, self.lanes) - self._room.convert(np.uint32)
        after = beyond < (self._count - self._room).convert(np.uint32)
        start = self.base + self.offsets
        return load_masked(start + -self.length, after, load_masked(start, before, self.filler(self.lanes)))

    def store(self, vector: Vector) -> None:
        builder, row = vector.builder, self.base + (self.offsets - self.position)
        with builder.if_else((self._count <= self._room).value, likely=True) as (straight, wrapping):
            with straight:
                CpuAddress(self.base, self.offsets, 1, self.lanes, self.active, live=self.live).store(vector)
            with wrapping:
                (values := stack_array(builder, self.base.dtype, self.lanes)).store(vector.splat(self.lanes))
                with loop(builder, 0, self._count) as lane:
                    place = self.position + lane
                    (row + select(place < self.length, place, place - self.length)).store((values + lane).load())
