"""The line that a long compile shows on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios
import threading
from unittest import mock

import numpy as np
import pytest

from tests.support import normal, strict
from tracejit import pipeline
from tracejit.runtime import progress


class Terminal:
    def __init__(self, columns=80):
        self._reader, writer = pty.openpty()
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self._stream, self._text = open(writer, "w"), ""  # noqa: SIM115

    @contextlib.contextmanager
    def attached(self, quiet_seconds=0.0):
        with contextlib.redirect_stderr(self._stream), mock.patch.object(progress, "QUIET_SECONDS", quiet_seconds):
            yield

    def read_until(self, wanted):
        while wanted not in self._text:
            self._text += os.read(self._reader, 4096).decode()

    def finish(self):
        """What was written, after a check that nothing of it is left on the screen or still at work."""
        print(end="$", file=self._stream, flush=True)
        self.read_until("$")
        self._stream.close(), os.close(self._reader)
        screen = ""
        for part in self._text.split("\r"):
            screen = part + screen[len(part) :]
        assert screen.rstrip() == "$" and not any("progress" in thread.name for thread in threading.enumerate())
        return self._text.removesuffix("$")


def two_kernels(x, y):
    return x + 1, y.sum()


ARGUMENTS = normal(3), normal(5)


def test_each_stage_is_shown_and_then_erased(device):
    terminal, compiled = Terminal(), strict(two_kernels, device)
    with terminal.attached():
        compiled(*ARGUMENTS), compiled(*ARGUMENTS)
    stages = re.findall(r"\rtracejit: compiling two_kernels: ([^,]+), \d+ s", terminal.finish())
    assert list(dict.fromkeys(stages)) == ["tracing", "planning", "0 of 2 kernels", "1 of 2 kernels"]


def test_a_quick_compile_shows_nothing():
    terminal = Terminal()
    with terminal.attached(quiet_seconds=1e9):
        strict(two_kernels)(*ARGUMENTS)
    assert terminal.finish() == ""


def test_the_line_appears_in_the_middle_of_a_long_stage():
    terminal = Terminal()
    with terminal.attached(quiet_seconds=1e9), progress.showing("f"):
        progress.report("tracing")
        progress.QUIET_SECONDS = 0.0
        terminal.read_until("compiling f: tracing")
    assert terminal.finish()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_error_erases_the_line(error):
    terminal = Terminal()
    with terminal.attached(), mock.patch.object(pipeline, "make_plan", side_effect=error), pytest.raises(error):
        strict(two_kernels)(*ARGUMENTS)
    assert "planning" in terminal.finish()


def test_the_line_never_wraps():
    terminal = Terminal(columns=30)
    with terminal.attached(), progress.showing("名前\n" * 20):
        progress.report("10 of 200 kernels")
    text = terminal.finish()
    assert "10 of 200 kernels" in text and max(map(len, text.split("\r"))) < 30 and text.isascii() and "\n" not in text


def test_it_is_quiet_without_a_terminal(capfd):
    with mock.patch.object(progress, "QUIET_SECONDS", 0.0):
        strict(two_kernels)(*ARGUMENTS)
        with contextlib.redirect_stderr(None):
            assert strict(np.negative)(np.float64(1)) == -1
    assert capfd.readouterr() == ("", "")
