"""The two ways of multiplying staged tiles into sums held in registers."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.codegen.cuda import instructions, tensor_cores
from tracejit.codegen.cuda.operands import Operand
from tracejit.codegen.cuda.scope import CudaScope, widest_lanes
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, fma, loop
from tracejit.ir.dtypes import is_half, working_dtype


class Tiles(NamedTuple):
    """A block's tile, shared by a grid of warps (tensor cores) or of threads (FMA), with `stages` in flight."""

    rows: int
    columns: int
    depth: int
    workers_down: int
    workers_across: int
    stages: int
    tensor: bool

    @property
    def threads(self) -> int:
        return self.workers_down * self.workers_across * (instructions.WARP if self.tensor else 1)


class Engine:
    """The arithmetic of one thread of a product.

    This thread sums `rows` x `columns` of the tile. Its columns come in runs of `run` neighbours.
    """

    rows: list[Vector]
    columns: list[Vector]
    run: int

    def __init__(self, scope: CudaScope, tiles: Tiles, left: Operand, right: Operand) -> None:
        self._scope, self._tiles, self._operands = scope, tiles, (left, right)
        self._assign()
        zero = constant(scope.builder, 0, working_dtype(left.dtype))
        self.sums = [[StackSlot(zero) for _ in self.columns] for _ in self.rows]

    def _assign(self) -> None:
        raise NotImplementedError

    def _worker(self, number: Vector) -> tuple[Vector, Vector]:
        across = self._tiles.workers_across
        return number >> across.bit_length() - 1, number & across - 1

    def multiply(self, left: Pointer, right: Pointer) -> None:
        raise NotImplementedError


class TensorEngine(Engine):
    """The engine that uses tensor cores.

    Fragments are built from matrices of 8 rows by 16 bytes of depth.

    Those are the unit of `mma` for every input type, so float16 and bfloat16 differ only in the instruction.
    """

    run = 2

    def _assign(self) -> None:
        tiles, thread = self._tiles, self._scope.thread
        self._spans = tiles.rows // tiles.workers_down, tiles.columns // tiles.workers_across
        self._corner = [worker * span for worker, span in zip(self._worker(thread >> 5), self._spans)]
        self._group, self._member = thread >> 2 & 7, thread & 3
        self.rows = [self._corner[0] + self._group + row for row in range(0, self._spans[0], 8)]
        self.columns = [
            self._corner[1] + self._member * 2 + (c + n) for c in range(0, self._spans[1], 8) for n in (0, 1)
        ]

    def _matrices(self, side: int, tile: Pointer, start: int, depth: int) -> list[Vector]:
        """Return this thread's word of the four matrices at (start, depth), then 8 further, then both again deeper."""
        operand, thread = self._operands[side], self._scope.thread
        corner, deeper = self._corner[side] + start, widest_lanes(operand.dtype)
        if operand.deep:
            row = operand.at(tile, corner + (thread & 15), (thread >> 4 & 1) * deeper + depth)
            words = tensor_cores.load_matrices(row)
        elif is_half(operand.dtype):
            row = operand.at(tile, corner + (thread & 8), (thread >> 4 & 1) * deeper + (thread & 7) + depth)
            words = tensor_cores.load_matrices(row, transposed=True)
        else:
            places = [(corner + self._group + n, self._member + (depth + d)) for d in (0, deeper) for n in (0, 8)]
            words = [operand.at(tile, *place).load() for place in places]
        return words if is_half(operand.dtype) else [tensor_cores.to_tf32(word.view(operand.dtype)) for word in words]

    def multiply(self, left: Pointer, right: Pointer) -> None:
        totals = [[slot.get() for slot in row] for row in self.sums]
        for depth in range(0, self._tiles.depth, 2 * widest_lanes(left.dtype)):
            quads = [self._matrices(1, right, start, depth) for start in range(0, self._spans[1], 16)]
            columns = [quad[half::2] for quad in quads for half in (0, 1)]
            for start, upper, lower in zip(range(0, self._spans[0], 16), totals[::2], totals[1::2]):
                rows = self._matrices(0, left, start, depth)
                for number, fragment in enumerate(columns):
                    pair = slice(2 * number, 2 * number + 2)
                    result = tensor_cores.multiply(left.dtype, rows, fragment, upper[pair] + lower[pair])
                    upper[pair], lower[pair] = result[:2], result[2:]
        for slots, row in zip(self.sums, totals):
            for slot, total in zip(slots, row):
                slot.set(total)


class FmaEngine(Engine):
    """The engine that multiplies and adds in registers, for exact float32 and float64. Every read of shared memory is
    16 bytes, whichever way a tile lies.
    """

    def _assign(self) -> None:
        tiles, (left, right) = self._tiles, self._operands
        self._lanes = widest_lanes(left.dtype)
        down, across = self._worker(self._scope.thread)
        self.rows = self._positions(left, down, tiles.workers_down, tiles.rows)
        self.columns = self._positions(right, across, tiles.workers_across, tiles.columns)
        self.run = 1 if right.deep else self._lanes

    def _positions(self, operand: Operand, worker: Vector, workers: int, size: int) -> list[Vector]:
        run = 1 if operand.deep else self._lanes
        return [worker * run + (start + n) for start in range(0, size, workers * run) for n in range(run)]

    def _elements(self, operand: Operand, tile: Pointer, positions: list[Vector], depth: Vector) -> list[list[Vector]]:
        """Return an operand's elements, by step of the depth, then by position."""
        lanes = range(self._lanes)
        if operand.deep:
            runs = [operand.at(tile, position, depth).load(self._lanes, aligned=True) for position in positions]
            return [[run.shuffle([step]) for run in runs] for step in lanes]
        starts = positions[:: self._lanes]
        lines = [[operand.at(tile, s, depth + step).load(self._lanes, aligned=True) for s in starts] for step in lanes]
        return [[run.shuffle([lane]) for run in line for lane in lanes] for line in lines]

    def multiply(self, left: Pointer, right: Pointer) -> None:
        with loop(self._scope.builder, self._scope.number(0), self._tiles.depth, self._lanes) as depth:
            rows = self._elements(self._operands[0], left, self.rows, depth)
            columns = self._elements(self._operands[1], right, self.columns, depth)
            totals = [[slot.get() for slot in row] for row in self.sums]
            for downs, acrosses in zip(rows, columns):
                totals = [[fma(a, b, total) for b, total in zip(acrosses, row)] for a, row in zip(downs, totals)]
            for slots, row in zip(self.sums, totals):
                for slot, total in zip(slots, row):
                    slot.set(total)
