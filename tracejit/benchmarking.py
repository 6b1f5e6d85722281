"""`benchmark`: what compiling a function costs and what it saves, measured in this process."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracejit import config, foreign, tree
from tracejit.api import wrapping
from tracejit.compiled import Compiled
from tracejit.errors import TraceError
from tracejit.frontend.replay import journal
from tracejit.frontend.trace import active_trace, refuse
from tracejit.ir.dtypes import is_half, is_inexact
from tracejit.measuring.state import Place, State
from tracejit.measuring.tables import Table, Tabulated, duration, figure
from tracejit.measuring.timing import rounds
from tracejit.runtime import loader
from tracejit.runtime.cuda.arrays import DeviceArray, as_device_array
from tracejit.runtime.cuda.driver import HOME_STREAM, gpu

_MOST_ROUNDS = 1000
_LARGEST_REUSED_BYTES = 30 << 20
_LOOSE = 2.0**-5  # for 16-bit floats and precision="fast", which keep about ten bits

_Call = Callable[[], Any]
# Copies of the leaves of a call's result and arguments, by place; and of other arrays that it wrote, by id.
_Outcome = dict[tuple[str, int], Any]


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
        """Of a cached call over plain NumPy."""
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
        raise TypeError(f"benchmark takes a function and then its arguments, not {type(fn).__name__}.")
    if active_trace.get() is not None:
        refuse("`benchmark` cannot be compiled. Call it outside the function.")
    if config.disabled():
        raise RuntimeError("TRACEJIT_DISABLE is set, so there is nothing compiled to benchmark. Unset it.")
    while isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
    session = _Session(fn, args, kwargs)
    try:
        with open(os.devnull, "w", encoding="utf-8") as nowhere, contextlib.redirect_stdout(nowhere), journal.alone():
            return session.run()
    finally:
        session.state.restore()


class _Session:
    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        self._function, self._name = function, getattr(function, "__qualname__", "function")
        self._arguments = self._plain_arguments = args, kwargs
        if any(_as_numpy(leaf) is not leaf for leaf in tree.leaves(self._arguments)):
            self._plain_arguments = tree.map_leaves(_as_numpy, self._arguments)
        self.state = State(function, self._arguments, self._plain_arguments)
        self._uses_gpu = self.state.has_device_arrays or getattr(function, "device", None) == "cuda"

    def run(self) -> Benchmark:
        result, expected = self._in_numpy()
        with tempfile.TemporaryDirectory(prefix="tracejit-benchmark-") as folder:
            try:
                with loader.elsewhere(Path(folder)):
                    first, actual, _ = self._once(self._fresh(), self._arguments)
            except TraceError as refusal:
                if (isinstance(self._function, Compiled) and self._function.strict) or self.state.has_device_arrays:
                    raise
                note = f"It cannot be compiled, and would run in NumPy. {refusal}"
                return replace(result, fallback=str(refusal), notes=(note,))
            with loader.elsewhere(Path(folder)), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the first call has given them
                from_disk, _, changed = self._once(compiled := self._fresh(), self._arguments)
                cached = self._typical(compiled, self._arguments, changed)
        result = replace(result, first_call_seconds=first, disk_start_seconds=from_disk, cached_seconds=cached)
        if expected is None:
            return result
        least = _LOOSE if getattr(self._function, "precision", None) == "fast" else 0.0
        if (difference := _difference(actual, expected, least)) is None:
            return replace(result, agrees=True, notes=("The results agree.",))
        return replace(result, agrees=False, notes=(f"The results DO NOT AGREE: {difference}.",))

    def _in_numpy(self) -> tuple[Benchmark, _Outcome | None]:
        """And the outcome that a compiled call should have, if there is just one."""
        # Once malloc has freed a block, it reuses smaller ones instead of paging them in anew. Without this, NumPy's
        # time would depend severalfold on what else is in the heap, our own copies included.
        np.empty(_LARGEST_REUSED_BYTES, np.uint8)
        try:
            with _uncompiled():
                _, expected, _ = self._once(self._function, self._plain_arguments)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    _, again, changed = self._once(self._function, self._plain_arguments)
                    seconds = self._typical(self._function, self._plain_arguments, changed)
        except _NoPlainForm as needed:
            note = (
                "There is no plain NumPy form to time or to check the results against, since "
                f"{'it is' if needed.args[0] is self._function else 'it calls'} a transform such as grad, "
                "or an operator of tracejit's."
            )
            return Benchmark(self._name, notes=(note,)), None
        if _difference(again, expected) is not None:
            note = "The results are not compared, since NumPy's own differ from call to call."
            return Benchmark(self._name, seconds, notes=(note,)), None
        return Benchmark(self._name, seconds), expected

    def _fresh(self) -> Callable[..., Any]:
        """The function as a new process would meet it, and with no fallback to pass for a compiled call."""
        inner = self._function
        compiled = wrapping(inner, inner.function if isinstance(inner, Compiled) else inner, strict=True)
        return functools.partial(_finished, compiled) if self._uses_gpu else compiled

    def _once(self, function: Callable[..., Any], arguments: tuple) -> tuple[float, _Outcome, list[Place]]:
        """Its time, its outcome, and the places that it changed."""
        try:
            start = time.perf_counter()
            result = function(*arguments[0], **arguments[1])
            seconds, changed = time.perf_counter() - start, self.state.changed()
            return seconds, _outcome(result, arguments, changed), changed
        finally:
            self.state.restore()

    def _typical(self, function: Callable[..., Any], arguments: tuple, changed: list[Place]) -> float:
        (args, kwargs), samples = arguments, []
        for _ in rounds(_MOST_ROUNDS):
            start = time.perf_counter()
            function(*args, **kwargs)
            samples.append(time.perf_counter() - start)
            for place in changed:
                place.restore()
        self.state.restore()
        return float(np.median(samples))


def _finished(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call whose results stay on the GPU returns before they have been computed."""
    result = function(*args, **kwargs)
    with gpu().current():
        gpu().call("cuStreamSynchronize", HOME_STREAM)
    return result


class _NoPlainForm(BaseException):
    """Its argument has a meaning only when it is traced. The user's own `except` must not see this."""


_swapping = threading.RLock()


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled functions that this thread calls run in NumPy, however deep they lie.

    The method is swapped, since a switch that it had to consult would slow every cached call.
    """
    thread = threading.get_ident()

    def call(self: Compiled, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return usual(self, *args, **kwargs)
        if self.needs_trace:
            raise _NoPlainForm(self)
        return self.function(*args, **kwargs)

    with _swapping:
        usual = Compiled.__call__
        try:
            Compiled.__call__ = call  # type: ignore[method-assign]
            yield
        finally:
            Compiled.__call__ = usual  # type: ignore[method-assign]


def _as_numpy(leaf: Any) -> Any:
    return foreign.as_numpy(leaf) if (view := as_device_array(leaf)) is None else np.array(view)


def _outcome(result: Any, arguments: tuple, changed: list[Place]) -> _Outcome:
    found = {("a result", n): leaf for n, leaf in enumerate(tree.leaves(result))}
    found |= {("an argument", n): leaf for n, leaf in enumerate(tree.leaves(arguments))}
    known = set(map(id, found.values()))
    written = [place.owner for place in changed if isinstance(place.owner, np.ndarray | DeviceArray)]
    found |= {("a captured array", id(array)): array for array in written if id(array) not in known}
    leaves = {key: _as_numpy(leaf) for key, leaf in found.items()}
    return {
        key: np.array(x) for key, x in leaves.items() if isinstance(x, np.ndarray | np.generic | int | float | complex)
    }


def _difference(actual: _Outcome, expected: _Outcome, least: float = 0.0) -> str | None:
    """The first one that rounding does not explain. Half of the digits of each array's largest element must agree."""
    for key in actual.keys() ^ expected.keys():
        if key[0] != "a captured array":  # which rounding may have left as it was
            return f"{key[0]} has another structure"
    for key in (key for key in expected if key in actual):
        what, got, wanted = key[0], actual[key], expected[key]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"{what} is {got.dtype} of shape {got.shape}, and NumPy's is {wanted.dtype} of shape {wanted.shape}"
        if got.dtype.hasobject or got.tobytes() == wanted.tobytes():
            continue
        if not is_inexact(got.dtype):
            return f"{what} differs in {np.count_nonzero(got != wanted):,} of {got.size:,} elements"
        tolerance = _LOOSE if is_half(got.dtype) else max(float(np.finfo(got.dtype).eps) ** 0.5, least)
        got, wanted = (array.astype(complex if got.dtype.kind == "c" else float) for array in (got, wanted))
        with np.errstate(all="ignore"):
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            if (wrong := ~np.isclose(got, wanted, 0, tolerance * largest, equal_nan=True)).any():
                return f"{what} holds {got[wrong][0]:.6g} where NumPy's holds {wanted[wrong][0]:.6g}"
    return None
