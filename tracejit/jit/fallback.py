"""Runs a call in NumPy when it cannot be compiled, and gives each warning once."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit import config
from tracejit.errors import FallbackWarning, RetraceWarning, Source, TraceError, locate, user_source
from tracejit.frontend.core import error_state
from tracejit.frontend.library import locks
from tracejit.frontend.recording.record import UserCall, dry_run_call
from tracejit.jit import ledger, zero_copy
from tracejit.runtime.devices import device_view

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled
    from tracejit.jit.needs import Complaint


# What becomes of calls that need a build which the ledger does not allow.
IN_NUMPY = "Such calls now run in NumPy."
INTERPRETED = "Such calls are now traced and interpreted, which is slow."
COMPILING = "It goes on compiling, since it may not run in NumPy."


class GraphBreak(Exception):
    """Raised when a piece of a function has to be divided, before anything of it has happened. See `breaks`.

    Without a refusal, the piece has no work for a kernel.
    """

    def __init__(self, refusal: TraceError | None) -> None:
        self.refusal = refusal


def warn_once(compiled: Compiled, key: Source | None, message: str, category: type[Warning], source: Source) -> None:
    """Issue a warning at `source`, unless the function has already issued one for `key`."""
    if key not in compiled.traces.warned:
        warnings.warn_explicit(message, category, source.file, source.line)
        compiled.traces.warned.add(key)  # only now, since a filter may have made the warning an error


def complain(compiled: Compiled, complaint: Complaint, remedy: str) -> None:
    """Issue a function's one warning that compiling it does not pay."""
    if compiled.options.is_piece:  # which is divided instead
        compiled.traces.warned.add(None)
    elif None not in compiled.traces.warned:
        source, category = complaint.source or user_source(), complaint.category if remedy is IN_NUMPY else None
        message = f"`{name_of(compiled)}` gains less from compiling than it costs, because {complaint.problem}."
        warn_once(compiled, None, f"{message} {remedy} {complaint.advice}", category or RetraceWarning, source)


def is_shared(compiled: Compiled) -> bool:
    """Return whether it is one of this package's own functions, such as `scan`, which serves many of the user's."""
    return str(vars(compiled).get("__module__")).startswith("tracejit.")


def rest(compiled: Compiled, call: UserCall, needs_views: bool) -> Any:
    """Run a call in NumPy without looking for a trace, while the function pays for its waste."""
    if (complaint := compiled.traces.complaint) is not None:
        complain(compiled, complaint, IN_NUMPY)
    return run_in_numpy(compiled, call, needs_views)


def fall_back(compiled: Compiled, call: UserCall, refusal: TraceError, has_device_arrays: bool) -> Any:
    """Run a refused call in NumPy with a warning, or raise the refusal if NumPy may not or cannot run it."""
    options, line = compiled.options, Source(*refusal.source[:2])
    if options.needs_trace and error_state.traps() and not has_device_arrays and (primal := _primal(compiled)):
        message = f"{refusal} `{name_of(compiled)}` is first run in NumPy on each call, to look for them."
        warn_once(compiled, line, message, FallbackWarning, line)
        return _run_under_traps(compiled, call._replace(function=primal), refusal)
    if options.is_piece and (refusal.is_opaque or not refusal.spans):  # the latter concern only its edges
        raise GraphBreak(refusal)
    if options.strict or has_device_arrays:
        raise TraceError(*refusal.args)
    if options.is_piece:
        warn_once(compiled, line, f"{refusal} That statement runs in NumPy instead.", FallbackWarning, line)
        raise GraphBreak(refusal)
    if line not in compiled.traces.warned:  # which saves making the message
        warn_once(compiled, line, f"{refusal} `{name_of(compiled)}` runs in NumPy instead.", FallbackWarning, line)
    return run_in_numpy(compiled, call)


def name_of(compiled: Compiled) -> str:
    """Return what messages call a compiled function."""
    return getattr(compiled, "__qualname__", "function")


def _primal(compiled: Compiled) -> Callable[..., Any] | None:
    """Return the function that `compiled` is a derivative of, if the two take the same arguments."""
    found: Any = compiled
    while isinstance(found, type(compiled)) and found.options.needs_trace:
        inner = found.function
        if type(inner) is functools.partial and found.options.strict:
            found = vars(inner).get("__wrapped__")
        else:
            found = inner if isinstance(inner, type(compiled)) else None
    return found


def _run_under_traps(derivative: Compiled, primal: UserCall, refusal: TraceError) -> Any:
    """Compute a derivative while floating-point errors are trapped, by first trying the function itself in NumPy."""
    function, args, kwargs = primal
    sprung: list[str] = []
    error = dry_run_call(device_view, primal, error_state.noting_traps(sprung))
    if not sprung and not isinstance(error, TraceError):
        with np.errstate(all="ignore"):
            return derivative(*args, **kwargs)
    if isinstance(error, FloatingPointError) and set(np.geterr().values()) <= {"raise", "warn", "ignore"}:
        function(*args, **kwargs)  # which raises, after its effects
    raise TraceError(*refusal.args)


def run_once_in_numpy(compiled: Compiled, call: UserCall) -> Any:
    """Run one call in NumPy without a warning, because it raises or fills a cache. An error names the user's line."""
    try:
        return run_in_numpy(compiled, call)
    except Exception as error:
        if not compiled.options.is_piece:  # around which the function may have a handler that reads the message
            locate(error)
        raise


def run_in_numpy(compiled: Compiled, call: UserCall, may_need_views: bool = True) -> Any:
    """Call the user's function itself, with other libraries' arrays as NumPy views."""
    locks.release()
    traces = compiled.traces
    may_need_views = may_need_views and not compiled.options.is_piece
    needs_views = may_need_views and (traces.is_disabled or zero_copy.census.has_dlpack_arrays())
    run, start = zero_copy.run_on_views if needs_views else _call, ledger.clock()
    try:
        if not (compiled.options.debug_nans or config.debugs_nans()):
            return run(*call)
        from tracejit.debug import nans

        return nans.checked_in_numpy(functools.partial(run, *call))
    finally:
        traces.ledger.note_uncompiled(start)


def around_split(compiled: Compiled, call: UserCall, split: Callable[..., Any]) -> Callable[..., Any]:
    """Return what runs a function with graph breaks. Its steps need what a call in NumPy does, if anything."""
    if not (compiled.options.debug_nans or config.debugs_nans() or zero_copy.other_arrays(*call)):
        return split
    return lambda *args, **kwargs: run_in_numpy(compiled, UserCall(split, args, kwargs))


def _call(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    return function(*args, **kwargs)
