"""The symbolic sizes of a trace. Each symbol is a variable of the guard function, which also tests their guards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from tracejit.errors import user_source
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.ir.assumptions import SizeGuard, assuming, current_assumptions
from tracejit.ir.sizes import Size, symbol

LARGEST = 1 << 62  # of a symbol's magnitude, since the program takes it as an int64


class Symbols:
    """The symbols of one trace, numbered in the order in which they are met, with their values on the traced call."""

    def __init__(self, guard_function: GuardFunction, is_left_to_program: Callable[[SizeGuard, bool], bool]) -> None:
        self._guard_function, self._is_left_to_program = guard_function, is_left_to_program
        self.values: dict[str, int] = {}
        self._shared: dict[Hashable, Size] = {}
        self._pinned: dict[int, Size] = {}  # by value
        self._is_pinning = False
        self._bounds: dict[tuple[str, str], str] = {}  # the tightest guard, by its size and relation

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Enclose the run of the function, so that its decisions on sizes become guards."""
        with assuming(self.values, self._require):
            yield

    def _require(self, guard: SizeGuard) -> None:
        is_pin = guard.relation == "==" and (self._is_pinning or guard.size in self.values)
        if self._is_left_to_program(guard, is_pin):
            return
        reason = f"the outcome of a test on {{}} at {user_source()} changes"
        if is_pin:
            reason = f"{{}} changes, and its value is needed at {user_source()}"
        implied = {"==": ("<=", ">="), "!=": ()}.get(guard.relation, (guard.relation,))
        for relation in implied:
            self._guard_function.retract(self._bounds.pop((guard.size, relation), ""))
        self._bounds[guard.size, guard.relation] = str(guard)
        self._guard_function.require(str(guard), reason)

    def new(self, value: int, label: str, is_extent: bool) -> Size:
        """Return a new symbol. The caller sees to it that each call gives it a value."""
        size = symbol(len(self.values), is_extent)
        self.values[size.text], self._guard_function.labels[size.text] = value, label
        current_assumptions().define(size.text, value)
        return size

    def _define(self, value: int, expression: str, label: str, is_extent: bool) -> Size:
        size = self.new(value, label, is_extent)
        self._guard_function.add(f"{size.text} = {expression}")
        return size

    def extent(self, value: int, expression: str, label: str, changes: Hashable) -> Size:
        """Return the symbol for an extent or a stride of at least 2, which the guard function has in `expression`.

        Those that have gone through the same `changes` share one, so the caller must guard that they are equal.
        """
        if (size := self._shared.get((changes, value))) is None:
            size = self._shared[changes, value] = self._define(value, expression, label, is_extent=True)
            self._guard_function.require(f"{size.text} >= 2", "{} falls below 2")
        return size

    def integer(self, value: int, expression: str, label: str) -> Size:
        """Return a new symbol for a Python integer, whose magnitude must be below `LARGEST`."""
        size = self._define(value, expression, label, is_extent=False)
        is_small = -LARGEST < size < LARGEST  # which leaves the guards
        assert is_small
        return size

    def provisional(self, label: str) -> Size:
        """Return a symbol for an extent that is 2 until `redefine` gives it another value."""
        return self._define(2, "2", label, is_extent=True)

    def redefine(self, size: Size, value: int) -> None:
        """Give a provisional symbol its value. The caller sees to it that the guards on it still hold."""
        self.values[size.text] = value
        current_assumptions().define(size.text, value)

    def pin(self, size: Size) -> None:
        """Guard the value of a size that Python is about to be given."""
        self._is_pinning = True
        value, self._is_pinning = size.pin(), False
        if value >= 2:
            self._pinned.setdefault(value, size)

    def restored(self, extent: int) -> int:
        """Return the size that was pinned to this value, if any, so that the graph is the same for other values."""
        return self._pinned.get(extent, extent)
