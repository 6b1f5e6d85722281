"""Emits the loops of a nest: a task's piece of each, its vector steps, its ragged end and its polls for signals."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracejit.codegen.cpu.masks import LiveLanes
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tasks import AxisCut
from tracejit.codegen.sizes import sizes_from_here
from tracejit.codegen.vectors import StackSlot, Vector, intrinsic, known, loop
from tracejit.ir.assumptions import choice
from tracejit.ir.index import Index, Variable, power_of_two, volume
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.sizes import Size, divide, lowest, maximum, same

LoopBody = Callable[[CpuScope], None]


class SumBlocks(NamedTuple):
    """Runs of `length` iterations, and what to emit after each. A short last run stays open unless `ends_all`."""

    length: int
    end: Callable[[], None]
    ends_all: bool


class NarrowEnd(NamedTuple):
    """A ragged end as a loop of masked steps of so many `lanes`, which `around()` encloses."""

    lanes: int
    around: Callable[[], AbstractContextManager] = nullcontext


@dataclass(frozen=True)
class VectorLoops:
    """The loops over `order`, outermost first, of which that over `axis` takes `lanes` points at a step."""

    order: Sequence[Variable]
    axis: Variable | None
    lanes: int
    register: int  # lanes
    filler: int  # for the floats that a masked load leaves out
    is_one_step: bool  # whether the axis is symbolic, and no longer than the lanes
    cost: int  # of a point, in additions
    limits: Mapping[Variable, Index]
    cuts: Mapping[Variable, AxisCut]
    beside: Mapping[Variable, Sequence[Variable]]  # the further rows that each iteration does
    is_task: bool  # whether nothing around them polls
    narrows: bool  # whether an end of known length may have fewer lanes
    end_lanes: LiveLanes | None = None  # of the axis's last step, if they are the same for every row

    def entered(self, scope: CpuScope) -> VectorLoops:
        """Return the loops with what they would compute for each row computed here, once."""
        if self.axis is None or type(self.axis.extent) is not Size or self.axis in self.limits or self.lanes == 1:
            return self
        extent = scope.number(self.axis.extent)
        return replace(self, end_lanes=self._live(extent if self.is_one_step else extent & self.lanes - 1, self.lanes))

    def _live(self, count: Vector, lanes: int) -> LiveLanes:
        return LiveLanes.first(count, lanes, max(self.register, 2), self.filler)

    def _masked(self, scope: CpuScope, start: Vector, stop: Vector, lanes: int) -> CpuScope:
        """Return the scope of a step that goes no further than `stop`."""
        assert self.axis is not None
        live = (lanes == self.lanes and self.end_lanes) or self._live(intrinsic("smin", stop - start, lanes), lanes)
        return replace(scope.spread(self.axis, start, lanes, lanes), live=live)

    def length(self, variable: Variable) -> int:
        """Return a bound on the points along a variable that one task has."""
        longest = self.cuts[variable].longest if variable in self.cuts else variable.extent
        return variable.extent if type(longest) is Size else longest

    def bounds(self, scope: CpuScope, variable: Variable) -> tuple[Vector, Vector]:
        cut, limit = self.cuts.get(variable), self.limits.get(variable)
        start = scope.counters[cut.start] if cut else scope.number(0)
        stop = scope.counters[cut.stop] if cut else scope.number(variable.extent)
        if limit is not None:
            stop = intrinsic("smin", scope.first(limit), stop)
            stop = intrinsic("smax", stop, start) if cut or lowest(limit.low) < 0 else stop
        return start, stop

    def emit(
        self,
        scope: CpuScope,
        variable: Variable,
        body: LoopBody,
        blocks: SumBlocks | None = None,
        end: NarrowEnd | None = None,
    ) -> None:
        """Emit one loop. A ragged end of unknown length is one masked step, unless `end` says otherwise."""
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

        if variable is self.axis and self.is_one_step:
            is_certain = variable not in self.limits and variable not in self.cuts and lowest(variable.extent) > 0
            with nullcontext() if is_certain else scope.builder.if_then((start < stop).value):
                body(self._masked(scope, start, stop, lanes))
            return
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
            self._ragged_end(scope, variable, whole, stop, body, end)

    def _ragged_end(
        self,
        scope: CpuScope,
        variable: Variable,
        start: Vector,
        stop: Vector,
        body: LoopBody,
        end: NarrowEnd | None,
    ) -> None:
        """Emit what whole steps leave over: one narrower vector if its length is known, and otherwise masked ones."""
        rest, width = self._rest(variable, stop), end.lanes if end else self.lanes
        if rest == 0:
            return
        with scope.builder.if_then((start < stop).value):
            if rest is not None:
                body(scope.spread(variable, start, power_of_two(rest) if self.narrows else self.lanes, rest))
            elif end is None or width == self.lanes:
                body(self._masked(scope, start, stop, width))
            else:
                with end.around(), loop(scope.builder, start, stop, width) as counter:
                    body(self._masked(scope, counter, stop, width))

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
        is_long, chunk = (stop - start) * each > POLLED_WORK, StackSlot(stop - start)
        with scope.builder.if_then(is_long.value), sizes_from_here(scope.builder):
            chunk.set(scope.number(maximum(POLLED_WORK // (each * step), 1) * step))
        with loop(scope.builder, start, stop, length := chunk.get()) as first:
            with scope.builder.if_then(is_long.value):
                scope.poll(POLLED_WORK)
            with loop(scope.builder, first, intrinsic("smin", first + length, stop), step) as counter:
                yield counter

    @choice
    def _may_be_long(self, variable: Variable, work: int) -> bool:
        """Being ready to poll costs a task's outermost loop nothing, so only the others' sizes need a class."""
        if type(work) is not Size:
            return work > POLLED_WORK
        if variable is self.order[0] or not self.is_task:  # a part of a task is never long
            return self.is_task
        return self.cost * volume(self.order[self.order.index(variable) :]) > POLLED_WORK
