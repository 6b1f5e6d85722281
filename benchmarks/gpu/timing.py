"""Prepare many workloads at once in many processes, and time each one while all the others are paused.

Compiling takes far longer than timing, so no process waits for another's compiler. Pausing leaves both the card and
the host's cores to the one that is timed.
"""

import argparse
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from benchmarks.engines import OURS
from benchmarks.gpu.engines import ENGINES, REFERENCE
from benchmarks.gpu.programs import GpuProgram
from benchmarks.gpu.results import MISSING
from benchmarks.gpu.worker import GpuWorker
from benchmarks.programs import JAX, Arrays
from benchmarks.results import Row
from benchmarks.timing import largest_error
from benchmarks.worker import EngineError
from benchmarks.workloads import Workload

# What takes longer than these has hung. Only the budget limits a peer's compiler, or a program that compiles slowly.
REQUEST_SECONDS = 90
TIMING_SECONDS = 10

Job = Callable[[GpuWorker], None]


class OutOfTime(Exception):
    """The run has been ended."""


def engines_for(workload: Workload, engines: list[str]) -> list[str]:
    return [engine for engine in engines if engine != JAX or JAX in workload.program.peers]


class Scheduler:
    """Measures every engine on every workload, and notes the device, versions and copy bandwidth in `run`.

    `finished` gets a workload's name, an engine and its figures as each pair ends.
    """

    def __init__(self, options: argparse.Namespace, run: Row) -> None:
        self._options, self._run = options, run
        self._device = "cpu" if options.dry_run else "cuda"
        self._workers: list[GpuWorker] = []
        self._threads: list[threading.Thread] = []
        self._references: dict[str, Future[Arrays]] = {}
        self._turn, self._paused_seconds, self._has_ended = threading.Lock(), 0.0, False
        self.finished: SimpleQueue[tuple[str, str, Row]] = SimpleQueue()

    def start(self, workloads: list[Workload], engines: list[str]) -> None:
        """Start the processes. A library's engines take a workload in one process, where they share its caches."""
        cores, libraries = self._options.threads, dict.fromkeys(ENGINES[engine].library for engine in engines)
        shared: dict[str, list[Job]] = {library: [] for library in (REFERENCE, *libraries)}
        self._references = {workload.name: Future() for workload in workloads}
        for workload in workloads:
            assert isinstance(workload.program, GpuProgram)
            chosen = engines_for(workload, engines)
            if workload.program.compiles_slowly:
                self._share(REFERENCE, [partial(self._refer, workload)], 1, is_slow=True)
                for engine in chosen:
                    job = partial(self._measure, workload, [engine])
                    self._share(ENGINES[engine].library, [job], 1, is_slow=True)
                continue
            shared[REFERENCE].append(partial(self._refer, workload))
            for library in libraries:
                if together := [engine for engine in chosen if ENGINES[engine].library == library]:
                    shared[library].append(partial(self._measure, workload, together))
        for library, jobs in shared.items():
            self._share(library, jobs, max(1, cores // 4 if library == REFERENCE else (cores - 2) // len(libraries)))

    def end(self) -> None:
        """End every process, whatever it is doing."""
        self._has_ended = True
        for thread in self._threads:
            while thread.is_alive():
                for worker in self._workers:
                    worker.kill()
                thread.join(0.05)

    def _share(self, library: str, jobs: list[Job], processes: int, is_slow: bool = False) -> None:
        """Start some processes, which take the jobs in order. Slow jobs end the run, so they have priority."""
        threads, niceness = (max(1, self._options.threads // 2), 0) if is_slow else (1, 5)
        queue: SimpleQueue[Job] = SimpleQueue()
        for job in jobs:
            queue.put(job)

        def work(worker: GpuWorker) -> None:
            with suppress(Empty):
                while True:
                    with suppress(OutOfTime):
                        queue.get_nowait()(worker)
            worker.close()

        for _ in range(min(processes, len(jobs))):
            self._workers.append(worker := GpuWorker(library, self._device, threads, niceness))
            self._threads.append(thread := threading.Thread(target=work, args=[worker], daemon=True))
            thread.start()

    def _ask(self, worker: GpuWorker, method: str, *arguments: object, seconds: float = REQUEST_SECONDS) -> Any:
        try:
            if not self._has_ended:
                return worker.request_within(seconds, method, *arguments)
        except EngineError:
            if not self._has_ended:
                raise
        raise OutOfTime

    @contextmanager
    def _alone(self, worker: GpuWorker) -> Iterator[None]:
        """Pause every other process. Should this one die meanwhile, the system hangs up on those that are paused."""
        with self._turn:
            others, start = [other for other in self._workers if other is not worker], time.monotonic()
            for other in others:
                other.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                for other in others:
                    other.send_signal(signal.SIGCONT)
                self._paused_seconds += time.monotonic() - start

    def _clock(self) -> float:
        """Return a time in seconds that stands still while processes are paused."""
        with self._turn:
            return time.monotonic() - self._paused_seconds

    def _refer(self, workload: Workload, worker: GpuWorker) -> None:
        reference = self._references[workload.name]
        try:
            reference.set_result(self._ask(worker, "expected", workload.program, seconds=self._options.budget))
        except EngineError as error:
            reference.set_exception(EngineError(f"the reference failed: {error}"))
        except OutOfTime as error:
            reference.set_exception(error)

    def _is_usable(self, worker: GpuWorker) -> bool:
        """Start a worker unless it is running, and return whether its library can use the device."""
        run = self._run
        if not worker.is_running and worker.library not in run["skipped"]:
            try:
                run["device"], versions = self._ask(worker, "describe")
                run["versions"] = run["versions"] | versions
            except EngineError as error:
                run["skipped"] = run["skipped"] | {worker.library: str(error)}
        return worker.is_running

    def _measure(self, workload: Workload, engines: list[str], worker: GpuWorker) -> None:
        for engine in engines:
            figures: Row = {"failure": None}
            try:
                if self._is_usable(worker):
                    self._time_and_check(workload, engine, worker, figures)
                else:
                    figures["failure"] = MISSING
            except EngineError as error:
                figures["failure"] = str(error)
            self.finished.put((workload.name, engine, figures))

    def _time_and_check(self, workload: Workload, engine: str, worker: GpuWorker, figures: Row) -> None:
        """Fill in an engine's figures. A wrong result raises only once they are all there."""
        program, options, ask = workload.program, self._options, partial(self._ask, worker)
        assert isinstance(program, GpuProgram)
        ask("load", engine, program)
        start = self._clock()
        ask("warm_up", seconds=options.budget if engine != OURS or program.compiles_slowly else REQUEST_SECONDS)
        figures["first_seconds"] = self._clock() - start
        ask("warm_up")
        outcomes = [ask("outcome")]
        with self._alone(worker):
            figures["had_the_card"] = ask("becomes_quiet", seconds=TIMING_SECONDS)
            limit = TIMING_SECONDS + 3 * options.rounds * options.seconds
            figures["round_seconds"] = ask("time_calls", options.seconds, options.rounds, seconds=limit)
            if engine == OURS and self._device == "cuda" and not self._run["copy_bandwidth"]:
                self._run["copy_bandwidth"] = ask("copy_bandwidth", seconds=TIMING_SECONDS)
        # Later calls reuse buffers and cached programs, so they can go wrong where the first did not.
        outcomes.append(ask("outcome"))
        try:
            if engine == OURS and options.profile:
                with self._alone(worker):
                    figures["profile"] = ask("profile", seconds=REQUEST_SECONDS / 3)
        except EngineError as error:
            figures["profile"] = f"no profile: {error}"
        else:
            with suppress(EngineError):  # which ends the process, and so frees its memory too
                ask("release")
        expected = self._references[workload.name].result()
        figures["error"] = max(largest_error(outcome, expected, program) for outcome in outcomes)
