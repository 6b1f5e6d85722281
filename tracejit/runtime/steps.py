"""Runs a plan in pieces: batches that need no Python, and the library steps and loops between them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.expressions import Role
from tracejit.ir.plan import UNBROKEN_SECONDS, Launch, LibraryCall, Loop, PlanStep

Piece = Callable[..., object]
# Given a launch or a library step and the piece that runs it alone, it returns the piece to run in its place.
Observer = Callable[[Launch | LibraryCall, Piece], Piece]


class LaunchRun(NamedTuple):
    steps: list[Any]  # launches, and loops if the device runs them by itself


Part = LaunchRun | LibraryCall | Loop


def in_batches(steps: Sequence[PlanStep], observer: Observer | None, with_loops: bool) -> list[Part]:
    """Group consecutive launches, so that each run takes one native call.

    For an observer, each launch is a batch of its own.
    """

    def needs_no_python(step: Any) -> bool:
        if type(step) is Loop and with_loops and observer is None:
            return all(type(inner) is Launch for inner in step.body.steps())
        return type(step) is Launch

    parts: list[Any] = []
    for is_batch, group in itertools.groupby(steps, needs_no_python):
        run = list(group)
        parts += run if not is_batch else [LaunchRun([step]) for step in run] if observer else [LaunchRun(run)]
    return parts


def observed(part: Part, piece: Piece, observer: Observer | None) -> Piece:
    if observer is None or isinstance(part, Loop):
        return piece
    return observer(part.steps[0] if isinstance(part, LaunchRun) else part, piece)


def _writes_an_argument(part: Part | Launch) -> bool:
    if isinstance(part, LaunchRun):
        return any(map(_writes_an_argument, part.steps))
    if isinstance(part, Launch):
        inputs = {p for p, (buffer, _) in zip(part.parameters, part.arguments) if buffer.role is Role.INPUT}
        return bool(inputs) and any(access.buffer in inputs for access in part.kernel.writes)
    written = part.written if isinstance(part, Loop) else [view.buffer for view in part.results]
    return any(buffer.role is Role.INPUT for buffer in written)


class InPieces:
    """Calls each piece in turn: a batch with the call's arrays, and any other with `make_views` of those.

    Python runs between kernels, so Ctrl-C can arrive there. If an argument has been written by then, a call that is
    soon over is finished before the interruption is raised, as one without steps would be.
    """

    def __init__(self, parts: Sequence[Part], pieces: Sequence[Piece], make_views: Callable[[tuple], Any]) -> None:
        self._first = next((number for number, part in enumerate(parts) if _writes_an_argument(part)), len(parts))
        self._kinds = [*map(type, parts)]
        self._take(pieces, make_views)

    def _take(self, pieces: Sequence[Piece], make_views: Callable[[tuple], Any]) -> None:
        marked = [(piece, kind is not LaunchRun, kind) for kind, piece in zip(self._kinds, pieces)]
        self._harmless, self._writing, self._make_views = marked[: self._first], marked[self._first :], make_views

    def with_pieces(self, pieces: Sequence[Piece], make_views: Callable[[tuple], Any]) -> InPieces:
        """Return the same parts as they run for other sizes."""
        other = object.__new__(InPieces)
        other._first, other._kinds = self._first, self._kinds
        other._take(pieces, make_views)
        return other

    def repeated(self, *arrays: Any) -> Callable[[], None]:
        """Return what runs the pieces on the same arrays again and again, within a call of the sequence around them."""
        arguments = arrays, (self._make_views(arrays),)
        calls = [(piece, arguments[takes_views]) for piece, takes_views, _ in self._harmless + self._writing]

        def run() -> None:
            for piece, given in calls:
                piece(*given)

        return run

    @np.errstate(all="ignore")
    def __call__(self, *arrays: Any) -> None:
        arguments = arrays, (self._make_views(arrays),)
        for piece, takes_views, _ in self._harmless:
            piece(*arguments[takes_views])
        if not self._writing:
            return
        remaining, deadline, kind = iter(self._writing), time.monotonic() + UNBROKEN_SECONDS, None
        try:
            for piece, takes_views, kind in remaining:  # noqa: B007
                piece(*arguments[takes_views])
        except BaseException:
            # Before the deadline a batch has run to its end. A step has not, but still has its operands.
            again = [(piece, takes_views, kind)] if kind is LibraryCall else []
            for piece, takes_views, _ in () if kind is Loop else itertools.chain(again, remaining):
                if time.monotonic() > deadline:
                    break
                piece(*arguments[takes_views])
            raise
