"""The streams' figures as Markdown tables, for the terminal and for the manual."""

from collections.abc import Callable

from benchmarks.engines import OURS
from benchmarks.markdown import ENGINE_TITLES, markdown, number, ratio_cell
from benchmarks.programs import NUMPY, ONNX_RUNTIME, OPENVINO, TORCH
from benchmarks.report import MEGABYTE, engine_figure
from benchmarks.results import Results, Row

ENGINES = OURS, NUMPY, TORCH, ONNX_RUNTIME, OPENVINO
# The bound on a cold stream: so many times NumPy's total, plus so many first calls.
NUMPY_TOTALS, FIRST_CALLS = 2, 3


def _ratio(row: Row, figure: str) -> str:
    """Return the fastest peer's time over tracejit's."""
    peers = [each[figure] for engine, each in row["engines"].items() if engine != OURS]
    return ratio_cell(min(peers) / row["engines"][OURS][figure] if peers else None, starred=bool(row["absent_peers"]))


def _counts(row: Row, *names: str) -> list[str]:
    return [f"{row['engines'][OURS][name]:,}" for name in names]


def share_of_bound(row: Row, is_started: bool) -> float | None:
    """Return tracejit's total over its bound. Unless the compiler `is_started`, its start is part of the first call."""
    ours, numpy = row["engines"][OURS], engine_figure(row, NUMPY, "seconds")
    start = 0 if is_started else ours["compiler_start_seconds"]
    return numpy and (start + ours["seconds"]) / (NUMPY_TOTALS * numpy + FIRST_CALLS * (start + ours["first_seconds"]))


def models(rows: list[Row]) -> str:
    """Give the totals with the traces, and then the settled calls per second."""
    names = [ENGINE_TITLES[engine] for engine in ENGINES]
    totals = [
        [
            row["name"],
            *_counts(row, "calls", "traces", "last_traced_call", "kernels"),
            number(row.get("cold_seconds")),
            *(number(engine_figure(row, engine, "seconds")) for engine in ENGINES),
            _ratio(row, "seconds"),
        ]
        for row in rows
    ]
    rates = [
        [
            row["name"],
            *(number((seconds := engine_figure(row, each, "settled_seconds")) and 1 / seconds) for each in ENGINES),
            _ratio(row, "settled_seconds"),
        ]
        for row in rows
    ]
    titles = ["Seconds in all", "Calls", "Traces", "Last traced call", "Kernels compiled", "Filling the cache"]
    first, second = [*titles, *names, "Ratio"], ["Settled calls a second", *names, "Ratio"]
    return f"{markdown(first, totals)}\n\n{markdown(second, rates)}"


def cold(rows: list[Row]) -> str:
    """Give the milliseconds of the small functions, and the share of the bound, in bold where it is exceeded."""

    def cells(row: Row) -> list[str]:
        ours, shares = row["engines"][OURS], [share_of_bound(row, is_started) for is_started in (False, True)]
        return [
            row["name"],
            *_counts(row, "traces", "kernels"),
            str(len(ours["warnings"])),
            *(number(ours[name], 1e3) for name in ("compiler_start_seconds", "first_seconds", "seconds")),
            number(engine_figure(row, NUMPY, "seconds"), 1e3),
            *("" if share is None else f"**{share:.2f}**" if share > 1 else f"{share:.2f}" for share in shares),
        ]

    titles = ["Milliseconds", "Traces", "Kernels", "Warnings", "Compiler's start", "First call", "All calls", "NumPy"]
    return markdown([*titles, "Share of the bound", "Without the start"], map(cells, rows))


def memory(rows: list[Row]) -> str:
    """Give the resident megabytes after the first shape, a tenth of them, a half and all."""

    def cells(row: Row) -> list[str]:
        sizes = list(row["engines"][OURS]["resident_bytes"].values()) or [None, None]
        chosen = sizes[0], sizes[1], sizes[len(sizes) // 2], sizes[-1]
        return [row["name"], *_counts(row, "calls", "traces", "kernels"), *(number(x, 1 / MEGABYTE) for x in chosen)]

    titles = ["Resident megabytes", "Shapes", "Traces", "Kernels", "After one", "A tenth", "Half", "All"]
    return markdown(titles, map(cells, rows))


def lookup(rows: list[Row]) -> str:
    """Give the microseconds of a cached call."""

    def cells(row: Row) -> list[str]:
        times = [number(engine_figure(row, engine, "settled_seconds"), 1e6) for engine in (OURS, NUMPY)]
        return [row["name"], *_counts(row, "traces"), *times]

    return markdown(["Microseconds a call", "Traces", ENGINE_TITLES[OURS], ENGINE_TITLES[NUMPY]], map(cells, rows))


_TABLES: dict[str, Callable[[list[Row]], str]] = {table.__name__: table for table in (models, cold, memory, lookup)}


def tables(results: Results) -> dict[str, str]:
    """Return the table of each suite in which tracejit has run."""
    measured = {suite: [row for row in rows if OURS in row["engines"]] for suite, rows in results.suites.items()}
    return {f"streams_{suite}": _TABLES[suite](rows) for suite, rows in measured.items() if rows}


def progress(row: Row) -> str:
    """Describe a row that has just been measured, with its warnings and failures."""
    lines = [f"{row['name']}: " + ", ".join(f"{name} {each['seconds']:.3g} s" for name, each in row["engines"].items())]
    lines += [f"  {warning}" for warning in engine_figure(row, OURS, "warnings") or []]
    lines += [f"  {what} failed: {failure}" for what, failure in row["failures"].items()]
    if list(row["engines"]) == [OURS]:
        lines.append("  no peer ran, so the results were not checked")
    return "\n".join(lines)


def whole(results: Results) -> str:
    return "".join(f"\n{table}\n" for table in tables(results).values())
