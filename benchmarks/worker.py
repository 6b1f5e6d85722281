"""One engine in a process of its own, so that engines share no thread pool, allocator or BLAS.

`Worker` is the parent's handle and `Server` is what runs inside. They exchange pickles over the child's
standard input and output: a method name with its arguments one way, a result or a failure the other.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, Prepared, environment
from benchmarks.programs import Program

ROOT = Path(__file__).resolve().parents[1]
FEWEST_CALLS = 3


class EngineError(Exception):
    """An engine raised, died or gave a wrong result."""


class Server:
    prepared: Prepared

    def __init__(self, engine: str, threads: int) -> None:
        self.engine = ENGINES[engine]
        self.threads = threads

    def versions(self) -> dict[str, str]:
        modules = {name: importlib.import_module(name) for name in self.engine.packages}
        return {name: str(getattr(module, "__version__", "unknown")) for name, module in modules.items()}

    def prepare(self, program: Program) -> None:
        self.prepared = self.engine.prepare(program, self.threads)

    def result(self) -> np.ndarray:
        return self.prepared.to_numpy(self.prepared.call())

    def time_calls(self, seconds: float) -> list[float]:
        """Call the program for about `seconds`, and return the duration of each call."""
        call = self.prepared.call
        call()  # The other engines' turns left the caches cold and this engine's threads asleep.
        durations: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(durations) < FEWEST_CALLS or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            durations.append(time.perf_counter() - start)
        return durations


class Worker:
    """Starts on the first request, and again after a crash, so that a crash costs only one workload."""

    def __init__(self, engine: str, threads: int) -> None:
        self.engine = engine
        self.threads = threads
        self._process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmarks.worker", self.engine, str(self.threads)]

    def settings(self) -> dict[str, str]:
        return environment(self.engine, self.threads)

    def request(self, method: str, *arguments: object) -> Any:
        """Run a method of `Server` in the worker."""
        if self._process is None:
            self._process = subprocess.Popen(
                self.command(),
                cwd=ROOT,
                env=os.environ | self.settings(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.close()
            raise EngineError(f"its process ended with status {process.returncode}") from None
        if failure:
            raise EngineError(failure)
        return result

    def kill(self) -> None:
        """For another thread to call. The request in progress then fails."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            # Closing its input asks the worker to leave, which lets an engine stop its own children.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=10)
            process.kill()
            process.wait()


def serve(server: object) -> None:
    # Libraries print, from native code too, so replies get a private copy of standard output.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: tuple[str | None, object]
        try:
            reply = None, getattr(server, method)(*arguments)
        except Exception as error:
            if not isinstance(error, ModuleNotFoundError | EngineError):
                traceback.print_exc()
            reply = f"{type(error).__name__}: {error}".splitlines()[0], None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(Server(sys.argv[1], int(sys.argv[2])))
