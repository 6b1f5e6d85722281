"""The symbolic sizes of a trace. Each is a variable of the guard function, which also tests the guards on them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracejit.errors import user_source
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.ir.assumptions import Guard, assuming, current_assumptions
from tracejit.ir.sizes import symbol


class Symbols:
    """The symbols of one trace, with their values on the traced call."""

    def __init__(self, guard_function: GuardFunction) -> None:
        self._guard_function = guard_function
        self.values: dict[str, int] = {}
        self._by_value: dict[int, int] = {}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Enclose the run of the function, so that its decisions on sizes become guards."""
        with assuming(self.values, self._require):
            yield

    def _require(self, guard: Guard) -> None:
        self._guard_function.require(str(guard), f"the outcome of a test on a size at {user_source()} changes")

    def extent(self, value: int, expression: str, varies: bool) -> int:
        """Return the size of an axis, whose extent the guard function has in `expression`. Equal ones share a symbol."""
        if varies and value >= 2 and value not in self._by_value:
            self._by_value[value] = size = symbol(len(self.values))
            self.values[size.text] = value
            current_assumptions().define(size.text, value)
            self._guard_function.add(f"{size.text} = {expression}")
            self._guard_function.require(f"{size.text} >= 2", "an axis comes to have fewer than two elements")
            return size
        found = self._by_value[value] if varies and value >= 2 else value
        self._guard_function.require(f"{expression} == {found}", "the shape of an array changes")
        return found
