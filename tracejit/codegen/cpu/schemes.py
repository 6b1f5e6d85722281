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
from tracejit.codegen.cpu.staging import ProductTiling, backward_axes, largest
from tracejit.codegen.cpu.tiling import Tiling, column_tilings, elapsed, tile
from tracejit.ir.index import Index, Variable, ceil_divide, position, round_up, volume
from tracejit.ir.locality import rough_stride
from tracejit.ir.loops import Kernel, Product, Rewriter, accesses
from tracejit.ir.target import CpuTarget

# Of rounding errors. The customary F(4x4, 3x3) has 31, and at 20 VGG16 strays five times as far as PyTorch does.
_MOST_MAGNIFICATION = 14
_MOST_GUARDED_MAGNIFICATION = 36  # in the worst case. Beyond this, a filter can miss the default precision on even data
_MOST_POINTS = 64
_LEAST_CYCLES = 200_000  # below this the direct sum compiles sooner and loses nothing worth having
_LEAST_GAIN = 1.2

_BLOCK = 64  # runs of the depth between visits to the sums
_LEFT_BYTES = 768 << 10
_SUMS_BYTES = 2 << 20

# Cycles to stage and transform one vector at one point.
_LEFT_COST, _RIGHT_COST, _RESULT_COST = 9.0, 3.0, 3.0
_FETCH_COST = 9.0  # of the left operand, again for each task that shares it


class _WindowAxis(NamedTuple):
    row: Variable
    depth: Variable
    backwards: bool  # the index is row - depth
    algorithm: toom_cook.Algorithm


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
        return math.prod(ceil_divide(local.extent, runs.get(v, 1)) for v, local in zip(variables, locals) if local)

    def cycles(self, rows: int, depth: int, columns: int, target: CpuTarget, dtype: np.dtype) -> float:
        """Return the estimated cycles of one task, whose rows and depth are counted in runs."""
        width = target.panel_width(dtype, columns)
        columns = round_up(columns, width)
        steps = depth + 4 * ceil_divide(depth, _BLOCK)  # starting and storing a register tile is worth four
        products = round_up(rows, tile_height(target, dtype, width, rows)) * columns * steps / 2
        transforms = rows * depth * _LEFT_COST + depth * columns * _RIGHT_COST + rows * columns * _RESULT_COST
        return self.points * (products + transforms) / target.lanes(dtype)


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
            runs.variables.extend([number] * (number.extent > 1))
            if (
                local in tiling.dynamic_bounds
                and (limit := (tiling.dynamic_bounds[local] + length - 1) // length).low < number.extent
            ):
                runs.dynamic_bounds[number] = limit
    return runs


def _windows(product: Product, index: Index) -> list[_WindowAxis]:
    """Return the ways to run one axis of the left operand, if it is a window."""
    rows, depths = ([v for v in group if v in index.variables] for group in (product.rows, product.depth))
    if [index.stride(v) for v in rows] != [1] or [index.stride(v) for v in depths] not in ([1], [-1]):
        return []
    (row,), (depth,), most = rows, depths, toom_cook.MOST_POINTS
    backwards = index.stride(depth) == -1
    # Backwards, a ragged run of the depth would start before the operand does.
    return [
        _WindowAxis(row, depth, backwards, toom_cook.algorithm(outputs, taps))
        for taps in range(depth.extent if backwards else 2, min(depth.extent, most) + 1)
        for outputs in range(2, min(row.extent, most + 1 - taps) + 1)
        if taps == depth.extent or outputs == row.extent or min(row.extent, depth.extent) > most - 3
    ]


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
    moving, offsets = {*product.rows, *product.depth}, [read.offset for read in largest(accesses([product.left]))]
    costs = {
        variable: (round_up(variable.extent, lanes) > 1.25 * variable.extent, [rough_stride(o, axis) for o in offsets])
        for variable in (product.depth[0], product.rows[0])
        for axis, index in zip(product.left_axes, product.left_index)
        if variable.extent >= lanes and index.variables & moving == {variable} and index.stride(variable) == 1
    }
    return min(costs, key=costs.__getitem__, default=None)


def choose_scheme(kernel: Kernel, target: CpuTarget) -> Scheme | None:
    """Return the quickest scheme, if it is clearly quicker than the direct sum.

    It fixes the rounding, so threads play no part.
    """
    product = kernel.product
    assert product is not None
    dtype, lanes = product.left.dtype, target.lanes(product.left.dtype)
    choices = [found for index in product.left_index if (found := _windows(product, index))]
    channel = _channel(product, lanes)
    if not (product.precision != "highest" and dtype == np.float32 and choices and channel):
        return None

    rows, columns = volume(product.rows), product.column.extent
    taken = math.prod((max(limit.low, 0) + v.extent) / (2 * v.extent) for v, limit in kernel.dynamic_bounds.items())
    direct = rows * volume(product.depth) * taken * round_up(columns, target.panel_width(dtype, columns)) / (2 * lanes)

    def cycles(scheme: Scheme) -> float:
        rows, depth = scheme.count(product.rows), scheme.count(product.depth)
        row_tasks, column_tasks = ceil_divide(rows, 48), ceil_divide(columns, 256)
        task = scheme.cycles(ceil_divide(rows, row_tasks), depth, ceil_divide(columns, column_tasks), target, dtype)
        return row_tasks * column_tasks * task

    schemes = [
        Scheme(windows, channel)
        for choice in itertools.product(*[[None, *options] for options in choices])
        if (windows := tuple(filter(None, choice)))
        and math.prod(window.algorithm.magnification for window in windows) <= _MOST_MAGNIFICATION
        and math.prod(window.algorithm.points for window in windows) <= _MOST_POINTS
    ]

    def is_allowed(scheme: Scheme) -> bool:
        """Return whether a scheme's rounding errors are acceptable.

        The errors of a weight gradient's many runs average out.
        """
        if product.precision == "fast" or any(w.depth.extent > w.row.extent for w in scheme.windows):
            return True
        return bool(scheme.worst_magnifications.max() <= _MOST_GUARDED_MAGNIFICATION)

    best = next(filter(is_allowed, sorted(schemes, key=cycles)))
    return best if direct * volume(product.batch) > _LEAST_CYCLES and direct > _LEAST_GAIN * cycles(best) else None


def choose_tiles(product: Product, scheme: Scheme, width: int, target: CpuTarget) -> ProductTiling:
    dtype, runs = product.left.dtype, scheme.runs
    multiples = runs | {scheme.channel: target.lanes(dtype)} | backward_axes(product)

    def cut(variables: Sequence[Variable], count: int) -> Tiling:
        return tile(variables, count * math.prod(runs.get(v, 1) for v in variables), multiples, overhang=True)

    depth = cut(product.depth, _BLOCK)
    block, length = scheme.count(product.depth, depth), scheme.count(product.depth)

    def time(tiles: ProductTiling) -> float:
        rows, columns = scheme.count(product.rows, tiles.rows), volume(tiles.columns.locals)
        overflow = max(block / _LEFT_BYTES, columns * bool(depth.tiles) / _SUMS_BYTES) * rows * scheme.points
        tasks = volume([*product.batch, *tiles.rows.tiles, *tiles.columns.tiles])
        # A ragged tile stops early, so the work of a task is that of an average one.
        average = ceil_divide(scheme.count(product.rows), volume(tiles.rows.tiles))
        task = scheme.cycles((rows + 3 * average) // 4, length, columns, target, dtype)
        task += average * length * scheme.points * _FETCH_COST / target.lanes(dtype)
        return elapsed(tasks, task, target.threads) * max(1.0, overflow * dtype.itemsize) ** 0.25

    sizes = [size << power for power in range(7) for size in (4, 5, 6, 7)]
    row_tilings = {volume(t.locals): t for t in (cut(product.rows, size) for size in sizes)}.values()
    shares = column_tilings(product.column, width)
    return min((ProductTiling(rows, columns, depth) for rows in row_tilings for columns in shares), key=time)
