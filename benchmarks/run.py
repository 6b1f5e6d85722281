"""A run on the CPU: its workers, its folders, and everything that is measured about a workload."""

import argparse
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import ceilings, memory, report
from benchmarks.engines import ENGINES, KEEP_FREED_MEMORY, OURS, RETURN_FREED_MEMORY
from benchmarks.fusion import Tiny
from benchmarks.programs import NUMPY, TORCH, Arrays, Program
from benchmarks.results import Results, Row
from benchmarks.timing import Comparison, compare, largest_error
from benchmarks.worker import ROOT, EngineError, Worker, request_together
from benchmarks.workloads import Workload

EXTRAS = ("warm", "memory", "scaling", "growth")
ONE_THREAD = "one-thread"
GROWTH_COUNTS = (10_000, 1000)  # calls on one shape, and different shapes
SMALL_GROWTH_COUNTS = (100, 5)


def _source_digest() -> str:
    """Hash the benchmarks' source.

    Stored arrays and references are good for as long as the code that made them stays the same.
    """
    files = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/models/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class Run:
    """One run of the benchmark. Its workers end, and its temporary folder goes, when `stack` closes."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack
        self.folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tracejit-bench-")))
        self.references = self.folder / f"references-{_source_digest()}"
        for stale in set(self.folder.glob("references-" + "[0-9a-f]" * 16)) - {self.references}:
            shutil.rmtree(stale)
        for folder in self.references, self.folder / "temporary":
            folder.mkdir(parents=True, exist_ok=True)
        self.workers: dict[str, Worker] = {}
        self.referee = stack.enter_context(self.new_worker(NUMPY, options.threads))

    def new_worker(self, engine: str, threads: int, allocator: dict[str, str] = KEEP_FREED_MEMORY) -> closing[Worker]:
        # Inductor keeps precompiled headers in the temporary folder, wherever its cache is.
        folders = {"TMPDIR": str(self.folder / "temporary"), "TRACEJIT_CACHE_DIR": str(self.folder / "untimed")}
        return closing(Worker(engine, threads, folders | allocator))

    def start(self, workloads: list[Workload]) -> dict[str, Any]:
        """Start the workers, and return the description of the run."""
        options = self.options
        wanted = {peer for workload in workloads for peer in workload.program.peers} & set(options.engines)
        labels = {engine: (engine, options.threads) for engine in ENGINES if engine == OURS or engine in wanted}
        if "scaling" in options.extras and options.threads > 1:
            labels[ONE_THREAD] = OURS, 1
        versions: dict[str, str] = {}
        skipped, starts = {}, {}
        workers = {label: self.stack.enter_context(self.new_worker(*each)) for label, each in labels.items()}
        for label, imported in request_together(workers, lambda _: ("versions",)).items():
            worker, engine = workers[label], workers[label].engine
            try:
                versions |= imported.result()
                if ENGINES[engine].compiles:
                    starts[label] = worker.request("start_compiler", self.folder / "start" / label)
                self.workers[label] = worker
            except EngineError as error:
                if engine == OURS:
                    sys.exit(f"error: tracejit cannot run: {error}")
                skipped[engine] = str(error)
        self.peak = ceilings.peak_operations(options.threads, 5 * options.seconds)
        return report.describe_run(options) | {
            "turn_seconds": options.seconds,
            "extras": options.extras,
            "versions": versions,
            "skipped": skipped,
            "peak_operations": self.peak,
            "compiler_start_seconds": {} if options.keep else starts,
        }

    def measure(self, workload: Workload) -> Row:
        options, caches = self.options, self.folder / "caches" / workload.name
        row: Row = {"name": workload.name, "suite": workload.suite, "engines": {}, "failures": {}}
        with recording(row, "reference"):
            program, reference = self.referee.request("reference", workload.program, self.references)
        if row["failures"]:
            return row

        count, moved = reference.operation_count, program.bytes_moved()
        labels = [OURS, *program.peers, *([ONE_THREAD] if count else [])]
        workers = {label: self.workers[label] for label in labels if label in self.workers}
        measurements = compare(program, reference.outcome, workers, caches, options.rounds, options.seconds)
        for label, measurement in measurements.items():
            if options.keep or not ENGINES[workers[label].engine].compiles:
                measurement.first_seconds = None
            if measurement.failure:
                row["failures"][label] = measurement.failure
        if alone := measurements.pop(ONE_THREAD, None):
            row["one_thread"] = {"seconds": alone.seconds, **asdict(alone)}
        row |= report.to_json(Comparison(workload, measurements)) | {
            "operation_count": count,
            "bytes_moved": moved,
            "absent_peers": [peer for peer in program.peers if peer not in workers],
            "call_overhead": isinstance(program, Tiny),
        }
        if seconds := measurements[OURS].seconds:
            if count:
                row["peak_share"] = count / seconds / self.peak
            elif moved and (bandwidth := ceilings.copy_bandwidth(moved, options.threads, options.seconds)):
                row |= {"copy_bandwidth": bandwidth, "copy_share": moved / seconds / bandwidth}
            self.measure_new_processes(row, program, reference.outcome, caches)
        return row

    def measure_new_processes(self, row: Row, program: Program, reference: Arrays, caches: Path) -> None:
        """Measure the warm start and the peak memory, each in a new process."""
        extras, threads = self.options.extras, self.options.threads
        if "warm" in extras:
            with recording(row, "warm start"), self.new_worker(OURS, threads) as worker:
                start = worker.request("warm_start", program, caches / OURS)
                largest_error(start.pop("outcome"), reference, program)
                row["warm_start"] = start
        if "memory" in extras and program.reports_memory and memory.STATUS.exists():
            row["peak_bytes"] = {}
            for engine in [engine for engine in (OURS, TORCH) if engine in self.workers]:
                with (
                    recording(row, f"{engine}'s peak memory"),
                    self.new_worker(engine, threads, RETURN_FREED_MEMORY) as worker,
                ):
                    row["peak_bytes"][engine] = worker.request("peak_memory", program, caches / engine)

    def measure_growth(self) -> Row:
        row: Row = {"failures": {}}
        counts = SMALL_GROWTH_COUNTS if self.options.small else GROWTH_COUNTS
        with recording(row, "memory growth"), self.new_worker(OURS, self.options.threads, allocator={}) as worker:
            row |= worker.request("memory_growth", self.folder / "growth", *counts)
        return row


@contextmanager
def recording(row: Row, what: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        row["failures"][what] = str(error)


def run_on_cpu(options: argparse.Namespace, workloads: list[Workload]) -> Results:
    """Measure the workloads.

    Each row is printed and saved as soon as it is complete, so an interrupted run keeps what it has.
    """
    with ExitStack() as stack:
        run = Run(options, stack)
        setup = run.start(workloads)
        results = Results([setup])
        print(report.setup(setup), report.LEGEND, sep="\n\n", flush=True)
        for suite in dict.fromkeys(workload.suite for workload in workloads):
            members = [workload for workload in workloads if workload.suite == suite]
            engines = [OURS, *(peer for peer in run.workers if any(peer in each.program.peers for each in members))]
            print("\n" + report.heading(suite, engines), flush=True)
            for workload in members:
                results.workloads.append(run.measure(workload) | {"run": setup["started"]})
                print(report.timings(results.workloads[-1], engines), flush=True)
                results.save(options.json)
        if "growth" in options.extras and memory.STATUS.exists():
            results.growth = run.measure_growth()
            results.save(options.json)
    print(report.closing(results))
    return results
