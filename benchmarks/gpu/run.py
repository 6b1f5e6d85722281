"""`python -m benchmarks --device cuda`, from starting the workers to the last line of the report."""

import argparse
import shlex
import signal
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty

from benchmarks.engines import OURS
from benchmarks.gpu import report
from benchmarks.gpu.engines import ENGINES
from benchmarks.gpu.results import UNFINISHED, exit_status, unfinished
from benchmarks.gpu.timing import Scheduler, engines_for
from benchmarks.report import describe_machine
from benchmarks.results import Results, Row
from benchmarks.workloads import Workload


def _unmeasured(workload: Workload, engines: list[str], started: str) -> Row:
    return {
        "name": workload.name,
        "suite": workload.suite,
        "operation_count": workload.program.operation_count(),
        "bytes_moved": workload.program.bytes_moved(),
        "engines": {engine: {"failure": UNFINISHED, "run": started} for engine in engines_for(workload, engines)},
    }


def _command(options: argparse.Namespace) -> str:
    """Return the command that repeats a run's measurements."""
    words = ["python", "-m", "benchmarks", "--device", "cuda"]
    for name in "only", "skip", "engines":
        if values := getattr(options, name):
            words += [f"--{name}", *values]
    return shlex.join([*words, "--rounds", str(options.rounds), "--seconds", str(options.seconds)])


def run_on_gpu(options: argparse.Namespace, workloads: list[Workload]) -> int:
    """Measure the workloads, saving the results as each engine ends one, and return the exit status."""
    start, started = time.monotonic(), datetime.now(UTC).isoformat(timespec="seconds")
    engines = [engine for engine in ENGINES if engine in (OURS, *options.engines)]
    run: Row = describe_machine() | {"started": started, "command": _command(options)}
    run |= {"device": None, "copy_bandwidth": None, "versions": {}, "skipped": {}}
    rows = {workload.name: _unmeasured(workload, engines, started) for workload in workloads}
    results, scheduler = Results([run], list(rows.values())), Scheduler(options, run)
    results.save(options.json)
    print(report.heading(engines), flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(Empty, KeyboardInterrupt):
            scheduler.start(workloads, engines)
            while unfinished(results) and OURS not in run["skipped"]:
                name, engine, figures = scheduler.finished.get(
                    timeout=max(0, start + options.budget - time.monotonic())
                )
                rows[name]["engines"][engine] |= figures | {"ended": round(time.monotonic() - start, 1)}
                results.save(options.json)
                if name not in unfinished(results):
                    print(report.progress(results, rows[name]), flush=True)
    finally:
        scheduler.end()
    if OURS in run["skipped"]:
        sys.exit(f"error: tracejit cannot run here: {run['skipped'][OURS]}")
    print(f"\nThe run took {time.monotonic() - start:.0f} s.\n\n{report.whole(results)}")
    return exit_status(results)
