"""The state machine of a call that the function's latest trace does not serve.

Each state is a method of `Miss` that returns the next state. docs/internals/frontend.md lists the transitions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tracejit.errors import TraceError
from tracejit.frontend.core.guard_function import MISS
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.effects.journal import opaque_calls
from tracejit.frontend.library import locks
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import LeftToNumpy, Unusable, UserCall
from tracejit.frontend.splitting.outlining import Unsplittable
from tracejit.jit import building, fallback, ledger, needs, zero_copy
from tracejit.jit.breaks import Splitter, entry_for, explained, is_breakable, kinds_of
from tracejit.jit.estimates import array_operations
from tracejit.jit.needs import Complaint, Need
from tracejit.jit.search import Search
from tracejit.jit.traces import NO_ENTRY, Entry
from tracejit.runtime.devices import is_on_gpu

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled

_MOST_ATTEMPTS = 3  # at tracing one call, whose guards may fail because kernels round otherwise than NumPy

State: TypeAlias = "Callable[[], State] | None"  # None once the call has its result


class Miss:
    """One call on its way from a missed trace to a result."""

    _attempts = 0  # at compiling
    _additions = 0  # to the function's traces, at the last search
    _result: Any = None
    _served_by: Entry | None = None
    _split: Callable[..., Any]
    _need: Need | None = None
    _is_bought = _is_fruitless = _is_left_to_numpy = False
    _reaches_gpu: bool | None = None

    def __init__(self, compiled: Compiled, call: UserCall, latest: Entry) -> None:
        self._compiled, self._traces, self._ledger = compiled, compiled.traces, compiled.traces.ledger
        self._latest, self._search = latest, Search(compiled.traces, call, latest)

    def run(self, outcome: Any) -> Any:
        """Return the call's result, given what the latest entry has made of it."""
        search, account, latest = self._search, self._ledger, self._latest
        start = ledger.clock() - account.accounted
        self._traces.credit_hits()
        state: State = self._search_traces
        if outcome is not MISS:
            state = self._settled(latest, outcome) if search.learn(latest, outcome) else state
            start -= latest.seconds * search.doomed_runs  # a cached call is not timed
        try:
            while state is not None:
                state = state()
        finally:
            if self._is_left_to_numpy or (search.doomed_runs > 1 and account.has_bought):
                self._charge(ledger.clock() - account.accounted - start)
        return self._result

    def _charge(self, seconds: float) -> None:
        """Charge the call's waste, and let the function rest if it cannot pay."""
        search, traces = self._search, self._traces
        if not self._may_fall_back() or fallback.is_shared(self._compiled):
            return
        if self._served_by is not None:
            seconds -= 2 * self._served_by.seconds
        self._ledger.note_waste(seconds)
        if self._ledger.is_resting or search.doomed_runs:
            traces.credit_hits()
            traces.latest = NO_ENTRY  # so that the next call rests, or is timed
        if self._ledger.is_resting and search.refusal is None and traces.complaint is None:
            branch = None if search.has_bad_data else search.furthest
            traces.complaint = needs.ERRORS if branch is None else needs.branching(branch.guard)

    def _settled(self, entry: Entry, outcome: Any) -> State:
        self._result, self._served_by = outcome, entry
        return None if self._search.refusal is None else self._refused

    def _may_fall_back(self) -> bool:
        options = self._compiled.options
        if options.strict or options.needs_trace or self._search.has_device_arrays:
            return False
        if self._reaches_gpu is None:
            self._reaches_gpu = any(map(is_on_gpu, zero_copy.other_arrays(*self._search.call)))
        return not self._reaches_gpu

    def _search_traces(self) -> State:
        search, traces = self._search, self._traces
        self._additions = traces.additions
        for entry in () if search.is_cut_short else search.candidates():
            if (outcome := search.attempt(entry)) is not MISS:
                traces.promote(entry)
                if not self._attempts:
                    traces.count_hit(entry)
                return self._settled(entry, outcome)
            if search.is_cut_short:
                break
        if search.is_postponed:
            return self._wait
        if search.denial:
            return self._decline(needs.changing(search.denial.args[0]))
        if search.has_bad_data:
            return self._run_in_numpy if self._may_fall_back() else self._interpret
        if self._attempts == _MOST_ATTEMPTS:
            return self._interpret
        return self._compile if self._attempts else self._decide

    def _wait(self) -> State:
        """Let another thread finish compiling, so that the call can build the plan that it lacks."""
        with building.compiling(self._compiled):
            self._search.forget()
        return self._search_traces

    def _decide(self) -> State:
        """Ask the ledger for a new trace."""
        compiled, traces, options = self._compiled, self._traces, self._compiled.options
        self._need = need = needs.need_of(self._search, self._ledger)
        fruitless, has_raised = traces.fruitless.get(need.subject, (0, False))
        if fruitless >= ledger.FEW and self._may_fall_back():
            if has_raised:
                return self._run_in_numpy
            need = need._replace(variety=need.few + 1, complaint=needs.ERRORS, has_line=True)
        if need.is_ordinary(self._ledger, self._may_fall_back, fallback.is_shared(compiled)):
            return self._compile
        if self._ledger.buy((need.subject, need.value)):
            self._is_bought = True
            return self._compile
        if options.strict and not options.needs_trace:
            fallback.complain(compiled, need.complaint, fallback.COMPILING)
            return self._compile
        closest = None if self._search.furthest else self._search.closest()
        if closest is not None and closest[0].refusal is not None and self._may_fall_back():
            self._search.refusal = closest[0].refusal  # another trace would most likely only repeat it
            return self._refused
        return self._decline(need.complaint)

    def _decline(self, complaint: Complaint) -> State:
        """Run a call without the trace or the plan that it needs."""
        if self._may_fall_back():
            fallback.complain(self._compiled, complaint, fallback.IN_NUMPY)
            return self._run_in_numpy
        fallback.complain(self._compiled, complaint, fallback.INTERPRETED)
        return self._interpret

    def _trace(self, options: TraceOptions) -> Recording:
        options = options._replace(is_called=True, joined=self._search.joined)
        return building.trace(self._compiled, self._search.call, options, self._traces.history)

    def _compile(self) -> State:
        """Trace the call, compile it, keep the trace and try it."""
        search, account = self._search, self._ledger
        with building.compiling(self._compiled):
            if self._traces.additions != self._additions:  # another thread may have traced this call while we waited
                search.forget()
                self._is_bought = False
                return self._search_traces
            self._attempts += 1
            if is_on_trial := self._is_bought and self._attempts == 1 and not account.pays_at_once:
                account.note_unused()
            try:
                with account.building():
                    entry = self._add_entry()
            except Unusable:
                search.has_bad_data = self._is_fruitless = True
                return self._search_traces
            except LeftToNumpy:
                self._is_fruitless = True
                return self._run_in_numpy
        entry.is_on_trial = is_on_trial
        outcome = search.attempt(entry)
        account.earn(max(entry.worth, entry.seconds))
        if search.diverged is entry and opaque_calls.has_steps(search.call.kwargs):
            return self._interpret  # since its opaque steps have been made, the call has to keep to NumPy's path
        return self._search_traces if outcome is MISS else self._settled(entry, outcome)

    def _add_entry(self) -> Entry:
        traces, search, need = self._traces, self._search, self._need
        assert need is not None
        traces.retrace_cause = need.cause
        recording = self._trace(TraceOptions(forced=search.furthest.start if search.furthest else ()))
        traces.misses += 1
        zero_copy.census.outdate()
        fewest = 0 if recording.has_device_arrays else self._compiled.options.fewest_operations
        if fewest and recording.boundary and array_operations(recording.boundary) < fewest:
            raise fallback.GraphBreak(None)
        if building.is_one_library_call(self._compiled, search.call, recording):
            entry = entry_for(*search.call)
        else:
            entry = building.build_entry(self._compiled, recording, traces.compiles)
        entry.family = search.diverged.family if search.diverged else entry.family
        needs.note_met(need, entry, self._ledger)
        traces.add(entry, recording)
        return entry

    def _interpret(self) -> State:
        """Trace the call for single use, and run its graph in NumPy."""
        search, start = self._search, ledger.clock()
        try:
            with building.compiling(self._compiled):
                recording = self._trace(TraceOptions(single_use=True))
        except LeftToNumpy:
            return self._run_in_numpy
        outcome = search.attempt(entry := building.build_entry(self._compiled, recording, compiles=False), False)
        self._ledger.note_uncompiled(start)
        if outcome is MISS:
            message = "what the function reads keeps changing while it is traced. Pass it in as an argument."
            search.refusal, search.has_device_arrays = TraceError(message), recording.has_device_arrays
        return self._settled(entry, outcome)

    def _refused(self) -> State:
        """Compile around what has been refused, if it is opaque."""
        search, compiled, traces = self._search, self._compiled, self._traces
        assert search.refusal is not None
        if not is_breakable(compiled, search.refusal):
            return self._fall_back
        if not search.has_device_arrays:
            try:
                self._split = Splitter(compiled.new_piece).start(compiled.function, search.refusal)
                return self._run_split
            except Unsplittable as obstacle:
                if not compiled.options.strict:
                    search.refusal = explained(search.refusal, obstacle)
                    return self._fall_back
        traces.forget_refusals()
        traces.calls_opaque, search.refusal, self._attempts = True, None, 0
        search.forget()
        return self._search_traces

    def _run_split(self) -> State:
        """Run the function with graph breaks, as later calls with the same kinds of arguments will."""
        compiled, (_, args, kwargs), self._served_by = self._compiled, self._search.call, None
        locks.release()
        entry = entry_for(fallback.around_split(compiled, self._search.call, self._split), args, kwargs)
        entry.is_split = True
        if not fallback.is_shared(compiled):  # whose other callers have other bodies
            self._traces.latest = entry = self._traces.splits.setdefault(kinds_of(args, kwargs), entry)
        self._result = entry.call(*self._search.call)
        return None

    def _fall_back(self) -> State:
        """Warn of a refusal and run in NumPy, or raise it."""
        search, self._served_by, self._is_left_to_numpy = self._search, None, True
        assert search.refusal is not None
        self._result = fallback.fall_back(self._compiled, search.call, search.refusal, search.has_device_arrays)
        return None

    def _run_in_numpy(self) -> State:
        self._is_left_to_numpy, has_raised = True, True
        try:
            self._result, has_raised = fallback.run_once_in_numpy(self._compiled, self._search.call), False
        finally:
            if self._need is not None:
                self._traces.note_untraced(self._need.subject, self._is_fruitless, has_raised)
        return None
