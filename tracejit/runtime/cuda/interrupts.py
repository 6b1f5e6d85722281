"""Postpones Ctrl-C, so that a short call that takes several launches or copies writes all of its arguments."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from tracejit.ir.plan import UNBROKEN_SECONDS

# The signal that is waiting, if any: its deadline, and the call of its handler. The GPU's lock guards it.
_postponed: list[tuple[float, Callable[[], object]]] = []


@contextmanager
def postponing() -> Iterator[None]:
    """Enclose work that Ctrl-C may break off only after `UNBROKEN_SECONDS`. The context must be current."""
    handler, deadline = signal.getsignal(signal.SIGINT), time.monotonic() + UNBROKEN_SECONDS
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def postpone(number: int, frame: FrameType | None) -> None:
        _postponed[:] = [(deadline, partial(handler, number, frame))]
        deliver_overdue()

    try:
        signal.signal(signal.SIGINT, postpone)
        yield
    finally:
        try:
            if signal.getsignal(signal.SIGINT) is postpone:  # the handler may have run, and installed another
                signal.signal(signal.SIGINT, handler)
        finally:
            if _postponed:
                _postponed.pop()[1]()


def deliver_overdue() -> None:
    """Run the handler of a postponed Ctrl-C, if the call has turned out to be a long one."""
    if _postponed and time.monotonic() >= _postponed[0][0]:
        _postponed.pop()[1]()
