"""The template for reductions: a team of threads works on each point of the parallel axes.

A team shares the loop over the inner axes, and merges its sums by warp shuffles and then shared memory, always
in the same order. Its members are neighbours when the inner axes are the contiguous ones, and a row of points
apart when the parallel axes are, so a warp's accesses coalesce either way.

A kernel with several inner loops, such as a softmax, reads its row from memory once. A short row stays in registers,
and a longer one in shared memory if the card has enough.

No thread leaves early, since all must reach each barrier: one past the end redoes a point, and stores nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from tracejit.codegen import scalars
from tracejit.codegen.accumulators import BLOCK, Accumulator
from tracejit.codegen.cuda.instructions import WARP, barrier, exchange
from tracejit.codegen.cuda.lanes import choose_lanes, in_memory
from tracejit.codegen.cuda.pieces import evaluate_all
from tracejit.codegen.cuda.rows import is_private_row, recomputing, reread
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import is_ragged
from tracejit.codegen.cuda.team_layout import lay_out
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, loop, select
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Buffer, Expression, Read, Role, accesses
from tracejit.ir.index import Variable, ceil_divide, round_up
from tracejit.ir.loops import Kernel, Statement, Step, evaluated
from tracejit.ir.ops import identity
from tracejit.ir.sizes import Size, lowest, same
from tracejit.ir.target import CudaTarget

_Values = dict[Expression, Vector]
_Sums = dict[Statement, Accumulator]


class _Trip(NamedTuple):
    """One member's work at one point of the inner axes."""

    scope: CudaScope
    valid: Vector | None
    kept: _Values | None  # in registers, for the same trip through the later inner loops
    slot: Vector | None = None  # otherwise, its place in the rows


class TeamTemplate:
    def __init__(self, kernel: Kernel, target: CudaTarget, aligned: frozenset[Buffer]) -> None:
        self._lanes, self._shared_bytes = choose_lanes(kernel, aligned), target.shared_bytes
        self._layout = layout = lay_out(kernel, self._lanes)
        self._kernel = kernel if layout.unrolled else recomputing(kernel)
        self._outer = self._lanes.ordered(axis for axis in kernel.axes if axis is not kernel.serial)
        self._inner = self._lanes.ordered(kernel.inner)
        self._by_rows = self._lanes.axis in kernel.inner
        self.blocks, self.threads = layout.blocks, layout.threads

    def emit(self, scope: CudaScope) -> None:
        layout = self._layout
        self._member = scope.thread >> layout.spacing.bit_length() - 1 & layout.members - 1
        self._kept: list[_Values] = [{} for _ in range(layout.trips if layout.unrolled else 0)]
        self._kept_at_ends: _Values = {}
        self._reserve_memory(scope)
        scope, self._live = self._enter_point(scope)
        scope = replace(scope, written=frozenset(access.buffer for access in self._kernel.writes))
        if any(variable in self._kernel.dynamic_bounds for variable in self._outer):
            scope = replace(scope, live=self._live)  # the point that it redoes is another block's
        self._carried: set[Expression] = set()  # targets that are stored only in the serial axis's last iteration
        self._is_last: Vector | None = None
        if self._kernel.serial:
            self._take_turns(scope, self._kernel.serial)
        else:
            for step in self._kernel.steps:
                self._step(scope, step)

    def _take_turns(self, scope: CudaScope, serial: Variable) -> None:
        """Emit the steps for each point of the serial axis. What one point leaves to the next stays in registers."""
        kernel, live = self._kernel, self._live
        targets = {target.buffer: target for target in in_memory(kernel.writes) if serial not in target.variables}
        carries = [
            (kept, read, StackSlot(constant(scope.builder, 0, read.dtype, self._lanes.count)))
            for read in kernel.reads
            for kept in self._kept
            if read.buffer in targets
        ]
        last = scope.number(scope.count(serial, kernel.dynamic_bounds.get(serial))) - 1
        with loop(scope.builder, scope.number(0), serial.extent) as iteration:
            inside, self._live = self._within_bounds(scope.bind(serial, iteration), [serial], live)
            self._carried, self._is_last = {targets[read.buffer] for _, read, _ in carries}, iteration.equal(last)
            for kept, read, slot in carries:
                kept[read] = slot.get()
            for step in kernel.steps:
                self._step(inside, step)
            for kept, read, slot in carries:
                slot.set(kept[targets[read.buffer]])
            if self._exchanges:
                barrier(scope.builder)

    def _enter_point(self, scope: CudaScope) -> tuple[CudaScope, Vector | None]:
        """Return the scope of this thread's point, and whether that point exists."""
        layout, lanes, live = self._layout, self._lanes, None
        teams = layout.threads // layout.members
        team = scope.thread >> layout.members.bit_length() - 1 if layout.spacing == 1 else scope.thread & teams - 1
        point = scope.block * teams + team
        if is_ragged(layout.points, teams):
            live, point = point < layout.points, intrinsic("smin", point, layout.points - 1)
        if layout.columns:
            across, column = lanes.points(self._outer[-1:]), point & layout.columns - 1
            live = both(live, column < across)
            point = (point >> layout.columns.bit_length() - 1) * across + intrinsic("smin", column, across - 1)
        return self._within_bounds(lanes.enter(scope, self._outer, point), self._outer, live)

    def _within_bounds(
        self, scope: CudaScope, variables: Sequence[Variable], valid: Vector | None
    ) -> tuple[CudaScope, Vector | None]:
        """Apply the dynamic bounds of these loops.

        A thread past the end of a loop that stops early redoes its first point, and is not `valid`.
        """
        for variable in filter(self._kernel.dynamic_bounds.__contains__, variables):
            counter, stop = scope.counters[variable], scope.first(self._kernel.dynamic_bounds[variable])
            valid = both(valid, counter < stop)
            scope = replace(scope, counters=scope.counters | {variable: select(counter < stop, counter, 0)})
        return scope, valid

    def _reserve_memory(self, scope: CudaScope) -> None:
        """Reserve the shared memory through which warps merge, and a place for each row that is not in registers.

        Rows lie in the order that coalesces, and each thread reads only what it wrote.
        """
        kernel, layout = self._kernel, self._layout
        sums = [statement.value.dtype for statement in kernel.statements if statement.combine]
        self._exchanges: list[Pointer] = []
        if sums and layout.members > 1 and layout.members * layout.spacing > WARP:
            count = self.threads // WARP * min(layout.spacing, WARP) * (1 if self._by_rows else self._lanes.count)
            widest = max(sums, key=lambda dtype: dtype.itemsize)
            self._exchanges = [scope.shared.take(widest, count) for _ in sums[:2]]

        self._rows: dict[Expression, Pointer] = {}
        self._first_reads = {} if layout.unrolled or kernel.ordered else reread(kernel)
        private = [s.target for step in kernel.steps for s in step.statements if is_private_row(step, s)]
        trips = round_up(layout.trips, layout.last_batch) if type(layout.trips) is Size else layout.trips
        size = self.threads * trips * self._lanes.count
        for row in dict.fromkeys([] if layout.unrolled else [*private, *self._first_reads]):
            if round_up(scope.shared.size + size * row.dtype.itemsize, 64) <= self._shared_bytes:
                self._rows[row] = scope.shared.take(row.dtype, size)
            elif row in private:
                self._rows[row] = scope.scratch.take(row.dtype, self.blocks * size) + scope.block * size

    def _step(self, scope: CudaScope, step: Step) -> None:
        """Emit one step.

        What a thread has computed or stored is looked up in `values`, so it never waits on memory for it.
        """
        if step.inner_loops:
            results = self._inner_loop(scope, step)
        else:
            results = [(statement, scope.evaluate(statement.value)) for statement in step.statements]
        stores = [(s, value) for s, value in results if s.target.buffer.role is not Role.LOCAL]
        is_shared = self._layout.members > 1
        if is_shared and any(s.target in self._kernel.reads for s, _ in stores):
            barrier(scope.builder)  # every member has read the old value
        scope.store_if(both(self._live, self._member.equal(0) if is_shared else None), stores)
        for values in (scope.values, *self._kept, self._kept_at_ends):
            _forget(values, {statement.target.buffer for statement in step.statements if not step.inner_loops})
        scope.values.update((statement.target, value) for statement, value in results)

    def _inner_loop(self, scope: CudaScope, step: Step) -> list[tuple[Statement, Vector]]:
        layout, lanes = self._layout, self._lanes
        adds_floats = any(s.combine == "add" and s.value.dtype.kind == "f" for s in step.statements)
        is_long, kept = adds_floats and _is_long(layout.trips), 1 if self._by_rows else lanes.count
        sums = {s: Accumulator(scope, s, lanes.count, is_long, kept=kept) for s in step.statements if s.combine}
        changing = {statement.target.buffer for statement in step.statements}
        changing |= {s.target.buffer for each in self._kernel.steps for s in each.statements if is_private_row(each, s)}
        scope.hoist([statement.value for statement in step.statements], changing)

        length = lanes.points(self._inner)
        vectors, ends = self._peel(scope) if lanes.peeled else (None, [])
        whole = 0 if layout.unrolled else length // layout.members // layout.batch * layout.batch
        with nullcontext() if vectors is None else scope.builder.if_then((vectors > 0).value):
            if not same(whole, 0):
                with loop(scope.builder, scope.number(0), whole, layout.batch, rolled=True) as start:
                    self._run(step, sums, [self._trip(scope, start + n, vectors) for n in range(layout.batch)])
                    for accumulator in sums.values():
                        accumulator.end_block()
            if is_symbolic := type(layout.trips) is Size:
                with loop(scope.builder, scope.number(whole), layout.trips, layout.last_batch, rolled=True) as start:
                    self._run(
                        step, sums, [self._trip(scope, start + n, vectors, True) for n in range(layout.last_batch)]
                    )
            for first in () if is_symbolic else range(whole, layout.trips, layout.batch):
                numbers = range(first, min(first + layout.batch, layout.trips))
                trips = [self._trip(scope, number, vectors) for number in numbers]
                if vectors is None and numbers.stop == layout.trips:
                    trips, ends = trips + ends, []
                self._run(step, sums, trips)
        self._run(step, sums, ends)
        return [(s, self._merge(scope, s.combine, a.result(self._by_rows))) for s, a in sums.items()]

    def _peel(self, scope: CudaScope) -> tuple[Vector | None, list[_Trip]]:
        """Return a row's number of vectors if it is not known yet, and the trip that takes the elements around them."""
        (axis,), lanes = self._inner, self._lanes
        head, length, vectors = lanes.head(scope), scope.number(axis.extent), None
        covered = scope.number(lanes.extent(axis) * lanes.count)
        if axis in self._kernel.dynamic_bounds:
            length = scope.number(scope.count(axis, self._kernel.dynamic_bounds[axis]))
            vectors = intrinsic("smax", length - head, 0) >> lanes.count.bit_length() - 1
            vectors = intrinsic("smin", vectors, lanes.extent(axis))
            covered = vectors * lanes.count
        position = select(self._member < head, self._member, self._member + covered)
        valid = position < length
        return vectors, [_Trip(scope.bind(axis, select(valid, position, 0)), valid, self._kept_at_ends)]

    def _trip(self, scope: CudaScope, number: Vector | int, vectors: Vector | None, is_late: bool = False) -> _Trip:
        """Return a trip over whole vectors. One in a loop cannot pass the static length, unless it `is_late`."""
        layout, lanes, valid = self._layout, self._lanes, None
        position, length = scope.number(number) * layout.members + self._member, lanes.points(self._inner)
        if (
            vectors is not None
            or is_late
            or (isinstance(number, int) and (number + 1) * layout.members > lowest(length))
        ):
            stop = scope.number(length) if vectors is None else vectors
            valid, position = position < stop, intrinsic("smin", position, stop - 1)
        inside = lanes.enter(scope, self._inner, position)
        if vectors is None:
            inside, valid = self._within_bounds(inside, self._inner, valid)
        if isinstance(number, int) and layout.unrolled:
            return _Trip(inside, valid, self._kept[number])
        return _Trip(inside, valid, None, (scope.number(number) * self.threads + scope.thread) * lanes.count)

    def _run(self, step: Step, sums: _Sums, trips: Sequence[_Trip]) -> None:
        """Emit some trips, with all their loads first."""
        reads = accesses(evaluated(step.statements))
        fresh = [read for read in self._rows if self._first_reads.get(read) is step]
        for scope, _, kept, slot in trips:
            scope.values.update(kept or {})
            for read in reads:
                if slot is not None and read in self._rows and read not in fresh:
                    scope.values[read] = (self._rows[read] + slot).load(self._lanes.count, aligned=True)
            for read in in_memory(reads):
                scope.evaluate(read)
        for trip in trips:
            self._finish(step, sums, trip, fresh)

    def _finish(self, step: Step, sums: _Sums, trip: _Trip, fresh: Sequence[Expression]) -> None:
        scope, valid, kept, slot = trip
        results = [*zip(step.statements, evaluate_all(scope, [statement.value for statement in step.statements]))]
        for statement, value in results:
            if statement.combine:
                neutral = constant(scope.builder, identity(statement.combine, value.dtype), value.dtype)
                term = value if valid is None else select(valid, value, neutral)
                sums[statement].add(term.splat(scope.lanes), scope.lanes)
        assigned: _Values = {statement.target: value for statement, value in results if not statement.combine}
        stores = [(s, value) for s, value in results if not s.combine and s.target.buffer.role is not Role.LOCAL]
        valid = both(self._live, valid)
        scope.store_if(valid, [(s, value) for s, value in stores if s.target not in self._carried])
        scope.store_if(both(valid, self._is_last), [(s, value) for s, value in stores if s.target in self._carried])
        if kept is not None:
            kept.update((e, value) for e, value in scope.values.items() if not e.variables.isdisjoint(self._inner))
            _forget(kept, {statement.target.buffer for statement, _ in stores})
            kept.update(assigned)
        elif slot is not None:
            rows = {read: scope.values[read] for read in fresh}
            rows |= {s.target: assigned[s.target] for s in step.statements if is_private_row(step, s)}
            for row, value in rows.items():
                (self._rows[row] + slot).store(value.splat(self._lanes.count), aligned=True)

    def _merge(self, scope: CudaScope, combine: str | None, value: Vector) -> Vector:
        """Merge the members' partial results.

        Every member ends with the team's result. Merges use two buffers in turn, so one barrier for each is enough.
        """
        assert combine is not None
        members, spacing, thread = self._layout.members, self._layout.spacing, scope.thread
        in_warp = min(ceil_divide(WARP, spacing), members)
        value = _butterfly(combine, value, spacing, in_warp)
        if in_warp == members:
            return value
        self._exchanges.reverse()
        memory, across = replace(self._exchanges[0], dtype=value.dtype), min(spacing, WARP)

        def place(thread: Vector) -> Pointer:
            return memory + ((thread >> 5) * across + (thread & across - 1)) * value.lanes

        with scope.builder.if_then(((thread & WARP - 1) < across).value):
            place(thread).store(value, aligned=True)
        barrier(scope.builder)
        # The members in each warp share out the warps' results, and merge again.
        warps, distance = members // in_warp, spacing * in_warp
        readers = min(in_warp, warps)
        first = (thread & ~(distance * (warps - 1))) + (self._member & readers - 1) * distance
        value, *others = (place(first + n * distance).load(value.lanes, True) for n in range(0, warps, readers))
        for other in others:
            value = scalars.apply(combine, value, other)
        return _butterfly(combine, value, spacing, readers)


@choice
def _is_long(trips: int) -> bool:
    return trips > BLOCK


def _butterfly(combine: str, value: Vector, spacing: int, count: int) -> Vector:
    """Combine the values of `count` threads of a warp, which lie `spacing` apart."""
    for level in range(count.bit_length() - 1):
        value = scalars.apply(combine, value, exchange(value, spacing << level))
    return value


def _forget(values: _Values, overwritten: set[Buffer]) -> None:
    """Drop what was computed from the old contents. `values` has children before their parents."""
    stale: set[Expression] = set()
    for expression in list(values):
        is_overwritten = isinstance(expression, Read) and expression.buffer in overwritten
        if is_overwritten or stale.intersection(expression.children):
            stale.add(expression)
            del values[expression]
