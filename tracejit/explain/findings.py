"""All that a report has to say, ready to be shown as text or as a page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tracejit.explain.guards import Guards
from tracejit.explain.items import Item, Obstacle
from tracejit.explain.memory import Memory
from tracejit.explain.promotions import Promotion, is_wide
from tracejit.explain.python_loops import PythonLoop
from tracejit.explain.words import Line, counted, line_of, listed, operation_of, size, steps_named
from tracejit.ir.plan import Launch


class Stray(NamedTuple):
    """A stray float64, in words."""

    line: Line
    what: str
    cause: str
    cost: str
    fix: str
    items: list[Item]  # that it slows down

    def rows(self) -> list[tuple[str, str]]:
        return [("Cause", self.cause), ("Cost", self.cost), ("Fix", self.fix)]


class TimedPart(NamedTuple):
    """A compiled piece of a function with graph breaks, or a step that Python runs."""

    line: Line
    share: float  # of the call's time
    remark: str


class Findings(NamedTuple):
    name: str
    overview: tuple[str, ...]
    facts: list[tuple[str, str]]  # headline figures, each with what it counts
    items: list[Item]
    obstacles: list[Obstacle]
    memory: Memory | None  # None if the function runs in NumPy, or in pieces
    strays: list[Stray]
    guards: Guards
    loops: Sequence[PythonLoop] = ()
    parts: Sequence[TimedPart] = ()


def strays_of(promotions: Sequence[Promotion], steps: Sequence[Item]) -> list[Stray]:
    """Return the stray float64 values, the costliest first.

    One that is all done while the constants are prepared costs nothing.
    """
    wide = [item for item in steps if _is_wide(item)]
    found = []
    for promotion in promotions:
        if items := [item for item in wide if not promotion.sources.keys().isdisjoint(item.sources)]:
            found.append(_stray(promotion, items))
    return sorted(found, key=lambda stray: -sum(item.wide_bytes for item in stray.items))


def _is_wide(item: Item) -> bool:
    if item.wide_bytes or not isinstance(item.step, Launch):
        return bool(item.wide_bytes)
    return any(is_wide(expression.dtype) for expression in item.step.kernel.expressions)


def _stray(promotion: Promotion, items: list[Item]) -> Stray:
    narrow, moved = promotion.narrow, sum(item.wide_bytes for item in items)
    wide = "complex128" if narrow.kind == "c" else "float64"
    cause, fix = promotion.cause.explained(narrow)
    if others := [
        f"`{c.name}`" if c.name else f"the array made at {c.source}" for c in promotion.others if c.name or c.source
    ]:
        fix += f" It also meets {listed(others)}, in {wide} too."
    cost = f"{counted(len(promotion.sources), 'operation')} in {steps_named([item.number for item in items])}"
    cost += f" compute{'s' * (len(promotion.sources) == 1)} in {wide}, with half as many numbers to a vector."
    if moved > 8:
        saved = moved * narrow.itemsize // (16 if narrow.kind == "c" else 8)
        cost += f" Each call moves {size(moved)} of it, where {narrow} would take {size(saved)}."
    what = f"`{operation_of(promotion.source)}` promotes {narrow} to {wide}"
    return Stray(line_of(promotion.source), what, cause[0].upper() + cause[1:] + ".", cost, fix, items)
