"""How often to repeat a measurement, and the clocks that time one piece of a program."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from typing import Any

from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.steps import Piece

_ENOUGH_SECONDS, _TOO_MANY_SECONDS = 0.2, 2.0
_FEWEST_ROUNDS = 3


def rounds(most: int) -> Iterator[int]:
    """Count rounds: many for quick work, and at least one for slow work."""
    start = time.perf_counter()
    for number in range(most):
        yield number
        if time.perf_counter() - start > (_ENOUGH_SECONDS if number + 1 >= _FEWEST_ROUNDS else _TOO_MANY_SECONDS):
            return


def on_host(piece: Piece, *arguments: Any) -> float:
    """Return the seconds that some work takes on the host."""
    start = time.perf_counter()
    piece(*arguments)
    return time.perf_counter() - start


class DeviceClock:
    """Times pieces of a CUDA program, whose context is current. Each has ended before the next begins."""

    def __init__(self) -> None:
        with (device := gpu()).current():
            self._events = [device.call("cuEventCreate", 0) for _ in range(2)]
        weakref.finalize(self, device.release, *[("cuEventDestroy", event) for event in self._events]).atexit = False

    def launch(self, piece: Piece, bases: Any, stream: int) -> float:
        device, (start, end) = gpu(), self._events
        device.call("cuEventRecord", start, stream)
        piece(bases, stream)
        device.call("cuEventRecord", end, stream)
        device.call("cuEventSynchronize", end)
        return device.call("cuEventElapsedTime", start, end) / 1000

    def step(self, piece: Piece, bases: Any, stream: int) -> float:
        """Time one step.

        A library step runs on the host, and its copies both ways are part of it.
        """
        device = gpu()
        device.call("cuStreamSynchronize", stream)
        return on_host(piece, bases, stream) + on_host(device.call, "cuStreamSynchronize", stream)
