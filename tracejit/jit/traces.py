"""A function's traces, and the search among them for the one whose path a call takes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracejit import config
from tracejit.errors import Source, TraceError
from tracejit.frontend.capture.history import History
from tracejit.frontend.core.guard_function import MISS, GuardFunction
from tracejit.frontend.core.overlap import Overlap
from tracejit.frontend.core.paths import Diverged, Failed, Path
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import UserCall
from tracejit.runtime.loader import Counts

_MOST_TRACES = 256  # for one function; the least recently used goes first
# Further paths are compiled for a function that NumPy could run instead, and for one that it could not or may not.
_MOST_PATHS, _MOST_NEEDED_PATHS = 24, 128
# In the first case a path counts as several if it is long, or if its branches flip so often that it will hardly be
# taken again.
_NODES_IN_A_PATH, _FLIPS_IN_A_PATH = 20_000, 8
_PATIENCE = 3  # how often a refusal on one path is met before other paths are taken to meet it too
HITS_FOR_A_TRACE = 32  # so many cached calls pay for one more


@dataclass(eq=False)
class Entry:
    call: Callable[..., Any]
    guard_function: GuardFunction
    path: Path
    refusal: TraceError | None
    frozen: list[weakref.ref]
    has_device_arrays: bool  # which NumPy cannot be given

    @staticmethod
    def of(recording: Recording, program: Callable[..., Any] | None) -> Entry:
        call, guard_function = recording.bind(program), recording.guard_function
        return Entry(
            call, guard_function, recording.path, recording.refusal, recording.frozen, recording.has_device_arrays
        )


class Search:
    """What one call has learnt from the traces that it tried."""

    def __init__(self, call: UserCall) -> None:
        self.call = call
        self.tried: set[Entry] = set()
        self.furthest: Diverged | None = None
        self.joined: frozenset[str] = frozenset()  # the labels of arrays that overlap
        self.refusal: TraceError | None = None
        self.has_device_arrays = self.has_bad_data = False

    def learn(self, entry: Entry, outcome: Any) -> bool:
        """Return whether that settles the call, with a result or with a refusal."""
        self.tried.add(entry)
        if outcome is MISS:
            return False
        self.has_device_arrays = entry.has_device_arrays
        match outcome.reason if type(outcome) is Stopped else None:
            case Diverged() as guard:
                if self.furthest is None or len(guard.start) >= len(self.furthest.start):
                    self.furthest = guard
            case Failed():
                self.has_bad_data = True
            case Overlap(is_final=False) as overlap:
                self.joined |= overlap.labels
            case refusal:
                self.refusal = refusal or entry.refusal
                return True
        return False

    def forget(self) -> None:
        """Start again, since another thread may have drawn from the call's generators, and so changed its path."""
        self.tried, self.furthest = set(), None

    def attempt(self, entry: Entry) -> Any:
        """Try one trace, and return MISS unless it settles the call."""
        try:
            outcome = entry.call(*self.call)
        except (Diverged, Failed, TraceError) as reason:
            outcome = Stopped(reason.with_traceback(None))
        return outcome if self.learn(entry, outcome) else MISS

    def choose(self, entries: tuple[Entry, ...]) -> Entry | None:
        """Return the next trace to try.

        Of the paths that are left the longest goes first, since it shows where a shorter loop ends.
        """
        left = [entry for entry in entries if entry not in self.tried]
        if self.furthest is not None:
            left = [entry for entry in left if self.furthest.allows(entry.path)]
            return max(left, key=lambda entry: (entry.refusal is None, len(entry.path)), default=None)
        return left[0] if left else None


class Stopped(NamedTuple):
    """The program stopped before anything was written: a guard failed, say, or arguments overlap."""

    reason: Any


def _no_trace(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    return MISS


NO_ENTRY = Entry(_no_trace, GuardFunction(), (), None, [], False)


class Traces:
    """One function's traces, and the counts that decide whether it may have more.

    `entries` is replaced whole, so that calls need no lock.
    """

    def __init__(self, strict: bool) -> None:
        self.entries: tuple[Entry, ...] = ()
        self.latest = NO_ENTRY
        self.history, self.counts = History(), Counts()
        self.is_disabled = config.disabled()
        self.compiles = not self.is_disabled  # or else graphs are interpreted
        self.hits = self.misses = 0
        self.signatures = 0  # traces made for other reasons than that a guard on a value failed
        self.recoveries = 0  # calls that returned although their data had an error
        self.instability: TraceError | None = None  # set once no more paths are compiled
        self.retrace_cause: str | None = None  # why the latest trace was needed, unless it was the first
        self.warned: set[Source | None] = set()
        self._strict, self._paths = strict, 0
        self._refusals: Counter[Source] = Counter()

    def promote(self, entry: Entry) -> None:
        if entry.refusal is None:
            self.latest = entry
        if entry.refusal is None or not entry.path:
            self.entries = (entry, *[other for other in self.entries if other is not entry])

    def add(self, entry: Entry, recording: Recording) -> None:
        alive = [other for other in self.entries if all(array() is not None for array in other.frozen)]
        alive = alive[: _MOST_TRACES - 1]
        if entry.refusal is None or not entry.path:
            self.entries = (entry, *alive)
            self.latest = NO_ENTRY if entry.refusal else entry
        else:
            # With no program it cannot check its guards, and stands for every path that has no trace.
            self._refusals[entry.refusal.source] += 1
            if recording.is_too_long or (self._refusals[entry.refusal.source] >= _PATIENCE and not self._strict):
                self.entries = (*alive, entry)

    def count_path(self, recording: Recording, is_needed: bool) -> None:
        """Charge a new path to the function's allowance.

        A path `is_needed` if NumPy cannot or may not run the call instead.
        """
        self._paths += 1
        if recording.boundary and not is_needed:
            self._paths += len(recording.boundary.graph.nodes) // _NODES_IN_A_PATH + recording.flips // _FLIPS_IN_A_PATH

    def affords_a_path(self, is_needed: bool) -> bool:
        return self._paths < (_MOST_NEEDED_PATHS if is_needed else _MOST_PATHS) + self.hits // HITS_FOR_A_TRACE
