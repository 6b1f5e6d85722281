"""A function's traces, and the links among them by which a call finds its own in a few steps.

A trace whose guards a call fails tells which guard failed and what it saw. That pair leads to the trace that served
such a call before. So the traces form a decision tree, as deep as the number of things that vary. A link is only a
hint: guards decide, and a call that finds no link tries every trace.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from tracejit import config
from tracejit.errors import Source, TraceError
from tracejit.frontend.capture.history import History
from tracejit.frontend.core.guard_function import MISS, GuardFunction
from tracejit.frontend.core.paths import Guard, Path
from tracejit.frontend.recording.finishing import Recording
from tracejit.jit.estimates import numpy_seconds
from tracejit.jit.ledger import Ledger, bounded
from tracejit.jit.options import Options
from tracejit.runtime.loader import Counts

if TYPE_CHECKING:
    from tracejit.jit.needs import Complaint

_MOST_TRACES = 256  # for one function; the least recently used goes first
_MOST_PATH_LINKS = 4096
_PATIENCE = 3  # how often a refusal on one path is met before other paths are taken to meet it too


class Fork:
    """Where calls have gone on to from one failed guard, by the fingerprint of what it saw."""

    def __init__(self) -> None:
        self._links: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self._linked: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._default: Callable[[], Entry | None] = _none

    def link(self, fingerprint: int, entry: Entry) -> None:
        """Link a trace. One that serves a second value is taken to serve any, which also keeps the links few."""
        if entry in self._linked:
            self._default = weakref.ref(entry)
        else:
            self._links[fingerprint] = entry
            self._linked.add(entry)

    def choices(self, fingerprint: int) -> tuple[Entry | None, Entry | None]:
        """Return the traces to try, the likelier last."""
        return self._default(), self._links.get(fingerprint)


def _none() -> None:
    return None


@dataclass(eq=False)
class Family:
    """The traces of one signature, which differ in their paths."""

    paths: int = 0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Entry:
    """A trace, ready to run."""

    call: Callable[..., Any]
    guard_function: GuardFunction
    path: Path = ()
    refusal: TraceError | None = None
    has_device_arrays: bool = False  # which NumPy cannot be given
    worth: float = 0.0  # the least time that NumPy would take for a call
    branches: tuple[Guard, ...] = ()  # the test of each outcome in the path
    seconds: float = 0.0  # that it took when it was last timed
    is_split: bool = False  # it runs a function with graph breaks, so it is no trace, and its errors are the user's
    is_on_trial: bool = False  # the ledger has paid for it, and no other call has used it yet
    reporting_call: Callable[..., Any] | None = None  # made when a search first tries it
    family: Family = field(default_factory=Family)
    forks: dict[int, Fork] = field(default_factory=dict)  # by the line of the guard function

    @staticmethod
    def of(recording: Recording, program: Callable[..., Any] | None) -> Entry:
        return Entry(
            recording.bind(program),
            recording.guard_function,
            recording.path,
            recording.refusal,
            recording.has_device_arrays,
            numpy_seconds(recording.boundary) if recording.boundary else 0.0,
            tuple(guard for guard in recording.tests if guard is not None),
        )

    @property
    def is_last_resort(self) -> bool:
        """Whether it is a refusal on some path. It cannot test the path, and stands for all that have no trace."""
        return self.refusal is not None and bool(self.path)


NO_ENTRY = Entry(lambda function, args, kwargs: MISS, GuardFunction())


class Traces:
    """One function's traces, and what it has learnt from making them.

    Calls take no lock. Each change is one operation on a dict or an attribute, and a lost update costs only time.
    """

    def __init__(self, options: Options) -> None:
        # From the least recently used on, each with the weak references that drop it along with a frozen array.
        self._entries: OrderedDict[Entry, list[weakref.ref]] = OrderedDict()
        self.latest = NO_ENTRY
        self.root: Callable[[], Entry | None] = _none  # of the decision tree
        self.path_links: dict[tuple[Family, Path], weakref.ref[Entry]] = {}  # by the start of a call's path
        self.additions = 0
        self.history, self.counts, self.ledger = History(), Counts(), Ledger()
        self.is_disabled = config.disabled()
        self.compiles = not self.is_disabled  # or else graphs are interpreted
        self.hits = self.misses = self._credited_hits = 0
        self.retrace_cause: str | None = None  # why the latest trace was needed, unless it was the first
        # By what calls differ in: how many tracings have given no trace, and whether the latest such call raised.
        self.fruitless: dict[Hashable, tuple[int, bool]] = {}
        self.complaint: Complaint | None = None  # why it rests
        self.calls_opaque = options.needs_trace  # as steps of the program, since the graph cannot be broken
        self.splits: dict[tuple, Entry] = {}  # for the calls that have graph breaks, by `kinds_of` them
        self.pieces: list[Traces] = []  # of those
        self.warned: set[Source | None] = set()
        self._strict, self._refusals = options.strict, dict[Source, int]()

    def __len__(self) -> int:
        return len(self._entries)

    def most_recent_first(self) -> list[Entry]:
        return list(self._entries)[::-1]

    def credit_hits(self) -> None:
        """Tell the ledger what the latest trace has saved. A cached call itself only counts."""
        if (count := self.hits - self._credited_hits) > 0:
            self._credit(self.latest, self.latest.worth, count)

    def count_hit(self, entry: Entry) -> None:
        """Count a call that a search has served, and so timed."""
        self.hits += 1
        self._credit(entry, max(entry.worth, entry.seconds), 1)

    def _credit(self, entry: Entry, worth: float, calls: int) -> None:
        self._credited_hits += calls
        self.ledger.earn(worth, calls)
        if entry.is_on_trial:
            entry.is_on_trial = False
            self.ledger.note_reuse()

    def note_untraced(self, subject: Hashable, was_tried: bool, has_raised: bool) -> None:
        """Note a call that needed a trace and ran in NumPy, perhaps after tracing it `was_tried` in vain."""
        count, had_raised = self.fruitless.pop(subject, (0, False))
        count = was_tried + (count if has_raised or not had_raised else 0)  # the user may have mended the call
        if count:
            bounded(self.fruitless)[subject] = count, has_raised

    def promote(self, entry: Entry) -> None:
        if entry.refusal is None:
            self.latest = entry
        if not entry.is_last_resort:
            try:  # noqa: SIM105 (many cached calls run this)
                self._entries.move_to_end(entry)
            except KeyError:  # it has been dropped meanwhile
                pass

    def forget_refusals(self) -> None:
        for entry in self.most_recent_first():
            if entry.refusal is not None:
                self._entries.pop(entry, None)

    def link_path(self, family: Family, start: Path, entry: Entry) -> None:
        if len(self.path_links) >= _MOST_PATH_LINKS:
            self.path_links = {}
        self.path_links[family, start] = weakref.ref(entry)

    def add(self, entry: Entry, recording: Recording) -> None:
        """Keep a new trace. The caller holds the lock for compiling."""
        if entry.refusal is not None and entry.is_last_resort:
            count = self._refusals[entry.refusal.source] = self._refusals.get(entry.refusal.source, 0) + 1
            if not recording.is_too_long and (count < _PATIENCE or self._strict):
                return
        with contextlib.suppress(KeyError):
            while len(self._entries) >= _MOST_TRACES:
                self._entries.popitem(last=False)
        drop = partial(_drop, weakref.ref(self._entries), weakref.ref(entry))
        arrays = [array for reference in recording.frozen if (array := reference()) is not None]
        self._entries[entry] = [weakref.ref(array, drop) for array in arrays]
        if entry.is_last_resort:
            self._entries.move_to_end(entry, last=False)
        else:
            self.latest = NO_ENTRY if entry.refusal else entry
        self.path_links = {}
        self.additions += 1


def _drop(entries: weakref.ref, entry: weakref.ref, _: weakref.ref) -> None:
    if (table := entries()) is not None:
        table.pop(entry(), None)
