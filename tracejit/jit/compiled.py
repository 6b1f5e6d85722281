"""The callable that `compile` returns: when it traces, and when it leaves a call to NumPy."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from tracejit import config, pipeline
from tracejit.debug import nans
from tracejit.debug.profile import Profile, profile
from tracejit.errors import (
    DeviceError,
    FallbackWarning,
    RetraceWarning,
    Source,
    TraceError,
    escape_message,
    is_user_file,
    locate,
    user_source,
)
from tracejit.explain import Report, explain
from tracejit.frontend.capture.history import History
from tracejit.frontend.core import error_state
from tracejit.frontend.core.guard_function import MISS
from tracejit.frontend.core.overlap import Overlap
from tracejit.frontend.core.paths import Diverged, Failed
from tracejit.frontend.core.trace import active_trace
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.effects import journal
from tracejit.frontend.library import locks
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import LeftToNumpy, Unusable, UserCall, dry_run_call, record
from tracejit.jit import pickling, zero_copy
from tracejit.jit.traces import HITS_FOR_A_TRACE, NO_ENTRY, Cache, Entry, Search, Stopped
from tracejit.runtime import progress
from tracejit.runtime.cuda.arrays import as_device_array
from tracejit.runtime.loader import Counts

_MOST_ATTEMPTS = 3  # at tracing one call, whose guards may fail because kernels round otherwise than NumPy
_QUIET_TRACES, _QUIET_RECOVERIES = 20, 8

_active_trace = active_trace.get

Parameters = ParamSpec("Parameters")
Rest = ParamSpec("Rest")
Result = TypeVar("Result", covariant=True)


class CacheInfo(NamedTuple):
    hits: int
    misses: int  # signatures traced
    compiled: int  # kernels compiled
    loaded: int  # kernels read from disk


class Compiled(Wrapper, Generic[Parameters, Result]):
    """`needs_trace` marks a function that has no meaning in plain NumPy, such as a gradient."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[Parameters, Result]

    def __init__(
        self,
        function: Callable[..., Any],
        strict: bool,
        needs_trace: bool = False,
        device: str | None = None,
        precision: str = "default",
        debug_nans: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, precision)
        self.device, self.debug_nans = device, debug_nans
        self.strict, self.needs_trace, self._disabled = strict, needs_trace, config.disabled()
        self._cache = Cache(strict)
        self._history = History()
        self._warned: set[Source | None] = set()
        self._counts, self._hits, self._misses = Counts(), 0, 0
        self._signatures = 0  # traced for other reasons than that a guard on a value failed
        self._recoveries = 0  # calls that returned although their data had an error
        self._instability: TraceError | None = None  # once no more paths are compiled
        self._retraced: str | None = None  # why the latest trace was needed, unless it was the first

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _active_trace() is not None:
            return super().__call__(*args, **kwargs)
        entry = self._cache.latest
        try:
            outcome = entry.call(self.function, args, kwargs)
            if outcome is not MISS:
                self._hits += 1
                return outcome
        except (Diverged, Failed, TraceError) as reason:
            outcome = Stopped(reason.with_traceback(None))
        except BaseException as error:
            locks.release()
            escape_message(error)
            raise
        try:
            if self._disabled and not self.needs_trace:
                return self._run_in_numpy(args, kwargs)
            with journal.one_call():
                search = Search(self.function, args, kwargs)
                try:
                    outcome = outcome if search.learn(entry, outcome) else self._look_further(search)
                except LeftToNumpy:
                    outcome = MISS
                if search.refusal is not None:
                    return self._fall_back(search)
                return self._run_once_in_numpy(args, kwargs) if outcome is MISS else outcome
        except Exception as error:
            escape_message(error)
            zero_copy.note_views(error, self.function, args, kwargs)
            raise
        finally:
            locks.release()

    def _look_further(self, search: Search) -> Any:
        attempts = 0
        while True:
            entries = self._cache.entries
            while not search.has_bad_data and (entry := search.choose(entries)) is not None:
                if (outcome := search.attempt(entry)) is not MISS:
                    self._hits += not attempts
                    self._cache.promote(entry)
                    return outcome
            if search.has_bad_data and self._stops_recovering(search):
                return None
            if search.has_bad_data or attempts == _MOST_ATTEMPTS:
                return self._run_slowly(search)
            if search.furthest and not attempts and self._stops_compiling(search):
                return self._run_slowly(search) if search.refusal is None else None
            with locks.compiling(pipeline.compiling), pipeline.working_on(self._name()):
                if self._cache.entries is not entries:  # another thread may have traced this very call while we waited
                    search.forget()
                    continue
                try:
                    entry = self._add(search)
                except Unusable:
                    entry, search.has_bad_data = NO_ENTRY, True
            attempts += 1
            if (outcome := search.attempt(entry)) is not MISS:
                return outcome

    def _record(self, args: tuple, kwargs: dict, history: History, **options: Any) -> Recording:
        progress.report("tracing")
        return record(
            UserCall(self.function, args, kwargs),
            TraceOptions(**options),
            history,
            as_device_array,
            not self.needs_trace,
        )

    def _record_call(self, search: Search, **options: Any) -> Recording:
        with nans.tracing() if self._debugs_nans() else contextlib.nullcontext():
            return self._record(*search.call[1:], self._history, joined=search.joined, is_called=True, **options)

    def _debugs_nans(self) -> bool:
        return self.debug_nans or config.debugs_nans()

    def _placement(self, recording: Recording) -> pipeline.Placement:
        if recording.has_device_arrays and (self.device == "cpu" or self._disabled):
            raise DeviceError(
                f"{user_source().describe()}: an input is on the GPU, and this function runs on the CPU. "
                'Move it with tracejit.to_device(x, "cpu").'
            )
        precision = "highest" if recording.needs_highest else self.precision
        device = self.device or ("cuda" if recording.has_device_arrays else "cpu")
        return pipeline.Placement(device, precision, recording.has_device_arrays)

    def _entry(self, recording: Recording, compiles: bool) -> Entry:
        boundary, placement, debugs = recording.boundary, self._placement(recording), self._debugs_nans()
        program = None
        if boundary and compiles and (not debugs or nans.can_run_twice(recording)):
            program = pipeline.build(boundary, placement, self._counts)
        if boundary and debugs:
            program = nans.checked(recording, self.function, program, placement.keeps_results)
        elif boundary and program is None:
            program = pipeline.interpreted(boundary, placement.keeps_results)
        return Entry.of(recording, program)

    def _add(self, search: Search) -> Entry:
        if search.furthest is None:
            self._count_signature(search)
        else:
            self._retraced = f"a branch went another way at {search.furthest.source.describe()}"
        recording = self._record_call(search, forced=search.furthest.start if search.furthest else ())
        self._misses += 1
        zero_copy.census.outdate()
        entry = self._entry(recording, compiles=not self._disabled)
        if search.furthest is not None:
            self._cache.count_path(recording, self.strict or self.needs_trace or search.has_device_arrays)
        self._cache.add(entry, recording)
        return entry

    def _count_signature(self, search: Search) -> None:
        self._signatures += 1
        if entries := self._cache.entries:
            cause = entries[0].guard_function.cause_of_miss(*search.call)
            self._retraced = cause or "the way in which its arrays overlap changes"
        is_churning = self._signatures > _QUIET_TRACES + self._hits // HITS_FOR_A_TRACE
        if is_churning and None not in self._warned and entries and self._is_users():
            message = (
                f"`{self._name()}` has been traced {self._signatures} times, most recently because {self._retraced}. "
                "Keep that the same from call to call, or pass what varies as an array of a fixed shape."
            )
            self._warn_once(None, message, RetraceWarning, user_source())

    def _is_users(self) -> bool:
        return is_user_file(getattr(sys.modules.get(self.__module__), "__file__", None) or "")

    def _stops_compiling(self, search: Search) -> bool:
        """Whether paths have changed too often. If NumPy is to take over, the search is given its refusal."""
        assert search.furthest is not None
        must_trace = self.needs_trace or search.has_device_arrays
        if self._instability is None:
            if self._cache.affords_a_path(self._hits, self.strict or must_trace):
                return False
            self._instability = TraceError(
                "the path taken here keeps changing from call to call, so no more paths are compiled. Select with "
                "np.where, or decorate the body of the loop and leave the test in plain Python.",
                search.furthest.source,
            )
        if self.needs_trace or (must_trace and not self.strict):
            message = f"{self._instability} `{self._name()}` is traced and interpreted on other paths, which is slow."
            self._warn_once(self._instability.source, message, RetraceWarning, self._instability.source)
        else:
            search.refusal = self._instability
        return True

    def _stops_recovering(self, search: Search) -> bool:
        """Whether the function catches errors in its data so often that NumPy is to run such calls."""
        may_leave = not (self.strict or self.needs_trace or search.has_device_arrays)
        if may_leave and self._recoveries > _QUIET_RECOVERIES + self._hits // HITS_FOR_A_TRACE:
            search.refusal = TraceError(
                "the function keeps catching errors that depend on its data, and each costs a trace. "
                "Test the values first, or select with np.where."
            )
        return search.refusal is not None

    def _run_slowly(self, search: Search) -> Any:
        """Trace this one call and run its graph in NumPy, which has no guards to fail."""
        with locks.compiling(pipeline.compiling), pipeline.working_on(self._name()):
            recording = self._record_call(search, single_use=True)
        if (outcome := search.attempt(self._entry(recording, compiles=False))) is MISS:
            message = "what the function reads keeps changing while it is traced. Pass it in as an argument."
            search.refusal, search.has_device_arrays = TraceError(message), recording.has_device_arrays
        self._recoveries += search.has_bad_data
        return outcome

    def _name(self) -> str:
        return getattr(self, "__qualname__", "function")

    def _warn_once(self, key: Source | None, message: str, category: type[Warning], source: Source) -> None:
        if key not in self._warned:
            warnings.warn_explicit(message, category, source.file, source.line)
            self._warned.add(key)  # only now, since a filter may have made the warning an error

    def _fall_back(self, search: Search) -> Any:
        refusal, (_, args, kwargs) = search.refusal, search.call
        assert refusal is not None
        if self.needs_trace and error_state.traps() and (primal := self._primal()) and not search.has_device_arrays:
            return self._run_under_traps(primal, refusal, args, kwargs)
        if self.strict or search.has_device_arrays:
            raise TraceError(*refusal.args)
        if (line := Source(*refusal.source[:2])) not in self._warned:
            self._warn_once(line, f"{refusal} `{self._name()}` runs in NumPy instead.", FallbackWarning, line)
        return self._run_in_numpy(args, kwargs)

    def _primal(self) -> Callable[..., Any] | None:
        """The function that this is a derivative of, if the two take the same arguments."""
        found: Any = self
        while isinstance(found, Compiled) and found.needs_trace:
            inner = found.function
            is_derivative = type(inner) is functools.partial and found.strict
            found = vars(inner).get("__wrapped__") if is_derivative else inner if isinstance(inner, Compiled) else None
        return found

    def _run_under_traps(self, primal: Callable[..., Any], refusal: TraceError, args: tuple, kwargs: dict) -> Any:
        """A derivative cannot be left to NumPy, so NumPy first tries the function itself for floating-point errors."""
        if (line := Source(*refusal.source[:2])) not in self._warned:
            message = f"{refusal} `{self._name()}` is first run in NumPy on each call, to look for them."
            self._warn_once(line, message, FallbackWarning, line)
        sprung: list[str] = []
        error = dry_run_call(as_device_array, UserCall(primal, args, kwargs), error_state.noting_traps(sprung))
        if not sprung and not isinstance(error, TraceError):
            with np.errstate(all="ignore"):
                return self(*args, **kwargs)
        if isinstance(error, FloatingPointError) and set(np.geterr().values()) <= {"raise", "warn", "ignore"}:
            primal(*args, **kwargs)  # which raises, after its effects
        raise TraceError(*refusal.args)

    def _run_once_in_numpy(self, args: tuple, kwargs: dict) -> Any:
        """For a call that raises, whose error should name the user's line, or that fills a cache."""
        try:
            return self._run_in_numpy(args, kwargs)
        except Exception as error:
            locate(error)
            raise

    def _run_in_numpy(self, args: tuple, kwargs: dict) -> Any:
        locks.release()

        def run() -> Any:
            if self._disabled or zero_copy.census.has_dlpack_arrays():
                return zero_copy.run_on_views(self.function, args, kwargs)
            return self.function(*args, **kwargs)

        return nans.checked_in_numpy(run) if self._debugs_nans() else run()

    # A type checker cannot tell here whether it is a `classmethod`, so on a class its parameters are left open.
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Compiled[..., Result]: ...

    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Rest], Result], instance: object, owner: type | None = None
    ) -> Compiled[Rest, Result]: ...

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _look_at(self, args: tuple, kwargs: dict, **options: Any) -> Recording:
        """The recording of a call that is not made."""
        try:
            recording = self._record(args, kwargs, copy.deepcopy(self._history), **options)
        except Unusable:
            recording = self._record(args, kwargs, copy.deepcopy(self._history), **options | {"single_use": True})
        if recording.refusal is not None and self.strict:
            raise recording.refusal
        return recording

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would run. Nothing is run, compiled or changed."""
        with locks.compiling(pipeline.compiling), pipeline.working_on(self._name()):
            recording = self._look_at(args, kwargs)
            progress.report("planning")
            return explain(self._name(), recording, self._placement(recording), self.function, self._retraced)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """The time, GFLOP/s and GB/s of each kernel of a call with these arguments.

        The kernels run several times, on copies of what they write. Nothing is changed or printed.
        """
        options: dict[str, Any] = {"joined": frozenset()}
        while True:
            with locks.compiling(pipeline.compiling), pipeline.working_on(self._name()):
                recording = self._look_at(args, kwargs, **options)
            placement = self._placement(recording)
            try:
                return profile(self._name(), recording, placement, (self.function, args, kwargs))
            except Failed:
                options["single_use"] = True  # such a trace raises the error where the user's code meets it
            except Overlap as overlap:
                if not overlap.is_final:
                    options["joined"] |= overlap.labels
                elif self.strict or recording.has_device_arrays:
                    raise TraceError(*overlap.args) from None
                else:
                    return Profile(self._name(), placement.device, fallback=str(overlap))

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, self._counts.compiled, self._counts.loaded)

    def __reduce__(self) -> str | tuple:
        options = self.strict, self.needs_trace, self.device, self.precision, self.debug_nans
        return pickling.reduced(self, self.function, *options)

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', self.function)}>"


class _Method(functools.partial):
    """A bound method would pass `explain` and `profile` through without its instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __eq__(self, other: object) -> bool:
        return type(other) is _Method and self.func is other.func and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))

    def __reduce__(self) -> tuple:
        is_named = getattr(type(self.__self__), name := getattr(self.func, "__name__", ""), None) is self.func
        if is_named or (isinstance(self.__self__, type) and getattr(self.__self__, name, None) == self):
            return getattr, (self.__self__, name)
        return _Method, (self.func, self.__self__)

    def __repr__(self) -> str:
        return f"<compiled method {getattr(self.func, '__qualname__', '?')} of {self.__self__!r}>"

    def __getattribute__(self, name: str) -> Any:
        """Every class has these two, so `__getattr__` is never asked for them."""
        return getattr(self.func, name) if name in ("__doc__", "__module__") else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return types.MethodType(found, self.__self__) if name == "__wrapped__" else found
