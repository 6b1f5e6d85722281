"""The register tile that does the arithmetic of every matmul and convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu.access import table
from tracejit.codegen.cpu.dots import MultiplyAdd, multiply_add
from tracejit.codegen.cpu.nominal import nominal
from tracejit.codegen.cpu.prefetch import prefetch
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import is_symbolic, share_of
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, loop
from tracejit.ir.index import Index, Variable, ceil_divide, position, power_of_two, volume
from tracejit.ir.locality import PRODUCTS_PER_ADDITION
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.sizes import Size, same
from tracejit.ir.target import CpuTarget

_MOST_UNROLLED = 112  # multiply-adds in one iteration; with more, LLVM's scheduler starts to spill
_MOST_ROWS = 8  # each needs a general register for its pointer
_IDLE_SHARE = 64  # rows to each idle one, below which a second register tile is worth compiling
_LEAST_LOWERED = 5  # rows of a register tile that still keeps the multipliers busy without two of them


class DepthLoop(NamedTuple):
    trips: Vector | int
    left_step: int
    right_step: int
    most: int  # trips


class Multiplier(NamedTuple):
    """The arithmetic of a register tile."""

    step: MultiplyAdd = multiply_add
    widen: Callable[[Vector, int], Vector] = lambda vector, column: vector  # what it loads from a column of the panel
    most_unrolled: int = _MOST_UNROLLED


PLAIN = Multiplier()


class Upcoming(NamedTuple):
    """Memory that a register tile prefetches, at one part in `slowness` of the rate at which it reads its panel."""

    start: Pointer
    slowness: int


def depth_loops(counts: Mapping[Variable, Vector | int], left: Index, right: Index) -> list[DepthLoop]:
    return [DepthLoop(count, left.terms.get(v, 0), right.terms.get(v, 0), v.extent) for v, count in counts.items()]


def poll_if_long(scope: CpuScope, work: int, repeats: int) -> None:
    """Poll for signals before a piece of `work`, if its `repeats` in one task take long."""
    if type(total := work * repeats) is Size:
        with scope.builder.if_then((scope.number(total) > POLLED_WORK // 4).value, likely=False):
            scope.poll(work)
    elif total > POLLED_WORK // 4:
        scope.poll(work)


def row_starts(scope: CpuScope, rows: Sequence[Variable], offset: Index, spare: int = 0) -> Pointer:
    """Return a table of the offset at each point of `rows`, in row-major order, where every other variable is zero.

    It is constant if it can be, with `spare` repeats of its last entry. Otherwise it is filled here, and has none.
    """
    offset = Index(offset.constant, {variable: offset.terms.get(variable, 0) for variable in rows})
    if _is_symbolic(rows, offset):
        filled = scope.scratch.take(np.dtype(np.int64), volume(rows))
        with scope.loops({variable: variable.extent for variable in rows}) as inside:
            (filled + inside.first(position(rows))).store(inside.first(offset))
        return filled
    starts = np.array(offset.constant)
    for variable in rows:
        starts = np.add.outer(starts, np.arange(variable.extent) * offset.terms.get(variable, 0))
    return table(scope.builder, np.pad(starts.ravel().astype(scope.narrowest(offset)), (0, spare), mode="edge"))


def _is_symbolic(rows: Sequence[Variable], offset: Index) -> bool:
    return is_symbolic(rows) or Size in map(type, [offset.constant, *[offset.terms.get(v, 0) for v in rows]])


def tile_height(target: CpuTarget, dtype: np.dtype, width: int, rows: int) -> int:
    """Return the height of a register tile that wastes least, and leaves registers for the right operand."""
    vectors = width // target.lanes(dtype)
    # NEON multiplies by a lane of another register, so it holds every left element at once.
    most = (target.registers - vectors - 1) // (vectors + (not target.is_x86))
    most = min(most, _MOST_ROWS)
    if type(rows) is Size:
        return most
    if rows <= most:
        return rows
    return min(range(most, most // 2, -1), key=lambda height: ceil_divide(rows, height) * (height + 1))


class RowTile(NamedTuple):
    """The rows of one register tile."""

    number: Vector
    start: Vector
    stop: Vector
    is_low: Vector | None  # whether it is two rows lower than the others


class RowLoop:
    """Runs the register tile down the rows of a tile.

    A table says where each row starts. Rows past the end repeat the last one, so a ragged register tile needs no code
    of its own. Where that would waste much, the last few tiles are two rows lower, so that at most one row is idle.
    """

    def __init__(
        self,
        scope: CpuScope,
        rows: Sequence[Variable],
        dynamic_bounds: Mapping[Variable, Index],
        offset: Index,
        depth: Sequence[DepthLoop],
        height: int,
        width: int,
    ) -> None:
        self._scope, self._depth, self._height, self._width = scope, depth, height, width
        self.iterations = share_of(volume(rows), height)
        count = volume(rows)
        is_wasteful = type(count) is Size or _IDLE_SHARE * (-count % height & -2) > count
        self._lowers = height >= _LEAST_LOWERED and is_wasteful
        self._ragged = any(variable in dynamic_bounds for variable in rows) or _is_symbolic(rows, offset)
        self._count = scope.number(1)  # up to the last row that is wanted
        for variable in rows:
            self._count = (self._count - 1) * variable.extent + scope.count(variable, dynamic_bounds.get(variable))
        self._starts = row_starts(scope, rows, offset, height)

    @contextmanager
    def tiles(self, panels: int = 1) -> Iterator[RowTile]:
        """Emit the loop over register tiles, each of which is going to meet so many `panels`."""
        scope, height, count = self._scope, self._height, self._count
        work = height * self._width * math.prod(each.most for each in self._depth) // PRODUCTS_PER_ADDITION
        tiles = scope.number(self.iterations)
        if self._ragged:
            tiles = scope.quotient(intrinsic("smax", count, 0) + (height - 1), height)
        with loop(scope.builder, 0, tiles) as number:
            if type(work) is not Size:  # the depth of a very long filter cannot always be cut
                poll_if_long(scope, work * nominal(panels), nominal(self.iterations))
            if not self._lowers:
                yield RowTile(number, number * height, intrinsic("smin", (number + 1) * height, count), None)
                return
            tall = intrinsic("smax", tiles - ((tiles * height - count) >> 1), 0)
            start, stop = (n * (height - 2) + intrinsic("smin", n, tall) * 2 for n in (number, number + 1))
            yield RowTile(number, start, intrinsic("smin", stop, count), number >= tall)

    def multiply(
        self,
        tile: RowTile,
        left: Pointer,
        panel: Pointer,
        sums: Pointer,
        pitch: int,
        adding: Vector | None,
        ahead: Upcoming | None = None,
        multiplier: Multiplier = PLAIN,
    ) -> None:
        """Emit one register tile. Its row i's sums go to `sums + i * pitch`, on top of what is there if `adding`."""
        emit = partial(self._multiply, left, panel, sums, pitch, adding, ahead, tile.start)
        if tile.is_low is None:
            emit(self._height, multiplier)
            return
        with self._scope.builder.if_else(tile.is_low.value) as (low, tall):
            with low:
                is_rare = type(self.iterations) is not Size  # and so not worth the time to compile it unrolled
                emit(self._height - 2, multiplier._replace(most_unrolled=0) if is_rare else multiplier)
            with tall:
                emit(self._height, multiplier)

    def _multiply(
        self,
        left: Pointer,
        panel: Pointer,
        sums: Pointer,
        pitch: int,
        adding: Vector | None,
        ahead: Upcoming | None,
        row: Vector,
        height: int,
        multiplier: Multiplier,
    ) -> None:
        scope, lanes = self._scope, self._scope.target.lanes(sums.dtype)
        numbers = [row + step for step in range(height)]
        if self._ragged:
            numbers = [intrinsic("smin", number, self._count - 1) for number in numbers]
        rows = [left + (self._starts + number).load().convert(np.int64) for number in numbers]
        corner = sums.anchored()
        places = [corner + (i * pitch + j) for i in range(height) for j in range(0, self._width, lanes)]
        for step in (
            () if same(pitch, self._width) or adding is None else range(height)
        ):  # apart, the processor cannot foresee them
            prefetch(corner + step * pitch, self._width, level=1)
        totals = [
            StackSlot(total)
            for total in multiply(
                scope, rows, panel, self._width, self._depth, multiplier.most_unrolled, ahead, multiplier
            )
        ]
        if adding is not None:
            with scope.builder.if_then(adding.value):
                for total, place in zip(totals, places):
                    total.set(total.get() + place.load(lanes))
        for total, place in zip(totals, places):
            place.store(total.get())


def lines_across(width: int, dtype: np.dtype) -> int:
    """Return how many cache lines a panel is wide."""
    return max(width * dtype.itemsize // 64, 1)


def multiply(
    scope: CpuScope,
    rows: Sequence[Pointer],
    panel: Pointer,
    width: int,
    depth: Sequence[DepthLoop],
    most_unrolled: int = _MOST_UNROLLED,
    ahead: Upcoming | None = None,
    multiplier: Multiplier = PLAIN,
) -> list[Vector]:
    """Return, for each row and then each vector of the panel, the sum over `depth` of an element times that vector.

    Each term prefetches at most one line of what is `ahead`.
    """
    lanes = scope.target.lanes(rows[0].dtype)
    zero = constant(scope.builder, 0, rows[0].dtype, lanes)
    sums = [[StackSlot(zero) for _ in range(0, width, lanes)] for _ in rows]

    def unrolled(left: Vector, right: Vector, steps: list[tuple[int, int]]) -> None:
        starts, line = [(row + left).anchored() for row in rows], (panel + right).anchored()
        if ahead:  # all at once, since among the loads they would make LLVM's scheduler spill
            fetched, per_line = (
                (ahead.start + scope.quotient(right, ahead.slowness)).anchored(),
                64 // panel.dtype.itemsize,
            )
            for first in dict.fromkeys(right_step // (ahead.slowness * per_line) for _, right_step in steps):
                prefetch(fetched + first * per_line, 1)
        totals = [[slot.get() for slot in row] for row in sums]
        # NEON multiplies by any lane of a register, so one load serves a run of steps.
        adjacent = all(same(left_step, step) for step, (left_step, _) in enumerate(steps))
        run = lanes if adjacent and len(steps) % lanes == 0 and not scope.target.is_x86 else 1
        held: dict[int, Vector] = {}
        for step, (left_step, right_step) in enumerate(steps):
            weights = [multiplier.widen((line + (right_step + j)).load(lanes), j) for j in range(0, width, lanes)]
            for number, start in enumerate(starts):
                if step % run == 0:
                    held[number] = (start + left_step).load(run)
                element = held[number].shuffle([step % run] * lanes)
                totals[number] = [multiplier.step(element, w, t) for w, t in zip(weights, totals[number])]
        for slots, row in zip(sums, totals):
            for slot, total in zip(slots, row):
                slot.set(total)

    loops, steps, most_steps = _merged(depth), [(0, 0)], most_unrolled // (len(rows) * len(sums[0]))
    while loops and type(trips := loops[-1].trips) is int and trips * len(steps) <= most_steps:
        steps = _repeated(steps, loops.pop(), trips)

    def nest(level: int, left: Vector, right: Vector) -> None:
        if level == len(loops):
            unrolled(left, right, steps)
            return
        this, done = loops[level], 0
        if type(this.trips) is Size:
            this = this._replace(trips=scope.number(this.trips))
        if level == len(loops) - 1 and (factor := power_of_two(min(most_steps, 8) // len(steps) + 1) // 2) > 1:
            done = this.trips & -factor  # type: ignore[assignment]
            with loop(scope.builder, 0, done, factor, hot=True) as k:
                unrolled(left + k * this.left_step, right + k * this.right_step, _repeated(steps, this, factor))
        if isinstance(this.trips, Vector) or done < this.trips:
            with loop(scope.builder, done, this.trips) as k:
                nest(level + 1, left + k * this.left_step, right + k * this.right_step)

    nest(0, scope.number(0), scope.number(0))
    return [slot.get() for row in sums for slot in row]


def _repeated(steps: list[tuple[int, int]], outer: DepthLoop, count: int) -> list[tuple[int, int]]:
    return [(a + k * outer.left_step, b + k * outer.right_step) for k in range(count) for a, b in steps]


def _merged(depth: Sequence[DepthLoop]) -> list[DepthLoop]:
    loops: list[DepthLoop] = []
    for inner in depth:
        trips, left_step, right_step, _ = inner
        if loops and isinstance(trips, int) and all(map(same, loops[-1][1:3], (trips * left_step, trips * right_step))):
            inner = inner._replace(trips=loops[-1].trips * trips, most=loops.pop().most * trips)
        loops.append(inner)
    return loops
