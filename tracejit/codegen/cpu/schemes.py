"""Finds the sliding windows of a product, and chooses how the Winograd template runs and tiles them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu import toom_cook
from tracejit.codegen.cpu.microkernel import tile_height
from tracejit.codegen.cpu.staging import backward_axes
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
    share_of,
)
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Rewriter, accesses
from tracejit.ir.index import Index, Variable, ceil_divide, position, round_up, volume
from tracejit.ir.locality import rough_stride
from tracejit.ir.loops import Kernel, Product
from tracejit.ir.sizes import Size, lowest, minimum, same, value_of
from tracejit.ir.target import CpuTarget

# Of rounding errors. The customary F(4x4, 3x3) has 31, and at 20 VGG16 strays five times as far as PyTorch does.
_MOST_MAGNIFICATION = 14
_MOST_GUARDED_MAGNIFICATION = 36  # in the worst case. Beyond this, a filter can miss the default precision on even data
_MOST_POINTS = 64
_LEAST_CYCLES = 200_000  # below this the direct sum compiles sooner and loses nothing worth having
_LEAST_GAIN, _LEAST_SWITCH = 120, 104  # percent: over the direct sum, and over the scheme that suits the longest sides
_SIDES = (240, 24, 8)  # for which the candidate schemes are the best
_SHORTEST_SIDE = 5  # below this, they are chosen for the side itself

_BLOCK = 64  # runs of the depth between visits to the sums
_LEFT_BYTES = 768 << 10
_SUMS_BYTES = 2 << 20
_FEWEST_RUNS, _TYPICAL_RUNS, _MOST_RUNS = 24, 48, 72  # of the rows, in a tile
_MOST_COLUMNS = 256

# Cycles to stage and transform one vector at one point.
_LEFT_COST, _RIGHT_COST, _RESULT_COST = 9, 3, 3
_FETCH_COST = 9.0  # of the left operand, again for each task that shares it


class _WindowAxis(NamedTuple):
    row: Variable
    depth: Variable
    backwards: bool  # the index is row - depth
    algorithm: toom_cook.Algorithm
    is_deep: bool  # the depth is the longer, as in a weight gradient


class Scheme(NamedTuple):
    windows: tuple[_WindowAxis, ...]
    channel: Variable  # which the left operand's transform spreads over the lanes

    @property
    def points(self) -> int:
        return math.prod(window.algorithm.points for window in self.windows)

    @property
    def worst_magnifications(self) -> np.ndarray:
        """The worst magnification of rounding errors, for each output of a run."""
        return reduce(np.multiply.outer, [toom_cook.worst_magnifications(*w.algorithm[:2]) for w in self.windows])

    @property
    def runs(self) -> dict[Variable, int]:
        """How many values of each windowed variable go into one small correlation."""
        return {v: n for w in self.windows for v, n in ((w.row, w.algorithm.outputs), (w.depth, w.algorithm.taps))}

    def count(self, variables: Sequence[Variable], tiling: Tiling | None = None) -> int:
        """Run in all of `variables`, or in one tile of them."""
        runs, locals = self.runs, [tiling.local(v) if tiling else v for v in variables]
        return math.prod(share_of(local.extent, runs.get(v, 1)) for v, local in zip(variables, locals) if local)

    def work(self, rows: int, depth: int, columns: int, idle_rows: int = 0, tiles: tuple[int, int] = (1, 1)) -> int:
        """Return an estimate, in the multiply-adds that take as long. Rows and depth are counted in runs.

        Each operand is transformed again for each of the other's `tiles`, which are those of rows and of columns.
        """
        steps = depth + 4 * ceil_divide(depth, _BLOCK)  # starting and storing a register tile is worth four
        transforms = (rows * tiles[1] * _LEFT_COST + columns * tiles[0] * _RIGHT_COST) * depth
        return self.points * ((rows + idle_rows) * columns * steps + 2 * (transforms + rows * columns * _RESULT_COST))


class Runs(NamedTuple):
    """The loops over the runs of a tile's rows or depth."""

    variables: list[Variable]
    dynamic_bounds: dict[Variable, Index]
    firsts: dict[Variable, Index]  # each of the tile's own variables, at the start of a run


def in_runs(variables: Sequence[Variable], tiling: Tiling, scheme: Scheme) -> Runs:
    runs, lengths = Runs([], {}, {}), scheme.runs
    for variable in variables:
        if local := tiling.local(variable):
            length = lengths.get(variable, 1)
            number = Variable(local.extent // length) if length > 1 else local
            runs.firsts[local] = Index.of(number) * length
            runs.variables.extend([number] * (not same(number.extent, 1)))
            if local in tiling.dynamic_bounds:
                limit = (tiling.dynamic_bounds[local] + length - 1) // length
                runs.dynamic_bounds.update({number: limit} if lowest(limit.low - number.extent) < 0 else {})
    return runs


def _windows(product: Product, index: Index, side: int) -> dict[_WindowAxis | None, int]:
    """Return the ways to run one axis of the left operand, if it is a window, with the multiplications of each.

    The longer of its two loops is taken to be `side` long. None stands for the direct sum.
    """
    rows, depths = ([v for v in group if v in index.variables] for group in (product.rows, product.depth))
    if [index.stride(v) for v in rows] != [1] or [index.stride(v) for v in depths] not in ([1], [-1]):
        return {}
    (row,), (depth,), most = rows, depths, toom_cook.MOST_POINTS
    backwards = index.stride(depth) == -1
    long, short = (depth, row) if depth.extent > row.extent and not backwards else (row, depth)
    extents = {short: int(short.extent)}
    extents[long] = max(side, extents[short] + 1) if long.extent >= _SHORTEST_SIDE else int(long.extent)
    places, terms = extents[row], extents[depth]
    # Backwards, a ragged run of the depth would start before the operand does.
    return {None: places * terms} | {
        _WindowAxis(row, depth, backwards, toom_cook.algorithm(outputs, taps), long is depth): (
            (outputs + taps - 1) * ceil_divide(places, outputs) * ceil_divide(terms, taps)
        )
        for taps in range(terms if backwards else 2, min(terms, most) + 1)
        for outputs in range(2, min(places, most + 1 - taps) + 1)
        if taps == terms or outputs == places or min(places, terms) > most - 3
    }


def in_phases(kernel: Kernel) -> Kernel:
    """Return the same product with its strides turned into channels, so that its windows move by one.

    stride * place + tap is stride * (place + tap // stride) + tap % stride, if the taps come in whole strides.
    """
    product = kernel.product
    assert product is not None
    groups, left_axes, left_index = [list(product.rows), list(product.depth)], [], []
    mapping: dict[Variable, Index] = {}
    for axis, index in zip(product.left_axes, product.left_index):
        steps = {index.stride(v) or 0: (v, group) for group in groups for v in group if v in index.variables}
        stride, (tap, group) = max(steps, default=0), steps.get(1, (Variable(1), []))
        whole = len(steps) == len(index.terms) == 2 and 1 < stride < tap.extent and tap.extent % stride == 0
        if not whole or tap in kernel.dynamic_bounds:
            left_axes.append(axis)
            left_index.append(index)
            continue
        phase, step = Variable(stride), Variable(tap.extent // stride)
        group[group.index(tap)] = step
        group.insert(1, phase)
        left_axes += [Variable(axis.extent // stride), Variable(stride)]
        mapping |= {tap: Index.of(step) * stride + Index.of(phase), axis: position(left_axes[-2:])}
        left_index += [index.substitute(mapping) // stride, Index.of(phase)]
    rows, depth = map(tuple, groups)
    product = replace(product, rows=rows, depth=depth, left_axes=tuple(left_axes), left_index=tuple(left_index))
    return replace(kernel, product=product).rewritten(Rewriter(mapping), axes=(*product.batch, *rows, product.column))


def _channel(product: Product, lanes: int) -> Variable | None:
    """Return the outermost of the rows or of the depth, if it has an axis to itself, fills vectors, and lies closer."""
    moving, reads = {*product.rows, *product.depth}, accesses([product.left])
    offsets = [read.offset for read in sorted(reads, key=lambda read: -volume(read.variables))[:1]]
    strides = {
        variable: [rough_stride(offset, axis) for offset in offsets]
        for variable in (product.depth[0], product.rows[0])
        for axis, index in zip(product.left_axes, product.left_index)
        if index.variables & moving == {variable} and index.stride(variable) == 1
    }
    closest = sorted(strides, key=strides.__getitem__)
    wide = [variable for variable in closest if lowest(variable.extent) >= lanes or type(variable.extent) is Size]
    # The tests are made in turn, so that a batch size which plays no part gets no guard.
    filling = (v for v in wide if v.extent >= lanes and 4 * round_up(v.extent, lanes) <= 5 * v.extent)
    return next(itertools.chain(filling if wide[1:] else [], (v for v in wide if v.extent >= lanes)), None)


def _is_accurate(scheme: Scheme, precision: str) -> bool:
    """Return whether a scheme's rounding errors are acceptable. Those of a weight gradient's many runs average out."""
    windows = scheme.windows
    if math.prod(window.algorithm.magnification for window in windows) > _MOST_MAGNIFICATION:
        return False
    if precision == "fast" or any(window.is_deep for window in windows):
        return True
    return bool(scheme.worst_magnifications.max() <= _MOST_GUARDED_MAGNIFICATION)


def _fewest_multiplications(product: Product, channel: Variable, side: int) -> Scheme | None:
    ways = [found for index in product.left_index if (found := _windows(product, index, side))]
    costs = [
        (math.prod(count for _, count in each), Scheme(windows, channel))
        for each in itertools.product(*[way.items() for way in ways])
        if (windows := tuple(window for window, _ in each if window))
    ]
    schemes = [scheme for _, scheme in sorted(costs, key=lambda pair: (pair[0], pair[1].points))]
    return next((s for s in schemes if s.points <= _MOST_POINTS and _is_accurate(s, product.precision)), None)


def _least(costs: Sequence[int]) -> int:
    """Return the position of the first least cost. Its one guard holds for all the sizes that give the same."""
    best = min(range(len(costs)), key=lambda number: value_of(costs[number]))
    margins = [cost - costs[best] - (number < best) for number, cost in enumerate(costs) if number != best]
    is_least = minimum(*margins) >= 0
    assert is_least
    return best


@choice
def choose_scheme(kernel: Kernel, target: CpuTarget) -> Scheme | None:
    """Return the quickest of a few schemes, if it is clearly quicker than the direct sum.

    It fixes the rounding, so threads play no part, and constant and symbolic sizes are treated alike. The candidates
    do not depend on the size of the image or of the batch, so a kernel has few variants.
    """
    product = kernel.product
    assert product is not None
    dtype, lanes = product.left.dtype, target.lanes(product.left.dtype)
    if product.precision == "highest" or dtype != np.float32:
        return None
    if not any(_windows(product, index, _SIDES[0]) for index in product.left_index):
        return None
    if (channel := _channel(product, lanes)) is None:
        return None
    schemes = [*dict.fromkeys(filter(None, [_fewest_multiplications(product, channel, side) for side in _SIDES]))]

    columns = round_up(product.column.extent, lanes)
    direct = (volume(product.rows) + ROWS_TO_STREAM) * volume(product.depth) * columns
    for tap, limit in kernel.dynamic_bounds.items():
        if lowest(tap.extent - limit.high) >= 0:  # some phases lack it
            direct = direct * (max(limit.low, 0) + tap.extent) // (2 * tap.extent)
    if not schemes or direct * volume(product.batch) <= _LEAST_CYCLES * 2 * lanes:
        return None

    def work(scheme: Scheme) -> int:
        rows = scheme.count(product.rows)
        tiles = ceil_divide(rows, _TYPICAL_RUNS), ceil_divide(columns, _MOST_COLUMNS)
        return scheme.work(rows, scheme.count(product.depth), columns, tiles=tiles)

    costs = [work(scheme) * _LEAST_GAIN * (100 if scheme is schemes[0] else _LEAST_SWITCH) for scheme in schemes]
    return [None, *schemes][_least([direct * 100 * 100, *costs])]


def choose_tiles(product: Product, scheme: Scheme, width: int, target: CpuTarget) -> ProductTiling:
    dtype, runs = product.left.dtype, scheme.runs
    multiples = runs | {scheme.channel: target.lanes(dtype)} | backward_axes(product)

    def cut(variables: Sequence[Variable], count: int) -> Tiling:
        return even_tiles(variables, count * math.prod(runs.get(v, 1) for v in variables), multiples, overhang=True)

    # The widest panels have shorter blocks, or their transforms would fill the second-level cache.
    depth = cut(product.depth, _BLOCK // 2 if target.vector_bytes == 64 else _BLOCK)
    block, length = scheme.count(product.depth, depth), scheme.count(product.depth)
    if has_symbolic_loops(product):
        count, limits = scheme.count(product.rows), TileLimits(_FEWEST_RUNS, _MOST_RUNS, _MOST_COLUMNS // width)
        cycles = volume(product.batch) * scheme.work(count, length, product.column.extent) // (2 * target.lanes(dtype))

        def rows_of(count: int) -> Tiling:
            return even_tiles(product.rows, count, multiples, overhang=True, units=runs)

        return ProductTiling(*balanced(product, count, rows_of, width, limits, cycles, target.threads), depth)

    def time(tiles: ProductTiling) -> float:
        rows, columns = scheme.count(product.rows, tiles.rows), volume(tiles.columns.locals)
        overflow = max(block / _LEFT_BYTES, columns * bool(depth.tiles) / _SUMS_BYTES) * rows * scheme.points
        tasks = volume([*product.batch, *tiles.rows.tiles, *tiles.columns.tiles])
        # A ragged tile stops early, so the work of a task is that of an average one.
        average = ceil_divide(scheme.count(product.rows), volume(tiles.rows.tiles))
        typical = (rows + 3 * average) // 4
        idle = -typical % tile_height(target, dtype, width, typical)
        task = scheme.work(typical, length, round_up(columns, width), idle) / (2 * target.lanes(dtype))
        task += average * length * scheme.points * _FETCH_COST / target.lanes(dtype)
        return elapsed(tasks, task, target.threads) * max(1.0, overflow * dtype.itemsize) ** 0.25

    sizes = [size << power for power in range(7) for size in (4, 5, 6, 7)]
    row_tilings = {volume(t.locals): t for t in (cut(product.rows, size) for size in sizes)}.values()
    shares = column_tilings(product.column, width)
    return min((ProductTiling(rows, columns, depth) for rows in row_tilings for columns in shares), key=time)
