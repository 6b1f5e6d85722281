"""`benchmark`: what compiling a function costs and what it saves, measured in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracejit import config, foreign, tree
from tracejit.commands.outcomes import ArraysByPath, difference, outcome_of
from tracejit.debug.tables import Table, Tabulated, duration, figure
from tracejit.debug.timing import rounds
from tracejit.errors import DeviceError, TraceError, printable
from tracejit.frontend.core.trace import active_trace, refuse
from tracejit.frontend.effects import journal
from tracejit.frontend.recording.record import UserCall
from tracejit.jit import zero_copy
from tracejit.jit.api import wrapping
from tracejit.jit.compiled import Compiled, interceptor
from tracejit.jit.options import Options
from tracejit.jit.rehearsal import on_copies
from tracejit.jit.saved_state import SavedLocation, SavedState
from tracejit.runtime import loader
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu
from tracejit.runtime.devices import device_view
from tracejit.transforms import control, mapping

_MOST_ROUNDS = 1000
_LARGEST_REUSED_BYTES = 30 << 20
_GRAPH_NOTE = (
    "It uses tracejit's operators or transforms, so NumPy ran its traced graph, one operation at a time. "
    "NumPy written by hand may be faster than that."
)
_CONTROL_NOTE = "NumPy's time includes the checks that scan, while_loop and cond make. Plain Python would be faster."
_NO_FORM_NOTE = "It uses tracejit's operators or transforms, so it has no plain NumPy form to time."


@dataclass(frozen=True, repr=False)
class Benchmark(Tabulated):
    """Times are those of one call. One is None if there was nothing to time, and then `notes` says why."""

    name: str
    numpy_seconds: float | None = None
    first_call_seconds: float | None = None  # with every kernel to compile
    disk_start_seconds: float | None = None  # a first call with its kernels on disk
    cached_seconds: float | None = None
    agrees: bool | None = None  # with NumPy; None if that cannot be told
    fallback: str | None = None  # why the call runs in NumPy, if it does
    notes: tuple[str, ...] = ()

    @property
    def speedup(self) -> float | None:
        """The speed-up of a cached call over plain NumPy."""
        return self.numpy_seconds / self.cached_seconds if self.numpy_seconds and self.cached_seconds else None

    @property
    def break_even(self) -> int | None:
        """The number of calls, the first included, from which compiling takes less time in all. None for never."""
        return self._break_even(self.first_call_seconds)

    def _break_even(self, first: float | None) -> int | None:
        plain, cached = self.numpy_seconds, self.cached_seconds
        if first is None or plain is None or cached is None or cached >= plain:
            return None
        return max(math.ceil((first - cached) / (plain - cached)), 1)

    def _table(self) -> Table:
        times = {
            "plain NumPy": self.numpy_seconds,
            "first call, compiling": self.first_call_seconds,
            "first call, from the disk cache": self.disk_start_seconds,
            "cached call": self.cached_seconds,
        }
        rows = [("call", "time"), *[(what, "-" if t is None else duration(t)) for what, t in times.items()]]
        return Table(f"{self.name}:", "<>", rows, [*self._verdict(), *self.notes])

    def _verdict(self) -> list[str]:
        if (speedup := self.speedup) is None:
            return []
        if self.break_even is None:
            return [f"A cached call takes {figure(1 / speedup)} times as long as NumPy, so compiling never pays."]
        return [
            f"A cached call is {figure(speedup)} times as fast as NumPy. Compiling pays from call {self.break_even:,}, "
            f"or from call {self._break_even(self.disk_start_seconds):,} with the disk cache."
        ]


def benchmark(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Benchmark:
    """Time fn(*args, **kwargs) in plain NumPy and compiled, and check that the two agree.

    `fn` may be compiled already, and then its options apply. It is called many times, each from the same state:
    arguments, captured variables and random generators are put back. Its own caches are neither used nor changed.
    """
    if not callable(fn):
        raise TypeError(f"benchmark takes a function and then its arguments, not {printable(type(fn).__name__)}.")
    if active_trace.get() is not None:
        refuse("`benchmark` cannot be compiled. Call it outside the function.")
    if config.disabled():
        raise RuntimeError("TRACEJIT_DISABLE is set, so there is nothing compiled to benchmark. Unset it.")
    while isinstance(fn, functools.partial):
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        journal.alone(),
        foreign.undoing_writes(),
        on_copies(UserCall(fn, args, kwargs)) as (fn, args, kwargs),
    ):
        arguments = args, kwargs
        if any(device_view(leaf) is not None for leaf in tree.leaves(arguments)):
            arguments = tree.map_leaves(_on_host, arguments)
        plain, expected = zero_copy.run_on_views(_in_numpy, (fn, *arguments), {})
        return _compiled(fn, _Calls(fn, args, kwargs), plain, expected)


class _Calls:
    """Makes one call again and again, and undoes it each time."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        self._args, self._kwargs = args, kwargs
        self.state = SavedState(function, args, kwargs)
        self._changed: list[SavedLocation] = []

    def once(self, function: Callable[..., Any]) -> tuple[float, ArraysByPath]:
        try:
            start = time.perf_counter()
            result = function(*self._args, **self._kwargs)
            seconds, self._changed = time.perf_counter() - start, self.state.changed()
            written = [place.owner for place in self._changed]
            return seconds, outcome_of(result, (self._args, self._kwargs), written, self.state.reaches)
        finally:
            self.state.restore()

    def typical(self, function: Callable[..., Any]) -> float:
        """Return the typical time of a call.

        It follows `once`, which has found the few places that need restoring between calls.
        """
        args, kwargs, samples = self._args, self._kwargs, []
        try:
            for _ in rounds(_MOST_ROUNDS):
                start = time.perf_counter()
                function(*args, **kwargs)
                samples.append(time.perf_counter() - start)
                for place in self._changed:
                    place.restore()
        finally:
            self.state.restore()
        return float(np.median(samples))


def _in_numpy(function: Callable[..., Any], args: tuple, kwargs: dict) -> tuple[Benchmark, ArraysByPath | None]:
    """Time the function in plain NumPy.

    Also the outcome that a compiled call should have, if there is just one.
    """
    name, calls = getattr(function, "__qualname__", "function"), _Calls(function, args, kwargs)
    # Once malloc has freed a block, it reuses smaller ones instead of paging them in anew. Without this, NumPy's
    # time would depend severalfold on what else is in the heap, our own copies included.
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)

    def measured(form: Callable[..., Any]) -> tuple[float, ArraysByPath | None]:
        _, expected = calls.once(form)
        with warnings.catch_warnings(action="ignore"):  # the first call has given them
            repeats = difference(calls.once(form)[1], expected) is None
            return calls.typical(form), expected if repeats else None

    try:
        with _uncompiled() as called:
            seconds, expected = measured(function)
        notes = [_CONTROL_NOTE] * any(_module_of(compiled) == control.__name__ for compiled in called)
    except _NoPlainForm:
        interpreted: Compiled = Compiled(function, Options(strict=True))
        interpreted.traces.compiles = False
        try:
            seconds, expected = measured(interpreted)
        except (TraceError, DeviceError):
            return Benchmark(name, notes=(_NO_FORM_NOTE,)), None
        notes = [_GRAPH_NOTE]
    notes += ["The results are not compared, since NumPy's own differ from call to call."] * (expected is None)
    return Benchmark(name, seconds, notes=tuple(notes)), expected


def _compiled(inner: Callable[..., Any], calls: _Calls, plain: Benchmark, expected: ArraysByPath | None) -> Benchmark:
    def fresh() -> Callable[..., Any]:
        """Return the function as a new process would meet it, and with no fallback to pass for a compiled call."""
        compiled = wrapping(inner, inner.function if isinstance(inner, Compiled) else inner, Options(strict=True))
        return functools.partial(_finished, compiled) if calls.state.has_device_arrays else compiled

    with tempfile.TemporaryDirectory(prefix="tracejit-benchmark-") as folder:
        try:
            with loader.elsewhere(Path(folder)):
                first, actual = calls.once(fresh())
        except TraceError as refusal:
            if (isinstance(inner, Compiled) and inner.options.strict) or calls.state.has_device_arrays:
                raise
            note = f"It cannot be compiled, and would run in NumPy. {refusal}"
            return replace(plain, fallback=str(refusal), notes=(*plain.notes, note))
        with loader.elsewhere(Path(folder)), warnings.catch_warnings(action="ignore"):
            from_disk, _ = calls.once(function := fresh())
            cached = calls.typical(function)
    result = replace(plain, first_call_seconds=first, disk_start_seconds=from_disk, cached_seconds=cached)
    if expected is None:
        return result
    if (found := difference(actual, expected, getattr(inner, "precision", None) == "fast")) is None:
        return replace(result, agrees=True, notes=(*plain.notes, "The results agree."))
    return replace(result, agrees=False, notes=(*plain.notes, f"The results DO NOT AGREE: {found}."))


def _on_host(leaf: Any) -> Any:
    return leaf if (view := device_view(leaf)) is None else np.array(view)


def _finished(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wait for the GPU.

    A call whose results stay on the GPU returns before they have been computed.
    """
    result = function(*args, **kwargs)
    with gpu().current():
        gpu().call("cuStreamSynchronize", HOME_STREAM)
    return result


class _NoPlainForm(BaseException):
    """Raised when a function means something only when it is traced. The user's own `except` must not see this."""


def _module_of(compiled: Compiled) -> str | None:
    """Return the module of the code that a compiled function runs, whoever's name it has taken."""
    function = compiled.function.func if type(compiled.function) is functools.partial else compiled.function
    return getattr(function, "__module__", None)


@contextlib.contextmanager
def _uncompiled() -> Iterator[set[Compiled]]:
    """Make this thread's calls of compiled functions run in NumPy, however deep they lie. Yield the set of those."""
    called = set[Compiled]()

    def call(compiled: Compiled, args: tuple, kwargs: dict) -> Any:
        # The plain form of `vmap` is a loop over the examples, which nobody would write in NumPy.
        if compiled.options.needs_trace or _module_of(compiled) == mapping.__name__:
            raise _NoPlainForm
        called.add(compiled)
        return compiled.function(*args, **kwargs)

    token = interceptor.set(call)
    try:
        yield called
    finally:
        interceptor.reset(token)
