"""`Report`, and the planning of a call for it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np

from tracejit import pipeline
from tracejit.errors import Source, printable
from tracejit.explain.findings import Findings, strays_of
from tracejit.explain.flow import Flow
from tracejit.explain.guards import describe_symbols, find_guards
from tracejit.explain.items import Item
from tracejit.explain.memory import in_turn, measure_memory
from tracejit.explain.page import Fragment, fragment, page
from tracejit.explain.promotions import find_promotions
from tracejit.explain.python_loops import find_loops
from tracejit.explain.reasons import Reasons
from tracejit.explain.steps import THROUGH_THE_HOST, KernelReport, StepReport, describe_step, describe_steps
from tracejit.explain.text import as_text
from tracejit.explain.words import Names, counted, size
from tracejit.frontend.recording.finishing import Recording
from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.graph import ArrayType, Graph, Value
from tracejit.ir.ops import Movement, Store
from tracejit.ir.plan import Boundary, Plan
from tracejit.ir.printer import format_graph
from tracejit.ir.sizes import value_of
from tracejit.ir.specialize import specialized
from tracejit.ir.stages import all_symbols

Shown = TypeVar("Shown")


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What a call compiles to. Print it, show it in a notebook, or `save` it as a page."""

    name: str
    kernels: tuple[KernelReport, ...]  # the launches of one call, in order
    library_steps: tuple[StepReport, ...]  # of one call, in order
    _graph: Graph | None
    _overview: tuple[str, ...]
    _find: Callable[[], Findings]
    _sizes: dict[str, int] = field(default_factory=dict)  # the symbols' values

    @cached_property
    def _findings(self) -> Findings:
        return self._find()

    def _shown(self, show: Callable[..., Shown], *more: object) -> Shown:
        with assuming(self._sizes):
            return show(self._findings, *more)

    @cached_property
    def _text(self) -> str:
        return self._shown(as_text)

    @cached_property
    def _page(self) -> str:
        return self._shown(page, self._graph)

    @cached_property
    def _fragment(self) -> Fragment:
        return self._shown(fragment, self._graph)

    @cached_property
    def graph(self) -> str:
        """The simplified graph, as text."""
        with assuming(self._sizes):
            return format_graph(self._graph) if self._graph else ""

    def summary(self) -> str:
        return "\n".join(map(printable, self._overview))

    def html(self) -> str:
        """Return one page that needs no other file and no network."""
        return self._page

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `html()` to a file, as UTF-8."""
        contents = self.html().encode()
        with open(os.fspath(path), "wb") as file:
            file.write(contents)

    def _repr_html_(self) -> str:
        return self._fragment.with_new_ids()

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle.

        The graph and the plan may hold closures, so what is made from them goes in their place.
        """
        names = "name", "kernels", "library_steps", "graph", "_overview", "_text", "_page", "_fragment"
        return {name: getattr(self, name) for name in names}


def explain(
    name: str, recording: Recording, placement: pipeline.Placement, function: object = None, retraced: str | None = None
) -> Report:
    """Return the report on a recorded call.

    `function` gives the names of its parameters. `retraced` completes "It was last traced again because".
    """
    with assuming(all_symbols(recording.boundary) if recording.boundary else {}):
        return _report(name, recording, placement, Names(function), retraced)


def _report(
    name: str, recording: Recording, placement: pipeline.Placement, names: Names, retraced: str | None
) -> Report:
    guards = find_guards(recording, names, retraced)
    if recording.boundary is None:
        overview: tuple[str, ...] = (f"{name} runs in NumPy. {recording.refusal}",)
        return Report(name, (), (), None, overview, partial(Findings, name, overview, [], [], [], None, [], guards))
    stages = [_plan_stage(stage, placement) for stage in pipeline.stages_of(recording.boundary)]
    graph, reports = _joined([stage.graph for stage in stages]), [each for stage in stages for each in stage.reports]
    kernels = tuple(report for report in reports if isinstance(report, KernelReport))
    steps = tuple(report for report in reports if isinstance(report, StepReport))
    # These come before the program and need no step of its own. But a GPU has to be sent their numbers.
    draws = tuple(
        describe_step(source.operation, [str(specialized(type))], source, THROUGH_THE_HOST)
        for source, type in (recording.early_draws if placement.device == "cuda" else ())
    )
    steps = draws + steps
    overview = _overview(name, graph, [stage.plan for stage in stages], kernels, steps)
    overview += _uploads(recording.early_draws if draws else ())
    overview += describe_symbols(recording, names)
    traced, inputs = recording.boundary.graph, _input_names(recording, names)
    loops = find_loops(recording)
    gate = _gate(traced) if recording.tests and recording.boundary.written else None
    frozen: list[np.ndarray] = [array for reference in recording.frozen if (array := reference()) is not None]

    def find() -> Findings:
        flows, memories, items = [], [], list[Item]()
        for stage in stages:
            arguments = {buffer: inputs.get(value) for buffer, value in zip(stage.plan.inputs, stage.inputs)}
            flows.append(Flow(stage.plan, Reasons(stage.plan, stage.graph, gate), stage.reports, arguments))
            memories.append(measure_memory(stage.plan, flows[-1]))
            items += flows[-1].items
        for number, item in enumerate(items, 1):
            item.number = number
        memory = memories[0] if len(stages) == 1 else in_turn(memories, traced.inputs)
        obstacles = sorted((each for flow in flows for each in flow.obstacles()), key=lambda each: -each.bytes)
        facts = [
            (placement.device.upper(), "device"),
            *[_fact(count, noun) for count, noun in ((_operations(graph), "operation"), (len(kernels), "kernel"))],
            _fact(len(steps), "library step"),
            (size(memory.peak), "peak memory"),
        ]
        strays = strays_of(find_promotions(traced, inputs, frozen), items)
        return Findings(name, overview, facts, items, obstacles, memory, strays, guards, loops)

    return Report(name, kernels, steps, graph, overview, find, present_values())


class _PlannedStage(NamedTuple):
    inputs: tuple[Value, ...]  # as traced
    graph: Graph  # optimized
    plan: Plan
    reports: Sequence[KernelReport | StepReport]


def _plan_stage(stage: Boundary, placement: pipeline.Placement) -> _PlannedStage:
    optimized = pipeline.optimize(stage)
    executable = pipeline.prepare(optimized, placement, needs_gpu=False)
    return _PlannedStage(stage.graph.inputs, optimized.graph, executable.plan, describe_steps(executable))


def _joined(graphs: Sequence[Graph]) -> Graph:
    """Return the graphs of a program's stages side by side, to be printed."""
    inputs, nodes = (x for graph in graphs for x in graph.inputs), (node for graph in graphs for node in graph.nodes)
    return Graph(tuple(dict.fromkeys(inputs)), tuple(nodes), tuple(y for graph in graphs for y in graph.outputs))


def _operations(graph: Graph) -> int:
    return len(graph.nodes) + sum(_operations(region) for node in graph.nodes for region in node.op.regions)


def _fact(count: int, noun: str) -> tuple[str, str]:
    number, _, words = counted(count, noun).partition(" ")
    return number, words


def _overview(
    name: str, graph: Graph, plans: list[Plan], kernels: tuple[KernelReport, ...], steps: tuple[StepReport, ...]
) -> tuple[str, ...]:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(kernel.kind for kernel in kernels).most_common())
    routes = ", ".join(f"{count:,} {route}" for route, count in Counter(step.route for step in steps).items() if route)
    bodies = [body for plan in plans for body in list(plan.plans())[1:]]
    setup = {launch.kernel for each in (*plans, *bodies) for launch in each.setup}
    return (
        f"{name}: {counted(_operations(graph), 'operation')} in {counted(len(kernels), 'kernel')}"
        + f" ({kinds})" * bool(kinds)
        + f" and {counted(len(steps), 'library step')}" * bool(steps)
        + f" ({routes})" * bool(routes)
        + f", in {len(plans)} stages" * (len(plans) > 1)
        + ", with the body of each loop and branch counted once" * bool(bodies),
        f"Temporaries take {max(value_of(plan.arena_bytes) for plan in plans):,} bytes."
        + f" Constants are prepared once, by {counted(len(setup), 'more kernel')}." * bool(setup),
    )


def _uploads(draws: Sequence[tuple[Source, ArrayType]]) -> tuple[str, ...]:
    return tuple(
        f"`{source.operation}` at {source} draws {size(type.size * type.dtype.itemsize)} on the host for every call."
        for source, type in draws
    )


def _gate(traced: Graph) -> Source | None:
    """Return the line of the last test. Its outcome is the mask of each store, or the mask's broadcast operand."""
    if not isinstance(traced.outputs[-1].op, Store):
        return None
    holds = traced.outputs[-1].operands[2]
    holds = holds.operands[-1] if holds.shape else holds
    while isinstance(holds.op, Movement):
        holds = holds.operands[0]
    return holds.node.source if holds.node else None


def _input_names(recording: Recording, names: Names) -> dict[Value, str | None]:
    labels = {value: recording.guard_function.label(expression) for value, expression in recording.inputs.items()}
    return {value: label and names(label) for value, label in labels.items()}
