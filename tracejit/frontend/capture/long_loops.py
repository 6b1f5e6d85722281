"""Notices a loop that will overrun the budget of operations, without tracing it that far."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tracejit.frontend.core import trace as tracing
from tracejit.frontend.core.bytecode import heads_unbroken_loop

_FEWEST_ITERATIONS = 16
_SAMPLE = 20_000  # operations, from which the rest of a loop is foretold
_MARGIN = 3  # the first iterations of a triple loop over a shrinking matrix cost this many times the average


def _watched(iterations: range) -> Iterator[int]:
    trace = tracing.current_trace()
    since, start = 0, trace.operations
    for done, iteration in enumerate(iterations):
        if trace.operations - start > _SAMPLE:
            # The first iteration is no guide, since it may set things up.
            rate = (trace.operations - start) / (done - since) if done > 1 else 0
            if rate * (len(iterations) - done) > _MARGIN * tracing.MOST_OPERATIONS:
                tracing.refuse_length()
            since, start = done, trace.operations
        yield iteration


def watched_range(*args: Any) -> Any:
    iterations, frame = range(*args), sys._getframe(1)
    is_long = iterations[_FEWEST_ITERATIONS:] and not iterations[sys.maxsize :]
    return _watched(iterations) if is_long and heads_unbroken_loop(frame) else iterations
