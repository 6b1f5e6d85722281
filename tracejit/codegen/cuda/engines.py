"""The ways of multiplying staged tiles into sums held in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.codegen.cuda import tensor_cores
from tracejit.codegen.cuda.operands import Operand
from tracejit.codegen.cuda.scope import CudaScope, widest_lanes
from tracejit.codegen.cuda.tiles import Tiles
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, fma, loop
from tracejit.ir.arithmetic import SPLIT_SCALE, Arithmetic
from tracejit.ir.dtypes import FLOAT32, is_half, working_dtype

ThreadTile = list[list[Vector]]  # a value for each of a thread's rows and columns


class Engine:
    """The arithmetic of one thread of a product.

    This thread sums `rows` x `columns` of the tile. Its columns come in runs of `run` neighbours. The operands are the
    left one and then the right one, which is two if it was split in advance.
    """

    rows: list[Vector]
    columns: list[Vector]
    run: int

    def __init__(self, scope: CudaScope, tiles: Tiles, method: Arithmetic, operands: Sequence[Operand]) -> None:
        self._scope, self._tiles, self._method, self._operands = scope, tiles, method, operands
        self._assign()
        self._zero = constant(scope.builder, 0, working_dtype(operands[0].dtype))
        self._sums = self.zeros()

    def zeros(self) -> list[list[StackSlot]]:
        return [[StackSlot(self._zero) for _ in self.columns] for _ in self.rows]

    def _assign(self) -> None:
        raise NotImplementedError

    def _worker(self, number: Vector) -> tuple[Vector, Vector]:
        across = self._tiles.workers_across
        return number >> across.bit_length() - 1, number & across - 1

    def prepare(self, staged: Sequence[Pointer]) -> None:
        """Get ready for the tiles that `multiply` is given next."""

    def multiply(self, staged: Sequence[Pointer]) -> None:
        """Add the product of these tiles, one of each operand."""
        raise NotImplementedError

    def finish(self) -> ThreadTile:
        """Return the sums."""
        sums = read(self._sums)
        return (
            [[total * SPLIT_SCALE**-2 for total in row] for row in sums] if self._method is Arithmetic.SPLIT else sums
        )


def read(slots: list[list[StackSlot]]) -> ThreadTile:
    return [[slot.get() for slot in row] for row in slots]


def write(slots: list[list[StackSlot]], values: ThreadTile) -> None:
    for row, numbers in zip(slots, values, strict=True):
        for slot, number in zip(row, numbers, strict=True):
            slot.set(number)


class TensorEngine(Engine):
    """The engine in which each warp multiplies fragments on the tensor cores, with `mma`.

    Fragments are built from matrices of 8 rows by 16 bytes of depth, or 32 bytes of float64.
    """

    run = 2

    def _assign(self) -> None:
        tiles, thread = self._tiles, self._scope.thread
        self._spans = tiles.rows // tiles.workers_down, tiles.columns // tiles.workers_across
        self._corner = [worker * span for worker, span in zip(self._worker(thread >> 5), self._spans)]
        self._group, self._member = thread >> 2 & 7, thread & 3
        self._step = 16 if self._method is Arithmetic.HALF else 8  # of the depth, by one instruction
        self.rows = [self._corner[0] + self._group + row for row in range(0, self._spans[0], 8)]
        self.columns = [
            self._corner[1] + self._member * 2 + (c + n) for c in range(0, self._spans[1], 8) for n in (0, 1)
        ]

    def _matrices(self, side: int, tile: Pointer, start: int, depth: int) -> list[Vector]:
        """Return this thread's word of the four matrices at (start, depth), then 8 further, then both again deeper."""
        operand, thread = self._operands[side], self._scope.thread
        corner, deeper = self._corner[side] + start, self._step // 2
        if operand.deep and self._method is not Arithmetic.DOUBLE:
            row = operand.at(tile, corner + (thread & 15), (thread >> 4 & 1) * deeper + depth)
            words = tensor_cores.load_matrices(row)
        elif is_half(operand.dtype):
            row = operand.at(tile, corner + (thread & 8), (thread >> 4 & 1) * deeper + (thread & 7) + depth)
            words = tensor_cores.load_matrices(row, transposed=True)
        else:
            places = [(corner + self._group + n, self._member + (depth + d)) for d in (0, deeper) for n in (0, 8)]
            words = [operand.at(tile, *place).load() for place in places]
        return words

    def _parts(self, words: list[Vector]) -> list[list[Vector]]:
        """Return a fragment as the tensor cores take it: in one part, or in split TF32 as a high and a low one."""
        if self._method is Arithmetic.TF32:
            return [[tensor_cores.to_tf32(word.view(FLOAT32), self._scope.capability) for word in words]]
        if self._method is Arithmetic.SPLIT:
            parts = [tensor_cores.split_tf32(word.view(FLOAT32) * SPLIT_SCALE) for word in words]
            return [list(each) for each in zip(*parts)]
        return [words]

    def _accumulated(self, left: list[list[Vector]], right: list[list[Vector]], sums: list[Vector]) -> list[Vector]:
        dtype = self._operands[0].dtype
        if self._method is Arithmetic.DOUBLE:
            return tensor_cores.multiply_doubles(left[0], right[0], sums, self._scope.capability)
        if self._method is not Arithmetic.SPLIT:
            return tensor_cores.multiply(dtype, left[0], right[0], sums)
        # A tensor core truncates its sums, so it is given only short ones, and the small terms first.
        terms = [self._zero] * 4
        for first, second in (1, 0), (0, 1), (0, 0):
            terms = tensor_cores.multiply(dtype, left[first], right[second], terms)
        return [total + term for total, term in zip(sums, terms)]

    def multiply(self, staged: Sequence[Pointer]) -> None:
        (left, right), totals = staged, read(self._sums)
        for depth in range(0, self._tiles.depth, self._step):
            quads = [self._parts(self._matrices(1, right, start, depth)) for start in range(0, self._spans[1], 16)]
            columns = [[part[half::2] for part in quad] for quad in quads for half in (0, 1)]
            for start, upper, lower in zip(range(0, self._spans[0], 16), totals[::2], totals[1::2]):
                rows = self._parts(self._matrices(0, left, start, depth))
                for number, fragment in enumerate(columns):
                    pair = slice(2 * number, 2 * number + 2)
                    result = self._accumulated(rows, fragment, upper[pair] + lower[pair])
                    upper[pair], lower[pair] = result[:2], result[2:]
        write(self._sums, totals)


class WarpgroupEngine(TensorEngine):
    """The engine in which each four warps multiply whole tiles with `wgmma`, while the next ones are being fetched.

    16-bit operands are read from shared memory. In TF32 the left one passes through registers, to be rounded or split.
    """

    def __init__(self, scope: CudaScope, tiles: Tiles, method: Arithmetic, operands: Sequence[Operand]) -> None:
        super().__init__(scope, tiles, method, operands)
        self._running = self.zeros() if method is Arithmetic.SPLIT else self._sums
        self._fragments: list[list[StackSlot]] = []

    def _assign(self) -> None:
        super()._assign()
        tiles, thread = self._tiles, self._scope.thread
        self._starts = range(0, tiles.rows, 16 * tiles.workers_down)
        self._corner[0] = (thread >> 5) * 16
        self.rows = [self._corner[0] + self._group + (start + row) for start in self._starts for row in (0, 8)]

    def _held(self) -> list[Vector]:
        """Return the sums that the tensor cores work on, in the order of their registers."""
        rows = read(self._running)
        pairs = [slice(start, start + 2) for start in range(0, len(self.columns), 2)]
        return [x for upper, lower in zip(rows[::2], rows[1::2]) for pair in pairs for x in upper[pair] + lower[pair]]

    def _hold(self, held: list[Vector]) -> None:
        count = 2 * len(self.columns)
        blocks = [held[start : start + count] for start in range(0, len(held), count)]
        write(self._running, [[x for n, x in enumerate(b) if n >> 1 & 1 == half] for b in blocks for half in (0, 1)])

    def _described(self, side: int, tile: Pointer, start: Vector | int) -> list[Vector]:
        """Return a descriptor for each step of the depth, of the rows or columns from `start` on."""
        operand = self._operands[side]
        first = operand.at(tile, self._scope.number(start), self._scope.number(0))
        described = tensor_cores.descriptor(first, 16 if operand.deep else operand.panel * operand.dtype.itemsize)
        moved = operand.dtype.itemsize * (1 if operand.deep else operand.pitch)
        return [described + (depth * moved >> 4) for depth in range(0, self._tiles.depth, self._step)]

    def prepare(self, staged: Sequence[Pointer]) -> None:
        """Load the left operand's next fragments while the tensor cores work, and then wait for those."""
        if self._method is Arithmetic.HALF:
            return
        depths = range(0, self._tiles.depth, self._step)
        words = [word for s in self._starts for depth in depths for word in self._matrices(0, staged[0], s, depth)]
        # The fragments before are in use until the wait, so these are rounded or split, into their registers, after it.
        held = self._held()
        if self._fragments:
            waited = tensor_cores.await_products(held + words, leaving=0)
            held, words = waited[: len(held)], waited[len(held) :]
        parts = [part for start in range(0, len(words), 4) for part in self._parts(words[start : start + 4])]
        if not self._fragments:
            self._fragments = [[StackSlot(word) for word in part] for part in parts]
            return
        self._hold(held)
        write(self._fragments, parts)
        if self._running is not self._sums:  # tensor cores truncate their sums, so each tile's is added up apart
            write(self._sums, [[a + b for a, b in zip(*rows)] for rows in zip(read(self._sums), read(self._running))])

    def multiply(self, staged: Sequence[Pointer]) -> None:
        is_split, depths = self._method is Arithmetic.SPLIT, range(0, self._tiles.depth, self._step)
        right = [self._described(side, staged[side], 0) for side in range(1, len(staged))]
        if self._method is Arithmetic.HALF:
            first = (self._scope.thread >> 7) * 64
            left = [[[[each]] for each in self._described(0, staged[0], first + start)] for start in self._starts]
        else:
            parts = iter(read(self._fragments))
            left = [[[next(parts) for _ in right] for _ in depths] for _ in self._starts]
        held, count = tensor_cores.begin_products(self._held()), 2 * len(self.columns)
        pairs = [(1, 0), (0, 1), (0, 0)] if is_split else [(0, 0)]
        for number, (ours, theirs, step) in enumerate((*pair, step) for pair in pairs for step in range(len(depths))):
            for start, block in zip(range(0, len(held), count), left):
                held[start : start + count] = tensor_cores.start_product(
                    self._operands[0].dtype,
                    block[step][ours],
                    right[theirs][step],
                    held[start : start + count],
                    adds=number > 0 or not is_split,
                    transposed=[not operand.deep for operand in self._operands],
                )
        tensor_cores.commit_products(self._scope.builder)
        self._hold(tensor_cores.await_products(held, leaving=1) if self._method is Arithmetic.HALF else held)

    def finish(self) -> ThreadTile:
        if self._method is Arithmetic.HALF:
            self._hold(tensor_cores.await_products(self._held(), leaving=0))
        return super().finish()


class FmaEngine(Engine):
    """The engine that multiplies and adds in registers.

    Every read of shared memory is 16 bytes, whichever way a tile lies.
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

    def multiply(self, staged: Sequence[Pointer]) -> None:
        with loop(self._scope.builder, self._scope.number(0), self._tiles.depth, self._lanes) as depth:
            rows = self._elements(self._operands[0], staged[0], self.rows, depth)
            columns = self._elements(self._operands[1], staged[1], self.columns, depth)
            totals = read(self._sums)
            for downs, acrosses in zip(rows, columns):
                totals = outer_product(downs, acrosses, totals)
            write(self._sums, totals)


def outer_product(downs: Sequence[Vector], acrosses: Sequence[Vector], totals: ThreadTile) -> ThreadTile:
    """Return the totals with one more term each."""
    return [[fma(a, b, total) for b, total in zip(acrosses, row)] for a, row in zip(downs, totals)]


ENGINES: dict[str, type[Engine]] = {"fma": FmaEngine, "mma": TensorEngine, "wgmma": WarpgroupEngine}
