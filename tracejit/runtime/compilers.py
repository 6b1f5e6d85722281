"""Compiles a long list of kernels on several cores. Most of the work is in Python, so threads would not help.

The caller goes through the list from the front, while other processes work from the back. It never waits for them:
whatever has not arrived it compiles itself. So a process that is slow, missing or broken costs nothing but its help.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracejit import config
from tracejit.ir.executable import Code, Compilable
from tracejit.ir.sizes import holds
from tracejit.runtime.shells import fetch_shell

_KERNELS_PER_PROCESS = 10  # starting one takes as long as compiling about half of these
_MOST_PROCESSES = 15

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from tracejit.runtime.compilers import serve; serve()"
)


class Compilers:
    def __init__(self, kernels: Sequence[Compilable]) -> None:
        # Choosing among candidates takes this process's GPU, so only they themselves are handed out.
        self._waiting = deque(each for kernel in kernels for each in getattr(kernel, "candidates", [kernel]))
        self._done: dict[str, Code] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def compile(self, kernel: Compilable) -> Code:
        if hasattr(kernel, "candidates"):
            return kernel.compile(self.compile)
        with contextlib.suppress(ValueError, IndexError):  # another process has taken it
            self._waiting.remove(kernel)
        code = self._done.pop(kernel.description, None)
        is_suited = code and (not code.guards or holds(code.guards, getattr(kernel, "values", {})))
        return code if code and is_suited else kernel.compile(fetch_shell)

    def feed(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        with contextlib.suppress(Exception), process:
            request: object = sys.path
            while True:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                # Code is filed under the description that the other process derived, so one that runs
                # another version of the code generator contributes nothing.
                self._done.update(pickle.load(process.stdout))
                request = self._waiting.pop()


@contextlib.contextmanager
def compilers(kernels: Sequence[Compilable]) -> Iterator[Compilers]:
    """Start processes that compile these distinct kernels, in this order."""
    shared, processes = Compilers(kernels), []
    # Where Python is embedded, `sys.executable` is the application, which must not be started again.
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    count = min(config.thread_count() - 1, len(shared) // _KERNELS_PER_PROCESS, _MOST_PROCESSES) * is_python
    try:
        with contextlib.suppress(OSError, RuntimeError):
            for _ in range(count):
                command, pipe = [sys.executable, "-P", "-c", _START], subprocess.PIPE
                processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL))
                threading.Thread(target=shared.feed, args=(processes[-1],), daemon=True).start()
        yield shared
    finally:
        for process in processes:
            process.kill()


def serve() -> None:
    """Answer each kernel on standard input with its code, until the input ends."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing printed can pass for a reply
    reply: dict[str, Code] = {}
    with config.few_collections():
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            kernel: Compilable = pickle.load(sys.stdin.buffer)
            reply = {kernel.description: kernel.compile(fetch_shell)}
