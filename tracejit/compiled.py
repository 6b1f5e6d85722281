"""The callable that `compile` returns, and its cache of traces."""

from __future__ import annotations

import copy
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tracejit import config, pipeline
from tracejit.errors import DeviceError, FallbackWarning, Source, TraceError, user_source
from tracejit.explain import Report, explain
from tracejit.frontend.capture import History
from tracejit.frontend.recording import Recording, record
from tracejit.frontend.script import MISS
from tracejit.frontend.trace import active_trace
from tracejit.frontend.wrapper import Wrapper
from tracejit.runtime.cuda.arrays import as_device_array
from tracejit.runtime.loader import Counts

_MOST_ATTEMPTS = 4  # to find a trace among those that other threads add
_MOST_TRACES = 256  # for one function; the least recently used goes first


class CacheInfo(NamedTuple):
    hits: int
    misses: int  # signatures traced
    compiled: int  # kernels compiled
    loaded: int  # kernels read from disk


class _Entry(NamedTuple):
    call: Callable[..., Any]
    refusal: TraceError | None
    frozen: list[weakref.ref]
    has_device_arrays: bool  # which NumPy cannot be given


class Compiled(Wrapper):
    """`needs_trace` marks a function that has no meaning in plain NumPy, such as a gradient."""

    def __init__(
        self,
        function: Callable[..., Any],
        strict: bool,
        needs_trace: bool = False,
        device: str | None = None,
        precision: str = "default",
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, precision)
        self.device = device
        self._strict, self.needs_trace, self._disabled = strict, needs_trace, config.disabled()
        self._entries: tuple[_Entry, ...] = ()  # replaced whole, so that calls need no lock
        self._history = History()
        self._warned: set[Source] = set()
        self._counts, self._hits, self._misses = Counts(), 0, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_trace.get() is not None or (self._disabled and not self.needs_trace):
            return super().__call__(*args, **kwargs)
        entries = self._entries
        for entry in entries:
            if (result := self._attempt(entry, args, kwargs)) is not MISS:
                self._hits += 1
                if entry is not entries[0]:
                    self._entries = (entry, *[other for other in self._entries if other is not entry])
                return result
        return self._call_anew(entries, args, kwargs)

    def _call_anew(self, tried: tuple[_Entry, ...], args: tuple, kwargs: dict) -> Any:
        for attempt in range(_MOST_ATTEMPTS):
            with pipeline.compiling, config.few_collections():
                # Another thread may have traced this very signature while we waited.
                untried = [entry for entry in self._entries if entry not in tried]
                if not untried or attempt == _MOST_ATTEMPTS - 1:
                    untried = [self._add(args, kwargs)]
            for entry in untried:
                if (result := self._attempt(entry, args, kwargs)) is not MISS:
                    return result
            tried += tuple(untried)
        raise TraceError("what the function reads keeps changing while it is traced. Pass it in as an argument.")

    def _attempt(self, entry: _Entry, args: tuple, kwargs: dict) -> Any:
        try:
            result, refusal = entry.call(self.function, args, kwargs), entry.refusal
        except TraceError as error:  # arguments overlap, say, which is found before anything is written
            result, refusal = None, error
        if refusal is None or result is MISS:
            return result
        if self._strict or entry.has_device_arrays:
            raise TraceError(*refusal.args)
        return self._fall_back(refusal, args, kwargs)

    def _record(self, args: tuple, kwargs: dict, history: History) -> Recording:
        return record(self.function, args, kwargs, history, as_device_array, rehearse=not self.needs_trace)

    def _placement(self, recording: Recording) -> pipeline.Placement:
        if recording.has_device_arrays and (self.device == "cpu" or self._disabled):
            raise DeviceError(
                f"{user_source().describe()}: an input is on the GPU, and this function runs on the CPU. "
                'Move it with tracejit.to_device(x, "cpu").'
            )
        precision = "highest" if recording.needs_highest else self.precision
        device = self.device or ("cuda" if recording.has_device_arrays else "cpu")
        return pipeline.Placement(device, precision, recording.has_device_arrays)

    def _add(self, args: tuple, kwargs: dict) -> _Entry:
        recording = self._record(args, kwargs, self._history)
        self._misses += 1
        program, placement = None, self._placement(recording)
        if boundary := recording.boundary:
            program = (
                pipeline.interpreted(boundary) if self._disabled else pipeline.build(boundary, placement, self._counts)
            )
        entry = _Entry(recording.bind(program), recording.refusal, recording.frozen, recording.has_device_arrays)
        alive = [other for other in self._entries if all(array() is not None for array in other.frozen)]
        self._entries = (entry, *alive[: _MOST_TRACES - 1])
        return entry

    def _fall_back(self, refusal: TraceError, args: tuple, kwargs: dict) -> Any:
        if refusal.source not in self._warned:
            name = getattr(self, "__qualname__", "The function")
            message = f"{refusal} `{name}` runs in NumPy instead."
            warnings.warn_explicit(message, FallbackWarning, refusal.source.file, refusal.source.line)
            self._warned.add(refusal.source)  # only now, since a filter may have made the warning an error
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What a call with these arguments would run. Nothing is run, compiled or changed."""
        with pipeline.compiling:
            recording = self._record(args, kwargs, copy.deepcopy(self._history))
            if recording.refusal is not None and self._strict:
                raise recording.refusal
            return explain(getattr(self, "__qualname__", "function"), recording, self._placement(recording))

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._misses, self._counts.compiled, self._counts.loaded)

    def __reduce__(self) -> str | tuple:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return (
            self.__qualname__
            if found is self
            else (Compiled, (self.function, self._strict, self.needs_trace, self.device, self.precision))
        )

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', self.function)}>"


class _Method(functools.partial):
    """A bound method would pass `explain` through without its instance."""

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        return self.func.explain(*self.args, *args, **kwargs)  # type: ignore[attr-defined]

    @property
    def __self__(self) -> Any:
        return self.args[0]

    def __eq__(self, other: object) -> bool:
        return type(other) is _Method and self.func is other.func and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.func, id(self.__self__)))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return types.MethodType(found, self.__self__) if name == "__wrapped__" else found
