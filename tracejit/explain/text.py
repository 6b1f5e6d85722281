"""A report for a terminal of 100 columns."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tracejit.errors import printable
from tracejit.explain.findings import Findings, Stray, TimedPart
from tracejit.explain.guards import Branch, Guards
from tracejit.explain.items import Item, Obstacle
from tracejit.explain.memory import Memory
from tracejit.explain.python_loops import PythonLoop
from tracejit.explain.words import Line, clipped, counted, listed, size

_WIDTH = 100
_MOST_STEPS, _MOST_OBSTACLES, _MOST_OF_THE_REST = 60, 20, 12
_DEEPEST = 8  # loops within loops that are indented

_T = TypeVar("_T")


def as_text(findings: Findings) -> str:
    sections = [
        [line for sentence in findings.overview for line in _wrapped(sentence, "", "  ")],
        _section("Time", _some(findings.parts, _part, _MOST_STEPS)),
        _section("Python loops", _some(findings.loops, _loop)),
        _section("Steps", _steps(findings.items)),
        _section("Not fused", _some(findings.obstacles, _obstacle, _MOST_OBSTACLES)),
        _section("Memory", _memory(findings.memory)) if findings.memory else [],
        _section("Guards", _guards(findings.guards)),
        _section("Stray float64", _some(findings.strays, _stray)),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _section(title: str, lines: Iterator[str]) -> list[str]:
    return [title, *body] if (body := list(lines)) else []


def _wrapped(text: str, first: str, rest: str | None = None) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False
    )


def _some(things: Sequence[_T], show: Callable[[_T], Iterator[str]], most: int = _MOST_OF_THE_REST) -> Iterator[str]:
    for thing in things[:most]:
        yield from show(thing)
    if len(things) > most:
        yield f"  and {len(things) - most:,} more; save(path) writes a page with room for more"


def _quoted(line: Line, indent: str, width: int = 0) -> list[str]:
    whole = printable(f"{indent}{line!s:<{width}}  {line.text}").rstrip()
    if len(whole) <= _WIDTH:
        return [whole]
    return _wrapped(str(line), indent, indent) + _wrapped(clipped(line.text), indent + "  ", indent + "      ")


def _part(part: TimedPart) -> Iterator[str]:
    first, *rest = _quoted(part.line, " " * 8)
    yield from (f"{part.share:6.0%}{first[6:]}", *rest)
    yield from _wrapped(part.remark, " " * 12)


def _loop(loop: PythonLoop) -> Iterator[str]:
    yield from _quoted(loop.line, "  ")
    yield from _wrapped(loop.outcome, "      ")


def _steps(items: Sequence[Item]) -> Iterator[str]:
    first_with: dict[tuple[Line, ...], Item] = {}

    def step(item: Item) -> Iterator[str]:
        results = f" -> {listed(item.results, 4)}" * bool(item.results)
        text = " + ".join(item.operations) + results + f"  ({item.remark})" * bool(item.remark)
        bars = "      | " + "| " * (min(item.depth, _DEEPEST) - 1) if item.depth else ""
        number = f"{item.number}." if bars else f"{item.number:4}."
        yield from _wrapped(text, head := f"{bars}{number} {item.kind:<7} ", bars.ljust(len(head)))
        indent = bars.ljust(len(bars + number) + 3)
        if (first := first_with.setdefault(item.lines, item)) is not item and len(item.lines) > 1:
            yield f"{indent}the same lines as step {first.number}"
            return
        width = max((len(str(line)) for line in item.lines), default=0)
        for line in item.lines[:_MOST_OF_THE_REST]:
            yield from _quoted(line, indent, width)
        if len(item.lines) > _MOST_OF_THE_REST:
            yield f"{indent}and {counted(len(item.lines) - _MOST_OF_THE_REST, 'more line')}"

    return _some(items, step, _MOST_STEPS)


def _obstacle(obstacle: Obstacle) -> Iterator[str]:
    pairs = [f"{each.producer.number}->{each.consumer.number}" for each in obstacle.handovers]
    between, head = f"{obstacle.made_by} into {obstacle.used_by}", f"{size(obstacle.bytes):>10}  "
    indent = " " * len(head)
    yield from _wrapped(between, head)
    reason, steps = _wrapped(obstacle.reason, indent), f"[{listed(pairs, 4)}]"
    fits = len(reason[-1]) + len(steps) < _WIDTH
    yield from [*reason[:-1], f"{reason[-1]} {steps}"] if fits else [*reason, indent + steps]


def _memory(memory: Memory) -> Iterator[str]:
    rows = [*memory.parts(), ("peak", memory.peak, f"beside {size(memory.arguments)} of arguments")]
    yield from (f"  {name:<12}{size(count):>10}  {remark}".rstrip() for name, count, remark in rows)
    for place, large in enumerate(memory.largest[:3]):
        head = f"  {'' if place else 'largest':<12}{size(large.bytes):>10}  "
        yield from _wrapped(f"{large.type} {large.role}, step {large.item.number}, {large.origin}", head)


def _guards(guards: Guards) -> Iterator[str]:
    def branch(branch: Branch) -> Iterator[str]:
        yield from _quoted(branch.line, "  ")
        yield from _wrapped(f"The program holds while {branch.outcome}.", "      ")

    yield from _some(guards.branches, branch)
    yield from _some(guards.changes, lambda change: iter(_wrapped(f"It is traced again if {change}.", "  ", "      ")))
    if guards.retraced:
        yield from _wrapped(f"It was last traced again because {guards.retraced}.", "  ", "      ")


def _stray(stray: Stray) -> Iterator[str]:
    yield from _quoted(stray.line, "  ")
    yield from _wrapped(f"{stray.what}.", "      ")
    for title, text in stray.rows():
        yield from _wrapped(text, f"      {title + ':':<7}")
