"""The Python function that stands in for a traced call.

It checks every fact that the trace relied on, gathers the inputs, runs the program, replays side effects and
builds the result. Generating it flat, once, is what makes a cached call cheap.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

MISS = object()
# The reasons for guards that `explain` lists. Each completes "It is traced again if", with a label in its gap.
VALUE_CHANGES = "the value of {} changes"
LAYOUT_CHANGES = "the shape, dtype or layout of {} changes"
FIXED_PART_CHANGES = "the dtype, the layout or a constant extent of {} changes"
_MOST_COMPARED = 6  # objects; up to here comparing each pair is quicker than a set
_NAME = re.compile(r"\b[vcnm]\d+\b")
_FIRST_GUARD = 3  # its line in the compiled function


def _guard(condition: str) -> str:
    return f"if not ({condition}): return miss()"


def _miss(has_raised: bool = False) -> Any:
    return MISS


class GuardFunction:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"miss": _miss}
        self.labels: dict[str, str] = {}  # what the user would call the thing that a name holds
        self._names: dict[int, str] = {}
        self._guards: list[str] = []
        self._reasons: dict[str, str] = {}  # by guard: what it means for it to fail, with a {} for the label
        self.body: list[str] = []  # what follows the guards
        self._lines, self._count = self._guards, 0
        self._scope: dict[str, Any] = {}  # the variables of this call, as far as `_evaluated` guards
        self._evaluated = 0

    def start(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
        self._scope = {"function": function, "args": args, "kwargs": kwargs}

    def release(self) -> None:
        self._scope = {}

    def evaluate(self, expression: str) -> Any:
        """Return the value of an expression on the call that is being traced."""
        lines, self._evaluated = self._guards[self._evaluated :], len(self._guards)
        exec("\n".join(line for line in lines if line not in self._reasons), self.namespace, self._scope)
        return eval(expression, self.namespace, self._scope)

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def literal(self, value: Any) -> str:
        """Return the expression for a number.

        Unlike with `constant`, equal numbers are spelled alike.
        """
        is_short = (type(value) is int and abs(value) < 1 << 64) or (type(value) is float and math.isfinite(value))
        return f"({value!r})" if is_short else self.constant(value)

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def add(self, line: str) -> None:
        self._lines.append(line)

    def assign(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.add(f"{(name := self.fresh())} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        """Name for the items. A different count raises, which is a miss."""
        names = [self.fresh() for _ in range(count)]
        self.add(f"[{', '.join(names)}] = {expression}")
        return names

    def require(self, condition: str, reason: str = "{} changes") -> None:
        if (line := _guard(condition)) not in self._reasons:
            self._reasons[line] = reason
            self._guards.append(line)

    def retract(self, condition: str) -> None:
        """Drop a guard that a later one implies."""
        if self._reasons.pop(line := _guard(condition), None) is not None:
            self._evaluated -= (position := self._guards.index(line)) < self._evaluated
            del self._guards[position]

    def require_distinct(self, names: list[str], reason: str) -> None:
        if len(names) > _MOST_COMPARED:
            self.require(f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}", reason)
        else:
            for first, second in itertools.combinations(names, 2):
                self.require(f"{first} is not {second}", reason)

    def end_guards(self) -> None:
        """Mark the end of the guards.

        From here on the trace is known to apply, so lines may have effects and raise errors.
        """
        self._lines = self.body

    def finish(self, result: str | None) -> Callable[..., Any]:
        """Compile the lines into `call(function, args, kwargs)`.

        If a guard fails it returns what its global `miss` does, which is MISS.
        Without a `result` it only checks, and then returns None.
        """
        lines = [
            "def call(function, args, kwargs):",
            "    try:",
            *[f"        {line}" for line in self._guards or ["pass"]],
            "    except Exception:",
            "        return miss(True)",
            *[f"    {line}" for line in self.body if result],
            f"    return {result}",
        ]
        exec(compile("\n".join(lines), "<tracejit call>", "exec"), self.namespace)
        return self.namespace.pop("call")

    def guard_at(self, line_number: int) -> str:
        """Return one of the guards, or of the assignments among them, by its line in the compiled function."""
        return self._guards[line_number - _FIRST_GUARD]

    def cause_of_miss(self, line_number: int) -> str:
        """Describe, in words, what it means for a call to get no further than this line."""
        line = self.guard_at(line_number)
        subject = line if line in self._reasons else line.partition(" = ")[2]
        reason = self._reasons.get(line, "the length or structure of {} changes")
        return reason.replace("{}", self.label(subject) or "the call")

    def label(self, expression: str) -> str | None:
        """Return what the user would call the first thing that it mentions."""
        return next((self.labels[name] for name in _NAME.findall(expression) if self.labels.get(name)), None)

    def conditions(self) -> list[tuple[str, str | None]]:
        """Return, for each guard: what it means for it to fail, and the label to put at its {}."""
        return [(reason, self.label(line)) for line, reason in self._reasons.items()]
