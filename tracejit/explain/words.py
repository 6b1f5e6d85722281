"""How reports spell counts, sizes, lines of code and the user's own names."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracejit.errors import Source, place_name
from tracejit.ir.sizes import value_of

_LONGEST_TEXT = 240
_SIZE = re.compile(r"((?:the stride along )?axis \d+ of )?(.*)", re.DOTALL)
_ARGUMENT = re.compile(r"\bargument (\d+)\b")


class Line(NamedTuple):
    """A line of the user's program. `text` is empty if its file cannot be read."""

    file: str
    line: int
    function: str
    text: str

    def __str__(self) -> str:
        return place_name(self.file, self.line, self.function)


def line_of(source: Source) -> Line:
    return Line(source.file, source.line, source.function, linecache.getline(source.file, source.line).strip())


def lines_of(sources: Iterable[Source]) -> tuple[Line, ...]:
    return tuple(map(line_of, {source[:2]: source for source in sources if source.line}.values()))


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def counted(count: int, noun: str) -> str:
    count = value_of(count)
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    count = value_of(count)
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= 0.9995 * scale:
            return f"{count / scale:,.0f} {unit}" if count >= 99.95 * scale else f"{count / scale:.1f} {unit}"
    return counted(count, "byte")


def listed(items: Sequence[object], most: int = 6, last: str = "and") -> str:
    words = [*map(str, items[:most])]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def steps_named(numbers: Sequence[int]) -> str:
    return f"step{'s' * (len(numbers) != 1)} {listed(numbers)}"


def operation_of(source: Source) -> str:
    """Return the name of the operation at a source.

    What has no line is the copy that gives a result, or a changed argument, memory of its own.
    """
    return source.operation if source.line else "copy"


def placed(source: Source) -> str:
    return f"`{operation_of(source)}`" + f" at {source}" * bool(source.line)


class Names:
    """The front end's labels, with parameters' names in place of their positions."""

    def __init__(self, function: Any) -> None:
        try:
            parameters = [*inspect.signature(function).parameters.values()]
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def within(self, text: str) -> str:
        def name(match: re.Match[str]) -> str:
            return self._positional[int(match[1])] if int(match[1]) < len(self._positional) else match[0]

        return _ARGUMENT.sub(name, text, count=1)

    def quoted(self, label: str) -> str:
        """Return a label in backquotes. Words for one of an array's sizes stay before them."""
        part, array = _SIZE.fullmatch(label).groups("")  # type: ignore[union-attr]
        return f"{part}`{self(array).partition('[')[0]}`"

    def __call__(self, label: str) -> str:
        if _ARGUMENT.match(label):
            return clipped(self.within(label))
        return clipped(label.removeprefix("argument ").removeprefix("__main__.").rpartition("<locals>.")[2])
