"""The Python function that stands in for a traced call.

It checks every fact that the trace relied on, gathers the inputs, runs the program, replays side effects and
builds the result. Generating it flat, once, is what makes a cached call cheap.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

MISS = object()


class Script:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"MISS": MISS}
        self._names: dict[int, str] = {}
        self._guards: list[str] = []
        self._body: list[str] = []
        self._lines, self._count = self._guards, 0

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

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
        """Names for the items. A different count raises, which is a miss."""
        names = [self.fresh() for _ in range(count)]
        self.add(f"[{', '.join(names)}] = {expression}")
        return names

    def require(self, condition: str) -> None:
        self._guards.append(f"if not ({condition}): return MISS")

    def end_guards(self) -> None:
        """From here on the trace is known to apply, so lines may have effects and raise errors."""
        self._lines = self._body

    def finish(self, result: str | None) -> Callable[..., Any]:
        """call(function, args, kwargs). Without a `result` it only checks, and then returns None."""
        lines = [
            "def call(function, args, kwargs):",
            "    try:",
            *[f"        {line}" for line in self._guards or ["pass"]],
            "    except Exception:",
            "        return MISS",
            *[f"    {line}" for line in ([*self._body, f"return {result}"] if result else [])],
        ]
        exec(compile("\n".join(lines), "<tracejit call>", "exec"), self.namespace)
        return self.namespace.pop("call")
