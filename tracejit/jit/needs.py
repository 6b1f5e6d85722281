"""Why a call needs a new trace, whether that is ordinary, and what to tell the user if it keeps happening."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tracejit.errors import FallbackWarning, RetraceWarning, Source
from tracejit.frontend.core.paths import Diverged, Guard, Path
from tracejit.jit.ledger import FEW, ORDINARY, Ledger
from tracejit.jit.search import Search
from tracejit.jit.traces import Entry

_FEW_TEXTS = 8  # a string either picks one of a few modes, or leaves the kernels as they are
_UNPINNING = "Work on the whole array there, or write a loop over it with tracejit.scan."
_LINE = re.compile(r":\d+")


class Complaint(NamedTuple):
    """What keeps costing a function time, and the way out."""

    problem: str
    advice: str
    category: type[Warning] = RetraceWarning  # if NumPy then runs the calls
    source: Source | None = None  # unless it is the caller's line


ERRORS = Complaint(
    "it keeps catching errors that depend on its data, raising them, or filling a cache",
    "Test the values first, or select with np.where.",
    FallbackWarning,
)


def changing(cause: str) -> Complaint:
    if cause.startswith("axis ") and "its value is needed" in cause:
        return Complaint(cause, _UNPINNING)
    return Complaint(cause, "Keep that the same from call to call, or pass what varies as an array.")


def branching(guard: Guard) -> Complaint:
    source = guard.source
    if guard.pins_size:
        return Complaint(_cause_of(guard), _UNPINNING, FallbackWarning, source)
    return Complaint(
        f"the path taken at {source.describe()} keeps changing from call to call",
        "Select with np.where, or decorate the body of the loop and leave the test in plain Python.",
        FallbackWarning,
        source,
    )


def _cause_of(guard: Guard) -> str:
    if guard.pins_size:
        return f"a size from the data changes, and its value is needed at {guard.source.describe()}"
    return f"a branch went another way at {guard.source.describe()}"


class Need(NamedTuple):
    """What sets a call apart from all of its function's traces."""

    cause: str | None  # in words, unless there are no traces
    complaint: Complaint
    subject: Hashable = None  # the thing that differs
    value: Hashable = None  # equal for calls that one new trace is likely to serve
    values: tuple[Hashable, ...] = ()  # of the subject, that count towards those that are ordinary
    variety: int = 0  # how many values it has had, with those
    few: int = FEW
    has_line: bool = True  # of the user's that is at fault
    branch: int | None = None  # the place in its path at which the call has left all others

    def is_ordinary(self, ledger: Ledger, may_fall_back: Callable[[], bool], is_shared: bool) -> bool:
        """Return whether a trace is allowed whatever it costs. Without NumPy to fall back on, more of them are."""
        is_few = self.variety <= self.few or (self.variety <= ORDINARY and not may_fall_back())
        if is_shared:  # each of its many callers may have signatures of its own
            return is_few or not self.has_line
        return is_few and ledger.allows_ordinary()


def need_of(search: Search, ledger: Ledger) -> Need:
    """Return the need of a call whose search has found no trace."""
    if search.furthest is not None and search.diverged is not None:
        return _need_of_path(search.furthest, search.diverged, ledger)
    if search.joined:
        return Need(cause := "the way in which its arrays overlap changes", changing(cause), search.joined)
    if (closest := search.closest()) is None:
        return Need(None, ERRORS, has_line=False)
    entry, failure = closest
    cause = entry.guard_function.cause_of_miss(failure.line)
    text, values, is_text = failure.difference(entry.guard_function)
    return Need(
        cause,
        changing(cause),
        text,
        failure.fingerprint(entry.guard_function),
        values,
        len(ledger.values_of(text).union(values)),
        _FEW_TEXTS if is_text else FEW,
        has_line=bool(_LINE.search(cause)),
    )


def _need_of_path(furthest: Diverged, diverged: Entry, ledger: Ledger) -> Need:
    """Return the need for a new path. Both a signature's paths and the ways that one line goes must be few."""
    guard, source, last = furthest.guard, furthest.guard.source, len(furthest.start) - 1
    need = Need(_cause_of(guard), branching(guard), (diverged.family, furthest.start), branch=last)
    if not _counts(diverged.branches[last], furthest.start[last]):
        return need
    so_far, known = _outcomes(diverged.branches, furthest.start).get(source, ()), ledger.values_of(source)
    ways = len(known) + all(outcomes[: len(so_far)] != so_far for outcomes in known)
    return need._replace(variety=max(ways, diverged.family.paths + 1))


def _counts(guard: Guard, outcome: int | None) -> bool:
    """Return whether an outcome adds to the variety of paths. A length of 0 or 1 does not, nor a symbolic one."""
    return guard.is_boolean or outcome not in (None, 0, 1)


def _outcomes(branches: Sequence[Guard], path: Path) -> dict[Source, Path]:
    """Return the part of a path that each line has decided."""
    found = defaultdict(list)
    for guard, outcome in zip(branches, path):
        if _counts(guard, outcome):
            found[guard.source].append(outcome)
    return {source: tuple(outcomes) for source, outcomes in found.items()}


def note_met(need: Need, entry: Entry, ledger: Ledger) -> None:
    """Count what a new trace adds to the variety of its function's."""
    branch = need.branch
    if branch is None or branch >= len(entry.branches) or _counts(entry.branches[branch], entry.path[branch]):
        entry.family.paths += 1
    if need.values:
        ledger.note_values(need.subject, need.values)
    for source, outcomes in _outcomes(entry.branches, entry.path).items():
        ledger.note_values(source, [outcomes])
