"""Which of a function's Python loops are rolled. Each attempt at tracing may learn something, and start the next."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from tracejit.errors import Source, TraceError

if TYPE_CHECKING:
    from tracejit.frontend.core.trace import Trace

FEWEST_ROLLED = 12  # iterations of a loop whose length is a constant
MOST_PEELED = 2
NO_RANGE = "it goes over neither a `range(...)` nor a long array"


@dataclass(eq=False)
class Capacity:
    """How many items a list's buffer has room for, if its length comes from the data. Every call reads it anew."""

    items: int = 0

    def grow(self, needed: int) -> None:
        self.items = max(2 * needed, 4 * self.items) if needed > self.items else self.items


@dataclass
class LoopChoices:
    """What has been decided about a function's loops, by the line of each."""

    rewrites: bool | None = None  # whether its functions run in their rewritten form. None until a loop is noticed
    folds_draws: bool = True  # whether the first draws from a fixed seed are constants, which a loop's cannot be
    drawing: set[Source] = field(default_factory=set)  # those whose draws have turned out not to be made ahead
    hot: set[Source] = field(default_factory=set)  # rolled, although they did not look long when they began
    peeled: Counter[Source] = field(default_factory=Counter)  # first iterations that differ, and are traced apart
    unrolled: dict[Source, str] = field(default_factory=dict)  # with the reason
    # The lists that have stand-ins, and those that cannot, with the reason. A key is a list's line, or else its label.
    buffered: dict[Hashable, Capacity | None] = field(default_factory=dict)
    plain_lists: dict[Hashable, str] = field(default_factory=dict)
    # Whether a loop may be unrolled for being a formula, and whether one is. That suits only this call's lengths.
    allows_formulas: bool = True
    has_formulas: bool = False

    def copy(self) -> LoopChoices:
        return LoopChoices(**{key: copy.copy(x) for key, x in vars(self).items()})


class HotLoops:
    """One trace's record of the Python loops that are running, and of those that it has rolled."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.choices = trace, LoopChoices(rewrites=False)
        self.open: list[Source] = []  # the loops within which a traced condition makes a branch, not a guard
        self.candidates: list[Source] = []  # those that run in Python, and could be rolled
        self.scopes: list[Any] = []  # the open bodies and branches, which note what is assigned in them
        self.rolled: set[Source] = set()  # those that it has begun to roll
        self.closed: dict[Source, None] = {}  # those that have become a region, the latest last
        self.passed_over: dict[Source, str] = {}  # long ones that it could not even begin to roll, with the reason
        self.blamed: Source | None = None  # the loop that the trace's refusal comes from
        self.copies: Counter[Source] = Counter()  # of each rolled loop, outside any region
        self.moves_arrays: Source | None = None  # a loop that has passed arrays by value
        self.sites: dict[int, Source] = {}  # where each real list was made, by its id. A stale entry does no harm
        self.captured_lists: dict[str, list[Any]] = {}  # by label
        self.buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the stand-ins' contents
        self.demands: dict[Hashable, Any] = {}  # on their capacities
        self.is_revised = self.has_raised = False
        self._tests: Counter[Source] = Counter()
        self._outcomes: dict[Hashable, int] = {}  # of the last guard at each site
        self.swings = 0  # the guards whose outcome differs from that of the last one at their site

    @property
    def unrolled(self) -> dict[Source, str]:
        """The long loops that are not rolled, each with the reason."""
        return self.passed_over | self.choices.unrolled

    @contextmanager
    def rolling(self, loop: Source) -> Iterator[None]:
        self.open.append(loop)
        self.rolled.add(loop)
        try:
            yield
        except TraceError:
            self.blame(loop)
            raise
        finally:
            self.open.pop()

    @contextmanager
    def running(self, loop: Source, may_roll: bool) -> Iterator[None]:
        """Enclose a loop that runs in Python."""
        count = len(self.candidates)
        self.candidates += [loop] * may_roll
        try:
            yield
        finally:
            del self.candidates[count:]

    def notice(self, over_arrays: bool = False) -> None:
        """Start again with rewritten functions, if traced code is in a loop that might be rolled."""
        rewrites = self.choices.rewrites
        if rewrites is not False and self._trace.semantics.is_in_loop(self.passed_over, over_arrays) and not rewrites:
            self.choices.rewrites = True
            self.start_again()

    def note_test(self, source: Source, on_data: bool) -> None:
        """Count a guard. One that keeps coming from the same line is the sign of a loop."""
        if on_data and self.candidates:
            self.heat(self.candidates[-1])
        self._tests[source] += 1
        if self._tests[source] == (2 if on_data else FEWEST_ROLLED):
            self.notice()

    def note_outcome(self, site: Hashable, outcome: int) -> None:
        self.swings += self._outcomes.get(site, outcome) != outcome
        self._outcomes[site] = outcome

    def note_varying_test(self) -> None:
        """Start again if rolling a loop might make a branch of a test that cannot be guarded, as in `vmap`."""
        if not self.open:
            self.heat(self.candidates[-1]) if self.candidates else self.notice()

    def heat(self, loop: Source) -> NoReturn:
        self.choices.hot.add(loop)
        self.start_again()

    def peel(self, loop: Source, is_for_branch: bool = False) -> bool:
        """Decide that one more of a loop's iterations is to be traced apart. Return whether that is allowed.

        For a branch, the last resort is one iteration whose conditions are guarded, as `best = None` needs.
        """
        if is_allowed := self.choices.peeled[loop] < MOST_PEELED + is_for_branch:
            self.choices.peeled[loop] += 1
            self.is_revised = True
        return is_allowed

    def buffer(self, site: Hashable) -> str:
        """Start again with a stand-in for a list that a loop changes, or else return why it cannot have one."""
        if site in self.choices.plain_lists or site in self.choices.buffered:
            return self.choices.plain_lists.get(site, "it changes a list of the caller's that is also read whole")
        self.choices.buffered[site] = None
        self.start_again()

    def keep_plain(self, site: Hashable, reason: str) -> NoReturn:
        """Start again with a real list in the place of a stand-in."""
        self.choices.buffered.pop(site, None)
        self.choices.plain_lists[site] = reason
        self.start_again()

    def require_unlisted(self, storages: Iterable[object]) -> None:
        """Give up any stand-in for a list that holds an array which overlaps `storages`, and is being written."""
        for buffer in self.buffers.values():
            if buffer.holds_any(storages):
                buffer.give_up("that holds an array which is written afterwards")

    def test_capacities(self) -> None:
        """Test that no list has outgrown its buffer, unless a region is open."""
        for demand in self.demands.values() if self._trace.region is None else ():
            demand.test()

    def start_again(self) -> NoReturn:
        """End this attempt, because the choices have changed."""
        self.is_revised, verdict = True, self._trace.verdict
        verdict.refusal = verdict.refusal or TraceError("this loop is to be traced again.")
        raise verdict.refusal

    def blame(self, loop: Source) -> None:
        """Note the loop that is at fault, if the trace is about to be refused and none is yet."""
        if self.blamed is None and loop in self.open:
            self.blamed = loop

    def unroll_culprits(self, refusal: TraceError) -> bool:
        """Decide that the loops which a refusal comes from are to be unrolled. Return whether there are any."""
        suspects = self.rolled & self._trace.verdict.misjudged or self.rolled & {self.blamed or refusal.source}
        culprits = suspects - self.choices.unrolled.keys()
        for loop in culprits:
            where = "" if refusal.source[:2] == loop[:2] else f"at {refusal.source}, "
            self.choices.unrolled[loop] = where + _cause(refusal)
        return bool(culprits)

    def unroll_all(self, refusal: TraceError) -> bool:
        """Decide that the function is to be traced as it was written. Return whether that is a change."""
        if not self.choices.rewrites:
            return False
        reason = f"if it is rolled, then at {refusal.source}, {_cause(refusal)}"
        self.choices.unrolled = dict.fromkeys(self.rolled, reason) | self.choices.unrolled
        self.choices.rewrites = False
        return True


def _cause(refusal: TraceError) -> str:
    """Return a refusal's first sentence, without its advice."""
    return refusal.args[0].partition(". ")[0].removesuffix(".")
