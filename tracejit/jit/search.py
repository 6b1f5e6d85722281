"""The search of one call for the trace that serves it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from tracejit.errors import TraceError
from tracejit.frontend.core.guard_function import MISS
from tracejit.frontend.core.overlap import Overlap
from tracejit.frontend.core.paths import Diverged, Failed, Postponed
from tracejit.frontend.recording.record import UserCall
from tracejit.jit import ledger
from tracejit.jit.guard_failures import GuardFailure, reporting
from tracejit.jit.ledger import PlanDenied
from tracejit.jit.traces import NO_ENTRY, Entry, Fork, Traces

_TRIED_IN_TURN = 3  # traces; among so few, links would only cost time


class Stopped(NamedTuple):
    """The program stopped before anything was written: a guard on a value failed, say, or arguments overlap."""

    reason: Any


class Search:
    """What one call has learnt from the traces that it tried."""

    furthest: Diverged | None = None
    diverged: Entry | None = None  # the trace that got so far
    joined: frozenset[str] = frozenset()  # the labels of arrays that overlap
    refusal: TraceError | None = None
    denial: PlanDenied | None = None
    has_device_arrays = has_bad_data = is_postponed = False
    doomed_runs = 0  # of programs whose results were of no use
    _dead_end: tuple[Entry, int, int] | None = None  # the line and the fingerprint at which the links ran out

    def __init__(self, traces: Traces, call: UserCall, latest: Entry) -> None:
        """Begin the search of a call that has tried the `latest` trace."""
        self._missed = latest
        self._traces, self._additions, self.call = traces, traces.additions, call
        self._failures: dict[Entry, GuardFailure] = {}
        self._passed: set[Entry] = set()  # the traces whose guard function has got to its program

    def learn(self, entry: Entry, outcome: Any) -> bool:
        """Take in the outcome of a trace whose guards have held. Return whether it settles the call."""
        self._passed.add(entry)
        self.has_device_arrays = entry.has_device_arrays
        match outcome.reason if type(outcome) is Stopped else None:
            case Diverged() as guard:
                self.doomed_runs += 1
                if self.furthest is None or len(guard.start) >= len(self.furthest.start):
                    self.furthest, self.diverged = guard, entry
            case Failed():
                self.doomed_runs += 1
                self.has_bad_data = True
            case PlanDenied() as denial:
                self.denial = denial
            case Postponed():
                self.is_postponed = True
            case Overlap(is_final=False) as overlap:
                self.joined |= overlap.labels
            case refusal:
                self.refusal = refusal or entry.refusal
                return True
        return False

    @property
    def is_cut_short(self) -> bool:
        """Whether there is no use in trying other traces."""
        return self.has_bad_data or self.is_postponed or self.denial is not None

    def forget(self) -> None:
        """Start again, since another thread may have drawn from the call's generators, and so changed its path."""
        self._failures, self._passed, self._dead_end = {}, set(), None
        self.furthest = self.diverged = None
        self.is_postponed = False

    def attempt(self, entry: Entry, is_kept: bool = True) -> Any:
        """Try one trace, and return MISS unless it settles the call."""
        if entry.reporting_call is None:
            entry.reporting_call = reporting(entry.call)
        account = self._traces.ledger
        start = ledger.clock() - account.accounted
        try:
            outcome = entry.reporting_call(*self.call)
        except (Diverged, Failed, TraceError) as reason:
            outcome = Stopped(reason.with_traceback(None))
        if type(outcome) is GuardFailure:
            self._failures[entry] = outcome
            return MISS
        entry.seconds = max(ledger.clock() - account.accounted - start, 0.0)
        if is_kept:
            self._link(entry)
        return outcome if self.learn(entry, outcome) else MISS

    def _link(self, entry: Entry) -> None:
        """Let later calls that get as far as this one go straight on to `entry`, whose guards it has passed."""
        traces, dead_end, self._dead_end = self._traces, self._dead_end, None
        if self.furthest is not None and self.diverged is not None:
            if self._additions == traces.additions:  # a new trace need not be the best one to try next
                traces.link_path(self.diverged.family, self.furthest.start, entry)
        elif entry.is_last_resort:
            pass
        elif dead_end is not None:
            failed, line, fingerprint = dead_end
            (failed.forks.get(line) or failed.forks.setdefault(line, Fork())).link(fingerprint, entry)
        elif traces.root() is None:
            traces.root = weakref.ref(entry)

    def candidates(self) -> Iterator[Entry]:
        """Yield the traces to try. The caller attempts each before it asks for the next."""
        if not self._passed and len(self._traces) > _TRIED_IN_TURN:
            yield from self._linked()
        if self.furthest is None:
            missed, entries = self._missed, self._traces.most_recent_first()
            if missed is not NO_ENTRY:  # it has had its turn, so it only has to say why it failed
                entries = [*[entry for entry in entries if entry is not missed], missed]
            for entry in entries:
                if self.furthest is None and self._is_untried(entry):
                    yield entry
        while self.furthest is not None and (onward := self._on_path(self.furthest)) is not None:
            yield onward

    def _is_untried(self, entry: Entry) -> bool:
        return entry not in self._failures and entry not in self._passed

    def _linked(self) -> Iterator[Entry]:
        """Walk down the decision tree, as far as a trace whose guards hold."""
        pending = [self._traces.root()]
        while pending and not self._passed:
            if (entry := pending.pop()) is None or entry in self._failures:
                continue
            self._dead_end = None  # a link that leads somewhere needs no other
            yield entry
            if (failure := self._failures.get(entry)) is not None:
                fingerprint = failure.fingerprint(entry.guard_function)
                self._dead_end = entry, failure.line, fingerprint
                if (fork := entry.forks.get(failure.line)) is not None:
                    pending += fork.choices(fingerprint)

    def _on_path(self, furthest: Diverged) -> Entry | None:
        """Return the next trace to try of those whose paths begin like the call's.

        The longest goes first, since it shows where a shorter loop ends.
        """
        assert self.diverged is not None
        link = self._traces.path_links.get((self.diverged.family, furthest.start))
        if link is not None and (entry := link()) is not None and self._is_untried(entry):
            return entry
        left = [each for each in self._traces.most_recent_first() if furthest.allows(each.path)]
        return max(filter(self._is_untried, left), key=lambda each: (not each.refusal, len(each.path)), default=None)

    def closest(self) -> tuple[Entry, GuardFailure] | None:
        """Return the trace of whose guards the call has passed the most, and where it failed."""
        entries = [self._missed, *self._traces.most_recent_first()]
        failures = [(entry, self._failures[entry]) for entry in entries if entry in self._failures]
        return max(failures, key=lambda pair: pair[1].line, default=None)
