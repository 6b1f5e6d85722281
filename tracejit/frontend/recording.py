"""Traces one call, from the user's function and arguments to a graph and the script that runs it."""

from __future__ import annotations

import contextvars
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tracejit.errors import Source, TraceError, error_source, is_raised_by_user, locate
from tracejit.frontend.capture import DeviceView, History, World
from tracejit.frontend.holders import LogHolder
from tracejit.frontend.overlap import overlaps_itself, require_apart
from tracejit.frontend.results import Results
from tracejit.frontend.script import Script
from tracejit.frontend.trace import Trace, active_trace, refuse
from tracejit.ir import ops
from tracejit.ir.graph import building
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

    def bind(self, program: Callable[..., list[np.ndarray]] | None) -> Callable[..., Any]:
        """call(function, args, kwargs), which returns MISS when a guard fails."""
        self.script.namespace["program"] = program
        return self.script.finish(self.result)


def record(
    function: Callable[..., Any], args: tuple, kwargs: dict, history: History, device_view: DeviceView, rehearse: bool
) -> Recording:
    """Nothing of the user's is changed. A mistake in the function raises what it would have without us.

    With `rehearse`, an unexpected error is checked against a run in plain NumPy, since it may be ours.
    """
    while True:
        world = World(Trace(), history, device_view)
        rehearsal = partial(World, Trace(), History(), device_view, rehearsal=True) if rehearse else None
        recording = _attempt(world, function, args, kwargs, rehearsal)
        recording.has_device_arrays, recording.needs_highest = world.has_device_arrays, world.trace.needs_highest
        misjudged = {holder.label for holder in world.holders if isinstance(holder, LogHolder) and holder.was_read}
        world.release()
        if not misjudged:
            return recording
        history.read_lists |= misjudged


def _attempt(
    world: World, function: Callable[..., Any], args: tuple, kwargs: dict, rehearsal: Callable[[], World] | None
) -> Recording:
    trace = world.trace
    token = active_trace.set(trace)
    try:
        with building(trace.builder):
            result = _run(world, function, args, kwargs)
            if trace.refusal is None:
                return _finish(world, result)
    except TraceError as refusal:
        trace.refusal = trace.refusal or refusal
    except Exception as error:
        if trace.refusal is None:
            trace.refusal = rehearsal and _blame(error, rehearsal(), function, args, kwargs)
        if trace.refusal is None:
            raise locate(error) from error.__cause__
    finally:
        active_trace.reset(token)
    # The refusal is kept with the trace, and its frames would keep the arguments with it.
    trace.refusal.__traceback__ = trace.refusal.__context__ = None
    return Recording(trace.script, world.frozen, refusal=trace.refusal)


def _run(world: World, function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    script = world.script
    names = script.unpack("args", len(args))
    lifted = [world.lift(item, name, f"argument {number}") for number, (item, name) in enumerate(zip(args, names))]
    script.require(f"list(kwargs) == {list(kwargs)!r}" if kwargs else "not kwargs")
    keywords = {key: world.lift(item, f"kwargs[{key!r}]", f"argument {key}") for key, item in kwargs.items()}
    return world.lift(function, "function", "function")(*lifted, **keywords)


def _blame(
    error: Exception, rehearsal: World, function: Callable[..., Any], args: tuple, kwargs: dict
) -> TraceError | None:
    """A refusal if NumPy has no quarrel with the function. None if it raises the same kind of error."""

    def rehearse() -> None:
        active_trace.set(None)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            _run(rehearsal, function, args, kwargs)

    try:
        contextvars.copy_context().run(rehearse)
    except TraceError:
        pass
    except Exception as real:
        # One of the user's own may carry values, which had better be real.
        if isinstance(error, type(real)) and not is_raised_by_user(real):
            return None
        raise locate(real) from None
    return TraceError(f"this cannot be compiled ({type(error).__name__}: {error}).", error_source(error))


def _raise_failure(errors: Sequence[tuple[type[Exception], str]], number: np.ndarray, culprit: np.ndarray) -> None:
    kind, message = errors[int(number) - 1]
    raise kind(message.replace("{}", str(culprit)))


def _write(text: str) -> None:
    print(text, end="", file=sys.stdout)


def _finish(world: World, result: Any) -> Recording:
    trace, script, results = world.trace, world.script, Results(world)
    trace.builder.source = Source()
    spelled = results.spell(result)
    effects = [line for holder in list(world.holders) for line in holder.changes(results.spell)]
    outputs, conversions = results.outputs()
    if trace.failure:
        outputs |= {"failure": (trace.failure[0], ()), "culprit": (trace.failure[1], ())}

    written, sources = {}, {}
    for position, (name, tracer) in enumerate(world.arrays.items()):
        storage, original = tracer.storage, trace.inputs[name][0]
        if storage.written_at is not None:
            if overlaps_itself(tracer.shape, storage.strides):
                refuse("this writes to an array whose elements overlap. Pass a copy of it.", storage.written_at)
            script.require(f"{name}.flags.writeable")
            trace.builder.source = sources[position] = storage.written_at
            written[name] = storage.value
            if trace.failure:
                written[name] = ops.where(ops.broadcast(trace.failure[0] > 0, tracer.shape), original, storage.value)

    graph = trace.builder.finish([], [*(value for value, _ in outputs.values()), *written.values()])
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    inputs = {name: entry for name, entry in trace.inputs.items() if entry[0] in used or name in written}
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
    if written and len(world.arrays) > 1:
        script.add(f"{script.constant(require_apart)}([{', '.join(world.arrays)}], {script.constant(sources)})")
    for name, expression in trace.draws.items():
        script.add(f"{name} = {expression}")
    if graph.outputs:
        script.add(f"[{', '.join(outputs)}] = program({arguments})")
    if trace.failure:
        script.add(f"if failure: {script.constant(_raise_failure)}({script.constant(trace.errors)}, failure, culprit)")
    printing = [f"{script.constant(_write)}({''.join(world.printed)!r})"] if world.printed else []
    for line in (*conversions, *results.lines, *effects, *printing):
        script.add(line)
    return Recording(script, world.frozen, boundary, result=spelled)
