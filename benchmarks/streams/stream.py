"""What a stream must provide, and the meter that its calls go through."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from benchmarks import memory
from benchmarks.engines import OURS
from benchmarks.programs import NUMPY, named

Function = Callable[..., Any]
SAMPLED = 16  # elements of each result are kept, to be checked


@dataclass
class Meter:
    """Times one engine's way through a stream. Making the data is left out."""

    engine: str
    threads: int
    setup_seconds: float = 0
    seconds: list[float] = field(default_factory=list)  # of each call
    traces: list[int] = field(default_factory=list)  # how many there have been, after each call
    kernels: int = 0  # that were compiled, and not found in the disk cache
    resident_bytes: dict[int, int] = field(default_factory=dict)  # by the number of calls made
    kept: list[np.ndarray] = field(default_factory=list)  # what must agree between the engines
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Count the block in the total, though it is no call."""
        start = time.perf_counter()
        yield
        self.setup_seconds += time.perf_counter() - start

    def frozen(self, weights: Any) -> Any:
        """Return the weights, frozen if the engine is tracejit."""
        if self.engine != OURS:
            return weights
        import tracejit

        with self.setting_up():
            return tracejit.freeze(weights)

    def timed(self, function: Function, strict: bool = False) -> Function:
        """Return the function with a clock around each call, and compiled if the engine is tracejit."""
        compiled = None
        if self.engine == OURS:
            import tracejit

            function = compiled = tracejit.compile(function, strict=strict)

        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            self.seconds.append(time.perf_counter() - start)
            if compiled is not None:
                info = compiled.cache_info()
                self.traces.append(info.misses)
                self.kernels = info.compiled
            return result

        return call

    def keep(self, result: Any) -> None:
        """Keep the shape and a few elements of each array in a result."""
        for value in map(np.asarray, named(result).values()):
            self.kept += [np.array(value.shape), value.flat[:: max(1, value.size // SAMPLED)]]

    def read_memory(self) -> None:
        if memory.STATUS.exists():
            self.resident_bytes[len(self.seconds)] = memory.resident_bytes()


class Stream(ABC):
    """A job of many calls. Every engine makes the same calls, and must agree with the first peer that runs."""

    peers: ClassVar[tuple[str, ...]] = (NUMPY,)
    tolerance: ClassVar[float] = 1e-9  # as a share of the largest magnitude kept. Whole numbers must be equal
    is_warm: ClassVar[bool] = False  # whether an earlier process has filled tracejit's disk cache
    is_bounded: ClassVar[bool] = False  # whether tracejit's total is held to the bound in `report`
    reads_memory: ClassVar[bool] = False  # in place of time, so it has the default allocator

    def stored(self, folder: Path) -> Self:
        """Return the same stream, once whatever it reads has been downloaded or saved in `folder`."""
        return self

    @abstractmethod
    def run(self, meter: Meter) -> None:
        """Make the calls in the meter's engine."""
