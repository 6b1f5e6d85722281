"""The template for products that slide a window, which trades multiplications for additions.

Wherever the left operand is indexed by `row + depth`, both variables are cut into short runs, and each pair of runs
is a small correlation that `toom_cook` does in fewer products. That leaves an ordinary matrix product for each of its
points. Convolution and its input gradient have many runs of rows and one of taps; the weight gradient is the reverse.

Both operands are transformed as they are staged, so weights take no more memory, and need not be constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tracejit.codegen.cpu import toom_cook
from tracejit.codegen.cpu.access import stack_array
from tracejit.codegen.cpu.microkernel import DepthLoop, RowSweep, tile_height
from tracejit.codegen.cpu.prefetch import Prefetcher, prefetch
from tracejit.codegen.cpu.schemes import Scheme, choose_tiles
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import Stager, scratch
from tracejit.codegen.cpu.tiling import Tiling
from tracejit.codegen.vectors import Vector, loop
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, dense_strides, position, round_up, volume
from tracejit.ir.loops import TRUE, Kernel, Read, Role
from tracejit.ir.target import CpuTarget

# Elements. With few rows the products are over before the next panel has arrived, so its transform fetches too.
_WEIGHTS_AHEAD = 1152


class _Runs(NamedTuple):
    """The loops over the runs of a tile's rows or depth."""

    variables: list[Variable]
    limits: dict[Variable, Index]
    firsts: dict[Variable, Index]  # each of the tile's own variables, at the start of a run


def _runs(variables: Sequence[Variable], tiling: Tiling, scheme: Scheme) -> _Runs:
    runs, lengths = _Runs([], {}, {}), scheme.runs
    for variable in variables:
        if local := tiling.local(variable):
            length = lengths.get(variable, 1)
            number = Variable(local.extent // length) if length > 1 else local
            runs.firsts[local] = Index.of(number) * length
            runs.variables.extend([number] * (number.extent > 1))
            if local in tiling.limits and (limit := (tiling.limits[local] + length - 1) // length).low < number.extent:
                runs.limits[number] = limit
    return runs


class _Grid(NamedTuple):
    """The vectors that one transform reads or writes: along each window, how many and how far apart."""

    start: Read
    counts: Sequence[int]
    strides: Sequence[int]


class WinogradTemplate:
    def __init__(self, kernel: Kernel, scheme: Scheme, target: CpuTarget) -> None:
        assert kernel.product is not None
        self._product, self._scheme, self._dtype = kernel.product, scheme, kernel.product.left.dtype
        self._lanes = target.lanes(self._dtype)
        self._width = target.panel_width(self._dtype, kernel.product.column.extent)
        self._tiles = tiles = choose_tiles(kernel.product, scheme, self._width, target)
        self._stager = Stager(kernel, tiles, self._width)
        self._rows = _runs(kernel.product.rows, tiles.rows, scheme)
        self._depth = _runs(kernel.product.depth, tiles.depth, scheme)
        self._height = tile_height(target, self._dtype, self._width, volume(self._rows.variables))
        self._algorithms = [window.algorithm for window in scheme.windows]
        self._row_locals = [local for w in scheme.windows if (local := tiles.rows.local(w.row))]
        self._depth_locals = [local for w in scheme.windows if (local := tiles.depth.local(w.depth))]
        self._point, self._lane = Variable(scheme.points), Variable(self._width)
        self.task_axes = self._stager.task_axes

    def emit(self, scope: CpuScope) -> None:
        stager, blocks, lane = self._stager, self._tiles.depth.tiles, Index.of(self._lane)
        rows = round_up(volume(self._rows.variables), self._height)
        # With one block, a panel's sums are finished at once, and the next panel can have their memory.
        kept = [stager.panel] * bool(blocks)
        sums = self._by_point(scope, position(self._rows.variables) * self._width + lane, rows * self._width, kept)
        results = scratch(scope, self._dtype, volume(self._tiles.rows.locals) * self._width, Role.LOCAL)
        total = Read(results, position([*self._tiles.rows.locals, self._lane]), TRUE)
        turns = self._point.extent * rows // self._height

        with loop(scope.builder, 0, volume(blocks)) as block:
            inside, last = scope.enter(blocks, block), block.equal(volume(blocks) - 1)
            left, staged = self._left(inside), stager.right(inside, self._depth_locals)
            upcoming = stager.for_next_block(inside, block, turns * stager.panel.extent)
            with loop(scope.builder, 0, stager.panels(inside)) as number:
                within = inside.bind(stager.panel, number)
                soon = stager.for_epilogue(within, turns, last, self._lane)
                soon += [self._next_panel(scope, staged, block, number, turns)] if self._product.packed else []
                self._multiply(within, left, self._right(within, staged), sums, block, upcoming + soon)
                with scope.builder.if_then(last.value):
                    self._interpolate(within, sums, total)
                    stager.epilogue(within, total, self._lane)

    def _by_point(self, scope: CpuScope, offset: Index, size: int, outer: Sequence[Variable] = ()) -> _Grid:
        """A matrix for each point. An odd number of cache lines apart, they start in different sets."""
        line = 64 // self._dtype.itemsize
        pitch, counts = (ceil_divide(size, line) | 1) * line, [algorithm.points for algorithm in self._algorithms]
        buffer = scratch(scope, self._dtype, volume([*outer, self._point]) * pitch)
        start = Read(buffer, offset + position(outer) * (self._point.extent * pitch), TRUE)
        return _Grid(start, counts, [pitch * math.prod(counts[axis + 1 :]) for axis in range(len(counts))])

    def _firsts(self) -> dict[Variable, Index]:
        """Backwards, a run is taken from its last tap, which meets the first element of the left operand."""
        windows = zip(self._scheme.windows, self._depth_locals)
        lasts = {local: Index(window.algorithm.taps - 1) for window, local in windows if window.backwards}
        return self._rows.firsts | self._depth.firsts | lasts

    def _left(self, scope: CpuScope) -> _Grid:
        variable = self._scheme.channel
        channel = (self._tiles.rows if variable in self._product.rows else self._tiles.depth).local(variable)
        assert channel is not None
        staged = self._stager.left(scope, channel)
        source = _Grid(
            Read(staged.buffer, staged.offset.substitute(self._firsts()), TRUE),
            [algorithm.points for algorithm in self._algorithms],
            [staged.offset.terms[local] for local in self._row_locals],
        )
        order = sorted(self._rows.variables + self._depth.variables, key=lambda v: v is channel)
        target = self._by_point(scope, position(order), volume(order))
        # The register tile runs over every row but the outermost's ragged end, so the others are filled in.
        limits = self._depth.limits | {v: n for v, n in self._rows.limits.items() if v is self._rows.variables[0]}
        self._transform(scope, source, target, [algorithm.left for algorithm in self._algorithms], order, limits)
        return target

    def _right(self, scope: CpuScope, staged: Read) -> _Grid:
        windows = zip(self._scheme.windows, self._depth_locals)
        source = _Grid(
            Read(staged.buffer, staged.offset.substitute(self._firsts()) + Index.of(self._lane), TRUE),
            [algorithm.taps for algorithm in self._algorithms],
            [staged.offset.terms[local] * (-1 if window.backwards else 1) for window, local in windows],
        )
        order = [*self._depth.variables, self._lane]
        target = self._by_point(scope, position(order), volume(order))
        transforms = [algorithm.right for algorithm in self._algorithms]
        ahead = _WEIGHTS_AHEAD * self._product.packed
        self._transform(scope, source, target, transforms, order, self._depth.limits, ahead)
        return target

    def _next_panel(self, scope: CpuScope, staged: Read, block: Vector, number: Vector, turns: int) -> Prefetcher:
        """Of packed weights. After a block's last panel comes the next block's first."""
        panel = self._stager.panel
        ahead = scope.enter([*self._tiles.depth.tiles, panel], block * panel.extent + number + 1)
        return self._stager.for_panel(ahead, staged, turns)

    def _multiply(
        self, scope: CpuScope, left: _Grid, right: _Grid, sums: _Grid, block: Vector, prefetchers: list[Prefetcher]
    ) -> None:
        rows, depth, offset = self._rows, self._depth, left.start.offset
        loops = [
            DepthLoop(scope.count(v, depth.limits.get(v)), offset.terms[v], right.start.offset.terms[v])
            for v in depth.variables
        ]
        sweep = RowSweep(scope, rows.variables, rows.limits, offset, loops, self._height, self._width)
        corner = sums.start.offset.substitute(dict.fromkeys([*rows.variables, self._lane], ZERO))
        with loop(scope.builder, 0, self._point.extent) as point:
            left_at, right_at, sums_at = (
                scope.pointers[g.start.buffer] + point * g.strides[-1] for g in (left, right, sums)
            )
            adding = block > 0 if self._tiles.depth.tiles else None
            sweep.emit(left_at, right_at, sums_at + scope.first(corner), self._width, adding, prefetchers)

    def _interpolate(self, scope: CpuScope, sums: _Grid, total: Read) -> None:
        target = _Grid(
            Read(total.buffer, total.offset.substitute(self._rows.firsts), TRUE),
            [algorithm.outputs for algorithm in self._algorithms],
            [total.offset.terms[local] for local in self._row_locals],
        )
        transforms = [algorithm.result for algorithm in self._algorithms]
        self._transform(scope, sums, target, transforms, [*self._rows.variables, self._lane], self._rows.limits)

    def _transform(
        self,
        scope: CpuScope,
        source: _Grid,
        target: _Grid,
        transforms: Sequence[toom_cook.Transform],
        variables: Sequence[Variable],
        limits: Mapping[Variable, Index],
        ahead: int = 0,
    ) -> None:
        """The last of `variables` is contiguous in both grids, and a whole number of vectors long.

        The source is prefetched `ahead` elements from where it is read.
        Each window's axis is a pass of its own, through the stack. Unrolled together they would spill as much.
        """
        with _loops(scope, variables, limits, self._lanes) as inside:
            read, write = (
                (scope.pointers[grid.start.buffer] + inside.first(grid.start.offset)).anchored()
                for grid in (source, target)
            )
            counts, strides = list(source.counts), source.strides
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
                    for place, value in enumerate(toom_cook.transformed(line, transform)):
                        (end + place * steps[axis]).store(value)
                read, strides = into, steps


@contextmanager
def _loops(
    scope: CpuScope, variables: Sequence[Variable], limits: Mapping[Variable, Index], lanes: int
) -> Iterator[CpuScope]:
    with ExitStack() as stack:
        for variable in variables:
            count, step = scope.count(variable, limits.get(variable)), lanes if variable is variables[-1] else 1
            scope = scope.bind(variable, stack.enter_context(loop(scope.builder, 0, count, step)))
        yield scope
