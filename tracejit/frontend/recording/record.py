"""Traces one call, as often as it takes to find out what the function needs.

Each attempt runs the function once and ends in one of the `Outcome`s below. docs/internals/frontend.md draws them.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit.errors import TraceError, error_source, frames_of, is_raised_by_user, locate
from tracejit.frontend.capture.environment import DeviceView, Environment
from tracejit.frontend.capture.history import History
from tracejit.frontend.capture.immutables import is_constant
from tracejit.frontend.core.hot_loops import LoopChoices
from tracejit.frontend.core.trace import CheckFailed, Trace, active_trace, current_trace
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.effects import journal
from tracejit.frontend.effects.collectives import Collectives
from tracejit.frontend.effects.output import OUTPUT_SINKS
from tracejit.frontend.library.generators import taken_back
from tracejit.frontend.library.known import is_users_class
from tracejit.frontend.recording.finishing import Recording, finish
from tracejit.frontend.recording.semantics import new_trace
from tracejit.ir.graph import building

# Runs the call in NumPy on copies, and returns what it raises.
DryRun = Callable[[], BaseException | None]

_MOST_FAILURES_WITH_SIZES = 3  # in a row, after which a function's sizes stay constants


class Unusable(Exception):
    """Raised when only a trace for single use can serve this call.

    Its data has an error, or the path that it was made to follow, against NumPy's rounding, leads to one.
    """


class LeftToNumpy(Exception):
    """Raised when NumPy has to run this one call, of which nothing has happened yet.

    That is how a call that raises comes to leave all that NumPy would have left.
    """


class _NeedsConstants(Exception):
    """Raised when a trace with symbolic sizes has met an error or a refusal, which constant sizes might not."""


class Outcome(enum.Enum):
    """How one attempt at tracing has ended."""

    RETURNED = enum.auto()  # the function returned, so there is a graph
    RAISED = enum.auto()  # it raised, and the error may be the user's or ours
    REFUSED = enum.auto()  # it did something that cannot be compiled
    MISJUDGED = enum.auto()  # it asked a stand-in for more than that can do, and the next attempt will use another
    UNUSABLE = enum.auto()  # it ran past an error in its data, or down a forced path that led to one
    LEFT_TO_NUMPY = enum.auto()  # NumPy has to run this call, but not later ones


class UserCall(NamedTuple):
    """One call of the user's function."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict


def record(
    call: UserCall, options: TraceOptions, history: History, device_view: DeviceView, runs_plainly: bool
) -> Recording:
    """Trace a call without changing anything of the user's, and return its graph or the reason that it has none.

    If the function `runs_plainly`, an unexpected error is checked against a run in plain NumPy, since it may be ours.
    A trace with symbolic sizes counts only if nothing at all goes wrong in it. Otherwise one with constants decides.
    """
    history.traces += 1
    if not options.single_use and history.failures_with_sizes < _MOST_FAILURES_WITH_SIZES:
        with contextlib.suppress(_NeedsConstants):
            recording = _record(call, options, history, device_view, runs_plainly)
            if (boundary := recording.boundary) and (boundary.symbols or boundary.outcome):
                history.failures_with_sizes = 0
            return recording
    recording = _record(call, options._replace(fixes_sizes=True), history, device_view, runs_plainly)
    history.failures_with_sizes += not (options.single_use or recording.refusal)
    return recording


def _record(
    call: UserCall, options: TraceOptions, history: History, device_view: DeviceView, runs_plainly: bool
) -> Recording:
    eager, booleans, shared = history.eager_lines, set[type](), dict[int, tuple[Any, bool]]()
    loops, has_old_choices = history.loops.copy(), bool(history.loops.unrolled)
    while True:
        trace = new_trace(options._replace(eager=eager))
        trace.loops.choices = loops
        trace.identity.identified_booleans |= booleans
        environment = Environment(trace, history, device_view, runs_plainly=runs_plainly, shared=shared)
        dry_run = partial(_dry_run, trace, device_view, call) if runs_plainly else None
        try:
            with contextlib.nullcontext() if options.is_called else journal.alone():
                recording = _attempt(environment, call, dry_run)
        except (Unusable, LeftToNumpy, _NeedsConstants):
            raise
        except Exception:
            if trace.sizes.values:
                raise _NeedsConstants from None
            if options.is_called:
                trace.effect(Collectives).complete()
            raise
        finally:
            booleans, shared = trace.identity.identified_booleans, shared | environment.unshared()
            history.read_lists |= environment.misjudged_logs()
            environment.release()
            trace.release()
        if recording is None:
            continue
        verdict = trace.verdict
        is_avoidable = recording.refusal not in verdict.unavoidable
        if verdict.is_too_long and has_old_choices:  # which other arguments may have led to
            loops, has_old_choices = LoopChoices(), False
            continue
        if verdict.is_too_long and loops.has_formulas:
            loops = LoopChoices(allows_formulas=False)
            continue
        if recording.refusal and is_avoidable and not verdict.is_too_long:
            misjudged, deferred = (
                lines - eager - trace.loops.rolled for lines in (verdict.misjudged, verdict.deferred)
            )
            if trace.loops.is_revised or (not misjudged and trace.loops.unroll_culprits(recording.refusal)):
                continue
            if misjudged or deferred:
                eager |= misjudged or deferred
                continue
            if trace.loops.unroll_all(recording.refusal):
                continue
        if (
            trace.sizes.values
            and (recording.refusal or verdict.has_raised)
            and is_avoidable
            and not verdict.is_too_long
        ):
            raise _NeedsConstants
        boundary = None if options.single_use else recording.boundary
        if boundary and trace.lengths.vary_for_rounding(boundary.graph, history.lengths):
            continue
        if not recording.refusal:
            history.eager_lines = eager
            history.loops = history.loops if options.single_use or loops.has_formulas else loops
        recording.rolled, recording.unrolled = sorted(trace.loops.closed), trace.loops.unrolled
        recording.has_device_arrays, recording.needs_highest = environment.has_device_arrays, trace.needs_highest
        recording.path = tuple(trace.tests.path)
        recording.is_too_long = verdict.is_too_long
        return recording


def _attempt(environment: Environment, call: UserCall, dry_run: DryRun | None) -> Recording | None:
    """Trace the call once. Return None if it has to be traced again with other stand-ins."""
    trace, verdict = environment.trace, environment.trace.verdict
    token, trace.first_frame = active_trace.set(trace), sys._getframe()
    debugger = sys.gettrace()
    try:
        with building(trace.builder), trace.sizes.in_force():
            result, error = _result_or_error(partial(_run, environment, *call))
            outcome = Outcome.MISJUDGED if trace.opaque.blames(error) else _outcome(environment, error)
            dry_run = None if trace.opaque.has_run else dry_run
            if outcome is Outcome.RETURNED:
                return finish(environment, result)
            if outcome is Outcome.RAISED:
                assert error is not None
                if trace.sizes.values:
                    raise _NeedsConstants
                return _raising(environment, error, dry_run)
    except TraceError as refusal:
        verdict.refusal = verdict.refusal or refusal
        outcome = Outcome.MISJUDGED if environment.unshared() else _failure(trace)  # finishing may capture more
    except CheckFailed:
        outcome = _failure(trace)
    finally:
        active_trace.reset(token)
        if verdict.swallowed and sys.gettrace() is not debugger:
            sys.settrace(debugger)
    match outcome:
        case Outcome.MISJUDGED:
            return None
        case Outcome.LEFT_TO_NUMPY:
            raise LeftToNumpy
        case Outcome.UNUSABLE:
            raise Unusable
    return _refused(environment, dry_run)


def _outcome(environment: Environment, error: BaseException | None) -> Outcome:
    """Decide how an attempt has ended, given what the function raised, if anything."""
    trace, verdict = environment.trace, environment.trace.verdict
    if isinstance(error, TypeError):  # C code may have wanted a real list or dict
        environment.give_up_logs()
    if trace.identity.has_hidden_booleans or environment.unshared():
        return Outcome.MISJUDGED
    if environment.misjudged_logs() or environment.find_logs():
        return Outcome.MISJUDGED
    if verdict.refusal is not None or verdict.is_spoiled:
        return _failure(trace)
    if error is not None:
        return _failure(trace) if trace.tests.was_overruled else Outcome.RAISED
    verdict.refusal = verdict.late_refusal
    if trace.loops.moves_arrays and trace.identity.compared:
        verdict.refusal = TraceError("it rebinds arrays, which may be compared with `is`.", trace.loops.moves_arrays)
    return Outcome.RETURNED if verdict.refusal is None else _failure(trace)


def _failure(trace: Trace) -> Outcome:
    """Decide how an attempt has ended that gives no graph."""
    if trace.verdict.is_left_to_numpy:
        return Outcome.LEFT_TO_NUMPY
    if trace.tests.was_overruled or trace.verdict.is_spoiled or trace.verdict.refusal is None:
        return Outcome.UNUSABLE
    return Outcome.REFUSED


def _refused(environment: Environment, dry_run: DryRun | None) -> Recording:
    """Return the recording of a refusal, unless what was refused was only the making of an error's message."""
    trace, refusal = environment.trace, environment.trace.verdict.refusal
    assert refusal is not None
    is_last = not (trace.verdict.is_too_long or trace.loops.choices.rewrites)  # Python may take hours over a loop
    real = dry_run() if dry_run and trace.tests.path and is_last and refusal not in trace.verdict.unavoidable else None
    if real and is_raised_by_user(real):
        if environment.may_leave:
            raise LeftToNumpy
        if not (trace.options.is_called and environment.has_effects()):
            raise real
    # The refusal is kept with the trace, and its frames would keep the arguments with it.
    refusal.__traceback__ = refusal.__context__ = None
    return Recording(trace.guard_function, environment.frozen, refusal=refusal)


def _is_interrupt(error: BaseException) -> bool:
    """Return whether it comes from outside the function, as Ctrl-C does."""
    return not (isinstance(error, Exception) or is_raised_by_user(error))


def _result_or_error(run: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """Return the function's result, or else its own exception. A refusal is left in the trace."""
    try:
        return run(), None
    except TraceError as refusal:
        trace = current_trace()
        trace.verdict.refusal = trace.verdict.refusal or refusal
    except CheckFailed:
        pass
    except BaseException as error:
        if _is_interrupt(error):
            raise
        return None, error
    return None, None


def _raising(environment: Environment, error: BaseException, dry_run: DryRun | None) -> Recording:
    """Finish the trace of a call that has raised.

    If NumPy cannot run it, this is a recording that has its effects and then raises.
    """
    trace = environment.trace
    if error is trace.verdict.usage_error:
        raise _located(error)
    real = error if dry_run is None or error is trace.verdict.data_error else dry_run()
    if real is None or (isinstance(real, TraceError) and not is_raised_by_user(error)):
        refusal = TraceError(f"this cannot be compiled ({type(error).__name__}: {error}).", error_source(error))
        raise refusal.arising_in(frames_of(error))
    if environment.may_leave:
        raise LeftToNumpy
    is_real = not is_users_class(type(error)) and is_constant(error.args)
    if not trace.options.is_called:
        raise _located(error if is_real or isinstance(real, TraceError) else real)
    may_fail_sooner = bool(trace.tests.sites) and not trace.options.single_use  # in a check that has yet to be made
    is_real = is_real and not environment.output.has_false_messages
    if is_real and not (may_fail_sooner or environment.has_effects()):
        raise _located(error)
    if not trace.options.single_use:
        raise Unusable
    _located(error)
    recording = finish(environment, None if is_real else error)
    constant = trace.guard_function.constant
    trace.guard_function.add(
        f"raise {constant(error) if is_real else recording.result}.with_traceback({constant(error.__traceback__)})"
    )
    return recording


def _located(error: BaseException) -> BaseException:
    return locate(error) if isinstance(error, Exception) else error


def _run(environment: Environment, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    guard_function = environment.guard_function
    guard_function.start(function, args, kwargs)
    names = guard_function.unpack("args", len(args))
    captured = [
        environment.capture(item, name, f"argument {number}") for number, (item, name) in enumerate(zip(args, names))
    ]
    guard_function.require(f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs")
    keywords = {key: environment.capture(item, f"kwargs[{key!r}]", f"argument {key}") for key, item in kwargs.items()}
    return environment.capture(function, "function", "function")(*captured, **keywords)


OUTPUT_SINKS.add(_run.__code__)


def _dry_run(trace: Trace, device_view: DeviceView, call: UserCall) -> BaseException | None:
    trace.effect(Collectives).catch_up()
    return dry_run_call(device_view, call, np.errstate(all="ignore"))


def dry_run_call(device_view: DeviceView, call: UserCall, errors: np.errstate) -> BaseException | None:
    """Return what the function raises in NumPy, on copies. A TraceError means that the dry run cannot tell."""

    def dry_run() -> None:
        active_trace.set(None)
        with warnings.catch_warnings(), errors, journal.dry_running():
            warnings.simplefilter("ignore")
            _run(Environment(new_trace(TraceOptions()), History(), device_view, is_dry_run=True), *call)

    try:
        with taken_back():
            contextvars.copy_context().run(dry_run)
    except BaseException as error:
        if _is_interrupt(error):
            raise
        return error
    return None
