"""The callable that `compile` returns. It tries its latest trace, and hands any other call to `retracing`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar, overload

from tracejit.errors import TraceError, escape_message
from tracejit.frontend.core.guard_function import MISS
from tracejit.frontend.core.paths import Diverged, Failed
from tracejit.frontend.core.trace import active_trace
from tracejit.frontend.core.wrapper import WrappedAnnotations, Wrapper
from tracejit.frontend.effects import journal
from tracejit.frontend.library import locks
from tracejit.frontend.recording.record import UserCall
from tracejit.jit import fallback, pickling, zero_copy
from tracejit.jit.breaks import kinds_of
from tracejit.jit.options import Options
from tracejit.jit.retracing import Miss
from tracejit.jit.search import Stopped
from tracejit.jit.traces import NO_ENTRY, Traces
from tracejit.runtime.devices import is_on_gpu

if TYPE_CHECKING:
    from tracejit.debug.profile import Profile
    from tracejit.explain import Report

# While it is set, every call of a compiled function goes to it instead. `benchmark` times NumPy that way.
interceptor: ContextVar[Callable[[Compiled, tuple, dict], Any] | None] = ContextVar("interceptor", default=None)
_active_trace, _interceptor = active_trace.get, interceptor.get

Parameters = ParamSpec("Parameters")
Rest = ParamSpec("Rest")
Result = TypeVar("Result", covariant=True)


class CacheInfo(NamedTuple):
    hits: int
    misses: int  # signatures traced
    compiled: int  # kernels compiled
    loaded: int  # kernels read from disk


class Compiled(Wrapper, Generic[Parameters, Result]):
    """A function that is traced and compiled for each signature that it is called with."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[Parameters, Result]

    __annotations__ = WrappedAnnotations()

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, options.precision)
        self.options, self.traces = options, Traces(options)

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if _active_trace() is not None:
            return super().__call__(*args, **kwargs)
        if (intercept := _interceptor()) is not None:
            return intercept(self, args, kwargs)
        traces = self.traces
        entry = traces.latest
        try:
            guarded = entry.call  # which Python looks up more quickly than a method
            outcome = guarded(self.function, args, kwargs)
            if outcome is not MISS:
                traces.hits += 1
                return outcome
        except (Diverged, Failed, TraceError) as reason:
            if entry.is_split:
                raise
            outcome = Stopped(reason.with_traceback(None))
        except BaseException as error:
            locks.release()
            escape_message(error)
            raise
        if traces.splits and outcome is MISS:
            if (split := traces.splits.get(kinds_of(args, kwargs))) is not None:
                traces.latest, traces.hits = split, traces.hits + 1
                return split.call(self.function, args, kwargs)
            entry = NO_ENTRY if entry.is_split else entry
        call = UserCall(self.function, args, kwargs)
        try:
            if traces.is_disabled and not self.options.needs_trace:
                return fallback.run_in_numpy(self, call)
            if traces.ledger.is_resting and outcome is MISS:
                others = zero_copy.other_arrays(*call)
                if not any(map(is_on_gpu, others)):
                    return fallback.rest(self, call, needs_views=bool(others))
            with journal.one_call:
                return Miss(self, call, entry).run(outcome)
        except Exception as error:
            escape_message(error)
            zero_copy.note_views(error, *call)
            raise
        finally:
            locks.release()

    # A type checker cannot tell here whether it is a `classmethod`, so on a class its parameters are left open.
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Compiled[..., Result]: ...

    @overload
    def __get__(
        self: Compiled[Concatenate[Any, Rest], Result], instance: object, owner: type | None = None
    ) -> Compiled[Rest, Result]: ...

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def new_piece(self, fewest_operations: int) -> Compiled:
        """Return a compiled function that calls its argument, which is a piece of this one."""
        piece: Compiled = Compiled(_call, self.options._replace(fewest_operations=fewest_operations))
        piece.traces.counts, piece.__module__ = self.traces.counts, ""
        self.traces.pieces.append(piece.traces)
        return piece

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Return a report on what a call with these arguments would run.

        Nothing is run, compiled or changed. Only a call with graph breaks is run, and what it changes is put back.
        """
        from tracejit.jit.inspection import explain_call

        return explain_call(self, UserCall(self.function, args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure the time, GFLOP/s and GB/s of each kernel of a call with these arguments.

        The kernels run several times, on copies of what they write. Nothing is changed or printed.
        """
        from tracejit.jit.inspection import profile_call

        return profile_call(self, UserCall(self.function, args, kwargs))

    def cache_info(self) -> CacheInfo:
        """Return how many calls have hit and missed, and how many kernels were compiled and loaded."""
        traces = self.traces
        misses = traces.misses + sum(max(piece.misses - 1, 0) for piece in traces.pieces)
        return CacheInfo(traces.hits, misses, traces.counts.compiled, traces.counts.loaded)

    def __reduce__(self) -> str | tuple:
        return pickling.reduced(self, self.function, self.options)

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__qualname__', self.function)}>"


def _call(piece: Callable[[], Any]) -> Any:
    return piece()


class _Method(functools.partial):
    """A compiled function that is bound to an instance.

    A bound method would pass `explain` and `profile` through without its instance.
    """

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
        """Answer `__doc__` and `__module__` for the function.

        Every class has these two, so `__getattr__` is never asked for them.
        """
        return getattr(self.func, name) if name in ("__doc__", "__module__") else super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return types.MethodType(found, self.__self__) if name == "__wrapped__" else found
