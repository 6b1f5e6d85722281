"""The template for a chain on the CPU: matrix products, then maps, then row reductions and further products.

A task owns a few panels of rows, and sweeps their columns block by block. The first products give a tile in the cache,
the maps are applied there, and the result goes into running totals or is an operand of a second product. Each row has
a lane to itself and the blocks end at fixed columns, so no result depends on how rows are shared among tasks.

A sum that waits for its divisor can be spoilt where the program's own is finite. Such a row is swept again with its
maximum known, and its terms are then added as the program wrote them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np

from tracejit.codegen import scalars
from tracejit.codegen.chain_parts import ChainParts, is_exponential
from tracejit.codegen.cpu.chain_columns import ColumnSums
from tracejit.codegen.cpu.chain_layout import MOST_ROWS, ChainLayout
from tracejit.codegen.cpu.chain_tiles import (
    PIECE,
    BlockedLoop,
    BroadcastOperand,
    Streamed,
    added,
    address,
    array,
    clear,
    fill,
    multiply_lines,
    run_finish,
    step,
    when,
)
from tracejit.codegen.cpu.microkernel import DepthLoop
from tracejit.codegen.cpu.prefetch import Prefetcher
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, lane_numbers, loop, select
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.ir.expressions import Access, Apply, Dot, Expression, Read, Rewriter, cast, walk, widened
from tracejit.ir.graph import BOOL
from tracejit.ir.index import Index, Variable, ceil_divide
from tracejit.ir.locality import PRODUCTS_PER_ADDITION
from tracejit.ir.loops import CHAIN_ROWS, Kernel, Statement
from tracejit.ir.ops import identity
from tracejit.ir.sizes import same
from tracejit.ir.target import CpuTarget

_TILE_HEIGHT = 6  # of a usual register tile, by which prefetches are spread


class CpuChainTemplate:
    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        self._form = ChainLayout(kernel, target)
        self.task_axes = self._form.task_axes

    def emit(self, scope: CpuScope) -> None:
        _TaskWriter(self._form, scope).write()


def _sides(dot: Dot, row: Variable) -> tuple[Expression, Expression]:
    """Return a dot's operand that runs along the rows, and the other."""
    first, second = map(widened, dot.operands)
    return (first, second) if row in first.variables else (second, first)


class _TaskWriter:
    """Emits the code of one task."""

    def __init__(self, form: ChainLayout, scope: CpuScope) -> None:
        self._form, self._parts, self._scope, self._builder = form, form.parts, scope, scope.builder
        parts, lane, column = form.parts, form.panels.local, form.columns.local
        self._width, self._results = form.width, {statement.target.buffer for statement in form.reductions}

        def by_row(dtype: np.dtype, *axes: Variable) -> Read:
            return array(scope, dtype, form.slot, *axes, lane)

        self._resident = {dot: by_row(dot.dtype, dot.depth) for dot in form.dots}
        self._tiles: dict[Expression, Read] = {dot: by_row(dot.dtype, column) for dot in form.dots}
        # A weight takes the place of a product that it is made from.
        spare, shared, self._weights = [*self._tiles.values()], dict[tuple, Read](), dict[Statement, Read]()
        for statement, weight in form.weights.items():
            if (key := (weight, form.factors.get(statement.target))) not in shared:
                shared[key] = next((x for x in spare if x.dtype == weight.dtype), None) or by_row(weight.dtype, column)
                spare = [x for x in spare if x is not shared[key]]
            self._weights[statement] = shared[key]
        inputs = list(self._inputs())
        self._row_values = {x: by_row(x.dtype) for x in inputs if x.variables.isdisjoint(parts.kernel.inner)}
        self._tile_values = {x: array(scope, x.dtype, column, lane) for x in inputs if x not in self._row_values}
        # A row's totals are kept in float64, which keeps a sum of any length accurate.
        self._sums = {
            s.target: by_row(FLOAT64 if (s.combine, s.value.dtype) == ("add", FLOAT32) else s.value.dtype)
            for s in form.reductions
        }
        self._features = Variable(BlockedLoop.of(parts.feature, PIECE, may_shrink=True).padded if parts.feature else 1)
        self._sums |= {statement.target: by_row(statement.value.dtype, self._features) for statement in parts.products}
        self._scale = by_row(parts.maximum.value.dtype) if parts.maximum else None
        self._is_redone = by_row(BOOL)
        self._factors = {total: by_row(total.dtype) for total in form.factors}
        self._streams: dict[Expression, Streamed] = {}
        self._widths: dict[int, Variable] = {}
        self._crossing = form.across and ColumnSums(form, form.across, scope)

    def _inputs(self) -> Iterator[Expression]:
        """Yield the parts of the terms that read memory along the rows, and so have to be staged."""
        parts, pending, seen = self._parts, self._form.terms[::-1], set()
        while pending:
            if (x := pending.pop()) in seen or isinstance(x, Dot) or parts.row not in x.variables:
                continue
            seen.add(x)
            inside = list(walk([x]))
            read = {each.buffer for each in inside if isinstance(each, Access)}
            is_whole = isinstance(x, Access) or x.variables.isdisjoint(parts.kernel.inner)
            if is_whole and read.isdisjoint(self._results) and not any(isinstance(each, Dot) for each in inside):
                yield from [x] if read else []
            else:
                pending += x.children

    def _streamed(self, scope: CpuScope, operand: Expression, width: Variable) -> Streamed:
        """Return the staging of an operand. Products that read the same elements share it."""
        common = self._widths.setdefault(width.extent, width)
        if (value := Rewriter({width: Index.of(common)})(operand)) not in self._streams:
            self._streams[value] = Streamed(scope, value, self._form.columns, common)
        return self._streams[value]

    def write(self) -> None:
        if self._crossing:
            self._crossing.start(self._scope)
            with self._scope.loops({self._form.group: self._form.group.extent}) as scope:
                self._group(scope)
            self._crossing.finish(self._scope)
        else:
            self._group(self._scope)

    def _group(self, scope: CpuScope) -> None:
        """Compute one group of rows. Groups are as even as whole blocks allow."""
        form, per_block = self._form, self._form.columns.length // self._width
        ends = [
            scope.quotient((scope.counters[form.group] + end) * form.blocks_of_rows, form.group.extent) * per_block
            for end in (0, 1)
        ]
        self._top = ends[0]
        self._all = scope.number(0), intrinsic("smin", ends[1], form.panels.block.extent) - self._top
        for panel in self._panels(scope, self._all):
            self._stage_rows(panel)
        if self._parts.maximum:
            is_wanted = StackSlot(constant(self._builder, True, BOOL))
            with loop(self._builder, 0, 2) as attempt, when(is_wanted.get()):
                self._sweep(scope)
                is_wanted.set(constant(self._builder, False, BOOL))
                with when(attempt.equal(0)):
                    for panel in self._panels(scope, self._all):
                        is_wanted.set(is_wanted.get() | self._find_spoilt(panel).any())
                    self._restart_maxima(scope, is_wanted.get())
        else:
            self._sweep(scope)
        for panel in self._panels(scope, self._all):
            self._finish(panel)

    def _panels(self, scope: CpuScope, span: tuple[Vector, Vector]) -> Iterator[CpuScope]:
        """Yield the scope inside a loop over some of the task's panels."""
        with loop(self._builder, *span) as slot:
            yield scope.bind(self._form.slot, slot).bind(self._form.panels.block, self._top + slot)

    def _load(self, scope: CpuScope, element: Read) -> Vector:
        return address(scope, element).load(self._width)

    def _store(self, scope: CpuScope, element: Read, value: Vector | float) -> None:
        value = value if isinstance(value, Vector) else constant(self._builder, value, element.dtype)
        address(scope, element).store(value.splat(self._width))

    def _stage(
        self, scope: CpuScope, target: Read, value: Expression, blocked: Sequence[BlockedLoop], *loops: Variable
    ) -> None:
        """Copy a panel of something. Its spare lanes are zeroed, lest they hold slow subnormals."""
        panels = self._form.panels
        if panels.bounds:
            with when(scope.number(panels.trips(scope)) < self._width):
                clear(scope, target, *loops, *[each.local for each in blocked], panels.local)
        fill(scope, target, value, [*blocked, panels], *loops)

    def _stage_rows(self, scope: CpuScope) -> None:
        for dot, target in self._resident.items():
            self._stage(scope, target, _sides(dot, self._parts.row)[0], [], dot.depth)
        for value, target in self._row_values.items():
            self._stage(scope, target, value, [])
        if self._parts.maximum:
            self._store(scope, self._sums[self._parts.maximum.target], -math.inf)
        self._store(scope, self._is_redone, False)
        for factor in self._factors.values():
            self._store(scope, factor, 1)
        if self._crossing:
            self._crossing.stage(scope)

    def _sweep(self, scope: CpuScope) -> None:
        form, parts = self._form, self._parts
        for panel in self._panels(scope, self._all):
            for target, value, combine in [*parts.beside, *parts.totals]:
                self._store(panel, self._sums[target], identity(combine or "", value.dtype))
            for statement in parts.products:
                clear(panel, self._sums[statement.target], self._features, form.panels.local)
        widths = sum(dot.depth.extent for dot in form.dots) + len(form.weights) * self._features.extent
        with scope.loops({v: v.extent for v in [*parts.outer, form.columns.block]}) as block:
            span = self._live_panels(block)
            with when(span[0] < span[1]):
                block.poll(form.columns.length * MOST_ROWS * widths // PRODUCTS_PER_ADDITION)
                self._streams = {}
                for dot in form.dots:
                    self._first_product(block, span, dot)
                for panel in self._panels(block, span):
                    self._maps(panel)
                for statement in parts.products:
                    self._second_product(block, span, statement)
                if self._crossing:
                    self._crossing.add(block, span, self._weights)

    def _live_panels(self, scope: CpuScope) -> tuple[Vector, Vector]:
        """Return the first of the task's panels on which the scope's block of columns has any effect, and the end."""
        form, parts = self._form, self._parts
        if not parts.chain.live or (form.across and not form.across.chain.live):
            return self._all
        left = scope.counters[form.columns.block] * form.columns.length

        def meets(scope: CpuScope, side: ChainParts, row: Vector, start: Vector, length: int) -> Vector:
            there = scope.bind(side.row, intrinsic("smin", row, side.row.extent - 1))
            low, high = (there.evaluate(end).convert(np.int64) for end in side.chain.live)
            return (start < high) & (start + length > low)

        first, stop = StackSlot(self._all[1]), StackSlot(self._all[0])
        for panel in self._panels(scope, self._all):
            slot, top = panel.counters[form.slot], panel.counters[form.panels.block] * self._width
            is_live = meets(panel, parts, top, left, form.columns.length)
            if form.across:
                for offset in range(0, form.columns.length, CHAIN_ROWS):
                    is_live |= meets(panel, form.across, left + offset, top, self._width)
            first.set(select(is_live, intrinsic("smin", slot, first.get()), first.get()))
            stop.set(select(is_live, slot + 1, stop.get()))
        return first.get(), stop.get()

    def _first_product(self, scope: CpuScope, span: tuple[Vector, Vector], dot: Dot) -> None:
        columns, width = self._form.columns, self._width
        theirs = self._streamed(scope, _sides(dot, self._parts.row)[1], dot.depth)
        pieces = theirs.pieces
        for piece, prefetchers in theirs.each_piece(scope, self._parts.outer, columns.length // _TILE_HEIGHT):
            number = piece.counters[pieces.block]

            def merge(before: Pointer, total: Vector, lane: int, number: Vector = number) -> Vector:
                return total if same(pieces.block.extent, 1) else select(number > 0, added(before, total, lane), total)

            depth = DepthLoop(pieces.trips(piece), step(theirs.element, pieces.local), width, pieces.length)
            for panel in self._panels(piece, span):
                factor = BroadcastOperand(address(panel, theirs.element), step(theirs.element, columns.local))
                ours = address(panel, self._resident[dot]) + number * (pieces.length * width)
                result = BroadcastOperand(address(panel, self._tiles[dot]), width)
                coming = self._for_maps(panel, number.equal(0)) if dot is self._form.dots[0] else []
                multiply_lines(panel, columns, factor, ours, width, [depth], result, merge, prefetchers + coming)

    def _for_maps(self, scope: CpuScope, is_wanted: Vector) -> list[Prefetcher]:
        """Return prefetchers for what the maps read at each element of a panel's tile, such as a bias."""
        panels, columns = self._form.panels, self._form.columns
        rewrite, loops = Rewriter(panels.mapping | columns.mapping), [panels.local, columns.local]
        reads = [rewrite(x) for x in self._tile_values]
        return [Prefetcher(scope, read, loops, columns.length // _TILE_HEIGHT, is_wanted) for read in reads]

    def _second_product(self, scope: CpuScope, span: tuple[Vector, Vector], statement: Statement) -> None:
        assert self._parts.feature is not None
        columns, width, operand = self._form.columns, self._width, statement.value.operands[1]
        theirs = self._streamed(scope, operand, self._parts.feature)
        pieces = theirs.pieces

        def rescaled(scale: Pointer, before: Pointer, total: Vector, lane: int) -> Vector:
            factor = (scale + lane).load(total.lanes).convert(total.dtype)
            return intrinsic("fmuladd", before.load(total.lanes), factor, total)

        for piece, prefetchers in theirs.each_piece(scope, self._parts.outer, ceil_divide(pieces.length, _TILE_HEIGHT)):
            depth = DepthLoop(columns.trips(piece), step(theirs.element, columns.local), width, columns.length)
            for panel in self._panels(piece, span):
                factor = BroadcastOperand(address(panel, theirs.element), step(theirs.element, pieces.local))
                start = panel.counters[pieces.block] * (pieces.length * width)
                result = BroadcastOperand(address(panel, self._sums[statement.target]) + start, width)
                merge = partial(rescaled, address(panel, self._scale)) if self._scale else added
                ours = address(panel, self._weights[statement])
                multiply_lines(panel, pieces, factor, ours, width, [depth], result, merge, prefetchers)

    def _in_lanes(self, scope: CpuScope) -> CpuScope:
        """Return the scope with the panel's rows along the lanes."""
        top = scope.counters[self._form.panels.block] * self._width
        rows = scope.spread(self._parts.row, top, self._width, self._width)
        rows.values.update({x: self._load(scope, element) for x, element in self._row_values.items()})
        return rows

    def _each_column(self, rows: CpuScope) -> Iterator[CpuScope]:
        """Yield the scope inside a loop over the block's columns, in which all that is staged has its value."""
        columns = self._form.columns
        with loop(self._builder, 0, columns.trips(rows)) as local:
            here = rows.bind(columns.local, local)
            here = here.bind(columns.whole, here.counters[columns.block] * columns.length + local)
            here.values.update({x: self._load(here, tile) for x, tile in (self._tiles | self._tile_values).items()})
            yield here

    def _reduced(self, statement: Statement) -> tuple[StackSlot, partial[Vector]]:
        """Return a reduction's running value for one block, and what combines two such."""
        assert statement.combine is not None
        dtype = statement.value.dtype
        start = constant(self._builder, identity(statement.combine, dtype), dtype, self._width)
        return StackSlot(start), partial(scalars.apply, statement.combine)

    def _maps(self, scope: CpuScope) -> None:
        """Turn a panel's tile of first products into weights, and add its terms to the totals."""
        form, parts = self._form, self._parts
        for value, target in self._tile_values.items():
            self._stage(scope, target, value, [form.columns])
        rows = self._in_lanes(scope)
        rows.hoist(form.terms, self._results)
        if parts.maximum:
            rows.values[parts.maximum.target] = self._shift(rows, parts.maximum)
        factors = {target: self._load(rows, element) for target, element in self._factors.items()}
        running = {statement: self._reduced(statement) for statement in [*parts.beside, *parts.totals]}
        count = form.panels.trips(scope)
        is_present = lane_numbers(self._builder, np.int32, self._width) < scope.number(count).convert(np.int32)

        def term(scope: CpuScope, value: Expression, total: Expression) -> Vector:
            vector = scope.evaluate(value).splat(self._width)
            return vector * factors[total] if total in factors else vector

        for here in self._each_column(rows):
            for statement, (slot, combine) in running.items():
                slot.set(combine(slot.get(), term(here, statement.value, statement.target)))
            for tile, statement in {tile: statement for statement, tile in self._weights.items()}.items():
                weight = term(here, form.weights[statement], statement.target)
                # A sum down the columns would take in the spare lanes.
                self._store(here, tile, select(is_present, weight, 0) if form.across and form.panels.bounds else weight)
        for statement, (slot, combine) in running.items():
            before = self._load(scope, element := self._sums[statement.target])
            if self._scale and statement not in parts.beside:
                before = before * self._load(scope, self._scale).convert(before.dtype)
            self._store(scope, element, combine(before, slot.get().convert(before.dtype)))

    def _shift(self, rows: CpuScope, statement: Statement) -> Vector:
        """Update the rows' running maxima, and find the scale of their sums. Return what to subtract from the terms."""
        assert self._scale is not None
        (slot, combine), element = self._reduced(statement), self._sums[statement.target]
        for here in self._each_column(rows):
            slot.set(combine(slot.get(), here.evaluate(statement.value).splat(self._width)))
        after = combine(before := self._load(rows, element), slot.get())
        shift = select(after.equal(-math.inf), 0, after)
        self._store(rows, element, after)
        self._store(rows, self._scale, rows.elementary["exp"](before - shift))
        return shift

    def _with_totals(self, scope: CpuScope) -> CpuScope:
        rows = self._in_lanes(scope)
        for target, _, _ in self._form.reductions:
            rows.values[target] = self._load(scope, self._sums[target]).convert(target.dtype)
        return rows

    def _find_spoilt(self, scope: CpuScope) -> Vector:
        """Mark and return the rows that need another sweep, and give them the factors that the first one deferred."""
        parts, rows = self._parts, self._with_totals(scope)
        assert parts.maximum is not None
        is_finite = StackSlot(constant(self._builder, True, BOOL, self._width))
        for target in (target for target, value, _ in parts.totals if not is_exponential(value)):
            is_finite.set(is_finite.get() & (abs(rows.values[target]) < math.inf))
        if parts.feature:
            with scope.loops({self._features: parts.feature.extent}) as inside:
                sums = [abs(self._load(inside, self._sums[s.target])) < math.inf for s in parts.products]
                is_finite.set(reduce(operator.and_, sums, is_finite.get()))
        # Without a finite maximum, a row is NaN in any case.
        is_spoilt = ~is_finite.get() & (abs(rows.values[parts.maximum.target]) < math.inf)
        count = scope.number(self._form.panels.trips(scope)).convert(np.int32)
        is_spoilt &= lane_numbers(self._builder, np.int32, self._width) < count
        self._store(scope, self._is_redone, is_spoilt)
        for total, factor in self._form.factors.items():
            self._store(scope, self._factors[total], select(is_spoilt, rows.evaluate(factor), 1))
        return is_spoilt

    def _restart_maxima(self, scope: CpuScope, is_wanted: Vector) -> None:
        """Before a second sweep, let the rows that were right start afresh, so that they get the same bits again."""
        assert self._parts.maximum is not None
        element = self._sums[self._parts.maximum.target]
        with when(is_wanted):
            for panel in self._panels(scope, self._all):
                known = self._load(panel, self._is_redone)
                self._store(panel, element, select(known, self._load(panel, element), -math.inf))

    def _finish(self, scope: CpuScope) -> None:
        """Store a panel's results, and run the statements that follow the sweep."""
        parts = self._parts
        across = Rewriter({self._features: Index.of(parts.feature)} if parts.feature else {})
        found: dict[Expression, Expression] = {
            target: cast(across(element), target.dtype) for target, element in self._sums.items()
        }
        if parts.maximum:  # a row's own maximum is its shift, and -inf less -inf is NaN
            is_empty = self._load(scope, self._sums[parts.maximum.target]).equal(-math.inf)
            with when(is_empty.any()):
                for statement in [*parts.totals, *parts.products]:
                    element = self._sums[statement.target]
                    with scope.loops({v: v.extent for v in element.variables & {self._features}}) as inside:
                        self._store(inside, element, select(is_empty, math.nan, self._load(inside, element)))
        rows, is_redone = self._with_totals(scope), self._load(scope, self._is_redone)
        for x in parts.chain.deferred:
            total, factor = x.operands
            self._store(scope, self._factors[total], select(is_redone, 1, rows.evaluate(factor)))
            found[x] = Apply("multiply", x.dtype, (found[total], self._factors[total]))
        run_finish(scope, parts, found, [self._form.panels])
