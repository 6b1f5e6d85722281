"""Notices a loop that will overrun the budget of operations, without tracing it that far."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tracejit.frontend.core import trace as tracing
from tracejit.frontend.core.bytecode import heads_unbroken_loop
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.scalars.choices import Choice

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


def watched(iterations: range) -> Iterable[int]:
    """Return the items of a loop that has no way out."""
    return _watched(iterations) if iterations[_FEWEST_ITERATIONS:] and not iterations[sys.maxsize :] else iterations


def _changes(bound: Any) -> bool:
    return (
        (type(bound) is Number and bound.varies) or type(bound) is Choice or (type(bound) is Tracer and not bound.known)
    )


def watched_range(*args: Any) -> Any:
    """Return `range(*args)` for code that has not been rewritten, and notice if a loop over it should be rolled."""
    loops = tracing.current_trace().loops
    if any(map(_changes, args)) or range(*args)[FEWEST_ROLLED - 1 :]:
        loops.notice(over_arrays=True)
    iterations = range(*args)
    return watched(iterations) if heads_unbroken_loop(sys._getframe(1)) else iterations
