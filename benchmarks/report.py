"""The outcome of a run, as tables for people and as JSON."""

import contextlib
import os
import platform
import re
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.engines import OURS
from benchmarks.timing import Comparison

LEGEND = """\
Times are median ms per call. Ratio is the fastest peer's time over tracejit's: above 1, tracejit is ahead.
Spread is the widest gap between one engine's rounds, over its median. GFLOP/s (counted for the textbook
algorithm) and error (against float64, over the largest output) are tracejit's."""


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


def heading(suite: str, engines: list[str]) -> str:
    return _line(suite, [*engines, "ratio", "spread", "GFLOP/s", "error"], len(engines))


def row(comparison: Comparison) -> str:
    measurements, times = comparison.measurements, comparison.times
    count = comparison.workload.program.operation_count()
    spreads = [float(np.ptp(measurements[engine].round_seconds)) / times[engine] for engine in times]
    cells = [f"{1e3 * times[engine]:.3f}" if engine in times else "failed" for engine in measurements]
    cells += [
        f"{comparison.ratio:.2f}x" if comparison.ratio else "-",
        f"{max(spreads):.0%}" if spreads else "-",
        f"{count / times[OURS] / 1e9:.0f}" if count and OURS in times else "-",
        f"{measurements[OURS].error:.0e}" if OURS in times else "-",
    ]
    failures = [f"    {engine}: {each.failure}" for engine, each in measurements.items() if each.failure]
    return "\n".join([_line(f"  {comparison.workload.name}", cells, len(measurements)), *failures])


def footing(comparisons: list[Comparison]) -> str:
    ratios = [comparison.ratio for comparison in comparisons if comparison.ratio]
    if not ratios:
        return "  nothing to compare"
    return f"  geometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x"


def to_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "name": comparison.workload.name,
        "suite": comparison.workload.suite,
        "operation_count": comparison.workload.program.operation_count(),
        "fastest_peer": comparison.fastest_peer,
        "ratio": comparison.ratio,
        "engines": {
            engine: {"seconds": measurement.seconds, **asdict(measurement)}
            for engine, measurement in comparison.measurements.items()
        },
    }


def _line(label: str, cells: list[str], engine_count: int) -> str:
    return label.ljust(30) + "".join(
        cell.rjust(15 if column < engine_count else 9) for column, cell in enumerate(cells)
    )
