"""Which way a call went at each of its guards on values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import Source, TraceError

# One outcome for each guard: the integer that it saw, or None if that cannot be told from outside the trace, or if
# the trace serves many.
Path = tuple[int | None, ...]


class Guard(NamedTuple):
    number: int  # its place in the path
    source: Source
    is_boolean: bool  # so that failing tells what it saw; an integer is handed back as the culprit
    pins_size: bool = False  # the line needs the value of a size that comes from the data
    remedy: Callable[[int], None] | None = None  # given the culprit, it sees to it that the same trace will pass


class Failed(Exception):
    """The outcome of a call in which a check has found an error in the data, and the call has changed nothing."""


class Postponed(TraceError):
    """The outcome of a call that must begin again, after another thread's compiling, say. It has changed nothing."""


class Diverged(Exception):
    """The outcome of a call in which a guard failed, and the call has changed nothing.

    `start` is its own path, up to and including that guard.
    """

    def __init__(self, start: Path, guard: Guard) -> None:
        self.start, self.guard = start, guard

    def allows(self, path: Path) -> bool:
        """Return whether a trace of `path` might serve the call."""
        start = self.start
        if len(path) < len(start):
            return False
        if path[: len(start)] == start:
            return True
        return all(a == b or a is None or b is None for a, b in zip(reversed(start), reversed(path[: len(start)])))


def fail(
    tests: Sequence[Guard | None], refusals: dict[int, TraceError], path: Path, passed: np.ndarray, culprit: Any
) -> None:
    """Return what a call does when only the first `passed` of its tests have held."""
    test = tests[int(passed)]
    if test is None:
        raise TraceError(*refusal.args) if (refusal := refusals.get(int(passed))) else Failed
    if test.remedy is not None:
        test.remedy(int(culprit))
        raise Postponed("a list has outgrown its buffer")
    if not test.is_boolean:
        seen: int | None = int(culprit)
    else:
        seen = None if (expected := path[test.number]) is None else 1 - expected
    raise Diverged((*path[: test.number], seen), test)
