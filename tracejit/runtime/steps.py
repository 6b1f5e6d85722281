"""Runs a plan in pieces: batches of kernels, and the library steps between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.ir.loops import Buffer, Role
from tracejit.ir.plan import Launch, LibraryCall

Piece = Callable[..., object]
# Given a launch or a library step and the piece that runs it alone, it returns the piece to run in its place.
Observer = Callable[[Launch | LibraryCall, Piece], Piece]


class Batch(NamedTuple):
    """Launches with no library step between them, and the loaded kernel of each."""

    launches: list[Any]
    kernels: list[Any]


def in_batches(
    launches: Sequence[Launch | LibraryCall], kernels: Iterator[Any], observer: Observer | None = None
) -> list[Batch | LibraryCall]:
    """Takes one of `kernels` for each launch. For an observer, each launch is a batch of its own."""
    parts: list[Any] = []
    for kind, group in itertools.groupby(launches, type):
        run = list(group)
        if kind is LibraryCall:
            parts += run
        elif observer is None:
            parts.append(Batch(run, list(itertools.islice(kernels, len(run)))))
        else:
            parts += [Batch([launch], [next(kernels)]) for launch in run]
    return parts


def observed(part: Batch | LibraryCall, piece: Piece, observer: Observer | None) -> Piece:
    return piece if observer is None else observer(part.launches[0] if isinstance(part, Batch) else part, piece)


def constants_of(launches: Sequence[Launch | LibraryCall]) -> list[Buffer]:
    used = {buffer: None for launch in launches for buffer, _ in launch.arguments}
    return [buffer for buffer in used if buffer.role is Role.CONSTANT]


def _writes_an_argument(part: Batch | LibraryCall) -> bool:
    if isinstance(part, LibraryCall):
        return any(view.buffer.role is Role.INPUT for view in part.results)
    for launch in part.launches:
        inputs = {p for p, (buffer, _) in zip(launch.parameters, launch.arguments) if buffer.role is Role.INPUT}
        if inputs and any(access.buffer in inputs for access in launch.kernel.writes):
            return True
    return False


class InPieces:
    """Calls each piece in turn: a batch with the call's arrays, and a step with `make_views` of those.

    Python runs between kernels, so Ctrl-C can arrive there. If an argument has been written by then, the call is
    finished before the interruption is raised, as one without steps would be. A second interruption ends it at once.
    """

    def __init__(
        self, parts: Sequence[Batch | LibraryCall], pieces: Sequence[Piece], make_views: Callable[[tuple], Any]
    ) -> None:
        first = next((number for number, part in enumerate(parts) if _writes_an_argument(part)), len(parts))
        marked = [(piece, isinstance(part, LibraryCall)) for part, piece in zip(parts, pieces, strict=True)]
        self._harmless, self._writing, self._make_views = marked[:first], marked[first:], make_views

    @np.errstate(all="ignore")
    def __call__(self, *arrays: Any) -> None:
        arguments = arrays, (self._make_views(arrays),)
        for piece, is_step in self._harmless:
            piece(*arguments[is_step])
        remaining, is_step = iter(self._writing), False
        try:
            for piece, is_step in remaining:
                piece(*arguments[is_step])
        except BaseException:
            # A batch is native code, which was not interrupted. A step was, but still has its operands.
            if is_step:
                piece(*arguments[is_step])
            for piece, is_step in remaining:
                piece(*arguments[is_step])
            raise
