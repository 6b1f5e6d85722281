"""The direct template for products. A task owns one tile of rows and columns.

For each block of the depth, the right operand's panels stay in the second-level cache, and a few rows of the left at a
time meet them all in the register tile. After the last block, the epilogue takes those rows at once.

Of a symmetric product only the lower triangle is summed, and the epilogue runs a second time for its mirror image.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu.direct_tiles import choose_direct_tiles, oriented, panel_width
from tracejit.codegen.cpu.dots import (
    as_words,
    dot_instruction,
    least_magnitude,
    multiply_add,
    needs_subnormals,
    widening_dot,
)
from tracejit.codegen.cpu.lanes import may_reach
from tracejit.codegen.cpu.microkernel import (
    Multiplier,
    RowLoop,
    RowTile,
    Upcoming,
    depth_loops,
    lines_across,
    tile_height,
)
from tracejit.codegen.cpu.prefetch import Prefetcher
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import Stager, largest, scratch, viewed
from tracejit.codegen.cpu.tiling import odd_multiple
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Vector, intrinsic, loop
from tracejit.ir.expressions import TRUE, Apply, Expression, Read, Rewriter, Role, accesses, walk
from tracejit.ir.index import ZERO, Index, Variable, position, round_up, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size, same
from tracejit.ir.target import CpuTarget

_ROWS_WORTH_A_LOOK = 4
_SLOWEST_PREFETCH = 16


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
        kernel, self._term = as_words(oriented(kernel))
        assert kernel.product is not None
        self._kernel, self._product, self._dtype = kernel, kernel.product, kernel.product.result.type.dtype
        self._width = panel_width(self._product, target)
        self._tiles = tiles = choose_direct_tiles(self._product, self._term, self._width, target)
        self._rows, self._depth = tiles.rows, tiles.depth
        self._stager = Stager(kernel, tiles, self._width, self._term, in_place=True)
        self._height = tile_height(target, self._dtype, self._width, volume(self._rows.locals))
        # Arrays that run along the rows have to be transposed, which takes a whole tile.
        offsets = [access.offset for access in self._stager.epilogue_arrays()]
        is_across = any(offset.is_contiguous(row) for offset in offsets for row in self._product.rows)
        self._finishes_rows = self._product.symmetric or not is_across
        self._keeps_sums = self._product.symmetric or is_across or bool(self._depth.tiles)
        # A pitch that is a large power of two would put a column of sums in a single cache set.
        pitch, lanes = self._stager.panel.extent * self._width, target.lanes(self._dtype)
        if type(pitch) is Size:
            self._pitch = odd_multiple(pitch, lanes)
        else:
            self._pitch = pitch + lanes * (pitch * self._dtype.itemsize % 512 == 0)
        self.task_axes = self._stager.task_axes

    def emit(self, scope: CpuScope) -> None:
        stager, is_symmetric = self._stager, self._product.symmetric
        line = Variable(round_up(volume(self._rows.locals), self._height) if self._keeps_sums else self._height)
        buffer = scratch(scope, self._dtype, line.extent * self._pitch, Role.LOCAL)
        sums = Read(buffer, Index.of(line) * self._pitch + Index.of(stager.column), TRUE)
        is_wanted = self._diagonal(scope) + volume(self._rows.locals) > 0 if is_symmetric else None
        with nullcontext() if is_wanted is None else scope.builder.if_then(is_wanted.value):
            widening = self._widening(scope)
            with loop(scope.builder, 0, volume(self._depth.tiles)) as block:
                stager.poll(inside := scope.enter(self._depth.tiles, block))
                self._add_block(inside, block, widening, sums, line)
            if is_symmetric:
                self._mirror(scope, sums, line)
            elif not self._finishes_rows:
                stager.epilogue(scope, Rewriter({line: position(self._rows.locals)})(sums))

    def _widening(self, scope: CpuScope) -> _Widening | None:
        """Return how the register tile widens packed weights itself, if it is the only one that a copy would serve."""
        product, stager = self._product, self._stager
        if not product.packed or stager.reads_panels or self._term or not same(volume(self._rows.locals), self._height):
            return None
        (weights,) = largest(accesses([product.right]))
        if (scales := _scales(product.right, weights, product.depth)) is None:
            return None
        staged = {x: stager.staged_panels(scope, x, (), {}) for x in scales if product.column in x.variables}
        return _Widening(product.right, weights, staged)

    def _add_block(
        self, scope: CpuScope, block: Vector, widening: _Widening | None, sums: Read, line: Variable
    ) -> None:
        stager, rows, depth, builder = self._stager, self._rows, self._depth, scope.builder
        image = stager.left_in_place(scope) if stager.reads_in_place else stager.left(scope)
        right = stager.packed_panels(scope, widening.weights) if widening else stager.right(scope)
        left, is_last = stager.windows(image), block.equal(volume(depth.tiles) - 1)
        loops = depth_loops(stager.depth_counts(scope), left.offset, right.offset)
        # The innermost loop is unrolled, so it must not be a short one whose length is unknown.
        if self._kernel.dynamic_bounds.keys() & set(self._product.depth[1:]):
            loops.append(loops.pop(0))
        row_loop = RowLoop(scope, rows.locals, rows.dynamic_bounds, left.offset, loops, self._height, self._width)
        prefetchers = [] if widening else stager.for_next_block(scope, block, row_loop.iterations * stager.panel.extent)
        prefetchers += self._for_next_rows(scope, left, row_loop.iterations)
        is_tiny, panels = self._needs_subnormals(scope, image, right), stager.panels(scope)
        with row_loop.tiles(stager.panel.extent) as tile:
            first = tile.start if self._keeps_sums else scope.number(0)
            if self._product.symmetric:
                needed = intrinsic("smax", self._diagonal(scope) + tile.stop + (self._width - 1), 0)
                panels = intrinsic("smin", scope.quotient(needed, self._width), panels)
            with loop(builder, 0, panels) as number:
                for prefetcher in prefetchers:
                    prefetcher.advance()
                inside = scope.bind(stager.panel, number)
                place = scope.pointers[sums.buffer] + (first * self._pitch + number * self._width)
                operands = scope.pointers[left.buffer], self._panel(inside, right), place, self._pitch
                multiply = partial(row_loop.multiply, tile, *operands, block > 0 if depth.tiles else None)
                ahead = self._next_weights(inside, right, block, tile, row_loop.iterations)
                self._multiply(inside, partial(multiply, ahead), widening, is_tiny)
            if self._finishes_rows:
                with builder.if_then(is_last.value), loop(builder, tile.start, tile.stop) as row:
                    self._finish_row(scope.enter(rows.locals, row).bind(line, row - tile.start + first), sums)

    def _for_next_rows(self, scope: CpuScope, left: Read, tiles: int) -> list[Prefetcher]:
        """Return a prefetcher that keeps one register tile ahead, if the left operand's rows are read in place."""
        rows, depth = self._rows.locals, self._depth.locals
        if not self._stager.reads_in_place or same(tiles, 1) or not any(map(left.offset.is_contiguous, depth)):
            return []
        below = Rewriter({rows[-1]: Index.of(rows[-1]) + self._height})(left)
        return [Prefetcher(scope, below, [*rows, *depth], tiles * self._stager.panel.extent)]

    def _panel(self, scope: CpuScope, right: Read) -> Pointer:
        first_line = right.offset.substitute(dict.fromkeys(self._depth.locals, ZERO))
        return scope.pointers[right.buffer] + scope.first(first_line)

    def _next_weights(self, scope: CpuScope, right: Read, block: Vector, tile: RowTile, tiles: int) -> Upcoming | None:
        """Return this register tile's share of the packed panel that takes this one's place in the next block."""
        stager, depth = self._stager, self._depth
        if not stager.reads_panels or same(tiles, 1):
            return None
        shares = lines_across(self._width, self._dtype)
        while type(tiles) is not Size and 2 * shares <= min(tiles, _SLOWEST_PREFETCH):
            shares *= 2
        number = scope.first(position(stager.task_axes)) * volume(depth.tiles) + block + 1
        start = self._panel(scope.enter([*stager.task_axes, *depth.tiles], number), right)
        share = volume(depth.locals) * self._width // shares
        return Upcoming(start + intrinsic("smin", tile.number, shares - 1) * share, shares)

    def _needs_subnormals(self, scope: CpuScope, image: Read, right: Read) -> Vector | None:
        """Return whether the instruction for bfloat16 may be wrong for a block, if it is to be used at all.

        That takes a look at both operands, which costs a few rows as much as the instruction saves them.
        """
        stager, lane = self._stager, Variable(self._width)
        if not self._term or self._dtype.kind != "f" or not may_reach(volume(self._rows.locals), _ROWS_WORTH_A_LOOK):
            return None
        boxes = {box.local: scope.count(box.local, stager.left_bounds.get(box.local)) for box in stager.boxes}
        panels = {stager.panel: stager.panels(scope), **stager.depth_counts(scope), lane: lane.extent}
        lanes = Read(right.buffer, right.offset + Index.of(lane), TRUE)
        return needs_subnormals(least_magnitude(scope, image, boxes), least_magnitude(scope, lanes, panels))

    def _multiply(
        self, scope: CpuScope, emit: Callable[[Multiplier], None], widening: _Widening | None, is_tiny: Vector | None
    ) -> None:
        """Emit a register tile with the arithmetic that its operands need."""
        has_vnni, is_float = scope.target.has_dot(np.dtype(np.int8)), self._dtype.kind == "f"
        multiplier = Multiplier(dot_instruction(self._product.left.dtype, has_vnni) if self._term else multiply_add)
        if widening:
            multiplier = multiplier._replace(widen=partial(widening.apply, scope))
        if not is_float and not (self._term and has_vnni):
            # Given several terms at once, LLVM regroups separate additions of integers until they spill.
            emit(multiplier._replace(most_unrolled=0))
        elif is_tiny is not None:
            with scope.builder.if_else(is_tiny.value, likely=False) as (tiny, ordinary):
                with tiny:
                    emit(Multiplier(widening_dot, most_unrolled=0))
                with ordinary:
                    emit(multiplier)
        else:
            emit(Multiplier(widening_dot) if self._term and is_float else multiplier)

    def _diagonal(self, scope: CpuScope) -> Vector:
        """Return the column of the tile at which its first row meets the diagonal."""
        (row,), column = self._product.rows, self._product.column
        return scope.first(self._rows.start(row) - self._tiles.columns.start(column))

    def _finish_row(self, scope: CpuScope, sums: Read) -> None:
        stager, bounds = self._stager, dict(self._tiles.columns.dynamic_bounds)
        if self._product.symmetric:
            (row,), column = self._product.rows, self._product.column
            bounds[stager.column] = self._rows.mapping[row] - self._tiles.columns.start(column) + 1
        stager.finish(scope, sums, self._tiles.mapping, [stager.column], bounds)

    def _mirror(self, scope: CpuScope, sums: Read, line: Variable) -> None:
        """Emit the epilogue above the diagonal. Each column of the tile's sums is a part of a row there."""
        (row,), (local,) = self._product.rows, self._rows.locals
        column, columns = self._stager.column, self._tiles.columns
        skipped, wanted, along = Variable(local.extent + 1), Variable(local.extent + 1), Variable(local.extent)
        below = Index.of(skipped) + Index.of(along)
        mapping = {row: columns.mapping[self._product.column], self._product.column: self._rows.start(row) + below}
        total = Read(viewed(scope, sums.buffer, self._dtype), sums.offset.substitute({line: below}), TRUE)
        count = scope.number(scope.count(local, self._rows.dynamic_bounds.get(local)))
        with scope.loops({column: scope.count(column, columns.dynamic_bounds.get(column))}) as inside:
            first = intrinsic("smin", intrinsic("smax", inside.counters[column] + 1 - self._diagonal(scope), 0), count)
            inside = inside.bind(skipped, first).bind(wanted, count - first)
            self._stager.finish(inside, total, mapping, [along], {along: Index.of(wanted)})
