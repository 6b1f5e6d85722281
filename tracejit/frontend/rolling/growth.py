"""The lengths of lists that a counted loop appends to in every iteration.

They follow from the loop's counter. So they are sizes afterwards, and the appends of two iterations are plainly apart.
"""

from __future__ import annotations

from typing import Any

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.rolling.walks import Walk, as_integer
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.sizes import same


class Growth:
    """How many items each iteration of one loop adds to each list. `count` is the loop's, if the sizes decide it."""

    def __init__(self, walk: Walk, count: int | None) -> None:
        self._trace, self._walk, self._is_counted = current_trace(), walk, count is not None
        self._count = 0 if count is None else count
        self._steps: dict[Any, int] = {}
        self._before: dict[Any, tuple[Value | None, int]] = {}

    def reserve(self) -> None:
        """Make room for all the iterations' items. Call it before the body's region is opened."""
        self._before = {buffer: (buffer.base, buffer.added) for buffer in self._trace.loops.buffers.values()}
        for buffer, step in self._steps.items():
            if buffer.region is self._trace.region:
                buffer.reserve(step * self._count)

    def begin(self, counter: Value) -> None:
        """Give each list the length that it has when an iteration begins."""
        walk = self._walk
        for buffer, step in self._steps.items():
            done = counter if same(walk.start, 0) else counter - as_integer(walk.start)
            done = done if walk.step == 1 else ops.apply("floor_divide", done, walk.step)
            done = done if same(step, 1) else done * as_integer(step)
            buffer.base = done if buffer.base is None else buffer.base + done

    def settle(self) -> bool:
        """Note what the body has appended, and put the lengths back. Return whether that was as expected."""
        expected, self._steps = self._steps, {}
        outer = {None, *self._trace.open_regions()}
        for buffer in self._trace.loops.buffers.values():
            base, added = self._before.get(buffer, (None, 0))  # or else the body was the first to reach it
            if buffer.region not in outer:
                continue
            if not same(buffer.added, added):
                if not self._is_counted:
                    buffer.count_later()
                self._steps[buffer] = buffer.added - added
            buffer.base, buffer.added = base, added
        self._before.clear()
        return expected.keys() == self._steps.keys() and all(same(expected[x], self._steps[x]) for x in expected)

    def finish(self, count: int) -> None:
        for buffer, step in self._steps.items():
            buffer.added += step * count
