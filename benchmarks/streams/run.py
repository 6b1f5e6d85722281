"""A run of the streams. Each engine runs each stream in a new process, with a disk cache of its own."""

import argparse
import importlib.util
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.engines import KEEP_FREED_MEMORY, OURS
from benchmarks.programs import NUMPY
from benchmarks.report import describe_run
from benchmarks.results import Results, Row
from benchmarks.run import recording
from benchmarks.streams import report
from benchmarks.streams.stream import Meter, Stream
from benchmarks.streams.worker import Worker
from benchmarks.streams.workloads import Workload
from benchmarks.timing import checked_error
from benchmarks.worker import EngineError


def largest_error(kept: list[np.ndarray], reference: list[np.ndarray], tolerance: float) -> float:
    """Return the largest error of what a meter has kept. Raises EngineError if it is wrong."""
    if [(each.shape, each.dtype) for each in kept] != [(each.shape, each.dtype) for each in reference]:
        raise EngineError("wrong result: a shape or a dtype differs")
    errors = []
    for dtype in {each.dtype for each in reference}:
        got, want = (np.concatenate([x.ravel() for x in arrays if x.dtype == dtype]) for arrays in (kept, reference))
        errors.append(checked_error(got, want, tolerance, dtype))
    return max(errors)


def figures(meter: Meter) -> Row:
    """Sum a meter up. The settled call is the median of the second half."""
    calls = len(meter.seconds)
    found: Row = {
        "calls": calls,
        "seconds": meter.setup_seconds + sum(meter.seconds),
        "first_seconds": meter.seconds[0],
        "settled_seconds": median(meter.seconds[calls // 2 :]),
        "resident_bytes": meter.resident_bytes,
        "warnings": meter.warnings,
    }
    if traces := meter.traces:
        found |= {"traces": traces[-1], "last_traced_call": traces.index(traces[-1]) + 1, "kernels": meter.kernels}
    return found


def run_once(stream: Stream, engine: str, threads: int, cache: Path) -> tuple[Meter, Row]:
    variables = {"TRACEJIT_CACHE_DIR": str(cache)} | ({} if stream.reads_memory else KEEP_FREED_MEMORY)
    with closing(Worker(engine, threads, variables)) as worker:
        meter, before = worker.request("run", stream, engine)
    found = figures(meter) | before
    if stream.is_warm:
        found["seconds"] += found["import_seconds"]
    return meter, found


def measure(workload: Workload, engines: list[str], options: argparse.Namespace, folder: Path) -> Row:
    """Run a stream in each engine. Of several rounds, an engine's figures are those of its median total."""
    peers = [peer for peer in workload.stream.peers if peer in engines]
    row: Row = {"name": workload.name, "suite": workload.suite, "engines": {}, "failures": {}}
    row["absent_peers"] = [peer for peer in workload.stream.peers if peer not in peers]
    variables = {"TRACEJIT_CACHE_DIR": str(folder / "untimed")}
    with recording(row, "files"), closing(Worker(NUMPY, options.threads, variables)) as worker:
        stream = worker.request("stored", workload.stream, folder)
    if row["failures"]:
        return row
    reference, rounds = None, {engine: list[Row]() for engine in [*peers, OURS]}
    for number in range(options.rounds):
        cache = folder / f"{workload.name}-{0 if stream.is_warm else number}"
        for engine in [engine for engine in rounds if engine not in row["failures"]]:
            with recording(row, engine):
                if engine == OURS and stream.is_warm and number == 0:
                    row["cold_seconds"] = run_once(stream, engine, options.threads, cache)[1]["seconds"]
                meter, found = run_once(stream, engine, options.threads, cache)
                if reference is not None:
                    found["error"] = largest_error(meter.kept, reference, stream.tolerance)
                elif engine != OURS:
                    reference = meter.kept
                rounds[engine].append(found)
    for engine in [engine for engine in rounds if engine not in row["failures"]]:
        row["engines"][engine] = sorted(rounds[engine], key=lambda each: each["seconds"])[options.rounds // 2]
    return row


def run_streams(options: argparse.Namespace, workloads: list[Workload]) -> Results:
    """Measure the streams. Each row is saved as soon as it is complete."""
    engines = [each for each in options.engines if each in report.ENGINES and importlib.util.find_spec(each)]
    setup: Row = describe_run(options) | {"versions": {}}
    results = Results([setup])
    with tempfile.TemporaryDirectory(prefix="tracejit-streams-") as folder:
        for workload in workloads:
            row = measure(workload, engines, options, Path(folder))
            for each in row["engines"].values():
                setup["versions"] |= each.pop("versions")
            results.workloads.append(row | {"run": setup["started"]})
            results.save(options.json)
            print(report.progress(row), flush=True)
    print(report.whole(results))
    return results
