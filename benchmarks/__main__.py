"""Time tracejit beside its peers. The exit status is 1 if an engine failed or gave a wrong result.

On the GPU, a peer that fails is reported and skipped, and only a failure of tracejit gives that status.
"""

import argparse
import json
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.gpu import timing as gpu_timing
from benchmarks.timing import ROUNDS, Comparison, compare
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import PEERS, WORKLOADS, Workload


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="a suite, or part of a workload's name; may be repeated"
    )
    parser.add_argument("--threads", type=int, default=len(usable_cores()), metavar="N", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=ROUNDS, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    gpu = parser.add_argument_group("with --device cuda")
    gpu.add_argument(
        "--budget", type=float, metavar="SECONDS", help=f"skip what does not fit; default: {gpu_timing.BUDGET_SECONDS}"
    )
    gpu.add_argument("--dry-run", action="store_true", help="try every engine's code on the CPU, at tiny sizes")
    options = parser.parse_args()
    if options.device == "cpu" and (options.dry_run or options.budget is not None):
        parser.error("--budget and --dry-run need --device cuda")
    if options.budget is not None and not 0 < options.budget < 1e6:
        parser.error("--budget must be a positive number of seconds")
    if options.threads < 1 or options.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json {options.json}: give the name of a file in an existing folder")

    table = WORKLOADS
    if options.device == "cuda":
        # This imports the demo, and so tracejit, which a run on the CPU keeps out of the parent process.
        from benchmarks.gpu import workloads as gpu_workloads

        table = gpu_workloads.TINY if options.dry_run else gpu_workloads.WORKLOADS
    suites = list(dict.fromkeys(each.suite for each in table))
    chosen: set[str] = set()
    for name in options.only or suites:
        matches = {each.name for each in table if name == each.suite or name in each.name}
        if not matches:
            choices = ", ".join([*suites, *(each.name for each in table)])
            parser.error(f"--only {name} matches nothing. Choose from: {choices}")
        chosen |= matches
    return options, [workload for workload in table if workload.name in chosen]


def run_suite(suite: str, workloads: list[Workload], workers: list[Worker], rounds: int) -> list[Comparison]:
    print("\n" + report.heading(suite, [worker.engine for worker in workers]), flush=True)
    comparisons = []
    for workload in workloads:
        comparisons.append(compare(workload, workers, rounds))
        print(report.row(comparisons[-1]), flush=True)
    print(report.footing(comparisons))
    return comparisons


def main() -> int:
    options, workloads = parse_arguments()
    # Workers inherit this, so all run on the same cores, even an engine that ignores its thread setting.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, usable_cores()[: options.threads])
    if options.device == "cuda":
        from benchmarks.gpu.run import run_on_gpu

        return run_on_gpu(options, workloads)
    setup = report.describe_machine() | {"threads": options.threads, "rounds": options.rounds}
    for name, value in setup.items():
        print(f"{name}: {value}", flush=True)

    suites = list(dict.fromkeys(workload.suite for workload in workloads))
    workers: dict[str, Worker] = {}
    versions: dict[str, str] = {}
    skipped: dict[str, str] = {}
    comparisons: list[Comparison] = []
    with ExitStack() as stack:
        for engine in dict.fromkeys([OURS, *(peer for suite in suites for peer in PEERS[suite])]):
            worker = stack.enter_context(closing(Worker(engine, options.threads)))
            try:
                versions |= worker.request("versions")
                workers[engine] = worker
            except EngineError as error:
                if engine == OURS:
                    sys.exit(f"error: tracejit cannot be imported: {error}")
                skipped[engine] = str(error)
                print(f"skipping {engine}: {error}. Install the peers with `pip install -e '.[bench]'`.")
        print("versions: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
        print("\n" + report.LEGEND)
        for suite in suites:
            members = [workload for workload in workloads if workload.suite == suite]
            present = [workers[engine] for engine in (OURS, *PEERS[suite]) if engine in workers]
            comparisons += run_suite(suite, members, present, options.rounds)

    if options.json:
        results = [report.to_json(comparison) for comparison in comparisons]
        document = setup | {"versions": versions, "skipped": skipped, "workloads": results}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(each.failure for comparison in comparisons for each in comparison.measurements.values()))


if __name__ == "__main__":
    sys.exit(main())
