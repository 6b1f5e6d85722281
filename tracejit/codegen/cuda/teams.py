"""The template for maps, reductions and scatters: a team of threads works on each point of the parallel axes.

A team shares the loop over the inner axes, and merges its sums by warp shuffles and then shared memory, always
in the same order. Its members are neighbours when the inner axes are the contiguous ones, and a row of points
apart when the parallel axes are, so a warp's accesses coalesce either way. A map is a team of one.

No thread leaves early, since all must reach each barrier: one past the end redoes the last point, and stores nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.codegen import scalars
from tracejit.codegen.accumulators import BLOCK, Accumulator
from tracejit.codegen.cuda.instructions import WARP, barrier, exchange
from tracejit.codegen.cuda.scope import CudaScope, both, is_wide, lane_choices
from tracejit.codegen.vectors import Vector, constant, intrinsic, loop, select
from tracejit.ir.index import Index, Lookup, Variable, ceil_divide, power_of_two, volume
from tracejit.ir.locality import contiguous_axis, point_cost
from tracejit.ir.loops import Buffer, Expression, Kernel, Read, Role, Statement, Step, accesses
from tracejit.ir.ops import identity

_THREADS = 256
_LARGEST_TEAM = 512  # any more, and a thread is left too few registers
_BUSY_THREADS = 1 << 17  # not the card's own figure, so that sums have the same bits on every card
_TRIPS = 4  # loads in flight for each thread
_MOST_UNROLLED = 8
_MOST_UNROLLED_COST = 1200


class TeamTemplate:
    def __init__(self, kernel: Kernel, aligned: frozenset[Buffer]) -> None:
        self._kernel, axis = kernel, contiguous_axis(kernel)
        self._axis, self._lanes = axis, self._choose_lanes(axis, aligned)
        self._units = {axis: self._lanes} if axis else {}
        self._outer, self._inner = (sorted(group, key=lambda v: v is axis) for group in (kernel.axes, kernel.inner))
        self._points, self._length = self._count(self._outer), self._count(self._inner)
        self._by_rows = axis in kernel.inner

        # Colliding stores keep their order if one thread makes all that can reach an element.
        self._owned: Index | None = None
        if kernel.ordered:
            lookups = [atom for atom in kernel.writes[0].offset.terms if isinstance(atom, Lookup)]
            self._owned = Index.of(max(lookups, key=lambda lookup: lookup.extent)) if lookups else None
        spare = power_of_two(_BUSY_THREADS // self._points)
        self._owners = min(spare, power_of_two(self._owned.high), self._length) if self._owned else 1

        team = power_of_two(ceil_divide(self._length, _TRIPS))
        if kernel.ordered:
            team = 1
        elif self._by_rows:
            team = max(team, min(power_of_two(self._length), 8))
        else:
            team = min(team, spare, _THREADS // min(WARP, power_of_two(self._points)))
        self._team = min(team, _LARGEST_TEAM)
        wanted = self._points * self._owners * self._team
        self.threads = max(self._team, WARP, min(_THREADS, power_of_two(wanted)))
        self.blocks = ceil_divide(wanted, self.threads)
        self._trips = ceil_divide(self._length, self._team)
        cost = self._trips * self._lanes * point_cost(kernel)
        self._unrolled = not kernel.ordered and self._trips <= _MOST_UNROLLED and cost <= _MOST_UNROLLED_COST

    def _choose_lanes(self, axis: Variable | None, aligned: frozenset[Buffer]) -> int:
        kernel = self._kernel
        moving = [a for a in kernel.reads + kernel.writes if a.buffer.role is not Role.LOCAL and axis in a.variables]
        if axis is None or not moving:
            return 1
        multiples = [axis.extent] if kernel.inner or kernel.axes[1:] else []
        if axis in kernel.dynamic_bounds:
            multiples += [kernel.dynamic_bounds[axis].constant, *kernel.dynamic_bounds[axis].terms.values()]
        for lanes in min(lane_choices(access.dtype) for access in moving):
            wide = any(isinstance(access, Read) and is_wide(access, axis, lanes, aligned) for access in moving)
            if wide and not any(number % lanes for number in multiples):
                return lanes
        return 1

    def _count(self, variables: Sequence[Variable]) -> int:
        return volume(Variable(ceil_divide(v.extent, self._units.get(v, 1))) for v in variables)

    def _entered(self, scope: CudaScope, variables: Sequence[Variable], number: Vector) -> CudaScope:
        scope = scope.enter(variables, number, self._units)
        if self._axis is not None and self._axis in variables:
            scope = scope.spread(self._axis, scope.counters[self._axis], self._lanes, self._lanes)
        return scope

    def emit(self, scope: CudaScope) -> None:
        per_block, thread = self.threads // self._team, scope.thread
        self._spacing = 1 if self._by_rows else per_block
        self._member = thread >> self._spacing.bit_length() - 1 & self._team - 1
        point = scope.block * per_block + (
            thread >> self._team.bit_length() - 1 if self._by_rows else thread & per_block - 1
        )
        total, self._live = self._points * self._owners, None
        if total % per_block:
            self._live, point = point < total, intrinsic("smin", point, total - 1)
        self._point, self._owner, which = point, Variable(self._owners), Variable(self._points)
        scope = scope.enter([self._owner, which], point)
        scope = self._entered(scope, self._outer, scope.counters[which])
        scope, self._live = self._within_bounds(scope, self._outer, self._live)
        axis = self._axis
        if axis is None or axis.extent % self._lanes == 0:
            self._steps(scope)
            return
        start, rest = scope.counters[axis], axis.extent % self._lanes
        with scope.builder.if_else((start < axis.extent - rest).value) as (whole, ragged):
            with whole:
                self._steps(scope.nested())
            with ragged:
                self._steps(scope.spread(axis, start, self._lanes, rest))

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

    def _steps(self, scope: CudaScope) -> None:
        """Emit the kernel's steps.

        What a thread has computed or stored is looked up in `values`, so it never waits on memory for it.
        """
        kernel = self._kernel
        self._written = {access.buffer for access in kernel.writes}
        self._kept: list[dict[Expression, Vector]] = [{} for _ in range(self._trips if self._unrolled else 0)]
        self._rows = {}
        for step in kernel.steps:
            for target, _, combine in step.statements:
                if step.inner_loops and not combine and target.buffer.role is Role.LOCAL and not self._unrolled:
                    size = self.blocks * self.threads * self._trips * self._lanes
                    self._rows[target] = scope.scratch.take(target.dtype, size)
        for step in kernel.steps:
            if step.inner_loops:
                results = self._inner_loop(scope, step)
            else:
                results = [(statement, scope.evaluate(statement.value)) for statement in step.statements]
            stores = [(s, value) for s, value in results if s.target.buffer.role is not Role.LOCAL]
            if self._team > 1 and any(s.target in kernel.reads for s, _ in stores):
                barrier(scope.builder)  # every member has read the old value
            leader = self._member.equal(0) if self._team > 1 else None
            scope.store_if(both(self._live, leader), stores)
            for values in (scope.values, *self._kept):
                _forget(values, {statement.target.buffer for statement in step.statements if not step.inner_loops})
            scope.values.update((statement.target, value) for statement, value in results)

    def _inner_loop(self, scope: CudaScope, step: Step) -> list[tuple[Statement, Vector]]:
        lanes = self._lanes if self._by_rows else scope.lanes
        sums = {s: Accumulator(scope, s, lanes, long=self._trips > BLOCK) for s in step.statements if s.combine}
        changing = {statement.target.buffer for statement in step.statements} | {row.buffer for row in self._rows}
        scope.hoist([statement.value for statement in step.statements], changing)
        if self._unrolled:
            for trip, kept in enumerate(self._kept):
                self._trip(scope, step, sums, scope.number(trip), kept, trip == self._trips - 1)
        else:
            with loop(scope.builder, scope.number(0), self._trips, BLOCK) as start:
                with loop(scope.builder, start, intrinsic("smin", start + BLOCK, self._trips)) as number:
                    self._trip(scope, step, sums, number, {}, may_overrun=True)
                for accumulator in sums.values():
                    accumulator.end_block()
        return [(s, self._merge(scope, s.combine, a.result(self._by_rows))) for s, a in sums.items()]

    def _trip(self, scope: CudaScope, step: Step, sums: dict, trip: Vector, kept: dict, may_overrun: bool) -> None:
        position, valid = trip * self._team + self._member, None
        if may_overrun and self._length % self._team:
            valid, position = position < self._length, intrinsic("smin", position, self._length - 1)
        scope, valid = self._within_bounds(self._entered(scope, self._inner, position), self._inner, valid)
        scope.values.update(kept)
        # A private row too long for registers lies in global memory, in an order that coalesces.
        slot = ((scope.block * self._trips + trip) * self.threads + scope.thread) * self._lanes
        for read in accesses(statement.value for statement in step.statements):
            if read in self._rows:
                scope.values[read] = (self._rows[read] + slot).load(self._lanes, aligned=True)

        if self._owned is not None and self._owners > 1:
            mine = scope.first(self._owned % self._owners).equal(scope.counters[self._owner])
            others = both(self._live, valid)
            with scope.builder.if_then((mine if others is None else mine & others).value):
                (statement,) = step.statements
                scope.store_if(None, [(statement, scope.evaluate(statement.value))])
            return
        results = [(statement, scope.evaluate(statement.value)) for statement in step.statements]
        stores = []
        for statement, value in results:
            if statement.combine:
                neutral = constant(scope.builder, identity(statement.combine, value.dtype), value.dtype)
                term = value if valid is None else select(valid, value, neutral)
                sums[statement].add(term.splat(scope.lanes), scope.lanes)
            elif statement.target in self._rows:
                (self._rows[statement.target] + slot).store(value.splat(self._lanes), aligned=True)
            elif statement.target.buffer.role is not Role.LOCAL:
                stores.append((statement, value))
        scope.store_if(both(self._live, valid), stores)
        kept.update((e, value) for e, value in scope.values.items() if not e.variables.isdisjoint(self._inner))
        _forget(kept, {statement.target.buffer for statement, _ in stores})
        kept.update((statement.target, value) for statement, value in results if not statement.combine)

    def _merge(self, scope: CudaScope, combine: str | None, value: Vector) -> Vector:
        """Merge the members' partial results.

        Every member ends with the team's result.
        """
        assert combine is not None
        distance, stop = self._spacing, self._spacing * self._team
        while distance < min(stop, WARP):
            value, distance = scalars.apply(combine, value, exchange(value, distance)), 2 * distance
        if distance < stop:
            memory = scope.shared.take(value.dtype, self.threads * value.lanes)
            (memory + scope.thread * value.lanes).store(value, aligned=True)
            barrier(scope.builder)
            first = memory + (scope.thread & ~(stop - distance)) * value.lanes
            value, *others = ((first + n * value.lanes).load(value.lanes, True) for n in range(0, stop, distance))
            for other in others:
                value = scalars.apply(combine, value, other)
        return value


def _forget(values: dict[Expression, Vector], overwritten: set[Buffer]) -> None:
    """Drop what was computed from the old contents. `values` has children before their parents."""
    stale: set[Expression] = set()
    for expression in list(values):
        is_overwritten = isinstance(expression, Read) and expression.buffer in overwritten
        if is_overwritten or stale.intersection(expression.children):
            stale.add(expression)
            del values[expression]
