"""Write the manual's performance tables from the measurements in `benchmarks/recorded`.

A page marks the place of a table with the two lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path
from statistics import median

from benchmarks import generic
from benchmarks.analyses import report as analyses
from benchmarks.engines import ENGINES, OURS
from benchmarks.gpu import results as gpu
from benchmarks.importers import report as importers
from benchmarks.markdown import ENGINE_TITLES, markdown, number, ratio_cell
from benchmarks.programs import JAX, NUMBA, TORCH, TORCH_COMPILE
from benchmarks.report import MEGABYTE, engine_figure, lacks_peers
from benchmarks.results import Results, Row, mean_ratio, merge, ratio_to
from benchmarks.streams import report as streams
from benchmarks.worker import ROOT
from benchmarks.workloads import COMPARED_APART, LOOPS, WHOLE_PROGRAMS

RECORDED = ROOT / "benchmarks/recorded"
PAGES = ROOT / "README.md", ROOT / "docs/reference/performance.md"
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

SUITE_TITLES = {
    "inference": "Inference of convolutional networks",
    "transformers": "Attention, encoders and a GPT's training step",
    "training": "A training step",
    "fusion": "Fused loops: softmax, layer norm, Adam, stencils",
    "matmul": "Matrix multiplication",
    "transforms": "Per-example gradients, Jacobians and Hessians",
    "checkpoint": "A deep gradient, with and without checkpoints",
    WHOLE_PROGRAMS: "Scientific programs",
    LOOPS: "Python loops over elements",
}


def machine(results: Results) -> str:
    """Describe the machine and the versions of everything that was timed."""
    first = results.runs[0]
    versions = {name: version for run in results.runs for name, version in run["versions"].items()}
    peak = median(run["peak_operations"] for run in results.runs)
    rows = [
        ("Processor", f"{first['processor']}, with a peak of {peak / 1e9:.0f} GFLOP/s"),
        ("Threads", str(first["threads"])),
        ("Python", first["python"]),
        ("Packages", ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))),
        ("BLAS", first["blas"]),
    ]
    return markdown(["Measured on", ", ".join(sorted({run["started"][:10] for run in results.runs}))], rows, labels=2)


def commands(results: Results) -> str:
    """List the command that repeats each run."""
    rows = []
    for run in results.runs:
        suites = " ".join(dict.fromkeys(row["suite"] for row in results.workloads if row["run"] == run["started"]))
        options = f"--only {suites} --rounds {run['rounds']} --seconds {run['turn_seconds']}"
        extras = ["--extras", *run["extras"]] if "extras" in run else []
        rows.append(f"`python -m benchmarks {' '.join([options, *extras])}`")
    return markdown(["Command"], [[row] for row in dict.fromkeys(rows)])


def summary(results: Results) -> str:
    """Give the geometric mean and the worst ratio of each suite."""
    rows = []
    for suite in sorted(results.suites, key=list(SUITE_TITLES).index):
        for peer in COMPARED_APART.get(suite, (None,)):
            ratios = [ratio for row in results.suites[suite] if (ratio := ratio_to(row, peer))]
            if ratios:
                against = ENGINE_TITLES[peer] if peer else "The fastest peer"
                mean = mean_ratio(results.suites[suite], peer)
                rows.append([SUITE_TITLES[suite], against, str(len(ratios)), f"{mean:.2f}x", f"{min(ratios):.2f}x"])
    return markdown(["Workloads", "Against", "Count", "Mean speed-up", "Worst"], rows, labels=2)


def timings(rows: list[Row]) -> str:
    """Give each engine's milliseconds for the workloads of one suite, and the ratios."""
    peers: tuple[str | None, ...] = COMPARED_APART.get(rows[0]["suite"], (None,))
    titles = ["Workload", *(ENGINE_TITLES[engine] for engine in ENGINES)]
    titles += [f"Over {ENGINE_TITLES[peer]}" if peer else "Ratio" for peer in peers]

    def cells(row: Row) -> list[str]:
        alone, together = row.get("one_thread", {}).get("seconds"), engine_figure(row, OURS, "seconds")
        return [
            row["name"],
            *(number(engine_figure(row, engine, "seconds"), 1e3) for engine in ENGINES),
            *(ratio_cell(ratio_to(row, peer), starred=not peer and lacks_peers(row)) for peer in peers),
            number(alone / together) if alone and together else "",
        ]

    return markdown([*titles, "Over one thread"], map(cells, rows))


def starts(results: Results) -> str:
    """Give the seconds to a first result, cold and warm, for the networks and the whole programs."""
    compilers = OURS, TORCH_COMPILE, JAX, NUMBA
    titles = ["Workload", *(f"Cold, {ENGINE_TITLES[engine]}" for engine in compilers), "Warm, tracejit"]
    rows = [
        [
            row["name"],
            *(number(engine_figure(row, engine, "first_seconds")) for engine in compilers),
            number(row.get("warm_start", {}).get("seconds")),
        ]
        for row in results.workloads
        if row["suite"] in ("inference", "transformers", "training", *COMPARED_APART) or row.get("call_overhead")
    ]
    once: dict[str, list[float]] = {engine: [] for engine in compilers}
    for run in results.runs:
        for engine in once.keys() & run["compiler_start_seconds"].keys():
            once[engine].append(run["compiler_start_seconds"][engine])
    rows.insert(0, ["Starting the compiler", *(number(median(each)) if each else "" for each in once.values()), ""])
    return markdown(titles, rows)


def memory(results: Results) -> str:
    """Give the megabytes that calls add to the peak, and the resident size of a long-running process."""
    rows = [
        [f"{row['name']}, peak", *(number(row["peak_bytes"].get(engine), 1 / MEGABYTE) for engine in (OURS, TORCH))]
        for row in results.workloads
        if "peak_bytes" in row
    ]
    for kind in "calls", "shapes":
        if results.growth and kind in results.growth:
            sizes = results.growth[kind]["resident_bytes"]
            change = f"{number(sizes[0], 1 / MEGABYTE)} to {number(sizes[-1], 1 / MEGABYTE)}"
            rows.append([f"Resident, over {results.growth[kind]['count']:,} {kind}", change, ""])
    return markdown(["Megabytes", ENGINE_TITLES[OURS], ENGINE_TITLES[TORCH]], rows)


def lengths(programs: dict[str, dict[str, Row]]) -> str:
    """Give the seconds of compiling by the number of operations, from the JSON of `benchmarks.length`."""
    counts = list(next(iter(programs.values())))
    rows = [
        [name, *(number(costs[count]["seconds"]) for count in counts), str(costs[counts[-1]]["kernels"])]
        for name, costs in programs.items()
    ]
    return markdown(["Program", *(f"{int(count):,}" for count in counts), "Kernels"], rows)


def mode_machine(results: Results) -> str:
    """Describe the machine and the versions of everything that ran the streams or the analyses."""
    first = results.runs[0]
    versions = {name: version for run in results.runs for name, version in run["versions"].items()}
    rows = [
        ("Processor", first["processor"]),
        ("Packages", ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))),
        ("Command", "`python -m benchmarks --{mode} --threads {threads} --rounds {rounds}`".format(**first)),
    ]
    return markdown(["Measured on", ", ".join(sorted({run["started"][:10] for run in results.runs}))], rows, labels=2)


def gpu_machine(results: Results) -> str:
    """Describe the GPU and the versions of everything that was timed on it."""
    first = results.runs[0]
    versions = {name: version for run in results.runs for name, version in run["versions"].items()}
    bandwidth = median(run["copy_bandwidth"] for run in results.runs if run["copy_bandwidth"])
    rows = [
        ("GPU", f"{first['device']}, which copies {bandwidth / 1e9:,.0f} GB/s, read plus written"),
        ("Processor", first["processor"]),
        ("Python", first["python"]),
        ("Packages", ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))),
        *(("Command", f"`{run['command']}`") for run in results.runs),
    ]
    return markdown(["Measured on", ", ".join(sorted({run["started"][:10] for run in results.runs}))], rows, labels=2)


def gpu_timings(results: Results) -> str:
    """Give each engine's microseconds on the GPU, the ratio to PyTorch's fastest mode, and tracejit's rate."""
    engines = gpu.engines_of(results)

    def cells(row: Row) -> list[str]:
        times = [number(gpu.seconds_of(row, engine), 1e6) or gpu.absence(row, engine) for engine in engines]
        return [row["name"], *times, ratio_cell(gpu.ratio(row), gpu.lacks_peers(row)), gpu.rate(results, row)]

    titles = ["Workload", *(ENGINE_TITLES.get(engine, engine) for engine in engines), "Ratio", "Rate"]
    mean = ["Geometric mean", *[""] * len(engines), ratio_cell(gpu.mean_ratio(results)), ""]
    return markdown(titles, [*map(cells, results.workloads), mean])


def tables(folder: Path = RECORDED) -> dict[str, str]:
    """Return every table by name. Raises ValueError if one section's measurements come from two machines."""
    results, length = merge([folder / "suites.json"]), json.loads((folder / "length.json").read_text())
    loops = merge([folder / "loops.json"])
    if length["processor"] != loops.runs[0]["processor"]:
        raise ValueError(f"length.json and loops.json in {folder} come from different machines. Measure both on one.")
    on_gpu = gpu.merge([folder / "gpu.json"]) if (folder / "gpu.json").exists() else None
    files = [folder / f"{mode}.json" for mode in ("streams", "generic", "analyses")]
    streamed, resized, analysed = (merge([file]) if file.exists() else None for file in files)
    return {
        **importers.tables(json.loads((folder / "importers.json").read_text())),
        **({"streams_machine": mode_machine(streamed), **streams.tables(streamed)} if streamed else {}),
        **({"generic_summary": generic.summary(resized), "generic": generic.table(resized)} if resized else {}),
        **({"gpu_machine": gpu_machine(on_gpu), "gpu": gpu_timings(on_gpu)} if on_gpu else {}),
        **{table.__name__: table(results) for table in (machine, commands, starts, memory)},
        **{f"loops_{table.__name__}": table(loops) for table in (machine, commands, starts)},
        **dict.fromkeys([*SUITE_TITLES, "analyses"], "These workloads have not been recorded."),
        **({"analyses": f"{mode_machine(analysed)}\n\n{analyses.table(analysed)}"} if analysed else {}),
        **{suite: timings(rows) for suite, rows in (results.suites | loops.suites).items()},
        "summary": summary(Results([], results.workloads + loops.workloads)),
        "lengths": lengths(length["programs"]),
    }


def filled(text: str, named: dict[str, str]) -> str:
    """Return the text of a page with the current table in each marked place."""
    return MARKED.sub(lambda place: f"{place[1]}\n{named[place[2]]}\n\n{place[3]}", text)


if __name__ == "__main__":
    current = tables()
    for page in PAGES:
        page.write_text(filled(page.read_text(), current))
