"""Time tracejit beside its peers. The exit status is 1 if an engine failed or gave a wrong result.

On the GPU, a peer that fails is reported and skipped, and only a failure of tracejit gives that status. A run that
its budget or a signal cuts short has status 3.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import generic, report
from benchmarks.analyses import report as analyses_report
from benchmarks.analyses.run import run_analyses
from benchmarks.engines import ENGINES, usable_cores
from benchmarks.gpu import report as gpu_report
from benchmarks.gpu import results as gpu_results
from benchmarks.results import Results, merge
from benchmarks.run import EXTRAS, run_on_cpu
from benchmarks.streams import report as streams_report
from benchmarks.streams import workloads as streams
from benchmarks.streams.run import run_streams
from benchmarks.timing import ROUNDS, TURN_SECONDS
from benchmarks.workloads import SMALL, WORKLOADS

GPU_BUDGET_SECONDS = 420
GPU_TURN_SECONDS = 0.02
QUICK_ROUNDS = 3
GENERIC_TURN_SECONDS = 0.03
ANALYSIS_CALLS = 40
# What measures and what reports, for each option that replaces the usual run on the CPU.
MODES: dict[str | None, tuple[Callable[..., Results], Callable[[Results], str]]] = {
    None: (run_on_cpu, report.whole),
    "streams": (run_streams, streams_report.whole),
    "generic": (generic.run_generic, generic.whole),
    "analyses": (run_analyses, analyses_report.whole),
}


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    add("--only", action="extend", nargs="+", metavar="NAME", help="suites, or parts of workloads' names")
    add("--skip", action="extend", nargs="+", metavar="NAME", help="the same, to leave out")
    add("--list", action="store_true", help="print the chosen workloads, and run nothing")
    add("--threads", type=int, default=len(usable_cores()), metavar="N", help="default: %(default)s")
    add("--rounds", type=int, metavar="N", help=f"turns of each engine; default: {ROUNDS}")
    add("--seconds", type=float, metavar="S", help=f"of a turn; default: {TURN_SECONDS}, or {GPU_TURN_SECONDS} on cuda")
    add("--engines", nargs="+", metavar="NAME", help="default: all, but no JAX on the GPU; tracejit always runs")
    add("--merge", type=Path, nargs="+", metavar="FILE", help="run nothing, and report on these JSON files")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add = parser.add_argument_group("with --device cpu").add_argument
    only_for = {
        "cpu": [
            add("--streams", action="store_true", help="time streams of calls whose sizes change, compiling included"),
            add("--generic", action="store_true", help="time size-generic kernels against specialised ones"),
            add("--analyses", action="store_true", help="time analyses that call SciPy, pandas and scikit-learn"),
            add("--extras", nargs="*", choices=EXTRAS, help="default: all, but growth only in a whole run"),
            add("--quick", action="store_true", help=f"by default no peers, no extras and {QUICK_ROUNDS} rounds"),
            add("--small", action="store_true", help="small sizes, which show only that everything works"),
            add("--keep", type=Path, metavar="DIR", help="reuse compiled code and references; no cold times"),
            add("--chart", type=Path, metavar="FILE", help="draw the ratios in this .svg or .png file"),
        ]
    }
    add = parser.add_argument_group("with --device cuda").add_argument
    only_for["cuda"] = [
        add("--budget", type=float, metavar="SECONDS", help=f"end the run then; default: {GPU_BUDGET_SECONDS}"),
        add("--profile", action="store_true", help="also print tracejit's time for each kernel"),
        add("--dry-run", action="store_true", help="try every engine's code on the CPU, at tiny sizes"),
    ]
    options = parser.parse_args()
    for device, actions in only_for.items():
        for action in actions:
            if device != options.device and getattr(options, action.dest) is not action.default:
                parser.error(f"{action.option_strings[0]} needs --device {device}")
    return parser, options


def complete(options: argparse.Namespace) -> None:
    """Fill in the defaults that depend on other options. Raises ValueError for a mistake."""
    options.mode = next((mode for mode in MODES if mode and getattr(options, mode)), None)
    apart = {
        "streams": ["generic", "extras", "chart", "keep", "seconds", "quick"],
        "generic": ["extras", "chart"],
        "analyses": ["streams", "generic", "engines", "extras", "chart", "keep", "seconds", "quick"],
    }
    for mode, names in apart.items():
        for name in names:
            if getattr(options, mode) and getattr(options, name):
                raise ValueError(f"--{name} does not go with --{mode}")
    if options.rounds is None:
        usual_rounds = {"streams": 1, "analyses": ANALYSIS_CALLS}.get(options.mode or "", ROUNDS)
        options.rounds = QUICK_ROUNDS if options.quick else usual_rounds
    if options.seconds is None and options.generic:
        options.seconds = GENERIC_TURN_SECONDS
    if options.seconds is None:
        options.seconds = GPU_TURN_SECONDS if options.device == "cuda" else TURN_SECONDS
    if options.budget is None:
        options.budget = GPU_BUDGET_SECONDS
    known, usual = list(ENGINES), [] if options.quick else list(ENGINES)
    if options.device == "cuda":
        from benchmarks.gpu import engines as gpu_engines

        known, usual = list(gpu_engines.ENGINES), list(gpu_engines.PYTORCH)
    options.engines = options.engines or usual
    if unknown := [name for name in options.engines if name not in known]:
        raise ValueError(f"--engines {unknown[0]}: choose from {', '.join(known)}")
    if options.extras is None:
        options.extras = [] if options.quick else [each for each in EXTRAS if each != "growth" or not options.only]
    for name in "budget", "seconds":
        if not 0 < getattr(options, name) < 1e6:
            raise ValueError(f"--{name} must be a positive number of seconds")
    if options.threads < 1 or options.rounds < 1:
        raise ValueError("--threads and --rounds must be at least 1")
    for name in "json", "chart":
        if (file := getattr(options, name)) and (file.is_dir() or not file.parent.is_dir()):
            raise ValueError(f"--{name} {file}: give the name of a file in an existing folder")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart {options.chart}: the name must end in .svg or .png")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib. Install it with `pip install -e '.[bench]'`")
    if options.keep:
        options.keep = options.keep.resolve()  # workers start in another folder
        if options.keep.is_file():
            raise ValueError(f"--keep {options.keep}: give a folder, not a file")


def choose(options: argparse.Namespace) -> list[Any]:
    table: list[Any] = SMALL if options.small else WORKLOADS
    if options.streams:
        table = streams.SMALL if options.small else streams.WORKLOADS
    if options.analyses:
        try:
            from benchmarks.analyses import workloads as analyses
        except ModuleNotFoundError as error:
            raise ValueError(f"--analyses needs {error.name}. Install it with `pip install -e '.[bench]'`") from None
        table = analyses.SMALL if options.small else analyses.WORKLOADS
    if options.device == "cuda":
        # This imports the demo, and so tracejit, which a run on the CPU keeps out of the parent process.
        from benchmarks.gpu import workloads as gpu_workloads

        table = gpu_workloads.TINY if options.dry_run else gpu_workloads.WORKLOADS
    suites = list(dict.fromkeys(each.suite for each in table))

    def matching(option: str, names: list[str]) -> set[str]:
        found: set[str] = set()
        for name in names:
            if not (matches := {each.name for each in table if name == each.suite or name in each.name}):
                choices = ", ".join([*suites, *(each.name for each in table)])
                raise ValueError(f"{option} {name} matches nothing. Choose from: {choices}")
            found |= matches
        return found

    if not (chosen := matching("--only", options.only or suites) - matching("--skip", options.skip or [])):
        raise ValueError("--skip leaves no workload")
    return [workload for workload in table if workload.name in chosen]


def check_kind(options: argparse.Namespace, results: Results) -> None:
    """Raise ValueError if the results come from another mode than this run's."""
    if any(run.get("mode") != options.mode for run in results.runs):
        raise ValueError(
            "--merge needs --streams, --generic or --analyses exactly when its files were measured with it"
        )


def conclude(options: argparse.Namespace, results: Results) -> int:
    results.save(options.json)
    if options.chart:
        from benchmarks.chart import draw

        if not any(row.get("ratio") for row in results.workloads):
            sys.exit("error: there is no chart to draw, because no workload was compared with a peer")
        draw(results, options.chart)
    return int(results.failed)


def main() -> int:
    parser, options = parse_arguments()
    try:
        complete(options)
        workloads = choose(options)
        merged = (gpu_results.merge if options.device == "cuda" else merge)(options.merge) if options.merge else None
        if merged and options.device == "cpu":
            check_kind(options, merged)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{workload.suite:14}{workload.name}" for workload in workloads))
        return 0
    if merged and options.device == "cuda":
        merged.save(options.json)
        print(gpu_report.whole(merged))
        return gpu_results.exit_status(merged)
    run, whole = MODES[options.mode]
    if merged:
        print(whole(merged))
        return conclude(options, merged)
    # Workers inherit this, so all run on the same cores, even an engine that ignores its thread setting.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, usable_cores()[: options.threads])
    if options.device == "cuda":
        from benchmarks.gpu.run import run_on_gpu

        return run_on_gpu(options, workloads)
    return conclude(options, run(options, workloads))


if __name__ == "__main__":
    sys.exit(main())
