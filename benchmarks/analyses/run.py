"""A run of the analyses. Each has a new process and an empty disk cache, and its two forms take turns there."""

import argparse
import contextlib
import importlib
import sys
import tempfile
from statistics import median
from typing import Any

import numpy as np

from benchmarks import worker
from benchmarks.analyses import report
from benchmarks.analyses.analysis import Analysis
from benchmarks.engines import KEEP_FREED_MEMORY, OURS
from benchmarks.programs import NUMPY
from benchmarks.report import describe_run
from benchmarks.results import Results, Row
from benchmarks.run import recording
from benchmarks.streams.run import figures
from benchmarks.streams.stream import Meter
from benchmarks.timing import checked_error

PACKAGES = OURS, NUMPY, "numba", "pandas", "scipy", "sklearn"


def largest_error(actual: Any, expected: Any, tolerance: float, name: str = "result") -> float:
    """Return the largest error in a result. Raises EngineError unless it is plain Python's, types and labels too."""
    if type(actual) is not type(expected):
        raise worker.EngineError(f"wrong result: {name} is {type(actual).__name__}, not {type(expected).__name__}")
    if list(getattr(actual, "index", [])) != list(getattr(expected, "index", [])):
        raise worker.EngineError(f"wrong result: {name} has other rows")
    if isinstance(expected, dict) or hasattr(expected, "columns"):
        if list(actual) != list(expected):
            raise worker.EngineError(f"wrong result: {name} has other keys")
        return max(largest_error(actual[key], expected[key], tolerance, key) for key in expected)
    actual, expected = np.asarray(actual), np.asarray(expected)
    try:
        return checked_error(actual, expected, tolerance, expected.dtype)
    except worker.EngineError as error:
        raise worker.EngineError(f"{error} ({name})") from None


class Server(worker.Server):
    def versions(self) -> dict[str, str]:
        return {name: importlib.import_module(name).__version__ for name in PACKAGES}

    def compare(self, analysis: Analysis, calls: int) -> Row:
        """Call both forms on each of `calls` data sets. The ratio is the median of the second half's."""
        # Neither form pays for the libraries' lazy imports, or for compiling the user's own numba functions.
        analysis.function(*analysis.small().arguments(calls))
        meters = {engine: Meter(engine, self.threads) for engine in (NUMPY, OURS)}
        forms = {engine: meter.timed(analysis.function, strict=True) for engine, meter in meters.items()}
        errors = []
        for call in range(calls):
            found = {}
            for engine in list(forms)[:: -1 if call % 2 else 1]:
                arguments = analysis.arguments(call)
                worker.settle()
                found[engine] = forms[engine](*arguments)
            errors.append(largest_error(found[OURS], found[NUMPY], analysis.tolerance))
        ratios = [plain / ours for plain, ours in zip(meters[NUMPY].seconds, meters[OURS].seconds)]
        engines = {engine: figures(meter) for engine, meter in meters.items()}
        return {"engines": engines, "ratio": median(ratios[calls // 2 :]), "error": max(errors)}


class Worker(worker.Worker):
    def command(self) -> list[str]:
        return [sys.executable, "-m", __name__, self.engine, str(self.threads)]


def run_analyses(options: argparse.Namespace, analyses: list[Analysis]) -> Results:
    """Measure the analyses. Each row is printed and saved as soon as it is complete."""
    setup: Row = describe_run(options) | {"versions": {}}
    results = Results([setup])
    for analysis in analyses:
        row: Row = {"name": analysis.name, "suite": analysis.suite, "run": setup["started"], "failures": {}}
        with tempfile.TemporaryDirectory(prefix="tracejit-analyses-") as cache:
            variables = {"TRACEJIT_CACHE_DIR": cache} | KEEP_FREED_MEMORY
            with recording(row, OURS), contextlib.closing(Worker(OURS, options.threads, variables)) as process:
                setup["versions"] = process.request("versions")
                row |= process.request("compare", analysis, options.rounds)
        results.workloads.append(row)
        results.save(options.json)
        print(report.progress(row), flush=True)
    print(report.whole(results))
    return results


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        worker.serve(Server(sys.argv[1], int(sys.argv[2])))
