"""Emits the loops of a nest: a task's piece of each, its vector steps, its ragged end and its polls for signals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.vectors import Vector, intrinsic, known, loop
from tracejit.ir.assumptions import choice
from tracejit.ir.index import Index, Variable, ceil_divide, power_of_two, volume
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.sizes import Size, divide, lowest, maximum, minimum, same

LoopBody = Callable[[CpuScope], None]


class AxisCut(NamedTuple):
    """A cut of a parallel axis into pieces that are as even as whole `unit`s allow. `which` counts them."""

    variable: Variable
    which: Variable
    unit: int

    @property
    def units(self) -> int:
        return ceil_divide(self.variable.extent, self.unit)

    @property
    def longest(self) -> int:
        return minimum(ceil_divide(self.units, self.which.extent) * self.unit, self.variable.extent)

    def bounds(self, scope: CpuScope) -> tuple[Vector, Vector]:
        which = scope.counters[self.which]
        start, stop = (scope.quotient(k * self.units, self.which.extent) * self.unit for k in (which, which + 1))
        return start, stop if self.unit == 1 else intrinsic("smin", stop, self.variable.extent)


class SumBlocks(NamedTuple):
    """Runs of `length` iterations, and what to emit after each. A short last run stays open unless `ends_all`."""

    length: int
    end: Callable[[], None]
    ends_all: bool


@dataclass(frozen=True)
class VectorLoops:
    """The loops over `order`, outermost first, of which that over `axis` takes `lanes` points at a step."""

    order: Sequence[Variable]
    axis: Variable | None
    lanes: int
    ragged_lanes: int  # of each step through an end whose length only the running kernel knows
    cost: int  # of a point, in additions
    limits: Mapping[Variable, Index]
    pieces: Mapping[Variable, AxisCut]
    beside: Mapping[Variable, Sequence[Variable]]  # the further rows that each iteration does
    is_task: bool  # whether nothing around them polls
    narrows: bool  # whether an end of known length may have fewer lanes

    def length(self, variable: Variable) -> int:
        """Return the most points along a variable that one task has."""
        return self.pieces[variable].longest if variable in self.pieces else variable.extent

    def bounds(self, scope: CpuScope, variable: Variable) -> tuple[Vector, Vector]:
        pieces, limit = self.pieces.get(variable), self.limits.get(variable)
        start, stop = pieces.bounds(scope) if pieces else (scope.number(0), scope.number(variable.extent))
        if limit is not None:
            stop = intrinsic("smin", scope.first(limit), stop)
            stop = intrinsic("smax", stop, start) if pieces or lowest(limit.low) < 0 else stop
        return start, stop

    def emit(
        self,
        scope: CpuScope,
        variable: Variable,
        body: LoopBody,
        blocks: SumBlocks | None = None,
        around_end: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        """Emit one loop. `around_end()` encloses a ragged end that takes several steps."""
        (start, stop), lanes = self.bounds(scope, variable), self.lanes if variable is self.axis else 1
        if others := self.beside.get(variable):
            with self.polled(scope, variable, start, stop, 1 + len(others)) as first:
                for step, other in enumerate([variable, *others]):
                    scope = scope.bind(other, intrinsic("smin", first + step, stop - 1) if step else first)
                body(scope)
            return

        def iteration(counter: Vector) -> None:
            spread = variable is self.axis
            body(scope.spread(variable, counter, lanes, lanes) if spread else scope.bind(variable, counter))

        whole = stop & -lanes  # a piece starts at a multiple of the lanes
        has_steps = type(variable.extent) is Size or variable.extent >= lanes
        if blocks and has_steps:
            with self.polled(scope, variable, start, whole, blocks.length * lanes) as first:
                full = first + blocks.length * lanes
                with loop(scope.builder, first, intrinsic("smin", full, whole), lanes) as counter:
                    iteration(counter)
                with nullcontext() if blocks.ends_all else scope.builder.if_then((full <= whole).value):
                    blocks.end()
        elif has_steps:
            with self.polled(scope, variable, start, whole, lanes) as counter:
                iteration(counter)
        if lanes > 1:
            self._ragged_end(scope, variable, whole, stop, body, around_end)

    def _ragged_end(
        self,
        scope: CpuScope,
        variable: Variable,
        start: Vector,
        stop: Vector,
        body: LoopBody,
        around: Callable[[], AbstractContextManager],
    ) -> None:
        """Emit what whole steps leave over: one narrower vector if its length is known, and otherwise masked ones."""
        rest, width = self._rest(variable, stop), self.ragged_lanes
        if rest == 0:
            return

        def masked(counter: Vector, live: Vector) -> None:
            body(replace(scope.spread(variable, counter, width, width), live=live))

        with scope.builder.if_then((start < stop).value):
            if rest is not None:
                body(scope.spread(variable, start, power_of_two(rest) if self.narrows else self.lanes, rest))
            elif width == self.lanes:
                masked(start, stop - start)
            else:
                with around(), loop(scope.builder, start, stop, width) as counter:
                    masked(counter, intrinsic("smin", stop - counter, width))

    def _rest(self, variable: Variable, stop: Vector) -> int | None:
        """Return the length that a ragged end has whenever there is one, or None if it varies."""
        if (count := known(stop)) is not None:
            return count % self.lanes
        ends, steps = [variable.extent], []
        if (limit := self.limits.get(variable)) is not None:
            ends, steps = [*ends, limit.constant], [*limit.terms.values()]
        rests = {divide(end, self.lanes)[1] for end in ends}
        if Size in map(type, rests) or not all(same(divide(step, self.lanes)[1], 0) for step in steps):
            return None
        return max(rests) if len(rests - {0}) <= 1 else None

    @contextmanager
    def polled(self, scope: CpuScope, variable: Variable, start: Vector, stop: Vector, step: int) -> Iterator[Vector]:
        """Emit a loop that polls for signals every so many iterations, if it and those within it are long work."""
        each = self.cost
        for inner in self.order[self.order.index(variable) + 1 :]:
            each *= self.length(inner)
        if not self._may_be_long(variable, each * self.length(variable)):
            with loop(scope.builder, start, stop, step) as counter:
                yield counter
            return
        length = maximum(POLLED_WORK // (each * step), 1) * step
        with loop(scope.builder, start, stop, length) as first:
            with scope.builder.if_then(((stop - start) * each > POLLED_WORK).value):
                scope.poll(POLLED_WORK)
            with loop(scope.builder, first, intrinsic("smin", first + length, stop), step) as counter:
                yield counter

    @choice
    def _may_be_long(self, variable: Variable, work: int) -> bool:
        """Being ready to poll costs a task's outermost loop nothing, so only the others' sizes need a class."""
        if type(work) is not Size or (variable is self.order[0] and self.is_task):
            return type(work) is Size or work > POLLED_WORK
        return self.cost * volume(self.order[self.order.index(variable) :]) > POLLED_WORK
