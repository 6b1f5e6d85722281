"""One GPU engine in a process of its own, which is ended if it overruns its time."""

import contextlib
import importlib
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.gpu import card
from benchmarks.gpu.engines import ENGINES, Prepared, environment
from benchmarks.gpu.programs import GpuProgram
from benchmarks.programs import Arrays, normal
from benchmarks.worker import EngineError, Worker, serve

# More than twice an H100's L2 cache, so that an input has left it before its turn comes again.
ROTATED_BYTES = 128 << 20
COPIED_BYTES = 256 << 20
# torch.compile records its CUDA graph on the second call, and replays it from the third.
WARM_UP_CALLS = 3
FEWEST_CALLS = 5


class OutOfTime(EngineError):
    """The benchmark's time budget is spent."""


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], object], count: int) -> float:
    """Time one call.

    Calls are queued back to back, so this is the slower of the host's and the device's time for each.
    """
    wait(call())
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) / count


class Server:
    prepared: Prepared

    def __init__(self, engine: str, device: str, rotated_bytes: int = ROTATED_BYTES) -> None:
        self.engine, self.device, self.rotated_bytes = engine, device, rotated_bytes

    def describe(self) -> dict[str, str]:
        engine = ENGINES[self.engine]
        versions = {name: str(importlib.import_module(name).__version__) for name in engine.packages}
        try:
            return versions | {"device": engine.device_name() if self.device == "cuda" else "cpu"}
        except Exception as error:  # each library has its own way to say that it has no GPU
            raise EngineError(error) from None

    def expected(self, program: GpuProgram) -> Arrays:
        return program.expected()

    def prepare(self, program: GpuProgram) -> Arrays:
        """Compile and warm up, and return the `outcome`."""
        self.program, self.initial_state = program, program.state()
        self.prepared = ENGINES[self.engine].prepare(program, self.device)
        self.prepared.set_state(self.initial_state)
        inputs = program.inputs()
        copies = max(2, math.ceil(self.rotated_bytes / sum(value.nbytes for value in inputs)))
        self.rotation = itertools.cycle([[self.prepared.place(value) for value in inputs] for _ in range(copies)])
        for _ in range(WARM_UP_CALLS):
            self.prepared.wait(self.call())
        return self.outcome()

    def call(self) -> Any:
        return self.prepared.call(*next(self.rotation))

    def outcome(self) -> Arrays:
        """Return what the program's `expected` describes, from one call on the initial state."""
        self.prepared.set_state(self.initial_state)
        result = self.call()
        arrays = self.prepared.get_state() | ({} if result is None else {"result": self.prepared.fetch(result)})
        return {name: self.program.sample(value) for name, value in arrays.items()}

    def time_calls(self, seconds: float) -> float:
        estimate = seconds_per_call(self.call, self.prepared.wait, FEWEST_CALLS)
        return seconds_per_call(self.call, self.prepared.wait, max(FEWEST_CALLS, int(seconds / estimate)))

    def copy_bandwidth(self, size: int = COPIED_BYTES) -> float:
        """Return the bytes read plus bytes written each second, by the driver's own copy within the device."""
        import tracejit

        arrays = tracejit.to_device([normal(seed, size // np.float32().itemsize) for seed in range(2)], "cuda")
        source, target = (array.__cuda_array_interface__["data"][0] for array in arrays)
        copy = partial(card.copy, target, source, size)
        return 2 * size / median(seconds_per_call(copy, card.wait, 100) for _ in range(7))


class GpuWorker(Worker):
    """A worker that is ended at a deadline. `deadline` is a reading of time.monotonic."""

    def __init__(self, engine: str, device: str, deadline: float) -> None:
        super().__init__(engine, threads=1)
        self.device, self.deadline = device, deadline

    def command(self) -> list[str]:
        return [sys.executable, "-m", "benchmarks.gpu.worker", self.engine, self.device]

    def settings(self) -> dict[str, str]:
        return environment(self.engine, self.device)

    def request(self, method: str, *arguments: object) -> Any:
        if (remaining := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime("out of time")
        timer = threading.Timer(remaining, self.kill)
        timer.start()
        try:
            return super().request(method, *arguments)
        except EngineError as error:
            # A fault on the device spoils every later call in the process, so the next workload gets a new one.
            self.close()
            if time.monotonic() >= self.deadline:
                raise OutOfTime("out of time") from None
            raise EngineError(str(error).removeprefix("EngineError: ")) from None
        finally:
            timer.cancel()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve(Server(sys.argv[1], sys.argv[2], ROTATED_BYTES if sys.argv[2] == "cuda" else 0))
