"""Traces a call of a compiled function, and builds the entry that serves such calls."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tracejit import config, pipeline
from tracejit.errors import DeviceError, user_source
from tracejit.frontend.capture.history import History
from tracejit.frontend.core.bytecode import has_jumps
from tracejit.frontend.core.strides import compact
from tracejit.frontend.core.trace_state import TraceOptions
from tracejit.frontend.library import locks
from tracejit.frontend.recording.finishing import Recording
from tracejit.frontend.recording.record import UserCall, record
from tracejit.ir.assumptions import assuming
from tracejit.ir.evaluator import evaluate_quickly
from tracejit.ir.graph import Graph
from tracejit.ir.index import reach
from tracejit.ir.interpret import evaluating, interpret
from tracejit.ir.ops.sparse import lags_behind_scipy
from tracejit.ir.plan import Boundary
from tracejit.jit import fallback, needs
from tracejit.jit.breaks import home_of
from tracejit.jit.checks import build_with_early_outcome
from tracejit.jit.estimates import array_operations
from tracejit.jit.fallback import name_of
from tracejit.jit.ledger import FEW, ORDINARY, PlanDenied
from tracejit.jit.traces import Entry
from tracejit.runtime import progress
from tracejit.runtime.devices import device_view
from tracejit.runtime.variants import PlanVariant

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled


_NEW_SIZES = "its sizes keep changing, and each new one needs a plan of its own"
_PIN = re.compile(r"\w+ == (\d+)")
_LARGEST_OWN_CLASS = 16  # a size up to this may well have a plan to itself


def compiling(compiled: Compiled) -> contextlib.AbstractContextManager[None]:
    """Hold the lock under which one thread at a time traces or compiles."""
    return _compiling(name_of(compiled))


@contextlib.contextmanager
def _compiling(name: str, may_rewind: bool = False) -> Iterator[None]:
    with locks.compiling(pipeline.compiling, may_rewind), pipeline.working_on(name):
        yield


def _debugs_nans(compiled: Compiled) -> bool:
    return compiled.options.debug_nans or config.debugs_nans()


def trace(compiled: Compiled, call: UserCall, options: TraceOptions, history: History) -> Recording:
    """Trace one call."""
    progress.report("tracing")
    options = options._replace(asks_for_gpu=compiled.options.device == "cuda", run_loop=pipeline.run_loop)
    options = options._replace(calls_opaque=options.calls_opaque or compiled.traces.calls_opaque)
    options = options._replace(is_piece=compiled.options.is_piece, home=home_of(compiled, call))
    with contextlib.ExitStack() as stack:
        if options.is_called and _debugs_nans(compiled):
            from tracejit.debug import nans

            stack.enter_context(nans.tracing())
        recording = record(call, options, history, device_view, runs_plainly=not compiled.options.needs_trace)
    if recording.has_device_arrays or options.asks_for_gpu:
        _close_gaps(recording)
    return recording


def _close_gaps(recording: Recording) -> None:
    """Plan for dense copies of the strided NumPy arrays that go to the GPU, so that no gaps are uploaded."""
    if (boundary := recording.boundary) is None:
        return
    strides = list(boundary.input_strides)
    for position, given in recording.on_host.items():
        array = boundary.graph.inputs[position].type
        with assuming(boundary.symbols):  # any dense layout is right, so the guards are not needed
            low, high = reach(array.shape, given)
            if high - low >= array.size > 0:
                strides[position] = compact(array.shape, given)
    recording.boundary = replace(boundary, input_strides=tuple(strides))


def placement_of(compiled: Compiled, recording: Recording) -> pipeline.Placement:
    """Choose the device and the precision for a traced call."""
    options = compiled.options
    if recording.has_device_arrays and (options.device == "cpu" or compiled.traces.is_disabled):
        raise DeviceError(
            f"{user_source().describe()}: an input is on the GPU, and this function runs on the CPU. "
            'Move it with tracejit.to_device(x, "cpu").'
        )
    precision = "highest" if recording.needs_highest else options.precision
    device = options.device or ("cuda" if recording.has_device_arrays else "cpu")
    return pipeline.Placement(device, precision, recording.has_device_arrays)


class _Replanning:
    """Builds a trace's plans for further size classes, as far as the ledger allows.

    The program holds this, so it holds the function weakly.
    """

    def __init__(self, compiled: Compiled, recording: Recording) -> None:
        self._compiled, self._ledger, self._name = weakref.ref(compiled), compiled.traces.ledger, name_of(compiled)
        # A call cannot go to NumPy once it has drawn random numbers, or an earlier stage has talked to other ranks.
        options, is_staged = compiled.options, recording.boundary is not None and recording.boundary.outcome
        has_begun = recording.generators or (is_staged and "last_collective" in recording.results)
        self._may_decline = not has_begun and (options.needs_trace or not options.strict)
        self._may_rewind = bool(recording.generators and recording.tests)
        self._few = FEW if not (options.needs_trace or options.strict or recording.has_device_arrays) else ORDINARY
        self._is_shared, self._pinned = fallback.is_shared(compiled), 1  # plans for single sizes; the first may be one

    def __call__(self, planner: pipeline.Planner, values: Mapping[str, int]) -> PlanVariant:
        is_ordinary = self._pinned < self._few and (self._is_shared or self._ledger.allows_ordinary(is_plan=True))
        if (compiled := self._compiled()) is not None and not is_ordinary:
            compiled.traces.credit_hits()
            if not self._ledger.buy((self, *values.values())):
                if self._may_decline:
                    raise PlanDenied(_NEW_SIZES)
                fallback.complain(compiled, needs.changing(_NEW_SIZES), fallback.COMPILING)
        with _compiling(self._name, self._may_rewind), self._ledger.building(is_plan=True):
            variant = planner(values)
        pins = [int(found[1]) for found in map(_PIN.fullmatch, variant.guards) if found]
        self._pinned += max(pins, default=0) > _LARGEST_OWN_CLASS
        return variant


def build_entry(compiled: Compiled, recording: Recording, compiles: bool) -> Entry:
    """Return the entry for a recording. Unless it `compiles`, its graph is run by the NumPy interpreter."""
    boundary, placement = recording.boundary, placement_of(compiled, recording)
    if boundary is None:
        return Entry.of(recording, None)

    def build(boundary: Boundary, placement: pipeline.Placement) -> pipeline.Runner:
        return pipeline.build(boundary, placement, compiled.traces.counts, None, _Replanning(compiled, recording))

    if _debugs_nans(compiled):
        from tracejit.debug import nans

        fast = build(boundary, placement) if compiles and nans.can_run_twice(recording) else None
        return Entry.of(recording, nans.checked(recording, compiled.function, fast, placement.keeps_results))
    if compiles and placement.keeps_results and recording.tests:
        return Entry.of(recording, build_with_early_outcome(recording, placement, build))
    if compiles:
        return Entry.of(recording, build(boundary, placement))
    run_graph = _with_compiled_loops if recording.rolled and compiled.traces.compiles else interpret
    return Entry.of(recording, pipeline.interpreted(boundary, placement.keeps_results, run_graph))


def is_one_library_call(compiled: Compiled, call: UserCall, recording: Recording) -> bool:
    """Return whether a function does nothing but make one library call, whatever its arguments hold.

    The function itself is then the quickest way to make it, and needs no guard. A sparse product counts as such a
    call where its kernel would be no quicker.
    """
    options, code = compiled.options, getattr(call.function, "__code__", None)
    is_on_cpu = options.device != "cuda" and not recording.has_device_arrays
    if options.needs_trace or _debugs_nans(compiled) or not (is_on_cpu and recording.is_one_operation and code):
        return False
    boundary = recording.boundary
    assert boundary is not None
    with assuming(boundary.symbols):
        products = [*filter(lags_behind_scipy, boundary.graph.nodes)]
    calls = products + [node for node in boundary.graph.nodes if node.op.is_library]
    places = {(node.source.file, node.source.function) for node in calls}
    has_choices = has_jumps(code) or any(map(callable, (*call.args, *call.kwargs.values())))
    has_kernels = not products and array_operations(boundary) >= 1
    return places == {(code.co_filename, code.co_name)} and not (has_choices or has_kernels)


def _with_compiled_loops(graph: Graph, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Interpret a graph, except for its long loops, which would take much longer than they do in Python."""
    with evaluating(partial(evaluate_quickly, pipeline.run_loop)):
        return interpret(graph, arguments)
