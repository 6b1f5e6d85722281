"""The process in which one engine runs one stream."""

import contextlib
import importlib
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import worker
from benchmarks.engines import OURS
from benchmarks.streams.stream import Meter, Stream


class Server(worker.Server):
    def stored(self, stream: Stream, folder: Path) -> Stream:
        return stream.stored(folder)

    def run(self, stream: Stream, engine: str) -> tuple[Meter, dict[str, Any]]:
        """Run a stream. Return its meter, and the figures of what the process did before. `engine` is a module."""
        meter, start = Meter(engine, self.threads), time.perf_counter()
        library = importlib.import_module(engine)
        before: dict[str, Any] = {
            "import_seconds": time.perf_counter() - start,
            "versions": {engine: str(library.__version__)},
        }
        if engine == OURS and stream.is_bounded:
            start = time.perf_counter()
            library.compile(lambda x: -x)(np.ones(7, np.int8))
            before["compiler_start_seconds"] = time.perf_counter() - start
        with warnings.catch_warnings(record=True) as caught:
            stream.run(meter)
        meter.warnings = [f"{each.category.__name__}: {each.message}" for each in caught]
        return meter, before


class Worker(worker.Worker):
    def command(self) -> list[str]:
        return [sys.executable, "-m", __name__, self.engine, str(self.threads)]


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        worker.serve(Server(sys.argv[1], int(sys.argv[2])))
