"""One line on a terminal that says how far a long compile has got, and is erased when that ends.

Only the holder of `pipeline.compiling` shows it, so there is one at a time and a fork never meets its thread.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from tracejit.errors import printable

QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1
_USUAL_COLUMNS = 80


class _StatusLine:
    """The line that shows progress on a terminal.

    It is written with carriage returns and spaces alone, which every terminal understands.
    """

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name, self._stage, self._start = stream, name, "", time.monotonic()
        self._shown, self._width = "", 0
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="tracejit progress", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # without a thread, the line still moves with each stage
            self._ticker.start()

    def _tick(self) -> None:
        """Redraw the line now and then.

        Tracing and planning do not report as they go.
        """
        while not self._ended.wait(_REFRESH_SECONDS):
            self.draw()

    def draw(self, stage: str | None = None) -> None:
        with self._lock:
            self._stage, seconds = stage or self._stage, time.monotonic() - self._start
            if self._stage and seconds >= QUIET_SECONDS and not self._ended.is_set():
                # A line that wrapped could not be erased.
                room, tail = self._columns() - 1, f": {self._stage}, {seconds:.0f} s"
                head = f"tracejit: compiling {printable(self._name)}".encode("ascii", "replace").decode()
                text = (head[: max(room - len(tail), 0)] + tail)[:room]
                if text != self._shown:
                    self._shown, self._width = text, max(self._width, len(text))
                    self._write("\r" + text.ljust(self._width))

    def end(self) -> None:
        self._ended.set()
        with self._lock:
            if self._width:
                width = max(self._width, min(self._width + len("^C"), self._columns() - 1))  # which Ctrl-C echoes
                self._write(f"\r{' ' * width}\r")
        if self._ticker.is_alive():
            self._ticker.join()

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS
        except (AttributeError, OSError, ValueError):
            return _USUAL_COLUMNS

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a terminal that has gone must not stop the program
            self._stream.write(text)
            self._stream.flush()


_line: _StatusLine | None = None


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):  # there may be no stream, or a closed one
        return False


@contextlib.contextmanager
def showing(name: str) -> Iterator[None]:
    """Enclose a compile, whose reports are shown once it has taken a while."""
    global _line
    if _line is not None or not _is_terminal(sys.stderr):
        yield
        return
    line = _StatusLine(sys.stderr, name)
    try:
        _line = line
        line.start()
        yield
    finally:
        _line = None
        line.end()


def report(stage: str) -> None:
    if (line := _line) is not None:
        line.draw(stage)
