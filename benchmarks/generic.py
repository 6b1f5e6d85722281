"""Times size-generic kernels against specialised ones: `python -m benchmarks --generic`.

Each workload is compiled twice in one process. One function only ever sees the workload's shapes. The other is first
called at two smaller sizes, so those shapes then run on a symbolic trace. Both must give the same bits.
"""

import argparse
import contextlib
import dataclasses
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from benchmarks import checkpointing, fusion, networks, programs, training, transformers, transforms, worker
from benchmarks.engines import KEEP_FREED_MEMORY, OURS
from benchmarks.markdown import markdown, number
from benchmarks.programs import Program
from benchmarks.report import describe_run
from benchmarks.results import Results, Row
from benchmarks.run import recording
from benchmarks.whole_programs import WholeProgram
from benchmarks.workloads import Workload

# The sizes that change, by the first class that a program belongs to.
_CHANGING: dict[Any, tuple[str, ...]] = {
    fusion.LayerNorm | programs.Matmul | transforms.Hessian | checkpointing.ResidualGradient: ("rows",),
    programs.MatrixFunction: ("rows", "columns"),
    fusion.PairwiseDistances: ("points", "others"),
    fusion.Tiny | fusion.LongFormula: ("size",),
    programs.ConvBlock | networks.Network | training.Mlp: ("batch",),
    transforms.PerExampleGradients | transforms.HessianProduct: ("batch",),
    transforms.Jacobian: ("points",),
    transforms.RecurrentGradient | transforms.OdeGradient: ("steps",),
    transformers.Attention | transformers.Bert: ("length",),
    transformers.Vit | transformers.GptStep: ("batch",),
}


def changing(program: Any) -> tuple[str, ...]:
    """Return the names of the sizes that change. A single picture changes its side, unless a dense layer fixes it."""
    if isinstance(program, WholeProgram):
        return ("first size",)
    is_convolutional = isinstance(program, programs.ConvBlock | networks.Network)
    if is_convolutional and program.batch == 1 and getattr(program, "name", None) != "vgg16":
        return ("side",)
    return next(names for kind, names in _CHANGING.items() if isinstance(program, kind))


def other_arguments(program: Any, held: tuple[Any, ...], step: int) -> tuple[Any, ...]:
    """Return arguments for a program's function, with its sizes `step` less, or more where they are small already."""

    def other(size: int) -> int:
        if size == getattr(program, "side", None):
            return size + step * (32 if getattr(program, "name", None) == "yolov2" else 1)  # as that model requires
        return size + step if size <= 4 else size - step

    if isinstance(program, WholeProgram):
        application = program.application
        first, *rest = application.small_sizes if program.small else application.sizes
        return application.make(
            other(first), *[other(x) if program.name == "lu" else x for x in rest]
        )  # which is square
    resized = dataclasses.replace(program, **{name: other(getattr(program, name)) for name in changing(program)})
    return *([state] if (state := resized.state()) else held), *resized.inputs()


class Server(worker.Server):
    def compare(self, program: Program, folder: Path, rounds: int, seconds: float) -> Row:
        program = program.stored(folder)
        specialised, generic = sides = [worker.Server(OURS, self.threads) for _ in range(2)]
        for side in sides:
            side.load(program, folder / "cache")
            side.prepared = side.start()
        for step in 2, 1:
            generic.prepared.compiled(*other_arguments(program, generic.prepared.held, step))
        times: list[list[float]] = [[], []]
        for side in sides:
            side.prepared.call()
        for round_number in range(rounds):
            for position in (1, 0) if round_number % 2 else (0, 1):
                times[position].append(sides[position].time_calls(seconds))
        traces = generic.prepared.compiled.cache_info().misses
        expected, actual = specialised.finish(), generic.finish()
        # Rrelu's generator has made more draws on one side.
        for name in ["kept"] if isinstance(program, fusion.Rrelu) else expected:
            if not np.array_equal(actual[name], expected[name], equal_nan=True):
                raise worker.EngineError(f"wrong result: the generic kernels give other bits ({name})")
        return {
            "changing": changing(program),
            "traces": traces,
            "specialised_seconds": median(times[0]),
            "generic_seconds": median(times[1]),
            "slowdown": median(after / before for before, after in zip(*times)),
        }


class Worker(worker.Worker):
    def command(self) -> list[str]:
        return [sys.executable, "-m", __name__, self.engine, str(self.threads)]


def table(results: Results) -> str:
    """Give both times of each workload, and the generic one over the specialised one."""
    rows = [
        [
            row["name"],
            ", ".join(row["changing"]),
            str(row["traces"]),
            *(number(row[f"{side}_seconds"], 1e3) for side in ("specialised", "generic")),
            f"{row['slowdown']:.2f}",
        ]
        for row in results.workloads
        if not row["failures"]
    ]
    return markdown(["Workload", "Sizes that change", "Traces", "Specialised, ms", "Generic, ms", "Slowdown"], rows, 2)


def summary(results: Results) -> str:
    """Give the geometric mean of each suite and of all, and that of the workloads whose third size took no trace."""

    def figures(rows: list[Row]) -> list[str]:
        slowdowns = [row["slowdown"] for row in rows if not row["failures"]]
        if not slowdowns:
            return ["0", "", ""]
        return [str(len(slowdowns)), f"{geometric_mean(slowdowns):.2f}", f"{max(slowdowns):.2f}"]

    shared = [row for row in results.workloads if row.get("traces", 3) < 3]
    groups = results.suites | {"All": results.workloads, "All whose third size took no trace": shared}
    rows = [[name, *figures(members)] for name, members in groups.items()]
    return markdown(["Workloads", "Count", "Mean slowdown", "Worst"], rows)


def whole(results: Results) -> str:
    return f"\n{table(results)}\n\n{summary(results)}"


def run_generic(options: argparse.Namespace, workloads: list[Workload]) -> Results:
    """Measure the workloads. Each row is printed and saved as soon as it is complete."""
    results = Results([setup := describe_run(options) | {"turn_seconds": options.seconds}])
    with tempfile.TemporaryDirectory(prefix="tracejit-generic-") as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        variables = {"TRACEJIT_CACHE_DIR": str(folder / "cache")} | KEEP_FREED_MEMORY
        with contextlib.closing(Worker(OURS, options.threads, variables)) as process:
            for workload in workloads:
                row: Row = {"name": workload.name, "suite": workload.suite, "run": setup["started"], "failures": {}}
                with recording(row, OURS):
                    row |= process.request("compare", workload.program, folder, options.rounds, options.seconds)
                results.workloads.append(row)
                results.save(options.json)
                outcome = row["failures"].get(OURS) or f"{row['slowdown']:.2f}, with {row['traces']} traces"
                print(f"{workload.name}: {outcome}", flush=True)
    print(whole(results))
    return results


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        worker.serve(Server(sys.argv[1], int(sys.argv[2])))
