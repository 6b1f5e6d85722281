"""The template for a chain: matrix products, then maps, then row reductions and further products.

A block owns some rows, and sweeps their columns tile by tile. The first products give a tile in registers, the maps
are applied there, and the result goes into running totals or is the left operand of a second product. With a running
maximum this is FlashAttention's forward kernel, and without one it is each of the kernels of its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tracejit.codegen import scalars
from tracejit.codegen.cuda import tensor_cores
from tracejit.codegen.cuda.chain_engines import ChainTiles, Slab, Staged, WarpArithmetic, WarpgroupArithmetic
from tracejit.codegen.cuda.chain_forms import ChainForm, Terms
from tracejit.codegen.cuda.chain_scope import ChainScope, without_factor
from tracejit.codegen.cuda.instructions import barrier, computed, exchange
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, joined, loop, select
from tracejit.ir.dtypes import FLOAT32
from tracejit.ir.index import Index, Variable, volume
from tracejit.ir.loops import (
    CHAIN_ROWS,
    Buffer,
    Expression,
    Kernel,
    Role,
    Statement,
    Within,
    accesses,
    walk,
)
from tracejit.ir.ops import identity
from tracejit.ir.target import CudaTarget


class ChainTemplate:
    def __init__(self, kernel: Kernel, tiles: ChainTiles, target: CudaTarget, aligned: frozenset[Buffer]) -> None:
        self._form = form = ChainForm(kernel, target, aligned).arrange(tiles)
        self.blocks, self.threads = volume([*form.batch, form.row_tile]), form.tiles.threads

    def emit(self, scope: CudaScope) -> None:
        _ChainWriter(self._form, ChainScope(**vars(scope), chain=self._form.chain)).write()


class _ChainWriter:
    """Emits the code of one thread."""

    def __init__(self, form: ChainForm, scope: ChainScope) -> None:
        self._form, self._tiles, self._builder = form, form.tiles, scope.builder
        self._scope = scope = scope.enter([*form.batch, form.row_tile], scope.block)
        self._top = scope.counters[form.row_tile] * form.tiles.rows
        self._resident = {panel: scope.shared.take(panel.dtype, panel.elements) for panel in form.resident}
        stages = form.tiles.stages
        self._rings = {panel: scope.shared.take(panel.dtype, panel.elements * stages) for panel in form.streamed}
        self._lines = {x: scope.shared.take(x.dtype, form.tiles.columns * stages) for x in form.column_values}
        self._first, self._span = self._live_tiles()
        self._count = self._span * volume(form.outer)

    def _live_tiles(self) -> tuple[Vector, Vector]:
        """Return the first tile of columns that matters to any of the block's rows, and the number from there on."""
        form, scope, size = self._form, self._scope, self._tiles.columns
        if not form.chain.live:
            return scope.number(0), scope.number(form.column_tile.extent)
        rows = [self._clamped(form.row, self._top + row) for row in range(0, self._tiles.rows, CHAIN_ROWS)]
        starts, stops = ([scope.bind(form.row, row).evaluate(end) for row in rows] for end in form.chain.live)
        start = reduce(partial(intrinsic, "smin"), starts).convert(scope.index_dtype)
        stop = reduce(partial(intrinsic, "smax"), stops).convert(scope.index_dtype)
        first = start >> size.bit_length() - 1
        return first, (stop + (size - 1) >> size.bit_length() - 1) - first

    def _clamped(self, variable: Variable, counter: Vector, lanes: int = 1) -> Vector:
        size = self._tiles.rows if variable is self._form.row else self._tiles.columns
        return intrinsic("smin", counter, variable.extent - lanes) if variable.extent % size else counter

    def _at(self, trip: Vector) -> CudaScope:
        """Return the scope of the tile that the sweep meets on this trip."""
        scope = self._scope
        if self._form.outer:
            turn = trip.like(self._builder.udiv(trip.value, self._span.value))
            scope, trip = scope.enter(self._form.outer, turn), trip - turn * self._span
        return scope.bind(self._form.column_tile, self._first + trip)

    def _slot(self, trip: Vector) -> Vector:
        return trip.like(self._builder.urem(trip.value, trip.constant(self._tiles.stages).value))

    def _staged(self, trip: Vector) -> Staged:
        return {panel: ring + self._slot(trip) * panel.elements for panel, ring in self._rings.items()}

    def _fetch(self, trip: Vector) -> None:
        with self._builder.if_then((trip < self._count).value):
            for panel, start in self._staged(trip).items():
                panel.stage(self._at(trip), start, self._tiles.threads)
        if self._scope.capability >= (8, 0):
            tensor_cores.commit_copies(self._builder)  # even an empty group, so that waits can count

    def _await(self, leaving: int) -> None:
        if self._scope.capability >= (8, 0):
            tensor_cores.wait_for_copies(self._builder, leaving)
        if self._tiles.warpgroups:
            tensor_cores.publish_shared(self._builder)
        barrier(self._builder)

    def _read_column(self, trip: Vector) -> CudaScope:
        """Start to read what this thread's column of a coming tile needs. Return the scope that has it."""
        form, size = self._form, self._tiles.columns
        scope = self._at(intrinsic("smin", trip, self._count - 1))
        column = scope.counters[form.column_tile] * size + (scope.thread & size - 1)
        scope = scope.bind(form.column, self._clamped(form.column, column))
        for read in accesses(form.column_values):
            scope.evaluate(read)
        return scope

    def _share_column(self, scope: CudaScope, trip: Vector) -> None:
        if self._lines:
            with self._builder.if_then((scope.thread < self._tiles.columns).value):
                for x, line in self._lines.items():
                    (line + (self._slot(trip) * self._tiles.columns + scope.thread)).store(scope.evaluate(x))

    def write(self) -> None:
        form, scope, ahead = self._form, self._scope, self._tiles.stages - 1
        for panel, start in self._resident.items():
            panel.stage(scope, start, self._tiles.threads)
        with loop(self._builder, scope.number(0), ahead) as trip:
            self._fetch(trip)
            self._share_column(self._read_column(trip), trip)
        self._await(leaving=ahead - 1)
        kind = WarpgroupArithmetic if self._tiles.warpgroups else WarpArithmetic
        self._engine = engine = kind(scope, self._tiles, form.firsts, form.seconds, self._resident)
        self._rows = [scope.bind(form.row, self._clamped(form.row, self._top + row)) for row in engine.rows]
        for row in self._rows:
            row.hoist([*form.general.roots, *form.usual.roots], {access.buffer for access in form.kernel.writes})

        def slots(combine: str | None, dtype: np.dtype) -> list[StackSlot]:
            assert combine is not None
            return [StackSlot(constant(self._builder, identity(combine, dtype), dtype)) for _ in self._rows]

        self._maxima = slots("maximum", form.maximum.value.dtype) if form.maximum else []
        self._totals = [slots(statement.combine, statement.value.dtype) for statement in form.totals]
        with loop(self._builder, scope.number(0), self._count) as trip:
            tensor_cores.keep_rolled(self._builder)
            # This tile has arrived for every thread, and all are done with the slot that is filled next.
            self._await(leaving=ahead - 1)
            self._fetch(trip + ahead)
            coming, here = self._read_column(trip + ahead), self._at(trip)
            if (is_usual := self._is_usual(here)) is None:
                self._tile(here, trip, form.usual)
            else:
                with self._builder.if_else(is_usual.value) as (usual, general):
                    with usual:
                        self._tile(here, trip, form.usual)
                    with general:
                        self._tile(here, trip, form.general)
            self._share_column(coming, trip + ahead)
        self._epilogue()

    def _is_usual(self, scope: CudaScope) -> Vector | None:
        """Return whether the usual tests hold throughout the tile, and it is whole. None means always."""
        form, tiles, result = self._form, self._tiles, None
        sides = {form.row: (form.row_tile, tiles.rows), form.column: (form.column_tile, tiles.columns)}
        for test in form.chain.usual:
            (within,) = [x for x in walk([test]) if isinstance(x, Within)]
            corner = scope.first(within.index.substitute({v: Index.of(tile) * n for v, (tile, n) in sides.items()}))
            reaches = [within.index.terms.get(variable, 0) * (size - 1) for variable, (_, size) in sides.items()]
            low, high = corner + sum(min(n, 0) for n in reaches), corner + sum(max(n, 0) for n in reaches)
            holds = (low >= 0) & (high < within.extent) if test is within else (high < 0) | (low >= within.extent)
            result = both(result, holds)
        if form.column.extent % tiles.columns:
            result = both(result, scope.counters[form.column_tile] < form.column_tile.extent - 1)
        return result

    def _tile(self, here: CudaScope, trip: Vector, terms: Terms) -> None:
        form, engine, staged = self._form, self._engine, self._staged(trip)
        left_edge, lanes = here.counters[form.column_tile] * self._tiles.columns, 2 - form.column.extent % 2
        places = [(block, lane) for block in range(self._tiles.columns // 8) for lane in range(0, 2, lanes)]
        columns, present = [], []
        for block, lane in places:
            within_tile = engine.member * 2 + (8 * block + lane)
            counter = left_edge + within_tile
            is_ragged = terms is form.general and form.column.extent % self._tiles.columns
            present.append(counter < form.column.extent if is_ragged else None)
            column = here.spread(
                form.column, self._clamped(form.column, counter, lanes) if is_ragged else counter, lanes, lanes
            )
            for x, line in self._lines.items():
                column.values[x] = (line + (self._slot(trip) * self._tiles.columns + within_tile)).load(
                    lanes, aligned=True
                )
            columns.append(column)

        for slab, products in enumerate(engine.first_products(staged)):
            halves = []
            for half in (0, 1):
                row, scopes = self._rows[2 * slab + half], []
                for (block, lane), column in zip(places, columns):
                    scope, first = column.bind(form.row, row.counters[form.row]), 4 * block + 2 * half + lane
                    scope.values.update(row.values)
                    scope.values.update({dot: joined(p[first : first + lanes]) for dot, p in zip(form.dots, products)})
                    scopes.append(scope)
                halves.append(self._row(2 * slab + half, scopes, present, terms))
            weights = [
                [x for first in range(0, len(upper), 2) for x in upper[first : first + 2] + lower[first : first + 2]]
                for upper, lower in zip(*halves)
            ]
            engine.add(slab, weights, staged)
        engine.finish(staged)

    def _row(self, number: int, scopes: list[CudaScope], present: list[Vector | None], terms: Terms) -> list[Slab]:
        """Map this thread's part of one row of a tile, add it to the row's totals, and return its weights."""

        def elements(term: Expression, combine: str | None = "add") -> list[Vector]:
            assert combine is not None
            found = []
            for scope, is_present in zip(scopes, present):
                value = scope.evaluate(term).splat(scope.lanes)
                value = value if is_present is None else select(is_present, value, identity(combine, value.dtype))
                found += [value.shuffle([lane]) for lane in range(value.lanes)]
            return found

        if (maximum := self._form.maximum) and terms.maximum:
            # Rounding is monotonic, so a positive factor can be applied to the largest term alone.
            term, factor = without_factor(terms.maximum)
            largest = self._across_row("maximum", self._combined("maximum", elements(term, "maximum")))
            before = self._maxima[number].get()
            self._maxima[number].set(
                after := self._combined("maximum", [before, largest * factor if factor != 1 else largest])
            )
            shift = select(after.equal(-math.inf), 0, after)
            scale, (slab, half) = self._scope.exp(before - shift), divmod(number, 2)
            sums = [slot for product in self._engine.sums for n, slot in enumerate(product[slab]) if n >> 1 & 1 == half]
            for slot in [*sums, *[total[number] for total in self._totals]]:
                slot.set(slot.get() * scale.convert(slot.get().dtype))
            for scope in scopes:
                scope.values[maximum.target] = shift
        for (_, _, combine), term, total in zip(self._form.totals, terms.totals, self._totals):
            total[number].set(
                self._combined(combine, [total[number].get(), self._combined(combine, elements(term, combine))])
            )
        return [elements(weight) for weight in terms.weights]

    def _combined(self, combine: str | None, values: Sequence[Vector]) -> Vector:
        assert combine is not None
        if len(values) == 1:
            return values[0]
        pair = [self._combined(combine, part) for part in (values[::2], values[1::2])]
        if combine in ("maximum", "minimum") and pair[0].dtype == FLOAT32 and self._scope.capability >= (8, 0):
            return computed(f"{combine[:3]}.NaN.f32 $0, $1, $2;", FLOAT32, *pair)
        return scalars.apply(combine, *pair)

    def _across_row(self, combine: str | None, value: Vector) -> Vector:
        for distance in (1, 2):
            value = self._combined(combine, [value, exchange(value, distance)])
        return value

    def _epilogue(self) -> None:
        form, engine = self._form, self._engine
        for number, row in enumerate(self._rows):
            is_inside = (
                self._top + engine.rows[number] < form.row.extent if form.row.extent % self._tiles.rows else None
            )
            results = [
                (statement, self._across_row(statement.combine, total[number].get()))
                for statement, total in zip(form.totals, self._totals)
            ]
            maximum = self._maxima[number].get() if form.maximum else None

            def shifted(total: Vector, maximum: Vector | None = maximum) -> Vector:
                """Return a sum as it is with the row's own maximum for a shift, since -inf less -inf is NaN."""
                return total if maximum is None else select(maximum.equal(-math.inf), math.nan, total)

            results = [(statement, shifted(total)) for statement, total in results]
            if form.maximum and maximum is not None:
                results.append((form.maximum, maximum))
            is_first = both(is_inside, engine.member.equal(0))
            finished = _stored(replace(row, is_sweeping=False), is_first, results)
            if form.chain.feature is None:
                _finish(finished, is_first, form.kernel)
                continue
            finished.hoist(
                [s.value for s in form.kernel.statements if not s.combine], {a.buffer for a in form.kernel.writes}
            )
            for scope, is_valid, first in self._features(finished, form.chain.feature):
                first += 2 * (number % 2)
                sums = [
                    [slot.get() for slot in product[number // 2][first : first + scope.lanes]]
                    for product in engine.sums
                ]
                condition = both(is_inside, is_valid)
                scope = _stored(scope, condition, [(s, shifted(joined(each))) for s, each in zip(form.products, sums)])
                _finish(scope, condition, form.kernel)

    def _features(self, row: CudaScope, feature: Variable) -> Iterator[tuple[CudaScope, Vector | None, int]]:
        """Yield each run of a row's features that this thread has, whether it exists, and its place in a slab."""
        lanes = 2 - feature.extent % 2
        for start in range(0, feature.extent, 8):
            for lane in range(0, 2, lanes):
                counter, is_valid = self._engine.member * 2 + (start + lane), None
                if start + 8 > feature.extent:
                    counter, is_valid = intrinsic("smin", counter, feature.extent - lanes), counter < feature.extent
                yield row.spread(feature, counter, lanes, lanes), is_valid, start // 2 + lane


def _stored(scope: CudaScope, condition: Vector | None, stores: list[tuple[Statement, Vector]]) -> CudaScope:
    """Store what is not private to the kernel, and return a scope in which later statements find every value."""
    scope.store_if(condition, [store for store in stores if store[0].target.buffer.role is not Role.LOCAL])
    return replace(scope, values=scope.values | {statement.target: value for statement, value in stores})


def _finish(scope: CudaScope, condition: Vector | None, kernel: Kernel) -> None:
    for step in kernel.steps:
        if not step.inner_loops:
            scope = _stored(scope, condition, [(s, scope.evaluate(s.value)) for s in step.statements])
