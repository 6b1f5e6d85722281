"""One engine in a process of its own, so that engines share no thread pool, allocator or BLAS.

`Worker` is the parent's handle and `Server` is what runs inside. They exchange pickles over the child's
standard input and output: a method name with its arguments one way, a result or a failure the other.
"""

import contextlib
import importlib
import os
import pickle
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import memory
from benchmarks.engines import ENGINES, Prepared, environment
from benchmarks.fusion import Tiny
from benchmarks.programs import Arrays, Program, Reference

ROOT = Path(__file__).resolve().parents[1]
# Quicker calls are timed in batches, so that reading the clock is no part of them.
SHORTEST_SAMPLE = 1e-4
# The second step is the first to reuse memory, and the third shows whether that settled.
MEMORY_CALLS = 3
_NO_RESULT = object()


class EngineError(Exception):
    """An engine raised, died or gave a wrong result."""


def settle() -> None:
    """Wait until this process's threads are asleep.

    Idle thread pools spin before they sleep, and would take cores from the next engine.
    """
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


class Server:
    program: Program
    prepared: Prepared
    last_result: Any  # of a turn that had only one call, which `finish` then need not repeat

    def __init__(self, engine: str, threads: int) -> None:
        self.engine = ENGINES[engine]
        self.threads = threads
        self.first_cache: Path | None = None

    def versions(self) -> dict[str, str]:
        modules = {name: importlib.import_module(name) for name in self.engine.packages}
        return {name: str(getattr(module, "__version__", "unknown")) for name, module in modules.items()}

    def start_compiler(self, cache: Path) -> float:
        """Compile a trivial function, and return the seconds that took. No workload then pays for what is done once."""
        seconds, _ = self.prepare(Tiny(7), cache)
        self.first_cache = cache
        return seconds

    def reference(self, program: Program, folder: Path) -> tuple[Program, Reference]:
        """Return the program `stored` in the folder, and its reference, which is kept there too."""
        program, file = program.stored(folder), folder / f"{program!r}.pickle"
        if not file.exists():
            (unfinished := folder / "unfinished.pickle").write_bytes(pickle.dumps(program.reference()))
            unfinished.rename(file)
            memory.release()
            settle()
        return program, pickle.loads(file.read_bytes())

    def load(self, program: Program, cache: Path) -> None:
        # A process stores what it compiles only once, and a later process would miss that in this folder.
        if self.first_cache and self.first_cache.is_dir():
            shutil.copytree(self.first_cache, cache, dirs_exist_ok=True)
        self.engine.use_cache(cache)
        self.program, self.start = program, self.engine.load(program, self.threads)
        self.last_result = _NO_RESULT
        settle()

    def prepare(self, program: Program, cache: Path) -> tuple[float, Arrays]:
        """Compile a program, and return the seconds that compiling and the first call took, and that call's outcome."""
        self.load(program, cache)
        return self.first_call()

    def first_call(self) -> tuple[float, Arrays]:
        """Do what `prepare` does, for the program that is loaded."""
        start = time.perf_counter()
        self.prepared = self.start()
        result = self.prepared.call()
        seconds = time.perf_counter() - start
        outcome = self.program.observed(self.prepared.fetch(result))
        settle()
        return seconds, outcome

    def time_calls(self, seconds: float) -> float:
        """Call the program for about `seconds`, and return the median duration."""
        call = self.prepared.call

        def sample(count: int) -> float:
            if self.prepared.spends_state:
                self.prepared.restore()
                count = 1
            start = time.perf_counter()
            for _ in range(count):
                call()
            return (time.perf_counter() - start) / count

        # Otherwise a step would fit its one batch in the end, and its gradients would become subnormal.
        self.prepared.restore()
        self.last_result, start = _NO_RESULT, time.perf_counter()
        self.last_result = call()
        durations = [time.perf_counter() - start]
        # The others' turns left the caches cold and this engine's threads asleep, which only a long call can ignore.
        if durations[0] < seconds:
            self.last_result = _NO_RESULT
            deadline, durations = time.perf_counter() + seconds, [sample(1)]
            count = max(1, int(SHORTEST_SAMPLE / durations[0]))
            while time.perf_counter() < deadline:
                durations.append(sample(count))
        settle()
        return median(durations)

    def finish(self) -> Arrays:
        """Return the outcome of a last call on the initial state. The program's memory is then given up."""
        if self.last_result is _NO_RESULT:
            self.prepared.restore()
            self.last_result = self.prepared.call()
        outcome = self.program.observed(self.prepared.fetch(self.last_result))
        del self.prepared, self.start, self.last_result
        memory.release()
        settle()
        return outcome

    def warm_start(self, program: Program, cache: Path) -> dict[str, Any]:
        """Time the import and the first call in a new tracejit worker, given a cache that another has filled."""
        if "tracejit" in sys.modules:
            raise EngineError("tracejit was imported before the clock started")
        entries = set(cache.rglob("*"))
        start = time.perf_counter()
        importlib.import_module("tracejit")
        import_seconds = time.perf_counter() - start
        seconds, outcome = self.prepare(program, cache)
        if set(cache.rglob("*")) - entries:
            raise EngineError("it compiled code that it should have found in the cache")
        return {"seconds": import_seconds + seconds, "import_seconds": import_seconds, "outcome": outcome}

    def peak_memory(self, program: Program, cache: Path) -> int:
        """Return the most bytes that the first calls add to a new worker that holds the state and inputs."""
        self.load(program, cache)
        before = memory.reset_peak()
        call = self.start().call
        for _ in range(MEMORY_CALLS):
            call()
        return memory.peak_bytes() - before

    def memory_growth(self, cache: Path, calls: int, shapes: int) -> dict[str, Any]:
        self.engine.use_cache(cache)
        return memory.growth(calls, shapes)


class Worker:
    """A process that runs one engine.

    It starts on the first request, and again after a crash, so that a crash costs only one workload.
    """

    process_group: int | None = None  # as in subprocess.Popen

    def __init__(self, engine: str, threads: int, variables: dict[str, str] | None = None) -> None:
        self.engine = engine
        self.threads = threads
        self.variables = variables or {}
        self._process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmarks.worker", self.engine, str(self.threads)]

    def settings(self) -> dict[str, str]:
        return environment(self.threads) | self.variables

    def request(self, method: str, *arguments: object) -> Any:
        """Run a method of `Server` in the worker."""
        if self._process is None:
            self._process = subprocess.Popen(
                self.command(),
                cwd=ROOT,
                env=os.environ | self.settings(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=self.process_group,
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
        """End the process, from another thread. The request in progress then fails."""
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


def request_together(workers: dict[str, Worker], request: Callable[[str], tuple[Any, ...]]) -> dict[str, Future[Any]]:
    """Make an untimed request of each worker, as many at a time as there are threads, and wait for them all.

    `request` gives the method and its arguments for a worker's label.
    """
    with ThreadPoolExecutor(max(worker.threads for worker in workers.values())) as pool:
        return {label: pool.submit(worker.request, *request(label)) for label, worker in workers.items()}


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
