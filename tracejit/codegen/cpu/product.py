"""The direct template for products. A task owns one tile of rows and columns.

For each block of the depth it stages both operands and runs the register tile over them, adding into a tile of sums
that stays in the cache. Then the epilogue runs over the sums.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu.dots import (
    as_words,
    dot_instruction,
    least_magnitude,
    multiply_add,
    needs_subnormals,
    widening_dot,
)
from tracejit.codegen.cpu.lanes import may_reach
from tracejit.codegen.cpu.microkernel import Multiplier, RowLoop, depth_loops, lines_across, tile_height
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import Stager, backward_axes, largest, scratch
from tracejit.codegen.cpu.tiling import (
    ROWS_TO_STREAM,
    ProductTiling,
    TileLimits,
    Tiling,
    balanced,
    column_tilings,
    elapsed,
    even_tiles,
    has_symbolic_loops,
    odd_multiple,
)
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, loop
from tracejit.ir.index import ZERO, Index, Variable, position, round_up, volume
from tracejit.ir.loops import TRUE, Apply, Expression, Kernel, Product, Read, Role, accesses, walk
from tracejit.ir.sizes import Size, maximum, same
from tracejit.ir.target import CpuTarget

_PANEL_BYTES = 17 << 10  # one block of one panel stays in the first-level cache
_SUMS_BYTES = 384 << 10  # a third of that if the depth is one block, when they are all that a tile touches
_STAGED_BYTES = 256 << 10
_FEW_ROWS, _MANY_WEIGHTS = 6, 1 << 18
_ROWS_WORTH_A_LOOK = 4
_WIDE = 96  # registers' worth of columns

# Of a tile that is sized at run time: the fewest and most rows, and the length of a row of sums.
_PACKED_ROWS, _STAGED_ROWS = (48, 192), (96, 288)
_MOST_COLUMN_BYTES = 1536

# Cycles per element, for choosing tiles.
_STAGING_COST = 1.0
_LEFT_COST = 2.0  # which is often padded or transposed as well, and comes from another core's cache
_STREAMING_COST = 0.15


def _choose_tiles(product: Product, width: int, target: CpuTarget) -> ProductTiling:
    """Return the tiling with the least estimated time. The depth's blocks, which fix the rounding, never vary."""
    dtype, backwards = product.result.type.dtype, backward_axes(product)
    uncut = volume(product.depth[-len(backwards) :]) if backwards else 0
    depth = even_tiles(product.depth, maximum(_PANEL_BYTES // (2 * target.vector_bytes), uncut), backwards)
    if has_symbolic_loops(product):
        return ProductTiling(*_tiles_at_run_time(product, width, target), depth)
    blocks, length = volume(depth.tiles), volume(product.depth)
    if product.packed and volume(product.rows) <= _FEW_ROWS and length * product.column.extent >= _MANY_WEIGHTS:
        # A panel to each task makes the weights one stream.
        return ProductTiling(even_tiles(product.rows, _FEW_ROWS), column_tilings(product.column, width)[0], depth)

    def time(tiles: ProductTiling, staged: int) -> float:
        rows, columns = volume(tiles.rows.locals), round_up(volume(tiles.columns.locals), width)
        height = tile_height(target, dtype, width, rows)
        task = round_up(rows, height) * columns * length / (2 * target.lanes(dtype)) + rows * columns + 500
        task += staged * blocks * _LEFT_COST
        task += columns * length * (_STREAMING_COST if product.packed else _STREAMING_COST + _STAGING_COST)
        overflow = max(
            rows * columns * (3 if blocks == 1 else 1) / _SUMS_BYTES,
            staged / _STAGED_BYTES,
            0 if product.packed else columns * volume(depth.locals) / _STAGED_BYTES,
        )
        tasks = volume([*product.batch, *tiles.rows.tiles, *tiles.columns.tiles])
        return elapsed(tasks, task, target.threads) * max(1.0, overflow * dtype.itemsize)

    sizes = [size << power for power in range(10) for size in (6, 8, 9)]
    columns, candidates = column_tilings(product.column, width), []
    for rows in {volume(t.locals): t for t in (even_tiles(product.rows, size) for size in sizes)}.values():
        staged = volume(box.local for box in ProductTiling(rows, columns[0], depth).boxes(product))
        candidates += [(ProductTiling(rows, share, depth), staged) for share in columns]
    return min(candidates, key=lambda candidate: time(*candidate))[0]


def _tiles_at_run_time(product: Product, width: int, target: CpuTarget) -> tuple[Tiling, Tiling]:
    """Return tiles of rows and columns for symbolic extents. Staging the right operand takes more rows to repay."""
    dtype, rows = product.result.type.dtype, volume(product.rows)
    height, lanes = tile_height(target, dtype, width, rows), target.lanes(dtype)
    most_panels = max(_MOST_COLUMN_BYTES // (width * dtype.itemsize), 1)
    limits = TileLimits(*(_PACKED_ROWS if product.packed else _STAGED_ROWS), most_panels)
    cycles = volume([*product.batch, product.column, *product.depth]) * (rows + ROWS_TO_STREAM) // (2 * lanes)
    multiples = {product.rows[0]: height} if len(product.rows) == 1 else {}

    def cut(points: int) -> Tiling:
        return even_tiles(product.rows, points, multiples, overhang=True)

    return balanced(product, rows, cut, width, limits, cycles, target.threads)


def _panel_width(product: Product, target: CpuTarget) -> int:
    """Return how many columns a panel has.

    In 16 registers, four rows of three load less than six rows of two, which pays if it adds little padding.
    """
    dtype, columns = product.result.type.dtype, product.column.extent
    if type(columns) is Size and not product.packed:  # two vectors waste little of any number
        return 2 * target.lanes(dtype)
    if target.registers == 16 and not product.packed and columns >= _WIDE * target.lanes(dtype):
        return 3 * target.lanes(dtype)
    return target.panel_width(dtype, columns)


class _Widening(NamedTuple):
    """A right operand that is a formula in packed narrow `weights`, and in `scales` that are staged once a task."""

    value: Expression
    weights: Expression
    scales: Mapping[Expression, Read]

    def apply(self, scope: CpuScope, loaded: Vector, column: int) -> Vector:
        values = {self.weights: loaded}
        for scale, staged in self.scales.items():
            values[scale] = (scope.pointers[staged.buffer] + scope.first(staged.offset + column)).load(loaded.lanes)
        return replace(scope, values=values).evaluate(self.value)


def _scales(right: Expression, weights: Expression, depth: Sequence[Variable]) -> list[Expression] | None:
    """Return what a right operand combines its `weights` with, unless some of that varies along the depth."""
    widening = [part for part in walk([right], {weights}) if weights in walk([part])]
    others = [x for part in widening for x in part.children if x is not weights and x not in widening]
    is_map = all(isinstance(part, Apply) for part in widening)
    return [*dict.fromkeys(others)] if is_map and all(x.variables.isdisjoint(depth) for x in others) else None


class DirectProductTemplate:
    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        kernel, self._term = as_words(kernel)
        assert kernel.product is not None
        self._kernel, self._product, self._dtype = kernel, kernel.product, kernel.product.result.type.dtype
        self._width = _panel_width(self._product, target)
        tiles = _choose_tiles(self._product, self._width, target)
        self._rows, self._depth, self._stager = tiles.rows, tiles.depth, Stager(kernel, tiles, self._width, self._term)
        self._height = tile_height(target, self._dtype, self._width, volume(self._rows.locals))
        self._is_one_tile = same(volume(self._rows.locals), self._height)
        self.task_axes = self._stager.task_axes

    def emit(self, scope: CpuScope) -> None:
        stager = self._stager
        # A pitch that is a large power of two would put a column of sums in a single cache set.
        pitch = stager.panel.extent * self._width
        if type(pitch) is Size:
            pitch = odd_multiple(pitch, scope.target.lanes(self._dtype))
        else:
            pitch += scope.target.lanes(self._dtype) * (pitch * self._dtype.itemsize % 512 == 0)
        buffer = scratch(scope, self._dtype, round_up(volume(self._rows.locals), self._height) * pitch, Role.LOCAL)
        sums = Read(buffer, position(self._rows.locals) * pitch + Index.of(stager.column), TRUE)
        widening = self._widening(scope)
        with loop(scope.builder, 0, volume(self._depth.tiles)) as block:
            stager.poll(inside := scope.enter(self._depth.tiles, block))
            image = stager.left(inside)
            right = stager.packed_panels(inside, widening.weights) if widening else stager.right(inside)
            self._accumulate(inside, image, right, widening, sums, pitch, block)
        stager.epilogue(scope, sums)

    def _widening(self, scope: CpuScope) -> _Widening | None:
        """Return how the register tile widens packed weights itself, if it is the only one that a copy would serve."""
        product, stager = self._product, self._stager
        if not product.packed or stager.reads_panels or self._term or not self._is_one_tile:
            return None
        weights = largest(accesses([product.right]))[0]
        scales = _scales(product.right, weights, product.depth)
        if scales is None:
            return None
        staged = {x: stager.staged_panels(scope, x, (), {}) for x in scales if product.column in x.variables}
        return _Widening(product.right, weights, staged)

    def _accumulate(
        self,
        scope: CpuScope,
        image: Read,
        right: Read,
        widening: _Widening | None,
        sums: Read,
        pitch: int,
        block: Vector,
    ) -> None:
        depth, stager, left = self._depth, self._stager, self._stager.windows(image)
        counts = stager.depth_counts(scope)
        loops = depth_loops(counts, left.offset, right.offset)
        # The innermost loop is unrolled, so it must not be a short one whose length is unknown.
        if self._kernel.dynamic_bounds.keys() & set(self._product.depth[1:]):
            loops.append(loops.pop(0))
        inner_loop = RowLoop(
            scope, self._rows.locals, self._rows.dynamic_bounds, left.offset, loops, self._height, self._width
        )
        first_line = right.offset.substitute(dict.fromkeys(depth.locals, ZERO))
        iterations = inner_loop.iterations * stager.panel.extent
        upcoming = [] if widening else stager.for_next_block(scope, block, iterations)
        upcoming += stager.for_epilogue(scope, iterations, block.equal(volume(depth.tiles) - 1))
        order = [*stager.task_axes, *depth.tiles, stager.panel]  # in which a thread meets the panels
        first = scope.first(position(stager.task_axes)) * volume(depth.tiles) + block
        # The instruction for bfloat16 needs a look at both operands, which costs a few rows as much as it saves.
        flushes, least = self._term and self._dtype.kind == "f", None
        if flushes and may_reach(volume(self._rows.locals), _ROWS_WORTH_A_LOOK):
            boxes = {box.local: scope.count(box.local, stager.left_bounds.get(box.local)) for box in stager.boxes}
            least = least_magnitude(scope, image, boxes)

        def panel_at(scope: CpuScope) -> Pointer:
            return scope.pointers[right.buffer] + scope.first(first_line)

        with loop(scope.builder, 0, stager.panels(scope)) as number:
            inside, following = scope.bind(stager.panel, number), None
            if stager.reads_panels and not same(inner_loop.iterations, 1):
                following = panel_at(scope.enter(order, first * stager.panel.extent + number + 1))
            operands = scope.pointers[left.buffer], panel_at(inside), scope.pointers[sums.buffer] + number * self._width
            emit = partial(inner_loop.emit, *operands, pitch, block > 0 if depth.tiles else None)
            usual = partial(emit, upcoming, following, lines_across(self._width, self._dtype))
            if least is not None:
                lane = Variable(self._width)
                panel = Read(right.buffer, right.offset + Index.of(lane), TRUE)
                is_tiny = needs_subnormals(least, least_magnitude(inside, panel, counts | {lane: lane.extent}))
                with scope.builder.if_else(is_tiny.value, likely=False) as (tiny, ordinary):
                    with tiny:
                        emit([], multiplier=Multiplier(widening_dot, most_unrolled=0))
                    with ordinary:
                        usual(self._multiplier(scope.target))
            elif flushes:
                usual(Multiplier(widening_dot))
            elif widening:
                usual(Multiplier(widen=partial(widening.apply, inside)))
            else:
                usual(self._multiplier(scope.target))

    def _multiplier(self, target: CpuTarget) -> Multiplier:
        has_vnni = target.has_dot(np.dtype(np.int8))
        step = dot_instruction(self._product.left.dtype, has_vnni) if self._term else multiply_add
        # Given several terms at once, LLVM regroups separate additions of integers until they spill.
        adds_apart = self._dtype.kind != "f" and not (self._term and has_vnni)
        return Multiplier(step, most_unrolled=0) if adds_apart else Multiplier(step)
