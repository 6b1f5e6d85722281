"""Why a call needs a new trace, whether that is ordinary, and what to tell the user if it keeps happening."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import NamedTuple

from tracejit.errors import FallbackWarning, RetraceWarning, Source
from tracejit.jit.ledger import FEW, ORDINARY, Ledger
from tracejit.jit.search import Search

_FEW_TEXTS = 8  # a string either picks one of a few modes, or leaves the kernels as they are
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
    return Complaint(cause, "Keep that the same from call to call, or pass what varies as an array.")


def branching(source: Source) -> Complaint:
    return Complaint(
        f"the path taken at {source.describe()} keeps changing from call to call",
        "Select with np.where, or decorate the body of the loop and leave the test in plain Python.",
        FallbackWarning,
        source,
    )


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

    def is_ordinary(self, ledger: Ledger, may_fall_back: bool, is_shared: bool) -> bool:
        """Return whether a trace is allowed whatever it costs. Without NumPy to fall back on, more of them are."""
        is_few = self.variety <= (self.few if may_fall_back else ORDINARY)
        if is_shared:  # each of its many callers may have signatures of its own
            return is_few or not self.has_line
        return is_few and ledger.builds < ORDINARY


def need_of(search: Search, ledger: Ledger) -> Need:
    """Return the need of a call whose search has found no trace."""
    if (furthest := search.furthest) is not None and search.family is not None:
        cause, subject = f"a branch went another way at {furthest.source.describe()}", (search.family, furthest.start)
        return Need(cause, branching(furthest.source), subject, variety=search.family.paths + 1)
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
        ledger.count_values(text, values),
        _FEW_TEXTS if is_text else FEW,
        has_line=bool(_LINE.search(cause)),
    )
