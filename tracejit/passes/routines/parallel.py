"""Chooses the loops of a routine that are spread over threads and lanes. No choice changes a bit of any result."""

from __future__ import annotations

from functools import partial

from tracejit.ir.assumptions import choice, proof
from tracejit.ir.divergence import Divergence
from tracejit.ir.dtypes import FLOAT64
from tracejit.ir.expressions import TRUE, Buffer
from tracejit.ir.graph import has_sizes
from tracejit.ir.index import Variable, ceil_divide, power_of_two
from tracejit.ir.routines import (
    Body,
    For,
    Instruction,
    Spread,
    SwapBuffers,
    While,
    assignments,
    instructions,
    local_uses,
    private_buffers,
    with_bodies,
)
from tracejit.ir.sizes import Size, maximum, minimum
from tracejit.ir.target import CpuTarget
from tracejit.passes.routines import costs
from tracejit.passes.routines.builder import RoutineBuilder
from tracejit.passes.routines.dependence import has_independent_memory, tallies_of
from tracejit.passes.routines.reductions import Reductions, reductions_of
from tracejit.passes.routines.splitting import as_it_is, in_blocks, in_chunks, in_terms, integer, interleaved

_TASK_WORK = 1 << 15  # additions, below which waking another core costs more than it saves
_TASKS_PER_THREAD = 8
_WORTHWHILE = 0.7  # of the scalar time, which vectors must be estimated to beat
_MOST_PRIVATE = 256  # elements of the scratch arrays that each lane has
_BLOCK, _SHORT_BLOCK = 1 << 13, 1 << 8  # terms of an ordered sum that are found at a time, with threads and without
_MOST_HIDDEN = 16  # operations that fit in the latency of a comparison and a selection
_MOST_BINS, _MOST_TALLIES = 1 << 14, 16  # elements of the arrays that each task has a copy of, and such tasks
_ORDERED_TERM = 8  # the time that it takes to add one


class Independence:
    """Which loops of a routine have iterations that can run in any order, apart from their reductions."""

    def __init__(self, body: Body) -> None:
        self._assigned, self._uses = assignments(body), local_uses(body)
        self._found: dict[Variable, Reductions | None] = {}

    def private(self, loop: For) -> list[Buffer]:
        return private_buffers(loop.body, self._uses)

    @proof
    def of(self, loop: Instruction) -> Reductions | None:
        """Return what a loop of the routine carries, or None if it has to run in order."""
        if not isinstance(loop, For) or loop.condition is not TRUE:
            return None
        if loop.variable not in self._found:
            carried = [
                register for register, count in assignments(loop.body).items() if count < self._assigned[register]
            ]
            found, private = reductions_of(loop, carried), self.private(loop)
            if found is None or found.float_terms > 1:
                found = None
            elif not has_independent_memory(loop, private):
                tallies = [] if found.float_terms else tallies_of(loop, private)
                is_free = tallies and has_independent_memory(loop, [*private, *tallies])
                found = found._replace(tallies=tuple(tallies)) if is_free else None
            self._found[loop.variable] = found
        return self._found[loop.variable]


def spread_on_cpu(body: Body, builder: RoutineBuilder, target: CpuTarget) -> Body:
    """Return the body with the outermost of its long independent loops on threads, and the best of them in vectors."""
    return _CpuSpreading(body, builder, target).block(body, target.threads > 1, True)


class _CpuSpreading:
    def __init__(self, body: Body, builder: RoutineBuilder, target: CpuTarget) -> None:
        self._builder, self._independence = builder, Independence(body)
        self._lanes, self._most_tasks = 2 * target.lanes(FLOAT64), _TASKS_PER_THREAD * target.threads
        self._best: dict[Variable, tuple[int, bool]] = {}

    def block(self, body: Body, has_threads: bool, runs_once: bool) -> Body:
        return tuple(new for old in body for new in self._instruction(old, has_threads, runs_once))

    def _instruction(self, loop: Instruction, has_threads: bool, runs_once: bool) -> Body:
        inner_runs_once = runs_once and not isinstance(loop, For | While)
        if (reductions := self._independence.of(loop)) is None:
            return (with_bodies(loop, partial(self.block, has_threads=has_threads, runs_once=inner_runs_once)),)
        assert isinstance(loop, For)
        work, is_vector = costs.work_of(loop.body), self._choose_lanes(loop)[1]
        is_threaded = has_threads and self._repays_threads(loop, reductions, work, runs_once)
        if not is_vector:
            loop = loop._replace(body=self.block(loop.body, has_threads and not is_threaded, False))
        if not (is_vector or is_threaded):
            return (loop,)
        lanes = self._lanes * (2 if is_vector and self._waits_for_itself(loop, reductions, work) else 1)

        def in_vectors(loop: For, reductions: Reductions) -> Body:
            return interleaved(self._builder, loop, reductions, _width(loop.variable.extent, lanes), Spread.LANES)

        def on_threads(loop: For, reductions: Reductions) -> Body:
            least = maximum(_TASK_WORK * (self._lanes // 4 if is_vector else 1) // maximum(work, 1), 1)
            bins, most = sum(tally.type.size for tally in reductions.tallies), self._most_tasks
            least, most = (maximum(least, 8 * bins), min(most, _MOST_TALLIES)) if reductions.tallies else (least, most)
            tasks = integer("maximum", integer("minimum", integer("floor_divide", loop.iterations, least), most), 1)
            unit, finish = (lanes, in_vectors) if is_vector else (1, as_it_is)
            return in_chunks(self._builder, loop, reductions, tasks, most, unit, finish)

        finish = on_threads if is_threaded else in_vectors
        if reductions.float_terms:
            ordered = partial(in_terms, self._builder, reductions=reductions, finish=finish)
            return in_blocks(self._builder, loop, _BLOCK if is_threaded else _SHORT_BLOCK, ordered)
        return finish(loop, reductions)

    @choice
    def _repays_threads(self, loop: For, reductions: Reductions, work: int, runs_once: bool) -> bool:
        """Return whether a loop may have work for several tasks. How many it has is found when it runs."""
        trips = costs.most_trips(loop)
        if reductions.tallies and (bins := sum(tally.type.size for tally in reductions.tallies)) > _MOST_BINS:
            return False
        if reductions.tallies and not runs_once and trips < 16 * bins:
            return False
        if reductions.float_terms:
            return work * minimum(trips, _BLOCK) >= 16 * _TASK_WORK and work >= 8 * _ORDERED_TERM
        if runs_once and (type(trips * work) is Size or not costs.is_counted_by_sizes(loop)):
            return True
        return trips * work >= 2 * _TASK_WORK

    @choice
    def _waits_for_itself(self, loop: For, reductions: Reductions, work: int) -> bool:
        """Return whether a long loop does so little that it would wait for each comparison with its running best."""
        is_short = type(work) is not Size and work <= _MOST_HIDDEN
        return bool(reductions.selections) and is_short and costs.most_trips(loop) >= 64 * self._lanes

    def _cost(self, loop: For | While) -> int:
        if isinstance(loop, For):
            return self._choose_lanes(loop)[0]
        return costs.GUESSED_TRIPS * costs.scalar_cost(loop.body, self._cost)

    @choice
    def _choose_lanes(self, loop: For) -> tuple[int, bool]:
        """Return the least time of a loop, and whether that is with its own iterations in the lanes."""
        if loop.variable not in self._best:
            trips, lanes = costs.typical_trips(loop, self._lanes), self._lanes
            best = trips * costs.scalar_cost(loop.body, self._cost), False
            reductions, private = self._independence.of(loop), self._independence.private(loop)
            if reductions is not None and not reductions.tallies and _fit_lanes(loop, private):
                step = costs.vector_cost(loop.body, Divergence(loop, private, reductions.registers), lanes)
                merged = trips if reductions.float_terms else lanes
                vector = ceil_divide(trips, lanes) * step + merged * 3 * len(reductions.registers) + lanes
                best = (vector, True) if vector < _WORTHWHILE * best[0] else best
            self._best[loop.variable] = best
        return self._best[loop.variable]


def _width(extent: int, lanes: int) -> int:
    """Return the lanes for a loop. A short one takes fewer, if that spares it a ragged end."""
    if type(extent) is Size or extent > 4 * lanes:
        return lanes
    return lanes // 2 if extent % lanes == lanes // 2 else min(lanes, max(power_of_two(extent), 2))


def _fit_lanes(loop: For, private: list[Buffer]) -> bool:
    """Return whether each lane can have its own copy of these scratch arrays."""
    if any(has_sizes(x.type.shape) for x in private) or any(type(x) is SwapBuffers for x in instructions(loop.body)):
        return False
    return sum(buffer.type.size for buffer in private) <= _MOST_PRIVATE
