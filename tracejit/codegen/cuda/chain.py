"""The template for a chain: matrix products, then maps, then row reductions and further products.

A block owns some rows, and sweeps their columns tile by tile. The first products give a tile in registers, the maps
are applied there, and the result goes into running totals or is the left operand of a second product. With a running
maximum this is FlashAttention's forward kernel, and without one it is each of the kernels of its gradient.

Sums that wait for their divisor, or whose terms were scaled or split, can be spoilt where the program's own are finite.
A block that ends with a sum that is not finite therefore sweeps again, and adds the terms as the program wrote them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from typing import NamedTuple

from tracejit.codegen import scalars
from tracejit.codegen.chain_parts import is_exponential
from tracejit.codegen.cuda import tensor_cores
from tracejit.codegen.cuda.chain_engines import ChainTiles, Staged, WarpArithmetic, WarpgroupArithmetic, is_spoilt
from tracejit.codegen.cuda.chain_forms import ChainForm, TileTerms
from tracejit.codegen.cuda.chain_scope import ChainScope, without_factor
from tracejit.codegen.cuda.engines import read, write
from tracejit.codegen.cuda.instructions import barrier, computed, exchange
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import is_multiple, is_ragged
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, joined, loop, select
from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.ir.expressions import Buffer, Expression, Role, Within, accesses, walk
from tracejit.ir.graph import BOOL
from tracejit.ir.index import Index, Variable, volume
from tracejit.ir.loops import CHAIN_ROWS, Kernel, Statement
from tracejit.ir.ops import identity
from tracejit.ir.target import CudaTarget

_LONG_SWEEP = 256  # tiles

Factors = Mapping[
    Expression, Sequence[Vector]
]  # for the element that holds a sum, a factor for each of a thread's rows


class ChainTemplate:
    def __init__(self, kernel: Kernel, tiles: ChainTiles, target: CudaTarget, aligned: frozenset[Buffer]) -> None:
        self._form = form = ChainForm(kernel, target, aligned).arrange(tiles)
        self.blocks, self.threads = volume(form.batch) * form.row_tile.count, form.tiles.threads

    def emit(self, scope: CudaScope) -> None:
        _ChainWriter(self._form, ChainScope(**vars(scope), chain=self._form.chain)).write()


class _ColumnRun(NamedTuple):
    """One or two neighbouring columns that a thread has."""

    scope: CudaScope
    is_present: Vector | None
    place: int  # in a slab, for its upper row

    def in_row(self, row: CudaScope, variable: Variable) -> _ColumnRun:
        scope = self.scope.bind(variable, row.counters[variable])
        scope.values.update(row.values)
        return self._replace(scope=scope)


def _elements(runs: Sequence[_ColumnRun], term: Expression, combine: str | None) -> list[Vector]:
    """Return a term in each column, or past the end the number that `combine` ignores."""
    assert combine is not None
    found = []
    for scope, is_present, _ in runs:
        value = scope.evaluate(term).splat(scope.lanes)
        value = value if is_present is None else select(is_present, value, identity(combine, value.dtype))
        found += [value.shuffle([lane]) for lane in range(value.lanes)]
    return found


def _times(terms: list[Vector], factors: Factors | None, total: Statement, row: int) -> list[Vector]:
    """Return terms of one row of a sum, times its factor if it has one."""
    return [term * factors[total.target][row] for term in terms] if factors and total.target in factors else terms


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
        self._written = {access.buffer for access in form.kernel.writes}
        self._first, self._span = self._live_tiles()
        self._count = self._span * volume(form.outer)

    def _live_tiles(self) -> tuple[Vector, Vector]:
        """Return the first tile of columns that matters to any of the block's rows, and the number from there on."""
        form, scope, size = self._form, self._scope, self._tiles.columns
        if not form.chain.live:
            return scope.number(0), scope.number(form.column_tile.count)
        rows = [self._clamped(form.row, self._top + row) for row in range(0, self._tiles.rows, CHAIN_ROWS)]
        starts, stops = ([scope.bind(form.row, row).evaluate(end) for row in rows] for end in form.chain.live)
        start = reduce(partial(intrinsic, "smin"), starts).convert(scope.index_dtype)
        stop = reduce(partial(intrinsic, "smax"), stops).convert(scope.index_dtype)
        first = start >> size.bit_length() - 1
        return first, (stop + (size - 1) >> size.bit_length() - 1) - first

    def _clamped(self, variable: Variable, counter: Vector, lanes: int = 1) -> Vector:
        size = self._tiles.rows if variable is self._form.row else self._tiles.columns
        return intrinsic("smin", counter, variable.extent - lanes) if is_ragged(variable.extent, size) else counter

    def _at(self, trip: Vector) -> ChainScope:
        """Return the scope of the tile that the sweep meets on this trip."""
        scope = self._scope
        if self._form.outer:
            outer = trip.like(self._builder.udiv(trip.value, self._span.value))
            scope, trip = scope.enter(self._form.outer, outer), trip - outer * self._span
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

    def _await(self, arriving: Staged) -> None:
        """Wait until the oldest tile in flight is ready for every thread, and all are done with the one before."""
        if self._scope.capability >= (8, 0):
            tensor_cores.wait_for_copies(self._builder, leaving=self._tiles.stages - 2)
        for panel, start in arriving.items():
            if panel in self._form.scaled:
                panel.scale(self._scope, start, self._tiles.threads)
        if self._tiles.warpgroups:
            tensor_cores.publish_shared(self._builder)
        barrier(self._builder)

    def _read_column(self, trip: Vector) -> CudaScope:
        """Start to read what this thread's column of a coming tile needs. Return the scope that has it."""
        form, size = self._form, self._tiles.columns
        scope = self._at(intrinsic("smin", trip, self._count - 1))
        column = scope.counters[form.column_tile] * size + (scope.thread & size - 1)
        scope = scope.bind(form.column, self._clamped(form.column, column))
        for access in accesses(form.column_values):
            scope.evaluate(access)
        return scope

    def _share_column(self, scope: CudaScope, trip: Vector) -> None:
        if self._lines:
            with self._builder.if_then((scope.thread < self._tiles.columns).value):
                for x, line in self._lines.items():
                    (line + (self._slot(trip) * self._tiles.columns + scope.thread)).store(scope.evaluate(x))

    def write(self) -> None:
        form, scope = self._form, self._scope
        for panel, start in self._resident.items():
            panel.stage(scope, start, self._tiles.threads)
        self._prefetch()
        self._await(self._resident)
        kind = WarpgroupArithmetic if self._tiles.warpgroups else WarpArithmetic
        self._engine = engine = kind(scope, self._tiles, form.firsts, form.seconds, self._resident)
        self._rows = [scope.bind(form.row, self._clamped(form.row, self._top + row)) for row in engine.rows]
        for row in self._rows:
            row.hoist([*form.general.roots, *form.usual.roots], self._written)
        self._maxima = self._slots(form.maximum) if form.maximum else []
        self._totals = [self._slots(statement) for statement in form.totals]
        self._sweep()
        for product, slots in zip(form.seconds, engine.sums):
            write(slots, [[x * (1 / (product.gain * (form.gain or 1))) for x in slab] for slab in read(slots)])
        if form.gain:
            write(self._totals, [[x * (1 / form.gain) for x in total] for total in read(self._totals)])
        self._is_redone = StackSlot(constant(self._builder, False, BOOL))
        if (is_wrong := self._is_wrong()) is not None:
            with self._builder.if_then(tensor_cores.any_thread(is_wrong).value, likely=False):
                self._sweep_again()
        self._epilogue()

    def _slots(self, reduction: Statement) -> list[StackSlot]:
        """Return a running total for each of this thread's rows. A long sum is kept in float64, for its accuracy."""
        assert reduction.combine is not None
        dtype, trips = reduction.value.dtype, volume(self._form.outer) * self._form.column_tile.count
        dtype = (
            FLOAT64
            if (reduction.combine, dtype) == ("add", FLOAT32) and choice(lambda: trips > _LONG_SWEEP)()
            else dtype
        )
        return [StackSlot(constant(self._builder, identity(reduction.combine, dtype), dtype)) for _ in self._rows]

    def _totals_of_row(self, number: int) -> list[tuple[Statement, Vector]]:
        return [(s, total[number].get().convert(s.value.dtype)) for s, total in zip(self._form.totals, self._totals)]

    def _sums_of_row(self, number: int) -> list[StackSlot]:
        """Return this thread's sums of every second product in one of its rows."""
        slab, half = divmod(number, 2)
        return [slot for each in self._engine.sums for n, slot in enumerate(each[slab]) if n >> 1 & 1 == half]

    def _prefetch(self) -> None:
        with loop(self._builder, self._scope.number(0), self._tiles.stages - 1) as trip:
            self._fetch(trip)
            self._share_column(self._read_column(trip), trip)

    def _sweep(self, factors: Factors | None = None) -> None:
        """Add up every tile. A second sweep knows the maxima, and is given the `factors` that the first deferred."""
        form, ahead = self._form, self._tiles.stages - 1
        with loop(self._builder, self._scope.number(0), self._count, rolled=True) as trip:
            self._await(self._staged(trip))
            coming, here = self._read_column(trip + ahead), self._at(trip)
            if factors is not None:
                self._tile(here, trip, form.general, factors)
            elif (is_usual := self._is_usual(here)) is None:
                self._tile(here, trip, form.usual)
            else:
                with self._builder.if_else(is_usual.value) as (usual, general):
                    with usual:
                        self._tile(here, trip, form.usual)
                    with general:
                        self._tile(here, trip, form.general)
            self._share_column(coming, trip + ahead)
        for statement, total in zip(form.totals, self._totals):
            for slot in total:
                slot.set(self._across_row(statement.combine, slot.get()))

    def _is_wrong(self) -> Vector | None:
        """Return whether a sum of this thread's may have been spoilt, or None if none ever is."""
        form, found = self._form, []
        if not form.maximum and all(product.gain == 1 for product in form.seconds):
            return None
        is_weighted = [bool(form.maximum) and not is_exponential(statement.value) for statement in form.totals]
        for number in range(len(self._rows)):
            slots = self._sums_of_row(number) + [total[number] for total in compress(self._totals, is_weighted)]
            # Without a finite maximum, a row is NaN in any case.
            has_maximum = abs(self._maxima[number].get()) < math.inf if form.maximum else None
            found += [both(has_maximum, is_spoilt([slot.get() for slot in slots]))] if slots else []
        return reduce(operator.or_, found) if found else None

    def _sweep_again(self) -> None:
        form = self._form
        rows = [replace(row.nested(), is_sweeping=False) for row in self._rows]
        for number, row in enumerate(rows):
            row.values.update({statement.target: total for statement, total in self._totals_of_row(number)})
        factors = {x.operands[0]: [row.evaluate(x.operands[1]) for row in rows] for x in form.chain.deferred}
        for slot in (slot for product in self._engine.sums for slab in product for slot in slab):
            slot.set(slot.get().constant(0))
        write(self._totals, read([self._slots(statement) for statement in form.totals]))
        self._prefetch()
        self._sweep(factors)
        self._is_redone.set(constant(self._builder, True, BOOL))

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
        if is_ragged(form.column.extent, tiles.columns):
            result = both(result, scope.counters[form.column_tile] < form.column.extent // tiles.columns)
        return result

    def _tile(self, here: ChainScope, trip: Vector, terms: TileTerms, factors: Factors | None = None) -> None:
        """Compute one tile. Each part is emitted as soon as the first products that it needs are there."""
        form, engine = self._form, self._engine
        engine.begin(here, self._staged(trip))
        self._fetch(trip + (self._tiles.stages - 1))
        columns = self._columns(replace(here, gain=form.gain if factors is None else None), trip, terms is form.general)
        for slab in range(self._tiles.slabs):
            halves = [
                [column.in_row(row, form.row) for column in columns] for row in self._rows[2 * slab : 2 * slab + 2]
            ]
            waiting = dict(enumerate(terms.weights))
            for number, dot in enumerate(form.dots):
                values = engine.first(number, slab)
                for half, runs in enumerate(halves):
                    for scope, _, place in runs:
                        scope.values[dot] = joined(values[place + 2 * half :][: scope.lanes])
                        scope.hoist(terms.roots, self._written)
                    if dot is form.dots[-1]:
                        self._reduce_row(2 * slab + half, runs, terms, factors)
                for second, weight in list(waiting.items()):
                    if dot is form.dots[-1] or (weight in halves[0][0].scope.values and not form.maximum):
                        upper, lower = (
                            _times(_elements(runs, weight, "add"), factors, form.products[second], 2 * slab + half)
                            for half, runs in enumerate(halves)
                        )
                        weights = [x for n in range(0, len(upper), 2) for x in upper[n : n + 2] + lower[n : n + 2]]
                        if factors is None:
                            engine.add(second, slab, weights)
                        else:
                            engine.add_directly(second, slab, weights, here)
                        del waiting[second]
        if factors is None:
            engine.end()

    def _columns(self, here: CudaScope, trip: Vector, may_be_last: bool) -> list[_ColumnRun]:
        """Return this thread's columns of a tile, which may reach past the end only if it `may_be_last`."""
        column, size, runs = self._form.column, self._tiles.columns, []
        lanes, overruns = 1 + is_multiple(column.extent, 2), may_be_last and is_ragged(column.extent, size)
        for start in range(0, size, 8):
            for lane in range(0, 2, lanes):
                within_tile = self._engine.member * 2 + (start + lane)
                counter = here.counters[self._form.column_tile] * size + within_tile
                scope = here.spread(
                    column, self._clamped(column, counter, lanes) if overruns else counter, lanes, lanes
                )
                for x, line in self._lines.items():
                    scope.values[x] = (line + (self._slot(trip) * size + within_tile)).load(lanes, aligned=True)
                runs.append(_ColumnRun(scope, counter < column.extent if overruns else None, start // 2 + lane))
        return runs

    def _reduce_row(self, number: int, runs: Sequence[_ColumnRun], terms: TileTerms, factors: Factors | None) -> None:
        """Add this thread's part of one row of a tile to the row's maximum and totals."""
        if (maximum := self._form.maximum) and terms.maximum:
            shift = self._shift(number, runs, terms.maximum) if factors is None else self._maxima[number].get()
            for run in runs:
                run.scope.values[maximum.target] = shift
        for statement, term, total in zip(self._form.totals, terms.totals, self._totals):
            elements = _times(_elements(runs, term, statement.combine), factors, statement, number)
            before, added = total[number].get(), self._combined(statement.combine, elements)
            total[number].set(self._combined(statement.combine, [before, added.convert(before.dtype)]))

    def _shift(self, number: int, runs: Sequence[_ColumnRun], term: Expression) -> Vector:
        """Update a row's running maximum, and rescale its sums. Return what to subtract from its terms."""
        # Rounding is monotonic, so a positive factor can be applied to the largest term alone.
        term, factor = without_factor(term)
        largest = self._across_row("maximum", self._combined("maximum", _elements(runs, term, "maximum")))
        before = self._maxima[number].get()
        after = self._combined("maximum", [before, largest if factor == 1 else largest * factor])
        self._maxima[number].set(after)
        shift = select(after.equal(-math.inf), 0, after)
        scale = self._scope.exp(before - shift)
        for slot in [*self._sums_of_row(number), *[total[number] for total in self._totals]]:
            slot.set(slot.get() * scale.convert(slot.get().dtype))
        return shift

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
            overruns = is_ragged(form.row.extent, self._tiles.rows)
            is_inside = self._top + engine.rows[number] < form.row.extent if overruns else None
            results = [(statement, self._settled(number, total)) for statement, total in self._totals_of_row(number)]
            results += [(form.maximum, self._maxima[number].get())] if form.maximum else []
            is_first = both(is_inside, engine.member.equal(0))
            finished = self._with_sums(replace(row, is_sweeping=False), is_first, results)
            if form.chain.feature is None:
                self._finish(finished, is_first)
                continue
            finished.hoist([s.value for s in form.kernel.statements if not s.combine], self._written)
            for scope, is_valid, place in self._features(finished, form.chain.feature):
                slots = [product[number // 2][place + 2 * (number % 2) :][: scope.lanes] for product in engine.sums]
                sums, condition = [self._settled(number, joined(run)) for run in read(slots)], both(is_inside, is_valid)
                self._finish(self._with_sums(scope, condition, list(zip(form.products, sums))), condition)

    def _with_sums(self, scope: CudaScope, condition: Vector | None, sums: list[tuple[Statement, Vector]]) -> CudaScope:
        """Do as `_stored` does. After a second sweep, a sum already has its deferred factor."""
        scope = _stored(scope, condition, sums)
        for x in self._form.chain.deferred:
            if x.operands[0] in [statement.target for statement, _ in sums]:
                scope.values[x] = select(self._is_redone.get(), scope.values[x.operands[0]], scope.evaluate(x))
        return scope

    def _finish(self, scope: CudaScope, condition: Vector | None) -> None:
        for step in self._form.kernel.steps:
            if not step.inner_loops:
                scope = _stored(scope, condition, [(s, scope.evaluate(s.value)) for s in step.statements])

    def _settled(self, number: int, total: Vector) -> Vector:
        """Return a row's sum as it is with the row's own maximum for a shift: -inf less -inf is NaN."""
        return select(self._maxima[number].get().equal(-math.inf), math.nan, total) if self._maxima else total

    def _features(self, row: CudaScope, feature: Variable) -> Iterator[tuple[CudaScope, Vector | None, int]]:
        """Yield each run of a row's features that this thread has, whether it exists, and its place in a slab."""
        lanes = 2 - int(feature.extent) % 2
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
