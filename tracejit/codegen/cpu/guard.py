"""Finds the results that Winograd's method would get wrong, and computes those by the direct sum.

The method mixes all the windows of a run of rows, so its error follows the run's level: the root mean square of the
largest magnitudes in those windows. A row is safe if the largest in its own window is not much less than that, and if
both operands are far from overflow and underflow. NaN and infinity count as the largest magnitudes of all. A window of
zeros needs no sum, and is given zero.

A verdict depends on one run of rows and one panel of columns. No tiling cuts those, so threads do not change it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu.access import table
from tracejit.codegen.cpu.microkernel import depth_loops, multiply, row_starts
from tracejit.codegen.cpu.nominal import nominal, nominal_volume
from tracejit.codegen.cpu.schemes import Runs, Scheme
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.staging import Stager, scratch
from tracejit.codegen.cpu.tiling import ProductTiling
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, lane_numbers, loop, select
from tracejit.ir.dtypes import FLOAT32
from tracejit.ir.expressions import TRUE, Read
from tracejit.ir.index import ZERO, Index, Variable, position, volume
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import exact_quotient, same

# The most that a row's magnification of rounding, times its run's level over its own largest magnitude, may be. At this
# the worst data known (equal channels, and equal weights on one tap) come near an error of 1e-4. Along a single
# axis there are too few points for their errors to average out.
_MOST_GROWTH, _MOST_GROWTH_ON_ONE_AXIS = 70, 48
# Of either operand, and of the sum. The rest of float32's range is left for the transforms.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**90

_MOST_UNROLLED = 8
_DIRECT_ROWS = 4  # at a time
_BITS, _MAGNITUDE, _ONE = np.dtype(np.int32), 0x7FFFFFFF, 0x3F800000

_TripCounts = Mapping[Variable, Vector | int]


def largest_magnitude(bits: Vector, values: Iterable[Vector]) -> Vector:
    """Return the largest of `bits` and of the bits of each abs(value).

    As integers they keep their order, with NaN last.
    """
    return reduce(lambda most, value: intrinsic("smax", most, value.view(_BITS) & _MAGNITUDE), values, bits)


class RowSafety(NamedTuple):
    """Which of a task's rows Winograd's method is safe for, against one panel."""

    lowest: Vector  # the range of safe ratings
    highest: Vector
    any_replaced: Vector
    direct_rows: Vector  # how many are listed

    def replaces(self, rating: Vector) -> Vector:
        return ~((rating >= self.lowest) & (rating <= self.highest))

    def is_zero(self, rating: Vector) -> Vector:
        return rating.equal(0) & (self.highest > 0)


class AccuracyGuard:
    """Emits the checks of one task, in the order of its methods.

    A row's rating is the largest magnitude in its window, or NaN if that is too far below its run's level.
    """

    def __init__(
        self, scope: CpuScope, kernel: Kernel, scheme: Scheme, tiles: ProductTiling, stager: Stager, width: int
    ):
        assert kernel.product is not None
        self._kernel, self._product, self._scheme, self._tiles = kernel, kernel.product, scheme, tiles
        self._stager, self._width, self._lanes = stager, width, scope.target.lanes(FLOAT32)
        self._rows = volume(tiles.rows.locals)
        self._ratings = scope.scratch.take(FLOAT32, self._rows + self._lanes)
        self._listed = scope.scratch.take(np.dtype(np.int64), self._rows)
        self._direct = scope.scratch.take(FLOAT32, stager.panel.extent * self._rows * width)
        self.column_peaks = scratch(scope, _BITS, stager.panel.extent * width)  # filled as the panels are transformed
        with loop(scope.builder, 0, stager.panel.extent * width, width) as column:
            (scope.pointers[self.column_peaks] + column).store(constant(scope.builder, 0, _BITS, width))

    def rate_rows(self, scope: CpuScope, image: Read, rows: Runs, block: Vector) -> None:
        """Take one block of the staged left operand into account. After the last, every row has its rating."""
        own, read = self._window_peaks(scope, image, block > 0)
        windows = self._scheme.windows
        places = {local: Variable(w.algorithm.outputs) for w in windows if (local := self._tiles.local(w.row))}
        at = rows.firsts | {local: rows.firsts[local] + Index.of(place) for local, place in places.items()}
        lanes = 1 if self._scheme.channel in self._product.rows else self._lanes
        growth = self._scheme.worst_magnifications / (_MOST_GROWTH if len(windows) > 1 else _MOST_GROWTH_ON_ONE_AXIS)
        shares = table(scope.builder, growth.astype(FLOAT32))  # of its run's level, which each row must reach

        def peak(scope: CpuScope, peaks: Read) -> Vector:
            return _pointer(scope, peaks, peaks.offset.substitute(at)).load(lanes).reduced("smax").view(FLOAT32)

        def rating_of(scope: CpuScope) -> Pointer:
            return self._ratings + scope.first(position(self._tiles.rows.locals).substitute(at))

        last = block.equal(volume(self._tiles.depth.tiles) - 1)
        with scope.builder.if_then(last.value):
            (self._ratings + self._rows).store(constant(scope.builder, 1, FLOAT32, self._lanes))
            with scope.loops(_whole(rows.variables)) as run:
                squares = StackSlot(constant(scope.builder, 0, np.float64))
                with run.loops(_whole(places.values())) as row:
                    rating_of(row).store(rating := peak(row, own))
                    seen = (rating if read is own else peak(row, read)).convert(np.float64)
                    squares.set(squares.get() + seen * seen)
                level = intrinsic("sqrt", squares.get() * (1 / growth.size)).convert(FLOAT32)
                with run.loops(_whole(places.values())) as row:
                    rating, share = rating_of(row).load(), (shares + row.first(position([*places.values()]))).load()
                    rating = select((rating >= level * share) | rating.equal(0), rating, math.nan)
                    for local, limit in self._tiles.rows.dynamic_bounds.items():  # rows beyond the end are never stored
                        rating = select(row.first(limit - at[local]) > 0, rating, 1)
                    rating_of(row).store(rating)

    def _window_peaks(self, scope: CpuScope, image: Read, adding: Vector) -> tuple[Read, Read]:
        """Return, for each row, the largest magnitude in its window, and in what Winograd's method reads of the window.

        The second also covers the padding of ragged runs. The axes are reduced one at a time, in vectors along the
        channel, and those that shrink most go first. If the channel is part of the depth, its lanes are left apart.
        """
        product, lengths, channel = self._product, self._scheme.runs, self._tiles.local(self._scheme.channel)
        assert channel is not None
        exact = dict(zip(product.depth, self._stager.depth_counts(scope).items()))
        covered = {}
        for variable, (local, _) in exact.items():
            length, limit = lengths.get(variable, 1), self._tiles.depth.dynamic_bounds.get(local)
            covered[variable] = local, scope.count(local, limit and (limit + length - 1) // length * length)

        boxes = dict(zip(self._stager.boxes, product.left_index))
        kept = {box: [v for v in self._tiles.rows.locals if v in box.inside.variables] for box in boxes}
        swept = {box: [v for v in product.depth if v in index.variables] for box, index in boxes.items()}
        axes = {box: [box.local] if swept[box] else kept[box] for box in boxes}
        plain = {box.local: box.inside for box in boxes if not swept[box]}
        own = read = Read(image.buffer, image.offset.substitute(plain), TRUE)
        order = sorted(filter(swept.get, boxes), key=lambda box: nominal_volume(kept[box]) / nominal(box.local.extent))
        order.sort(key=lambda box: channel not in box.inside.variables)
        for box in order:
            others = [v for other in boxes if other is not box for v in axes[other] if not same(v.extent, 1)]
            others.sort(key=lambda variable: -nominal(own.offset.terms[variable]))
            axes[box] = kept[box]
            ragged = any(v in self._kernel.dynamic_bounds or _is_ragged(v, lengths.get(v, 1)) for v in swept[box])
            reduced = []
            for source, counts in [(own, exact), (read, covered)][: 1 + (ragged or own is not read)]:
                source = Read(source.buffer, source.offset.substitute({box.local: box.inside}), TRUE)
                inner = dict(counts[variable] for variable in swept[box])
                reduced.append(self._reduced(scope, source, others, kept[box], inner, box is order[-1] and adding))
            own, read = reduced[0], reduced[-1]
        return own, read

    def _reduced(
        self,
        scope: CpuScope,
        source: Read,
        outer: Sequence[Variable],
        rows: Sequence[Variable],
        inner: _TripCounts,
        adding: Vector | bool,
    ) -> Read:
        """Return the largest magnitude over `inner`, at each point of `outer` and `rows`.

        It may be added to the last one.
        """
        builder, lanes, channel = scope.builder, self._lanes, self._tiles.local(self._scheme.channel)
        order = sorted([*outer, *rows], key=lambda variable: variable is channel)
        spread = 1 if channel in order else lanes
        target = Read(scratch(scope, _BITS, volume(order) * spread), position(order) * spread, TRUE)
        # Short loops are written out: those of the depth if they can be, and otherwise those of the rows.
        steps = {channel: lanes} if channel else {}
        taps = _written_out(inner, steps)
        beside = None if taps else _written_out(_whole(rows), steps)
        variable = self._scheme.channel
        masked = channel in inner and (_is_ragged(variable, lanes) or variable in self._kernel.dynamic_bounds)

        corner = source.offset.substitute(dict.fromkeys((taps or beside or [{}])[0], ZERO))

        def load(scope: CpuScope, start: Pointer, fixed: dict[Variable, Index]) -> Vector:
            values = (start + (source.offset.substitute(fixed) - corner).constant).load(lanes)
            if masked and channel:
                left = (inner[channel] - scope.first(Index.of(channel).substitute(fixed))).convert(_BITS)
                return select(lane_numbers(builder, _BITS, lanes) < left, values, 0)
            return values

        with scope.loops(_whole(outer if beside else [*outer, *rows]), steps) as point:
            peaks = [(row, StackSlot(constant(builder, 0, _BITS, lanes))) for row in beside or [{}]]
            with point.loops({} if taps else inner, steps) as inside:
                start = _pointer(inside, source, corner)
                for row, peak in peaks:
                    peak.set(largest_magnitude(peak.get(), [load(inside, start, row | tap) for tap in taps or [{}]]))
            for row, peak in peaks:
                place, most = _pointer(point, target, target.offset.substitute(row)), peak.get()
                if isinstance(adding, Vector) and self._tiles.depth.tiles:
                    most = intrinsic("smax", most, select(adding, place.load(lanes), 0))
                place.store(most)
        return target

    def judge(self, scope: CpuScope, panel: Vector) -> RowSafety:
        """List the rows that need the direct sum. The panel's last block must have been transformed."""
        builder, lanes = scope.builder, self._lanes
        peaks = (scope.pointers[self.column_peaks] + panel * self._width).load(self._width)
        most = peaks.reduced("smax").view(FLOAT32)
        least = select(peaks.equal(0), _ONE, peaks).reduced("smin").view(FLOAT32)  # zeros are exact
        usable, terms = (most <= _LARGEST) & (least >= _SMALLEST), most * volume(self._product.depth)
        lowest = _SMALLEST / select(least < 1, least, 1)
        highest = select(usable, _LARGEST / select(terms > 1, terms, 1), 0)
        found, count = StackSlot(constant(builder, 0, _BITS, lanes)), StackSlot(scope.number(0))
        verdict = RowSafety(lowest, highest, usable, count.get())
        with loop(builder, 0, self._rows, lanes) as row:
            found.set(select(verdict.replaces((self._ratings + row).load(lanes)), 1, found.get()))
        any_replaced = found.get().not_equal(0).any()
        with builder.if_then(any_replaced.value, likely=False), loop(builder, 0, self._rows) as row:
            rating = (self._ratings + row).load()
            (self._listed + count.get()).store(row)
            count.set(count.get() + (verdict.replaces(rating) & ~verdict.is_zero(rating)).convert(np.int64))
        return RowSafety(lowest, highest, any_replaced, count.get())

    def sum_directly(
        self, scope: CpuScope, verdict: RowSafety, left: Read, right: Read, panel: Vector, block: Vector
    ) -> None:
        """Add one block to the sums of the listed rows."""
        lanes, counts = self._lanes, self._stager.depth_counts(scope)
        loops = depth_loops(counts, left.offset, right.offset)
        starts = row_starts(scope, self._tiles.rows.locals, left.offset)
        line = _pointer(scope, right, right.offset.substitute(dict.fromkeys(counts, ZERO)))
        wanted = scope.builder.if_then((verdict.direct_rows > 0).value, likely=False)
        with wanted, loop(scope.builder, 0, verdict.direct_rows, _DIRECT_ROWS) as first:
            numbers = [intrinsic("smin", first + step, verdict.direct_rows - 1) for step in range(_DIRECT_ROWS)]
            rows = [(self._listed + number).load() for number in numbers]
            windows = [
                (scope.pointers[left.buffer] + (starts + row).load().convert(np.int64)).anchored() for row in rows
            ]
            totals = multiply(scope, windows, line, self._width, loops, most_unrolled=0)
            sums = [self._sums(panel, row) for row in rows]
            places = [each + column for each in sums for column in range(0, self._width, lanes)]
            if self._tiles.depth.tiles:  # a repeated last row is read before any is stored
                totals = [total + select(block > 0, place.load(lanes), 0) for total, place in zip(totals, places)]
            for total, place in zip(totals, places):
                place.store(total)

    def replace(self, scope: CpuScope, verdict: RowSafety, results: Pointer, panel: Vector) -> None:
        """Overwrite the unsafe rows of a panel's results."""
        builder = scope.builder
        with builder.if_then(verdict.any_replaced.value, likely=False), loop(builder, 0, self._rows) as row:
            rating = (self._ratings + row).load()
            with builder.if_then(verdict.replaces(rating).value):
                sums = select(verdict.is_zero(rating), 0, self._sums(panel, row).load(self._width))
                (results + row * self._width).store(sums)

    def _sums(self, panel: Vector, row: Vector) -> Pointer:
        return (self._direct + (panel * self._rows + row) * self._width).anchored()


def _pointer(scope: CpuScope, read: Read, offset: Index) -> Pointer:
    return (scope.pointers[read.buffer] + scope.first(offset)).anchored()


def _is_ragged(variable: Variable, step: int) -> bool:
    return exact_quotient(variable.extent, step) is None


def _whole(variables: Iterable[Variable]) -> _TripCounts:
    return {variable: variable.extent for variable in variables}


def _written_out(counts: _TripCounts, steps: Mapping[Variable, int]) -> list[dict[Variable, Index]] | None:
    """Return every point of these loops, if they are known and few."""
    points: list[dict[Variable, Index]] = [{}]
    for variable, count in counts.items():
        if type(count) is not int or len(points) * count > _MOST_UNROLLED * steps.get(variable, 1):
            return None
        points = [point | {variable: Index(n)} for point in points for n in range(0, count, steps.get(variable, 1))]
    return points
