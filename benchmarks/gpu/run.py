"""`python -m benchmarks --device cuda`, from starting the workers to the last line of the report."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.engines import OURS
from benchmarks.gpu import report
from benchmarks.gpu.engines import ENGINES, REFERENCE
from benchmarks.gpu.timing import BUDGET_SECONDS, compare
from benchmarks.gpu.worker import GpuWorker, OutOfTime
from benchmarks.report import describe_machine
from benchmarks.timing import Comparison
from benchmarks.worker import EngineError
from benchmarks.workloads import Workload


def start(workers: list[GpuWorker]) -> tuple[dict[str, str], dict[str, str]]:
    """Start the workers, and return the device and the versions, and the reason for each peer that cannot run."""
    versions: dict[str, str] = {}
    skipped: dict[str, str] = {}
    with ThreadPoolExecutor(len(workers)) as pool:
        replies = [pool.submit(worker.request, "describe") for worker in workers]
    for worker, reply in zip(workers, replies):
        try:
            versions = reply.result() | versions
        except EngineError as error:
            if worker.engine == OURS:
                raise
            skipped[worker.engine] = str(error)
            print(f"skipping {worker.engine}: {error}")
    return versions, skipped


def measure(options: argparse.Namespace, workloads: list[Workload], workers: list[GpuWorker]) -> int:
    *workers, reference = workers
    versions, skipped = start(workers)
    workers = [worker for worker in workers if worker.engine not in skipped]
    bandwidth = None if options.dry_run else workers[0].request("copy_bandwidth")
    setup: dict[str, Any] = describe_machine() | versions | {"rounds": options.rounds}
    print("\n".join(f"{name}: {value}" for name, value in setup.items()))
    if bandwidth:
        print(f"copy bandwidth: {bandwidth / 1e9:.0f} GB/s, read plus written")
    else:
        print("This is a dry run on the CPU at tiny sizes. Its figures mean nothing.")
    print("\n" + report.LEGEND)

    comparisons: list[Comparison] = []
    unfinished: list[str] = []
    failed: list[str] = []
    for position, workload in enumerate(workloads):
        if not unfinished and (not position or workload.suite != workloads[position - 1].suite):
            print("\n" + report.heading(workload.suite, [worker.engine for worker in workers]), flush=True)
        try:
            comparisons.append(compare(workload, workers, reference, options.rounds))
        except OutOfTime:
            unfinished.append(workload.name)
        except EngineError as error:
            failed.append(workload.name)
            print(f"  {workload.name}: the reference failed: {error}", flush=True)
        else:
            print(report.row(comparisons[-1], bandwidth), flush=True)
            if comparisons[-1].measurements[OURS].failure:
                failed.append(workload.name)

    if options.json:
        results = [report.to_json(comparison, bandwidth) for comparison in comparisons]
        document = setup | {"copy_bandwidth": bandwidth, "skipped": skipped, "out_of_time": unfinished}
        options.json.write_text(json.dumps(document | {"workloads": results}, indent=2) + "\n")
    if unfinished:
        print(f"\nSkipped for lack of time (use --budget or --only): {', '.join(unfinished)}")
    verdicts = [verdict for each in comparisons for verdict in report.verdicts(each, bandwidth).values()]
    peer_failures = sum(bool(m.failure) for each in comparisons for e, m in each.measurements.items() if e != OURS)
    met = f"{verdicts.count('met')} of {len(verdicts)} targets met"
    print(
        f"\n{len(workloads) - len(failed) - len(unfinished)} timed, {len(failed)} failed, {len(unfinished)} out of "
        f"time; {'a dry run judges no target' if options.dry_run else met}; {len(skipped)} peers missing, "
        f"{peer_failures} peer runs failed"
    )
    return int(bool(failed) or not comparisons)


def run_on_gpu(options: argparse.Namespace, workloads: list[Workload]) -> int:
    deadline = time.monotonic() + (options.budget or BUDGET_SECONDS)
    device = "cpu" if options.dry_run else "cuda"
    workers = [GpuWorker(engine, device, deadline) for engine in (*ENGINES, REFERENCE)]
    try:
        return measure(options, workloads, workers)
    except EngineError as error:
        sys.exit(f"error: tracejit cannot run on {device}: {error}")
    finally:
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(GpuWorker.close, workers))
