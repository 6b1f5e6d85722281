"""Notices a loop that will overrun the budget of operations, without tracing it that far."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tracejit.frontend import trace as tracing
from tracejit.frontend.capture.builtin_functions import REPLACEMENTS
from tracejit.frontend.capture.flow import runs_to_its_end

_FEWEST_TURNS = 16
_SAMPLE = 20_000  # operations, from which the rest of a loop is foretold
_MARGIN = 3  # the first turns of a triple loop over a shrinking matrix cost this many times the average


def _watched(turns: range) -> Iterator[int]:
    trace = tracing.current_trace()
    since, start = 0, trace.operations
    for done, turn in enumerate(turns):
        if trace.operations - start > _SAMPLE:
            # The first turn is no guide, since it may set things up.
            rate = (trace.operations - start) / (done - since) if done > 1 else 0
            if rate * (len(turns) - done) > _MARGIN * tracing.MOST_OPERATIONS:
                tracing.refuse_length()
            since, start = done, trace.operations
        yield turn


def _range(*args: Any) -> Any:
    turns, frame = range(*args), sys._getframe(1)
    is_long = turns[_FEWEST_TURNS:] and not turns[sys.maxsize :]
    return _watched(turns) if is_long and runs_to_its_end(frame.f_code, frame.f_lasti) else turns


REPLACEMENTS["range"] = _range
