"""The state machine of a call that the function's latest trace does not serve.

Each state is a method of `Miss` that returns the next state. docs/internals/frontend.md lists the transitions.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from tracejit.errors import RetraceWarning, TraceError, is_library, user_source
from tracejit.frontend.core.guard_function import MISS
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import LeftToNumpy, Unusable, UserCall
from tracejit.jit import building, fallback, zero_copy
from tracejit.jit.traces import HITS_FOR_A_TRACE, Entry, Search

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled

_MOST_ATTEMPTS = 3  # at tracing one call, whose guards may fail because kernels round otherwise than NumPy
_QUIET_TRACES, _QUIET_RECOVERIES = 20, 8


class State(enum.Enum):
    """What a call does next."""

    SEARCH = enum.auto()  # try the function's other traces
    COMPILE = enum.auto()  # trace the call, compile it, keep the trace and try it
    INTERPRET = enum.auto()  # trace the call for single use, and run its graph in NumPy
    FALL_BACK = enum.auto()  # it has been refused: warn and run in NumPy, or raise
    RUN_IN_NUMPY = enum.auto()  # this one call runs in NumPy, with no warning
    DONE = enum.auto()


class Miss:
    """One call on its way from a missed trace to a result."""

    def __init__(self, compiled: Compiled, call: UserCall) -> None:
        self._compiled, self._traces, self._search = compiled, compiled.traces, Search(call)
        self._attempts = 0  # at compiling
        self._searched: tuple[Entry, ...] = ()  # the function's entries at the last search
        self._result: Any = None

    def run(self, latest: Entry, outcome: Any) -> Any:
        """Return the call's result, given what the latest entry has made of it."""
        state = self._settled(outcome) if self._search.learn(latest, outcome) else State.SEARCH
        while state is not State.DONE:
            try:
                state = _STEPS[state](self)
            except LeftToNumpy:
                state = State.RUN_IN_NUMPY
        return self._result

    def _settled(self, outcome: Any) -> State:
        self._result = outcome
        return State.DONE if self._search.refusal is None else State.FALL_BACK

    def _search_traces(self) -> State:
        search, traces = self._search, self._traces
        self._searched = traces.entries
        while not search.has_bad_data and (entry := search.choose(self._searched)) is not None:
            if (outcome := search.attempt(entry)) is not MISS:
                traces.hits += not self._attempts
                traces.promote(entry)
                return self._settled(outcome)
        if search.has_bad_data:
            return self._after_bad_data()
        if self._attempts == _MOST_ATTEMPTS:
            return State.INTERPRET
        return self._after_new_path() if search.furthest and not self._attempts else State.COMPILE

    def _needs_trace(self) -> bool:
        """Return whether NumPy cannot run this call."""
        return self._compiled.options.needs_trace or self._search.has_device_arrays

    def _may_fall_back(self) -> bool:
        return not (self._compiled.options.strict or self._needs_trace())

    def _after_bad_data(self) -> State:
        """Decide on a call whose data fails a check. It is interpreted, unless that has been needed too often."""
        traces = self._traces
        if not self._may_fall_back() or traces.recoveries <= _QUIET_RECOVERIES + traces.hits // HITS_FOR_A_TRACE:
            return State.INTERPRET
        self._search.refusal = TraceError(
            "the function keeps catching errors that depend on its data, and each costs a trace. "
            "Test the values first, or select with np.where."
        )
        return State.FALL_BACK

    def _after_new_path(self) -> State:
        """Decide on a call that takes a path with no trace. It is compiled, unless paths have changed too often."""
        search, traces, options = self._search, self._traces, self._compiled.options
        assert search.furthest is not None
        if traces.instability is None:
            if traces.affords_a_path(is_needed=not self._may_fall_back()):
                return State.COMPILE
            traces.instability = TraceError(
                "the path taken here keeps changing from call to call, so no more paths are compiled. Select with "
                "np.where, or decorate the body of the loop and leave the test in plain Python.",
                search.furthest.source,
            )
        if options.needs_trace or (search.has_device_arrays and not options.strict):
            name, source = fallback.name_of(self._compiled), traces.instability.source
            message = f"{traces.instability} `{name}` is traced and interpreted on other paths, which is slow."
            fallback.warn_once(self._compiled, source, message, RetraceWarning, source)
            return State.INTERPRET
        search.refusal = traces.instability
        return State.FALL_BACK

    def _trace(self, options: TraceOptions) -> Recording:
        options = options._replace(is_called=True, joined=self._search.joined)
        return building.trace(self._compiled, self._search.call, options, self._traces.history)

    def _compile(self) -> State:
        search = self._search
        with building.compiling(self._compiled):
            if self._traces.entries is not self._searched:  # another thread may have traced this call while we waited
                search.forget()
                return State.SEARCH
            self._attempts += 1
            try:
                entry = self._add_entry()
            except Unusable:
                search.has_bad_data = True
                return State.SEARCH
        outcome = search.attempt(entry)
        return State.SEARCH if outcome is MISS else self._settled(outcome)

    def _add_entry(self) -> Entry:
        traces, furthest = self._traces, self._search.furthest
        if furthest is None:
            self._count_signature()
        else:
            traces.retrace_cause = f"a branch went another way at {furthest.source.describe()}"
        recording = self._trace(TraceOptions(forced=furthest.start if furthest else ()))
        traces.misses += 1
        zero_copy.census.outdate()
        entry = building.build_entry(self._compiled, recording, traces.compiles)
        if furthest is not None:
            traces.count_path(recording, is_needed=not self._may_fall_back())
        traces.add(entry, recording)
        return entry

    def _count_signature(self) -> None:
        """Note why a new signature is being traced, and warn if that keeps happening."""
        compiled, traces = self._compiled, self._traces
        traces.signatures += 1
        if not traces.entries:
            return
        cause = traces.entries[0].guard_function.cause_of_miss(*self._search.call)
        traces.retrace_cause = cause or "the way in which its arrays overlap changes"
        is_churning = traces.signatures > _QUIET_TRACES + traces.hits // HITS_FOR_A_TRACE
        if is_churning and not is_library(compiled.__module__):
            message = (
                f"`{fallback.name_of(compiled)}` has been traced {traces.signatures} times, most recently because "
                f"{traces.retrace_cause}. Keep that the same from call to call, or pass what varies as an array of a "
                "fixed shape."
            )
            fallback.warn_once(compiled, None, message, RetraceWarning, user_source())

    def _interpret(self) -> State:
        search = self._search
        with building.compiling(self._compiled):
            recording = self._trace(TraceOptions(single_use=True))
        outcome = search.attempt(building.build_entry(self._compiled, recording, compiles=False))
        if outcome is MISS:
            message = "what the function reads keeps changing while it is traced. Pass it in as an argument."
            search.refusal, search.has_device_arrays = TraceError(message), recording.has_device_arrays
        self._traces.recoveries += search.has_bad_data
        return self._settled(outcome)

    def _fall_back(self) -> State:
        search = self._search
        assert search.refusal is not None
        self._result = fallback.fall_back(self._compiled, search.call, search.refusal, search.has_device_arrays)
        return State.DONE

    def _run_in_numpy(self) -> State:
        self._result = fallback.run_once_in_numpy(self._compiled, self._search.call)
        return State.DONE


_STEPS = {
    State.SEARCH: Miss._search_traces,
    State.COMPILE: Miss._compile,
    State.INTERPRET: Miss._interpret,
    State.FALL_BACK: Miss._fall_back,
    State.RUN_IN_NUMPY: Miss._run_in_numpy,
}
