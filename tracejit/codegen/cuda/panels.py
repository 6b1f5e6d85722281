"""The operands of a chain, as they lie in shared memory."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from llvmlite import ir

from tracejit.codegen.cuda.instructions import computed
from tracejit.codegen.cuda.scope import CudaScope, is_wide, lane_choices, widest_lanes
from tracejit.codegen.cuda.tensor_cores import copy_async
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector
from tracejit.ir.arithmetic import SPLIT_SCALE, WARPGROUP_LINE
from tracejit.ir.expressions import Buffer, Expression, Read, Rewriter, accesses, every, literal, select, within
from tracejit.ir.graph import INT64
from tracejit.ir.index import Index, Variable, power_of_two, round_up

_LEAST_COPY_BYTES = 4
_WIDTH_STEP = 16


def _as_base(pointer: Pointer) -> Pointer:
    """Return an address in shared memory that NVVM cannot take apart, so that constant offsets from it stay so."""
    builder, shared = pointer.builder, ir.IntType(8).as_pointer(3)
    address = Vector(builder, builder.ptrtoint(builder.addrspacecast(pointer.value, shared), ir.IntType(64)), INT64)
    opaque = builder.inttoptr(computed("mov.b64 $0, $1;", INT64, address).value, shared)
    return replace(pointer, value=builder.addrspacecast(opaque, pointer.value.type))


class Panel:
    """A tile of one operand: a line for each of `lines` positions along `axis`, which runs the whole of `width`.

    Lines are cut into pieces of 128 bytes and swizzled, as wgmma wants them, which also spares every other read a bank
    conflict. Past the end of either axis the tile holds zeros. `tile` counts the tiles along the axis.
    """

    def __init__(
        self, value: Expression, axis: Variable, width: Variable, tile: Variable, lines: int, aligned: frozenset[Buffer]
    ) -> None:
        extent = int(width.extent)  # its elements have registers of their own, so a symbolic width is pinned
        self.dtype, self.lines, self.width = value.dtype, lines, round_up(extent, _WIDTH_STEP)
        self.pitch = WARPGROUP_LINE // self.dtype.itemsize
        self.elements = lines * round_up(self.width, self.pitch)
        for lanes in (*lane_choices(self.dtype), 1):
            self._line, self._lane = Variable(lines), Variable(lanes)
            self._chunk = Variable(min(power_of_two(self.width), self.elements // lines) // lanes)
            position = Index.of(tile) * lines + Index.of(self._line)
            along = Index.of(self._chunk) * lanes + Index.of(self._lane)
            present = [within(position, axis.extent), within(Index.of(self._chunk), extent // lanes)]
            self._present = every(present)
            self._value = Rewriter({axis: position, width: along}, self._guarded)(value)
            self._padded = select(self._present, self._value, literal(0, self.dtype))
            reads = [read for read in accesses([self._value]) if isinstance(read, Read)]
            if extent % lanes == 0 and any(is_wide(read, self._lane, lanes, aligned) for read in reads):
                break

    def _guarded(self, read: Read) -> Read:
        """Return a read that touches no memory past the end of the tile."""
        return Read(read.buffer, read.index, every([read.mask, self._present]))

    def at(self, start: Pointer, line: Vector, along: Vector, further: int = 0, onward: int = 0) -> Pointer:
        """Return the address of the element `further` lines on from a place, and `onward` along its line.

        `further` is a multiple of 8, and `onward` shares no bit with `along`. Both then cost few registers.
        """
        piece, rest = divmod(onward, self.pitch)
        swizzled = along & self.pitch - 1 ^ (line & 7) * widest_lanes(self.dtype) ^ rest
        varying = ((along >> self.pitch.bit_length() - 1) * self.lines + line) * self.pitch + swizzled
        return _as_base(start + varying) + (piece * self.lines + further) * self.pitch

    def element(self, scope: CudaScope, line: Vector, along: Vector) -> Vector:
        """Return an element of the tile that `scope` is at, from the operand itself."""
        lanes = self._lane.extent
        scope = scope.bind(self._chunk, along >> lanes.bit_length() - 1).bind(self._lane, along & lanes - 1)
        return scope.bind(self._line, line).evaluate(self._padded)

    def _own_chunks(self, scope: CudaScope, start: Pointer, threads: int) -> Iterator[tuple[CudaScope, Pointer]]:
        """Yield the scope and the address of each chunk of the tile that this thread looks after."""
        chunk, lane = self._chunk, self._lane
        across = math.gcd(chunk.extent, threads // 8)
        down = min(threads // across, self.lines)
        first_line, first_chunk = Variable(down), Variable(across)
        scope = scope.enter([first_line, first_chunk], scope.thread).spread(lane, 0, lane.extent, lane.extent)
        is_needed = scope.thread < down * across
        with scope.builder.if_then(is_needed.value) if down * across < threads else contextlib.nullcontext():
            for skipped, passed in itertools.product(range(0, self.lines, down), range(0, chunk.extent, across)):
                line, along = scope.counters[first_line], scope.counters[first_chunk] + passed
                inside = scope.bind(self._line, line + skipped).bind(chunk, along)
                yield inside, self.at(start, line, along * lane.extent, skipped)

    def stage(self, scope: CudaScope, start: Pointer, threads: int) -> None:
        """Copy the tile that `scope` is at. A plain read goes straight to shared memory, where the card allows."""
        lanes = self._lane.extent
        copies = scope.capability >= (8, 0) and lanes * self.dtype.itemsize >= _LEAST_COPY_BYTES
        for inside, target in self._own_chunks(scope, start, threads):
            if copies and isinstance(self._value, Read) and (place := inside.place(self._value)).width == lanes:
                ((offset, mask),) = place.pieces
                copy_async(target, place.address(offset, mask), lanes, inside.evaluate(self._value.mask))
            else:
                target.store(inside.evaluate(self._padded).splat(lanes), aligned=True)

    def scale(self, scope: CudaScope, start: Pointer, threads: int) -> None:
        """Multiply what this thread has staged by SPLIT_SCALE, once it has arrived."""
        for _, chunk in self._own_chunks(scope, start, threads):
            chunk.store(chunk.load(self._lane.extent, aligned=True) * SPLIT_SCALE, aligned=True)
