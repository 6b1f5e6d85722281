"""The sizes of a trace that come from its data: how much a mask selects, say, or a computed slice bound.

Like an extent, each is a constant until it first changes, and then a symbol. The guard function runs before the data
have been looked at, so the program tests the guards on these symbols. See `ir/stages.py`.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracejit.errors import Source, user_source
from tracejit.frontend.core.paths import Guard
from tracejit.frontend.core.symbols import LARGEST
from tracejit.ir import ops
from tracejit.ir.assumptions import SizeGuard
from tracejit.ir.equality import are_same
from tracejit.ir.graph import INT64, ArrayType, Graph, Node, Value, current_builder
from tracejit.ir.ops.rounding import is_unordered
from tracejit.ir.sizes import Size, holds, named, symbols_of
from tracejit.ir.specialize import sizes_in
from tracejit.ir.stages import DataSize, DefineSizes

if TYPE_CHECKING:
    from tracejit.frontend.core.regions import Region
    from tracejit.frontend.core.trace import Trace

_MOST_COMPARED = 4  # earlier integers with the same contents, of which one may be computed alike
_CAPACITY = "the number of iterations that a gradient saves"
_UNCOUNTED = "the gradient of a while loop whose iterations cannot be counted beforehand"
_NAME = re.compile(r"\b[mn]\d+\b")


@dataclass
class LengthHistory:
    """What earlier traces of a function have seen at each place that takes a size from the data."""

    seen: dict[Hashable, Any] = field(default_factory=dict)  # by the operation, and the count of its earlier runs
    varying: set[Hashable] = field(default_factory=set)  # the operations at which one has changed


class _Unsettled(NamedTuple):
    """A capacity that a region uses, and that cannot be defined until the region is part of the graph."""

    region: Region
    measure: Callable[[Size, Sequence[Node]], Value | None]
    guards: list[str]


def _adds_floats(graph: Graph) -> bool:
    return any(is_unordered(node) or any(map(_adds_floats, node.op.regions)) for node in graph.nodes)


class Lengths:
    """One trace's sizes that come from the data, and the tests that define their symbols."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.names: list[str] = []  # of the symbols, in the order in which the program returns their values
        self.sizes: dict[Value, int] = {}  # of the integers that have been taken as sizes
        self._definitions: dict[str, DefineSizes] = {}
        self._places: dict[str, int] = {}  # in the path, of those that are an integer of the graph
        self._integers: dict[int, list[tuple[Value, int]]] = defaultdict(list)  # and their sizes, by their contents
        self._runs: Counter[Source] = Counter()
        self._unsettled: dict[str, _Unsettled] = {}
        self._unchanged: set[Source] = set()  # the operations whose sizes are constants for want of a change
        self._tested = 0  # the tests up to the latest definition

    @property
    def history(self) -> LengthHistory:
        return self._trace.environment.history.lengths

    @property
    def may_define(self) -> bool:
        """Whether a program can be cut here. It cannot in what a tangent rule computes, which may be dropped."""
        trace = self._trace
        return current_builder() is trace.builder and not trace.options.fixes_sizes

    def site(self) -> tuple[Source, int]:
        """Return a key for the next size that the present operation takes, which is the same in other traces."""
        self._runs[source := current_builder().source] += 1
        return source, self._runs[source]

    def comes_from_data(self, size: int | None) -> bool:
        return type(size) is Size and any(x.text in self._definitions | self._unsettled for x in size.symbols)

    def size_of(self, value: Value, is_count: bool = False) -> int:
        """Return a computed integer as a size. If it `is_count` it will be an extent, so 0 and 1 are constants."""
        trace = self._trace
        if value in trace.guarded or any(region.varies(value) for region in trace.open_regions()):
            return int(trace.guard(value).item())  # which refuses the latter
        alike = self._integers[int(trace.actual(value).item())]
        if (size := next((size for other, size in alike[-_MOST_COMPARED:] if are_same(other, value)), None)) is None:
            size = self._new_integer(value, is_count) if self.may_define else int(trace.guard(value).item())
            alike.append((value, size))
        self.sizes[value] = size
        return size

    def _new_integer(self, value: Value, is_count: bool) -> int:
        trace, history, site = self._trace, self.history, self.site()
        number = int(trace.decided(value).item())
        if history.seen.setdefault(site, number) != number:
            history.varying.add(site[0])
        if site[0] not in history.varying:
            self._unchanged.add(site[0])
        if site[0] not in history.varying or (is_count and number < 2) or abs(number) >= LARGEST:
            return int(trace.guard(value).item())
        size = self.new_symbol(number, is_count)
        self._places[size.text] = len(trace.tests.path)
        self.define(ops.reshape(value, ()), [DataSize(size.text, number)])
        is_small = -LARGEST < size < LARGEST  # which leaves the guards
        assert is_small
        return size

    def vary_for_rounding(self, graph: Graph, history: LengthHistory) -> bool:
        """Make the next trace's sizes symbols if the graph adds floats, and return whether that is a change.

        Stages are fused apart, which may change the order of a sum. So such a function has them from its first call.
        """
        is_needed = bool(self._unchanged) and _adds_floats(graph)
        if is_needed:
            history.varying |= self._unchanged
        return is_needed

    def new_symbol(self, number: int, is_extent: bool = True) -> Size:
        """Return a symbol that has this value on the present call. `define` must follow, before it is compared."""
        return self._trace.sizes.new(number, f"the size from the data at {current_builder().source}", is_extent)

    def capacity(self, count: Value) -> Size:
        """Return a symbol that is at least `count`, which no region varies, and at least 2 so that one trace serves."""
        self._define_capacity(size := self._trace.sizes.provisional(_CAPACITY), count, [])
        return size

    def capacity_in_region(self, measure: Callable[[Size, Sequence[Node]], Value | None]) -> Size:
        """Return a symbol like `capacity`'s, for a count that varies in the open regions.

        Given the nodes that those become, `measure` adds what finds the greatest count, unless they have no such count.
        """
        size, (*_, outermost) = self._trace.sizes.provisional(_CAPACITY), self._trace.open_regions()
        self._unsettled[size.text] = _Unsettled(outermost, measure, [])
        return size

    def settle(self, start: int) -> None:
        """Define the capacities that the nodes from `start` on use, ahead of those nodes. No region may be open."""
        nodes = current_builder().nodes
        users = nodes[start:]
        del nodes[start:]
        for name, (region, measure, guards) in [*self._unsettled.items()]:
            first = len(nodes)
            if (count := measure(named(name), users)) is not None:
                self.require_settled(nodes[first:])
                del self._unsettled[name]
                self._define_capacity(named(name), count, guards)
                if not holds(guards, self._trace.sizes.values):
                    region.give_up(_UNCOUNTED)
        nodes += users

    def require_settled(self, nodes: Sequence[Node]) -> None:
        """Give up a region if these nodes use a capacity of its that has no definition."""
        for symbol in symbols_of(sizes_in([node.op for node in nodes]) if self._unsettled else ()):
            if symbol.text in self._unsettled:
                self._unsettled[symbol.text].region.give_up(_UNCOUNTED)

    def _define_capacity(self, size: Size, count: Value, guards: list[str]) -> None:
        number = int(self._trace.actual(count := ops.apply("maximum", count, 2)))
        self._trace.sizes.redefine(size, number)
        self.define(count, [DataSize(size.text, number)], guards)

    def define(self, subject: Value, lengths: Sequence[DataSize], guards: Sequence[str] = ()) -> None:
        """Add the test that gives symbols their values. See `DefineSizes`."""
        trace, tests = self._trace, self._trace.tests
        outcome = [x for x in (tests.passed, tests.culprit) if x is not None and len(tests.sites) > self._tested]
        least = [f"{length.name} >= 2" for length in lengths if length.name[0] == "n"]
        op = DefineSizes(tuple(lengths), len(tests.sites), [*least, *guards])
        passes = op(subject, *outcome)
        trace.remember(passes, np.array(True))
        is_integer = subject.dtype.kind != "b"  # a program that stops here gives it as the culprit
        guard = Guard(len(tests.path), trace.builder.source, not is_integer)
        trace.add_test(guard, passes, ops.full(0, ArrayType((), INT64)) if is_integer else None)
        tests.path.append(None)
        self._tested = len(tests.sites)
        self.names += [length.name for length in lengths]
        self._definitions.update((length.name, op) for length in lengths)

    def takes(self, guard: SizeGuard, is_pin: bool) -> bool:
        """Have the program test a guard if it is on a size that comes from the data, and return whether it is."""
        if unsettled := [name for name in self._unsettled if name in _NAME.findall(guard.size)]:
            self._unsettled[unsettled[-1]].guards.append(str(guard))
            return True
        names = [name for name in _NAME.findall(guard.size) if name in self._definitions]
        if not names:
            return False
        latest = self._definitions[max(names, key=self.names.index)]
        latest.guards.append(str(guard))
        tests = self._trace.tests
        if is_pin and (site := tests.sites[latest.position]) is not None:
            tests.sites[latest.position] = site._replace(source=user_source(), pins_size=True)
            if guard.size in self._places:  # so that no other call need try this trace
                tests.path[self._places[guard.size]] = guard.bound
        return True
