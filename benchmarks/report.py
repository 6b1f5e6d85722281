"""The outcome of a run, as tables for people and as JSON."""

import argparse
import contextlib
import os
import platform
import re
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import ENGINES, OURS
from benchmarks.programs import JAX, NUMBA, NUMBA_PARALLEL, NUMPY, TORCH, TORCH_COMPILE
from benchmarks.results import Results, Row, mean_ratio, ratio_to
from benchmarks.timing import Comparison
from benchmarks.workloads import COMPARED_APART

LEGEND = """\
Times are median ms per call. Ratio is the fastest peer's time over tracejit's: above 1, tracejit is ahead. A star
marks a ratio for which some peer did not run. Spread is the wider gap between the rounds of either, over its median.
The rest is tracejit's: its share of the FMA peak (counting the textbook algorithm) or of a copy of as many bytes, its
speed over that of one thread, and its relative error against float64."""
COSTS_LEGEND = """\
Cold is seconds of compiling and the first call, with an empty cache and the compiler started. Warm is seconds from
importing tracejit to the first result, in a new process with a full cache. Memory is the peak MB that calls add."""
WHOLE_PROGRAMS_LEGEND = """\
Whole programs have a ratio to each peer, then the seconds of tracejit's first call and of numba's, with empty caches.
The error is against NumPy, or for loops against numba."""
MEGABYTE = 1 << 20
_SHORT_NAMES = {NUMPY: "numpy", NUMBA: "numba", NUMBA_PARALLEL: "prange"}


def describe_machine() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        details = Path("/proc/cpuinfo").read_text()
        if model := re.search(r"^model name\s*: (.+)", details, re.MULTILINE):
            processor = model[1]
        if extension := next((flag for flag in ("avx512f", "avx2", "asimd") if flag in details.split()), None):
            processor += f" ({extension})"
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    return {
        "processor": f"{processor}, {os.cpu_count()} logical cores",
        "system": platform.platform(),
        "python": platform.python_version(),
        "blas": f"{blas.get('name', 'unknown')} {blas.get('version', '')}".strip(),
    }


def describe_run(options: argparse.Namespace) -> dict[str, Any]:
    started = datetime.now(UTC).isoformat(timespec="milliseconds")
    return (
        describe_machine()
        | {"started": started}
        | {name: vars(options)[name] for name in ("mode", "threads", "rounds")}
    )


def to_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "name": comparison.workload.name,
        "suite": comparison.workload.suite,
        "operation_count": comparison.workload.program.operation_count(),
        "fastest_peer": comparison.fastest_peer,
        "ratio": comparison.ratio,
        "ratios": comparison.ratios,
        "engines": {
            engine: {"seconds": measurement.seconds, **asdict(measurement)}
            for engine, measurement in comparison.measurements.items()
        },
    }


def setup(run: Row) -> str:
    lines = [
        f"{name}: {run[name]}" for name in ("started", "processor", "system", "python", "blas", "threads", "rounds")
    ]
    lines.append("versions: " + ", ".join(f"{name} {version}" for name, version in run["versions"].items()))
    lines.append(f"FMA peak: {run['peak_operations'] / 1e9:.0f} GFLOP/s")
    if starts := run["compiler_start_seconds"]:
        times = ", ".join(f"{engine} {seconds:.2f} s" for engine, seconds in starts.items() if engine in ENGINES)
        lines.append(f"starting the compiler on a trivial function: {times}")
    for engine, reason in run["skipped"].items():
        lines.append(f"skipping {engine}: {reason}. Install the peers with `pip install -e '.[bench]'`.")
    return "\n".join(lines)


def heading(suite: str, engines: list[str]) -> str:
    if suite in COMPARED_APART:
        titles = [
            *(f"vs {_SHORT_NAMES[peer]}" for peer in COMPARED_APART[suite]),
            "spread",
            "first",
            "numba's",
            "error",
        ]
        return f"{WHOLE_PROGRAMS_LEGEND}\n\n{_line(suite, engines, titles)}"
    return _line(suite, engines, ["ratio", "spread", "share", "threads", "error"])


def timings(row: Row, engines: list[str]) -> str:
    times = [
        "failed" if engine in row["failures"] else _milliseconds(engine_figure(row, engine, "seconds"))
        for engine in engines
    ]
    spreads = [
        np.ptp(engine_figure(row, engine, "round_seconds")) / seconds
        for engine in (OURS, row.get("fastest_peer", OURS))
        if (seconds := engine_figure(row, engine, "seconds"))
    ]
    figures = [
        _cell(row.get("ratio"), "{:.2f}x*" if lacks_peers(row) else "{:.2f}x"),
        _cell(max(spreads, default=None), "{:.0%}"),
        _cell(row["peak_share"], "{:.0%} FMA") if "peak_share" in row else _cell(row.get("copy_share"), "{:.0%} copy"),
        _cell(_quotient(row.get("one_thread", {}).get("seconds"), engine_figure(row, OURS, "seconds")), "{:.2f}x"),
        _cell(engine_figure(row, OURS, "error"), "{:.0e}"),
    ]
    if row["suite"] in COMPARED_APART:
        figures[2:4] = [_cell(engine_figure(row, engine, "first_seconds"), "{:.2f}") for engine in (OURS, NUMBA)]
        figures[:1] = [_cell(ratio_to(row, peer), "{:.2f}x") for peer in COMPARED_APART[row["suite"]]]
    return "\n".join([_line(f"  {row['name']}", times, figures), *_failures(row)])


def lacks_peers(row: Row) -> bool:
    return bool(row.get("absent_peers") or row["failures"].keys() & ENGINES.keys())


def closing(results: Results) -> str:
    """Return what follows the timings: the costs other than a call's time, and the summary."""
    lines = []
    if costs := [line for row in results.workloads if (line := _costs(row))]:
        titles = ["cold", "cold " + TORCH_COMPILE, "cold " + JAX, "warm", "memory", "memory " + TORCH]
        lines += ["", COSTS_LEGEND, "", _line("costs", titles, [], 19), *costs]
    lines.append("")
    for suite, rows in results.suites.items():
        lines += _summary(suite, rows)
        if peers := COMPARED_APART.get(suite):
            lines += [line for peer in peers for line in _summary(f"{suite} against {peer}", rows, peer)]
            if firsts := [
                (seconds, row["name"]) for row in rows if (seconds := engine_figure(row, OURS, "first_seconds"))
            ]:
                lines.append("{}: the longest first call took {:.2f} s ({})".format(suite, *max(firsts)))
    shares = {
        row["name"]: share
        for row in results.workloads
        if (
            share := _quotient(
                engine_figure(row, OURS, "first_seconds"), engine_figure(row, TORCH_COMPILE, "first_seconds")
            )
        )
    }
    if shares:
        worst = max(shares, key=shares.__getitem__)
        lines.append(f"cold compile: at most {shares[worst]:.2f} of {TORCH_COMPILE}'s ({worst})")
    for row in results.workloads:
        if row.get("call_overhead"):
            times = [
                f"{name} {1e6 * each['seconds']:.2f} us" for name, each in row["engines"].items() if each["seconds"]
            ]
            lines.append(f"a cached call ({row['name']}): {', '.join(times)}")
    if growth := results.growth:
        for kind in [kind for kind in ("calls", "shapes") if kind in growth]:
            readings = ", ".join(f"{size / MEGABYTE:.1f}" for size in growth[kind]["resident_bytes"])
            lines.append(f"resident MB over {growth[kind]['count']:,} {kind}: {readings}")
        lines += _failures(growth)
    if failed := [row["name"] for row in results.workloads if row["failures"]]:
        lines.append(f"failures in: {', '.join(failed)}")
    return "\n".join(lines)


def whole(results: Results) -> str:
    """Return what a run prints as it goes, from saved results."""
    parts = [*map(setup, results.runs), LEGEND]
    for suite, rows in results.suites.items():
        engines = [engine for engine in ENGINES if any(engine in row["engines"] for row in rows)]
        parts.append("\n".join([heading(suite, engines), *(timings(row, engines) for row in rows)]))
    return "\n\n".join(parts) + "\n" + closing(results)


def _summary(title: str, rows: list[Row], peer: str | None = None) -> list[str]:
    compared = [(ratio, row["name"], lacks_peers(row)) for row in rows if (ratio := ratio_to(row, peer))]
    if not compared:
        return []
    (lowest, name, _), starred = min(compared), 0 if peer else sum(lacks for *_, lacks in compared)
    line = (
        f"{title}: geometric mean {mean_ratio(rows, peer):.2f}x over {len(compared)} of {len(rows)} rows, lowest "
        f"{lowest:.2f}x ({name})"
    )
    return [f"{line}; {starred} without some peer" if starred else line]


def _costs(row: Row) -> str | None:
    seconds = [engine_figure(row, engine, "first_seconds") for engine in (OURS, TORCH_COMPILE, JAX)]
    seconds.append(row.get("warm_start", {}).get("seconds"))
    sizes = [_quotient(row.get("peak_bytes", {}).get(engine), MEGABYTE) for engine in (OURS, TORCH)]
    cells = [_cell(each, "{:.2f}") for each in seconds] + [_cell(each, "{:.0f}") for each in sizes]
    return _line(f"  {row['name']}", cells, [], 19) if any([*seconds, *sizes]) else None


def _failures(row: Row) -> list[str]:
    return [f"    {what}: {reason}" for what, reason in row["failures"].items()]


def engine_figure(row: Row, engine: str, name: str) -> Any:
    """Return one figure of one engine on a workload, or None if that engine did not run."""
    return row["engines"].get(engine, {}).get(name)


def _quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:.{4 if seconds < 1e-3 else 2}f}"


def _line(label: str, times: list[str], figures: list[str], width: int = 14) -> str:
    return label.ljust(30) + "".join([*(cell.rjust(width) for cell in times), *(cell.rjust(10) for cell in figures)])
