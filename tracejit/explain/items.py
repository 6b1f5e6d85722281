"""The nodes and edges of the graph that a report shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracejit.errors import Source
from tracejit.explain.steps import KernelReport, StepReport, result_types
from tracejit.explain.words import Line, counted, lines_of
from tracejit.ir.plan import Launch, LibraryCall, Loop


@dataclass(eq=False)
class Item:
    """A kernel, a library step or a loop, however often it runs."""

    number: int
    report: KernelReport | StepReport | None  # None for a loop
    step: Launch | LibraryCall | Loop  # the first
    sources: tuple[Source, ...]
    parent: Item | None  # the loop that it is in
    runs: int = 0  # in the plan, where a loop's body stands once
    wide_bytes: int = 0  # of float64 that it reads and writes in a call
    reads: dict[str, None] = field(default_factory=dict)  # the names of arguments
    updates: dict[str, None] = field(default_factory=dict)
    writes_a_result: bool = False
    incoming: dict[Item, Handover] = field(default_factory=dict)
    children: list[Item] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if isinstance(self.step, Loop):
            return "branch" if self.step.name == "cond" else "loop"
        return self.report.kind if isinstance(self.report, KernelReport) else "library"

    @property
    def operations(self) -> tuple[str, ...]:
        if isinstance(self.step, Loop):
            return (self.step.name,)
        if isinstance(self.report, KernelReport):
            return self.report.operations or ("update" if self.updates else "result",)
        return (self.report.operation,) if self.report else ()

    @property
    def lines(self) -> tuple[Line, ...]:
        return self.report.lines if self.report else lines_of(self.sources)

    @property
    def results(self) -> list[str]:
        return [] if isinstance(self.step, Loop) else result_types(self.step)

    @property
    def last_source(self) -> Source:
        return self.sources[-1] if self.sources else Source()

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @property
    def remark(self) -> str:
        """How often it runs, for each iteration of the loop that it is in, and the route of a GPU's library step."""
        runs = self.runs // (self.parent.runs if self.parent else 1)
        words = [f"{runs:,} times"] * (runs > 1)
        if isinstance(self.report, StepReport) and self.report.route:
            words.append(self.report.route)
        if isinstance(loop := self.step, Loop):
            if self.kind == "branch":
                words.append(f"if {str(loop.runs_if).lower()}")
            elif loop.count is None:
                words.append("while its test holds")
            else:
                words.append("up to " * (loop.flag is not None) + counted(loop.count, "iteration"))
        return ", ".join(words)


@dataclass(eq=False)
class Handover:
    """What one step leaves in memory for another, and why the two are not one kernel."""

    producer: Item
    consumer: Item
    made_by: Source
    used_by: Source
    reason: str
    between: Item | None = None  # the step that the reason speaks of
    types: dict[str, None] = field(default_factory=dict)
    bytes: int = 0  # in a call, if each `while_loop` takes one iteration

    @property
    def full_reason(self) -> str:
        return self.reason + (f" (step {self.between.number})" if self.between else "")


class Obstacle(NamedTuple):
    """The handovers between the same two operations for the same reason, as the layers of a network have."""

    made_by: str
    used_by: str
    handovers: list[Handover]

    @property
    def reason(self) -> str:
        return self.handovers[0].full_reason if len(self.handovers) == 1 else self.handovers[0].reason

    @property
    def bytes(self) -> int:
        return sum(handover.bytes for handover in self.handovers)
