"""Drives a `for` or `while` loop: as one `Scan` if it is worth rolling, and otherwise as Python would."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracejit.errors import Source, user_source
from tracejit.frontend.core import regions
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED, MOST_PEELED, NO_RANGE
from tracejit.frontend.core.regions import Body
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Storage, Tracer
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.operands import as_value
from tracejit.frontend.rolling.aliases import CarriedArrays
from tracejit.frontend.rolling.branches import admitted, both_sides, is_unknown, peel_or_unroll
from tracejit.frontend.rolling.draws_ahead import DrawsAhead
from tracejit.frontend.rolling.formulas import is_formula
from tracejit.frontend.rolling.growth import Growth
from tracejit.frontend.rolling.long_loops import watched
from tracejit.frontend.rolling.patterns import (
    LARGEST_CARRIED,
    Arrays,
    Fixed,
    Leaf,
    Pattern,
    Scalars,
    assembled,
    mutable_parts,
    numbers_in,
    split,
    values_of,
)
from tracejit.frontend.rolling.places import UNBOUND, Assigned, Block, Place
from tracejit.frontend.rolling.walks import Walk, as_integer, is_inert, plain, walk_of
from tracejit.frontend.scalars.forms import Form, form_of
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Value, inline
from tracejit.ir.ops import Scan
from tracejit.ir.ranges import IntegerRange
from tracejit.ir.regions import graph_of, types_of

_MOST_UNROLLED = 2000  # operations of a short loop
_MOST_PASSES = 12  # over a body, before its types have settled
_COST = 300  # of planning a rolled loop, in operations
_MOST_COPIES = 32  # of a small rolled loop, inside loops that are not
# A counter may outgrow its bound by this much in an iteration without a check. It would take months to overflow.
_DRIFT = 2**8
_CARRIED = IntegerRange(-LARGEST_CARRIED, LARGEST_CARRIED)
_END = object()


def this_loop() -> Source:
    """Return the line of the loop whose head the user's code is at."""
    return user_source("loop")._replace(expression=0)


def run_loop(items: Any, assigned: Assigned, going: Place | None) -> Iterator[Any]:
    """Yield the item for each run of the body. `going` is the flag that ends the loop early, if it has one."""
    trace, loop = current_trace(), this_loop()
    loops = trace.loops
    if going and going.get() is False:
        return
    walk = None if loop in loops.choices.unrolled else walk_of(items)
    count = walk and walk.count
    # In `vmap` or `scan`, only a rolled loop can branch on the data, however short it is.
    if walk is None or (type(count) is int and count < (1 if trace.region and not loops.open else 2)):
        yield from _in_python(loop, items, assigned, going, may_roll=False)
    elif walk.is_long or loop in loops.choices.hot or (going and (loops.open or going.get() is not True)):
        rolled, peeled = _RolledLoop(loop, walk, assigned, going), loops.choices.peeled[loop]
        if peeled > MOST_PEELED and trace.region is None and not loops.open:
            if not (yield from rolled.one_iteration()):
                return
            peeled = 0
        with loops.rolling(loop):
            yield from rolled.run(min(peeled, MOST_PEELED))
        yield from rolled.after_failure()
    else:
        yield from _in_python(loop, items, assigned, going, may_roll=True)


def _in_python(loop: Source, items: Any, assigned: Assigned, going: Place | None, may_roll: bool) -> Iterator[Any]:
    trace = current_trace()
    iterable: Iterable[Any] = itertools.repeat(None) if type(items) is Walk else plain(items)
    iterator = iter(watched(iterable) if type(iterable) is range and not going else iterable)
    start = trace.operations
    with trace.loops.running(loop, may_roll):
        for done in itertools.count():
            is_going: Any = going.get() if going else True
            if type(is_going) is Tracer and may_roll:
                trace.loops.heat(loop)
            is_unsure = is_unknown(is_going) and is_inert(items)
            if not (is_unsure or is_going) or (item := next(iterator, _END)) is _END:
                return
            if may_roll and (done >= FEWEST_ROLLED or (done > 1 and trace.operations - start > _MOST_UNROLLED)):
                trace.loops.heat(loop)
            if not may_roll and done == FEWEST_ROLLED - 1:
                trace.loops.passed_over.setdefault(loop, NO_RANGE)
            if not (going and is_unsure):
                yield item
                continue
            dead = [place for place in assigned.dead() if place != going]
            for side in both_sides(is_going.read(), [*assigned.live(), going], dead):
                yield from [item] * side


def _require_small(leaf: Leaf, values: Sequence[Value]) -> None:
    """Test that a Python integer is small enough to be carried."""
    if isinstance(leaf, Scalars) and (position := leaf.integer) is not None:
        trace, value = current_trace(), values[position]
        is_small = trace.ranges.of(value).lies_in(_CARRIED.low - _DRIFT, _CARRIED.high + _DRIFT)
        if not (is_small or trace.is_usual((value >= _CARRIED.low) & (value <= _CARRIED.high))):
            refuse("one of its integers is too large to be held in 64 bits.")


def _assume_small(leaf: Leaf, values: Sequence[Value]) -> None:
    if isinstance(leaf, Scalars) and (position := leaf.integer) is not None:
        current_trace().ranges.known[values[position]] = _CARRIED


def _narrowest(leaf: Leaf, x: Any) -> Form | bool | None:
    """Return what is known of a number that every iteration leaves: that it is True, or that it has one type."""
    if x is True or x is UNBOUND or type(leaf) is Arrays:
        return x is True or None
    return form if len((form := form_of(x)).variants) == 1 else None


class _RolledLoop:
    """One loop, traced until what it carries has settled: the patterns of its places, and the arrays that it writes."""

    def __init__(self, loop: Source, walk: Walk, assigned: Assigned, going: Place | None) -> None:
        self._trace, self._loop, self._walk, self._going = current_trace(), loop, walk, going
        self._assigned = assigned
        self._entries: dict[Place, Any] = {}
        self._patterns: dict[Place, Pattern] = {}
        self._written: list[Storage] = []
        self._growth: Growth
        self._draws: DrawsAhead
        self._has_failed = False  # a test of the next iteration has, on this call

    def _is_entered(self) -> Value | bool:
        """Return whether the loop has an iteration."""
        walk, is_going = self._walk, self._going.get() if self._going else True
        if is_going is False or walk.count == 0:
            return False
        flags = [] if is_going is True else [is_going.read()]
        if walk.count is None and walk.stop is not None:
            flags.append(walk.goes_on(as_integer(walk.start)))
        return flags[0] & flags[-1] if flags[1:] else flags[0] if flags else True

    def one_iteration(self) -> Generator[Any, None, bool]:
        """Yield the item of the next iteration, to be traced by itself. Return whether there is one."""
        if (entered := self._is_entered()) is not True and not (entered and self._trace.guard(entered)):
            return False
        if self._going:
            self._going.set(True)
        yield self._walk.item(as_integer(self._walk.start))
        self._trace.builder.source, self._walk = self._loop, self._walk.rest()
        return True

    def after_failure(self) -> Iterator[Any]:
        """Yield the items that are left once a test has failed. Python then raises the error where it belongs."""
        if not self._has_failed:
            return
        reason = "from one iteration on, because a test fails on this call, as when an integer passes 2**61"
        self._trace.loops.passed_over[self._loop] = reason
        if self._going:
            self._going.set(True)
        if (items := self._walk.as_range()) is not None:  # there may be many, if an integer has only grown large
            yield from _in_python(self._loop, items, self._assigned, self._going, may_roll=False)
            return
        while (yield from self.one_iteration()):
            pass

    def run(self, peeled: int) -> Iterator[Any]:
        trace, loops = self._trace, self._trace.loops
        trace.builder.source = self._loop
        for _ in range(peeled):
            if not (yield from self.one_iteration()):
                return
        if (entered := self._is_entered()) is False:
            return
        for place in self._assigned.dead():
            place.set(UNBOUND)
        self._entries = {place: place.get() for place in self._assigned.live()}
        self._patterns = {place: numbers_in(entry) for place, entry in self._entries.items()}
        self._growth = Growth(self._walk, None if self._going else self._walk.count)
        self._draws = DrawsAhead(self._loop, self._walk, None if self._going else self._walk.count)
        start = trace.operations
        for _ in range(_MOST_PASSES):
            try:
                if found := (yield from self._trace_body(entered is True)):
                    self._charge(trace.operations - start)
                    self._prefer_formula(found[1])
                    loops.closed[self._loop] = loops.closed.pop(self._loop, None)
                    return self._finish(entered, *found)
            except GeneratorExit:
                # The body has raised, perhaps for want of what the first iteration would have assigned.
                is_wanting = any(entry is UNBOUND or entry is None for entry in self._entries.values())
                if is_wanting and loops.has_raised and loops.blamed == self._loop:
                    loops.peel(self._loop)
                raise
            start = trace.operations
        peel_or_unroll("the types of its variables keep changing")

    def _charge(self, operations: int) -> None:
        """Count the loop against the trace's length. Many copies of a small one compile sooner if they are unrolled."""
        trace, count = self._trace, self._walk.count
        if trace.region is None:
            trace.operations += _COST
            trace.loops.copies[self._loop] += 1
            is_small = type(count) is int and count * operations < _MOST_UNROLLED
            if trace.loops.copies[self._loop] > _MOST_COPIES and is_small:
                trace.loops.blame(self._loop)
                refuse("it is short, and an unrolled loop around it runs it many times.")

    def _prefer_formula(self, body: Body) -> None:
        """Unroll the loop if it is a formula, and would keep the arrays of all its iterations."""
        trace, loops, count = self._trace, self._trace.loops, self._walk.count
        if self._going or type(count) is not int or not loops.choices.allows_formulas:
            return
        if trace.tapes and is_formula(body.graph, count, with_rows=False):
            loops.choices.has_formulas = True
            loops.blame(self._loop)
            refuse("it is a formula over large arrays, whose derivative takes less time and memory as one kernel.")
        for buffer in [*loops.buffers.values()]:
            buffer.note_loop(self._loop, partial(is_formula, body.graph, count, with_rows=True))

    def _leaves(self, contents: dict[Place, Any]) -> list[tuple[Leaf, Any]]:
        return [pair for place, pattern in self._patterns.items() for pair in split(pattern, contents[place])]

    def _containers(self, contents: dict[Place, Any]) -> list[Any]:
        return [x for place, pattern in self._patterns.items() for x in mutable_parts(pattern, contents[place])]

    def _assign(self, leaves: Iterable[Any]) -> None:
        remaining = iter(leaves)
        for place, pattern in self._patterns.items():
            place.set(assembled(pattern, remaining, place.is_checked))

    def _trace_body(self, is_entered: bool) -> Any:
        """Yield the item for one run of the body. Return what `_finish` needs, or None if the carry has changed."""
        trace, walk, going = self._trace, self._walk, self._going
        entries = self._leaves(self._entries)
        first = [values_of(leaf, x) for leaf, x in entries]
        arrays = [number for number, (leaf, _) in enumerate(entries) if type(leaf) is Arrays]
        carried = CarriedArrays([entries[n][1] for n in arrays], self._loop)
        self._growth.reserve()
        start, block = as_integer(walk.start), Block("for" if walk.stop is not None else "while", self._loop)
        with block.running():
            region, given = block.region, []
            counter = region.parameter(start)
            if (bounds := walk.bounds()) is not None:
                trace.ranges.known[counter] = bounds
            for (leaf, _), samples in zip(entries, first):
                _assume_small(leaf, values := [*map(region.parameter, samples)])
                given.append(leaf.build(values, self._loop._replace(operation="a variable of a loop")))
            for storage in self._written:
                regions.rebind(storage, region.parameter(storage.value))
            self._growth.begin(counter)
            block.draws = self._draws
            self._draws.begin(counter)
            self._assign(given)
            if going:
                going.set(True)
            block.watch(self._patterns)
            yield walk.item(counter)
            trace.builder.source, again = self._loop, as_value(going.get() if going else True, BOOL)
            for place in self._assigned.dead():
                place.set(UNBOUND)
            block.restore()
            self._draws.end()
            if is_settled := self._settle(block):
                ends = self._leaves(block.after)
                last = [values_of(leaf, x) for leaf, x in ends]
                for (leaf, _), values in zip(ends, last):
                    _require_small(leaf, values)
                following = counter + as_integer(walk.step)
                again = again if walk.stop is None else again & walk.goes_on(following)
        has_grown, has_drawn = not self._growth.settle(), not self._draws.settle()
        if has_grown or has_drawn or not is_settled or [*region.written] != self._written:
            carried_now = [x.storage for leaf, x in self._leaves(self._entries) if type(x) is Tracer]
            dropped = [*carried_now * (not is_settled), *[trace.effect(Draws).storage] * has_drawn]
            self._written = [storage for storage in region.written if storage not in dropped]
            region.release()
            return None
        block.require_pure_derivative()
        self._require_plain_containers(block, is_entered)
        carried.note_body(region, [given[n] for n in arrays], [ends[n][1] for n in arrays])
        body = region.close([following, *itertools.chain(*last), *region.written.values(), again])
        for (leaf, _), values in zip(entries, first):
            _require_small(leaf, values)
        region.release()
        finals = [(leaf, _narrowest(leaf, x) if is_entered else None) for leaf, x in ends]
        return region, body, [start, *itertools.chain(*first)], finals, carried

    def _settle(self, block: Block) -> bool:
        """Widen the patterns to what the body has left. Return whether they had no need of it."""
        is_settled = True
        for place, end in block.after.items():
            if place not in self._patterns:
                self._entries[place] = block.before[place]
                self._patterns[place], is_settled = numbers_in(block.before[place]), False
            old = self._patterns[place]
            is_kept = end is block.before[place] and type(old) is Fixed
            self._patterns[place] = old if is_kept else admitted(place, old, end, block)
            is_settled &= self._patterns[place] is old
        return is_settled

    def _require_plain_containers(self, block: Block, is_entered: bool) -> None:
        """Require that the lists and dicts which are carried by value are new in each iteration, and never changed."""
        block.require_new(self._containers(block.after))
        carried = {*map(id, self._containers(self._entries))}
        if (carried and not is_entered) or any(place.identity in carried for place in self._patterns):
            peel_or_unroll("it replaces a list or dict, and also changes that or may have no iterations")

    def _finish(
        self,
        entered: Value | bool,
        region: regions.Region,
        body: Body,
        first: list[Value],
        finals: list[tuple[Leaf, Any]],
        carried: CarriedArrays,
    ) -> None:
        trace, walk = self._trace, self._walk
        self._entries.clear()  # the arrays that are still alive now have other names
        if not carried.are_independent:
            peel_or_unroll("it writes to an array that has several names, which change from one iteration to the next")
        trace.builder.source = self._loop
        count = None if self._going else walk.count
        # What a list has needed of its buffer counts even if a test has failed, which may be for want of room.
        halts = not any(demand.most in self._written for demand in trace.loops.demands.values())
        carry = [*first, *[storage.value for storage in self._written]]
        holds, counter, *results = _scan(body, carry, count, entered, halts)
        if region.has_tests and halts and self._is_known_to_fail(holds):
            count = self._sound_iterations(body, carry, entered)
            holds, counter, *results = _scan(body, carry, count, True, halts)
            finals, entered = [(leaf, None) for leaf, _ in finals], count > 0
            self._walk, self._has_failed = replace(walk, start=int(trace.actual(counter))), True
        for storage, contents in zip(self._written, results[len(first) - 1 :]):
            regions.rebind(storage, contents)
        self._growth.finish(0 if count is None else count)
        region.require(holds)
        remaining, built, line = iter(results), [], self._loop._replace(operation="a result of a loop")
        for leaf, final in finals:
            _assume_small(leaf, values := [next(remaining) for _ in leaf.types])
            if isinstance(leaf, Scalars) and isinstance(final, Form):
                built.append(leaf.narrowed(values, final))
            else:
                built.append(final or leaf.build(values, line))
        arrays = [number for number, (leaf, _) in enumerate(finals) if type(leaf) is Arrays]
        is_odd = partial(self._is_odd, count, counter)
        for number, array in zip(arrays, carried.results([built[n] for n in arrays], entered is True, is_odd)):
            built[number] = array
        self._assign(built)

    def _is_known_to_fail(self, holds: Value) -> bool:
        """Return whether a test fails in every call that the trace serves, in a loop that can be run again."""
        trace = self._trace
        if trace.region is not None or trace.effect(Draws).storage in self._written:
            return False
        return trace.options.single_use and not trace.actual(holds)

    def _sound_iterations(self, body: Body, carry: list[Value], entered: Value | bool) -> int:
        """Return how many iterations come before the one that fails a test."""
        _, following, *_ = _scan(body, carry, None, entered, halts=False)
        start, step, stop = (int(self._trace.actual(x)) for x in (carry[0], as_integer(self._walk.step), following))
        return (stop - start) // step - 1

    def _is_odd(self, count: int | None, counter: Value) -> bool:
        """Return whether the loop has an odd number of iterations, and guard that."""
        if count is not None:
            return count % 2 == 1
        done = ops.apply("floor_divide", counter - as_integer(self._walk.start), as_integer(self._walk.step))
        return bool(self._trace.guard(ops.apply("equal", done & 1, 1)))


def _scan(body: Body, first: list[Value], count: int | None, entered: Value | bool, halts: bool) -> Sequence[Value]:
    """Add the loop, and return whether its tests have held and then its last carry.

    `body` maps (holds, *carry, *captured) to (holds, *carry, again).
    """
    if count is None:
        return regions.while_scan(body, as_value(True, BOOL) if isinstance(entered, bool) else entered, first, halts)
    operands = [regions.gate(), *first, *body.captured]
    graph = graph_of(
        lambda *inputs: inline(body.graph, inputs)[:-1], types_of(operands), current_trace().builder.source
    )
    return Scan(graph, count, 1 + len(first), len(body.captured), halts=halts).results(*operands)
