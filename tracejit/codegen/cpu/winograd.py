"""The template for products that slide a window, which trades multiplications for additions.

Wherever the left operand is indexed by `row + depth`, both variables are cut into short runs, and each pair of runs
is a small correlation that `toom_cook` does in fewer products. That leaves an ordinary matrix product for each of its
points. Convolution and its input gradient have many runs of rows and one of taps; the weight gradient is the reverse.

Both operands are transformed as they are staged, so weights take no more memory, and need not be constant.
Unless the precision is "fast", `guard` replaces the results for which the method is unsafe.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu import toom_cook
from tracejit.codegen.cpu.access import stack_array, table
from tracejit.codegen.cpu.guard import AccuracyGuard, largest_magnitude
from tracejit.codegen.cpu.microkernel import RowLoop, Upcoming, depth_loops, lines_across, tile_height
from tracejit.codegen.cpu.prefetch import Prefetcher, prefetch
from tracejit.codegen.cpu.schemes import Scheme, choose_tiles, in_runs
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import Stager, scratch
from tracejit.codegen.cpu.tiling import odd_multiple, share_of
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Operand, StackSlot, Vector, loop, select
from tracejit.ir.expressions import TRUE, Read, Role
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, dense_strides, position, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.target import CpuTarget

# Elements. With few rows the products are over before the next panel has arrived, so its transform fetches too.
_WEIGHTS_AHEAD = 1152


class _Grid(NamedTuple):
    """The vectors that one transform reads or writes: along each window, how many and how far apart."""

    start: Read
    counts: Sequence[int]
    strides: Sequence[int]


class WinogradTemplate:
    def __init__(self, kernel: Kernel, scheme: Scheme, target: CpuTarget) -> None:
        assert kernel.product is not None
        self._product, self._scheme, self._dtype = kernel.product, scheme, kernel.product.left.dtype
        self._kernel, self._lanes = kernel, target.lanes(self._dtype)
        self._width = target.panel_width(self._dtype, kernel.product.column.extent)
        self._tiles = tiles = choose_tiles(kernel.product, scheme, self._width, target)
        self._stager = Stager(kernel, tiles, self._width)
        self._rows = in_runs(kernel.product.rows, tiles.rows, scheme)
        self._depth = in_runs(kernel.product.depth, tiles.depth, scheme)
        self._height = tile_height(target, self._dtype, self._width, volume(self._rows.variables))
        self._algorithms = [window.algorithm for window in scheme.windows]
        self._row_locals = [local for w in scheme.windows if (local := tiles.rows.local(w.row))]
        self._depth_locals = [local for w in scheme.windows if (local := tiles.depth.local(w.depth))]
        self._channel = tiles.local(scheme.channel)
        self._left_order = sorted(self._rows.variables + self._depth.variables, key=lambda v: v is self._channel)
        self._point, self._lane = Variable(scheme.points), Variable(self._width)
        self.task_axes = self._stager.task_axes

    def emit(self, scope: CpuScope) -> None:
        stager, blocks, lane = self._stager, self._tiles.depth.tiles, Index.of(self._lane)
        rows = share_of(volume(self._rows.variables), self._height) * self._height
        # With one block, a panel's sums are finished at once, and the next panel can have their memory.
        kept = [stager.panel] * bool(blocks)
        sums = self._by_point(scope, position(self._rows.variables) * self._width + lane, rows * self._width, kept)
        left = self._by_point(scope, position(self._left_order), volume(self._left_order))
        results = scratch(scope, self._dtype, volume(self._tiles.rows.locals) * self._width, Role.LOCAL)
        total = Read(results, position([*self._tiles.rows.locals, self._lane]), TRUE)
        iterations, builder = self._point.extent * rows // self._height, scope.builder
        guarded = self._product.precision != "fast"
        guard = AccuracyGuard(scope, self._kernel, self._scheme, self._tiles, stager, self._width) if guarded else None

        def finish(scope: CpuScope, repair: Callable[[], None] = lambda: None) -> None:
            self._interpolate(scope, sums, total)
            repair()
            stager.epilogue(scope, total, self._lane)

        # A verdict needs the whole depth. Where that is several blocks, a panel with unsafe rows has to wait for a
        # second pass over them, which stages the operands again for the direct sums.
        passes, waiting = 2 if guard and blocks else 1, StackSlot(scope.number(0))
        with (
            loop(builder, 0, passes) as again,
            builder.if_then((again <= waiting.get()).value),
            loop(builder, 0, volume(blocks)) as block,
        ):
            inside, last, first_pass = scope.enter(blocks, block), block.equal(volume(blocks) - 1), again.equal(0)
            stager.poll(inside)
            image, staged = stager.left(inside, self._channel), stager.right(inside, self._depth_locals)
            with builder.if_then(first_pass.value, likely=True):
                if guard:
                    guard.rate_rows(inside, image, self._rows, block)
                self._transform_left(inside, stager.windows(image), left)
            upcoming = stager.for_next_block(inside, block, iterations * stager.panel.extent)
            with loop(builder, 0, stager.panels(inside)) as number:
                within = inside.bind(stager.panel, number)
                with builder.if_then(first_pass.value, likely=True):
                    soon = stager.for_epilogue(within, iterations, last, self._lane)
                    right = self._right(within, staged, guard)
                    following = self._next_panel(scope, staged, block, number) if stager.reads_panels else None
                    self._multiply(within, left, right, sums, block, upcoming + soon, following)
                with builder.if_then((last | ~first_pass).value):
                    if guard is None:
                        finish(within)
                    else:
                        verdict = guard.judge(within, number)
                        due = select(verdict.direct_rows > 0, scope.number(passes - 1), 0)  # the pass that finishes it
                        waiting.set(waiting.get() | due)
                        with builder.if_then(again.equal(due).value):
                            guard.sum_directly(within, verdict, stager.windows(image), staged, number, block)
                            with builder.if_then(last.value):
                                finish(within, lambda: guard.replace(within, verdict, scope.pointers[results], number))

    def _by_point(self, scope: CpuScope, offset: Index, size: int, outer: Sequence[Variable] = ()) -> _Grid:
        """Return a matrix for each point. An odd number of cache lines apart, they start in different sets."""
        line = 64 // self._dtype.itemsize
        pitch, counts = odd_multiple(size, line), [algorithm.points for algorithm in self._algorithms]
        buffer = scratch(scope, self._dtype, volume([*outer, self._point]) * pitch)
        start = Read(buffer, offset + position(outer) * (self._point.extent * pitch), TRUE)
        return _Grid(start, counts, [pitch * math.prod(counts[axis + 1 :]) for axis in range(len(counts))])

    def _firsts(self) -> dict[Variable, Index]:
        """Return where each run starts.

        Backwards, a run is taken from its last tap, which meets the first element of the left operand.
        """
        windows = zip(self._scheme.windows, self._depth_locals)
        lasts = {local: Index(window.algorithm.taps - 1) for window, local in windows if window.backwards}
        return self._rows.firsts | self._depth.firsts | lasts

    def _transform_left(self, scope: CpuScope, staged: Read, target: _Grid) -> None:
        source = _Grid(
            Read(staged.buffer, staged.offset.substitute(self._firsts()), TRUE),
            [algorithm.points for algorithm in self._algorithms],
            [staged.offset.terms[local] for local in self._row_locals],
        )
        # The register tile runs over every row but the outermost's ragged end, so the others are filled in.
        dynamic_bounds = self._depth.dynamic_bounds | {
            v: n for v, n in self._rows.dynamic_bounds.items() if v is self._rows.variables[0]
        }
        transforms = [algorithm.left for algorithm in self._algorithms]
        self._transform(scope, source, target, transforms, self._left_order, dynamic_bounds)

    def _right(self, scope: CpuScope, staged: Read, guard: AccuracyGuard | None) -> _Grid:
        windows = zip(self._scheme.windows, self._depth_locals)
        source = _Grid(
            Read(staged.buffer, staged.offset.substitute(self._firsts()) + Index.of(self._lane), TRUE),
            [algorithm.taps for algorithm in self._algorithms],
            [staged.offset.terms[local] * (-1 if window.backwards else 1) for window, local in windows],
        )
        order = [*self._depth.variables, self._lane]
        target = self._by_point(scope, position(order), volume(order))
        transforms = [algorithm.right for algorithm in self._algorithms]
        ahead = _WEIGHTS_AHEAD * self._stager.reads_panels
        peaks = Read(guard.column_peaks, position([self._stager.panel, self._lane]), TRUE) if guard else None
        self._transform(scope, source, target, transforms, order, self._depth.dynamic_bounds, ahead, peaks)
        return target

    def _next_panel(self, scope: CpuScope, staged: Read, block: Vector, number: Vector) -> Pointer:
        """Return the next panel of packed weights. After a block's last panel comes the next block's first."""
        panel = self._stager.panel
        ahead = scope.enter([*self._tiles.depth.tiles, panel], block * panel.extent + number + 1)
        start = staged.offset.substitute(dict.fromkeys(self._tiles.depth.locals, ZERO))
        return scope.pointers[staged.buffer] + ahead.first(start)

    def _multiply(
        self,
        scope: CpuScope,
        left: _Grid,
        right: _Grid,
        sums: _Grid,
        block: Vector,
        prefetchers: list[Prefetcher],
        following: Pointer | None,
    ) -> None:
        rows, depth, offset = self._rows, self._depth, left.start.offset
        counts = {variable: scope.count(variable, depth.dynamic_bounds.get(variable)) for variable in depth.variables}
        loops = depth_loops(counts, offset, right.start.offset)
        inner_loop = RowLoop(scope, rows.variables, rows.dynamic_bounds, offset, loops, self._height, self._width)
        corner = sums.start.offset.substitute(dict.fromkeys([*rows.variables, self._lane], ZERO))
        with loop(scope.builder, 0, self._point.extent) as point:
            left_at, right_at, sums_at = (
                scope.pointers[g.start.buffer] + point * g.strides[-1] for g in (left, right, sums)
            )
            adding = block > 0 if self._tiles.depth.tiles else None
            share = ceil_divide(volume(self._tiles.depth.locals), self._point.extent) * self._width
            ahead = Upcoming(following + point * share, lines_across(self._width, self._dtype)) if following else None
            with inner_loop.tiles() as tile:
                for prefetcher in prefetchers:
                    prefetcher.advance()
                place = sums_at + (scope.first(corner) + tile.start * self._width)
                inner_loop.multiply(tile, left_at, right_at, place, self._width, adding, ahead)

    def _interpolate(self, scope: CpuScope, sums: _Grid, total: Read) -> None:
        target = _Grid(
            Read(total.buffer, total.offset.substitute(self._rows.firsts), TRUE),
            [algorithm.outputs for algorithm in self._algorithms],
            [total.offset.terms[local] for local in self._row_locals],
        )
        transforms = [algorithm.result for algorithm in self._algorithms]
        self._transform(scope, sums, target, transforms, [*self._rows.variables, self._lane], self._rows.dynamic_bounds)

    def _transform(
        self,
        scope: CpuScope,
        source: _Grid,
        target: _Grid,
        transforms: Sequence[toom_cook.Transform],
        variables: Sequence[Variable],
        dynamic_bounds: Mapping[Variable, Index],
        ahead: int = 0,
        peaks: Read | None = None,
    ) -> None:
        """Emit one of Winograd's transforms.

        The last of `variables` is contiguous in both grids, and a whole number of vectors long.

        The source is prefetched `ahead` elements from where it is read, and `peaks` rises to its largest magnitudes.
        Each window's axis is a pass of its own, through the stack. Unrolled together they would spill as much.
        """
        trips = {variable: scope.count(variable, dynamic_bounds.get(variable)) for variable in variables}
        factor = _factors(scope, transforms, self._lanes)
        moving = [source.start, target.start, *filter(None, [peaks])]
        corners = [each.offset.substitute(dict.fromkeys(variables, ZERO)) for each in moving]
        bases = [(scope.pointers[each.buffer] + scope.first(at)).anchored() for each, at in zip(moving, corners)]
        with scope.loops(trips, {variables[-1]: self._lanes}) as inside:
            read, write, *noted = (
                (base + inside.first(each.offset - corner)).anchored()
                for each, base, corner in zip(moving, bases, corners)
            )
            counts, strides = list(source.counts), source.strides
            most = StackSlot(noted[0].load(self._lanes)) if peaks else None
            for axis, transform in enumerate(transforms):
                length, counts[axis] = counts[axis], target.counts[axis]
                into, steps = write, target.strides
                if axis < len(transforms) - 1:
                    into = stack_array(scope.builder, self._dtype, math.prod(counts) * self._lanes)
                    steps = [step * self._lanes for step in dense_strides(counts)]
                with ExitStack() as lines:
                    start, end = read, into
                    for other in (other for other in range(len(counts)) if other != axis):
                        number = lines.enter_context(loop(scope.builder, 0, counts[other]))
                        start, end = start + number * strides[other], end + number * steps[other]
                    line = [(start + place * strides[axis]).load(self._lanes) for place in range(length)]
                    for place in range(length) if ahead and not axis else ():
                        prefetch(start + (place * strides[axis] + ahead), self._lanes, level=1)
                    if most and not axis:
                        most.set(largest_magnitude(most.get(), line))
                    for place, value in enumerate(toom_cook.transformed(line, transform, factor)):
                        (end + place * steps[axis]).store(value)
                read, strides = into, steps
            if most:
                noted[0].store(most.get())


def _factors(scope: CpuScope, transforms: Sequence[toom_cook.Transform], lanes: int) -> Callable[[float], Operand]:
    """Return how the transforms get each of their factors.

    Sixteen registers cannot hold them all, and LLVM would make each anew from an address of its own. In one table of
    whole vectors, they are operands of the multiplications themselves.
    """
    if scope.target.registers > 16:
        return lambda factor: factor
    numbers = sorted({abs(number) for each in transforms for matrix in each for number in matrix.ravel().tolist()})
    start = table(scope.builder, np.repeat(np.array(numbers, np.float32), lanes)).opaque()

    def load(factor: float) -> Vector:
        magnitude = (start + numbers.index(abs(factor)) * lanes).load(lanes)
        return magnitude if factor > 0 else -magnitude

    return load
