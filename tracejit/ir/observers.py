"""The hook by which a test or a debugging tool sees the program after each pass.

Every pass's result goes through `after_pass`. Nothing observes it unless a caller has asked with `observing_passes`, so
an ordinary compile pays for one empty loop. The tests install a verifier. To print each result instead:

    with observing_passes(lambda name, program: print(name, program)):
        compiled(x)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.graph import ArrayType, Node, Value


class AddedNodes(NamedTuple):
    """Nodes that a transform has added to a graph under construction. They may use that graph's other values."""

    nodes: Sequence[Node]
    outputs: Sequence[Value | None]  # None is a symbolic zero
    types: Sequence[ArrayType]  # those that the transform promises for the outputs


# It is given the pass's name and its result: an `AddedNodes`, a `Boundary`, a list of kernels or a `Plan`.
PassObserver = Callable[[str, Any], None]
AnyProgram = TypeVar("AnyProgram")

_observers: list[PassObserver] = []


def after_pass(name: str, program: AnyProgram) -> AnyProgram:
    """Show the result of the pass called `name` to the observers, and return it."""
    for observer in _observers:
        with assuming(present_values()):  # so that its questions leave no guards
            observer(name, program)
    return program


@contextmanager
def observing_passes(observer: PassObserver) -> Iterator[None]:
    """Call `observer` after every pass that any thread runs inside this block."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
