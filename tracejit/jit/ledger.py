"""The account of one function, which keeps it from falling far behind NumPy.

A function may take twice NumPy's time, and three first calls. So each call earns a share of the time that NumPy took
for it, or would have taken. That pays for *builds*, which trace, plan or compile, and for *waste*, which is the time of
searches that find nothing and of programs whose results are thrown away. The few builds that an ordinary program needs
are allowed whatever the clock says.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tracejit.errors import TraceError

clock = time.perf_counter  # tests replace it

FEW = 3  # values of one thing, or paths of one signature, that are ordinary
ORDINARY = 20  # traces of one function, and as many calls with waste
_ORDINARY_PLANS = 48  # for further size classes, of all its traces
# The shares of a call's worth, and of the first build's time. They leave a margin for what is not timed.
_FOR_BUILDS, _FOR_WASTE = 0.5, 0.25
_FIRST_FOR_BUILDS, _FIRST_FOR_WASTE = 1.5, 0.1
_MOST_REMEMBERED = 256  # keys in each table


class PlanDenied(TraceError):
    """Raised by a program that is not allowed a plan for a call's sizes. The call has changed nothing."""


class Ledger:
    """What a function has earned and spent, in seconds."""

    def __init__(self) -> None:
        self.builds = self.plans = 0  # the latter are the builds that needed no trace
        self.accounted = 0.0  # all the time of builds and of uncompiled calls, which others take off their own
        self.is_stopped = False  # it has been denied a build, or has had to rest
        self.is_resting = False  # its waste is not yet paid for, so calls go straight to NumPy
        self.has_bought = False  # a build that was not ordinary
        self._for_builds = self._for_waste = 0.0
        self._price = self._worth = 0.0  # of the latest build and the latest call
        self._unused = 0  # traces that were bought, and that no later call has used
        self._wasteful_calls = 0
        self._values: dict[Hashable, set[Hashable]] = {}
        self._denials: dict[Hashable, int] = {}

    def earn(self, worth: float, calls: int = 1) -> None:
        self._worth = worth
        self._for_builds += _FOR_BUILDS * worth * calls
        self._for_waste += _FOR_WASTE * worth * calls
        self.is_resting = self.is_resting and self._for_waste < 0

    def note_uncompiled(self, start: float) -> None:
        """Earn the time of a call that NumPy or the interpreter has run since `start`."""
        seconds = clock() - start
        self.accounted += seconds
        self.earn(seconds)

    def note_waste(self, seconds: float) -> None:
        self._for_waste -= max(seconds, 0.0)
        self._wasteful_calls += 1
        if self._for_waste < 0 and (self.is_stopped or self._wasteful_calls > ORDINARY):
            self.is_resting = self.is_stopped = True

    @contextlib.contextmanager
    def building(self, is_plan: bool = False) -> Iterator[None]:
        """Charge for what the block does, even if it raises."""
        start = clock()
        try:
            yield
        finally:
            self._price = seconds = clock() - start
            self.accounted += seconds
            self._for_builds += -seconds if self.builds else _FIRST_FOR_BUILDS * seconds
            self._for_waste += 0.0 if self.builds else _FIRST_FOR_WASTE * seconds
            self.builds, self.plans = self.builds + 1, self.plans + is_plan

    def values_of(self, subject: Hashable) -> set[Any]:
        """Return the values of something that has differed among the traces, or enough to show that they are many."""
        return self._values.get(subject, set()).copy()

    def allows_ordinary(self, is_plan: bool = False) -> bool:
        """Return whether an ordinary trace, or plan for a further size class, is still allowed whatever it costs."""
        is_within = self.plans < _ORDINARY_PLANS if is_plan else self.builds - self.plans < ORDINARY
        return is_within and not self.is_stopped

    def note_values(self, subject: Hashable, values: Iterable[Hashable]) -> None:
        if len(seen := bounded(self._values).setdefault(subject, set())) <= ORDINARY:
            seen.update(values)

    @property
    def pays_at_once(self) -> bool:
        """Whether a build takes no longer than NumPy does for a single call."""
        return self._price <= self._worth

    def buy(self, need: Hashable) -> bool:
        """Return whether a build that is not ordinary may go ahead. `need` is equal for calls that it would serve.

        Each unused trace doubles the price. A function that has been stopped must also have had this need before.
        """
        denials = self._denials.get(need, 0)
        is_wanted = not self.is_stopped or denials >= FEW - 1 or self.pays_at_once
        if is_wanted and self._for_builds >= self._price * 2**self._unused:
            self.has_bought = True
            self._denials.pop(need, None)
            return True
        self.is_stopped, bounded(self._denials)[need] = True, denials + 1
        return False

    def note_unused(self) -> None:
        self._unused += 1

    def note_reuse(self) -> None:
        self._unused = max(self._unused - 1, 0)


def bounded(table: dict) -> dict:
    """Return a table, emptied if it is full."""
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    return table
