"""Time tracejit beside its peers. The exit status is 1 if an engine failed or gave a wrong result."""

import argparse
import json
import os
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import report
from benchmarks.engines import OURS
from benchmarks.timing import ROUNDS, Comparison, compare
from benchmarks.worker import EngineError, Worker
from benchmarks.workloads import PEERS, WORKLOADS, Workload


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="a suite, or part of a workload's name; may be repeated"
    )
    parser.add_argument("--threads", type=int, default=len(usable_cores()), metavar="N", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=ROUNDS, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    options = parser.parse_args()
    if options.threads < 1 or options.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json {options.json}: give the name of a file in an existing folder")

    chosen: set[str] = set()
    for name in options.only or PEERS:
        matches = {each.name for each in WORKLOADS if name == each.suite or name in each.name}
        if not matches:
            choices = ", ".join([*PEERS, *(each.name for each in WORKLOADS)])
            parser.error(f"--only {name} matches nothing. Choose from: {choices}")
        chosen |= matches
    return options, [workload for workload in WORKLOADS if workload.name in chosen]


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
