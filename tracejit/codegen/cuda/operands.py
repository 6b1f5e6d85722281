"""One operand of a product, seen as a matrix, and the staging of its tiles in shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cuda.scope import CudaScope, is_wide, lane_choices, widest_lanes
from tracejit.codegen.cuda.sizes import is_multiple, is_ragged, tile_counter
from tracejit.codegen.cuda.tensor_cores import copy_async
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, select
from tracejit.ir.arithmetic import WARPGROUP_LINE
from tracejit.ir.dtypes import is_half
from tracejit.ir.expressions import TRUE, Apply, Buffer, Expression, Literal, Read, Rewriter, accesses, every, within
from tracejit.ir.index import Index, Variable, round_up, unravel, volume
from tracejit.ir.locality import rough_stride
from tracejit.ir.sizes import maximum, value_of

_LEAST_COPY_BYTES = 4


def digits(variables: Sequence[Variable], extents: Sequence[int], position: Index) -> dict[Variable, Index]:
    """Return the variables at a flat position. One past the end wraps round, so it is always safe to read there."""
    return dict(zip(variables, unravel(position % math.prod(extents), extents)))


@dataclass(frozen=True)
class Matrix:
    """`value` over the flattened `free` variables (rows or columns) and the flattened `depth`."""

    value: Expression
    free: Sequence[Variable]
    depth: Sequence[Variable]
    dynamic_bounds: Mapping[Variable, Index]
    panel: int = 1  # a packed operand's columns are padded to a multiple of this, and the padding can be read


class _Pattern(NamedTuple):
    """How threads cover a tile: as lines of `chunk.extent` chunks, each `lane.extent` elements wide."""

    deep: bool  # whether a line runs along the depth
    line: Variable
    chunk: Variable
    lane: Variable
    value: Expression
    present: Expression


class Operand:
    """One operand of a product, staged in shared memory.

    A tile keeps the direction in which the operand is contiguous, so that it can be copied 16 bytes at a time.
    Its lines are padded, or else `swizzled` as wgmma wants them: cut into panels 128 bytes wide, within which the
    pieces of 16 bytes are permuted by the line's number.
    """

    def __init__(
        self, matrix: Matrix, size: int, step: int, aligned: frozenset[Buffer], swizzled: bool = False
    ) -> None:
        self.dtype: np.dtype = matrix.value.dtype
        self._matrix, self._size, self._step, self._swizzled = matrix, size, step, swizzled
        self.tile, self.block = tile_counter(volume(matrix.free), size), tile_counter(volume(matrix.depth), step)
        for lanes, deep in itertools.product(lane_choices(self.dtype), (True, False)):
            pattern = self._pattern(deep, lanes)
            reads = [read for read in accesses([pattern.value]) if isinstance(read, Read)]
            wide = any(is_wide(read, pattern.lane, lanes, aligned) for read in reads)
            if wide and pattern.lane not in pattern.present.variables:
                break
        else:
            pattern = self._pattern(self._distance(matrix.depth) < self._distance(matrix.free), 1)
        self._cover, self.deep, self._copied = pattern, pattern.deep, self._streamed(pattern, aligned)
        # The padding spreads the rows that a warp reads at once over all the banks.
        padding = 8 if is_half(self.dtype) or (self.dtype.itemsize == 4 and not self.deep) else 4
        self.pitch = WARPGROUP_LINE // self.dtype.itemsize if swizzled else (step if self.deep else size) + padding
        self.panel = pattern.line.extent * self.pitch
        self.elements = size * step if swizzled else self.panel

    def _streamed(self, pattern: _Pattern, aligned: frozenset[Buffer]) -> Read | None:
        """Return the largest read, if it can be copied straight to the operand's place in shared memory."""
        lanes, reads = pattern.lane.extent, [read for read in accesses([pattern.value]) if isinstance(read, Read)]
        # A gather's indices are read before its elements, and may be what is wide.
        indices = accesses(value for read in reads for value in read.children)
        read = max((r for r in reads if r not in indices), key=lambda r: value_of(volume(r.variables)), default=None)
        if (
            read is None
            or read.dtype.itemsize != self.dtype.itemsize
            or lanes * read.dtype.itemsize < _LEAST_COPY_BYTES
        ):
            return None
        is_whole = lanes == 1 or is_wide(read, pattern.lane, lanes, aligned)
        return read if is_whole and pattern.line in read.variables else None

    def _distance(self, variables: Sequence[Variable]) -> float:
        """Return the distance between neighbours along the innermost variable.

        A short one fills little of a memory transaction. Either way round is right, so the present sizes decide.
        """
        reads = accesses([self._matrix.value])
        stride = max((value_of(rough_stride(read.offset, variables[-1])) for read in reads), default=0)
        return (stride or np.inf) + 1 / value_of(variables[-1].extent)

    def _extents(self, variables: Sequence[Variable], lanes: int) -> list[int]:
        """Return the extents, with a symbolic last one in a form that shows it to be whole vectors, if those help."""
        *outer, last = [variable.extent for variable in variables]
        is_contiguous = any(read.offset.is_contiguous(variables[-1]) for read in accesses([self._matrix.value]))
        return [*outer, last // lanes * lanes if is_contiguous and is_multiple(last, lanes) else last]

    def _pattern(self, deep: bool, lanes: int) -> _Pattern:
        matrix = self._matrix
        lines, length = (self._size, self._step) if deep else (self._step, self._size)
        line, chunk, lane = Variable(lines), Variable(length // lanes), Variable(lanes)
        along = Index.of(chunk) * lanes + Index.of(lane)
        free, depth = (Index.of(line), along) if deep else (along, Index.of(line))
        free, depth = Index.of(self.tile) * self._size + free, Index.of(self.block) * self._step + depth
        depths = self._extents(matrix.depth, lanes if deep else 1)
        frees = self._extents(matrix.free, 1 if deep or matrix.panel > 1 else lanes)
        places = digits(matrix.depth, depths, depth)
        value = Rewriter(places | digits(matrix.free, [*frees[:-1], round_up(frees[-1], matrix.panel)], free))(
            matrix.value
        )
        # Rows past the end may hold anything, since their sums are never stored. Depth past the end must be zero.
        length = math.prod(depths)
        conditions = [within(depth, length) if is_ragged(length, lanes) else within(depth // lanes, length // lanes)]
        conditions += [
            within(limit - places[v] - 1, maximum(limit.high, 1)) for v, limit in matrix.dynamic_bounds.items()
        ]
        match value:
            case Apply(name="where", operands=(condition, inner, Literal(bits=bits))) if not any(bits):
                value, conditions = inner, [*conditions, condition]
        return _Pattern(deep, line, chunk, lane, value, every(conditions))

    def at(self, tile: Pointer, free: Vector, depth: Vector) -> Pointer:
        return tile + (self._offset(free, depth) if self.deep else self._offset(depth, free))

    def _offset(self, line: Vector, along: Vector) -> Vector:
        if not self._swizzled:
            return line * self.pitch + along
        within_panel = along & self.pitch - 1 ^ (line & 7) * widest_lanes(self.dtype)
        return (along >> self.pitch.bit_length() - 1) * self.panel + line * self.pitch + within_panel

    def _chunks(self, scope: CudaScope, tile: Pointer, threads: int) -> Iterator[tuple[CudaScope, Pointer]]:
        """Yield the scope and the place of each chunk of a tile that is this thread's to stage."""
        _, line, chunk, lane, _, _ = self._cover
        first_line = Variable(threads // chunk.extent)
        scope = scope.enter([first_line, chunk], scope.thread).spread(lane, 0, lane.extent, lane.extent)
        scope.hoist([self._cover.value, self._cover.present], ())
        for skipped in range(0, line.extent, first_line.extent):
            start = self._offset(scope.counters[first_line] + skipped % 8, scope.counters[chunk] * lane.extent)
            yield scope.bind(line, scope.counters[first_line] + skipped), tile + start + skipped // 8 * 8 * self.pitch

    def _store(self, scope: CudaScope, target: Pointer) -> None:
        _, _, _, lane, value, present = self._cover
        loaded = scope.evaluate(value).splat(lane.extent)
        target.store(loaded if present is TRUE else select(scope.evaluate(present), loaded, 0), aligned=True)

    def stage(self, scope: CudaScope, tile: Pointer, threads: int, asynchronous: bool) -> None:
        """Start bringing a tile into shared memory. If that is `asynchronous`, `finish` has to follow the wait."""
        for inside, target in self._chunks(scope, tile, threads):
            if asynchronous and self._copied:
                place, wanted = inside.place(self._copied), inside.evaluate(self._cover.present)
                ((offset, mask),) = place.pieces
                copy_async(target, place.base + offset, place.width, wanted if mask is None else wanted & mask)
            else:
                self._store(inside, target)

    @property
    def has_prologue(self) -> bool:
        """Whether what is copied is not yet the operand."""
        return self._copied not in (None, self._cover.value)

    def finish(self, scope: CudaScope, tile: Pointer, threads: int) -> None:
        """Apply a fused prologue, in place, to the chunks that this thread has copied. It needs no barrier first."""
        if self._copied and self.has_prologue:
            chunks = list(self._chunks(scope, tile, threads))
            for inside, target in chunks:
                inside.values[self._copied] = replace(target, dtype=self._copied.dtype).load(
                    self._cover.lane.extent, True
                )
            for inside, target in chunks:
                self._store(inside, target)
