"""Turns a finished trace into a graph and the guard function that runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tracejit.errors import Source, TraceError
from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.paths import Guard, Path, Postponed, fail
from tracejit.frontend.core.trace import Trace
from tracejit.frontend.effects import journal
from tracejit.frontend.effects.draws import Draws
from tracejit.frontend.recording.arrays import array_results
from tracejit.frontend.recording.packing import pack_scalars
from tracejit.frontend.recording.results import Results
from tracejit.frontend.recording.writes import require_separation, written_arrays
from tracejit.ir.graph import ArrayType, Value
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
    is_too_long: bool = False
    is_one_operation: bool = False  # on NumPy's own arrays, and without effects
    rolled: list[Source] = field(default_factory=list)  # the Python loops that have become one region each
    unrolled: dict[Source, str] = field(default_factory=dict)  # those that could not, with the reason
    inputs: dict[Value, str] = field(default_factory=dict)  # the guard function's expression for each
    on_host: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the strides of each NumPy input, by position
    tests: tuple[Guard | None, ...] = ()
    results: tuple[str, ...] = ()  # the guard function's name for each of the program's
    generators: tuple[Any, ...] = ()  # those that this call draws from
    early_draws: tuple[tuple[Source, ArrayType], ...] = ()  # the numbers that the guard function draws as inputs

    def bind(self, program: Callable[..., list[np.ndarray]] | None) -> Callable[..., Any]:
        """Return the compiled guard function, `call(function, args, kwargs)`, which returns MISS when a guard fails."""
        if program is not None and "last_collective" in self.results:
            program = journal.delivering_on_error(program)
        self.guard_function.namespace["program"] = program
        return self.guard_function.finish(self.result)


def finish(environment: Environment, result: Any) -> Recording:
    """Return the recording of a trace whose function has returned `result`."""
    trace, guard_function, results = environment.trace, environment.guard_function, Results(environment)
    trace.builder.source = Source()
    spelled = results.spell_result(result)
    effects = list(trace.effects.values())
    changes = [change.spelled(results.spell) for change in environment.changes()]
    environment.require_no_finalizers()
    environment.require_distinct(has_changes=bool(changes))
    replayed = [line for effect in effects for line in effect.replay(results.spell)]
    outputs, scalars = array_results(environment, results.tracers, trace.opaque.leaving(results))
    extras = {"passed": trace.tests.passed, "culprit": trace.tests.culprit}
    for effect in effects:
        extras |= effect.outputs()
    outputs |= {name: (value, dense_strides(value.shape)) for name, value in extras.items() if value is not None}
    boundary, inputs = _boundary(trace, outputs, written_arrays(environment))

    arguments = ", ".join([*map(guard_function.assign, inputs), *boundary.symbols])
    guard_function.end_guards()
    require_separation(environment)
    lines = [line for effect in effects for line in effect.prologue()]
    lines += [f"{name} = {expression}" for name, expression in trace.late_inputs.items()]
    undo = [line for effect in effects for line in effect.undo()]
    if boundary.graph.outputs:
        run = f"[{', '.join([*outputs, *trace.lengths.names])}] = program({arguments})"
        on_postponed = f"except {guard_function.constant(Postponed)}: {'; '.join(undo)}; raise"
        lines += [f"try: {run}", on_postponed] if undo else [run]
    lines += _on_failed_test(trace, undo)
    lines += [line for effect in effects for line in effect.epilogue()]
    for line in (*lines, *scalars, *results.lines, *changes, *replayed):
        guard_function.add(line)
    return Recording(
        guard_function,
        environment.frozen,
        boundary,
        result=spelled,
        is_one_operation=trace.operations == 1 and not (environment.views or environment.effect_count() or changes),
        inputs={value: expression for expression, (value, _) in trace.inputs.items()},
        on_host={n: boundary.input_strides[n] for n, name in enumerate(inputs) if name not in environment.on_device},
        tests=tuple(trace.tests.sites),
        results=tuple(outputs),
        generators=tuple(map(guard_function.evaluate, trace.effect(Draws).generators)),
        early_draws=tuple(trace.effect(Draws).streams.early_draws),
    )


def _boundary(
    trace: Trace, outputs: dict[str, tuple[Value, tuple[int, ...]]], written: dict[str, Value]
) -> tuple[Boundary, list[str]]:
    """Return the closed graph with its layouts, and the guard function's expression for each of its inputs."""
    graph = trace.builder.finish([], [*(value for value, _ in outputs.values()), *written.values()])
    trace.require_closed(graph)
    for effect in trace.effects.values():
        graph = effect.rewrite(graph)
    used = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    inputs = {name: entry for name, entry in trace.inputs.items() if entry[0] in used or name in written}
    graph, inputs = pack_scalars(trace, graph, inputs)
    positions = {name: position for position, name in enumerate(inputs)}
    boundary = Boundary(
        type(graph)(tuple(value for value, _ in inputs.values()), graph.nodes, graph.outputs),
        tuple(strides for _, strides in inputs.values()),
        tuple(strides for _, strides in outputs.values()),
        tuple(positions[name] for name in written),
        {name: value for name, value in trace.sizes.values.items() if name not in trace.lengths.names},
        tuple([*outputs].index(name) for name in ("passed", "culprit") if trace.lengths.names and name in outputs),
    )
    return boundary, list(inputs)


def _on_failed_test(trace: Trace, undo: list[str]) -> list[str]:
    """Return the lines that take a call's effects back and raise, unless the program has passed all its tests."""
    tests = trace.tests
    if not tests.sites:
        return []
    failed = trace.guard_function.constant(partial(fail, tests.sites, tests.refusals, tuple(tests.path)))
    steps = [*undo, f"{failed}(passed, {'culprit' if tests.culprit else None})"]
    return [f"if int(passed) != {len(tests.sites)}: {'; '.join(steps)}"]
