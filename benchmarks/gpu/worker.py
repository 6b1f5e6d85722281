"""One library in a process of its own, which can be paused, and is ended if it overruns its time."""

import contextlib
import gc
import importlib
import itertools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.gpu import card
from benchmarks.gpu.engines import ENGINES, LIBRARIES, Prepared, environment
from benchmarks.gpu.programs import GpuProgram
from benchmarks.programs import Arrays, named
from benchmarks.worker import EngineError, Worker, serve

# More than twice an H100's L2 cache, so that an input has left it before its turn comes again.
ROTATED_BYTES = 128 << 20
COPIED_BYTES = 256 << 20
FEWEST_CALLS = 3
# Every other process waits while one is timed. So a slow program gets fewer rounds, and a very slow one a single call.
LONGEST_TIMING_SECONDS = 0.6
SLOW_CALL_SECONDS = 0.2


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], object], count: int) -> float:
    """Time one call.

    Calls are queued back to back, so this is the slower of the host's and the device's time for each.
    """
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / count


class Server:
    prepared: Prepared

    def __init__(self, library: str, device: str, rotated_bytes: int = ROTATED_BYTES) -> None:
        self.library, self.device, self.rotated_bytes = library, device, rotated_bytes

    def describe(self) -> tuple[str, dict[str, str]]:
        """Return the device's name and the library's versions."""
        library = LIBRARIES[self.library]
        versions = {name: str(importlib.import_module(name).__version__) for name in library.packages}
        try:
            return library.device_name() if self.device == "cuda" else "cpu", versions
        except Exception as error:  # each library has its own way to say that it has no GPU
            raise EngineError(error) from None

    def expected(self, program: GpuProgram) -> Arrays:
        return program.expected()

    def load(self, engine: str, program: GpuProgram) -> None:
        """Put a program's state and inputs on the device."""
        self.program, self.initial_state = program, program.state()
        self.prepared = ENGINES[engine].prepare(program, self.device)
        self.prepared.set_state(self.initial_state)
        inputs = program.inputs()
        copies = max(2, math.ceil(self.rotated_bytes / sum(value.nbytes for value in inputs))) if inputs else 1
        self.rotation = itertools.cycle([[self.prepared.place(value) for value in inputs] for _ in range(copies)])

    def call(self) -> Any:
        return self.prepared.call(*next(self.rotation))

    def warm_up(self) -> None:
        """Make one call. The first compiles, and the second records torch.compile's CUDA graph."""
        self.prepared.wait(self.call())

    def outcome(self) -> Arrays:
        """Return what the program's `expected` describes, from one call on the initial state."""
        self.prepared.set_state(self.initial_state)
        results = {name: self.prepared.fetch(value) for name, value in named(self.call()).items()}
        return self.program.observed(results | self.prepared.get_state())

    def becomes_quiet(self) -> bool:
        return self.device != "cuda" or card.becomes_quiet(LONGEST_TIMING_SECONDS)

    def time_calls(self, seconds: float, rounds: int) -> list[float]:
        """Return the seconds of a call in each round. A round lasts about `seconds`."""
        timed = partial(seconds_per_call, self.call, self.prepared.wait)
        if (estimate := timed(1)) > SLOW_CALL_SECONDS:
            return [estimate]
        times, deadline = [timed(FEWEST_CALLS)], time.monotonic() + max(LONGEST_TIMING_SECONDS, 2 * rounds * seconds)
        while len(times) <= rounds:
            times.append(timed(max(FEWEST_CALLS, int(seconds / times[-1]))))
            if time.monotonic() > deadline:
                break
        return times[1:]

    def profile(self) -> str:
        assert self.prepared.profile
        return str(self.prepared.profile(*next(self.rotation)))

    def release(self) -> None:
        """Give the program's memory up."""
        del self.prepared, self.rotation, self.initial_state
        gc.collect()
        LIBRARIES[self.library].release()

    def copy_bandwidth(self, size: int = COPIED_BYTES) -> float:
        """Return the bytes read plus bytes written each second, by the driver's own copy within the device."""
        source, target = card.allocate(size), card.allocate(size)
        copy = partial(card.copy, target, source, size)
        seconds = median(seconds_per_call(copy, card.wait, 100) for _ in range(7))
        card.free(source)
        card.free(target)
        return 2 * size / seconds


class GpuWorker(Worker):
    """A worker that leads a process group, so that a signal also reaches the compilers that it has started."""

    process_group = 0

    def __init__(self, library: str, device: str, threads: int, niceness: int = 0) -> None:
        super().__init__(library, threads)
        self.library, self.device, self.niceness = library, device, niceness

    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmarks.gpu.worker", self.library, self.device, str(self.niceness)]

    def settings(self) -> dict[str, str]:
        return environment(self.library, self.device, self.threads)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def send_signal(self, number: int) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def request_within(self, seconds: float, method: str, *arguments: object) -> Any:
        """Run a method of `Server` in the worker, and end the worker if that fails or takes longer than `seconds`."""
        timer, deadline = threading.Timer(seconds, self.kill), time.monotonic() + seconds
        timer.daemon = True
        timer.start()
        try:
            return self.request(method, *arguments)
        except EngineError as error:
            # A fault on the device spoils every later call in the process, so the next workload gets a new one.
            self.kill()
            self.close()
            if time.monotonic() >= deadline:
                raise EngineError(f"{method} did not end within {seconds:.0f} s") from None
            raise EngineError(str(error).removeprefix("EngineError: ")) from None
        finally:
            timer.cancel()


if __name__ == "__main__":
    os.nice(int(sys.argv[3]))
    with contextlib.suppress(KeyboardInterrupt):
        serve(Server(sys.argv[1], sys.argv[2], ROTATED_BYTES if sys.argv[2] == "cuda" else 0))
