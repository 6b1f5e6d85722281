"""The report on a function with graph breaks: where its time goes, and then the report on each compiled piece."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tracejit.errors import Source
from tracejit.explain.findings import Findings, TimedPart
from tracejit.explain.guards import Guards
from tracejit.explain.page import Fragment, fragment, page
from tracejit.explain.report import Report
from tracejit.explain.steps import StepReport
from tracejit.explain.text import as_text
from tracejit.explain.words import clipped, counted, line_of, lines_of


@dataclass(frozen=True, eq=False, repr=False)
class _SplitReport(Report):
    _pieces: tuple[Report, ...] = ()

    @cached_property
    def _text(self) -> str:
        return "\n\n".join([as_text(self._findings), *map(str, self._pieces)])

    @cached_property
    def _page(self) -> str:
        return page(self._findings, None, self._embedded())

    @cached_property
    def _fragment(self) -> Fragment:
        return fragment(self._findings, None, self._embedded())

    @cached_property
    def graph(self) -> str:
        return "\n\n".join(piece.graph for piece in self._pieces)

    def _embedded(self) -> list[Fragment]:
        return [piece._fragment for piece in self._pieces]


def python_step(source: Source) -> StepReport:
    """Return the report on a statement that Python runs between pieces."""
    lines = lines_of([source])
    return StepReport(
        source.operation, f"python  {clipped(source.operation)}" + "".join(f"  ({x})" for x in lines), lines
    )


def explain_parts(name: str, parts: Sequence[tuple[Source, Report | str, float, int]]) -> Report:
    """Return the report on a call's parts: each one's line, its report or the reason that it is a step, its seconds,
    and how often it runs.
    """
    total = sum(seconds for _, _, seconds, _ in parts) or 1.0
    pieces, steps, timed, in_python = list[Report](), list[StepReport](), [], 0.0
    for source, what, seconds, count in parts:
        if isinstance(what, Report):
            pieces.append(what)
            steps += what.library_steps
            remark = f"It is compiled from here on, into {counted(len(what.kernels), 'kernel')}."
        else:
            steps.append(python_step(source))
            in_python += seconds
            remark = f"Python runs `{clipped(source.operation)}`: {what}"
        timed.append(TimedPart(line_of(source), seconds / total, remark + f" It runs {count:,} times." * (count > 1)))
    kernels = tuple(kernel for piece in pieces for kernel in piece.kernels)
    breaks, compiled = counted(len(parts) - len(pieces), "step"), counted(len(pieces), "compiled piece")
    overview = (
        f"{name}: {counted(len(kernels), 'kernel')} in {compiled}, and {breaks} in Python",
        f"Python's steps take {in_python / total:.0%} of the time.",
    )
    facts = [(f"{len(kernels):,}", "kernels"), (f"{in_python / total:.0%}", "of the time in Python")]
    find = partial(Findings, name, overview, facts, [], [], None, [], Guards([], [], None), parts=timed)
    return _SplitReport(name, kernels, tuple(steps), None, overview, find, _pieces=tuple(pieces))
