"""Traces one call, from the user's function and arguments to a graph and the script that runs it."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tracejit.errors import Source, TraceError, error_source, is_raised_by_user, locate
from tracejit.frontend.capture.environment import DeviceView, Environment
from tracejit.frontend.capture.history import History
from tracejit.frontend.capture.immutables import is_constant
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.paths import Guard, Path, fail
from tracejit.frontend.core.trace import CheckFailed, Trace, active_trace, current_trace
from tracejit.frontend.effects import journal
from tracejit.frontend.effects.batches import batch_draws
from tracejit.frontend.effects.collectives import Order
from tracejit.frontend.effects.draws import start_drawing
from tracejit.frontend.effects.output import OUTPUT_SINKS
from tracejit.frontend.library.generators import taken_back
from tracejit.frontend.library.known import is_users_class
from tracejit.frontend.numpy_api import conversions  # noqa: F401
from tracejit.frontend.recording.arrays import array_results
from tracejit.frontend.recording.packing import pack_scalars
from tracejit.frontend.recording.results import Results
from tracejit.frontend.recording.writes import require_separation, written_arrays
from tracejit.ir.graph import Value, building
from tracejit.ir.index import dense_strides
from tracejit.ir.plan import Boundary


@dataclass
class Recording:
    """A traced call, or the reason that there is none. Either holds for the calls that pass its guards."""

    guard_function: GuardFunction
    frozen: list[weakref.ref]
    boundary: Boundary | None = None
    refusal: TraceError | None = None
    result: str | None = field(default=None, repr=False)
    has_device_arrays: bool = False
    needs_highest: bool = False
    path: Path = ()
    flips: int = 0
    is_too_long: bool = False
    inputs: dict[Value, str] = field(default_factory=dict)  # the script's expression for each, before any is packed
    tests: tuple[Guard | None, ...] = ()
    results: tuple[str, ...] = ()  # the script's name for each of the program's
    generators: tuple[Any, ...] = ()  # those that this call draws from

    def bind(self, program: Callable[..., list[np.ndarray]] | None) -> Callable[..., Any]:
        """call(function, args, kwargs), which returns MISS when a guard fails."""
        if program is not None and "last_collective" in self.results:
            program = journal.delivering_on_error(program)
        self.guard_function.namespace["program"] = program
        return self.guard_function.finish(self.result)


class Unusable(Exception):
    """Only a trace for single use can serve this call.

    Its data has an error, or the path that it was made to follow, against NumPy's rounding, leads to one.
    """


class LeftToNumpy(Exception):
    """NumPy has to run this one call, of which nothing has happened yet.

    That is how a call that raises comes to leave all that NumPy would have left.
    """


def record(
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    history: History,
    device_view: DeviceView,
    runs_plainly: bool,
    new_trace: Callable[..., Trace] = Trace,
) -> Recording:
    """Trace a call, as often as it takes to find out what it needs. Nothing of the user's changes.

    If the function `runs_plainly`, an unexpected error is checked against a run in plain NumPy, since it may be ours.
    """
    eager, booleans, shared = history.eager_lines, set[type](), dict[int, tuple[Any, bool]]()
    while True:
        trace = new_trace(eager=eager)
        trace.identified_booleans |= booleans
        environment = Environment(trace, history, device_view, runs_plainly=runs_plainly, shared=shared)
        order = Order(trace)
        dry_run = partial(_dry_run, device_view, order, function, args, kwargs) if runs_plainly else None
        try:
            with contextlib.nullcontext() if trace.is_called else journal.alone():
                recording = _attempt(environment, order, partial(_run, environment, function, args, kwargs), dry_run)
        except _Misjudged:
            recording = None
        except (Unusable, LeftToNumpy):
            raise
        except Exception:
            if trace.is_called:
                order.complete()
            raise
        finally:
            booleans, shared = trace.identified_booleans, shared | environment.unshared()
            history.read_lists |= environment.misjudged_logs()
            environment.release()
            trace.release()
        if recording is None:
            continue
        recording.has_device_arrays, recording.needs_highest = environment.has_device_arrays, trace.needs_highest
        recording.path, recording.flips, recording.is_too_long = tuple(trace.path), trace.flips, trace.is_too_long
        if recording.refusal and trace.deferred and not recording.is_too_long:
            eager = eager | (trace.misjudged - eager or trace.deferred)
        else:
            history.eager_lines = history.eager_lines if recording.refusal else eager
            return recording


class _Misjudged(Exception):
    """The trace has given the function a stand-in that cannot do what it went on to ask. The next one will not."""


def _attempt(
    environment: Environment, order: Order, run: Callable[[], Any], dry_run: Callable[[], BaseException | None] | None
) -> Recording:
    trace = environment.trace
    token = active_trace.set(trace)
    try:
        with building(trace.builder):
            result, error = _outcome(run)
            if isinstance(error, TypeError):  # C code may have wanted a real list or dict
                environment.give_up_logs()
            if (
                trace.has_hidden_booleans
                or environment.unshared()
                or environment.misjudged_logs()
                or environment.find_logs()
            ):
                raise _Misjudged
            is_sound = trace.refusal is None and not trace.is_spoilt
            if is_sound and error is None and trace.late_refusal is None:
                return _finish(environment, order, result)
            if is_sound and error is None:
                trace.refusal = trace.late_refusal
            elif is_sound and error is not None and not trace.was_overruled:
                return _raising(environment, order, error, dry_run)
    except TraceError as refusal:
        trace.refusal = trace.refusal or refusal
    except CheckFailed:
        pass
    finally:
        active_trace.reset(token)
    if trace.is_left_to_numpy:
        raise LeftToNumpy
    if trace.was_overruled or trace.is_spoilt or trace.refusal is None:
        raise Unusable
    # What was refused may be no more than the making of a message, on the way to a `raise`.
    if trace.path and dry_run and not trace.is_too_long and (real := dry_run()) and is_raised_by_user(real):
        if environment.may_leave:
            raise LeftToNumpy
        if not (trace.is_called and environment.has_effects()):
            raise real
    # The refusal is kept with the trace, and its frames would keep the arguments with it.
    trace.refusal.__traceback__ = trace.refusal.__context__ = None
    return Recording(trace.guard_function, environment.frozen, refusal=trace.refusal)


def _is_interrupt(error: BaseException) -> bool:
    """Whether it comes from outside the function, as Ctrl-C does."""
    return not (isinstance(error, Exception) or is_raised_by_user(error))


def _outcome(run: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    """The function's result, or else its own exception. A refusal is left in the trace."""
    try:
        return run(), None
    except TraceError as refusal:
        trace = current_trace()
        trace.refusal = trace.refusal or refusal
    except CheckFailed:
        pass
    except BaseException as error:
        if _is_interrupt(error):
            raise
        return None, error
    return None, None


def _raising(
    environment: Environment, order: Order, error: BaseException, dry_run: Callable[[], BaseException | None] | None
) -> Recording:
    """For a call that has raised. If NumPy cannot run it, this is a recording that has its effects and then raises."""
    trace = environment.trace
    if error is trace.usage_error:
        raise _located(error)
    real = error if dry_run is None or error is trace.data_error else dry_run()
    if real is None or (isinstance(real, TraceError) and not is_raised_by_user(error)):
        raise TraceError(f"this cannot be compiled ({type(error).__name__}: {error}).", error_source(error))
    if environment.may_leave:
        raise LeftToNumpy
    is_real = not is_users_class(type(error)) and is_constant(error.args)
    if not trace.is_called:
        raise _located(error if is_real or isinstance(real, TraceError) else real)
    if is_real and not environment.has_effects():
        raise _located(error)
    if not trace.single_use:
        raise Unusable
    _located(error)
    recording = _finish(environment, order, None if is_real else error)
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


def _dry_run(
    device_view: DeviceView, order: Order, function: Callable[..., Any], args: tuple, kwargs: dict
) -> BaseException | None:
    order.catch_up()
    return dry_run_call(device_view, function, args, kwargs, np.errstate(all="ignore"))


def dry_run_call(
    device_view: DeviceView, function: Callable[..., Any], args: tuple, kwargs: dict, errors: np.errstate
) -> BaseException | None:
    """What the function raises in NumPy, on copies. A TraceError means that the rehearsal cannot tell."""

    def dry_run() -> None:
        active_trace.set(None)
        with warnings.catch_warnings(), errors, journal.dry_running():
            warnings.simplefilter("ignore")
            _run(Environment(Trace(), History(), device_view, is_dry_run=True), function, args, kwargs)

    try:
        with taken_back():
            contextvars.copy_context().run(dry_run)
    except BaseException as error:
        if _is_interrupt(error):
            raise
        return error
    return None


def _finish(environment: Environment, order: Order, result: Any) -> Recording:
    trace, guard_function, results = environment.trace, environment.guard_function, Results(environment)
    trace.builder.source = Source()
    spelled = results.spell_result(result)
    effects = [change.spelled(results.spell) for change in environment.changes()]
    environment.require_no_finalizers()
    environment.require_distinct(has_changes=bool(effects))
    effects += environment.output.lines(results.spell)
    outputs, scalars = array_results(environment, results.tracers)
    order.finish()
    extras = {"passed": trace.passed, "culprit": trace.culprit}
    extras |= {"last_draw": trace.last_draw, "last_collective": order.token}
    outputs |= {name: (value, dense_strides(value.shape)) for name, value in extras.items() if value is not None}

    written = written_arrays(environment)
    graph = trace.builder.finish([], [*(value for value, _ in outputs.values()), *written.values()])
    trace.require_closed(graph)
    graph = graph if trace.last_draw is None else batch_draws(graph)
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    inputs = {name: entry for name, entry in trace.inputs.items() if entry[0] in used or name in written}
    graph, inputs = pack_scalars(trace, graph, inputs)
    positions = {name: position for position, name in enumerate(inputs)}
    boundary = Boundary(
        type(graph)(tuple(value for value, _ in inputs.values()), graph.nodes, graph.outputs),
        tuple(strides for _, strides in inputs.values()),
        tuple(strides for _, strides in outputs.values()),
        tuple(positions[name] for name in written),
    )

    arguments = ", ".join([guard_function.assign(name) for name in inputs])
    guard_function.end_guards()
    require_separation(environment)
    rewind, release = start_drawing(trace)
    for name, expression in trace.draws.items():
        guard_function.add(f"{name} = {expression}")
    if graph.outputs:
        guard_function.add(f"[{', '.join(outputs)}] = program({arguments})")
    if trace.tests:
        failed = guard_function.constant(partial(fail, trace.tests, tuple(trace.path)))
        details = f"{rewind}, passed, {'culprit' if trace.culprit else None}"
        guard_function.add(f"if int(passed) != {len(trace.tests)}: {failed}({details})")
    if release is not None:
        guard_function.add(release)
    if order.token is not None:
        guard_function.add(f"{guard_function.constant(journal.deliver)}(last_collective)")
    for line in (*trace.readings, *scalars, *results.lines, *effects):
        guard_function.add(line)
    expressions = {value: expression for expression, (value, _) in trace.inputs.items()}
    recording = Recording(
        guard_function, environment.frozen, boundary, result=spelled, inputs=expressions, tests=tuple(trace.tests)
    )
    recording.results, recording.generators = tuple(outputs), tuple(map(guard_function.evaluate, trace.generators))
    return recording
