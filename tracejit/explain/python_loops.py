"""What has become of the function's long Python loops."""

from __future__ import annotations

from typing import NamedTuple

from tracejit.explain.words import Line, clipped, line_of
from tracejit.frontend.recording.finishing import Recording


class PythonLoop(NamedTuple):
    """A `for` or `while` of the user's, with a sentence that says whether it is rolled."""

    line: Line
    outcome: str


def find_loops(recording: Recording) -> list[PythonLoop]:
    """Return the unrolled loops and then the rolled ones, each in the order of their lines."""
    unrolled = [(loop, f"Unrolled: {clipped(reason)}.") for loop, reason in sorted(recording.unrolled.items())]
    rolled = [(loop, "Rolled: its body is traced once.") for loop in recording.rolled]
    return [PythonLoop(line_of(loop), outcome) for loop, outcome in unrolled + rolled]
