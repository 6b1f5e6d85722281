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
from tracejit.frontend.capture import long_loops  # noqa: F401
from tracejit.frontend.capture.holders import LogHolder
from tracejit.frontend.capture.world import DeviceView, History, World
from tracejit.frontend.collectives import Order
from tracejit.frontend.random.batches import batch_draws
from tracejit.frontend.random.draws import keep_draws, start_drawing
from tracejit.frontend.random.generators import taken_back
from tracejit.frontend.replay import journal
from tracejit.frontend.replay.arrays import array_results
from tracejit.frontend.replay.output import OUTLETS
from tracejit.frontend.replay.packing import pack_scalars
from tracejit.frontend.replay.paths import Guard, Path, fail
from tracejit.frontend.replay.results import Results
from tracejit.frontend.replay.script import Script
from tracejit.frontend.replay.writes import require_separation, written_arrays
from tracejit.frontend.scalars import conversions  # noqa: F401
from tracejit.frontend.trace import CheckFailed, Trace, active_trace
from tracejit.ir.graph import Value, building
from tracejit.ir.index import dense_strides
from tracejit.ir.plan import Boundary


@dataclass
class Recording:
    """A traced call, or the reason that there is none. Either holds for the calls that pass its guards."""

    script: Script
    frozen: list[weakref.ref]
    boundary: Boundary | None = None
    refusal: TraceError | None = None
    result: str | None = field(default=None, repr=False)
    has_device_arrays: bool = False
    needs_highest: bool = False
    path: Path = ()
    turns: int = 0
    is_too_long: bool = False
    inputs: dict[Value, str] = field(default_factory=dict)  # the script's expression for each, before any is packed
    tests: tuple[Guard | None, ...] = ()
    results: tuple[str, ...] = ()  # the script's name for each of the program's
    generators: tuple[Any, ...] = ()  # those that this call draws from

    def bind(self, program: Callable[..., list[np.ndarray]] | None) -> Callable[..., Any]:
        """call(function, args, kwargs), which returns MISS when a guard fails."""
        if program is not None and "last_collective" in self.results:
            program = journal.delivering_on_error(program)
        self.script.namespace["program"] = program
        return self.script.finish(self.result)


class Unusable(Exception):
    """Only a trace for single use can serve this call.

    Its data has an error, or the path that it was made to follow, against NumPy's rounding, leads to one.
    """


def record(
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    history: History,
    device_view: DeviceView,
    rehearse: bool,
    new_trace: Callable[..., Trace] = Trace,
) -> Recording:
    """A mistake in the function raises what it would have without us. Only then does it change anything: generators.

    With `rehearse`, an unexpected error is checked against a run in plain NumPy, since it may be ours.
    """
    eager, identifies_booleans = history.eager_lines, False
    while True:
        world = World(trace := new_trace(eager=eager), history, device_view)
        trace.identifies_booleans = identifies_booleans
        rehearsal = partial(World, Trace(), History(), device_view, rehearsal=True) if rehearse else None
        order = Order(trace)
        try:
            with contextlib.nullcontext() if trace.is_called else journal.alone():
                recording = _attempt(world, order, function, args, kwargs, rehearsal)
            misjudged = {holder.label for holder in world.holders if isinstance(holder, LogHolder) and holder.was_read}
            has_new_logs = world.find_logs()
        except Unusable:
            raise
        except Exception:
            if trace.is_called:
                order.complete()
                keep_draws(trace)
            raise
        finally:
            world.release()
            trace.release()
        recording.has_device_arrays, recording.needs_highest = world.has_device_arrays, trace.needs_highest
        recording.path, recording.turns, recording.is_too_long = tuple(trace.path), trace.turns, trace.is_too_long
        if trace.identifies_booleans and trace.has_traced_booleans:
            identifies_booleans = True
        elif misjudged or has_new_logs:
            history.read_lists |= misjudged
        elif recording.refusal and trace.deferred and not recording.is_too_long:
            eager = eager | (trace.misjudged - eager or trace.deferred)
        else:
            history.eager_lines = history.eager_lines if recording.refusal else eager
            return recording


def _attempt(
    world: World,
    order: Order,
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    rehearsal: Callable[[], World] | None,
) -> Recording:
    trace = world.trace
    token = active_trace.set(trace)
    try:
        with building(trace.builder):
            result = _run(world, function, args, kwargs)
            trace.refusal = trace.refusal or trace.late_refusal
            if trace.refusal is None and not trace.is_spoilt:
                return _finish(world, order, result)
    except TraceError as refusal:
        trace.refusal = trace.refusal or refusal
    except CheckFailed:
        pass
    except Exception as error:
        if trace.refusal is None and not (trace.was_overruled or trace.is_spoilt):
            if rehearsal and error is not trace.data_error:
                trace.refusal = _blame(error, _rehearse(rehearsal(), order, function, args, kwargs))
            if trace.refusal is None:
                raise locate(error) from error.__cause__
    finally:
        active_trace.reset(token)
    if trace.was_overruled or trace.is_spoilt or trace.refusal is None:
        raise Unusable
    if trace.path and rehearsal and not trace.is_too_long:
        # What was refused may be no more than the making of a message, on the way to a `raise`.
        real = _rehearse(rehearsal(), order, function, args, kwargs)
        if real is not None and is_raised_by_user(real):
            raise real
    # The refusal is kept with the trace, and its frames would keep the arguments with it.
    trace.refusal.__traceback__ = trace.refusal.__context__ = None
    return Recording(trace.script, world.frozen, refusal=trace.refusal)


def _run(world: World, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    script = world.script
    script.start(function, args, kwargs)
    names = script.unpack("args", len(args))
    lifted = [world.lift(item, name, f"argument {number}") for number, (item, name) in enumerate(zip(args, names))]
    script.require(f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs")
    keywords = {key: world.lift(item, f"kwargs[{key!r}]", f"argument {key}") for key, item in kwargs.items()}
    return world.lift(function, "function", "function")(*lifted, **keywords)


OUTLETS.add(_run.__code__)


def _rehearse(world: World, order: Order, function: Callable[..., Any], args: tuple, kwargs: dict) -> Exception | None:
    """What the function raises in NumPy. A TraceError means that the rehearsal cannot tell."""

    def rehearse() -> None:
        active_trace.set(None)
        with warnings.catch_warnings(), np.errstate(all="ignore"), journal.rehearsing():
            warnings.simplefilter("ignore")
            _run(world, function, args, kwargs)

    order.catch_up()
    try:
        with taken_back():
            contextvars.copy_context().run(rehearse)
    except Exception as error:
        return error
    return None


def _blame(error: Exception, real: Exception | None) -> TraceError | None:
    """A refusal if NumPy has no quarrel with the function. None if `error` is to be raised."""
    if isinstance(real, TraceError) and is_raised_by_user(error):
        return None
    if real is not None and not isinstance(real, TraceError):
        # One of the user's own may carry values, which had better be real.
        if isinstance(error, type(real)) and not is_raised_by_user(real):
            return None
        raise locate(real) from None
    return TraceError(f"this cannot be compiled ({type(error).__name__}: {error}).", error_source(error))


def _finish(world: World, order: Order, result: Any) -> Recording:
    trace, script, results = world.trace, world.script, Results(world)
    trace.builder.source = Source()
    spelled = results.spell_result(result)
    effects = [line for holder in list(world.holders) for line in holder.changes(results.spell)]
    effects += world.output.lines(results.spell)
    outputs, scalars = array_results(world, results.tracers)
    order.finish()
    extras = {"passed": trace.passed, "culprit": trace.culprit}
    extras |= {"last_draw": trace.last_draw, "last_collective": order.token}
    outputs |= {name: (value, dense_strides(value.shape)) for name, value in extras.items() if value is not None}

    written = written_arrays(world)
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

    world.require_distinct()
    arguments = ", ".join([script.assign(name) for name in inputs])
    script.end_guards()
    require_separation(world)
    rewind, release = start_drawing(trace)
    for name, expression in trace.draws.items():
        script.add(f"{name} = {expression}")
    if graph.outputs:
        script.add(f"[{', '.join(outputs)}] = program({arguments})")
    if trace.tests:
        failed = script.constant(partial(fail, trace.tests, tuple(trace.path)))
        details = f"{rewind}, passed, {'culprit' if trace.culprit else None}"
        script.add(f"if int(passed) != {len(trace.tests)}: {failed}({details})")
    if release is not None:
        script.add(release)
    if order.token is not None:
        script.add(f"{script.constant(journal.deliver)}(last_collective)")
    for line in (*trace.readings, *scalars, *results.lines, *effects):
        script.add(line)
    expressions = {value: expression for expression, (value, _) in trace.inputs.items()}
    recording = Recording(script, world.frozen, boundary, result=spelled, inputs=expressions, tests=tuple(trace.tests))
    recording.results, recording.generators = tuple(outputs), tuple(map(script.evaluate, trace.generators))
    return recording
