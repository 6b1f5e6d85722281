"""The room in the buffers of lists whose lengths come from the data.

A capacity is a symbolic size, which the guard function reads from the function's history. A call that needs more
fails a test, makes the capacity larger, and begins again with the same trace.
"""

from __future__ import annotations

from tracejit.frontend.core import regions
from tracejit.frontend.core.hot_loops import Capacity
from tracejit.frontend.core.paths import Guard
from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Storage
from tracejit.frontend.operands import as_value
from tracejit.ir import ops
from tracejit.ir.graph import INT64, Value
from tracejit.ir.sizes import value_of

_FEWEST_ITEMS = 4


class Demand:
    """One trace's use of a capacity: its `size`, and the most items that any list has needed of it."""

    def __init__(self, capacity: Capacity, first_guess: int) -> None:
        trace, self._capacity = current_trace(), capacity
        self.size = capacity.items = capacity.items or max(first_guess, _FEWEST_ITEMS)
        expression = f"{trace.guard_function.constant(capacity)}.items"
        if trace.options.fixes_sizes:
            trace.guard_function.require(f"{expression} == {self.size}", "a list outgrows its buffer")
        elif not trace.options.single_use:
            self.size = trace.sizes.extent(self.size, expression, "the capacity of a list", capacity)
        self.most = Storage(as_value(0, INT64), (), trace, None)
        self._tested = self.most.value

    def note(self, items: Value) -> None:
        regions.rebind(self.most, ops.apply("maximum", self.most.value, items))

    @property
    def is_met(self) -> Value:
        return self.most.value <= as_value(self.size, INT64)

    def test(self) -> None:
        """Add the test that no buffer has overflowed, if one may have since the last. No region may be open."""
        trace, most = current_trace(), self.most.value
        if most is self._tested:
            return
        self._tested = most
        if (needed := int(trace.actual(most))) > value_of(self.size):
            self._capacity.grow(needed)
            trace.loops.start_again()
        if not (most.known or trace.options.single_use):
            guard = Guard(len(trace.tests.path), trace.builder.source, False, remedy=self._capacity.grow)
            trace.add_test(guard, self.is_met, most)
