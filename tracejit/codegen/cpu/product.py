"""The template for products. A task owns one tile of rows and columns. For each block of the depth it

1. evaluates the part of the left operand that the tile sees into scratch memory: padding, a change of
   layout and any fused prologue happen here, once per element rather than once per window;
2. does the same for the right operand, in panels, unless that was packed in advance;
3. runs the register tile over both, adding into a tile of sums that stays in the cache.

Then the epilogue runs over the sums. Steps 1 and 2 and the epilogue are ordinary loop nests.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from tracejit.codegen.cpu.microkernel import DepthLoop, multiply, tile_height
from tracejit.codegen.cpu.nest import Nest
from tracejit.codegen.cpu.prefetch import Prefetcher
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import Tiling, tile
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, Slot, Vector, intrinsic, loop
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, ravel, round_up, volume, weighted_sum
from tracejit.ir.locality import coalesced, contiguous_axis, in_memory_order
from tracejit.ir.loops import (
    TRUE,
    Access,
    Buffer,
    Expression,
    Kernel,
    Product,
    Read,
    Rewriter,
    Role,
    accesses,
    literal,
    single,
)
from tracejit.ir.target import CpuTarget

_PANEL_BYTES = 9 << 10  # one block of one panel stays in the first-level cache
_SUMS_BYTES = 384 << 10  # a third of that if the depth is one block, when they are all that a tile touches
_STAGED_BYTES = 192 << 10
_SHORTEST_TASK = 20_000  # cycles

# Cycles per element, for choosing tiles.
_STAGING_COST = 1.0
_STREAMING_COST = 0.15


class _Box(NamedTuple):
    """The part of one of the left operand's axes that a tile sees."""

    start: Index
    local: Variable
    inside: Index  # where a point of the tile lies in it


class _Tiles(NamedTuple):
    rows: Tiling
    columns: Tiling
    depth: Tiling

    @property
    def mapping(self) -> dict[Variable, Index]:
        return self.rows.mapping | self.columns.mapping | self.depth.mapping

    def boxes(self, product: Product) -> list[_Box]:
        boxes, locals = [], {*self.rows.locals, *self.depth.locals}
        for index in product.left_index:
            index = index.substitute(self.mapping)
            moving = Index(0, {atom: factor for atom, factor in index.terms.items() if atom in locals})
            boxes.append(_Box(index - moving + moving.low, Variable(moving.high - moving.low + 1), moving - moving.low))
        return boxes


def _choose_tiles(product: Product, width: int, target: CpuTarget) -> _Tiles:
    """The tiling with the least estimated time. The depth's blocks, which fix the rounding, never vary."""
    dtype = product.left.dtype
    # An axis that is walked backwards stays whole: a ragged block would start before the operand does.
    backwards = {v: v.extent for v in product.depth if any(i.terms.get(v, 0) < 0 for i in product.left_index)}
    points = max(_PANEL_BYTES // (2 * target.vector_bytes), volume(product.depth[-len(backwards) :]) * bool(backwards))
    depth = tile(product.depth, points, backwards)
    blocks, length = volume(depth.tiles), volume(product.depth)
    panels = ceil_divide(product.column.extent, width)

    def time(tiles: _Tiles) -> float:
        rows, columns = volume(tiles.rows.locals), round_up(volume(tiles.columns.locals), width)
        height = tile_height(target, dtype, width, rows)
        staged = volume(box.local for box in tiles.boxes(product))
        task = round_up(rows, height) * columns * length / (2 * target.lanes(dtype)) + rows * columns + 500
        task += staged * blocks * _STAGING_COST
        task += columns * length * (_STREAMING_COST if product.packed else _STREAMING_COST + _STAGING_COST)
        overflow = max(
            rows * columns * (3 if blocks == 1 else 1) / _SUMS_BYTES,
            staged / _STAGED_BYTES,
            0 if product.packed else columns * volume(depth.locals) / _STAGED_BYTES,
        )
        tasks = volume([*product.batch, *tiles.rows.tiles, *tiles.columns.tiles])
        threads = target.threads if tasks * task > 2 * _SHORTEST_TASK else 1
        rounds = ceil_divide(tasks, threads) + 0.1 * (threads > 1)
        return rounds * task * max(1.0, overflow * dtype.itemsize)

    sizes = [size << power for power in range(10) for size in (6, 8, 9)]
    row_tilings = {volume(t.locals): t for t in (tile(product.rows, size) for size in sizes)}
    shares = {ceil_divide(panels, parts) for parts in range(1, min(panels, 8) + 1)} | {1, 2, 4, 8, 16, 32}
    column_tilings = [tile([product.column], n * width, {product.column: width}) for n in sorted(shares) if n <= panels]
    return min((_Tiles(rows, columns, depth) for rows in row_tilings.values() for columns in column_tilings), key=time)


def _position(variables: list[Variable]) -> Index:
    return ravel([Index.of(variable) for variable in variables], [variable.extent for variable in variables])


def _largest(candidates: list[Access]) -> list[Access]:
    """The one that covers the most elements, if there is any."""
    return sorted(candidates, key=lambda access: -volume(access.variables))[:1]


def _scratch(scope: CpuScope, dtype: np.dtype, count: int, role: Role = Role.TEMPORARY) -> Buffer:
    buffer = Buffer(ArrayType((count,), dtype), role)
    scope.pointers[buffer] = scope.scratch.take(dtype, count)
    return buffer


def _run(scope: CpuScope, kernel: Kernel) -> None:
    kernel = coalesced(replace(kernel, axes=in_memory_order(kernel, [v for v in kernel.axes if v.extent > 1])))
    Nest(kernel, contiguous_axis(kernel), scope.target).emit(scope.nested())


class ProductTemplate:
    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        assert kernel.product is not None
        self._kernel, self._product, self._dtype = kernel, kernel.product, kernel.product.left.dtype
        self._width = target.panel_width(self._dtype, self._product.column.extent)
        self._tiles = _choose_tiles(self._product, self._width, target)
        self._rows, self._columns, self._depth = self._tiles
        self._height = tile_height(target, self._dtype, self._width, volume(self._rows.locals))
        (self._column,) = self._columns.locals
        self._panel = Variable(ceil_divide(self._column.extent, self._width))
        self.task_axes = [*self._product.batch, *self._rows.tiles, *self._columns.tiles]

    def emit(self, scope: CpuScope) -> None:
        # A pitch that is a large power of two would put a column of sums in a single cache set.
        pitch = self._panel.extent * self._width
        pitch += scope.target.lanes(self._dtype) * (pitch * self._dtype.itemsize % 512 == 0)
        sums = _scratch(scope, self._dtype, round_up(volume(self._rows.locals), self._height) * pitch, Role.LOCAL)
        with loop(scope.builder, 0, volume(self._depth.tiles)) as block:
            inside = scope.enter(self._depth.tiles, block)
            left, right = self._stage_left(inside), self._stage_right(inside)
            self._accumulate(inside, left, right, scope.pointers[sums], pitch, block)
        self._epilogue(scope, Read(sums, _position(self._rows.locals) * pitch + Index.of(self._column), TRUE))

    def _stage_left(self, scope: CpuScope) -> Read:
        """The staged tile keeps the source's own axis order, which makes staging a contiguous copy."""
        product, boxes = self._product, self._tiles.boxes(self._product)
        axes = dict(zip(product.left_axes, boxes))
        value = Rewriter({axis: box.start + Index.of(box.local) for axis, box in axes.items()})(product.left)
        order = [box.local for box in boxes]
        for leader in _largest(accesses([value])):
            order = list(in_memory_order(single(leader, value, order), order))
        strides, size = {}, 1
        for variable in reversed(order):
            size += 16 * (size * self._dtype.itemsize % 2048 == 0)
            strides[variable], size = size, size * variable.extent
        buffer = _scratch(scope, self._dtype, size)
        place = Read(buffer, weighted_sum(map(Index.of, strides), strides.values()), TRUE)
        limits = {b.local: b.start * -1 + a.extent for a, b in axes.items() if b.start.high + b.local.extent > a.extent}
        _run(scope, single(place, value, order, limits=limits))
        return Read(buffer, weighted_sum([box.inside for box in boxes], [strides[box.local] for box in boxes]), TRUE)

    def _stage_right(self, scope: CpuScope) -> Read:
        """Where the panels start, in terms of the panel and the depth."""
        column, width, panel = self._product.column, self._width, Index.of(self._panel)
        start = self._columns.start(column) + panel * width
        if self._product.packed:
            return Rewriter(self._depth.mapping | {column: start})(self._product.right)
        pitch = (volume(self._depth.locals) | 1) * width  # odd, so that the panels start in different cache sets
        buffer = _scratch(scope, self._dtype, self._panel.extent * pitch)
        line = panel * pitch + _position(self._depth.locals) * width
        # Whole panels first, then the ragged one. Its spare lanes are zeroed, lest they hold slow subnormals.
        whole, rest = divmod(column.extent, width)
        ahead = self._columns.start(column) // width * -1 + whole

        def stage(value: Expression, lane: Variable, mapping: dict[Variable, Index], *loops: Variable) -> None:
            mapping = mapping | self._depth.mapping | {column: start.substitute(mapping) + Index.of(lane)}
            place = Read(buffer, line.substitute(mapping) + Index.of(lane), TRUE)
            limits = self._depth.limits | {variable: ahead for variable in loops if ahead.low < variable.extent}
            _run(scope, single(place, Rewriter(mapping)(value), [*loops, *self._depth.locals, lane], limits=limits))

        if whole:
            with scope.builder.if_then((scope.first(ahead) > 0).value):
                stage(self._product.right, Variable(width), {}, self._panel)
        if rest:
            with scope.builder.if_then((scope.first(ahead) < self._panel.extent).value):
                stage(literal(0, self._dtype), Variable(width), {self._panel: ahead})
                stage(self._product.right, Variable(rest), {self._panel: ahead})
        return Read(buffer, line, TRUE)

    def _accumulate(self, scope: CpuScope, left: Read, right: Read, sums: Pointer, pitch: int, block: Vector) -> None:
        depth, builder, locals = self._depth, scope.builder, self._rows.locals
        loops = []
        for variable in self._product.depth:
            local = next((v for v in depth.locals if v in depth.mapping[variable].terms), Variable(1))
            limit = self._kernel.limits.get(variable)
            trips = scope.count(local, depth.limits.get(local), limit and limit - depth.start(variable))
            loops.append(DepthLoop(trips, left.offset.terms.get(local, 0), right.offset.terms.get(local, 0)))
        row_count = scope.number(1)
        for variable in locals:
            row_count *= scope.count(variable, self._rows.limits.get(variable))
        starts = self._row_starts(scope, left.offset)
        columns = scope.count(self._column, self._columns.limits.get(self._column))
        first_line = right.offset.substitute(dict.fromkeys(depth.locals, ZERO))

        row_tiles = ceil_divide(volume(locals), self._height)
        upcoming = self._upcoming(scope, block, row_tiles * self._panel.extent)

        with loop(builder, 0, columns, self._width) as column:
            number = column.like(builder.udiv(column.value, column.constant(self._width).value))
            panel = scope.pointers[right.buffer] + scope.bind(self._panel, number).first(first_line)
            following = Prefetcher(scope.bind(self._panel, number + 1), right, depth.locals, row_tiles)
            with loop(builder, 0, row_count, self._height) as row:
                for prefetcher in upcoming + [following] * (self._product.packed and self._panel.extent > 1):
                    prefetcher.advance()
                numbers = [row + step for step in range(self._height)]
                if self._rows.limits:
                    numbers = [intrinsic("smin", number, row_count - 1) for number in numbers]
                rows = [scope.pointers[left.buffer] + (starts + n).load().convert(np.int64) for n in numbers]
                corner = sums + (row * pitch + column)
                lanes = scope.target.lanes(self._dtype)
                places = [corner + (i * pitch + j) for i in range(self._height) for j in range(0, self._width, lanes)]
                totals = [Slot(total) for total in multiply(scope, rows, panel, self._width, loops)]
                if depth.tiles:
                    with builder.if_then((block > 0).value):
                        for total, place in zip(totals, places):
                            total.set(total.get() + place.load(lanes))
                for total, place in zip(totals, places):
                    place.store(total.get())

    def _upcoming(self, scope: CpuScope, block: Vector, turns: int) -> list[Prefetcher]:
        """For what the next block stages, which may be the next task's first, and what this task stores."""
        product, depth, tiles = self._product, self._depth, self._tiles
        tasks, blocks = _position(self.task_axes), volume(depth.tiles)
        ahead = scope.enter([*self.task_axes, *depth.tiles], scope.first(tasks * blocks) + block + 1)
        boxes = tiles.boxes(product)
        left = Rewriter({a: box.start + Index.of(box.local) for a, box in zip(product.left_axes, boxes)})(product.left)
        right = Rewriter(tiles.mapping)(product.right)
        regions = [(ahead, read, [box.local for box in boxes]) for read in _largest(accesses([left]))]
        if not product.packed:
            regions += [(ahead, read, [*depth.locals, self._column]) for read in _largest(accesses([right]))]
        if blocks == 1:
            stores = [Rewriter(tiles.mapping)(store) for store in self._kernel.writes]
            regions += [(scope, store, [*self._rows.locals, self._column]) for store in _largest(stores)]
        return [Prefetcher(*region, turns) for region in regions]

    def _row_starts(self, scope: CpuScope, offset: Index) -> Pointer:
        """A constant table of where each row of a tile starts in the staged operand.

        Rows past the end repeat the last one, so a ragged register tile needs no code of its own.
        """
        starts = np.array(offset.constant)
        for variable in self._rows.locals:
            starts = np.add.outer(starts, np.arange(variable.extent) * offset.terms.get(variable, 0))
        starts = np.pad(starts.ravel(), (0, self._height), mode="edge")
        kind = ir.ArrayType(INT32, len(starts))
        table = ir.GlobalVariable(scope.builder.module, kind, "row_starts")
        table.initializer, table.global_constant, table.linkage = (kind(starts.tolist()), True, "private")
        return Pointer(scope.builder, scope.builder.bitcast(table, ir.IntType(8).as_pointer()), np.dtype(np.int32))

    def _epilogue(self, scope: CpuScope, total: Read) -> None:
        def found(read: Read) -> Expression:
            return total if read.buffer is self._product.result else read

        tiled = replace(self._kernel, product=None, limits={}).rewritten(Rewriter(self._tiles.mapping, found))
        limits = self._rows.limits | self._columns.limits
        _run(scope, replace(tiled, axes=(*self._rows.locals, self._column), limits=limits))
