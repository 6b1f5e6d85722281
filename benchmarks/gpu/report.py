"""The GPU tables, with each target beside the figure that it applies to."""

from statistics import median
from textwrap import indent

from benchmarks.engines import OURS
from benchmarks.gpu import results as gpu
from benchmarks.results import Results, Row

LEGEND = """\
Times are median microseconds per call, for calls queued back to back on inputs that rotate through device memory.
reduce-overhead is torch.compile with CUDA graphs; its time includes copying each input into the graph's own buffer.
Every engine may use TF32 (for tracejit, precision="fast") in the tf32 rows, the demo network and ResNet-50 only.
Ratio is the time of PyTorch's fastest mode over tracejit's: above 1, tracejit is ahead. A star marks one for which a
mode did not run. Spread is the widest gap between one engine's rounds, over its median. The rest is tracejit's: its
rate, its error against float64, and the seconds of its first call, beside other compilers. Targets are for an H100."""


def heading(engines: list[str]) -> str:
    return _line("", dict(zip(engines, engines)), ["ratio", "spread", "error", "first"], "rate", "targets")


def timings(results: Results, row: Row) -> str:
    """Return a workload's line, and one for each thing that went wrong."""
    ours, ratio = row["engines"][OURS], gpu.ratio(row)
    rounds = [each["round_seconds"] for each in row["engines"].values() if not each["failure"]]
    figures = [
        f"{ratio:.2f}x{'*' if gpu.lacks_peers(row) else ''}" if ratio else "-",
        f"{max((max(each) - min(each)) / median(each) for each in rounds):.0%}" if rounds else "-",
        f"{ours['error']:.0e}" if "error" in ours else "-",
        f"{ours['first_seconds']:.1f}" if "first_seconds" in ours else "-",
    ]
    times = {
        engine: f"{1e6 * seconds:.1f}" if (seconds := gpu.seconds_of(row, engine)) else gpu.absence(row, engine) or "-"
        for engine in gpu.engines_of(results)
    }
    targets = ", ".join(f"{goal} {verdict}" for goal, verdict in gpu.verdicts(results, row).items())
    lines = [_line(row["name"], times, figures, gpu.rate(results, row) or "-", targets)]
    for engine, each in row["engines"].items():
        if gpu.absence(row, engine) == "failed":
            took = f"; a call took {1e6 * median(each['round_seconds']):.1f} us" if "round_seconds" in each else ""
            lines.append(f"    {engine}: {each['failure']}{took}")
        elif not each.get("had_the_card", True):
            lines.append(f"    {engine}: another process was using the card")
    return "\n".join(lines)


def progress(results: Results, row: Row) -> str:
    """Return what is printed as a workload ends: its timings, and its profile if one was asked for."""
    profile = row["engines"][OURS].get("profile")
    return timings(results, row) + (f"\n{indent(profile, '      ')}\n" if profile else "")


def setup(run: Row) -> str:
    lines = [f"{name}: {run[name]}" for name in ("started", "device", "processor", "python")]
    lines.append("versions: " + ", ".join(f"{name} {version}" for name, version in run["versions"].items()))
    if run["copy_bandwidth"]:
        lines.append(f"copy bandwidth: {run['copy_bandwidth'] / 1e9:.0f} GB/s, read plus written")
    if run["device"] == "cpu":
        lines.append("This is a dry run on the CPU at tiny sizes. Its figures mean nothing.")
    return "\n".join([*lines, *(f"skipping {library}: {reason}" for library, reason in run["skipped"].items())])


def closing(results: Results) -> str:
    rows, mean = results.workloads, gpu.mean_ratio(results)
    failed, unfinished = gpu.failed(results), gpu.unfinished(results)
    compared = [row for row in rows if gpu.ratio(row)]
    verdicts = [verdict for row in rows for verdict in gpu.verdicts(results, row).values()]
    is_complete = len(compared) == len(rows) and not any(map(gpu.lacks_peers, rows))
    verdicts.append(gpu.verdict(mean, gpu.TARGET_MEAN, is_complete))
    lines = []
    if mean:
        lines.append(f"geometric mean {mean:.2f}x over {len(compared)} rows: {gpu.TARGET_MEAN}x {verdicts[-1]}")
    if unfinished:
        lines.append(f"CUT SHORT. Run the rest with --only {' '.join(unfinished)}")
    peer_failures = sum(gpu.absence(row, e) == "failed" for row in rows for e in row["engines"] if e != OURS)
    lines.append(
        f"{sum(bool(gpu.seconds_of(row, OURS)) for row in rows)} timed, {len(failed)} failed, {len(unfinished)} cut "
        f"short; {verdicts.count('met')} of {len(verdicts)} targets met; {peer_failures} peer runs failed"
    )
    return "\n".join(lines)


def whole(results: Results) -> str:
    lines = [timings(results, row) for rows in results.suites.values() for row in rows]
    table = "\n".join([heading(gpu.engines_of(results)), *lines])
    return "\n\n".join([*map(setup, results.runs), LEGEND, table, closing(results)])


def _line(label: str, times: dict[str, str], figures: list[str], rate: str, targets: str) -> str:
    cells = [cell.rjust(max(10, len(engine) + 1)) for engine, cell in times.items()]
    return f"{label:42}{''.join(cells)}{''.join(cell.rjust(8) for cell in figures)}{rate:>15}  {targets}"
