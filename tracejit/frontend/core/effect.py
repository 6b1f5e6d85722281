"""The protocol by which a kind of side effect takes part in a trace and in its guard function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tracejit.ir.graph import Graph, Value

if TYPE_CHECKING:
    from tracejit.frontend.core.trace import Trace

# spell(object) is the guard function's expression for something that traced code holds.
Spell = Callable[[Any], str]


class Effect:
    """One trace's record of one kind of side effect, such as printing or drawing random numbers.

    Nothing happens to the user's program while it is traced. An effect notes what was asked for, and adds lines to
    the guard function that do it on every call. That function runs, in order: the guards, every `prologue`, the
    program, `undo` if a test has failed, every `epilogue`, the code that builds the result, and every `replay`.

    A subclass overrides the hooks that it needs. `trace.effect(Subclass)` gives the trace's instance.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    @property
    def count(self) -> int:
        """A number that is zero until traced code has had this effect."""
        return 0

    def flush(self) -> None:
        """Bring the graph up to date, since a value is about to be computed or a test added."""

    def outputs(self) -> dict[str, Value]:
        """Return extra outputs of the program by name, which keep the effect's nodes alive."""
        return {}

    def rewrite(self, graph: Graph) -> Graph:
        """Return the finished graph with any change that the effect needs."""
        return graph

    def prologue(self) -> list[str]:
        """Return the lines that run once the guards have passed, before the program."""
        return []

    def undo(self) -> list[str]:
        """Return the lines that take the effect back after a test has failed, or the call has been postponed."""
        return []

    def epilogue(self) -> list[str]:
        """Return the lines that run as soon as the program has passed its tests."""
        return []

    def replay(self, spell: Spell) -> list[str]:
        """Return the lines that run last, which may use the call's results."""
        return []
