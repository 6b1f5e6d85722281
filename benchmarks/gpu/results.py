"""The figures of runs on the GPU as they are kept in JSON, and the targets that they are held to.

A workload's row has the figures of each engine: its `round_seconds`, `first_seconds`, `error`, `failure` and `run`.
"""

from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.engines import OURS
from benchmarks.programs import JAX
from benchmarks.results import Results, Row

# Targets for an H100. A ratio is the time of PyTorch's fastest mode, eager or compiled, over tracejit's.
TARGET_COPY_SHARE, TARGET_RATIO, TARGET_MEAN = 0.85, 0.9, 1.2

# Failures that are no fault of the engine. Every engine starts as UNFINISHED, so a file is true whenever a run ends.
UNFINISHED, MISSING = "cut short", "missing"
FAILED_STATUS, CUT_SHORT_STATUS = 1, 3


def engines_of(results: Results) -> list[str]:
    return list(dict.fromkeys(engine for row in results.workloads for engine in row["engines"]))


def seconds_of(row: Row, engine: str) -> float | None:
    """Return an engine's median call, if it gave the right result."""
    figures = row["engines"].get(engine)
    return median(figures["round_seconds"]) if figures and not figures["failure"] else None


def absence(row: Row, engine: str) -> str:
    """Say in a word or two why an engine has no time, or nothing if it has one or was not asked for one."""
    failure = row["engines"].get(engine, {}).get("failure")
    return failure if failure in (UNFINISHED, MISSING) else "failed" if failure else ""


def _peers(row: Row) -> list[str]:
    return [engine for engine in row["engines"] if engine not in (OURS, JAX)]


def lacks_peers(row: Row) -> bool:
    return any(absence(row, peer) for peer in _peers(row))


def ratio(row: Row) -> float | None:
    ours, theirs = seconds_of(row, OURS), [seconds for peer in _peers(row) if (seconds := seconds_of(row, peer))]
    return min(theirs) / ours if ours and theirs else None


def mean_ratio(results: Results) -> float | None:
    ratios = [each for row in results.workloads if (each := ratio(row))]
    return geometric_mean(ratios) if ratios else None


def copy_share(results: Results, row: Row) -> float | None:
    """Return tracejit's bandwidth on a memory-bound workload, over that of a copy in the same run."""
    seconds = seconds_of(row, OURS)
    (bandwidth,) = [run["copy_bandwidth"] for run in results.runs if run["started"] == row["engines"][OURS]["run"]]
    return row["bytes_moved"] / seconds / bandwidth if row["bytes_moved"] and seconds and bandwidth else None


def rate(results: Results, row: Row) -> str:
    if share := copy_share(results, row):
        return f"{share:.0%} of a copy"
    seconds = seconds_of(row, OURS)
    return f"{row['operation_count'] / seconds / 1e12:.1f} TFLOP/s" if row["operation_count"] and seconds else ""


def verdicts(results: Results, row: Row) -> dict[str, str]:
    """Return each target of a workload, with "met", "missed" or "unknown"."""
    judged = {f"{TARGET_RATIO}x": verdict(ratio(row), TARGET_RATIO, is_complete=not lacks_peers(row))}
    if row["bytes_moved"]:
        judged[f"{TARGET_COPY_SHARE:.0%}"] = verdict(copy_share(results, row), TARGET_COPY_SHARE)
    return judged


def verdict(figure: float | None, target: float, is_complete: bool = True) -> str:
    """Judge a figure. One that is not complete could still fall, so it cannot be said to meet its target."""
    if figure is not None and figure < target:
        return "missed"
    return "met" if figure is not None and is_complete else "unknown"


def failed(results: Results) -> list[str]:
    """Return the workloads on which tracejit failed."""
    return [row["name"] for row in results.workloads if absence(row, OURS) in ("failed", MISSING)]


def unfinished(results: Results) -> list[str]:
    return [row["name"] for row in results.workloads if any(absence(row, e) == UNFINISHED for e in row["engines"])]


def exit_status(results: Results) -> int:
    return FAILED_STATUS if failed(results) else CUT_SHORT_STATUS if unfinished(results) else 0


def merge(files: list[Path]) -> Results:
    """Combine the parts of a benchmark. An engine's later figures on a workload replace its earlier ones."""
    parts = [Results.read(file) for file in files]
    devices = {run.get("device", "cpu") for part in parts for run in part.runs} - {None}
    if len(devices) > 1 or any("copy_bandwidth" not in run for part in parts for run in part.runs):
        raise ValueError(f"only runs of --device cuda on one kind of GPU can be merged: {'; '.join(sorted(devices))}")
    rows: dict[str, Row] = {}
    for row in [row for part in parts for row in part.workloads]:
        engines = rows.setdefault(row["name"], row)["engines"]
        for engine, figures in row["engines"].items():
            if engine not in engines or figures["failure"] not in (UNFINISHED, MISSING):
                engines[engine] = figures
    used = {figures["run"] for row in rows.values() for figures in row["engines"].values()}
    runs = {run["started"]: run for part in parts for run in part.runs if run["started"] in used}
    return Results(
        list(runs.values()), [row for suite in Results([], list(rows.values())).suites.values() for row in suite]
    )
